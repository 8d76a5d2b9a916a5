//! A device's memory block by block, and the events that led there.
//!
//! [`Device::snapshot`](crate::Device::snapshot) takes one. The `clearway-trace` crate writes it in
//! PyTorch's layout.

use std::sync::Arc;

use crate::Category;

/// One device's memory at one instant.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Snapshot {
    /// The device's ordinal.
    pub device: usize,
    /// All that is reserved, in address order.
    pub segments: Vec<Segment>,
    /// The latest events, oldest first, if [history](crate::Device::record_history) is on.
    pub events: Vec<Event>,
}

/// A plain allocation, or a run of adjacent pages. A page that is in no heap stands where it last was.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Segment {
    /// Its first address.
    pub address: u64,
    /// Its length.
    pub bytes: u64,
    /// The vendor's handle of the stream whose heap it is in.
    pub stream: u64,
    /// Whether it serves blocks of over 1 MiB.
    pub is_large: bool,
    /// Whether it is made of mapped pages.
    pub is_mapped: bool,
    /// The [id](crate::Pool::id) of its pool, or 0 for the device's own.
    pub pool: u64,
    /// It is for the C ABI, and not stable.
    #[doc(hidden)]
    pub pool_label: crate::framework::PoolLabel,
    /// Lower for a segment that was made earlier. For a run of pages, that of the first.
    pub serial: u64,
    /// They cover it exactly, in address order.
    pub blocks: Vec<Block>,
}

/// One stretch of a segment.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Block {
    /// Its first address.
    pub address: u64,
    /// Its length.
    pub bytes: u64,
    /// What was asked for, or 0 if it is free.
    pub requested_bytes: u64,
    /// Whether anyone holds it.
    pub state: BlockState,
    /// What it is for, unless it is free.
    pub category: Category,
    /// The scope that it was allocated in.
    pub scope: Option<Arc<str>>,
}

/// Whether anyone holds a block.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum BlockState {
    /// It has not been freed.
    Allocated,
    /// It was freed, and waits for work on another stream.
    Pending,
    /// It is cached.
    Free,
}

/// One thing that the allocator did.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// What happened.
    pub action: Action,
    /// Where. For [`Action::OutOfMemory`], what the driver had free.
    pub address: u64,
    /// A block's size as it was asked for, or the length of a segment or page.
    pub bytes: u64,
    /// The vendor's handle of the stream.
    pub stream: u64,
    /// Microseconds since 1970.
    pub time_us: u64,
    /// A block's category.
    pub category: Category,
    /// The scope that a block was allocated in.
    pub scope: Option<Arc<str>>,
}

/// What an [`Event`] is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// A block was handed out.
    Alloc,
    /// Its holder freed it.
    FreeRequested,
    /// It can be reused.
    FreeCompleted,
    /// A plain allocation was made, or joined another stream's heap.
    SegmentAlloc,
    /// It was released, or left its stream's heap for another.
    SegmentFree,
    /// A page was made, or arrived at another address.
    SegmentMap,
    /// It was released, or left its address for another.
    SegmentUnmap,
    /// A request did not fit.
    OutOfMemory,
}
