//! `clearway doctor` as a user meets it: on the host, and on stand-in drivers that are sound or faulty.

use std::process::{Command, Output};

use serde_json::{Value, json};

const CLEARWAY: &str = env!("CARGO_BIN_EXE_clearway");
const NULLGPU: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../nullgpu/run");
const MIB: u64 = 1 << 20;
const SEGMENT_ADVICE: &str = "set CLEARWAY_MEMORY_MODE=segment";

type Variables<'a> = &'a [(&'a str, &'a str)];

fn doctor(mut command: Command, variables: Variables) -> Command {
    for (name, _) in std::env::vars_os() {
        if ["CLEARWAY_", "NULLGPU_", "PYTORCH_", "CUBLAS", "HIPBLAS", "ROCBLAS"]
            .iter()
            .any(|ours| name.to_string_lossy().starts_with(ours))
        {
            command.env_remove(name);
        }
    }
    command.arg("doctor").envs(variables.iter().copied());
    command
}

fn on_host(variables: Variables) -> Command {
    doctor(Command::new(CLEARWAY), &[&[("CLEARWAY_BACKEND", "host")], variables].concat())
}

/// On one device of a stand-in that holds real bytes and checks each access.
fn on(vendor: &str, variables: Variables) -> Command {
    let faithful = [
        ("CLEARWAY_BACKEND", vendor),
        ("NULLGPU_VENDOR", vendor),
        ("NULLGPU_DEVICES", "1"),
        ("NULLGPU_REAL_MEMORY", "1"),
        ("NULLGPU_ORDERED_WORK", "1"),
        ("NULLGPU_CHECKED_ACCESS", "1"),
    ];
    let mut command = Command::new(NULLGPU);
    command.arg(CLEARWAY);
    doctor(command, &[&faithful, variables].concat())
}

/// The stand-ins report each misuse on standard error, so that must be empty.
#[track_caller]
fn text_of(mut command: Command, expected_status: i32) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let text = String::from_utf8(stdout).unwrap();
    assert_eq!((status.code(), &*String::from_utf8_lossy(&stderr)), (Some(expected_status), ""), "{text}");
    text
}

#[track_caller]
fn json_of(mut command: Command, expected_status: i32) -> Value {
    command.arg("--json");
    serde_json::from_str(&text_of(command, expected_status)).unwrap()
}

#[track_caller]
fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    list.as_array().unwrap().iter().find(|item| item["name"] == name).expect(name)
}

/// The mode of each self-test of a device, and whether it passed.
fn outcomes(device: &Value) -> Vec<(&str, bool)> {
    let tests = device["self_tests"].as_array().unwrap();
    tests.iter().map(|test| (test["memory_mode"].as_str().unwrap(), test["passed"] == true)).collect()
}

#[track_caller]
fn only_problem<'a>(report: &'a Value, parts: &[&str]) -> &'a str {
    let [problem] = &report["problems"].as_array().unwrap()[..] else { panic!("{report:#}") };
    let problem = problem.as_str().unwrap();
    assert!(parts.iter().all(|part| problem.contains(part)), "{problem:?} lacks one of {parts:?}");
    problem
}

#[test]
fn json_of_a_sound_device_has_exactly_the_documented_fields() {
    let report = json_of(on_host(&[("CLEARWAY_HOST_CAPACITY", "1GiB"), ("CLEARWAY_HOST_SEED", "1")]), 0);
    let device = &report["devices"][0];
    let pages_moved = device["self_tests"][0]["pages_moved"].as_u64().unwrap();
    assert!(pages_moved >= 2 && device["model"].is_string(), "{device}");
    let expected = json!({
        "schema": 1, "version": env!("CARGO_PKG_VERSION"), "backend": "host", "problems": [],
        "backends": [report["backends"][0], report["backends"][1], {"name": "host", "device_count": 1}],
        "settings": report["settings"],
        "devices": [{
            "name": "host:0", "model": device["model"], "memory_mode": "mapped",
            "memory": {"total_bytes": 1024 * MIB, "free_bytes": 1024 * MIB, "outside_bytes": 0},
            "blas_workspace": {"bytes": 8_519_680, "source": "default"},
            "self_tests": [{"memory_mode": "mapped", "passed": true, "verified_bytes": 184 * MIB,
                            "pages_moved": pages_moved, "released_bytes": 56 * MIB}],
        }],
    });
    assert_eq!(report, expected);
}

