//! Segments as chains of blocks, with each pool's free and unmapped blocks in the order of its searches.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;

use super::GRANULE_BYTES;
use super::gaps::Bounds;

pub(super) type BlockId = u32;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    /// Handed out, with the slot of its request.
    Live(u32),
    Free,
    /// Addresses of an expandable segment that have no memory behind them.
    Unmapped,
    /// A record that waits for reuse.
    Retired,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct ModelBlock {
    pub(super) pool: u32,
    /// Segments are numbered in their order of creation.
    pub(super) segment: u32,
    pub(super) offset: u64,
    pub(super) bytes: u64,
    pub(super) state: State,
    pub(super) previous: Option<BlockId>,
    pub(super) next: Option<BlockId>,
}

impl ModelBlock {
    fn granule(&self) -> usize {
        (self.offset / GRANULE_BYTES) as usize
    }

    fn is_unused(&self) -> bool {
        !matches!(self.state, State::Live(_))
    }

    pub(super) fn is_whole_segment(&self) -> bool {
        self.previous.is_none() && self.next.is_none()
    }
}

#[derive(Default)]
struct Pool {
    /// By size, then segment, then offset: the first that is long enough is the best fit.
    free: BTreeSet<(u64, u32, u64, BlockId)>,
    /// By segment and granule. Gaps are whole pages, so no two begin in one.
    gaps: BTreeMap<(u32, usize), BlockId>,
    /// By segment, the room in the stretch of unused blocks around each gap. A change beside a gap makes that unknown.
    bounds: BTreeMap<u32, Bounds>,
}

/// A free or unmapped block is *listed* in its pool, except between [`Self::take`] and [`Self::put`].
/// No two listed neighbours have the same state.
pub(super) struct Blocks {
    blocks: Vec<ModelBlock>,
    retired: Vec<BlockId>,
    pools: Vec<Pool>,
    segments_made: u32,
    /// By pool, the free blocks of a granule or more that are new since [`Self::take_fresh`]. Some are gone again.
    fresh: BTreeMap<u32, Vec<BlockId>>,
}

impl Index<BlockId> for Blocks {
    type Output = ModelBlock;

    fn index(&self, id: BlockId) -> &ModelBlock {
        &self.blocks[id as usize]
    }
}

impl Blocks {
    pub(super) fn new(pool_count: usize) -> Self {
        let pools = std::iter::repeat_with(Pool::default).take(pool_count).collect();
        Self { blocks: Vec::new(), retired: Vec::new(), pools, segments_made: 0, fresh: BTreeMap::new() }
    }

    /// The pool's free blocks of at least `bytes`, best fit first.
    pub(super) fn free_from(&self, pool: u32, bytes: u64) -> impl DoubleEndedIterator<Item = BlockId> {
        self.pools[pool as usize].free.range((bytes, 0, 0, 0)..).map(|key| key.3)
    }

    /// The first block of the pool's lowest stretch that has a gap, nothing live, and room for `bytes`.
    pub(super) fn room(&mut self, pool: u32, bytes: u64) -> Option<BlockId> {
        loop {
            let Pool { gaps, bounds, .. } = &self.pools[pool as usize];
            let first =
                |(&segment, bounds): (&u32, &Bounds)| Some((segment, bounds.first_of_at_least(bytes)?));
            let gap = gaps[&bounds.iter().find_map(first)?];
            let is_unused = |id: &BlockId| self[*id].is_unused();
            let start = std::iter::successors(Some(gap), |&id| self[id].previous.filter(is_unused)).last()?;
            let (mut stretch, mut room_bytes) = (Vec::new(), 0);
            for id in std::iter::successors(Some(start), |&id| self[id].next.filter(is_unused)) {
                stretch.push(id);
                room_bytes += self[id].bytes;
                if room_bytes >= bytes {
                    return Some(start);
                }
            }
            stretch.into_iter().for_each(|id| self.bound(Some(id), room_bytes));
        }
    }

    /// The free blocks of a granule or more, in the pools that are `chosen`, that no earlier call has given.
    pub(super) fn take_fresh(&mut self, chosen: impl Fn(u32) -> bool) -> Vec<BlockId> {
        let taken = self.fresh.extract_if(.., |&pool, _| chosen(pool));
        let mut fresh: Vec<_> = taken.flat_map(|(_, ids)| ids).collect();
        fresh.sort_unstable();
        fresh.dedup();
        fresh.retain(|&id| self[id].state == State::Free && chosen(self[id].pool));
        fresh
    }

    /// Undoes that for one of them.
    pub(super) fn keep_fresh(&mut self, id: BlockId) {
        self.fresh.entry(self[id].pool).or_default().push(id);
    }

    /// The first block of each segment, oldest first.
    pub(super) fn heads(&self) -> Vec<BlockId> {
        let is_head = |&id: &BlockId| self[id].state != State::Retired && self[id].previous.is_none();
        let mut heads: Vec<_> = (0..self.blocks.len() as BlockId).filter(is_head).collect();
        heads.sort_unstable_by_key(|&id| self[id].segment);
        heads
    }

