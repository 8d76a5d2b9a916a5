//! A search stays within its memory and its time, whatever the library offers.

use std::time::Duration;

use clearway::Builder;
use clearway::tune::{self, Source};
use clearway_testkit::eventually;

use crate::rig::{GPUS, Layer, Rig, on_with, searching};

const MIB: u64 = 1 << 20;

/// The choice of a search that has ended. One is put off while MIOpen finds the device busy.
fn searched(rig: &Rig) -> String {
    eventually("the search ends", || rig.stream.tune(&Layer::key()).unwrap().source() == Source::Search);
    rig.stream.tune(&Layer::key()).unwrap().name().to_owned()
}

fn computes_and_has_released_nothing(rig: &Rig) {
    let mut layer = Layer::new(&rig.stream, 2.0);
    layer.forward(rig, &rig.stream).unwrap();
    layer.check(&rig.stream);
    assert_eq!(rig.device.stats().reserved_bytes.all.removed, 0);
}

#[test]
fn of_workspaces_of_0_200_mib_and_8_gib_the_one_over_the_limit_is_never_allocated() {
    let limited = |builder: Builder| builder.tuning_memory(512 * MIB);
    on_with(&GPUS, limited, |rig| {
        rig.library().set_extra_workspace(1, 200 * MIB);
        rig.library().set_extra_workspace(2, 8192 * MIB);
        let allowed = tune::candidates(&rig.stream, &Layer::key()).unwrap();
        assert!(
            allowed.len() == 2 && allowed.iter().all(|name| !name.starts_with("winograd")),
            "{allowed:?}"
        );
        assert!(allowed.contains(&searched(rig)));
        assert_eq!(rig.device.stats().requested_bytes.all.peak / MIB, 200);
        computes_and_has_released_nothing(rig);
    });
}

#[test]
fn algorithm_that_does_not_fit_and_one_that_fails_are_skipped_and_later_work_runs() {
    searching(&GPUS, |rig| {
        rig.device.set_memory_limit(Some(128 * MIB));
        let _held = rig.stream.zeros::<u8>(16 * MIB as usize).unwrap();
        rig.library().set_extra_workspace(2, 120 * MIB);
        rig.library().set_faults(0, 0b001);
        assert!(searched(rig).starts_with("gemm"));
        assert_eq!(rig.device.tuning_stats().skipped, 2);
        computes_and_has_released_nothing(rig);
    });
}

#[test]
fn trial_that_outlasts_the_deadline_gives_a_provisional_choice_and_a_later_call_searches_on() {
    let hurried = |builder: Builder| builder.tuning_time(Duration::from_millis(50));
    on_with(&GPUS, hurried, |rig| {
        let first = Layer::hungriest(rig);
        rig.convolver.warm_up(1).unwrap();
        rig.library().while_stuck(|| {
            eventually("a trial is abandoned", || {
                let choice = rig.stream.tune(&Layer::key()).unwrap();
                assert_eq!((choice.source(), choice.algorithm()), (Source::Provisional, &first));
                rig.counter("runs") > 0
            });
            assert_eq!(rig.counter("runs"), 1);
        });
        searched(rig);
        computes_and_has_released_nothing(rig);
    });
}
