//! A device's keys, of every operation.

use std::any::{Any, TypeId};
use std::hash::BuildHasher;
use std::sync::{Arc, PoisonError, RwLock};

use hashbrown::{DefaultHashBuilder, HashTable};

use super::slot::Slot;
use super::{Choice, Operation};

/// A program whose shapes never repeat must not grow for ever. At this many keys the table forgets
/// those that can be found again.
const MOST_KEYS: usize = 1 << 16;

struct Row {
    hash: u64,
    slot: Arc<dyn Any + Send + Sync>,
    must_stay: fn(&dyn Any) -> bool,
}

impl Row {
    #[inline]
    fn slot_of<O: Operation>(&self, key: &O) -> Option<&Slot<O>> {
        self.slot.downcast_ref::<Slot<O>>().filter(|slot| slot.key == *key)
    }
}

/// Its lock is held for one lookup or insertion, and never during a search.
#[derive(Default)]
pub(super) struct Table {
    hasher: DefaultHashBuilder,
    rows: RwLock<HashTable<Row>>,
}

impl Table {
    #[inline]
    fn hash<O: Operation>(&self, key: &O) -> u64 {
        self.hasher.hash_one((TypeId::of::<O>(), key))
    }

    /// The key's choice, if that is final.
    #[inline]
    pub(super) fn settled<O: Operation>(&self, key: &O) -> Option<Choice<O::Algorithm>> {
        let (hash, rows) = (self.hash(key), self.rows.read().unwrap_or_else(PoisonError::into_inner));
        rows.iter_hash(hash).find_map(|row| row.slot_of(key))?.settled()
    }

    pub(super) fn get<O: Operation>(&self, key: &O) -> Option<Arc<Slot<O>>> {
        let (hash, rows) = (self.hash(key), self.rows.read().unwrap_or_else(PoisonError::into_inner));
        rows.find(hash, |row| row.slot_of(key).is_some())?.slot.clone().downcast().ok()
    }

    /// Returns the slot that the key then has, which is another thread's if that came first.
    pub(super) fn insert<O: Operation>(&self, slot: Slot<O>) -> Arc<Slot<O>> {
        let (hash, slot) = (self.hash(&slot.key), Arc::new(slot));
        let mut forgotten = Vec::new();
        let mut rows = self.rows.write().unwrap_or_else(PoisonError::into_inner);
        let known = rows.find(hash, |row| row.slot_of(&slot.key).is_some());
        if let Some(known) = known.and_then(|row| row.slot.clone().downcast().ok()) {
            return known;
        }
        if rows.len() % MOST_KEYS == MOST_KEYS - 1 {
            let can_go = |row: &mut Row| Arc::strong_count(&row.slot) == 1 && !(row.must_stay)(&*row.slot);
            forgotten.extend(rows.extract_if(can_go));
        }
        let must_stay = |slot: &dyn Any| slot.downcast_ref::<Slot<O>>().is_some_and(Slot::is_imposed);
        rows.insert_unique(hash, Row { hash, slot: slot.clone(), must_stay }, |row| row.hash);
        drop(rows);
        slot
    }
}
