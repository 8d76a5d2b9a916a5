//! A cache miss: carries out each planned step with no lock held, and commits the result.

use std::sync::Arc;
use std::time::{Duration, Instant};

use clearway_driver::ErrorKind;

use super::plan::{Attempt, Step};
use super::shard::Placed;
use super::shortage::Shortage;
use super::store::{Handle, Shown};
use super::trim::Ticket;
use super::{Backing, Kind, Memory, Notice, Patience, PoolCore, Request, Shard};
use crate::check::{Call, Wait, WaitKind};
use crate::history::Action;
use crate::order::{Closed, Fence, Owner};
use crate::sync::Backoff;
use crate::{Error, OutOfMemory, Result};

/// How long a request waits for memory that another thread's capture holds up. That thread may itself be
/// waiting for this one, or for a lock of the caller's such as Python's.
const CAPTURE_WAIT: Duration = Duration::from_secs(5);

/// How a step that calls the driver ended, if not in an error.
pub(super) enum Outcome {
    /// The heap now has the memory. The block is placed unless another pass is needed.
    Supplied(Option<Placed>),
    /// The driver ran out, and can give at most this much.
    Refused(u64),
}

/// One allocation's wait for pending memory. While one exists, the reaper does not hold out for an idle
/// device, but only for one that is making progress.
struct Waiting<'a> {
    memory: &'a Memory,
    since: Instant,
    backoff: Backoff,
    /// The reaper's count of failures at the start.
    failures: u64,
    /// `None` where the caller counts the wait itself.
    wait: Option<Wait<'a>>,
}

impl<'a> Waiting<'a> {
    fn begin(memory: &'a Memory, call: Option<Call>) -> Self {
        let (driver, timeout) = (&memory.timeline.driver, Some(memory.config.oom_wait));
        let wait = call.map(|call| Wait::begin(driver, WaitKind::Memory, call, timeout));
        let mut store = memory.store.lock();
        store.accounts.waits += 1;
        store.reaper.waiters += 1;
        memory.changed.notify_all();
        Self {
            memory,
            since: Instant::now(),
            backoff: Backoff::new(),
            failures: store.reaper.failures.0,
            wait,
        }
    }

    /// Sleeps and polls once. In deterministic mode it goes on until nothing is pending or the deadline
    /// has passed, and returns whether nothing is.
    fn pause(&mut self) -> Result<bool> {
        let memory = self.memory;
        loop {
            self.backoff.sleep();
            memory.timeline.driver.check()?;
            // The memory may be held by a collective that is past its timeout.
            let behind = memory.timeline.driver.trails.of_device();
            behind.poll_libraries();
            self.wait.as_ref().inspect(|wait| wait.stand_behind(&behind));
            memory.collect()?;
            if let (count, Some(error)) = &memory.store.lock().reaper.failures
                && *count != self.failures
            {
                return Err(error.clone());
            }
            if !memory.config.deterministic
                || self.since.elapsed() >= memory.config.oom_wait
                || memory.timeline.driver.gate.is_closed()
            {
                return Ok(false);
            }
            let (fences, releasing) = {
                let store = memory.store.lock();
                (store.open_fences(|_| true), store.releasable_bytes() > 0 || store.reaper.tidying)
            };
            if memory.poll(&fences)? && !releasing && memory.deferred.lock().is_empty() {
                return Ok(true);
            }
        }
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.memory.store.lock().reaper.waiters -= 1;
    }
}

impl Memory {
    /// Lets the reaper release what is pending before a capture stops it: on an idle device, and for up to
    /// `patience` on a busy one that is short of room.
    pub(crate) fn make_room(self: &Arc<Self>, patience: Duration, call: Call) -> Result<()> {
        let (pending, room, ticket) = {
            let store = self.store.lock();
            (store.pending_release_bytes(), store.room(), Ticket::new(&store, None))
        };
        if pending == 0 || self.timeline.driver.gate.is_closed() {
            return Ok(());
        }
        let is_short = room.min(self.driver_room(&self.pool)?) < pending;
        let _waiting = is_short.then(|| Waiting::begin(self, None));
        let now = Instant::now();
        let patience =
            if is_short { Patience::Until(Some(now + patience)) } else { Patience::WhileIdle(Some(now)) };
        self.finish_trim(&ticket, patience, call).map(drop)
    }

