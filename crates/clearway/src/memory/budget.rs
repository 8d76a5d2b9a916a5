//! What could be allocated, released and waited for now.

use super::gauges::{ACTIVE_BYTES, ALL, ALLOCATED_BYTES};
use super::{Backing, Class, Memory, Shard};
use crate::Result;
use crate::order::{Activity, LaneId};

/// A device's memory, from the side of someone who wants more of it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Budget {
    /// The largest request that would succeed without waiting for queued work.
    pub allocatable_bytes: u64,
    /// Cached memory that no live block touches: what a trim would release once the device is idle.
    pub releasable_bytes: u64,
    /// Memory that is freed, but that the stream cannot use until queued work has ended.
    pub pending_bytes: u64,
    /// What the driver says is free.
    pub driver_free_bytes: u64,
    /// What the driver says is in use, beyond what Clearway has reserved.
    pub outside_bytes: u64,
    /// What Clearway has reserved.
    pub reserved_bytes: u64,
    /// All of the device's memory: the sum of the three figures above.
    pub total_bytes: u64,
}

/// One stream's part of the cache.
#[derive(Clone, Copy)]
struct Cache {
    lane: LaneId,
    idle_bytes: u64,
    largest_idle_bytes: u64,
    largest_hole: u64,
    is_asked_for: bool,
}

impl Memory {
    /// The budget of one stream, or of the stream that is best off.
    pub(crate) fn budget(&self, shard: Option<&Shard>) -> Result<Budget> {
        self.collect()?;
        let (peers, fences) = {
            let store = self.store.lock();
            (store.peers.clone(), store.open_fences(|_| true))
        };
        fences.iter().try_for_each(|fence| fence.poll(&self.timeline, &peers).map(drop))?;
        let is_idle = self.timeline.activity(&peers)?.0 == Activity::Idle;
        let info = self.timeline.driver.call(|device| device.memory_info())?;

        let store = self.store.lock();
        let mut caches = vec![Cache {
            lane: LaneId::NONE,
            idle_bytes: 0,
            largest_idle_bytes: 0,
            largest_hole: 0,
            is_asked_for: shard.is_none(),
        }];
        for (index, tenant) in store.tenants.iter().enumerate() {
            let local = tenant.shard.lock();
            let idle = store.idle_pages(index, &local, self.granule);
            let is_open = local.lane.as_ref().is_some_and(|lane| !lane.is_closed());
            caches.push(Cache {
                lane: local.lane_id(),
                idle_bytes: idle.iter().map(|offer| offer.bytes).sum(),
                largest_idle_bytes: idle.iter().map(|offer| offer.bytes).max().unwrap_or(0),
                largest_hole: Class::BOTH
                    .into_iter()
                    .map(|class| local.largest_request(class))
                    .max()
                    .unwrap_or(0),
                is_asked_for: shard.map_or(is_open, |shard| shard.index == index),
            });
        }
        let in_heaps: u64 = caches.iter().map(|cache| cache.idle_bytes).sum();
        let releasable_bytes = in_heaps + store.offers(|_| true).map(|offer| offer.bytes).sum::<u64>();
        let room = store.room().min(info.free_bytes) / self.granule * self.granule;
        let can_join = self.backing == Backing::Pages && store.table.old_mappings() < store.old_mapping_cap();
        let figures = |cache: &Cache| {
            let parked =
                || store.offers(|parked| is_idle || parked.serves(cache.lane)).map(|offer| offer.bytes);
            let usable = parked().sum::<u64>() + if is_idle { in_heaps } else { cache.idle_bytes };
            // Segments are joined by releasing them, which takes an idle device.
            let joined = if can_join || (is_idle && self.backing != Backing::Pages) { usable } else { 0 };
            let single = if self.backing == Backing::Pages { 0 } else { parked().max().unwrap_or(0) };
            ((room + joined).max(single).max(cache.largest_idle_bytes).max(cache.largest_hole), usable)
        };
        let (allocatable_bytes, usable) =
            caches.iter().filter(|cache| cache.is_asked_for).map(figures).max().unwrap_or_default();
        let deferred: u64 = store.with_gauges(|all| {
            all.iter().map(|g| g.current(ALL, ACTIVE_BYTES) - g.current(ALL, ALLOCATED_BYTES)).sum()
        });
        // The driver was asked a moment earlier, so another thread may have moved memory between the two.
        let reserved_bytes = store.reserved_bytes();
        let driver_free_bytes = info.free_bytes.min(info.total_bytes.saturating_sub(reserved_bytes));
        Ok(Budget {
            allocatable_bytes,
            releasable_bytes,
            pending_bytes: deferred + releasable_bytes - usable,
            driver_free_bytes,
            outside_bytes: info.total_bytes.saturating_sub(driver_free_bytes + reserved_bytes),
            reserved_bytes,
            total_bytes: info.total_bytes,
        })
    }
}
