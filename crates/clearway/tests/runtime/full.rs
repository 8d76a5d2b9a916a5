//! A device that is full, or at its limit.

use std::time::Duration;

use clearway_testkit::eventually;

use crate::rig::{A_WHILE, GIB, MIB, everywhere, everywhere_with, mapped, out_of_memory};

#[test]
fn running_out_gives_the_numbers_and_a_next_step_and_leaves_the_allocator_usable() {
    everywhere_with(
        256 * MIB,
        |builder| builder,
        |rig| {
            let [stream] = rig.streams();
            stream.alloc_raw(128 * MIB).unwrap();
            rig.cache(&stream, 32 * MIB);
            let error = out_of_memory(stream.alloc_raw(200 * MIB));
            assert_eq!(
                [error.requested_bytes, error.free_bytes, error.allocated_bytes, error.cached_bytes],
                [200, 96, 128, 32].map(|mib| mib * MIB)
            );
            assert_eq!((error.largest_piece_bytes, error.pending_bytes), (32 * MIB, 0));
            assert!(error.to_string().ends_with("Free 72 MiB, or ask for less"), "{error}");
            assert_eq!(rig.seen(0).bytes, 160 * MIB, "the failed request kept memory");
            assert_eq!(rig.device(0).stats().out_of_memory_errors, 1);
            stream.alloc_raw(128 * MIB).expect("all that is free and cached can be had");
        },
    );
}

#[test]
fn an_absurd_size_is_out_of_memory_and_no_panic() {
    everywhere(|rig| {
        let [stream] = rig.streams();
        for bytes in [9 * GIB, 1 << 50, u64::MAX - 511, u64::MAX] {
            assert!(out_of_memory(stream.alloc_raw(bytes)).to_string().contains("larger than the device"));
        }
        out_of_memory(stream.zeros::<u64>(usize::MAX));
        assert_eq!(rig.seen(0).made, 0);
    });
}

#[test]
fn the_limit_is_never_passed_and_the_error_names_it() {
    everywhere_with(
        GIB,
        |builder| builder.memory_limit(100 * MIB),
        |rig| {
            let [stream] = rig.streams();
            let error = loop {
                if let Err(error) = stream.alloc_raw(6 * MIB) {
                    break out_of_memory::<()>(Err(error));
                }
            };
            assert!(error.allocated_bytes >= 90 * MIB && rig.seen(0).bytes <= 100 * MIB, "{error}");
            assert!(error.to_string().contains("limit is 100 MiB"), "{error}");
            rig.device(0).set_memory_limit(None);
            stream.alloc_raw(500 * MIB).unwrap();
        },
    );
}

#[test]
fn memory_held_outside_is_named_as_the_cause() {
    everywhere(|rig| {
        rig.raw(0).allocate(7 * GIB).unwrap();
        let error = out_of_memory(rig.device(0).default_stream().alloc_raw(2 * GIB));
        assert!(error.to_string().contains("7 GiB is held outside Clearway"), "{error}");
    });
}

#[test]
fn a_full_device_polls_for_pending_memory_and_holds_up_no_other_thread() {
    for recorded in [true, false] {
        everywhere_with(
            256 * MIB,
            |builder| builder,
            |rig| {
                let [first, second] = rig.streams();
                let _anchor = first.alloc_raw(512).unwrap();
                let block = first.alloc_raw(200 * MIB).unwrap();
                if recorded {
                    rig.runtime.record_stream(block, &second).unwrap();
                }
                let gate = rig.hold(&second);
                rig.free(block);
                std::thread::scope(|scope| {
                    let waiter = scope.spawn(|| second.alloc_raw(220 * MIB));
                    eventually("the wait is counted", || rig.device(0).stats().waits == 1);
                    rig.cache(&first, 512);
                    assert!(!waiter.is_finished());
                    drop(gate);
                    waiter.join().unwrap().unwrap();
                });
            },
        );
    }
}

#[test]
fn the_wait_for_pending_memory_has_a_deadline() {
    for wait in [Duration::ZERO, A_WHILE] {
        everywhere_with(
            256 * MIB,
            |builder| builder.oom_wait(wait),
            |rig| {
                let [first, second] = rig.streams();
                let _gate = rig.hold(&first);
                rig.cache(&first, 200 * MIB);
                let error = out_of_memory(second.alloc_raw(200 * MIB));
                assert!(error.pending_bytes >= 144 * MIB && error.waited >= wait, "{error}");
                assert!(error.to_string().contains("CLEARWAY_OOM_WAIT"), "{error}");
            },
        );
    }
}

#[test]
fn a_request_that_pending_memory_could_not_satisfy_does_not_wait() {
    everywhere_with(
        256 * MIB,
        |builder| builder,
        |rig| {
            let [first, second] = rig.streams();
            first.alloc_raw(128 * MIB).unwrap();
            let block = first.alloc_raw(32 * MIB).unwrap();
            rig.runtime.record_stream(block, &second).unwrap();
            let _gate = rig.hold(&second);
            rig.free(block);
            assert_eq!(out_of_memory(first.alloc_raw(200 * MIB)).pending_bytes, 32 * MIB);
            assert_eq!(rig.device(0).stats().waits, 0);
        },
    );
}

#[test]
fn a_full_device_joins_a_streams_own_holes_without_waiting_or_unmapping() {
    mapped(256 * MIB, |rig| {
        let [stream] = rig.streams();
        let blocks: Vec<_> = (0..16).map(|_| stream.alloc_raw(16 * MIB).unwrap()).collect();
        let _gate = rig.hold(&stream);
        blocks.into_iter().step_by(2).for_each(|block| rig.free(block));
        stream.alloc_raw(128 * MIB).unwrap();
        assert_eq!((rig.seen(0).returned, rig.device(0).stats().waits), (0, 0));
    });
}

#[test]
fn threads_that_together_just_fit_never_run_out() {
    mapped(256 * MIB, |rig| {
        std::thread::scope(|scope| {
            for (seed, stream) in rig.streams::<4>().into_iter().enumerate() {
                let mut rng = fastrand::Rng::with_seed(seed as u64);
                // Each holds one block, which pins at most its size and two pages more.
                scope
                    .spawn(move || (0..300).for_each(|_| _ = rig.cache(&stream, rng.u64(2 * MIB..24 * MIB))));
            }
        });
    });
}
