//! An ordered queue of work on one device.

mod capture;
mod closures;
mod create;
mod guard;
mod operands;
mod origins;
mod staging;
mod submit;
mod transfer;
mod unordered;
mod workspace;

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;
use clearway_alloc::{Cache, Role, Workspace};
use clearway_queue::{Call, Marker, Queue, WaitKind};

pub(crate) use capture::{Capture, Uses, add_use, has_no_contents};
pub use guard::Guard;
pub(crate) use operands::Access;
pub use operands::{Operands, Pointers, Slices};
pub(crate) use origins::Making;
use submit::refused_in_host_function;

use crate::block::{Block, Home, PoolState, StreamState};
use crate::buffer::bytes_of;
use crate::collective::{DriverExt, QueueExt, StreamStep, Upstream};
use crate::wait::{Wait, polled};
use crate::{Budget, Buffer, Category, Device, Error, Event, Result};

/// An ordered queue of work on one device. Clones share it, and any thread may use it.
///
/// Its methods queue work and return, unless they say that they block. One that allocates polls for
/// pending memory if the device is full, for at most [`Builder::oom_wait`](crate::Builder::oom_wait).
/// Dropping a stream does not wait for its work, which still runs.
///
/// ```
/// # let device = clearway::Device::open(0)?;
/// let stream = device.new_stream()?;
/// let (from, mut to) = (stream.upload(&[1u32, 2, 3])?, stream.zeros(3)?);
/// stream.copy(&from, &mut to)?; // queued
/// assert_eq!(stream.download(&to)?, [1, 2, 3]); // blocks
/// # Ok::<(), clearway::Error>(())
/// ```
#[derive(Clone)]
pub struct Stream {
    state: Arc<StreamState>,
    capture: Option<Arc<Capture>>,
}

/// How a stream is to behave. By default it is non-blocking and of normal priority.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[must_use]
pub struct StreamOptions {
    blocking: bool,
    priority: i32,
}

impl StreamOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether the stream waits for earlier work on the default stream, and that stream for it.
    pub fn blocking(self, blocking: bool) -> Self {
        Self { blocking, ..self }
    }

    /// A lower number is more urgent, and 0 is normal. It is clamped to what the device offers.
    pub fn priority(self, priority: i32) -> Self {
        Self { priority, ..self }
    }
}

impl Stream {
    fn of(state: Arc<StreamState>) -> Self {
        Self { state, capture: None }
    }

    /// A stream on a queue that stays open after it. Its workspace is freed with it.
    pub(crate) fn borrowing(device: Device, queue: Arc<Queue>, workspace: Arc<Workspace>) -> Self {
        let mut state = StreamState::new(device, queue, workspace, 0);
        state.is_borrowed = true;
        Self::of(Arc::new(state))
    }

    /// The same queue, allocating in another way.
    pub(crate) fn view(&self, change: impl FnOnce(&mut StreamState)) -> Self {
        let mut view = StreamState::clone(&self.state);
        view.base.get_or_insert_with(|| self.state.clone());
        change(&mut view);
        Self { state: Arc::new(view), capture: self.capture.clone() }
    }

    pub(crate) fn for_capture(&self, pool: Arc<PoolState>, cache: Arc<Cache>, capture: Arc<Capture>) -> Self {
        let view = self.view(|view| {
            view.workspace = Workspace::new(cache.clone());
            (view.pool, view.cache, view.category) = (Some(pool), cache, Category::Graph);
        });
        Self { capture: Some(capture), ..view }
    }

    /// It is for Clearway's own crates, and not stable.
    #[doc(hidden)]
    #[inline]
    pub fn queue(&self) -> &Arc<Queue> {
        &self.state.queue
    }

    /// [Pauses](Device::close_gate) what could invalidate a capture, if the driver says that it takes part in one.
    /// It is for Clearway's own crates, and not stable.
    #[doc(hidden)]
    #[track_caller]
    pub fn join_capture(&self) -> Result<Option<clearway_queue::Closed>> {
        let (device, queues) = (self.device(), &self.state.allocator.queues);
        if !self.queue().is_capturing() {
            return Ok(None);
        }
        if !queues.driver.gate.is_closed() {
            queues.expect_unseen_captures();
        }
        device.close_gate_at_once().map(Some)
    }

    /// It is for Clearway's own crates, and not stable.
    #[doc(hidden)]
    #[inline]
    pub fn cache(&self) -> &Arc<Cache> {
        &self.state.cache
    }

    pub(crate) fn capture(&self) -> Option<&Capture> {
        self.capture.as_deref()
    }

    /// Whether this is the stream of a [capture](crate::Device::capture), which records work and runs none.
    pub fn is_capturing(&self) -> bool {
        self.capture().is_some()
    }

    /// Fails if this is a capture's stream.
    pub(crate) fn check_eager(&self, what: &str) -> Result<()> {
        match self.capture {
            Some(_) => {
                Err(Error::InvalidArgument(format!("a capture's stream cannot {what}: use another stream")))
            }
            None => Ok(()),
        }
    }

    /// Fails unless `owner`, which holds the thing named `what`, is this stream's device.
    pub(crate) fn check_device(&self, owner: &Device, what: &str) -> Result<()> {
        if owner == self.device() {
            return Ok(());
        }
        self.device().check_same_runtime(owner)?;
        Err(Error::InvalidArgument(format!(
            "the {what} is on {}, but the stream is on {}: use a stream of its device",
            owner.name(),
            self.device().name()
        )))
    }

    pub(crate) fn mark(&self, timing: bool) -> Result<Marker> {
        self.check_eager("record an event or be waited for")?;
        self.state.mark(timing)
    }

