//! Collectives on GPUs, through NCCL or RCCL.
//!
//! The library trusts its callers: kernels that disagree can overrun a buffer, and one that is aborted may send
//! garbage. Ranks of one process guard against both as [`Neighbours`], and others by a [`Message`].

mod forecast;
#[cfg(all(test, feature = "header-check"))]
mod header_check;
mod link;
mod message;
mod neighbours;
mod symbols;
mod watchdog;

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use clearway::interop::{CollectiveCall, Progress};
use clearway::{Buffer, Category, Device, Error, Operands, Result, Stream};
use clearway_driver::loader::Vendor;
use forecast::Forecast;
use link::{Api, Link, Movement};
use message::{Channel, Message, Purpose};
use neighbours::Neighbours;
use symbols::{Config, Handle, RawId, RawStream};
use watchdog::{Flight, Watchdog};

use crate::call::Pattern;
use crate::device_groups::{DeviceGroups, Latest};
use crate::element::Type;
use crate::fault::{Fault, Roster, Watch};
use crate::rank::{Buffers, Operation};
use crate::{Element, Reduction, lock};

pub(crate) type UniqueId = [u8; 128];

/// How long a call that has failed halfway waits for the abort. Until then a thread of the library's may still
/// work on it, so its thread, its stream and its buffers must be kept.
const ABORT_WAIT: Duration = Duration::from_secs(5);
/// For how many of the checker's graces a call waits for a rank of this process before that is taken for a mistake.
const STALL_GRACES: u32 = 20;

pub(crate) fn unique_id(device: &Device, vendor: Vendor) -> Result<UniqueId> {
    let (api, mut id) = (Api::load(device, vendor)?, RawId([0; _]));
    let function = api.functions.unique_id;
    // SAFETY: it writes a local.
    let status = device.interop().while_current(|| unsafe { (function.pointer)(&mut id) })?;
    match api.outcome(function.name, status) {
        Err(Fault::Library(message)) => Err(Error::System(message)),
        _ => Ok(id.0),
    }
}

/// One rank's communicator. Dropping it leaves the rest to its watchdog.
pub(crate) struct Communicator {
    watchdog: Arc<Watchdog>,
    pub neighbours: Neighbours,
    terms: Terms,
    guard: Guard,
}

/// What a communicator, and each that is split from it, is set up with.
#[derive(Clone)]
pub(crate) struct Terms {
    pub device_groups: Arc<DeviceGroups>,
    /// Whether its ranks are the processes of a job.
    pub is_of_job: bool,
    /// Whether this rank would do without [`Guard::Messages`].
    pub is_unverified: bool,
}

/// What keeps the ranks from launching calls that disagree, and from trusting a result that is garbage.
enum Guard {
    Neighbours,
    Messages {
        forecasts: Mutex<BTreeMap<Channel, Forecast>>,
        /// Where a call that was not forecast is announced, so that it waits for no other work of its own stream.
        side: Stream,
    },
    Nothing,
}

const PATIENCE_WITH_EARLIER_WORK: Duration = Duration::from_secs(600);

/// The announcement of a call that may be launched only once the ranks have compared it.
pub(crate) struct Comparison<'a> {
    operation: &'a Operation,
    side: &'a Stream,
}

impl Comparison<'_> {
    /// **Blocks** until all partners have made the call. The watchdog times that from when the earlier collectives
    /// have ended. Those may be behind any work, and get ten minutes, or the timeout if that is longer.
    #[track_caller]
    pub(crate) fn wait(self) -> Result<()> {
        let fault = |error| match error {
            Error::Timeout { .. } => Fault::Timeout(Vec::new()),
            error => Fault::Failed(error),
        };
        let timeout = self.operation.timeout;
        self.side
            .synchronize_timeout(timeout.saturating_add(timeout.max(PATIENCE_WITH_EARLIER_WORK)))
            .map_err(|error| self.operation.fail(fault(error)))?;
        self.operation.check()
    }
}

