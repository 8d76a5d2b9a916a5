//! Reads and replays PyTorch memory snapshots, and [writes](write_snapshot) Clearway's own in their layout.
//! [`check`] finds stalls in profiler traces, and the cause of a hang in its dumps.
//!
//! ```no_run
//! use clearway_trace::{Snapshot, replay};
//!
//! let snapshot = Snapshot::open("snapshot.pickle")?;
//! for timeline in snapshot.devices() {
//!     let pytorch = timeline.recorded_peak_reserved_bytes();
//!     let clearway = replay(timeline, clearway::Runtime::builder())?.peak_reserved_bytes;
//!     println!("device {}: PyTorch {pytorch}, Clearway {clearway}", timeline.device());
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Files are untrusted. Reading one runs no code from it, never panics, and takes time and memory
//! in proportion to its size.

pub mod check;
mod error;
mod hangs;
mod input;
mod json;
mod kind;
mod pickle;
mod profile;
mod replay;
mod snapshot;
mod text;

pub use error::ReadError;
pub use kind::FileKind;
pub use replay::{Replay, ReplayError, replay};
pub use snapshot::{Action, Allocation, Event, History, Segment, Snapshot, Timeline, write_snapshot};
pub use text::{duration, printable, rank_list};
