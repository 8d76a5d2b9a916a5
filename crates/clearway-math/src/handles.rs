//! A device's handles of one vendor library.
//!
//! A handle is lent for one call, so no two threads ever share one, a thread that ends holds none, and
//! those that a burst leaves over are given back. Creating one can wait for the device, and is counted.
//! Destroying one does too, so only the device's reaper does that.
//!
//! A tuner's trial may go on after its deadline. So it gets a handle that [keeps scratch](Handle::keeps_scratch)
//! only if the callers have enough without it, or they would wait for that trial to create another.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use clearway::interop::{Progress, Reaper};
use clearway::tune::is_searching;
use clearway::{Device, Stream};
use clearway_driver::loader::Vendor;

use crate::{Error, Result};

/// How many free handles a pool keeps beyond its largest warm-up.
const SLACK: usize = 4;

/// A vendor's handle. Dropping one leaks it, which is what becomes of those of a failed device.
pub(crate) trait Handle: Send + 'static {
    /// The most device memory that creating one takes on ROCm: rocBLAS's arena of up to 128 MiB, and two
    /// hipBLASLt handles of about 25 MiB.
    const ROCM_BYTES: u64 = 192 << 20;

    /// Whether queued work uses memory of the handle's own. Such a handle serves another stream only
    /// once that work has ended.
    fn keeps_scratch(&self) -> bool {
        false
    }

    /// Called on the reaper, with the device current and idle.
    fn destroy(self);
}

struct Spare<H> {
    handle: H,
    /// The stream whose work may be using the handle's memory, and that work.
    user: Option<(u64, Progress)>,
    /// Whether that work is a trial.
    is_on_trial: bool,
}

impl<H> Spare<H> {
    fn new(handle: H) -> Self {
        Self { handle, user: None, is_on_trial: false }
    }

    fn serves(&self, stream: u64) -> bool {
        self.user.as_ref().is_some_and(|user| user.0 == stream)
    }
}

/// How many handles a warm-up is to leave free.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Demand {
    pub callers: usize,
    pub has_trials: bool,
}

/// The handles of type `H` on one device that no call is using.
pub(crate) struct HandlePool<H: Handle> {
    shelf: Arc<Shelf<H>>,
}

/// What a pool shares with the reaper.
struct Shelf<H> {
    spares: Mutex<Vec<Spare<H>>>,
    /// The most callers of a warm-up since the free handles were last released.
    warmed: AtomicUsize,
    /// Whether the reaper has yet to come for a surplus.
    is_shrinking: AtomicBool,
    reaper: Reaper,
}

impl<H: Handle> Shelf<H> {
    fn spares(&self) -> MutexGuard<'_, Vec<Spare<H>>> {
        self.spares.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Forgets the work that has ended, and counts the handles that any stream may have.
    /// Asking after work is a driver call, but a brief one, and no allocation needs this lock.
    fn count_free(&self) -> usize {
        let mut spares = self.spares();
        for spare in spares.iter_mut() {
            spare.user.take_if(|(_, work)| work.has_ended());
        }
        spares.iter().filter(|spare| spare.user.is_none()).count()
    }

    fn most_free(&self) -> usize {
        self.warmed.load(Ordering::Relaxed).saturating_add(SLACK)
    }

    /// Has the reaper destroy the free handles beyond `kept`, and counts them. That is asked under the lock,
    /// so that a warm-up which has counted a handle does not lose it.
    fn release_beyond(&self, kept: impl FnOnce() -> usize) -> usize {
        self.count_free();
        let mut spares = self.spares();
        let (mut free, busy): (Vec<_>, Vec<_>) = spares.drain(..).partition(|spare| spare.user.is_none());
        let surplus = free.split_off(kept().min(free.len()));
        spares.extend(free.into_iter().chain(busy));
        drop(spares);
        let count = surplus.len();
        self.destroy(surplus);
        count
    }

    fn destroy(&self, spares: Vec<Spare<H>>) {
        for Spare { handle, .. } in spares {
            self.reaper.when_idle(|| handle.destroy());
        }
    }

    /// A surplus stays on the shelf until the device is idle. Otherwise a device that never is would create
    /// new handles while the old ones wait for the reaper.
    fn shrink_when_idle(self: &Arc<Self>) {
        let has_many = self.spares().len() > self.most_free();
        if has_many
            && !self.is_shrinking.load(Ordering::Relaxed)
            && self.count_free() > self.most_free()
            && !self.is_shrinking.swap(true, Ordering::Relaxed)
        {
            let shelf = Arc::downgrade(self);
            self.reaper.when_idle(move || {
                let Some(shelf) = shelf.upgrade() else { return };
                shelf.is_shrinking.store(false, Ordering::Relaxed);
                shelf.release_beyond(|| shelf.most_free());
            });
        }
    }
}

/// A handle that one call has to itself. Drop it after the call's work has been queued.
pub(crate) struct Lease<'a, H: Handle> {
    pool: &'a HandlePool<H>,
    stream: &'a Stream,
    spare: Option<Spare<H>>,
}

/// hipBLASLt ends the process if a new handle's memory does not fit, and each of AMD's libraries can create one.
fn check_room<H: Handle>(device: &Device, call: &'static str) -> Result<()> {
    if device.interop().vendor() != Some(Vendor::Hip) {
        return Ok(());
    }
    match device.memory_info()?.free_bytes {
        free_bytes if free_bytes < H::ROCM_BYTES => {
            Err(Error::NoRoomForHandle { call, needed_bytes: H::ROCM_BYTES, free_bytes })
        }
        _ => Ok(()),
    }
}

