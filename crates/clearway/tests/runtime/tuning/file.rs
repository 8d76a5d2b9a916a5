//! Results that outlast their process.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use clearway::tune::File;

use super::*;
use crate::rig::{blank, refusal};

fn start(path: &Path) -> Stream {
    on_host(|builder| builder.tuning_file(Some(path.to_owned()))).device(0).new_stream().unwrap()
}

fn folder() -> (tempfile::TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("new folder/tuning.jsonl");
    (folder, path)
}

/// It has one candidate that works, so its search is short.
fn job(key: impl ToString) -> Job {
    Job::new(key, [way("fails", 0, |_| Err(Error::Unsupported(String::new()))), way("works", 0, |_| Ok(()))])
}

fn keys(path: &Path) -> Vec<String> {
    File::new(path).read().unwrap().entries.into_iter().map(|entry| entry.key).collect()
}

#[test]
fn a_restart_makes_no_trial_unless_the_library_or_the_candidates_have_changed() {
    let (_folder, path) = folder();
    assert_eq!(tuned(&start(&path), &job(1)), by(Source::Search, "works"));
    let (stream, again) = (start(&path), job(1));
    assert_eq!((tuned(&stream, &again), again.runs()), (by(Source::Stored, "works"), vec![0, 0]));

    let more = Job::new(1, job(1).ways.into_iter().chain([slow("new", 0)]));
    for changed in [Job { library: "2.0", ..job(1) }, more] {
        let stream = start(&path);
        assert_eq!((tuned(&stream, &changed).1, stream.device().tuning_stats().ignored), (Source::Search, 1));
        assert_eq!(tuned(&start(&path), &changed).1, Source::Stored);
    }
    assert_eq!(tuned(&start(&path), &job(1)).1, Source::Stored, "versions share a file");
}

#[test]
fn with_no_time_to_search_stored_results_are_still_used() {
    let (_folder, path) = folder();
    tuned(&start(&path), &job(1));
    let [stream] =
        on_host(|builder| builder.tuning_file(Some(path.clone())).tuning_time(Duration::ZERO)).streams();
    assert_eq!([1, 2].map(|key| tuned(&stream, &job(key)).1), [Source::Stored, Source::Provisional]);
}

#[test]
fn a_running_process_sees_what_others_add_even_after_a_rewrite() {
    let (_folder, path) = folder();
    let (reader, writer) = (start(&path), start(&path));
    for key in 0..6 {
        if key == 3 {
            File::new(&path).retain(|_| false).unwrap();
            (10..20).for_each(|other| drop(tuned(&writer, &job(other))));
        }
        tuned(&writer, &job(key));
        assert_eq!(tuned(&reader, &job(key)).1, Source::Stored);
    }
    assert_eq!((tuned(&reader, &job(10)).1, reader.device().tuning_stats().ignored), (Source::Stored, 0));
}

#[test]
fn a_result_that_arrives_during_a_rewrite_is_kept() {
    let (_folder, path) = folder();
    let writer = start(&path);
    tuned(&writer, &job(1));
    // The writer gives up on the lock, which the rewrite holds.
    File::new(&path).retain(|_| tuned(&writer, &job(2)).1 != Source::Search).unwrap();
    assert_eq!(keys(&path), ["2"]);
}

#[test]
fn a_result_from_a_device_that_was_short_of_memory_is_not_forced_on_one_with_room() {
    let (_folder, path) = folder();
    let job = Job::new(1, [slow("lean", 0), fast("large", 900 * MIB)]);
    let crowded = |expected| {
        let stream = start(&path);
        let _held = blank(&stream, 16 * GIB - 512 * MIB);
        assert_eq!(tuned(&stream, &job), expected);
    };
    crowded(by(Source::Search, "lean"));
    crowded(by(Source::Stored, "lean"));
    assert_eq!(tuned(&start(&path), &job), by(Source::Search, "large"));
    crowded(by(Source::Search, "lean"));
}

#[test]
fn a_trial_that_ran_out_of_memory_midway_gets_another_chance_where_there_is_room() {
    let (_folder, path) = folder();
    // Like a padded product, it needs the stream's workspace as well as what it declares.
    let copies = way("copies", 200 * MIB, |stream| {
        // SAFETY: it is never read.
        unsafe { stream.uninit::<u8>(400 * MIB as usize) }.map(drop)
    });
    let (job, crowded) = (Job::new(1, [slow("lean", 0), copies.workspace(400 * MIB)]), start(&path));
    let _held = blank(&crowded, 16 * GIB - 512 * MIB);
    assert_eq!(tuned(&crowded, &job), by(Source::Search, "lean"));
    assert_eq!(tuned(&start(&path), &job), by(Source::Search, "copies"));
}

