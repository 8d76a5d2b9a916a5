//! An open device with owned streams, events and memory, so that a case reads as its promise.
//!
//! Two rules make the calls here sound. **Liveness:** every handle and range borrows the rig, which
//! gives them back only when it is dropped, and only after the device is idle. **Order:** a case
//! orders its conflicting accesses, or runs on the seeded host, where work never overlaps.

use std::ptr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use clearway_driver::{
    Address, Backend, Device, RawEvent, RawGraph, RawPage, RawStream, Result, StreamOrdering, Transfer,
};
use clearway_testkit::{Gate, PATIENCE};

const STAGING_BYTES: u64 = 64 << 10;

/// How long a case lets wrongly unblocked work run before it looks. A correct backend passes at any value.
const CHANCE: Duration = Duration::from_millis(30);

#[derive(Debug)]
enum Owned {
    Stream(RawStream),
    Event(RawEvent),
    Graph(RawGraph),
    Memory(Address),
    Pinned(Address),
    Page(RawPage),
    /// A reservation that is mapped from end to end.
    Mapped(Address, u64),
}

/// One open device. Its methods, and those of what it makes, panic if the backend fails.
#[derive(Debug)]
pub struct Rig {
    /// The device itself, for calls that the rig does not wrap.
    pub device: Arc<dyn Device>,
    owned: Mutex<Vec<Owned>>,
    /// Allocated up front, since allocating may block on a busy device.
    staging: Mutex<Address>,
}

impl Rig {
    /// Opens a device.
    pub fn open(backend: &dyn Backend, ordinal: usize) -> Self {
        let device = backend.open(ordinal).unwrap();
        let staging = device.allocate_pinned(STAGING_BYTES).unwrap();
        Self { device, owned: Mutex::new(vec![Owned::Pinned(staging)]), staging: Mutex::new(staging) }
    }

    fn own<T: Copy>(&self, value: T, kind: fn(T) -> Owned) -> T {
        self.owned.lock().unwrap().push(kind(value));
        value
    }

    /// A new non-blocking stream.
    pub fn stream(&self) -> Stream<'_> {
        self.stream_with(StreamOrdering::NonBlocking, 0)
    }

    /// A new blocking stream.
    pub fn blocking_stream(&self) -> Stream<'_> {
        self.stream_with(StreamOrdering::Blocking, 0)
    }

    /// A new stream of any kind.
    pub fn stream_with(&self, ordering: StreamOrdering, priority: i32) -> Stream<'_> {
        Stream {
            rig: self,
            raw: self.own(self.device.create_stream(ordering, priority).unwrap(), Owned::Stream),
        }
    }

    /// The default stream.
    pub fn default_stream(&self) -> Stream<'_> {
        Stream { rig: self, raw: RawStream::DEFAULT }
    }

    /// The per-thread stream of whichever thread uses the value.
    pub fn per_thread_stream(&self) -> Stream<'_> {
        Stream { rig: self, raw: RawStream::PER_THREAD }
    }

    /// A stream that the rig does not own.
    ///
    /// # Safety
    /// The handle is live whenever the value is used.
    pub unsafe fn adopt(&self, raw: RawStream) -> Stream<'_> {
        Stream { rig: self, raw }
    }

    /// A new event.
    pub fn event(&self, timing: bool) -> Event<'_> {
        Event { rig: self, raw: self.own(self.device.create_event(timing).unwrap(), Owned::Event) }
    }

    /// New device memory, filled with zeros. It waits for the default stream.
    pub fn memory(&self, bytes: u64) -> Span<'_> {
        let span =
            Span { rig: self, address: self.own(self.device.allocate(bytes).unwrap(), Owned::Memory), bytes };
        self.default_stream().fill(span, 0).finish();
        span
    }

    /// A new page of the smallest size.
    pub fn page(&self) -> RawPage {
        self.own(self.device.create_page(self.granule()).unwrap(), Owned::Page)
    }

    /// The unit of pages and mappings.
    pub fn granule(&self) -> u64 {
        self.device.info().page_granularity.unwrap()
    }

    /// New addresses with pages from [`Self::page`] side by side, for this device and `peers`.
    pub fn mapped(&self, pages: &[RawPage], peers: &[usize]) -> Span<'_> {
        let (unit, bytes) = (self.granule(), self.granule() * pages.len() as u64);
        let address = self.device.reserve_addresses(bytes).unwrap();
        // SAFETY: the reservation is new and each part is mapped once. Backends check the pages.
        unsafe {
            (0..)
                .zip(pages)
                .for_each(|(at, &page)| self.device.map(address + at * unit, unit, page).unwrap());
            self.device.set_access(address, bytes, peers).unwrap();
        }
        self.owned.lock().unwrap().push(Owned::Mapped(address, bytes));
        Span { rig: self, address, bytes }
    }

    /// New pinned host memory with the given content.
    pub fn pinned(&self, content: &[u8]) -> Span<'_> {
        let bytes = content.len() as u64;
        let address = self.own(self.device.allocate_pinned(bytes).unwrap(), Owned::Pinned);
        // SAFETY: the allocation is new, and as long as the content.
        unsafe { ptr::copy_nonoverlapping(content.as_ptr(), pointer(address), content.len()) };
        Span { rig: self, address, bytes }
    }

    /// A range that the rig does not own.
    ///
    /// # Safety
    /// The range is valid from whenever work on it is queued until that work ends.
    pub unsafe fn span(&self, address: Address, bytes: u64) -> Span<'_> {
        Span { rig: self, address, bytes }
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        // Work may still be running on a failed device, so its memory is left alone.
        if self.device.synchronize().is_err() || std::thread::panicking() {
            return;
        }
        for owned in self.owned.get_mut().unwrap().drain(..) {
            // SAFETY: nothing borrows the rig any more, the device is idle, and each is given back once.
            let result = unsafe {
                match owned {
                    Owned::Stream(stream) => self.device.destroy_stream(stream),
                    Owned::Event(event) => self.device.destroy_event(event),
                    Owned::Graph(graph) => self.device.destroy_graph(graph),
                    Owned::Memory(address) => self.device.free(address),
                    Owned::Pinned(address) => self.device.free_pinned(address),
                    Owned::Page(page) => self.device.release_page(page),
                    Owned::Mapped(base, bytes) => {
                        self.device.unmap(base, bytes).and_then(|()| self.device.free_addresses(base, bytes))
                    }
                }
            };
            result.unwrap();
        }
    }
}

