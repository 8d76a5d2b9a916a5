//! Bad matrices, bad arguments and unfit libraries are errors that name their cause.

use std::ffi::c_int;
use std::fmt::Debug;

use clearway::Backend;
use clearway_math::Error;
use clearway_math::solver::Provider;
use clearway_testkit::library_waits;

use crate::matrix::Matrix;
use crate::rig::{GPUS, Rig, everywhere, on_gpus};

#[track_caller]
fn assert_says<T: Debug>(result: Result<T, Error>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}

#[test]
fn a_singular_or_indefinite_matrix_is_an_error_with_its_first_bad_pivot() {
    everywhere(|Rig { stream, solver, .. }| {
        for (n, bad) in [(1, 0), (4, 2), (70, 66)] {
            let with = |value| {
                Matrix::of(n, n, |i, j| {
                    if i != j {
                        0.0
                    } else if i < bad {
                        2.0
                    } else {
                        value
                    }
                })
            };
            let error = solver.lu(stream, &with(0.0).upload::<f32>(stream), n).unwrap().wait().unwrap_err();
            assert!(matches!(error, Error::Singular { pivot, .. } if pivot == bad), "{error}");
            for value in [0.0, -1.0] {
                let error = solver
                    .cholesky(stream, &with(value).upload::<f64>(stream), n)
                    .unwrap()
                    .wait()
                    .unwrap_err();
                assert!(matches!(error, Error::NotPositiveDefinite { pivot, .. } if pivot == bad), "{error}");
            }
        }
        let dependent = stream.upload(&[1.0f64, 2.0, 2.0, 4.0]).unwrap();
        assert_says(solver.lu(stream, &dependent, 2).unwrap().wait(), "singular: pivot 1");
    });
}

#[test]
fn numbers_that_are_not_finite_neither_hang_nor_fail_the_device() {
    everywhere(|Rig { stream, solver, .. }| {
        for bad in [f64::NAN, f64::INFINITY] {
            let a = stream.upload(&[1.0, bad, 0.0, bad, 2.0, 1.0, 0.0, 1.0, 3.0]).unwrap();
            assert_says(solver.svd(stream, &a, 3, 3).unwrap().wait(), "did not converge");
            assert_says(solver.symmetric_eigen(stream, &a, 3).unwrap().wait(), "did not converge");
            assert_says(solver.cholesky(stream, &a, 3).unwrap().wait(), "not positive definite");
            solver.solve(stream, solver.lu(stream, &a, 3).unwrap().unchecked(), &a, 3).unwrap();
            solver.qr(stream, &a, 3, 3).unwrap();
            stream.synchronize().unwrap();
        }
    });
}

#[test]
fn no_verdict_is_a_success_where_the_factors_are_not_finite() {
    everywhere(|Rig { stream, solver, .. }| {
        let n = 40;
        for bad in [f64::NAN, f64::INFINITY, f64::NEG_INFINITY] {
            for place in [(0, 0), (17, 17), (39, 39), (1, 0), (39, 20)] {
                let element = |i, j| if (i, j) == place { bad } else { f64::from(i == j) };
                let a = Matrix::of(n, n, element).upload::<f32>(stream);
                let error = solver.cholesky(stream, &a, n).unwrap().wait().unwrap_err();
                assert!(
                    matches!(error, Error::NotPositiveDefinite { pivot, .. } if pivot == place.0),
                    "{error}"
                );
                assert!(solver.lu(stream, &a, n).unwrap().wait().is_err(), "{bad} at {place:?}");
            }
            let a = stream.upload(&[bad]).unwrap();
            assert_says(solver.symmetric_eigen(stream, &a, 1).unwrap().wait(), "NaN or infinity");
            assert_says(solver.svd(stream, &a, 1, 1).unwrap().wait(), "NaN or infinity");
        }
        let overflowing = stream.upload(&[3e38f32, -3e38, 3e38, 3e38]).unwrap();
        assert_says(
            solver.lu(stream, &overflowing, 2).unwrap().wait(),
            "pivot 1, counted from 0, is not finite",
        );
        let unread = stream.upload(&[1.0, 0.0, f64::NAN, 1.0]).unwrap();
        solver.cholesky(stream, &unread, 2).unwrap().wait().unwrap();
    });
}

