//! A device's pages, each in one state. A plain allocation, or segment, is a page whose address is fixed.
//!
//! ```text
//! new ──> Claimed ──> InHeap ──> Parked ──> Releasing ──> gone
//!            ^──────────────────────┘
//! ```
//!
//! The transitions here keep the counters, and tell the observer.

mod mappings;
mod parked;

use std::collections::BTreeMap;
use std::ops::Index;
use std::sync::Arc;

use clearway_driver::RawPage;
use clearway_heap::{Address, Range};
use clearway_queue::Fence;
pub(crate) use mappings::{Area, Mapping, Mappings, SpaceId};
pub(crate) use parked::{Batch, BatchId, Group, Parking};
use slab::Slab;
use smallvec::SmallVec;

use crate::observe::{Accounts, Reporter};
use crate::pool::CustomSource;
use crate::{Action, Class, Notice, PageChange, Pool};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PageId(usize);

/// The driver's name for a page.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Handle {
    Page(RawPage),
    Segment(Address),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum State {
    /// One thread has it, and is putting it in a heap.
    Claimed,
    /// At its home. A freed block is reused there at once, since the stream orders its uses.
    InHeap,
    /// Behind a fence that was made after it left its heap. The stream that it came from may take it back at
    /// any time. Any other stream, and the reaper, must see the fence pass.
    Parked(BatchId),
    /// The reaper is giving it back.
    Releasing,
}

/// Where a page is, or last was, in a heap. Snapshots and the history show it there.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Home {
    pub address: Address,
    /// The vendor's handle.
    pub stream: u64,
}

#[derive(Debug)]
pub(crate) struct Page {
    pub handle: Handle,
    pub bytes: u64,
    /// Counts the device's pages in the order of their making.
    pub serial: u64,
    pub pool: Arc<Pool>,
    _source: Option<CustomSource>,
    /// Whether another process may have it mapped, so that it never changes heaps.
    pub is_exported: bool,
    /// That of its latest heap.
    pub class: Class,
    pub home: Option<Home>,
    pub state: State,
    /// Every address at which it can be reached.
    pub addresses: SmallVec<[Address; 2]>,
}

impl Page {
    pub(crate) fn is_mapped(&self) -> bool {
        matches!(self.handle, Handle::Page(_))
    }

    /// Whether it goes back through the driver's free, which waits for every stream of the device.
    pub(crate) fn is_plain(&self) -> bool {
        !self.is_mapped() && !self.pool.has_source()
    }

    /// What to say when it arrives at an address, or leaves it.
    pub(crate) fn action(&self, arrives: bool) -> Action {
        match (self.is_mapped(), arrives) {
            (true, true) => Action::SegmentMap,
            (true, false) => Action::SegmentUnmap,
            (false, true) => Action::SegmentAlloc,
            (false, false) => Action::SegmentFree,
        }
    }
}

/// Others read its pages, and only it changes them.
#[derive(Debug)]
pub(crate) struct Pages {
    all: Slab<Page>,
    mappings: Mappings,
    /// Those of each pool that has a source, which may carve its segments from a block of ours.
    sourced: BTreeMap<u64, Mappings>,
    batches: BTreeMap<BatchId, Batch>,
    pages_made: u64,
    batches_made: u64,
    /// How many have a home.
    homes: usize,
    has_exports: bool,
    claimed_bytes: u64,
    bytes_to_release: u64,
    releasing_bytes: u64,
    /// The serial of the oldest batch that the reaper has in hand.
    releasing_from: Option<u64>,
    released_bytes: u64,
    pub accounts: Accounts,
    reporter: Reporter,
}

impl Index<PageId> for Pages {
    type Output = Page;

    fn index(&self, id: PageId) -> &Page {
        &self.all[id.0]
    }
}

