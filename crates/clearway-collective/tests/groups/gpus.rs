//! What is particular to NCCL and RCCL. Every rig also checks that no rule of theirs was broken.

use clearway::CollectiveErrorKind::{Library, Timeout};
use clearway::check::{Use, WaitKind, WarningKind};
use clearway_collective::{GroupId, GroupOptions, LaunchOrder, Reduction};
use clearway_testkit::{Gate, eventually};

use crate::failures::sum;
use crate::rig::{BRIEF, GPUS, Kind, Rig, assert_refused, builder, each, failure, library_name};

#[test]
fn groups_on_a_device_run_one_at_a_time_unless_told_otherwise() {
    for (kind, order) in [(Kind::Nccl, None), (Kind::Rccl, None), (Kind::Nccl, Some(LaunchOrder::Concurrent))]
    {
        let rig = Rig::new(kind, 2);
        let options = order.map_or(GroupOptions::new(), |order| GroupOptions::new().launch_order(order));
        let groups = ["a", "b"].map(|name| options.clone().name(name).local(&rig.devices).unwrap());
        let queue = |rank: usize| {
            groups.each_ref().map(|group| {
                let stream = rig.devices[rank].new_stream().unwrap();
                group[rank].barrier(&stream).map(|()| stream).unwrap()
            })
        };
        let early = queue(0);
        let running = if order.is_some() { 2 } else { 1 };
        eventually("the kernels run", || rig.library().counter("running_kernels") >= running);
        assert!(early[1].synchronize_timeout(BRIEF / 4).is_err());
        early.iter().chain(&queue(1)).for_each(|stream| stream.synchronize().unwrap());
        assert_eq!(rig.library().counter("overlaps") > 0, order.is_some());
    }
}

#[test]
fn a_threads_own_stream_is_refused_since_another_thread_would_mistake_it() {
    for kind in GPUS {
        let rig = Rig::new(kind, 1);
        let world = rig.world();
        // SAFETY: the handle 2 is this thread's stream, and the thread outlives the rig.
        let stream = unsafe { rig.devices[0].adopt_stream(std::ptr::without_provenance_mut(2)) }.unwrap();
        assert_refused(world[0].barrier(&stream), "a thread's own stream");
    }
}

#[test]
fn a_release_that_cannot_be_aborted_safely_is_refused() {
    let rig = Rig::new(Kind::Nccl, 1);
    rig.library().set_version(22203);
    assert_refused(GroupOptions::new().local(&rig.devices), "NCCL is release 2.22");
    rig.library().set_version(22304);
    assert_eq!(rig.world().len(), 1);
}

#[test]
fn threads_of_one_device_never_issue_at_once() {
    let rig = Rig::new(Kind::Nccl, 2);
    let options = GroupOptions::new().launch_order(LaunchOrder::Concurrent);
    let groups: Vec<_> = ["a", "b", "c"]
        .into_iter()
        .flat_map(|name| options.clone().name(name).local(&rig.devices).unwrap())
        .collect();
    each(&groups, |group| {
        let stream = group.device().new_stream().unwrap();
        (0..100).for_each(|_| assert_eq!(sum(group, &stream).unwrap(), [2]));
    });
}

#[test]
fn an_asynchronous_error_reaches_the_waiter_even_while_the_abort_hangs() {
    for kind in GPUS {
        let rig = Rig::new(kind, 2);
        let (world, stream) = (rig.world(), rig.devices[0].new_stream().unwrap());
        rig.library().hang_aborts(true);
        world[0].barrier(&stream).unwrap();
        rig.library().inject_error(0, 6);
        let error = failure(stream.synchronize(), Library);
        assert!(
            error.operation == "barrier" && error.message.contains("a remote process has gone"),
            "{error}"
        );
        drop(world);
        assert_eq!(rig.library().counter("aborts"), 0);
        rig.library().hang_aborts(false);
        eventually("both communicators have ended", || {
            rig.library().counter("aborts") + rig.library().counter("destroys") == 2
        });
    }
}

