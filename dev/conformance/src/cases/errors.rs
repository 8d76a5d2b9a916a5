//! Which errors a device survives, and which it does not.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use clearway_driver::{Backend, ErrorKind, RawStream, StreamOrdering};
use clearway_testkit::eventually;

use super::{assert_usable, fail};
use crate::Rig;

pub fn running_out_of_memory_leaves_the_device_usable(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let info = rig.device.info();
    let too_much = (2 * info.total_bytes).next_power_of_two();
    let mut errors = vec![rig.device.allocate(too_much).unwrap_err()];
    errors.extend(info.page_granularity.map(|_| rig.device.create_page(too_much).unwrap_err()));
    for error in errors {
        assert_eq!(error.kind, ErrorKind::OutOfMemory);
        assert!(error.message.contains(&too_much.to_string()), "{error}");
    }
    assert!(rig.device.allocate(u64::MAX).is_err() && rig.device.allocate_pinned(u64::MAX).is_err());
    assert_usable(&rig);
}

pub fn an_empty_allocation_is_an_error(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    assert_eq!(rig.device.allocate(0).unwrap_err().kind, ErrorKind::Invalid);
    assert_eq!(rig.device.allocate_pinned(0).unwrap_err().kind, ErrorKind::Invalid);
    assert_usable(&rig);
}

pub fn a_bad_mapping_call_leaves_the_device_usable(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (device, unit) = (&rig.device, rig.device.info().page_granularity.unwrap());
    for bytes in [0, unit + 1] {
        assert_eq!(device.create_page(bytes).unwrap_err().kind, ErrorKind::Invalid);
        assert_eq!(device.reserve_addresses(bytes).unwrap_err().kind, ErrorKind::Invalid);
    }
    let (base, page) = (device.reserve_addresses(2 * unit).unwrap(), device.create_page(2 * unit).unwrap());
    // SAFETY: the range and the page are ours and no work uses them. Drivers check for each mistake here.
    unsafe {
        assert!(device.set_access(base, 2 * unit, &[]).is_err(), "nothing is mapped yet");
        device.map(base, 2 * unit, page).unwrap();
        // Before ROCm 7.14, a map that fails is only logged.
        if backend.name() != "hip" {
            assert!(device.map(base, 2 * unit, page).is_err(), "the range is mapped already");
        }
        assert!(device.unmap(base, unit).is_err(), "that is half of a mapping");
        device.unmap(base, 2 * unit).unwrap();
        device.release_page(page).unwrap();
        device.free_addresses(base, 2 * unit).unwrap();
    }
    assert_usable(&rig);
}

pub fn an_unknown_peer_is_an_error(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let unknown = backend.device_count();
    assert_eq!(rig.device.can_access_peer(0), Ok(false));
    assert_eq!(rig.device.can_access_peer(unknown).unwrap_err().kind, ErrorKind::Invalid);
    // Device 1, if there is one, is not open.
    for peer in [0, 1, unknown] {
        assert_eq!(rig.device.enable_peer_access(peer).unwrap_err().kind, ErrorKind::Invalid);
    }
    assert_usable(&rig);
}

pub fn a_panicking_host_function_fails_the_device_for_good(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (device, stream, cell) = (&rig.device, rig.stream(), rig.memory(4));
    let gate = stream.gate();
    let event = stream.run(fail).record();
    gate.open();
    let fault = event.wait(None).unwrap_err();
    assert_eq!(fault.kind, ErrorKind::Sticky);
    assert!(fault.message.contains("a planned failure"), "{fault}");
    assert_eq!(device.fault(), Some(&fault));
    // SAFETY: the handles and the memory are the rig's.
    let results = unsafe {
        [
            device.synchronize(),
            device.allocate(1).map(drop),
            device.allocate_pinned(0).map(drop),
            device.create_page(1).map(drop),
            device.memory_info().map(drop),
            device.can_access_peer(0).map(drop),
            device.create_stream(StreamOrdering::Blocking, 0).map(drop),
            device.query_event(event.raw()).map(drop),
            device.query_stream(RawStream::DEFAULT).map(drop),
            device.record_device_event(event.raw()),
            device.begin_capture(stream.raw()),
            device.capture_id(RawStream::DEFAULT).map(drop),
            device.export_memory(cell.address()).map(drop),
            device.memset(stream.raw(), cell.address(), 0, 4),
            device.launch_host_function(stream.raw(), Box::new(|| ())),
        ]
    };
    for (index, result) in results.iter().enumerate() {
        assert_eq!(result.as_ref(), Err(&fault), "call {index}");
    }
}

pub fn a_failed_device_runs_no_more_host_functions(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (stream, ran) = (rig.stream(), Arc::new(AtomicBool::new(false)));
    let (gate, flag) = (stream.gate(), ran.clone());
    stream.run(fail).run(move || flag.store(true, Ordering::SeqCst));
    gate.open();
    assert_eq!(rig.device.synchronize().unwrap_err().kind, ErrorKind::Sticky);
    eventually("the skipped function is dropped", || Arc::strong_count(&ran) == 1);
    assert!(!ran.load(Ordering::SeqCst));
}

pub fn a_failure_stays_on_its_device(backend: &dyn Backend) {
    let (failing, other) = (Rig::open(backend, 0), Rig::open(backend, 1));
    failing.stream().run(fail);
    assert_eq!(failing.device.synchronize().unwrap_err().kind, ErrorKind::Sticky);
    assert_usable(&other);
}
