//! Follows the dependencies to where they end.
//!
//! An operation is stuck if it depends on a host, on a mismatch, or on operations that are queued behind
//! each other. Any other may simply be running. Among hosts and stuck operations, a root is a strongly
//! connected component that something needs and that needs nothing outside itself.

use std::collections::BTreeSet;

use super::dead_end::holds_every_member;
use super::dependencies::{Dependencies, Node, Sign};
use super::digraph::Digraph;
use super::job::Job;

pub(super) struct Roots {
    /// The ranks that hold others up, and wait for nobody.
    pub(super) lone: BTreeSet<u32>,
    pub(super) cycles: Vec<Cycle>,
    /// By node.
    pub(super) is_stuck: Vec<bool>,
    /// By node: it may depend on a rank that has no dump.
    pub(super) is_blind: Vec<bool>,
}

pub(super) struct Cycle {
    pub(super) ranks: Vec<u32>,
    /// One way round, from a host or a queue.
    pub(super) nodes: Vec<usize>,
}

pub(super) fn find(job: &Job, dependencies: &Dependencies) -> Roots {
    let Dependencies { nodes, graph, hosts, stopped, .. } = dependencies;
    let is_host = |node: usize| matches!(nodes[node], Node::Host(_));
    let queued = graph.filtered(|from, _| !is_host(from));
    let knots = knots(job, dependencies, &queued);
    let mismatched = dependencies.operations().filter(|(_, one)| one.is_mismatched).map(|(node, _)| node);
    let dependents = queued.reversed();
    let is_stuck = dependents.reached(hosts.values().copied().chain(mismatched).chain(knots.iter().copied()));
    let mut is_blind =
        dependents.reached(dependencies.operations().filter(|(_, one)| one.is_blind).map(|(node, _)| node));
    let waits = hosts.values().flat_map(|&host| graph.next(host).map(move |node| (host, node)));
    for (host, node) in waits.chain(dependencies.doubtful.iter().copied()) {
        is_blind[host] |= is_blind[node];
    }

    let sure = graph.filtered(|from, to| is_stuck[from] && is_stuck[to]);
    let signs = signs_of_a_hang(job, dependencies, knots).into_iter().filter(|&node| is_stuck[node]);
    let is_needed = sure.reached(signs);
    let components = sure.components();
    let sinks = || (0..components.members.len()).filter(|&component| components.is_sink[component]);

    // A rank with nothing else to wait for may be waiting for a transfer that it issued long ago.
    let mut likely = sure.clone();
    for &(host, node) in &dependencies.doubtful {
        if is_stuck[node] && sure.next(host).next().is_none() {
            likely.add_edge(host, node);
        }
    }
    let may_be_needed = likely.reached((0..nodes.len()).filter(|&node| is_needed[node]));
    let wider = likely.components();
    let first = |component: usize| components.members[component][0];
    let explained: BTreeSet<_> =
        sinks().map(first).filter(|&node| is_needed[node]).map(|node| wider.of_node[node]).collect();

    let mut roots = Roots { lone: BTreeSet::new(), cycles: Vec::new(), is_stuck, is_blind };
    for component in sinks() {
        let (members, start) = (&components.members[component], first(component));
        let around = wider.of_node[start];
        if !wider.is_sink[around]
            || !(is_needed[start] || (may_be_needed[start] && !explained.contains(&around)))
        {
            continue;
        }
        let rank_at = |&node: &usize| match nodes[node] {
            Node::Host(rank) | Node::Queue(rank) => Some((node, rank)),
            _ => None,
        };
        match (members.len(), members.iter().find_map(rank_at)) {
            (1, Some((node, rank))) if !roots.is_blind[node] => drop(roots.lone.insert(rank)),
            (2.., Some((node, _))) => roots.cycles.push(Cycle {
                ranks: Vec::from_iter(BTreeSet::from_iter(
                    members.iter().filter_map(rank_at).map(|(_, rank)| rank),
                )),
                nodes: sure.cycle_through(node),
            }),
            _ => {}
        }
    }
    excuse_majorities(job, dependencies, &mut roots.lone);
    roots.cycles.sort_by(|one, other| one.ranks.cmp(&other.ranks));
    // In a job that hangs, every device that has fallen behind counts, though nobody waits for it yet.
    if !roots.lone.is_empty() {
        roots
            .lone
            .extend(stopped.iter().filter(|(_, why)| why.sign == Sign::LeftBehind).map(|(&rank, _)| rank));
    }
    roots
}

/// When every member waits in one collective, some hosts run further ahead of it than others. A few that do
/// not may be why it stalls, but half of the group is not.
fn excuse_majorities(job: &Job, dependencies: &Dependencies, lone: &mut BTreeSet<u32>) {
    for (node, operation) in dependencies.operations() {
        if dependencies.graph.is_dead_end(node) && holds_every_member(job, operation) {
            let ranks = operation.pending.iter().map(|&one| job.rank_of(one));
            let behind: Vec<_> = ranks.filter(|rank| lone.contains(rank)).collect();
            if 2 * behind.len() >= operation.pending.len().max(3) {
                behind.iter().for_each(|rank| _ = lone.remove(rank));
            }
        }
    }
}

/// The operations that are queued behind each other.
fn knots(job: &Job, dependencies: &Dependencies, queued: &Digraph) -> Vec<usize> {
    // Programs do send in one group and receive in another, precisely so that neither waits for the other.
    let is_believable = |members: &Vec<usize>| {
        let pending =
            || members.iter().filter_map(|&node| dependencies.operation(node)).flat_map(|one| &one.pending);
        let is_guess =
            |&&one: &&usize| job.pending(one).transfer.is_some() && job.pending(one).queue_is_assumed;
        let groups: BTreeSet<_> = pending().map(|&one| job.places[one].map(|(group, _)| group)).collect();
        groups.len() == 1 || !pending().any(|one| is_guess(&one))
    };
    queued
        .components()
        .members
        .into_iter()
        .filter(|members| members.len() > 1)
        .filter(is_believable)
        .flatten()
        .collect()
}

/// The operations that a job at full speed would not show.
fn signs_of_a_hang(job: &Job, dependencies: &Dependencies, knots: Vec<usize>) -> Vec<usize> {
    let mut signs = Vec::new();
    if job.has_timed_out() {
        for &rank in job.ranks.keys().filter(|&&rank| job.waits(rank).any(|wait| wait.host.stuck)) {
            signs.extend(dependencies.graph.next(dependencies.hosts[&rank]));
        }
    } else if job.was_moving {
        return signs;
    }
    for (node, operation) in dependencies.operations() {
        let pending = || operation.pending.iter().map(|&one| job.pending(one));
        // A receive may be posted long before anything is sent.
        let is_expected = pending().any(|one| one.transfer.is_none() || !one.overtaken);
        if (operation.lacks_member && is_expected) || pending().any(|one| one.timed_out) {
            signs.push(node);
        }
    }
    signs.extend(knots);
    signs
}
