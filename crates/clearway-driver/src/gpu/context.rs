//! A device's context: how a call enters and leaves it, and how its failure is remembered.

use std::ffi::c_void;
use std::fmt::{self, Arguments};
use std::sync::Arc;

use super::driver::{Body, Driver, Optional};
use super::symbols::*;
use super::unsupported;
use crate::fault::Fault;
use crate::{Error, ErrorKind, HostFunction, Result, host_function};

/// It prints as its device's name.
pub(crate) struct Context {
    pub(super) driver: Arc<Driver>,
    pub(crate) raw: ContextHandle,
    pub(super) health: Arc<Health>,
}

/// What a queued host function needs of its device.
pub(super) struct Health {
    name: String,
    fault: Fault,
}

impl Health {
    /// Runs a host function, or only drops it if the device has failed. A panic fails the device.
    pub(super) fn run(&self, function: impl FnOnce()) {
        let sound = self.fault.get().is_none();
        if let Err(cause) = host_function::run(move || if sound { function() } else { drop(function) }) {
            self.fault.get_or_init(|| host_function::sticky("queued work", &self.name, &cause));
        }
    }
}

impl Context {
    pub(super) fn retain(driver: Arc<Driver>, ordinal: usize) -> Result<Self> {
        let health = Health { name: format!("{}:{ordinal}", driver.profile.name), fault: Fault::default() };
        Ok(Self { raw: driver.retain_context(ordinal)?, driver, health: Arc::new(health) })
    }

    pub(super) fn fault(&self) -> Option<&Error> {
        self.health.fault.get()
    }

    /// Fails inside a host function, or once the device has failed.
    pub(super) fn admit(&self, call: &'static str) -> Result<()> {
        host_function::refuse_inside(call)?;
        self.fault().cloned().map_or(Ok(()), Err)
    }

    /// Admits a call that needs an optional table. `feature` is what the table is for.
    pub(super) fn table<'t, T>(
        &self,
        call: &'static str,
        table: &'t Optional<T>,
        feature: &str,
    ) -> Result<&'t T> {
        self.admit(call)?;
        table.as_ref().map_err(|Missing { name: symbol, .. }| {
            unsupported(
                call,
                format!("{self} cannot {feature}: the driver has no {symbol}. Update the driver"),
            )
        })
    }

    /// Makes one driver call in this context. `what` is the attempt, with its numbers.
    pub(crate) fn call<F>(&self, entry: Function<F>, what: Arguments<'_>, body: impl Body<F>) -> Result<()> {
        self.call_allowing(SUCCESS, entry, what, body).map(drop)
    }

    /// Like [`Self::call`], where the status `allowed` is no error. It tells whether the call succeeded.
    pub(crate) fn call_allowing<F>(
        &self,
        allowed: Status,
        entry: Function<F>,
        what: Arguments<'_>,
        body: impl Body<F>,
    ) -> Result<bool> {
        self.attempt(allowed, entry, what, body).map_err(|error| self.remember(error))
    }

    /// Like [`Self::call_allowing`], for a call that involves another device, whose failure it may report.
    pub(crate) fn call_across<F>(
        &self,
        allowed: Status,
        entry: Function<F>,
        what: Arguments<'_>,
        body: impl Body<F>,
    ) -> Result<()> {
        let Err(error) = self.attempt(allowed, entry, what, body) else { return Ok(()) };
        let (mut free, mut total) = (0, 0);
        // SAFETY: it writes two locals.
        let mut ask =
            || self.call(self.driver.core.memory_info, what, |read| unsafe { read(&mut free, &mut total) });
        if error.kind != ErrorKind::Sticky || ask().is_err_and(|own| own.kind == ErrorKind::Sticky) {
            return Err(self.remember(error));
        }
        let message =
            format!("{what} on {self}: the other device has failed. Stop using its buffers and events");
        Err(Error { kind: ErrorKind::Other, message, ..error })
    }

    fn attempt<F>(
        &self,
        allowed: Status,
        entry: Function<F>,
        what: Arguments<'_>,
        body: impl Body<F>,
    ) -> Result<bool> {
        self.admit(entry.name)?;
        let status = self.bound(|| body(entry.pointer));
        if status != allowed {
            self.driver.check(entry.name, format_args!("{what} on {self}"), status)?;
        }
        Ok(status == SUCCESS)
    }

    /// The first sticky error stands for all later ones.
    fn remember(&self, error: Error) -> Error {
        if error.kind == ErrorKind::Sticky { self.health.fault.get_or_init(|| error).clone() } else { error }
    }

    /// Makes a call that asks after work or waits for it, and tells whether that work has ended.
    pub(super) fn ask<F>(&self, entry: Function<F>, what: Arguments<'_>, body: impl Body<F>) -> Result<bool> {
        let ended = self.call_allowing(NOT_READY, entry, what, body)?;
        // The driver cannot know that a host function panicked, and reports such work as done.
        self.fault().cloned().map_or(Ok(ended), Err)
    }

    /// Runs `body` with this context current and [captures relaxed](Driver::relaxed), then restores the thread's own.
    fn bound(&self, body: impl FnOnce() -> Status) -> Status {
        let (driver, mut previous) = (&self.driver, 0);
        let entered = match driver.vendor.current(&mut previous) {
            // SAFETY: our context is retained for good.
            SUCCESS if previous != self.raw => unsafe { driver.vendor.set_current(self.raw) },
            status => status,
        };
        if entered != SUCCESS {
            return driver.noted(entered);
        }
        let status = driver.relaxed(|| driver.noted(body()));
        if previous != self.raw {
            // SAFETY: it is what the driver gave this thread above. The status is dropped, since it can only
            // repeat a failure that the next call reports, and `body` has had its effect.
            unsafe { driver.vendor.set_current(previous) };
        }
        status
    }

    /// Queues a host function. If the context fails before it runs, the driver never calls it and
    /// what it captured is leaked.
    ///
    /// # Safety
    /// The stream is live, and is not capturing.
    pub(super) unsafe fn launch(&self, stream: Stream, function: HostFunction) -> Result<()> {
        let launch: *mut Launch = Box::into_raw(Box::new((function, self.health.clone())));
        let what = format_args!("queueing a host function");
        // SAFETY: the caller vouches for the stream, and `run_launch` gets the box that it expects.
        let queued = self.call(self.driver.core.launch_host_function, what, |queue| unsafe {
            queue(stream, run_launch, launch.cast())
        });
        if queued.is_err() {
            // SAFETY: the driver queued nothing, so the box is still ours alone.
            drop(unsafe { Box::from_raw(launch) });
        }
        queued
    }
}

impl fmt::Display for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.health.name)
    }
}

type Launch = (HostFunction, Arc<Health>);

/// # Safety
/// `launch` is a leaked `Box<Launch>`, which this call takes back.
unsafe extern "C" fn run_launch(launch: *mut c_void) {
    // SAFETY: outside a capture the driver calls once for each launch, with the pointer that it was given.
    let (function, health) = *unsafe { Box::from_raw(launch.cast::<Launch>()) };
    health.run(function);
}
