//! What a pool knows, all behind one lock, and the changes that move no block.
//!
//! Device buffers are taken and freed under that lock, so `reserved` is always what the device
//! holds for the pool, and never passes the limit.

use std::sync::{Arc, Weak};

use smallvec::SmallVec;

use super::heap::{self, BlockId, Heap, Hole, Place, SegmentId};
use super::history::History;
use super::peak::Peak;
use super::refusal::{Cause, Refusal};
use super::report::Stats;
use super::scope::Scope;
use super::size::MIB;
use super::spill::Spiller;
use super::store::Slot;
use super::timeline::{Event, Timeline};
use crate::device::{AnyBuffer, AnyDevice, Device, DeviceError};
use crate::{CallSite, DType, Result};

/// What the cache may add to its share of the peak, so that small programs never trim it.
const CACHE_FLOOR: usize = 24 * MIB;

/// Where the truth about a block's bytes is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Contents {
    /// Nowhere: it was never written.
    Blank,
    /// On the device alone.
    Changed,
    /// In its slot, and on the device too if it has a place.
    Saved,
    /// Nowhere yet, and it is not live: a deferred step is to compute it.
    Promised,
    /// Nowhere, and it is not live: the step that was to compute it failed, or is done with it.
    Lost,
}

/// A deferred step, as the pool sees it.
pub(crate) trait Pending: Send + Sync {
    /// Runs the work that must come before `block` is read or, with `write`, written.
    fn settle(&self, block: BlockId, write: bool) -> Result<()>;
}

/// A block.
pub(super) struct Record {
    pub size: usize,
    pub place: Option<Place>,
    pub contents: Contents,
    /// Kept when the block returns, so that it can leave again without new room or a write.
    pub slot: Option<Slot>,
    pub history: History,
    /// Tells this block from others that have had its id.
    pub serial: u64,
    pub tape_holds: u32,
    pub reservations: u32,
    /// Whether a tensor still has it.
    pub owned: bool,
    /// How many deferred steps have yet to use it.
    pub claims: u32,
    /// Whether one of them writes it. That is then the only one.
    pub to_be_written: bool,
    pub site: CallSite,
    pub scope: Option<Arc<Scope>>,
    pub shape: SmallVec<[usize; 4]>,
    pub dtype: DType,
}

impl Record {
    /// Whether it has memory, on the device or off it.
    #[inline]
    pub fn is_live(&self) -> bool {
        !matches!(self.contents, Contents::Promised | Contents::Lost)
    }
}

pub(super) struct State {
    pub device: AnyDevice,
    pub heap: Heap,
    /// Those of blocks that have gone stay, as lost, until they are overwritten.
    pub records: Vec<Record>,
    /// Their ids. It has room for all, so freeing a block allocates nothing.
    vacant: Vec<BlockId>,
    pub spiller: Spiller,
    /// The fields that the heap does not know. [`State::stats`] adds the rest.
    pub tally: Stats,
    pub default_limit: usize,
    pub cache_limit: usize,
    /// The most that was live since the last failure, which is what the cache is sized by.
    pub demand: usize,
    /// How many records there have been.
    serials: u64,
    /// The deferred steps that are open.
    pub pending: Vec<Weak<dyn Pending>>,
    /// The numbers of the requests that are to fail.
    pub planted: Vec<u64>,
    pub timeline: Option<Timeline>,
    /// Kept only by a dry pool, where a request may take a little longer.
    pub peak: Option<Box<Peak>>,
    /// Counts launches and transfers.
    pub clock: u64,
    /// Counts the pins that were taken, as the pool counts those that have gone.
    pub pins: usize,
    /// Whether a thread has stopped the others from pinning and allocating.
    pub stopped: bool,
}

impl State {
    pub fn new(device: AnyDevice, default_limit: usize) -> Self {
        Self {
            peak: device.info().dry.then(Box::default),
            device,
            heap: Heap::new(),
            records: Vec::new(),
            vacant: Vec::new(),
            spiller: Spiller::default(),
            tally: Stats { limit: default_limit, ..Stats::default() },
            default_limit,
            cache_limit: usize::MAX,
            demand: 0,
            serials: 0,
            pending: Vec::new(),
            planted: Vec::new(),
            timeline: None,
            clock: 0,
            pins: 0,
            stopped: false,
        }
    }

