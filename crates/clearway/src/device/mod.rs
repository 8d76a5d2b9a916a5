//! One device: opening it, and waiting for all of it.

mod accounts;
mod extensions;
mod library_calls;
mod probe;
mod tracker;

use std::any::Any;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use accounts::MemoryInfo;
use clearway_alloc::{Allocator, Cache, Config, Directory, Mode, PoolKind, Trim, Workspace};
use clearway_queue::{Call, CaptureGate, Closed, Driver, Marker, Need, Queue, Queues, WaitKind};
use extensions::Extensions;
pub(crate) use library_calls::while_current;
pub use tracker::Tracker;

use crate::check::{Checker, Monitor, TraceFile};
use crate::collective::{DeviceObserver, DriverExt, HangDumps};
use crate::ledger::{Framework, LibraryAccounts, Watch};
use crate::settings::Settings;
use crate::wait::Wait;
use crate::{Backend, Error, MemoryMode, Result};

/// What all devices of one runtime have in common.
#[derive(Debug)]
pub(crate) struct Common {
    pub backend: Backend,
    pub settings: Settings,
    pub directory: Arc<Directory>,
    pub framework: Framework,
    /// Closed by every capture, where a poll or a wait on one device would invalidate another's.
    gate: Arc<CaptureGate>,
    pub monitor: Arc<Monitor>,
    hang_dumps: Arc<HangDumps>,
    /// It is saved once the runtime and all its devices are gone.
    _trace_file: Option<Arc<TraceFile>>,
    pub extensions: Extensions,
}

impl Common {
    pub(crate) fn new(settings: Settings, backend: &'static str) -> Self {
        let monitor = Monitor::new(settings.check.clone(), backend);
        Self {
            backend: Backend::named(backend).unwrap_or(Backend::Host),
            settings,
            directory: Arc::default(),
            framework: Arc::default(),
            gate: CaptureGate::new(None),
            hang_dumps: HangDumps::new(monitor.clone()),
            _trace_file: TraceFile::start(&monitor),
            monitor,
            extensions: Extensions::new(),
        }
    }
}

/// One GPU, or one host device. Clones share it, and any thread may use it.
///
/// ```
/// let device = clearway::Device::open(0)?;
/// let buffer = device.new_stream()?.zeros::<u8>(1 << 20)?;
/// assert!(device.stats().allocated_bytes.all.current >= 1 << 20);
///
/// drop(buffer); // its memory is cached
/// device.trim()?; // and goes back to the driver behind the work queued so far
/// # Ok::<(), clearway::Error>(())
/// ```
#[derive(Clone)]
pub struct Device(Arc<DeviceState>);

struct DeviceState {
    allocator: Arc<Allocator>,
    pinned: Arc<Allocator>,
    pinned_cache: Arc<Cache>,
    /// Those of the two allocators.
    watches: [Arc<Watch>; 2],
    common: Arc<Common>,
    libraries: LibraryAccounts,
    extensions: Extensions,
    /// It is apart from the extensions, so that finding it takes no lock.
    tuner: OnceLock<Box<dyn Any + Send + Sync>>,
    default_stream: OnceLock<(Arc<Queue>, Arc<Workspace>)>,
}

impl Drop for DeviceState {
    fn drop(&mut self) {
        self.allocator.queues.driver.upstreams().close();
        self.allocator.close();
        self.pinned.close();
    }
}

