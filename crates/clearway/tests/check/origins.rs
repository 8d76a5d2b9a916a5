//! A failure travels with the data, through any chain of work and to any device. The checker is off.

use std::sync::mpsc;

use clearway::CollectiveErrorKind::Mismatch;
use clearway::interop::CollectiveCall;
use clearway::{Buffer, Error, MemoryMode, Result, Stream};
use clearway_testkit::PATIENCE;

use crate::fabric::{failure, group, kind};
use crate::rig::{Driver, GIB, Rig, everywhere, hold};

/// Has a wait for the whole device take the error, as another thread's might, until no stream has it.
fn clear_reported(stream: &Stream) {
    while stream.device().synchronize_timeout(PATIENCE).is_err() {}
}

/// The result of a collective that has failed, on a stream that is free of the failure.
fn garbage(stream: &Stream) -> Buffer<u32> {
    let ([alone], mut result) = (group("alone", [stream.device()]), stream.upload(&[1]).unwrap());
    let call = [CollectiveCall::new("all_reduce", 1)];
    alone.member.run(stream, &call, &mut result, |_| Err(failure(Mismatch))).unwrap();
    clear_reported(stream);
    result
}

type Step = fn(&Stream, &Buffer<u32>, &mut Buffer<u32>) -> Result<()>;

/// Ways to make one buffer from another.
const STEPS: [Step; 5] = [
    |stream, from, to| stream.copy(from, to),
    |stream, from, to| stream.run((from, to), |(from, to)| to[0] += from[0]),
    // SAFETY: it queues nothing.
    |stream, from, to| unsafe { stream.launch((from, to), |_, _| ()) },
    |stream, from, to| {
        let mut pinned = stream.device().pinned_zeros(1)?;
        stream.copy_to_host(from, &mut pinned)?;
        clear_reported(stream);
        stream.copy_to_device(&pinned, to)
    },
    |stream, from, to| stream.device().capture(|stream| stream.copy(from, to))?.0.launch(stream),
];

#[test]
fn no_chain_of_work_launders_a_failed_collectives_result() {
    everywhere(|rig| {
        let (streams, mut random) = (rig.streams::<2>(), fastrand::Rng::with_seed(14));
        for first in STEPS {
            let mut value = garbage(&streams[0]);
            let later = [(); 2].map(|()| (STEPS[random.usize(..STEPS.len())], &streams[random.usize(..2)]));
            for (step, stream) in [(first, &streams[0])].into_iter().chain(later) {
                let mut next = stream.zeros(1).unwrap();
                step(stream, &value, &mut next).unwrap();
                clear_reported(stream);
                assert_eq!(kind(stream.download(&next)), Mismatch);
                clear_reported(stream);
                value = next;
            }
        }
    });
}

#[test]
fn a_sound_buffer_of_the_same_stream_does_not_hide_a_failed_one() {
    everywhere(|rig| {
        let [stream, other] = rig.streams();
        let (failed, busy) = (garbage(&stream), hold(&stream));
        let (sound, mut sum) = (stream.upload(&[1u32]).unwrap(), other.zeros::<u32>(1).unwrap());
        other.run((&failed, &sound, &mut sum), |(a, b, sum)| sum[0] = a[0] + b[0]).unwrap();
        drop(busy);
        assert_eq!(kind(other.download(&sum)), Mismatch);
    });
}

#[test]
fn no_code_on_the_host_is_shown_a_failed_result() {
    everywhere(|rig| {
        let [stream] = rig.streams();
        let (mut failed, (sender, seen)) = (garbage(&stream), mpsc::channel());
        stream.run(&failed, move |numbers| sender.send(numbers[0]).unwrap()).unwrap();
        assert!(seen.recv().is_err(), "the closure ran");
        clear_reported(&stream);
        assert_eq!(kind(stream.staged(&mut failed, |_| ())), Mismatch);

        let mut pinned = stream.device().pinned_zeros(1).unwrap();
        stream.copy_to_host(&failed, &mut pinned).unwrap();
        clear_reported(&stream);
        assert_eq!([kind(pinned.read(|_| ())), kind(pinned.write(|_| ()))], [Mismatch; 2]);
        stream.copy_to_host(&stream.upload(&[7]).unwrap(), &mut pinned).unwrap();
        assert_eq!(pinned.read(|numbers| numbers[0]).unwrap(), 7);
    });
}

