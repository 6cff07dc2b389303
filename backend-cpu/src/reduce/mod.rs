//! Reductions over the last axes of a strided tensor.
//!
//! Where the reduced elements lie close together, each output folds its own. Otherwise a row of
//! outputs is updated together. With few outputs the reduced axes are cut into parts, whose number
//! depends on the shape alone, and a second pass combines them.

mod order;
mod runs;
mod terms;

use std::ops::Range;

use ebbtide_core::DType;
use ebbtide_core::device::Operand;
use ebbtide_core::internal::Role;
use ebbtide_core::kernel::{Map, MapReduce, Reduction};

use self::order::Order;
use self::runs::{Runs, Totals, beats, find, fold_runs, identity, merge_run, merge_runs};
use self::terms::Terms;
use crate::map::Inlined;
use crate::number::{Number, with_number};
use crate::operands::{Operands, Shared, Sink};
use crate::simd::VECTOR;
use crate::work::{Arena, Crew, GRAIN, Needs, Routine, even, piece, pieces};

/// Elements read at once, and the most outputs updated together.
const RUN: usize = crate::operands::BLOCK;
/// Terms added one after another before their sum joins the total.
const BLOCK: usize = 256;
/// Rows shorter than this are quicker to combine across than to fold one by one.
const SHORT: usize = 24;
/// Rows of one output's terms that are folded in one call.
const ROWS: usize = 64;
/// Shorter runs of a map's output cost more to start than to store.
const MAPPED_RUN: usize = 256;

/// Is given the first term of some runs, the runs, their distance and number, and their length.
type Visit<'a, T> = &'a mut dyn FnMut(usize, &[T], [usize; 2], usize);

pub(crate) struct Reduce {
    op: Reduction,
    dtype: DType,
    order: Order,
    outputs: usize,
    reduced: usize,
    /// Outputs updated together, or `None` if each folds its own elements.
    width: Option<usize>,
    /// Where those outputs' terms follow one another with no gap, how many are merged as one run.
    stack: usize,
    /// Reduced elements in a part.
    part_len: usize,
    /// What makes the elements, if they are not stored.
    map: Option<Box<Map>>,
}

impl Reduce {
    pub(crate) fn new(op: Reduction, axes: usize, x: &Operand) -> Self {
        let is_arg = matches!(op, Reduction::ArgMin | Reduction::ArgMax);
        let order = Order::new(&x.layout, axes, is_arg);
        let (outputs, reduced) = (order.kept.len(), order.reduced.len());
        let ((columns, column_step), (row_len, step)) = (order.kept.inner(), order.reduced.inner());
        let (closer, one_row) = (column_step.abs() < step.abs(), row_len == reduced);
        let turned = one_row
            && (step == 1 && column_step > 1)
            && (2..SHORT).contains(&reduced)
            && columns >= 8;
        let packed = one_row && (column_step, step) == (1, columns as isize) && !is_arg;
        let stack = if packed { (RUN / 4 / columns).min(reduced.isqrt()).max(1) } else { 1 };
        let together = turned
            || stack > 1
            || if row_len < 16 { columns > row_len } else { closer && columns >= 8 };
        // Across the order of memory, whole short rows should fit one read.
        let most = if closer { RUN } else { 256 >> u8::from(reduced > 16) };
        let width = together.then(|| even(columns, most).next_multiple_of(VECTOR).min(columns));
        let units = outputs.div_ceil(width.unwrap_or(1));
        let shortest = (4 * GRAIN / width.unwrap_or(1)).max(64);
        let part_len = reduced.div_ceil(64usize.div_ceil(units)).next_multiple_of(shortest);
        Self { op, dtype: x.dtype, order, outputs, reduced, width, stack, part_len, map: None }
    }

    /// The reduction of a map's output, if it reads that in long runs or is short.
    pub(crate) fn of_map(both: &MapReduce) -> Option<Self> {
        let plain = Self::new(both.op, both.axes, &both.x);
        let ((columns, column_step), (row_len, step)) =
            (plain.order.kept.inner(), plain.order.reduced.inner());
        let (run, step) = match plain.width {
            Some(width) => (width * plain.stack, column_step),
            // How several short rows of one output are grouped depends on how many one read gives.
            None if row_len < plain.reduced && row_len <= RUN && !plain.is_arg() => return None,
            None if row_len == plain.reduced && column_step == row_len as isize => {
                (columns * row_len, step)
            }
            None => (row_len, step),
        };
        let suits = step == 1 && (run >= MAPPED_RUN || both.x.layout.numel() <= MAPPED_RUN);
        suits.then(|| Self { map: Some(Box::new(both.map.clone())), ..plain })
    }

    fn parts(&self) -> usize {
        self.reduced.div_ceil(self.part_len)
    }

    fn is_arg(&self) -> bool {
        matches!(self.op, Reduction::ArgMin | Reduction::ArgMax)
    }

    /// The reduction that combines this one's partial results.
    fn combining(&self) -> Reduction {
        if self.op == Reduction::SumSquares { Reduction::Sum } else { self.op }
    }

