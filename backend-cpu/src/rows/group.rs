//! How the rows of a kernel are cut up and shared among threads.
//!
//! A kernel is written for a *group*: up to 64 short rows, or one long one. It makes passes over the
//! group, and each pass visits its *patches*, which fit the L1 cache. Short rows are one patch, so
//! the latency of each row's sums hides behind the others. A long row is many, which one thread
//! visits if there are rows enough and all threads otherwise. Their results combine in one order.

use std::mem::MaybeUninit;
use std::ops::Range;

use ebbtide_core::DType;
use ebbtide_core::device::Operand;

use crate::number::with_real;
use crate::operands::{Shared, Sink, Source};
use crate::simd::lanes::{At, Lane, each};
use crate::simd::{Isa, LINE, fence, is_past_caches};
use crate::strided::copy_block;
use crate::work::{Arena, Crew, GRAIN, Needs, dims, piece, pieces};

/// The most rows in a group.
pub(super) const ROWS: usize = 64;
/// The most elements in a patch of one row, and in one of several.
const PATCH: usize = 4096;
const BLOCK: usize = 2048;
/// Rows up to this length take longer to combine across their lanes than to turn.
const SHORT: usize = 40;
/// Rows up to this length stay in the L2 cache while the next one arrives.
const CACHED: usize = 1 << 16;

/// A value for each row of a group.
pub(super) type PerRow = [f64; ROWS];

/// Room for the columns of short rows, in which no vector crosses a cache line.
#[repr(align(64))]
pub(super) struct Turned<T>([MaybeUninit<[T; ROWS]>; SHORT]);

impl<T> Turned<T> {
    #[inline(always)]
    pub(super) fn new() -> Self {
        Self([const { MaybeUninit::uninit() }; SHORT])
    }
}

/// The shape and dtype of a kernel's main operand.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    pub(super) dtype: DType,
    pub(super) count: usize,
    pub(super) len: usize,
    /// The most elements in a group of several rows.
    block: usize,
}

