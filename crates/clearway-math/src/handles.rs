//! A device's handles of one vendor library.
//!
//! A handle is lent for one call, so no two threads ever share one, a thread that ends holds none, and
//! there are only as many as were in use at once. Creating one can wait for the device, and is counted.
//! Destroying one does too, so only the device's reaper does that.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use clearway::interop::{Progress, Reaper};
use clearway::{Device, Stream};

use crate::Result;

/// A vendor's handle. Dropping one leaks it, which is what becomes of those of a failed device.
pub(crate) trait Handle: Send + 'static {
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
}

/// The handles of type `H` on one device that no call is using.
pub(crate) struct HandlePool<H: Handle> {
    spares: Mutex<Vec<Spare<H>>>,
    reaper: Reaper,
}

/// A handle that one call has to itself. Drop it after the call's work has been queued.
pub(crate) struct Lease<'a, H: Handle> {
    pool: &'a HandlePool<H>,
    stream: &'a Stream,
    spare: Option<Spare<H>>,
}

impl<H: Handle> HandlePool<H> {
    /// The device's pool. It lives as long as the device, so its handles must not hold that.
    pub(crate) fn of(device: &Device) -> Arc<Self> {
        device.interop().state(|| Self { spares: Mutex::default(), reaper: device.interop().reaper() })
    }

    fn spares(&self) -> MutexGuard<'_, Vec<Spare<H>>> {
        self.spares.lock().unwrap_or_else(PoisonError::into_inner)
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
            None => Spare { handle: stream.device().interop().may_wait(call, create)??, user: None },
        };
        Ok(Lease { pool: self, stream, spare: Some(spare) })
    }

    /// Makes handles, as [`Self::lease`] does, until `count` are free for any stream.
    pub(crate) fn warm_up(
        &self,
        device: &Device,
        count: usize,
        call: &'static str,
        create: impl Fn() -> Result<H>,
    ) -> Result<()> {
        self.forget_ended_work();
        let free = self.spares().iter().filter(|spare| spare.user.is_none()).count();
        for _ in free..count {
            let handle = device.interop().may_wait(call, &create)??;
            self.spares().push(Spare { handle, user: None });
        }
        Ok(())
    }

    fn take(&self, stream: u64) -> Option<Spare<H>> {
        let take = || {
            let mut spares = self.spares();
            let own =
                spares.iter().rposition(|spare| spare.user.as_ref().is_some_and(|user| user.0 == stream));
            own.or_else(|| spares.iter().rposition(|spare| spare.user.is_none())).map(|at| spares.remove(at))
        };
        take().or_else(|| {
            self.forget_ended_work();
            take()
        })
    }

    /// Asking after work is a driver call, but a brief one, and no allocation needs this lock.
    fn forget_ended_work(&self) {
        for spare in self.spares().iter_mut() {
            spare.user.take_if(|(_, work)| work.has_ended());
        }
    }
}

impl<H: Handle> Drop for HandlePool<H> {
    fn drop(&mut self) {
        for Spare { handle, .. } in std::mem::take(&mut *self.spares()) {
            self.reaper.when_idle(|| handle.destroy());
        }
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
            spare.user = Some((self.stream.id(), work));
        }
        self.pool.spares().push(spare);
    }
}
