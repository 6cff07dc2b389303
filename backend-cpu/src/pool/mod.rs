//! Max and average pooling, and their gradients.
//!
//! Small windows are taken a vector of outputs at a time, and large ones one by one. Halves are
//! widened a band or a few planes at a time.

mod combine;
mod gradient;

use ebbtide_core::DType;
use ebbtide_core::device::Operand;
use ebbtide_core::internal::Role;
use ebbtide_core::kernel::{Pool, PoolKind};

use combine::{Combine, combine};

use crate::number::{Number, Real, with_real};
use crate::operands::Operands;
use crate::simd::{Upcoming, VECTOR, vectorized};
use crate::sliding::{Band, Bands, Direction, Planes, Shifted, Sliding, Use, memory, whole};
use crate::work::{Arena, Crew, Needs, Routine, dims, piece};

/// The most taps in a small window.
const SMALL: usize = 64;
/// Elements of a band's copy, which stay in L1.
const ROOM: usize = 1 << 12;

pub(crate) struct Pooling {
    dtype: DType,
    kind: PoolKind,
    sliding: Sliding,
    /// For the vector path.
    layout: Option<Shifted>,
    /// Of windows. Each plane counts as an image.
    bands: Bands,
    planes: usize,
    gradient: bool,
}

/// Along one axis of a window: its first position, its taps inside the input, and the mean's count.
type Reach = [usize; 3];

/// What a window's sum is divided by.
fn count<T: Real>([down, across]: [Reach; 2]) -> T {
    T::narrow((down[2] * across[2]) as f64)
}

/// The [`count`] of the windows in these rows, given that of each column, if all have the same.
fn common_count<T: Real>(rows: &[Reach], counts: &[f64]) -> Option<T> {
    (rows.iter().all(|row| row[2] == rows[0][2]) && counts.iter().all(|&all| all == counts[0]))
        .then(|| T::narrow(rows[0][2] as f64 * counts[0]))
}

/// Divides each row of some planes by [`count`], given that of each column.
#[inline(never)]
fn divide<T: Real>(planes: &mut [T], rows: &[Reach], counts: &[f64]) {
    if let Some(count) = common_count::<T>(rows, counts) {
        return vectorized!(|_| planes.iter_mut().for_each(|y| *y = *y / count));
    }
    vectorized!(|_| for (y, down) in planes.chunks_mut(counts.len()).zip(rows.iter().cycle()) {
        let down = down[2] as f64;
        for (y, &across) in y.iter_mut().zip(counts) {
            *y = *y / T::narrow(down * across);
        }
    })
}

/// What all tasks of a launch use.
struct Launched<'a> {
    operands: &'a Operands<'a>,
    reaches: [&'a [Reach]; 2],
    /// The mean's count of each column again, side by side for vectors.
    counts: &'a [f64],
    /// Of each tap of a small window: in the copy, and in the input.
    distances: [[usize; SMALL]; 2],
}

impl Pooling {
    pub(crate) fn new(pool: Pool, [x, y]: [&Operand; 2], gradient: bool) -> Self {
        let ([planes, height, width], [_, rows, cols]) = (dims(x), dims(y));
        let sliding = Sliding::new(pool.window, [height, width], [rows, cols]);
        // The copy has a run for each remainder under the stride, which must be worth starting.
        let is_wide = cols >= 4 && cols >= 2 * sliding.stride[1];
        let small = sliding.taps() <= SMALL && is_wide && (!gradient || pool.kind == PoolKind::Max);
        let (direction, positions) = (Direction::Forward, &|lines: usize| ROOM / lines);
        let purpose = Use { direction, images: planes, results: 1, positions, gaps: true };
        let layout = small.then(|| Shifted::new(&sliding, &purpose));
        let most = ROOM.max(rows).max(cols);
        let whole_planes = || Bands::new([planes, rows, cols], [sliding.input_len(), 1], most, 1);
        let bands = layout.map_or_else(whole_planes, |layout| layout.bands);
        Self { dtype: x.dtype, kind: pool.kind, sliding, layout, bands, planes, gradient }
    }

