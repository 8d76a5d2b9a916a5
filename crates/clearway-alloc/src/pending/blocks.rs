//! The list of pending blocks, and of the markers that each waits for.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use clearway_heap::Address;
use clearway_queue::{Driver, Marker, QueueId};

use super::User;
use crate::Class;

/// Counts the frees, so that it also orders them.
pub(super) type Serial = u64;

#[derive(Debug)]
pub(super) struct PendingBlock {
    pub cache: usize,
    pub class: Class,
    pub address: Address,
    pub bytes: u64,
    /// Whether a trim has counted it, so that its pages are released when it ends.
    pub is_trimmed: bool,
    /// The markers that have yet to pass.
    markers: Vec<Marker>,
    /// On how many of its streams no marker could be recorded yet.
    unmarked: usize,
}

impl PendingBlock {
    pub(super) fn new(cache: usize, class: Class, address: Address, bytes: u64) -> Self {
        Self { cache, class, address, bytes, is_trimmed: false, markers: Vec::new(), unmarked: 0 }
    }
}

/// The blocks that wait for one stream, in its order, so that polling stops at the first marker that has not passed.
#[derive(Debug, Default)]
struct Line {
    markers: VecDeque<(Marker, Serial)>,
    bytes: u64,
}

#[derive(Debug, Default)]
pub(super) struct Blocks {
    all: BTreeMap<Serial, PendingBlock>,
    next: Serial,
    lines: BTreeMap<QueueId, Line>,
    /// Streams on which no marker could be recorded at the free. Each poll tries again.
    unmarked: Vec<(User, Serial)>,
    /// The blocks that wait for nothing more.
    ended: Vec<Serial>,
}

impl Blocks {
    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Adds a block that will be told of `streams` markers.
    pub(super) fn add(&mut self, block: PendingBlock, streams: usize) -> Serial {
        self.next += 1;
        self.all.insert(self.next, PendingBlock { unmarked: streams, ..block });
        self.next
    }

    fn update(&mut self, serial: Serial, change: impl FnOnce(&mut PendingBlock)) {
        if let Some(block) = self.all.get_mut(&serial) {
            change(block);
            if block.markers.is_empty() && block.unmarked == 0 {
                self.ended.push(serial);
            }
        }
    }

    pub(super) fn wait_for(&mut self, marker: Option<Marker>, serial: Serial) {
        if let Some(marker) = &marker {
            let line = self.lines.entry(marker.queue()).or_default();
            let at = line.markers.partition_point(|(other, _)| other.ticket() <= marker.ticket());
            line.markers.insert(at, (marker.clone(), serial));
            line.bytes += self.all[&serial].bytes;
        }
        self.update(serial, |block| {
            block.unmarked -= 1;
            block.markers.extend(marker);
        });
    }

    /// Notes what [`User::end`] gave.
    pub(super) fn wait_for_user(&mut self, user: User, marker: Option<Option<Marker>>, serial: Serial) {
        match marker {
            Some(marker) => self.wait_for(marker, serial),
            None => self.unmarked.push((user, serial)),
        }
    }

    /// Stops a block from waiting for a marker.
    pub(super) fn pass(&mut self, marker: &Marker, serial: Serial) {
        let Some(line) = self.lines.get_mut(&marker.queue()) else { return };
        let is_it = |(other, block): &(Marker, Serial)| *block == serial && other.is(marker);
        let Some(at) = line.markers.iter().position(is_it) else { return };
        line.markers.remove(at);
        line.bytes -= self.all[&serial].bytes;
        if line.markers.is_empty() {
            self.lines.remove(&marker.queue());
        }
        self.update(serial, |block| block.markers.retain(|other| !other.is(marker)));
    }

    pub(super) fn queues(&self) -> Vec<QueueId> {
        self.lines.keys().copied().collect()
    }

    pub(super) fn first_behind(&self, queue: QueueId) -> Option<(Marker, Serial)> {
        self.lines.get(&queue)?.markers.front().cloned()
    }

    pub(super) fn bytes_behind(&self, queue: QueueId) -> [u64; 2] {
        [
            self.lines.get(&queue).map_or(0, |line| line.bytes),
            self.lines.values().map(|line| line.bytes).sum(),
        ]
    }

    /// The first to be freed in a heap, of those whose markers are all known, and those markers.
    pub(super) fn oldest(&self, cache: usize, class: Class) -> Option<(Serial, Vec<Marker>)> {
        let is_it =
            |block: &PendingBlock| block.cache == cache && block.class == class && block.unmarked == 0;
        self.all
            .iter()
            .find(|(_, block)| is_it(block))
            .map(|(&serial, block)| (serial, block.markers.clone()))
    }

    pub(super) fn has_unmarked(&self) -> bool {
        !self.unmarked.is_empty()
    }

    pub(super) fn take_unmarked(&mut self, chosen: impl Fn(&User) -> bool) -> Vec<(User, Serial)> {
        self.unmarked.extract_if(.., |(user, _)| chosen(user)).collect()
    }

    pub(super) fn has_ended(&self) -> bool {
        !self.ended.is_empty()
    }

    pub(super) fn take_ended(&mut self, chosen: impl Fn(Serial, &PendingBlock) -> bool) -> Vec<PendingBlock> {
        let chosen: Vec<_> = self.ended.extract_if(.., |serial| chosen(*serial, &self.all[serial])).collect();
        chosen.iter().filter_map(|serial| self.all.remove(serial)).collect()
    }

    /// Counts the chosen caches' blocks as trimmed. Returns the bytes that no trim had counted, for each of
    /// those that has blocks.
    pub(super) fn trim(&mut self, chosen: impl Fn(usize) -> bool) -> BTreeMap<usize, u64> {
        let mut bytes = BTreeMap::new();
        for block in self.all.values_mut().filter(|block| chosen(block.cache)) {
            let was_counted = std::mem::replace(&mut block.is_trimmed, true);
            *bytes.entry(block.cache).or_default() += if was_counted { 0 } else { block.bytes };
        }
        bytes
    }

    pub(super) fn untrim(&mut self) -> Vec<Marker> {
        self.all.values_mut().for_each(|block| block.is_trimmed = false);
        self.markers().cloned().collect()
    }

    pub(super) fn markers(&self) -> impl Iterator<Item = &Marker> {
        self.all.values().flat_map(|block| &block.markers)
    }

    pub(super) fn has_trimmed_behind(&self, driver: &Arc<Driver>) -> bool {
        let elsewhere = self.unmarked.iter().filter(|(user, _)| !Arc::ptr_eq(&user.queue.driver, driver));
        let elsewhere: BTreeSet<_> = elsewhere.map(|&(_, serial)| serial).collect();
        self.all.iter().any(|(serial, block)| {
            let is_local = block.markers.iter().all(|marker| Arc::ptr_eq(marker.driver(), driver));
            block.is_trimmed && is_local && !elsewhere.contains(serial)
        })
    }
}
