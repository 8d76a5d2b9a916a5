//! All the dumps as one job.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use super::groups::{self, Group};
use super::model::{Call, Context, Dump, Numbering, Pending, Record, Wait};

/// A dump that is out of date by less than this is of the same run, which was therefore moving.
const SAME_RUN_NS: u64 = 60_000_000_000;

pub(super) struct Job {
    pub(super) context: Context,
    pub(super) record: Record,
    pub(super) groups: Vec<Group>,
    /// The ranks that have a dump which is up to date.
    pub(super) ranks: BTreeMap<u32, Rank>,
    /// The others, ascending.
    pub(super) missing: Vec<u32>,
    /// Those of them whose dump is older than another rank's progress.
    pub(super) out_of_date: BTreeSet<u32>,
    /// No dump gives the job's size or a list of members, so there may be ranks above those seen.
    pub(super) size_is_unknown: bool,
    /// The job went on between one dump and another.
    pub(super) was_moving: bool,
    /// For each pending operation of `ranks`, its group and the number by which members match it.
    pub(super) places: Vec<Option<(usize, u64)>>,
    /// The first in each group that has one.
    pub(super) mismatches: Vec<Mismatch>,
}

#[derive(Default)]
pub(super) struct Rank {
    /// Indices into the record, in the order of issue.
    pub(super) pending: Vec<usize>,
    pub(super) waits: Vec<usize>,
}

/// Members that issued different things as one operation.
pub(super) struct Mismatch {
    pub(super) group: usize,
    pub(super) number: u64,
    /// What they disagree on.
    pub(super) subject: &'static str,
    /// Who issued what, the largest side first.
    pub(super) sides: Vec<(Arc<Call>, Vec<u32>)>,
}

impl Mismatch {
    /// All but the largest side, or everyone if two sides are equally large.
    pub(super) fn odd_ranks(&self) -> Vec<u32> {
        let has_winner = self.sides.get(1).is_some_and(|(_, second)| second.len() < self.sides[0].1.len());
        let mut odd: Vec<_> =
            self.sides.iter().skip(has_winner.into()).flat_map(|side| &side.1).copied().collect();
        odd.sort_unstable();
        odd
    }
}

impl Job {
    /// An error says why the dumps were not joined.
    pub(super) fn new(mut dumps: Vec<Dump>, context: Context) -> Result<Self, String> {
        let states_size = dumps.iter().any(|dump| dump.world_size.is_some());
        // Of two equal views the first is kept, and waits refer to those of Clearway's dumps.
        dumps.sort_by_key(|dump| dump.process.is_none());
        let (mut record, mut times, mut world_size) = (Record::default(), BTreeMap::new(), 0);
        for dump in dumps {
            for &rank in &dump.ranks {
                let time_ns = times.entry(rank).or_insert(0);
                *time_ns = dump.time_ns.max(*time_ns);
                world_size = world_size.max(rank + 1);
            }
            world_size = world_size.max(dump.world_size.unwrap_or(0));
            record.append(dump.record);
        }
        let mut seen = HashSet::new();
        let lists = record.group_views.iter().filter_map(|group_view| group_view.members.as_ref());
        let listed = lists.filter(|list| seen.insert(Arc::as_ptr(list))).flat_map(|list| list.iter()).max();
        let world: Arc<[u32]> = (0..world_size.max(listed.map_or(0, |rank| rank + 1))).collect();
        let size_is_unknown = !states_size && listed.is_none();

        let mut groups = groups::join(&record, &times.keys().copied().collect(), &world)?;
        if record.waits.iter().any(|wait| wait.host.stuck) {
            reopen_unobserved(&mut record, &groups);
        }
        let places = number_operations(&mut record, &mut groups);
        let mut out_of_date = BTreeSet::new();
        for group in &mut groups {
            let behind = group.out_of_date(&record.group_views);
            if !behind.is_empty() {
                // It may also be that an abort ended the others' operations, so their ends prove nothing more.
                group.progress.values_mut().for_each(|progress| progress.finished = 0);
            }
            out_of_date.extend(behind);
        }
        groups.iter_mut().for_each(|group| group.progress.retain(|rank, _| !out_of_date.contains(rank)));
        let latest_ns = times.values().copied().max().unwrap_or(0);
        let was_moving = out_of_date.iter().any(|rank| latest_ns - times[rank] < SAME_RUN_NS);

        let current = times.keys().filter(|rank| !out_of_date.contains(rank));
        let mut job = Self {
            mismatches: (groups.iter().enumerate())
                .filter_map(|(index, group)| first_mismatch(index, group, &record))
                .collect(),
            ranks: current.map(|&rank| (rank, Rank::default())).collect(),
            missing: Vec::new(),
            context,
            record,
            groups,
            out_of_date,
            size_is_unknown,
            was_moving,
            places,
        };
        job.missing = world.iter().copied().filter(|rank| !job.ranks.contains_key(rank)).collect();
        job.list_by_rank();
        Ok(job)
    }

    fn list_by_rank(&mut self) {
        for (index, operation) in self.record.pending.iter().enumerate() {
            let rank = self.record.group_views[operation.group_view]
                .rank
                .filter(|rank| self.ranks.contains_key(rank));
            let (Some(rank), Some((group, _))) = (rank, self.places[index]) else {
                self.places[index] = None;
                continue;
            };
            if self.groups[group]
                .progress
                .get(&rank)
                .is_some_and(|view| view.group_view == Some(operation.group_view))
            {
                self.ranks.entry(rank).or_default().pending.push(index);
            }
        }
        for (index, wait) in self.record.waits.iter().enumerate() {
            for rank in &wait.ranks {
                self.ranks.get_mut(rank).into_iter().for_each(|rank| rank.waits.push(index));
            }
        }
    }

