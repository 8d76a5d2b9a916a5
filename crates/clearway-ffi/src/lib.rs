//! Clearway's C ABI: the allocator, for frameworks that track their own memory.
//!
//! A process has one runtime behind these functions, which [`clearway_start`] builds. Any thread may
//! call any of them. One that fails returns a status, and leaves a message for [`clearway_last_error`].
//! No panic crosses the boundary. Structs grow only at their end, and callers pass the size they know.

mod device;
mod memory;
mod status;

use std::ffi::{CStr, c_char};
use std::sync::OnceLock;

use clearway::{Backend, Builder, Error, Result, Runtime};

pub use device::*;
pub use memory::*;
pub use status::{ClearwayStatus, clearway_last_error};

static RUNTIME: OnceLock<Runtime> = OnceLock::new();

/// The runtime behind the C ABI.
#[inline]
pub fn runtime() -> Result<&'static Runtime> {
    RUNTIME
        .get()
        .ok_or_else(|| Error::InvalidArgument("Clearway has not started: call clearway_start first".into()))
}

/// Builds the runtime from the `CLEARWAY_*` variables, and touches no device.
///
/// `backend` is "cuda", "hip" or "host", or null to leave the choice to `CLEARWAY_BACKEND`. Calling it again
/// does nothing, and fails if it names another backend.
///
/// # Safety
/// `backend` is null or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clearway_start(backend: *const c_char) -> ClearwayStatus {
    // SAFETY: the caller says that it is a C string if it is not null.
    let name = (!backend.is_null()).then(|| unsafe { CStr::from_ptr(backend) }.to_string_lossy());
    status::guard(|| {
        if RUNTIME.get().is_none() {
            let builder = Builder::from_env()?;
            let builder = match name.as_deref() {
                None => builder,
                Some("cuda") => builder.backend(Backend::Cuda),
                Some("hip") => builder.backend(Backend::Hip),
                Some("host") => builder.backend(Backend::Host),
                Some(other) => {
                    return Err(Error::InvalidArgument(format!(
                        "there is no backend {other:?}: use cuda, hip or host"
                    )));
                }
            };
            let _ = RUNTIME.set(builder.build()?);
        }
        let running = runtime()?.backend_name();
        match name {
            Some(name) if name != running => Err(Error::InvalidArgument(format!(
                "Clearway runs on {running} already, and cannot start on {name}: a process has one backend"
            ))),
            _ => Ok(()),
        }
    })
}
