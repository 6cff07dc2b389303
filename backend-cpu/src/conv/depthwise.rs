//! A convolution whose channels do not meet, with vectors along the channels.
//!
//! A band of pixels is transposed there and back. In return every load is aligned, and a small plane
//! wastes no lanes. The input's gradient at a stride of 1 is the same with the window turned around.

use std::ops::Range;

use ebbtide_core::DType;
use ebbtide_core::internal::Role;

use super::output::{Output, Sums};
use super::transpose::{interleave, transpose};
use super::{Geometry, Method, Pass, planar, view};
use crate::number::Real;
use crate::operands::{Operands, Source};
use crate::simd::{F32s, Isa, Upcoming, VECTOR, Vector, vectorized};
use crate::sliding::{Band, Bands, Planes, Sliding, memory, odd};
use crate::work::{Arena, Crew, GRAIN, Needs, piece, with_next};

/// Pixels of a row that are summed in registers together.
const WAYS: usize = 8;
/// About how many input pixels a band advances by.
const PIXELS: usize = 1 << 10;

struct Depthwise {
    geometry: Geometry,
    pass: Pass,
    /// From the source to the result.
    sliding: Sliding,
    /// Of the result.
    bands: Bands,
}

/// `None` where it does not apply, or too many lanes would be idle.
pub(super) fn new(geometry: Geometry, pass: Pass) -> Option<Box<dyn Method>> {
    let Geometry { dtype, mut sliding, images, groups, inputs, outputs } = geometry;
    if [inputs, outputs] != [1; 2] || dtype.compute() != DType::F32 {
        return None;
    }
    match pass {
        Pass::Forward(_) => {}
        Pass::InputGrad if sliding.stride == [1; 2] => {
            let Sliding { input, output, size, padding, dilation, .. } = sliding;
            let turned =
                |axis: usize| ((size[axis] - 1) * dilation[axis]).checked_sub(padding[axis]);
            sliding = Sliding {
                input: output,
                output: input,
                padding: [turned(0)?, turned(1)?],
                ..sliding
            };
        }
        Pass::InputGrad | Pass::WeightGrad => return None,
    }
    let planar = planar::new(geometry, pass, sliding);
    if planar.is_some() || 2 * groups < VECTOR {
        return planar;
    }
    let ([rows, cols], most) = (sliding.output, PIXELS / sliding.stride[0] / sliding.stride[1]);
    let bands = Bands::new([images, rows, cols], [usize::MAX, cols], most, WAYS);
    let this = Depthwise { geometry, pass, sliding, bands };
    // A window of far-flung taps would copy mostly pixels that it does not read.
    let [height, pitch] = this.extent();
    (height.saturating_mul(pitch) <= 4 * PIXELS).then(|| Box::new(this) as Box<dyn Method>)
}

impl Depthwise {
    /// Source pixels, with padding, under so many windows along an axis.
    fn under(&self, axis: usize, windows: usize) -> usize {
        let Sliding { size, stride, dilation, .. } = self.sliding;
        (windows - 1)
            .saturating_mul(stride[axis])
            .saturating_add((size[axis] - 1) * dilation[axis] + 1)
    }

    /// The rows and columns of a band's copy.
    fn extent(&self) -> [usize; 2] {
        let [_, rows, cols] = self.bands.shape();
        [self.under(0, rows), self.under(1, cols.next_multiple_of(WAYS))]
    }

    /// The source pixels that a band reads, and where the first lies in its copy.
    fn reads(&self, band: &Band) -> (Band, [usize; 2]) {
        let Sliding { input, stride, padding, .. } = self.sliding;
        let [(rows, row), (cols, col)] =
            [(0, &band.rows), (1, &band.cols)].map(|(axis, windows)| {
                let first = windows.start * stride[axis];
                let clip = |at: usize| at.saturating_sub(padding[axis]).min(input[axis]);
                (
                    clip(first)..clip(first + self.under(axis, windows.len())),
                    padding[axis].saturating_sub(first),
                )
            });
        (Band { images: band.images.clone(), rows, cols }, [row, col])
    }

    fn tasks(&self) -> usize {
        self.bands.count() * self.geometry.groups.div_ceil(VECTOR)
    }

    /// In the order of memory.
    fn task(&self, index: usize) -> (Band, Range<usize>) {
        let (groups, each) = (self.geometry.groups, self.bands.per_image());
        let (run, runs) = (index / each, groups.div_ceil(VECTOR));
        (self.bands.get(run / runs * each + index % each), piece(run % runs, VECTOR, groups))
    }

    /// Of the taps, and of two buffers that the pixels and the sums pass through.
    fn lens(&self) -> [usize; 3] {
        let ([height, pitch], taps) = (self.extent(), self.sliding.taps());
        let passing = height * pitch + 3 * VECTOR;
        [taps, passing, passing].map(|len| len * VECTOR)
    }

