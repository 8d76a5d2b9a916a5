//! Queues work after what it depends on, and notes its end with the buffers that it declared.

use std::ffi::c_void;
use std::sync::Arc;

use clearway_driver::{Device, RawStream, Transfer};

use super::operands::{Access, Region, Shape};
use super::{Operands, Pointers, Slices, Stream};
use crate::block::{Block, Stage};
use crate::check::{Call, Part, Use};
use crate::graph::has_no_contents;
use crate::order::{Mark, PooledEvent};
use crate::{Error, Result};

pub(crate) fn refused_in_host_function(what: &str) -> Error {
    Error::InvalidArgument(format!(
        "a closure that runs on a stream cannot {what}: do that from a thread of your own"
    ))
}

/// Work that is being queued. Its end is marked even if queuing it fails halfway or panics.
struct Submission<'a> {
    stream: &'a Stream,
    accesses: &'a [Access<'a>],
    event: Option<PooledEvent>,
}

impl Submission<'_> {
    fn finish(&mut self) -> Option<Result<Mark>> {
        let recorded = self.stream.lane().record(self.event.take()?);
        if let Ok(mark) = &recorded {
            self.stream.lane().note_operation(mark);
        }
        // A device that the driver has stopped runs nothing more, so another's buffer stays usable.
        if !recorded.as_ref().is_err_and(Error::has_stopped_the_device) {
            self.accesses
                .iter()
                .for_each(|access| access.block.note_use(access.writes, recorded.as_ref().ok()));
        }
        Some(recorded)
    }
}

impl Drop for Submission<'_> {
    fn drop(&mut self) {
        self.finish();
    }
}

