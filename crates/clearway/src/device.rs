//! One device: its streams, its memory and its statistics.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::{Arc, OnceLock, Weak};
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use clearway_driver::{RawStream, StreamOrdering};

use crate::check::{Call, Wait, WaitKind};
use crate::history::Snapshot;
use crate::interop::Guests;
use crate::ledger::Tally;
use crate::memory::{Backing, Config, Memory, Patience, Shard, Workspace};
use crate::order::{Closed, Driver, Gate, Lane, Mark, Owner, Timeline};
use crate::pool::Names;
use crate::runtime::Common;
use crate::settings::Settings;
use crate::stream::StreamState;
use crate::sync::{Mutex, Rank};
use crate::tune::Tuner;
use crate::{
    Budget, Error, Ledger, MemoryMode, Result, Runtime, Stats, Stream, StreamOptions, Tracker, Trimmed,
};

/// One GPU, or one host device. Clones share it, and any thread may use it.
#[derive(Clone)]
pub struct Device(Arc<Shared>);

/// A stream's handle, and for the per-thread stream, its thread.
type StreamKey = (RawStream, Option<ThreadId>);

struct Shared {
    memory: Arc<Memory>,
    pinned: Arc<Memory>,
    pinned_shard: Arc<Shard>,
    common: Common,
    mapping_fault: Option<String>,
    collective_timeout: Duration,
    pool_names: Names,
    guests: Guests,
    tuner: Tuner,
    default_stream: OnceLock<(Arc<Lane>, Arc<Workspace>)>,
    streams: Mutex<HashMap<StreamKey, Weak<StreamState>>>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.memory.timeline.driver.trails.close();
        self.memory.close();
        self.pinned.close();
    }
}

/// The driver's own account of a device's memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryInfo {
    /// What nobody holds.
    pub free_bytes: u64,
    /// All of the device's memory.
    pub total_bytes: u64,
}

impl Device {
    /// Opens a device of the [global runtime](Runtime::global).
    pub fn open(ordinal: usize) -> Result<Self> {
        Runtime::global()?.device(ordinal)
    }

    pub(crate) fn new(
        backend: &str,
        device: Arc<dyn clearway_driver::Device>,
        settings: &Settings,
        common: Common,
    ) -> Result<Self> {
        let driver = Driver::new(backend, device, common.monitor.clone());
        let info = driver.info();
        let wants_pages =
            settings.memory_mode.map_or(info.maps_by_default, |mode| mode == MemoryMode::Mapped);
        let (backing, mapping_fault) = match info.page_granularity {
            _ if !wants_pages || !settings.allocator.caching => (Backing::Segments, None),
            None => {
                return Err(Error::Unsupported(format!(
                    "{} cannot map memory: set CLEARWAY_MEMORY_MODE to segment or auto",
                    driver.name
                )));
            }
            Some(_) if info.maps_by_default => (Backing::Pages, None),
            Some(granularity) => match driver.call(|device| crate::probe::mapping_fault(device, granularity))
            {
                Ok(None) => (Backing::Pages, None),
                Ok(Some(fault)) => (Backing::Segments, Some(fault.to_owned())),
                Err(error) => (Backing::Segments, Some(error.to_string())),
            },
        };
        let timeline = Timeline::new(driver, settings.context_events);
        let memory = Memory::new(
            timeline.clone(),
            backing,
            Some(common.directory.clone()),
            common.hooks.clone(),
            settings.allocator,
        );
        memory.set_limit(settings.memory_limit);
        // Freeing pinned memory waits for the device, so it is cached whatever the settings say.
        let config = Config { keep_free: 0, deterministic: false, caching: true, ..settings.allocator };
        let pinned = Memory::new(timeline, Backing::Pinned, None, Arc::default(), config);
        Ok(Self(Arc::new(Shared {
            memory,
            pinned_shard: pinned.new_shard(&pinned.pool, None),
            mapping_fault,
            collective_timeout: settings.collective_timeout,
            pool_names: Mutex::new(Rank::Leaf, Default::default()),
            guests: Guests::new(),
            tuner: Tuner::new(settings, common.tuning_results.clone()),
            pinned,
            common,
            default_stream: OnceLock::new(),
            streams: Mutex::new(Rank::Leaf, HashMap::new()),
        })))
    }

