//! How a batch of planes is cut into the pieces that tasks take, and where those lie in a tensor.

use std::ops::Range;

use crate::operands::Source;
use crate::simd::Upcoming;
use crate::work::part;

/// Some whole images, some whole rows of one image, or part of one row.
#[derive(Clone)]
pub(crate) struct Band {
    pub(crate) images: Range<usize>,
    pub(crate) rows: Range<usize>,
    pub(crate) cols: Range<usize>,
}

/// Images, rows and columns, cut into bands of nearly one size.
#[derive(Clone, Copy)]
pub(crate) struct Bands {
    total: [usize; 3],
    /// Bands along each axis.
    grid: [usize; 3],
    /// Rows are cut at multiples of this.
    unit: usize,
}

impl Bands {
    /// With up to about `most` places in a band, where a row counts as `pitch` and an image as `area`.
    pub(crate) fn new(
        total: [usize; 3],
        [area, pitch]: [usize; 2],
        most: usize,
        unit: usize,
    ) -> Self {
        let sizes = [area, pitch, 1];
        let mut grid = [0, 1, 2].map(|axis| total[axis].div_ceil((most / sizes[axis]).max(1)));
        grid[2] = grid[2].min(total[2].div_ceil(unit));
        Self { total, grid, unit }
    }

    fn units(&self) -> [usize; 3] {
        [self.total[0], self.total[1], self.total[2].div_ceil(self.unit)]
    }

    /// With more bands, if they can be cut any smaller.
    pub(crate) fn finer(mut self) -> Option<Self> {
        let axis = (0..3).find(|&axis| self.grid[axis] < self.units()[axis])?;
        self.grid[axis] += 1;
        Some(self)
    }

    pub(crate) fn count(&self) -> usize {
        self.grid.iter().product()
    }

    /// The bands, which are consecutive, that the same images are cut into.
    pub(crate) fn per_image(&self) -> usize {
        self.grid[1] * self.grid[2]
    }

    /// The most images, rows and columns in a band.
    pub(crate) fn shape(&self) -> [usize; 3] {
        let [images, rows, units] = [0, 1, 2].map(|at| self.units()[at].div_ceil(self.grid[at]));
        [images, rows, self.total[2].min(units * self.unit)]
    }

    pub(crate) fn get(&self, index: usize) -> Band {
        let [_, down, across] = self.grid;
        let place = [index / across / down, index / across % down, index % across];
        let [images, rows, cols] =
            [0, 1, 2].map(|at| part(place[at], self.grid[at], self.units()[at]));
        Band { images, rows, cols: cols.start * self.unit..self.total[2].min(cols.end * self.unit) }
    }
}

/// Whether so many tasks leave some of the threads idle for long.
pub(crate) fn is_uneven(tasks: usize, threads: usize) -> bool {
    tasks < 8 * threads && !tasks.is_multiple_of(threads)
}

/// The shape of a contiguous tensor `[images, channels, height, width]`, less the first.
#[derive(Clone, Copy)]
pub(crate) struct Planes {
    pub(crate) channels: usize,
    pub(crate) size: [usize; 2],
}

impl Planes {
    /// The elements of one plane.
    #[inline]
    pub(crate) fn len(self) -> usize {
        self.size[0] * self.size[1]
    }

    #[inline]
    pub(crate) fn at(self, image: usize, channel: usize, [row, col]: [usize; 2]) -> usize {
        ((image * self.channels + channel) * self.size[0] + row) * self.size[1] + col
    }

    /// The memory under some channels of a rectangle of pixels, in a tensor that starts at `start` and
    /// has elements of `size` bytes. Of a rectangle that is much narrower than the plane, only one row.
    pub(crate) fn upcoming(
        self,
        (start, size): (*const u8, usize),
        band: &Band,
        channels: Range<usize>,
    ) -> Upcoming {
        let first = self.at(band.images.start, channels.start, [band.rows.start, band.cols.start]);
        let start = start.wrapping_add(first * size);
        if band.images.len() > 1 {
            let len = self.len() * size;
            return Upcoming::new(
                start,
                [band.images.len(), channels.len() * len],
                self.channels * len,
            );
        }
        let is_wide = 2 * band.cols.len() > self.size[1];
        let len = if is_wide { band.rows.len() * self.size[1] } else { band.cols.len() };
        Upcoming::new(start, [channels.len(), len * size], self.len() * size)
    }
}

/// Where a tensor starts and the size of its elements, for [`Planes::upcoming`].
pub(crate) fn memory(source: Source<'_>) -> (*const u8, usize) {
    (source.bytes.as_ptr(), source.dtype.size())
}
