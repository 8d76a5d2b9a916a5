//! Builds the wait graph behind a wait that lasts, and breaks a cycle in it.
//!
//! A thread waits for the collectives that its work is behind. A collective ends once every rank has
//! started its part. A part that is queued starts after the collectives that it is behind. One that is not
//! queued waits for a thread of its rank: any of those that queued the latest collective of one of that
//! rank's groups. Whatever else there is may go on: other work, a wait with a deadline, another process.
//!
//! The graph is read piece by piece while threads run, so a cycle counts only once it is seen again. With the
//! checker off it must last longer, and one that an unknown thread could still end is only a warning.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use clearway_order::{Needs, Node, WaitGraph};
use clearway_queue::{Call, Driver, WaitKind};

use super::member::memberships;
use super::op_list::QueuedOp;
use super::{Blocked, CollectiveCall, CollectiveOp, DriverExt, Membership, Peer, Thread, Upstream};
use crate::Error;
use crate::check::{Deadlock, Monitor, WarningKind};

/// A thread looks at most this often, and for at most a twentieth of its time.
const PAUSE: Duration = Duration::from_millis(10);
/// A library's call may be slow without waiting for the device, so its cycle must last this many graces.
const LIBRARY_GRACES: u32 = 20;
/// With the checker off: for how many graces a cycle of queued collectives must last, and any other.
const UNCHECKED_GRACES: [u32; 2] = [4, 20];

/// One operation as all its ranks name it: the group, the sender and receiver if any, and the number.
type Meeting = (u128, Option<(usize, usize)>, u64);

fn meeting(membership: &Membership, call: &CollectiveCall) -> Meeting {
    let pair = call.peer.map(|peer| match peer {
        Peer::To(peer) => (membership.group.rank, peer),
        Peer::From(peer) => (peer, membership.group.rank),
    });
    (membership.group.id, pair, call.sequence)
}

/// Why one node waits for another.
enum Why {
    Thread {
        thread: Arc<Thread>,
        wait: Blocked,
        ahead: Arc<CollectiveOp>,
        by_queue: bool,
    },
    Stream {
        op: Arc<CollectiveOp>,
        ahead: Arc<CollectiveOp>,
        by_queue: bool,
    },
    Unstarted(Arc<CollectiveOp>),
    Unqueued(Arc<Membership>, Arc<Thread>),
    /// It needs no telling.
    Plain,
}

enum Subject {
    Thread(Arc<Thread>),
    End(Arc<CollectiveOp>),
    Meeting(Meeting),
    Start(QueuedOp),
}

#[derive(PartialEq, Eq, Hash)]
enum Key {
    Thread(u64),
    End(*const CollectiveOp),
    Meeting(Meeting),
    Start(*const CollectiveOp),
}

/// The part of the graph that one wait can reach.
#[derive(Default)]
struct Survey {
    memberships: Vec<Arc<Membership>>,
    /// The unfinished parts, by their operation and rank.
    ops: HashMap<(Meeting, usize), QueuedOp>,
    graph: WaitGraph<Why>,
    nodes: HashMap<Key, Node>,
    unexplored: Vec<(Node, Subject)>,
}

impl Survey {
    fn new() -> Self {
        let (memberships, mut ops) = (memberships(), HashMap::new());
        for queued in Membership::pending_of(&memberships).into_iter().filter(|queued| queued.op.is_open()) {
            let CollectiveOp { membership, calls, .. } = &*queued.op;
            ops.extend(
                calls.iter().map(|call| ((meeting(membership, call), membership.group.rank), queued.clone())),
            );
        }
        Self { memberships, ops, ..Self::default() }
    }

    fn node(&mut self, subject: Subject) -> Node {
        let key = match &subject {
            Subject::Thread(thread) => Key::Thread(thread.number),
            Subject::End(op) => Key::End(Arc::as_ptr(op)),
            Subject::Meeting(meeting) => Key::Meeting(*meeting),
            Subject::Start(queued) => Key::Start(Arc::as_ptr(&queued.op)),
        };
        *self.nodes.entry(key).or_insert_with(|| {
            let node = self.graph.add(Needs::All);
            self.unexplored.push((node, subject));
            node
        })
    }