#[test]
fn a_candidate_that_a_strict_runtime_refused_is_not_lost_to_later_processes() {
    let (_folder, path) = folder();
    let library = way("library", 0, |stream| stream.device().interop().may_wait("compile", || ()));
    let job = Job::new(1, [slow("first", 0), library]);
    let [strict] = on_host(|builder| builder.tuning_file(Some(path.clone())).strict(true)).streams();
    assert_eq!(tuned(&strict, &job), by(Source::Search, "first"));
    assert_eq!(keys(&path), [""; 0]);
}

#[test]
fn a_file_cut_or_damaged_at_any_byte_loses_only_the_entry_there() {
    let (_folder, path) = folder();
    let stream = start(&path);
    (0..3).for_each(|key| drop(tuned(&stream, &job(key))));
    let (file, whole) = (File::new(&path), fs::read(&path).unwrap());
    let entries = file.read().unwrap().entries;
    for at in 0..whole.len() {
        let line = whole[..at].iter().filter(|&&byte| byte == b'\n').count();
        fs::write(&path, &whole[..at]).unwrap();
        file.add(&entries[2..]).unwrap();
        let read = file.read().unwrap().entries;
        assert!(read.starts_with(&entries[..line]) && read.ends_with(&entries[2..]), "cut at {at}");

        let mut damaged = whole.clone();
        damaged[at] ^= 1;
        fs::write(&path, damaged).unwrap();
        let read = file.read().unwrap().entries;
        assert!(read.iter().all(|entry| entries.contains(entry)), "a wrong entry from damage at {at}");
        assert!((0..3).all(|other| other == line || read.contains(&entries[other])), "damage at {at}");
    }
    fs::write(&path, &whole[..whole.len() - 9]).unwrap();
    let stream = start(&path);
    assert_eq!(
        [0, 1, 2].map(|key| tuned(&stream, &job(key)).1),
        [Source::Stored, Source::Stored, Source::Search]
    );
    assert_eq!(stream.device().tuning_stats().ignored, 1);
}

#[test]
fn entries_of_this_release_stay_readable_and_those_of_a_later_one_are_kept() {
    let (_folder, path) = folder();
    fs::create_dir(path.parent().unwrap()).unwrap();
    let later = r#"{"format":"clearway-tuning","version":2,"something":"else"}"#;
    fs::write(&path, format!("\u{feff}{}\r\n{later}\r\njunk\r\n", include_str!("version-1.jsonl").trim()))
        .unwrap();
    let file = File::new(&path);
    let contents = file.read().unwrap();
    assert_eq!((&*contents.entries[0].choice, contents.newer, contents.damaged), ("works", 1, 1));
    assert_eq!(contents.entries[0].to_json(), include_str!("version-1.jsonl").trim());
    file.retain(|_| false).unwrap();
    assert_eq!(fs::read_to_string(&path).unwrap().trim(), later);
}

#[test]
fn a_file_of_another_kind_or_out_of_reach_is_left_alone_and_tuning_goes_on() {
    let (folder, _) = folder();
    let (notes, text) = (folder.path().join("notes.txt"), r#"look for "format":"clearway-tuning" in it"#);
    fs::write(&notes, text).unwrap();
    for path in [&notes, &notes.join("below"), folder.path()] {
        assert_eq!(tuned(&start(path), &job(1)), by(Source::Search, "works"));
    }
    assert!(refusal(File::new(&notes).retain(|_| false)).contains("is no tuning file"));
    assert_eq!(fs::read_to_string(&notes).unwrap(), text);
}

#[test]
fn a_lock_that_is_never_let_go_stalls_no_search_and_loses_no_result() {
    let (_folder, path) = folder();
    tuned(&start(&path), &job(1));
    let lock = fs::File::open(path.with_extension("jsonl.lock")).unwrap();
    lock.lock().unwrap();
    tuned(&start(&path), &job(2));
    assert_eq!(keys(&path), ["1", "2"]);
}

const WRITER: &str = "TUNING_TEST_WRITER";

#[test]
fn processes_that_write_at_once_or_are_killed_lose_no_entry() {
    if let Ok(order) = std::env::var(WRITER) {
        let [name, count, path] = order.splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!("{order}") };
        let stream = start(Path::new(path));
        return (0..count.parse().unwrap())
            .for_each(|key: u32| drop(tuned(&stream, &job(format!("{name}{key}")))));
    }
    let (_folder, path) = folder();
    let spawn = |name, count| -> Child {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.arg("processes_that_write_at_once_or_are_killed").stdout(Stdio::null());
        command.env(WRITER, format!("{name} {count} {}", path.display())).spawn().unwrap()
    };
    let (mut victim, writers) = (spawn("victim", 20_000), ["a", "b", "c"].map(|name| spawn(name, 60)));
    eventually("the victim has stored something", || keys(&path).iter().any(|key| key == "victim9"));
    let before = keys(&path);
    victim.kill().unwrap();
    victim.wait().unwrap();
    assert!(writers.into_iter().all(|mut writer| writer.wait().unwrap().success()));
    let after = keys(&path);
    assert!(after.starts_with(&before));
    assert_eq!(after.iter().filter(|key| !key.starts_with("victim")).count(), 180);
}