impl Pages {
    pub(crate) fn new(reporter: Reporter) -> Self {
        let (all, mappings, sourced, batches, accounts) = Default::default();
        Self {
            all,
            mappings,
            sourced,
            batches,
            pages_made: 0,
            batches_made: 0,
            homes: 0,
            has_exports: false,
            claimed_bytes: 0,
            bytes_to_release: 0,
            releasing_bytes: 0,
            releasing_from: None,
            released_bytes: 0,
            accounts,
            reporter,
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (PageId, &Page)> {
        self.all.iter().map(|(id, page)| (PageId(id), page))
    }

    /// Those of the memory that the driver has given us.
    pub(crate) fn mappings(&self) -> &Mappings {
        &self.mappings
    }

    /// Those among which a pool's are.
    pub(crate) fn mappings_of(&self, pool: &Pool) -> &Mappings {
        self.sourced.get(&pool.id).unwrap_or(&self.mappings)
    }

    fn mapping_count(&self) -> usize {
        self.sourced.values().map(Mappings::len).sum::<usize>() + self.mappings.len()
    }

    pub(crate) fn reserved_bytes(&self) -> u64 {
        self.accounts.reserved_bytes.all.current
    }

    /// What threads have taken, to put it in a heap or to release it.
    pub(crate) fn moving_bytes(&self) -> u64 {
        self.claimed_bytes + self.releasing_bytes
    }

    /// What the reaper is releasing, or will once its fences have passed.
    pub(crate) fn unreleased_bytes(&self) -> u64 {
        self.bytes_to_release + self.releasing_bytes
    }

    /// All that has gone back to the driver.
    pub(crate) fn released_bytes(&self) -> u64 {
        self.released_bytes
    }

    /// The mappings that are no page's home.
    pub(crate) fn old_mappings(&self) -> usize {
        self.mapping_count() - self.homes
    }

    fn set_state(&mut self, id: PageId, state: State) {
        let page = &mut self.all[id.0];
        for (state, sign) in [(std::mem::replace(&mut page.state, state), -1), (state, 1)] {
            let counter = match state {
                State::Claimed => &mut self.claimed_bytes,
                State::Releasing => &mut self.releasing_bytes,
                State::InHeap | State::Parked(_) => continue,
            };
            *counter = counter.wrapping_add_signed(sign * page.bytes as i64);
        }
    }

    /// Counts a page that the driver has just made. The caller has claimed it.
    pub(crate) fn insert(&mut self, handle: Handle, bytes: u64, pool: &Arc<Pool>, class: Class) -> PageId {
        self.accounts.change_pages(pool.label, class, 1, bytes);
        self.claimed_bytes += bytes;
        self.pages_made += 1;
        PageId(self.all.insert(Page {
            handle,
            bytes,
            serial: self.pages_made - 1,
            pool: pool.clone(),
            _source: pool.source(),
            is_exported: false,
            class,
            home: None,
            state: State::Claimed,
            addresses: SmallVec::new(),
        }))
    }

    /// Notes one more address of a page.
    pub(crate) fn add_mapping(&mut self, address: Address, mapping: Mapping) {
        // A segment's addresses are free before the reaper is back from the driver to say so.
        while self.releasing_bytes > 0
            && let Some((stale, page)) = self.unreleased_segment_under(address..address + mapping.bytes)
        {
            self.remove_mapping(page, stale);
        }
        let page = &mut self.all[mapping.page.0];
        page.addresses.push(address);
        self.accounts.mappings_made += u64::from(page.is_mapped());
        if let (Some(home), Some(SpaceId { area: Area::Windows, .. })) = (page.home, mapping.space) {
            let at = address..address + page.bytes;
            self.reporter.page(PageChange::Aliased { page: page.serial, home: home.address, at });
        }
        match page.pool.has_source() {
            true => self.sourced.entry(page.pool.id).or_default().insert(address, mapping),
            false => self.mappings.insert(address, mapping),
        }
    }

    fn unreleased_segment_under(&self, range: Range) -> Option<(Address, PageId)> {
        let last =
            self.sourced.values().chain([&self.mappings]).filter_map(|all| all.last_under(range.clone()));
        last.map(|(at, mapping)| (at, mapping.page))
            .find(|&(_, page)| self[page].state == State::Releasing && !self[page].is_mapped())
    }

    /// Notes that one of a page's addresses is gone.
    pub(crate) fn remove_mapping(&mut self, id: PageId, address: Address) -> Option<Mapping> {
        let page = &mut self.all[id.0];
        page.addresses.retain(|other| *other != address);
        let mapping = self.sourced.get_mut(&page.pool.id).unwrap_or(&mut self.mappings).remove(address)?;
        if self.sourced.get(&page.pool.id).is_some_and(|all| all.len() == 0) {
            self.sourced.remove(&page.pool.id);
        }
        if let (State::Parked(batch), Some(space)) = (page.state, mapping.space) {
            self.batches.entry(batch).and_modify(|batch| batch.forget_place(space, address));
        }
        if page.is_mapped() {
            self.reporter.page(PageChange::Unmapped { address });
        }
        if page.home.is_some_and(|home| home.address == address) {
            self.set_home(mapping.page, None);
        }
        Some(mapping)
    }

    /// Has the reaper unmap old mappings once `fence` has passed. No page returns to them.
    pub(crate) fn close_mappings(&mut self, addresses: Vec<Address>, fence: Arc<Fence>) {
        self.mappings.close(addresses, fence);
    }

    pub(crate) fn abandon_closed_mappings(&mut self) {
        self.mappings.abandon_closed();
    }

    /// What to say of a page at one of its addresses.
    pub(crate) fn notice(&self, id: PageId, address: Address, arrives: bool) -> Notice {
        let page = &self[id];
        let stream = page.home.map_or(0, |home| home.stream);
        self.reporter.notice(page.action(arrives), address..address + page.bytes, stream, page.pool.label)
    }

    fn set_home(&mut self, id: PageId, home: Option<Home>) {
        let earlier = self[id].home;
        if earlier != home {
            earlier.inspect(|earlier| self.reporter.event(|| self.notice(id, earlier.address, false)));
            self.all[id.0].home = home;
            home.inspect(|home| self.reporter.event(|| self.notice(id, home.address, true)));
            self.homes = self.homes + usize::from(home.is_some()) - usize::from(earlier.is_some());
        }
    }

    /// Puts a claimed page at one of its addresses, and returns the range that the caller adds to the heap.
    pub(crate) fn place(&mut self, id: PageId, home: Home, class: Class) -> Range {
        debug_assert_eq!(self[id].state, State::Claimed);
        let page = &mut self.all[id.0];
        self.accounts.move_page(std::mem::replace(&mut page.class, class), class, page.bytes);
        if let Some(from) = page.home.map(|earlier| earlier.address).filter(|&from| from != home.address) {
            let from = from..from + page.bytes;
            self.reporter.page(PageChange::Moved { page: page.serial, from, to: home.address });
        }
        self.set_home(id, Some(home));
        self.set_state(id, State::InHeap);
        home.address..home.address + self[id].bytes
    }

    pub(crate) fn note_export(&mut self, id: PageId) {
        (self.all[id.0].is_exported, self.has_exports) = (true, true);
    }

    /// Whether any page has ever been exported.
    pub(crate) fn has_exports(&self) -> bool {
        self.has_exports
    }

    /// Forgets a page that the driver has taken back. The caller drops it with no lock held.
    pub(crate) fn remove(&mut self, id: PageId) -> Page {
        while let Some(&address) = self[id].addresses.last() {
            self.remove_mapping(id, address);
        }
        let page = self.all.remove(id.0);
        debug_assert_eq!(page.state, State::Releasing);
        self.releasing_bytes -= page.bytes;
        self.released_bytes += page.bytes;
        self.accounts.change_pages(page.pool.label, page.class, -1, page.bytes);
        self.reporter.page(PageChange::Released { page: page.serial });
        page
    }

    /// Names the first count that is wrong, given what the heaps hold.
    pub(crate) fn check(&self, in_heaps: u64) -> Result<(), String> {
        let bytes = |chosen: &dyn Fn(&Page) -> bool| -> u64 {
            self.iter().filter(|(_, page)| chosen(page)).map(|(_, page)| page.bytes).sum()
        };
        let found = [
            bytes(&|_| true),
            bytes(&|page| page.state == State::InHeap),
            bytes(&|page| matches!(page.state, State::Claimed | State::Releasing)),
            bytes(&|page| matches!(page.state, State::Parked(_))),
            bytes(&|page| matches!(page.state, State::Parked(id) if self.batches[&id].parking.is_to_release)),
            self.iter().map(|(_, page)| page.addresses.len() as u64).sum(),
        ];
        let parked = self.batches.values().map(Batch::bytes).sum();
        let mappings = self.mapping_count() as u64;
        let counted =
            [self.reserved_bytes(), in_heaps, self.moving_bytes(), parked, self.bytes_to_release, mappings];
        if found == counted {
            return Ok(());
        }
        Err(format!(
            "all, placed, moving, parked and unreleased bytes, and mappings, are {found:?}, not {counted:?}"
        ))
    }
}
