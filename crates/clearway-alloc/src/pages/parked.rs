//! Pages that are in no heap. Those that left one together wait as a batch, behind one fence.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use clearway_heap::Address;
use clearway_queue::{Fence, QueueId};

use super::{Area, Page, PageId, Pages, SpaceId, State};
use crate::Pool;

/// The caches among which a page may move: those of one pool, in one memory mode.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Group {
    pub pool: u64,
    pub is_mapped: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct BatchId {
    /// `None` if its pages can only be released.
    pub group: Option<Group>,
    /// Counts the batches in the order of their making.
    pub serial: u64,
}

/// The terms on which pages are parked.
#[derive(Debug, Clone)]
pub(crate) struct Parking {
    /// The stream that they came from.
    pub origin: QueueId,
    pub fence: Arc<Fence>,
    /// Whether the reaper is to release them.
    pub is_to_release: bool,
    /// Whether the device was full when they were parked, so that their own heap takes back only what it needs.
    pub is_contested: bool,
    /// Whether any heap may have them again.
    pub is_reusable: bool,
}

impl Parking {
    pub(crate) fn is_from(&self, queue: QueueId) -> bool {
        self.origin == queue && queue != QueueId::NONE
    }
}

#[derive(Debug)]
pub(crate) struct Batch {
    pub parking: Parking,
    pub pool: Arc<Pool>,
    /// Whether its pages go back through the driver's free.
    pub is_plain: bool,
    /// Its own serial, or that of an earlier batch whose release was refused.
    since: u64,
    bytes: u64,
    by_size: BTreeSet<(u64, PageId)>,
    /// Where in heaps' addresses its pages are still mapped, and so can return with no driver call.
    by_place: BTreeMap<(SpaceId, Address), PageId>,
}

impl Batch {
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Its pages of these sizes, each after its size, from the smallest up.
    pub(crate) fn sized(&self, sizes: RangeInclusive<u64>) -> impl DoubleEndedIterator<Item = (u64, PageId)> {
        self.by_size.range((*sizes.start(), PageId(0))..=(*sizes.end(), PageId(usize::MAX))).copied()
    }

    /// In address order, its pages that are still mapped in a space.
    pub(crate) fn placed(&self, space: SpaceId) -> impl Iterator<Item = (Address, PageId)> {
        self.by_place.range((space, 0)..=(space, Address::MAX)).map(|(&(_, at), &page)| (at, page))
    }

    pub(super) fn forget_place(&mut self, space: SpaceId, address: Address) {
        self.by_place.remove(&(space, address));
    }

    pub(crate) fn is_of_a_graph(&self) -> bool {
        self.is_plain && self.pool.is_for_graphs()
    }

    /// Whether its pages may go back to the driver now.
    pub(crate) fn is_due(&self) -> bool {
        let Parking { fence, is_to_release, .. } = &self.parking;
        *is_to_release && (fence.known_passed() || self.is_plain && fence.known_streams_passed())
    }
}

impl Pages {
    pub(crate) fn batches(&self) -> impl Iterator<Item = (BatchId, &Batch)> {
        self.batches.iter().map(|(&id, batch)| (id, batch))
    }

    pub(crate) fn batches_of(&self, group: Group) -> impl Iterator<Item = &Batch> {
        let id = |serial| BatchId { group: Some(group), serial };
        self.batches.range(id(0)..=id(u64::MAX)).map(|(_, batch)| batch)
    }

    /// The serial of the latest batch.
    pub(crate) fn batches_made(&self) -> u64 {
        self.batches_made
    }

    fn places(&self, page: &Page) -> Vec<(SpaceId, Address)> {
        let place = |&at: &Address| Some((self.mappings_of(&page.pool).get(at)?.space?, at));
        page.addresses.iter().filter_map(place).filter(|(space, _)| space.area != Area::Windows).collect()
    }

    /// Parks pages of one pool that the caller has claimed, or has just taken out of a heap.
    pub(crate) fn park(&mut self, pages: impl IntoIterator<Item = PageId>, parking: &Parking) {
        self.park_for(pages, parking, None);
    }

