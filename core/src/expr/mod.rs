//! Elementwise expressions: what the closure of [`Tensor::map`](crate::Tensor::map) computes with.
//!
//! This file types them and reduces them to the closed set of kernel nodes. The functions that users
//! see are composed from these in `ops/functions.rs`.

mod derivative;
mod graph;
mod splice;
mod stages;

use std::marker::PhantomData;

use half::{bf16, f16};

pub(crate) use self::graph::{Compiled, Graph};
use self::graph::{Definition, Rule, edit};
pub(crate) use self::stages::Stages;
use crate::dtype::round_to_odd;
use crate::kernel::{Binary, Constant, Node, NodeId, Unary};
use crate::{DType, Result, Scalar, op};

/// One element of a computation that is being fused into a kernel.
///
/// It has the operators and elementwise methods of a [`Tensor`](crate::Tensor), without the `?`: a
/// mistake such as mixed dtypes is returned by the `map` that it happened in. A plain number takes
/// the dtype of what it meets and is an argument of the kernel, so changing it compiles nothing.
/// Half types are computed in `f32` and rounded once, when stored.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Expr {
    repr: Repr,
    /// It means something only on the thread that traces it.
    _thread: PhantomData<*const ()>,
}

#[derive(Clone, Copy, Debug)]
enum Repr {
    Number(Scalar),
    Node { trace: u64, node: NodeId, dtype: DType },
}

impl<T: Into<Scalar>> From<T> for Expr {
    fn from(value: T) -> Self {
        Self::new(Repr::Number(value.into()))
    }
}

/// `value` as a launch argument for elements of `dtype`.
fn constant(value: Scalar, dtype: DType) -> Result<Constant> {
    let Some((min, max)) = dtype.int_range() else {
        let value = value.to_f64();
        return Ok(match dtype {
            DType::F64 => Constant::F64(value),
            DType::F32
            | DType::F16
            | DType::BF16
            | DType::I32
            | DType::I64
            | DType::U32
            | DType::U8
            | DType::Bool => Constant::F32(value as f32),
        });
    };
    let whole = value.to_i64().filter(|whole| (min..=max).contains(whole)).ok_or_else(|| {
        op::invalid(format!("the scalar {value} does not fit {dtype}; cast the tensor first"))
    })?;
    Ok(match dtype {
        DType::I32 => Constant::I32(whole as i32),
        DType::I64 => Constant::I64(whole),
        DType::Bool => Constant::Bool(whole != 0),
        DType::F32 | DType::F64 | DType::F16 | DType::BF16 | DType::U32 | DType::U8 => {
            Constant::U32(whole as u32)
        }
    })
}

/// Which dtypes a function takes.
#[derive(Clone, Copy)]
pub(crate) enum Takes {
    Floats,
    Integers,
    Numbers,
    Bits,
    Anything,
}

impl Takes {
    pub(crate) fn check(self, dtype: DType) -> Result<()> {
        let (fits, needs) = match self {
            Self::Floats => (dtype.is_float(), "a float dtype"),
            Self::Integers => (dtype.is_int(), "an integer dtype"),
            Self::Numbers => (dtype != DType::Bool, "a float or integer dtype"),
            Self::Bits => (!dtype.is_float(), "an integer dtype or bool"),
            Self::Anything => (true, ""),
        };
        if fits { Ok(()) } else { Err(op::wrong_dtype(dtype, needs)) }
    }
}

impl Expr {
    const INVALID: Self = Self::new(Repr::Node { trace: 0, node: 0, dtype: DType::F32 });

    const fn new(repr: Repr) -> Self {
        Self { repr, _thread: PhantomData }
    }

    /// Its dtype, unless it is a plain number.
    pub fn dtype(self) -> Option<DType> {
        match self.repr {
            Repr::Number(_) => None,
            Repr::Node { dtype, .. } => Some(dtype),
        }
    }

    pub(crate) fn number(self) -> Option<f64> {
        self.scalar().map(Scalar::to_f64)
    }

    pub(crate) fn scalar(self) -> Option<Scalar> {
        match self.repr {
            Repr::Number(value) => Some(value),
            Repr::Node { .. } => None,
        }
    }

