//! The groups that this process has ranks in, and their collectives.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use clearway_queue::sync::RecordLock;
use clearway_queue::{Call, Driver, Marker, Queue, Site};

use super::launch_order::{self, Launch};
use super::op_list::{OpList, QueuedOp};
use super::{CollectiveCall, DriverExt, GroupInfo, Peer, StreamStep, Supervisor, Thread, Upstream};
use crate::check::TraceRow;
use crate::{CollectiveErrorKind, Error, Result};

/// Ranks of one group may belong to different runtimes, so the list is the process's.
static MEMBERSHIPS: RecordLock<Vec<Weak<Membership>>> = RecordLock::new(Vec::new());

/// A stream with this many collectives that nobody has asked about polls for their ends.
const POLL_FROM: usize = 64;
/// How many of a member's failed collectives the hang dump lists.
const LISTED_FAILURES: usize = 16;

/// One rank's place in one group.
#[derive(Debug)]
pub(crate) struct Membership {
    pub group: GroupInfo,
    pub driver: Arc<Driver>,
    pub(super) supervisor: Weak<dyn Supervisor>,
    pub(super) failure: OnceLock<Error>,
    pub(super) progress: RecordLock<OpCounts>,
}

#[derive(Debug, Default)]
pub(super) struct OpCounts {
    /// The highest sequence number queued, for the whole group and for each peer and direction.
    queued: BTreeMap<Option<Peer>, u64>,
    /// The thread that queued its latest collective.
    pub thread: Weak<Thread>,
    /// Its latest collectives, newest first, if the checker is on.
    pub launches: VecDeque<Launch>,
    /// The first that failed.
    pub failed: Vec<(CollectiveCall, Site)>,
}

/// One rank's part in one collective, or in several that run side by side.
pub(crate) struct CollectiveOp {
    pub membership: Arc<Membership>,
    /// At least one.
    pub calls: Box<[CollectiveCall]>,
    pub site: Site,
    op_list: Arc<OpList>,
    since: Instant,
    /// Set before it is on its list.
    end: OnceLock<Marker>,
    /// Its place on its list.
    number: OnceLock<u64>,
    outcome: OnceLock<Result<()>>,
}

pub(super) fn memberships() -> Vec<Arc<Membership>> {
    MEMBERSHIPS.lock().iter().filter_map(Weak::upgrade).collect()
}

impl Membership {
    pub(crate) fn new(driver: Arc<Driver>, group: GroupInfo, supervisor: Weak<dyn Supervisor>) -> Arc<Self> {
        let membership = Arc::new(Self {
            group,
            driver,
            supervisor,
            failure: OnceLock::new(),
            progress: RecordLock::default(),
        });
        let mut memberships = MEMBERSHIPS.lock();
        memberships.retain(|membership| membership.strong_count() > 0);
        memberships.push(Arc::downgrade(&membership));
        membership
    }

    pub(super) fn is_same_rank(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.driver, &other.driver) && self.group.rank == other.group.rank
    }

    /// How many collectives it has queued, or how many sends to or receives from one peer.
    pub(super) fn queued(&self, peer: Option<Peer>) -> u64 {
        self.progress.lock().queued.get(&peer).copied().unwrap_or(0)
    }

    /// The operations that are not retired, on the devices of these memberships.
    pub(super) fn pending_of(memberships: &[Arc<Self>]) -> Vec<QueuedOp> {
        let drivers: BTreeMap<_, _> = memberships
            .iter()
            .map(|membership| (Arc::as_ptr(&membership.driver), &membership.driver))
            .collect();
        drivers.values().flat_map(|driver| driver.upstreams().pending()).collect()
    }

    pub(crate) fn prepare(
        self: &Arc<Self>,
        queue: &Queue,
        stream: &dyn fmt::Debug,
        calls: &[CollectiveCall],
        site: Site,
    ) -> Result<Arc<CollectiveOp>> {
        let GroupInfo { name, members, rank, .. } = &self.group;
        let peers = calls.iter().filter_map(|call| call.peer).map(|(Peer::To(at) | Peer::From(at))| at);
        let problem = if !Arc::ptr_eq(&queue.driver, &self.driver) {
            format!("is on {}, but was given {stream:?}: use a stream of its device", self.driver.name)
        } else if calls.is_empty() {
            "was given no operation: name at least one".to_owned()
        } else if let Some(stranger) = peers.chain([*rank]).find(|rank| !members.contains(rank)) {
            format!("names rank {stranger}, but the members are {members:?}: use their global ranks")
        } else {
            let op_list = self.driver.upstreams().op_list_of(queue);
            if op_list.len() >= POLL_FROM {
                op_list.retire_ended();
            }
            self.failure().map_or(Ok(()), Err)?;
            let (membership, since, (end, number, outcome)) =
                (self.clone(), Instant::now(), Default::default());
            return Ok(Arc::new(CollectiveOp {
                membership,
                calls: calls.into(),
                site,
                op_list,
                since,
                end,
                number,
                outcome,
            }));
        };
        Err(Error::InvalidArgument(format!("rank {rank} of group {name:?} {problem}")))
    }

    pub(crate) fn failure(&self) -> Option<Error> {
        self.failure.get().cloned()
    }

    pub(crate) fn fail(&self, error: Error) {
        if self.failure.get().is_none() {
            self.dump_if_timeout(&error);
        }
        let error = self.failure.get_or_init(|| error);
        for QueuedOp { op, .. } in self.driver.upstreams().pending() {
            if std::ptr::eq(&*op.membership, self) {
                op.set_outcome(Err(error.clone()));
            }
        }
    }

    fn dump_if_timeout(&self, error: &Error) {
        if matches!(error, Error::Collective(error) if error.kind == CollectiveErrorKind::Timeout) {
            self.driver.hang_dumps().write_for_failure(error);
        }
    }

    /// Asks the library whether the group is well.
    pub(super) fn poll(&self) {
        clearway_queue::sync::assert_no_lock_held();
        if let Some(Err(error)) = self.supervisor.upgrade().map(|supervisor| supervisor.poll()) {
            self.fail(error);
        }
    }
}

