//! Elementwise programs, interpreted one tile at a time.
//!
//! Each node, or [`chain`] of them, runs as a vector loop over a tile, and its value stays in the L1 cache
//! for its users.
//! Operands that are contiguous and of a compute type are read and written where they lie.

mod chain;
mod in_place;
mod inlined;
mod machine;
mod ops;
mod part;
mod plan;
mod sets;
mod tile;
mod tiling;
mod tiny;

use std::mem::MaybeUninit;

use ebbtide_core::DType;
use ebbtide_core::device::Operand;
use ebbtide_core::kernel::{Constant, Map};

pub(crate) use self::in_place::apply_in_place;
pub(crate) use self::inlined::Inlined;
pub(crate) use self::sets::Sets;
pub(crate) use self::tiny::run_if_tiny;
use crate::number::with_bits;
use crate::operands::Operands;
use crate::simd::vectorized;
use crate::work::{Arena, Crew, Needs, Routine};

pub(crate) struct Elementwise<'a> {
    map: &'a Map,
    elements: usize,
    /// Simple steps for each element.
    steps: usize,
}

impl<'a> Elementwise<'a> {
    pub(crate) fn new(map: &'a Map, output: &Operand) -> Self {
        let cost: usize = map.program().nodes().iter().map(|node| ops::cost(node.0)).sum();
        Self { map, elements: output.layout.numel(), steps: cost.div_ceil(4) }
    }
}

impl Routine for Elementwise<'_> {
    fn needs(&self) -> Needs {
        Needs::for_steps(self.elements.saturating_mul(self.steps))
    }

    fn run(&self, operands: &Operands<'_>, _: Arena<'_>, crew: &mut Crew<'_>) {
        let machine = machine::Machine::new(self.map, operands, 0);
        let steps = machine.tile_len() * self.steps;
        crew.split(machine.tiles(), steps, &|tiles, _| machine.run(tiles));
    }
}

/// Bytes of stack for nodes' values.
#[repr(align(64))]
struct Storage<const N: usize>(MaybeUninit<[u8; N]>);

impl<const N: usize> Storage<N> {
    #[inline(always)]
    fn new() -> Self {
        Self(MaybeUninit::uninit())
    }

    #[inline(always)]
    fn start(&mut self) -> *mut u8 {
        self.0.as_mut_ptr().cast()
    }
}

/// Writes a constant `len` times from `to` on, and returns `to`.
///
/// # Safety
/// `to` is aligned for `dtype` and has room for that.
#[inline(never)]
unsafe fn repeat(value: Constant, dtype: DType, to: *mut u8, len: usize) -> *const u8 {
    let bits = value.bits();
    with_bits!(dtype, E => vectorized!(|_| for i in 0..len {
        // SAFETY: the caller's promise.
        unsafe { to.cast::<E>().add(i).write(bits as E) };
    }));
    to
}

/// Numbers a tile's elements from `first` on, with its layers and rows so far apart, and returns `to`.
///
/// # Safety
/// `to` is aligned for `u32` and has room for the tile.
#[inline(never)]
unsafe fn count(to: *mut u8, shape: [usize; 3], [first, outer, down]: [usize; 3]) -> *const u8 {
    let [rows, cols] =
        if down == shape[2] { [1, shape[1] * shape[2]] } else { [shape[1], shape[2]] };
    vectorized!(|_| for row in 0..shape[0] * rows {
        let first = (first + row / rows * outer + row % rows * down) as u32;
        for col in 0..cols {
            // SAFETY: the caller's promise.
            unsafe { to.cast::<u32>().add(row * cols + col).write(first + col as u32) };
        }
    });
    to
}
