//! Ranks that come late to collectives.

use serde_json::json;

use crate::profiler::{MS, Report, Trace, check_job, sample};

/// Ten steps of 100 ms. A rank computes for as long as `arrival` says, and the all-reduce ends 1 ms after
/// the last has come. Each rank's clock is `skew` ahead of the one before.
fn job(ranks: u32, skew: i64, arrival: impl Fn(u32, i64) -> i64) -> Vec<Trace> {
    let rank = |rank| {
        let mut trace = Trace::of_rank(rank, ranks);
        for step in 0..10 {
            let start = step * 100 * MS + i64::from(rank) * skew;
            let (own, last) =
                (arrival(rank, step), (0..ranks).map(|other| arrival(other, step)).max().unwrap());
            trace.long_kernel(start, own);
            trace.collective(0, start + own - 20, (start + own, last - own + MS));
        }
        trace
    };
    (0..ranks).map(rank).collect()
}

fn slow(late: &[u32], by: i64) -> impl Fn(u32, i64) -> i64 {
    move |rank, _| 10 * MS + if late.contains(&rank) { by } else { 0 }
}

#[test]
fn rank_that_is_late_to_every_collective_is_the_suspect() {
    let report = Report::of(sample("late-rank"));
    report.assert_finds(&["late-rank"], &["rank 2", "5 of 5", "by 400 ms", "allreduce", "ranks 0, 1, 3"]);
    assert_eq!(
        (&report.0["suspect_ranks"], &report.0["findings"][0]["cost_ns"]),
        (&json!([2]), &json!(1_999_999_995))
    );
}

#[test]
fn late_ranks_are_found_however_far_the_clocks_are_apart() {
    for skew in [0, -70 * MS, 3 * MS, 60_000 * MS] {
        check_job(&job(4, skew, slow(&[], 0))).assert_clean();
        for late in [&[0][..], &[3], &[1, 2]] {
            let report = check_job(&job(4, skew, slow(late, 50 * MS)));
            report.assert_finds(&["late-rank"], &["by 50.0 ms"]);
            assert_eq!(report.0["suspect_ranks"], json!(late), "{skew}");
        }
    }
}

#[test]
fn lateness_is_found_when_most_ranks_are_late() {
    for (ranks, late) in [(4, &[1, 2, 3][..]), (8, &[3, 4, 5, 6, 7]), (3, &[0, 1])] {
        for skew in [0, -70 * MS] {
            let report = check_job(&job(ranks, skew, slow(late, 80 * MS)));
            report.assert_finds(&["late-rank"], &["800 ms", "10 of 10"]);
            assert_eq!(report.0["suspect_ranks"], json!(late));
        }
    }
    let report = check_job(&job(4, 0, slow(&[1, 2, 3], 5 * MS)));
    report.assert_clean();
    assert_eq!(report.kinds("notes"), ["late-rank"]);
}

#[test]
fn lateness_adds_up_when_ranks_take_turns_and_none_is_the_suspect() {
    for (ranks, by, cost) in [(10, 18 * MS, "180 ms"), (2, 16 * MS, "160 ms"), (5, 80 * MS, "800 ms")] {
        let in_turn = |rank, step| slow(&[step as u32 % ranks], by)(rank, step);
        let report = check_job(&job(ranks, 0, in_turn));
        report.assert_finds(&["late-rank"], &[cost, "No rank stands out"]);
        assert_eq!((&report.0["suspect_ranks"], &report.0["notes"]), (&json!([]), &json!([])));
    }
}

#[test]
fn arrivals_one_after_another_cost_their_whole_spread() {
    let report = check_job(&job(8, 0, |rank, _| (10 + 9 * i64::from(rank)) * MS));
    report.assert_finds(&["late-rank"], &["630 ms", "rank 7 the most"]);
    assert_eq!(report.0["notes"], json!([]));
}

#[test]
fn rank_that_comes_early_does_not_hide_one_that_comes_last() {
    let report = check_job(&job(6, 0, |rank, _| [10, 70, 70, 70, 90, 70][rank as usize] * MS));
    report.assert_finds(&["late-rank", "late-rank"], &["800 ms", "rank 4 the most"]);
    assert_eq!(report.0["findings"][1]["ranks"], json!([4]));
}

