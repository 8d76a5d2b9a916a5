//! Pages that are mapped into a heap's own addresses.
//!
//! A heap grows as PyTorch's expandable segments do: by what its best-placed hole lacks. That is all that happens while
//! the reserve stays near the peak demand. Beyond that, a block is stitched from the heap's holes, and idle pages come
//! from other heaps. Neither unmaps anything, so neither waits, and stitching leaves the heap's layout as it was.

mod extend;
mod layout;
mod map;
mod peers;
mod stitch;

use clearway_heap::{Address, length};
use clearway_queue::Need;
pub(crate) use layout::Layout;
use stitch::Found;

use super::Backing;
use crate::miss::{Miss, Supply};
use crate::pages::{Area, Batch, Home, PageId, SpaceId};
use crate::steal::Wanted;
use crate::store::Store;
use crate::{Allocator, Result, policy};

pub(crate) struct Mapped;

impl Backing for Mapped {
    fn use_idle_memory(&self, miss: &mut Miss<'_>) -> Result<Supply> {
        miss.rest_of_stitch = None;
        if miss.cannot_fit() {
            return Ok(Supply::Nothing);
        }
        let mut store = miss.allocator.store.lock();
        if take_back(miss, &mut store) {
            return Ok(Supply::Again);
        }
        let (room, reserved) = (miss.room(&store), store.pages.reserved_bytes() + store.promised_bytes);
        let target = policy::target(miss.demand, store.pages.old_mappings(), store.mapping_budget());
        let is_too_much = |bytes: u64| bytes > room || bytes > 0 && reserved + bytes > target;
        let most = miss.request.bytes.next_multiple_of(miss.granule());
        if let Some(address) = stitch::reuse_a_window(miss, &mut store) {
            store.note_demand(miss.demand);
            return Ok(Supply::Placed(address));
        }
        if !is_too_much(most) {
            return Ok(Supply::Nothing);
        }
        let (shortfall, lacking) =
            extend::plan(miss, &mut store).map_or((most, most), |plan| (plan.bytes, plan.new_bytes()));
        let is_full = lacking > room;
        // Parked pages count as new ones while other streams need them too.
        let is_contested = store.pages.batches_of(miss.group()).any(|batch| batch.parking.is_contested);
        if !is_too_much(if is_contested { shortfall } else { lacking })
            || !may_remap(miss, &mut store, is_full)
        {
            return Ok(Supply::Nothing);
        }
        // Once the target has begun to rise, the heap has that memory first, which is what makes misses rarer.
        let headroom = target.saturating_sub(reserved).min(room) / miss.granule() * miss.granule();
        if headroom >= policy::LARGEST_PAGE
            && store.pages.old_mappings() > store.mapping_budget().usual
            && stitch::stitches(miss)
            && !is_full
        {
            miss.rest_of_stitch = Some(headroom);
            return Ok(Supply::Nothing);
        }
        let lacking = match stitch::gather(miss, &mut store, shortfall, is_full) {
            Found::All(claim) => return stitch::map_window(miss, store, claim),
            Found::AllBut(rest) => {
                miss.rest_of_stitch = Some(rest);
                extend::plan(miss, &mut store).map_or(rest, |plan| plan.new_bytes())
            }
            Found::TooLittle => lacking,
        };
        if !is_too_much(lacking) {
            return Ok(Supply::Nothing);
        }
        let is_full = lacking > room;
        let waiting = store.pages.batches_of(miss.group()).filter(|batch| !miss.may_use(batch));
        let waiting: u64 = waiting.map(Batch::bytes).sum();
        let grown = &mut store.caches[miss.cache.index].grown_meanwhile;
        *grown = if waiting > 0 && !is_full { *grown } else { 0 };
        let longest = longest_idle_page(miss, is_full);
        let wanted = Wanted {
            lacks: lacking,
            bytes: policy::bytes_to_steal(lacking, *grown, waiting),
            sizes: miss.granule()..=longest,
            of_any_class: is_full
                || longest >= policy::LARGEST_PAGE
                    && reserved + lacking > target + policy::BEFORE_OTHER_CLASS,
            is_full,
        };
        miss.steal(store, wanted)
    }

