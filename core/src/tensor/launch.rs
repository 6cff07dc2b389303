//! From a kernel and tensors to a launch: ask the device, reserve everything, pin, run.
//!
//! Nothing here is recorded. Callers have put the operands in the form that the kernel describes.

use smallvec::SmallVec;

use super::erase;
use crate::device::planning::{Kept, Planning};
use crate::device::{AnyBuffer, DeviceError, Launch, Operand, Span, Support};
use crate::kernel::Kernel;
use crate::memory::{Access, Block};
use crate::{Context, DType, Device, Layout, Result, Tensor, defer, lower, shape};

pub(crate) type Operands = SmallVec<[Operand; 3]>;
pub(crate) type Tensors<D = crate::AnyDevice> = SmallVec<[Tensor<D>; 1]>;
pub(crate) type Blocks<'a> = SmallVec<[(&'a Block, Access); 6]>;

/// A contiguous output.
pub(crate) fn output(shape: &[usize], dtype: DType) -> Result<Operand> {
    shape::check(shape)?;
    Ok(Operand { dtype, layout: Layout::contiguous(shape) })
}

/// What a device needs to run one kernel on the operands that it was prepared for.
#[derive(Default)]
pub(crate) struct Prepared {
    pub(crate) scratch: usize,
    pub(crate) kept: Option<Kept>,
}

/// `None` for a kernel to lower.
#[inline(always)]
pub(crate) fn prepare(
    cx: &Context,
    kernel: &Kernel,
    inputs: &[Operand],
    outputs: &[Operand],
) -> Result<Option<Prepared>> {
    let planning = Planning::new(kernel, [inputs, outputs]);
    let scratch = scratch_for(cx, &planning)?;
    Ok(scratch.map(|scratch| Prepared { scratch, kept: planning.kept.into_inner() }))
}

#[inline(always)]
pub(super) fn scratch_for(cx: &Context, planning: &Planning<'_>) -> Result<Option<usize>> {
    let (kernel, inputs, outputs) = planning.parts();
    debug_assert!(kernel.signature().takes(inputs.len() + outputs.len()), "{}", kernel.name());
    cx.pool().ask(|| match cx.pool().device().prepare_launch(planning)? {
        Support::Native { scratch } => Ok(Some(scratch)),
        Support::Lower if !kernel.is_required() => Ok(None),
        Support::Lower => {
            Err(DeviceError::Unsupported(format!("it lacks the {} kernel", kernel.name())))
        }
    })
}

pub(crate) fn blocks<'a>(
    read: impl IntoIterator<Item = &'a Tensor>,
    written: impl IntoIterator<Item = &'a Tensor>,
) -> Blocks<'a> {
    let mut blocks = Blocks::new();
    blocks.extend(read.into_iter().map(|tensor| (tensor.block(), Access::Read)));
    blocks.extend(written.into_iter().map(|tensor| (tensor.block(), Access::Write)));
    blocks
}

/// Launches a kernel, or leaves it to the deferred step that is open. A map may come unprepared, since
/// the step may launch it only as a part of another.
#[inline]
pub(crate) fn run(
    cx: &Context,
    kernel: &Kernel,
    [inputs, outputs]: [&[Operand]; 2],
    blocks: &[(&Block, Access)],
    prepared: Option<Prepared>,
) -> Result<()> {
    if let Some(deferral) = defer::current(cx.pool()) {
        return deferral.note(kernel, [inputs, outputs], blocks, prepared);
    }
    let mut planning = Planning::new(kernel, [inputs, outputs]);
    let (scratch, kept) = match &prepared {
        Some(prepared) => (prepared.scratch, &prepared.kept),
        None => (scratch_for(cx, &planning)?.unwrap_or(0), &*planning.kept.get_mut()),
    };
    cx.pool().run(blocks, scratch, |spans| issue(cx, kernel, [inputs, outputs], spans, kept))
}

