//! Group norm with its weight and bias. Each group of channels is one row.

use std::ops::Range;

use ebbtide_core::device::Operand;
use ebbtide_core::internal::Role;

use super::group::{Input, Patch, Rows, Target};
use super::splat;
use super::statistics::{Measure, Statistics};
use crate::number::with_real;
use crate::operands::Operands;
use crate::simd::lanes::{Lane, each};
use crate::simd::{Vector, vectorized};
use crate::work::{Arena, Crew, Needs, Routine, dims};

pub(crate) struct GroupNorm {
    rows: Rows,
    eps: f64,
    groups: usize,
    /// In a group, and the elements of each.
    channels: usize,
    plane: usize,
}

impl GroupNorm {
    /// `None` if a channel would not fill a vector.
    pub(crate) fn new(eps: f64, x: &Operand) -> Option<Self> {
        let [images, groups, channels, plane] = dims(x);
        let rows = Rows::new(x.dtype, [images * groups, channels * plane]);
        (plane >= 16).then_some(Self { rows, eps, groups, channels, plane })
    }

    fn run_as<T: Lane>(&self, operands: &Operands<'_>, threads: (&mut Arena<'_>, &mut Crew<'_>)) {
        let (x, y) = (operands.input(Role::X), operands.output(Role::Y));
        let affine = [Role::Weight, Role::Bias].map(|role| operands.input(role).elements::<T>());
        let measure = Measure { rows: self.rows, centered: true, eps: self.eps };
        let inputs = [Input::Matrix(x), Input::Absent, Input::Absent];
        self.rows.for_groups::<T>((inputs, None), threads, &|group| {
            let (statistics, rows) = (measure.of(group, x), group.rows.clone());
            group.write(y, &|patch, y| self.normalise((patch, &rows), y, &statistics, affine));
        });
    }

    fn normalise<T: Lane>(
        &self,
        (patch, rows): (&Patch<'_, T>, &Range<usize>),
        mut y: Target<'_, T>,
        [means, scales]: &Statistics,
        [weights, biases]: [&[T]; 2],
    ) {
        let (first, offset) = (patch.columns.start / self.plane, patch.columns.start % self.plane);
        let ahead = patch.ahead;
        vectorized!(|simd| for (row, number) in rows.clone().enumerate() {
            let (mut x, mut y) = (patch.row(0, row), y.row(row, patch.len()));
            let (mean, scale) = (splat::<T, _>(simd, means[row]), splat::<T, _>(simd, scales[row]));
            let (mut to, mut len) = (&mut *y.values, self.plane - offset);
            let mut channel = number % self.groups * self.channels + first;
            while !x.is_empty() {
                let (own, made);
                ((own, x), (made, to)) =
                    (x.split_at(len.min(x.len())), to.split_at_mut(len.min(x.len())));
                let weight = scale * T::Vector::splat(simd, weights[channel]);
                let bias = T::Vector::splat(simd, biases[channel]);
                each::<_, T>(
                    simd,
                    own.len(),
                    #[inline(always)]
                    |at| {
                        at.prefetch(own, ahead);
                        at.write(made, (at.read(own) - mean).mul_add(weight, bias));
                    },
                );
                (channel, len) = (channel + 1, self.plane);
            }
            y.put_values(simd);
        })
    }
}

impl Routine for GroupNorm {
    fn needs(&self) -> Needs {
        self.rows.needs()
    }

    fn run(&self, operands: &Operands<'_>, mut shared: Arena<'_>, crew: &mut Crew<'_>) {
        with_real!(self.rows.dtype, T => self.run_as::<T>(operands, (&mut shared, crew)))
    }
}
