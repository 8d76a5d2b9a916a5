//! Mistakes that a GPU may let pass, or punish in any way, and that the host and the stand-ins refuse.

use clearway_conformance::Rig;
use clearway_conformance::cases::assert_invalidates;
use clearway_driver::Transfer::{Peer, Within};
use clearway_driver::host::{Host, HostConfig};
use clearway_driver::{Address, Backend, ErrorKind, RawStream, StreamOrdering};
use clearway_testkit::StandIn;

/// Runs a check on each backend, with a way to count its misuses.
fn on_each(check: impl Fn(&dyn Backend, &dyn Fn() -> u64)) {
    let host = Host::new(HostConfig { devices: 2, seed: Some(1), ..HostConfig::default() }).unwrap();
    check(&host, &|| host.counters(0).misuses);
    for stand_in in [StandIn::new(), StandIn::hip()] {
        check(&*stand_in.backend(), &|| stand_in.counter(0, "misuses"));
    }
}

/// One mapped page, which the rig will not unmap.
fn loose_mapping(rig: &Rig) -> Address {
    let base = rig.device.reserve_addresses(rig.granule()).unwrap();
    // SAFETY: the reservation is new.
    unsafe {
        rig.device.map(base, rig.granule(), rig.page()).unwrap();
        rig.device.set_access(base, rig.granule(), &[]).unwrap();
    }
    base
}

#[test]
fn giving_memory_back_invalidates_a_capture_and_keeps_the_memory() {
    on_each(|backend, misuses| {
        let rig = Rig::open(backend, 0);
        let (device, stream, mapped) = (&rig.device, rig.stream(), loose_mapping(&rig));
        let (plain, pinned) = (rig.memory(4), rig.pinned(&[0]));
        // SAFETY: no work uses the memory, and each call is refused.
        unsafe {
            assert_invalidates(&rig, stream, || device.free(plain.address()));
            assert_invalidates(&rig, stream, || device.free_pinned(pinned.address()));
            assert_invalidates(&rig, stream, || device.unmap(mapped, rig.granule()));
            assert_eq!(
                stream.fill(rig.span(mapped, 4), 1).copy(Within, plain, rig.span(mapped, 4)).read(plain),
                [1; 4]
            );
        }
        assert!(misuses() >= 3);
    });
}

#[test]
fn giving_memory_back_on_another_device_leaves_a_capture_valid() {
    on_each(|backend, misuses| {
        let [rig, other] = [0, 1].map(|ordinal| Rig::open(backend, ordinal));
        let stream = rig.stream().capture();
        // SAFETY: it was never used.
        unsafe { other.device.free(other.device.allocate(1).unwrap()) }.unwrap();
        assert_eq!((stream.end_capture().err(), misuses()), (None, 0));
    });
}

#[test]
fn a_mistake_in_the_structure_of_a_capture_invalidates_it() {
    on_each(|backend, _| {
        let rig = Rig::open(backend, 0);
        let (device, stream, other) = (&rig.device, rig.stream(), rig.stream());
        let graph = stream.capture().end_capture().unwrap();
        assert_invalidates(&rig, stream, || other.wait(stream.record()).end_capture().map(drop));
        assert_invalidates(&rig, stream, || rig.event(true).record(stream).since(rig.event(true)).map(drop));
        // SAFETY: the handles are the rig's.
        unsafe {
            assert_invalidates(&rig, stream, || device.launch_graph(graph.raw(), stream.raw()));
            assert_invalidates(&rig, stream, || {
                device.stream_wait_event(RawStream::DEFAULT, stream.record().raw())
            });
            assert_invalidates(&rig, stream, || {
                let merged = device.stream_wait_event(stream.raw(), other.capture().record().raw());
                other.end_capture().unwrap();
                merged
            });
        }
    });
}

#[test]
fn an_event_of_a_capture_that_has_ended_must_be_recorded_again() {
    on_each(|backend, misuses| {
        let rig = Rig::open(backend, 0);
        let stream = rig.stream().capture();
        let event = stream.record();
        stream.end_capture().unwrap();
        // SAFETY: the handles are the rig's.
        let results =
            [event.wait(None).map(drop), unsafe { rig.device.stream_wait_event(stream.raw(), event.raw()) }];
        assert_eq!(
            (results.map(|result| result.unwrap_err().kind), misuses()),
            ([ErrorKind::NotPermitted; 2], 2)
        );
        event.record(stream).finish();
    });
}

