//! Clearway's own calls never wait for another group's collective, and a user's wait that does is named.

use std::time::Duration;

use clearway::check::WarningKind;
use clearway::{Error, Result, Stream};
use clearway_collective::{Group, GroupOptions, LaunchOrder};

use crate::failures::sum;
use crate::job::{Timing, in_one_process};
use crate::rig::{ALL, BRIEF, Kind, Rig, builder, each};
use crate::tuning::Nap;

/// Rank 0 queues on group `a`, does `between`, and queues on `b`. Rank 1 needs the result of `b` before it queues
/// on `a`. So `a` is pending throughout `between`. Each rank's streams are the first two that it makes here.
fn crossing(rig: &Rig, between: impl Fn(&Group) -> Result<()> + Sync) -> Vec<Result<()>> {
    let options = GroupOptions::new().launch_order(LaunchOrder::Concurrent);
    let [a, b] = ["a", "b"].map(|name| options.clone().name(name).local(&rig.devices).unwrap());
    each(&[0, 1], |&rank| {
        let (a, b) = (&a[rank], &b[rank]);
        let (for_a, for_b) = (a.device().new_stream()?, a.device().new_stream()?);
        if rank == 0 {
            a.barrier(&for_a)?;
            between(a)?;
        }
        assert_eq!(sum(b, &for_b)?, [2]);
        if rank == 1 {
            a.barrier(&for_a)?;
        }
        for_a.synchronize()
    })
}

/// Has the tuner make its stream and load the candidates, which it does not while a collective is pending.
fn warm_up(stream: &Stream) {
    stream.tune(&Nap { name: "warm-up", ..Nap::new("large") }).unwrap();
}

#[test]
fn a_device_wait_between_two_groups_is_reported_with_its_call_sites() {
    for kind in ALL {
        let rig = Rig::with(kind, 2, builder().check(true));
        for outcome in crossing(&rig, |group| group.device().synchronize()) {
            let Err(Error::Deadlock(cycle)) = outcome else { panic!("{kind:?} gave {outcome:?}") };
            assert!(cycle.has_device_wait && cycle.ranks == [0, 1] && cycle.groups == ["a", "b"], "{cycle}");
            let mut files: Vec<_> =
                cycle.sites.iter().filter_map(|site| site.file().rsplit('/').next()).collect();
            files.sort_unstable();
            assert_eq!(files, ["deadlocks.rs", "deadlocks.rs", "failures.rs", "failures.rs"], "{cycle}");
        }
    }
}

#[test]
fn tuning_between_two_groups_finishes_and_their_order_is_only_a_warning() {
    for kind in ALL {
        let rig = Rig::with(kind, 2, builder().check(true).tuning_time(clearway_testkit::PATIENCE));
        let stream = rig.devices[0].new_stream().unwrap();
        warm_up(&stream);
        let outcomes = crossing(&rig, |_| {
            stream.tune(&Nap::new("large")).map(|choice| assert_eq!(choice.name(), "large"))
        });
        outcomes.into_iter().for_each(Result::unwrap);
        let warnings: Vec<_> =
            rig.devices[0].checker().warnings().iter().map(|warning| warning.kind).collect();
        assert_eq!(warnings, [WarningKind::OppositeOrder]);
    }
}

#[test]
fn opposite_orders_under_the_serial_rule_are_a_deadlock_with_the_checker_off_too() {
    [true, false].into_iter().for_each(queue_in_opposite_orders);
}

fn queue_in_opposite_orders(checks: bool) {
    let rig = Rig::with(Kind::Nccl, 2, builder().check(checks).deadlock_grace(BRIEF / 4));
    let groups = ["a", "b"].map(|name| GroupOptions::new().name(name).local(&rig.devices).unwrap());
    each(&[0, 1], |&rank| {
        let streams = [(); 2].map(|()| rig.devices[rank].new_stream().unwrap());
        let queued = [rank, 1 - rank].into_iter().try_for_each(|at| groups[at][rank].barrier(&streams[at]));
        let outcome = queued.and_then(|()| streams[1 - rank].synchronize());
        assert!(matches!(outcome, Err(Error::Deadlock(_))), "{outcome:?}");
    });
}

