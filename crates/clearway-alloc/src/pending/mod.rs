//! Blocks that were freed while work on another stream may still use them.

mod blocks;
mod user;

use std::sync::Arc;

use blocks::{Blocks, PendingBlock, Serial};
use clearway_heap::Address;
use clearway_queue::sync::{AtomicBool, Mutex, Ordering, Rank};
use clearway_queue::{Cover, Fence, Marker, Need, Queue, QueueId, Queues};
pub(crate) use user::User;

use crate::cache::SlowPath;
use crate::caches::Entry;
use crate::store::Store;
use crate::{Allocator, Cache, Class, Error, Result, Role};

#[derive(Debug)]
pub(crate) struct Pending {
    blocks: Mutex<Blocks>,
    /// Whether a raw block is among them. Raw allocations then poll for it, as PyTorch's do.
    is_polled: AtomicBool,
}

impl Pending {
    pub(crate) fn new() -> Self {
        Self { blocks: Mutex::new(Rank::Leaf, Blocks::default()), is_polled: AtomicBool::new(false) }
    }

    #[inline(always)]
    pub(crate) fn is_polled(&self) -> bool {
        self.is_polled.load(Ordering::Relaxed)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.blocks.lock().is_empty()
    }

    /// The bytes that wait for one stream, and for any.
    pub(crate) fn bytes_behind(&self, queue: QueueId) -> [u64; 2] {
        self.blocks.lock().bytes_behind(queue)
    }

    /// Whether a block that a trim has counted waits for the work of this device alone.
    pub(crate) fn has_trimmed_behind(&self, queues: &Queues) -> bool {
        self.blocks.lock().has_trimmed_behind(&queues.driver)
    }

    /// The markers of this device that they wait for.
    pub(crate) fn markers_of(&self, queues: &Queues) -> Vec<Marker> {
        let blocks = self.blocks.lock();
        blocks.markers().filter(|marker| Arc::ptr_eq(marker.driver(), &queues.driver)).cloned().collect()
    }

    /// The name of another device that any of them waits for.
    pub(crate) fn busy_peer(&self, queues: &Queues) -> Option<String> {
        let blocks = self.blocks.lock();
        let peer = blocks.markers().map(Marker::driver).find(|driver| !Arc::ptr_eq(driver, &queues.driver));
        peer.map(|driver| driver.name.clone())
    }

    /// Calls off the release of their pages, and returns every marker that they wait for.
    pub(crate) fn untrim(&self) -> Vec<Marker> {
        self.blocks.lock().untrim()
    }

    fn poll(&self, queue: QueueId) -> clearway_queue::Result<()> {
        loop {
            let first = self.blocks.lock().first_behind(queue);
            match first {
                Some((marker, block)) if marker.is_over()? => self.blocks.lock().pass(&marker, block),
                _ => return Ok(()),
            }
        }
    }
}

impl Cache {
    /// Notes that `queue`, which is one of `queues` and is held open, uses a raw block.
    pub fn record_use(
        &self,
        class: Class,
        address: Address,
        queue: &Arc<Queue>,
        queues: &Arc<Queues>,
    ) -> Result<()> {
        // SAFETY: the caller holds the stream open.
        let capture = || queue.driver.call(|device| unsafe { device.capture_id(queue.raw) });
        let is_captured = queue.driver.gate.is_closed() && matches!(capture(), Ok(Some(_)));
        let local = &mut *self.peek();
        let is_own = local.queue_id() == queue.id;
        let block = local.heaps[class as usize].block(address).filter(|block| block.tag.role.is_raw());
        let block = block.ok_or_else(|| Error::unknown_address(address))?;
        if !is_own {
            block.tag.role = Role::Shared;
            let users = local.users.entry(address).or_default();
            match users.iter_mut().find(|user| user.queue.id == queue.id) {
                Some(user) => user.is_captured &= is_captured,
                None => users.push(User::new(queue, queues, is_captured)),
            }
        }
        Ok(())
    }
}

