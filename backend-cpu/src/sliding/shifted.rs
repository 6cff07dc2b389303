//! A band of planes, copied so that every tap of a window is a plain vector load.
//!
//! The copy has its padding, its compute type, and a plane for each pair of [`Axis`] lines. A tap
//! then lies at one distance from the *position* of every window, and positions run on across rows
//! and images. Those in the gaps between rows belong to no window, and their results are dropped.

use std::ops::Range;

use ebbtide_core::DType;

use super::{Axis, Band, Bands, Direction, Planes, Sliding, odd};
use crate::number::Real;
use crate::operands::Source;
use crate::simd::{Isa, VECTOR, Vector, vectorized};

#[derive(Clone, Copy)]
pub(crate) struct Shifted {
    pub(crate) axes: [Axis; 2],
    pub(crate) bands: Bands,
    /// From one row's positions to the next.
    pub(crate) pitch: usize,
    /// From one image's to the next.
    pub(crate) area: usize,
    /// From one plane of the copy to the next, which leaves room for a vector to run over.
    pub(crate) plane: usize,
}

/// What a layout is chosen for.
pub(crate) struct Use<'a> {
    pub(crate) direction: Direction,
    pub(crate) images: usize,
    /// How many results each loaded vector goes into.
    pub(crate) results: usize,
    /// How many positions a band should have, given the planes in a channel's copy.
    pub(crate) positions: &'a dyn Fn(usize) -> usize,
    /// Whether there may be gaps.
    pub(crate) gaps: bool,
}

impl Shifted {
    /// The layout that takes the least time. Unfolding an axis copies more, but leaves no gaps.
    pub(crate) fn new(sliding: &Sliding, purpose: &Use<'_>) -> Self {
        let layout = |unfolded: [bool; 2], joins_images: bool| {
            let axes = [0, 1].map(|at| Axis::new(sliding, at, purpose.direction, unfolded[at]));
            let [height, pitch] = axes.map(|axis| axis.windows + axis.reach);
            let area = if joins_images { height.saturating_mul(pitch) } else { usize::MAX };
            let total = [purpose.images, axes[0].windows, axes[1].windows];
            let most = (purpose.positions)(axes[0].lines * axes[1].lines);
            (axes, Bands::new(total, [area, pitch], most, VECTOR))
        };
        let is_compact = |(axes, bands): &([Axis; 2], Bands)| {
            let [_, rows, cols] = bands.shape();
            let mut each = axes.iter().zip([rows, cols]);
            each.all(|(axis, len)| axis.lines * (len + axis.reach) <= axis.taps * len)
        };
        let others =
            [[false; 2], [false, true], [true, false]].into_iter().filter(|_| purpose.gaps);
        let others = others.flat_map(|unfolded| [false, true].map(|joins| layout(unfolded, joins)));
        let all = others.filter(is_compact).chain([layout([true; 2], true)]);
        let all = all.map(|(axes, bands)| Self::of(axes, bands));
        let cycles = |layout: &Self| layout.cycles(purpose.results);
        all.min_by(|a, b| cycles(a).total_cmp(&cycles(b))).expect("unfolding always serves")
    }

    fn of(axes: [Axis; 2], bands: Bands) -> Self {
        let [images, rows, cols] = bands.shape();
        let pitch = cols + axes[1].reach;
        let area = (rows + axes[0].reach) * pitch;
        Self { axes, bands, pitch, area, plane: odd(images * area + VECTOR) }
    }

    /// A rough time for one channel: for copying its rows and fetching them back into L1, and for
    /// the arithmetic.
    fn cycles(&self, results: usize) -> f64 {
        let ([images, rows, _], [down, across]) = (self.bands.shape(), self.axes);
        let row = 12 + 6 * across.step.min(8) * self.pitch.div_ceil(VECTOR);
        let copying = self.lines() * (8 + images * (rows + down.reach) * row);
        let loads = (self.row_len() / VECTOR * down.taps * across.taps) as f64;
        self.bands.count() as f64 * (copying as f64 + loads * results.max(2) as f64 / 2.0)
    }

    /// With more bands, if they can be cut any smaller.
    pub(crate) fn finer(&self) -> Option<Self> {
        Some(Self::of(self.axes, self.bands.finer()?))
    }

