//! The settings, and the one place that reads `CLEARWAY_*` variables.

use std::sync::Arc;
use std::time::Duration;

use clearway_driver::host::HostConfig;

use crate::memory::Config;
use crate::units::{Bytes, parse_bytes, parse_duration};
use crate::{Error, Result, Runtime};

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

#[derive(Debug, Clone)]
pub(crate) struct Settings {
    pub backend: Option<Backend>,
    pub driver: Option<Arc<dyn clearway_driver::Backend>>,
    pub memory_mode: Option<MemoryMode>,
    pub memory_limit: Option<u64>,
    pub allocator: Config,
    pub empty_cache_wait: Duration,
    pub collective_timeout: Duration,
    pub context_events: bool,
    pub host: HostConfig,
    pub check: crate::check::CheckSettings,
    python: PythonSettings,
    /// The variables that were set, with the values that they gave.
    from_variables: Vec<(&'static str, String)>,
}

/// What only the Python package acts on. It reads these through [`Builder::settings`].
#[derive(Debug, Clone)]
struct PythonSettings {
    /// How long an autotuner waits for the stream that it is about to time on.
    tuning_wait: Duration,
    /// PyTorch keeps its own allocator.
    fixes_only: bool,
    /// Each process prints its figures at exit.
    report: bool,
}

/// Sets up a [`Runtime`]. Each method names the variable that [`Builder::from_env`] reads for it.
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
                caching: true,
                background: true,
            },
            empty_cache_wait: Duration::from_secs(1),
            collective_timeout: Duration::from_secs(600),
            context_events: true,
            host: HostConfig::default(),
            check: Default::default(),
            python: PythonSettings { tuning_wait: Duration::from_secs(10), fixes_only: false, report: false },
            from_variables: Vec::new(),
        })
    }
}

struct Variable {
    name: &'static str,
    expected: &'static str,
    show: fn(&Settings) -> String,
    apply: fn(Builder, &str) -> Option<Builder>,
}

const SIZE: &str = "a size such as 512MiB or 24GiB";
const TIME: &str = "a time such as 250ms, 30s or 5min";
const COUNT: &str = "a whole number from 1 to 1024";

/// Any of these turns caching off.
const fn no_caching(name: &'static str) -> Variable {
    Variable {
        name,
        expected: "1 or 0",
        show: |settings| u8::from(!settings.allocator.caching).to_string(),
        apply: |builder, text| Some(if parse_switch(text)? { builder.caching(false) } else { builder }),
    }
}

