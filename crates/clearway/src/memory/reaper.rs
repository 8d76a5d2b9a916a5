//! The thread that gives a device's memory back to the driver.
//!
//! Freeing and unmapping can wait for the whole device, so they happen only here, one piece at a
//! time, each after a fresh fence has found the device idle. That is a hint, since work can arrive
//! just after it. What makes a release safe is the fence that the page was parked behind.

use std::sync::Arc;
use std::time::{Duration, Instant};

use clearway_heap::{Heap, PageId, Place};

use super::store::{Handle, Parked, Store};
use super::{Backing, Memory};
use crate::order::{Activity, Fence, LaneId};
use crate::sync::{self, Backoff};
use crate::{Error, Result};

/// A release that takes this long is counted as one that blocked.
pub(super) const BLOCKED_AFTER: Duration = Duration::from_millis(15);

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
        self.pending_release_bytes() > 0 || self.reaper.tidying
    }

    /// Closes the oldest mappings of the pages that have most, so that no page returns to them.
    fn close_old_mappings(&mut self) -> Vec<(PageId, Place)> {
        let surplus = self.table.old_mappings().saturating_sub(self.old_mapping_cap() / 2);
        let mut old = Vec::new();
        for page in self.table.pages() {
            let places = self.table.old_places(page).iter().rev().enumerate();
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
        let parked = Parked { origin: LaneId::NONE, fence, doomed: false };
        for page in store.table.pages().collect::<Vec<_>>() {
            if store.table.leave_home(page).is_some() {
                store.parked.insert(page, parked.clone());
            }
        }
        for tenant in &store.tenants {
            tenant.shard.lock().heaps = [Heap::default(), Heap::default()];
        }
        store.doom_idle(self.granule);
        (store.reaper.closing, store.reaper.deferred_bytes) = (true, 0);
        if store.reaper.started || store.doomed_bytes > 0 || !store.reservations.is_empty() {
            // Without a thread the memory stays with the process, which is safe.
            let _ = self.wake_reaper(store);
        }
    }

    fn reap(&self) {
        let mut backoff = Backoff::new();
        let mut obstacle = None;
        loop {
            let mut store = self.store.lock();
            while !store.has_reaping_to_do() && !store.reaper.closing {
                store = self.changed.wait(store);
            }
            if !store.has_reaping_to_do() {
                break;
            }
            drop(store);
            match self.reap_one(&mut obstacle) {
                Ok(true) => backoff = Backoff::new(),
                Ok(false) => backoff.sleep(),
                Err(error) => self.give_up(error),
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

    /// Whether a fresh fence passes at once. If not, it becomes the obstacle.
    fn is_idle(&self, obstacle: &mut Option<Fence>) -> Result<bool> {
        let peers = self.store.lock().peers.clone();
        // A stuck device is polled through one event, not given a new one each time.
        if let Some(fence) = obstacle
            && !fence.poll(&self.timeline, &peers)?
        {
            return Ok(false);
        }
        let (activity, fence) = self.timeline.activity(&peers)?;
        *obstacle = (activity != Activity::Idle).then_some(fence);
        Ok(obstacle.is_none())
    }

    /// Does one piece of work, and returns whether the device allowed it.
    fn reap_one(&self, obstacle: &mut Option<Fence>) -> Result<bool> {
        if self.store.lock().reaper.deferred_bytes > 0 {
            self.collect()?;
        }
        let (fences, peers, tidying) = {
            let store = self.store.lock();
            let ready = store.parked.values().any(|parked| parked.doomed && parked.fence.known_passed());
            let fences = if ready { Vec::new() } else { store.open_fences(|parked| parked.doomed) };
            (fences, store.peers.clone(), store.reaper.tidying)
        };
        fences.iter().try_for_each(|fence| fence.poll(&self.timeline, &peers).map(drop))?;
        if !self.is_idle(obstacle)? {
            return Ok(false);
        }
        if self.release_one()? {
            return Ok(true);
        }
        if tidying { self.tidy(obstacle) } else { Ok(false) }
    }

    fn release_one(&self) -> Result<bool> {
        let _mappings = self.mappings.read();
        let mut store = self.store.lock();
        let next = store.offers(|parked| parked.doomed && parked.fence.known_passed()).next();
        let Some((offer, parked)) = next.and_then(|offer| Some((offer, store.unpark(offer.page)?))) else {
            return Ok(false);
        };
        let (handle, places) =
            (store.table.payload(offer.page).handle, store.table.old_places(offer.page).to_vec());
        let start = Instant::now();
        store.claimed_bytes += offer.bytes;
        store.reaper.releasing = Some((offer.bytes, start));
        drop(store);

        // SAFETY: the page is in no heap and we have claimed it. Its fence has passed, so no queued work
        // uses it at any of its addresses. On success it leaves the table below.
        let released = unsafe {
            places.into_iter().try_for_each(|place| self.unmap(offer.page, place)).and_then(|()| {
                self.timeline.driver.call(|device| match handle {
                    Handle::Page(page) => device.release_page(page),
                    Handle::Segment(address) if self.backing == Backing::Pinned => {
                        device.free_pinned(address)
                    }
                    Handle::Segment(address) => device.free(address),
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
        Ok(true)
    }

    /// Unmaps an old mapping.
    ///
    /// # Safety
    /// No page can return to it, no queued work uses it, and the caller holds `mappings`.
    unsafe fn unmap(&self, page: PageId, place: Place) -> Result<()> {
        let bytes = self.store.lock().table.bytes(page);
        // SAFETY: it is one whole mapping of ours, which the caller says is out of use.
        self.timeline.driver.call(|device| unsafe { device.unmap(place.address, bytes) })?;
        self.store.lock().table.remove_old_mapping(page, place);
        Ok(())
    }

    fn tidy(&self, obstacle: &mut Option<Fence>) -> Result<bool> {
        let closed = {
            let mut store = self.store.lock();
            let closed = store.close_old_mappings();
            store.reaper.tidying = !closed.is_empty();
            closed
        };
        for (page, place) in closed {
            if !self.is_idle(obstacle)? {
                return Ok(false);
            }
            let (_mappings, start) = (self.mappings.read(), Instant::now());
            // SAFETY: the mapping was closed before the fence that has just passed, so all work that
            // was given its addresses has ended. Only this thread removes pages and closed mappings.
            unsafe { self.unmap(page, place) }?;
            self.store.lock().accounts.blocked_releases += u64::from(start.elapsed() >= BLOCKED_AFTER);
        }
        Ok(true)
    }
}
