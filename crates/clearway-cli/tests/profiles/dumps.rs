//! Dumps that say too little for a verdict, or claim too much to be joined.

use serde_json::{Value, json};

use crate::rig::{Report, clearway, folder_of};

fn check_rank_0(dump: &Value) -> Report {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("rank-0"), dump.to_string()).unwrap();
    Report::of(folder.path())
}

fn finished_all_reduce(group: u32) -> Value {
    json!({"process_group": [group.to_string(), ""], "collective_seq_id": 1,
           "profiling_name": "nccl:all_reduce", "state": "completed"})
}

#[test]
fn dump_written_on_a_timeout_is_never_clean() {
    let dump = json!({"format": "clearway-hang-dump", "version": 1, "reason": "a timeout", "world_size": 1,
        "groups": [{"name": "0", "members": [0], "rank": 0, "enqueued": 1, "completed": 1}]});
    check_rank_0(&dump).assert_cannot_tell("a timeout");
}

#[test]
fn one_dump_is_clean_only_if_it_says_that_the_job_has_one_rank() {
    let dump = |ranks| json!({"pg_config": {"0": {"ranks": ranks}}, "entries": [finished_all_reduce(0)]});
    check_rank_0(&dump("[]")).assert_cannot_tell("how many ranks");
    check_rank_0(&dump("[0]")).assert_clean();
}

#[test]
fn small_dump_that_claims_millions_of_members_is_not_joined() {
    let mut config = json!({"last": {"ranks": "[0, 1000000]"}});
    (0..5).for_each(|group| config[group.to_string()] = json!({"ranks": "[]"}));
    let dump = json!({"pg_config": config, "entries": Vec::from_iter((0..5).map(finished_all_reduce))});
    let report = check_rank_0(&dump);
    assert!(report.0.get("hang").is_none());
    report.assert_cannot_tell("past the limit");
}

#[test]
fn dump_with_too_many_ranks_waits_or_groups_is_refused() {
    let own = |ranks: u32, waits| {
        json!({"format": "clearway-hang-dump", "version": 1,
               "ranks": Vec::from_iter(0..ranks), "waits": vec![json!({}); waits]})
    };
    for (dump, cause) in [
        (own(1025, 1), "1025 ranks"),
        (own(1, 4097), "4097 waits"),
        (json!({"entries": Vec::from_iter((0..16_385).map(finished_all_reduce))}), "16385 groups"),
    ] {
        let (status, _, errors) = clearway("check", folder_of([dump.to_string()]).path(), &[]);
        assert!(status == 2 && errors.contains(cause), "{cause}: {errors}");
    }
}
