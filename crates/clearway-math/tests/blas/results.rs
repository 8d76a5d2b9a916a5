//! What products compute, and what they refuse.

use clearway::{Backend, Runtime, Stream};
use clearway_math::{Activation, Blas, BlasProvider, Element, Epilogue, Error, Gemm, bf16, f16};
use clearway_testkit::{BlasVendor, workspace_bytes};

use crate::rig::{PROVIDERS, Rig, Square, everywhere, on_gpus};

/// The same as in `dev/generators/blas_cases.py`.
fn contents(length: usize, salt: usize) -> impl Iterator<Item = f64> {
    (salt..length + salt).map(|index| (((index * index * 7 + index * 3) % 23) as f64 - 11.0) / 8.0)
}

fn check_numpy_cases<T: Element + Into<f64>>(rig: &Rig, blas: &Blas, narrow: fn(f64) -> T, tolerance: f64) {
    let stream = rig.stream();
    let upload =
        |length, salt| stream.upload(&contents(length, salt).map(narrow).collect::<Vec<_>>()).unwrap();
    for line in include_str!("numpy.txt").lines().filter(|line| !line.starts_with('#')) {
        let numbers: Vec<f64> = line.split(' ').map(|word| word.parse().unwrap()).collect();
        let (head, expected) = numbers.split_first_chunk::<19>().unwrap();
        let [
            m,
            n,
            k,
            ta,
            tb,
            batch,
            _,
            _,
            has_bias,
            activation,
            lda,
            sa,
            len_a,
            ldb,
            sb,
            len_b,
            ldc,
            sc,
            len_c,
        ] = head.map(|number| number as usize);
        let gemm = Gemm::new(m, n, k).transpose_a(ta == 1).transpose_b(tb == 1).alpha(head[6]).beta(head[7]);
        let gemm = gemm.leading_dimensions(lda, ldb, ldc).batch(batch).strides(sa, sb, sc);
        let (a, b, mut c, bias) = (upload(len_a, 1), upload(len_b, 2), upload(len_c, 3), upload(n, 4));
        let mut epilogue = if has_bias == 1 { Epilogue::new().bias(&bias) } else { Epilogue::new() };
        if activation > 0 {
            epilogue = epilogue.activation([Activation::Relu, Activation::Gelu][activation - 1]);
        }
        let outcome = blas.matmul(&stream, &gemm, &a, &b, &mut c, epilogue);
        if rig.is_rocm() && size_of::<T>() == 8 && has_bias + activation > 0 && n > 0 {
            assert!(
                matches!(&outcome, Err(Error::Unsupported(text)) if text.contains("hipBLASLt has no algorithm"))
            );
            continue;
        }
        outcome.unwrap();
        let got: Vec<f64> = stream.download(&c).unwrap().into_iter().map(Into::into).collect();
        let is_close =
            |(got, expected): (&f64, &f64)| (got - expected).abs() <= tolerance * expected.abs().max(1.0);
        assert!(
            got.len() == expected.len() && got.iter().zip(expected).all(is_close),
            "{gemm:?}: {got:?}, not {expected:?}"
        );
    }
}

#[test]
fn products_match_numpy_in_every_type_through_either_library() {
    everywhere(|rig| {
        for blas in PROVIDERS.map(|provider| rig.through(provider)) {
            check_numpy_cases(rig, &blas, |value| value, 1e-12);
            check_numpy_cases(rig, &blas, |value| value as f32, 1e-6);
            check_numpy_cases(rig, &blas, f16::from_f64, 5e-4);
            check_numpy_cases(rig, &blas, bf16::from_f64, 4e-3);
        }
    });
}

