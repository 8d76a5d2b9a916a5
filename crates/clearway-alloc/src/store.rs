//! What a device's caches share, under one lock: blocks that someone must hear of, and idle pages on their way out.

use std::sync::Arc;

use clearway_heap::{Address, GRAIN, Heap, Hole, Range, length};
use clearway_queue::Queue;

use crate::backing::Layout;
use crate::cache::{CacheState, SlowPath};
use crate::caches::{Caches, Entry};
use crate::observe::{Reporter, gauges};
use crate::pages::{PageId, Pages, Parking};
use crate::policy::{GRANULE, MappingBudget};
use crate::request::{Request, Tag};
use crate::{Action, Cache, Class, Pool, Role};

#[derive(Debug)]
pub(crate) struct Store {
    granule: u64,
    pub pages: Pages,
    pub caches: Caches,
    pub layout: Layout,
    pub reporter: Reporter,
    pub limit: Option<u64>,
    /// The most that was active at any miss, that request included.
    pub peak_demand: u64,
    /// New memory that threads are getting from the driver right now.
    pub promised_bytes: u64,
    /// The pending blocks whose pages are to be released when they end.
    pub trimmed_bytes: u64,
}

/// A page in a heap that no block touches.
#[derive(Debug, Clone)]
pub(crate) struct Idle {
    pub page: PageId,
    pub range: Range,
    class: Class,
    hole: Hole,
}

/// Why idle pages leave their heap.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fate {
    /// Another heap could use them.
    Reusable,
    /// Another cannot do without them.
    Contested,
    /// The reaper is to release them.
    Release,
}

impl Fate {
    fn parking(self, from: &CacheState) -> Parking {
        let (is_to_release, is_contested) = (self == Self::Release, self == Self::Contested);
        Parking {
            origin: from.queue_id(),
            fence: from.fence(),
            is_to_release,
            is_contested,
            is_reusable: true,
        }
    }
}

/// What a freed block has given back to its heap.
#[derive(Debug)]
pub(crate) struct Freed {
    class: Class,
    ranges: Vec<Range>,
}

impl Store {
    pub(crate) fn new(reporter: Reporter, granule: u64) -> Self {
        Self {
            granule,
            pages: Pages::new(reporter.clone()),
            caches: Caches::default(),
            layout: Layout::default(),
            reporter,
            limit: None,
            peak_demand: 0,
            promised_bytes: 0,
            trimmed_bytes: 0,
        }
    }

    /// Gives a stream its cache in a pool. It may be that of a closed one, so that streams can come and go for ever.
    /// Its pages can then return to the addresses that they had.
    pub(crate) fn admit(
        &mut self,
        pool: &Arc<Pool>,
        queue: Option<Arc<Queue>>,
        wants_pages: bool,
    ) -> Arc<Cache> {
        let cache = self.caches.vacancy(self.reporter.device);
        let local = &mut *cache.lock();
        let idle = Class::BOTH.into_iter().flat_map(|class| self.idle(local, class, GRAIN)).collect();
        self.park(local, idle, Fate::Reusable);
        self.caches.fill(Entry::new(cache.clone(), pool.clone(), wants_pages), local);
        (local.pool, local.queue, local.has_raw_users, local.twin) = (pool.label, queue, false, None);
        local.set(SlowPath::Pool, !pool.caches() || !pool.uses_any_hole());
        local.set(SlowPath::Watched, self.reporter.observer.wants_events());
        local.set(SlowPath::Twin, false);
        cache.clone()
    }

    /// Places a block if a hole fits.
    pub(crate) fn place(&mut self, cache: &Cache, request: Request) -> Option<Address> {
        self.place_by(cache, request, |store, heap| {
            let pool = &store.caches[cache.index].pool;
            if pool.uses_any_hole() {
                return heap.allocate(request.bytes, request.tag());
            }
            let longest = pool.longest_segment(request.bytes, store.granule);
            let suits = |hole: &Hole| {
                let segment = store.pages.mappings_of(pool).around(hole.range.start);
                segment.is_some_and(|all| length(&all) <= longest && (pool.splits() || all == hole.range))
            };
            let start = heap.holes(request.bytes).find(suits)?.range.start;
            heap.allocate_at(start..start + request.bytes, request.tag()).then_some(start)
        })
    }

