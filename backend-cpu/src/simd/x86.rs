//! What x86-64 needs beyond pulp: the half-precision instructions, streaming stores and register
//! transposes.

use std::arch::x86_64::*;

use bytemuck::cast;
use pulp::x86::{V3, V4};

use super::{Isa, opaque, prefetch_bytes};

/// Runs `body` compiled for AVX2. The token must come from [`Level`](super::Level).
#[inline(always)]
pub(crate) fn with_avx2<R>(simd: V3, body: impl FnOnce(V3) -> R) -> R {
    #[target_feature(enable = "avx2,fma,f16c,bmi1,bmi2,lzcnt,popcnt")]
    fn run<R>(simd: V3, body: impl FnOnce(V3) -> R) -> R {
        body(simd)
    }
    // SAFETY: the token proves all but F16C, which `Level` checked before it made the token.
    unsafe { run(simd, body) }
}

/// Runs `body` compiled for AVX-512.
#[inline(always)]
pub(crate) fn with_avx512<R>(simd: V4, body: impl FnOnce(V4) -> R) -> R {
    #[target_feature(enable = "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,bmi1,bmi2,lzcnt,popcnt")]
    fn run<R>(simd: V4, body: impl FnOnce(V4) -> R) -> R {
        body(simd)
    }
    // SAFETY: the token proves these features.
    unsafe { run(simd, body) }
}

macro_rules! isa {
    ($token:ty, $bits:ty, $widen:ident, $narrow:ident, $extend:ident, $shift:ident; $($more:item)*) => {
        impl Isa for $token {
            $($more)*

            #[inline(always)]
            unsafe fn load_f16(self, from: *const u16) -> Self::f32s {
                // SAFETY: the caller vouches for the memory, and `Level` for the instruction.
                cast(unsafe { $widen(from.cast::<$bits>().read_unaligned()) })
            }

            #[inline(always)]
            fn store_f16(self, values: Self::f32s, to: &mut [u16]) {
                // SAFETY: `Level` vouches for the instruction.
                let bits = unsafe { $narrow::<_MM_FROUND_TO_NEAREST_INT>(cast(values)) };
                to.copy_from_slice(bytemuck::cast_slice(&[bits]));
            }

            #[inline(always)]
            unsafe fn stream(self, from: *const u8, to: *mut u8, len: usize) {
                // SAFETY: the caller vouches for the memory, and the token for a register of `len`.
                unsafe {
                    match len {
                        16 => _mm_stream_si128(to.cast(), _mm_loadu_si128(from.cast())),
                        32 => _mm256_stream_si256(to.cast(), _mm256_loadu_si256(from.cast())),
                        _ => _mm512_stream_si512(to.cast(), _mm512_loadu_si512(from.cast())),
                    }
                }
            }

            #[inline(always)]
            unsafe fn load_bf16(self, from: *const u16) -> Self::f32s {
                // SAFETY: the caller vouches for the memory, and the token for the instructions.
                cast(unsafe { $shift::<16>($extend(from.cast::<$bits>().read_unaligned())) })
            }
        }
    };
}

isa! {
    V3, __m128i, _mm256_cvtph_ps, _mm256_cvtps_ph, _mm256_cvtepu16_epi32, _mm256_slli_epi32;

    #[inline(always)]
    fn in_turn(self, values: Self::f32s) -> Self::f32s {
        #[target_feature(enable = "avx")]
        #[inline]
        fn touch(mut values: __m256) -> __m256 {
            // SAFETY: there is no instruction.
            unsafe {
                std::arch::asm!("/* {0} */", inout(ymm_reg) values, options(nomem, nostack, preserves_flags));
            }
            values
        }
        // SAFETY: the token vouches for the registers.
        cast(unsafe { touch(cast(values)) })
    }

    #[inline(always)]
    fn evens(self, [low, high]: [Self::f32s; 2]) -> Self::f32s {
        let mixed = self.avx._mm256_shuffle_ps::<0x88>(cast(low), cast(high));
        cast(self.avx2._mm256_permute4x64_pd::<0xD8>(cast(mixed)))
    }
}

isa! {
    V4, __m256i, _mm512_cvtph_ps, _mm512_cvtps_ph, _mm512_cvtepu16_epi32, _mm512_slli_epi32;

    #[inline(always)]
    fn evens(self, [low, high]: [Self::f32s; 2]) -> Self::f32s {
        let picks = cast([0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30u32]);
        // SAFETY: the token vouches for the instruction.
        cast(unsafe { _mm512_permutex2var_ps(cast(low), picks, cast(high)) })
    }

    #[inline(always)]
    fn evens_f64(self, [low, high]: [Self::f64s; 2]) -> Self::f64s {
        let picks = cast([0, 2, 4, 6, 8, 10, 12, 14u64]);
        // SAFETY: the token vouches for the instruction.
        cast(unsafe { _mm512_permutex2var_pd(cast(low), picks, cast(high)) })
    }
}

