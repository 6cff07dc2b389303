//! A register of floats, of whatever width the instruction set has.

use std::ops::{Add, Div, Mul, Sub};

use ebbtide_core::DType;
use pulp::MemMask;

use super::{Isa, vectorized};
use crate::number::Real;

/// The most lanes in a vector, and a multiple of each one's. Layouts use it, so that they are the same
/// for all instruction sets.
pub(crate) const VECTOR: usize = 16;

#[inline(always)]
pub(crate) fn lanes_of<S: Isa, T: Real>(_: S) -> usize {
    T::Vector::<S>::LANES
}

/// Elements in a vector of the instruction set in use.
pub(crate) fn lanes<T: Real>() -> usize {
    vectorized!(|simd| lanes_of::<_, T>(simd))
}

/// `LANES` floats. The operators work lane by lane.
pub(crate) trait Vector<S: Isa, T>:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    const LANES: usize;

    fn splat(simd: S, value: T) -> Self;

    /// `self * factor + term`, fused where the machine can.
    fn mul_add(self, factor: Self, term: Self) -> Self;

    fn sum(self) -> T;

    /// `then` where `self < other`, and `otherwise` elsewhere.
    fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self;

    /// As [`Number::or_nan`](crate::number::Number::or_nan).
    fn or_nan(self, other: Self) -> Self;

    /// NaN if either is.
    #[inline(always)]
    fn larger(self, other: Self) -> Self {
        self.if_less(other, other, self).or_nan(other)
    }

    /// NaN if either is.
    #[inline(always)]
    fn smaller(self, other: Self) -> Self {
        other.if_less(self, other, self).or_nan(other)
    }

    /// The even lanes of `self` and then of `next`.
    fn evens(self, next: Self) -> Self;

    /// # Safety
    /// `from` is readable for `LANES` elements.
    unsafe fn load(simd: S, from: *const T) -> Self;

    /// Loads every second element.
    ///
    /// # Safety
    /// `from` is readable up to the last of them.
    #[inline(always)]
    unsafe fn load_evens(simd: S, from: *const T) -> Self {
        // SAFETY: the caller's promise. The second vector stops short of the element after the last.
        unsafe {
            let second = std::slice::from_raw_parts(from.add(Self::LANES), Self::LANES - 1);
            Self::load(simd, from).evens(Self::read_first(simd, second))
        }
    }

    /// Loads elements stored as `dtype`, whose compute type is `T`.
    ///
    /// # Safety
    /// `from` is readable for `LANES` such elements.
    unsafe fn load_as(simd: S, dtype: DType, from: *const u8) -> Self;

    /// # Safety
    /// `to` is writable for `LANES` elements.
    unsafe fn store(self, to: *mut T);

    /// Stores it as `dtype`, whose compute type is `T`, and past the caches if `streamed`.
    ///
    /// # Safety
    /// `to` is writable for `LANES` such elements, and if `streamed` is as for [`Isa::stream`].
    unsafe fn store_as(self, dtype: DType, to: *mut u8, streamed: bool);

    /// `from`, which is at most a vector long, and then zeros.
    fn read_first(simd: S, from: &[T]) -> Self;

    /// Overwrites `to`, which is at most a vector long, with the first lanes.
    fn write_first(self, to: &mut [T]);

    /// The elements of `from` that start at `at`.
    #[inline(always)]
    fn read(simd: S, from: &[T], at: usize) -> Self {
        // SAFETY: the slice has that many elements.
        unsafe { Self::load(simd, from[at..at + Self::LANES].as_ptr()) }
    }

    /// Overwrites the elements of `to` that start at `at`.
    #[inline(always)]
    fn write(self, to: &mut [T], at: usize) {
        // SAFETY: the slice has that many elements.
        unsafe { self.store(to[at..at + Self::LANES].as_mut_ptr()) }
    }
}

