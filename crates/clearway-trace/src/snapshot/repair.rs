//! Works out what a recording leaves unsaid: the events that `skip_actions` left out, and the pools of a PyTorch
//! that names none in its events.

use std::collections::{BTreeMap, HashSet};

use super::decode::Record;
use super::{Action, Common, Event, Recorder, Segment};
use crate::PyTorchOptions;
use crate::pytorch_options::{GRANULE_BYTES, MAX_SMALL_BYTES};

/// A kind of event that was not recorded.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Skipped {
    /// Every `alloc`, or every free. Only the final state is of use.
    Lifetimes,
    /// One of the two events of a free, so that the time between them is unknown.
    Delays,
    /// `segment_alloc`, which is restored before each segment's first block.
    Growth,
    /// `segment_free`, which is restored at the last moment that the later events allow.
    Releases,
}

impl Record {
    fn has(&self, action: Action) -> bool {
        self.events.iter().any(|event| event.action == action)
    }

    /// Returns what it found to be skipped.
    pub(super) fn restore_skipped(&mut self, common: &Common) -> Vec<Skipped> {
        let (options, is_pytorchs) = (&common.options, common.recorder != Recorder::Clearway);
        // The setting is newer than the times of events.
        if self.events.iter().any(|event| event.time_us == 0) {
            return Vec::new();
        }
        if self.lacks_lifetimes(is_pytorchs) {
            self.events.clear();
            return vec![Skipped::Lifetimes];
        }
        let found = [
            (self.restore_frees(), Skipped::Delays),
            (is_pytorchs && self.restore_growth(options), Skipped::Growth),
            (is_pytorchs && self.restore_releases(options), Skipped::Releases),
        ];
        found.into_iter().filter_map(|(is_found, skipped)| is_found.then_some(skipped)).collect()
    }

    fn lacks_lifetimes(&self, is_pytorchs: bool) -> bool {
        let of = |action| self.events.iter().filter(move |event| event.action == action);
        let repeats =
            |action| of(action).map(|it| it.address).collect::<HashSet<_>>().len() < of(action).count();
        if !self.has(Action::Alloc) {
            // PyTorch obtains memory only for a request.
            let is_grown = self.has(Action::SegmentAlloc) || self.has(Action::SegmentMap);
            return is_pytorchs && is_grown && !self.has(Action::OutOfMemory)
                || repeats(Action::FreeRequested)
                || repeats(Action::FreeCompleted);
        }
        let live: HashSet<_> = self.segments.iter().flat_map(|it| &it.live).map(|it| it.address).collect();
        !self.has(Action::FreeRequested)
            && !self.has(Action::FreeCompleted)
            && (repeats(Action::Alloc) || of(Action::Alloc).any(|event| !live.contains(&event.address)))
    }

    fn restore_frees(&mut self) -> bool {
        if self.has(Action::FreeCompleted) {
            return self.has(Action::Alloc) && !self.has(Action::FreeRequested);
        }
        let live = self.segments.iter().flat_map(|segment| &segment.live);
        let mut waiting: HashSet<_> = live.filter(|it| it.is_waiting).map(|it| it.address).collect();
        let mut is_found = false;
        for event in self.events.iter_mut().rev().filter(|event| event.action == Action::FreeRequested) {
            if !waiting.remove(&event.address) {
                (event.action, is_found) = (Action::FreeCompleted, true);
            }
        }
        is_found
    }

    /// A history that begins on a warm cache has no `segment_alloc` either. But in one that skips them, the first
    /// block of every segment is the request for which PyTorch would have made it.
    fn restore_growth(&mut self, options: &PyTorchOptions) -> bool {
        if self.has(Action::SegmentAlloc) || self.segments.iter().any(|segment| segment.is_expandable) {
            return false;
        }
        let (mut open, mut births) = (BTreeMap::<u64, (u64, ())>::new(), Vec::new());
        for (index, &event) in self.events.iter().enumerate() {
            let Event { action, address, .. } = event;
            let holder = overlapping(&open, address, 1);
            let is_inside =
                holder.is_some_and(|start| event.size_bytes <= open[&start].0 - (address - start));
            match action {
                Action::Alloc if !is_inside => {
                    let size_bytes = options.segment_bytes(options.block_bytes(event.size_bytes));
                    // Segments that it overlaps were released, which may have been skipped too.
                    take_overlapping(&mut open, address, size_bytes);
                    open.insert(address, (size_bytes, ()));
                    births.push((index, Event { action: Action::SegmentAlloc, size_bytes, ..event }));
                }
                Action::SegmentFree if open.remove(&address) != Some((event.size_bytes, ())) => return false,
                Action::FreeCompleted if holder.is_none() => return false,
                _ => {}
            }
        }
        let is_explained = |segment: &Segment| open.get(&segment.address) == Some(&(segment.size_bytes, ()));
        let has_segments = !self.segments.is_empty() || self.has(Action::SegmentFree);
        has_segments && self.segments.iter().all(is_explained) && self.insert(births)
    }

