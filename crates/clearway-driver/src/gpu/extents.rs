//! The size of each mapping, for a library that can unmap only one in a call.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::Address;

/// No driver call is made under its lock.
#[derive(Default)]
pub(super) struct Extents(Mutex<HashMap<Address, u64>>);

impl Extents {
    fn sizes(&self) -> MutexGuard<'_, HashMap<Address, u64>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn add(&self, address: Address, bytes: u64) {
        self.sizes().insert(address, bytes);
    }

    pub(super) fn remove(&self, address: Address) {
        self.sizes().remove(&address);
    }

    /// The address and size of each mapping in a range, or `None` unless it is a run of whole ones.
    pub(super) fn split(&self, address: Address, bytes: u64) -> Option<Vec<(Address, u64)>> {
        let (sizes, mut run, mut covered) = (self.sizes(), Vec::new(), 0);
        while covered < bytes {
            let size = *sizes.get(&(address + covered))?;
            run.push((address + covered, size));
            covered += size;
        }
        (bytes > 0 && covered == bytes).then_some(run)
    }
}
