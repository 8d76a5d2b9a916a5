//! One rank of one group: the policy that every operation passes through, whatever carries it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use bytemuck::{cast_slice, cast_slice_mut};
use clearway::interop::{Collective, CollectiveCall, GroupInfo, Member, Origin, Supervisor};
use clearway::{Buffer, Category, CollectiveError, CollectiveErrorKind, Device, Error, Result, Stream};

use crate::call::{Call, Half, Pattern};
use crate::device_groups::{DeviceGroups, Latest};
use crate::fault::{Fault, Roster, Watch};
use crate::nccl::Communicator;
use crate::tuning::Choices;
use crate::{Element, LaunchOrder, lock};

/// The vendors' handle for the calling thread's own stream.
const PER_THREAD_STREAM: usize = 2;

/// What moves data between host devices. It is given one call at a time.
pub(crate) trait Carrier: Send + Sync {
    /// Meets the call's partners, checks their calls against it, and moves the data. Once it has returned,
    /// well or not, nothing uses the slices. It may not outlast `watch`.
    fn carry_out(&self, call: &Call, input: &[u8], output: &mut [u8], watch: Watch<'_>) -> Result<(), Fault>;

    /// Called once the device's groups have failed, to wake what sleeps and to tell those who can be told.
    fn abort(&self, cause: &Error);

    /// All ranks call it. `child` is this rank's place among those of its `color`, in their present order.
    fn split(
        &self,
        color: i32,
        child: &Roster,
        stream: &Stream,
        watch: Watch<'_>,
    ) -> Result<Box<dyn Carrier>, Fault>;
}

pub(crate) enum Transport {
    Host(Box<dyn Carrier>),
    Nccl(Communicator),
}

impl Transport {
    pub(crate) fn abort(&self, cause: &Error) {
        match self {
            Self::Host(carrier) => carrier.abort(cause),
            Self::Nccl(communicator) => communicator.abort(),
        }
    }

    /// The groups on other devices that nothing else would tell of a failure here.
    pub(crate) fn tied_device_groups(&self) -> Vec<Arc<DeviceGroups>> {
        if let Self::Nccl(communicator) = self { communicator.neighbours.tied() } else { Vec::new() }
    }

    /// Their devices.
    pub(crate) fn tied_devices(&self) -> Vec<Device> {
        if let Self::Nccl(communicator) = self { communicator.neighbours.devices() } else { Vec::new() }
    }
}

/// The buffers of one call.
pub(crate) enum Buffers<'a, T> {
    Input(&'a Buffer<T>),
    Output(&'a mut Buffer<T>),
    Both(&'a Buffer<T>, &'a mut Buffer<T>),
}

impl<T> Buffers<'_, T> {
    /// The input and the output.
    pub(crate) fn each(&self) -> [Option<&Buffer<T>>; 2] {
        match self {
            Self::Input(input) => [Some(input), None],
            Self::Output(output) => [None, Some(output)],
            Self::Both(input, output) => [Some(input), Some(output)],
        }
    }
}

/// Operations are counted apart for the whole group, and for each peer and direction.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Series {
    Group,
    To(usize),
    From(usize),
}

#[derive(Default)]
struct IssueOrder {
    counts: HashMap<Series, u64>,
    latest: Latest,
}

pub(crate) struct Rank {
    pub roster: Roster,
    pub device: Device,
    pub device_groups: Arc<DeviceGroups>,
    pub launch_order: LaunchOrder,
    pub member: Member,
    pub transport: Transport,
    /// That of later operations. The roster has the one that the group was set up with.
    pub timeout: Mutex<Duration>,
    pub choices: Mutex<Choices>,
    /// How often each name has been given to a split.
    pub splits: Mutex<HashMap<String, usize>>,
    /// Taken before the device's turn.
    order: Mutex<IssueOrder>,
}

/// An operation that is queued. It keeps its group alive, so dropping a [`Group`](crate::Group) stops nothing.
#[derive(Clone)]
pub(crate) struct Operation {
    pub rank: Arc<Rank>,
    pub call: Call,
    pub timeout: Duration,
    /// What its input was made from.
    pub origin: Origin,
    sequence: u64,
}

