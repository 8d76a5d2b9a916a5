//! The recorded allocator's memory at any instant, rebuilt from its events, and why a request failed there.

use std::collections::BTreeMap;

use super::{Breakdown, Layout, Placed, Region, fullest};
use crate::pytorch_options::MAX_SMALL_BYTES;
use crate::{Action, Allocation, Event, OriginId, PyTorchOptions, Recorder, Timeline};

/// A request that failed in the recorded run.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutOfMemory {
    /// Its index among the events.
    pub event: usize,
    /// What it asked for.
    pub requested_bytes: u64,
    /// The raw handle of its stream.
    pub stream: u64,
    /// Where it came from, if that was recorded.
    pub origin: Option<OriginId>,
    /// That of the block which was waiting for a stream, if that is the cause.
    pub waiting: Option<OriginId>,
    /// What the driver had left.
    pub device_free_bytes: u64,
    /// What the allocator held, having released all that it could.
    pub breakdown: Breakdown,
    /// The verdict.
    pub cause: Cause,
}

impl OutOfMemory {
    /// What the allocator could have had of the device: the rest was held by others.
    pub fn capacity_bytes(&self) -> u64 {
        self.breakdown.reserved_bytes.saturating_add(self.device_free_bytes)
    }
}

/// Why a request failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// The request and the memory in use were more than the device had. No allocator could have helped.
    Exhaustion,
    /// There were enough unused bytes, but the allocator could not make one block of them.
    Fragmentation,
    /// There were enough only with those that other private pools keep for themselves.
    PrivatePool,
    /// A freed block would have served, but it was waiting for another stream.
    PendingFree,
    /// The driver had room for it, so a limit refused it, such as a memory fraction.
    Limit,
}

impl Cause {
    /// The word for it in reports.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Exhaustion => "exhaustion",
            Self::Fragmentation => "fragmentation",
            Self::PrivatePool => "private-pool",
            Self::PendingFree => "pending-free",
            Self::Limit => "limit",
        }
    }
}

/// A driver keeps some of what it calls free, so a request for nearly all of that fails with no limit set.
const DRIVER_MARGIN_BYTES: u64 = 64 << 20;

impl Timeline {
    /// The recorded allocator's memory when most was requested, of the instants within 1% of its peak.
    /// With no history, that is the final state.
    pub fn recorded_layout(&self) -> Layout {
        let events_done = fullest(self.levels().enumerate(), self.recorded_peak_reserved_bytes());
        self.layout(events_done, self.events()[..events_done].last().map(|event| event.stream))
    }

    /// Of pinned memory, where a segment is one block: what the live ones took beyond their requests at the peak.
    pub fn pinned_rounding_bytes(&self) -> u64 {
        let spare = |region: &Region| Some(region.size_bytes - region.blocks.first()?.requested_bytes);
        self.recorded_layout().regions.iter().filter_map(spare).sum()
    }

    /// How many requests failed in the recorded run.
    pub fn out_of_memory_count(&self) -> usize {
        self.failures.len()
    }

    /// The requests that failed, oldest first. Each takes a pass over the events.
    pub fn out_of_memory(&self) -> impl DoubleEndedIterator<Item = OutOfMemory> {
        self.failures.iter().map(move |&(event, device_free_bytes)| {
            let Event { size_bytes: requested_bytes, stream, pool, origin, .. } = self.events()[event];
            let (layout, options) =
                (Layout { pool, ..self.layout(event, Some(stream)) }, &self.common.options);
            let breakdown = layout.breakdown();
            let room_bytes =
                device_free_bytes.saturating_add(breakdown.reserved_bytes - breakdown.in_use_bytes);
            let usable_bytes = room_bytes - breakdown.private_bytes();
            // PyTorch waits for the other streams, but does not look at its cache again.
            let ended = self.freed_by_failure(event);
            let ended =
                ended.filter(|_| breakdown.largest_piece_bytes >= options.block_bytes(requested_bytes));
            let cause = match requested_bytes {
                bytes
                    if device_free_bytes.saturating_sub(DRIVER_MARGIN_BYTES)
                        >= options.segment_bytes(bytes) =>
                {
                    Cause::Limit
                }
                bytes if bytes > room_bytes => Cause::Exhaustion,
                bytes if bytes > usable_bytes => Cause::PrivatePool,
                bytes if ended.is_some() || bytes > usable_bytes - breakdown.waiting_bytes => {
                    Cause::PendingFree
                }
                _ => Cause::Fragmentation,
            };
            let waiting = ended.map_or_else(|| layout.most_waiting(), |block| block.origin);
            let waiting = waiting.filter(|_| cause == Cause::PendingFree);
            OutOfMemory {
                event,
                requested_bytes,
                stream,
                origin,
                waiting,
                device_free_bytes,
                breakdown,
                cause,
            }
        })
    }

