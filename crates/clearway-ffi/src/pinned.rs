//! Pinned host memory. Each device has a cache of it, whose blocks every device can use.

use std::ffi::c_void;
use std::time::Instant;

use clearway::{Category, Device, Error, Result};
use clearway_alloc::{Class, Role, Trim, TrimWait};
use clearway_queue::Call;

use crate::device::if_in_use;
use crate::memory::live;
use crate::process::is_forked;
use crate::status::{guard, null, write_sized};
use crate::{ClearwayStats, ClearwayStatus, ClearwayStream, open};

/// Has `act` look for a block in the heap of each size.
fn in_its_heap(device: u32, act: impl Fn(&Device, Class) -> clearway_alloc::Result<()>) -> Result<()> {
    let unused =
        || Error::InvalidArgument(format!("device {device} has no pinned memory: name the block's own"));
    let device = if_in_use(device)?.ok_or_else(unused)?;
    Ok(act(&device, Class::Large).or_else(|_| act(&device, Class::Small))?)
}

/// Allocates pinned memory that no queued work uses, and opens the device. It takes at most 2 MiB more than is asked
/// for. Zero bytes give null.
///
/// # Safety
/// `out` is writable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clearway_pinned_alloc(
    device: u32,
    bytes: u64,
    out: *mut *mut c_void,
) -> ClearwayStatus {
    guard(|| {
        // SAFETY: the caller says that it is writable.
        let (device, out) = (open(device)?, unsafe { out.as_mut() }.ok_or_else(|| null("out"))?);
        let (allocator, cache) = device.pinned_allocator();
        let address =
            if bytes == 0 { 0 } else { allocator.allocate(cache, bytes, Role::Raw, Category::Pinned)? };
        *out = std::ptr::with_exposed_provenance_mut(address as usize);
        Ok(())
    })
}

/// Like `clearway_record_stream`, for a block of `device`'s pinned memory and a stream of any device.
///
/// # Safety
/// `stream` is live.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clearway_pinned_record_stream(
    device: u32,
    address: *mut c_void,
    stream: *const ClearwayStream,
) -> ClearwayStatus {
    guard(|| {
        // SAFETY: the caller says that the stream is live.
        let stream = unsafe { live(stream) }?;
        let (queue, queues) = (stream.queue(), &stream.device().allocator().queues);
        in_its_heap(device, |device, class| {
            device.pinned_allocator().1.record_use(class, address.addr() as u64, queue, queues)
        })
    })
}

/// Frees memory from `clearway_pinned_alloc`. It never blocks, and null is ignored.
///
/// # Safety
/// Nothing uses the memory from now on, but work that is queued already on a recorded stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clearway_pinned_free(device: u32, address: *mut c_void) -> ClearwayStatus {
    guard(|| {
        if address.is_null() || is_forked() {
            return Ok(());
        }
        in_its_heap(device, |device, class| {
            let (allocator, cache) = device.pinned_allocator();
            allocator.free_raw(cache, class, address.addr() as u64)
        })
    })
}

/// Has a device's cache of pinned memory released. It **blocks** for that only while the device is idle: the rest
/// goes back later by itself.
#[unsafe(no_mangle)]
pub extern "C" fn clearway_pinned_empty_cache(device: u32) -> ClearwayStatus {
    guard(|| {
        let Some(device) = if_in_use(device)? else { return Ok(()) };
        Trim::begin(device.pinned_allocator().0, None)?
            .finish(TrimWait::OwnWork(Some(Instant::now())), Call::here("empty_cache"))?;
        Ok(())
    })
}

/// Like `clearway_stats`, for pinned memory.
///
/// # Safety
/// `size` bytes at `out` are writable. Pass `sizeof *out`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clearway_pinned_stats(
    device: u32,
    out: *mut ClearwayStats,
    size: usize,
) -> ClearwayStatus {
    guard(|| {
        let stats = if_in_use(device)?.map(|device| device.pinned_stats().into()).unwrap_or_default();
        // SAFETY: the caller vouches for `out`, and every field is a `u64`.
        unsafe { write_sized(stats, out, size) }
    })
}

/// Like `clearway_reset_peak_stats`, or with `totals` like `clearway_reset_total_stats`, for pinned memory.
#[unsafe(no_mangle)]
pub extern "C" fn clearway_pinned_reset_stats(device: u32, totals: bool) -> ClearwayStatus {
    guard(|| {
        if let Some(device) = if_in_use(device)? {
            let (allocator, _) = device.pinned_allocator();
            if totals { allocator.reset_totals() } else { allocator.reset_peaks() }
        }
        Ok(())
    })
}
