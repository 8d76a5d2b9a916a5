//! Queued work as a dependency graph: the vendors' ordering rules, with no thread or lock.
//!
//! Only unfinished operations are stored, so an operation has ended exactly when it is absent.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, OnceLock};
use std::thread::ThreadId;
use std::time::Instant;

use crate::StreamOrdering;

/// An operation's place in the order of submission, over all devices.
pub(super) type OpId = u64;

/// Work for a thread. An error is the cause for which its device fails.
pub(super) type Job = Box<dyn FnOnce() -> Result<(), String> + Send>;

/// When a timing event ended.
pub(super) type Stamp = Arc<OnceLock<Instant>>;

/// A stream's identity within its device. Unlike a handle, it is never reused.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum StreamId {
    Default,
    Thread(ThreadId),
    Created(u64),
    Held(OpId),
}

#[derive(Clone, Copy)]
pub(super) struct Stream {
    pub(super) device: usize,
    pub(super) stream_id: StreamId,
    pub(super) ordering: StreamOrdering,
    pub(super) priority: i32,
    /// The hardware queue that it shares, if queues are shared.
    pub(super) queue: Option<usize>,
}

enum Body {
    /// The job is gone once it has started.
    Work(Option<Job>),
    /// A record or a wait, which ends as soon as what it waits for has.
    Marker(Option<Stamp>),
}

struct Op {
    device: usize,
    stream_id: Option<StreamId>,
    waits_for: Vec<OpId>,
    unmet: usize,
    dependents: Vec<OpId>,
    body: Body,
}

/// The latest operations of one device.
#[derive(Default)]
struct Tails {
    /// Only busy streams appear, destroyed ones included.
    streams: HashMap<StreamId, (OpId, StreamOrdering)>,
    queues: HashMap<usize, OpId>,
}

/// What the end of one operation set free.
#[derive(Default)]
pub(super) struct Released {
    pub(super) ready: Vec<OpId>,
    /// Each wait across devices that ended, in order, as (awaited device, waiting device).
    pub(super) crossings: Vec<(usize, usize)>,
}

pub(super) struct Graph {
    ops: BTreeMap<OpId, Op>,
    next_id: OpId,
    tails: Vec<Tails>,
}

