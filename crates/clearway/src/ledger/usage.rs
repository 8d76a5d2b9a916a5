//! Current and peak bytes, by category and scope, over a stretch of code.

use std::collections::{BTreeMap, HashMap};

use clearway_alloc::Label;

use crate::Category;

/// Allocated bytes, each block rounded up to 512, as in [`Stats::allocated_bytes`](crate::Stats).
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Now, including blocks from before the tracker.
    pub current_bytes: u64,
    /// The most at any one time since the tracker began.
    pub peak_bytes: u64,
}

impl Usage {
    fn change(&mut self, bytes: i64) {
        self.current_bytes = self.current_bytes.saturating_add_signed(bytes);
        self.peak_bytes = self.peak_bytes.max(self.current_bytes);
    }
}

/// What a [`Tracker`](crate::Tracker) has seen.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tracked {
    /// All device memory. Pinned memory is the host's, and is only under its category.
    pub total: Usage,
    /// Each category that has had a block.
    pub categories: BTreeMap<Category, Usage>,
    /// Device memory by the innermost scope that it was allocated in. The empty name is for no scope.
    pub scopes: BTreeMap<String, Usage>,
}

#[derive(Debug, Default)]
pub(crate) struct UsageCounter {
    total: Usage,
    categories: BTreeMap<Category, Usage>,
    /// The labels differ only in their scope.
    scopes: HashMap<Label, Usage>,
}

impl UsageCounter {
    pub(crate) fn change(&mut self, mut label: Label, bytes: i64) {
        self.categories.entry(label.category).or_default().change(bytes);
        if std::mem::take(&mut label.category) != Category::Pinned {
            self.total.change(bytes);
            self.scopes.entry(label).or_default().change(bytes);
        }
    }

    pub(crate) fn report(&self) -> Tracked {
        let name = |label: &Label| label.scope().as_deref().unwrap_or_default().to_owned();
        let mut scopes = BTreeMap::<String, Usage>::new();
        for (label, usage) in &self.scopes {
            // A scope may itself have the empty name.
            let sum = scopes.entry(name(label)).or_default();
            sum.current_bytes += usage.current_bytes;
            sum.peak_bytes += usage.peak_bytes;
        }
        Tracked { total: self.total, categories: self.categories.clone(), scopes }
    }
}
