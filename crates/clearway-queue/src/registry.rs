//! All queued work of one device, and whether any of its streams is capturing.
//!
//! A call over the whole device invalidates every open capture, and no driver tells of a capture on a
//! stream that we have never seen. So such calls are made only on behalf of a call of the program's, while
//! that lasts. Clearway's own threads poll what was recorded then.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use clearway_driver::{LoadedLibraries, RawStream};

use crate::capture::Pass;
use crate::device_wait::DeviceWait;
use crate::fence::{Cover, all_over};
use crate::sync::{Mutex, Rank};
use crate::{Driver, Fence, Marker, Owner, Queue, Result};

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

/// The queues of one device.
#[derive(Debug)]
pub struct Queues {
    /// The device's driver.
    pub driver: Arc<Driver>,
    /// Whether one event can cover streams that we have never seen.
    pub has_device_events: bool,
    /// Whether some library captures without a word.
    has_unseen_captures: AtomicBool,
    libraries: LoadedLibraries,
    last_refusal: Mutex<Option<Instant>>,
    queues: Mutex<Vec<Arc<Queue>>>,
    device_waits: Mutex<Vec<Arc<DeviceWait>>>,
}

/// What a fresh fence says about a device.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Activity {
    /// Its work has ended.
    Idle,
    /// Some of its work goes on.
    Busy,
    /// No fence can be taken until a capture has ended.
    Capturing,
}

/// How much a call over the whole device is worth.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    /// It would save memory. That is worth an event, unless there are captures that we cannot see.
    Optional,
    /// The device is full, or the program has asked for a release. Any allocator waits for the device then.
    Required,
}

impl Queues {
    /// An empty registry. `context_events` allows events over the whole device.
    pub fn new(driver: Arc<Driver>, context_events: bool) -> Arc<Self> {
        Arc::new(Self {
            has_device_events: context_events && driver.info().has_device_events,
            driver,
            has_unseen_captures: AtomicBool::new(false),
            libraries: LoadedLibraries::default(),
            last_refusal: Mutex::new(Rank::Leaf, None),
            queues: Mutex::new(Rank::Leaf, Vec::new()),
            device_waits: Mutex::new(Rank::Leaf, Vec::new()),
        })
    }

    /// Registers a stream.
    pub fn add_queue(&self, raw: RawStream, owner: Owner, is_blocking: bool) -> Arc<Queue> {
        let queue = Arc::new(Queue::new(self.driver.clone(), raw, owner, is_blocking));
        self.queues.lock().push(queue.clone());
        queue
    }

    /// Forgets the queues that are closed and idle.
    pub fn sweep(&self) -> Result<()> {
        let Some(_pass) = self.driver.gate.pass() else { return Ok(()) };
        let closed: Vec<_> = self.queues.lock().iter().filter(|queue| queue.is_closed()).cloned().collect();
        for queue in closed {
            if queue.try_retire()? {
                self.queues.lock().retain(|other| other.id != queue.id);
                self.driver.observer().retire_queue(queue.id);
            }
        }
        Ok(())
    }

    /// The queues whose handles we may use at any time.
    fn known_queues(&self) -> Vec<Arc<Queue>> {
        self.queues.lock().iter().filter(|queue| !queue.is_transient()).cloned().collect()
    }

    /// Asks the driver about every stream that it can be asked about.
    fn finds_a_capture(&self) -> bool {
        self.last_refusal.lock().is_some_and(|when| when.elapsed() < REFUSAL_LASTS)
            || self.driver.captures_on_a_blocking_stream()
            || self.known_queues().iter().any(|queue| queue.owner != Owner::Device && queue.is_capturing())
    }

