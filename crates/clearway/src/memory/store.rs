//! What a device's streams share: its pages, and the accounts of what is reserved.

use std::collections::BTreeMap;
use std::sync::Arc;

use clearway_driver::RawPage;
use clearway_heap::{Address, Offer, PageId, PageTable, Range, SpaceId};

use super::gauges::{self, Gauges};
use super::policy::{self, Allowance};
use super::reaper::Reaper;
use super::shard::Local;
use super::stats::Accounts;
use super::{Class, Shard};
use crate::order::{Fence, Lane, LaneId, Timeline};

/// The driver's name for a page.
#[derive(Debug, Clone, Copy)]
pub(super) enum Handle {
    Page(RawPage),
    Segment(Address),
}

#[derive(Debug)]
pub(super) struct Page {
    pub handle: Handle,
    /// The class that it is counted under: that of its latest heap.
    pub class: Class,
}

#[derive(Debug, Clone)]
pub(super) struct Parked {
    /// The stream that it came from.
    pub origin: LaneId,
    pub fence: Arc<Fence>,
    /// Whether the reaper is to release it.
    pub doomed: bool,
}

impl Parked {
    pub(super) fn serves(&self, lane: LaneId) -> bool {
        self.fence.known_passed() || (self.origin == lane && lane != LaneId::NONE)
    }
}

/// The store's side of a shard.
#[derive(Debug)]
pub(super) struct Tenant {
    pub shard: Arc<Shard>,
    pub spaces: [SpaceId; 2],
    /// What other streams took from it, less what it has been supplied with since.
    pub lost_bytes: u64,
    /// Whether it has lost memory since its last miss.
    pub just_lost: bool,
    /// Whether it makes up for its loss with new memory.
    pub settling: bool,
    pub allowance: Allowance,
}

#[derive(Debug, Default)]
pub(super) struct Store {
    pub table: PageTable<Page>,
    pub parked: BTreeMap<PageId, Parked>,
    pub tenants: Vec<Tenant>,
    pub reservations: Vec<Range>,
    pub limit: Option<u64>,
    /// New memory that threads are getting from the driver right now.
    pub promised_bytes: u64,
    /// Memory that threads have claimed, to map or to release.
    pub claimed_bytes: u64,
    /// The parked pages that are doomed.
    pub doomed_bytes: u64,
    /// The devices that can reach this one's memory. The list only grows.
    pub peers: Vec<Arc<Timeline>>,
    /// The ordinals of the peers that have access to every mapping.
    pub granted: Vec<usize>,
    pub accounts: Accounts,
    pub reaper: Reaper,
}

impl Store {
    /// Gives a new stream its heaps: those of a closed stream if one has no blocks left, so that
    /// streams can come and go for ever. Its pages can then return to the addresses that they had.
    pub(super) fn admit(&mut self, lane: Option<Arc<Lane>>, device: usize, granule: u64) -> Arc<Shard> {
        let vacant = self.tenants.iter().position(|tenant| {
            let local = tenant.shard.lock();
            local.lane.as_ref().is_some_and(|lane| lane.is_closed())
                && local.gauges.current(gauges::ALL, gauges::ACTIVE_BLOCKS) == 0
        });
        let index = vacant.unwrap_or(self.tenants.len());
        let (shard, spaces) = match self.tenants.get(index) {
            Some(tenant) => (tenant.shard.clone(), tenant.spaces),
            None => (Arc::new(Shard::new(index, device)), [self.table.add_space(), self.table.add_space()]),
        };
        let tenant = Tenant {
            shard: shard.clone(),
            spaces,
            lost_bytes: 0,
            just_lost: false,
            settling: false,
            allowance: Allowance::default(),
        };
        self.tenants.splice(index..(index + 1).min(self.tenants.len()), [tenant]);
        let mut local = shard.lock();
        self.park_idle(index, &mut local, granule);
        (local.lane, local.has_raw_users) = (lane, false);
        drop(local);
        shard
    }

    /// Runs `read` on every shard's gauges at one instant, with the shares settled.
    pub(super) fn with_gauges<T>(&self, read: impl FnOnce(&mut [&mut Gauges]) -> T) -> T {
        let mut locals: Vec<_> = self.tenants.iter().map(|tenant| tenant.shard.lock()).collect();
        let mut all: Vec<_> = locals.iter_mut().map(|local| &mut local.gauges).collect();
        gauges::settle(&mut all);
        read(&mut all)
    }

    pub(super) fn reserved_bytes(&self) -> u64 {
        self.accounts.reserved_bytes.all.current
    }

    /// How much more the limit allows.
    pub(super) fn room(&self) -> u64 {
        self.limit.map_or(u64::MAX, |limit| limit.saturating_sub(self.reserved_bytes() + self.promised_bytes))
    }

    pub(super) fn old_mapping_cap(&self) -> usize {
        policy::old_mapping_cap(self.accounts.pages.all.current)
    }

    /// Counts a page that the driver has just made.
    pub(super) fn add_page(&mut self, handle: Handle, bytes: u64, class: Class) -> PageId {
        self.accounts.add_page(class, bytes);
        self.table.insert(bytes, Page { handle, class })
    }

