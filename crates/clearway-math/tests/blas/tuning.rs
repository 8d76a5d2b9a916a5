//! The choice among BLAS, Lt's algorithms and padding.

use clearway::tune::{self, Mode, Source};
use clearway_math::{Activation, Blas, Element, Epilogue, Gemm, bf16, f16};
use clearway_testkit::{BlasVendor, eventually};

use crate::rig::{MIB, RELEASES, Rig, everywhere, everywhere_with, hold, on_gpus};

/// Microseconds: far more than a loaded machine adds to a product.
const SLOW: i32 = 40_000;

fn plain(blas: &Blas, gemm: &Gemm) -> impl tune::Operation<Error = clearway_math::Error> + use<> {
    blas.operation::<f32>(gemm, Epilogue::new()).unwrap()
}

/// Multiplies ones, and checks that each sum is `k`.
fn multiply(blas: &Blas, stream: &clearway::Stream, [m, n, k]: [usize; 3]) {
    let [a, b, mut c] = [m * k, k * n, m * n].map(|len| stream.upload(&vec![1.0f32; len]).unwrap());
    blas.gemm(stream, &Gemm::new(m, n, k), &a, &b, &mut c).unwrap();
    assert_eq!(stream.download(&c).unwrap(), vec![k as f32; m * n]);
}

/// Every sum is exact, so all ways must agree to the bit, in the gaps between C's rows too.
fn check_every_way<T: Element + PartialEq>(rig: &Rig, seed: u64, least: usize, narrow: fn(f32) -> T) {
    let (stream, mut random) = (rig.stream(), fastrand::Rng::with_seed(seed));
    let mut sizes = [(); 3].map(|()| least + random.usize(..2) * random.usize(..8));
    sizes[seed as usize % 3] |= 1;
    let ([m, n, k], [ta, tb], batch) = (sizes, [random.bool(), random.bool()], 1 + seed as usize % 2);
    let stored = [if ta { (k, m) } else { (m, k) }, if tb { (n, k) } else { (k, n) }, (m, n)];
    let leading = stored.map(|(_, columns)| columns + random.usize(..3));
    let lengths = [0, 1, 2].map(|at| stored[at].0 * leading[at] + random.usize(..5));
    let gemm = Gemm::new(m, n, k)
        .transpose_a(ta)
        .transpose_b(tb)
        .alpha(0.5)
        .beta(random.choice([0.0, 2.0]).unwrap());
    let gemm = gemm.leading_dimensions(leading[0], leading[1], leading[2]).batch(batch);
    let gemm = gemm.strides(lengths[0], lengths[1] * random.usize(..2), lengths[2]);
    let data = [batch * lengths[0], batch * lengths[1], batch * lengths[2], n];
    let data = data.map(|len| (0..len).map(|_| narrow(random.i8(-2..=2).into())).collect::<Vec<_>>());
    let [a, b, _, bias] = data.each_ref().map(|values| stream.upload(values).unwrap());
    let is_f64_on_rocm = rig.is_rocm() && size_of::<T>() == 8;
    let has_epilogue = random.bool() && !is_f64_on_rocm;
    let epilogue =
        if has_epilogue { Epilogue::new().bias(&bias).activation(Activation::Relu) } else { Epilogue::new() };
    let result = |blas: &Blas| {
        let mut c = stream.upload(&data[2]).unwrap();
        blas.matmul(&stream, &gemm, &a, &b, &mut c, epilogue).unwrap();
        stream.download(&c).unwrap()
    };
    let (expected, operation) = (result(&rig.blas), rig.blas.operation(&gemm, epilogue).unwrap());
    let names = tune::candidates(&stream, &operation).unwrap();
    assert_eq!(names.iter().any(|name| name.starts_with("padded")), !is_f64_on_rocm, "{gemm:?}: {names:?}");
    for name in names {
        tune::impose(&stream, &operation, &name).unwrap();
        let tracker = rig.device.track();
        assert!(result(&rig.blas.clone().tuned()) == expected, "{name}: {gemm:?}");
        let copies =
            tracker.report().categories.get(&clearway::Category::Workspace).copied().unwrap_or_default();
        assert_eq!(copies.peak_bytes > copies.current_bytes, name.starts_with("padded"), "{name}: {gemm:?}");
    }
}