    #[inline]
    pub(crate) fn memory(&self) -> &Arc<Memory> {
        &self.0.memory
    }

    pub(crate) fn pinned_memory(&self) -> (&Arc<Memory>, &Arc<Shard>) {
        (&self.0.pinned, &self.0.pinned_shard)
    }

    pub(crate) fn memories(&self) -> [&Arc<Memory>; 2] {
        [&self.0.memory, &self.0.pinned]
    }

    pub(crate) fn guests(&self) -> &Guests {
        &self.0.guests
    }

    #[inline]
    pub(crate) fn tuner(&self) -> &Tuner {
        &self.0.tuner
    }

    pub(crate) fn pool_names(&self) -> &Names {
        &self.0.pool_names
    }

    #[inline]
    pub(crate) fn driver(&self) -> &Arc<Driver> {
        &self.0.memory.timeline.driver
    }

    /// Fails unless both devices belong to one runtime.
    pub(crate) fn check_same_runtime(&self, other: &Self) -> Result<()> {
        if Arc::ptr_eq(&self.0.common.directory, &other.0.common.directory) {
            return Ok(());
        }
        Err(Error::InvalidArgument(format!(
            "{} and {} belong to different runtimes: open both from one",
            self.name(),
            other.name()
        )))
    }

    /// Such as `cuda:0`.
    pub fn name(&self) -> &str {
        &self.driver().name
    }

    /// Its index within its backend.
    pub fn ordinal(&self) -> usize {
        self.driver().info().ordinal
    }

    /// The product name.
    pub fn model(&self) -> &str {
        &self.driver().info().model
    }

    /// All of the device's memory.
    pub fn total_bytes(&self) -> u64 {
        self.driver().info().total_bytes
    }

    /// The memory mode in force.
    pub fn memory_mode(&self) -> MemoryMode {
        if matches!(self.memory().pool.backing, Backing::Pages) {
            MemoryMode::Mapped
        } else {
            MemoryMode::Segment
        }
    }

    /// Why the device is in segment mode although mapped mode was asked for. Where the vendor has not
    /// vouched for its mapping calls, opening the device tries them first, and that can wait for the device.
    pub fn mapping_fault(&self) -> Option<&str> {
        self.0.mapping_fault.as_deref()
    }

    /// How long a collective on this device [waits by default](crate::Builder::collective_timeout).
    pub fn collective_timeout(&self) -> Duration {
        self.0.collective_timeout
    }

    /// The default stream, which orders itself with every blocking stream.
    pub fn default_stream(&self) -> Stream {
        let (lane, workspace) = self.0.default_stream.get_or_init(|| {
            let lane = self.memory().timeline.add_lane(RawStream::DEFAULT, Owner::Device, true);
            (lane.clone(), Workspace::new(self.memory().new_shard(&self.memory().pool, Some(lane))))
        });
        Stream::new(self.clone(), lane.clone(), workspace.clone(), StreamOptions::new().blocking(true))
    }

    /// A new stream of normal priority, which has no implicit order with any other.
    pub fn new_stream(&self) -> Result<Stream> {
        self.new_stream_with(StreamOptions::new())
    }

    /// A new stream.
    pub fn new_stream_with(&self, options: StreamOptions) -> Result<Stream> {
        self.memory().timeline.sweep()?;
        let priorities = &self.driver().info().priorities;
        let options = options.priority(options.priority.clamp(*priorities.start(), *priorities.end()));
        let ordering = if options.blocking { StreamOrdering::Blocking } else { StreamOrdering::NonBlocking };
        let raw = self.driver().call(|device| device.create_stream(ordering, options.priority))?;
        let stream = self.stream_on(raw, Owner::Runtime, options);
        self.0.streams.lock().insert((raw, None), stream.downgrade());
        Ok(stream)
    }

