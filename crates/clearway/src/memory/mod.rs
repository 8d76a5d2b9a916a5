//! The caching allocator.
//!
//! # Locks
//!
//! Each stream allocates from its own [`Shard`], and a cache hit or a free takes that lock alone.
//! Everything else on a device is in its [`Store`], whose lock comes first. No driver call is made
//! under either: a miss plans and claims under the locks, calls the driver without them, and commits.
//!
//! # Where a page can be
//!
//! 1. **At home** in one heap. A freed block is reused there at once, since the stream orders its uses.
//! 2. **Parked** in the store, behind a fence that was made after it left its heap. The stream that it
//!    came from may take it back at any time. Any other stream, and the reaper, must see the fence pass.
//! 3. **Claimed** by one thread, which is mapping or releasing it.

mod budget;
mod deferred;
mod directory;
mod gauges;
mod peers;
mod plan;
mod policy;
mod reaper;
mod shard;
mod stats;
mod store;
mod supply;
mod trim;

use std::sync::Arc;
use std::time::Duration;

use clearway_heap::{Address, GRAIN};

pub use budget::Budget;
pub(crate) use deferred::unknown_address;
pub(crate) use directory::Directory;
pub(crate) use shard::Shard;
pub use stats::{BySize, Stat, Stats};
pub(crate) use trim::Patience;
pub use trim::Trimmed;

use crate::Result;
use crate::order::{Lane, Timeline};
use crate::sync::{Condvar, DriverLock, Mutex, Rank};
use deferred::Deferred;
use store::Store;

/// Which of a stream's two heaps serves a block.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Class {
    Small = 0,
    Large = 1,
}

impl Class {
    const BOTH: [Self; 2] = [Self::Small, Self::Large];

    #[inline(always)]
    pub(crate) fn of(bytes: u64) -> Self {
        if bytes <= policy::SMALL_BYTES { Self::Small } else { Self::Large }
    }
}

/// Who holds a block.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Kind {
    /// The safe API, which knows every stream that uses it.
    #[default]
    Tracked,
    /// Someone who has its bare address.
    Raw,
    /// Likewise, and other streams were recorded for it.
    Shared,
    /// Nobody, but queued work may still use it.
    Deferred,
}

#[derive(Debug, Clone, Copy)]
struct Request {
    requested: u64,
    /// Rounded up.
    bytes: u64,
    class: Class,
    kind: Kind,
}

impl Request {
    #[inline(always)]
    fn new(requested: u64, kind: Kind) -> Self {
        // No device has this much, so the request fails like any other that is too large.
        let bytes = (requested.min(1 << 60) + (GRAIN - 1)) & !(GRAIN - 1);
        Self { requested, bytes, class: Class::of(requested), kind }
    }
}

/// Where memory comes from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Backing {
    Pages,
    Segments,
    /// Segments of pinned host memory.
    Pinned,
}

/// The allocator of one device.
#[derive(Debug)]
pub(crate) struct Memory {
    pub timeline: Arc<Timeline>,
    pub backing: Backing,
    /// The smallest page or segment.
    granule: u64,
    oom_wait: Duration,
    directory: Option<Arc<Directory>>,
    store: Mutex<Store>,
    /// Tells the reaper of work, and those who wait for it of progress.
    changed: Condvar,
    deferred: Mutex<Deferred>,
    /// Keeps mappings from being unmapped while a peer is given access to them.
    mappings: DriverLock<()>,
}

impl Memory {
    /// Blocks can be found by their bare address only if there is a `directory`.
    pub(crate) fn new(
        timeline: Arc<Timeline>,
        backing: Backing,
        directory: Option<Arc<Directory>>,
        oom_wait: Duration,
    ) -> Arc<Self> {
        let granularity = timeline.driver.info().page_granularity.filter(|_| backing == Backing::Pages);
        Arc::new(Self {
            granule: policy::GRANULE.next_multiple_of(granularity.unwrap_or(1).max(1)),
            timeline,
            backing,
            oom_wait,
            directory,
            store: Mutex::new(Rank::Store, Store::default()),
            changed: Condvar::default(),
            deferred: Mutex::new(Rank::Leaf, Deferred::default()),
            mappings: DriverLock::new(()),
        })
    }

    /// The heaps for a new stream.
    pub(crate) fn new_shard(&self, lane: Option<Arc<Lane>>) -> Arc<Shard> {
        self.store.lock().admit(lane, self.timeline.driver.info().ordinal, self.granule)
    }

    /// Allocates `bytes`, which is not zero, for use in the order of the shard's stream.
    #[inline(always)]
    pub(crate) fn allocate(self: &Arc<Self>, shard: &Arc<Shard>, bytes: u64, kind: Kind) -> Result<Address> {
        let placed = shard.lock().place(Request::new(bytes, kind));
        match placed {
            Some(placed) if !placed.overdrawn => Ok(placed.address),
            _ => self.allocate_slowly(shard, bytes, kind, placed),
        }
    }

    #[cold]
    #[inline(never)]
    fn allocate_slowly(
        self: &Arc<Self>,
        shard: &Arc<Shard>,
        bytes: u64,
        kind: Kind,
        placed: Option<shard::Placed>,
    ) -> Result<Address> {
        let placed = placed.map_or_else(|| self.supply(shard, Request::new(bytes, kind)), Ok)?;
        if placed.overdrawn {
            self.store.lock().with_gauges(|_| ());
        }
        Ok(placed.address)
    }

    pub(crate) fn limit(&self) -> Option<u64> {
        self.store.lock().limit
    }

    pub(crate) fn set_limit(&self, bytes: Option<u64>) {
        self.store.lock().limit = bytes;
    }

    /// Names the first invariant that does not hold.
    pub(crate) fn check(&self) -> Result<(), String> {
        self.store.lock().check()
    }
}
