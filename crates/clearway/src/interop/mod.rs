//! What the wrapper of a vendor library needs, so that the library hides neither memory nor waits.
//!
//! `clearway-math` is built on this. A program that only uses such wrappers needs nothing here but
//! [`Device::library_waits`]. Scratch memory comes from [`Stream::with_workspace`](crate::Stream::with_workspace).
//! A collective library queues its operations through a [`Member`].

mod blas_workspace;
mod collective;
mod origin;
mod own_memory;
mod progress;
mod waits;

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

pub use blas_workspace::BlasWorkspace;
pub(crate) use collective::Peer;
pub use collective::{Collective, CollectiveCall, GroupInfo, Member, Supervisor};
pub use origin::{Origin, any_device_has_failed};
pub use own_memory::LibraryMemory;
pub use progress::Progress;
pub use waits::LibraryWait;

use clearway_alloc::{Allocator, Chore};
use clearway_queue::sync::{Mutex, Rank};
use clearway_queue::{Cover, Driver, Fence};

use crate::{Backend, Device, Result};

/// What libraries keep on one device.
pub(crate) struct Guests {
    states: Mutex<HashMap<TypeId, Arc<dyn Any + Send + Sync>>>,
    waits: Mutex<Vec<LibraryWait>>,
}

impl Guests {
    pub(crate) fn new() -> Self {
        Self { states: Mutex::new(Rank::Leaf, HashMap::new()), waits: Mutex::new(Rank::Leaf, Vec::new()) }
    }
}

/// A device, as the wrapper of a library sees it. [`Device::interop`] gives one.
#[derive(Debug, Clone, Copy)]
pub struct Interop<'a>(&'a Device);

impl Device {
    /// The calls for wrapping a vendor library.
    pub fn interop(&self) -> Interop<'_> {
        Interop(self)
    }
}

/// Runs `work` with the device current. A panic goes on once the thread's own device is back.
fn while_current<R>(driver: &Driver, work: impl FnOnce() -> R) -> Result<R> {
    let (mut work, mut outcome) = (Some(work), None);
    driver.call(|device| {
        device.while_current(&mut || outcome = work.take().map(|work| catch_unwind(AssertUnwindSafe(work))))
    })?;
    let outcome = outcome.unwrap_or_else(|| unreachable!("a backend that succeeds has called the work"));
    Ok(outcome.unwrap_or_else(|panic| resume_unwind(panic)))
}

impl Interop<'_> {
    /// The family that the device belongs to.
    pub fn backend(self) -> Backend {
        match self.0.name().split(':').next() {
            Some("cuda") => Backend::Cuda,
            Some("hip") => Backend::Hip,
            _ => Backend::Host,
        }
    }

    /// The device's one value of type `T`. If it has none, `make` gives it, under no lock. Of two
    /// threads that race here, one drops what it made.
    ///
    /// The value is dropped with the device, so it must not hold the device, or a stream, an event or
    /// a buffer of it.
    pub fn state<T: Any + Send + Sync>(self, make: impl FnOnce() -> T) -> Arc<T> {
        let (states, key) = (&self.0.guests().states, TypeId::of::<T>());
        let known = states.lock().get(&key).cloned();
        let state = known.unwrap_or_else(|| {
            let made: Arc<dyn Any + Send + Sync> = Arc::new(make());
            let winner = states.lock().entry(key).or_insert_with(|| made.clone()).clone();
            drop(made);
            winner
        });
        state.downcast().unwrap_or_else(|_| unreachable!("a state is kept under its own type"))
    }

    /// Runs `work` with the device current on this thread, which is how a vendor library knows it.
    /// The thread's own device is current again afterwards.
    pub fn while_current<R>(self, work: impl FnOnce() -> R) -> Result<R> {
        while_current(self.0.driver(), work)
    }

    /// **Blocks** until the work queued so far on the default stream has ended. It is for a library that clears
    /// memory there. Call it within [`Self::may_wait`], which counts the wait. Unlike
    /// [`Stream::synchronize`](crate::Stream::synchronize), it leaves a collective's failure for the stream's user.
    #[doc(hidden)]
    pub fn wait_for_default_stream(self) -> Result<()> {
        Ok(self.0.default_stream().mark(false)?.block(None).map(drop)?)
    }

    /// The way to the thread that makes the device's blocking calls.
    pub fn reaper(self) -> Reaper {
        Reaper(self.0.allocator().clone())
    }
}

/// The thread that makes a device's blocking calls, so that no caller has to. It does not keep the
/// device open, so a [state](Interop::state) can hold one, and use it when it is dropped.
#[derive(Clone)]
pub struct Reaper(Arc<Allocator>);

impl Reaper {
    /// Has `work` run with the device current, once the work queued so far on the streams that Clearway knows
    /// has ended, and no capture is open. Later work may be running by then, since a device in use is never
    /// idle. It returns at once. `work` is dropped without running if the device fails, and never begins
    /// once the process is exiting.
    pub fn when_idle(&self, work: impl FnOnce() + Send + 'static) {
        let driver = self.0.queues.driver.clone();
        let run = Box::new(move |_: &dyn clearway_driver::Device| {
            let _ = while_current(&driver, work);
            Ok(())
        });
        clearway_queue::precede_exit_handlers();
        self.0.add_chore(Chore { after: Fence::over(Cover::KnownStreams, Vec::new()), run });
    }
}

impl std::fmt::Debug for Reaper {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Reaper").field(&self.0.queues.driver.name).finish()
    }
}
