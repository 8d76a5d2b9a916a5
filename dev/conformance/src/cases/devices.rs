//! Opening, describing and waiting for devices.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use clearway_driver::{Backend, ErrorKind};

use super::assert_usable;
use crate::Rig;

pub fn opening_twice_gives_the_same_device(backend: &dyn Backend) {
    assert!(Arc::ptr_eq(&backend.open(0).unwrap(), &backend.open(0).unwrap()));
}

pub fn an_ordinal_out_of_range_is_an_error(backend: &dyn Backend) {
    for ordinal in [backend.device_count(), usize::MAX] {
        let error = backend.open(ordinal).unwrap_err();
        assert_eq!(error.kind, ErrorKind::Invalid);
        assert!(error.message.contains(&format!("{}:{ordinal}", backend.name())), "{error}");
    }
}

pub fn the_description_agrees_with_the_memory_report(backend: &dyn Backend) {
    let ordinal = backend.device_count() - 1;
    let device = backend.open(ordinal).unwrap();
    let (info, memory) = (device.info(), device.memory_info().unwrap());
    assert_eq!((info.ordinal, info.total_bytes), (ordinal, memory.total_bytes));
    assert!((1..=memory.total_bytes).contains(&memory.free_bytes), "{memory:?}");
    assert!(!info.model.is_empty() && info.priorities.contains(&0), "{info:?}");
    assert!(!info.maps_by_default || info.page_granularity.is_some(), "{info:?}");
    assert!(info.page_granularity.is_none_or(u64::is_power_of_two), "{info:?}");
}

pub fn synchronize_waits_for_every_stream(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    for stream in [rig.stream(), rig.blocking_stream(), rig.default_stream(), rig.per_thread_stream()] {
        let gate = stream.gate();
        thread::scope(|scope| {
            let waiter = scope.spawn(|| rig.device.synchronize().map(|()| gate.is_open()));
            // Time for a wait that misses the stream to return. A correct one passes at any length.
            thread::sleep(Duration::from_millis(30));
            gate.open();
            assert_eq!(waiter.join().unwrap(), Ok(true));
        });
        assert!(stream.is_idle());
    }
}

pub fn any_thread_may_call(backend: &dyn Backend) {
    let rig = &Rig::open(backend, 0);
    thread::scope(|scope| {
        for value in 1..=4 {
            scope.spawn(move || {
                let (stream, cell) = (rig.stream(), rig.memory(256));
                for round in 0..20 {
                    assert_eq!(stream.fill(cell, value * 20 + round).read(cell), [value * 20 + round; 256]);
                }
            });
        }
    });
}

pub fn a_busy_device_does_not_hold_up_another(backend: &dyn Backend) {
    let (busy, idle) = (Rig::open(backend, 0), Rig::open(backend, 1));
    assert_usable(&idle);
    let (stream, cell) = (idle.stream(), idle.memory(4));
    let _gate = busy.default_stream().gate();
    assert_eq!(stream.fill(cell, 3).read(cell), [3; 4]);
    idle.device.synchronize().unwrap();
    assert!(!busy.default_stream().is_idle());
}
