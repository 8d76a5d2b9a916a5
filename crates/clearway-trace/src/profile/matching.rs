//! Which collectives of different ranks are the same one.

use std::collections::BTreeMap;
use std::sync::Arc;

/// One collective on one rank. Times are on the clock that all files share.
pub(super) struct RankCollective {
    pub(super) group: u64,
    pub(super) start: i64,
    pub(super) end: i64,
    /// For how long before its end its device computed nothing, where that was measured.
    pub(super) exposed_ns: i64,
    pub(super) label: Arc<str>,
}

/// A rank's collectives, in order.
pub(super) struct Sequence<'a> {
    pub(super) rank: Option<u32>,
    pub(super) name: &'a str,
    pub(super) steps: &'a [RankCollective],
}

impl Sequence<'_> {
    pub(super) fn pick(&self, indices: &[u32]) -> Vec<&RankCollective> {
        indices.iter().map(|&at| &self.steps[at as usize]).collect()
    }
}

/// For each group, and each sequence that has it, the indices of its steps.
pub(super) type Members = BTreeMap<u64, BTreeMap<usize, Vec<u32>>>;

pub(super) fn members(sequences: &[Sequence<'_>]) -> Members {
    let mut members = Members::new();
    for (index, sequence) in sequences.iter().enumerate() {
        for (at, step) in sequence.steps.iter().enumerate() {
            members.entry(step.group).or_default().entry(index).or_default().push(at as u32);
        }
    }
    members
}

/// The number that the first of `steps` has in `reference`. The kernels of one collective wait for each
/// other, and so overlap. Where clocks are too far apart to show it, equal counts must do.
pub(super) fn offset(reference: &[&RankCollective], steps: &[&RankCollective]) -> Option<i64> {
    let mut votes = BTreeMap::<i64, usize>::new();
    for (number, step) in steps.iter().enumerate() {
        let after = reference.partition_point(|other| other.end < step.end);
        let nearest = (after.saturating_sub(1)..reference.len().min(after + 1))
            .min_by_key(|&near| reference[near].end.abs_diff(step.end))
            .filter(|&near| reference[near].start < step.end && step.start < reference[near].end);
        if let Some(near) = nearest {
            *votes.entry(near as i64 - number as i64).or_default() += 1;
        }
    }
    let best = votes.into_iter().max_by_key(|&(offset, votes)| (votes, offset == 0));
    best.filter(|&(_, votes)| 2 * votes >= steps.len().min(reference.len()))
        .map(|(offset, _)| offset)
        .or((steps.len() == reference.len()).then_some(0))
}
