//! Dumps as people have them.

use clearway_trace::check::Verdict;
use serde_json::Value;

use crate::found;
use crate::job::{Job, all_reduce, check_files};
use crate::support::{gzip, pickle};

/// Rank 10 of 12 stops.
fn dumps() -> Vec<Value> {
    let mut job = Job::new(12, &[]);
    (0..3).for_each(|_| job.issue(all_reduce(0)));
    job.programs[10].truncate(1);
    job.dumps()
}

const ROOT: [(&str, &[u32]); 1] = [("never-arrived", &[10])];

#[test]
fn the_rank_is_found_among_the_other_numbers_of_a_path() {
    let namings: [fn(usize) -> String; 7] = [
        |rank| format!("_dump_{rank}"),
        |rank| format!("nccl_trace_rank_{rank}.pkl"),
        |rank| format!("job4711_{rank:04}_20260102.bin"),
        |rank| format!("node{}/rank{rank}.local_rank{}", rank / 4, rank % 4),
        |rank| format!("{rank}/trace"),
        |rank| format!("fr-{rank}-pid{}.json", 52_000 - 7 * rank),
        |rank| format!("gpu{}-{rank}.v2", rank / 8),
    ];
    for name in namings {
        let files = dumps().into_iter().enumerate().map(|(rank, dump)| (name(rank), pickle(&dump)));
        assert_eq!(found(&check_files(files)), ROOT, "{}", name(10));
    }
    let diagnosis = check_files([("trace".into(), pickle(&dumps()[0]))]);
    assert_eq!(diagnosis.verdict, Verdict::CannotTell);
    assert!(diagnosis.unknowns[0].contains("Name each file like rank-3"));
}

#[test]
fn every_encoding_gives_the_same_root_among_stray_files() {
    let encodings: [fn(&Value) -> Vec<u8>; 6] = [
        pickle,
        |dump| dump.to_string().replace("_id\":1,", "_id\":1.0,").replace("_id\":2,", "_id\":2.0,").into(),
        |dump| gzip(&pickle(dump)),
        |dump| gzip(dump.to_string().as_bytes()),
        |dump| format!("\u{feff}{dump:#}\n").replace('\n', "\r\n").into(),
        |dump| format!("\u{feff}{dump}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ];
    for shift in 0..encodings.len() {
        let files = dumps().into_iter().enumerate();
        let files =
            files.map(|(rank, dump)| (format!("rank{rank}.txt"), encodings[(rank + shift) % 6](&dump)));
        let strays =
            [("rank10.log", "step 1\n"), ("config_3.json", "{\"entries\": [1]}"), (".DS_Store", "\0\0")];
        let diagnosis = check_files(files.chain(strays.map(|(name, text)| (name.into(), text.into()))));
        assert_eq!((found(&diagnosis), &diagnosis.unknowns[..]), (ROOT.into(), &[][..]));
        assert_eq!(diagnosis.warnings.len(), 1, "only the strays are named");
    }
}

#[test]
fn a_dump_that_is_cut_off_is_missing_and_its_rank_is_not_blamed() {
    for encode in [pickle, |dump: &Value| dump.to_string().into_bytes()] {
        let mut files =
            Vec::from_iter(dumps().iter().enumerate().map(|(rank, dump)| (rank.to_string(), encode(dump))));
        let half = files[3].1.len() / 2;
        files[3].1.truncate(half);
        let diagnosis = check_files(files);
        assert_eq!(found(&diagnosis), ROOT);
        assert!(diagnosis.unknowns.iter().any(|unknown| unknown.contains("dump of rank 3 is missing")));
    }
}

/// Every value of a document, by its JSON pointer.
fn pointers(value: &Value, here: String, all: &mut Vec<String>) {
    match value {
        Value::Array(items) => {
            (items.iter().enumerate()).for_each(|(at, item)| pointers(item, format!("{here}/{at}"), all))
        }
        Value::Object(fields) => {
            fields.iter().for_each(|(key, item)| pointers(item, format!("{here}/{key}"), all))
        }
        _ => {}
    }
    all.push(here);
}

#[test]
fn no_wrong_value_in_a_dump_of_either_kind_causes_a_panic() {
    let wrong = serde_json::json!([
        null,
        0,
        1,
        2,
        900,
        -1,
        u64::MAX,
        "",
        "nccl:send 9->1",
        "[7, 7]",
        [],
        [1, 1],
        {},
        true
    ]);
    let mut random = fastrand::Rng::with_seed(1);
    for whole in [
        dumps()[9..11].to_vec(),
        crate::timeouts::aborted()[..2].to_vec(),
        crate::runtime::dumps_of_a_deadlock(),
    ] {
        let mut all = Vec::new();
        pointers(&whole[0], String::new(), &mut all);
        for _ in 0..400 {
            let mut dump = whole[0].clone();
            for _ in 0..3 {
                let value = random.choice(wrong.as_array().unwrap()).unwrap();
                dump.pointer_mut(random.choice(&all).unwrap())
                    .into_iter()
                    .for_each(|place| *place = value.clone());
            }
            check_files([
                ("rank9".into(), dump.to_string().into()),
                ("rank10".into(), whole[1].to_string().into()),
            ]);
        }
    }
}

#[test]
fn a_hang_dump_of_a_later_version_or_of_deep_nesting_is_refused_with_the_reason() {
    let deep = format!(r#"{{"pg_config": {{}}, "entries": {}"#, "[".repeat(100_000));
    for (content, reason) in [
        (r#"{"format": "clearway-hang-dump", "groups": {"a": 1}, "version": 2}"#, "version 2"),
        (&deep, "deep"),
    ] {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, content).unwrap();
        let error = clearway_trace::check::check(&[&file], |_, _| {}).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
}
