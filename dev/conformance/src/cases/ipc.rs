//! What can be named to another process.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};

use clearway_driver::{Backend, ErrorKind, IpcHandle};

use super::assert_usable;
use crate::Rig;

pub fn each_plain_allocation_exports_a_handle_of_its_own(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    // SAFETY: each is the start of an allocation of the rig, and nobody imports it.
    let export = |bytes| unsafe { rig.device.export_memory(rig.memory(bytes).address()) }.unwrap();
    assert_ne!(export(2 << 20), export(2 << 20));
}

pub fn a_mapped_range_cannot_be_exported(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    // SAFETY: it is in no plain allocation.
    let error = unsafe { rig.device.export_memory(rig.mapped(&[rig.page()], &[]).address()) }.unwrap_err();
    assert!(error.message.contains("mapped range") && error.message.contains("plain allocation"), "{error}");
    assert_usable(&rig);
}

pub fn a_handle_that_nobody_exported_is_an_error(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    assert_eq!(rig.device.import_memory(&IpcHandle([0; 64])).unwrap_err().kind, ErrorKind::Invalid);
    assert_usable(&rig);
}

pub fn a_page_can_be_exported_many_times_and_keeps_its_bytes(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (stream, page) = (rig.stream(), rig.page());
    let cell = rig.mapped(&[page], &[]).part(0, 4);
    stream.write(cell, b"kept");
    // SAFETY: the page is the rig's.
    let [first, second] = [(); 2].map(|()| unsafe { rig.device.export_page(page) }.unwrap());
    assert_ne!(first.as_raw_fd(), second.as_raw_fd());
    drop((first, second));
    assert_eq!(stream.read(cell), b"kept");
}

pub fn a_descriptor_that_nobody_exported_is_an_error(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    // The vendors do not say which status this is.
    rig.device.import_page(File::open("/dev/null").unwrap().as_fd(), rig.granule()).unwrap_err();
    assert_usable(&rig);
}
