//! Stream captures in progress and the graphs that they become, under the vendors' rules.
//!
//! A call that breaks a rule fails and invalidates the captures that it disturbed. They stay open,
//! refusing all work, until they are ended.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use slab::Slab;

use super::graph::{OpId, Stream, StreamId};
use super::{invalid, lock};
use crate::{Error, ErrorKind, RawGraph, Result, StreamOrdering};

/// Work that can run any number of times. An error is the cause for which its device fails.
pub(super) type Work = Arc<dyn Fn() -> Result<(), String> + Send + Sync>;

pub(super) struct Node {
    /// The earlier nodes that it follows, by index.
    pub(super) after: Vec<usize>,
    pub(super) work: Work,
}

pub(super) struct Executable {
    device: usize,
    pub(super) nodes: Vec<Node>,
    /// The end of its latest launch. It is used only under the scheduler's lock.
    pub(super) last_launch: AtomicU64,
}

/// What an event holds once it is recorded in a capture.
#[derive(Clone)]
pub(super) struct Point {
    capture: u64,
    after: Vec<usize>,
}

type Key = (usize, StreamId);

fn key(stream: &Stream) -> Key {
    (stream.device, stream.stream_id)
}

struct Member {
    ordering: StreamOrdering,
    /// The nodes that the stream's next one follows.
    tails: Vec<usize>,
}

struct Capture {
    origin: Key,
    members: HashMap<Key, Member>,
    nodes: Vec<Node>,
    /// The first call that broke a rule, and how.
    invalidated_by: Option<String>,
}

impl Capture {
    fn check(&self, call: &'static str) -> Result<()> {
        let Some(cause) = &self.invalidated_by else { return Ok(()) };
        Err(refusal(call, format!("the capture was invalidated when {cause}. End it, and capture again")))
    }

    fn invalidate(&mut self, call: &'static str, breach: &str) -> Error {
        self.invalidated_by.get_or_insert_with(|| format!("{call} {breach}"));
        refusal(call, format!("it {breach}, which invalidates the capture. Do that before or after it"))
    }

    /// How many nodes the origin stream does not follow.
    fn unjoined_nodes(&self) -> usize {
        let mut joined = vec![false; self.nodes.len()];
        self.members[&self.origin].tails.iter().for_each(|&tail| joined[tail] = true);
        for (index, node) in self.nodes.iter().enumerate().rev() {
            if joined[index] {
                node.after.iter().for_each(|&earlier| joined[earlier] = true);
            }
        }
        joined.into_iter().filter(|joined| !joined).count()
    }
}

#[derive(Default)]
pub(super) struct Captures(Mutex<Tables>);

#[derive(Default)]
struct Tables {
    open: BTreeMap<u64, Capture>,
    last_id: u64,
    /// A graph's handle is its index plus one.
    graphs: Slab<Arc<Executable>>,
}

impl Tables {
    fn containing(&mut self, stream: &Stream) -> Option<(u64, &mut Capture)> {
        let found = self.open.iter_mut().find(|(_, capture)| capture.members.contains_key(&key(stream)));
        found.map(|(&id, capture)| (id, capture))
    }

    /// Fails, and invalidates them, if any captures have a stream of `device` that is `disturbed`.
    fn disturb(
        &mut self,
        call: &'static str,
        device: usize,
        breach: &str,
        disturbed: fn(&Member) -> bool,
    ) -> Result<()> {
        let mut result = Ok(());
        for capture in self.open.values_mut() {
            if capture.members.iter().any(|(key, member)| key.0 == device && disturbed(member)) {
                result = Err(capture.invalidate(call, breach));
            }
        }
        result
    }

    /// Checks that a stream may be used, and gives its capture if it has one.
    fn using(&mut self, call: &'static str, stream: &Stream) -> Result<Option<(u64, &mut Capture)>> {
        if stream.stream_id == StreamId::Default {
            let breach = "used the default stream while a blocking stream was capturing";
            self.disturb(call, stream.device, breach, |member| member.ordering == StreamOrdering::Blocking)?;
        }
        self.containing(stream).map(|(id, capture)| capture.check(call).map(|()| (id, capture))).transpose()
    }

    fn graph(&self, call: &'static str, device: usize, handle: RawGraph) -> Result<&Arc<Executable>> {
        let found = self.graphs.get(handle.0.wrapping_sub(1)).filter(|graph| graph.device == device);
        found.ok_or_else(|| crate::capture::dead_graph(call, handle, format_args!("host:{device}")))
    }
}

impl Captures {
    pub(super) fn begin(&self, call: &'static str, stream: &Stream) -> Result<()> {
        let mut tables = lock(&self.0);
        if let Some((id, _)) = tables.containing(stream) {
            return Err(invalid(call, format!("the stream is already part of capture {id}. End that first")));
        }
        tables.last_id += 1;
        let (id, origin) = (tables.last_id, key(stream));
        let members = HashMap::from([(origin, Member { ordering: stream.ordering, tails: Vec::new() })]);
        tables.open.insert(id, Capture { origin, members, nodes: Vec::new(), invalidated_by: None });
        Ok(())
    }

