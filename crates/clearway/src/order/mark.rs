//! A point in queued work.

use std::sync::Arc;
use std::time::Duration;

use clearway_driver::RawEvent;
use clearway_order::Stamp;

use super::driver::PooledEvent;
use super::{Driver, LaneId};
use crate::check::Behind;
use crate::sync::{AtomicBool, Ordering};
use crate::{Error, Result};

/// An event that was recorded once, and is never recorded again while anyone holds it.
#[derive(Debug, Clone)]
pub(crate) struct Mark(Arc<Recorded>);

#[derive(Debug)]
struct Recorded {
    event: PooledEvent,
    lane: LaneId,
    ticket: u64,
    passed: AtomicBool,
    behind: Behind,
    /// What the checker knows that it follows.
    stamp: Option<Stamp>,
    /// Whether it has a stamp that the program has not seen pass. Loom need not explore this.
    is_news: std::sync::atomic::AtomicBool,
}

impl Mark {
    pub(super) fn new(
        event: PooledEvent,
        lane: LaneId,
        ticket: u64,
        behind: Behind,
        stamp: Option<Stamp>,
    ) -> Self {
        let is_news = stamp.is_some().into();
        Self(Arc::new(Recorded {
            event,
            lane,
            ticket,
            passed: AtomicBool::new(false),
            behind,
            stamp,
            is_news,
        }))
    }

    /// A mark after all work so far on every stream of the device.
    pub(super) fn over_device(driver: &Arc<Driver>) -> Result<Self> {
        let (event, stamp) = (driver.event(false)?, driver.stamp());
        // SAFETY: the event is this device's, and is ours until it is dropped.
        driver.call(|device| unsafe { device.record_device_event(event.raw) })?;
        Ok(Self::new(event, LaneId::NONE, 0, Behind::default(), stamp))
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn lane(&self) -> LaneId {
        self.0.lane
    }

    /// Of two marks on one lane, the one with the higher ticket follows the work of both.
    pub(crate) fn ticket(&self) -> u64 {
        self.0.ticket
    }

    pub(crate) fn raw(&self) -> RawEvent {
        self.0.event.raw
    }

    pub(crate) fn driver(&self) -> &Arc<Driver> {
        &self.0.event.driver
    }

    pub(crate) fn behind(&self) -> &Behind {
        &self.0.behind
    }

    pub(super) fn stamp(&self) -> Option<&Stamp> {
        self.0.stamp.as_ref()
    }

    pub(crate) fn is_timed(&self) -> bool {
        self.0.event.timing
    }

    /// Whether an earlier poll saw the work end. It makes no driver call.
    #[inline]
    pub(crate) fn known_passed(&self) -> bool {
        self.0.passed.load(Ordering::Acquire)
    }

    fn remember(&self, passed: bool) -> bool {
        if passed {
            // The checker hears first: whoever sees the flag may give the memory out again.
            self.driver().note_end(self.stamp());
            self.0.passed.store(true, Ordering::Release);
        }
        passed
    }

    /// Whether the work has ended.
    pub(crate) fn poll(&self) -> Result<bool> {
        if self.known_passed() {
            return Ok(true);
        }
        // SAFETY: the event lives as long as `self`.
        Ok(self.remember(self.driver().call(|device| unsafe { device.query_event(self.raw()) })?))
    }

    /// Whether the work can no longer touch memory: it has ended, or the driver has stopped its device.
    pub(crate) fn is_over(&self) -> Result<bool> {
        match self.poll() {
            Err(error) if error.has_stopped_the_device() => Ok(true),
            // After a panic in a closure the device's other work goes on. Its end is not remembered as a success.
            Err(Error::DeviceFailed(_)) => {
                // SAFETY: the event lives as long as `self`.
                let query = || self.driver().call(|device| unsafe { device.query_event(self.raw()) });
                clearway_driver::despite_panics(query).or_else(|error| Ok(error.has_stopped_the_device()))
            }
            other => other,
        }
    }

    /// Blocks until the work has ended (`true`) or the time is up. A [`Wait`](crate::check::Wait) calls it.
    pub(crate) fn block(&self, timeout: Option<Duration>) -> Result<bool> {
        // SAFETY: the event lives as long as `self`.
        Ok(self.remember(self.driver().call(|device| unsafe { device.wait_event(self.raw(), timeout) })?))
    }

    /// Tells the checker that the program has seen the work end, so that all later work follows it.
    pub(crate) fn observe(&self) {
        if self.0.is_news.load(Ordering::Acquire) {
            self.driver().observe(self.stamp());
            self.0.is_news.store(false, Ordering::Release);
        }
    }

    /// Whether waiting for it would change nothing. Work that only the runtime has seen end is still waited
    /// for while the checker is on, so that its verdicts do not depend on timing. So is a failed collective,
    /// by whoever uses its result.
    #[inline]
    pub(crate) fn is_settled(&self, uses_result: bool) -> bool {
        self.known_passed()
            && !self.0.is_news.load(Ordering::Acquire)
            && (!uses_result || self.behind().is_spent())
    }
}
