//! The memory that products use, and the accounts of it.

use std::thread;

use clearway::Category;
use clearway_math::BlasProvider;
use clearway_testkit::{BlasVendor, PATIENCE, workspace_bytes};

use crate::rig::{MIB, PROVIDERS, Rig, Square, everywhere, everywhere_with, hold};

#[test]
fn first_product_on_a_stream_adds_exactly_the_workspace_and_tracker_and_allocator_agree() {
    for size in [Some(0), None, Some(32 * MIB)] {
        everywhere(|rig| {
            size.inspect(|&bytes| rig.blas.set_workspace_bytes(bytes));
            let (bytes, tracker) = (rig.blas.workspace().bytes(), rig.device.track());
            let streams = [rig.stream(), rig.stream(), rig.device.default_stream()];
            let mut square = Square::new(&streams[0], 2);
            let allocated = || rig.device.stats().allocated_bytes.all;
            for (index, stream) in streams.iter().enumerate() {
                let before = allocated();
                for provider in PROVIDERS.into_iter().cycle().skip(index).take(6) {
                    square.queue(&rig.through(provider), stream).unwrap();
                    assert_eq!(
                        (allocated().current - before.current, allocated().added - before.added),
                        (bytes, bytes)
                    );
                    let total = tracker.report().total;
                    assert_eq!(
                        (total.current_bytes, total.peak_bytes),
                        (allocated().current, allocated().peak)
                    );
                }
                square.check(stream);
            }
            let tracked =
                tracker.report().categories.get(&Category::Workspace).map_or(0, |usage| usage.current_bytes);
            assert_eq!((tracked, workspace_bytes(&rig.device)), (3 * bytes, 3 * bytes));
            if rig.vendor.is_some() {
                assert_eq!(rig.counter("workspace_bytes"), bytes);
                assert_eq!(rig.counter("products_in_own_memory") > 0, rig.is_rocm() && bytes == 0);
            }
        });
    }
}

#[test]
fn workspaces_are_labelled_bounded_by_the_streams_in_use_and_releasable() {
    everywhere(|rig| {
        let (bytes, stream) = (rig.blas.workspace().bytes(), rig.stream());
        let mut square = Square::new(&stream, 2);
        for _ in 0..64 {
            thread::scope(|scope| drop(scope.spawn(|| square.queue(&rig.blas, &stream).unwrap())));
        }
        square.check(&stream);
        for _ in 0..32 {
            let brief = rig.stream();
            square.queue(&rig.blas, &brief).unwrap();
            square.check(&brief);
            assert_eq!(workspace_bytes(&rig.device), 2 * bytes);
        }
        assert!(rig.device.stats().reserved_bytes.all.peak < 4 * bytes + 8 * MIB);
        assert!(rig.vendor.is_none() || rig.counter("creates") == 1);
        assert_eq!((rig.device.clear_workspaces(), workspace_bytes(&rig.device)), (bytes, 0));
        rig.device.trim_timeout(PATIENCE).unwrap();
        assert!(rig.device.stats().reserved_bytes.all.current <= 2 * MIB);
        square.queue(&rig.blas, &stream).unwrap();
        square.check(&stream);
    });
}

#[test]
fn threads_on_one_stream_do_not_trample_its_workspace() {
    everywhere(|rig| {
        let stream = rig.stream();
        thread::scope(|scope| {
            for value in 1..=4 {
                let (stream, blas) = (&stream, rig.through(PROVIDERS[usize::from(value) % 2]));
                scope.spawn(move || {
                    let mut squares: Vec<_> = (0..200).map(|_| Square::new(stream, value)).collect();
                    squares.iter_mut().for_each(|square| square.queue(&blas, stream).unwrap());
                    squares.iter().for_each(|square| square.check(stream));
                });
            }
        });
        assert_eq!(workspace_bytes(&rig.device), rig.blas.workspace().bytes());
    });
}