#[test]
fn padded_products_and_each_of_lts_algorithms_match_the_plain_product() {
    everywhere(|rig| {
        (0..12).for_each(|seed| check_every_way(rig, seed, 24, |value| value));
        (0..3).for_each(|seed| check_every_way(rig, seed, 24, f64::from));
        check_every_way(rig, 2, 96, f16::from_f32);
        check_every_way(rig, 4, 96, bf16::from_f32);
    });
}

#[test]
fn the_fastest_algorithm_is_found_once_and_then_used() {
    on_gpus(|rig| {
        let (blas, stream) = (rig.blas.clone().tuned(), rig.stream());
        blas.warm_up(2).unwrap();
        rig.vendor().library.set_delays(4, SLOW, 0);
        let operation = plain(&blas, &Gemm::new(8, 8, 8));
        assert_eq!(tune::candidates(&stream, &operation).unwrap(), ["blas", "lt-0", "lt-1", "lt-2"]);
        assert_eq!(stream.tune(&operation).unwrap().name(), "lt-2");
        let (trials, matmuls) = (rig.device.tuning_stats().trials, rig.counter("matmuls"));
        multiply(&blas, &stream, [8; 3]);
        assert_eq!((rig.counter("algorithm"), rig.counter("matmuls")), (3, matmuls + 1));
        assert_eq!(rig.device.tuning_stats().trials, trials);
    });
}

#[test]
fn padding_is_chosen_where_aligned_sizes_are_faster_with_the_copies_counted() {
    Rig::on(BlasVendor::Cuda).run(|rig| {
        let (blas, stream) = (rig.blas.clone().tuned(), rig.stream());
        blas.warm_up(1).unwrap();
        rig.vendor().library.set_delays(0, 0, SLOW);
        multiply(&blas, &stream, [25, 27, 29]);
        assert!(stream.tune(&plain(&blas, &Gemm::new(25, 27, 29))).unwrap().name().starts_with("padded"));
        assert!(rig.counter("copies") > 3 * 4, "the trials copy too");
    });
}

#[test]
fn only_a_compute_bound_product_with_unaligned_sizes_is_tried_padded() {
    let rig = Rig::new(None, |builder| builder);
    let count = |[m, n, k]: [usize; 3]| {
        tune::candidates(&rig.stream(), &plain(&rig.blas, &Gemm::new(m, n, k))).unwrap().len()
    };
    assert_eq!([[64, 64, 64], [4097, 3, 4097], [1, 4097, 4097], [64, 64, 63]].map(count), [1, 1, 1, 2]);
}

#[test]
fn an_untuned_product_and_tuning_that_is_off_time_nothing() {
    for (mode, is_tuned) in [(Mode::Search, false), (Mode::Off, true), (Mode::Deterministic, true)] {
        Rig::new(Some(BlasVendor::Cuda), |builder| builder.tuning(mode)).run(|rig| {
            multiply(
                &if is_tuned { rig.blas.clone().tuned() } else { rig.blas.clone() },
                &rig.stream(),
                [25, 27, 29],
            );
            assert_eq!((rig.counter("gemms"), rig.counter("matmuls"), rig.counter("copies")), (1, 0, 0));
        });
    }
}

#[test]
fn a_padded_product_can_be_captured_and_is_plain_where_its_copies_do_not_fit() {
    everywhere_with(
        |builder| builder.oom_wait(std::time::Duration::ZERO),
        |rig| {
            let (blas, stream, gemm) = (rig.blas.clone().tuned(), rig.stream(), Gemm::new(25, 27, 29));
            blas.warm_up(2).unwrap();
            tune::impose(&stream, &plain(&blas, &gemm), "padded-blas").unwrap();
            let [a, b, mut c] =
                [25 * 29, 29 * 27, 25 * 27].map(|len| stream.upload(&vec![1.0f32; len]).unwrap());
            let (graph, ()) =
                rig.device.capture(|stream| Ok(blas.gemm(stream, &gemm.beta(0.0), &a, &b, &mut c)?)).unwrap();
            graph.launch(&stream).unwrap();
            assert_eq!(stream.download(&c).unwrap(), [29.0; 25 * 27]);
        },
    );
    Rig::new(None, |builder| builder.oom_wait(std::time::Duration::ZERO)).run(|rig| {
        let (blas, stream, gemm) = (rig.blas.clone().tuned(), rig.stream(), Gemm::new(25, 27, 200_001));
        blas.set_workspace_bytes(0);
        tune::impose(&stream, &plain(&blas, &gemm), "padded-blas").unwrap();
        rig.device.set_memory_limit(Some(56 * MIB));
        multiply(&blas, &stream, [25, 27, 200_001]);
        assert_eq!(rig.device.stats().out_of_memory_errors, 1);
    });
}

