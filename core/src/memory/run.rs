//! Calls to the device, with their blocks pinned.

use std::sync::Arc;

use super::block::{Access, Block, distinct_ids};
use super::failure::Purpose;
use super::heap::BlockId;
use super::need::Need;
use super::pool::{Pin, Pool, Stopped};
use super::relief::Ladder;
use super::request::Asking;
use super::state::{Contents, State};
use super::sync::MutexGuard;
use crate::device::{AnyBuffer, DeviceError, Span};
use crate::list::List;
use crate::{DType, Result};

pub(crate) type Spans<'a> = &'a [Span<'a, AnyBuffer>];

/// Why a call cannot have its spans yet.
enum Obstacle {
    /// A block is not on the device, or a deferred step must use it first.
    Absent,
    Foreign,
}

/// The blocks of one call to the device. They are asked for one by one, so that a launch lists none.
#[derive(Clone, Copy)]
struct Uses<F> {
    len: usize,
    block: F,
    /// Whether the last is the call's scratch.
    has_scratch: bool,
}

impl<'a, F: Fn(usize) -> (&'a Block, Access)> Uses<F> {
    #[inline(always)]
    fn listed(self) -> Listed<'a> {
        let count = self.len - usize::from(self.has_scratch);
        Listed { all: (0..self.len).map(self.block).collect(), count }
    }
}

/// [`Uses`] for when something is in the way.
#[derive(Default)]
struct Listed<'a> {
    all: Vec<(&'a Block, Access)>,
    /// How many are not scratch.
    count: usize,
}

impl Listed<'_> {
    fn ids(&self) -> Vec<BlockId> {
        distinct_ids(self.all.iter().map(|&(block, _)| block))
    }

    fn need(&self, purpose: Purpose, bytes: usize, state: &State) -> Need {
        Need::operation(purpose, bytes, state, &self.all[..self.count])
    }
}

