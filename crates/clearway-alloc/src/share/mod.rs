//! Sharing any raw block with another process, in either memory mode.
//!
//! The handle of a segment is the vendor's own 64 bytes. That of mapped pages is [`MAGIC`], a
//! [page server's](page_server) address, and each page's serial and length.

mod import;
mod page_server;

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use clearway_heap::{Address, Range};
pub use import::Import;
use page_server::ServerAddress;

use crate::pages::{Handle, PageId};
use crate::store::Store;
use crate::{Allocator, Cache, Class, Error, Result};

/// The last byte is the version of the format.
const MAGIC: [u8; 8] = *b"clrwypg\x01";

/// The whole pages that hold a block, and their addresses together.
fn pages_under(store: &Store, cache: &Cache, block: Range) -> Result<(Vec<PageId>, Range)> {
    let mappings = store.pages.mappings_of(&store.caches[cache.index].pool);
    let (first, last) = mappings
        .around(block.start)
        .zip(mappings.around(block.end - 1))
        .ok_or_else(|| Error::unknown_address(block.start))?;
    Ok((
        mappings.within(first.start..last.end).map(|(_, mapping)| mapping.page).collect(),
        first.start..last.end,
    ))
}

impl Allocator {
    /// The segment, or the run of pages, that holds a raw block.
    pub fn base_of(&self, cache: &Cache, class: Class, address: Address) -> Result<Range> {
        let block = address..address + cache.raw_bytes(class, address)?;
        Ok(pages_under(&self.store.lock(), cache, block)?.1)
    }

    /// A handle to what holds a raw block, and the block's offset in that. Those pages never change heaps again.
    pub fn export(self: &Arc<Self>, cache: &Cache, class: Class, address: Address) -> Result<(Vec<u8>, u64)> {
        let block = address..address + cache.raw_bytes(class, address)?;
        let mut store = self.store.lock();
        let (pages, range) = pages_under(&store, cache, block)?;
        let Handle::Page(first) = store.pages[pages[0]].handle else {
            drop(store);
            // SAFETY: it is the start of a segment, which the framework keeps allocated while it is imported.
            let handle = self.queues.driver.call(|device| unsafe { device.export_memory(range.start) })?;
            return Ok((handle.0.to_vec(), address - range.start));
        };
        pages.iter().for_each(|&page| store.pages.note_export(page));
        let numbers: Vec<_> =
            pages.iter().flat_map(|&id| [store.pages[id].serial, store.pages[id].bytes]).collect();
        drop(store);
        // A device that cannot export says so here, and not in the importer.
        // SAFETY: the caller's block keeps the page.
        self.queues.driver.call(|device| unsafe { device.export_page(first) })?;
        let mut handle = [&MAGIC[..], &self.server()?].concat();
        handle.extend(numbers.into_iter().flat_map(u64::to_le_bytes));
        Ok((handle, address - range.start))
    }

    fn server(self: &Arc<Self>) -> Result<ServerAddress> {
        static SERVERS: Mutex<Vec<(Weak<Allocator>, ServerAddress)>> = Mutex::new(Vec::new());
        let mut servers = SERVERS.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, server)) = servers.iter().find(|(served, _)| served.as_ptr() == Arc::as_ptr(self)) {
            return Ok(*server);
        }
        let server = page_server::start(Arc::downgrade(self)).map_err(|error| {
            Error::system(format!("cannot listen for importers ({error}): set CLEARWAY_MEMORY_MODE=segment"))
        })?;
        servers.push((Arc::downgrade(self), server));
        Ok(server)
    }

    /// A descriptor of a page that has been exported.
    fn export_page(&self, serial: u64) -> Result<OwnedFd> {
        let _no_release = self.mappings.write();
        let store = self.store.lock();
        let found = store.pages.iter().find(|(_, page)| page.serial == serial && page.is_exported);
        let Some(Handle::Page(page)) = found.map(|(_, page)| page.handle) else {
            let message = "the shared memory was freed and released: keep it until it has been received";
            return Err(Error::invalid(message.to_owned()));
        };
        drop(store);
        // SAFETY: only the reaper releases pages, and `mappings` keeps it out.
        Ok(self.queues.driver.call(|device| unsafe { device.export_page(page) })?)
    }
}
