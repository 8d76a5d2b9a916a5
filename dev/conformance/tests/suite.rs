//! The conformance suite on every backend that runs without a GPU.

use clearway_conformance::{Need, cases, with_cases};
use clearway_driver::Backend;
use clearway_driver::host::{Host, HostConfig};
use clearway_testkit::StandIn;

type Run = fn(&dyn Backend);

fn run(backend: &dyn Backend, needs: &[Need], case: Run) {
    assert!(needs.iter().all(|need| need.is_met_by(backend)), "the backend lacks one of {needs:?}");
    case(backend);
}

fn on_host(seed: Option<u64>, queues: Option<usize>, needs: &[Need], case: Run) {
    let host = Host::new(HostConfig { devices: 2, capacity_bytes: Some(1 << 30), seed, queues }).unwrap();
    run(&host, needs, case);
    for ordinal in (0..2).filter(|&ordinal| host.open(ordinal).unwrap().fault().is_none()) {
        let n = host.counters(ordinal);
        let live = [n.bytes_in_use, n.live_streams, n.live_events, n.live_mappings, n.live_graphs];
        assert_eq!(live, [0; 5], "a leak");
    }
}

fn host(needs: &[Need], case: Run) {
    on_host(None, None, needs, case);
}

fn seeded_host(needs: &[Need], case: Run) {
    (0..3).for_each(|seed| on_host(Some(seed), None, needs, case));
}

fn host_with_shared_queues(needs: &[Need], case: Run) {
    for (seed, queues) in [(None, 1), (None, 2), (Some(3), 2)] {
        on_host(seed, Some(queues), needs, case);
    }
}

fn cuda_on_the_stand_in(needs: &[Need], case: Run) {
    on_stand_in(&StandIn::new(), needs, case);
}

fn hip_on_the_stand_in(needs: &[Need], case: Run) {
    on_stand_in(&StandIn::hip(), needs, case);
}

#[test]
fn only_rocm_7_0_is_spared_the_cases_that_capture_a_host_function() {
    for (version, is_met) in [(60443484, true), (70051831, false), (70125424, true)] {
        let stand_in = StandIn::hip();
        stand_in.set_hip_version(version);
        assert_eq!(Need::CapturedHostFunctions.is_met_by(&*stand_in.backend()), is_met, "{version}");
    }
}

fn on_stand_in(stand_in: &StandIn, needs: &[Need], case: Run) {
    let backend = stand_in.backend();
    run(&*backend, needs, case);
    for ordinal in (0..2).filter(|&ordinal| backend.open(ordinal).unwrap().fault().is_none()) {
        let live = ["bytes_in_use", "live_graphs"].map(|name| stand_in.counter(ordinal, name));
        assert_eq!(live, [0; 2], "a leak");
    }
}

macro_rules! tests {
    ($backend:ident $($module:ident::$name:ident [$($need:ident)*];)*) => {
        mod $backend {
            $(#[test]
            fn $name() {
                super::$backend(&[$(super::Need::$need),*], super::cases::$module::$name);
            })*
        }
    };
}

macro_rules! suites {
    (always { $($always:tt)* } not_on_hip { $($not_on_hip:tt)* } independent { $($independent:tt)* }) => {
        tests! { host $($always)* $($not_on_hip)* $($independent)* }
        tests! { seeded_host $($always)* $($not_on_hip)* $($independent)* }
        tests! { host_with_shared_queues $($always)* $($not_on_hip)* }
        tests! { cuda_on_the_stand_in $($always)* $($not_on_hip)* $($independent)* }
        tests! { hip_on_the_stand_in $($always)* $($independent)* }
    };
}

with_cases!(suites);