#[test]
fn sixteen_bit_sums_are_rounded_once_whatever_the_tiles_on_the_host() {
    let rig = Rig::new(None, |builder| builder);
    let (stream, mut random) = (rig.stream(), fastrand::Rng::with_seed(5));
    for bytes in [0, 100, 12 << 10, 50 << 10, 1 << 20].repeat(6) {
        rig.blas.set_workspace_bytes(bytes);
        let [m, n, k] = [(); 3].map(|()| random.usize(1..150));
        let gemm =
            Gemm::new(m, n, k).transpose_a(random.bool()).transpose_b(random.bool()).batch(2).beta(0.5);
        let data = [2 * m * k, 2 * k * n, 2 * m * n, n]
            .map(|len| (0..len).map(|_| f64::from(random.i8(..)) / 64.0).collect::<Vec<_>>());
        let [a, b, mut c, bias] = data.each_ref().map(|values| stream.upload(values).unwrap());
        rig.blas.matmul(&stream, &gemm, &a, &b, &mut c, Epilogue::new().bias(&bias)).unwrap();
        let expected: Vec<_> =
            stream.download(&c).unwrap().into_iter().map(|sum| bf16::from_f32(sum as f32)).collect();
        let [a, b, mut c, bias] = data.map(|values| {
            stream.upload(&values.into_iter().map(bf16::from_f64).collect::<Vec<_>>()).unwrap()
        });
        rig.blas.matmul(&stream, &gemm, &a, &b, &mut c, Epilogue::new().bias(&bias)).unwrap();
        assert!(stream.download(&c).unwrap() == expected, "{gemm:?} with {bytes} bytes");
    }
}

#[test]
fn factor_of_zero_leaves_its_matrices_unread() {
    everywhere(|rig| {
        let stream = rig.stream();
        let (nan, one) = (stream.upload(&[f32::NAN; 4]).unwrap(), stream.upload(&[1.0f32; 4]).unwrap());
        let mut c = stream.upload(&[f32::NAN; 4]).unwrap();
        rig.blas.gemm(&stream, &Gemm::new(2, 2, 2), &one, &one, &mut c).unwrap();
        rig.blas.gemm(&stream, &Gemm::new(2, 2, 2).alpha(0.0).beta(3.0), &nan, &nan, &mut c).unwrap();
        assert_eq!(stream.download(&c).unwrap(), [6.0; 4]);
    });
}

#[test]
fn product_that_does_not_fit_its_buffers_is_refused_before_any_call() {
    Rig::on(BlasVendor::Cuda).run(|rig| {
        let stream = rig.stream();
        let zeros = |stream: &Stream, len| stream.zeros::<f32>(len).unwrap();
        let (a, b, mut c, gemm) =
            (zeros(&stream, 6), zeros(&stream, 12), zeros(&stream, 8), Gemm::new(2, 4, 3));
        for (gemm, complaint) in [
            (
                Gemm::new(3, 4, 3),
                "A needs 9 elements (3 by 3 with a leading dimension of 3), but its buffer has 6",
            ),
            (Gemm::new(1, 5, 3), "B needs 15"),
            (Gemm::new(3, 3, 2), "C needs 9"),
            (gemm.leading_dimensions(2, 4, 4), "A's leading dimension is 2"),
            (gemm.transpose_b(true).leading_dimensions(3, 4, 4), "B needs 15"),
            (gemm.leading_dimensions(3, 4, usize::MAX), "C's leading dimension"),
            (gemm.batch(2), "2 times at a stride of 6"),
            (gemm.batch(3).strides(usize::MAX, 0, 8), "A needs"),
            (Gemm::new(1, 4, 3).batch(2).strides(0, 0, 3), "C's stride is 3"),
            (Gemm::new(usize::MAX, 0, 0), "at most 2147483647"),
        ] {
            let error = rig.blas.gemm(&stream, &gemm, &a, &b, &mut c).unwrap_err();
            assert!(matches!(&error, Error::InvalidArgument(text) if text.contains(complaint)), "{error}");
        }
        let error = rig.blas.matmul(&stream, &gemm, &a, &b, &mut c, Epilogue::new().bias(&a)).unwrap_err();
        assert!(error.to_string().contains("the bias has 6 elements, but C has 4 columns"), "{error}");

        let elsewhere =
            Runtime::builder().backend(Backend::Host).build().unwrap().device(0).unwrap().default_stream();
        let error = rig.blas.gemm(&stream, &gemm, &a, &zeros(&elsewhere, 12), &mut c).unwrap_err();
        assert!(error.to_string().contains("B is on host:0, but the product is on cuda:1"), "{error}");
        assert!(rig.blas.gemm(&elsewhere, &gemm, &a, &b, &mut c).is_err());
        assert_eq!((rig.counter("creates"), workspace_bytes(&rig.device)), (0, 0));
    });
}

#[test]
fn preferred_library_computes_the_product() {
    on_gpus(|rig| {
        let stream = rig.stream();
        let mut square = Square::new(&stream, 3);
        for (provider, calls) in [(BlasProvider::Blas, (1, 0)), (BlasProvider::Lt, (1, 1))] {
            square.queue(&rig.through(provider), &stream).unwrap();
            assert_eq!((rig.counter("gemms"), rig.counter("matmuls")), calls);
        }
    });
}

