//! A full device: whether waiting could help, and what to release so that it does.

use clearway_heap::GRAIN;

use super::gauges::{ACTIVE_BYTES, ALL, ALLOCATED_BYTES};
use super::plan::Planner;
use super::store::Parked;
use super::{Backing, Kind};

#[derive(Debug)]
pub(super) struct Shortage {
    pub allocated_bytes: u64,
    pub cached_bytes: u64,
    pub largest_piece_bytes: u64,
    pub pending_bytes: u64,
    pub limit: Option<u64>,
    /// Whether the request could fit once what is under way has ended.
    pub worth_waiting: bool,
}

impl Planner<'_> {
    /// Whether the request would fit if every freed block had ended. Unless the holes are enough, it walks
    /// the blocks of each heap that has freed ones.
    fn could_fit(&self) -> bool {
        self.fits_in_runs(false) || self.fits_in_runs(true)
    }

    fn fits_in_runs(&self, counts_freed: bool) -> bool {
        let store = &*self.store;
        let helps = |pool| pool == self.pool.id || !self.attempt.is_source_short;
        let mut whole = store.offers(|parked| helps(parked.pool)).map(|offer| offer.bytes).sum::<u64>()
            + store.claimed_bytes;
        // What a run leaves of the pages at its ends counts only for the heap that it is in.
        let (mut longest_run, mut longest_end) = (0, 0);
        for (index, tenant) in store.tenants.iter().enumerate() {
            let local = tenant.shard.lock();
            for (class, (space, heap)) in tenant.spaces.into_iter().zip(&local.heaps).enumerate() {
                let is_own = index == self.shard.index && class == self.request.class as usize;
                let has_freed =
                    local.gauges.current(class, ACTIVE_BYTES) > local.gauges.current(class, ALLOCATED_BYTES);
                let runs = if counts_freed && has_freed {
                    heap.runs(|tag| tag.kind == Kind::Deferred)
                } else {
                    heap.holes(if is_own { GRAIN } else { self.memory.granule_of(&tenant.pool) }).collect()
                };
                for run in runs {
                    let pages =
                        store.table.pages_within(space, run.clone()).map(|page| page.bytes).sum::<u64>();
                    let pool = &tenant.pool;
                    let stays = if pool.id == self.pool.id { pool.is_frozen() } else { pool.is_retained() };
                    whole += if stays || !helps(pool.id) { 0 } else { pages };
                    if is_own {
                        longest_run = longest_run.max(run.end - run.start);
                        longest_end = longest_end.max(run.end - run.start - pages);
                    }
                }
            }
        }
        let end = if matches!(self.pool.backing(), Backing::Pages) { longest_end } else { 0 };
        self.request.bytes <= self.room.saturating_add(whole + store.promised_bytes + end).max(longest_run)
    }

    /// The state of a full device, on which `backed` bytes of the request could be found.
    pub(super) fn shortage(&mut self, backed: u64) -> Shortage {
        let could_fit = self.attempt.could_fit.unwrap_or_else(|| self.could_fit());
        self.attempt.could_fit = Some(could_fit);
        // Segments cannot be joined and pools share nothing, so such memory goes back to the driver to
        // make room. Nothing is released during a capture, for which it could not wait.
        let (pool, joins) = (self.pool.id, matches!(self.pool.backing(), Backing::Pages));
        let can_wait = could_fit && !self.attempt.is_optional && !self.memory.is_in_capture(&self.pool);
        if can_wait {
            if !joins && !self.pool.is_frozen() {
                self.store.park_pool(pool);
            }
            self.store.doom_idle(|other| if other == pool { !joins } else { !self.attempt.is_source_short });
            if self.store.doomed_bytes > 0 {
                // Without a reaper the pages stay doomed, and the wait ends in an error at its deadline.
                let _ = self.memory.wake_reaper(self.store);
            }
        }

        let store = &*self.store;
        let [allocated_bytes, active_bytes] = store.with_gauges(|all| {
            [ALLOCATED_BYTES, ACTIVE_BYTES]
                .map(|figure| all.iter().map(|g| g.current(ALL, figure)).sum::<u64>())
        });
        let largest_hole = self.shard.lock().heaps[self.request.class as usize].largest_hole();
        let waits = |parked: &Parked| match parked.pool == pool {
            true => !self.can_use(parked) || (parked.doomed && !joins),
            false => parked.doomed,
        };
        let parked: u64 = store.offers(waits).map(|offer| offer.bytes).sum();
        let pending_bytes = active_bytes - allocated_bytes + parked + store.claimed_bytes;
        let cached_bytes = store.reserved_bytes() - allocated_bytes - pending_bytes;
        let under_way = pending_bytes + store.promised_bytes > 0 || store.tidying.is_some();
        Shortage {
            allocated_bytes,
            cached_bytes,
            largest_piece_bytes: backed.max(largest_hole).min(cached_bytes),
            pending_bytes,
            limit: store.limit,
            worth_waiting: can_wait && under_way,
        }
    }
}
