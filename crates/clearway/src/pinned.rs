//! Host memory that devices copy to and from without blocking anyone.

use std::time::Duration;

use bytemuck::Pod;
use clearway_queue::{Call, WaitKind};

use crate::block::Block;
use crate::buffer::{bytes_of, slice_of};
use crate::collective::{DriverExt, MarkerExt};
use crate::wait::Wait;
use crate::{Buffer, Device, Result};

/// An array in pinned host memory, for [`Stream::copy_to_device`](crate::Stream::copy_to_device) and
/// [`Stream::copy_to_host`](crate::Stream::copy_to_host).
///
/// It comes from a cache that takes at most 2 MiB more than a request. Dropping it never blocks: it is
/// not reused under a pending copy, and only the reaper frees it, after a [trim](Device::trim).
///
/// ```
/// # let device = clearway::Device::open(0)?;
/// let stream = device.new_stream()?;
/// let (numbers, mut on_host) = (stream.upload(&[1u32, 2, 3])?, device.pinned_zeros::<u32>(3)?);
/// stream.copy_to_host(&numbers, &mut on_host)?; // queued
/// assert_eq!(on_host.read(|numbers| numbers.to_vec())?, [1, 2, 3]); // blocks for that copy alone
/// # Ok::<(), clearway::Error>(())
/// ```
pub struct PinnedBuffer<T>(pub(crate) Buffer<T>);

/// Keeps graphs off a block while the host uses it.
struct OnHost<'a> {
    block: &'a Block,
    writes: bool,
}

impl<'a> OnHost<'a> {
    /// Returns once no queued work conflicts.
    fn begin(
        block: &'a Block,
        writes: bool,
        timeout: Option<Duration>,
        (kind, call): (WaitKind, Call),
    ) -> Result<Self> {
        let order = block.shared().map(|shared| shared.order.read());
        block.with_usage(|usage| usage.on_host[usize::from(writes)] += 1);
        let this = Self { block, writes };
        let markers = block.conflicts(writes)?;
        drop(order);
        let (driver, mut wait) = (block.home.device().driver(), None);
        for marker in &markers {
            // A copy out of the buffer that was behind a failure has left the contents as they were.
            if marker.known_passed()
                && (marker.upstream().is_spent() || writes && marker.upstream().failure().is_some())
            {
                marker.observe();
            } else {
                let wait = wait.get_or_insert_with(|| Wait::begin(driver, kind, call, timeout));
                wait.for_marker(marker, format_args!("a copy of the pinned buffer"))?;
            }
        }
        block.check_contents()?;
        if driver.monitor().is_on() {
            driver.monitor().host_access(driver.info().ordinal, call, block.used(writes));
        }
        Ok(this)
    }
}

impl Drop for OnHost<'_> {
    fn drop(&mut self) {
        self.block.with_usage(|usage| usage.on_host[usize::from(self.writes)] -= 1);
    }
}

impl Device {
    /// Allocates pinned memory that holds a copy of `data`.
    #[track_caller]
    pub fn pinned_from<T: Pod>(&self, data: &[T]) -> Result<PinnedBuffer<T>> {
        // SAFETY: all of it is written next.
        let mut buffer = unsafe { self.pinned_uninit(data.len()) }?;
        buffer.write(|contents| contents.copy_from_slice(data))?;
        Ok(buffer)
    }

    /// Allocates pinned memory that holds `len` zeros.
    #[track_caller]
    pub fn pinned_zeros<T: Pod>(&self, len: usize) -> Result<PinnedBuffer<T>> {
        // SAFETY: all of it is written next.
        let mut buffer = unsafe { self.pinned_uninit(len) }?;
        buffer.write(bytemuck::fill_zeroes)?;
        Ok(buffer)
    }

    /// Allocates pinned memory and leaves its contents as they are.
    ///
    /// # Safety
    /// Each element is written before it is read. Until then it holds whatever an earlier buffer left.
    #[track_caller]
    pub unsafe fn pinned_uninit<T: Pod>(&self, len: usize) -> Result<PinnedBuffer<T>> {
        Ok(PinnedBuffer(Buffer::new(Block::pinned(self, bytes_of::<T>(len))?, len)))
    }
}

impl<T: Pod> PinnedBuffer<T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Its address, which never changes, or 0 if it holds no bytes.
    pub fn address(&self) -> u64 {
        self.0.address()
    }

    /// Calls `read` on the contents. It **blocks** until the last copy into the buffer has ended.
    #[track_caller]
    pub fn read<R>(&self, read: impl FnOnce(&[T]) -> R) -> Result<R> {
        self.read_within(None, (WaitKind::Event, Call::here("PinnedBuffer::read")), read)
    }

    /// Like [`Self::read`], but gives up with [`Error::Timeout`](crate::Error::Timeout).
    #[track_caller]
    pub fn read_timeout<R>(&self, timeout: Duration, read: impl FnOnce(&[T]) -> R) -> Result<R> {
        self.read_within(Some(timeout), (WaitKind::Event, Call::here("PinnedBuffer::read")), read)
    }

    /// Calls `write` on the contents. It **blocks** until every copy to or from the buffer has ended. Like
    /// [`Self::read`], it fails while the buffer holds the result of work that has failed.
    #[track_caller]
    pub fn write<R>(&mut self, write: impl FnOnce(&mut [T]) -> R) -> Result<R> {
        self.write_within(None, write)
    }

    /// Like [`Self::write`], but gives up with [`Error::Timeout`](crate::Error::Timeout).
    #[track_caller]
    pub fn write_timeout<R>(&mut self, timeout: Duration, write: impl FnOnce(&mut [T]) -> R) -> Result<R> {
        self.write_within(Some(timeout), write)
    }

    pub(crate) fn read_within<R>(
        &self,
        timeout: Option<Duration>,
        reason: (WaitKind, Call),
        read: impl FnOnce(&[T]) -> R,
    ) -> Result<R> {
        let _on_host = OnHost::begin(&self.0.block, false, timeout, reason)?;
        // SAFETY: it is host memory of this length, and any bytes are a valid `T`. No write is pending,
        // `&self` keeps streams from queuing one, and `_on_host` keeps graphs from it.
        Ok(read(unsafe { &*slice_of((self.address(), self.len())) }))
    }

    #[track_caller]
    fn write_within<R>(&mut self, timeout: Option<Duration>, write: impl FnOnce(&mut [T]) -> R) -> Result<R> {
        let _on_host = OnHost::begin(
            &self.0.block,
            true,
            timeout,
            (WaitKind::Event, Call::here("PinnedBuffer::write")),
        )?;
        // SAFETY: it is host memory of this length, and any bytes are a valid `T`. No use is pending,
        // `&mut self` keeps streams from queuing one, and `_on_host` keeps graphs from it.
        Ok(write(unsafe { &mut *slice_of((self.address(), self.len())) }))
    }
}

impl<T> std::fmt::Debug for PinnedBuffer<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Pinned{:?}", self.0)
    }
}
