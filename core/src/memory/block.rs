//! Handles to a pool's memory.

use std::sync::Arc;

use super::heap::BlockId;
use super::pool::Pool;
use super::state::Record;

/// How an operation uses a block. As a whole word, it leaves a [`Block`] no padding, whose copy stalls.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(usize)]
pub(crate) enum Access {
    Read,
    /// May read too.
    Write,
}

/// A handle to a tensor's bytes. Dropping the last frees them.
pub(crate) struct Block {
    pub(super) pool: Arc<Pool>,
    /// An empty block has no record.
    pub(super) id: Option<BlockId>,
    /// `None` for a tensor's own handle. A deferred step's is a claim, to read or to write later.
    pub(super) claim: Option<Access>,
}

/// A block's size counts as held by a tape while this lives. It does not keep the block alive.
pub(crate) struct TapeHold {
    _hold: Option<Hold>,
}

/// Adds one to a count in a block's record, without keeping the block alive.
pub(super) struct Hold {
    pool: Arc<Pool>,
    id: BlockId,
    serial: u64,
    count: fn(&mut Record) -> &mut u32,
}

impl Block {
    #[inline]
    pub(crate) fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    /// Tells it from the other blocks of its pool, unless it is empty.
    #[inline]
    pub(crate) fn id(&self) -> Option<BlockId> {
        self.id
    }

    /// Whether it is a claim that keeps all others from the block.
    pub(crate) fn claims_to_write(&self) -> bool {
        self.claim == Some(Access::Write)
    }

    pub(crate) fn hold_for_tape(&self) -> TapeHold {
        TapeHold { _hold: self.hold(|record| &mut record.tape_holds) }
    }

    pub(super) fn hold(&self, count: fn(&mut Record) -> &mut u32) -> Option<Hold> {
        let id = self.id?;
        let record = &mut self.pool.state.lock().records[id];
        *count(record) += 1;
        Some(Hold { pool: self.pool.clone(), id, serial: record.serial, count })
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let record = &mut self.pool.state.lock().records[self.id];
        if record.serial == self.serial {
            *(self.count)(record) -= 1;
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            let mut state = self.pool.state.lock();
            let record = &mut state.records[id];
            match self.claim {
                None => record.owned = false,
                Some(access) => {
                    record.claims -= 1;
                    record.to_be_written &= access == Access::Read;
                }
            }
            if !record.owned && record.claims == 0 {
                state.remove(id);
            }
        }
    }
}

/// The records of some blocks, sorted and each once.
pub(super) fn distinct_ids<'a>(blocks: impl Iterator<Item = &'a Block>) -> Vec<BlockId> {
    let mut ids: Vec<_> = blocks.filter_map(|block| block.id).collect();
    ids.sort_unstable();
    ids.dedup();
    ids
}
