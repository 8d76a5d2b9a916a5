//! One key on one device: its candidates, its choice, and whose turn it is to search.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use clearway_queue::sync::{Condvar, Mutex, Rank};
use clearway_queue::{Call, WaitKind};

use super::candidate::Listing;
use super::search::{Ending, PartialSearch, Search};
use super::{Candidate, Choice, Entry, Mode, Operation, Source, Timing, is_searching};
use crate::units::Bytes;
use crate::wait::Wait;
use crate::{Device, Error, Stream};

const UNCHOSEN: usize = usize::MAX;

/// After a search that was cut short, the key rests this many times as long as it took.
const REST: u32 = 4;

pub(super) struct Slot<O: Operation> {
    pub key: O,
    /// Those that the settings allow. There is at least one.
    pub candidates: Box<[Candidate<O::Algorithm>]>,
    /// The final choice, as [`Self::choose_for_good`] packs it.
    choice: AtomicUsize,
    state: Mutex<State>,
    turn_ended: Condvar,
}

struct State {
    /// `None` while a thread is searching.
    progress: Option<Box<PartialSearch>>,
    /// The heuristic choice.
    fallback: usize,
    rests_until: Option<Instant>,
}

/// One thread's right to search. It ends even if the operation panics.
struct Turn<'a, O: Operation> {
    slot: &'a Slot<O>,
    progress: Box<PartialSearch>,
}

impl<O: Operation> Drop for Turn<'_, O> {
    fn drop(&mut self) {
        let progress = std::mem::take(&mut self.progress);
        let is_needed = !self.slot.is_chosen();
        self.slot.state.lock().progress = Some(if is_needed { progress } else { Box::default() });
        self.slot.turn_ended.notify_all();
    }
}

impl<O: Operation> Listing<O::Algorithm> for Slot<O> {
    fn candidates(&self) -> &[Candidate<O::Algorithm>] {
        &self.candidates
    }
}

fn least_workspace<A>(candidates: &[Candidate<A>]) -> usize {
    (0..candidates.len()).min_by_key(|&index| candidates[index].workspace_bytes()).unwrap_or_default()
}

/// The candidates that the settings allow. If all need too much memory, it is the one that needs least.
fn allowed<O: Operation>(stream: &Stream, key: &O) -> Result<Vec<Candidate<O::Algorithm>>, O::Error> {
    let (device, mut candidates) = (stream.device(), key.candidates(stream)?);
    let (tuner, listed) = (device.tuner(), candidates.len());
    let mut names = std::collections::HashSet::new();
    if let Some(twice) = candidates.iter().map(Candidate::name).find(|&name| !names.insert(name)) {
        let message = format!("{} has two candidates named {twice:?}: give each a name of its own", O::NAME);
        return Err(Error::InvalidArgument(message).into());
    }
    candidates.retain(|candidate| candidate.is_deterministic || tuner.mode != Mode::Deterministic);
    if candidates.is_empty() {
        let (what, next) = match listed {
            0 => ("candidate", "change the sizes or the types"),
            _ => ("deterministic candidate", "set CLEARWAY_TUNING to heuristic or search"),
        };
        let message = format!("{} ({}) has no {what} on {}: {next}", O::NAME, key.describe(), device.name());
        return Err(Error::Unsupported(message).into());
    }
    let limit =
        tuner.config.memory_bytes.min(device.total_bytes()).min(device.memory_limit().unwrap_or(u64::MAX));
    let least = least_workspace(&candidates);
    if candidates[least].workspace_bytes() > limit {
        return Ok(vec![candidates.swap_remove(least)]);
    }
    candidates.retain(|candidate| candidate.workspace_bytes() <= limit);
    Ok(candidates)
}

