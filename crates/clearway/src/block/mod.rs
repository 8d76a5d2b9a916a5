//! Memory that knows which queued work uses it: what buffers of every kind are made of.
//!
//! Work first waits for a block's [dependencies](Block::dependencies), is then queued, and then has its
//! end [noted](Block::note_use). Borrows keep a conflicting use from coming between those steps. A graph's
//! launch borrows nothing, so a block that a graph uses is [shared](Block::share) and has a lock for that.

mod pool_state;
mod stream_state;

use std::sync::{Arc, OnceLock};

use clearway_alloc::{Cache, Class, Import, Role};
use clearway_queue::sync::{DriverLock, Mutex, Rank};
use clearway_queue::{Driver, Marker, QueueId};

pub(crate) use self::pool_state::PoolState;
pub(crate) use self::stream_state::{OpenStreams, StreamState};
use crate::check::Use;
use crate::collective::{MarkerExt, Upstream};
use crate::{Category, Device, Error, Result};

/// A block with more readers than this polls them, and drops those that have ended.
const MANY_READERS: usize = 16;

#[derive(Debug)]
pub(crate) struct Block {
    /// 0 if it is empty.
    pub address: u64,
    pub bytes: u64,
    pub home: Home,
    usage: Mutex<Usage>,
    /// Once this is set, under `usage`'s lock, it owns the memory and has the usage.
    shared: OnceLock<Arc<SharedBlock>>,
}

/// Where a block came from.
#[derive(Debug, Clone)]
pub(crate) enum Home {
    /// A stream's heap, where that stream's own work is in order.
    Stream(Arc<StreamState>),
    /// A pool that serves captures.
    Graph(Arc<PoolState>, Arc<Cache>),
    Pinned(Device),
    /// Another process's allocation.
    Imported(Device, Arc<Import>),
}

#[derive(Debug)]
pub(crate) struct SharedBlock {
    pub block: Block,
    /// Held while a use is ordered and queued: for writing by a graph's launch, for reading by the rest.
    pub order: DriverLock<()>,
}

/// Whether a block has contents yet.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Stage {
    #[default]
    Ready,
    /// It was allocated in the open capture on this stream.
    InCapture(QueueId),
    /// It was allocated in a capture, and no graph has written it.
    Unlaunched,
}

#[derive(Debug, Default)]
pub(crate) struct Usage {
    /// Until the first write, the memory may still be in use by earlier work on the home stream.
    writer: Option<Marker>,
    /// What the contents were made from. Unlike a stream, they keep a failure until they are replaced.
    pub origin: Upstream,
    /// The last read since then on each stream.
    readers: Vec<Marker>,
    /// Work was queued but its end could not be marked, so the memory can never be used or reused.
    lost: bool,
    pub stage: Stage,
    /// How many threads are reading it on the host, and how many writing.
    pub on_host: [u32; 2],
}

impl Home {
    pub(crate) fn device(&self) -> &Device {
        match self {
            Self::Stream(stream) => &stream.device,
            Self::Graph(pool, _) => &pool.device,
            Self::Pinned(device) | Self::Imported(device, _) => device,
        }
    }

    pub(crate) fn pool(&self) -> Option<(&PoolState, &Cache)> {
        match self {
            Self::Stream(stream) => Some((stream.pool.as_ref()?, &stream.cache)),
            Self::Graph(pool, cache) => Some((pool, cache)),
            Self::Pinned(_) | Self::Imported(..) => None,
        }
    }
}

impl Block {
    #[inline]
    pub(crate) fn new(address: u64, bytes: u64, home: Home) -> Self {
        Self {
            address,
            bytes,
            home,
            usage: Mutex::new(Rank::Leaf, Usage::default()),
            shared: OnceLock::new(),
        }
    }

    /// Pinned host memory that no queued work uses.
    #[track_caller]
    pub(crate) fn pinned(device: &Device, bytes: u64) -> Result<Self> {
        device.driver().check()?;
        let (allocator, cache) = device.pinned_allocator();
        let address =
            if bytes == 0 { 0 } else { allocator.allocate(cache, bytes, Role::Tracked, Category::Pinned)? };
        Ok(Self::new(address, bytes, Home::Pinned(device.clone())))
    }

    /// Its use by some work, as the checker hears of that.
    #[inline]
    pub(crate) fn used(&self, writes: bool) -> Use {
        Use { address: self.address, bytes: self.bytes, writes }
    }

    pub(crate) fn with_usage<T>(&self, work: impl FnOnce(&mut Usage) -> T) -> T {
        let mut usage = self.usage.lock();
        match self.shared.get() {
            None => work(&mut usage),
            Some(shared) => {
                drop(usage);
                work(&mut shared.block.usage.lock())
            }
        }
    }

    pub(crate) fn shared(&self) -> Option<&Arc<SharedBlock>> {
        self.shared.get()
    }

