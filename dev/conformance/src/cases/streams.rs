//! The order within a stream, and between the kinds of stream.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use clearway_driver::StreamOrdering::{Blocking, NonBlocking};
use clearway_driver::{Backend, ErrorKind, RawStream};
use clearway_testkit::eventually;

use super::{assert_follows, assert_overtakes};
use crate::Rig;

pub fn work_on_a_stream_runs_in_order(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    for stream in [rig.stream(), rig.blocking_stream(), rig.default_stream(), rig.per_thread_stream()] {
        let log = Arc::new(Mutex::new(Vec::new()));
        let gate = stream.gate();
        for step in 0..50 {
            let log = log.clone();
            stream.run(move || log.lock().unwrap().push(step));
        }
        gate.open();
        stream.finish();
        assert_eq!(*log.lock().unwrap(), Vec::from_iter(0..50));
    }
}

pub fn a_stream_is_busy_until_its_work_ends(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let stream = rig.stream();
    assert!(stream.is_idle());
    let gate = stream.gate();
    gate.wait_until_entered();
    assert!(!stream.is_idle());
    gate.open();
    eventually("the stream is idle", || stream.is_idle());
}

pub fn the_default_stream_waits_for_blocking_streams(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    assert_follows(&rig, rig.blocking_stream(), rig.default_stream(), || ());
}

pub fn blocking_streams_wait_for_the_default_stream(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    assert_follows(&rig, rig.default_stream(), rig.blocking_stream(), || ());
}

pub fn a_non_blocking_stream_does_not_wait_for_the_default_stream(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    assert_overtakes(&rig, rig.default_stream(), rig.stream());
}

pub fn the_default_stream_does_not_wait_for_non_blocking_streams(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    assert_overtakes(&rig, rig.stream(), rig.default_stream());
}

pub fn blocking_streams_do_not_wait_for_each_other(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    assert_overtakes(&rig, rig.blocking_stream(), rig.blocking_stream());
}

pub fn the_legacy_handle_names_the_default_stream(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    // SAFETY: a built-in stream is always live.
    let legacy = unsafe { rig.adopt(RawStream::LEGACY) };
    assert_eq!([legacy.describe(), rig.default_stream().describe()], [(Blocking, 0); 2]);
    assert_follows(&rig, rig.default_stream(), legacy, || ());
    assert_follows(&rig, legacy, rig.blocking_stream(), || ());
}

pub fn the_per_thread_stream_orders_with_the_default_stream(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    assert_follows(&rig, rig.per_thread_stream(), rig.default_stream(), || ());
    assert_follows(&rig, rig.default_stream(), rig.per_thread_stream(), || ());
}

pub fn each_thread_has_its_own_per_thread_stream(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (stream, cell) = (rig.per_thread_stream(), rig.memory(4));
    let _gate = stream.gate();
    let read = thread::scope(|scope| scope.spawn(|| stream.fill(cell, 5).read(cell)).join().unwrap());
    assert_eq!(read, [5; 4]);
    assert!(!stream.is_idle());
}

pub fn priorities_are_kept_and_clamped(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (urgent, lax) = rig.device.info().priorities.clone().into_inner();
    for (asked, given) in (urgent..=lax).map(|same| (same, same)).chain([(i32::MIN, urgent), (i32::MAX, lax)])
    {
        for ordering in [Blocking, NonBlocking] {
            assert_eq!(rig.stream_with(ordering, asked).describe(), (ordering, given));
        }
    }
}

pub fn a_stream_adopted_from_its_raw_handle_is_the_same_stream(backend: &dyn Backend) {
    let (maker, adopter) = (Rig::open(backend, 0), Rig::open(backend, 0));
    let urgent = *maker.device.info().priorities.start();
    let original = maker.stream_with(NonBlocking, urgent);
    // SAFETY: the stream lives as long as `maker`, which is dropped last.
    let adopted = unsafe { adopter.adopt(RawStream(original.raw().0)) };
    assert_eq!(adopted.describe(), (NonBlocking, urgent));
    assert_follows(&maker, original, adopted, || ());
}

pub fn a_stream_of_another_device_cannot_be_adopted(backend: &dyn Backend) {
    let (owner, other) = (Rig::open(backend, 0), Rig::open(backend, 1));
    // SAFETY: it is a live stream of this backend.
    let described = unsafe { other.device.describe_stream(owner.stream().raw()) };
    assert_eq!(described.unwrap_err().kind, ErrorKind::Invalid);
}

pub fn a_destroyed_stream_still_runs_its_work(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (raw, cell) = (rig.device.create_stream(NonBlocking, 0).unwrap(), rig.memory(4));
    // SAFETY: the stream is used only before it is destroyed.
    let stream = unsafe { rig.adopt(raw) };
    let gate = stream.gate();
    stream.fill(cell, 6);
    thread::scope(|scope| {
        // SAFETY: it is destroyed once. HIP waits for its work, so another thread does it.
        scope.spawn(|| unsafe { rig.device.destroy_stream(raw) }.unwrap());
        // Time for the call to begin. A correct backend passes at any length.
        thread::sleep(Duration::from_millis(30));
        gate.open();
    });
    rig.device.synchronize().unwrap();
    assert_eq!(rig.stream().read(cell), [6; 4]);
}
