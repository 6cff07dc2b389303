//! The innermost loop of a convolution: a few rows by a few vectors, summed in registers.
//!
//! Unlike a matrix product's tile it finds each term through a table, so both factors stay in place
//! however a window's taps lie.

use bytemuck::{cast_slice, cast_slice_mut};

use crate::number::Real;
use crate::simd::{Isa, Pairs, Single, Step, Upcoming, Vector, opaque, prefetch, vectorized};
use crate::strided::span;

/// The most rows in a tile of the full width.
pub(super) const ROWS: usize = 6;

/// The most vectors in a row of a tile: as many as leave a few registers for the factors.
const fn vectors<S: Isa>() -> usize {
    if S::REGISTER_COUNT >= 32 { 4 } else { 2 }
}

/// The most rows in a tile of three vectors, which has as many sums as one of the full width.
const fn rows_of_three<S: Isa>() -> usize {
    ROWS * vectors::<S>() / 3
}

/// Terms between two steps of what is loaded ahead.
#[inline(always)]
fn pace<S: Isa>(_: S) -> usize {
    if vectors::<S>() == 4 { 32 } else { 128 }
}

/// Where a term lies in a row of the left factor, and where its row of the right factor starts.
pub(super) type Term = [usize; 2];

#[derive(Clone, Copy)]
pub(super) struct Terms<'a> {
    list: &'a [Term],
    furthest: Term,
    /// Whether they follow one another on the left.
    in_order: bool,
}

impl<'a> Terms<'a> {
    pub(super) fn new(list: &'a [Term]) -> Self {
        let furthest = list.iter().fold([0; 2], |[a, b], term| [term[0].max(a), term[1].max(b)]);
        Self { list, furthest, in_order: list.array_windows().all(|[a, b]| b[0] == a[0] + 1) }
    }
}

/// Several products of one shape.
pub(super) struct Products<'a, T> {
    /// Products, rows and columns. Columns are rounded up to whole vectors.
    pub(super) shape: [usize; 3],
    /// With the strides of products and of rows.
    pub(super) left: (&'a [T], [usize; 2]),
    /// With the stride of products.
    pub(super) right: (&'a [T], usize),
    pub(super) terms: Terms<'a>,
    /// Given if both factors hold pairs.
    pub(super) pairs: Option<Pairs>,
}

/// About how many steps of `upcoming` such products take.
pub(super) fn steps<T: Real>([count, rows, cols]: [usize; 3], terms: usize) -> usize {
    vectorized!(|simd| {
        let [strips, runs] = grid::<_, T>(simd, [rows, cols]);
        count * strips * runs * terms.div_ceil(pace(simd))
    })
}

/// The tiles down and across a product. The fewer they are, the more sums each load serves.
#[inline(always)]
fn grid<S: Isa, T: Real>(_: S, [rows, cols]: [usize; 2]) -> [usize; 2] {
    let across = cols.div_ceil(T::Vector::<S>::LANES);
    let wide = [rows.div_ceil(ROWS), across.div_ceil(vectors::<S>())];
    let three = [rows.div_ceil(rows_of_three::<S>()), across.div_ceil(3)];
    if three[0] * three[1] <= wide[0] * wide[1] { three } else { wide }
}

impl Products<'_, f32> {
    #[inline(never)]
    fn compute_pairs(
        &self,
        pairs: Pairs,
        sums: (&mut [f32], [usize; 2]),
        add: bool,
        upcoming: &mut [Upcoming],
    ) {
        pairs.vectorized(
            #[inline(always)]
            |simd| self.tiles((simd, pairs), sums, add, upcoming),
        );
    }
}

impl<T: Real> Products<'_, T> {
    /// Sets the sums, which come with the strides of products and of rows, or adds to them.
    #[inline(never)]
    pub(super) fn compute(
        &self,
        sums: (&mut [T], [usize; 2]),
        add: bool,
        upcoming: &mut [Upcoming],
    ) {
        let Self { shape, left, right, terms, pairs } = *self;
        let Some(found) = pairs else {
            return vectorized!(|simd| self.tiles((simd, Single), sums, add, upcoming));
        };
        let (left, right) = ((cast_slice(left.0), left.1), (cast_slice(right.0), right.1));
        let words = Products::<f32> { shape, left, right, terms, pairs };
        words.compute_pairs(found, (cast_slice_mut(sums.0), sums.1), add, upcoming);
    }

    #[inline(always)]
    fn tiles<S: Isa>(
        &self,
        how: (S, impl Step<S, T>),
        (sums, strides): (&mut [T], [usize; 2]),
        add: bool,
        upcoming: &mut [Upcoming],
    ) {
        let Self { shape: [count, rows, cols], left, right, terms, .. } = *self;
        let (lanes, [strips, runs]) = (T::Vector::<S>::LANES, grid::<S, T>(how.0, [rows, cols]));
        let across = cols.div_ceil(lanes);
        assert!(span([count, rows], left.1) + terms.furthest[0] <= left.0.len());
        assert!((count - 1) * right.1 + terms.furthest[1] + across * lanes <= right.0.len());
        assert!(span([count, rows], strides) - 1 + across * lanes <= sums.len());
        let (height, taller) = (rows / strips, rows % strips);
        let (width, wider) = (across / runs, across % runs);
        for product in 0..count {
            for strip in 0..strips {
                for run in 0..runs {
                    let (row, done) =
                        (strip * height + strip.min(taller), run * width + run.min(wider));
                    let at = product * strides[0] + row * strides[1] + done * lanes;
                    let tile = Tile {
                        left: left.0.as_ptr().wrapping_add(product * left.1[0] + row * left.1[1]),
                        left_stride: left.1[1],
                        right: right.0.as_ptr().wrapping_add(product * right.1 + done * lanes),
                        sums: sums.as_mut_ptr().wrapping_add(at),
                        sums_stride: strides[1],
                        terms,
                        add,
                    };
                    let height = height + usize::from(strip < taller);
                    // SAFETY: the tile is part of the products, whose memory was checked above.
                    unsafe {
                        match width + usize::from(run < wider) {
                            4 if const { vectors::<S>() == 4 } => {
                                tile.run::<S, 4>(how, height, upcoming)
                            }
                            3 => tile.run::<S, 3>(how, height, upcoming),
                            2 => tile.run::<S, 2>(how, height, upcoming),
                            _ => tile.run::<S, 1>(how, height, upcoming),
                        }
                    }
                }
            }
        }
    }
}

