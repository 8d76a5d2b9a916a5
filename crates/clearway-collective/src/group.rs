//! A process group, and its operations.

use std::sync::Arc;
use std::time::Duration;

use clearway::{Buffer, Category, Device, Error, Result, Stream};

use crate::call::{Call, Half, Pattern};
use crate::rank::{Buffers, Rank};
use crate::{Element, Reduction, lock};

/// One rank of a process group, on one device. [`GroupOptions`](crate::GroupOptions) makes one. Clones share
/// it, and any thread may use it.
///
/// # Order
///
/// An operation is queued on a stream of the device, like any work, and its buffers may be dropped at once.
/// A group's operations run in the order of the calls, even on different streams, and ranks must make matching
/// calls in one order. [`LaunchOrder`](crate::LaunchOrder) is the rule between groups.
///
/// On a GPU, a call can **block** while NCCL or RCCL makes a connection that it needs for the first time, until
/// the other ranks make their calls or the timeout has passed. Among GPUs of several processes, so does a call that
/// breaks the pattern of the earlier ones, until the ranks have compared it. So give each rank a thread of its own.
///
/// # Failures
///
/// A wrong argument is an [`Error::InvalidArgument`] that queues nothing. All else is returned, as an
/// [`Error::Collective`], by the call or by the waits that depend on it. A timeout runs from when the stream
/// reaches the operation. A failure ends **every group that the device has**, and their later calls return it.
/// The device stays usable, and may join new groups.
///
/// Calls that disagree never run against each other, and a rank that may have been sent what a failed operation
/// left gets an error too. Only [`GroupOptions::unverified`](crate::GroupOptions::unverified) changes that.
///
/// Dropping a group never blocks, and its queued operations still run.
#[derive(Clone)]
pub struct Group(pub(crate) Arc<Rank>);

impl Group {
    /// Its name in errors and reports.
    pub fn name(&self) -> &str {
        &self.0.roster.name
    }

    /// This rank's number in the group, from 0. Roots and peers are given by these numbers.
    pub fn rank(&self) -> usize {
        self.0.roster.rank
    }

    /// How many ranks it has.
    pub fn size(&self) -> usize {
        self.0.roster.size()
    }

    /// Each rank's number in the whole job. Errors and reports use these.
    pub fn members(&self) -> &[usize] {
        &self.0.roster.members
    }

    /// This rank's device.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// How long an operation may take.
    pub fn timeout(&self) -> Duration {
        *lock(&self.0.timeout)
    }

    /// Changes that for later operations and sub-groups, as when start-up needs longer than a step does.
    pub fn set_timeout(&self, timeout: Duration) -> Result<()> {
        if timeout.is_zero() {
            return Err(self.0.refusal("the timeout", "cannot be zero: give it time"));
        }
        *lock(&self.0.timeout) = timeout;
        Ok(())
    }

    /// The error that it has failed with. It never waits.
    pub fn failure(&self) -> Option<Error> {
        self.0.device_groups.check().err()
    }

    /// Fails it now, with every other group on the device, so that their streams go on. It never waits.
    pub fn abort(&self) {
        self.0.abort_by_request();
    }

    /// Replaces each rank's `buffer` with the reduction of all.
    #[track_caller]
    pub fn all_reduce<T: Element>(
        &self,
        stream: &Stream,
        buffer: &mut Buffer<T>,
        how: Reduction,
    ) -> Result<()> {
        let name = "all_reduce";
        self.check_reduction::<T>(name, how)?;
        self.queue(stream, name, Pattern::AllReduce(how), buffer.len(), Buffers::Output(buffer))
    }

    /// Fills `output` with every rank's `input`, in the order of the ranks.
    #[track_caller]
    pub fn all_gather<T: Element>(
        &self,
        stream: &Stream,
        input: &Buffer<T>,
        output: &mut Buffer<T>,
    ) -> Result<()> {
        let name = "all_gather";
        self.check_shares(name, "output", output.len(), input.len())?;
        self.queue(stream, name, Pattern::AllGather, input.len(), Buffers::Both(input, output))
    }

    /// Reduces the ranks' `input`, and gives rank `n` the `n`-th share of the result.
    #[track_caller]
    pub fn reduce_scatter<T: Element>(
        &self,
        stream: &Stream,
        input: &Buffer<T>,
        output: &mut Buffer<T>,
        how: Reduction,
    ) -> Result<()> {
        let name = "reduce_scatter";
        self.check_reduction::<T>(name, how)?;
        self.check_shares(name, "input", input.len(), output.len())?;
        self.queue(stream, name, Pattern::ReduceScatter(how), output.len(), Buffers::Both(input, output))
    }

