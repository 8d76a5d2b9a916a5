//! `clearway replay` as a user or a script meets it: output, messages and exit statuses.

#[path = "../../clearway-trace/tests/support/mod.rs"]
mod support;

use std::path::Path;
use std::process::{Command, Output};

use serde_json::{Value, json};
use support::{MIB, event, gzip, pickle, segment, snapshot, two_devices};
use tempfile::NamedTempFile;

fn clearway() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_clearway"));
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("CLEARWAY_")) {
        command.env_remove(name);
    }
    command
}

fn replay(file: impl AsRef<Path>) -> Command {
    let mut command = clearway();
    command.arg("replay").arg(file.as_ref());
    command
}

fn file_with(content: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, content).unwrap();
    file
}

#[track_caller]
fn stdout_of(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert_eq!((status.code(), &*String::from_utf8_lossy(&stderr)), (Some(0), ""));
    String::from_utf8(stdout).unwrap()
}

#[track_caller]
fn json_of(command: &mut Command) -> Value {
    serde_json::from_str(&stdout_of(command.arg("--json"))).unwrap()
}

#[track_caller]
fn assert_exits_2(command: &mut Command, expected: &[&str]) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let message = String::from_utf8_lossy(&stderr);
    assert_eq!((status.code(), &stdout[..]), (Some(2), &b""[..]), "{message}");
    assert!(expected.iter().all(|part| message.contains(part)), "{message:?} lacks one of {expected:?}");
}

fn clearway_peak(report: &Value, index: usize) -> u64 {
    report["devices"][index]["policies"]["clearway"]["peak_reserved_bytes"].as_u64().unwrap()
}

#[test]
fn json_has_exactly_the_documented_fields() {
    let report = json_of(&mut replay(file_with(&gzip(&pickle(&two_devices()))).path()));
    let (first, second) = (clearway_peak(&report, 0), clearway_peak(&report, 1));
    assert!(first >= 5 * MIB && (3000..first).contains(&second), "{report}");
    let expected = json!({"schema": 1, "devices": [
        {"device": 0, "history": "complete", "peak_requested_bytes": 5 * MIB,
         "recorded_peak_reserved_bytes": 22 * MIB, "policies": {"clearway": {"peak_reserved_bytes": first}}},
        {"device": 2, "history": "none", "peak_requested_bytes": 3000,
         "recorded_peak_reserved_bytes": 2 * MIB, "policies": {"clearway": {"peak_reserved_bytes": second}}},
    ]});
    assert_eq!(report, expected);
}

#[test]
fn table_of_the_sample_shows_the_three_figures_and_no_caveat() {
    let sample =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../samples/llama_lora_checkpointed.pickle.gz");
    let table = stdout_of(&mut replay(&sample));
    let row = table.lines().find(|line| line.contains("complete")).unwrap();
    let row = row.split_whitespace().collect::<Vec<_>>().join(" ");
    let reserved_gib = clearway_peak(&json_of(&mut replay(&sample)), 0) as f64 / (1024 * MIB) as f64;
    assert!(
        row.contains(&format!("0 complete 38.54 GiB 74.97 GiB (1.95x) {reserved_gib:.2} GiB (")),
        "{row}"
    );
    assert!(table.ends_with("┘\n"), "{table}");
}

#[test]
fn table_warns_where_the_history_is_not_complete() {
    let segments = [segment(0, 0, 2 * MIB, 0, &[]), segment(1, 0, 2 * MIB, 0, &[])];
    let file = file_with(&pickle(&snapshot(&segments, &[&[event("free_completed", 0, 8, 0)]])));
    let table = stdout_of(&mut replay(&file));
    assert!(table.contains("\npartial: ") && table.contains("\nnone: "), "{table}");
    assert!(!table.contains("inf") && !table.contains("NaN"), "{table}");
}

#[test]
fn table_warns_where_pytorch_gave_memory_back() {
    let table = stdout_of(&mut replay(file_with(&pickle(&two_devices())).path()));
    assert!(table.contains("PyTorch gave memory back"), "{table}");
}

#[test]
fn snapshot_of_a_process_that_used_no_gpu_says_so() {
    let file = file_with(&pickle(&snapshot(&[], &[&[]])));
    assert!(stdout_of(&mut replay(&file)).contains("no segments and no events"));
    assert_eq!(json_of(&mut replay(&file)), json!({"schema": 1, "devices": []}));
}

#[test]
fn bad_file_exits_2_with_its_name_and_the_cause() {
    let good = pickle(&two_devices());
    let huge = snapshot(&[segment(3, 0, 1 << 60, 0, &[1 << 59])], &[]);
    for (content, cause) in [
        (&good[..good.len() / 2], "truncated"),
        (&gzip(&good)[..100], "truncated"),
        (&pickle(&snapshot(&[], &[&[event("alloc", 512, 8, 0)]])), "device 0 is inconsistent"),
        (b"{\"traceEvents\": []}", "not a PyTorch memory snapshot"),
        (&pickle(&json!({"entries": []})), "not a PyTorch memory snapshot"),
        (b"\x80\x02cos\ngetpid\n)R.", "global \"os.getpid\""),
        (&pickle(&huge), "cannot replay device 3"),
    ] {
        let file = file_with(content);
        assert_exits_2(replay(&file).arg("--json"), &[file.path().to_str().unwrap(), cause]);
    }
}

#[test]
fn path_that_is_no_file_exits_2_with_its_name() {
    let folder = tempfile::tempdir().unwrap();
    for path in [folder.path(), &folder.path().join("absent.pickle")] {
        assert_exits_2(&mut replay(path), &[path.to_str().unwrap(), "cannot read the file"]);
    }
}

#[test]
fn bad_setting_exits_2_and_names_the_variable() {
    let file = file_with(&pickle(&two_devices()));
    assert_exits_2(replay(&file).env("CLEARWAY_MEMORY_MODE", "sideways"), &["CLEARWAY_MEMORY_MODE"]);
}

#[test]
fn bad_usage_exits_2_and_help_exits_0() {
    for args in [&[][..], &["replay"], &["replay", "a", "--unknown"], &["unknown"]] {
        assert_exits_2(clearway().args(args), &["Usage: clearway"]);
    }
    assert!(stdout_of(clearway().args(["replay", "--help"])).contains("--json"));
    assert!(stdout_of(clearway().arg("--version")).contains(env!("CARGO_PKG_VERSION")));
}

#[test]
fn closed_output_changes_no_exit_status() {
    let file = file_with(&pickle(&two_devices()));
    for (mut command, expected) in [(replay(&file), 0), (replay("--help"), 0), (replay("absent.pickle"), 2)] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let status = command.stdout(writer.try_clone().unwrap()).stderr(writer).status().unwrap();
        assert_eq!(status.code(), Some(expected));
    }
}

#[test]
#[cfg(target_os = "linux")]
fn output_that_cannot_be_stored_exits_2() {
    let file = file_with(&pickle(&two_devices()));
    let full_disk = std::fs::File::options().write(true).open("/dev/full").unwrap();
    assert_exits_2(replay(&file).stdout(full_disk), &["cannot write the output"]);
}
