//! Errors and panics as statuses.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use clearway::{Error, Result};

/// How a call ended. Later versions may add values, so treat any other than `OK` as a failure.
#[repr(C)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ClearwayStatus {
    /// It succeeded.
    Ok = 0,
    /// A request did not fit. The allocator stays usable.
    OutOfMemory = 1,
    /// An argument or a setting is wrong, and the call did nothing.
    InvalidArgument = 2,
    /// The backend or the device lacks something that the call needs.
    Unsupported = 3,
    /// The device has failed for good.
    DeviceFailed = 4,
    /// Any other failure.
    Failed = 5,
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// The message of this thread's latest failure. It is valid until the thread's next one, and never null.
#[unsafe(no_mangle)]
pub extern "C" fn clearway_last_error() -> *const c_char {
    LAST_ERROR.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"the thread is ending".as_ptr())
}

#[inline(always)]
pub(crate) fn guard(call: impl FnOnce() -> Result<()>) -> ClearwayStatus {
    let reported = || call().map_or_else(report, |()| ClearwayStatus::Ok);
    catch_unwind(AssertUnwindSafe(reported)).unwrap_or_else(|panic| {
        let cause =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        report(Error::System(format!("Clearway has a bug, please report it: {}", cause.unwrap_or("a panic"))))
    })
}

#[cold]
fn report(error: Error) -> ClearwayStatus {
    let message = CString::new(error.to_string().replace('\0', " ")).unwrap_or_default();
    let _ = LAST_ERROR.try_with(|last| last.replace(message));
    match error {
        Error::OutOfMemory(_) => ClearwayStatus::OutOfMemory,
        Error::InvalidArgument(_) | Error::Setting { .. } => ClearwayStatus::InvalidArgument,
        Error::Unsupported(_) => ClearwayStatus::Unsupported,
        Error::DeviceFailed(_) => ClearwayStatus::DeviceFailed,
        _ => ClearwayStatus::Failed,
    }
}

/// The error for a pointer argument that is null.
#[cold]
pub(crate) fn null(argument: &str) -> Error {
    Error::InvalidArgument(format!("`{argument}` is null"))
}

/// # Safety
/// `out` is null or writable.
pub(crate) unsafe fn write<T>(value: T, out: *mut T) -> Result<()> {
    // SAFETY: as the caller says.
    (!out.is_null()).then(|| unsafe { out.write(value) }).ok_or_else(|| null("out"))
}

/// Hands the caller a value, until [`take_back`].
///
/// # Safety
/// `out` is null or writable.
pub(crate) unsafe fn give<T>(value: T, out: *mut *mut T) -> Result<()> {
    // SAFETY: as the caller says.
    (!out.is_null()).then(|| unsafe { out.write(Box::into_raw(Box::new(value))) }).ok_or_else(|| null("out"))
}

/// Drops what [`give`] gave. A forked child leaks it, since its locks may be held by threads that are gone.
///
/// # Safety
/// `value` is null, or came from `give` and is not used again.
pub(crate) unsafe fn take_back<T>(value: *mut T) -> ClearwayStatus {
    guard(|| {
        if !value.is_null() && !crate::process::is_forked() {
            // SAFETY: it came from `Box::into_raw`, and the caller gives it up.
            drop(unsafe { Box::from_raw(value) });
        }
        Ok(())
    })
}

/// Writes as much of `value` as the caller's version of the struct holds, and zeros in any rest.
///
/// # Safety
/// `out` is null, or `size` bytes at it are writable. `T` has no padding.
pub(crate) unsafe fn write_sized<T>(value: T, out: *mut T, size: usize) -> Result<()> {
    if out.is_null() {
        return Err(null("out"));
    }
    // SAFETY: both stay within the `size` bytes that the caller vouches for, and within `value`.
    unsafe {
        out.cast::<u8>().write_bytes(0, size);
        out.cast::<u8>().copy_from_nonoverlapping((&raw const value).cast(), size.min(size_of::<T>()));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    /// Panics with its value when it is dropped.
    struct Faulty<T: Clone + Send + 'static>(T);

    impl<T: Clone + Send + 'static> Drop for Faulty<T> {
        fn drop(&mut self) {
            std::panic::panic_any(self.0.clone());
        }
    }

    /// A panic that left this function would abort the process.
    extern "C" fn release<T: Clone + Send + 'static>(value: Box<Faulty<T>>) -> ClearwayStatus {
        // SAFETY: it is a box, as from `give`, and is given up.
        unsafe { take_back(Box::into_raw(value)) }
    }

    fn message_of(payload: impl Clone + Send + 'static) -> String {
        assert_eq!(release(Box::new(Faulty(payload))), ClearwayStatus::Failed);
        // SAFETY: it is a C string until this thread's next failure.
        unsafe { CStr::from_ptr(clearway_last_error()) }.to_string_lossy().into_owned()
    }

    #[test]
    fn a_panic_reaches_c_as_a_status_with_its_message() {
        assert!(message_of("a literal").ends_with("please report it: a literal"));
        assert!(message_of("a zero\0byte".to_owned()).ends_with("please report it: a zero byte"));
        assert!(message_of(7).ends_with("please report it: a panic"));
    }

    #[test]
    fn every_function_that_returns_a_status_catches_panics() {
        let mut checked = 0;
        for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src")).unwrap() {
            let source = std::fs::read_to_string(file.unwrap().path()).unwrap();
            for rest in source.split("\n#[unsafe(no_mangle)]\n").skip(1) {
                let function = rest.split("\n}\n").next().unwrap();
                if function.contains("-> ClearwayStatus") {
                    assert!(function.contains("guard(") || function.contains("take_back("), "{function}");
                    checked += 1;
                }
            }
        }
        assert!(checked > 0);
    }
}
