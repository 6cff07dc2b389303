//! A map that is one small tile. Planning it would take longer than running it, so each node is
//! computed as it is met, into stack that is not reused.

use std::mem::MaybeUninit;

use ebbtide_core::DType;
use ebbtide_core::device::{Arg, Launch};
use ebbtide_core::kernel::{Kernel, Map, Node};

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
#[inline]
pub(crate) fn run_if_tiny(launch: &Launch<'_, CpuBuffer>, owner: u64) -> Option<()> {
    let Kernel::Map(map) = launch.kernel() else { return None };
    run_one_node(map, launch, owner).or_else(|| run_nodes(map, launch, owner))
}

/// A map of one operation on plain operands, which needs no stack.
#[inline]
fn run_one_node(map: &Map, launch: &Launch<'_, CpuBuffer>, owner: u64) -> Option<()> {
    let (nodes, [output]) = (map.program().nodes(), launch.outputs()) else { return None };
    let (&[len @ ..=ELEMENTS], &[.., (node, dtype)]) = (output.layout.shape(), nodes) else {
        return None;
    };
    let to = plain(launch.output(0), dtype, owner)?;
    let (mut from, mut first) = ([std::ptr::null(); 4], None);
    for (array, used) in from.iter_mut().zip(node.operands()) {
        let (Node::Input(index), dtype) = *nodes.get(usize::from(used))? else { return None };
        *array = plain(launch.input(index.into()), dtype, owner).filter(|&start| start != to)?;
        first = first.or(Some(dtype));
    }
    // SAFETY: `Launch` vouches for the operands, and an input that overlaps the output is the very same
    // view. Every node is used, so the last is the output.
    unsafe { Function::new(node, dtype, first?).apply(&Run { to, from, len }) };
    Some(())
}

#[inline(never)]
fn run_nodes(map: &Map, launch: &Launch<'_, CpuBuffer>, owner: u64) -> Option<()> {
    let (nodes, outputs) = (map.program().nodes(), map.program().outputs());
    let (shape, len) = match *launch.outputs()[0].layout.shape() {
        [cols] => ([1, 1, cols], cols),
        [rows, cols] => ([1, rows, cols], rows * cols),
        _ => return None,
    };
    if len > ELEMENTS || nodes.len() > NODES {
        return None;
    }
    let mut storage = Storage::<STORAGE>::new();
    let mut tiny = Tiny { launch, owner, shape, storage: storage.start(), used: 0 };
    // Among several outputs, one might overwrite an input before another stores it.
    let direct = match *outputs {
        [(id, _)] => {
            Some((usize::from(id), plain(launch.output(0), nodes[usize::from(id)].1, owner)))
        }
        _ => None,
    };
    let mut values = [MaybeUninit::<*const u8>::uninit(); NODES];
    for (id, &(node, dtype)) in nodes.iter().enumerate() {
        if let (Node::Input(index), Some(_)) = (node, direct)
            && let Some(start) = plain(launch.input(index.into()), dtype, owner)
        {
            values[id].write(start);
            continue;
        }
        // SAFETY: `Launch` vouches for the operands. A node's own come before it, and it gets room
        // for `len` values apart from them: an input that overlaps an output is the very same view.
        let value = unsafe {
            match node {
                Node::Input(_) | Node::Constant(_) | Node::Index => tiny.leaf(map, node, dtype)?,
                _ => {
                    let (mut from, mut first) = ([std::ptr::null(); 4], None);
                    for (array, used) in from.iter_mut().zip(node.operands()) {
                        *array = values.get(usize::from(used))?.assume_init();
                        first = first.or(Some(used));
                    }
                    let function = Function::new(node, dtype, nodes[usize::from(first?)].1);
                    if let Some((last, Some(to))) = direct
                        && last == id
                        && from.iter().all(|&array| array != to)
                    {
                        function.apply(&Run { to, from, len });
                        return Some(());
                    }
                    let to = tiny.take(dtype.size())?;
                    function.apply(&Run { to, from, len });
                    to
                }
            }
        };
        values[id].write(value);
    }
    // SAFETY: every node has its value.
    unsafe { tiny.store(map, values[..nodes.len()].assume_init_ref()) }
}

/// Where an operand starts, if its elements lie just as a node of type `dtype` holds its values.
#[inline(always)]
fn plain(arg: Arg<'_, CpuBuffer>, dtype: DType, owner: u64) -> Option<*mut u8> {
    let is_run = arg.layout.rank() == 1 && arg.layout.strides()[0] == 1;
    if arg.dtype == dtype && (is_run || arg.layout.is_contiguous()) {
        start(&arg, owner)
    } else {
        None
    }
}

#[inline(always)]
fn start(arg: &Arg<'_, CpuBuffer>, owner: u64) -> Option<*mut u8> {
    let block = CpuBuffer::address(arg.span, owner).ok()?;
    Some(block.wrapping_add(arg.layout.offset() * arg.dtype.size()))
}

/// What needs stack. Most maps need none, so it stays out of their loop.
struct Tiny<'a> {
    launch: &'a Launch<'a, CpuBuffer>,
    owner: u64,
    shape: [usize; 3],
    storage: *mut u8,
    used: usize,
}

impl Tiny<'_> {
    /// Room for a value of `size` bytes for each element.
    fn take(&mut self, size: usize) -> Option<*mut u8> {
        let start = self.storage.wrapping_add(self.used);
        self.used += (self.shape[1] * self.shape[2] * size).next_multiple_of(LINE);
        (self.used <= STORAGE).then_some(start)
    }

    fn part(&self, arg: Arg<'_, CpuBuffer>) -> Option<Part> {
        let steps = [0, *arg.layout.strides().first()?, *arg.layout.strides().last()?];
        Some(Part { start: start(&arg, self.owner)?, dtype: arg.dtype, shape: self.shape, steps })
    }

    /// The values of a node that has no operands.
    #[inline(never)]
    fn leaf(&mut self, map: &Map, node: Node, dtype: DType) -> Option<*const u8> {
        let (to, [_, rows, cols]) = (self.take(dtype.size())?, self.shape);
        // SAFETY: `to` has room for the values, and `Launch` vouches for an input.
        Some(unsafe {
            match node {
                Node::Input(index) => {
                    let input = self.part(self.launch.input(index.into()))?;
                    input.load(to, self.take(if input.dtype == dtype { 0 } else { 2 })?);
                    to
                }
                Node::Constant(at) => {
                    repeat(map.constants()[usize::from(at)], dtype, to, rows * cols)
                }
                _ => count(to, self.shape, [0, 0, cols]),
            }
        })
    }

    /// Stores all the outputs, or none.
    ///
    /// # Safety
    /// Each node's values are at its address.
    #[inline(never)]
    unsafe fn store(&mut self, map: &Map, values: &[*const u8]) -> Option<()> {
        let outputs = map.program().outputs();
        let are_native = outputs.iter().all(|output| output.1.compute() == output.1);
        let staging = self.take(if are_native { 0 } else { 2 })?;
        let part = |index: usize| self.part(self.launch.output(index));
        (1..outputs.len()).try_for_each(|index| part(index).map(drop))?;
        for (index, &(id, _)) in outputs.iter().enumerate() {
            // SAFETY: the caller's promise, and the outputs are the launch's to write.
            unsafe { part(index)?.store(values[usize::from(id)], staging) };
        }
        Some(())
    }
}
