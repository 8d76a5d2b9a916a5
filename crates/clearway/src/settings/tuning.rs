//! The tuner's settings.

use std::path::PathBuf;
use std::time::Duration;

use etcetera::BaseStrategy;

/// How the tuner chooses.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// The candidate that needs the least workspace.
    Off,
    /// The first candidate whose workspace fits.
    Heuristic,
    /// The stored result, or else the fastest candidate whose workspace fits.
    Search,
    /// The first deterministic candidate within the [limit](crate::Builder::tuning_memory), whatever is
    /// free or stored. So every run and every rank has the same.
    Deterministic,
}

#[derive(Debug, Clone)]
pub(crate) struct TuningSettings {
    pub mode: Option<Mode>,
    pub time: Duration,
    pub memory_bytes: u64,
    pub file: Option<PathBuf>,
}

impl Default for TuningSettings {
    fn default() -> Self {
        let cache = etcetera::choose_base_strategy().ok().map(|folders| folders.cache_dir());
        let file = cache.map(|cache| cache.join("clearway").join("tuning.jsonl"));
        Self { mode: None, time: Duration::from_secs(1), memory_bytes: 1 << 30, file }
    }
}
