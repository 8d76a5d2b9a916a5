//! What only the stand-ins catch, and the faults that they can play, for both vendors.

use std::ffi::c_int;

use clearway_conformance::Rig;
use clearway_driver::ErrorKind;
use clearway_testkit::{StandIn, Switches};

fn on_both(switches: &Switches, check: impl Fn(&StandIn, &Rig)) {
    for stand_in in [StandIn::with(switches.clone()), StandIn::hip_with(switches.clone())] {
        check(&stand_in, &Rig::open(&*stand_in.backend(), 0));
    }
}

#[test]
fn an_exported_page_cannot_be_mapped_at_a_second_address() {
    on_both(&Switches::default(), |stand_in, rig| {
        let (device, page, unit) = (&rig.device, rig.page(), rig.granule());
        let (home, elsewhere) = (rig.mapped(&[page], &[]).address(), device.reserve_addresses(unit).unwrap());
        stand_in.export_page(page);
        // SAFETY: both ranges are ours and unused, and each is unmapped when it is mapped.
        unsafe {
            assert_eq!(device.map(elsewhere, unit, page).unwrap_err().kind, ErrorKind::Invalid);
            device.unmap(home, unit).unwrap();
            assert_eq!(device.map(elsewhere, unit, page).unwrap_err().kind, ErrorKind::Invalid);
            device.map(home, unit, page).unwrap();
        }
        assert_eq!(stand_in.counter(0, "misuses"), 2);
    });
}

#[test]
fn unmapping_under_queued_work_or_a_queued_launch_is_a_misuse() {
    on_both(&Switches::default(), |stand_in, rig| {
        let (stream, span) = (rig.stream(), rig.mapped(&[rig.page()], &[]));
        let graph = stream.capture().fill(span, 1).end_capture().unwrap();
        for launch in [false, true] {
            let gate = stream.gate();
            _ = if launch { stream.launch(graph) } else { stream.fill(span, 1) };
            // SAFETY: the stand-in refuses it.
            let refused = unsafe { rig.device.unmap(span.address(), rig.granule()) };
            assert_eq!(refused.unwrap_err().kind, ErrorKind::Invalid);
            gate.open();
            stream.finish();
        }
        assert_eq!(["misuses", "graph_launches"].map(|name| stand_in.counter(0, name)), [2, 1]);
    });
}

#[test]
fn allocations_in_a_strict_capture_and_allocation_nodes_are_counted() {
    type Begin = unsafe extern "C" fn(usize, c_int) -> c_int;
    type Allocate = unsafe extern "C" fn(*mut u64, usize) -> c_int;
    type AllocateAsync = unsafe extern "C" fn(*mut u64, usize, usize) -> c_int;
    const GLOBAL: c_int = 0;
    for (stand_in, prefix) in [(StandIn::new(), "cuda"), (StandIn::hip(), "hip")] {
        let rig = Rig::open(&*stand_in.backend(), 0);
        let (stream, mut address) = (rig.stream(), 0);
        let counts = || ["capture_allocations", "invalidated_captures"].map(|name| stand_in.counter(0, name));
        // SAFETY: those are their signatures, the stream is the rig's, and the pointers are to a local.
        unsafe {
            assert_eq!(
                stand_in.symbol::<Begin>(&format!("{prefix}StreamBeginCapture"))(stream.raw().0, GLOBAL),
                0
            );
            rig.device.allocate(1).unwrap();
            assert_eq!(counts(), [0, 0], "the backend relaxes its thread's mode");
            stand_in.symbol::<AllocateAsync>(&format!("{prefix}MallocAsync"))(
                &mut address,
                1,
                stream.raw().0,
            );
            assert_eq!(counts(), [1, 0]);
            stand_in.symbol::<Allocate>(&format!("{prefix}Malloc"))(&mut address, 1);
        }
        assert_eq!((counts(), stream.end_capture().unwrap_err().code), ([2, 1], Some(901)));
    }
}

#[test]
fn an_unmap_damages_its_neighbours_only_when_switched_to() {
    for damaging_unmap in [false, true] {
        on_both(&Switches { damaging_unmap, ..Switches::default() }, |stand_in, rig| {
            let (stream, pages, unit) = (rig.stream(), [(); 4].map(|()| rig.page()), rig.granule());
            let span = rig.mapped(&pages, &[]);
            stream.fill(span, 7).finish();
            // SAFETY: the second page is idle, and is put back for the rig to unmap.
            unsafe {
                rig.device.unmap(span.address() + unit, unit).unwrap();
                rig.device.map(span.address() + unit, unit, pages[1]).unwrap();
            }
            let neighbour = if damaging_unmap { 0 } else { 7 };
            let bytes = [0, 2, 3].map(|index| stream.read(span.part(index * unit, 1))[0]);
            assert_eq!((bytes, stand_in.counter(0, "misuses")), ([neighbour, neighbour, 7], 0));
        });
    }
}

#[test]
fn a_second_mapping_reads_as_zeros_only_when_switched_to() {
    for blank_remap in [false, true] {
        on_both(&Switches { blank_remap, ..Switches::default() }, |_, rig| {
            let (stream, page) = (rig.stream(), rig.page());
            let first = rig.mapped(&[page], &[]).part(0, 1);
            stream.fill(first, 7).finish();
            let second = rig.mapped(&[page], &[]).part(0, 1);
            assert_eq!([stream.read(first), stream.read(second)], [[7], [if blank_remap { 0 } else { 7 }]]);
        });
    }
}
