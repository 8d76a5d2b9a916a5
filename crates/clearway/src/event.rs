//! A point in a stream's work.

use std::time::Duration;

use crate::order::Mark;
use crate::{Device, Error, Result};

/// A point in a stream's work, made by [`Stream::record`](crate::Stream::record).
///
/// An event is recorded exactly once, when it is made. So it cannot be waited for before it is
/// recorded, and never comes to mean other work. Clones share it.
#[derive(Debug, Clone)]
pub struct Event {
    pub(crate) device: Device,
    pub(crate) mark: Mark,
}

impl Event {
    /// Whether the work before it has ended.
    pub fn is_done(&self) -> Result<bool> {
        self.device.driver().check()?;
        self.mark.poll()
    }

    /// **Blocks** until the work before it has ended.
    pub fn wait(&self) -> Result<()> {
        self.mark.wait(None, "the event")
    }

    /// Like [`Self::wait`], but gives up with [`Error::Timeout`].
    pub fn wait_timeout(&self, timeout: Duration) -> Result<()> {
        self.mark.wait(Some(timeout), "the event")
    }

    /// The device's time from `start` to this event, or `None` until both are done.
    /// Both come from [`Stream::record_timed`](crate::Stream::record_timed), on one device.
    pub fn elapsed_since(&self, start: &Self) -> Result<Option<Duration>> {
        if !(self.mark.is_timed() && start.mark.is_timed() && self.device == start.device) {
            return Err(Error::InvalidArgument(
                "only two events of one device can be compared, and both must come from record_timed"
                    .to_owned(),
            ));
        }
        // SAFETY: both events are this device's, and live as long as their marks.
        self.device.driver().call(|device| unsafe { device.elapsed(start.mark.raw(), self.mark.raw()) })
    }
}
