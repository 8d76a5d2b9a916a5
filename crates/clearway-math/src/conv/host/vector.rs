//! A vector of `f32`, for each instruction set that the kernels are compiled for.

/// The most lanes that any vector has.
pub(super) const MOST_LANES: usize = 16;

/// Every method needs the processor to have the type's instructions. Those with a pointer also need the
/// lanes that they touch to be valid: `count` of them, which is from 1 to `LANES`.
pub(super) trait Vector: Copy {
    const LANES: usize;
    /// How many vectors wide a tile of six rows can be and still fit in the registers.
    const TILE_VECTORS: usize;

    unsafe fn splat(value: f32) -> Self;

    /// The other lanes are 0.
    unsafe fn load(from: *const f32, count: usize) -> Self;

    unsafe fn store(self, to: *mut f32, count: usize);

    /// `self + a * b`
    unsafe fn add_product(self, a: Self, b: Self) -> Self;

    /// The lanes of both in turn: those of their lower halves, and those of their upper halves.
    unsafe fn interleave(self, other: Self) -> [Self; 2];
}

/// The compiler maps it to whatever every processor of the target has.
pub(super) type Portable = [f32; 4];

impl Vector for Portable {
    const LANES: usize = 4;
    const TILE_VECTORS: usize = if cfg!(target_arch = "aarch64") { 4 } else { 2 };

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        [value; 4]
    }

    #[inline(always)]
    unsafe fn load(from: *const f32, count: usize) -> Self {
        // SAFETY: the caller vouches for the first `count` lanes, and no other is read.
        std::array::from_fn(|lane| if lane < count { unsafe { *from.add(lane) } } else { 0.0 })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, count: usize) {
        for lane in (0..4).filter(|&lane| lane < count) {
            // SAFETY: the caller vouches for the first `count` lanes.
            unsafe { *to.add(lane) = self[lane] };
        }
    }

    #[inline(always)]
    unsafe fn add_product(self, a: Self, b: Self) -> Self {
        // Without an instruction for it, a fused product is a slow library call.
        std::array::from_fn(|lane| match cfg!(target_arch = "aarch64") {
            true => a[lane].mul_add(b[lane], self[lane]),
            false => a[lane] * b[lane] + self[lane],
        })
    }

    #[inline(always)]
    unsafe fn interleave(self, other: Self) -> [Self; 2] {
        [[self[0], other[0], self[1], other[1]], [self[2], other[2], self[3], other[3]]]
    }
}

#[cfg(target_arch = "x86_64")]
#[allow(
    unsafe_op_in_unsafe_fn,
    reason = "each body is a few intrinsics, which need only what the trait asks"
)]
mod x86 {
    use std::arch::x86_64::*;

    use super::Vector;

    #[inline(always)]
    unsafe fn first_of_8(count: usize) -> __m256i {
        _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
    }

    impl Vector for __m256 {
        const LANES: usize = 8;
        const TILE_VECTORS: usize = 2;

        #[inline(always)]
        unsafe fn splat(value: f32) -> Self {
            _mm256_set1_ps(value)
        }

        #[inline(always)]
        unsafe fn load(from: *const f32, count: usize) -> Self {
            if count == 8 { _mm256_loadu_ps(from) } else { _mm256_maskload_ps(from, first_of_8(count)) }
        }

        #[inline(always)]
        unsafe fn store(self, to: *mut f32, count: usize) {
            if count == 8 {
                _mm256_storeu_ps(to, self)
            } else {
                _mm256_maskstore_ps(to, first_of_8(count), self)
            }
        }

        #[inline(always)]
        unsafe fn add_product(self, a: Self, b: Self) -> Self {
            _mm256_fmadd_ps(a, b, self)
        }

        #[inline(always)]
        unsafe fn interleave(self, other: Self) -> [Self; 2] {
            let (low, high) = (_mm256_unpacklo_ps(self, other), _mm256_unpackhi_ps(self, other));
            [_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high)]
        }
    }

    #[inline(always)]
    fn first_of_16(count: usize) -> __mmask16 {
        ((1u32 << count) - 1) as __mmask16
    }

    impl Vector for __m512 {
        const LANES: usize = 16;
        const TILE_VECTORS: usize = 4;

        #[inline(always)]
        unsafe fn splat(value: f32) -> Self {
            _mm512_set1_ps(value)
        }

        #[inline(always)]
        unsafe fn load(from: *const f32, count: usize) -> Self {
            _mm512_maskz_loadu_ps(first_of_16(count), from)
        }

        #[inline(always)]
        unsafe fn store(self, to: *mut f32, count: usize) {
            _mm512_mask_storeu_ps(to, first_of_16(count), self);
        }

        #[inline(always)]
        unsafe fn add_product(self, a: Self, b: Self) -> Self {
            _mm512_fmadd_ps(a, b, self)
        }

        #[inline(always)]
        unsafe fn interleave(self, other: Self) -> [Self; 2] {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [_mm512_permutex2var_ps(self, low, other), _mm512_permutex2var_ps(self, high, other)]
        }
    }
}
