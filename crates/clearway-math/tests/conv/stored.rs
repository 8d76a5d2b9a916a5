//! What one run has found, the next need not.

use std::path::Path;

use clearway::tune::Source;
use clearway::{Backend, Builder};
use clearway_testkit::eventually;

use crate::rig::{BACKENDS, GPUS, Layer, Rig, on_with};

/// Starts a runtime on the file, and checks where its choice comes from.
fn restart(backend: Backend, file: &Path, prepare: impl Fn(&Rig), source: Source) {
    let stored = |builder: Builder| builder.tuning_file(Some(file.to_owned()));
    on_with(&[backend], stored, |rig| {
        prepare(rig);
        eventually("there is a choice", || !rig.stream.tune(&Layer::key()).unwrap().is_provisional());
        assert_eq!(rig.stream.tune(&Layer::key()).unwrap().source(), source);
        assert_eq!(rig.device.tuning_stats().trials == 0, source == Source::Stored);
        let mut layer = Layer::new(&rig.stream, 2.0);
        layer.forward(rig, &rig.stream).unwrap();
        layer.check(&rig.stream);
    });
}

#[test]
fn restart_makes_no_trial_unless_the_entry_was_cut_short() {
    for backend in BACKENDS {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("tuning.jsonl");
        restart(backend, &file, |_| (), Source::Search);
        restart(backend, &file, |_| (), Source::Stored);
        let whole = std::fs::read(&file).unwrap();
        std::fs::write(&file, &whole[..whole.len() - 20]).unwrap();
        restart(backend, &file, |_| (), Source::Search);
    }
}

#[test]
fn another_release_of_the_library_or_another_list_of_algorithms_is_searched_again() {
    for backend in GPUS {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("tuning.jsonl");
        restart(backend, &file, |_| (), Source::Search);
        restart(backend, &file, |rig| rig.library().set_patch_level(2), Source::Search);
        restart(backend, &file, |rig| rig.library().set_faults(0b100, 0), Source::Search);
    }
}
