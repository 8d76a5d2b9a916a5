//! All that `replay` finds out, as the JSON output has it. Scripts depend on these names: add to them,
//! and change none.

use std::collections::BTreeMap;

use clearway_trace::{Cause, Layout, OriginId};
use serde::{Serialize, Serializer};

#[derive(Serialize)]
pub(crate) struct Report {
    pub(crate) schema: u32,
    /// That of the most urgent device, or of pinned memory.
    #[serde(flatten)]
    pub(crate) judgement: Judgement,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) comparison: Option<Compared>,
    pub(crate) recorded_with: Allocator,
    pub(crate) alloc_conf: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) capacity_bytes: Option<u64>,
    pub(crate) devices: Vec<Device>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) pinned: Option<Pinned>,
    pub(crate) notes: Vec<String>,
}

/// From the least urgent to the most.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Verdict {
    #[default]
    Fine,
    CannotTell,
    Wasteful,
    Leak,
    DoesNotFit,
    OutOfMemory,
}

#[derive(Clone, Default, Serialize)]
pub(crate) struct Judgement {
    pub(crate) verdict: Verdict,
    pub(crate) summary: String,
    /// What to change, first things first.
    pub(crate) advice: Vec<Advice>,
}

#[derive(Clone, Default, PartialEq, Serialize)]
pub(crate) struct Advice {
    pub(crate) text: String,
    pub(crate) setting: Option<String>,
    pub(crate) site: Option<String>,
    pub(crate) saves_bytes: Option<u64>,
}

#[derive(Serialize)]
pub(crate) struct Compared {
    pub(crate) summary: String,
    pub(crate) largest: String,
    /// The file that the rest of the report is about.
    pub(crate) shown: String,
    pub(crate) files: Vec<ComparedFile>,
    pub(crate) differences: Vec<Difference>,
}

#[derive(Serialize)]
pub(crate) struct ComparedFile {
    pub(crate) path: String,
    pub(crate) verdict: Verdict,
    pub(crate) peak_requested_bytes: u64,
    pub(crate) recorded_peak_reserved_bytes: u64,
}

#[derive(Serialize)]
pub(crate) struct Difference {
    pub(crate) site: String,
    /// At each file's peak.
    pub(crate) requested_bytes: Vec<u64>,
}

#[derive(Serialize)]
pub(crate) struct Pinned {
    #[serde(flatten)]
    pub(crate) judgement: Judgement,
    pub(crate) peak_requested_bytes: u64,
    pub(crate) peak_reserved_bytes: u64,
    pub(crate) rounding_bytes: u64,
    /// The most that it would hold without rounding, which lets fewer blocks be reused.
    #[serde(skip)]
    pub(crate) unrounded_bytes: u64,
    pub(crate) largest_at_peak: Vec<Holder>,
    pub(crate) growth: Vec<Growth>,
}

#[derive(Serialize)]
pub(crate) struct Device {
    pub(crate) device: usize,
    #[serde(flatten)]
    pub(crate) judgement: Judgement,
    pub(crate) history: &'static str,
    pub(crate) events: usize,
    pub(crate) requests: usize,
    pub(crate) peak_requested_bytes: u64,
    pub(crate) recorded_peak_reserved_bytes: u64,
    pub(crate) recorded_breakdown: Parts,
    pub(crate) model: Model,
    #[serde(serialize_with = "by_name")]
    pub(crate) policies: Vec<Replayed>,
    pub(crate) largest_at_peak: Vec<Holder>,
    pub(crate) steps: Option<Steps>,
    pub(crate) growth: Vec<Growth>,
    pub(crate) pools: Vec<Pool>,
    pub(crate) out_of_memory_count: usize,
    pub(crate) out_of_memory: Vec<OutOfMemory>,
    #[serde(skip)]
    pub(crate) recorded_layout: Layout,
    /// The line with the most bytes waiting for a stream at the peak.
    #[serde(skip)]
    pub(crate) most_waiting: Option<String>,
    /// How to record the history that is missing.
    #[serde(skip)]
    pub(crate) how_to_record: &'static str,
}

