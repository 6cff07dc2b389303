//! Loops over a row of any length in whole vectors. The last is masked, so a short row costs a few
//! instructions and no scalar loop.

use std::ops::Range;

use bytemuck::Zeroable;

use super::{Isa, LINE, VECTOR, Vector, math, prefetch};
use crate::number::Real;

/// Vectors that are folded before their result joins the total.
const BLOCK: usize = 256;

/// A float with the vector functions that rows need.
pub(crate) trait Lane: Real {
    /// The position of each lane.
    const POSITIONS: &[Self; VECTOR];

    /// Any of them, if one is NaN.
    fn largest<S: Isa>(simd: S, values: Self::Vector<S>) -> Self;

    fn log1p(self, simd: impl Isa) -> Self;
}

macro_rules! lanes {
    ($($type:ty: $max:ident, $log1p:path;)*) => {$(
        impl Lane for $type {
            const POSITIONS: &[Self; VECTOR] =
                &[0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];

            #[inline(always)]
            fn largest<S: Isa>(simd: S, values: Self::Vector<S>) -> Self {
                simd.$max(register::<S, Self, _>(values))
            }

            #[inline(always)]
            fn log1p(self, simd: impl Isa) -> Self {
                $log1p(simd, self)
            }
        }
    )*};
}

lanes! {
    f32: reduce_max_f32s, math::log1p;
    f64: reduce_max_f64s, math::double::log1p;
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
    /// The first element and the length of a few vectors, whose bounds are then checked only once. It
    /// is shorter than a vector at the row's end.
    group: [usize; 2],
    /// From that element to this vector's.
    offset: usize,
    is_whole: bool,
}

impl<S: Isa> At<S> {
    /// One of the whole vectors among `len` elements from `start` on.
    #[inline(always)]
    fn whole(simd: S, [start, len]: [usize; 2], offset: usize) -> Self {
        Self { simd, group: [start, len], offset, is_whole: true }
    }

    /// What a row of `len` has left from `start` on.
    #[inline(always)]
    fn last(simd: S, start: usize, len: usize) -> Self {
        Self { simd, group: [start, len - start], offset: 0, is_whole: false }
    }

    #[inline(always)]
    fn range(self) -> Range<usize> {
        self.group[0]..self.group[0] + self.group[1]
    }

    #[inline(always)]
    pub(crate) fn read<T: Lane>(self, row: &[T]) -> T::Vector<S> {
        match self.is_whole {
            true => Vector::read(self.simd, &row[self.range()], self.offset),
            false => Vector::read_first(self.simd, &row[self.range()]),
        }
    }

    #[inline(always)]
    pub(crate) fn write<T: Lane>(self, row: &mut [T], values: T::Vector<S>) {
        match self.is_whole {
            true => values.write(&mut row[self.range()], self.offset),
            false => values.write_first(&mut row[self.range()]),
        }
    }

    /// As [`write`](Self::write), past the caches.
    ///
    /// # Safety
    /// The row is whole cache lines, and [`fence`](super::fence) is called before it is used.
    #[inline(always)]
    pub(crate) unsafe fn stream<T: Lane>(self, row: &mut [T], values: T::Vector<S>) {
        let to = &mut row[self.range()][self.offset..][..T::Vector::<S>::LANES];
        // SAFETY: the caller's promise, and a vector divides a line.
        unsafe { values.store_as(T::DTYPE, to.as_mut_ptr().cast(), true) }
    }

    /// Starts to load what lies so many elements further on.
    #[inline(always)]
    pub(crate) fn prefetch<T>(self, row: &[T], ahead: usize) {
        // Within a group, once for each cache line.
        if (self.offset * size_of::<T>()).is_multiple_of(LINE) {
            prefetch(row.as_ptr().wrapping_add(self.group[0] + self.offset + ahead));
        }
    }
}

/// Visits the vectors of a row of `len` in order.
#[inline(always)]
pub(crate) fn each<S: Isa, T: Lane>(simd: S, len: usize, mut visit: impl FnMut(At<S>)) {
    let (lanes, mut start) = (T::Vector::<S>::LANES, 0);
    // A cache line at a time.
    let group = if S::IS_SCALAR { 1 } else { LINE / size_of::<T>() };
    while start + group <= len {
        for way in 0..group / lanes {
            visit(At::whole(simd, [start, group], way * lanes));
        }
        start += group;
    }
    while group > lanes && start + lanes <= len {
        visit(At::whole(simd, [start, lanes], 0));
        start += lanes;
    }
    if start < len {
        visit(At::last(simd, start, len));
    }
}

