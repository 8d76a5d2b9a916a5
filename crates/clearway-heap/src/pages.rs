//! Which page stands behind which addresses.
//!
//! Each heap has a *space*: its reserved addresses and the mappings in them. A page has at most one
//! *home*, the place where a heap uses it. When it leaves, the mapping stays as an *old mapping*,
//! which no heap hands out and to which the page can return without a driver call. A plain driver
//! allocation is a page whose address is fixed, in a space with no reservations, and leaves none.

use std::collections::BTreeMap;

use slab::Slab;

use crate::check::ensure;
use crate::{Address, Heap, Offer, Range};

/// Names a page until it is removed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PageId(usize);

/// Names the addresses of one heap.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SpaceId(usize);

/// Where a page is mapped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Place {
    /// Whose addresses.
    pub space: SpaceId,
    /// The first address.
    pub address: Address,
}

#[derive(Debug)]
struct Page<P> {
    bytes: u64,
    home: Option<Place>,
    old: Vec<Place>,
    payload: P,
}

/// Addresses that are neither in the heap nor available for a new mapping.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Unused {
    pub bytes: u64,
    /// The page that may return here. `None` for a claim, and for a mapping that cannot be used.
    pub page: Option<PageId>,
}

#[derive(Debug, Default)]
pub(crate) struct Space {
    /// In address order.
    pub reservations: Vec<Range>,
    pub homes: BTreeMap<Address, Offer>,
    pub unused: BTreeMap<Address, Unused>,
}

/// The pages of one device, each with a `P` for the table's owner, and the spaces of its heaps.
#[derive(Debug)]
pub struct PageTable<P> {
    pages: Slab<Page<P>>,
    spaces: Vec<Space>,
    old_mappings: usize,
}

impl<P> Default for PageTable<P> {
    fn default() -> Self {
        Self { pages: Slab::new(), spaces: Vec::new(), old_mappings: 0 }
    }
}

impl<P> PageTable<P> {
    /// Adds a space with no addresses.
    pub fn add_space(&mut self) -> SpaceId {
        self.spaces.push(Space::default());
        SpaceId(self.spaces.len() - 1)
    }

    /// Lets a space map pages in `range`, which touches none of its other ranges.
    pub fn add_addresses(&mut self, space: SpaceId, range: Range) {
        let reservations = &mut self.space_mut(space).reservations;
        reservations.insert(reservations.partition_point(|other| other.start < range.start), range);
    }

    /// Takes back, from every space, the ranges in which nothing is mapped or claimed.
    pub fn remove_unused_addresses(&mut self) -> Vec<Range> {
        let mut removed = Vec::new();
        for Space { reservations, homes, unused } in &mut self.spaces {
            let is_unused = |range: &mut Range| {
                homes.range(range.clone()).next().is_none() && unused.range(range.clone()).next().is_none()
            };
            removed.extend(reservations.extract_if(.., is_unused));
        }
        removed
    }

    /// How many addresses a space has.
    pub fn address_bytes(&self, space: SpaceId) -> u64 {
        self.space(space).reservations.iter().map(|range| range.end - range.start).sum()
    }

    pub(crate) fn space(&self, space: SpaceId) -> &Space {
        &self.spaces[space.0]
    }

    pub(crate) fn space_mut(&mut self, space: SpaceId) -> &mut Space {
        &mut self.spaces[space.0]
    }

    /// Adds a page that is mapped nowhere.
    pub fn insert(&mut self, bytes: u64, payload: P) -> PageId {
        PageId(self.pages.insert(Page { bytes, home: None, old: Vec::new(), payload }))
    }

    /// Removes a page that is mapped nowhere.
    pub fn remove(&mut self, page: PageId) -> P {
        let page = self.pages.remove(page.0);
        debug_assert!(page.home.is_none() && page.old.is_empty());
        page.payload
    }

    /// Every page.
    pub fn pages(&self) -> impl Iterator<Item = PageId> {
        self.pages.iter().map(|(id, _)| PageId(id))
    }

    /// A page's length.
    pub fn bytes(&self, page: PageId) -> u64 {
        self.pages[page.0].bytes
    }

    /// What the owner keeps with a page.
    pub fn payload(&self, page: PageId) -> &P {
        &self.pages[page.0].payload
    }

    /// What the owner keeps with a page.
    pub fn payload_mut(&mut self, page: PageId) -> &mut P {
        &mut self.pages[page.0].payload
    }

    /// Where a heap uses the page, if it still exists.
    pub fn home(&self, page: PageId) -> Option<Place> {
        self.pages.get(page.0)?.home
    }

    /// Where else the page is mapped.
    pub fn old_places(&self, page: PageId) -> &[Place] {
        &self.pages[page.0].old
    }

    /// Whether `place` is an old mapping to which the page may return.
    pub fn can_return(&self, page: PageId, place: Place) -> bool {
        self.space(place.space).unused.get(&place.address).is_some_and(|old| old.page == Some(page))
    }

    /// How many old mappings all pages have.
    pub fn old_mappings(&self) -> usize {
        self.old_mappings
    }

