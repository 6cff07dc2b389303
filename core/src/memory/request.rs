//! Making a pool, and asking it for blocks.
//!
//! A request takes the lock once and briefly. Whatever needs more goes to `relief`.

use std::sync::Arc;

use super::block::{Access, Block};
use super::failure::Purpose;
use super::heap::{BlockId, Hole};
use super::need::Need;
use super::pool::{Pool, Stopped};
use super::refusal::{Cause, Refusal};
use super::scope::Scope;
use super::state::State;
use super::sync::MutexGuard;
use super::{host, relief};
use crate::device::{ALIGNMENT, AnyDevice, Capacity, Device, DeviceError, DeviceInfo};
use crate::{DType, Result};

/// More than any device has, and little enough that sums of sizes do not overflow.
const DRY_LIMIT: usize = 1 << (usize::BITS - 2);

/// How a request counts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Asking {
    /// In the statistics, and for planted failures.
    First,
    /// Not at all, since a deferred step was granted it in its rehearsal.
    Again,
}

#[inline]
pub(super) fn rounded(bytes: usize) -> usize {
    bytes.saturating_add(ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT
}

#[inline(always)]
pub(super) fn bytes_of(shape: &[usize], dtype: DType) -> usize {
    shape.iter().fold(dtype.size(), |bytes, &len| bytes.saturating_mul(len))
}

impl Pool {
    pub(crate) fn new(device: AnyDevice) -> Arc<Self> {
        if device.info().dry {
            // It has no cache that another pool could want.
            return Arc::new(Self::alone(device, DRY_LIMIT));
        }
        let hardware = &device.info().hardware;
        let default_limit = match device.capacity() {
            Some(gpu) if hardware != DeviceInfo::HOST => {
                gpu.free.saturating_add(relief::cached(hardware)).min(gpu.total) / 20 * 19
            }
            host => host::default_limit(host.or_else(Capacity::host)),
        };
        let pool = Arc::new(Self::alone(device, default_limit));
        relief::register(&pool);
        pool
    }

    #[inline]
    pub(crate) fn empty_block(self: &Arc<Self>) -> Block {
        Block { pool: self.clone(), id: None, claim: None }
    }

    /// A block for a tensor. It may be empty.
    #[inline]
    pub(crate) fn alloc(self: &Arc<Self>, shape: &[usize], dtype: DType) -> Result<Block> {
        let mut block = self.empty_block();
        if !shape.contains(&0) {
            drop(self.alloc_into(&mut block, shape, dtype)?);
        }
        Ok(block)
    }

    /// Gives an empty block the memory of a tensor that is not empty, and keeps the lock.
    #[inline(always)]
    pub(super) fn alloc_into(
        &self,
        block: &mut Block,
        shape: &[usize],
        dtype: DType,
    ) -> Result<MutexGuard<'_, State>> {
        let (bytes, scope) = (bytes_of(shape, dtype), Scope::current(self.address()));
        let need = |_: &State| Need::tensor(Purpose::Tensor, bytes, shape, dtype);
        let mut state = self.enter();
        block.id =
            Some(self.grant(&mut state, bytes, (shape, dtype), (scope, Asking::First), need)?);
        Ok(state)
    }

    /// A block to work in, on behalf of a launch on `blocks`.
    pub(crate) fn scratch(
        self: &Arc<Self>,
        bytes: usize,
        blocks: &[(&Block, Access)],
        asking: Asking,
    ) -> Result<Block> {
        let need = |state: &State| Need::operation(Purpose::Scratch, bytes, state, blocks);
        self.request(bytes, (&[bytes], DType::U8), Scope::current(self.address()), asking, need)
    }

    #[inline]
    pub(super) fn request(
        self: &Arc<Self>,
        bytes: usize,
        tensor: (&[usize], DType),
        scope: Option<Arc<Scope>>,
        asking: Asking,
        need: impl FnOnce(&State) -> Need,
    ) -> Result<Block> {
        let mut block = self.empty_block();
        if bytes > 0 {
            block.id = Some(self.grant(&mut self.enter(), bytes, tensor, (scope, asking), need)?);
        }
        Ok(block)
    }

    /// The record of a new block, which is not empty. `state` comes from [`Pool::enter`].
    #[inline(always)]
    fn grant(
        &self,
        state: &mut MutexGuard<'_, State>,
        bytes: usize,
        tensor: (&[usize], DType),
        (scope, asking): (Option<Arc<Scope>>, Asking),
        need: impl FnOnce(&State) -> Need,
    ) -> Result<BlockId> {
        let size = rounded(bytes);
        match self.admit(state, size, scope.as_ref(), asking) {
            Ok(hole) => {
                let id = state.promise(size, tensor, scope);
                state.begin(id, hole);
                Ok(id)
            }
            Err(refusal) => {
                let need = need(state);
                Err(self.fail(state, refusal, need))
            }
        }
    }

    /// Decides on a request, and finds it a hole unless that is best left until its first use.
    #[inline(always)]
    fn admit(
        &self,
        state: &mut MutexGuard<'_, State>,
        size: usize,
        scope: Option<&Arc<Scope>>,
        asking: Asking,
    ) -> Result<Option<Hole>, Refusal> {
        let counts = asking == Asking::First;
        state.tally.requests += u64::from(counts);
        if counts && !state.planted.is_empty() && state.planted.contains(&state.tally.requests) {
            return Err(Cause::Planted.into());
        }
        if let Some(scope) = scope {
            scope.allows(size)?;
        }
        if state.has_room_for(size)
            && let Some(hole) = state.heap.find(size)
        {
            state.tally.cache_hits += u64::from(counts);
            return Ok(Some(hole));
        }
        self.miss(state, size, scope)
    }

    #[cold]
    fn miss(
        &self,
        state: &mut MutexGuard<'_, State>,
        size: usize,
        scope: Option<&Arc<Scope>>,
    ) -> Result<Option<Hole>, Refusal> {
        if !state.has_room_for(size) {
            return Err(Cause::Limit.into());
        }
        if size > self.device().info().max_buffer {
            return Err(Refusal::PastBuffer);
        }
        match state.grow(size) {
            Ok(hole) => {
                state.heap.segment_of(hole).taken_for = scope.cloned();
                Ok(Some(hole))
            }
            // The launch that fills the block knows which others must not be evicted for it.
            Err(Refusal::Short(_)) if state.spiller.on => Ok(None),
            Err(Refusal::Short(_)) => Stopped::new(self, state).make_room(size, &[]).map(Some),
            Err(refusal) => Err(refusal),
        }
    }

    /// Zeroed host memory for a tensor's elements, or the error that says why not.
    pub(crate) fn host_vec<T: bytemuck::Pod>(
        &self,
        shape: &[usize],
        dtype: DType,
    ) -> Result<Vec<T>> {
        let bytes = bytes_of(shape, dtype);
        let len = bytes.div_ceil(size_of::<T>());
        if self.device().info().dry && !host::has_free(bytes) {
            return Err(self.state.lock().device_error(DeviceError::Dry));
        }
        let retry = |_| {
            relief::release_caches(DeviceInfo::HOST);
            host::zeroed(len)
        };
        host::zeroed(len).or_else(retry).map_err(|cause| {
            let need = Need::tensor(Purpose::HostCopy, bytes, shape, dtype);
            self.fail(&mut self.state.lock(), cause.into(), need)
        })
    }
}

impl State {
    /// Whether the limit allows another block, however the present ones lie.
    #[inline]
    fn has_room_for(&self, size: usize) -> bool {
        self.fits(if self.spiller.on { 0 } else { self.tally.live }, size)
    }
}
