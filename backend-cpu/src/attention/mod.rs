//! Attention that never holds the score matrix.
//!
//! Scores are made in tiles of keys by queries. With the queries along the vector lanes, the
//! softmax needs no sums across lanes, and keys and values are used as they lie, without packing.
//!
//! Where `bf16` has dot products, a word holds two terms. Weights and their gradients are then rounded
//! to it before they are multiplied, as on tensor cores, and all sums stay in `f32`.

mod backward;
mod dropout;
mod forward;
mod gradient;
mod lines;
mod softmax;

use std::ops::Range;

use bytemuck::cast_slice;
use ebbtide_core::DType;
use ebbtide_core::device::Operand;
use ebbtide_core::internal::{Named, Role};
use ebbtide_core::kernel::{self, DropoutMask};

pub(crate) use backward::Backward;
pub(crate) use forward::Forward;

use self::lines::Rows;
use crate::gemm::{Left, Right, Submatrix, Term, WIDEST, multiply};
use crate::number::Real;
use crate::operands::Operands;
use crate::simd::{slices, vectorized};
use crate::work::{dims, piece};

/// Queries in a tile, and the distance between the rows of everything that has one column for each.
const QUERIES: usize = WIDEST;
/// Keys in a tile.
const KEYS: usize = 96;
/// Queries whose running values are kept in registers together.
const LANES: usize = 32;
/// The most tiles of queries in a band, which share one reading of the keys and values.
const BAND: usize = 4;

/// The sizes and settings of one attention.
#[derive(Clone, Copy)]
pub(crate) struct Sizes {
    settings: kernel::Attention,
    dropout: Option<DropoutMask>,
    dtype: DType,
    batch: usize,
    heads: usize,
    /// Query heads for each key head.
    group: usize,
    queries: usize,
    keys: usize,
    key_dim: usize,
    value_dim: usize,
}

/// A position in the batch, and a head.
type Head = [usize; 2];

impl Sizes {
    pub(crate) fn new(
        settings: kernel::Attention,
        dropout: Option<DropoutMask>,
        operands: &Named<'_, Operand>,
    ) -> Self {
        let [batch, heads, queries, key_dim] = dims(&operands[Role::Q]);
        let [_, key_heads, keys, value_dim] = dims(&operands[Role::V]);
        let (dtype, group) = (operands[Role::Q].dtype, heads / key_heads);
        Self { settings, dropout, dtype, batch, heads, group, queries, keys, key_dim, value_dim }
    }

    /// Simple steps for one query.
    fn steps(&self) -> usize {
        self.keys * (self.key_dim + self.value_dim) / 4
    }

    /// Queries in a band: few enough that each thread gets several bands. It changes no sum.
    fn band_len(&self, threads: usize) -> usize {
        let tiles = self.queries.div_ceil(QUERIES);
        (self.batch * self.heads * tiles / (4 * threads)).clamp(1, BAND.min(tiles)) * QUERIES
    }

    /// How many bands of `len` queries all heads have.
    fn bands(&self, len: usize) -> usize {
        self.batch * self.heads * self.queries.div_ceil(len)
    }

    /// One of those. A head's last come first, since under a causal mask they take longest.
    fn band(&self, index: usize, len: usize) -> (Head, Range<usize>) {
        let per_head = self.queries.div_ceil(len);
        let (head, from_end) = (index / per_head, index % per_head);
        ([head / self.heads, head % self.heads], piece(per_head - 1 - from_end, len, self.queries))
    }

    fn key_head(&self, [batch, head]: Head) -> Head {
        [batch, head / self.group]
    }

    /// Where a query's log-sum-exp is.
    fn lse_position(&self, [batch, head]: Head, query: usize) -> usize {
        (batch * self.heads + head) * self.queries + query
    }

    /// How many keys the queries before `end` see.
    fn visible(&self, end: usize) -> usize {
        self.settings.causal.map_or(self.keys, |past| self.keys.min(end + past))
    }

    /// The first key of the first tile that the queries from `start` on must go over. Those that are
    /// past all keys go over the last tile, so that they too get results.
    fn first_key(&self, start: usize) -> usize {
        self.before_window(start).min(self.keys - 1) / KEYS * KEYS
    }

    /// How many keys are too early for a query.
    fn before_window(&self, query: usize) -> usize {
        self.settings.behind.map_or(0, |behind| query.saturating_sub(behind))
    }

    /// Those of `keys` that any of `queries` sees, from the start of a tile to the end of a word,
    /// unless there are none.
    fn seen(&self, keys: &Range<usize>, queries: &Range<usize>) -> Option<Range<usize>> {
        let start = keys.start.max(self.first_key(queries.start));
        Some(start..keys.end.min(self.visible(queries.end).next_multiple_of(2)))
            .filter(|seen| !seen.is_empty())
    }

