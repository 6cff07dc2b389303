//! How an operand's elements in one tile become a node's values, and back.

use std::slice;

use ebbtide_core::DType;

use crate::convert;
use crate::number::with_bits;
use crate::simd::{LINE, Upcoming, stream};
use crate::strided::copy_block;

/// An operand's part of a tile.
#[derive(Clone, Copy)]
pub(super) struct Part {
    pub(super) start: *mut u8,
    pub(super) dtype: DType,
    /// Layers, rows and columns, and the distance in elements between neighbours along each.
    pub(super) shape: [usize; 3],
    pub(super) steps: [isize; 3],
}

impl Part {
    /// Elements that lie side by side.
    #[inline]
    pub(super) fn packed(start: *mut u8, dtype: DType, shape: [usize; 3]) -> Self {
        let steps = [shape[1] * shape[2], shape[2], 1].map(usize::cast_signed);
        Self { start, dtype, shape, steps }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.shape[0] * self.shape[1] * self.shape[2]
    }

    /// Whether each layer (0) or row (1) follows the one before at the step of the columns, given that
    /// what lies inside it does.
    #[inline]
    pub(super) fn runs_on(&self, axis: usize) -> bool {
        let inside: usize = self.shape[axis + 1..].iter().product();
        self.shape[axis] == 1
            || self.steps[2].checked_mul(inside as isize) == Some(self.steps[axis])
    }

    #[inline]
    pub(super) fn is_dense(&self) -> bool {
        self.steps[2] == 1 && self.runs_on(1) && self.runs_on(0)
    }

    /// Whether its rows, which have no gaps, start and end with cache lines.
    pub(super) fn is_whole_lines(&self) -> bool {
        let steps = [0, 1].map(|axis| if self.shape[axis] > 1 { self.steps[axis] } else { 0 });
        let lens = (steps[0] | steps[1]).cast_unsigned() | self.shape[2];
        (self.start.addr() | lens.wrapping_mul(self.dtype.size())).is_multiple_of(LINE)
    }

    /// Where a row of a layer starts.
    #[inline(always)]
    pub(super) fn row(&self, [layer, row]: [usize; 2]) -> *mut u8 {
        let distance = layer as isize * self.steps[0] + row as isize * self.steps[1];
        self.start.wrapping_offset(distance * self.dtype.size() as isize)
    }

    /// Parts of one shape as rows and columns with each one's steps, if that keeps all in their order.
    #[inline]
    fn as_matrices<const N: usize>(parts: [&Self; N]) -> Option<([usize; 2], [[isize; 2]; N])> {
        let [layers, rows, cols] = parts[0].shape;
        let all = |test: &dyn Fn(&Self) -> bool| parts.iter().all(|part| test(part));
        let (shape, axis) = match (all(&|part| part.runs_on(1)), all(&|part| part.runs_on(0))) {
            (true, true) => ([1, layers * rows * cols], 0),
            (true, false) => ([layers, rows * cols], 0),
            _ if layers == 1 || all(&|part| part.steps[0] == part.steps[1] * rows as isize) => {
                ([layers * rows, cols], 1)
            }
            _ => return None,
        };
        Some((shape, parts.map(|part| [part.steps[axis], part.steps[2]])))
    }

    #[inline]
    fn is_native(&self) -> bool {
        self.dtype.compute() == self.dtype
    }

    /// Whether its elements lie just as a node holds its values.
    #[inline]
    pub(super) fn is_plain(&self) -> bool {
        self.is_dense() && self.is_native()
    }

    /// Copies the elements to `to`, in their compute type.
    ///
    /// # Safety
    /// The part is readable. `to` has room for its values, and for a narrow dtype so has `staging`
    /// for its elements. All three are aligned and apart.
    pub(super) unsafe fn load(&self, to: *mut u8, staging: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe {
            if self.is_native() {
                return self.copy_to(&Self::packed(to, self.dtype, self.shape));
            }
            let from = if self.is_dense() { self.start } else { staging };
            if !self.is_dense() {
                self.copy_to(&Self::packed(staging, self.dtype, self.shape));
            }
            let from = slice::from_raw_parts(from, self.len() * self.dtype.size());
            let to = slice::from_raw_parts_mut(to, self.len() * self.dtype.compute().size());
            convert::widen(self.dtype, from, to);
        }
    }