/// Writes `to[c][r] = from[r][c]`, with strides in elements. It moves blocks of 32 bytes of `to`'s
/// rows by 16 bytes of `from`'s, so it writes or reads past the end of rows that are shorter.
///
/// # Safety
/// AVX2 is present, and the two sides are disjoint and valid, with rows of at least those lengths.
/// If the blocks are `WHOLE`, the shape has room for one.
#[target_feature(enable = "avx2")]
pub(crate) unsafe fn transpose<E, const WHOLE: bool>(
    (from, from_stride): (*const E, isize),
    (to, to_stride): (*mut E, isize),
    [rows, cols]: [usize; 2],
) {
    let side = 16 / size_of::<E>();
    // Rows that far apart share a few sets of L2, which so loses what was loaded early.
    let is_evicted = (from_stride.unsigned_abs() * size_of::<E>()).is_multiple_of(16 << 10);
    // The last block of each axis overlaps its neighbour rather than being short.
    let start = |block: usize, len: usize, all: usize| (block * len).min(all.saturating_sub(len));
    for row in (0..rows.div_ceil(2 * side)).map(|block| start(block, 2 * side, rows)) {
        let line = |r: usize| {
            let row = if WHOLE { row + r } else { (row + r).min(rows - 1) };
            from.wrapping_offset(row as isize * from_stride)
        };
        if WHOLE && is_evicted {
            (4 * side..6 * side).for_each(|r| prefetch_bytes(line(r), cols * size_of::<E>()));
        }
        for col in (0..cols.div_ceil(side)).map(|block| start(block, side, cols)) {
            let mut vectors = [_mm256_setzero_si256(); 16];
            // Seen through, every row would take a register for its address.
            let (mut low, half) = (line(0).wrapping_add(col), side as isize * from_stride);
            for (r, vector) in vectors[..side].iter_mut().enumerate() {
                let high = if WHOLE {
                    low.wrapping_offset(half)
                } else {
                    line(r + side).wrapping_add(col)
                };
                // SAFETY: the caller's promise.
                *vector = unsafe { _mm256_loadu2_m128i(high.cast(), low.cast()) };
                low = if WHOLE {
                    low.wrapping_offset(from_stride).map_addr(opaque)
                } else {
                    line(r + 1).wrapping_add(col)
                };
            }
            let vectors = turn::<E>(vectors);
            let mut line = to.wrapping_offset(col as isize * to_stride).wrapping_add(row);
            for (c, &vector) in vectors[..side].iter().enumerate() {
                if WHOLE || c < cols {
                    // SAFETY: the caller's promise.
                    unsafe { _mm256_storeu_si256(line.cast(), vector) };
                }
                line = line.wrapping_offset(to_stride);
            }
        }
    }
}

/// As [`transpose`] for at least 16 bytes each way and at most 32 of `to`'s rows. The two halves of a
/// block overlap, so it touches nothing outside the two sides.
///
/// # Safety
/// AVX2 is present, and the two sides are disjoint and valid.
#[target_feature(enable = "avx2")]
pub(crate) unsafe fn transpose_short<E>(
    (from, from_stride): (*const E, isize),
    (to, to_stride): (*mut E, isize),
    [rows, cols]: [usize; 2],
) {
    let side = 16 / size_of::<E>();
    for col in (0..cols.div_ceil(side)).map(|block| (block * side).min(cols - side)) {
        let mut vectors = [_mm256_setzero_si256(); 16];
        // SAFETY: the caller's promise, and the block lies inside both sides.
        unsafe {
            for (r, vector) in vectors[..side].iter_mut().enumerate() {
                let low = from.offset(r as isize * from_stride).add(col);
                let high = low.offset((rows - side) as isize * from_stride);
                *vector = _mm256_loadu2_m128i(high.cast(), low.cast());
            }
            for (c, &vector) in turn::<E>(vectors)[..side].iter().enumerate() {
                let low = to.offset((col + c) as isize * to_stride);
                _mm256_storeu2_m128i(low.add(rows - side).cast(), low.cast(), vector);
            }
        }
    }
}

