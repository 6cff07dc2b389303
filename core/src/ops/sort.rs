//! Sorting. It is stable in both directions, and NaN counts as the largest value.

use crate::call::known;
use crate::kernel::Kernel;
use crate::tensor::launch::{compute, output};
use crate::{Axis, DType, Device, Op, Result, Tensor, op, shape};

/// From this length on, `topk` of a few elements sorts only the candidates.
const SIFTED: usize = 1024;
/// It does so from a shorter length on, if there are elements enough to pay for the added launches.
const SIFTED_IF_MANY: (usize, usize) = (128, 1 << 18);

impl<D: Device> Tensor<D> {
    /// The `I32` positions that put each lane along `axis` in order.
    #[track_caller]
    pub fn argsort(&self, axis: impl Axis, descending: bool) -> Result<Self> {
        let _op = Op::enter("argsort");
        self.erased().argsort_erased(axis.signed(), descending).map(Tensor::retype)
    }

    /// The elements in order along `axis`, and the `I32` positions that they came from.
    #[track_caller]
    pub fn sort(&self, axis: impl Axis, descending: bool) -> Result<(Self, Self)> {
        let _op = Op::enter("sort");
        let order = self.argsort(axis, descending)?;
        Ok((self.gather(axis, &order)?, order))
    }

    /// The `k` largest elements along `axis`, largest first, and their `I32` positions.
    #[track_caller]
    pub fn topk(&self, k: usize, axis: impl Axis) -> Result<(Self, Self)> {
        let _op = Op::enter("topk");
        self.erased()
            .topk_erased(k, axis.signed())
            .map(|(values, order)| (values.retype(), order.retype()))
    }
}

impl Tensor {
    fn argsort_erased(&self, axis: isize, descending: bool) -> Result<Self> {
        let _known = known(self.shape(), &[self]);
        let [_, len, _] = shape::around(self.shape(), shape::lane_axis(axis, self.rank())?);
        shape::check_indexable(len)?;
        self.detach().by_rows(axis, |rows| {
            let order = output(rows.shape(), DType::I32)?;
            let [order] = compute(&Kernel::Sort { descending }, &[rows], [order])?;
            Ok(order.with_range(Some((0, len as i64 - 1))))
        })
    }

    fn topk_erased(&self, k: usize, axis: isize) -> Result<(Self, Self)> {
        let axis = shape::lane_axis(axis, self.rank())?;
        let [_, len, _] = shape::around(self.shape(), axis);
        if k > len || (self.rank() == 0 && k == 0) {
            return Err(op::invalid(format!("cannot take {k} from an axis of length {len}")));
        }
        let mut taken = shape::Dims::from(self.shape());
        taken.iter_mut().skip(axis).take(1).for_each(|len| *len = k);
        let _known = known(&taken, &[self]);
        let long = len >= SIFTED || len >= SIFTED_IF_MANY.0 && self.numel() >= SIFTED_IF_MANY.1;
        let order = if k == 1 && self.rank() > 0 && self.dtype() != DType::Bool {
            self.argmax(axis)?.unsqueeze(axis)?
        } else if k > 0 && long && k <= len / 16 && self.dtype() != DType::Bool {
            shape::check_indexable(len)?;
            self.detach().by_rows(axis, |rows| rows.sift(k))?
        } else if k < len {
            self.argsort(axis, true)?.narrow(axis, 0, k)?.copy()?
        } else {
            self.argsort(axis, true)?
        };
        Ok((self.gather(axis, &order)?, order))
    }

    /// The positions of each row's `k` largest elements, without sorting the whole row. They all lie
    /// in the `k` blocks whose largest elements come first, or in what is left after the last block.
    fn sift(&self, k: usize) -> Result<Self> {
        let [rows, len] = self.dims()?;
        let width = (len / k).isqrt();
        let whole = len - len % width;
        let positions = |start, end| Self::arange(start, end, 1, DType::I32, self.context());
        let peaks = self.narrow(1, 0, whole)?.reshape_to(&[rows, len / width, width])?.max(2)?;
        // In their own order, the blocks keep equal elements in theirs.
        let blocks = peaks.argsort(1, true)?.narrow(1, 0, k)?.sort(1, false)?.0.unsqueeze(2)?;
        let inside = Self::map([&blocks, &positions(0, width as i64)?], |[block, position]| {
            block * width as i64 + position
        })?;
        let rest = positions(whole as i64, len as i64)?.broadcast_to([rows, len - whole])?;
        let range = Some((0, len as i64 - 1));
        let picks =
            Self::cat(&[inside.reshape_to(&[rows, k * width])?, rest], 1)?.with_range(range);
        let best = self.gather(1, &picks)?.argsort(1, true)?.narrow(1, 0, k)?;
        Ok(picks.gather(1, &best)?.with_range(range))
    }

    /// Applies `function`, which may change their length, to the lanes along `axis` as the rows of a contiguous
    /// matrix.
    pub(crate) fn by_rows(
        &self,
        axis: impl Axis,
        function: impl FnOnce(&Self) -> Result<Self>,
    ) -> Result<Self> {
        let axis = shape::lane_axis(axis, self.rank())?;
        let [outer, len, inner] = shape::around(self.shape(), axis);
        let moved = self.transpose(axis, -1)?;
        let rows = moved.contiguous()?.reshape_to(&[outer * inner, len])?;
        let (result, mut shape) = (function(&rows)?, shape::Dims::from_slice(moved.shape()));
        if let Some(len) = shape.last_mut() {
            *len = result.shape()[1];
        }
        result.reshape_to(&shape)?.transpose(axis, -1)
    }
}
