//! What each host and each unfinished operation of a job depends on.
//!
//! An operation depends on the host of each member that has not issued it, and on whatever it is queued
//! behind on those that have. A host depends on the operations that its thread waits for: if no dump
//! says which, on all that it has pending.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::digraph::Digraph;
use super::job::{Job, Mismatch};
use super::model::{Direction, Peer, Pending, Transfer};

pub(super) enum Node {
    Host(u32),
    /// A collective, or a send with its receive.
    Operation(Operation),
    /// What must end on a rank before one of its operations can start.
    Queue(u32),
    /// The members of a group that have issued no more than so many collectives. With these in between,
    /// a group of n ranks needs n edges and not n squared.
    Laggards,
}

#[derive(Default)]
pub(super) struct Operation {
    /// Each member's record of it.
    pub(super) pending: Vec<usize>,
    /// Some member has not issued it.
    pub(super) lacks_member: bool,
    /// For a transfer, that member.
    pub(super) absent_peer: Option<u32>,
    /// It involves a rank that has no dump, or that is not known.
    pub(super) is_blind: bool,
    /// For a transfer, that rank.
    pub(super) missing_peer: Option<u32>,
    pub(super) is_mismatched: bool,
}

/// A sign that a rank's device no longer runs what its host queues.
#[derive(Clone, Copy)]
pub(super) struct Stopped {
    pub(super) pending: usize,
    pub(super) sign: Sign,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Sign {
    /// Another member has started the operation.
    NotStarted,
    /// Another has finished it.
    NotFinished,
    /// Another has finished later ones too.
    LeftBehind,
}

pub(super) struct Dependencies {
    pub(super) nodes: Vec<Node>,
    pub(super) graph: Digraph,
    pub(super) hosts: BTreeMap<u32, usize>,
    /// The node of each pending operation.
    pub(super) node_of: Vec<Option<usize>>,
    /// From hosts to sends and receives that they went past, and may since have come back to wait for.
    pub(super) doubtful: Vec<(usize, usize)>,
    pub(super) stopped: BTreeMap<u32, Stopped>,
    pub(super) transfer_mismatches: Vec<Mismatch>,
}

impl Dependencies {
    pub(super) fn new(job: &Job) -> Self {
        let mut this = Self {
            nodes: Vec::new(),
            graph: Digraph::default(),
            hosts: BTreeMap::new(),
            node_of: vec![None; job.places.len()],
            doubtful: Vec::new(),
            stopped: BTreeMap::new(),
            transfer_mismatches: Vec::new(),
        };
        this.hosts = job.ranks.keys().map(|&rank| (rank, this.add(Node::Host(rank)))).collect();
        let finished_elsewhere = this.add_collectives(job);
        this.add_transfers(job);
        this.add_queues(job, &finished_elsewhere);
        this.add_host_waits(job);
        this
    }

    pub(super) fn operation(&self, node: usize) -> Option<&Operation> {
        if let Node::Operation(operation) = &self.nodes[node] { Some(operation) } else { None }
    }

    pub(super) fn operations(&self) -> impl Iterator<Item = (usize, &Operation)> {
        (0..self.nodes.len()).filter_map(|node| Some((node, self.operation(node)?)))
    }

    fn add(&mut self, node: Node) -> usize {
        if let Node::Operation(operation) = &node {
            operation.pending.iter().for_each(|&pending| self.node_of[pending] = Some(self.nodes.len()));
        }
        self.nodes.push(node);
        self.graph.add_node()
    }

    fn note_stopped(&mut self, rank: u32, pending: usize, sign: Sign) {
        let known = self.stopped.entry(rank).or_insert(Stopped { pending, sign });
        if (sign, known.pending) > (known.sign, pending) {
            *known = Stopped { pending, sign };
        }
    }

