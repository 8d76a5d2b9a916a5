//! The threads that have waited or queued a collective, and what each waits for now.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Instant;

use clearway_queue::sync::RecordLock;
use clearway_queue::{Call, WaitKind};

use super::Upstream;
use crate::Error;
use crate::check::Monitor;

static THREADS: RecordLock<Vec<Weak<Thread>>> = RecordLock::new(Vec::new());

/// A thread, for as long as it lives.
#[derive(Debug)]
pub(crate) struct Thread {
    /// From 1, and never reused.
    pub number: u64,
    pub name: Arc<str>,
    pub wait: RecordLock<Option<Blocked>>,
}

/// A wait that is under way.
#[derive(Debug, Clone)]
pub(crate) struct Blocked {
    pub kind: WaitKind,
    pub call: Call,
    pub since: Instant,
    pub has_deadline: bool,
    pub upstream: Upstream,
    pub monitor: Arc<Monitor>,
    /// The ordinal of its device.
    pub device: usize,
    /// The deadlock that it has been found in.
    pub verdict: Option<Error>,
}

impl Thread {
    fn register() -> Arc<Self> {
        static NUMBERS: AtomicU64 = AtomicU64::new(1);
        let number = NUMBERS.fetch_add(1, Ordering::Relaxed);
        let name = std::thread::current().name().map_or_else(|| format!("#{number}").into(), Arc::from);
        let thread = Arc::new(Self { number, name, wait: RecordLock::default() });
        let mut all = THREADS.lock();
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&thread));
        thread
    }

    pub(crate) fn current() -> Arc<Self> {
        thread_local!(static CURRENT: Arc<Thread> = Thread::register());
        // A destructor may wait while its thread is ending.
        CURRENT.try_with(Arc::clone).unwrap_or_else(|_| Self::register())
    }

    pub(crate) fn all() -> Vec<Arc<Self>> {
        THREADS.lock().iter().filter_map(Weak::upgrade).collect()
    }

    pub(crate) fn blocked(&self) -> Option<Blocked> {
        self.wait.lock().clone()
    }
}