    /// Applies the mask to a line of scores from `[query, key]` on, along one of those two axes.
    fn mask<T: Real>(
        &self,
        operands: &Operands<'_>,
        ([batch, head], [query, key]): (Head, [usize; 2]),
        along: usize,
        scores: &mut [T],
    ) {
        let Some(mask) = operands.optional(Role::Mask) else { return };
        let strides = operands.layout(Role::Mask).strides();
        let start = crate::strided::distance(&[batch, head, query, key], strides) as usize;
        let step = strides[2 + along] as usize;
        if mask.dtype == DType::Bool {
            for (i, score) in scores.iter_mut().enumerate() {
                *score = if mask.bytes[start + i * step] == 0 { T::LOWEST } else { *score };
            }
            return;
        }
        let mut buffer = [T::ZERO; QUERIES];
        for (index, scores) in scores.chunks_mut(QUERIES).enumerate() {
            let start = (start + index * QUERIES * step, step as isize);
            slices::add(scores, mask.view_every(start, scores.len(), &mut buffer));
        }
    }

    fn scale<T: Real>(&self, values: &mut [T]) {
        slices::scale(values, T::narrow(self.settings.scale));
    }

    /// Writes queries to columns for [`score`](Self::score). Floats take the scale here, where it costs
    /// least. Narrow terms would lose digits to it.
    fn query_columns<E: Term>(&self, queries: Rows<'_, E>, columns: &mut [E::Sum]) {
        queries.to_columns(columns);
        if E::PER_WORD == 1 {
            self.scale(columns);
        }
    }

    /// Fills a tile with masked scores, given its keys and the columns of its queries.
    fn score<E: Term>(
        &self,
        operands: &Operands<'_>,
        (head, queries, keys): (Head, &Range<usize>, &Range<usize>),
        (k, q): (Rows<'_, E>, &[E::Sum]),
        scores: &mut [E::Sum],
    ) {
        self.unmasked(k, q, [keys.len(), queries.len()], scores);
        self.hide(operands, (head, queries, keys), scores);
    }

    /// Fills a tile with the scaled products of so many keys and queries, after any soft cap.
    fn unmasked<E: Term>(
        &self,
        k: Rows<'_, E>,
        q: &[E::Sum],
        [keys, queries]: [usize; 2],
        scores: &mut [E::Sum],
    ) {
        dots(k, q, [keys, self.key_dim, queries], scores);
        if E::PER_WORD > 1 {
            self.scale(scores);
        }
        self.cap(scores);
    }

    fn cap<T: Real>(&self, scores: &mut [T]) {
        if let Some(cap) = self.settings.cap {
            let (cap, inverse) = (T::narrow(cap), T::narrow(cap.recip()));
            vectorized!(|simd| for score in scores.iter_mut() {
                *score = (*score * inverse).tanh(simd) * cap;
            })
        }
    }

    /// Applies the mask to a tile, and hides what is outside a query's horizon and window.
    fn hide<T: Real>(
        &self,
        operands: &Operands<'_>,
        (head, queries, keys): (Head, &Range<usize>, &Range<usize>),
        scores: &mut [T],
    ) {
        let kernel::Attention { mask, behind, .. } = self.settings;
        if !mask && behind.is_none() && keys.end <= self.visible(queries.start + 1) {
            return;
        }
        for (key, scores) in keys.clone().zip(scores.chunks_mut(QUERIES)) {
            if self.settings.mask {
                self.mask(operands, (head, [queries.start, key]), 0, &mut scores[..queries.len()]);
            }
            let blind =
                self.settings.causal.map_or(0, |past| key.saturating_sub(queries.start + past));
            if blind > 0 {
                scores[..blind.min(QUERIES)].fill(T::LOWEST);
            }
            if let Some(behind) = self.settings.behind {
                let seeing = (key + behind + 1).saturating_sub(queries.start);
                scores[seeing.min(QUERIES)..].fill(T::LOWEST);
            }
        }
    }
}

/// Fills a tile with the products of `m` rows and `n` columns of `k` terms. Columns go on to the end
/// of a word, since later sums run along them.
fn dots<E: Term>(
    rows: Rows<'_, E>,
    columns: &[E::Sum],
    [m, k, n]: [usize; 3],
    tile: &mut [E::Sum],
) {
    let shape = [m, k, n.next_multiple_of(E::PER_WORD)];
    product::<E>(rows.along(), (cast_slice(columns), QUERIES), shape, tile, false);
}

/// Multiplies `[m, k]` by `[k, n]` terms into `c`, whose rows are as far apart as those of `b`.
fn product<E: Term>(
    a: Left<'_, E::Word>,
    (b, stride): (&[E::Word], usize),
    [m, k, n]: [usize; 3],
    c: &mut [E::Sum],
    add: bool,
) {
    let (b, c) = (Right::unpacked(b, stride), Submatrix::new(c, [m, n], stride));
    multiply(a, b, k.div_ceil(E::PER_WORD), c, add);
}
