//! The weight's gradient: for each weight, the dot product of an output's gradient with a tap.
//!
//! The gradient is zero in the gaps of a band, which leaves them out if the input is finite. The
//! bands set the order of summation, so they do not depend on the threads.
//!
//! Vectors lie along the pixels, unless there are few of those or many outputs. Then it pays to
//! transpose the copy, so that they lie along the weights and no lanes need adding up.

use std::marker::PhantomData;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ebbtide_core::internal::Role;

use super::dots::Dots;
use super::{ROOM, SMALL};
use crate::conv::output::{Gradient, TASKS, is_finite, partials_len};
use crate::conv::tile::{Products, Term, Terms, steps};
use crate::conv::{Geometry, Method, pairing};
use crate::number::Real;
use crate::operands::Operands;
use crate::simd::{Pairs, Upcoming, VECTOR};
use crate::sliding::{Band, Direction, Shifted, Use, memory, odd, whole};
use crate::strided::{coordinates, copy};
use crate::work::{Arena, Crew, Needs, even, part, piece, pieces};

/// The most outputs in a task. They all use one copy of the input, which can be costly to make.
const OUTPUTS: usize = 256;
/// Outputs whose gradients are copied at once.
const BLOCK: usize = 32;
/// Bands are about this long at the least, since each dot product ends by adding up its lanes.
const LONG: usize = 1024;
/// The most positions in a band whose copy is transposed.
const SHORT: usize = 256;

pub(super) struct WeightGrad<T> {
    geometry: Geometry,
    layout: Shifted,
    /// Groups, outputs and inputs in a task. With several groups, it has all their channels.
    share: [usize; 3],
    /// Of the batch.
    parts: usize,
    transposed: bool,
    /// If given, a position in the first half of a band is paired with one in the second.
    pairs: Option<Pairs>,
    compute: PhantomData<T>,
}

impl<T: Real> WeightGrad<T> {
    pub(super) fn new(geometry: Geometry, gaps: bool) -> Self {
        let Geometry { sliding, images, groups, inputs, outputs, .. } = geometry;
        let rows = even(outputs, OUTPUTS).next_multiple_of(4).min(outputs);
        let is_short = images * sliding.output_len() <= 2 * SHORT;
        let transposed = inputs * sliding.taps() >= 2 * VECTOR
            && outputs >= if is_short { VECTOR } else { OUTPUTS / 2 };
        let positions = &|lines: usize| {
            let wanted =
                if transposed { SHORT } else { (SMALL / rows.max(inputs * lines)).max(LONG) };
            wanted.min(2 * ROOM / lines).max(VECTOR)
        };
        let gaps = gaps && !transposed;
        let purpose = Use { direction: Direction::Forward, images, results: rows, positions, gaps };
        let layout = Shifted::new(&sliding, &purpose);
        let slab =
            even(inputs, (3 * ROOM / 2 / layout.channel_len()).min(ROOM / rows / sliding.taps()));
        let is_whole = slab == inputs && outputs <= BLOCK && !transposed;
        let fit = SMALL / (inputs * layout.channel_len()).max(outputs * layout.row_len());
        let share = [if is_whole { even(groups, fit) } else { 1 }, rows, slab];
        let pairs = geometry.pairs(rows * slab * sliding.taps() / (rows + slab * layout.lines()));
        let mut this =
            Self { geometry, layout, share, parts: 1, transposed, pairs, compute: PhantomData };
        let wanted = TASKS.div_ceil(this.grid().iter().product());
        this.parts = wanted.min(layout.bands.count().div_ceil(2));
        this
    }

    /// Tasks along the parts, the groups, the outputs and the inputs.
    fn grid(&self) -> [usize; 4] {
        let (Geometry { groups, inputs, outputs, .. }, [bundle, rows, slab]) =
            (self.geometry, self.share);
        [self.parts, groups.div_ceil(bundle), outputs.div_ceil(rows), inputs.div_ceil(slab)]
    }

    /// From one output's sums to the next, for so many terms.
    fn pitch(&self, terms: usize) -> usize {
        if self.transposed { odd(terms) } else { terms }
    }

    /// Of the copies of the input and of the output's gradient, of the sums, and of the transpose.
    fn lens(&self) -> [usize; 4] {
        let [bundle, rows, slab] = self.share;
        let copies = [
            slab * self.layout.channel_len(),
            rows.min(BLOCK) * self.layout.of_outputs().channel_len(),
        ];
        let pitch = self.pitch(self.terms_len());
        let transpose = usize::from(self.transposed) * self.layout.row_len() * pitch;
        [copies[0], copies[1], rows * pitch, transpose].map(|len| bundle * len)
    }

    fn terms_len(&self) -> usize {
        self.share[2] * self.geometry.sliding.taps()
    }

