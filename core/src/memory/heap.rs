//! The device buffers that a pool holds, called segments, and where blocks lie in them.
//!
//! Small blocks have segments of their own, so that one of them seldom keeps a large one alive.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use slab::Slab;

use super::arena::{Arena, ChunkId, Tenant};
use super::scope::Scope;
use super::size::MIB;
use crate::device::{ALIGNMENT, AnyBuffer, Buffer};

/// The largest block that counts as small.
const SMALL_BLOCK: usize = MIB / 2;
/// The largest block whose kernel can take less time than finding it a hole.
const SPARE: usize = 16 << 10;
const SMALL_SEGMENT: usize = 2 * MIB;
/// Larger blocks share segments of this size while at least two fit.
const MEDIUM_SEGMENT: usize = 8 * MIB;
/// A segment past this size takes only blocks of at least an eighth of it.
pub(super) const SHARED_SEGMENT: usize = 64 * MIB;

pub(crate) type BlockId = usize;
pub(super) type SegmentId = usize;

pub(super) struct Segment {
    /// Never cloned for longer than the lock is held: the `Arc` gives it an address that stays.
    pub buffer: Arc<AnyBuffer>,
    pub size: usize,
    /// The bytes of the blocks in it.
    pub used: usize,
    /// Held during a failure, so never cached.
    pub marked: bool,
    /// The scope of the request that made the pool take it, if there was one.
    pub taken_for: Option<Arc<Scope>>,
    /// Orders empty segments by how long they have been so.
    emptied: u64,
    first: Hole,
}

/// A free chunk. It is valid until the heap next changes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Hole {
    arena: usize,
    chunk: ChunkId,
}

/// Where a block is on the device.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub segment: SegmentId,
    pub offset: usize,
    chunk: ChunkId,
}

pub(super) struct Heap {
    pub segments: Slab<Segment>,
    /// For small blocks, and for the others.
    arenas: [Arena; 2],
    /// The bytes of all segments.
    pub reserved: usize,
    /// The bytes of empty segments.
    pub cached: usize,
    /// The bytes of all blocks.
    pub used: usize,
    /// How often each lent block is lent. It cannot leave, and its segment cannot be replaced.
    pub loans: BTreeMap<(SegmentId, BlockId), usize>,
    vacated: u64,
    /// The small block that went last, and its size. Its chunk is not yet merged into the holes,
    /// since the next request tends to be for just that size. Its segment is not empty.
    spare: Option<(Hole, usize)>,
}

fn arena_of(block: usize) -> usize {
    usize::from(block > SMALL_BLOCK)
}

/// The segment to ask the device for on behalf of a block, of `most` bytes at most.
pub(super) fn segment_size(block: usize, most: usize, shapes_vary: bool) -> usize {
    // Blocks of one size tend to come together, and then leave no slack.
    let whole_blocks = |size: usize| size.min(most) / block * block;
    if block <= SMALL_BLOCK {
        whole_blocks(SMALL_SEGMENT)
    } else if block <= MEDIUM_SEGMENT / 2 {
        whole_blocks(MEDIUM_SEGMENT)
    } else if shapes_vary {
        block.saturating_add(block / 8).min(most) / ALIGNMENT * ALIGNMENT
    } else {
        block
    }
}

impl Heap {
    pub fn new() -> Self {
        let arenas = [Arena::new(), Arena::new()];
        Self {
            segments: Slab::new(),
            arenas,
            reserved: 0,
            cached: 0,
            used: 0,
            loans: BTreeMap::new(),
            vacated: 0,
            spare: None,
        }
    }

    /// The bytes of the segments that cannot be released as they are.
    pub fn held(&self) -> usize {
        self.reserved - self.cached
    }

    pub fn has_loan(&self, id: SegmentId) -> bool {
        self.loans.range((id, 0)..(id + 1, 0)).next().is_some()
    }

    /// The unused bytes of the segments that hold a lent block, which compaction cannot give back.
    pub fn stuck(&self) -> usize {
        let mut ids: Vec<_> = self.loans.keys().map(|&(id, _)| id).collect();
        ids.dedup();
        ids.into_iter().map(|id| self.segments[id].size - self.segments[id].used).sum()
    }

    /// The least that compaction can make [`held`](Self::held).
    pub fn packed(&self) -> usize {
        self.used + self.stuck()
    }

    #[inline(always)]
    pub fn find(&mut self, size: usize) -> Option<Hole> {
        if let Some((hole, _)) = self.spare.filter(|spare| spare.1 == size) {
            return Some(hole);
        }
        self.merge_spare();
        let arena = arena_of(size);
        self.arenas[arena].find(size).map(|chunk| Hole { arena, chunk })
    }

    /// Any hole that is large enough, for when the alternative is to move blocks.
    pub fn find_anywhere(&mut self, size: usize) -> Option<Hole> {
        self.merge_spare();
        let look =
            |arena: usize| Some(Hole { arena, chunk: self.arenas[arena].find_anywhere(size)? });
        look(0).or_else(|| look(1))
    }

    #[inline]
    fn merge_spare(&mut self) {
        if let Some((hole, _)) = self.spare.take() {
            self.arenas[hole.arena].give_back(hole.chunk);
        }
    }

    pub fn sort_holes(&mut self) {
        self.merge_spare();
        self.arenas.iter_mut().for_each(Arena::sort_holes);
    }

