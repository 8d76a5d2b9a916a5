//! Maps a claimed window with no lock held, and then commits it or gives it up.

use std::sync::Arc;

use clearway_driver::{ErrorKind, RawPage};
use clearway_heap::{Address, Part, Place, Source};

use super::plan_pages::Order;
use super::store::{Handle, Parked, Shown};
use super::supply::Outcome;
use super::{Memory, Request, Shard};
use crate::Result;
use crate::history::Action;
use crate::order::{Fence, LaneId};

/// The part of an order that the driver has carried out.
#[derive(Default)]
struct Progress {
    made: Vec<RawPage>,
    mapped_until: Address,
}

impl Memory {
    pub(super) fn map(&self, shard: &Arc<Shard>, request: Request, mut order: Order) -> Result<Outcome> {
        let mut progress = Progress::default();
        let made = self.make_pages(&order, &mut progress);
        let gaps = || order.claim.parts.iter().filter(|part| part.source == Source::Gap);
        let is_refused = made.as_ref().is_err_and(|error| error.kind == ErrorKind::OutOfMemory);
        let refused = is_refused.then(|| gaps().take(progress.made.len()).map(|part| part.bytes).sum());
        let mut result = made.and_then(|()| self.map_pages(&order, &mut progress));
        // A request that fails must not leave the device's free memory in our cache. Nor is there an address
        // at which a snapshot could show a page that was never mapped.
        let mapped = gaps().take_while(|part| part.address < progress.mapped_until).count();
        while let Some(&page) = progress.made[mapped..].last()
            // SAFETY: we have just made the page and never mapped it. It is dropped from the list.
            && self.timeline.driver.try_call(|device| unsafe { device.release_page(page) }).is_ok()
        {
            progress.made.pop();
        }
        let new =
            order.claim.parts.iter().filter(|part| matches!(part.source, Source::Gap | Source::Move(_)));
        for part in new.clone().filter(|_| result.is_ok()) {
            self.hooks.range(&self.notice(Action::SegmentMap, part.address, part.bytes, shard));
        }
        let mut store = self.store.lock();
        if result.is_err() {
            store.unannounced.extend(new.map(|part| part.address).filter(|&at| at < progress.mapped_until));
        }
        // A peer that arrived meanwhile was given access to every mapping but those of this claim.
        while result.is_ok() && store.peers.len() != order.peers.len() {
            order.peers = store.peer_ordinals();
            drop(store);
            result = self.grant(&order, |part| part.source != Source::Hole);
            store = self.store.lock();
        }

        let Order { mut claim, pages, claimed_bytes, new_bytes, .. } = order;
        store.claimed_bytes -= claimed_bytes;
        store.promised_bytes -= new_bytes;
        let mut local = shard.lock();
        let (mut fresh, stream) = (Vec::new(), local.stream());
        for (part, page) in
            claim.parts.iter_mut().filter(|part| part.source == Source::Gap).zip(progress.made)
        {
            let shown = Shown { address: part.address, stream };
            let page = store.add_page(Handle::Page(page), part.bytes, shard.index, request.class, shown);
            if part.address >= progress.mapped_until {
                // Its release was refused, and no mapping keeps other pages from its address.
                store.leaving.insert(page, false);
            }
            part.source = Source::Move(page);
            fresh.push(page);
        }
        let heap = &mut local.heaps[request.class as usize];
        let Err(error) = result else {
            for (part, page) in claim.parts.iter().filter_map(|part| Some((part, part.page()?))) {
                store.show(page, part.address, request.class, stream);
                store.note_arrival(shard.index, page, Place { space: claim.space, address: part.address });
                store.accounts.mappings_made += u64::from(part.source == Source::Move(page));
            }
            if let Some(directory) = &self.directory {
                directory.assign(claim.range(), shard, request.class);
            }
            store.table.finish(heap, claim);
            return Ok(Outcome::Supplied(store.place(&mut local, request)));
        };
        let returns = claim.parts.iter().filter(|part| matches!(part.source, Source::Return(_)));
        let returns: Vec<_> =
            returns.map(|part| Place { space: claim.space, address: part.address }).collect();
        store.table.abandon(heap, claim, progress.mapped_until);
        if !store.peers.is_empty() {
            // These may have missed a peer.
            returns.into_iter().for_each(|place| store.table.close_old_mapping(place));
        }
        let unused = Parked {
            pool: 0,
            origin: LaneId::NONE,
            fence: Arc::new(Fence::after(Vec::new())),
            doomed: false,
        };
        store.parked.extend(fresh.into_iter().map(|page| (page, unused.clone())));
        store
            .parked
            .extend(pages.into_iter().map(|(page, _, parked)| (page, Parked { doomed: false, ..parked })));
        refused.map(Outcome::Refused).ok_or_else(|| self.timeline.driver.error(error))
    }

    fn make_pages(&self, order: &Order, progress: &mut Progress) -> clearway_driver::Result<()> {
        for part in order.claim.parts.iter().filter(|part| part.source == Source::Gap) {
            progress.made.push(self.timeline.driver.try_call(|device| device.create_page(part.bytes))?);
        }
        Ok(())
    }

    fn map_pages(&self, order: &Order, progress: &mut Progress) -> clearway_driver::Result<()> {
        let (mut made, mut existing) = (progress.made.iter(), order.pages.iter());
        for part in &order.claim.parts {
            let page = match (part.source, part.page().and_then(|_| existing.next())) {
                (Source::Gap, _) => made.next(),
                (Source::Move(_), Some((_, Handle::Page(page), _))) => Some(page),
                _ => None,
            };
            if let Some(&page) = page {
                let driver = &self.timeline.driver;
                // SAFETY: the claim keeps the page alive and the range ours, and the plan found no
                // mapping in that part of our reservation.
                driver.try_call(|device| unsafe { device.map(part.address, part.bytes, page) })?;
                progress.mapped_until = part.range().end;
            }
        }
        self.grant(order, |part| matches!(part.source, Source::Gap | Source::Move(_)))
    }

    /// Gives the device and its peers access to the chosen parts, with one call for each run of them.
    fn grant(&self, order: &Order, chosen: impl Fn(&Part) -> bool) -> clearway_driver::Result<()> {
        for run in order.claim.parts.split(|part| !chosen(part)).filter(|run| !run.is_empty()) {
            let (address, bytes) = (run[0].address, run.iter().map(|part| part.bytes).sum());
            let driver = &self.timeline.driver;
            // SAFETY: these are whole mappings of the claim, which the reaper leaves alone.
            driver.try_call(|device| unsafe { device.set_access(address, bytes, &order.peers) })?;
        }
        Ok(())
    }
}
