//! Layer and RMS norm, and their gradient.

use ebbtide_core::device::Operand;
use ebbtide_core::internal::Role;
use ebbtide_core::kernel::Norm;

use super::group::{Input, Patch, PerRow, ROWS, Rows, Target};
use super::splat;
use super::statistics::{Measure, Statistics};
use crate::number::with_real;
use crate::operands::{Operands, Shared};
use crate::simd::lanes::{Lane, each, sums};
use crate::simd::{slices, vectorized};
use crate::work::{Arena, Crew, GRAIN, Needs, Routine};

pub(crate) struct RowNorm {
    rows: Rows,
    norm: Norm,
    /// For a gradient, the rows in each band. A band has its own sums for the weight and the bias.
    band: Option<usize>,
}

impl RowNorm {
    pub(crate) fn forward(norm: Norm, x: &Operand) -> Self {
        Self { rows: Rows::of(x), norm, band: None }
    }

    pub(crate) fn backward(norm: Norm, x: &Operand) -> Self {
        let rows = Rows::of(x);
        let band = rows.count.div_ceil(64).max(GRAIN / rows.len).max(8);
        Self { rows, norm, band: Some(band.next_multiple_of(rows.together())) }
    }

    fn measure(&self) -> Measure {
        Measure { rows: self.rows, centered: self.norm.centered, eps: self.norm.eps }
    }

    fn run_forward<T: Lane>(
        &self,
        operands: &Operands<'_>,
        threads: (&mut Arena<'_>, &mut Crew<'_>),
    ) {
        let (x, y) = (operands.input(Role::X), operands.output(Role::Y));
        let row = |role| operands.optional(role).map_or(Input::Absent, Input::Row);
        let inputs = [Input::Matrix(x), row(Role::Weight), row(Role::Bias)];
        self.rows.for_groups::<T>((inputs, None), threads, &|group| {
            let statistics = self.measure().of(group, x);
            group.write(y, &|patch, y| normalise(patch, y, &statistics));
        });
    }

    /// The outputs that are sums over the rows.
    fn summed(&self) -> &'static [Role] {
        let roles = &[Role::Dweight, Role::Dbias];
        &roles[usize::from(!self.norm.weight)..1 + usize::from(self.norm.bias)]
    }

    /// The length of all bands' sums.
    fn partials_len(&self, band: usize) -> usize {
        self.rows.count.div_ceil(band) * self.summed().len() * self.rows.len
    }

    fn run_backward<T: Lane>(
        &self,
        band: usize,
        operands: &Operands<'_>,
        (shared, crew): (&mut Arena<'_>, &mut Crew<'_>),
    ) {
        let (len, summed) = (self.rows.len, self.summed());
        let [partials] = shared.take::<T, 1>([self.partials_len(band)]);
        let partials = Shared::new(partials);
        let start = |band: usize, output: usize| (band * summed.len() + output) * len;
        let (x, dx) = (operands.input(Role::X), operands.output(Role::Dx));
        let weight = operands.optional(Role::Weight).map_or(Input::Absent, Input::Row);
        let inputs = [Input::Matrix(x), Input::Matrix(operands.input(Role::Dy)), weight];
        self.rows.for_groups::<T>((inputs, Some(band)), (shared, crew), &|group| {
            let (statistics, mut terms) = (self.measure().of(group, x), [[0.0; ROWS]; 2]);
            group.add(3, &mut terms, &|patch, terms| correlate(patch, &statistics[0], terms));
            let (first, share) = (group.rows.start, (len as f64).recip());
            for (row, &scale) in statistics[1][..group.rows.len()].iter().enumerate() {
                terms[0][row] = if self.norm.centered { terms[0][row] * share } else { 0.0 };
                terms[1][row] = terms[1][row] * scale * scale * share;
            }
            group.write(dx, &|patch, dx| {
                project(patch, dx, &statistics, &terms);
                for (output, &role) in summed.iter().enumerate() {
                    let start = start(first / band, output) + patch.columns.start;
                    // SAFETY: a band's groups take turns, and a group's patches differ in columns.
                    let sums = unsafe { partials.part(start, patch.len()) };
                    if first.is_multiple_of(band) {
                        sums.fill(T::ZERO);
                    }
                    add_columns(patch, sums, (role == Role::Dweight).then_some(&statistics));
                }
            });
        });
        let bands = self.rows.count.div_ceil(band);
        // Pieces are whole cache lines, so that threads write none in common.
        crew.split(len.div_ceil(16), 16 * bands * summed.len(), &|lines, _| {
            let columns = 16 * lines.start..len.min(16 * lines.end);
            for (output, &role) in summed.iter().enumerate() {
                // SAFETY: each task has its own columns, and takes each band's once.
                unsafe {
                    let of =
                        |band| partials.part(start(band, output) + columns.start, columns.len());
                    let total = of(0);
                    (1..bands).for_each(|band| slices::add(total, of(band)));
                    operands.output(role).write(columns.start, total);
                }
            }
        });
    }
}

