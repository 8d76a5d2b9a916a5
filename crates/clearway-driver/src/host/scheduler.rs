//! Runs the graph on threads, and lets callers wait for it.
//!
//! Threads start when work is ready and none is free, and end when they have been idle for a while.
//! Without a seed, work starts as soon as it is ready. With one, work starts only when a caller waits
//! or polls, one piece (a "turn") at a time, so the order follows from the calls and not the clock.
//! The clock has a say in two cases that would otherwise hang: a host function that blocks loses its
//! turn, and work that nobody asks about runs after a pause.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use super::capture::{Executable, Node};
use super::graph::{Graph, Job, OpId, Stamp, Stream};
use super::hostile::HostileOrder;
use super::status::Status;
use super::{lock, os};
use crate::{Result, host_function};

/// How long an idle worker waits for more work.
const LINGER: Duration = Duration::from_secs(1);
/// A host function that is asleep at two looks this far apart is taken to be blocked.
const LOOK: Duration = Duration::from_millis(10);
/// A turn ends after this long even if its thread is awake, since it may be spinning on a flag.
const LONGEST_TURN: Duration = Duration::from_secs(1);
/// How long seeded work stays queued while no caller queues, polls or waits.
const NEGLECT: Duration = Duration::from_millis(500);

pub(super) struct Scheduler {
    statuses: Arc<[Arc<Status>]>,
    state: Mutex<State>,
    work_started: Condvar,
    work_ended: Condvar,
}

struct State {
    graph: Graph,
    /// Work that has started, until a worker picks it up.
    handed_out: VecDeque<(OpId, usize, Job)>,
    free_workers: usize,
    seeded: Option<Seeded>,
}

struct Seeded {
    order: HostileOrder,
    turn: Option<Turn>,
    last_call: Instant,
    has_caretaker: bool,
}

/// The one piece of seeded work that is running.
struct Turn {
    op: OpId,
    device: usize,
    running: Option<(os::Thread, Instant)>,
    asleep_since: Option<Instant>,
}

impl Turn {
    fn is_blocked(&mut self) -> bool {
        let Some((thread, since)) = self.running else { return false };
        if since.elapsed() >= LOOK {
            self.asleep_since = thread.is_asleep().then(|| self.asleep_since.unwrap_or_else(Instant::now));
        }
        since.elapsed() >= LONGEST_TURN || self.asleep_since.is_some_and(|since| since.elapsed() >= LOOK)
    }
}

/// Work that lasts until this is dropped.
pub struct Hold(Arc<Scheduler>, OpId);

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.finish(&mut lock(&self.0.state), self.1);
    }
}

impl std::fmt::Debug for Hold {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Hold").field(&self.1).finish()
    }
}

type Guard<'a> = MutexGuard<'a, State>;

impl Scheduler {
    pub(super) fn new(statuses: Arc<[Arc<Status>]>, seed: Option<u64>) -> Self {
        let seeded = seed.map(|seed| Seeded {
            order: HostileOrder::new(seed),
            turn: None,
            last_call: Instant::now(),
            has_caretaker: false,
        });
        let state =
            State { graph: Graph::new(statuses.len()), handed_out: VecDeque::new(), free_workers: 0, seeded };
        Self { statuses, state: Mutex::new(state), work_started: Condvar::new(), work_ended: Condvar::new() }
    }

    pub(super) fn enqueue(self: &Arc<Self>, stream: &Stream, job: Job) {
        let mut state = lock(&self.state);
        let id = state.graph.add_work(stream, job);
        self.admit(&mut state, stream.device, &[id]);
    }

    pub(super) fn hold(self: &Arc<Self>, device: usize) -> Hold {
        Hold(self.clone(), lock(&self.state).graph.add_started(device))
    }

    pub(super) fn launch(self: &Arc<Self>, stream: &Stream, graph: &Executable) {
        let job = |node: &Node| -> Job {
            let work = node.work.clone();
            Box::new(move || work())
        };
        let jobs = graph.nodes.iter().map(|node| (&node.after[..], job(node))).collect();
        let mut state = lock(&self.state);
        let ids = state.graph.add_launch(stream, graph.last_launch.load(Ordering::Relaxed), jobs);
        if let Some((&end, work)) = ids.split_last() {
            graph.last_launch.store(end, Ordering::Relaxed);
            self.admit(&mut state, stream.device, work);
        }
    }

