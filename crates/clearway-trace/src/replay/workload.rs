//! A timeline as the steps that an allocator sees, prepared once for any number of replays.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::{MAX_REQUESTED_BYTES, MAX_STREAMS, ReplayError};
use crate::pytorch::{GRANULE_BYTES, MAX_SMALL_BYTES};
use crate::{Action, Event, PyTorchOptions, Recorder, Timeline};

/// Whose cache a request is served from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Owner {
    pub(crate) stream: u64,
    pool: [u64; 2],
}

impl Owner {
    pub(super) fn ordinary(stream: u64) -> Self {
        Self { stream, pool: [0, 0] }
    }

    pub(crate) fn is_private(self) -> bool {
        self.pool != [0, 0]
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Alloc,
    Free,
    /// The program emptied the cache.
    EmptyCache,
    /// The recorded allocator emptied its cache because the device was full.
    DeviceFull,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Step {
    pub(super) kind: Kind,
    events_done: u32,
    pub(super) slot: u32,
    pub(super) owner: u32,
    /// In the recorded process.
    pub(super) address: u64,
    pub(super) bytes: u64,
}

impl Step {
    /// How many events have passed once it is done: 0 for a block of the starting state.
    pub(super) fn events_done(&self) -> usize {
        self.events_done as usize
    }
}

/// One device's requests, ready to be replayed under any [`Policy`](crate::Policy).
///
/// The blocks live at the start are allocated first. A block is freed where the recorded free completed,
/// so every policy holds it equally long. A request that failed in the recording is left out.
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
}

impl<'a> Workload<'a> {
    /// Prepares the requests of `timeline`.
    pub fn new(timeline: &'a Timeline) -> Result<Self, ReplayError> {
        if timeline.peak_requested_bytes() > MAX_REQUESTED_BYTES {
            return Err(ReplayError::TooMuchMemory { requested_bytes: timeline.peak_requested_bytes() });
        }
        let mut writer = Writer { pools: PrivatePools::of(timeline), ..Writer::default() };
        for block in timeline.live_at_start() {
            writer.alloc(0, block.address, block.requested_bytes, block.stream);
        }
        let events = timeline.events();
        for ((index, event), before) in events.iter().enumerate().zip(timeline.levels()) {
            match event.action {
                Action::Alloc => writer.alloc(index + 1, event.address, event.size_bytes, event.stream),
                Action::FreeCompleted => writer.free(index + 1, event.address),
                Action::OutOfMemory => drop(writer.owner(Owner::ordinary(event.stream))),
                // In Clearway's own files, a release may be memory that only moved.
                _ if timeline.recorder == Recorder::Clearway => {}
                _ if is_release(event) && !events[..index].last().is_some_and(is_release) => {
                    let room_bytes = timeline.recorded_peak_reserved_bytes() - before.reserved_bytes;
                    writer.release(index + 1, &events[index..], room_bytes, &timeline.options);
                }
                _ => {}
            }
        }
        if writer.owners.iter().map(|owner| owner.stream).collect::<HashSet<_>>().len() > MAX_STREAMS {
            return Err(ReplayError::TooManyStreams);
        }
        let slot_count = writer.live.len() + writer.spare_slots.len();
        Ok(Self { timeline, steps: writer.steps, owners: writer.owners, slot_count })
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
    /// A snapshot does not say why memory was released. A release counts here if a request then failed, or if
    /// one followed that the released memory could not have served and that would have set a new peak.
    pub fn device_full_count(&self) -> usize {
        self.count(Kind::DeviceFull)
    }

    /// Whether any request belongs to a private pool, as those of a CUDA graph do.
    pub fn has_private_pools(&self) -> bool {
        self.owners.iter().any(|owner| owner.is_private())
    }

    fn count(&self, kind: Kind) -> usize {
        self.steps.iter().filter(|step| step.kind == kind).count()
    }
}

fn is_release(event: &Event) -> bool {
    matches!(event.action, Action::SegmentFree | Action::SegmentUnmap)
}

fn is_growth(event: &Event) -> bool {
    matches!(event.action, Action::SegmentAlloc | Action::SegmentMap)
}

#[derive(Default)]
struct Writer {
    steps: Vec<Step>,
    owners: Vec<Owner>,
    owner_ids: HashMap<Owner, u32>,
    pools: PrivatePools,
    /// The step that allocated each live address.
    live: HashMap<u64, usize>,
    spare_slots: Vec<u32>,
}

impl Writer {
    fn owner(&mut self, owner: Owner) -> u32 {
        *self.owner_ids.entry(owner).or_insert_with(|| {
            self.owners.push(owner);
            self.owners.len() as u32 - 1
        })
    }

