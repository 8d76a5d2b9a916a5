//! The checker: it names races and deadlocks, and counts every host wait.
//!
//! [`Builder::check`](crate::Builder::check) or `CLEARWAY_CHECK=1` turns on the search for races and deadlocks. Waits are counted
//! in any case. Each finding is a warning in `tracing`, or on standard error if nobody listens there.
//!
//! The safe API orders its own work, so races come from work that it cannot order.
//! [`Stream::launch_unordered`](crate::Stream::launch_unordered) declares what such work touches:
//!
//! ```
//! use clearway::check::Use;
//!
//! # fn legacy_solve(_: u64) {}
//! let device = clearway::Runtime::builder().check(true).build()?.device(0)?;
//! let (stream, default_stream) = (device.new_stream()?, device.default_stream());
//! let numbers = stream.upload(&[4.0, 7.0])?;
//! let uses = [Use::write(&numbers)];
//! // SAFETY: this is the bug. Nothing makes the default stream wait for the upload.
//! unsafe { default_stream.launch_unordered("legacy_solve", &uses, |_| legacy_solve(numbers.address())) }?;
//!
//! let races = device.checker().races();
//! assert_eq!((races[0].earlier.call, races[0].later.call), ("upload", "legacy_solve"));
//! # Ok::<(), clearway::Error>(())
//! ```
//!
#![doc = include_str!("overview.md")]

mod monitor;
mod races;
mod report;
mod trace;
pub(crate) mod waits;

use std::path::Path;
use std::sync::Arc;

/// While one exists, this thread's launches, collectives and waits are reported at one line.
///
/// It is for a library, whose users want to read their own line and not the library's. Unlike
/// `#[track_caller]` alone, it reaches through closures and function pointers.
///
/// ```
/// #[track_caller]
/// fn sum(stream: &clearway::Stream, parts: &[clearway::Buffer<u32>]) -> clearway::Result<u32> {
///     let _site = clearway::check::CallSite::enter();
///     parts.iter().map(|part| Ok(stream.download(part)?.iter().sum::<u32>())).sum()
/// }
/// ```
pub use clearway_queue::CallSite;
pub use clearway_queue::WaitKind;
pub(crate) use monitor::Monitor;
pub use races::Use;
pub(crate) use races::slot_of;
pub use report::{Access, Overlap, Race, WaitTotal, Warning, WarningKind};
pub(crate) use trace::{TraceFile, TraceRow, replace_file};
pub use waits::allow_device_waits;

use crate::Result;
pub use crate::error::Deadlock;

/// What the checker has found on all devices of one runtime. [`Runtime::checker`](crate::Runtime::checker)
/// and [`Device::checker`](crate::Device::checker) give one. None of its methods waits for queued work.
#[derive(Debug, Clone)]
pub struct Checker(pub(crate) Arc<Monitor>);

impl Checker {
    /// Whether it looks for races and deadlocks.
    pub fn is_on(&self) -> bool {
        self.0.is_on()
    }

    /// The races so far, in the order of their finding. Those between the same two lines count as one,
    /// and only the first 1,024 are kept.
    pub fn races(&self) -> Vec<Race> {
        self.0.findings.lock().races.clone()
    }

    /// Like [`Self::races`], but forgets them, so that each is reported again if it recurs.
    pub fn take_races(&self) -> Vec<Race> {
        std::mem::take(&mut self.0.findings.lock().races)
    }

    /// What it has warned of so far, each once, other than races.
    pub fn warnings(&self) -> Vec<Warning> {
        self.0.findings.lock().warnings.iter().map(|(_, warning)| warning.clone()).collect()
    }

    /// The host waits that have ended, by call site and device, with the longest total first. They are
    /// counted with the checker off too.
    pub fn waits(&self) -> Vec<WaitTotal> {
        self.0.waits.by_site()
    }

    /// Forgets the accesses to a range of addresses. Call it when memory that is not Clearway's is freed,
    /// or when its work is known to have ended in a way that Clearway cannot see.
    pub fn forget(&self, address: u64, bytes: u64) {
        self.0.with_order(|order| order.shadow.forget(address..address.saturating_add(bytes)));
    }

    /// Keeps the latest `max_events` waits, launches, collectives and findings for [`Self::save_trace`], at
    /// 96 bytes each. 0 turns that off and forgets them. It works with the checker off too.
    pub fn record_trace(&self, max_events: usize) {
        self.0.trace.keep(max_events);
    }

    /// Writes what [`Self::record_trace`] has kept as a Chrome trace, which Perfetto opens.
    pub fn save_trace(&self, path: impl AsRef<Path>) -> Result<()> {
        self.0.trace.save(path.as_ref())
    }
}