impl Communicator {
    /// **Blocks** until every rank has joined. It is the device's turn, and `stream` follows its work.
    pub(crate) fn join(
        vendor: Vendor,
        id: &UniqueId,
        roster: &Roster,
        terms: Terms,
        stream: &Stream,
        watch: Watch<'_>,
    ) -> Result<Self, Fault> {
        let api = Api::load(stream.device(), vendor)?;
        api.check_keeps_timeouts()?;
        let (init, size, rank) = (api.functions.init, roster.size() as c_int, roster.rank as c_int);
        Self::set_up(api, init.name, roster, terms, stream, watch, || {
            let (mut handle, mut config) = (0, Config::NON_BLOCKING);
            // SAFETY: it reads the configuration and writes the handle, both before it returns.
            let status = unsafe { (init.pointer)(&mut handle, size, RawId(*id), rank, &mut config) };
            (handle, api.outcome(init.name, status).map(drop))
        })
    }

    /// Like [`Self::join`], for the ranks of this communicator that pass one `color`. `fail` must fail the
    /// device's groups, and so abort this communicator, which alone can stop a split.
    pub(crate) fn split(
        &self,
        color: c_int,
        child: &Roster,
        stream: &Stream,
        watch: Watch<'_>,
        fail: impl FnOnce(Fault) -> Error,
    ) -> Result<Self, Fault> {
        let link = &self.watchdog.link;
        let split = link.api.functions.split;
        Self::set_up(link.api, split.name, child, self.terms.clone(), stream, watch, || {
            // A thread of the library's writes the handle later, and may do so even after we have given up.
            let (handle, mut config) = (Box::new(AtomicUsize::new(0)), Config::NON_BLOCKING);
            // SAFETY: the parent is live and ready. `handle` is freed only once it has been written.
            let begun = link.with(|parent| unsafe {
                link.api.outcome(
                    split.name,
                    (split.pointer)(parent, color, child.rank as c_int, handle.as_ptr(), &mut config),
                )
            });
            match begun
                .and_then(|_| watch.until(|| Ok(link.is_ready()? && handle.load(Ordering::Acquire) != 0)))
            {
                Ok(()) => (handle.into_inner(), Ok(())),
                Err(fault) => {
                    let error = fail(fault);
                    self.watchdog.await_abort(ABORT_WAIT);
                    (Box::leak(handle).load(Ordering::Acquire), Err(error.into()))
                }
            }
        })
    }

    /// `begin` gives the new handle, or 0. The library can make one and still fail, and then it must be aborted.
    fn set_up(
        api: Api,
        call: &'static str,
        roster: &Roster,
        terms: Terms,
        stream: &Stream,
        watch: Watch<'_>,
        begin: impl FnOnce() -> (Handle, Result<(), Fault>),
    ) -> Result<Self, Fault> {
        let device = stream.device();
        let stream = stream.in_category(Category::Collective);
        let wants_messages = !terms.is_unverified || device.checker().is_on();
        let mut flag = stream.upload(&[u8::from(wants_messages)])?;
        let neighbours = Neighbours::enter(roster, device, &terms.device_groups, terms.is_of_job);
        let outside = || {
            api.statistics
                .is_none()
                .then(|| device.ledger())
                .transpose()
                .map(|ledger| ledger.map(|ledger| ledger.outside_bytes))
        };
        let before = outside()?;

        let (mut communicator, ready) = device.interop().may_wait(call, || {
            let (handle, begun) = match begin() {
                (0, Err(fault)) => return Err(fault),
                made => made,
            };
            let watchdog = Watchdog::start(Link::new(api, device, handle, roster.size()), roster.timeout)?;
            let ready = begun.and_then(|()| watch.until(|| watchdog.link.is_ready()));
            Ok::<_, Fault>((Self { watchdog, neighbours, terms, guard: Guard::Nothing }, ready))
        })??;
        let link = &communicator.watchdog.link;
        let give_up = |_: &Fault| {
            communicator.abort();
            communicator.watchdog.await_abort(ABORT_WAIT);
        };
        // The first collective also makes the first connections, which the user's would else wait for.
        let warmed_up = ready.inspect_err(give_up).and_then(|()| {
            let (pattern, output) = (Pattern::AllReduce(Reduction::Max), flag.address());
            let movement = Movement { pattern, element: Type::U8, count: 1, input: 0, output };
            // SAFETY: it is the device's turn, and the one byte is declared.
            unsafe {
                stream.launch(&mut flag, |handle, _| {
                    link.issue(&[movement], handle, watch, |_| Ok(())).inspect_err(give_up)
                })
            }??;
            watch.until(|| Ok(link.is_ready()? && stream.is_idle()?))?;
            before.zip(outside()?).inspect(|(before, after)| link.set_memory(after.saturating_sub(*before)));
            Ok(stream.download(&flag)? != [0])
        });
        let any_wants_messages = warmed_up.inspect_err(|_| communicator.abort())?;
        if communicator.neighbours.are_all() {
            communicator.guard = Guard::Neighbours;
        } else if wants_messages || any_wants_messages {
            communicator.guard = Guard::Messages { forecasts: Mutex::default(), side: stream };
        }
        Ok(communicator)
    }