    /// Replaces each rank's `buffer` with that of `root`.
    #[track_caller]
    pub fn broadcast<T: Element>(&self, stream: &Stream, buffer: &mut Buffer<T>, root: usize) -> Result<()> {
        let name = "broadcast";
        self.check_rank(name, root)?;
        self.queue(stream, name, Pattern::Broadcast { root }, buffer.len(), Buffers::Output(buffer))
    }

    /// Gives rank `n` the `n`-th share of every rank's `input`, in the order of the ranks.
    #[track_caller]
    pub fn all_to_all<T: Element>(
        &self,
        stream: &Stream,
        input: &Buffer<T>,
        output: &mut Buffer<T>,
    ) -> Result<()> {
        let (name, share) = ("all_to_all", input.len().div_ceil(self.size()));
        self.check_shares(name, "input", input.len(), share)?;
        self.check_shares(name, "output", output.len(), share)?;
        self.queue(stream, name, Pattern::AllToAll, share, Buffers::Both(input, output))
    }

    /// Holds the stream until every rank's stream has reached its barrier. The calling thread waits only
    /// as for any call that was not forecast: across processes, until the other ranks have made theirs.
    #[track_caller]
    pub fn barrier(&self, stream: &Stream) -> Result<()> {
        self.0.check_stream("barrier", stream)?;
        let mut token = stream.in_category(Category::Collective).zeros::<u8>(1)?;
        self.queue(stream, "barrier", Pattern::AllReduce(Reduction::Max), 1, Buffers::Output(&mut token))
    }

    /// Sends `buffer` to another rank. The stream and the group may be held until that rank receives it, so two
    /// ranks that send to each other, or a ring, need [`Self::exchange`].
    #[track_caller]
    pub fn send<T: Element>(&self, stream: &Stream, buffer: &Buffer<T>, to: usize) -> Result<()> {
        let pattern = Pattern::Transfer { send: Some(self.half("send", to, buffer)?), receive: None };
        self.queue(stream, "send", pattern, 0, Buffers::Input(buffer))
    }

    /// Fills `buffer` with what another rank sends, which has the same length.
    #[track_caller]
    pub fn receive<T: Element>(&self, stream: &Stream, buffer: &mut Buffer<T>, from: usize) -> Result<()> {
        let pattern = Pattern::Transfer { send: None, receive: Some(self.half("receive", from, buffer)?) };
        self.queue(stream, "receive", pattern, 0, Buffers::Output(buffer))
    }

    /// A send and a receive that begin together. If both are with one rank, it must call `exchange` too.
    #[track_caller]
    pub fn exchange<T: Element>(
        &self,
        stream: &Stream,
        input: &Buffer<T>,
        to: usize,
        output: &mut Buffer<T>,
        from: usize,
    ) -> Result<()> {
        let name = "exchange";
        let (send, receive) = (Some(self.half(name, to, input)?), Some(self.half(name, from, output)?));
        self.queue(stream, name, Pattern::Transfer { send, receive }, 0, Buffers::Both(input, output))
    }

    #[track_caller]
    fn queue<T: Element>(
        &self,
        stream: &Stream,
        name: &'static str,
        pattern: Pattern,
        count: usize,
        buffers: Buffers<'_, T>,
    ) -> Result<()> {
        self.0.queue(stream, Call { name, pattern, element: T::TYPE, count }, buffers)
    }

    fn half<T>(&self, name: &str, peer: usize, buffer: &Buffer<T>) -> Result<Half> {
        self.check_rank(name, peer)?;
        if peer == self.rank() {
            return Err(self.0.refusal(name, format!("names its own rank, {peer}: use Stream::copy")));
        }
        Ok(Half { peer, count: buffer.len() })
    }

    fn check_rank(&self, name: &str, rank: usize) -> Result<()> {
        if rank < self.size() {
            return Ok(());
        }
        Err(self
            .0
            .refusal(name, format!("names rank {rank}: use the group's own, from 0 to {}", self.size() - 1)))
    }

    fn check_reduction<T: Element>(&self, name: &str, how: Reduction) -> Result<()> {
        if how != Reduction::Average || T::TYPE.is_floating() {
            return Ok(());
        }
        Err(self.0.refusal(name, format!("cannot average {}: use a floating type, or a sum", T::TYPE.name())))
    }

    fn check_shares(&self, name: &str, what: &str, len: usize, share: usize) -> Result<()> {
        let (ranks, wanted) = (self.size(), share.saturating_mul(self.size()));
        if len == wanted {
            return Ok(());
        }
        let problem = format!(
            "has an {what} of {len} elements: make it {wanted}, or {share} for each of {ranks} ranks"
        );
        Err(self.0.refusal(name, problem))
    }
}

impl std::fmt::Debug for Group {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "Group({:?}, rank {} of {} on {})",
            self.name(),
            self.rank(),
            self.size(),
            self.device().name()
        )
    }
}