    pub(super) fn pending(&self, index: usize) -> &Pending {
        &self.record.pending[index]
    }

    pub(super) fn knows_members(&self, pending: usize) -> bool {
        self.places[pending].is_some_and(|(group, _)| self.groups[group].members_are_known)
    }

    /// Every operation that has a place has a rank.
    pub(super) fn rank_of(&self, pending: usize) -> u32 {
        self.record.group_views[self.pending(pending).group_view].rank.unwrap_or_default()
    }

    pub(super) fn waits(&self, rank: u32) -> impl Iterator<Item = &Wait> + Clone {
        self.ranks.get(&rank).into_iter().flat_map(|rank| &rank.waits).map(|&wait| &self.record.waits[wait])
    }

    /// The wait that says most about a rank.
    pub(super) fn main_wait(&self, rank: u32) -> Option<&Wait> {
        self.waits(rank).find(|wait| wait.host.stuck).or_else(|| self.waits(rank).next())
    }

    /// Whether something is known to have stood still for long. A dump of the flight recorder may just
    /// as well be of a job at full speed.
    pub(super) fn has_timed_out(&self) -> bool {
        self.ranks.iter().any(|(&rank, Rank { pending, .. })| {
            self.waits(rank).any(|wait| wait.host.stuck)
                || pending.iter().any(|&one| self.pending(one).timed_out)
        })
    }

    /// Such as `all_reduce 7 of group 2`.
    pub(super) fn describe(&self, pending: usize) -> String {
        let Pending { call, sequence, .. } = self.pending(pending);
        let group = self.places[pending].map_or("its group", |(group, _)| &self.groups[group].label);
        match *sequence {
            Pending::UNNUMBERED => format!("{} of {group}", call.name),
            _ => format!("{} {sequence} of {group}", call.name),
        }
    }
}

/// In a job that stands still, a collective whose end its backend cannot see has not ended if a member lacks it.
fn reopen_unobserved(record: &mut Record, groups: &[Group]) {
    for group in groups {
        let least = group.progress.values().map(|view| view.issued).min().unwrap_or(0);
        let group_views = group.progress.values().filter_map(|view| view.group_view);
        for group_view in group_views.filter(|&group_view| record.group_views[group_view].retires_at_issue) {
            let next = record.group_views[group_view].history.iter().find(|(sequence, _)| *sequence > least);
            record
                .pending
                .extend(next.map(|(sequence, call)| Pending::new(group_view, *sequence, call.clone())));
        }
    }
}

/// Where entries count sends and receives too, members can only be matched by what they have pending.
fn number_operations(record: &mut Record, groups: &mut [Group]) -> Vec<Option<(usize, u64)>> {
    let mut group_of = vec![None; record.group_views.len()];
    for (index, group) in groups.iter().enumerate() {
        for &group_view in &group.group_views {
            group_of[group_view].get_or_insert(index);
            if group.numbering == Numbering::EntriesMixed {
                record.group_views[group_view].history.clear();
            }
        }
    }
    let place = |operation: &Pending| {
        let group = group_of[operation.group_view]?;
        if operation.transfer.is_some() || groups[group].numbering != Numbering::EntriesMixed {
            return Some((group, operation.sequence));
        }
        let history = &mut record.group_views[operation.group_view].history;
        history.push((history.len() as u64 + 1, operation.call.clone()));
        Some((group, history.len() as u64))
    };
    let places = record.pending.iter().map(place).collect();
    for group in groups.iter_mut().filter(|group| group.numbering == Numbering::EntriesMixed) {
        for progress in group.progress.values_mut() {
            progress.issued = progress
                .group_view
                .map_or(0, |group_view| record.group_views[group_view].history.len() as u64);
            (progress.finished, progress.is_exact) = (0, false);
        }
    }
    places
}

fn first_mismatch(index: usize, group: &Group, record: &Record) -> Option<Mismatch> {
    let histories = || {
        group
            .progress
            .iter()
            .filter_map(|(&rank, view)| Some((rank, &record.group_views[view.group_view?].history)))
    };
    let mut usual = HashMap::<u64, &Call>::new();
    let mut first = None;
    for (number, call) in histories().flat_map(|(_, history)| history) {
        if let Some(subject) = usual.entry(*number).or_insert(call).conflict(call) {
            first = [first, Some((*number, subject))].into_iter().flatten().min();
        }
    }
    let (number, subject) = first?;
    let mut sides = BTreeMap::<_, (Arc<Call>, Vec<u32>)>::new();
    for (rank, history) in histories() {
        if let Some((_, call)) = history.iter().find(|(other, _)| *other == number) {
            let key = (call.family, call.elements, call.element_type.clone());
            sides.entry(key).or_insert_with(|| (call.clone(), Vec::new())).1.push(rank);
        }
    }
    let mut sides = Vec::from_iter(sides.into_values());
    sides.sort_by_key(|(_, ranks)| (std::cmp::Reverse(ranks.len()), ranks[0]));
    (sides.len() > 1).then_some(Mismatch { group: index, number, subject, sides })
}
