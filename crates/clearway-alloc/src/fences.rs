//! Records the fences that the reaper and waiting allocations depend on.
//!
//! Only the program's own calls come here: see [`Queues`](clearway_queue::Queues).

use std::sync::Arc;
use std::time::Duration;

use clearway_queue::{Activity, Cover, Fence, GRACE, Need};

use crate::pages::Batch;
use crate::{Allocator, Result, Trim};

impl Allocator {
    /// Records them as far as `need` justifies. What a capture prevents is done when that ends.
    pub(crate) fn record_fences(self: &Arc<Self>, need: Need) -> Result<()> {
        // The capture may have ended just now. Otherwise it is one whose end we will not hear of.
        if !self.try_recording(need)?
            && let Some(need) = self.put_off_recording(need)
        {
            self.try_recording(need)?;
        }
        Ok(())
    }

    /// Returns whether no capture stood in the way.
    fn try_recording(&self, need: Need) -> Result<bool> {
        let (are_users_marked, is_awaited) = (self.mark_users(need), self.reaper.is_awaited());
        if !is_awaited && !self.has_work_for_the_reaper() {
            return Ok(are_users_marked);
        }
        // Beside captures that we cannot see, a cache is freed no sooner than PyTorch's allocator would free it.
        let spares_cache = need == Need::Optional && self.queues.expects_unseen_captures();
        let spares_graphs = need == Need::Optional && self.queues.driver.info().free_blocks_launches;
        let store = self.store.lock();
        let [mut known, mut whole] = [true, false].map(|is_plain| {
            store.pages.open_fences(|batch| {
                let is_wanted = batch.parking.is_to_release || is_awaited;
                let is_spared = spares_cache && batch.pool.caches() || spares_graphs && batch.is_of_a_graph();
                batch.is_plain == is_plain && is_wanted && !is_spared
            })
        });
        if store.trimmed_bytes > 0 {
            whole.extend(store.caches.iter().filter_map(|entry| Some(entry.last_trim.as_ref()?.0.clone())));
        }
        whole.extend(store.pages.mappings().closed().iter().map(|(fence, _)| fence.clone()));
        drop(store);
        whole.extend(self.reaper.fences_of_calls());
        known.extend(whole.extract_if(.., |fence| fence.goal() < Cover::Device));
        if need == Need::Required && self.queues.has_device_events {
            whole.append(&mut known);
        }
        Ok(are_users_marked
            & self.queues.record(&known, Cover::KnownStreams, need)?
            & self.record(&whole, Cover::Device, need)?)
    }

    /// Whether to make a free that PyTorch's allocator would not make. On a busy device of NVIDIA's, that would stall
    /// every launch of the program's until the device has drained.
    pub(crate) fn may_free_unasked(&self) -> bool {
        !self.queues.driver.info().free_blocks_launches
            || matches!(self.queues.activity(Need::Optional, GRACE), Ok(Activity::Idle))
    }

    /// Where a free stalls launches, a dropped graph's memory goes back only now, while the device is idle.
    /// The caller waits for that, or its next launch would make the device busy first.
    pub(crate) fn free_graphs_if_idle(self: &Arc<Self>, may_look: impl FnOnce() -> bool) {
        let is_spared = |batch: &Batch| batch.is_of_a_graph() && batch.parking.is_to_release;
        let has_any = || !self.store.lock().pages.open_fences(is_spared).is_empty();
        if self.queues.driver.info().free_blocks_launches
            && has_any()
            && may_look()
            && self.may_free_unasked()
        {
            Trim::finish_while_idle(self);
        }
    }

    /// Records fences, and notes it if one has to go without its wait for the device.
    pub(crate) fn record(&self, fences: &[Arc<Fence>], cover: Cover, need: Need) -> Result<bool> {
        let is_done = self.queues.record(fences, cover, need)?;
        if is_done && need == Need::Required && fences.iter().any(|fence| fence.lacks(cover)) {
            self.reaper.owe_a_wait();
        }
        Ok(is_done)
    }

    /// Leaves the recording to the end of the open captures. If we know of none, it gives the need back.
    fn put_off_recording(self: &Arc<Self>, need: Need) -> Option<Need> {
        let allocator = Arc::downgrade(self);
        let resume = move || {
            let Some(allocator) = allocator.upgrade() else { return };
            // Nobody is there to hear of an error, and a later miss or trim tries again.
            let _ = allocator.reaper.take_put_off().map(|need| allocator.record_fences(need));
        };
        let is_seen_to = !self.reaper.put_off(need) || self.queues.driver.gate.after_captures(resume);
        if is_seen_to { None } else { self.reaper.take_put_off() }
    }

    /// Polls each fence, and returns whether all that they cover has ended.
    pub(crate) fn poll(&self, fences: &[Arc<Fence>], grace: Duration) -> Result<bool> {
        fences.iter().try_fold(true, |all, fence| {
            Ok(fence.poll(&self.queues, if all { grace } else { Duration::ZERO })? && all)
        })
    }

    /// Likewise, for a caller who could use the memory behind them, and can do without.
    pub(crate) fn record_and_poll(&self, fences: &[Arc<Fence>]) -> Result<bool> {
        let is_fresh = fences.iter().any(|fence| fence.lacks(Cover::Device));
        self.queues.record(fences, Cover::Device, Need::Optional)?;
        self.poll(fences, if is_fresh { GRACE } else { Duration::ZERO })
    }
}
