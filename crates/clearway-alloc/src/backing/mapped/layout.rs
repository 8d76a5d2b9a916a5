//! A device's reserved addresses: whose they are, and getting rid of the mappings in them that no heap needs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use clearway_driver::ErrorKind;
use clearway_heap::{Address, Range, Space, Windows, length};
use clearway_queue::{Cover, Fence};

use crate::miss::{Miss, Supply};
use crate::pages::{Area, Mapping, SpaceId};
use crate::store::Store;
use crate::{Allocator, Class, Result, policy};

const NO_ADDRESSES: &str =
    "the process has no more addresses for it: raise `ulimit -v`, or set CLEARWAY_MEMORY_MODE=segment";
pub(super) const NO_MAPPINGS: &str = "the driver can map no more: stop other processes that map GPU memory, or set CLEARWAY_MEMORY_MODE=segment";

#[derive(Debug, Default)]
pub(crate) struct Layout {
    pub(super) spaces: BTreeMap<SpaceId, Space>,
    /// By the index of their cache.
    pub windows: BTreeMap<usize, Windows>,
    /// As the driver has them.
    reservations: Vec<Range>,
    /// Whether the driver has ever carried out a whole order.
    pub has_mapped: bool,
    /// The ordinals of the devices that can reach this one's memory. The list only grows.
    pub peers: Vec<usize>,
    /// Those that have access to every mapping.
    pub(super) granted: Vec<usize>,
    /// Where other processes' pages are mapped.
    pub imports: Vec<Range>,
}

impl Layout {
    pub(super) fn space(&mut self, id: SpaceId) -> &mut Space {
        self.spaces.entry(id).or_default()
    }

    pub(crate) fn has_addresses(&self) -> bool {
        !self.reservations.is_empty()
    }

    /// Keeps blocks out of a mapping that is about to go. The rest of its window goes out of use with it.
    pub(crate) fn retire(&mut self, address: Address, mapping: &Mapping) {
        if let Some(SpaceId { cache, area: Area::Windows }) = mapping.space {
            self.windows.entry(cache).or_default().forget(address);
        }
    }

    /// Notes that a mapping has gone.
    pub(crate) fn vacate(&mut self, address: Address, mapping: &Mapping) {
        mapping.space.inspect(|&space| self.space(space).vacate(address..address + mapping.bytes));
    }
}

impl Allocator {
    /// Has the reaper unmap every mapping that is neither a page's home nor under a block, behind one fence.
    /// The caller has that [recorded](Self::record_fences).
    pub(super) fn drop_old_mappings(self: &Arc<Self>, store: &mut Store) {
        self.drop_chosen_mappings(store, |_| true);
    }

    /// Likewise for one cache, so that its heaps can fill the places that pages have left. Its windows show those pages
    /// there, so they go too.
    pub(super) fn drop_old_mappings_of(self: &Arc<Self>, store: &mut Store, cache: usize) {
        self.drop_chosen_mappings(store, |mapping| mapping.space.is_some_and(|space| space.cache == cache));
    }

    fn drop_chosen_mappings(self: &Arc<Self>, store: &mut Store, chosen: impl Fn(&Mapping) -> bool) {
        let is_in_use = |at: Address, mapping: &Mapping| match mapping.space {
            Some(SpaceId { cache, area: Area::Windows }) => store.caches[cache].cache.peek().heaps
                [Class::Large as usize]
                .is_stitched_over(&(at..at + mapping.bytes)),
            _ => store.pages[mapping.page].home.is_some_and(|home| home.address == at),
        };
        let old =
            store.pages.mappings().open().filter(|&(at, mapping)| chosen(mapping) && !is_in_use(at, mapping));
        let old: Vec<_> = old.map(|(at, &mapping)| (at, mapping)).collect();
        if !old.is_empty() && self.reaper.wake(self).is_ok() {
            old.iter().for_each(|(at, mapping)| store.layout.retire(*at, mapping));
            let addresses = old.into_iter().map(|(at, _)| at).collect();
            store.pages.close_mappings(addresses, Fence::over(Cover::Device, Vec::new()));
        }
    }

    /// Gives back the reservations in which nothing is mapped or claimed.
    pub(crate) fn free_unused_addresses(&self) {
        let unused: Vec<_> = {
            let Layout { spaces, reservations, .. } = &mut self.store.lock().layout;
            let starts: BTreeSet<_> =
                spaces.values_mut().flat_map(Space::remove_unused).map(|gap| gap.start).collect();
            reservations.extract_if(.., |range| starts.contains(&range.start)).collect()
        };
        for range in unused {
            // SAFETY: the reservation is whole and ours. It has no mapping, and no heap can claim it any more.
            let freed = self
                .queues
                .driver
                .call(|device| unsafe { device.free_addresses(range.start, length(&range)) });
            if freed.is_err() {
                self.store.lock().layout.reservations.push(range);
            }
        }
    }
}

/// Gives a space a gap of `needed` bytes, and as many more as the driver has and the policy wants.
pub(super) fn reserve(miss: &mut Miss<'_>, id: SpaceId, needed: u64) -> Result<Supply> {
    let (allocator, granule) = (miss.allocator, miss.granule());
    let (driver, least) =
        (&allocator.queues.driver, policy::least_address_bytes(needed).next_multiple_of(granule));
    let (held, held_by_all) = {
        let layout = &mut allocator.store.lock().layout;
        (layout.space(id).reserved_bytes(), layout.reservations.iter().map(length).sum())
    };
    let ample = if id.area == Area::Heap(Class::Large) { driver.info().total_bytes } else { 0 };
    let mut bytes = policy::address_bytes(needed, ample, held, held_by_all, driver.address_limit());
    let range = loop {
        bytes = bytes.next_multiple_of(granule).max(least);
        // The last granule stays unused, so that no block or driver call spans two reservations.
        match driver.try_call(|device| device.reserve_addresses(bytes + granule)) {
            Ok(start) => break start..start + bytes,
            Err(error) if error.kind != ErrorKind::OutOfMemory => {
                return super::map::survive(miss, driver.error(error));
            }
            Err(_) if bytes == least => return shed(miss, NO_ADDRESSES),
            Err(_) => bytes /= 2,
        }
    };
    let layout = &mut allocator.store.lock().layout;
    layout.reservations.push(range.start..range.end + granule);
    layout.space(id).reserve(range);
    Ok(Supply::Again)
}

/// The driver has run out of addresses or mappings, as `lacking` says. The old mappings go, and next time the cache.
pub(super) fn shed(miss: &mut Miss<'_>, lacking: &'static str) -> Result<Supply> {
    miss.tries.refusals += 1;
    if miss.tries.refusals > policy::MOST_REFUSALS {
        miss.tries.lacking = Some(lacking);
    } else if miss.may_wait() {
        let allocator = miss.allocator;
        let mut store = allocator.store.lock();
        if miss.tries.refusals == policy::MOST_REFUSALS {
            store.schedule_release(&Class::BOTH, |_| true);
        }
        allocator.drop_old_mappings(&mut store);
        let has_work = store.has_unmapping_to_do();
        drop(store);
        if has_work && allocator.reaper.wake(allocator).is_ok() {
            miss.waiting().until_unmapped()?;
        }
        allocator.free_unused_addresses();
    }
    Ok(Supply::Again)
}
