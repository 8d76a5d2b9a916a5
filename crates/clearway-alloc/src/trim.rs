//! Asking for the cache to be released, and waiting for that.

use std::sync::Arc;
use std::time::{Duration, Instant};

use clearway_queue::{Activity, Call, Fence, Need, WaitKind};

use crate::observe::BLOCKED_AFTER;
use crate::reaper::Waiter;
use crate::wait::{Pauses, Waiting};
use crate::{Allocator, Class, Error, Pool, PoolLabel, Result};

/// A device counts as idle if a fresh fence passes within this. It allows for a slow event, as on a GPU
/// that is shared.
const IDLE_WITHIN: Duration = Duration::from_micros(if cfg!(loom) { 0 } else { 1000 });

/// A release that takes longer on a device that is known to be idle is waiting for a peer.
const SLOWEST_RELEASE: Duration = Duration::from_millis(if cfg!(loom) { u64::MAX } else { 250 });

/// What a trim had achieved when it returned.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Trimmed {
    /// What went back to the driver during the call.
    pub released_bytes: u64,
    /// What will go back once the work queued so far has ended, with no further request, unless it is reused first.
    pub pending_bytes: u64,
}

impl std::ops::Add for Trimmed {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            released_bytes: self.released_bytes + other.released_bytes,
            pending_bytes: self.pending_bytes + other.pending_bytes,
        }
    }
}

/// How long to wait for a trim.
#[derive(Debug, Clone, Copy)]
pub enum TrimWait {
    /// Until all is released or the deadline, if there is one, has passed.
    Until(Option<Instant>),
    /// Likewise, and beyond that for as long as the device is idle. It waits for no other device, and for no capture.
    OwnWork(Option<Instant>),
}

/// A release that has been asked for.
#[derive(Debug)]
#[must_use = "its fences are recorded when it is finished"]
pub struct Trim<'a> {
    allocator: &'a Arc<Allocator>,
    /// The counters when it began.
    released_bytes: u64,
    failures: u64,
    /// The latest batch that it waits for. What other threads hand to the reaper later is not its business.
    last_batch: u64,
    /// In deterministic mode, its pools. It has left their pending blocks alone.
    unfinished: Option<Option<PoolLabel>>,
}

impl<'a> Trim<'a> {
    /// Hands all that is cached, or waits for another stream, to the reaper: of the pools with one label, or of all.
    /// It makes no driver call.
    pub fn begin(allocator: &'a Arc<Allocator>, only: Option<PoolLabel>) -> Result<Self> {
        allocator.queues.driver.check()?;
        let (mut trim, is_eager) =
            (Self::of_what_is_pending(allocator), allocator.reuse.follows_the_device());
        let store = &mut *allocator.store.lock();
        let chosen = |pool: &Pool| only.is_none_or(|label| pool.label == label);
        store.schedule_release(&Class::BOTH, chosen);
        allocator.trim_pending(store, |entry| {
            chosen(&entry.pool) && !entry.pool.is_retained() && (entry.pool.releases_on_free() || is_eager)
        });
        if store.pending_release_bytes() > 0 {
            allocator.reaper.wake(allocator)?;
        }
        (trim.last_batch, trim.unfinished) = (store.pages.batches_made(), (!is_eager).then_some(only));
        Ok(trim)
    }

    fn of_what_is_pending(allocator: &'a Arc<Allocator>) -> Self {
        let (failures, pages) = (allocator.reaper.failures(), &allocator.store.lock().pages);
        let (released_bytes, last_batch) = (pages.released_bytes(), pages.batches_made());
        Self { allocator, released_bytes, failures, last_batch, unfinished: None }
    }

    /// Lets the reaper release what is pending before a capture stops it: on an idle device, and for up to
    /// `wait` on a busy one that is short of room.
    pub fn make_room(allocator: &'a Arc<Allocator>, wait: Duration, call: Call) -> Result<()> {
        let (trim, store) = (Self::of_what_is_pending(allocator), allocator.store.lock());
        let (pending, room) = (store.pending_release_bytes(), store.room());
        drop(store);
        if pending == 0 || allocator.queues.pass().is_none() {
            return Ok(());
        }
        let is_short = room.min(allocator.driver_room(&allocator.pool)?) < pending;
        let (_waiting, now) = (is_short.then(|| Waiting::begin(allocator, None)), Instant::now());
        trim.finish(
            if is_short { TrimWait::Until(Some(now + wait)) } else { TrimWait::OwnWork(Some(now)) },
            call,
        )
        .map(drop)
    }

