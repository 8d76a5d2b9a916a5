//! Runs a key's trials on a stream of the tuner's own, until they decide or time is up.

use std::sync::Arc;
use std::time::{Duration, Instant};

use clearway_alloc::Workspace;
use clearway_queue::sync::{Mutex, Rank};
use clearway_queue::{Call, Marker, Queue, WaitKind};

use super::Operation;
use super::slot::Slot;
use super::tally::Timings;
use crate::collective::DriverExt;
use crate::searching::SearchGuard;
use crate::wait::Wait;
use crate::{Category, Device, Error, Result, Stream};

/// With this many of the tuner's streams still at work, the device has no time for trials.
const MOST_BUSY_BENCHES: usize = 4;

/// A queue of the tuner's, and the end of the work that the last search left on it.
struct Bench {
    queue: Arc<Queue>,
    workspace: Arc<Workspace>,
    last: Option<Marker>,
}

/// The queues that no search is using. They are kept, since creating a stream can block behind a kernel.
pub(super) struct Benches(Mutex<Vec<Bench>>);

/// One search's hold on a queue.
struct Lease {
    stream: Stream,
    bench: Option<Bench>,
}

impl Benches {
    pub(super) fn new() -> Self {
        Self(Mutex::new(Rank::Leaf, Vec::new()))
    }

    /// An idle queue, if there is one or one may be made.
    fn lease(&self, device: &Device) -> Result<Option<Lease>> {
        let markers: Vec<_> = self.0.lock().iter().filter_map(|bench| bench.last.clone()).collect();
        markers.iter().try_for_each(|marker| marker.poll().map(drop))?;
        let (idle, busy) = {
            let mut all = self.0.lock();
            let idle = all.iter().position(|bench| bench.last.as_ref().is_none_or(Marker::known_passed));
            (idle.map(|at| all.remove(at)), all.len())
        };
        let bench = match idle {
            Some(bench) => bench,
            None if busy >= MOST_BUSY_BENCHES || device.has_pending_collective() => return Ok(None),
            None => {
                device.new_lasting_queue().map(|(queue, workspace)| Bench { queue, workspace, last: None })?
            }
        };
        let stream = Stream::borrowing(device.clone(), bench.queue.clone(), bench.workspace.clone());
        Ok(Some(Lease { stream: stream.in_category(Category::Tuning), bench: Some(bench) }))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Some(bench) = self.bench.take() else { return };
        let last = bench.queue.last_operation().into_iter().chain(bench.last).max_by_key(Marker::ticket);
        self.stream.device().tuner().benches.0.lock().push(Bench { last, ..bench });
    }
}

impl Lease {
    fn mark(&mut self, timing: bool) -> Result<Marker> {
        let marker = self.stream.mark(timing)?;
        self.bench.iter_mut().for_each(|bench| bench.last = Some(marker.clone()));
        Ok(marker)
    }
}

/// Runs of one candidate between two events.
struct Sample {
    index: usize,
    repeats: u32,
    start: Marker,
    end: Marker,
}

/// What a search that was cut short leaves for the next.
#[derive(Default)]
pub(super) struct PartialSearch {
    pub tally: Timings,
    /// The sample that was still running at the deadline.
    abandoned: Option<Sample>,
    /// What could be allocated when a candidate did not fit.
    pub short_with_bytes: Option<u64>,
    /// Whether a trial failed where calls that can wait for the device are refused, so may work elsewhere.
    pub has_failed_strictly: bool,
    /// How often nothing could be timed.
    pub failures: u32,
}

impl PartialSearch {
    pub(super) fn new(margins: impl Iterator<Item = f64>) -> Self {
        Self { tally: Timings::new(margins), ..Self::default() }
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Ending {
    Won(usize),
    /// By the deadline, a capture, a collective or a busy device.
    CutShort,
    /// The operands did not fit, or every candidate was skipped.
    Fruitless,
}

pub(super) struct Search<'a, O: Operation> {
    pub slot: &'a Slot<O>,
    pub device: &'a Device,
    pub call: Call,
    pub start: Instant,
    pub time: Duration,
}

impl<O: Operation> Search<'_, O> {
    /// It fails only if the device or the driver does.
    pub(super) fn run(&self, progress: &mut PartialSearch) -> Result<Ending> {
        let _span =
            tracing::debug_span!("tune", operation = O::NAME, key = self.slot.key.describe()).entered();
        if let Some(sample) = &progress.abandoned {
            if !sample.end.poll()? {
                return Ok(Ending::CutShort);
            }
            self.record(progress)?;
        }
        let guard = SearchGuard::begin();
        if self.next(&progress.tally).is_some()
            && let Some(mut lease) = self.device.tuner().benches.lease(self.device)?
            // A stream that shares a hardware queue with a stuck kernel is found out before it is given memory.
            && self.waits_for(&lease.mark(false)?)?
        {
            let room = lease.stream.budget()?.allocatable_bytes;
            match self.slot.key.scratch(&lease.stream) {
                Ok(mut scratch) => {
                    self.reserve_workspace(&lease.stream, progress, room)?;
                    self.time_all(&mut lease, &mut scratch, progress, &guard, room)?;
                }
                Err(_) if guard.has_refused() => {}
                Err(error) => {
                    self.device.driver().check()?;
                    tracing::debug!("the operands could not be made: {error}");
                    return Ok(Ending::Fruitless);
                }
            }
        }
        Ok(match progress.tally.is_good_enough() {
            true => progress.tally.winner().map_or(Ending::Fruitless, Ending::Won),
            false => Ending::CutShort,
        })
    }

