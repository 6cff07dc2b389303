//! The loops of a reduction, over runs of elements that lie side by side.

use ebbtide_core::DType;
use ebbtide_core::kernel::Reduction;

use crate::number::Number;
use crate::simd::lanes::{self, Lane};
use crate::simd::slices::{fold, update};
use crate::simd::{Isa, Vector, is_avx2, prefetch_bytes, vectorized};
use crate::work::pieces;

/// Elements that cover the latency of memory.
const AHEAD: usize = 2048;

/// What runs are taken from.
#[derive(Clone, Copy)]
pub(super) struct Runs<'a, T> {
    pub(super) values: &'a [T],
    /// Whether they lie in the operand. What follows a buffer is another thread's, and loading it early
    /// would take its cache lines away.
    pub(super) in_place: bool,
}

impl<'a, T> Runs<'a, T> {
    pub(super) fn buffered(values: &'a [T]) -> Self {
        Self { values, in_place: false }
    }
}

/// Evaluates `body` with the reduction's `term` of one element and the function that combines two.
macro_rules! with_functions {
    ($op:expr, |$term:ident, $combine:ident| $body:expr) => {
        match $op {
            Reduction::Sum => with_functions!(@ $term = |x: T| x, $combine = T::plus, $body),
            Reduction::SumSquares => {
                with_functions!(@ $term = |x: T| x.times(x), $combine = T::plus, $body)
            }
            Reduction::Prod => with_functions!(@ $term = |x: T| x, $combine = T::times, $body),
            Reduction::Min | Reduction::ArgMin => {
                with_functions!(@ $term = |x: T| x, $combine = T::smaller, $body)
            }
            Reduction::Max | Reduction::ArgMax => {
                with_functions!(@ $term = |x: T| x, $combine = T::larger, $body)
            }
        }
    };
    (@ $term:ident = $f:expr, $combine:ident = $g:expr, $body:expr) => {{
        let ($term, $combine) = ($f, $g);
        // Only `f32` earns the time that it takes to compile for each instruction set.
        if const { matches!(T::DTYPE, DType::F32) } { vectorized!(|_| $body) } else { $body }
    }};
}

pub(super) fn identity<T: Number>(op: Reduction) -> T {
    match op {
        Reduction::Sum | Reduction::SumSquares => T::ZERO,
        Reduction::Prod => T::ONE,
        Reduction::Min | Reduction::ArgMin => T::HIGHEST,
        Reduction::Max | Reduction::ArgMax => T::LOWEST,
    }
}

/// Folds a run of `len` elements for each of `totals`. The runs start `step` apart.
pub(super) fn fold_runs<T: Number>(
    op: Reduction,
    Runs { values: from, in_place }: Runs<'_, T>,
    [step, len]: [usize; 2],
    totals: &mut [T],
) {
    use bytemuck::{cast_slice, cast_slice_mut};
    // Where there are gaps, what comes next is in a later run.
    let ahead = if step > len { step * AHEAD.div_ceil(len) } else { 2 * AHEAD };
    let spacing = [step, len, if in_place { ahead } else { 0 }];
    if op != Reduction::Prod && T::DTYPE == DType::F32 {
        return fold_floats::<f32>(op, cast_slice(from), spacing, cast_slice_mut(totals));
    } else if op != Reduction::Prod && T::DTYPE == DType::F64 {
        return fold_floats::<f64>(op, cast_slice(from), spacing, cast_slice_mut(totals));
    }
    let start = identity(op);
    with_functions!(op, |term, combine| for (index, total) in totals.iter_mut().enumerate() {
        let run = &from[index * step..][..len];
        *total = fold(run, run, start, |x, _| term(x), combine);
    })
}

/// [`fold_runs`] of anything but a product, in whole vectors. It loads so many elements `ahead`.
#[inline(never)]
fn fold_floats<T: Lane>(
    op: Reduction,
    from: &[T],
    [step, len, ahead]: [usize; 3],
    totals: &mut [T],
) {
    if !matches!(op, Reduction::Sum | Reduction::SumSquares) {
        // The smallest element is the largest of the negated ones.
        let sign = if matches!(op, Reduction::Min | Reduction::ArgMin) { -T::ONE } else { T::ONE };
        return vectorized!(|simd| for (index, total) in totals.iter_mut().enumerate() {
            *total = sign * largest(simd, &from[index * step..][..len], sign, ahead);
        });
    }
    if op == Reduction::SumSquares {
        return vectorized!(|simd| for (index, total) in totals.iter_mut().enumerate() {
            [*total] = add_up(simd, [&from[index * step..][..len]], true, Some(ahead));
        });
    }
    // A run from each quarter makes four streams, which the processor loads best unasked. Its sum has the
    // bits that it has alone.
    let gap = if len >= AHEAD / 8 && is_avx2() { totals.len() / 4 } else { 0 };
    let all = &mut *totals;
    vectorized!(|simd| {
        let run = |index: usize| &from[index * step..][..len];
        for index in 0..gap {
            let runs = [run(index), run(gap + index), run(2 * gap + index), run(3 * gap + index)];
            for (part, sum) in add_up(simd, runs, false, None).into_iter().enumerate() {
                all[part * gap + index] = sum;
            }
        }
        for (index, total) in all.iter_mut().enumerate().skip(4 * gap) {
            [*total] = add_up(simd, [run(index)], false, Some(ahead));
        }
    })
}

