//! Says what was found, what to do about it, and what the dumps leave open.

mod dead_ends;
mod unknowns;

use std::collections::{BTreeMap, BTreeSet};

use super::dependencies::{Dependencies, Sign};
use super::drawing::{self, Drawn};
use super::job::{Job, Mismatch};
use super::model::Pending;
use super::roots::Roots;
use super::words::{at_site, how_long, place, step, subject, timed_out, verb};
use super::{Root, Source, WaitGraph, WaitReason};
use crate::diagnosis::{Diagnosis, Finding};
use crate::rank_list;

/// How many steps of a cycle, or sides of a mismatch, a message spells out.
const MAX_PARTS: usize = 6;

const HOST_ADVICE: &str = "Look at that process and its log: a crash, a data loader, a checkpoint, a lock, or a \
    branch that skips the call. `clearway run --watch` records the Python line at which it stands.";
const KNOWN_LINE_ADVICE: &str =
    "Find out why it stays at that line, and whether it took a branch that the other ranks did not.";
const DEVICE_ADVICE: &str = "Look for a GPU error in that rank's log and for an Xid in its machine's kernel log, \
    and for a kernel that never ends. If it is the same machine each time, take it out of the job.";
pub(super) const LONE_WAIT_ADVICE: &str = "Look at what it queued or called before that line: a kernel that never \
    ends, a lock, or work that is just slow. CUDA_LAUNCH_BLOCKING=1 moves a device's wait to the launch at fault.";
const STALL_ADVICE: &str = "Look at the network and the devices: NCCL_DEBUG=INFO, the links' error counters, and Xids \
    in the kernel logs. Look too for a kernel that never ends on some rank, queued before the collective. \
    `clearway run --watch` records where each host stands.";

pub(super) fn explain(job: &Job, dependencies: &Dependencies, roots: &Roots, diagnosis: &mut Diagnosis) {
    let edges = drawing::edges(job, dependencies, roots);
    let mut story = Story { job, dependencies, roots, edges, diagnosis, found: Vec::new() };
    let earlier = story.diagnosis.findings.len();
    job.mismatches.iter().chain(&dependencies.transfer_mismatches).for_each(|one| story.mismatch(one));
    story.cycles();
    story.lone_ranks();
    story.host_waits();
    if story.diagnosis.findings.len() == earlier {
        story.dead_end();
    }
    story.gaps();
    let may_be_elsewhere = story.edges.iter().any(|drawn| drawn.edge.reason == WaitReason::NoDump);
    if story.diagnosis.findings.len() == earlier || (story.found.is_empty() && may_be_elsewhere) {
        story.open_questions();
    }

    let Story { found, edges, .. } = story;
    let suspects: BTreeSet<_> = found.iter().flat_map(|root| &root.ranks).copied().collect();
    diagnosis.suspect_ranks.extend(&suspects);
    diagnosis.hang = Some(WaitGraph {
        nodes: drawing::nodes(job, &suspects),
        edges: edges.into_iter().map(|drawn| drawn.edge).collect(),
        roots: found,
        source: job.context.source,
    });
}

struct Story<'a> {
    job: &'a Job,
    dependencies: &'a Dependencies,
    roots: &'a Roots,
    edges: Vec<Drawn>,
    diagnosis: &'a mut Diagnosis,
    found: Vec<Root>,
}

