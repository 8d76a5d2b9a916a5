//! The collectives of one stream, which end in their order. They are numbered from 1.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use clearway_queue::sync::{Mutex, Notebook, Rank};

use super::{Behind, Part, Seat};
use crate::Error;

/// How many failures a stream remembers apart. Older ones are merged.
const FAILURES: usize = 256;

/// A part that is on a stream.
#[derive(Debug, Clone)]
pub(super) struct Queued {
    pub part: Arc<Part>,
    /// What must end before it starts.
    pub after: Behind,
}

pub(super) struct Track {
    /// How many are known to have ended, and have a final outcome.
    retired: AtomicU64,
    /// The last of those that failed.
    last_failed: AtomicU64,
    /// Whether any has failed, retired or not.
    pub has_failures: AtomicBool,
    /// Those that are not retired.
    parts: Notebook<VecDeque<Queued>>,
    /// The first and last number of retired parts that failed, with the error. It changes under both locks.
    failures: Mutex<Vec<(u64, u64, Error)>>,
}

impl Default for Track {
    fn default() -> Self {
        let (retired, last_failed, has_failures, parts) = Default::default();
        Self { retired, last_failed, has_failures, parts, failures: Mutex::new(Rank::Failures, Vec::new()) }
    }
}

impl Track {
    fn retired(&self) -> u64 {
        self.retired.load(Ordering::SeqCst)
    }

    /// The parts up to `last` that are not retired, with their numbers.
    fn until<'a>(
        &self,
        parts: &'a VecDeque<Queued>,
        last: u64,
    ) -> impl DoubleEndedIterator<Item = (u64, &'a Arc<Part>)> + use<'a> {
        let retired = self.retired();
        let count = last.saturating_sub(retired).min(parts.len() as u64) as usize;
        parts.range(..count).enumerate().map(move |(at, queued)| (retired + 1 + at as u64, &queued.part))
    }

    /// Adds a part, and returns its number.
    pub(super) fn push(&self, queued: Queued) -> u64 {
        let parts = &mut self.parts.lock();
        parts.push_back(queued);
        self.retired() + parts.len() as u64
    }

    pub(super) fn has_retired(&self, last: u64) -> bool {
        self.retired() >= last
    }

    /// Whether no part from `first` to `last` has been retired as a failure.
    pub(super) fn is_sound(&self, first: u64, last: u64) -> bool {
        self.last_failed.load(Ordering::SeqCst) < first
            || !self.failures.lock().iter().any(|&(from, to, _)| from <= last && to >= first)
    }

    pub(super) fn len(&self) -> usize {
        self.parts.lock().len()
    }

    pub(super) fn pending(&self) -> VecDeque<Queued> {
        self.parts.lock().clone()
    }

    fn get(&self, number: u64) -> Option<Arc<Part>> {
        let parts = self.parts.lock();
        self.until(&parts, number).next_back().filter(|&(at, _)| at == number).map(|(_, part)| part.clone())
    }

    /// Of the parts up to `last` whose outcome is not known, the first and the last.
    pub(super) fn first_and_last_open(&self, last: u64) -> impl Iterator<Item = Arc<Part>> + use<> {
        let parts = self.parts.lock();
        let mut open = self.until(&parts, last).map(|(_, part)| part).filter(|part| part.is_open());
        [open.next().cloned(), open.next_back().cloned()].into_iter().flatten()
    }

    /// Adds the groups of those parts, each once.
    pub(super) fn add_seats(&self, last: u64, seats: &mut Vec<Arc<Seat>>) {
        for (_, part) in self.until(&self.parts.lock(), last) {
            if part.is_open() && !seats.iter().any(|seat| Arc::ptr_eq(seat, &part.seat)) {
                seats.push(part.seat.clone());
            }
        }
    }

    /// Asks the libraries of those parts for errors.
    pub(super) fn poll_libraries(&self, last: u64) {
        let mut seats = Vec::new();
        self.add_seats(last, &mut seats);
        seats.iter().for_each(|seat| seat.poll());
    }

    /// The first error among the parts from `first` to `last`, and the last of them that failed.
    pub(super) fn failure(&self, first: u64, last: u64) -> Option<(Error, u64)> {
        if !self.has_failures.load(Ordering::SeqCst) {
            return None;
        }
        let parts = self.parts.lock();
        let pending = self.until(&parts, last).filter_map(|(at, part)| Some((at, at, part.failure()?)));
        let failures = self.failures.lock();
        let all = failures.iter().map(|(from, to, error)| (*from, *to, error)).chain(pending);
        let mut within = all.filter(|&(from, to, _)| from <= last && to >= first);
        let (_, to, error) = within.next()?;
        Some((error.clone(), within.next_back().map_or(to, |(_, to, _)| to).min(last)))
    }

    /// Retires the parts up to `last`, whose work has ended. Those that have not failed have succeeded.
    pub(super) fn retire(&self, last: u64) {
        let ended: Vec<_> =
            self.until(&self.parts.lock(), last).map(|(at, part)| (at, part.clone())).collect();
        for (number, part) in ended {
            part.settle(Ok(()));
            let mut parts = self.parts.lock();
            // Another thread may be retiring the same parts.
            if self.has_retired(number) {
                continue;
            }
            if let Some(error) = part.failure() {
                let mut failures = self.failures.lock();
                failures.push((number, number, error.clone()));
                if failures.len() > FAILURES {
                    failures[0].1 = failures.remove(1).1;
                }
                self.last_failed.store(number, Ordering::SeqCst);
            }
            parts.pop_front();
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
            self.poll_libraries(last);
            self.retire(last);
        }
        let parts = self.parts.lock();
        self.retired() + parts.len() as u64 <= last
    }
}

impl std::fmt::Debug for Track {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Track").field("retired", &self.retired()).finish_non_exhaustive()
    }
}
