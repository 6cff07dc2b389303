//! What a deferred step asks of the pool: blocks that have no memory yet, and claims on those that
//! its pending work uses.
//!
//! A claim keeps a block after its tensor has gone. Whoever else would read what the step has yet to
//! write, or write what it has yet to read, first makes it run.

use std::sync::{Arc, Weak};

use super::block::{Access, Block};
use super::failure::Purpose;
use super::need::Need;
use super::pool::Pool;
use super::request::{Asking, bytes_of, rounded};
use super::scope::Scope;
use super::size::MIB;
use super::state::{Contents, Pending, Record, State};
use crate::{DType, Device, Result, op};

/// A claim, with what its step must know of the block.
pub(crate) struct Claimed {
    pub block: Block,
    pub size: usize,
    pub numel: usize,
    /// Whether it has memory already.
    pub is_live: bool,
    /// Equal for blocks that count against the same budgets and labels.
    pub scope: usize,
}

/// What the running call can still take.
#[derive(Clone, Copy)]
pub(crate) struct Room {
    /// The bytes that it can add to those that are live without spilling.
    pub free: usize,
    /// The bytes in use of the limit or budget that leaves just that.
    pub taken: usize,
    /// If spill can make more room, the most that one launch can use.
    pub with_spill: Option<usize>,
}

impl Record {
    /// Whether a use through this handle must wait for a deferred step.
    #[inline]
    pub(super) fn waits(&self, block: &Block, access: Access) -> bool {
        self.claims > 0 && block.claim.is_none() && (self.to_be_written || access == Access::Write)
    }
}

impl State {
    pub(super) fn must_wait(&self, block: &Block, access: Access) -> bool {
        let record = block.id.and_then(|id| self.records.get(id));
        record.is_some_and(|record| record.waits(block, access) || !record.is_live())
    }
}

impl Pool {
    /// Tells the pool of a step that may claim blocks for as long as it exists.
    pub(crate) fn watch(&self, step: Weak<dyn Pending>) {
        let pending = &mut self.state.lock().pending;
        pending.retain(|other| other.strong_count() > 0);
        pending.push(step);
    }

    /// Runs the pending work of the running call's step, if it has one.
    pub(crate) fn run_pending(&self) -> Result<()> {
        crate::defer::current(self).map_or(Ok(()), |step| step.flush())
    }

    /// As [`alloc`](Self::alloc), but the block gets memory only when it is computed or first used.
    pub(crate) fn promise(self: &Arc<Self>, shape: &[usize], dtype: DType) -> Result<Block> {
        let size = rounded(bytes_of(shape, dtype));
        if size == 0 || size > self.device().info().max_buffer {
            return self.alloc(shape, dtype);
        }
        let scope = Scope::current(self.address());
        let id = Some(self.state.lock().promise(size, (shape, dtype), scope));
        Ok(Block { pool: self.clone(), id, claim: None })
    }

    /// Claims a tensor's block, unless it must be [settled](Self::settle) first.
    pub(crate) fn claim(&self, block: &Block, access: Access) -> Option<Claimed> {
        let record = &mut self.state.lock().records[block.id?];
        if record.waits(block, access) || record.contents == Contents::Lost {
            return None;
        }
        // Only one step can compute a promised block.
        let access = if record.is_live() { access } else { Access::Write };
        record.claims += 1;
        record.to_be_written = access == Access::Write;
        Some(Claimed {
            block: Block { pool: block.pool.clone(), id: block.id, claim: Some(access) },
            size: record.size,
            numel: record.shape.iter().product(),
            is_live: record.is_live(),
            scope: record.scope.as_ref().map_or(0, |scope| Arc::as_ptr(scope).addr()),
        })
    }

    /// Changes what a claim is for. It cannot become one to write while another step has one.
    pub(crate) fn reclaim(&self, claim: &mut Block, access: Access) -> bool {
        let Some(id) = claim.id.filter(|_| claim.claim != Some(access)) else { return true };
        let record = &mut self.state.lock().records[id];
        if record.claims == 1 {
            (claim.claim, record.to_be_written) = (Some(access), access == Access::Write);
        }
        record.claims == 1
    }

