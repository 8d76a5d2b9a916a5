//! Blocks that were freed while work on another stream may still use them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use clearway_heap::Address;
use slab::Slab;

use super::gauges;
use super::{Class, Kind, Memory, Shard};
use crate::order::{Lane, LaneId, Mark};
use crate::{Error, Result};

#[derive(Debug)]
struct Block {
    tenant: usize,
    class: Class,
    address: Address,
    bytes: u64,
    /// How many marks have yet to pass.
    marks: usize,
    /// Whether a trim has counted it, so that its pages are released when it ends.
    trimmed: bool,
}

#[derive(Debug, Default)]
pub(super) struct Deferred {
    blocks: Slab<Block>,
    /// Per stream and in its order, so that polling stops at the first mark that has not passed.
    queues: BTreeMap<LaneId, VecDeque<(Mark, usize)>>,
    /// Streams on which no mark could be recorded at the free. Each poll tries again.
    unmarked: Vec<(Arc<Lane>, usize)>,
    /// The blocks whose marks have all passed.
    ended: Vec<usize>,
}

impl Deferred {
    fn wait_for(&mut self, mark: Option<Mark>, block: usize) {
        let Some(mark) = mark else { return self.count_down(block) };
        let queue = self.queues.entry(mark.lane()).or_default();
        queue.insert(queue.partition_point(|(other, _)| other.ticket() <= mark.ticket()), (mark, block));
    }

    fn count_down(&mut self, block: usize) {
        self.blocks[block].marks -= 1;
        if self.blocks[block].marks == 0 {
            self.ended.push(block);
        }
    }

    /// Drops the lane's first mark if that is `over`, and returns the one that is first then.
    fn advance(&mut self, lane: LaneId, over: Option<&Mark>) -> Option<Mark> {
        let queue = self.queues.get_mut(&lane)?;
        let done = queue.pop_front_if(|(first, _)| over.is_some_and(|over| over.is(first)));
        let next = queue.front().map(|(mark, _)| mark.clone());
        if next.is_none() {
            self.queues.remove(&lane);
        }
        if let Some((_, block)) = done {
            self.count_down(block);
        }
        next
    }

    /// Has every block's pages released when it ends. Returns the bytes that no trim had counted.
    pub(super) fn trim(&mut self) -> u64 {
        let blocks = self.blocks.iter_mut().map(|(_, block)| block);
        blocks.filter_map(|block| (!std::mem::replace(&mut block.trimmed, true)).then_some(block.bytes)).sum()
    }

    pub(super) fn untrim(&mut self) {
        self.blocks.iter_mut().for_each(|(_, block)| block.trimmed = false);
    }

    /// Every mark that a block waits for.
    pub(super) fn marks(&self) -> Vec<Mark> {
        self.queues.values().flatten().map(|(mark, _)| mark.clone()).collect()
    }
}

/// The error for an address that its caller does not hold.
pub(crate) fn unknown_address(address: Address) -> Error {
    Error::InvalidArgument(format!(
        "{address:#x} is not the start of a live raw allocation: it was freed already, points into the \
         middle of one, or belongs to a buffer or to another allocator"
    ))
}

impl Memory {
    /// Notes that `lane` uses a raw block.
    pub(crate) fn record_use(shard: &Shard, class: Class, address: Address, lane: &Arc<Lane>) -> Result<()> {
        let local = &mut *shard.lock();
        let is_own = local.lane_id() == lane.id;
        let block = local.heaps[class as usize].block(address);
        let block = block.filter(|block| matches!(block.tag.kind, Kind::Raw | Kind::Shared));
        let block = block.ok_or_else(|| unknown_address(address))?;
        if !is_own {
            block.tag.kind = Kind::Shared;
            let users = local.users.entry(address).or_default();
            if users.iter().all(|user| user.id != lane.id) {
                users.push(lane.clone());
            }
        }
        Ok(())
    }

    /// Frees a raw block once the work so far on the streams recorded for it has ended.
    pub(crate) fn free_raw(&self, shard: &Shard, class: Class, address: Address) -> Result<()> {
        if shard.free(class, address, Kind::Raw) {
            return Ok(());
        }
        let (bytes, users) =
            retire(shard, class, address, Kind::Shared).ok_or_else(|| unknown_address(address))?;
        let marks: Vec<_> = users.iter().map(|lane| live_mark(lane)).collect();
        let mut deferred = self.deferred.lock();
        let block = Block { tenant: shard.index, class, address, bytes, marks: marks.len(), trimmed: false };
        let block = deferred.blocks.insert(block);
        for (lane, mark) in users.into_iter().zip(marks) {
            match mark {
                Ok(mark) => deferred.wait_for(mark, block),
                Err(_) => deferred.unmarked.push((lane, block)),
            }
        }
        Ok(())
    }

