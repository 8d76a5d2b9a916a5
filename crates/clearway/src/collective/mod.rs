//! Follows which collectives, and which other devices' work, each piece of work depends on, so that their failure
//! reaches whoever waits for it. It also finds deadlocks among them, and writes the hang dump.
//!
//! All of this works with the checker off. `interop` has the public side.

mod call;
pub(crate) mod deadlock;
mod dump;
mod launch_order;
mod member;
mod notes;
mod op_list;
mod peer_work;
mod threads;
mod upstream;

pub(crate) use call::Peer;
pub use call::{CollectiveCall, GroupInfo, Supervisor};
pub(crate) use dump::HangDumps;
pub(crate) use member::{CollectiveOp, Membership};
pub(crate) use notes::{DeviceObserver, DriverExt, MarkerExt, Past, QueueExt};
pub(crate) use threads::{Blocked, Thread};
pub(crate) use upstream::{StreamStep, Upstream, UpstreamTable};