/// An input of a kernel.
#[derive(Clone, Copy)]
pub(super) enum Input<'a> {
    /// Of the main operand's shape.
    Matrix(Source<'a>),
    /// One row, which serves them all.
    Row(Source<'a>),
    Absent,
}

impl Rows {
    pub(super) fn of(operand: &Operand) -> Self {
        let [count, len] = dims(operand);
        Self::new(operand.dtype, [count, len])
    }

    pub(super) fn new(dtype: DType, [count, len]: [usize; 2]) -> Self {
        Self { dtype, count, len, block: BLOCK }
    }

    /// The same rows in larger groups, for a kernel that goes through a patch one row at a time and
    /// streams each result during the next row's arithmetic. `None` unless it can.
    pub(super) fn overlapped(self) -> Option<Self> {
        let is_lines = (self.len * self.dtype.size()).is_multiple_of(LINE);
        let suits = self.dtype.compute() == self.dtype && (256..=PATCH).contains(&self.len);
        (suits && is_lines && self.is_streamed()).then_some(Self { block: 8 * PATCH, ..self })
    }

    /// Rows in a group.
    pub(super) fn together(self) -> usize {
        (self.block / self.len).clamp(1, ROWS)
    }

    /// Whether there are rows enough, and short enough, to [turn](Patch::turn).
    pub(super) fn are_turned(self) -> bool {
        self.len <= SHORT && self.count >= ROWS / 4
    }

    fn patches(self) -> usize {
        self.len.div_ceil(PATCH)
    }

    fn is_streamed(self) -> bool {
        is_past_caches(self.count * self.len * self.dtype.size())
    }

    /// The buffers of three inputs, which a narrow dtype needs, and of the output.
    fn buffer_lens(self) -> [usize; 4] {
        let len = self.together().min(self.count) * self.len.min(PATCH);
        let input = if self.dtype.compute() == self.dtype { 0 } else { len };
        [input, input, input, if self.is_streamed() { len } else { input }]
    }

    /// The room for two results of each patch, if a row is worth sharing.
    fn partials_len(self) -> usize {
        if self.len >= 2 * GRAIN { self.patches() } else { 0 }
    }

    pub(super) fn needs(self) -> Needs {
        let needs = Needs::for_steps(2 * self.count * self.len);
        let needs = needs.shared::<[f64; 2]>(&[self.partials_len()]);
        with_real!(self.dtype, T => needs.per_seat::<T>(&self.buffer_lens()))
    }

    /// Calls `kernel` on every group. The groups of each `band` of rows, if one is given, come one
    /// after another. It is a multiple of [`together`](Self::together).
    pub(super) fn for_groups<T: Lane>(
        self,
        (inputs, band): ([Input<'_>; 3], Option<usize>),
        (shared, crew): (&mut Arena<'_>, &mut Crew<'_>),
        kernel: &(dyn Fn(&mut Group<'_, '_, T>) + Sync),
    ) {
        let layout = Layout { all: self, inputs, streamed: self.is_streamed() };
        let [partials] = shared.take([self.partials_len()]);
        let visit = |rows: Range<usize>, workers: &mut Workers<'_, '_, T>| {
            for rows in pieces(rows, self.together()) {
                kernel(&mut Group { layout: &layout, rows, workers: workers.lend() });
            }
        };
        let band = band.unwrap_or(self.together());
        let (bands, seats) = (self.count.div_ceil(band), crew.seats());
        if !partials.is_empty() && bands < 4 * seats && !bands.is_multiple_of(seats) {
            return visit(0..self.count, &mut Workers::All(crew, partials));
        }
        crew.split(bands, 2 * band * self.len, &|bands, arena| {
            let rows = bands.start * band..self.count.min(bands.end * band);
            layout.with_buffers(arena, |buffers| visit(rows, &mut Workers::One(buffers)));
        });
    }
}

/// Whole rows, or a part of one, with the inputs' values there in their compute type.
pub(super) struct Patch<'a, T> {
    pub(super) rows: usize,
    pub(super) columns: Range<usize>,
    /// How far on the elements lie that are worth loading early.
    pub(super) ahead: usize,
    /// Empty for an input that is absent, or that the pass does not read.
    pub(super) inputs: [&'a [T]; 3],
}

impl<'a, T> Patch<'a, T> {
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.columns.end - self.columns.start
    }

    /// A row of an [`Input::Matrix`].
    #[inline(always)]
    pub(super) fn row(&self, input: usize, row: usize) -> &'a [T] {
        &self.inputs[input][row * self.len()..][..self.len()]
    }

    /// The columns of the first input, whose rows are short. A vector then has an element of many rows.
    #[inline(always)]
    pub(super) fn turn<'r>(&self, room: &'r mut Turned<T>) -> &'r mut [[T; ROWS]]
    where
        T: Lane,
    {
        let (rows, len) = (self.rows, self.len());
        assert!(rows <= ROWS && self.inputs[0].len() == rows * len);
        let columns = &mut room.0[..len];
        if rows < ROWS {
            columns.fill(MaybeUninit::zeroed());
        }
        let from = (self.inputs[0].as_ptr(), [len as isize, 1]);
        // SAFETY: both blocks were just checked, and what the copy leaves out is zeros.
        unsafe {
            copy_block(from, (columns.as_mut_ptr().cast(), [1, ROWS as isize]), [rows, len]);
            columns.assume_init_mut()
        }
    }
}

/// A patch's part of the output, or one row of it.
pub(super) struct Target<'a, T> {
    /// What is put here stays, unless there are `lines`.
    pub(super) values: &'a mut [T],
    /// The output itself, if it is written past the caches. Each row is whole cache lines.
    pub(super) lines: Option<&'a mut [T]>,
}