/// Creates a handle that any stream may use at once, as a counted wait named `call`.
fn make<H: Handle>(device: &Device, call: &'static str, create: impl FnOnce() -> Result<H>) -> Result<H> {
    device.interop().may_wait(call, || {
        check_room::<H>(device, call)?;
        let handle = create()?;
        // Each of AMD's handles can hold one of hipBLASLt, which clears its memory on the default stream and
        // returns early. A non-blocking stream's kernels would race with that.
        if device.interop().vendor() == Some(Vendor::Hip)
            && let Err(error) = device.interop().wait_for_default_stream()
        {
            device.interop().reaper().when_idle(|| handle.destroy());
            return Err(error.into());
        }
        Ok(handle)
    })?
}

impl<H: Handle> HandlePool<H> {
    /// The device's pool. It lives as long as the device, so its handles must not hold that.
    pub(crate) fn of(device: &Device) -> Arc<Self> {
        device.interop().state(|| Self {
            shelf: Arc::new(Shelf {
                spares: Mutex::default(),
                warmed: AtomicUsize::new(0),
                is_shrinking: AtomicBool::new(false),
                reaper: device.interop().reaper(),
            }),
        })
    }

    /// Lends a handle for work on `stream`, which is on the pool's device. If none is free, `create`
    /// makes one with the device current, as a counted wait named `call`. During a capture that is an error.
    pub(crate) fn lease<'a>(
        &'a self,
        stream: &'a Stream,
        call: &'static str,
        create: impl FnOnce() -> Result<H>,
    ) -> Result<Lease<'a, H>> {
        let spare = match self.take(stream.id()) {
            Some(spare) => spare,
            None => Spare::new(make(stream.device(), call, create)?),
        };
        Ok(Lease { pool: self, stream, spare: Some(spare) })
    }

    /// Whether a lease for `stream` would find a handle now.
    pub(crate) fn has_one_for(&self, stream: &Stream) -> bool {
        self.shelf.count_free() > 0 || self.shelf.spares().iter().any(|spare| spare.serves(stream.id()))
    }

    /// Makes handles, as [`Self::lease`] does, until enough are free for any stream.
    pub(crate) fn warm_up(
        &self,
        device: &Device,
        Demand { callers, has_trials }: Demand,
        call: &'static str,
        create: impl Fn() -> Result<H>,
    ) -> Result<()> {
        self.shelf.warmed.fetch_max(callers, Ordering::Relaxed);
        for _ in self.shelf.count_free()..callers.saturating_add(has_trials.into()) {
            let handle = make(device, call, &create)?;
            self.shelf.spares().push(Spare::new(handle));
        }
        Ok(())
    }

    /// Has `prepare` work on each handle that no call is using, under no lock. It stops at the first error.
    pub(crate) fn for_each_spare(&self, mut prepare: impl FnMut(&mut H) -> Result<()>) -> Result<()> {
        let mut spares = std::mem::take(&mut *self.shelf.spares());
        let outcome = spares.iter_mut().try_for_each(|spare| prepare(&mut spare.handle));
        self.shelf.spares().append(&mut spares);
        outcome
    }

    /// Undoes every warm-up, has the reaper destroy the free handles, and counts them. It never waits.
    pub(crate) fn release(&self) -> usize {
        self.shelf.warmed.store(0, Ordering::Relaxed);
        self.shelf.release_beyond(|| self.shelf.warmed.load(Ordering::Relaxed))
    }

    fn take(&self, stream: u64) -> Option<Spare<H>> {
        let take = || {
            let mut spares = self.shelf.spares();
            let is_surplus = || {
                let for_callers = spares.iter().filter(|spare| spare.user.is_none() || !spare.is_on_trial);
                for_callers.count() > self.shelf.warmed.load(Ordering::Relaxed).max(1)
            };
            let is_free = |spare: &Spare<H>| {
                spare.user.is_none() && (!spare.handle.keeps_scratch() || !is_searching() || is_surplus())
            };
            let own = spares.iter().rposition(|spare| spare.serves(stream));
            own.or_else(|| spares.iter().rposition(is_free)).map(|at| spares.remove(at))
        };
        take().or_else(|| {
            self.shelf.count_free();
            take()
        })
    }
}

impl<H: Handle> Drop for HandlePool<H> {
    fn drop(&mut self) {
        let spares = std::mem::take(&mut *self.shelf.spares());
        self.shelf.destroy(spares);
    }
}

impl<H: Handle> Deref for Lease<'_, H> {
    type Target = H;

    fn deref(&self) -> &H {
        self.spare.as_ref().map_or_else(|| unreachable!("only a drop takes it"), |spare| &spare.handle)
    }
}

impl<H: Handle> DerefMut for Lease<'_, H> {
    fn deref_mut(&mut self) -> &mut H {
        self.spare.as_mut().map_or_else(|| unreachable!("only a drop takes it"), |spare| &mut spare.handle)
    }
}

impl<H: Handle> Drop for Lease<'_, H> {
    fn drop(&mut self) {
        let Some(mut spare) = self.spare.take() else { return };
        if spare.handle.keeps_scratch() {
            // Without a way to know when its work ends, the handle is never lent or destroyed.
            let Ok(work) = Progress::of(self.stream) else { return };
            (spare.user, spare.is_on_trial) = (Some((self.stream.id(), work)), is_searching());
        }
        self.pool.shelf.spares().push(spare);
        self.pool.shelf.shrink_when_idle();
    }
}
