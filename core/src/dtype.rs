//! Element types, and single values of them.

use std::fmt;

use half::{bf16, f16};

/// The type of a tensor's elements. A dtype that a later version adds reaches only the devices that
/// [list it](crate::device::DeviceInfo::dtypes).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum DType {
    /// 32-bit float.
    F32,
    /// 64-bit float.
    F64,
    /// IEEE 16-bit float; computed in `f32`.
    F16,
    /// The upper half of an `f32`; computed in `f32`.
    BF16,
    /// 32-bit signed integer, the type of indices.
    I32,
    /// 64-bit signed integer.
    I64,
    /// 32-bit unsigned integer.
    U32,
    /// 8-bit unsigned integer.
    U8,
    /// One byte, 0 or 1.
    Bool,
}

impl DType {
    /// Every dtype.
    pub const ALL: &'static [DType] = {
        use DType::*;
        &[F32, F64, F16, BF16, I32, I64, U32, U8, Bool]
    };

    /// Bytes in one element.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::F64 | Self::I64 => 8,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F16 | Self::BF16 => 2,
            Self::U8 | Self::Bool => 1,
        }
    }

    /// Whether this is one of the four float types.
    #[inline]
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64 | Self::F16 | Self::BF16)
    }

    /// Whether this is an integer type. `Bool` is not.
    #[inline]
    pub const fn is_int(self) -> bool {
        matches!(self, Self::I32 | Self::I64 | Self::U32 | Self::U8)
    }

    /// The type that kernels compute and accumulate in: `F32` for halves, `U32` for `U8`,
    /// otherwise the type itself.
    #[inline]
    pub const fn compute(self) -> DType {
        match self {
            Self::F16 | Self::BF16 => Self::F32,
            Self::U8 => Self::U32,
            Self::F32 | Self::F64 | Self::I32 | Self::I64 | Self::U32 | Self::Bool => self,
        }
    }

    /// The name of the Rust type, such as `"f32"`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F64 => "f64",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::I32 => "i32",
            Self::I64 => "i64",
            Self::U32 => "u32",
            Self::U8 => "u8",
            Self::Bool => "bool",
        }
    }

    /// The smallest and largest value of an integer type or `Bool`.
    pub(crate) const fn int_range(self) -> Option<(i64, i64)> {
        match self {
            Self::I32 => Some((i32::MIN as i64, i32::MAX as i64)),
            Self::I64 => Some((i64::MIN, i64::MAX)),
            Self::U32 => Some((0, u32::MAX as i64)),
            Self::U8 => Some((0, 255)),
            Self::Bool => Some((0, 1)),
            Self::F32 | Self::F64 | Self::F16 | Self::BF16 => None,
        }
    }
}

/// Twins of [`DType`] that ebbtide's other crates can match with no wildcard, so that the compiler
/// finds what a new dtype needs.
pub mod closed {
    use super::DType;

    /// Every dtype.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    #[allow(missing_docs, reason = "named as in `DType`")]
    #[rustfmt::skip]
    pub enum Listed { F32, F64, F16, BF16, I32, I64, U32, U8, Bool }

    /// The types that elements are [computed](DType::compute) in.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    #[allow(missing_docs, reason = "named as in `DType`")]
    #[rustfmt::skip]
    pub enum Computed { F32, F64, I32, I64, U32, Bool }

    impl DType {
        #[doc(hidden)]
        #[inline]
        pub const fn listed(self) -> Listed {
            match self {
                Self::F32 => Listed::F32,
                Self::F64 => Listed::F64,
                Self::F16 => Listed::F16,
                Self::BF16 => Listed::BF16,
                Self::I32 => Listed::I32,
                Self::I64 => Listed::I64,
                Self::U32 => Listed::U32,
                Self::U8 => Listed::U8,
                Self::Bool => Listed::Bool,
            }
        }

        #[doc(hidden)]
        #[inline]
        pub const fn computed(self) -> Computed {
            match self {
                Self::F32 | Self::F16 | Self::BF16 => Computed::F32,
                Self::F64 => Computed::F64,
                Self::I32 => Computed::I32,
                Self::I64 => Computed::I64,
                Self::U32 | Self::U8 => Computed::U32,
                Self::Bool => Computed::Bool,
            }
        }
    }
}

/// `value` if an `f32` holds it, and else its neighbour whose last bit is 1. The nearest `f32` could
/// be a tie between two halves when `value` is not, so a half is rounded from this.
#[inline]
pub fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    if !nearest.is_finite() || f64::from(nearest) == value {
        return nearest;
    }
    let overshot = f64::from(nearest).abs() > value.abs();
    f32::from_bits((nearest.to_bits() - u32::from(overshot)) | 1)
}