    pub fn stats(&self) -> Stats {
        let Heap { reserved, cached, used, .. } = self.heap;
        Stats { reserved, cached, spilled: self.tally.live - used, ..self.tally }
    }

    /// Whether `size` more bytes on top of `bytes` are within the limit.
    #[inline]
    pub fn fits(&self, bytes: usize, size: usize) -> bool {
        bytes.saturating_add(size) <= self.tally.limit
    }

    pub fn size_of(&self, ids: &[BlockId]) -> usize {
        ids.iter().map(|&id| self.records[id].size).sum()
    }

    /// Adds a block that has no memory yet.
    #[inline(always)]
    pub fn promise(
        &mut self,
        size: usize,
        (shape, dtype): (&[usize], DType),
        scope: Option<Arc<Scope>>,
    ) -> BlockId {
        self.serials += 1;
        let id = self.vacant.pop().unwrap_or_else(|| self.add_record());
        // A vacant record has no place, slot or claim. Field by field, it is not built aside and copied.
        let record = &mut self.records[id];
        (record.size, record.dtype) = (size, dtype);
        // It tends to be the last block's, and a comparison of slices would be a call.
        let own = &record.shape[..];
        if own.len() != shape.len() || own.iter().zip(shape).any(|(own, len)| own != len) {
            record.shape = SmallVec::from_slice(shape);
        }
        (record.contents, record.history) = (Contents::Promised, History::new(self.clock));
        (record.serial, record.site, record.scope) = (self.serials, CallSite::current(), scope);
        (record.tape_holds, record.reservations, record.owned) = (0, 0, true);
        id
    }

    #[cold]
    fn add_record(&mut self) -> BlockId {
        self.records.push(Record {
            size: 0,
            place: None,
            contents: Contents::Lost,
            slot: None,
            history: History::new(0),
            serial: 0,
            tape_holds: 0,
            reservations: 0,
            owned: false,
            claims: 0,
            to_be_written: false,
            site: CallSite::current(),
            scope: None,
            shape: SmallVec::new(),
            dtype: DType::U8,
        });
        self.vacant.reserve(self.records.len());
        self.records.len() - 1
    }

    /// Starts the life of a promised block, in the hole if there is one.
    #[inline(always)]
    pub fn begin(&mut self, id: BlockId, hole: Option<Hole>) {
        let record = &mut self.records[id];
        let size = record.size;
        if let Some(scope) = &record.scope {
            scope.charge(size);
        }
        record.place = hole.map(|hole| self.heap.occupy(hole, size, id));
        record.contents = Contents::Blank;
        self.tally.live += size;
        self.tally.peak_live = self.tally.peak_live.max(self.tally.live);
        self.demand = self.demand.max(self.tally.live);
        self.log_block(Event::Alloc, id);
    }

    #[inline]
    pub fn remove(&mut self, id: BlockId) {
        self.end(id);
        self.records[id].scope = None;
        self.vacant.push(id);
    }

    /// Ends a block's life, if it has begun.
    #[inline(always)]
    pub fn end(&mut self, id: BlockId) {
        if self.records[id].is_live() {
            self.displace(id);
            self.drop_slot(id);
            let record = &self.records[id];
            if let Some(scope) = &record.scope {
                scope.refund(record.size);
            }
            self.tally.live -= record.size;
            self.log_block(Event::Free, id);
        }
        self.records[id].contents = Contents::Lost;
    }

    /// Takes a block's place on the device away, if it has one.
    #[inline(always)]
    pub fn displace(&mut self, id: BlockId) {
        let record = &mut self.records[id];
        if let Some(place) = record.place.take()
            && self.heap.vacate(place, record.size)
        {
            let segment = &self.heap.segments[place.segment];
            if segment.marked || segment.size > self.cache_limit {
                self.release(place.segment);
            } else if self.heap.cached > self.cache_limit {
                self.trim_cache(self.cache_limit);
            }
        }
    }

    /// Forgets the copy of a block, if it has one.
    #[inline]
    pub fn drop_slot(&mut self, id: BlockId) {
        let record = &mut self.records[id];
        if record.slot.is_some() {
            record.slot = None;
            self.spiller.used -= record.size;
            if record.contents == Contents::Saved {
                record.contents = Contents::Changed;
            }
        }
    }

