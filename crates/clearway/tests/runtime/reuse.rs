//! When freed memory may be used again, and by whom.

use clearway_testkit::PATIENCE;

use crate::rig::{Driver, GIB, MIB, MODES, Rig, everywhere, hold, mapped, off_hip, refusal};

/// Elsewhere, raw memory changes streams only on a full device.
fn with_device_events(test: impl Fn(&Rig)) {
    off_hip(8 * GIB, |builder| builder, test);
}

#[test]
fn a_cache_hit_and_a_free_make_no_driver_call_even_on_a_busy_stream() {
    for mode in MODES {
        Rig::new(Driver::host(GIB, None), mode, |builder| builder).run(|rig| {
            let Driver::Host(host) = &rig.driver else { unreachable!() };
            let [stream] = rig.streams();
            let first = [4096, 8 * MIB].map(|bytes| rig.cache(&stream, bytes));
            let _gate = rig.hold(&stream);
            let calls = host.counters(0).calls;
            assert_eq!([4096, 8 * MIB].map(|bytes| rig.cache(&stream, bytes)), first);
            // SAFETY: it is never read.
            drop(unsafe { stream.uninit::<u8>(4096) }.unwrap());
            rig.device(0).stats();
            assert_eq!(host.counters(0).calls, calls);
        });
    }
}

#[test]
fn holes_are_split_and_merged() {
    everywhere(|rig| {
        let [stream] = rig.streams();
        let whole = rig.cache(&stream, 60 * MIB);
        let parts = [(); 3].map(|()| stream.alloc_raw(20 * MIB).unwrap());
        assert_eq!(parts, [0, 20, 40].map(|offset| whole + offset * MIB));
        [0, 2, 1].into_iter().for_each(|index| rig.free(parts[index]));
        assert_eq!((stream.alloc_raw(60 * MIB).unwrap(), rig.reserved(0)), (whole, 60 * MIB));
    });
}

#[test]
fn tiny_blocks_that_are_kept_whole_count_as_free_and_are_merged_before_the_heap_grows() {
    everywhere(|rig| {
        let [stream] = rig.streams();
        let churn = || {
            let sizes = (1..=40).step_by(6).flat_map(|grains| [grains * 512; 10]);
            let blocks: Vec<_> = sizes.map(|bytes| stream.alloc_raw(bytes).unwrap()).collect();
            blocks.iter().for_each(|&block| rig.free(block));
            blocks
        };
        let half = stream.alloc_raw(MIB).unwrap();
        churn();
        let halves = [half, stream.alloc_raw(MIB).unwrap()];
        assert_eq!(rig.reserved(0), 2 * MIB);
        halves.into_iter().for_each(|block| rig.free(block));

        let first = churn()[0];
        // SAFETY: no work uses it.
        assert!(refusal(unsafe { rig.runtime.free_raw(first) }).contains(&format!("{first:#x}")));
        churn();
        let stats = rig.device(0).stats();
        assert_eq!((stats.active_bytes.all.current, stats.inactive_split_blocks.all.current), (0, 0));
        churn();
        assert_eq!(rig.device(0).trim_timeout(PATIENCE).unwrap().released_bytes, 2 * MIB);
    });
}

#[test]
fn a_block_used_on_another_stream_is_not_reused_before_that_work_ends() {
    everywhere(|rig| {
        let [own, other] = rig.streams();
        let block = own.alloc_raw(32 * MIB).unwrap();
        rig.runtime.record_stream(block, &other).unwrap();
        let gate = rig.hold(&other);
        rig.free(block);
        let stats = rig.device(0).stats();
        assert_eq!((stats.allocated_bytes.all.current, stats.active_bytes.all.current), (0, 32 * MIB));
        assert_ne!(own.alloc_raw(32 * MIB).unwrap(), block);
        rig.drain(gate);
        assert_eq!(own.alloc_raw(32 * MIB).unwrap(), block);
    });
}

#[test]
fn a_recorded_stream_still_counts_after_its_last_handle_is_dropped() {
    everywhere(|rig| {
        let [own, other] = rig.streams();
        let block = own.alloc_raw(32 * MIB).unwrap();
        rig.runtime.record_stream(block, &other).unwrap();
        let gate = rig.hold(&other);
        drop(other);
        let [_sweeps_closed_streams] = rig.streams();
        rig.free(block);
        assert_ne!(own.alloc_raw(32 * MIB).unwrap(), block);
        rig.drain(gate);
        assert_eq!(own.alloc_raw(32 * MIB).unwrap(), block);
    });
}

#[test]
fn recording_a_blocks_own_stream_costs_no_event() {
    everywhere(|rig| {
        let [stream] = rig.streams();
        let block = stream.alloc_raw(MIB).unwrap();
        rig.runtime.record_stream(block, &stream).unwrap();
        let events = rig.seen(0).events;
        rig.free(block);
        assert_eq!((stream.alloc_raw(MIB).unwrap(), rig.seen(0).events), (block, events));
    });
}

#[test]
fn raw_memory_leaves_its_stream_only_after_a_fence_over_the_whole_device() {
    with_device_events(|rig| {
        let [first, second] = rig.streams();
        let gate = rig.hold_visibly(0);
        rig.cache(&first, 64 * MIB);
        second.alloc_raw(64 * MIB).unwrap();
        assert_eq!(rig.reserved(0), 128 * MIB);
        assert!(second.is_idle().unwrap(), "a stream was made to wait for the fence");
        rig.drain(gate);
        second.alloc_raw(64 * MIB).unwrap();
        assert_eq!(rig.reserved(0), 128 * MIB);
    });
}

