//! Where a tensor's elements lie in its storage.
//!
//! Plain arithmetic with no checks on arguments: tensors check theirs first, and a launch checks
//! that each finished layout stays inside its block.

use std::fmt;
use std::ops::Range;

/// The most axes that a tensor can have.
pub const MAX_RANK: usize = 8;

/// A shape, with strides and an offset in elements. Strides may be zero or negative.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
// Every launch writes several, and a vector's store is slow where it crosses a cache line or a page.
#[repr(align(16))]
pub struct Layout {
    rank: usize,
    shape: [usize; MAX_RANK],
    strides: [isize; MAX_RANK],
    offset: usize,
}

impl Layout {
    /// One element at `offset`, with no axes.
    pub(crate) const fn point(offset: usize) -> Self {
        Self { rank: 0, shape: [0; MAX_RANK], strides: [0; MAX_RANK], offset }
    }

    /// So many elements side by side from `offset` on.
    #[inline]
    pub(crate) fn run(offset: usize, len: usize) -> Self {
        let mut layout = Self::point(offset);
        layout.push(len, 1);
        layout
    }

    /// Row-major from offset 0. The shape has passed `shape::check`.
    #[inline]
    pub(crate) fn contiguous(shape: &[usize]) -> Self {
        let mut layout = Self::point(0);
        layout.set_contiguous(shape);
        layout
    }

    /// Gives a point the axes of [`contiguous`](Self::contiguous).
    #[inline(always)]
    pub(crate) fn set_contiguous(&mut self, shape: &[usize]) {
        self.rank = shape.len();
        let mut stride = 1;
        for (axis, &len) in shape.iter().enumerate().rev() {
            self.shape[axis] = len;
            self.strides[axis] = stride;
            stride *= len.max(1) as isize;
        }
    }

    /// Whether it is contiguous and has just that shape.
    #[inline]
    pub(crate) fn is_dense(&self, shape: &[usize]) -> bool {
        let mut expected = 1;
        self.rank == shape.len()
            && (0..self.rank).rev().all(|axis| {
                let (len, stride) = (shape[axis], expected);
                expected *= len as isize;
                self.shape[axis] == len && (self.strides[axis] == stride || len == 1)
            })
    }

    /// At most `MAX_RANK` pairs of length and stride.
    pub(crate) fn from_axes(offset: usize, axes: impl IntoIterator<Item = (usize, isize)>) -> Self {
        let mut layout = Self::point(offset);
        for (len, stride) in axes {
            layout.push(len, stride);
        }
        layout
    }

    /// Whether its last axis and such an axis after it are one run of evenly spaced elements.
    #[inline]
    pub(crate) fn runs_into(&self, len: usize, stride: isize) -> bool {
        self.strides().last() == Some(&(stride * len as isize))
    }

    /// Adds an axis at the end, or `joins` it to the last one, which [runs into](Self::runs_into) it.
    #[inline]
    pub(crate) fn append(&mut self, mut len: usize, stride: isize, joins: bool) {
        if joins {
            self.rank -= 1;
            len *= self.shape[self.rank];
        }
        self.push(len, stride);
    }

    #[inline]
    fn push(&mut self, len: usize, stride: isize) {
        self.shape[self.rank] = len;
        self.strides[self.rank] = stride;
        self.rank += 1;
    }

    /// The number of axes.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The length of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    /// The distance in elements between neighbours along each axis. Along an axis of length 1 it
    /// can be anything.
    #[inline]
    pub fn strides(&self) -> &[isize] {
        &self.strides[..self.rank]
    }

    /// The position of element `[0, 0, ...]`.
    #[inline]
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The number of elements.
    #[inline]
    pub fn numel(&self) -> usize {
        self.shape().iter().product()
    }

    /// The length and stride of each axis.
    #[inline]
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> + ExactSizeIterator {
        self.shape().iter().copied().zip(self.strides().iter().copied())
    }

