//! Runs a recorded device's requests through an allocator: Clearway's own, or a model of PyTorch's.

mod fit;
mod pytorch;
mod runtime;
mod workload;

use clearway::Builder;

pub use self::fit::Fit;
use self::pytorch::Model;
use self::runtime::OnHost;
pub use self::workload::Workload;
pub(crate) use self::workload::{Capture, Owner};
use self::workload::{Kind, Step};
use crate::explain::{Layout, Region, fullest};
use crate::{Allocation, History, Level, OriginId, PyTorchOptions, Timeline};

/// Several times the largest GPU. The allocator's records grow with the bytes that it holds, so
/// a file must not be able to ask for just any amount.
const MAX_REQUESTED_BYTES: u64 = 1 << 40;
/// Stands for a device without a limit.
const MAX_CAPACITY_BYTES: u64 = 4 * MAX_REQUESTED_BYTES;
/// PyTorch's pools hold 128 streams for a device.
const MAX_STREAMS: usize = 512;

/// An allocator to replay under.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Policy {
    /// The production allocator, on the host backend. The settings apply, except for the backend and
    /// its capacity. The device is busy for as long as a recorded free waits for a stream.
    Clearway(Box<Builder>),
    /// The same, with what a snapshot does not show taken against it. The device is never idle unless Clearway
    /// waits for that, and whatever may have been a capture was one.
    ClearwayAtWorst(Box<Builder>),
    /// A model of PyTorch's default allocator.
    PyTorch(PyTorchOptions),
    /// A model of PyTorch's allocator with `expandable_segments:True`.
    PyTorchExpandable(PyTorchOptions),
}

/// What a policy did with a workload.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outcome {
    /// The most bytes that it held from the driver at once.
    pub peak_reserved_bytes: u64,
    /// Each change in what it held: how many events had passed, and the new total.
    pub reserved: Vec<(usize, u64)>,
    /// The request that did not fit, where the replay ended.
    pub refusal: Option<Refusal>,
    /// Its memory just after the refusal. Without one, when most was requested, of the instants within 1% of its peak.
    pub layout: Layout,
}

/// A request that did not fit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Refusal {
    /// Its index among the events, or `None` for a block that was live before the first of them.
    pub event: Option<usize>,
    /// Its number among the [requests](Workload::request_count), from 1.
    pub request: usize,
    /// What it asked for.
    pub requested_bytes: u64,
    /// The raw handle of its stream.
    pub stream: u64,
    /// Where it came from, if that was recorded.
    pub origin: Option<OriginId>,
}

/// What Clearway's allocator needed for one device's requests.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Replay {
    /// The most bytes requested at once, by the allocator's own count.
    pub peak_requested_bytes: u64,
    /// The most bytes that it held from the driver at once.
    pub peak_reserved_bytes: u64,
    /// How many times it mapped a page.
    pub mappings: u64,
}

/// Why a consistent history could not be replayed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReplayError {
    /// More memory is live at once than any device has.
    #[error(
        "its peak of {requested_bytes} bytes requested is past the limit of {MAX_REQUESTED_BYTES}. \
         Check that the file is a recording of a real device."
    )]
    #[non_exhaustive]
    TooMuchMemory {
        /// The history's peak.
        requested_bytes: u64,
    },

    /// More streams allocate than a replay will create.
    #[error(
        "more than {MAX_STREAMS} streams allocate on it, which is the limit. \
         Record a shorter history, with max_entries."
    )]
    TooManyStreams,

    /// The runtime could not start, or refused a request.
    #[error(transparent)]
    Runtime(#[from] clearway::Error),
}

