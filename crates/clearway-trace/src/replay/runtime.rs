//! Clearway's own allocator, with the host backend standing in for the GPU.
//!
//! No byte of the memory is touched, so its addresses are made up, and a run of any size can be replayed.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use clearway::{Builder, Device, Error, Runtime, Stream};
use clearway_driver::host::{Host, HostConfig};

use super::{Allocator, Owner, Replay, ReplayError};
use crate::Allocation;
use crate::explain::{Placed, Region};

/// The streams are idle, so a release waits only for the reaper's thread to be scheduled.
const TRIM_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct OnHost<'a> {
    runtime: Runtime,
    device: Device,
    owners: &'a [Owner],
    /// Our stream for each recorded handle. A private pool's requests are ordinary ones here.
    streams: HashMap<u64, Stream>,
    /// Our address for each live request.
    slots: Vec<Option<u64>>,
    refusal: Option<Error>,
}

impl<'a> OnHost<'a> {
    pub(super) fn new(
        settings: Builder,
        capacity_bytes: u64,
        owners: &'a [Owner],
        slot_count: usize,
    ) -> Result<Self, ReplayError> {
        let config = HostConfig { capacity_bytes: Some(capacity_bytes.max(1)), ..HostConfig::default() };
        // SAFETY: a replay only allocates and frees.
        let host = unsafe { Host::imaginary(config) }.map_err(|error| Error::System(error.to_string()))?;
        let runtime = settings.driver(Arc::new(host)).build()?;
        let device = runtime.device(0)?;
        Ok(Self {
            runtime,
            device,
            owners,
            streams: HashMap::new(),
            slots: vec![None; slot_count],
            refusal: None,
        })
    }

    /// The allocator's own figures, or the error with which it refused a request.
    pub(super) fn finish(self) -> Result<Replay, ReplayError> {
        let stats = self.device.stats();
        let replay = Replay {
            peak_requested_bytes: stats.requested_bytes.all.peak,
            peak_reserved_bytes: stats.reserved_bytes.all.peak,
            mappings: stats.mappings_made,
        };
        self.refusal.map_or(Ok(replay), |error| Err(error.into()))
    }
}

impl Allocator for OnHost<'_> {
    fn alloc(&mut self, slot: u32, owner: u32, bytes: u64) -> Result<bool, ReplayError> {
        let stream = match self.streams.entry(self.owners[owner as usize].stream) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(self.device.new_stream()?),
        };
        match stream.alloc_raw(bytes) {
            Ok(address) => self.slots[slot as usize] = Some(address),
            Err(error @ Error::OutOfMemory(_)) => self.refusal = Some(error),
            Err(error) => return Err(error.into()),
        }
        Ok(self.refusal.is_none())
    }

    fn free(&mut self, slot: u32) -> Result<(), ReplayError> {
        if let Some(address) = self.slots[slot as usize].take() {
            // SAFETY: `address` came from `alloc_raw` on this runtime, and is freed once, since it has
            // just left `slots`. No work was ever queued on the memory, and nothing else knows of it.
            unsafe { self.runtime.free_raw(address) }?;
        }
        Ok(())
    }

    fn empty_cache(&mut self) -> Result<(), ReplayError> {
        self.device.trim_timeout(TRIM_TIMEOUT)?;
        Ok(())
    }

    fn reserved_bytes(&self) -> u64 {
        self.device.stats().reserved_bytes.all.current
    }

    fn peak_reserved_bytes(&self) -> u64 {
        self.device.stats().reserved_bytes.all.peak
    }

    fn next_distinct_capacity_bytes(&self) -> Option<u64> {
        None
    }

    fn regions(&self, live: &[Option<Allocation>]) -> Vec<Region> {
        let requests: HashMap<_, _> =
            self.slots.iter().zip(live).filter_map(|(address, request)| address.zip(*request)).collect();
        let recorded: HashMap<_, _> = self
            .streams
            .iter()
            .map(|(&recorded, stream)| (stream.handle().addr() as u64, recorded))
            .collect();
        let any_stream = self.owners.first().map_or(0, |owner| owner.stream);
        let mut segments = self.device.snapshot().segments;
        // Where the system put a range changes from run to run, and a report must not.
        segments.sort_by_key(|each| {
            (each.is_large, each.stream, if each.is_mapped { each.address } else { each.serial })
        });
        let region = |segment: &clearway::history::Segment| {
            let placed = segment.blocks.iter().filter_map(|block| {
                Some(Placed::new(block.address - segment.address, block.bytes, requests.get(&block.address)?))
            });
            Region {
                address: None,
                size_bytes: segment.bytes,
                stream: recorded.get(&segment.stream).copied().unwrap_or(any_stream),
                is_private: false,
                blocks: placed.collect(),
            }
        };
        segments.iter().map(region).collect()
    }
}