    /// Uses a stream that was made elsewhere, such as a `CUstream`, and never destroys it.
    ///
    /// While a [`Stream`] for the handle exists, this returns that one. The null handle and 1 are the
    /// default stream. The handle 2 is the calling thread's own stream, and differs between threads.
    ///
    /// # Safety
    /// The handle is a stream of this device, and is not destroyed until the returned stream, its
    /// clones and its buffers have been dropped. Work queued on it from outside declares no buffers,
    /// so the caller orders that work with Clearway's.
    pub unsafe fn adopt_stream(&self, handle: *mut c_void) -> Result<Stream> {
        let raw = RawStream(handle.addr());
        let thread = match raw {
            RawStream::DEFAULT | RawStream::LEGACY => return Ok(self.default_stream()),
            RawStream::PER_THREAD => Some(std::thread::current().id()),
            _ => None,
        };
        let known = self.0.streams.lock().get(&(raw, thread)).and_then(Stream::upgrade);
        if let Some(stream) = known {
            return Ok(stream);
        }
        self.memory().timeline.sweep()?;
        // SAFETY: the caller says that the handle is a live stream.
        let (ordering, priority) = self.driver().call(|device| unsafe { device.describe_stream(raw) })?;
        let options = StreamOptions::new().blocking(ordering == StreamOrdering::Blocking).priority(priority);
        let stream = self.stream_on(raw, thread.map_or(Owner::User, Owner::Thread), options);
        let mut streams = self.0.streams.lock();
        let slot = streams.entry((raw, thread)).or_default();
        let winner = Stream::upgrade(slot).unwrap_or_else(|| stream.clone());
        *slot = winner.downgrade();
        drop(streams);
        Ok(winner)
    }

    fn stream_on(&self, raw: RawStream, owner: Owner, options: StreamOptions) -> Stream {
        let lane = self.memory().timeline.add_lane(raw, owner, options.blocking);
        Stream::new(
            self.clone(),
            lane.clone(),
            Workspace::new(self.memory().new_shard(&self.memory().pool, Some(lane))),
            options,
        )
    }

    /// A non-blocking queue that lasts as long as the device, for [`Stream::borrowing`].
    pub(crate) fn new_lasting_lane(&self) -> Result<(Arc<Lane>, Arc<Workspace>)> {
        let raw = self.driver().call(|device| device.create_stream(StreamOrdering::NonBlocking, 0))?;
        let lane = self.memory().timeline.add_lane(raw, Owner::Runtime, false);
        Ok((lane.clone(), Workspace::new(self.memory().new_shard(&self.memory().pool, Some(lane)))))
    }

    /// Called when the last handle to a stream has gone.
    pub(crate) fn close_stream(&self, lane: &Lane) {
        let thread = match lane.owner {
            Owner::Device => return,
            Owner::Thread(thread) => Some(thread),
            Owner::Runtime | Owner::User => None,
        };
        let mut streams = self.0.streams.lock();
        if streams.get(&(lane.raw, thread)).is_some_and(|stream| stream.strong_count() == 0) {
            streams.remove(&(lane.raw, thread));
        }
        drop(streams);
        lane.close();
    }

