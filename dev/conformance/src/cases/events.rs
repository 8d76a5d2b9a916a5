//! What an event holds, and the ways to wait for it.

use std::thread;
use std::time::Duration;

use clearway_driver::{Backend, ErrorKind, StreamOrdering, Transfer};
use clearway_testkit::eventually;

use super::assert_follows;
use crate::Rig;

pub fn an_unrecorded_event_has_ended(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (event, cell) = (rig.event(false), rig.memory(4));
    assert!(event.has_ended());
    assert_eq!(event.wait(None), Ok(true));
    assert_eq!(rig.stream().wait(event).fill(cell, 1).read(cell), [1; 4]);
}

pub fn polling_alone_sees_an_event_end(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (stream, cell) = (rig.stream(), rig.memory(4));
    let gate = stream.gate();
    let event = (0..100).fold(stream, |stream, value| stream.fill(cell, value)).record();
    assert!((0..20).all(|_| !event.has_ended()));
    gate.open();
    eventually("the event ends", || event.has_ended());
    assert_eq!(rig.stream().read(cell), [99; 4]);
}

pub fn a_wait_with_a_deadline_gives_up(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let stream = rig.stream();
    let gate = stream.gate();
    let event = stream.record();
    assert_eq!(event.wait(Some(Duration::ZERO)), Ok(false));
    assert_eq!(event.wait(Some(Duration::from_millis(5))), Ok(false));
    gate.open();
    assert_eq!(event.wait(Some(Duration::MAX)), Ok(true));
    assert_eq!(event.wait(Some(Duration::ZERO)), Ok(true));
}

pub fn a_stream_wait_orders_two_streams(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (earlier, later) = (rig.stream(), rig.stream());
    assert_follows(&rig, earlier, later, || _ = later.wait(earlier.record()));
}

pub fn a_stream_wait_outlives_its_event(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (earlier, later, event) = (rig.stream(), rig.stream(), rig.device.create_event(false).unwrap());
    // SAFETY: the streams are the rig's, and the event is destroyed after its last use.
    assert_follows(&rig, earlier, later, || unsafe {
        rig.device.record_event(event, earlier.raw()).unwrap();
        rig.device.stream_wait_event(later.raw(), event).unwrap();
        rig.device.destroy_event(event).unwrap();
    });
}

pub fn an_event_outlives_its_stream(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (other, cell) = (rig.stream(), rig.memory(4));
    let raw = rig.device.create_stream(StreamOrdering::NonBlocking, 0).unwrap();
    // SAFETY: the stream is used only before it is destroyed.
    let stream = unsafe { rig.adopt(raw) };
    let (gate, event) = (stream.gate(), stream.fill(cell, 6).record());
    thread::scope(|scope| {
        // SAFETY: it is destroyed once. HIP waits for its work, so another thread does it.
        scope.spawn(|| unsafe { rig.device.destroy_stream(raw) }.unwrap());
        assert!(event.is_held_back());
        gate.open();
    });
    assert_eq!(other.wait(event).read(cell), [6; 4]);
    assert_eq!((event.wait(None), event.has_ended()), (Ok(true), true));
    let _gate = other.gate();
    assert!(!event.record(other).has_ended());
}

pub fn a_stream_wait_crosses_devices(backend: &dyn Backend) {
    let (first, second) = (Rig::open(backend, 0), Rig::open(backend, 1));
    let (producer, source) = (first.stream(), first.memory(4));
    let (consumer, copy) = (second.stream(), second.memory(4));
    let gate = producer.gate();
    assert!(consumer.wait(producer.fill(source, 8).record()).record().is_held_back());
    gate.open();
    assert_eq!(consumer.copy(Transfer::Peer { from: 0, to: 1 }, copy, source).read(copy), [8; 4]);
}

pub fn recording_again_replaces_what_an_event_holds(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (blocked, idle) = (rig.stream(), rig.stream());
    let _gate = blocked.gate();
    let event = blocked.record();
    assert!(!event.has_ended());
    event.record(idle).finish();
}

pub fn a_stream_wait_ignores_later_records(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (earlier, later, idle) = (rig.stream(), rig.stream(), rig.stream());
    assert_follows(&rig, earlier, later, || {
        let event = earlier.record();
        later.wait(event);
        event.record(idle);
    });

    let event = idle.record();
    later.wait(event);
    let _gate = earlier.gate();
    event.record(earlier);
    later.finish();
}

pub fn a_device_event_covers_every_stream(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let event = rig.event(false);
    for stream in [rig.stream(), rig.blocking_stream(), rig.default_stream(), rig.per_thread_stream()] {
        let gate = stream.gate();
        assert!(event.record_device().is_held_back());
        gate.open();
        let _later_work = stream.gate();
        event.finish();
    }
}

pub fn elapsed_time_is_known_once_both_events_end(backend: &dyn Backend) {
    const PAUSE: Duration = Duration::from_millis(5);
    let rig = Rig::open(backend, 0);
    let (stream, start, end) = (rig.stream(), rig.event(true), rig.event(true));
    start.record(stream);
    let gate = stream.gate();
    end.record(stream.run(|| thread::sleep(2 * PAUSE)));
    assert_eq!(end.since(start), Ok(None));
    gate.open();
    end.finish();
    assert!(end.since(start).unwrap().unwrap() >= PAUSE);
    assert_eq!(start.since(end), Ok(Some(Duration::ZERO)));
}

pub fn elapsed_time_needs_recorded_timing_events(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let stream = rig.stream();
    let (timed, untimed, unrecorded) = (rig.event(true).record(stream), stream.record(), rig.event(true));
    stream.finish();
    for other in [untimed, unrecorded] {
        assert_eq!(other.since(timed).unwrap_err().kind, ErrorKind::Invalid);
        assert_eq!(timed.since(other).unwrap_err().kind, ErrorKind::Invalid);
    }
}
