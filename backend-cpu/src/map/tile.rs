//! How one tile of a map is loaded, computed and stored.

use std::mem::MaybeUninit;

use ebbtide_core::kernel::Constant;
use ebbtide_core::{DType, MAX_RANK};

use super::chain::{self, LINKS, Link};
use super::machine::Machine;
use super::ops::Run;
use super::part::Part;
use super::plan::{Action, LONG_ROW, STAGING, Source, Step};
use super::{count, repeat};
use crate::number::with_real;
use crate::operands::Bound;
use crate::simd::Upcoming;
use crate::strided::distance;

#[derive(Clone, Copy)]
pub(super) struct Tile<'a> {
    pub(super) machine: &'a Machine<'a>,
    pub(super) storage: *mut u8,
    pub(super) origin: [usize; MAX_RANK],
    /// Layers, rows and columns.
    pub(super) shape: [usize; 3],
}

impl Tile<'_> {
    #[inline]
    pub(super) fn part(&self, bound: &Bound<'_>) -> Part {
        let (strides, dtype) = (bound.operand.layout.strides(), bound.dtype);
        let first = bound.offset.wrapping_add_signed(distance(&self.origin, strides));
        let steps = self.machine.axes.map(|axis| strides[axis]);
        let start = bound.block.wrapping_add(first * dtype.size());
        Part { start, dtype, shape: self.shape, steps }
    }

    /// Computes the nodes that are not fixed, and stores the outputs. Meanwhile it asks for what
    /// is `upcoming`.
    ///
    /// # Safety
    /// The tile is inside the map's shape, no other thread has it, and `values` has the fixed ones.
    pub(super) unsafe fn compute(&self, values: &mut [*const u8], upcoming: &mut [Upcoming]) {
        let Machine { map, operands, plan, .. } = self.machine;
        for step in plan.steps.iter().filter(|step| step.varies > self.machine.fixed) {
            // SAFETY: the caller's promise, and the steps before this one have run.
            values[step.node] = unsafe { self.evaluate(step, values, upcoming) };
        }
        let outputs = map.program().outputs().iter().zip(operands.outputs());
        for (index, (&(id, _), output)) in outputs.enumerate() {
            let (part, from) = (self.part(output), values[usize::from(id)]);
            // SAFETY: the node's value is kept to the end, the tile is this thread's, and the machine
            // ends its tiles with a fence.
            unsafe {
                match self.machine.is_streamed(index) {
                    _ if from == part.start => {}
                    true => part.stream(from, self.slot(STAGING), upcoming),
                    false => part.store(from, self.slot(STAGING)),
                }
            }
        }
    }

    /// Computes one node, and gives the address of its values. They are packed, unless they have gone
    /// to an output and nothing else uses them.
    ///
    /// # Safety
    /// The tile is inside the map's shape, no other thread has it, and `values` has the operands'.
    #[inline(always)]
    pub(super) unsafe fn evaluate(
        &self,
        step: &Step,
        values: &[*const u8],
        upcoming: &mut [Upcoming],
    ) -> *const u8 {
        let machine @ Machine { operands, shape, axes, .. } = self.machine;
        let output = step.output.map(usize::from).filter(|&index| machine.is_direct(index));
        let output = output.map(|at| (self.part(&operands.outputs()[at]), machine.is_streamed(at)));
        let plain = output.filter(|(part, streamed)| part.is_plain() && !streamed);
        let to = plain.map_or(self.slot(step.slot), |(part, _)| part.start);
        let len = self.shape.iter().product();
        // SAFETY: `to` has room for the tile's values of this node, and holds no live value of
        // another. The staging slot is as large, and `Launch` vouches for the operands.
        unsafe {
            match step.action {
                Action::Chain(links, dtype) => {
                    let suits = |(part, streamed): &(Part, bool)| {
                        (part.is_dense() || part.steps[2] == 1 && part.shape[2] >= LONG_ROW)
                            && (!streamed || part.is_whole_lines())
                    };
                    let output = output.filter(|output| step.is_final && suits(output));
                    let (to, streamed) =
                        output.unwrap_or((Part::packed(to, dtype, self.shape), false));
                    self.chain((links, dtype), values, (&to, streamed), upcoming);
                    to.start
                }
                Action::Apply(function, operands) => {
                    upcoming.iter_mut().for_each(Upcoming::step);
                    let from = operands.map(|id| values[usize::from(id)]);
                    function.apply(&Run { to, from, len });
                    to
                }
                Action::Load(index, keep) => {
                    let input = self.part(&operands.inputs()[usize::from(index)]);
                    if input.is_plain() && !keep {
                        return input.start;
                    }
                    upcoming.iter_mut().for_each(Upcoming::step);
                    match output.filter(|_| step.is_final) {
                        Some((output, false)) if output.dtype == input.dtype => {
                            input.copy_to(&output);
                            output.start
                        }
                        _ => {
                            input.load(to, self.slot(STAGING));
                            to
                        }
                    }
                }
                Action::Repeat(value, dtype) => repeat(value, dtype, to, len),
                Action::Count => {
                    let first =
                        self.origin.iter().zip(*shape).fold(0, |index, (at, len)| index * len + at);
                    let [layer, row, _] = axes.map(|axis| shape[axis + 1..].iter().product());
                    count(to, self.shape, [first, layer, row])
                }
            }
        }
    }

    /// # Safety
    /// As for [`evaluate`](Self::evaluate), and for [`chain::compute`] of `to`.
    unsafe fn chain(
        &self,
        (links, dtype): ([u16; 2], DType),
        values: &[*const u8],
        to: (&Part, bool),
        upcoming: &mut [Upcoming],
    ) {
        let Machine { map, operands, plan, .. } = self.machine;
        let links = plan.links_of(links);
        let scalar =
            |start: *const u8| Part { start: start.cast_mut(), dtype, steps: [0; 3], ..*to.0 };
        let mut bound = [const { MaybeUninit::<Link>::uninit() }; LINKS];
        for (bound, &(op, source)) in bound.iter_mut().zip(links) {
            let part = match source {
                Source::Node(id) => {
                    Part::packed(values[usize::from(id)].cast_mut(), dtype, self.shape)
                }
                Source::Input(at) => self.part(&operands.inputs()[usize::from(at)]),
                Source::Constant(at) => scalar(match &map.constants()[usize::from(at)] {
                    Constant::F32(value) => std::ptr::from_ref(value).cast(),
                    Constant::F64(value) => std::ptr::from_ref(value).cast(),
                    other => unreachable!("{other:?} is no float"),
                }),
                Source::None => scalar(std::ptr::from_ref(&0f64).cast()),
            };
            let is_far = self.machine.fetches_in_chain && matches!(source, Source::Input(_));
            bound.write(Link { op, operand: part, is_far });
        }
        // SAFETY: the caller's promise, and so many links were just written.
        unsafe {
            let links = bound[..links.len()].assume_init_ref();
            with_real!(dtype, T => chain::compute::<T>(links, to, upcoming));
        }
    }

    #[inline]
    pub(super) fn slot(&self, slot: u16) -> *mut u8 {
        self.storage.wrapping_add(usize::from(slot) * self.machine.slot_bytes)
    }
}