/// What a replay needs of an allocator. A request is known by its slot, which is its own while it lives.
pub(crate) trait Allocator {
    /// Says whether the request fitted.
    fn alloc(&mut self, slot: u32, owner: u32, bytes: u64) -> Result<bool, ReplayError>;
    /// The device is busy from now until the block that this slot is about to get is free.
    fn begin_work(&mut self, _slot: u32) {}
    /// Work on another stream uses the block until its `free`. Only a full device waits for that.
    fn defer(&mut self, slot: u32);
    fn free(&mut self, slot: u32) -> Result<(), ReplayError>;
    fn empty_cache(&mut self, is_certain: bool) -> Result<(), ReplayError>;
    /// A later request for the pool revives it.
    fn drop_pool(&mut self, pool: u32, is_emptied: bool) -> Result<(), ReplayError>;
    fn reserved_bytes(&self) -> u64;
    fn peak_reserved_bytes(&self) -> u64;
    /// The least larger capacity at which anything so far could have gone otherwise, if that is known.
    fn next_distinct_capacity_bytes(&self) -> Option<u64>;
    /// All that it holds. `live` has the request of each slot.
    fn regions(&self, live: &[Option<Allocation>]) -> Vec<Region>;
}

/// Which of the recording's releases a replay repeats.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Releases {
    None,
    /// Those that the program asked for. A device with a capacity forces its own.
    Asked,
    All,
}

/// Gives `steps` to `allocator`, and returns the index of the one that it refused.
fn play<A: Allocator + ?Sized>(
    allocator: &mut A,
    steps: &[Step],
    releases: Releases,
    mut after_each: impl FnMut(usize, &A),
) -> Result<Option<usize>, ReplayError> {
    for (index, step) in steps.iter().enumerate() {
        if step.is_during_work && step.kind == Kind::Alloc {
            allocator.begin_work(step.slot);
        }
        match (step.kind, releases) {
            (Kind::Alloc, _) if allocator.alloc(step.slot, step.owner, step.bytes)? => {}
            (Kind::Alloc, _) => return Ok(Some(index)),
            (Kind::Defer, _) => allocator.defer(step.slot),
            (Kind::Free, _) => allocator.free(step.slot)?,
            (Kind::DropPool | Kind::EmptyPool, _) => {
                allocator.drop_pool(step.owner, step.kind == Kind::EmptyPool)?
            }
            (_, Releases::None) | (Kind::DeviceFull, Releases::Asked) => {}
            (Kind::EmptyCache | Kind::DeviceFull, _) => allocator.empty_cache(true)?,
            (Kind::BeforeCapture, _) => allocator.empty_cache(false)?,
        }
        after_each(index, allocator);
    }
    Ok(None)
}

