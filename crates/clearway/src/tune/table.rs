//! A device's keys, of every operation.

use std::any::{Any, TypeId};
use std::cell::RefCell;
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, PoisonError, RwLock, Weak};

use hashbrown::{DefaultHashBuilder, HashTable};

use super::slot::Slot;
use super::{Choice, Operation};

/// A program whose shapes never repeat must not grow for ever. At this many keys the table forgets
/// those that can be found again.
const MOST_KEYS: usize = 1 << 16;

/// How many keys a thread can remember.
const RECENT: usize = 4096;

/// A slot that a thread has looked up, with its table's id.
type Recent = Option<(u64, Weak<dyn Any + Send + Sync>)>;

thread_local! {
    /// By hash. It spares a lookup the table's lock, which would take a third of its time.
    static RECENTS: RefCell<Vec<Recent>> = const { RefCell::new(Vec::new()) };
}

struct Row {
    hash: u64,
    slot: Arc<dyn Any + Send + Sync>,
    retire: fn(&dyn Any) -> bool,
}

impl Row {
    #[inline]
    fn slot_of<O: Operation>(&self, key: &O) -> Option<&Slot<O>> {
        self.slot.downcast_ref::<Slot<O>>().filter(|slot| slot.key == *key)
    }
}

/// Its lock is held for one lookup or insertion, and never during a search.
pub(super) struct Table {
    id: u64,
    hasher: DefaultHashBuilder,
    rows: RwLock<HashTable<Row>>,
}

impl Default for Table {
    fn default() -> Self {
        static IDS: AtomicU64 = AtomicU64::new(0);
        Self {
            id: IDS.fetch_add(1, Ordering::Relaxed),
            hasher: DefaultHashBuilder::default(),
            rows: RwLock::default(),
        }
    }
}

impl Table {
    #[inline]
    fn hash<O: Operation>(&self, key: &O) -> u64 {
        self.hasher.hash_one((TypeId::of::<O>(), key))
    }

    /// The key's choice, if that is final.
    #[inline]
    pub(super) fn chosen<O: Operation>(&self, key: &O) -> Option<Choice<O::Algorithm>> {
        let place = self.hash(key) as usize % RECENT;
        let recall = |recents: &RefCell<Vec<Recent>>| {
            recents.borrow().get(place)?.as_ref().filter(|recent| recent.0 == self.id)?.1.upgrade()
        };
        let slot = RECENTS.try_with(recall).ok().flatten().and_then(|slot| slot.downcast::<Slot<O>>().ok());
        slot.filter(|slot| slot.key == *key).and_then(Slot::chosen).or_else(|| self.remember(key, place))
    }

    #[inline(never)]
    fn remember<O: Operation>(&self, key: &O, place: usize) -> Option<Choice<O::Algorithm>> {
        let slot = self.get(key)?;
        let _ = RECENTS.try_with(|recents| {
            let recents = &mut *recents.borrow_mut();
            recents.resize(RECENT, None);
            recents[place] = Some((self.id, Arc::<Slot<O>>::downgrade(&slot)));
        });
        slot.chosen()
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
            let can_go = |row: &mut Row| Arc::strong_count(&row.slot) == 1 && (row.retire)(&*row.slot);
            forgotten.extend(rows.extract_if(can_go));
        }
        let retire = |slot: &dyn Any| slot.downcast_ref::<Slot<O>>().is_some_and(Slot::retire);
        rows.insert_unique(hash, Row { hash, slot: slot.clone(), retire }, |row| row.hash);
        drop(rows);
        slot
    }
}
