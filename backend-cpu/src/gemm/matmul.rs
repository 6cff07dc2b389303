//! The routine of `Matmul` and `Linear`: it chooses a method, and shares out the work.
//!
//! A long sum with few results is cut into parts, so that it too has tasks for many threads. The
//! method and the parts depend on the factors alone, never on the threads or the epilogue.

use ebbtide_core::DType;
use ebbtide_core::device::Operand;
use ebbtide_core::internal::{Named, Role};
use ebbtide_core::kernel::{Epilogue, ProductMap};

use super::batch::Batch;
use super::few_rows::FewRows;
use super::results::Results;
use super::{Blocking, Finish, Submatrix, Term, WIDEST, dots, with_term};
use crate::map::Inlined;
use crate::number::{Real, with_real};
use crate::operands::{Bound, Operands, Shared};
use crate::simd::VECTOR;
use crate::work::{Arena, Crew, Needs, Routine, piece};

/// The most partial sums of a blocked product, and the fewest terms in each.
const PARTIALS: usize = 1 << 18;
const SHORTEST_PART: usize = 1024;
/// With more rows and columns than this, a product is as fast one way round as the other.
const NARROW: usize = 64;

enum Method {
    Blocked(Blocking),
    FewRows(FewRows),
}

pub(crate) struct Matmul {
    dtype: DType,
    epilogue: Epilogue,
    fused: Option<Box<ProductMap>>,
    batch: Batch,
    /// Terms in a part.
    terms: usize,
    method: Method,
}

/// The products or their transposes. Tiles fill their vectors only along the columns, and it is the
/// right factor that they must pack.
fn faster_way(batch: Batch, dtype: DType) -> Batch {
    let ([m, _, n], flipped) = (batch.shape, batch.flip());
    let flips = match [&batch, &flipped].map(FewRows::suits) {
        [true, true] => n < m,
        [false, false] if m.min(n) <= NARROW => {
            with_term!(dtype, T => flipped.cost::<T>() < batch.cost::<T>())
        }
        [_, suits_flipped] => suits_flipped,
    };
    if flips { flipped } else { batch }
}

impl Matmul {
    pub(crate) fn new(
        operands: &Named<'_, Operand>,
        epilogue: Epilogue,
        threads: usize,
    ) -> Option<Self> {
        let dtype = operands[Role::A].dtype;
        let batch = faster_way(Batch::new(operands)?, dtype);
        let ([m, k, n], count) = (batch.shape, batch.count());
        let (terms, method) = if FewRows::suits(&batch) {
            let few = FewRows::new(&batch, threads);
            (few.terms, Method::FewRows(few))
        } else {
            let most = (PARTIALS / (count * m * n)).min(k / SHORTEST_PART).clamp(1, 64);
            // A power of two divides evenly among most teams.
            let terms = k.div_ceil(1 << most.ilog2()).next_multiple_of(32).min(k);
            let (shape, count) = ([m, terms, n], count * k.div_ceil(terms));
            let copies_left = batch.a.transposed || dtype.compute() != dtype;
            let blocking =
                with_term!(dtype, T => Blocking::new::<T>(shape, count, threads, copies_left));
            (terms, Method::Blocked(blocking))
        };
        Some(Self { dtype, epilogue, fused: None, batch, terms, method })
    }

    /// The same product, with a map applied to its results while they are in cache.
    pub(crate) fn with_map(
        operands: &Named<'_, Operand>,
        both: &ProductMap,
        threads: usize,
    ) -> Option<Self> {
        Some(Self {
            fused: Some(Box::new(both.clone())),
            ..Self::new(operands, both.epilogue, threads)?
        })
    }

    fn parts(&self) -> usize {
        self.batch.shape[1].div_ceil(self.terms)
    }

    fn results_len(&self) -> usize {
        self.batch.count() * self.batch.shape[0] * self.batch.shape[2]
    }

    fn partials_len(&self) -> usize {
        if self.parts() > 1 { self.parts() * self.results_len() } else { 0 }
    }

    /// The shape of the room for sums that cannot be made in their place.
    fn staged<T: Term>(&self, blocking: &Blocking) -> [usize; 2] {
        let [rows, cols] = blocking.block;
        if !self.batch.flipped && (self.dtype.compute() == self.dtype || self.parts() > 1) {
            return [0, 0];
        }
        let is_reused = self.terms <= blocking.band[1];
        // Short rows are quickest with no gap, and long ones aligned.
        let stride = if cols < WIDEST { cols } else { cols.next_multiple_of(VECTOR) };
        [if is_reused { rows.min(blocking.group::<T>()) } else { rows }, stride]
    }

    /// The lengths of that room, and of room for a transpose.
    fn staged_lens<T: Term>(&self, blocking: &Blocking) -> [usize; 2] {
        let [rows, stride] = self.staged::<T>(blocking);
        let turned = if self.batch.flipped { rows.min(blocking.group::<T>()) } else { 0 };
        [rows * stride, turned * stride]
    }

