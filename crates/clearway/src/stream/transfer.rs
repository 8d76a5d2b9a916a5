//! Filling buffers, and copying to, from and between them.

use std::time::Duration;

use bytemuck::Pod;
use clearway_driver::Transfer;

use super::Stream;
use super::operands::Access;
use super::staging::Staging;
use crate::order::Mark;
use crate::{Buffer, Error, Result};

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
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let mut buffer = Buffer::allocate(self, len)?;
        self.fill_bytes(&mut buffer, 0)?;
        Ok(buffer)
    }

    /// Allocates a buffer that holds a copy of `data`, which may be changed as soon as this returns.
    pub fn upload<T: Pod>(&self, data: &[T]) -> Result<Buffer<T>> {
        let mut buffer = Buffer::allocate(self, data.len())?;
        self.write(&mut buffer, data)?;
        Ok(buffer)
    }

    /// Sets every byte of a buffer to `value`.
    pub fn fill_bytes<T: Pod>(&self, buffer: &mut Buffer<T>, value: u8) -> Result<()> {
        let access = Access::write(buffer);
        self.check_local(&access)?;
        let (address, bytes) = (access.block.address, access.block.bytes);
        let driver = self.device().driver();
        let fill = |handle| match bytes {
            0 => Ok(()),
            // SAFETY: `self` holds the stream open, and `submit` gives the fill the buffer to itself.
            _ => driver.call(|device| unsafe { device.memset(handle, address, value, bytes) }),
        };
        self.submit(&[access], &mut [], fill).map(drop)
    }

    /// Replaces a buffer's contents with `data`, which may be changed as soon as this returns.
    pub fn write<T: Pod>(&self, buffer: &mut Buffer<T>, data: &[T]) -> Result<()> {
        check_lengths(data.len(), buffer.len())?;
        let access = Access::write(buffer);
        self.check_local(&access)?;
        let bytes = size_of_val(data);
        let staging = Staging::new(self.device(), bytes as u64)?;
        let staged = std::ptr::with_exposed_provenance_mut::<u8>(staging.address as usize);
        // SAFETY: the staging block is host memory of this length, which nothing else uses yet.
        unsafe { staged.copy_from_nonoverlapping(data.as_ptr().cast(), bytes) };
        let ends = (access.block.address, staging.address);
        self.transfer(&[access], &mut [staging], Transfer::ToDevice, ends).map(drop)
    }

    /// Copies one buffer into another of the same length. Either may be on another device.
    pub fn copy<T: Pod>(&self, from: &Buffer<T>, to: &mut Buffer<T>) -> Result<()> {
        check_lengths(from.len(), to.len())?;
        let transfer = if from.device() == self.device() && to.device() == self.device() {
            Transfer::Within
        } else {
            Transfer::Peer { from: from.device().ordinal(), to: to.device().ordinal() }
        };
        let ends = (to.address(), from.address());
        self.transfer(&[Access::read(from), Access::write(to)], &mut [], transfer, ends).map(drop)
    }

    /// Copies a buffer to the host. It **blocks** until the copy has ended, which follows the work
    /// queued so far on this stream and the last write to the buffer.
    pub fn download<T: Pod>(&self, buffer: &Buffer<T>) -> Result<Vec<T>> {
        self.read(buffer, None)
    }

    /// Like [`Self::download`], but gives up with [`Error::Timeout`].
    pub fn download_timeout<T: Pod>(&self, buffer: &Buffer<T>, timeout: Duration) -> Result<Vec<T>> {
        self.read(buffer, Some(timeout))
    }

    fn read<T: Pod>(&self, buffer: &Buffer<T>, timeout: Option<Duration>) -> Result<Vec<T>> {
        let access = Access::read(buffer);
        self.check_local(&access)?;
        let (len, bytes) = (buffer.len(), access.block.bytes);
        let mut data = Vec::<T>::new();
        data.try_reserve_exact(len).map_err(|error| {
            Error::System(format!("the host has no room for {bytes} bytes ({error}): use smaller buffers"))
        })?;
        let mut staging = [Staging::new(self.device(), bytes)?];
        let ends = (staging[0].address, buffer.address());
        self.transfer(&[access], &mut staging, Transfer::ToHost, ends)?.wait(timeout, "the download")?;
        // SAFETY: the copy has ended, so the staging block holds `len` elements and is ours alone.
        // The vector has room for them, and any bytes are a valid `T`.
        unsafe {
            let staged = std::ptr::with_exposed_provenance::<u8>(ends.0 as usize);
            data.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(staged, bytes as usize);
            data.set_len(len);
        }
        Ok(data)
    }

    /// Queues a copy between the declared buffers and staging blocks, all of one length.
    fn transfer(
        &self,
        accesses: &[Access<'_>],
        staging: &mut [Staging<'_>],
        transfer: Transfer,
        (to, from): (u64, u64),
    ) -> Result<Mark> {
        let copy = |handle| match accesses[0].block.bytes {
            0 => Ok(()),
            // SAFETY: `self` holds the stream open. The two ends are distinct blocks of this length,
            // which `submit` keeps valid and free of conflicting work until the copy has ended.
            bytes => self.device().driver().call(|d| unsafe { d.copy(handle, transfer, to, from, bytes) }),
        };
        Ok(self.submit(accesses, staging, copy)?.1)
    }
}
