//! Streams and events.

use clearway::{Error, MemoryMode, StreamOptions};
use clearway_driver::StreamOrdering;
use clearway_testkit::PATIENCE;

use crate::rig::{A_WHILE, Driver, GIB, MIB, Rig, everywhere, hold, off_hip};

#[test]
fn every_blocking_call_has_a_form_that_gives_up() {
    everywhere(|rig| {
        let [stream] = rig.streams();
        let gate = hold(&stream);
        let buffer = stream.upload(&[5u8; 100]).unwrap();
        let event = stream.record().unwrap();
        for outcome in [
            stream.synchronize_timeout(A_WHILE),
            event.wait_timeout(A_WHILE),
            rig.device(0).synchronize_timeout(A_WHILE),
            stream.download_timeout(&buffer, A_WHILE).map(drop),
        ] {
            assert!(matches!(outcome, Err(Error::Timeout { timeout: A_WHILE, .. })), "{outcome:?}");
        }
        assert!(!event.is_done().unwrap() && !stream.is_idle().unwrap());
        drop(gate);
        assert_eq!(stream.download_timeout(&buffer, PATIENCE).unwrap(), [5; 100]);
        assert!(event.is_done().unwrap());
    });
}

#[test]
fn a_stream_waits_for_an_event_of_another_device_and_its_caller_does_not() {
    everywhere(|rig| {
        let [there, here] = [0, 1].map(|device| rig.device(device).new_stream().unwrap());
        let gate = hold(&there);
        here.wait_for(&there.record().unwrap()).unwrap();
        assert!(here.synchronize_timeout(A_WHILE).is_err());
        drop(gate);
        here.synchronize_timeout(PATIENCE).unwrap();
    });
}

#[test]
fn only_timed_events_give_an_elapsed_time_and_only_once_both_are_done() {
    everywhere(|rig| {
        let [stream] = rig.streams();
        let start = stream.record_timed().unwrap();
        let gate = hold(&stream);
        let end = stream.record_timed().unwrap();
        assert_eq!(end.elapsed_since(&start).unwrap(), None);
        drop(gate);
        end.wait().unwrap();
        assert!(end.elapsed_since(&start).unwrap().is_some());
        assert!(stream.record().unwrap().elapsed_since(&start).is_err());
    });
}

#[test]
fn only_a_blocking_stream_orders_itself_with_the_default_stream() {
    everywhere(|rig| {
        let (device, [free]) = (rig.device(0), rig.streams());
        let blocking = device.new_stream_with(StreamOptions::new().blocking(true).priority(-1000)).unwrap();
        assert!(blocking.is_blocking() && (-100..0).contains(&blocking.priority()));
        let _gate = hold(&device.default_stream());
        free.download_timeout(&free.zeros::<u8>(1).unwrap(), PATIENCE).unwrap();
        assert!(blocking.download_timeout(&blocking.zeros::<u8>(1).unwrap(), A_WHILE).is_err());
    });
}

#[test]
fn an_adopted_stream_is_not_destroyed_and_its_handle_may_come_back_as_another_stream() {
    off_hip(
        GIB,
        |builder| builder,
        |rig| {
            let raw = rig.raw(0);
            let adopt = || {
                let handle = raw.create_stream(StreamOrdering::NonBlocking, -1).unwrap();
                // SAFETY: the handle is destroyed only after the stream has been dropped.
                (
                    handle,
                    unsafe { rig.device(0).adopt_stream(std::ptr::without_provenance_mut(handle.0)) }
                        .unwrap(),
                )
            };
            let (handle, first) = adopt();
            // SAFETY: as above.
            assert_eq!(unsafe { rig.device(0).adopt_stream(first.handle()) }.unwrap(), first);
            assert_eq!((first.is_blocking(), first.priority()), (false, -1));
            let (id, _gate) = (first.id(), rig.hold(&first));
            rig.cache(&first, 16 * MIB);
            drop(first);
            // SAFETY: Clearway has let go of it.
            unsafe { raw.destroy_stream(handle) }.unwrap();

            let (_, second) = adopt();
            second.alloc_raw(16 * MIB).unwrap();
            assert!(second.id() != id && rig.reserved(0) == 32 * MIB, "busy memory went to a new stream");
        },
    );
}

#[test]
fn streams_can_come_and_go_for_ever() {
    Rig::new(Driver::host(GIB, None), MemoryMode::Mapped, |builder| builder).run(|rig| {
        let Driver::Host(host) = &rig.driver else { unreachable!() };
        for _ in 0..500 {
            let [stream] = rig.streams();
            stream.download(&stream.zeros::<u8>(4096).unwrap()).unwrap();
        }
        let seen = host.counters(0);
        assert!(seen.live_streams <= 2 && seen.live_events <= 8 && seen.address_reserves == 1, "{seen:?}");
        assert_eq!((seen.maps, seen.bytes_in_use), (1, 2 * MIB));
    });
}

#[test]
fn after_a_panic_in_a_closure_its_device_says_so_and_the_other_keeps_working() {
    everywhere(|rig| {
        let [failing, sound] = [0, 1].map(|device| rig.device(device).new_stream().unwrap());
        let (block, bystander) = (sound.alloc_raw(16 * MIB).unwrap(), rig.device(0).new_stream().unwrap());
        rig.runtime.record_stream(block, &bystander).unwrap();
        let other_work = hold(&bystander);
        other_work.wait_until_entered();
        // A closure that panics before `run` has returned makes `run` itself fail.
        let gate = hold(&failing);
        failing.run((), |()| panic!("a test's own panic")).unwrap();
        drop(gate);
        for outcome in
            [failing.synchronize(), failing.zeros::<u8>(1).map(drop), rig.device(0).trim().map(drop)]
        {
            assert!(matches!(outcome, Err(Error::DeviceFailed(_))), "{outcome:?}");
        }
        rig.free(block);
        // The failed device's other work holds the block until it ends.
        assert_eq!(rig.runtime.empty_cache(Some(1)).unwrap().released_bytes, 0);
        assert_eq!(rig.device(1).ledger().unwrap().pending_bytes, 16 * MIB);
        drop(other_work);
        clearway_testkit::eventually("the release", || rig.reserved(1) == 0);
        assert_eq!(sound.download(&sound.upload(&[3u8]).unwrap()).unwrap(), [3]);
    });
}

#[test]
fn a_device_that_the_driver_has_stopped_keeps_no_other_devices_block() {
    Rig::new(Driver::cuda(GIB), MemoryMode::Mapped, |builder| builder).run(|rig| {
        let [failing, sound] = [0, 1].map(|device| rig.device(device).new_stream().unwrap());
        let block = sound.alloc_raw(16 * MIB).unwrap();
        rig.runtime.record_stream(block, &failing).unwrap();
        let Driver::StandIn(stand_in) = &rig.driver else { unreachable!() };
        stand_in.inject_sticky_error(0);
        rig.free(block);
        assert_eq!(rig.runtime.empty_cache(Some(1)).unwrap().released_bytes, 16 * MIB);
    });
}
