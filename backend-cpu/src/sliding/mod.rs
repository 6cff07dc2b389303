//! A window that slides over a plane: which input each tap of each output reads.

mod axis;
mod bands;
mod shifted;

use std::ops::Range;

use ebbtide_core::internal::Role;
use ebbtide_core::kernel::Window;

pub(crate) use axis::{Axis, Direction};
pub(crate) use bands::{Band, Bands, Planes, is_uneven, memory};
pub(crate) use shifted::{Shifted, Use};

use crate::operands::{Operands, Source};
use crate::simd::VECTOR;

/// Rounds up to an odd number of cache lines. Rows that far apart share no sets of the cache.
pub(crate) fn odd(len: usize) -> usize {
    (len.div_ceil(VECTOR) | 1) * VECTOR
}

/// A [`Window`] with the sizes of its planes, for height and then width.
#[derive(Clone, Copy)]
pub(crate) struct Sliding {
    pub(crate) input: [usize; 2],
    pub(crate) output: [usize; 2],
    pub(crate) size: [usize; 2],
    pub(crate) stride: [usize; 2],
    pub(crate) padding: [usize; 2],
    pub(crate) dilation: [usize; 2],
}

impl Sliding {
    pub(crate) fn new(window: Window, input: [usize; 2], output: [usize; 2]) -> Self {
        let Window { size, stride, padding, dilation, .. } = window;
        Self { input, output, size, stride, padding, dilation }
    }

    /// One tap that reads each pixel in turn.
    pub(crate) fn identity(plane: [usize; 2]) -> Self {
        let [size, stride, dilation] = [[1; 2]; 3];
        Self { input: plane, output: plane, size, stride, padding: [0; 2], dilation }
    }

    pub(crate) fn is_identity(&self) -> bool {
        self.size == [1; 2] && self.stride == [1; 2] && self.padding == [0; 2]
    }

    pub(crate) fn taps(&self) -> usize {
        self.size[0] * self.size[1]
    }

    pub(crate) fn input_len(&self) -> usize {
        self.input[0] * self.input[1]
    }

    pub(crate) fn output_len(&self) -> usize {
        self.output[0] * self.output[1]
    }

    /// The input position of a tap that lies inside the input.
    #[inline]
    pub(crate) fn source(&self, axis: usize, output: usize, tap: usize) -> usize {
        output * self.stride[axis] + tap * self.dilation[axis] - self.padding[axis]
    }

    /// Those `i` below `count` for which `start + i * step`, in the padded input, is no padding.
    #[inline]
    fn inside(&self, axis: usize, start: usize, step: usize, count: usize) -> Range<usize> {
        let reaching = |edge: usize| edge.saturating_sub(start).div_ceil(step).min(count);
        reaching(self.padding[axis])..reaching(self.padding[axis] + self.input[axis])
    }

    /// The taps of an output that lie inside the input.
    #[inline]
    pub(crate) fn taps_inside(&self, axis: usize, output: usize) -> Range<usize> {
        self.inside(axis, output * self.stride[axis], self.dilation[axis], self.size[axis])
    }
}

/// A contiguous input. Vector loads go as far as it does, so it ends with the operand, not its block.
pub(crate) fn whole<'a>(operands: &Operands<'a>, role: Role) -> Source<'a> {
    let Source { bytes, dtype } = operands.input(role);
    Source { bytes: &bytes[..operands.layout(role).numel() * dtype.size()], dtype }
}
