//! Running sums and products. `f32` runs in `f64`, so that a long scan does not stall.
//!
//! Where a few long sums would leave threads idle, they are cut into parts, whose number depends on
//! the shape alone. A first pass adds up each part, and the second starts each from those before it.
//! Products are not cut: a part's may overflow where the running one does not.

use std::ops::Range;

use ebbtide_core::DType;
use ebbtide_core::device::Operand;
use ebbtide_core::internal::Role;
use ebbtide_core::kernel::ScanOp;

use crate::number::{Number, with_number};
use crate::operands::{Operands, Shared, Sink, Source};
use crate::simd::slices::update;
use crate::simd::vectorized;
use crate::strided::copy;
use crate::work::{Arena, Crew, GRAIN, Needs, Routine, dims, piece, pieces};

/// Elements read at once, and the most columns that are scanned together.
const RUN: usize = 1024;
/// Short lanes are scanned side by side in multiples of this.
const ACROSS: usize = 32;
/// With this many strips, a second pass costs more than it gains.
const ENOUGH: usize = 8;
/// The most parts of all strips together.
const PARTS: usize = 256;

pub(crate) struct Scan {
    op: ScanOp,
    dtype: DType,
    shape: [usize; 3],
    /// Rows in a part.
    part_len: usize,
}

/// Some rows of a strip, which is up to [`RUN`] columns at one outer position.
struct Part {
    outer: usize,
    rows: Range<usize>,
    columns: Range<usize>,
}

impl Scan {
    pub(crate) fn new(op: ScanOp, x: &Operand) -> Self {
        let shape @ [outer, len, inner] = dims(x);
        let strips = outer * inner.div_ceil(RUN);
        let part_len = match op == ScanOp::Sum && strips < ENOUGH {
            true => len.div_ceil(PARTS / strips).max(4 * GRAIN / inner.min(RUN)),
            false => len,
        };
        Self { op, dtype: x.dtype, shape, part_len }
    }

    fn parts(&self) -> usize {
        self.shape[1].div_ceil(self.part_len)
    }

    /// The room for what comes before each part.
    fn carries_len(&self) -> usize {
        let [outer, _, inner] = self.shape;
        if self.parts() > 1 { outer * self.parts() * inner } else { 0 }
    }

    /// A task's part, and where its carries lie.
    fn part(&self, task: usize) -> (Part, usize) {
        let ([_, len, inner], parts) = (self.shape, self.parts());
        let (index, columns) =
            (task / inner.div_ceil(RUN), piece(task % inner.div_ceil(RUN), RUN, inner));
        let (rows, carries) =
            (piece(index % parts, self.part_len, len), index * inner + columns.start);
        (Part { outer: index / parts, rows, columns }, carries)
    }

    /// The position and length of each run of a part. Short rows are taken several at a time.
    fn runs(&self, part: &Part) -> impl Iterator<Item = (usize, usize)> {
        let [_, len, inner] = self.shape;
        let (first, width) = (part.outer * len * inner + part.columns.start, part.columns.len());
        let runs = pieces(part.rows.clone(), (RUN / inner).max(1));
        runs.map(move |rows| (first + rows.start * inner, rows.len() * width))
    }

    fn identity<T: Number>(&self) -> T {
        if self.op == ScanOp::Sum { T::ZERO } else { T::ONE }
    }

    /// Scans rows that are as long as `totals`.
    fn advance<T: Number>(&self, totals: &mut [T::Wide], from: &[T], to: &mut [T]) {
        match self.op {
            ScanOp::Sum => advance(totals, from, to, Number::plus),
            ScanOp::Prod => advance(totals, from, to, Number::times),
        }
    }

    /// Scans outer positions that are so small that a run holds several.
    fn run_stacked<T: Number>(&self, (x, y): (Source<'_>, Sink<'_>), crew: &mut Crew<'_>) {
        let [outer, len, inner] = self.shape;
        let size = len * inner;
        // Alone, each element of a lane would be widened and narrowed by itself.
        if inner == 1 && ACROSS * len <= RUN && size_of::<T>() < size_of::<T::Wide>() {
            return self.run_across::<T>((x, y), crew);
        }
        crew.split(outer, size, &|outers, _| {
            let ([mut read, mut made], mut totals) = ([[T::ZERO; RUN]; 2], [T::ZERO.widen(); RUN]);
            for outers in pieces(outers, RUN / size) {
                let (start, count) = (outers.start * size, outers.len() * size);
                let from = x.view(start, count, &mut read);
                let totals = &mut totals[..inner];
                let scan = |to: &mut [T]| match self.op {
                    ScanOp::Sum => scan_each(totals, (from, to, size), Number::ZERO, Number::plus),
                    ScanOp::Prod => scan_each(totals, (from, to, size), Number::ONE, Number::times),
                };
                // SAFETY: each task has its own outer positions.
                unsafe { y.fill(start, count, &mut made, scan) };
            }
        });
    }