const VARIABLES: &[Variable] = &[
    Variable {
        name: "CLEARWAY_BACKEND",
        expected: "auto, host, cuda or hip",
        show: |settings| named(settings.backend),
        apply: |builder, text| match text {
            "auto" => Some(builder),
            "host" => Some(builder.backend(Backend::Host)),
            "cuda" => Some(builder.backend(Backend::Cuda)),
            "hip" => Some(builder.backend(Backend::Hip)),
            _ => None,
        },
    },
    Variable {
        name: "CLEARWAY_MEMORY_MODE",
        expected: "auto, mapped or segment",
        show: |settings| named(settings.memory_mode),
        apply: |builder, text| match text {
            "auto" => Some(builder),
            "mapped" => Some(builder.memory_mode(MemoryMode::Mapped)),
            "segment" => Some(builder.memory_mode(MemoryMode::Segment)),
            _ => None,
        },
    },
    Variable {
        name: "CLEARWAY_MEMORY_LIMIT",
        expected: SIZE,
        show: |settings| or(settings.memory_limit.map(Bytes), "none"),
        apply: |builder, text| Some(builder.memory_limit(parse_bytes(text)?)),
    },
    Variable {
        name: "CLEARWAY_KEEP_FREE",
        expected: SIZE,
        show: |settings| Bytes(settings.allocator.keep_free).to_string(),
        apply: |builder, text| Some(builder.keep_free(parse_bytes(text)?)),
    },
    Variable {
        name: "CLEARWAY_COLLECTIVE_TIMEOUT",
        expected: TIME,
        show: |settings| format!("{:?}", settings.collective_timeout),
        apply: |builder, text| Some(builder.collective_timeout(parse_duration(text)?)),
    },
    Variable {
        name: "CLEARWAY_DETERMINISTIC",
        expected: "1 or 0",
        show: |settings| u8::from(settings.allocator.deterministic).to_string(),
        apply: |builder, text| Some(builder.deterministic(parse_switch(text)?)),
    },
    no_caching("PYTORCH_NO_CUDA_MEMORY_CACHING"),
    no_caching("PYTORCH_NO_HIP_MEMORY_CACHING"),
    no_caching("CLEARWAY_NO_CACHING"),
    Variable {
        name: "CLEARWAY_OOM_WAIT",
        expected: TIME,
        show: |settings| format!("{:?}", settings.allocator.oom_wait),
        apply: |builder, text| Some(builder.oom_wait(parse_duration(text)?)),
    },
    Variable {
        name: "CLEARWAY_EMPTY_CACHE_WAIT",
        expected: TIME,
        show: |settings| format!("{:?}", settings.empty_cache_wait),
        apply: |builder, text| Some(builder.empty_cache_wait(parse_duration(text)?)),
    },
    Variable {
        name: "CLEARWAY_CONTEXT_EVENTS",
        expected: "1 or 0",
        show: |settings| u8::from(settings.context_events).to_string(),
        apply: |builder, text| Some(builder.context_events(parse_switch(text)?)),
    },
    Variable {
        name: "CLEARWAY_BACKGROUND",
        expected: "1 or 0",
        show: |settings| u8::from(settings.allocator.background).to_string(),
        apply: |builder, text| Some(builder.background(parse_switch(text)?)),
    },
    Variable {
        name: "CLEARWAY_TUNING_WAIT",
        expected: TIME,
        show: |settings| format!("{:?}", settings.python.tuning_wait),
        apply: |mut builder, text| {
            builder.0.python.tuning_wait = parse_duration(text)?;
            Some(builder)
        },
    },
    Variable {
        name: "CLEARWAY_FIXES_ONLY",
        expected: "1 or 0",
        show: |settings| u8::from(settings.python.fixes_only).to_string(),
        apply: |mut builder, text| {
            builder.0.python.fixes_only = parse_switch(text)?;
            Some(builder)
        },
    },
    Variable {
        name: "CLEARWAY_REPORT",
        expected: "1 or 0",
        show: |settings| u8::from(settings.python.report).to_string(),
        apply: |mut builder, text| {
            builder.0.python.report = parse_switch(text)?;
            Some(builder)
        },
    },
    Variable {
        name: "CLEARWAY_HOST_DEVICES",
        expected: COUNT,
        show: |settings| settings.host.devices.to_string(),
        apply: |builder, text| Some(builder.host_devices(parse_count(text)?)),
    },
    Variable {
        name: "CLEARWAY_HOST_CAPACITY",
        expected: SIZE,
        show: |settings| or(settings.host.capacity_bytes.map(Bytes), "the machine's memory"),
        apply: |builder, text| Some(builder.host_capacity(parse_bytes(text)?)),
    },
    Variable {
        name: "CLEARWAY_HOST_SEED",
        expected: "a whole number",
        show: |settings| or(settings.host.seed, "none"),
        apply: |builder, text| Some(builder.host_seed(text.parse().ok()?)),
    },
    Variable {
        name: "CLEARWAY_HOST_QUEUES",
        expected: COUNT,
        show: |settings| or(settings.host.queues, "one per stream"),
        apply: |builder, text| Some(builder.host_queues(parse_count(text)?)),
    },
];

fn or(value: Option<impl ToString>, absent: &str) -> String {
    value.map_or_else(|| absent.to_owned(), |value| value.to_string())
}

fn named(choice: Option<impl std::fmt::Debug>) -> String {
    or(choice.map(|choice| format!("{choice:?}").to_lowercase()), "auto")
}

fn parse_switch(text: &str) -> Option<bool> {
    match text {
        "1" | "true" | "on" | "yes" => Some(true),
        "0" | "false" | "off" | "no" => Some(false),
        _ => None,
    }
}

fn parse_count(text: &str) -> Option<usize> {
    text.parse().ok().filter(|count| (1..=1024).contains(count))
}