    /// Waits for the releases that are pending, for as long as the device is idle. What is left stays pending.
    pub(crate) fn finish_while_idle(allocator: &'a Arc<Allocator>) {
        let wait = TrimWait::OwnWork(Some(Instant::now()));
        let _ = Self::of_what_is_pending(allocator).finish(wait, Call::here("free"));
    }

    /// Has the fences recorded, and **blocks** for the release as `wait` says.
    pub fn finish(mut self, wait: TrimWait, call: Call) -> Result<Trimmed> {
        let (allocator, driver) = (self.allocator, &self.allocator.queues.driver);
        let (TrimWait::Until(deadline) | TrimWait::OwnWork(deadline)) = wait;
        let left = || deadline.map(|end| end.saturating_duration_since(Instant::now()));
        let mut pauses = None;
        let mut pause = || {
            if clearway_driver::in_host_function() {
                return Err(Error::invalid(
                    "a closure that runs on a stream cannot wait for a trim".to_owned(),
                ));
            }
            let begin = || {
                Pauses::begin(
                    allocator,
                    if deadline.is_some() { Waiter::Optional } else { Waiter::Required },
                    Some(driver.begin_wait(WaitKind::Memory, call, left())),
                )
            };
            pauses.get_or_insert_with(begin).pause()
        };
        allocator.collect_if_timing_is_free()?;
        if let Some(only) = self.unfinished.filter(|_| left() != Some(Duration::ZERO)) {
            // Once all its pending blocks have ended, the same have in every run.
            let pending = Fence::after(allocator.pending.markers_of(&allocator.queues));
            while left() != Some(Duration::ZERO) && allocator.queues.pass().is_some() {
                if pending.poll(&allocator.queues, IDLE_WITHIN)? {
                    allocator.collect()?;
                    self.last_batch = Self::begin(allocator, only)?.last_batch;
                    break;
                }
                pause()?;
            }
        }
        let mut has_blocks = true;
        loop {
            // Blocks that have ended since the last round bring new fences.
            allocator.record_fences(Need::Required)?;
            let is_late = left() == Some(Duration::ZERO);
            let store = allocator.store.lock();
            allocator.reaper.check(self.failures)?;
            if has_blocks {
                self.last_batch = store.pages.batches_made();
            }
            has_blocks = store.trimmed_bytes > 0
                && (matches!(wait, TrimWait::Until(_))
                    || allocator.pending.has_trimmed_behind(&allocator.queues));
            let is_done = !has_blocks && !store.pages.has_unreleased(self.last_batch);
            let released_bytes = store.pages.released_bytes() - self.released_bytes;
            let trimmed = Trimmed { released_bytes, pending_bytes: store.pending_release_bytes() };
            drop(store);
            if is_done || self.gives_up(wait, is_late)? {
                return Ok(trimmed);
            }
            pause()?;
        }
    }

    fn gives_up(&self, wait: TrimWait, is_late: bool) -> Result<bool> {
        let queues = &self.allocator.queues;
        let is_idle =
            || queues.activity(Need::Required, IDLE_WITHIN).map(|activity| activity == Activity::Idle);
        let has_peers = || !self.allocator.store.lock().layout.peers.is_empty();
        Ok(match wait {
            TrimWait::Until(_) => is_late,
            TrimWait::OwnWork(_) if is_late => !is_idle()? || self.is_stuck(),
            TrimWait::OwnWork(_) => queues.pass().is_none() || self.is_stuck() && has_peers() && is_idle()?,
        })
    }

    /// Whether the driver is waiting for work that a fresh fence does not show: that of a stream which we have
    /// never seen, or that of a peer.
    fn is_stuck(&self) -> bool {
        let Allocator { queues, reaper, .. } = &**self.allocator;
        let limit = if queues.has_device_events { SLOWEST_RELEASE } else { BLOCKED_AFTER };
        [reaper.busy_since(), queues.waiting_since()]
            .into_iter()
            .flatten()
            .any(|since| since.elapsed() > limit)
    }
}

impl Allocator {
    /// Whether a fresh fence over the device passes at once. Never during a capture.
    pub fn is_idle(&self) -> Result<bool> {
        Ok(self.queues.activity(Need::Optional, IDLE_WITHIN)? == Activity::Idle)
    }
}
