//! The collectives of one stream, which end in their order. They are numbered from 1.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::{Behind, Part, Seat};
use crate::Error;
use crate::sync::Notebook;

/// How many failures a stream remembers apart. Older ones are merged.
const FAILURES: usize = 256;

/// A part that is on a stream.
#[derive(Debug, Clone)]
pub(super) struct Queued {
    pub part: Arc<Part>,
    /// What must end before it starts.
    pub after: Behind,
}

#[derive(Default)]
pub(super) struct Track {
    /// How many are known to have ended, and have a final outcome.
    retired: AtomicU64,
    /// The last of those that failed.
    last_failed: AtomicU64,
    /// Whether any has failed, retired or not.
    pub has_failures: AtomicBool,
    state: Notebook<State>,
}

#[derive(Default)]
struct State {
    /// Those that are not retired.
    parts: VecDeque<Queued>,
    /// The first and last number of retired parts that failed, with the error.
    failures: Vec<(u64, u64, Error)>,
}

impl Track {
    fn retired(&self) -> u64 {
        self.retired.load(Ordering::SeqCst)
    }

    /// The parts up to `last` that are not retired, with their numbers.
    fn until<'a>(
        &self,
        state: &'a State,
        last: u64,
    ) -> impl DoubleEndedIterator<Item = (u64, &'a Arc<Part>)> + use<'a> {
        let retired = self.retired();
        let count = last.saturating_sub(retired).min(state.parts.len() as u64) as usize;
        state
            .parts
            .range(..count)
            .enumerate()
            .map(move |(at, queued)| (retired + 1 + at as u64, &queued.part))
    }

    /// Adds a part, and returns its number.
    pub(super) fn push(&self, queued: Queued) -> u64 {
        let parts = &mut self.state.lock().parts;
        parts.push_back(queued);
        self.retired() + parts.len() as u64
    }

    pub(super) fn has_retired(&self, last: u64) -> bool {
        self.retired() >= last
    }

    /// Whether no part from `first` on has been retired as a failure.
    pub(super) fn is_sound_from(&self, first: u64) -> bool {
        self.last_failed.load(Ordering::SeqCst) < first
    }

    pub(super) fn len(&self) -> usize {
        self.state.lock().parts.len()
    }

    pub(super) fn pending(&self) -> VecDeque<Queued> {
        self.state.lock().parts.clone()
    }

    fn get(&self, number: u64) -> Option<Arc<Part>> {
        let state = self.state.lock();
        self.until(&state, number).next_back().filter(|&(at, _)| at == number).map(|(_, part)| part.clone())
    }

    /// Of the parts up to `last` whose outcome is not known, the first and the last.
    pub(super) fn first_and_last_open(&self, last: u64) -> impl Iterator<Item = Arc<Part>> + use<> {
        let state = self.state.lock();
        let mut open = self.until(&state, last).map(|(_, part)| part).filter(|part| part.is_open());
        [open.next().cloned(), open.next_back().cloned()].into_iter().flatten()
    }

    /// Adds the groups of those parts, each once.
    pub(super) fn add_seats(&self, last: u64, seats: &mut Vec<Arc<Seat>>) {
        for (_, part) in self.until(&self.state.lock(), last) {
            if part.is_open() && !seats.iter().any(|seat| Arc::ptr_eq(seat, &part.seat)) {
                seats.push(part.seat.clone());
            }
        }
    }

    /// The first error among the parts from `first` to `last`, and the last of them that failed.
    pub(super) fn failure(&self, first: u64, last: u64) -> Option<(Error, u64)> {
        if !self.has_failures.load(Ordering::SeqCst) {
            return None;
        }
        let state = self.state.lock();
        let pending = self.until(&state, last).filter_map(|(at, part)| Some((at, at, part.failure()?)));
        let all = state.failures.iter().map(|(from, to, error)| (*from, *to, error)).chain(pending);
        let mut within = all.filter(|&(from, to, _)| from <= last && to >= first);
        let (_, to, error) = within.next()?;
        Some((error.clone(), within.next_back().map_or(to, |(_, to, _)| to).min(last)))
    }

    /// Retires the parts up to `last`, whose work has ended. Those that have not failed have succeeded.
    pub(super) fn retire(&self, last: u64) {
        let ended: Vec<_> =
            self.until(&self.state.lock(), last).map(|(at, part)| (at, part.clone())).collect();
        for (number, part) in ended {
            part.settle(Ok(()));
            let mut state = self.state.lock();
            // Another thread may be retiring the same parts.
            if self.has_retired(number) {
                continue;
            }
            if let Some(error) = part.failure() {
                state.failures.push((number, number, error.clone()));
                self.last_failed.store(number, Ordering::SeqCst);
            }
            if state.failures.len() > FAILURES {
                state.failures[0].1 = state.failures.remove(1).1;
            }
            state.parts.pop_front();
            self.retired.store(number, Ordering::SeqCst);
        }
    }

    /// Polls, and returns the number of the last part that has ended.
    fn poll(&self) -> u64 {
        let mut last = self.retired();
        while self.get(last + 1).is_some_and(|part| part.poll()) {
            last += 1;
        }
        last.max(self.retired())
    }

    /// The first part up to `last` that has neither ended nor failed. It polls.
    pub(super) fn first_unfinished(&self, last: u64) -> Option<Arc<Part>> {
        (self.poll() + 1..=last).filter_map(|number| self.get(number)).find(|part| part.is_open())
    }

    /// Polls, retires what has ended, and returns whether all has.
    pub(super) fn retire_ended(&self) -> bool {
        let last = self.poll();
        if !clearway_driver::in_host_function() {
            let mut seats = Vec::new();
            self.add_seats(last, &mut seats);
            seats.iter().for_each(|seat| seat.poll());
            self.retire(last);
        }
        let state = self.state.lock();
        self.retired() + state.parts.len() as u64 <= last
    }
}

impl std::fmt::Debug for Track {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Track").field("retired", &self.retired()).finish_non_exhaustive()
    }
}
