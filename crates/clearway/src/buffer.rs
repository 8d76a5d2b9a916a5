//! Typed device memory.

use std::marker::PhantomData;

use bytemuck::Pod;

use crate::Device;
use crate::block::Block;
use crate::check::Use;

/// An array in a device's memory.
///
/// Work that reads it takes `&Buffer`, and work that writes it takes `&mut Buffer`. It may be used on
/// any stream of its device: that stream is made to wait for the earlier work that it depends on, and
/// for nothing else. Dropping it never blocks, and its memory is not reused before its last use ends.
///
/// ```
/// # let device = clearway::Device::open(0)?;
/// let (first, second) = (device.new_stream()?, device.new_stream()?);
/// let (input, mut total) = (first.upload(&[1u32, 2, 3])?, first.zeros::<u32>(1)?);
/// second.run((&input, &mut total), |(input, total)| total[0] = input.iter().sum())?;
/// drop(input); // the sum can still read it
/// assert_eq!(first.download(&total)?, [6]);
/// # Ok::<(), clearway::Error>(())
/// ```
pub struct Buffer<T> {
    pub(crate) block: Block,
    element: PhantomData<fn() -> T>,
    len: usize,
}

/// The bytes of `len` elements. A size that overflows is too large for any device.
pub(crate) fn bytes_of<T: Pod>(len: usize) -> u64 {
    const { assert!(align_of::<T>() <= 256, "memory is aligned to 256 bytes") };
    (len as u64).saturating_mul(size_of::<T>() as u64)
}

impl<T> Buffer<T> {
    /// `block` has exactly the bytes of `len` elements.
    #[inline]
    pub(crate) fn new(block: Block, len: usize) -> Self {
        Self { block, element: PhantomData, len }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device that holds it.
    pub fn device(&self) -> &Device {
        self.block.home.device()
    }

    /// Its device address, which never changes, or 0 if it holds no bytes. Work that uses the address
    /// must declare the buffer, as with [`Stream::launch`](crate::Stream::launch).
    pub fn address(&self) -> u64 {
        self.block.address
    }
}

impl<T> std::fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (element, device) = (std::any::type_name::<T>(), self.device().name());
        write!(f, "Buffer([{element}; {}] at {:#x} on {device})", self.len, self.address())
    }
}

impl Use {
    /// The work reads a buffer.
    pub fn read<T>(buffer: &Buffer<T>) -> Self {
        buffer.block.used(false)
    }

    /// The work writes a buffer, and may read it.
    pub fn write<T>(buffer: &Buffer<T>) -> Self {
        buffer.block.used(true)
    }
}

/// A pointer that is never null, as a slice needs even when it has no bytes.
pub(crate) fn slice_of<T>((address, len): (u64, usize)) -> *mut [T] {
    let start = std::ptr::with_exposed_provenance_mut::<T>(address as usize);
    std::ptr::slice_from_raw_parts_mut(if start.is_null() { std::ptr::dangling_mut() } else { start }, len)
}
