//! The verdicts on sample hangs, and on dumps that say too little or claim too much.

use serde_json::{Value, json};

use crate::profiler::{Report, Trace, clearway, folder_of};

fn check_rank_0(dump: &Value) -> Report {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("rank-0"), dump.to_string()).unwrap();
    Report::of(folder.path())
}

fn finished_all_reduce(group: u32) -> Value {
    json!({"process_group": [group.to_string(), ""], "collective_seq_id": 1,
           "profiling_name": "nccl:all_reduce", "state": "completed"})
}

fn sample(name: &str) -> Report {
    Report::of(format!("{}/tests/inputs/hangs/{name}", env!("CARGO_MANIFEST_DIR")))
}

#[test]
fn rank_that_all_wait_for_and_that_wrote_no_dump_is_the_probable_root() {
    let report = sample("culprit-wrote-no-dump");
    report.assert_finds(&["silent-rank"], &["Rank 5 wrote no dump", "probable root", "train.py:41"]);
    assert_eq!(report.0["suspect_ranks"], json!([5]));
}

#[test]
fn ranks_that_are_all_in_one_collective_are_sent_to_the_network_and_the_devices() {
    let report = sample("all-ranks-waiting");
    report.assert_finds(&["collective-stalled"], &["All 4 ranks are in all_reduce 5", "has not ended"]);
    report.assert_says("findings", "NCCL_DEBUG=INFO");
    assert_eq!(report.0["suspect_ranks"], json!([]));
}

#[test]
fn entries_that_were_retired_at_issue_are_not_stuck() {
    let report = sample("healthy-retired-at-issue");
    report.assert_clean();
    report.assert_says("notes", "cannot see an operation end");
}

#[test]
fn watchdog_log_alone_names_the_rank_that_is_behind() {
    let report = sample("watchdog.log");
    report.assert_finds(&["never-arrived"], &["Rank 2 is one collective behind"]);
    assert_eq!(
        (&report.0["suspect_ranks"], &report.0["inputs"][0]["kind"]),
        (&json!([2]), &json!("watchdog-log"))
    );
}

#[test]
fn trace_alone_gets_no_word_about_logs() {
    assert!(!Trace::new().check().0.to_string().contains("watchdog"));
}

#[test]
fn log_without_the_watchdog_is_refused_as_a_log() {
    let folder = folder_of(["[rank0]: step 1\n"]);
    let (status, _, errors) = clearway("check", folder.path().join("file-0"), &[]);
    assert!(status == 2 && errors.contains("seems to be a log"), "{errors}");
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