    /// `exprs` with their common dtype, which `takes` must allow.
    pub(crate) fn unify<const N: usize>(exprs: [Self; N], takes: Takes) -> ([Self; N], DType) {
        let (mut typed, mut common) = ([Self::INVALID; N], DType::F32);
        let _ = edit(|tracing| {
            common = tracing.common_dtype(&exprs);
            takes.check(common)?;
            for (typed, expr) in typed.iter_mut().zip(exprs) {
                let node = tracing.node(expr, common)?;
                *typed = tracing.handle(node, common);
            }
            Ok(Self::INVALID)
        });
        (typed, common)
    }

    /// Fails the map unless `takes` allows this dtype.
    pub(crate) fn only(self, takes: Takes) -> Self {
        Self::unify([self], takes).0[0]
    }

    /// Fails the map unless this has `dtype`, or is a number that fits it.
    pub(crate) fn typed(self, dtype: DType) -> Self {
        edit(|tracing| {
            let node = tracing.node(self, dtype)?;
            Ok(tracing.handle(node, dtype))
        })
    }

    /// The same node as another dtype of the same compute type.
    fn relabel(mut self, to: DType) -> Self {
        if let Repr::Node { dtype, .. } = &mut self.repr {
            *dtype = to;
        }
        self
    }

    fn apply<const N: usize>(
        operands: [Self; N],
        takes: Takes,
        result: Option<DType>,
        node: impl FnOnce([NodeId; N]) -> Node,
    ) -> Self {
        edit(|tracing| {
            let dtype = tracing.common_dtype(&operands);
            takes.check(dtype)?;
            let mut ids = [0; N];
            for (id, operand) in ids.iter_mut().zip(operands) {
                *id = tracing.node(operand, dtype)?;
            }
            tracing.push(Definition::Node(node(ids)), result.unwrap_or(dtype))
        })
    }

    /// `U8` is computed in 32 bits, so its overflow is made by hand.
    fn wrap(self) -> Self {
        match self.dtype() {
            Some(DType::U8) => self.binary(Binary::And, 255.into()),
            _ => self,
        }
    }

    pub(crate) fn unary(self, op: Unary) -> Self {
        let takes = match op {
            Unary::Neg | Unary::Abs => Takes::Numbers,
            Unary::Not => Takes::Bits,
            _ => Takes::Floats,
        };
        Self::apply([self], takes, None, |[a]| Node::Unary(op, a)).wrap()
    }

    pub(crate) fn binary(self, op: Binary, other: Self) -> Self {
        use Binary::*;
        let takes = match op {
            Atan2 => Takes::Floats,
            And | Or | Xor => Takes::Bits,
            Shl | Shr => Takes::Integers,
            Eq | Ne => Takes::Anything,
            _ => Takes::Numbers,
        };
        let result = matches!(op, Eq | Ne | Lt | Le).then_some(DType::Bool);
        let value = Self::apply([self, other], takes, result, |[a, b]| Node::Binary(op, a, b));
        if matches!(op, Add | Sub | Mul | Pow | Shl) { value.wrap() } else { value }
    }

    /// A comparison. A number is first rounded to the other side's dtype, so that a half that was
    /// made from 0.1 equals 0.1.
    pub(crate) fn compare(self, op: Binary, other: Self) -> Self {
        let dtype = self.dtype().or(other.dtype());
        let [a, b] = [self, other].map(|side| match (side.number(), dtype) {
            (Some(value), Some(DType::F16)) => f16::from_f32(round_to_odd(value)).into(),
            (Some(value), Some(DType::BF16)) => bf16::from_f32(round_to_odd(value)).into(),
            (_, Some(DType::Bool)) => side.typed(DType::Bool).cast(DType::U32),
            _ => side,
        });
        a.binary(op, b)
    }

    /// `yes` where this is true and `no` elsewhere. This must be a `Bool`.
    pub fn where_(self, yes: impl Into<Self>, no: impl Into<Self>) -> Self {
        let branches = [yes.into(), no.into()];
        edit(|tracing| {
            if let Some(dtype) = self.dtype().filter(|&dtype| dtype != DType::Bool) {
                return Err(op::wrong_dtype(dtype, "a bool condition"));
            }
            let condition = tracing.node(self, DType::Bool)?;
            let dtype = tracing.common_dtype(&branches);
            let (yes, no) = (tracing.node(branches[0], dtype)?, tracing.node(branches[1], dtype)?);
            tracing.push(Definition::Node(Node::Select(condition, yes, no)), dtype)
        })
    }

