//! What the checker keeps for one runtime.

use std::path::PathBuf;

use crate::{Builder, Error, Result};

#[derive(Debug, Clone, Default)]
pub(crate) struct CheckSettings {
    pub is_on: bool,
    pub dump_dir: Option<PathBuf>,
}

impl Builder {
    /// Whether the [checker](crate::check) looks for races and deadlocks (`CLEARWAY_CHECK`, off by default).
    pub fn check(mut self, on: bool) -> Self {
        self.0.check.is_on = on;
        self
    }

    /// The folder that a hang dump is written to when a collective times out (`CLEARWAY_DUMP_DIR`).
    pub fn dump_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.0.check.dump_dir = Some(folder.into());
        self
    }
}

#[derive(Debug)]
pub(crate) struct Monitor(pub CheckSettings);

impl Monitor {
    pub(crate) fn is_on(&self) -> bool {
        self.0.is_on
    }

    pub(crate) fn write_dump(&self, _: &str) -> Result<Option<PathBuf>> {
        Ok(None)
    }

    pub(crate) fn dump_for(&self, _: &Error) {}
}
