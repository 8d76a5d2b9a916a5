//! Decides, under the store's lock, where the memory for a miss comes from.
//!
//! The order of supply is: the stream's own holes; idle memory whose fence has passed; new memory;
//! and on a full device, memory that is still pending.

use std::collections::BTreeSet;
use std::sync::Arc;

use clearway_heap::{Claim, Offer, PageId, Part, Place, Source, Window};

use super::gauges::{ACTIVE_BYTES, ALL, ALLOCATED_BYTES, ALLOCATIONS};
use super::policy::{self, Allowance};
use super::shard::{Local, Placed};
use super::store::{Handle, Parked, Store};
use super::{Backing, Class, Memory, Request, Shard};
use crate::order::{Fence, LaneId};

/// What one miss has learned so far.
#[derive(Debug, Default)]
pub(super) struct Attempt {
    /// What the driver can still give, once it has been asked.
    pub driver_room: Option<u64>,
    /// Whether it has looked for other streams' idle memory, and polled the fences.
    pub looked: bool,
    /// Whether it may take other streams' memory although the device has room, once decided.
    may_take: Option<bool>,
}

/// What to do next, with no lock held.
#[derive(Debug)]
pub(super) enum Step {
    Done(Placed),
    Poll(Vec<Arc<Fence>>),
    AskDriver,
    ReserveAddresses(u64),
    Map(Order),
    AllocateSegment(u64),
    /// The device is full.
    Short(Shortage),
}

/// A claimed window, and what it takes to map it or to give it up.
#[derive(Debug)]
pub(super) struct Order {
    pub claim: Claim,
    /// The existing pages in it, in its order, as they were parked.
    pub pages: Vec<(PageId, Handle, Parked)>,
    pub claimed_bytes: u64,
    pub new_bytes: u64,
    pub peers: Vec<usize>,
}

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

/// One pass over the store for one request.
struct Planner<'a> {
    memory: &'a Arc<Memory>,
    store: &'a mut Store,
    shard: &'a Arc<Shard>,
    request: Request,
    attempt: &'a mut Attempt,
    /// How much new memory the limit and the driver allow.
    room: u64,
}

impl Memory {
    pub(super) fn plan(
        self: &Arc<Self>,
        shard: &Arc<Shard>,
        request: Request,
        attempt: &mut Attempt,
    ) -> Step {
        let store = &mut *self.store.lock();
        let room = store.room().min(attempt.driver_room.unwrap_or(u64::MAX)) / self.granule * self.granule;
        let mut planner = Planner { memory: self, store, shard, request, attempt, room };
        if self.backing != Backing::Pinned && request.bytes > self.timeline.driver.info().total_bytes {
            return Step::Short(Shortage { worth_waiting: false, ..planner.shortage(0) });
        }
        loop {
            let step = if self.backing == Backing::Pages { planner.pages() } else { planner.segments() };
            if let Some(step) = step {
                return step;
            }
        }
    }
}

