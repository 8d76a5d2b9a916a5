//! Has the driver map an order with no lock held, and then commits it or gives it up.

use std::time::{Duration, Instant};

use clearway_driver::{ErrorKind, RawPage};
use clearway_heap::{Address, Range, length};
use clearway_queue::sync::{Backoff, Guard};
use clearway_queue::{Call, Driver, Fence, QueueId, WaitKind};

use super::layout::{self, NO_MAPPINGS};
use crate::miss::{Miss, Supply};
use crate::pages::{Handle, Mapping, PageId, Pages, Parking, SpaceId};
use crate::store::Store;
use crate::{Action, Result};

const WAIT_FOR_OTHER_TRIES: Duration = Duration::from_secs(1);

/// Mappings to make in one space, in address order.
pub(super) struct MapRequest {
    pub space: SpaceId,
    pub parts: Vec<MapPiece>,
    /// Whether access is set for one at a time.
    pub is_piecemeal: bool,
}

pub(super) struct MapPiece {
    range: Range,
    /// `None` for a new page.
    page: Option<PageId>,
    /// `None` until a new page has been made.
    raw: Option<RawPage>,
    /// For a page that was parked, the terms of that.
    parking: Option<Parking>,
    is_mapped: bool,
}

impl MapPiece {
    pub(super) fn new(range: Range) -> Self {
        Self { range, page: None, raw: None, parking: None, is_mapped: false }
    }

    /// A page that a block of the caller's keeps in its heap.
    pub(super) fn in_heap(address: Address, page: PageId, pages: &Pages) -> Self {
        let Handle::Page(raw) = pages[page].handle else { unreachable!("a group has pages alone, or none") };
        Self { page: Some(page), raw: Some(raw), ..Self::new(address..address + pages[page].bytes) }
    }

    /// Claims a parked page.
    pub(super) fn parked(address: Address, page: PageId, pages: &mut Pages) -> Self {
        Self { parking: Some(pages.claim(page)), ..Self::in_heap(address, page, pages) }
    }
}

/// Joins ranges that follow each other.
pub(super) fn runs(ranges: impl Iterator<Item = Range>) -> impl Iterator<Item = Range> {
    let mut ranges = ranges.peekable();
    std::iter::from_fn(move || {
        let mut run = ranges.next()?;
        while let Some(next) = ranges.next_if(|next| next.start == run.end) {
            run.end = next.end;
        }
        Some(run)
    })
}

impl MapRequest {
    /// Each page, after its new address.
    pub(super) fn pages(&self) -> impl Iterator<Item = (Address, PageId)> {
        self.parts.iter().filter_map(|part| Some((part.range.start, part.page?)))
    }

    fn ranges(&self) -> impl Iterator<Item = Range> {
        self.parts.iter().map(|part| part.range.clone())
    }

    /// The new pages that the driver has made, or that it has yet to.
    fn new_bytes(&self, are_made: bool) -> u64 {
        let new = self.parts.iter().filter(|part| part.page.is_none() && part.raw.is_some() == are_made);
        new.map(|part| length(&part.range)).sum()
    }

    fn make_pages(&mut self, driver: &Driver) -> clearway_driver::Result<()> {
        for part in self.parts.iter_mut().filter(|part| part.raw.is_none()) {
            part.raw = Some(driver.try_call(|device| device.create_page(length(&part.range)))?);
        }
        Ok(())
    }

    fn map_pages(&mut self, driver: &Driver) -> clearway_driver::Result<()> {
        for MapPiece { range, raw, is_mapped, .. } in &mut self.parts {
            let Some(page) = *raw else { continue };
            // SAFETY: the order's claim keeps the page alive, and the range is a gap that the order has occupied.
            driver.try_call(|device| unsafe { device.map(range.start, length(range), page) })?;
            *is_mapped = true;
        }
        Ok(())
    }

    /// Gives the device and its peers access, with one call for each run.
    fn grant(&self, driver: &Driver, peers: &[usize]) -> clearway_driver::Result<()> {
        let grant = |run: Range| {
            // SAFETY: these are whole mappings of the order's, of which the reaper does not know yet.
            driver.try_call(|device| unsafe { device.set_access(run.start, length(&run), peers) })
        };
        if self.is_piecemeal {
            self.ranges().try_for_each(grant)
        } else {
            runs(self.ranges()).try_for_each(grant)
        }
    }

    /// A request that fails must not leave the device's free memory in our cache.
    fn release_unmapped(&mut self, driver: &Driver) {
        for part in self.parts.iter_mut().filter(|part| part.page.is_none() && !part.is_mapped) {
            // SAFETY: we have just made the page and never mapped it. It is dropped from the order.
            part.raw
                .take_if(|&mut page| driver.try_call(|device| unsafe { device.release_page(page) }).is_ok());
        }
    }
}