#[test]
fn missing_lt_is_an_error_only_for_an_epilogue() {
    Rig::on(BlasVendor::Cuda).run(|rig| {
        // SAFETY: there is no such file.
        unsafe {
            rig.device
                .interop()
                .use_library_file("cuBLASLt", &rig.vendor().library.path().with_extension("absent"))
        };
        let (stream, blas) = (rig.stream(), rig.through(BlasProvider::Lt));
        let (a, mut c) = (stream.upload(&[2.0f32]).unwrap(), stream.zeros(1).unwrap());
        blas.warm_up(1).unwrap();
        blas.gemm(&stream, &Gemm::new(1, 1, 1), &a, &a, &mut c).unwrap();
        assert_eq!(stream.download(&c).unwrap(), [4.0]);
        let error =
            blas.matmul(&stream, &Gemm::new(1, 1, 1), &a, &a, &mut c, Epilogue::new().bias(&a)).unwrap_err();
        assert!(
            matches!(&error, Error::Unsupported(text) if text.contains("cuda:1 cannot load cuBLASLt")),
            "{error}"
        );
    });
}

#[test]
fn host_product_ends_while_every_thread_of_rayons_global_pool_waits_for_one() {
    const SIDE: usize = 128;
    Rig::new(None, |builder| builder).run(|rig| {
        let (device, blas) = (&rig.device, &rig.blas);
        let all_are_here = std::sync::Barrier::new(rayon::current_num_threads());
        rayon::broadcast(|_| {
            all_are_here.wait();
            let stream = device.new_stream().unwrap();
            let (a, mut c) =
                (stream.upload(&vec![1.0f32; SIDE * SIDE]).unwrap(), stream.zeros(SIDE * SIDE).unwrap());
            blas.gemm(&stream, &Gemm::new(SIDE, SIDE, SIDE), &a, &a, &mut c).unwrap();
            let sums = stream.download_timeout(&c, clearway_testkit::PATIENCE).unwrap();
            assert!(sums.iter().all(|&sum| sum == SIDE as f32));
        });
    });
}

#[test]
fn neither_cuda_library_is_allowed_to_add_partial_sums_in_16_bits() {
    Rig::on(BlasVendor::Cuda).run(|rig| {
        let stream = rig.stream();
        for provider in crate::rig::PROVIDERS {
            Square::new(&stream, 3).queue(&rig.through(provider), &stream).unwrap();
            assert_eq!(rig.counter("sums_in_16_bits"), 0, "{provider:?}");
        }
    });
}

#[test]
fn blas_steps_in_when_lt_refuses_the_algorithm_that_it_suggested() {
    on_gpus(|rig| {
        let (stream, blas) = (rig.stream(), rig.through(BlasProvider::Lt));
        let (not_supported, internal_error) = if rig.is_rocm() { (7, 6) } else { (15, 14) };
        let (a, mut c, gemm) =
            (stream.upload(&[2.0f32]).unwrap(), stream.zeros(1).unwrap(), Gemm::new(1, 1, 1));
        rig.vendor().library.set_lt_statuses(0, not_supported);
        blas.gemm(&stream, &gemm, &a, &a, &mut c).unwrap();
        assert_eq!((stream.download(&c).unwrap(), rig.counter("gemms")), (vec![4.0], 1));
        let outcome = blas.matmul(&stream, &gemm, &a, &a, &mut c, Epilogue::new().bias(&a));
        assert!(matches!(outcome, Err(Error::Unsupported(_))), "{outcome:?}");

        rig.vendor().library.set_lt_statuses(0, internal_error);
        let outcome = blas.gemm(&stream, &gemm, &a, &a, &mut c);
        assert!(matches!(outcome, Err(Error::Library(_))), "{outcome:?}");
    });
}

#[test]
fn failing_lt_fails_a_warm_up_only_where_it_is_preferred() {
    on_gpus(|rig| {
        let stream = rig.stream();
        let mut square = Square::new(&stream, 3);
        rig.vendor().library.set_lt_statuses(1, 0);
        rig.blas.warm_up(1).unwrap();
        square.queue(&rig.blas, &stream).unwrap();
        square.check(&stream);
        let error = rig.through(BlasProvider::Lt).warm_up(1).unwrap_err();
        assert!(error.to_string().contains("LtCreate failed with status 1"), "{error}");
    });
}
