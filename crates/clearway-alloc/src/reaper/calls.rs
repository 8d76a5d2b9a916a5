//! Driver calls of other crates that must follow queued work, and that nobody should have to wait for.

use std::sync::Arc;
use std::time::{Duration, Instant};

use clearway_driver::Device;
use clearway_queue::{Cover, Fence, Need};

use super::{Reaper, survive};
use crate::{Allocator, Result};

/// A call for the reaper to make.
pub struct BackgroundCall {
    /// What must pass first.
    pub after: Arc<Fence>,
    /// It can wait for the device, like a release.
    pub run: Call,
}

type Call = Box<dyn FnOnce(&dyn Device) -> clearway_driver::Result<()> + Send>;

impl std::fmt::Debug for BackgroundCall {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("BackgroundCall").field("after", &self.after).finish_non_exhaustive()
    }
}

impl Allocator {
    /// Has the reaper make a call. Without a thread it is never made, which is safe.
    pub fn call_in_background(self: &Arc<Self>, call: BackgroundCall) {
        let goal = call.after.goal();
        let mut state = self.reaper.state.lock();
        state.calls.push(call);
        let fences = state.calls.iter().rev().take(EARLIER_FENCES).map(|call| &call.after);
        let fences: Vec<_> = fences.filter(|fence| fence.goal() <= goal).cloned().collect();
        drop(state);
        let _ = self.reaper.wake(self);
        // A fence that is refused now is recorded with a later call's, or by a miss or a trim.
        let _ = match self.record(&fences, goal, Need::Required) {
            Ok(false) if goal == Cover::Device => self.record_fences(Need::Required),
            Ok(false) => self.record_fences(Need::Optional),
            other => other.map(drop),
        };
    }
}

/// A new call has the fences of so many earlier ones recorded too, where that was refused.
const EARLIER_FENCES: usize = 64;

impl Reaper {
    pub(crate) fn calls_waiting(&self) -> usize {
        let state = self.state.lock();
        state.calls.len() + state.calls_under_way
    }

    pub(crate) fn fences_of_calls(&self) -> Vec<Arc<Fence>> {
        self.state.lock().calls.iter().map(|call| call.after.clone()).collect()
    }

    /// Makes the calls whose time has come, and tells whether there were any. One that the driver refuses
    /// is given up, since a second try could destroy what it holds twice. So is one whose time cannot be
    /// told on the last try.
    pub(super) fn make_calls(&self, allocator: &Allocator, is_last_try: bool) -> Result<bool> {
        let (queues, driver) = (&allocator.queues, &allocator.queues.driver);
        let (mut did_any, mut outcome, mut at) = (false, Ok(()), 0);
        // Only this thread takes calls from the list.
        for fence in self.fences_of_calls() {
            let polled = driver.check().and_then(|()| fence.poll(queues, Duration::ZERO));
            let pass = match &polled {
                Ok(_) if fence.known_passed() && self.defers_frees(driver) => break,
                Ok(_) if fence.known_passed() => match queues.pass_to_release() {
                    None => break,
                    pass => pass,
                },
                Err(_) if is_last_try => None,
                _ => {
                    (outcome, at) = (outcome.and(polled.map(drop)), at + 1);
                    continue;
                }
            };
            let (start, mut state) = (Instant::now(), self.state.lock());
            (state.busy_since, state.calls_under_way) = (Some(start), 1);
            let call = state.calls.remove(at);
            drop(state);
            survive(|| {
                if let Err(error) = polled.and_then(|_| driver.call(call.run))
                    && error.is_refusal()
                {
                    clearway_queue::warn(format_args!(
                        "{error}. What that was to destroy stays until the process ends"
                    ));
                }
            });
            drop(pass);
            allocator.store.lock().pages.accounts.note_release(start);
            let mut state = self.state.lock();
            (state.busy_since, state.calls_under_way, did_any) = (None, 0, true);
        }
        Ok(outcome.map(|()| did_any)?)
    }
}
