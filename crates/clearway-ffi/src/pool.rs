//! Pools, their checkpoints, and the caller's own captures.

use std::ffi::c_void;

use clearway::{Category, Checkpoint, Pool, PoolOptions, PoolSource, Result};
use clearway_alloc::{PoolKind, PoolLabel};
use clearway_queue::Closed;

use crate::device::if_in_use;
use crate::memory::live;
use crate::status::{give, guard, null, take_back, write};
use crate::{ClearwayBySize, ClearwayStatus, ClearwayStream, open, runtime};

/// Memory that is kept apart from a device's own cache.
#[derive(Debug)]
pub struct ClearwayPool(Pool);

/// The blocks that a pool had at one moment.
#[derive(Debug)]
pub struct ClearwayCheckpoint(Checkpoint);

/// A capture that the caller makes.
#[derive(Debug)]
pub struct ClearwayCapture(#[expect(dead_code, reason = "it acts by being held")] Closed);

/// The caller's own name for a pool, which events, snapshots and statistics repeat. Zeros for no pool.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct ClearwayLabel {
    /// Any number.
    pub first: u64,
    /// Any number.
    pub second: u64,
}

impl From<PoolLabel> for ClearwayLabel {
    fn from([first, second]: PoolLabel) -> Self {
        Self { first, second }
    }
}

/// Memory of the caller's, for a pool to hand out. No function is called under one of Clearway's locks.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct ClearwaySource {
    /// The first argument of each function.
    pub context: *mut c_void,
    /// Gives device memory that is aligned to 256 bytes, or null. It runs on the thread that allocates.
    pub allocate: Option<unsafe extern "C" fn(context: *mut c_void, bytes: u64) -> *mut c_void>,
    /// Takes back one allocation, on which all work has ended. It runs on threads of Clearway's.
    pub free: Option<unsafe extern "C" fn(context: *mut c_void, address: *mut c_void, bytes: u64)>,
    /// The last call, on any thread. It alone may be null.
    pub release: Option<unsafe extern "C" fn(context: *mut c_void)>,
}

struct ForeignSource(ClearwaySource);

// SAFETY: the caller of `clearway_pool_new` says that any thread may call the functions.
unsafe impl Send for ForeignSource {}
// SAFETY: likewise.
unsafe impl Sync for ForeignSource {}

// SAFETY: the caller of `clearway_pool_new` makes this trait's promises.
unsafe impl PoolSource for ForeignSource {
    fn allocate(&self, bytes: u64) -> Option<u64> {
        // SAFETY: the context is live until `release`.
        Some(unsafe { self.0.allocate?(self.0.context, bytes) }.expose_provenance() as u64)
            .filter(|&at| at != 0)
    }

    fn free(&self, address: u64, bytes: u64) {
        if let Some(free) = self.0.free {
            // SAFETY: the context is live until `release`, and the memory came from `allocate`.
            unsafe { free(self.0.context, std::ptr::with_exposed_provenance_mut(address as usize), bytes) }
        }
    }
}

impl Drop for ForeignSource {
    fn drop(&mut self) {
        if let Some(release) = self.0.release {
            // SAFETY: this is the last call.
            unsafe { release(self.0.context) }
        }
    }
}

/// # Safety
/// `pool` is null or live.
unsafe fn live_pool<'a>(pool: *const ClearwayPool) -> Result<&'a Pool> {
    // SAFETY: as the caller says.
    runtime().and_then(|_| unsafe { pool.as_ref() }.map(|pool| &pool.0).ok_or_else(|| null("pool")))
}

fn blocks_of(pool: &Pool) -> Result<Vec<u64>> {
    Ok(pool.device().allocator().pool_blocks(pool.core())?)
}

