//! From a refusal to the error that users see.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use super::block::{Access, Block};
use super::failure::{OutOfMemory, Purpose};
use super::pool::Pool;
use super::refusal::{Cause, Refusal};
use super::report::Holder;
use super::size::show;
use super::state::State;
use super::sync::MutexGuard;
use super::timeline::Event;
use crate::call::Known;
use crate::device::{Device, DeviceError};
use crate::{CallSite, DType, Error, op};

const HOLDERS_SHOWN: usize = 5;

/// What a failed call was after.
pub(super) struct Need {
    purpose: Purpose,
    bytes: usize,
    tensor: Option<(Vec<usize>, DType)>,
}

impl Need {
    pub fn tensor(purpose: Purpose, bytes: usize, shape: &[usize], dtype: DType) -> Self {
        Self { purpose, bytes, tensor: Some((shape.into(), dtype)) }
    }

    /// The need of a call on `blocks`, the last of which is its result.
    pub fn operation(
        purpose: Purpose,
        bytes: usize,
        state: &State,
        blocks: &[(&Block, Access)],
    ) -> Self {
        let result = blocks.last().and_then(|(block, _)| state.records.get(block.id?));
        Self { purpose, bytes, tensor: result.map(|record| (record.shape.to_vec(), record.dtype)) }
    }

    /// With a shape from the user's call in place of one that a kernel was given.
    fn in_the_users_terms(self) -> Self {
        let (Some((shape, dtype)), Some(known)) = (&self.tensor, Known::current()) else {
            return self;
        };
        let (purpose, (shape, dtype)) = match (known.name_for(shape), self.purpose) {
            (Some(named), purpose) => (purpose, (named, *dtype)),
            (None, Purpose::Tensor) => (Purpose::Temporary, known.input()),
            (None, purpose) => (purpose, (known.result(), *dtype)),
        };
        Self::tensor(purpose, self.bytes, shape, dtype)
    }
}

impl State {
    pub(super) fn device_error(&self, fault: DeviceError) -> Error {
        Error::Device { op: op::name(), device: self.device.info().id.clone(), fault }
    }

    pub(super) fn holders(&self) -> Vec<Holder> {
        let mut groups = FxHashMap::default();
        for record in self.records.iter().filter(|record| record.is_live()) {
            let label = record.scope.as_ref().and_then(|scope| scope.label.as_deref());
            let holder = groups.entry((record.site, label)).or_insert_with(|| Holder {
                site: record.site,
                label: label.map(String::from),
                tensors: 0,
                bytes: 0,
                tape_bytes: 0,
            });
            holder.tensors += 1;
            holder.bytes += record.size;
            if record.tape_holds > 0 {
                holder.tape_bytes += record.size;
            }
        }
        let mut holders: Vec<_> = groups.into_values().collect();
        holders.sort_by_key(|holder| (Reverse(holder.bytes), holder.site.location));
        holders
    }
}

impl Pool {
    /// The error for a refusal. If memory was short, the pool also starts giving its own back, unless
    /// only a budget was. The lock is let go for a moment.
    #[cold]
    pub(super) fn fail(
        &self,
        state: &mut MutexGuard<'_, State>,
        refusal: Refusal,
        need: Need,
    ) -> Error {
        let cause = match refusal {
            Refusal::Short(cause) => cause,
            Refusal::Fault(fault) => return state.device_error(fault),
            Refusal::Other(error) => return *error,
            Refusal::PastBuffer => {
                state.mark();
                let info = self.device().info();
                let (bytes, most) = (show(need.bytes), show(info.max_buffer));
                let id = &info.id;
                return op::too_large(format!(
                    "{bytes} is past {id}'s limit of {most} for one tensor"
                ));
            }
        };
        if !matches!(cause, Cause::Budget { .. }) {
            state.mark();
        }
        state.tally.failures += 1;
        state.log(Event::OutOfMemory, need.bytes);
        let mut holders = state.holders();
        holders.truncate(HOLDERS_SHOWN);
        holders.shrink_to_fit();
        let Need { purpose, bytes, tensor } = need.in_the_users_terms();
        let (shape, dtype) = tensor.unzip();
        Error::OutOfMemory(Box::new(OutOfMemory {
            site: CallSite::current(),
            device: self.device().info().id.clone(),
            purpose,
            requested: bytes,
            shape,
            dtype,
            cause,
            stats: state.stats(),
            capacity: MutexGuard::unlocked(state, || self.device().capacity()),
            holders,
            least_limit: None,
        }))
    }
}
