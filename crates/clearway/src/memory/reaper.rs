//! The thread that gives a device's memory back to the driver.
//!
//! Freeing and unmapping can wait for the whole device, so they happen only here, one piece at a
//! time, each after a fresh fence has found the device idle. That is a hint, since work can arrive
//! just after it. What makes a release safe is the fence that the page was parked behind.

use std::sync::Arc;
use std::time::{Duration, Instant};

use clearway_driver::Device;
use clearway_heap::{Heap, PageId, Place};

use super::store::{Handle, Parked, Store};
use super::{Backing, Memory, Notice};
use crate::history::Action;
use crate::order::{Activity, Fence, LaneId};
use crate::sync::{self, Backoff};
use crate::{Error, Result};

/// A release that takes this long is counted as one that blocked.
pub(super) const BLOCKED_AFTER: Duration = Duration::from_millis(15);

/// A device counts as idle if a fresh fence passes within this. It allows for a slow event, as on a GPU
/// that is shared, and a release behind this little work holds nobody up.
pub(super) const IDLE_WITHIN: Duration = Duration::from_micros(if cfg!(loom) { 0 } else { 1000 });

/// How often in a row the driver may refuse a step before the reaper gives up.
const MOST_REFUSALS: u32 = 3;

/// A driver call that must follow queued work, and that nobody should have to wait for.
pub(crate) struct Chore {
    pub after: Fence,
    /// Whether it can wait for the device, like a release.
    pub blocks: bool,
    pub run: Call,
}

type Call = Box<dyn FnOnce(&dyn Device) -> clearway_driver::Result<()> + Send>;

impl std::fmt::Debug for Chore {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Chore").field("after", &self.after).finish_non_exhaustive()
    }
}

/// Runs work that drops values of the user's. The panic hook reports a destructor that panics.
fn survive(work: impl FnOnce()) {
    let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
}

/// How many old mappings are closed behind one fence.
const TIDY_BATCH: usize = 64;

#[derive(Debug, Default)]
pub(super) struct Reaper {
    started: bool,
    /// Whether the device's last handle is gone.
    closing: bool,
    /// Whether old mappings have reached their cap, and are not yet down to half of it.
    pub tidying: bool,
    /// Blocks that a trim found waiting for another stream.
    pub deferred_bytes: u64,
    /// The page being released, and since when.
    pub releasing: Option<(u64, Instant)>,
    pub released_bytes: u64,
    /// The allocations that wait for pending memory.
    pub waiters: u32,
    /// The trims that wait for it.
    pub watchers: u32,
    chores: Vec<Chore>,
    /// Those that it has taken out to look at.
    chores_in_hand: usize,
    /// How often it has given up, and the latest reason.
    pub failures: (u64, Option<Error>),
}

impl Store {
    /// What the reaper can release as soon as the device is idle.
    pub(super) fn releasable_bytes(&self) -> u64 {
        self.doomed_bytes + self.reaper.releasing.map_or(0, |(bytes, _)| bytes)
    }

    pub(super) fn pending_release_bytes(&self) -> u64 {
        self.releasable_bytes() + self.reaper.deferred_bytes
    }

    fn has_reaping_to_do(&self) -> bool {
        self.pending_release_bytes() > 0 || self.reaper.tidying || !self.reaper.chores.is_empty()
    }

    /// Closes the oldest mappings of the pages that have most, so that no page returns to them.
    fn close_old_mappings(&mut self) -> Vec<(PageId, Place)> {
        let surplus = self.table.old_mappings().saturating_sub(self.old_mapping_cap() / 2);
        let mut old = Vec::new();
        for page in self.table.pages() {
            // A page that has no home keeps the mapping where snapshots and the checker have it.
            let shown = self.table.payload(page).shown.address;
            let places = self.table.old_places(page).iter().rev().enumerate();
            let places = places.filter(|(_, place)| place.address != shown);
            old.extend(places.map(|(age, &place)| (std::cmp::Reverse(age), page, place)));
        }
        old.sort_by_key(|&(age, ..)| age);
        old.truncate(surplus.min(TIDY_BATCH));
        old.iter().for_each(|&(.., place)| self.table.close_old_mapping(place));
        old.into_iter().map(|(_, page, place)| (page, place)).collect()
    }
}

impl Memory {
    /// Has the reaper look for work, and starts it the first time.
    pub(super) fn wake_reaper(self: &Arc<Self>, store: &mut Store) -> Result<()> {
        if !store.reaper.started {
            let (memory, name) = (self.clone(), &self.timeline.driver.name);
            sync::spawn(format!("reaper {name}"), move || memory.reap()).map_err(|error| {
                Error::System(format!("{name} cannot start the thread that releases memory: {error}"))
            })?;
            store.reaper.started = true;
        }
        self.changed.notify_all();
        Ok(())
    }