impl Planner<'_> {
    fn granule(&self) -> u64 {
        self.memory.granule
    }

    /// Whether this miss may take from other streams while the device has room. A stream that lost
    /// memory pays to take it back, and once it cannot pay, it grows until it has made up its loss.
    fn may_take(&mut self) -> bool {
        if let Some(decided) = self.attempt.may_take {
            return decided;
        }
        if self.store.tenants[self.shard.index].just_lost {
            let now = self.clock();
            let tenant = &mut self.store.tenants[self.shard.index];
            (tenant.just_lost, tenant.settling) = (false, !tenant.allowance.spend(now));
        }
        let tenant = &self.store.tenants[self.shard.index];
        *self.attempt.may_take.insert(!tenant.settling || tenant.lost_bytes == 0)
    }

    fn clock(&self) -> u64 {
        self.store.with_gauges(|all| {
            let added =
                |figure| all.iter().map(|gauges| gauges.added(ALL, figure)).fold(0, u64::wrapping_add);
            Allowance::clock(added(ALLOCATIONS), added(ALLOCATED_BYTES))
        })
    }

    fn note_supplied(&mut self, bytes: u64) {
        let tenant = &mut self.store.tenants[self.shard.index];
        tenant.lost_bytes = tenant.lost_bytes.saturating_sub(bytes);
    }

    /// The idle pages of all other streams, those of closed streams first.
    fn foreign_offers(&self) -> Vec<Offer> {
        let (mut closed, mut open) = (Vec::new(), Vec::new());
        for (index, tenant) in self.store.tenants.iter().enumerate().filter(|(at, _)| *at != self.shard.index)
        {
            let local = tenant.shard.lock();
            let is_closed = local.lane.as_ref().is_some_and(|lane| lane.is_closed());
            if is_closed { &mut closed } else { &mut open }.extend(self.store.idle_pages(
                index,
                &local,
                self.granule(),
            ));
        }
        closed.append(&mut open);
        closed
    }

    /// Parks those of `wanted` that are idle in other streams' heaps. Returns whether there were any.
    fn take_from_others(&mut self, wanted: &BTreeSet<PageId>) -> bool {
        let mut took = false;
        let homes: Vec<_> = wanted.iter().filter_map(|&page| self.store.table.home(page)).collect();
        for index in (0..self.store.tenants.len()).filter(|&index| index != self.shard.index) {
            let tenant = &self.store.tenants[index];
            if !homes.iter().any(|home| tenant.spaces.contains(&home.space)) {
                continue;
            }
            let shard = tenant.shard.clone();
            let mut local = shard.lock();
            let mut idle = self.store.idle_pages(index, &local, self.granule());
            idle.retain(|offer| wanted.contains(&offer.page));
            self.store.park_from(&mut local, &idle.iter().map(|offer| offer.page).collect::<Vec<_>>());
            let tenant = &mut self.store.tenants[index];
            tenant.lost_bytes += idle.iter().map(|offer| offer.bytes).sum::<u64>();
            tenant.just_lost |= !idle.is_empty();
            took |= !idle.is_empty();
        }
        took
    }

    /// The step after parking other streams' memory: poll the fences once, and then go without.
    fn after_looking(&mut self, lane: LaneId) -> Option<Step> {
        let first = !std::mem::replace(&mut self.attempt.looked, true);
        let fences = self.store.open_fences(|parked| !parked.serves(lane));
        (first && !fences.is_empty()).then_some(Step::Poll(fences))
    }

    fn is_at_cap(&self) -> bool {
        self.store.table.old_mappings() >= self.store.old_mapping_cap()
    }

    /// The best window when pages come from `tiers`, each used up before the next.
    fn draft(&self, local: &Local, tiers: &[&[Offer]]) -> Option<Window> {
        let Request { bytes, class, .. } = self.request;
        let (table, heap) = (&self.store.table, &local.heaps[class as usize]);
        let space = self.store.tenants[self.shard.index].spaces[class as usize];
        let offered: BTreeSet<_> = tiers.iter().copied().flatten().map(|offer| offer.page).collect();
        let fill = |mut window: Window| {
            for tier in tiers.iter().filter(|_| !self.is_at_cap()) {
                window.fill(table, &mut tier.to_vec());
            }
            window
        };
        let best = fill(table.window(space, heap, bytes, self.granule(), |page| offered.contains(&page))?);
        if best.gap_bytes() <= self.room || offered.is_empty() || self.is_at_cap() {
            return Some(best);
        }
        // The pages on offer may be too long for the gaps between mappings.
        let open = fill(table.open_window(space, heap, bytes, self.granule(), policy::LARGEST_PAGE)?);
        Some(if open.gap_bytes() < best.gap_bytes() { open } else { best })
    }

    /// Plans in mapped mode. `None` asks for another pass.
    fn pages(&mut self) -> Option<Step> {
        let may_take = self.may_take();
        let shard = self.shard;
        let mut local = shard.lock();
        if let Some(placed) = local.place(self.request) {
            return Some(Step::Done(placed));
        }
        let lane = local.lane_id();
        let ready: Vec<_> = self.store.offers(|parked| parked.serves(lane)).collect();
        let mut own = Vec::new();
        let mut window = self.draft(&local, &[&ready]);
        if window.as_ref().is_some_and(|window| window.gap_bytes() > self.room) {
            own = self.store.idle_pages(shard.index, &local, self.granule());
            window = self.draft(&local, &[&ready, &own]);
        }
        let Some(window) = window else { return Some(self.more_addresses()) };
        let missing = window.gap_bytes();
        let is_full = missing > self.room;
        if missing > 0 && self.is_at_cap() {
            self.memory.ask_for_tidying(self.store);
        }
        if missing > 0 && (is_full || !self.attempt.looked) {
            let fenced: Vec<_> = self.store.offers(|parked| !parked.serves(lane)).collect();
            let foreign = if is_full || may_take { self.foreign_offers() } else { Vec::new() };
            let mut took = false;
            if !foreign.is_empty() {
                let Some(hope) = self.draft(&local, &[&ready, &own, &fenced, &foreign]) else {
                    return Some(self.more_addresses());
                };
                // A request that will fail anyway leaves the others alone.
                if hope.gap_bytes() <= self.room {
                    took = self.take_from_others(&hope.parts().iter().filter_map(Part::page).collect());
                }
            }
            let step = self.after_looking(lane);
            if step.is_some() || took {
                return step;
            }
        }
        if is_full {
            drop(local);
            let range = window.range();
            return Some(Step::Short(self.shortage(range.end - range.start - missing)));
        }
        if missing >= policy::ASK_FIRST_BYTES && self.attempt.driver_room.is_none() {
            return Some(Step::AskDriver);
        }
        Some(Step::Map(self.claim(&mut local, window)))
    }

    fn more_addresses(&self) -> Step {
        let Request { bytes, class, .. } = self.request;
        let held =
            self.store.table.address_bytes(self.store.tenants[self.shard.index].spaces[class as usize]);
        let held_by_all = self.store.reservations.iter().map(|range| range.end - range.start).sum();
        let capacity = self.memory.timeline.driver.info().total_bytes;
        let bytes = policy::address_bytes(class, bytes, held, held_by_all, capacity);
        Step::ReserveAddresses(bytes.next_multiple_of(self.granule()))
    }

    fn claim(&mut self, local: &mut Local, window: Window) -> Order {
        let store = &mut *self.store;
        let needed: Vec<_> = window.parts().iter().filter_map(Part::page).collect();
        let at_home: Vec<_> =
            needed.iter().copied().filter(|&page| store.table.home(page).is_some()).collect();
        store.park_from(local, &at_home);
        let unpark = |page| Some((page, store.table.payload(page).handle, store.unpark(page)?));
        let pages: Vec<_> = needed.into_iter().filter_map(unpark).collect();
        let (range, new_bytes) = (window.range(), window.gap_bytes());
        let claimed_bytes = range.end - range.start - new_bytes;
        let holes = window.parts().iter().filter(|part| part.source == Source::Hole);
        let supplied = range.end - range.start - holes.map(|part| part.bytes).sum::<u64>();
        store.claimed_bytes += claimed_bytes;
        store.promised_bytes += new_bytes;
        let granule = self.memory.granule;
        let heap = &mut local.heaps[self.request.class as usize];
        let claim = store.table.claim(heap, window, |gap| policy::page_bytes(gap, granule));
        let peers = store.peer_ordinals();
        self.note_supplied(supplied);
        Order { claim, pages, claimed_bytes, new_bytes, peers }
    }

    /// Plans in segment mode. `None` asks for another pass.
    fn segments(&mut self) -> Option<Step> {
        let may_take = self.may_take();
        let shard = self.shard;
        let mut local = shard.lock();
        if let Some(placed) = local.place(self.request) {
            return Some(Step::Done(placed));
        }
        let Request { bytes, class, .. } = self.request;
        let least = bytes.next_multiple_of(self.granule());
        let usual =
            if self.memory.backing == Backing::Pinned { least } else { policy::segment_bytes(class, bytes) };
        let is_full = least > self.room;
        // A far larger segment is left for a request that needs it.
        let longest = if is_full {
            u64::MAX
        } else if class == Class::Small {
            usual
        } else {
            2 * usual
        };
        let best = |offers: Vec<Offer>| {
            offers
                .into_iter()
                .filter(|offer| (bytes..=longest).contains(&offer.bytes))
                .min_by_key(|o| o.bytes)
        };
        let lane = local.lane_id();
        if let Some(Offer { page, bytes }) = best(self.store.offers(|parked| parked.serves(lane)).collect()) {
            self.store.unpark(page);
            self.note_supplied(bytes);
            self.memory.add_segment(self.store, shard, &mut local, class, page);
            return None;
        }
        if is_full || !self.attempt.looked {
            let fenced = best(self.store.offers(|parked| !parked.serves(lane)).collect());
            let foreign = (fenced.is_none() && (is_full || may_take)).then(|| best(self.foreign_offers()));
            let took = foreign.flatten().is_some_and(|offer| self.take_from_others(&[offer.page].into()));
            let step = self.after_looking(lane);
            if step.is_some() || took {
                return step;
            }
        }
        if !is_full {
            let bytes = usual.min(self.room);
            self.store.promised_bytes += bytes;
            self.note_supplied(bytes);
            return Some(Step::AllocateSegment(bytes));
        }
        let largest_hole = local.heaps[class as usize].largest_hole();
        let mut idle = self.store.idle_pages(shard.index, &local, self.granule());
        drop(local);
        idle.extend(self.foreign_offers());
        idle.extend(self.store.offers(|_| true));
        // Segments cannot be joined, so they go back to the driver to make room for a longer one.
        let deferred = self.store.with_gauges(|all| {
            all.iter().map(|g| g.current(ALL, ACTIVE_BYTES) - g.current(ALL, ALLOCATED_BYTES)).sum::<u64>()
        });
        if self.room + deferred + idle.iter().map(|offer| offer.bytes).sum::<u64>() >= least {
            self.store.doom_idle(self.memory.granule);
            // Without a reaper the pages stay doomed, and the wait ends in an error at its deadline.
            let _ = self.memory.wake_reaper(self.store);
        }
        Some(Step::Short(self.shortage(largest_hole)))
    }

    /// The state of a full device, on which `backed` bytes of the request could be found.
    fn shortage(&mut self, backed: u64) -> Shortage {
        let store = &*self.store;
        let [allocated_bytes, active_bytes] = store.with_gauges(|all| {
            [ALLOCATED_BYTES, ACTIVE_BYTES]
                .map(|figure| all.iter().map(|g| g.current(ALL, figure)).sum::<u64>())
        });
        let (lane, largest_hole) = {
            let local = self.shard.lock();
            (local.lane_id(), local.heaps[self.request.class as usize].largest_hole())
        };
        let is_mapped = self.memory.backing == Backing::Pages;
        let waits = |parked: &Parked| !parked.serves(lane) || (parked.doomed && !is_mapped);
        let parked: u64 = store.offers(waits).map(|offer| offer.bytes).sum();
        let pending_bytes = active_bytes - allocated_bytes + parked + store.claimed_bytes;
        let cached_bytes = store.reserved_bytes() - allocated_bytes - pending_bytes;
        let under_way = pending_bytes + store.promised_bytes > 0 || store.reaper.tidying;
        let at_best = self.room.saturating_add(cached_bytes + pending_bytes + store.promised_bytes);
        Shortage {
            allocated_bytes,
            cached_bytes,
            largest_piece_bytes: backed.max(largest_hole).min(cached_bytes),
            pending_bytes,
            limit: store.limit,
            worth_waiting: under_way && self.request.bytes <= at_best,
        }
    }
}

impl Memory {
    /// Gives a heap a segment that has no home.
    pub(super) fn add_segment(
        &self,
        store: &mut Store,
        shard: &Arc<Shard>,
        local: &mut Local,
        class: Class,
        page: PageId,
    ) {
        let Handle::Segment(address) = store.table.payload(page).handle else { return };
        let range = address..address + store.table.bytes(page);
        store.reclassify(page, class);
        store.table.settle(page, Place { space: store.tenants[shard.index].spaces[class as usize], address });
        if let Some(directory) = &self.directory {
            directory.assign(range.clone(), shard, class);
        }
        local.heaps[class as usize].add_apart(range);
    }
}
