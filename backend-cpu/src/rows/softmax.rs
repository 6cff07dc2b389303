//! Softmax, its gradient, and cross-entropy.

use ebbtide_core::device::Operand;
use ebbtide_core::internal::Role;

use super::group::{Group, Input, Patch, PerRow, ROWS, Rows, Target, Turned};
use super::splat;
use crate::number::with_real;
use crate::operands::{Operands, Sink};
use crate::simd::lanes::{At, Lane, each, exp_sums, fold, sums};
use crate::simd::{Isa, VECTOR, Vector, prefetch, vectorized};
use crate::strided::copy;
use crate::work::{Arena, Crew, Needs, Routine};

/// Each row's largest element. With a NaN it may be any, since the row's results are then NaN.
fn find_peaks<T: Lane>(group: &mut Group<'_, '_, T>, peaks: &mut PerRow) {
    group.fold(1, std::slice::from_mut(peaks), f64::max, &|patch, peaks| {
        vectorized!(|simd| for (row, own) in peaks[0][..patch.rows].iter_mut().enumerate() {
            *own = peak(simd, patch.row(0, row)).widen();
        })
    });
}

#[inline(always)]
fn peak<S: Isa, T: Lane>(simd: S, x: &[T]) -> T {
    let [lanes] = fold::<_, T, 1>(
        simd,
        (x.len(), T::LOWEST),
        #[inline(always)]
        |a, b| a.if_less(b, b, a),
        #[inline(always)]
        |at| [at.read(x)],
    );
    T::largest(simd, lanes)
}

/// For each row, the sum of `exp(x - peak)` less 1. The peak's own term is that 1, beside which the
/// sum of small ones would be lost.
fn find_excess<T: Lane>(group: &mut Group<'_, '_, T>, peaks: &PerRow) -> PerRow {
    let mut totals = [[0.0; ROWS]; 2];
    group.add(1, &mut totals, &|patch, totals| {
        vectorized!(|simd| for (row, &peak) in peaks[..patch.rows].iter().enumerate() {
            let (x, peak) = (patch.row(0, row), splat::<T, _>(simd, peak));
            let (zero, one) = (splat::<T, _>(simd, 0.0), splat::<T, _>(simd, 1.0));
            let [small, ones] = exp_sums::<_, T, 2>(
                simd,
                x.len(),
                #[inline(always)]
                |at| at.read(x) - peak,
                #[inline(always)]
                |at, term| {
                    at.prefetch(x, patch.ahead);
                    [term.if_less(one, term, zero), term.if_less(one, zero, term)]
                },
            );
            (totals[0][row], totals[1][row]) = (small.widen(), ones.widen());
        })
    });
    let [mut small, ones] = totals;
    small.iter_mut().zip(ones).take(group.rows.len()).for_each(|(sum, ones)| *sum += ones - 1.0);
    small
}

/// For each row, the log of the sum of `exp(x - peak)`.
fn find_logs<T: Lane>(group: &mut Group<'_, '_, T>, peaks: &PerRow) -> PerRow {
    let mut totals = find_excess(group, peaks);
    let logs = &mut totals[..group.rows.len()];
    vectorized!(|simd| for total in logs {
        *total = T::narrow(*total).log1p(simd).widen();
    });
    totals
}

/// Hands `put` each vector of `exp(x - peak)`, and gives their sum. Meanwhile it loads what lies `ahead`.
#[inline(always)]
fn sum_terms<S: Isa, T: Lane>(
    simd: S,
    (x, ahead): (&[T], usize),
    peak: T::Vector<S>,
    mut put: impl FnMut(At<S>, T::Vector<S>),
) -> T {
    let [total] = exp_sums::<_, T, 1>(
        simd,
        x.len(),
        #[inline(always)]
        |at| at.read(x) - peak,
        #[inline(always)]
        |at, term| {
            at.prefetch(x, ahead);
            put(at, term);
            [term]
        },
    );
    total
}

