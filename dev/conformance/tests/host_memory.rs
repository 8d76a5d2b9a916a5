//! The host backend's memory, handles and counters, and how it answers misuse.
//!
//! Unlike a vendor's driver, it checks every handle and device address before it uses one, so the
//! mistakes here are sound to make. The safety notes call that "checked".

use std::thread;

use clearway_conformance::Rig;
use clearway_driver::host::{Counters, Host, HostConfig};
use clearway_driver::{Backend, ErrorKind, RawEvent, RawPage, RawStream, Result, StreamOrdering, Transfer};
use clearway_testkit::eventually;

const UNIT: u64 = 2 << 20;
const DEFAULT: RawStream = RawStream::DEFAULT;

fn host(capacity: u64) -> Host {
    Host::new(HostConfig { devices: 2, capacity_bytes: Some(capacity), ..HostConfig::default() }).unwrap()
}

/// Checks that each call was refused for the given reason and counted, and that the device survived.
#[track_caller]
fn assert_misuses(host: &Host, calls: &[(Result<()>, &str)]) {
    for (result, reason) in calls {
        let error = result.as_ref().expect_err(reason);
        assert!(
            error.kind == ErrorKind::Invalid && error.message.contains(reason),
            "{error}: not {reason:?}"
        );
    }
    assert_eq!(host.counters(0).misuses, calls.len() as u64);
    assert_eq!(host.open(0).unwrap().synchronize(), Ok(()));
}

#[test]
fn a_bad_configuration_is_an_error() {
    let default = HostConfig::default;
    for config in [
        HostConfig { devices: 0, ..default() },
        HostConfig { devices: usize::MAX, ..default() },
        HostConfig { capacity_bytes: Some(0), ..default() },
        HostConfig { queues: Some(0), ..default() },
    ] {
        assert_eq!(Host::new(config).unwrap_err().kind, ErrorKind::Invalid);
    }
}

#[test]
fn the_capacity_is_exact_and_per_device() {
    let host = host(4 * UNIT);
    let device = host.open(0).unwrap();
    let (plain, _page) = (device.allocate(UNIT + 1).unwrap(), device.create_page(2 * UNIT).unwrap());
    assert_eq!(device.allocate(1).unwrap_err().kind, ErrorKind::OutOfMemory);
    assert!(host.open(1).unwrap().allocate(4 * UNIT).is_ok());
    // SAFETY: it was never used.
    unsafe { device.free(plain) }.unwrap();
    device.allocate(1).unwrap();
    let n = host.counters(0);
    assert_eq!((n.bytes_in_use, n.peak_bytes_in_use, n.out_of_memory), (2 * UNIT + 512, 4 * UNIT, 1));
}

#[test]
fn what_the_system_refuses_is_not_charged() {
    let host = host(u64::MAX);
    let device = host.open(0).unwrap();
    for result in [device.allocate(u64::MAX), device.allocate(1 << 60), device.reserve_addresses(1 << 60)] {
        assert_eq!(result.unwrap_err().kind, ErrorKind::OutOfMemory);
    }
    assert_eq!(host.counters(0).bytes_in_use, 0);
    assert!(device.allocate(1).is_ok());
}

#[test]
fn free_and_unmap_wait_for_their_own_device_only() {
    let host = host(1 << 30);
    let (rig, other) = (Rig::open(&host, 0), Rig::open(&host, 1));
    let device = &rig.device;
    let (plain, pinned) = (device.allocate(1).unwrap(), device.allocate_pinned(1).unwrap());
    let base = device.reserve_addresses(UNIT).unwrap();
    let _never_opened = other.stream().gate();
    // SAFETY: each is ours, unused, and given back once.
    let calls: [&(dyn Fn() -> Result<()> + Sync); 3] = unsafe {
        device.map(base, UNIT, device.create_page(UNIT).unwrap()).unwrap();
        [&|| device.free(plain), &|| device.free_pinned(pinned), &|| device.unmap(base, UNIT)]
    };
    for (syncs, call) in (1..).zip(calls) {
        let stream = rig.stream();
        let gate = stream.gate();
        let event = stream.record();
        thread::scope(|scope| {
            let waiter = scope.spawn(|| call().map(|()| gate.is_open()));
            eventually("the call waits", || host.counters(0).implicit_syncs == syncs);
            assert!(event.is_held_back() && device.allocate(1).is_ok());
            gate.open();
            assert_eq!(waiter.join().unwrap(), Ok(true));
        });
    }
}

