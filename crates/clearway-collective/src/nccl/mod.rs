//! Collectives on GPUs, through NCCL or RCCL.

#[cfg(all(test, feature = "header-check"))]
mod header_check;
mod link;
mod symbols;
mod watchdog;

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use clearway::interop::{CollectiveCall, Progress};
use clearway::{Buffer, Category, Device, Error, Result, Stream};
use clearway_vendor::Vendor;
use link::{Api, Link, Movement};
use symbols::{Config, Handle, RawId, RawStream};
use watchdog::{Flight, Watchdog};

use crate::call::{Half, Header, Pattern};
use crate::element::Type;
use crate::fault::{Fault, Roster, Watch};
use crate::rank::{Buffers, Operation};
use crate::{Element, Reduction};

pub(crate) type UniqueId = [u8; 128];

/// How long a call that has failed halfway waits for the abort. Until then a thread of the library's may still
/// work on it, so its thread, its stream and its buffers must be kept.
const ABORT_WAIT: Duration = Duration::from_secs(5);
const HEADER_WORDS: usize = size_of::<Header>() / size_of::<u64>();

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
    /// Whether ranks compare their calls first, as they do if any has the checker on.
    compares: bool,
}

/// Device memory for this rank's headers, and for those of its partners.
struct Comparison {
    ours: Buffer<u64>,
    theirs: Buffer<u64>,
    /// The rank of each header in `theirs`.
    ranks: Vec<usize>,
}

