//! The solvers hide no memory and no waits.

use std::time::Duration;

use clearway::{Buffer, Category, Stream};
use clearway_math::Error;
use clearway_math::solver::{Provider, Solver};
use clearway_testkit::{PATIENCE, eventually, library_waits};

use crate::matrix::Matrix;
use crate::rig::{Rig, hold, natively, on_gpus};

const N: usize = 6;

fn positive_definite(stream: &Stream) -> Buffer<f64> {
    Matrix::of(N, N, |i, j| if i == j { 9.0 } else { 1.0 }).upload(stream)
}

#[test]
fn a_solvers_waits_are_counted_at_the_callers_line() {
    for provider in [Provider::Native, Provider::Magma] {
        on_gpus(provider, |rig| {
            rig.solver.svd(&rig.stream, &positive_definite(&rig.stream), N, N).unwrap().wait().unwrap();
            let waits = rig.device.checker().waits();
            assert!(!waits.is_empty() && waits.iter().all(|wait| wait.site.file() == file!()), "{waits:?}");
        });
    }
}

/// Queues every routine that blocks on no backend, and waits for none.
fn queue_all(solver: &Solver, stream: &Stream, a: &Buffer<f64>) {
    solver.solve(stream, solver.lu(stream, a, N).unwrap().unchecked(), a, N).unwrap();
    drop(solver.cholesky(stream, a, N).unwrap());
    for (rows, columns) in [(9, 4), (4, 9)] {
        solver.qr(stream, a, rows, columns).unwrap();
    }
}

/// Calls the routines that block on a GPU.
fn iterate_all(solver: &Solver, stream: &Stream, a: &Buffer<f64>) {
    drop(solver.symmetric_eigen(stream, a, N).unwrap());
    for (rows, columns) in [(9, 4), (4, 9)] {
        drop(solver.svd(stream, a, rows, columns).unwrap());
    }
}

fn is_timeout<T>(result: Result<T, Error>) -> bool {
    matches!(result, Err(Error::Runtime(clearway::Error::Timeout { .. })))
}

#[test]
fn after_a_warm_up_no_queuing_call_waits_and_the_verdict_waits_for_its_own_work_alone() {
    natively(|rig @ Rig { stream, solver, device, .. }| {
        solver.warm_up(stream).unwrap();
        let (paid, third) = (library_waits(&rig.device), device.new_stream().unwrap());
        assert_eq!(paid.is_empty(), device.name().starts_with("host"));
        let (_busy, gate) = (hold(&third), hold(stream));
        let a = positive_definite(stream);
        queue_all(solver, stream, &a);
        if device.name().starts_with("host") {
            iterate_all(&solver.timeout(Duration::ZERO), stream, &a);
        }
        let pending = solver.cholesky(stream, &a, N).unwrap();
        let _later = hold(stream);
        assert!(is_timeout(pending.wait_timeout(Duration::ZERO)));
        gate.open();
        let factor = pending.wait_timeout(PATIENCE).unwrap();
        assert_eq!(device.new_stream().unwrap().download(&factor.lower).unwrap()[0], 3.0);
        assert_eq!(library_waits(&rig.device), paid);
    });
}

#[test]
fn workspaces_stand_in_the_ledger_and_nothing_is_left_behind() {
    natively(|Rig { stream, solver, device, .. }| {
        solver.warm_up(stream).unwrap();
        let a = positive_definite(stream);
        stream.synchronize().unwrap();
        let (before, tracker) = (device.ledger().unwrap(), device.track());
        queue_all(solver, stream, &a);
        iterate_all(solver, stream, &a);
        stream.synchronize().unwrap();
        let (after, workspace) =
            (device.ledger().unwrap(), tracker.report().categories[&Category::Workspace]);
        assert!(workspace.peak_bytes > 0 && workspace.current_bytes == 0, "{workspace:?}");
        assert_eq!(after.categories[&Category::Buffer], before.categories[&Category::Buffer]);
        assert_eq!(after.outside_bytes, before.outside_bytes);
    });
}

#[test]
fn threads_on_one_stream_and_on_their_own_share_no_handle_and_no_workspace() {
    natively(|Rig { stream, solver, device, .. }| {
        std::thread::scope(|scope| {
            for thread in 0..4 {
                let stream = if thread < 2 { stream.clone() } else { device.new_stream().unwrap() };
                scope.spawn(move || {
                    for root in (1..20).map(|round| f64::from(4 * round + thread)) {
                        let a = stream.upload(&[root * root]).unwrap();
                        let factor = solver.cholesky(&stream, &a, 1).unwrap().wait().unwrap();
                        Matrix::download(&stream, &factor.lower, 1, 1)
                            .assert_near::<f64>(&Matrix::diagonal(&[root]));
                    }
                });
            }
        });
    });
}