    fn compute(
        &self,
        (source, weights, output): ((Source<'_>, Planes), Source<'_>, &Output<'_>),
        (band, channels): (Band, Range<usize>),
        next: Option<&(Band, Range<usize>)>,
        [taps, pixels, sums]: &mut [&mut [f32]; 3],
    ) {
        let (count, [height, pitch]) = (self.sliding.taps(), self.extent());
        let (from, shape) =
            ((weights.skip(channels.start * count), count), [channels.len(), count]);
        taps.fill(0.0);
        transpose(view(from, shape, (sums, count)), (taps, VECTOR), shape);
        if self.pass == Pass::InputGrad {
            taps.as_chunks_mut::<VECTOR>().0.reverse();
        }

        let (read, first) = self.reads(&band);
        pixels[..height * pitch * VECTOR].fill(0.0);
        interleave(
            source,
            (read.images.start, channels.clone(), &read),
            (pixels, first, pitch),
            sums,
        );

        let ahead = next.map_or_else(Upcoming::default, |(band, channels)| {
            source.1.upcoming(memory(source.0), &self.reads(band).0, channels.clone())
        });
        let [written, residual] = output.upcoming::<f32>(&band, channels.clone());
        let shape = [band.rows.len(), band.cols.len()];
        let upcoming =
            [written, residual, ahead].map(|each| each.over(shape[0] * shape[1].div_ceil(WAYS)));
        let (factors, to) = ([&**taps, &**pixels], &mut **sums);
        vectorized!(|simd| self.sum(simd, factors, (to, shape), upcoming));

        let len = shape[0] * shape[1];
        transpose((sums, VECTOR), (pixels, odd(len)), [len, VECTOR]);
        let planar = Sums { values: pixels, strides: [odd(len), shape[1]], shape };
        let place = (band.images.start, channels, [band.rows.start, band.cols.start]);
        // SAFETY: each task has its own channels of its own band.
        unsafe { output.store(place, planar, sums) };
    }

    /// A row's last pixels run over into the next row, which overwrites them.
    #[inline(always)]
    fn sum<S: Isa>(
        &self,
        simd: S,
        [taps, pixels]: [&[f32]; 2],
        (sums, [rows, cols]): (&mut [f32], [usize; 2]),
        mut upcoming: [Upcoming; 3],
    ) {
        let (Sliding { size, stride, dilation, .. }, [height, pitch]) =
            (self.sliding, self.extent());
        assert!(
            self.under(0, rows) <= height && self.under(1, cols.next_multiple_of(WAYS)) <= pitch
        );
        assert!(
            height * pitch * VECTOR <= pixels.len() && size[0] * size[1] * VECTOR <= taps.len()
        );
        for row in 0..rows {
            for col in (0..cols).step_by(WAYS) {
                upcoming.iter_mut().for_each(Upcoming::step);
                let to = &mut sums[(row * cols + col) * VECTOR..][..WAYS * VECTOR];
                let origin = row * stride[0] * pitch + col * stride[1];
                for channel in (0..VECTOR).step_by(<f32 as Real>::Vector::<S>::LANES) {
                    let (mut totals, mut tap) = ([F32s::splat(simd, 0.0); WAYS], channel);
                    for y in 0..size[0] {
                        for x in 0..size[1] {
                            let at = (origin + y * dilation[0] * pitch + x * dilation[1]) * VECTOR
                                + channel;
                            // SAFETY: the taps, and the pixels under all windows, were checked above.
                            unsafe {
                                let (weight, from) = (
                                    F32s::load(simd, taps.as_ptr().add(tap)),
                                    pixels.as_ptr().add(at),
                                );
                                for (way, total) in totals.iter_mut().enumerate() {
                                    let value =
                                        F32s::load(simd, from.add(way * stride[1] * VECTOR));
                                    *total = weight.mul_add(value, *total);
                                }
                            }
                            tap += VECTOR;
                        }
                    }
                    for (way, total) in totals.iter().enumerate() {
                        total.write(to, way * VECTOR + channel);
                    }
                }
            }
        }
    }
}

impl Method for Depthwise {
    fn needs(&self) -> Needs {
        self.geometry.needs().at_most(self.tasks()).per_seat::<f32>(&self.lens())
    }

    fn is_for_finite_values(&self) -> bool {
        false
    }

    fn run(&self, operands: &Operands<'_>, _: Arena<'_>, crew: &mut Crew<'_>) -> bool {
        let (source, planes) = self.geometry.source(self.pass, operands);
        let all = (source, operands.input(Role::Weight), &Output::new(self.pass, planes, operands));
        crew.split(self.tasks(), GRAIN, &|tasks, mut arena| {
            let mut buffers = arena.take(self.lens());
            with_next(
                tasks,
                self.tasks(),
                |index| self.task(index),
                |task, next| {
                    self.compute(all, task, next, &mut buffers);
                },
            );
        });
        true
    }
}