    /// All idle segments go back at once, at the latest before one is made that reuses their addresses or that they
    /// could have stood in for.
    fn restore_releases(&mut self, options: &PyTorchOptions) -> bool {
        if self.has(Action::SegmentFree) || !self.has(Action::Alloc) {
            return false;
        }
        let mut kept: HashSet<_> = self.segments.iter().map(|it| (it.address, it.size_bytes)).collect();
        // By address: the size, the event that made it, and its last event so far.
        let (mut open, mut gone) = (BTreeMap::new(), Vec::new());
        for (index, event) in self.events.iter().enumerate() {
            if event.action == Action::SegmentAlloc {
                gone.extend(take_overlapping(&mut open, event.address, event.size_bytes));
                open.insert(event.address, (event.size_bytes, (*event, index)));
            } else if let Some((start, (bytes, (_, last)))) = open.range_mut(..=event.address).next_back()
                && event.address - start < *bytes
            {
                *last = index;
            }
        }
        gone.extend(open.into_iter().filter(|(address, (bytes, _))| !kept.remove(&(*address, *bytes))));
        gone.sort_by_key(|(_, (_, (_, last)))| std::cmp::Reverse(*last));

        let (mut idle, mut longest, mut releases) = (BTreeMap::new(), BTreeMap::new(), Vec::new());
        let release = |made: Event, at: usize| {
            let time_us = self.events[at - 1].time_us;
            (at, Event { action: Action::SegmentFree, time_us, origin: None, ..made })
        };
        let class = |event: &Event, is_small: bool| (event.stream, event.pool, is_small);
        for (index, pair) in self.events.windows(2).enumerate() {
            let (made, request) = (&pair[0], &pair[1]);
            while let Some((address, (bytes, (old, _)))) = gone.pop_if(|(_, (_, (_, last)))| *last < index) {
                idle.insert(address, (bytes, old));
                let longest = longest.entry(class(&old, bytes == GRANULE_BYTES)).or_insert(0);
                *longest = bytes.max(*longest);
            }
            let could_serve = longest.get(&class(made, request.size_bytes <= MAX_SMALL_BYTES));
            let could_serve =
                could_serve.is_some_and(|&bytes| bytes >= options.block_bytes(request.size_bytes));
            if made.action == Action::SegmentAlloc
                && (could_serve || overlapping(&idle, made.address, made.size_bytes).is_some())
            {
                releases.extend(std::mem::take(&mut idle).into_values().map(|(_, old)| release(old, index)));
                longest.clear();
            }
        }
        let rest =
            gone.into_iter().map(|(_, (_, (old, _)))| old).chain(idle.into_values().map(|(_, old)| old));
        releases.extend(rest.map(|old| release(old, self.events.len())));
        self.insert(releases)
    }

    /// Puts each event before the one with that index, and returns whether there were any.
    fn insert(&mut self, mut restored: Vec<(usize, Event)>) -> bool {
        if restored.is_empty() {
            return false;
        }
        restored.extend(self.events.drain(..).enumerate());
        restored.sort_by_key(|&(index, _)| index);
        self.events = restored.into_iter().map(|(_, event)| event).collect();
        true
    }

    /// Gives each event the pool of the final segment that its address lies in, since that last changed hands.
    pub(super) fn infer_pools(&mut self) {
        let private = self.segments.iter().filter(|segment| segment.pool != 0);
        let mut open: BTreeMap<_, _> = private.map(|it| (it.address, (it.size_bytes, it.pool))).collect();
        for event in self.events.iter_mut().rev() {
            let Some(start) = overlapping(&open, event.address, 1) else { continue };
            event.pool = open[&start].1;
            if start == event.address && event.is_growth() {
                open.remove(&start);
            }
        }
    }
}

/// The start of the highest range that overlaps `bytes` at `address`. Each range is a start and a size.
fn overlapping<T>(ranges: &BTreeMap<u64, (u64, T)>, address: u64, bytes: u64) -> Option<u64> {
    let (&start, (size, _)) = ranges.range(..address.saturating_add(bytes)).next_back()?;
    (start.saturating_add(*size) > address).then_some(start)
}

fn take_overlapping<T>(
    ranges: &mut BTreeMap<u64, (u64, T)>,
    address: u64,
    bytes: u64,
) -> Vec<(u64, (u64, T))> {
    std::iter::from_fn(|| ranges.remove_entry(&overlapping(ranges, address, bytes)?)).collect()
}