#[test]
fn a_graph_is_of_the_device_that_captured_it() {
    on_each(|backend, _| {
        let [rig, other] = [0, 1].map(|ordinal| Rig::open(backend, ordinal));
        let graph = rig.stream().capture().end_capture().unwrap();
        // SAFETY: backends check a graph's handle.
        let error = unsafe { other.device.launch_graph(graph.raw(), RawStream::DEFAULT) }.unwrap_err();
        assert!(error.kind == ErrorKind::Invalid && error.message.contains(":1"), "{error}");
    });
}

#[test]
fn replaying_on_memory_that_is_gone_fails_the_device() {
    for mapped in [false, true] {
        on_each(|backend, misuses| {
            let rig = Rig::open(backend, 0);
            let (device, stream) = (&rig.device, rig.stream());
            let address = if mapped { loose_mapping(&rig) } else { device.allocate(4).unwrap() };
            // SAFETY: no launch is under way when the memory goes, and these backends check it before use.
            unsafe {
                let graph = stream.capture().fill(rig.span(address, 4), 1).end_capture().unwrap();
                stream.launch(graph).finish();
                if mapped { device.unmap(address, rig.granule()) } else { device.free(address) }.unwrap();
                stream.launch(graph);
            }
            assert_eq!(device.synchronize().unwrap_err().kind, ErrorKind::Sticky);
            assert_eq!(misuses(), u64::from(backend.name() != "host"));
        });
    }
}

#[test]
fn a_device_uses_a_peers_memory_only_as_it_was_granted() {
    on_each(|backend, misuses| {
        let [user, owner] = [0, 1].map(|ordinal| Rig::open(backend, ordinal));
        let (stream, near, plain) = (user.stream(), user.memory(4), owner.memory(4));
        let mapped = owner.mapped(&[owner.page()], &[]).part(0, 4);
        // SAFETY: all of it is the rigs', and only this stream uses it.
        let allowed = || unsafe {
            [plain, mapped].map(|far| {
                let copied = user.device.copy(stream.raw(), Within, near.address(), far.address(), 4).is_ok();
                assert_eq!(user.device.memset(stream.raw(), far.address(), 1, 4).is_ok(), copied);
                stream.copy(Peer { from: 1, to: 0 }, near, far).finish();
                copied
            })
        };
        assert_eq!((allowed(), misuses()), ([false, false], 4));
        user.device.enable_peer_access(1).unwrap();
        assert_eq!(allowed(), [true, false]);
        // SAFETY: it is one whole mapping of the rig.
        unsafe { owner.device.set_access(mapped.address(), owner.granule(), &[0]) }.unwrap();
        assert_eq!((allowed(), misuses()), ([true, true], 6));
    });
}

#[test]
fn destroying_a_busy_stream_does_not_wait_on_the_host_or_cuda() {
    for backend in [&Host::new(HostConfig::default()).unwrap() as &dyn Backend, &StandIn::new().cuda()] {
        let rig = Rig::open(backend, 0);
        let raw = rig.device.create_stream(StreamOrdering::NonBlocking, 0).unwrap();
        // SAFETY: the stream is used only before it is destroyed.
        unsafe {
            let (_gate, end) = (rig.adopt(raw).gate(), rig.adopt(raw).record());
            rig.device.destroy_stream(raw).unwrap();
            assert!(!end.has_ended());
        }
    }
}

#[test]
fn a_seed_runs_the_unordered_branches_of_a_graph_out_of_order() {
    let host = Host::new(HostConfig { seed: Some(0), ..HostConfig::default() }).unwrap();
    let rig = Rig::open(&host, 0);
    let (origin, fork, cell) = (rig.stream(), rig.stream(), rig.memory(4));
    fork.wait(origin.capture().record());
    origin.fill(cell, 1).wait(fork.fill(cell, 2).record());
    assert_eq!(origin.launch(origin.end_capture().unwrap()).read(cell), [1; 4]);
}