    /// The layout that puts each output at its window's position, with padding in the gaps.
    pub(crate) fn of_outputs(&self) -> Self {
        let outputs = Sliding::identity(self.axes.map(|axis| axis.windows));
        Self { axes: [0, 1].map(|at| Axis::new(&outputs, at, Direction::Forward, true)), ..*self }
    }

    /// How far a tap can lie from its window's position within a plane. There are gaps unless it is 0.
    pub(crate) fn reach(&self) -> usize {
        self.axes[0].reach * self.pitch + self.axes[1].reach
    }

    /// The planes in a channel's copy.
    pub(crate) fn lines(&self) -> usize {
        self.axes[0].lines * self.axes[1].lines
    }

    pub(crate) fn channel_len(&self) -> usize {
        self.lines() * self.plane
    }

    /// From a band's first position to its last.
    pub(crate) fn positions(&self, band: &Band) -> usize {
        (band.images.len() - 1) * self.area + (band.rows.len() - 1) * self.pitch + band.cols.len()
    }

    /// Room for the positions of any band, in whole vectors.
    pub(crate) fn row_len(&self) -> usize {
        let [images, rows, cols] = self.bands.shape().map(|len| 0..len);
        self.positions(&Band { images, rows, cols }).next_multiple_of(VECTOR)
    }

    /// From a window's position to the value of a tap.
    pub(crate) fn distance(&self, tap: [usize; 2]) -> usize {
        let [[y_line, down], [x_line, across]] = [0, 1].map(|at| self.axes[at].place(tap[at]));
        (y_line * self.axes[1].lines + x_line) * self.plane + down * self.pitch + across
    }

    /// The rectangle of pixels that a band reads.
    pub(crate) fn reads(&self, band: &Band) -> Band {
        let (rows, cols) = (self.axes[0].span(&band.rows), self.axes[1].span(&band.cols));
        Band { images: band.images.clone(), rows, cols }
    }

    /// Copies what a band reads of some channels.
    #[inline(never)]
    pub(crate) fn load<T: Real>(
        &self,
        (source, planes): (Source<'_>, Planes),
        (band, channels): (&Band, Range<usize>),
        padding: T,
        to: &mut [T],
    ) {
        let to = &mut to[..channels.len() * self.channel_len()];
        for line in 0..self.lines() {
            let (rows, row) = self.axes[0].inside(line / self.axes[1].lines, &band.rows);
            let (cols, col) = self.axes[1].inside(line % self.axes[1].lines, &band.cols);
            let height = if cols.is_empty() { 0 } else { rows.len() };
            // Whole rows that follow each other on both sides are one long row.
            let is_run = self.axes.map(|axis| axis.step) == [1; 2]
                && [self.pitch, planes.size[1]] == [cols.len(); 2];
            let [height, width] =
                if is_run { [height.min(1), height * cols.len()] } else { [height, cols.len()] };
            let copying = &Copying {
                shape: [channels.len(), band.images.len(), height, width],
                from: planes.at(band.images.start, channels.start, [row, col]),
                from_strides: [
                    planes.len(),
                    planes.channels * planes.len(),
                    self.axes[0].step * planes.size[1],
                    self.axes[1].step,
                ],
                first: rows.start * self.pitch + cols.start,
                layout: self,
            };
            let to = &mut to[line * self.plane..];
            vectorized!(|simd| match (source.dtype == T::DTYPE, self.axes[1].step) {
                (true, 1) => copying.run(simd, (source.bytes, T::DTYPE), 1, padding, to),
                (true, 2) => copying.run(simd, (source.bytes, T::DTYPE), 2, padding, to),
                (_, step) => copying.run(simd, (source.bytes, source.dtype), step, padding, to),
            });
        }
    }

    /// Closes the gaps between the results of a band's windows. A vector can be read from any of them.
    #[inline(never)]
    pub(crate) fn unload<T: Real>(&self, band: &Band, from: &[T], to: &mut [T]) {
        vectorized!(|simd| self.close_gaps(simd, band, from, to))
    }

    #[inline(always)]
    fn close_gaps<S: Isa, T: Real>(&self, simd: S, band: &Band, from: &[T], to: &mut [T]) {
        let (cols, mut at) = (band.cols.len(), 0);
        let whole = cols.next_multiple_of(T::Vector::<S>::LANES);
        for image in 0..band.images.len() {
            for row in 0..band.rows.len() {
                let from = &from[image * self.area + row * self.pitch..][..whole];
                match to.get_mut(at..at + whole) {
                    // SAFETY: both slices are whole vectors.
                    Some(to) => unsafe {
                        pick(simd, (from.as_ptr().cast(), T::DTYPE), 1, to.as_mut_ptr(), cols)
                    },
                    None => to[at..at + cols].copy_from_slice(&from[..cols]),
                }
                at += cols;
            }
        }
    }
}

/// One plane of each channel's copy. The axes are channels, images, rows and columns.
struct Copying<'a> {
    shape: [usize; 4],
    from: usize,
    from_strides: [usize; 4],
    /// The place in a plane of the first value that is no padding.
    first: usize,
    layout: &'a Shifted,
}

