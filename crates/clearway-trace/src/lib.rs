//! Reads and replays PyTorch memory snapshots, and [writes](write_snapshot) Clearway's own in their layout.
//! A [`Workload`] compares Clearway with models of PyTorch's allocators, on a device of any capacity.
//! [`check`] finds stalls in profiler traces, and the cause of a hang in its dumps.
//!
//! **Only [`write_snapshot`] is supported.** The rest serves the `clearway` command, and any release may
//! change it. For results that keep their form, run `clearway replay --json` or `clearway check --json`.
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
mod explain;
mod hangs;
mod input;
mod json;
mod kind;
mod pickle;
mod profile;
mod pytorch;
mod replay;
mod snapshot;
mod text;

pub use error::ReadError;
pub use explain::{Breakdown, Cause, Holder, Layout, OutOfMemory, Placed, Region};
pub use kind::FileKind;
pub use pytorch::{OptionsError, PyTorchOptions};
pub use replay::{Fit, Outcome, Policy, Refusal, Replay, ReplayError, Workload, replay};
pub use snapshot::{
    Action, Allocation, Event, History, Level, Recorder, Segment, Site, SiteId, Snapshot, Timeline,
    write_snapshot,
};
#[doc(hidden)]
pub use text::{duration, printable, rank_list};