impl Device {
    pub(crate) fn new(device: Arc<dyn clearway_driver::Device>, common: Arc<Common>) -> Result<Self> {
        let (settings, observer) =
            (&common.settings, DeviceObserver::new(common.hang_dumps.clone(), device.info().ordinal));
        let driver = Driver::new(common.monitor.backend, device, Box::new(observer), &common.gate);
        let info = driver.info();
        // Pages take several addresses for each byte, and segments one.
        let has_addresses = driver.address_limit().is_none_or(|limit| limit / 4 >= info.total_bytes);
        let wants_pages = settings
            .memory_mode
            .map_or(info.maps_by_default && has_addresses, |mode| mode == MemoryMode::Mapped);
        let mode = match info.page_granularity {
            _ if !wants_pages || !settings.caching => Mode::new(false, None),
            None => {
                return Err(Error::Unsupported(format!(
                    "{} cannot map memory: set CLEARWAY_MEMORY_MODE to segment or auto",
                    driver.name
                )));
            }
            Some(_) if info.maps_by_default => Mode::new(true, None),
            Some(granularity) => match driver.call(|device| probe::mapping_fault(device, granularity)) {
                Ok(fault) => Mode::new(true, fault.map(str::to_owned)),
                Err(error) => Mode::new(true, Some(error.to_string())),
            },
        };
        let frameworks = [common.framework.clone(), Arc::default()];
        let watches = frameworks.map(|framework| Watch::new(info.ordinal, &common.monitor, framework));
        let (queues, config) = (Queues::new(driver, settings.context_events), settings.allocator);
        let kind = if settings.caching { PoolKind::Device } else { PoolKind::Uncached };
        let directory = Some(common.directory.clone());
        let allocator = Allocator::new(queues.clone(), kind, mode, directory, watches[0].clone(), config);
        allocator.set_limit(settings.memory_limit);
        // Freeing pinned memory waits for the device, so it is cached whatever the settings say.
        let (mode, config) =
            (Mode::new(false, None), Config { keep_free: 0, deterministic: false, ..config });
        let pinned = Allocator::new(queues, PoolKind::Pinned, mode, None, watches[1].clone(), config);
        Ok(Self(Arc::new(DeviceState {
            allocator,
            watches,
            pinned_cache: pinned.new_cache(&pinned.pool, None),
            libraries: LibraryAccounts::new(),
            extensions: Extensions::new(),
            tuner: OnceLock::new(),
            pinned,
            common,
            default_stream: OnceLock::new(),
        })))
    }

    /// It is for Clearway's own crates, and not stable.
    #[doc(hidden)]
    #[inline]
    pub fn allocator(&self) -> &Arc<Allocator> {
        &self.0.allocator
    }

    /// It is for Clearway's own crates, and not stable.
    #[doc(hidden)]
    pub fn pinned_allocator(&self) -> (&Arc<Allocator>, &Arc<Cache>) {
        (&self.0.pinned, &self.0.pinned_cache)
    }

    pub(crate) fn watches(&self) -> impl Iterator<Item = (&Arc<Watch>, &Arc<Allocator>)> {
        self.0.watches.iter().zip([&self.0.allocator, &self.0.pinned])
    }

    pub(crate) fn common(&self) -> &Common {
        &self.0.common
    }

    pub(crate) fn libraries(&self) -> &LibraryAccounts {
        &self.0.libraries
    }

    pub(crate) fn extensions(&self) -> &Extensions {
        &self.0.extensions
    }

    #[inline]
    pub(crate) fn tuner_slot(&self) -> &OnceLock<Box<dyn Any + Send + Sync>> {
        &self.0.tuner
    }

    pub(crate) fn default_stream_slot(&self) -> &OnceLock<(Arc<Queue>, Arc<Workspace>)> {
        &self.0.default_stream
    }

    #[inline]
    pub(crate) fn driver(&self) -> &Arc<Driver> {
        &self.0.allocator.queues.driver
    }

    /// Fails unless both devices belong to one runtime.
    pub(crate) fn check_same_runtime(&self, other: &Self) -> Result<()> {
        if Arc::ptr_eq(&self.0.common, &other.0.common) {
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
        if self.allocator().mode.is_mapped() { MemoryMode::Mapped } else { MemoryMode::Segment }
    }

    /// Why the device is in segment mode although it was to map its memory. The first allocation finds out
    /// whether the mapping calls work. Where the vendor has not vouched for them, opening the device first
    /// tries them with data, and that can wait for the device.
    pub fn mapping_fault(&self) -> Option<&str> {
        self.allocator().mode.fault()
    }

    /// How long a collective on this device [waits by default](crate::Builder::collective_timeout).
    pub fn collective_timeout(&self) -> Duration {
        self.0.common.settings.collective_timeout
    }

    /// The checker of the device's runtime.
    pub fn checker(&self) -> Checker {
        Checker(self.driver().monitor().clone())
    }

    /// Whether a collective that was queued on this device has yet to end. It never waits, and needs no
    /// checker. It knows only the collectives that went through a [`Member`](crate::interop::Member).
    /// It is public for Clearway's own tests, and not stable.
    #[doc(hidden)]
    pub fn has_pending_collective(&self) -> bool {
        self.driver().upstreams().has_pending(self.driver())
    }

    /// **Blocks** until all work queued so far has ended, on every stream of the device.
    /// During a capture on the device, or on HIP on any device, it is an error.
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        let (driver, call) = (self.driver(), Call::here("Device::synchronize"));
        driver.permit_device_wait(call)?;
        let _pass = self.allocator().queues.pass().ok_or_else(|| self.is_capturing())?;
        let wait = Wait::begin(driver, WaitKind::Device, call, None);
        // The driver's own wait would notice no failure and no deadlock.
        let upstream = driver.upstreams().of_device();
        if !upstream.is_empty() {
            wait.for_device(&self.markers()?, &upstream)?;
            if self.allocator().queues.has_device_events {
                return Ok(());
            }
        }
        let stamp = driver.stamp();
        driver.call(|device| device.synchronize())?;
        driver.observe(stamp.as_ref());
        Ok(())
    }

