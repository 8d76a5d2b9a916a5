//! Placement for Clearway's allocator: arithmetic on addresses and pages.
//!
//! A [`Heap`] places blocks in the address ranges that it was given. A [`PageTable`] knows which
//! page stands behind which range, and plans how to back a range that is long enough for a request
//! that no hole fits. Nothing here touches memory, a driver, a lock or a clock, so every decision is
//! a function of the calls made so far.
//!
//! **This crate is internal.** Any release may change any of its items. Use `clearway`.

#![forbid(unsafe_code)]

mod bins;
mod check;
mod heap;
mod index;
mod node;
mod pages;
mod plan;
mod spans;

pub use heap::{Block, BlockId, GRAIN, Heap};
pub use pages::{PageId, PageTable, Place, SpaceId};
pub use plan::{Claim, Offer, Part, Source, Window};
pub use spans::Span;

/// A device address.
pub type Address = u64;

/// A run of device addresses.
pub type Range = std::ops::Range<Address>;