    fn reach(&self, axis: usize, output: usize) -> Reach {
        let Sliding { input, size, stride, padding, .. } = self.sliding;
        let taps = self.sliding.taps_inside(axis, output);
        let padded = (input[axis] + 2 * padding[axis]).saturating_sub(output * stride[axis]);
        let count = if self.kind == PoolKind::Mean { taps.len() } else { padded.min(size[axis]) };
        let first = if taps.is_empty() { 0 } else { self.sliding.source(axis, output, taps.start) };
        [first, taps.len(), count]
    }

    /// Calls `f` with the number and the reach of each window of a band.
    #[inline(always)]
    fn windows(all: &Launched<'_>, band: &Band, mut f: impl FnMut(usize, [Reach; 2])) {
        for (row, &down) in all.reaches[0][band.rows.clone()].iter().enumerate() {
            for (col, &across) in all.reaches[1][band.cols.clone()].iter().enumerate() {
                f(row * band.cols.len() + col, [down, across]);
            }
        }
    }

    /// The vector path: combines the windows of a band, and meanwhile starts to load the next band and
    /// the memory that is `written` afterwards.
    fn slide<'a, T: Real>(
        &self,
        (all, layout): (&Launched<'_>, &Shifted),
        (index, band): (usize, &Band),
        (how, written): (Combine<T>, &[T]),
        [copy, results]: [&'a mut [T]; 2],
    ) -> &'a [T] {
        let (x, planes) =
            (whole(all.operands, Role::X), Planes { channels: 1, size: self.sliding.input });
        layout.load((x, planes), (band, 0..1), how.neutral(), copy);
        let next = self.bands.get((index + 1) % self.bands.count());
        let upcoming = [
            planes.upcoming(memory(x), &layout.reads(&next), 0..1),
            Upcoming::new(written.as_ptr().cast(), [1, size_of_val(written)], 0),
        ];
        let len = layout.positions(band).next_multiple_of(VECTOR);
        combine(
            how,
            (copy, &all.distances[0][..self.sliding.taps()]),
            &mut results[..len],
            upcoming,
        );
        results
    }

    /// One window of a plane, in `f64`. Its rows are combined apart, so that they overlap in time.
    #[inline(always)]
    fn total<T: Real>(
        &self,
        x: &[T],
        [down, across]: [Reach; 2],
        start: f64,
        f: impl Fn(f64, f64) -> f64,
    ) -> T {
        let Sliding { input, dilation, .. } = self.sliding;
        let rows = (0..down[1]).map(|row| {
            let first = (down[0] + row * dilation[0]) * input[1] + across[0];
            (0..across[1]).fold(start, |total, col| f(total, x[first + col * dilation[1]].widen()))
        });
        T::narrow(rows.fold(start, &f))
    }

    fn forward<T: Real>(&self, all: &Launched<'_>, index: usize, buffers: &mut [&mut [T]; 4]) {
        let ([shifted, results, large, small], band) = (buffers, self.bands.get(index));
        let (is_max, windows) = (self.kind == PoolKind::Max, band.rows.len() * band.cols.len());
        let (rows, counts) = (&all.reaches[0][band.rows.clone()], &all.counts[band.cols.clone()]);
        let make = |y: &mut [T]| {
            if let Some(layout) = &self.layout {
                let how = match is_max {
                    true => Combine::Max,
                    false => common_count(rows, counts).map_or(Combine::Sum, Combine::Mean),
                };
                let combined =
                    self.slide((all, layout), (index, &band), (how, y), [shifted, results]);
                layout.unload(&band, combined, y);
                if let Combine::Mean(_) = how {
                    return;
                }
            } else {
                let len = self.sliding.input_len();
                let x = all.operands.input(Role::X).view(
                    band.images.start * len,
                    band.images.len() * len,
                    large,
                );
                for (x, y) in x.chunks(len).zip(y.chunks_mut(windows)) {
                    Self::windows(all, &band, |at, reach| {
                        y[at] = match is_max {
                            true => self.total(x, reach, f64::NEG_INFINITY, Number::larger),
                            false => self.total(x, reach, 0.0, Number::plus),
                        };
                    });
                }
            }
            if !is_max {
                divide(y, rows, counts);
            }
        };
        let planes = Planes { channels: 1, size: self.sliding.output };
        let start = planes.at(band.images.start, 0, [band.rows.start, band.cols.start]);
        // SAFETY: each band belongs to one task.
        unsafe {
            all.operands.output(Role::Y).fill(start, band.images.len() * windows, small, make)
        };
    }

