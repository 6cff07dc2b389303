//! A map that is one small tile. Planning it would take longer than running it, so each node is
//! computed as it is met, into stack that is not reused.

use std::mem::MaybeUninit;

use ebbtide_core::device::{Arg, Launch};
use ebbtide_core::kernel::{Kernel, Node};

use super::ops::{Function, Run};
use super::part::Part;
use super::{Storage, count, repeat};
use crate::buffer::CpuBuffer;
use crate::simd::LINE;

/// The most elements, nodes, and bytes of values that are not an operand's own.
const ELEMENTS: usize = 4096;
const NODES: usize = 64;
const STORAGE: usize = 11 << 10;

/// Runs a launch on `owner`'s buffers if it is such a map. If not, it has changed nothing.
pub(crate) fn run_if_tiny(launch: &Launch<'_, CpuBuffer>, owner: u64) -> Option<()> {
    let Kernel::Map(map) = launch.kernel() else { return None };
    let (nodes, outputs) = (map.program().nodes(), map.program().outputs());
    let shape = match *launch.outputs()[0].layout.shape() {
        [cols] => [1, 1, cols],
        [rows, cols] => [1, rows, cols],
        _ => return None,
    };
    let len = shape[1] * shape[2];
    if len > ELEMENTS || nodes.len() > NODES {
        return None;
    }
    let part = |Arg { dtype, layout, span, .. }: Arg<'_, CpuBuffer>| {
        let start =
            CpuBuffer::address(span, owner).ok()?.wrapping_add(layout.offset() * dtype.size());
        Some(Part {
            start,
            dtype,
            shape,
            steps: [0, *layout.strides().first()?, *layout.strides().last()?],
        })
    };
    let (mut storage, mut used) = (Storage::<STORAGE>::new(), 0);
    let mut take = |size: usize| {
        let start = storage.start().wrapping_add(used);
        used += (len * size).next_multiple_of(LINE);
        (used <= STORAGE).then_some(start)
    };
    let (first, alone) = (part(launch.output(0))?, outputs.len() == 1);
    let mut values = [MaybeUninit::<*const u8>::uninit(); NODES];
    for (id, &(node, dtype)) in nodes.iter().enumerate() {
        // SAFETY: `Launch` vouches for the operands. A node's own come before it, and it gets room
        // for `len` values apart from them: an input that overlaps an output is the very same view.
        let value = unsafe {
            match node {
                Node::Input(index) => match part(launch.input(index.into()))? {
                    // Among several outputs, one might overwrite an input before another stores it.
                    input if input.is_plain() && alone => input.start,
                    input => {
                        let to = take(dtype.size())?;
                        input.load(to, take(if input.dtype == dtype { 0 } else { 2 })?);
                        to
                    }
                },
                Node::Constant(index) => {
                    repeat(map.constants()[usize::from(index)], dtype, take(dtype.size())?, len)
                }
                Node::Index => count(take(dtype.size())?, shape, [0, 0, shape[2]]),
                _ => {
                    let mut run = Run { to: first.start, from: [std::ptr::null(); 4], len };
                    let (mut from, mut in_place) = (None, false);
                    for (array, used) in run.from.iter_mut().zip(node.operands()) {
                        *array = values[usize::from(used)].assume_init();
                        in_place |= *array == first.start;
                        from = from.or(Some(nodes[usize::from(used)].1));
                    }
                    let function = Function::new(node, dtype, from?);
                    if alone && usize::from(outputs[0].0) == id && first.is_plain() && !in_place {
                        function.apply(&run);
                        return Some(());
                    }
                    run.to = take(dtype.size())?;
                    function.apply(&run);
                    run.to
                }
            }
        };
        values[id].write(value);
    }
    let staging =
        take(if outputs.iter().all(|output| output.1.compute() == output.1) { 0 } else { 2 })?;
    (1..outputs.len()).try_for_each(|index| part(launch.output(index)).map(drop))?;
    for (index, &(id, _)) in outputs.iter().enumerate() {
        // SAFETY: every node has its value, and the outputs are the launch's to write.
        unsafe {
            part(launch.output(index))?.store(values[usize::from(id)].assume_init(), staging);
        }
    }
    Some(())
}
