//! Keeps a thread that is searching from the waits and releases that its calls could otherwise cause.

use std::cell::Cell;

use clearway_queue::{Activity, GRACE, Need, Queues};

use crate::{Error, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Free,
    Searching,
    /// A call was refused for a reason that will pass.
    PutOff,
}

thread_local! {
    static STATE: Cell<State> = const { Cell::new(State::Free) };
}

/// While one exists, this thread's allocations fail rather than wait or have memory released.
pub(crate) struct SearchGuard(());

impl SearchGuard {
    pub(crate) fn begin() -> Self {
        STATE.set(State::Searching);
        Self(())
    }

    /// Whether a call has been refused since it could have waited for the device.
    pub(crate) fn has_refused(&self) -> bool {
        STATE.get() == State::PutOff
    }
}

impl Drop for SearchGuard {
    fn drop(&mut self) {
        STATE.set(State::Free);
    }
}

/// Whether this thread is in a search, as it is in [`Operation::trial`](crate::tune::Operation::trial). A trial may
/// outlast the search, so it should take nothing that its caller will need next.
pub fn is_searching() -> bool {
    STATE.get() != State::Free
}

pub(crate) fn is_idle(queues: &Queues) -> Result<bool> {
    Ok(queues.activity(Need::Optional, GRACE)? == Activity::Idle)
}

/// Fails if a trial is about to make a call that can wait for the device, and the device has work.
pub(crate) fn allow_device_wait(queues: &Queues, call: &str) -> Result<()> {
    if !is_searching() || is_idle(queues)? {
        return Ok(());
    }
    STATE.set(State::PutOff);
    Err(Error::InvalidArgument(format!(
        "{call} can wait for all of {}, which a trial must not: warm the library up before tuning",
        queues.driver.name
    )))
}
