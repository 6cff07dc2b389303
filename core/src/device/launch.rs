//! One kernel with its memory, checked so that running it is safe.

use std::ops::Deref;
use std::panic::AssertUnwindSafe;

use super::planning::Kept;
use super::{Buffer, DeviceError, Span, SpanMut};
use crate::kernel::Kernel;
use crate::list::List;
use crate::{DType, Layout};

/// A tensor as a kernel sees it, less its memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Operand {
    /// The type of its elements.
    pub dtype: DType,
    /// Their positions, in elements from the start of the operand's span.
    pub layout: Layout,
}

/// An operand with its memory.
#[derive(Debug)]
#[non_exhaustive]
pub struct Arg<'a, B> {
    /// The type of its elements.
    pub dtype: DType,
    /// Their positions, in elements from the start of `span`.
    pub layout: &'a Layout,
    /// The tensor's whole block, which starts and ends on [`ALIGNMENT`](super::ALIGNMENT).
    pub span: Span<'a, B>,
}

/// A kernel with its operands and scratch. Only `core` builds one, and it guarantees that:
///
/// - the operands are those that the [`Kernel`] describes, and none is empty;
/// - every element lies inside its operand's span;
/// - no two elements of an output share a position;
/// - an output or the scratch overlaps nothing else, except that an output of a map may be the very
///   same view as some of its inputs, and see [`overwrites_dy`](super::DeviceInfo::overwrites_dy).
///   Inputs may overlap each other.
///
/// A device that wraps another can pass on a launch that the inner one never prepared, so a backend
/// checks that the scratch is as large as it needs and that the buffers are its own.
#[derive(Debug)]
pub struct Launch<'a, B> {
    kernel: &'a Kernel,
    inputs: &'a [Operand],
    outputs: &'a [Operand],
    /// Of the inputs, then of the outputs, then of the scratch if there is any.
    spans: Spans<'a, B>,
    /// A plan is only read.
    kept: AssertUnwindSafe<Option<&'a Kept>>,
}

/// Borrowed where possible, since a launch is moved several times on its way to the device.
#[derive(Debug)]
enum Spans<'a, B> {
    Borrowed(&'a [Span<'a, B>]),
    Mapped(Vec<Span<'a, B>>),
}

impl<'a, B> Deref for Spans<'a, B> {
    type Target = [Span<'a, B>];

    #[inline]
    fn deref(&self) -> &Self::Target {
        match self {
            Self::Borrowed(spans) => spans,
            Self::Mapped(spans) => spans,
        }
    }
}

impl<'a, B: Buffer> Launch<'a, B> {
    #[inline]
    pub(crate) fn new(
        kernel: &'a Kernel,
        inputs: &'a [Operand],
        outputs: &'a [Operand],
        spans: &'a [Span<'a, B>],
        kept: Option<&'a Kept>,
    ) -> Result<Self, DeviceError> {
        let launch = Self::with_new_outputs(kernel, [inputs, outputs], spans, kept)?;
        if outputs.iter().any(|output| output.layout.repeats()) {
            return Err(refuse(kernel, "an output whose elements may share positions"));
        }
        check_aliasing(kernel, [inputs, outputs], spans)?;
        Ok(launch)
    }

    /// As [`new`](Self::new), for contiguous outputs whose blocks were just allocated and so overlap nothing.
    #[inline(always)]
    pub(crate) fn with_new_outputs(
        kernel: &'a Kernel,
        [inputs, outputs]: [&'a [Operand]; 2],
        spans: &'a [Span<'a, B>],
        kept: Option<&'a Kept>,
    ) -> Result<Self, DeviceError> {
        let (read, written) = spans[..inputs.len() + outputs.len()].split_at(inputs.len());
        if !(are_inside(inputs, read) && are_inside(outputs, written)) {
            return Err(refuse(kernel, "an operand that is empty or outside its block"));
        }
        let (spans, kept) = (Spans::Borrowed(spans), AssertUnwindSafe(kept));
        Ok(Self { kernel, inputs, outputs, spans, kept })
    }

