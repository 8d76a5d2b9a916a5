//! What the HIP backend promises beyond the suite, and the rules of HIP that its stand-in keeps.

use std::ffi::c_int;
use std::thread;
use std::time::Duration;

use clearway_conformance::cases::{assert_invalidates, errors};
use clearway_conformance::{Rig, Stream};
use clearway_driver::hip::Hip;
use clearway_driver::{ErrorKind, RawStream, StreamOrdering, Transfer};
use clearway_testkit::{StandIn, Switches, eventually};

const ROCM_6_3: i32 = 60_342_134;

/// Checks that `call` returns only once the stream's work has ended. The counter of the stream's device
/// rises as it begins to wait.
#[track_caller]
fn assert_waits(
    stand_in: &StandIn,
    (device, counter): (usize, &str),
    stream: Stream<'_>,
    call: impl FnOnce() + Send,
) {
    let (gate, before) = (stream.gate(), stand_in.counter(device, counter));
    thread::scope(|scope| {
        let caller = scope.spawn(|| (call(), gate.is_open()).1);
        eventually("the call waits or returns", || {
            caller.is_finished() || stand_in.counter(device, counter) > before
        });
        // Time for a call that is counted, yet does not wait, to return. One that waits passes at any length.
        thread::sleep(Duration::from_millis(30));
        gate.open();
        assert!(caller.join().unwrap(), "it returned while the stream was blocked");
    });
}

#[test]
fn a_device_has_small_pages_that_are_not_the_default_and_no_device_events() {
    let stand_in = StandIn::hip();
    let (backend, rig) = (stand_in.backend(), Rig::open(&*stand_in.backend(), 1));
    let info = rig.device.info();
    assert_eq!((backend.name(), format!("{:?}", rig.device)), ("hip", "hip:1".into()));
    assert_eq!(
        (info.page_granularity, info.maps_by_default, info.priorities.clone()),
        (Some(4096), false, -1..=1)
    );
    // SAFETY: the event is the rig's.
    let error = unsafe { rig.device.record_device_event(rig.event(false).raw()) }.unwrap_err();
    assert!(error.kind == ErrorKind::Unsupported && error.message.contains("each stream"), "{error}");
}

#[test]
fn a_thread_finds_its_device_and_last_error_unchanged() {
    let stand_in = StandIn::hip_with(Switches { devices: 3, ..Switches::default() });
    let rig = Rig::open(&*stand_in.backend(), 1);
    // SAFETY: that is its signature.
    let last_error = || unsafe { stand_in.symbol::<unsafe extern "C" fn() -> c_int>("hipGetLastError")() };
    for current in 0..3 {
        stand_in.set_current_device(current);
        let error = rig.device.allocate(1 << 40).unwrap_err();
        assert!(error.message.contains("on hip:1 gave hipErrorOutOfMemory"), "{error}");
        assert_eq!((last_error(), stand_in.current_device()), (0, Some(current)));
        let _gate = rig.default_stream().gate();
        assert_eq!((rig.default_stream().is_idle(), last_error()), (false, 0));
    }
    assert_eq!([0, 1, 2].map(|device| stand_in.counter(device, "out_of_memory")), [0, 3, 0]);
}

#[test]
fn only_the_statuses_that_are_fatal_in_hip_are_sticky() {
    for (status, fatal) in [(700, true), (719, true), (911, false), (17, false)] {
        let stand_in = StandIn::hip();
        let device = stand_in.backend().open(0).unwrap();
        stand_in.inject_status(0, status);
        let error = device.memory_info().unwrap_err();
        assert_eq!((device.fault().is_some(), error.message.contains("HIP_LAUNCH_BLOCKING")), (fatal, fatal));
    }
}

#[test]
fn a_missing_or_old_library_is_an_error_that_says_what_to_install() {
    let old = StandIn::hip_with(Switches {
        hidden_symbols: &["hipGetDevicePropertiesR0600"],
        ..Switches::default()
    });
    let cuda = StandIn::new();
    for path in ["/nonexistent/libamdhip64.so".as_ref(), old.path(), cuda.path()] {
        let error = Hip::load_from(path).unwrap_err();
        assert!(error.kind == ErrorKind::Unsupported && error.message.contains("ROCm 6 or later"), "{error}");
    }
}

