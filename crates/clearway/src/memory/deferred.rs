//! Blocks that were freed while work on another stream may still use them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use clearway_heap::Address;

use super::gauges;
use super::shard::User;
use super::{Class, Kind, Memory, Shard};
use crate::history::Action;
use crate::order::{Lane, LaneId, Mark};
use crate::sync::Ordering;
use crate::{Error, Result};

/// Counts the frees, so that it also orders them.
type Serial = u64;

#[derive(Debug)]
struct Block {
    tenant: usize,
    class: Class,
    address: Address,
    bytes: u64,
    /// The marks that have yet to pass.
    marks: Vec<Mark>,
    /// On how many of its streams no mark could be recorded yet.
    unmarked: usize,
    /// Whether a trim has counted it, so that its pages are released when it ends.
    trimmed: bool,
}

#[derive(Debug, Default)]
pub(super) struct Deferred {
    blocks: BTreeMap<Serial, Block>,
    next: Serial,
    /// Per stream and in its order, so that polling stops at the first mark that has not passed.
    queues: BTreeMap<LaneId, VecDeque<(Mark, Serial)>>,
    /// Streams on which no mark could be recorded at the free. Each poll tries again.
    unmarked: Vec<(User, Serial)>,
    /// The blocks that wait for nothing more.
    ended: Vec<Serial>,
}

impl Deferred {
    /// Adds a block that will be told of `streams` marks.
    fn add(&mut self, shard: &Shard, class: Class, address: Address, bytes: u64, streams: usize) -> Serial {
        self.next += 1;
        let block = Block {
            tenant: shard.index,
            class,
            address,
            bytes,
            marks: vec![],
            unmarked: streams,
            trimmed: false,
        };
        self.blocks.insert(self.next, block);
        self.next
    }

    fn update(&mut self, serial: Serial, change: impl FnOnce(&mut Block)) {
        if let Some(block) = self.blocks.get_mut(&serial) {
            change(block);
            if block.marks.is_empty() && block.unmarked == 0 {
                self.ended.push(serial);
            }
        }
    }

    fn wait_for(&mut self, mark: Option<Mark>, serial: Serial) {
        if let Some(mark) = &mark {
            let queue = self.queues.entry(mark.lane()).or_default();
            queue.insert(
                queue.partition_point(|(other, _)| other.ticket() <= mark.ticket()),
                (mark.clone(), serial),
            );
        }
        self.update(serial, |block| {
            block.unmarked -= 1;
            block.marks.extend(mark);
        });
    }

    /// Notes what [`end_of_use`] gave.
    fn wait_for_user(&mut self, user: User, mark: Option<Option<Mark>>, serial: Serial) {
        match mark {
            Some(mark) => self.wait_for(mark, serial),
            None => self.unmarked.push((user, serial)),
        }
    }

    /// Stops a block from waiting for a mark.
    fn pass(&mut self, mark: &Mark, serial: Serial) {
        let Some(queue) = self.queues.get_mut(&mark.lane()) else { return };
        let Some(at) = queue.iter().position(|(other, block)| *block == serial && other.is(mark)) else {
            return;
        };
        queue.remove(at);
        if queue.is_empty() {
            self.queues.remove(&mark.lane());
        }
        self.update(serial, |block| block.marks.retain(|other| !other.is(mark)));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.blocks.is_empty()
    }

    /// Has the pages of the chosen tenants' blocks released when they end. Returns the bytes that no
    /// trim had counted.
    pub(super) fn trim(&mut self, chosen: impl Fn(usize) -> bool) -> u64 {
        let blocks = self.blocks.values_mut().filter(|block| chosen(block.tenant));
        blocks.filter_map(|block| (!std::mem::replace(&mut block.trimmed, true)).then_some(block.bytes)).sum()
    }

    pub(super) fn untrim(&mut self) {
        self.blocks.values_mut().for_each(|block| block.trimmed = false);
    }