#[test]
fn with_the_checker_off_a_cycle_that_another_thread_can_end_is_named_and_fails_nobody() {
    let rig = Rig::with(Kind::Host, 2, builder().deadlock_grace(BRIEF / 20));
    let (world, streams) = (rig.world(), [0, 1].map(|rank| rig.devices[rank].new_stream().unwrap()));
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| {
            [0, 1, 0].into_iter().try_for_each(|rank| world[rank].barrier(&streams[rank]))?;
            streams[0].synchronize()
        });
        let warnings = || rig.devices[0].checker().warnings();
        clearway_testkit::eventually("it warns", || !warnings().is_empty());
        assert!(
            warnings()[0].kind == WarningKind::Stalled && warnings()[0].message.contains("has not queued it")
        );
        world[1].barrier(&streams[1]).and(waiting.join().unwrap()).unwrap();
    });
}

#[test]
fn tuning_that_shares_a_hardware_queue_with_a_collective_falls_back() {
    let rig = Rig::with(Kind::Host, 2, builder().check(true).host_queues(4).tuning_time(BRIEF * 5));
    let stream = rig.devices[0].new_stream().unwrap();
    warm_up(&stream);
    // The tuner's is the second stream, so the sixth shares its queue.
    let _spacers = [(); 3].map(|()| rig.devices[0].new_stream().unwrap());
    let outcomes =
        crossing(&rig, |_| stream.tune(&Nap::new("large")).map(|choice| assert!(choice.is_provisional())));
    outcomes.into_iter().for_each(Result::unwrap);
    let warnings = rig.devices[0].checker().warnings();
    assert!(warnings.iter().any(|warning| warning.kind == WarningKind::SharedQueue), "{warnings:?}");
}

#[test]
fn a_rank_that_frees_trims_and_runs_out_of_memory_still_arrives() {
    for kind in ALL {
        let rig = Rig::with(kind, 2, builder().memory_limit(64 << 20).oom_wait(BRIEF));
        let outcomes = crossing(&rig, |group| {
            let (device, stream) = (group.device(), group.device().new_stream()?);
            drop((device.pinned_zeros::<u8>(4 << 20)?, stream.zeros::<u8>(24 << 20)?));
            assert_ne!(device.trim_timeout(Duration::from_millis(20))?.pending_bytes, 0);
            assert!(matches!(stream.zeros::<u8>(128 << 20), Err(Error::OutOfMemory(_))));
            assert!(device.has_pending_collective());
            Ok(())
        });
        outcomes.into_iter().for_each(Result::unwrap);
    }
}

#[test]
fn the_mesh_job_deadlocks_with_device_wide_timing_and_every_rank_is_told() {
    for outcome in in_one_process(builder().check(true), Timing::DeviceWide).unwrap() {
        let Err(Error::Deadlock(cycle)) = outcome else { panic!("{outcome:?}") };
        assert!(cycle.ranks == [0, 1, 2, 3] && cycle.groups.len() == 4, "{cycle}");
    }
}

#[test]
fn the_mesh_job_finishes_with_the_tuner_under_hostile_schedules() {
    each(&(0..12).collect::<Vec<_>>(), |&seed| {
        let builder = builder().check(true).host_seed(seed).tuning_time(clearway_testkit::PATIENCE);
        let outcomes: Vec<_> =
            in_one_process(builder, Timing::Tuner).unwrap().into_iter().map(Result::unwrap).collect();
        assert!(outcomes.iter().all(|outcome| outcome.choice == outcomes[0].choice), "{outcomes:?}");
        assert!(outcomes[0].tuned_while_pending, "seed {seed}");
    });
}
