//! Reads Clearway's own dump.

use std::collections::HashMap;
use std::sync::Arc;

use clearway::hang_dump::{self, Ahead, Collective, Group, HangDump, VERSION};
use serde::Deserialize;

use super::HostWait;
use super::cursor::{Cursor, read_json};
use super::model::{
    Call, Direction, Dump, Family, GroupView, Peer, Pending, Process, Record, Transfer, Wait, as_rank,
    at_most, own_frame,
};
use super::recorder::{self, MemberLists};
use crate::ReadError;
use crate::input::Input;
use crate::json::Scanner;

/// Of a deeper stack, the innermost are kept.
const MAX_FRAMES: usize = 64;
const MAX_RANKS_PER_PROCESS: usize = 1024;
const MAX_WAITS: usize = 4096;

pub(super) fn read(input: Input<'_>, lists: &mut MemberLists) -> Result<Dump, ReadError> {
    let mut dump = Dump::default();
    read_json(input, |json| {
        // Another version may give any other field another shape.
        let mut version = None;
        json.clone().fields(|value, name| match name {
            b"version" => value.number().map(|number| version = number),
            _ => value.skip(),
        })?;
        if version != Some(VERSION) {
            return json.skip().map(|()| Err(other_version(version)));
        }
        let file = HangDump::<&[u8]>::deserialize(json)?;
        Scanner::new(file.flight_recorders.unwrap_or(b"{}")).fields(|recorder, _| {
            recorder::read(recorder, lists).map(|read| dump.record.append(read.record))
        })?;
        Ok(complete(dump, file, lists))
    })?
}

fn other_version(version: Option<u64>) -> ReadError {
    let found = version.map_or("no version".into(), |version| format!("version {version}"));
    ReadError::PastLimit {
        cause: format!("the hang dump has {found}, and this Clearway reads version {VERSION}"),
        advice: "Check it with the Clearway that wrote it",
    }
}

/// Adds all but the flight recorders.
fn complete(mut dump: Dump, file: HangDump<&[u8]>, lists: &mut MemberLists) -> Result<Dump, ReadError> {
    let group_views: Vec<_> =
        file.groups.into_iter().flatten().map(|group| group_view_of(group, lists)).collect();
    let (operations, threads) = (file.collectives.unwrap_or_default(), file.waits.unwrap_or_default());
    (dump.time_ns, dump.world_size) = (file.time_ns.unwrap_or(0), rank(file.world_size));
    dump.ranks.extend(file.ranks.into_iter().flatten().filter_map(as_rank));
    dump.ranks.extend(group_views.iter().filter_map(|group_view| group_view.rank));
    dump.ranks.extend(operations.iter().filter_map(|operation| rank(operation.rank)));
    dump.ranks.extend(threads.iter().filter_map(|thread| rank(thread.rank)));
    dump.ranks.sort_unstable();
    dump.ranks.dedup();
    at_most(MAX_RANKS_PER_PROCESS, dump.ranks.len(), "ranks")?;
    at_most(MAX_WAITS, threads.len(), "waits")?;

    // The recorder's own entries say more than the summary of them, which still has the best lists of members.
    let listed = if dump.record.group_views.is_empty() {
        dump.record.group_views = group_views;
        operations
    } else {
        add_members(&mut dump.record, group_views);
        Vec::new()
    };
    let sole_rank = dump.ranks.first().copied().filter(|_| dump.ranks.len() == 1);
    if let Some(rank) = sole_rank {
        dump.record.assign(rank);
    }
    add_operations(&mut dump.record, &listed, sole_rank);
    link(&mut dump, &listed, threads, sole_rank);
    let HangDump { pid, host, reason, started_ns, resumed, .. } = file;
    dump.process = Some(Process { pid, host, reason, started_ns, resumed: resumed == Some(true) });
    Ok(dump)
}

fn rank(number: Option<u64>) -> Option<u32> {
    number.and_then(as_rank)
}

fn group_name(name: &Option<String>) -> Arc<str> {
    name.as_deref().unwrap_or_default().into()
}

fn group_view_of(group: Group, lists: &mut MemberLists) -> GroupView {
    let members: Vec<_> = group.members.into_iter().flatten().filter_map(as_rank).collect();
    GroupView {
        name: group_name(&group.name),
        members: (!members.is_empty()).then(|| lists.share(members)),
        rank: rank(group.rank),
        issued: group.enqueued,
        finished: group.completed,
        ..GroupView::default()
    }
}

fn host_wait(wait: hang_dump::Wait) -> HostWait {
    let mut stack = wait.stack.unwrap_or_default();
    let site = own_frame(stack.iter().rev());
    stack.drain(..stack.len().saturating_sub(MAX_FRAMES));
    HostWait {
        thread: wait.thread.unwrap_or_default(),
        kind: wait.kind.unwrap_or("unknown".into()),
        what: wait.what.unwrap_or_default(),
        waited_ns: wait.waited_ns,
        stuck: wait.stuck != Some(false),
        site,
        stack,
    }
}