/// Sets `y = exp(x - peak)`, and then divides each row by its `1 + excess`, or else by its sum.
fn exponentiate<T: Lane>(
    patch: &Patch<'_, T>,
    mut y: Target<'_, T>,
    peaks: &PerRow,
    excess: Option<f64>,
) {
    vectorized!(|simd| {
        let (len, mut scales) = (patch.len(), [T::ONE; ROWS]);
        let scales = &mut scales[..patch.rows];
        for (row, (total, y)) in scales.iter_mut().zip(y.values.chunks_mut(len)).enumerate() {
            let (x, peak) = (patch.row(0, row), splat::<T, _>(simd, peaks[row]));
            let y = &mut y[..len];
            *total = sum_terms(
                simd,
                (x, patch.ahead),
                peak,
                #[inline(always)]
                |at, term| at.write(y, term),
            );
        }
        match excess {
            Some(excess) => scales[0] = T::narrow((1.0 + excess).recip()),
            None => scales.iter_mut().for_each(|total| *total = T::ONE / *total),
        }
        for (row, &scale) in scales.iter().enumerate() {
            let (scale, mut y) = (Vector::splat(simd, scale), y.row(row, len));
            each::<_, T>(
                simd,
                len,
                #[inline(always)]
                |at| y.put(at, at.read(y.values) * scale),
            );
        }
    })
}

/// The softmax of whole rows, with the bits that [`exponentiate`] gives. A row's terms are scaled and
/// written as the next row's take their place, so memory is busy during the arithmetic.
fn softmax_overlapped<T: Lane>(patch: &Patch<'_, T>, y: Target<'_, T>) {
    let (len, lines) = (patch.len(), y.lines.expect("the output is aligned, and so are its rows"));
    let terms = &mut y.values[..len];
    vectorized!(|simd| {
        let mut earlier: Option<(&mut [T], T::Vector<_>)> = None;
        for (row, lines) in lines.chunks_mut(len).enumerate() {
            let x = patch.row(0, row);
            let total = sum_terms(
                simd,
                (x, len),
                Vector::splat(simd, peak(simd, x)),
                #[inline(always)]
                |at, term| {
                    if let Some((lines, scale)) = &mut earlier {
                        // SAFETY: they are whole lines, and a streamed task ends with a fence.
                        unsafe { at.stream(lines, at.read(terms) * *scale) };
                    }
                    at.write(terms, term);
                },
            );
            earlier = Some((lines, Vector::splat(simd, T::ONE / total)));
        }
        let Some((lines, scale)) = earlier else { return };
        each::<_, T>(
            simd,
            len,
            #[inline(always)]
            // SAFETY: as above.
            |at| unsafe { at.stream(lines, at.read(terms) * scale) },
        );
    })
}

/// The softmax of short rows or its log, a column at a time.
fn softmax_across<T: Lane, const LOG: bool>(patch: &Patch<'_, T>, mut y: Target<'_, T>) {
    let (shape @ [rows, len], mut room) = ([patch.rows, patch.len()], Turned::new());
    let columns = patch.turn(&mut room);
    let (all, next) = (&mut *columns, patch.inputs[0].as_ptr().wrapping_add(patch.ahead));
    vectorized!(|simd| softmax_of_columns::<_, T, LOG>(simd, all, rows, next));
    copy((columns.as_flattened(), [1, ROWS]), (y.values, [len, 1]), shape);
    vectorized!(|simd| y.row(0, rows * len).put_values(simd));
}

