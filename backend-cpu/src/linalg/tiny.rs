//! Elimination and Cholesky for tiny matrices, with another of the batch in each lane of a vector.
//!
//! A row of these would not fill a vector, and choosing a pivot would be a branch that nothing
//! predicts.

use super::lines::{lanes, splat};
use super::matrix::Matrix;
use crate::number::Real;
use crate::simd::lanes as lane_count;
use crate::simd::{Isa, Vector, vectorized};

/// The most rows of a tiny matrix, and columns of its right side.
pub(super) const TINY: usize = 16;

/// A matrix of vectors, row by row: a square, and then the columns of the right side.
pub(super) struct Stack<'a, T> {
    data: &'a mut [T],
    n: usize,
    width: usize,
}

impl<'a, T: Real> Stack<'a, T> {
    pub(super) fn len(n: usize, width: usize) -> usize {
        n * width * lane_count::<T>()
    }

    pub(super) fn new(data: &'a mut [T], n: usize, width: usize) -> Self {
        data.fill(T::ZERO);
        Self { data, n, width }
    }

    /// One row of every matrix, with a row for each lane.
    pub(super) fn row(&mut self, row: usize) -> Matrix<'_, T> {
        let lanes = lane_count::<T>();
        Matrix::new(&mut self.data[row * self.width * lanes..], [lanes, self.width], [1, lanes])
    }

    /// The diagonal of every matrix, with a row for each lane.
    pub(super) fn diagonal(&mut self) -> Matrix<'_, T> {
        let lanes = lane_count::<T>();
        Matrix::new(self.data, [lanes, self.n], [1, (self.width + 1) * lanes])
    }

    #[inline(always)]
    fn get<S: Isa>(&self, simd: S, row: usize, col: usize) -> T::Vector<S> {
        Vector::read(simd, self.data, (row * self.width + col) * lanes::<_, T>(simd))
    }

    #[inline(always)]
    fn set<S: Isa>(&mut self, simd: S, row: usize, col: usize, values: T::Vector<S>) {
        values.write(self.data, (row * self.width + col) * lanes::<_, T>(simd));
    }

    /// Leaves the solution in place of the right side, and on the diagonal the pivots, with a
    /// change of sign for each swap.
    #[inline(never)]
    #[allow(clippy::needless_range_loop, reason = "the index is also a row of the matrix")]
    pub(super) fn solve(&mut self) {
        let (n, width) = (self.n, self.width);
        vectorized!(|simd| {
            let (zero, one) = (splat(simd, T::ZERO), splat(simd, T::ONE));
            let (mut pivots, mut chosen, mut factors) = ([zero; TINY], [zero; TINY], [zero; TINY]);
            for j in 0..n {
                // `chosen` is 1 for each row that is larger than all before it, and then only for
                // the last.
                let (first, mut swapped) = (self.get(simd, j, j), zero);
                let mut pivot = first;
                for i in j + 1..n {
                    let own = self.get(simd, i, j);
                    // An array's `map` is not inlined, so it would lack the vector instructions.
                    let most = pivot.if_less(zero, zero - pivot, pivot);
                    let size = own.if_less(zero, zero - own, own);
                    (chosen[i], pivot) =
                        (most.if_less(size, one, zero), most.if_less(size, own, pivot));
                }
                let divisor = pivot.if_less(zero, pivot, zero.if_less(pivot, pivot, one + pivot));
                for i in (j + 1..n).rev() {
                    chosen[i] = zero.if_less(swapped, zero, chosen[i]);
                    swapped = swapped + chosen[i];
                    factors[i] =
                        zero - zero.if_less(chosen[i], first, self.get(simd, i, j)) / divisor;
                }
                for col in j + 1..width {
                    let old = self.get(simd, j, col);
                    let top = (j + 1..n).fold(
                        old,
                        #[inline(always)]
                        |top, i| zero.if_less(chosen[i], self.get(simd, i, col), top),
                    );
                    self.set(simd, j, col, top);
                    for i in j + 1..n {
                        let own = zero.if_less(chosen[i], old, self.get(simd, i, col));
                        self.set(simd, i, col, factors[i].mul_add(top, own));
                    }
                }
                pivots[j] = pivot;
                self.set(simd, j, j, zero.if_less(swapped, zero - pivot, pivot));
            }
            for j in (0..n).rev() {
                for col in n..width {
                    let mut rest = self.get(simd, j, col);
                    for i in j + 1..n {
                        rest = rest - self.get(simd, j, i) * self.get(simd, i, col);
                    }
                    self.set(simd, j, col, rest / pivots[j]);
                }
            }
        })
    }

    /// Leaves the upper Cholesky factor. Where a pivot is not positive, neither is its diagonal.
    #[inline(never)]
    pub(super) fn cholesky(&mut self) {
        let n = self.n;
        vectorized!(|simd| for j in 0..n {
            let (lanes, mut root) = (lanes::<_, T>(simd), splat(simd, T::ONE));
            for col in j..n {
                let mut rest = self.get(simd, j, col);
                for i in 0..j {
                    rest = rest - self.get(simd, i, j) * self.get(simd, i, col);
                }
                self.set(simd, j, col, rest / root);
                if col == j {
                    let squares = &mut self.data[(j * n + j) * lanes..][..lanes];
                    squares.iter_mut().for_each(|x| *x = T::narrow(x.widen().sqrt()));
                    root = self.get(simd, j, j);
                }
            }
            (0..j).for_each(|col| self.set(simd, j, col, splat(simd, T::ZERO)));
        })
    }
}