    /// Scans short lanes that each lie together, turned so that a vector has one element of many.
    fn run_across<T: Number>(&self, (x, y): (Source<'_>, Sink<'_>), crew: &mut Crew<'_>) {
        let [outer, len, _] = self.shape;
        crew.split(outer, len, &|lanes, _| {
            let ([mut read, mut made], mut totals) = ([[T::ZERO; RUN]; 2], [T::ZERO.widen(); RUN]);
            for lanes in pieces(lanes, RUN / len / ACROSS * ACROSS) {
                let (start, count) = (lanes.start * len, lanes.len());
                let (read, made) = (&mut read[..len * count], &mut made[..len * count]);
                x.read_block((start, [1, len as isize]), [len, count], read);
                totals[..count].fill(self.identity());
                self.advance(&mut totals[..count], read, made);
                let turn = |to: &mut [T]| copy((made, [1, count]), (to, [len, 1]), [count, len]);
                // SAFETY: each task has its own lanes.
                unsafe { y.fill(start, len * count, read, turn) };
            }
        });
    }

    /// Sets each part's carries to the sums of the parts before it.
    fn find_carries<T: Number>(&self, x: Source<'_>, carries: &mut [T::Wide], crew: &mut Crew<'_>) {
        let ([outer, _, inner], parts, all) = (self.shape, self.parts(), Shared::new(carries));
        crew.run(outer * parts * inner.div_ceil(RUN), &|task, _| {
            let (mut read, mut sums) = ([T::ZERO; RUN], [T::ZERO.widen(); RUN]);
            let (part, at) = self.part(task);
            for (start, len) in self.runs(&part) {
                let (from, sums) = (x.view(start, len, &mut read), &mut sums);
                vectorized!(|_| sums
                    .iter_mut()
                    .zip(from)
                    .for_each(|(to, x)| *to = to.plus(x.widen())));
            }
            // SAFETY: each task has its own columns of its own part.
            let totals = unsafe { all.part(at, part.columns.len()) };
            totals.fill(Number::ZERO);
            sums.chunks(totals.len()).for_each(|row| update(totals, row, Number::plus));
        });
        for carries in carries.chunks_mut(parts * inner) {
            for part in 1..parts {
                let (earlier, own) = carries.split_at_mut(part * inner);
                update(&mut own[..inner], &earlier[(part - 1) * inner..], Number::plus);
            }
            carries.copy_within(..(parts - 1) * inner, inner);
            carries[..inner].fill(Number::ZERO);
        }
    }

    fn run_as<T: Number>(
        &self,
        operands: &Operands<'_>,
        mut shared: Arena<'_>,
        crew: &mut Crew<'_>,
    ) {
        let (x, y) = (operands.input(Role::X), operands.output(Role::Y));
        let [outer, len, inner] = self.shape;
        if len * inner <= RUN {
            return self.run_stacked::<T>((x, y), crew);
        }
        let [carries] = shared.take::<T::Wide, 1>([self.carries_len()]);
        if !carries.is_empty() {
            self.find_carries::<T>(x, carries, crew);
        }
        let (carries, tasks) = (&*carries, outer * self.parts() * inner.div_ceil(RUN));
        crew.split(tasks, self.part_len.min(len) * inner.min(RUN), &|tasks, _| {
            let ([mut read, mut made], mut totals) = ([[T::ZERO; RUN]; 2], [T::ZERO.widen(); RUN]);
            for (part, at) in tasks.map(|task| self.part(task)) {
                let totals = &mut totals[..part.columns.len()];
                match carries.get(at..at + totals.len()) {
                    Some(carries) => totals.copy_from_slice(carries),
                    None => totals.fill(self.identity()),
                }
                for (start, len) in self.runs(&part) {
                    let from = x.view(start, len, &mut read);
                    // SAFETY: each part belongs to one task.
                    unsafe { y.fill(start, len, &mut made, |to| self.advance(totals, from, to)) };
                }
            }
        });
    }
}

/// Scans each piece of `size` elements afresh.
fn scan_each<T: Number>(
    totals: &mut [T::Wide],
    (from, to, size): (&[T], &mut [T], usize),
    identity: T::Wide,
    combine: impl Fn(T::Wide, T::Wide) -> T::Wide,
) {
    for (from, to) in from.chunks_exact(size).zip(to.chunks_exact_mut(size)) {
        if totals.len() == 1 {
            // Alone, a total stays in a register.
            advance(&mut [identity], from, to, &combine);
        } else {
            totals.fill(identity);
            advance(totals, from, to, &combine);
        }
    }
}

#[inline(always)]
fn advance<T: Number>(
    totals: &mut [T::Wide],
    from: &[T],
    to: &mut [T],
    combine: impl Fn(T::Wide, T::Wide) -> T::Wide,
) {
    if let [kept] = totals {
        let mut total = *kept;
        for (to, from) in to.iter_mut().zip(from) {
            total = combine(total, from.widen());
            *to = T::narrow(total);
        }
        *kept = total;
        return;
    }
    vectorized!(|_| for (to, from) in to.chunks_mut(totals.len()).zip(from.chunks(totals.len())) {
        for ((total, to), from) in totals.iter_mut().zip(to).zip(from) {
            *total = combine(*total, from.widen());
            *to = T::narrow(*total);
        }
    })
}

impl Routine for Scan {
    fn needs(&self) -> Needs {
        Needs::for_steps(2 * self.shape.iter().product::<usize>())
            .shared::<u64>(&[self.carries_len()])
    }

    fn run(&self, operands: &Operands<'_>, shared: Arena<'_>, crew: &mut Crew<'_>) {
        with_number!(self.dtype, T => self.run_as::<T>(operands, shared, crew));
    }
}
