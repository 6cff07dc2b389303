//! How images are cut into bands of tiles, and how pixels pass to and from their transforms.
//!
//! On the way, a band's pixels are transposed so that a vector of channels lies side by side.

use std::ops::Range;

use super::transform::{self, Side, Squares, Transform, apply};
use crate::conv::output::{Output, Sums, is_finite};
use crate::conv::transpose::{interleave, transpose};
use crate::operands::Source;
use crate::simd::{Upcoming, VECTOR, slices, vectorized};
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
                counts &= is_finite(&pixels[..len * VECTOR]);
                transpose((pixels, VECTOR), (planar, stride), [len, VECTOR]);
                // A few channels are too few to tell a pixel's size by, and others have told it.
                if self.side == Side::Four && some.len() == VECTOR {
                    counts &= is_even((planar, stride), ([rows.len(), cols.len()], pitch), pixels);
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

/// Whether the pixels of each large tile are of like size, which is that of their largest channel.
/// `planar` has a vector of channels `stride` apart, each with rows `pitch` apart.
#[inline(never)]
fn is_even(
    (planar, stride): (&[f32], usize),
    ([rows, cols], pitch): ([usize; 2], usize),
    buffer: &mut [f32],
) -> bool {
    let larger = |a: f32, b: f32| if b > a { b } else { a };
    let sizes = &mut buffer[..stride];
    sizes.fill(0.0);
    vectorized!(|_| for channel in planar.chunks(stride).take(VECTOR) {
        slices::update(sizes, channel, |size, value| larger(size, value.abs()));
    });
    pieces(0..rows, Side::Four as usize).all(|rows| {
        pieces(0..cols, Side::Four as usize).all(|cols| {
            let (mut least, mut most) = (f32::INFINITY, 0.0);
            for row in rows.clone() {
                for &size in &buffer[row * pitch..][cols.clone()] {
                    (least, most) = (if size < least { size } else { least }, larger(most, size));
                }
            }
            most <= SPREAD * least
        })
    })
}

/// The tiles in a band.
pub(super) fn count(band: &Band) -> usize {
    band.images.len() * band.rows.len() * band.cols.len()
}
