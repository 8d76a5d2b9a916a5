//! The limits of a search: memory, time, captures and collectives.

use std::sync::Weak;

use clearway::Category;
use clearway::interop::{CollectiveCall, GroupInfo, Supervisor};
use clearway_driver::host::{Host, HostConfig};

use super::*;
use crate::rig::{MODES, blank, everywhere, everywhere_with, hold};

#[test]
fn a_candidate_over_the_limit_is_never_allocated_and_the_fastest_that_fits_wins() {
    let limits: [fn(Builder) -> Builder; 2] = [
        |builder| builder.tuning_memory(512 * MIB),
        |builder| builder.tuning_memory(u64::MAX).memory_limit(512 * MIB),
    ];
    for limit in limits {
        everywhere_with(16 * GIB, limit, |rig| {
            let job = Job::new(1, [fast("8 GiB", 8 * GIB), slow("none", 0), fast("200 MiB", 200 * MIB)]);
            let ([stream], tracker) = (rig.streams(), rig.device(0).track());
            assert_eq!(tuned(&stream, &job), by(Source::Search, "200 MiB"));
            let stats = rig.device(0).stats();
            assert!(stats.reserved_bytes.all.peak < 256 * MIB, "{stats:?}");
            assert_eq!((job.runs()[0], rig.seen(0).returned, stats.allocated_bytes.all.current), (0, 0, 0));
            assert_eq!(tracker.report().categories[&Category::Tuning].peak_bytes, 201 * MIB);

            let made = rig.seen(0).made;
            drop(blank(&stream, 200 * MIB));
            assert_eq!(rig.seen(0).made, made, "the trial's memory serves the caller");
        });
    }
}

#[test]
fn candidates_that_do_not_fit_or_fail_midway_are_skipped_and_later_work_runs() {
    everywhere_with(
        256 * MIB,
        |builder| builder,
        |rig| {
            let midway = way("midway", MIB, |stream| {
                stream.zeros::<u8>(1 << 20)?;
                Err(Error::Unsupported("the second kernel is refused".to_owned()))
            });
            let job = Job::new(
                1,
                [
                    midway,
                    fast("over capacity", 512 * MIB),
                    fast("over what is free", 200 * MIB),
                    slow("sound", 0),
                ],
            );
            let [stream] = rig.streams();
            let _held = blank(&stream, 128 * MIB);
            assert_eq!((tuned(&stream, &job), job.runs()), (by(Source::Search, "sound"), vec![1, 0, 0, 2]));
            assert_eq!(
                (rig.device(0).tuning_stats().skipped, rig.device(0).stats().out_of_memory_errors),
                (2, 0)
            );
            assert_eq!(stream.download(&stream.upload(&[7u8]).unwrap()).unwrap(), [7]);
        },
    );
}

#[test]
fn on_a_full_device_a_search_gives_up_rather_than_wait_or_have_memory_released() {
    for mode in MODES {
        Rig::new(Driver::host(256 * MIB, None), mode, |builder| builder.tuning_time(BRIEF)).run(|rig| {
            let [stream, user] = rig.streams();
            user.with_workspace(16 * MIB, |_| ()).unwrap();
            let (gate, mut pending) = (hold(&user), blank(&user, 200 * MIB));
            user.fill_bytes(&mut pending, 0).unwrap();
            drop(pending);
            let job = Job { scratch_bytes: 100 * MIB, ..Job::new(1, [slow("first", 0), fast("fast", 0)]) };
            assert_eq!(tuned(&stream, &job), by(Source::Provisional, "first"));
            assert_eq!((rig.device(0).stats().waits, rig.device(0).stats().out_of_memory_errors), (0, 0));
            rig.drain(gate);
            assert_eq!(tuned_at_last(&stream, &job), by(Source::Search, "fast"));
            assert_eq!((rig.seen(0).returned, rig.device(0).clear_workspaces()), (0, 16 * MIB));
        });
    }
}

#[test]
fn at_the_deadline_the_heuristic_comes_back_and_the_abandoned_trial_keeps_its_memory() {
    everywhere_with(
        8 * GIB,
        |builder| builder.tuning_time(BRIEF),
        |rig| {
            let ([stream], gate) = (rig.streams(), Arc::new(Gate::new()));
            let address = Arc::new(AtomicU64::new(0));
            let (noted, endless) = (address.clone(), stuck("", 0, &gate).algorithm().trial.clone());
            let first = way("first", 0, move |stream| {
                stream
                    .with_workspace(64 * MIB, |start| noted.store(start.addr() as u64, Ordering::Relaxed))?;
                endless(stream)
            });
            let others = (1..50).map(|index| stuck(&index.to_string(), 0, &gate));
            let job = Job::new(1, [first.workspace(64 * MIB)].into_iter().chain(others));
            eventually("a trial has begun", || {
                tuned(&stream, &job) == by(Source::Provisional, "first") && job.runs()[0] > 0
            });
            eventually("it has tried again", || {
                tuned(&stream, &job).1 == Source::Provisional && rig.device(0).tuning_stats().unfinished > 3
            });
            assert_eq!(job.runs().iter().sum::<u64>(), 1, "nothing is launched behind the abandoned trial");

            let before = rig.reserved(0);
            let buffer = blank(&stream, 64 * MIB);
            assert!(
                buffer.address() != address.load(Ordering::Relaxed) && rig.reserved(0) >= before + 60 * MIB
            );
            gate.open();
            assert_eq!(tuned_at_last(&stream, &job).1, Source::Search);
        },
    );
}

