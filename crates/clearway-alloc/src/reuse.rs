//! Whether the device's progress may decide where a block goes.

use std::time::Duration;

use clearway_queue::QueueId;

use crate::pages::Parking;
use crate::wait::Waiting;
use crate::{Allocator, Cache, Class, Result};

pub(crate) trait Reuse: std::fmt::Debug + Sync {
    /// Whether a request polls for work that has ended, and takes other streams' memory while the device has room.
    fn follows_the_device(&self) -> bool;

    /// Whether a stream may use parked pages now. It `is_drained` if it has seen all pending memory end.
    fn may_use(&self, parking: &Parking, queue: QueueId, is_drained: bool) -> bool;

    /// Returns pending blocks to their heaps, for a miss in this one. Returns whether there were any.
    fn recover(&self, allocator: &Allocator, cache: &Cache, class: Class) -> Result<bool>;

    /// Waits on a full device until it is worth trying again. Returns whether nothing is known to be pending.
    fn pause(&self, waiting: &mut Waiting<'_>) -> Result<bool>;
}

/// Memory is reused as soon as its work is seen to have ended.
#[derive(Debug)]
pub(crate) struct Eager;

impl Reuse for Eager {
    fn follows_the_device(&self) -> bool {
        true
    }

    fn may_use(&self, parking: &Parking, queue: QueueId, _: bool) -> bool {
        parking.fence.known_passed() || parking.is_from(queue)
    }

    fn recover(&self, allocator: &Allocator, _: &Cache, _: Class) -> Result<bool> {
        allocator.collect()
    }

    fn pause(&self, waiting: &mut Waiting<'_>) -> Result<bool> {
        waiting.poll().map(|()| false)
    }
}

/// Whether a fence or the reaper has been quick enough decides nothing.
#[derive(Debug)]
pub(crate) struct Deterministic;

impl Reuse for Deterministic {
    fn follows_the_device(&self) -> bool {
        false
    }

    fn may_use(&self, parking: &Parking, queue: QueueId, is_drained: bool) -> bool {
        !parking.is_to_release && (parking.is_from(queue) || is_drained && parking.fence.known_passed())
    }

    fn recover(&self, allocator: &Allocator, cache: &Cache, class: Class) -> Result<bool> {
        allocator.reclaim_oldest(cache, class)
    }

    fn pause(&self, waiting: &mut Waiting<'_>) -> Result<bool> {
        let allocator = waiting.allocator;
        loop {
            waiting.poll()?;
            if waiting.is_over() || allocator.queues.driver.gate.is_closed() {
                return Ok(false);
            }
            let store = allocator.store.lock();
            let (fences, is_releasing) = (store.pages.open_fences(|_| true), store.has_unmapping_to_do());
            drop(store);
            if allocator.poll(&fences, Duration::ZERO)? && !is_releasing && allocator.pending.is_empty() {
                return Ok(true);
            }
        }
    }
}