    /// The reverse of [`load`](Self::load). Values that were computed in place stay there.
    ///
    /// # Safety
    /// As for `load`, and the part is this thread's to write.
    pub(super) unsafe fn store(&self, from: *const u8, staging: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe {
            let from = self.narrow(from, if self.is_dense() { self.start } else { staging });
            if from != self.start {
                Self::packed(from.cast_mut(), self.dtype, self.shape).copy_to(self);
            }
        }
    }

    /// As [`store`](Self::store), past the caches where it can, asking for what is `upcoming`.
    ///
    /// # Safety
    /// As for `store`, and the thread calls [`fence`](crate::simd::fence) before the part is used.
    pub(super) unsafe fn stream(
        &self,
        from: *const u8,
        staging: *mut u8,
        upcoming: &mut [Upcoming],
    ) {
        let size = self.dtype.size();
        // SAFETY: the caller's promise.
        unsafe {
            match Self::as_matrices([self]) {
                Some(([rows, cols], [[step, 1]])) if rows == 1 || cols * size >= 2 * LINE => {
                    let to = (self.start, step * size as isize);
                    stream(self.narrow(from, staging), to, [rows, cols * size], upcoming);
                }
                _ => self.store(from, staging),
            }
        }
    }

    /// The memory that it covers, if that is runs of some length.
    #[inline]
    pub(super) fn lines(&self) -> Option<Upcoming> {
        let ([count, len], step) = match Self::as_matrices([self])? {
            ([rows, cols], [[step, 1]]) | ([cols, rows], [[1, step]]) => ([rows, cols], step),
            ([rows, cols], [[step, gap @ 2..=4]]) => ([rows, cols * gap as usize], step),
            _ => return None,
        };
        let size = self.dtype.size();
        let stride = step.cast_unsigned().wrapping_mul(size);
        (len * size >= LINE).then(|| Upcoming::new(self.start, [count, len * size], stride))
    }

    /// The values as they are stored: `from` itself, or for a narrow dtype in `to`.
    ///
    /// # Safety
    /// `from` holds the values, and `to` has room for the elements.
    unsafe fn narrow(&self, from: *const u8, to: *mut u8) -> *const u8 {
        if self.is_native() {
            return from;
        }
        // SAFETY: the caller's promise.
        unsafe {
            let from = slice::from_raw_parts(from, self.len() * self.dtype.compute().size());
            let to = slice::from_raw_parts_mut(to, self.len() * self.dtype.size());
            convert::narrow(self.dtype, from, to);
        }
        to
    }

    /// Copies it to a part of its shape and dtype.
    ///
    /// # Safety
    /// As for [`copy_block`].
    pub(super) unsafe fn copy_to(&self, to: &Self) {
        let copy = |from: (*mut u8, _), to: (*mut u8, _), shape| {
            // SAFETY: the caller's promise, and each block below lies inside its part.
            with_bits!(self.dtype, E => unsafe {
                copy_block::<E>((from.0.cast(), from.1), (to.0.cast(), to.1), shape);
            })
        };
        if let Some((shape, [own, theirs])) = Self::as_matrices([self, to]) {
            return copy((self.start, own), (to.start, theirs), shape);
        }
        // A block has the axis along which memory is dense, or else the longer one.
        let dense = (0..2).find(|&axis| self.steps[axis] == 1 || to.steps[axis] == 1);
        let inner = dense.unwrap_or(usize::from(self.shape[1] >= self.shape[0]));
        for index in 0..self.shape[1 - inner] {
            let at = if inner == 0 { [0, index] } else { [index, 0] };
            let [from, to] =
                [self, to].map(|part| (part.row(at), [part.steps[inner], part.steps[2]]));
            copy(from, to, [self.shape[inner], self.shape[2]]);
        }
    }
}