/// Makes a pool. Until it, its streams and its checkpoints have been released, it gives memory back only to
/// make room for a request of its own. `source` is null for the driver's memory.
///
/// # Safety
/// `out` is writable. A source is as its fields say, and its `release` is called even if this fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clearway_pool_new(
    device: u32,
    label: ClearwayLabel,
    source: *const ClearwaySource,
    out: *mut *mut ClearwayPool,
) -> ClearwayStatus {
    guard(|| {
        // SAFETY: the caller says that it is null or a source.
        let source = unsafe { source.as_ref() }.copied().map(ForeignSource);
        if let Some(ForeignSource(source)) = &source {
            source.allocate.ok_or_else(|| null("source->allocate"))?;
            source.free.ok_or_else(|| null("source->free"))?;
        }
        let options = source.into_iter().fold(PoolOptions::new(), PoolOptions::source);
        let pool = open(device)?.new_pool_of(PoolKind::Private, [label.first, label.second], options)?;
        // SAFETY: the caller says that it is writable.
        unsafe { give(ClearwayPool(pool), out) }
    })
}

/// Makes a pool whose blocks behave as all do under `CLEARWAY_NO_CACHING`.
///
/// # Safety
/// `out` is writable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clearway_pool_new_uncached(
    device: u32,
    out: *mut *mut ClearwayPool,
) -> ClearwayStatus {
    // SAFETY: the caller says that it is writable.
    guard(|| unsafe {
        give(ClearwayPool(open(device)?.new_pool_of(PoolKind::Uncached, [0; 2], PoolOptions::new())?), out)
    })
}

/// Drops a pool. Its blocks stay valid, and the rest of its memory is released behind the work so far.
///
/// # Safety
/// `pool` is null, or is live and is not used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clearway_pool_release(pool: *mut ClearwayPool) -> ClearwayStatus {
    // SAFETY: the caller gives it up.
    unsafe { take_back(pool) }
}

/// Gives each of a pool's blocks a segment of its own, and its start. Call it before any stream uses the pool.
///
/// # Safety
/// `pool` is live.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clearway_pool_forbid_splitting(pool: *const ClearwayPool) -> ClearwayStatus {
    // SAFETY: the caller says that it is live.
    guard(|| unsafe { live_pool(pool) }.map(|pool| pool.core().forbid_splitting()))
}

/// Keeps all of a pool's memory with its streams until the pool is released, even on a full device.
///
/// # Safety
/// `pool` is live.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clearway_pool_freeze(pool: *const ClearwayPool) -> ClearwayStatus {
    // SAFETY: the caller says that it is live.
    guard(|| unsafe { live_pool(pool) }.map(|pool| pool.core().freeze()))
}

/// Notes that a capture uses a pool. From then on none of its memory changes streams or goes back.
///
/// # Safety
/// `pool` is live.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clearway_pool_dedicate_to_graphs(pool: *const ClearwayPool) -> ClearwayStatus {
    // SAFETY: the caller says that it is live.
    guard(|| unsafe { live_pool(pool) }.map(|pool| pool.core().dedicate_to_graphs()))
}

/// Sets whether a pool's free memory serves other requests of the same stream when the device is full.
///
/// # Safety
/// `pool` is live.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clearway_pool_set_lending(pool: *const ClearwayPool, lends: bool) -> ClearwayStatus {
    // SAFETY: the caller says that it is live.
    guard(|| unsafe { live_pool(pool) }.map(|pool| pool.core().set_lending(lends)))
}

/// Gives the same stream, allocating from a pool. With `is_captured`, its blocks count as a graph's.
///
/// # Safety
/// `stream` and `pool` are live, and `out` is writable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clearway_stream_in_pool(
    stream: *const ClearwayStream,
    pool: *const ClearwayPool,
    is_captured: bool,
    out: *mut *mut ClearwayStream,
) -> ClearwayStatus {
    let category = if is_captured { Category::Graph } else { Category::Buffer };
    // SAFETY: the caller vouches for all three.
    guard(|| unsafe {
        give(ClearwayStream(live(stream)?.in_pool(live_pool(pool)?)?.in_category(category)), out)
    })
}

/// Calls `visit` with each of a pool's live blocks, in the order of their addresses.
///
/// # Safety
/// `pool` is live, and `visit` takes `context`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clearway_pool_blocks(
    pool: *const ClearwayPool,
    visit: Option<unsafe extern "C" fn(context: *mut c_void, block: *mut c_void)>,
    context: *mut c_void,
) -> ClearwayStatus {
    // SAFETY: the caller vouches for the pool and for `visit`.
    guard(|| unsafe {
        let visit = visit.ok_or_else(|| null("visit"))?;
        let blocks = blocks_of(live_pool(pool)?)?;
        blocks.into_iter().for_each(|at| visit(context, std::ptr::with_exposed_provenance_mut(at as usize)));
        Ok(())
    })
}

