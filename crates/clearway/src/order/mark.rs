//! A point in queued work.

use std::sync::Arc;
use std::time::{Duration, Instant};

use clearway_driver::RawEvent;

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
}

impl Mark {
    pub(super) fn new(event: PooledEvent, lane: LaneId, ticket: u64, behind: Behind) -> Self {
        Self(Arc::new(Recorded { event, lane, ticket, passed: AtomicBool::new(false), behind }))
    }

    /// A mark after all work so far on every stream of the device.
    pub(super) fn over_device(driver: &Arc<Driver>) -> Result<Self> {
        let (event, behind) = (driver.event(false)?, driver.trails.of_device());
        // SAFETY: the event is this device's, and is ours until it is dropped.
        driver.call(|device| unsafe { device.record_device_event(event.raw) })?;
        Ok(Self::new(event, LaneId::NONE, 0, behind))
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
    /// After a panic in a closure the device's other work may still run, and nobody can tell when it ends.
    pub(crate) fn is_over(&self) -> Result<bool> {
        match self.poll() {
            Err(error @ Error::DeviceFailed(_)) => Ok(error.has_stopped_the_device()),
            other => other,
        }
    }

    /// Blocks until the work has ended. `what` names it in the error for a timeout.
    pub(crate) fn wait(&self, timeout: Option<Duration>, what: &str) -> Result<()> {
        self.wait_since(Instant::now(), timeout, what)
    }

    /// Like [`Self::wait`], with a timeout that has run since `start`.
    pub(crate) fn wait_since(&self, start: Instant, timeout: Option<Duration>, what: &str) -> Result<()> {
        let passed = loop {
            let left = timeout.map(|timeout| timeout.saturating_sub(start.elapsed()));
            let slice = Duration::from_millis(5);
            let slice = if self.behind().is_empty() {
                left
            } else {
                Some(left.map_or(slice, |left| left.min(slice)))
            };
            // SAFETY: the event lives as long as `self`.
            let passed =
                self.remember(self.driver().call(|device| unsafe { device.wait_event(self.raw(), slice) })?);
            if passed {
                self.behind().retire()
            } else {
                self.behind().poll_libraries()
            }
            if let Some(error) = self.behind().failure() {
                self.driver().trails.forgive(self.lane(), self.behind());
                return Err(error);
            }
            if passed || slice == left {
                break passed;
            }
        };
        match timeout {
            Some(timeout) if !passed => {
                Err(Error::Timeout { what: format!("{what} on {}", self.driver().name), timeout })
            }
            _ => Ok(()),
        }
    }
}
