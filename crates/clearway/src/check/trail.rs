//! Which collectives each stream is behind. It is kept with the checker off too, so that a wait can
//! return a collective's failure, and costs one load while no stream is behind one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::track::{Queued, Track};
use super::{Part, Seat};
use crate::Error;
use crate::order::{Driver, Lane, LaneId, Owner};
use crate::sync::Notebook;

/// A run of one stream's collectives.
#[derive(Debug, Clone)]
pub(super) struct Link {
    pub track: Arc<Track>,
    first: u64,
    pub last: u64,
    /// Whether they only stand ahead in a shared hardware queue, so that their results do not matter.
    pub by_queue: bool,
}

/// The collectives that a point in queued work follows, less those that are known to have succeeded.
#[derive(Debug, Clone, Default)]
pub(crate) struct Behind(Option<Arc<[Link]>>);

impl Link {
    fn is_spent(&self) -> bool {
        self.first > self.last
            || self.track.has_retired(self.last)
                && (self.by_queue || self.track.is_sound(self.first, self.last))
    }

    fn is_like(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.track, &other.track) && self.by_queue == other.by_queue
    }
}

impl Behind {
    pub(super) fn one(track: &Arc<Track>, index: u64) -> Self {
        Self::of(vec![Link { track: track.clone(), first: index, last: index, by_queue: false }])
    }

