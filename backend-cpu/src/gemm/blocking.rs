//! How a product is cut into blocks for the threads, and its sums into slabs for the caches.
//!
//! Slabs follow from the product's shape and the instruction set alone, so an element's value does
//! not depend on the block in which it falls.

use std::ops::Range;

use bytemuck::cast_slice_mut;

use super::Term;
use super::blocked::Buffers;
use super::pack::{GROUP, RUN};
use super::tile::{ROWS, WIDEST, Word};
use crate::simd::{is_avx2, lanes};
use crate::work::{Arena, GRAIN, piece};

/// From this many rows on slabs are larger, which saves passes over the left factor and the result.
const TALL: usize = 256;
/// About as many rows of the left factor are packed, or loaded ahead, at once.
const HEIGHT: usize = 48;
/// The most sums that are finished at once. They stay in L1.
const FINISHED: usize = 6 << 10;
/// The most columns in a block.
const BROADEST: usize = 1024;

/// The most rows in a block, and the most words and columns in a slab.
fn limits(rows: usize, copies_left: bool) -> [usize; 3] {
    match rows {
        ..TALL => [rows, 256, 256],
        // Vectors take words faster than L3 delivers them, so a slab shares L2 with the bands that pass.
        // More rows pay for packing a narrow one, unless each block must copy them too.
        _ if is_avx2() => [1024, 512, if copies_left { 128 } else { 64 }],
        // The block's sums and its part of the left factor stay in L3.
        _ => [512, 512, 256],
    }
}

/// How a product is cut into blocks.
#[derive(Clone, Copy)]
pub(crate) struct Blocking {
    /// Rows and columns of a whole block.
    pub(crate) block: [usize; 2],
    shape: [usize; 2],
    /// Rows in a band, and terms in a slab, which make whole words.
    pub(super) band: [usize; 2],
}

impl Blocking {
    /// For `count` products of `[m, k, n]`.
    pub(crate) fn new<T: Term>(
        [m, k, n]: [usize; 3],
        count: usize,
        threads: usize,
        copies_left: bool,
    ) -> Self {
        let threads = threads.min(Self::steps([m, k, n], count).div_ceil(2 * GRAIN)).max(1);
        let ([tallest, deepest, widest], words) = (limits(m, copies_left), k.div_ceil(T::PER_WORD));
        // Each slab starts as far into a cache line as the first.
        let depth = words.div_ceil(words.div_ceil(deepest)).next_multiple_of(16).min(words);
        // A shallow slab may be wider, so that the result is written in longer lines. With a single
        // strip of rows that would only take more scratch.
        let widest = match deepest / words {
            8.. if m <= ROWS => 2 * WIDEST,
            shallowness => (widest * shallowness.max(1)).min(BROADEST),
        };
        let units = [T::Word::rows(), 2 * lanes::<T::Sum>()];
        let block = |down: usize, across: usize| {
            let (rows, cols) = (m.div_ceil(down), n.div_ceil(across));
            [rows.next_multiple_of(units[0]).min(m), cols.next_multiple_of(units[1]).min(n)]
        };
        // The time of the busiest thread. Each block packs its part of the right factor, which
        // costs as much as some more rows, and reads its part of the left one.
        let time = |&[rows, cols]: &[usize; 2]| {
            let blocks = count * m.div_ceil(rows) * n.div_ceil(cols);
            blocks.div_ceil(threads).saturating_mul((rows + 32) * (cols + 16))
        };
        let [down, across] = [m.div_ceil(tallest), n.div_ceil(widest)];
        let grids =
            (across..n.div_ceil(units[1]).min(across + threads - 1) + 1).flat_map(|across| {
                let turns = (count * down * across).div_ceil(threads);
                [turns, turns + 1].map(|turns| block(turns * threads / (count * across), across))
            });
        let least = block(down, across);
        let block = if threads > 1 { grids.min_by_key(time).unwrap_or(least) } else { least };
        let band = [HEIGHT.next_multiple_of(units[0]), depth * T::PER_WORD];
        Self { block, shape: [m, n], band }
    }

    /// The work of `count` products, in simple steps.
    pub(crate) fn steps([m, k, n]: [usize; 3], count: usize) -> usize {
        // A narrow product takes as long as one that fills a vector.
        (count * n.max(16)).saturating_mul(k).saturating_mul(m + 16) / 16
    }

    pub(crate) fn blocks(&self) -> usize {
        self.shape[0].div_ceil(self.block[0]) * self.shape[1].div_ceil(self.block[1])
    }

    /// The rows and columns of a block.
    pub(crate) fn locate(&self, index: usize) -> [Range<usize>; 2] {
        let across = self.shape[1].div_ceil(self.block[1]);
        let piece = |axis: usize, at| piece(at, self.block[axis], self.shape[axis]);
        [piece(0, index / across), piece(1, index % across)]
    }

    /// The most rows that are finished at once.
    pub(super) fn group<T: Term>(&self) -> usize {
        let strips = FINISHED / (self.block[1] * T::Word::rows());
        (strips.max(1) * T::Word::rows()).min(self.band[0])
    }

    /// The lengths of a thread's [`Buffers`], in terms.
    pub(crate) fn lens(&self) -> [usize; 3] {
        let ([height, depth], width) = (self.band, self.block[1].next_multiple_of(WIDEST));
        let height = height.min(self.block[0]);
        // Room for whole strips of any height, each with a spare vector, or for lines of whole runs.
        let strips = height.next_multiple_of(ROWS).max(height.next_multiple_of(32));
        let left = strips * (depth.next_multiple_of(RUN) + 8);
        [depth * width, left, (height.max(GROUP) * depth).max(GROUP * width)]
    }

    pub(crate) fn buffers<'a, T: Term>(&self, arena: &mut Arena<'a>) -> Buffers<'a, T> {
        let [right, left, lines] = arena.take::<T, 3>(self.lens());
        Buffers {
            right: cast_slice_mut(right),
            left: cast_slice_mut(left),
            lines,
            band: self.band,
            group: self.group::<T>(),
        }
    }
}
