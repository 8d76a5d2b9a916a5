//! A primary context: how a call enters and leaves it, and how its failure is remembered.

use std::ffi::c_void;
use std::fmt::Arguments;
use std::sync::{Arc, OnceLock};

use super::driver::Driver;
use super::symbols::*;
use crate::{Error, ErrorKind, HostFunction, Result, host_function};

pub(super) struct Context {
    pub(super) driver: Arc<Driver>,
    pub(super) ordinal: usize,
    pub(super) raw: CUcontext,
    fault: Arc<OnceLock<Error>>,
}

impl Context {
    pub(super) fn retain(driver: Arc<Driver>, ordinal: usize, device: CUdevice) -> Result<Self> {
        Ok(Self { raw: driver.retain_context(ordinal, device)?, driver, ordinal, fault: Arc::default() })
    }

    pub(super) fn fault(&self) -> Option<Error> {
        self.fault.get().cloned()
    }

    /// Fails inside a host function, or once the device has failed.
    pub(super) fn admit(&self, call: &'static str) -> Result<()> {
        host_function::refuse_inside(call)?;
        self.fault().map_or(Ok(()), Err)
    }

    /// Makes one driver call in this context. `what` is the attempt, with its numbers.
    pub(super) fn call(
        &self,
        call: &'static str,
        what: Arguments<'_>,
        body: impl FnOnce(&Core) -> CUresult,
    ) -> Result<()> {
        self.admit(call)?;
        let status = self.bound(body);
        self.driver.check(call, format_args!("{what} on cuda:{}", self.ordinal), status).map_err(|error| {
            if error.kind == ErrorKind::Sticky { self.fault.get_or_init(|| error).clone() } else { error }
        })
    }

    /// Makes a call that asks after work or waits for it, and tells whether that work has ended.
    pub(super) fn ask(
        &self,
        call: &'static str,
        what: Arguments<'_>,
        body: impl FnOnce(&Core) -> CUresult,
    ) -> Result<bool> {
        let mut ended = true;
        self.call(call, what, |core| match body(core) {
            CUDA_ERROR_NOT_READY => {
                ended = false;
                CUDA_SUCCESS
            }
            status => status,
        })?;
        // The driver cannot know that a host function panicked, and reports such work as done.
        self.fault().map_or(Ok(ended), Err)
    }

    /// Runs `body` with this context current, then restores the thread's own.
    ///
    /// It also relaxes the thread's capture mode. Otherwise an allocation or a query here would
    /// invalidate an unrelated capture, even one that another thread began.
    fn bound(&self, body: impl FnOnce(&Core) -> CUresult) -> CUresult {
        let core = &self.driver.core;
        let (mut previous, mut mode) = (0, CU_STREAM_CAPTURE_MODE_RELAXED);
        // SAFETY: the pointer is to a live local, and our context is retained for good.
        let entered = unsafe {
            match (core.cuCtxGetCurrent)(&mut previous) {
                CUDA_SUCCESS if previous != self.raw => (core.cuCtxSetCurrent)(self.raw),
                status => status,
            }
        };
        if entered != CUDA_SUCCESS {
            return entered;
        }
        // SAFETY: the pointer is to a live local.
        let relaxed = unsafe { (core.cuThreadExchangeStreamCaptureMode)(&mut mode) } == CUDA_SUCCESS;
        let status = body(core);
        // SAFETY: both values are what the driver gave this thread above. Their statuses are dropped,
        // since they can only repeat a failure that the next call reports, and `body` has had its effect.
        unsafe {
            if relaxed {
                (core.cuThreadExchangeStreamCaptureMode)(&mut mode);
            }
            if previous != self.raw {
                (core.cuCtxSetCurrent)(previous);
            }
        }
        status
    }

    /// Queues a host function. If the context fails before it runs, the driver never calls it and
    /// what it captured is leaked.
    ///
    /// # Safety
    /// The stream is live.
    pub(super) unsafe fn launch(&self, stream: usize, function: HostFunction) -> Result<()> {
        let launch =
            Box::into_raw(Box::new(Launch { function, fault: self.fault.clone(), ordinal: self.ordinal }));
        let queued = self.call("cuLaunchHostFunc", format_args!("queueing a host function"), |core| {
            // SAFETY: the caller vouches for the stream, and `run_launch` gets the box that it expects.
            unsafe { (core.cuLaunchHostFunc)(stream, run_launch, launch.cast()) }
        });
        if queued.is_err() {
            // SAFETY: the driver queued nothing, so the box is still ours alone.
            drop(unsafe { Box::from_raw(launch) });
        }
        queued
    }
}

struct Launch {
    function: HostFunction,
    fault: Arc<OnceLock<Error>>,
    ordinal: usize,
}

/// # Safety
/// `launch` is a leaked `Box<Launch>`, which this call takes back.
unsafe extern "C" fn run_launch(launch: *mut c_void) {
    // SAFETY: the driver calls once for each launch, with the pointer that it was given.
    let Launch { function, fault, ordinal } = *unsafe { Box::from_raw(launch.cast::<Launch>()) };
    let sound = fault.get().is_none();
    if let Err(cause) = host_function::run(move || if sound { function() } else { drop(function) }) {
        fault.get_or_init(|| host_function::sticky("cuLaunchHostFunc", &format!("cuda:{ordinal}"), &cause));
    }
}