/// Combines each of `K` terms over the vectors of a row of `len`, lane by lane.
#[inline(always)]
pub(crate) fn fold<S: Isa, T: Lane, const K: usize>(
    simd: S,
    row: (usize, T),
    combine: impl Fn(T::Vector<S>, T::Vector<S>) -> T::Vector<S>,
    mut terms: impl FnMut(At<S>) -> [T::Vector<S>; K],
) -> [T::Vector<S>; K] {
    fold_exps::<S, T, K, false>(
        simd,
        (row, combine),
        #[inline(always)]
        |_| Vector::splat(simd, T::ZERO),
        #[inline(always)]
        |at, _| terms(at),
    )
}

/// As [`fold`]. With `EXP`, the terms are also given `exp` of the `argument`.
#[inline(always)]
fn fold_exps<S: Isa, T: Lane, const K: usize, const EXP: bool>(
    simd: S,
    ((len, identity), combine): ((usize, T), impl Fn(T::Vector<S>, T::Vector<S>) -> T::Vector<S>),
    argument: impl Fn(At<S>) -> T::Vector<S>,
    mut terms: impl FnMut(At<S>, T::Vector<S>) -> [T::Vector<S>; K],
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
    macro_rules! exps {
        ($($at:expr),*) => {
            if EXP { T::exps(simd, [$(argument($at)),*]) } else { [$(argument($at)),*] }
        };
    }
    let (mut totals, mut start) = ([identity; K], 0);
    while start + 4 * lanes <= len {
        // Several running values hide each one's latency, and short blocks keep its error small.
        let (end, mut ways) = (len.min(start + BLOCK * lanes), [[identity; K]; 4]);
        while start + 4 * lanes <= end {
            let at = |way: usize| At::whole(simd, [start, 4 * lanes], way * lanes);
            let [a, b, c, d] = exps!(at(0), at(1), at(2), at(3));
            merge!(ways[0], terms(at(0), a));
            merge!(ways[1], terms(at(1), b));
            merge!(ways[2], terms(at(2), c));
            merge!(ways[3], terms(at(3), d));
            start += 4 * lanes;
        }
        merge!(ways[0], ways[1]);
        merge!(ways[2], ways[3]);
        merge!(ways[0], ways[2]);
        merge!(totals, ways[0]);
    }
    while start + lanes <= len {
        let at = At::whole(simd, [start, lanes], 0);
        merge!(totals, terms(at, exps!(at)[0]));
        start += lanes;
    }
    if start < len {
        let positions = T::Vector::<S>::read(simd, T::POSITIONS, 0);
        let end = Vector::splat(simd, T::POSITIONS[len % lanes]);
        let at = At::last(simd, start, len);
        let mut last = terms(at, exps!(at)[0]);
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
    across::<S, T, K>(fold::<S, T, K>(
        simd,
        (len, T::ZERO),
        #[inline(always)]
        |a, b| a + b,
        terms,
    ))
}

/// As [`sums`], of terms that are made from `exp(argument)`.
#[inline(always)]
pub(crate) fn exp_sums<S: Isa, T: Lane, const K: usize>(
    simd: S,
    len: usize,
    argument: impl Fn(At<S>) -> T::Vector<S>,
    terms: impl FnMut(At<S>, T::Vector<S>) -> [T::Vector<S>; K],
) -> [T; K] {
    let adding = (
        (len, T::ZERO),
        #[inline(always)]
        |a, b| a + b,
    );
    across::<S, T, K>(fold_exps::<S, T, K, true>(simd, adding, argument, terms))
}

#[inline(always)]
fn across<S: Isa, T: Lane, const K: usize>(vectors: [T::Vector<S>; K]) -> [T; K] {
    let mut sums = [T::ZERO; K];
    for (sum, vector) in sums.iter_mut().zip(vectors) {
        *sum = vector.sum();
    }
    sums
}