impl Operation {
    pub(crate) fn watch(&self) -> Watch<'_> {
        Watch::start(self.timeout, &self.rank.device_groups)
    }

    /// The other ranks that must take part.
    pub(crate) fn partners(&self) -> Vec<usize> {
        self.call.partners(self.rank.roster.rank, self.rank.roster.size())
    }

    /// Fails the groups on the device, unless this rank and its input are sound as far as is known.
    pub(crate) fn check(&self) -> Result<()> {
        let Rank { member, device_groups, .. } = &*self.rank;
        let failure = member
            .failure()
            .or_else(|| device_groups.check_devices().err())
            .or_else(|| self.origin.failure());
        failure.map_or(Ok(()), |error| Err(device_groups.fail(error)))
    }

    /// Who is to blame for a timeout where the library does not say: the other rank, if there is only one.
    fn sole_partner(&self) -> Vec<usize> {
        let partners = self.partners();
        if partners.len() == 1 { partners } else { Vec::new() }
    }

    /// Fails the groups on the device, and returns the first cause.
    pub(crate) fn fail(&self, fault: Fault) -> Error {
        let is_anonymous = matches!(&fault, Fault::Timeout(absent) if absent.is_empty());
        let fault = if is_anonymous { Fault::Timeout(self.sole_partner()) } else { fault };
        let roster = Roster { timeout: self.timeout, ..self.rank.roster.clone() };
        self.rank.device_groups.fail(roster.error(self.call.name, Some(self.sequence), fault))
    }
}

impl Rank {
    pub(crate) fn new(
        roster: Roster,
        device: &Device,
        device_groups: Arc<DeviceGroups>,
        launch_order: LaunchOrder,
        transport: Transport,
    ) -> Arc<Self> {
        let info = GroupInfo::new(&roster.name, roster.id, &roster.members[..], roster.global_rank());
        let rank = Arc::new_cyclic(|rank: &Weak<Self>| Self {
            member: device.interop().join_group(info.world_size(roster.world_size), rank.clone()),
            timeout: Mutex::new(roster.timeout),
            roster,
            device: device.clone(),
            device_groups,
            launch_order,
            transport,
            choices: Mutex::default(),
            splits: Mutex::default(),
            order: Mutex::default(),
        });
        rank.device_groups.admit(&rank);
        rank
    }

    /// The error for a call that was refused before anything was queued.
    pub(crate) fn refusal(&self, operation: &str, problem: impl std::fmt::Display) -> Error {
        Error::InvalidArgument(format!("{operation} of group {:?} {problem}", self.roster.name))
    }

    pub(crate) fn abort_by_request(&self) {
        let here = self.roster.global_rank();
        let message = format!("rank {here} has aborted it. Join a new group to go on");
        let mut error =
            CollectiveError::new(CollectiveErrorKind::Aborted, &self.roster.name, "work", message);
        error.ranks = vec![here];
        self.device_groups.fail(error.into());
    }

    /// Fails unless `stream` can take the group's work.
    pub(crate) fn check_stream(&self, operation: &str, stream: &Stream) -> Result<()> {
        self.check_device(operation, "stream", stream.device())?;
        if stream.is_capturing() {
            let problem = "cannot be captured, since a replay would have no timeout: call it between graphs";
            return Err(self.refusal(operation, problem));
        }
        // Another thread makes the library's calls, and there the handle names that thread's stream.
        if matches!(self.transport, Transport::Nccl(_)) && stream.handle().addr() == PER_THREAD_STREAM {
            return Err(
                self.refusal(operation, "cannot run on a thread's own stream on a GPU: make a stream")
            );
        }
        Ok(())
    }

    fn check_device(&self, operation: &str, what: &str, device: &Device) -> Result<()> {
        if *device == self.device {
            return Ok(());
        }
        let (ours, theirs) = (self.device.name(), device.name());
        Err(self
            .refusal(operation, format!("was given a {what} of {theirs}: use one of the rank's own {ours}")))
    }

    /// The call as the runtime is told of it, with the series that each part is numbered in.
    fn number(&self, call: &Call, order: &IssueOrder) -> Vec<(Series, u64, CollectiveCall)> {
        let part = |series, name, count: usize| {
            let sequence = order.counts.get(&series).unwrap_or(&0) + 1;
            let part = CollectiveCall::new(name, sequence).elements(count as u64, call.element.name());
            let part = if call.reads_output(self.roster.rank) { part } else { part.replaces_outputs() };
            let part = match series {
                Series::Group => part,
                Series::To(peer) => part.send_to(self.roster.members[peer]),
                Series::From(peer) => part.receive_from(self.roster.members[peer]),
            };
            (series, sequence, part)
        };
        let Pattern::Transfer { send, receive } = call.pattern else {
            return vec![part(Series::Group, call.name, call.count)];
        };
        let send = send.map(|Half { peer, count }| part(Series::To(peer), "send", count));
        let receive = receive.map(|Half { peer, count }| part(Series::From(peer), "receive", count));
        send.into_iter().chain(receive).collect()
    }

