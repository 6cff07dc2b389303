//! Arithmetic on *blocks*: as many signals as a vector has lanes, one in each.
//!
//! An element of a block is a vector of real parts and then one of imaginary parts. No lane ever
//! meets another, so every radix runs at full width and a NaN stays in its own signal.

use std::f64::consts::FRAC_1_SQRT_2;

use crate::number::Real;
pub(super) use crate::simd::lanes;
use crate::simd::{Isa, VECTOR, Vector, lanes_of, vectorized};

/// The radices that have a butterfly, in the order in which they are taken from a length.
pub(super) const RADICES: [usize; 6] = [8, 4, 7, 5, 3, 2];

struct Complex<S: Isa, T: Real>(T::Vector<S>, T::Vector<S>);

impl<S: Isa, T: Real> Clone for Complex<S, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<S: Isa, T: Real> Copy for Complex<S, T> {}

impl<S: Isa, T: Real> Complex<S, T> {
    const LANES: usize = T::Vector::<S>::LANES;

    #[inline(always)]
    fn splat(simd: S, [re, im]: [T; 2]) -> Self {
        Self(Vector::splat(simd, re), Vector::splat(simd, im))
    }

    #[inline(always)]
    fn read(simd: S, block: &[T], at: usize) -> Self {
        let element = &block[2 * at * Self::LANES..][..2 * Self::LANES];
        Self(Vector::read(simd, element, 0), Vector::read(simd, element, Self::LANES))
    }

    #[inline(always)]
    fn write(self, block: &mut [T], at: usize) {
        let element = &mut block[2 * at * Self::LANES..][..2 * Self::LANES];
        self.0.write(element, 0);
        self.1.write(element, Self::LANES);
    }

    #[inline(always)]
    fn plus(self, other: Self) -> Self {
        Self(self.0 + other.0, self.1 + other.1)
    }

    #[inline(always)]
    fn minus(self, other: Self) -> Self {
        Self(self.0 - other.0, self.1 - other.1)
    }

    /// `self - i other` and `self + i other`.
    #[inline(always)]
    fn turned(self, other: Self) -> [Self; 2] {
        [Self(self.0 + other.1, self.1 - other.0), Self(self.0 - other.1, self.1 + other.0)]
    }

    #[inline(always)]
    fn times(self, other: Self) -> Self {
        Self(self.0 * other.0 - self.1 * other.1, self.0.mul_add(other.1, self.1 * other.0))
    }

    /// Each part times its own factor.
    #[inline(always)]
    fn stretched(self, by: Self) -> Self {
        Self(self.0 * by.0, self.1 * by.1)
    }

    /// `self + factor * other`.
    #[inline(always)]
    fn plus_scaled(self, factor: T::Vector<S>, other: Self) -> Self {
        Self(factor.mul_add(other.0, self.0), factor.mul_add(other.1, self.1))
    }
}

#[inline(always)]
fn four<S: Isa, T: Real>([a, b, c, d]: [Complex<S, T>; 4]) -> [Complex<S, T>; 4] {
    let (even, odd, [first, third]) = (a.plus(c), b.plus(d), a.minus(c).turned(b.minus(d)));
    [even.plus(odd), first, even.minus(odd), third]
}

/// The transform of `R` elements, where `roots` are the `R`-th roots of unity.
#[inline(always)]
fn butterfly<S: Isa, T: Real, const R: usize>(
    simd: S,
    x: &mut [Complex<S, T>],
    roots: &[[T; 2]; R],
) {
    match R {
        2 => (x[0], x[1]) = (x[0].plus(x[1]), x[0].minus(x[1])),
        4 => [x[0], x[1], x[2], x[3]] = four([x[0], x[1], x[2], x[3]]),
        8 => {
            let (even, odd) = (four([x[0], x[2], x[4], x[6]]), four([x[1], x[3], x[5], x[7]]));
            let half = Complex::<S, T>::splat(simd, [T::narrow(FRAC_1_SQRT_2); 2]);
            let first = odd[1].turned(odd[1])[0].stretched(half);
            let third = odd[3].turned(odd[3])[1].stretched(half);
            (x[0], x[4]) = (even[0].plus(odd[0]), even[0].minus(odd[0]));
            (x[1], x[5]) = (even[1].plus(first), even[1].minus(first));
            [x[2], x[6]] = even[2].turned(odd[2]);
            (x[3], x[7]) = (even[3].minus(third), even[3].plus(third));
        }
        // An odd radix pairs each element with its mirror image.
        _ => {
            let (first, mut sums, mut differences) = (x[0], [x[0]; R], [x[0]; R]);
            for j in 1..R.div_ceil(2) {
                (sums[j], differences[j]) = (x[j].plus(x[R - j]), x[j].minus(x[R - j]));
                x[0] = x[0].plus(sums[j]);
            }
            for k in 1..R.div_ceil(2) {
                let (mut even, mut odd) = (first, Complex::splat(simd, [T::ZERO; 2]));
                for j in 1..R.div_ceil(2) {
                    let Complex::<S, T>(cos, sin) = Complex::splat(simd, roots[j * k % R]);
                    (even, odd) =
                        (even.plus_scaled(cos, sums[j]), odd.plus_scaled(sin, differences[j]));
                }
                [x[R - k], x[k]] = even.turned(odd);
            }
        }
    }
}

