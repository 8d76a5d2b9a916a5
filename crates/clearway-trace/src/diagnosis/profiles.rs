//! The part of a diagnosis that comes from profiler traces.

use std::sync::Arc;

use serde::Serialize;

/// How often some calls were made, and how long they took.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct CallTotal {
    /// How many there were.
    pub count: u64,
    /// Their time together.
    pub total_ns: u64,
    /// The time of the longest.
    pub max_ns: u64,
}

impl CallTotal {
    pub(crate) fn add_one(&mut self, duration_ns: u64) {
        self.add(Self { count: 1, total_ns: duration_ns, max_ns: duration_ns });
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.count += other.count;
        self.total_ns = self.total_ns.saturating_add(other.total_ns);
        self.max_ns = self.max_ns.max(other.max_ns);
    }
}

/// The driver calls that can stop a whole device.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Calls {
    /// `cudaDeviceSynchronize`, `hipDeviceSynchronize` and `cuCtxSynchronize`.
    pub device_sync: CallTotal,
    /// `cudaFree` and `hipFree`.
    pub free: CallTotal,
    /// `cudaMalloc` and `hipMalloc`.
    pub malloc: CallTotal,
}

impl Calls {
    pub(crate) fn add(&mut self, other: Self) {
        self.device_sync.add(other.device_sync);
        self.free.add(other.free);
        self.malloc.add(other.malloc);
    }
}

/// What all the profiles hold together.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ProfileCounts {
    /// Events of any kind.
    pub events: u64,
    /// Kernels, collectives among them.
    pub kernels: u64,
    /// Kernels of NCCL or RCCL.
    pub collectives: u64,
    /// `[memory]` events, of hosts and devices.
    pub memory_events: u64,
}

impl ProfileCounts {
    pub(crate) fn add(&mut self, other: Self) {
        self.events += other.events;
        self.kernels += other.kernels;
        self.collectives += other.collectives;
        self.memory_events += other.memory_events;
    }
}

/// The figures that every profile gives, whatever the verdict.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Overview {
    /// How long the trace is. Of several ranks, this is the longest.
    pub length_ns: u64,
    /// The share of the time, from 0 to 1, in which the GPUs ran no kernel and no copy. It is absent
    /// if no GPU's work was recorded.
    pub gpu_idle_share: Option<f64>,
    /// The longest driver call, or the longest operator if no call was recorded.
    pub longest_call: Option<LongestCall>,
    /// Each GPU that did any work, by rank.
    pub gpus: Vec<GpuTime>,
}

/// One call, and where it was made.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LongestCall {
    /// Its name.
    pub call: String,
    /// As [`WaitSite::operator`].
    pub operator: Option<String>,
    /// As [`WaitSite::python`].
    pub python: Option<String>,
    /// The rank that made it, if the file says.
    pub rank: Option<u32>,
    /// How long it took.
    pub duration_ns: u64,
}

/// How one GPU spent the time of its process's trace. The rest of that time went to computing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct GpuTime {
    /// The rank that drives it, if the file says.
    pub rank: Option<u32>,
    /// Its ordinal, if the file says.
    pub device: Option<u32>,
    /// How long the trace is.
    pub length_ns: u64,
    /// It ran no kernel and no copy, but for sends and receives beside which later kernels start.
    pub idle_ns: u64,
    /// It only copied to or from the host.
    pub copying_ns: u64,
    /// Its only kernels were collectives, which also wait for other ranks.
    pub communicating_ns: u64,
}

impl GpuTime {
    pub(crate) fn add(&mut self, other: Self) {
        self.length_ns = self.length_ns.saturating_add(other.length_ns);
        self.idle_ns = self.idle_ns.saturating_add(other.idle_ns);
        self.copying_ns = self.copying_ns.saturating_add(other.copying_ns);
        self.communicating_ns = self.communicating_ns.saturating_add(other.communicating_ns);
    }
}

