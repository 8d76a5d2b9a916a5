//! Device memory that a library allocates for itself, and reports to the ledger.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use clearway_queue::sync::{Mutex, Rank};

/// One entry under [`Ledger::libraries`](crate::Ledger::libraries). It counts until it is dropped, and does
/// not keep the device open.
#[derive(Debug)]
pub struct LibraryMemory(Arc<AtomicU64>);

impl LibraryMemory {
    /// Says how much the library holds now.
    pub fn set(&self, bytes: u64) {
        self.0.store(bytes, Ordering::Relaxed);
    }
}

/// The entries of one device.
pub(crate) struct LibraryAccounts(Mutex<Vec<(&'static str, Arc<AtomicU64>)>>);

impl LibraryAccounts {
    pub(crate) fn new() -> Self {
        Self(Mutex::new(Rank::Leaf, Vec::new()))
    }

    pub(crate) fn open(&self, library: &'static str) -> LibraryMemory {
        let (mut entries, bytes) = (self.0.lock(), Arc::<AtomicU64>::default());
        entries.retain(|(_, bytes)| Arc::strong_count(bytes) > 1);
        entries.push((library, bytes.clone()));
        LibraryMemory(bytes)
    }

    pub(crate) fn sums(&self) -> BTreeMap<&'static str, u64> {
        let mut sums = BTreeMap::new();
        for (library, bytes) in self.0.lock().iter().filter(|entry| Arc::strong_count(&entry.1) > 1) {
            *sums.entry(*library).or_default() += bytes.load(Ordering::Relaxed);
        }
        sums
    }
}
