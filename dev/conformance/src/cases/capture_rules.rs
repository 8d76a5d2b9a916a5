//! What may and may not be done while a stream captures.

use std::thread;
use std::time::Duration;

use clearway_driver::Transfer::{ToDevice, Within};
use clearway_driver::{Backend, ErrorKind, RawStream};

use super::{assert_invalidates, assert_usable};
use crate::Rig;

pub fn built_in_streams_cannot_be_captured(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    for stream in [RawStream::DEFAULT, RawStream::LEGACY, RawStream::PER_THREAD] {
        // SAFETY: a built-in stream is always live.
        let error = unsafe { rig.device.begin_capture(stream) }.unwrap_err();
        assert!(
            error.kind == ErrorKind::NotPermitted && error.message.contains("Create a stream"),
            "{error}"
        );
    }
    assert_usable(&rig);
}

pub fn a_capture_begins_once_and_ends_once_before_its_stream_goes(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let stream = rig.stream().capture();
    // SAFETY: the stream is the rig's, and backends refuse to destroy it now.
    unsafe {
        assert_eq!(rig.device.begin_capture(stream.raw()).unwrap_err().kind, ErrorKind::Invalid);
        let error = rig.device.destroy_stream(stream.raw()).unwrap_err();
        assert!(error.kind == ErrorKind::NotPermitted && error.message.contains("End it first"), "{error}");
    }
    stream.end_capture().unwrap();
    assert_eq!(stream.end_capture().unwrap_err().kind, ErrorKind::Invalid);
}

pub fn taking_memory_or_running_out_of_it_leaves_a_capture_valid(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (stream, too_much) =
        (rig.stream().capture(), (2 * rig.device.info().total_bytes).next_power_of_two());
    let (plain, mapped) = (rig.device.allocate(4).unwrap(), rig.mapped(&[rig.page()], &[]).part(0, 4));
    for error in [rig.device.allocate(too_much).unwrap_err(), rig.device.create_page(too_much).unwrap_err()] {
        assert_eq!(error.kind, ErrorKind::OutOfMemory);
    }
    // SAFETY: it is ours, and is freed after the launch has ended.
    unsafe {
        let span = rig.span(plain, 4);
        stream.copy(ToDevice, span, rig.pinned(&[6; 4])).copy(Within, mapped, span);
        assert_eq!(stream.launch(stream.end_capture().unwrap()).read(mapped), [6; 4]);
        rig.device.free(plain).unwrap();
    }
}

pub fn other_streams_and_their_events_work_during_a_capture(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (stream, other, cell) = (rig.stream(), rig.stream(), rig.memory(4));
    // HIP takes an earlier event of the capturing stream for a captured one.
    let before = if backend.name() == "hip" { other.record() } else { stream.record() };
    stream.capture().fill(cell, 1);
    assert_eq!(before.wait(None), Ok(true));
    assert!(before.has_ended() && other.is_idle());
    assert_eq!(other.wait(before).fill(cell, 2).read(cell), [2; 4]);
    assert_eq!(stream.launch(stream.end_capture().unwrap()).read(cell), [1; 4]);
}

pub fn synchronizing_from_any_thread_invalidates_a_capture(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let elsewhere = || thread::scope(|scope| scope.spawn(|| rig.device.synchronize()).join().unwrap());
    assert_invalidates(&rig, rig.stream(), elsewhere);
}

pub fn a_device_event_invalidates_a_capture(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    // SAFETY: the event is the rig's.
    assert_invalidates(&rig, rig.stream(), || unsafe {
        rig.device.record_device_event(rig.event(false).raw())
    });
}

pub fn asking_after_captured_work_invalidates_its_capture(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (device, stream) = (&rig.device, rig.stream());
    // SAFETY: the handles are the rig's.
    unsafe {
        assert_invalidates(&rig, stream, || device.query_stream(stream.raw()).map(drop));
        assert_invalidates(&rig, stream, || device.query_event(stream.record().raw()).map(drop));
    }
    for timeout in [None, Some(Duration::ZERO)] {
        assert_invalidates(&rig, stream, || stream.record().wait(timeout).map(drop));
    }
}

pub fn waiting_for_work_outside_a_capture_invalidates_it(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (stream, other, cell) = (rig.stream(), rig.stream(), rig.memory(4));
    // SAFETY: the handles are the rig's.
    let wait = || unsafe { rig.device.stream_wait_event(stream.raw(), other.fill(cell, 1).record().raw()) };
    assert_invalidates(&rig, stream, wait);
}

pub fn the_default_stream_invalidates_the_capture_of_a_blocking_stream(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let cell = rig.memory(4);
    // SAFETY: the memory is the rig's.
    let fill = || unsafe { rig.device.memset(RawStream::DEFAULT, cell.address(), 1, 4) };
    assert_invalidates(&rig, rig.blocking_stream(), fill);
}
