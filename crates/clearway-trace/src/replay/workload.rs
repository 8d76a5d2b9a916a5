//! A timeline as the steps that an allocator sees, prepared once for any number of replays.

use std::collections::HashSet;

use foldhash::HashMap;

use super::pytorch::Model;
use super::{Allocator, MAX_CAPACITY_BYTES, MAX_REQUESTED_BYTES, MAX_STREAMS, Releases, ReplayError, play};
use crate::pytorch_options::{GRANULE_BYTES, MAX_SMALL_BYTES};
use crate::{Action, Event, Recorder, Timeline};

/// Before each capture, PyTorch allocates its generators' states, in blocks of this size, on the capture's stream.
const GENERATOR_STATE_BYTES: u64 = 8;
/// A free that takes longer than this, with nothing in between, has waited for a stream.
const PROMPT_FREE_US: u64 = 1000;

/// Whose cache a request is served from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Owner {
    pub(crate) stream: u64,
    /// Its [number](Event::pool).
    pub(crate) pool: u32,
    pub(crate) capture: Capture,
}

/// Whether requests are part of a graph's capture, during which no memory can be released.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Capture {
    No,
    /// A `MemPool` and a pool that graphs share have ids of one form.
    Maybe,
    Yes,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Alloc,
    /// The program has freed a block that work on another stream still uses.
    Defer,
    Free,
    /// The program emptied the cache.
    EmptyCache,
    /// `torch.cuda.graph` empties the cache, which shows only if PyTorch had something to give back.
    BeforeCapture,
    /// The recorded allocator emptied its cache because the device was full.
    DeviceFull,
    /// By now the program has dropped the last graph of the pool that `owner` numbers.
    DropPool,
    /// It has dropped a `MemPool`, which gives its cache back at once.
    EmptyPool,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Step {
    pub(super) kind: Kind,
    /// For a free, whether it was deferred.
    pub(super) is_late: bool,
    /// For a request, whether the work that its free waited for was likely under way already.
    pub(super) is_during_work: bool,
    events_done: u32,
    pub(super) slot: u32,
    pub(super) owner: u32,
    /// In the recorded process.
    pub(super) address: u64,
    pub(super) bytes: u64,
}

impl Step {
    fn new(kind: Kind, events_done: usize, owner: u32) -> Self {
        Self {
            kind,
            is_late: false,
            is_during_work: false,
            events_done: events_done as u32,
            slot: 0,
            owner,
            address: 0,
            bytes: 0,
        }
    }

    pub(super) fn on_an_idle_device(self) -> Self {
        Self { is_during_work: false, ..self }
    }

    /// How many events have passed once it is done: 0 for a block of the starting state.
    pub(super) fn events_done(&self) -> usize {
        self.events_done as usize
    }
}

/// One device's requests, ready to be replayed under any [`Policy`](crate::Policy).
///
/// The blocks live at the start are allocated first. A block is freed where the recorded free completed,
/// so every policy holds it equally long, unless a full device makes it wait for that. A request that failed in the
/// recording is left out.
///
/// ```no_run
/// use clearway_trace::{Policy, Snapshot, Workload};
///
/// let snapshot = Snapshot::open("snapshot.pickle")?;
/// let workload = Workload::new(&snapshot.devices()[0])?;
/// let policy = Policy::PyTorchExpandable(snapshot.options().clone());
/// match workload.replay(&policy, Some(24 << 30))?.refusal {
///     None => println!("it fits in 24 GiB"),
///     Some(refusal) => println!("request {} does not fit", refusal.request),
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Workload<'a> {
    pub(super) timeline: &'a Timeline,
    pub(super) steps: Vec<Step>,
    pub(super) owners: Vec<Owner>,
    pub(super) slot_count: usize,
    capture_counts: HashMap<u32, usize>,
}