#[test]
fn a_search_that_needs_many_deadlines_goes_on_where_it_stopped() {
    on_host(|builder| builder.tuning_time(BRIEF)).run(|rig| {
        let ([stream], job) = (rig.streams(), Job::new(1, [slow("a", 0), slow("b", 0), fast("c", 0)]));
        assert_eq!(tuned(&stream, &job), by(Source::Provisional, "a"));
        assert_eq!(tuned_at_last(&stream, &job), by(Source::Search, "c"));
        assert_eq!(job.runs()[..2], [2, 2]);
    });
}

#[test]
fn behind_a_stuck_kernel_in_a_shared_queue_searches_give_up_and_do_not_pile_up() {
    let config = HostConfig { devices: 1, capacity_bytes: Some(GIB), seed: None, queues: Some(1) };
    let driver = Driver::Host(Host::new(config).unwrap());
    Rig::new(driver, MemoryMode::Mapped, |builder| builder.tuning_time(BRIEF)).run(|rig| {
        let ([stream], ways) = (rig.streams(), [slow("first", 0), fast("fast", 0)]);
        let (gate, job) = (hold(&stream), Job::new(0, ways.clone()));
        for key in 0..8 {
            assert_eq!(tuned(&stream, &Job::new(key, ways.clone())), by(Source::Provisional, "first"));
        }
        assert!(job.runs()[0] <= 4 && job.runs()[1] == 0, "{:?}", job.runs());
        drop(gate);
        assert_eq!(tuned_at_last(&stream, &job), by(Source::Search, "fast"));
    });
}

#[test]
fn nothing_is_searched_during_a_capture_but_earlier_results_hold() {
    everywhere(|rig| {
        let [stream] = rig.streams();
        let [known, new] = [1, 2].map(|key| Job::new(key, [slow("first", MIB), fast("fast", 0)]));
        tuned(&stream, &known);
        let captured = rig.device(0).capture(|capturing| {
            assert_eq!(tuned(capturing, &known), by(Source::Search, "fast"));
            for stream in [capturing, &stream] {
                assert_eq!((tuned(stream, &new), new.runs()), (by(Source::Provisional, "first"), vec![0, 0]));
            }
            Ok(())
        });
        captured.unwrap();
        assert_eq!(tuned(&stream, &new), by(Source::Search, "fast"));
    });
}

struct Unsupervised;

impl Supervisor for Unsupervised {
    fn abort(&self, _: &Error) {}
}

#[test]
fn while_a_collective_is_pending_only_code_that_has_run_is_launched() {
    on_host(|builder| builder).run(|rig| {
        let [stream, collectives] = rig.streams();
        let job = |key, one_kernel| {
            Job::new(key, [slow("first", 0), fast("fast", 0)].map(|way| way.one_kernel(one_kernel)))
        };
        tuned(&stream, &job("warm", true));

        let member = rig
            .device(0)
            .interop()
            .join_group(GroupInfo::new("world", 1, [0, 1], 0), Weak::<Unsupervised>::new());
        let gate = Gate::new();
        let wait = gate.host_function();
        let arrive = |()| {
            wait();
            Ok(())
        };
        member.run(&collectives, &[CollectiveCall::new("all_reduce", 1)], (), arrive).unwrap();
        let unloaded = job("unloaded", false);
        assert_eq!(
            (tuned(&stream, &unloaded), unloaded.runs()),
            (by(Source::Provisional, "first"), vec![0, 0])
        );
        assert_eq!(tuned(&stream, &job("loaded", true)), by(Source::Search, "fast"));
        drop(gate);
        assert_eq!(tuned_at_last(&stream, &unloaded), by(Source::Search, "fast"));
    });
}

#[test]
fn a_trial_whose_library_would_wait_for_a_busy_device_is_put_off_and_not_skipped() {
    on_host(|builder| builder).run(|rig| {
        let has_handle = std::sync::OnceLock::new();
        let library = way("library", 0, move |stream| match has_handle.get() {
            None => stream.device().interop().may_wait("create", || *has_handle.get_or_init(|| ())),
            Some(()) => Ok(()),
        });
        let ([stream], job) = (rig.streams(), Job::new(1, [slow("first", 0), library]));
        let gate = hold(&stream);
        assert_eq!(tuned(&stream, &job), by(Source::Provisional, "first"));
        assert_eq!(rig.device(0).library_waits(), []);
        drop(gate);
        assert_eq!(tuned_at_last(&stream, &job), by(Source::Search, "library"));
    });
}
