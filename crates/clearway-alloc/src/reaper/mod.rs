//! The thread that makes a device's blocking calls: frees, unmaps, and other crates' background calls.
//!
//! Each follows a fence. The device need not be idle, since one in use never is. The reaper only polls fences: the
//! call that asked for the work has recorded them.

mod calls;
mod release;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

pub use calls::BackgroundCall;
use clearway_queue::sync::{self, Backoff, Condvar, Mutex, Rank};
use clearway_queue::{Driver, Need};

use crate::{Allocator, Error, Result};

/// How often in a row the driver may refuse a step before the reaper gives up.
const MOST_REFUSALS: u32 = 3;

/// With no progress for so long, the reaper looks less often.
const DOZE_AFTER: Duration = Duration::from_secs(1);
const DOZE: Duration = Duration::from_millis(20);

#[derive(Debug)]
pub(crate) struct Reaper {
    state: Mutex<State>,
    news: Condvar,
    /// Whether a call went without its wait for the device, for lack of room. Loom need not explore this.
    owes_a_wait: AtomicBool,
}

#[derive(Debug, Default)]
struct State {
    is_started: bool,
    /// Whether there may be work that it has not seen.
    has_news: bool,
    /// Whether the device's last handle is gone.
    is_closing: bool,
    /// Set while fences wait for a capture to end before they are recorded.
    put_off: Option<Need>,
    /// How many calls wait for it, of each [`Waiter`].
    waiters: [u32; 3],
    /// While it is in the driver, when that last returned or was entered.
    busy_since: Option<Instant>,
    /// How often it has given up, and the latest reason.
    failures: (u64, Option<Error>),
    calls: Vec<BackgroundCall>,
    /// Those that it has taken from the list, and not done yet.
    calls_under_way: usize,
    /// When a miss last looked whether the device was idle.
    last_look: Option<Instant>,
}

/// Who waits for the reaper. While anyone does, it works even with background calls off.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Waiter {
    Allocation,
    /// One who can do without a release, such as a trim with a deadline.
    Optional,
    /// One who cannot, such as a flush with none.
    Required,
}

/// Counts a waiter until it is dropped.
#[derive(Debug)]
pub(crate) struct Awaited<'a>(&'a Reaper, Waiter);

impl Drop for Awaited<'_> {
    fn drop(&mut self) {
        self.0.state.lock().waiters[self.1 as usize] -= 1;
    }
}

/// Runs work that drops values of the user's. The panic hook reports a destructor that panics.
fn survive(work: impl FnOnce()) {
    let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
}

impl Reaper {
    pub(crate) fn new() -> Self {
        Self {
            state: Mutex::new(Rank::Leaf, State::default()),
            news: Condvar::default(),
            owes_a_wait: false.into(),
        }
    }

    /// Has it look for work, and starts it the first time.
    pub(crate) fn wake(&self, allocator: &Arc<Allocator>) -> Result<()> {
        let mut state = self.state.lock();
        if !state.is_started {
            let (name, allocator) = (&allocator.queues.driver.name, allocator.clone());
            sync::spawn(format!("reaper {name}"), move || allocator.reaper.run(&allocator)).map_err(
                |error| {
                    Error::system(format!("{name} cannot start the thread that releases memory: {error}"))
                },
            )?;
        }
        (state.is_started, state.has_news) = (true, true);
        self.news.notify_all();
        Ok(())
    }

    /// Has it end once it is out of work. It is started only if it `has_work`.
    pub(crate) fn close(&self, allocator: &Arc<Allocator>, has_work: bool) {
        let mut state = self.state.lock();
        state.is_closing = true;
        if state.is_started || has_work {
            drop(state);
            // Without a thread the memory stays with the process, which is safe.
            let _ = self.wake(allocator);
        }
    }