    /// The candidate to run now. A first launch can load a module, which waits for the whole device. With a
    /// collective pending, that wait could be for a rank that is waiting for this one.
    fn next(&self, tally: &Timings) -> Option<usize> {
        if self.slot.is_chosen() || self.device.driver().gate.is_closed() {
            return None;
        }
        let has_run = |index: usize| {
            let one = &self.slot.candidates[index];
            tally.has_run(index)
                || one.has_one_kernel
                    && self.device.tuner().loaded.lock().contains(&(O::NAME, one.name().to_owned()))
        };
        let wanted = tally.wanted();
        let may_load = wanted.iter().all(|&index| has_run(index)) || !self.device.has_pending_collective();
        wanted.into_iter().find(|&index| may_load || has_run(index))
    }

    /// Leaves the largest workspace that fits in the stream's cache, where it serves every candidate, and
    /// skips those that need more.
    fn reserve_workspace(&self, stream: &Stream, progress: &mut PartialSearch, room: u64) -> Result<()> {
        let bytes = |index: usize| self.slot.candidates[index].workspace_bytes();
        let mut wanted = progress.tally.wanted();
        wanted.sort_by_key(|&index| std::cmp::Reverse(bytes(index)));
        let left = stream.budget()?.allocatable_bytes;
        for index in wanted {
            // SAFETY: it is never read.
            match (bytes(index) <= left).then(|| unsafe { stream.uninit::<u8>(bytes(index) as usize) }) {
                Some(Ok(_)) => break,
                None | Some(Err(Error::OutOfMemory(_))) => {
                    self.skip(progress, index, format_args!("its workspace does not fit"));
                    progress.short_with_bytes = Some(room);
                }
                Some(Err(error)) => return Err(error),
            }
        }
        Ok(())
    }

    fn time_all(
        &self,
        lease: &mut Lease,
        scratch: &mut O::Scratch,
        progress: &mut PartialSearch,
        guard: &SearchGuard,
        room: u64,
    ) -> Result<()> {
        let mut is_first = true;
        let mut is_idle = self.waits_for(&lease.mark(false)?)?;
        while is_idle && let Some(index) = self.next(&progress.tally) {
            let (repeats, expected) = progress.tally.next_sample(index);
            // One sample is always begun, so that candidates slower than the deadline get their times too.
            if !std::mem::take(&mut is_first) && self.start.elapsed().saturating_add(expected) >= self.time {
                break;
            }
            let (algorithm, start) = (self.slot.candidates[index].algorithm(), lease.mark(true)?);
            let queued = (0..repeats).try_for_each(|_| {
                self.device.tuner().stats.lock().trials += 1;
                self.slot.key.trial(&lease.stream, algorithm, scratch)
            });
            let end = lease.mark(true)?;
            match queued {
                Ok(()) => progress.abandoned = Some(Sample { index, repeats, start, end: end.clone() }),
                Err(_) if guard.has_refused() => break,
                Err(error) => {
                    self.skip(progress, index, format_args!("{error}"));
                    progress.has_failed_strictly |= self.device.driver().monitor().forbids_device_waits();
                    // The error's kind is the operation's own, so the budget tells whether memory was short.
                    if lease.stream.budget()?.allocatable_bytes
                        < self.slot.candidates[index].workspace_bytes()
                    {
                        progress.short_with_bytes = Some(room);
                    }
                }
            }
            is_idle = self.waits_for(&end)?;
            if is_idle {
                self.record(progress)?;
            }
        }
        Ok(())
    }

    /// Notes the time of the latest sample, which has ended.
    fn record(&self, progress: &mut PartialSearch) -> Result<()> {
        let Some(Sample { index, repeats, start, end }) = progress.abandoned.take() else { return Ok(()) };
        // SAFETY: both events are this device's, and live as long as their markers.
        let time = self.device.driver().call(|device| unsafe { device.elapsed(start.raw(), end.raw()) })?;
        time.into_iter().for_each(|time| progress.tally.record(index, time / repeats));
        let candidate = &self.slot.candidates[index];
        if candidate.has_one_kernel {
            self.device.tuner().loaded.lock().insert((O::NAME, candidate.name().to_owned()));
        }
        Ok(())
    }

    fn skip(&self, progress: &mut PartialSearch, index: usize, why: std::fmt::Arguments<'_>) {
        tracing::debug!("{} is skipped: {why}", self.slot.candidates[index].name());
        progress.tally.skip(index);
        self.device.tuner().stats.lock().skipped += 1;
    }

    /// Whether the work ended before the deadline.
    fn waits_for(&self, marker: &Marker) -> Result<bool> {
        let wait = Wait::begin(self.device.driver(), WaitKind::Stream, self.call, Some(self.time));
        match wait
            .counting_from(self.start)
            .without_dump()
            .for_marker(marker, format_args!("a tuner's trial"))
        {
            // A collective's failure is for those who wait for its result.
            Err(Error::Timeout { .. } | Error::Collective(_) | Error::Deadlock(_)) => Ok(false),
            other => other.map(|()| true),
        }
    }
}
