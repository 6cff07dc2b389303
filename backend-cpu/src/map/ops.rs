//! One node of a map, applied to a run of elements. A `Bool` is a byte here.
//!
//! Each node is a loop of its own, whose scalar end does the same operations as its vectors. So a
//! value's bits depend on nothing but its node and its operands.

use std::ops::Not;
use std::slice;

use ebbtide_core::DType;
use ebbtide_core::internal::Computed;
use ebbtide_core::kernel::{Binary, Node, Unary, threefry};

use crate::number::{Number, with_bits, with_number};
use crate::simd::math::{self, One, Several, double};
use crate::simd::{F32s, Isa, Vector, vectorized};

/// Vectors that go through a long function together.
const WAYS: usize = 4;

/// The arrays of one step: `len` elements each, of the types that its node has and reads.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub(super) to: *mut u8,
    pub(super) from: [*const u8; 4],
    pub(super) len: usize,
}

/// A [`Run`] for which the promise of [`Function::apply`] was made.
#[derive(Clone, Copy)]
struct Arrays<'a>(&'a Run);

impl<'a> Arrays<'a> {
    #[inline(always)]
    fn arg<A>(self, index: usize) -> &'a [A] {
        // SAFETY: `apply`'s caller vouches for the array, and each use here names its type.
        unsafe { slice::from_raw_parts(self.0.from[index].cast(), self.0.len) }
    }

    #[inline(always)]
    fn result<R>(self) -> &'a mut [R] {
        // SAFETY: as for `arg`. No function here holds two results at once.
        unsafe { slice::from_raw_parts_mut(self.0.to.cast(), self.0.len) }
    }
}