    /// Returns the nodes that some member has finished, and which therefore depend on nothing.
    fn add_collectives(&mut self, job: &Job) -> BTreeSet<usize> {
        let mut by_group = BTreeMap::<usize, BTreeMap<u64, Vec<usize>>>::new();
        for (index, place) in job.places.iter().enumerate() {
            if let Some((group, number)) = place.filter(|_| job.pending(index).transfer.is_none()) {
                by_group.entry(group).or_default().entry(number).or_default().push(index);
            }
        }
        let mismatched: HashMap<_, _> =
            job.mismatches.iter().map(|found| (found.group, found.number)).collect();
        let mut finished_elsewhere = BTreeSet::new();
        for (index, operations) in by_group {
            let group = &job.groups[index];
            let mut by_issued = BTreeMap::<u64, Vec<u32>>::new();
            group
                .progress
                .iter()
                .for_each(|(&rank, view)| by_issued.entry(view.issued).or_default().push(rank));
            let (most_finished, mismatch) = (group.most_finished(), mismatched.get(&index).copied());
            let is_blind = !group.members_are_known || group.progress.len() < group.members.len();
            let mut laggards = None;
            for (number, pending) in operations {
                while let Some(level) = by_issued.first_entry().filter(|level| *level.key() < number) {
                    let node = self.add(Node::Laggards);
                    level.remove().iter().for_each(|rank| self.graph.add_edge(node, self.hosts[rank]));
                    laggards.replace(node).into_iter().for_each(|lower| self.graph.add_edge(node, lower));
                }
                let is_mismatched = mismatch == Some(number);
                let is_finished = (1..=most_finished).contains(&number)
                    && job.pending(pending[0]).call.family.needs_everyone();
                // With no number, nothing shows whether the other members have issued it.
                let is_blind =
                    is_blind || (number == Pending::UNNUMBERED && pending.len() < group.members.len());
                let is_started = pending.iter().any(|&one| job.pending(one).started);
                for &one in pending.iter().filter(|_| mismatch.is_none() && !group.on_host) {
                    let rank = job.rank_of(one);
                    let is_oldest = job.ranks[&rank].pending.first() == Some(&one);
                    if is_finished && number < most_finished {
                        self.note_stopped(rank, one, Sign::LeftBehind);
                    } else if is_finished && is_oldest {
                        self.note_stopped(rank, one, Sign::NotFinished);
                    } else if is_oldest && is_started && !job.pending(one).started && laggards.is_none() {
                        self.note_stopped(rank, one, Sign::NotStarted);
                    }
                }
                let absent = laggards.filter(|_| !is_finished && !is_mismatched);
                let node = self.add(Node::Operation(Operation {
                    pending,
                    lacks_member: absent.is_some(),
                    is_blind: is_blind && !is_finished,
                    is_mismatched,
                    ..Operation::default()
                }));
                absent.into_iter().for_each(|absent| self.graph.add_edge(node, absent));
                finished_elsewhere.extend(is_finished.then_some(node));
            }
        }
        finished_elsewhere
    }

    /// The flight recorder numbers all of a rank's transfers in a group together, so its numbers say
    /// nothing about one pair. They are matched pair by pair instead.
    fn add_transfers(&mut self, job: &Job) {
        // By group, source and destination: the sends and the receives.
        let mut channels = BTreeMap::<_, [Vec<usize>; 2]>::new();
        let mut takes_any = BTreeSet::new();
        for (&rank, index) in
            job.ranks.iter().flat_map(|(rank, all)| all.pending.iter().map(move |&one| (rank, one)))
        {
            let (Some(transfer), Some((group, _))) = (job.pending(index).transfer, job.places[index]) else {
                continue;
            };
            match (peer_of(transfer, rank, &job.groups[group].members), transfer.direction) {
                (Some(peer), Direction::Send) => {
                    channels.entry((group, rank, peer)).or_default()[0].push(index)
                }
                (Some(peer), Direction::Receive) => {
                    channels.entry((group, peer, rank)).or_default()[1].push(index)
                }
                (None, direction) => {
                    takes_any.extend((direction == Direction::Receive).then_some((group, rank)));
                    self.add(Node::Operation(Operation {
                        pending: vec![index],
                        is_blind: true,
                        ..Operation::default()
                    }));
                }
            }
        }
        for ((group, source, destination), [sends, receives]) in channels {
            let number = |&index: &usize| job.pending(index).transfer?.number;
            let is_numbered = sends.iter().chain(&receives).all(|index| number(index).is_some());
            let mut pairs = BTreeMap::<u64, Vec<usize>>::new();
            for (place, index) in sends.iter().enumerate().chain(receives.iter().enumerate()) {
                let key = number(index).filter(|_| is_numbered).unwrap_or(place as u64);
                pairs.entry(key).or_default().push(*index);
            }
            let is_alone = pairs.len() == 1;
            for pending in pairs.into_values() {
                let mut operation = Operation { pending, ..Operation::default() };
                if let [only] = operation.pending[..] {
                    let peer = if job.rank_of(only) == source { destination } else { source };
                    let theirs = if peer == source { &sends } else { &receives };
                    let has_later = is_numbered && theirs.last().and_then(number) > number(&only);
                    let is_taken = peer == destination && takes_any.contains(&(group, peer));
                    if !job.ranks.contains_key(&peer) {
                        (operation.is_blind, operation.missing_peer) = (true, Some(peer));
                    } else if !has_later && !is_taken && has_yet_to_answer(job, only, peer) {
                        (operation.lacks_member, operation.absent_peer) = (true, Some(peer));
                    }
                } else if is_alone {
                    let mismatch = transfer_mismatch(job, group, &operation.pending);
                    operation.is_mismatched = mismatch.is_some();
                    self.transfer_mismatches.extend(mismatch);
                }
                let absent = operation.absent_peer;
                let node = self.add(Node::Operation(operation));
                absent.into_iter().for_each(|peer| self.graph.add_edge(node, self.hosts[&peer]));
            }
        }
    }

