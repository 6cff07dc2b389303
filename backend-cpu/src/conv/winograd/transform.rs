//! The small linear maps of F(2x2, 3x3) and F(4x4, 3x3), applied to a vector of channels at a time.
//!
//! Each evaluates or interpolates polynomials: at 0, ±1 and infinity for the small tile, and at 0,
//! ±[`A`], ±[`B`] and infinity for the large. Those round half as much as the usual ±1 and ±2.

use crate::number::Real;
use crate::operands::Shared;
use crate::simd::{F32s, Isa, VECTOR, Vector, vectorized};

const A: f32 = 0.625;
const B: f32 = 1.5;
const AA: f32 = A * A;
const BB: f32 = B * B;
/// For 0, for ±`A` and for ±`B`: one over the product of its distances to the other finite points.
const SCALES: [f32; 3] = [1.0 / (AA * BB), 0.5 / (AA * (AA - BB)), 0.5 / (BB * (BB - AA))];

/// The side of a tile of outputs.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    Two = 2,
    Four = 4,
}

impl Side {
    /// The side of a tile's inputs, and of its transforms.
    pub(super) const fn points(self) -> usize {
        self as usize + 2
    }
}

/// A line of a square. A shorter one leaves the rest unused.
type Line<S> = [F32s<S>; 6];

/// A map of lines, which is applied across and then down a square.
pub(super) trait Transform {
    /// Values in a line before and after, for the small tile and for the large.
    const LENS: [[usize; 2]; 2];

    fn small<S: Isa>(simd: S, line: Line<S>) -> Line<S>;
    fn large<S: Isa>(simd: S, line: Line<S>) -> Line<S>;
}

