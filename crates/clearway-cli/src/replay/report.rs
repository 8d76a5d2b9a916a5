//! All that `replay` finds out, as the JSON output has it. Scripts depend on these names: add to them,
//! and change none.

use std::collections::BTreeMap;

use clearway_trace::Layout;
use serde::{Serialize, Serializer};

#[derive(Serialize)]
pub(super) struct Report {
    pub(super) schema: u32,
    pub(super) recorded_with: &'static str,
    pub(super) alloc_conf: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) capacity_bytes: Option<u64>,
    pub(super) devices: Vec<Device>,
    pub(super) notes: Vec<&'static str>,
}

#[derive(Serialize)]
pub(super) struct Device {
    pub(super) device: usize,
    pub(super) history: &'static str,
    pub(super) events: usize,
    pub(super) requests: usize,
    pub(super) peak_requested_bytes: u64,
    pub(super) recorded_peak_reserved_bytes: u64,
    pub(super) recorded_breakdown: Parts,
    #[serde(serialize_with = "by_name")]
    pub(super) policies: Vec<Replayed>,
    pub(super) largest_at_peak: Vec<Holder>,
    pub(super) out_of_memory_count: usize,
    pub(super) out_of_memory: Vec<OutOfMemory>,
    #[serde(skip)]
    pub(super) recorded_layout: Layout,
}

#[derive(Serialize)]
pub(super) struct Replayed {
    #[serde(skip)]
    pub(super) name: &'static str,
    pub(super) peak_reserved_bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) fits: Option<bool>,
    #[serde(rename = "fails_at", skip_serializing_if = "Option::is_none")]
    pub(super) refusal: Option<Refusal>,
    /// The inner `None` says that no capacity fits.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) fit: Option<Option<Fit>>,
    pub(super) breakdown: Parts,
    #[serde(skip)]
    pub(super) reserved: Vec<(usize, u64)>,
    #[serde(skip)]
    pub(super) layout: Layout,
}

#[derive(Serialize)]
pub(super) struct Refusal {
    pub(super) event: Option<usize>,
    pub(super) request: usize,
    pub(super) requested_bytes: u64,
    pub(super) stream: u64,
    pub(super) site: Option<String>,
}

#[derive(Serialize)]
pub(super) struct Fit {
    pub(super) capacity_bytes: u64,
    pub(super) lower_bound_bytes: u64,
    pub(super) larger_failure_bytes: Option<u64>,
}

#[derive(Serialize)]
pub(super) struct Parts {
    pub(super) events_done: usize,
    pub(super) stream: u64,
    pub(super) reserved_bytes: u64,
    pub(super) in_use_bytes: u64,
    pub(super) waiting_bytes: u64,
    pub(super) rounding_bytes: u64,
    pub(super) fragmentation_bytes: u64,
    pub(super) stranded_bytes: u64,
    pub(super) private_pool_bytes: u64,
    pub(super) largest_piece_bytes: u64,
    pub(super) stranded: Vec<Stranded>,
}

#[derive(Serialize)]
pub(super) struct Stranded {
    pub(super) stream: u64,
    pub(super) bytes: u64,
}

#[derive(Serialize)]
pub(super) struct Holder {
    pub(super) site: Option<String>,
    pub(super) count: u64,
    pub(super) requested_bytes: u64,
    pub(super) largest_bytes: u64,
}

#[derive(Serialize)]
pub(super) struct OutOfMemory {
    pub(super) event: usize,
    pub(super) cause: &'static str,
    pub(super) requested_bytes: u64,
    pub(super) site: Option<String>,
    pub(super) device_free_bytes: u64,
    pub(super) breakdown: Parts,
    /// For the last failure: whether each policy grants the request on that device.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) granted: Option<BTreeMap<&'static str, bool>>,
    #[serde(skip)]
    pub(super) verdict: clearway_trace::Cause,
}

fn by_name<S: Serializer>(policies: &[Replayed], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(policies.iter().map(|policy| (policy.name, policy)))
}

/// What people read in place of a policy's name.
pub(super) fn title(name: &str) -> &'static str {
    match name {
        "pytorch" => "PyTorch",
        "pytorch-expandable" => "Expandable",
        _ => "Clearway",
    }
}