impl Workload<'_> {
    /// Replays the requests under `policy`, which starts with nothing cached.
    ///
    /// The cache is emptied wherever the program emptied it. Without a capacity the device has no limit,
    /// and the cache is also emptied where the recorded device was full, so that a model of the recorded
    /// allocator retraces the run. With one, each policy meets a full device in its own way.
    pub fn replay(&self, policy: &Policy, capacity_bytes: Option<u64>) -> Result<Outcome, ReplayError> {
        let releases = if capacity_bytes.is_some() { Releases::Asked } else { Releases::All };
        let capacity_bytes = capacity_bytes.unwrap_or(MAX_CAPACITY_BYTES);
        let mut allocator = self.allocator(policy, capacity_bytes)?;

        let mut reserved = vec![(0, 0)];
        let (mut requested_bytes, mut held_bytes) = (0, 0);
        // For each stretch with one amount reserved: the steps to its most requested.
        let mut crests = Vec::<(usize, Level)>::new();
        let refused = play(&mut *allocator, &self.steps, releases, |index, allocator| {
            let step = &self.steps[index];
            match step.kind {
                Kind::Free => return requested_bytes -= step.bytes,
                Kind::Defer => return,
                _ => requested_bytes += step.bytes,
            }
            held_bytes = allocator.reserved_bytes();
            match reserved.last_mut() {
                Some(last) if last.0 == step.events_done() => last.1 = held_bytes,
                Some(last) if last.1 == held_bytes => {}
                _ => reserved.push((step.events_done(), held_bytes)),
            }
            let crest = (index + 1, Level { requested_bytes, reserved_bytes: held_bytes });
            match crests.last_mut().filter(|last| last.1.reserved_bytes == held_bytes) {
                Some(last) if last.1.requested_bytes >= requested_bytes => {}
                Some(last) => *last = crest,
                None => crests.push(crest),
            }
        })?;
        let peak_reserved_bytes = allocator.peak_reserved_bytes();

        let layout = if let Some(index) = refused {
            self.layout(&*allocator, index, Some(&self.steps[index]))
        } else {
            // The fullest instant is known only afterwards, so the way there is played again.
            drop(allocator);
            let mut allocator = self.allocator(policy, capacity_bytes)?;
            let most_held_bytes = crests.iter().map(|(_, level)| level.reserved_bytes).max().unwrap_or(0);
            let steps = &self.steps[..fullest(crests.into_iter(), most_held_bytes)];
            let done = play(&mut *allocator, steps, releases, |_, _| ())?.unwrap_or(steps.len());
            self.layout(&*allocator, done, steps.last())
        };
        Ok(Outcome {
            peak_reserved_bytes,
            reserved,
            refusal: refused.map(|index| self.refusal(index)),
            layout,
        })
    }

    /// What `policy` reserves at most, or `None` if it refuses a request. It is [`Self::replay`] without the details.
    pub fn peak_bytes(
        &self,
        policy: &Policy,
        capacity_bytes: Option<u64>,
    ) -> Result<Option<u64>, ReplayError> {
        let releases = if capacity_bytes.is_some() { Releases::Asked } else { Releases::All };
        let mut allocator = self.allocator(policy, capacity_bytes.unwrap_or(MAX_CAPACITY_BYTES))?;
        let refused = play(&mut *allocator, &self.steps, releases, |_, _| ())?;
        Ok(refused.is_none().then(|| allocator.peak_reserved_bytes()))
    }

    /// What `policy` reserves at most, and the most by which it falls short of the recording at any request.
    pub fn retrace(&self, policy: &Policy) -> Result<Option<(u64, u64)>, ReplayError> {
        let mut allocator = self.allocator(policy, MAX_CAPACITY_BYTES)?;
        let (mut levels, mut shortfall_bytes) = (self.timeline.levels().enumerate(), 0);
        let refused = play(&mut *allocator, &self.steps, Releases::All, |index, allocator| {
            let step = &self.steps[index];
            if step.kind == Kind::Alloc && step.events_done() > 0 {
                let recorded =
                    levels.find(|&(done, _)| done == step.events_done()).map_or(0, |it| it.1.reserved_bytes);
                shortfall_bytes = shortfall_bytes.max(recorded.saturating_sub(allocator.reserved_bytes()));
            }
        })?;
        Ok(refused.is_none().then(|| (allocator.peak_reserved_bytes(), shortfall_bytes)))
    }

    /// The policy's worst case, if this workload leaves room for one.
    pub fn worst_case(&self, policy: &Policy) -> Option<Policy> {
        match policy {
            Policy::Clearway(settings) if self.timeline.history() != History::None => {
                Some(Policy::ClearwayAtWorst(settings.clone()))
            }
            _ => None,
        }
    }

    /// Whether `policy`, on a device of `capacity_bytes`, gets as far as the recorded failure at `event`
    /// and then grants that request, in its worst case too.
    ///
    /// # Panics
    /// If the timeline has no such event.
    pub fn grants(&self, policy: &Policy, capacity_bytes: u64, event: usize) -> Result<bool, ReplayError> {
        if self
            .worst_case(policy)
            .map_or(Ok(false), |worst| self.grants(&worst, capacity_bytes, event).map(|yes| !yes))?
        {
            return Ok(false);
        }
        let request = &self.timeline.events()[event];
        let owner =
            self.owners.iter().position(|owner| (owner.stream, owner.pool) == (request.stream, request.pool));
        let Some(owner) = owner.filter(|_| request.size_bytes <= capacity_bytes.min(MAX_CAPACITY_BYTES))
        else {
            return Ok(false);
        };
        let mut allocator = self.allocator(policy, capacity_bytes)?;
        let steps = &self.steps[..self.steps.partition_point(|step| step.events_done() <= event)];
        // The frees that the recorded allocator waited for had not completed when the request was made.
        let is_before = |step: &Step| !step.is_late && step.kind != Kind::DeviceFull;
        let steps = &steps[..steps.iter().rposition(is_before).map_or(0, |last| last + 1)];
        Ok(play(&mut *allocator, steps, Releases::Asked, |_, _| ())?.is_none()
            && allocator.alloc(self.slot_count as u32, owner as u32, request.size_bytes.max(1))?)
    }

    fn allocator<'a>(
        &'a self,
        policy: &'a Policy,
        capacity_bytes: u64,
    ) -> Result<Box<dyn Allocator + 'a>, ReplayError> {
        // The extra slot is for a request that failed in the recording.
        let (capacity_bytes, slots) = (capacity_bytes.min(MAX_CAPACITY_BYTES), self.slot_count + 1);
        let model =
            |options, is_expandable| Model::new(options, is_expandable, capacity_bytes, &self.owners, slots);
        Ok(match policy {
            Policy::Clearway(settings) | Policy::ClearwayAtWorst(settings) => {
                let is_worst_case = matches!(policy, Policy::ClearwayAtWorst(_));
                Box::new(OnHost::new(self, (**settings).clone(), capacity_bytes, is_worst_case)?)
            }
            Policy::PyTorch(options) => Box::new(model(options, false)),
            Policy::PyTorchExpandable(options) => Box::new(model(options, true)),
        })
    }

    /// The memory of an allocator that has played `steps_done` steps, as the request `focus` sees it.
    fn layout(&self, allocator: &dyn Allocator, steps_done: usize, focus: Option<&Step>) -> Layout {
        let events_done = steps_done.checked_sub(1).map_or(0, |last| {
            // Up to a refused request, frees may have been asked for that no step shows.
            self.steps[last].events_done().max(focus.map_or(0, Step::events_done).saturating_sub(1))
        });
        let recorded = self.timeline.live_after(events_done);
        let mut live = vec![None; self.slot_count];
        for step in self.steps[..steps_done].iter().filter(|step| step.kind == Kind::Alloc) {
            let found = recorded.binary_search_by_key(&step.address, |block| block.address);
            live[step.slot as usize] = found.ok().map(|index| recorded[index]);
        }
        let request = focus.filter(|step| step.kind == Kind::Alloc && step.events_done() > 0);
        let stream = request.map(|step| self.owners[step.owner as usize].stream);
        Layout::new(events_done, stream, allocator.regions(&live))
    }

    fn refusal(&self, index: usize) -> Refusal {
        let step = &self.steps[index];
        let event = step.events_done().checked_sub(1);
        let at_start =
            || self.timeline.live_at_start().iter().find(|block| block.address == step.address)?.origin;
        Refusal {
            event,
            request: self.steps[..=index].iter().filter(|step| step.kind == Kind::Alloc).count(),
            requested_bytes: step.bytes,
            stream: self.owners[step.owner as usize].stream,
            origin: event.map_or_else(at_start, |event| self.timeline.events()[event].origin),
        }
    }
}

/// Replays one device on a runtime of its own, which starts with nothing cached and never empties its cache.
///
/// The blocks live at the start are allocated first. Each recorded stream gets a stream, and a
/// block is freed where PyTorch's free completed, so both allocators hold it equally long.
/// `settings` applies, except for the backend and its capacity.
///
/// The device is idle throughout, so this measures placement alone. [`Workload`] keeps it as busy as the recording
/// shows, compares policies, and takes a capacity.
pub fn replay(timeline: &Timeline, settings: Builder) -> Result<Replay, ReplayError> {
    let workload = Workload::new(timeline)?;
    let mut allocator = OnHost::new(&workload, settings, MAX_CAPACITY_BYTES, false)?;
    let steps = workload.steps.iter().filter(|step| step.kind != Kind::Defer);
    let steps: Vec<_> = steps.map(|step| step.on_an_idle_device()).collect();
    play(&mut allocator, &steps, Releases::None, |_, _| ())?;
    allocator.finish()
}
