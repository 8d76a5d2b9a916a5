//! The types that a product's matrices can hold.

use clearway::Pod;
use half::{bf16, f16};

/// `f32`, `f64`, [`f16`](struct@f16) or [`bf16`]. Products of the last two are summed in `f32`.
///
/// It is sealed: only Clearway implements it.
pub trait Element: Pod + Send + Sync + sealed::Sealed {}

pub(super) use sealed::Kind;

// These are `pub` only because a public trait leads to them. No other crate can name them.
#[allow(unreachable_pub)]
mod sealed {
    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    pub enum Kind {
        F32,
        F64,
        F16,
        Bf16,
    }

    pub trait Sealed: Copy {
        const KIND: Kind;

        fn widen(self) -> f64;

        fn narrow(value: f64) -> Self;
    }
}

macro_rules! elements {
    ($($type:ty: $kind:ident, $narrow:expr;)*) => {$(
        impl Element for $type {}

        impl sealed::Sealed for $type {
            const KIND: Kind = Kind::$kind;

            #[inline]
            fn widen(self) -> f64 {
                self.into()
            }

            #[inline]
            fn narrow(value: f64) -> Self {
                $narrow(value)
            }
        }
    )*};
}

elements! {
    f32: F32, |value| value as f32;
    f64: F64, |value| value;
    f16: F16, |value| f16::from_f32(value as f32);
    bf16: Bf16, |value| bf16::from_f32(value as f32);
}
