//! The groups that this process has ranks in, and their unfinished collectives.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use super::trail::{Behind, Step};
use super::{Call, Site, ThreadInfo};
use crate::interop::{CollectiveCall, GroupInfo, Peer, Supervisor};
use crate::order::{Driver, Lane, Mark};
use crate::sync::Notebook;
use crate::{CollectiveErrorKind, Error, Result, Stream};

/// Ranks of one group may belong to different runtimes, so the list is the process's.
static SEATS: Notebook<Vec<Weak<Seat>>> = Notebook::new(Vec::new());

/// A stream with this many collectives that nobody has asked about polls for their ends.
const POLL_FROM: usize = 64;
/// How many failures a stream remembers apart. Older ones are merged.
const FAILURES: usize = 256;

/// One rank's place in one group.
#[derive(Debug)]
pub(crate) struct Seat {
    pub group: GroupInfo,
    pub driver: Arc<Driver>,
    supervisor: Weak<dyn Supervisor>,
    failure: OnceLock<Error>,
    pub(super) progress: Notebook<Progress>,
}

#[derive(Debug, Default)]
pub(super) struct Progress {
    /// The highest sequence number queued, for the whole group and for each peer and direction.
    pub queued: BTreeMap<Option<Peer>, u64>,
    /// The thread that queued its latest collective.
    pub thread: Weak<ThreadInfo>,
}

/// One rank's part in one collective, or in several that run side by side.
pub(crate) struct Part {
    pub seat: Arc<Seat>,
    pub calls: Box<[CollectiveCall]>,
    pub site: Site,
    pub track: Arc<Track>,
    /// Its place on the track, once it is queued.
    index: AtomicU64,
    outcome: OnceLock<Result<()>>,
}

/// A part that is on a stream.
#[derive(Debug, Clone)]
pub(super) struct Queued {
    pub part: Arc<Part>,
    /// What must end before it starts.
    pub after: Behind,
    end: Mark,
}

/// The collectives of one stream, which end in their order. They are numbered from 1.
#[derive(Debug)]
pub(crate) struct Track {
    pub stream: u64,
    /// How many have been retired.
    retired: AtomicU64,
    has_failures: AtomicBool,
    state: Notebook<Pending>,
}

#[derive(Debug, Default)]
struct Pending {
    parts: VecDeque<Queued>,
    /// The first and last number of retired parts that failed, with the error.
    failures: Vec<(u64, u64, Error)>,
}

pub(super) fn seats() -> Vec<Arc<Seat>> {
    SEATS.lock().iter().filter_map(Weak::upgrade).collect()
}

impl Seat {
    pub(crate) fn new(driver: Arc<Driver>, group: GroupInfo, supervisor: Weak<dyn Supervisor>) -> Arc<Self> {
        let progress = Notebook::new(Progress::default());
        let seat = Arc::new(Self { group, driver, supervisor, failure: OnceLock::new(), progress });
        let mut seats = SEATS.lock();
        seats.retain(|seat| seat.strong_count() > 0);
        seats.push(Arc::downgrade(&seat));
        seat
    }

    pub(crate) fn prepare(
        self: &Arc<Self>,
        stream: &Stream,
        calls: &[CollectiveCall],
        site: Site,
    ) -> Result<Arc<Part>> {
        stream.check_eager("hold a collective")?;
        stream.check_can_queue()?;
        let GroupInfo { name, members, rank, .. } = &self.group;
        let peers = calls.iter().filter_map(|call| call.peer).map(|(Peer::To(at) | Peer::From(at))| at);
        let problem = if !Arc::ptr_eq(stream.device().driver(), &self.driver) {
            format!("is on {}, but was given {stream:?}: use a stream of its device", self.driver.name)
        } else if calls.is_empty() {
            "was given no operation: name at least one".to_owned()
        } else if let Some(stranger) = peers.chain([*rank]).find(|rank| !members.contains(rank)) {
            format!("names rank {stranger}, but the members are {members:?}: use their global ranks")
        } else {
            let track = self.driver.trails.track_of(stream.lane());
            if track.state.lock().parts.len() >= POLL_FROM {
                track.retire_ended();
            }
            self.failure().map_or(Ok(()), Err)?;
            let (seat, index, outcome) = (self.clone(), AtomicU64::new(u64::MAX), OnceLock::new());
            return Ok(Arc::new(Part { seat, calls: calls.into(), site, track, index, outcome }));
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
        for Queued { part, .. } in self.driver.trails.pending() {
            if std::ptr::eq(&*part.seat, self) {
                part.settle(Err(error.clone()));
            }
        }
    }

    fn dump_if_timeout(&self, error: &Error) {
        if matches!(error, Error::Collective(error) if error.kind == CollectiveErrorKind::Timeout) {
            self.driver.monitor.dump_for(error);
        }
    }

    /// Asks the library whether the group is well.
    pub(super) fn poll(&self) {
        crate::sync::assert_no_lock_held();
        if let Some(Err(error)) = self.supervisor.upgrade().map(|supervisor| supervisor.poll()) {
            self.fail(error);
        }
    }
}

impl Part {
    pub(crate) fn call(&self) -> Call {
        Call { name: self.calls[0].operation, site: self.site }
    }

