//! All queued work of one device, and whether any of its streams is capturing.
//!
//! A call over the whole device invalidates every open capture, and no driver tells of a capture on a
//! stream that we have never seen. So such calls are made only on behalf of a call of the program's, while
//! that lasts. Clearway's own threads poll what was recorded then.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use clearway_driver::{LoadedLibraries, RawStream};

use super::device_wait::DeviceWait;
use super::fence::{Cover, all_over};
use super::gate::Pass;
use super::{Driver, Fence, Lane, Mark, Owner};
use crate::sync::{Mutex, Rank};
use crate::{Error, Result};

/// The most threads that may wait for one device, which only a stuck one collects.
const MOST_DEVICE_WAITS: usize = 64;

/// For how long a capture that the driver's refusal has revealed is taken to be open.
const REFUSAL_LASTS: Duration = Duration::from_millis(250);

/// Parts of the paths of libraries that capture on streams of their own.
const CAPTURING_LIBRARIES: [&str; 8] = [
    "/cupy_backends/",
    "/jaxlib/",
    "xla_cuda_plugin",
    "libtensorflow",
    "libnvinfer",
    "libonnxruntime",
    "/warp/bin/",
    "libggml-cuda",
];

#[derive(Debug)]
pub(crate) struct Timeline {
    pub driver: Arc<Driver>,
    /// Whether one event can cover streams that we have never seen.
    pub has_device_events: bool,
    /// Whether some library captures without a word.
    has_unseen_captures: AtomicBool,
    libraries: LoadedLibraries,
    last_refusal: Mutex<Option<Instant>>,
    lanes: Mutex<Vec<Arc<Lane>>>,
    device_waits: Mutex<Vec<Arc<DeviceWait>>>,
    owes_a_wait: AtomicBool,
}

/// What a fresh fence says about a device.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Activity {
    Idle,
    Busy,
    /// No fence can be taken until a capture has ended.
    Capturing,
}

/// How much a call over the whole device is worth.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Need {
    /// It would save memory. That is worth an event, unless there are captures that we cannot see.
    Optional,
    /// The device is full, or the program has asked for a release. Any allocator waits for the device then.
    Required,
}

impl Timeline {
    pub(crate) fn new(driver: Arc<Driver>, context_events: bool) -> Arc<Self> {
        Arc::new(Self {
            has_device_events: context_events && driver.info().has_device_events,
            driver,
            has_unseen_captures: AtomicBool::new(false),
            libraries: LoadedLibraries::default(),
            last_refusal: Mutex::new(Rank::Leaf, None),
            lanes: Mutex::new(Rank::Leaf, Vec::new()),
            device_waits: Mutex::new(Rank::Leaf, Vec::new()),
            owes_a_wait: AtomicBool::new(false),
        })
    }

    pub(crate) fn add_lane(&self, raw: RawStream, owner: Owner, is_blocking: bool) -> Arc<Lane> {
        let lane = Arc::new(Lane::new(self.driver.clone(), raw, owner, is_blocking));
        self.lanes.lock().push(lane.clone());
        lane
    }

    /// Forgets the lanes that are closed and idle.
    pub(crate) fn sweep(&self) -> Result<()> {
        let Some(_pass) = self.driver.gate.pass() else { return Ok(()) };
        let closed: Vec<_> = self.lanes.lock().iter().filter(|lane| lane.is_closed()).cloned().collect();
        for lane in closed {
            if lane.try_retire()? {
                self.lanes.lock().retain(|other| other.id != lane.id);
                self.driver.trails.forget(lane.id);
            }
        }
        Ok(())
    }

    /// The lanes whose handles we may use at any time.
    fn known_lanes(&self) -> Vec<Arc<Lane>> {
        self.lanes.lock().iter().filter(|lane| !lane.is_transient()).cloned().collect()
    }

    /// Asks the driver about every stream that it can be asked about.
    fn finds_a_capture(&self) -> bool {
        self.last_refusal.lock().is_some_and(|when| when.elapsed() < REFUSAL_LASTS)
            || self.driver.captures_on_a_blocking_stream()
            || self.known_lanes().iter().any(|lane| lane.owner != Owner::Device && lane.is_capturing())
    }

