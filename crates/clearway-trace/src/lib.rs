//! Reads and replays PyTorch memory snapshots.
//!
//! Files are untrusted. Reading one runs no code from it, never panics, and takes time and memory
//! in proportion to its size.

mod error;
mod input;
mod pickle;
mod snapshot;

pub use error::ReadError;
pub use snapshot::{Action, Allocation, Event, History, Segment, Snapshot, Timeline};
