//! Where the factors of a batch of products lie, and which way round they are multiplied.

use std::ops::Range;

use ebbtide_core::device::Operand;
use ebbtide_core::internal::{Named, Role};

use super::{Factor, Matrix, Product, Term};
use crate::operands::{Operands, Source};
use crate::simd::lanes;

/// Where a factor's matrices lie.
#[derive(Clone, Copy)]
pub(super) struct Side {
    role: Role,
    batch_strides: [usize; 2],
    /// From one line to the next.
    stride: usize,
    pub(super) transposed: bool,
}

impl Side {
    fn new(operands: &Named<'_, Operand>, role: Role) -> Self {
        let layout = &operands[role].layout;
        let stride = |from_end: usize| {
            layout.rank().checked_sub(from_end).map_or(0, |axis| layout.strides()[axis] as usize)
        };
        // With both strides 1 the matrix is a vector, which is best taken as one line.
        let is_column = layout.shape()[layout.rank() - 1] == 1;
        let transposed = stride(1) != 1 || (stride(2) == 1 && is_column);
        let batch_strides = [stride(4), stride(3)];
        Self { role, batch_strides, stride: stride(if transposed { 1 } else { 2 }), transposed }
    }

    fn flipped(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }
}

/// A batch of products.
#[derive(Clone, Copy)]
pub(super) struct Batch {
    pub(super) a: Side,
    pub(super) b: Side,
    axes: [usize; 2],
    /// `[m, k, n]`.
    pub(super) shape: [usize; 3],
    /// Whether these products are the transposes of those that are wanted.
    pub(super) flipped: bool,
}

impl Batch {
    pub(super) fn new(operands: &Named<'_, Operand>) -> Option<Self> {
        let (a, b) = (Side::new(operands, Role::A), Side::new(operands, Role::B));
        let (axes, &[m, k]) = operands[Role::A].layout.shape().split_last_chunk()?;
        let shape = [m, k, *operands[Role::B].layout.shape().last()?];
        Some(Self { a, b, axes: axes.try_into().unwrap_or([1, 1]), shape, flipped: false })
    }

    /// The transposed products.
    pub(super) fn flip(self) -> Self {
        let ([m, k, n], flipped) = (self.shape, !self.flipped);
        Self { a: self.b.flipped(), b: self.a.flipped(), shape: [n, k, m], flipped, ..self }
    }

    /// About how long tiles take for one product, in multiplications of a lane.
    pub(super) fn cost<T: Term>(&self) -> usize {
        let [m, k, n] = self.shape;
        let pack_left = if self.a.transposed { 24 } else { 0 };
        let pack_right = if self.b.transposed { 8 } else { 4 };
        let word = m * (n.next_multiple_of(lanes::<T::Sum>()) + pack_left) + n * pack_right;
        let turning = if self.flipped { 32 * m * n + 8192 } else { 0 };
        word.saturating_mul(k.div_ceil(T::PER_WORD)).saturating_add(turning)
    }

    pub(super) fn count(&self) -> usize {
        self.axes[0] * self.axes[1]
    }

    pub(super) fn sources<'a>(&self, operands: &Operands<'a>) -> [Source<'a>; 2] {
        [self.a, self.b].map(|side| operands.input(side.role))
    }

    /// The two factors of one product.
    #[inline(always)]
    pub(super) fn factors<'a>(&self, [a, b]: [Source<'a>; 2], index: usize) -> [Matrix<'a>; 2] {
        let [outer, inner] = [index / self.axes[1], index % self.axes[1]];
        let matrix = |Side { batch_strides, stride, .. }, data: Source<'a>| Matrix {
            data: data.skip(outer * batch_strides[0] + inner * batch_strides[1]),
            stride,
        };
        [matrix(self.a, a), matrix(self.b, b)]
    }

    #[inline(always)]
    pub(super) fn product<'a, T: Term>(
        &self,
        [a, b]: &'a [Matrix<'_>; 2],
        terms: Range<usize>,
    ) -> Product<'a, T> {
        let a = Factor { lines: a, transposed: self.a.transposed };
        Product { a, b: Factor { lines: b, transposed: self.b.transposed }, terms }
    }
}
