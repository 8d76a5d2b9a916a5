//! What the host backend costs the process. The figures are the whole process's, hence a single test
//! in an executable of its own.

use std::fs;
use std::os::unix::fs::MetadataExt;

use clearway_conformance::Rig;
use clearway_driver::host::{Host, HostConfig};
use clearway_testkit::eventually;

const MIB: u64 = 1 << 20;

fn threads() -> usize {
    fs::read_dir("/proc/self/task").unwrap().count()
}

/// The RAM behind the device's memory, or `None` once its file is closed.
fn device_ram() -> Option<u64> {
    let mut descriptors = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    let file = descriptors
        .find(|fd| fs::read_link(fd).is_ok_and(|to| to.to_string_lossy().contains("clearway-host-0")));
    Some(fs::metadata(file?).ok()?.blocks() * 512)
}

#[test]
fn only_work_costs_threads_and_only_touched_memory_costs_ram() {
    const CAPACITY: u64 = 80 << 30;
    const PAGE: u64 = 20 * MIB;
    let baseline = threads();
    let rig = Rig::open(
        &Host::new(HostConfig { capacity_bytes: Some(CAPACITY), ..HostConfig::default() }).unwrap(),
        0,
    );
    let device = &rig.device;

    assert!((0..1000).all(|_| rig.stream().record().has_ended()));
    let base = device.reserve_addresses(1 << 40).unwrap();
    for address in (base..base + CAPACITY).step_by(PAGE as usize) {
        let page = device.create_page(PAGE).unwrap();
        // SAFETY: each part of the reservation is mapped once, and each handle released once.
        unsafe { device.map(address, PAGE, page).and(device.release_page(page)) }.unwrap();
    }
    // SAFETY: that is all of the mappings above.
    unsafe { device.set_access(base, CAPACITY, &[]) }.unwrap();
    assert_eq!((device.memory_info().unwrap().free_bytes, device_ram(), threads()), (0, Some(0), baseline));

    // SAFETY: the range is mapped until the fill has ended.
    rig.stream().fill(unsafe { rig.span(base, 8 * MIB) }, 1).finish();
    assert_eq!(device_ram(), Some(8 * MIB));
    // SAFETY: that is all of the mappings, and the device is idle.
    unsafe { device.unmap(base, CAPACITY) }.unwrap();
    assert_eq!(device_ram(), Some(0));

    drop(rig);
    eventually("the threads and the file are gone", || threads() == baseline && device_ram().is_none());
}
