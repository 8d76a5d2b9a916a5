//! Where a pool's memory comes from, and when that may leave it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};

use clearway_driver::{Device, ErrorKind};
use clearway_heap::{Address, GRAIN};
use clearway_queue::Need;
use clearway_queue::sync::{AtomicBool, AtomicU64, Ordering};

use crate::policy;

/// A framework's own name for a pool. Zeros for none.
pub type PoolLabel = [u64; 2];

/// Memory of your own, for a pool to hand out.
///
/// Neither method is called under one of Clearway's locks.
///
/// # Safety
/// What `allocate` returns is memory of that length that the pool's device can use. It is aligned to 256
/// bytes, and nothing else uses it until it is passed to `free`.
pub unsafe trait PoolSource: Send + Sync + 'static {
    /// The address of `bytes` of memory, or `None` if there is no more.
    fn allocate(&self, bytes: u64) -> Option<u64>;

    /// Takes back one whole allocation, on which all work has ended. It is called on threads of
    /// Clearway's.
    fn free(&self, address: u64, bytes: u64);
}

/// Its last owner runs the user's destructor, and so drops it with no lock held.
#[derive(Clone)]
pub(crate) struct CustomSource(pub(crate) Arc<dyn PoolSource>);

/// What a pool is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PoolKind {
    /// A device's own, which follows its memory mode.
    Device,
    /// Segments of pinned host memory.
    Pinned,
    /// Each block is a segment, which is released after its free.
    Uncached,
    /// Segments, whatever the memory mode.
    Plain,
    /// A framework's. It takes segments until expandable ones are asked for. While it is open, memory leaves its
    /// heaps only for its own requests on a full device.
    Private,
}

/// Memory moves between the streams of one pool, and never between pools.
#[derive(Debug)]
pub struct Pool {
    /// 0 for the device's own.
    pub id: u64,
    pub(crate) label: PoolLabel,
    pub(crate) kind: PoolKind,
    /// The pool's handle and its segments own it.
    source: Option<Weak<dyn PoolSource>>,
    splits: AtomicBool,
    lends: AtomicBool,
    for_graphs: AtomicBool,
    frozen: AtomicBool,
    /// Checkpoints name addresses in its heaps, so no memory may leave those.
    pub(crate) checkpoints: AtomicU64,
    closed: AtomicBool,
}

impl Pool {
    /// A pool beside the device's own. With a `source`, it takes its segments from that.
    pub fn new(kind: PoolKind, label: PoolLabel, source: Option<&Arc<dyn PoolSource>>) -> Arc<Self> {
        static IDS: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(1);
        let (id, source) = (IDS.fetch_add(1, Ordering::Relaxed), source.map(Arc::downgrade));
        Arc::new(Self { id, label, source, ..Self::own(kind) })
    }

    pub(crate) fn own(kind: PoolKind) -> Self {
        let [splits, lends, for_graphs, frozen, closed] =
            [true, false, false, false, false].map(AtomicBool::new);
        let checkpoints = AtomicU64::new(0);
        Self {
            id: 0,
            label: [0; 2],
            kind,
            source: None,
            splits,
            lends,
            for_graphs,
            frozen,
            checkpoints,
            closed,
        }
    }

    /// Gives each block a segment of its own, and its start. Call it before any stream uses the pool.
    pub fn forbid_splitting(&self) {
        self.splits.store(false, Ordering::Release);
    }

    /// Whether its holes serve the device's own pool, on the same stream, when the device is full.
    pub fn set_lending(&self, lends: bool) {
        self.lends.store(lends, Ordering::Release);
    }

    /// Lets no memory leave its heaps until it is closed.
    pub fn freeze(&self) {
        self.frozen.store(true, Ordering::Release);
    }

    /// Notes that a capture uses it. Graphs use its free blocks too, so that freezes it.
    pub fn dedicate_to_graphs(&self) {
        self.freeze();
        self.for_graphs.store(true, Ordering::Release);
    }

    pub(crate) fn close(&self) {
        self.closed.store(true, Ordering::Release);
    }

    pub(crate) fn splits(&self) -> bool {
        self.splits.load(Ordering::Acquire)
    }

