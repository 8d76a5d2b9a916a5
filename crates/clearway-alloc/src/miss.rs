//! A request that no hole fits: the order of supply.

use std::sync::Arc;
use std::time::Instant;

use clearway_heap::{Address, GRAIN};
use clearway_queue::{Call, Closed, Need, Owner, Queue, QueueId};

use crate::backing::{Backing, Mapped, Segments};
use crate::pages::{Batch, Group};
use crate::policy;
use crate::request::Request;
use crate::store::Store;
use crate::wait::{CAPTURE_WAIT, Waiting};
use crate::{Allocator, Cache, Pool, Result, Role};

/// What one source of memory has done for a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Supply {
    Placed(Address),
    /// Something has changed, so that an earlier source may have more.
    Again,
    Nothing,
}

/// One request, and what it has learned so far.
pub(crate) struct Miss<'a> {
    pub allocator: &'a Arc<Allocator>,
    pub cache: &'a Arc<Cache>,
    pub pool: Arc<Pool>,
    pub queue: QueueId,
    pub request: Request,
    pub call: Call,
    wants_pages: bool,
    /// Whether it would rather fail than wait, or have anything released.
    pub is_optional: bool,
    /// Whether the mapping calls had ever worked when it began.
    pub had_mapped: bool,
    /// The peak of what is active, once this request is too.
    pub demand: u64,
    /// The device's time, for rate limits.
    pub now: u64,
    /// What the driver can still give, once it has been asked.
    pub driver_room: Option<u64>,
    /// Whether its pool's source has refused although the device has room.
    pub is_source_short: bool,
    /// Whether it could fit once all pending memory has ended, once worked out.
    pub could_fit: Option<bool>,
    /// Whether it has polled the fences of parked pages since it last waited.
    pub has_polled: bool,
    /// In deterministic mode, whether it has seen all pending memory end.
    pub is_drained: bool,
    /// What the heap is to grow by, if that is less than a hole would need, since the block will be stitched.
    pub rest_of_stitch: Option<u64>,
    pub tries: Tries,
    pub waiting: Option<Waiting<'a>>,
}

/// How often a request has met each kind of setback. All are bounded, so that it ends.
#[derive(Debug, Default)]
pub(crate) struct Tries {
    /// The driver had no addresses or mappings for it.
    pub refusals: u32,
    /// What it lacks, once there is no more to try.
    pub lacking: Option<&'static str>,
    /// A mapping call failed before any had worked.
    pub mapping_errors: u32,
    /// It should have fitted, and there was nothing to wait for.
    pub surprises: u32,
    /// It has taken other heaps' pages, and needed more.
    pub thefts: u32,
    /// It has freed workspaces, which other threads' library calls can take back.
    clearings: u32,
    /// It has had the framework's garbage collected.
    has_collected: bool,
}

