//! One backend and its devices.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use clearway_alloc::{Cache, Class, Directory, Observer, PoolLabel, Role, Trim, TrimWait};
use clearway_driver::cuda::Cuda;
use clearway_driver::hip::Hip;
use clearway_driver::host::Host;
use clearway_queue::Call;

use crate::check::Checker;
use crate::device::Common;
use crate::settings::Settings;
use crate::{Backend, Builder, Device, Error, Result, Stream, Trimmed};

/// One backend and its devices. Clones share them.
///
/// Most programs use [`Runtime::global`], through [`Device::open`]. When the runtime and all its
/// devices, streams and buffers have been dropped, its memory is released in the background, once the
/// queued work has ended. That includes raw allocations that were never freed.
#[derive(Debug, Clone)]
pub struct Runtime(Arc<RuntimeState>);

#[derive(Debug)]
struct RuntimeState {
    backend: Arc<dyn clearway_driver::Backend>,
    common: Arc<Common>,
    /// That of `common`, one load nearer to a free.
    directory: Arc<Directory>,
    devices: Box<[OnceLock<Device>]>,
}

/// The vendor library behind a backend.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Library {
    /// The file that the loader chose.
    pub path: String,
    /// The version of the API that it reports, such as `13.2`.
    pub version: String,
}

fn load(settings: &Settings) -> Result<Arc<dyn clearway_driver::Backend>> {
    if let Some(driver) = &settings.driver {
        return Ok(driver.clone());
    }
    type Loaded = clearway_driver::Result<Arc<dyn clearway_driver::Backend>>;
    let cuda = || -> Loaded { Ok(Arc::new(Cuda::load()?)) };
    let hip = || -> Loaded { Ok(Arc::new(Hip::load()?)) };
    match settings.backend {
        Some(Backend::Cuda) => return cuda().map_err(|error| Error::from_driver("cuda", error)),
        Some(Backend::Hip) => return hip().map_err(|error| Error::from_driver("hip", error)),
        Some(Backend::Host) => {}
        None => {
            let mut broken = None;
            for (name, load) in [("cuda", &cuda as &dyn Fn() -> Loaded), ("hip", &hip)] {
                match load() {
                    Ok(backend) if backend.device_count() > 0 => return Ok(backend),
                    Err(error) if !error.means_no_gpu() => broken = broken.or(Some((name, error))),
                    _ => {}
                }
            }
            // A job that quietly ran on the processor would be found out only by its speed.
            if let Some((name, mut error)) = broken {
                error.message += ". To run without the GPU, set CLEARWAY_BACKEND=host";
                return Err(Error::from_driver(name, error));
            }
        }
    }
    Ok(Arc::new(Host::new(settings.host.clone()).map_err(|error| Error::from_driver("host", error))?))
}

