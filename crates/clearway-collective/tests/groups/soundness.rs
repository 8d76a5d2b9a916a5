//! No rank is given wrong data without an error, whichever rank has failed, and what that costs in waits.

use clearway::CollectiveErrorKind::{Aborted, Mismatch, Timeout};
use clearway::{Buffer, Error, Stream};
use clearway_collective::{Group, GroupOptions, LaunchOrder, Reduction};
use clearway_testkit::eventually;
use clearway_testkit::hold;

use crate::failures::sum;
use crate::rig::{BRIEF, GPUS, Kind, Rig, builder, each, failure};

/// Each rank's stream, after sums that have made the next one a call which waits for nobody.
fn warm_up(ranks: &[Group]) -> Vec<Stream> {
    each(ranks, |group| {
        let stream = group.device().new_stream().unwrap();
        (0..2).for_each(|_| drop(sum(group, &stream).unwrap()));
        stream
    })
}

fn queue_sum(group: &Group, stream: &Stream) -> Buffer<u32> {
    let mut buffer = stream.upload(&[1u32]).unwrap();
    group.all_reduce(stream, &mut buffer, Reduction::Sum).unwrap();
    buffer
}

#[test]
fn a_rank_whose_partner_aborts_midway_gets_an_error_and_not_its_junk() {
    each(&Rig::all(3), |rig| {
        let world = rig.world();
        let streams = warm_up(&world);
        let sums = [0, 1].map(|rank| queue_sum(&world[rank], &streams[rank]));
        world[0].abort();
        failure(streams[1].download(&sums[1]), Aborted);
    });
}

#[test]
fn what_a_failed_collective_left_never_reaches_another_group() {
    each(&Rig::all(4), |rig| {
        let pair = |name, ranks: [usize; 2]| {
            rig.group(&GroupOptions::new().name(name), &ranks.map(|at| rig.devices[at].clone()))
        };
        let (stuck, near, far) = (pair("stuck", [0, 1]), pair("near", [0, 2]), pair("far", [2, 3]));
        let [_, streams, last] = [&stuck, &near, &far].map(|ranks| warm_up(ranks));
        let mut left = queue_sum(&stuck[0], &streams[0]);
        near[0].all_reduce(&streams[0], &mut left, Reduction::Sum).unwrap();
        let mut passed_on = queue_sum(&near[1], &streams[1]);
        far[0].all_reduce(&streams[1], &mut passed_on, Reduction::Sum).unwrap();
        let result = queue_sum(&far[1], &last[1]);
        stuck[0].abort();
        failure(last[1].download(&result), Aborted);
    });
}

#[test]
fn a_new_group_refuses_a_failed_result_as_input_and_may_replace_it() {
    each(&Rig::all(2), |rig| {
        let old = rig.world();
        let streams = warm_up(&old);
        let left = std::sync::Mutex::new(queue_sum(&old[0], &streams[0]));
        old[0].abort();
        while streams[0].synchronize().is_err() {}

        let world = rig.world();
        warm_up(&world);
        let theirs = queue_sum(&world[1], &streams[1]);
        failure(world[0].all_reduce(&streams[0], &mut left.lock().unwrap(), Reduction::Sum), Aborted);
        if rig.is_job() {
            // Nothing was launched that could tell it, so it would time out.
            world[1].abort();
        }
        failure(streams[1].download(&theirs), Aborted);

        rig.run(|group| {
            let stream = &streams[group.rank()];
            let (mut fresh, mut left) =
                (stream.upload(&[7u32]).unwrap(), (group.rank() == 0).then(|| left.lock().unwrap()));
            let buffer = left.as_deref_mut().unwrap_or(&mut fresh);
            group.broadcast(stream, buffer, 1).unwrap();
            assert_eq!(stream.download(buffer).unwrap(), [7]);
        });
    });
}

#[test]
fn a_collective_behind_a_closure_that_panicked_is_an_error_on_the_other_rank() {
    let rigs = GPUS.into_iter().flat_map(|kind| [Rig::new(kind, 2), Rig::job(kind, 2)]);
    each(&rigs.collect::<Vec<_>>(), |rig| {
        let world = rig.world();
        let streams = warm_up(&world);
        let gate = hold(&streams[0]);
        streams[0].run((), |()| panic!("a test's own panic")).unwrap();
        let sums = [0, 1].map(|rank| queue_sum(&world[rank], &streams[rank]));
        drop(gate);
        let outcome = streams[1].download(&sums[1]);
        assert!(matches!(outcome, Err(Error::DeviceFailed(_) | Error::Collective(_))), "{outcome:?}");
    });
}

#[test]
fn an_input_from_a_device_that_fails_later_reaches_no_rank() {
    each(&[Rig::new(Kind::Nccl, 3), Rig::job(Kind::Nccl, 3)], |rig| {
        let pair = rig.group(&GroupOptions::new(), &rig.devices[..2]);
        let (streams, source) = (warm_up(&pair), rig.devices[2].new_stream().unwrap());
        let (mut from, mut input) = (source.zeros::<u32>(1).unwrap(), streams[0].zeros(1).unwrap());
        let gate = hold(&source);
        source.run(&mut from, |_| panic!("a test's own panic")).unwrap();
        streams[0].copy(&from, &mut input).unwrap();
        pair[0].all_reduce(&streams[0], &mut input, Reduction::Sum).unwrap();
        let result = queue_sum(&pair[1], &streams[1]);
        drop(gate);
        assert!(streams[1].download(&result).is_err());
    });
}

