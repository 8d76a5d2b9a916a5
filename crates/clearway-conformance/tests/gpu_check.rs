//! The `gpu-check` executable, run on the stand-in driver.

use std::process::Command;

use clearway_conformance::CASES;
use clearway_testkit::{BlasRelease, BlasStandIn, DnnStandIn, StandIn};

const FAITHFUL: [(&str, &str); 7] = [
    ("NULLGPU_REAL_MEMORY", "1"),
    ("NULLGPU_ORDERED_WORK", "1"),
    ("NULLGPU_PER_THREAD_STREAMS", "1"),
    ("NULLGPU_CHECKED_ACCESS", "1"),
    ("NULLGPU_REAL_GRAPHS", "1"),
    ("NULLGPU_SHARING", "1"),
    ("NULLGPU_SHARED_QUEUES", "1"),
];

fn gpu_check(settings: &[(&str, &str)], arguments: &[&str]) -> (i32, String) {
    gpu_check_with(&["libcuda.so.1"], settings, arguments)
}

/// The exit status, and all that it printed, on a machine that has these libraries.
fn gpu_check_with(libraries: &[&str], settings: &[(&str, &str)], arguments: &[&str]) -> (i32, String) {
    let (cuda, hip, folder) = (StandIn::new(), StandIn::hip(), tempfile::tempdir().unwrap());
    for name in libraries {
        let (driver, release) = if name.contains("hip") || name.contains("MIOpen") {
            (&hip, BlasRelease::Rocm7)
        } else {
            (&cuda, BlasRelease::Cuda)
        };
        if name.contains("solver") {
            // The stand-in driver has the solver's functions, and they must see its state.
            std::os::unix::fs::symlink(libraries[0], folder.path().join(name)).unwrap();
            continue;
        }
        let blas = name.contains("blas").then(|| BlasStandIn::new(driver, release));
        let dnn = (name.contains("cudnn") || name.contains("MIOpen")).then(|| DnnStandIn::new(driver));
        let file = blas.as_ref().map(BlasStandIn::path).or(dnn.as_ref().map(DnnStandIn::path));
        std::fs::copy(file.unwrap_or(driver.path()), folder.path().join(name)).unwrap();
    }
    let mut command = Command::new(env!("CARGO_BIN_EXE_gpu-check"));
    command.env_clear().env("LD_LIBRARY_PATH", folder.path()).envs(settings.iter().copied());
    let output = command.args(arguments).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn a_conforming_library_passes_and_its_waits_are_reported() {
    let cuda = ["libcuda.so.1", "libcublas.so.13", "libcublasLt.so.13", "libcudnn.so.9", "libcusolver.so.12"];
    let hip =
        ["libamdhip64.so.7", "libhipblas.so.3", "libhipblaslt.so.1", "libMIOpen.so.1", "libhipsolver.so.1"];
    for (vendor, libraries, skipped) in [("--cuda", cuda, 0), ("--hip", hip, 2)] {
        let (status, report) = gpu_check_with(&libraries, &FAITHFUL, &[vendor]);
        assert_eq!(status, 0, "{report}");
        let summary = format!("{} passed, 0 failed, {skipped} skipped", CASES.len() + 9 - skipped);
        assert!(report.contains(&summary), "{report}");
        let probes = report.lines().filter(|line| line.contains("the call"));
        assert_eq!(
            Vec::from_iter(probes.map(|line| line.contains("waits"))),
            [false, true, true],
            "{report}"
        );
        assert_eq!(report.matches("is not blocked").count(), 12, "{report}");
    }
}

#[test]
fn the_newest_hip_library_is_chosen_and_named() {
    let all = ["libcuda.so.1", "libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"];
    for (installed, chosen) in [(&all[..], all[1]), (&all[2..], all[2])] {
        let (status, report) = gpu_check_with(installed, &[], &["--hip", "opening_twice"]);
        assert!(status == 0 && report.contains(&format!("/{chosen}, version 7.1.25424\nhip:0")), "{report}");
    }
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
        ("0", "probe", "hipErrorNoDevice"),
    ] {
        let libraries = ["libcuda.so.1", "libamdhip64.so.7"];
        let (status, report) = gpu_check_with(&libraries, &[("NULLGPU_DEVICES", devices)], &[argument]);
        assert!(status == 2 && report.contains(cause), "{status}: {report}");
    }
}
