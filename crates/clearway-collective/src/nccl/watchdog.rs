//! The thread that keeps a communicator's deadlines, and makes its blocking calls.
//!
//! It sleeps while nothing is queued. An abort or a destroy can hang, so each communicator has its own.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError, mpsc};
use std::time::{Duration, Instant};

use clearway::check::allow_device_waits;
use clearway::interop::Progress;

use super::link::Link;
use crate::device_groups::DeviceGroups;
use crate::fault::{Fault, Watch};
use crate::lock;
use crate::rank::Operation;

const PERIOD: Duration = Duration::from_millis(10);

/// An operation that is on a stream.
pub(super) struct Flight {
    pub operation: Operation,
    /// All that it waits for on its own device.
    pub before: Progress,
    /// Its own end. Asking the runtime's `Collective` would tell the checker that the program has waited for it.
    pub after: Progress,
}

#[derive(Default)]
struct State {
    /// They end in their order.
    flights: VecDeque<Arc<Flight>>,
    must_abort: bool,
    has_aborted: bool,
    is_dropped: bool,
}

pub(super) struct Watchdog {
    pub link: Link,
    /// How long the other ranks are given to end the communicator too.
    timeout: Duration,
    state: Mutex<State>,
    changed: Condvar,
}

impl Watchdog {
    /// Takes charge of the communicator. If there is no thread for it, it is leaked.
    pub(super) fn start(link: Link, timeout: Duration) -> clearway::Result<Arc<Self>> {
        let watchdog = Arc::new(Self { link, timeout, state: Mutex::default(), changed: Condvar::new() });
        let own = watchdog.clone();
        std::thread::Builder::new()
            .name("clearway-nccl".to_owned())
            .spawn(move || own.run())
            .map_err(crate::no_thread)?;
        Ok(watchdog)
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut lock(&self.state));
        self.changed.notify_all();
    }

    pub(super) fn follow(&self, flight: Flight) {
        let mut state = lock(&self.state);
        // After an abort nobody would take it out, and it holds its group.
        if !state.must_abort {
            state.flights.push_back(Arc::new(flight));
            if state.flights.len() == 1 {
                self.changed.notify_all();
            }
        }
    }

    pub(super) fn abort(&self) {
        self.change(|state| state.must_abort = true);
    }

    /// **Blocks** until the abort has returned, or for `timeout`.
    pub(super) fn await_abort(&self, timeout: Duration) {
        drop(self.changed.wait_timeout_while(lock(&self.state), timeout, |state| !state.has_aborted));
    }

    pub(super) fn close(&self) {
        self.change(|state| state.is_dropped = true);
    }

    fn oldest(&self) -> Option<Arc<Flight>> {
        lock(&self.state).flights.front().cloned()
    }

    /// Fails the oldest unfinished operation if the library has an asynchronous error.
    pub(super) fn look_for_errors(&self) {
        if let Some(flight) = self.oldest()
            && let Err(fault) = self.link.is_ready()
        {
            flight.operation.fail(fault);
        }
    }

    fn run(&self) {
        // When the oldest flight was first seen to run.
        let mut began = None;
        loop {
            let is_calm = |state: &mut State| !state.must_abort && !state.is_dropped;
            let state = self
                .changed
                .wait_while(lock(&self.state), |state| is_calm(state) && state.flights.is_empty());
            let state = self.changed.wait_timeout_while(
                state.unwrap_or_else(PoisonError::into_inner),
                PERIOD,
                is_calm,
            );
            let State { must_abort, is_dropped, .. } = *state.unwrap_or_else(PoisonError::into_inner).0;
            if must_abort {
                return self.end_by_abort();
            }
            // Each flight holds its group, so none is left.
            if is_dropped {
                return self.end_quietly();
            }
            self.look_for_errors();
            while self.oldest().is_some_and(|flight| flight.after.has_ended()) {
                // The last one may hold the group, whose drop takes the lock.
                let ended = lock(&self.state).flights.pop_front();
                drop(ended);
                began = None;
            }
            if let Some(flight) = self.oldest()
                && (began.is_some() || flight.before.has_ended())
                && began.get_or_insert_with(Instant::now).elapsed() >= flight.operation.timeout
            {
                flight.operation.fail(Fault::Timeout(Vec::new()));
            }
        }
    }

    fn end_by_abort(&self) {
        let flights = std::mem::take(&mut lock(&self.state).flights);
        drop(flights);
        if let Some(handle) = self.link.take() {
            // SAFETY: the communicator is non-blocking, and the handle is ours alone (the link's rule 2).
            let abort = || unsafe { (self.link.api.functions.abort.pointer)(handle) };
            self.link.counted("ncclCommAbort", abort);
        }
        lock(&self.link.memory).take();
        self.change(|state| state.has_aborted = true);
    }

    /// Lets the other ranks finish, and frees the memory at a time that the device's reaper finds fit. It does not
    /// make the call there, since that can wait for other ranks.
    fn end_quietly(&self) {
        let (link, functions) = (&self.link, self.link.api.functions);
        let begun = link.with(|handle| {
            // SAFETY: the handle is live, and is finalized once, since only this thread ends it.
            link.api.outcome(functions.finalize.name, unsafe { (functions.finalize.pointer)(handle) })
        });
        let finalized = begun
            .and_then(|_| Watch::start(self.timeout, &DeviceGroups::default()).until(|| link.is_ready()));
        let end = if finalized.is_ok() { functions.destroy } else { functions.abort };
        let (Some(handle), interop, mut has_ended) = (link.take(), link.device.interop(), false) else {
            return;
        };
        // A capture may begin after the reaper's word, and then the call is refused.
        while !has_ended && interop.failure().is_none() {
            let (word, is_fit) = mpsc::channel();
            interop.reaper().when_idle(move || _ = word.send(()));
            if is_fit.recv().is_err() {
                break;
            }
            let call = || {
                // SAFETY: the handle is ours alone, and none of its work is queued. The loop ends with this call.
                unsafe { (end.pointer)(handle) };
                has_ended = true;
            };
            if allow_device_waits(|| interop.may_wait(end.name, call)).is_err() {
                std::thread::sleep(PERIOD);
            }
        }
        lock(&link.memory).take();
    }
}