/// Some butterflies of one radix. Positions count elements.
#[derive(Clone, Copy)]
pub(super) struct Butterflies<'a, T> {
    pub(super) radix: usize,
    pub(super) count: usize,
    /// All roots of unity of the whole transform's length.
    pub(super) roots: &'a [[T; 2]],
}

impl<T: Real> Butterflies<'_, T> {
    /// Transforms `count` signals of `radix` elements, which interleave in every `step`-th element
    /// of `from`, and writes them one after the other.
    pub(super) fn start(self, from: &[T], step: usize, to: &mut [T]) {
        self.run(Some((from, step)), to);
    }

    /// Joins `radix` transforms of `count` elements, which lie one after the other, into one.
    pub(super) fn join(self, block: &mut [T]) {
        self.run(None, block);
    }

    #[inline(never)]
    fn run(self, from: Option<(&[T], usize)>, to: &mut [T]) {
        vectorized!(|simd| match self.radix {
            2 => self.run_as::<_, 2>(simd, from, to),
            3 => self.run_as::<_, 3>(simd, from, to),
            4 => self.run_as::<_, 4>(simd, from, to),
            5 => self.run_as::<_, 5>(simd, from, to),
            7 => self.run_as::<_, 7>(simd, from, to),
            8 => self.run_as::<_, 8>(simd, from, to),
            radix => unreachable!("{radix} is no radix"),
        })
    }

    #[inline(always)]
    fn run_as<S: Isa, const R: usize>(self, simd: S, from: Option<(&[T], usize)>, to: &mut [T]) {
        let (count, lanes, width) = (self.count, T::Vector::<S>::LANES, 2 * T::Vector::<S>::LANES);
        let own: [_; R] = std::array::from_fn(|j| self.roots[j * (self.roots.len() / R)]);
        assert!(R * count * width <= to.len());
        let to = to.as_mut_ptr();
        // For either side, the step to the next butterfly and that to the next of its elements.
        let (source, reads, writes, turn) = match from {
            Some((from, step)) => {
                assert!(((R * count - 1) * step + 1) * width <= from.len());
                (from.as_ptr(), [step, step * count], [R, 1], 0)
            }
            None => (to.cast_const(), [1, count], [1, count], self.roots.len() / (R * count)),
        };
        for i in 0..count {
            let mut x = [Complex::<S, T>::splat(simd, [T::ZERO; 2]); R];
            for (j, x) in x.iter_mut().enumerate() {
                // SAFETY: it is one of the `R * count` elements that were checked above.
                unsafe {
                    let at = source.add((i * reads[0] + j * reads[1]) * width);
                    *x = Complex(Vector::load(simd, at), Vector::load(simd, at.add(lanes)));
                }
            }
            if i * turn > 0 {
                for (j, x) in x.iter_mut().enumerate().skip(1) {
                    // SAFETY: `i * j` is below `R * count`, of which `turn` is the roots' multiple.
                    *x = x.times(Complex::splat(simd, unsafe {
                        *self.roots.get_unchecked(i * j * turn)
                    }));
                }
            }
            butterfly(simd, &mut x, &own);
            for (k, x) in x.iter().enumerate() {
                // SAFETY: as for the loads.
                unsafe {
                    let at = to.add((i * writes[0] + k * writes[1]) * width);
                    x.0.store(at);
                    x.1.store(at.add(lanes));
                }
            }
        }
    }
}

