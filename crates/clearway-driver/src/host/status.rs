//! What is known about one device: its counters, its capacity and whether it has failed.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};

use super::lock;
use crate::fault::Fault;
use crate::{Error, ErrorKind, Result, host_function};

/// What a host device has been asked to do. A named call counts once it has succeeded; the two kinds
/// of sync count as the wait begins.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Every call that can fail, whether or not it did.
    pub calls: u64,
    /// Calls refused for a bad argument or handle, or for coming from a host function or during a capture.
    pub misuses: u64,
    /// Calls refused for lack of memory.
    pub out_of_memory: u64,
    /// Calls of `synchronize`.
    pub device_syncs: u64,
    /// Waits for the device inside `free`, `free_pinned`, `unmap` and `close_import`, even if it was idle.
    pub implicit_syncs: u64,
    /// Calls of `allocate`.
    pub allocations: u64,
    /// Calls of `free`.
    pub frees: u64,
    /// Calls of `allocate_pinned`.
    pub pinned_allocations: u64,
    /// Calls of `free_pinned`.
    pub pinned_frees: u64,
    /// Calls of `reserve_addresses`.
    pub address_reserves: u64,
    /// Calls of `free_addresses`.
    pub address_frees: u64,
    /// Calls of `create_page`.
    pub page_creates: u64,
    /// Calls of `release_page`.
    pub page_releases: u64,
    /// Calls of `map`.
    pub maps: u64,
    /// Calls of `set_access`.
    pub set_accesses: u64,
    /// Calls of `unmap`.
    pub unmaps: u64,
    /// Calls of `record_event` and `record_device_event`.
    pub event_records: u64,
    /// Calls of `record_device_event` alone.
    pub device_event_records: u64,
    /// Calls of `query_event`.
    pub event_queries: u64,
    /// Calls of `wait_event`.
    pub event_waits: u64,
    /// Calls of `query_stream`.
    pub stream_queries: u64,
    /// Calls of `stream_wait_event`.
    pub stream_waits: u64,
    /// Calls of `launch_host_function` and `launch_repeating_host_function`.
    pub host_functions: u64,
    /// Calls of `copy`.
    pub copies: u64,
    /// Those copies whose host memory was not pinned, on which a GPU may block.
    pub pageable_copies: u64,
    /// Calls of `memset`.
    pub memsets: u64,
    /// Calls of `begin_capture`.
    pub captures: u64,
    /// Calls of `launch_graph`.
    pub graph_launches: u64,
    /// What plain allocations and pages take from the capacity.
    pub bytes_in_use: u64,
    /// The most that `bytes_in_use` has been.
    pub peak_bytes_in_use: u64,
    /// Streams created and not destroyed.
    pub live_streams: u64,
    /// Events created and not destroyed.
    pub live_events: u64,
    /// Graphs captured and not destroyed.
    pub live_graphs: u64,
    /// Imports opened and not closed, and imported pages that have a handle or a mapping.
    pub live_imports: u64,
    /// Mappings of this device's pages.
    pub live_mappings: u64,
}

pub(super) struct Status {
    pub(super) ordinal: usize,
    pub(super) capacity: u64,
    opened: AtomicBool,
    fault: Fault,
    counters: Mutex<Counters>,
}

impl Status {
    pub(super) fn new(ordinal: usize, capacity: u64) -> Self {
        Self { ordinal, capacity, opened: false.into(), fault: Fault::default(), counters: Mutex::default() }
    }

    pub(super) fn counters(&self) -> MutexGuard<'_, Counters> {
        lock(&self.counters)
    }

    pub(super) fn mark_open(&self) {
        self.opened.store(true, Ordering::Release);
    }

    pub(super) fn is_open(&self) -> bool {
        self.opened.load(Ordering::Acquire)
    }

    pub(super) fn fault(&self) -> Option<&Error> {
        self.fault.get()
    }

    pub(super) fn check(&self) -> Result<()> {
        self.fault().cloned().map_or(Ok(()), Err)
    }

    /// Fails the device for good, and tells whether it was sound until now.
    pub(super) fn fail(&self, cause: &str) -> bool {
        let mut is_first = false;
        self.fault.get_or_init(|| {
            is_first = true;
            host_function::sticky("queued work", &format!("host:{}", self.ordinal), cause)
        });
        is_first
    }

    /// Takes bytes from the capacity.
    pub(super) fn charge(&self, call: &'static str, bytes: u64) -> Result<()> {
        let mut counters = self.counters();
        let free = self.capacity - counters.bytes_in_use;
        if bytes > free {
            let message = format!(
                "host:{} is out of memory: {bytes} bytes are needed and {free} of {} are free. \
                 Free some, or raise the device's capacity",
                self.ordinal, self.capacity
            );
            return Err(Error::new(ErrorKind::OutOfMemory, call, message));
        }
        counters.bytes_in_use += bytes;
        counters.peak_bytes_in_use = counters.peak_bytes_in_use.max(counters.bytes_in_use);
        Ok(())
    }
}
