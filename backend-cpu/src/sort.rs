//! Stable sorting of rows.
//!
//! Each value becomes an unsigned key that orders as it should, with its position in the low bits.
//! No two such entries are equal, so any sort gives the stable order, however the work is shared.
//! Many rows are sorted one to a thread. A long row is first dealt into buckets, whose bounds come
//! from a sample of its entries, and the threads then sort the buckets.

use std::hint::select_unpredictable;
use std::ops::Range;

use bytemuck::{Pod, cast, cast_slice, try_cast_slice};
use ebbtide_core::DType;
use ebbtide_core::device::Operand;
use ebbtide_core::internal::{Computed, Role};

use crate::convert::each;
use crate::number::Number;
use crate::operands::{Operands, Shared};
use crate::simd::slices::update;
use crate::simd::{Isa, vectorized};
use crate::work::{Arena, Crew, Needs, Routine, dims, piece, pieces};

/// Entries that are dealt at once.
const RUN: usize = 256;
/// Up to this many entries of 64 bits are placed by their ranks.
const FEW: usize = 64;
/// Likewise of any width, without vectors.
const VERY_FEW: usize = 24;
/// The simple steps that sorting takes for each element.
const STEPS: usize = 16;
/// The entries that a bucket should have at least, and how many of them are sampled.
const BUCKET: usize = 2048;
const SAMPLED: usize = 8;
/// More would write to more places at once than the caches hold.
const MOST_BUCKETS: usize = 512;

pub(crate) struct Sort {
    descending: bool,
    dtype: DType,
    shape: [usize; 2],
    /// Of each row, if they outnumber the rows: a power of two. Else 0.
    buckets: usize,
}

trait Entry: Pod + Ord + Into<u128> + Send + Sync {}

impl Entry for u64 {}
impl Entry for u128 {}

/// Fills a slice with the entries of a row, from some position on.
type Reader<'a, K> = &'a (dyn Fn(usize, usize, &mut [K]) + Sync);

impl Sort {
    pub(crate) fn new(descending: bool, x: &Operand) -> Self {
        let [rows, len] = dims(x);
        let buckets = 1 << (len / BUCKET).clamp(1, MOST_BUCKETS).ilog2();
        let buckets = if buckets > 2 * rows { buckets } else { 0 };
        Self { descending, dtype: x.dtype, shape: [rows, len], buckets }
    }

    /// The parts of a row that are dealt into the buckets by one task each.
    fn hands(&self) -> usize {
        self.buckets / 2
    }

    fn run_as<T: Number, K: Entry>(
        &self,
        operands: &Operands<'_>,
        (shared, crew): (Arena<'_>, &mut Crew<'_>),
        entry: impl Fn(T, u32) -> K + Sync,
    ) {
        let (x, order) = (operands.input(Role::X), operands.output(Role::Y).elements());
        let read = |row: usize, start: usize, entries: &mut [K]| {
            let mut buffer = [T::ZERO; 64];
            for (entries, start) in entries.chunks_mut(64).zip((start..).step_by(64)) {
                let values = x.view(row * self.shape[1] + start, entries.len(), &mut buffer);
                let entry = &entry;
                vectorized!(|_| for (index, (to, &value)) in
                    entries.iter_mut().zip(values).enumerate()
                {
                    *to = entry(value, (start + index) as u32);
                });
            }
        };
        match self.buckets {
            0 => self.sort_apart(&read, order, crew),
            _ => self.sort_together(&read, order, (shared, crew)),
        }
    }

    fn sort_apart<K: Entry>(
        &self,
        read: Reader<'_, K>,
        order: Shared<'_, u32>,
        crew: &mut Crew<'_>,
    ) {
        let [rows, len] = self.shape;
        crew.split(rows, STEPS * len, &|rows, mut arena| {
            let [entries] = arena.take::<K, 1>([len]);
            for row in rows {
                read(row, 0, entries);
                // SAFETY: each row belongs to one task.
                finish(entries, unsafe { order.part(row * len, len) });
            }
        });
    }

