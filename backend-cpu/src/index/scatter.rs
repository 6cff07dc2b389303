//! Writing or adding elements at indices. An index outside its axis is skipped.
//!
//! One task visits the whole axis in order, so repeated indices need no atomics and always combine the
//! same way.

use bytemuck::Pod;
use ebbtide_core::device::Operand;
use ebbtide_core::internal::Role;
use ebbtide_core::kernel::Merge;
use ebbtide_core::{DType, MAX_RANK};

use super::{Block, Walk};
use crate::number::{Number, with_bits, with_number};
use crate::operands::{Operands, Shared, pack};
use crate::simd::slices::update;
use crate::strided::coordinates;
use crate::work::{Arena, Crew, Needs, Routine};

/// The most elements in a block, and the most columns.
const BLOCK: usize = 1024;
const WIDTH: usize = 256;
/// The simple steps that scattering takes for each element.
const STEPS: usize = 2;

pub(crate) struct Scatter {
    axis: usize,
    merge: Merge,
    source: Operand,
    y: Operand,
}

/// Fills a slice with the source's values in a block of so many rows and columns.
type Reader<'a, E> = dyn Fn(Block, [usize; 2], &mut [E]) + Sync + 'a;

impl Scatter {
    pub(crate) fn new(axis: usize, merge: Merge, source: &Operand, y: &Operand) -> Self {
        Self { axis, merge, source: *source, y: *y }
    }

    /// The length of the copy of `y` in which a narrow dtype is summed.
    fn staged_len(&self) -> usize {
        let narrow = self.y.dtype.compute() != self.y.dtype && self.y.dtype != DType::Bool;
        if narrow && self.merge == Merge::Sum { self.y.layout.numel() } else { 0 }
    }

    /// Combines each source value with its place in `y`, which starts at its first element.
    fn visit<E: Pod>(
        &self,
        operands: &Operands<'_>,
        crew: &mut Crew<'_>,
        (read, y): (&Reader<'_, E>, Shared<'_, E>),
        combine: impl Fn(E, E) -> E + Sync,
    ) {
        let index = operands.whole_input(Role::Indices).elements::<i32>();
        let (len, stride) = self.y.layout.axes().nth(self.axis).expect("the kernel has that axis");
        let layouts = [&self.source.layout, operands.layout(Role::Indices), &self.y.layout];
        let mut walk = Walk::new(layouts, self.axis);
        walk.offsets[2] = 0;
        let apply = |values: &[E], cols: usize, [picks, to]: [Block; 2]| {
            let place = move |row: usize, col: usize, count: usize| {
                let pick =
                    usize::try_from(index[picks.at(row, col)]).ok().filter(|&at| at < len)?;
                let start = to.at(row, col).wrapping_add_signed(pick as isize * stride);
                // SAFETY: tasks differ in a coordinate other than the axis, which `y` shares.
                Some(unsafe { y.part(start, count) })
            };
            for (row, values) in values.chunks_exact(cols).enumerate() {
                if (picks.steps[1], to.steps[1]) == (0, 1) {
                    update(place(row, 0, cols).unwrap_or_default(), values, &combine);
                    continue;
                }
                if (picks.steps[1], to.steps[1], stride) == (1, 0, 1) {
                    // SAFETY: as above, and the row lies along the axis.
                    let lane = unsafe { y.part(to.at(row, 0), len) };
                    for (&pick, &value) in index[picks.at(row, 0)..][..cols].iter().zip(values) {
                        if let Some(kept) = lane.get_mut(pick as usize) {
                            *kept = combine(*kept, value);
                        }
                    }
                    continue;
                }
                for (col, &value) in values.iter().enumerate() {
                    if let Some([kept]) = place(row, col, 1) {
                        *kept = combine(*kept, value);
                    }
                }
            }
        };
        let (shape, rank, mut sides) = (walk.shape, walk.rank, [1; MAX_RANK]);
        sides[rank - 1] = shape[rank - 1].min(WIDTH);
        // Long rows along the axis stay apart, so that a few of them still make several tasks.
        let is_apart = walk.axis == Some(rank - 1) && shape[rank - 1] > WIDTH;
        sides[rank - 2] = if is_apart { 1 } else { BLOCK / sides[rank - 1] };
        let mut grid: [_; MAX_RANK] = std::array::from_fn(|axis| shape[axis].div_ceil(sides[axis]));
        let turns = walk.axis.map_or(1, |axis| std::mem::replace(&mut grid[axis], 1));
        let tasks: usize = grid.iter().product();
        crew.split(tasks, STEPS * self.source.layout.numel() / tasks, &|tasks, _| {
            let mut buffer = [E::zeroed(); BLOCK];
            for task in tasks {
                let place = coordinates(&grid[..rank], task);
                let mut at = std::array::from_fn(|axis| place[axis] * sides[axis]);
                for _ in 0..turns {
                    let size =
                        [rank - 2, rank - 1].map(|axis| sides[axis].min(shape[axis] - at[axis]));
                    let ([from, picks, to], values) =
                        (walk.blocks(&at), &mut buffer[..size[0] * size[1]]);
                    read(from, size, values);
                    apply(values, size[1], [picks, to]);
                    walk.axis.into_iter().for_each(|axis| at[axis] += sides[axis]);
                }
            }
        });
    }

    fn replace<E: Pod + Sync>(&self, operands: &Operands<'_>, crew: &mut Crew<'_>) {
        let source = operands.whole_input(Role::X).elements::<E>();
        let read =
            |from: Block, shape, to: &mut [E]| pack(source, (from.start, from.steps), shape, to);
        self.visit(operands, crew, (&read, operands.output(Role::Y).elements()), |_, new| new);
    }

    fn sum<T: Number>(&self, operands: &Operands<'_>, mut shared: Arena<'_>, crew: &mut Crew<'_>) {
        let (source, y) = (operands.whole_input(Role::X), operands.output(Role::Y));
        let read = |from: Block, shape, to: &mut [T]| {
            source.read_block((from.start, from.steps), shape, to)
        };
        if let Some(y) = y.native() {
            return self.visit(operands, crew, (&read, y), T::plus);
        }
        let [staged] = shared.take::<T, 1>([self.staged_len()]);
        // SAFETY: no task is running at either call.
        unsafe {
            y.read(staged);
            self.visit(operands, crew, (&read, Shared::new(staged)), T::plus);
            y.write(0, staged);
        }
    }
}

impl Routine for Scatter {
    fn needs(&self) -> Needs {
        let steps = self.source.layout.numel().saturating_mul(STEPS);
        Needs::for_steps(steps).shared::<u32>(&[self.staged_len()])
    }

    fn run(&self, operands: &Operands<'_>, shared: Arena<'_>, crew: &mut Crew<'_>) {
        match self.merge {
            Merge::Last => with_bits!(self.y.dtype, E => self.replace::<E>(operands, crew)),
            Merge::Sum => with_number!(self.y.dtype, T => self.sum::<T>(operands, shared, crew)),
        }
    }
}
