//! Keeps fences and releases away from a capture, which they would invalidate.

use crate::sync::{Condvar, Mutex, Rank};

#[derive(Debug, Default)]
struct Counts {
    captures: u32,
    passes: u32,
}

#[derive(Debug)]
pub(crate) struct Gate {
    counts: Mutex<Counts>,
    changed: Condvar,
}

/// While one exists, no capture begins on the device.
#[derive(Debug)]
pub(crate) struct Pass<'a>(&'a Gate);

/// While one exists, nobody gets a pass.
#[derive(Debug)]
pub(crate) struct Closed<'a>(&'a Gate);

impl Gate {
    pub(super) fn new() -> Self {
        Self { counts: Mutex::new(Rank::Leaf, Counts::default()), changed: Condvar::default() }
    }

    /// `None` during a capture. It never waits.
    pub(crate) fn pass(&self) -> Option<Pass<'_>> {
        let mut counts = self.counts.lock();
        (counts.captures == 0).then(|| {
            counts.passes += 1;
            Pass(self)
        })
    }

    /// Closes the gate, and waits for the calls that have passed it to end. `None` if they have not
    /// by the deadline.
    pub(crate) fn close(&self, timeout: std::time::Duration) -> Option<Closed<'_>> {
        let start = std::time::Instant::now();
        self.counts.lock().captures += 1;
        let closed = Closed(self);
        let mut counts = self.counts.lock();
        while counts.passes > 0 {
            counts = self.changed.wait_timeout(counts, timeout.checked_sub(start.elapsed())?);
        }
        Some(closed)
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        let mut counts = self.0.counts.lock();
        counts.passes -= 1;
        if counts.captures > 0 {
            self.0.changed.notify_all();
        }
    }
}

impl Drop for Closed<'_> {
    fn drop(&mut self) {
        self.0.counts.lock().captures -= 1;
    }
}
