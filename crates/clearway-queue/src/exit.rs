//! Ends Clearway's background calls before the process's exit tears down the libraries that they are made in.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use crate::CaptureGate;

/// How long a call that is under way may hold up the exit.
const LAST_CALLS: Duration = Duration::from_secs(1);

static GATES: Mutex<Vec<Weak<CaptureGate>>> = Mutex::new(Vec::new());

/// The process whose threads use those gates, or 0 once they are stopped. A forked child has none of the threads.
static OWNER: AtomicU32 = AtomicU32::new(0);

unsafe extern "C" {
    safe fn atexit(function: extern "C" fn()) -> std::ffi::c_int;
}

extern "C" fn stop_all() {
    if OWNER.swap(0, Ordering::AcqRel) == std::process::id() {
        let gates = std::mem::take(&mut *GATES.lock().unwrap_or_else(PoisonError::into_inner));
        // All devices stop before the first is waited for.
        for timeout in [Duration::ZERO, LAST_CALLS] {
            gates.iter().filter_map(Weak::upgrade).for_each(|gate| gate.stop(timeout));
        }
    }
}

/// Has a device's gate closed for good when the process exits.
pub(crate) fn stop_at_exit(gate: &Arc<CaptureGate>) {
    if cfg!(loom) {
        return;
    }
    let mut gates = GATES.lock().unwrap_or_else(PoisonError::into_inner);
    gates.retain(|gate| gate.strong_count() > 0);
    gates.push(Arc::downgrade(gate));
    OWNER.store(std::process::id(), Ordering::Release);
    precede_exit_handlers();
}

/// Has the gates close before any exit handler that is registered by now runs.
///
/// Handlers run in reverse order, and a vendor's library registers its own as it is used. So call this whenever
/// a background thread is handed a call into such a library.
pub fn precede_exit_handlers() {
    atexit(stop_all);
}