    /// A block and those after it in its segment.
    pub(super) fn chain(&self, first: BlockId) -> impl Iterator<Item = &ModelBlock> {
        std::iter::successors(Some(&self[first]), |block| block.next.map(|next| &self[next]))
    }

    /// Adds a segment of one listed block.
    pub(super) fn add_segment(&mut self, pool: u32, bytes: u64, state: State) -> BlockId {
        let segment = self.segments_made;
        self.segments_made += 1;
        let id =
            self.store(ModelBlock { pool, segment, offset: 0, bytes, state, previous: None, next: None });
        self.put(id, state)
    }

    /// Removes a segment of one listed block.
    pub(super) fn remove_segment(&mut self, id: BlockId) {
        debug_assert!(self[id].is_whole_segment());
        self.take(id);
        let ModelBlock { pool, segment, .. } = self[id];
        self.pools[pool as usize].bounds.remove(&segment);
        self.retire(id);
    }

    /// Takes a block off its pool's list.
    pub(super) fn take(&mut self, id: BlockId) {
        let ModelBlock { pool, segment, offset, bytes, state, .. } = self[id];
        let pool = &mut self.pools[pool as usize];
        let was_listed = match state {
            State::Free => pool.free.remove(&(bytes, segment, offset, id)),
            _ => {
                let granule = self.blocks[id as usize].granule();
                pool.bounds.entry(segment).or_default().set(granule, 0);
                pool.gaps.remove(&(segment, granule)).is_some()
            }
        };
        debug_assert!(was_listed);
    }

    /// Gives an unlisted block a state. Unless that is live, it absorbs its like neighbours and is listed.
    pub(super) fn put(&mut self, id: BlockId, state: State) -> BlockId {
        self.blocks[id as usize].state = state;
        if matches!(state, State::Live(_)) {
            self.bound(self[id].next, u64::MAX);
            return id;
        }
        let mut id = id;
        if let Some(next) = self[id].next.filter(|&next| self[next].state == state) {
            self.take(next);
            self.join(id, next);
        }
        if let Some(previous) = self[id].previous.filter(|&previous| self[previous].state == state) {
            self.take(previous);
            self.join(previous, id);
            id = previous;
        }
        let block @ ModelBlock { pool, segment, offset, bytes, previous, next, .. } = self[id];
        if state == State::Free {
            self.pools[pool as usize].free.insert((bytes, segment, offset, id));
            if bytes >= GRANULE_BYTES {
                self.fresh.entry(pool).or_default().push(id);
            }
        } else {
            self.pools[pool as usize].gaps.insert((segment, block.granule()), id);
        }
        [previous, Some(id), next].into_iter().for_each(|id| self.bound(id, u64::MAX));
        id
    }

    /// Sets the bound of a block, if it is a listed gap.
    fn bound(&mut self, id: Option<BlockId>, bytes: u64) {
        let Some(block) = id.map(|id| self[id]).filter(|block| block.state == State::Unmapped) else {
            return;
        };
        let pool = &mut self.pools[block.pool as usize];
        if pool.gaps.get(&(block.segment, block.granule())) == id.as_ref() {
            pool.bounds.entry(block.segment).or_default().set(block.granule(), bytes);
        }
    }

    /// Changes the state of `bytes` at `skip_bytes` into a listed block. The rest keeps its state.
    pub(super) fn carve(&mut self, id: BlockId, skip_bytes: u64, bytes: u64, state: State) -> BlockId {
        let old_state = self[id].state;
        self.take(id);
        let (before, middle) =
            if skip_bytes > 0 { (Some(id), self.split(id, skip_bytes)) } else { (None, id) };
        let after = (self[middle].bytes > bytes).then(|| self.split(middle, bytes));
        let middle = self.put(middle, state);
        for rest in [before, after].into_iter().flatten() {
            self.put(rest, old_state);
        }
        middle
    }

    /// Cuts an unlisted block after `bytes`, and returns the second part.
    fn split(&mut self, id: BlockId, bytes: u64) -> BlockId {
        let whole = self[id];
        let (offset, rest_bytes) = (whole.offset + bytes, whole.bytes - bytes);
        let rest = self.store(ModelBlock { offset, bytes: rest_bytes, previous: Some(id), ..whole });
        if let Some(next) = whole.next {
            self.blocks[next as usize].previous = Some(rest);
        }
        self.blocks[id as usize] = ModelBlock { bytes, next: Some(rest), ..whole };
        rest
    }

    fn join(&mut self, first: BlockId, second: BlockId) {
        let ModelBlock { bytes, next, .. } = self[second];
        self.blocks[first as usize].bytes += bytes;
        self.blocks[first as usize].next = next;
        if let Some(next) = next {
            self.blocks[next as usize].previous = Some(first);
        }
        self.retire(second);
    }

    fn store(&mut self, block: ModelBlock) -> BlockId {
        if let Some(id) = self.retired.pop() {
            self.blocks[id as usize] = block;
            return id;
        }
        self.blocks.push(block);
        (self.blocks.len() - 1) as BlockId
    }

    fn retire(&mut self, id: BlockId) {
        self.blocks[id as usize].state = State::Retired;
        self.retired.push(id);
    }
}