#[test]
fn bad_shapes_other_devices_and_captures_are_refused_before_any_call() {
    everywhere(|rig @ Rig { stream, solver, device, .. }| {
        let (six, none) = (stream.zeros::<f32>(6).unwrap(), stream.zeros::<f32>(0).unwrap());
        assert_says(solver.lu(stream, &six, 2), "has 4 elements, but its buffer has 6");
        assert_says(solver.cholesky(stream, &six, 3), "has 9 elements");
        assert_says(solver.symmetric_eigen(stream, &none, 1 << 32), "too large");
        assert_says(solver.qr(stream, &none, usize::MAX, 0), "too large");
        assert_says(solver.svd(stream, &six, 3, 3), "has 9 elements");
        let lu = solver.lu(stream, &none, 0).unwrap().wait().unwrap();
        assert_says(solver.solve(stream, &lu, &six, 6), "a 0 by 6 matrix");
        let elsewhere = rig.runtime.device(0).unwrap().new_stream().unwrap();
        assert_says(solver.solve(&elsewhere, &lu, &none, 1), "the factors are on");
        let (_graph, result) = device.capture(|captured| Ok(solver.qr(captured, &six, 3, 2))).unwrap();
        assert_says(result, "cannot be captured");
        assert_eq!(library_waits(&rig.device), []);
    });
}

#[test]
fn a_launch_that_fails_silently_within_magma_is_an_error() {
    on_gpus(Provider::Magma, |rig @ Rig { stream, solver, .. }| {
        let a = stream.upload(&[4.0f32]).unwrap();
        // SAFETY: that is its signature.
        unsafe { rig.stand_in().symbol::<unsafe extern "C" fn(c_int)>("nullgpu_fail_magma_launch")(701) };
        assert_says(
            solver.cholesky(stream, &a, 1),
            "magma_spotrf_gpu failed: the runtime's last error is 701",
        );
        let factor = solver.cholesky(stream, &a, 1).unwrap().wait().unwrap();
        assert_eq!(stream.download(&factor.lower).unwrap(), [2.0]);
    });
}

#[test]
fn a_library_that_cannot_allocate_for_itself_says_so_and_can_be_retried() {
    for (provider, status) in
        [(Provider::Native, "STATUS_ALLOC_FAILED"), (Provider::Magma, "MAGMA_ERR_DEVICE_ALLOC")]
    {
        on_gpus(provider, |rig @ Rig { stream, solver, device, .. }| {
            let (a, driver) = (stream.upload(&[4.0f32]).unwrap(), rig.stand_in().backend().open(1).unwrap());
            let all = driver.allocate(device.memory_info().unwrap().free_bytes & !((2 << 20) - 1)).unwrap();
            let result = solver.cholesky(stream, &a, 1);
            if provider == Provider::Native && device.interop().backend() == Backend::Hip {
                assert!(matches!(result, Err(Error::NoRoomForHandle { .. })), "{result:?}");
            } else {
                assert!(matches!(result, Err(Error::Library(_))), "{result:?}");
                assert_says(result, status);
            }
            // SAFETY: nothing uses it.
            unsafe { driver.free(all) }.unwrap();
            solver.cholesky(stream, &a, 1).unwrap().wait().unwrap();
        });
    }
}

#[test]
fn a_missing_or_unfit_provider_is_an_error_that_says_what_to_do() {
    let warm_up = |rig: &Rig| rig.solver.warm_up(&rig.stream);
    assert_says(warm_up(&Rig::on(Backend::Host, Provider::Magma)), "MAGMA needs a GPU");
    if !cfg!(feature = "faer") {
        assert_says(warm_up(&Rig::on(Backend::Host, Provider::Native)), "the `faer` feature");
    }
    let [cuda, hip] = GPUS.map(|backend| Rig::on(backend, Provider::Magma));
    // SAFETY: that is its signature. The other stand-in has MAGMA's interface too.
    unsafe {
        cuda.stand_in().symbol::<unsafe extern "C" fn()>("nullgpu_widen_magma_integers")();
        hip.device.interop().use_library_file("MAGMA", cuda.stand_in().path());
    }
    assert_says(warm_up(&cuda), "with 64-bit integers");
    assert_says(warm_up(&hip), "another vendor");

    let rig = Rig::on(Backend::Cuda, Provider::Native);
    // SAFETY: there is no such file to load.
    unsafe { rig.device.interop().use_library_file("cuSOLVER", &rig.stand_in().path().join("absent")) };
    assert_says(warm_up(&rig), "cannot load cuSOLVER");
}