    /// What to run.
    pub fn kernel(&self) -> &'a Kernel {
        self.kernel
    }

    /// The inputs, as [`Device::prepare`](super::Device::prepare) saw them.
    pub fn inputs(&self) -> &'a [Operand] {
        self.inputs
    }

    /// The outputs, as [`Device::prepare`](super::Device::prepare) saw them.
    pub fn outputs(&self) -> &'a [Operand] {
        self.outputs
    }

    /// An input with its memory.
    ///
    /// # Panics
    /// If the kernel has no such input.
    #[inline]
    pub fn input(&self, index: usize) -> Arg<'_, B> {
        let Operand { dtype, layout } = &self.inputs[index];
        Arg { dtype: *dtype, layout, span: self.spans[index] }
    }

    /// An output with its memory, which the kernel may write.
    ///
    /// # Panics
    /// If the kernel has no such output.
    #[inline]
    pub fn output(&self, index: usize) -> Arg<'_, B> {
        let Operand { dtype, layout } = &self.outputs[index];
        Arg { dtype: *dtype, layout, span: self.spans[self.inputs.len() + index] }
    }

    /// An output's block, to upload to.
    ///
    /// # Panics
    /// If the kernel has no such output.
    pub fn output_mut(&mut self, index: usize) -> SpanMut<'_, B> {
        SpanMut(self.output(index).span)
    }

    /// The scratch, which the kernel may write, if it asked for any. It holds garbage.
    pub fn scratch(&self) -> Option<Span<'_, B>> {
        self.spans.get(self.inputs.len() + self.outputs.len()).copied()
    }

    /// The plan that `device` kept when it prepared this launch. A device that wraps another may not
    /// have let it.
    #[doc(hidden)]
    #[inline]
    pub fn kept<T: 'static>(&self, device: u64) -> Option<&'a T> {
        self.kept.filter(|(maker, _)| *maker == device)?.1.downcast_ref()
    }

    /// The same launch on the buffers that these wrap, for a device that wraps another. Bounds and
    /// aliasing are checked again, and `inner` is as in [`Span::map`].
    pub fn map<'s, C: Buffer>(
        &'s mut self,
        inner: impl Fn(&'s B) -> Option<&'s C>,
    ) -> Result<Launch<'s, C>, DeviceError> {
        let spans =
            self.spans.iter().map(|span| span.map(&inner)).collect::<Result<Vec<_>, _>>()?;
        check_aliasing(self.kernel, [self.inputs, self.outputs], &spans)?;
        Ok(self.with_spans(Spans::Mapped(spans)))
    }

    /// As [`map`](Self::map), for buffers that each own the one that they wrap and so cannot alias.
    #[inline]
    pub(super) fn unwrap_for<C: Buffer>(
        self,
        inner: impl Fn(&B) -> Option<&C>,
        run: impl FnOnce(Launch<'_, C>) -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError> {
        let (mut list, outer) = (List::<_>::new(), &*self.spans);
        let spans = list.try_fill(outer.len(), |index| {
            let span = &outer[index];
            let moved = |buffer| Span::checked(buffer, span.offset(), span.size());
            inner(span.buffer()).and_then(moved).ok_or(())
        });
        run(self.with_spans(Spans::Borrowed(spans.map_err(|()| DeviceError::ForeignBuffer)?)))
    }

    #[inline]
    fn with_spans<'s, C>(&'s self, spans: Spans<'s, C>) -> Launch<'s, C> {
        Launch {
            kernel: self.kernel,
            inputs: self.inputs,
            outputs: self.outputs,
            spans,
            kept: AssertUnwindSafe(*self.kept),
        }
    }
}

#[inline(always)]
fn are_inside<B: Buffer>(operands: &[Operand], spans: &[Span<'_, B>]) -> bool {
    // An iterator's `all` may stay a call, which cannot unroll.
    for (index, Operand { dtype, layout }) in operands.iter().enumerate() {
        if !(1..=spans[index].size()).contains(&layout.extent().end.saturating_mul(dtype.size())) {
            return false;
        }
    }
    true
}

/// Refuses an output or a scratch that overlaps another span, unless it is the very same view as an
/// input that it may overwrite.
#[inline]
fn check_aliasing<B: Buffer>(
    kernel: &Kernel,
    [inputs, outputs]: [&[Operand]; 2],
    spans: &[Span<'_, B>],
) -> Result<(), DeviceError> {
    for written in inputs.len()..spans.len() {
        for earlier in 0..written {
            if !spans[written].overlaps(&spans[earlier]) {
                continue;
            }
            let output = outputs.get(written - inputs.len());
            let in_place = kernel.may_overwrite([earlier, written])
                && spans[written].offset() == spans[earlier].offset()
                && output.is_some_and(|output| Some(output) == inputs.get(earlier));
            if !in_place {
                return Err(refuse(kernel, "an output that overlaps another operand"));
            }
        }
    }
    Ok(())
}

#[cold]
fn refuse(kernel: &Kernel, what: &str) -> DeviceError {
    DeviceError::Failed(format!("refused to launch {} with {what}", kernel.name()))
}
