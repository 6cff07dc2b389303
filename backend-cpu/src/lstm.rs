//! An LSTM's positions in one launch, forward or backward.
//!
//! Sequences do not meet, so each thread takes some through all their positions and never waits. The
//! weight is packed once, and the state stays in the cache.

use std::ops::Range;

use ebbtide_core::DType;
use ebbtide_core::device::Operand;
use ebbtide_core::internal::{Named, Role};

use crate::gemm::{Left, Right, Submatrix, WIDEST, multiply};
use crate::number::Real;
use crate::operands::Operands;
use crate::simd::{math, vectorized};
use crate::strided::copy;
use crate::work::{Arena, Crew, Needs, Routine, dims, piece, pieces};

/// A wider state's weight is too far from the cache for every thread to read it all at each position.
const WIDEST_STATE: usize = 512;
/// Fewer positions of all the sequences do not repay the packing.
const FEWEST: usize = 8;
/// The most sequences in a task.
const MOST_ROWS: usize = 48;

pub(crate) struct Lstm {
    /// The length, the batch and the state's width.
    shape: [usize; 3],
    /// Whether it visits the last position first.
    descends: bool,
    is_gradient: bool,
    /// Sequences in a task.
    rows: usize,
}

impl Lstm {
    pub(crate) fn new(
        [reverse, is_gradient]: [bool; 2],
        operands: &Named<'_, Operand>,
        threads: usize,
    ) -> Option<Self> {
        let y = &operands[if is_gradient { Role::Dy } else { Role::Y }];
        let shape @ [len, batch, width] = dims(y);
        let rows = batch.div_ceil(batch.div_ceil(MOST_ROWS).next_multiple_of(threads));
        let suits =
            y.dtype.compute() == DType::F32 && width <= WIDEST_STATE && len * batch >= FEWEST;
        suits.then_some(Self { shape, descends: reverse != is_gradient, is_gradient, rows })
    }

    /// The terms and the columns of each position's product.
    fn product(&self) -> [usize; 2] {
        let width = self.shape[2];
        if self.is_gradient { [4 * width, width] } else { [width, 4 * width] }
    }

    /// The packed weight, and room to widen a half one.
    fn shared_lens(&self) -> [usize; 2] {
        let [depth, cols] = self.product();
        [depth * cols.next_multiple_of(WIDEST), depth * cols]
    }

    /// A task's gates, hidden state and cell state, and one sequence's record and gradient.
    fn lens(&self) -> [usize; 5] {
        let (rows, width) = (self.rows, self.shape[2]);
        [rows * 4 * width, rows * width, rows * width, 5 * width, width]
    }

    /// Lays the weight out in slabs of [`WIDEST`] columns.
    fn pack(&self, weight: &[f32], packed: &mut [f32]) {
        let [depth, cols] = self.product();
        let strides = if self.is_gradient { [cols, 1] } else { [1, depth] };
        for (part, slab) in pieces(0..cols, WIDEST).zip(packed.chunks_mut(depth * WIDEST)) {
            slab.fill(0.0);
            let from = &weight[part.start * strides[1]..];
            copy((from, strides), (slab, [WIDEST, 1]), [depth, part.len()]);
        }
    }

    /// Adds `left` times the weight to `sums`, a slab at a time so that all the rows find it in cache.
    fn add_product(&self, left: &[f32], packed: &[f32], sums: &mut [f32]) {
        let [depth, cols] = self.product();
        for (part, slab) in pieces(0..cols, WIDEST).zip(packed.chunks(depth * WIDEST)) {
            let shape = [left.len() / depth, part.len()];
            let sums = Submatrix::new(&mut sums[part.start..], shape, cols);
            let left = Left { data: left, strides: [depth, 1] };
            multiply(left, Right::unpacked(slab, WIDEST), depth, sums, true);
        }
    }

    /// For each position in turn, where the first of `rows` is among those of all positions.
    fn places(&self, rows: &Range<usize>) -> impl Iterator<Item = usize> {
        let [len, batch, _] = self.shape;
        (0..len)
            .map(move |step| if self.descends { len - 1 - step } else { step } * batch + rows.start)
    }

    fn forward(
        &self,
        operands: &Operands<'_>,
        packed: &[f32],
        rows: Range<usize>,
        mut arena: Arena<'_>,
    ) {
        let width = self.shape[2];
        let [gates, hidden, cell, ..] = arena.take::<f32, 5>(self.lens());
        let (start, len) = (rows.start * width, rows.len() * width);
        let (gates, hidden, cell) = (&mut gates[..4 * len], &mut hidden[..len], &mut cell[..len]);
        operands.input(Role::Hidden).read(start, hidden);
        operands.input(Role::Cell).read(start, cell);
        let record = operands.0.get(Role::Record).map(|_| operands.output(Role::Record));
        for place in self.places(&rows) {
            operands.input(Role::X).read(place * 4 * width, gates);
            self.add_product(hidden, packed, gates);
            let states = hidden.chunks_mut(width).zip(cell.chunks_mut(width));
            for (at, (gates, (hidden, cell))) in
                (place..).zip(gates.chunks_mut(4 * width).zip(states))
            {
                activate(gates);
                if let Some(record) = record {
                    // SAFETY: each task has its own sequences.
                    unsafe {
                        record.write(at * 5 * width, gates);
                        record.write((at * 5 + 4) * width, cell);
                    }
                }
                if is_live(operands, at) {
                    advance(gates, hidden, cell);
                }
            }
            // SAFETY: as above.
            unsafe { operands.output(Role::Y).write(place * width, hidden) };
        }
        // SAFETY: as above.
        unsafe { operands.output(Role::Last).write(start, cell) };
    }

