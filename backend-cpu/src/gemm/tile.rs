//! The innermost loop of every product: a few rows by a few vectors, summed in registers.
//!
//! The left factor is read one word at a time, so it may have any strides. The right factor is
//! read in vectors along its rows.

use std::slice;

use bytemuck::Pod;

use super::Submatrix;
use crate::number::{Number, Real};
use crate::simd::{Isa, Upcoming, Vector, opaque, prefetch, prefetch_bytes, vectorized};
use crate::strided::span;

/// Rows in a tile.
pub(crate) const ROWS: usize = 6;
/// A multiple of every [`panel`] width.
pub(crate) const WIDEST: usize = 64;
/// Words that a tile sums for each step of the memory that is needed next.
pub(super) const PACE: usize = 64;

/// Vectors in a row of a tile: as many as leave a few registers for the factors.
const fn vectors<S: Isa>() -> usize {
    if S::REGISTER_COUNT >= 32 { 4 } else { 2 }
}

#[inline(always)]
fn panel_of<S: Isa, T: Real>(_: S) -> usize {
    vectors::<S>() * T::Vector::<S>::LANES
}

/// Columns in a tile.
pub(crate) fn panel<T: Real>() -> usize {
    vectorized!(|simd| panel_of::<_, T>(simd))
}

/// What one lane multiplies at once: a float, or a [`Pair`](super::dots::Pair).
pub(crate) trait Word: Pod + Send + Sync {
    /// What the products are summed in. It has the size of a word.
    type Sum: Real;

    /// Rows that are multiplied together.
    fn rows() -> usize;

    fn multiply(tiles: &Tiles<'_, Self>, upcoming: &mut Upcoming);
}

impl<T: Real> Word for T {
    type Sum = T;

    fn rows() -> usize {
        ROWS
    }

    #[inline(never)]
    fn multiply(tiles: &Tiles<'_, T>, upcoming: &mut Upcoming) {
        vectorized!(|simd| tiles.run(
            simd,
            #[inline(always)]
            |a, b, sums| a.mul_add(b, sums),
            upcoming
        ))
    }
}

/// A left factor: word `[i, p]` is at `i * strides[0] + p * strides[1]`.
#[derive(Clone, Copy)]
pub(crate) struct Left<'a, W> {
    pub(crate) data: &'a [W],
    pub(crate) strides: [usize; 2],
}

/// A left factor in strips of [`Word::rows`] rows.
#[derive(Clone, Copy)]
pub(super) struct Strips<'a, W> {
    /// The first strip, and all that follows it.
    pub(super) first: Left<'a, W>,
    /// From one strip to the next.
    pub(super) stride: usize,
}

impl<W: Word> Strips<'_, W> {
    /// Those from one on.
    pub(super) fn skip(self, strips: usize) -> Self {
        Self {
            first: Left { data: &self.first.data[strips * self.stride..], ..self.first },
            ..self
        }
    }
}

impl<'a, W: Word> From<Left<'a, W>> for Strips<'a, W> {
    #[inline]
    fn from(first: Left<'a, W>) -> Self {
        Self { first, stride: W::rows() * first.strides[0] }
    }
}

/// A right factor in panels of [`panel`] columns. Its rows must be readable to the end of a vector.
#[derive(Clone, Copy)]
pub(crate) struct Right<'a, W> {
    pub(crate) data: &'a [W],
    pub(crate) row_stride: usize,
    pub(crate) panel_stride: usize,
}

impl<'a, W: Word> Right<'a, W> {
    /// A plain row-major matrix.
    pub(crate) fn unpacked(data: &'a [W], row_stride: usize) -> Self {
        Self { data, row_stride, panel_stride: panel::<W::Sum>() }
    }
}

/// Sets `c` to `a b`, or adds that to it, over `depth` words.
pub(crate) fn multiply<W: Word>(
    a: Left<'_, W>,
    b: Right<'_, W>,
    depth: usize,
    c: Submatrix<'_, W::Sum>,
    add: bool,
) {
    W::multiply(&Tiles { a: a.into(), b, depth, c, add }, &mut Upcoming::default());
}

/// The arguments of [`multiply`].
pub(crate) struct Tiles<'a, W: Word> {
    pub(super) a: Strips<'a, W>,
    pub(super) b: Right<'a, W>,
    pub(super) depth: usize,
    pub(super) c: Submatrix<'a, W::Sum>,
    pub(super) add: bool,
}

