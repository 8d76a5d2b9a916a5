//! A vector of `f32`, over `pulp`'s instruction sets.

use pulp::bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use pulp::{MemMask, Simd};

/// The most lanes that any vector has.
pub(super) const MOST_LANES: usize = 16;

/// One of the instruction sets that the kernels are compiled for.
pub(super) trait InstructionSet: Simd {
    /// It is a part of what a tuning result holds for.
    const NAME: &str;
    /// Without an instruction for it, a fused product is a slow library call.
    const FUSES: bool = true;

    /// `None` if the processor lacks it.
    fn detect() -> Option<Self>;
}

macro_rules! instruction_set {
    ($architecture:literal, $set:ty, $name:literal) => {
        #[cfg(target_arch = $architecture)]
        impl InstructionSet for $set {
            const NAME: &str = $name;

            #[inline(always)]
            fn detect() -> Option<Self> {
                Self::try_new()
            }
        }
    };
}

instruction_set!("x86_64", pulp::x86::V4, "AVX-512");
instruction_set!("x86_64", pulp::x86::V3, "AVX2");

/// The compiler maps it to whatever every processor of the target has.
impl InstructionSet for pulp::Scalar128b {
    const NAME: &str = "portable";
    const FUSES: bool = cfg!(target_arch = "aarch64");

    #[inline(always)]
    fn detect() -> Option<Self> {
        Some(Self)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Vector<S: InstructionSet>(S, S::f32s);

impl<S: InstructionSet> Vector<S> {
    pub(super) const LANES: usize = S::F32_LANES;
    /// How many vectors wide a tile of six rows can be and still fit in the registers.
    pub(super) const TILE_VECTORS: usize =
        if Self::LANES == 16 || cfg!(target_arch = "aarch64") { 4 } else { 2 };

    #[inline(always)]
    pub(super) fn splat(set: S, value: f32) -> Self {
        Self(set, set.splat_f32s(value))
    }

    /// A bare mask takes one instruction, where `pulp`'s own goes through a table of routines.
    #[inline(always)]
    fn first(set: S, count: usize) -> MemMask<S::m32s> {
        MemMask::new(set.mask_between_m32s(0, count as u32).mask())
    }

    /// The other lanes are 0.
    ///
    /// # Safety
    /// `count` elements are readable, which is from 1 to `LANES`.
    #[inline(always)]
    pub(super) unsafe fn load(set: S, from: *const f32, count: usize) -> Self {
        // SAFETY: no other lane is read.
        Self(set, unsafe {
            match count == Self::LANES {
                true => from.cast::<S::f32s>().read_unaligned(),
                false => set.mask_load_ptr_f32s(Self::first(set, count), from),
            }
        })
    }

    /// # Safety
    /// `count` elements are writable, which is from 1 to `LANES`.
    #[inline(always)]
    pub(super) unsafe fn store(self, to: *mut f32, count: usize) {
        // SAFETY: no other lane is written.
        unsafe {
            match count == Self::LANES {
                true => to.cast::<S::f32s>().write_unaligned(self.1),
                false => self.0.mask_store_ptr_f32s(Self::first(self.0, count), to, self.1),
            }
        }
    }

    /// `self + a * b`
    #[inline(always)]
    pub(super) fn add_product(self, Self(set, a): Self, Self(_, b): Self) -> Self {
        Self(
            set,
            if S::FUSES { set.mul_add_f32s(a, b, self.1) } else { set.add_f32s(set.mul_f32s(a, b), self.1) },
        )
    }

    /// The lanes of both in turn: those of their lower halves, and those of their upper halves.
    #[inline(always)]
    pub(super) fn interleave(self, other: Self) -> [Self; 2] {
        let (both, mut mixed) = ([self.1, other.1], [S::f32s::zeroed(); 2]);
        let (from, to): (&[f32], &mut [f32]) = (cast_slice(&both), cast_slice_mut(&mut mixed));
        for lane in 0..Self::LANES {
            (to[2 * lane], to[2 * lane + 1]) = (from[lane], from[Self::LANES + lane]);
        }
        [Self(self.0, mixed[0]), Self(self.0, mixed[1])]
    }
}