    fn wait(&mut self, waiter: Node, subject: Subject, why: Why) {
        let awaited = self.node(subject);
        self.graph.wait(waiter, awaited, why);
    }

    /// The last part on a stream follows the rest. The first is added to keep the cycle short.
    fn wait_behind(
        &mut self,
        waiter: Node,
        upstream: &Upstream,
        why: impl Fn(Arc<CollectiveOp>, bool) -> Why,
    ) {
        let (needed, by_queue): (Vec<_>, Vec<_>) = upstream.links().iter().partition(|link| !link.by_queue);
        for link in needed.into_iter().chain(by_queue) {
            for ahead in link.op_list.first_and_last_open(link.last) {
                self.wait(waiter, Subject::End(ahead.clone()), why(ahead, link.by_queue));
            }
        }
    }

    fn explore(&mut self) {
        while let Some((node, subject)) = self.unexplored.pop() {
            match subject {
                Subject::Thread(thread) => {
                    if let Some(wait) = thread.blocked().filter(is_for_good) {
                        let why = |ahead, by_queue| Why::Thread {
                            thread: thread.clone(),
                            wait: wait.clone(),
                            ahead,
                            by_queue,
                        };
                        self.wait_behind(node, &wait.upstream, why);
                    }
                }
                // A send, or a broadcast on its root, can end before the other ranks have started.
                Subject::End(op) if op.poll() => {}
                Subject::End(op) => {
                    for call in &op.calls {
                        self.wait(node, Subject::Meeting(meeting(&op.membership, call)), Why::Plain);
                    }
                }
                Subject::Meeting(meeting) => self.explore_meeting(node, meeting),
                Subject::Start(QueuedOp { op, after }) => {
                    self.wait_behind(node, &after, |ahead, by_queue| Why::Stream {
                        op: op.clone(),
                        ahead,
                        by_queue,
                    });
                }
            }
        }
    }

    fn explore_meeting(&mut self, node: Node, meeting @ (group, pair, sequence): Meeting) {
        let members: Vec<_> =
            self.memberships.iter().filter(|membership| membership.group.id == group).cloned().collect();
        for membership in members {
            let peer = match (pair, membership.group.rank) {
                (None, _) => None,
                (Some((from, to)), rank) if rank == from => Some(Peer::To(to)),
                (Some((from, to)), rank) if rank == to => Some(Peer::From(from)),
                _ => continue,
            };
            if let Some(queued) = self.ops.get(&(meeting, membership.group.rank)).cloned() {
                self.wait(node, Subject::Start(queued.clone()), Why::Unstarted(queued.op));
            } else if membership.queued(peer) < sequence && membership.failure().is_none() {
                let any = self.graph.add(Needs::Any);
                self.graph.wait(node, any, Why::Plain);
                let threads = self.memberships.iter().filter(|other| other.is_same_rank(&membership));
                let threads: Vec<_> =
                    threads.filter_map(|other| other.progress.lock().thread.upgrade()).collect();
                for thread in threads {
                    self.wait(
                        any,
                        Subject::Thread(thread.clone()),
                        Why::Unqueued(membership.clone(), thread),
                    );
                }
            }
        }
    }
}

/// Whether nothing but the end of its collectives will end a wait.
fn is_for_good(wait: &Blocked) -> bool {
    !wait.has_deadline && wait.verdict.is_none() && wait.upstream.failure().is_none()
}

/// What stays the same for as long as nothing in a cycle moves: its steps, and the starts of its waits.
type Identity = (Vec<String>, Vec<Instant>);

