//! What is kept of one file: its spans, and the tables that they point into.

use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;

use super::class::Class;
use super::event::{Event, after, integer, nanoseconds, rank_in};
use super::names::{Names, digest, short_text};
use super::store::{Span, Store};
use crate::diagnosis::{Calls, ProfileCounts};

/// The most threads and streams of one file, and the most kinds of collective.
pub(super) const MAX_TRACKS: usize = 1 << 16;

/// A thread, or a stream of a device.
pub(super) struct Track {
    /// For a stream this is the row that a viewer shows it in, and says nothing of the process.
    pub(super) pid: Arc<str>,
    pub(super) tid: Arc<str>,
    pub(super) is_stream: bool,
    pub(super) device: Option<u32>,
    pub(super) rank: Option<u32>,
    pub(super) makes_calls: bool,
    /// From its first event in the file to its last, by position.
    pub(super) events: Range<u64>,
}

/// A process group. Kernels of older releases name none, and then each stream stands for one.
pub(super) struct Group {
    pub(super) label: Arc<str>,
    /// The same on all of its ranks, if it has a name.
    pub(super) identity: Option<u64>,
}

/// What collectives of one operation and group have in common.
pub(super) struct CollectiveKind {
    pub(super) kernel: u32,
    pub(super) group: u32,
    /// Such as `allreduce of group 0`.
    pub(super) label: Arc<str>,
    /// Every member of the group takes part, as they do not in a send or a receive.
    pub(super) is_joint: bool,
}

#[derive(Default)]
pub(super) struct Trace {
    pub(super) rank: Option<u32>,
    pub(super) world_size: Option<u32>,
    pub(super) largest_group: u32,
    /// What its times count from.
    pub(super) base_ns: i64,
    pub(super) counts: ProfileCounts,
    pub(super) calls: Calls,
    /// Equal for two files with the same spans, however they are ordered and spelled.
    pub(super) fingerprint: u64,
    /// Events that were damaged, or had no usable time.
    pub(super) unusable_events: u64,
    pub(super) too_many_tracks: bool,

    pub(super) spans: Store,
    pub(super) names: Names,
    pub(super) tracks: Vec<Track>,
    pub(super) groups: Vec<Group>,
    pub(super) collectives: Vec<CollectiveKind>,
    /// The ranks that the titles of a merged file's rows name.
    pub(super) rank_of_pid: HashMap<Arc<str>, u32>,
    track_index: HashMap<u64, u32>,
    group_index: HashMap<u64, u32>,
    collective_index: HashMap<u64, u32>,
}

impl Trace {
    pub(super) fn record(&mut self, event: &Event<'_>) {
        self.counts.events += 1;
        self.counts.memory_events += u64::from(event.name == b"[memory]");
        match event.phase {
            b"X" => {
                if let Some(broad) = Class::of_category(event.category) {
                    self.record_span(broad, event);
                }
            }
            b"M" if event.name.starts_with(b"process_") && self.rank_of_pid.len() < MAX_TRACKS => {
                self.rank_of_pid
                    .extend(rank_in(event.title).map(|rank| (short_text(event.pid).into(), rank)));
            }
            _ => {}
        }
    }

    fn record_span(&mut self, broad: Class, event: &Event<'_>) {
        let (mut name, mut class) = self.names.intern(broad, event.name);
        self.counts.kernels += u64::from(broad == Class::Kernel);
        self.counts.collectives += u64::from(class == Class::Collective);
        let (Some(start), Some(duration @ 0..)) = (nanoseconds(event.start), nanoseconds(event.duration))
        else {
            self.unusable_events += u64::from(class.is_call() || class.is_work());
            return;
        };
        self.fingerprint = self.fingerprint.wrapping_add(digest((start, duration, class as u8, event.pid)));
        if class.is_call() {
            self.count_call(event.name, duration.cast_unsigned());
        }
        if class == Class::Free && matches!(event.pointer, b"0" | b"0x0" | b"(nil)") {
            class = Class::NullFree;
        } else if class == Class::Operator
            && event.name == b"record_param_comms"
            && !event.group_name.is_empty()
        {
            class = Class::Issue;
        }
        if matches!(class, Class::Collective | Class::Issue) {
            let Some(kind) = self.collective(name, event) else { return };
            name = kind;
        }
        let Some(track) = self.track(class, event) else { return };
        let is_linked = class.queues_work() || class.is_work();
        let link = if is_linked { integer::<u64>(event.correlation).map_or(0, |id| id + 1) } else { 0 };
        let span = Span { start, end: start + duration, class, track, name, link };
        self.spans.push(span);
        if !event.call_stack.is_empty() && !class.is_work() {
            self.record_call_stack(span, event.call_stack);
        }
    }

