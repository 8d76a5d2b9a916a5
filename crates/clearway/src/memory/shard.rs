//! One stream's heaps, under that stream's own lock: all that a cache hit and a free touch.

use std::collections::HashMap;
use std::sync::Arc;

use clearway_heap::{Address, GRAIN, Heap};

use super::gauges::{self, Gauges};
use super::policy::SMALL_BYTES;
use super::{Class, Kind, Request};
use crate::order::{Fence, Lane, LaneId};
use crate::sync::{Guard, Mutex, Rank};

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Tag {
    /// What rounding added to the request.
    padding: u16,
    pub kind: Kind,
}

/// Aligned so that two streams' locks never share a cache line.
#[derive(Debug)]
#[repr(align(128))]
pub(crate) struct Shard {
    local: Mutex<Local>,
    /// Its place among the store's tenants.
    pub(super) index: usize,
    /// Its device's ordinal.
    pub device: usize,
}

#[derive(Debug, Default)]
pub(super) struct Local {
    pub heaps: [Heap<Tag>; 2],
    pub gauges: Gauges,
    /// Whether it has handed out raw addresses, whose users we cannot know.
    pub has_raw_users: bool,
    /// The other streams that were recorded for each block of kind [`Kind::Shared`].
    pub users: HashMap<Address, Vec<Arc<Lane>>>,
    /// `None` where a block is only freed once all its work has ended.
    pub lane: Option<Arc<Lane>>,
}

/// A block that was just placed.
#[derive(Debug, Clone, Copy)]
pub(super) struct Placed {
    pub address: Address,
    /// Whether the device's gauges must be settled before the caller gets it.
    pub overdrawn: bool,
}

impl Shard {
    pub(super) fn new(index: usize, device: usize) -> Self {
        Self { local: Mutex::new(Rank::Shard, Local::default()), index, device }
    }

    #[inline(always)]
    pub(super) fn lock(&self) -> Guard<'_, Local> {
        self.local.lock()
    }

    /// Frees a block for reuse on its own stream, if there is one of this kind at `address`.
    #[inline(always)]
    pub(crate) fn free(&self, class: Class, address: Address, kind: Kind) -> bool {
        let local = &mut *self.lock();
        let heap = &mut local.heaps[class as usize];
        let Some(block) = heap.block(address).filter(|block| block.tag.kind == kind) else { return false };
        let (id, row) = (block.id, block.tag.row(block.bytes));
        heap.free(id);
        local.gauges.remove(class, row);
        true
    }
}

impl Tag {
    #[inline(always)]
    pub(super) fn row(&self, bytes: u64) -> gauges::Row {
        gauges::row(bytes, bytes - u64::from(self.padding))
    }
}

impl Local {
    #[inline(always)]
    pub(super) fn place(&mut self, request: Request) -> Option<Placed> {
        const { assert!(GRAIN <= u16::MAX as u64) };
        let tag = Tag { padding: request.bytes.wrapping_sub(request.requested) as u16, kind: request.kind };
        let address = self.heaps[request.class as usize].allocate(request.bytes, tag)?;
        self.has_raw_users |= request.kind == Kind::Raw;
        let overdrawn = self.gauges.add(request.class, gauges::row(request.bytes, request.requested));
        Some(Placed { address, overdrawn })
    }

    /// The largest request of a class that its heap could serve from a hole.
    pub(super) fn largest_request(&self, class: Class) -> u64 {
        match (class, self.heaps[class as usize].largest_hole()) {
            (Class::Small, hole) => hole.min(SMALL_BYTES),
            (Class::Large, hole) => {
                if hole > SMALL_BYTES {
                    hole
                } else {
                    0
                }
            }
        }
    }

    pub(super) fn lane_id(&self) -> LaneId {
        self.lane.as_ref().map_or(LaneId::NONE, |lane| lane.id)
    }

    /// What must pass before memory that is free here now may serve another stream.
    pub(super) fn fence(&self) -> Fence {
        if self.has_raw_users {
            return Fence::over_device(Vec::new());
        }
        // A buffer that another stream used is not freed until that use has ended.
        Fence::after(self.lane.iter().filter_map(|lane| lane.last_operation()).collect())
    }
}
