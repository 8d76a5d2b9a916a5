//! Runs a recorded device's requests through Clearway's own allocator.
//!
//! The host backend stands in for the GPU. No byte of the memory is touched, so the replay of an
//! 80 GiB run needs address space and little else.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use clearway::{Backend, Builder, Device, Runtime, Stream};

use crate::{Action, Timeline};

/// Several times the largest GPU. The allocator's records grow with the bytes that it holds, so
/// a file must not be able to ask for just any amount.
const MAX_REQUESTED_BYTES: u64 = 1 << 40;
/// Never the reason for a choice that the allocator makes.
const CAPACITY_BYTES: u64 = 4 * MAX_REQUESTED_BYTES;
/// PyTorch's pools hold 128 streams for a device.
const MAX_STREAMS: usize = 512;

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

/// Replays one device on a runtime of its own, which starts with nothing cached.
///
/// The blocks live at the start are allocated first. Each recorded stream gets a stream, and a
/// block is freed where PyTorch's free completed, so both allocators hold it equally long. The
/// streams are idle throughout. `settings` applies, except for the backend and its capacity.
pub fn replay(timeline: &Timeline, settings: Builder) -> Result<Replay, ReplayError> {
    if timeline.peak_requested_bytes() > MAX_REQUESTED_BYTES {
        return Err(ReplayError::TooMuchMemory { requested_bytes: timeline.peak_requested_bytes() });
    }
    let runtime = settings.backend(Backend::Host).host_capacity(CAPACITY_BYTES).build()?;
    let device = runtime.device(0)?;
    let mut player = Player { runtime, device, streams: HashMap::new(), live: HashMap::new() };

    for block in timeline.live_at_start() {
        player.alloc(block.address, block.requested_bytes, block.stream)?;
    }
    for event in timeline.events() {
        match event.action {
            Action::Alloc => player.alloc(event.address, event.size_bytes, event.stream)?,
            Action::FreeCompleted => player.free(event.address)?,
            _ => {}
        }
    }

    let stats = player.device.stats();
    Ok(Replay {
        peak_requested_bytes: stats.requested_bytes.all.peak,
        peak_reserved_bytes: stats.reserved_bytes.all.peak,
        mappings: stats.mappings_made,
    })
}

struct Player {
    runtime: Runtime,
    device: Device,
    /// Our stream for each recorded handle.
    streams: HashMap<u64, Stream>,
    /// Our address for each recorded address that is live.
    live: HashMap<u64, u64>,
}

impl Player {
    fn alloc(&mut self, recorded_address: u64, size_bytes: u64, handle: u64) -> Result<(), ReplayError> {
        if size_bytes == 0 {
            return Ok(());
        }
        let stream_count = self.streams.len();
        let stream = match self.streams.entry(handle) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(_) if stream_count == MAX_STREAMS => return Err(ReplayError::TooManyStreams),
            Entry::Vacant(new) => new.insert(self.device.new_stream()?),
        };
        self.live.insert(recorded_address, stream.alloc_raw(size_bytes)?);
        Ok(())
    }

    fn free(&mut self, recorded_address: u64) -> Result<(), ReplayError> {
        if let Some(address) = self.live.remove(&recorded_address) {
            // SAFETY: `address` came from `alloc_raw` on this runtime, and is freed once, since it has
            // just left `live`. No work was ever queued on the memory, and nothing else knows of it.
            unsafe { self.runtime.free_raw(address) }?;
        }
        Ok(())
    }
}
