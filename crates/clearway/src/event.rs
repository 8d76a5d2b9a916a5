//! A point in a stream's work.

use std::time::Duration;

use clearway_queue::{Call, Marker, WaitKind};

use crate::collective::MarkerExt;
use crate::wait::{Wait, polled};
use crate::{Device, Error, Result};

/// A point in a stream's work, made by [`Stream::record`](crate::Stream::record).
///
/// An event is recorded exactly once, when it is made. So it cannot be waited for before it is
/// recorded, and never comes to mean other work. Clones share it.
///
/// ```
/// # let device = clearway::Device::open(0)?;
/// let (first, second) = (device.new_stream()?, device.new_stream()?);
/// let event = first.record()?;
/// second.wait_for(&event)?; // the stream waits, and this thread does not
/// event.wait_timeout(std::time::Duration::from_secs(60))?;
/// assert!(event.is_done()?);
/// # Ok::<(), clearway::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Event {
    pub(crate) device: Device,
    pub(crate) marker: Marker,
}

impl Event {
    /// Whether the work before it has ended. It fails if a collective before it has.
    pub fn is_done(&self) -> Result<bool> {
        self.device.driver().check()?;
        let is_done = self.marker.poll()?;
        if is_done {
            self.marker.observe();
        }
        polled(self.device.driver(), self.marker.queue(), self.marker.upstream(), is_done)
    }

    /// **Blocks** until the work before it has ended.
    #[track_caller]
    pub fn wait(&self) -> Result<()> {
        self.wait_within(None)
    }

    /// Like [`Self::wait`], but gives up with [`Error::Timeout`].
    #[track_caller]
    pub fn wait_timeout(&self, timeout: Duration) -> Result<()> {
        self.wait_within(Some(timeout))
    }

    #[track_caller]
    fn wait_within(&self, timeout: Option<Duration>) -> Result<()> {
        Wait::begin(self.device.driver(), WaitKind::Event, Call::here("Event::wait"), timeout)
            .for_marker(&self.marker, format_args!("the event"))
    }

    /// The device's time from `start` to this event, or `None` until both are done.
    /// Both come from [`Stream::record_timed`](crate::Stream::record_timed), on one device.
    pub fn elapsed_since(&self, start: &Self) -> Result<Option<Duration>> {
        if !(self.marker.is_timed() && start.marker.is_timed() && self.device == start.device) {
            return Err(Error::InvalidArgument(
                "only two events of one device can be compared, and both must come from record_timed"
                    .to_owned(),
            ));
        }
        // SAFETY: both events are this device's, and live as long as their markers.
        let time = self
            .device
            .driver()
            .call(|device| unsafe { device.elapsed(start.marker.raw(), self.marker.raw()) })?;
        Ok(time.inspect(|_| [start, self].iter().for_each(|event| event.marker.observe())))
    }
}
