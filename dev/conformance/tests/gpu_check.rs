//! The `gpu-check` executable, run on the stand-in driver.

use std::process::Command;

use clearway_conformance::CASES;
use clearway_testkit::{BlasStandIn, BlasVendor, DnnStandIn, StandIn};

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
            (&hip, BlasVendor::Rocm)
        } else {
            (&cuda, BlasVendor::Cuda)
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

/// The label of a case, and what it printed.
#[track_caller]
fn entry<'a>(report: &'a str, name: &str) -> (&'a str, String) {
    let mut lines = report.lines().skip_while(|line| line.split_whitespace().nth(1) != Some(name));
    let label = lines.next().unwrap_or_else(|| panic!("no {name} in {report}"))[..8].trim();
    (label, Vec::from_iter(lines.take_while(|line| line.starts_with(' '))).join("\n"))
}

#[test]
fn a_conforming_library_passes_and_what_hip_does_not_promise_is_skipped() {
    let cuda = ["libcuda.so.1", "libcublas.so.13", "libcublasLt.so.13", "libcudnn.so.9", "libcusolver.so.12"];
    // PyTorch's ROCm wheels have them under these names.
    let hip = ["libamdhip64.so.7", "libhipblas.so", "libhipblaslt.so", "libMIOpen.so", "libhipsolver.so"];
    for (vendor, libraries, skipped) in [("--cuda", cuda, 0), ("--hip", hip, 5)] {
        let (status, report) = gpu_check_with(&libraries, &FAITHFUL, &[vendor, "--no-probes"]);
        assert_eq!(status, 0, "{report}");
        let summary = format!("{} passed, 0 failed, {skipped} skipped", CASES.len() + 6 - skipped);
        assert!(report.contains(&summary), "{report}");
    }
}

/// Runs every probe, and checks what either vendor's stand-in must answer.
fn probe(library: &str, vendor: &str) -> String {
    // Real memory would take a descriptor for each page.
    let (status, report) = gpu_check_with(&[library], &FAITHFUL[1..], &[vendor, "probe_"]);
    assert_eq!(status, 0, "{report}");
    for name in ["probe_mapping_times", "probe_mapping_times_beside_processes_that_map"] {
        let rows = entry(&report, name).1;
        assert!(rows.contains("1000 pages of 2 MiB") && rows.contains("1000 pages of 32 MiB"), "{report}");
        assert_eq!(rows.matches("release").count(), 2, "{report}");
    }
    for (name, valid) in [
        ("capture_beside_nothing", 2),
        ("asking_a_capturing_stream_its_priority", 2),
        ("capture_beside_synchronize", 0),
    ] {
        let fates = entry(&report, &format!("probe_{name}")).1;
        assert_eq!(
            ["stays valid", "INVALIDATED"].map(|fate| fates.matches(fate).count()),
            [valid, 2 - valid],
            "{report}"
        );
    }
    assert_eq!([waits(&report, "create"), waits(&report, "free")], [[false; 2], [true; 2]], "{report}");
    // Of four other threads, NVIDIA's driver blocks the one that launches on the same device.
    let unblocked =
        entry(&report, "probe_free_behind_the_default_stream").1.matches("is not blocked").count();
    assert_eq!(unblocked, if library == "libcuda.so.1" { 3 } else { 4 }, "{report}");
    report
}

/// Whether the call waits behind the default stream, and behind a non-blocking one.
fn waits(report: &str, call: &str) -> [bool; 2] {
    ["the_default", "a_non_blocking"].map(|stream| {
        entry(report, &format!("probe_{call}_behind_{stream}_stream")).1.contains("the call waits")
    })
}

#[test]
fn the_probes_tell_what_cuda_does() {
    let report = probe("libcuda.so.1", "--cuda");
    assert_eq!([waits(&report, "set_access"), waits(&report, "context_event")], [[false; 2]; 2], "{report}");
    assert!(entry(&report, "probe_capture_beside_context_event").1.contains("INVALIDATED"), "{report}");
    assert!(
        !entry(&report, "probe_capture_beside_default_stream_event").1.contains("INVALIDATED"),
        "{report}"
    );
    assert!(
        entry(&report, "probe_context_event_times_beside_a_busy_process").1.contains("over 1 ms"),
        "{report}"
    );
}

#[test]
fn the_probes_see_that_a_hip_map_waits_for_the_default_stream_alone() {
    let report = probe("libamdhip64.so.7", "--hip");
    assert_eq!([waits(&report, "map"), waits(&report, "unmap")], [[true, false], [true; 2]], "{report}");
    assert!(
        entry(&report, "probe_capture_beside_default_stream_event").1.contains("INVALIDATED"),
        "{report}"
    );
    assert_eq!(entry(&report, "probe_context_event_times").0, "skipped");
}

#[test]
fn children_see_only_the_first_two_of_the_chosen_devices() {
    for (chosen, shown) in [(&[][..], "0,1"), (&[("CUDA_VISIBLE_DEVICES", "3,1,2")], "3,1")] {
        let (_, report) = gpu_check(&[chosen, &[("NULLGPU_DEVICES", "4")]].concat(), &["opening_twice"]);
        assert!(report.contains(&format!("CUDA_VISIBLE_DEVICES={shown}\n")), "{report}");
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