    /// `None` during a capture, whether we were told of it or the driver knows of it.
    pub fn pass(&self) -> Option<Pass<'_>> {
        self.driver.gate.pass().filter(|_| !self.finds_a_capture())
    }

    /// Likewise, for a free or an unmap.
    pub fn pass_to_release(&self) -> Option<Pass<'_>> {
        self.driver.gate.pass_to_release().filter(|_| !self.finds_a_capture())
    }

    /// From here on, only a [`Need::Required`] makes a call over the whole device. Returns whether that is news.
    pub fn expect_unseen_captures(&self) -> bool {
        !self.has_unseen_captures.swap(true, Ordering::Relaxed)
    }

    /// It does so before the first of them, if a library that is known for them has been loaded.
    pub fn expects_unseen_captures(&self) -> bool {
        let captures = |path: &str| CAPTURING_LIBRARIES.iter().any(|name| path.contains(name));
        if !self.has_unseen_captures.load(Ordering::Relaxed) && self.libraries.any_since_last_look(captures) {
            self.expect_unseen_captures();
        }
        self.has_unseen_captures.load(Ordering::Relaxed)
    }

    /// It goes by the last look at the loaded libraries, so that it can be asked under a lock.
    pub fn may_record_device_event(&self, need: Need) -> bool {
        self.has_device_events
            && (need == Need::Required || !self.has_unseen_captures.load(Ordering::Relaxed))
    }

    /// `None` if the driver has refused the call for the sake of a capture.
    pub fn unless_capturing<T>(&self, outcome: Result<T>) -> Result<Option<T>> {
        let Err(error) = outcome else { return outcome.map(Some) };
        if !error.is_due_to_a_capture() {
            return Err(error);
        }
        *self.last_refusal.lock() = Some(Instant::now());
        if self.expect_unseen_captures() {
            crate::warn(format_args!(
                "another library is capturing a graph, and that capture may now fail ({error}). From here on \
                 that device gets such calls only when it is full or trimmed. CLEARWAY_CONTEXT_EVENTS=0 has \
                 that from the start"
            ));
        }
        Ok(None)
    }

    fn marks_on_known_queues(&self) -> Result<Vec<Marker>> {
        self.known_queues()
            .iter()
            .filter(|queue| !queue.is_lost())
            .filter_map(|queue| queue.mark().transpose())
            .collect()
    }

    /// Marks after all work so far: on the whole device if an event may cover that, and otherwise on the
    /// streams that we know. `None` during a capture.
    pub fn markers(&self, need: Need) -> Result<Option<Vec<Marker>>> {
        self.expects_unseen_captures();
        self.marks_over(if self.may_record_device_event(need) { Cover::Device } else { Cover::KnownStreams })
    }

    fn marks_over(&self, cover: Cover) -> Result<Option<Vec<Marker>>> {
        let Some(_pass) = self.pass() else { return self.driver.check().map(|()| None) };
        self.unless_capturing(match cover {
            Cover::Device => Marker::over_device(&self.driver).map(|marker| vec![marker]),
            Cover::KnownStreams | Cover::Nothing => self.marks_on_known_queues(),
        })
    }

    /// Has `fences` cover the work so far, on the known streams or on the whole device. A cover that `need`
    /// does not justify is left for later, and so is one that finds no [room](Self::has_room_for_a_wait).
    /// Returns `false` if a capture stands in the way.
    pub fn record(&self, fences: &[Arc<Fence>], cover: Cover, need: Need) -> Result<bool> {
        let fences: Vec<_> = fences.iter().filter(|fence| fence.lacks(cover)).collect();
        if fences.is_empty() {
            return Ok(true);
        }
        self.expects_unseen_captures();
        if cover < Cover::Device || self.may_record_device_event(need) {
            let Some(markers) = of_live_work(self.marks_over(cover))? else { return Ok(false) };
            fences.iter().for_each(|fence| fence.extend(cover, &markers, None));
        } else if need == Need::Required && self.has_room_for_a_wait() {
            let Some(_pass) = self.pass() else { return Ok(false) };
            let Some(wait) = DeviceWait::begin(&self.driver)? else { return Ok(false) };
            self.device_waits.lock().push(wait.clone());
            fences.iter().for_each(|fence| fence.extend(cover, &[], Some(wait.clone())));
        }
        Ok(true)
    }

    /// Whether another thread may begin to wait for the device.
    pub fn has_room_for_a_wait(&self) -> bool {
        self.open_device_waits().len() < MOST_DEVICE_WAITS
    }

    fn open_device_waits(&self) -> Vec<Arc<DeviceWait>> {
        let mut waits = self.device_waits.lock();
        waits.retain(|wait| wait.outcome().is_none());
        waits.clone()
    }

    /// When the oldest wait for the device began, of those that last.
    pub fn waiting_since(&self) -> Option<Instant> {
        self.open_device_waits().first().map(|wait| wait.since)
    }

    /// Whether fresh [markers](Self::markers) pass within `grace`.
    pub fn activity(&self, need: Need, grace: Duration) -> Result<Activity> {
        let Some(markers) = of_live_work(self.markers(need))? else { return Ok(Activity::Capturing) };
        let Some(_pass) = self.driver.gate.pass() else { return Ok(Activity::Capturing) };
        Ok(match self.unless_capturing(all_over(&markers, grace))? {
            Some(true) => Activity::Idle,
            Some(false) => Activity::Busy,
            None => Activity::Capturing,
        })
    }
}

/// A device that the driver has stopped has no work left, and one that a panic has failed has work whose
/// end cannot be marked.
fn of_live_work(markers: Result<Option<Vec<Marker>>>) -> Result<Option<Vec<Marker>>> {
    match markers {
        Err(error) if error.has_failed_the_device() => Ok(error.has_stopped_the_device().then(Vec::new)),
        other => other,
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        for queue in self.queues.get_mut() {
            let _ = queue.destroy();
        }
    }
}
