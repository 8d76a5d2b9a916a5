//! Clearway's own allocator, called as PyTorch's bridge calls it, with the host backend standing in for the GPU.
//!
//! No byte of the memory is touched, so its addresses are made up, and a run of any size can be replayed.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use clearway::{Builder, Device, Error, Pool, PoolOptions, Runtime, Stream};
use clearway_alloc::{Observer, PoolKind};
use clearway_driver::Backend;
use clearway_driver::host::{Hold, Host, HostConfig};
use clearway_queue::Closed;

use super::{Allocator, Capture, Owner, Replay, ReplayError, Workload};
use crate::explain::{Placed, Region};
use crate::pytorch_options::GRANULE_BYTES;
use crate::{Action, Allocation, Recorder, Timeline};

/// A release waits only for the reaper's thread to be scheduled.
const TRIM_TIMEOUT: Duration = Duration::from_secs(60);

/// In the worst case the capacity is what others have left of a large device, on which pages are longer.
const OTHERS_BYTES: u64 = 16 << 30;
const PAGE_BYTES: u64 = 20 << 20;

/// The work that keeps the device busy, by the slot whose free waits for it. It ends when the allocator waits for it.
#[derive(Debug, Clone, Default)]
struct Work(Arc<Mutex<BTreeMap<Option<u32>, Hold>>>);

impl Work {
    fn holds(&self) -> MutexGuard<'_, BTreeMap<Option<u32>, Hold>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Observer for Work {
    fn wait(&self, _: bool) -> bool {
        self.holds().clear();
        true
    }
}

pub(super) struct OnHost<'a> {
    host: Host,
    runtime: Runtime,
    device: Device,
    owners: &'a [Owner],
    /// Whether to take each doubt against Clearway.
    is_worst_case: bool,
    /// Our stream for each recorded handle.
    streams: HashMap<u64, Stream>,
    /// Each live pool by its number, with its view of each stream.
    pools: HashMap<u32, (Pool, HashMap<u64, Stream>)>,
    /// The number of each pool that we have made, by our id.
    numbers: HashMap<u64, u32>,
    /// Our address for each live request, and its pool.
    slots: Vec<Option<(u64, u32)>>,
    /// The freed blocks of dropped pools. They go back in the background, which is taken to be late.
    orphans: Vec<u64>,
    deferred: BTreeSet<u32>,
    work: Work,
    capture: Option<Closed>,
    refusal: Option<Error>,
}

/// Whether the recorded program had asked for expandable segments, which lets Clearway map its pools too.
fn asks_for_mapping(timeline: &Timeline) -> bool {
    timeline.common.recorder == Recorder::PyTorchExpandable
        || timeline.events().iter().any(|event| event.pool != 0 && event.action == Action::SegmentMap)
        || timeline.segments().iter().any(|segment| segment.pool != 0 && segment.is_expandable)
}

impl<'a> OnHost<'a> {
    pub(super) fn new(
        workload: &'a Workload<'a>,
        settings: Builder,
        capacity_bytes: u64,
        is_worst_case: bool,
    ) -> Result<Self, ReplayError> {
        let others_bytes = if is_worst_case { OTHERS_BYTES } else { 0 };
        // Timing decides which pages change streams, and so what each is left with when the device is full.
        let streams = workload.owners.iter().map(|owner| owner.stream).collect::<BTreeSet<_>>();
        let margin_bytes = (streams.len().saturating_sub(1) as u64 * PAGE_BYTES).min(capacity_bytes / 20);
        let config = HostConfig {
            capacity_bytes: Some(capacity_bytes.max(1) + others_bytes),
            ..HostConfig::default()
        };
        // SAFETY: a replay only allocates and frees.
        let host = unsafe { Host::imaginary(config) }.map_err(|error| Error::System(error.to_string()))?;
        let (runtime, work) = (settings.driver(Arc::new(host.clone())).build()?, Work::default());
        runtime.observe(Box::new(work.clone()))?;
        let device = runtime.device(0)?;
        if is_worst_case {
            let taken = host.open(0).and_then(|device| {
                device.allocate(others_bytes + margin_bytes / GRANULE_BYTES * GRANULE_BYTES)
            });
            taken.map_err(|error| Error::System(error.to_string()))?;
        }
        if asks_for_mapping(workload.timeline) {
            device.allocator().set_expandable_segments(true);
        }
        let (streams, pools, numbers, deferred, capture, refusal) = Default::default();
        // The extra slot is for a request that failed in the recording.
        let (owners, slots) = (&workload.owners[..], vec![None; workload.slot_count + 1]);
        Ok(Self {
            host,
            runtime,
            device,
            owners,
            is_worst_case,
            streams,
            pools,
            numbers,
            slots,
            orphans: Vec::new(),
            deferred,
            work,
            capture,
            refusal,
        })
    }

    /// The allocator's own figures, or the error with which it refused a request.
    pub(super) fn finish(mut self) -> Result<Replay, ReplayError> {
        let stats = self.device.stats();
        let replay = Replay {
            peak_requested_bytes: stats.requested_bytes.all.peak,
            peak_reserved_bytes: stats.reserved_bytes.all.peak,
            mappings: stats.mappings_made,
        };
        self.refusal.take().map_or(Ok(replay), |error| Err(error.into()))
    }

