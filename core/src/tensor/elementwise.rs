//! Launching a map. On small tensors this is most of an operation's time, so operands are built in
//! place and in one pass.

use smallvec::SmallVec;

use super::Storage;
use super::launch::{self, Prepared, Tensors};
use crate::device::planning::Planning;
use crate::device::{Device, Launch, Operand};
use crate::expr::Compiled;
use crate::kernel::Node;
use crate::list::List;
use crate::memory::Access;
use crate::{Context, DType, Layout, Result, Tensor, defer, op};

/// The most elements of a result whose kernel can take less time than the pool.
const SMALL: usize = 1 << 12;

/// A map's inputs and outputs, and what the device has prepared for them. `None` if there is nothing to
/// compute. `inputs` are those that the map reads. The outputs have one shape.
pub(crate) fn prepare_map(
    compiled: &Compiled,
    [inputs, outputs]: [&[&Tensor]; 2],
    cx: &Context,
) -> Result<Option<([Vec<Operand>; 2], Prepared)>> {
    let mut list = List::new();
    let operands = arrange(compiled, &[inputs, outputs].concat(), cx, &mut list)?;
    if operands.is_empty() {
        return Ok(None);
    }
    let (inputs, outputs) = operands.split_at(inputs.len());
    let prepared = launch::prepare(cx, &compiled.kernel, inputs, outputs)?.unwrap_or_default();
    Ok(Some(([inputs.into(), outputs.into()], prepared)))
}

/// Stretches the tensors, inputs first, to the outputs' shape, with as few axes as will do. There are no
/// operands if there is nothing to compute.
#[inline(never)]
fn arrange<'a>(
    compiled: &Compiled,
    tensors: &[&Tensor],
    cx: &Context,
    list: &'a mut List<Operand>,
) -> Result<&'a [Operand]> {
    let Some(first) = tensors.get(compiled.used.len()) else { return Ok(&[]) };
    let (shape, len) = (first.shape(), first.numel());
    if compiled.is_demanding {
        check_nodes(compiled, len, cx)?;
    }
    let is_one_run = is_one_run(tensors, shape, cx);
    for tensor in if is_one_run { &[] } else { tensors } {
        cx.check_same(tensor.context())?;
        if !tensor.layout().stretches_to(shape) {
            tensor.stretched(shape)?;
        }
    }
    let count = if len == 0 { 0 } else { tensors.len() };
    if is_one_run || len == 1 {
        return Ok(list.fill(count, |at| as_run(tensors[at], len)));
    }
    let operands = list.fill(count, |at| Operand {
        dtype: tensors[at].dtype(),
        layout: Layout::point(tensors[at].layout().offset()),
    });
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

/// A contiguous tensor of so many elements, along one axis.
#[inline(always)]
fn as_run(tensor: &Tensor, len: usize) -> Operand {
    Operand { dtype: tensor.dtype(), layout: Layout::run(tensor.layout().offset(), len) }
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
    let operands = arrange(compiled, tensors, cx, &mut operands)?;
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
    (cx, is_one_run): (&Context, bool),
) -> Result<Tensor> {
    let (dtype, len) = (compiled.program().outputs()[0].1, shape.iter().product());
    debug_assert!(compiled.used.is_sorted());
    let reads_all = compiled.used.len() == inputs.len();
    if !(1..=SMALL).contains(&len) || !reads_all || defer::is_open(cx.pool()) {
        return allocate_and_fill(compiled, (inputs, shape), cx);
    }
    cx.check_dtype(dtype)?;
    // `arrange` checks them for the others.
    if is_one_run && compiled.is_demanding {
        check_nodes(compiled, len, cx)?;
    }
    let (mut operands, mut result) = (List::new(), None);
    let operands = match is_one_run {
        true => operands.fill(inputs.len() + 1, |at| match inputs.get(at) {
            Some(input) => as_run(input, len),
            None => Operand { dtype, layout: Layout::run(0, len) },
        }),
        false => arrange(
            compiled,
            select(
                compiled,
                inputs,
                &[result.insert(without_memory(shape, dtype, cx))],
                &mut List::new(),
            ),
            cx,
            &mut operands,
        )?,
    };
    let (kernel, operands) = (&compiled.kernel, operands.split_at(inputs.len()).into());
    let mut planning = Planning::new(kernel, operands);
    let (scratch, kept) = (launch::scratch_for(cx, &planning)?, planning.kept.get_mut().as_ref());
    // Made this late, its atomic count comes next to the lock's, and holds up fewer loads.
    let mut result = if let Some(made) = result { made } else { without_memory(shape, dtype, cx) };
    cx.pool().run_into(
        (inputs.len(), |at| inputs[at].block()),
        (result.block_mut(), shape, dtype),
        scratch.unwrap_or(0),
        #[inline(always)]
        move |spans| {
            cx.pool().device().launch(Launch::with_new_outputs(kernel, operands, spans, kept)?)
        },
    )?;
    Ok(result)
}

#[inline(always)]
fn without_memory(shape: &[usize], dtype: DType, cx: &Context) -> Tensor {
    Tensor::row_major_in(Storage::holding(|| cx.pool().empty_block(), dtype), shape)
}

#[inline(never)]
fn allocate_and_fill(
    compiled: &Compiled,
    (inputs, shape): (&[&Tensor], &[usize]),
    cx: &Context,
) -> Result<Tensor> {
    let result = Tensor::row_major(shape, compiled.program().outputs()[0].1, cx)?;
    fill(compiled, inputs, &[&result], cx).map(|()| result)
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
