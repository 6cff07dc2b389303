//! A convolution, or the input's gradient, which is one too for each remainder under the stride.
//!
//! The weights are read in place. A sum is cut into slabs of channels by the shapes alone, so its
//! value does not depend on the band or the task in which it falls.

mod store;
mod weights;

use std::marker::PhantomData;
use std::ops::Range;

use ebbtide_core::internal::Role;

use super::{ROOM, SMALL, TERMS};
use crate::conv::output::Output;
use crate::conv::tile::{Products, ROWS, Term, Terms, steps};
use crate::conv::{Geometry, Method, Pass, pairing};
use crate::number::Real;
use crate::operands::{Operands, Source};
use crate::simd::{LINE, Pairs, Upcoming, VECTOR, is_avx2};
use crate::sliding::{Band, Direction, Planes, Shifted, Use, is_uneven, memory, odd};
use crate::work::{Arena, Crew, GRAIN, Needs, even, piece, pieces, with_next};

/// Result channels whose weights are at hand at once.
const BLOCK: usize = 8 * ROWS;

pub(super) struct Slide<T> {
    geometry: Geometry,
    pass: Pass,
    layout: Shifted,
    /// A group's channels that are summed, and those of its result.
    summed: usize,
    results: usize,
    /// Summed channels in a slab.
    slab: usize,
    /// Result channels in a task.
    share: usize,
    /// Groups in a task. If several, each is one slab and one block.
    bundle: usize,
    /// If given, each even summed channel of a slab is paired with the next.
    pairs: Option<Pairs>,
    /// Whether the source lies as its copy would, but for the distance between channels.
    in_place: bool,
    compute: PhantomData<T>,
}

struct Task {
    groups: Range<usize>,
    band: Band,
    share: Range<usize>,
}

/// What all tasks of a launch use.
struct Launched<'a> {
    source: (Source<'a>, Planes),
    weights: Source<'a>,
    output: Output<'a>,
    /// A slab's terms for each class in turn.
    terms: &'a [Term],
}

impl<T: Real> Slide<T> {
    pub(super) fn new(geometry: Geometry, pass: Pass, threads: usize) -> Self {
        let Geometry { sliding, images, groups, inputs, outputs, .. } = geometry;
        let (direction, summed, results, classes) = if pass == Pass::InputGrad {
            let [down, across] = [0, 1].map(|axis| sliding.stride[axis].min(sliding.size[axis]));
            (Direction::Backward, outputs, inputs, down * across)
        } else {
            (Direction::Forward, inputs, outputs, 1)
        };
        let pairs = geometry.pairs(results * sliding.taps()).filter(|_| summed > 1);
        let unit = 1 + usize::from(pairs.is_some());
        let slab = summed.min(unit * even(summed.div_ceil(unit), TERMS / unit / sliding.taps()));
        let share =
            if slab == summed { results } else { even(results, (512 / classes).max(BLOCK)) };
        let kept = classes * if slab == summed { share.min(BLOCK) } else { share / 2 + 1 };
        let room = if is_avx2() { ROOM / 2 } else { ROOM };
        let positions = &|lines: usize| (room / kept.max(slab * lines)).clamp(4 * VECTOR, SMALL);
        let layout = Shifted::new(
            &sliding,
            &Use { direction, images, results: share, positions, gaps: true },
        );
        let mut this = Self {
            geometry,
            pass,
            layout,
            summed,
            results,
            slab,
            share,
            bundle: 1,
            pairs,
            in_place: false,
            compute: PhantomData,
        };
        if slab == summed && results <= BLOCK {
            let fit = SMALL / (slab * layout.channel_len()).max(kept * layout.row_len());
            this.bundle = even(groups, fit.min(groups.div_ceil(threads)));
        }
        // More bands read the weights again, and more shares copy the input again.
        while is_uneven(this.tasks(), threads) && this.bundle == 1 {
            match this.layout.finer() {
                Some(finer) if this.layout.row_len() > this.share.max(8 * VECTOR) => {
                    this.layout = finer
                }
                _ if this.share > ROWS => {
                    let share = results.div_ceil(results.div_ceil(this.share) + 1);
                    this.share = share.min(this.share - 1).max(ROWS);
                }
                _ => break,
            }
        }
        // Channels that lie a multiple of 2 KiB apart would share a few sets of the caches.
        let plane = sliding.input_len() * size_of::<T>();
        this.in_place = sliding.is_identity()
            && geometry.dtype == T::DTYPE
            // A narrow tile reads one cache line of each, which many strips had better find packed.
            && !(is_avx2() && this.share > 2 * BLOCK)
            && this.layout.bands.shape()[0] == 1
            && sliding.input_len().is_multiple_of(VECTOR)
            && !plane.is_multiple_of(32 * LINE);
        this
    }