impl Graph {
    pub(super) fn new(devices: usize) -> Self {
        Self { ops: BTreeMap::new(), next_id: 0, tails: (0..devices).map(|_| Tails::default()).collect() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.ops.is_empty()
    }

    pub(super) fn have_ended(&self, ids: &[OpId]) -> bool {
        ids.iter().all(|id| !self.ops.contains_key(id))
    }

    /// What new work on the stream must follow, queues aside.
    pub(super) fn stream_frontier(&self, stream: &Stream) -> Vec<OpId> {
        let streams = &self.tails[stream.device].streams;
        let tail = |stream_id| streams.get(&stream_id).map(|&(id, _)| id);
        match (stream.stream_id, stream.ordering) {
            (StreamId::Default, _) => streams
                .values()
                .filter_map(|&(id, ordering)| (ordering == StreamOrdering::Blocking).then_some(id))
                .collect(),
            (stream_id, StreamOrdering::Blocking) => {
                tail(stream_id).into_iter().chain(tail(StreamId::Default)).collect()
            }
            (stream_id, StreamOrdering::NonBlocking) => tail(stream_id).into_iter().collect(),
        }
    }

    /// The last operation of every busy stream of a device.
    pub(super) fn device_frontier(&self, device: usize) -> Vec<OpId> {
        self.tails[device].streams.values().map(|&(id, _)| id).collect()
    }

    pub(super) fn add_work(&mut self, stream: &Stream, job: Job) -> OpId {
        self.add_through_queue(stream, &[], Body::Work(Some(job)))
    }

    /// Adds work that has started, on a stream of its own.
    pub(super) fn add_started(&mut self, device: usize) -> OpId {
        let (stream_id, ordering) = (StreamId::Held(self.next_id), StreamOrdering::NonBlocking);
        self.add(
            device,
            Some(&Stream { device, stream_id, ordering, priority: 0, queue: None }),
            Vec::new(),
            Body::Work(None),
        )
    }

    /// Holds back the stream, and whatever enters its queue later, until `awaited` has ended.
    pub(super) fn add_wait(&mut self, stream: &Stream, awaited: OpId) {
        if self.ops.contains_key(&awaited) {
            self.add_through_queue(stream, &[awaited], Body::Marker(None));
        }
    }

    /// Marks the work so far of one stream, or of the whole device. `None` means it has all ended.
    pub(super) fn add_record(
        &mut self,
        device: usize,
        stream: Option<&Stream>,
        stamp: Option<Stamp>,
    ) -> Option<OpId> {
        let frontier =
            stream.map_or_else(|| self.device_frontier(device), |stream| self.stream_frontier(stream));
        if frontier.is_empty() {
            set_to_now(stamp);
            return None;
        }
        Some(self.add(device, stream, frontier, Body::Marker(stamp)))
    }

    /// Adds one launch of a captured graph, behind `previous` too. Each job comes with the earlier ones
    /// that it follows, by index. Gives their ids, and last the id of the launch's end.
    pub(super) fn add_launch(
        &mut self,
        stream: &Stream,
        previous: OpId,
        jobs: Vec<(&[usize], Job)>,
    ) -> Vec<OpId> {
        if jobs.is_empty() {
            return Vec::new();
        }
        let mut entry = self.stream_frontier(stream);
        let ahead = stream.queue.and_then(|queue| self.tails[stream.device].queues.get(&queue).copied());
        entry.extend(ahead.into_iter().chain([previous]).filter(|id| self.ops.contains_key(id)));
        let mut ids = Vec::with_capacity(jobs.len() + 1);
        for (after, job) in jobs {
            let waits_for =
                if after.is_empty() { entry.clone() } else { after.iter().map(|&i| ids[i]).collect() };
            ids.push(self.add(stream.device, None, waits_for, Body::Work(Some(job))));
        }
        let end = self.add_through_queue(stream, &ids, Body::Marker(None));
        ids.push(end);
        ids
    }

    fn add_through_queue(&mut self, stream: &Stream, awaited: &[OpId], body: Body) -> OpId {
        let mut waits_for = self.stream_frontier(stream);
        waits_for.extend(awaited);
        if let Some(queue) = stream.queue {
            let ahead = self.tails[stream.device].queues.insert(queue, self.next_id);
            waits_for.extend(ahead.filter(|id| self.ops.contains_key(id)));
        }
        self.add(stream.device, Some(stream), waits_for, body)
    }

    fn add(&mut self, device: usize, stream: Option<&Stream>, mut waits_for: Vec<OpId>, body: Body) -> OpId {
        let id = self.next_id;
        self.next_id += 1;
        // Sorting also keeps the order of a hash map out of a seeded run.
        waits_for.sort_unstable();
        waits_for.dedup();
        for earlier in &waits_for {
            self.ops.entry(*earlier).and_modify(|op| op.dependents.push(id));
        }
        if let Some(stream) = stream {
            self.tails[device].streams.insert(stream.stream_id, (id, stream.ordering));
        }
        let stream_id = stream.map(|stream| stream.stream_id);
        self.ops.insert(
            id,
            Op { device, stream_id, unmet: waits_for.len(), waits_for, dependents: Vec::new(), body },
        );
        id
    }

    /// Whether it is work that has not started and waits for nothing.
    pub(super) fn is_ready(&self, id: OpId) -> bool {
        self.ops.get(&id).is_some_and(|op| op.unmet == 0 && matches!(op.body, Body::Work(Some(_))))
    }

    pub(super) fn device_of(&self, id: OpId) -> Option<usize> {
        self.ops.get(&id).map(|op| op.device)
    }

    /// Hands out the device and job of ready work, once.
    pub(super) fn start(&mut self, id: OpId) -> Option<(usize, Job)> {
        match self.ops.get_mut(&id)? {
            Op { device, unmet: 0, body: Body::Work(job), .. } => Some((*device, job.take()?)),
            _ => None,
        }
    }

    /// Ends started work, and every marker that waited only for it.
    pub(super) fn finish(&mut self, id: OpId) -> Released {
        let mut released = Released::default();
        let mut ended = vec![id];
        while let Some(id) = ended.pop() {
            let Some(op) = self.ops.remove(&id) else { continue };
            if let Body::Marker(stamp) = op.body {
                set_to_now(stamp);
            }
            let streams = &mut self.tails[op.device].streams;
            if let Some(stream_id) =
                op.stream_id.filter(|stream_id| streams.get(stream_id).is_some_and(|tail| tail.0 == id))
            {
                streams.remove(&stream_id);
            }
            for later in op.dependents {
                let Some(dependent) = self.ops.get_mut(&later) else { continue };
                if dependent.device != op.device {
                    released.crossings.push((op.device, dependent.device));
                }
                dependent.unmet -= 1;
                match dependent.body {
                    _ if dependent.unmet > 0 => {}
                    Body::Work(_) => released.ready.push(later),
                    Body::Marker(_) => ended.push(later),
                }
            }
        }
        released
    }

    /// Work that has not started, oldest first, each with its device and stream.
    pub(super) fn unstarted(&self) -> impl Iterator<Item = (OpId, (usize, Option<StreamId>))> {
        let unstarted = self.ops.iter().filter(|(_, op)| matches!(op.body, Body::Work(Some(_))));
        unstarted.map(|(&id, op)| (id, (op.device, op.stream_id)))
    }

    /// What an operation waited for when it was queued, oldest first. Some of it may have ended.
    pub(super) fn waits_for(&self, id: OpId) -> &[OpId] {
        self.ops.get(&id).map_or(&[], |op| &op.waits_for)
    }
}

fn set_to_now(stamp: Option<Stamp>) {
    if let Some(stamp) = stamp {
        stamp.get_or_init(Instant::now);
    }
}