fn normalise<T: Lane>(patch: &Patch<'_, T>, mut y: Target<'_, T>, [means, scales]: &Statistics) {
    let [_, weight, bias] = patch.inputs;
    vectorized!(|simd| for row in 0..patch.rows.min(ROWS) {
        let (x, mut y) = (patch.row(0, row), y.row(row, patch.len()));
        let (mean, scale) = (splat::<T, _>(simd, means[row]), splat::<T, _>(simd, scales[row]));
        each::<_, T>(
            simd,
            x.len(),
            #[inline(always)]
            |at| {
                at.prefetch(x, patch.ahead);
                let value = (at.read(x) - mean) * scale;
                let value = if weight.is_empty() { value } else { value * at.read(weight) };
                y.put(at, if bias.is_empty() { value } else { value + at.read(bias) });
            },
        );
    })
}

/// Gives each row's sums of `dy * weight`, and of that times `x - mean`.
fn correlate<T: Lane>(patch: &Patch<'_, T>, means: &PerRow, totals: &mut [PerRow]) {
    let weight = patch.inputs[2];
    vectorized!(|simd| for (row, &mean) in means[..patch.rows].iter().enumerate() {
        let (x, dy, mean) = (patch.row(0, row), patch.row(1, row), splat::<T, _>(simd, mean));
        let [drift, slope] = sums::<_, T, 2>(
            simd,
            x.len(),
            #[inline(always)]
            |at| {
                let dy =
                    if weight.is_empty() { at.read(dy) } else { at.read(dy) * at.read(weight) };
                [dy, (at.read(x) - mean) * dy]
            },
        );
        (totals[0][row], totals[1][row]) = (drift.widen(), slope.widen());
    })
}

/// Sets `dx = (dy * weight - drift - (x - mean) * slope) * scale`.
fn project<T: Lane>(
    patch: &Patch<'_, T>,
    mut dx: Target<'_, T>,
    [means, scales]: &Statistics,
    [drifts, slopes]: &[PerRow; 2],
) {
    let weight = patch.inputs[2];
    vectorized!(|simd| for row in 0..patch.rows.min(ROWS) {
        let (x, dy, mut dx) = (patch.row(0, row), patch.row(1, row), dx.row(row, patch.len()));
        let (mean, scale) = (splat::<T, _>(simd, means[row]), splat::<T, _>(simd, scales[row]));
        let (drift, slope) = (splat::<T, _>(simd, drifts[row]), splat::<T, _>(simd, slopes[row]));
        each::<_, T>(
            simd,
            x.len(),
            #[inline(always)]
            |at| {
                at.prefetch(x, patch.ahead);
                at.prefetch(dy, patch.ahead);
                let dy =
                    if weight.is_empty() { at.read(dy) } else { at.read(dy) * at.read(weight) };
                dx.put(at, (dy - drift - (at.read(x) - mean) * slope) * scale);
            },
        );
    })
}

/// Adds each row's `dy` to `sums`, times its normalised `x` if there are statistics.
fn add_columns<T: Lane>(patch: &Patch<'_, T>, sums: &mut [T], statistics: Option<&Statistics>) {
    vectorized!(|simd| each::<_, T>(
        simd,
        patch.len(),
        #[inline(always)]
        |at| {
            let mut total = splat::<T, _>(simd, 0.0);
            for row in 0..patch.rows.min(ROWS) {
                let mut term = at.read(patch.row(1, row));
                if let Some([means, scales]) = statistics {
                    let gap = at.read(patch.row(0, row)) - splat::<T, _>(simd, means[row]);
                    term = term * (gap * splat::<T, _>(simd, scales[row]));
                }
                total = total + term;
            }
            at.write(sums, at.read(sums) + total);
        }
    ))
}

impl Routine for RowNorm {
    fn needs(&self) -> Needs {
        let partials = self.band.map_or(0, |band| self.partials_len(band));
        with_real!(self.rows.dtype, T => self.rows.needs().shared::<T>(&[partials]))
    }

    fn run(&self, operands: &Operands<'_>, mut shared: Arena<'_>, crew: &mut Crew<'_>) {
        with_real!(self.rows.dtype, T => match self.band {
            Some(band) => self.run_backward::<T>(band, operands, (&mut shared, crew)),
            None => self.run_forward::<T>(operands, (&mut shared, crew)),
        })
    }
}