struct Tile<'a, T> {
    left: *const T,
    left_stride: usize,
    right: *const T,
    sums: *mut T,
    sums_stride: usize,
    terms: Terms<'a>,
    add: bool,
}

impl<T: Real> Tile<'_, T> {
    /// # Safety
    /// For `rows` rows of `N` vectors, every term is readable and the sums are writable.
    #[inline(always)]
    unsafe fn run<S: Isa, const N: usize>(
        &self,
        how: (S, impl Step<S, T>),
        rows: usize,
        upcoming: &mut [Upcoming],
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            match rows {
                1 => self.sum::<S, 1, N>(how, upcoming),
                2 => self.sum::<S, 2, N>(how, upcoming),
                3 => self.sum::<S, 3, N>(how, upcoming),
                4 => self.sum::<S, 4, N>(how, upcoming),
                _ if const { N > vectors::<S>() } => unreachable!("the grid has no such tile"),
                5 => self.sum::<S, 5, N>(how, upcoming),
                7 if const { N < 4 && vectors::<S>() == 4 } => self.sum::<S, 7, N>(how, upcoming),
                8 if const { N < 4 && vectors::<S>() == 4 } => self.sum::<S, 8, N>(how, upcoming),
                _ => self.sum::<S, ROWS, N>(how, upcoming),
            }
        }
    }

    /// # Safety
    /// As for `run`, with `M` rows.
    #[inline(always)]
    unsafe fn sum<S: Isa, const M: usize, const N: usize>(
        &self,
        (simd, step): (S, impl Step<S, T>),
        upcoming: &mut [Upcoming],
    ) {
        let (lanes, zero) = (T::Vector::<S>::LANES, T::Vector::<S>::splat(simd, T::ZERO));
        let (mut sums, mut rows) = ([[zero; N]; M], [self.left; M]);
        for (i, row) in rows.iter_mut().enumerate() {
            // Seen through, the rows' addresses are worked out again for each term.
            *row = row.with_addr(opaque(row.wrapping_add(i * self.left_stride).addr()));
            if M > 2 {
                (0..N).for_each(|j| {
                    prefetch(self.sums.wrapping_add(i * self.sums_stride + j * lanes))
                });
            }
        }
        // SAFETY: the caller's promise.
        unsafe {
            macro_rules! add_term {
                ($left:expr, $right:expr) => {
                    let mut values = [zero; N];
                    for (j, value) in values.iter_mut().enumerate() {
                        *value = Vector::load(simd, $right.add(j * lanes));
                    }
                    for i in 0..M {
                        let factor = T::Vector::<S>::splat(simd, *rows[i].add($left));
                        for j in 0..N {
                            sums[i][j] = step.apply(factor, values[j], sums[i][j]);
                        }
                    }
                };
            }
            for mut terms in self.terms.list.chunks(pace(simd)) {
                for upcoming in &mut *upcoming {
                    upcoming.step();
                }
                // With only twelve sums, the table takes much of a core that has a second thread.
                if const { vectors::<S>() == 2 && M * N >= 8 } && self.terms.in_order {
                    let mut left = terms[0][0];
                    while let Some(four) = terms.split_off(..4) {
                        for (term, &[_, right]) in four.iter().enumerate() {
                            add_term!(left + term, self.right.add(right));
                        }
                        left = opaque(left + 4);
                    }
                }
                for &[left, right] in terms {
                    add_term!(left, self.right.add(right));
                }
            }
            for (i, sums) in sums.iter().enumerate() {
                for (j, &sum) in sums.iter().enumerate() {
                    let to = self.sums.add(i * self.sums_stride + j * lanes);
                    (if self.add { sum + Vector::load(simd, to) } else { sum }).store(to);
                }
            }
        }
    }
}