#[test]
fn a_thread_that_waits_for_an_event_does_not_block_its_queries() {
    let stand_in = StandIn::hip();
    let rig = Rig::open(&*stand_in.backend(), 0);
    let stream = rig.stream();
    let (gate, event) = (stream.gate(), stream.record());
    let asked = || stand_in.counter(0, "event_queries") + stand_in.counter(0, "event_syncs");
    thread::scope(|scope| {
        let waiter = scope.spawn(|| event.wait(None));
        eventually("the wait begins", || asked() > 0);
        assert_eq!(stand_in.counter(0, "event_syncs"), 0);
        assert!(!event.has_ended());
        gate.open();
        assert_eq!(waiter.join().unwrap(), Ok(true));
    });
}

#[test]
fn destroying_a_stream_mapping_and_a_large_pageable_upload_wait() {
    let stand_in = StandIn::hip();
    let rig = Rig::open(&*stand_in.backend(), 0);
    let doomed = rig.device.create_stream(StreamOrdering::NonBlocking, 0).unwrap();
    let (stream, cell, source) = (rig.blocking_stream(), rig.memory(1 << 20), vec![0u8; 1 << 20]);
    // SAFETY: the stream is not used once it is destroyed, and the source outlives its copy.
    unsafe {
        let destroy = || rig.device.destroy_stream(doomed).unwrap();
        assert_waits(&stand_in, (0, "implicit_syncs"), rig.adopt(doomed), destroy);
        let source = rig.span(source.as_ptr().expose_provenance() as u64, 1 << 20);
        assert_waits(&stand_in, (0, "stream_syncs"), stream, || {
            _ = stream.copy(Transfer::ToDevice, cell, source)
        });
    }
    assert_waits(&stand_in, (0, "implicit_syncs"), stream, || _ = rig.mapped(&[rig.page()], &[]));
}

#[test]
fn unmapping_waits_for_every_device_with_access() {
    let stand_in = StandIn::hip();
    let [owner, peer] = [0, 1].map(|ordinal| Rig::open(&*stand_in.backend(), ordinal));
    let (device, base) = (&owner.device, owner.device.reserve_addresses(4096).unwrap());
    // SAFETY: the range is ours, and no work uses it.
    unsafe {
        device.map(base, 4096, owner.page()).unwrap();
        device.set_access(base, 4096, &[1]).unwrap();
        assert_waits(&stand_in, (1, "implicit_syncs"), peer.stream(), || device.unmap(base, 4096).unwrap());
    }
}

#[test]
fn rocm_6_gets_one_unmap_for_each_mapping_of_a_run() {
    for (version, calls) in [(ROCM_6_3, 3), (70_125_424, 1)] {
        let stand_in = StandIn::hip();
        stand_in.set_hip_version(version);
        let rig = Rig::open(&*stand_in.backend(), 0);
        rig.mapped(&[(); 3].map(|()| rig.page()), &[]);
        drop(rig);
        assert_eq!(
            ["unmaps", "bytes_in_use", "misuses"].map(|name| stand_in.counter(0, name)),
            [calls, 0, 0]
        );
    }
}

#[test]
fn a_bad_size_or_half_an_unmap_never_reaches_rocm_6() {
    let stand_in = StandIn::hip();
    stand_in.set_hip_version(ROCM_6_3);
    errors::a_bad_mapping_call_leaves_the_device_usable(&*stand_in.backend());
    assert_eq!(stand_in.counter(0, "misuses"), 1, "only the grant of an unmapped range is HIP's to refuse");
}

#[test]
fn a_fifth_stream_sits_behind_an_unrelated_one() {
    for shared_queues in [true, false] {
        let stand_in = StandIn::hip_with(Switches { shared_queues, ..Switches::default() });
        let rig = Rig::open(&*stand_in.backend(), 0);
        let (streams, cell) = ([(); 5].map(|()| rig.stream()), rig.memory(4));
        let _gate = streams[0].gate();
        streams[1..4].iter().for_each(|stream| stream.fill(cell, 1).finish());
        let last = streams[4].fill(cell, 2).record();
        if shared_queues { assert!(last.is_held_back()) } else { last.finish() }
    }
}

#[test]
fn the_default_stream_or_a_wait_for_another_device_invalidates_any_capture() {
    let stand_in = StandIn::hip();
    let [rig, other] = [0, 1].map(|ordinal| Rig::open(&*stand_in.backend(), ordinal));
    // SAFETY: the event is the rig's.
    let record = || unsafe { rig.device.record_event(rig.event(false).raw(), RawStream::DEFAULT) };
    assert_invalidates(&rig, rig.stream(), record);
    assert_invalidates(&rig, rig.stream(), || other.device.synchronize());
}
