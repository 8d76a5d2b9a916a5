//! Which collectives and other devices each stream is behind. It is kept with the checker off too, so that a
//! wait can return their failure, and costs one load while no stream is behind any.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use clearway_queue::sync::RecordLock;
use clearway_queue::{Driver, Marker, Owner, Queue, QueueId};

use super::op_list::{OpList, QueuedOp};
use super::peer_work::{PeerStream, PeerWork};
use super::{CollectiveOp, MarkerExt, Membership};
use crate::Error;

/// A run of one stream's collectives.
#[derive(Debug, Clone)]
pub(super) struct Link {
    pub op_list: Arc<OpList>,
    first: u64,
    pub last: u64,
    /// Whether they only stand ahead in a shared hardware queue, so that their results do not matter.
    pub by_queue: bool,
}

/// The collectives and the other devices' work that a point in queued work follows, less what is known to have
/// succeeded.
#[derive(Debug, Clone, Default)]
pub(crate) struct Upstream(Option<Arc<Causes>>);

#[derive(Debug)]
struct Causes {
    links: Vec<Link>,
    peer_works: Vec<PeerWork>,
}

impl Link {
    fn is_spent(&self) -> bool {
        self.first > self.last
            || self.op_list.has_retired(self.last)
                && (self.by_queue || self.op_list.is_sound(self.first, self.last))
    }

    fn is_like(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.op_list, &other.op_list) && self.by_queue == other.by_queue
    }
}

impl Upstream {
    pub(crate) const NOTHING: Self = Self(None);

    pub(super) fn one(op_list: &Arc<OpList>, index: u64) -> Self {
        Self::of(
            vec![Link { op_list: op_list.clone(), first: index, last: index, by_queue: false }],
            Vec::new(),
        )
    }

    fn of(mut links: Vec<Link>, mut peer_works: Vec<PeerWork>) -> Self {
        links.retain(|link| !link.is_spent());
        peer_works.retain(|peer_work| !peer_work.is_spent());
        Self((links.len() + peer_works.len() > 0).then(|| Arc::new(Causes { links, peer_works })))
    }

    /// Adds what `other` follows.
    #[inline]
    pub(crate) fn add(&mut self, other: &Self) {
        if !other.is_empty() {
            self.join(other, false);
        }
    }

