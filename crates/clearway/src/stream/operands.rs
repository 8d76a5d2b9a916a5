//! How work declares the buffers that it reads and writes.

use std::marker::PhantomData;

use bytemuck::Pod;

use crate::Buffer;
use crate::block::Block;
use crate::buffer::slice_of;

/// The buffers that a piece of work uses: `&buffer` to read, `&mut buffer` to read and write, or a
/// tuple of up to eight of these. Tuples nest, and `()` declares nothing.
///
/// It is sealed: only Clearway implements it.
pub trait Operands: sealed::Declare {}

impl<O: sealed::Declare> Operands for O {}

/// What a closure is given for the operands `O`: the same shape, with `&[T]` for each `&Buffer<T>`
/// and `&mut [T]` for each `&mut Buffer<T>`.
pub type Slices<'a, O> = <<O as sealed::Declare>::Shape as sealed::Shape>::Slices<'a>;

/// What a launch is given for the operands `O`: the same shape, with the device pointer `*const T`
/// for each `&Buffer<T>` and `*mut T` for each `&mut Buffer<T>`.
pub type Pointers<O> = <<O as sealed::Declare>::Shape as sealed::Shape>::Pointers;

pub(crate) use sealed::Access;
pub(super) use sealed::{Region, Shape};

// These are `pub` only because public signatures lead to them. No other crate can name them.
#[allow(unreachable_pub)]
mod sealed {
    use super::{Block, PhantomData};

    #[derive(Debug, Clone, Copy)]
    pub struct Access<'a> {
        pub(crate) block: &'a Block,
        pub(crate) writes: bool,
        pub(crate) len: usize,
    }

    /// An operand's address, and its number of elements.
    pub type Region = (u64, usize);

    pub trait Declare {
        type Shape: Shape;

        fn declare<'a>(&'a self, accesses: &mut Vec<Access<'a>>);
    }

    /// The types of some operands, without their borrows.
    pub trait Shape: 'static {
        type Slices<'a>;
        type Pointers;

        /// # Safety
        /// `next` gives the regions in the order of declaration. For `'a` each is valid host memory
        /// of its type, nobody else writes it, and nobody else reads one that is declared as written.
        unsafe fn slices<'a>(next: &mut dyn FnMut() -> Region) -> Self::Slices<'a>;

        fn pointers(next: &mut dyn FnMut() -> Region) -> Self::Pointers;
    }

    #[derive(Debug)]
    pub struct Read<T>(PhantomData<T>);

    #[derive(Debug)]
    pub struct Write<T>(PhantomData<T>);
}

impl<'a> Access<'a> {
    pub(super) fn read<T>(buffer: &'a Buffer<T>) -> Self {
        Self { block: &buffer.block, writes: false, len: buffer.len() }
    }

    /// The caller holds the buffer exclusively.
    pub(super) fn write<T>(buffer: &'a Buffer<T>) -> Self {
        Self { writes: true, ..Self::read(buffer) }
    }
}

/// The device pointers of operands, from the accesses that they declared.
pub(super) fn pointers<S: Shape>(accesses: &[Access<'_>]) -> S::Pointers {
    let mut regions = accesses.iter().map(|access| (access.block.address, access.len));
    S::pointers(&mut || regions.next().unwrap_or_default())
}

impl<T: Pod> sealed::Declare for &Buffer<T> {
    type Shape = sealed::Read<T>;

    fn declare<'a>(&'a self, accesses: &mut Vec<Access<'a>>) {
        accesses.push(Access::read(self));
    }
}

impl<T: Pod> sealed::Declare for &mut Buffer<T> {
    type Shape = sealed::Write<T>;

    fn declare<'a>(&'a self, accesses: &mut Vec<Access<'a>>) {
        accesses.push(Access::write(self));
    }
}

impl<T: Pod> Shape for sealed::Read<T> {
    type Slices<'a> = &'a [T];
    type Pointers = *const T;

    unsafe fn slices<'a>(next: &mut dyn FnMut() -> Region) -> &'a [T] {
        // SAFETY: the caller vouches for the region, and any bytes are a valid `T`.
        unsafe { &*slice_of(next()) }
    }

    fn pointers(next: &mut dyn FnMut() -> Region) -> *const T {
        std::ptr::with_exposed_provenance(next().0 as usize)
    }
}

impl<T: Pod> Shape for sealed::Write<T> {
    type Slices<'a> = &'a mut [T];
    type Pointers = *mut T;

    unsafe fn slices<'a>(next: &mut dyn FnMut() -> Region) -> &'a mut [T] {
        // SAFETY: the caller vouches for the region and that it is ours alone. Any bytes are a valid `T`.
        unsafe { &mut *slice_of(next()) }
    }

    fn pointers(next: &mut dyn FnMut() -> Region) -> *mut T {
        std::ptr::with_exposed_provenance_mut(next().0 as usize)
    }
}

macro_rules! tuples {
    ($(($($item:ident $index:tt),*))+) => {$(
        #[allow(unused_variables, reason = "the empty tuple declares nothing")]
        impl<$($item: sealed::Declare),*> sealed::Declare for ($($item,)*) {
            type Shape = ($($item::Shape,)*);

            fn declare<'a>(&'a self, accesses: &mut Vec<Access<'a>>) {
                $(self.$index.declare(accesses);)*
            }
        }

        #[allow(unused_variables, clippy::unused_unit, reason = "the empty tuple declares nothing")]
        impl<$($item: Shape),*> Shape for ($($item,)*) {
            type Slices<'a> = ($($item::Slices<'a>,)*);
            type Pointers = ($($item::Pointers,)*);

            unsafe fn slices<'a>(next: &mut dyn FnMut() -> Region) -> Self::Slices<'a> {
                // SAFETY: a tuple is evaluated from left to right, which is the order of declaration.
                ($(unsafe { $item::slices(next) },)*)
            }

            fn pointers(next: &mut dyn FnMut() -> Region) -> Self::Pointers {
                ($($item::pointers(next),)*)
            }
        }
    )+};
}

tuples! {
    ()
    (A 0)
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7)
}