    /// Whether the elements follow each other in row-major order from the offset.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        let mut expected = 1;
        for (len, stride) in self.axes().rev() {
            if len != 1 && stride != expected {
                return self.numel() == 0;
            }
            expected *= len as isize;
        }
        true
    }

    /// From the lowest position that an element has to one past the highest.
    #[inline]
    pub fn extent(&self) -> Range<usize> {
        match (self.rank, self.shape[0], self.strides[0]) {
            (1, len @ 1.., 1) => self.offset..self.offset.saturating_add(len),
            _ => self.extent_of_any(),
        }
    }

    fn extent_of_any(&self) -> Range<usize> {
        let (mut low, mut high) = (self.offset, self.offset);
        for (len, stride) in self.axes() {
            if len == 0 {
                return 0..0;
            }
            let reach = (len - 1).saturating_mul(stride.unsigned_abs());
            match stride < 0 {
                // A layout that reaches below zero must not pass a bounds check.
                true if reach > low => return 0..usize::MAX,
                true => low -= reach,
                false => high = high.saturating_add(reach),
            }
        }
        low..high.saturating_add(1)
    }

    /// The position of the element that is `index`-th in row-major order.
    pub fn position(&self, mut index: usize) -> usize {
        let mut position = self.offset;
        for (len, stride) in self.axes().rev() {
            position = position.wrapping_add_signed((index % len.max(1)) as isize * stride);
            index /= len.max(1);
        }
        position
    }

    /// Keeps `len` positions of `axis`, from `start`, which are all inside the layout.
    pub(crate) fn narrow(&self, axis: usize, start: usize, len: usize) -> Self {
        assert!(start + len <= self.shape()[axis], "narrowing past the end of an axis");
        self.step(axis, start, len, 1)
    }

    /// Keeps `len` positions of `axis`, from `start` in steps of `step`.
    pub(crate) fn step(&self, axis: usize, start: usize, len: usize, step: isize) -> Self {
        let mut layout = *self;
        if len > 0 && self.numel() > 0 {
            layout.offset = self.offset.wrapping_add_signed(start as isize * self.strides[axis]);
        }
        layout.shape[axis] = len;
        if len > 1 {
            layout.strides[axis] *= step;
        }
        layout
    }

    /// The given axes, in the given order. Leaving one out selects its position 0.
    pub(crate) fn select_axes(&self, order: impl IntoIterator<Item = usize>) -> Self {
        Self::from_axes(self.offset, order.into_iter().map(|a| (self.shape[a], self.strides[a])))
    }

    /// Whether it can [`broadcast`](Self::broadcast) to `shape`.
    #[inline]
    pub(crate) fn stretches_to(&self, shape: &[usize]) -> bool {
        let mut lens = self.shape().iter().rev().zip(shape.iter().rev());
        self.rank <= shape.len() && lens.all(|(&own, &len)| own == len || own == 1)
    }

    /// Once it is stretched, the stride of the axis that is `back` from the end, the last being 1.
    #[inline]
    pub(crate) fn stretched_stride(&self, back: usize) -> isize {
        match self.rank.checked_sub(back) {
            Some(axis) if self.shape[axis] != 1 => self.strides[axis],
            _ => 0,
        }
    }

    /// Stretched to `shape` by NumPy's rules, if they allow it.
    pub(crate) fn broadcast(&self, shape: &[usize]) -> Option<Self> {
        let added = shape.len().checked_sub(self.rank)?;
        let mut layout = Self::point(self.offset);
        for (axis, &len) in shape.iter().enumerate() {
            match axis.checked_sub(added) {
                Some(own) if self.shape[own] == len => layout.push(len, self.strides[own]),
                Some(own) if self.shape[own] != 1 => return None,
                _ => layout.push(len, 0),
            }
        }
        Some(layout)
    }

    /// The same elements in the same order under `shape`, if strides can express that.
    pub(crate) fn reshape(&self, shape: &[usize]) -> Option<Self> {
        let mut layout = Self::contiguous(shape);
        layout.offset = self.offset;
        if self.is_contiguous() {
            return Some(layout);
        }
        // Each new axis must divide one run of evenly spaced elements.
        let mut runs = [*self];
        Self::coalesce(&mut runs, 0..self.rank);
        let mut runs = runs[0].axes().rev();
        let (mut left, mut stride) = (1, 1);
        for (axis, &len) in shape.iter().enumerate().rev() {
            if left == 1 && len != 1 {
                (left, stride) = runs.next()?;
            }
            if left % len != 0 {
                return None;
            }
            layout.strides[axis] = stride;
            left /= len;
            stride *= len as isize;
        }
        Some(layout)
    }

    /// Among `axes`, drops those of length 1 and merges neighbours that every layout walks as one
    /// run. The layouts agree on the lengths of `axes`. Returns how many of those are left.
    pub(crate) fn coalesce(layouts: &mut [Layout], axes: Range<usize>) -> usize {
        let mut end = axes.start;
        for axis in axes.clone() {
            let len = layouts[0].shape[axis];
            if len == 1 {
                continue;
            }
            let joins = |l: &Layout| l.strides[end - 1] == l.strides[axis] * len as isize;
            let merge = end > axes.start && layouts.iter().all(joins);
            end += usize::from(!merge);
            for layout in layouts.iter_mut() {
                layout.shape[end - 1] = if merge { layout.shape[end - 1] * len } else { len };
                layout.strides[end - 1] = layout.strides[axis];
            }
        }
        if end < axes.end {
            for layout in layouts {
                let kept = layout.select_axes((0..end).chain(axes.end..layout.rank));
                *layout = kept;
            }
        }
        end - axes.start
    }

    /// Whether two elements may share a position. They cannot if each axis steps past all that the axes
    /// with shorter steps reach, as it does in any view of a dense tensor but broadcasts and windows.
    #[inline]
    pub(crate) fn repeats(&self) -> bool {
        if self.rank == 1 {
            return self.strides[0] == 0 && self.shape[0] > 1;
        }
        !nests(self.axes().rev()) && !self.nests_in_some_order()
    }

    #[inline(never)]
    fn nests_in_some_order(&self) -> bool {
        let mut axes: [_; MAX_RANK] = std::array::from_fn(|a| (self.shape[a], self.strides[a]));
        let axes = &mut axes[..self.rank];
        axes.sort_unstable_by_key(|&(_, stride)| stride.unsigned_abs());
        nests(axes.iter().copied())
    }
}

