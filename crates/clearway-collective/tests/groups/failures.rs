//! A rank that is absent, gone or wrong gives an error that says so, on every transport.

use clearway::CollectiveErrorKind::{Aborted, Mismatch, Timeout};
use clearway::{Result, Stream};
use clearway_collective::{Group, Reduction};
use clearway_testkit::{Gate, PATIENCE};

use crate::rig::{ALL, BRIEF, Kind, Rig, builder, each, failure};

pub(crate) fn sum(group: &Group, stream: &Stream) -> Result<Vec<u32>> {
    let mut buffer = stream.upload(&[1u32])?;
    group.all_reduce(stream, &mut buffer, Reduction::Sum)?;
    stream.download(&buffer)
}

#[test]
fn an_absent_rank_gives_a_timeout_and_the_device_goes_on() {
    for kind in ALL {
        let folder = tempfile::tempdir().unwrap();
        let rig = Rig::with(kind, 3, builder().dump_dir(folder.path()));
        let world = rig.world();
        each(&world[..2], |group| {
            let stream = group.device().new_stream().unwrap();
            group.set_timeout(if group.rank() == 0 { BRIEF * 5 } else { BRIEF * 6 }).unwrap();
            let error = failure(sum(group, &stream), Timeout);
            assert_eq!((&*error.group, error.operation, error.sequence), ("world", "all_reduce", Some(1)));
            assert_eq!(error.ranks, if kind == Kind::Host { &[2][..] } else { &[] }, "{error}");
            failure(group.barrier(&stream), Timeout);
        });
        assert_ne!(folder.path().read_dir().unwrap().count(), 0, "no hang dump was written");
        rig.run(|group| assert_eq!(sum(group, &group.device().new_stream().unwrap()).unwrap(), [3]));
    }
}

#[test]
fn a_timeout_frees_the_stream_though_nobody_waits() {
    for kind in ALL {
        let rig = Rig::new(kind, 2);
        let (world, stream, gate) = (rig.world(), rig.devices[0].new_stream().unwrap(), Gate::new());
        world[0].set_timeout(BRIEF).unwrap();
        world[0].barrier(&stream).unwrap();
        let next = gate.host_function();
        stream.run((), |()| next()).unwrap();
        gate.wait_until_entered();
        assert_eq!(failure(world[0].failure().map_or(Ok(()), Err), Timeout).ranks, [1]);
    }
}

#[test]
fn the_clock_starts_when_the_stream_reaches_the_operation() {
    each(&ALL, |&kind| {
        let rig = Rig::new(kind, 2);
        let (world, gate, timeout) = (rig.world(), Gate::new(), BRIEF * 10);
        let streams = each(&world, |group| {
            let (stream, hold) = (group.device().new_stream().unwrap(), gate.host_function());
            stream.run((), |()| hold()).unwrap();
            group.set_timeout(timeout).and_then(|()| group.barrier(&stream)).unwrap();
            stream
        });
        std::thread::sleep(timeout + BRIEF);
        gate.open();
        streams.iter().for_each(|stream| stream.synchronize().unwrap());
    });
}

type Mistake = fn(&Group, &Stream) -> Result<()>;

/// For each way to differ, what rank 1 calls in place of the others' sum of four `u32`, and the words for it.
pub(crate) const MISTAKES: [(Mistake, &str); 4] = [
    (|group, stream| group.all_reduce(stream, &mut stream.zeros::<u32>(5)?, Reduction::Sum), "of 5 u32"),
    (|group, stream| group.all_reduce(stream, &mut stream.zeros::<f32>(4)?, Reduction::Sum), "of 4 f32"),
    (|group, stream| group.all_reduce(stream, &mut stream.zeros::<u32>(4)?, Reduction::Max), "(Max)"),
    (
        |group, stream| group.broadcast(stream, &mut stream.zeros::<u32>(4)?, 0),
        "broadcast of 4 u32 from root 0",
    ),
];

