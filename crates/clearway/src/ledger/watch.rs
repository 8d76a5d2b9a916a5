//! Hears from one allocator, for trackers, the history, the checker and a framework's own observer.
//!
//! While any of them listens, the allocator puts its allocations and frees in one order, which they all share.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use clearway_alloc::{Action, Allocator, Notice, Observer, PageChange};
use clearway_queue::sync::{Mutex, Rank, RecordLock};

use super::UsageCounter;
use crate::check::Monitor;
use crate::history::{Event, Snapshot};

/// A framework's observer, which is the same for all devices of one runtime.
pub(crate) type Framework = Arc<OnceLock<Box<dyn Observer>>>;

#[derive(Debug)]
pub(crate) struct Watch {
    device: usize,
    records: Mutex<Records>,
    /// Whether the history or a tracker is on.
    is_recording: AtomicBool,
    /// Present if it is on.
    checker: Option<Arc<Monitor>>,
    framework: Framework,
}

#[derive(Debug, Default)]
struct Records {
    trackers: Vec<Arc<RecordLock<UsageCounter>>>,
    history: VecDeque<(Notice, SystemTime)>,
    max_events: usize,
}

impl Watch {
    pub(crate) fn new(device: usize, monitor: &Arc<Monitor>, framework: Framework) -> Arc<Self> {
        let (records, checker) =
            (Mutex::new(Rank::Leaf, Records::default()), monitor.is_on().then(|| monitor.clone()));
        Arc::new(Self { device, records, is_recording: false.into(), checker, framework })
    }

    fn change(&self, change: impl FnOnce(&mut Records)) {
        let records = &mut *self.records.lock();
        change(records);
        self.is_recording.store(records.max_events > 0 || !records.trackers.is_empty(), Ordering::Relaxed);
    }

    /// Has `tally` count the blocks that exist, and then every change.
    pub(crate) fn add_tracker(&self, allocator: &Allocator, tally: &Arc<RecordLock<UsageCounter>>) {
        let add = || self.change(|records| records.trackers.push(tally.clone()));
        allocator.rewatch(add, Some(&mut |label, bytes| tally.lock().change(label, bytes as i64)));
    }

    pub(crate) fn remove_tracker(&self, allocator: &Allocator, tally: &Arc<RecordLock<UsageCounter>>) {
        allocator.rewatch(
            || self.change(|records| records.trackers.retain(|other| !Arc::ptr_eq(other, tally))),
            None,
        );
    }

    pub(crate) fn record_history(&self, allocator: &Allocator, max_events: usize) {
        let limit = |records: &mut Records| {
            records.history.drain(..records.history.len().saturating_sub(max_events));
            records.history.shrink_to(max_events);
            records.max_events = max_events;
        };
        allocator.rewatch(|| self.change(limit), None);
    }

    pub(crate) fn take_snapshot(&self, allocator: &Allocator) -> Snapshot {
        let (segments, history) = allocator.snapshot(|| self.records.lock().history.clone());
        let event = |(Notice { action, address, bytes, stream, label, .. }, time): (Notice, SystemTime)| {
            let time_us = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros() as u64;
            Event { action, address, bytes, stream, time_us, category: label.category, scope: label.scope() }
        };
        Snapshot { device: self.device, segments, events: history.into_iter().map(event).collect() }
    }

    fn listening_framework(&self) -> Option<&dyn Observer> {
        self.framework.get().map(Box::as_ref).filter(|framework| framework.wants_events())
    }
}

impl Observer for Watch {
    fn wants_events(&self) -> bool {
        self.is_recording.load(Ordering::Relaxed)
            || self.checker.is_some()
            || self.listening_framework().is_some()
    }

    fn event(&self, notice: &Notice) {
        self.listening_framework().inspect(|framework| framework.event(notice));
        let bytes = || notice.bytes.next_multiple_of(512);
        if let (Action::Alloc, Some(checker)) = (notice.action, &self.checker) {
            checker.allocate(notice.address, bytes());
        }
        if !self.is_recording.load(Ordering::Relaxed) {
            return;
        }
        let Records { trackers, history, max_events } = &mut *self.records.lock();
        if *max_events > 0 {
            history.drain(..(history.len() + 1).saturating_sub(*max_events));
            history.push_back((*notice, SystemTime::now()));
        }
        let change = match notice.action {
            Action::Alloc => bytes() as i64,
            Action::FreeRequested => -(bytes() as i64),
            _ => return,
        };
        trackers.iter().for_each(|tally| tally.lock().change(notice.label, change));
    }

    fn page(&self, change: PageChange) {
        let Some(checker) = &self.checker else { return };
        let name = |page: u64| (self.device as u128) << 64 | u128::from(page);
        checker.with_order(|order| match change {
            PageChange::Moved { page, from, to } => order.shadow.move_page(name(page), from, to),
            PageChange::Aliased { page, home, at } => order.shadow.alias(name(page), home, at),
            PageChange::Unmapped { address } => order.shadow.unmap(address),
            PageChange::Released { page } => order.shadow.release_page(name(page)),
        });
    }

    fn snapshot(&self, device: usize) {
        self.framework.get().inspect(|framework| framework.snapshot(device));
    }

    fn range(&self, notice: &Notice) {
        self.framework.get().inspect(|framework| framework.range(notice));
    }

    fn reclaim(&self, is_full: bool) -> bool {
        self.framework.get().is_some_and(|framework| framework.reclaim(is_full))
    }

    fn collect(&self, device: usize) -> bool {
        self.framework.get().is_some_and(|framework| framework.collect(device))
    }

    fn wait(&self, is_over: bool) -> bool {
        self.framework.get().is_none_or(|framework| framework.wait(is_over))
    }
}
