//! The settings, and their builder.

mod check;
mod tuning;
mod variables;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clearway_alloc::Config;
use clearway_driver::host::HostConfig;

pub(crate) use self::check::CheckSettings;
pub use self::tuning::Mode;
pub(crate) use self::tuning::TuningSettings;
use crate::searching::is_searching;

/// A family of devices.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// Devices made of this machine's threads and memory.
    Host,
    /// NVIDIA GPUs, through `libcuda.so.1`.
    Cuda,
    /// AMD GPUs, through `libamdhip64`.
    Hip,
}

impl Backend {
    pub(crate) fn named(name: &str) -> Option<Self> {
        match name {
            "host" => Some(Self::Host),
            "cuda" => Some(Self::Cuda),
            "hip" => Some(Self::Hip),
            _ => None,
        }
    }
}

/// Where a heap's memory comes from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemoryMode {
    /// Pages mapped into a range of addresses. Idle pages can serve any stream and any size.
    Mapped,
    /// Plain driver allocations. Only one that is wholly idle can change streams.
    Segment,
}

/// One setting, for showing to people.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Setting {
    /// Its variable.
    pub name: &'static str,
    /// Its value.
    pub value: String,
    /// Where that came from.
    pub source: SettingSource,
}

/// Where a setting's value came from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum SettingSource {
    /// Nobody changed it.
    Default,
    /// Its `CLEARWAY_*` variable.
    Variable,
    /// A method of the [`Builder`].
    Builder,
}

/// All that a builder holds. The Python package acts on the public fields.
#[derive(Debug, Clone)]
pub struct Settings {
    pub(crate) backend: Option<Backend>,
    pub(crate) driver: Option<Arc<dyn clearway_driver::Backend>>,
    /// `None` for each device's default.
    pub memory_mode: Option<MemoryMode>,
    pub(crate) memory_limit: Option<u64>,
    pub(crate) allocator: Config,
    pub(crate) caching: bool,
    /// `None` for as long as the work takes.
    pub empty_cache_wait: Option<Duration>,
    /// Whether a fence may be one event over the whole device.
    pub context_events: bool,
    pub(crate) host: HostConfig,
    pub(crate) tuning: TuningSettings,
    pub(crate) collective_timeout: Duration,
    pub(crate) check: CheckSettings,
    /// How long one of PyTorch's autotuners waits for the stream that it is about to time on.
    pub tuning_wait: Duration,
    /// PyTorch keeps its own allocator.
    pub fixes_only: bool,
    /// Each Python process prints its figures at exit.
    pub report: bool,
    /// How long a Python thread may stand in a wait before its process writes a dump.
    pub watch: Option<Duration>,
    /// The variables that were set, with the values that they gave.
    from_variables: Vec<(&'static str, String)>,
}

/// Sets up a [`Runtime`](crate::Runtime). Each method names the variable that [`Builder::from_env`] reads for it.
///
/// ```
/// use clearway::{Backend, Runtime};
///
/// let runtime = Runtime::builder().backend(Backend::Host).host_devices(2).memory_limit(1 << 30).build()?;
/// assert_eq!(runtime.device(1)?.memory_limit(), Some(1 << 30));
/// # Ok::<(), clearway::Error>(())
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct Builder(pub(crate) Settings);

impl Default for Builder {
    fn default() -> Self {
        Self(Settings {
            backend: None,
            driver: None,
            memory_mode: None,
            memory_limit: None,
            allocator: Config {
                oom_wait: Duration::from_secs(300),
                keep_free: 0,
                deterministic: false,
                is_optional: is_searching,
                background: true,
            },
            caching: true,
            empty_cache_wait: None,
            context_events: true,
            host: HostConfig::default(),
            tuning: TuningSettings::default(),
            collective_timeout: Duration::from_secs(600),
            check: Default::default(),
            tuning_wait: Duration::from_secs(10),
            fixes_only: false,
            report: false,
            watch: None,
            from_variables: Vec::new(),
        })
    }
}

impl Builder {
    /// The backend (`CLEARWAY_BACKEND`). By default it is the first of CUDA, HIP and the host with a device.
    pub fn backend(mut self, backend: Backend) -> Self {
        self.0.backend = Some(backend);
        self
    }

    /// Runs on a backend that the caller made. It is for Clearway's own tests, and not stable.
    #[doc(hidden)]
    pub fn driver(mut self, driver: Arc<dyn clearway_driver::Backend>) -> Self {
        self.0.driver = Some(driver);
        self
    }

    /// It is for Clearway's own crates, and not stable.
    #[doc(hidden)]
    pub fn values(&self) -> &Settings {
        &self.0
    }

    /// The memory mode (`CLEARWAY_MEMORY_MODE`). By default it is mapped, except on HIP.
    pub fn memory_mode(mut self, mode: MemoryMode) -> Self {
        self.0.memory_mode = Some(mode);
        self
    }

