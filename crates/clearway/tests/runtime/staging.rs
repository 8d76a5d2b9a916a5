//! A routine that takes host arrays sees what its stream has written, and waits for no other stream.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use clearway::Error;
use clearway_testkit::PATIENCE;

use crate::rig::{everywhere, hold, refusal};

#[test]
fn it_sees_queued_writes_and_returns_its_own_while_a_third_stream_is_busy() {
    everywhere(|rig| {
        let [stream, writer, third] = rig.streams();
        let _busy = hold(&third);
        let (from, empty) = (writer.upload(&[1u32, 2, 3]).unwrap(), stream.zeros::<u8>(0).unwrap());
        let mut to = stream.upload(&[10u32, 20, 30]).unwrap();
        let seen = stream.staged((&from, &empty, &mut to), |(from, empty, to)| {
            to.iter_mut().zip(from).for_each(|(to, from)| *to += from);
            empty.len()
        });
        assert_eq!((seen.unwrap(), writer.download(&to).unwrap()), (0, vec![11, 22, 33]));
        assert!(!third.is_idle().unwrap());
    });
}

#[test]
fn the_pinned_memory_outlives_a_copy_that_is_pending_in_either_direction() {
    everywhere(|rig| {
        let ([stream], device) = (rig.streams(), rig.device(0));
        let mut buffer = stream.zeros::<u32>(4).unwrap();
        let gate = hold(&stream);
        let late = stream.staged_timeout(&buffer, Duration::ZERO, |_| panic!("too early"));
        assert!(matches!(late, Err(Error::Timeout { .. })));
        let bystander = device.pinned_from(&[9u32; 4]).unwrap();
        rig.drain(gate);
        assert_eq!(bystander.read(<[u32]>::to_vec).unwrap(), [9; 4]);

        let gate = stream.staged_timeout(&mut buffer, PATIENCE, |numbers| {
            numbers.fill(5);
            hold(&stream)
        });
        let _others: Vec<_> = (0..4).map(|_| device.pinned_from(&[9u32; 4]).unwrap()).collect();
        drop(gate.unwrap());
        assert_eq!(stream.download(&buffer).unwrap(), [5; 4]);
    });
}

#[test]
fn a_panic_leaves_the_buffer_as_it_was() {
    everywhere(|rig| {
        let [stream] = rig.streams();
        let mut buffer = stream.upload(&[1u32]).unwrap();
        let scribble = |numbers: &mut [u32]| {
            numbers[0] = 2;
            resume_unwind(Box::new(()))
        };
        assert!(catch_unwind(AssertUnwindSafe(|| stream.staged::<_, ()>(&mut buffer, scribble))).is_err());
        assert_eq!(stream.download(&buffer).unwrap(), [1]);
    });
}

#[test]
fn a_capture_and_another_devices_buffer_are_refused() {
    everywhere(|rig| {
        let ([stream], far) = (rig.streams(), rig.device(1).default_stream().zeros::<u8>(1).unwrap());
        assert!(refusal(stream.staged(&far, |_| ())).contains("the buffer is on"));
        let (_graph, message) = rig.device(0).capture(|on| Ok(refusal(on.staged((), |()| ())))).unwrap();
        assert!(message.contains("cannot stage"));
    });
}