    /// The largest of the blocks of a failed request's stream whose frees completed just before it.
    fn freed_by_failure(&self, failure: usize) -> Option<Allocation> {
        let before =
            self.events()[..failure].iter().enumerate().rev().skip_while(|(_, event)| event.is_release());
        let freed = before.take_while(|(_, event)| event.action == Action::FreeCompleted);
        let own = freed.filter(|(_, event)| event.stream == self.events()[failure].stream);
        let (index, event) = own.max_by_key(|(_, event)| event.size_bytes)?;
        self.live_after(index).into_iter().find(|block| block.address == event.address)
    }

    fn layout(&self, events_done: usize, stream: Option<u64>) -> Layout {
        let mut ranges = Ranges::default();
        for segment in self.segments() {
            let owner = (segment.stream, segment.pool);
            ranges.add(segment.address, segment.size_bytes, owner, segment.is_expandable);
        }
        for event in self.events()[events_done..].iter().rev() {
            let &Event { action, address, size_bytes, stream, pool, .. } = event;
            match action {
                Action::SegmentAlloc | Action::SegmentMap => ranges.remove(address, size_bytes),
                Action::SegmentFree | Action::SegmentUnmap => {
                    ranges.add(address, size_bytes, (stream, pool), action == Action::SegmentUnmap);
                }
                _ => {}
            }
        }

        let mut live = self.live_after(events_done);
        if events_done == self.events().len() {
            live = self.segments().iter().flat_map(|segment| segment.live.iter().copied()).collect();
            live.sort_unstable_by_key(|block| block.address);
        }
        let regions = ranges.0.iter().map(|(&start, range)| {
            let inside = |end| live.partition_point(|block| block.address < end);
            let keeps_tails = self.common.recorder != Recorder::Clearway && !range.is_mapped;
            Region {
                address: Some(start),
                size_bytes: range.end - start,
                stream: range.owner.0,
                pool: range.owner.1,
                blocks: place(
                    &live[inside(start)..inside(range.end)],
                    start..range.end,
                    keeps_tails,
                    &self.common.options,
                ),
            }
        });
        Layout::new(events_done, stream, regions.collect())
    }
}

/// Events record what was asked for, so a block's real size follows from the allocator's rules:
/// the request is rounded, and a plain segment's block keeps a tail that is not worth splitting off.
fn place(
    live: &[Allocation],
    range: std::ops::Range<u64>,
    keeps_tails: bool,
    options: &PyTorchOptions,
) -> Vec<Placed> {
    let ends = live.iter().skip(1).map(|block| block.address).chain([range.end]);
    let placed = live.iter().zip(ends).map(|(block, end)| {
        let room_bytes = end - block.address;
        let size_bytes = block.block_bytes.unwrap_or_else(|| {
            let rounded_bytes = options.block_bytes(block.requested_bytes);
            // What counts is the hole that the block was given, and its neighbours may have changed since.
            let hole_bytes =
                block.next_address.map_or(room_bytes, |next| next.min(range.end) - block.address);
            let is_unsplit = rounded_bytes >= options.max_split_bytes
                || hole_bytes.saturating_sub(rounded_bytes) <= MAX_SMALL_BYTES;
            if keeps_tails && rounded_bytes > MAX_SMALL_BYTES && is_unsplit {
                hole_bytes
            } else {
                rounded_bytes
            }
        });
        Placed::new(block.address - range.start, size_bytes.min(room_bytes), block)
    });
    placed.collect()
}

#[derive(Clone, Copy)]
struct Range {
    end: u64,
    /// The stream and the pool.
    owner: (u64, u32),
    is_mapped: bool,
}

/// Ranges of addresses by their start. They never overlap, even if those of a made-up file do.
#[derive(Default)]
struct Ranges(BTreeMap<u64, Range>);

impl Ranges {
    /// Mapped ranges of one owner join their neighbours.
    fn add(&mut self, mut start: u64, bytes: u64, owner: (u64, u32), is_mapped: bool) {
        self.remove(start, bytes);
        let mut end = start.saturating_add(bytes);
        if start == end {
            return;
        }
        let joins = |other: &Range| is_mapped && other.is_mapped && other.owner == owner;
        if let Some(after) = self.0.get(&end).copied().filter(joins) {
            self.0.remove(&end);
            end = after.end;
        }
        if let Some((&before, _)) =
            self.0.range(..start).next_back().filter(|(_, before)| before.end == start && joins(before))
        {
            start = before;
        }
        self.0.insert(start, Range { end, owner, is_mapped });
    }

    fn remove(&mut self, start: u64, bytes: u64) {
        let end = start.saturating_add(bytes);
        while let Some((&first, &range)) =
            self.0.range(..end).next_back().filter(|(_, range)| start < end && range.end > start)
        {
            self.0.remove(&first);
            if first < start {
                self.0.insert(first, Range { end: start, ..range });
            }
            if range.end > end {
                self.0.insert(end, range);
            }
        }
    }
}