impl Stream {
    /// Runs `enqueue`, which queues work on the handle that it is given. That work is ordered after all
    /// that conflicts with `accesses`, and keeps them from reuse until it ends. In a capture, that holds
    /// for each launch.
    pub(super) fn submit<R>(
        &self,
        call: Call,
        accesses: &[Access<'_>],
        enqueue: impl FnOnce(RawStream) -> Result<R>,
    ) -> Result<R> {
        accesses
            .iter()
            .try_for_each(|access| self.device().check_same_runtime(access.block.home.device()))?;
        self.check_can_queue()?;
        if let Some(capture) = &self.0.capture {
            return capture.while_open(|| capture.declare(accesses).and_then(|()| enqueue(self.lane().raw)));
        }
        let mut shared: Vec<_> = accesses.iter().filter_map(|access| access.block.shared()).collect();
        shared.sort_unstable_by_key(|shared| Arc::as_ptr(shared));
        shared.dedup_by_key(|shared| Arc::as_ptr(shared));
        let _order: Vec<_> = shared.iter().map(|shared| shared.order.read()).collect();
        match shared.iter().find(|shared| shared.block.with_usage(|usage| usage.stage) != Stage::Ready) {
            Some(shared) => Err(has_no_contents(&shared.block)),
            None => self.order_and_queue(
                call,
                accesses,
                accesses.iter().map(|a| Use::of(a.block, a.writes)),
                enqueue,
            ),
        }
    }

    /// It comes before any lock, whose holder may be waiting for the closure that this thread is in.
    pub(crate) fn check_can_queue(&self) -> Result<()> {
        if clearway_driver::in_host_function() {
            return Err(refused_in_host_function("queue work"));
        }
        self.device().driver().check()
    }

    /// The rest of [`Self::submit`], for a caller who holds the locks of the shared blocks. `uses` is
    /// what the checker hears of.
    pub(crate) fn order_and_queue<R>(
        &self,
        call: Call,
        accesses: &[Access<'_>],
        uses: impl Iterator<Item = Use>,
        enqueue: impl FnOnce(RawStream) -> Result<R>,
    ) -> Result<R> {
        let handle = self.lane().handle()?;
        let mut marks = Vec::new();
        for Access { block, writes, .. } in accesses {
            block.home.device().driver().check()?;
            block.dependencies(self, *writes, &mut marks)?;
        }
        marks.sort_by_key(|mark| (mark.lane(), std::cmp::Reverse(mark.ticket())));
        marks.dedup_by_key(|mark| mark.lane());
        marks.iter().try_for_each(|mark| self.lane().wait_for(mark))?;
        let mut submission =
            Submission { stream: self, accesses, event: Some(self.device().driver().event(false)?) };
        self.lane().note_work(call, uses);
        let value = enqueue(handle);
        let marked = submission.finish().transpose();
        value.and_then(|value| marked.map(|_| value))
    }

    /// Fails unless the buffer is on this stream's device.
    pub(super) fn check_local(&self, access: &Access<'_>) -> Result<()> {
        self.check_device(access.block.home.device(), "buffer")
    }

    /// Has `queue` queue a host function that works on the operands' contents, at the regions it is given.
    #[track_caller]
    fn on_host(
        &self,
        operands: &impl Operands,
        part: Option<&Arc<Part>>,
        queue: impl FnOnce(&dyn Device, RawStream, Vec<Region>) -> clearway_driver::Result<()>,
    ) -> Result<()> {
        let mut buffers = Vec::new();
        operands.declare(&mut buffers);
        buffers.iter().try_for_each(|access| self.check_local(access))?;
        let driver = self.device().driver();
        let copied = if driver.info().host_accessible { &[] } else { &buffers[..] };
        let stage = |access: &Access<'_>| Block::pinned(self.device(), access.block.bytes);
        let staging = copied.iter().map(stage).collect::<Result<Vec<_>>>()?;
        let region = |(at, access): (usize, &Access<'_>)| {
            (staging.get(at).unwrap_or(access.block).address, access.len)
        };
        let regions = buffers.iter().enumerate().map(region).collect();
        let pairs = || copied.iter().zip(&staging).filter(|(access, _)| access.block.bytes > 0);
        let staged = staging.iter().map(|block| Access { block, writes: true, len: 0 });
        let accesses: Vec<_> = buffers.iter().copied().chain(staged).collect();
        // SAFETY: `self` holds the stream open. `submit` keeps the buffers and the staging blocks valid
        // and free of conflicting work until these copies have ended.
        let enqueue = |handle| unsafe {
            driver.call(|device| {
                for (Access { block, .. }, staged) in pairs() {
                    device.copy(handle, Transfer::ToHost, staged.address, block.address, block.bytes)?;
                }
                queue(device, handle, regions)?;
                for (Access { block, .. }, staged) in pairs().filter(|(access, _)| access.writes) {
                    device.copy(handle, Transfer::ToDevice, block.address, staged.address, block.bytes)?;
                }
                Ok(())
            })
        };
        self.submit(part.map_or(Call::here("run"), |part| part.call()), &accesses, |handle| match part {
            Some(part) => part.queue(self.lane(), || enqueue(handle)),
            None => enqueue(handle),
        })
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
    #[track_caller]
    pub fn run<O: Operands>(
        &self,
        operands: O,
        work: impl for<'a> FnOnce(Slices<'a, O>) + Send + 'static,
    ) -> Result<()> {
        self.check_eager("hold a closure that runs only once, unlike run_repeating's")?;
        // SAFETY: the stream is open and is not capturing. `on_host` queues the function so that no
        // conflicting work runs beside it, and the operands' borrows keep them from overlapping.
        self.on_host(&operands, None, |device, handle, regions| unsafe {
            device.launch_host_function(handle, once::<O::Shape>(regions, work))
        })
    }

    /// Like [`Self::run`], for a closure that carries out a collective.
    pub(crate) fn run_part<O: Operands>(
        &self,
        part: &Arc<Part>,
        operands: O,
        work: impl for<'a> FnOnce(Slices<'a, O>) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let running = part.clone();
        // SAFETY: as in `run`. A part is never made for a capture's stream.
        self.on_host(&operands, Some(part), |device, handle, regions| unsafe {
            let work = once::<O::Shape>(regions, move |slices| running.finish(work(slices)));
            device.launch_host_function(handle, work)
        })
    }

    /// Like [`Self::run`], but a [capture](crate::Device::capture) can hold it, and runs it on each launch.
    #[track_caller]
    pub fn run_repeating<O: Operands>(
        &self,
        operands: O,
        work: impl for<'a> Fn(Slices<'a, O>) + Send + Sync + 'static,
    ) -> Result<()> {
        // SAFETY: as in `run`. A capture cannot end during `submit`, and its launches never overlap.
        self.on_host(&operands, None, |device, handle, regions| unsafe {
            device.launch_repeating_host_function(handle, repeating::<O::Shape>(regions, work))
        })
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
    /// context, so the caller selects the device if its library needs that. `enqueue` launches no [`Graph`](crate::Graph).
    #[track_caller]
    pub unsafe fn launch<O: Operands, R>(
        &self,
        operands: O,
        enqueue: impl FnOnce(*mut c_void, Pointers<O>) -> R,
    ) -> Result<R> {
        self.launch_as(Call::here("launch"), operands, enqueue)
    }

    fn launch_as<O: Operands, R>(
        &self,
        call: Call,
        operands: O,
        enqueue: impl FnOnce(*mut c_void, Pointers<O>) -> R,
    ) -> Result<R> {
        let mut accesses = Vec::new();
        operands.declare(&mut accesses);
        let mut regions = accesses.iter().map(|access| (access.block.address, access.len));
        let pointers = O::Shape::pointers(&mut || regions.next().unwrap_or_default());
        self.submit(call, &accesses, |_| Ok(enqueue(self.handle(), pointers)))
    }

    /// Like [`Self::launch`], for a collective.
    ///
    /// # Safety
    /// As for [`Self::launch`].
    pub(crate) unsafe fn launch_part<O: Operands>(
        &self,
        part: &Arc<Part>,
        operands: O,
        enqueue: impl FnOnce(*mut c_void, Pointers<O>) -> Result<()>,
    ) -> Result<()> {
        self.launch_as(part.call(), operands, |handle, pointers| {
            part.queue(self.lane(), || enqueue(handle, pointers))
        })?
    }
}

/// # Safety
/// The regions are the operands' in the order of their declaration, in host memory. Until `'a` ends,
/// nothing else writes any of them or reads one that is declared as written.
pub(super) unsafe fn slices<'a, S: Shape>(regions: &[Region]) -> S::Slices<'a> {
    let mut regions = regions.iter().copied();
    // SAFETY: as the caller says.
    unsafe { S::slices(&mut || regions.next().unwrap_or_default()) }
}

/// # Safety
/// What [`slices`] needs holds while the result runs.
unsafe fn once<S: Shape>(
    regions: Vec<Region>,
    work: impl for<'a> FnOnce(S::Slices<'a>) + Send + 'static,
) -> clearway_driver::HostFunction {
    // SAFETY: as the caller says. `work` accepts any lifetime, so it cannot keep the slices.
    Box::new(move || work(unsafe { slices::<S>(&regions) }))
}

/// # Safety
/// What [`slices`] needs holds whenever the result runs.
unsafe fn repeating<S: Shape>(
    regions: Vec<Region>,
    work: impl for<'a> Fn(S::Slices<'a>) + Send + Sync + 'static,
) -> clearway_driver::RepeatingHostFunction {
    // SAFETY: as the caller says. `work` accepts any lifetime, so it cannot keep the slices.
    Arc::new(move || work(unsafe { slices::<S>(&regions) }))
}