    /// Whether any hole that is long enough will do for a block.
    pub(crate) fn uses_any_hole(&self) -> bool {
        self.splits() && self.kind != PoolKind::Pinned
    }

    pub(crate) fn lends(&self) -> bool {
        self.lends.load(Ordering::Acquire)
    }

    pub(crate) fn is_for_graphs(&self) -> bool {
        self.for_graphs.load(Ordering::Acquire)
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Acquire)
    }

    pub(crate) fn caches(&self) -> bool {
        self.kind != PoolKind::Uncached
    }

    pub(crate) fn has_source(&self) -> bool {
        self.source.is_some()
    }

    pub(crate) fn source(&self) -> Option<CustomSource> {
        self.source.as_ref()?.upgrade().map(CustomSource)
    }

    /// Whether the driver's figures for the device's memory bound it.
    pub(crate) fn is_device_memory(&self) -> bool {
        self.kind != PoolKind::Pinned && !self.has_source()
    }

    /// How much a release that nobody has asked for needs a fence over the device. The driver's free needs
    /// none, and a source is promised one.
    pub(crate) fn need_to_release(&self) -> Need {
        if self.has_source() { Need::Required } else { Need::Optional }
    }

    /// The least that one of its pages or segments can be.
    pub(crate) fn least_bytes(&self) -> u64 {
        if self.caches() { policy::GRANULE } else { GRAIN }
    }

    pub(crate) fn releases_on_free(&self) -> bool {
        !self.caches() || self.is_closed()
    }

    /// Whether no memory may leave its heaps for another pool, or for a trim.
    pub(crate) fn is_retained(&self) -> bool {
        self.is_frozen() || (self.kind == PoolKind::Private && !self.is_closed())
    }

    /// Whether none may even for its own requests.
    pub(crate) fn is_frozen(&self) -> bool {
        (self.frozen.load(Ordering::Acquire) && !self.is_closed())
            || self.checkpoints.load(Ordering::Acquire) > 0
    }

    /// The longest segment that may serve a block, which keeps all of it from going back.
    pub(crate) fn longest_segment(&self, bytes: u64, granule: u64) -> u64 {
        if self.kind == PoolKind::Pinned { crate::policy::longest_pinned(bytes, granule) } else { u64::MAX }
    }

    pub(crate) fn allocate_segment(
        &self,
        device: &dyn Device,
        malloc: Option<&CustomSource>,
        bytes: u64,
    ) -> clearway_driver::Result<Address> {
        let Some(CustomSource(source)) = self.source().or(malloc.cloned()) else {
            return if self.kind == PoolKind::Pinned {
                device.allocate_pinned(bytes)
            } else {
                device.allocate(bytes)
            };
        };
        let call = "PoolSource::allocate";
        match call_source(call, || source.allocate(bytes))? {
            Some(at) if at > 0 && at.is_multiple_of(256) && at.checked_add(bytes).is_some() => Ok(at),
            Some(at) => {
                let message =
                    format!("it gave {at:#x}: give an address that is aligned to 256 bytes, or None");
                Err(clearway_driver::Error::new(ErrorKind::Invalid, call, message))
            }
            None => Err(clearway_driver::Error::new(ErrorKind::OutOfMemory, call, "it has no more memory")),
        }
    }

    /// # Safety
    /// The segment came from [`Self::allocate_segment`], and is not used again. The caller keeps any source alive.
    pub(crate) unsafe fn free_segment(
        &self,
        device: &dyn Device,
        malloc: Option<&CustomSource>,
        address: Address,
        bytes: u64,
    ) -> clearway_driver::Result<()> {
        match self.source().or(malloc.cloned()) {
            Some(CustomSource(source)) => call_source("PoolSource::free", || source.free(address, bytes)),
            // SAFETY: as the caller says.
            None if self.kind == PoolKind::Pinned => unsafe { device.free_pinned(address) },
            // SAFETY: likewise.
            None => unsafe { device.free(address) },
        }
    }
}

fn call_source<T>(call: &'static str, work: impl FnOnce() -> T) -> clearway_driver::Result<T> {
    let panicked = |_| clearway_driver::Error::new(ErrorKind::Other, call, "it panicked");
    catch_unwind(AssertUnwindSafe(work)).map_err(panicked)
}

impl std::fmt::Debug for CustomSource {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Source")
    }
}
