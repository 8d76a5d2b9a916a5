//! A cache miss: carries out each planned step with no lock held, and commits the result.

use std::sync::Arc;
use std::time::Instant;

use clearway_driver::{ErrorKind, RawPage};
use clearway_heap::{Address, Part, Place, Source};

use super::plan::{Attempt, Order, Shortage, Step};
use super::shard::Placed;
use super::store::{Handle, Parked};
use super::{Backing, Memory, Request, Shard};
use crate::order::{Fence, LaneId};
use crate::sync::Backoff;
use crate::{Error, OutOfMemory, Result};

/// How a step that calls the driver ended, if not in an error.
enum Outcome {
    /// The heap now has the memory. The block is placed unless another pass is needed.
    Supplied(Option<Placed>),
    /// The driver ran out, and can give at most this much.
    Refused(u64),
}

/// The part of an order that the driver has carried out.
#[derive(Default)]
struct Progress {
    made: Vec<RawPage>,
    mapped_until: Address,
}

impl Memory {
    pub(super) fn supply(self: &Arc<Self>, shard: &Arc<Shard>, request: Request) -> Result<Placed> {
        self.timeline.driver.check()?;
        self.collect()?;
        let mut attempt = Attempt::default();
        let mut waiting: Option<(Instant, Backoff)> = None;
        let mut second_chances = 2;
        loop {
            let outcome = match self.plan(shard, request, &mut attempt) {
                Step::Done(placed) => return Ok(placed),
                Step::Poll(fences) => {
                    let peers = self.store.lock().peers.clone();
                    fences.iter().try_for_each(|fence| fence.poll(&self.timeline, &peers).map(drop))?;
                    continue;
                }
                Step::AskDriver => Outcome::Refused(u64::MAX),
                Step::ReserveAddresses(bytes) => self.reserve_addresses(shard, request, bytes)?,
                Step::Map(order) => self.map(shard, request, order)?,
                Step::AllocateSegment(bytes) => self.allocate_segment(shard, request, bytes)?,
                Step::Short(shortage) => {
                    let waited = waiting.as_ref().map(|(since, _)| since.elapsed()).unwrap_or_default();
                    let free = self.driver_room()?;
                    let gained =
                        attempt.driver_room.is_some_and(|room| free >= room.saturating_add(self.granule));
                    if shortage.worth_waiting && waited < self.oom_wait {
                        let first = || {
                            self.store.lock().accounts.waits += 1;
                            (Instant::now(), Backoff::new())
                        };
                        waiting.get_or_insert_with(first).1.sleep();
                        self.collect()?;
                    } else if gained && second_chances > 0 {
                        // Another thread's attempt, or a release, held this memory a moment ago.
                        second_chances -= 1;
                    } else {
                        return Err(self.out_of_memory(request, shortage, waited)?);
                    }
                    (attempt.driver_room, attempt.looked) = (Some(self.driver_room()?), false);
                    continue;
                }
            };
            match outcome {
                Outcome::Supplied(Some(placed)) => return Ok(placed),
                Outcome::Supplied(None) => {}
                Outcome::Refused(most) => {
                    attempt.driver_room = Some(self.driver_room()?.min(most));
                    attempt.looked &= most == u64::MAX;
                }
            }
        }
    }

    /// What the driver says is free. It has no such figure for pinned memory.
    fn driver_room(&self) -> Result<u64> {
        if self.backing == Backing::Pinned {
            return Ok(u64::MAX);
        }
        Ok(self.timeline.driver.call(|device| device.memory_info())?.free_bytes)
    }

    fn out_of_memory(
        &self,
        request: Request,
        shortage: Shortage,
        waited: std::time::Duration,
    ) -> Result<Error> {
        self.store.lock().accounts.out_of_memory_errors += 1;
        let driver = &self.timeline.driver;
        if self.backing == Backing::Pinned {
            return Ok(Error::System(format!(
                "{} cannot pin {} of host memory: copy in smaller pieces, or free host memory",
                driver.name,
                crate::units::Bytes(request.requested)
            )));
        }
        let info = driver.call(|device| device.memory_info())?;
        Ok(Error::OutOfMemory(Box::new(OutOfMemory {
            device: driver.name.clone(),
            requested_bytes: request.requested,
            free_bytes: info.free_bytes,
            total_bytes: info.total_bytes,
            allocated_bytes: shortage.allocated_bytes,
            cached_bytes: shortage.cached_bytes,
            largest_piece_bytes: shortage.largest_piece_bytes,
            pending_bytes: shortage.pending_bytes,
            limit_bytes: shortage.limit,
            waited,
        })))
    }