/// Multiplies each of the first elements by its factor, after conjugating it if `conjugate`.
#[inline(never)]
pub(super) fn multiply<T: Real>(block: &mut [T], conjugate: bool, factors: &[[T; 2]]) {
    vectorized!(|simd| {
        let signs = Complex::splat(simd, [T::ONE, if conjugate { -T::ONE } else { T::ONE }]);
        for (at, &factor) in factors.iter().enumerate() {
            let element = Complex::read(simd, block, at).stretched(signs);
            element.times(Complex::splat(simd, factor)).write(block, at);
        }
    })
}

/// Multiplies each element by that of another block, and by `common(position)`.
#[inline(never)]
pub(super) fn multiply_lanes<T: Real>(block: &mut [T], by: &[T], common: impl Fn(usize) -> [T; 2]) {
    vectorized!(|simd| for at in 0..by.len() / (2 * lanes::<T>()) {
        let factor = Complex::read(simd, by, at).times(Complex::splat(simd, common(at)));
        Complex::read(simd, block, at).times(factor).write(block, at);
    })
}

/// Multiplies the real parts of `len` elements by one factor, and the imaginary parts by another.
#[inline(never)]
pub(super) fn stretch<T: Real>(block: &mut [T], len: usize, factors: [T; 2]) {
    if factors != [T::ONE; 2] {
        vectorized!(|simd| for at in 0..len {
            Complex::read(simd, block, at)
                .stretched(Complex::splat(simd, factors))
                .write(block, at);
        })
    }
}

/// Turns the transform of a real signal's pairs, each taken as one complex number, into twice that
/// of the signal. Given the conjugate of the signal's, it gives the conjugate of that of the pairs.
///
/// The block has an element more than there are pairs, and is [stretched](stretch) first. `roots`
/// are the first half of those of the signal's length, up to the middle of the block.
#[inline(never)]
pub(super) fn untangle<T: Real>(block: &mut [T], pairs: usize, roots: &[[T; 2]], factors: [T; 2]) {
    vectorized!(|simd| {
        let own = Complex::splat(simd, factors);
        let mirrored = Complex::splat(simd, [factors[0], -factors[1]]);
        let conjugate = Complex::splat(simd, [T::ONE, -T::ONE]);
        for (k, &root) in roots.iter().enumerate() {
            let a = Complex::read(simd, block, k).stretched(own);
            let b = Complex::read(simd, block, pairs - k).stretched(mirrored);
            let [low, high] = a.plus(b).turned(a.minus(b).times(Complex::splat(simd, root)));
            high.stretched(conjugate).write(block, pairs - k);
            low.write(block, k);
        }
    })
}

/// Fills `len` elements from runs of complex numbers, which start `step` parts apart. A run has a
/// number for each lane, with its two parts side by side.
#[inline(never)]
pub(super) fn split_pairs<T: Real>(block: &mut [T], len: usize, runs: &[T], step: usize) {
    vectorized!(|simd| for at in 0..len {
        let lanes = lanes_of::<_, T>(simd);
        let (run, mut parts) = (&runs[at * step..][..2 * lanes], [T::ZERO; 2 * VECTOR]);
        for lane in 0..lanes {
            (parts[lane], parts[lanes + lane]) = (run[2 * lane], run[2 * lane + 1]);
        }
        block[2 * at * lanes..][..2 * lanes].copy_from_slice(&parts[..2 * lanes]);
    })
}

/// The reverse of [`split_pairs`], into runs that other threads' lie between.
///
/// # Safety
/// The runs are valid from `runs` on, and nothing else uses them meanwhile.
#[inline(never)]
pub(super) unsafe fn join_pairs<T: Real>(block: &[T], len: usize, runs: *mut T, step: usize) {
    vectorized!(|simd| for at in 0..len {
        let lanes = lanes_of::<_, T>(simd);
        let (parts, mut run) = (&block[2 * at * lanes..][..2 * lanes], [T::ZERO; 2 * VECTOR]);
        for lane in 0..lanes {
            (run[2 * lane], run[2 * lane + 1]) = (parts[lane], parts[lanes + lane]);
        }
        // SAFETY: the caller's promise.
        unsafe { runs.add(at * step).copy_from_nonoverlapping(run.as_ptr(), 2 * lanes) };
    })
}
