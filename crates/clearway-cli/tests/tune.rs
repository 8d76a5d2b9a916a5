//! `clearway tune`, on a file that a real search wrote.

use std::fs;
use std::path::Path;
use std::process::Command;

use clearway::tune::{Candidate, Operation, Source};
use clearway::{Backend, Device, Result, Runtime, Stream};

#[derive(Clone, PartialEq, Eq, Hash)]
struct Nothing(&'static str);

impl Operation for Nothing {
    const NAME: &str = "nothing";
    type Algorithm = ();
    type Scratch = ();
    type Error = clearway::Error;

    fn describe(&self) -> String {
        self.0.to_owned()
    }

    fn library(&self, _: &Device) -> Result<String> {
        Ok("library 1".to_owned())
    }

    fn candidates(&self, _: &Stream) -> Result<Vec<Candidate<()>>> {
        Ok(vec![Candidate::new("this", ()), Candidate::new("that", ())])
    }

    fn scratch(&self, _: &Stream) -> Result<()> {
        Ok(())
    }

    fn trial(&self, _: &Stream, (): &(), (): &mut ()) -> Result<()> {
        Ok(())
    }
}

const KEYS: [&str; 2] = ["small", "large \x1b[2J"];

fn tune_both(file: &Path) -> [Source; 2] {
    let builder = Runtime::builder().backend(Backend::Host).tuning_time(std::time::Duration::from_secs(60));
    let stream =
        builder.tuning_file(Some(file.to_owned())).build().unwrap().device(0).unwrap().default_stream();
    KEYS.map(|key| stream.tune(&Nothing(key)).unwrap().source())
}

/// The exit status, standard output and standard error, with `folder/a` as the tuning file.
fn tune(folder: &Path, args: &[&str]) -> (i32, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_clearway"));
    let output =
        command.current_dir(folder).env("CLEARWAY_TUNING_FILE", "a").arg("tune").args(args).output().unwrap();
    let [out, error] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    (output.status.code().unwrap(), out, error)
}

#[test]
fn results_are_listed_carried_to_another_file_and_cleared() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    assert_eq!(tune(folder, &["list"]), (0, "0 results in a\n".to_owned(), String::new()));
    tune_both(&folder.join("a"));
    let listed = tune(folder, &["list"]).1;
    assert!(
        listed.contains("library 1") && listed.ends_with("2 results in a\n") && !listed.contains('\x1b'),
        "{listed}"
    );
    let json: serde_json::Value =
        serde_json::from_str(&tune(folder, &["list", "--json", "--matching", "LARGE"]).1).unwrap();
    assert_eq!((&json["entries"][0]["key"], json["entries"].get(1)), (&KEYS[1].into(), None));

    tune(folder, &["export", "export"]);
    assert_eq!(fs::read_to_string(folder.join("export")).unwrap(), tune(folder, &["export"]).1);
    assert!(tune(folder, &["import", "export", "--file", "b"]).1.starts_with("Added 2 results"));
    assert!(tune(folder, &["import", "export", "--file", "b"]).1.starts_with("Added 0 results"));
    assert_eq!(tune_both(&folder.join("b")), [Source::Stored; 2]);

    assert!(tune(folder, &["clear", "--matching", "small"]).1.starts_with("Removed 1 result from a"));
    assert_eq!(tune_both(&folder.join("a")), [Source::Search, Source::Stored]);
    tune(folder, &["clear"]);
    assert_eq!(tune_both(&folder.join("a")), [Source::Search; 2]);
}

#[test]
fn an_export_that_an_editor_or_a_shell_has_saved_again_is_imported_whole() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    tune_both(&folder.join("a"));
    let text = tune(folder, &["export"]).1;
    let pretty = |line| {
        serde_json::to_string_pretty(&serde_json::from_str::<serde_json::Value>(line).unwrap()).unwrap()
    };
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let variants = [windows.into_bytes(), utf16, text.lines().map(pretty).collect::<String>().into_bytes()];
    for (index, variant) in variants.into_iter().enumerate() {
        fs::write(folder.join("variant"), variant).unwrap();
        let (status, _, warnings) = tune(folder, &["import", "variant", "--file", &index.to_string()]);
        assert_eq!((status, &*warnings), (0, ""));
        assert_eq!(tune(folder, &["export", "--file", &index.to_string()]).1, text);
    }
}

#[test]
fn nothing_is_added_to_a_file_in_utf16_even_if_part_of_it_is_not() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    tune_both(&folder.join("a"));
    let text = fs::read_to_string(folder.join("a")).unwrap();
    let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let mixed = [&utf16, text.as_bytes()].concat();
    fs::write(folder.join("mixed"), &mixed).unwrap();
    let (status, _, message) = tune(folder, &["import", "a", "--file", "mixed"]);
    assert!(status == 2 && message.contains("UTF-16"), "{status}: {message}");
    assert_eq!(fs::read(folder.join("mixed")).unwrap(), mixed);
}

#[test]
fn damage_is_reported_and_other_files_are_refused_and_left_as_they_are() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    tune_both(&folder.join("a"));
    fs::write(folder.join("a"), fs::read_to_string(folder.join("a")).unwrap().replace("small", "smell"))
        .unwrap();
    assert!(tune(folder, &["list"]).2.contains("ignoring 1 result, damaged"));
    assert!(tune(folder, &["clear", "--damaged"]).1.contains("Removed 0 results from a, and 1 damaged"));
    assert!(
        matches!(tune(folder, &["list"]), (0, out, error) if out.ends_with("1 result in a\n") && error.is_empty())
    );

    fs::write(folder.join("notes"), "mine").unwrap();
    for args in
        [&["import", "notes"][..], &["export", "notes"], &["clear", "--file", "notes"], &["import", "absent"]]
    {
        let (status, _, error) = tune(folder, args);
        assert!(status == 2 && error.contains(args[args.len() - 1]), "{args:?}: {error}");
    }
    assert_eq!(fs::read_to_string(folder.join("notes")).unwrap(), "mine");
}
