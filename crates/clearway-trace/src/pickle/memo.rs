//! The table through which a pickle refers to an object again.

use std::collections::HashMap;

use super::document::Handle;

/// Picklers number objects in order from 0, which costs one handle each. Any other numbering goes
/// to a map, so that a huge key costs no more than a small one.
#[derive(Default)]
pub(super) struct Memo {
    in_order: Vec<Handle>,
    scattered: HashMap<usize, Handle>,
}

impl Memo {
    /// Stores an object under the number of objects stored so far.
    pub(super) fn push(&mut self, object: Handle) {
        self.put(self.in_order.len() + self.scattered.len(), object);
    }

    pub(super) fn put(&mut self, key: usize, object: Handle) {
        if let Some(slot) = self.in_order.get_mut(key) {
            *slot = object;
        } else if key == self.in_order.len() && self.scattered.is_empty() {
            self.in_order.push(object);
        } else {
            self.scattered.insert(key, object);
        }
    }

    pub(super) fn get(&self, key: usize) -> Option<Handle> {
        self.in_order.get(key).or_else(|| self.scattered.get(&key)).copied()
    }

    pub(super) fn footprint_bytes(&self) -> usize {
        size_of_val(&*self.in_order) + self.scattered.capacity() * size_of::<(usize, Handle)>()
    }
}