fn pointer(address: Address) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address as usize)
}

/// A range of device or pinned memory.
#[derive(Debug, Clone, Copy)]
pub struct Span<'r> {
    rig: &'r Rig,
    address: Address,
    bytes: u64,
}

impl Span<'_> {
    /// Its first address.
    pub fn address(self) -> Address {
        self.address
    }

    /// A part of it.
    pub fn part(self, offset: u64, bytes: u64) -> Self {
        assert!(offset + bytes <= self.bytes, "{bytes} bytes at {offset} leave a span of {}", self.bytes);
        Self { rig: self.rig, address: self.address + offset, bytes }
    }
}

/// A stream. The methods that queue work return it, so that they chain.
#[derive(Debug, Clone, Copy)]
pub struct Stream<'r> {
    rig: &'r Rig,
    raw: RawStream,
}

impl<'r> Stream<'r> {
    /// Its handle.
    pub fn raw(self) -> RawStream {
        self.raw
    }

    /// Its ordering and priority.
    pub fn describe(self) -> (StreamOrdering, i32) {
        // SAFETY: liveness.
        unsafe { self.rig.device.describe_stream(self.raw) }.unwrap()
    }

    /// Queues a fill.
    pub fn fill(self, span: Span<'_>, value: u8) -> Self {
        // SAFETY: liveness and order.
        unsafe { self.rig.device.memset(self.raw, span.address, value, span.bytes) }.unwrap();
        self
    }

    /// Queues a copy between spans of one length.
    pub fn copy(self, transfer: Transfer, to: Span<'_>, from: Span<'_>) -> Self {
        assert_eq!(to.bytes, from.bytes);
        // SAFETY: liveness and order.
        unsafe { self.rig.device.copy(self.raw, transfer, to.address, from.address, to.bytes) }.unwrap();
        self
    }

    /// Queues a host function.
    pub fn run(self, function: impl FnOnce() + Send + 'static) -> Self {
        // SAFETY: liveness.
        unsafe { self.rig.device.launch_host_function(self.raw, Box::new(function)) }.unwrap();
        self
    }

    /// Queues or captures a host function that can run many times.
    pub fn repeat(self, function: impl Fn() + Send + Sync + 'static) -> Self {
        // SAFETY: liveness.
        unsafe { self.rig.device.launch_repeating_host_function(self.raw, Arc::new(function)) }.unwrap();
        self
    }

    /// Begins a capture.
    pub fn capture(self) -> Self {
        // SAFETY: liveness.
        unsafe { self.rig.device.begin_capture(self.raw) }.unwrap();
        self
    }