#[test]
fn each_setting_says_where_it_came_from() {
    let report = json_of(on_host(&[("CLEARWAY_MEMORY_LIMIT", "2MiB")]), 0);
    let [limit, mode] = ["CLEARWAY_MEMORY_LIMIT", "CLEARWAY_MEMORY_MODE"].map(|name| {
        let setting = named(&report["settings"], name);
        json!([setting["value"], setting["source"]])
    });
    assert_eq!((limit, mode), (json!(["2 MiB", "environment"]), json!(["auto", "default"])));
}

#[test]
fn no_setting_makes_a_sound_device_fail() {
    for variable in [
        ("CLEARWAY_NO_CACHING", "1"),
        ("CLEARWAY_DETERMINISTIC", "1"),
        ("CLEARWAY_KEEP_FREE", "1024TiB"),
        ("CLEARWAY_OOM_WAIT", "0"),
        ("CLEARWAY_CONTEXT_EVENTS", "0"),
        ("CLEARWAY_HOST_QUEUES", "1"),
        ("CLEARWAY_HOST_CAPACITY", "40MiB"),
    ] {
        let report = json_of(on_host(&[variable]), 0);
        assert_eq!(report["devices"][0]["self_tests"][0]["passed"], true, "{variable:?}");
    }
}

#[test]
fn sound_cuda_passes_on_every_device_with_pages_moving() {
    let report = json_of(on("cuda", &[("NULLGPU_DEVICES", "2"), ("CLEARWAY_BACKEND", "")]), 0);
    let cuda = named(&report["backends"], "cuda");
    assert_eq!((&report["backend"], &cuda["device_count"]), (&json!("cuda"), &json!(2)));
    assert!(cuda["library"]["path"].as_str().unwrap().ends_with("libcuda.so.1"), "{cuda}");
    assert!(cuda["library"]["version"].as_str().unwrap().contains('.'), "{cuda}");
    for device in ["cuda:0", "cuda:1"].map(|name| named(&report["devices"], name)) {
        assert_eq!(outcomes(device), [("mapped", true)]);
        assert!(device["self_tests"][0]["pages_moved"].as_u64().unwrap() >= 2, "{device}");
    }
}

#[test]
fn sound_hip_passes_in_segment_mode_by_default_and_in_mapped_mode_on_request() {
    for (setting, mode) in [("auto", "segment"), ("mapped", "mapped")] {
        let report = json_of(on("hip", &[("CLEARWAY_MEMORY_MODE", setting)]), 0);
        let library = &named(&report["backends"], "hip")["library"];
        assert!(library["path"].as_str().unwrap().contains("libamdhip64"), "{library}");
        assert_eq!(outcomes(named(&report["devices"], "hip:0")), [(mode, true)]);
    }
}

#[test]
fn faulty_mapping_is_found_and_the_advised_setting_cures_it() {
    for (fault, symptom) in [
        ("NULLGPU_DAMAGING_UNMAP", "after a trim next to live data"),
        ("NULLGPU_BLANK_REMAP", "what their pages held before they moved"),
    ] {
        let report = json_of(on("cuda", &[(fault, "1")]), 1);
        assert_eq!(outcomes(&report["devices"][0]), [("mapped", false), ("segment", true)]);
        only_problem(&report, &["cuda:0", symptom, "reads 0x0", SEGMENT_ADVICE]);

        let cured = json_of(on("cuda", &[(fault, "1"), ("CLEARWAY_MEMORY_MODE", "segment")]), 0);
        assert_eq!(outcomes(&cured["devices"][0]), [("segment", true)]);
    }
}

#[test]
fn hip_device_that_fell_back_from_mapped_mode_is_a_problem() {
    for fault in ["NULLGPU_DAMAGING_UNMAP", "NULLGPU_BLANK_REMAP"] {
        let report = json_of(on("hip", &[(fault, "1"), ("CLEARWAY_MEMORY_MODE", "mapped")]), 1);
        let device = &report["devices"][0];
        assert_eq!(outcomes(device), [("segment", true)]);
        let cause = device["mapping_fault"].as_str().unwrap().trim_end_matches('.');
        only_problem(&report, &["hip:0 fell back", cause, SEGMENT_ADVICE]);
    }
}