impl<O: Operation> Slot<O> {
    #[cold]
    pub(super) fn of(stream: &Stream, key: &O) -> Result<Arc<Self>, O::Error> {
        let tuner = stream.device().tuner();
        if let Some(slot) = tuner.table.get(key) {
            return Ok(slot);
        }
        let candidates = allowed(stream, key)?;
        let room = match tuner.mode {
            Mode::Heuristic | Mode::Search if candidates.iter().any(|one| one.workspace_bytes() > 0) => {
                stream.budget()?.allocatable_bytes
            }
            _ => u64::MAX,
        };
        let fallback =
            candidates.iter().position(|one| one.workspace_bytes() <= room && tuner.mode != Mode::Off);
        let fallback = fallback.unwrap_or_else(|| least_workspace(&candidates));
        let progress = Some(Box::new(PartialSearch::new(candidates.iter().map(|one| one.margin))));
        let slot = Self {
            key: key.clone(),
            candidates: candidates.into(),
            choice: AtomicUsize::new(UNCHOSEN),
            state: Mutex::new(Rank::Leaf, State { progress, fallback, rests_until: None }),
            turn_ended: Condvar::default(),
        };
        if tuner.mode != Mode::Search || slot.candidates.len() == 1 {
            slot.choose_for_good(fallback, Source::Heuristic);
        } else if let Some(index) = slot.stored(stream, room)? {
            tuner.stats.lock().stored += 1;
            slot.choose_for_good(index, Source::Stored);
        }
        Ok(tuner.table.insert(slot))
    }

    /// An entry with this key's identity, and `choice` as its result.
    fn entry(&self, device: &Device, choice: usize) -> Result<Entry, O::Error> {
        let timing = |one: &Candidate<_>| Timing {
            name: one.name().to_owned(),
            workspace_bytes: one.workspace_bytes(),
            time: None,
        };
        Ok(Entry {
            operation: O::NAME.to_owned(),
            key: self.key.describe(),
            device: device.model().to_owned(),
            library: self.key.library(device)?,
            candidates: self.candidates.iter().map(timing).collect(),
            choice: self.candidates[choice].name().to_owned(),
            room_bytes: None,
        })
    }

    fn stored(&self, stream: &Stream, room: u64) -> Result<Option<usize>, O::Error> {
        let device = stream.device();
        let Some(entry) = device.tuner().results.find(device.tuner(), &self.entry(device, 0)?) else {
            return Ok(None);
        };
        // A search that was short of memory is made again where there is clearly more.
        let is_outgrown = entry.room_bytes.is_some_and(|then| room > then.saturating_add(then / 4));
        let fits = |one: &Candidate<_>| one.name() == entry.choice && one.workspace_bytes() <= room;
        Ok(self.candidates.iter().position(fits).filter(|_| !is_outgrown))
    }

    #[inline]
    fn choice(self: Arc<Self>, (index, source): (usize, Source)) -> Choice<O::Algorithm> {
        Choice { listing: self, index, source }
    }

    #[inline]
    fn verdict(&self) -> Option<(usize, Source)> {
        let packed = self.choice.load(Ordering::Acquire);
        Source::ALL.get(packed & 7).map(|&source| (packed >> 3, source))
    }

    #[inline]
    pub(super) fn chosen(self: Arc<Self>) -> Option<Choice<O::Algorithm>> {
        self.verdict().map(|verdict| self.choice(verdict))
    }

    pub(super) fn is_chosen(&self) -> bool {
        self.verdict().is_some()
    }

    /// Drops its choice unless that was imposed, and tells whether it may leave the table. A thread that
    /// still remembers it then asks the table again.
    pub(super) fn retire(&self) -> bool {
        let drop_it = |old| (old & 7 != Source::Imposed as usize).then_some(UNCHOSEN);
        self.choice.fetch_update(Ordering::AcqRel, Ordering::Acquire, drop_it).is_ok()
    }

    /// Only an imposed choice replaces an earlier one.
    fn choose_for_good(&self, index: usize, source: Source) {
        let replace =
            |old| (old == UNCHOSEN || source == Source::Imposed).then_some(index << 3 | source as usize);
        let _ = self.choice.fetch_update(Ordering::AcqRel, Ordering::Acquire, replace);
    }