/// Whether each axis steps past all that those before it reach.
#[inline]
fn nests(axes: impl Iterator<Item = (usize, isize)>) -> bool {
    let mut reach = 0usize;
    axes.filter(|&(len, _)| len > 1).all(|(len, stride)| {
        let (step, before) = (stride.unsigned_abs(), reach);
        reach = reach.saturating_add((len - 1).saturating_mul(step));
        step > before
    })
}

impl fmt::Debug for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} by {:?} from {}", self.shape(), self.strides(), self.offset)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use fastrand::Rng;

    use super::*;

    fn really_repeats(layout: &Layout) -> bool {
        let positions = (0..layout.numel()).map(|index| layout.position(index));
        positions.collect::<BTreeSet<_>>().len() < layout.numel()
    }

    #[test]
    fn no_shared_position_is_missed() {
        let (mut rng, mut without_a_zero) = (Rng::with_seed(0), 0);
        for _ in 0..5000 {
            let axes = (0..rng.usize(..5)).map(|_| (rng.usize(1..5), rng.isize(-12..13)));
            let layout = Layout::from_axes(200, axes);
            if really_repeats(&layout) {
                assert!(layout.repeats(), "{layout:?}");
                without_a_zero += usize::from(!layout.strides().contains(&0));
            }
        }
        assert!(without_a_zero > 500);
    }

    /// A slice, flip, permutation, diagonal, reshape or broadcast.
    fn some_view(layout: Layout, rng: &mut Rng) -> Layout {
        let (axis, mut axes) = (rng.usize(..layout.rank()), Vec::from_iter(layout.axes()));
        let (len, step) = (axes[axis].0, rng.usize(1..4));
        let start = rng.usize(..len.div_ceil(2));
        match rng.u32(..11) {
            0..2 => return layout.step(axis, start, (len - start).div_ceil(step), step as isize),
            2..4 => return layout.step(axis, len - 1, len, -1),
            4..6 => rng.shuffle(&mut axes),
            6..8 if axis > 0 => {
                let (other, stride) = axes.remove(axis);
                axes[0] = (axes[0].0.min(other), axes[0].1 + stride);
            }
            8..10 => {
                let mut shape = layout.shape().to_vec();
                let factor = (2..=len).find(|factor| len % factor == 0).unwrap_or(1);
                shape[axis] /= factor;
                shape[(axis + 1) % layout.rank()] *= factor;
                return layout.reshape(&shape).unwrap_or(layout);
            }
            _ => axes.insert(axis, (step, 0)),
        }
        Layout::from_axes(layout.offset(), axes.into_iter().take(MAX_RANK))
    }

    #[test]
    fn it_is_exact_for_the_views_that_tensors_have() {
        let mut rng = Rng::with_seed(1);
        for _ in 0..1000 {
            let shape = Vec::from_iter((0..rng.usize(1..5)).map(|_| rng.usize(1..7)));
            let mut layout = Layout::contiguous(&shape);
            for _ in 0..5 {
                layout = some_view(layout, &mut rng);
                assert_eq!(layout.repeats(), really_repeats(&layout), "{layout:?}");
                if layout.repeats() {
                    break;
                }
            }
        }
    }
}
