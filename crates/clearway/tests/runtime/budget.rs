//! The budget promises what an allocation can get without waiting, and no more.

use std::time::Duration;

use clearway::PoolOptions;

use crate::rig::{GIB, MIB, any_size, blank, everywhere_with, out_of_memory};

#[test]
fn on_a_busy_device_another_streams_cache_is_pending_and_not_allocatable() {
    everywhere_with(
        GIB,
        |builder| builder,
        |rig| {
            let [owner, other] = rig.streams();
            rig.cache(&owner, 768 * MIB);
            let gate = rig.hold(&owner);
            let figures = |stream: &clearway::Stream| {
                let budget = stream.budget().unwrap();
                [
                    budget.allocatable_bytes,
                    budget.releasable_bytes,
                    budget.pending_bytes,
                    budget.driver_free_bytes,
                ]
                .map(|bytes| bytes / MIB)
            };
            assert_eq!(figures(&other), [256, 768, 768, 256]);
            assert!(matches!(figures(&owner), [768 | 1024, 768, 0, 256]));
            rig.drain(gate);
            clearway_testkit::eventually("an idle device", || figures(&other) == [1024, 768, 0, 256]);
            other.alloc_raw(GIB).unwrap();
        },
    );
}

#[test]
fn what_the_budget_calls_allocatable_can_be_allocated_without_waiting_for_queued_work() {
    for (seed, deterministic) in (0..12).map(|seed| (seed, seed % 4 == 3)) {
        everywhere_with(
            512 * MIB,
            |builder| builder.oom_wait(Duration::ZERO).deterministic(deterministic),
            |rig| {
                let (streams, mut rng) = (rig.streams::<3>(), fastrand::Rng::with_seed(seed));
                let pool = rig.device(0).new_pool(PoolOptions::new()).unwrap();
                let pooled = streams[0].in_pool(&pool).unwrap();
                let _gate = rig.hold(&streams[2]);
                let mut live = Vec::new();
                for step in 0..200 {
                    let stream = [&streams[0], &streams[1], &streams[2], &pooled][rng.usize(..4)];
                    if step % 10 == 9 {
                        let bytes = stream.budget().unwrap().allocatable_bytes;
                        let block =
                            stream.alloc_raw(bytes).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
                        rig.free(block);
                    } else if rng.u8(..5) < 3 {
                        live.extend(stream.alloc_raw(any_size(&mut rng, 64 * MIB, 8)));
                    } else if !live.is_empty() {
                        rig.free(live.swap_remove(rng.usize(..live.len())));
                    }
                }
            },
        );
    }
}

#[test]
fn memory_that_is_kept_free_is_neither_promised_nor_taken() {
    everywhere_with(
        GIB,
        |builder| builder.keep_free(256 * MIB),
        |rig| {
            let [stream] = rig.streams();
            assert_eq!(stream.budget().unwrap().allocatable_bytes, 768 * MIB);
            let _held: Vec<_> = (0..24).map(|_| blank(&stream, 32 * MIB)).collect();
            assert!(out_of_memory(stream.alloc_raw(1)).to_string().contains("lower CLEARWAY_KEEP_FREE"));
            assert_eq!(rig.device(0).memory_info().unwrap().free_bytes, 256 * MIB);
        },
    );
}

#[test]
fn a_reserve_above_the_limit_is_not_promised() {
    everywhere_with(
        GIB,
        |builder| builder,
        |rig| {
            let [stream] = rig.streams();
            drop([(); 4].map(|()| blank(&stream, 100 * MIB)));
            rig.device(0).set_memory_limit(Some(200 * MIB));
            rig.cache(&stream, (0..20).map(|_| stream.budget().unwrap().allocatable_bytes).max().unwrap());
        },
    );
}