impl Runtime {
    /// A builder with the default settings. It reads no variables: see [`Builder::from_env`].
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// The process's runtime, which the first call builds from the `CLEARWAY_*` variables.
    pub fn global() -> Result<&'static Self> {
        static GLOBAL: OnceLock<Result<Runtime>> = OnceLock::new();
        GLOBAL.get_or_init(|| Builder::from_env()?.build()).as_ref().map_err(Error::clone)
    }

    fn new(settings: Settings) -> Result<Self> {
        let backend = load(&settings)?;
        let devices = (0..backend.device_count()).map(|_| OnceLock::new()).collect();
        let common = Arc::new(Common::new(settings, backend.name()));
        Ok(Self(Arc::new(RuntimeState { directory: common.directory.clone(), backend, common, devices })))
    }

    /// Gives it its one observer. Of memory that it has already, that hears only the release. It is for Clearway's own
    /// crates, and not stable.
    #[doc(hidden)]
    pub fn observe(&self, observer: Box<dyn Observer>) -> Result<()> {
        let taken =
            |_| Error::InvalidArgument("Clearway has an observer already, and takes only one".to_owned());
        self.0.common.framework.set(observer).map_err(taken)
    }

    /// What the [checker](crate::check) has found, and the count of host waits.
    pub fn checker(&self) -> Checker {
        Checker(self.0.common.monitor.clone())
    }

    /// The prefix of its devices' names, such as `cuda`.
    pub fn backend_name(&self) -> &'static str {
        self.0.backend.name()
    }

    /// The vendor library that it loaded. The host has none.
    pub fn library(&self) -> Option<Library> {
        self.0.backend.library().map(|library| Library { path: library.path, version: library.version })
    }

    /// How many devices the backend has.
    pub fn device_count(&self) -> usize {
        self.0.devices.len()
    }

    /// Starts using one device, and touches no other.
    pub fn device(&self, ordinal: usize) -> Result<Device> {
        let RuntimeState { backend, common, devices, .. } = &*self.0;
        let name = backend.name();
        let slot = devices.get(ordinal).ok_or_else(|| {
            let count = devices.len();
            Error::InvalidArgument(format!("there is no {name}:{ordinal}: the backend has {count} device(s)"))
        })?;
        if let Some(device) = slot.get() {
            return Ok(device.clone());
        }
        let driver =
            backend.open(ordinal).map_err(|e| Error::from_driver(&format!("{name}:{ordinal}"), e))?;
        let device = Device::new(driver, common.clone())?;
        Ok(slot.get_or_init(|| device).clone())
    }

    /// The devices that [`Self::device`] has opened so far.
    pub fn devices_in_use(&self) -> impl Iterator<Item = &Device> {
        self.0.devices.iter().filter_map(OnceLock::get)
    }

    /// Frees an address from [`Stream::alloc_raw`]. It never blocks, and address 0 is ignored.
    ///
    /// Later allocations on the same stream may reuse the memory at once. If other streams were
    /// [recorded](Self::record_stream) for it, they may do so only after those streams' work so far.
    ///
    /// # Safety
    /// No work that is queued from now on uses the memory. Work that is queued already either is on a
    /// recorded stream, or is ordered before later work on the block's own stream.
    #[inline]
    pub unsafe fn free_raw(&self, address: u64) -> Result<()> {
        match self.0.directory.hint(address) {
            Some((cache, class)) if cache.try_free(class, address, Role::Raw) => Ok(()),
            _ => self.free_raw_slowly(address),
        }
    }

    #[cold]
    #[inline(never)]
    fn free_raw_slowly(&self, address: u64) -> Result<()> {
        if address == 0 {
            return Ok(());
        }
        let (device, cache, class) = self.find(address)?;
        Ok(device.allocator().free_raw(cache, class, address)?)
    }

    /// Where a block is. It is for Clearway's own crates, and not stable.
    #[doc(hidden)]
    pub fn find(&self, address: u64) -> Result<(&Device, &Cache, Class)> {
        let unknown = || clearway_alloc::Error::unknown_address(address);
        let (cache, class) = self.0.directory.find(address).ok_or_else(unknown)?;
        Ok((self.0.devices[cache.device].get().ok_or_else(unknown)?, cache, class))
    }

    /// The device of a live address from [`Stream::alloc_raw`], and its size rounded up to 512.
    pub fn raw_allocation(&self, address: u64) -> Result<(&Device, u64)> {
        let (device, cache, class) = self.find(address)?;
        Ok((device, cache.raw_bytes(class, address)?))
    }

    /// Notes that work on `stream` uses an address from [`Stream::alloc_raw`]. Once freed, the memory
    /// is not reused until the work that `stream` had queued at the free has ended. Until then, each raw
    /// allocation on the device polls for that.
    pub fn record_stream(&self, address: u64, stream: &Stream) -> Result<()> {
        if address == 0 {
            return Ok(());
        }
        let (device, cache, class) = self.find(address)?;
        device.check_same_runtime(stream.device())?;
        stream.check_eager("be recorded for a block")?;
        Ok(cache.record_use(class, address, stream.queue(), &stream.device().allocator().queues)?)
    }

    /// [Trims](Device::trim) every device in use, as a framework's "empty the cache" should.
    ///
    /// It **blocks** until the caller's `own` device has given its cache back, for as long as the work queued there so
    /// far takes, or until a [deadline](Builder::empty_cache_wait). It waits for other devices only while they are idle.
    /// A device that has failed is skipped, unless it is `own`. A [strict](Builder::strict) runtime waits for
    /// no busy device at all.
    #[track_caller]
    pub fn empty_cache(&self, own: Option<usize>) -> Result<Trimmed> {
        self.empty_pools(None, own)
    }

    /// Likewise, if there is a `label`, for the dropped pools that had it. It is for Clearway's own crates, and not stable.
    #[doc(hidden)]
    #[track_caller]
    pub fn empty_pools(&self, label: Option<PoolLabel>, own: Option<usize>) -> Result<Trimmed> {
        let (now, call, common) = (Instant::now(), Call::here("empty_cache"), &self.0.common);
        let wait = if common.monitor.forbids_device_waits() {
            Some(Duration::ZERO)
        } else {
            common.settings.empty_cache_wait
        };
        let begun = self
            .devices_in_use()
            .map(|device| (own == Some(device.ordinal()), Trim::begin(device.allocator(), label)));
        let mut trims: Vec<_> = begun.collect();
        // The others' fences follow the work that is queued now, and not what is when the wait has ended.
        trims.sort_by_key(|&(is_own, _)| is_own);
        let mut total = Trimmed::default();
        for (is_own, trim) in trims {
            let deadline = if is_own { wait.and_then(|wait| now.checked_add(wait)) } else { Some(now) };
            match trim.and_then(|trim| trim.finish(TrimWait::OwnWork(deadline), call)).map_err(Error::from) {
                Ok(trimmed) => total = total + trimmed,
                Err(Error::DeviceFailed(_)) if !is_own => {}
                Err(error) => return Err(error),
            }
        }
        Ok(total)
    }
}

impl Builder {
    /// Loads the backend. No device is touched until [`Runtime::device`] names it.
    pub fn build(self) -> Result<Runtime> {
        Runtime::new(self.0)
    }
}

impl Device {
    /// Opens a device of the [global runtime](Runtime::global).
    pub fn open(ordinal: usize) -> Result<Self> {
        Runtime::global()?.device(ordinal)
    }
}
