//! What follows what, as pure data structures. There is no unsafe code, driver, lock or clock here.
//!
//! **This crate is internal.** Any release may change any of its items. Use `clearway::check`.
//!
//! - [`Clocks`] orders the work of streams, by vector clocks.
//! - [`Shadow`] remembers the accesses to each range of memory, and finds those that race.
//! - [`WaitGraph`] finds a cycle of waits that nothing can end.
//!
//! ```
//! use clearway_order::{Access, Clocks, Shadow, StreamKind};
//!
//! let (mut clocks, mut shadow, mut races) = (Clocks::default(), Shadow::default(), Vec::new());
//! for label in ["first write", "second write"] {
//!     let stream = clocks.open(0, StreamKind::NonBlocking);
//!     let write = Access::new(clocks.work(stream), true, label);
//!     shadow.access(0..64, write, &clocks, |earlier| races.push(earlier.label));
//! }
//! assert_eq!(races, ["first write"]);
//! ```

#![forbid(unsafe_code)]

mod clocks;
mod shadow;
mod wait_graph;

pub use clocks::{Clocks, Moment, Slot, Stamp, StreamKind};
pub use shadow::{Access, Shadow};
pub use wait_graph::{Needs, Node, WaitGraph};