/// Calls `visit` with the reserved bytes of each label that a device's pools have had.
///
/// # Safety
/// `visit` takes `context`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clearway_pool_stats(
    device: u32,
    visit: Option<
        unsafe extern "C" fn(context: *mut c_void, label: ClearwayLabel, reserved: *const ClearwayBySize),
    >,
    context: *mut c_void,
) -> ClearwayStatus {
    guard(|| {
        let visit = visit.ok_or_else(|| null("visit"))?;
        for (label, reserved) in
            if_in_use(device)?.iter().flat_map(|device| device.allocator().reserved_by_pool())
        {
            // SAFETY: the caller vouches for `visit`.
            unsafe { visit(context, label.into(), &reserved.into()) };
        }
        Ok(())
    })
}

/// Like `clearway_empty_cache`, for the released pools that had one label.
#[unsafe(no_mangle)]
pub extern "C" fn clearway_empty_pool(label: ClearwayLabel, own_device: i32) -> ClearwayStatus {
    guard(|| runtime()?.empty_pools(Some([label.first, label.second]), own_device.try_into().ok()).map(drop))
}

/// Saves which of a pool's blocks are allocated.
///
/// # Safety
/// `pool` is live, and `out` is writable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clearway_checkpoint_new(
    pool: *const ClearwayPool,
    out: *mut *mut ClearwayCheckpoint,
) -> ClearwayStatus {
    // SAFETY: the caller vouches for both.
    guard(|| unsafe { give(ClearwayCheckpoint(live_pool(pool)?.checkpoint()?), out) })
}

/// Frees a pool's blocks, and allocates those of its checkpoint at their old addresses. It stops halfway, with
/// `FAILED`, if a recorded stream still uses memory that it needs. `clearway_pool_blocks` then tells what is live.
///
/// # Safety
/// Both are live, and each block that is not in the checkpoint may be passed to `clearway_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clearway_checkpoint_restore(
    pool: *const ClearwayPool,
    checkpoint: *const ClearwayCheckpoint,
) -> ClearwayStatus {
    // SAFETY: the caller vouches for both, and for the blocks.
    guard(|| unsafe {
        let (pool, checkpoint) = (live_pool(pool)?, checkpoint.as_ref().ok_or_else(|| null("checkpoint"))?);
        pool.restore(&checkpoint.0, &blocks_of(pool)?)
    })
}

/// Drops a checkpoint.
///
/// # Safety
/// `checkpoint` is null, or is live and is not used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clearway_checkpoint_release(checkpoint: *mut ClearwayCheckpoint) -> ClearwayStatus {
    // SAFETY: the caller gives it up.
    unsafe { take_back(checkpoint) }
}

/// Pauses all of Clearway's calls on a device that could invalidate a capture. Call it before the capture
/// begins. It **blocks** until those in progress have ended, for at most `CLEARWAY_OOM_WAIT`.
///
/// # Safety
/// `out` is writable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clearway_capture_begin(
    device: u32,
    out: *mut *mut ClearwayCapture,
) -> ClearwayStatus {
    // SAFETY: the caller says that it is writable.
    guard(|| unsafe { give(ClearwayCapture(open(device)?.close_gate()?), out) })
}

/// The same pause for a capture that has begun already. It asks the driver whether `stream` takes part in one,
/// and gives null if not.
///
/// # Safety
/// `stream` is live, and `out` is writable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clearway_capture_join(
    stream: *const ClearwayStream,
    out: *mut *mut ClearwayCapture,
) -> ClearwayStatus {
    // SAFETY: the caller vouches for both.
    guard(|| unsafe {
        match runtime().and_then(|_| live(stream)?.join_capture())? {
            Some(capture) => give(ClearwayCapture(capture), out),
            None => write(std::ptr::null_mut(), out),
        }
    })
}

/// Ends a pause, once the capture has ended.
///
/// # Safety
/// `capture` is null, or is live and is not used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clearway_capture_end(capture: *mut ClearwayCapture) -> ClearwayStatus {
    // SAFETY: the caller gives it up.
    unsafe { take_back(capture) }
}