    /// Hands the memory to an owner that a graph can hold too.
    pub(crate) fn share(&self) -> &Arc<SharedBlock> {
        let mut usage = self.usage.lock();
        self.shared.get_or_init(|| {
            let mut block = Self::new(self.address, self.bytes, self.home.clone());
            *block.usage.get_mut() = std::mem::take(&mut usage);
            Arc::new(SharedBlock { block, order: DriverLock::new(()) })
        })
    }

    /// All whose failure would make the contents wrong, for a reader on the device of `reader`.
    pub(crate) fn origin(&self, reader: &Arc<Driver>) -> Upstream {
        self.with_usage(|usage| {
            let mut origin = usage.origin.clone();
            usage.writer.iter().for_each(|writer| origin.add_marker(writer, reader));
            origin
        })
    }

    /// Fails if the contents are known to be wrong.
    pub(crate) fn check_contents(&self) -> Result<()> {
        self.origin(self.home.device().driver()).failure().map_or(Ok(()), Err)
    }

    /// The markers that must pass before it is read or written.
    pub(crate) fn conflicts(&self, writes: bool) -> Result<Vec<Marker>> {
        self.with_usage(|usage| {
            if usage.lost {
                return Err(Error::InvalidArgument(format!(
                    "the buffer at {:#x} is unusable, since the end of earlier work on it could not be \
                     recorded: drop it and allocate another",
                    self.address
                )));
            }
            let readers = if writes { &usage.readers[..] } else { &[] };
            let readers = readers.iter().filter(|marker| !marker.needs_no_wait(false));
            Ok(usage
                .writer
                .iter()
                .filter(|marker| !marker.needs_no_wait(true))
                .chain(readers)
                .cloned()
                .collect())
        })
    }

    /// Adds the markers that work on `queue` must wait for before it reads or writes.
    pub(crate) fn dependencies(&self, queue: QueueId, writes: bool, markers: &mut Vec<Marker>) -> Result<()> {
        // A buffer that outlives its readers' streams must not collect their events.
        let (many, unwritten) = self.with_usage(|usage| {
            ((usage.readers.len() > MANY_READERS).then(|| usage.readers.clone()), usage.writer.is_none())
        });
        many.iter().flatten().try_for_each(|marker| marker.is_over().map(drop))?;
        markers.extend(self.conflicts(writes)?.into_iter().filter(|marker| marker.queue() != queue));
        match &self.home {
            Home::Stream(home) if unwritten && self.bytes > 0 && queue != home.queue.id => {
                markers.push(home.mark(false)?)
            }
            _ => {}
        }
        Ok(())
    }

    /// Notes work that waited for its [dependencies](Self::dependencies). `None` if it has no marker.
    pub(crate) fn note_use(&self, writes: bool, marker: Option<&Marker>) {
        self.with_usage(|usage| {
            let Some(marker) = marker else { return usage.lost = true };
            let is_later =
                |other: &Marker| other.queue() == marker.queue() && other.ticket() > marker.ticket();
            if writes {
                usage.writer = Some(marker.clone());
                usage.readers.clear();
            } else if !usage.readers.iter().any(is_later) {
                usage.readers.retain(|other| other.queue() != marker.queue());
                let has_many = usage.readers.len() > MANY_READERS;
                // The latest stay, so that whether another stream used it does not depend on timing.
                let old = usage.readers.len().saturating_sub(2);
                // No write will wait for a read that is dropped, so the checker must count it as waited for.
                let is_spent =
                    |other: &mut Marker| other.needs_no_wait(false) || has_many && other.known_passed();
                usage.readers.extract_if(..old, is_spent).for_each(|other| other.observe());
                usage.readers.push(marker.clone());
            }
        });
    }
}

impl Drop for Block {
    #[inline]
    fn drop(&mut self) {
        let usage = self.usage.get_mut();
        if self.bytes == 0 || usage.lost || self.shared.get().is_some() {
            return;
        }
        let own = if let Home::Stream(stream) = &self.home { Some(stream.queue.id) } else { None };
        let is_timeless = self.home.device().allocator().config.deterministic;
        let is_pending =
            |marker: &Marker| Some(marker.queue()) != own && (is_timeless || !marker.known_passed());
        let mut markers = std::mem::take(&mut usage.readers);
        markers.retain(is_pending);
        markers.extend(usage.writer.take().filter(is_pending));
        let (allocator, cache) = match &self.home {
            Home::Stream(stream) => (&stream.allocator, &stream.cache),
            Home::Graph(pool, cache) => (pool.device.allocator(), cache),
            Home::Pinned(device) => device.pinned_allocator(),
            Home::Imported(_, import) => return import.close_after(markers),
        };
        if markers.is_empty() {
            allocator.free(cache, Class::of(self.bytes), self.address, Role::Tracked);
        } else {
            allocator.free_after(cache, Class::of(self.bytes), self.address, markers);
        }
    }
}
