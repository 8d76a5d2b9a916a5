//! What a capture records, and how a graph replays it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{ptr, thread};

use clearway_driver::Transfer::{Peer, ToDevice, ToHost, Within};
use clearway_driver::{Backend, ErrorKind};

use super::{assert_follows, fail};
use crate::Rig;

/// A count, and a function that raises it and holds the only other reference to it.
fn counter() -> (Arc<AtomicU32>, impl Fn() + Send + Sync + 'static) {
    let count = Arc::new(AtomicU32::new(0));
    (count.clone(), move || _ = count.fetch_add(1, Ordering::SeqCst))
}

pub fn captured_work_runs_in_order_on_each_launch_and_not_before(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (stream, cell, pinned) = (rig.stream(), rig.memory(2), rig.pinned(&[0]));
    let (total, flag, address) = (cell.part(0, 1), cell.part(1, 1), pinned.address() as usize);
    // SAFETY: the byte is pinned memory of the rig, which only this graph uses.
    let add = move || unsafe { *ptr::with_exposed_provenance_mut::<u8>(address) += 5 };
    stream.capture().copy(ToHost, pinned, total).repeat(add).copy(ToDevice, total, pinned).fill(flag, 9);
    let graph = stream.end_capture().unwrap();
    assert_eq!(stream.read(cell), [0, 0]);
    assert_eq!(stream.launch(graph).read(cell), [5, 9]);
    assert_eq!(rig.stream().fill(cell, 100).launch(graph).launch(graph).read(cell), [110, 9]);
}

pub fn a_captured_peer_copy_runs_on_each_launch_and_not_before(backend: &dyn Backend) {
    let (user, owner) = (Rig::open(backend, 0), Rig::open(backend, 1));
    let (stream, near, far) = (user.stream(), user.memory(4), owner.memory(4));
    owner.stream().fill(far, 1).finish();
    let graph = stream.capture().copy(Peer { from: 1, to: 0 }, near, far).end_capture().unwrap();
    assert_eq!(stream.read(near), [0; 4]);
    for value in [2, 3] {
        owner.stream().fill(far, value).finish();
        assert_eq!(stream.launch(graph).read(near), [value; 4]);
    }
}

pub fn a_capture_has_an_id_of_its_own_until_it_ends(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (stream, other) = (rig.blocking_stream(), rig.stream());
    let ids = [(); 2].map(|()| {
        let id = stream.capture().capture_id().unwrap().unwrap();
        assert_eq!([other.capture_id(), rig.default_stream().capture_id()], [Ok(None), Ok(None)]);
        assert_eq!(stream.capture_id(), Ok(Some(id)));
        stream.launch(stream.end_capture().unwrap()).finish();
        assert_eq!(stream.capture_id(), Ok(None));
        id
    });
    assert_ne!(ids[0], ids[1]);
}

pub fn another_thread_may_end_a_capture(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (stream, cell) = (rig.stream(), rig.memory(4));
    stream.capture().fill(cell, 4);
    let graph = thread::scope(|scope| scope.spawn(|| stream.end_capture()).join().unwrap());
    assert_eq!(stream.launch(graph.unwrap()).read(cell), [4; 4]);
}

pub fn a_launch_follows_earlier_work_without_blocking(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (stream, source, target) = (rig.stream(), rig.memory(4), rig.memory(4));
    let gate = stream.gate();
    let graph = stream.fill(source, 7).capture().copy(Within, target, source).end_capture().unwrap();
    assert!(stream.launch(graph).record().is_held_back());
    gate.open();
    assert_eq!(stream.read(target), [7; 4]);
}

pub fn launches_of_one_graph_follow_each_other_across_streams(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (earlier, later, cell) = (rig.stream(), rig.stream(), rig.memory(4));
    let graph = earlier.capture().fill(cell, 1).end_capture().unwrap();
    assert_follows(&rig, earlier, later, || _ = [earlier, later].map(|stream| stream.launch(graph)));
}

pub fn waiting_for_a_captured_event_pulls_a_stream_into_the_capture(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (origin, fork, cells) = (rig.stream(), rig.stream(), rig.memory(3));
    let [first, second, third] = [0, 1, 2].map(|offset| cells.part(offset, 1));
    fork.wait(origin.capture().fill(first, 8).record()).copy(Within, second, first);
    assert_eq!(fork.capture_id(), origin.capture_id());
    let graph = origin.wait(fork.record()).copy(Within, third, second).end_capture().unwrap();
    assert_eq!((fork.capture_id(), fork.read(cells)), (Ok(None), vec![0; 3]));
    assert_eq!(origin.launch(graph).read(cells), [8; 3]);
}

pub fn a_fork_that_is_never_joined_fails_the_capture_and_drops_its_functions(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (origin, fork, cell, (count, raise)) = (rig.stream(), rig.stream(), rig.memory(4), counter());
    fork.wait(origin.capture().record()).fill(cell, 1);
    origin.wait(fork.record());
    fork.repeat(raise);
    assert_eq!(origin.end_capture().unwrap_err().kind, ErrorKind::NotPermitted);
    assert_eq!(Arc::strong_count(&count), 1);
    assert_eq!([origin.read(cell), fork.fill(cell, 2).read(cell)], [[0; 4], [2; 4]]);
}

pub fn a_graph_keeps_its_host_functions_until_it_is_destroyed(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (stream, (count, raise)) = (rig.stream(), counter());
    let state = || (count.load(Ordering::SeqCst), Arc::strong_count(&count));
    // SAFETY: the stream is the rig's, and the graph is destroyed after its launches have ended.
    // Backends check a graph's handle.
    unsafe {
        let graph = rig.device.end_capture(stream.capture().repeat(raise).raw()).unwrap();
        (0..3).for_each(|_| rig.device.launch_graph(graph, stream.raw()).unwrap());
        stream.finish();
        assert_eq!(state(), (3, 2));
        let _gate = stream.gate();
        rig.device.destroy_graph(graph).unwrap();
        assert_eq!(state(), (3, 1));
        for result in [rig.device.launch_graph(graph, stream.raw()), rig.device.destroy_graph(graph)] {
            assert_eq!(result.unwrap_err().kind, ErrorKind::Invalid);
        }
    }
}

pub fn a_repeating_function_outside_a_capture_runs_once(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (count, raise) = counter();
    rig.stream().repeat(raise).finish();
    assert_eq!((count.load(Ordering::SeqCst), Arc::strong_count(&count)), (1, 1));
}

pub fn a_one_shot_function_is_refused_and_leaves_the_capture_valid(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (stream, cell, (count, raise)) = (rig.stream(), rig.memory(4), counter());
    // SAFETY: the stream is the rig's.
    let refused = unsafe { rig.device.launch_host_function(stream.capture().raw(), Box::new(raise)) };
    assert_eq!((refused.unwrap_err().kind, Arc::strong_count(&count)), (ErrorKind::NotPermitted, 1));
    let graph = stream.fill(cell, 1).end_capture().unwrap();
    assert_eq!((stream.launch(graph).read(cell), count.load(Ordering::SeqCst)), (vec![1; 4], 0));
}

pub fn a_panic_in_a_graph_fails_the_device(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (stream, (count, raise)) = (rig.stream(), counter());
    stream.launch(stream.capture().repeat(fail).repeat(raise).end_capture().unwrap());
    assert_eq!(rig.device.synchronize().unwrap_err().kind, ErrorKind::Sticky);
    assert_eq!(count.load(Ordering::SeqCst), 0);
}
