//! Looking at the allocator from outside: its figures, its snapshots, and each thing that it does.

mod budget;
pub(crate) mod gauges;
mod label;
mod snapshot;
mod stats;

use std::sync::Arc;

pub use budget::Budget;
use clearway_heap::{Address, Heap, Range, length};
use clearway_queue::sync::assert_no_lock_held;
pub use label::{Category, Label, Scope};
pub use snapshot::{Block, BlockState, Segment};
pub(crate) use stats::{Accounts, BLOCKED_AFTER};
pub use stats::{BySize, Stat, Stats};

use crate::cache::{CacheState, SlowPath};
use crate::request::Tag;
use crate::{Allocator, Class, PoolLabel, Role};

/// What an event is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// A block was handed out.
    Alloc,
    /// Its holder freed it.
    FreeRequested,
    /// It can be reused.
    FreeCompleted,
    /// A plain allocation was made, or joined another stream's heap.
    SegmentAlloc,
    /// It was released, or left its stream's heap for another.
    SegmentFree,
    /// Mapped memory was made, or arrived at another address.
    SegmentMap,
    /// It was released, or left its address for another.
    SegmentUnmap,
    /// A request did not fit.
    OutOfMemory,
}

/// One thing that the allocator does.
#[derive(Debug, Clone, Copy)]
pub struct Notice {
    /// Its device's ordinal.
    pub device: usize,
    /// What it does.
    pub action: Action,
    /// For [`Action::OutOfMemory`], what the driver had free.
    pub address: u64,
    /// A block's size as it was asked for, or the length of a segment or page.
    pub bytes: u64,
    /// The vendor's handle.
    pub stream: u64,
    /// In which pool.
    pub pool: PoolLabel,
    /// What a block is for.
    pub label: Label,
}

/// A change in the addresses at which a page can be reached. A page is named by its serial on its device.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub enum PageChange {
    /// It stays mapped at `from`, and is now used at `to`.
    Moved { page: u64, from: Range, to: Address },
    /// It stays in use at `home`, and is mapped in a window too.
    Aliased { page: u64, home: Address, at: Range },
    /// The mapping that starts here is gone.
    Unmapped { address: Address },
    /// It is gone, after all its mappings.
    Released { page: u64 },
}

/// Hears of what the allocator does. Any thread may call it, the reaper's included, and none of it may panic.
/// By default it hears nothing.
#[allow(unused_variables)]
pub trait Observer: std::fmt::Debug + Send + Sync {
    /// Whether it is to hear of each event, which makes allocations and frees take one lock per device. Change it
    /// with [`Allocator::rewatch`].
    fn wants_events(&self) -> bool {
        false
    }

    /// Each event, in one order. It is called **under the device's lock**, so it only takes notes.
    fn event(&self, notice: &Notice) {}

    /// Each change to a page's addresses, under the same lock.
    fn page(&self, change: PageChange) {}

    /// The instant of a snapshot among the events of a device, under the same lock.
    fn snapshot(&self, device: usize) {}

    /// A segment or a mapping arrives before its first use, and leaves before its release. If the driver
    /// refuses that, it arrives again. It may call the driver.
    fn range(&self, notice: &Notice) {}

    /// A chance to free blocks when a request misses the cache, and again if the device is full.
    /// It may call Clearway, and returns whether it gave any memory back.
    fn reclaim(&self, is_full: bool) -> bool {
        false
    }

    /// A last chance to free blocks, once for each request that would fail. It is for what is too slow to do on every
    /// full device, such as collecting garbage. It may call Clearway, and returns whether it may have freed any.
    fn collect(&self, device: usize) -> bool {
        false
    }

    /// A call waits for memory or for its release: it is called at each poll, and once more when the wait `is_over`.
    /// It may call Clearway, and returns whether to go on waiting.
    fn wait(&self, is_over: bool) -> bool {
        true
    }
}

/// The way to one device's observer.
#[derive(Debug, Clone)]
pub(crate) struct Reporter {
    pub observer: Arc<dyn Observer>,
    pub device: usize,
}

impl Reporter {
    pub(crate) fn notice(&self, action: Action, range: Range, stream: u64, pool: PoolLabel) -> Notice {
        let (address, bytes) = (range.start, length(&range));
        Notice { device: self.device, action, address, bytes, stream, pool, label: Label::default() }
    }

    pub(crate) fn event(&self, notice: impl FnOnce() -> Notice) {
        if self.observer.wants_events() {
            self.observer.event(&notice());
        }
    }

    pub(crate) fn page(&self, change: PageChange) {
        self.observer.page(change);
    }

    /// Tells of a block. The memory of a stitched one is said to move to the block's address, and back at its end.
    pub(crate) fn block(&self, action: Action, local: &CacheState, block: Range, tag: Tag) {
        if !self.observer.wants_events() {
            return;
        }
        let notice = |action, range| self.notice(action, range, local.stream(), local.pool);
        let pieces: Vec<_> = local.heaps[Class::Large as usize].pieces(block.start).collect();
        let window = if pieces.is_empty() { &[] } else { std::slice::from_ref(&block) };
        let tell_of_move = |from: &[Range], to: &[Range]| {
            from.iter().for_each(|range| self.observer.event(&notice(Action::SegmentUnmap, range.clone())));
            to.iter().for_each(|range| self.observer.event(&notice(Action::SegmentMap, range.clone())));
        };
        if action == Action::Alloc {
            tell_of_move(&pieces, window);
        }
        let bytes = tag.requested(length(&block));
        self.observer.event(&Notice { bytes, label: tag.label, ..notice(action, block.clone()) });
        if action == Action::FreeCompleted {
            tell_of_move(window, &pieces);
        }
    }

    pub(crate) fn range(&self, notice: &Notice) {
        assert_no_lock_held();
        self.observer.range(notice);
    }

    pub(crate) fn wait(&self, is_over: bool) -> bool {
        assert_no_lock_held();
        self.observer.wait(is_over)
    }
}

impl Allocator {
    /// Runs `change`, after which the observer may want to hear more or less, and has every cache follow. If there is a
    /// `visit`, it sees the label and the length of each allocated block at the moment when its cache does.
    pub fn rewatch(&self, change: impl FnOnce(), mut visit: Option<&mut dyn FnMut(Label, u64)>) {
        let store = self.store.lock();
        change();
        for entry in store.caches.iter() {
            let mut local = entry.cache.peek();
            local.set(SlowPath::Watched, self.reporter.observer.wants_events());
            let Some(visit) = &mut visit else { continue };
            let allocated =
                local.heaps.iter().flat_map(Heap::blocks).filter(|(_, tag)| tag.role.is_allocated());
            allocated.for_each(|(range, tag)| visit(tag.label, length(&range)));
        }
    }

    /// Has `visit` see the label and the length of each allocated block. Returns the pending and the reserved bytes.
    pub fn count(&self, mut visit: impl FnMut(Label, u64)) -> (u64, u64) {
        let (store, mut pending) = (self.store.lock(), 0);
        for entry in store.caches.iter() {
            for (range, tag) in entry.cache.peek().heaps.iter().flat_map(Heap::blocks) {
                pending += if tag.role == Role::Pending { length(&range) } else { 0 };
                if tag.role.is_allocated() {
                    visit(tag.label, length(&range));
                }
            }
        }
        (pending, store.pages.reserved_bytes())
    }
}
