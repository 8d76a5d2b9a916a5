//! The counted waits of the program's threads for memory that queued work still holds.

use std::sync::Arc;
use std::time::{Duration, Instant};

use clearway_queue::sync::Backoff;
use clearway_queue::{Call, Need, QueueId, Wait, WaitKind};

use crate::reaper::{Awaited, Waiter};
use crate::{Allocator, Bytes, Error, Result, policy};

/// How long a request waits for memory that another thread's capture holds up. That thread may itself be
/// waiting for this one, or for a lock of the caller's such as Python's.
pub(crate) const CAPTURE_WAIT: Duration = Duration::from_secs(5);

/// The sleeps of one thread that waits for the device or the reaper. The observer can end them.
pub(crate) struct Pauses<'a> {
    allocator: &'a Allocator,
    since: Instant,
    backoff: Backoff,
    /// `None` where the caller counts the wait itself.
    wait: Option<Wait<'a>>,
    _awaited: Awaited<'a>,
}

impl<'a> Pauses<'a> {
    pub(crate) fn begin(allocator: &'a Allocator, waiter: Waiter, wait: Option<Wait<'a>>) -> Self {
        // The observer hears of the wait before anyone can see it counted. It is asked again at once.
        allocator.reporter.wait(false);
        let _awaited = allocator.reaper.await_as(waiter);
        Self { allocator, since: Instant::now(), backoff: Backoff::new(), wait, _awaited }
    }

    pub(crate) fn pause(&mut self) -> Result<()> {
        let driver = &self.allocator.queues.driver;
        self.backoff.sleep();
        if !self.allocator.reporter.wait(false) {
            let (name, waited) = (&driver.name, self.since.elapsed());
            return Err(Error::system(format!(
                "the wait for memory on {name} was interrupted after {waited:.1?}"
            )));
        }
        driver.check()?;
        // The memory may be held by a collective that is past its timeout.
        self.wait.iter().for_each(Wait::poll_collectives);
        Ok(())
    }
}

impl Drop for Pauses<'_> {
    fn drop(&mut self) {
        self.allocator.reporter.wait(true);
    }
}

/// One allocation's wait for pending memory.
pub(crate) struct Waiting<'a> {
    pub allocator: &'a Arc<Allocator>,
    pub since: Instant,
    /// The reaper's count of failures at the start.
    failures: u64,
    pauses: Pauses<'a>,
}

impl<'a> Waiting<'a> {
    /// Without a `call`, the caller counts the wait itself.
    pub(crate) fn begin(allocator: &'a Arc<Allocator>, call: Option<Call>) -> Self {
        Self::begin_as(Waiter::Allocation, allocator, call)
    }

    fn begin_as(waiter: Waiter, allocator: &'a Arc<Allocator>, call: Option<Call>) -> Self {
        let (driver, timeout) = (&allocator.queues.driver, Some(allocator.config.oom_wait));
        let wait = call.map(|call| driver.begin_wait(WaitKind::Memory, call, timeout));
        let (failures, pauses) = (allocator.reaper.failures(), Pauses::begin(allocator, waiter, wait));
        allocator.store.lock().pages.accounts.waits += 1;
        Self { allocator, since: Instant::now(), failures, pauses }
    }

    /// Whether it is time to give up.
    pub(crate) fn is_over(&self) -> bool {
        let waited = self.since.elapsed();
        waited >= self.allocator.config.oom_wait
            || waited >= CAPTURE_WAIT && self.allocator.queues.pass().is_none()
    }

    /// Sleeps and polls once.
    pub(crate) fn poll(&mut self) -> Result<()> {
        self.allocator.record_fences(Need::Required)?;
        self.pauses.pause()?;
        self.allocator.collect()?;
        self.allocator.reaper.check(self.failures)
    }

    /// Goes on until the closed mappings and the pages marked for release are gone, or it is time to give up.
    pub(crate) fn until_unmapped(&mut self) -> Result<()> {
        while self.allocator.store.lock().has_unmapping_to_do() && !self.is_over() {
            self.poll()?;
        }
        Ok(())
    }
}

impl Allocator {
    /// **Blocks** while earlier copies hold too much of this pinned memory: those of `queue`, or those of all
    /// streams. The host would go on pinning until it had no memory left.
    pub fn wait_for_copies(self: &Arc<Self>, queue: QueueId, call: Call) -> Result<()> {
        let excess = || {
            let behind = self.pending.bytes_behind(queue);
            behind.into_iter().zip(policy::MOST_STAGED_BYTES).find(|(bytes, most)| bytes >= most)
        };
        let mut waiting = None;
        while excess().is_some() {
            self.collect()?;
            let Some((bytes, _)) = excess() else { break };
            // Nothing can be polled until the capture ends.
            if self.queues.driver.gate.is_closed_by_this_thread() {
                break;
            }
            let waiting =
                waiting.get_or_insert_with(|| Waiting::begin_as(Waiter::Optional, self, Some(call)));
            if waiting.since.elapsed() >= self.config.oom_wait {
                let what = format!(
                    "the work before {} of earlier uploads to {}",
                    Bytes(bytes),
                    self.queues.driver.name
                );
                return Err(clearway_queue::Error::Timeout { what, timeout: self.config.oom_wait }.into());
            }
            waiting.poll()?;
        }
        Ok(())
    }
}
