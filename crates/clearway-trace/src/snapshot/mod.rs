//! A PyTorch memory snapshot: for each device, the final state and the events that led to it.

mod decode;
mod encode;
mod rewind;

use std::fs::File;
use std::io::Read;
use std::path::Path;

pub use self::encode::write_snapshot;
use crate::{ReadError, kind};

/// What `torch.cuda.memory._dump_snapshot()` wrote, checked for consistency.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Snapshot {
    devices: Vec<Timeline>,
}

impl Snapshot {
    /// Reads a snapshot file: a pickle, plain or gzip, whatever its name.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, ReadError> {
        Self::read(File::open(path).map_err(ReadError::Io)?)
    }

    /// Reads a snapshot to the end of `file`, which needs no buffering.
    pub fn read(file: impl Read) -> Result<Self, ReadError> {
        let records = decode::decode(&kind::open_snapshot(file)?)?;
        let devices = records.into_iter().map(|(device, record)| rewind::rewind(device, record));
        Ok(Self { devices: devices.collect::<Result<_, _>>()? })
    }

    /// The devices that have a segment or an event, by ascending ordinal.
    pub fn devices(&self) -> &[Timeline] {
        &self.devices
    }
}

/// One device's part of a snapshot: a starting state, the events, and the state they lead to.
///
/// Every `alloc` is of an address that is not live, and every `free_completed` of one that is.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Timeline {
    device: usize,
    history: History,
    live_at_start: Vec<Allocation>,
    events: Vec<Event>,
    segments: Vec<Segment>,
    peak_requested_bytes: u64,
    peak_reserved_bytes: u64,
}

impl Timeline {
    /// The device's ordinal in the recorded process.
    pub fn device(&self) -> usize {
        self.device
    }

    /// How much of the process's life the events cover.
    pub fn history(&self) -> History {
        self.history
    }

    /// The allocations that were live before the first event, by ascending address. They are
    /// found by undoing the events, last first, from the final state.
    pub fn live_at_start(&self) -> &[Allocation] {
        &self.live_at_start
    }

    /// The events, oldest first.
    pub fn events(&self) -> &[Event] {
        &self.events
    }

    /// The segments that PyTorch held when the snapshot was taken.
    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }

    /// The most bytes requested at once, the starting state included. An allocation counts from
    /// [`Action::Alloc`] until [`Action::FreeCompleted`].
    pub fn peak_requested_bytes(&self) -> u64 {
        self.peak_requested_bytes
    }

    /// The most bytes that PyTorch held from the driver at once, the starting state included.
    pub fn recorded_peak_reserved_bytes(&self) -> u64 {
        self.peak_reserved_bytes
    }
}

/// How much of a process's life a device's events cover.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum History {
    /// Nothing was requested or reserved before the first event.
    Complete,
    /// Recording began late, or older events were dropped. Earlier peaks are unknown.
    Partial,
    /// There are no events, only the final state.
    None,
}

impl History {
    /// The word for it in reports: `complete`, `partial` or `none`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Complete => "complete",
            Self::Partial => "partial",
            Self::None => "none",
        }
    }
}

/// One entry of PyTorch's allocator history. Fields that its action lacks are 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// What happened.
    pub action: Action,
    /// The address of the block or the segment.
    pub address: u64,
    /// The size of the segment, or the size requested for the block, before rounding.
    pub size_bytes: u64,
    /// The raw handle of the stream that owns the memory.
    pub stream: u64,
}

/// What an [`Event`] records.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// A block was handed to the program.
    Alloc,
    /// The program freed a block, which other streams may still be using.
    FreeRequested,
    /// A freed block became reusable.
    FreeCompleted,
    /// A segment was obtained from the driver.
    SegmentAlloc,
    /// A segment was returned to the driver.
    SegmentFree,
    /// An expandable segment grew.
    SegmentMap,
    /// An expandable segment shrank.
    SegmentUnmap,
    /// A request failed. It has no address.
    OutOfMemory,
    /// An event that moves no memory, such as the taking of a snapshot. It has no fields.
    Other,
}

/// Memory that PyTorch held from the driver in one piece.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Segment {
    /// Its first address.
    pub address: u64,
    /// Its size.
    pub size_bytes: u64,
    /// The raw handle of the stream that owns it.
    pub stream: u64,
    /// Its blocks that are in use, or freed and still waiting for another stream.
    pub live: Vec<Allocation>,
}

/// A live block.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Allocation {
    /// Its address in the recorded process.
    pub address: u64,
    /// The size requested, before rounding.
    pub requested_bytes: u64,
    /// The raw handle of the stream that it was allocated on.
    pub stream: u64,
}