/// Hands a launch to the device.
#[inline(always)]
fn issue(
    cx: &Context,
    kernel: &Kernel,
    [inputs, outputs]: [&[Operand]; 2],
    spans: &[Span<'_, AnyBuffer>],
    kept: &Option<Kept>,
) -> Result<(), DeviceError> {
    cx.pool().device().launch(Launch::new(kernel, inputs, outputs, spans, kept.as_ref())?)
}

fn context_of<'a>(tensors: &[&'a Tensor]) -> Result<&'a Context> {
    let cx = tensors[0].context();
    tensors[1..].iter().try_for_each(|tensor| cx.check_same(tensor.context()))?;
    Ok(cx)
}

/// Runs a kernel, natively or lowered, into new tensors. A lowered result has the shape that was asked
/// for but maybe other strides. With an empty operand, every sum is empty, so the results are zeros.
pub(crate) fn compute<D: Device, const N: usize>(
    kernel: &Kernel,
    inputs: &[&Tensor<D>],
    outputs: [Operand; N],
) -> Result<[Tensor<D>; N]> {
    compute_all(kernel, erase(inputs), &outputs).map(retyped)
}

/// As [`compute`] with no empty operand, whether or not the device has the kernel.
pub(crate) fn compute_lowered<D: Device, const N: usize>(
    kernel: &Kernel,
    inputs: &[&Tensor<D>],
    outputs: [Operand; N],
) -> Result<[Tensor<D>; N]> {
    lower::lower(kernel, erase(inputs), &outputs).map(retyped)
}

fn retyped<D: Device, const N: usize>(results: Tensors) -> [Tensor<D>; N] {
    let mut results = results.into_iter();
    std::array::from_fn(|_| results.next().expect("one result for each output").retype())
}

/// As [`compute`], where the number of outputs varies.
pub(crate) fn compute_all(
    kernel: &Kernel,
    inputs: &[&Tensor],
    outputs: &[Operand],
) -> Result<Tensors> {
    let layouts = inputs.iter().map(|input| input.layout());
    if layouts.chain(outputs.iter().map(|output| &output.layout)).any(|layout| layout.numel() == 0)
    {
        let cx = context_of(inputs)?;
        if !kernel.gives_zeros_when_empty() && outputs[0].layout.numel() > 0 {
            return lower::lower(kernel, inputs, outputs);
        }
        return outputs
            .iter()
            .map(|out| Tensor::zeros(out.layout.shape(), out.dtype, cx))
            .collect();
    }
    let results = compute_native(kernel, inputs, outputs)?;
    results.map_or_else(|| lower::lower(kernel, inputs, outputs), Ok)
}

/// As [`compute_all`] with no empty operand, or `None` if the device wants the kernel lowered.
pub(crate) fn compute_native(
    kernel: &Kernel,
    inputs: &[&Tensor],
    outputs: &[Operand],
) -> Result<Option<Tensors>> {
    let cx = context_of(inputs)?;
    let operands: Operands = inputs.iter().map(|tensor| tensor.operand()).collect();
    let Some(prepared) = prepare(cx, kernel, &operands, outputs)? else { return Ok(None) };
    let results: Tensors =
        outputs.iter().map(|&output| Tensor::allocate(output, cx)).collect::<Result<_>>()?;
    run(
        cx,
        kernel,
        [&operands, outputs],
        &blocks(inputs.iter().copied(), &results),
        Some(prepared),
    )?;
    Ok(Some(results))
}

/// Runs a kernel that changes part of `target`, whose storage the caller owns. False if the device
/// wants it lowered.
pub(crate) fn modify(kernel: &Kernel, inputs: [&Tensor; 2], target: &Tensor) -> Result<bool> {
    let cx = context_of(&[inputs[0], inputs[1], target])?;
    if inputs[0].numel() == 0 || target.numel() == 0 {
        return Ok(true);
    }
    let (operands, outputs) = (inputs.map(Tensor::operand), [target.operand()]);
    let Some(prepared) = prepare(cx, kernel, &operands, &outputs)? else { return Ok(false) };
    run(cx, kernel, [&operands, &outputs], &blocks(inputs, [target]), Some(prepared))?;
    Ok(true)
}
