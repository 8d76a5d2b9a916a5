//! Who holds the memory at the peak.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::{SiteId, Timeline};

/// The live blocks of one source line. Blocks without a line are grouped by their size.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holder {
    /// The line, if it was recorded.
    pub site: Option<SiteId>,
    /// How many blocks there are.
    pub count: u64,
    /// What they asked for together.
    pub requested_bytes: u64,
    /// What the largest asked for.
    pub largest_bytes: u64,
}

impl Timeline {
    /// How many events had passed when the most was first requested.
    pub fn events_to_peak(&self) -> usize {
        self.levels().position(|level| level.requested_bytes == self.peak_requested_bytes()).unwrap_or(0)
    }

    /// The blocks that were live when the most was requested, by source line, the most bytes first.
    pub fn holders_at_peak(&self) -> Vec<Holder> {
        let mut holders = BTreeMap::new();
        for block in self.live_after(self.events_to_peak()) {
            let empty = Holder { site: block.site, count: 0, requested_bytes: 0, largest_bytes: 0 };
            let holder = holders.entry(block.site.ok_or(block.requested_bytes)).or_insert(empty);
            holder.count += 1;
            holder.requested_bytes += block.requested_bytes;
            holder.largest_bytes = holder.largest_bytes.max(block.requested_bytes);
        }
        let mut holders: Vec<_> = holders.into_values().collect();
        holders.sort_by_key(|holder| Reverse(holder.requested_bytes));
        holders
    }
}