    fn sort_together<K: Entry>(
        &self,
        read: Reader<'_, K>,
        order: Shared<'_, u32>,
        (mut shared, crew): (Arena<'_>, &mut Crew<'_>),
    ) {
        let ([rows, len], buckets, hands) = (self.shape, self.buckets, self.hands());
        let [entries, sample] = shared.take::<K, 2>([len, SAMPLED * buckets]);
        let [places, ends] = shared.take::<u32, 2>([hands * buckets, buckets]);
        let entries = Shared::new(entries);
        for row in 0..rows {
            let bounds = choose_bounds(sample, len, |at, entry| read(row, at, entry));
            // Until it is known, the order holds each element's bucket.
            let deal = |places: Shared<'_, u32>, hand: usize, visit: Visit<'_, K>| {
                let (mut buffer, all) = ([K::zeroed(); RUN], piece(hand, len.div_ceil(hands), len));
                // SAFETY: each hand has its own places and its own part of the row.
                let places = unsafe { places.part(hand * buckets, buckets) };
                for Range { start, end } in pieces(all, RUN) {
                    read(row, start, &mut buffer[..end - start]);
                    // SAFETY: as above.
                    let chosen = unsafe { order.part(row * len + start, end - start) };
                    visit(&buffer[..end - start], chosen, places);
                }
            };
            places.fill(0);
            let counts = Shared::new(places);
            crew.run(hands, &|hand, _| {
                deal(counts, hand, &|run, chosen, counts| {
                    choose_buckets(run, bounds, chosen);
                    chosen.iter().for_each(|&bucket| counts[bucket as usize] += 1);
                });
            });
            counts_to_places(places, ends);
            let (places, ends) = (Shared::new(places), &*ends);
            crew.run(hands, &|hand, _| {
                deal(places, hand, &|run, chosen, places| {
                    for (&entry, &bucket) in run.iter().zip(&*chosen) {
                        let place = &mut places[bucket as usize];
                        // SAFETY: the counts gave each entry a place of its own.
                        unsafe { entries.address(*place as usize, 1).write(entry) };
                        *place += 1;
                    }
                });
            });
            crew.run(buckets, &|bucket, _| {
                let start = bucket.checked_sub(1).map_or(0, |earlier| ends[earlier] as usize);
                let count = ends[bucket] as usize - start;
                // SAFETY: each bucket belongs to one task.
                unsafe { finish(entries.part(start, count), order.part(row * len + start, count)) };
            });
        }
    }
}

/// Is given a run of entries, the bucket of each, and a number for each bucket.
type Visit<'a, K> = &'a dyn Fn(&[K], &mut [u32], &mut [u32]);

/// Sorts entries, and gives their positions.
#[inline(never)]
fn finish<K: Entry>(entries: &mut [K], order: &mut [u32]) {
    match try_cast_slice(entries) {
        Ok(words) if words.len() == entries.len() && (9..=FEW).contains(&words.len()) => {
            return vectorized!(|simd| place_by_rank(simd, words, order));
        }
        _ if entries.len() <= VERY_FEW => return place_very_few(entries, order),
        _ => {}
    }
    entries.sort_unstable();
    each(order, entries, |entry| entry.into() as u32);
}

/// Puts each of a few positions after as many as there are smaller entries. That takes more comparisons
/// than a sort, but in vectors and with no branch to mispredict.
#[inline(always)]
fn place_by_rank<S: Isa>(simd: S, entries: &[u64], order: &mut [u32]) {
    const WAYS: usize = 4;
    // Only signed numbers compare in one instruction everywhere.
    let mut signed = [0i64; FEW.next_multiple_of(WAYS * 8)];
    each(&mut signed, entries, |entry| (entry ^ 1 << 63).cast_signed());
    let vectors = S::as_simd_i64s(&signed).0.as_chunks::<WAYS>().0;
    for (own, vectors) in entries.chunks(WAYS * S::I64_LANES).zip(vectors) {
        let mut ranks = [simd.splat_u64s(0); WAYS];
        for &other in &signed[..entries.len()] {
            for (rank, &own) in ranks.iter_mut().zip(vectors) {
                let is_smaller = simd.less_than_i64s(simd.splat_i64s(other), own);
                *rank =
                    simd.select_u64s(is_smaller, simd.add_u64s(*rank, simd.splat_u64s(1)), *rank);
            }
        }
        for (&rank, &entry) in cast_slice::<_, u64>(&ranks).iter().zip(own) {
            order[rank as usize] = entry as u32;
        }
    }
}

