//! Launching a map. On small tensors this is most of an operation's time, so operands are built in
//! place and in one pass.

use smallvec::SmallVec;

use super::Storage;
use super::launch::{self, Prepared, Tensors};
use crate::device::Operand;
use crate::device::planning::Planning;
use crate::expr::Compiled;
use crate::kernel::Node;
use crate::list::List;
use crate::memory::Access;
use crate::{Context, Layout, Result, Tensor, defer, op};

/// The most elements of a result whose kernel can take less time than the pool.
const SMALL: usize = 1 << 12;

/// The operands of a map that the device has prepared.
pub(crate) struct MapLaunch {
    pub(crate) inputs: Vec<Operand>,
    pub(crate) outputs: Vec<Operand>,
    pub(crate) prepared: Prepared,
}

impl MapLaunch {
    /// `None` if there is nothing to compute. `inputs` are those that the map reads. The outputs have
    /// one shape.
    pub(crate) fn prepare(
        compiled: &Compiled,
        inputs: &[&Tensor],
        outputs: &[&Tensor],
        cx: &Context,
    ) -> Result<Option<Self>> {
        let mut list = List::new();
        let operands = arrange(compiled, &[inputs, outputs].concat(), (cx, false), &mut list)?;
        if operands.is_empty() {
            return Ok(None);
        }
        let (inputs, outputs) = operands.split_at(inputs.len());
        let prepared = launch::prepare(cx, &compiled.kernel, inputs, outputs)?.unwrap_or_default();
        Ok(Some(Self { inputs: inputs.into(), outputs: outputs.into(), prepared }))
    }
}

/// Stretches the tensors, inputs first, to the outputs' shape, with as few axes as will do. There are no
/// operands if there is nothing to compute. The caller may know that they are [one run](is_one_run).
#[inline(always)]
fn arrange<'a>(
    compiled: &Compiled,
    tensors: &[&Tensor],
    (cx, is_known_run): (&Context, bool),
    list: &'a mut List<Operand>,
) -> Result<&'a [Operand]> {
    let Some(first) = tensors.get(compiled.used.len()) else { return Ok(&[]) };
    let (shape, len) = (first.shape(), first.numel());
    if compiled.is_demanding {
        check_nodes(compiled, len, cx)?;
    }
    let is_one_run = is_known_run || is_one_run(tensors, shape, cx);
    for tensor in if is_one_run { &[] } else { tensors } {
        cx.check_same(tensor.context())?;
        if !tensor.layout().stretches_to(shape) {
            tensor.stretched(shape)?;
        }
    }
    let count = if len == 0 { 0 } else { tensors.len() };
    let of = |tensor: &Tensor, layout| Operand { dtype: tensor.dtype(), layout };
    let offset = |at: usize| tensors[at].layout().offset();
    if is_one_run || len == 1 {
        return Ok(list.fill(count, |at| of(tensors[at], Layout::run(offset(at), len))));
    }
    let operands = list.fill(count, |at| of(tensors[at], Layout::point(offset(at))));
    for (axis, &len) in shape.iter().enumerate().filter(|&(_, &len)| len != 1) {
        let stride = |tensor: &Tensor| tensor.layout().stretched_stride(shape.len() - axis);
        let mut pairs = operands.iter().zip(tensors);
        let joins = pairs.all(|(one, tensor)| one.layout.runs_into(len, stride(tensor)));
        for (one, tensor) in operands.iter_mut().zip(tensors) {
            one.layout.append(len, stride(tensor), joins);
        }
    }
    Ok(operands)
}

/// Whether they all belong to the context and are contiguous with that shape, so that one axis will do.
#[inline(always)]
pub(super) fn is_one_run(tensors: &[&Tensor], shape: &[usize], cx: &Context) -> bool {
    tensors.iter().all(|tensor| tensor.context() == cx && tensor.layout().is_dense(shape))
}

