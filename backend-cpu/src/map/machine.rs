//! Walks over the tiles of a map. While one is computed and stored, the next is asked for, so that
//! memory is never idle.

use std::ops::Range;

use ebbtide_core::MAX_RANK;
use ebbtide_core::kernel::Map;
use smallvec::{SmallVec, smallvec};

use super::Storage;
use super::chain::TOGETHER;
use super::plan::{Action, Plan, Varies};
use super::tile::Tile;
use super::tiling::{square, strip, transposed_axis};
use crate::operands::{Bound, Operands};
use crate::simd::{Upcoming, fence, is_avx2, is_past_caches, stream_steps};
use crate::strided::coordinates;

/// Bytes of stack that hold a tile's values: enough for the largest program to have short tiles.
pub(super) const STORAGE: usize = 40 << 10;
/// The most elements in a tile whose operands come from a cache, and in one that waits for memory.
const TILE: [usize; 2] = [1024, 512];
/// Likewise from a cache, for at most one function or chain: little is read twice, and each tile costs a start.
const SIMPLE_TILE: usize = 4096;
/// The rows of a tile when an operand is transposed, as for `TILE`. Memory delivers short runs slowly.
const ACROSS: [usize; 2] = [16, 64];
/// A node's loop takes this many elements at a time, and the rest more slowly.
const WHOLE: usize = 64;

/// The address of each node's values.
pub(super) type Values = SmallVec<[*const u8; 64]>;

pub(super) struct Machine<'a> {
    pub(super) map: &'a Map,
    pub(super) operands: &'a Operands<'a>,
    pub(super) shape: &'a [usize],
    pub(super) plan: Plan,
    /// Values that vary no more than this are the same in every tile, and computed before the first.
    pub(super) fixed: Varies,
    pub(super) slot_bytes: usize,
    /// A bit for each output that its node may be computed into, and for each that is written past the
    /// caches.
    direct: u32,
    streamed: u32,
    /// A bit for each operand whose next tile is asked for, and over how many steps.
    fetched: (u32, usize),
    /// Whether the chains ask for what they read next instead.
    pub(super) fetches_in_chain: bool,
    /// Those of a tile's layers, rows and columns.
    pub(super) axes: [usize; 3],
    pub(super) tile: [usize; 3],
    /// Its length along each axis of the shape, and the tiles along each.
    sides: [usize; MAX_RANK],
    grid: [usize; MAX_RANK],
}