#[test]
fn the_other_memory_calls_do_not_wait_and_each_is_counted() {
    let host = host(1 << 30);
    let rig = Rig::open(&host, 0);
    let (device, _gate) = (&rig.device, rig.default_stream().gate());
    let before = host.counters(0).calls;
    let (base, spare) = (device.reserve_addresses(UNIT).unwrap(), device.reserve_addresses(UNIT).unwrap());
    let (page, _) = (device.create_page(UNIT).unwrap(), device.allocate(1).unwrap());
    // SAFETY: all are ours and unused.
    unsafe {
        device.map(base, UNIT, page).unwrap();
        device.set_access(base, UNIT, &[]).unwrap();
        device.release_page(page).unwrap();
        device.free_addresses(spare, UNIT).unwrap();
    }
    let n = host.counters(0);
    assert_eq!(
        [n.allocations, n.page_creates, n.maps, n.set_accesses, n.page_releases, n.address_frees],
        [1; 6]
    );
    assert_eq!((n.address_reserves, n.live_mappings, n.calls - before), (2, 1, 8));
    assert_eq!((n.implicit_syncs, n.device_syncs), (0, 0));
    assert_eq!([host.counters(1), host.counters(99)], [Counters::default(); 2]);
}

#[test]
fn only_copies_with_pageable_memory_count_as_such() {
    let host = host(1 << 30);
    let rig = Rig::open(&host, 0);
    let (stream, cell) = (rig.stream(), rig.memory(1));
    static PAGEABLE: u8 = 7;
    // SAFETY: a static is always valid, and is only read.
    let source = unsafe { rig.span((&raw const PAGEABLE).expose_provenance() as u64, 1) };
    assert_eq!(stream.copy(Transfer::ToDevice, cell, source).read(cell), [7]);
    assert_eq!((host.counters(0).copies, host.counters(0).pageable_copies), (2, 1));
}

#[test]
fn a_reused_handle_value_names_a_fresh_stream_or_event() {
    let rig = Rig::open(&host(1 << 30), 0);
    let device = &rig.device;
    let (stream, event) =
        (device.create_stream(StreamOrdering::NonBlocking, 0).unwrap(), device.create_event(false).unwrap());
    // SAFETY: each is destroyed after its last use.
    let _gate = unsafe {
        let gate = rig.adopt(stream).gate();
        device.record_event(event, stream).unwrap();
        device.destroy_stream(stream).unwrap();
        device.destroy_event(event).unwrap();
        gate
    };
    let (new_stream, new_event) = (rig.stream(), rig.event(false));
    assert_eq!((new_stream.raw(), new_event.raw()), (stream, event));
    assert!(new_stream.is_idle() && new_event.has_ended());
}

#[test]
fn a_bad_handle_is_an_error_and_is_counted() {
    let host = host(1 << 30);
    let (rig, other) = (Rig::open(&host, 0), Rig::open(&host, 1));
    let device = &rig.device;
    let (stream, event) =
        (device.create_stream(StreamOrdering::Blocking, 0).unwrap(), device.create_event(false).unwrap());
    let (foreign_stream, foreign_event, page) =
        (other.stream(), other.event(false), device.create_page(UNIT).unwrap());
    // SAFETY: checked.
    let calls = unsafe {
        device
            .destroy_stream(stream)
            .and(device.destroy_event(event))
            .and(device.release_page(page))
            .unwrap();
        [
            (device.destroy_stream(stream), "was destroyed"),
            (device.destroy_event(event), "was destroyed"),
            (device.release_page(page), "was released"),
            (device.release_page(RawPage(0)), "never created"),
            (device.query_stream(RawStream(3)).map(drop), "never created"),
            (device.stream_wait_event(DEFAULT, RawEvent(usize::MAX)), "never created"),
            (device.destroy_stream(DEFAULT), "built in"),
            (device.destroy_stream(foreign_stream.raw()), "belongs to host:1"),
            (device.record_event(foreign_event.raw(), DEFAULT), "belongs to host:1"),
        ]
    };
    assert_misuses(&host, &calls);
}