impl<'a> Workload<'a> {
    /// Prepares the requests of `timeline`.
    pub fn new(timeline: &'a Timeline) -> Result<Self, ReplayError> {
        if timeline.peak_requested_bytes() > MAX_REQUESTED_BYTES {
            return Err(ReplayError::TooMuchMemory { requested_bytes: timeline.peak_requested_bytes() });
        }
        let mut writer = Writer::new(timeline);
        for block in timeline.live_at_start() {
            let owner = writer.owner(block.stream, block.pool);
            writer.alloc(0, block.address, block.requested_bytes, owner);
        }
        timeline.levels().zip(0..timeline.events().len()).for_each(|(before, index)| {
            writer.event(index, timeline.recorded_peak_reserved_bytes() - before.reserved_bytes);
        });
        let end_us = timeline.events().last().map_or(0, |event| event.time_us);
        std::mem::take(&mut writer.live).into_values().for_each(|free| {
            writer.date_work(&free, end_us);
            writer.spare_slots.push(free.slot);
        });
        let stream_count = writer.owners.iter().map(|owner| owner.stream).collect::<HashSet<_>>().len();
        if stream_count > MAX_STREAMS {
            return Err(ReplayError::TooManyStreams);
        }
        let slot_count = writer.spare_slots.len();
        let mut workload = Self {
            timeline,
            steps: writer.steps,
            owners: writer.owners,
            slot_count,
            capture_counts: writer.captures.1,
        };
        workload.drop_flushes_that_would_have_shown()?;
        Ok(workload)
    }

    /// Captures can be made without `torch.cuda.graph`, and then with no flush before them.
    fn drop_flushes_that_would_have_shown(&mut self) -> Result<(), ReplayError> {
        if self.count(Kind::BeforeCapture) == 0 {
            return Ok(());
        }
        let (options, is_expandable) =
            (&self.timeline.common.options, self.timeline.common.recorder != Recorder::PyTorch);
        let mut model = Model::new(options, is_expandable, MAX_CAPACITY_BYTES, &self.owners, self.slot_count);
        let mut kept = Vec::with_capacity(self.steps.len());
        for step in &self.steps {
            if step.kind != Kind::BeforeCapture || !model.has_idle_memory() {
                kept.push(*step);
                play(&mut model as &mut dyn Allocator, &[*step], Releases::All, |_, _| ())?;
            }
        }
        self.steps = kept;
        Ok(())
    }

    /// How many requests a replay makes, those of the starting state included.
    pub fn request_count(&self) -> usize {
        self.count(Kind::Alloc)
    }

    /// How often the program emptied the cache.
    pub fn empty_cache_count(&self) -> usize {
        self.count(Kind::EmptyCache)
    }

    /// How often the recorded allocator seems to have emptied its cache because the device was full.
    ///
    /// Without stacks, a snapshot does not say why memory was released. A release counts here if a request then failed,
    /// or if one followed that the released memory could not have served and that would have set a new peak.
    pub fn device_full_count(&self) -> usize {
        self.count(Kind::DeviceFull)
    }

    /// How many graphs were captured into the pool with this [number](Event::pool).
    pub fn capture_count(&self, pool: u32) -> usize {
        self.capture_counts.get(&pool).copied().unwrap_or(0)
    }

    /// The most that the program itself held at once. No device with less can do.
    pub(super) fn least_bytes(&self) -> u64 {
        let held = self.steps.iter().scan(0, |held, step| {
            match step.kind {
                Kind::Alloc => *held += step.bytes,
                Kind::Defer | Kind::Free if !step.is_late => *held -= step.bytes,
                _ => {}
            }
            Some(*held)
        });
        held.max().unwrap_or(0)
    }

    fn count(&self, kind: Kind) -> usize {
        self.steps.iter().filter(|step| step.kind == kind).count()
    }
}