type Sums<S, W> = <<W as Word>::Sum as Real>::Vector<S>;

impl<W: Word> Tiles<'_, W> {
    /// Panics unless both factors are readable: the left one in strips of `height`, and the right
    /// one in panels of `width` and vectors of `lanes`.
    #[inline(always)]
    pub(super) fn check(&self, [height, width]: [usize; 2], lanes: usize) {
        let Self { a: Strips { first: a, stride }, b, depth, .. } = *self;
        let [rows, cols] = self.c.shape;
        assert!(depth > 0);
        let end = |row: usize| row / height * stride + span([row % height + 1, depth], a.strides);
        assert!(rows == 0 || end(rows - 1) <= a.data.len());
        assert!(rows <= height || end(rows / height * height - 1) <= a.data.len());
        let end = |col: usize| {
            col / width * b.panel_stride + (depth - 1) * b.row_stride + col % width + 1
        };
        assert!(cols == 0 || end(cols.next_multiple_of(lanes) - 1) <= b.data.len());
        assert!(cols <= width || end(cols / width * width - 1) <= b.data.len());
    }

    /// Multiplies with `step(left, right, sums)`, whose factors are the bits of words.
    #[inline(always)]
    pub(super) fn run<S: Isa>(
        &self,
        simd: S,
        step: impl Fn(Sums<S, W>, Sums<S, W>, Sums<S, W>) -> Sums<S, W> + Copy,
        upcoming: &mut Upcoming,
    ) {
        const { assert!(size_of::<W>() == size_of::<W::Sum>()) };
        let (width, lanes) = (panel_of::<S, W::Sum>(simd), Sums::<S, W>::LANES);
        self.check([ROWS, width], lanes);
        let [rows, cols] = self.c.shape;
        // One vector of sums a row hides the latency of a step only in two strips at once.
        let doubled = if (1..=lanes).contains(&cols) { rows / (2 * ROWS) * 2 } else { 0 };
        for row in (0..doubled / 2).map(|index| index * 2 * ROWS) {
            // SAFETY: the factors were checked above, and the tile has that shape.
            unsafe { self.sum::<S, { 2 * ROWS }, 1>((simd, step), [row, 0], upcoming) };
        }
        for row in (doubled..rows.div_ceil(ROWS)).map(|index| index * ROWS) {
            for col in (0..cols.div_ceil(width)).map(|index| index * width) {
                let (at, how) = ([row, col], (simd, step));
                // SAFETY: the factors were checked above, and the tile has that many vectors.
                unsafe {
                    match (cols - col).div_ceil(lanes) {
                        1 => self.tile::<S, 1>(how, at, upcoming),
                        _ if const { vectors::<S>() == 2 } => self.tile::<S, 2>(how, at, upcoming),
                        2 => self.tile::<S, 2>(how, at, upcoming),
                        3 => self.tile::<S, 3>(how, at, upcoming),
                        _ => self.tile::<S, 4>(how, at, upcoming),
                    }
                }
            }
        }
    }

    /// # Safety
    /// The factors are checked, and the tile that starts `at` that place in `c` is `N` vectors wide,
    /// of which the last may be partial.
    #[inline(always)]
    unsafe fn tile<S: Isa, const N: usize>(
        &self,
        how: (S, impl Fn(Sums<S, W>, Sums<S, W>, Sums<S, W>) -> Sums<S, W>),
        at: [usize; 2],
        upcoming: &mut Upcoming,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.c.shape[0] - at[0] {
                ..=2 => self.sum::<S, 2, N>(how, at, upcoming),
                3 | 4 => self.sum::<S, 4, N>(how, at, upcoming),
                _ => self.sum::<S, ROWS, N>(how, at, upcoming),
            }
        }
    }

    /// # Safety
    /// As for `tile`, and the tile has `M` rows, or one less if it is a single strip.
    #[inline(always)]
    unsafe fn sum<S: Isa, const M: usize, const N: usize>(
        &self,
        (simd, step): (S, impl Fn(Sums<S, W>, Sums<S, W>, Sums<S, W>) -> Sums<S, W>),
        [row, col]: [usize; 2],
        upcoming: &mut Upcoming,
    ) {
        let (lanes, width) = (Sums::<S, W>::LANES, panel_of::<S, W::Sum>(simd));
        let ([down, along], b_stride, c_stride) =
            (self.a.first.strides, self.b.row_stride, self.c.stride);
        let (rows, cols) = (self.c.shape[0] - row, self.c.shape[1] - col);
        let c = self.c.start.wrapping_add(row * c_stride + col);
        let mut b = self.b.data.as_ptr().wrapping_add(col / width * self.b.panel_stride);
        let mut a = [self.a.first.data.as_ptr().wrapping_add(row / ROWS * self.a.stride); M];
        for (i, a) in a.iter_mut().enumerate() {
            // A missing last row repeats the one before, and is not stored.
            let line = if i + 1 < M || M > ROWS { i % ROWS } else { i.min(rows - 1) };
            *a = a.wrapping_add(i / ROWS * self.a.stride + line * down);
        }
        // A short sum would end before the lines came.
        if self.depth >= PACE / 2 {
            for i in 0..M {
                prefetch_bytes(c.wrapping_add(i * c_stride), N * lanes * size_of::<W>());
                prefetch(c.wrapping_add(i * c_stride + N * lanes - 1));
            }
        }
        let zero = Sums::<S, W>::splat(simd, W::Sum::ZERO);
        let mut sums = [[zero; N]; M];
        // SAFETY: the caller's promise.
        unsafe {
            let (mut at, mut left) = (0usize, self.depth);
            while left > 0 {
                for _ in 0..M.div_ceil(ROWS) {
                    upcoming.step();
                }
                let words = left.min(PACE);
                macro_rules! add_word {
                    ($at:expr) => {
                        let mut right = [zero; N];
                        for (j, right) in right.iter_mut().enumerate() {
                            *right = Vector::load(simd, b.add(j * lanes).cast::<W::Sum>());
                            // The widest tile takes its panel from L2 faster than the processor foresees.
                            if N == 4 {
                                prefetch(b.wrapping_add(j * lanes + 8 * WIDEST));
                            }
                        }
                        for i in 0..M {
                            let word = a[i].add($at).cast::<W::Sum>().read_unaligned();
                            for j in 0..N {
                                sums[i][j] = step(Vector::splat(simd, word), right[j], sums[i][j]);
                            }
                        }
                        b = b.wrapping_add(b_stride);
                    };
                }
                let mut single = words;
                // With only twelve sums, counting takes much of a core that has a second thread.
                if const { vectors::<S>() == 2 && M == ROWS && N == 2 } && along == 1 {
                    while single >= 4 {
                        for word in 0..4 {
                            add_word!(at + word);
                        }
                        (at, single) = (opaque(at + 4), single - 4);
                    }
                }
                for _ in 0..single {
                    add_word!(at);
                    at = at.wrapping_add(along);
                    if const { vectors::<S>() == 2 } {
                        at = opaque(at);
                    }
                }
                left -= words;
            }
            let how = (simd, self.add, cols - (N - 1) * lanes);
            // A loop that the compiler did not unroll would keep the sums in memory all along.
            macro_rules! store_rows {
                ($($i:literal)*) => {$(
                    let i = const { if $i < M { Some($i) } else { None } };
                    if let Some(i) = i && (i + 1 < M || rows >= M) {
                        store::<S, W::Sum, N>(how, sums[i], c.wrapping_add(i * c_stride));
                    }
                )*};
            }
            store_rows!(0 1 2 3 4 5 6 7 8 9 10 11);
        }
    }
}

/// Stores or adds a tile's row, of whose last vector at most `last` lanes are wanted.
///
/// # Safety
/// Those elements of `to` are ours.
#[inline(always)]
unsafe fn store<S: Isa, T: Real, const N: usize>(
    (simd, add, last): (S, bool, usize),
    sums: [T::Vector<S>; N],
    to: *mut T,
) {
    let lanes = T::Vector::<S>::LANES;
    for (j, &sum) in sums.iter().enumerate() {
        let to = to.wrapping_add(j * lanes);
        // SAFETY: the caller's promise.
        unsafe {
            if j + 1 == N && last < lanes {
                let to = slice::from_raw_parts_mut(to, last);
                (if add { sum + Vector::read_first(simd, to) } else { sum }).write_first(to);
            } else {
                (if add { sum + Vector::load(simd, to) } else { sum }).store(to);
            }
        }
    }
}
