//! A device's memory as a whole: its figures, its limit, and giving it back.

use std::time::{Duration, Instant};

use clearway_alloc::{Trim, TrimWait};
use clearway_queue::Call;

use crate::collective::DriverExt;
use crate::history::Snapshot;
use crate::ledger::UsageCounter;
use crate::{Budget, Device, Ledger, Result, Stats, Tracker, Trimmed};

/// The driver's own account of a device's memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryInfo {
    /// What nobody holds.
    pub free_bytes: u64,
    /// All of the device's memory.
    pub total_bytes: u64,
}

impl Device {
    /// What the driver says is free.
    pub fn memory_info(&self) -> Result<MemoryInfo> {
        let info = self.driver().call(|device| device.memory_info())?;
        Ok(MemoryInfo { free_bytes: info.free_bytes, total_bytes: info.total_bytes })
    }

    /// What could be allocated, released and waited for now. It waits for no queued work.
    ///
    /// While the device is busy, a stream can use only its own cache and what has left other streams
    /// already. This gives the figures for the stream that is best off, and [`Stream::budget`](crate::Stream::budget) for any.
    pub fn budget(&self) -> Result<Budget> {
        Ok(self.allocator().budget(None)?)
    }

    /// The most that Clearway may reserve here.
    pub fn memory_limit(&self) -> Option<u64> {
        self.allocator().limit()
    }

    /// Sets the most that Clearway may reserve here. What is reserved already stays until a trim.
    pub fn set_memory_limit(&self, bytes: Option<u64>) {
        self.allocator().set_limit(bytes);
    }

    /// The statistics of the device's memory. Reading them makes no driver call, and never waits for one.
    pub fn stats(&self) -> Stats {
        self.allocator().stats()
    }

    /// Every byte of the device, by what it is for. It walks all blocks, and asks the driver what is free.
    pub fn ledger(&self) -> Result<Ledger> {
        let mut tally = UsageCounter::default();
        let mut count = |label, bytes: u64| tally.change(label, bytes as i64);
        let [(pending_bytes, reserved), _] =
            [self.allocator(), &self.0.pinned].map(|allocator| allocator.count(&mut count));
        let (seen, MemoryInfo { free_bytes, total_bytes }) = (tally.report(), self.memory_info()?);
        Ok(Ledger {
            categories: seen
                .categories
                .into_iter()
                .map(|(category, usage)| (category, usage.current_bytes))
                .collect(),
            pending_bytes,
            cached_bytes: reserved - pending_bytes - seen.total.current_bytes,
            outside_bytes: total_bytes.saturating_sub(free_bytes + reserved),
            libraries: self.libraries().sums(),
            free_bytes: free_bytes.min(total_bytes.saturating_sub(reserved)),
            total_bytes,
        })
    }

    /// Starts following every allocation on the device, by category and scope.
    pub fn track(&self) -> Tracker {
        Tracker::new(self.clone())
    }

    /// Keeps the latest `max_events` events for [`Self::snapshot`], at 80 bytes each. 0, the default,
    /// turns history off and forgets it. While it is on, allocations and frees take one lock in common.
    pub fn record_history(&self, max_events: usize) {
        self.0.watches[0].record_history(self.allocator(), max_events);
    }

    /// The device's memory block by block, with its history if that is on. It makes no driver call.
    pub fn snapshot(&self) -> Snapshot {
        self.0.watches[0].take_snapshot(self.allocator())
    }

    /// The statistics of pinned host memory, which uploads and downloads also pass through.
    pub fn pinned_stats(&self) -> Stats {
        self.0.pinned.stats()
    }

    /// Makes every peak the current value.
    pub fn reset_peak_stats(&self) {
        self.allocator().reset_peaks();
        self.0.pinned.reset_peaks();
    }

    /// Makes every total and every count of incidents zero.
    pub fn reset_total_stats(&self) {
        self.allocator().reset_totals();
        self.0.pinned.reset_totals();
    }

    /// Has the cache, pinned memory included, released once the work queued so far has ended, and returns at once.
    ///
    /// Memory that is reused before then is not released. A page that a live block touches stays.
    pub fn trim(&self) -> Result<Trimmed> {
        self.trim_until(Some(Instant::now()))
    }

    /// Like [`Self::trim`], but **blocks** until all is released or `timeout` has passed. That is a
    /// wait for the whole device, so a [strict](crate::Builder::strict) runtime refuses it.
    #[track_caller]
    pub fn trim_timeout(&self, timeout: Duration) -> Result<Trimmed> {
        if !timeout.is_zero() {
            self.driver().permit_device_wait(Call::here("trim_timeout"))?;
        }
        self.trim_until(Instant::now().checked_add(timeout))
    }

    #[track_caller]
    fn trim_until(&self, deadline: Option<Instant>) -> Result<Trimmed> {
        let (own, pinned) = (Trim::begin(self.allocator(), None)?, Trim::begin(&self.0.pinned, None)?);
        let (timeout, call) = (TrimWait::Until(deadline), Call::here("trim_timeout"));
        Ok(own.finish(timeout, call)? + pinned.finish(timeout, call)?)
    }

    /// Walks all of the allocator's records, and names the first invariant that does not hold.
    /// It is for Clearway's own tests, and not stable.
    #[doc(hidden)]
    pub fn check_invariants(&self) -> Result<(), String> {
        self.allocator().check().and_then(|()| self.0.pinned.check())
    }
}
