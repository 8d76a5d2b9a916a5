//! A collective library of closures, which really block until every rank has arrived.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::time::Duration;

use clearway::check::Deadlock;
use clearway::interop::{CollectiveCall, GroupInfo, Member, Supervisor};
use clearway::{
    Backend, Buffer, Builder, CollectiveError, CollectiveErrorKind, Device, Error, Result, Runtime, Stream,
};
use clearway_testkit::PATIENCE;

/// The sender and the receiver if any, and the number.
type Meeting = (Option<(usize, usize)>, u64);

#[derive(Default)]
pub(crate) struct Fabric {
    state: Mutex<State>,
    changed: Condvar,
    /// What its supervisor reports.
    pub asynchronous_error: Mutex<Option<Error>>,
}

#[derive(Default)]
struct State {
    /// What the ranks have brought to each meeting.
    meetings: HashMap<Meeting, Vec<u32>>,
    is_aborted: bool,
}

impl Supervisor for Fabric {
    fn poll(&self) -> Result<()> {
        self.asynchronous_error.lock().unwrap().clone().map_or(Ok(()), Err)
    }

    fn abort(&self, _: &Error) {
        self.state.lock().unwrap().is_aborted = true;
        self.changed.notify_all();
    }
}

pub(crate) fn failure(kind: CollectiveErrorKind) -> Error {
    CollectiveError::new(kind, "fabric", "meeting", format!("{kind:?}")).into()
}

impl Fabric {
    pub(crate) fn is_aborted(&self) -> bool {
        self.state.lock().unwrap().is_aborted
    }

    /// Blocks until each meeting has `size` ranks, and returns the first one's sum.
    fn meet(&self, meetings: &[Meeting], size: usize, value: u32, timeout: Duration) -> Result<u32> {
        let mut state = self.state.lock().unwrap();
        meetings.iter().for_each(|&meeting| state.meetings.entry(meeting).or_default().push(value));
        self.changed.notify_all();
        let is_waiting = |state: &mut State| {
            !state.is_aborted && meetings.iter().any(|at| state.meetings[at].len() < size)
        };
        match self.changed.wait_timeout_while(state, timeout, is_waiting).unwrap() {
            (state, _) if state.is_aborted => Err(failure(CollectiveErrorKind::Aborted)),
            (_, waited) if waited.timed_out() => Err(failure(CollectiveErrorKind::Timeout)),
            (state, _) => Ok(state.meetings[&meetings[0]].iter().sum()),
        }
    }
}

/// One rank's handle to a group.
pub(crate) struct Group {
    pub member: Member,
    pub fabric: Arc<Fabric>,
    pub timeout: Duration,
    rank: usize,
    size: usize,
    queued: AtomicU64,
}

/// A group of the devices, whose ordinals are their global ranks.
pub(crate) fn group<const N: usize>(name: &str, devices: [&Device; N]) -> [Group; N] {
    static IDS: AtomicU64 = AtomicU64::new(0);
    let (id, fabric) = (IDS.fetch_add(1, Ordering::Relaxed).into(), Arc::new(Fabric::default()));
    devices.map(|device| {
        let (rank, supervisor): (_, Weak<Fabric>) = (device.ordinal(), Arc::downgrade(&fabric));
        let info = GroupInfo::new(name, id, devices.map(Device::ordinal), rank).world_size(N);
        let member = device.interop().join_group(info, supervisor);
        Group { member, fabric: fabric.clone(), timeout: PATIENCE, rank, size: N, queued: AtomicU64::new(0) }
    })
}

impl Group {
    /// Queues the sum of each rank's number plus one.
    #[track_caller]
    pub(crate) fn all_reduce(&self, stream: &Stream) -> Result<Buffer<u32>> {
        let mut buffer = stream.upload(&[self.rank as u32 + 1])?;
        let sequence = self.queued.fetch_add(1, Ordering::Relaxed) + 1;
        let (fabric, size, timeout) = (self.fabric.clone(), self.size, self.timeout);
        let call = CollectiveCall::new("all_reduce", sequence).elements(1, "u32");
        self.member.run(stream, &[call], &mut buffer, move |numbers| {
            fabric.meet(&[(None, sequence)], size, numbers[0], timeout).map(|sum| numbers[0] = sum)
        })?;
        Ok(buffer)
    }

    /// Queues the first messages between these senders and receivers, side by side.
    #[track_caller]
    pub(crate) fn exchange(&self, stream: &Stream, pairs: &[(usize, usize)]) -> Result<()> {
        let call = |&(from, to): &(usize, usize)| match from == self.rank {
            true => CollectiveCall::new("send", 1).send_to(to),
            false => CollectiveCall::new("receive", 1).receive_from(from),
        };
        let (calls, meetings): (Vec<_>, Vec<_>) =
            pairs.iter().map(|pair| (call(pair), (Some(*pair), 1))).unzip();
        let (fabric, timeout) = (self.fabric.clone(), self.timeout);
        self.member
            .run(stream, &calls, (), move |()| fabric.meet(&meetings, 2, 0, timeout).map(drop))
            .map(drop)
    }
}

/// Short, so that tests which outlast it are quick.
pub(crate) const GRACE: Duration = Duration::from_millis(20);

pub(crate) fn checked() -> Builder {
    Runtime::builder().backend(Backend::Host).check(true).deadlock_grace(GRACE)
}

pub(crate) fn devices<const N: usize>(builder: Builder) -> [Device; N] {
    let runtime = builder.host_devices(N).build().unwrap();
    std::array::from_fn(|ordinal| runtime.device(ordinal).unwrap())
}

/// Runs each rank on a thread that is named after it.
pub(crate) fn ranks<const N: usize, T: Send>(work: impl Fn(usize) -> T + Sync) -> [T; N] {
    std::thread::scope(|scope| {
        let spawn = |rank| {
            let work = &work;
            std::thread::Builder::new().name(format!("rank {rank}")).spawn_scoped(scope, move || work(rank))
        };
        std::array::from_fn(spawn).map(|thread| thread.unwrap().join().unwrap())
    })
}

#[track_caller]
pub(crate) fn deadlock<T: std::fmt::Debug>(result: Result<T>) -> Deadlock {
    match result {
        Err(Error::Deadlock(deadlock)) => *deadlock,
        other => panic!("expected a deadlock, but got {other:?}"),
    }
}

#[track_caller]
pub(crate) fn kind<T: std::fmt::Debug>(result: Result<T>) -> CollectiveErrorKind {
    match result {
        Err(Error::Collective(error)) => error.kind,
        other => panic!("expected a failed collective, but got {other:?}"),
    }
}
