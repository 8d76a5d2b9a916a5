//! Files as people really have them, and files that must be refused.

use clearway_trace::check::check;
use serde_json::{Value, json};

use crate::profiler::{MS, Report, Trace, check_bytes, clearway, folder_of, gzip};

fn faulty(operator: &str) -> Trace {
    let mut trace = Trace::new();
    trace.long_kernel(99 * MS, 51 * MS);
    trace.frame("cpu_op", operator, 100 * MS, 51 * MS);
    trace.call("cudaFree", 100 * MS, 50 * MS);
    trace
}

/// All of a result that does not depend on where the files lie.
fn substance(Report(mut report): Report) -> Value {
    report.as_object_mut().unwrap().retain(|name, _| name != "inputs" && name != "warnings");
    report
}

#[track_caller]
fn assert_refused(command: &str, content: impl AsRef<[u8]>, cause: &str) {
    let folder = folder_of([content]);
    let (status, output, errors) = clearway(command, folder.path().join("file-0"), &[]);
    assert_eq!((status, &*output), (2, ""), "{errors}");
    assert!(errors.contains(cause) && errors.contains("file-0"), "{errors:?} lacks {cause:?}");
}

#[test]
fn every_spelling_of_a_trace_gives_the_same_result() {
    let text = faulty("aten::größe").text();
    let expected = substance(check_bytes(&text));
    assert_eq!(expected["waits"][0]["operator"], "aten::größe");
    let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let (first, second) = text.as_bytes().split_at(1000);
    for content in [
        gzip(text.as_bytes()),
        [gzip(first), gzip(second)].concat(),
        gzip(marked.as_bytes()),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        serde_json::from_str::<Value>(&text).unwrap().to_string().into(),
        text.replace('ö', "\\u00f6").into(),
        text.replace("\"dur\": 50000", "\"dur\": 5.0e4").into(),
        // What the profiler itself gets wrong.
        text.replace("\"args\": {}", r#""args": {"GB/s": inf, "desc": , "file": "C:\Users\x",}"#).into(),
        format!("{{\"stackFrames\": \"{}\", {}", "x".repeat(300_000), &text[1..]).into(),
    ] {
        assert_eq!(substance(check_bytes(content)), expected);
    }
}

#[test]
fn whole_numbers_written_with_a_point_mean_the_same_in_a_dump() {
    let dump = r#"{"format": "clearway-hang-dump", "version": 1#, "ranks": [0#], "world_size": 2#,
        "groups": [{"name": "0", "members": [0#, 1#], "rank": 0#, "enqueued": 3#, "completed": 2#}],
        "collectives": [{"group": "0", "rank": 0#, "sequence": 3#, "operation": "all_reduce"}]}"#;
    let [plain, pointed] = ["", ".0"].map(|suffix| substance(check_bytes(dump.replace('#', suffix))));
    assert_eq!(plain["hang"]["edges"][0]["sequence"], 3);
    assert_eq!(plain, pointed);
}

#[test]
fn bare_array_takes_its_rank_from_the_files_name() {
    let trace = faulty("aten::conv");
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("rank-0.txt"), Value::from(trace.events.clone()).to_string()).unwrap();
    assert_eq!(substance(Report::of(folder.path())), substance(trace.check()));
}

#[test]
fn strays_copies_and_links_in_a_folder_change_nothing() {
    let text = Trace::new().text();
    let large_stray = format!("{{\"nodes\": \"{}\"}}", "x".repeat(33 << 20));
    let strays =
        ["", "[rank0]: step 1\n", "{\"lr\": 0.1}", "[]", "\0\0\0", "{\"entries\": [1]}", &large_stray];
    let folder =
        folder_of([text.clone().into(), gzip(text.as_bytes())].into_iter().chain(strays.map(Vec::from)));
    #[cfg(unix)]
    for (target, link) in [(".", "loop"), ("file-0", "again"), ("absent", "dangling")] {
        std::os::unix::fs::symlink(target, folder.path().join(link)).unwrap();
    }
    let report = Report::of(folder.path());
    report.assert_clean();
    report.assert_says("warnings", "not counted again");
    report.assert_says("warnings", "no trace and no dump");
    assert_eq!(substance(report), substance(check_bytes(text)));
}

#[test]
fn trace_cut_at_any_byte_is_read_that_far_and_never_clean() {
    let text = Trace::new().text();
    for content in [text.clone().into_bytes(), gzip(text.as_bytes())] {
        let folder = folder_of([&content]);
        let mut events_before = 0;
        for length in (400..content.len()).step_by(content.len() / 150).chain([content.len() - 1]) {
            std::fs::write(folder.path().join("file-0"), &content[..length]).unwrap();
            let diagnosis = check(&[folder.path()], |_, _| {}).unwrap();
            assert!(
                diagnosis.warnings[0].contains("cut off") && !diagnosis.unknowns.is_empty(),
                "{diagnosis:?}"
            );
            assert!(diagnosis.profiles.unwrap().events >= events_before);
            events_before = diagnosis.profiles.unwrap().events;
        }
        assert_eq!(events_before, Trace::new().events.len() as u64);
    }
    let faulty = faulty("aten::conv").text();
    check_bytes(&faulty[..faulty.rfind(']').unwrap()]).assert_finds(&["free"], &["aten::conv"]);
}

#[test]
fn unescaped_quote_costs_one_event() {
    let mut trace = faulty("aten::conv");
    trace.frame("user_annotation", "QUOTED", 0, 5);
    let report = check_bytes(trace.text().replace("QUOTED", "say \"hello\" twice"));
    report.assert_finds(&["free"], &["aten::conv"]);
    report.assert_says("warnings", "1 of its events are malformed");
    assert_eq!(report.0["profiles"]["events"], trace.events.len() - 1);
}

#[test]
fn random_damage_never_panics() {
    const PIECES: [&str; 10] = ["\"", "{", "}", "[", "]", ",", "\\", "-", "e15", "9999999999999"];
    let mut trace = faulty("aten::conv");
    trace.collective(0, 98 * MS, (99 * MS, 5 * MS));
    let (text, folder) = (trace.text().into_bytes(), folder_of([""]));
    let mut random = fastrand::Rng::with_seed(1);
    let survivors = (0..300).filter(|_| {
        let mut damaged = text.clone();
        for _ in 0..random.usize(1..30) {
            let at = random.usize(..damaged.len() - 8);
            damaged.splice(at..at + random.usize(..8), random.choice(PIECES).unwrap().bytes());
        }
        std::fs::write(folder.path().join("file-0"), damaged).unwrap();
        check(&[folder.path()], |_, _| {}).is_ok()
    });
    assert!(survivors.count() > 250);
}

#[test]
fn wrong_kind_of_file_names_the_command_that_takes_it() {
    let snapshot = include_bytes!("../../../../samples/llama_lora_checkpointed.pickle.gz");
    assert_refused("check", snapshot, "memory snapshot. Pass it to `clearway replay`");
    assert_refused("check", r#"{"version": 1, "format": "clearway-tuning"}"#, "a Clearway tuning file");
    assert_refused("check", "PK\x03\x04", "a zip archive");
    assert_refused("check", "", "empty");
    for (content, kind) in [
        (gzip(Trace::new().text().as_bytes()), "a profiler trace"),
        (br#"{"entries": [], "pg_config": {}}"#.into(), "a flight-recorder dump"),
        (b"\x80\x02}X\x09\0\0\0pg_config}s.".into(), "a flight-recorder dump"),
        (br#"{"collectives": [], "format": "clearway-hang-dump"}"#.into(), "a Clearway hang dump"),
    ] {
        assert_refused("replay", content, &format!("{kind}. Pass it to `clearway check`"));
    }
}

#[test]
fn file_of_another_profiler_is_named_with_the_way_to_get_a_trace() {
    let jax = r#"{"displayTimeUnit":"ns","metadata":{"highres-ticks":true},"traceEvents":[{"ph":"X"}]}"#;
    let rocprof =
        r#"{"traceEvents":[{},{"args":{"name":"CPU HIP API"},"ph":"M","pid":2,"name":"process_name"}]}"#;
    for (content, format) in [
        (Vec::from("NVIDIA Tegra Profiler Report 2025@1"), "an Nsight Systems report"),
        ("NVR\0\x02".into(), "an Nsight Compute report"),
        ("SQLite format 3\0 CREATE TABLE StringIds".into(), "an SQLite export of Nsight Systems"),
        ("SQLite format 3\0 CREATE TABLE rocpd_string".into(), "an SQLite database of rocprof"),
        ("Start (ns),Duration (ns),CorrId\n".into(), "a CSV table of Nsight Systems"),
        (r#"{"rocprofiler-sdk-tool":[]}"#.into(), "a JSON file of rocprofv3"),
        (r#""Kind","Agent_Id","Queue_Id""#.into(), "a CSV table of rocprofv3"),
        (rocprof.into(), "a JSON trace of rocprof"),
        (gzip(jax.as_bytes()), "a trace of JAX's"),
        ("\n\x20\x08\x01\x12\x09/host:CPU".into(), "a profile of JAX"),
    ] {
        let (status, _, errors) = clearway("check", folder_of([b"a log", &content[..]]).path(), &[]);
        assert!(status == 2 && errors.contains(format) && errors.contains("export_chrome_trace"), "{errors}");
        let report = Report::of(folder_of([Trace::new().text().into(), content]).path());
        report.assert_clean();
        report.assert_says("warnings", format);
    }
    faulty("/host:CPU").check().assert_finds(&["free"], &[]);
}

#[test]
fn missing_path_or_folder_of_strays_exits_2() {
    let folder = folder_of(["notes"]);
    for (path, cause) in
        [(folder.path(), "no profiler trace"), (&folder.path().join("absent"), "cannot read")]
    {
        let (status, _, errors) = clearway("check", path, &[]);
        assert!(status == 2 && errors.contains(cause), "{errors}");
    }
}

#[test]
fn input_past_a_limit_is_refused() {
    let start = r#"{"traceEvents": [{"ph": "i"}, {"args": "#;
    assert_refused("check", format!("{start}{}", "[".repeat(100_000)), "nests more than 128");
    assert_refused("check", format!("{start}\"{}", "x".repeat(33 << 20)), "longer than 32 MiB");
    let event = format!(r#"{{"name": "{}"}},"#, "x".repeat(1 << 20));
    let bomb = [gzip(br#"{"traceEvents": ["#), gzip(event.as_bytes()).repeat(1000)];
    assert_refused("check", bomb.concat(), "400 times");
    let threads = (0..70_000).map(|tid| json!({"ph": "X", "cat": "cpu_op", "tid": tid, "ts": 0, "dur": 1}));
    assert_refused("check", Value::from_iter(threads).to_string(), "65536 threads");

    // One such file in a folder is a gap in the evidence.
    let folder = folder_of([Trace::new().text().into(), bomb.concat()]);
    Report::of(folder.path()).assert_cannot_tell("could not be read");
}

#[test]
fn text_from_a_trace_cannot_act_on_the_terminal() {
    let operator = "evil\u{1b}[2J\u{9b}\u{202e}\nVerdict:";
    let folder = folder_of([faulty(operator).text()]);
    for options in [&[][..], &["--json"]] {
        let (_, output, _) = clearway("check", folder.path(), options);
        assert!(output.contains("evil") && !output.contains(['\u{1b}', '\u{9b}', '\u{202e}']), "{output:?}");
        assert!(output.matches("\nVerdict:").count() <= 1);
    }
    assert_eq!(Report::of(folder.path()).0["waits"][0]["operator"], operator);
}

#[test]
fn text_shows_the_finding_its_advice_and_the_verdict() {
    let (status, output, _) = clearway("check", folder_of([faulty("aten::conv").text()]).path(), &[]);
    let parts =
        ["1 free (50.0 ms)", "- [free] cudaFree in aten::conv", "What to do: ", "Verdict: problems found."];
    assert!(status == 1 && parts.iter().all(|part| output.contains(part)), "{output}");
}

#[test]
fn progress_rises_to_the_size_of_all_files() {
    let files = [Trace::new().text(), faulty("aten::conv").text()];
    let mut heard = Vec::new();
    check(&[folder_of(&files).path()], |read_bytes, total_bytes| heard.push((read_bytes, total_bytes)))
        .unwrap();
    let total_bytes = files.concat().len() as u64;
    assert!(heard.is_sorted() && heard.last() == Some(&(total_bytes, total_bytes)), "{heard:?}");
}

#[test]
fn utf16_mark_alone_is_an_empty_file() {
    for command in ["check", "replay"] {
        assert_refused(command, b"\xff\xfe", "empty");
        assert_refused(command, b"\xfe\xff", "empty");
    }
}

#[test]
fn blank_file_or_log_is_not_taken_for_a_trace_that_was_cut_off() {
    for stray in ["\n", "\r\n", "[2026-01-02 10:00", "[1, 2"] {
        Report::of(folder_of([&Trace::new().text(), stray]).path()).assert_clean();
    }
    let cut = "[\n{\"name\": \"aten::";
    Report::of(folder_of([&Trace::new().text(), cut]).path()).assert_cannot_tell("could not be read");
}

#[test]
fn number_in_the_name_of_a_lone_trace_does_not_make_it_part_of_a_job() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("lora_rank_8.json");
    let mut trace = Trace::new();
    std::fs::write(&path, Value::from(trace.events.clone()).to_string()).unwrap();
    Report::of(&path).assert_clean();
    trace.collective(0, 98 * MS, (99 * MS, 5 * MS));
    std::fs::write(&path, Value::from(trace.events).to_string()).unwrap();
    Report::of(&path).assert_cannot_tell("no profile of ranks 0-7");
}

#[cfg(unix)]
#[test]
fn name_of_a_file_cannot_add_a_line_to_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a\nVerdict: clean.");
    std::fs::write(&path, "{").unwrap();
    for (command, path) in [("check", folder.path()), ("replay", &path)] {
        let (status, _, errors) = clearway(command, path, &[]);
        assert_eq!((status, errors.lines().count()), (2, 1), "{errors}");
    }
}
