//! Plain, pinned and mapped memory.

use clearway_driver::{Address, Backend, RawPage, Transfer};

use super::pattern;
use crate::Rig;

/// Large enough to stand out from a driver's own small allocations.
const LARGE: u64 = 256 << 20;

fn free_bytes(rig: &Rig) -> u64 {
    rig.device.memory_info().unwrap().free_bytes
}

/// Maps a page for the rig's device and `peers`.
///
/// # Safety
/// As for [`clearway_driver::Device::map`].
unsafe fn map(rig: &Rig, address: Address, bytes: u64, page: RawPage, peers: &[usize]) {
    // SAFETY: the caller vouches for the page and the range, which is then a whole mapping.
    unsafe {
        rig.device.map(address, bytes, page).unwrap();
        rig.device.set_access(address, bytes, peers).unwrap();
    }
}

/// Gives back a reservation that is mapped from end to end, and its pages.
///
/// # Safety
/// All are the caller's, and no work uses them.
unsafe fn dismantle(rig: &Rig, base: Address, bytes: u64, pages: &[RawPage]) {
    // SAFETY: the caller vouches for them, and the addresses go after their mappings.
    unsafe {
        rig.device.unmap(base, bytes).unwrap();
        rig.device.free_addresses(base, bytes).unwrap();
        pages.iter().for_each(|&page| rig.device.release_page(page).unwrap());
    }
}

pub fn allocations_are_aligned_and_disjoint(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let stream = rig.stream();
    let spans = [1, 255, 256, 513, 4096, (1 << 20) + 1, 5 << 20].map(|bytes| (rig.memory(bytes), bytes));
    for (value, (span, _)) in (1..).zip(spans) {
        assert_eq!(span.address() % 256, 0);
        stream.fill(span, value);
    }
    for (value, (span, bytes)) in (1..).zip(spans) {
        assert_eq!([stream.read(span.part(0, 1)), stream.read(span.part(bytes - 1, 1))], [[value]; 2]);
    }
}

pub fn the_memory_report_follows_allocations(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let before = free_bytes(&rig);
    let address = rig.device.allocate(LARGE).unwrap();
    let during = free_bytes(&rig);
    // SAFETY: it was just allocated, and never used.
    unsafe { rig.device.free(address) }.unwrap();
    assert!(during + LARGE <= before.min(free_bytes(&rig)), "{before} bytes were free, then {during}");
}

pub fn pinned_memory_is_page_aligned(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    for bytes in [1, 100, 4097] {
        assert_eq!(rig.pinned(&pattern(bytes)).address() % 4096, 0);
    }
}

pub fn a_page_mapped_twice_shows_the_same_bytes(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (stream, unit) = (rig.stream(), rig.granule());
    let (base, page) =
        (rig.device.reserve_addresses(2 * unit).unwrap(), rig.device.create_page(unit).unwrap());
    assert_eq!(base % unit, 0);
    // SAFETY: each half of the reservation is mapped once, and used only until the read returns.
    unsafe {
        map(&rig, base, unit, page, &[]);
        map(&rig, base + unit, unit, page, &[]);
        stream.write(rig.span(base + 100, 1000), &pattern(1000));
        assert_eq!(stream.read(rig.span(base + unit + 100, 1000)), pattern(1000));
        dismantle(&rig, base, 2 * unit, &[page]);
    }
}

pub fn adjacent_mappings_form_one_range(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (stream, unit) = (rig.stream(), rig.granule());
    let base = rig.device.reserve_addresses(3 * unit).unwrap();
    let [large, small] = [2 * unit, unit].map(|bytes| rig.device.create_page(bytes).unwrap());
    // SAFETY: the two pages fill the reservation, which is used only until the last read returns.
    unsafe {
        rig.device.map(base, unit, small).unwrap();
        rig.device.map(base + unit, 2 * unit, large).unwrap();
        rig.device.set_access(base, 3 * unit, &[]).unwrap();
        let seam = rig.span(base + unit - 500, 1000);
        stream.fill(rig.span(base, 3 * unit), 0).write(seam, &pattern(1000));
        assert_eq!(stream.read(seam), pattern(1000));
        assert_eq!(stream.read(rig.span(base, 500)), [0; 500], "the two pages are one");
        dismantle(&rig, base, 3 * unit, &[small, large]);
    }
}

pub fn a_page_keeps_its_bytes_when_it_moves(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (stream, unit) = (rig.stream(), rig.granule());
    let base = rig.device.reserve_addresses(2 * unit).unwrap();
    let [moved, other] = [unit; 2].map(|bytes| rig.device.create_page(bytes).unwrap());
    // SAFETY: each range is unmapped when it is mapped, and idle when it is unmapped.
    unsafe {
        map(&rig, base, unit, moved, &[]);
        stream.write(rig.span(base, 1000), &pattern(1000));
        rig.device.unmap(base, unit).unwrap();
        map(&rig, base, unit, other, &[]);
        map(&rig, base + unit, unit, moved, &[]);
        assert_eq!(stream.fill(rig.span(base, unit), 0).read(rig.span(base + unit, 1000)), pattern(1000));
        dismantle(&rig, base, 2 * unit, &[moved, other]);
    }
}

pub fn a_released_page_lives_until_it_is_unmapped(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let stream = rig.stream();
    let (base, page) = (rig.device.reserve_addresses(LARGE).unwrap(), rig.device.create_page(LARGE).unwrap());
    // SAFETY: the handle is not used after its release, nor the range after the read returns.
    unsafe {
        map(&rig, base, LARGE, page, &[]);
        stream.write(rig.span(base, 1000), &pattern(1000));
        rig.device.release_page(page).unwrap();
        assert_eq!(stream.read(rig.span(base, 1000)), pattern(1000));
        let while_mapped = free_bytes(&rig);
        dismantle(&rig, base, LARGE, &[]);
        assert!(free_bytes(&rig) >= while_mapped + LARGE);
    }
}

pub fn a_peer_can_use_a_mapping_it_was_granted(backend: &dyn Backend) {
    let (peer, owner) = (Rig::open(backend, 0), Rig::open(backend, 1));
    let (near, unit) = (peer.memory(1000), owner.granule());
    let (base, page) =
        (owner.device.reserve_addresses(unit).unwrap(), owner.device.create_page(unit).unwrap());
    // SAFETY: the page fills the reservation, which is used only until the read returns.
    unsafe {
        map(&owner, base, unit, page, &[0]);
        let far = owner.span(base, 1000);
        owner.stream().write(far, &pattern(1000));
        assert_eq!(peer.stream().copy(Transfer::Within, near, far).read(near), pattern(1000));
        dismantle(&owner, base, unit, &[page]);
    }
}