#[test]
fn a_mismatched_call_launches_nothing() {
    let rig = Rig::new(Kind::Nccl, 2);
    let world = rig.world();
    let streams = warm_up(&world);
    let (_first, mut longer) = (queue_sum(&world[0], &streams[0]), streams[1].zeros::<u32>(2).unwrap());
    let kernels = rig.library().counter("kernels");
    failure(world[1].all_reduce(&streams[1], &mut longer, Reduction::Sum), Mismatch);
    assert_eq!(rig.library().counter("kernels"), kernels);
}

#[test]
fn a_step_that_repeats_waits_for_no_rank_and_no_stream() {
    let rig = Rig::job(Kind::Nccl, 2);
    let world = rig.world();
    let step = |group: &Group, stream: &Stream| {
        let (peer, mut buffers) =
            (1 - group.rank(), [3, 5, 3, 5, 3, 5, 3, 3, 8].map(|len| stream.zeros::<u8>(len).unwrap()));
        buffers.iter_mut().for_each(|buffer| group.all_reduce(stream, buffer, Reduction::Max).unwrap());
        for buffer in &mut buffers[..2] {
            if peer == 1 { group.send(stream, buffer, peer) } else { group.receive(stream, buffer, peer) }
                .unwrap();
        }
    };
    let streams = each(&world, |group| {
        let stream = group.device().new_stream().unwrap();
        (0..2).for_each(|_| step(group, &stream));
        stream
    });
    // One thread drives both ranks in turn, and neither stream moves.
    let gates = [0, 1].map(|rank| hold(&streams[rank]));
    [0, 0, 1, 1].into_iter().for_each(|rank| step(&world[rank], &streams[rank]));
    drop(gates);
    streams.iter().for_each(|stream| stream.synchronize().unwrap());
}

#[test]
fn a_call_that_was_not_forecast_waits_for_the_other_ranks_call_and_not_for_its_stream() {
    let rig = Rig::job(Kind::Nccl, 2);
    rig.run(|group| {
        let stream = group.device().new_stream().unwrap();
        let gate = hold(&stream);
        let (result, waits) = (queue_sum(group, &stream), group.device().checker().waits());
        let is_counted = |wait: &clearway::check::WaitTotal| wait.site.file() == file!();
        assert!(waits.iter().any(is_counted), "{waits:?}");
        drop(gate);
        assert_eq!(stream.download(&result).unwrap(), [2]);
    });
}

#[test]
fn the_exchanges_are_left_out_within_a_process_and_where_all_ranks_ask_for_that() {
    // SAFETY: the calls match, and no rank fails.
    let (usual, unverified) = (GroupOptions::new(), unsafe { GroupOptions::new().unverified() });
    let (local, job) = (Rig::new(Kind::Nccl, 2), Rig::job(Kind::Nccl, 2));
    for (rig, options, launches) in [(&local, &usual, 1), (&job, &usual, 3), (&job, &unverified, 1)] {
        let (world, kernels) = (rig.group(options, &rig.devices), || rig.library().counter("kernels"));
        let before = kernels();
        warm_up(&world);
        assert_eq!(kernels() - before, 4 * launches);
        drop(world);
        let all_ended = || rig.library().counter("destroys") == rig.library().counter("communicators");
        eventually("they are destroyed", all_ended);
    }
}

#[test]
fn a_call_that_waits_for_a_comparison_lets_other_threads_call_concurrent_groups() {
    let rig = Rig::job(Kind::Nccl, 2);
    let options = GroupOptions::new().launch_order(LaunchOrder::Concurrent);
    let [a, b] = ["a", "b"].map(|name| rig.group(&options.clone().name(name), &rig.devices));
    let add = |group: &Group| assert_eq!(sum(group, &group.device().new_stream().unwrap()).unwrap(), [2]);
    std::thread::scope(|scope| {
        scope.spawn(|| add(&a[0]));
        eventually("rank 0 waits in its call", || rig.library().counter("running_kernels") == 1);
        each(&b, add);
        add(&a[1]);
    });
}

#[test]
fn a_call_that_was_not_forecast_gives_up_on_an_absent_rank_and_is_in_the_dump() {
    let folder = tempfile::tempdir().unwrap();
    let rig = Rig::with(Kind::Nccl, 2, builder().dump_dir(folder.path())).into_job();
    let (world, stream) = (rig.world(), rig.devices[0].new_stream().unwrap());
    world[0].set_timeout(BRIEF).unwrap();
    assert_eq!(failure(world[0].barrier(&stream), Timeout).ranks, [1]);
    let read = |file: std::io::Result<std::fs::DirEntry>| std::fs::read(file.ok()?.path()).ok();
    let parse = |bytes: Vec<u8>| serde_json::from_slice::<serde_json::Value>(&bytes).ok();
    let dump = folder.path().read_dir().unwrap().filter_map(read).find_map(parse).unwrap();
    assert_eq!(dump["collectives"][0]["operation"], "barrier", "{dump}");
}

#[test]
fn work_ahead_of_an_earlier_collective_does_not_count_against_a_call_that_was_not_forecast() {
    let rig = Rig::job(Kind::Nccl, 2);
    let world = rig.world();
    let streams = warm_up(&world);
    each(&world, |group| {
        let stream = &streams[group.rank()];
        let mut longer = stream.upload(&[1u32, 2]).unwrap();
        group.set_timeout(5 * BRIEF).unwrap();
        stream.run((), |()| std::thread::sleep(10 * BRIEF)).unwrap();
        let _forecast = queue_sum(group, stream);
        group.all_reduce(stream, &mut longer, Reduction::Sum).unwrap();
        assert_eq!(stream.download(&longer).unwrap(), [2, 4]);
    });
}
