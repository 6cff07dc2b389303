//! Pooling to a given size, where windows may differ in length and overlap.

use std::ops::Range;

use crate::call::known;
use crate::expr::Takes;
use crate::kernel::PoolKind;
use crate::{DType, Device, Expr, Op, Pair, PoolOptions, Result, Tensor, keepdim, shape};

/// Up to so many long windows are summed in place, with a launch each. More are gathered first.
const FEW: usize = 16;
/// The most pixels in a plane that is worth transposing first.
const SMALL_PLANE: usize = 4096;

/// The input positions that each of `outputs` windows covers.
fn windows(len: usize, outputs: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    (0..outputs).map(move |at| at * len / outputs..((at + 1) * len).div_ceil(outputs))
}

impl<D: Device> Tensor<D> {
    /// Means over windows chosen to give `[batch?, channels, h, w]` a height and width of `size`.
    #[track_caller]
    pub fn adaptive_avg_pool2d(&self, size: impl Into<Pair>) -> Result<Self> {
        let _op = Op::enter("adaptive_avg_pool2d");
        self.erased().adaptive(PoolKind::Mean, size.into().0).map(Tensor::retype)
    }

    /// Maxima over windows chosen to give `[batch?, channels, h, w]` a height and width of `size`.
    #[track_caller]
    pub fn adaptive_max_pool2d(&self, size: impl Into<Pair>) -> Result<Self> {
        let _op = Op::enter("adaptive_max_pool2d");
        self.erased().adaptive(PoolKind::Max, size.into().0).map(Tensor::retype)
    }
}

impl Tensor {
    fn adaptive(&self, kind: PoolKind, size: [usize; 2]) -> Result<Self> {
        Takes::Floats.check(self.dtype())?;
        let input = self.resampled_from(size)?;
        let _known = known(&self.with_image_size(size), &[self]);
        if size == [1, 1] && kind == PoolKind::Mean {
            return self.mean(keepdim([-2, -1]));
        }
        if (0..2).all(|axis| input[axis] % size[axis] == 0) {
            return self.pool(kind, PoolOptions::new([input[0] / size[0], input[1] / size[1]]));
        }
        let wide = self.cast(self.dtype().compute())?;
        let planes: usize = self.shape()[..self.rank() - 2].iter().product();
        // Every step is quickest in long rows, so many small planes go side by side.
        let pooled = if planes > input[1] && input[0] * input[1] <= SMALL_PLANE {
            let turned = wide.reshape_to(&[planes, input[0], input[1]])?.permute([1, 2, 0])?;
            let pooled = turned.contiguous()?.windows_from(0, kind, size)?.permute([2, 0, 1])?;
            pooled.contiguous()?.reshape_to(&self.with_image_size(size))?
        } else {
            wide.windows_from(self.rank() - 2, kind, size)?
        };
        pooled.cast(self.dtype())
    }

    /// Pools the axis `down` and the next.
    fn windows_from(&self, down: usize, kind: PoolKind, size: [usize; 2]) -> Result<Self> {
        // A mean starts with whole rows, which are quick to add. Of equal maxima the first in the
        // order of rows must win, so those start across.
        match kind {
            PoolKind::Max => self.window_maxima(down + 1, size[1])?.window_maxima(down, size[0]),
            _ => self.window_means(down, size[0])?.window_means(down + 1, size[1]),
        }
    }

    /// Splits `axis` into windows and their taps. Shorter windows repeat their last position.
    fn window_taps(&self, axis: usize, outputs: usize) -> Result<Self> {
        let len = self.shape()[axis];
        // Rounding outwards adds at most one position at each end of a window.
        let taps = len / outputs + (len % outputs).min(2);
        let mut shape = shape::with(self.shape(), axis, outputs);
        shape.insert(axis + 1, taps);
        if len.is_multiple_of(outputs) {
            return self.reshape_to(&shape);
        }
        let positions = windows(len, outputs)
            .flat_map(|w| (0..taps).map(move |t| (w.start + t).min(w.end - 1) as i32));
        let positions = Self::from_iter(&[outputs * taps], self.context(), positions)?;
        self.index_select(axis, &positions)?.reshape_to(&shape)
    }

    fn window_maxima(&self, axis: usize, outputs: usize) -> Result<Self> {
        let values = self.window_taps(axis, outputs)?;
        values.gather(axis + 1, &values.argmax(keepdim(axis + 1))?)?.squeeze(axis + 1)
    }

    fn window_means(&self, axis: usize, outputs: usize) -> Result<Self> {
        let (len, cx, dtype) = (self.shape()[axis], self.context(), self.dtype());
        if len.is_multiple_of(outputs) {
            return self.window_taps(axis, outputs)?.mean(axis + 1);
        }
        let trailing = &[1, 1][..self.rank() - 1 - axis];
        let column = |len: usize, more: &[usize]| [&[len], more, trailing].concat();
        let lens = windows(len, outputs).map(|window| window.len() as i32);
        if outputs <= FEW && len >= 4 * outputs {
            let sum = |w: Range<usize>| self.narrow(axis, w.start, w.len())?.sum(keepdim(axis));
            let sums = windows(len, outputs).map(sum).collect::<Result<Vec<_>>>()?;
            let lens = Self::from_iter(&column(outputs, &[]), cx, lens)?;
            return Self::map([&Self::cat(&sums, axis)?, &lens], |[sum, len]| {
                sum / len.cast(dtype)
            });
        }
        let values = self.window_taps(axis, outputs)?;
        let taps = values.shape()[axis + 1];
        let lens = Self::from_iter(&column(outputs, &[1]), cx, lens)?;
        let tap =
            Self::arange(0, taps as i64, 1, DType::I32, cx)?.reshape_to(&column(taps, &[]))?;
        let share = |[x, tap, len]: [Expr; 3]| tap.lt(len).where_(x / len.cast(dtype), 0.0);
        Self::map([&values, &tap, &lens], share)?.sum(axis + 1)
    }
}
