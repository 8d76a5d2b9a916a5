//! The two ways for a heap to get memory, and which of them a cache uses.

mod mapped;
mod segments;

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering};

pub(crate) use mapped::{Layout, Mapped};
pub(crate) use segments::Segments;

use crate::miss::{Miss, Supply};
use crate::{Pool, PoolKind, Result};

pub(crate) trait Backing {
    /// Serves a miss from memory that is reserved already, or sets such memory aside for [`Self::grow`].
    fn use_idle_memory(&self, miss: &mut Miss<'_>) -> Result<Supply>;

    /// Gives the heap what was set aside, and new memory for the rest, if the device has room for that.
    fn grow(&self, miss: &mut Miss<'_>) -> Result<Supply>;
}

/// Whether a device's memory comes in mapped pages or in segments.
#[derive(Debug)]
pub struct Mode {
    can_map: bool,
    /// What a framework's setting for expandable segments has asked for.
    asked: AtomicU8,
    fault: OnceLock<String>,
}

const NOTHING: u8 = 0;
const PAGES: u8 = 1;
const SEGMENTS: u8 = 2;

impl Mode {
    /// A device that `can_map` does so, unless there is a `fault`.
    pub fn new(can_map: bool, fault: Option<String>) -> Self {
        Self { can_map, asked: NOTHING.into(), fault: fault.map(OnceLock::from).unwrap_or_default() }
    }

    /// Whether the device's own pool takes pages now.
    pub fn is_mapped(&self) -> bool {
        self.can_map && self.asked.load(Ordering::Relaxed) != SEGMENTS && self.fault().is_none()
    }

    /// Why there are segments in place of pages.
    pub fn fault(&self) -> Option<&str> {
        self.fault.get().map(String::as_str)
    }

    pub(crate) fn can_map(&self) -> bool {
        self.can_map
    }

    /// Returns whether that is a change.
    pub(crate) fn ask(&self, for_pages: bool) -> bool {
        let asked = if for_pages { PAGES } else { SEGMENTS };
        self.asked.swap(asked, Ordering::Relaxed) != asked
    }

    /// Whether a pool is to take pages now, leaving any fault aside.
    pub(crate) fn wants_pages(&self, pool: &Pool) -> bool {
        self.can_map
            && match (pool.kind, self.asked.load(Ordering::Relaxed)) {
                (PoolKind::Device, asked) => asked != SEGMENTS,
                (PoolKind::Private, asked) => asked == PAGES && !pool.has_source() && pool.splits(),
                (PoolKind::Pinned | PoolKind::Uncached | PoolKind::Plain, _) => false,
            }
    }
}
