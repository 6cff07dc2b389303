//! Where a convolution's sums go: into planes, through the epilogue, or into the weight's gradient.

use std::ops::Range;

use ebbtide_core::internal::Role;
use ebbtide_core::kernel::Activation;

use super::Pass;
use crate::map::apply_in_place;
use crate::number::Real;
use crate::operands::{Operands, Shared, Sink, Source};
use crate::simd::{Isa, Upcoming, Vector, slices, vectorized};
use crate::sliding::{Band, Planes, memory};
use crate::work::{Crew, pieces};

/// The result of a convolution or of the input's gradient.
pub(super) struct Output<'a> {
    pub(super) sink: Sink<'a>,
    pub(super) planes: Planes,
    bias: Option<Source<'a>>,
    residual: Option<Source<'a>>,
    activation: Activation,
}

/// Rows of sums for each of some channels. A vector can be read from any of their elements.
#[derive(Clone, Copy)]
pub(super) struct Sums<'a, T> {
    pub(super) values: &'a [T],
    /// Of channels and of rows.
    pub(super) strides: [usize; 2],
    /// Rows and columns.
    pub(super) shape: [usize; 2],
}

impl<'a> Output<'a> {
    pub(super) fn new(pass: Pass, planes: Planes, operands: &Operands<'a>) -> Self {
        let (role, activation) = match pass {
            Pass::Forward(epilogue) => (Role::Y, epilogue.activation),
            Pass::InputGrad | Pass::WeightGrad => (Role::Dx, Activation::Identity),
        };
        let [bias, residual] = [Role::Bias, Role::Residual].map(|role| operands.optional(role));
        Self { sink: operands.output(role), planes, bias, residual, activation }
    }

    /// The memory that storing some channels of a rectangle of pixels touches.
    pub(super) fn upcoming<T: Real>(&self, band: &Band, channels: Range<usize>) -> [Upcoming; 2] {
        let start: *mut u8 = match self.sink.native::<T>() {
            Some(elements) => elements.address(0, 0).cast(),
            None => self.sink.elements::<u16>().address(0, 0).cast(),
        };
        [Some((start.cast_const(), self.sink.dtype.size())), self.residual.map(memory)].map(
            |tensor| {
                tensor.map_or_else(Upcoming::default, |at| {
                    self.planes.upcoming(at, band, channels.clone())
                })
            },
        )
    }

    fn activates_apart(&self) -> bool {
        !matches!(self.activation, Activation::Identity | Activation::Relu)
    }

    /// The bias of a channel, and the least result. The usual activation so rides along with the bias.
    #[inline(always)]
    fn bias_and_floor<T: Real>(&self, channel: usize) -> [T; 2] {
        let bias = self.bias.map_or(T::ZERO, |all| all.view(channel, 1, &mut [T::ZERO])[0]);
        [bias, if self.activation == Activation::Relu { T::ZERO } else { T::LOWEST }]
    }

    /// Those two, if they are all of the epilogue. A method can then store its own sums.
    #[inline]
    pub(super) fn simple<T: Real>(&self, channel: usize) -> Option<[T; 2]> {
        (self.residual.is_none() && !self.activates_apart()).then(|| self.bias_and_floor(channel))
    }

    /// Finishes the sums and stores them from a pixel on. They are one row, or whole rows. A half
    /// dtype needs a `buffer` of twice a channel's sums.
    ///
    /// # Safety
    /// Nothing else uses these pixels of these channels meanwhile.
    #[inline(never)]
    pub(super) unsafe fn store<T: Real>(
        &self,
        (image, channels, pixel): (usize, Range<usize>, [usize; 2]),
        sums: Sums<'_, T>,
        buffer: &mut [T],
    ) {
        let ([rows, cols], pitch) = (sums.shape, sums.strides[1]);
        let (len, shape) = (rows * cols, if pitch == cols { [1, rows * cols] } else { sums.shape });
        let (staged, terms) = buffer.split_at_mut(buffer.len() / 2);
        let native = self.sink.native::<T>();
        vectorized!(|simd| for (index, channel) in channels.enumerate() {
            let (start, [bias, floor]) =
                (self.planes.at(image, channel, pixel), self.bias_and_floor(channel));
            let residual = self.residual.map(|all| all.view(start, len, terms));
            let to = match native {
                // SAFETY: the caller's promise.
                Some(all) => unsafe { all.part(start, len) },
                None => &mut staged[..len],
            };
            let from = (&sums.values[index * sums.strides[0]..], pitch);
            match residual {
                Some(_) => finish(simd, from, shape, ([bias, floor], residual), to),
                None => finish(simd, from, shape, ([bias, floor], None), to),
            }
            if self.activates_apart() {
                apply_in_place(self.activation.map(T::DTYPE), to);
            }
            if native.is_none() {
                // SAFETY: the caller's promise.
                unsafe { self.sink.write(start, to) };
            }
        })
    }
}