impl<'a> Machine<'a> {
    /// The first `unread` inputs are not read by chains, so a caller can give their values.
    pub(super) fn new(map: &'a Map, operands: &'a Operands<'a>, unread: usize) -> Self {
        let (inputs, outputs) = (operands.inputs(), operands.outputs());
        let shape = outputs[0].operand.layout.shape();
        let (last, elements) = (shape.len() - 1, shape.iter().product::<usize>());
        let bytes = |bound: &Bound<'_>| elements.saturating_mul(bound.dtype.size());
        let total = |all: &[Bound<'_>]| all.iter().map(bytes).fold(0, usize::saturating_add);
        // What is updated in place is in the cache already.
        let direct = bits(outputs, |output| inputs.iter().all(|input| input.block != output.block));
        let streamed = if is_past_caches(total(outputs)) { direct } else { 0 };
        let large = is_past_caches(total(inputs).saturating_add(total(outputs)) / 2);

        let (mut plan, transposed) = (Plan::default(), transposed_axis(shape, operands));
        // Taller tiles, or more values, leave a transposed map rows that a chain had better find packed.
        let packs = transposed.is_some() && (large || map.program().nodes().len() > 8);
        plan.fill(map, operands, if packs { inputs.len() } else { unread }, transposed.is_some());
        let width = if map.program().nodes().iter().any(|node| node.1.size() == 8) { 8 } else { 4 };
        let capacity = match STORAGE / (plan.slots * width) {
            len @ ..WHOLE => 1 << len.ilog2(),
            len => len - len % WHOLE,
        };
        let computed = plan.steps.iter().map(|step| step.action);
        let computed =
            computed.filter(|action| matches!(action, Action::Apply(..) | Action::Chain(..)));
        let is_simple = computed.count() <= 1;
        // Whether one chain does all the reading and writing of memory.
        let is_one_loop = is_simple
            && plan.steps.iter().all(|step| match step.action {
                Action::Load(at, _) => is_broadcast(&inputs[usize::from(at)]),
                action => matches!(action, Action::Chain(..)),
            });
        let (axes, tile) = match transposed {
            Some(axis) => {
                // Along a distant axis, the tile that reads the rest of a cache line comes much later.
                square(shape, axis, [ACROSS[usize::from(large || axis + 1 < last)], capacity])
            }
            None if is_one_loop && plan.steps.len() == 1 && direct == 1 => strip(shape, capacity),
            None if is_one_loop || is_simple && !large => strip(shape, capacity.min(SIMPLE_TILE)),
            None => strip(shape, capacity.min(TILE[usize::from(large)])),
        };
        let mut sides = [1; MAX_RANK];
        axes.iter().zip(tile).for_each(|(&axis, len)| sides[axis] = len);
        let grid =
            std::array::from_fn(|axis| shape.get(axis).map_or(1, |len| len.div_ceil(sides[axis])));
        let fixed = if grid[last] == 1 { Varies::WithColumn } else { Varies::Never };
        let len: usize = tile.iter().product();

        let pauses = pauses((&plan, fixed), (operands, streamed), len);
        // Asked for all at once, a tile would only stall the core.
        let fetched = match large && pauses >= 2 && !is_one_loop {
            true => {
                bits(inputs, |input| !is_broadcast(input)) | (direct & !streamed) << inputs.len()
            }
            false => 0,
        };
        let (fetched, slot_bytes) =
            ((fetched, pauses), len.next_multiple_of(WHOLE).min(len.next_power_of_two()) * width);
        Self {
            map,
            operands,
            shape,
            plan,
            fixed,
            slot_bytes,
            direct,
            streamed,
            fetched,
            fetches_in_chain: large && is_one_loop && !are_foreseen(inputs),
            axes,
            tile,
            sides,
            grid,
        }
    }

    pub(super) fn tiles(&self) -> usize {
        self.grid.iter().product()
    }

    pub(super) fn tile_len(&self) -> usize {
        self.tile.iter().product()
    }

    #[inline]
    pub(super) fn is_direct(&self, output: usize) -> bool {
        self.direct >> output & 1 == 1
    }

    /// Computes the values that vary no more than `fixed`, in the slots of `storage`.
    ///
    /// # Safety
    /// That has [`STORAGE`] bytes, aligned to a cache line.
    pub(super) unsafe fn first_values(&self, storage: *mut u8, fixed: Varies) -> Values {
        let mut values: Values = smallvec![std::ptr::null(); self.map.program().nodes().len()];
        let tile = Tile { machine: self, storage, origin: [0; MAX_RANK], shape: self.tile };
        for step in self.plan.steps.iter().filter(|step| step.varies <= fixed) {
            // SAFETY: the first tile lies inside the shape, a fixed value's operands are fixed, and
            // it writes only its slot. No output is the same view as a fixed input, which repeats.
            values[step.node] = unsafe { tile.evaluate(step, &values, &mut []) };
        }
        values
    }

    #[inline]
    pub(super) fn is_streamed(&self, output: usize) -> bool {
        self.streamed >> output & 1 == 1
    }

    /// Computes tiles that no other call is given.
    #[inline(never)]
    pub(super) fn run(&self, tiles: Range<usize>) {
        let mut storage = Storage::<STORAGE>::new();
        let storage = storage.start();
        // SAFETY: it is such storage.
        let mut values = unsafe { self.first_values(storage, self.fixed) };
        let place = coordinates(&self.grid[..self.shape.len()], tiles.start);
        let origin = std::array::from_fn(|axis| place[axis] * self.sides[axis]);
        let mut tile = Tile { machine: self, storage, origin, shape: self.tile };
        self.trim(&mut tile);
        let (mut next, mut upcoming) = (tile, SmallVec::<[Upcoming; 8]>::new());
        for _ in tiles {
            if self.fetched.0 != 0 {
                self.advance(&mut next);
                upcoming.clear();
                let all = self.operands.inputs().iter().chain(self.operands.outputs()).enumerate();
                for (_, bound) in all.filter(|(index, _)| self.fetched.0 >> index & 1 == 1) {
                    upcoming
                        .extend(next.part(bound).lines().map(|lines| lines.over(self.fetched.1)));
                }
            }
            // SAFETY: the tile lies inside the shape and is this call's, and fixed values are set.
            unsafe { tile.compute(&mut values, &mut upcoming) };
            self.advance(&mut tile);
        }
        if self.streamed != 0 {
            fence();
        }
    }

    /// Goes to the next place in the grid, or from the last to the first.
    #[inline]
    fn advance(&self, tile: &mut Tile<'_>) {
        for (axis, &len) in self.shape.iter().enumerate().rev() {
            tile.origin[axis] += self.sides[axis];
            if tile.origin[axis] < len {
                break;
            }
            tile.origin[axis] = 0;
        }
        self.trim(tile);
    }

    /// Gives a tile what the shape has left from its origin on.
    #[inline]
    fn trim(&self, tile: &mut Tile<'_>) {
        for (side, &axis) in self.axes.iter().enumerate() {
            tile.shape[side] = self.tile[side].min(self.shape[axis] - tile.origin[axis]);
        }
    }
}

/// How often a tile of `len` elements stops to ask for memory.
fn pauses(
    (plan, fixed): (&Plan, Varies),
    (operands, streamed): (&Operands<'_>, u32),
    len: usize,
) -> usize {
    let is_copied = |at: u16| !operands.inputs()[usize::from(at)].operand.layout.is_contiguous();
    let varying = plan.steps.iter().filter(|step| step.varies > fixed);
    let each = varying.map(|step| match (step.action, step.output) {
        (Action::Chain(..), _) => len.div_ceil(TOGETHER),
        (action, output) => {
            let stream = output.map(usize::from).filter(|index| streamed >> index & 1 == 1);
            usize::from(matches!(action, Action::Apply(..)))
                + usize::from(matches!(action, Action::Load(at, _) if is_copied(at)))
                + stream.map_or(0, |at| stream_steps(len * operands.outputs()[at].dtype.size()))
        }
    });
    each.sum()
}

/// Whether the processor loads these inputs faster when it is not asked to. That takes two streams, with
/// little arithmetic for each byte.
fn are_foreseen(inputs: &[Bound<'_>]) -> bool {
    let is_stream = |input: &&Bound<'_>| !is_broadcast(input) && input.dtype.size() >= 4;
    is_avx2() && inputs.iter().filter(is_stream).count() >= 2
}

fn is_broadcast(input: &Bound<'_>) -> bool {
    input.operand.layout.strides().contains(&0)
}

/// A bit for each operand that passes the test.
fn bits(all: &[Bound<'_>], test: impl Fn(&Bound<'_>) -> bool) -> u32 {
    all.iter().rev().fold(0, |bits, bound| bits << 1 | u32::from(test(bound)))
}