impl Story<'_> {
    fn root(&mut self, kind: &'static str, ranks: Vec<u32>, message: String, advice: &str) {
        self.diagnosis.findings.push(Finding::new(kind, ranks.iter().copied(), message, advice));
        self.found.push(Root { kind, ranks, cycle: Vec::new() });
    }

    fn mismatch(&mut self, mismatch: &Mismatch) {
        let (job, Mismatch { group, number, subject, sides }) = (self.job, mismatch);
        let pending_on = |rank: u32| {
            let mut pending = job.ranks.get(&rank)?.pending.iter().copied();
            pending.find(|&one| job.places[one] == Some((*group, *number)))
        };
        let side = |(call, ranks): &(_, Vec<u32>)| {
            let pending = ranks.iter().find_map(|&rank| pending_on(rank));
            let waits_here = |one: usize| {
                let mut waits = job.waits(job.rank_of(one));
                waits.find(|wait| wait.behind == Some(vec![one]))?.host.site.clone()
            };
            let site = pending.and_then(|one| job.pending(one).site.clone().or_else(|| waits_here(one)));
            let site = site.map(|site| format!(" at {site}")).unwrap_or_default();
            format!("{} issued {call}{site}", rank_list(ranks))
        };
        let told: Vec<_> = sides.iter().take(MAX_PARTS).map(side).collect();
        let more = if sides.len() > MAX_PARTS { ", and others yet other things" } else { "" };
        let has_ended = !sides.iter().flat_map(|side| &side.1).any(|&rank| pending_on(rank).is_some())
            && !self.dependencies.transfer_mismatches.iter().any(|one| std::ptr::eq(one, mismatch))
            && !job.groups[*group]
                .group_views
                .iter()
                .any(|&group_view| job.record.group_views[group_view].retires_at_issue);
        let ended = if has_ended { " It ended all the same, so its result cannot be trusted." } else { "" };
        let label = &job.groups[*group].label;
        self.root(
            "mismatch",
            mismatch.odd_ranks(),
            format!("Operation {number} of {label} differs in its {subject}: {}{more}.{ended}", told.join("; ")),
            "Every member must make the same calls in the same order, with the same sizes and types. Look for a \
             branch or a shape that depends on the rank or on the data, such as a short last batch or a skipped step.",
        );
    }

    fn cycles(&mut self) {
        for cycle in &self.roots.cycles {
            let steps = drawing::steps(self.job, self.dependencies, cycle);
            let mut told: Vec<_> = steps.iter().take(MAX_PARTS).map(step).collect();
            if steps.len() > MAX_PARTS {
                told.push(format!("The cycle closes after {} more steps.", steps.len() - MAX_PARTS));
            }
            let mut waits = steps.iter().filter_map(|step| step.host_wait.as_ref());
            let advice = if waits.clone().any(|wait| wait.kind == "unknown") {
                "Issue the collectives in the same order on every rank. A line that calls no sync may still wait for \
                 the device: a kernel's first launch loads its module, and that waits for the kernels that are \
                 running. Run each kernel once before the collectives overlap, or set CUDA_MODULE_LOADING=EAGER."
            } else if waits.any(|wait| wait.kind != "collective") {
                "Issue the collectives in the same order on every rank, and look for a rank that takes an extra \
                 step. If they must overlap, remove the host's wait between them, or wait for the one stream that \
                 it needs and not for the whole device."
            } else {
                "Issue the operations in the same order on every rank, across groups too, and look for a branch that \
                 skips one. Pair sends with receives by batch_isend_irecv, or let one side receive first."
            };
            let who = subject(&cycle.ranks, "waits for itself", "wait for each other");
            self.root(
                "cycle",
                cycle.ranks.clone(),
                format!("{who}. {}{}", told.join(" "), self.strays(&cycle.ranks)),
                advice,
            );
            self.found.last_mut().into_iter().for_each(|root| root.cycle = steps.clone());
        }
    }

    /// In a large cycle, the few ranks that all the rest are waiting for.
    fn strays(&self, ranks: &[u32]) -> String {
        let is_inside = |rank: &u32| ranks.binary_search(rank).is_ok();
        let edges =
            self.edges.iter().map(|drawn| &drawn.edge).filter(|edge| edge.reason != WaitReason::NoDump);
        let lopsided = edges
            .filter(|edge| edge.waiting.len() > edge.awaited.len() && edge.awaited.iter().all(is_inside));
        let strays: BTreeSet<_> = lopsided.flat_map(|edge| &edge.awaited).copied().collect();
        if strays.is_empty() || 2 * strays.len() >= ranks.len() {
            return String::new();
        }
        let strays = Vec::from_iter(strays);
        format!(" {} from the order of the others: look there first.", subject(&strays, "departs", "depart"))
    }

    fn lone_ranks(&mut self) {
        let job = self.job;
        let named: BTreeSet<_> = self.found.iter().flat_map(|root| &root.ranks).copied().collect();
        // The operation that each rank missed first, as far as the others' queues show.
        let mut missed = BTreeMap::new();
        for (index, drawn) in
            self.edges.iter().enumerate().filter(|(_, one)| one.edge.reason == WaitReason::NotIssued)
        {
            let key = (job.pending(drawn.pending).transfer.is_some(), drawn.depth, index);
            for &rank in &drawn.edge.awaited {
                missed.entry(rank).and_modify(|best: &mut (_, _, _)| *best = key.min(*best)).or_insert(key);
            }
        }
        let mut alike = BTreeMap::<_, Vec<u32>>::new();
        for &rank in self.roots.lone.difference(&named) {
            let stopped = self.dependencies.stopped.get(&rank);
            let edge = missed.get(&rank).map(|&(.., index)| index);
            let place = job.main_wait(rank).map(|wait| place(&wait.host));
            let is_idle = job.ranks[&rank].pending.is_empty();
            alike
                .entry((edge.is_none(), edge, stopped.map(|why| why.sign), place, is_idle))
                .or_default()
                .push(rank);
        }
        for ((_, edge, sign, place, is_idle), ranks) in alike {
            let mut told = Vec::new();
            if let Some(Drawn { edge, pending, .. }) = edge.map(|index| &self.edges[index]) {
                let site = at_site(job.pending(*pending));
                let (who, others) = (subject(&ranks, "never", "never"), rank_list(&edge.waiting));
                let verb = if job.pending(*pending).transfer.is_some() { "answered" } else { "arrived at" };
                told.push(format!(
                    "{who} {verb} {}, which {others} issued{site}.{}{}",
                    job.describe(*pending),
                    timed_out(self.records(*pending)).unwrap_or_default(),
                    lag(job, *pending, &ranks).unwrap_or_default()
                ));
                if 2 * edge.waiting.len() < ranks.len() && job.pending(*pending).transfer.is_none() {
                    told.push(format!("It may also be {others} that made a call too many."));
                }
            } else if sign.is_none() {
                told.push(format!("{} issued what others wait for.", subject(&ranks, "has not", "have not")));
            }
            let first = ranks[0];
            if let Some(sign) = sign {
                let operation = job.describe(self.dependencies.stopped[&first].pending);
                let (here, there) = match sign {
                    Sign::NotStarted => ("started", "have"),
                    Sign::NotFinished => ("finished", "have"),
                    Sign::LeftBehind => ("finished", "have finished it and later ones"),
                };
                told.push(format!(
                    "The {} of {} to have stopped: rank {first} has not {here} {operation}, and other members {there}.",
                    verb(&ranks, "device", "devices"),
                    format_args!("{} {}", rank_list(&ranks), verb(&ranks, "seems", "seem")),
                ));
            }
            if let (Some(place), Some(wait)) = (&place, job.main_wait(first)) {
                told.push(format!(
                    "{} in {place}{}.",
                    subject(&ranks, "stood", "stood"),
                    how_long(&wait.host)
                ));
            } else if is_idle {
                let whose = verb(
                    &ranks,
                    "It has nothing unfinished, so its host is",
                    "They have nothing unfinished, so their hosts are",
                );
                told.push(match job.context.source {
                    Source::Dumps => format!("{whose} stuck outside any collective, or gone."),
                    Source::Logs => format!("{whose} stuck outside the groups that the logs show."),
                });
            } else if let (None, Some(&oldest)) = (sign, job.ranks[&first].pending.first()) {
                told.push(format!(
                    "Rank {first} has not finished {}, though it waits for no other rank.",
                    job.describe(oldest)
                ));
            }
            let advice = match (sign, &place) {
                (None, Some(_)) => KNOWN_LINE_ADVICE,
                (None, None) if is_idle => HOST_ADVICE,
                _ => DEVICE_ADVICE,
            };
            let kind = if edge.is_none() && sign.is_some() { "device-stopped" } else { "never-arrived" };
            self.root(kind, ranks, told.join(" "), advice);
        }
    }

    /// Threads that are stuck, where no root explains it.
    fn host_waits(&mut self) {
        let (job, Dependencies { graph, hosts, .. }) = (self.job, self.dependencies);
        let named: BTreeSet<_> = self.found.iter().flat_map(|root| &root.ranks).copied().collect();
        let mut alike = BTreeMap::<_, Vec<u32>>::new();
        for (&rank, &host) in hosts.iter().filter(|(rank, _)| !named.contains(rank)) {
            let Some(wait) = job.main_wait(rank).filter(|wait| wait.host.stuck) else { continue };
            if self.roots.is_blind[host] || graph.next(host).any(|node| self.roots.is_stuck[node]) {
                continue;
            }
            let operation = graph.next(host).last().and_then(|node| self.dependencies.operation(node));
            // A wait in a call that the recorder does not see, such as gloo's receive, may be for anyone.
            let is_alone = operation.is_none() && wait.host.kind != "collective";
            if is_alone || named.is_empty() {
                let operation = operation.map(|operation| job.describe(operation.pending[0]));
                alike.entry((!is_alone, operation, place(&wait.host))).or_default().push(rank);
            }
        }
        for ((is_shared, operation, place), ranks) in alike {
            let time = job.main_wait(ranks[0]).map(|wait| how_long(&wait.host)).unwrap_or_default();
            let stood = format!("{} in {place}{time}", subject(&ranks, "stood", "stood"));
            if let Some(operation) = operation {
                self.diagnosis.findings.push(Finding::new(
                    "collective-stalled",
                    ranks,
                    format!(
                        "{stood}, for {operation}. Every member has issued that, and it does not finish."
                    ),
                    STALL_ADVICE,
                ));
            } else if is_shared {
                self.diagnosis.findings.push(Finding::new(
                    "host-wait",
                    ranks,
                    format!(
                        "{stood}, in an exchange with other ranks that the flight recorder does not list."
                    ),
                    "Compare the line at which each rank stands, and look for one that took another branch.",
                ));
            } else {
                self.root(
                    "host-wait",
                    ranks,
                    format!("{stood}, with no collective behind the wait."),
                    LONE_WAIT_ADVICE,
                );
            }
        }
    }

    /// Each member's record of the operation that this one belongs to.
    fn records(&self, pending: usize) -> impl Iterator<Item = &Pending> {
        let operation = self.dependencies.node_of[pending].and_then(|node| self.dependencies.operation(node));
        operation.into_iter().flat_map(|operation| &operation.pending).map(|&one| self.job.pending(one))
    }
}

/// A sentence after a space: how many collectives these ranks lack in the group of one that they have missed.
fn lag(job: &Job, pending: usize, ranks: &[u32]) -> Option<String> {
    let (group, _) = job.places[pending].filter(|_| job.pending(pending).transfer.is_none())?;
    let progress = &job.groups[group].progress;
    let issued = |rank| progress.get(rank).filter(|view| view.is_exact).map(|view| view.issued);
    let own = issued(&ranks[0]).filter(|&own| ranks.iter().all(|rank| issued(rank) == Some(own)))?;
    let count = match progress.values().map(|view| view.issued).max()? - own {
        1 => "one collective".into(),
        count => format!("{count} collectives"),
    };
    Some(format!(" {} {count} behind.", subject(ranks, "is", "are")))
}
