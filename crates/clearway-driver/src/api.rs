//! The traits that every backend implements.

use std::fmt::Debug;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use crate::{
    Address, DeviceInfo, Error, HostFunction, IpcHandle, Library, MemoryInfo, RawEvent, RawGraph, RawPage,
    RawStream, RepeatingHostFunction, Result, StreamOrdering, Transfer,
};

pub(crate) fn address_limit() -> Option<u64> {
    rustix::process::getrlimit(rustix::process::Resource::As).current
}

/// A family of devices behind one vendor library.
pub trait Backend: Debug + Send + Sync {
    /// The prefix of its devices' names: `cuda`, `hip` or `host`.
    fn name(&self) -> &'static str;

    /// The vendor library that it loaded. The host has none.
    fn library(&self) -> Option<Library>;

    /// How many devices there are. Counting touches none of them.
    fn device_count(&self) -> usize;

    /// Runs `work`, whose queries and frees on this thread then invalidate no capture by its mode.
    fn while_relaxed(&self, work: &mut dyn FnMut()) {
        work();
    }

    /// Starts using one device, and no other. Opening it again gives the same device.
    fn open(&self, ordinal: usize) -> Result<Arc<dyn Device>>;
}

/// One device. Any thread may call any method, and finds its own current context unchanged.
///
/// A method blocks only where its documentation says so. After a [sticky](crate::ErrorKind::Sticky)
/// error, every method that can fail returns that error. Inside a host function, every method that
/// can fail returns [`NotPermitted`](crate::ErrorKind::NotPermitted).
///
/// # During a capture
///
/// These fail with [`NotPermitted`](crate::ErrorKind::NotPermitted) and invalidate the capture:
///
/// - [`Self::synchronize`] and [`Self::record_device_event`], from any thread. So may [`Self::free`],
///   [`Self::free_pinned`], [`Self::unmap`] and [`Self::close_import`], and on the host they do;
/// - querying a capturing stream, or launching a graph on it;
/// - querying, timing or blocking on an event that was last recorded in the capture;
/// - making a capturing stream wait for an event that was recorded outside its capture;
/// - using the default stream while a blocking stream captures, or on HIP while any stream does.
///
/// HIP may not notice a launch, a wait for an outside event, or work on the default stream. It then does
/// them at once, and leaves them out of the graph.
///
/// Taking memory stays legal, even if there is none left, and so does using other streams and events.
/// On HIP, an event that was recorded on a stream before its capture began counts as part of the capture:
/// waiting for it fails, and querying it may invalidate the capture.
/// An event recorded in a capture means nothing after it, and must be recorded again before its next use.
///
/// # Safety of handles
///
/// Every `unsafe` method needs its stream, event, graph and page handles to be live: made by this device
/// (or adopted from its context) and not destroyed before the call returns. Each lists what else it
/// needs.
pub trait Device: Debug + Send + Sync {
    /// What never changes about the device.
    fn info(&self) -> &DeviceInfo;

    /// The sticky error that this device has reported, if any. It makes no vendor call. A backend keeps it
    /// in this crate's `Fault`, since callers first ask [`any_device_has_failed`](crate::any_device_has_failed).
    fn fault(&self) -> Option<&Error>;

    /// Calls `work` once with this device current and the thread's capture mode relaxed, as a vendor's
    /// other libraries need, and then restores both. `work` must not unwind.
    fn while_current(&self, work: &mut dyn FnMut()) -> Result<()> {
        work();
        Ok(())
    }

    /// Blocks until all work queued so far, on every stream, has ended.
    fn synchronize(&self) -> Result<()>;

    /// Creates a stream. A priority outside [`DeviceInfo::priorities`] is clamped.
    fn create_stream(&self, ordering: StreamOrdering, priority: i32) -> Result<RawStream>;

    /// Destroys a stream. Its queued work still runs. **On HIP it blocks until that work has ended.**
    /// A stream on which an open capture began is refused. Its events stay usable, which on HIP is not so
    /// for a stream that another user of the library destroys, or for that of a thread that has ended.
    ///
    /// # Safety
    /// The handle is live, and is never used again.
    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()>;

    /// The ordering and priority of a stream. One that belongs to another device is an error. A GPU is not
    /// asked about one that is capturing, which counts as non-blocking and of normal priority.
    ///
    /// # Safety
    /// The handle is a live stream of this backend.
    unsafe fn describe_stream(&self, stream: RawStream) -> Result<(StreamOrdering, i32)>;

    /// The hardware queue that a stream shares with others, where that is known. Vendors do not say.
    /// It makes no vendor call.
    fn shared_queue(&self, _stream: RawStream) -> Option<usize> {
        None
    }

    /// Whether streams may share hardware queues in ways that [`Self::shared_queue`] does not tell.
    fn hides_queues(&self) -> bool {
        true
    }

    /// Whether all work queued on the stream has ended.
    ///
    /// # Safety
    /// The handle is live.
    unsafe fn query_stream(&self, stream: RawStream) -> Result<bool>;

