//! Work that Clearway is told of, but does not order.

use std::ffi::c_void;

use clearway_queue::Call;

use super::Stream;
use crate::Result;
use crate::check::Use;
use crate::collective::QueueExt;

impl Stream {
    /// Queues work of your own, and tells the [checker](crate::check) what memory it uses. Unlike
    /// [`Self::launch`], it makes the stream wait for nothing, and keeps no memory from being reused.
    ///
    /// It is for raw blocks, for memory that is not Clearway's, and for a library that is called without a
    /// [guard](Self::guarded), on the stream that the library uses. `name` stands for the work in reports.
    /// `enqueue` is called at once with the stream's [handle](Self::handle), and its result is passed on.
    /// With the checker off, that is all. A race is reported, and the work is queued all the same.
    ///
    /// In a capture, the uses count for each launch of the graph.
    ///
    /// # Safety
    /// The caller orders the work with all that conflicts, and keeps its memory valid until it has ended.
    /// The checker finds out where that is not so, for the memory in `uses`.
    #[track_caller]
    pub unsafe fn launch_unordered<R>(
        &self,
        name: &'static str,
        uses: &[Use],
        enqueue: impl FnOnce(*mut c_void) -> R,
    ) -> Result<R> {
        self.check_can_queue()?;
        if let Some(capture) = self.capture() {
            // `enqueue` may queue through this stream, so the capture's lock is not held for it.
            capture.while_open(|| Ok(()))?;
            capture.declare_unordered(uses);
        } else {
            self.queue().handle()?;
            self.queue().note_work(Call::here(name), uses.iter().copied());
        }
        Ok(enqueue(self.handle()))
    }
}
