//! Queues work after what it depends on, and notes its end with the buffers that it declared.

use std::ffi::c_void;

use clearway_driver::{RawStream, Transfer};

use super::operands::{Access, Region, Shape};
use super::staging::Staging;
use super::{Operands, Pointers, Slices, Stream};
use crate::order::{Mark, PooledEvent};
use crate::{Error, Result};

pub(crate) fn refused_in_host_function(what: &str) -> Error {
    Error::InvalidArgument(format!(
        "a closure that runs on a stream cannot {what}: do that from a thread of your own"
    ))
}

/// Work that is being queued. Its end is marked even if queuing it fails halfway or panics.
struct Submission<'a, 'b> {
    stream: &'a Stream,
    accesses: &'a [Access<'a>],
    staging: &'a mut [Staging<'b>],
    event: Option<PooledEvent>,
}

impl Submission<'_, '_> {
    fn finish(&mut self) -> Option<Result<Mark>> {
        let recorded = self.stream.lane().record(self.event.take()?);
        if let Ok(mark) = &recorded {
            self.stream.lane().note_operation(mark);
        }
        // A device that has failed runs nothing more, so another device's buffer stays usable.
        let failed = matches!(recorded, Err(Error::DeviceFailed(_)));
        for access in
            self.accesses.iter().filter(|a| !failed || a.block.home.device() == self.stream.device())
        {
            access.block.note_use(access.writes, recorded.as_ref().ok());
        }
        self.staging.iter_mut().for_each(|staging| staging.note_use(recorded.as_ref().ok()));
        Some(recorded)
    }
}

impl Drop for Submission<'_, '_> {
    fn drop(&mut self) {
        self.finish();
    }
}

