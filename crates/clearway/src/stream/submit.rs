//! Queues work after what it depends on, and notes its end with the buffers that it declared.

use std::ffi::c_void;
use std::sync::Arc;

use clearway_driver::RawStream;
use clearway_queue::{Call, Marker, PooledEvent};

use super::operands::{Access, pointers};
use super::{Making, Operands, Pointers, Stream, has_no_contents};
use crate::block::Stage;
use crate::check::Use;
use crate::collective::{CollectiveOp, QueueExt};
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
    fn finish(&mut self) -> Option<Result<Marker>> {
        let recorded = self.stream.queue().record(self.event.take()?).map_err(Error::from);
        if let Ok(marker) = &recorded {
            self.stream.queue().note_operation(marker);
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
        making: Making<'_>,
        enqueue: impl FnOnce(RawStream) -> Result<R>,
    ) -> Result<R> {
        accesses
            .iter()
            .try_for_each(|access| self.device().check_same_runtime(access.block.home.device()))?;
        self.check_can_queue()?;
        if let Some(capture) = &self.capture {
            return capture
                .while_open(|| capture.declare(accesses, making).and_then(|()| enqueue(self.queue().raw)));
        }
        let mut shared: Vec<_> = accesses.iter().filter_map(|access| access.block.shared()).collect();
        shared.sort_unstable_by_key(|shared| Arc::as_ptr(shared));
        shared.dedup_by_key(|shared| Arc::as_ptr(shared));
        let _order: Vec<_> = shared.iter().map(|shared| shared.order.read()).collect();
        if let Some(shared) =
            shared.iter().find(|shared| shared.block.with_usage(|usage| usage.stage) != Stage::Ready)
        {
            return Err(has_no_contents(&shared.block));
        }
        let inputs = accesses.iter().filter(|access| making.reads(access)).map(|access| access.block);
        let outputs = accesses.iter().filter(|access| access.writes).map(|access| access.block);
        let uses = accesses.iter().map(|access| access.block.used(access.writes));
        self.order_and_queue(call, accesses, uses, |handle| {
            self.derive(inputs, outputs, making.op, || enqueue(handle))
        })
    }

    /// It comes before any lock, whose holder may be waiting for the closure that this thread is in.
    pub(crate) fn check_can_queue(&self) -> Result<()> {
        if clearway_driver::in_host_function() {
            return Err(refused_in_host_function("queue work"));
        }
        Ok(self.device().driver().check()?)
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
        let handle = self.queue().handle()?;
        let mut markers = Vec::new();
        for Access { block, writes, .. } in accesses {
            block.home.device().driver().check()?;
            block.dependencies(self.queue().id, *writes, &mut markers)?;
        }
        markers.sort_by_key(|marker| (marker.queue(), std::cmp::Reverse(marker.ticket())));
        markers.dedup_by_key(|marker| marker.queue());
        markers.iter().try_for_each(|marker| self.queue().wait_for(marker))?;
        let mut submission =
            Submission { stream: self, accesses, event: Some(self.device().driver().event(false)?) };
        self.queue().note_work(call, uses);
        let value = enqueue(handle);
        let marked = submission.finish().transpose();
        value.and_then(|value| marked.map(|_| value))
    }

    /// Fails unless the buffer is on this stream's device.
    pub(super) fn check_local(&self, access: &Access<'_>) -> Result<()> {
        self.check_device(access.block.home.device(), "buffer")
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
        self.launch_as(Call::here("launch"), None, operands, |handle, pointers| Ok(enqueue(handle, pointers)))
    }

    fn launch_as<O: Operands, R>(
        &self,
        call: Call,
        op: Option<&CollectiveOp>,
        operands: O,
        enqueue: impl FnOnce(*mut c_void, Pointers<O>) -> Result<R>,
    ) -> Result<R> {
        let mut accesses = Vec::new();
        operands.declare(&mut accesses);
        let pointers = pointers::<O::Shape>(&accesses);
        self.submit(call, &accesses, Making::by(op), |_| enqueue(self.handle(), pointers))
    }

    /// Like [`Self::launch`], for a collective.
    ///
    /// # Safety
    /// As for [`Self::launch`].
    pub(crate) unsafe fn launch_part<O: Operands>(
        &self,
        op: &Arc<CollectiveOp>,
        operands: O,
        enqueue: impl FnOnce(*mut c_void, Pointers<O>) -> Result<()>,
    ) -> Result<()> {
        self.launch_as(op.call(), Some(op), operands, |handle, pointers| {
            op.queue(self.queue(), || enqueue(handle, pointers))
        })
    }
}
