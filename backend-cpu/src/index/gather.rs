//! Looking elements up. An index outside its axis is clamped.

use bytemuck::Pod;
use ebbtide_core::device::Operand;
use ebbtide_core::internal::Role;

use super::{Block, Walk};
use crate::number::with_bits;
use crate::operands::Operands;
use crate::strided::{coordinates, copy_slices};
use crate::work::{Arena, Crew, Needs, Routine};

/// The simple steps that gathering takes for each element.
const STEPS: usize = 3;

pub(crate) struct Gather {
    axis: usize,
    y: Operand,
}

impl Gather {
    pub(crate) fn new(axis: usize, y: &Operand) -> Self {
        Self { axis, y: *y }
    }

    fn run_as<E: Pod + Sync>(&self, operands: &Operands<'_>, crew: &mut Crew<'_>) {
        let (layout, y) = (operands.layout(Role::X), operands.output(Role::Y).elements());
        let lookup = Lookup {
            source: operands.whole_input(Role::X).elements::<E>(),
            index: operands.whole_input(Role::Indices).elements(),
            last: layout.shape()[self.axis] - 1,
            stride: layout.strides()[self.axis],
        };
        let walk = Walk::new([&self.y.layout, operands.layout(Role::Indices), layout], self.axis);
        let &[.., height, width] = walk.shape() else { unreachable!("a walk has two axes") };
        crew.split(self.y.layout.numel(), STEPS, &|mut items, _| {
            while !items.is_empty() {
                let at = coordinates(walk.shape(), items.start);
                let cols = items.len().min(width - at[walk.rank - 1]);
                let rows = if cols < width { 1 } else { height - at[walk.rank - 2] };
                let len = cols * rows.min(items.len() / cols);
                let [_, picks, from] = walk.blocks(&at);
                // SAFETY: each task has its own elements.
                lookup.fill(unsafe { y.part(items.start, len) }, cols, [picks, from]);
                items.start += len;
            }
        });
    }
}

struct Lookup<'a, E> {
    source: &'a [E],
    index: &'a [i32],
    /// The last position of the indexed axis, and its stride.
    last: usize,
    stride: isize,
}

impl<E: Pod> Lookup<'_, E> {
    /// Fills rows of `cols`.
    #[inline(never)]
    fn fill(&self, to: &mut [E], cols: usize, [picks, from]: [Block; 2]) {
        let Self { source, index, last, stride } = *self;
        let clamp = |pick: i32| (pick.max(0) as usize).min(last);
        let place = |row: usize, col: usize, pick: i32| {
            from.at(row, col).wrapping_add_signed(clamp(pick) as isize * stride)
        };
        let rows = to.chunks_exact_mut(cols).enumerate();
        match (picks.steps[1], from.steps[1], stride) {
            (0, 1, _) => {
                copy_slices(to, cols, |row| &source[place(row, 0, index[picks.at(row, 0)])..])
            }
            (1, 0, 1) => rows.for_each(|(row, to)| {
                // With the row at hand, clamping is also the check of bounds.
                let line = &source[from.at(row, 0)..][..=last];
                let pairs = to.iter_mut().zip(&index[picks.at(row, 0)..]);
                pairs.for_each(|(to, &pick)| *to = line[clamp(pick)]);
            }),
            (0, step, _) => rows.for_each(|(row, to)| {
                let line =
                    Block { start: place(row, 0, index[picks.at(row, 0)]), steps: [0, step] };
                to.iter_mut().enumerate().for_each(|(col, to)| *to = source[line.at(0, col)]);
            }),
            _ => rows.for_each(|(row, to)| {
                for (col, to) in to.iter_mut().enumerate() {
                    *to = source[place(row, col, index[picks.at(row, col)])];
                }
            }),
        }
    }
}

impl Routine for Gather {
    fn needs(&self) -> Needs {
        Needs::for_steps(self.y.layout.numel().saturating_mul(STEPS))
    }

    fn run(&self, operands: &Operands<'_>, _: Arena<'_>, crew: &mut Crew<'_>) {
        with_bits!(self.y.dtype, E => self.run_as::<E>(operands, crew));
    }
}