    /// Has the reaper do a chore. Without a thread it stays undone, which is safe.
    pub(crate) fn add_chore(self: &Arc<Self>, chore: Chore) {
        let store = &mut *self.store.lock();
        store.reaper.chores.push(chore);
        let _ = self.wake_reaper(store);
    }

    pub(crate) fn chores_waiting(&self) -> usize {
        let reaper = &self.store.lock().reaper;
        reaper.chores.len() + reaper.chores_in_hand
    }

    pub(super) fn ask_for_tidying(self: &Arc<Self>, store: &mut Store) {
        if !store.reaper.tidying {
            store.reaper.tidying = self.wake_reaper(store).is_ok();
        }
    }

    /// Has everything released once the device is idle. Nobody allocates or frees after this.
    pub(crate) fn close(self: &Arc<Self>) {
        let store = &mut *self.store.lock();
        let mut deferred = self.deferred.lock();
        deferred.untrim();
        // A buffer may have been in use on a device that is no peer.
        let fence = Arc::new(Fence::over_device(deferred.marks()));
        drop(deferred);
        let parked = Parked { pool: 0, origin: LaneId::NONE, fence, doomed: false };
        for page in store.table.pages().collect::<Vec<_>>() {
            if store.table.leave_home(page).is_some() {
                store.parked.insert(page, parked.clone());
            }
        }
        for tenant in &store.tenants {
            tenant.shard.lock().heaps = [Heap::default(), Heap::default()];
        }
        store.doom_idle(|_| true);
        (store.reaper.closing, store.reaper.deferred_bytes) = (true, 0);
        if store.reaper.started || store.doomed_bytes > 0 || !store.reservations.is_empty() {
            // Without a thread the memory stays with the process, which is safe.
            let _ = self.wake_reaper(store);
        }
    }

    fn reap(&self) {
        let mut backoff = Backoff::new();
        let (mut obstacle, mut refusals) = (None, 0);
        loop {
            let mut store = self.store.lock();
            let may_work = |reaper: &Reaper| self.config.background || reaper.waiters + reaper.watchers > 0;
            while !(store.reaper.closing || (store.has_reaping_to_do() && may_work(&store.reaper))) {
                store = self.changed.wait(store);
            }
            if !store.has_reaping_to_do() {
                // A library's state can outlive the device, and leave a chore when it goes.
                store.reaper.started = false;
                break;
            }
            drop(store);
            let is_last_try = refusals + 1 == MOST_REFUSALS;
            let outcome = self.reap_one(&mut obstacle, is_last_try);
            refusals = if outcome.is_ok() || is_last_try { 0 } else { refusals + 1 };
            match outcome {
                Ok(true) => backoff = Backoff::new(),
                Err(error) if is_last_try => self.give_up(error),
                Ok(false) | Err(_) => backoff.sleep(),
            }
        }
        let mut store = self.store.lock();
        let reservations =
            if store.reserved_bytes() == 0 { std::mem::take(&mut store.reservations) } else { vec![] };
        drop(store);
        for range in reservations {
            // SAFETY: the reservation is whole and ours. No page is left, so it has no mappings.
            let _ = self
                .timeline
                .driver
                .call(|d| unsafe { d.free_addresses(range.start, range.end - range.start) });
        }
    }

    /// Leaves the memory cached, and tells those who wait why.
    fn give_up(&self, error: Error) {
        let mut store = self.store.lock();
        store.parked.values_mut().for_each(|parked| parked.doomed = false);
        self.deferred.lock().untrim();
        (store.doomed_bytes, store.reaper.deferred_bytes, store.reaper.tidying) = (0, 0, false);
        store.reaper.failures = (store.reaper.failures.0 + 1, Some(error));
        self.changed.notify_all();
    }

    /// Whether a fresh fence passes at once. If not, it becomes the obstacle. While an allocation waits,
    /// it is enough that the obstacle has passed: a device that is never idle must not starve it.
    fn is_idle(&self, obstacle: &mut Option<Fence>, or_advancing: bool) -> Result<bool> {
        let peers = self.store.lock().peers.clone();
        // A stuck device is polled through one event, not given a new one each time.
        if let Some(fence) = obstacle {
            if !fence.poll(&self.timeline, &peers)? {
                return Ok(false);
            }
            *obstacle = None;
            if or_advancing && self.store.lock().reaper.waiters > 0 {
                return Ok(true);
            }
        }
        let (activity, fence) = self.timeline.activity(&peers, IDLE_WITHIN)?;
        *obstacle = (activity != Activity::Idle).then_some(fence);
        Ok(obstacle.is_none())
    }

