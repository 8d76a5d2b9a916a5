//! All caches of one device.
//!
//! One that is not in use falls *asleep*: its figures join a common sum, and its next allocation or free wakes it. So
//! however many streams, pools and graphs there are, a miss looks only at the few that are awake.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use clearway_queue::Fence;
use smallvec::SmallVec;

use crate::cache::{CacheState, SlowPath};
use crate::observe::gauges::{self, ACTIVE_BLOCKS, ACTIVE_BYTES, ALL, ALLOCATED_BYTES, ALLOCATIONS, Gauges};
use crate::pages::Group;
use crate::policy::{self, RateLimit};
use crate::steal::Losses;
use crate::{Cache, Pool};

/// The store's side of a cache.
#[derive(Debug)]
pub(crate) struct Entry {
    pub cache: Arc<Cache>,
    pub pool: Arc<Pool>,
    /// Whether it takes pages, unless mapping has failed.
    pub wants_pages: bool,
    pub losses: Losses,
    /// Whether a page has gone from one of its heaps to the other, and left a place that nothing else can be mapped at.
    pub has_lent_to_itself: bool,
    /// For making windows.
    pub windows: RateLimit,
    /// The new memory that it has had while idle memory was behind a fence.
    pub grown_meanwhile: u64,
    /// A fence that was made by the latest trim to find pending blocks in it, and its count of frees then.
    pub last_trim: Option<(Arc<Fence>, u64)>,
    /// Its figures at the latest look, and how many looks have found the same.
    seen: ([u64; 3], u32),
}

impl Entry {
    pub(crate) fn new(cache: Arc<Cache>, pool: Arc<Pool>, wants_pages: bool) -> Self {
        Self {
            cache,
            pool,
            wants_pages,
            losses: Losses::default(),
            has_lent_to_itself: false,
            windows: RateLimit::default(),
            grown_meanwhile: 0,
            last_trim: None,
            seen: Default::default(),
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Caches {
    all: Vec<Entry>,
    awake: Vec<usize>,
    /// The sum of the others.
    asleep: Gauges,
    /// With its pool's id, each of the sleeping ones that may have an idle page.
    donors: BTreeSet<(u64, usize)>,
    next_donor: usize,
    /// Where the latest search for a vacant one ended.
    cursor: usize,
}

impl Caches {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.all.iter()
    }

    /// The caches of the chosen pools.
    pub(crate) fn of_pools(&self, chosen: impl Fn(&Pool) -> bool) -> Vec<Arc<Cache>> {
        self.iter().filter(|entry| chosen(&entry.pool)).map(|entry| entry.cache.clone()).collect()
    }

    /// One that nobody will use again, among the next few, or else a new one.
    pub(crate) fn vacancy(&mut self, device: usize) -> Arc<Cache> {
        for _ in 0..policy::VACANCIES_TRIED.min(self.all.len()) {
            self.cursor = (self.cursor + 1) % self.all.len();
            let Entry { cache, pool, .. } = &self.all[self.cursor];
            let local = cache.peek();
            if (local.is_closed() || pool.is_closed())
                && !pool.is_retained()
                && local.gauges.current(ALL, ACTIVE_BLOCKS) == 0
            {
                return cache.clone();
            }
        }
        Arc::new(Cache::new(self.all.len(), device))
    }

    /// Puts a [vacancy](Self::vacancy) to use.
    pub(crate) fn fill(&mut self, entry: Entry, local: &mut CacheState) {
        self.wake(local);
        if local.index == self.all.len() {
            self.awake.push(local.index);
            self.all.push(entry);
        } else {
            self.all[local.index] = entry;
        }
    }

    /// It comes before any change to a cache's gauges.
    pub(crate) fn wake(&mut self, local: &mut CacheState) {
        if local.has(SlowPath::Asleep) {
            local.set(SlowPath::Asleep, false);
            self.asleep.part_with(&local.gauges);
            self.awake.push(local.index);
            self.all[local.index].seen.1 = 0;
            self.donors.remove(&(self.all[local.index].pool.id, local.index));
        }
    }

    /// Runs `read` on gauges that add up to the device's at one instant, with their shares rebalanced.
    pub(crate) fn with_gauges<T>(&mut self, read: impl FnOnce(&mut [&mut Gauges]) -> T) -> T {
        let mut locals: SmallVec<[_; 8]> =
            self.awake.iter().map(|&index| self.all[index].cache.peek()).collect();
        let awake = locals.iter_mut().map(|local| &mut local.gauges);
        let mut all: SmallVec<[_; 8]> = awake.chain([&mut self.asleep]).collect();
        gauges::rebalance(&mut all);
        read(&mut all)
    }

    /// A miss's look at the device: what is active, and the time by its [clock](RateLimit::clock). Caches that it keeps
    /// finding unchanged fall asleep.
    pub(crate) fn look(&mut self) -> (u64, u64) {
        let figures = |gauges: &Gauges| {
            [
                gauges.current(ALL, ACTIVE_BYTES),
                gauges.added(ALL, ALLOCATIONS),
                gauges.added(ALL, ALLOCATED_BYTES),
            ]
        };
        let mut sums = figures(&self.asleep);
        self.awake.retain(|&index| {
            let Entry { cache, pool, seen, .. } = &mut self.all[index];
            let mut local = cache.peek();
            let own = figures(&local.gauges);
            sums = std::array::from_fn(|at| sums[at].wrapping_add(own[at]));
            *seen = (own, if seen.0 == own { seen.1 + 1 } else { 0 });
            if seen.1 == policy::LOOKS_BEFORE_SLEEP {
                local.set(SlowPath::Asleep, true);
                self.asleep.absorb(&mut local.gauges);
                self.donors.insert((pool.id, index));
            }
            !local.has(SlowPath::Asleep)
        });
        (sums[0], RateLimit::clock(sums[1], sums[2]))
    }

    /// The device's current value of each of these figures.
    pub(crate) fn totals<const N: usize>(&mut self, figures: [usize; N]) -> [u64; N] {
        self.with_gauges(|all| {
            figures.map(|figure| all.iter().map(|gauges| gauges.current(ALL, figure)).sum())
        })
    }

    /// The caches of a group: all, or else those that are awake and the next few that may have an idle page.
    pub(crate) fn donors(&mut self, group: Group, all: bool) -> Vec<Arc<Cache>> {
        if all {
            return self.of_pools(|pool| pool.id == group.pool);
        }
        let (pool, next) = (group.pool, self.next_donor);
        let listed = self
            .donors
            .range((pool, next)..=(pool, usize::MAX))
            .chain(self.donors.range((pool, 0)..(pool, next)));
        let mut indices = listed.map(|&(_, index)| index);
        let awake = self.awake.iter().copied().filter(|&index| self.all[index].pool.id == pool);
        let donors = awake.chain(indices.by_ref().take(policy::DONORS_TRIED));
        let donors = donors.map(|index| self.all[index].cache.clone()).collect();
        self.next_donor = indices.next().unwrap_or(0);
        donors
    }

    /// Notes that a cache has no idle page. That stays so while it sleeps.
    pub(crate) fn note_spent(&mut self, local: &CacheState) {
        self.donors.remove(&(self.all[local.index].pool.id, local.index));
    }
}

impl Index<usize> for Caches {
    type Output = Entry;

    fn index(&self, index: usize) -> &Entry {
        &self.all[index]
    }
}

impl IndexMut<usize> for Caches {
    fn index_mut(&mut self, index: usize) -> &mut Entry {
        &mut self.all[index]
    }
}