struct Writer<'a> {
    timeline: &'a Timeline,
    steps: Vec<Step>,
    owners: Vec<Owner>,
    owner_ids: HashMap<(u64, u32), u32>,
    /// The event before which each capture began, and how many filled each pool.
    captures: (HashSet<usize>, HashMap<u32, usize>),
    /// For each slot, the step that took it, and when it was asked to be freed.
    lives: Vec<(usize, u64)>,
    /// The step that will free each live address.
    live: HashMap<u64, Step>,
    spare_slots: Vec<u32>,
}

/// A capture shows by its generators' states, or by the id that a graph gives a pool of its own.
fn captures(timeline: &Timeline) -> (HashSet<usize>, HashMap<u32, usize>) {
    let (mut starts, mut pools, mut states) = (HashSet::new(), HashMap::default(), None);
    for (index, event) in timeline.events().iter().enumerate().filter(|(_, it)| it.action == Action::Alloc) {
        let start = states.take().filter(|&(_, stream)| stream == event.stream).map(|(start, _)| start);
        if event.stream == 0 {
            continue;
        } else if (event.pool, event.size_bytes) == (0, GENERATOR_STATE_BYTES) {
            states = Some((start.unwrap_or(index), event.stream));
        } else if event.pool != 0 && (start.is_some() || timeline.common.pools[event.pool as usize][0] != 0) {
            let count = pools.entry(event.pool).or_insert(0);
            let start = start.or((*count == 0).then_some(index));
            *count += usize::from(start.is_some());
            starts.extend(start);
        }
    }
    (starts, pools)
}

impl<'a> Writer<'a> {
    fn new(timeline: &'a Timeline) -> Self {
        let (steps, owners, owner_ids, lives, live, spare_slots) = Default::default();
        Self { timeline, steps, owners, owner_ids, captures: captures(timeline), lives, live, spare_slots }
    }

    fn owner(&mut self, stream: u64, pool: u32) -> u32 {
        *self.owner_ids.entry((stream, pool)).or_insert_with(|| {
            let capture = match self.captures.1.contains_key(&pool) {
                _ if pool == 0 || stream == 0 => Capture::No,
                true => Capture::Yes,
                false => Capture::Maybe,
            };
            self.owners.push(Owner { stream, pool, capture });
            self.owners.len() as u32 - 1
        })
    }

    /// `room_bytes` more were reserved at the peak than before it.
    fn event(&mut self, index: usize, room_bytes: u64) {
        let (before, events) = self.timeline.events().split_at(index);
        let (event, done) = (&events[0], index + 1);
        match event.action {
            Action::Alloc => {
                let is_flushed = self.steps.last().is_some_and(|step| step.kind == Kind::EmptyCache);
                if self.captures.0.contains(&index) && !is_flushed {
                    self.steps.push(Step::new(Kind::BeforeCapture, index, 0));
                }
                let owner = self.owner(event.stream, event.pool);
                self.alloc(done, event.address, event.size_bytes, owner);
            }
            Action::FreeRequested => {
                let is_prompt = events.get(1).is_some_and(|next| {
                    (next.action, next.address) == (Action::FreeCompleted, event.address)
                        && next.time_us.saturating_sub(event.time_us) < PROMPT_FREE_US
                });
                if let Some(free) = self.live.get_mut(&event.address).filter(|it| !is_prompt && !it.is_late) {
                    self.steps.push(Step { kind: Kind::Defer, events_done: done as u32, ..*free });
                    (free.is_late, self.lives[free.slot as usize].1) = (true, event.time_us);
                }
            }
            Action::FreeCompleted => {
                if let Some(free) = self.live.remove(&event.address) {
                    self.date_work(&free, event.time_us);
                    self.spare_slots.push(free.slot);
                    self.steps.push(Step { events_done: done as u32, ..free });
                }
            }
            Action::OutOfMemory => drop(self.owner(event.stream, event.pool)),
            _ if event.is_release() && !before.last().is_some_and(Event::is_release) => {
                self.release(done, events, room_bytes);
            }
            _ => {}
        }
    }