impl Builder {
    /// Starts from the `CLEARWAY_*` variables. One that is empty counts as not set.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(|name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()))
    }

    fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Result<Self> {
        VARIABLES.iter().try_fold(Self::default(), |builder, &Variable { name, expected, show, apply }| {
            let Some(value) = lookup(name).filter(|value| !value.trim().is_empty()) else {
                return Ok(builder);
            };
            let applied = apply(builder, &value.trim().to_ascii_lowercase());
            let mut builder = applied.ok_or(Error::Setting { name, value, expected })?;
            builder.0.from_variables.push((name, show(&builder.0)));
            Ok(builder)
        })
    }

    /// Each setting as it stands, and where it came from.
    pub fn settings(&self) -> Vec<Setting> {
        let defaults = Self::default();
        let describe = |&Variable { name, show, .. }| {
            let value = show(&self.0);
            let source = if self.0.from_variables.contains(&(name, value.clone())) {
                SettingSource::Variable
            } else if value == show(&defaults.0) {
                SettingSource::Default
            } else {
                SettingSource::Builder
            };
            Setting { name, value, source }
        };
        // One setting has several names. It is listed under those that were set, or else under our own.
        let is_set = |name| self.0.from_variables.iter().any(|(set, _)| *set == name);
        let borrowed =
            self.0.from_variables.iter().any(|(name, value)| name.starts_with("PYTORCH") && value == "1");
        let is_listed = |variable: &&Variable| match variable.name {
            "CLEARWAY_NO_CACHING" => is_set(variable.name) || !borrowed,
            name => name.starts_with("CLEARWAY") || is_set(name),
        };
        VARIABLES.iter().filter(is_listed).map(describe).collect()
    }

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
    /// `PYTORCH_NO_HIP_MEMORY_CACHING`). A freed block is released once the device is idle.
    pub fn caching(mut self, caching: bool) -> Self {
        self.0.allocator.caching = caching;
        self
    }

    /// How long an allocation on a full device waits for memory that is freed but still in use
    /// (`CLEARWAY_OOM_WAIT`). The default is five minutes. With zero, no allocation ever waits.
    pub fn oom_wait(mut self, timeout: Duration) -> Self {
        self.0.allocator.oom_wait = timeout;
        self
    }

    /// How long [`Runtime::empty_cache`] gives the caller's own device to drain
    /// (`CLEARWAY_EMPTY_CACHE_WAIT`). The default is one second.
    pub fn empty_cache_wait(mut self, timeout: Duration) -> Self {
        self.0.empty_cache_wait = timeout;
        self
    }

    /// How long a collective waits for the other ranks, unless its group has a timeout of its own
    /// (`CLEARWAY_COLLECTIVE_TIMEOUT`). The default is 10 minutes.
    pub fn collective_timeout(mut self, timeout: Duration) -> Self {
        self.0.collective_timeout = timeout;
        self
    }

    /// Whether a fence may be one event over the whole device (`CLEARWAY_CONTEXT_EVENTS`, on by
    /// default). Otherwise it is an event on each stream that Clearway has seen, and misses the rest.
    pub fn context_events(mut self, allowed: bool) -> Self {
        self.0.context_events = allowed;
        self
    }

    /// Whether memory may be released in the background (`CLEARWAY_BACKGROUND`, on by default). Otherwise
    /// that happens only while a call waits for it, which suits captures that Clearway cannot see.
    pub fn background(mut self, allowed: bool) -> Self {
        self.0.allocator.background = allowed;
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

    /// Loads the backend. No device is touched until [`Runtime::device`] names it.
    pub fn build(self) -> Result<Runtime> {
        Runtime::new(self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Builder> {
        Builder::from_variables(|asked| (asked == name).then(|| value.to_owned()))
    }

    #[test]
    fn a_bad_value_is_an_error_that_names_its_variable() {
        for variable in VARIABLES {
            let message = with(variable.name, "-3 bananas").unwrap_err().to_string();
            assert!(message.contains(variable.name) && message.contains("-3 bananas"), "{message}");
        }
    }

    #[test]
    fn each_setting_says_where_it_came_from() {
        let settings = with("CLEARWAY_MEMORY_LIMIT", "2GiB").unwrap().host_seed(7).settings();
        let find = |name| settings.iter().find(|s| s.name == name).map(|s| (s.value.as_str(), s.source));
        assert_eq!(find("CLEARWAY_MEMORY_LIMIT"), Some(("2 GiB", SettingSource::Variable)));
        assert_eq!(find("CLEARWAY_HOST_SEED"), Some(("7", SettingSource::Builder)));
        assert_eq!(find("CLEARWAY_BACKEND"), Some(("auto", SettingSource::Default)));
    }

    #[test]
    fn values_are_read_whatever_their_case_and_padding() {
        assert_eq!(
            with("CLEARWAY_MEMORY_MODE", " Segment\r").unwrap().0.memory_mode,
            Some(MemoryMode::Segment)
        );
        assert_eq!(with("CLEARWAY_MEMORY_LIMIT", "2GiB").unwrap().0.memory_limit, Some(2 << 30));
        assert_eq!(with("CLEARWAY_MEMORY_LIMIT", "").unwrap().0.memory_limit, None);
    }
}