    /// Frees a tracked block once `marks`, of which there is at least one, have passed.
    /// It makes no driver call.
    pub(crate) fn free_after(&self, shard: &Shard, class: Class, address: Address, marks: Vec<Mark>) {
        let Some((bytes, _)) = retire(shard, class, address, Kind::Tracked) else { return };
        let mut deferred = self.deferred.lock();
        let block = Block { tenant: shard.index, class, address, bytes, marks: marks.len(), trimmed: false };
        let block = deferred.blocks.insert(block);
        marks.into_iter().for_each(|mark| deferred.wait_for(Some(mark), block));
    }

    /// Returns to their heaps the blocks whose work has ended.
    pub(super) fn collect(&self) -> Result<()> {
        let (lanes, unmarked) = {
            let mut deferred = self.deferred.lock();
            if deferred.blocks.is_empty() {
                return Ok(());
            }
            (deferred.queues.keys().copied().collect::<Vec<_>>(), std::mem::take(&mut deferred.unmarked))
        };
        let mut outcome = Ok(());
        for (lane, block) in unmarked {
            match live_mark(&lane) {
                Ok(mark) => self.deferred.lock().wait_for(mark, block),
                Err(error) => {
                    self.deferred.lock().unmarked.push((lane, block));
                    outcome = Err(error);
                }
            }
        }
        let polled = lanes.into_iter().try_for_each(|lane| self.poll_lane(lane));
        self.return_ended();
        outcome.and(polled)
    }

    fn poll_lane(&self, lane: LaneId) -> Result<()> {
        let mut over = None;
        loop {
            let next = self.deferred.lock().advance(lane, over.as_ref());
            match next {
                Some(mark) if mark.is_over()? => over = Some(mark),
                _ => return Ok(()),
            }
        }
    }

    fn return_ended(&self) {
        if self.deferred.lock().ended.is_empty() {
            return;
        }
        // Under the store's lock, so that a trim finds each block either here or in its heap.
        let store = &mut *self.store.lock();
        let ended: Vec<_> = {
            let deferred = &mut *self.deferred.lock();
            deferred.ended.drain(..).map(|block| deferred.blocks.remove(block)).collect()
        };
        for Block { tenant, class, address, bytes, trimmed, .. } in ended {
            let (shard, space) =
                (store.tenants[tenant].shard.clone(), store.tenants[tenant].spaces[class as usize]);
            let local = &mut *shard.lock();
            let heap = &mut local.heaps[class as usize];
            let Some(block) = heap.block(address) else { continue };
            let (id, (_, active)) = (block.id, gauges::split(block.tag.row(bytes)));
            heap.free(id);
            local.gauges.remove(class, active);
            if trimmed {
                let table = &store.table;
                let touched = table.idle_pages(space, heap, self.granule).filter(|offer| {
                    let start = table.home(offer.page).map_or(0, |home| home.address);
                    start < address + bytes && address < start + offer.bytes
                });
                let pages: Vec<_> = touched.map(|offer| offer.page).collect();
                store.park_from(local, &pages);
                pages.into_iter().for_each(|page| store.set_doomed(page, true));
                store.reaper.deferred_bytes -= bytes;
                self.changed.notify_all();
            }
        }
    }
}

/// A mark after a lane's work so far. A device that has failed has none left.
fn live_mark(lane: &Lane) -> Result<Option<Mark>> {
    match lane.mark() {
        Err(Error::DeviceFailed(_)) => Ok(None),
        other => other,
    }
}

/// Ends the allocation of a block of this kind, but keeps it active. Returns its size and its users.
fn retire(shard: &Shard, class: Class, address: Address, kind: Kind) -> Option<(u64, Vec<Arc<Lane>>)> {
    let local = &mut *shard.lock();
    let block = local.heaps[class as usize].block(address).filter(|block| block.tag.kind == kind)?;
    block.tag.kind = Kind::Deferred;
    let (bytes, (allocated, _)) = (block.bytes, gauges::split(block.tag.row(block.bytes)));
    local.gauges.remove(class, allocated);
    Some((bytes, local.users.remove(&address).unwrap_or_default()))
}
