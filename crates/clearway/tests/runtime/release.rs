//! Giving memory back without making anyone wait.

use std::time::Duration;

use clearway::{Builder, MemoryMode, Runtime};
use clearway_testkit::{PATIENCE, eventually};

use crate::rig::{A_WHILE, Driver, GIB, MIB, MODES, Rig, everywhere, everywhere_with, hold};

#[test]
fn emptying_the_cache_waits_for_no_busy_neighbour_and_its_release_follows_by_itself() {
    everywhere_with(
        GIB,
        |builder| builder.empty_cache_wait(10 * PATIENCE),
        |rig| {
            let streams = [0, 1].map(|device| rig.device(device).default_stream());
            streams.iter().for_each(|stream| _ = rig.cache(stream, 64 * MIB));
            let gate = rig.hold_visibly(1);
            let trimmed = rig.runtime.empty_cache(Some(0)).unwrap();
            assert_eq!((trimmed.released_bytes, trimmed.pending_bytes), (64 * MIB, 64 * MIB));
            assert_eq!((rig.seen(0).bytes, rig.seen(1).bytes), (0, 64 * MIB));

            let small = streams[1].alloc_raw(4096).unwrap();
            std::thread::sleep(A_WHILE);
            assert_eq!(rig.seen(1).returned, 0);
            assert!(rig.device(1).stats().pending_release_bytes >= 32 * MIB);
            rig.free(small);
            drop(gate);
            eventually("the release", || rig.device(1).stats().pending_release_bytes == 0);
            assert!(rig.seen(1).bytes <= 32 * MIB);
        },
    );
}

#[test]
fn emptying_the_cache_gives_the_callers_own_device_time_to_drain_but_not_for_ever() {
    for (wait, drains) in [(10 * PATIENCE, true), (A_WHILE, false)] {
        everywhere_with(
            GIB,
            |builder| builder.empty_cache_wait(wait),
            |rig| {
                let [stream] = rig.streams();
                rig.cache(&stream, 64 * MIB);
                let gate = rig.hold(&stream);
                std::thread::scope(|scope| {
                    let emptying = scope.spawn(|| rig.runtime.empty_cache(Some(0)).unwrap().released_bytes);
                    eventually("the trim", || rig.device(0).stats().pending_release_bytes > 0);
                    if drains {
                        gate.open();
                    }
                    assert_eq!(emptying.join().unwrap(), if drains { 64 * MIB } else { 0 });
                });
            },
        );
    }
}

#[test]
fn a_busy_peer_holds_back_no_release() {
    everywhere(|rig| {
        rig.cache(&rig.device(0).default_stream(), 64 * MIB);
        rig.device(1).enable_peer_access(&rig.device(0)).unwrap();
        let _gate = rig.hold_unseen(1);
        assert_eq!(rig.device(0).trim_timeout(PATIENCE).unwrap().released_bytes, 64 * MIB);
    });
}

#[test]
fn a_device_that_is_never_idle_gives_back_trimmed_memory_and_a_librarys_handles() {
    for mode in MODES {
        for unmap_waits in [true, false] {
            Rig::new(Driver::cuda_never_idle(GIB, unmap_waits), mode, |builder| builder).run(|rig| {
                let (streams, (done, is_done)) = (rig.streams::<2>(), std::sync::mpsc::channel());
                rig.cache(&streams[0], 64 * MIB);
                let (mut gate, mut turns, mut has_run) =
                    (rig.hold(&streams[0]), streams.iter().cycle(), false);
                rig.device(0).trim().unwrap();
                rig.device(0).interop().reaper().when_idle(move || done.send(()).unwrap());
                eventually("the release", || {
                    // Each gate is shut before the last one opens.
                    gate = rig.hold(turns.next().unwrap());
                    std::thread::sleep(Duration::from_millis(3));
                    has_run |= is_done.try_recv().is_ok();
                    has_run && rig.seen(0).bytes == 0
                });
            });
        }
    }
}

#[test]
fn a_release_that_is_blocked_as_the_process_ends_is_the_last() {
    Rig::new(Driver::cuda(GIB), MemoryMode::Segment, |builder| builder.context_events(false)).run(|rig| {
        let [stream] = rig.streams();
        [(); 3].map(|()| stream.alloc_raw(32 * MIB).unwrap()).into_iter().for_each(|block| rig.free(block));
        let gate = rig.hold_unseen(0);
        rig.device(0).trim().unwrap();
        eventually("the first free", || rig.driver.counter("implicit_syncs") == Some(1));
        rig.device(0).allocator().queues.driver.gate.stop(Duration::ZERO);
        drop(gate);
        eventually("its end", || rig.reserved(0) < 96 * MIB);
        std::thread::sleep(A_WHILE);
        assert_eq!((rig.seen(0).returned, rig.reserved(0)), (1, 64 * MIB));
    });
}

#[test]
fn memory_is_unmapped_only_after_the_work_on_it_has_ended_and_the_caller_does_not_wait() {
    everywhere(|rig| {
        let [stream] = rig.streams();
        let gate = hold(&stream);
        let block = stream.zeros::<u8>(16 << 20).unwrap();
        drop(block);
        let trimmed = rig.device(0).trim().unwrap();
        assert_eq!((trimmed.released_bytes, trimmed.pending_bytes), (0, 16 * MIB));
        assert_eq!(rig.device(0).trim_timeout(A_WHILE).unwrap().pending_bytes, 16 * MIB);
        assert_eq!(rig.seen(0).returned, 0);
        drop(gate);
        eventually("the release", || rig.reserved(0) == 0);
        assert_eq!(rig.seen(0).bytes, 0);
        stream.synchronize().expect("the fill found its memory");
    });
}