    fn reserve_addresses(&self, shard: &Shard, request: Request, bytes: u64) -> Result<Outcome> {
        // The last granule stays unused, so that no block or driver call spans two reservations.
        let start = self.timeline.driver.call(|device| device.reserve_addresses(bytes + self.granule))?;
        let mut store = self.store.lock();
        let space = store.tenants[shard.index].spaces[request.class as usize];
        store.table.add_addresses(space, start..start + bytes);
        store.reservations.push(start..start + bytes + self.granule);
        Ok(Outcome::Supplied(None))
    }

    fn allocate_segment(&self, shard: &Arc<Shard>, request: Request, bytes: u64) -> Result<Outcome> {
        let driver = &self.timeline.driver;
        let made = driver.try_call(|device| match self.backing {
            Backing::Pinned => device.allocate_pinned(bytes),
            Backing::Pages | Backing::Segments => device.allocate(bytes),
        });
        let store = &mut *self.store.lock();
        store.promised_bytes -= bytes;
        match made {
            Ok(address) => {
                let page = store.add_page(Handle::Segment(address), bytes, request.class);
                let mut local = shard.lock();
                self.add_segment(store, shard, &mut local, request.class, page);
                Ok(Outcome::Supplied(local.place(request)))
            }
            Err(error) if error.kind == ErrorKind::OutOfMemory => {
                // Ask next for the least that will do, and after that for nothing.
                let least = request.bytes.next_multiple_of(self.granule);
                Ok(Outcome::Refused(least.min(bytes - self.granule)))
            }
            Err(error) => Err(driver.error(error)),
        }
    }

    fn map(&self, shard: &Arc<Shard>, request: Request, mut order: Order) -> Result<Outcome> {
        let mut progress = Progress::default();
        let made = self.make_pages(&order, &mut progress);
        let refused = made.as_ref().is_err_and(|error| error.kind == ErrorKind::OutOfMemory).then(|| {
            let gaps = order.claim.parts.iter().filter(|part| part.source == Source::Gap);
            gaps.take(progress.made.len()).map(|part| part.bytes).sum()
        });
        if made.is_err() {
            // A request that fails must not leave the device's free memory in our cache.
            while let Some(&page) = progress.made.last()
                // SAFETY: we have just made the page and never mapped it. It is dropped from the list.
                && self.timeline.driver.try_call(|device| unsafe { device.release_page(page) }).is_ok()
            {
                progress.made.pop();
            }
        }
        let mut result = made.and_then(|()| self.map_pages(&order, &mut progress));
        let mut store = self.store.lock();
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
        let mut fresh = Vec::new();
        for (part, page) in
            claim.parts.iter_mut().filter(|part| part.source == Source::Gap).zip(progress.made)
        {
            fresh.push(store.add_page(Handle::Page(page), part.bytes, request.class));
            part.source = Source::Move(fresh[fresh.len() - 1]);
        }
        let mut local = shard.lock();
        let heap = &mut local.heaps[request.class as usize];
        let Err(error) = result else {
            pages.iter().for_each(|(page, ..)| store.reclassify(*page, request.class));
            if let Some(directory) = &self.directory {
                directory.assign(claim.range(), shard, request.class);
            }
            store.table.finish(heap, claim);
            return Ok(Outcome::Supplied(local.place(request)));
        };
        let returns = claim.parts.iter().filter(|part| matches!(part.source, Source::Return(_)));
        let returns: Vec<_> =
            returns.map(|part| Place { space: claim.space, address: part.address }).collect();
        store.table.abandon(heap, claim, progress.mapped_until);
        if !store.peers.is_empty() {
            // These may have missed a peer.
            returns.into_iter().for_each(|place| store.table.close_old_mapping(place));
        }
        let unused =
            Parked { origin: LaneId::NONE, fence: Arc::new(Fence::after(Vec::new())), doomed: false };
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
