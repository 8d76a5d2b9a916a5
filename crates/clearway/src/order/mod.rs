//! Knowing when queued work has ended, without waiting for it.

mod driver;
mod fence;
mod gate;
mod lane;
mod mark;

pub(crate) use driver::twice;
pub(crate) use driver::{Driver, PooledEvent};
pub(crate) use fence::{Activity, Fence, GRACE, Timeline};
pub(crate) use gate::{Closed, Gate};
pub(crate) use lane::{Lane, LaneId, Owner};
pub(crate) use mark::Mark;