#[test]
fn a_handle_never_serves_two_busy_streams() {
    on_gpus(Provider::Native, |rig @ Rig { stream, solver, device, .. }| {
        let second = device.new_stream().unwrap();
        solver.warm_up(stream).unwrap();
        let factor = |stream| drop(solver.cholesky(stream, &positive_definite(stream), N).unwrap());
        std::thread::scope(|scope| {
            let _gate = hold(stream);
            factor(stream);
            // A new handle's first routine can wait for the device, and so for the gate.
            scope.spawn(|| factor(&second));
            eventually("a second handle", || {
                matches!(library_waits(&rig.device)[0], ("cusolverDnCreate" | "hipsolverCreate", 2))
            });
        });
    });
}

#[test]
fn on_a_gpu_the_svd_and_eigenvalues_give_up_at_the_deadline_and_are_counted() {
    on_gpus(Provider::Native, |rig @ Rig { stream, solver, device, .. }| {
        solver.warm_up(stream).unwrap();
        let (hasty, producer) = (solver.timeout(Duration::ZERO), device.new_stream().unwrap());
        let (paid, gate) = (library_waits(&rig.device), hold(&producer));
        let a = positive_definite(&producer);
        assert!(is_timeout(hasty.svd(stream, &a, N, N)) && is_timeout(hasty.symmetric_eigen(stream, &a, N)));
        assert_eq!(library_waits(&rig.device), paid);
        gate.open();
        iterate_all(&solver.timeout(PATIENCE), stream, &a);
        let waits = library_waits(&rig.device);
        assert!(
            matches!(waits[paid.len()..], [(eigen, 1), (svd, 2)] if eigen.ends_with("Dsyevd") && svd.ends_with("Dgesvd")),
            "{waits:?}"
        );
    });
}

#[test]
fn each_of_magmas_device_waits_is_counted_under_its_routine() {
    on_gpus(Provider::Magma, |rig @ Rig { stream, solver, .. }| {
        let a = positive_definite(stream);
        solver.solve(stream, solver.lu(stream, &a, N).unwrap().unchecked(), &a, N).unwrap();
        for _ in 0..2 {
            solver.cholesky(stream, &a, N).unwrap().wait().unwrap();
        }
        solver.svd(stream, &a, N, N).unwrap().wait().unwrap();
        let routines =
            [("magma_dgetrf_gpu", 1), ("magma_dgetrs_gpu", 1), ("magma_dpotrf_gpu", 2), ("magma_dgesvd", 1)];
        assert_eq!(library_waits(&rig.device), [&[("magma_init", 1)], &routines[..]].concat());
        assert_eq!(rig.stand_in().counter(1, "frees"), 5);
    });
}

#[test]
fn magma_is_not_called_before_its_input_is_ready_and_gives_up_at_the_deadline() {
    on_gpus(Provider::Magma, |rig @ Rig { stream, solver, device, .. }| {
        let (hasty, producer) = (solver.timeout(Duration::ZERO), device.new_stream().unwrap());
        let lu = solver.lu(stream, &positive_definite(stream), N).unwrap().wait().unwrap();
        let (paid, gate) = (library_waits(&rig.device), hold(&producer));
        let a = positive_definite(&producer);
        assert!(is_timeout(hasty.lu(stream, &a, N)) && is_timeout(hasty.solve(stream, &lu, &a, N)));
        assert!(is_timeout(hasty.cholesky(stream, &a, N)) && is_timeout(hasty.svd(stream, &a, N, N)));
        assert_eq!(library_waits(&rig.device), paid);
        gate.open();
        let factor = solver.timeout(PATIENCE).cholesky(stream, &a, N).unwrap().wait().unwrap();
        assert_eq!(stream.download(&factor.lower).unwrap()[0], 3.0);
    });
}

#[test]
fn the_deadline_covers_another_streams_work_where_the_library_would_wait_for_it() {
    for provider in [Provider::Native, Provider::Magma] {
        on_gpus(provider, |rig @ Rig { stream, solver, device, .. }| {
            let (a, other) = (positive_definite(stream), device.new_stream().unwrap());
            stream.synchronize().unwrap();
            let gate = hold(&other);
            assert!(is_timeout(solver.timeout(Duration::from_millis(50)).cholesky(stream, &a, N)));
            assert!(
                library_waits(&rig.device).iter().all(|wait| wait.0 == "magma_init"),
                "{:?}",
                library_waits(&rig.device)
            );
            gate.open();
            solver.timeout(PATIENCE).cholesky(stream, &a, N).unwrap().wait().unwrap();
        });
    }
}
