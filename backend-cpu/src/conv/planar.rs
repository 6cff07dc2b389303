//! A convolution whose channels do not meet, over wide planes at a stride of 1, with vectors along rows.
//!
//! The source is read in place, with masks for the padding. Each loaded vector serves all the rows of
//! the window that cover it.

use ebbtide_core::DType;
use ebbtide_core::internal::Role;

use super::output::{Output, Sums};
use super::{Geometry, Method, Pass};
use crate::operands::Operands;
use crate::simd::{F32s, Isa, VECTOR, Vector, opaque, prefetch_bytes, vectorized};
use crate::sliding::Sliding;
use crate::work::{Arena, Crew, Needs};

/// Rows of the result that are summed in registers together.
const ROWS: usize = 8;
/// Narrower planes waste too many lanes, and wider ones leave the L1 cache.
const WIDTHS: std::ops::RangeInclusive<usize> = 24..=512;

struct Planar {
    geometry: Geometry,
    pass: Pass,
    /// From the source to the result.
    sliding: Sliding,
}

/// `None` where it does not apply. `sliding` leads from the source to the result.
pub(super) fn new(geometry: Geometry, pass: Pass, sliding: Sliding) -> Option<Box<dyn Method>> {
    // Only x86-64 has masked loads.
    let suits = cfg!(target_arch = "x86_64")
        && geometry.dtype == DType::F32
        && [sliding.stride, sliding.dilation] == [[1; 2]; 2]
        && matches!(sliding.size, [3, 3] | [5, 5] | [7, 7])
        && sliding.output[0] >= ROWS
        && WIDTHS.contains(&sliding.output[1]);
    suits.then(|| Box::new(Planar { geometry, pass, sliding }) as Box<dyn Method>)
}

impl Planar {
    fn bands(&self) -> usize {
        self.sliding.output[0].div_ceil(ROWS)
    }

    /// Of a band's sums, and of a row of zeros.
    fn lens(&self) -> [usize; 2] {
        [ROWS * self.sliding.output[1] + VECTOR, self.sliding.input[1]]
    }

    /// Sums [`ROWS`] rows from `row` on, under a window of `K` by `K`, adds `bias` and raises them to
    /// `floor`. Meanwhile it asks for a later band of the source, and for one of the result at `target`.
    #[inline(always)]
    fn sum<S: Isa, const K: usize>(
        &self,
        simd: S,
        [plane, weights, zeros]: [&[f32]; 3],
        (row, mut target): (usize, *const f32),
        (sums, [bias, floor]): (&mut [f32], [f32; 2]),
    ) {
        let Sliding { input: [height, width], output: [_, cols], padding, .. } = self.sliding;
        let (lanes, zero) = (S::F32_LANES, F32s::splat(simd, 0.0));
        assert!(plane.len() == height * width && zeros.len() == width);
        let mut taps: [[f32; K]; K] = *weights.as_chunks().0.first_chunk().expect("it is square");
        if self.pass == Pass::InputGrad {
            taps.as_flattened_mut().reverse();
        }
        let mut lines = [zeros.as_ptr(); ROWS + 6];
        for (index, line) in lines[..ROWS + K - 1].iter_mut().enumerate() {
            let y = (row + index).wrapping_sub(padding[0]);
            *line = if y < height { plane.as_ptr().wrapping_add(y * width) } else { *line };
        }
        let mut next = plane.as_ptr().wrapping_add((row + 2 * ROWS) * width);
        // The last vector overlaps its neighbour rather than being short.
        for col in (0..cols.div_ceil(lanes)).map(|index| (index * lanes).min(cols - lanes)) {
            prefetch_bytes(next, ROWS * lanes * size_of::<f32>());
            prefetch_bytes(target, ROWS * lanes * size_of::<f32>());
            (next, target) = (next.wrapping_add(ROWS * lanes), target.wrapping_add(ROWS * lanes));
            let mut totals = [zero; ROWS];
            for x in 0..K {
                let mut factors = [zero; K];
                for (factor, taps) in factors.iter_mut().zip(&taps) {
                    *factor = F32s::splat(simd, taps[x]);
                }
                let lane = |edge: usize| edge.saturating_sub(col + x).min(lanes) as u32;
                let mask = simd.mask_between_m32s(lane(padding[1]), lane(padding[1] + width));
                let (mask, at) =
                    (pulp::MemMask::new(mask.mask()), opaque((col + x).wrapping_sub(padding[1])));
                macro_rules! rows {
                    ($($index:literal)*) => {$(
                        if $index < ROWS + K - 1 {
                            let from = lines[$index].wrapping_add(at);
                            // SAFETY: the line has `width` elements, and the mask keeps to them.
                            let values = F32s(simd, unsafe { simd.mask_load_ptr_f32s(mask, from) });
                            for (y, &factor) in factors.iter().enumerate() {
                                if let Some(total) = totals.get_mut(usize::wrapping_sub($index, y)) {
                                    *total = factor.mul_add(values, *total);
                                }
                            }
                        }
                    )*};
                }
                // Written out, since the totals stay in registers only if their places are known.
                rows!(0 1 2 3 4 5 6 7 8 9 10 11 12 13);
            }
            let to = &mut sums[col..][..(ROWS - 1) * cols + lanes];
            let (bias, floor) = (F32s::splat(simd, bias), F32s::splat(simd, floor));
            for (index, &total) in totals.iter().enumerate() {
                let total = (total + bias).if_less(floor, floor, total + bias);
                // SAFETY: the slice ends with the last row's vector.
                unsafe { total.store(to.as_mut_ptr().add(index * cols)) };
            }
        }
    }
}