    /// Result channels in a block.
    fn height(&self) -> usize {
        let rows = even(self.share, BLOCK);
        // Wider tiles come in two heights, which leaves them no short strip.
        if is_avx2() { rows.next_multiple_of(ROWS).min(self.share) } else { rows }
    }

    /// From one channel to the next, as the tiles see them.
    fn channel_len(&self) -> usize {
        if self.in_place { self.geometry.sliding.input_len() } else { self.layout.channel_len() }
    }

    /// Summed channels in a term.
    fn unit(&self) -> usize {
        1 + usize::from(self.pairs.is_some())
    }

    /// The terms of so many channels and taps.
    fn terms_len(&self, channels: usize, taps: usize) -> usize {
        channels.div_ceil(self.unit()) * taps
    }

    fn tasks(&self) -> usize {
        let bundles = self.geometry.groups.div_ceil(self.bundle);
        self.layout.bands.count() * bundles * self.results.div_ceil(self.share)
    }

    fn task(&self, index: usize) -> Task {
        let (groups, shares) = (self.geometry.groups, self.results.div_ceil(self.share));
        let bundles = groups.div_ceil(self.bundle);
        Task {
            band: self.layout.bands.get(index / shares / bundles),
            groups: piece(index / shares % bundles, self.bundle, groups),
            share: piece(index % shares, self.share, self.results),
        }
    }

    /// Each pair of an [`Axis`](crate::sliding::Axis)'s classes, with the taps that it sums.
    fn classes(&self) -> impl Iterator<Item = ([usize; 2], usize)> {
        let [(down, height), (across, width)] =
            self.layout.axes.map(|axis| (axis.classes(), axis.taps));
        (0..down).flat_map(move |y| {
            (0..across)
                .map(move |x| ([y, x], (height - y).div_ceil(down) * (width - x).div_ceil(across)))
        })
    }

    /// The strides of classes and of result channels in the sums.
    fn sums_strides(&self) -> [usize; 2] {
        let kept = if self.slab == self.summed { self.height() } else { self.share };
        let row = odd(self.layout.row_len());
        [self.bundle * kept * row, row]
    }

    /// Of the copy, the sums, widened weights and results on their way to be narrowed.
    fn lens(&self) -> [usize; 4] {
        let [down, across] = self.layout.axes.map(|axis| axis.classes());
        [
            if self.in_place { 0 } else { self.bundle * self.slab * self.channel_len() },
            down * across * self.sums_strides()[0] + VECTOR,
            self.geometry.if_half(self.bundle * self.weights_shape()[0] * self.weights_pitch()),
            self.geometry.if_half(2 * self.layout.row_len()),
        ]
    }

    fn list_terms(&self, mut terms: &mut [Term]) {
        let ([down, across], [_, stride]) = (self.layout.axes, self.weights_strides());
        for ([y, x], taps) in self.classes() {
            let own = terms
                .split_off_mut(..self.terms_len(self.slab, taps))
                .expect("each tap has one class");
            let rows = (y..down.taps).step_by(down.classes());
            let each =
                rows.flat_map(|y| (x..across.taps).step_by(across.classes()).map(move |x| [y, x]));
            for (term, [y, x]) in own.iter_mut().zip(each) {
                *term = [y * across.taps + x, self.layout.distance([y, x])];
            }
            for at in taps..own.len() {
                let [weight, value] = own[at - taps];
                own[at] = [weight + self.unit() * stride, value + self.unit() * self.channel_len()];
            }
        }
    }

    /// The tensor's channels for some of each group's `len`.
    fn channels(groups: &Range<usize>, len: usize, some: &Range<usize>) -> Range<usize> {
        groups.start * len + some.start..(groups.end - 1) * len + some.end
    }