    /// The room for partial results, and for a task's buffers.
    fn lens(&self) -> (usize, [usize; 3]) {
        let partials = if self.parts() > 1 { self.parts() * self.outputs } else { 0 };
        let width = self.width.unwrap_or(self.outputs.min(BLOCK));
        let read = self.outputs.saturating_mul(self.reduced).min(RUN);
        (partials, [width, width * self.stack, read])
    }

    /// Reduces the outputs from `first` on, each of which has one short row of terms.
    fn fold_rows<T: Number>(
        &self,
        x: Terms<'_>,
        first: usize,
        totals: &mut Totals<'_, T>,
        buffer: &mut [T],
    ) {
        let ((columns, column_step), (len, step)) =
            (self.order.kept.inner(), self.order.reduced.inner());
        let mut done = 0;
        while done < totals.values.len() {
            let place = (self.order.position(first + done, 0), [column_step, step]);
            let count = (totals.values.len() - done).min(columns - (first + done) % columns);
            let (rows, [distance, count]) = x.view_rows(place, [count, len], &mut *buffer);
            let values = &mut totals.values[done..done + count];
            fold_runs(self.op, x.runs(rows), [distance, len], values);
            if self.is_arg() {
                find(rows, [distance, len], values, &mut totals.positions[done..]);
            }
            done += count;
        }
    }

    /// Folds some terms of one output, giving the value and, for an `Arg`, its position.
    fn fold_own<T: Number>(
        &self,
        x: Terms<'_>,
        output: usize,
        terms: Range<usize>,
        buffer: &mut [T],
    ) -> (T, i32) {
        let (row_len, step) = self.order.reduced.inner();
        let mut total = identity::<T>(self.op).widen();
        let (mut position, mut term) = (terms.start, terms.start);
        while term < terms.end {
            let (start, mut value) = (self.order.position(output, term), [T::ZERO]);
            let rows =
                self.order.rows(term..terms.end).filter(|_| row_len <= RUN && !self.is_arg());
            if let Some((count, row_step)) = rows {
                let (place, shape) = ((start, [row_step, step]), [count.min(ROWS), row_len]);
                let (rows, [distance, count]) = x.view_rows(place, shape, &mut *buffer);
                let totals = &mut [T::ZERO; ROWS][..count];
                fold_runs(self.op, x.runs(rows), [distance, row_len], totals);
                fold_runs(self.combining(), Runs::buffered(totals), [0, totals.len()], &mut value);
                term += totals.len() * row_len;
            } else {
                let len = (row_len - term % row_len).min(terms.end - term).min(RUN);
                let run = x.view_every((start, step), len, buffer);
                fold_runs(self.op, x.runs(run), [0, len], &mut value);
                if self.is_arg() && beats(self.op == Reduction::ArgMax, value[0].widen(), total) {
                    let mut found = [0];
                    find(run, [0, len], &value, &mut found);
                    position = term + found[0] as usize;
                }
                term += len;
            }
            let [value] = value;
            total = match self.op {
                Reduction::Sum | Reduction::SumSquares => total.plus(value.widen()),
                Reduction::Prod => total.times(value.widen()),
                Reduction::Min | Reduction::ArgMin => total.smaller(value.widen()),
                Reduction::Max | Reduction::ArgMax => total.larger(value.widen()),
            };
        }
        (T::narrow(total), position as i32)
    }

    /// Reduces some terms of the outputs from `first` on, which lie in one row of the kept axes.
    fn fold_together<T: Number>(
        &self,
        x: Terms<'_>,
        (first, terms): (usize, Range<usize>),
        totals: &mut Totals<'_, T>,
        [block, buffer]: [&mut [T]; 2],
    ) {
        let len = totals.values.len();
        totals.values.fill(identity(self.op));
        if self.is_arg() {
            totals.positions.fill(terms.start as i32);
            let outputs = first..first + len;
            return self.each_block(
                x,
                (outputs, terms),
                buffer,
                &mut |term, runs, [step, count], _| {
                    for index in 0..count {
                        totals.challenge(self.op, &runs[index * step..], |_| (term + index) as i32);
                    }
                },
            );
        }
        let block = &mut block[..len * self.stack];
        for terms in pieces(terms, BLOCK * self.stack) {
            block.fill(identity(self.op));
            self.each_block(
                x,
                (first..first + len, terms),
                buffer,
                &mut |_, runs, spacing, len| {
                    merge_runs(self.op, &mut block[..len], x.runs(runs), spacing);
                },
            );
            merge_runs(self.combining(), totals.values, Runs::buffered(block), [len, self.stack]);
        }
    }