    /// The capture that it takes part in.
    pub fn capture_id(self) -> Result<Option<u64>> {
        // SAFETY: liveness.
        unsafe { self.rig.device.capture_id(self.raw) }
    }

    /// Ends its capture.
    pub fn end_capture(self) -> Result<Graph<'r>> {
        // SAFETY: liveness.
        let raw = unsafe { self.rig.device.end_capture(self.raw) }?;
        Ok(Graph { rig: self.rig, raw: self.rig.own(raw, Owned::Graph) })
    }

    /// Queues one run of a graph.
    pub fn launch(self, graph: Graph<'_>) -> Self {
        // SAFETY: liveness and order.
        unsafe { graph.rig.device.launch_graph(graph.raw, self.raw) }.unwrap();
        self
    }

    /// Holds later work until the gate opens.
    pub fn gate(self) -> Gate {
        // SAFETY: liveness.
        unsafe { Gate::hold(&*self.rig.device, self.raw) }
    }

    /// Makes later work wait for an event.
    pub fn wait(self, event: Event<'_>) -> Self {
        // SAFETY: liveness.
        unsafe { self.rig.device.stream_wait_event(self.raw, event.raw) }.unwrap();
        self
    }

    /// Records a new event.
    pub fn record(self) -> Event<'r> {
        self.rig.event(false).record(self)
    }

    /// Whether its work has ended.
    pub fn is_idle(self) -> bool {
        // SAFETY: liveness.
        unsafe { self.rig.device.query_stream(self.raw) }.unwrap()
    }

    /// Waits for its work so far.
    #[track_caller]
    pub fn finish(self) {
        self.record().finish();
    }

    /// Uploads bytes, and waits until they have arrived.
    pub fn write(self, to: Span<'_>, content: &[u8]) {
        self.copy(Transfer::ToDevice, to, self.rig.pinned(content)).finish();
    }

    /// Downloads up to 64 KiB, after the stream's work so far.
    #[track_caller]
    pub fn read(self, from: Span<'_>) -> Vec<u8> {
        let staging = self.rig.staging.lock().unwrap();
        let to = Span { rig: self.rig, address: *staging, bytes: STAGING_BYTES }.part(0, from.bytes);
        self.copy(Transfer::ToHost, to, from).finish();
        // SAFETY: the copy into this pinned range has ended, and the lock keeps other copies out.
        unsafe { std::slice::from_raw_parts(pointer(to.address), to.bytes as usize) }.to_vec()
    }
}

/// An executable graph.
#[derive(Debug, Clone, Copy)]
pub struct Graph<'r> {
    rig: &'r Rig,
    raw: RawGraph,
}

impl Graph<'_> {
    /// Its handle.
    pub fn raw(self) -> RawGraph {
        self.raw
    }
}

/// An event.
#[derive(Debug, Clone, Copy)]
pub struct Event<'r> {
    rig: &'r Rig,
    raw: RawEvent,
}

impl Event<'_> {
    /// Its handle.
    pub fn raw(self) -> RawEvent {
        self.raw
    }

    /// Records it on a stream.
    pub fn record(self, stream: Stream<'_>) -> Self {
        // SAFETY: liveness.
        unsafe { self.rig.device.record_event(self.raw, stream.raw) }.unwrap();
        self
    }

    /// Records it over the whole device.
    pub fn record_device(self) -> Self {
        // SAFETY: liveness.
        unsafe { self.rig.device.record_device_event(self.raw) }.unwrap();
        self
    }

    /// Whether its work has ended.
    pub fn has_ended(self) -> bool {
        // SAFETY: liveness.
        unsafe { self.rig.device.query_event(self.raw) }.unwrap()
    }

    /// Waits for it, and tells whether it ended in time.
    pub fn wait(self, timeout: Option<Duration>) -> Result<bool> {
        // SAFETY: liveness.
        unsafe { self.rig.device.wait_event(self.raw, timeout) }
    }

    /// Whether its work stays unfinished when given a chance to run.
    pub fn is_held_back(self) -> bool {
        !self.wait(Some(CHANCE)).unwrap()
    }

    /// Waits for it.
    #[track_caller]
    pub fn finish(self) {
        assert_eq!(
            self.wait(Some(PATIENCE / 2)),
            Ok(true),
            "the work is waiting for something that it should not"
        );
    }

    /// The time from `start` to this event.
    pub fn since(self, start: Event<'_>) -> Result<Option<Duration>> {
        // SAFETY: liveness.
        unsafe { self.rig.device.elapsed(start.raw, self.raw) }
    }
}