    /// Has the watchdog abort it. It never waits.
    pub(crate) fn abort(&self) {
        self.watchdog.abort();
    }

    pub(crate) fn look_for_errors(&self) {
        self.watchdog.look_for_errors();
    }

    /// Looks at a call that has `waited` for a connection. If a rank of this process has yet to make that call, it may
    /// be that only this thread would.
    fn look_for_stall(&self, operation: &Operation, waited: Duration) -> Result<(), Fault> {
        let (interop, roster) = (operation.rank.device.interop(), &operation.rank.roster);
        if waited < interop.deadlock_grace().saturating_mul(STALL_GRACES) {
            return Ok(());
        }
        for (rank, is_ours) in self.neighbours.late() {
            if is_ours {
                return Err(Fault::SameThread(rank));
            }
            let (name, group, here, there) =
                (operation.call.name, &roster.name, roster.global_rank(), roster.members[rank]);
            let message = format_args!(
                "{name} of group {group:?} on rank {here} has waited {waited:.1?} in the call to connect to rank \
                 {there}. If this thread is to make that rank's call too, it will time out: give each rank a thread"
            );
            interop.warn_of_stall(name, message);
        }
        Ok(())
    }

    /// Issues movements for `operation`, or else fails it and waits for the abort.
    ///
    /// # Safety
    /// As for [`Link::issue`].
    unsafe fn issue(
        &self,
        operation: &Operation,
        movements: &[Movement],
        stream: RawStream,
        watch: Watch<'_>,
    ) -> Result<()> {
        let look = |waited| self.look_for_stall(operation, waited);
        // SAFETY: as the caller says.
        unsafe { self.watchdog.link.issue(movements, stream, watch, look) }.map_err(|fault| {
            let error = operation.fail(fault);
            self.watchdog.await_abort(ABORT_WAIT);
            error
        })
    }