    pub(super) fn end(&self, call: &'static str, stream: &Stream) -> Result<RawGraph> {
        let mut tables = lock(&self.0);
        let ended = tables.open.extract_if(.., |_, capture| capture.origin == key(stream)).next();
        let Some((_, capture)) = ended else {
            return Err(match tables.containing(stream) {
                Some((_, capture)) => capture.invalidate(call, "named a stream on which it did not begin"),
                None => invalid(call, "the stream is not capturing. Begin a capture first"),
            });
        };
        // A failed capture drops its host functions, whose destructors may call the device.
        drop(tables);
        if let Some(cause) = &capture.invalidated_by {
            return Err(refusal(call, format!("the capture was invalidated when {cause}. Capture again")));
        }
        let unjoined = capture.unjoined_nodes();
        if unjoined > 0 {
            let message = format!(
                "{unjoined} of {} captured operations are on streams that were never joined. \
                 Make the first stream wait for each of the others before the end",
                capture.nodes.len()
            );
            return Err(refusal(call, message));
        }
        let graph = Executable { device: stream.device, nodes: capture.nodes, last_launch: OpId::MAX.into() };
        Ok(RawGraph(lock(&self.0).graphs.insert(Arc::new(graph)) + 1))
    }

    pub(super) fn id(&self, call: &'static str, stream: &Stream) -> Result<Option<u64>> {
        lock(&self.0).containing(stream).map(|(id, capture)| capture.check(call).map(|()| id)).transpose()
    }

    /// Adds work to the stream's capture, and tells whether it has one.
    pub(super) fn add(&self, call: &'static str, stream: &Stream, work: &Work) -> Result<bool> {
        let mut tables = lock(&self.0);
        let Some((_, Capture { members, nodes, .. })) = tables.using(call, stream)? else { return Ok(false) };
        members.entry(key(stream)).and_modify(|member| {
            let after = std::mem::replace(&mut member.tails, vec![nodes.len()]);
            nodes.push(Node { after, work: work.clone() });
        });
        Ok(true)
    }

    /// Checks that a stream may be used, and gives its place in its capture if it has one.
    pub(super) fn point(&self, call: &'static str, stream: &Stream) -> Result<Option<Point>> {
        let point = |(id, capture): (u64, &mut Capture)| Point {
            capture: id,
            after: capture.members[&key(stream)].tails.clone(),
        };
        Ok(lock(&self.0).using(call, stream)?.map(point))
    }

    /// Makes a stream follow a point of a capture, and so take part in it.
    pub(super) fn follow(&self, call: &'static str, stream: &Stream, point: &Point) -> Result<()> {
        let mut tables = lock(&self.0);
        if let Some((id, own)) = tables.using(call, stream)?
            && id != point.capture
        {
            return Err(own.invalidate(call, "waited for an event of another capture"));
        }
        let capture = tables.open.get_mut(&point.capture).ok_or_else(|| stale_event(call))?;
        capture.check(call)?;
        if stream.stream_id == StreamId::Default {
            return Err(capture.invalidate(call, "made the default stream wait for a captured event"));
        }
        let joining = Member { ordering: stream.ordering, tails: Vec::new() };
        let tails = &mut capture.members.entry(key(stream)).or_insert(joining).tails;
        tails.extend(&point.after);
        tails.sort_unstable();
        tails.dedup();
        Ok(())
    }

    /// Checks a call that no capture can hold. `breach` says what it would do to one.
    pub(super) fn refuse_on_stream(&self, call: &'static str, stream: &Stream, breach: &str) -> Result<()> {
        lock(&self.0)
            .using(call, stream)?
            .map_or(Ok(()), |(_, capture)| Err(capture.invalidate(call, breach)))
    }

    /// Checks a call that covers every stream of a device.
    pub(super) fn refuse_on_device(&self, call: &'static str, device: usize) -> Result<()> {
        let breach = "covered every stream of a device on which one was capturing";
        lock(&self.0).disturb(call, device, breach, |_| true)
    }

    /// The error for asking after an event that was last recorded in a capture.
    pub(super) fn refuse_event(&self, call: &'static str, point: &Point) -> Error {
        match lock(&self.0).open.get_mut(&point.capture) {
            Some(capture) => capture.invalidate(call, "asked after a captured event"),
            None => stale_event(call),
        }
    }

    pub(super) fn has_blocking_member(&self, device: usize) -> bool {
        let tables = lock(&self.0);
        let mut members = tables.open.values().flat_map(|capture| &capture.members);
        members.any(|(key, member)| key.0 == device && member.ordering == StreamOrdering::Blocking)
    }

    pub(super) fn began_on(&self, stream: &Stream) -> bool {
        lock(&self.0).open.values().any(|capture| capture.origin == key(stream))
    }

    pub(super) fn graph(
        &self,
        call: &'static str,
        device: usize,
        handle: RawGraph,
    ) -> Result<Arc<Executable>> {
        lock(&self.0).graph(call, device, handle).cloned()
    }

    /// Hands the graph out, so that its host functions are dropped with no lock held.
    pub(super) fn remove(
        &self,
        call: &'static str,
        device: usize,
        handle: RawGraph,
    ) -> Result<Arc<Executable>> {
        let mut tables = lock(&self.0);
        tables.graph(call, device, handle)?;
        Ok(tables.graphs.remove(handle.0 - 1))
    }
}

fn refusal(call: &'static str, message: impl Into<String>) -> Error {
    Error::new(ErrorKind::NotPermitted, call, message)
}

fn stale_event(call: &'static str) -> Error {
    refusal(call, "the event was last recorded in a capture, which has ended. Record it again")
}