#[test]
fn segment_mode_is_not_advised_where_it_fails_too() {
    for (variable, cause) in
        [(("NULLGPU_REAL_MEMORY", "0"), "in new memory"), (("NULLGPU_MEMORY_MIB", "16"), "out of memory")]
    {
        let report = json_of(on("cuda", &[variable]), 1);
        assert_eq!(outcomes(&report["devices"][0]), [("mapped", false), ("segment", false)]);
        assert!(!only_problem(&report, &["cuda:0", cause]).contains(SEGMENT_ADVICE));
    }
}

#[test]
fn backend_that_cannot_load_is_a_problem_only_if_it_was_asked_for() {
    let broken = ("NULLGPU_HIDE", "cuInit");
    let report = json_of(on("cuda", &[broken, ("CLEARWAY_BACKEND", "host")]), 0);
    let cause = named(&report["backends"], "cuda")["unavailable"].as_str().unwrap();
    assert!(cause.contains("cuInit"), "{cause}");

    let report = json_of(on("cuda", &[broken]), 1);
    only_problem(&report, &["cuInit", "CLEARWAY_BACKEND"]);
    assert_eq!((report.get("backend"), &report["devices"]), (None, &json!([])));
}

#[test]
fn text_shows_the_backend_the_settings_each_test_and_the_advice() {
    let sound = text_of(on_host(&[]), 0);
    assert!(sound.ends_with("\nNo problems found.\n") && sound.contains("pages moved"), "{sound}");

    let faulty = text_of(on("cuda", &[("NULLGPU_DAMAGING_UNMAP", "1")]), 1);
    let words = faulty.split_whitespace().collect::<Vec<_>>().join(" ");
    for part in [
        "cuda 1 device, /",
        "(in force) hip",
        "CLEARWAY_BACKEND cuda (environment)",
        "FAILED in mapped mode Self-test passed in segment mode",
        SEGMENT_ADVICE,
    ] {
        assert!(words.contains(part), "{part:?} is not in {faulty}");
    }
}

#[test]
fn bad_setting_or_usage_exits_2_and_names_it() {
    let mut misused = on_host(&[]);
    misused.arg("--cure");
    for (mut command, name) in
        [(on_host(&[("CLEARWAY_OOM_WAIT", "soon")]), "CLEARWAY_OOM_WAIT"), (misused, "--cure")]
    {
        let Output { status, stdout, stderr } = command.output().unwrap();
        assert_eq!((status.code(), &stdout[..]), (Some(2), &b""[..]));
        assert!(String::from_utf8_lossy(&stderr).contains(name));
    }
}

#[test]
fn blas_workspace_is_shown_with_its_source_and_its_warnings() {
    let workspace = |command| json_of(command, 0)["devices"][0]["blas_workspace"].clone();
    assert_eq!(workspace(on("cuda", &[])), json!({"bytes": 32 * MIB, "source": "default"}));
    let both = [("HIPBLAS_WORKSPACE_CONFIG", ":4096:2:16:8"), ("ROCBLAS_WORKSPACE_CONFIG", ":16:8")];
    assert_eq!(
        workspace(on("hip", &both)),
        json!({"bytes": 8_519_680, "source": "HIPBLAS_WORKSPACE_CONFIG"})
    );
    let text = text_of(on_host(&[("CUBLAS_WORKSPACE_CONFIG", "junk")]), 0);
    assert!(
        text.contains("of workspace per stream (default)\n  Warning    CUBLAS_WORKSPACE_CONFIG is \"junk\""),
        "{text}"
    );
}

#[test]
fn a_gpu_whose_driver_does_not_start_is_an_error_and_only_a_machine_with_none_gets_the_host() {
    for vendor in ["cuda", "hip"] {
        let with = |variable, value| on(vendor, &[("CLEARWAY_BACKEND", "auto"), (variable, value)]);
        for status in ["802", "803", "999"] {
            only_problem(
                &json_of(with("NULLGPU_INIT_STATUS", status), 1),
                &[status, "CLEARWAY_BACKEND=host"],
            );
        }
        assert!(text_of(with("NULLGPU_DEVICES", "0"), 0).contains("host:0"));
    }
}
