//! What one device keeps for tuning.

use std::collections::HashSet;
use std::sync::Arc;

use clearway_queue::sync::{Mutex, Rank};

use super::Results;
use super::search::Benches;
use super::table::Table;
use crate::Device;
use crate::settings::{Mode, TuningSettings};

/// What a device's tuner has done.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Searches that ended with a result.
    pub searches: u64,
    /// Runs of a candidate, warm-ups included.
    pub trials: u64,
    /// Candidates that failed or did not fit.
    pub skipped: u64,
    /// Times that a search was put off or cut short.
    pub unfinished: u64,
    /// Keys whose result came from the tuning file.
    pub stored: u64,
    /// Entries of that file that were damaged, or were stale for a key that was asked for.
    pub ignored: u64,
}

pub(super) struct Tuner {
    pub(super) mode: Mode,
    pub(super) config: TuningSettings,
    pub(super) table: Table,
    pub(super) results: Arc<Results>,
    pub(super) benches: Benches,
    /// The operations and names of the candidates with one kernel that have run.
    pub(super) loaded: Mutex<HashSet<(&'static str, String)>>,
    pub(super) stats: Mutex<Stats>,
}

impl Device {
    #[inline]
    pub(super) fn tuner(&self) -> &Tuner {
        let tuner = self.tuner_slot().get_or_init(|| Box::new(Tuner::new(self)));
        tuner.downcast_ref().unwrap_or_else(|| unreachable!("only this fills the slot"))
    }
}

impl Tuner {
    fn new(device: &Device) -> Self {
        let (settings, results) =
            (&device.common().settings, device.common().extensions.get_or(Results::default));
        let usual = if settings.allocator.deterministic { Mode::Deterministic } else { Mode::Search };
        Self {
            mode: settings.tuning.mode.unwrap_or(usual),
            config: settings.tuning.clone(),
            table: Table::default(),
            results,
            benches: Benches::new(),
            loaded: Mutex::new(Rank::Leaf, HashSet::new()),
            stats: Mutex::new(Rank::Leaf, Stats::default()),
        }
    }
}