    /// Has `put` place a block, and then counts it and tells the observer.
    pub(crate) fn place_by(
        &mut self,
        cache: &Cache,
        request: Request,
        put: impl FnOnce(&Self, &mut Heap<Tag>) -> Option<Address>,
    ) -> Option<Address> {
        let mut local = cache.lock();
        self.caches.wake(&mut local);
        let address = put(self, &mut local.heaps[request.class as usize])?;
        let placed = local.count(request, address);
        self.reporter.block(Action::Alloc, &local, address..address + request.bytes, request.tag());
        drop(local);
        if placed.exceeds_share {
            self.caches.with_gauges(|_| ());
        }
        Some(address)
    }

    /// Ends the allocation of a block that has this role, and leaves it pending. Returns its length.
    pub(crate) fn retire(
        &mut self,
        local: &mut CacheState,
        class: Class,
        address: Address,
        role: Role,
    ) -> Option<u64> {
        self.caches.wake(local);
        let block = local.heaps[class as usize].block(address).filter(|block| block.tag.role == role)?;
        block.tag.role = Role::Pending;
        let (bytes, tag) = (block.bytes, *block.tag);
        local.gauges.remove_part(class, gauges::split(tag.row(bytes)).0);
        self.reporter.block(Action::FreeRequested, local, address..address + bytes, tag);
        Some(bytes)
    }

    /// Gives a block that has this role back to its heap.
    pub(crate) fn free(
        &mut self,
        local: &mut CacheState,
        class: Class,
        address: Address,
        role: Role,
    ) -> Option<Freed> {
        self.caches.wake(local);
        let block = local.heaps[class as usize].block(address).filter(|block| block.tag.role == role)?;
        let (id, range, tag) = (block.id, address..address + block.bytes, *block.tag);
        if role == Role::Pending {
            local.gauges.remove_part(class, gauges::split(tag.row(length(&range))).1);
        } else {
            local.gauges.remove(class, tag.row(length(&range)));
            self.reporter.block(Action::FreeRequested, local, range.clone(), tag);
        }
        self.reporter.block(Action::FreeCompleted, local, range.clone(), tag);
        let heap = &mut local.heaps[class as usize];
        let mut ranges: Vec<_> = heap.pieces(address).collect();
        heap.free(id);
        if ranges.is_empty() && (role == Role::Pending || local.has(SlowPath::Pool)) {
            ranges.push(range);
        }
        Some(Freed { class, ranges })
    }

    pub(crate) fn note_demand(&mut self, demand: u64) {
        self.peak_demand = self.peak_demand.max(demand);
    }

    /// How much more the limit allows.
    pub(crate) fn room(&self) -> u64 {
        let taken = self.pages.reserved_bytes() + self.promised_bytes;
        self.limit.map_or(u64::MAX, |limit| limit.saturating_sub(taken))
    }

    pub(crate) fn mapping_budget(&self) -> MappingBudget {
        MappingBudget::new(self.pages.accounts.pages.all.current as usize, self.layout.peers.len())
    }

    pub(crate) fn pending_release_bytes(&self) -> u64 {
        self.pages.unreleased_bytes() + self.trimmed_bytes
    }

    pub(crate) fn has_unmapping_to_do(&self) -> bool {
        self.pages.unreleased_bytes() > 0 || !self.pages.mappings().closed().is_empty()
    }

    /// The idle pages in one hole, from its end down.
    pub(crate) fn idle_in(&self, cache: usize, class: Class, hole: Hole) -> impl Iterator<Item = Idle> {
        let within = self.pages.mappings_of(&self.caches[cache].pool).within(hole.range.clone()).rev();
        within.map(move |(at, mapping)| Idle {
            page: mapping.page,
            range: at..at + mapping.bytes,
            class,
            hole: hole.clone(),
        })
    }

    /// Those in all of a heap's holes of at least `bytes`.
    pub(crate) fn idle(&self, local: &CacheState, class: Class, bytes: u64) -> impl Iterator<Item = Idle> {
        local.heaps[class as usize].holes(bytes).flat_map(move |hole| self.idle_in(local.index, class, hole))
    }

    /// Takes idle pages out of their heaps. Those of one hole are listed from its end down.
    fn evict(local: &mut CacheState, idle: &[Idle]) {
        for run in
            idle.chunk_by(|above, below| above.hole == below.hole && below.range.end == above.range.start)
        {
            let (last, first) = (&run[0], &run[run.len() - 1]);
            local.heaps[last.class as usize].take(&last.hole, first.range.start..last.range.end);
        }
    }