impl<T: Lane> Target<'_, T> {
    #[inline(always)]
    pub(super) fn row(&mut self, row: usize, len: usize) -> Target<'_, T> {
        let lines = self.lines.as_mut().map(|lines| &mut lines[row * len..][..len]);
        Target { values: &mut self.values[row * len..][..len], lines }
    }

    /// Writes a vector of a row's results.
    #[inline(always)]
    pub(super) fn put<S: Isa>(&mut self, at: At<S>, values: T::Vector<S>) {
        match &mut self.lines {
            // SAFETY: they are whole lines, and a streamed task ends with a fence.
            Some(lines) => unsafe { at.stream(lines, values) },
            None => at.write(self.values, values),
        }
    }

    /// Makes a row's `values` its results.
    #[inline(always)]
    pub(super) fn put_values<S: Isa>(&mut self, simd: S) {
        if self.lines.is_some() {
            each::<S, T>(
                simd,
                self.values.len(),
                #[inline(always)]
                |at| self.put(at, at.read(self.values)),
            );
        }
    }
}

struct Layout<'a> {
    all: Rows,
    inputs: [Input<'a>; 3],
    streamed: bool,
}

struct Buffers<'a, T> {
    /// Each with the position of the elements that it holds.
    inputs: [(&'a mut [T], Option<usize>); 3],
    output: &'a mut [T],
}

impl Layout<'_> {
    fn with_buffers<T: Lane>(&self, mut arena: Arena<'_>, work: impl FnOnce(&mut Buffers<'_, T>)) {
        let [a, b, c, output] = arena.take(self.all.buffer_lens());
        work(&mut Buffers { inputs: [(a, None), (b, None), (c, None)], output });
        if self.streamed {
            fence();
        }
    }

    /// A patch with the first `reads` inputs.
    fn load<'b, T: Lane>(
        &'b self,
        (rows, index): (&Range<usize>, usize),
        reads: usize,
        buffers: &'b mut [(&mut [T], Option<usize>); 3],
    ) -> Patch<'b, T> {
        let (len, mut inputs) = (self.all.len, [&[][..]; 3]);
        let columns = piece(index, PATCH, len);
        for ((values, input), (buffer, held)) in
            inputs.iter_mut().zip(&self.inputs[..reads]).zip(buffers)
        {
            let (source, start, count) = match *input {
                Input::Matrix(source) => (source, rows.start * len + columns.start, rows.len()),
                Input::Row(source) => (source, columns.start, 1),
                Input::Absent => continue,
            };
            let count = count * columns.len();
            *values = match source.native() {
                Some(elements) => &elements[start..][..count],
                None if held.replace(start) == Some(start) => &buffer[..count],
                None => source.view(start, count, buffer),
            };
        }
        let cached = len <= CACHED && self.all.dtype == T::DTYPE;
        Patch {
            rows: rows.len(),
            columns,
            ahead: if cached { rows.len() * len } else { 0 },
            inputs,
        }
    }
}

/// Who visits a group's patches.
enum Workers<'a, 'b, T> {
    One(&'a mut Buffers<'b, T>),
    /// With room for each patch's results.
    All(&'a mut Crew<'b>, &'a mut [[f64; 2]]),
}

impl<'b, T> Workers<'_, 'b, T> {
    fn lend(&mut self) -> Workers<'_, 'b, T> {
        match self {
            Self::One(buffers) => Workers::One(buffers),
            Self::All(crew, partials) => Workers::All(crew, partials),
        }
    }
}

pub(super) struct Group<'a, 'b, T> {
    layout: &'a Layout<'a>,
    pub(super) rows: Range<usize>,
    workers: Workers<'a, 'b, T>,
}

