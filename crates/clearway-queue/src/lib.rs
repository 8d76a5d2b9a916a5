//! Knowing when queued work has ended, without waiting for it.
//!
//! A [`Queue`] is a driver stream, and a [`Marker`] a point in its work. A device's [`Queues`] records its
//! [`Fence`]s, and is the one to ask whether a capture is open. Each host wait is a [`Wait`]. The checker and the
//! tracking of collectives hear of all this from above, as an [`Observer`].
//!
//! **This crate is internal.** Any release may change any of its items. Use `clearway`.

mod capture;
mod device_wait;
mod driver;
mod error;
mod exit;
mod fence;
mod marker;
mod observer;
mod queue;
mod registry;
mod site;
pub mod sync;
mod wait;
mod warning;

pub use capture::{CaptureGate, Closed, Pass};
pub use driver::{Driver, PooledEvent, twice};
pub use error::{Error, Result};
pub use exit::precede_exit_handlers;
pub use fence::{Cover, Fence, GRACE};
pub use marker::Marker;
pub use observer::{Note, ObservedWait, Observer, Recorder};
pub use queue::{Owner, Queue, QueueId};
pub use registry::{Activity, Need, Queues};
pub use site::{Call, CallSite, Site};
pub use wait::{Wait, WaitKind};
pub use warning::warn;