pub(crate) fn make_mistake(group: &Group, at: usize) {
    let (stream, (mistake, words)) = (group.device().new_stream().unwrap(), MISTAKES[at]);
    let queued = match group.rank() {
        1 => mistake(group, &stream),
        _ => group.all_reduce(&stream, &mut stream.zeros::<u32>(4).unwrap(), Reduction::Sum),
    };
    let error = failure(queued.and_then(|()| stream.synchronize()), Mismatch);
    assert!(error.ranks.contains(&1) && error.message.contains(words), "{error}");
    assert!(error.message.contains("all_reduce (Sum) of 4 u32"), "{error}");
}

#[test]
fn mismatched_calls_are_errors_on_every_rank_and_never_meet() {
    each(&Rig::all(3), |rig| {
        // After the same call twice, the ranks that make it again launch it without waiting.
        for (at, rounds) in (0..MISTAKES.len()).flat_map(|at| [(at, 0), (at, 2)]) {
            let world = rig.world();
            each(&world, |group| {
                let stream = group.device().new_stream().unwrap();
                let mut buffer = stream.zeros::<u32>(4).unwrap();
                (0..rounds).for_each(|_| group.all_reduce(&stream, &mut buffer, Reduction::Sum).unwrap());
                stream.synchronize().unwrap();
            });
            each(&world, |group| make_mistake(group, at));
        }
    });
}

#[test]
fn mismatched_transfers_are_errors_at_both_ends() {
    each(&Rig::all(2), |rig| {
        for both_send in [true, false] {
            rig.run(|group| {
                let (stream, peer) = (group.device().new_stream().unwrap(), 1 - group.rank());
                let mut buffer = stream.zeros::<u8>(if both_send { 3 } else { 3 + peer }).unwrap();
                let queued = match both_send || peer == 1 {
                    true => group.send(&stream, &buffer, peer),
                    false => group.receive(&stream, &mut buffer, peer),
                };
                let error = failure(queued.and_then(|()| stream.synchronize()), Mismatch);
                let words = if both_send { "send of 3 u8" } else { "receive of 3 u8" };
                assert!(error.message.contains(words), "{error}");
            });
        }
    });
}

#[test]
fn a_send_that_meets_a_collective_is_an_error_on_both_ranks() {
    each(&Rig::all(2), |rig| {
        rig.run(|group| {
            let stream = group.device().new_stream().unwrap();
            // Across processes the two never meet, so nobody can tell what the other has called.
            group.set_timeout(if rig.is_job() { BRIEF } else { PATIENCE }).unwrap();
            let queued = match group.rank() {
                0 => group.send(&stream, &stream.zeros::<u8>(1).unwrap(), 1),
                _ => group.barrier(&stream),
            };
            failure(
                queued.and_then(|()| stream.synchronize()),
                if rig.is_job() { Timeout } else { Mismatch },
            );
        });
    });
}

#[test]
fn a_rank_that_drops_or_aborts_its_group_is_named_at_once() {
    for aborts in [false, true] {
        let rig = Rig::with(Kind::Host, 2, builder().collective_timeout(std::time::Duration::MAX));
        let (mut world, stream) = (rig.world(), rig.devices[0].new_stream().unwrap());
        world[0].barrier(&stream).unwrap();
        if aborts {
            world[1].abort()
        } else {
            world.truncate(1)
        }
        assert_eq!(failure(stream.synchronize_timeout(PATIENCE), Aborted).ranks, [1]);
    }
}

#[test]
fn a_split_that_a_rank_skips_or_names_differently_is_an_error() {
    let rig = Rig::new(Kind::Host, 2);
    let world = rig.world();
    each(&world, |group| failure(group.split(["a", "b"][group.rank()], 0), Mismatch));
    world[0].set_timeout(BRIEF).unwrap();
    let error = failure(world[0].split("a", 0), Timeout);
    assert_eq!((error.operation, error.ranks), ("split", vec![1]));
}