    /// Does the chores whose time has come, and tells whether there were any. One that the driver refuses
    /// leaks what it held, since a second try could destroy that twice. So does one whose time cannot be
    /// told on the last try.
    fn do_chores(&self, obstacle: &mut Option<Fence>, is_last_try: bool) -> Result<bool> {
        let (chores, peers) = {
            let store = &mut *self.store.lock();
            store.reaper.chores_in_hand = store.reaper.chores.len();
            (std::mem::take(&mut store.reaper.chores), store.peers.clone())
        };
        let (count, mut left, mut outcome) = (chores.len(), Vec::new(), Ok(()));
        for chore in chores {
            let is_due = self.timeline.driver.check().and_then(|()| chore.after.poll(&self.timeline, &peers));
            let is_due = is_due.and_then(|due| Ok(due && (!chore.blocks || self.is_idle(obstacle, false)?)));
            match (is_due, self.timeline.driver.gate.pass()) {
                (Ok(true), Some(_pass)) => survive(|| _ = self.timeline.driver.call(chore.run)),
                (Ok(_), _) => left.push(chore),
                (Err(_), _) if is_last_try => {}
                (Err(error), _) => {
                    left.push(chore);
                    outcome = Err(error);
                }
            }
        }
        let did_any = left.len() < count;
        let reaper = &mut self.store.lock().reaper;
        reaper.chores.append(&mut left);
        reaper.chores_in_hand = 0;
        outcome.map(|()| did_any)
    }

    /// Does one piece of work, and returns whether the device allowed it.
    fn reap_one(&self, obstacle: &mut Option<Fence>, is_last_try: bool) -> Result<bool> {
        if self.do_chores(obstacle, is_last_try)? {
            return Ok(true);
        }
        if self.store.lock().reaper.deferred_bytes > 0 {
            self.collect_trimmed()?;
        }
        let (fences, doomed, tidying) = {
            let store = self.store.lock();
            let ready = store.parked.values().any(|parked| parked.doomed && parked.fence.known_passed());
            let fences = if ready { Vec::new() } else { store.open_fences(|parked| parked.doomed) };
            (fences, store.doomed_bytes > 0, store.reaper.tidying)
        };
        self.timeline.driver.check()?;
        self.poll(&fences)?;
        if !(doomed || tidying) || !self.is_idle(obstacle, true)? {
            return Ok(false);
        }
        if self.release_one()? {
            return Ok(true);
        }
        if tidying { self.tidy(obstacle) } else { Ok(false) }
    }

    fn release_one(&self) -> Result<bool> {
        let (mappings, Some(pass)) = (self.mappings.read(), self.timeline.driver.gate.pass()) else {
            return Ok(false);
        };
        let mut store = self.store.lock();
        let next = store.offers(|parked| parked.doomed && parked.fence.known_passed()).next();
        let Some((offer, parked)) = next.and_then(|offer| Some((offer, store.unpark(offer.page)?))) else {
            return Ok(false);
        };
        let (handle, places) =
            (store.table.payload(offer.page).handle, store.table.old_places(offer.page).to_vec());
        let (pool, start) = (store.table.payload(offer.page).pool.clone(), Instant::now());
        let source = store.table.payload(offer.page).source.clone();
        store.claimed_bytes += offer.bytes;
        store.reaper.releasing = Some((offer.bytes, start));
        store.leaving.entry(offer.page).or_default();
        let notice = matches!(handle, Handle::Segment(_)).then(|| store.notice(offer.page, false));
        drop(store);

        // SAFETY: the page is in no heap and we have claimed it. Its fence has passed, so no queued work
        // uses it at any of its addresses. On success it leaves the table below.
        let released = unsafe {
            places.into_iter().try_for_each(|place| self.unmap(offer.page, place)).and_then(|()| {
                self.release_range(notice, |device| match (handle, &pool.backing, &source) {
                    (Handle::Page(page), ..) => device.release_page(page),
                    (Handle::Segment(address), _, Some(source)) => {
                        crate::pool::free_to(&*source.0, address, offer.bytes)
                    }
                    (Handle::Segment(address), Backing::Pinned, _) => device.free_pinned(address),
                    (Handle::Segment(address), ..) => device.free(address),
                })
            })
        };

        let mut store = self.store.lock();
        store.claimed_bytes -= offer.bytes;
        store.reaper.releasing = None;
        store.accounts.blocked_releases += u64::from(start.elapsed() >= BLOCKED_AFTER);
        if let Err(error) = released {
            store.parked.insert(offer.page, Parked { doomed: false, ..parked });
            store.set_doomed(offer.page, true);
            return Err(error);
        }
        store.remove_page(offer.page);
        store.reaper.released_bytes += offer.bytes;
        if store.doomed_bytes == 0 {
            self.changed.notify_all();
        }
        drop((store, pass, mappings));
        survive(|| drop(source));
        Ok(true)
    }

