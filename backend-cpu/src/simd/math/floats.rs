//! Lets a function be written once for one float and for several vectors, with the same bits.
//!
//! Several vectors take each step together. A processor looks too few instructions ahead to overlap
//! whole chains of steps, and from a plain loop the compiler would keep those apart.

use std::ops::{Add, Div, Mul, Sub};

use bytemuck::cast;

use crate::simd::{F32s, Isa, Vector};

const SIGN: u32 = 1 << 31;

/// Floats, each of which is computed on its own.
pub(crate) trait Floats:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    /// As many copies of `value`.
    fn all(self, value: f32) -> Self;

    /// `self * factor + term`, fused where the machine can.
    fn mul_add(self, factor: Self, term: Self) -> Self;

    /// `then` where `self < other`, and `otherwise` elsewhere.
    fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self;

    fn abs(self) -> Self;

    fn copysign(self, sign: Self) -> Self;

    /// 2 to the power of what the low bits hold, which is an exponent with its bias.
    fn power_of_two(self) -> Self;

    /// Two that have half of what the low bits hold each, the first rounded down.
    fn halves(self) -> [Self; 2];
}

/// One float, with the instructions that it is compiled for.
#[derive(Clone, Copy)]
pub(crate) struct One<S>(pub(crate) S, pub(crate) f32);

#[derive(Clone, Copy)]
pub(crate) struct Several<S: Isa, const N: usize>(pub(crate) [F32s<S>; N]);

/// The vectors that `value` gives for each index.
macro_rules! each {
    ($like:expr, $i:ident => $value:expr) => {{
        let mut all = $like;
        for $i in 0..N {
            all.0[$i] = $value;
        }
        all
    }};
}

/// Likewise, with `value` the bits of a vector.
macro_rules! each_bits {
    ($like:expr, |$simd:ident, $i:ident| $value:expr) => {{
        let $simd = $like.0[0].0;
        each!($like, $i => F32s($simd, cast($value)))
    }};
}

macro_rules! operators {
    ($($trait:ident::$method:ident),*) => {$(
        impl<S> $trait for One<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(self.0, self.1.$method(other.1))
            }
        }

        impl<S: Isa, const N: usize> $trait for Several<S, N> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                each!(self, i => self.0[i].$method(other.0[i]))
            }
        }
    )*};
}

operators!(Add::add, Sub::sub, Mul::mul, Div::div);

impl<S: Isa> Floats for One<S> {
    #[inline(always)]
    fn all(self, value: f32) -> Self {
        Self(self.0, value)
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        self.all(super::fma(self.0, self.1, factor.1, term.1))
    }

    #[inline(always)]
    fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self {
        if self.1 < other.1 { then } else { otherwise }
    }

    #[inline(always)]
    fn abs(self) -> Self {
        self.all(self.1.abs())
    }

    #[inline(always)]
    fn copysign(self, sign: Self) -> Self {
        self.all(self.1.copysign(sign.1))
    }

    #[inline(always)]
    fn power_of_two(self) -> Self {
        self.all(f32::from_bits(self.1.to_bits() << 23))
    }

    #[inline(always)]
    fn halves(self) -> [Self; 2] {
        let bits = self.1.to_bits();
        [self.all(f32::from_bits(bits >> 1)), self.all(f32::from_bits(bits - (bits >> 1)))]
    }
}

impl<S: Isa, const N: usize> Several<S, N> {
    #[inline(always)]
    fn bits(self, index: usize) -> S::u32s {
        cast(self.0[index].1)
    }
}

impl<S: Isa, const N: usize> Floats for Several<S, N> {
    #[inline(always)]
    fn all(self, value: f32) -> Self {
        Self([F32s::splat(self.0[0].0, value); N])
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        each_bits!(self, |simd, i| simd.in_turn(self.0[i].mul_add(factor.0[i], term.0[i]).1))
    }

    #[inline(always)]
    fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self {
        each!(self, i => self.0[i].if_less(other.0[i], then.0[i], otherwise.0[i]))
    }

    #[inline(always)]
    fn abs(self) -> Self {
        each_bits!(self, |simd, i| simd.and_u32s(self.bits(i), simd.splat_u32s(!SIGN)))
    }

    #[inline(always)]
    fn copysign(self, sign: Self) -> Self {
        let size = self.abs();
        each_bits!(self, |simd, i| {
            simd.or_u32s(size.bits(i), simd.and_u32s(sign.bits(i), simd.splat_u32s(SIGN)))
        })
    }

    #[inline(always)]
    fn power_of_two(self) -> Self {
        each_bits!(self, |simd, i| simd.wrapping_dyn_shl_u32s(self.bits(i), simd.splat_u32s(23)))
    }

    #[inline(always)]
    fn halves(self) -> [Self; 2] {
        let low = each_bits!(self, |simd, i| simd
            .wrapping_dyn_shr_u32s(self.bits(i), simd.splat_u32s(1)));
        [low, each_bits!(self, |simd, i| simd.sub_u32s(self.bits(i), low.bits(i)))]
    }
}