    fn of(mut links: Vec<Link>) -> Self {
        links.retain(|link| !link.is_spent());
        Self((!links.is_empty()).then(|| links.into()))
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub(super) fn links(&self) -> &[Link] {
        self.0.as_deref().unwrap_or_default()
    }

    /// Adds what `other` follows, and drops what is spent. Mostly nothing changes, and nothing is copied.
    fn join(&mut self, other: &Self, by_queue: bool) {
        let covers = |ours: &Link, theirs: &Link| {
            Arc::ptr_eq(&ours.track, &theirs.track)
                && ours.last >= theirs.last
                && (by_queue || theirs.by_queue || !ours.by_queue && ours.first <= theirs.first)
        };
        let is_new = |link: &&Link| !link.is_spent() && !self.links().iter().any(|ours| covers(ours, link));
        let mut news = other.links().iter().filter(is_new).peekable();
        if news.peek().is_none() && !self.links().iter().any(Link::is_spent) {
            return;
        }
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
        *self = Self::of(links);
    }

    /// The error of a collective that it depends on.
    pub(crate) fn failure(&self) -> Option<Error> {
        let mut needed = self.links().iter().filter(|link| !link.by_queue);
        needed.find_map(|link| link.track.failure(link.first, link.last)).map(|(error, _)| error)
    }

    /// Whether all its collectives are known to have succeeded.
    pub(crate) fn is_spent(&self) -> bool {
        self.links().iter().all(Link::is_spent)
    }

    /// A collective that holds it up: one that it depends on, or else one ahead in a hardware queue.
    pub(super) fn first_unfinished(&self, by_queue: bool) -> Option<Arc<Part>> {
        let mut links = self.links().iter().filter(|link| link.by_queue == by_queue);
        links.find_map(|link| link.track.first_unfinished(link.last))
    }

    /// Asks the libraries of its unfinished collectives for errors.
    pub(crate) fn poll_libraries(&self) {
        let mut seats: Vec<Arc<Seat>> = Vec::new();
        self.links().iter().for_each(|link| link.track.add_seats(link.last, &mut seats));
        seats.iter().for_each(|seat| seat.poll());
    }

    /// Polls its collectives, and retires those that have ended.
    pub(super) fn retire_ended(&self) {
        self.links().iter().for_each(|link| _ = link.track.retire_ended());
    }

    /// Notes that the work which it stands for has ended.
    pub(crate) fn retire(&self) {
        self.poll_libraries();
        self.links().iter().filter(|link| !link.by_queue).for_each(|link| link.track.retire(link.last));
    }
}

/// What a stream is given.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Step<'a> {
    /// Work, and the collective that it is.
    Work(Option<&'a Behind>),
    /// A wait for an event.
    Wait(&'a Behind),
    Record,
    /// Nothing: the caller asks what a record would follow.
    Peek,
}

/// What the streams of one device are behind.
#[derive(Debug, Default)]
pub(crate) struct Trails {
    /// Whether any stream or queue is behind anything.
    is_active: AtomicBool,
    state: Notebook<State>,
}

#[derive(Debug, Default)]
struct State {
    streams: BTreeMap<LaneId, Trail>,
    queues: BTreeMap<usize, Behind>,
    tracks: BTreeMap<LaneId, Arc<Track>>,
}

#[derive(Debug)]
struct Trail {
    behind: Behind,
    is_default: bool,
    is_blocking: bool,
}

impl Trails {
    /// Notes a step, and returns what the stream is then behind.
    #[inline]
    pub(crate) fn step(&self, lane: &Lane, step: Step<'_>) -> Behind {
        let brings = matches!(step, Step::Work(Some(behind)) | Step::Wait(behind) if !behind.is_empty());
        if brings || self.is_active.load(Ordering::Acquire) {
            self.step_slowly(lane, step)
        } else {
            Behind::default()
        }
    }

    #[cold]
    fn step_slowly(&self, lane: &Lane, step: Step<'_>) -> Behind {
        let State { streams, queues, .. } = &mut *self.state.lock();
        let (is_default, is_blocking) = (lane.owner == Owner::Device, lane.is_blocking);
        let mut behind = streams.get(&lane.id).map(|trail| trail.behind.clone()).unwrap_or_default();
        if is_blocking {
            let implicit =
                streams.values().filter(|other| other.is_default || is_default && other.is_blocking);
            implicit.for_each(|other| behind.join(&other.behind, false));
        }
        match step {
            Step::Work(Some(more)) | Step::Wait(more) => behind.join(more, false),
            _ => behind.join(&Behind::default(), false),
        }
        if let (Some(queue), Step::Work(_) | Step::Wait(_)) = (lane.queue, step) {
            let ahead = queues.entry(queue).or_default();
            // A wait for work that has ended does not enter the queue.
            if matches!(step, Step::Work(_)) {
                behind.join(ahead, true);
            }
            ahead.join(&behind, true);
            queues.retain(|_, ahead| !ahead.is_empty());
        }
        match step {
            Step::Peek => {}
            _ if behind.is_empty() => _ = streams.remove(&lane.id),
            _ => _ = streams.insert(lane.id, Trail { behind: behind.clone(), is_default, is_blocking }),
        }
        self.is_active.store(!streams.is_empty() || !queues.is_empty(), Ordering::Release);
        behind
    }

    /// What all work on the device is behind.
    pub(crate) fn of_device(&self) -> Behind {
        let mut behind = Behind::default();
        if self.is_active.load(Ordering::Acquire) {
            self.state.lock().streams.values().for_each(|trail| behind.join(&trail.behind, false));
        }
        behind
    }

    /// Frees later work of the failures in `seen`, which a wait for this stream has returned. With
    /// [`LaneId::NONE`], the wait was for the device.
    pub(crate) fn forgive(&self, lane: LaneId, seen: &Behind) {
        let failed = |link: &Link| Some((link.track.clone(), link.track.failure(link.first, link.last)?.1));
        let failed: Vec<_> = seen.links().iter().filter(|link| !link.by_queue).filter_map(failed).collect();
        let streams = &mut self.state.lock().streams;
        // The default stream and the blocking ones would hand a failure back and forth for ever.
        let is_blocking = streams.get(&lane).is_some_and(|trail| trail.is_blocking);
        let is_told =
            |id, trail: &Trail| lane == LaneId::NONE || id == lane || is_blocking && trail.is_blocking;
        for (_, trail) in streams.iter_mut().filter(|(id, trail)| is_told(**id, trail)) {
            let mut links = trail.behind.links().to_vec();
            for (track, last) in &failed {
                let on_track = links.iter_mut().filter(|link| Arc::ptr_eq(&link.track, track));
                on_track.for_each(|link| link.first = link.first.max(last + 1));
            }
            trail.behind = Behind::of(links);
        }
    }

    pub(super) fn track_of(&self, lane: &Lane) -> Arc<Track> {
        self.state.lock().tracks.entry(lane.id).or_default().clone()
    }

    fn tracks(&self) -> Vec<Arc<Track>> {
        self.state.lock().tracks.values().cloned().collect()
    }

    /// The device's collectives that are not retired.
    pub(super) fn pending(&self) -> Vec<Queued> {
        self.tracks().iter().flat_map(|track| track.pending()).collect()
    }

    pub(crate) fn has_pending(&self, driver: &Driver) -> bool {
        driver.check().is_ok() && !self.tracks().iter().all(|track| track.retire_ended())
    }

    /// Forgets a stream whose work has ended.
    pub(crate) fn forget(&self, lane: LaneId) {
        // A library's error reaches only the collectives that are still listed.
        let track = self.state.lock().tracks.get(&lane).cloned();
        if let Some(track) = track.filter(|_| !clearway_driver::in_host_function()) {
            track.poll_libraries(u64::MAX);
        }
        let mut state = self.state.lock();
        let (_trail, track) = (state.streams.remove(&lane), state.tracks.remove(&lane));
        drop(state);
        track.inspect(|track| track.retire(u64::MAX));
    }

    /// Forgets everything, since nobody can wait for the device any more.
    pub(crate) fn close(&self) {
        let state = std::mem::take(&mut *self.state.lock());
        state.tracks.values().for_each(|track| track.retire(u64::MAX));
    }
}
