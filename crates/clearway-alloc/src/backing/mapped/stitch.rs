//! Serving a block from pieces of its heap's holes, through a window.

use clearway_heap::{Address, Heap, Holes, Range, length};
use clearway_queue::sync::Guard;

use super::layout;
use super::map::{self, MapPiece, MapRequest};
use crate::miss::{Miss, Supply};
use crate::pages::{Area, SpaceId};
use crate::policy::Rate;
use crate::request::{Request, Tag};
use crate::store::Store;
use crate::{Class, Result, Role, policy};

/// How much of a block its heap's holes can make up.
pub(super) enum Found {
    All(Claim),
    AllBut(u64),
    /// So little that the heap might as well grow by what a hole lacks.
    TooLittle,
}

pub(super) enum Claim {
    /// A block that keeps the pieces while this window is mapped for them.
    Made { block: Address, window: Address, runs: Vec<Range> },
    /// There is no gap for a window of this length.
    NeedsAddresses(u64),
}

/// A graph's addresses must stay mapped and a checkpoint's must come again, so only the device's own pool stitches.
pub(super) fn stitches(miss: &Miss<'_>) -> bool {
    miss.joins_pages() && miss.request.class == Class::Large
}

fn holes(heap: &Heap<Tag>, all: bool) -> Holes {
    heap.largest_holes(policy::SHORTEST_PIECE)
        .take(if all { usize::MAX } else { policy::PIECES_TRIED })
        .collect()
}

fn windows_of(miss: &Miss<'_>) -> SpaceId {
    SpaceId { cache: miss.cache.index, area: Area::Windows }
}

/// Places the block in a window that exists, which takes no driver call.
pub(super) fn reuse_a_window(miss: &Miss<'_>, store: &mut Store) -> Option<Address> {
    let (index, request) = (miss.cache.index, miss.request);
    if !stitches(miss) || store.layout.windows.get(&index)?.is_empty() {
        return None;
    }
    store.place_by(miss.cache, request, |store, heap| {
        let (address, pieces) = store.layout.windows[&index].find(&holes(heap, false), request.bytes)?;
        heap.allocate_stitched(address, pieces, request.tag());
        Some(address)
    })
}

/// Looks for pieces. Without them the heap would grow by its `shortfall`.
pub(super) fn gather(miss: &Miss<'_>, store: &mut Store, shortfall: u64, is_full: bool) -> Found {
    let (pays, rate) = (
        !is_full && miss.demand == store.peak_demand && shortfall <= policy::SMALL_STEP,
        Rate::of_windows(store.pages.accounts.pages.all.current),
    );
    if !stitches(miss) || pays && !store.caches[miss.cache.index].windows.allows(miss.now, rate) {
        return Found::TooLittle;
    }
    let (request, mappings) = (miss.request, store.pages.mappings());
    let heap = &mut miss.cache.peek().heaps[Class::Large as usize];
    let among = |all| holes(heap, all).gather(request.bytes, |hole| mappings.seams(hole));
    let pieces = Some(among(false))
        .filter(|pieces| !is_full || pieces.bytes() == request.bytes)
        .unwrap_or_else(|| among(true));
    let rest = (request.bytes - pieces.bytes()).next_multiple_of(miss.granule());
    if rest >= shortfall || !is_full && !policy::is_worth_a_window(request.bytes, shortfall - rest) {
        return Found::TooLittle;
    }
    if rest > 0 {
        return Found::AllBut(rest);
    }
    let whole = |piece: Range| Some(mappings.around(piece.start)?.start..mappings.around(piece.end - 1)?.end);
    let runs: Vec<_> = pieces.ranges().map(|piece| whole(piece).expect("a heap is mapped")).collect();
    let bytes = runs.iter().map(length).sum();
    let Some(gap) = store.layout.space(windows_of(miss)).best_gap(bytes) else {
        return Found::All(Claim::NeedsAddresses(bytes));
    };
    if pays {
        store.caches[miss.cache.index].windows.spend(miss.now, rate);
    }
    let block = gap.start + pieces.ranges().next().map_or(0, |first| first.start - runs[0].start);
    heap.allocate_stitched(block, pieces, Request { role: Role::Claimed, ..request }.tag());
    Found::All(Claim::Made { block, window: gap.start, runs })
}

pub(super) fn map_window(miss: &mut Miss<'_>, store: Guard<'_, Store>, claim: Claim) -> Result<Supply> {
    let (block, window, runs) = match claim {
        Claim::Made { block, window, runs } => (block, window, runs),
        Claim::NeedsAddresses(bytes) => {
            drop(store);
            return layout::reserve(miss, windows_of(miss), bytes);
        }
    };
    let pages = runs.iter().flat_map(|run| store.pages.mappings().within(run.clone()));
    let parts = pages.scan(window, |at, (_, mapping)| {
        Some(MapPiece::in_heap(std::mem::replace(at, *at + mapping.bytes), mapping.page, &store.pages))
    });
    let order =
        MapRequest { space: windows_of(miss), parts: parts.collect(), is_piecemeal: miss.tries.refusals > 1 };
    map::carry_out(miss, store, order, |miss, store, mapped| {
        let (index, request) = (miss.cache.index, miss.request);
        if mapped.is_some() {
            store.note_demand(miss.demand);
            store.layout.windows.entry(index).or_default().insert(window, runs);
        }
        let placed = store.place_by(miss.cache, request, |_, heap| {
            let id = heap.block(block)?.id;
            if mapped.is_none() {
                heap.free(id);
            }
            mapped.map(|_| heap.retag(id, request.tag()))
        });
        placed.map_or(Supply::Again, Supply::Placed)
    })
}
