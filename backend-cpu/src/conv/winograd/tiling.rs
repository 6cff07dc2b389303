//! How images are cut into bands of tiles, and how pixels pass to and from their transforms.
//!
//! On the way, a band's pixels are transposed so that a vector of channels lies side by side.

use std::ops::Range;

use super::transform::{self, Side, Squares, Transform, apply};
use crate::conv::output::{Output, Sums, is_finite};
use crate::conv::transpose::{interleave, transpose};
use crate::operands::Source;
use crate::simd::{Upcoming, VECTOR, vectorized};
use crate::sliding::{Band, Bands, Planes, memory, odd};
use crate::work::pieces;

/// The layout of transformed values: a matrix for each point, with channels along its rows.
#[derive(Clone, Copy)]
pub(super) struct Spectrum {
    side: Side,
    pub(super) row: usize,
    pub(super) matrix: usize,
}

impl Spectrum {
    pub(super) fn new(side: Side, rows: usize, channels: usize) -> Self {
        let row = channels.next_multiple_of(VECTOR);
        Self { side, row, matrix: odd(rows * row) }
    }

    pub(super) fn matrices(self) -> usize {
        self.side.points().pow(2)
    }

    pub(super) fn len(self) -> usize {
        self.matrices() * self.matrix
    }

    /// A square for each row from a row and a channel on, in a grid that is `across` wide.
    pub(super) fn squares(self, [row, channel]: [usize; 2], across: usize) -> Squares {
        Squares {
            start: row * self.row + channel,
            outer: [across * self.row, self.row],
            inner: [self.side.points() * self.matrix, self.matrix],
        }
    }
}

/// A tensor whose planes tiles cover, with the padding before its rows and its columns.
#[derive(Clone, Copy)]
pub(super) struct Tiled<'a> {
    pub(super) source: (Source<'a>, Planes),
    pub(super) padding: [usize; 2],
    /// How far each tile reaches into the next.
    pub(super) overlap: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Tiling {
    pub(super) side: Side,
    /// Of tiles.
    pub(super) bands: Bands,
}

impl Tiling {
    pub(super) fn new(side: Side, images: usize, output: [usize; 2], most: usize) -> Self {
        let [down, across] = output.map(|len| len.div_ceil(side as usize));
        Self { side, bands: Bands::new([images, down, across], [down * across, across], most, 1) }
    }

    /// The most tiles in a band.
    pub(super) fn tiles(&self) -> usize {
        self.bands.shape().iter().product()
    }

    /// Room for a vector of channels under one image's tiles of a band, either way round.
    pub(super) fn pixels_len(&self) -> usize {
        let [_, rows, cols] = self.bands.shape().map(|tiles| tiles * self.side as usize + 2);
        (rows * cols + 2 * VECTOR) * VECTOR
    }

    /// The pixels of a plane that a band covers.
    pub(super) fn covered(
        &self,
        band: &Band,
        size: [usize; 2],
        padding: [usize; 2],
        overlap: usize,
    ) -> Band {
        let [rows, cols] = [(0, &band.rows), (1, &band.cols)].map(|(axis, tiles)| {
            let clip = |at: usize| at.saturating_sub(padding[axis]).min(size[axis]);
            clip(tiles.start * self.side as usize)..clip(tiles.end * self.side as usize + overlap)
        });
        Band { images: band.images.clone(), rows, cols }
    }

    /// The memory that [`fetch`](Self::fetch) would read.
    pub(super) fn upcoming(
        &self,
        tiled: Tiled<'_>,
        band: &Band,
        channels: Range<usize>,
    ) -> Upcoming {
        let Tiled { source: (source, planes), padding, overlap } = tiled;
        planes.upcoming(
            memory(source),
            &self.covered(band, planes.size, padding, overlap),
            channels,
        )
    }

    /// The tiles among transposed pixels whose rows are `pitch` pixels long.
    fn squares(&self, pitch: usize) -> Squares {
        let inner = [pitch * VECTOR, VECTOR];
        Squares { start: 0, outer: inner.map(|stride| stride * self.side as usize), inner }
    }

    /// Transforms some channels of each tile in a band. Both buffers are of `pixels_len`.
    pub(super) fn fetch<F: Transform>(
        &self,
        tiled: Tiled<'_>,
        (band, channels): (&Band, Range<usize>),
        [pixels, widened]: [&mut [f32]; 2],
        (to, spectrum): (&mut [f32], Spectrum),
    ) {
        let (Tiled { source, padding, overlap }, side) = (tiled, self.side as usize);
        let (read, grid) = (
            self.covered(band, source.1.size, padding, overlap),
            [band.rows.len(), band.cols.len()],
        );
        let [height, pitch] = grid.map(|tiles| tiles * side + overlap);
        let corner = [
            padding[0].saturating_sub(band.rows.start * side),
            padding[1].saturating_sub(band.cols.start * side),
        ];
        pixels[..height * pitch * VECTOR].fill(0.0);
        for some in pieces(channels.clone(), VECTOR) {
            for (index, image) in band.images.clone().enumerate() {
                interleave(source, (image, some.clone(), &read), (pixels, corner, pitch), widened);
                let first = [index * grid[0] * grid[1], some.start - channels.start];
                let targets = spectrum.squares(first, grid[1]);
                apply::<F>((self.side, grid), (pixels, self.squares(pitch)), (to, targets));
            }
        }
    }

    /// Transforms a band's sums back and stores them. Returns whether they count.
    ///
    /// # Safety
    /// Nothing else uses these channels of the band meanwhile.
    pub(super) unsafe fn store(
        &self,
        (sums, spectrum): (&[f32], Spectrum),
        (band, channels): (&Band, Range<usize>),
        [pixels, planar]: [&mut [f32]; 2],
        output: &Output<'_>,
    ) -> bool {
        let (Band { rows, cols, .. }, grid) =
            (self.covered(band, output.planes.size, [0; 2], 0), [band.rows.len(), band.cols.len()]);
        let pitch = grid[1] * self.side as usize;
        let (len, mut counts) = (rows.len() * pitch, true);
        let stride = odd(len);
        let at_once = if cols.len() == output.planes.size[1] { rows.len() } else { 1 };
        for some in pieces(channels.clone(), VECTOR) {
            for (index, image) in band.images.clone().enumerate() {
                let first = [index * grid[0] * grid[1], some.start - channels.start];
                let sources = (sums, spectrum.squares(first, grid[1]));
                apply::<transform::Output>(
                    (self.side, grid),
                    sources,
                    (pixels, self.squares(pitch)),
                );
                transpose((pixels, VECTOR), (planar, stride), [len, VECTOR]);
                let sizes = sizes((planar, stride), len, pixels);
                counts &= is_finite(sizes);
                // A few channels are too few to tell a pixel's size by, and others have told it.
                if self.side == Side::Four && some.len() == VECTOR {
                    counts &= is_even(sizes, [pitch, cols.len()]);
                }
                for row in (0..rows.len()).step_by(at_once) {
                    let (values, shape) = (&planar[row * pitch..], [at_once, cols.len()]);
                    let place = (image, some.clone(), [rows.start + row, cols.start]);
                    // SAFETY: the caller's promise.
                    unsafe {
                        output.store(
                            place,
                            Sums { values, strides: [stride, pitch], shape },
                            pixels,
                        )
                    };
                }
            }
        }
        counts
    }
}

/// How many times larger than another a pixel of a large tile may be.
const SPREAD: f32 = 256.0;

/// The magnitude of the largest channel in each of `len` pixels, or NaN if one is. `planar` has a vector of
/// channels `stride` apart.
#[inline(never)]
fn sizes<'a>(
    (planar, stride): (&[f32], usize),
    len: usize,
    buffer: &'a mut [f32],
) -> &'a mut [f32] {
    let (runs, _) = buffer[..len.next_multiple_of(VECTOR)].as_chunks_mut::<VECTOR>();
    vectorized!(|_| for (index, run) in runs.iter_mut().enumerate() {
        // The bits of magnitudes are in their order, with NaN above them all.
        let mut largest = [0; VECTOR];
        for channel in 0..VECTOR {
            let values = &planar[channel * stride + index * VECTOR..][..VECTOR];
            for (largest, value) in largest.iter_mut().zip(values) {
                *largest = value.abs().to_bits().max(*largest);
            }
        }
        *run = largest.map(f32::from_bits);
    });
    &mut buffer[..len]
}