/// Whether the device can compute each node, for so many elements.
fn check_nodes(compiled: &Compiled, len: usize, cx: &Context) -> Result<()> {
    for &(node, dtype) in compiled.program().nodes() {
        cx.check_dtype(dtype)?;
        if u32::try_from(len).is_err() && node == Node::Index {
            return Err(op::too_large("it can number at most 2^32 - 1 elements in one call"));
        }
    }
    Ok(())
}

/// Runs a map on those of `inputs` that it reads, into `outputs`, whose storage the caller owns.
pub(super) fn fill(
    compiled: &Compiled,
    inputs: &[&Tensor],
    outputs: &[&Tensor],
    cx: &Context,
) -> Result<()> {
    let (mut tensors, mut operands, mut blocks) = (List::new(), List::new(), List::<_>::new());
    let (tensors, reads) = (select(compiled, inputs, outputs, &mut tensors), compiled.used.len());
    let operands = arrange(compiled, tensors, (cx, false), &mut operands)?;
    if operands.is_empty() {
        return Ok(());
    }
    let access = |at| if at < reads { Access::Read } else { Access::Write };
    let blocks = blocks.fill(tensors.len(), |at| (tensors[at].block(), access(at)));
    launch::run(cx, &compiled.kernel, operands.split_at(reads).into(), blocks, None)
}

/// The inputs that a map reads, and then its outputs.
#[inline(always)]
fn select<'a, 'l>(
    compiled: &Compiled,
    inputs: &[&'a Tensor],
    outputs: &[&'a Tensor],
    list: &'l mut List<&'a Tensor>,
) -> &'l [&'a Tensor] {
    let used = &compiled.used[..];
    list.fill(used.len() + outputs.len(), |at| match used.get(at) {
        Some(&input) => inputs[usize::from(input)],
        None => outputs[at - used.len()],
    })
}

/// As [`run`], for a map of one output. The caller may know that the inputs are [one run](is_one_run).
///
/// A small result gets its memory as it is launched, which takes the pool's lock once less. A large one
/// gets it first, so that running out is found before the device is asked for anything.
#[inline(always)]
pub(super) fn run_one(
    compiled: &Compiled,
    (inputs, shape): (&[&Tensor], &[usize]),
    known @ (cx, _): (&Context, bool),
) -> Result<Tensor> {
    let (dtype, used) = (compiled.program().outputs()[0].1, &compiled.used[..]);
    if !(1..=SMALL).contains(&shape.iter().product()) || defer::is_open(cx.pool()) {
        let result = Tensor::row_major(shape, dtype, cx)?;
        return fill(compiled, inputs, &[&result], cx).map(|()| result);
    }
    cx.check_dtype(dtype)?;
    let mut result = Tensor::row_major_in(Storage::holding(cx.pool().empty_block(), dtype), shape);
    let mut operands = List::new();
    let operands = arrange(
        compiled,
        select(compiled, inputs, &[&result], &mut List::new()),
        known,
        &mut operands,
    )?;
    let (kernel, operands) = (&compiled.kernel, operands.split_at(used.len()).into());
    let mut planning = Planning::new(kernel, operands);
    let (scratch, kept) = (launch::scratch_for(cx, &planning)?, &*planning.kept.get_mut());
    let blocks = (used.len(), |at: usize| inputs[usize::from(used[at])].block());
    cx.pool().run_into(
        blocks,
        (result.block_mut(), shape, dtype),
        scratch.unwrap_or(0),
        |spans| launch::issue(cx, kernel, operands, spans, kept),
    )?;
    Ok(result)
}

/// As [`fill`], into new tensors, unrecorded.
pub(super) fn run(
    compiled: &Compiled,
    inputs: &[&Tensor],
    shape: &[usize],
    cx: &Context,
) -> Result<Tensors> {
    let mut results = Tensors::new();
    for &(_, dtype) in compiled.program().outputs() {
        results.push(Tensor::row_major(shape, dtype, cx)?);
    }
    fill(compiled, inputs, &results.iter().collect::<SmallVec<[_; 4]>>(), cx)?;
    Ok(results)
}
