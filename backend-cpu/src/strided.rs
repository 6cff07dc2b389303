//! Copies of strided blocks, transposes among them, and walks over strided axes.

use std::ptr::copy_nonoverlapping;

use ebbtide_core::MAX_RANK;

use crate::simd::vectorized;

/// Beyond so many bytes, the time to start a row no longer counts.
const LONG: usize = 4096;

/// The rows that are copied one by one before they are doubled.
const FIRST_ROWS: usize = 16;

/// Copies a block of `[rows, cols]` elements. Each side is its first element and its two strides.
///
/// # Safety
/// Every element of `from` is readable, every element of `to` is writable, and none is in both.
#[inline(never)]
pub(crate) unsafe fn copy_block<E: Copy>(
    from: (*const E, [isize; 2]),
    to: (*mut E, [isize; 2]),
    [rows, cols]: [usize; 2],
) {
    // SAFETY: the caller's promise.
    unsafe {
        match (from.1, to.1) {
            ([step, 1], [1, to_step]) if rows.min(cols) > 1 && step != 0 => {
                transpose((from.0, step), (to.0, to_step), [rows, cols]);
            }
            ([1, step], [to_step, 1]) if rows.min(cols) > 1 && (step != 0 || cols < 4) => {
                transpose((from.0, step), (to.0, to_step), [cols, rows]);
            }
            // One short row over and over is quicker to copy from its own copies.
            ([0, _], [to_step, 1])
                if to_step == cols as isize && rows > 2 * FIRST_ROWS && cols < 64 =>
            {
                copy_rows(from, to, [FIRST_ROWS, cols]);
                let mut done = FIRST_ROWS * cols;
                while done < rows * cols {
                    copy_nonoverlapping(to.0, to.0.add(done), done.min(rows * cols - done));
                    done *= 2;
                }
            }
            _ => copy_rows(from, to, [rows, cols]),
        }
    }
}

/// Writes `to[c][r] = from[r][c]`. Each side is its first element and the stride of its rows.
///
/// # Safety
/// As for [`copy_block`].
unsafe fn transpose<E: Copy>(from: (*const E, isize), to: (*mut E, isize), shape: [usize; 2]) {
    // SAFETY: the caller's promise, and the rest is a part of both blocks.
    unsafe {
        let [row, col] = transpose_most(from, to, shape).map(usize::cast_signed);
        let rest = [shape[0] - row as usize, shape[1] - col as usize];
        if !rest.contains(&0) {
            let from = (from.0.offset(row * from.1 + col), [from.1, 1]);
            copy_rows(from, (to.0.offset(col * to.1 + row), [1, to.1]), rest);
        }
    }
}

/// Does what vectors can of [`transpose`], and gives the row and column where the rest starts.
///
/// # Safety
/// As for [`copy_block`].
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
unsafe fn transpose_most<E>(
    from: (*const E, isize),
    to: (*mut E, isize),
    [rows, cols]: [usize; 2],
) -> [usize; 2] {
    #[cfg(target_arch = "x86_64")]
    if size_of::<E>() > 1 && matches!(crate::simd::Level::get(), crate::simd::Level::Avx512(_)) {
        // SAFETY: the caller's promise, and the level's.
        unsafe { crate::simd::x86::transpose_wide(from, to, [rows, cols]) };
        return [rows, 0];
    }
    #[cfg(target_arch = "x86_64")]
    if !matches!(crate::simd::Level::get(), crate::simd::Level::Scalar) {
        let side = 16 / size_of::<E>();
        // A vector may run past a short row into the next, so the last few are left for later.
        let (done, rest) = match (rows >= 2 * side, cols >= side) {
            (true, true) => ([rows, cols], [rows, 0]),
            (false, true) if rows >= side => {
                // SAFETY: the caller's promise, and every level but the scalar one has AVX2.
                unsafe { crate::simd::x86::transpose_short(from, to, [rows, cols]) };
                return [rows, 0];
            }
            (false, true) if to.1 == rows as isize && cols >= 2 * side => {
                ([rows, cols - side], [0, cols - side])
            }
            (true, false) if from.1 == cols as isize && rows >= 3 * side => {
                ([rows - side, cols], [rows - side, 0])
            }
            _ => return [0, 0],
        };
        // SAFETY: every level but the scalar one has AVX2. Short rows have at least two elements and
        // no gaps, so the `side` rows that are left hold all that a vector overshoots.
        unsafe {
            match rest == [rows, 0] {
                true => crate::simd::x86::transpose::<E, true>(from, to, done),
                false => crate::simd::x86::transpose::<E, false>(from, to, done),
            }
        }
        return rest;
    }
    [0, 0]
}