#[test]
fn lateness_of_groups_that_run_side_by_side_does_not_add_up() {
    let mut traces = Vec::new();
    for (group, pair) in (0..8).map(|group| (group, job(2, 0, slow(&[1], 2 * MS)))) {
        for mut trace in pair {
            (trace.rank, trace.world_size) = (trace.rank + 2 * group, 16);
            let names =
                trace.events.iter_mut().filter_map(|event| event["args"].get_mut("Process Group Name"));
            names.for_each(|name| *name = group.to_string().into());
            traces.push(trace);
        }
    }
    let report = check_job(&traces);
    report.assert_clean();
    assert_eq!(report.0["notes"], json!([]));
}

#[test]
fn jitter_is_nothing_and_slight_lateness_is_a_note() {
    let jitter =
        |rank, step| 50 * MS + fastrand::Rng::with_seed(u64::from(rank) * 100 + step as u64).i64(0..3 * MS);
    let report = check_job(&job(8, 0, jitter));
    report.assert_clean();
    assert_eq!(report.0["notes"], json!([]));

    let report = check_job(&job(4, 0, slow(&[1], 5 * MS)));
    report.assert_clean();
    assert_eq!((report.kinds("notes"), &report.0["suspect_ranks"]), (vec!["late-rank"], &json!([])));
}

#[test]
fn lateness_costs_nothing_while_the_others_compute() {
    let mut job = job(2, 0, slow(&[1], 50 * MS));
    (0..10).for_each(|step| job[0].long_kernel(step * 100 * MS + 10 * MS, 60 * MS));
    check_job(&job).assert_clean();
}

#[test]
fn collectives_that_name_no_group_are_compared_too() {
    let mut job = job(2, 0, slow(&[1], 50 * MS));
    for event in job.iter_mut().flat_map(|trace| &mut trace.events) {
        event["args"].as_object_mut().unwrap().remove("Process Group Name");
    }
    check_job(&job).assert_finds(&["late-rank"], &["rank 1"]);
}

#[test]
fn rank_that_another_group_kept_waiting_is_not_blamed() {
    let mut job = [0, 1, 2].map(|rank| Trace::of_rank(rank, 3));
    for start in (0..5).map(|step| step * 100 * MS) {
        job[0].collective(0, start + 50 * MS, (start + 50 * MS, MS));
        job[1].collective(0, start, (start, 51 * MS));
        job[1].collective(1, start + 51 * MS, (start + 51 * MS, MS));
        job[2].collective(1, start, (start, 52 * MS));
    }
    assert_eq!(check_job(&job).0["suspect_ranks"], json!([0]));
}

#[test]
fn wait_that_makes_a_rank_late_is_what_to_change_and_those_it_causes_are_not() {
    let mut job = [0, 1].map(|rank| Trace::of_rank(rank, 2));
    for start in (0..5).map(|step| step * 100 * MS) {
        job[0].collective(0, start, (start + 20, 61 * MS));
        job[0].call("cudaStreamSynchronize", start + 30, 61 * MS);
        job[1].frame("python_function", "data.py(7): load", start, 60 * MS);
        job[1].call("cudaMemcpy", start, 60 * MS);
        job[1].collective(0, start + 60 * MS, (start + 60 * MS + 20, MS));
    }
    let report = check_job(&job);
    let mut kinds = report.kinds("findings");
    kinds.sort_unstable();
    assert_eq!(kinds, ["blocking-copy", "late-rank"]);
    assert!(
        (0..2).all(|at| report.0["findings"][at]["place"] == "cudaMemcpy at data.py(7): load"),
        "{:#}",
        report.0
    );
}

#[test]
fn ranks_whose_collectives_cannot_be_matched_are_never_clean() {
    let mut job = job(2, 60_000 * MS, slow(&[], 0));
    job[1].collective(0, 0, (20, MS));
    check_job(&job).assert_cannot_tell("a late rank might not show");
}
