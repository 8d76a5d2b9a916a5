//! Memory that is kept apart from the device's own cache.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use clearway_alloc::{PoolKind, PoolLabel, PoolSource};
use clearway_queue::sync::{DriverLock, Mutex, Rank};

use crate::block::{PoolState, SharedBlock};
use crate::{Device, Error, Result, Stream};

/// Memory that is kept apart from the device's own cache, in plain allocations that never move.
///
/// A pool serves either streams, through [`Stream::in_pool`], or captures,
/// through [`Pool::capture`]. Once the pool and all that came from it have been dropped, its memory goes
/// back to its source in the background, and no other pool is touched. Clones share it.
///
/// ```
/// # let device = clearway::Device::open(0)?;
/// let pool = device.new_pool(clearway::PoolOptions::new().name("draft"))?;
/// let weights = device.new_stream()?.in_pool(&pool)?.zeros::<f32>(1024)?;
/// assert!(device.pool_named("draft").is_some());
/// drop((weights, pool)); // its memory goes back, and the device's own cache stays
/// # Ok::<(), clearway::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Pool(pub(crate) Arc<Handle>);

#[derive(Debug)]
pub(crate) struct Handle {
    pub state: Arc<PoolState>,
    name: Option<String>,
    /// The buffers that outlived their captures. Any launch may overwrite them, since a later capture
    /// reuses what an earlier one freed. It is held for writing during a launch.
    pub outputs: DriverLock<Vec<Arc<SharedBlock>>>,
}

/// How a pool is to behave. By default it has no name, is not shareable, and uses the driver's memory.
#[derive(Clone, Default)]
#[must_use]
pub struct PoolOptions {
    name: Option<String>,
    is_shareable: bool,
    source: Option<Arc<dyn PoolSource>>,
}

impl PoolOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// A name under which [`Device::pool_named`] finds the pool for as long as it lives.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Whether its buffers may be [exported](crate::Buffer::export) to other processes.
    pub fn shareable(self, is_shareable: bool) -> Self {
        Self { is_shareable, ..self }
    }

    /// Takes memory from `source`, and not from the driver. It counts as reserved all the same.
    pub fn source(self, source: impl PoolSource) -> Self {
        Self { source: Some(Arc::new(source)), ..self }
    }
}

impl std::fmt::Debug for PoolOptions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = f.debug_struct("PoolOptions");
        fields.field("name", &self.name).field("is_shareable", &self.is_shareable).finish_non_exhaustive()
    }
}

/// A device's named pools.
struct Names(Mutex<BTreeMap<String, Weak<Handle>>>);

impl Stream {
    /// The same stream, allocating from `pool`.
    pub fn in_pool(&self, pool: &Pool) -> Result<Self> {
        self.check_eager("change its pool")?;
        self.check_device(pool.device(), "pool")?;
        self.device().driver().check()?;
        let cache = pool.0.state.cache_for(self.queue())?;
        Ok(self.view(|view| (view.pool, view.cache) = (Some(pool.0.state.clone()), cache)))
    }
}

impl Device {
    fn pool_names(&self) -> Arc<Names> {
        self.extensions().get_or(|| Names(Mutex::new(Rank::Leaf, BTreeMap::new())))
    }

    /// A new pool. It is an error if one of the same name is alive.
    pub fn new_pool(&self, options: PoolOptions) -> Result<Pool> {
        self.new_pool_of(PoolKind::Plain, PoolLabel::default(), options)
    }

    /// It is for Clearway's own crates, and not stable.
    #[doc(hidden)]
    pub fn new_pool_of(&self, kind: PoolKind, label: PoolLabel, options: PoolOptions) -> Result<Pool> {
        self.driver().check()?;
        if options.is_shareable && options.source.is_some() {
            return Err(Error::InvalidArgument(
                "a pool with a source cannot be shareable, since the driver shares only whole allocations of its \
                 own: leave out one of the two"
                    .to_owned(),
            ));
        }
        let PoolOptions { name, is_shareable, source } = options;
        let state = PoolState::new(self, (kind, label), source, is_shareable);
        let pool = Pool(Arc::new(Handle { state, name, outputs: DriverLock::new(Vec::new()) }));
        if let Some(name) = pool.name() {
            let names = self.pool_names();
            let mut names = names.0.lock();
            names.retain(|_, pool| pool.strong_count() > 0);
            if names.contains_key(name) {
                let device = self.name();
                return Err(Error::InvalidArgument(format!(
                    "{device} has a pool {name:?} already: use pool_named"
                )));
            }
            names.insert(name.to_owned(), Arc::downgrade(&pool.0));
        }
        Ok(pool)
    }

    /// The pool of this name, if someone still holds a handle to it or one of its graphs.
    pub fn pool_named(&self, name: &str) -> Option<Pool> {
        self.pool_names().0.lock().get(name).and_then(Weak::upgrade).map(Pool)
    }
}

/// The raw allocations that a pool had at one moment. While it lives, the pool gives no memory back.
#[derive(Debug)]
pub struct Checkpoint {
    /// It goes first, so that the pool can release its memory when it closes.
    saved: clearway_alloc::Checkpoint,
    pool: Arc<PoolState>,
}

impl Checkpoint {
    /// The addresses of the blocks, in order.
    pub fn addresses(&self) -> impl Iterator<Item = u64> {
        self.saved.addresses()
    }
}

impl Pool {
    /// A number that no other pool in this process has or will have.
    pub fn id(&self) -> u64 {
        self.0.state.core.id
    }

    /// It is for Clearway's own crates, and not stable.
    #[doc(hidden)]
    pub fn core(&self) -> &Arc<clearway_alloc::Pool> {
        &self.0.state.core
    }

    /// Its name, if it was given one.
    pub fn name(&self) -> Option<&str> {
        self.0.name.as_deref()
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device {
        &self.0.state.device
    }

    /// Saves which blocks are allocated, for frameworks that go back to an earlier graph's state to
    /// capture another branch. All must be [raw](crate::Stream::alloc_raw).
    pub fn checkpoint(&self) -> Result<Checkpoint> {
        Ok(Checkpoint {
            saved: self.device().allocator().checkpoint(self.core())?,
            pool: self.0.state.clone(),
        })
    }

    /// Frees the pool's blocks, and allocates those of the checkpoint at their old addresses. `live`
    /// names the blocks that are allocated now: if it is wrong, nothing changes and that is an error.
    /// If a recorded stream still uses memory that the checkpoint needs, it stops with
    /// [`Error::PartlyRestored`].
    ///
    /// # Safety
    /// As for [`Runtime::free_raw`](crate::Runtime::free_raw) on each block that is not in the checkpoint.
    pub unsafe fn restore(&self, checkpoint: &Checkpoint, live: &[u64]) -> Result<()> {
        if !Arc::ptr_eq(&checkpoint.pool, &self.0.state) {
            let (theirs, ours) = (checkpoint.pool.core.id, self.id());
            return Err(Error::InvalidArgument(format!(
                "the checkpoint is of pool {theirs}, not of pool {ours}"
            )));
        }
        let mut live = live.to_vec();
        live.sort_unstable();
        Ok(self.device().allocator().restore(&checkpoint.saved, &live)?)
    }
}