/// # Safety
/// As for [`copy_block`].
#[inline(never)]
unsafe fn copy_rows<E: Copy>(
    (from, from_strides): (*const E, [isize; 2]),
    (to, to_strides): (*mut E, [isize; 2]),
    [rows, cols]: [usize; 2],
) {
    if let ([from_step, step @ (0 | 1)], [to_step, 1]) = (from_strides, to_strides)
        && 8usize.is_multiple_of(size_of::<E>())
    {
        let (from, to, repeated) = ((from, from_step), (to, to_step), step == 0);
        // SAFETY: the caller's promise, and each row has at least one piece.
        unsafe {
            match cols * size_of::<E>() {
                8..16 => return copy_pieces::<E, 8>(from, to, [rows, cols], repeated),
                16..32 => return copy_pieces::<E, 16>(from, to, [rows, cols], repeated),
                32..64 => return copy_pieces::<E, 32>(from, to, [rows, cols], repeated),
                64..=LONG => return copy_pieces::<E, 64>(from, to, [rows, cols], repeated),
                _ => {}
            }
        }
    }
    // Starting a row costs more than copying a very short one, so then the columns are the rows.
    let ([rows, cols], from_strides, to_strides) = if cols < 8 && rows > 2 * cols {
        ([cols, rows], [from_strides[1], from_strides[0]], [to_strides[1], to_strides[0]])
    } else {
        ([rows, cols], from_strides, to_strides)
    };
    // SAFETY: only elements of the two blocks are touched.
    unsafe {
        vectorized!(|_| for row in 0..rows as isize {
            let (from, to) = (from.offset(row * from_strides[0]), to.offset(row * to_strides[0]));
            match (from_strides[1], to_strides[1]) {
                (1, 1) => copy_nonoverlapping(from, to, cols),
                (0, 1) => fill(to, *from, cols),
                (-1, 1) => copy_row((from, -1), (to, 1), cols),
                (2, 1) => copy_row((from, 2), (to, 1), cols),
                (from_step, to_step) => copy_row((from, from_step), (to, to_step), cols),
            }
        })
    }
}

/// Copies rows, or fills each with one `repeated` element, in pieces of `BYTES`. The last piece
/// overlaps its neighbour, so that a row costs neither a call nor a loop over what is left.
///
/// # Safety
/// As for [`copy_block`], with rows of at least `BYTES` whose elements have 1, 2, 4 or 8.
unsafe fn copy_pieces<E: Copy, const BYTES: usize>(
    (from, from_step): (*const E, isize),
    (to, to_step): (*mut E, isize),
    [rows, cols]: [usize; 2],
    repeated: bool,
) {
    let last = cols - BYTES / size_of::<E>();
    // SAFETY: each piece lies inside its row.
    unsafe {
        vectorized!(|_| for row in 0..rows as isize {
            let (from, to) = (from.offset(row * from_step), to.offset(row * to_step));
            let mut at = 0;
            if repeated {
                let value = *from;
                while at < cols {
                    fill(to.add(at.min(last)), value, BYTES / size_of::<E>());
                    at += BYTES / size_of::<E>();
                }
            }
            while at < cols {
                let start = at.min(last);
                copy_nonoverlapping(from.add(start), to.add(start), BYTES / size_of::<E>());
                at += BYTES / size_of::<E>();
            }
        })
    }
}

#[inline(always)]
unsafe fn fill<E: Copy>(to: *mut E, value: E, len: usize) {
    for i in 0..len {
        // SAFETY: `copy_block` passes one of its rows.
        unsafe { to.add(i).write(value) };
    }
}

#[inline(always)]
unsafe fn copy_row<E: Copy>(from: (*const E, isize), to: (*mut E, isize), len: usize) {
    for i in 0..len as isize {
        // SAFETY: `copy_block` passes one of its rows.
        unsafe { to.0.offset(i * to.1).write(*from.0.offset(i * from.1)) };
    }
}

/// Fills each row of `to`, which has `cols` elements, with the start of the slice that `line` gives for it.
#[inline(always)]
pub(crate) fn copy_slices<'a, E: Copy + 'a>(
    to: &mut [E],
    cols: usize,
    line: impl Fn(usize) -> &'a [E],
) {
    macro_rules! in_pieces {
        ($bytes:literal) => {{
            // As in `copy_pieces`.
            let len = $bytes / size_of::<E>();
            for (row, to) in to.chunks_exact_mut(cols).enumerate() {
                let from = &line(row)[..cols];
                to[..len].copy_from_slice(&from[..len]);
                to[cols - len..][..len].copy_from_slice(&from[cols - len..][..len]);
            }
        }};
    }
    match cols * size_of::<E>() {
        8..16 => in_pieces!(8),
        16..32 => in_pieces!(16),
        32..64 => in_pieces!(32),
        64..128 => in_pieces!(64),
        _ => {
            let rows = to.chunks_exact_mut(cols).enumerate();
            rows.for_each(|(row, to)| to.copy_from_slice(&line(row)[..cols]));
        }
    }
}

/// How many elements a block spans from its first to its last.
pub(crate) fn span([rows, cols]: [usize; 2], strides: [usize; 2]) -> usize {
    if rows == 0 || cols == 0 { 0 } else { (rows - 1) * strides[0] + (cols - 1) * strides[1] + 1 }
}

/// [`copy_block`] between slices that start with their blocks.
#[inline]
pub(crate) fn copy<E: Copy>(
    (from, from_strides): (&[E], [usize; 2]),
    (to, to_strides): (&mut [E], [usize; 2]),
    shape: [usize; 2],
) {
    assert!(span(shape, from_strides) <= from.len() && span(shape, to_strides) <= to.len());
    if shape.contains(&0) {
        return;
    }
    let from = (from.as_ptr(), from_strides.map(usize::cast_signed));
    // SAFETY: each block lies inside its slice, as just checked.
    unsafe { copy_block(from, (to.as_mut_ptr(), to_strides.map(usize::cast_signed)), shape) }
}

/// The coordinates of the element that is `index`-th in row-major order.
#[inline]
pub(crate) fn coordinates(shape: &[usize], mut index: usize) -> [usize; MAX_RANK] {
    let mut coordinates = [0; MAX_RANK];
    for axis in (1..shape.len()).rev() {
        (index, coordinates[axis]) = (index / shape[axis], index % shape[axis]);
    }
    coordinates[0] = index;
    coordinates
}

/// How many elements from the first one these coordinates lead. Extra coordinates are ignored.
#[inline]
pub(crate) fn distance(coordinates: &[usize], strides: &[isize]) -> isize {
    coordinates.iter().zip(strides).map(|(&at, &stride)| at as isize * stride).sum()
}
