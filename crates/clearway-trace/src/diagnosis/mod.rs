//! The result of a check, whatever kinds of file it read.

mod profiles;
mod wait_graph;

use serde::Serialize;

pub use self::profiles::{
    BusySpan, CallTotal, Calls, CollectiveSpan, GpuTime, GpuTimeline, LongestCall, Overview, ProcessTimeline,
    ProfileCounts, Stall, StallKind, WaitSite,
};
pub use self::wait_graph::{
    CycleStep, HostWait, RankNode, RankState, Root, Source, WaitEdge, WaitGraph, WaitReason,
};
use crate::FileKind;

/// All that a check found. It serializes to the JSON of `clearway check`, whose names are fixed.
///
/// Text may quote the input: pass it through [`printable`](crate::printable) before a terminal shows it.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct Diagnosis {
    /// The answer in a word.
    pub verdict: Verdict,
    /// The ranks at the root of the trouble, ascending. Ranks that only wait for them are not listed.
    pub suspect_ranks: Vec<u32>,
    /// The driver calls of all profiles, the profiler's own among them.
    pub calls: Calls,
    /// The problems: what hangs or can hang a job, and then the rest by cost.
    pub findings: Vec<Finding>,
    /// What took time but is no problem, such as a library's start-up.
    pub notes: Vec<Finding>,
    /// What the input cannot show. Any of these rules out [`Verdict::Clean`].
    pub unknowns: Vec<String>,
    /// What was looked for and what was not, which is all that [`Verdict::Clean`] speaks of.
    pub covers: Vec<String>,
    /// What was odd about the files.
    pub warnings: Vec<String>,
    /// The files that were used.
    pub inputs: Vec<InputFile>,
    /// What the profiles hold, if there were any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub profiles: Option<ProfileCounts>,
    /// How long the profiles are and how their GPUs spent the time, if there were any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub overview: Option<Overview>,
    /// Where the profiles wait, the costliest first.
    pub waits: Vec<WaitSite>,
    /// Who waits for whom, if there were dumps of a job's ranks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hang: Option<WaitGraph>,
    /// The stalls and collectives of each profiled process, by rank.
    #[serde(skip)]
    pub timelines: Vec<ProcessTimeline>,
}

impl Diagnosis {
    pub(crate) fn conclude(&mut self) {
        self.suspect_ranks.sort_unstable();
        self.suspect_ranks.dedup();
        self.verdict = match (&self.findings[..], &self.unknowns[..]) {
            ([], []) => Verdict::Clean,
            ([], _) => Verdict::CannotTell,
            _ => Verdict::Problems,
        };
    }
}

/// The answer in a word.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    /// There is at least one finding.
    Problems,
    /// The input could have shown a fault, and shows none.
    Clean,
    /// The input shows no fault, but there are some that it could not show.
    #[default]
    CannotTell,
}

/// One thing that was found, and what to do about it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// A fixed name for scripts, such as `caching-off`.
    pub kind: &'static str,
    /// The ranks concerned, ascending. It is empty if the files do not say which they are.
    pub ranks: Vec<u32>,
    /// What happened, with the numbers.
    pub message: String,
    /// What to do.
    pub advice: String,
    /// Where to change something, if a profile shows that: a call with its line, or a rank.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub place: Option<String>,
    /// The time lost, as [`WaitSite::cost_ns`] counts it, if a profile shows that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost_ns: Option<u64>,
}

impl Finding {
    pub(crate) fn new(
        kind: &'static str,
        ranks: impl IntoIterator<Item = u32>,
        message: impl Into<String>,
        advice: impl Into<String>,
    ) -> Self {
        let mut ranks = Vec::from_iter(ranks);
        ranks.sort_unstable();
        ranks.dedup();
        Self { kind, ranks, message: message.into(), advice: advice.into(), place: None, cost_ns: None }
    }

    pub(crate) fn costing(self, cost_ns: u64, place: impl ToString) -> Self {
        Self { place: Some(place.to_string()), cost_ns: Some(cost_ns), ..self }
    }
}

/// A file that was used.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct InputFile {
    /// Its path, as it was reached.
    pub path: String,
    /// What it is.
    pub kind: FileKind,
}