/// Replaces each of so many rows by its softmax or the log of that, and starts to load as much from `next` on.
#[inline(always)]
fn softmax_of_columns<S: Isa, T: Lane, const LOG: bool>(
    simd: S,
    columns: &mut [[T; ROWS]],
    rows: usize,
    mut next: *const T,
) {
    // Several vectors at once hide each other's latency.
    const WAYS: usize = 4;
    let (lanes, zero, one) =
        (T::Vector::<S>::LANES, splat::<T, S>(simd, 0.0), splat::<T, S>(simd, 1.0));
    for first in (0..rows.min(ROWS).div_ceil(WAYS * lanes)).map(|index| index * WAYS * lanes) {
        let mut peaks = [T::Vector::splat(simd, T::LOWEST); WAYS];
        // For a log the terms of 1 are summed apart, as in `find_excess`.
        let [mut totals, mut ones] = [[zero; WAYS]; 2];
        for column in &*columns {
            for (way, peak) in peaks.iter_mut().enumerate() {
                let x = Vector::read(simd, column, first + way * lanes);
                *peak = peak.if_less(x, x, *peak);
            }
        }
        for column in &mut *columns {
            let mut terms = peaks;
            for (way, term) in terms.iter_mut().enumerate() {
                *term = T::Vector::read(simd, column, first + way * lanes) - *term;
            }
            for (way, term) in T::exps(simd, terms).into_iter().enumerate() {
                prefetch(next);
                next = next.wrapping_add(lanes);
                if LOG {
                    totals[way] = totals[way] + term.if_less(one, term, zero);
                    ones[way] = ones[way] + term.if_less(one, zero, term);
                } else {
                    term.write(column, first + way * lanes);
                    totals[way] = totals[way] + term;
                }
            }
        }
        for (total, ones) in totals.iter_mut().zip(ones) {
            *total = if LOG { log1p::<S, T>(simd, *total + (ones - one)) } else { one / *total };
        }
        for column in &mut *columns {
            for (way, &total) in totals.iter().enumerate() {
                let at = first + way * lanes;
                let value = T::Vector::read(simd, column, at);
                (if LOG { value - peaks[way] - total } else { value * total }).write(column, at);
            }
        }
    }
}

#[inline(always)]
fn log1p<S: Isa, T: Lane>(simd: S, values: T::Vector<S>) -> T::Vector<S> {
    let mut lanes = [T::ZERO; VECTOR];
    values.write(&mut lanes, 0);
    for lane in &mut lanes[..T::Vector::<S>::LANES] {
        *lane = lane.log1p(simd);
    }
    Vector::read(simd, &lanes, 0)
}

pub(crate) struct Softmax {
    rows: Rows,
    log: bool,
    gradient: bool,
    is_overlapped: bool,
}

impl Softmax {
    pub(crate) fn new(log: bool, y: &Operand, gradient: bool) -> Self {
        let (rows, is_aligned) = (Rows::of(y), y.layout.offset() == 0);
        let overlapped = rows.overlapped().filter(|_| !log && !gradient && is_aligned);
        Self {
            rows: overlapped.unwrap_or(rows),
            log,
            gradient,
            is_overlapped: overlapped.is_some(),
        }
    }

    fn forward<T: Lane>(&self, group: &mut Group<'_, '_, T>, y: Sink<'_>) {
        if self.rows.are_turned() {
            return group.write(
                y,
                if self.log { &softmax_across::<T, true> } else { &softmax_across::<T, false> },
            );
        }
        if self.is_overlapped {
            return group.write(y, &softmax_overlapped);
        }
        let mut peaks = [0.0; ROWS];
        find_peaks(group, &mut peaks);
        let peaks = &peaks;
        if !self.log {
            let excess = (!group.is_whole()).then(|| find_excess(group, peaks)[0]);
            return group.write(y, &|patch, y| exponentiate(patch, y, peaks, excess));
        }
        let logs = &find_logs(group, peaks);
        group.write(y, &|patch, mut y| {
            vectorized!(|simd| for row in 0..patch.rows.min(ROWS) {
                let mut y = y.row(row, patch.len());
                let (x, peak) = (patch.row(0, row), splat::<T, _>(simd, peaks[row]));
                let log = splat::<T, _>(simd, logs[row]);
                each::<_, T>(
                    simd,
                    x.len(),
                    #[inline(always)]
                    |at| y.put(at, at.read(x) - peak - log),
                );
            })
        });
    }

    fn backward<T: Lane>(&self, group: &mut Group<'_, '_, T>, dx: Sink<'_>) {
        let (log, mut totals) = (self.log, [[0.0; ROWS]]);
        group.add(2, &mut totals, &|patch, totals| {
            vectorized!(|simd| for (row, total) in totals[0][..patch.rows].iter_mut().enumerate() {
                let (y, dy) = (patch.row(0, row), patch.row(1, row));
                let [sum] = sums::<_, T, 1>(
                    simd,
                    y.len(),
                    #[inline(always)]
                    |at| [if log { at.read(dy) } else { at.read(y) * at.read(dy) }],
                );
                *total = sum.widen();
            })
        });
        let [totals] = &totals;
        group.write(dx, &|patch, mut dx| {
            vectorized!(|simd| for (row, &total) in totals[..patch.rows].iter().enumerate() {
                let mut dx = dx.row(row, patch.len());
                let (y, dy) = (patch.row(0, row), patch.row(1, row));
                let total = splat::<T, _>(simd, total);
                each::<_, T>(
                    simd,
                    y.len(),
                    #[inline(always)]
                    |at| {
                        at.prefetch(y, patch.ahead);
                        at.prefetch(dy, patch.ahead);
                        let (y, dy) = (at.read(y), at.read(dy));
                        dx.put(
                            at,
                            if log { dy - T::exps(simd, [y])[0] * total } else { y * (dy - total) },
                        );
                    },
                );
            })
        });
    }
}

