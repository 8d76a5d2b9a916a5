//! Where a host function runs in its stream, and what it may do.

use std::ptr;
use std::sync::mpsc;

use clearway_driver::Transfer::{ToDevice, ToHost};
use clearway_driver::{Backend, ErrorKind, in_host_function};

use super::assert_usable;
use crate::Rig;

pub fn a_host_function_sees_earlier_work_and_precedes_later_work(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (cell, pinned) = (rig.memory(1), rig.pinned(&[0]));
    let address = pinned.address() as usize;
    // SAFETY: the byte is pinned memory of the rig, which only this stream uses.
    let double = move || unsafe { *ptr::with_exposed_provenance_mut::<u8>(address) *= 2 };
    let stream =
        rig.stream().fill(cell, 21).copy(ToHost, pinned, cell).run(double).copy(ToDevice, cell, pinned);
    assert_eq!(stream.read(cell), [42]);
}

pub fn calls_inside_a_host_function_are_refused(backend: &dyn Backend) {
    let rig = Rig::open(backend, 0);
    let (device, (sender, receiver)) = (rig.device.clone(), mpsc::channel());
    let function = move || {
        let results =
            [device.synchronize(), device.allocate(1).map(drop), device.create_event(false).map(drop)];
        sender.send((in_host_function(), results.map(|result| result.map_err(|error| error.kind)))).unwrap();
    };
    rig.stream().run(function).finish();
    assert_eq!(receiver.try_recv(), Ok((true, [Err(ErrorKind::NotPermitted); 3])));
    assert!(!in_host_function());
    assert_usable(&rig);
}

pub fn captures_are_dropped_before_the_stream_moves_on(backend: &dyn Backend) {
    struct Capture(mpsc::Sender<bool>);
    impl Drop for Capture {
        fn drop(&mut self) {
            self.0.send(in_host_function()).unwrap();
        }
    }
    let rig = Rig::open(backend, 0);
    let (sender, receiver) = mpsc::channel();
    let capture = Capture(sender);
    rig.stream().run(move || _ = std::hint::black_box(&capture)).finish();
    assert_eq!(receiver.try_recv(), Ok(true));
}
