//! Letting another device reach this one's memory.

use std::sync::Arc;
use std::time::Duration;

use clearway_heap::Range;

use super::Memory;
use super::store::{Handle, Store};
use crate::check::Call;
use crate::order::Timeline;
use crate::{Error, Result};

impl Store {
    pub(super) fn peer_ordinals(&self) -> Vec<usize> {
        self.peers.iter().map(|peer| peer.driver.info().ordinal).collect()
    }

    /// Every run of adjacent mappings that no thread has claimed.
    fn mapped_runs(&self) -> Vec<Range> {
        let mut runs = Vec::new();
        for page in
            self.table.pages().filter(|&page| matches!(self.table.payload(page).handle, Handle::Page(_)))
        {
            let places = self.table.home(page).into_iter().chain(self.table.old_places(page).iter().copied());
            runs.extend(places.map(|place| place.address..place.address + self.table.bytes(page)));
        }
        runs.sort_unstable_by_key(|run| run.start);
        runs.dedup_by(|next, run| {
            let adjacent = run.end == next.start;
            if adjacent {
                run.end = next.end;
            }
            adjacent
        });
        runs
    }
}

impl Memory {
    /// Gives `peer` access to all present and future memory. From here on its work counts in fences.
    #[track_caller]
    pub(crate) fn admit_peer(&self, peer: &Arc<Timeline>, timeout: Option<Duration>) -> Result<()> {
        let (driver, ordinal) = (&self.timeline.driver, peer.driver.info().ordinal);
        if self.store.lock().granted.contains(&ordinal) {
            return Ok(());
        }
        let owner = driver.info().ordinal;
        if !peer.driver.call(|device| device.can_access_peer(owner))? {
            return Err(Error::Unsupported(format!(
                "{} cannot reach the memory of {} directly: copy between them instead",
                peer.driver.name, driver.name
            )));
        }
        let _mappings =
            driver.await_lock(&self.mappings, Call::here("enable_peer_access"), timeout, "a release")?;
        let (peers, runs) = {
            let mut store = self.store.lock();
            if !store.peer_ordinals().contains(&ordinal) {
                store.peers.push(peer.clone());
            }
            (store.peer_ordinals(), [store.mapped_runs(), store.imports.clone()].concat())
        };
        peer.driver.call(|device| device.enable_peer_access(owner))?;
        for run in runs {
            // SAFETY: these are whole mappings of ours. Only the reaper unmaps, and `mappings` keeps it out.
            driver.call(|device| unsafe { device.set_access(run.start, run.end - run.start, &peers) })?;
        }
        self.store.lock().granted.push(ordinal);
        Ok(())
    }
}