    /// Adds the work before `marker`, for a user of its results on the device of `user`.
    #[inline]
    pub(crate) fn add_marker(&mut self, marker: &Marker, user: &Arc<Driver>) {
        self.add(marker.upstream());
        if !Arc::ptr_eq(marker.driver(), user) && !marker.known_passed() {
            self.add(&Self::of(Vec::new(), vec![PeerWork::of(marker)]));
        }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub(super) fn links(&self) -> &[Link] {
        self.0.as_ref().map_or(&[], |causes| &causes.links)
    }

    pub(crate) fn has_collectives(&self) -> bool {
        !self.links().is_empty()
    }

    fn peer_works(&self) -> &[PeerWork] {
        self.0.as_ref().map_or(&[], |causes| &causes.peer_works)
    }

    /// Whether it follows work of another device.
    pub(crate) fn crosses_devices(&self) -> bool {
        !self.peer_works().iter().all(PeerWork::is_spent)
    }

    /// Adds what `other` follows, and drops what is spent. Mostly nothing changes, and nothing is copied.
    fn join(&mut self, other: &Self, by_queue: bool) {
        let covers = |ours: &Link, theirs: &Link| {
            Arc::ptr_eq(&ours.op_list, &theirs.op_list)
                && ours.last >= theirs.last
                && (by_queue || theirs.by_queue || !ours.by_queue && ours.first <= theirs.first)
        };
        let is_new = |link: &&Link| !link.is_spent() && !self.links().iter().any(|ours| covers(ours, link));
        let mut news = other.links().iter().filter(is_new).peekable();
        let is_foreign = |theirs: &&PeerWork| {
            !by_queue && !theirs.is_spent() && !self.peer_works().iter().any(|ours| ours.covers(theirs))
        };
        let foreign: Vec<_> = other.peer_works().iter().filter(is_foreign).collect();
        let has_spent =
            self.links().iter().any(Link::is_spent) || self.peer_works().iter().any(PeerWork::is_spent);
        if news.peek().is_none() && foreign.is_empty() && !has_spent {
            return;
        }
        let kept = self.peer_works().iter().filter(|ours| !foreign.iter().any(|theirs| theirs.covers(ours)));
        let peer_works = kept.chain(foreign.iter().copied()).cloned().collect();
        let mut links: Vec<_> = self.links().iter().filter(|link| !link.is_spent()).cloned().collect();
        for link in news {
            let link = Link { by_queue: link.by_queue || by_queue, ..link.clone() };
            match links.iter_mut().find(|ours| ours.is_like(&link)) {
                Some(ours) => {
                    (ours.first, ours.last) = (ours.first.min(link.first), ours.last.max(link.last))
                }
                None => links.push(link),
            }
        }
        *self = Self::of(links, peer_works);
    }

    /// The error of a collective or of another device that it depends on.
    pub(crate) fn failure(&self) -> Option<Error> {
        let mut needed = self.links().iter().filter(|link| !link.by_queue);
        let failed = needed.find_map(|link| link.op_list.failure(link.first, link.last));
        failed.map(|(error, _)| error).or_else(|| self.peer_works().iter().find_map(PeerWork::failure))
    }

    /// Whether all that it follows is known to have succeeded.
    pub(crate) fn is_spent(&self) -> bool {
        self.links().iter().all(Link::is_spent) && !self.crosses_devices()
    }

    /// A collective that holds it up: one that it depends on, or else one ahead in a hardware queue.
    pub(crate) fn first_unfinished(&self, by_queue: bool) -> Option<Arc<CollectiveOp>> {
        let mut links = self.links().iter().filter(|link| link.by_queue == by_queue);
        links.find_map(|link| link.op_list.first_unfinished(link.last))
    }

    /// Asks the libraries of its unfinished collectives for errors.
    pub(crate) fn poll_libraries(&self) {
        let mut memberships: Vec<Arc<Membership>> = Vec::new();
        self.links().iter().for_each(|link| link.op_list.add_memberships(link.last, &mut memberships));
        memberships.iter().for_each(|membership| membership.poll());
    }

    /// Asks the other devices whether they have failed. `has_ended` is whether the work that it stands for has.
    pub(crate) fn poll_devices(&self, has_ended: bool) {
        self.peer_works().iter().for_each(|peer_work| peer_work.poll(has_ended));
    }

    /// Polls its collectives, and retires those that have ended.
    pub(crate) fn retire_ended(&self) {
        self.links().iter().for_each(|link| _ = link.op_list.retire_ended());
    }

    /// Notes that the work which it stands for has ended.
    pub(crate) fn retire(&self) {
        self.poll_libraries();
        self.links().iter().filter(|link| !link.by_queue).for_each(|link| link.op_list.retire(link.last));
    }
}

/// What a stream is given.
#[derive(Debug, Clone, Copy)]
pub(crate) enum StreamStep<'a> {
    /// Work, and the collective that it is.
    Work(Option<&'a Upstream>),
    /// A wait for an event.
    Wait(&'a Upstream),
    Record,
    /// Nothing: the caller asks what a record would follow.
    Peek,
}

/// What the streams of one device are behind.
#[derive(Debug, Default)]
pub(crate) struct UpstreamTable {
    /// Whether any stream or hardware queue is behind anything.
    is_active: AtomicBool,
    state: RecordLock<State>,
}

#[derive(Debug, Default)]
struct State {
    streams: BTreeMap<QueueId, StreamUpstream>,
    hardware_queues: BTreeMap<usize, Upstream>,
    op_lists: BTreeMap<QueueId, Arc<OpList>>,
    peer_streams: BTreeMap<QueueId, Weak<PeerStream>>,
}

#[derive(Debug)]
struct StreamUpstream {
    upstream: Upstream,
    is_default: bool,
    is_blocking: bool,
}

impl UpstreamTable {
    /// Notes a step, and returns what the stream is then behind.
    #[inline]
    pub(crate) fn step(&self, queue: &Queue, step: StreamStep<'_>) -> Upstream {
        let brings = matches!(step, StreamStep::Work(Some(upstream)) | StreamStep::Wait(upstream) if !upstream.is_empty());
        if brings || self.is_active.load(Ordering::Acquire) {
            self.step_slowly(queue, step)
        } else {
            Upstream::default()
        }
    }

    #[cold]
    fn step_slowly(&self, queue: &Queue, step: StreamStep<'_>) -> Upstream {
        let State { streams, hardware_queues, .. } = &mut *self.state.lock();
        let (is_default, is_blocking) = (queue.owner == Owner::Device, queue.is_blocking);
        let mut upstream = streams
            .get(&queue.id)
            .map(|stream_upstream| stream_upstream.upstream.clone())
            .unwrap_or_default();
        if is_blocking {
            let implicit =
                streams.values().filter(|other| other.is_default || is_default && other.is_blocking);
            implicit.for_each(|other| upstream.join(&other.upstream, false));
        }
        match step {
            StreamStep::Work(Some(more)) | StreamStep::Wait(more) => upstream.join(more, false),
            _ => upstream.join(&Upstream::default(), false),
        }
        if let (Some(shared), StreamStep::Work(_) | StreamStep::Wait(_)) = (queue.hardware_queue, step) {
            let ahead = hardware_queues.entry(shared).or_default();
            // A wait for work that has ended does not enter the hardware queue.
            if matches!(step, StreamStep::Work(_)) {
                upstream.join(ahead, true);
            }
            ahead.join(&upstream, true);
            hardware_queues.retain(|_, ahead| !ahead.is_empty());
        }
        match step {
            StreamStep::Peek => {}
            _ if upstream.is_empty() => _ = streams.remove(&queue.id),
            _ => {
                _ = streams
                    .insert(queue.id, StreamUpstream { upstream: upstream.clone(), is_default, is_blocking })
            }
        }
        self.is_active.store(!streams.is_empty() || !hardware_queues.is_empty(), Ordering::Release);
        upstream
    }

    /// What all work on the device is behind.
    pub(crate) fn of_device(&self) -> Upstream {
        let mut upstream = Upstream::default();
        if self.is_active.load(Ordering::Acquire) {
            self.state
                .lock()
                .streams
                .values()
                .for_each(|stream_upstream| upstream.join(&stream_upstream.upstream, false));
        }
        upstream
    }

    /// Frees later work of the failures in `seen`, which a wait for this stream has returned. With
    /// [`QueueId::NONE`], the wait was for the device.
    pub(crate) fn clear_reported(&self, queue: QueueId, seen: &Upstream) {
        let failed =
            |link: &Link| Some((link.op_list.clone(), link.op_list.failure(link.first, link.last)?.1));
        let failed: Vec<_> = seen.links().iter().filter(|link| !link.by_queue).filter_map(failed).collect();
        let lost: Vec<_> =
            seen.peer_works().iter().filter(|peer_work| peer_work.failure().is_some()).collect();
        let streams = &mut self.state.lock().streams;
        // The default stream and the blocking ones would hand a failure back and forth for ever.
        let is_blocking = streams.get(&queue).is_some_and(|stream_upstream| stream_upstream.is_blocking);
        let is_told = |id, stream_upstream: &StreamUpstream| {
            queue == QueueId::NONE || id == queue || is_blocking && stream_upstream.is_blocking
        };
        for (_, stream_upstream) in
            streams.iter_mut().filter(|(id, stream_upstream)| is_told(**id, stream_upstream))
        {
            let mut links = stream_upstream.upstream.links().to_vec();
            for (op_list, last) in &failed {
                let on_track = links.iter_mut().filter(|link| Arc::ptr_eq(&link.op_list, op_list));
                on_track.for_each(|link| link.first = link.first.max(last + 1));
            }
            let mut peer_works = stream_upstream.upstream.peer_works().to_vec();
            peer_works.retain(|ours| !lost.iter().any(|lost| lost.covers(ours)));
            stream_upstream.upstream = Upstream::of(links, peer_works);
        }
    }

    pub(super) fn op_list_of(&self, queue: &Queue) -> Arc<OpList> {
        self.state.lock().op_lists.entry(queue.id).or_default().clone()
    }

    pub(super) fn peer_stream_of(
        &self,
        queue: QueueId,
        make: impl FnOnce() -> PeerStream,
    ) -> Arc<PeerStream> {
        let peer_streams = &mut self.state.lock().peer_streams;
        peer_streams.get(&queue).and_then(Weak::upgrade).unwrap_or_else(|| {
            let peer_stream = Arc::new(make());
            peer_streams.retain(|_, peer_stream| peer_stream.strong_count() > 0);
            peer_streams.insert(queue, Arc::downgrade(&peer_stream));
            peer_stream
        })
    }

    fn op_lists(&self) -> Vec<Arc<OpList>> {
        self.state.lock().op_lists.values().cloned().collect()
    }

    /// The device's collectives that are not retired.
    pub(super) fn pending(&self) -> Vec<QueuedOp> {
        self.op_lists().iter().flat_map(|op_list| op_list.pending()).collect()
    }

    pub(crate) fn has_pending(&self, driver: &Driver) -> bool {
        driver.check().is_ok() && !self.op_lists().iter().all(|op_list| op_list.retire_ended())
    }

    /// Likewise, for a thread of Clearway's: it retires nothing, and calls no library.
    pub(crate) fn has_unended(&self) -> bool {
        self.op_lists().iter().any(|op_list| op_list.has_unended())
    }

    /// Forgets a stream whose work has ended.
    pub(crate) fn forget(&self, queue: QueueId) {
        // A library's error reaches only the collectives that are still listed.
        let op_list = self.state.lock().op_lists.get(&queue).cloned();
        if let Some(op_list) = op_list.filter(|_| !clearway_driver::in_host_function()) {
            op_list.poll_libraries(u64::MAX);
        }
        let mut state = self.state.lock();
        let (_upstream, op_list) = (state.streams.remove(&queue), state.op_lists.remove(&queue));
        drop(state);
        op_list.inspect(|op_list| op_list.retire(u64::MAX));
    }

    /// Forgets everything, since nobody can wait for the device any more.
    pub(crate) fn close(&self) {
        let state = std::mem::take(&mut *self.state.lock());
        state.op_lists.values().for_each(|op_list| op_list.retire(u64::MAX));
    }
}
