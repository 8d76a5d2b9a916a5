//! The models of PyTorch, capacities and the search for the smallest. `tests/python/replay_models.py`
//! compares the models with the real allocator.

use clearway::Runtime;
use clearway_trace::{Outcome, Policy, PyTorchOptions, Snapshot, Workload};
use fastrand::Rng;
use serde_json::{Value, json};

use crate::alloc_and_free;
use crate::support::{MIB, event, pickle, segment, snapshot};

pub(crate) fn read(snapshot: &Value) -> Snapshot {
    Snapshot::read(&pickle(snapshot)[..]).unwrap()
}

pub(crate) fn policies(options: &PyTorchOptions) -> [Policy; 3] {
    let clearway = Policy::Clearway(Box::new(Runtime::builder()));
    [Policy::PyTorch(options.clone()), Policy::PyTorchExpandable(options.clone()), clearway]
}

fn outcomes(snapshot: &Value, capacity_bytes: Option<u64>) -> [Outcome; 3] {
    let snapshot = read(snapshot);
    let workload = Workload::new(&snapshot.devices()[0]).unwrap();
    policies(snapshot.options()).map(|policy| workload.replay(&policy, capacity_bytes).unwrap())
}

fn peaks_mib(snapshot: &Value, capacity_bytes: Option<u64>) -> [u64; 3] {
    outcomes(snapshot, capacity_bytes).map(|outcome| outcome.peak_reserved_bytes / MIB)
}

pub(crate) fn random_history(seed: u64) -> Value {
    let mut rng = Rng::with_seed(seed);
    let (mut trace, mut live) = (Vec::new(), Vec::new());
    for address in 1..120 {
        let size_bits = rng.u32(18..27);
        let (size, stream) = (rng.u64(1..1 << size_bits), u64::from(rng.u8(..4) == 0));
        live.push((address, size, stream));
        trace.push(event("alloc", address, size, stream));
        while !live.is_empty() && (address == 119 || rng.u8(..20) < 9) {
            let (address, size, stream) = live.swap_remove(rng.usize(..live.len()));
            trace.push(event("free_completed", address, size, stream));
        }
    }
    snapshot(&[], &[&trace])
}

#[test]
fn models_follow_the_settings_in_the_snapshot() {
    let mut file = snapshot(&[], &[&[alloc_and_free(70 * MIB, 0), alloc_and_free(33 * MIB, 0)].concat()]);
    assert_eq!(peaks_mib(&file, None)[0], 70);
    file["allocator_settings"] = json!({"max_split_size": 64 * MIB});
    assert_eq!(peaks_mib(&file, None)[0], 70 + 34);
    file["allocator_settings"]["roundup_power2_divisions"] = json!({"32": 2, "64": 4});
    assert_eq!(peaks_mib(&file, None)[0], 80 + 48);
    file["allocator_settings"] =
        json!({"max_split_size": 1, "roundup_power2_divisions": {"64": 3}, "PYTORCH_CUDA_ALLOC_CONF": "[,:"});
    assert_eq!(read(&file).options(), &PyTorchOptions::default());
}

#[test]
fn options_read_back_what_they_print() {
    let text = "max_split_size_mb: 64, pinned_reserve_segment_size_mb:1, roundup_power2_divisions:[4:2, >:8]";
    let options = PyTorchOptions::default().with(text).unwrap();
    assert!(
        options.to_string().starts_with("max_split_size_mb:64,roundup_power2_divisions:[1:2,2:2,4:2,8:8,")
    );
    assert_eq!(PyTorchOptions::default().with(&options.to_string()), Ok(options));
}

#[test]
fn full_device_makes_every_policy_give_up_another_streams_cache() {
    let file = snapshot(&[], &[&[alloc_and_free(100 * MIB, 0), alloc_and_free(120 * MIB, 1)].concat()]);
    assert_eq!(peaks_mib(&file, None)[..2], [220, 220]);
    assert!(outcomes(&file, Some(120 * MIB)).iter().all(|outcome| outcome.refusal.is_none()));
    for outcome in outcomes(&file, Some(118 * MIB)) {
        let refusal = outcome.refusal.unwrap();
        assert_eq!((refusal.event, refusal.request, refusal.stream), (Some(2), 2, 1));
    }
}

#[test]
fn cache_is_emptied_where_the_program_did_but_not_where_another_device_was_full() {
    let cycle = |address, bytes| {
        ["segment_alloc", "alloc", "free_completed", "segment_free"]
            .map(|action| event(action, address, bytes, 0))
    };
    let ends = |second_bytes| {
        let trace = [cycle(0, 100 * MIB), cycle(1 << 30, second_bytes)].concat();
        let file = snapshot(&[segment(0, 1 << 30, second_bytes, 0, &[])], &[&trace[..7]]);
        [None, Some(1 << 40)]
            .map(|capacity| outcomes(&file, capacity).map(|each| each.reserved.last().unwrap().1 / MIB))
    };
    // The released segment would have served 40 MiB, so nothing forced its release.
    assert_eq!(ends(40 * MIB), [[40, 40, 40]; 2]);
    assert_eq!(ends(120 * MIB).map(|ends| ends[0]), [120, 220]);
}

#[test]
fn private_pool_shares_no_cache_with_its_stream() {
    let trace = [alloc_and_free(40 * MIB, 0).to_vec(), vec![event("alloc", 1 << 30, 40 * MIB, 0)]].concat();
    let mut file = snapshot(&[segment(0, 1 << 30, 40 * MIB, 0, &[40 * MIB])], &[&trace]);
    assert_eq!(peaks_mib(&file, None)[..2], [40, 40]);
    file["segments"][0]["segment_pool_id"] = json!([0, 1]);
    assert_eq!(peaks_mib(&file, None)[..2], [80, 80]);
}

#[test]
fn search_finds_what_trying_every_capacity_finds() {
    let mut larger_failures = 0;
    for seed in 0..25 {
        let snapshot = read(&random_history(seed));
        let workload = Workload::new(&snapshot.devices()[0]).unwrap();
        for policy in &policies(snapshot.options())[..2] {
            let fits = |bytes| workload.replay(policy, Some(bytes)).unwrap().refusal.is_none();
            let fit = workload.fit(policy).unwrap().unwrap();
            let smallest = (1..).map(|granules| granules * 2 * MIB).find(|&bytes| fits(bytes)).unwrap();
            assert_eq!([fit.capacity_bytes, fit.lower_bound_bytes], [smallest; 2], "seed {seed}");
            if let Some(bytes) = fit.larger_failure_bytes {
                assert!(bytes > smallest && !fits(bytes), "seed {seed}");
                larger_failures += 1;
            }
        }
    }
    assert!(larger_failures > 0, "no history fitted one capacity and failed a larger one");
}

#[test]
fn search_finds_nothing_under_a_limit_that_is_too_low() {
    let snapshot = read(&snapshot(&[], &[&alloc_and_free(100 * MIB, 0)]));
    let policy = Policy::Clearway(Box::new(Runtime::builder().memory_limit(50 * MIB)));
    assert_eq!(Workload::new(&snapshot.devices()[0]).unwrap().fit(&policy).unwrap(), None);
}