impl Allocator {
    /// Ends the allocation of a block that has this role, but keeps it active. Returns it, and its users.
    fn retire(
        &self,
        cache: &Cache,
        class: Class,
        address: Address,
        role: Role,
    ) -> Option<(PendingBlock, Vec<User>)> {
        let (store, local) = (&mut *self.store.lock(), &mut *cache.peek());
        let bytes = store.retire(local, class, address, role)?;
        Some((
            PendingBlock::new(cache.index, class, address, bytes),
            local.users.remove(&address).unwrap_or_default(),
        ))
    }

    /// Frees a raw block once the work so far on the streams recorded for it has ended.
    pub fn free_raw(self: &Arc<Self>, cache: &Cache, class: Class, address: Address) -> Result<()> {
        let Some((block, mut users)) = self.retire(cache, class, address, Role::Shared) else {
            let is_freed = self.free(cache, class, address, Role::Raw);
            return is_freed.then_some(()).ok_or_else(|| Error::unknown_address(address));
        };
        let markers: Vec<_> = users.iter_mut().map(User::end_at_free).collect();
        let awaits_capture = users.iter().any(|user| user.has_fence() && user.queue.driver.gate.is_closed());
        let mut blocks = self.pending.blocks.lock();
        let serial = blocks.add(block, markers.len());
        users.into_iter().zip(markers).for_each(|(user, marker)| blocks.wait_for_user(user, marker, serial));
        self.pending.is_polled.store(self.reuse.follows_the_device(), Ordering::Relaxed);
        drop(blocks);
        if awaits_capture {
            // That is put off until the capture ends, and a refusal then until a miss or a trim.
            let _ = self.record_fences(Need::Required);
        }
        self.release_if_unwanted(cache);
        Ok(())
    }

    /// Frees a tracked block once `markers` have passed. It makes no driver call.
    pub fn free_after(self: &Arc<Self>, cache: &Cache, class: Class, address: Address, markers: Vec<Marker>) {
        if markers.is_empty() {
            self.free(cache, class, address, Role::Tracked);
        } else if let Some((block, _)) = self.retire(cache, class, address, Role::Tracked) {
            let mut blocks = self.pending.blocks.lock();
            let serial = blocks.add(block, markers.len());
            markers.into_iter().for_each(|marker| blocks.wait_for(Some(marker), serial));
            drop(blocks);
            self.release_if_unwanted(cache);
        }
    }

    /// Has the pages of the chosen caches' blocks released when those end. The caller has the fences recorded.
    pub(crate) fn trim_pending(&self, store: &mut Store, chosen: impl Fn(&Entry) -> bool) {
        let trimmed = self.pending.blocks.lock().trim(|cache| chosen(&store.caches[cache]));
        let fence = Fence::over(Cover::Device, Vec::new());
        for (index, bytes) in trimmed {
            store.trimmed_bytes += bytes;
            let entry = &mut store.caches[index];
            let (local, is_plain) = (entry.cache.peek(), self.is_plain(entry));
            entry.last_trim = (local.has_raw_users && !is_plain).then(|| (fence.clone(), local.frees()));
        }
    }

    /// Whether a cache's memory goes back through the driver's free.
    fn is_plain(&self, entry: &Entry) -> bool {
        !(entry.pool.has_source() || entry.wants_pages && self.mode.fault().is_none())
    }

    /// Has a cache's pending blocks released when they end, if its pool will not reuse them.
    fn release_if_unwanted(self: &Arc<Self>, cache: &Cache) {
        if !cache.peek().has(SlowPath::Pool) {
            return;
        }
        let mut store = self.store.lock();
        let entry = &store.caches[cache.index];
        if entry.pool.releases_on_free() {
            let (need, has_fence) =
                (entry.pool.need_to_release(), !self.is_plain(entry) && cache.peek().has_raw_users);
            self.trim_pending(&mut store, |entry| entry.cache.index == cache.index);
            drop(store);
            let _ = self.reaper.wake(self);
            if has_fence || self.pending.blocks.lock().has_unmarked() {
                let _ = self.record_fences(need);
            }
        }
    }