macro_rules! vector {
    (
        $name:ident($type:ty, $register:ident, $lanes:ident): $splat:ident, $fma:ident, $sum:ident,
        compare $less:ident, $equal:ident, $select:ident, evens $evens:expr;
        masked $mask:ident, $masked_load:ident, $masked_store:ident;
        operators $($trait:ident::$method:ident = $op:ident),*;
        halves $($half:ident = $load:ident / $store:ident),*
    ) => {
        #[derive(Clone, Copy)]
        pub(crate) struct $name<S: Isa>(pub(crate) S, pub(crate) S::$register);

        $(impl<S: Isa> $trait for $name<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(self.0, self.0.$op(self.1, other.1))
            }
        })*

        impl<S: Isa> Vector<S, $type> for $name<S> {
            const LANES: usize = S::$lanes;

            #[inline(always)]
            fn splat(simd: S, value: $type) -> Self {
                Self(simd, simd.$splat(value))
            }

            #[inline(always)]
            fn mul_add(self, factor: Self, term: Self) -> Self {
                Self(self.0, self.0.$fma(self.1, factor.1, term.1))
            }

            #[inline(always)]
            fn sum(self) -> $type {
                self.0.$sum(self.1)
            }

            #[inline(always)]
            fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self {
                Self(self.0, self.0.$select(self.0.$less(self.1, other.1), then.1, otherwise.1))
            }

            #[inline(always)]
            fn or_nan(self, other: Self) -> Self {
                let (simd, nan) = (self.0, self.0.$splat(<$type>::from_bits(!0)));
                Self(simd, simd.$select(simd.$equal(other.1, other.1), self.1, nan))
            }

            #[inline(always)]
            fn evens(self, next: Self) -> Self {
                Self(self.0, $evens(self.0, [self.1, next.1]))
            }

            #[inline(always)]
            fn read_first(simd: S, from: &[$type]) -> Self {
                // A mask made afresh selects the masked instruction, and not a call.
                let mask = MemMask::new(simd.$mask(0, from.len() as _).mask());
                // SAFETY: the mask covers no more than the slice.
                Self(simd, unsafe { simd.$masked_load(mask, from.as_ptr()) })
            }

            #[inline(always)]
            fn write_first(self, to: &mut [$type]) {
                let mask = MemMask::new(self.0.$mask(0, to.len() as _).mask());
                // SAFETY: the mask covers no more than the slice.
                unsafe { self.0.$masked_store(mask, to.as_mut_ptr(), self.1) }
            }

            #[inline(always)]
            unsafe fn load(simd: S, from: *const $type) -> Self {
                // SAFETY: the caller's promise.
                Self(simd, unsafe { from.cast::<S::$register>().read_unaligned() })
            }

            #[inline(always)]
            unsafe fn load_as(simd: S, dtype: DType, from: *const u8) -> Self {
                // SAFETY: the caller's promise.
                unsafe {
                    match dtype {
                        $(DType::$half => Self(simd, simd.$load(from.cast())),)*
                        _ => Self::load(simd, from.cast()),
                    }
                }
            }

            #[inline(always)]
            unsafe fn store_as(self, dtype: DType, to: *mut u8, streamed: bool) {
                #[allow(unused_mut, reason = "only `f32` has halves")]
                let (simd, mut register) = (self.0, [self.1]);
                $(if dtype == DType::$half {
                    simd.$store(self.1, &mut bytemuck::cast_slice_mut(&mut register)[..S::$lanes]);
                })*
                let (from, len) = (register.as_ptr().cast(), S::$lanes * dtype.size());
                // SAFETY: the caller's promise.
                unsafe {
                    match streamed {
                        true => simd.stream(from, to, len),
                        false => to.copy_from_nonoverlapping(from, len),
                    }
                }
            }

            #[inline(always)]
            unsafe fn store(self, to: *mut $type) {
                // SAFETY: the caller's promise.
                unsafe { to.cast::<S::$register>().write_unaligned(self.1) }
            }
        }
    };
}

vector! {
    F32s(f32, f32s, F32_LANES): splat_f32s, mul_add_e_f32s, reduce_sum_f32s,
    compare less_than_f32s, equal_f32s, select_f32s, evens Isa::evens;
    masked mask_between_m32s, mask_load_ptr_f32s, mask_store_ptr_f32s;
    operators Add::add = add_f32s, Sub::sub = sub_f32s, Mul::mul = mul_f32s, Div::div = div_f32s;
    halves F16 = load_f16 / store_f16, BF16 = load_bf16 / store_bf16
}

vector! {
    F64s(f64, f64s, F64_LANES): splat_f64s, mul_add_e_f64s, reduce_sum_f64s,
    compare less_than_f64s, equal_f64s, select_f64s, evens Isa::evens_f64;
    masked mask_between_m64s, mask_load_ptr_f64s, mask_store_ptr_f64s;
    operators Add::add = add_f64s, Sub::sub = sub_f64s, Mul::mul = mul_f64s, Div::div = div_f64s;
    halves
}