    /// **Blocks** until all work queued so far has ended, on every stream of the device.
    /// During a capture on the device, or on HIP on any device, it is an error.
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        let (driver, call) = (self.driver(), Call::here("Device::synchronize"));
        driver.permit_device_wait(call)?;
        let passes: Option<Vec<_>> = self.gates().map(|gate| gate.pass()).collect();
        let _passes = passes.ok_or_else(|| self.is_capturing())?;
        let wait = Wait::begin(driver, WaitKind::Device, call, None);
        // The driver's own wait would notice no failure and no deadlock.
        let behind = driver.trails.of_device();
        if !behind.is_empty() {
            wait.for_device(&self.marks()?, &behind)?;
            if self.memory().timeline.sees_everything {
                return Ok(());
            }
        }
        let stamp = driver.stamp();
        driver.call(|device| device.synchronize())?;
        driver.observe(stamp.as_ref());
        Ok(())
    }

    fn marks(&self) -> Result<Vec<Mark>> {
        self.memory().timeline.marks()?.ok_or_else(|| self.is_capturing())
    }

    /// Like [`Self::synchronize`], but gives up with [`Error::Timeout`]. Without
    /// [context events](crate::Builder::context_events), it covers only the streams that Clearway has seen.
    #[track_caller]
    pub fn synchronize_timeout(&self, timeout: Duration) -> Result<()> {
        let (driver, call) = (self.driver(), Call::here("Device::synchronize"));
        driver.permit_device_wait(call)?;
        let (behind, marks) = (driver.trails.of_device(), self.marks()?);
        Wait::begin(driver, WaitKind::Device, call, Some(timeout)).for_device(&marks, &behind)
    }

    /// Pauses fences and releases for a capture. It **blocks** until those in progress have ended.
    #[track_caller]
    pub(crate) fn close_gate(&self) -> Result<Vec<Closed>> {
        let (second, oom_wait) = (Duration::from_secs(1), self.memory().config.oom_wait);
        let (call, timeout) = (Call::here("capture"), oom_wait.max(second));
        self.memory().make_room(oom_wait.min(10 * second), call)?;
        let _wait = Wait::begin(self.driver(), WaitKind::Memory, call, Some(timeout));
        self.gates().map(|gate| gate.close(timeout)).collect::<Option<_>>().ok_or_else(|| Error::Timeout {
            what: format!("a release or a device-wide wait on {}, which a capture must follow,", self.name()),
            timeout,
        })
    }

    /// The gates that its captures close, and that a wait for the whole device must pass.
    pub(crate) fn gates(&self) -> impl Iterator<Item = &Arc<Gate>> {
        let common = self.driver().info().captures_span_devices.then_some(&self.0.common.gate);
        std::iter::once(&self.driver().gate).chain(common)
    }

    fn is_capturing(&self) -> Error {
        let name = self.name();
        Error::InvalidArgument(format!(
            "waiting for all of {name} would invalidate a capture: wait for a stream"
        ))
    }

    /// Lets work on this device use the memory of `owner` directly. Copies between devices need none
    /// of this. From here on, `owner` releases memory only when both devices are idle.
    ///
    /// It sets the access of each of `owner`'s mappings, after any release that is in progress there.
    pub fn enable_peer_access(&self, owner: &Self) -> Result<()> {
        self.check_same_runtime(owner)?;
        if self == owner { Ok(()) } else { owner.memory().admit_peer(&self.memory().timeline) }
    }

    /// What the driver says is free.
    pub fn memory_info(&self) -> Result<MemoryInfo> {
        let info = self.driver().call(|device| device.memory_info())?;
        Ok(MemoryInfo { free_bytes: info.free_bytes, total_bytes: info.total_bytes })
    }

    /// What could be allocated, released and waited for now. It waits for no queued work.
    ///
    /// While the device is busy, a stream can use only its own cache and what has left other streams
    /// already. This gives the figures for the stream that is best off, and [`Stream::budget`] for any.
    pub fn budget(&self) -> Result<Budget> {
        self.memory().budget(None)
    }

    /// The most that Clearway may reserve here.
    pub fn memory_limit(&self) -> Option<u64> {
        self.memory().limit()
    }

    /// Sets the most that Clearway may reserve here. What is reserved already stays until a trim.
    pub fn set_memory_limit(&self, bytes: Option<u64>) {
        self.memory().set_limit(bytes);
    }

    /// The statistics of the device's memory. Reading them makes no driver call, and never waits for one.
    pub fn stats(&self) -> Stats {
        self.memory().stats()
    }

    /// Every byte of the device, by what it is for. It walks all blocks, and asks the driver what is free.
    pub fn ledger(&self) -> Result<Ledger> {
        let mut tally = Tally::default();
        let [(active, reserved), _] = self.memories().map(|memory| memory.count(&mut tally));
        let (seen, MemoryInfo { free_bytes, total_bytes }) = (tally.report(), self.memory_info()?);
        Ok(Ledger {
            categories: seen
                .categories
                .into_iter()
                .map(|(category, usage)| (category, usage.current_bytes))
                .collect(),
            pending_bytes: active - seen.total.current_bytes,
            cached_bytes: reserved - active,
            outside_bytes: total_bytes.saturating_sub(free_bytes + reserved),
            libraries: self.interop().memory_by_library(),
            free_bytes: free_bytes.min(total_bytes.saturating_sub(reserved)),
            total_bytes,
        })
    }

    /// Starts following every allocation on the device, by category and scope.
    pub fn track(&self) -> Tracker {
        Tracker::new(self.clone())
    }

    /// Keeps the latest `max_events` events for [`Self::snapshot`], at 56 bytes each. 0, the default,
    /// turns history off and forgets it. While it is on, allocations and frees take one lock in common.
    pub fn record_history(&self, max_events: usize) {
        self.memory().record_history(max_events);
    }

    /// The device's memory block by block, with its history if that is on. It makes no driver call.
    pub fn snapshot(&self) -> Snapshot {
        self.memory().snapshot()
    }

    /// The statistics of pinned host memory, which uploads and downloads also pass through.
    pub fn pinned_stats(&self) -> Stats {
        self.0.pinned.stats()
    }

    /// Makes every peak the current value.
    pub fn reset_peak_stats(&self) {
        self.memory().reset_peaks();
        self.0.pinned.reset_peaks();
    }

    /// Makes every total and every count of incidents zero.
    pub fn reset_total_stats(&self) {
        self.memory().reset_totals();
        self.0.pinned.reset_totals();
    }

    /// Has the cache, pinned memory included, released once the device is idle, and returns at once.
    ///
    /// Memory that is reused before then is not released. A page that a live block touches stays.
    pub fn trim(&self) -> Result<Trimmed> {
        self.trim_until(Some(Instant::now()))
    }

    /// Like [`Self::trim`], but **blocks** until all is released or `timeout` has passed. That takes an
    /// idle device, so a [strict](crate::Builder::strict) runtime refuses it.
    #[track_caller]
    pub fn trim_timeout(&self, timeout: Duration) -> Result<Trimmed> {
        if !timeout.is_zero() {
            self.driver().permit_device_wait(Call::here("trim_timeout"))?;
        }
        self.trim_until(Instant::now().checked_add(timeout))
    }

    #[track_caller]
    fn trim_until(&self, deadline: Option<Instant>) -> Result<Trimmed> {
        let (memory, pinned) = (self.memory(), &self.0.pinned);
        let tickets = (memory.begin_trim(None)?, pinned.begin_trim(None)?);
        let call = Call::here("trim_timeout");
        let trimmed = memory.finish_trim(&tickets.0, Patience::Until(deadline), call)?;
        Ok(trimmed.plus(pinned.finish_trim(&tickets.1, Patience::Until(deadline), call)?))
    }

    /// Walks all of the allocator's records, and names the first invariant that does not hold.
    /// It is for Clearway's own tests, and not stable.
    #[doc(hidden)]
    pub fn check_invariants(&self) -> Result<(), String> {
        self.memory().check().and_then(|()| self.0.pinned.check())
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl std::fmt::Debug for Device {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Device").field(&self.name()).finish()
    }
}