#[test]
fn a_first_send_waits_for_its_connection_as_a_counted_wait_with_a_deadline() {
    let rig = Rig::new(Kind::Nccl, 3);
    let (world, stream) = (rig.world(), rig.devices[0].new_stream().unwrap());
    let connections = || {
        rig.devices[0]
            .library_waits()
            .iter()
            .filter(|wait| wait.call == "ncclGroupEnd")
            .map(|wait| wait.count)
            .sum::<u64>()
    };
    let before = connections();
    world[0].set_timeout(BRIEF * 5).unwrap();
    let error = failure(world[0].send(&stream, &stream.zeros::<u8>(4).unwrap(), 2), Timeout);
    assert_eq!((error.operation, error.ranks), ("send", vec![2]));
    assert_eq!(connections(), before + 1);
    eventually("all are aborted", || rig.library().counter("aborts") == 3);
}

#[test]
fn the_librarys_memory_is_in_the_ledger_until_it_is_freed_in_the_background() {
    for kind in GPUS {
        let rig = Rig::new(kind, 2);
        let held = || rig.devices[0].ledger().unwrap().libraries.get(library_name(kind)).copied();
        let outside = rig.devices[0].ledger().unwrap().outside_bytes;
        let world = rig.world();
        assert_eq!(held(), Some(4 << 20));
        if kind == Kind::Nccl {
            each(&world, |group| {
                let (stream, peer) = (group.device().new_stream().unwrap(), 1 - group.rank());
                let (input, mut output) = (stream.zeros::<u8>(1).unwrap(), stream.zeros(1).unwrap());
                group
                    .exchange(&stream, &input, peer, &mut output, peer)
                    .and_then(|()| stream.synchronize())
                    .unwrap();
            });
            assert_eq!(held(), Some(8 << 20));
        }
        assert_eq!(held(), Some(rig.devices[0].ledger().unwrap().outside_bytes - outside));

        let (gate, busy) = (Gate::new(), rig.devices[0].new_stream().unwrap());
        let hold = gate.host_function();
        busy.run((), |()| hold()).unwrap();
        drop(world);
        eventually("the idle device's is destroyed", || rig.library().counter("destroys") == 1);
        assert!(held().is_some());
        gate.open();
        eventually("the other is too", || rig.library().counter("destroys") == 2 && held().is_none());
        assert_eq!(rig.library().counter("destroys_by_callers"), 0);
    }
}

#[test]
fn a_destroy_that_hangs_holds_up_no_release() {
    let rig = Rig::new(Kind::Nccl, 1);
    let (device, world) = (&rig.devices[0], rig.world());
    rig.library().hang_destroys(true);
    drop(world);
    eventually("the destroy has begun", || rig.library().counter("begun_destroys") == 1);
    drop(device.new_stream().unwrap().zeros::<u8>(32 << 20).unwrap());
    let pending = device.trim_timeout(clearway_testkit::PATIENCE).unwrap().pending_bytes;
    rig.library().hang_destroys(false);
    assert_eq!(pending, 0);
}

#[test]
fn one_thread_for_two_ranks_is_told_so_long_before_the_timeout() {
    let builder = builder().deadlock_grace(BRIEF / 20);
    let rig = Rig::with(Kind::Nccl, 2, builder.collective_timeout(std::time::Duration::MAX));
    let streams = [0, 1].map(|rank| rig.devices[rank].new_stream().unwrap());
    let send = |group: &clearway_collective::Group| group.send(&streams[0], &streams[0].zeros::<u8>(1)?, 1);

    let world = rig.world();
    (0..2).for_each(|rank| world[rank].barrier(&streams[rank]).unwrap());
    assert!(failure(send(&world[0]), Timeout).message.contains("Give each rank a thread"));

    // Before a rank's first call, nothing shows which thread will make it.
    let (world, checker) = (rig.world(), rig.devices[0].checker());
    streams.iter().for_each(|stream| while stream.synchronize().is_err() {});
    std::thread::scope(|scope| {
        let sending = scope.spawn(|| send(&world[0]));
        eventually("it warns", || {
            checker.warnings().iter().any(|warning| warning.kind == WarningKind::Stalled)
        });
        world[1].receive(&streams[1], &mut streams[1].zeros::<u8>(1).unwrap(), 0).unwrap();
        sending.join().unwrap().and(streams[1].synchronize()).unwrap();
    });
}