#[test]
fn a_bad_free_or_mapping_is_an_error_and_is_counted() {
    let host = host(1 << 30);
    let device = host.open(0).unwrap();
    let (freed, plain) = (device.allocate(1).unwrap(), device.allocate(2 * UNIT).unwrap());
    let (base, page) = (device.reserve_addresses(4 * UNIT).unwrap(), device.create_page(2 * UNIT).unwrap());
    // SAFETY: checked.
    let calls = unsafe {
        device.free(freed).and(device.map(base, 2 * UNIT, page)).unwrap();
        [
            (device.free(freed), "no live device allocation"),
            (device.free(plain + 256), "no live device allocation"),
            (device.free(base), "no live device allocation"),
            (device.free_pinned(plain), "no live pinned allocation"),
            (device.map(base + 2 * UNIT, UNIT, page), "Map it whole"),
            (device.map(base + UNIT, 2 * UNIT, page), "overlap the mapping"),
            (device.map(base + 3 * UNIT, 2 * UNIT, page), "not part of one reservation"),
            (device.map(base + 4096, 2 * UNIT, page), "not part of one reservation"),
            (device.map(plain, 2 * UNIT, page), "not part of one reservation"),
            (device.map(u64::MAX, 2 * UNIT, page), "not part of one reservation"),
            (device.set_access(base, 2 * UNIT, &[2]), "no host:2"),
            (device.set_access(base, 4 * UNIT, &[]), "whole mappings"),
            (device.unmap(base, UNIT), "whole mappings"),
            (device.unmap(base + UNIT, UNIT), "whole mappings"),
            (device.unmap(base, 0), "whole mappings"),
            (device.unmap(base, u64::MAX), "whole mappings"),
            (device.free_addresses(base, UNIT), "Free it whole"),
            (device.free_addresses(base, 4 * UNIT), "has a mapping"),
        ]
    };
    assert_misuses(&host, &calls);
}

#[test]
fn a_copy_or_fill_of_the_wrong_memory_is_an_error_and_is_counted() {
    let host = host(1 << 30);
    let (rig, other) = (Rig::open(&host, 0), Rig::open(&host, 1));
    let device = &rig.device;
    let [near, far, pinned] =
        [rig.memory(100), other.memory(100), rig.pinned(&[0; 8])].map(|span| span.address());
    let base = device.reserve_addresses(3 * UNIT).unwrap();
    // SAFETY: checked.
    let calls = unsafe {
        device.map(base, UNIT, device.create_page(UNIT).unwrap()).unwrap();
        device.map(base + UNIT, UNIT, device.create_page(UNIT).unwrap()).unwrap();
        device.set_access(base + UNIT, UNIT, &[]).unwrap();
        [
            (device.memset(DEFAULT, near, 0, 101), "runs past"),
            (device.memset(DEFAULT, near, 0, u64::MAX), "wraps around"),
            (device.memset(DEFAULT, pinned, 0, 1), "not device memory"),
            (device.memset(DEFAULT, base, 0, 1), "Grant access"),
            (device.memset(DEFAULT, base + UNIT, 0, UNIT + 1), "not mapped"),
            (device.copy(DEFAULT, Transfer::ToDevice, base + 2 * UNIT, pinned, 8), "not mapped"),
            (device.copy(DEFAULT, Transfer::ToDevice, near, 0, 8), "null"),
            (device.copy(DEFAULT, Transfer::ToHost, pinned, near, 9), "runs past"),
            (device.copy(DEFAULT, Transfer::ToHost, far, near, 8), "is device memory"),
            (device.copy(DEFAULT, Transfer::Within, near + 4, near, 8), "overlap"),
            (device.copy(DEFAULT, Transfer::Within, near, far, 8), "Grant access"),
            (device.copy(DEFAULT, Transfer::Peer { from: 0, to: 1 }, near, far, 8), "belongs to host:0"),
        ]
    };
    assert_misuses(&host, &calls);
}

#[test]
fn memory_freed_under_another_devices_queued_copy_fails_that_device() {
    let host = host(1 << 30);
    let (rig, owner) = (Rig::open(&host, 0), Rig::open(&host, 1));
    let (stream, near) = (rig.stream(), rig.memory(8));
    let far = owner.device.allocate(8).unwrap();
    let gate = stream.gate();
    // SAFETY: checked, again when the copy runs.
    unsafe {
        stream.copy(Transfer::Peer { from: 1, to: 0 }, near, owner.span(far, 8));
        owner.device.free(far).unwrap();
    }
    gate.open();
    let error = rig.device.synchronize().unwrap_err();
    assert!(error.kind == ErrorKind::Sticky && error.message.contains("lost its memory"), "{error}");
}

#[test]
fn a_queued_host_function_can_use_device_memory_after_the_backend_is_dropped() {
    let device = host(1 << 30).open(0).unwrap();
    let (address, (sender, receiver)) = (device.allocate(1).unwrap() as usize, std::sync::mpsc::channel());
    assert!(device.info().host_accessible);
    // SAFETY: the default stream is always live, and only its work uses the byte.
    let gate = unsafe {
        let gate = clearway_testkit::Gate::hold(&*device, DEFAULT);
        device.memset(DEFAULT, address as u64, 3, 1).unwrap();
        let read = move || sender.send(*std::ptr::with_exposed_provenance::<u8>(address)).unwrap();
        device.launch_host_function(DEFAULT, Box::new(read)).unwrap();
        gate
    };
    drop(device);
    gate.open();
    assert_eq!(receiver.recv(), Ok(3));
}