    /// Takes a new segment for a block, in exchange for cached ones if the pool has enough already.
    pub fn grow(&mut self, block: usize) -> Result<Hole, Refusal> {
        let limit = self.tally.limit;
        if !self.fits(self.heap.held(), block) {
            return Err(Cause::Limit.into());
        }
        // Spare room in a segment costs a compaction later, so near the limit there is little.
        let spare = (limit - self.heap.held() - block) / 8;
        let most = block.saturating_add(spare).min(self.device.info().max_buffer);
        // A cached segment that could not be used is the sign of a shape that has changed.
        let mut size = heap::segment_size(block, most, self.heap.cached > 0);

        let demand = self.demand.max(self.tally.live.saturating_add(block));
        let allowance = demand.saturating_add(demand / 5 * 2 + CACHE_FLOOR).min(limit);
        self.trim_cache(allowance.saturating_sub(self.heap.held() + size));

        let mut buffer = self.device.alloc(size);
        if size > block && matches!(buffer, Err(DeviceError::OutOfMemory)) {
            size = block;
            buffer = self.device.alloc(size);
        }
        Ok(self.adopt(buffer?, size, block))
    }

    /// Makes a buffer an empty segment.
    pub fn adopt(&mut self, buffer: AnyBuffer, size: usize, block: usize) -> Hole {
        let hole = self.heap.add(buffer, size, block);
        self.tally.device_allocs += 1;
        self.tally.peak_reserved = self.tally.peak_reserved.max(self.heap.reserved);
        self.log(Event::Reserve, size);
        hole
    }

    /// Gives a segment back to the device.
    pub fn release(&mut self, id: SegmentId) {
        let segment = self.heap.remove(id);
        if let Some(buffer) = Arc::into_inner(segment.buffer) {
            self.device.free(buffer);
        }
        self.log(Event::Release, segment.size);
    }

    /// Releases empty segments until at most `keep` bytes of them are left. Says how much went.
    pub fn trim_cache(&mut self, keep: usize) -> usize {
        let before = self.heap.cached;
        if before > keep {
            for id in self.heap.empty_segments() {
                if self.heap.cached > keep {
                    self.release(id);
                }
            }
        }
        before - self.heap.cached
    }

    /// Arranges for the memory of work that has just failed to go back as its tensors are dropped.
    pub fn mark(&mut self) {
        self.trim_cache(0);
        for (_, segment) in &mut self.heap.segments {
            segment.marked = true;
        }
        self.spiller.locked.release();
        self.demand = 0;
    }

    /// Reports something that the pool did as a whole.
    pub fn log(&mut self, event: Event, bytes: usize) {
        self.trace(event, bytes);
        let site = matches!(event, Event::OutOfMemory).then(CallSite::current);
        self.add_entry(event, bytes, site, None);
    }

    /// Reports something that happened to a block.
    #[inline(always)]
    pub fn log_block(&mut self, event: Event, id: BlockId) {
        // Every operation allocates and frees, which is too often for a log.
        if !matches!(event, Event::Alloc | Event::Free) {
            self.trace(event, self.records[id].size);
        }
        if self.peak.is_some() || self.timeline.is_some() {
            self.note_block(event, id);
        }
    }

    #[cold]
    fn note_block(&mut self, event: Event, id: BlockId) {
        if let Some(peak) = &mut self.peak {
            peak.note(event, &self.records[id]);
        }
        if self.timeline.is_some() {
            let record = &self.records[id];
            let label = record.scope.as_ref().and_then(|scope| scope.label.clone());
            self.add_entry(event, record.size, Some(record.site), label);
        }
    }

    fn trace(&self, event: Event, bytes: usize) {
        let (device, name) = (self.device.info().id.as_str(), event.name());
        let (live, reserved) = (self.tally.live, self.heap.reserved);
        if let Event::OutOfMemory = event {
            tracing::warn!(target: "ebbtide::memory", device, bytes, live, reserved, "{name}");
        } else {
            tracing::debug!(target: "ebbtide::memory", device, bytes, live, reserved, "{name}");
        }
    }

    #[cold]
    fn add_entry(
        &mut self,
        event: Event,
        bytes: usize,
        site: Option<CallSite>,
        label: Option<Arc<str>>,
    ) {
        let stats = self.stats();
        if let Some(timeline) = &mut self.timeline {
            timeline.push((event, bytes), site, label, stats);
        }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.trim_cache(0);
    }
}