/// Sets `to = max(from + bias + residual, floor)`, closing the gaps between the rows of `from`.
#[inline(always)]
fn finish<S: Isa, T: Real>(
    simd: S,
    (from, pitch): (&[T], usize),
    [rows, cols]: [usize; 2],
    ([bias, floor], residual): ([T; 2], Option<&[T]>),
    to: &mut [T],
) {
    let (lanes, len) = (T::Vector::<S>::LANES, rows * cols);
    let (biases, floors) = (T::Vector::<S>::splat(simd, bias), T::Vector::<S>::splat(simd, floor));
    assert!((rows - 1) * pitch + cols.max(lanes) <= from.len());
    assert!(to.len() == len && residual.is_none_or(|terms| terms.len() == len));
    let last = cols.saturating_sub(lanes);
    for row in 0..rows {
        let (source, target) = (row * pitch, row * cols);
        if target + lanes > len {
            for col in 0..cols {
                let term = residual.map_or(T::ZERO, |terms| terms[target + col]);
                to[target + col] = floor.larger(from[source + col] + bias + term);
            }
            continue;
        }
        // A long row's last vector overlaps the one before, and a short row's the next row.
        let mut col = 0;
        loop {
            // SAFETY: the vector ends with its row at the latest, or is the one just checked.
            unsafe {
                let mut sum = T::Vector::<S>::load(simd, from.as_ptr().add(source + col)) + biases;
                if let Some(terms) = residual {
                    sum = sum + Vector::load(simd, terms.as_ptr().add(target + col));
                }
                sum.if_less(floors, floors, sum).store(to.as_mut_ptr().add(target + col));
            }
            if col == last {
                break;
            }
            col = last.min(col + lanes);
        }
    }
}

/// Tasks that a large weight's gradient is cut into, at the least. More take more room for parts.
pub(super) const TASKS: usize = 32;

/// The weight's gradient, as a sum over parts of the batch that tasks make apart.
pub(super) struct Gradient<'a, T> {
    sink: Sink<'a>,
    partials: Shared<'a, T>,
    /// Parts and weights.
    shape: [usize; 2],
}

/// Room for the gradient from each part, if there are several.
pub(super) fn partials_len([parts, weights]: [usize; 2]) -> usize {
    if parts > 1 { parts * weights } else { 0 }
}

impl<'a, T: Real> Gradient<'a, T> {
    pub(super) fn new(operands: &Operands<'a>, shape: [usize; 2], partials: &'a mut [T]) -> Self {
        Self { sink: operands.output(Role::Dweight), partials: Shared::new(partials), shape }
    }

    /// # Safety
    /// Nothing else uses these weights of this part meanwhile.
    pub(super) unsafe fn write(&self, part: usize, start: usize, values: &[T]) {
        let [parts, weights] = self.shape;
        // SAFETY: the caller's promise.
        unsafe {
            if parts == 1 {
                return self.sink.write(start, values);
            }
            self.partials.part(part * weights + start, values.len()).copy_from_slice(values);
        }
    }

    /// Adds up the parts in order, once all are written.
    pub(super) fn finish(self, crew: &mut Crew<'_>) {
        let [parts, weights] = self.shape;
        if parts == 1 {
            return;
        }
        crew.split(weights.div_ceil(256), 256 * parts, &|runs, _| {
            for run in pieces(256 * runs.start..weights.min(256 * runs.end), 2048) {
                // SAFETY: each task has its own weights.
                unsafe {
                    let of =
                        |part: usize| self.partials.part(part * weights + run.start, run.len());
                    let total = of(0);
                    (1..parts).for_each(|part| slices::add(total, of(part)));
                    self.sink.write(run.start, total);
                }
            }
        });
    }
}

/// Whether there is no infinity and no NaN.
#[inline(never)]
pub(super) fn is_finite<T: Real>(values: &[T]) -> bool {
    vectorized!(|_| values.iter().fold(true, |all, &value| all & (value * T::ZERO == T::ZERO)))
}