    /// Has `enqueue` queue work of `operation` on the stream, which the runtime and the watchdog then follow.
    ///
    /// # Safety
    /// As for [`Stream::launch`].
    #[track_caller]
    unsafe fn launch(
        &self,
        operation: &Operation,
        stream: &Stream,
        calls: &[CollectiveCall],
        operands: impl Operands,
        enqueue: impl FnOnce(RawStream, Watch<'_>) -> Result<()>,
    ) -> Result<()> {
        let (mut before, mut after) = (None, None);
        let enqueue = |handle| {
            before = Some(Progress::of(stream)?);
            enqueue(handle, operation.watch())?;
            Progress::of(stream).map(|end| after = Some(end))
        };
        // SAFETY: as the caller says.
        let launched =
            unsafe { operation.rank.member.launch(stream, calls, operands, |handle, _| enqueue(handle)) };
        match (launched, before, after) {
            (Ok(_), Some(before), Some(after)) => {
                self.watchdog.follow(Flight { operation: operation.clone(), before, after })
            }
            // The other ranks may have been sent a part of it.
            (Err(error), Some(_), _) => return Err(operation.fail(error.into())),
            (outcome, ..) => drop(outcome?),
        }
        Ok(())
    }

    /// `None` unless the guard is by messages.
    fn message(&self, purpose: Purpose, operation: &Operation, stream: &Stream) -> Result<Option<Message>> {
        let Guard::Messages { forecasts, .. } = &self.guard else { return Ok(None) };
        let count = |channel| lock(forecasts).get(&channel).map_or(0, |forecast| forecast.count);
        Message::new(purpose, operation, stream, count).map(Some)
    }

    /// Announces a call after `latest`, if it may not be launched before the ranks have compared it. It is the
    /// device's turn, and [`Self::queue`] follows.
    #[track_caller]
    pub(crate) fn announce<'a>(
        &'a self,
        operation: &'a Operation,
        calls: &[CollectiveCall],
        latest: &Latest,
    ) -> Result<Option<Comparison<'a>>> {
        let Guard::Messages { forecasts, side } = &self.guard else { return Ok(None) };
        let is_forecast = |channel| {
            lock(forecasts)
                .get(&channel)
                .is_some_and(|forecast| forecast.expects(message::header(operation, channel)))
        };
        if message::channels(operation).into_iter().all(is_forecast) {
            return Ok(None);
        }
        let message = self.message(Purpose::Announce, operation, side)?;
        latest.precede(side)?;
        // SAFETY: the message declares its own buffers.
        unsafe {
            self.launch(operation, side, calls, (), |_, watch| {
                message.map_or(Ok(()), |message| message.queue(self, operation, side, watch))
            })
        }?;
        Ok(Some(Comparison { operation, side }))
    }

    /// Puts an operation on the stream. It is the device's turn.
    #[track_caller]
    pub(crate) fn queue<T: Element>(
        &self,
        operation: &Operation,
        stream: &Stream,
        calls: &[CollectiveCall],
        is_announced: bool,
        buffers: Buffers<'_, T>,
    ) -> Result<()> {
        let announcement =
            if is_announced { None } else { self.message(Purpose::Announce, operation, stream)? };
        let voucher = self.message(Purpose::Vouch, operation, stream)?;
        let [input, output] = buffers.each().map(|buffer| buffer.map_or(0, Buffer::address));
        let call = operation.call;
        let movement =
            Movement { pattern: call.pattern, element: call.element, count: call.count, input, output };
        let enqueue = |handle, watch: Watch<'_>| {
            self.admit(operation, stream)?;
            announcement.map_or(Ok(()), |message| message.queue(self, operation, stream, watch))?;
            // SAFETY: it is the device's turn, and the launch below declares the buffers, which fit the call. The
            // guard lets no rank launch another call, or else the user has vouched for that.
            unsafe { self.issue(operation, &[movement], handle, watch) }?;
            voucher.map_or(Ok(()), |message| message.queue(self, operation, stream, watch))
        };
        // SAFETY: the work is on the handle when `enqueue` returns. It stays within the buffers, and writes only
        // the output.
        unsafe {
            match buffers {
                Buffers::Input(input) => self.launch(operation, stream, calls, input, enqueue),
                Buffers::Output(output) => self.launch(operation, stream, calls, output, enqueue),
                Buffers::Both(input, output) => {
                    self.launch(operation, stream, calls, (input, output), enqueue)
                }
            }
        }
    }

    /// Tells the guard of a call that is launched next, unless this fails.
    fn admit(&self, operation: &Operation, stream: &Stream) -> Result<()> {
        match &self.guard {
            Guard::Neighbours => {
                self.neighbours.compare(&operation.call).map_err(|fault| operation.fail(fault))?;
                // A failure of another device's work would not fail these groups by itself.
                if operation.origin.crosses_devices() {
                    let operation = operation.clone();
                    stream.run((), move |()| _ = operation.check())?;
                }
            }
            Guard::Messages { forecasts, .. } => {
                for channel in message::channels(operation) {
                    lock(forecasts).entry(channel).or_default().note(message::header(operation, channel));
                }
            }
            Guard::Nothing => {}
        }
        Ok(())
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.watchdog.close();
    }
}
