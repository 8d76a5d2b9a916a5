//! Counts and names the calls in which a vendor library can wait for the device.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use clearway_queue::{Call, Driver, WaitKind, warn};

use super::Device;
use crate::check::waits::LibraryWait;
use crate::collective::DriverExt;
use crate::wait::Wait;
use crate::{Error, Result};

/// Nothing can interrupt a library, so a call that has been in one for this long is reported.
const OVERDUE: Duration = Duration::from_secs(30);

/// Runs `work`, and has another thread call `complain` if it is still running after `timeout`.
fn watched<R>(timeout: Duration, complain: impl FnOnce() + Send, work: impl FnOnce() -> R) -> R {
    std::thread::scope(|scope| {
        let (_running, ended) = mpsc::channel::<()>();
        let watch = move || (ended.recv_timeout(timeout) == Err(RecvTimeoutError::Timeout)).then(complain);
        // Without a thread, the call is as safe as it is without Clearway.
        let _ = std::thread::Builder::new().name("clearway watch".into()).spawn_scoped(scope, watch);
        work()
    })
}

/// Runs `work` with the device current. A panic goes on once the thread's own device is back.
pub(crate) fn while_current<R>(driver: &Driver, work: impl FnOnce() -> R) -> Result<R> {
    let (mut work, mut outcome) = (Some(work), None);
    driver.call(|device| {
        device.while_current(&mut || outcome = work.take().map(|work| catch_unwind(AssertUnwindSafe(work))))
    })?;
    let outcome = outcome.unwrap_or_else(|| unreachable!("a backend that succeeds has called the work"));
    Ok(outcome.unwrap_or_else(|panic| resume_unwind(panic)))
}

impl Device {
    /// The calls so far in which a vendor library could wait for this device, in the order of first use.
    pub fn library_waits(&self) -> Vec<LibraryWait> {
        self.driver().monitor().waits.of_libraries(self.name())
    }

    /// Makes such a call: see [`Interop::may_wait`](crate::interop::Interop::may_wait).
    pub(crate) fn call_library<R>(&self, named: Call, work: impl FnOnce() -> R) -> Result<R> {
        let call = named.name;
        self.driver().permit_device_wait(named)?;
        crate::searching::allow_device_wait(&self.allocator().queues, call)?;
        let _pass = self.allocator().queues.pass().ok_or_else(|| {
            Error::InvalidArgument(format!(
                "{call} can wait for all of {}, which would invalidate the open capture: \
                 warm the library up before capturing, or call after the capture",
                self.name()
            ))
        })?;
        while_current(self.driver(), || {
            let complain = || {
                warn(format_args!(
                    "{call} has not returned after {OVERDUE:?}. It can wait for all of {}, and nothing can \
                     interrupt it: look for work there that cannot end, or warm the library up earlier",
                    self.name()
                ));
            };
            Wait::begin(self.driver(), WaitKind::Library, named, None)
                .in_library(|| watched(OVERDUE, complain, work))
        })?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_overdue_call_is_reported_and_while_it_still_runs() {
        let (report, reported) = mpsc::channel();
        watched(Duration::from_secs(600), || report.send(()).unwrap(), || ());
        assert!(reported.try_recv().is_err());
        watched(Duration::ZERO, || report.send(()).unwrap(), || reported.recv_timeout(OVERDUE)).unwrap();
    }
}