    pub(super) fn impose(
        self: Arc<Self>,
        device: &Device,
        name: &str,
    ) -> crate::Result<Choice<O::Algorithm>> {
        let index = self.candidates.iter().position(|one| one.name() == name).ok_or_else(|| {
            Error::InvalidArgument(format!(
                "{} ({}) has no candidate {name:?} on {} within {}: use one of {:?}",
                O::NAME,
                self.key.describe(),
                device.name(),
                Bytes(device.tuner().config.memory_bytes),
                self.candidates.iter().map(Candidate::name).collect::<Vec<_>>(),
            ))
        })?;
        self.choose_for_good(index, Source::Imposed);
        Ok(self.choice((index, Source::Imposed)))
    }

    /// The final choice, after a search if one is needed and possible, or else a provisional one.
    pub(super) fn choose(
        self: Arc<Self>,
        stream: &Stream,
        call: Call,
    ) -> Result<Choice<O::Algorithm>, O::Error> {
        let (device, start) = (stream.device(), Instant::now());
        let time = device.tuner().config.time;
        // A trial that tunes in its turn must not search, or it would be timed with that search.
        let may_search = !time.is_zero() && !is_searching() && !device.driver().gate.is_closed();
        if let Some(mut turn) = may_search.then(|| self.take_turn(device, call, start, time)).flatten() {
            let ending = Search { slot: &self, device, call, start, time }.run(&mut turn.progress)?;
            self.conclude(device, &mut turn.progress, ending, start)?;
        }
        let verdict = self.verdict().unwrap_or_else(|| (self.state.lock().fallback, Source::Provisional));
        Ok(self.choice(verdict))
    }

    /// `None` if there is nothing for this thread to do. It waits for a search in progress, and then
    /// shares that one's answer.
    fn take_turn(&self, device: &Device, call: Call, start: Instant, time: Duration) -> Option<Turn<'_, O>> {
        let mut state = self.state.lock();
        if state.progress.is_none() {
            // A subscriber of `tracing` must not run under the lock.
            drop(state);
            let _wait = Wait::begin(device.driver(), WaitKind::Stream, call, Some(time));
            let mut state = self.state.lock();
            while state.progress.is_none() {
                state = self.turn_ended.wait_timeout(state, time.checked_sub(start.elapsed())?);
            }
            return None;
        }
        if self.is_chosen() || state.rests_until.is_some_and(|until| start < until) {
            return None;
        }
        state.progress.take().map(|progress| Turn { slot: self, progress })
    }

    fn conclude(
        &self,
        device: &Device,
        progress: &mut PartialSearch,
        ending: Ending,
        start: Instant,
    ) -> Result<(), O::Error> {
        let tuner = device.tuner();
        if let Ending::Won(index) = ending {
            let mut entry = Entry { room_bytes: progress.short_with_bytes, ..self.entry(device, index)? };
            for (index, timing) in entry.candidates.iter_mut().enumerate() {
                timing.time = progress.tally.estimate(index);
            }
            self.choose_for_good(index, Source::Search);
            tuner.stats.lock().searches += 1;
            if !progress.has_failed_strictly {
                tuner.results.add(tuner, entry);
            }
            return Ok(());
        }
        tuner.stats.lock().unfinished += 1;
        let mut state = self.state.lock();
        if progress.tally.is_skipped(state.fallback) {
            let usable = (0..self.candidates.len()).find(|&index| !progress.tally.is_skipped(index));
            state.fallback = usable.unwrap_or_else(|| least_workspace(&self.candidates));
        }
        let rest = match ending {
            Ending::Fruitless => {
                let failures = progress.failures + 1;
                *progress = PartialSearch::new(self.candidates.iter().map(|one| one.margin));
                progress.failures = failures;
                tuner.config.time.min(Duration::from_secs(1)) * (1 << failures.min(8))
            }
            _ => start.elapsed() * REST,
        };
        state.rests_until = Instant::now().checked_add(rest);
        Ok(())
    }
}
