//! One host device: checks and counts each call, then hands it to the scheduler or the memory.

use std::ops::RangeInclusive;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, ptr};

use super::capture::Work;
use super::graph::{Stamp, Stream};
use super::handles::Event;
use super::memory::{Accessible, GRANULE, Purpose};
use super::status::{Counters, Status};
use super::{Machine, invalid, no_such_device};
use crate::{
    Address, Device, DeviceInfo, Error, ErrorKind, HostFunction, IpcHandle, MemoryInfo, RawEvent, RawGraph,
    RawPage, RawStream, RepeatingHostFunction, Result, StreamOrdering, Transfer, capture, host_function,
};

/// An H100's range. Priorities are hints, which the host records and does not act on.
const PRIORITIES: RangeInclusive<i32> = -5..=0;

pub(super) struct HostDevice {
    machine: Arc<Machine>,
    status: Arc<Status>,
    info: DeviceInfo,
}

impl HostDevice {
    pub(super) fn open(machine: Arc<Machine>, ordinal: usize) -> Self {
        let status = machine.statuses[ordinal].clone();
        status.mark_open();
        let info = DeviceInfo {
            ordinal,
            model: super::os::processor_model().into(),
            capability: None,
            total_bytes: status.capacity,
            page_granularity: Some(GRANULE),
            maps_by_default: true,
            captures_span_devices: false,
            free_blocks_launches: false,
            has_device_events: true,
            host_accessible: true,
            priorities: PRIORITIES,
        };
        Self { machine, status, info }
    }

    /// Makes one call under the rules that all share, and counts it.
    fn call<T>(
        &self,
        call: &'static str,
        count: impl FnOnce(&mut Counters),
        body: impl FnOnce(&'static str) -> Result<T>,
    ) -> Result<T> {
        self.status.counters().calls += 1;
        let result =
            host_function::refuse_inside(call).and_then(|()| self.status.check()).and_then(|()| body(call));
        let mut counters = self.status.counters();
        match result.as_ref().map_err(|error| error.kind) {
            Ok(_) => count(&mut counters),
            Err(ErrorKind::Invalid | ErrorKind::NotPermitted) => counters.misuses += 1,
            Err(ErrorKind::OutOfMemory) => counters.out_of_memory += 1,
            Err(_) => {}
        }
        result
    }

    fn stream(&self, call: &'static str, handle: RawStream) -> Result<Stream> {
        self.machine.handles.stream(call, self.info.ordinal, handle)
    }

    fn event(&self, call: &'static str, handle: RawEvent) -> Result<Event> {
        self.machine.handles.event(call, self.info.ordinal, handle)
    }

    fn record(&self, call: &'static str, handle: RawEvent, stream: Option<&Stream>) -> Result<()> {
        let event = self.event(call, handle)?;
        let captured = match stream {
            Some(stream) => self.machine.captures.point(call, stream)?,
            None => self.machine.captures.refuse_on_device(call, self.info.ordinal).map(|()| None)?,
        };
        let (mut marker, mut stamp) = (None, None);
        if captured.is_none() {
            stamp = event.timing.then(Stamp::default);
            marker = self.machine.scheduler.record(self.info.ordinal, stream, stamp.clone());
        }
        self.machine.handles.replace_event(
            call,
            handle,
            Event { marker, stamp, captured, recorded: true, ..event },
        )
    }

    /// An event that the host may ask after, which one recorded in a capture is not.
    fn observable_event(&self, call: &'static str, handle: RawEvent) -> Result<Event> {
        let event = self.event(call, handle)?;
        match &event.captured {
            Some(point) => Err(self.machine.captures.refuse_event(call, point)),
            None => Ok(event),
        }
    }

    /// Adds work to the stream's capture, or else queues it.
    fn submit(&self, call: &'static str, stream: &Stream, work: Work) -> Result<()> {
        if !self.machine.captures.add(call, stream, &work)? {
            self.machine.scheduler.enqueue(stream, Box::new(move || work()));
        }
        Ok(())
    }

    fn peer(&self, call: &'static str, ordinal: usize) -> Result<&Status> {
        let statuses = &self.machine.statuses;
        statuses.get(ordinal).map(Arc::as_ref).ok_or_else(|| no_such_device(call, ordinal, statuses.len()))
    }

    fn check_open(&self, call: &'static str, ordinal: usize) -> Result<()> {
        if !self.peer(call, ordinal)?.is_open() {
            return Err(invalid(call, format!("host:{ordinal} is not open. Open it first")));
        }
        Ok(())
    }

    /// Fails if a device has. Another device's failure is not sticky for this one.
    fn check_sound(&self, call: &'static str, ordinal: usize) -> Result<()> {
        let checked = self.peer(call, ordinal)?.check();
        checked.map_err(|fault| {
            if ordinal == self.info.ordinal {
                fault
            } else {
                Error::new(ErrorKind::Other, call, fault.message)
            }
        })
    }

    /// The wait that hides in a vendor's free or unmap, for the device that owns the memory.
    fn implicit_sync(&self, call: &'static str, owner: usize) -> Result<()> {
        self.machine.captures.refuse_on_device(call, owner)?;
        self.peer(call, owner)?.counters().implicit_syncs += 1;
        self.machine.scheduler.wait_for_device(owner).or_else(|_| self.check_sound(call, owner))
    }

    fn free_after_wait(&self, call: &'static str, address: Address, purpose: Purpose) -> Result<()> {
        self.implicit_sync(call, self.machine.memory.owner(call, address, purpose)?)?;
        self.machine.memory.free(call, address, purpose)
    }

    /// Queues work on ranges of `bytes` each. They are checked now, and again just before it runs, so
    /// that memory freed in between fails the device as on a GPU, and does not crash the process.
    fn enqueue_access<const N: usize>(
        &self,
        call: &'static str,
        stream: &Stream,
        ranges: [(Address, Accessible); N],
        bytes: u64,
        access: impl Fn() + Send + Sync + 'static,
    ) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        let memory = self.machine.memory.clone();
        let check =
            move || ranges.iter().try_for_each(|&(address, place)| memory.check(call, address, bytes, place));
        check()?;
        let job = move || {
            check().map_err(|error| format!("a queued {call} lost its memory: {}", error.message))?;
            access();
            Ok(())
        };
        self.submit(call, stream, Arc::new(job))
    }
}