    /// Has `enqueue` put the part on the stream, and notes that it is there.
    pub(crate) fn queue(self: &Arc<Self>, lane: &Lane, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
        let Seat { driver, progress, .. } = &*self.seat;
        let (after, event) = (driver.trails.step(lane, Step::Peek), driver.event(false)?);
        enqueue()?;
        let queued = Queued { part: self.clone(), after, end: lane.record(event)? };
        let index = {
            let parts = &mut self.track.state.lock().parts;
            let index = self.track.retired() + parts.len() as u64 + 1;
            self.index.store(index, Ordering::Release);
            parts.push_back(queued);
            index
        };
        driver.trails.step(lane, Step::Work(Some(&Behind::one(&self.track, index))));
        let thread = Arc::downgrade(&ThreadInfo::current());
        let mut progress = progress.lock();
        progress.thread = thread;
        for call in &self.calls {
            let queued = progress.queued.entry(call.peer).or_default();
            *queued = call.sequence.max(*queued);
        }
        drop(progress);
        // The member may have failed while this part was on no track.
        self.seat.failure().into_iter().for_each(|error| self.settle(Err(error)));
        Ok(())
    }

    /// Notes how it ended, unless that is known.
    fn settle(&self, outcome: Result<()>) {
        if outcome.is_err() {
            self.track.has_failures.store(true, Ordering::SeqCst);
        }
        let _ = self.outcome.set(outcome);
    }

    /// Notes the result of its closure.
    pub(crate) fn finish(&self, outcome: Result<()>) {
        match outcome {
            Ok(()) => self.settle(Ok(())),
            Err(error) => self.fail(error),
        }
    }

    pub(crate) fn fail(&self, error: Error) {
        if self.outcome.get().is_none() {
            self.seat.dump_if_timeout(&error);
            self.settle(Err(error));
        }
    }

    pub(crate) fn failure(&self) -> Option<Error> {
        self.outcome.get()?.clone().err()
    }

    /// Whether it has neither succeeded nor failed, as far as is known.
    pub(super) fn is_open(&self) -> bool {
        self.outcome.get().is_none()
    }

    pub(super) fn index(&self) -> u64 {
        self.index.load(Ordering::Acquire)
    }

    pub(crate) fn poll_end(&self) -> bool {
        self.track.get(self.index()).is_none_or(|queued| queued.poll())
    }
}

impl Queued {
    /// Whether its work has ended. It makes no driver call during a capture or in a stream's closure.
    pub(super) fn poll(&self) -> bool {
        self.end.known_passed()
            || matches!(self.part.outcome.get(), Some(Ok(())))
            || self.end.driver().gate.pass().is_some_and(|_pass| self.end.is_over().unwrap_or(false))
    }
}

impl fmt::Debug for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Collective({self})")
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (CollectiveCall { operation, sequence, .. }, group) = (self.calls[0], &self.seat.group);
        write!(f, "{operation} #{sequence} of group {:?} on rank {} ({})", group.name, group.rank, self.site)
    }
}

impl Track {
    pub(super) fn new(stream: u64) -> Arc<Self> {
        let state = Notebook::new(Pending::default());
        Arc::new(Self { stream, retired: AtomicU64::new(0), has_failures: AtomicBool::new(false), state })
    }

    pub(super) fn retired(&self) -> u64 {
        self.retired.load(Ordering::SeqCst)
    }

    pub(super) fn has_failures(&self) -> bool {
        self.has_failures.load(Ordering::SeqCst)
    }

    pub(super) fn get(&self, index: u64) -> Option<Queued> {
        let state = self.state.lock();
        state.parts.get(usize::try_from(index.checked_sub(self.retired() + 1)?).ok()?).cloned()
    }

    /// The parts up to `last` that are not retired.
    pub(super) fn pending(&self, last: u64) -> Vec<Queued> {
        let state = self.state.lock();
        state.parts.iter().take_while(|queued| queued.part.index() <= last).cloned().collect()
    }

    /// The groups of those parts, each once.
    pub(super) fn add_seats(&self, last: u64, seats: &mut Vec<Arc<Seat>>) {
        for Queued { part, .. } in self.state.lock().parts.iter().take_while(|q| q.part.index() <= last) {
            if part.is_open() && !seats.iter().any(|seat| Arc::ptr_eq(seat, &part.seat)) {
                seats.push(part.seat.clone());
            }
        }
    }

    /// The first error among the parts from `first` to `last`, and the last part that failed.
    pub(super) fn failure(&self, first: u64, last: u64) -> Option<(Error, u64)> {
        if !self.has_failures() {
            return None;
        }
        let state = self.state.lock();
        let pending = state.parts.iter().filter_map(|Queued { part, .. }| {
            Some((part.index(), part.index(), part.outcome.get()?.as_ref().err()?))
        });
        let all = state.failures.iter().map(|(from, to, error)| (*from, *to, error)).chain(pending);
        let mut within = all.filter(|&(from, to, _)| from <= last && to >= first);
        let (_, to, error) = within.next()?;
        Some((error.clone(), within.last().map_or(to, |(_, to, _)| to).min(last)))
    }

    /// Retires the parts up to `last`, whose work has ended.
    pub(super) fn retire(&self, last: u64) {
        let mut state = self.state.lock();
        let mut ended = Vec::new();
        while let Some(queued) = state.parts.pop_front_if(|queued| queued.part.index() <= last) {
            let index = queued.part.index();
            if let Err(error) = queued.part.outcome.get_or_init(|| Ok(())) {
                state.failures.push((index, index, error.clone()));
            }
            if state.failures.len() > FAILURES {
                state.failures[0].1 = state.failures.remove(1).1;
            }
            self.retired.store(index, Ordering::SeqCst);
            ended.push(queued);
        }
        drop(state);
    }

    /// Polls, retires what has ended, and returns whether all has.
    pub(super) fn retire_ended(&self) -> bool {
        let mut last = self.retired();
        while self.get(last + 1).is_some_and(|queued| queued.poll()) {
            last += 1;
        }
        if clearway_driver::in_host_function() {
            return self.get(last + 1).is_none();
        }
        let mut seats = Vec::new();
        self.add_seats(last, &mut seats);
        seats.iter().for_each(|seat| seat.poll());
        self.retire(last);
        self.state.lock().parts.is_empty()
    }
}