    /// Closes the gate for one miss if its stream is in a capture that nobody told us of.
    fn notice_capture(&self, shard: &Shard, request: Request) -> Option<Closed> {
        let lane = shard
            .lock()
            .lane
            .clone()
            .filter(|lane| request.kind == Kind::Raw && lane.owner != Owner::Device)?;
        let handle = lane.handle().ok()?;
        // SAFETY: the caller holds the stream open.
        lane.driver.call(|device| unsafe { device.capture_id(handle) }).ok()??;
        lane.driver.gate.close(CAPTURE_WAIT)
    }

    /// Polls each fence, and returns whether all have passed.
    pub(super) fn poll(&self, fences: &[Arc<Fence>]) -> Result<bool> {
        let peers = self.store.lock().peers.clone();
        fences.iter().try_fold(true, |all, fence| Ok(fence.poll(&self.timeline, &peers)? && all))
    }

    #[track_caller]
    pub(super) fn supply(self: &Arc<Self>, shard: &Arc<Shard>, request: Request) -> Result<Placed> {
        self.timeline.driver.check()?;
        let _capture = self.notice_capture(shard, request);
        self.hooks.reclaim(false);
        self.collect_if_timing_is_free()?;
        while self.config.deterministic && self.reclaim_oldest(shard, request.class)? {
            if let Some(placed) = self.place(shard, request) {
                return Ok(placed);
            }
        }
        let pool = self.store.lock().tenants[shard.index].pool.clone();
        let mut attempt = Attempt { is_optional: crate::tune::is_searching(), ..Attempt::default() };
        let mut waiting: Option<Waiting<'_>> = None;
        let mut second_chances = 2;
        // Other threads' library calls can take their workspaces back, so a request clears them only so often.
        let mut clearings = 0..4;
        let mut clear_workspaces =
            || !clearings.is_empty() && self.clear_workspaces() > 0 && clearings.next().is_some();
        loop {
            let outcome = match self.plan(shard, request, &mut attempt) {
                Step::Done(placed) => return Ok(placed),
                Step::Poll(fences) => {
                    self.poll(&fences)?;
                    continue;
                }
                Step::AskDriver => Outcome::Refused(u64::MAX),
                Step::ReserveAddresses(bytes) => self.reserve_addresses(shard, request, bytes)?,
                Step::Map(order) => self.map(shard, request, order)?,
                Step::AllocateSegment(bytes) => self.allocate_segment(&pool, shard, request, bytes)?,
                Step::Short(_)
                    if !attempt.is_optional && (self.hooks.reclaim(true) || clear_workspaces()) =>
                {
                    (attempt.could_fit, attempt.driver_room, attempt.looked) = (None, None, false);
                    continue;
                }
                Step::Short(shortage) => {
                    let waited = waiting.as_ref().map(|waiting| waiting.since.elapsed()).unwrap_or_default();
                    let free = self.driver_room(&pool)?;
                    let gained =
                        attempt.driver_room.is_some_and(|room| free >= room.saturating_add(self.granule));
                    let is_held_up = waited >= CAPTURE_WAIT && self.timeline.driver.gate.is_closed();
                    if shortage.worth_waiting && waited < self.config.oom_wait && !is_held_up {
                        let call = Some(Call::here("an allocation"));
                        attempt.drained =
                            waiting.get_or_insert_with(|| Waiting::begin(self, call)).pause()?;
                    } else if gained && second_chances > 0 {
                        // Another thread's attempt, or a release, held this memory a moment ago.
                        (second_chances, attempt.could_fit) = (second_chances - 1, None);
                    } else {
                        return Err(self.out_of_memory(shard, request, shortage, waited)?);
                    }
                    (attempt.driver_room, attempt.looked) = (Some(self.driver_room(&pool)?), false);
                    continue;
                }
            };
            match outcome {
                Outcome::Supplied(Some(placed)) => return Ok(placed),
                Outcome::Supplied(None) => {}
                Outcome::Refused(most) => {
                    attempt.driver_room = Some(self.driver_room(&pool)?.min(most));
                    attempt.looked &= most == u64::MAX;
                    // A source may or may not draw on the device. With room there, no other pool can help it.
                    attempt.is_source_short = matches!(pool.backing, Backing::Custom(_))
                        && self.driver_room(&self.pool)? >= request.bytes + self.granule;
                }
            }
        }
    }