/// The replay under the recorded allocator and its settings, beside the recording.
#[derive(Serialize)]
pub(crate) struct Model {
    pub(crate) policy: Allocator,
    pub(crate) peak_reserved_bytes: Option<u64>,
    /// The most by which it fell short of the recording at any request.
    pub(crate) shortfall_bytes: u64,
    pub(crate) reproduces: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(crate) enum Allocator {
    #[serde(rename = "pytorch")]
    PyTorch,
    #[serde(rename = "pytorch-expandable")]
    Expandable,
    #[serde(rename = "clearway")]
    Clearway,
}

#[derive(Serialize)]
pub(crate) struct Replayed {
    #[serde(skip)]
    pub(crate) name: Allocator,
    pub(crate) peak_reserved_bytes: u64,
    /// With each of the file's doubts taken against the policy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) worst_case_bytes: Option<u64>,
    /// The most that it may need on a device with no limit.
    #[serde(skip)]
    pub(crate) need_bytes: Option<u64>,
    /// The inner `None` says that the file cannot decide.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) fits: Option<Option<bool>>,
    /// Why it cannot, or why the answer is no although the replay got to the end.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) reason: Option<String>,
    #[serde(rename = "fails_at", skip_serializing_if = "Option::is_none")]
    pub(crate) refusal: Option<Refusal>,
    /// The inner `None` says that no capacity fits.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) fit: Option<Option<Fit>>,
    pub(crate) breakdown: Parts,
    #[serde(skip)]
    pub(crate) reserved: Vec<(usize, u64)>,
    #[serde(skip)]
    pub(crate) layout: Layout,
}

#[derive(Serialize)]
pub(crate) struct Refusal {
    pub(crate) event: Option<usize>,
    pub(crate) request: usize,
    pub(crate) requested_bytes: u64,
    pub(crate) stream: u64,
    pub(crate) site: Option<String>,
}

#[derive(Serialize)]
pub(crate) struct Fit {
    pub(crate) capacity_bytes: u64,
    pub(crate) lower_bound_bytes: u64,
    pub(crate) larger_failure_bytes: Option<u64>,
    /// Why the run may need more than its replay.
    pub(crate) doubt: Option<String>,
}

#[derive(Serialize)]
pub(crate) struct Parts {
    pub(crate) events_done: usize,
    pub(crate) stream: u64,
    pub(crate) reserved_bytes: u64,
    pub(crate) in_use_bytes: u64,
    pub(crate) waiting_bytes: u64,
    pub(crate) rounding_bytes: u64,
    pub(crate) fragmentation_bytes: u64,
    pub(crate) stranded_bytes: u64,
    pub(crate) private_pool_bytes: u64,
    pub(crate) largest_piece_bytes: u64,
    pub(crate) stranded: Vec<Stranded>,
}

#[derive(Serialize)]
pub(crate) struct Stranded {
    pub(crate) stream: u64,
    pub(crate) bytes: u64,
}

#[derive(Clone, Serialize)]
pub(crate) struct Holder {
    pub(crate) site: Option<String>,
    pub(crate) count: u64,
    pub(crate) requested_bytes: u64,
    pub(crate) largest_bytes: u64,
    pub(crate) labels: Vec<LabelTotal>,
    pub(crate) callers: Vec<Callers>,
    #[serde(skip)]
    pub(crate) origin: Option<OriginId>,
}

#[derive(Clone, Serialize)]
pub(crate) struct LabelTotal {
    pub(crate) label: String,
    pub(crate) requested_bytes: u64,
}

#[derive(Clone, Serialize)]
pub(crate) struct Callers {
    pub(crate) frames: Vec<String>,
    pub(crate) requested_bytes: u64,
}

#[derive(Serialize)]
pub(crate) struct Steps {
    pub(crate) count: usize,
    pub(crate) marker: Option<String>,
    #[serde(skip)]
    pub(crate) starts: Vec<usize>,
    #[serde(skip)]
    pub(crate) are_enough: bool,
}

#[derive(Clone, Serialize)]
pub(crate) struct Growth {
    pub(crate) site: String,
    pub(crate) bytes_per_step: u64,
    pub(crate) steps: usize,
    pub(crate) total_bytes: u64,
    /// Whether the program marked these steps. Otherwise they are the rounds of some loop.
    pub(crate) is_marked: bool,
    /// The blocks that it added of late.
    pub(crate) added: Holder,
}

#[derive(Serialize)]
pub(crate) struct Pool {
    pub(crate) id: [u64; 2],
    pub(crate) graphs: usize,
    pub(crate) site: Option<String>,
    pub(crate) peak_requested_bytes: u64,
    pub(crate) peak_reserved_bytes: u64,
    /// What it had cached at the last failure, or else at the peak.
    pub(crate) idle_bytes: u64,
    /// The most that the device held while the pool was still in use.
    #[serde(skip)]
    pub(crate) device_peak_bytes: u64,
}

#[derive(Serialize)]
pub(crate) struct OutOfMemory {
    pub(crate) event: usize,
    pub(crate) cause: &'static str,
    pub(crate) requested_bytes: u64,
    pub(crate) site: Option<String>,
    /// Whether no request follows it, so that it seems to have ended the run.
    pub(crate) is_final: bool,
    /// The line of the block that it needed, which was waiting for a stream.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) waiting_site: Option<String>,
    pub(crate) device_free_bytes: u64,
    pub(crate) breakdown: Parts,
    /// For the last failure: whether each policy grants the request on that device.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) granted: Option<BTreeMap<Allocator, bool>>,
    #[serde(skip)]
    pub(crate) verdict: Cause,
}

fn by_name<S: Serializer>(policies: &[Replayed], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(policies.iter().map(|policy| (policy.name, policy)))
}

impl Verdict {
    pub(crate) const ALL: [Self; 6] =
        [Self::Fine, Self::CannotTell, Self::Wasteful, Self::Leak, Self::DoesNotFit, Self::OutOfMemory];
}

impl Allocator {
    /// What people read in place of its name.
    pub(crate) fn title(self) -> &'static str {
        match self {
            Self::PyTorch => "PyTorch",
            Self::Expandable => "Expandable",
            Self::Clearway => "Clearway",
        }
    }
}

