//! Follows a device's allocations over a stretch of code.

use std::sync::Arc;

use clearway_queue::sync::RecordLock;

use super::Device;
use crate::ledger::{Tracked, UsageCounter};

/// Follows every allocation on one device, from [`Device::track`] until it is dropped.
///
/// ```
/// use clearway::{Category, Scope};
/// # let device = clearway::Device::open(0)?;
/// # let stream = device.new_stream()?;
/// let tracker = device.track();
/// {
///     let _scope = Scope::open("attention");
///     let _scratch = stream.in_category(Category::Workspace).zeros::<u8>(4096)?;
/// }
/// let seen = tracker.report();
/// assert_eq!(seen.scopes["attention"].peak_bytes, 4096);
/// assert_eq!(seen.categories[&Category::Workspace].current_bytes, 0);
/// # Ok::<(), clearway::Error>(())
/// ```
///
/// It is fed by the allocator itself, so its totals are the allocator's. While one exists, the device's
/// allocations and frees take one lock in common.
#[derive(Debug)]
pub struct Tracker {
    device: Device,
    tally: Arc<RecordLock<UsageCounter>>,
}

impl Tracker {
    pub(crate) fn new(device: Device) -> Self {
        let tally = Arc::new(RecordLock::new(UsageCounter::default()));
        device.watches().for_each(|(watch, allocator)| watch.add_tracker(allocator, &tally));
        Self { device, tally }
    }

    /// The figures so far. It makes no driver call.
    pub fn report(&self) -> Tracked {
        self.tally.lock().report()
    }
}

impl Drop for Tracker {
    fn drop(&mut self) {
        self.device.watches().for_each(|(watch, allocator)| watch.remove_tracker(allocator, &self.tally));
    }
}
