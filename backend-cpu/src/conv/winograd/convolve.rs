//! A convolution, or the input's gradient, which is one too with the window turned around.
//!
//! Small weights are transformed once for all tasks. Otherwise the input is, a few bands in each
//! round. Each task transforms its own share of the other, which then never leaves the cache.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ebbtide_core::internal::Role;

use super::tiling::{Spectrum, Tiled, Tiling, count};
use super::transform::{Flipped, Input, Side, Squares, Weight, apply_to_shared};
use crate::conv::output::Output;
use crate::conv::tile::{Products, Terms, steps};
use crate::conv::transpose::transpose;
use crate::conv::{Geometry, Method, Pass, view};
use crate::operands::{Operands, Shared, Source};
use crate::simd::{Upcoming, VECTOR};
use crate::sliding::{Band, is_uneven};
use crate::work::{Arena, Crew, GRAIN, Needs, even, piece, pieces};

/// The most channels that are summed in registers. The transforms magnify what longer sums round.
const SLAB: usize = 64;
/// The most result channels whose sums are made before they are transformed back.
const PANEL: usize = 64;
/// The most transformed weights that are kept for all tasks.
const KEPT: usize = 1 << 20;
/// The taps of a vector of channels by a vector of channels.
const TAPS_LEN: usize = 9 * VECTOR * VECTOR;

pub(super) struct Convolve {
    geometry: Geometry,
    pass: Pass,
    tiling: Tiling,
    /// The channels that are summed, and those of the result.
    summed: usize,
    results: usize,
    /// Whether it is the weights that are transformed once.
    shares_weights: bool,
    slab: usize,
    panel: usize,
    /// Result channels in a task, in whole panels.
    share: usize,
    /// Bands in a round.
    round: usize,
}

/// What all tasks of a launch use.
struct Launched<'a> {
    input: Tiled<'a>,
    weights: Source<'a>,
    output: Output<'a>,
}

impl Convolve {
    pub(super) fn new(geometry: Geometry, pass: Pass, side: Side, threads: usize) -> Self {
        let Geometry { sliding, images, inputs, outputs, .. } = geometry;
        let (summed, results, size) = match pass {
            Pass::InputGrad => (outputs, inputs, sliding.input),
            Pass::Forward(_) | Pass::WeightGrad => (inputs, outputs, sliding.output),
        };
        let shares_weights = Tiling::new(side, images, size, usize::MAX).tiles() > results
            && geometry.weights() / 9 * side.points().pow(2) <= KEPT;
        let (tiles, slab) = if shares_weights { (32, SLAB) } else { (64, SLAB / 2) };
        let panel = even(results, PANEL).next_multiple_of(VECTOR);
        let mut this = Self {
            geometry,
            pass,
            tiling: Tiling::new(side, images, size, tiles),
            summed,
            results,
            shares_weights,
            slab: even(summed, slab).next_multiple_of(VECTOR),
            panel,
            share: if shares_weights { results.next_multiple_of(panel) } else { panel },
            round: if shares_weights {
                usize::MAX
            } else {
                (2 * threads).div_ceil(results.div_ceil(panel))
            },
        };
        // First cut what no two tasks then transform twice.
        while is_uneven(this.tasks(), threads) {
            let finer = this.tiling.bands.finer().filter(|_| this.tiling.tiles() > 12);
            match finer {
                Some(bands) if shares_weights => this.tiling.bands = bands,
                _ if this.round < this.tiling.bands.count() => this.round += 1,
                _ if this.share > this.panel => this.share -= this.panel,
                _ if this.panel > VECTOR => [this.panel, this.share] = [this.panel - VECTOR; 2],
                Some(bands) if this.tasks() < threads => this.tiling.bands = bands,
                _ => break,
            }
        }
        this
    }

    /// The most bands in a round.
    fn bands(&self) -> usize {
        self.round.min(self.tiling.bands.count())
    }

    /// The most tasks in a round.
    fn tasks(&self) -> usize {
        self.bands() * self.results.div_ceil(self.share)
    }

    /// The index of a task's band, and its result channels.
    fn task(&self, round: &Range<usize>, index: usize) -> (usize, Range<usize>) {
        (round.start + index % round.len(), piece(index / round.len(), self.share, self.results))
    }

    fn slabs(&self) -> usize {
        self.summed.div_ceil(self.slab)
    }

    /// The layouts of a band's slab of the input, of a panel's slab of the weights, and of the sums.
    fn spectra(&self) -> [Spectrum; 3] {
        let tiles = self.tiling.tiles();
        [[tiles, self.slab], [self.slab, self.panel], [tiles, self.panel]]
            .map(|[rows, channels]| Spectrum::new(self.tiling.side, rows, channels))
    }

