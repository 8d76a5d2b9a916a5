//! Which collectives and other devices each stream is behind. It is kept with the checker off too, so that a
//! wait can return their failure, and costs one load while no stream is behind any.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use clearway_queue::sync::Notebook;
use clearway_queue::{Driver, Marker, Owner, Queue, QueueId};

use super::op_list::{Queued, Track};
use super::peer_work::{Crossing, Outlet};
use super::{MarkerExt, Part, Seat};
use crate::Error;

/// A run of one stream's collectives.
#[derive(Debug, Clone)]
pub(super) struct Link {
    pub track: Arc<Track>,
    first: u64,
    pub last: u64,
    /// Whether they only stand ahead in a shared hardware queue, so that their results do not matter.
    pub by_queue: bool,
}

/// The collectives and the other devices' work that a point in queued work follows, less what is known to have
/// succeeded.
#[derive(Debug, Clone, Default)]
pub(crate) struct Behind(Option<Arc<Causes>>);

#[derive(Debug)]
struct Causes {
    links: Vec<Link>,
    crossings: Vec<Crossing>,
}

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
    pub(crate) const NOTHING: Self = Self(None);

    pub(super) fn one(track: &Arc<Track>, index: u64) -> Self {
        Self::of(vec![Link { track: track.clone(), first: index, last: index, by_queue: false }], Vec::new())
    }

    fn of(mut links: Vec<Link>, mut crossings: Vec<Crossing>) -> Self {
        links.retain(|link| !link.is_spent());
        crossings.retain(|crossing| !crossing.is_spent());
        Self((links.len() + crossings.len() > 0).then(|| Arc::new(Causes { links, crossings })))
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
    pub(crate) fn add_mark(&mut self, marker: &Marker, user: &Arc<Driver>) {
        self.add(marker.behind());
        if !Arc::ptr_eq(marker.driver(), user) && !marker.known_passed() {
            self.add(&Self::of(Vec::new(), vec![Crossing::of(marker)]));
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

    fn crossings(&self) -> &[Crossing] {
        self.0.as_ref().map_or(&[], |causes| &causes.crossings)
    }

    /// Whether it follows work of another device.
    pub(crate) fn crosses_devices(&self) -> bool {
        !self.crossings().iter().all(Crossing::is_spent)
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
        let is_foreign = |theirs: &&Crossing| {
            !by_queue && !theirs.is_spent() && !self.crossings().iter().any(|ours| ours.covers(theirs))
        };
        let foreign: Vec<_> = other.crossings().iter().filter(is_foreign).collect();
        let has_spent =
            self.links().iter().any(Link::is_spent) || self.crossings().iter().any(Crossing::is_spent);
        if news.peek().is_none() && foreign.is_empty() && !has_spent {
            return;
        }
        let kept = self.crossings().iter().filter(|ours| !foreign.iter().any(|theirs| theirs.covers(ours)));
        let crossings = kept.chain(foreign.iter().copied()).cloned().collect();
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
        *self = Self::of(links, crossings);
    }

    /// The error of a collective or of another device that it depends on.
    pub(crate) fn failure(&self) -> Option<Error> {
        let mut needed = self.links().iter().filter(|link| !link.by_queue);
        let failed = needed.find_map(|link| link.track.failure(link.first, link.last));
        failed.map(|(error, _)| error).or_else(|| self.crossings().iter().find_map(Crossing::failure))
    }

    /// Whether all that it follows is known to have succeeded.
    pub(crate) fn is_spent(&self) -> bool {
        self.links().iter().all(Link::is_spent) && !self.crosses_devices()
    }

    /// A collective that holds it up: one that it depends on, or else one ahead in a hardware queue.
    pub(crate) fn first_unfinished(&self, by_queue: bool) -> Option<Arc<Part>> {
        let mut links = self.links().iter().filter(|link| link.by_queue == by_queue);
        links.find_map(|link| link.track.first_unfinished(link.last))
    }

    /// Asks the libraries of its unfinished collectives for errors.
    pub(crate) fn poll_libraries(&self) {
        let mut seats: Vec<Arc<Seat>> = Vec::new();
        self.links().iter().for_each(|link| link.track.add_seats(link.last, &mut seats));
        seats.iter().for_each(|seat| seat.poll());
    }

    /// Asks the other devices whether they have failed. `has_ended` is whether the work that it stands for has.
    pub(crate) fn poll_devices(&self, has_ended: bool) {
        self.crossings().iter().for_each(|crossing| crossing.poll(has_ended));
    }

    /// Polls its collectives, and retires those that have ended.
    pub(crate) fn retire_ended(&self) {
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
    /// Whether any stream or hardware queue is behind anything.
    is_active: AtomicBool,
    state: Notebook<State>,
}

#[derive(Debug, Default)]
struct State {
    streams: BTreeMap<QueueId, Trail>,
    hardware_queues: BTreeMap<usize, Behind>,
    tracks: BTreeMap<QueueId, Arc<Track>>,
    outlets: BTreeMap<QueueId, Weak<Outlet>>,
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
    pub(crate) fn step(&self, queue: &Queue, step: Step<'_>) -> Behind {
        let brings = matches!(step, Step::Work(Some(behind)) | Step::Wait(behind) if !behind.is_empty());
        if brings || self.is_active.load(Ordering::Acquire) {
            self.step_slowly(queue, step)
        } else {
            Behind::default()
        }
    }

    #[cold]
    fn step_slowly(&self, queue: &Queue, step: Step<'_>) -> Behind {
        let State { streams, hardware_queues, .. } = &mut *self.state.lock();
        let (is_default, is_blocking) = (queue.owner == Owner::Device, queue.is_blocking);
        let mut behind = streams.get(&queue.id).map(|trail| trail.behind.clone()).unwrap_or_default();
        if is_blocking {
            let implicit =
                streams.values().filter(|other| other.is_default || is_default && other.is_blocking);
            implicit.for_each(|other| behind.join(&other.behind, false));
        }
        match step {
            Step::Work(Some(more)) | Step::Wait(more) => behind.join(more, false),
            _ => behind.join(&Behind::default(), false),
        }
        if let (Some(shared), Step::Work(_) | Step::Wait(_)) = (queue.hardware_queue, step) {
            let ahead = hardware_queues.entry(shared).or_default();
            // A wait for work that has ended does not enter the hardware queue.
            if matches!(step, Step::Work(_)) {
                behind.join(ahead, true);
            }
            ahead.join(&behind, true);
            hardware_queues.retain(|_, ahead| !ahead.is_empty());
        }
        match step {
            Step::Peek => {}
            _ if behind.is_empty() => _ = streams.remove(&queue.id),
            _ => _ = streams.insert(queue.id, Trail { behind: behind.clone(), is_default, is_blocking }),
        }
        self.is_active.store(!streams.is_empty() || !hardware_queues.is_empty(), Ordering::Release);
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
    /// [`QueueId::NONE`], the wait was for the device.
    pub(crate) fn forgive(&self, queue: QueueId, seen: &Behind) {
        let failed = |link: &Link| Some((link.track.clone(), link.track.failure(link.first, link.last)?.1));
        let failed: Vec<_> = seen.links().iter().filter(|link| !link.by_queue).filter_map(failed).collect();
        let lost: Vec<_> = seen.crossings().iter().filter(|crossing| crossing.failure().is_some()).collect();
        let streams = &mut self.state.lock().streams;
        // The default stream and the blocking ones would hand a failure back and forth for ever.
        let is_blocking = streams.get(&queue).is_some_and(|trail| trail.is_blocking);
        let is_told =
            |id, trail: &Trail| queue == QueueId::NONE || id == queue || is_blocking && trail.is_blocking;
        for (_, trail) in streams.iter_mut().filter(|(id, trail)| is_told(**id, trail)) {
            let mut links = trail.behind.links().to_vec();
            for (track, last) in &failed {
                let on_track = links.iter_mut().filter(|link| Arc::ptr_eq(&link.track, track));
                on_track.for_each(|link| link.first = link.first.max(last + 1));
            }
            let mut crossings = trail.behind.crossings().to_vec();
            crossings.retain(|ours| !lost.iter().any(|lost| lost.covers(ours)));
            trail.behind = Behind::of(links, crossings);
        }
    }

    pub(super) fn track_of(&self, queue: &Queue) -> Arc<Track> {
        self.state.lock().tracks.entry(queue.id).or_default().clone()
    }

    pub(super) fn outlet_of(&self, queue: QueueId, make: impl FnOnce() -> Outlet) -> Arc<Outlet> {
        let outlets = &mut self.state.lock().outlets;
        outlets.get(&queue).and_then(Weak::upgrade).unwrap_or_else(|| {
            let outlet = Arc::new(make());
            outlets.retain(|_, outlet| outlet.strong_count() > 0);
            outlets.insert(queue, Arc::downgrade(&outlet));
            outlet
        })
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
    pub(crate) fn forget(&self, queue: QueueId) {
        // A library's error reaches only the collectives that are still listed.
        let track = self.state.lock().tracks.get(&queue).cloned();
        if let Some(track) = track.filter(|_| !clearway_driver::in_host_function()) {
            track.poll_libraries(u64::MAX);
        }
        let mut state = self.state.lock();
        let (_trail, track) = (state.streams.remove(&queue), state.tracks.remove(&queue));
        drop(state);
        track.inspect(|track| track.retire(u64::MAX));
    }

    /// Forgets everything, since nobody can wait for the device any more.
    pub(crate) fn close(&self) {
        let state = std::mem::take(&mut *self.state.lock());
        state.tracks.values().for_each(|track| track.retire(u64::MAX));
    }
}