/// Whether the pixels of each large tile are of like size. Only `cols` of each row of `pitch` count.
#[inline(never)]
fn is_even(sizes: &mut [f32], [pitch, cols]: [usize; 2]) -> bool {
    const SIDE: usize = Side::Four as usize;
    let smaller = |a: f32, b: f32| if b < a { b } else { a };
    let larger = |a: f32, b: f32| if b > a { b } else { a };
    for row in sizes.chunks_mut(pitch).filter(|_| cols < pitch) {
        let last = row[cols - 1];
        row[cols..].fill(last);
    }
    let (lines, across) = (sizes.as_chunks::<SIDE>().0, pitch / SIDE);
    lines.chunks(SIDE * across).all(|rows| {
        (0..across).all(|tile| {
            let (mut least, mut most) = (rows[tile], rows[tile]);
            for line in rows[tile..].iter().step_by(across) {
                least = std::array::from_fn(|col| smaller(least[col], line[col]));
                most = std::array::from_fn(|col| larger(most[col], line[col]));
            }
            most.into_iter().fold(0.0, larger) <= SPREAD * least.into_iter().fold(least[0], smaller)
        })
    })
}

/// The tiles in a band.
pub(super) fn count(band: &Band) -> usize {
    band.images.len() * band.rows.len() * band.cols.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outlier_counts_in_any_pixel_of_the_plane_and_nowhere_else() {
        // Two tiles down and three across, of which the last ones are partial.
        let ([rows, cols], pitch) = ([6, 9], 12);
        let (len, stride) = (rows * pitch, odd(rows * pitch));
        for (value, pixel) in
            [-300.0, f32::NAN].into_iter().flat_map(|x| (0..stride).map(move |at| (x, at)))
        {
            let (mut planar, mut buffer) = (vec![1.0; VECTOR * stride], vec![0.0; stride]);
            planar[pixel % VECTOR * stride + pixel] = value;
            let sizes = sizes((&planar, stride), len, &mut buffer);
            if value.is_nan() {
                assert_eq!(is_finite(sizes), pixel >= len, "pixel {pixel}");
            } else {
                let is_outside = pixel >= len || pixel % pitch >= cols;
                assert_eq!(is_even(sizes, [pitch, cols]), is_outside, "pixel {pixel}");
            }
        }
    }
}
