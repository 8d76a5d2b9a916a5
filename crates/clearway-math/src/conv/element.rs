//! The types that a convolution's tensors can hold.

use clearway::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// `f32`, [`f16`](struct@f16) or [`bf16`]. The last two are summed in `f32`.
///
/// It is sealed: only Clearway implements it.
pub trait Element: Pod + Send + Sync + sealed::Sealed {}

pub(super) use sealed::Kind;

// These are `pub` only because a public trait leads to them. No other crate can name them.
#[allow(unreachable_pub)]
mod sealed {
    #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
    pub enum Kind {
        F32,
        F16,
        Bf16,
    }

    pub trait Sealed: Sized {
        const KIND: Kind;

        /// Both slices have the same length.
        fn widen(from: &[Self], to: &mut [f32]);

        fn narrow(from: &[f32], to: &mut [Self]);
    }
}

impl Kind {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
        }
    }
}

macro_rules! elements {
    ($($type:ty: $kind:ident, $widen:expr, $narrow:expr;)*) => {$(
        impl Element for $type {}

        impl sealed::Sealed for $type {
            const KIND: Kind = Kind::$kind;

            fn widen(from: &[Self], to: &mut [f32]) {
                $widen(from, to);
            }

            fn narrow(from: &[f32], to: &mut [Self]) {
                $narrow(to, from);
            }
        }
    )*};
}

elements! {
    f32: F32, |from, to| <[f32]>::copy_from_slice(to, from), <[f32]>::copy_from_slice;
    f16: F16, <[f16]>::convert_to_f32_slice, <[f16]>::convert_from_f32_slice;
    bf16: Bf16, <[bf16]>::convert_to_f32_slice, <[bf16]>::convert_from_f32_slice;
}
