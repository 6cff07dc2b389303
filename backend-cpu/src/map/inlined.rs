//! A map that runs inside another kernel, on stretches of elements that stay in the cache.
//!
//! It takes the steps of any other map and rounds where a store would, so it gives the same bits.

use std::slice;

use bytemuck::cast_slice_mut;
use ebbtide_core::DType;
use ebbtide_core::internal::Named;
use ebbtide_core::kernel::Map;
use smallvec::SmallVec;

use super::Storage;
use super::machine::{Machine, STORAGE, Values};
use super::plan::{Action, STAGING, Varies};
use super::tile::Tile;
use crate::convert;
use crate::number::Number;
use crate::operands::{Bound, Operands};
use crate::strided::coordinates;

pub(crate) struct Inlined<'a> {
    machine: &'a Machine<'a>,
    /// Of the nodes that never vary, which all threads read.
    fixed: Values,
    /// Whether the kernel gives the first input.
    is_given: bool,
}

// SAFETY: the fixed values are only read, and outlive it.
unsafe impl Sync for Inlined<'_> {}

impl Inlined<'_> {
    /// Calls `work` with a map of one output. Its inputs are `given`, of which only the shape and
    /// dtype count, and then `others`.
    #[inline(never)]
    pub(crate) fn with(
        (map, operands): (&Map, &Operands<'_>),
        (given, others): (Option<Bound<'_>>, &[Bound<'_>]),
        work: impl FnOnce(&Inlined<'_>),
    ) {
        let inputs: SmallVec<[_; 12]> = given.iter().chain(others).copied().collect();
        // An output that is also an input is never computed into, and nothing here stores it.
        let (signature, outputs) = (operands.0.signature, &inputs[..1]);
        let operands = Operands(Named { signature, inputs: &inputs, outputs });
        let machine = &Machine::new(map, &operands, usize::from(given.is_some()));
        let mut storage = Storage::<STORAGE>::new();
        // SAFETY: it is such storage. The given input is contiguous, so it is not one of these values.
        let fixed = unsafe { machine.first_values(storage.start(), Varies::Never) };
        work(&Inlined { machine, fixed, is_given: given.is_some() });
    }

    /// Sets `stretch` to the output from row-major index `start` on, in the type that a kernel reads
    /// it as. If the first input is given, `stretch` holds that, and the output is left for the
    /// kernel to round as it stores it.
    pub(crate) fn compute<T: Number>(&self, start: usize, stretch: &mut [T]) {
        self.compute_bytes(start, cast_slice_mut(stretch), size_of::<T>());
    }

    #[inline(never)]
    fn compute_bytes(&self, mut start: usize, mut stretch: &mut [u8], size: usize) {
        let machine @ Machine { map, shape, plan, .. } = self.machine;
        assert!(start + stretch.len() / size <= shape.iter().product());
        let (mut storage, mut values) =
            (Storage::<STORAGE>::new(), Values::from_slice(&self.fixed));
        let (storage, (result, dtype)) = (storage.start(), map.program().outputs()[0]);
        let dtype = if self.is_given { dtype.compute() } else { dtype };
        assert_eq!(size, dtype.size().max(4));
        while !stretch.is_empty() {
            let origin = coordinates(shape, start);
            let tile =
                Tile { machine, storage, origin, shape: self.reach(&origin, stretch.len() / size) };
            let (len, staging) = (tile.shape[1] * tile.shape[2], tile.slot(STAGING));
            let part = stretch.split_off_mut(..len * size).expect("the tile is within the stretch");
            // SAFETY: the tile lies inside the shape and fits a slot, fixed values are the same in all
            // of its places, and each step follows its operands. `part` holds the tile as `dtype` is
            // read, and no step writes it.
            unsafe {
                for step in plan.steps.iter().filter(|step| step.varies != Varies::Never) {
                    values[step.node] = match step.action {
                        Action::Load(0, _) if self.is_given => part.as_ptr(),
                        _ => tile.evaluate(step, &values, &mut []),
                    };
                }
                reload(dtype, values[usize::from(result)], staging, part);
            }
            start += len;
        }
    }

    /// The largest tile at `origin` with at most `left` elements, which follow one another.
    fn reach(&self, origin: &[usize], left: usize) -> [usize; 3] {
        let shape = self.machine.shape;
        let (last, most) = (shape.len() - 1, left.min(self.machine.tile_len()));
        let cols = most.min(shape[last] - origin[last]);
        let is_stacked = cols == shape[last] && last > 0;
        [
            1,
            if is_stacked { (most / cols).min(shape[last - 1] - origin[last - 1]) } else { 1 },
            cols,
        ]
    }
}

/// Fills `to` with a node's values as storing them in `dtype` and reading them again would.
///
/// # Safety
/// `from` holds as many values as `to`, and is `to` itself or apart from it. `staging` has room for
/// as many, and is apart from both.
unsafe fn reload(dtype: DType, mut from: *const u8, staging: *mut u8, to: &mut [u8]) {
    let len = to.len() / dtype.size().max(4);
    // SAFETY: the caller's promise. `from` is read before `to` is written.
    unsafe {
        if dtype.compute() != dtype {
            let wide = slice::from_raw_parts(from, to.len());
            convert::narrow(dtype, wide, slice::from_raw_parts_mut(staging, len * dtype.size()));
            from = staging;
        }
        if from != to.as_ptr() {
            convert::widen(dtype, slice::from_raw_parts(from, len * dtype.size()), to);
        }
    }
}