    /// Adds an empty segment of `size` bytes, meant for blocks like one of `block` bytes.
    pub fn add(&mut self, buffer: AnyBuffer, size: usize, block: usize) -> Hole {
        let size = size.min(buffer.size());
        let arena = arena_of(block);
        let least = if size > SHARED_SEGMENT { size / 8 } else { 0 };
        let chunk = self.arenas[arena].add_region(self.segments.vacant_key(), size, least);
        let first = Hole { arena, chunk };
        let buffer = Arc::new(buffer);
        self.segments.insert(Segment {
            buffer,
            size,
            used: 0,
            marked: false,
            taken_for: None,
            emptied: 0,
            first,
        });
        self.reserved += size;
        self.cached += size;
        first
    }

    pub fn segment_of(&mut self, hole: Hole) -> &mut Segment {
        &mut self.segments[self.arenas[hole.arena].chunk(hole.chunk).region]
    }

    /// Removes a segment. The places of any blocks in it become meaningless.
    pub fn remove(&mut self, id: SegmentId) -> Segment {
        self.merge_spare();
        let segment = self.segments.remove(id);
        self.arenas[segment.first.arena].remove_region(segment.first.chunk);
        self.reserved -= segment.size;
        self.used -= segment.used;
        if segment.used == 0 {
            self.cached -= segment.size;
        }
        segment
    }

    /// Puts a block at the start of a hole.
    #[inline(always)]
    pub fn occupy(&mut self, hole: Hole, size: usize, block: BlockId) -> Place {
        let arena = &mut self.arenas[hole.arena];
        match self.spare.take_if(|spare| spare.0 == hole) {
            Some(_) => arena.hand_over(hole.chunk, block),
            None => arena.take(hole.chunk, size, block),
        }
        let chunk = arena.chunk(hole.chunk);
        let segment = &mut self.segments[chunk.region];
        if segment.used == 0 {
            self.cached -= segment.size;
        }
        segment.used += size;
        self.used += size;
        Place { segment: chunk.region, offset: chunk.offset, chunk: hole.chunk }
    }

    /// Gives a block's place to another block of its size.
    pub fn hand_over(&mut self, place: Place, block: BlockId) {
        self.arenas[self.segments[place.segment].first.arena].hand_over(place.chunk, block);
    }

    /// What is left of the hole that a block was just put in.
    pub fn hole_after(&self, place: Place) -> Option<Hole> {
        let arena = self.segments[place.segment].first.arena;
        self.arenas[arena].chunk(place.chunk).next.map(|chunk| Hole { arena, chunk })
    }

    /// Takes a block out, and says whether that left its segment empty.
    #[inline(always)]
    pub fn vacate(&mut self, place: Place, size: usize) -> bool {
        self.merge_spare();
        let segment = &mut self.segments[place.segment];
        let hole = Hole { arena: segment.first.arena, chunk: place.chunk };
        segment.used -= size;
        self.used -= size;
        if size <= SPARE && segment.used > 0 && hole.arena == arena_of(size) {
            self.spare = Some((hole, size));
            return false;
        }
        self.arenas[hole.arena].give_back(hole.chunk);
        if segment.used == 0 {
            self.cached += segment.size;
            self.vacated += 1;
            segment.emptied = self.vacated;
        }
        segment.used == 0
    }

    /// A segment's blocks and their bytes, in address order.
    pub fn blocks_in(&self, id: SegmentId) -> Vec<(BlockId, Range<usize>)> {
        let first = self.segments[id].first;
        let arena = &self.arenas[first.arena];
        std::iter::successors(Some(first.chunk), |&chunk| arena.chunk(chunk).next)
            .filter(|&chunk| self.spare.is_none_or(|spare| spare.0 != Hole { chunk, ..first }))
            .map(|chunk| arena.chunk(chunk))
            .filter_map(|chunk| match chunk.tenant {
                Tenant::Owner(block) => Some((block, chunk.offset..chunk.offset + chunk.size)),
                Tenant::Hole(_) => None,
            })
            .collect()
    }

    /// The empty segments, the one that has been so for longest first.
    pub fn empty_segments(&self) -> Vec<SegmentId> {
        let mut ids = self.segments_where(|segment| segment.used == 0);
        ids.sort_by_key(|&id| self.segments[id].emptied);
        ids
    }

    /// The partly used segments that can move, those that free the most for each byte moved first.
    pub fn loose_segments(&self) -> Vec<SegmentId> {
        let mut ids = self.segments_where(|segment| (1..segment.size).contains(&segment.used));
        ids.retain(|&id| !self.has_loan(id));
        let fill = |id: SegmentId| self.segments[id].used as f64 / self.segments[id].size as f64;
        ids.sort_by(|&a, &b| fill(a).total_cmp(&fill(b)));
        ids
    }

    /// The segments that were taken for requests inside `scope`.
    pub fn taken_for(&self, scope: &Scope) -> Vec<SegmentId> {
        self.segments_where(|segment| {
            segment.taken_for.as_ref().is_some_and(|own| own.is_in(scope))
        })
    }

    fn segments_where(&self, wanted: impl Fn(&Segment) -> bool) -> Vec<SegmentId> {
        self.segments.iter().filter(|(_, segment)| wanted(segment)).map(|(id, _)| id).collect()
    }
}