/// Sets up to two results for each row of a patch.
pub(super) type Sums<'a, T> = &'a (dyn Fn(&Patch<'_, T>, &mut [PerRow]) + Sync);
/// Puts all of the output's part of a patch.
pub(super) type Make<'a, T> = &'a (dyn Fn(&Patch<'_, T>, Target<'_, T>) + Sync);

impl<T: Lane> Group<'_, '_, T> {
    /// Whether it is one patch.
    pub(super) fn is_whole(&self) -> bool {
        self.layout.all.len <= PATCH
    }

    /// Sets each row's totals to the sums of its patches' results. They read so many inputs.
    pub(super) fn add(&mut self, reads: usize, totals: &mut [PerRow], measure: Sums<'_, T>) {
        self.fold(reads, totals, |a, b| a + b, measure);
    }

    /// As [`add`](Self::add), with another way to combine two results.
    pub(super) fn fold(
        &mut self,
        reads: usize,
        totals: &mut [PerRow],
        combine: fn(f64, f64) -> f64,
        measure: Sums<'_, T>,
    ) {
        let (layout, rows, count) = (self.layout, &self.rows, totals.len());
        let of_patch = |index: usize, buffers: &mut Buffers<'_, T>| {
            let mut results = [[0.0; ROWS]; 2];
            measure(&layout.load((rows, index), reads, &mut buffers.inputs), &mut results[..count]);
            [results[0][0], results[1][0]]
        };
        let merge = |a: [f64; 2], b: [f64; 2]| [combine(a[0], b[0]), combine(a[1], b[1])];
        let merged = match (&mut self.workers, layout.all.patches()) {
            (Workers::One(buffers), 1) => {
                return measure(&layout.load((rows, 0), reads, &mut buffers.inputs), totals);
            }
            (Workers::One(buffers), all) => (0..all).map(|at| of_patch(at, buffers)).reduce(merge),
            (Workers::All(crew, partials), all) => {
                let places = Shared::new(partials);
                crew.split(all, 2 * PATCH, &|indices, arena| {
                    // SAFETY: each patch belongs to one task.
                    let places = unsafe { places.part(indices.start, indices.len()) };
                    layout.with_buffers(arena, |buffers| {
                        indices.zip(places).for_each(|(at, place)| *place = of_patch(at, buffers));
                    });
                });
                partials.iter().copied().reduce(merge)
            }
        };
        totals.iter_mut().zip(merged.unwrap_or_default()).for_each(|(rows, total)| rows[0] = total);
    }

    /// Has `make` fill the group's part of an output of the main operand's shape.
    pub(super) fn write(&mut self, output: Sink<'_>, make: Make<'_, T>) {
        let (layout, rows) = (self.layout, &self.rows);
        let write = |index: usize, buffers: &mut Buffers<'_, T>| {
            let patch = layout.load((rows, index), 3, &mut buffers.inputs);
            let start = rows.start * layout.all.len + patch.columns.start;
            let (len, buffer) = (patch.rows * patch.len(), &mut *buffers.output);
            // SAFETY: each patch belongs to one task, which ends with a fence.
            unsafe {
                if !layout.streamed {
                    let make = |values: &mut [T]| make(&patch, Target { values, lines: None });
                    return output.fill(start, len, buffer, make);
                }
                let is_whole = |lines: &&mut [T]| {
                    (lines.as_ptr().addr() | (patch.len() * size_of::<T>())).is_multiple_of(LINE)
                };
                let lines = output.native().map(|all| all.part(start, len)).filter(is_whole);
                let is_staged = lines.is_none();
                make(&patch, Target { values: &mut buffer[..len], lines });
                if is_staged {
                    output.stream(start, &buffer[..len]);
                }
            }
        };
        match (&mut self.workers, layout.all.patches()) {
            (Workers::One(buffers), all) => (0..all).for_each(|index| write(index, buffers)),
            (Workers::All(crew, _), all) => crew.split(all, 2 * PATCH, &|indices, arena| {
                layout.with_buffers(arena, |buffers| indices.for_each(|at| write(at, buffers)));
            }),
        }
    }
}
