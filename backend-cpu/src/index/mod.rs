//! Gather and scatter.
//!
//! Both walk blocks of the last two axes, so a short row costs little to start. Where one index serves a
//! whole row, as in an embedding, the row moves at once.

mod gather;
mod scatter;

use ebbtide_core::{Layout, MAX_RANK};

pub(crate) use self::gather::Gather;
pub(crate) use self::scatter::Scatter;
use crate::strided::distance;

/// The shape of the indices with the strides of a kernel's operands along it, in as few axes as will do
/// and at least two.
struct Walk {
    rank: usize,
    shape: [usize; MAX_RANK],
    /// Of the operand with that shape, of the indices, and of the operand that they point into. The last
    /// has 0 along the indexed axis.
    strides: [[isize; MAX_RANK]; 3],
    offsets: [usize; 3],
    /// The indexed axis, unless its length is 1. It is merged with no other.
    axis: Option<usize>,
}

/// An operand's first element in a block, and the strides of its rows and columns.
#[derive(Clone, Copy)]
struct Block {
    start: usize,
    steps: [isize; 2],
}

impl Block {
    #[inline(always)]
    fn at(self, row: usize, col: usize) -> usize {
        self.start.wrapping_add_signed(row as isize * self.steps[0] + col as isize * self.steps[1])
    }
}

impl Walk {
    fn new(layouts: [&Layout; 3], indexed: usize) -> Self {
        let (shape, offsets) = (layouts[0].shape(), layouts.map(Layout::offset));
        let strides = [[0; MAX_RANK]; 3];
        let mut walk = Self { rank: 0, shape: [1; MAX_RANK], strides, offsets, axis: None };
        for (axis, &len) in shape.iter().enumerate().filter(|&(_, &len)| len > 1) {
            let mut steps = layouts.map(|layout| layout.strides()[axis]);
            steps[2] = if axis == indexed { 0 } else { steps[2] };
            let joins = walk.rank.checked_sub(1).is_some_and(|last| {
                let mut pairs = walk.strides.iter().zip(steps);
                (axis != indexed && walk.axis != Some(last))
                    && pairs.all(|(strides, step)| strides[last] == step * len as isize)
            });
            walk.rank += usize::from(!joins);
            let last = walk.rank - 1;
            walk.shape[last] *= len;
            walk.strides.iter_mut().zip(steps).for_each(|(strides, step)| strides[last] = step);
            walk.axis = walk.axis.or((axis == indexed).then_some(last));
        }
        if walk.rank < 2 {
            walk.shape.swap(0, 1);
            walk.strides.iter_mut().for_each(|strides| strides.swap(0, 1));
            (walk.rank, walk.axis) = (2, walk.axis.map(|_| 1));
        }
        walk
    }

    fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    /// Each operand's block that starts at these coordinates.
    #[inline]
    fn blocks(&self, at: &[usize; MAX_RANK]) -> [Block; 3] {
        std::array::from_fn(|operand| {
            let strides = &self.strides[operand][..self.rank];
            let start = self.offsets[operand].wrapping_add_signed(distance(at, strides));
            Block { start, steps: [strides[self.rank - 2], strides[self.rank - 1]] }
        })
    }
}
