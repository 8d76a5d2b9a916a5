//! Knowing when queued work has ended, without waiting for it.

mod device_wait;
mod driver;
mod fence;
mod gate;
mod lane;
mod mark;
mod timeline;

pub(crate) use driver::twice;
pub(crate) use driver::{Driver, PooledEvent};
pub(crate) use fence::{Cover, Fence, GRACE};
pub(crate) use gate::{Closed, Gate};
pub(crate) use lane::{Lane, LaneId, Owner};
pub(crate) use mark::Mark;
pub(crate) use timeline::{Activity, Need, Timeline};