    /// Calls `sum` with the place for the results, and then adds up their parts.
    fn with_results<T: Real>(
        &self,
        operands: &Operands<'_>,
        (map, mut shared, crew): (Option<&Inlined<'_>>, Arena<'_>, &mut Crew<'_>),
        sum: impl FnOnce(&Results<'_, T>, &mut Crew<'_>),
    ) {
        let [partials] = shared.take([self.partials_len()]);
        let partials = (!partials.is_empty()).then(|| Shared::new(partials));
        let (finish, y) = (Finish::new(self.epilogue, operands), operands.output(Role::Y));
        let results = Results::new(&self.batch, (finish, map), y, partials);
        sum(&results, crew);
        results.add_parts(self.parts(), crew);
    }

    fn run_blocked<T: Term>(
        &self,
        blocking: &Blocking,
        (operands, results): (&Operands<'_>, &Results<'_, T::Sum>),
        crew: &mut Crew<'_>,
    ) {
        let ([m, k, _], blocks, parts) = (self.batch.shape, blocking.blocks(), self.parts());
        let is_small = blocks * parts == 1 && m <= blocking.group::<T>() && k <= blocking.band[1];
        if is_small && !self.batch.flipped && results.is_plain() {
            return self.run_small::<T>(blocking, (operands, results), crew);
        }
        let steps = Blocking::steps([blocking.block[0], self.terms, blocking.block[1]], 1);
        let [height, stride] = self.staged::<T>(blocking);
        crew.split(self.batch.count() * parts * blocks, steps, &|tasks, mut arena| {
            let mut buffers = blocking.buffers::<T>(&mut arena);
            let [staged, spare] = arena.take(self.staged_lens::<T>(blocking));
            let sources = self.batch.sources(operands);
            for task in tasks {
                let (index, part) = (task / blocks / parts, task / blocks % parts);
                let (factors, [rows, cols]) =
                    (self.batch.factors(sources, index), blocking.locate(task % blocks));
                let (shape, col) = ([rows.len(), cols.len()], cols.start);
                // SAFETY: each task has its own block of its own part.
                let place = unsafe { results.place([index, part], [rows.start, col], shape) };
                let is_in_place = place.is_some();
                let c = place.unwrap_or_else(|| {
                    Submatrix::new(staged, [shape[0].min(height), shape[1]], stride)
                });
                let product = self.batch.product::<T>(&factors, piece(part, self.terms, k));
                product.compute_bands([rows, cols], c, &mut buffers, &mut |row, band| {
                    if !is_in_place {
                        // SAFETY: as above.
                        unsafe { results.put([index, part], [row, col], band, spare) };
                    } else if parts == 1 {
                        results.finish_in_place(index, [row, col], band);
                    }
                });
            }
        });
    }

    /// For plain products that are one group of rows and one slab each.
    fn run_small<T: Term>(
        &self,
        blocking: &Blocking,
        (operands, results): (&Operands<'_>, &Results<'_, T::Sum>),
        crew: &mut Crew<'_>,
    ) {
        let [m, k, n] = self.batch.shape;
        crew.split(self.batch.count(), Blocking::steps([m, k, n], 1), &|indices, mut arena| {
            let mut buffers = blocking.buffers::<T>(&mut arena);
            let [staged, _] = arena.take(self.staged_lens::<T>(blocking));
            let sources = self.batch.sources(operands);
            for index in indices {
                let factors = self.batch.factors(sources, index);
                let product = self.batch.product::<T>(&factors, 0..k);
                let (start, len) = (index * m * n, m * n);
                // SAFETY: each product has its own results.
                unsafe {
                    let place = results.y.native().map(|y| y.part(start, len));
                    let c = place.unwrap_or_else(|| &mut staged[..len]);
                    product.compute_small(Submatrix::new(c, [m, n], n), &mut buffers);
                    if !staged.is_empty() {
                        dots::write(results.y, start, &staged[..len]);
                    }
                }
            }
        });
    }

    fn multiply(
        &self,
        operands: &Operands<'_>,
        work: (Option<&Inlined<'_>>, Arena<'_>, &mut Crew<'_>),
    ) {
        match &self.method {
            Method::Blocked(blocking) => with_term!(self.dtype, T => {
                self.with_results(operands, work, |results, crew| {
                    self.run_blocked::<T>(blocking, (operands, results), crew);
                })
            }),
            Method::FewRows(few) => with_real!(self.dtype, T => {
                self.with_results(operands, work, |results, crew| {
                    few.run::<T>(&self.batch, (operands, results), crew);
                })
            }),
        }
    }
}

impl Routine for Matmul {
    fn needs(&self) -> Needs {
        let needs = Needs::for_steps(Blocking::steps(self.batch.shape, self.batch.count()));
        let needs = with_real!(self.dtype, T => needs.shared::<T>(&[self.partials_len()]));
        match &self.method {
            Method::Blocked(blocking) => with_term!(self.dtype, T => needs
                .at_most(self.batch.count() * self.parts() * blocking.blocks())
                .per_seat::<T>(&blocking.lens())
                .per_seat::<<T as Term>::Sum>(&self.staged_lens::<T>(blocking))),
            Method::FewRows(few) => {
                with_real!(self.dtype, T => needs.per_seat::<T>(&few.lens(&self.batch)))
            }
        }
    }

    fn run(&self, operands: &Operands<'_>, shared: Arena<'_>, crew: &mut Crew<'_>) {
        let Some(both) = &self.fused else { return self.multiply(operands, (None, shared, crew)) };
        let (given, (_, others)) =
            (Bound { operand: &both.x, ..operands.outputs()[0] }, both.split(operands.inputs()));
        Inlined::with((&both.map, operands), (Some(given), others), |map| {
            self.multiply(operands, (Some(map), shared, crew));
        });
    }
}
