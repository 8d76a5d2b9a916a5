//! The way to one device's driver, and its spare events.

use std::sync::Arc;

use clearway_driver::{Device, DeviceInfo, ErrorKind, RawEvent, RawStream};

use crate::capture::CaptureGate;
use crate::sync::{Mutex, Rank, assert_no_lock_held};
use crate::{Error, Observer, Result};

/// One device's driver, with its gate, its observer and its spare events.
#[derive(Debug)]
pub struct Driver {
    device: Arc<dyn Device>,
    /// Such as `cuda:0`.
    pub name: String,
    /// Closed during the captures that we have been told of.
    pub gate: Arc<CaptureGate>,
    observer: Box<dyn Observer>,
    /// Those without timing, and those with.
    spare_events: Mutex<[Vec<RawEvent>; 2]>,
}

/// An event that goes back to its device's spares when dropped, which takes no driver call.
#[derive(Debug)]
pub struct PooledEvent {
    /// Whose it is.
    pub driver: Arc<Driver>,
    /// Its handle.
    pub raw: RawEvent,
    /// Whether it takes the time.
    pub timing: bool,
}

impl Driver {
    /// `common` is the gate of all devices of the runtime.
    pub fn new(
        backend: &str,
        device: Arc<dyn Device>,
        observer: Box<dyn Observer>,
        common: &Arc<CaptureGate>,
    ) -> Arc<Self> {
        let name = format!("{backend}:{}", device.info().ordinal);
        let gate = CaptureGate::new(device.info().captures_span_devices.then(|| common.clone()));
        crate::exit::stop_at_exit(&gate);
        Arc::new(Self {
            device,
            name,
            gate,
            observer,
            spare_events: Mutex::new(Rank::Events, Default::default()),
        })
    }

    /// Who hears of its work.
    #[inline]
    pub fn observer(&self) -> &dyn Observer {
        &*self.observer
    }

    /// What the device is and can do.
    pub fn info(&self) -> &DeviceInfo {
        self.device.info()
    }

    /// The hardware queue that a stream is known to share.
    pub fn shared_queue(&self, stream: RawStream) -> Option<usize> {
        self.device.shared_queue(stream)
    }

    /// Whether streams may share a hardware queue without our knowing.
    pub fn hides_queues(&self) -> bool {
        self.device.hides_queues()
    }

    /// Whether adjacent mappings can be unmapped in one call.
    pub fn unmaps_runs(&self) -> bool {
        self.device.unmaps_runs()
    }

    /// How many bytes of addresses there are, if that is limited.
    pub fn address_limit(&self) -> Option<u64> {
        self.device.address_limit()
    }

    /// Whether using the default stream now would invalidate a capture that the driver tells of.
    pub(crate) fn captures_on_a_blocking_stream(&self) -> bool {
        self.try_call(|device| device.captures_on_a_blocking_stream())
            .unwrap_or_else(|error| error.kind == ErrorKind::NotPermitted)
    }

    /// Calls the driver, and leaves its error as it is.
    pub fn try_call<T>(
        &self,
        call: impl FnOnce(&dyn Device) -> clearway_driver::Result<T>,
    ) -> clearway_driver::Result<T> {
        assert_no_lock_held();
        if clearway_driver::in_host_function() {
            let message = "a closure that runs on a stream cannot reach the driver: use a thread of your own";
            return Err(clearway_driver::Error::new(ErrorKind::NotPermitted, "a call", message));
        }
        call(&*self.device)
    }

    /// Calls the driver, and names the device in its error.
    pub fn call<T>(&self, call: impl FnOnce(&dyn Device) -> clearway_driver::Result<T>) -> Result<T> {
        self.try_call(call).map_err(|error| self.error(error))
    }

    /// Names the device in an error of its driver's.
    pub fn error(&self, error: clearway_driver::Error) -> Error {
        Error::Driver { device: self.name.clone(), error }
    }

    /// Fails if the device has. It makes no vendor call.
    #[inline(always)]
    pub fn check(&self) -> Result<()> {
        if clearway_driver::any_device_has_failed() { self.check_own() } else { Ok(()) }
    }

    #[cold]
    #[inline(never)]
    fn check_own(&self) -> Result<()> {
        self.device.fault().map_or(Ok(()), |error| Err(self.error(error.clone())))
    }

    /// A spare event, or a new one.
    pub fn event(self: &Arc<Self>, timing: bool) -> Result<PooledEvent> {
        let spare = self.spare_events.lock()[usize::from(timing)].pop();
        let raw = spare.map_or_else(|| self.call(|device| twice(|| device.create_event(timing))), Ok)?;
        Ok(PooledEvent { driver: self.clone(), raw, timing })
    }
}

/// Makes a call once more if it is refused. It is for calls that do no harm when repeated, and whose
/// failure would cost memory for good.
pub fn twice<T>(call: impl Fn() -> clearway_driver::Result<T>) -> clearway_driver::Result<T> {
    call().or_else(|error| if error.may_pass() { call() } else { Err(error) })
}

impl Drop for PooledEvent {
    fn drop(&mut self) {
        self.driver.spare_events.lock()[usize::from(self.timing)].push(self.raw);
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        for event in self.spare_events.get_mut().iter().flatten() {
            // SAFETY: this device made the event. Each event in use holds the driver alive, so all
            // are spares by now, and nothing can take one again.
            let _ = unsafe { self.device.destroy_event(*event) };
        }
    }
}