#[test]
fn a_graph_gives_sound_results_again_once_its_input_is_replaced() {
    everywhere(|rig| {
        let [stream] = rig.streams();
        let (mut input, mut kept) = (garbage(&stream), stream.zeros(1).unwrap());
        let record = |stream: &Stream| {
            let mut output = stream.zeros(1)?;
            stream.copy(&input, &mut output).and(stream.copy(&output, &mut kept)).map(|()| output)
        };
        let (graph, output) = stream.device().capture(record).unwrap();
        graph.launch(&stream).unwrap();
        clear_reported(&stream);
        assert_eq!([&output, &kept].map(|buffer| kind(stream.download(buffer))), [Mismatch; 2]);
        clear_reported(&stream);
        stream.write(&mut input, &[5]).and(graph.launch(&stream)).unwrap();
        assert_eq!([&output, &kept].map(|buffer| stream.download(buffer).unwrap()[0]), [5; 2]);
    });
}

/// Device 0 fails while work on both devices waits for what it was to write.
fn fail_the_source(rig: &Rig, fail: impl FnOnce(&Stream, &mut Buffer<u32>), then: impl FnOnce()) {
    let [source, receiver, follower] = [0, 1, 1].map(|device| rig.device(device).new_stream().unwrap());
    let (mut from, sound) = (source.zeros(1).unwrap(), receiver.upload(&[3u32]).unwrap());
    let [mut pulled, mut pushed, mut derived] = [(); 3].map(|()| receiver.zeros(1).unwrap());
    let mut early = receiver.zeros(1).unwrap();
    receiver.copy(&from, &mut early).and(receiver.synchronize()).unwrap();

    let busy = hold(&source);
    fail(&source, &mut from);
    receiver.copy(&from, &mut pulled).and(receiver.copy(&pulled, &mut derived)).unwrap();
    source.copy(&from, &mut pushed).and(follower.wait_for(&source.record().unwrap())).unwrap();
    then();
    drop(busy);

    let has_failed = |outcome: Result<()>| matches!(outcome, Err(Error::DeviceFailed(_)));
    assert!(has_failed(follower.synchronize()) && has_failed(receiver.synchronize()));
    for buffer in [&pulled, &derived, &pushed] {
        assert!(receiver.download(buffer).is_err());
    }
    assert_eq!([&sound, &early].map(|buffer| receiver.download(buffer).unwrap()[0]), [3, 0]);
}

/// A host device that waits for a failed one fails itself.
fn on_gpus(test: impl Fn(&Rig)) {
    for driver in [Driver::cuda(GIB), Driver::hip(GIB)] {
        Rig::new(driver, MemoryMode::Segment, |builder| builder).run(&test);
    }
}

#[test]
fn what_follows_a_closure_that_panicked_is_an_error_on_other_devices_too() {
    let panic =
        |stream: &Stream, from: &mut Buffer<u32>| stream.run(from, |_| panic!("a test's own panic")).unwrap();
    on_gpus(|rig| fail_the_source(rig, panic, || ()));
}

#[test]
fn a_copy_from_a_device_that_the_driver_has_stopped_is_an_error() {
    on_gpus(|rig| {
        let Driver::StandIn(stand_in) = &rig.driver else { unreachable!() };
        let write = |stream: &Stream, from: &mut _| stream.fill_bytes(from, 1).unwrap();
        fail_the_source(rig, write, || stand_in.inject_sticky_error(0));
    });
}