    /// A file shows when work ended, and not when it began. If a block's free waited for longer than the block had lived,
    /// the work is taken to be older than the block.
    fn date_work(&mut self, free: &Step, completed_us: u64) {
        let (index, freed_us) = self.lives[free.slot as usize];
        let request = &mut self.steps[index];
        if let Some(event) = request.events_done().checked_sub(1).filter(|_| free.is_late) {
            let lived_us = freed_us.saturating_sub(self.timeline.events()[event].time_us);
            request.is_during_work = lived_us < completed_us.saturating_sub(freed_us);
        }
    }

    fn alloc(&mut self, events_done: usize, address: u64, bytes: u64, owner: u32) {
        if bytes > 0 {
            let slot = self.spare_slots.pop().unwrap_or(self.live.len() as u32);
            let step = Step { slot, address, bytes, ..Step::new(Kind::Alloc, events_done, owner) };
            self.lives.resize(self.lives.len().max(slot as usize + 1), (0, 0));
            self.lives[slot as usize] = (self.steps.len(), 0);
            self.live.insert(address, Step { kind: Kind::Free, ..step });
            self.steps.push(step);
        }
    }

    /// Adds the steps for the releases that begin `events`. PyTorch gives a pool's memory back only once it is dropped.
    fn release(&mut self, events_done: usize, events: &[Event], room_bytes: u64) {
        let (released, rest) = events.split_at(events.iter().take_while(|event| event.is_release()).count());
        let is_asked =
            |event: &Event| self.timeline.origin(event.origin).is_some_and(|it| it.stack.is_empty_cache);
        let is_flush =
            |event: &Event| event.pool == 0 || self.timeline.common.pools[event.pool as usize][0] != 0;
        let flush = match self.timeline.common.recorder {
            _ if released.iter().any(is_asked) => Some(Kind::EmptyCache),
            // In Clearway's own files, a release may be memory that only moved.
            Recorder::Clearway => None,
            _ if !released.iter().any(is_flush) => None,
            _ if self.was_forced(released, rest, room_bytes) => Some(Kind::DeviceFull),
            _ => Some(Kind::EmptyCache),
        };
        let mut pools: Vec<_> = released.iter().map(|event| event.pool).filter(|&pool| pool != 0).collect();
        pools.dedup();
        let drop = if flush.is_some() { Kind::DropPool } else { Kind::EmptyPool };
        self.steps.extend(pools.into_iter().map(|pool| Step::new(drop, events_done, pool)));
        self.steps.extend(flush.map(|kind| Step::new(kind, events_done, 0)));
    }

    fn was_forced(&self, released: &[Event], rest: &[Event], room_bytes: u64) -> bool {
        let (grown, rest) = rest.split_at(rest.iter().take_while(|event| event.is_growth()).count());
        let options = &self.timeline.common.options;
        let stack = |event: &Event| self.timeline.origin(event.origin).map(|it| it.stack.index);
        match rest.first() {
            Some(next) if next.action == Action::OutOfMemory => true,
            Some(next) if next.action == Action::Alloc => {
                match (stack(&released[released.len() - 1]), stack(next)) {
                    (Some(releaser), Some(requester)) => releaser == requester,
                    _ => {
                        let could_serve = |piece: &Event| {
                            (piece.stream, piece.pool) == (next.stream, next.pool)
                                && (options.block_bytes(next.size_bytes)..options.max_split_bytes)
                                    .contains(&piece.size_bytes)
                                && (piece.size_bytes == GRANULE_BYTES) == (next.size_bytes <= MAX_SMALL_BYTES)
                        };
                        let grown_bytes =
                            grown.iter().fold(0, |sum, event| event.size_bytes.saturating_add(sum));
                        grown_bytes > room_bytes && !released.iter().any(could_serve)
                    }
                }
            }
            _ => false,
        }
    }
}