type Loop = fn(Arrays<'_>);

/// The [`Loop`] that sets each result to `body`. It is compiled for each instruction set if it
/// starts with a pattern for that.
macro_rules! each {
    ($simd:pat_param, |$($name:ident: $type:ty),+| $body:expr) => {
        |arrays| vectorized!(|$simd| each!(@ arrays, $($name: $type),+ => $body))
    };
    (|$($name:ident: $type:ty),+| $body:expr) => {
        |arrays| each!(@ arrays, $($name: $type),+ => $body)
    };
    (@ $arrays:ident, $($name:ident: $type:ty),+ => $body:expr) => {{
        let (results, mut position) = ($arrays.result(), 0..);
        $(let $name = $arrays.arg::<$type>(position.next().unwrap_or(0));)+
        for index in 0..results.len() {
            $(let $name = $name[index];)+
            results[index] = $body;
        }
    }};
}

/// What computes one node.
#[derive(Clone, Copy)]
pub(super) struct Function(Loop);

impl Function {
    /// For a node of type `dtype`, whose first operand has the type `from`.
    #[inline]
    pub(super) fn new(node: Node, dtype: DType, from: DType) -> Self {
        use Computed::{Bool, F32, F64, I32, I64, U32};
        Self(match (node, from.computed()) {
            (Node::Unary(op, _), F32) => unary_f32(op),
            (Node::Unary(op, _), F64) => unary_f64(op),
            (Node::Unary(op, _), I32) => unary_integer::<i32>(op),
            (Node::Unary(op, _), I64) => unary_integer::<i64>(op),
            (Node::Unary(op, _), U32) => unary_integer::<u32>(op),
            (Node::Unary(..), Bool) => each!(_, |x: u8| x == 0),
            (Node::Binary(op, ..), F32) => binary_f32(op),
            (Node::Binary(op, ..), F64) => binary_f64(op),
            (Node::Binary(op, ..), I32) => binary_i32(op),
            (Node::Binary(op, ..), I64) => binary_i64(op),
            (Node::Binary(op, ..), U32) => binary_u32(op),
            (Node::Binary(op, ..), Bool) => binary_bool(op),
            (Node::Select(..), _) => {
                with_bits!(dtype, E => each!(_, |is: u8, a: E, b: E| if is != 0 { a } else { b }))
            }
            (Node::Cast(_), _) => cast(from, dtype),
            (Node::Random(_), _) => {
                each!(_, |a: u32, b: u32, c: u32, d: u32| threefry([a, b], [c, d]))
            }
            (Node::Input(_) | Node::Constant(_) | Node::Index, _) => unreachable!("not computed"),
        })
    }

    /// # Safety
    /// `run` has an aligned, initialised array for each of the node's operands, and one for the
    /// result that overlaps none of them.
    #[inline]
    pub(super) unsafe fn apply(self, run: &Run) {
        self.0(Arrays(run));
    }
}

/// The time that a node takes, in additions.
pub(super) fn cost(node: Node) -> usize {
    use Unary::{Cos, Erf, Exp, Expm1, Log, Log1p, Sin, Tanh};
    match node {
        Node::Unary(Exp | Expm1 | Log | Log1p | Tanh | Erf | Sin | Cos, _) => 8,
        Node::Binary(Binary::Pow | Binary::Atan2 | Binary::Rem, ..) | Node::Random(_) => 32,
        _ => 1,
    }
}

/// The sine or cosine: by `near` up to `limit`, and by `far` for the few angles beyond.
macro_rules! periodic {
    ($type:ty, $near:path, $phase:expr, $limit:expr, $far:ident) => {
        |arrays| {
            vectorized!(|simd| {
                each!(@ arrays, x: $type => $near(simd, x, $phase));
                let angles = arrays.arg::<$type>(0);
                if angles.iter().fold(false, |any, x| any | (x.abs() > $limit)) {
                    let all = arrays.result().iter_mut().zip(angles);
                    all.filter(|(_, x)| x.abs() > $limit).for_each(|(to, x)| *to = x.$far());
                }
            })
        }
    };
}

/// The [`Loop`] of a function, which for `f32` takes [`Several`] vectors at a time.
macro_rules! staged {
    (double::$function:ident) => {
        each!(simd, |x: f64| double::$function(simd, x))
    };
    (math::$function:ident) => {
        |arrays| vectorized!(|simd| staged(simd, arrays, math::$function, math::$function))
    };
}

#[inline(always)]
fn staged<S: Isa>(
    simd: S,
    arrays: Arrays<'_>,
    several: impl Fn(Several<S, WAYS>) -> Several<S, WAYS>,
    one: impl Fn(One<S>) -> One<S>,
) {
    let (from, to, len) = (arrays.arg::<f32>(0), arrays.result::<f32>(), WAYS * S::F32_LANES);
    let whole = if S::IS_SCALAR { 0 } else { from.len() - from.len() % len };
    for (from, to) in from[..whole].chunks_exact(len).zip(to[..whole].chunks_exact_mut(len)) {
        let mut values = [F32s::splat(simd, 0.0); WAYS];
        for (way, value) in values.iter_mut().enumerate() {
            *value = F32s::read(simd, from, way * S::F32_LANES);
        }
        for (way, value) in several(Several(values)).0.into_iter().enumerate() {
            value.write(to, way * S::F32_LANES);
        }
    }
    for (to, &x) in to[whole..].iter_mut().zip(&from[whole..]) {
        *to = one(One(simd, x)).1;
    }
}

macro_rules! floats {
    ($($type:ty: $unary:ident, $binary:ident, $math:tt, $pow:ident, $quarter:expr, $narrow:expr;)*) => {$(
        #[inline]
        fn $unary(op: Unary) -> Loop {
            match op {
                Unary::Neg => each!(_, |x: $type| -x),
                Unary::Abs => each!(_, |x: $type| x.abs()),
                Unary::Floor => each!(_, |x: $type| x.floor()),
                Unary::Ceil => each!(_, |x: $type| x.ceil()),
                Unary::Round => each!(_, |x: $type| x.round_ties_even()),
                Unary::Trunc => each!(_, |x: $type| x.trunc()),
                Unary::Sqrt => each!(_, |x: $type| x.sqrt()),
                Unary::Exp => staged!($math::exp),
                Unary::Expm1 => staged!($math::expm1),
                Unary::Log => each!(simd, |x: $type| $math::log(simd, x)),
                Unary::Log1p => each!(simd, |x: $type| $math::log1p(simd, x)),
                Unary::Tanh => staged!($math::tanh),
                Unary::Erf => staged!($math::erf),
                Unary::Sin => periodic!($type, $math::sin_near, 0 as _, $math::NEAR, sin),
                Unary::Cos => periodic!($type, $math::sin_near, $quarter, $math::NEAR, cos),
                Unary::RoundBF16 if $narrow => {
                    each!(_, |x: f32| math::bf16_to_f32(math::f32_to_bf16(x)))
                }
                Unary::RoundF16 if $narrow => round_f16,
                Unary::RoundBF16 | Unary::RoundF16 | Unary::Not => {
                    unreachable!("{op:?} is not a function of {}", <$type>::DTYPE)
                }
            }
        }

        #[inline]
        fn $binary(op: Binary) -> Loop {
            match op {
                Binary::Sub => each!(_, |a: $type, b: $type| a - b),
                Binary::Div => each!(_, |a: $type, b: $type| a / b),
                Binary::Rem => each!(|a: $type, b: $type| a % b),
                Binary::Pow => each!(simd, |a: $type, b: $type| double::$pow(simd, a, b)),
                Binary::Atan2 => each!(|a: $type, b: $type| a.atan2(b)),
                _ => binary_number::<$type>(op),
            }
        }
    )*};
}

floats! {
    f32: unary_f32, binary_f32, math, pow_f32, 0.5, true;
    f64: unary_f64, binary_f64, double, pow, 1, false;
}

fn round_f16(arrays: Arrays<'_>) {
    use half::slice::HalfFloatSliceExt;
    let mut halves = [half::f16::ZERO; 128];
    for (to, from) in arrays.result().chunks_mut(128).zip(arrays.arg(0).chunks(128)) {
        halves[..from.len()].convert_from_f32_slice(from);
        halves[..from.len()].convert_to_f32_slice(to);
    }
}

fn unary_integer<T: Number + Not<Output = T>>(op: Unary) -> Loop {
    match op {
        Unary::Neg => each!(_, |x: T| (!x).plus(T::ONE)),
        Unary::Abs => each!(_, |x: T| if x < T::ZERO { (!x).plus(T::ONE) } else { x }),
        _ => each!(_, |x: T| !x),
    }
}

/// The functions that all numbers have alike.
#[inline]
fn binary_number<T: Number>(op: Binary) -> Loop {
    match op {
        Binary::Add => each!(_, |a: T, b: T| a.plus(b)),
        Binary::Mul => each!(_, |a: T, b: T| a.times(b)),
        Binary::Min => each!(_, |a: T, b: T| a.smaller(b)),
        Binary::Max => each!(_, |a: T, b: T| a.larger(b)),
        Binary::Eq => each!(_, |a: T, b: T| a == b),
        Binary::Ne => each!(_, |a: T, b: T| a != b),
        Binary::Lt => each!(_, |a: T, b: T| a < b),
        Binary::Le => each!(_, |a: T, b: T| a <= b),
        _ => unreachable!("{op:?} is not a function of {}", T::DTYPE),
    }
}

macro_rules! integers {
    ($($name:ident: $type:ty),*) => {$(
        fn $name(op: Binary) -> Loop {
            type T = $type;
            match op {
                Binary::Sub => each!(_, |a: T, b: T| a.wrapping_sub(b)),
                Binary::Div => each!(|a: T, b: T| if b == 0 { 0 } else { a.wrapping_div(b) }),
                Binary::Rem => each!(|a: T, b: T| a.checked_rem(b).unwrap_or(0)),
                Binary::Pow => each!(|a: T, b: T| power(a.into(), b.into()) as T),
                Binary::And => each!(_, |a: T, b: T| a & b),
                Binary::Or => each!(_, |a: T, b: T| a | b),
                Binary::Xor => each!(_, |a: T, b: T| a ^ b),
                Binary::Shl => each!(_, |a: T, b: T| a.wrapping_shl(b as u32)),
                Binary::Shr => each!(_, |a: T, b: T| a.wrapping_shr(b as u32)),
                _ => binary_number::<T>(op),
            }
        }
    )*};
}

integers!(binary_i32: i32, binary_i64: i64, binary_u32: u32);

fn power(mut base: i64, exponent: i64) -> i64 {
    if exponent < 0 && base != 1 && base != -1 {
        return 0;
    }
    let (mut result, mut bits) = (1i64, exponent.unsigned_abs());
    while bits > 0 {
        if bits & 1 == 1 {
            result = result.wrapping_mul(base);
        }
        (base, bits) = (base.wrapping_mul(base), bits >> 1);
    }
    result
}

fn binary_bool(op: Binary) -> Loop {
    match op {
        Binary::And | Binary::Min | Binary::Mul => each!(_, |a: u8, b: u8| (a != 0) & (b != 0)),
        Binary::Or | Binary::Max | Binary::Add => each!(_, |a: u8, b: u8| a | b != 0),
        Binary::Xor | Binary::Ne => each!(|a: u8, b: u8| (a != 0) ^ (b != 0)),
        Binary::Eq => each!(|a: u8, b: u8| (a != 0) == (b != 0)),
        Binary::Lt => each!(|a: u8, b: u8| (a == 0) & (b != 0)),
        Binary::Le => each!(|a: u8, b: u8| (a == 0) | (b != 0)),
        _ => unreachable!("{op:?} is not a function of bool"),
    }
}

fn cast(from: DType, to: DType) -> Loop {
    macro_rules! convert {
        ($type:ty, $read:expr) => {
            match to.computed() {
                Computed::F32 => each!(_, |x: $type| $read(x) as f32),
                Computed::F64 => each!(_, |x: $type| $read(x) as f64),
                Computed::I32 => each!(|x: $type| $read(x) as i32),
                Computed::I64 => each!(|x: $type| $read(x) as i64),
                Computed::U32 => each!(|x: $type| $read(x) as u32),
                Computed::Bool => each!(_, |x: $type| x != 0 as $type),
            }
        };
    }
    if from == DType::Bool {
        return convert!(u8, |x: u8| x.min(1));
    }
    with_number!(from, T => convert!(T, std::convert::identity::<T>))
}
