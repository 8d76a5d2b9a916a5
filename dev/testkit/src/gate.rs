//! A host function that blocks until a test lets it go.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use clearway_driver::{Device, HostFunction, RawStream};

use crate::PATIENCE;

/// Keeps streams busy until it is opened or dropped.
///
/// A call that returns while the gate is closed did not wait for those streams, which proves "does
/// not wait" with no timing. If a call does wait, the held function panics after [`PATIENCE`] and
/// fails its device, so the test ends.
#[derive(Debug, Default)]
#[must_use = "a gate opens when it is dropped"]
pub struct Gate(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Debug, Default)]
struct State {
    open: bool,
    entered: bool,
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state());
        self.changed.notify_all();
    }

    fn wait_until(&self, condition: impl Fn(&State) -> bool) -> bool {
        let waited = self.changed.wait_timeout_while(self.state(), PATIENCE, |state| !condition(state));
        condition(&waited.unwrap_or_else(PoisonError::into_inner).0)
    }
}

impl Gate {
    /// A closed gate that holds nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// A closed gate that holds all later work on one stream.
    ///
    /// # Safety
    /// The stream is live.
    #[track_caller]
    pub unsafe fn hold(device: &dyn Device, stream: RawStream) -> Self {
        let gate = Self::new();
        // SAFETY: the caller vouches for the stream.
        unsafe { device.launch_host_function(stream, gate.host_function()) }.expect("queueing the gate");
        gate
    }

    /// A function that returns once the gate is open, to queue on any stream by any means.
    pub fn host_function(&self) -> HostFunction {
        let shared = self.0.clone();
        Box::new(move || {
            shared.update(|state| state.entered = true);
            let opened = shared.wait_until(|state| state.open);
            assert!(
                opened,
                "a gate stayed closed for {PATIENCE:?}: some call waited for the stream it holds"
            );
        })
    }

    /// Blocks until a stream has reached the gate.
    #[track_caller]
    pub fn wait_until_entered(&self) {
        assert!(self.0.wait_until(|state| state.entered), "no stream reached the gate in {PATIENCE:?}");
    }

    /// Lets the held streams go on. It does not wait for them.
    pub fn open(&self) {
        self.0.update(|state| state.open = true);
    }

    /// Whether it has been opened.
    pub fn is_open(&self) -> bool {
        self.0.state().open
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.open();
    }
}
