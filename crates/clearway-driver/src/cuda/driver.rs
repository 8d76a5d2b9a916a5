//! The loaded driver: its symbol tables, the contexts in use, and its status codes as errors.

use std::ffi::{CStr, c_char, c_int};
use std::fmt::Arguments;
use std::mem::ManuallyDrop;
use std::path::Path;
use std::ptr;
use std::sync::OnceLock;

use libloading::Library;

use super::symbols::*;
use crate::{Error, ErrorKind, Result};

pub(super) struct Driver {
    pub(super) core: Core,
    /// An optional table, or the symbol that it lacks.
    pub(super) mapping: Result<Mapping, &'static str>,
    pub(super) context_events: Result<ContextEvents, &'static str>,
    /// The primary context of each device that has been opened.
    contexts: Vec<OnceLock<CUcontext>>,
}

impl Driver {
    pub(super) fn load(path: &Path) -> Result<Self> {
        // SAFETY: a CUDA driver's initializers are sound, and its destructors run only at exit.
        let library = unsafe { Library::new(path.as_os_str()) }.map(ManuallyDrop::new).map_err(|error| {
            let cause =
                std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string);
            let message = format!("{cause}. Install NVIDIA's driver, or use the host backend");
            Error::new(ErrorKind::Unsupported, "dlopen", message)
        })?;
        // SAFETY: the file is trusted to be a CUDA driver, and is never unloaded.
        let (core, mapping, context_events) =
            unsafe { (Core::find(&library), Mapping::find(&library), ContextEvents::find(&library)) };
        let core = core.map_err(|symbol| {
            let message =
                format!("{} has no {symbol}. Install a driver for CUDA 12 or later", path.display());
            Error::new(ErrorKind::Unsupported, "dlsym", message)
        })?;
        let mut driver = Self { core, mapping, context_events, contexts: Vec::new() };

        let (what, mut count) = (format_args!("starting the driver"), 0);
        // SAFETY: it takes no pointer.
        driver.check("cuInit", what, unsafe { (driver.core.cuInit)(0) })?;
        // SAFETY: the pointer is to a live local.
        driver.check("cuDeviceGetCount", what, unsafe { (driver.core.cuDeviceGetCount)(&mut count) })?;
        driver.contexts = (0..count).map(|_| OnceLock::new()).collect();
        Ok(driver)
    }

    pub(super) fn device_count(&self) -> usize {
        self.contexts.len()
    }

    pub(super) fn check_ordinal(&self, call: &'static str, ordinal: usize) -> Result<()> {
        let count = self.device_count();
        if ordinal >= count {
            let message = format!(
                "there is no cuda:{ordinal}. Choose an ordinal below {count}, or check CUDA_VISIBLE_DEVICES"
            );
            return Err(Error::new(ErrorKind::Invalid, call, message));
        }
        Ok(())
    }

    /// The driver's handle for a device. Asking does not start using it.
    pub(super) fn device(&self, call: &'static str, ordinal: usize) -> Result<CUdevice> {
        self.check_ordinal(call, ordinal)?;
        let mut device = 0;
        // SAFETY: the pointer is to a live local.
        let status = unsafe { (self.core.cuDeviceGet)(&mut device, ordinal as c_int) };
        self.check("cuDeviceGet", format_args!("finding cuda:{ordinal}"), status).map(|()| device)
    }

    /// Starts using a device's primary context. `ordinal` and `device` name the same device.
    pub(super) fn retain_context(&self, ordinal: usize, device: CUdevice) -> Result<CUcontext> {
        let mut context = 0;
        // SAFETY: the pointer is to a live local.
        let status = unsafe { (self.core.cuDevicePrimaryCtxRetain)(&mut context, device) };
        self.check("cuDevicePrimaryCtxRetain", format_args!("opening cuda:{ordinal}"), status)?;
        Ok(*self.contexts[ordinal].get_or_init(|| context))
    }

    /// The context of a device that is already open.
    pub(super) fn open_context(&self, call: &'static str, ordinal: usize) -> Result<CUcontext> {
        self.check_ordinal(call, ordinal)?;
        let closed =
            || Error::new(ErrorKind::Invalid, call, format!("cuda:{ordinal} is not open. Open it first"));
        self.contexts[ordinal].get().copied().ok_or_else(closed)
    }

    /// Turns a status into a result. `what` is the attempt, with its numbers.
    pub(super) fn check(&self, call: &'static str, what: Arguments<'_>, status: CUresult) -> Result<()> {
        if status == CUDA_SUCCESS {
            return Ok(());
        }
        let (kind, advice) = classify(status);
        let name = describe(self.core.cuGetErrorName, status).unwrap_or_else(|| "an unknown error".into());
        let text =
            describe(self.core.cuGetErrorString, status).map_or(String::new(), |text| format!(", {text}"));
        Err(Error {
            kind,
            call,
            code: Some(status),
            message: format!("{what} gave {name} ({status}{text}). {advice}"),
        })
    }
}

fn describe(
    lookup: unsafe extern "C" fn(CUresult, *mut *const c_char) -> CUresult,
    status: CUresult,
) -> Option<String> {
    let mut text = ptr::null();
    // SAFETY: the pointer is to a live local, which the driver sets to null or to a static C string.
    unsafe {
        (lookup(status, &mut text) == CUDA_SUCCESS && !text.is_null())
            .then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
    }
}

/// What a status means for the device, and what to try next.
fn classify(status: CUresult) -> (ErrorKind, &'static str) {
    match status {
        CUDA_ERROR_OUT_OF_MEMORY => (ErrorKind::OutOfMemory, "Free some memory, or ask for less"),
        CUDA_ERROR_INVALID_VALUE
        | CUDA_ERROR_INVALID_DEVICE
        | CUDA_ERROR_INVALID_CONTEXT
        | CUDA_ERROR_INVALID_HANDLE
        | CUDA_ERROR_ALREADY_MAPPED
        | CUDA_ERROR_NOT_MAPPED => (
            ErrorKind::Invalid,
            "Check the sizes and addresses, and that each handle is live and of this device",
        ),
        CUDA_ERROR_STUB_LIBRARY
        | CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER
        | CUDA_ERROR_NO_DEVICE
        | CUDA_ERROR_PEER_ACCESS_UNSUPPORTED
        | CUDA_ERROR_NOT_SUPPORTED
        | CUDA_ERROR_SYSTEM_DRIVER_MISMATCH
        | CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE => {
            (ErrorKind::Unsupported, "Check the driver and the devices with nvidia-smi")
        }
        CUDA_ERROR_NOT_PERMITTED
        | CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED..=CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD => {
            (ErrorKind::NotPermitted, "Make the call outside any stream capture or host function")
        }
        CUDA_ERROR_ECC_UNCORRECTABLE
        | CUDA_ERROR_CONTAINED
        | CUDA_ERROR_ILLEGAL_ADDRESS
        | CUDA_ERROR_LAUNCH_TIMEOUT
        | CUDA_ERROR_ASSERT
        | CUDA_ERROR_HARDWARE_STACK_ERROR..=CUDA_ERROR_LAUNCH_FAILED
        | CUDA_ERROR_TENSOR_MEMORY_LEAK
        | CUDA_ERROR_MPS_CLIENT_TERMINATED
        | CUDA_ERROR_EXTERNAL_DEVICE => (
            ErrorKind::Sticky,
            "Earlier work failed and the device is lost. Restart the process, with CUDA_LAUNCH_BLOCKING=1 to find that work",
        ),
        _ => (ErrorKind::Other, "The kernel log (dmesg) may say more"),
    }
}
