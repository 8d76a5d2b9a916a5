//! Finds the real snapshots.

use std::path::{Path, PathBuf};

pub(crate) fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

/// A folder of `../shared`. A test that calls this is marked `#[ignore]`.
pub(crate) fn shared(folder: &str) -> PathBuf {
    let path = in_repository("../shared").join(folder);
    assert!(path.is_dir(), "../shared/{folder} is absent: leave out --include-ignored");
    path
}
