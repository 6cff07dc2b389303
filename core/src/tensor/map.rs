//! Elementwise functions of tensors, as users and the other operations call them.

use smallvec::SmallVec;

use super::elementwise::{fill, run};
use super::function::Function;
use super::{Bounds, builtin, erase};
use crate::autodiff::Trace;
use crate::expr::Graph;
use crate::{Context, DType, Device, Expr, Op, Result, Scalar, Tensor, shape};

mod sealed {
    use crate::{Scalar, Tensor};

    #[allow(missing_debug_implementations, reason = "other crates cannot name it")]
    pub enum Operand<'a, D> {
        Tensor(&'a Tensor<D>),
        Scalar(Scalar),
    }

    pub trait Value<D> {
        fn operand(&self) -> Operand<'_, D>;
    }
}

pub(crate) use sealed::Operand;

/// The other side of an elementwise operation: a tensor, owned or borrowed, or a scalar. It is
/// sealed.
pub trait Value<D>: sealed::Value<D> {}

impl<D, T: sealed::Value<D>> Value<D> for T {}

impl<D> sealed::Value<D> for Tensor<D> {
    fn operand(&self) -> Operand<'_, D> {
        Operand::Tensor(self)
    }
}

impl<D> sealed::Value<D> for &Tensor<D> {
    fn operand(&self) -> Operand<'_, D> {
        Operand::Tensor(self)
    }
}

impl<D, T: Into<Scalar> + Copy> sealed::Value<D> for T {
    fn operand(&self) -> Operand<'_, D> {
        Operand::Scalar((*self).into())
    }
}

impl<'a, D> From<&'a Tensor<D>> for Operand<'a, D> {
    fn from(tensor: &'a Tensor<D>) -> Self {
        Self::Tensor(tensor)
    }
}

fn array<const N: usize>(exprs: &[Expr]) -> [Expr; N] {
    std::array::from_fn(|index| exprs[index])
}

fn trace<O: AsRef<[Expr]>>(
    inputs: &[&Tensor],
    function: impl FnOnce(&[Expr]) -> O,
) -> Result<Graph> {
    Graph::trace(inputs.iter().map(|tensor| tensor.dtype()), function)
}

impl<D: Device> Tensor<D> {
    /// Computes an elementwise function of tensors in one kernel, with no temporaries. The inputs
    /// broadcast and may differ in dtype. It is differentiable.
    ///
    /// A map has at most 32 inputs and outputs, 128 constants and 1,024 operations. A gradient that
    /// needs more takes several kernels.
    #[track_caller]
    pub fn map<const N: usize>(
        inputs: [&Self; N],
        function: impl FnOnce([Expr; N]) -> Expr,
    ) -> Result<Self> {
        let _op = Op::enter("map");
        Self::map_slice(&inputs, |exprs| function(array(exprs)))
    }

    /// As [`map`](Self::map), with several results from the one kernel.
    #[track_caller]
    pub fn map_many<const N: usize, const M: usize>(
        inputs: [&Self; N],
        function: impl FnOnce([Expr; N]) -> [Expr; M],
    ) -> Result<[Self; M]> {
        let _op = Op::enter("map");
        let graph = trace(erase(&inputs), |exprs| function(array(exprs)))?;
        let mut results = Function::new(graph)?.apply(erase(&inputs))?.into_iter();
        Ok(std::array::from_fn(|_| results.next().expect("one result for each output").retype()))
    }

    /// Replaces each element by a function of it and of `others`, which broadcast to this shape. It
    /// needs no memory unless the storage is shared or a gradient is being recorded.
    #[track_caller]
    pub fn map_in_place<const N: usize>(
        &mut self,
        others: [&Self; N],
        function: impl FnOnce(Expr, [Expr; N]) -> Expr,
    ) -> Result<()> {
        let _op = Op::enter("map_in_place");
        self.map_slice_in_place(&others, |own, exprs| function(own, array(exprs)))
    }

    pub(crate) fn map_slice_in_place(
        &mut self,
        others: &[&Self],
        function: impl FnOnce(Expr, &[Expr]) -> Expr,
    ) -> Result<()> {
        for other in others {
            other.stretched(self.shape())?;
        }
        let recorded = self.is_recorded() || others.iter().any(|other| other.is_recorded());
        let in_place = !recorded && self.claim();
        let mut inputs: SmallVec<[&Self; 4]> = SmallVec::from_slice(others);
        inputs.insert(0, self);
        let dtype = self.dtype();
        let function = |exprs: &[Expr]| function(exprs[0], &exprs[1..]).typed(dtype);
        if in_place {
            self.write(&inputs, function)?;
            let stray = Trace::stray_among(erase(&inputs));
            drop(inputs);
            if let Some(trace) = stray {
                self.set_trace(trace);
            }
            return Ok(());
        }
        let result = Self::map_slice(&inputs, function)?;
        drop(inputs);
        *self = result;
        Ok(())
    }

