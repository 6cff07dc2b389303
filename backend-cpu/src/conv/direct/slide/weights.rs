//! Where a task's weights lie, and how the tiles see them: in place, widened or paired.

use std::ops::Range;

use super::Slide;
use crate::conv::{Geometry, Pass, pairing, view};
use crate::number::Real;
use crate::operands::Source;

impl<T: Real> Slide<T> {
    /// The order of the weight's axes, for a pair that is result channels and then summed ones.
    fn as_stored<E>(&self, [results, summed]: [E; 2]) -> [E; 2] {
        if self.pass == Pass::InputGrad { [summed, results] } else { [results, summed] }
    }

    /// The most outputs and inputs of a group that are at hand at once.
    pub(super) fn weights_shape(&self) -> [usize; 2] {
        self.as_stored([self.height(), self.slab])
    }

    /// From one output's weights to the next, as the tiles see them.
    pub(super) fn weights_pitch(&self) -> usize {
        let is_native = self.geometry.dtype == T::DTYPE;
        self.geometry.sliding.taps()
            * if is_native { self.geometry.inputs } else { self.weights_shape()[1] }
    }

    /// The strides of result channels and of summed ones in the weights.
    pub(super) fn weights_strides(&self) -> [usize; 2] {
        self.as_stored([self.weights_pitch(), self.geometry.sliding.taps()])
    }

    /// The first weight of some channels, with the rows and columns that they take.
    pub(super) fn weights_of(
        &self,
        groups: &Range<usize>,
        channels: [Range<usize>; 2],
    ) -> (usize, [usize; 2]) {
        let (Geometry { sliding, inputs, outputs, .. }, [rows, cols]) =
            (self.geometry, self.as_stored(channels));
        let start = ((groups.start * outputs + rows.start) * inputs + cols.start) * sliding.taps();
        (start, [groups.len() * rows.len(), cols.len() * sliding.taps()])
    }

    /// Such weights as the tiles take them, with the stride of their rows. They are of a slab of `len`.
    pub(super) fn view_weights<'a>(
        &self,
        from: Source<'a>,
        (shape, len): ([usize; 2], usize),
        buffer: &'a mut [T],
    ) -> (&'a [T], usize) {
        let (taps, pitch) = (self.geometry.sliding.taps(), self.weights_pitch());
        let stride = self.geometry.inputs * taps;
        if self.pairs.is_none() {
            return view((from, stride), shape, (buffer, pitch));
        }
        let row = |index: usize| &from.elements::<u16>()[index * stride..][..shape[1]];
        for (index, to) in buffer.chunks_mut(pitch).take(shape[0]).enumerate() {
            if self.pass != Pass::InputGrad {
                pairing::join(row(index), &row(index)[taps..], to);
            } else if (index % len).is_multiple_of(2) {
                pairing::join(
                    row(index),
                    if index % len + 1 < len { row(index + 1) } else { &[] },
                    to,
                );
            }
        }
        (buffer, pitch)
    }
}
