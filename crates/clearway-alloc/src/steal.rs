//! Taking idle pages from other heaps of the same pool.
//!
//! They are parked behind a fence, which is polled and never waited for while the device has room. Until the thief
//! has them, their own heap takes them back at no cost.

use std::ops::RangeInclusive;

use clearway_heap::length;
use clearway_queue::Need;
use clearway_queue::sync::Guard;

use crate::miss::{Miss, Supply};
use crate::policy::{Rate, RateLimit};
use crate::store::{Fate, Idle, Store};
use crate::{Cache, Class, Result, policy};

/// What a miss would like to have parked.
#[derive(Debug)]
pub(crate) struct Wanted {
    pub lacks: u64,
    /// What to take from other streams, which allows for what is behind a fence already.
    pub bytes: u64,
    /// The sizes of the pages that would do.
    pub sizes: RangeInclusive<u64>,
    /// Whether heaps of the other class are to give too.
    pub of_any_class: bool,
    pub is_full: bool,
}

/// What other heaps have taken from a cache. It pays to take some in turn, and once it cannot, it grows until it has
/// made up its loss. So two streams that keep taking from each other settle.
#[derive(Debug, Default)]
pub(crate) struct Losses {
    /// What was taken, less what it has been given since.
    bytes: u64,
    /// Whether it has lost any since it last paid.
    is_unpaid: bool,
    is_refused: bool,
    thefts: RateLimit,
}

impl Losses {
    fn may_steal(&mut self, now: u64) -> bool {
        if std::mem::take(&mut self.is_unpaid) {
            self.is_refused = !self.thefts.spend(now, Rate::THEFTS);
        }
        !self.is_refused || self.bytes == 0
    }

    pub(crate) fn make_up(&mut self, bytes: u64) {
        self.bytes = self.bytes.saturating_sub(bytes);
    }
}

impl Miss<'_> {
    /// Parks what is wanted, if that is allowed, and polls the fences once.
    pub(crate) fn steal(&mut self, mut store: Guard<'_, Store>, wanted: Wanted) -> Result<Supply> {
        let is_eager = self.allocator.reuse.follows_the_device();
        let took = !self.pool.is_retained()
            && if wanted.is_full { self.could_fit(&store) } else { is_eager && !self.has_polled }
            && self.take_from_donors(&mut store, &wanted);
        self.is_drained &= !took;
        let waiting = store.pages.batches_of(self.group()).filter(|batch| !self.may_use(batch));
        let fences: Vec<_> = waiting.map(|batch| batch.parking.fence.clone()).collect();
        drop(store);
        if !std::mem::replace(&mut self.has_polled, true) && is_eager && !fences.is_empty() {
            // What it has taken may return to scattered places, so on an idle device it can take more.
            let is_idle = self.allocator.record_and_poll(&fences)?;
            self.tries.thefts += u32::from(took);
            self.has_polled = !(took && is_idle && self.tries.thefts < policy::MOST_THEFTS);
            return Ok(Supply::Again);
        }
        Ok(if took { Supply::Again } else { Supply::Nothing })
    }

    fn take_from_donors(&self, store: &mut Store, wanted: &Wanted) -> bool {
        let (class, any) = (self.request.class, wanted.of_any_class);
        if !wanted.is_full && !store.caches[self.cache.index].losses.may_steal(self.now) {
            return false;
        }
        // Its own other heap needs no fence.
        let mut taken =
            if any { self.take_from(store, self.cache, class.other(), wanted.lacks, wanted) } else { 0 };
        // On a full device, one wait is to serve the next misses too.
        let takes_all = wanted.is_full && self.group().is_mapped && self.waiting.is_none();
        if taken >= wanted.lacks || wanted.bytes == 0 && !takes_all {
            return taken > 0;
        }
        let mut donors = store.caches.donors(self.group(), wanted.is_full);
        donors.retain(|donor| donor.index != self.cache.index);
        donors.sort_by_cached_key(|donor| !donor.peek().is_closed());
        for class in [class, class.other()].into_iter().take(if any { 2 } else { 1 }) {
            // A busy stream would soon miss its small pages.
            let takes_all =
                takes_all && class == Class::Large && (taken < wanted.bytes || class == self.request.class);
            for donor in &donors {
                let bytes = if takes_all { u64::MAX } else { wanted.bytes.saturating_sub(taken) };
                taken += if bytes > 0 { self.take_from(store, donor, class, bytes, wanted) } else { 0 };
            }
        }
        taken > 0
    }

    /// Parks about `bytes` of one heap, and returns how much that was.
    fn take_from(&self, store: &mut Store, donor: &Cache, class: Class, bytes: u64, wanted: &Wanted) -> u64 {
        let (local, is_own) = (&mut *donor.lock(), donor.index == self.cache.index);
        // A fence that would take more than an event is made only for a full device.
        let is_cheap =
            is_own || !local.has_raw_users || self.allocator.queues.may_record_device_event(Need::Optional);
        if !is_cheap && !wanted.is_full {
            return 0;
        }
        let (heap, is_mapped) = (&local.heaps[class as usize], self.group().is_mapped);
        let (tried, least) =
            (if wanted.is_full { usize::MAX } else { policy::HOLES_TRIED }, *wanted.sizes.start());
        // Pages join up, so few holes should give them. A segment should fit closely.
        let holes: Vec<_> = match is_mapped {
            true => heap.largest_holes(least).take(tried).collect(),
            false => heap.holes(least).take(tried).collect(),
        };
        let suits = |idle: &Idle| {
            let page = &store.pages[idle.page];
            wanted.sizes.contains(&page.bytes) && page.is_mapped() == is_mapped && !page.is_exported
        };
        let mut taken = 0;
        let idle = holes.into_iter().flat_map(|hole| store.idle_in(donor.index, class, hole)).filter(suits);
        let is_needed = |idle: &Idle| (taken < bytes).then(|| taken += length(&idle.range)).is_some();
        let idle = idle.take_while(is_needed).collect();
        store.park(local, idle, if wanted.is_full { Fate::Contested } else { Fate::Reusable });
        store.caches[donor.index].has_lent_to_itself |= is_own && taken > 0;
        let losses = &mut store.caches[donor.index].losses;
        (losses.bytes, losses.is_unpaid) = (losses.bytes + taken, losses.is_unpaid || taken > 0);
        let has_idle = |class: Class| {
            let mut holes =
                local.heaps[class as usize].largest_holes(policy::GRANULE).take(policy::HOLES_TRIED);
            holes.any(|hole| store.idle_in(donor.index, class, hole).next().is_some())
        };
        if taken < bytes && !Class::BOTH.into_iter().any(has_idle) {
            store.caches.note_spent(local);
        }
        taken
    }
}