/// Transposes the squares of elements that the first vectors have in their low halves and in their high.
#[target_feature(enable = "avx2")]
#[inline]
fn turn<E>(mut vectors: [__m256i; 16]) -> [__m256i; 16] {
    let side = 16 / size_of::<E>();
    let interleave = |a, b| match size_of::<E>() {
        1 => (_mm256_unpacklo_epi8(a, b), _mm256_unpackhi_epi8(a, b)),
        2 => (_mm256_unpacklo_epi16(a, b), _mm256_unpackhi_epi16(a, b)),
        4 => (_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b)),
        _ => (_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b)),
    };
    // Each perfect shuffle trades one bit of the row for one of the column.
    for _ in 0..side.ilog2() {
        let old = vectors;
        for r in 0..side / 2 {
            (vectors[2 * r], vectors[2 * r + 1]) = interleave(old[r], old[r + side / 2]);
        }
    }
    vectors
}

/// For elements of `size` bytes, the lanes of two vectors that interleave them within each half: first
/// those of the half's first part, then those of its second.
const fn interleavings(size: usize) -> [[u8; 64]; 2] {
    let (side, mut picks, mut at) = (32 / size, [[0; 64]; 2], 0);
    while at < 4 * side {
        let (part, lane) = (at / (2 * side), at % (2 * side));
        let source = lane / side * side + part * side / 2 + lane % side / 2;
        picks[part][lane * size] = (source + lane % 2 * 2 * side) as u8;
        at += 1;
    }
    picks
}

/// As [`transpose`] in blocks twice as large each way, for elements of 2, 4 or 8 bytes. It touches
/// nothing outside the two sides, whatever their shape.
///
/// # Safety
/// AVX-512 is present, and the two sides are disjoint and valid.
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,bmi2")]
pub(crate) unsafe fn transpose_wide<E>(
    from: (*const E, isize),
    to: (*mut E, isize),
    shape: [usize; 2],
) {
    let side = 32 / size_of::<E>();
    // SAFETY: the caller's promise.
    unsafe {
        match shape[0] >= 2 * side && shape[1] >= side {
            true => transpose_blocks::<E, true>(from, to, shape),
            false => transpose_blocks::<E, false>(from, to, shape),
        }
    }
}

/// # Safety
/// As for [`transpose_wide`]. If the blocks are `WHOLE`, the shape has room for one.
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,bmi2")]
unsafe fn transpose_blocks<E, const WHOLE: bool>(
    (from, from_stride): (*const E, isize),
    (to, to_stride): (*mut E, isize),
    [rows, cols]: [usize; 2],
) {
    let (size, side) = (size_of::<E>(), (32 / size_of::<E>()).min(16));
    let picks: [__m512i; 2] = cast(const { interleavings(size_of::<E>()) });
    let interleave = |a, b, picks| match size {
        2 => _mm512_permutex2var_epi16(a, picks, b),
        4 => _mm512_permutex2var_epi32(a, picks, b),
        _ => _mm512_permutex2var_epi64(a, picks, b),
    };
    let mask = |len: usize| (1u64 << (len * size / 2)) - 1;
    let (height, width) =
        if WHOLE { (2 * side, side) } else { (rows.min(2 * side), cols.min(side)) };
    let (written, read) = (mask(height) as u32, mask(width) as u16);
    // The last block of each axis overlaps its neighbour rather than being short.
    for row in (0..rows).step_by(2 * side).map(|row| row.min(rows - height)) {
        for col in (0..cols).step_by(side).map(|col| col.min(cols - width)) {
            let (mut vectors, mut line) = ([_mm512_setzero_si512(); 16], from.wrapping_add(col));
            line = line.wrapping_offset(row as isize * from_stride);
            let half = side as isize * from_stride;
            for (r, vector) in vectors[..side].iter_mut().enumerate() {
                // SAFETY: the caller's promise, and only rows and columns of the block are read.
                unsafe {
                    if r < height {
                        *vector =
                            _mm512_castsi256_si512(_mm256_maskz_loadu_epi16(read, line.cast()));
                    }
                    if r + side < height {
                        let high = _mm256_maskz_loadu_epi16(read, line.offset(half).cast());
                        *vector = _mm512_inserti64x4::<1>(*vector, high);
                    }
                }
                line = line.wrapping_offset(from_stride);
            }
            for _ in 0..side.ilog2() {
                let old = vectors;
                for r in 0..side {
                    vectors[r] = interleave(old[r / 2], old[r / 2 + side / 2], picks[r % 2]);
                }
            }
            let mut line = to.wrapping_offset(col as isize * to_stride).wrapping_add(row);
            for (c, &vector) in vectors[..side].iter().enumerate() {
                if c < width {
                    // SAFETY: likewise for what is written.
                    unsafe { _mm512_mask_storeu_epi16(line.cast(), written, vector) };
                }
                line = line.wrapping_offset(to_stride);
            }
        }
    }
}