    /// Of the vector path's copy and results, and of the halves of the large plane and the small.
    fn lens(&self) -> [usize; 4] {
        let [copy, results] =
            self.layout.map_or([0; 2], |layout| [layout.channel_len(), layout.row_len() + VECTOR]);
        let [large, small] = match self.layout {
            _ if self.dtype.compute() == self.dtype => [0; 2],
            Some(_) if !self.gradient => [0, results],
            _ => [self.sliding.input_len(), self.sliding.output_len()]
                .map(|len| self.bands.shape()[0] * len),
        };
        [copy, results, large, small]
    }

    /// Windows overlap, so the bands of a plane's gradient are one item.
    fn items(&self) -> usize {
        self.bands.count() / if self.gradient { self.bands.per_image() } else { 1 }
    }

    fn steps(&self) -> usize {
        let each = self.sliding.taps().saturating_mul(if self.layout.is_some() { 1 } else { 4 });
        (self.planes * self.sliding.output_len()).saturating_mul(each)
    }

    fn run_as<T: Real>(&self, operands: &Operands<'_>, mut shared: Arena<'_>, crew: &mut Crew<'_>) {
        let Sliding { input: [_, width], output, size, dilation, .. } = self.sliding;
        let mut reaches = shared.take::<Reach, 2>(output);
        for (axis, reaches) in reaches.iter_mut().enumerate() {
            reaches.iter_mut().enumerate().for_each(|(at, reach)| *reach = self.reach(axis, at));
        }
        let [counts] = shared.take::<f64, 1>([output[1]]);
        counts.iter_mut().zip(&*reaches[1]).for_each(|(count, reach)| *count = reach[2] as f64);
        let mut distances = [[0; SMALL]; 2];
        if let Some(layout) = &self.layout {
            let [in_copy, in_input] = &mut distances;
            for (tap, (in_copy, in_input)) in
                in_copy.iter_mut().zip(in_input).enumerate().take(self.sliding.taps())
            {
                let [y, x] = [tap / size[1], tap % size[1]];
                *in_copy = layout.distance([y, x]);
                *in_input = y * dilation[0] * width + x * dilation[1];
            }
        }
        let all =
            Launched { operands, reaches: reaches.map(|reaches| &*reaches), counts, distances };
        crew.split(self.items(), self.steps() / self.items(), &|items, mut arena| {
            let mut buffers = arena.take::<T, 4>(self.lens());
            for item in items {
                if self.gradient {
                    self.backward(
                        &all,
                        piece(item, self.bands.per_image(), self.bands.count()),
                        &mut buffers,
                    );
                } else {
                    self.forward(&all, item, &mut buffers);
                }
            }
        });
    }
}

impl Routine for Pooling {
    fn needs(&self) -> Needs {
        let needs = Needs::for_steps(self.steps()).at_most(self.items());
        let needs = needs.shared::<Reach>(&self.sliding.output);
        let needs = needs.shared::<f64>(&self.sliding.output[1..]);
        with_real!(self.dtype, T => needs.per_seat::<T>(&self.lens()))
    }

    fn run(&self, operands: &Operands<'_>, shared: Arena<'_>, crew: &mut Crew<'_>) {
        with_real!(self.dtype, T => self.run_as::<T>(operands, shared, crew));
    }
}