impl Stream {
    /// Runs `enqueue`, which queues work on the handle that it is given. That work is ordered after
    /// all that conflicts with `accesses`, and keeps them and `staging` from reuse until it ends.
    pub(super) fn submit<R>(
        &self,
        accesses: &[Access<'_>],
        staging: &mut [Staging<'_>],
        enqueue: impl FnOnce(RawStream) -> Result<R>,
    ) -> Result<(R, Mark)> {
        if clearway_driver::in_host_function() {
            return Err(refused_in_host_function("queue work"));
        }
        self.device().driver().check()?;
        let handle = self.lane().handle()?;
        let mut marks = Vec::new();
        for Access { block, writes, .. } in accesses {
            self.device().check_same_runtime(block.home.device())?;
            block.home.device().driver().check()?;
            block.forget_ended_readers()?;
            block.dependencies(self, *writes, &mut marks)?;
        }
        marks.sort_by_key(|mark| (mark.lane(), std::cmp::Reverse(mark.ticket())));
        marks.dedup_by_key(|mark| mark.lane());
        marks.iter().try_for_each(|mark| self.wait_for_mark(mark))?;
        let event = Some(self.device().driver().event(false)?);
        let mut submission = Submission { stream: self, accesses, staging, event };
        let value = enqueue(handle);
        let mark = submission.finish().unwrap_or_else(|| unreachable!("only `finish` takes the event"));
        Ok((value?, mark?))
    }

    /// Fails unless the buffer is on this stream's device.
    pub(super) fn check_local(&self, access: &Access<'_>) -> Result<()> {
        let owner = access.block.home.device();
        if owner == self.device() {
            return Ok(());
        }
        self.device().check_same_runtime(owner)?;
        Err(Error::InvalidArgument(format!(
            "the buffer is on {}, but the stream is on {}: copy it there, or use a stream of its device",
            owner.name(),
            self.device().name()
        )))
    }

    /// Queues a closure that runs on the host, on the contents of the buffers that it declares.
    ///
    /// ```
    /// # let stream = clearway::Device::open(0)?.new_stream()?;
    /// let a = stream.upload(&[1.0f32, 2.0, 3.0])?;
    /// let mut b = stream.zeros::<f32>(3)?;
    /// stream.run((&a, &mut b), |(a, b)| b.iter_mut().zip(a).for_each(|(b, a)| *b = a * 2.0))?;
    /// assert_eq!(stream.download(&b)?, [2.0, 4.0, 6.0]);
    /// # Ok::<(), clearway::Error>(())
    /// ```
    ///
    /// On a host device the slices are the buffers themselves. On a GPU they are copies in pinned
    /// memory, made before and after the closure. Later work on the stream waits for the closure, so
    /// it must not wait for that work. Clearway calls that reach the driver fail inside it, though it
    /// may drop buffers. If it panics, the device [fails](Error::DeviceFailed).
    pub fn run<O: Operands>(
        &self,
        operands: O,
        work: impl for<'a> FnOnce(Slices<'a, O>) + Send + 'static,
    ) -> Result<()> {
        let mut accesses = Vec::new();
        operands.declare(&mut accesses);
        accesses.iter().try_for_each(|access| self.check_local(access))?;
        let driver = self.device().driver();
        let copied = if driver.info().host_accessible { &[] } else { &accesses[..] };
        let stage = |access: &Access<'_>| Staging::new(self.device(), access.block.bytes);
        let mut staging = copied.iter().map(stage).collect::<Result<Vec<_>>>()?;
        let address =
            |at: usize| staging.get(at).map_or(accesses[at].block.address, |staging| staging.address);
        let regions: Vec<Region> = accesses.iter().enumerate().map(|(at, a)| (address(at), a.len)).collect();
        let function = on_slices::<O::Shape>(regions.clone(), work);
        let pairs = || copied.iter().zip(&regions).filter(|(access, _)| access.block.bytes > 0);
        // SAFETY: `self` holds the stream open. `submit` keeps the buffers and the staging blocks valid
        // and free of conflicting work until these copies and the closure have ended. A buffer that is
        // declared as written is borrowed exclusively, so no other operand overlaps it.
        let enqueue = |handle| unsafe {
            driver.call(|device| {
                for (Access { block, .. }, &(staged, _)) in pairs() {
                    device.copy(handle, Transfer::ToHost, staged, block.address, block.bytes)?;
                }
                device.launch_host_function(handle, function)?;
                for (Access { block, .. }, &(staged, _)) in pairs().filter(|(access, _)| access.writes) {
                    device.copy(handle, Transfer::ToDevice, block.address, staged, block.bytes)?;
                }
                Ok(())
            })
        };
        self.submit(&accesses, &mut staging, enqueue).map(drop)
    }

    /// Queues work of your own, such as a kernel or a library call, with the buffers that it uses.
    ///
    /// `enqueue` is called at once with the stream's [handle](Self::handle) and the buffers' device
    /// pointers, and its result is passed on. What it queues is ordered after all conflicting work on
    /// those buffers, and they may be dropped as soon as this returns.
    ///
    /// ```
    /// # unsafe fn launch_saxpy(_: *mut std::ffi::c_void, _: *const f32, _: *mut f32, _: usize) -> i32 { 0 }
    /// # let stream = clearway::Device::open(0)?.new_stream()?;
    /// let x = stream.upload(&[1.0f32; 1024])?;
    /// let mut y = stream.zeros::<f32>(1024)?;
    /// // SAFETY: the kernel runs on `handle`, and reads and writes 1024 elements of `x` and `y`.
    /// let status = unsafe { stream.launch((&x, &mut y), |handle, (x, y)| launch_saxpy(handle, x, y, 1024)) }?;
    /// # assert_eq!(status, 0);
    /// # Ok::<(), clearway::Error>(())
    /// ```
    ///
    /// # Safety
    /// All work that uses the pointers is queued on the handle before `enqueue` returns. It stays within
    /// the buffers, and writes only those declared with `&mut`. A buffer on another device needs
    /// [peer access](crate::Device::enable_peer_access). Clearway does not change the thread's current
    /// context, so the caller selects the device if its library needs that.
    pub unsafe fn launch<O: Operands, R>(
        &self,
        operands: O,
        enqueue: impl FnOnce(*mut c_void, Pointers<O>) -> R,
    ) -> Result<R> {
        let mut accesses = Vec::new();
        operands.declare(&mut accesses);
        let mut regions = accesses.iter().map(|access| (access.block.address, access.len));
        let pointers = O::Shape::pointers(&mut || regions.next().unwrap_or_default());
        Ok(self.submit(&accesses, &mut [], |_| Ok(enqueue(self.handle(), pointers)))?.0)
    }
}

/// Wraps a closure so that it can be queued. The result must run only as the stream orders it.
fn on_slices<S: Shape>(
    regions: Vec<Region>,
    work: impl for<'a> FnOnce(S::Slices<'a>) + Send + 'static,
) -> clearway_driver::HostFunction {
    Box::new(move || {
        let mut regions = regions.into_iter();
        // SAFETY: `run` lists the regions in the order of declaration, in host memory, and queues this
        // function so that no conflicting work runs beside it. `work` accepts any lifetime, so it
        // cannot keep the slices.
        work(unsafe { S::slices(&mut || regions.next().unwrap_or_default()) });
    })
}