    fn park_for(&mut self, pages: impl IntoIterator<Item = PageId>, parking: &Parking, since: Option<u64>) {
        self.batches_made += 1;
        for id in pages {
            let (page, places) = (&self.all[id.0], self.places(&self[id]));
            let group = Group { pool: page.pool.id, is_mapped: page.is_mapped() };
            let group =
                Some(group).filter(|_| parking.is_reusable && page.pool.caches() && !page.is_exported);
            let batch_id = BatchId { group, serial: self.batches_made };
            let batch = self.batches.entry(batch_id).or_insert_with(|| Batch {
                parking: parking.clone(),
                pool: page.pool.clone(),
                is_plain: page.is_plain(),
                since: since.unwrap_or(batch_id.serial),
                bytes: 0,
                by_size: BTreeSet::new(),
                by_place: BTreeMap::new(),
            });
            batch.is_plain &= page.is_plain();
            batch.bytes += page.bytes;
            batch.by_size.insert((page.bytes, id));
            batch.by_place.extend(places.into_iter().map(|place| (place, id)));
            self.bytes_to_release += if parking.is_to_release { page.bytes } else { 0 };
            self.set_state(id, State::Parked(batch_id));
        }
    }

    /// Whether a parked page can return to an address that [`Batch::placed`] gave.
    pub(crate) fn can_return(&self, id: PageId, address: Address) -> bool {
        matches!(self[id].state, State::Parked(_)) && !self.mappings.is_closed(address)
    }

    /// Takes a parked page for a heap. It returns the terms on which to park it again, should that fail.
    pub(crate) fn claim(&mut self, id: PageId) -> Parking {
        let State::Parked(batch_id) = self[id].state else { unreachable!("only a parked page is claimed") };
        let (bytes, places) = (self[id].bytes, self.places(&self[id]));
        let batch = self.batches.get_mut(&batch_id).expect("a parked page has its batch");
        let parking = batch.parking.clone();
        batch.bytes -= bytes;
        batch.by_size.remove(&(bytes, id));
        places.iter().for_each(|place| _ = batch.by_place.remove(place));
        if batch.bytes == 0 {
            self.batches.remove(&batch_id);
        }
        self.bytes_to_release -= if parking.is_to_release { bytes } else { 0 };
        self.set_state(id, State::Claimed);
        parking
    }

    /// Hands the chosen batches to the reaper, or takes them back.
    pub(crate) fn set_to_release(&mut self, is_to_release: bool, chosen: impl Fn(BatchId, &Batch) -> bool) {
        self.bytes_to_release = 0;
        for (&id, batch) in &mut self.batches {
            if chosen(id, batch) {
                batch.parking.is_to_release = is_to_release;
            }
            self.bytes_to_release += if batch.parking.is_to_release { batch.bytes } else { 0 };
        }
    }

    /// Takes, for the reaper, the pages of each batch that is due.
    pub(crate) fn begin_release(&mut self, is_due: impl Fn(&Batch) -> bool) -> Vec<(Parking, Vec<PageId>)> {
        let due: Vec<_> = self.batches.extract_if(.., |_, batch| is_due(batch)).collect();
        self.releasing_from = due.iter().map(|(_, batch)| batch.since).min();
        let begin = |(_, batch): (BatchId, Batch)| {
            let pages: Vec<_> = batch.by_size.into_iter().map(|(_, page)| page).collect();
            pages.iter().for_each(|&page| self.set_state(page, State::Releasing));
            self.bytes_to_release -= batch.bytes;
            (batch.parking, pages)
        };
        due.into_iter().map(begin).collect()
    }

    /// Parks again, in the place of their batches, those of them that the driver has not taken.
    pub(crate) fn end_release(&mut self, batches: Vec<(Parking, Vec<PageId>)>) {
        let serial = self.releasing_from.take();
        for (parking, mut pages) in batches {
            // Another page may have the id of one that has gone, but only the reaper's are in this state.
            pages.retain(|id| self.all.get(id.0).is_some_and(|page| page.state == State::Releasing));
            self.park_for(pages, &parking, serial);
        }
    }

    /// Whether the reaper has yet to release a page of the batches up to this serial.
    pub(crate) fn has_unreleased(&self, serial: u64) -> bool {
        self.releasing_from.is_some_and(|oldest| oldest <= serial)
            || self.batches.values().any(|batch| batch.parking.is_to_release && batch.since <= serial)
    }

    /// The fences of the chosen batches that have not been seen to pass.
    pub(crate) fn open_fences(&self, chosen: impl Fn(&Batch) -> bool) -> Vec<Arc<Fence>> {
        let open = self.batches.values().filter(|batch| !batch.parking.fence.known_passed() && chosen(batch));
        open.map(|batch| batch.parking.fence.clone()).collect()
    }
}
