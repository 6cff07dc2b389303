//! The softmax of a tile's queries, taken over their keys a tile at a time.

use super::{LANES, QUERIES};
use crate::number::Real;
use crate::simd::{Isa, Vector, slices, vectorized};

pub(super) struct Softmax<T>([Running<T>; QUERIES / LANES]);

impl<T: Real> Softmax<T> {
    pub(super) fn new() -> Self {
        Self([Running { largest: [T::LOWEST; LANES], total: [T::ZERO; LANES] }; QUERIES / LANES])
    }

    /// Turns the scores of `count` queries into weights, and rescales `sums`, if any, to match.
    pub(super) fn absorb(&mut self, count: usize, scores: &mut [T], sums: &mut [T]) {
        for (index, running) in self.0[..count.div_ceil(LANES)].iter_mut().enumerate() {
            let scores = &mut scores[index * LANES..];
            let sums = sums.get_mut(index * LANES..).unwrap_or_default();
            vectorized!(|simd| running.absorb(simd, scores, sums));
        }
    }

    /// Divides `sums` by the sums of the weights. A query that saw nothing gets zeros.
    pub(super) fn normalize(&self, sums: &mut [T]) {
        let factors: [T; QUERIES] = std::array::from_fn(|query| match self.of(query) {
            [_, total] if total == T::ZERO => T::ZERO,
            [_, total] => T::ONE / total,
        });
        vectorized!(|_| for row in sums.as_chunks_mut::<QUERIES>().0 {
            slices::update(row, &factors, |sum, by| if by == T::ZERO { by } else { sum * by });
        })
    }

    /// A query's largest score so far, and the sum of its weights.
    pub(super) fn of(&self, query: usize) -> [T; 2] {
        let Running { largest, total } = &self.0[query / LANES];
        [largest[query % LANES], total[query % LANES]]
    }
}

/// The softmax of [`LANES`] queries so far: the largest score, and the sum of `exp(score - that)`.
#[derive(Clone, Copy)]
struct Running<T> {
    largest: [T; LANES],
    total: [T; LANES],
}

/// What to subtract from scores, so that a query that sees nothing gets zeros and not NaN.
#[inline(always)]
pub(super) fn shift<T: Real>(largest: T) -> T {
    if largest == T::LOWEST { T::ZERO } else { largest }
}

impl<T: Real> Running<T> {
    /// Turns the leading columns of a tile into weights, and rescales the sums so far to match.
    #[inline(always)]
    fn absorb<S: Isa>(&mut self, simd: S, scores: &mut [T], sums: &mut [T]) {
        let mut largest = self.largest;
        for row in scores.chunks(QUERIES) {
            slices::update(&mut largest, &row[..LANES], |a, b| if b > a { b } else { a });
        }
        let (mut shifts, mut factors, mut total) = (largest, largest, self.total);
        for i in 0..LANES {
            shifts[i] = shift(largest[i]);
            factors[i] = (self.largest[i] - shifts[i]).exp(simd);
            total[i] = total[i] * factors[i];
        }
        // Four vectors at once, or the two that make the lanes.
        match 4 * T::Vector::<S>::LANES <= LANES {
            true => weigh::<S, T, 4>(simd, scores, &shifts, &mut total),
            false => weigh::<S, T, 2>(simd, scores, &shifts, &mut total),
        }
        for row in sums.chunks_mut(QUERIES) {
            slices::update(&mut row[..LANES], &factors, T::times);
        }
        *self = Self { largest, total };
    }
}

/// Sets the leading columns of a tile to `exp(score - shift)`, and adds those to their totals.
#[inline(always)]
fn weigh<S: Isa, T: Real, const N: usize>(
    simd: S,
    scores: &mut [T],
    shifts: &[T; LANES],
    totals: &mut [T; LANES],
) {
    let lanes = T::Vector::<S>::LANES;
    for row in scores.chunks_mut(QUERIES) {
        let row = &mut row[..LANES];
        for first in (0..LANES / (N * lanes)).map(|index| index * N * lanes) {
            let mut weights = [Vector::splat(simd, T::ZERO); N];
            for (way, weight) in weights.iter_mut().enumerate() {
                let at = first + way * lanes;
                *weight = T::Vector::read(simd, row, at) - Vector::read(simd, shifts, at);
            }
            for (way, weight) in T::exps(simd, weights).into_iter().enumerate() {
                let at = first + way * lanes;
                weight.write(row, at);
                (weight + Vector::read(simd, totals, at)).write(totals, at);
            }
        }
    }
}
