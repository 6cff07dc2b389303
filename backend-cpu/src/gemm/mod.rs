//! Matrix products.
//!
//! The gemm crate is not used because it allocates its packing buffers itself and aborts if it
//! cannot, where ebbtide promises an error. Here they are scratch from the pool. Attention is
//! built from the same parts.
//!
//! Factors are made of [`Term`]s, which are packed into the [`Word`](tile::Word)s that a lane
//! multiplies. A float is both. Where [`has_dots`], `bf16` is a term too, and two of them make a
//! [`Pair`](dots::Pair).
//!
//! - [`Product`] computes a block of any size from [`Lines`] of terms, and does its own packing.
//! - [`multiply`] takes words that are already in cache.
//! - [`add_dots`] and [`add_lines`] multiply a vector by a matrix in memory.

mod batch;
mod blocked;
mod blocking;
mod dots;
mod epilogue;
mod few_rows;
mod lines;
mod matmul;
mod pack;
mod results;
mod submatrix;
mod tile;
mod vector;

pub(crate) use blocked::Product;
pub(crate) use blocking::Blocking;
pub(crate) use dots::has_dots;
pub(crate) use epilogue::Finish;
pub(crate) use lines::{Factor, Lines, Matrix};
pub(crate) use matmul::Matmul;
pub(crate) use pack::Term;
pub(crate) use submatrix::Submatrix;
pub(crate) use tile::{Left, Right, WIDEST, multiply, panel};
pub(crate) use vector::{add_dots, add_lines};

/// Evaluates `body` with `T` naming the [`Term`] in which a float dtype is multiplied.
macro_rules! with_term {
    ($dtype:expr, $T:ident => $body:expr) => {
        if $crate::gemm::has_dots($dtype) {
            type $T = half::bf16;
            $body
        } else {
            $crate::number::with_real!($dtype, $T => $body)
        }
    };
}
pub(crate) use with_term;
