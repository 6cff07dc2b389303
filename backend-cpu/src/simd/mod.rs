//! Vector instructions, chosen at run time.
//!
//! A hot loop is written once, inside [`vectorized!`], which compiles it for each instruction set.
//! Plain loops are left to the compiler; those that must keep values in registers use [`Vector`].

mod cache;
mod instruction_set;
pub(crate) mod lanes;
pub(crate) mod math;
mod pairs;
pub(crate) mod slices;
mod vector;

pub(crate) use cache::{
    LINE, Upcoming, fence, is_past_caches, prefetch, prefetch_bytes, stream, stream_steps,
};
pub use instruction_set::InstructionSet;
pub(crate) use pairs::{Pairs, Single, Step};
pub(crate) use vector::{F32s, F64s, VECTOR, Vector, lanes, lanes_of};

/// Operations on the vectors of one [`Level`].
pub(crate) trait Isa: pulp::Simd {
    /// The same vector. Where registers are few, the compiler must keep these calls in their order.
    #[inline(always)]
    fn in_turn(self, values: Self::f32s) -> Self::f32s {
        values
    }

    /// The even lanes of two vectors, in order.
    #[inline(always)]
    fn evens(self, pair: [Self::f32s; 2]) -> Self::f32s {
        evens::<_, f32>(pair)
    }

    /// Likewise of doubles.
    #[inline(always)]
    fn evens_f64(self, pair: [Self::f64s; 2]) -> Self::f64s {
        evens::<_, f64>(pair)
    }

    /// Widens one vector of IEEE halves.
    ///
    /// # Safety
    /// `from` is readable for `F32_LANES` elements.
    #[inline(always)]
    unsafe fn load_f16(self, from: *const u16) -> Self::f32s {
        // SAFETY: the caller's promise.
        unsafe { lanewise::<Self>(from, math::f16_to_f32) }
    }

    /// Rounds one vector to IEEE halves.
    #[inline(always)]
    fn store_f16(self, values: Self::f32s, to: &mut [u16]) {
        let values: &[f32] = bytemuck::cast_slice(std::slice::from_ref(&values));
        for (to, &value) in to.iter_mut().zip(values) {
            *to = half::f16::from_f32(value).to_bits();
        }
    }

    /// Rounds one vector to brain floats.
    #[inline(always)]
    fn store_bf16(self, values: Self::f32s, to: &mut [u16]) {
        let values: &[f32] = bytemuck::cast_slice(std::slice::from_ref(&values));
        for (to, &value) in to.iter_mut().zip(values) {
            *to = math::f32_to_bf16(value);
        }
    }

    /// Copies the bytes of a vector or of half of one, past the caches where the machine can.
    ///
    /// # Safety
    /// As for [`std::ptr::copy_nonoverlapping`], `to` is a multiple of `len`, and [`fence`] is called
    /// before it is used.
    #[inline(always)]
    unsafe fn stream(self, from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: the caller's promise.
        unsafe { to.copy_from_nonoverlapping(from, len) }
    }

    /// Widens one vector of brain floats.
    ///
    /// # Safety
    /// `from` is readable for `F32_LANES` elements.
    #[inline(always)]
    unsafe fn load_bf16(self, from: *const u16) -> Self::f32s {
        // SAFETY: the caller's promise.
        unsafe { lanewise::<Self>(from, math::bf16_to_f32) }
    }
}

/// # Safety
/// `from` is readable for `F32_LANES` elements.
#[inline(always)]
unsafe fn lanewise<S: Isa>(from: *const u16, widen: impl Fn(u16) -> f32) -> S::f32s {
    let mut vector = [bytemuck::Zeroable::zeroed()];
    for (lane, value) in bytemuck::cast_slice_mut::<_, f32>(&mut vector).iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        *value = widen(unsafe { *from.add(lane) });
    }
    vector[0]
}

#[inline(always)]
fn evens<V: bytemuck::Pod, T: bytemuck::Pod>(pair: [V; 2]) -> V {
    let (mut vector, values) = ([pair[0]], bytemuck::cast_slice::<V, T>(&pair));
    for (lane, value) in bytemuck::cast_slice_mut(&mut vector).iter_mut().enumerate() {
        *value = values[2 * lane];
    }
    vector[0]
}

impl Isa for pulp::Scalar {}

#[cfg(target_arch = "aarch64")]
impl Isa for pulp::aarch64::Neon {}

/// The same number, of which the compiler knows nothing. Unlike `black_box` it stays in a register.
#[inline(always)]
pub(crate) fn opaque(value: usize) -> usize {
    cfg_select! {
        any(target_arch = "x86_64", target_arch = "aarch64") => {
            let mut value = value;
            // SAFETY: there is no instruction.
            unsafe {
                std::arch::asm!("/* {0} */", inout(reg) value, options(pure, nomem, nostack, preserves_flags));
            }
            value
        }
        _ => { value }
    }
}

/// The vectors of the [`InstructionSet`] in use, with the proof that the machine has them.
#[derive(Clone, Copy)]
pub(crate) enum Level {
    Scalar,
    #[cfg(target_arch = "x86_64")]
    Avx2(pulp::x86::V3),
    #[cfg(target_arch = "x86_64")]
    Avx512(pulp::x86::V4),
    #[cfg(target_arch = "aarch64")]
    Neon(pulp::aarch64::Neon),
}

impl Level {
    #[inline]
    pub(crate) fn get() -> Self {
        instruction_set::chosen().1
    }
}

/// Whether AVX2 is the widest set in use. It stands for the processors that have no wider one, whose L2
/// is small and whose memory comes faster in several streams than in one.
#[inline]
pub(crate) fn is_avx2() -> bool {
    lanes::<f32>() == 8
}

#[cfg(target_arch = "x86_64")]
pub(crate) mod x86;

/// Evaluates `|simd| body` with the [`Isa`] in use. What the body calls gets those
/// instructions only if it is inlined.
macro_rules! vectorized {
    (|$simd:pat_param| $body:expr) => {
        match $crate::simd::Level::get() {
            $crate::simd::Level::Scalar => {
                let $simd = pulp::Scalar::new();
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Level::Avx2(simd) => $crate::simd::x86::with_avx2(
                simd,
                #[inline(always)]
                move |$simd| $body,
            ),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Level::Avx512(simd) => $crate::simd::x86::with_avx512(
                simd,
                #[inline(always)]
                move |$simd| $body,
            ),
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Level::Neon($simd) => $body,
        }
    };
}
pub(crate) use vectorized;