    /// Sees to it that work which was just added will run.
    fn admit(self: &Arc<Self>, state: &mut State, device: usize, work: &[OpId]) {
        if let Some(seeded) = &mut state.seeded {
            seeded.order.note_new_work();
            seeded.last_call = Instant::now();
            if !seeded.has_caretaker {
                seeded.has_caretaker = true;
                self.spawn(state, device, Self::run_neglected_work);
            }
        }
        work.iter().for_each(|&id| self.offer(state, id));
    }

    pub(super) fn enqueue_wait(&self, stream: &Stream, awaited: OpId) {
        lock(&self.state).graph.add_wait(stream, awaited);
    }

    pub(super) fn record(
        &self,
        device: usize,
        stream: Option<&Stream>,
        stamp: Option<Stamp>,
    ) -> Option<OpId> {
        lock(&self.state).graph.add_record(device, stream, stamp)
    }

    pub(super) fn stream_frontier(&self, stream: &Stream) -> Vec<OpId> {
        lock(&self.state).graph.stream_frontier(stream)
    }

    /// Whether `goal` has ended.
    pub(super) fn poll(self: &Arc<Self>, device: usize, goal: &[OpId]) -> Result<bool> {
        let mut state = lock(&self.state);
        if !state.graph.have_ended(goal) {
            for _ in 0..state.seeded.as_mut().map_or(0, |seeded| seeded.order.steps_for_poll()) {
                if state.graph.have_ended(goal) || !self.start_turn_for_caller(&mut state) {
                    break;
                }
                state = self.await_turn(state, None);
            }
        }
        self.statuses[device].check().map(|()| state.graph.have_ended(goal))
    }

    /// Blocks until `goal` has ended (`true`), the deadline has passed, or the device has failed.
    pub(super) fn wait(
        self: &Arc<Self>,
        device: usize,
        goal: &[OpId],
        deadline: Option<Instant>,
    ) -> Result<bool> {
        let mut state = lock(&self.state);
        // Even a wait with no time left takes one turn, so that a loop of them makes progress.
        let mut expired = false;
        loop {
            self.statuses[device].check()?;
            let ended = state.graph.have_ended(goal);
            if ended || expired {
                return Ok(ended);
            }
            state = if self.start_turn_for_caller(&mut state) {
                self.await_turn(state, deadline)
            } else {
                self.await_change(state, deadline)
            };
            expired = deadline.is_some_and(|deadline| Instant::now() >= deadline);
        }
    }

    /// Blocks until the work queued so far on a device has ended.
    pub(super) fn wait_for_device(self: &Arc<Self>, device: usize) -> Result<()> {
        let goal = lock(&self.state).graph.device_frontier(device);
        self.wait(device, &goal, None).map(drop)
    }