    fn shared_len(&self) -> usize {
        let [input, weights, _] = self.spectra();
        self.slabs()
            * match self.shares_weights {
                true => self.results.div_ceil(self.panel) * weights.len(),
                false => self.bands() * input.len(),
            }
    }

    /// Of two buffers on the way to and from transforms, of the task's own transforms, and of the sums.
    fn lens(&self) -> [usize; 4] {
        let ([input, weights, sums], passing) =
            (self.spectra(), self.tiling.pixels_len().max(TAPS_LEN));
        let own = if self.shares_weights { self.slabs() * input.len() } else { weights.len() };
        [passing, passing, own, sums.len()]
    }

    /// The first weight of some result channels and summed ones, and the rows and columns they take.
    fn weights_of(&self, results: &Range<usize>, summed: &Range<usize>) -> (usize, [usize; 2]) {
        let [rows, cols] =
            if self.pass == Pass::InputGrad { [summed, results] } else { [results, summed] };
        (9 * (rows.start * self.geometry.inputs + cols.start), [rows.len(), 9 * cols.len()])
    }

    /// Transforms the weights of a panel for a vector of summed channels, into their slab.
    ///
    /// # Safety
    /// Nothing else uses those rows of the slab, which starts at `start`.
    unsafe fn transform_weights(
        &self,
        weights: Source<'_>,
        [panel, summed]: [Range<usize>; 2],
        [taps, widened]: [&mut [f32]; 2],
        (to, start): (Shared<'_, f32>, usize),
    ) {
        let (spectrum, grid) = (self.spectra()[1], (self.tiling.side, [1, summed.len()]));
        let sources = Squares { start: 0, outer: [0, 9 * VECTOR], inner: [3 * VECTOR, VECTOR] };
        for results in pieces(panel.clone(), VECTOR) {
            let (first, shape) = self.weights_of(&results, &summed);
            let from = (weights.skip(first), 9 * self.geometry.inputs);
            let (from, stride) = view(from, shape, (widened, shape[1]));
            if results.len() < VECTOR {
                taps[..TAPS_LEN].fill(0.0);
            }
            let mut targets =
                spectrum.squares([summed.start % self.slab, results.start - panel.start], 0);
            targets.start += start;
            // SAFETY: the caller's promise.
            unsafe {
                if self.pass == Pass::InputGrad {
                    for (row, taps) in taps.chunks_mut(9 * VECTOR).take(shape[0]).enumerate() {
                        transpose((&from[row * stride..], 9), (taps, VECTOR), [results.len(), 9]);
                    }
                    apply_to_shared::<Flipped>(grid, (taps, sources), (to, targets));
                } else {
                    transpose((from, stride), (taps, VECTOR), shape);
                    apply_to_shared::<Weight>(grid, (taps, sources), (to, targets));
                }
            }
        }
    }

    /// Transforms what all tasks of a round use.
    fn prepare(
        &self,
        all: &Launched<'_>,
        round: &Range<usize>,
        to: Shared<'_, f32>,
        crew: &mut Crew<'_>,
    ) {
        let ([input, weights, _], slabs) = (self.spectra(), self.slabs());
        if self.shares_weights {
            let runs = self.summed.div_ceil(VECTOR);
            return crew.run(self.results.div_ceil(self.panel) * runs, &|task, mut arena| {
                let [taps, widened, ..] = arena.take(self.lens());
                let channels = [
                    piece(task / runs, self.panel, self.results),
                    piece(task % runs, VECTOR, self.summed),
                ];
                let start = (task / runs * slabs + channels[1].start / self.slab) * weights.len();
                // SAFETY: each task has its own summed channels of its own panel.
                unsafe {
                    self.transform_weights(all.weights, channels, [taps, widened], (to, start))
                };
            });
        }
        crew.run(round.len() * slabs, &|task, mut arena| {
            let [pixels, widened, ..] = arena.take(self.lens());
            let (band, slab) = (
                self.tiling.bands.get(round.start + task / slabs),
                piece(task % slabs, self.slab, self.summed),
            );
            // SAFETY: each task has its own slab of its own band.
            let to = unsafe { to.part(task * input.len(), input.len()) };
            self.tiling.fetch::<Input>(all.input, (&band, slab), [pixels, widened], (to, input));
        });
    }

    /// Returns whether the sums count.
    fn compute(
        &self,
        (all, shared): (&Launched<'_>, &[f32]),
        (index, share): (usize, Range<usize>),
        next: Option<(usize, Range<usize>)>,
        [first, second, own, sums]: &mut [&mut [f32]; 4],
    ) -> bool {
        let ([input, weights, layout], band, slabs) =
            (self.spectra(), self.tiling.bands.get(index), self.slabs());
        let terms: [_; SLAB] = std::array::from_fn(|channel| [channel, channel * weights.row]);
        let pace = |cols: usize| steps::<f32>([layout.matrices(), count(&band), cols], self.slab);
        let (mut upcoming, mut counts) = ([Upcoming::default(); 3], true);
        if self.shares_weights {
            for (slab, to) in pieces(0..self.summed, self.slab).zip(own.chunks_mut(input.len())) {
                self.tiling.fetch::<Input>(all.input, (&band, slab), [first, second], (to, input));
            }
            if let Some((index, _)) = next {
                let next: Band = self.tiling.bands.get(index);
                upcoming[0] = self
                    .tiling
                    .upcoming(all.input, &next, 0..self.summed)
                    .over(slabs * pace(share.len()));
            }
        }
        for panel in pieces(share, self.panel) {
            for (at, slab) in pieces(0..self.summed, self.slab).enumerate() {
                let (left, right) = if self.shares_weights {
                    let start = (panel.start / self.panel * slabs + at) * weights.len();
                    (&own[at * input.len()..], &shared[start..])
                } else {
                    for summed in pieces(slab.clone(), VECTOR) {
                        let (channels, to) = ([panel.clone(), summed], (Shared::new(own), 0));
                        // SAFETY: the slab is this thread's own.
                        unsafe {
                            self.transform_weights(all.weights, channels, [first, second], to)
                        };
                    }
                    let after = if at + 1 < slabs {
                        Some(&panel)
                    } else {
                        next.as_ref().map(|next| &next.1)
                    };
                    upcoming[0] = after
                        .map_or_else(Upcoming::default, |panel| {
                            let slab = piece((at + 1) % slabs, self.slab, self.summed);
                            let ((start, [rows, cols]), size) =
                                (self.weights_of(panel, &slab), all.weights.dtype.size());
                            let start = all.weights.skip(start).bytes.as_ptr();
                            Upcoming::new(
                                start,
                                [rows, cols * size],
                                9 * self.geometry.inputs * size,
                            )
                        })
                        .over(pace(panel.len()));
                    (&shared[(index % self.bands() * slabs + at) * input.len()..], &**own)
                };
                if at + 1 == slabs {
                    let pixels = self.tiling.covered(&band, all.output.planes.size, [0; 2], 0);
                    let touched = all.output.upcoming::<f32>(&pixels, panel.clone());
                    [upcoming[1], upcoming[2]] = touched.map(|each| each.over(pace(panel.len())));
                }
                let products = Products {
                    shape: [layout.matrices(), count(&band), panel.len().next_multiple_of(VECTOR)],
                    left: (left, [input.matrix, input.row]),
                    right: (right, weights.matrix),
                    terms: Terms::new(&terms[..slab.len()]),
                    pairs: None,
                };
                products.compute((sums, [layout.matrix, layout.row]), at > 0, &mut upcoming);
            }
            // SAFETY: each task has its own channels of its own band.
            counts &= unsafe {
                self.tiling.store((sums, layout), (&band, panel), [first, second], &all.output)
            };
        }
        counts
    }
}

impl Method for Convolve {
    fn needs(&self) -> Needs {
        let needs = self.geometry.needs().at_most(self.tasks());
        needs.per_seat::<f32>(&self.lens()).shared::<f32>(&[self.shared_len()])
    }

    fn is_for_finite_values(&self) -> bool {
        true
    }

    fn run(&self, operands: &Operands<'_>, mut shared: Arena<'_>, crew: &mut Crew<'_>) -> bool {
        let (source, planes) = self.geometry.source(self.pass, operands);
        let padding = self.geometry.sliding.padding;
        let padding =
            if self.pass == Pass::InputGrad { padding.map(|len| 2 - len) } else { padding };
        let all = Launched {
            input: Tiled { source, padding, overlap: 2 },
            weights: operands.input(Role::Weight),
            output: Output::new(self.pass, planes, operands),
        };
        let ([shared], counts) = (shared.take([self.shared_len()]), AtomicBool::new(true));
        for round in pieces(0..self.tiling.bands.count(), self.bands()) {
            self.prepare(&all, &round, Shared::new(shared), crew);
            crew.split(
                round.len() * self.results.div_ceil(self.share),
                GRAIN,
                &|tasks, mut arena| {
                    let mut buffers = arena.take(self.lens());
                    let mut tasks = tasks.map(|index| self.task(&round, index)).peekable();
                    while let Some(task) = tasks.next()
                        && counts.load(Relaxed)
                    {
                        if !self.compute(
                            (&all, &*shared),
                            task,
                            tasks.peek().cloned(),
                            &mut buffers,
                        ) {
                            counts.store(false, Relaxed);
                        }
                    }
                },
            );
        }
        counts.into_inner()
    }
}
