//! Making and adopting a device's streams.

use std::ffi::c_void;
use std::sync::{Arc, Weak};

use clearway_alloc::Workspace;
use clearway_driver::{RawStream, StreamOrdering};
use clearway_queue::{Owner, Queue};

use super::{Stream, StreamOptions};
use crate::block::{OpenStreams, StreamState};
use crate::{Device, Result};

impl Device {
    /// The default stream, which orders itself with every blocking stream.
    pub fn default_stream(&self) -> Stream {
        let open = || self.open_queue(RawStream::DEFAULT, Owner::Device, true);
        let (queue, workspace) = self.default_stream_slot().get_or_init(open).clone();
        Stream::of(Arc::new(StreamState::new(self.clone(), queue, workspace, 0)))
    }

    /// A new stream of normal priority, which has no implicit order with any other.
    pub fn new_stream(&self) -> Result<Stream> {
        self.new_stream_with(StreamOptions::new())
    }

    /// A new stream.
    pub fn new_stream_with(&self, options: StreamOptions) -> Result<Stream> {
        self.allocator().queues.sweep()?;
        let priorities = &self.driver().info().priorities;
        let options = options.priority(options.priority.clamp(*priorities.start(), *priorities.end()));
        let ordering = if options.blocking { StreamOrdering::Blocking } else { StreamOrdering::NonBlocking };
        let raw = self.driver().call(|device| device.create_stream(ordering, options.priority))?;
        let stream = self.stream_on(raw, Owner::Runtime, options);
        OpenStreams::of(self).0.lock().insert((raw, None), Arc::downgrade(&stream.state));
        Ok(stream)
    }

    /// Uses a stream that was made elsewhere, such as a `CUstream`, and never destroys it.
    ///
    /// While a [`Stream`] for the handle exists, this returns that one. The null handle and 1 are the
    /// default stream. The handle 2 is the calling thread's own stream, and differs between threads.
    ///
    /// # Safety
    /// The handle is a stream of this device, and is not destroyed until the returned stream, its
    /// clones and its buffers have been dropped. Work queued on it from outside declares no buffers,
    /// so the caller orders that work with Clearway's. ROCm's events keep a pointer to their stream, so
    /// there the stream, or for the handle 2 its thread, outlives the device.
    pub unsafe fn adopt_stream(&self, handle: *mut c_void) -> Result<Stream> {
        // SAFETY: the caller makes the promise that this owner stands for.
        unsafe { self.adopt_stream_of(Owner::User, handle) }.inspect(|stream| stream.queue().vouch_for())
    }

    /// It is for Clearway's own crates, and not stable.
    ///
    /// # Safety
    /// The handle is a stream of this device, and lasts as long as `owner` says. On ROCm it outlives the device if a
    /// block was recorded for it.
    #[doc(hidden)]
    pub unsafe fn adopt_stream_of(&self, owner: Owner, handle: *mut c_void) -> Result<Stream> {
        let raw = RawStream(handle.addr());
        let thread = match raw {
            RawStream::DEFAULT | RawStream::LEGACY => return Ok(self.default_stream()),
            RawStream::PER_THREAD => Some(std::thread::current().id()),
            _ => None,
        };
        let open = OpenStreams::of(self);
        let known = open.0.lock().get(&(raw, thread)).and_then(Weak::upgrade);
        if let Some(state) = known {
            return Ok(Stream::of(state));
        }
        self.allocator().queues.sweep()?;
        // SAFETY: the caller says that the handle is a live stream.
        let (ordering, priority) = self.driver().call(|device| unsafe { device.describe_stream(raw) })?;
        let options = StreamOptions::new().blocking(ordering == StreamOrdering::Blocking).priority(priority);
        let stream = self.stream_on(raw, thread.map_or(owner, Owner::Thread), options);
        let mut streams = open.0.lock();
        let slot = streams.entry((raw, thread)).or_default();
        let winner = slot.upgrade().unwrap_or_else(|| stream.state.clone());
        *slot = Arc::downgrade(&winner);
        drop(streams);
        Ok(Stream::of(winner))
    }

    fn open_queue(&self, raw: RawStream, owner: Owner, is_blocking: bool) -> (Arc<Queue>, Arc<Workspace>) {
        let (allocator, queue) =
            (self.allocator(), self.allocator().queues.add_queue(raw, owner, is_blocking));
        (queue.clone(), Workspace::new(allocator.new_cache(&allocator.pool, Some(queue))))
    }

    fn stream_on(&self, raw: RawStream, owner: Owner, options: StreamOptions) -> Stream {
        let (queue, workspace) = self.open_queue(raw, owner, options.blocking);
        Stream::of(Arc::new(StreamState::new(self.clone(), queue, workspace, options.priority)))
    }

    /// A non-blocking queue that lasts as long as the device, for [`Stream::borrowing`].
    pub(crate) fn new_lasting_queue(&self) -> Result<(Arc<Queue>, Arc<Workspace>)> {
        let raw = self.driver().call(|device| device.create_stream(StreamOrdering::NonBlocking, 0))?;
        Ok(self.open_queue(raw, Owner::Runtime, false))
    }
}