    pub(super) fn notice(&self, action: Action, address: u64, bytes: u64, shard: &Shard) -> Notice {
        let local = shard.lock();
        Notice { device: shard.device, action, address, bytes, stream: local.stream(), pool: local.pool }
    }

    /// What the driver has free for a pool, beyond what it is to keep.
    fn driver_room(&self, pool: &PoolCore) -> Result<u64> {
        if !pool.backing.is_device_memory() {
            return Ok(u64::MAX);
        }
        Ok(self
            .timeline
            .driver
            .call(|device| device.memory_info())?
            .free_bytes
            .saturating_sub(self.config.keep_free))
    }

    fn out_of_memory(
        &self,
        shard: &Shard,
        request: Request,
        shortage: Shortage,
        waited: Duration,
    ) -> Result<Error> {
        let driver = &self.timeline.driver;
        let info = driver.call(|device| device.memory_info())?;
        let mut store = self.store.lock();
        // A trial that does not fit is no incident.
        if !crate::tune::is_searching() {
            store.accounts.out_of_memory_errors += 1;
            let notice = self.notice(Action::OutOfMemory, info.free_bytes, request.requested, shard);
            store.watch.record(notice, request.label);
        }
        let source = match store.tenants[shard.index].pool.backing {
            Backing::Pinned => Some("the host has no more memory to pin"),
            Backing::Custom(_) => Some("the pool's source has no more memory"),
            Backing::Pages | Backing::Segments => None,
        };
        Ok(Error::OutOfMemory(Box::new(OutOfMemory {
            device: driver.name.clone(),
            requested_bytes: request.requested,
            free_bytes: info.free_bytes,
            total_bytes: info.total_bytes,
            allocated_bytes: shortage.allocated_bytes,
            cached_bytes: shortage.cached_bytes,
            largest_piece_bytes: shortage.largest_piece_bytes,
            pending_bytes: shortage.pending_bytes,
            limit_bytes: shortage.limit,
            waited,
            kept_free_bytes: self.config.keep_free,
            in_capture: driver.gate.is_closed(),
            source,
        })))
    }

    fn reserve_addresses(&self, shard: &Shard, request: Request, bytes: u64) -> Result<Outcome> {
        // The last granule stays unused, so that no block or driver call spans two reservations.
        let start = self.timeline.driver.call(|device| device.reserve_addresses(bytes + self.granule))?;
        let mut store = self.store.lock();
        let space = store.tenants[shard.index].spaces[request.class as usize];
        store.table.add_addresses(space, start..start + bytes);
        store.reservations.push(start..start + bytes + self.granule);
        Ok(Outcome::Supplied(None))
    }

    fn allocate_segment(
        &self,
        pool: &PoolCore,
        shard: &Arc<Shard>,
        request: Request,
        bytes: u64,
    ) -> Result<Outcome> {
        let driver = &self.timeline.driver;
        let made = driver.try_call(|device| match (&pool.backing, pool.backing.source()) {
            (_, Some(source)) => crate::pool::allocate_from(&*source.0, bytes),
            (Backing::Pinned, _) => device.allocate_pinned(bytes),
            _ => device.allocate(bytes),
        });
        if let Ok(address) = made {
            self.hooks.range(&self.notice(Action::SegmentAlloc, address, bytes, shard));
        }
        let store = &mut *self.store.lock();
        store.promised_bytes -= bytes;
        match made {
            Ok(address) => {
                let mut local = shard.lock();
                let shown = Shown { address, stream: local.stream() };
                let page = store.add_page(Handle::Segment(address), bytes, shard.index, request.class, shown);
                self.add_segment(store, shard, &mut local, request.class, page);
                Ok(Outcome::Supplied(store.place(&mut local, request)))
            }
            Err(error) if error.kind == ErrorKind::OutOfMemory => {
                // Ask next for the least that will do, and after that for nothing.
                let granule = self.granule_of(pool);
                Ok(Outcome::Refused(request.bytes.next_multiple_of(granule).min(bytes - granule)))
            }
            Err(error) => Err(driver.error(error)),
        }
    }
}