impl Copying<'_> {
    /// Rows are short, so each ends in a whole vector, whose excess the next store overwrites.
    #[inline(always)]
    fn run<S: Isa, T: Real>(
        &self,
        simd: S,
        (bytes, dtype): (&[u8], DType),
        step: usize,
        padding: T,
        to: &mut [T],
    ) {
        let (lanes, [channels, images, rows, cols]) = (T::Vector::<S>::LANES, self.shape);
        let (Shifted { pitch, area, plane, .. }, size) = (*self.layout, dtype.size());
        let (padding, strides) = (T::Vector::<S>::splat(simd, padding), self.from_strides);
        let (read, channel_len) =
            (cols.next_multiple_of(lanes) * step * size, self.layout.channel_len());
        assert!(
            rows == 0
                || self.first + (images - 1) * area + (rows - 1) * pitch + cols + lanes <= plane
        );
        for channel in 0..channels {
            let (to, mut done) = (to[channel * channel_len..][..plane].as_mut_ptr(), 0);
            for image in 0..images {
                let mut from = (self.from + channel * strides[0] + image * strides[1]) * size;
                let mut at = self.first + image * area;
                for _ in 0..rows {
                    // SAFETY: no store starts past the last row's end, which was checked above to be a
                    // vector short of the plane's. Loads are checked against the source here.
                    unsafe {
                        while done < at {
                            padding.store(to.add(done));
                            done += lanes;
                        }
                        if step <= 2 && from + read <= bytes.len() {
                            pick(simd, (bytes.as_ptr().add(from), dtype), step, to.add(at), cols);
                        } else {
                            let from = &bytes[from..][..((cols - 1) * step + 1) * size];
                            for col in 0..cols {
                                let from = from.as_ptr().add(col * step * size);
                                T::Vector::load_as(pulp::Scalar::new(), dtype, from)
                                    .store(to.add(at + col));
                            }
                        }
                    }
                    (done, at, from) = (at + cols, at + pitch, from + strides[2] * size);
                }
            }
            // SAFETY: each vector lies inside the plane.
            unsafe {
                while done + lanes < plane {
                    padding.store(to.add(done));
                    done += lanes;
                }
                padding.store(to.add(plane - lanes));
            }
        }
    }
}

/// Sets `to[i] = from[i * step]`, where `step` is 1 or 2.
///
/// # Safety
/// With `len` rounded up to whole vectors, `to` is writable for that and `from` readable for `step`
/// times as many elements.
#[inline(always)]
unsafe fn pick<S: Isa, T: Real>(
    simd: S,
    (from, dtype): (*const u8, DType),
    step: usize,
    to: *mut T,
    len: usize,
) {
    let (lanes, size, mut at) = (T::Vector::<S>::LANES, dtype.size(), 0);
    while at < len {
        // SAFETY: the caller's promise.
        unsafe {
            let from = from.add(at * step * size);
            let mut values = T::Vector::<S>::load_as(simd, dtype, from);
            if step == 2 {
                values = values.evens(Vector::load_as(simd, dtype, from.add(lanes * size)));
            }
            values.store(to.add(at));
        }
        // Seen through, the loop becomes a call of `memcpy`, which costs more than a short row.
        at = crate::simd::opaque(at + lanes);
    }
}
