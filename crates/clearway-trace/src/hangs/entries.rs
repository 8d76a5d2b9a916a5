//! What the flight recorder's entries mean: which have finished, and what each is queued behind.
//!
//! Its `state` alone misleads. Older gloo backends never advance it, and only set `retired`. Under NCCL,
//! an entry that is retired but not completed has timed out, but a backend that cannot see an operation end
//! retires each as it is issued. The members of a coalesced batch stay
//! `scheduled` for ever, and one more entry after them carries the state of all. A dump of active entries
//! leaves that one out once it has completed, and keeps the members.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::model::{
    Call, Counters, Direction, Family, GroupView, Numbering, Peer, Pending, Record, Transfer,
};

pub(super) struct Group {
    pub(super) name: Arc<str>,
    pub(super) description: Option<Arc<str>>,
    pub(super) members: Option<Arc<[u32]>>,
}

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Collective,
    Transfer(Direction, Peer),
    EndOfBatch,
}

/// What an entry's `profiling_name` says.
#[derive(Clone, Copy)]
pub(super) struct Name {
    pub(super) kind: Kind,
    pub(super) family: Family,
    pub(super) on_host: bool,
    pub(super) is_nccl: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Scheduled,
    Started,
    Completed,
    /// It was issued, and its backend cannot see any more.
    Unobserved,
}

#[derive(Clone)]
pub(super) struct Entry {
    pub(super) record: Option<u64>,
    pub(super) group: usize,
    pub(super) id: Option<u64>,
    /// How many collectives, transfers and operations of any kind the group had issued, this one included.
    pub(super) collective: u64,
    pub(super) transfer: u64,
    pub(super) operation: Option<u64>,
    pub(super) name: Name,
    pub(super) call: Arc<Call>,
    pub(super) state: State,
    pub(super) retired: bool,
    pub(super) is_transfer: bool,
    pub(super) was_started: bool,
    pub(super) issued_ns: Option<u64>,
    /// When the recorder noticed its end.
    pub(super) completed_ns: Option<u64>,
    pub(super) timeout_ns: Option<u64>,
}

/// Takes entries for ended if their backend retires them at issue, as the lack of any later state shows.
pub(super) fn settle_retired(entries: &mut [Entry]) {
    if entries.iter().all(|entry| entry.state == State::Scheduled) {
        for entry in entries
            .iter_mut()
            .filter(|entry| entry.retired && !entry.name.on_host && !entry.is_from_nccl_watchdog())
        {
            entry.state = State::Unobserved;
        }
    }
}

impl Entry {
    fn has_ended(&self) -> bool {
        matches!(self.state, State::Completed | State::Unobserved) || (self.retired && self.name.on_host)
    }

    /// The hook that records for other backends, and for later NCCL ones, counts operations from 0.
    fn is_from_nccl_watchdog(&self) -> bool {
        let count = self.collective.saturating_add(self.transfer);
        self.name.is_nccl && self.operation.is_none_or(|operation| operation >= count)
    }

    fn ends_batch(&self) -> bool {
        matches!(self.name.kind, Kind::EndOfBatch)
    }

    fn shares_batch(&self, next: &Self) -> bool {
        (self.group, self.collective, self.transfer) == (next.group, next.collective, next.transfer)
            && !(self.name.on_host || self.ends_batch())
            && (self.is_transfer == next.is_transfer || next.ends_batch())
    }

    fn numbering(&self) -> Numbering {
        match self.operation {
            _ if self.is_transfer && self.transfer == 0 && !self.name.on_host => Numbering::EntriesMixed,
            _ if self.is_transfer || self.transfer > 0 => Numbering::CountersMixed,
            Some(operation) if Some(operation) == self.collective.checked_sub(1) => {
                Numbering::CountersFromZero
            }
            Some(operation) if self.name.on_host && operation != self.collective => Numbering::CountersMixed,
            _ => Numbering::Plain,
        }
    }
}

/// What was launched as one: a single entry, or a batch.
struct Launch<'a> {
    first: usize,
    entries: &'a [Entry],
    finished: bool,
}