    pub(crate) fn await_as(&self, waiter: Waiter) -> Awaited<'_> {
        self.state.lock().waiters[waiter as usize] += 1;
        self.news.notify_all();
        Awaited(self, waiter)
    }

    /// Whether an allocation waits for memory.
    pub(crate) fn is_awaited(&self) -> bool {
        self.state.lock().waiters[Waiter::Allocation as usize] > 0
    }

    /// Whether frees are to be put off. One would block launches until the pending collectives end, and the peers of
    /// those may need one more launch from here. That risk is taken only for a caller who cannot do without.
    fn defers_frees(&self, driver: &Driver) -> bool {
        let waiters = self.state.lock().waiters;
        waiters[Waiter::Allocation as usize] + waiters[Waiter::Required as usize] == 0
            && driver.info().free_blocks_launches
            && driver.observer().has_pending_collective()
    }

    /// Whether a miss may look for an idle device now. On a busy one, each look costs an event and a short spin.
    pub(crate) fn take_turn_to_look(&self) -> bool {
        let last_look = &mut self.state.lock().last_look;
        let is_due = last_look.is_none_or(|last| last.elapsed() >= crate::policy::BETWEEN_IDLE_LOOKS);
        is_due.then(|| *last_look = Some(Instant::now())).is_some()
    }

    pub(crate) fn busy_since(&self) -> Option<Instant> {
        self.state.lock().busy_since
    }

    /// How often it has given up.
    pub(crate) fn failures(&self) -> u64 {
        self.state.lock().failures.0
    }

    /// Fails if it has given up since its count of [failures](Self::failures) was `seen`.
    pub(crate) fn check(&self, seen: u64) -> Result<()> {
        match &self.state.lock().failures {
            (count, Some(error)) if *count != seen => Err(error.clone()),
            _ => Ok(()),
        }
    }

    pub(crate) fn owe_a_wait(&self) {
        self.owes_a_wait.store(true, Ordering::Relaxed);
    }

    /// Notes that fences are to be recorded after a capture, and returns whether that is news.
    pub(crate) fn put_off(&self, need: Need) -> bool {
        let put_off = &mut self.state.lock().put_off;
        put_off.replace(put_off.map_or(need, |earlier| earlier.max(need))).is_none()
    }

    pub(crate) fn take_put_off(&self) -> Option<Need> {
        self.state.lock().put_off.take()
    }

    fn run(&self, allocator: &Arc<Allocator>) {
        let (mut backoff, mut refusals, mut last_progress) = (Backoff::new(), 0, Instant::now());
        let mut has_work = false;
        loop {
            let mut state = self.state.lock();
            let may_work = |state: &State| allocator.config.background || state.waiters != [0; 3];
            while !(state.is_closing || (has_work || state.has_news) && may_work(&state)) {
                state = self.news.wait(state);
                (backoff, last_progress) = (Backoff::new(), Instant::now());
            }
            if !cfg!(loom)
                && state.waiters == [0; 3]
                && !state.has_news
                && last_progress.elapsed() > DOZE_AFTER
            {
                state = self.news.wait_timeout(state, DOZE);
            }
            state.has_news = false;
            let is_closing = state.is_closing;
            drop(state);
            has_work = allocator.has_work_for_the_reaper();
            if !has_work {
                if is_closing && self.finish(allocator) {
                    return;
                }
                continue;
            }
            let is_last_try = refusals + 1 == MOST_REFUSALS;
            let outcome = self.work(allocator, is_closing, is_last_try);
            refusals = if outcome.is_ok() || is_last_try { 0 } else { refusals + 1 };
            match outcome {
                Ok(true) => (backoff, last_progress) = (Backoff::new(), Instant::now()),
                Err(error) if is_last_try => self.give_up(allocator, error),
                Ok(false) | Err(_) => backoff.sleep(),
            }
        }
    }

    /// Returns whether the thread may end. A library's state can outlive the device, and leave a background call when it goes.
    fn finish(&self, allocator: &Allocator) -> bool {
        allocator.free_unused_addresses();
        let mut state = self.state.lock();
        state.is_started = state.has_news;
        !state.is_started
    }

    /// Does what is due, and returns whether anything was.
    fn work(&self, allocator: &Arc<Allocator>, is_closing: bool, is_last_try: bool) -> Result<bool> {
        let queues = &allocator.queues;
        let can_make_up = self.owes_a_wait.load(Ordering::Relaxed)
            && queues.has_room_for_a_wait()
            && !queues.expects_unseen_captures()
            && self.owes_a_wait.swap(false, Ordering::Relaxed);
        if can_make_up || is_closing {
            // There may be no later call of the program's to record what the last one could not.
            let _ = allocator.record_fences(Need::Required);
        }
        // ROCm refuses to poll an event whose stream has since begun to capture.
        if queues.pass_to_release().is_none() {
            return Ok(false);
        }
        let made_calls = self.make_calls(allocator, is_last_try)?;
        if allocator.store.lock().trimmed_bytes > 0 {
            allocator.collect_trimmed()?;
        }
        queues.driver.check()?;
        Ok(release::release_what_is_due(allocator)? || made_calls)
    }

    /// Leaves the memory cached, and tells those who wait why.
    fn give_up(&self, allocator: &Allocator, error: Error) {
        let store = &mut *allocator.store.lock();
        store.pages.set_to_release(false, |_, _| true);
        store.pages.abandon_closed_mappings();
        allocator.pending.untrim();
        store.trimmed_bytes = 0;
        let failures = &mut self.state.lock().failures;
        *failures = (failures.0 + 1, Some(error));
    }
}

impl Allocator {
    pub(crate) fn has_work_for_the_reaper(&self) -> bool {
        let store = self.store.lock();
        store.has_unmapping_to_do() || store.trimmed_bytes > 0 || self.reaper.calls_waiting() > 0
    }
}