impl Routine for Softmax {
    fn needs(&self) -> Needs {
        self.rows.needs()
    }

    fn run(&self, operands: &Operands<'_>, mut shared: Arena<'_>, crew: &mut Crew<'_>) {
        let matrix = |role| Input::Matrix(operands.input(role));
        let (inputs, output) = match self.gradient {
            true => ([matrix(Role::Y), matrix(Role::Dy), Input::Absent], Role::Dx),
            false => ([matrix(Role::X), Input::Absent, Input::Absent], Role::Y),
        };
        let output = operands.output(output);
        with_real!(self.rows.dtype, T => {
            self.rows.for_groups::<T>((inputs, None), (&mut shared, crew), &|group| {
                if self.gradient { self.backward(group, output) } else { self.forward(group, output) }
            });
        })
    }
}

pub(crate) struct CrossEntropy {
    rows: Rows,
    smoothing: f64,
}

impl CrossEntropy {
    pub(crate) fn new(smoothing: f64, logits: &Operand) -> Self {
        Self { rows: Rows::of(logits), smoothing }
    }

    fn run_group<T: Lane>(&self, group: &mut Group<'_, '_, T>, operands: &Operands<'_>) {
        let (len, mut peaks, mut spreads) = (self.rows.len, [0.0; ROWS], [[0.0; ROWS]]);
        find_peaks(group, &mut peaks);
        let (peaks, logs) = (&peaks, find_logs(group, &peaks));
        if self.smoothing != 0.0 {
            group.add(1, &mut spreads, &|patch, spreads| {
                vectorized!(|simd| for (row, &peak) in peaks[..patch.rows].iter().enumerate() {
                    let (x, peak) = (patch.row(0, row), splat::<T, _>(simd, peak));
                    let [sum] = sums::<_, T, 1>(
                        simd,
                        x.len(),
                        #[inline(always)]
                        |at| [at.read(x) - peak],
                    );
                    spreads[0][row] = sum.widen();
                })
            });
        }
        let (logits, rows) = (operands.input(Role::X), group.rows.clone());
        let targets = &operands.input(Role::Target).elements::<i32>()[rows.clone()];
        let (mut losses, mut lses) = ([T::ZERO; ROWS], [T::ZERO; ROWS]);
        for (row, &target) in targets.iter().enumerate() {
            lses[row] = T::narrow(peaks[row] + logs[row]);
            if let Some(class) = usize::try_from(target).ok().filter(|&class| class < len) {
                let logit = logits.view((rows.start + row) * len + class, 1, &mut [T::ZERO])[0];
                let hit = (1.0 - self.smoothing) * (logit.widen() - peaks[row]);
                let spread = self.smoothing * spreads[0][row] / len as f64;
                losses[row] = T::narrow(logs[row] - hit - spread);
            }
        }
        // SAFETY: each row belongs to one group.
        unsafe {
            operands.output(Role::Y).write(rows.start, &losses[..rows.len()]);
            operands.output(Role::Lse).write(rows.start, &lses[..rows.len()]);
        }
    }
}

impl Routine for CrossEntropy {
    fn needs(&self) -> Needs {
        self.rows.needs()
    }

    fn run(&self, operands: &Operands<'_>, mut shared: Arena<'_>, crew: &mut Crew<'_>) {
        let inputs = [Input::Matrix(operands.input(Role::X)), Input::Absent, Input::Absent];
        with_real!(self.rows.dtype, T => {
            self.rows.for_groups::<T>((inputs, None), (&mut shared, crew), &|group| {
                self.run_group(group, operands);
            });
        })
    }
}
