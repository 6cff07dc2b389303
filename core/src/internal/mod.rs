//! What ebbtide's other crates need of this one beyond the public API. It may change in any release.

mod exchange;
mod lru;
mod native;
mod replay;

pub use self::exchange::{InPlace, blank, is_deferring, overwrite, typed, with_bytes, writable};
pub use self::lru::Lru;
pub use self::native::{broadcast_shape, check_floats, launch_native, refuse};
pub use self::replay::{copy_operand, replay};
use crate::autodiff::Trace;
pub use crate::autodiff::finished::grad_reporting;
pub use crate::autodiff::overwrite::overwrite_vars;
pub use crate::autodiff::{LowRankTerm, recall_flag, with_low_rank};
pub use crate::defer::{at_once, run_pending};
pub use crate::device::dry::{dry_context, unless_dry};
pub use crate::device::planning::Planning;
pub use crate::dtype::closed::{Computed, Listed};
pub use crate::dtype::{float_bits, nearest_float, round_to_odd};
pub use crate::fft::roots::root_of_unity;
pub use crate::journal::Transaction;
pub use crate::kernel::facts::Writes;
pub use crate::kernel::program::threefries;
pub use crate::kernel::roles::{Named, Role, Signature};
pub use crate::ops::{Affine, Normed};
pub use crate::quantized::scheme::{BLOCK_CODES, Field, Places, TILE_ROWS, group_of};
pub use crate::tensor::recurrence::{Cell, Recurrence};
use crate::{CallSite, Device, Op, Result, Tensor};

/// Attributes this thread's work to `site` until the guard is dropped.
pub fn resume(site: CallSite) -> Op {
    site.resume()
}

/// Attributes this thread's operations to `location` until the guard is dropped. They keep their names.
pub fn at_line(location: &'static std::panic::Location<'static>) -> Op {
    Op::at(location)
}

/// [`Tensor::narrow_assign`] for several tensors, in one launch where they allow that. After a
/// failure some may have been written.
#[track_caller]
pub fn narrow_assign_all<D: Device, const N: usize>(
    mut targets: [&mut Tensor<D>; N],
    (axis, start): (usize, usize),
    sources: [&Tensor<D>; N],
) -> Result<()> {
    let _op = Op::enter("narrow_assign");
    let alike = targets.iter_mut().zip(sources).all(|(target, source)| {
        let len = source.shape().get(axis).copied().unwrap_or(0);
        (source.shape() == sources[0].shape() && source.dtype() == target.dtype())
            && !(source.is_recorded() || target.is_recorded())
            && target.narrow(axis, start, len).is_ok_and(|part| part.shape() == source.shape())
            && target.claim()
    });
    if !alike {
        let mut pairs = targets.into_iter().zip(sources);
        return pairs.try_for_each(|(target, source)| target.narrow_assign(axis, start, source));
    }
    let part = |target: &Tensor<D>| {
        target.view(target.layout().narrow(axis, start, sources[0].shape()[axis]))
    };
    Tensor::write_copies(targets.each_mut().map(|target| part(target)).each_ref(), sources)?;
    for (target, source) in targets.into_iter().zip(sources) {
        if let Some(stray) = Trace::stray_among(&[target.erased(), source.erased()]) {
            target.set_trace(stray);
        }
    }
    Ok(())
}

/// The sum of all squares in the compute type, by one kernel and with no temporary.
pub fn sum_of_squares<D: Device>(tensor: &Tensor<D>) -> Result<Tensor<D>> {
    fn erased(tensor: &Tensor) -> Result<Tensor> {
        tensor.sum_squares(&tensor.floats_over(..)?)?.reshape_to(&[])
    }
    erased(tensor.erased()).map(Tensor::retype)
}