/// The value of a float dtype that is nearest to `value`.
pub fn nearest_float(value: f64, dtype: DType) -> f64 {
    match dtype {
        DType::F16 => f16::from_f32(round_to_odd(value)).into(),
        DType::BF16 => bf16::from_f32(round_to_odd(value)).into(),
        DType::F32 => (value as f32).into(),
        DType::F64 | DType::I32 | DType::I64 | DType::U32 | DType::U8 | DType::Bool => value,
    }
}

/// The bits of [`nearest_float`], as that dtype stores them.
pub fn float_bits(value: f64, dtype: DType) -> u64 {
    match dtype {
        DType::F16 => f16::from_f32(round_to_odd(value)).to_bits().into(),
        DType::BF16 => bf16::from_f32(round_to_odd(value)).to_bits().into(),
        DType::F32 => (value as f32).to_bits().into(),
        DType::F64 | DType::I32 | DType::I64 | DType::U32 | DType::U8 | DType::Bool => {
            value.to_bits()
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl std::str::FromStr for DType {
    type Err = crate::Error;

    fn from_str(name: &str) -> crate::Result<Self> {
        Self::ALL.iter().copied().find(|dtype| dtype.name() == name).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|dtype| dtype.name()).collect();
            crate::Error::invalid("dtype", format!("{name:?} is not one of {}", names.join(", ")))
        })
    }
}

/// A number with no dtype of its own: it takes that of the tensor it meets.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Scalar {
    /// Fits any float dtype, and an integer dtype if it is whole and in range.
    Float(f64),
    /// Fits any float dtype, and an integer dtype if it is in range.
    Int(i64),
    /// Counts as 0 or 1.
    Bool(bool),
}

impl Scalar {
    /// The nearest `f64`.
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Float(value) => value,
            Self::Int(value) => value as f64,
            Self::Bool(value) => f64::from(value),
        }
    }

    /// The value as an integer, if it is exactly one.
    pub(crate) fn to_i64(self) -> Option<i64> {
        match self {
            Self::Float(value) => {
                let whole = value as i64;
                (whole as f64 == value && whole != i64::MAX).then_some(whole)
            }
            Self::Int(value) => Some(value),
            Self::Bool(value) => Some(i64::from(value)),
        }
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(value) => value.fmt(f),
            Self::Int(value) => value.fmt(f),
            Self::Bool(value) => value.fmt(f),
        }
    }
}

pub(crate) mod sealed {
    /// Reading an element back from device bytes, where any bit pattern may turn up.
    pub trait Stored: bytemuck::NoUninit {
        /// The same size as `Self`, with no invalid values.
        type Bits: bytemuck::Pod;
        fn from_stored(bits: Vec<Self::Bits>) -> Vec<Self>;
    }
}

/// A Rust type that a tensor can hold. It is sealed.
pub trait Element:
    sealed::Stored + Copy + Into<Scalar> + PartialOrd + fmt::Debug + Send + Sync
{
    /// The dtype of a tensor of this type.
    const DTYPE: DType;
}

macro_rules! numbers {
    ($($type:ty => $dtype:ident, $kind:ident;)*) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }

        impl sealed::Stored for $type {
            type Bits = $type;

            fn from_stored(bits: Vec<$type>) -> Vec<$type> {
                bits
            }
        }

        impl From<$type> for Scalar {
            fn from(value: $type) -> Self {
                Self::$kind(value.into())
            }
        }
    )*};
}

numbers! {
    f32 => F32, Float;
    f64 => F64, Float;
    f16 => F16, Float;
    bf16 => BF16, Float;
    i32 => I32, Int;
    i64 => I64, Int;
    u32 => U32, Int;
    u8 => U8, Int;
}

/// Lengths and counts. One that an `i64` cannot hold becomes a float, which fits no integer dtype.
macro_rules! counts {
    ($($type:ty)*) => {$(
        impl From<$type> for Scalar {
            fn from(value: $type) -> Self {
                value.try_into().map_or(Self::Float(value as f64), Self::Int)
            }
        }
    )*};
}
counts!(usize isize u64);

impl Element for bool {
    const DTYPE: DType = DType::Bool;
}

impl sealed::Stored for bool {
    type Bits = u8;

    fn from_stored(bits: Vec<u8>) -> Vec<bool> {
        // Collects in place: the two types have one size.
        bits.into_iter().map(|byte| byte != 0).collect()
    }
}

impl From<bool> for Scalar {
    fn from(value: bool) -> Self {
        Self::Bool(value)
    }
}
