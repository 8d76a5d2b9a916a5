//! Plain allocations, which other software can export and register. Only a wholly idle one can change streams.

use clearway_driver::ErrorKind;
use clearway_heap::length;

use super::Backing;
use crate::cache::CacheState;
use crate::miss::{Miss, Supply};
use crate::pages::{Handle, Home, Mapping, PageId};
use crate::steal::Wanted;
use crate::store::{Fate, Idle, Store};
use crate::{Action, Class, PoolKind, Result, Trim, policy};

pub(crate) struct Segments;

impl Backing for Segments {
    fn use_idle_memory(&self, miss: &mut Miss<'_>) -> Result<Supply> {
        if !miss.pool.caches() || miss.cannot_fit() {
            return Ok(Supply::Nothing);
        }
        let mut store = miss.allocator.store.lock();
        let (bytes, (least, usual)) = (miss.request.bytes, sizes(miss));
        let is_full = least > miss.room(&store);
        // A far larger segment is left for a request that needs it.
        let longest = match miss.request.class {
            _ if is_full => u64::MAX,
            Class::Small => usual,
            Class::Large => 2 * usual,
        };
        let longest = longest.min(miss.pool.longest_segment(bytes, miss.granule()));
        let best = |is_usable: bool| {
            let batches =
                store.pages.batches_of(miss.group()).filter(|batch| miss.may_use(batch) == is_usable);
            batches.filter_map(|batch| batch.sized(bytes..=longest).next()).min()
        };
        if let Some((_, page)) = best(true) {
            store.pages.claim(page);
            return Ok(add_to_heap(miss, &mut store, page));
        }
        let is_on_its_way = best(false).is_some();
        let bytes_wanted = if is_on_its_way { 0 } else { bytes };
        miss.steal(
            store,
            Wanted { lacks: bytes, bytes: bytes_wanted, sizes: bytes..=longest, of_any_class: true, is_full },
        )
    }

    fn grow(&self, miss: &mut Miss<'_>) -> Result<Supply> {
        let (allocator, (least, mut usual)) = (miss.allocator, sizes(miss));
        let is_pinned = miss.pool.kind == PoolKind::Pinned && !miss.is_optional;
        let may_shed = is_pinned && allocator.may_free_unasked();
        let mut store = allocator.store.lock();
        if is_pinned && !may_shed && outgrown(miss, &store, &miss.cache.lock(), usual).is_some() {
            // That segment has to stay, so this one is to be the last of its power of two.
            usual = policy::longest_pinned(usual, miss.granule());
        }
        let bytes = usual.min(miss.room(&store));
        if bytes < least || miss.cannot_fit() {
            return Ok(Supply::Nothing);
        }
        if miss.must_ask(bytes) {
            drop(store);
            return miss.ask_driver(None);
        }
        let has_shed = may_shed && shed_pinned(miss, &mut store, bytes);
        store.promised_bytes += bytes;
        drop(store);

        let driver = &allocator.queues.driver;
        if has_shed && driver.info().free_blocks_launches {
            Trim::finish_while_idle(allocator);
        }
        let made =
            driver.try_call(|device| miss.pool.allocate_segment(device, allocator.malloc.get(), bytes));
        if let Ok(address) = made {
            let (reporter, stream) = (&allocator.reporter, miss.cache.peek().stream());
            reporter.range(&reporter.notice(
                Action::SegmentAlloc,
                address..address + bytes,
                stream,
                miss.pool.label,
            ));
        }
        let mut store = allocator.store.lock();
        store.promised_bytes -= bytes;
        match made {
            Ok(address) => {
                let page =
                    store.pages.insert(Handle::Segment(address), bytes, &miss.pool, miss.request.class);
                store.pages.add_mapping(address, Mapping { page, bytes, space: None, is_announced: true });
                Ok(add_to_heap(miss, &mut store, page))
            }
            Err(error) if error.kind == ErrorKind::OutOfMemory => {
                drop(store);
                // Ask next for the least that will do, and after that for nothing.
                miss.ask_driver(Some(least.min(bytes - miss.granule())))
            }
            Err(error) => Err(driver.error(error).into()),
        }
    }
}

/// The least segment that will do for a request, and the one that it gets while there is room.
fn sizes(miss: &Miss<'_>) -> (u64, u64) {
    let (request, pool) = (miss.request, &miss.pool);
    let least = request.bytes.next_multiple_of(miss.granule());
    let is_shared = pool.caches() && pool.uses_any_hole();
    (least, if is_shared { policy::segment_bytes(request.class, request.bytes).max(least) } else { least })
}

/// Gives the heap a segment that the miss has claimed.
fn add_to_heap(miss: &Miss<'_>, store: &mut Store, page: PageId) -> Supply {
    let (Handle::Segment(address), class) = (store.pages[page].handle, miss.request.class) else {
        unreachable!("a group has segments alone, or none")
    };
    store.caches[miss.cache.index].losses.make_up(store.pages[page].bytes);
    let mut local = miss.cache.peek();
    let range = store.pages.place(page, Home { address, stream: local.stream() }, class);
    miss.allocator.directory.iter().for_each(|directory| directory.assign(range.clone(), miss.cache, class));
    local.heaps[class as usize].add_apart(range);
    drop(local);
    store.place(miss.cache, miss.request).map_or(Supply::Again, Supply::Placed)
}

/// An idle pinned segment that is too short for `bytes`, and that PyTorch would have made long enough.
fn outgrown(miss: &Miss<'_>, store: &Store, local: &CacheState, bytes: u64) -> Option<Idle> {
    let shortest = policy::longest_pinned(bytes, miss.granule()) / 2 + 1;
    let mut idle = store.idle(local, miss.request.class, shortest);
    idle.find(|idle| (shortest..bytes).contains(&length(&idle.range)))
}

/// The host never refuses until it is too late, so segments that are too short are let go. One that PyTorch would have
/// made long enough gives way at once. It returns whether anything is to be released.
fn shed_pinned(miss: &Miss<'_>, store: &mut Store, bytes: u64) -> bool {
    store.note_demand(miss.demand);
    if store.pages.reserved_bytes() + bytes > policy::most_pinned(store.peak_demand) {
        store.schedule_release(&Class::BOTH, |_| true);
    } else {
        let local = &mut *miss.cache.lock();
        let outgrown = outgrown(miss, store, local, bytes);
        store.park(local, Vec::from_iter(outgrown), Fate::Release);
    }
    // Without a thread the memory stays cached, which is safe.
    store.pending_release_bytes() > 0 && miss.allocator.reaper.wake(miss.allocator).is_ok()
}