/// `site` gives the line that issued the entry of some index.
pub(super) fn interpret(
    groups: &[Group],
    entries: &[Entry],
    counters: Vec<(u64, Counters)>,
    mut site: impl FnMut(usize) -> Option<String>,
) -> Record {
    let on_host = entries.first().map(|entry| entry.name.on_host);
    let group_view = |Group { name, description, members }: &Group| GroupView {
        name: name.clone(),
        description: description.clone(),
        members: members.clone(),
        on_host,
        ..GroupView::default()
    };
    let mut record = Record { group_views: groups.iter().map(group_view).collect(), ..Record::default() };
    record.lacks_entries =
        entries.is_empty() && counters.iter().any(|(_, counters)| counters.enqueued > counters.completed);

    // A group that was made anew under its old name starts counting again.
    let mut starts = vec![0; record.group_views.len()];
    for (index, entry) in entries.iter().enumerate() {
        let group_view = &mut record.group_views[entry.group];
        if group_view.issued > Some(entry.collective) && (!entry.is_transfer || group_view.id != entry.id) {
            starts[entry.group] = index;
            group_view.issued = None;
        }
        group_view.issued = group_view.issued.max(Some(entry.collective));
        (group_view.id, group_view.on_host) = (entry.id, Some(entry.name.on_host));
        group_view.numbering = group_view.numbering.max(entry.numbering());
        group_view.hides_failure |= entry.has_ended() && entry.state != State::Completed;
        group_view.retires_at_issue |= entry.state == State::Unobserved;
    }
    attach_counters(&mut record, counters);

    let launches = launches(entries, &starts, &record.group_views);
    let follows = |before: &Entry, after: &Entry| {
        before.record.zip(after.record).is_none_or(|(before, after)| before.checked_add(1) >= Some(after))
    };
    let is_whole =
        entries.first().is_some_and(|first| first.record == Some(0)) && entries.is_sorted_by(follows);
    // A gap stands for finished entries that were left out.
    let last_gap = entries.windows(2).rposition(|pair| !follows(&pair[0], &pair[1]));
    let last_finished = launches.iter().rfind(|launch| launch.finished).map(|launch| launch.first);
    let overtaken_up_to = last_gap.max(last_finished);
    let takes_any = entries.iter().any(|entry| matches!(entry.name.kind, Kind::Transfer(_, Peer::Any)));
    for group_view in &mut record.group_views {
        group_view.transfers = (is_whole && !takes_any).then(HashMap::new);
    }

    let mut queue = None;
    for launch in launches.iter().filter(|launch| launch.first >= starts[launch.entries[0].group]) {
        let (head, last) = (&launch.entries[0], &launch.entries[launch.entries.len() - 1]);
        let group_view = &mut record.group_views[head.group];
        let overtaken = Some(launch.first) <= overtaken_up_to;
        let first_pending = record.pending.len();
        let mut pending = |index, sequence, call, transfer| Pending {
            group_view: head.group,
            sequence,
            call,
            transfer,
            site: site(launch.first + index),
            queue: queue.filter(|_| !head.name.on_host),
            queue_is_assumed: true,
            overtaken,
            started: last.state == State::Started,
            timed_out: last.retired,
            issued_ns: last.issued_ns,
            timeout_ns: last.timeout_ns,
        };
        // The ring may have dropped the start of the first batch.
        let is_cut = launch.first == 0 && head.record != Some(0);
        if !(head.is_transfer || (is_cut && head.ends_batch() && head.name.family == Family::Unknown)) {
            let call = whole_call(launch.entries, is_cut);
            if !launch.finished {
                record.pending.push(pending(0, head.collective, call.clone(), None));
                group_view.finished.get_or_insert(head.collective.saturating_sub(1));
            }
            group_view.history.push((head.collective, call));
        }
        for (index, entry) in launch.entries.iter().enumerate() {
            let Kind::Transfer(direction, peer) = entry.name.kind else { continue };
            let number = match (&mut group_view.transfers, peer) {
                (Some(counts), Peer::RankPosition { peer, .. }) => {
                    Some(*counts.entry((direction, peer)).and_modify(|count| *count += 1).or_insert(1))
                }
                _ => None,
            };
            if !(launch.finished || entry.has_ended()) {
                let sequence = if entry.transfer == 0 { entry.collective } else { entry.transfer };
                let transfer = Some(Transfer { direction, peer, number });
                record.pending.push(pending(index, sequence, entry.call.clone(), transfer));
            }
        }
        if record.pending.len() > first_pending && !overtaken && !head.name.on_host {
            queue = Some(record.queues.len());
            record.queues.push((first_pending..record.pending.len()).collect());
        }
    }
    for group_view in &mut record.group_views {
        group_view.finished = group_view.finished.or(group_view.issued);
    }
    record
}