    /// Takes idle pages out of their heaps, and parks them behind one fence.
    pub(crate) fn park(&mut self, local: &mut CacheState, idle: Vec<Idle>, fate: Fate) {
        if !idle.is_empty() {
            Self::evict(local, &idle);
            let parking = fate.parking(local);
            self.pages.park(idle.iter().map(|idle| idle.page), &parking);
        }
    }

    /// Hands the reaper the idle pages of these classes in the chosen pools, and all that those have parked.
    pub(crate) fn schedule_release(&mut self, classes: &[Class], chosen: impl Fn(&Pool) -> bool) {
        for cache in self.caches.of_pools(|pool| chosen(pool) && !pool.is_retained()) {
            self.schedule_cache_release(&cache, classes);
        }
        self.pages.set_to_release(true, |_, batch| chosen(&batch.pool));
    }

    pub(crate) fn schedule_cache_release(&mut self, cache: &Cache, classes: &[Class]) {
        let (local, least) = (&mut *cache.lock(), self.caches[cache.index].pool.least_bytes());
        let idle = classes.iter().flat_map(|&class| self.idle(local, class, least)).collect();
        self.park(local, idle, Fate::Release);
    }

    /// Hands the reaper the idle pages that another process has had, since they can serve no other heap.
    pub(crate) fn schedule_exported_release(&mut self, class: Class) {
        for cache in self.caches.of_pools(|pool| !pool.is_retained()) {
            let local = &mut *cache.lock();
            let idle =
                self.idle(local, class, GRANULE).filter(|idle| self.pages[idle.page].is_exported).collect();
            self.park(local, idle, Fate::Release);
        }
    }

    /// Hands the reaper the idle pages that a freed block had touched, and returns whether there were any.
    ///
    /// After a trim the caller may be the reaper, which records no fence. The driver's free can do without one,
    /// and the trim's covers a page on which nothing else was freed since.
    pub(crate) fn schedule_release_around(
        &mut self,
        local: &mut CacheState,
        freed: &Freed,
        is_after_trim: bool,
    ) -> bool {
        let Entry { pool, last_trim, .. } = &self.caches[local.index];
        let touches =
            |range: &Range| freed.ranges.iter().any(|own| own.start < range.end && range.start < own.end);
        let holes = local.heaps[freed.class as usize].holes(pool.least_bytes());
        let holes = holes.filter(|hole| touches(&hole.range) && !pool.is_retained());
        let idle = holes.flat_map(|hole| self.idle_in(local.index, freed.class, hole));
        let idle: Vec<_> = idle.filter(|idle| touches(&idle.range)).collect();
        let Some(first) = idle.first() else { return false };
        Self::evict(local, &idle);
        let mut parking = Fate::Release.parking(local);
        let follows_trim = is_after_trim && local.has_raw_users;
        if follows_trim && self.pages[first.page].is_plain() {
            parking.fence.waive_known_streams();
        }
        let last_trim = last_trim.clone().filter(|_| follows_trim && !self.pages[first.page].is_plain());
        let is_covered = |idle: &&Idle| {
            let is_inside = |own: &Range| own.start <= idle.range.start && idle.range.end <= own.end;
            last_trim
                .as_ref()
                .is_some_and(|trim| trim.1 == local.frees() || freed.ranges.iter().any(is_inside))
        };
        let (covered, others): (Vec<_>, Vec<_>) = idle.iter().partition(is_covered);
        self.pages.park(others.iter().map(|idle| idle.page), &parking);
        if let Some((fence, _)) = last_trim {
            parking.fence = fence;
            self.pages.park(covered.iter().map(|idle| idle.page), &parking);
        }
        true
    }

    /// Names the first invariant that does not hold.
    pub(crate) fn check(&mut self) -> Result<(), String> {
        let mut in_heaps = 0;
        for entry in self.caches.iter() {
            let local = entry.cache.lock();
            local.heaps.iter().try_for_each(Heap::check)?;
            in_heaps += local.heaps.iter().map(Heap::total_bytes).sum::<u64>();
            let blocks =
                local.heaps.iter().flat_map(Heap::blocks).filter(|(_, tag)| tag.role != Role::Claimed);
            let found: u64 = blocks.map(|(range, _)| length(&range)).sum();
            let counted = local.gauges.current(gauges::ALL, gauges::ACTIVE_BYTES);
            if found != counted {
                return Err(format!("a cache has {found} active bytes, counted as {counted}"));
            }
        }
        self.pages.check(in_heaps)
    }
}