/// As [`place_by_rank`], for entries too wide for a lane or too few to fill the vectors.
#[inline]
fn place_very_few<K: Entry>(entries: &[K], order: &mut [u32]) {
    const TOGETHER: usize = 4;
    for own in entries.chunks(TOGETHER) {
        let own: [K; TOGETHER] = std::array::from_fn(|at| own[at.min(own.len() - 1)]);
        let mut ranks = [0; TOGETHER];
        for other in entries {
            (0..TOGETHER).for_each(|at| ranks[at] += usize::from(*other < own[at]));
        }
        for (rank, entry) in ranks.into_iter().zip(own) {
            order[rank] = entry.into() as u32;
        }
    }
}

/// The largest entry of each bucket, but for the last, which has no bound.
fn choose_bounds<K: Entry>(sample: &mut [K], len: usize, read: impl Fn(usize, &mut [K])) -> &[K] {
    for (index, entry) in sample.chunks_mut(1).enumerate() {
        // Multiples of the golden ratio spread evenly, and fall in step with no period of the data.
        let fraction = (index as u32).wrapping_mul(0x9E37_79B9);
        read(((u64::from(fraction) * len as u64) >> 32) as usize, entry);
    }
    sample.sort_unstable();
    let buckets = sample.len() / SAMPLED;
    (0..buckets).for_each(|bucket| sample[bucket] = sample[SAMPLED * bucket + SAMPLED - 1]);
    &sample[..buckets]
}

/// Binary searches, all a step at a time so that none waits for its last step.
fn choose_buckets<K: Entry>(entries: &[K], bounds: &[K], chosen: &mut [u32]) {
    chosen.fill(0);
    for step in (0..bounds.len().ilog2()).rev().map(|bit| 1 << bit) {
        for (bucket, entry) in chosen.iter_mut().zip(entries) {
            *bucket +=
                select_unpredictable(bounds[(*bucket + step - 1) as usize] < *entry, step, 0);
        }
    }
}

/// Turns how many entries each hand has for each bucket into where they start, and sets where each
/// bucket ends.
fn counts_to_places(counts: &mut [u32], ends: &mut [u32]) {
    ends.fill(0);
    counts.chunks(ends.len()).for_each(|hand| update(ends, hand, |total, count| total + count));
    ends.iter_mut().fold(0, |start, size| start + std::mem::replace(size, start));
    for hand in counts.chunks_mut(ends.len()) {
        for (count, next) in hand.iter_mut().zip(&mut *ends) {
            *next += std::mem::replace(count, *next);
        }
    }
}

/// The key of a float with these bits, of which `sign` is the highest.
fn float_key(value: impl Number, bits: u64, sign: u64) -> u64 {
    let key = select_unpredictable(bits > sign, !bits, bits | sign);
    select_unpredictable(value.is_nan(), u64::MAX, key)
}

impl Routine for Sort {
    fn needs(&self) -> Needs {
        let [rows, len] = self.shape;
        let needs = Needs::for_steps(STEPS.saturating_mul(rows * len));
        let words = if self.dtype.size() == 8 { 2 } else { 1 };
        match self.buckets {
            0 => needs.at_most(rows).per_seat::<u64>(&[words * len]),
            buckets => needs
                .shared::<u64>(&[words * len, words * SAMPLED * buckets])
                .shared::<u32>(&[self.hands() * buckets, buckets]),
        }
    }

    fn run(&self, operands: &Operands<'_>, shared: Arena<'_>, crew: &mut Crew<'_>) {
        let threads = (shared, crew);
        let flip = if self.descending { u64::MAX } else { 0 };
        let short = |key: u64, position: u32| (key ^ flip) << 32 | u64::from(position);
        let long = |key: u64, position: u32| u128::from(key ^ flip) << 32 | u128::from(position);
        match self.dtype.computed() {
            Computed::F32 => self.run_as(operands, threads, |x: f32, i| {
                short(float_key(x, x.to_bits().into(), 1 << 31), i)
            }),
            Computed::F64 => {
                self.run_as(operands, threads, |x: f64, i| long(float_key(x, cast(x), 1 << 63), i));
            }
            Computed::I32 => {
                self.run_as(operands, threads, |x: i32, i| short(x as u64 ^ 1 << 31, i))
            }
            Computed::I64 => {
                self.run_as(operands, threads, |x: i64, i| long(x as u64 ^ 1 << 63, i))
            }
            Computed::U32 | Computed::Bool => {
                self.run_as(operands, threads, |x: u32, i| short(x.into(), i))
            }
        }
    }
}