    #[inline(always)]
    #[track_caller]
    fn allocate(&self, bytes: u64, role: Role) -> Result<u64> {
        if bytes == 0 {
            Ok(0)
        } else {
            Ok(self.state.allocator.allocate(&self.state.cache, bytes, role, self.state.category)?)
        }
    }

    #[inline]
    #[track_caller]
    fn buffer<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.device().driver().check()?;
        let bytes = bytes_of::<T>(len);
        let (Some(capture), Some(pool)) = (&self.capture, &self.state.pool) else {
            let address = self.allocate(bytes, Role::Tracked)?;
            return Ok(Buffer::new(Block::new(address, bytes, Home::Stream(self.state.clone())), len));
        };
        capture.while_open(|| {
            let home = Home::Graph(pool.clone(), self.state.cache.clone());
            let block = Block::new(self.allocate(bytes, Role::Tracked)?, bytes, home);
            capture.adopt(&block);
            Ok(Buffer::new(block, len))
        })
    }

    /// The same stream, with its allocations counted under `category`.
    pub fn in_category(&self, category: Category) -> Self {
        // Pinned memory is the host's, and a stream allocates the device's.
        self.view(|view| {
            view.category = if category == Category::Pinned { Category::Buffer } else { category }
        })
    }

    /// The device that it runs on.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.state.device
    }

    /// A number that no other stream in this process has or will have.
    pub fn id(&self) -> u64 {
        self.queue().id.0
    }

    /// The vendor's handle, such as a `CUstream`. It is valid for as long as the stream lives.
    pub fn handle(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.queue().raw.0)
    }

    /// Whether it orders itself with the default stream.
    pub fn is_blocking(&self) -> bool {
        self.queue().is_blocking
    }

    /// Its priority. A lower number is more urgent.
    pub fn priority(&self) -> i32 {
        self.state.priority
    }

    /// Allocates a buffer and leaves its contents as they are.
    ///
    /// # Safety
    /// Each element is written before it is read. Until then it holds whatever an earlier buffer left.
    #[inline]
    #[track_caller]
    pub unsafe fn uninit<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.buffer(len)
    }

    /// Allocates memory for work on this stream, and returns its address, aligned to 256 bytes.
    /// Zero bytes give address 0. [`Runtime::free_raw`](crate::Runtime::free_raw) frees it.
    ///
    /// This is for frameworks that track their own memory. Clearway cannot know who uses such a block,
    /// so once freed it serves another stream only after a fence over the whole device.
    #[inline]
    #[track_caller]
    pub fn alloc_raw(&self, bytes: u64) -> Result<u64> {
        self.state.queue.driver.check()?;
        match &self.capture {
            None => self.allocate(bytes, Role::Raw),
            Some(capture) => self.alloc_raw_in(capture, bytes),
        }
    }

    #[cold]
    fn alloc_raw_in(&self, capture: &Capture, bytes: u64) -> Result<u64> {
        capture.while_open(|| self.allocate(bytes, Role::Raw))
    }

    /// The [device's budget](Device::budget) for allocations on this stream.
    pub fn budget(&self) -> Result<Budget> {
        Ok(self.state.allocator.budget(Some(self.cache()))?)
    }

    /// An event after the work queued so far.
    pub fn record(&self) -> Result<Event> {
        Ok(Event { device: self.device().clone(), marker: self.mark(false)? })
    }

    /// Like [`Self::record`], but the event also notes the time, for [`Event::elapsed_since`].
    pub fn record_timed(&self) -> Result<Event> {
        Ok(Event { device: self.device().clone(), marker: self.mark(true)? })
    }

    /// Makes later work on this stream wait for `event`, which may be another device's.
    /// The calling thread does not wait.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        self.device().check_same_runtime(&event.device)?;
        self.check_eager("wait for an event")?;
        self.queue().wait_for(&event.marker)?;
        if event.device != *self.device() {
            let mut causes = Upstream::default();
            causes.add_marker(&event.marker, self.device().driver());
            self.stand_behind(&causes);
        }
        Ok(())
    }

    /// Whether all work queued so far has ended. It fails if a collective among that work has.
    pub fn is_idle(&self) -> Result<bool> {
        self.check_eager("be queried")?;
        let (driver, queue) = (self.device().driver(), self.queue());
        let (handle, stamp, upstream) =
            (queue.handle()?, queue.stamp(), driver.upstreams().step(queue, StreamStep::Peek));
        // SAFETY: `self` holds the stream open.
        let is_idle = driver.call(|device| unsafe { device.query_stream(handle) })?;
        driver.observe(stamp.as_ref().filter(|_| is_idle));
        polled(driver, queue.id, &upstream, is_idle)
    }

    /// **Blocks** until the work queued so far on this stream has ended.
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        self.wait(Call::here("Stream::synchronize"), None)
    }

    /// Like [`Self::synchronize`], but gives up with [`Error::Timeout`](crate::Error::Timeout).
    #[track_caller]
    pub fn synchronize_timeout(&self, timeout: Duration) -> Result<()> {
        self.wait(Call::here("Stream::synchronize"), Some(timeout))
    }

    fn wait(&self, call: Call, timeout: Option<Duration>) -> Result<()> {
        let marker = self.mark(false)?;
        Wait::begin(self.device().driver(), WaitKind::Stream, call, timeout)
            .for_marker(&marker, format_args!("the work of stream {}", self.id()))
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl Eq for Stream {}

impl std::fmt::Debug for Stream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.state.fmt(f)
    }
}
