//! Fences: what must end before freed memory may leave its stream.
//!
//! A fence is only ever polled. No stream is made to wait for one, since the work behind it may be
//! another group's collective, and that wait would have no deadline.

use std::sync::Arc;
use std::time::{Duration, Instant};

use clearway_driver::RawStream;

use super::{Driver, Lane, Mark, Owner};
use crate::sync::{AtomicBool, Mutex, Ordering, Rank};
use crate::{Error, Result};

/// All queued work of one device.
#[derive(Debug)]
pub(crate) struct Timeline {
    pub driver: Arc<Driver>,
    /// Whether one event can cover streams that we have never seen.
    pub sees_everything: bool,
    lanes: Mutex<Vec<Arc<Lane>>>,
}

/// What a fresh fence says about a device.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Activity {
    Idle,
    Busy,
    /// The device is idle, but a peer that can reach its memory is not.
    PeerBusy,
    /// No fence can be taken until a capture has ended.
    Capturing,
}

/// How long a fresh event may take to pass on an idle device. New memory costs more than this.
pub(crate) const GRACE: Duration = Duration::from_micros(if cfg!(loom) { 0 } else { 100 });

fn all_over(marks: &[Mark], grace: Duration) -> Result<bool> {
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

impl Timeline {
    pub(crate) fn new(driver: Arc<Driver>, context_events: bool) -> Arc<Self> {
        let sees_everything = context_events && driver.info().has_device_events;
        Arc::new(Self { driver, sees_everything, lanes: Mutex::new(Rank::Leaf, Vec::new()) })
    }

    pub(crate) fn add_lane(&self, raw: RawStream, owner: Owner, is_blocking: bool) -> Arc<Lane> {
        let lane = Arc::new(Lane::new(self.driver.clone(), raw, owner, is_blocking));
        self.lanes.lock().push(lane.clone());
        lane
    }

    /// Leaves a lane out of all later fences.
    pub(crate) fn forget_lane(&self, lane: &Lane) {
        self.lanes.lock().retain(|other| other.id != lane.id);
        self.driver.trails.forget(lane.id);
    }

    /// Forgets the lanes that are closed and idle.
    pub(crate) fn sweep(&self) -> Result<()> {
        let Some(_pass) = self.driver.gate.pass() else { return Ok(()) };
        let closed: Vec<_> = self.lanes.lock().iter().filter(|lane| lane.is_closed()).cloned().collect();
        for lane in closed {
            if lane.try_retire()? {
                self.forget_lane(&lane);
            }
        }
        Ok(())
    }

    /// Marks that together follow all work so far. `None` during a capture.
    pub(crate) fn marks(&self) -> Result<Option<Vec<Mark>>> {
        let Some(_pass) = self.driver.gate.pass() else { return Ok(None) };
        if self.sees_everything {
            return Ok(Some(vec![Mark::over_device(&self.driver)?]));
        }
        let lanes = self.lanes.lock().clone();
        lanes.iter().filter_map(|lane| lane.mark().transpose()).collect::<Result<_>>().map(Some)
    }

    /// Like [`Self::marks`], but a device that the driver has stopped has no work left, and one that a
    /// panic has failed has work whose end cannot be marked.
    fn live_marks(&self) -> Result<Option<Vec<Mark>>> {
        match self.marks() {
            Err(error @ Error::DeviceFailed(_)) => Ok(error.has_stopped_the_device().then(Vec::new)),
            other => other,
        }
    }

    /// Takes a fresh fence over this device and its peers. If that does not pass within `grace`, a fence
    /// after what holds it up comes with the answer.
    pub(crate) fn activity(&self, peers: &[Arc<Self>], grace: Duration) -> Result<(Activity, Fence)> {
        for (index, timeline) in std::iter::once(self).chain(peers.iter().map(Arc::as_ref)).enumerate() {
            let Some(marks) = timeline.live_marks()? else {
                return Ok((Activity::Capturing, Fence::over_device(Vec::new())));
            };
            if !all_over(&marks, grace)? {
                return Ok((
                    if index == 0 { Activity::Busy } else { Activity::PeerBusy },
                    Fence::after(marks),
                ));
            }
        }
        Ok((Activity::Idle, Fence::after(Vec::new())))
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        for lane in self.lanes.get_mut() {
            let _ = lane.destroy();
        }
    }
}

#[derive(Debug)]
pub(crate) struct Fence {
    /// Its marks, and whether those over the whole device are still to be recorded.
    state: Mutex<(Vec<Mark>, bool)>,
    passed: AtomicBool,
}

impl Fence {
    /// A fence after known work.
    pub(crate) fn after(marks: Vec<Mark>) -> Self {
        let passed = AtomicBool::new(marks.iter().all(Mark::known_passed));
        Self { state: Mutex::new(Rank::Leaf, (marks, false)), passed }
    }

    /// A fence after `marks`, and after all work that the device and its peers have queued when it is
    /// first polled. Making one calls no driver, so it can be done under a lock.
    pub(crate) fn over_device(marks: Vec<Mark>) -> Self {
        Self { state: Mutex::new(Rank::Leaf, (marks, true)), passed: AtomicBool::new(false) }
    }

    /// Whether an earlier poll saw it pass. It makes no driver call.
    pub(crate) fn known_passed(&self) -> bool {
        self.passed.load(Ordering::Acquire)
    }

    pub(crate) fn poll(&self, timeline: &Timeline, peers: &[Arc<Timeline>]) -> Result<bool> {
        if self.known_passed() {
            return Ok(true);
        }
        let Some(_pass) = timeline.driver.gate.pass() else { return Ok(false) };
        let (mut marks, unrecorded) = self.state.lock().clone();
        if unrecorded {
            // Two threads may both get here. Either's marks come after the fence was made.
            for timeline in std::iter::once(timeline).chain(peers.iter().map(Arc::as_ref)) {
                let Some(more) = timeline.live_marks()? else { return Ok(false) };
                marks.extend(more);
            }
            let _earlier = std::mem::replace(&mut *self.state.lock(), (marks.clone(), false));
        }
        let passed = all_over(&marks, if unrecorded { GRACE } else { Duration::ZERO })?;
        if passed {
            self.passed.store(true, Ordering::Release);
            let _spent = std::mem::take(&mut self.state.lock().0);
        }
        Ok(passed)
    }
}