    fn await_change<'a>(&self, state: Guard<'a>, deadline: Option<Instant>) -> Guard<'a> {
        match deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
            None => self.work_ended.wait(state).unwrap_or_else(PoisonError::into_inner),
            Some(left) => self.work_ended.wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner).0,
        }
    }

    fn start_turn_for_caller(self: &Arc<Self>, state: &mut State) -> bool {
        if let Some(seeded) = &mut state.seeded {
            seeded.last_call = Instant::now();
        }
        self.start_turn(state)
    }

    /// Starts the next seeded turn unless one is under way, and tells whether there is one now.
    fn start_turn(self: &Arc<Self>, state: &mut State) -> bool {
        let Some(seeded) = &mut state.seeded else { return false };
        if seeded.turn.is_none() {
            let next = seeded.order.next(&state.graph);
            let Some((op, device)) = next.and_then(|op| Some((op, state.graph.device_of(op)?))) else {
                return false;
            };
            seeded.turn = Some(Turn { op, device, running: None, asleep_since: None });
            self.start(state, op);
        }
        true
    }

    /// Waits until the present turn has ended or is forfeit, or the deadline has passed.
    fn await_turn<'a>(&self, mut state: Guard<'a>, deadline: Option<Instant>) -> Guard<'a> {
        let mut awaited = None;
        while let Some(seeded) = &mut state.seeded
            && let Some(turn) = &mut seeded.turn
            && *awaited.get_or_insert(turn.op) == turn.op
        {
            // A device fails when it can get no thread, and its turn would then never end.
            if turn.is_blocked() || self.statuses[turn.device].fault().is_some() {
                seeded.turn = None;
                break;
            }
            let now = Instant::now();
            if deadline.is_some_and(|deadline| now >= deadline) {
                break;
            }
            state = self
                .await_change(state, Some(deadline.map_or(now + LOOK, |deadline| deadline.min(now + LOOK))));
        }
        state
    }

    /// Starts work that is ready, unless it has to wait for a turn. That of a failed device need not,
    /// since it is only dropped.
    fn offer(self: &Arc<Self>, state: &mut State, id: OpId) {
        let failed = state.graph.device_of(id).is_some_and(|device| self.statuses[device].fault().is_some());
        if state.seeded.is_none() || failed {
            self.start(state, id);
        }
    }

    fn start(self: &Arc<Self>, state: &mut State, id: OpId) {
        let Some((device, job)) = state.graph.start(id) else { return };
        state.handed_out.push_back((id, device, job));
        if state.handed_out.len() <= state.free_workers {
            self.work_started.notify_one();
        } else if self.spawn(state, device, Self::work) {
            state.free_workers += 1;
        }
    }

    /// Starts a thread, or fails the device that needed it.
    fn spawn(self: &Arc<Self>, state: &mut State, device: usize, body: fn(&Arc<Self>)) -> bool {
        let scheduler = self.clone();
        let spawned = thread::Builder::new().name("clearway-host".into()).spawn(move || body(&scheduler));
        spawned
            .map_err(|error| self.fail(state, device, &format!("no thread could be started: {error}")))
            .is_ok()
    }

    fn fail(self: &Arc<Self>, state: &mut State, device: usize, cause: &str) {
        if self.statuses[device].fail(cause) {
            let cancelled: Vec<OpId> =
                state.graph.unstarted().filter(|(_, on)| on.0 == device).map(|(id, _)| id).collect();
            cancelled.into_iter().for_each(|id| self.start(state, id));
            self.work_ended.notify_all();
        }
    }

    /// A worker's whole life.
    fn work(self: &Arc<Self>) {
        let thread = os::Thread::current();
        let mut state = lock(&self.state);
        loop {
            let waited =
                self.work_started.wait_timeout_while(state, LINGER, |state| state.handed_out.is_empty());
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
            state.free_workers -= 1;
            let Some((id, device, job)) = state.handed_out.pop_front() else { return };
            if let Some(Seeded { turn: Some(turn), .. }) = &mut state.seeded
                && turn.op == id
            {
                turn.running = Some((thread, Instant::now()));
            }
            drop(state);

            let sound = self.statuses[device].fault().is_none();
            let outcome = host_function::run(move || if sound { job() } else { Ok(()) }).flatten();

            state = lock(&self.state);
            state.free_workers += 1;
            if let Err(cause) = outcome {
                self.fail(&mut state, device, &cause);
            }
            self.finish(&mut state, id);
        }
    }

    fn finish(self: &Arc<Self>, state: &mut State, id: OpId) {
        if let Some(seeded) = &mut state.seeded {
            seeded.turn.take_if(|turn| turn.op == id);
        }
        let released = state.graph.finish(id);
        // Letting the waiting device run on would hand it results that were never computed.
        for (awaited, waiting) in released.crossings {
            if self.statuses[awaited].fault().is_some() {
                self.fail(state, waiting, &format!("it waited for work on host:{awaited}, which failed"));
            }
        }
        released.ready.into_iter().for_each(|id| self.offer(state, id));
        self.work_ended.notify_all();
    }

    /// Takes turns for a program that waits for its work by other means than ours, or not at all.
    fn run_neglected_work(self: &Arc<Self>) {
        let mut state = lock(&self.state);
        while let State { graph, seeded: Some(seeded), .. } = &mut *state {
            let pause = NEGLECT.saturating_sub(seeded.last_call.elapsed());
            if !pause.is_zero() {
                drop(state);
                thread::sleep(pause);
                state = lock(&self.state);
            } else if graph.is_empty() {
                seeded.has_caretaker = false;
                return;
            } else if self.start_turn(&mut state) {
                state = self.await_turn(state, None);
            } else {
                state = self.await_change(state, Some(Instant::now() + NEGLECT));
            }
        }
    }
}
