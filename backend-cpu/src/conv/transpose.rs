//! Transposes between planes and vectors of channels.

use std::ops::Range;

use super::view;
use crate::operands::Source;
use crate::simd::VECTOR;
use crate::sliding::{Band, Planes};
use crate::strided::copy;

/// Copies up to a vector of an image's channels, in the rows and columns of a band, so that they lie
/// side by side. `pixels` comes with the place of the first pixel and the pixels in a row. Halves
/// pass through `widened`, a row at a time.
pub(super) fn interleave(
    (source, planes): (Source<'_>, Planes),
    (image, channels, Band { rows, cols, .. }): (usize, Range<usize>, &Band),
    (pixels, [top, left], pitch): (&mut [f32], [usize; 2], usize),
    widened: &mut [f32],
) {
    let shape = [channels.len(), cols.len()];
    for (index, row) in rows.clone().enumerate().filter(|_| !cols.is_empty()) {
        let from = (source.skip(planes.at(image, channels.start, [row, cols.start])), planes.len());
        let to = &mut pixels[((top + index) * pitch + left) * VECTOR..];
        transpose(view(from, shape, (widened, cols.len())), (to, VECTOR), shape);
    }
}

/// Sets `to[col][row] = from[row][col]`. Each side comes with the stride of its rows.
#[inline]
pub(super) fn transpose(
    (from, from_stride): (&[f32], usize),
    (to, to_stride): (&mut [f32], usize),
    shape: [usize; 2],
) {
    copy((from, [from_stride, 1]), (to, [1, to_stride]), shape);
}
