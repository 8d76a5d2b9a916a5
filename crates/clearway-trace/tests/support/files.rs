//! Finds the real snapshots.

use std::io::Write;
use std::path::{Path, PathBuf};

pub(crate) fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

/// A folder of `../shared`, or else `None` and a note that the test was skipped.
pub(crate) fn shared(folder: &str) -> Option<PathBuf> {
    let path = in_repository("../shared").join(folder);
    if !path.is_dir() {
        // The test harness hides what `eprintln!` writes in a test that passes.
        let _ = writeln!(std::io::stderr(), "skipped: ../shared/{folder} is absent");
    }
    path.is_dir().then_some(path)
}