#[test]
fn freed_workspace_serves_nobody_else_before_its_queued_product_has_ended() {
    for is_cleared in [true, false] {
        everywhere(|rig| {
            let (busy, other) = (rig.stream(), rig.stream());
            let mut square = Square::new(&other, 2);
            rig.blas.warm_up(1).unwrap();
            let (gate, bytes) = (hold(&busy), rig.blas.workspace().bytes());
            square.queue(&rig.blas, &busy).unwrap();
            let _open = is_cleared.then(|| (assert_eq!(rig.device.clear_workspaces(), bytes), busy.clone()));
            drop(busy);
            assert_eq!(workspace_bytes(&rig.device), 0);
            let bystander = other.zeros::<u64>(bytes as usize / 8).unwrap();
            other.synchronize_timeout(PATIENCE).unwrap();
            assert_eq!(rig.device.trim().unwrap().released_bytes, 0);
            gate.open();
            square.check(&other);
            assert!(other.download(&bystander).unwrap().iter().all(|&word| word == 0));
        });
    }
}

#[test]
fn full_device_takes_the_workspaces_back() {
    everywhere_with(
        |builder| builder.memory_limit(100 * MIB),
        |rig| {
            rig.blas.set_workspace_bytes(32 * MIB);
            let streams = [rig.stream(), rig.stream()];
            let mut square = Square::new(&streams[0], 2);
            streams.iter().for_each(|stream| square.queue(&rig.blas, stream).unwrap());
            assert_eq!(workspace_bytes(&rig.device), 64 * MIB);
            let large = streams[0].alloc_raw(80 * MIB);
            assert_eq!(
                (large.map(drop).map_err(|error| error.to_string()), workspace_bytes(&rig.device)),
                (Ok(()), 0)
            );
            square.check(&streams[1]);
            let error = square.queue(&rig.blas, &streams[1]).unwrap_err();
            assert!(
                matches!(error, clearway_math::Error::Runtime(clearway::Error::OutOfMemory(_))),
                "{error}"
            );
        },
    );
}

#[test]
fn workspace_in_use_is_neither_cleared_nor_taken_by_its_own_allocation() {
    Rig::new(None, |builder| builder.memory_limit(40 * MIB)).run(|rig| {
        let stream = rig.stream();
        let inside = |_| {
            (rig.device.clear_workspaces(), stream.alloc_raw(32 * MIB).is_ok(), workspace_bytes(&rig.device))
        };
        assert_eq!(stream.with_workspace(32 * MIB, inside).unwrap(), (0, false, 32 * MIB));
    });
}

#[test]
fn memory_that_hipblas_takes_for_itself_is_warned_of_and_counts_as_outside() {
    Rig::on(BlasVendor::Rocm).run(|rig| {
        let (stream, outside) = (rig.stream(), || rig.device.ledger().unwrap().outside_bytes);
        let mut square = Square::new(&stream, 2);
        square.queue(&rig.blas, &stream).unwrap();
        assert_eq!(outside(), 0);
        rig.blas.set_workspace_bytes(0);
        assert!(rig.blas.workspace().warnings[0].contains("hipBLAS allocates for itself on hip:1"));
        square.queue(&rig.blas, &stream).unwrap();
        square.check(&stream);
        assert_eq!((outside(), workspace_bytes(&rig.device)), (32 * MIB, 0));
        assert!(
            rig.device.library_waits().iter().any(|wait| (wait.call, wait.count) == ("hipblasGemmEx", 1))
        );

        rig.blas.warm_up(1).unwrap();
        let error = rig.device.capture(|stream| Ok(square.queue(&rig.blas, stream)?)).unwrap_err();
        assert!(error.to_string().contains("give it a workspace, or prefer Lt"), "{error}");
        rig.device.capture(|stream| Ok(square.queue(&rig.through(BlasProvider::Lt), stream)?)).unwrap();
    });
}
