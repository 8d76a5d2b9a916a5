//! One device's allocator: allocating and freeing, and the lives of its caches and pools.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use clearway_heap::{Address, Heap};
use clearway_queue::sync::{DriverLock, Mutex, Rank};
use clearway_queue::{Cover, Fence, Need, Queue, QueueId, Queues};

use crate::cache::{Placed, SlowPath};
use crate::miss::Miss;
use crate::observe::Reporter;
use crate::pages::{Parking, State};
use crate::pending::Pending;
use crate::pool::CustomSource;
use crate::reaper::Reaper;
use crate::request::Request;
use crate::reuse::{Deterministic, Eager, Reuse};
use crate::store::Store;
use crate::workspace::Workspaces;
use crate::{
    Cache, Category, Class, Directory, Mode, Observer, Pool, PoolKind, PoolSource, Result, Role, policy,
};

/// The settings that the allocator follows.
#[derive(Debug, Clone, Copy)]
pub struct Config {
    /// For how long a request waits on a full device.
    pub oom_wait: Duration,
    /// What is left to the driver.
    pub keep_free: u64,
    /// Whether a program gets the same offsets however far the device has got.
    pub deterministic: bool,
    /// Whether the reaper may work while no caller waits for it.
    pub background: bool,
    /// Whether this thread's requests would rather fail than wait, or have anything released.
    pub is_optional: fn() -> bool,
}

/// The allocator of one device, or of its pinned host memory.
#[derive(Debug)]
pub struct Allocator {
    /// The device's streams.
    pub queues: Arc<Queues>,
    /// The pool of streams that name no other.
    pub pool: Arc<Pool>,
    /// Its settings.
    pub config: Config,
    /// Whether it maps its memory.
    pub mode: Mode,
    /// The smallest page.
    pub(crate) granule: u64,
    pub(crate) reuse: &'static dyn Reuse,
    pub(crate) reporter: Reporter,
    pub(crate) directory: Option<Arc<Directory>>,
    pub(crate) store: Mutex<Store>,
    pub(crate) pending: Pending,
    pub(crate) reaper: Reaper,
    /// Keeps mappings from being unmapped while a peer is given access to them.
    pub(crate) mappings: DriverLock<()>,
    pub(crate) workspaces: Workspaces,
    /// What stands in for the driver's plain allocations.
    pub(crate) malloc: OnceLock<CustomSource>,
}

impl Allocator {
    /// `kind` is that of its own pool. Blocks can be found by their bare address only if there is a `directory`.
    pub fn new(
        queues: Arc<Queues>,
        kind: PoolKind,
        mode: Mode,
        directory: Option<Arc<Directory>>,
        observer: Arc<dyn Observer>,
        config: Config,
    ) -> Arc<Self> {
        let info = queues.driver.info();
        let granularity = info.page_granularity.filter(|_| mode.can_map());
        let reporter = Reporter { observer, device: info.ordinal };
        let granule = policy::GRANULE.next_multiple_of(granularity.unwrap_or(1).max(1));
        Arc::new(Self {
            granule,
            reuse: if config.deterministic { &Deterministic } else { &Eager },
            store: Mutex::new(Rank::Store, Store::new(reporter.clone(), granule)),
            pool: Arc::new(Pool::own(kind)),
            pending: Pending::new(),
            reaper: Reaper::new(),
            mappings: DriverLock::new(()),
            workspaces: Workspaces::new(),
            malloc: OnceLock::new(),
            queues,
            config,
            mode,
            reporter,
            directory,
        })
    }

    /// The cache for one stream in one pool. Without a `queue`, the holders of its blocks order their uses.
    pub fn new_cache(&self, pool: &Arc<Pool>, queue: Option<Arc<Queue>>) -> Arc<Cache> {
        self.admit(&mut self.store.lock(), pool, queue)
    }

    fn admit(&self, store: &mut Store, pool: &Arc<Pool>, queue: Option<Arc<Queue>>) -> Arc<Cache> {
        let keeps_spares = self.reuse.follows_the_device() && !pool.is_retained() && queue.is_some();
        let cache = store.admit(pool, queue, self.mode.wants_pages(pool));
        cache.peek().keeps_spares = keeps_spares;
        cache
    }

    /// Allocates `bytes`, which is not zero, for use in the order of the cache's stream.
    #[inline(always)]
    #[track_caller]
    pub fn allocate(
        self: &Arc<Self>,
        cache: &Arc<Cache>,
        bytes: u64,
        role: Role,
        category: Category,
    ) -> Result<Address> {
        if role == Role::Raw && self.pending.is_polled() {
            return self.allocate_slowly(cache, bytes, role, category, None);
        }
        match cache.try_place(Request::new(bytes, role, category)) {
            Some(placed) if !placed.exceeds_share => Ok(placed.address),
            placed => self.allocate_slowly(cache, bytes, role, category, placed),
        }
    }

    #[cold]
    #[inline(never)]
    #[track_caller]
    fn allocate_slowly(
        self: &Arc<Self>,
        cache: &Arc<Cache>,
        bytes: u64,
        role: Role,
        category: Category,
        placed: Option<Placed>,
    ) -> Result<Address> {
        let request = Request::new(bytes, role, category);
        if placed.is_none() && self.pending.is_polled() {
            self.collect()?;
        }
        let twin = if placed.is_none() && role == Role::Raw { self.twin(cache) } else { None };
        let cache = twin.as_ref().unwrap_or(cache);
        let Some(placed) = placed.or_else(|| cache.try_place(request)) else {
            let placed = self.store.lock().place(cache, request);
            return if let Some(address) = placed { Ok(address) } else { Miss::serve(self, cache, request) };
        };
        if placed.exceeds_share {
            self.store.lock().caches.with_gauges(|_| ());
        }
        Ok(placed.address)
    }

