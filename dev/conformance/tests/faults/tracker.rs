//! An observer that follows ranges, as a library that registers buffers does.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use clearway::history::Action;
use clearway_alloc::{Notice, Observer};

#[derive(Debug, Default)]
struct Ranges {
    present: HashSet<u64>,
    /// The arrivals of ranges that were present, and the departures of those that were not.
    surprises: Vec<Notice>,
}

#[derive(Debug, Default, Clone)]
pub(crate) struct Tracker(Arc<Mutex<Ranges>>);

impl Tracker {
    pub(crate) fn check_each_range_came_and_went(&self) {
        let Ranges { present, surprises } = std::mem::take(&mut *self.0.lock().unwrap());
        assert!(surprises.is_empty(), "the observer did not expect {surprises:?}");
        assert!(present.is_empty(), "the observer heard no release of {present:x?}");
    }
}

impl Observer for Tracker {
    fn event(&self, _: &Notice) {}

    fn snapshot(&self, _: usize) {}

    fn range(&self, notice: &Notice) {
        let ranges = &mut *self.0.lock().unwrap();
        let is_expected = match notice.action {
            Action::SegmentMap | Action::SegmentAlloc => ranges.present.insert(notice.address),
            _ => ranges.present.remove(&notice.address),
        };
        if !is_expected {
            ranges.surprises.push(*notice);
        }
    }

    fn wait(&self, _: bool) -> bool {
        true
    }

    fn reclaim(&self, _: bool) -> bool {
        false
    }
}