    fn add_queues(&mut self, job: &Job, finished_elsewhere: &BTreeSet<usize>) {
        let mut queues = HashMap::new();
        for index in 0..job.places.len() {
            let Some(node) = self.node_of[index] else { continue };
            if self.operation(node).is_some_and(|operation| operation.is_mismatched) {
                continue;
            }
            let rank = job.rank_of(index);
            if self.stopped.contains_key(&rank) {
                self.graph.add_edge(node, self.hosts[&rank]);
            } else if let Some(queue) =
                job.pending(index).queue.filter(|_| !finished_elsewhere.contains(&node))
            {
                let ahead = *queues.entry(queue).or_insert_with(|| {
                    let ahead = self.add(Node::Queue(rank));
                    for operation in job.record.queues[queue].iter().filter_map(|&one| self.node_of[one]) {
                        self.graph.add_edge(ahead, operation);
                    }
                    ahead
                });
                self.graph.add_edge(node, ahead);
            }
        }
    }

    fn add_host_waits(&mut self, job: &Job) {
        for (rank, known) in job.ranks.iter().filter(|(rank, _)| !self.stopped.contains_key(rank)) {
            let (host, waits) = (self.hosts[rank], job.waits(*rank));
            for operation in waits.clone().flat_map(|wait| wait.behind.iter().flatten()) {
                self.node_of[*operation].into_iter().for_each(|node| self.graph.add_edge(host, node));
            }
            if !known.waits.is_empty() && waits.clone().all(|wait| wait.behind.is_some()) {
                continue;
            }
            // A backend on the host blocks the call that it was given last.
            let mut pending = known.pending.clone();
            if pending
                .last()
                .and_then(|&last| job.places[last])
                .is_some_and(|(group, _)| job.groups[group].on_host)
            {
                pending.reverse();
            }
            for (operation, node) in
                pending.iter().filter_map(|&one| Some((job.pending(one), self.node_of[one]?)))
            {
                if operation.transfer.is_some() && operation.overtaken && known.waits.is_empty() {
                    self.doubtful.push((host, node));
                } else {
                    self.graph.add_edge(host, node);
                }
            }
        }
    }
}

fn peer_of(transfer: Transfer, rank: u32, members: &[u32]) -> Option<u32> {
    match (transfer.peer, members) {
        (Peer::Rank(peer), _) => Some(peer),
        (Peer::RankPosition { own, peer }, _) if members.get(own as usize) == Some(&rank) => {
            members.get(peer as usize).copied()
        }
        (_, &[one, other]) => Some(if one == rank { other } else { one }),
        // Some writers give ranks in the job.
        (Peer::RankPosition { own, peer }, _) => {
            Some(peer).filter(|peer| own == rank && members.contains(peer))
        }
        (Peer::Any, _) => None,
    }
}

/// Whether `peer`, which has no matching transfer pending, has not issued it either. A small send may
/// finish before its receive has begun.
fn has_yet_to_answer(job: &Job, index: usize, peer: u32) -> bool {
    let operation = job.pending(index);
    let answered = || {
        let Transfer { direction, peer: Peer::RankPosition { own, .. }, number } = operation.transfer? else {
            return None;
        };
        let group_view = job.groups[job.places[index]?.0].progress.get(&peer)?.group_view?;
        let answer = if direction == Direction::Send { Direction::Receive } else { Direction::Send };
        Some(
            job.record.group_views[group_view].transfers.as_ref()?.get(&(answer, own)).copied().unwrap_or(0)
                >= number?,
        )
    };
    // With nothing queued ahead of it, it would have finished by now.
    answered().map_or(operation.queue.is_none(), |answered| !answered)
}

fn transfer_mismatch(job: &Job, group: usize, pair: &[usize]) -> Option<Mismatch> {
    let [send, receive] = pair else { return None };
    let (sent, received) = (job.pending(*send), job.pending(*receive));
    let subject = sent.call.conflict(&received.call)?;
    // Only what is next on both ranks is surely a pair. The host's backends match by tags, which are not recorded.
    let is_sure = sent.queue.is_none() && received.queue.is_none() && !job.groups[group].on_host;
    let sides = pair.iter().map(|&one| (job.pending(one).call.clone(), vec![job.rank_of(one)])).collect();
    is_sure.then_some(Mismatch { group, number: sent.sequence, subject, sides })
}
