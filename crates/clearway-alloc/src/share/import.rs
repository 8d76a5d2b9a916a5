//! Another process's memory.

use std::os::fd::AsFd;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use clearway_driver::{IpcHandle, RawPage};
use clearway_queue::sync::Backoff;
use clearway_queue::{Call, Cover, Fence, Marker, Need, WaitKind, twice};

use super::MAGIC;
use super::page_server::{Connection, ServerAddress};
use crate::reaper::Waiter;
use crate::{Allocator, BackgroundCall, Error, Result};

/// With this many imports still to close, a new one first gives the reaper so long to catch up.
const BACKLOG: usize = 32;
const BACKLOG_WAIT: Duration = Duration::from_secs(5);

/// Another process's memory. Dropping it never blocks: the reaper lets it go, after the work queued so far.
#[derive(Debug)]
pub struct Import {
    allocator: Arc<Allocator>,
    /// Where it starts here.
    pub address: u64,
    /// The length of its reservation, or 0 for a segment.
    reserved_bytes: u64,
    /// Each with its length, and whether it was mapped.
    pages: Vec<(RawPage, u64, bool)>,
    /// The end of all work on it, if that is known.
    last_uses: OnceLock<Vec<Marker>>,
}

fn parse(handle: &[u8]) -> Option<(&ServerAddress, Vec<[u64; 2]>)> {
    let (server, rest) = handle.strip_prefix(&MAGIC)?.split_first_chunk()?;
    let numbers: Vec<_> = rest.as_chunks().0.iter().map(|&number| u64::from_le_bytes(number)).collect();
    let pages = numbers.as_chunks::<2>().0.to_vec();
    let is_sound = pages.iter().all(|&[_, bytes]| (1..1 << 32).contains(&bytes));
    (is_sound && !pages.is_empty() && rest.len().is_multiple_of(16)).then_some((server, pages))
}

impl Import {
    fn at(allocator: &Arc<Allocator>, address: u64, reserved_bytes: u64) -> Self {
        let (allocator, pages, last_uses) = (allocator.clone(), Vec::new(), OnceLock::new());
        Self { allocator, address, reserved_bytes, pages, last_uses }
    }

    /// Says that no other work uses it, so that it need not follow the rest of the device's once it is dropped.
    pub fn close_after(&self, last_uses: Vec<Marker>) {
        let _ = self.last_uses.set(last_uses);
    }

    /// Maps what [`Allocator::export`] named. For pages it **blocks** on the exporter, for at most a minute each.
    /// It also blocks for up to five seconds while many earlier imports have yet to close.
    #[track_caller]
    pub fn open(allocator: &Arc<Allocator>, handle: &[u8]) -> Result<Self> {
        let (driver, start, mut backoff) = (&allocator.queues.driver, Instant::now(), Backoff::new());
        let mut wait = None;
        while allocator.reaper.calls_waiting() >= BACKLOG && start.elapsed() < BACKLOG_WAIT {
            wait.get_or_insert_with(|| {
                let counted = driver.begin_wait(WaitKind::Memory, Call::here("import"), Some(BACKLOG_WAIT));
                (counted, allocator.reaper.await_as(Waiter::Required))
            });
            backoff.sleep();
        }
        drop(wait);
        if let Ok(segment) = handle.try_into() {
            let address = driver.call(|device| device.import_memory(&IpcHandle(segment)))?;
            return Ok(Self::at(allocator, address, 0));
        }
        let (server, pages) = parse(handle).ok_or_else(|| {
        Error::invalid(format!(
            "these {} bytes name no shared memory that Clearway knows: run the sender under the same Clearway, or \
             without expandable segments",
            handle.len()
        ))
    })?;
        let unreachable = |error: std::io::Error| {
            Error::system(format!(
                "the process that shared this memory did not hand it over ({error}). It must be alive, as the same \
             user and in the same network namespace; otherwise give it CLEARWAY_MEMORY_MODE=segment"
            ))
        };
        let mut connection = Connection::open(server).map_err(unreachable)?;
        let reserved_bytes = pages.iter().map(|[_, bytes]| bytes).sum();
        let address = driver.call(|device| device.reserve_addresses(reserved_bytes))?;
        let (mut import, mut at) = (Self::at(allocator, address, reserved_bytes), address);
        for [serial, bytes] in pages {
            let descriptor = connection.fetch(serial).map_err(unreachable)?;
            let page = driver.call(|device| device.import_page(descriptor.as_fd(), bytes))?;
            // SAFETY: the page is ours, and this is the next unmapped part of our reservation.
            let mapped = driver.call(|device| unsafe { device.map(at, bytes, page) });
            import.pages.push((page, bytes, mapped.is_ok()));
            at += mapped.map(|()| bytes)?;
        }
        let _no_new_peer = allocator.mappings.read();
        let peers = allocator.store.lock().layout.peers.clone();
        // SAFETY: all of the range is mapped, until the import is dropped.
        driver.call(|device| unsafe { device.set_access(address, reserved_bytes, &peers) })?;
        allocator.store.lock().layout.imports.push(address..at);
        Ok(import)
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        let (address, reserved_bytes, pages) =
            (self.address, self.reserved_bytes, std::mem::take(&mut self.pages));
        let (allocator, gate) = (&self.allocator, self.allocator.queues.driver.gate.clone());
        if reserved_bytes > 0 {
            let _no_new_peer = allocator.mappings.read();
            allocator.store.lock().layout.imports.retain(|range| range.start != address);
        }
        // SAFETY: all of these are the import's alone, and the background call follows all work that could use them.
        let run = Box::new(move |device: &dyn clearway_driver::Device| unsafe {
            if reserved_bytes == 0 {
                return device.close_import(address);
            }
            // Each unmap may wait for the device, so one takes them all. If that is refused, it may have done a part.
            let mapped = || pages.iter().filter(|(.., is_mapped)| *is_mapped).map(|(_, bytes, _)| *bytes);
            if mapped().next().is_some() && device.unmap(address, mapped().sum()).is_err() {
                mapped().fold(address, |at, bytes| {
                    let _ = device.unmap(at, bytes);
                    at + bytes
                });
            }
            if gate.is_stopped() {
                return Ok(());
            }
            // Each page holds the exporter's memory, so one that is refused must not strand the rest.
            pages.iter().for_each(|&(page, ..)| _ = twice(|| device.release_page(page)));
            twice(|| device.free_addresses(address, reserved_bytes))
        });
        // Closing a segment is a free, which waits for the streams that we cannot see. An unmap may not.
        let is_free = reserved_bytes == 0 && !allocator.queues.may_record_device_event(Need::Optional);
        let cover = if is_free { Cover::KnownStreams } else { Cover::Device };
        let after = self.last_uses.take().map_or_else(|| Fence::over(cover, Vec::new()), Fence::after);
        allocator.call_in_background(BackgroundCall { after, run });
    }
}