    /// Returns whether the sums count.
    fn compute(
        &self,
        (operands, gradient, terms): (&Operands<'_>, &Gradient<'_, T>, &[usize]),
        place: &[usize],
        mut arena: Arena<'_>,
    ) -> bool {
        let Geometry { sliding, groups, inputs, outputs, .. } = self.geometry;
        let totals = [groups, outputs, inputs];
        let [groups, rows, slab] =
            [0, 1, 2].map(|at| piece(place[at + 1], self.share[at], totals[at]));
        let [x_channels, dy_channels] = [(inputs, &slab), (outputs, &rows)]
            .map(|(len, some)| groups.start * len + some.start..(groups.end - 1) * len + some.end);
        let ([x_planes, dy_planes], dy_layout) = (self.geometry.planes(), self.layout.of_outputs());
        let ([x, dy], [x_copy, dy_copy, sums, transpose]) =
            ([Role::X, Role::Dy].map(|role| whole(operands, role)), arena.take(self.lens()));
        let terms = &terms[..slab.len() * sliding.taps()];
        let pitch = self.pitch(terms.len());
        let sums = &mut sums[..dy_channels.len() * pitch];
        sums.fill(T::ZERO);
        transpose.fill(T::ZERO);
        let positions: [Term; SHORT] = std::array::from_fn(|at| [at, at * pitch]);
        let at_once = groups.len() * BLOCK;
        let bands = part(place[0], self.parts, self.layout.bands.count());
        let mut bands = bands.map(|index| self.layout.bands.get(index)).peekable();
        while let Some(band) = bands.next() {
            self.layout.load((x, x_planes), (&band, x_channels.clone()), T::ZERO, x_copy);
            let mut len = self.layout.positions(&band);
            if self.pairs.is_some() {
                len = len.div_ceil(2).next_multiple_of(if self.transposed { 1 } else { VECTOR });
                let planes = x_copy
                    .chunks_mut(self.layout.plane)
                    .take(x_channels.len() * self.layout.lines());
                pairing::fold(planes, len + self.layout.reach().next_multiple_of(VECTOR), len);
            }
            if self.transposed {
                copy(
                    (&*x_copy, [self.layout.plane, 1]),
                    (&mut *transpose, [1, pitch]),
                    [terms.len(), len],
                );
            }
            for block in pieces(dy_channels.clone(), at_once) {
                dy_layout.load((dy, dy_planes), (&band, block.clone()), T::ZERO, dy_copy);
                if self.pairs.is_some() {
                    pairing::fold(dy_copy.chunks_mut(dy_layout.plane).take(block.len()), len, len);
                }
                let ahead = |band: &Band, first: usize| {
                    dy_planes.upcoming(
                        memory(dy),
                        band,
                        first..dy_channels.end.min(first + at_once),
                    )
                };
                let upcoming = match bands.peek() {
                    _ if block.end < dy_channels.end => {
                        [Upcoming::default(), ahead(&band, block.end)]
                    }
                    Some(next) => {
                        let x = x_planes.upcoming(
                            memory(x),
                            &self.layout.reads(next),
                            x_channels.clone(),
                        );
                        [x, ahead(next, dy_channels.start)]
                    }
                    None => [Upcoming::default(); 2],
                };
                let sums = &mut sums[(block.start - dy_channels.start) * pitch..];
                if self.transposed {
                    let shape = [1, block.len(), terms.len()];
                    let products = Products {
                        shape,
                        left: (&*dy_copy, [0, dy_layout.channel_len()]),
                        right: (&*transpose, 0),
                        terms: Terms::new(&positions[..len]),
                        pairs: self.pairs,
                    };
                    let mut upcoming = upcoming.map(|each| each.over(steps::<T>(shape, len)));
                    products.compute((sums, [0, pitch]), true, &mut upcoming);
                    continue;
                }
                let dots = Dots {
                    shape: [groups.len(), block.len() / groups.len(), len],
                    rows: (dy_copy, dy_layout.channel_len()),
                    values: (x_copy, inputs * self.layout.channel_len()),
                    terms,
                    pairs: self.pairs,
                };
                dots.add_to(sums, upcoming);
            }
        }
        for (channel, values) in dy_channels.zip(sums.chunks(pitch)) {
            let start = (channel * inputs + slab.start) * sliding.taps();
            // SAFETY: each task has its own weights of its own part.
            unsafe { gradient.write(place[0], start, &values[..terms.len()]) };
        }
        !self.is_for_finite_values() || is_finite(sums)
    }
}

impl<T: Real> Method for WeightGrad<T> {
    fn needs(&self) -> Needs {
        let needs = self.geometry.needs().at_most(self.grid().iter().product());
        let partials = partials_len([self.parts, self.geometry.weights()]);
        needs
            .per_seat::<T>(&self.lens())
            .shared::<T>(&[partials])
            .shared::<usize>(&[self.terms_len()])
    }

    fn is_for_finite_values(&self) -> bool {
        self.layout.reach() > 0
    }

    fn run(&self, operands: &Operands<'_>, mut shared: Arena<'_>, crew: &mut Crew<'_>) -> bool {
        let (sliding, shape) = (&self.geometry.sliding, [self.parts, self.geometry.weights()]);
        let ([partials], [terms]) =
            (shared.take([partials_len(shape)]), shared.take([self.terms_len()]));
        for at in 0..terms.len() {
            terms[at] = match at.checked_sub(sliding.taps()) {
                Some(before) => terms[before] + self.layout.channel_len(),
                None => self.layout.distance([at / sliding.size[1], at % sliding.size[1]]),
            };
        }
        let (gradient, grid) = (Gradient::new(operands, shape, partials), self.grid());
        let finite = AtomicBool::new(true);
        crew.run(grid.iter().product(), &|task, arena| {
            if !self.compute((operands, &gradient, terms), &coordinates(&grid, task), arena) {
                finite.store(false, Relaxed);
            }
        });
        gradient.finish(crew);
        finite.into_inner()
    }
}