impl Pool {
    /// Calls the device with the blocks' spans, in order, and then that of the scratch unless it is
    /// 0 bytes. A block may be listed more than once, and none is empty. If the device runs out of
    /// memory, releases what it can and calls again.
    ///
    /// `call` must not use this pool, nor run the user's code: either could wait for its own pin.
    #[inline]
    pub(crate) fn run<T>(
        self: &Arc<Self>,
        blocks: &[(&Block, Access)],
        scratch: usize,
        call: impl FnMut(Spans<'_>) -> Result<T, DeviceError>,
    ) -> Result<T> {
        let room;
        let scratch = if scratch > 0 {
            room = self.scratch(scratch, blocks, Asking::First)?;
            Some(&room)
        } else {
            None
        };
        self.run_in(blocks, scratch, call)
    }

    /// As [`run`](Self::run) on so many blocks that it reads, and then on an empty one of this pool that
    /// it writes. That first gets the memory of a tensor, under the lock that pins them all.
    #[inline(always)]
    pub(crate) fn run_into<'a, T>(
        self: &Arc<Self>,
        (count, read): (usize, impl Fn(usize) -> &'a Block + Copy),
        (written, shape, dtype): (&'a mut Block, &[usize], DType),
        scratch: usize,
        call: impl FnMut(Spans<'_>) -> Result<T, DeviceError>,
    ) -> Result<T> {
        let (state, written) = (self.alloc_into(written, shape, dtype)?, &*written);
        let block = move |at: usize| match at < count {
            true => (read(at), Access::Read),
            false => (written, Access::Write),
        };
        let uses = Uses { len: count + 1, block, has_scratch: false };
        if scratch > 0 {
            drop(state);
            return self.run(&uses.listed().all, scratch, call);
        }
        self.run_from(state, uses, call)
    }

    /// As [`run`](Self::run), with scratch that the caller has.
    #[inline]
    pub(crate) fn run_in<T>(
        &self,
        blocks: &[(&Block, Access)],
        scratch: Option<&Block>,
        call: impl FnMut(Spans<'_>) -> Result<T, DeviceError>,
    ) -> Result<T> {
        // Scratch counts as read, because nothing that is written to it has to be kept.
        let last = move || (scratch.expect("it follows the blocks"), Access::Read);
        let (block, has_scratch) =
            (move |at: usize| blocks.get(at).copied().unwrap_or_else(last), scratch.is_some());
        let uses = Uses { len: blocks.len() + usize::from(has_scratch), block, has_scratch };
        self.run_from(self.enter(), uses, call)
    }

    /// As [`run`](Self::run), for a call that uses no block.
    #[inline(always)]
    pub(crate) fn ask<T>(&self, mut call: impl FnMut() -> Result<T, DeviceError>) -> Result<T> {
        let mut ladder = None;
        loop {
            let fault = match call() {
                Ok(value) => return Ok(value),
                Err(fault) => fault,
            };
            self.recover(fault, ladder.get_or_insert_with(Ladder::for_driver), Listed::default())?;
        }
    }

    /// `state` comes from [`Pool::enter`].
    #[inline(always)]
    fn run_from<'a, 'b, T>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        uses: Uses<impl Fn(usize) -> (&'b Block, Access) + Copy>,
        mut call: impl FnMut(Spans<'_>) -> Result<T, DeviceError>,
    ) -> Result<T> {
        let mut ladder = None;
        loop {
            let mut list = List::new();
            let spans = loop {
                match self.resolve(&mut state, uses, &mut list) {
                    Ok(spans) => break spans,
                    Err(obstacle) => state = self.overcome(obstacle, state, uses.listed())?,
                }
            };
            state.clock += 1;
            let pin = Pin::new(self, &mut state);
            drop(state);
            // The spans cannot outlive the pin, because `call` is generic over their lifetime.
            let outcome = call(spans);
            drop(pin);
            match outcome {
                Ok(value) => return Ok(value),
                Err(fault) => {
                    self.recover(
                        fault,
                        ladder.get_or_insert_with(Ladder::for_driver),
                        uses.listed(),
                    )?;
                }
            }
            state = self.enter();
        }
    }

    /// Lists the blocks' spans and notes their use.
    #[inline(always)]
    fn resolve<'a, 'b, 'l>(
        &'a self,
        state: &mut State,
        uses: Uses<impl Fn(usize) -> (&'b Block, Access)>,
        list: &'l mut List<Span<'a, AnyBuffer>>,
    ) -> Result<&'l mut [Span<'a, AnyBuffer>], Obstacle> {
        let (records, segments, now) = (&mut state.records[..], &state.heap.segments, state.clock);
        list.try_fill(uses.len, |index| {
            let (block, access) = (uses.block)(index);
            let id = block.id.filter(|_| std::ptr::eq(&*block.pool, self));
            let record = &mut records[id.ok_or(Obstacle::Foreign)?];
            let place = record.place.filter(|_| !record.waits(block, access));
            let place = place.ok_or(Obstacle::Absent)?;
            record.history.record_use(now);
            if access == Access::Write {
                record.contents = Contents::Changed;
            }
            let buffer = Arc::as_ptr(&segments[place.segment].buffer);
            // SAFETY: the span is used only under the pin that is taken before the lock is let go.
            // A segment is freed when it is empty, which the borrowed block rules out, or by a move,
            // which waits for every pin.
            Span::checked(unsafe { &*buffer }, place.offset, record.size).ok_or(Obstacle::Foreign)
        })
    }

    /// Runs the deferred work that must come first, or else brings the blocks onto the device.
    #[cold]
    fn overcome<'a>(
        &'a self,
        obstacle: Obstacle,
        mut state: MutexGuard<'a, State>,
        uses: Listed<'_>,
    ) -> Result<MutexGuard<'a, State>> {
        if let Obstacle::Foreign = obstacle {
            return Err(state.device_error(DeviceError::ForeignBuffer));
        }
        if uses.all.iter().any(|&(block, access)| state.must_wait(block, access)) {
            drop(state);
            uses.all.iter().try_for_each(|&(block, access)| block.pool.settle(block, access))?;
            return Ok(self.enter());
        }
        let ids = uses.ids();
        let outcome = Stopped::new(self, &mut state).fetch(&ids);
        outcome.map_err(|refusal| {
            let need = uses.need(Purpose::Operands, state.size_of(&ids), &state);
            self.fail(&mut state, refusal, need)
        })?;
        Ok(state)
    }

    /// Returns if the call that gave `fault` is worth making again.
    #[cold]
    fn recover(&self, fault: DeviceError, ladder: &mut Ladder, uses: Listed<'_>) -> Result<()> {
        let mut state = self.enter();
        let outcome = match fault {
            DeviceError::OutOfMemory => Stopped::new(self, &mut state).climb(ladder, &uses.ids()),
            fault => Err(fault.into()),
        };
        outcome.map_err(|refusal| {
            let need = uses.need(Purpose::Driver, 0, &state);
            self.fail(&mut state, refusal, need)
        })
    }
}
