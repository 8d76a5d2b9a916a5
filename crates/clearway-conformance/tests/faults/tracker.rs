//! An observer that follows ranges, as a library that registers buffers does.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use clearway::framework::{Notice, Observer};
use clearway::history::Action;

#[derive(Debug)]
pub(crate) struct Tracker {
    known: Mutex<HashSet<u64>>,
    /// The releases of ranges that it had never heard of.
    surprises: Arc<Mutex<Vec<Notice>>>,
}

impl Tracker {
    pub(crate) fn new(surprises: Arc<Mutex<Vec<Notice>>>) -> Self {
        Self { known: Mutex::default(), surprises }
    }
}

impl Observer for Tracker {
    fn event(&self, _: &Notice) {}

    fn snapshot(&self, _: usize) {}

    fn range(&self, notice: &Notice) {
        let mut known = self.known.lock().unwrap();
        if matches!(notice.action, Action::SegmentMap | Action::SegmentAlloc) {
            known.insert(notice.address);
        } else if !known.contains(&notice.address) {
            self.surprises.lock().unwrap().push(*notice);
        }
    }

    fn reclaim(&self, _: bool) -> bool {
        false
    }
}
