//! Where a device keeps its sticky error.

use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::Error;

static ANY: AtomicBool = AtomicBool::new(false);

/// Whether some device in this process has failed. Until one has, this one load spares a cache hit the
/// way to [`Device::fault`](crate::Device::fault), which would take a tenth of its time.
#[inline(always)]
pub fn any_device_has_failed() -> bool {
    ANY.load(Ordering::Relaxed)
}

thread_local!(static IGNORES_PANICS: Cell<bool> = const { Cell::new(false) });

/// Lets this thread record and query events on a device that only a panic in a host function has failed. Its
/// other work runs to an end, and until then holds the memory of other devices. That work has not succeeded.
pub fn despite_panics<T>(work: impl FnOnce() -> T) -> T {
    let outer = IGNORES_PANICS.replace(true);
    let value = work();
    IGNORES_PANICS.set(outer);
    value
}

#[derive(Debug, Default)]
pub(crate) struct Fault(OnceLock<Error>);

impl Fault {
    pub(crate) fn get(&self) -> Option<&Error> {
        self.0.get().filter(|error| error.code.is_some() || !IGNORES_PANICS.get())
    }

    /// Keeps the first error that it is given, and returns that.
    pub(crate) fn get_or_init(&self, error: impl FnOnce() -> Error) -> &Error {
        // The cell publishes this store too, so a thread that has heard of the error sees the flag.
        self.0.get_or_init(|| {
            ANY.store(true, Ordering::Relaxed);
            error()
        })
    }
}
