//! One stream's heaps in one pool, under a lock of their own: all that a hit and a free touch.

use std::collections::HashMap;
use std::ops::DerefMut;
use std::sync::Arc;

use clearway_heap::{Address, Heap};
use clearway_queue::sync::{BriefMutex, Rank};
use clearway_queue::{Cover, Fence, Queue, QueueId};

use crate::observe::gauges::{self, Gauges};
use crate::pending::User;
use crate::policy::SMALL_BYTES;
use crate::request::{Request, Tag};
use crate::spares::Spares;
use crate::{Class, Error, PoolLabel, Result, Role};

/// The memory of one stream in one pool. It is aligned so that two streams' locks never share a cache line.
#[derive(Debug)]
#[repr(align(128))]
pub struct Cache {
    local: BriefMutex<CacheState>,
    /// Its place among the store's caches.
    pub(crate) index: usize,
    /// Its device's ordinal.
    pub device: usize,
}

#[derive(Debug, Default)]
pub(crate) struct CacheState {
    pub heaps: [Heap<Tag>; 2],
    pub gauges: Gauges,
    spares: Spares,
    /// Whether there may be any. Another thread's look at the cache then decides where a block goes.
    pub keeps_spares: bool,
    /// A bit for each [`SlowPath`] that holds.
    slow_paths: u8,
    /// Its place among the store's caches.
    pub index: usize,
    pub pool: PoolLabel,
    /// Whether its memory has users that we cannot know: holders of raw addresses, or a graph's launch.
    pub has_raw_users: bool,
    /// The other streams that were recorded for each [shared](Role::Shared) block.
    pub users: HashMap<Address, Vec<User>>,
    /// `None` where the holders of blocks see to the order of their uses.
    pub queue: Option<Arc<Queue>>,
    /// The same stream's cache in the other memory mode, once it has needed one.
    pub twin: Option<Arc<Cache>>,
}

/// A reason for allocating and freeing to go by way of the store.
#[derive(Debug, Clone, Copy)]
pub(crate) enum SlowPath {
    /// An observer hears of each block.
    Watched,
    /// Its pool releases what is freed, or does not use every hole.
    Pool,
    /// It has not been used of late, and the store counts on that.
    Asleep,
    /// The memory mode has changed, so its twin serves raw requests.
    Twin,
}

/// A block that was just placed.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Placed {
    pub address: Address,
    /// Whether the device's gauges must be rebalanced before the caller gets it.
    pub exceeds_share: bool,
}

impl Cache {
    pub(crate) fn new(index: usize, device: usize) -> Self {
        Self {
            local: BriefMutex::new(Rank::Cache, CacheState { index, ..CacheState::default() }),
            index,
            device,
        }
    }

    pub(crate) fn lock(&self) -> impl DerefMut<Target = CacheState> {
        let mut local = self.local.lock();
        local.return_spares();
        local
    }

    /// Leaves the spares where they are, for a caller who does not look at the holes.
    pub(crate) fn peek(&self) -> impl DerefMut<Target = CacheState> {
        self.local.lock()
    }

    /// Whether it has neither blocks nor cached memory.
    pub fn is_empty(&self) -> bool {
        let twin = self.peek().twin.clone();
        self.peek().heaps.iter().all(|heap| heap.total_bytes() == 0)
            && twin.is_none_or(|twin| twin.is_empty())
    }

    /// The length of a raw block.
    pub fn raw_bytes(&self, class: Class, address: Address) -> Result<u64> {
        let mut local = self.peek();
        let block = local.heaps[class as usize].block(address).filter(|block| block.tag.role.is_raw());
        block.map(|block| block.bytes).ok_or_else(|| Error::unknown_address(address))
    }

    /// The start of the segment that holds `address`.
    pub fn segment_of(&self, class: Class, address: Address) -> Option<Address> {
        self.peek().heaps[class as usize].span_at(address).map(|span| span.range.start)
    }

    /// A hit, unless the store must hear of it.
    #[inline(always)]
    pub(crate) fn try_place(&self, request: Request) -> Option<Placed> {
        let local = &mut *self.local.lock();
        if local.slow_paths != 0 {
            return None;
        }
        if let Some(id) = local.spares.take(request.bytes) {
            let address = local.heaps[Class::Small as usize].retag(id, request.tag());
            return Some(local.count(Request { class: Class::Small, ..request }, address));
        }
        let address = local.heaps[request.class as usize].allocate(request.bytes, request.tag())?;
        Some(local.count(request, address))
    }

    /// Frees a block that has this role for reuse on its own stream, unless the store must hear of it.
    #[inline(always)]
    pub fn try_free(&self, class: Class, address: Address, role: Role) -> bool {
        let local = &mut *self.local.lock();
        let heap = &mut local.heaps[class as usize];
        let Some(block) = heap.block(address).filter(|block| block.tag.role == role && local.slow_paths == 0)
        else {
            return false;
        };
        local.gauges.remove(class, block.tag.row(block.bytes));
        let id = block.id;
        if local.keeps_spares && local.spares.keep(id, block.bytes).is_some() {
            debug_assert_eq!(class, Class::Small);
            block.tag.role = Role::Spare;
        } else {
            heap.free(id);
        }
        true
    }
}

impl CacheState {
    fn return_spares(&mut self) {
        while let Some(id) = self.spares.take_any() {
            self.heaps[Class::Small as usize].free(id);
        }
    }

    /// Counts a block that its heap has just placed.
    #[inline(always)]
    pub(crate) fn count(&mut self, request: Request, address: Address) -> Placed {
        self.has_raw_users |= request.role == Role::Raw;
        let exceeds_share = self.gauges.add(request.class, gauges::row(request.bytes, request.requested));
        Placed { address, exceeds_share }
    }

    pub(crate) fn has(&self, reason: SlowPath) -> bool {
        self.slow_paths & 1 << reason as u8 != 0
    }

    pub(crate) fn set(&mut self, reason: SlowPath, holds: bool) {
        self.slow_paths = self.slow_paths & !(1 << reason as u8) | u8::from(holds) << reason as u8;
    }

    /// The largest request of a class that its heap could serve from a hole.
    pub(crate) fn largest_request(&self, class: Class) -> u64 {
        match (class, self.heaps[class as usize].largest_hole()) {
            (Class::Small, hole) => hole.min(SMALL_BYTES),
            (Class::Large, hole) if hole > SMALL_BYTES => hole,
            (Class::Large, _) => 0,
        }
    }

    /// How many blocks it has ever had freed.
    pub(crate) fn frees(&self) -> u64 {
        let (row, figure) = (gauges::ALL, gauges::ALLOCATIONS);
        self.gauges.added(row, figure).wrapping_sub(self.gauges.current(row, figure))
    }

    pub(crate) fn queue_id(&self) -> QueueId {
        self.queue.as_ref().map_or(QueueId::NONE, |queue| queue.id)
    }

    /// The vendor's handle of its stream.
    pub(crate) fn stream(&self) -> u64 {
        self.queue.as_ref().map_or(0, |queue| queue.raw.0 as u64)
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.queue.as_ref().is_some_and(|queue| queue.is_closed())
    }

    /// What must pass before memory that is free here now may serve another stream.
    pub(crate) fn fence(&self) -> Arc<Fence> {
        if self.has_raw_users {
            return Fence::over(Cover::Device, Vec::new());
        }
        // A buffer that another stream used is not freed until that use has ended.
        Fence::after(self.queue.iter().filter_map(|queue| queue.last_operation()).collect())
    }
}