    /// Polls, unless the result must not depend on how far the device has got.
    pub(crate) fn collect_if_timing_is_free(&self) -> Result<()> {
        if self.reuse.follows_the_device() { self.collect().map(drop) } else { Ok(()) }
    }

    /// Returns to their heaps the blocks whose work has ended, and tells whether there were any.
    pub(crate) fn collect(&self) -> Result<bool> {
        self.mark_users(Need::Optional);
        self.collect_chosen(|_| true)
    }

    /// Likewise, only those that are to be released. The reaper's pace must not decide where others go.
    pub(crate) fn collect_trimmed(&self) -> Result<bool> {
        self.collect_chosen(|block| block.is_trimmed)
    }

    /// Marks the ends of use that could not be marked at the free. Returns whether no capture is in the way.
    pub(crate) fn mark_users(&self, need: Need) -> bool {
        let (unmarked, mut is_done) = (self.pending.blocks.lock().take_unmarked(|_| true), true);
        for (mut user, block) in unmarked {
            let marker = user.end(need);
            if need == Need::Required && user.lacks_a_wait() && !self.queues.has_room_for_a_wait() {
                self.reaper.owe_a_wait();
            }
            is_done &= marker.is_some() || !user.queue.driver.gate.is_closed();
            self.pending.blocks.lock().wait_for_user(user, marker, block);
        }
        is_done
    }

    fn collect_chosen(&self, chosen: impl Fn(&PendingBlock) -> bool) -> Result<bool> {
        let Some(_pass) = (!self.pending.is_empty()).then(|| self.queues.driver.gate.pass()).flatten() else {
            return Ok(false);
        };
        let fenced = self.pending.blocks.lock().take_unmarked(User::has_fence);
        for (user, block) in fenced {
            let marker = user.has_passed_its_fence().then_some(None);
            self.pending.blocks.lock().wait_for_user(user, marker, block);
        }
        let queues = self.pending.blocks.lock().queues();
        let polled = queues.into_iter().try_for_each(|queue| self.pending.poll(queue));
        let any = self.return_ended(|_, block| chosen(block));
        Ok(self.queues.unless_capturing(polled).map(|_| any)?)
    }

    /// Returns a heap's oldest freed block to it, by making its stream wait for the block's other users.
    /// So what the stream gets does not depend on how far they are. Returns whether there was one.
    pub(crate) fn reclaim_oldest(&self, cache: &Cache, class: Class) -> Result<bool> {
        let queue = cache.peek().queue.clone();
        let (Some(queue), Some(_pass)) = (queue, self.queues.driver.gate.pass()) else { return Ok(false) };
        let Some((block, markers)) = self.pending.blocks.lock().oldest(cache.index, class) else {
            return Ok(false);
        };
        markers.iter().try_for_each(|marker| queue.wait_for(marker))?;
        // The stream's fence must now cover those users too.
        queue.note_operation(&queue.record(queue.driver.event(false)?)?);
        markers.iter().for_each(|marker| self.pending.blocks.lock().pass(marker, block));
        self.return_ended(|serial, _| serial == block);
        Ok(true)
    }

    fn return_ended(&self, chosen: impl Fn(Serial, &PendingBlock) -> bool) -> bool {
        if !self.pending.blocks.lock().has_ended() {
            return false;
        }
        // Under the store's lock, so that a trim finds each block either here or in its heap.
        let store = &mut *self.store.lock();
        let mut blocks = self.pending.blocks.lock();
        let ended = blocks.take_ended(chosen);
        if blocks.is_empty() {
            self.pending.is_polled.store(false, Ordering::Relaxed);
        }
        drop(blocks);
        for block in &ended {
            let cache = store.caches[block.cache].cache.clone();
            let local = &mut *cache.lock();
            let freed = store.free(local, block.class, block.address, Role::Pending);
            if block.is_trimmed {
                freed.inspect(|freed| _ = store.schedule_release_around(local, freed, true));
                store.trimmed_bytes -= block.bytes;
            }
        }
        !ended.is_empty()
    }
}