impl Method for Planar {
    fn needs(&self) -> Needs {
        self.geometry.needs().per_seat::<f32>(&self.lens())
    }

    fn is_for_finite_values(&self) -> bool {
        false
    }

    fn run(&self, operands: &Operands<'_>, _: Arena<'_>, crew: &mut Crew<'_>) -> bool {
        let ((source, _), planes) = self.geometry.source(self.pass, operands);
        let (source, weights) = (source.elements(), operands.input(Role::Weight).elements());
        let output = &Output::new(self.pass, planes, operands);
        let (Geometry { images, groups, .. }, [rows, cols]) = (self.geometry, self.sliding.output);
        let (bands, len, taps) = (self.bands(), self.sliding.input_len(), self.sliding.taps());
        crew.split(images * groups * bands, ROWS * cols * taps / 4, &|tasks, mut arena| {
            let [sums, zeros] = arena.take::<f32, 2>(self.lens());
            zeros.fill(0.0);
            for task in tasks {
                let (plane, row) = (task / bands, task % bands * ROWS);
                let (image, channel) = (plane / groups, plane % groups);
                let factors =
                    [&source[plane * len..][..len], &weights[channel * taps..][..taps], zeros];
                // The last band starts early enough to be whole, and keeps only its own rows.
                let (first, start) = (row.min(rows - ROWS), planes.at(image, channel, [row, 0]));
                let (all, simple) = (
                    output.sink.elements::<f32>(),
                    output.simple(channel).filter(|_| first == row),
                );
                let to = match simple {
                    // SAFETY: each task has its own rows of its own plane.
                    Some(simple) => (unsafe { all.part(start, ROWS * cols) }, simple),
                    None => (&mut *sums, [0.0, f32::NEG_INFINITY]),
                };
                let place =
                    (first, all.address(start, 0).cast_const().wrapping_add(2 * ROWS * cols));
                vectorized!(|simd| match self.sliding.size[0] {
                    3 => self.sum::<_, 3>(simd, factors, place, to),
                    5 => self.sum::<_, 5>(simd, factors, place, to),
                    _ => self.sum::<_, 7>(simd, factors, place, to),
                });
                if simple.is_some() {
                    continue;
                }
                let (values, shape) = (&sums[(row - first) * cols..], [ROWS - (row - first), cols]);
                let own = Sums { values, strides: [0, cols], shape };
                // SAFETY: as above.
                unsafe { output.store((image, channel..channel + 1, [row, 0]), own, &mut []) };
            }
        });
        true
    }
}
