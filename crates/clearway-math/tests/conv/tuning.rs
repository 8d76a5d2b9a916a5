//! Convolutions on the tuner.

use clearway::Backend;
use clearway::tune::{self, Mode, Source};
use clearway_math::conv::{Conv2d, Key, Layout, Pass};
use clearway_math::f16;
use clearway_testkit::library_waits;

use crate::rig::{BACKENDS, GPUS, Layer, hold, on, on_with, searching};

fn key(pass: Pass) -> Key<f32> {
    Key::new(&Layer::conv(), pass).unwrap()
}

#[test]
fn first_call_searches_and_releases_nothing_and_the_second_makes_no_trial() {
    searching(&BACKENDS, |rig| {
        let mut layer = Layer::new(&rig.stream, 2.0);
        rig.convolver.warm_up(1).unwrap();
        rig.stream.synchronize().unwrap();
        layer.forward(rig, &rig.stream).unwrap();
        layer.check(&rig.stream);
        let searched = rig.device.tuning_stats();
        assert_eq!((searched.searches, searched.skipped), (1, 0));
        layer.forward(rig, &rig.stream).unwrap();
        layer.check(&rig.stream);
        assert_eq!(rig.device.tuning_stats(), searched);
        assert_eq!(rig.device.stats().reserved_bytes.all.removed, 0);
    });
}

#[test]
fn search_does_not_wait_for_the_callers_queued_work() {
    searching(&BACKENDS, |rig| {
        rig.convolver.warm_up(1).unwrap();
        let (waits, _gate) = (library_waits(&rig.device), hold(&rig.stream));
        let source = rig.stream.tune(&key(Pass::BackwardFilter)).unwrap().source();
        // MIOpen would have to load kernels, and that waits for the device.
        assert_eq!(source, if rig.backend == Backend::Hip { Source::Provisional } else { Source::Search });
        assert_eq!(library_waits(&rig.device), waits);
    });
}

#[test]
fn algorithms_that_fail_on_trial_are_not_chosen() {
    searching(&GPUS, |rig| {
        rig.convolver.warm_up(1).unwrap();
        rig.library().set_faults(0, 0b101);
        let choice = rig.stream.tune(&key(Pass::Forward)).unwrap();
        assert!(choice.name().starts_with("gemm") && choice.source() == Source::Search, "{choice:?}");
    });
}

#[test]
fn algorithm_whose_workspace_cannot_be_sized_is_left_out_and_the_cause_is_told_if_all_are() {
    on(&GPUS, |rig| {
        let list = || rig.convolver.algorithms::<f32>(&rig.stream, &Layer::conv(), Pass::Forward);
        rig.library().set_faults(0, 0b100 << 3);
        assert_eq!(list().unwrap().len(), 2);
        rig.library().set_faults(0, 0b111 << 3);
        let error = list().unwrap_err().to_string();
        assert!(error.contains("WorkspaceSize failed"), "{error}");
    });
}

#[test]
fn deterministic_mode_leaves_out_what_the_library_does_not_vouch_for() {
    on_with(
        &GPUS,
        |builder| builder.tuning(Mode::Deterministic),
        |rig| {
            let listed =
                rig.convolver.algorithms::<f32>(&rig.stream, &Layer::conv(), Pass::BackwardData).unwrap();
            assert_eq!(Vec::from_iter(listed.iter().map(|one| one.is_deterministic())), [false, true, true]);
            assert_eq!(rig.stream.tune(&key(Pass::BackwardData)).unwrap().algorithm(), &listed[1]);
            assert_eq!(rig.counter("runs"), 0);
        },
    );
}

#[test]
fn cudnn_offers_tensor_cores_for_16_bits_only() {
    on(&[Backend::Cuda], |rig| {
        let wide = tune::candidates(&rig.stream, &key(Pass::Forward)).unwrap();
        assert_eq!(wide, ["winograd-nonfused", "gemm", "implicit-gemm"]);
        let narrow =
            tune::candidates(&rig.stream, &Key::<f16>::new(&Layer::conv(), Pass::Forward).unwrap()).unwrap();
        assert_eq!(narrow[2..4], ["gemm-tensor-op", "gemm"]);
    });
}

#[test]
fn imposed_algorithm_serves_later_calls() {
    searching(&[Backend::Host], |rig| {
        let mut layer = Layer::new(&rig.stream, 2.0);
        let bytes = tune::impose(&rig.stream, &key(Pass::Forward), "winograd-4x4").unwrap().workspace_bytes();
        let before = rig.device.stats().requested_bytes.all.added;
        layer.forward(rig, &rig.stream).unwrap();
        assert_eq!(
            (rig.device.stats().requested_bytes.all.added - before, rig.device.tuning_stats().trials),
            (bytes, 0)
        );
        layer.check(&rig.stream);
    });
}

#[test]
fn keys_that_differ_in_anything_are_stored_apart() {
    use clearway::tune::Operation;

    let conv = Conv2d::new([1, 2, 8, 8], [2, 2, 3, 3]);
    let convs = [
        conv,
        conv.stride([2, 1]),
        conv.stride([1, 2]),
        conv.padding([1, 1]),
        conv.dilation([1, 2]),
        conv.layout(Layout::Nhwc),
        Conv2d::new([1, 2, 8, 8], [2, 1, 3, 3]).groups(2),
    ];
    let keys = Vec::from_iter(
        convs.iter().flat_map(|conv| crate::rig::PASSES.map(|pass| Key::<f32>::new(conv, pass).unwrap())),
    );
    for (at, key) in keys.iter().enumerate() {
        assert!(keys[..at].iter().all(|other| other != key && other.describe() != key.describe()), "{key:?}");
    }
    assert_eq!(
        Key::<f16>::new(&convs[1], Pass::Forward).unwrap().describe(),
        "forward f16 1x2x8x8 by 2x2x3x3, stride 2x1, NCHW"
    );
}
