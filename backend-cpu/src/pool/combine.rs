//! Small windows of a [`Shifted`](crate::sliding::Shifted) copy, a vector of positions at a time.

use crate::number::Real;
use crate::simd::{Isa, Upcoming, Vector, vectorized};

/// Vectors that are computed together.
const WAYS: usize = 4;

/// What is made of the taps of a window.
#[derive(Clone, Copy)]
pub(super) enum Combine<T> {
    Sum,
    /// The sum over a count. The division overlaps the loads of the next vectors.
    Mean(T),
    Max,
    /// The number of the first largest tap, or NaN if its value is not finite.
    ArgMax,
}

impl<T: Real> Combine<T> {
    #[inline(always)]
    fn adds(self) -> bool {
        matches!(self, Self::Sum | Self::Mean(_))
    }

    /// The value that changes no result.
    #[inline(always)]
    pub(super) fn neutral(self) -> T {
        if self.adds() { T::ZERO } else { T::LOWEST }
    }
}

/// Fills `to`, which is whole vectors, from the taps at these distances.
#[inline(never)]
pub(super) fn combine<T: Real>(
    how: Combine<T>,
    taps: (&[T], &[usize]),
    to: &mut [T],
    upcoming: [Upcoming; 2],
) {
    vectorized!(|simd| match how {
        Combine::Sum => run(simd, Combine::Sum, taps, to, upcoming),
        Combine::Mean(count) => run(simd, Combine::Mean(count), taps, to, upcoming),
        Combine::Max => run(simd, Combine::Max, taps, to, upcoming),
        Combine::ArgMax => run(simd, Combine::ArgMax, taps, to, upcoming),
    })
}

#[inline(always)]
fn run<S: Isa, T: Real>(
    simd: S,
    how: Combine<T>,
    (copy, distances): (&[T], &[usize]),
    to: &mut [T],
    upcoming: [Upcoming; 2],
) {
    let lanes = T::Vector::<S>::LANES;
    assert!(
        to.len() >= lanes && distances.iter().all(|distance| distance + to.len() <= copy.len())
    );
    let mut upcoming = upcoming.map(|each| each.over(to.len().div_ceil(WAYS * lanes)));
    let start = T::Vector::<S>::splat(simd, how.neutral());
    for first in (0..to.len()).step_by(WAYS * lanes) {
        upcoming.iter_mut().for_each(Upcoming::step);
        // Past the end, the last vector is repeated.
        let places: [_; WAYS] = std::array::from_fn(|i| (first + i * lanes).min(to.len() - lanes));
        let (mut totals, mut winners, mut number) = ([start; WAYS], [start; WAYS], T::ZERO);
        for &distance in distances {
            let own = T::Vector::<S>::splat(simd, number);
            number += T::ONE;
            for i in 0..WAYS {
                // SAFETY: the copy was checked for all of `to` at each distance.
                let value = unsafe { Vector::load(simd, copy.as_ptr().add(places[i] + distance)) };
                winners[i] = totals[i].if_less(value, own, winners[i]);
                totals[i] = if how.adds() { totals[i] + value } else { totals[i].larger(value) };
            }
        }
        for i in 0..WAYS {
            let result = match how {
                Combine::ArgMax => totals[i].mul_add(Vector::splat(simd, T::ZERO), winners[i]),
                Combine::Mean(count) => totals[i] / Vector::splat(simd, count),
                Combine::Sum | Combine::Max => totals[i],
            };
            result.write(to, places[i]);
        }
    }
}