    /// Visits some terms of those outputs in order. A run holds a stack of terms for each of them.
    fn each_block<T: Number>(
        &self,
        x: Terms<'_>,
        (outputs, terms): (Range<usize>, Range<usize>),
        buffer: &mut [T],
        visit: Visit<'_, T>,
    ) {
        let ((_, column_step), (row_len, step)) =
            (self.order.kept.inner(), self.order.reduced.inner());
        let mut term = terms.start;
        while term < terms.end {
            let left = (row_len - term % row_len).min(terms.end - term);
            let stack = self.stack.min(left);
            let (start, len) = (self.order.position(outputs.start, term), stack * outputs.len());
            let place = (start, [step * stack as isize, column_step]);
            let (runs, spacing @ [_, count]) =
                x.view_rows(place, [left / stack, len], &mut *buffer);
            visit(term, runs, spacing, len);
            term += count * stack;
        }
    }

    fn run_as<T: Number>(
        &self,
        (x, y): (Terms<'_>, Sink<'_>),
        mut shared: Arena<'_>,
        crew: &mut Crew<'_>,
    ) {
        // SAFETY: for both uses below, each output is given to one call.
        let store = |first: usize, totals: &Totals<'_, T>| unsafe {
            if self.is_arg() {
                self.order.store(y, first, totals.positions)
            } else {
                self.order.store(y, first, totals.values)
            }
        };
        let ((partials, lens), parts) = (self.lens(), self.parts());
        let ([values], [positions]) = (shared.take([partials]), shared.take([partials]));
        let (all_values, all_positions) = (Shared::new(values), Shared::new(positions));
        // A unit is the outputs that a task takes at once.
        let (row_len, width) = match self.width {
            Some(width) => (self.order.kept.inner().0, width),
            // Memory idles between two units, so there are no more than many threads need.
            None => {
                (self.outputs, (GRAIN / self.reduced).max(self.outputs / 128).clamp(1, lens[0]))
            }
        };
        let per_row = row_len.div_ceil(width);
        let units = self.outputs / row_len * per_row;
        crew.split(units * parts, width * self.part_len.min(self.reduced), &|tasks, mut arena| {
            let ([values, block, buffer], [positions]) = (arena.take(lens), arena.take([lens[0]]));
            for task in tasks {
                let (unit, part) = (task / parts, task % parts);
                let columns = piece(unit % per_row, width, row_len);
                let (first, len) = (unit / per_row * row_len + columns.start, columns.len());
                let terms = piece(part, self.part_len, self.reduced);
                let mut totals =
                    Totals { values: &mut values[..len], positions: &mut positions[..len] };
                if self.width.is_some() {
                    self.fold_together(x, (first, terms), &mut totals, [block, buffer]);
                } else if self.reduced <= RUN && self.order.reduced.shape.len() == 1 {
                    self.fold_rows(x, first, &mut totals, buffer);
                } else {
                    for i in 0..len {
                        (totals.values[i], totals.positions[i]) =
                            self.fold_own(x, first + i, terms.clone(), buffer);
                    }
                }
                if parts == 1 {
                    store(first, &totals);
                    continue;
                }
                let at = part * self.outputs + first;
                // SAFETY: each task has its own part of its own outputs.
                unsafe {
                    all_values.part(at, len).copy_from_slice(totals.values);
                    all_positions.part(at, len).copy_from_slice(totals.positions);
                }
            }
        });
        // Pieces are whole cache lines, so that threads write none in common.
        let lines = if parts > 1 { self.outputs.div_ceil(16) } else { 0 };
        crew.split(lines, 16 * parts, &|lines, _| {
            let (first, end) = (16 * lines.start, self.outputs.min(16 * lines.end));
            // SAFETY: each task has its own outputs, and takes each part of them once.
            let of = |part: usize| unsafe {
                let (at, len) = (part * self.outputs + first, end - first);
                Totals { values: all_values.part(at, len), positions: all_positions.part(at, len) }
            };
            let mut totals = of(0);
            for later in (1..parts).map(of) {
                match self.is_arg() {
                    true => totals.challenge(self.op, later.values, |i| later.positions[i]),
                    false => merge_run(self.combining(), totals.values, later.values),
                }
            }
            store(first, &totals);
        });
    }
}

impl Routine for Reduce {
    fn needs(&self) -> Needs {
        let (partials, lens) = self.lens();
        let cost = 1 + self.map.as_ref().map_or(0, |map| map.program().nodes().len() / 2);
        let needs =
            Needs::for_steps(self.outputs.saturating_mul(self.reduced).saturating_mul(cost) / 2);
        let needs =
            with_number!(self.dtype, T => needs.shared::<T>(&[partials]).per_seat::<T>(&lens));
        needs.shared::<i32>(&[partials]).per_seat::<i32>(&lens[..1])
    }

    fn run(&self, operands: &Operands<'_>, shared: Arena<'_>, crew: &mut Crew<'_>) {
        let y = operands.sink(operands.inputs().len());
        let run =
            |x: Terms<'_>| with_number!(self.dtype, T => self.run_as::<T>((x, y), shared, crew));
        match &self.map {
            Some(map) => Inlined::with((map, operands), (None, operands.inputs()), |map| {
                run(Terms::Mapped(map))
            }),
            None => run(Terms::Stored(operands.whole_input(Role::X))),
        }
    }
}
