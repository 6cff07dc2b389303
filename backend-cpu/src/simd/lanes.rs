//! Loops over a row of any length in whole vectors. The last is masked, so a short row costs a few
//! instructions and no scalar loop.

use bytemuck::Zeroable;

use super::{Isa, VECTOR, Vector, math, prefetch};
use crate::number::Real;

/// Vectors that are folded before their result joins the total.
const BLOCK: usize = 256;

/// A float with the vector functions that rows need.
pub(crate) trait Lane: Real {
    /// The position of each lane.
    const POSITIONS: &[Self; VECTOR];

    /// Any of them, if one is NaN.
    fn largest<S: Isa>(simd: S, values: Self::Vector<S>) -> Self;

    /// [`Real::exp`] of each lane.
    fn exps<S: Isa>(simd: S, values: Self::Vector<S>) -> Self::Vector<S>;

    fn log1p(self, simd: impl Isa) -> Self;
}

macro_rules! lanes {
    ($($type:ty, $register:ident: $max:ident, $log1p:path;)*) => {$(
        impl Lane for $type {
            const POSITIONS: &[Self; VECTOR] =
                &[0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];

            #[inline(always)]
            fn largest<S: Isa>(simd: S, values: Self::Vector<S>) -> Self {
                simd.$max(register::<S, Self, _>(values))
            }

            #[inline(always)]
            fn exps<S: Isa>(simd: S, values: Self::Vector<S>) -> Self::Vector<S> {
                let mut register = [register::<S, Self, S::$register>(values)];
                let lanes = bytemuck::cast_slice_mut::<_, Self>(&mut register);
                for lane in lanes.iter_mut() {
                    *lane = Real::exp(*lane, simd);
                }
                Vector::read(simd, &*lanes, 0)
            }

            #[inline(always)]
            fn log1p(self, simd: impl Isa) -> Self {
                $log1p(simd, self)
            }
        }
    )*};
}

lanes! {
    f32, f32s: reduce_max_f32s, math::log1p;
    f64, f64s: reduce_max_f64s, math::double::log1p;
}

#[inline(always)]
fn register<S: Isa, T: Real, R: bytemuck::Pod>(values: T::Vector<S>) -> R {
    let mut register = [Zeroable::zeroed()];
    values.write(bytemuck::cast_slice_mut::<R, T>(&mut register), 0);
    register[0]
}

/// The place of one vector in a row.
#[derive(Clone, Copy)]
pub(crate) struct At<S> {
    simd: S,
    start: usize,
    /// The row's end, if that is inside the vector.
    end: Option<usize>,
}

impl<S: Isa> At<S> {
    #[inline(always)]
    pub(crate) fn read<T: Lane>(self, row: &[T]) -> T::Vector<S> {
        match self.end {
            Some(end) => Vector::read_first(self.simd, &row[self.start..end]),
            None => Vector::read(self.simd, row, self.start),
        }
    }

    #[inline(always)]
    pub(crate) fn write<T: Lane>(self, row: &mut [T], values: T::Vector<S>) {
        match self.end {
            Some(end) => values.write_first(&mut row[self.start..end]),
            None => values.write(row, self.start),
        }
    }

    /// As [`write`](Self::write), past the caches.
    ///
    /// # Safety
    /// The row is whole cache lines, and [`fence`](super::fence) is called before it is used.
    #[inline(always)]
    pub(crate) unsafe fn stream<T: Lane>(self, row: &mut [T], values: T::Vector<S>) {
        let to = &mut row[self.start..][..T::Vector::<S>::LANES];
        // SAFETY: the caller's promise, and a vector divides a line.
        unsafe { values.store_as(T::DTYPE, to.as_mut_ptr().cast(), true) }
    }

    /// Starts to load what lies so many elements further on.
    #[inline(always)]
    pub(crate) fn prefetch<T>(self, row: &[T], ahead: usize) {
        prefetch(row.as_ptr().wrapping_add(self.start + ahead));
    }
}

/// Visits the vectors of a row of `len` in order.
#[inline(always)]
pub(crate) fn each<S: Isa, T: Lane>(simd: S, len: usize, mut visit: impl FnMut(At<S>)) {
    let mut start = 0;
    while start + T::Vector::<S>::LANES <= len {
        visit(At { simd, start, end: None });
        start += T::Vector::<S>::LANES;
    }
    if start < len {
        visit(At { simd, start, end: Some(len) });
    }
}

/// Combines each of `K` terms over the vectors of a row of `len`, lane by lane.
#[inline(always)]
pub(crate) fn fold<S: Isa, T: Lane, const K: usize>(
    simd: S,
    (len, identity): (usize, T),
    combine: impl Fn(T::Vector<S>, T::Vector<S>) -> T::Vector<S>,
    mut terms: impl FnMut(At<S>) -> [T::Vector<S>; K],
) -> [T::Vector<S>; K] {
    let (lanes, identity) = (T::Vector::<S>::LANES, Vector::splat(simd, identity));
    macro_rules! merge {
        ($totals:expr, $terms:expr) => {
            let terms = $terms;
            for index in 0..K {
                $totals[index] = combine($totals[index], terms[index]);
            }
        };
    }
    let (mut totals, mut start) = ([identity; K], 0);
    while start + 4 * lanes <= len {
        // Several running values hide each one's latency, and short blocks keep its error small.
        let (end, mut ways) = (len.min(start + BLOCK * lanes), [[identity; K]; 4]);
        while start + 4 * lanes <= end {
            merge!(ways[0], terms(At { simd, start, end: None }));
            merge!(ways[1], terms(At { simd, start: start + lanes, end: None }));
            merge!(ways[2], terms(At { simd, start: start + 2 * lanes, end: None }));
            merge!(ways[3], terms(At { simd, start: start + 3 * lanes, end: None }));
            start += 4 * lanes;
        }
        merge!(ways[0], ways[1]);
        merge!(ways[2], ways[3]);
        merge!(ways[0], ways[2]);
        merge!(totals, ways[0]);
    }
    while start + lanes <= len {
        merge!(totals, terms(At { simd, start, end: None }));
        start += lanes;
    }
    if start < len {
        let positions = T::Vector::<S>::read(simd, T::POSITIONS, 0);
        let end = Vector::splat(simd, T::POSITIONS[len % lanes]);
        let mut last = terms(At { simd, start, end: Some(len) });
        for term in &mut last {
            *term = positions.if_less(end, *term, identity);
        }
        merge!(totals, last);
    }
    totals
}

/// The sum of each of `K` terms over a row of `len`.
#[inline(always)]
pub(crate) fn sums<S: Isa, T: Lane, const K: usize>(
    simd: S,
    len: usize,
    terms: impl FnMut(At<S>) -> [T::Vector<S>; K],
) -> [T; K] {
    let mut sums = [T::ZERO; K];
    let vectors = fold::<S, T, K>(
        simd,
        (len, T::ZERO),
        #[inline(always)]
        |a, b| a + b,
        terms,
    );
    for (sum, vector) in sums.iter_mut().zip(vectors) {
        *sum = vector.sum();
    }
    sums
}
