//! A stream as its blocks see it. `Stream` is the handle.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::thread::ThreadId;

use clearway_alloc::{Allocator, Cache, Workspace};
use clearway_driver::RawStream;
use clearway_queue::sync::{Mutex, Rank};
use clearway_queue::{Marker, Owner, Queue};

use super::PoolState;
use crate::{Category, Device, Result};

/// What a stream's blocks keep alive.
#[derive(Clone)]
pub(crate) struct StreamState {
    pub cache: Arc<Cache>,
    pub allocator: Arc<Allocator>,
    pub category: Category,
    pub queue: Arc<Queue>,
    pub device: Device,
    pub priority: i32,
    pub pool: Option<Arc<PoolState>>,
    pub workspace: Arc<Workspace>,
    /// For a view, the stream that it holds open.
    pub base: Option<Arc<Self>>,
    /// Whether the queue outlives it.
    pub is_borrowed: bool,
}

/// A stream's handle, and for the per-thread stream also its thread.
type StreamKey = (RawStream, Option<ThreadId>);

/// A device's streams.
pub(crate) struct OpenStreams(pub Mutex<HashMap<StreamKey, Weak<StreamState>>>);

impl OpenStreams {
    pub(crate) fn of(device: &Device) -> Arc<Self> {
        device.extensions().get_or(|| Self(Mutex::new(Rank::Leaf, HashMap::new())))
    }
}

impl StreamState {
    /// It allocates from the cache that the workspace does.
    pub(crate) fn new(device: Device, queue: Arc<Queue>, workspace: Arc<Workspace>, priority: i32) -> Self {
        let (allocator, cache, category) =
            (device.allocator().clone(), workspace.cache.clone(), Category::Buffer);
        let (pool, base, is_borrowed) = (None, None, false);
        Self { cache, allocator, category, queue, device, priority, pool, workspace, base, is_borrowed }
    }

    pub(crate) fn mark(&self, timing: bool) -> Result<Marker> {
        Ok(self.queue.record(self.queue.driver.event(timing)?)?)
    }

    fn close_queue(&self) {
        let thread = if let Owner::Thread(thread) = self.queue.owner { Some(thread) } else { None };
        let (open, key) = (OpenStreams::of(&self.device), (self.queue.raw, thread));
        let mut streams = open.0.lock();
        if streams.get(&key).is_some_and(|stream| stream.strong_count() == 0) {
            streams.remove(&key);
        }
        drop(streams);
        self.queue.close();
    }
}

impl Drop for StreamState {
    fn drop(&mut self) {
        if self.base.is_none() && self.queue.owner != Owner::Device {
            self.allocator.close_workspace(&self.workspace);
            if !self.is_borrowed {
                self.close_queue();
            }
        }
    }
}

impl std::fmt::Debug for StreamState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Stream({} on {})", self.queue.id.0, self.device.name())
    }
}
