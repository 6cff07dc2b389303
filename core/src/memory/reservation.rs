//! Room set aside for a series of launches that must not run out of memory half way.

use std::sync::Arc;

use super::block::{Access, Block, Hold, distinct_ids};
use super::failure::Purpose;
use super::heap::BlockId;
use super::need::Need;
use super::pool::{Pool, Stopped};
use super::refusal::{Cause, Refusal};
use super::request::Asking;
use super::run::Spans;
use super::state::Contents;
use crate::Result;
use crate::device::DeviceError;

/// Room for launches that must not run out of memory.
pub(crate) struct Reservation {
    pool: Arc<Pool>,
    /// As large as the largest launch needs.
    scratch: Block,
    /// Make these blocks the last that other work evicts.
    _holds: Vec<Hold>,
}

impl Pool {
    /// Whether spill is on.
    pub(crate) fn spills(&self) -> bool {
        self.state.lock().spiller.on
    }

    /// Makes sure that each of the launches, given as its blocks and scratch bytes, can run in turn
    /// with no further memory.
    pub(crate) fn reserve(
        self: &Arc<Self>,
        launches: &[(Vec<&Block>, usize)],
    ) -> Result<Reservation> {
        self.run_pending()?;
        for &block in launches.iter().flat_map(|(blocks, _)| blocks) {
            self.settle(block, Access::Write)?;
        }
        let most = launches.iter().map(|(_, scratch)| *scratch).max().unwrap_or(0);
        let scratch = self.scratch(most, &[], Asking::First)?;
        let blocks = || launches.iter().flat_map(|(blocks, _)| blocks).copied().chain([&scratch]);
        let all = distinct_ids(blocks());

        let spilling = self.spills();
        let hold = |block: &Block| block.hold(|record| &mut record.reservations);
        let _holds = if spilling { blocks().filter_map(hold).collect() } else { Vec::new() };

        let mut state = self.enter();
        if all.iter().any(|&id| state.records[id].place.is_none()) {
            let ids = |(blocks, bytes): &(Vec<&Block>, usize)| {
                distinct_ids(blocks.iter().copied().chain((*bytes > 0).then_some(&scratch)))
            };
            let each: Vec<_> = launches.iter().map(ids).collect();
            let outcome = Stopped::new(self, &mut state).prepare(&all, &each, scratch.id);
            if let Err(refusal) = outcome {
                let bytes = each.iter().map(|ids| state.size_of(ids)).max().unwrap_or(0);
                let need = Need::operation(Purpose::Operands, bytes, &state, &[]);
                return Err(self.fail(&mut state, refusal, need));
            }
        }
        drop(state);
        Ok(Reservation { pool: self.clone(), scratch, _holds })
    }
}

impl Stopped<'_, '_> {
    fn prepare(
        &mut self,
        all: &[BlockId],
        each: &[Vec<BlockId>],
        scratch: Option<BlockId>,
    ) -> Result<(), Refusal> {
        match self.fetch(all) {
            Err(Refusal::Short(Cause::Limit | Cause::Device)) if self.spiller.on => {}
            outcome => return outcome,
        }
        // The launches will evict for each other. That needs no new room in the spill store once
        // every block that they write, and every block that is in their way, has a slot.
        for &id in all.iter().filter(|&&id| Some(id) != scratch) {
            if self.records[id].contents == Contents::Blank {
                self.fetch(&[id])?;
                self.records[id].contents = Contents::Changed;
            }
        }
        if let Some(largest) = each.iter().max_by_key(|ids| self.size_of(ids)) {
            self.fetch(largest)?;
        }
        for id in self.evictable(&[]) {
            if self.records[id].slot.is_none() {
                self.save(id)?;
            }
        }
        Ok(())
    }
}

impl Reservation {
    /// As [`Pool::run`], for one of the reserved launches. Not a request, for planted failures or
    /// budgets.
    pub(crate) fn run(
        &mut self,
        blocks: &[(&Block, Access)],
        scratch: usize,
        call: impl FnMut(Spans<'_>) -> Result<(), DeviceError>,
    ) -> Result<()> {
        self.pool.run_in(blocks, (scratch > 0).then_some(&self.scratch), call)
    }
}
