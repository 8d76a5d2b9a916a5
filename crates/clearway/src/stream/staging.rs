//! Lends the contents of buffers to a routine that takes host arrays.

use std::time::Duration;

use clearway_driver::Transfer;
use clearway_queue::{Call, CallSite, WaitKind};

use super::closures::slices;
use super::{Access, Operands, Slices, Stream};
use crate::Result;
use crate::block::Block;
use crate::wait::Wait;

impl Stream {
    /// Calls `routine` on this thread, with host copies of the buffers that it declares.
    ///
    /// The copies are made in pinned memory on this stream. It **blocks** until they have ended, and
    /// waits for no other stream, unless that has work on the same buffers. Afterwards it queues copies
    /// back into the buffers declared with `&mut`, and does not wait for those. If `routine` panics, the
    /// buffers keep their contents. Unlike the closure of [`Self::run`], it may call the driver.
    ///
    /// ```
    /// # let stream = clearway::Device::open(0)?.new_stream()?;
    /// let mut numbers = stream.upload(&[3u32, 1, 2])?;
    /// let median = stream.staged(&mut numbers, |numbers| {
    ///     numbers.sort();
    ///     numbers[1]
    /// })?;
    /// assert_eq!((median, stream.download(&numbers)?), (2, vec![1, 2, 3]));
    /// # Ok::<(), clearway::Error>(())
    /// ```
    #[track_caller]
    pub fn staged<O: Operands, R>(
        &self,
        operands: O,
        routine: impl for<'a> FnOnce(Slices<'a, O>) -> R,
    ) -> Result<R> {
        self.stage(operands, None, routine)
    }

    /// Like [`Self::staged`], but gives up with [`Error::Timeout`](crate::Error::Timeout), without calling
    /// `routine`. The pinned memory is not reused before its copies have ended.
    #[track_caller]
    pub fn staged_timeout<O: Operands, R>(
        &self,
        operands: O,
        timeout: Duration,
        routine: impl for<'a> FnOnce(Slices<'a, O>) -> R,
    ) -> Result<R> {
        self.stage(operands, Some(timeout), routine)
    }

    #[track_caller]
    fn stage<O: Operands, R>(
        &self,
        operands: O,
        timeout: Option<Duration>,
        routine: impl for<'a> FnOnce(Slices<'a, O>) -> R,
    ) -> Result<R> {
        self.check_eager("stage buffers on the host")?;
        let (site, call, mut buffers) = (CallSite::enter(), Call::here("staged"), Vec::new());
        operands.declare(&mut buffers);
        buffers.iter().try_for_each(|access| self.check_local(access))?;
        let pin = |access: &Access<'_>| Block::pinned(self.device(), access.block.bytes);
        let copies = buffers.iter().map(pin).collect::<Result<Vec<_>>>()?;
        drop(site);
        let pairs = || buffers.iter().zip(&copies);

        pairs().try_for_each(|(access, copy)| self.copy_block(call, Transfer::ToHost, access.block, copy))?;
        let marker = self.mark(false)?;
        Wait::begin(self.device().driver(), WaitKind::Stream, call, timeout)
            .for_marker(&marker, format_args!("the staging on stream {}", self.id()))?;
        copies.iter().try_for_each(Block::check_contents)?;
        let regions: Vec<_> = pairs().map(|(access, copy)| (copy.address, access.len)).collect();
        // SAFETY: each region is a pinned block of its own, with its operand's length, that only this call
        // knows. The copies into them have ended. `routine` accepts any lifetime, so it cannot keep them.
        let value = routine(unsafe { slices::<O::Shape>(&regions) });
        for (access, copy) in pairs().filter(|(access, _)| access.writes) {
            self.copy_block(call, Transfer::ToDevice, copy, access.block)?;
        }
        Ok(value)
    }
}