    fn backward(
        &self,
        operands: &Operands<'_>,
        packed: &[f32],
        rows: Range<usize>,
        mut arena: Arena<'_>,
    ) {
        let width = self.shape[2];
        let [gates, hidden, cell, record, dy] = arena.take::<f32, 5>(self.lens());
        let (start, len) = (rows.start * width, rows.len() * width);
        let (gates, hidden, cell) = (&mut gates[..4 * len], &mut hidden[..len], &mut cell[..len]);
        hidden.fill(0.0);
        operands.input(Role::Dlast).read(start, cell);
        for place in self.places(&rows) {
            let states = hidden.chunks_mut(width).zip(cell.chunks_mut(width));
            for (at, (gates, (hidden, cell))) in
                (place..).zip(gates.chunks_mut(4 * width).zip(states))
            {
                let dy = operands.input(Role::Dy).view(at * width, width, &mut *dy);
                hidden.iter_mut().zip(dy).for_each(|(sum, dy)| *sum += dy);
                if is_live(operands, at) {
                    let record =
                        operands.input(Role::Record).view(at * 5 * width, 5 * width, &mut *record);
                    retreat(record, hidden, cell, gates);
                } else {
                    gates.fill(0.0);
                }
            }
            self.add_product(gates, packed, hidden);
            // SAFETY: each task has its own sequences.
            unsafe { operands.output(Role::Dx).write(place * 4 * width, gates) };
        }
        // SAFETY: as above.
        unsafe {
            operands.output(Role::Dhidden).write(start, hidden);
            operands.output(Role::Dcell).write(start, cell);
        }
    }
}

fn is_live(operands: &Operands<'_>, at: usize) -> bool {
    operands.optional(Role::Mask).is_none_or(|mask| mask.bytes[at] != 0)
}

/// Runs each assignment as a loop of its own over `0..n`. One that writes a single slice is sure to be
/// vectorised.
macro_rules! each {
    ($k:ident < $n:expr; $($to:ident = $value:expr;)*) => {$(
        #[allow(clippy::assign_op_pattern, clippy::needless_range_loop, reason = "one form for all")]
        for $k in 0..$n {
            $to[$k] = $value;
        }
    )*};
}

/// Turns one sequence's sums into its gates.
fn activate(gates: &mut [f32]) {
    let width = gates.len() / 4;
    vectorized!(|simd| {
        let (first, rest) = gates.split_at_mut(2 * width);
        let (candidate, output) = rest.split_at_mut(width);
        for part in [first, output] {
            each! { k < part.len(); part = 1.0 / (math::exp(math::One(simd, -part[k])).1 + 1.0); }
        }
        each! { k < candidate.len(); candidate = Real::tanh(candidate[k], simd); }
    })
}

fn advance(gates: &[f32], hidden: &mut [f32], cell: &mut [f32]) {
    vectorized!(|simd| {
        let n = hidden.len();
        let (input, forget) = (&gates[..n], &gates[n..][..n]);
        let (candidate, output, cell) =
            (&gates[2 * n..][..n], &gates[3 * n..][..n], &mut cell[..n]);
        let hidden = &mut hidden[..n];
        each! {
            k < n;
            cell = forget[k] * cell[k] + input[k] * candidate[k];
            hidden = output[k] * Real::tanh(cell[k], simd);
        }
    })
}

/// From the gradients of a position's states to those of its `sums` and of the cell state before it.
/// `hidden` is left as zeros, for the product to add to.
fn retreat(record: &[f32], hidden: &mut [f32], cell: &mut [f32], sums: &mut [f32]) {
    vectorized!(|simd| {
        let n = hidden.len();
        let (input, forget, candidate) = (&record[..n], &record[n..][..n], &record[2 * n..][..n]);
        let (output, before) = (&record[3 * n..][..n], &record[4 * n..][..n]);
        let (dinput, rest) = sums.split_at_mut(n);
        let (dforget, rest) = rest.split_at_mut(n);
        let (dcandidate, rest) = rest.split_at_mut(n);
        let (doutput, hidden, cell) = (&mut rest[..n], &mut hidden[..n], &mut cell[..n]);
        each! {
            k < n;
            // For now it holds the tanh of the cell state.
            doutput = Real::tanh(forget[k] * before[k] + input[k] * candidate[k], simd);
            cell = cell[k] + hidden[k] * output[k] * (1.0 - doutput[k] * doutput[k]);
            doutput = hidden[k] * doutput[k] * output[k] * (1.0 - output[k]);
            dinput = cell[k] * candidate[k] * input[k] * (1.0 - input[k]);
            dforget = cell[k] * before[k] * forget[k] * (1.0 - forget[k]);
            dcandidate = cell[k] * input[k] * (1.0 - candidate[k] * candidate[k]);
            cell = cell[k] * forget[k];
        }
        hidden.fill(0.0);
    })
}

impl Routine for Lstm {
    fn needs(&self) -> Needs {
        let [len, batch, width] = self.shape;
        Needs::for_steps((len * batch * width).saturating_mul(width / 4 + 16))
            .at_most(batch.div_ceil(self.rows))
            .shared::<f32>(&self.shared_lens())
            .per_seat::<f32>(&self.lens())
    }

    fn run(&self, operands: &Operands<'_>, mut shared: Arena<'_>, crew: &mut Crew<'_>) {
        let [packed, widened] = shared.take::<f32, 2>(self.shared_lens());
        let count = widened.len();
        self.pack(operands.input(Role::Weight).view(0, count, widened), packed);
        let (packed, batch) = (&*packed, self.shape[1]);
        let pass = if self.is_gradient { Self::backward } else { Self::forward };
        crew.run(batch.div_ceil(self.rows), &|task, arena| {
            pass(self, operands, packed, piece(task, self.rows, batch), arena);
        });
    }
}