    /// The most that Clearway reserves on each device (`CLEARWAY_MEMORY_LIMIT`).
    pub fn memory_limit(mut self, bytes: u64) -> Self {
        self.0.memory_limit = Some(bytes);
        self
    }

    /// Leaves this much of each device free, for the driver and for libraries that allocate for
    /// themselves (`CLEARWAY_KEEP_FREE`). The driver is then asked before each growth.
    pub fn keep_free(mut self, bytes: u64) -> Self {
        self.0.allocator.keep_free = bytes;
        self
    }

    /// Gives the same program the same offsets and peaks whatever the timing (`CLEARWAY_DETERMINISTIC`).
    ///
    /// A stream that needs a block which other streams still use waits for them on the device, and
    /// memory changes streams only when the device is full.
    pub fn deterministic(mut self, deterministic: bool) -> Self {
        self.0.allocator.deterministic = deterministic;
        self
    }

    /// With `false`, each block is a driver allocation of its own that is never reused, so that a memory
    /// checker sees its bounds and its end (`CLEARWAY_NO_CACHING`, `PYTORCH_NO_CUDA_MEMORY_CACHING` or
    /// `PYTORCH_NO_HIP_MEMORY_CACHING`). A freed block is released in the background.
    pub fn caching(mut self, caching: bool) -> Self {
        self.0.caching = caching;
        self
    }

    /// How long an allocation on a full device waits for memory that is freed but still in use
    /// (`CLEARWAY_OOM_WAIT`). The default is five minutes. With zero, no allocation ever waits.
    pub fn oom_wait(mut self, timeout: Duration) -> Self {
        self.0.allocator.oom_wait = timeout;
        self
    }

    /// How long [`Runtime::empty_cache`](crate::Runtime::empty_cache) waits for the caller's own device (`CLEARWAY_EMPTY_CACHE_WAIT`).
    /// By default that is as long as its queued work takes.
    pub fn empty_cache_wait(mut self, timeout: Duration) -> Self {
        self.0.empty_cache_wait = Some(timeout);
        self
    }

    /// Whether a fence may be one event over the whole device (`CLEARWAY_CONTEXT_EVENTS`, on by
    /// default). Otherwise raw memory changes streams only on a full device.
    pub fn context_events(mut self, allowed: bool) -> Self {
        self.0.context_events = allowed;
        self
    }

    /// Whether memory may be released in the background (`CLEARWAY_BACKGROUND`, on by default). Otherwise
    /// that happens only while a call waits for it.
    pub fn background(mut self, allowed: bool) -> Self {
        self.0.allocator.background = allowed;
        self
    }

    /// How the [tuner](crate::tune) chooses (`CLEARWAY_TUNING`). By default it searches, unless the runtime is
    /// [deterministic](Self::deterministic).
    pub fn tuning(mut self, mode: Mode) -> Self {
        self.0.tuning.mode = Some(mode);
        self
    }

    /// How long one call may search (`CLEARWAY_TUNING_TIME`). The default is one second. With zero, stored
    /// results are used and nothing is timed.
    pub fn tuning_time(mut self, time: Duration) -> Self {
        self.0.tuning.time = time;
        self
    }

    /// The largest workspace that a tuned choice may need (`CLEARWAY_TUNING_MEMORY`). The default is 1 GiB.
    pub fn tuning_memory(mut self, bytes: u64) -> Self {
        self.0.tuning.memory_bytes = bytes;
        self
    }

    /// Where the tuner's results are kept, if anywhere (`CLEARWAY_TUNING_FILE`). The default is
    /// `clearway/tuning.jsonl` in the user's cache folder.
    pub fn tuning_file(mut self, path: Option<PathBuf>) -> Self {
        self.0.tuning.file = path;
        self
    }

    /// How long a collective waits for the other ranks, unless its group has a timeout of its own
    /// (`CLEARWAY_COLLECTIVE_TIMEOUT`). The default is 10 minutes.
    pub fn collective_timeout(mut self, timeout: Duration) -> Self {
        self.0.collective_timeout = timeout;
        self
    }

    /// How many host devices there are (`CLEARWAY_HOST_DEVICES`). The default is one.
    pub fn host_devices(mut self, count: usize) -> Self {
        self.0.host.devices = count;
        self
    }

    /// Each host device's memory (`CLEARWAY_HOST_CAPACITY`). The default is the machine's.
    pub fn host_capacity(mut self, bytes: u64) -> Self {
        self.0.host.capacity_bytes = Some(bytes);
        self
    }

    /// Runs the host's queued work one piece at a time, in a repeatable order that is chosen to
    /// expose missing waits (`CLEARWAY_HOST_SEED`).
    pub fn host_seed(mut self, seed: u64) -> Self {
        self.0.host.seed = Some(seed);
        self
    }

    /// Makes each host device's streams share this many queues, as on a GPU (`CLEARWAY_HOST_QUEUES`).
    pub fn host_queues(mut self, count: usize) -> Self {
        self.0.host.queues = Some(count);
        self
    }
}