macro_rules! transforms {
    ($($(#[$doc:meta])* $name:ident $lens:tt, |$k:ident| $few:pat => $small:expr, $many:pat => $large:expr;)*) => {$(
        $(#[$doc])*
        pub(super) struct $name;

        impl Transform for $name {
            const LENS: [[usize; 2]; 2] = $lens;

            #[inline(always)]
            fn small<S: Isa>(simd: S, $few: Line<S>) -> Line<S> {
                let $k = Constants(simd);
                $k.line($small)
            }

            #[inline(always)]
            fn large<S: Isa>(simd: S, $many: Line<S>) -> Line<S> {
                let $k = Constants(simd);
                $k.line($large)
            }
        }
    )*};
}

#[derive(Clone, Copy)]
struct Constants<S>(S);

impl<S: Isa> Constants<S> {
    #[inline(always)]
    fn times(self, factor: f32, x: F32s<S>) -> F32s<S> {
        F32s::splat(self.0, factor) * x
    }

    /// `term + factor * x`.
    #[inline(always)]
    fn add(self, term: F32s<S>, factor: f32, x: F32s<S>) -> F32s<S> {
        F32s::splat(self.0, factor).mul_add(x, term)
    }

    /// `term ± factor * x`.
    #[inline(always)]
    fn both(self, term: F32s<S>, factor: f32, x: F32s<S>) -> [F32s<S>; 2] {
        [self.add(term, factor, x), self.add(term, -factor, x)]
    }

    #[inline(always)]
    fn line<const N: usize>(self, values: [F32s<S>; N]) -> Line<S> {
        let mut line = [values[0]; 6];
        line[..N].copy_from_slice(&values);
        line
    }
}

transforms! {
    /// From the pixels under a tile.
    Input [[4, 4], [6, 6]], |k|
    [a, b, c, d, ..] => [a - c, b + c, c - b, d - b],
    [a, b, c, d, e, f] => {
        let [p, q] = k.both(k.add(e, -BB, c), A, k.add(d, -BB, b));
        let [r, s] = k.both(k.add(e, -AA, c), B, k.add(d, -AA, b));
        let first = k.add(k.add(e, -(AA + BB), c), AA * BB, a);
        [first, p, q, r, s, k.add(k.add(f, -(AA + BB), d), AA * BB, b)]
    };

    /// From the taps of a window.
    Weight [[3, 4], [3, 6]], |k|
    [a, b, c, ..] => {
        let [p, q] = k.both(k.times(0.5, a + c), 0.5, b);
        [a, p, q, c]
    },
    [a, b, c, ..] => {
        let [p, q] = k.both(k.times(SCALES[1], k.add(a, AA, c)), SCALES[1] * A, b);
        let [r, s] = k.both(k.times(SCALES[2], k.add(a, BB, c)), SCALES[2] * B, b);
        [k.times(SCALES[0], a), p, q, r, s, c]
    };

    /// From the taps of a window that is turned around.
    Flipped [[3, 4], [3, 6]], |k|
    [a, b, c, ..] => Weight::small(k.0, k.line([c, b, a])),
    [a, b, c, ..] => Weight::large(k.0, k.line([c, b, a]));

    /// To the pixels of a tile.
    Output [[4, 2], [6, 4]], |k|
    [a, b, c, d, ..] => [a + b + c, b - c + d],
    [a, b, c, d, e, f] => {
        let (p, q, r, s) = (b + c, b - c, d + e, d - e);
        let last = k.add(k.add(f, AA * A, q), BB * B, s);
        [a + p + r, k.add(k.times(A, q), B, s), k.add(k.times(AA, p), BB, r), last]
    };

    /// The transpose of [`Output`].
    OutputGrad [[2, 4], [4, 6]], |k|
    [a, b, ..] => [a, a + b, a - b, b],
    [a, b, c, d, ..] => {
        let [p, q] = k.both(k.add(a, AA, c), A, k.add(b, AA, d));
        let [r, s] = k.both(k.add(a, BB, c), B, k.add(b, BB, d));
        [a, p, q, r, s, d]
    };

    /// The transpose of [`Weight`].
    WeightGrad [[4, 3], [6, 3]], |k|
    [a, b, c, d, ..] => [k.add(a, 0.5, b + c), k.times(0.5, b - c), k.add(d, 0.5, b + c)],
    [a, b, c, d, e, f] => {
        let (p, r) = (k.times(SCALES[1], b + c), k.times(SCALES[2], d + e));
        let middle = k.add(k.times(SCALES[1] * A, b - c), SCALES[2] * B, d - e);
        [k.add(p + r, SCALES[0], a), middle, k.add(k.add(f, AA, p), BB, r)]
    };
}

/// Where a grid of squares lies, whose elements are [`VECTOR`] channels each.
#[derive(Clone, Copy)]
pub(super) struct Squares {
    pub(super) start: usize,
    /// From a square to the one below it, and to the one beside it.
    pub(super) outer: [usize; 2],
    /// Likewise for the elements of a square.
    pub(super) inner: [usize; 2],
}

impl Squares {
    fn len(self, grid: [usize; 2], side: usize) -> usize {
        let last = (grid[0] - 1) * self.outer[0] + (grid[1] - 1) * self.outer[1];
        last + (side - 1) * (self.inner[0] + self.inner[1]) + VECTOR
    }
}

/// Transforms each of a grid of squares.
pub(super) fn apply<F: Transform>(
    shape: (Side, [usize; 2]),
    from: (&[f32], Squares),
    (to, targets): (&mut [f32], Squares),
) {
    // SAFETY: the whole slice is ours.
    unsafe { apply_to_shared::<F>(shape, from, (Shared::new(to), targets)) }
}

/// As [`apply`].
///
/// # Safety
/// Nothing else uses the squares that are written.
#[inline(never)]
pub(super) unsafe fn apply_to_shared<F: Transform>(
    (side, grid): (Side, [usize; 2]),
    (from, sources): (&[f32], Squares),
    (to, targets): (Shared<'_, f32>, Squares),
) {
    let [before, after] = F::LENS[usize::from(side == Side::Four)];
    let from = (from[sources.start..][..sources.len(grid, before)].as_ptr(), sources);
    let to = (to.address(targets.start, targets.len(grid, after)), targets);
    // SAFETY: all squares were just checked, and the targets are the caller's.
    unsafe {
        vectorized!(|simd| match side {
            Side::Two => each::<_, F, 0>(simd, grid, from, to),
            Side::Four => each::<_, F, 1>(simd, grid, from, to),
        })
    }
}

/// Runs a statement for each index below a constant of at most 6, with no loop left to unroll.
macro_rules! unrolled {
    ($index:ident < $len:expr => $body:expr) => {
        unrolled!($index < $len => $body; 0 1 2 3 4 5)
    };
    ($index:ident < $len:expr => $body:expr; $($value:literal)*) => {{$(
        let $index: usize = $value;
        if $index < $len {
            $body
        }
    )*}};
}

/// # Safety
/// From their pointers on, the sources are readable and the targets writable.
#[inline(always)]
unsafe fn each<S: Isa, F: Transform, const SIZE: usize>(
    simd: S,
    grid: [usize; 2],
    (from, sources): (*const f32, Squares),
    (to, targets): (*mut f32, Squares),
) {
    let ([before, after], zero) = (F::LENS[SIZE], F32s::splat(simd, 0.0));
    for row in 0..grid[0] {
        for col in 0..grid[1] {
            for channel in (0..VECTOR).step_by(<f32 as Real>::Vector::<S>::LANES) {
                let from =
                    from.wrapping_add(row * sources.outer[0] + col * sources.outer[1] + channel);
                let to = to.wrapping_add(row * targets.outer[0] + col * targets.outer[1] + channel);
                let mut halfway = [[zero; 6]; 6];
                unrolled!(i < before => {
                    let (from, mut line) = (from.wrapping_add(i * sources.inner[0]), [zero; 6]);
                    for (j, value) in line.iter_mut().enumerate().take(before) {
                        // SAFETY: the caller's promise.
                        *value = unsafe { F32s::load(simd, from.add(j * sources.inner[1])) };
                    }
                    let line = if SIZE == 0 { F::small(simd, line) } else { F::large(simd, line) };
                    for j in 0..after {
                        halfway[j][i] = line[j];
                    }
                });
                unrolled!(j < after => {
                    let (to, line) = (to.wrapping_add(j * targets.inner[1]), halfway[j]);
                    let line = if SIZE == 0 { F::small(simd, line) } else { F::large(simd, line) };
                    for (i, value) in line.iter().enumerate().take(after) {
                        // SAFETY: the caller's promise.
                        unsafe { value.store(to.add(i * targets.inner[0])) };
                    }
                });
            }
        }
    }
}