/// Why a thread stood still.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum StallKind {
    /// It asked to wait for the whole device.
    DeviceSync,
    /// It gave memory back to the driver, which waits for the whole device.
    Free,
    /// The first launch of a kernel waited for the device, to load the kernel's module.
    LazyLoad,
    /// It read a value from the device, as `.item()` does.
    Item,
    /// It waited for a copy.
    BlockingCopy,
    /// It asked to wait for one stream or event.
    StreamSync,
    /// It allocated or registered pinned host memory.
    PinnedAlloc,
    /// Another driver call, such as an allocation, took long.
    SlowCall,
    /// Another thread's flush or pinned allocation held it up.
    HeldUp,
    /// The other ranks stood still, in a collective that this one had yet to join.
    LateRank,
    /// A library or the driver was starting, with nothing on the device to wait for.
    StartUp,
    /// The profiler waited for the device as it stopped.
    ProfilerSync,
}

impl StallKind {
    /// The name that JSON and reports use.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::DeviceSync => "device-sync",
            Self::Free => "free",
            Self::LazyLoad => "lazy-load",
            Self::Item => "item",
            Self::BlockingCopy => "blocking-copy",
            Self::StreamSync => "stream-sync",
            Self::PinnedAlloc => "pinned-alloc",
            Self::SlowCall => "slow-call",
            Self::HeldUp => "held-up",
            Self::LateRank => "late-rank",
            Self::StartUp => "start-up",
            Self::ProfilerSync => "profiler-sync",
        }
    }
}

impl Serialize for StallKind {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

/// The stalls of one kind that one place in the program caused, over all ranks.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct WaitSite {
    /// Why the thread stood still.
    pub kind: StallKind,
    /// The driver call, such as `cudaFree`.
    pub call: String,
    /// The innermost operator or annotation around the call.
    pub operator: Option<String>,
    /// The innermost Python function around the call that is not PyTorch's. If that called a function
    /// of PyTorch and no operator, this follows after ` > `.
    pub python: Option<String>,
    /// The ranks on which it happened, as far as the files say.
    pub ranks: Vec<u32>,
    /// The calls and their time.
    #[serde(flatten)]
    pub calls: CallTotal,
    /// For how long they left a GPU without a kernel or held a thread up, on the rank that lost the most.
    pub cost_ns: u64,
}

/// What one profiled process did over time. Times count from the first event of all the profiles.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ProcessTimeline {
    /// Its rank, if the file says.
    pub rank: Option<u32>,
    /// `rank 3`, or else its process number.
    pub name: String,
    /// When its first event starts.
    pub start_ns: u64,
    /// When its last event ends.
    pub end_ns: u64,
    /// Its stalls by start. Of very many, the longest are kept.
    pub stalls: Vec<Stall>,
    /// How many stalls were left out.
    pub stalls_omitted: u64,
    /// Its collectives' kernels by start. Of very many, the longest are kept.
    pub collectives: Vec<CollectiveSpan>,
    /// How many collectives were left out.
    pub collectives_omitted: u64,
    /// The work of each of its GPUs.
    pub gpus: Vec<GpuTimeline>,
}

/// When one GPU was at work, apart from collectives.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct GpuTimeline {
    /// Its ordinal, if the file says.
    pub device: Option<u32>,
    /// Its kernels, fills and copies within devices, by start.
    pub kernels: Vec<BusySpan>,
    /// Its copies to and from the host, by start.
    pub copies: Vec<BusySpan>,
}

/// Some work of a GPU that lies close together.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct BusySpan {
    /// When the first of it began.
    pub start_ns: u64,
    /// When the last of it ended.
    pub end_ns: u64,
    /// How much of that time it fills.
    pub busy_ns: u64,
}

/// A time for which a thread stood still.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Stall {
    /// When it began.
    pub start_ns: u64,
    /// How long it lasted.
    pub duration_ns: u64,
    /// What it cost, as [`WaitSite::cost_ns`] counts it.
    pub cost_ns: u64,
    /// The thread's number, as the profile spells it. It is empty for a late rank.
    pub thread: Arc<str>,
    /// The device that the thread was using, if the profile shows it.
    pub device: Option<u32>,
    /// Why it stood still.
    pub kind: StallKind,
    /// The call, and the operator or Python line behind it.
    pub label: Arc<str>,
}

/// A time for which a collective's kernel was on a device.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct CollectiveSpan {
    /// When it began.
    pub start_ns: u64,
    /// How long it lasted.
    pub duration_ns: u64,
    /// The device.
    pub device: Option<u32>,
    /// The operation, and its group or else its stream.
    pub label: Arc<str>,
}
