//! Growing a heap, with parked pages first and new ones for the rest.

use clearway_heap::{Address, Range, length};
use smallvec::SmallVec;

use super::map::{self, MapPiece, MapRequest};
use super::{layout, longest_idle_page, may_remap, space_of};
use crate::miss::{Miss, Supply};
use crate::pages::{Home, PageId};
use crate::store::Store;
use crate::{Result, policy};

/// Where a heap would grow.
#[derive(Debug)]
pub(super) struct Plan {
    /// Parked pages, and the address for each.
    parked: Vec<(Address, PageId)>,
    /// The parts of gaps that need new memory.
    new: SmallVec<[Range; 1]>,
    /// What the heap lacks, which is both together.
    pub bytes: u64,
}

impl Plan {
    pub(super) fn new_bytes(&self) -> u64 {
        self.new.iter().map(length).sum()
    }
}

/// The way to grow that takes the least new memory. `None` if the heap needs more addresses.
pub(super) fn plan(miss: &Miss<'_>, store: &mut Store) -> Option<Plan> {
    let (request, granule) = (miss.request, miss.granule());
    let local = miss.cache.peek();
    let (heap, space) = (&local.heaps[request.class as usize], store.layout.space(space_of(miss)));
    let tries_gaps = miss.rest_of_stitch.is_none() && space.gap_count() > 1;
    let in_gaps = tries_gaps.then(|| space.shortfall(heap, request.bytes, granule)).flatten();
    let at_top = space.top().and_then(|top| {
        let lacking = miss.rest_of_stitch.unwrap_or(request.bytes.saturating_sub(heap.free_below(top.start)));
        let range = top.start..top.start + lacking.next_multiple_of(granule);
        (range.end + policy::LARGEST_PAGE.max(granule) <= top.end).then_some(range)
    });
    drop(local);
    let in_gaps =
        in_gaps.map(|new| Plan { parked: Vec::new(), bytes: new.iter().map(length).sum(), new: new.into() });
    // Parked pages go only to the top, so a full device grows there.
    let in_gaps = in_gaps.filter(|plan| plan.bytes <= miss.room(store) || at_top.is_none());
    in_gaps
        .into_iter()
        .chain(at_top.map(|range| with_parked_pages(miss, store, range)))
        .min_by_key(Plan::new_bytes)
}

/// Fills a range with parked pages, of which the last may reach beyond it.
fn with_parked_pages(miss: &Miss<'_>, store: &mut Store, mut range: Range) -> Plan {
    let (mut parked, bytes, is_full) = (Vec::new(), length(&range), length(&range) > miss.room(store));
    let is_usable = |batch: &&_| miss.may_use(batch);
    if store.pages.batches_of(miss.group()).any(|batch| is_usable(&batch)) && may_remap(miss, store, is_full)
    {
        let longest = longest_idle_page(miss, is_full);
        for batch in store.pages.batches_of(miss.group()).filter(is_usable) {
            let mut pages = batch.sized(0..=longest).rev();
            while let Some(largest @ (bytes, _)) = pages.next().filter(|_| !range.is_empty()) {
                let last = || batch.sized(length(&range)..=bytes).next();
                let (bytes, page) = (bytes > length(&range)).then(last).flatten().unwrap_or(largest);
                parked.push((range.start, page));
                range.start += bytes;
            }
        }
    }
    Plan { parked, bytes, new: SmallVec::from_iter((!range.is_empty()).then_some(range)) }
}

pub(super) fn extend(miss: &mut Miss<'_>) -> Result<Supply> {
    let (space, class) = (space_of(miss), miss.request.class);
    let mut store = miss.allocator.store.lock();
    // Another thread may have freed enough.
    if let Some(address) = store.place(miss.cache, miss.request) {
        return Ok(Supply::Placed(address));
    }
    let Some(plan) = plan(miss, &mut store) else {
        drop(store);
        return layout::reserve(miss, space, miss.request.bytes);
    };
    if plan.new_bytes() > miss.room(&store) {
        return Ok(Supply::Nothing);
    }
    if miss.must_ask(plan.new_bytes()) {
        drop(store);
        return miss.ask_driver(None);
    }
    store.caches[miss.cache.index].grown_meanwhile += plan.new_bytes();
    let order = claim(miss, &mut store, plan);
    map::carry_out(miss, store, order, |miss, store, mapped| {
        let Some(mapped) = mapped else { return Supply::Again };
        store.note_demand(miss.demand);
        let mut local = miss.cache.peek();
        let stream = local.stream();
        let heap = &mut local.heaps[class as usize];
        let homes =
            mapped.pages().map(|(address, page)| store.pages.place(page, Home { address, stream }, class));
        for run in map::runs(homes) {
            store.caches[miss.cache.index].losses.make_up(length(&run));
            heap.add(run);
        }
        store.layout.space(space).top().inspect(|top| heap.set_top(top.start));
        drop(local);
        store.place(miss.cache, miss.request).map_or(Supply::Again, Supply::Placed)
    })
}

/// Takes the parked pages of a plan, and cuts the rest into new ones.
fn claim(miss: &Miss<'_>, store: &mut Store, plan: Plan) -> MapRequest {
    let (id, granule, reserved) = (space_of(miss), miss.granule(), store.pages.reserved_bytes());
    let capacity = store.limit.unwrap_or(u64::MAX).min(miss.allocator.queues.driver.info().total_bytes);
    // After two refusals the driver is asked for as little as can be in each call.
    let is_piecemeal = miss.tries.refusals > 1;
    let grid = if is_piecemeal { granule } else { policy::page_bytes(miss.request.class, capacity, granule) };
    let spare = policy::overshoot_bytes(plan.new_bytes(), reserved).min(miss.room(store) - plan.new_bytes());
    let claim = |(address, page)| MapPiece::parked(address, page, &mut store.pages);
    let mut parts: Vec<_> = plan.parked.into_iter().map(claim).collect();
    parts.reserve_exact(plan.new.iter().map(|range| (length(range) / grid) as usize + 2).sum());
    let space = store.layout.space(id);
    for (nth, mut range) in plan.new.into_iter().rev().enumerate().rev() {
        let origin = range.start - space.offset(range.start);
        let on_grid = |address: Address| origin + (address - origin).next_multiple_of(grid);
        let limit = space.gap_at(range.start).map_or(0, |gap| gap.end).min(range.end.saturating_add(spare));
        if nth == 0 && on_grid(range.end) <= limit {
            range.end = on_grid(range.end);
        }
        while !range.is_empty() {
            let end = on_grid(range.start + 1).min(range.end);
            parts.push(MapPiece::new(std::mem::replace(&mut range.start, end)..end));
        }
    }
    MapRequest { space: id, parts, is_piecemeal }
}
