//! A model of PyTorch's caching allocator, with plain segments or expandable ones.
//!
//! Each stream has a pool for small requests and one for large ones. A request takes its pool's best fit,
//! with ties broken by the segments' order of creation and then by offset. If there is none, the native
//! policy obtains a segment, and the expandable one maps pages at the lowest address that has room.
//! On a full device, both wait for deferred frees, release what is cached and try once more, unless in a capture.

mod blocks;
mod gaps;

use std::collections::{BTreeSet, HashSet};
use std::ops::Range;

use self::blocks::{BlockId, Blocks, State};
use super::{Allocator, Capture, Owner};
use crate::explain::{Placed, Region};
use crate::pytorch_options::{GRANULE_BYTES, MAX_SMALL_BYTES, MIN_BLOCK_BYTES};
use crate::{Allocation, PyTorchOptions, ReplayError};

pub(crate) struct Model<'a> {
    options: &'a PyTorchOptions,
    is_expandable: bool,
    capacity_bytes: u64,
    owners: &'a [Owner],
    blocks: Blocks,
    /// The block of each live request.
    slots: Vec<Option<BlockId>>,
    /// The slots whose frees wait for another stream.
    deferred: BTreeSet<u32>,
    /// The numbers of the private pools that the program has dropped.
    dropped: HashSet<u32>,
    reserved_bytes: u64,
    peak_reserved_bytes: u64,
    /// The least capacity at which the driver would have granted something that it refused.
    least_refused_bytes: u64,
}

fn pool_of(owner: u32, is_small: bool) -> u32 {
    2 * owner + u32::from(is_small)
}

fn is_small(pool: u32) -> bool {
    pool % 2 == 1
}

impl<'a> Model<'a> {
    pub(crate) fn new(
        options: &'a PyTorchOptions,
        is_expandable: bool,
        capacity_bytes: u64,
        owners: &'a [Owner],
        slot_count: usize,
    ) -> Self {
        Self {
            options,
            is_expandable,
            capacity_bytes,
            owners,
            blocks: Blocks::new(2 * owners.len()),
            slots: vec![None; slot_count],
            deferred: BTreeSet::new(),
            dropped: HashSet::new(),
            reserved_bytes: 0,
            peak_reserved_bytes: 0,
            least_refused_bytes: u64::MAX,
        }
    }

    fn owner(&self, pool: u32) -> Owner {
        self.owners[pool as usize / 2]
    }

    fn cached(&self, pool: u32, bytes: u64) -> Option<BlockId> {
        let mut fits = self.blocks.free_from(pool, bytes);
        let mut best = fits.next()?;
        if self.is_expandable {
            // A block counts as long as it could grow, so a hole is preferred to the open end.
            let reach = |id: BlockId| {
                let next = self.blocks[id].next.map(|next| &self.blocks[next]);
                self.blocks[id].bytes
                    + next.filter(|next| next.state == State::Unmapped).map_or(0, |next| next.bytes)
            };
            while let Some(next) = fits.next().filter(|&next| reach(next) < reach(best)) {
                best = next;
            }
        }
        // Blocks past `max_split_size_mb` are kept whole, for requests of about their size.
        let too_long_bytes = if bytes < self.options.max_split_bytes {
            self.options.max_split_bytes
        } else {
            bytes + self.options.max_unsplit_excess_bytes
        };
        (self.blocks[best].bytes < too_long_bytes).then_some(best)
    }

    /// Asks the driver for memory.
    fn obtain(&mut self, bytes: u64) -> bool {
        let total_bytes = self.reserved_bytes + bytes;
        if total_bytes > self.capacity_bytes {
            self.least_refused_bytes = self.least_refused_bytes.min(total_bytes);
            return false;
        }
        self.reserved_bytes = total_bytes;
        self.peak_reserved_bytes = self.peak_reserved_bytes.max(total_bytes);
        true
    }