    /// Queues an operation after the group's earlier ones. The buffers have the sizes that the call implies.
    #[track_caller]
    pub(crate) fn queue<T: Element>(
        self: &Arc<Self>,
        stream: &Stream,
        call: Call,
        buffers: Buffers<'_, T>,
    ) -> Result<()> {
        self.check_stream(call.name, stream)?;
        for buffer in buffers.each().into_iter().flatten() {
            self.check_device(call.name, "buffer", buffer.device())?;
        }
        let mut order = lock(&self.order);
        let mut serial = self.device_groups.turn();
        self.device_groups.check()?;
        let parts = self.number(&call, &order);
        let calls: Vec<_> = parts.iter().map(|part| part.2).collect();
        let read = buffers.each()[usize::from(call.reads_output(self.roster.rank))];
        let origin = read.map(|buffer| Origin::of(buffer, stream)).unwrap_or_default();
        let (timeout, sequence) = (*lock(&self.timeout), parts[0].1);
        let operation = Operation { rank: self.clone(), call, timeout, origin, sequence };
        operation.check()?;

        let (IssueOrder { counts, latest }, is_serial) =
            (&mut *order, self.launch_order == LaunchOrder::Serial);
        let mut is_announced = false;
        if let Transport::Nccl(communicator) = &self.transport
            && let Some(comparison) =
                communicator.announce(&operation, &calls, if is_serial { &serial } else { latest })?
        {
            // Under the other rule, the other ranks may first make a call of another group's.
            let kept = is_serial.then_some(serial);
            comparison.wait()?;
            (serial, is_announced) = (kept.unwrap_or_else(|| self.device_groups.turn()), true);
        }
        let latest: &mut Latest = if is_serial { &mut serial } else { latest };
        // The other ranks are launching a call that was announced.
        let refuse = |error| if is_announced { self.device_groups.fail(error) } else { error };
        latest.precede(stream).map_err(refuse)?;
        match &self.transport {
            Transport::Host(_) => _ = self.queue_on_host(operation, stream, &calls, buffers)?,
            Transport::Nccl(communicator) => {
                communicator.queue(&operation, stream, &calls, is_announced, buffers).map_err(refuse)?
            }
        }
        counts.extend(parts.iter().map(|&(series, sequence, _)| (series, sequence)));
        // Without this event the next operation could overtake this one.
        let end = stream.record().map_err(|error| self.device_groups.fail(error))?;
        latest.set(stream, end);
        Ok(())
    }

    #[track_caller]
    fn queue_on_host<T: Element>(
        &self,
        operation: Operation,
        stream: &Stream,
        calls: &[CollectiveCall],
        buffers: Buffers<'_, T>,
    ) -> Result<Collective> {
        let work = move |input: &[T], output: &mut [T]| {
            let Operation { rank, call, .. } = &operation;
            let Transport::Host(carrier) = &rank.transport else {
                unreachable!("only the host's work comes here")
            };
            operation.check()?;
            let outcome =
                carrier.carry_out(call, cast_slice(input), cast_slice_mut(output), operation.watch());
            outcome.map_err(|fault| operation.fail(fault))
        };
        match buffers {
            Buffers::Input(input) => self.member.run(stream, calls, input, move |input| work(input, &mut [])),
            Buffers::Output(output) => {
                self.member.run(stream, calls, output, move |output| work(&[], output))
            }
            Buffers::Both(input, output) => {
                self.member.run(stream, calls, (input, output), move |(input, output)| work(input, output))
            }
        }
    }

    /// **Blocks** until it has every rank's `ours`, which are of one length. `name` is the operation's.
    #[track_caller]
    pub(crate) fn gather<T: Element>(
        self: &Arc<Self>,
        stream: &Stream,
        name: &'static str,
        ours: &[T],
    ) -> Result<Vec<T>> {
        let stream = stream.in_category(Category::Collective);
        let (input, mut output) = (stream.upload(ours)?, stream.zeros(ours.len() * self.roster.size())?);
        let call = Call { name, pattern: Pattern::AllGather, element: T::TYPE, count: ours.len() };
        self.queue(&stream, call, Buffers::Both(&input, &mut output))?;
        stream.download(&output)
    }
}

impl Supervisor for Rank {
    fn poll(&self) -> Result<()> {
        if let Transport::Nccl(communicator) = &self.transport {
            communicator.look_for_errors();
        }
        self.device_groups.check_devices()
    }

    fn abort(&self, cause: &Error) {
        self.device_groups.fail(cause.clone());
    }
}