/// `commit` runs under the lock, with the order unless that was given up.
pub(super) fn carry_out(
    miss: &mut Miss<'_>,
    mut store: Guard<'_, Store>,
    mut order: MapRequest,
    commit: impl FnOnce(&Miss<'_>, &mut Store, Option<&MapRequest>) -> Supply,
) -> Result<Supply> {
    let (allocator, promised) = (miss.allocator, order.new_bytes(false));
    let (driver, mut peers) = (&allocator.queues.driver, store.layout.peers.clone());
    runs(order.ranges()).for_each(|run| store.layout.space(order.space).occupy(run));
    store.promised_bytes += promised;
    drop(store);

    let made = order.make_pages(driver);
    let had = made.is_err().then(|| order.new_bytes(true));
    // A vendor that has not vouched for its mapping calls is known to wait in them.
    let call = Call { name: "mapping memory", ..miss.call };
    let wait = (!driver.info().maps_by_default).then(|| driver.begin_wait(WaitKind::Memory, call, None));
    let mut outcome = made.and_then(|()| order.map_pages(driver)).and_then(|()| order.grant(driver, &peers));
    drop(wait);
    order.release_unmapped(driver);
    let (is_announced, stream) = (outcome.is_ok(), miss.cache.peek().stream());
    for range in order.ranges().filter(|_| is_announced) {
        allocator.reporter.range(&allocator.reporter.notice(
            Action::SegmentMap,
            range,
            stream,
            miss.pool.label,
        ));
    }

    let mut store = allocator.store.lock();
    // A peer that arrived meanwhile was given access to every mapping but these.
    while outcome.is_ok() && store.layout.peers.len() != peers.len() {
        peers.clone_from(&store.layout.peers);
        drop(store);
        outcome = order.grant(driver, &peers);
        store = allocator.store.lock();
    }
    store.promised_bytes -= promised;
    enter(miss, &mut store, &mut order, is_announced);
    let Err(error) = outcome else {
        store.layout.has_mapped = true;
        for run in runs(order.ranges()) {
            allocator
                .directory
                .iter()
                .for_each(|directory| directory.assign(run.clone(), miss.cache, miss.request.class));
        }
        return Ok(commit(miss, &mut store, Some(&order)));
    };
    give_up(miss, &mut store, order);
    commit(miss, &mut store, None);
    drop(store);
    match (error.kind, had) {
        (ErrorKind::OutOfMemory, Some(had)) => miss.ask_driver(Some(had)),
        (ErrorKind::OutOfMemory, None) => layout::shed(miss, NO_MAPPINGS),
        _ => survive(miss, driver.error(error)),
    }
}

/// Puts what the driver has done on the books. A page that it has made is left with no terms of parking.
fn enter(miss: &Miss<'_>, store: &mut Store, order: &mut MapRequest, is_announced: bool) {
    for part in &mut order.parts {
        let bytes = length(&part.range);
        if let (None, Some(raw)) = (part.page, part.raw) {
            part.page = Some(store.pages.insert(Handle::Page(raw), bytes, &miss.pool, miss.request.class));
            part.raw = None;
        }
        match part.page.filter(|_| part.is_mapped) {
            Some(page) => {
                store.pages.add_mapping(
                    part.range.start,
                    Mapping { page, bytes, space: Some(order.space), is_announced },
                );
            }
            None => store.layout.space(order.space).vacate(part.range.clone()),
        }
    }
}

/// Leaves the reaper the mappings and the new pages of an order that has failed. No work has used them.
fn give_up(miss: &Miss<'_>, store: &mut Store, order: MapRequest) {
    let fence = Fence::after(Vec::new());
    let mapped = order.parts.iter().filter(|part| part.is_mapped).map(|part| part.range.start);
    store.pages.close_mappings(mapped.collect(), fence.clone());
    let new = order.parts.iter().filter(|part| part.raw.is_none()).filter_map(|part| part.page);
    store.pages.park(
        new,
        &Parking {
            origin: QueueId::NONE,
            fence,
            is_to_release: true,
            is_contested: false,
            is_reusable: false,
        },
    );
    let is_alike = |a: &MapPiece, b: &MapPiece| {
        a.parking.as_ref().zip(b.parking.as_ref()).is_some_and(|(a, b)| {
            std::sync::Arc::ptr_eq(&a.fence, &b.fence)
                && (a.origin, a.is_to_release) == (b.origin, b.is_to_release)
        })
    };
    for parts in order.parts.chunk_by(is_alike) {
        parts[0]
            .parking
            .iter()
            .for_each(|parking| store.pages.park(parts.iter().filter_map(|part| part.page), parking));
    }
    if store.has_unmapping_to_do() {
        // Without a thread the memory stays reserved, which is safe.
        let _ = miss.allocator.reaper.wake(miss.allocator);
    }
}

/// Deals with an error from the mapping calls. If they have never worked, the driver is asked for plainer pages,
/// and then for segments.
pub(super) fn survive(miss: &mut Miss<'_>, error: clearway_queue::Error) -> Result<Supply> {
    let (allocator, driver) = (miss.allocator, &miss.allocator.queues.driver);
    if miss.had_mapped
        || !error.is_refusal()
        || error.is_due_to_a_capture()
        || clearway_driver::in_host_function()
    {
        return Err(error.into());
    }
    miss.tries.mapping_errors += 1;
    if driver.call(|device| Ok(device.simplify_pages()))? || miss.tries.mapping_errors == 1 {
        return Ok(Supply::Again);
    }
    // The tries of other threads end first. If each went on while another's was under way, none would decide,
    // and their faulty pages would fill a busy device.
    let (start, mut backoff) = (Instant::now(), Backoff::new());
    let is_open = |store: &Store| !store.layout.has_mapped && allocator.mode.fault().is_none();
    let mut store = allocator.store.lock();
    while store.promised_bytes > 0 && is_open(&store) && start.elapsed() < WAIT_FOR_OTHER_TRIES {
        drop(store);
        backoff.sleep();
        store = allocator.store.lock();
    }
    if store.layout.has_mapped {
        return Err(error.into());
    }
    if store.promised_bytes == 0 && is_open(&store) {
        allocator.mode.fault.get_or_init(|| error.to_string());
        drop(store);
        clearway_queue::warn(format_args!(
            "{} cannot map memory, and uses segments instead ({error})",
            driver.name
        ));
    }
    Ok(Supply::Again)
}
