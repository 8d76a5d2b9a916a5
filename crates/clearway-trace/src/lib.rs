//! [Writes](write_snapshot) Clearway's memory snapshots in PyTorch's layout.
//!
//! The hidden items serve the `clearway` command, and any release may change them. They read snapshots, profiler
//! traces and hang dumps, replay the first and find the stalls and hangs in the others. For results that keep
//! their form, run `clearway replay --json` or `clearway check --json`.
//!
//! Files are untrusted. Reading one runs no code from it, never panics, and takes time and memory
//! in proportion to its size.

#[doc(hidden)]
pub mod check;
mod diagnosis;
mod error;
mod explain;
mod file_kind;
#[doc(hidden)]
pub mod files;
mod foreign;
mod hangs;
mod identify;
mod input;
mod json;
mod pickle;
mod profile;
mod pytorch_options;
mod replay;
mod snapshot;
mod text;

pub use snapshot::write_snapshot;
#[doc(hidden)]
pub use {
    error::ReadError,
    explain::{
        Breakdown, Cause, Growth, Holder, Layout, Lifetime, OutOfMemory, Placed, PoolUse, Region, Steps,
    },
    file_kind::FileKind,
    pytorch_options::{OptionsError, PyTorchOptions},
    replay::{Fit, Outcome, Policy, Refusal, Replay, ReplayError, Workload, replay},
    snapshot::{
        Action, Allocation, Event, History, Level, Origin, OriginId, Recorder, Segment, Skipped, Snapshot,
        Stack, Timeline,
    },
    text::{duration, percent, printable, rank_list},
};