    /// The pages that are at home in `space` and lie wholly within `range`.
    pub fn pages_within(&self, space: SpaceId, range: Range) -> impl Iterator<Item = Offer> {
        let homes = self.space(space).homes.range(range.clone());
        homes.filter(move |(address, offer)| *address + offer.bytes <= range.end).map(|(_, offer)| *offer)
    }

    /// The pages that are at home in `space` and overlap `range`, each with its address.
    pub fn pages_under(&self, space: SpaceId, range: Range) -> impl Iterator<Item = (Address, Offer)> {
        let homes = &self.space(space).homes;
        let first = homes.range(..=range.start).next_back().map_or(range.start, |(&address, _)| address);
        let under = homes.range(first..range.end).map(|(&address, &offer)| (address, offer));
        under.filter(move |(address, offer)| range.start < address + offer.bytes)
    }

    /// The pages of a heap that no block touches. None is shorter than `granule`.
    pub fn idle_pages<T: Copy + Default>(
        &self,
        space: SpaceId,
        heap: &Heap<T>,
        granule: u64,
    ) -> impl Iterator<Item = Offer> {
        heap.holes(granule).flat_map(move |hole| self.pages_within(space, hole))
    }

    /// Makes `place` the home of a page that has none. The caller adds the range to the heap.
    pub fn settle(&mut self, page: PageId, place: Place) {
        let record = &mut self.pages[page.0];
        debug_assert!(record.home.is_none());
        record.home = Some(place);
        self.spaces[place.space.0].homes.insert(place.address, Offer { page, bytes: record.bytes });
    }

    /// Takes idle pages, all at home in the heap's space, out of the heap.
    pub fn evict<T: Copy + Default>(&mut self, heap: &mut Heap<T>, pages: impl IntoIterator<Item = PageId>) {
        let mut ranges = Vec::new();
        for page in pages {
            let Some(place) = self.leave_home(page) else { continue };
            ranges.push(place.address..place.address + self.bytes(page));
        }
        // Handing out addresses whose page has left would corrupt the user's data.
        assert!(heap.take(&mut ranges), "a page that was offered as idle is in use");
    }

    /// Turns a page's home into an old mapping, whatever the heap has there.
    pub fn leave_home(&mut self, page: PageId) -> Option<Place> {
        let place = self.pages[page.0].home.take()?;
        let space = self.space_mut(place.space);
        space.homes.remove(&place.address);
        if !space.reservations.is_empty() {
            self.add_old_mapping(page, place, true);
        }
        Some(place)
    }

    /// Notes a mapping that is not in use, and whether the page may return to it.
    pub(crate) fn add_old_mapping(&mut self, page: PageId, place: Place, usable: bool) {
        let record = &mut self.pages[page.0];
        record.old.push(place);
        let unused = Unused { bytes: record.bytes, page: usable.then_some(page) };
        self.spaces[place.space.0].unused.insert(place.address, unused);
        self.old_mappings += 1;
    }

    /// Keeps the page from returning to one of its old mappings, which is about to be unmapped.
    pub fn close_old_mapping(&mut self, place: Place) {
        if let Some(unused) = self.space_mut(place.space).unused.get_mut(&place.address) {
            unused.page = None;
        }
    }

    /// Forgets an old mapping, which frees its addresses for another.
    pub fn remove_old_mapping(&mut self, page: PageId, place: Place) {
        self.pages[page.0].old.retain(|old| *old != place);
        self.space_mut(place.space).unused.remove(&place.address);
        self.old_mappings -= 1;
    }

    /// Names the first way in which a heap and its space disagree.
    pub fn check<T: Copy + Default>(&self, id: SpaceId, heap: &Heap<T>) -> Result<(), String> {
        heap.check()?;
        let space = self.space(id);
        let mut backed: Vec<Range> = Vec::new();
        for (&address, offer) in &space.homes {
            let place = Place { space: id, address };
            ensure!(self.home(offer.page) == Some(place), "the page at {address:#x} has another home");
            match backed.last_mut() {
                Some(run) if run.end == address => run.end += offer.bytes,
                Some(run) if run.end > address => return Err(format!("two pages overlap at {address:#x}")),
                _ => backed.push(address..address + offer.bytes),
            }
        }
        let mut taken = Vec::new();
        for span in heap.spans() {
            let run = backed.get(backed.partition_point(|run| run.end <= span.range.start));
            ensure!(
                run.is_some_and(|run| run.start <= span.range.start && span.range.end <= run.end),
                "the span {:#x?} is not backed by pages",
                span.range
            );
            taken.push(span.range);
        }
        for (&address, unused) in &space.unused {
            let place = Place { space: id, address };
            ensure!(
                unused.page.is_none_or(|page| self.old_places(page).contains(&place)),
                "the page of the old mapping at {address:#x} does not know it"
            );
            taken.push(address..address + unused.bytes);
        }
        taken.sort_unstable_by_key(|range| range.start);
        match taken.windows(2).find(|pair| pair[0].end > pair[1].start) {
            Some(pair) => Err(format!("{:#x?} overlaps {:#x?}", pair[0], pair[1])),
            None => Ok(()),
        }
    }
}
