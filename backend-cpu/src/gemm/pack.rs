//! Turns the terms of a factor into the words that tiles read, in the order in which they read them.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use ebbtide_core::DType;

use super::tile::{Left, Right, Strips, Word, panel};
use super::{Factor, Lines};
use crate::number::Real;
use crate::simd::{Isa, VECTOR, Vector, lanes, prefetch, vectorized};
use crate::strided::{copy, span};
use crate::work::pieces;

/// Lines that are packed at once.
pub(super) const GROUP: usize = 16;
/// Terms that are copied at once, which fill the widest vector.
pub(super) const RUN: usize = 32;
/// A block that spans no more bytes stays in L1, so packing would gain nothing.
const COMPACT: usize = 32 << 10;

/// What factors are made of: `f32`, `f64`, or `bf16` where [`has_dots`](super::has_dots).
pub(crate) trait Term: Pod + Send + Sync {
    type Sum: Real;
    type Word: Word<Sum = Self::Sum>;

    /// The dtype that is read without conversion.
    const STORED: DType;
    /// Terms in a word.
    const PER_WORD: usize = size_of::<Self::Word>() / size_of::<Self>();

    /// A vector of words, each from one place in `first` and, if it has room, in `second`, or else
    /// a zero.
    ///
    /// # Safety
    /// Both are readable for a term in each lane.
    unsafe fn join<S: Isa>(
        simd: S,
        first: *const Self,
        second: Option<*const Self>,
    ) -> Words<S, Self>;
}

/// The bits of a vector of words.
pub(super) type Words<S, T> = <<T as Term>::Sum as Real>::Vector<S>;

impl<T: Real> Term for T {
    type Sum = T;
    type Word = T;

    const STORED: DType = T::DTYPE;

    #[inline(always)]
    unsafe fn join<S: Isa>(simd: S, first: *const T, _: Option<*const T>) -> T::Vector<S> {
        // SAFETY: the caller's promise.
        unsafe { Vector::load(simd, first) }
    }
}

/// Words of consecutive terms from `count` lines of `len`, with the distance from one line to the
/// next. They are copied to `buffer` unless the lines are whole words long and apart.
#[inline]
fn words_along<'a, T: Term>(
    (from, stride): (&'a [T], usize),
    [count, len]: [usize; 2],
    buffer: &'a mut [T::Word],
) -> (&'a [T::Word], usize) {
    if len.is_multiple_of(T::PER_WORD) && stride.is_multiple_of(T::PER_WORD) {
        let from = &from[..span([count, len], [stride, 1])];
        return (cast_slice(from), stride / T::PER_WORD);
    }
    let width = len.next_multiple_of(RUN);
    let to = cast_slice_mut::<_, T>(&mut *buffer);
    vectorized!(|_| for line in 0..count {
        let (from, to) = (&from[line * stride..], &mut to[line * width..][..width]);
        // Runs of a known length are copied without a call.
        let mut at = 0;
        while at < len {
            match from[at..].first_chunk::<RUN>() {
                Some(run) => to[at..][..RUN].copy_from_slice(run),
                None => to[at..len].copy_from_slice(&from[at..len]),
            }
            at += RUN;
        }
        if !len.is_multiple_of(T::PER_WORD) {
            to[len] = T::zeroed();
        }
    });
    (buffer, width / T::PER_WORD)
}

/// A block of a factor whose lines are its terms, if it is best read where it lies. Its lines are
/// readable for `len` words.
#[inline]
fn compact<'a, T: Term>(
    lines: &'a dyn Lines<T>,
    terms: &Range<usize>,
    [start, len]: [usize; 2],
) -> Option<(&'a [T::Word], usize)> {
    let (data, stride) = lines.stored().filter(|_| T::PER_WORD == 1)?;
    let block =
        data[terms.start * stride + start..].get(..span([terms.len(), len], [stride, 1]))?;
    (size_of_val(block) <= COMPACT).then(|| (cast_slice(block), stride))
}

/// A block of a left factor, in place unless it is transposed or its words must be made.
#[inline]
pub(super) fn pack_left<'a, T: Term>(
    factor: Factor<'a, T>,
    [rows, terms]: [Range<usize>; 2],
    to: &'a mut [T::Word],
    buffer: &'a mut [T],
) -> Strips<'a, T::Word> {
    let (height, depth) = (rows.len(), terms.len());
    if !factor.transposed {
        let from = factor.lines.view(rows, terms, buffer);
        let (data, stride) = words_along(from, [height, depth], to);
        return Left { data, strides: [stride, 1] }.into();
    }
    if let Some((data, stride)) = compact(factor.lines, &terms, [rows.start, height]) {
        return Left { data, strides: [1, stride] }.into();
    }
    let (step, from) = (T::Word::rows(), factor.lines.view(terms, rows, buffer));
    let stride = depth.div_ceil(T::PER_WORD) * step + VECTOR;
    words_across(from, [depth, height], to, [step, stride]);
    Strips { first: Left { data: to, strides: [1, step] }, stride }
}