    fn stream(
        &mut self,
        Owner { stream: handle, pool, .. }: Owner,
        is_captured: bool,
    ) -> Result<&Stream, Error> {
        let stream = match self.streams.entry(handle) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(self.device.new_stream()?),
        };
        let (pool, views) = match self.pools.entry(pool) {
            _ if pool == 0 => return Ok(stream),
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let made =
                    self.device.new_pool_of(PoolKind::Private, [0, pool.into()], PoolOptions::new())?;
                self.numbers.insert(made.id(), pool);
                new.insert((made, HashMap::new()))
            }
        };
        if is_captured {
            pool.core().dedicate_to_graphs();
        }
        Ok(match views.entry(handle) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(stream.in_pool(pool)?),
        })
    }

    /// `address` has just left `slots` or `orphans`.
    fn give_back(&self, address: u64) -> Result<(), Error> {
        // SAFETY: `address` came from `alloc_raw` on this runtime, and is freed once, since nothing here holds it any
        // more. No work was ever queued on the memory, and nothing else knows of it.
        unsafe { self.runtime.free_raw(address) }
    }

    fn free_orphans(&mut self) -> Result<(), Error> {
        std::mem::take(&mut self.orphans).into_iter().try_for_each(|address| self.give_back(address))
    }
}

impl Drop for OnHost<'_> {
    fn drop(&mut self) {
        self.work.holds().clear();
    }
}

impl Allocator for OnHost<'_> {
    fn alloc(&mut self, slot: u32, owner: u32, bytes: u64) -> Result<bool, ReplayError> {
        let owner = self.owners[owner as usize];
        let is_captured =
            owner.capture == Capture::Yes || owner.capture == Capture::Maybe && self.is_worst_case;
        self.capture = match self.capture.take() {
            None if is_captured => Some(self.device.close_gate()?),
            capture => capture.filter(|_| is_captured),
        };
        if self.is_worst_case {
            self.work.holds().entry(None).or_insert_with(|| self.host.hold(0));
        }
        loop {
            match self.stream(owner, is_captured)?.alloc_raw(bytes) {
                Ok(address) => self.slots[slot as usize] = Some((address, owner.pool)),
                // It would have waited for the blocks that it was not told of.
                Err(Error::OutOfMemory(_))
                    if !is_captured && self.deferred.len() + self.orphans.len() > 0 =>
                {
                    self.deferred.clone().into_iter().try_for_each(|slot| self.free(slot))?;
                    self.free_orphans()?;
                    continue;
                }
                Err(error @ Error::OutOfMemory(_)) => self.refusal = Some(error),
                Err(error) => return Err(error.into()),
            }
            return Ok(self.refusal.is_none());
        }
    }

    fn begin_work(&mut self, slot: u32) {
        self.work.holds().entry(Some(slot)).or_insert_with(|| self.host.hold(0));
    }

    fn defer(&mut self, slot: u32) {
        self.deferred.insert(slot);
        self.begin_work(slot);
    }

    fn free(&mut self, slot: u32) -> Result<(), ReplayError> {
        if self.deferred.remove(&slot) {
            self.work.holds().remove(&Some(slot));
        }
        match self.slots[slot as usize].take() {
            Some((address, pool)) if pool != 0 && !self.pools.contains_key(&pool) => {
                self.orphans.push(address)
            }
            Some((address, _)) => self.give_back(address)?,
            None => {}
        }
        Ok(())
    }

    fn empty_cache(&mut self, is_certain: bool) -> Result<(), ReplayError> {
        self.capture = None;
        if is_certain || !self.is_worst_case {
            self.free_orphans()?;
            self.device.trim_timeout(TRIM_TIMEOUT)?;
        }
        Ok(())
    }

    /// Its memory goes back in the background, and a replay must not depend on how soon.
    fn drop_pool(&mut self, pool: u32, _: bool) -> Result<(), ReplayError> {
        self.capture = None;
        if self.pools.remove(&pool).is_some() {
            self.runtime.empty_pools(Some([0, pool.into()]), Some(0))?;
        }
        Ok(())
    }

    fn reserved_bytes(&self) -> u64 {
        self.device.allocator().totals().1
    }

    fn peak_reserved_bytes(&self) -> u64 {
        self.device.stats().reserved_bytes.all.peak
    }

    fn next_distinct_capacity_bytes(&self) -> Option<u64> {
        None
    }

    fn regions(&self, live: &[Option<Allocation>]) -> Vec<Region> {
        let requests: HashMap<_, _> = self
            .slots
            .iter()
            .zip(live)
            .filter_map(|(address, request)| address.map(|it| it.0).zip(*request))
            .collect();
        let recorded: HashMap<_, _> = self
            .streams
            .iter()
            .map(|(&recorded, stream)| (stream.handle().addr() as u64, recorded))
            .collect();
        let any_stream = self.owners.first().map_or(0, |owner| owner.stream);
        let mut segments = self.device.snapshot().segments;
        // Where the system put a range changes from run to run, and a report must not.
        segments.sort_by_key(|each| {
            (each.pool, each.is_large, each.stream, if each.is_mapped { each.address } else { each.serial })
        });
        let region = |segment: &clearway::history::Segment| {
            let placed = segment.blocks.iter().filter_map(|block| {
                Some(Placed::new(block.address - segment.address, block.bytes, requests.get(&block.address)?))
            });
            Region {
                address: None,
                size_bytes: segment.bytes,
                stream: recorded.get(&segment.stream).copied().unwrap_or(any_stream),
                pool: self.numbers.get(&segment.pool).copied().unwrap_or(0),
                blocks: placed.collect(),
            }
        };
        segments.iter().map(region).collect()
    }
}
