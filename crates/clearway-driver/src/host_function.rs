//! How every backend runs a host function: marked as such, and with its panic contained.

use std::any::Any;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::{Error, ErrorKind, Result};

thread_local! {
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is running a host function of any backend, or dropping what one captured.
///
/// Backend calls fail there with [`ErrorKind::NotPermitted`], so a destructor that needs one must
/// leave it to another thread.
#[inline]
pub fn in_host_function() -> bool {
    INSIDE.get()
}

/// Fails inside a host function, where a call could wait for the very work that makes it.
pub(crate) fn refuse_inside(call: &'static str) -> Result<()> {
    if in_host_function() {
        let message = "a host function may make no device call. Make it before or after, from another thread";
        return Err(Error::new(ErrorKind::NotPermitted, call, message));
    }
    Ok(())
}

/// Runs `body` as a host function. It never unwinds: a panic comes back as the cause of a failure.
pub(crate) fn run<T>(body: impl FnOnce() -> T) -> Result<T, String> {
    let outer = INSIDE.replace(true);
    let outcome = catch_unwind(AssertUnwindSafe(body)).map_err(describe_panic);
    INSIDE.set(outer);
    outcome
}

/// The error that a device repeats once its queued work has failed.
pub(crate) fn sticky(call: &'static str, device: &str, cause: &str) -> Error {
    let message = format!("{device} is lost because {cause}. Fix that cause and restart the process");
    Error::new(ErrorKind::Sticky, call, message)
}

fn describe_panic(payload: Box<dyn Any + Send>) -> String {
    let text =
        payload.downcast_ref::<&str>().copied().or(payload.downcast_ref::<String>().map(String::as_str));
    let cause = match text {
        Some(text) => format!("a host function panicked: {text}"),
        None => "a host function panicked".to_owned(),
    };
    // A payload's destructor can panic too, and so can that panic's payload.
    if let Err(second) = catch_unwind(AssertUnwindSafe(|| drop(payload))) {
        std::mem::forget(second);
    }
    cause
}