impl Report {
    /// Orders the reports of a job's ranks.
    pub(crate) fn urgency(&self) -> (Option<Verdict>, u64) {
        let fault = Some(self.judgement.verdict).filter(|&verdict| verdict >= Verdict::Leak);
        (fault, self.devices.iter().map(|device| device.peak_requested_bytes).sum())
    }
}

impl Device {
    pub(crate) fn policy(&self, name: Allocator) -> &Replayed {
        &self.policies[name as usize]
    }

    /// What the recorded allocator reserved beyond its model.
    pub(crate) fn unexplained_bytes(&self) -> u64 {
        if self.model.reproduces { 0 } else { self.model.shortfall_bytes }
    }

    /// The failure that seems to have ended the recorded run.
    pub(crate) fn final_failure(&self) -> Option<&OutOfMemory> {
        self.out_of_memory.last().filter(|failure| failure.is_final)
    }
}

impl Replayed {
    /// Its worst case, if that is over 2% more than its peak.
    pub(crate) fn notable_worst_case(&self) -> Option<u64> {
        self.worst_case_bytes
            .filter(|&bytes| bytes > self.peak_reserved_bytes + self.peak_reserved_bytes / 50)
    }
}

impl OutOfMemory {
    /// What no allocator could have found.
    pub(crate) fn shortfall_bytes(&self) -> u64 {
        let unused_bytes = self.breakdown.reserved_bytes - self.breakdown.in_use_bytes;
        self.requested_bytes.saturating_sub(unused_bytes.saturating_add(self.device_free_bytes))
    }
}