    fn grow(&self, miss: &mut Miss<'_>) -> Result<Supply> {
        if miss.cannot_fit() { Ok(Supply::Nothing) } else { extend::extend(miss) }
    }
}

fn space_of(miss: &Miss<'_>) -> SpaceId {
    SpaceId { cache: miss.cache.index, area: Area::Heap(miss.request.class) }
}

fn longest_idle_page(miss: &Miss<'_>, is_full: bool) -> u64 {
    let class = miss.request.class;
    let heap_bytes = miss.cache.peek().heaps[class as usize].total_bytes();
    if is_full { u64::MAX } else { policy::longest_idle_page(class, heap_bytes, miss.granule()) }
}

/// Whether a page that has a mapping may get another. Near the limit on those, the old ones are dropped.
fn may_remap(miss: &Miss<'_>, store: &mut Store, is_full: bool) -> bool {
    let Allocator { reuse, queues, .. } = &**miss.allocator;
    // That takes a fence over the device, and lets the reaper's pace decide which addresses are free.
    let may_drop = is_full || reuse.follows_the_device() && queues.may_record_device_event(Need::Optional);
    let (old, budget) = (store.pages.old_mappings(), store.mapping_budget());
    if may_drop && old >= budget.before_tidying && store.pages.mappings().closed().is_empty() {
        miss.allocator.drop_old_mappings(store);
    }
    // Such a place can split the largest hole for good, and so be the cause of all those windows.
    if may_drop
        && old >= budget.usual
        && std::mem::take(&mut store.caches[miss.cache.index].has_lent_to_itself)
    {
        miss.allocator.drop_old_mappings_of(store, miss.cache.index);
    }
    old < budget.most
}

/// Returns parked pages to the places in this heap where they are still mapped, and tells whether there were any.
fn take_back(miss: &Miss<'_>, store: &mut Store) -> bool {
    let (space, class, pages) = (space_of(miss), miss.request.class, &store.pages);
    let mut returning = Vec::new();
    for batch in pages.batches_of(miss.group()).filter(|batch| miss.may_use(batch)) {
        let places = batch.placed(space).filter(|&(at, page)| pages.can_return(page, at));
        if !batch.parking.is_to_release && !batch.parking.is_contested {
            returning.extend(places);
        } else if returning.is_empty() {
            // Others need these too, so only one run that the block needs comes back.
            returning = first_run(miss, store, places);
        }
    }
    let (local, mut any) = (&mut *miss.cache.peek(), false);
    for (address, page) in returning {
        // It may have had two such places.
        if store.pages.can_return(page, address) {
            store.pages.claim(page);
            let range = store.pages.place(page, Home { address, stream: local.stream() }, class);
            store.caches[local.index].losses.make_up(length(&range));
            local.heaps[class as usize].add(range);
            any = true;
        }
    }
    any
}

/// The first adjacent pages that would, with the hole below them, make room for the request.
fn first_run(
    miss: &Miss<'_>,
    store: &Store,
    places: impl Iterator<Item = (Address, PageId)>,
) -> Vec<(Address, PageId)> {
    let heap = &miss.cache.peek().heaps[miss.request.class as usize];
    let (mut run, mut free) = (Vec::new(), 0..0);
    for (at, page) in places {
        if at != free.end {
            run.clear();
            free.start = at - heap.free_below(at);
        }
        run.push((at, page));
        free.end = at + store.pages[page].bytes;
        let above = heap.span_at(free.end).map_or(0, |span| span.free_at_start);
        if length(&free) + above >= miss.request.bytes {
            return run;
        }
    }
    Vec::new()
}