/// A block of a right factor: in place, or in contiguous panels of whole vectors.
#[inline]
pub(super) fn pack_right<'a, T: Term>(
    factor: Factor<'a, T>,
    [terms, cols]: [Range<usize>; 2],
    to: &'a mut [T::Word],
    (buffer, words): (&mut [T], &mut [T::Word]),
) -> Right<'a, T::Word> {
    let padded = cols.len().next_multiple_of(lanes::<T::Sum>());
    if !factor.transposed
        && let Some((data, stride)) = compact(factor.lines, &terms, [cols.start, padded])
    {
        return Right::unpacked(data, stride);
    }
    let (depth, width) = (terms.len().div_ceil(T::PER_WORD), panel::<T::Sum>().min(padded));
    let panel_stride = depth * width;
    if factor.transposed {
        if padded > cols.len() {
            to[cols.len() / width * panel_stride..][..panel_stride].fill(Zeroable::zeroed());
        }
        for group in pieces(cols.clone(), GROUP.min(width)) {
            let (col, count) = (group.start - cols.start, group.len());
            let from = factor.lines.view(group, terms.clone(), buffer);
            let (from, stride) = words_along(from, [count, terms.len()], words);
            let to = &mut to[col / width * panel_stride + col % width..];
            copy((from, [stride, 1]), (to, [1, width]), [count, depth]);
        }
    } else {
        // Lines that need no copy are taken all at once.
        let at_once = if factor.lines.stored().is_some() { terms.len() } else { GROUP };
        for group in pieces(terms.clone(), at_once) {
            let to = &mut to[(group.start - terms.start) / T::PER_WORD * width..];
            let shape = [group.len(), cols.len()];
            let from = factor.lines.view(group, cols.clone(), buffer);
            words_across(from, shape, to, [width, panel_stride]);
        }
    }
    Right { data: to, row_stride: width, panel_stride }
}

/// Makes rows of words from `terms` lines of `len`, each word from consecutive lines. The columns
/// are dealt out to panels of `width`. Whole vectors are written, so a row may run over into the
/// next one, and the last past its panel.
#[inline(never)]
fn words_across<T: Term>(
    from: (&[T], usize),
    shape: [usize; 2],
    to: &mut [T::Word],
    panels: [usize; 2],
) {
    vectorized!(|simd| deal(simd, from, shape, to, panels))
}

#[inline(always)]
fn deal<S: Isa, T: Term>(
    simd: S,
    (from, stride): (&[T], usize),
    [terms, len]: [usize; 2],
    to: &mut [T::Word],
    [width, panel_stride]: [usize; 2],
) {
    let (lanes, rows) = (Words::<S, T>::LANES, terms.div_ceil(T::PER_WORD));
    let last_panel = (len - 1) / width;
    let last_width = (len - last_panel * width).next_multiple_of(lanes);
    assert!(last_panel == 0 || width.next_multiple_of(lanes) <= panel_stride + last_width);
    assert!(last_panel * panel_stride + (rows - 1) * width + last_width <= to.len());
    // Far enough to hide the latency of memory, whether the lines are short or long.
    let ahead = stride * (4096 / (len * size_of::<T>())).clamp(4, 32);
    for row in 0..rows {
        let (term, to) = (row * T::PER_WORD, to.as_mut_ptr().wrapping_add(row * width));
        let has_second = T::PER_WORD > 1 && term + 1 < terms;
        let first = &from[term * stride..];
        let second = if has_second { &first[stride..] } else { first };
        if len + lanes > second.len() {
            // Memory ends here, so the last vectors are read from copies.
            each_vector(
                [len, lanes, width, panel_stride],
                #[inline(always)]
                |col, at| {
                    let [first, second] = [first, second].map(|line| padded(&line[col..len]));
                    // SAFETY: the copies have a term for each lane, and `to` was checked.
                    unsafe {
                        let words =
                            T::join(simd, first.as_ptr(), has_second.then_some(second.as_ptr()));
                        words.store(to.add(at).cast());
                    }
                },
            );
            continue;
        }
        each_vector(
            [len, lanes, width, panel_stride],
            #[inline(always)]
            |col, at| {
                let (first, second) =
                    (first.as_ptr().wrapping_add(col), second.as_ptr().wrapping_add(col));
                prefetch(first.wrapping_add(ahead));
                if T::PER_WORD > 1 {
                    prefetch(second.wrapping_add(ahead));
                }
                // SAFETY: both lines are readable for a vector past `len`, and `to` was checked.
                unsafe {
                    T::join(simd, first, has_second.then_some(second)).store(to.add(at).cast())
                };
            },
        );
    }
}

/// Calls `visit(column, place)` for each vector in one row of all the panels.
#[inline(always)]
fn each_vector([len, lanes, width, panel_stride]: [usize; 4], mut visit: impl FnMut(usize, usize)) {
    let (mut col, mut end, mut at, mut panel) = (0, width, 0, 0);
    while col < len {
        visit(col, at);
        (col, at) = (col + lanes, at + lanes);
        if col >= end {
            panel += panel_stride;
            (col, end, at) = (end, end + width, panel);
        }
    }
}

/// The first terms, and zeros if there are too few for the widest vector.
#[inline(never)]
fn padded<T: Term>(terms: &[T]) -> [T; VECTOR] {
    let (mut padded, len) = ([T::zeroed(); VECTOR], terms.len().min(VECTOR));
    padded[..len].copy_from_slice(&terms[..len]);
    padded
}
