//! What is chosen, and by whom.

use std::panic::{AssertUnwindSafe, catch_unwind};

use clearway::tune::{self, Mode};

use super::*;
use crate::rig::{everywhere, hold, refusal};

#[test]
fn the_fastest_candidate_wins_and_a_known_key_runs_nothing() {
    everywhere(|rig| {
        let ([stream], job) = (rig.streams(), Job::new(1, [slow("slow", 0), fast("fast", MIB)]));
        assert_eq!(tuned(&stream, &job), by(Source::Search, "fast"));
        let (runs, seen) = (job.runs(), rig.seen(0));
        assert_eq!(tuned(&stream, &job), by(Source::Search, "fast"));
        assert_eq!((job.runs(), rig.seen(0)), (runs.clone(), seen));
        let stats = rig.device(0).tuning_stats();
        assert_eq!((stats.searches, stats.trials), (1, runs.iter().sum()));
    });
}

#[test]
fn a_search_neither_waits_for_the_callers_work_nor_releases_any_cache() {
    everywhere(|rig| {
        let ([stream], neighbour) = (rig.streams(), rig.device(1).new_stream().unwrap());
        // A stand-in runs one closure at a time, so these candidates queue none.
        let idle = |name| way(name, 32 * MIB, |stream| stream.zeros::<u8>(256).map(drop));
        rig.cache(&stream, 64 * MIB);
        rig.cache(&neighbour, 64 * MIB);
        let _gates = [hold(&stream), hold(&neighbour)];
        assert_eq!(tuned(&stream, &Job::new(1, [idle("a"), idle("b")])).1, Source::Search);
        assert_eq!([0, 1].map(|device| rig.seen(device).returned), [0, 0]);
        assert_eq!(rig.device(0).stats().allocated_bytes.all.current, 0);
    });
}

#[test]
fn each_mode_chooses_by_its_own_rule_and_only_a_search_times() {
    for (mode, name) in [(Mode::Off, "lean"), (Mode::Heuristic, "atomics"), (Mode::Deterministic, "exact")] {
        on_host(|builder| builder.tuning(mode)).run(|rig| {
            let ways = [
                fast("huge", 2 * GIB),
                slow("atomics", MIB).deterministic(false),
                slow("exact", MIB),
                fast("lean", 0),
            ];
            let ([stream], job) = (rig.streams(), Job::new(1, ways));
            assert_eq!((tuned(&stream, &job), job.runs()), (by(Source::Heuristic, name), vec![0; 4]));
        });
    }
}

#[test]
fn a_deterministic_runtime_tunes_deterministically_or_says_that_it_cannot() {
    on_host(|builder| builder.deterministic(true)).run(|rig| {
        let [stream] = rig.streams();
        let error = stream.tune(&Job::new(1, [fast("atomics", 0).deterministic(false)])).err().unwrap();
        assert!(error.to_string().contains("job (1) has no deterministic candidate on host:0"), "{error}");
    });
}

#[test]
fn candidates_that_cannot_be_told_apart_or_are_missing_are_refused() {
    let [stream] = on_host(|builder| builder).streams();
    assert!(
        refusal(stream.tune(&Job::new(1, [fast("a", 0), fast("a", 0)])).map(drop)).contains("two candidates")
    );
    assert!(matches!(stream.tune(&Job::new(2, [])), Err(Error::Unsupported(_))));
}

#[test]
fn threads_that_miss_on_one_key_search_once_and_hold_up_no_other_key_or_device() {
    on_host(|builder| builder).run(|rig| {
        let ([stream], gate) = (rig.streams(), Arc::new(Gate::new()));
        let job = Job::new("shared", [slow("slow", 0), stuck("gated", 0, &gate)]);
        std::thread::scope(|scope| {
            let threads = [(); 4].map(|()| scope.spawn(|| tuned(&stream, &job)));
            gate.wait_until_entered();
            for (device, key) in [(0, "other"), (1, "shared")] {
                let stream = rig.device(device).new_stream().unwrap();
                assert_eq!(tuned(&stream, &Job::new(key, [fast("a", 0), fast("b", 0)])).1, Source::Search);
            }
            gate.open();
            assert_eq!(
                threads.map(|thread| thread.join().unwrap()),
                [(); 4].map(|()| by(Source::Search, "gated"))
            );
        });
        assert_eq!(rig.device(0).tuning_stats().searches, 2);
    });
}

#[test]
fn an_imposed_choice_outranks_a_search_in_progress() {
    on_host(|builder| builder).run(|rig| {
        let ([stream], gate) = (rig.streams(), Arc::new(Gate::new()));
        let job = Job::new(1, [stuck("gated", 0, &gate), slow("slow", 0), fast("huge", 2 * GIB)]);
        assert_eq!(tune::candidates(&stream, &job).unwrap(), ["gated", "slow"]);
        std::thread::scope(|scope| {
            let searcher = scope.spawn(|| tuned(&stream, &job));
            gate.wait_until_entered();
            assert!(refusal(tune::impose(&stream, &job, "huge").map(drop)).contains("[\"gated\", \"slow\"]"));
            tune::impose(&stream, &job, "slow").unwrap();
            gate.open();
            assert_eq!(searcher.join().unwrap(), by(Source::Imposed, "slow"));
        });
        assert_eq!(job.runs(), [1, 0, 0]);
    });
}

#[test]
fn a_trial_that_panics_leaves_the_key_and_the_thread_usable() {
    on_host(|builder| builder).run(|rig| {
        let calls = AtomicU64::new(0);
        let once = way("once", 0, move |_| {
            assert!(calls.fetch_add(1, Ordering::Relaxed) > 0, "the first trial panics");
            Ok(())
        });
        let ([stream], job) = (rig.streams(), Job::new(1, [slow("slow", 0), once]));
        assert!(catch_unwind(AssertUnwindSafe(|| tuned(&stream, &job))).is_err());
        assert_eq!(tuned(&stream, &job), by(Source::Search, "once"));
    });
}

#[test]
fn a_trial_that_tunes_in_its_turn_gets_a_provisional_choice() {
    on_host(|builder| builder).run(|rig| {
        let inner = Job::new("inner", [fast("a", 0), fast("b", 0)]);
        let nested = inner.clone();
        let outer = way("nested", 0, move |stream| {
            stream.tune(&nested).map(|choice| assert!(choice.is_provisional()))
        });
        let [stream] = rig.streams();
        assert_eq!(
            tuned(&stream, &Job::new("outer", [slow("slow", 0), outer])),
            by(Source::Search, "nested")
        );
        assert_eq!(inner.runs(), [0, 0]);
    });
}

#[test]
fn keys_that_never_repeat_are_forgotten_but_imposed_ones_stay() {
    let [stream] = on_host(|builder| builder.tuning(Mode::Off)).streams();
    let (only, agreed) = (fast("only", 0), Job::new("agreed", [fast("a", 0), fast("b", 0)]));
    tune::impose(&stream, &agreed, "b").unwrap();
    (0..70_000).for_each(|key| drop(stream.tune(&Job::new(key, [only.clone()])).unwrap()));
    assert!(Arc::strong_count(&only.algorithm().runs) < 20_000);
    assert_eq!(tuned(&stream, &agreed), by(Source::Imposed, "b"));
}