    /// `None` during a capture, whether we were told of it or the driver knows of it.
    pub(crate) fn pass(&self) -> Option<Pass<'_>> {
        self.driver.gate.pass().filter(|_| !self.finds_a_capture())
    }

    /// Likewise, for a free or an unmap.
    pub(crate) fn pass_to_release(&self) -> Option<Pass<'_>> {
        self.driver.gate.pass_to_release().filter(|_| !self.finds_a_capture())
    }

    /// From here on, only a [`Need::Required`] makes a call over the whole device. Returns whether that is news.
    pub(crate) fn expect_unseen_captures(&self) -> bool {
        !self.has_unseen_captures.swap(true, Ordering::Relaxed)
    }

    /// It does so before the first of them, if a library that is known for them has been loaded.
    pub(crate) fn expects_unseen_captures(&self) -> bool {
        let captures = |path: &str| CAPTURING_LIBRARIES.iter().any(|name| path.contains(name));
        if !self.has_unseen_captures.load(Ordering::Relaxed) && self.libraries.any_since_last_look(captures) {
            self.expect_unseen_captures();
        }
        self.has_unseen_captures.load(Ordering::Relaxed)
    }

    /// It goes by the last look at the loaded libraries, so that it can be asked under a lock.
    pub(crate) fn may_record_device_event(&self, need: Need) -> bool {
        self.has_device_events
            && (need == Need::Required || !self.has_unseen_captures.load(Ordering::Relaxed))
    }

    /// `None` if the driver has refused the call for the sake of a capture.
    pub(crate) fn unless_capturing<T>(&self, outcome: Result<T>) -> Result<Option<T>> {
        let Err(error) = outcome else { return outcome.map(Some) };
        if !error.is_due_to_a_capture() {
            return Err(error);
        }
        *self.last_refusal.lock() = Some(Instant::now());
        if self.expect_unseen_captures() {
            crate::warning::warn(format_args!(
                "another library is capturing a graph, and that capture may now fail ({error}). From here on \
                 that device gets such calls only when it is full or trimmed. CLEARWAY_CONTEXT_EVENTS=0 has \
                 that from the start"
            ));
        }
        Ok(None)
    }

    fn marks_on_known_lanes(&self) -> Result<Vec<Mark>> {
        self.known_lanes()
            .iter()
            .filter(|lane| !lane.is_lost())
            .filter_map(|lane| lane.mark().transpose())
            .collect()
    }

    /// Marks after all work so far: on the whole device if an event may cover that, and otherwise on the
    /// streams that we know. `None` during a capture.
    pub(crate) fn marks(&self, need: Need) -> Result<Option<Vec<Mark>>> {
        self.expects_unseen_captures();
        self.marks_over(if self.may_record_device_event(need) { Cover::Device } else { Cover::KnownStreams })
    }

    fn marks_over(&self, cover: Cover) -> Result<Option<Vec<Mark>>> {
        let Some(_pass) = self.pass() else { return self.driver.check().map(|()| None) };
        self.unless_capturing(match cover {
            Cover::Device => Mark::over_device(&self.driver).map(|mark| vec![mark]),
            Cover::KnownStreams | Cover::Nothing => self.marks_on_known_lanes(),
        })
    }

    /// Has `fences` cover the work so far, on the known streams or on the whole device. A cover that `need`
    /// does not justify is left for later. Returns `false` if a capture stands in the way.
    pub(crate) fn record(&self, fences: &[Arc<Fence>], cover: Cover, need: Need) -> Result<bool> {
        let fences: Vec<_> = fences.iter().filter(|fence| fence.lacks(cover)).collect();
        if fences.is_empty() {
            return Ok(true);
        }
        self.expects_unseen_captures();
        if cover < Cover::Device || self.may_record_device_event(need) {
            let Some(marks) = of_live_work(self.marks_over(cover))? else { return Ok(false) };
            fences.iter().for_each(|fence| fence.extend(cover, &marks, None));
        } else if need == Need::Required && self.open_device_waits().len() >= MOST_DEVICE_WAITS {
            self.owes_a_wait.store(true, Ordering::Relaxed);
        } else if need == Need::Required {
            let Some(_pass) = self.pass() else { return Ok(false) };
            let Some(wait) = DeviceWait::begin(&self.driver)? else { return Ok(false) };
            self.device_waits.lock().push(wait.clone());
            fences.iter().for_each(|fence| fence.extend(cover, &[], Some(wait.clone())));
        }
        Ok(true)
    }

    /// Whether a call of the program's went without its wait for the device, and that can now be made up for.
    pub(crate) fn take_owed_wait(&self) -> bool {
        self.owes_a_wait.load(Ordering::Relaxed)
            && self.open_device_waits().len() < MOST_DEVICE_WAITS
            && !self.expects_unseen_captures()
            && self.owes_a_wait.swap(false, Ordering::Relaxed)
    }

    fn open_device_waits(&self) -> Vec<Arc<DeviceWait>> {
        let mut waits = self.device_waits.lock();
        waits.retain(|wait| wait.outcome().is_none());
        waits.clone()
    }

    /// When the oldest wait for the device began, of those that last.
    pub(crate) fn waiting_since(&self) -> Option<Instant> {
        self.open_device_waits().first().map(|wait| wait.since)
    }

    /// Whether fresh [marks](Self::marks) pass within `grace`.
    pub(crate) fn activity(&self, need: Need, grace: Duration) -> Result<Activity> {
        let Some(marks) = of_live_work(self.marks(need))? else { return Ok(Activity::Capturing) };
        let Some(_pass) = self.driver.gate.pass() else { return Ok(Activity::Capturing) };
        Ok(match self.unless_capturing(all_over(&marks, grace))? {
            Some(true) => Activity::Idle,
            Some(false) => Activity::Busy,
            None => Activity::Capturing,
        })
    }
}

/// A device that the driver has stopped has no work left, and one that a panic has failed has work whose
/// end cannot be marked.
fn of_live_work(marks: Result<Option<Vec<Mark>>>) -> Result<Option<Vec<Mark>>> {
    match marks {
        Err(error @ Error::DeviceFailed(_)) => Ok(error.has_stopped_the_device().then(Vec::new)),
        other => other,
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        for lane in self.lanes.get_mut() {
            let _ = lane.destroy();
        }
    }
}