fn launches<'a>(entries: &'a [Entry], starts: &[usize], group_views: &[GroupView]) -> Vec<Launch<'a>> {
    let mut launches = Vec::with_capacity(entries.len());
    let mut uses_batches = vec![false; group_views.len()];
    let mut last_finished = vec![None; group_views.len()];
    let mut first = 0;
    for batch in entries.chunk_by(Entry::shares_batch) {
        let (head, last) = (&batch[0], &batch[batch.len() - 1]);
        let finished = match head.is_transfer && !last.ends_batch() {
            true => batch.iter().all(Entry::has_ended),
            false => batch.iter().any(Entry::has_ended),
        };
        uses_batches[head.group] |= batch.len() > 1;
        if finished && !head.is_transfer && first >= starts[head.group] {
            last_finished[head.group] = Some(head.collective);
        }
        launches.push(Launch { first, entries: batch, finished });
        first += batch.len();
    }
    for launch in launches.iter_mut().filter(|launch| !launch.finished) {
        let (head, last) = (&launch.entries[0], &launch.entries[launch.entries.len() - 1]);
        if head.name.on_host {
            continue;
        }
        let Counters { enqueued, completed } = group_views[head.group].counters.unwrap_or_default();
        let sequence =
            Some(if head.transfer > 0 && head.is_transfer { head.transfer } else { head.collective });
        // The counters hold the number of the last operation of either kind.
        let is_same_kind = completed == sequence || !head.is_transfer || completed != Some(head.collective);
        let may_be_batch = match head.is_transfer {
            true => uses_batches[head.group] || enqueued == completed,
            false => launch.entries.len() > 1,
        };
        let lost_its_end = may_be_batch && !last.ends_batch() && !last.retired;
        // A device runs a group's collectives in order.
        launch.finished = (!head.is_transfer && sequence < last_finished[head.group])
            || (lost_its_end && is_same_kind && sequence <= completed);
    }
    launches
}

/// The call that stands for a batch of collectives.
fn whole_call(batch: &[Entry], is_cut: bool) -> Arc<Call> {
    match batch {
        [only] if !(is_cut && only.ends_batch()) => only.call.clone(),
        _ if is_cut => Arc::new(Call::new("coalesced", None, None)),
        _ => {
            let sizes = batch.iter().filter_map(|entry| entry.call.elements);
            let Call { name, element_type, .. } = &*batch[0].call;
            Arc::new(Call::new(name, sizes.reduce(u64::saturating_add), element_type.as_deref()))
        }
    }
}

/// `pg_status` goes by ids that only entries tie to names. Failing that, ids and numeric names both
/// rise in the order in which the groups were made.
fn attach_counters(record: &mut Record, counters: Vec<(u64, Counters)>) {
    let mut counters = BTreeMap::from_iter(counters);
    let named = record.group_views.iter_mut().filter(|group_view| !group_view.name.is_empty());
    let numbered: Option<BTreeMap<u64, _>> =
        named.map(|group_view| Some((group_view.name.parse().ok()?, group_view))).collect();
    if let Some(group_views) = numbered
        && group_views.len() == counters.len()
        && group_views
            .values()
            .zip(counters.keys())
            .all(|(group_view, &id)| group_view.id.is_none_or(|known| known == id))
    {
        group_views.into_values().zip(counters.keys()).for_each(|(group_view, &id)| group_view.id = Some(id));
    }
    for group_view in &mut record.group_views {
        group_view.counters = group_view.id.and_then(|id| counters.remove(&id));
    }
    record.loose_counters = counters.into_iter().map(|(id, counters)| (None, id, counters)).collect();
}