    /// Makes later work on the stream wait for what the event holds now.
    ///
    /// # Safety
    /// Both handles are live. The event may belong to another device of this backend.
    unsafe fn stream_wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()>;

    /// Queues a host function. If it panics, the device fails with a sticky error. Once the device
    /// has failed, queued functions never run. On a capturing stream it is an error, which leaves the
    /// capture valid.
    ///
    /// # Safety
    /// The handle is live, and the stream does not enter a capture during the call.
    unsafe fn launch_host_function(&self, stream: RawStream, function: HostFunction) -> Result<()>;

    /// Like [`Self::launch_host_function`], but it may be captured. The graph then keeps the function
    /// until [`Self::destroy_graph`], and a failed [`Self::end_capture`] drops it, each on its caller's
    /// thread. A capture that another user of the vendor's library began keeps it for good.
    ///
    /// # Safety
    /// The handle is live, and the stream neither enters nor leaves a capture during the call.
    unsafe fn launch_repeating_host_function(
        &self,
        stream: RawStream,
        function: RepeatingHostFunction,
    ) -> Result<()>;

    /// Makes a created stream record its copies, fills and host functions in place of running them.
    /// Another stream joins the capture by waiting for an event recorded in it. The capture is in
    /// relaxed mode, so any thread may end it.
    ///
    /// # Safety
    /// The handle is live, and nothing but [`Self::end_capture`] ends the capture.
    unsafe fn begin_capture(&self, stream: RawStream) -> Result<()>;

    /// Ends the capture that began on this stream, and gives its graph. It is an error if the capture
    /// was invalidated, or if this stream does not wait for all that the others captured. Either way,
    /// all of its streams run work again.
    ///
    /// # Safety
    /// The handle is live.
    unsafe fn end_capture(&self, stream: RawStream) -> Result<RawGraph>;

    /// The capture that the stream takes part in, whoever began it. An id is never reused. If that
    /// capture was invalidated, the error is [`NotPermitted`](crate::ErrorKind::NotPermitted). Asking
    /// invalidates nothing.
    ///
    /// # Safety
    /// The handle is live.
    unsafe fn capture_id(&self, stream: RawStream) -> Result<Option<u64>>;

    /// Whether a blocking stream is capturing, whoever made it. No driver tells of a non-blocking one unless
    /// it is named. Asking invalidates nothing.
    fn captures_on_a_blocking_stream(&self) -> Result<bool>;

    /// Queues one run of a graph. Except on HIP, it also follows the graph's earlier launches on any stream.
    ///
    /// # Safety
    /// Both handles are live. Until the launch ends, each captured copy and fill has what
    /// [`Self::copy`] and [`Self::memset`] need. On HIP, the caller orders it with those earlier launches.
    unsafe fn launch_graph(&self, graph: RawGraph, stream: RawStream) -> Result<()>;

    /// Destroys a graph and drops its host functions. It waits for nothing.
    ///
    /// # Safety
    /// The handle is live and is never used again, and every launch of it has ended.
    unsafe fn destroy_graph(&self, graph: RawGraph) -> Result<()>;

    /// Creates an event, which counts as ended until it is recorded.
    fn create_event(&self, timing: bool) -> Result<RawEvent>;

    /// Destroys an event. Waits already queued on it still hold.
    ///
    /// # Safety
    /// The handle is live, and is never used again.
    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()>;

    /// Makes the event hold the stream's work so far, in place of what it held.
    ///
    /// # Safety
    /// Both handles are live.
    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()>;

    /// Makes the event hold the work so far of every stream on the device, known to us or not.
    ///
    /// # Safety
    /// The handle is live.
    unsafe fn record_device_event(&self, event: RawEvent) -> Result<()>;

    /// Whether the work that the event holds has ended.
    ///
    /// # Safety
    /// The handle is live.
    unsafe fn query_event(&self, event: RawEvent) -> Result<bool>;

    /// Blocks until the event's work has ended (`true`) or the timeout has passed (`false`).
    ///
    /// # Safety
    /// The handle is live.
    unsafe fn wait_event(&self, event: RawEvent, timeout: Option<Duration>) -> Result<bool>;

    /// The time between two timing events, or `None` until both have ended.
    ///
    /// # Safety
    /// Both handles are live.
    unsafe fn elapsed(&self, start: RawEvent, end: RawEvent) -> Result<Option<Duration>>;

    /// Queues a copy. With host memory that is not pinned, it may block on the stream.
    ///
    /// # Safety
    /// The handle is live. The ranges do not overlap, and until the copy ends they stay valid and
    /// nothing else writes either or reads the destination.
    unsafe fn copy(
        &self,
        stream: RawStream,
        transfer: Transfer,
        to: Address,
        from: Address,
        bytes: u64,
    ) -> Result<()>;

    /// Queues a fill of device memory with one byte.
    ///
    /// # Safety
    /// The handle is live. Until the fill ends, the range stays valid and nothing else uses it.
    unsafe fn memset(&self, stream: RawStream, to: Address, value: u8, bytes: u64) -> Result<()>;