/// A cycle, with what it takes to recognize and to break it.
struct Cycle {
    report: Deadlock,
    ops: Vec<Arc<CollectiveOp>>,
    /// Each thread in it, with the start of its wait.
    waits: Vec<(Arc<Thread>, Instant)>,
    /// For how many graces it must last.
    graces: u32,
}

impl Cycle {
    fn find(thread: &Arc<Thread>, upstream: &Upstream) -> Option<Self> {
        let mut survey = Survey::new();
        let root = if thread.blocked().is_some_and(|wait| is_for_good(&wait)) {
            survey.node(Subject::Thread(thread.clone()))
        } else {
            let root = survey.graph.add(Needs::All);
            survey.wait_behind(root, upstream, |_, _| Why::Plain);
            root
        };
        survey.explore();
        Some(Self::describe(&survey.graph.cycle(root)?))
    }

    fn describe(edges: &[&Why]) -> Self {
        let (mut steps, mut sites, mut ops, mut waits) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let (mut has_device_wait, mut has_shared_queue, mut graces) = (false, false, 0);
        let first = edges.iter().position(|why| matches!(why, Why::Thread { .. }));
        let first = first.or_else(|| edges.iter().position(|why| matches!(why, Why::Stream { .. })));
        let (end, start) = edges.split_at(first.unwrap_or(0));
        let mut latest = None;
        for why in start.iter().chain(end) {
            let (step, ahead, by_queue) = match why {
                Why::Thread { thread, wait, ahead, by_queue } => {
                    let Call { name, site } = wait.call;
                    let is_wide = matches!(wait.kind, WaitKind::Device | WaitKind::Library);
                    let scope = if is_wide { " for its whole device, and so" } else { "" };
                    has_device_wait |= is_wide;
                    graces = graces.max(if wait.kind == WaitKind::Library { LIBRARY_GRACES } else { 0 });
                    waits.push((thread.clone(), wait.since));
                    sites.push(site);
                    (
                        format!("thread {:?} waits in {name} ({site}){scope} for {ahead}", thread.name),
                        ahead,
                        *by_queue,
                    )
                }
                Why::Stream { op, ahead, by_queue } => {
                    sites.push(op.site);
                    ops.push(op.clone());
                    (format!("{op} is queued behind {ahead}"), ahead, *by_queue)
                }
                Why::Unstarted(op) if !latest.is_some_and(|latest| Arc::ptr_eq(latest, op)) => {
                    steps.push(format!(
                        "that needs rank {}, where it has not started",
                        op.membership.group.rank
                    ));
                    continue;
                }
                Why::Unqueued(membership, thread) => {
                    let (rank, name) = (membership.group.rank, &thread.name);
                    steps.push(format!("that needs rank {rank}, whose thread {name:?} has not queued it"));
                    graces = graces.max(1);
                    continue;
                }
                Why::Unstarted(_) | Why::Plain => continue,
            };
            steps.push(if by_queue { step + ", which is ahead in a shared hardware queue" } else { step });
            (has_shared_queue, graces) = (has_shared_queue || by_queue, graces.max(by_queue.into()));
            sites.push(ahead.site);
            ops.push(ahead.clone());
            latest = Some(ahead);
        }
        sites.dedup();
        let absent = edges
            .iter()
            .filter_map(|why| if let Why::Unqueued(membership, _) = why { Some(membership) } else { None });
        let memberships: Vec<_> = ops.iter().map(|op| &op.membership).chain(absent).collect();
        let ranks = BTreeSet::from_iter(memberships.iter().map(|membership| membership.group.rank))
            .into_iter()
            .collect();
        let groups = BTreeSet::from_iter(memberships.iter().map(|membership| membership.group.name.clone()))
            .into_iter()
            .collect();
        Self {
            report: Deadlock { ranks, groups, sites, steps, has_device_wait, has_shared_queue },
            ops,
            waits,
            graces,
        }
    }

    fn identity(&self) -> Identity {
        (self.report.steps.clone(), self.waits.iter().map(|&(_, since)| since).collect())
    }

