//! What the checker keeps for one runtime.

use std::fmt;
use std::sync::Arc;

use clearway_queue::Call;
use clearway_queue::sync::RecordLock;

use super::races::HappensBefore;
use super::trace::{Trace, TraceRow};
use super::waits::WaitTable;
use super::{Race, Warning, WarningKind};
use crate::settings::CheckSettings;

/// How many races are kept, and how many warnings.
pub(super) const MOST_FINDINGS: usize = 1024;

pub(crate) struct Monitor {
    pub(crate) settings: CheckSettings,
    /// Such as `cuda`.
    pub(crate) backend: &'static str,
    /// Present if the checker is on.
    order: Option<RecordLock<HappensBefore>>,
    pub(super) findings: RecordLock<Findings>,
    pub(crate) waits: WaitTable,
    pub(crate) trace: Trace,
}

#[derive(Default)]
pub(super) struct Findings {
    pub races: Vec<Race>,
    /// Each under what it is about.
    pub warnings: Vec<(String, Warning)>,
}

impl Monitor {
    pub(crate) fn new(settings: CheckSettings, backend: &'static str) -> Arc<Self> {
        Arc::new(Self {
            order: settings.is_on.then(RecordLock::default),
            trace: Trace::new(backend),
            settings,
            backend,
            findings: RecordLock::default(),
            waits: WaitTable::default(),
        })
    }

    #[inline]
    pub(crate) fn is_on(&self) -> bool {
        self.order.is_some()
    }

    /// Runs `work` on the clocks and the shadow memory, if the checker is on.
    #[inline]
    pub(crate) fn with_order<T>(&self, work: impl FnOnce(&mut HappensBefore) -> T) -> Option<T> {
        self.order.as_ref().map(|order| work(&mut order.lock()))
    }

    /// Warns, unless that was done for this subject.
    pub(crate) fn warn(&self, kind: WarningKind, subject: String, call: Call, message: fmt::Arguments<'_>) {
        let message = message.to_string();
        {
            let warnings = &mut self.findings.lock().warnings;
            let is_known = warnings.iter().any(|(known, warning)| warning.kind == kind && *known == subject);
            if is_known || warnings.len() >= MOST_FINDINGS {
                return;
            }
            warnings.push((subject, Warning { kind, message: message.clone() }));
        }
        self.announce("warning", call, &message);
    }

    /// Tells the user, and the trace, of a finding.
    pub(crate) fn announce(&self, name: &'static str, call: Call, finding: &dyn fmt::Display) {
        clearway_queue::sync::assert_no_lock_held();
        self.trace
            .add("finding", Call { name, ..call }, None, || TraceRow::Finding(finding.to_string().into()));
        clearway_queue::warn(format_args!("{finding}"));
    }
}

impl fmt::Debug for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.settings.fmt(f)
    }
}