impl Communicator {
    /// **Blocks** until every rank has joined. It is the station's turn, and `stream` follows its work.
    pub(crate) fn join(
        vendor: Vendor,
        id: &UniqueId,
        roster: &Roster,
        stream: &Stream,
        watch: Watch<'_>,
    ) -> Result<Self, Fault> {
        let api = Api::load(stream.device(), vendor)?;
        api.check_keeps_timeouts(vendor)?;
        let (init, size, rank) = (api.functions.init, roster.size() as c_int, roster.rank as c_int);
        Self::set_up(api, init.name, roster, stream, watch, || {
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
        Self::set_up(link.api, split.name, child, stream, watch, || {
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
        stream: &Stream,
        watch: Watch<'_>,
        begin: impl FnOnce() -> (Handle, Result<(), Fault>),
    ) -> Result<Self, Fault> {
        let device = stream.device();
        let stream = stream.in_category(Category::Collective);
        let mut flag = stream.upload(&[u8::from(device.checker().is_on())])?;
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
            Ok::<_, Fault>((Self { watchdog, compares: false }, ready))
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
            // SAFETY: it is the station's turn, and the one byte is declared.
            unsafe {
                stream.launch(&mut flag, |handle, _| {
                    link.issue(&[movement], handle, watch).inspect_err(give_up)
                })
            }??;
            watch.until(|| Ok(link.is_ready()? && stream.is_idle()?))?;
            before.zip(outside()?).inspect(|(before, after)| link.set_memory(after.saturating_sub(*before)));
            Ok(stream.download(&flag)? != [0])
        });
        communicator.compares = warmed_up.inspect_err(|_| communicator.abort())?;
        Ok(communicator)
    }

    /// Has the watchdog abort it. It never waits.
    pub(crate) fn abort(&self) {
        self.watchdog.abort();
    }

    pub(crate) fn look_for_errors(&self) {
        self.watchdog.look_for_errors();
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
        // SAFETY: as the caller says.
        unsafe { self.watchdog.link.issue(movements, stream, watch) }.map_err(|fault| {
            let error = operation.fail(fault);
            self.watchdog.await_abort(ABORT_WAIT);
            error
        })
    }

    /// Puts an operation on the stream. It is the station's turn.
    #[track_caller]
    pub(crate) fn queue<T: Element>(
        &self,
        operation: Operation,
        stream: &Stream,
        calls: &[CollectiveCall],
        buffers: Buffers<'_, T>,
    ) -> Result<()> {
        let comparison = self.compares.then(|| Comparison::new(&operation, stream)).transpose()?;
        let [input, output] = buffers.each().map(|buffer| buffer.map_or(0, Buffer::address));
        let call = operation.call;
        let movement =
            Movement { pattern: call.pattern, element: call.element, count: call.count, input, output };
        let (mut before, mut after) = (None, None);
        let enqueue = |handle: RawStream| {
            before = Some(Progress::of(stream)?);
            let watch = operation.watch();
            comparison.map_or(Ok(()), |comparison| comparison.queue(self, &operation, stream, watch))?;
            // SAFETY: it is the station's turn, and the launch below declares the buffers, which fit the call.
            unsafe { self.issue(&operation, &[movement], handle, watch) }?;
            Progress::of(stream).map(|end| after = Some(end))
        };
        let member = &operation.rank.member;
        // SAFETY: the work is on the handle when `enqueue` returns. It stays within the buffers, and writes only
        // the output.
        let collective = unsafe {
            match buffers {
                Buffers::Input(input) => member.launch(stream, calls, input, |handle, _| enqueue(handle)),
                Buffers::Output(output) => member.launch(stream, calls, output, |handle, _| enqueue(handle)),
                Buffers::Both(input, output) => {
                    member.launch(stream, calls, (input, output), |handle, _| enqueue(handle))
                }
            }
        };
        match (collective, before, after) {
            (Ok(_), Some(before), Some(after)) => self.watchdog.follow(Flight { operation, before, after }),
            // The other ranks may have been sent a part of it.
            (Err(error), Some(_), _) => return Err(operation.fail(error.into())),
            (outcome, ..) => drop(outcome?),
        }
        Ok(())
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.watchdog.close();
    }
}

impl Comparison {
    fn new(operation: &Operation, stream: &Stream) -> Result<Self> {
        let (call, roster) = (&operation.call, &operation.rank.roster);
        let (ranks, headers) = match call.pattern {
            Pattern::Transfer { .. } => {
                let peers = call.partners(roster.rank, roster.size());
                (peers.clone(), peers.into_iter().flat_map(|peer| call.header(peer).0).collect())
            }
            _ => ((0..roster.size()).collect(), Vec::from(call.header(roster.rank).0)),
        };
        let stream = stream.in_category(Category::Collective);
        Ok(Self { ours: stream.upload(&headers)?, theirs: stream.zeros(ranks.len() * HEADER_WORDS)?, ranks })
    }

    /// Queues the exchange of headers, and a closure that fails the group before the operation itself can end.
    fn queue(
        mut self,
        communicator: &Communicator,
        operation: &Operation,
        stream: &Stream,
        watch: Watch<'_>,
    ) -> Result<()> {
        let (input, output, count) = (self.ours.address(), self.theirs.address(), HEADER_WORDS);
        let movement = |pattern, at: usize| {
            let offset = (at * size_of::<Header>()) as u64;
            Movement { pattern, element: Type::U64, count, input: input + offset, output: output + offset }
        };
        let swap = |(at, &peer)| {
            movement(
                Pattern::Transfer { send: Some(Half { peer, count }), receive: Some(Half { peer, count }) },
                at,
            )
        };
        let movements: Vec<_> = match operation.call.pattern {
            Pattern::Transfer { .. } => self.ranks.iter().enumerate().map(swap).collect(),
            _ => vec![movement(Pattern::AllGather, 0)],
        };
        // SAFETY: it is the station's turn, and the movements stay within the two buffers that are declared.
        unsafe {
            stream.launch((&self.ours, &mut self.theirs), |handle, _| {
                communicator.issue(operation, &movements, handle, watch)
            })
        }??;
        let (operation, ranks) = (operation.clone(), self.ranks);
        stream.run(&self.theirs, move |theirs| {
            let mut headers = ranks.into_iter().zip(theirs.as_chunks().0);
            if let Err(fault) =
                headers.try_for_each(|(rank, &header)| operation.call.check(rank, Header(header)))
            {
                operation.fail(fault);
            }
        })
    }
}
