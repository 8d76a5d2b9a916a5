//! A full device: whether waiting could help, what to release so that it does, and the error if not.

use clearway_heap::{GRAIN, Range, length};

use crate::caches::Entry;
use crate::miss::{Miss, Supply};
use crate::observe::gauges::{ACTIVE_BYTES, ALLOCATED_BYTES};
use crate::pages::{Batch, BatchId};
use crate::store::Store;
use crate::{Action, Class, Error, Notice, OutOfMemory, Pool, PoolKind, Result, Role, policy};

impl Miss<'_> {
    /// The last source of memory: a counted wait, with no lock held, for what is freed but still in use.
    pub(crate) fn wait_for_pending_memory(&mut self) -> Result<Supply> {
        let allocator = self.allocator;
        let (could_fit, is_worth_waiting) = {
            let store = &mut *allocator.store.lock();
            let could_fit = self.could_fit(store);
            // Nothing is released for a request that could not wait for that.
            let can_wait = could_fit && self.may_wait();
            if can_wait {
                self.make_room(store);
            }
            let is_under_way =
                self.pending_bytes(store) + store.promised_bytes > 0 || store.has_unmapping_to_do();
            (could_fit, can_wait && is_under_way)
        };
        let free = allocator.driver_room(&self.pool)?;
        let has_gained = self.driver_room.is_some_and(|room| free >= room.saturating_add(allocator.granule));
        let is_over =
            self.waiting.as_ref().map_or(allocator.config.oom_wait.is_zero(), |waiting| waiting.is_over());
        if is_worth_waiting && !is_over {
            (self.is_drained, self.tries.surprises) = (allocator.reuse.pause(self.waiting())?, 0);
        } else if (could_fit || has_gained) && self.tries.surprises < policy::MOST_SURPRISES {
            // Another thread's attempt, a release or a fence held this memory a moment ago.
            (self.tries.surprises, self.could_fit) = (self.tries.surprises + 1, None);
        } else {
            return Ok(Supply::Nothing);
        }
        (self.driver_room, self.has_polled) = (Some(allocator.driver_room(&self.pool)?), false);
        Ok(Supply::Again)
    }

    /// Whether the request would fit if every freed block had ended. It walks every heap, once for each request.
    pub(crate) fn could_fit(&mut self, store: &Store) -> bool {
        let worked_out = || self.fits_in_runs(store, false) || self.fits_in_runs(store, true);
        let could_fit = !self.cannot_fit() && self.could_fit.unwrap_or_else(worked_out);
        *self.could_fit.insert(could_fit)
    }

    /// Whether another pool's memory could help, by going back to the driver.
    fn gains_from(&self, pool: &Pool) -> bool {
        pool.id == self.pool.id || !self.is_source_short
    }

    fn fits_in_runs(&self, store: &Store, counts_freed: bool) -> bool {
        let parked = store.pages.batches().filter(|(_, batch)| self.gains_from(&batch.pool));
        let mut whole = parked.map(|(_, batch)| batch.bytes()).sum::<u64>() + store.pages.moving_bytes();
        // What a run leaves of the pages at its ends counts only for the heap that it is in.
        let (mut longest_run, mut longest_end) = (0, 0);
        for entry in store.caches.iter() {
            let (local, pool) = (entry.cache.lock(), &entry.pool);
            let stays = if pool.id == self.pool.id { pool.is_frozen() } else { pool.is_retained() };
            for (class, heap) in local.heaps.iter().enumerate() {
                let is_own = local.index == self.cache.index && class == self.request.class as usize;
                let has_freed =
                    local.gauges.current(class, ACTIVE_BYTES) > local.gauges.current(class, ALLOCATED_BYTES);
                let runs: Vec<Range> = match counts_freed && has_freed {
                    true => heap.runs(|tag| tag.role == Role::Pending),
                    false => heap
                        .holes(if is_own { GRAIN } else { pool.least_bytes() })
                        .map(|hole| hole.range)
                        .collect(),
                };
                for run in runs {
                    let pages = store.pages.mappings_of(pool).seams(&run).map_or(0, |pages| length(&pages));
                    whole += if stays || !self.gains_from(pool) { 0 } else { pages };
                    if is_own {
                        longest_run = longest_run.max(length(&run));
                        longest_end = longest_end.max(length(&run) - if stays { 0 } else { pages });
                    }
                }
            }
        }
        let end = if self.group().is_mapped { longest_end } else { 0 };
        self.request.bytes
            <= self.room(store).saturating_add(whole + store.promised_bytes + end).max(longest_run)
    }

    /// Whether this request can join the idle pages of its group where they are. Otherwise they go by way of the driver.
    pub(crate) fn joins_pages(&self) -> bool {
        self.group().is_mapped && self.pool.kind == PoolKind::Device
    }

    /// Has the idle memory released that this request cannot use as it is. Small pages go last, since a busy stream
    /// would soon have to wait for its own.
    fn make_room(&self, store: &mut Store) {
        let (own, joins) = (self.group(), self.joins_pages());
        for class in [Class::Large, Class::Small] {
            if self.room(store).saturating_add(store.pages.unreleased_bytes())
                >= self.request.bytes + self.granule()
            {
                break;
            }
            let gives = |entry: &&Entry| match entry.pool.id == own.pool {
                true => !(entry.pool.is_frozen() || joins && entry.wants_pages),
                false => !entry.pool.is_retained() && self.gains_from(&entry.pool),
            };
            let givers: Vec<_> = store.caches.iter().filter(gives).map(|entry| entry.cache.clone()).collect();
            givers.iter().for_each(|cache| store.schedule_cache_release(cache, &[class]));
            if joins && store.pages.has_exports() {
                store.schedule_exported_release(class);
            }
            store.pages.set_to_release(true, |id, batch| {
                !(joins && id.group == Some(own)) && self.gains_from(&batch.pool)
            });
        }
        if store.pages.unreleased_bytes() > 0 {
            // Without a reaper the pages stay marked for release, and the wait ends in an error at its deadline.
            let _ = self.allocator.reaper.wake(self.allocator);
        }
    }

    /// What is freed, but that this request cannot have yet.
    fn pending_bytes(&self, store: &mut Store) -> u64 {
        let [allocated, active] = store.caches.totals([ALLOCATED_BYTES, ACTIVE_BYTES]);
        let waits = |&(id, batch): &(BatchId, &Batch)| match id.group == Some(self.group()) {
            true => !self.may_use(batch) || batch.parking.is_to_release && !self.joins_pages(),
            false => batch.parking.is_to_release,
        };
        let parked: u64 = store.pages.batches().filter(waits).map(|(_, batch)| batch.bytes()).sum();
        active - allocated + parked + store.pages.moving_bytes()
    }

    pub(crate) fn out_of_memory(&self) -> Result<Error> {
        let (allocator, request) = (self.allocator, self.request);
        let info = allocator.queues.driver.call(|device| device.memory_info())?;
        let in_capture = allocator.queues.pass().is_none();
        let store = &mut *allocator.store.lock();
        let (pending_bytes, [allocated_bytes]) =
            (self.pending_bytes(store), store.caches.totals([ALLOCATED_BYTES]));
        let cached_bytes = store.pages.reserved_bytes().saturating_sub(allocated_bytes + pending_bytes);
        let mut in_pools_bytes = [0; 2];
        for entry in
            store.caches.iter().filter(|entry| entry.pool.id != self.pool.id && entry.pool.is_retained())
        {
            let local = entry.cache.lock();
            let holes = local.heaps.iter().flat_map(|heap| heap.holes(GRAIN));
            in_pools_bytes[usize::from(!entry.pool.is_for_graphs())] +=
                holes.map(|hole| length(&hole.range)).sum::<u64>();
        }
        let busy_peer = allocator.pending.busy_peer(&allocator.queues);
        let local = self.cache.lock();
        let idle = Class::BOTH.into_iter().flat_map(|class| store.idle(&local, class, allocator.granule));
        let idle: u64 = idle.map(|idle| length(&idle.range)).sum();
        let usable: u64 =
            store.pages.batches_of(self.group()).filter(|batch| self.may_use(batch)).map(Batch::bytes).sum();
        let joined = if self.joins_pages() { idle + usable } else { 0 };
        // A trial that does not fit is no incident.
        if !self.is_optional {
            store.pages.accounts.out_of_memory_errors += 1;
            let notice = allocator.reporter.notice(
                Action::OutOfMemory,
                0..request.requested,
                local.stream(),
                local.pool,
            );
            allocator.reporter.event(|| Notice { address: info.free_bytes, label: request.label, ..notice });
        }
        let keeps_enough = self.pool.is_frozen()
            && !self.pool.is_for_graphs()
            && (1..=local.heaps[request.class as usize].free_bytes())
                .contains(&request.bytes.saturating_sub(info.free_bytes));
        let source = match self.pool.kind {
            PoolKind::Pinned => Some("the host has no more memory to pin: free some of it, or ask for less"),
            _ if keeps_enough => Some(
                "the pool's idle segments are too short, and it keeps them while it lives: delete it, or ask for less",
            ),
            _ if self.pool.has_source() => {
                Some("the pool's source has no more memory: free some of it, or ask for less")
            }
            _ => self.tries.lacking,
        };
        Ok(Error::OutOfMemory(Box::new(OutOfMemory {
            device: allocator.queues.driver.name.clone(),
            requested_bytes: request.requested,
            free_bytes: info.free_bytes,
            total_bytes: info.total_bytes,
            allocated_bytes,
            cached_bytes,
            largest_piece_bytes: local.heaps[request.class as usize]
                .largest_hole()
                .max(joined)
                .min(cached_bytes),
            pending_bytes,
            limit_bytes: store.limit,
            waited: self.waiting.as_ref().map(|waiting| waiting.since.elapsed()).unwrap_or_default(),
            kept_free_bytes: allocator.config.keep_free,
            in_pools_bytes,
            busy_peer,
            in_capture,
            source,
        })))
    }
}
