//! Kernels that work on one row, or one channel, at a time.
//!
//! Each reads its row from memory once. The further passes find it in cache.

mod batch_norm;
mod group;
mod group_norm;
mod norm;
mod softmax;
mod statistics;

pub(crate) use batch_norm::BatchNorm;
pub(crate) use group_norm::GroupNorm;
pub(crate) use norm::RowNorm;
pub(crate) use softmax::{CrossEntropy, Softmax};

use crate::number::Real;
use crate::simd::slices::fold;
use crate::simd::{Isa, Vector, prefetch_bytes, vectorized};

/// Elements that are exponentiated between two requests for later memory.
const RUN: usize = 256;

/// A row's statistic, in every lane.
#[inline(always)]
fn splat<T: Real, S: Isa>(simd: S, value: f64) -> T::Vector<S> {
    Vector::splat(simd, T::narrow(value))
}

/// The largest element that is not NaN.
#[inline(never)]
pub(crate) fn largest<T: Real>(x: &[T]) -> T {
    vectorized!(|_| fold(x, x, T::LOWEST, |x, _| x, |a, b| if b > a { b } else { a }))
}

/// Sets `y = exp(x - shift)`, and starts to load what follows `x` by `ahead` elements.
#[inline(never)]
pub(crate) fn exponentiate<T: Real>(y: &mut [T], x: &[T], shift: T, ahead: usize) {
    vectorized!(|simd| for (y, x) in y.chunks_mut(RUN).zip(x.chunks(RUN)) {
        prefetch_bytes(x.as_ptr().wrapping_add(ahead), size_of_val(x));
        for (y, &x) in y.iter_mut().zip(x) {
            *y = (x - shift).exp(simd);
        }
    })
}

/// The sum of `x - shift`.
#[inline(never)]
pub(crate) fn sum<T: Real>(x: &[T], shift: T) -> f64 {
    vectorized!(|_| fold(x, x, T::ZERO, |x, _| x - shift, T::plus)).widen()
}

/// The sum of `(x - shift)^2`.
#[inline(never)]
fn sum_squares<T: Real>(x: &[T], shift: T) -> f64 {
    vectorized!(|_| fold(x, x, T::ZERO, |x, _| (x - shift) * (x - shift), T::plus)).widen()
}

/// The sum of `(x - shift) * y`.
#[inline(never)]
pub(crate) fn dot<T: Real>(x: &[T], shift: T, y: &[T]) -> f64 {
    vectorized!(|_| fold(x, y, T::ZERO, |x, y| (x - shift) * y, T::plus)).widen()
}

/// Sets `y = (x - shift) * scale + offset`.
#[inline(never)]
fn affine<T: Real>(y: &mut [T], x: &[T], [shift, scale, offset]: [T; 3]) {
    vectorized!(|_| crate::convert::each(y, x, |x| (x - shift) * scale + offset))
}

/// Sets `dx = (dy - mean - (x - shift) * slope) * scale`: the last step of a norm's gradient.
#[inline(never)]
fn project<T: Real>(dx: &mut [T], [x, dy]: [&[T]; 2], [mean, shift, slope, scale]: [T; 4]) {
    vectorized!(|_| for ((dx, &x), &dy) in dx.iter_mut().zip(x).zip(dy) {
        *dx = (dy - mean - (x - shift) * slope) * scale;
    })
}