    /// Makes a free block of at least `bytes` from new memory.
    fn grow(&mut self, pool: u32, bytes: u64) -> Option<BlockId> {
        if !self.is_expandable {
            let segment_bytes = self.options.segment_bytes(bytes);
            return self
                .obtain(segment_bytes)
                .then(|| self.blocks.add_segment(pool, segment_bytes, State::Free));
        }
        let page_bytes = self.options.page_bytes(is_small(pool));
        let mut block = self.blocks.room(pool, bytes).or_else(|| {
            // A segment has addresses for an eighth more than the device holds.
            let range_bytes = (self.capacity_bytes + self.capacity_bytes / 8).next_multiple_of(page_bytes);
            (range_bytes >= bytes).then(|| self.blocks.add_segment(pool, range_bytes, State::Unmapped))
        })?;
        loop {
            let (gap, missing_bytes) = match self.blocks[block].state {
                State::Unmapped => (block, bytes),
                _ if self.blocks[block].bytes >= bytes => return Some(block),
                _ => (self.blocks[block].next?, bytes - self.blocks[block].bytes),
            };
            let new_bytes = missing_bytes.next_multiple_of(page_bytes).min(self.blocks[gap].bytes);
            if !self.obtain(new_bytes) {
                return None;
            }
            block = self.blocks.carve(gap, 0, new_bytes, State::Free);
        }
    }

    /// The first resort on a full device: releases the smallest oversize segment that makes room, or else
    /// the largest ones until they do. Says whether that was enough.
    fn release_oversize(&mut self, pool: u32, bytes: u64) -> bool {
        if self.is_expandable || self.options.max_split_bytes == u64::MAX {
            return false;
        }
        let wanted_bytes = bytes.max(self.options.max_split_bytes);
        let mut released_bytes = 0;
        while released_bytes < wanted_bytes {
            let largest = || self.blocks.free_from(pool, self.options.max_split_bytes).next_back();
            let id = self.blocks.free_from(pool, wanted_bytes).next().or_else(largest);
            let Some(id) = id.filter(|&id| self.blocks[id].is_whole_segment()) else { return false };
            released_bytes += self.blocks[id].bytes;
            self.release_segment(id);
        }
        true
    }

    fn release_segment(&mut self, id: BlockId) {
        self.reserved_bytes -= self.blocks[id].bytes;
        self.blocks.remove_segment(id);
    }

    /// What a release would take of a free block, by offset: its whole pages, or else all of a segment.
    fn idle_part(&self, id: BlockId) -> Option<Range<u64>> {
        let block = &self.blocks[id];
        let (page_bytes, end) = (self.options.page_bytes(is_small(block.pool)), block.offset + block.bytes);
        match self.is_expandable {
            true => Some(block.offset.next_multiple_of(page_bytes)..end / page_bytes * page_bytes),
            false => block.is_whole_segment().then_some(0..end),
        }
        .filter(|part| !part.is_empty())
    }

    /// Releases the cache of one private pool, or else of all pools but the private ones that are still in use.
    fn release_cache(&mut self, only: Option<u32>) {
        let is_chosen = |pool: u32| {
            let number = self.owners[pool as usize / 2].pool;
            only.map_or(number == 0 || self.dropped.contains(&number), |only| only == number)
        };
        for id in self.blocks.take_fresh(is_chosen) {
            let Some(part) = self.idle_part(id) else { continue };
            let (skip_bytes, bytes) = (part.start - self.blocks[id].offset, part.end - part.start);
            self.reserved_bytes -= bytes;
            let rest = if self.is_expandable {
                self.blocks.carve(id, skip_bytes, bytes, State::Unmapped)
            } else {
                id
            };
            if self.blocks[rest].is_whole_segment() {
                self.blocks.remove_segment(rest);
            }
        }
    }