    /// Tells the observer that a range leaves, and that it is back if the driver refuses.
    fn release_range(
        &self,
        notice: Option<Notice>,
        release: impl FnOnce(&dyn Device) -> clearway_driver::Result<()>,
    ) -> Result<()> {
        let Some(notice) = notice else { return self.timeline.driver.call(release) };
        self.hooks.range(&notice);
        self.timeline.driver.call(release).inspect_err(|_| {
            let is_segment = notice.action == Action::SegmentFree;
            let action = if is_segment { Action::SegmentAlloc } else { Action::SegmentMap };
            self.hooks.range(&Notice { action, ..notice });
        })
    }

    /// Unmaps an old mapping.
    ///
    /// # Safety
    /// No page can return to it, no queued work uses it, and the caller holds `mappings`.
    unsafe fn unmap(&self, page: PageId, place: Place) -> Result<()> {
        let store = self.store.lock();
        let notice @ Notice { bytes, .. } = Notice { address: place.address, ..store.notice(page, false) };
        let notice = Some(notice).filter(|_| !store.unannounced.contains(&place.address));
        drop(store);
        // SAFETY: it is one whole mapping of ours, which the caller says is out of use.
        self.release_range(notice, |device| unsafe { device.unmap(place.address, bytes) })?;
        let mut store = self.store.lock();
        store.table.remove_old_mapping(page, place);
        store.unannounced.remove(&place.address);
        store.tell_checker(page, |shadow, _| shadow.unmap(place.address));
        Ok(())
    }

    fn tidy(&self, obstacle: &mut Option<Fence>) -> Result<bool> {
        let closed = {
            let mut store = self.store.lock();
            let closed = store.close_old_mappings();
            store.reaper.tidying = !closed.is_empty();
            closed
        };
        let (peers, fence) = (self.store.lock().peers.clone(), Fence::over_device(Vec::new()));
        let mut backoff = Backoff::new();
        while !closed.is_empty() && !fence.poll(&self.timeline, &peers)? {
            // Only a waiting allocation is worth following a busy device for.
            if self.store.lock().reaper.waiters == 0 {
                return Ok(false);
            }
            backoff.sleep();
        }
        for (page, place) in closed {
            if self.store.lock().reaper.waiters == 0 && !self.is_idle(obstacle, false)? {
                return Ok(false);
            }
            let (_mappings, start) = (self.mappings.read(), Instant::now());
            let Some(_pass) = self.timeline.driver.gate.pass() else { return Ok(false) };
            // SAFETY: the mapping was closed before `fence` was made, and that has passed, so all work that
            // was given its addresses has ended. Only this thread removes pages and closed mappings.
            unsafe { self.unmap(page, place) }?;
            self.store.lock().accounts.blocked_releases += u64::from(start.elapsed() >= BLOCKED_AFTER);
        }
        Ok(true)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use clearway_driver::RawPage;

    use super::*;
    use crate::memory::policy::GRANULE;
    use crate::memory::store::Shown;
    use crate::memory::{Class, PoolCore};

    /// A return that is abandoned puts another mapping behind the one where the page was last used.
    #[test]
    fn tidying_leaves_an_idle_page_where_it_is_shown_even_if_that_mapping_is_its_oldest() {
        let mut store = Store::default();
        store.admit(&PoolCore::new(0, [0; 2], Backing::Pages, true), None, 0);
        let (space, count) = (store.tenants[0].spaces[0], store.old_mapping_cap() as u64);
        store.table.add_addresses(space, GRANULE..(count + 1) * GRANULE);
        let shown = Shown { address: GRANULE, stream: 0 };
        let page = store.add_page(Handle::Page(RawPage(1)), GRANULE, 0, Class::Small, shown);
        for address in (1..=count).map(|nth| nth * GRANULE) {
            store.table.settle(page, Place { space, address });
            store.table.leave_home(page);
        }
        let closed = store.close_old_mappings();
        assert_eq!((closed.len(), closed[0].1.address), (TIDY_BATCH, 2 * GRANULE));
    }
}
