//! What memory is for: categories, scopes, and the accounts that are kept by them.

mod libraries;
mod usage;
mod watch;

use std::collections::BTreeMap;

pub(crate) use libraries::LibraryAccounts;
pub use libraries::LibraryMemory;
pub(crate) use usage::UsageCounter;
pub use usage::{Tracked, Usage};
pub(crate) use watch::{Framework, Watch};

use crate::Category;

/// Every byte of one device, at one instant.
///
/// The device categories, `pending_bytes`, `cached_bytes` and `outside_bytes` add up to what the driver
/// says is in use, which is `total_bytes - free_bytes`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ledger {
    /// Allocated bytes by category. [`Category::Pinned`] is host memory, and is not part of the sum.
    pub categories: BTreeMap<Category, u64>,
    /// Freed, but not yet known to be out of use by another stream.
    pub pending_bytes: u64,
    /// Reserved by Clearway and free for reuse.
    pub cached_bytes: u64,
    /// Held by something other than Clearway: the context, a library, another process.
    pub outside_bytes: u64,
    /// The part of `outside_bytes` that libraries such as NCCL report as their own, by library.
    pub libraries: BTreeMap<&'static str, u64>,
    /// What the driver says is free.
    pub free_bytes: u64,
    /// All of the device's memory.
    pub total_bytes: u64,
}