    fn alloc(&mut self, events_done: usize, address: u64, bytes: u64, stream: u64) {
        if bytes == 0 {
            return;
        }
        let owner = self.owner(Owner { stream, pool: self.pools.at(events_done, address) });
        let slot = self.spare_slots.pop().unwrap_or(self.live.len() as u32);
        self.live.insert(address, self.steps.len());
        self.steps.push(Step {
            kind: Kind::Alloc,
            events_done: events_done as u32,
            slot,
            owner,
            address,
            bytes,
        });
    }

    fn free(&mut self, events_done: usize, address: u64) {
        if let Some(index) = self.live.remove(&address) {
            self.spare_slots.push(self.steps[index].slot);
            self.steps.push(Step { kind: Kind::Free, events_done: events_done as u32, ..self.steps[index] });
        }
    }

    /// Adds the step for the releases that begin `events`. `room_bytes` more were reserved at the peak.
    fn release(&mut self, events_done: usize, events: &[Event], room_bytes: u64, options: &PyTorchOptions) {
        let (released, rest) = events.split_at(events.iter().take_while(|event| is_release(event)).count());
        let (grown, rest) = rest.split_at(rest.iter().take_while(|event| is_growth(event)).count());
        let kind = match rest.first() {
            Some(next) if next.action == Action::OutOfMemory => Kind::DeviceFull,
            Some(next) if next.action == Action::Alloc => {
                let could_serve = |piece: &Event| {
                    piece.stream == next.stream
                        && (options.block_bytes(next.size_bytes)..options.max_split_bytes)
                            .contains(&piece.size_bytes)
                        && (piece.size_bytes == GRANULE_BYTES) == (next.size_bytes <= MAX_SMALL_BYTES)
                };
                let grown_bytes = grown.iter().fold(0, |sum, event| event.size_bytes.saturating_add(sum));
                let was_forced = grown_bytes > room_bytes && !released.iter().any(could_serve);
                if was_forced { Kind::DeviceFull } else { Kind::EmptyCache }
            }
            _ => Kind::EmptyCache,
        };
        self.steps.push(Step {
            kind,
            events_done: events_done as u32,
            slot: 0,
            owner: 0,
            address: 0,
            bytes: 0,
        });
    }
}

/// The segments of private pools in the final state. Events name no pool, so their addresses must.
#[derive(Default)]
struct PrivatePools {
    /// By address: the end, the pool, and how many events had passed when the addresses last changed hands.
    segments: BTreeMap<u64, (u64, [u64; 2], usize)>,
}

impl PrivatePools {
    fn of(timeline: &Timeline) -> Self {
        let private = timeline.segments().iter().filter(|segment| segment.pool != [0, 0]);
        let mut segments: BTreeMap<_, _> = private
            .map(|segment| {
                (segment.address, (segment.address.saturating_add(segment.size_bytes), segment.pool, 0))
            })
            .collect();
        for (index, event) in timeline.events().iter().enumerate().filter(|(_, event)| is_growth(event)) {
            segments.entry(event.address).and_modify(|segment| segment.2 = index);
        }
        Self { segments }
    }

    fn at(&self, events_done: usize, address: u64) -> [u64; 2] {
        match self.segments.range(..=address).next_back() {
            Some((_, &(end, pool, since))) if address < end && events_done >= since => pool,
            _ => [0, 0],
        }
    }
}