    /// `value` where `mask` is true, and `self` elsewhere.
    pub fn masked_fill(self, mask: impl Into<Self>, value: impl Into<Self>) -> Self {
        mask.into().where_(value, self)
    }

    /// Converts as Rust's `as` does: a float truncates and saturates, with NaN giving 0, and an integer
    /// wraps. To `Bool` is `!= 0`.
    pub fn cast(self, to: DType) -> Self {
        let Some(from) = self.dtype() else {
            return if to == DType::Bool { (self.number() != Some(0.0)).into() } else { self }
                .typed(to);
        };
        let value = match from.compute() == to.compute() {
            true => self.relabel(to),
            false if from == DType::F64 && matches!(to, DType::F16 | DType::BF16) => {
                self.round_to_odd().relabel(to)
            }
            false => Self::apply([self], Takes::Anything, Some(to), |[a]| Node::Cast(a)),
        };
        match to {
            _ if from == to || from == DType::Bool => value,
            DType::F16 => value.unary(Unary::RoundF16),
            DType::BF16 => value.unary(Unary::RoundBF16),
            DType::U8 if from.is_float() => value.binary(Binary::Min, 255.into()),
            DType::F32
            | DType::F64
            | DType::I32
            | DType::I64
            | DType::U32
            | DType::U8
            | DType::Bool => value.wrap(),
        }
    }

    /// [`round_to_odd`] of an `F64`. No node reads a float's bits, so a tie shows which neighbour is even.
    fn round_to_odd(self) -> Self {
        let snap = |x: Self| x.cast(DType::F32).cast(DType::F64);
        let rounded = self.cast(DType::F32);
        let (exact, nearest) = (self.detach(), rounded.cast(DType::F64));
        let near = nearest.detach();
        // Between a half and one and a half of the gap to either neighbour.
        let step = (near.abs() * (0.625 * f64::from(f32::EPSILON)))
            .binary(Binary::Max, f64::from(f32::from_bits(1)).into());
        let beyond = snap(near + exact.lt(near).where_(-step, step));
        let shift = beyond - snap((near + beyond) * 0.5);
        (exact.ne(near) & shift.isfinite()).where_((nearest + shift).cast(DType::F32), rounded)
    }

    /// In the type that it is computed in, which costs nothing.
    pub(crate) fn widen(self) -> Self {
        self.dtype().map_or(self, |dtype| self.relabel(dtype.compute()))
    }

    /// The same value, through which no gradient flows.
    pub fn detach(self) -> Self {
        self.alias(None)
    }

    /// The same value, as a function of `argument` alone with the gradient `rule(dy, x, y)`. A rule
    /// is exact where the steps would lose precision or meet `0 * inf`, and can read the result so that
    /// the tape need not keep the argument.
    pub(crate) fn with_rule(self, argument: Self, rule: Rule) -> Self {
        self.alias(Some((argument, rule)))
    }

    fn alias(self, rule: Option<(Self, Rule)>) -> Self {
        edit(|tracing| {
            let dtype = tracing.common_dtype(&[self]);
            let value = tracing.node(self, dtype)?;
            let rule = match rule {
                Some((argument, rule)) => Some((tracing.node(argument, dtype)?, rule)),
                None => None,
            };
            tracing.push(Definition::Alias { value, rule }, dtype)
        })
    }

    /// The element's row-major index.
    pub(crate) fn index() -> Self {
        edit(|tracing| tracing.push(Definition::Node(Node::Index), DType::U32))
    }

    /// 32 random bits for this element from one draw.
    pub(crate) fn random(draw: crate::random::Draw) -> Self {
        Self::index().random_at(draw)
    }

    /// The bits that a draw has for the element with this `U32` index.
    pub(crate) fn random_at(self, draw: crate::random::Draw) -> Self {
        let [low, high] = draw.key;
        let words = [low.into(), high.into(), self, draw.counter.into()];
        Self::apply(words, Takes::Integers, None, Node::Random)
    }
}