    /// The cache that serves in this one's place, if the memory mode has changed since it was made.
    pub(crate) fn twin(&self, cache: &Cache) -> Option<Arc<Cache>> {
        let known = Some(cache.peek()).filter(|local| local.has(SlowPath::Twin))?.twin.clone();
        known.or_else(|| {
            let store = &mut *self.store.lock();
            let (pool, local) = (store.caches[cache.index].pool.clone(), cache.peek());
            let (is_wanted, known, queue) =
                (local.has(SlowPath::Twin), local.twin.clone(), local.queue.clone());
            drop(local);
            let twin = is_wanted.then(|| known.unwrap_or_else(|| self.admit(store, &pool, queue)))?;
            Some(cache.peek().twin.insert(twin).clone())
        })
    }

    /// Follows PyTorch's setting of that name: later raw blocks are in mapped pages, in a framework's pools too,
    /// or else in segments. A device that does not map its memory takes no notice.
    pub fn set_expandable_segments(&self, on: bool) {
        let store = self.store.lock();
        let has_changed = self.mode.ask(on);
        for entry in store.caches.iter().take_while(|_| has_changed) {
            entry.cache.peek().set(SlowPath::Twin, entry.wants_pages != self.mode.wants_pages(&entry.pool));
        }
    }

    /// Has the segments of pools that have no source come from `malloc`, in place of the driver. Only the first call counts.
    ///
    /// # Safety
    /// The first call comes before any allocation. The memory is the device's, and its `free` waits for that as the driver's does.
    pub unsafe fn replace_malloc(&self, malloc: impl FnOnce() -> Arc<dyn PoolSource>) {
        self.malloc.get_or_init(|| CustomSource(malloc()));
    }

    /// Frees a block for reuse on its own stream, if there is one with this role at `address`.
    #[inline]
    pub fn free(self: &Arc<Self>, cache: &Cache, class: Class, address: Address, role: Role) -> bool {
        cache.try_free(class, address, role) || self.free_slowly(cache, class, address, role)
    }

    #[cold]
    fn free_slowly(self: &Arc<Self>, cache: &Cache, class: Class, address: Address, role: Role) -> bool {
        let mut store = self.store.lock();
        let mut local = cache.lock();
        let Some(freed) = store.free(&mut local, class, address, role) else { return false };
        let pool = &store.caches[cache.index].pool;
        if let (true, need) = (pool.releases_on_free(), pool.need_to_release())
            && store.schedule_release_around(&mut local, &freed, false)
        {
            let has_new_fence = local.has_raw_users;
            drop((local, store));
            // Without a thread the memory stays reserved, which is safe. So it does without a fence, until
            // a miss or a trim records that.
            let _ = self.reaper.wake(self);
            if has_new_fence {
                let _ = self.record_fences(need);
            }
        }
        true
    }

    /// The most that it may reserve.
    pub fn limit(&self) -> Option<u64> {
        self.store.lock().limit
    }

    /// Sets that. What is reserved already stays.
    pub fn set_limit(&self, bytes: Option<u64>) {
        self.store.lock().limit = bytes;
    }

    /// Has a pool's memory released behind the work so far, and each live block's after its free. With
    /// `is_launched`, a graph may still be using any of it. Nobody allocates from it after this.
    pub fn close_pool(self: &Arc<Self>, pool: &Pool, is_launched: bool) {
        let (mut store, is_it) = (self.store.lock(), |other: &Pool| other.id == pool.id);
        pool.close();
        for cache in store.caches.of_pools(is_it) {
            let mut local = cache.peek();
            local.has_raw_users |= is_launched;
            local.set(SlowPath::Pool, true);
        }
        store.schedule_release(&Class::BOTH, is_it);
        self.trim_pending(&mut store, |entry| is_it(&entry.pool));
        if store.pending_release_bytes() > 0 {
            // Without a thread the memory stays cached, which is safe.
            let _ = self.reaper.wake(self);
        }
        drop(store);
        // A fence that is refused now is recorded by a later miss or trim.
        let _ = self.record_fences(pool.need_to_release());
        self.free_graphs_if_idle(|| true);
    }

    /// Has everything released behind the work so far. Nobody allocates or frees after this.
    pub fn close(self: &Arc<Self>) {
        let mut store = self.store.lock();
        let is_raw = store.caches.iter().any(|entry| entry.cache.peek().has_raw_users);
        // A block may have been in use on another device.
        let fence =
            Fence::over(if is_raw { Cover::Device } else { Cover::KnownStreams }, self.pending.untrim());
        let placed = store.pages.iter().filter(|(_, page)| page.state == State::InHeap);
        let (plain, others): (Vec<_>, Vec<_>) =
            placed.map(|(id, _)| id).partition(|&id| store.pages[id].is_plain());
        let parking = Parking {
            origin: QueueId::NONE,
            fence,
            is_to_release: true,
            is_contested: false,
            is_reusable: false,
        };
        [plain, others].into_iter().for_each(|pages| store.pages.park(pages, &parking));
        store.pages.set_to_release(true, |_, _| true);
        store.caches.iter().for_each(|entry| entry.cache.lock().heaps = [Heap::default(), Heap::default()]);
        store.trimmed_bytes = 0;
        self.reaper.close(self, store.pages.reserved_bytes() > 0 || store.layout.has_addresses());
        drop(store);
        let _ = self.record_fences(Need::Required);
    }

    /// Walks all of its records, and names the first invariant that does not hold.
    pub fn check(&self) -> Result<(), String> {
        self.store.lock().check()
    }
}
