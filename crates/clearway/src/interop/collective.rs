//! How a collective library tells the runtime about its groups and operations.

use std::ffi::c_void;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use clearway_queue::{Call, WaitKind};

use super::Interop;
use crate::check::WarningKind;
use crate::collective::{CollectiveCall, CollectiveOp, DriverExt, GroupInfo, Membership, Supervisor};
use crate::wait::Wait;
use crate::{Error, Operands, Pointers, Result, Slices, Stream};

/// One rank's place in one group. [`Interop::join_group`] makes one, and clones share it.
///
/// # Failures
///
/// The runtime follows, with the checker on or off, which collectives each stream and event is behind.
/// Once one has failed, a host wait or poll that depends on it returns its error, whether or not the
/// work has ended. So the library must report a failure **before it lets the stream go on**, by one of:
/// the result of [`Self::run`]'s closure, [`Supervisor::poll`] or [`Self::fail`].
/// Timeouts are the library's to keep, and so is ending the work of a collective that has failed.
/// A failure of kind [`Timeout`](crate::CollectiveErrorKind::Timeout) writes the hang dump.
///
/// Once a wait on a stream has returned the error, work queued there later is free of it. Earlier events
/// keep returning it. So does each read of a buffer that was written by the collective or behind it, or was
/// made from such a buffer, until a fill or a copy replaces its contents. The library must not hand such
/// contents to other ranks: see [`Origin`](super::Origin).
///
/// # Deadlocks
///
/// The checker takes it that a collective that has not ended needs every rank in it to start its part. It
/// sees the order that streams and events give, so a library that orders its collectives does that with
/// [`Stream::wait_for`], and not with a lock inside its closures.
#[derive(Debug, Clone)]
pub struct Member(Arc<Membership>);

/// What one call of [`Member::launch`] or [`Member::run`] queued. Clones share it, and it keeps no
/// stream or device open.
#[derive(Debug, Clone)]
pub struct Collective(Arc<CollectiveOp>);

impl Interop<'_> {
    /// Tells the runtime that this device is one rank of a group. It talks to no other rank.
    ///
    /// The supervisor is held weakly, so it may own the member: see [`Arc::new_cyclic`].
    pub fn join_group(self, group: GroupInfo, supervisor: Weak<dyn Supervisor>) -> Member {
        Member(Membership::new(self.0.driver().clone(), group, supervisor))
    }

    /// Runs `work`, which **blocks** for at most `timeout` until other ranks come, and counts that among the
    /// [waits](crate::check::Checker::waits) as `call`.
    #[track_caller]
    pub fn wait_for_ranks<R>(self, call: &'static str, timeout: Duration, work: impl FnOnce() -> R) -> R {
        let _wait = Wait::begin(self.0.driver(), WaitKind::Ranks, Call::here(call), Some(timeout));
        work()
    }

    /// Warns that `call` has long been waiting for other ranks. It does so once for each call site.
    #[track_caller]
    pub fn warn_of_stall(self, call: &'static str, message: std::fmt::Arguments<'_>) {
        let call = Call::here(call);
        self.0.driver().monitor().warn(WarningKind::Stalled, call.site.to_string(), call, message);
    }

    /// How long a cycle [must last](crate::Builder::deadlock_grace) to be a deadlock.
    pub fn deadlock_grace(self) -> Duration {
        self.0.driver().monitor().settings.grace
    }

    /// Writes this process's hang dump, for a timeout that is no collective's, such as that of a group's
    /// set-up. It returns the file, or `None` if no [folder](crate::Builder::dump_dir) is set. It waits
    /// for no queued work, and a stream's closure may call it.
    pub fn write_hang_dump(self, reason: &str) -> Result<Option<PathBuf>> {
        self.0.driver().hang_dumps().write(reason)
    }
}

impl Member {
    #[track_caller]
    fn prepare(&self, stream: &Stream, calls: &[CollectiveCall]) -> Result<Arc<CollectiveOp>> {
        stream.check_eager("hold a collective")?;
        stream.check_can_queue()?;
        self.0.prepare(stream.queue(), stream, calls, Call::here("collective").site)
    }

    /// Queues a collective that a library runs on the stream, as [`Stream::launch`] queues a kernel.
    ///
    /// `calls` is usually one. Several run side by side and end together, as a send and a receive do
    /// between `ncclGroupStart` and `ncclGroupEnd`. If `enqueue` fails, the collective does not count as
    /// queued. A capture's stream is refused, and a member that has failed returns its error.
    ///
    /// Reports name the caller's line, so mark each function between the user and this one
    /// `#[track_caller]`, or hold a [`CallSite`](crate::check::CallSite).
    ///
    /// # Safety
    /// As for [`Stream::launch`]. The work is on the stream when `enqueue` returns.
    #[track_caller]
    pub unsafe fn launch<O: Operands>(
        &self,
        stream: &Stream,
        calls: &[CollectiveCall],
        operands: O,
        enqueue: impl FnOnce(*mut c_void, Pointers<O>) -> Result<()>,
    ) -> Result<Collective> {
        let op = self.prepare(stream, calls)?;
        // SAFETY: as the caller says.
        unsafe { stream.launch_part(&op, operands, enqueue) }?;
        Ok(Collective(op))
    }

    /// Queues a collective that a closure carries out on the host, as [`Stream::run`] does. The closure
    /// may block until the other ranks arrive, and its error fails the collective. It is run even if the
    /// member has failed since. The rest is as for [`Self::launch`].
    #[track_caller]
    pub fn run<O: Operands>(
        &self,
        stream: &Stream,
        calls: &[CollectiveCall],
        operands: O,
        work: impl for<'a> FnOnce(Slices<'a, O>) -> Result<()> + Send + 'static,
    ) -> Result<Collective> {
        let op = self.prepare(stream, calls)?;
        stream.run_part(&op, operands, work)?;
        Ok(Collective(op))
    }

    /// Fails each of the member's collectives that is not known to have ended, and refuses later ones.
    /// The first error stays. Any thread may call it, and so may a stream's closure.
    pub fn fail(&self, error: Error) {
        self.0.fail(error);
    }

    /// The error that it has failed with.
    pub fn failure(&self) -> Option<Error> {
        self.0.failure()
    }
}

impl Collective {
    /// Whether its work has ended, well or not. It never waits, and does not call the [`Supervisor`].
    /// It is for a watchdog, so the checker takes no order from it.
    pub fn has_ended(&self) -> bool {
        self.0.has_ended()
    }
}
