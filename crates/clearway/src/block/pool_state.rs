//! A pool as its blocks see it. `Pool` is the handle.

use std::collections::BTreeMap;
use std::sync::Arc;

use clearway_alloc::{Cache, PoolKind, PoolLabel, PoolSource};
use clearway_queue::sync::{Mutex, Rank};
use clearway_queue::{Queue, QueueId};

use super::{Block, Home};
use crate::{Device, Error, Result};

/// What a pool's blocks keep alive.
#[derive(Debug)]
pub(crate) struct PoolState {
    pub device: Device,
    pub core: Arc<clearway_alloc::Pool>,
    pub is_shareable: bool,
    _source: Option<SourceOwner>,
    /// An empty block that each launch writes, which puts the launches in order.
    pub launches: Block,
    users: Mutex<Users>,
}

/// The allocator's pool holds its source only weakly.
struct SourceOwner(#[expect(dead_code, reason = "it acts by being held")] Arc<dyn PoolSource>);

impl std::fmt::Debug for SourceOwner {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("PoolSource")
    }
}

#[derive(Debug)]
enum Users {
    Streams(BTreeMap<QueueId, (Arc<Queue>, Arc<Cache>)>),
    Captures(Arc<Cache>),
}

impl PoolState {
    pub(crate) fn new(
        device: &Device,
        (kind, label): (PoolKind, PoolLabel),
        source: Option<Arc<dyn PoolSource>>,
        is_shareable: bool,
    ) -> Arc<Self> {
        Arc::new(Self {
            device: device.clone(),
            core: clearway_alloc::Pool::new(kind, label, source.as_ref()),
            is_shareable,
            _source: source.map(SourceOwner),
            launches: Block::new(0, 0, Home::Pinned(device.clone())),
            users: Mutex::new(Rank::Leaf, Users::Streams(BTreeMap::new())),
        })
    }

    fn mixed_use(&self) -> Error {
        Error::InvalidArgument(format!(
            "pool {} serves either streams or captures, since a graph also uses the memory that it has \
             freed: make a pool for each",
            self.core.id
        ))
    }

    /// The heaps of one stream.
    pub(crate) fn cache_for(&self, queue: &Arc<Queue>) -> Result<Arc<Cache>> {
        let mut made = None;
        loop {
            {
                let Users::Streams(caches) = &mut *self.users.lock() else { return Err(self.mixed_use()) };
                if let Some(cache) = made.take() {
                    caches.retain(|_, (queue, _)| !queue.is_closed());
                    caches.entry(queue.id).or_insert((queue.clone(), cache));
                }
                if let Some((_, cache)) = caches.get(&queue.id) {
                    return Ok(cache.clone());
                }
            }
            made = Some(self.device.allocator().new_cache(&self.core, Some(queue.clone())));
        }
    }

    /// The heaps that all its captures share.
    pub(crate) fn cache_for_captures(&self) -> Result<Arc<Cache>> {
        let mut made = None;
        loop {
            {
                let users = &mut *self.users.lock();
                match (&*users, made.take()) {
                    (Users::Captures(cache), _) => return Ok(cache.clone()),
                    (Users::Streams(caches), _) if !caches.is_empty() => return Err(self.mixed_use()),
                    (Users::Streams(_), Some(cache)) => {
                        self.core.dedicate_to_graphs();
                        *users = Users::Captures(cache);
                        continue;
                    }
                    (Users::Streams(_), None) => {}
                }
            }
            made = Some(self.device.allocator().new_cache(&self.core, None));
        }
    }
}

impl Drop for PoolState {
    fn drop(&mut self) {
        // If the end of a launch was lost, the pool is never closed and keeps its memory.
        if let Ok(launches) = self.launches.conflicts(true) {
            self.device.allocator().close_pool(&self.core, !launches.is_empty());
        }
    }
}