#[test]
fn a_stream_takes_back_what_is_still_behind_a_fence_at_no_cost() {
    everywhere(|rig| {
        let [first, second] = rig.streams();
        let _gate = rig.hold(&first);
        let block = rig.cache(&first, 64 * MIB);
        second.alloc_raw(64 * MIB).unwrap();
        let before = rig.seen(0);
        assert_eq!((first.alloc_raw(64 * MIB).unwrap(), rig.seen(0)), (block, before));
    });
}

#[test]
fn a_buffers_memory_waits_for_its_own_users_and_for_no_other_stream() {
    everywhere(|rig| {
        let [first, second] = rig.streams();
        let _unrelated = rig.hold_visibly(0);
        let gate = hold(&first);
        drop(first.zeros::<u8>(16 << 20).unwrap());
        let _kept = second.zeros::<u8>(16 << 20).unwrap();
        assert_eq!(rig.reserved(0), 32 * MIB);
        drop(gate);
        first.synchronize_timeout(PATIENCE).unwrap();
        let _also_kept = second.zeros::<u8>(16 << 20).unwrap();
        assert_eq!(rig.reserved(0), 32 * MIB);
    });
}

#[test]
fn a_peers_work_holds_back_only_the_blocks_that_were_recorded_for_it() {
    with_device_events(|rig| {
        let ([first, second], peer) = (rig.streams(), rig.device(1).new_stream().unwrap());
        rig.device(1).enable_peer_access(&rig.device(0)).unwrap();
        let [recorded, other] = [(); 2].map(|()| first.alloc_raw(64 * MIB).unwrap());
        rig.runtime.record_stream(recorded, &peer).unwrap();
        let _gate = rig.hold(&peer);
        [recorded, other].into_iter().for_each(|block| rig.free(block));
        let reserved = [(); 2].map(|()| second.alloc_raw(64 * MIB).map(|_| rig.reserved(0)).unwrap());
        assert_eq!(reserved, [128 * MIB, 192 * MIB]);
    });
}

#[test]
fn new_streams_in_each_round_strand_no_memory() {
    for keep_streams in [false, true] {
        with_device_events(|rig| {
            let (mut kept, mut made) = (Vec::new(), None);
            for _ in 0..16 {
                let streams = rig.streams::<2>();
                let blocks = streams.each_ref().map(|stream| stream.alloc_raw(GIB).unwrap());
                streams.iter().for_each(|stream| stream.synchronize().unwrap());
                blocks.into_iter().for_each(|block| rig.free(block));
                assert_eq!(rig.reserved(0), 2 * GIB);
                assert_eq!(rig.seen(0).made, *made.get_or_insert(rig.seen(0).made));
                kept.extend(keep_streams.then_some(streams));
            }
        });
    }
}

#[test]
fn a_pool_of_streams_that_take_turns_for_a_long_time_strands_no_memory() {
    with_device_events(|rig| {
        let streams = rig.streams::<8>();
        streams.iter().cycle().take(400).for_each(|stream| _ = rig.cache(stream, GIB));
        assert_eq!(rig.reserved(0), GIB);
    });
}

#[test]
fn two_streams_that_keep_taking_each_others_memory_settle_by_growing() {
    everywhere(|rig| {
        let streams = rig.streams::<2>();
        let turns =
            |count| streams.iter().cycle().take(count).for_each(|stream| _ = rig.cache(stream, 16 * MIB));
        turns(100);
        let settled = rig.seen(0);
        turns(10_000);
        assert_eq!((rig.seen(0), rig.reserved(0)), (settled, 32 * MIB));
    });
}

#[test]
fn idle_pages_of_any_size_serve_another_stream_as_one_block() {
    mapped(GIB, |rig| {
        let [first, second] = rig.streams();
        let blocks: Vec<_> = (0..40).map(|_| first.alloc_raw(6 * MIB).unwrap()).collect();
        blocks.into_iter().step_by(2).for_each(|block| rig.free(block));
        second.alloc_raw(120 * MIB).unwrap();
        assert_eq!((rig.reserved(0), rig.seen(0).returned), (240 * MIB, 0));
    });
}

#[test]
fn the_per_thread_stream_is_another_stream_in_each_thread() {
    everywhere(|rig| {
        // SAFETY: the per-thread handle is always valid.
        let adopt = || unsafe { rig.device(0).adopt_stream(std::ptr::without_provenance_mut(2)) }.unwrap();
        let here = adopt();
        let _gate = rig.hold(&here);
        let block = rig.cache(&here, 16 * MIB);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let there = adopt();
                assert_ne!(there, here);
                assert_ne!(there.alloc_raw(16 * MIB).unwrap(), block);
                assert!(here.run((), |()| ()).unwrap_err().to_string().contains("another thread's"));
            });
        });
        assert!(rig.reserved(0) >= 32 * MIB, "the busy block's memory went to the other thread");
        assert_eq!((adopt(), here.alloc_raw(16 * MIB).unwrap()), (here, block));
    });
}

#[test]
fn freeing_what_is_not_a_live_raw_block_is_an_error_that_changes_nothing() {
    everywhere(|rig| {
        let [stream, other] = rig.streams();
        let buffer = stream.zeros::<u8>(4096).unwrap();
        let [live, freed, deferred] = [(); 3].map(|()| stream.alloc_raw(4096).unwrap());
        rig.runtime.record_stream(deferred, &other).unwrap();
        [freed, deferred, 0].into_iter().for_each(|address| rig.free(address));
        let before = rig.device(0).stats();
        for address in [freed, deferred, live + 512, buffer.address(), 64, u64::MAX] {
            // SAFETY: it is refused.
            let error = unsafe { rig.runtime.free_raw(address) }.unwrap_err();
            assert!(error.to_string().contains(&format!("{address:#x}")), "{error}");
            assert!(rig.runtime.record_stream(address, &other).is_err());
        }
        assert_eq!(rig.device(0).stats(), before);
    });
}
