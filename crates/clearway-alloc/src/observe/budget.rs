//! What could be allocated, released and waited for now.

use clearway_heap::length;
use clearway_queue::{Activity, GRACE, Need, QueueId};

use super::gauges::{ACTIVE_BYTES, ALLOCATED_BYTES};
use crate::pages::Group;
use crate::{Allocator, Cache, Class, PoolKind, Result};

/// A device's memory, from the side of someone who wants more of it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Budget {
    /// The largest request that would succeed without waiting for queued work.
    pub allocatable_bytes: u64,
    /// Cached memory that no live block touches: what a trim would release.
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

/// One cache's part of what is idle.
#[derive(Clone, Copy)]
struct CacheShare {
    group: Group,
    /// Whether its idle pages can be joined into one block.
    joins: bool,
    queue: QueueId,
    idle_bytes: u64,
    largest_hole: u64,
}

impl Allocator {
    /// The budget of one cache, or of the stream that is best off.
    pub fn budget(&self, cache: Option<&Cache>) -> Result<Budget> {
        self.collect_if_timing_is_free()?;
        let fences = self.store.lock().pages.open_fences(|_| true);
        self.record_and_poll(&fences)?;
        let is_idle = self.queues.activity(Need::Optional, GRACE)? == Activity::Idle;
        let info = self.queues.driver.call(|device| device.memory_info())?;
        let asked = cache.map(|cache| self.twin(cache).map_or(cache.index, |twin| twin.index));

        let store = &mut *self.store.lock();
        let (is_mapped, mut parts) = (self.mode.is_mapped(), Vec::new());
        if asked.is_none() {
            let group = Group { pool: 0, is_mapped };
            parts.push(CacheShare {
                group,
                joins: is_mapped,
                queue: QueueId::NONE,
                idle_bytes: 0,
                largest_hole: 0,
            });
        }
        // What a trim would release: to the driver, and to sources.
        let mut releasable = [0; 2];
        store
            .pages
            .batches()
            .for_each(|(_, batch)| releasable[usize::from(batch.pool.has_source())] += batch.bytes());
        for entry in store.caches.iter() {
            let (local, pool, mut idle_bytes) = (entry.cache.lock(), &entry.pool, 0);
            for class in Class::BOTH.into_iter().filter(|_| !pool.is_retained()) {
                for idle in store.idle(&local, class, pool.least_bytes()) {
                    releasable[usize::from(pool.has_source())] += length(&idle.range);
                    idle_bytes += if store.pages[idle.page].is_exported { 0 } else { length(&idle.range) };
                }
            }
            if asked.map_or(pool.id == 0 && !local.is_closed(), |index| index == local.index) {
                let group =
                    Group { pool: pool.id, is_mapped: entry.wants_pages && self.mode.fault().is_none() };
                let largest_hole =
                    local.largest_request(Class::Small).max(local.largest_request(Class::Large));
                let joins = group.is_mapped && pool.kind == PoolKind::Device;
                parts.push(CacheShare { group, joins, queue: local.queue_id(), idle_bytes, largest_hole });
            }
        }
        let (reserved_bytes, releasable_bytes) =
            (store.pages.reserved_bytes(), releasable[0] + releasable[1]);
        // How much new memory there is room for, once so much has been released.
        let room_after = |released: u64, to_the_driver: u64| {
            let reserved = reserved_bytes + store.promised_bytes - released;
            let under_limit = store.limit.map_or(u64::MAX, |limit| limit.saturating_sub(reserved));
            let free = (info.free_bytes + to_the_driver).saturating_sub(self.config.keep_free);
            under_limit.min(free) / self.granule * self.granule
        };
        let (room, most_room) = (room_after(0, 0), room_after(releasable_bytes, releasable[0]));
        let budget = store.mapping_budget();
        let figures = |part: &CacheShare| {
            // Memory reaches another pool, or a longer segment, by being released. That takes an idle device.
            if is_idle {
                return (most_room.max(part.largest_hole), releasable_bytes);
            }
            let batches = store.pages.batches_of(part.group);
            let parked: Vec<_> =
                batches.filter(|batch| self.reuse.may_use(&batch.parking, part.queue, false)).collect();
            let usable = parked.iter().map(|batch| batch.bytes()).sum::<u64>() + part.idle_bytes;
            let largest = match part.joins {
                true => room + if store.pages.old_mappings() < budget.most { usable } else { 0 },
                false => {
                    let longest = parked.iter().filter_map(|batch| batch.sized(0..=u64::MAX).next_back());
                    longest.map(|(bytes, _)| bytes).fold(room, u64::max)
                }
            };
            (largest.max(part.largest_hole), usable)
        };
        let (allocatable_bytes, usable) = parts.iter().map(figures).max().unwrap_or_default();
        let [allocated, active] = store.caches.totals([ALLOCATED_BYTES, ACTIVE_BYTES]);
        // The driver was asked a moment earlier, so another thread may have moved memory between the two.
        let driver_free_bytes = info.free_bytes.min(info.total_bytes.saturating_sub(reserved_bytes));
        Ok(Budget {
            allocatable_bytes,
            releasable_bytes,
            pending_bytes: active - allocated + releasable_bytes - usable,
            driver_free_bytes,
            outside_bytes: info.total_bytes.saturating_sub(driver_free_bytes + reserved_bytes),
            reserved_bytes,
            total_bytes: info.total_bytes,
        })
    }
}