    fn count_call(&mut self, name: &[u8], duration_ns: u64) {
        match name {
            b"cudaDeviceSynchronize" | b"hipDeviceSynchronize" | b"cuCtxSynchronize" => {
                self.calls.device_sync.add_one(duration_ns);
            }
            b"cudaFree" | b"hipFree" => self.calls.free.add_one(duration_ns),
            b"cudaMalloc" | b"hipMalloc" => self.calls.malloc.add_one(duration_ns),
            _ => {}
        }
    }

    /// Turns the innermost line outside PyTorch into a frame around the operator.
    fn record_call_stack(&mut self, operator: Span, stack: &[u8]) {
        let mut lines = stack.split(|&byte| byte == b';').map(|line| self.names.intern(Class::Program, line));
        if let Some((name, class)) = lines.find(|&(_, class)| class == Class::Program) {
            self.spans.push(Span { class, name, link: 0, ..operator });
        }
    }

    fn track(&mut self, class: Class, event: &Event<'_>) -> Option<u32> {
        let is_stream = class.is_work();
        let key = match is_stream {
            true => digest((event.pid, event.tid, event.device, event.rank)),
            false => digest((event.pid, event.tid)),
        };
        let index = index_of(&mut self.track_index, &mut self.tracks, key, || Track {
            pid: short_text(event.pid).into(),
            tid: short_text(event.tid).into(),
            is_stream,
            device: integer(event.device).or_else(|| integer(event.pid)).filter(|_| is_stream),
            rank: rank_in(event.pid),
            makes_calls: false,
            events: self.counts.events - 1..self.counts.events,
        });
        self.too_many_tracks |= index.is_none();
        let track = &mut self.tracks[index? as usize];
        track.makes_calls |= class.is_call();
        track.events.end = self.counts.events;
        if track.rank.is_none() && !event.rank.is_empty() {
            track.rank = integer(event.rank);
        }
        index
    }

    fn collective(&mut self, kernel: u32, event: &Event<'_>) -> Option<u32> {
        self.largest_group = self.largest_group.max(integer(event.group_size).unwrap_or(0));
        let stream = if event.stream.is_empty() { event.tid } else { event.stream };
        let is_named = !event.group_name.is_empty();
        // Groups that a split makes can share a name, but not their members.
        let members = event.group_ranks.iter().filter(|byte| !byte.is_ascii_whitespace());
        let members = members.fold(0_u64, |hash, &byte| hash.wrapping_mul(131).wrapping_add(byte.into()));
        let key = if is_named { digest((event.group_name, members)) } else { digest(stream) };
        let group = index_of(&mut self.group_index, &mut self.groups, key, || {
            let label = match (short_text(event.group_name), event.group_purpose) {
                _ if !is_named => format!("the group on stream {}", short_text(stream)),
                (name, b"" | b"undefined") => format!("group {name}"),
                (name, purpose) => format!("group {name} ({})", short_text(purpose)),
            };
            Group { label: label.into(), identity: is_named.then_some(key) }
        });
        let kind = group.and_then(|group| {
            let key = digest((kernel, group, event.operation));
            index_of(&mut self.collective_index, &mut self.collectives, key, || {
                let operation = if event.operation.is_empty() { event.name } else { event.operation };
                // A wait issues nothing, a barrier is recorded again as the all-reduce that it issues, and
                // a coalesced batch may hold sends and receives alone.
                let is_joint = !matches!(operation, b"wait" | b"init" | b"barrier" | b"coalesced")
                    && after(operation, b"send").or(after(operation, b"recv")).is_none();
                let operation = short_text(operation);
                let operation = operation.split('(').next().unwrap_or_default();
                let label = format!("{operation} of {}", self.groups[group as usize].label).into();
                CollectiveKind { kernel, group, label, is_joint }
            })
        });
        self.too_many_tracks |= kind.is_none();
        kind
    }

    pub(super) fn group_of(&self, collective: u32) -> &Group {
        &self.groups[self.collectives[collective as usize].group as usize]
    }

    /// Whether two kinds of collective are known to be of different groups.
    pub(super) fn groups_differ(&self, first: u32, second: u32) -> bool {
        let (first, second) = (self.group_of(first), self.group_of(second));
        !std::ptr::eq(first, second) && first.identity.is_some() == second.identity.is_some()
    }
}

/// The index of the item with this key, which is made if it is new and the table has room.
fn index_of<T>(
    index: &mut HashMap<u64, u32>,
    items: &mut Vec<T>,
    key: u64,
    make: impl FnOnce() -> T,
) -> Option<u32> {
    match index.entry(key) {
        Entry::Occupied(known) => Some(*known.get()),
        Entry::Vacant(_) if items.len() == MAX_TRACKS => None,
        Entry::Vacant(new) => {
            items.push(make());
            Some(*new.insert(items.len() as u32 - 1))
        }
    }
}