#[test]
fn memory_that_is_reused_before_the_release_is_not_released() {
    everywhere(|rig| {
        let [stream] = rig.streams();
        let gate = rig.hold(&stream);
        let block = rig.cache(&stream, 64 * MIB);
        rig.device(0).trim().unwrap();
        assert_eq!(rig.cache(&stream, 64 * MIB), block);
        assert_eq!(rig.device(0).stats().pending_release_bytes, 0);
        rig.drain(gate);
        std::thread::sleep(A_WHILE);
        assert_eq!((rig.reserved(0), rig.seen(0).returned), (64 * MIB, 0));
    });
}

#[test]
fn a_trim_also_releases_a_block_that_was_waiting_for_another_stream() {
    everywhere(|rig| {
        let [own, other] = rig.streams();
        let block = own.alloc_raw(64 * MIB).unwrap();
        rig.runtime.record_stream(block, &other).unwrap();
        let gate = rig.hold(&other);
        rig.free(block);
        assert_eq!(rig.device(0).trim().unwrap().pending_bytes, 64 * MIB);
        drop(gate);
        eventually("the release", || rig.reserved(0) == 0);
    });
}

#[test]
fn a_trim_releases_pages_that_many_small_waiting_blocks_share() {
    everywhere(|rig| {
        let [own, other] = rig.streams();
        let (blocks, gate) = ([(); 64].map(|()| own.alloc_raw(300 << 10).unwrap()), rig.hold(&other));
        blocks.iter().for_each(|&block| rig.runtime.record_stream(block, &other).unwrap());
        blocks.into_iter().for_each(|block| rig.free(block));
        rig.device(0).trim().unwrap();
        drop(gate);
        eventually("the release", || rig.reserved(0) == 0);
    });
}

#[test]
fn a_trim_keeps_live_data_and_releases_the_rest() {
    everywhere(|rig| {
        let [stream] = rig.streams();
        let kept = stream.upload(&[7u64; 1000]).unwrap();
        rig.cache(&stream, 64 * MIB);
        assert_eq!(rig.device(0).trim_timeout(PATIENCE).unwrap().pending_bytes, 0);
        assert_eq!(
            (rig.seen(0).bytes, rig.device(0).pinned_stats().reserved_bytes.all.current),
            (2 * MIB, 0)
        );
        assert_eq!(stream.download(&kept).unwrap(), [7; 1000]);
    });
}

#[test]
fn a_release_that_blocks_in_the_driver_holds_up_nobody_and_is_counted() {
    for driver in [Driver::host(GIB, None), Driver::cuda(GIB), Driver::hip(GIB)] {
        let set_up = |builder: Builder| builder.context_events(false).empty_cache_wait(Duration::ZERO);
        Rig::new(driver, MemoryMode::Segment, set_up).run(|rig| {
            let [stream] = rig.streams();
            let _anchor = stream.alloc_raw(4096).unwrap();
            rig.cache(&stream, 32 * MIB);
            let gate = rig.hold_unseen(0);
            assert_eq!(rig.runtime.empty_cache(None).unwrap().pending_bytes, 32 * MIB);
            rig.cache(&stream, 4096);
            rig.cache(&stream, 16 * MIB);
            assert_eq!(rig.device(0).stats().blocked_releases, 0);
            drop(gate);
            eventually("the count", || rig.device(0).stats().blocked_releases == 1);
        });
    }
}

#[test]
fn dropping_a_runtime_waits_for_nothing_and_gives_everything_back_after_its_work() {
    for mode in MODES {
        let Rig { runtime, driver, .. } = Rig::new(Driver::host(GIB, None), mode, |builder| builder);
        let Driver::Host(host) = &driver else { unreachable!() };
        let stream = runtime.device(0).unwrap().new_stream().unwrap();
        let gate = hold(&stream);
        let buffer = stream.upload(&vec![1u8; 5 << 20]).unwrap();
        stream.alloc_raw(4096).unwrap();
        drop((runtime, stream, buffer));
        std::thread::sleep(A_WHILE);
        assert_eq!(driver.seen(0).returned, 0);
        drop(gate);
        eventually("everything is back", || {
            let c = host.counters(0);
            c.bytes_in_use + c.live_events + c.live_streams + c.live_mappings == 0
                && (c.address_frees, c.pinned_frees) == (c.address_reserves, c.pinned_allocations)
        });
        assert_eq!(host.counters(0).misuses, 0);
    }
}

#[test]
fn a_device_that_the_program_has_not_used_is_never_touched() {
    Rig::new(Driver::cuda(GIB), MemoryMode::Mapped, |builder| builder).run(|rig| {
        let Driver::StandIn(stand_in) = &rig.driver else { unreachable!() };
        rig.cache(&rig.device(1).default_stream(), MIB);
        rig.runtime.empty_cache(Some(0)).unwrap();
        assert_eq!([0, 1].map(|device| stand_in.counter(device, "context_retains")), [0, 1]);
    });
    let error = Runtime::builder().backend(clearway::Backend::Host).build().unwrap().device(3).unwrap_err();
    assert!(error.to_string().contains("host:3"), "{error}");
}

#[test]
fn with_background_calls_off_memory_goes_back_only_while_a_call_waits_for_it() {
    everywhere_with(
        GIB,
        |builder| builder.background(false),
        |rig| {
            let [stream] = rig.streams();
            rig.cache(&stream, 64 * MIB);
            rig.device(0).trim().unwrap();
            let before = rig.seen(0);
            std::thread::sleep(A_WHILE);
            assert_eq!(rig.seen(0), before);
            assert_eq!(rig.runtime.empty_cache(Some(0)).unwrap().released_bytes, 64 * MIB);
            rig.cache(&stream, 512 * MIB);
            rig.cache(&stream, GIB);
        },
    );
}