impl<'a> Miss<'a> {
    fn supply(&mut self) -> Result<Address> {
        let order: [fn(&mut Self) -> Result<Supply>; 6] = [
            Self::use_own_holes,
            |miss| miss.backing().use_idle_memory(miss),
            |miss| miss.backing().grow(miss),
            Self::have_others_give_way,
            Self::wait_for_pending_memory,
            Self::have_garbage_collected,
        ];
        'again: loop {
            for source in order {
                match source(self)? {
                    Supply::Placed(address) => return Ok(address),
                    Supply::Again => continue 'again,
                    Supply::Nothing => {}
                }
            }
            return Err(self.out_of_memory()?);
        }
    }

    #[track_caller]
    pub(crate) fn serve(
        allocator: &'a Arc<Allocator>,
        cache: &'a Arc<Cache>,
        request: Request,
    ) -> Result<Address> {
        allocator.queues.driver.check()?;
        let queue = cache.peek().queue.clone();
        let capture = queue.as_deref().and_then(|queue| notice_capture(allocator, queue, request));
        allocator.reporter.observer.reclaim(false);
        let outcome =
            Self::begin(allocator, cache, request, queue.map_or(QueueId::NONE, |queue| queue.id)).supply();
        if capture.is_none() {
            // It may have asked for a release. If this fails, a later miss or trim tries again.
            let _ = allocator.record_fences(Need::Optional);
            allocator.free_graphs_if_idle(|| allocator.reaper.take_turn_to_look());
        }
        outcome
    }

    #[track_caller]
    fn begin(allocator: &'a Arc<Allocator>, cache: &'a Arc<Cache>, request: Request, queue: QueueId) -> Self {
        let store = allocator.store.lock();
        let entry = &store.caches[cache.index];
        Self {
            allocator,
            cache,
            pool: entry.pool.clone(),
            queue,
            request,
            call: Call::here("an allocation"),
            wants_pages: entry.wants_pages,
            is_optional: (allocator.config.is_optional)(),
            had_mapped: store.layout.has_mapped,
            demand: 0,
            now: 0,
            driver_room: None,
            is_source_short: false,
            could_fit: None,
            has_polled: false,
            is_drained: false,
            rest_of_stitch: None,
            tries: Tries::default(),
            waiting: None,
        }
    }

    /// A hole of its own heap, to which pending blocks may return first.
    fn use_own_holes(&mut self) -> Result<Supply> {
        let (allocator, cache, request) = (self.allocator, self.cache, self.request);
        loop {
            let mut store = allocator.store.lock();
            if let Some(address) = store.place(cache, request) {
                return Ok(Supply::Placed(address));
            }
            self.look(&mut store);
            drop(store);
            if !allocator.reuse.recover(allocator, cache, request.class)? {
                return Ok(Supply::Nothing);
            }
        }
    }

    /// On a full device: a hole that another pool lends, or what the framework and the workspaces can do without.
    fn have_others_give_way(&mut self) -> Result<Supply> {
        let allocator = self.allocator;
        if self.pool.id == 0 {
            let store = &mut *allocator.store.lock();
            let mut lenders = store.caches.of_pools(Pool::lends);
            lenders.retain(|cache| cache.peek().queue_id() == self.queue);
            if let Some(address) = lenders.iter().find_map(|cache| store.place(cache, self.request)) {
                return Ok(Supply::Placed(address));
            }
        }
        if self.is_optional {
            return Ok(Supply::Nothing);
        }
        let start = Instant::now();
        if allocator.reporter.observer.reclaim(true) {
            allocator.store.lock().pages.accounts.note_release(start);
        } else if self.tries.clearings < policy::MOST_CLEARINGS && allocator.clear_workspaces() > 0 {
            self.tries.clearings += 1;
        } else {
            return Ok(Supply::Nothing);
        }
        Ok(self.start_over())
    }

    fn have_garbage_collected(&mut self) -> Result<Supply> {
        let (reporter, is_first) =
            (&self.allocator.reporter, !std::mem::replace(&mut self.tries.has_collected, true));
        if !(is_first && self.may_wait() && !self.cannot_fit() && reporter.observer.collect(reporter.device))
        {
            return Ok(Supply::Nothing);
        }
        self.tries.surprises = 0;
        Ok(self.start_over())
    }

    /// Forgets what it has found out about the device, since blocks have been freed.
    fn start_over(&mut self) -> Supply {
        (self.could_fit, self.driver_room, self.has_polled) = (None, None, false);
        Supply::Again
    }

    pub(crate) fn group(&self) -> Group {
        Group { pool: self.pool.id, is_mapped: self.wants_pages && self.allocator.mode.fault().is_none() }
    }

    pub(crate) fn backing(&self) -> &'static dyn Backing {
        if self.group().is_mapped { &Mapped } else { &Segments }
    }

    /// What its pool's pages or segments are a multiple of.
    pub(crate) fn granule(&self) -> u64 {
        if self.pool.caches() { self.allocator.granule } else { GRAIN }
    }

    /// Whether no memory could make it fit.
    pub(crate) fn cannot_fit(&self) -> bool {
        let capacity = self.allocator.queues.driver.info().total_bytes;
        self.tries.lacking.is_some() || self.pool.is_device_memory() && self.request.bytes > capacity
    }

    /// How much new memory the limit and the driver allow.
    pub(crate) fn room(&self, store: &Store) -> u64 {
        store.room().min(self.driver_room.unwrap_or(u64::MAX)) / self.granule() * self.granule()
    }

    /// Brings its time and its demand up to date.
    pub(crate) fn look(&mut self, store: &mut Store) {
        let (active, now) = store.caches.look();
        (self.demand, self.now) = (store.peak_demand.max(active + self.request.bytes), now);
    }

    /// Whether it may use the pages of a batch of its group now.
    pub(crate) fn may_use(&self, batch: &Batch) -> bool {
        self.allocator.reuse.may_use(&batch.parking, self.queue, self.is_drained)
    }

    /// Whether the driver must say what is free before `bytes` of new memory are taken.
    pub(crate) fn must_ask(&self, bytes: u64) -> bool {
        let threshold = if self.allocator.config.keep_free > 0 { 1 } else { policy::ASK_FIRST_BYTES };
        bytes >= threshold && self.driver_room.is_none() && self.pool.is_device_memory()
    }

    /// Asks the driver what is free. If it has just run out, it can give at `most` this much.
    pub(crate) fn ask_driver(&mut self, most: Option<u64>) -> Result<Supply> {
        let allocator = self.allocator;
        self.driver_room = Some(allocator.driver_room(&self.pool)?.min(most.unwrap_or(u64::MAX)));
        self.has_polled &= most.is_none();
        // A source may or may not draw on the device. With room there, no other pool can help it.
        self.is_source_short = self.pool.has_source()
            && allocator.driver_room(&allocator.pool)? >= self.request.bytes + allocator.granule;
        Ok(Supply::Again)
    }

    /// Whether it may wait. One that is part of a capture cannot wait for that to end.
    pub(crate) fn may_wait(&self) -> bool {
        let gate = &self.allocator.queues.driver.gate;
        let is_captured =
            if self.pool.is_for_graphs() { gate.is_closed() } else { gate.is_closed_by_this_thread() };
        !self.is_optional && !is_captured
    }

    pub(crate) fn waiting(&mut self) -> &mut Waiting<'a> {
        self.waiting.get_or_insert_with(|| Waiting::begin(self.allocator, Some(self.call)))
    }
}

/// Closes the gate for one miss if its stream is in a capture that nobody told us of.
fn notice_capture(allocator: &Allocator, queue: &Queue, request: Request) -> Option<Closed> {
    if request.role != Role::Raw || queue.owner == Owner::Device || !queue.is_capturing() {
        return None;
    }
    if !queue.driver.gate.is_closed() {
        allocator.queues.expect_unseen_captures();
    }
    queue.driver.gate.close(CAPTURE_WAIT)
}

impl Allocator {
    /// What the driver has free for a pool, beyond what it is to keep.
    pub(crate) fn driver_room(&self, pool: &Pool) -> Result<u64> {
        if !pool.is_device_memory() {
            return Ok(u64::MAX);
        }
        let info = self.queues.driver.call(|device| device.memory_info())?;
        Ok(info.free_bytes.saturating_sub(self.config.keep_free))
    }
}