    /// Clears the flag beside each claim whose block nothing else has.
    pub(crate) fn find_owned<'a>(&self, claims: impl Iterator<Item = (&'a Block, &'a mut bool)>) {
        let state = self.state.lock();
        for (claim, owned) in claims {
            let record = claim.id.map(|id| &state.records[id]);
            *owned &= record.is_some_and(|record| record.owned || record.claims > 1);
        }
    }

    /// Makes a tensor's block fit for use now: the steps that must come first run, and a block that
    /// is only promised gets memory.
    #[cold]
    pub(crate) fn settle(self: &Arc<Self>, block: &Block, access: Access) -> Result<()> {
        let Some(id) = block.id else { return Ok(()) };
        loop {
            let state = self.state.lock();
            let record = &state.records[id];
            if record.waits(block, access) {
                let steps: Vec<_> = state.pending.iter().filter_map(Weak::upgrade).collect();
                drop(state);
                steps.iter().try_for_each(|step| step.settle(id, access == Access::Write))?;
                continue;
            }
            let (contents, size) = (record.contents, record.size);
            drop(state);
            return match contents {
                Contents::Promised => {
                    self.alloc_for(block, size, Asking::First).map(|new| self.fulfil(block, new))
                }
                Contents::Lost => Err(op::invalid(
                    "a tensor has no value, since the deferred step that was to compute it failed",
                )),
                Contents::Blank | Contents::Changed | Contents::Saved => Ok(()),
            };
        }
    }

    /// A block of `size` bytes that stands for a promised one in budgets, reports and errors.
    pub(crate) fn alloc_for(
        self: &Arc<Self>,
        promised: &Block,
        size: usize,
        asking: Asking,
    ) -> Result<Block> {
        let (shape, dtype, scope) = {
            let record = &self.state.lock().records[promised.id.expect("it is not empty")];
            (record.shape.clone(), record.dtype, record.scope.clone())
        };
        let need =
            |_: &State| Need::tensor(Purpose::Tensor, bytes_of(&shape, dtype), &shape, dtype);
        self.request(size, (&shape, dtype), scope, asking, need)
    }

    /// Gives a promised block the memory of another of its size and scope.
    pub(crate) fn fulfil(&self, promised: &Block, with: Block) {
        let (Some(id), Some(from)) = (promised.id, with.id) else { return };
        let state = &mut *self.enter();
        let [record, other] = state.records.get_disjoint_mut([id, from]).expect("they are two");
        if record.is_live() {
            return;
        }
        state.peak.iter_mut().for_each(|peak| peak.hand_over(other, record));
        std::mem::swap(&mut record.contents, &mut other.contents);
        std::mem::swap(&mut record.history, &mut other.history);
        (record.place, record.slot) = (other.place.take(), other.slot.take());
        if let Some(place) = record.place {
            state.heap.hand_over(place, id);
        }
    }

    /// Frees a claimed block's memory, if it has any, and makes every later use of it an error.
    pub(crate) fn give_up(&self, claim: &Block) {
        if let Some(id) = claim.id {
            self.state.lock().end(id);
        }
    }

    /// From now, the same requests beside the same live blocks get the same places. So the temporaries of
    /// a repeated step keep their addresses, and a graph of it needs no updates.
    pub(crate) fn sort_holes(&self) {
        self.state.lock().heap.sort_holes();
    }

    /// Whether requests that add up to `bytes` more at their peak will be granted, as far as that is known
    /// without making them: as much has been live before, and the device has what the pool does not hold.
    pub(crate) fn will_grant(&self, bytes: usize) -> bool {
        let state = self.enter();
        let peak = state.tally.live.saturating_add(bytes);
        if !state.planted.is_empty()
            || state.spiller.on
            || peak > state.demand
            || !state.fits(peak, MIB + state.heap.stuck())
        {
            return false;
        }
        let missing = peak.saturating_sub(state.heap.reserved);
        missing == 0
            || missing <= state.device.info().max_buffer
                && state.device.alloc(missing).map(|buffer| state.device.free(buffer)).is_ok()
    }

    pub(crate) fn room(&self) -> Room {
        let budget = Scope::current(self.address()).and_then(|scope| scope.tightest());
        let state = self.state.lock();
        let (limit, spills) = (state.tally.limit, state.spiller.on);
        let taken = state.tally.live + state.heap.stuck();
        let free = limit.saturating_sub(taken);
        match budget {
            Some((left, whole)) if left < free => {
                Room { free: left, taken: whole - left, with_spill: None }
            }
            _ => Room { free, taken, with_spill: spills.then_some(limit) },
        }
    }
}