    /// Whether emptying the cache would release any of the device's own pool.
    pub(crate) fn has_idle_memory(&mut self) -> bool {
        let mut idle = self.blocks.take_fresh(|pool| self.owners[pool as usize / 2].pool == 0);
        idle.retain(|&id| self.idle_part(id).is_some());
        idle.iter().for_each(|&id| self.blocks.keep_fresh(id));
        !idle.is_empty()
    }

    fn put_back(&mut self, slot: u32) {
        if let Some(id) = self.slots[slot as usize].take() {
            self.blocks.put(id, State::Free);
        }
    }
}

impl Allocator for Model<'_> {
    fn alloc(&mut self, slot: u32, owner: u32, requested_bytes: u64) -> Result<bool, ReplayError> {
        let bytes = self.options.block_bytes(requested_bytes);
        let pool = pool_of(owner, bytes <= MAX_SMALL_BYTES);
        let Owner { pool: number, capture, .. } = self.owner(pool);
        if number != 0 {
            self.dropped.remove(&number);
        }
        let found = (self.cached(pool, bytes).or_else(|| self.grow(pool, bytes)))
            .or_else(|| self.release_oversize(pool, bytes).then(|| self.grow(pool, bytes)).flatten())
            .or_else(|| {
                (capture != Capture::Yes).then_some(())?;
                std::mem::take(&mut self.deferred).into_iter().for_each(|slot| self.put_back(slot));
                self.release_cache(None);
                self.grow(pool, bytes)
            });
        let Some(id) = found else { return Ok(false) };

        let spare_bytes = self.blocks[id].bytes - bytes;
        let splits = if is_small(pool) || self.is_expandable {
            spare_bytes >= MIN_BLOCK_BYTES
        } else {
            bytes < self.options.max_split_bytes && spare_bytes > MAX_SMALL_BYTES
        };
        let taken_bytes = if splits { bytes } else { bytes + spare_bytes };
        self.slots[slot as usize] = Some(self.blocks.carve(id, 0, taken_bytes, State::Live(slot)));
        Ok(true)
    }

    fn defer(&mut self, slot: u32) {
        self.deferred.insert(slot);
    }

    fn free(&mut self, slot: u32) -> Result<(), ReplayError> {
        self.deferred.remove(&slot);
        self.put_back(slot);
        Ok(())
    }

    fn empty_cache(&mut self, _: bool) -> Result<(), ReplayError> {
        self.release_cache(None);
        Ok(())
    }

    fn drop_pool(&mut self, pool: u32, is_emptied: bool) -> Result<(), ReplayError> {
        self.dropped.insert(pool);
        if is_emptied {
            self.release_cache(Some(pool));
        }
        Ok(())
    }

    fn reserved_bytes(&self) -> u64 {
        self.reserved_bytes
    }

    fn peak_reserved_bytes(&self) -> u64 {
        self.peak_reserved_bytes
    }

    fn next_distinct_capacity_bytes(&self) -> Option<u64> {
        // The capacity also sets how many addresses an expandable segment has.
        (!self.is_expandable).then_some(self.least_refused_bytes)
    }

    fn regions(&self, live: &[Option<Allocation>]) -> Vec<Region> {
        let mut regions: Vec<Region> = Vec::new();
        for head in self.blocks.heads() {
            let mut region_offset = None;
            for block in self.blocks.chain(head) {
                if block.state == State::Unmapped {
                    region_offset = None;
                    continue;
                }
                let start = *region_offset.get_or_insert_with(|| {
                    let owner = self.owner(block.pool);
                    regions.push(Region {
                        address: None,
                        size_bytes: 0,
                        stream: owner.stream,
                        pool: owner.pool,
                        blocks: Vec::new(),
                    });
                    block.offset
                });
                let Some(region) = regions.last_mut() else { continue };
                region.size_bytes += block.bytes;
                if let State::Live(slot) = block.state {
                    let placed = |request| Placed::new(block.offset - start, block.bytes, &request);
                    region.blocks.extend(live[slot as usize].map(placed));
                }
            }
        }
        regions
    }
}
