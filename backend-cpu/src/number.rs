//! The types that kernels compute in. Narrower dtypes are converted as they are read and written.

use std::ops::{Add, AddAssign, Div, Mul, Neg, Sub};

use bytemuck::{Pod, cast};
use ebbtide_core::DType;

use crate::simd::{F32s, F64s, Isa, Vector, math};

/// A compute type. Integers wrap.
pub(crate) trait Number: Pod + PartialOrd + Send + Sync {
    const DTYPE: DType;
    const ZERO: Self;
    const ONE: Self;
    const LOWEST: Self;
    const HIGHEST: Self;

    /// What a long serial sum is kept in.
    type Wide: Number;

    fn widen(self) -> Self::Wide;
    fn narrow(wide: Self::Wide) -> Self;
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;

    #[inline(always)]
    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    /// With every bit set if `other` is NaN, which makes a NaN. A plain choice between the two
    /// would compile to masked stores, which are slow on AMD.
    fn or_nan(self, other: Self) -> Self;

    /// NaN if either is.
    #[inline(always)]
    fn larger(self, other: Self) -> Self {
        (if other > self { other } else { self }).or_nan(other)
    }

    /// NaN if either is.
    #[inline(always)]
    fn smaller(self, other: Self) -> Self {
        (if other < self { other } else { self }).or_nan(other)
    }
}

macro_rules! numbers {
    ($($type:ty: $dtype:ident, $bits:ty, $wide:ty, $lowest:ident, $highest:ident, $add:ident, $mul:ident;)*) => {$(
        impl Number for $type {
            const DTYPE: DType = DType::$dtype;
            const ZERO: Self = 0 as $type;
            const ONE: Self = 1 as $type;
            const LOWEST: Self = <$type>::$lowest;
            const HIGHEST: Self = <$type>::$highest;

            type Wide = $wide;

            #[inline(always)]
            fn widen(self) -> $wide {
                self as $wide
            }

            #[inline(always)]
            fn narrow(wide: $wide) -> Self {
                wide as $type
            }

            #[inline(always)]
            fn or_nan(self, other: Self) -> Self {
                cast(cast::<_, $bits>(self) | -<$bits>::from(Number::is_nan(other)))
            }

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self.$add(other)
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                self.$mul(other)
            }
        }
    )*};
}

numbers! {
    f32: F32, i32, f64, NEG_INFINITY, INFINITY, add, mul;
    f64: F64, i64, f64, NEG_INFINITY, INFINITY, add, mul;
    i32: I32, i32, i32, MIN, MAX, wrapping_add, wrapping_mul;
    i64: I64, i64, i64, MIN, MAX, wrapping_add, wrapping_mul;
    u32: U32, i32, u32, MIN, MAX, wrapping_add, wrapping_mul;
}

/// `f32` or `f64`.
pub(crate) trait Real:
    Number<Wide = f64>
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
    + AddAssign
{
    type Vector<S: Isa>: Vector<S, Self>;

    /// `exp(self)` where that does not overflow. It may give 0 for a subnormal.
    fn exp(self, simd: impl Isa) -> Self;

    /// Likewise of each lane of some vectors, but for the last digit. Several at once are quicker.
    fn exps<S: Isa, const N: usize>(simd: S, x: [Self::Vector<S>; N]) -> [Self::Vector<S>; N];

    fn tanh(self, simd: impl Isa) -> Self;
}

impl Real for f32 {
    type Vector<S: Isa> = F32s<S>;

    #[inline(always)]
    fn exp(self, simd: impl Isa) -> Self {
        math::exp_normal(math::One(simd, self)).1
    }

    #[inline(always)]
    fn exps<S: Isa, const N: usize>(_: S, x: [F32s<S>; N]) -> [F32s<S>; N] {
        math::exp_normal(math::Several(x)).0
    }

    #[inline(always)]
    fn tanh(self, simd: impl Isa) -> Self {
        math::tanh(math::One(simd, self)).1
    }
}

impl Real for f64 {
    type Vector<S: Isa> = F64s<S>;

    #[inline(always)]
    fn exp(self, simd: impl Isa) -> Self {
        math::double::exp(simd, self)
    }

    #[inline(always)]
    fn exps<S: Isa, const N: usize>(simd: S, mut x: [F64s<S>; N]) -> [F64s<S>; N] {
        for vector in &mut x {
            for lane in bytemuck::cast_slice_mut(std::slice::from_mut(&mut vector.1)) {
                *lane = math::double::exp(simd, *lane);
            }
        }
        x
    }

    #[inline(always)]
    fn tanh(self, simd: impl Isa) -> Self {
        math::double::tanh(simd, self)
    }
}

/// Evaluates `body` with `T` naming the [`Number`] that a dtype computes in. `Bool` counts as `U8`.
macro_rules! with_number {
    ($dtype:expr, $T:ident => $body:expr) => {
        {
            use ebbtide_core::internal::Computed;
            $crate::number::with_type!($dtype.computed(), $T => $body;
                Computed::F32 => f32,
                Computed::F64 => f64,
                Computed::I32 => i32,
                Computed::I64 => i64,
                Computed::U32 | Computed::Bool => u32)
        }
    };
}

/// Evaluates `body` with `T` naming the [`Real`] that a float dtype computes in.
macro_rules! with_real {
    ($dtype:expr, $T:ident => $body:expr) => {
        {
            use ebbtide_core::internal::Computed;
            $crate::number::with_type!($dtype.computed(), $T => $body;
                Computed::F64 => f64,
                Computed::F32 | Computed::I32 | Computed::I64 | Computed::U32 | Computed::Bool => f32)
        }
    };
}

/// Evaluates `body` with `T` naming the unsigned integer of a dtype's size.
macro_rules! with_bits {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::number::with_type!($dtype.size(), $T => $body; 1 => u8, 2 => u16, 4 => u32, _ => u64)
    };
}

macro_rules! with_type {
    ($key:expr, $T:ident => $body:expr; $($case:pat => $type:ty),*) => {
        match $key {
            $($case => {
                type $T = $type;
                $body
            })*
        }
    };
}

pub(crate) use {with_bits, with_number, with_real, with_type};