    /// Forgets a page that the driver has taken back.
    pub(super) fn remove_page(&mut self, page: PageId) {
        let bytes = self.table.bytes(page);
        self.accounts.remove_page(self.table.remove(page).class, bytes);
    }

    /// Counts a page under the class of the heap that it is joining.
    pub(super) fn reclassify(&mut self, page: PageId, class: Class) {
        let old = std::mem::replace(&mut self.table.payload_mut(page).class, class);
        if old != class {
            self.accounts.move_page(old, class, self.table.bytes(page));
        }
    }

    /// The pages in a shard's heaps that no block touches.
    pub(super) fn idle_pages(&self, tenant: usize, local: &Local, granule: u64) -> Vec<Offer> {
        let heaps = self.tenants[tenant].spaces.into_iter().zip(&local.heaps);
        heaps.flat_map(|(space, heap)| self.table.idle_pages(space, heap, granule)).collect()
    }

    /// Takes idle pages out of a shard's heaps.
    pub(super) fn evict(&mut self, local: &mut Local, pages: &[PageId]) {
        for class in Class::BOTH {
            let of_class = pages.iter().copied().filter(|&page| self.table.payload(page).class == class);
            let of_class: Vec<_> = of_class.collect();
            self.table.evict(&mut local.heaps[class as usize], of_class);
        }
    }

    /// Takes idle pages out of a shard's heaps, and parks them behind a fence.
    pub(super) fn park_from(&mut self, local: &mut Local, pages: &[PageId]) {
        if pages.is_empty() {
            return;
        }
        self.evict(local, pages);
        let parked = Parked { origin: local.lane_id(), fence: Arc::new(local.fence()), doomed: false };
        self.parked.extend(pages.iter().map(|&page| (page, parked.clone())));
    }

    pub(super) fn park_idle(&mut self, tenant: usize, local: &mut Local, granule: u64) {
        let idle: Vec<_> = self.idle_pages(tenant, local, granule).iter().map(|offer| offer.page).collect();
        self.park_from(local, &idle);
    }

    pub(super) fn unpark(&mut self, page: PageId) -> Option<Parked> {
        let parked = self.parked.remove(&page)?;
        if parked.doomed {
            self.doomed_bytes -= self.table.bytes(page);
        }
        Some(parked)
    }

    /// Hands a parked page to the reaper, or takes it back.
    pub(super) fn set_doomed(&mut self, page: PageId, doomed: bool) {
        if let Some(parked) = self.unpark(page) {
            self.doomed_bytes += if doomed { self.table.bytes(page) } else { 0 };
            self.parked.insert(page, Parked { doomed, ..parked });
        }
    }

    /// Hands all that is cached to the reaper.
    pub(super) fn doom_idle(&mut self, granule: u64) {
        for index in 0..self.tenants.len() {
            let shard = self.tenants[index].shard.clone();
            self.park_idle(index, &mut shard.lock(), granule);
        }
        self.doomed_bytes = self.parked.keys().map(|&page| self.table.bytes(page)).sum();
        self.parked.values_mut().for_each(|parked| parked.doomed = true);
    }

    /// The parked pages for which `wanted` holds.
    pub(super) fn offers(&self, wanted: impl Fn(&Parked) -> bool) -> impl Iterator<Item = Offer> {
        let pages = self.parked.iter().filter(move |(_, parked)| wanted(parked));
        pages.map(|(&page, _)| Offer { page, bytes: self.table.bytes(page) })
    }

    /// The fences, each once, of the parked pages for which `wanted` holds and that have not passed.
    pub(super) fn open_fences(&self, wanted: impl Fn(&Parked) -> bool) -> Vec<Arc<Fence>> {
        let mut fences: Vec<Arc<Fence>> = Vec::new();
        for parked in self.parked.values().filter(|parked| !parked.fence.known_passed() && wanted(parked)) {
            if !fences.iter().rev().any(|fence| Arc::ptr_eq(fence, &parked.fence)) {
                fences.push(parked.fence.clone());
            }
        }
        fences
    }

    pub(super) fn check(&self) -> Result<(), String> {
        let (mut in_heaps, mut in_blocks, mut active) = (0, 0, 0);
        for tenant in &self.tenants {
            let local = tenant.shard.lock();
            for (space, heap) in tenant.spaces.into_iter().zip(&local.heaps) {
                self.table.check(space, heap)?;
                in_heaps += heap.total_bytes();
                in_blocks += heap.total_bytes() - heap.free_bytes();
            }
            active += local.gauges.current(gauges::ALL, gauges::ACTIVE_BYTES);
        }
        if self.parked.keys().any(|&page| self.table.home(page).is_some()) {
            return Err("a parked page is in a heap".to_owned());
        }
        let bytes = |wanted: fn(&Parked) -> bool| self.offers(wanted).map(|offer| offer.bytes).sum::<u64>();
        let found = [
            in_heaps + bytes(|_| true) + self.claimed_bytes,
            self.table.pages().map(|page| self.table.bytes(page)).sum(),
            bytes(|parked| parked.doomed),
            in_blocks,
        ];
        let counted = [self.reserved_bytes(), self.reserved_bytes(), self.doomed_bytes, active];
        if found != counted {
            return Err(format!("held, paged, doomed and active bytes are {found:?}, not {counted:?}"));
        }
        Ok(())
    }
}
