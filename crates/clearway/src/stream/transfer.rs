//! Filling buffers, and copying to, from and between them.

use std::time::Duration;

use bytemuck::Pod;
use clearway_driver::Transfer;
use clearway_queue::{Call, WaitKind};

use super::{Access, Making, Stream};
use crate::block::Block;
use crate::{Buffer, Error, PinnedBuffer, Result};

fn check_lengths(from: usize, to: usize) -> Result<()> {
    if from == to {
        return Ok(());
    }
    Err(Error::InvalidArgument(format!(
        "the source has {from} elements and the destination has {to}: a copy needs equal lengths"
    )))
}

impl Stream {
    /// Allocates a buffer of `len` zeros.
    #[track_caller]
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let mut buffer = self.buffer(len)?;
        self.fill(Call::here("zeros"), &mut buffer, 0)?;
        Ok(buffer)
    }

    /// Allocates a buffer that holds a copy of `data`, which may be changed as soon as this returns.
    /// It can block as [`Self::write`] does.
    #[track_caller]
    pub fn upload<T: Pod>(&self, data: &[T]) -> Result<Buffer<T>> {
        let mut buffer = self.buffer(data.len())?;
        self.write_as(Call::here("upload"), &mut buffer, data)?;
        Ok(buffer)
    }

    /// Sets every byte of a buffer to `value`.
    #[track_caller]
    pub fn fill_bytes<T: Pod>(&self, buffer: &mut Buffer<T>, value: u8) -> Result<()> {
        self.fill(Call::here("fill_bytes"), buffer, value)
    }

    fn fill<T: Pod>(&self, call: Call, buffer: &mut Buffer<T>, value: u8) -> Result<()> {
        let access = Access::write(buffer);
        self.check_local(&access)?;
        let (address, bytes) = (access.block.address, access.block.bytes);
        let driver = self.device().driver();
        let fill = |handle| match bytes {
            0 => Ok(()),
            // SAFETY: `self` holds the stream open, and `submit` gives the fill the buffer to itself.
            _ => Ok(driver.call(|device| unsafe { device.memset(handle, address, value, bytes) })?),
        };
        self.submit(call, &[access], Making::REPLACING, fill)
    }

    /// Replaces a buffer's contents with `data`, which may be changed as soon as this returns.
    ///
    /// The data waits in pinned memory. So this **blocks** while 256 MiB of earlier uploads wait on this stream,
    /// or 2 GiB on the whole device, for at most [`Builder::oom_wait`](crate::Builder::oom_wait).
    #[track_caller]
    pub fn write<T: Pod>(&self, buffer: &mut Buffer<T>, data: &[T]) -> Result<()> {
        self.write_as(Call::here("write"), buffer, data)
    }

    #[track_caller]
    fn write_as<T: Pod>(&self, call: Call, buffer: &mut Buffer<T>, data: &[T]) -> Result<()> {
        check_lengths(data.len(), buffer.len())?;
        self.check_local(&Access::write(buffer))?;
        self.device().pinned_allocator().0.wait_for_copies(self.queue().id, call)?;
        self.transfer(call, Transfer::ToDevice, &self.device().pinned_from(data)?.0, buffer)
    }

    /// Queues a copy from pinned memory into a buffer of the same length.
    #[track_caller]
    pub fn copy_to_device<T: Pod>(&self, from: &PinnedBuffer<T>, to: &mut Buffer<T>) -> Result<()> {
        self.check_local(&Access::write(to))?;
        self.transfer(Call::here("copy_to_device"), Transfer::ToDevice, &from.0, to)
    }

    /// Queues a copy from a buffer into pinned memory of the same length.
    #[track_caller]
    pub fn copy_to_host<T: Pod>(&self, from: &Buffer<T>, to: &mut PinnedBuffer<T>) -> Result<()> {
        self.check_local(&Access::read(from))?;
        self.transfer(Call::here("copy_to_host"), Transfer::ToHost, from, &mut to.0)
    }

    /// Like [`Self::launch`], for a library's own copy into pinned memory. It serves `clearway-math`, and is not stable.
    ///
    /// # Safety
    /// As for [`Self::launch`].
    #[doc(hidden)]
    #[track_caller]
    pub unsafe fn launch_to_host<T: Pod, R>(
        &self,
        (from, to): (&Buffer<T>, &mut PinnedBuffer<T>),
        enqueue: impl FnOnce(*mut std::ffi::c_void, (*const T, *mut T)) -> R,
    ) -> Result<R> {
        // SAFETY: as the caller says.
        unsafe { self.launch((from, &mut to.0), enqueue) }
    }

    /// Copies one buffer into another of the same length. Either may be on another device.
    ///
    /// In a capture, and in mapped mode on ROCm, the stream's device needs
    /// [peer access](crate::Device::enable_peer_access) to that other device.
    #[track_caller]
    pub fn copy<T: Pod>(&self, from: &Buffer<T>, to: &mut Buffer<T>) -> Result<()> {
        let transfer = if from.device() == self.device() && to.device() == self.device() {
            Transfer::Within
        } else {
            Transfer::Peer { from: from.device().ordinal(), to: to.device().ordinal() }
        };
        self.transfer(Call::here("copy"), transfer, from, to)
    }

    /// Copies a buffer to the host. It **blocks** until the copy has ended, which follows the work
    /// queued so far on this stream and the last write to the buffer.
    #[track_caller]
    pub fn download<T: Pod>(&self, buffer: &Buffer<T>) -> Result<Vec<T>> {
        self.read(buffer, None)
    }

    /// Like [`Self::download`], but gives up with [`Error::Timeout`].
    #[track_caller]
    pub fn download_timeout<T: Pod>(&self, buffer: &Buffer<T>, timeout: Duration) -> Result<Vec<T>> {
        self.read(buffer, Some(timeout))
    }

    #[track_caller]
    fn read<T: Pod>(&self, buffer: &Buffer<T>, timeout: Option<Duration>) -> Result<Vec<T>> {
        self.check_eager("download, unlike copy_to_host")?;
        let mut data = Vec::new();
        data.try_reserve_exact(buffer.len()).map_err(|error| {
            Error::System(format!(
                "the host has no room for a copy of {buffer:?} ({error}): use smaller buffers"
            ))
        })?;
        // SAFETY: the copy writes all of it before it is read.
        let mut staging = unsafe { self.device().pinned_uninit(buffer.len()) }?;
        let call = Call::here("download");
        self.check_local(&Access::read(buffer))?;
        self.transfer(call, Transfer::ToHost, buffer, &mut staging.0)?;
        staging
            .read_within(timeout, (WaitKind::Stream, call), |contents| data.extend_from_slice(contents))?;
        Ok(data)
    }

    fn transfer<T: Pod>(
        &self,
        call: Call,
        transfer: Transfer,
        from: &Buffer<T>,
        to: &mut Buffer<T>,
    ) -> Result<()> {
        check_lengths(from.len(), to.len())?;
        self.copy_block(call, transfer, &from.block, &to.block)
    }

    /// The blocks are distinct and of one size, and the caller holds `to` exclusively.
    pub(super) fn copy_block(&self, call: Call, transfer: Transfer, from: &Block, to: &Block) -> Result<()> {
        let accesses = [(from, false), (to, true)].map(|(block, writes)| Access { block, writes, len: 0 });
        let driver = self.device().driver();
        self.submit(call, &accesses, Making::REPLACING, |handle| match from.bytes {
            0 => Ok(()),
            // SAFETY: `self` holds the stream open. `submit` keeps both blocks valid and free of
            // conflicting work until the copy has ended.
            bytes => Ok(driver
                .call(|device| unsafe { device.copy(handle, transfer, to.address, from.address, bytes) })?),
        })
    }
}
