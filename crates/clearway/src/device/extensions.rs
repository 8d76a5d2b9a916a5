//! State that the modules above, and the wrappers of libraries, keep with a device or a runtime.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::sync::Arc;

use clearway_queue::sync::{Mutex, Rank};

/// One value of each type.
#[derive(Debug)]
pub(crate) struct Extensions(Mutex<HashMap<TypeId, Arc<dyn Any + Send + Sync>>>);

impl Extensions {
    pub(crate) fn new() -> Self {
        Self(Mutex::new(Rank::Leaf, HashMap::new()))
    }

    /// If there is none yet, `make` gives it, under no lock. Of two threads that race here, one drops what it made.
    pub(crate) fn get_or<T: Any + Send + Sync>(&self, make: impl FnOnce() -> T) -> Arc<T> {
        let key = TypeId::of::<T>();
        let known = self.0.lock().get(&key).cloned();
        let value = known.unwrap_or_else(|| {
            let made: Arc<dyn Any + Send + Sync> = Arc::new(make());
            let winner = self.0.lock().entry(key).or_insert_with(|| made.clone()).clone();
            drop(made);
            winner
        });
        value.downcast().unwrap_or_else(|_| unreachable!("a value is kept under its own type"))
    }
}
