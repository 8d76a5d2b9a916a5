//! The collectives of one stream, which end in their order. They are numbered from 1.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use clearway_queue::sync::{Mutex, Rank, RecordLock};

use super::{CollectiveOp, Membership, Upstream};
use crate::Error;

/// How many failures a stream remembers apart. Older ones are merged.
const FAILURES: usize = 256;

/// An operation that is on a stream.
#[derive(Debug, Clone)]
pub(super) struct QueuedOp {
    pub op: Arc<CollectiveOp>,
    /// What must end before it starts.
    pub after: Upstream,
}

pub(super) struct OpList {
    /// How many are known to have ended, and have a final outcome.
    retired: AtomicU64,
    /// The last of those that failed.
    last_failed: AtomicU64,
    /// Whether any has failed, retired or not.
    pub has_failures: AtomicBool,
    /// Those that are not retired.
    ops: RecordLock<VecDeque<QueuedOp>>,
    /// The first and last number of retired operations that failed, with the error. It changes under both locks.
    failures: Mutex<Vec<(u64, u64, Error)>>,
}

impl Default for OpList {
    fn default() -> Self {
        let (retired, last_failed, has_failures, ops) = Default::default();
        Self { retired, last_failed, has_failures, ops, failures: Mutex::new(Rank::Failures, Vec::new()) }
    }
}

impl OpList {
    fn retired(&self) -> u64 {
        self.retired.load(Ordering::SeqCst)
    }

    /// The operations up to `last` that are not retired, with their numbers.
    fn until<'a>(
        &self,
        ops: &'a VecDeque<QueuedOp>,
        last: u64,
    ) -> impl DoubleEndedIterator<Item = (u64, &'a Arc<CollectiveOp>)> + use<'a> {
        let retired = self.retired();
        let count = last.saturating_sub(retired).min(ops.len() as u64) as usize;
        ops.range(..count).enumerate().map(move |(at, queued)| (retired + 1 + at as u64, &queued.op))
    }

    /// Adds an operation, and returns its number.
    pub(super) fn push(&self, queued: QueuedOp) -> u64 {
        let ops = &mut self.ops.lock();
        ops.push_back(queued);
        self.retired() + ops.len() as u64
    }

    pub(super) fn has_retired(&self, last: u64) -> bool {
        self.retired() >= last
    }

    /// Whether no operation from `first` to `last` has been retired as a failure.
    pub(super) fn is_sound(&self, first: u64, last: u64) -> bool {
        self.last_failed.load(Ordering::SeqCst) < first
            || !self.failures.lock().iter().any(|&(from, to, _)| from <= last && to >= first)
    }

    pub(super) fn len(&self) -> usize {
        self.ops.lock().len()
    }

    pub(super) fn pending(&self) -> VecDeque<QueuedOp> {
        self.ops.lock().clone()
    }

    fn get(&self, number: u64) -> Option<Arc<CollectiveOp>> {
        let ops = self.ops.lock();
        self.until(&ops, number).next_back().filter(|&(at, _)| at == number).map(|(_, op)| op.clone())
    }

    /// Of the operations up to `last` whose outcome is not known, the first and the last.
    pub(super) fn first_and_last_open(&self, last: u64) -> impl Iterator<Item = Arc<CollectiveOp>> + use<> {
        let ops = self.ops.lock();
        let mut open = self.until(&ops, last).map(|(_, op)| op).filter(|op| op.is_open());
        [open.next().cloned(), open.next_back().cloned()].into_iter().flatten()
    }

    /// Adds the groups of those operations, each once.
    pub(super) fn add_memberships(&self, last: u64, memberships: &mut Vec<Arc<Membership>>) {
        for (_, op) in self.until(&self.ops.lock(), last) {
            if op.is_open() && !memberships.iter().any(|membership| Arc::ptr_eq(membership, &op.membership)) {
                memberships.push(op.membership.clone());
            }
        }
    }

    /// Asks the libraries of those operations for errors.
    pub(super) fn poll_libraries(&self, last: u64) {
        let mut memberships = Vec::new();
        self.add_memberships(last, &mut memberships);
        memberships.iter().for_each(|membership| membership.poll());
    }

    /// The first error among the operations from `first` to `last`, and the last of them that failed.
    pub(super) fn failure(&self, first: u64, last: u64) -> Option<(Error, u64)> {
        if !self.has_failures.load(Ordering::SeqCst) {
            return None;
        }
        let ops = self.ops.lock();
        let pending = self.until(&ops, last).filter_map(|(at, op)| Some((at, at, op.failure()?)));
        let failures = self.failures.lock();
        let all = failures.iter().map(|(from, to, error)| (*from, *to, error)).chain(pending);
        let mut within = all.filter(|&(from, to, _)| from <= last && to >= first);
        let (_, to, error) = within.next()?;
        Some((error.clone(), within.next_back().map_or(to, |(_, to, _)| to).min(last)))
    }

    /// Retires the operations up to `last`, whose work has ended. Those that have not failed have succeeded.
    pub(super) fn retire(&self, last: u64) {
        let ended: Vec<_> = self.until(&self.ops.lock(), last).map(|(at, op)| (at, op.clone())).collect();
        for (number, op) in ended {
            op.set_outcome(Ok(()));
            let mut ops = self.ops.lock();
            // Another thread may be retiring the same operations.
            if self.has_retired(number) {
                continue;
            }
            if let Some(error) = op.failure() {
                let mut failures = self.failures.lock();
                failures.push((number, number, error.clone()));
                if failures.len() > FAILURES {
                    failures[0].1 = failures.remove(1).1;
                }
                self.last_failed.store(number, Ordering::SeqCst);
            }
            ops.pop_front();
            self.retired.store(number, Ordering::SeqCst);
        }
    }

    /// Polls, and returns the number of the last operation that has ended.
    fn poll(&self) -> u64 {
        let mut last = self.retired();
        while self.get(last + 1).is_some_and(|op| op.poll()) {
            last += 1;
        }
        last.max(self.retired())
    }

    /// The first operation up to `last` that has neither ended nor failed. It polls.
    pub(super) fn first_unfinished(&self, last: u64) -> Option<Arc<CollectiveOp>> {
        (self.poll() + 1..=last).filter_map(|number| self.get(number)).find(|op| op.is_open())
    }

    /// Polls, retires what has ended, and returns whether all has.
    pub(super) fn retire_ended(&self) -> bool {
        let last = self.poll();
        if !clearway_driver::in_host_function() {
            self.poll_libraries(last);
            self.retire(last);
        }
        !self.has_any_after(last)
    }

    /// Polls, and tells whether any operation has yet to end.
    pub(super) fn has_unended(&self) -> bool {
        self.has_any_after(self.poll())
    }

    fn has_any_after(&self, number: u64) -> bool {
        let ops = self.ops.lock();
        self.retired() + ops.len() as u64 > number
    }
}

impl std::fmt::Debug for OpList {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("OpList").field("retired", &self.retired()).finish_non_exhaustive()
    }
}
