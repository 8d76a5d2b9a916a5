//! Fences: what must end before freed memory may leave its stream.
//!
//! A fence is made under a lock, [recorded](Timeline::record) by a call of the program's, and polled by
//! anyone. No stream is made to wait for one, since the work behind it may be another group's collective,
//! and that wait would have no deadline.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::device_wait::DeviceWait;
use super::{Mark, Timeline};
use crate::Result;
use crate::sync::{AtomicBool, Mutex, Ordering, Rank};

/// How long a fresh event may take to pass on an idle device. New memory costs more than this.
pub(crate) const GRACE: Duration = Duration::from_micros(if cfg!(loom) { 0 } else { 100 });

/// Whose work a fence follows, beside that of the marks that it was made with.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Cover {
    Nothing,
    /// It says nothing of other streams, so it is enough only before a call that waits for those itself.
    KnownStreams,
    /// Every stream of the device, seen or not.
    Device,
}

#[derive(Debug)]
pub(crate) struct Fence {
    goal: Cover,
    recorded: Mutex<Recorded>,
    passed: AtomicBool,
    known_streams_passed: AtomicBool,
}

#[derive(Debug, Clone)]
struct Recorded {
    cover: Cover,
    marks: Vec<Mark>,
    wait: Option<Arc<DeviceWait>>,
}

pub(super) fn all_over(marks: &[Mark], grace: Duration) -> Result<bool> {
    let start = Instant::now();
    for mark in marks {
        // The clock is read first, so that a thread that lost its CPU polls once more.
        while let late = start.elapsed() >= grace
            && !mark.is_over()?
        {
            if late {
                return Ok(false);
            }
            std::thread::yield_now();
        }
    }
    Ok(true)
}

impl Fence {
    /// A fence after known work.
    pub(crate) fn after(marks: Vec<Mark>) -> Arc<Self> {
        Self::over(Cover::Nothing, marks)
    }

    /// A fence after `marks`, and after the work that `goal` covers when it is recorded. Making one calls no
    /// driver.
    pub(crate) fn over(goal: Cover, marks: Vec<Mark>) -> Arc<Self> {
        let passed = goal == Cover::Nothing && marks.iter().all(Mark::known_passed);
        Arc::new(Self {
            goal,
            recorded: Mutex::new(Rank::Leaf, Recorded { cover: Cover::Nothing, marks, wait: None }),
            passed: AtomicBool::new(passed),
            known_streams_passed: AtomicBool::new(passed),
        })
    }

    pub(crate) fn goal(&self) -> Cover {
        self.goal
    }

    /// Whether recording `cover` would bring it nearer to its goal.
    pub(crate) fn lacks(&self, cover: Cover) -> bool {
        self.recorded.lock().cover < cover.min(self.goal)
    }

    /// Two threads may both record it. Either's marks come after the fence was made.
    pub(super) fn extend(&self, cover: Cover, marks: &[Mark], wait: Option<Arc<DeviceWait>>) {
        let mut recorded = self.recorded.lock();
        if recorded.cover < cover {
            recorded.marks.extend_from_slice(marks);
            (recorded.cover, recorded.wait) = (cover, wait);
        }
    }

    /// Lets a call that waits for the device itself go ahead, though nobody is there to record the fence.
    pub(crate) fn waive_known_streams(&self) {
        self.extend(Cover::KnownStreams, &[], None);
    }

    /// Whether an earlier poll saw it pass. It makes no driver call.
    pub(crate) fn known_passed(&self) -> bool {
        self.passed.load(Ordering::Acquire)
    }

    /// Likewise, leaving out the streams that we have never seen.
    pub(crate) fn known_streams_passed(&self) -> bool {
        self.known_streams_passed.load(Ordering::Acquire)
    }

    /// Whether it has been recorded, and all that it covers so far has ended within `grace`.
    pub(crate) fn poll(&self, timeline: &Timeline, grace: Duration) -> Result<bool> {
        if self.known_passed() {
            return Ok(true);
        }
        let Some(_pass) = timeline.driver.gate.pass() else { return Ok(false) };
        let Recorded { cover, marks, wait } = self.recorded.lock().clone();
        match wait.as_ref().map(|wait| wait.outcome()) {
            Some(None) => return Ok(false),
            Some(Some(Err(error))) if !error.has_stopped_the_device() => {
                self.forget_wait(wait.as_ref());
                return timeline.unless_capturing::<()>(Err(error.clone())).map(|_| false);
            }
            _ => {}
        }
        if cover < self.goal.min(Cover::KnownStreams)
            || timeline.unless_capturing(all_over(&marks, grace))? != Some(true)
        {
            return Ok(false);
        }
        self.known_streams_passed.store(true, Ordering::Release);
        if cover >= self.goal {
            self.passed.store(true, Ordering::Release);
            let _spent = std::mem::take(&mut self.recorded.lock().marks);
        }
        Ok(true)
    }

    /// Has it recorded again, since the driver refused this wait.
    fn forget_wait(&self, refused: Option<&Arc<DeviceWait>>) {
        let mut recorded = self.recorded.lock();
        if recorded.wait.as_ref().map(Arc::as_ptr) == refused.map(Arc::as_ptr) {
            (recorded.cover, recorded.wait) = (Cover::Nothing, None);
        }
    }
}
