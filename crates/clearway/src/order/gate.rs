//! Keeps fences, polls and releases away from a capture, which they could invalidate.

use std::sync::Arc;
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use crate::sync::{Condvar, Mutex, Rank};

#[derive(Debug, Default)]
struct State {
    /// The thread that began each open capture.
    captures: Vec<ThreadId>,
    passes: u32,
}

#[derive(Debug)]
pub(crate) struct Gate {
    state: Mutex<State>,
    changed: Condvar,
}

/// While one exists, no capture begins on the device.
#[derive(Debug)]
pub(crate) struct Pass<'a>(&'a Gate);

/// While one exists, nobody gets a pass.
#[derive(Debug)]
pub(crate) struct Closed(Arc<Gate>, ThreadId);

impl Gate {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self { state: Mutex::new(Rank::Leaf, State::default()), changed: Condvar::default() })
    }

    /// `None` during a capture. It never waits.
    pub(crate) fn pass(&self) -> Option<Pass<'_>> {
        let mut state = self.state.lock();
        state.captures.is_empty().then(|| {
            state.passes += 1;
            Pass(self)
        })
    }

    pub(crate) fn is_closed(&self) -> bool {
        !self.state.lock().captures.is_empty()
    }

    /// Whether a wait for it to open could never end, since this thread is the one to open it.
    pub(crate) fn is_closed_by_this_thread(&self) -> bool {
        self.state.lock().captures.iter().any(|&thread| thread == std::thread::current().id())
    }

    /// Closes the gate, and waits for the calls that have passed it to end. `None` if they have not
    /// by the deadline.
    pub(crate) fn close(self: &Arc<Self>, timeout: Duration) -> Option<Closed> {
        let (start, thread) = (Instant::now(), std::thread::current().id());
        self.state.lock().captures.push(thread);
        let closed = Closed(self.clone(), thread);
        let mut state = self.state.lock();
        while state.passes > 0 {
            state = self.changed.wait_timeout(state, timeout.checked_sub(start.elapsed())?);
        }
        Some(closed)
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.passes -= 1;
        if !state.captures.is_empty() {
            self.0.changed.notify_all();
        }
    }
}

impl Drop for Closed {
    fn drop(&mut self) {
        let captures = &mut self.0.state.lock().captures;
        captures.iter().position(|&thread| thread == self.1).map(|at| captures.swap_remove(at));
    }
}