fn add_members(record: &mut Record, listed: Vec<GroupView>) {
    let lists: HashMap<_, _> =
        listed.into_iter().filter_map(|group_view| Some((group_view.name, group_view.members?))).collect();
    for group_view in &mut record.group_views {
        group_view.members = lists.get(&group_view.name).cloned().or(group_view.members.take());
    }
    // A group that was never used is in no recorder, and the other members may be waiting in it.
    let mut unused = lists;
    record.group_views.iter().for_each(|group_view| drop(unused.remove(&group_view.name)));
    let mut unused = Vec::from_iter(unused);
    unused.sort();
    record.group_views.extend(unused.into_iter().map(|(name, all)| GroupView {
        name,
        members: Some(all),
        ..GroupView::default()
    }));
}

fn add_operations(record: &mut Record, listed: &[Collective], sole_rank: Option<u32>) {
    let mut group_views: HashMap<_, _> = record
        .group_views
        .iter()
        .enumerate()
        .map(|(index, group_view)| ((group_view.name.clone(), group_view.rank), index))
        .collect();
    for operation in listed {
        let (name, rank) = (group_name(&operation.group), rank(operation.rank).or(sole_rank));
        let (sequence, peer) = (operation.sequence.unwrap_or(0), self::rank(operation.peer));
        let index = *group_views.entry((name.clone(), rank)).or_insert_with(|| {
            record.group_views.push(GroupView { name, rank, ..GroupView::default() });
            record.group_views.len() - 1
        });
        let name = operation.operation.as_deref().unwrap_or("collective");
        let call = Arc::new(Call::new(name, operation.elements, operation.element_type.as_deref()));
        let transfer = (call.family == Family::Transfer).then(|| Transfer {
            direction: if name.contains("send") { Direction::Send } else { Direction::Receive },
            peer: peer.map_or(Peer::Any, Peer::Rank),
            number: Some(sequence),
        });
        if transfer.is_none() {
            let group_view = &mut record.group_views[index];
            group_view.issued = group_view.issued.max(Some(sequence));
            group_view.finished = group_view.finished.min(sequence.checked_sub(1));
            group_view.history.push((sequence, call.clone()));
        }
        record.pending.push(Pending {
            transfer,
            site: operation.site.clone(),
            ..Pending::new(index, sequence, call)
        });
    }
    record
        .group_views
        .iter_mut()
        .for_each(|group_view| group_view.history.sort_by_key(|&(sequence, _)| sequence));
}

/// Turns each `behind` into indices.
fn link(dump: &mut Dump, listed: &[Collective], threads: Vec<hang_dump::Wait>, sole_rank: Option<u32>) {
    /// A collective, a send and a receive for each peer may all have one number.
    const MAX_NAMESAKES: usize = 64;
    let Record { group_views, pending, queues, waits, .. } = &mut dump.record;
    let mut by_number = HashMap::<_, Vec<_>>::new();
    for (index, operation) in pending.iter().enumerate() {
        let group_view = &group_views[operation.group_view];
        let namesakes =
            by_number.entry((group_view.name.clone(), group_view.rank, operation.sequence)).or_default();
        namesakes.extend((namesakes.len() < MAX_NAMESAKES).then_some(index));
    }
    let resolve = |references: &[Ahead], own: Option<usize>| -> Vec<usize> {
        let one = |reference: &Ahead| {
            let (owner, named_peer) = (rank(reference.rank).or(sole_rank), rank(reference.peer));
            let key = (group_name(&reference.group), owner, reference.sequence.unwrap_or(0));
            let fit = |&index: &usize| {
                let Pending { call, transfer, .. } = &pending[index];
                let is_peer = match transfer {
                    Some(Transfer { peer: Peer::Rank(peer), .. }) => named_peer == Some(*peer),
                    _ => transfer.is_some() == named_peer.is_some(),
                };
                (reference.operation.as_ref() == Some(&call.name), is_peer, std::cmp::Reverse(index))
            };
            by_number.get(&key)?.iter().copied().filter(|&index| Some(index) != own).max_by_key(fit)
        };
        references.iter().filter_map(one).collect()
    };
    for thread in threads {
        let behind = thread.behind.as_ref().map(|references| resolve(references, None));
        let mut ranks: Vec<_> = match rank(thread.rank) {
            Some(rank) => vec![rank],
            None => behind
                .iter()
                .flatten()
                .filter_map(|&index| group_views[pending[index].group_view].rank)
                .collect(),
        };
        ranks.sort_unstable();
        ranks.dedup();
        let ranks = if ranks.is_empty() { dump.ranks.clone() } else { ranks };
        waits.push(Wait { ranks, host: host_wait(thread), behind });
    }
    let ahead: Vec<_> = (listed.iter().enumerate())
        .map(|(index, operation)| resolve(operation.behind.as_deref().unwrap_or_default(), Some(index)))
        .collect();
    for (operation, ahead) in pending.iter_mut().zip(ahead).filter(|(_, ahead)| !ahead.is_empty()) {
        operation.queue = Some(queues.len());
        queues.push(ahead);
    }
}