    /// The driver's own account of the device's memory.
    fn memory_info(&self) -> Result<MemoryInfo>;

    /// Allocates plain device memory, aligned to at least 256 bytes.
    fn allocate(&self, bytes: u64) -> Result<Address>;

    /// Frees plain device memory. **Blocks until the device is idle.**
    ///
    /// # Safety
    /// The address came from [`Self::allocate`], and nothing uses the memory afterwards.
    unsafe fn free(&self, address: Address) -> Result<()>;

    /// Names a plain allocation so that other processes can import it. A mapped range is refused.
    ///
    /// # Safety
    /// If the address is in a plain allocation, it is its start, and that is not freed before every
    /// import of it is closed.
    unsafe fn export_memory(&self, address: Address) -> Result<IpcHandle>;

    /// Gives this device an address for what another process exported. It takes none of the device's
    /// memory. Only the host can also import what its own process exported.
    fn import_memory(&self, handle: &IpcHandle) -> Result<Address>;

    /// Gives up an import. **May block until the device is idle.**
    ///
    /// # Safety
    /// The address came from [`Self::import_memory`], and no queued or later work uses it.
    unsafe fn close_import(&self, address: Address) -> Result<()>;

    /// Allocates page-aligned host memory that every device can copy to and from without blocking.
    fn allocate_pinned(&self, bytes: u64) -> Result<Address>;

    /// Frees pinned host memory. **Blocks until the device is idle.**
    ///
    /// # Safety
    /// The address came from [`Self::allocate_pinned`], and nothing uses the memory afterwards.
    unsafe fn free_pinned(&self, address: Address) -> Result<()>;

    /// Reserves address space, aligned to the page granularity, of which `bytes` is a multiple.
    fn reserve_addresses(&self, bytes: u64) -> Result<Address>;

    /// The most addresses that the whole process may have, as `ulimit -v` sets. It makes no vendor call.
    fn address_limit(&self) -> Option<u64> {
        address_limit()
    }

    /// Gives back one whole reservation.
    ///
    /// # Safety
    /// The range came from [`Self::reserve_addresses`], has no mappings and is not used again.
    unsafe fn free_addresses(&self, address: Address, bytes: u64) -> Result<()>;

    /// Creates physical memory, exportable and RDMA-capable where the device allows.
    /// `bytes` is a multiple of the page granularity.
    fn create_page(&self, bytes: u64) -> Result<RawPage>;

    /// Has later pages do without RDMA, which a driver may offer and then fail on. Returns whether that
    /// changes anything. It makes no vendor call.
    fn simplify_pages(&self) -> bool {
        false
    }

    /// A descriptor from which another process can import the page. A page that this device created may
    /// be exported many times, and an imported one not at all. Each descriptor keeps the memory alive
    /// while it is open, and is closed on `exec`.
    ///
    /// # Safety
    /// The handle is live.
    unsafe fn export_page(&self, page: RawPage) -> Result<OwnedFd>;

    /// A page of `bytes` that another process exported. It takes none of this device's budget, is mapped,
    /// granted, unmapped and released like any other, and keeps its memory alive after the exporter has
    /// released it. The descriptor may be closed at once. If the page has another size, the host refuses
    /// it here, and a GPU at the earliest in [`Self::map`].
    fn import_page(&self, descriptor: BorrowedFd<'_>, bytes: u64) -> Result<RawPage>;

    /// Releases a page. Its memory goes back once it has no mapping either.
    ///
    /// # Safety
    /// The handle is live, and is never used again.
    unsafe fn release_page(&self, page: RawPage) -> Result<()>;

    /// Maps a whole page, which may be mapped elsewhere too. Nothing can use the range until
    /// [`Self::set_access`]. **Before ROCm 7.14 it blocks on the default and blocking streams.**
    ///
    /// # Safety
    /// The handle is live, and the range is an unmapped part of one of the caller's reservations.
    unsafe fn map(&self, address: Address, bytes: u64, page: RawPage) -> Result<()>;

    /// Lets this device and `peers` read and write a run of whole mappings.
    ///
    /// # Safety
    /// The mappings are the caller's, and stay mapped during the call.
    unsafe fn set_access(&self, address: Address, bytes: u64, peers: &[usize]) -> Result<()>;

    /// Unmaps a run of whole mappings. **May block until the device is idle, and may equally pull
    /// the memory from under running work.**
    ///
    /// # Safety
    /// The mappings are the caller's, and no queued or later work uses the range.
    unsafe fn unmap(&self, address: Address, bytes: u64) -> Result<()>;

    /// Whether [`Self::unmap`] takes a run in one call. Otherwise each mapping may wait for the device anew.
    fn unmaps_runs(&self) -> bool {
        true
    }

    /// Whether this device can use the memory of device `owner` directly.
    fn can_access_peer(&self, owner: usize) -> Result<bool>;

    /// Lets this device use the plain allocations of the open device `owner`. Asking twice is fine.
    fn enable_peer_access(&self, owner: usize) -> Result<()>;
}
