//! What the wrapper of a vendor library needs, so that the library hides neither memory nor waits.
//!
//! `clearway-math` is built on this. A program that only uses such wrappers needs nothing here but
//! [`Device::library_waits`]. Scratch memory comes from [`Stream::with_workspace`](crate::Stream::with_workspace).
//! A collective library queues its operations through a [`Member`].

mod blas_workspace;
mod collective;
mod libraries;
mod origin;
mod progress;

use std::any::Any;
use std::sync::Arc;

pub use blas_workspace::BlasWorkspace;
use clearway_alloc::{Allocator, BackgroundCall};
use clearway_queue::{Call, Cover, Fence};
pub use collective::{Collective, Member};
pub use origin::{Origin, any_device_has_failed};
pub use progress::Progress;

pub use crate::check::waits::LibraryWait;
pub use crate::collective::{CollectiveCall, GroupInfo, Supervisor};
use crate::device::while_current;
pub use crate::ledger::LibraryMemory;
use crate::{Backend, Device, Result};

/// A device, as the wrapper of a library sees it. [`Device::interop`] gives one.
#[derive(Debug, Clone, Copy)]
pub struct Interop<'a>(&'a Device);

impl Device {
    /// The calls for wrapping a vendor library.
    pub fn interop(&self) -> Interop<'_> {
        Interop(self)
    }
}

impl Interop<'_> {
    /// The family that the device belongs to.
    pub fn backend(self) -> Backend {
        self.0.common().backend
    }

    /// The device's one value of type `T`. If it has none, `make` gives it, under no lock. Of two
    /// threads that race here, one drops what it made.
    ///
    /// The value is dropped with the device, so it must not hold the device, or a stream, an event or
    /// a buffer of it.
    pub fn state<T: Any + Send + Sync>(self, make: impl FnOnce() -> T) -> Arc<T> {
        self.0.extensions().get_or(make)
    }

    /// Runs `work` with the device current on this thread, which is how a vendor library knows it.
    /// The thread's own device is current again afterwards.
    pub fn while_current<R>(self, work: impl FnOnce() -> R) -> Result<R> {
        while_current(self.0.driver(), work)
    }

    /// Like [`Self::while_current`], for a call that can **block** until the whole device is idle.
    /// It is counted under `call` in [`Device::library_waits`], and a warning names it if it lasts 30 s.
    ///
    /// Such a wait would invalidate a capture. So during one this is an error and `work` does not run,
    /// and no capture begins until `work` has ended. In a [tuner's](crate::tune) trial it is an error
    /// unless the device is idle, and the trial is tried again later. A [strict](crate::Builder::strict)
    /// runtime refuses it. If the checker finds the call in a deadlock, its result is dropped for that error.
    #[track_caller]
    pub fn may_wait<R>(self, call: &'static str, work: impl FnOnce() -> R) -> Result<R> {
        self.0.call_library(Call::here(call), work)
    }

    /// Opens an entry, of no bytes yet, for memory that `library` takes from the driver by itself.
    pub fn library_memory(self, library: &'static str) -> LibraryMemory {
        self.0.libraries().open(library)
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
        self.0
            .call_in_background(BackgroundCall { after: Fence::over(Cover::KnownStreams, Vec::new()), run });
    }
}

impl std::fmt::Debug for Reaper {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Reaper").field(&self.0.queues.driver.name).finish()
    }
}
