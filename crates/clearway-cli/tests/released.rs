//! Files that a release wrote are read whole by every later one. They are never written again: a release that
//! changes a format adds a folder.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

/// What the command prints with `--json`, run among the files of 0.1.0. It must warn of nothing.
#[track_caller]
fn report(args: &[&str], status: i32) -> Value {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released/0.1.0");
    let mut command = Command::new(env!("CARGO_BIN_EXE_clearway"));
    let output = command.current_dir(folder).args(args).arg("--json").output().unwrap();
    assert_eq!((output.status.code(), &*String::from_utf8_lossy(&output.stderr)), (Some(status), ""));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// One field of each element of an array.
fn each(array: &Value, field: &str) -> Value {
    array.as_array().unwrap().iter().map(|element| element[field].clone()).collect()
}

#[test]
fn a_released_snapshot_gives_all_its_requests_and_its_peaks() {
    let report = report(&["replay", "snapshot.pickle"], 0);
    assert_eq!(report["recorded_with"], "clearway");
    for (field, stated) in [
        ("history", json!("complete")),
        ("events", json!(40)),
        ("requests", json!(20)),
        ("peak_requested_bytes", json!(12_878_588)),
        ("recorded_peak_reserved_bytes", json!(37_748_736)),
    ] {
        assert_eq!(each(&report["devices"], field), json!([stated]), "{field}");
    }
    let sites = ["workspace", "buffer", "tuning", "graph"].map(|category| format!("<category> {category}"));
    assert_eq!(each(&report["devices"][0]["largest_at_peak"], "site"), json!(sites));
}

#[test]
fn a_released_tuning_file_gives_its_entry_with_every_field() {
    let report = report(&["tune", "list", "--file", "tuning.jsonl"], 0);
    assert_eq!([&report["damaged"], &report["newer"]], [0, 0]);
    assert_eq!(each(&report["entries"], "choice"), json!(["im2col"]));
    let written: Value = serde_json::from_str(include_str!("released/0.1.0/tuning.jsonl")).unwrap();
    for (field, value) in written.as_object().unwrap() {
        assert_eq!(&report["entries"][0][field], value, "{field}");
    }
}

#[test]
fn released_hang_dumps_give_their_cycle_with_its_lines_and_collectives() {
    let report = report(&["check", "hang"], 1);
    assert_eq!(each(&report["inputs"], "kind"), json!(["hang-dump", "hang-dump"]));
    assert_eq!([&report["warnings"], &report["unknowns"]], [&json!([]); 2]);
    assert_eq!(each(&report["findings"], "kind"), json!(["cycle"]));
    assert_eq!(report["suspect_ranks"], json!([0, 1]));
    let cycle = &report["hang"]["roots"][0]["cycle"];
    assert_eq!(each(cycle, "operation"), json!(["all_reduce 1 of group 1", "broadcast 1 of group 2"]));
    let sites = json!(["job/train.py:7 in <module>", "job/train.py:8 in <module>"]);
    assert_eq!(each(&each(cycle, "host_wait"), "site"), sites);
}
