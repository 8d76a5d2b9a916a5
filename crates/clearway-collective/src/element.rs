//! The types that collectives move, and how the host reduces them.

use clearway::Pod;
use half::{bf16, f16};

pub(crate) use sealed::Type;

/// A type that collectives move: `i8`, `u8`, `i32`, `u32`, `i64`, `u64`, [`f16`](struct@f16), [`bf16`], `f32` or `f64`.
///
/// It is sealed: only Clearway implements it.
pub trait Element: Pod + Send + Sync + sealed::Typed {}

/// How the ranks' elements are combined. Integers wrap around.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Their sum.
    Sum,
    /// Their product.
    Product,
    /// The greatest.
    Max,
    /// The least.
    Min,
    /// Their sum over the number of ranks. It is for floating types only.
    Average,
}

impl Reduction {
    pub(crate) const ALL: [Self; 5] = [Self::Sum, Self::Product, Self::Max, Self::Min, Self::Average];
}

// These are `pub` only because `Element` leads to them. No other crate can name them.
#[allow(unreachable_pub)]
mod sealed {
    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    pub enum Type {
        I8,
        U8,
        I32,
        U32,
        I64,
        U64,
        F16,
        F32,
        F64,
        Bf16,
    }

    pub trait Typed {
        const TYPE: Type;
    }
}

/// What a reduction computes in.
trait Number: Copy + Default + PartialOrd {
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn over(self, ranks: usize) -> Self;
}

macro_rules! numbers {
    ($plus:path, $times:path: $($number:ty),*) => {$(
        impl Number for $number {
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }

            fn times(self, other: Self) -> Self {
                $times(self, other)
            }

            fn over(self, ranks: usize) -> Self {
                (self as f64 / ranks as f64) as Self
            }
        }
    )*};
}

numbers!(Self::wrapping_add, Self::wrapping_mul: i8, u8, i32, u32, i64, u64);
numbers!(std::ops::Add::add, std::ops::Mul::mul: f32, f64);

macro_rules! elements {
    ($($variant:ident: $element:ident as $number:ty, $narrow:expr;)*) => {
        $(impl sealed::Typed for $element {
            const TYPE: Type = Type::$variant;
        }

        impl Element for $element {})*

        impl Type {
            pub(crate) const ALL: &[Self] = &[$(Self::$variant),*];

            pub(crate) fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => stringify!($element),)*
                }
            }

            pub(crate) fn bytes(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$element>(),)*
                }
            }

            /// Combines `count` elements of the inputs, in their order, and writes the result to each output.
            ///
            /// # Safety
            /// There is an input. Each pointer is aligned and valid for `count` elements, which nobody else
            /// uses meanwhile. An output may be an input, but no two overlap in part.
            pub(crate) unsafe fn reduce(self, how: Reduction, inputs: &[*const u8], outputs: &[*mut u8], count: usize) {
                match self {
                    // SAFETY: as the caller says.
                    $(Self::$variant => unsafe { reduce::<$element, $number>(how, inputs, outputs, count, $narrow) },)*
                }
            }
        }
    };
}

elements! {
    I8: i8 as i8, |number| number;
    U8: u8 as u8, |number| number;
    I32: i32 as i32, |number| number;
    U32: u32 as u32, |number| number;
    I64: i64 as i64, |number| number;
    U64: u64 as u64, |number| number;
    F16: f16 as f32, f16::from_f32;
    F32: f32 as f32, |number| number;
    F64: f64 as f64, |number| number;
    Bf16: bf16 as f32, bf16::from_f32;
}

impl Type {
    pub(crate) fn is_floating(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
    }
}

fn fold<T: Copy + Into<N>, N: Copy>(totals: &mut [N], input: &[T], combine: impl Fn(N, N) -> N) {
    totals.iter_mut().zip(input).for_each(|(total, &element)| *total = combine(*total, element.into()));
}

/// # Safety
/// As for [`Type::reduce`].
unsafe fn reduce<T: Copy + Into<N>, N: Number>(
    how: Reduction,
    inputs: &[*const u8],
    outputs: &[*mut u8],
    count: usize,
    narrow: impl Fn(N) -> T,
) {
    const BLOCK: usize = 1024;
    let is_nan = |number: N| number.partial_cmp(&number).is_none();
    let mut totals = [N::default(); BLOCK];
    for start in (0..count).step_by(BLOCK) {
        let totals = &mut totals[..BLOCK.min(count - start)];
        for (rank, input) in inputs.iter().enumerate() {
            // SAFETY: the block is within the input, and no output is written while the slice lives.
            let input = unsafe { std::slice::from_raw_parts(input.cast::<T>().add(start), totals.len()) };
            match how {
                _ if rank == 0 => fold(totals, input, |_, first| first),
                Reduction::Sum | Reduction::Average => fold(totals, input, N::plus),
                Reduction::Product => fold(totals, input, N::times),
                Reduction::Max => fold(totals, input, |a, b| if b > a || is_nan(b) { b } else { a }),
                Reduction::Min => fold(totals, input, |a, b| if b < a || is_nan(b) { b } else { a }),
            }
        }
        if how == Reduction::Average {
            totals.iter_mut().for_each(|total| *total = total.over(inputs.len()));
        }
        for output in outputs {
            // SAFETY: the block is within the output, and this is the only slice of it.
            let output =
                unsafe { std::slice::from_raw_parts_mut(output.cast::<T>().add(start), totals.len()) };
            output.iter_mut().zip(&*totals).for_each(|(element, &total)| *element = narrow(total));
        }
    }
}