    /// What a band reads of the channels of so many groups, each with a slab of `len`.
    fn load<'a>(
        &self,
        source: (Source<'a>, Planes),
        (band, channels): (&Band, Range<usize>),
        [groups, len]: [usize; 2],
        copy: &'a mut [T],
    ) -> &'a [T] {
        if self.in_place {
            let start = source.1.at(band.images.start, channels.start, [0, band.cols.start]);
            return &source.0.elements()[start..];
        }
        self.layout.load(source, (band, channels), T::ZERO, copy);
        if self.pairs.is_some() {
            let channel = self.channel_len();
            let each = copy.chunks_mut(len * channel).take(groups);
            pairing::fold(each.flat_map(|group| group.chunks_mut(2 * channel)), channel, channel);
        }
        copy
    }

    fn compute(
        &self,
        all: &Launched<'_>,
        task: &Task,
        next: Option<&Task>,
        buffers: &mut [&mut [T]; 4],
    ) {
        let ([copy, sums, widened, staged], Task { groups, band, share }) = (buffers, task);
        let (taps, positions) = (self.geometry.sliding.taps(), self.layout.positions(band));
        let (stride, [class_len, row]) = (self.geometry.inputs * taps, self.sums_strides());
        let (height, size) = (self.height(), all.weights.dtype.size());
        for slab in pieces(0..self.summed, self.slab) {
            let channels = Self::channels(groups, self.summed, &slab);
            let values = self.load(all.source, (band, channels), [groups.len(), slab.len()], copy);
            let is_last = slab.end == self.summed;
            let after = match is_last {
                true => next.map(|next| (next, 0..self.slab)),
                false => Some((task, slab.end..self.summed.min(slab.end + self.slab))),
            };
            let pace = |rows: usize| {
                steps::<T>([groups.len(), rows, positions], self.terms_len(slab.len(), taps))
            };
            let mut upcoming = [Upcoming::default(); 4];
            if let Some((task, slab)) = &after {
                let (pixels, channels) = (
                    self.layout.reads(&task.band),
                    Self::channels(&task.groups, self.summed, slab),
                );
                let input = all.source.1.upcoming(memory(all.source.0), &pixels, channels);
                upcoming[0] = input.over(pace(share.len()));
            }
            for block in pieces(share.clone(), height) {
                let channels = Self::channels(groups, self.results, &block);
                let following = match block.end < share.end {
                    true => Some((task, slab.clone(), block.end)),
                    false => after.clone().map(|(task, slab)| (task, slab, task.share.start)),
                };
                if let Some((task, slab, first)) =
                    following.filter(|_| self.geometry.weights() > ROOM)
                {
                    let block = first..task.share.end.min(first + height);
                    let (start, [rows, cols]) = self.weights_of(&task.groups, [block, slab]);
                    let start = all.weights.skip(start).bytes.as_ptr();
                    upcoming[1] = Upcoming::new(start, [rows, cols * size], stride * size);
                }
                if is_last {
                    [upcoming[2], upcoming[3]] =
                        all.output.upcoming::<T>(&self.writes(band), channels.clone());
                }
                upcoming[1..].iter_mut().for_each(|each| *each = each.over(pace(block.len())));

                let (start, shape) = self.weights_of(groups, [block.clone(), slab.clone()]);
                let (weights, pitch) =
                    self.view_weights(all.weights.skip(start), (shape, slab.len()), widened);
                let first = if self.slab == self.summed { 0 } else { block.start - share.start };
                let (sums, mut terms) = (&mut sums[first * row..], all.terms);
                for (class, (_, taps)) in self.classes().enumerate() {
                    let own = terms
                        .split_off(..self.terms_len(self.slab, taps))
                        .expect("each tap has one class");
                    // Only a window of very many taps is more than one run of terms.
                    for (run, terms) in
                        own[..self.terms_len(slab.len(), taps)].chunks(2 * TERMS).enumerate()
                    {
                        let products = Products {
                            shape: [groups.len(), block.len(), positions],
                            left: (
                                weights,
                                [self.geometry.outputs * pitch, self.weights_strides()[0]],
                            ),
                            right: (values, self.summed * self.channel_len()),
                            terms: Terms::new(terms),
                            pairs: self.pairs,
                        };
                        let sums = (&mut sums[class * class_len..], [self.results * row, row]);
                        products.compute(sums, slab.start + run > 0, &mut upcoming);
                    }
                }
                if is_last {
                    // SAFETY: each task has its own channels of its own band.
                    unsafe { self.store(&all.output, (band, channels), sums, staged) };
                }
            }
        }
    }
}

impl<T: Real> Method for Slide<T> {
    fn needs(&self) -> Needs {
        let needs = self.geometry.needs().at_most(self.tasks()).per_seat::<T>(&self.lens());
        needs.shared::<Term>(&[self.terms_len(self.slab, self.geometry.sliding.taps())])
    }

    fn is_for_finite_values(&self) -> bool {
        false
    }

    fn run(&self, operands: &Operands<'_>, mut shared: Arena<'_>, crew: &mut Crew<'_>) -> bool {
        let [terms] = shared.take([self.terms_len(self.slab, self.geometry.sliding.taps())]);
        self.list_terms(terms);
        let (source, planes) = self.geometry.source(self.pass, operands);
        let output = Output::new(self.pass, planes, operands);
        let all = Launched { source, weights: operands.input(Role::Weight), output, terms };
        crew.split(self.tasks(), GRAIN, &|tasks, mut arena| {
            let mut buffers = arena.take(self.lens());
            with_next(
                tasks,
                self.tasks(),
                |index| self.task(index),
                |task, next| {
                    self.compute(&all, &task, next, &mut buffers);
                },
            );
        });
        true
    }
}
