//! The allocator's side of a pool: where its memory comes from, and when that may leave it.

use std::sync::Arc;

use clearway_heap::Address;

use super::gauges;
use super::shard::Tag;
use super::store::Parked;
use super::{Class, Kind, Memory};
use crate::history::Action;
use crate::order::{Fence, Mark};
use crate::sync::{AtomicBool, AtomicU64, Ordering};
use crate::{Error, PoolSource, Result};

/// Where memory comes from.
#[derive(Clone)]
pub(crate) enum Backing {
    Pages,
    Segments,
    /// Segments of pinned host memory.
    Pinned,
    /// Segments that the user supplies.
    Custom(Arc<dyn PoolSource>),
}

impl Backing {
    /// Whether the driver's figures for the device's memory bound it.
    pub(super) fn is_device_memory(&self) -> bool {
        matches!(self, Self::Pages | Self::Segments)
    }
}

impl std::fmt::Debug for Backing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Pages => "Pages",
            Self::Segments => "Segments",
            Self::Pinned => "Pinned",
            Self::Custom(_) => "Custom",
        })
    }
}

/// Memory moves between the streams of one pool, and never between pools.
#[derive(Debug)]
pub(crate) struct PoolCore {
    /// 0 for the device's own.
    pub id: u64,
    pub backing: Backing,
    /// Graphs use its free blocks too, so none may leave its heaps until it is closed.
    for_graphs: AtomicBool,
    /// Checkpoints name addresses in its heaps, so no memory may leave those.
    checkpoints: AtomicU64,
    closed: AtomicBool,
}

impl PoolCore {
    pub(crate) fn new(id: u64, backing: Backing) -> Arc<Self> {
        let (for_graphs, closed) = (AtomicBool::new(false), AtomicBool::new(false));
        Arc::new(Self { id, backing, for_graphs, checkpoints: AtomicU64::new(0), closed })
    }

    pub(crate) fn dedicate_to_graphs(&self) {
        self.for_graphs.store(true, Ordering::Release);
    }

    pub(super) fn is_for_graphs(&self) -> bool {
        self.for_graphs.load(Ordering::Acquire)
    }

    pub(super) fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Acquire)
    }

    pub(super) fn is_retained(&self) -> bool {
        (self.is_for_graphs() && !self.is_closed()) || self.checkpoints.load(Ordering::Acquire) > 0
    }

    pub(crate) fn drop_checkpoint(&self) {
        self.checkpoints.fetch_sub(1, Ordering::AcqRel);
    }
}

/// One allocated block of a pool.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Saved {
    pub address: Address,
    bytes: u64,
    tenant: usize,
    class: Class,
    tag: Tag,
}

impl Memory {
    /// Has a pool's memory released once `marks` have passed and the device is idle. Nobody allocates
    /// from it after this.
    pub(crate) fn close_pool(self: &Arc<Self>, pool: &PoolCore, marks: Vec<Mark>) {
        let store = &mut *self.store.lock();
        pool.closed.store(true, Ordering::Release);
        store.doom_idle(self.granule, |id| id == pool.id);
        if !marks.is_empty() {
            let fence = Arc::new(Fence::over_device(marks));
            let pages = store.parked.values_mut().filter(|parked| parked.pool == pool.id);
            pages.for_each(|parked| *parked = Parked { fence: fence.clone(), ..*parked });
        }
        let tenants = &store.tenants;
        store.reaper.deferred_bytes += self.deferred.lock().trim(|tenant| tenants[tenant].pool.id == pool.id);
        if store.pending_release_bytes() > 0 {
            // Without a thread the memory stays cached, which is safe.
            let _ = self.wake_reaper(store);
        }
    }

    /// The pool's blocks, which must all be plain raw ones. With `retain`, it counts one more checkpoint.
    pub(crate) fn pool_blocks(&self, pool: &PoolCore, retain: bool) -> Result<Vec<Saved>> {
        self.collect_if_timing_is_free()?;
        let store = self.store.lock();
        let saved = store.pool_blocks(pool)?;
        pool.checkpoints.fetch_add(retain.into(), Ordering::AcqRel);
        Ok(saved)
    }

    /// Makes `wanted` the pool's blocks, if `live` are its blocks now. Both are in address order.
    pub(crate) fn restore(&self, pool: &PoolCore, wanted: &[Saved], live: &[Address]) -> Result<()> {
        self.collect_if_timing_is_free()?;
        let store = &mut *self.store.lock();
        let present = store.pool_blocks(pool)?;
        let addresses: Vec<_> = present.iter().map(|block| block.address).collect();
        if addresses != live {
            let odd = addresses.iter().chain(live).find(|at| !(addresses.contains(at) && live.contains(at)));
            return Err(Error::InvalidArgument(format!(
                "the pool has {} live blocks and {} were named, differing at {:#x}: name each exactly once",
                addresses.len(),
                live.len(),
                odd.or(live.first()).unwrap_or(&0),
            )));
        }
        for block in &present {
            let shard = store.tenants[block.tenant].shard.clone();
            store.free(&mut shard.lock(), block.class, block.address, Kind::Raw);
        }
        for &Saved { address, bytes, tenant, class, tag } in wanted {
            let shard = store.tenants[tenant].shard.clone();
            let local = &mut *shard.lock();
            if !local.heaps[class as usize].allocate_at(address..address + bytes, tag) {
                return Err(Error::InvalidArgument(format!(
                    "another thread allocated at {address:#x} during the restore: keep others off the pool"
                )));
            }
            local.gauges.add(class, gauges::row(bytes, tag.requested(bytes)));
            store.watch.block(Action::Alloc, address, bytes, tag, local.stream());
        }
        store.with_gauges(|_| ());
        Ok(())
    }
}

impl super::store::Store {
    fn pool_blocks(&self, pool: &PoolCore) -> Result<Vec<Saved>> {
        let mut saved = Vec::new();
        for (index, tenant) in self.tenants.iter().enumerate().filter(|(_, tenant)| tenant.pool.id == pool.id)
        {
            let local = tenant.shard.lock();
            for class in Class::BOTH {
                let save = |(range, tag): (clearway_heap::Range, Tag)| Saved {
                    address: range.start,
                    bytes: range.end - range.start,
                    tenant: index,
                    class,
                    tag,
                };
                saved.extend(local.heaps[class as usize].blocks().map(save));
            }
        }
        saved.sort_unstable_by_key(|block| block.address);
        match saved.iter().find(|block| block.tag.kind != Kind::Raw) {
            Some(block) => Err(Error::InvalidArgument(format!(
                "the block at {:#x} is a buffer, or is in use by another stream: a pool is saved and restored \
                 only while all its blocks are raw allocations that no other stream was recorded for",
                block.address
            ))),
            None => Ok(saved),
        }
    }
}