/// The sums of runs of one length, or of their squares.
#[inline(always)]
fn add_up<S: Isa, T: Lane, const N: usize>(
    simd: S,
    runs: [&[T]; N],
    squares: bool,
    ahead: Option<usize>,
) -> [T; N] {
    lanes::sums::<S, T, N>(
        simd,
        runs[0].len(),
        #[inline(always)]
        |at| {
            let mut terms = [Vector::splat(simd, T::ZERO); N];
            for (term, run) in terms.iter_mut().zip(runs) {
                if let Some(ahead) = ahead {
                    at.prefetch(run, ahead);
                }
                let x = at.read(run);
                *term = if squares { x * x } else { x };
            }
            terms
        },
    )
}

/// Of the elements times `sign`, or NaN if there is one.
#[inline(always)]
fn largest<S: Isa, T: Lane>(simd: S, run: &[T], sign: T, ahead: usize) -> T {
    let sign = T::Vector::<S>::splat(simd, sign);
    let [peaks] = lanes::fold::<S, T, 1>(
        simd,
        (run.len(), T::LOWEST),
        #[inline(always)]
        |a, b| a.larger(b),
        #[inline(always)]
        |at| {
            at.prefetch(run, ahead);
            [at.read(run) * sign]
        },
    );
    // Only the lanes that are NaN or positive infinity stay, so the sum is NaN if a lane is.
    let odd = peaks.if_less(Vector::splat(simd, T::HIGHEST), Vector::splat(simd, T::ZERO), peaks);
    T::largest(simd, peaks).or_nan(odd.sum())
}

/// Merges `count` runs, which start `step` apart, in order. Taking four at a time saves most of the
/// reads and writes of `totals`.
pub(super) fn merge_runs<T: Number>(
    op: Reduction,
    totals: &mut [T],
    Runs { values: from, in_place }: Runs<'_, T>,
    [step, count]: [usize; 2],
) {
    let (len, all) = (totals.len(), &mut *totals);
    // Long runs with no gap between them wait for memory, which can be fastest in its own order.
    if in_place && len >= AHEAD && step == len && !is_avx2() {
        return with_functions!(op, |term, combine| for run in from[..count * len].chunks(len) {
            for (totals, run) in all.chunks_mut(128).zip(run.chunks(128)) {
                prefetch_bytes(run.as_ptr().wrapping_add(AHEAD), size_of_val(run));
                update(totals, run, |total, x| combine(total, term(x)));
            }
        });
    }
    with_functions!(op, |term, combine| for first in (0..count / 4).map(|four| 4 * four * step) {
        for columns in pieces(0..len, 64) {
            let run = |index: usize| &from[first + index * step..][columns.clone()];
            let (runs, totals) = ([run(0), run(1), run(2), run(3)], &mut all[columns.clone()]);
            // What comes next is further on in these runs, or at the start of the next four.
            let near = len.min(AHEAD / 8);
            let ahead =
                if columns.start + near < len { near } else { (4 * step + near).wrapping_sub(len) };
            if in_place {
                for run in runs {
                    prefetch_bytes(run.as_ptr().wrapping_add(ahead), size_of_val(run));
                }
            }
            let [a, b, c, d] = runs;
            for (total, (((&a, &b), &c), &d)) in
                totals.iter_mut().zip(a.iter().zip(b).zip(c).zip(d))
            {
                let early = combine(combine(*total, term(a)), term(b));
                *total = combine(combine(early, term(c)), term(d));
            }
        }
    });
    (count - count % 4..count).for_each(|index| merge_run(op, totals, &from[index * step..]));
}

pub(super) fn merge_run<T: Number>(op: Reduction, totals: &mut [T], run: &[T]) {
    with_functions!(op, |term, combine| update(totals, run, |total, x| combine(total, term(x))))
}

/// Whether a later value displaces the best so far.
#[inline(always)]
pub(super) fn beats<T: Number>(largest: bool, value: T, best: T) -> bool {
    let better = if largest { value > best } else { value < best };
    better | (value.is_nan() & !best.is_nan())
}

/// For runs as in [`fold_runs`], finds the first element of each that is its value or NaN.
pub(super) fn find<T: Number>(
    from: &[T],
    [step, len]: [usize; 2],
    values: &[T],
    found: &mut [i32],
) {
    const GROUP: usize = 16;
    vectorized!(|_| for (index, (&value, found)) in values.iter().zip(found).enumerate() {
        let (run, is_it) = (&from[index * step..][..len], |x: T| (x == value) | x.is_nan());
        let mut start = 0;
        for group in run.as_chunks::<GROUP>().0 {
            // With no exit inside it, a group is one comparison of vectors.
            let mut any = false;
            for &x in group {
                any |= is_it(x);
            }
            if any {
                break;
            }
            start += GROUP;
        }
        *found = (start + run[start..].iter().position(|&x| is_it(x)).unwrap_or(0)) as i32;
    })
}

/// Results so far. The positions are used by `ArgMin` and `ArgMax` only.
pub(super) struct Totals<'a, T> {
    pub(super) values: &'a mut [T],
    pub(super) positions: &'a mut [i32],
}

impl<T: Number> Totals<'_, T> {
    pub(super) fn challenge(&mut self, op: Reduction, run: &[T], position: impl Fn(usize) -> i32) {
        let (values, positions) = (&mut *self.values, &mut *self.positions);
        let largest = op == Reduction::ArgMax;
        vectorized!(|_| {
            for (i, ((best, at), &value)) in values.iter_mut().zip(positions).zip(run).enumerate() {
                let (wins, position) = (beats(largest, value, *best), position(i));
                *best = std::hint::select_unpredictable(wins, value, *best);
                *at = std::hint::select_unpredictable(wins, position, *at);
            }
        })
    }
}