fn pointer(address: Address) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address as usize)
}

fn uncounted(_: &mut Counters) {}

impl Device for HostDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn fault(&self) -> Option<&Error> {
        self.status.fault()
    }

    fn synchronize(&self) -> Result<()> {
        self.call("synchronize", uncounted, |call| {
            self.machine.captures.refuse_on_device(call, self.info.ordinal)?;
            self.status.counters().device_syncs += 1;
            self.machine.scheduler.wait_for_device(self.info.ordinal)
        })
    }

    fn create_stream(&self, ordering: StreamOrdering, priority: i32) -> Result<RawStream> {
        let priority = priority.clamp(*PRIORITIES.start(), *PRIORITIES.end());
        let create = |_| Ok(self.machine.handles.create_stream(self.info.ordinal, ordering, priority));
        self.call("create_stream", |n| n.live_streams += 1, create)
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        let destroy = |call| {
            if self.machine.captures.began_on(&self.stream(call, stream)?) {
                return Err(capture::origin_destroyed(call, stream));
            }
            self.machine.handles.destroy_stream(call, self.info.ordinal, stream)
        };
        self.call("destroy_stream", |n| n.live_streams -= 1, destroy)
    }

    unsafe fn describe_stream(&self, stream: RawStream) -> Result<(StreamOrdering, i32)> {
        let stream = self.call("describe_stream", uncounted, |call| self.stream(call, stream))?;
        Ok((stream.ordering, stream.priority))
    }

    fn shared_queue(&self, stream: RawStream) -> Option<usize> {
        self.stream("shared_queue", stream).ok()?.queue
    }

    fn hides_queues(&self) -> bool {
        false
    }

    unsafe fn query_stream(&self, stream: RawStream) -> Result<bool> {
        let query = |call| {
            let stream = self.stream(call, stream)?;
            self.machine.captures.refuse_on_stream(call, &stream, "asked after a capturing stream")?;
            let goal = self.machine.scheduler.stream_frontier(&stream);
            self.machine.scheduler.poll(self.info.ordinal, &goal)
        };
        self.call("query_stream", |n| n.stream_queries += 1, query)
    }

    unsafe fn stream_wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        let wait = |call| {
            let stream = self.stream(call, stream)?;
            let event = self.machine.handles.event_of_any_device(call, event)?;
            self.check_sound(call, event.device)?;
            if let Some(point) = &event.captured {
                return self.machine.captures.follow(call, &stream, point);
            }
            if event.recorded {
                let breach = "made captured work wait for an event from outside the capture";
                self.machine.captures.refuse_on_stream(call, &stream, breach)?;
            }
            if let Some(marker) = event.marker {
                self.machine.scheduler.enqueue_wait(&stream, marker);
            }
            // Checked again, since the marker may have just ended through a failure.
            self.check_sound(call, event.device)
        };
        self.call("stream_wait_event", |n| n.stream_waits += 1, wait)
    }

    unsafe fn launch_host_function(&self, stream: RawStream, function: HostFunction) -> Result<()> {
        let launch = |call| {
            let stream = self.stream(call, stream)?;
            if self.machine.captures.point(call, &stream)?.is_some() {
                return Err(capture::one_shot_function(call));
            }
            // The function may use device memory in place, even after the backend is dropped.
            let memory = self.machine.memory.clone();
            let job = move || {
                function();
                drop(memory);
                Ok(())
            };
            self.machine.scheduler.enqueue(&stream, Box::new(job));
            Ok(())
        };
        self.call("launch_host_function", |n| n.host_functions += 1, launch)
    }

    unsafe fn launch_repeating_host_function(
        &self,
        stream: RawStream,
        function: RepeatingHostFunction,
    ) -> Result<()> {
        let memory = self.machine.memory.clone();
        let work = move || {
            // Kept for the same reason as in `launch_host_function`.
            let _ = &memory;
            function();
            Ok(())
        };
        let launch = |call| self.submit(call, &self.stream(call, stream)?, Arc::new(work));
        self.call("launch_repeating_host_function", |n| n.host_functions += 1, launch)
    }

    unsafe fn begin_capture(&self, stream: RawStream) -> Result<()> {
        let begin = |call| {
            capture::check_capturable(call, stream)?;
            self.machine.captures.begin(call, &self.stream(call, stream)?)
        };
        self.call("begin_capture", |n| n.captures += 1, begin)
    }

    unsafe fn end_capture(&self, stream: RawStream) -> Result<RawGraph> {
        let end = |call| self.machine.captures.end(call, &self.stream(call, stream)?);
        self.call("end_capture", |n| n.live_graphs += 1, end)
    }

    unsafe fn capture_id(&self, stream: RawStream) -> Result<Option<u64>> {
        self.call("capture_id", uncounted, |call| self.machine.captures.id(call, &self.stream(call, stream)?))
    }

    fn captures_on_a_blocking_stream(&self) -> Result<bool> {
        self.call("capture_id", uncounted, |_| {
            Ok(self.machine.captures.has_blocking_member(self.info.ordinal))
        })
    }

    unsafe fn launch_graph(&self, graph: RawGraph, stream: RawStream) -> Result<()> {
        let launch = |call| {
            let (captures, stream) = (&self.machine.captures, self.stream(call, stream)?);
            let graph = captures.graph(call, self.info.ordinal, graph)?;
            captures.refuse_on_stream(call, &stream, "launched a graph on a capturing stream")?;
            self.machine.scheduler.launch(&stream, &graph);
            Ok(())
        };
        self.call("launch_graph", |n| n.graph_launches += 1, launch)
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) -> Result<()> {
        let destroy = |call| self.machine.captures.remove(call, self.info.ordinal, graph);
        self.call("destroy_graph", |n| n.live_graphs -= 1, destroy).map(drop)
    }

    fn create_event(&self, timing: bool) -> Result<RawEvent> {
        let create = |_| Ok(self.machine.handles.create_event(self.info.ordinal, timing));
        self.call("create_event", |n| n.live_events += 1, create)
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        let destroy = |call| self.machine.handles.destroy_event(call, self.info.ordinal, event);
        self.call("destroy_event", |n| n.live_events -= 1, destroy)
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        let record = |call| self.record(call, event, Some(&self.stream(call, stream)?));
        self.call("record_event", |n| n.event_records += 1, record)
    }

    unsafe fn record_device_event(&self, event: RawEvent) -> Result<()> {
        let count = |n: &mut Counters| {
            n.event_records += 1;
            n.device_event_records += 1;
        };
        self.call("record_device_event", count, |call| self.record(call, event, None))
    }

    unsafe fn query_event(&self, event: RawEvent) -> Result<bool> {
        let query = |call| {
            self.machine
                .scheduler
                .poll(self.info.ordinal, self.observable_event(call, event)?.marker.as_slice())
        };
        self.call("query_event", |n| n.event_queries += 1, query)
    }

    unsafe fn wait_event(&self, event: RawEvent, timeout: Option<Duration>) -> Result<bool> {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let wait = |call| {
            self.machine.scheduler.wait(
                self.info.ordinal,
                self.observable_event(call, event)?.marker.as_slice(),
                deadline,
            )
        };
        self.call("wait_event", |n| n.event_waits += 1, wait)
    }

    unsafe fn elapsed(&self, start: RawEvent, end: RawEvent) -> Result<Option<Duration>> {
        self.call("elapsed", uncounted, |call| {
            let (start, end) = (self.observable_event(call, start)?, self.observable_event(call, end)?);
            let (Some(from), Some(to)) = (start.stamp, end.stamp) else {
                return Err(invalid(call, "an event has no time. Create both with timing, and record both"));
            };
            let goal: Vec<_> = start.marker.into_iter().chain(end.marker).collect();
            self.machine.scheduler.poll(self.info.ordinal, &goal)?;
            Ok(from.get().zip(to.get()).map(|(from, to)| to.saturating_duration_since(*from)))
        })
    }

    unsafe fn copy(
        &self,
        stream: RawStream,
        transfer: Transfer,
        to: Address,
        from: Address,
        bytes: u64,
    ) -> Result<()> {
        let copy = |call| {
            let stream = self.stream(call, stream)?;
            let here = Accessible::UsableBy(self.info.ordinal);
            let (destination, source, on_host) = match transfer {
                Transfer::ToDevice => (here, Accessible::Host, Some(from)),
                Transfer::ToHost => (Accessible::Host, here, Some(to)),
                Transfer::Within => (here, here, None),
                Transfer::Peer { from, to } => {
                    for ordinal in [from, to] {
                        self.check_open(call, ordinal)?;
                        self.check_sound(call, ordinal)?;
                    }
                    (Accessible::OwnedBy(to), Accessible::OwnedBy(from), None)
                }
            };
            if to.abs_diff(from) < bytes {
                let message =
                    format!("{bytes} bytes at {from:#x} and at {to:#x} overlap. Copy through a third range");
                return Err(invalid(call, message));
            }
            // SAFETY: the caller keeps both ranges valid and undisturbed until the copy ends. Two
            // addresses can name one page, so this is the copy that allows an overlap.
            let access = move || unsafe { ptr::copy(pointer(from), pointer(to), bytes as usize) };
            self.enqueue_access(call, &stream, [(to, destination), (from, source)], bytes, access)?;
            if bytes > 0 && on_host.is_some_and(|address| !self.machine.memory.is_pinned(address)) {
                self.status.counters().pageable_copies += 1;
            }
            Ok(())
        };
        self.call("copy", |n| n.copies += 1, copy)
    }

    unsafe fn memset(&self, stream: RawStream, to: Address, value: u8, bytes: u64) -> Result<()> {
        // SAFETY: the caller keeps the range valid and unused by others until the fill ends.
        let access = move || unsafe { pointer(to).write_bytes(value, bytes as usize) };
        let range = [(to, Accessible::UsableBy(self.info.ordinal))];
        let fill = |call| self.enqueue_access(call, &self.stream(call, stream)?, range, bytes, access);
        self.call("memset", |n| n.memsets += 1, fill)
    }

    fn memory_info(&self) -> Result<MemoryInfo> {
        let used = self.call("memory_info", uncounted, |_| Ok(self.status.counters().bytes_in_use))?;
        Ok(MemoryInfo { free_bytes: self.status.capacity - used, total_bytes: self.status.capacity })
    }

    fn allocate(&self, bytes: u64) -> Result<Address> {
        let allocate = |call| self.machine.memory.allocate(call, self.info.ordinal, bytes);
        self.call("allocate", |n| n.allocations += 1, allocate)
    }

    unsafe fn free(&self, address: Address) -> Result<()> {
        self.call("free", |n| n.frees += 1, |call| self.free_after_wait(call, address, Purpose::Plain))
    }

    unsafe fn export_memory(&self, address: Address) -> Result<IpcHandle> {
        self.call("export_memory", uncounted, |call| self.machine.memory.export(call, address))
    }

    fn import_memory(&self, handle: &IpcHandle) -> Result<Address> {
        let import = |call| self.machine.memory.import(call, self.info.ordinal, handle);
        self.call("import_memory", |n| n.live_imports += 1, import)
    }

    unsafe fn close_import(&self, address: Address) -> Result<()> {
        self.call("close_import", uncounted, |call| {
            let owner = self.machine.memory.owner(call, address, Purpose::Import)?;
            self.free_after_wait(call, address, Purpose::Import)?;
            self.peer(call, owner).map(|owner| owner.counters().live_imports -= 1)
        })
    }

    fn allocate_pinned(&self, bytes: u64) -> Result<Address> {
        let allocate = |call| self.machine.memory.allocate_pinned(call, self.info.ordinal, bytes);
        self.call("allocate_pinned", |n| n.pinned_allocations += 1, allocate)
    }

    unsafe fn free_pinned(&self, address: Address) -> Result<()> {
        let free = |call| self.free_after_wait(call, address, Purpose::Pinned);
        self.call("free_pinned", |n| n.pinned_frees += 1, free)
    }

    fn address_limit(&self) -> Option<u64> {
        crate::api::address_limit().filter(|_| !self.machine.memory.is_imaginary)
    }

    fn reserve_addresses(&self, bytes: u64) -> Result<Address> {
        let reserve = |call| self.machine.memory.reserve(call, self.info.ordinal, bytes);
        self.call("reserve_addresses", |n| n.address_reserves += 1, reserve)
    }

    unsafe fn free_addresses(&self, address: Address, bytes: u64) -> Result<()> {
        let free = |call| self.machine.memory.free_reservation(call, address, bytes);
        self.call("free_addresses", |n| n.address_frees += 1, free)
    }

    fn create_page(&self, bytes: u64) -> Result<RawPage> {
        let create = |call| self.machine.memory.create_page(call, self.info.ordinal, bytes);
        self.call("create_page", |n| n.page_creates += 1, create)
    }

    unsafe fn export_page(&self, page: RawPage) -> Result<OwnedFd> {
        self.call("export_page", uncounted, |call| self.machine.memory.export_page(call, page))
    }

    fn import_page(&self, descriptor: BorrowedFd<'_>, bytes: u64) -> Result<RawPage> {
        let import = |call| self.machine.memory.import_page(call, self.info.ordinal, descriptor, bytes);
        self.call("import_page", uncounted, import)
    }

    unsafe fn release_page(&self, page: RawPage) -> Result<()> {
        self.call(
            "release_page",
            |n| n.page_releases += 1,
            |call| self.machine.memory.release_page(call, page),
        )
    }

    unsafe fn map(&self, address: Address, bytes: u64, page: RawPage) -> Result<()> {
        self.call("map", |n| n.maps += 1, |call| self.machine.memory.map(call, address, bytes, page))
    }

    unsafe fn set_access(&self, address: Address, bytes: u64, peers: &[usize]) -> Result<()> {
        let grant = |call| {
            peers.iter().try_for_each(|&peer| self.peer(call, peer).map(drop))?;
            self.machine.memory.set_access(call, address, bytes, &[peers, &[self.info.ordinal]].concat())
        };
        self.call("set_access", |n| n.set_accesses += 1, grant)
    }

    unsafe fn unmap(&self, address: Address, bytes: u64) -> Result<()> {
        let unmap = |call| {
            self.implicit_sync(call, self.machine.memory.mappings_owner(call, address, bytes)?)?;
            self.machine.memory.unmap(call, address, bytes)
        };
        self.call("unmap", |n| n.unmaps += 1, unmap)
    }

    fn can_access_peer(&self, owner: usize) -> Result<bool> {
        self.call("can_access_peer", uncounted, |call| {
            self.peer(call, owner).map(|_| owner != self.info.ordinal)
        })
    }

    fn enable_peer_access(&self, owner: usize) -> Result<()> {
        self.call("enable_peer_access", uncounted, |call| {
            self.check_open(call, owner)?;
            if owner == self.info.ordinal {
                return Err(invalid(call, format!("host:{owner} is not its own peer. Name another device")));
            }
            self.machine.memory.enable_peer_access(self.info.ordinal, owner);
            Ok(())
        })
    }
}

impl fmt::Debug for HostDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "host:{}", self.info.ordinal)
    }
}
