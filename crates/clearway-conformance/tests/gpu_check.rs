//! The `gpu-check` executable, run on the stand-in driver.

use std::process::Command;

use clearway_conformance::CASES;
use clearway_testkit::StandIn;

const FAITHFUL: [(&str, &str); 3] =
    [("NULLGPU_REAL_MEMORY", "1"), ("NULLGPU_ORDERED_WORK", "1"), ("NULLGPU_PER_THREAD_STREAMS", "1")];

/// The exit status, and all that it printed.
fn gpu_check(settings: &[(&str, &str)], arguments: &[&str]) -> (i32, String) {
    let (stand_in, folder) = (StandIn::new(), tempfile::tempdir().unwrap());
    std::os::unix::fs::symlink(stand_in.path(), folder.path().join("libcuda.so.1")).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_gpu-check"));
    command.env_clear().env("LD_LIBRARY_PATH", folder.path()).envs(settings.iter().copied());
    let output = command.args(arguments).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn a_conforming_driver_passes_and_its_waits_are_reported() {
    let (status, report) = gpu_check(&FAITHFUL, &[]);
    assert_eq!(status, 0, "{report}");
    assert!(report.contains(&format!("{} passed, 0 failed, 0 skipped", CASES.len() + 3)), "{report}");
    let waits: Vec<bool> =
        report.lines().filter(|line| line.contains("the call")).map(|line| line.contains("waits")).collect();
    assert_eq!(waits, [false, true, true], "{report}");
    assert_eq!(report.matches("is not blocked").count(), 12, "{report}");
}

#[test]
fn a_broken_promise_fails_the_run_but_not_the_later_cases() {
    // With no real memory, bytes do not survive.
    let (status, report) = gpu_check(&[], &["bytes_survive", "pinned_memory_is_page_aligned"]);
    assert_eq!(status, 1, "{report}");
    assert!(report.contains("FAILED  bytes_survive") && report.contains("1 passed, 1 failed"), "{report}");
}

#[test]
fn a_case_that_needs_a_second_device_is_skipped_and_says_so() {
    let (status, report) = gpu_check(&[("NULLGPU_DEVICES", "1")], &["a_peer_copy"]);
    assert_eq!(status, 0, "{report}");
    assert!(
        report.contains("needs TwoDevices") && report.contains("0 passed, 0 failed, 1 skipped"),
        "{report}"
    );
}

#[test]
fn bad_usage_or_no_device_gives_status_2() {
    for (devices, argument, cause) in [
        ("2", "--fast", "no option --fast"),
        ("2", "nonsense", "no case or probe"),
        ("0", "probe", "NO_DEVICE"),
    ] {
        let (status, report) = gpu_check(&[("NULLGPU_DEVICES", devices)], &[argument]);
        assert!(status == 2 && report.contains(cause), "{status}: {report}");
    }
}