    fn markers(&self) -> Result<Vec<Marker>> {
        self.allocator().queues.markers(Need::Required)?.ok_or_else(|| self.is_capturing())
    }

    /// Like [`Self::synchronize`], but gives up with [`Error::Timeout`]. Without
    /// [context events](crate::Builder::context_events), it covers only the streams that Clearway has seen.
    #[track_caller]
    pub fn synchronize_timeout(&self, timeout: Duration) -> Result<()> {
        let (driver, call) = (self.driver(), Call::here("Device::synchronize"));
        driver.permit_device_wait(call)?;
        let (upstream, markers) = (driver.upstreams().of_device(), self.markers()?);
        Wait::begin(driver, WaitKind::Device, call, Some(timeout)).for_device(&markers, &upstream)
    }

    /// Pauses fences and releases for a capture. It **blocks** until those in progress have ended.
    /// It is for Clearway's own crates, and not stable.
    #[doc(hidden)]
    #[track_caller]
    pub fn close_gate(&self) -> Result<Closed> {
        let timeout = self.allocator().config.oom_wait.min(Duration::from_secs(10));
        Trim::make_room(self.allocator(), timeout, Call::here("capture"))?;
        self.close_gate_at_once()
    }

    /// Likewise for a capture that has begun, and for which it is too late to make room.
    #[track_caller]
    pub(crate) fn close_gate_at_once(&self) -> Result<Closed> {
        let (call, timeout) =
            (Call::here("capture"), self.allocator().config.oom_wait.max(Duration::from_secs(1)));
        let _wait = Wait::begin(self.driver(), WaitKind::Memory, call, Some(timeout));
        self.driver().gate.close(timeout).ok_or_else(|| Error::Timeout {
            what: format!("a release or a device-wide wait on {}, which a capture must follow,", self.name()),
            timeout,
        })
    }

    fn is_capturing(&self) -> Error {
        let name = self.name();
        Error::InvalidArgument(format!(
            "waiting for all of {name} would invalidate a capture: wait for a stream"
        ))
    }

    /// Lets work on this device use the memory of `owner` directly. Copies between devices need this
    /// only in a capture, and in mapped mode on ROCm. Neither device comes to wait for the other, so a raw
    /// block that this one uses needs [`Runtime::record_stream`](crate::Runtime::record_stream), or an event that its own stream waits for.
    ///
    /// It sets the access of each of `owner`'s mappings, after any release that is in progress there.
    #[track_caller]
    pub fn enable_peer_access(&self, owner: &Self) -> Result<()> {
        self.reach(owner, None)
    }

    /// Like [`Self::enable_peer_access`], but gives up on that release with [`Error::Timeout`].
    #[track_caller]
    pub fn enable_peer_access_timeout(&self, owner: &Self, timeout: Duration) -> Result<()> {
        self.reach(owner, Some(timeout))
    }

    #[track_caller]
    fn reach(&self, owner: &Self, timeout: Option<Duration>) -> Result<()> {
        self.check_same_runtime(owner)?;
        if self == owner { Ok(()) } else { Ok(owner.allocator().admit_peer(self.driver(), timeout)?) }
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
