//! The mean and the spread of rows, by which a norm standardises them.

use ebbtide_core::DType;

use super::group::{Group, Patch, PerRow, ROWS, Rows, Turned};
use super::splat;
use crate::convert;
use crate::operands::Source;
use crate::simd::lanes::{Lane, sums};
use crate::simd::{slices, vectorized};

/// What is subtracted from each row, and what it is then multiplied by.
pub(super) type Statistics = [PerRow; 2];

/// How rows are measured.
pub(super) struct Measure {
    pub(super) rows: Rows,
    pub(super) centered: bool,
    pub(super) eps: f64,
}

impl Measure {
    /// Of a group whose first input is `x`.
    pub(super) fn of<T: Lane>(&self, group: &mut Group<'_, '_, T>, x: Source<'_>) -> Statistics {
        let (len, count, eps) = (self.rows.len as f64, group.rows.len(), self.eps);
        let mut statistics = [[0.0; ROWS]; 2];
        if self.rows.are_turned() {
            let centered = self.centered;
            group.add(1, &mut statistics, &|patch, totals| spread_across(patch, centered, totals));
        } else {
            self.spread_along(group, x, &mut statistics);
        }
        let [means, scales] = &mut statistics;
        let scales = &mut scales[..count];
        let squares = &mut *scales;
        let overflowed = vectorized!(|_| squares.iter_mut().fold(false, |any, value| {
            *value = (*value / len + eps).sqrt().recip();
            any | (*value == 0.0)
        }));
        if overflowed {
            self.rescue(group, means, scales);
        }
        statistics
    }

    /// Gives each row's mean if it is centered, and the sum of its squared distances from that.
    fn spread_along<T: Lane>(
        &self,
        group: &mut Group<'_, '_, T>,
        x: Source<'_>,
        statistics: &mut Statistics,
    ) {
        if self.centered {
            let (start, len) = (group.rows.start * self.rows.len, self.rows.len as f64);
            let first = (!group.is_whole()).then(|| x.view(start, 1, &mut [T::ZERO])[0]);
            group.add(1, statistics, &|patch, totals| sum_from_pivot(patch, first, totals));
            let [pivots, excess] = statistics.each_mut().map(|all| &mut all[..group.rows.len()]);
            vectorized!(|_| for (pivot, excess) in pivots.iter_mut().zip(excess) {
                *pivot = T::narrow(*pivot + *excess / len).widen();
            });
        }
        let (means, squares) = statistics.split_at_mut(1);
        group.add(1, squares, &|patch, squares| sum_squares(patch, &means[0], &mut squares[0]));
    }

    /// Finds the scales of rows whose squares have overflowed, from values that are shrunk first.
    #[cold]
    fn rescue<T: Lane>(&self, group: &mut Group<'_, '_, T>, means: &PerRow, scales: &mut [f64]) {
        let shrink = if T::DTYPE == DType::F64 { 0.5f64.powi(540) } else { 1.0 };
        let mut squares = [[0.0; ROWS]];
        group.add(1, &mut squares, &|patch, squares| {
            for (row, total) in squares[0][..patch.rows].iter_mut().enumerate() {
                let gaps = patch.row(0, row).iter().map(|x| (x.widen() - means[row]) * shrink);
                *total = gaps.map(|gap| gap * gap).sum();
            }
        });
        for (scale, total) in scales.iter_mut().zip(squares[0]).filter(|pair| *pair.0 == 0.0) {
            *scale = shrink / (total / self.rows.len as f64).sqrt();
        }
    }
}

/// Gives each row's pivot, in its first patch, and the sum of its elements' distances from that.
/// The pivot is the row's `first` element, which keeps the digits that a large mean would take.
fn sum_from_pivot<T: Lane>(patch: &Patch<'_, T>, first: Option<T>, totals: &mut [PerRow]) {
    let [pivots, excess] = totals else { unreachable!("there are two results") };
    vectorized!(|simd| for row in 0..patch.rows.min(ROWS) {
        let x = patch.row(0, row);
        let pivot = Some(first.unwrap_or(x[0]).widen()).filter(|x| x.is_finite()).unwrap_or(0.0);
        let shift = splat::<T, _>(simd, pivot);
        let [sum] = sums::<_, T, 1>(
            simd,
            x.len(),
            #[inline(always)]
            |at| [at.read(x) - shift],
        );
        pivots[row] = if patch.columns.start == 0 { pivot } else { 0.0 };
        excess[row] = sum.widen();
    })
}

fn sum_squares<T: Lane>(patch: &Patch<'_, T>, means: &PerRow, totals: &mut PerRow) {
    vectorized!(|simd| for (row, total) in totals[..patch.rows].iter_mut().enumerate() {
        let (x, mean) = (patch.row(0, row), splat::<T, _>(simd, means[row]));
        let [sum] = sums::<_, T, 1>(
            simd,
            x.len(),
            #[inline(always)]
            |at| {
                let gap = at.read(x) - mean;
                [gap * gap]
            },
        );
        *total = sum.widen();
    })
}

/// As [`Measure::spread_along`] for short rows.
fn spread_across<T: Lane>(patch: &Patch<'_, T>, centered: bool, totals: &mut [PerRow]) {
    let (len, mut room) = (patch.len(), Turned::new());
    let columns = &*patch.turn(&mut room);
    vectorized!(|_| {
        let [mut means, mut excess, mut squares] = [[T::ZERO; ROWS]; 3];
        if centered {
            slices::update(
                &mut means,
                &columns[0],
                |zero, x| if x * zero == zero { x } else { zero },
            );
            for column in columns {
                (0..ROWS).for_each(|row| excess[row] += column[row] - means[row]);
            }
            slices::update(&mut means, &excess, |a, b| {
                T::narrow(a.widen() + b.widen() / len as f64)
            });
        }
        for column in columns {
            for row in 0..ROWS {
                squares[row] += (column[row] - means[row]) * (column[row] - means[row]);
            }
        }
        convert::each(&mut totals[0], &means, T::widen);
        convert::each(&mut totals[1], &squares, T::widen);
    })
}