#[test]
fn tuning_creates_no_handle_while_the_device_is_busy() {
    Rig::on(BlasVendor::Rocm).run(|rig| {
        let (blas, stream) = (rig.blas.clone().tuned(), rig.stream());
        rig.blas.warm_up(1).unwrap();
        let (gate, operation) = (hold(&stream), plain(&blas, &Gemm::new(8, 8, 8)));
        let (a, mut c) = (stream.zeros::<f32>(64).unwrap(), stream.zeros(64).unwrap());
        rig.blas.gemm(&stream, &Gemm::new(8, 8, 8), &a, &a, &mut c).unwrap();
        assert!(stream.tune(&operation).unwrap().is_provisional());
        assert_eq!(rig.counter("creates"), 2);
        drop(gate);
        eventually("it is tuned", || !stream.tune(&operation).unwrap().is_provisional());
    });
}

/// A trial that outlasts the deadline keeps its handle, and the caller would then wait to create another.
#[test]
fn on_rocm_trials_leave_the_callers_handles_alone_and_a_tuned_warm_up_makes_their_own() {
    Rig::on(BlasVendor::Rocm).run(|rig| {
        let (blas, stream, busy) = (rig.blas.clone().tuned(), rig.stream(), rig.stream());
        let operation = plain(&blas, &Gemm::new(8, 8, 8));
        rig.blas.warm_up(1).unwrap();
        let gate = hold(&busy);
        assert_eq!(
            (stream.tune(&operation).unwrap().source(), rig.counter("gemms")),
            (Source::Provisional, 0)
        );
        drop(gate);
        blas.warm_up(1).unwrap();
        let _gate = hold(&busy);
        eventually("it is tuned", || !stream.tune(&operation).unwrap().is_provisional());
        assert_eq!(rig.counter("creates"), 4);
    });
}

#[test]
fn a_product_that_needs_no_lt_does_not_wait_for_a_busy_device_to_list_its_algorithms() {
    on_gpus(|rig| {
        let (blas, stream, gemm) = (rig.blas.clone().tuned(), rig.stream(), Gemm::new(8, 8, 8));
        let (a, mut c) = (stream.upload(&[1.0f32; 64]).unwrap(), stream.zeros(64).unwrap());
        rig.blas.gemm(&stream, &gemm, &a, &a, &mut c).unwrap();
        let (gate, waits) = (hold(&stream), rig.device.library_waits());
        blas.gemm(&stream, &gemm.alpha(2.0), &a, &a, &mut c).unwrap();
        assert_eq!(rig.device.library_waits(), waits);
        drop(gate);
        assert_eq!(stream.download(&c).unwrap(), [16.0; 64]);
        eventually("it is tuned", || {
            multiply(&blas, &stream, [8; 3]);
            rig.device.tuning_stats().searches == 1
        });
    });
}

#[test]
fn a_stored_choice_holds_for_one_version_of_the_library() {
    for release in &RELEASES[..2] {
        let folder = tempfile::tempdir().unwrap();
        let source = |version| {
            let rig =
                Rig::new(Some(*release), |builder| builder.tuning_file(Some(folder.path().join("tuning"))));
            rig.vendor().library.set_version(version);
            rig.blas.clone().tuned().warm_up(2).unwrap();
            rig.stream().tune(&plain(&rig.blas, &Gemm::new(8, 8, 8))).unwrap().source()
        };
        assert_eq!([1, 1, 2].map(source), [Source::Search, Source::Stored, Source::Search]);
    }
}
