//! The order in which ranks issue their groups' collectives.

use serde_json::{Value, json};

use crate::profiler::{MS, Trace, check_bytes, check_job};

/// A rank that issues these groups a millisecond apart, from the slot `first` on. The kernels outlast a
/// slot, so two that were swapped still overlap their peers'.
fn rank(rank: u32, world_size: u32, first: i64, groups: &[u32]) -> Trace {
    let mut trace = Trace::of_rank(rank, world_size);
    for (slot, &group) in (first..).zip(groups) {
        trace.collective(group, slot * MS, (slot * MS + 50, 1200));
    }
    trace
}

fn job(orders: &[&[u32]]) -> Vec<Trace> {
    (0..).zip(orders).map(|(index, groups)| rank(index, orders.len() as u32, 0, groups)).collect()
}

#[test]
fn one_swap_on_one_rank_is_found_and_that_rank_suspected() {
    for seed in 0..8 {
        let mut random = fastrand::Rng::with_seed(seed);
        let common: Vec<_> = (0..30).map(|slot| slot % 3).collect();
        let (culprit, mut swapped, at) = (random.usize(..5), common.clone(), random.usize(..29));
        swapped.swap(at, at + 1);
        let mut orders = [&common[..]; 5];
        check_job(&job(&orders)).assert_clean();

        orders[culprit] = &swapped;
        let report = check_job(&job(&orders));
        let clause = format!("on rank {culprit}, allreduce of group {} comes before", swapped[at]);
        report.assert_finds(&["group-order"], &[&clause]);
        assert_eq!(report.0["suspect_ranks"], json!([culprit]));
    }
}

#[test]
fn cycle_through_three_groups_is_found_though_no_two_ranks_disagree() {
    check_job(&job(&[&[0, 2], &[0, 1], &[1, 2]])).assert_clean();
    let report = check_job(&job(&[&[2, 0], &[0, 1], &[1, 2]]));
    report.assert_finds(&["group-order"], &["on rank 0", "on rank 1", "on rank 2"]);
    assert_eq!(report.0["suspect_ranks"], json!([]));
}

#[test]
fn order_is_that_of_the_launches_and_not_of_the_kernels() {
    let mut late = Trace::of_rank(1, 2);
    late.collective(0, 0, (1100, 150));
    late.collective(1, MS, (1050, 1200));
    check_job(&[rank(0, 2, 0, &[0, 1]), late]).assert_clean();
}

#[test]
fn profiles_that_begin_at_different_moments_are_matched_by_time() {
    let early = rank(0, 2, 0, &[0, 1, 0, 1, 0, 1]);
    check_job(&[early.clone(), rank(1, 2, 1, &[1, 0, 1, 0, 1, 0])]).assert_clean();
    check_job(&[early, rank(1, 2, 5000, &[1, 0, 1])]).assert_cannot_tell("different collectives");
}

#[test]
fn sends_and_receives_have_no_common_order() {
    let mut job = job(&[&[0], &[0]]);
    job[0].collective(1, -MS, (2 * MS, 100))["Collective name"] = "send".into();
    job[1].collective(1, MS, (2 * MS, 100))["Collective name"] = "recv".into();
    check_job(&job).assert_clean();
}

#[test]
fn groups_are_taken_from_operators_where_kernels_name_none() {
    let mut job = job(&[&[0, 1], &[1, 0]]);
    for event in job.iter_mut().flat_map(|trace| &mut trace.events) {
        event["args"].as_object_mut().unwrap().remove("Process Group Name");
    }
    check_job(&job).assert_cannot_tell("name no group");
    for (trace, groups) in job.iter_mut().zip([["0", "1"], ["1", "0"]]) {
        for (slot, group) in (0..).zip(groups) {
            trace.frame("cpu_op", "record_param_comms", slot * MS - 5, 30)["args"] =
                json!({"Process Group Name": group, "Collective name": "allreduce"});
        }
    }
    check_job(&job).assert_finds(&["group-order"], &[]);
}

#[test]
fn several_files_of_a_rank_are_joined_by_time() {
    let whole = rank(0, 2, 0, &[0, 1, 1, 0, 0, 1]);
    let parts = |last: &[u32]| [rank(1, 2, 3, last), whole.clone(), rank(1, 2, 0, &[0, 1, 1])];
    check_job(&parts(&[0, 0, 1])).assert_clean();
    check_job(&parts(&[0, 1, 0])).assert_finds(&["group-order"], &[]);
}

#[test]
fn merged_file_keeps_its_ranks_apart_though_devices_and_correlations_collide() {
    let mut job = job(&[&[0, 1], &[0, 1], &[1, 0]]);
    job[1].call("cudaFree", 1100, 1200);
    let mut events = Vec::new();
    for trace in job {
        for mut event in trace.events {
            event["args"]["rank"] = trace.rank.into();
            events.push(event);
        }
    }
    let report = check_bytes(json!({"traceEvents": events}).to_string());
    report.assert_finds(&["group-order", "wait-across-groups"], &["on rank 2"]);
    assert_eq!(report.0["findings"][1]["ranks"], json!([1]));
}

#[test]
fn merged_file_with_no_ranks_is_split_by_its_layout() {
    let parts = [0, 1, 2].map(|index| {
        let mut trace = Trace::of_rank(index, 3);
        // The rank that launches last has the kernel that starts first.
        let skew = i64::from(index);
        trace.device = index;
        trace.collective(0, skew, (50 - skew, 5 * MS));
        trace.launch("add_kernel", (10 * MS + skew, 5), (11 * MS - skew, 5));
        if index == 1 {
            trace.call("cudaFree", MS, 4 * MS + 60);
        }
        trace.events
    });
    let check = |events: &[Value]| check_bytes(json!(events).to_string());
    check(&parts.concat()).assert_finds(&["wait-during-collective"], &["all of device 1"]);

    let mut sorted = Vec::new();
    for (index, events) in parts.into_iter().enumerate() {
        for mut event in events {
            event["pid"] = format!("worker {index}").into();
            sorted.push(event);
        }
    }
    sorted.sort_by_key(|event| event["ts"].as_i64());
    check(&sorted).assert_finds(&["wait-during-collective"], &["all of device 1"]);
}

#[test]
fn merged_file_whose_processes_share_a_devices_row_is_never_clean() {
    let events = [rank(0, 2, 0, &[0]).events, rank(1, 2, 5, &[0]).events].concat();
    check_bytes(json!(events).to_string()).assert_cannot_tell("which of the merged processes");
}

#[test]
fn ranks_of_different_jobs_are_not_compared() {
    check_job(&[rank(0, 2, 0, &[0, 1]), rank(1, 4, 0, &[1, 0])]).assert_cannot_tell("different jobs");
}