    /// `yes` where this `Bool` tensor is true and `no` elsewhere.
    #[track_caller]
    pub fn where_(&self, yes: impl Value<D>, no: impl Value<D>) -> Result<Self> {
        let _op = Op::enter("where");
        Self::choose([self.into(), yes.operand(), no.operand()])
    }

    /// `value` where `mask` is true, and `self` elsewhere.
    #[track_caller]
    pub fn masked_fill(&self, mask: impl Value<D>, value: impl Value<D>) -> Result<Self> {
        let _op = Op::enter("masked_fill");
        Self::choose([mask.operand(), value.operand(), self.into()])
    }

    /// Integers keep their bounds, so that labels which were masked need no check on the device.
    fn choose(values: [Operand<'_, D>; 3]) -> Result<Self> {
        let known = |value: &Operand<'_, D>| match value {
            Operand::Tensor(tensor) => tensor.bounds(),
            Operand::Scalar(scalar) => scalar.to_i64().map(|whole| Bounds::between(whole, whole)),
        };
        let bounds = known(&values[2]).and_then(|no| Some(no.join(known(&values[1])?)));
        let chosen = Self::map_values(values, |[condition, yes, no]| condition.where_(yes, no))?;
        Ok(if chosen.dtype().is_int() { chosen.with_bounds(bounds) } else { chosen })
    }

    /// Converts the elements as Rust's `as` does: a float truncates and saturates, with NaN giving 0,
    /// and an integer wraps. To `Bool` is `!= 0`. To its own dtype it copies nothing.
    #[track_caller]
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        let _op = Op::enter("cast");
        if dtype == self.dtype() {
            return Ok(self.clone());
        }
        let fits = |&Bounds { low, high, .. }: &Bounds| {
            dtype.int_range().is_some_and(|(min, max)| min <= low && high <= max)
        };
        Ok(Self::map([self], |[x]| x.cast(dtype))?.with_bounds(self.bounds().filter(fits)))
    }

    /// The elements in new, contiguous storage. It lets a small view outlive a large tensor's memory.
    #[track_caller]
    pub fn copy(&self) -> Result<Self> {
        let _op = Op::enter("copy");
        Ok(Self::map([self], |[x]| x)?.with_bounds(self.bounds()))
    }

    /// The elements in row-major order, copied only if they are not so already.
    #[track_caller]
    pub fn contiguous(&self) -> Result<Self> {
        let _op = Op::enter("contiguous");
        if self.is_contiguous() { Ok(self.clone()) } else { self.copy() }
    }

    fn map_slice(inputs: &[&Self], function: impl FnOnce(&[Expr]) -> Expr) -> Result<Self> {
        let graph = trace(erase(inputs), |exprs| [function(exprs)])?;
        Function::new(graph)?.result(erase(inputs)).map(Tensor::retype)
    }

    /// A built-in function, of which at least one operand is a tensor.
    #[inline(always)]
    pub(crate) fn map_values<const N: usize>(
        values: [Operand<'_, D>; N],
        function: fn([Expr; N]) -> Expr,
    ) -> Result<Self> {
        let values = values.map(|value| match value {
            Operand::Tensor(tensor) => Operand::Tensor(tensor.erased()),
            Operand::Scalar(scalar) => Operand::Scalar(scalar),
        });
        builtin::apply(&values, function as usize, &|exprs| function(array(exprs)))
            .map(Tensor::retype)
    }

    /// A new tensor from an expression with no inputs.
    pub(crate) fn generate(
        shape: &[usize],
        cx: &Context<D>,
        function: impl FnOnce() -> Expr,
    ) -> Result<Self> {
        shape::check(shape)?;
        let compiled = trace(&[], |_| [function()])?.compile()?;
        Ok(run(&compiled, &[], shape, cx.retyped())?.swap_remove(0).retype())
    }

    /// Overwrites this view, unrecorded. The caller owns the storage, and an input that shares it is
    /// this very view.
    pub(crate) fn write(
        &self,
        inputs: &[&Self],
        function: impl FnOnce(&[Expr]) -> Expr,
    ) -> Result<()> {
        let (inputs, target) = (erase(inputs), self.erased());
        let compiled = trace(inputs, |exprs| [function(exprs).typed(self.dtype())])?.compile()?;
        fill(&compiled, inputs, &[target], target.context())
    }

    /// Overwrites this view with `source`, as [`write`](Self::write) does.
    pub(crate) fn write_copy(&self, source: &Self) -> Result<()> {
        self.write(&[source], |exprs| exprs[0])
    }

    /// As [`write_copy`](Self::write_copy) for views of one shape, each of another storage and of
    /// its source's dtype, in one launch.
    pub(crate) fn write_copies<const N: usize>(
        targets: [&Self; N],
        sources: [&Self; N],
    ) -> Result<()> {
        let (targets, sources) = (erase(&targets), erase(&sources));
        let (compiled, cx) = (trace(sources, array::<N>)?.compile()?, targets[0].context());
        fill(&compiled, sources, targets, cx)
    }
}
