//! Where the waits end, if not at a rank that the files show to be at fault.
//!
//! From PyTorch 2.16 a rank writes its dump only when it sees an operation fail, and only such a rank has ever
//! logged a timeout. The rank that holds the others up has nothing pending, so it is the one that stays silent.

use std::collections::BTreeSet;

use super::Source;
use super::dependencies::{Dependencies, Operation};
use super::job::Job;

pub(super) enum DeadEnd {
    /// All wait for these ranks, which report no wait themselves. `fronts` are the nodes that lead to them.
    Silent { ranks: Vec<u32>, fronts: Vec<usize> },
    /// Every member has issued the collective of this node, and has nothing unfinished before it.
    Stalled(usize),
    /// The operation of this node has timed out, and nothing shows why.
    TimedOut(usize),
}

pub(super) fn find(job: &Job, dependencies: &Dependencies) -> Option<DeadEnd> {
    let has_timed_out =
        |operation: &Operation| operation.pending.iter().any(|&one| job.pending(one).timed_out);
    if job.was_moving && !job.has_timed_out() {
        return None;
    }
    // A receive may be posted long before anything is sent.
    let is_awaited = |operation: &Operation| {
        let mut pending = operation.pending.iter().map(|&one| job.pending(one));
        pending.any(|one| one.transfer.is_none() || !one.overtaken || one.timed_out)
    };
    let mut fronts: Vec<_> = (dependencies.operations())
        .filter(|&(node, operation)| dependencies.graph.is_dead_end(node) && is_awaited(operation))
        .collect();
    fronts.sort_by_key(|(_, operation)| {
        (!has_timed_out(operation), std::cmp::Reverse(operation.pending.len()))
    });

    let stalled = fronts.iter().find(|(_, operation)| holds_every_member(job, operation));
    let timed_out =
        fronts.iter().copied().chain(dependencies.operations()).find(|(_, one)| has_timed_out(one));
    silent(job, dependencies, &fronts)
        .or(stalled.map(|&(node, _)| DeadEnd::Stalled(node)))
        .or(timed_out.map(|(node, _)| DeadEnd::TimedOut(node)))
}

pub(super) fn holds_every_member(job: &Job, operation: &Operation) -> bool {
    let Some((group, _)) = job.places[operation.pending[0]] else { return false };
    let is_collective = job.pending(operation.pending[0]).transfer.is_none();
    let members = job.groups[group].members.len();
    is_collective && !operation.is_blind && members > 1 && operation.pending.len() >= members
}

fn silent(job: &Job, dependencies: &Dependencies, fronts: &[(usize, &Operation)]) -> Option<DeadEnd> {
    let Dependencies { graph, hosts, .. } = dependencies;
    let context = &job.context;
    let mut silent: BTreeSet<_> =
        job.missing.iter().copied().filter(|rank| !context.waiting.contains(rank)).collect();
    if context.source == Source::Logs {
        silent.extend(job.ranks.iter().filter(|(_, known)| known.pending.is_empty()).map(|(&rank, _)| rank));
    }
    // Where half of the job is silent, it is likelier that its files were not gathered.
    let is_few = silent.len() == 1 || 2 * silent.len() < job.ranks.len() + job.missing.len();
    if !is_few || context.is_partial || !job.out_of_date.is_empty() {
        return None;
    }

    // For each operation, the silent ranks that may take part in it. `None` stands for any of them.
    let candidates = |operation: &Operation| {
        let first = operation.pending[0];
        let group = &job.groups[job.places[first]?.0];
        let members = operation.missing_peer.as_ref().map_or(&*group.members, std::slice::from_ref);
        (group.members_are_known || operation.missing_peer.is_some())
            .then(|| Vec::from_iter(members.iter().copied().filter(|rank| silent.contains(rank))))
    };
    let mut groups = BTreeSet::new();
    let (mut sets, mut leads) = (Vec::new(), Vec::new());
    for &(node, operation) in fronts.iter().filter(|(_, operation)| operation.is_blind) {
        leads.push(node);
        if groups.insert((job.places[operation.pending[0]]?.0, operation.missing_peer)) {
            sets.push(candidates(operation));
        }
    }
    let reaches = graph.reversed().reached(leads.iter().copied());
    if !hosts.values().all(|&host| reaches[host] || graph.is_dead_end(host)) {
        return None;
    }

    // The fewest ranks that explain every operation, taking first those that alone can explain one.
    let is_open = sets.contains(&None);
    let mut sets = Vec::from_iter(sets.into_iter().flatten());
    sets.sort_by_key(Vec::len);
    let mut ranks = BTreeSet::new();
    for set in sets {
        if !set.iter().any(|rank| ranks.contains(rank)) {
            ranks.extend(set);
        }
    }
    let ranks = Vec::from_iter(if ranks.is_empty() && is_open { silent } else { ranks });
    (!ranks.is_empty()).then_some(DeadEnd::Silent { ranks, fronts: leads })
}