    fn warn(&self, monitor: &Monitor) {
        let Some(call) = self.ops.first().map(|op| op.call()) else { return };
        let message = format_args!(
            "ranks {:?} seem to be deadlocked, and will wait until a collective times out:\n  {}\n\
             Make the calls in one order, and give each rank a thread. With CLEARWAY_CHECK=1 this is an error",
            self.report.ranks,
            self.report.steps.join("\n  ")
        );
        monitor.warn(WarningKind::Stalled, format!("{:?}", self.report.sites), call, message);
    }

    fn break_up(self, driver: &Driver) {
        let Some(call) = self.ops.first().map(|op| op.call()) else { return };
        let error = Error::Deadlock(Box::new(self.report));
        driver.monitor().announce("deadlock", call, &error);
        driver.hang_dumps().write_for_failure(&error);
        let mut members = memberships();
        members.retain(|membership| self.ops.iter().any(|op| op.membership.group.id == membership.group.id));
        let supervisors: Vec<_> =
            members.iter().filter_map(|membership| membership.supervisor.upgrade()).collect();
        // The first thread to wake may drop its group, which fails the rest with an error that says less.
        members.iter().for_each(|membership| _ = membership.failure.set(error.clone()));
        members.iter().for_each(|membership| membership.fail(error.clone()));
        for (thread, since) in self.waits {
            if let Some(wait) = thread.wait.lock().as_mut().filter(|wait| wait.since == since) {
                wait.verdict = Some(error.clone());
            }
        }
        supervisors.iter().for_each(|supervisor| supervisor.abort(&error));
    }
}

/// What a thread remembers between its looks.
#[derive(Default)]
struct Suspicion {
    next_look: Option<Instant>,
    /// The identity of the cycle that it has seen in each look since then.
    cycle: Option<(Identity, Instant)>,
}

impl Suspicion {
    /// A cycle that has lasted long enough.
    fn look(&mut self, monitor: &Monitor, thread: &Arc<Thread>, upstream: &Upstream) -> Option<Cycle> {
        let now = Instant::now();
        if self.next_look.is_some_and(|next| now < next) {
            return None;
        }
        let cycle = Cycle::find(thread, upstream);
        self.next_look = Some(now + PAUSE.max(20 * now.elapsed()));
        let (earlier, cycle) = (self.cycle.take(), cycle?);
        let identity = cycle.identity();
        let since = earlier.filter(|(earlier, _)| *earlier == identity).map(|(_, since)| since);
        self.cycle = Some((identity, since.unwrap_or(now)));
        let graces =
            if monitor.is_on() { cycle.graces } else { UNCHECKED_GRACES[usize::from(cycle.graces > 0)] };
        since
            .is_some_and(|since| now - since >= monitor.settings.grace.saturating_mul(graces))
            .then_some(cycle)
    }
}

/// Looks for a deadlock, if it is time to, on behalf of a thread whose work is behind some collectives.
pub(crate) fn look(driver: &Driver, thread: &Arc<Thread>, upstream: &Upstream) {
    thread_local!(static SUSPICION: RefCell<Suspicion> = RefCell::default());
    /// Every thread in a cycle finds it, and one breaks it.
    static IS_BREAKING: AtomicBool = AtomicBool::new(false);
    struct Turn;
    impl Drop for Turn {
        fn drop(&mut self) {
            IS_BREAKING.store(false, Ordering::Release);
        }
    }

    if upstream.links().is_empty() {
        return;
    }
    let monitor = driver.monitor();
    let found = SUSPICION.try_with(|suspicion| suspicion.borrow_mut().look(monitor, thread, upstream));
    if let Ok(Some(cycle)) = found
        && !IS_BREAKING.swap(true, Ordering::Acquire)
    {
        let _turn = Turn;
        if cycle.ops.iter().all(|op| op.is_open() && !op.poll()) {
            if monitor.is_on() || cycle.graces == 0 { cycle.break_up(driver) } else { cycle.warn(monitor) }
        }
    }
}