impl CollectiveOp {
    pub(crate) fn call(&self) -> Call {
        Call { name: self.calls[0].operation, site: self.site }
    }

    /// What its results depend on, once it is queued.
    pub(crate) fn upstream(&self) -> Upstream {
        self.number.get().map(|&number| Upstream::one(&self.op_list, number)).unwrap_or_default()
    }

    /// Has `enqueue` put it on the stream, and notes that it is there.
    pub(crate) fn queue(self: &Arc<Self>, queue: &Queue, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
        let Membership { driver, progress, .. } = &*self.membership;
        let (after, event) = (driver.upstreams().step(queue, StreamStep::Peek), driver.event(false)?);
        enqueue()?;
        let _ = self.end.set(queue.record(event)?);
        let _ = self.number.set(self.op_list.push(QueuedOp { op: self.clone(), after }));
        driver.upstreams().step(queue, StreamStep::Work(Some(&self.upstream())));
        let thread = Arc::downgrade(&Thread::current());
        let mut progress = progress.lock();
        progress.thread = thread;
        for call in &self.calls {
            let queued = progress.queued.entry(call.peer).or_default();
            *queued = call.sequence.max(*queued);
        }
        drop(progress);
        // The membership may have failed while this was on no list.
        self.membership.failure().into_iter().for_each(|error| self.set_outcome(Err(error)));
        if driver.monitor().is_on() {
            launch_order::compare(self);
        }
        Ok(())
    }

    /// Notes how it ended, unless that is known.
    pub(super) fn set_outcome(&self, outcome: Result<()>) {
        let has_failed = outcome.is_err();
        self.op_list.has_failures.fetch_or(has_failed, Ordering::SeqCst);
        // Under this lock, a hang dump finds a failure either open or listed.
        let mut progress = self.membership.progress.lock();
        if self.outcome.set(outcome).is_err() {
            return;
        }
        if has_failed && progress.failed.len() < LISTED_FAILURES {
            progress.failed.extend(self.calls.iter().map(|&call| (call, self.site)));
        }
        drop(progress);
        let place =
            || TraceRow::Collective(format!("{self}{}", if has_failed { ", failed" } else { "" }).into());
        self.membership.driver.monitor().trace.add("collective", self.call(), Some(self.since), place);
    }

    /// Notes the result of its closure.
    pub(crate) fn finish(&self, outcome: Result<()>) {
        match outcome {
            Ok(()) => self.set_outcome(Ok(())),
            Err(error) => self.fail(error),
        }
    }

    fn fail(&self, error: Error) {
        if self.is_open() {
            // What the library says after the member has failed is only an echo.
            let error = self.membership.failure().unwrap_or(error);
            self.membership.dump_if_timeout(&error);
            self.set_outcome(Err(error));
        }
    }

    pub(super) fn failure(&self) -> Option<&Error> {
        self.outcome.get()?.as_ref().err()
    }

    /// Whether it has neither succeeded nor failed, as far as is known.
    pub(super) fn is_open(&self) -> bool {
        self.outcome.get().is_none()
    }

    /// Whether it can hold nothing up any more. It makes no driver call during a capture.
    pub(super) fn poll(&self) -> bool {
        let is_over =
            |end: &Marker| end.driver().gate.pass().is_some_and(|_pass| end.is_over().unwrap_or(false));
        matches!(self.outcome.get(), Some(Ok(())))
            || self.end.get().is_some_and(|end| end.known_passed() || is_over(end))
    }

    /// Whether all its work has ended. Its library asks, and not the program, so that orders nothing.
    pub(crate) fn has_ended(&self) -> bool {
        self.end.get().is_some_and(|end| end.is_over().unwrap_or(false))
    }
}

impl fmt::Debug for CollectiveOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}")
    }
}

impl fmt::Display for CollectiveOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (CollectiveCall { operation, sequence, .. }, group) = (self.calls[0], &self.membership.group);
        write!(f, "{operation} #{sequence} of group {:?} on rank {} ({})", group.name, group.rank, self.site)
    }
}