    /// Every mark that a block waits for.
    pub(super) fn marks(&self) -> Vec<Mark> {
        self.blocks.values().flat_map(|block| block.marks.clone()).collect()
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
    /// The length of a raw block.
    pub(crate) fn raw_bytes(shard: &Shard, class: Class, address: Address) -> Result<u64> {
        let mut local = shard.lock();
        let block = local.heaps[class as usize].block(address).filter(|block| block.tag.kind.is_raw());
        block.map(|block| block.bytes).ok_or_else(|| unknown_address(address))
    }

    /// Notes that `lane` uses a raw block.
    pub(crate) fn record_use(shard: &Shard, class: Class, address: Address, lane: &Arc<Lane>) -> Result<()> {
        // SAFETY: the caller holds the stream open.
        let capture = || lane.driver.call(|device| unsafe { device.capture_id(lane.raw) });
        let is_captured = lane.driver.gate.is_closed() && matches!(capture(), Ok(Some(_)));
        let local = &mut *shard.lock();
        let is_own = local.lane_id() == lane.id;
        let block = local.heaps[class as usize].block(address).filter(|block| block.tag.kind.is_raw());
        let block = block.ok_or_else(|| unknown_address(address))?;
        if !is_own {
            block.tag.kind = Kind::Shared;
            let users = local.users.entry(address).or_default();
            match users.iter_mut().find(|user| user.lane.id == lane.id) {
                Some(user) => user.is_captured &= is_captured,
                None => users.push(User { lane: lane.clone(), is_captured }),
            }
        }
        Ok(())
    }

    /// Ends the allocation of a block of this kind, but keeps it active. Returns its length and its users.
    fn retire(&self, shard: &Shard, class: Class, address: Address, kind: Kind) -> Option<(u64, Vec<User>)> {
        let store = &mut *self.store.lock();
        store.settle_if_watched();
        let local = &mut *shard.lock();
        let block = local.heaps[class as usize].block(address).filter(|block| block.tag.kind == kind)?;
        block.tag.kind = Kind::Deferred;
        let (bytes, tag) = (block.bytes, *block.tag);
        local.gauges.remove_part(class, gauges::split(tag.row(bytes)).0);
        store.watch.block(Action::FreeRequested, address, bytes, tag, local);
        Some((bytes, local.users.remove(&address).unwrap_or_default()))
    }

    /// Frees a raw block once the work so far on the streams recorded for it has ended.
    pub(crate) fn free_raw(self: &Arc<Self>, shard: &Shard, class: Class, address: Address) -> Result<()> {
        let Some((bytes, mut users)) = self.retire(shard, class, address, Kind::Shared) else {
            return self
                .free(shard, class, address, Kind::Raw)
                .then_some(())
                .ok_or_else(|| unknown_address(address));
        };
        // After its capture, a stream may be running the graph.
        users.iter_mut().for_each(|user| user.is_captured &= user.lane.driver.gate.is_closed());
        let marks: Vec<_> = users.iter().map(end_of_use).collect();
        let mut deferred = self.deferred.lock();
        let block = deferred.add(shard, class, address, bytes, marks.len());
        for (user, mark) in users.into_iter().zip(marks) {
            deferred.wait_for_user(user, mark, block);
        }
        self.has_deferred.store(!self.config.deterministic, Ordering::Relaxed);
        drop(deferred);
        self.after_deferring(shard);
        Ok(())
    }

    /// Frees a tracked block once `marks` have passed. It makes no driver call.
    pub(crate) fn free_after(
        self: &Arc<Self>,
        shard: &Shard,
        class: Class,
        address: Address,
        marks: Vec<Mark>,
    ) {
        if marks.is_empty() {
            self.free(shard, class, address, Kind::Tracked);
        } else if let Some((bytes, _)) = self.retire(shard, class, address, Kind::Tracked) {
            let mut deferred = self.deferred.lock();
            let block = deferred.add(shard, class, address, bytes, marks.len());
            marks.into_iter().for_each(|mark| deferred.wait_for(Some(mark), block));
            drop(deferred);
            self.after_deferring(shard);
        }
    }

    /// Has a block released when it ends, if its pool will not reuse it.
    fn after_deferring(self: &Arc<Self>, shard: &Shard) {
        if shard.lock().needs_store {
            let store = &mut *self.store.lock();
            if store.tenants[shard.index].pool.releases_on_free() {
                store.reaper.deferred_bytes += self.deferred.lock().trim(|tenant| tenant == shard.index);
                let _ = self.wake_reaper(store);
            }
        }
    }

    /// Polls, unless the result must not depend on how far the device has got.
    pub(super) fn collect_if_timing_is_free(&self) -> Result<()> {
        if self.config.deterministic { Ok(()) } else { self.collect() }
    }

    /// Returns to their heaps the blocks whose work has ended.
    pub(super) fn collect(&self) -> Result<()> {
        self.collect_chosen(|_| true)
    }

    /// Likewise, only those that are to be released. The reaper's pace must not decide where others go.
    pub(super) fn collect_trimmed(&self) -> Result<()> {
        self.collect_chosen(|block| block.trimmed)
    }

    fn collect_chosen(&self, chosen: impl Fn(&Block) -> bool) -> Result<()> {
        let Some(_pass) = self.timeline.driver.gate.pass() else { return Ok(()) };
        let unmarked = {
            let mut deferred = self.deferred.lock();
            if deferred.blocks.is_empty() {
                return Ok(());
            }
            std::mem::take(&mut deferred.unmarked)
        };
        for (user, block) in unmarked {
            let mark = end_of_use(&user);
            self.deferred.lock().wait_for_user(user, mark, block);
        }
        let lanes: Vec<_> = self.deferred.lock().queues.keys().copied().collect();
        let polled = lanes.into_iter().try_for_each(|lane| self.poll_lane(lane));
        self.return_ended(|_, block| chosen(block));
        polled
    }

    fn poll_lane(&self, lane: LaneId) -> Result<()> {
        loop {
            let first = self.deferred.lock().queues.get(&lane).and_then(|queue| queue.front().cloned());
            match first {
                Some((mark, block)) if mark.is_over()? => self.deferred.lock().pass(&mark, block),
                _ => return Ok(()),
            }
        }
    }

    /// Returns a heap's oldest freed block to it, by making its stream wait for the block's other users.
    /// So what the stream gets does not depend on how far they are. Returns whether there was one.
    pub(super) fn reclaim_oldest(&self, shard: &Shard, class: Class) -> Result<bool> {
        let lane = shard.lock().lane.clone();
        let (Some(lane), Some(_pass)) = (lane, self.timeline.driver.gate.pass()) else { return Ok(false) };
        let oldest = {
            let deferred = self.deferred.lock();
            let is_ours =
                |block: &Block| block.tenant == shard.index && block.class == class && block.unmarked == 0;
            deferred
                .blocks
                .iter()
                .find(|(_, block)| is_ours(block))
                .map(|(&at, block)| (at, block.marks.clone()))
        };
        let Some((block, marks)) = oldest else { return Ok(false) };
        marks.iter().try_for_each(|mark| lane.wait_for(mark))?;
        // The stream's fence must now cover those users too.
        lane.note_operation(&lane.record(lane.driver.event(false)?)?);
        marks.iter().for_each(|mark| self.deferred.lock().pass(mark, block));
        self.return_ended(|serial, _| serial == block);
        Ok(true)
    }

    fn return_ended(&self, chosen: impl Fn(Serial, &Block) -> bool) {
        if self.deferred.lock().ended.is_empty() {
            return;
        }
        // Under the store's lock, so that a trim finds each block either here or in its heap.
        let store = &mut *self.store.lock();
        let ended: Vec<_> = {
            let deferred = &mut *self.deferred.lock();
            let (blocks, ended) = (&mut deferred.blocks, &mut deferred.ended);
            let chosen: Vec<_> = ended.extract_if(.., |serial| chosen(*serial, &blocks[serial])).collect();
            let ended = chosen.iter().filter_map(|serial| blocks.remove(serial)).collect();
            if deferred.is_empty() {
                self.has_deferred.store(false, Ordering::Relaxed);
            }
            ended
        };
        store.settle_if_watched();
        for Block { tenant, class, address, bytes, trimmed, .. } in ended {
            let shard = store.tenants[tenant].shard.clone();
            let local = &mut *shard.lock();
            store.free(local, class, address, Kind::Deferred);
            if trimmed {
                store.doom_around(tenant, local, class, address..address + bytes);
                store.reaper.deferred_bytes -= bytes;
                self.changed.notify_all();
            }
        }
    }
}

/// A mark after a user's work so far, if it has any: a device that the driver has stopped has none.
/// It is `None` while no mark can be recorded, as during a capture. That fails nobody's call.
fn end_of_use(User { lane, is_captured }: &User) -> Option<Option<Mark>> {
    let _pass = lane.driver.gate.pass()?;
    match if *is_captured { Ok(None) } else { lane.mark() } {
        Ok(mark) => Some(mark),
        Err(error) => error.has_stopped_the_device().then_some(None),
    }
}
