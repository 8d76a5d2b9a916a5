//! Copies in every direction, and fills.

use clearway_driver::Backend;
use clearway_driver::Transfer::{Peer, ToDevice, ToHost, Within};

use super::pattern;
use crate::Rig;

pub fn bytes_survive_a_round_trip_through_pageable_memory(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    for bytes in [1, 4097, (3 << 20) + 1] {
        let (stream, cell) = (rig.stream(), rig.memory(bytes));
        let (sent, mut received) = (pattern(bytes as usize), vec![0u8; bytes as usize]);
        // SAFETY: both vectors have that length, and are left alone until the stream has finished.
        let (from, to) = unsafe {
            (
                rig.span(sent.as_ptr().expose_provenance() as u64, bytes),
                rig.span(received.as_mut_ptr().expose_provenance() as u64, bytes),
            )
        };
        stream.copy(ToDevice, cell, from).copy(ToHost, to, cell).finish();
        assert!(sent == received, "{bytes} bytes changed on the way");
    }
}

pub fn a_pinned_copy_runs_in_stream_order_without_blocking(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (stream, first, second, pinned) = (rig.stream(), rig.memory(4), rig.memory(4), rig.pinned(&[1; 4]));
    let gate = stream.gate();
    stream.fill(first, 2).copy(ToHost, pinned, first).copy(ToDevice, second, pinned);
    assert!(stream.record().is_held_back());
    gate.open();
    assert_eq!(stream.read(second), [2; 4]);
}

pub fn a_copy_within_the_device_touches_only_its_range(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (stream, source, target) = (rig.stream(), rig.memory(8), rig.memory(8));
    stream.write(source, &pattern(8));
    assert_eq!(
        stream.copy(Within, target.part(1, 3), source.part(4, 3)).read(target),
        [0, 5, 6, 7, 0, 0, 0, 0]
    );
}

pub fn a_fill_touches_only_its_range(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let cell = rig.memory(8);
    assert_eq!(rig.stream().fill(cell.part(3, 3), 0xff).read(cell), [0, 0, 0, 0xff, 0xff, 0xff, 0, 0]);
}

pub fn an_empty_copy_or_fill_does_nothing(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (cell, pinned) = (rig.memory(4), rig.pinned(&[1; 4]));
    let stream = rig.stream().fill(cell.part(0, 0), 1).copy(ToDevice, cell.part(0, 0), pinned.part(0, 0));
    assert_eq!(stream.read(cell), [0; 4]);
}

pub fn a_peer_copy_needs_no_peer_access(backend: &dyn Backend) {
    let (first, second) = (Rig::open(backend, 0), Rig::open(backend, 1));
    let source = first.memory(1000);
    first.stream().write(source, &pattern(1000));
    for stream in [first.stream(), second.stream()] {
        let target = second.memory(1000);
        stream.copy(Peer { from: 0, to: 1 }, target, source).finish();
        assert_eq!(second.stream().read(target), pattern(1000));
    }
}

pub fn peer_access_may_be_enabled_twice(backend: &dyn Backend) {
    let (user, owner) = (Rig::open(backend, 0), Rig::open(backend, 1));
    let (near, far) = (user.memory(100), owner.memory(100));
    owner.stream().write(far, &pattern(100));
    assert_eq!([user.device.enable_peer_access(1), user.device.enable_peer_access(1)], [Ok(()), Ok(())]);
    assert_eq!(user.stream().copy(Within, near, far).read(near), pattern(100));
}