#[test]
fn the_waits_of_a_set_up_are_counted() {
    let rig = Rig::new(Kind::Nccl, 1);
    rig.world()[0].split("all", 0).unwrap();
    let waits = rig.devices[0].checker().waits();
    let mut calls: Vec<_> =
        waits.iter().filter(|wait| wait.kind == WaitKind::Ranks).map(|wait| wait.call).collect();
    calls.sort_unstable();
    assert_eq!(calls, ["join", "split"]);
}

/// Has each later join and split fail once its communicator exists.
fn fail_set_ups(rig: &Rig) {
    const SYSTEM_ERROR: i32 = 2;
    // SAFETY: the stand-in is loaded already, and that is its function's signature.
    unsafe {
        let library = libloading::Library::new(rig.library().path().as_os_str()).unwrap();
        library.get::<unsafe extern "C" fn(i32)>("nullccl_fail_set_ups").unwrap()(SYSTEM_ERROR);
    }
}

#[test]
fn a_join_that_fails_at_once_aborts_its_communicator() {
    for kind in GPUS {
        let rig = Rig::new(kind, 1);
        fail_set_ups(&rig);
        failure(GroupOptions::new().local(&rig.devices), Library);
        assert_eq!(["communicators", "aborts"].map(|name| rig.library().counter(name)), [1, 1]);
    }
}

#[test]
fn a_split_that_fails_aborts_the_child_as_well_as_the_parent() {
    for kind in GPUS {
        let rig = Rig::new(kind, 1);
        let world = rig.world();
        fail_set_ups(&rig);
        failure(world[0].split("half", 0), Library);
        assert_eq!(["communicators", "aborts"].map(|name| rig.library().counter(name)), [2, 2]);
    }
}

#[test]
fn a_thread_whose_join_timed_out_may_join_again_at_once() {
    let rig = Rig::new(Kind::Rccl, 1);
    let device = &rig.devices[0];
    let join = |options: GroupOptions, size| options.join(device, &GroupId::new(device).unwrap(), 0, size);
    failure(join(GroupOptions::new().timeout(BRIEF), 2), Timeout);
    assert_eq!(rig.library().counter("aborts"), 1);
    join(GroupOptions::new(), 1).unwrap();
}

#[test]
fn a_thread_may_turn_to_another_group_or_end_after_any_call() {
    let rig = Rig::new(Kind::Rccl, 2);
    each(&rig.world(), |world| {
        let (child, stream) = (world.split("all", 0).unwrap(), world.device().new_stream().unwrap());
        for group in [world, &child, world] {
            assert_eq!(sum(group, &stream).unwrap(), [2]);
        }
    });
    eventually("all are destroyed", || rig.library().counter("destroys") == 4);
    assert_eq!(rig.library().counter("stranded_jobs"), 0);
}

#[test]
fn a_missing_library_says_what_to_install() {
    let rig = Rig::new(Kind::Nccl, 1);
    // SAFETY: there is no such file.
    unsafe {
        rig.devices[0].interop().use_library_file("NCCL", &rig.library().path().with_extension("absent"))
    };
    assert_refused(GroupOptions::new().local(&rig.devices), "Install NCCL 2.23");
}

#[test]
fn a_race_with_a_collective_is_found_though_the_watchdog_has_seen_it_end() {
    let rig = Rig::with(Kind::Nccl, 1, builder().check(true));
    let (world, device) = (rig.world(), &rig.devices[0]);
    let (stream, other) = (device.new_stream().unwrap(), device.new_stream().unwrap());
    let mut buffer = stream.upload(&[1u32]).unwrap();
    stream.synchronize().unwrap();
    world[0].all_reduce(&stream, &mut buffer, Reduction::Sum).unwrap();
    drop(world);
    eventually("the watchdog has let go", || rig.library().counter("destroys") == 1);
    // SAFETY: it queues nothing.
    unsafe { other.launch_unordered("kernel", &[Use::write(&buffer)], |_| ()) }.unwrap();
    let races = device.checker().races();
    assert!(races.iter().any(|race| race.earlier.call == "all_reduce"), "{races:?}");
}
