//! The weight's gradient: products of transformed tiles, summed over the batch and transformed back.
//!
//! The bands set the order of summation, so they do not depend on the threads.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ebbtide_core::internal::Role;

use super::tiling::{Spectrum, Tiled, Tiling, count};
use super::transform::{self, Input, OutputGrad, Side, Squares, apply};
use crate::conv::output::{Gradient, TASKS, is_finite, partials_len};
use crate::conv::tile::{Products, Terms, steps};
use crate::conv::transpose::transpose;
use crate::conv::{Geometry, Method};
use crate::operands::Operands;
use crate::simd::{Upcoming, VECTOR};
use crate::sliding::{odd, whole};
use crate::strided::coordinates;
use crate::work::{Arena, Crew, Needs, even, part, piece};

/// The most tiles in a band.
const TILES: usize = 64;
/// The most channels of each kind in a task.
const CHANNELS: usize = 128;

pub(super) struct WeightGrad {
    geometry: Geometry,
    tiling: Tiling,
    /// Outputs and inputs in a task.
    share: [usize; 2],
    /// Of the batch.
    parts: usize,
}

impl WeightGrad {
    pub(super) fn new(geometry: Geometry, side: Side) -> Self {
        let Geometry { sliding, images, inputs, outputs, .. } = geometry;
        let tiling = Tiling::new(side, images, sliding.output, TILES);
        let share = [outputs, inputs].map(|len| even(len, CHANNELS).next_multiple_of(VECTOR));
        let mut this = Self { geometry, tiling, share, parts: 1 };
        // Each part ends by transforming its sums back, which a few bands must pay for.
        let wanted = TASKS.div_ceil(this.grid().iter().product());
        this.parts = wanted.min(tiling.bands.count().div_ceil(4));
        this
    }

    /// Tasks along the parts, the outputs and the inputs.
    fn grid(&self) -> [usize; 3] {
        let Geometry { inputs, outputs, .. } = self.geometry;
        [self.parts, outputs.div_ceil(self.share[0]), inputs.div_ceil(self.share[1])]
    }

    /// The layouts of a band of the output's gradient, of a band of the input, and of the sums.
    fn spectra(&self) -> [Spectrum; 3] {
        let (tiles, [outputs, inputs]) = (self.tiling.tiles(), self.share);
        [[tiles, odd(outputs)], [tiles, odd(inputs)], [outputs, inputs]]
            .map(|[rows, channels]| Spectrum::new(self.tiling.side, rows, channels))
    }

    /// Of two buffers on the way to and from transforms, and of the spectra.
    fn lens(&self) -> [usize; 5] {
        let passing = self.tiling.pixels_len().max(9 * self.share[1]);
        let [dy, x, sums] = self.spectra().map(Spectrum::len);
        [passing, passing, dy, x, sums]
    }

    /// Returns whether all sums were finite.
    fn compute(
        &self,
        (operands, gradient): (&Operands<'_>, &Gradient<'_, f32>),
        place: &[usize],
        mut arena: Arena<'_>,
    ) -> bool {
        let (Geometry { sliding, inputs, outputs, .. }, tiling) = (self.geometry, &self.tiling);
        let (rows, cols) =
            (piece(place[1], self.share[0], outputs), piece(place[2], self.share[1], inputs));
        let ([first, second, left, right, sums], [dy_layout, x_layout, layout]) =
            (arena.take(self.lens()), self.spectra());
        let [x, dy] = self.geometry.planes();
        let x =
            Tiled { source: (whole(operands, Role::X), x), padding: sliding.padding, overlap: 2 };
        let dy = Tiled { source: (whole(operands, Role::Dy), dy), padding: [0; 2], overlap: 0 };
        let terms: [_; TILES] =
            std::array::from_fn(|tile| [tile * dy_layout.row, tile * x_layout.row]);
        let shape = [layout.matrices(), rows.len(), cols.len().next_multiple_of(VECTOR)];
        let bands = part(place[0], self.parts, tiling.bands.count());
        let mut bands = bands.map(|index| tiling.bands.get(index)).enumerate().peekable();
        while let Some((done, band)) = bands.next() {
            tiling.fetch::<OutputGrad>(
                dy,
                (&band, rows.clone()),
                [first, second],
                (left, dy_layout),
            );
            tiling.fetch::<Input>(x, (&band, cols.clone()), [first, second], (right, x_layout));
            let mut upcoming = bands.peek().map_or([Upcoming::default(); 2], |(_, next)| {
                [tiling.upcoming(dy, next, rows.clone()), tiling.upcoming(x, next, cols.clone())]
                    .map(|each| each.over(steps::<f32>(shape, count(&band))))
            });
            let products = Products {
                shape,
                left: (left, [dy_layout.matrix, 1]),
                right: (right, x_layout.matrix),
                terms: Terms::new(&terms[..count(&band)]),
                pairs: None,
            };
            products.compute((sums, [layout.matrix, layout.row]), done > 0, &mut upcoming);
        }
        let (grid, mut finite) = ([1, cols.len().div_ceil(VECTOR)], true);
        let targets = Squares { start: 0, outer: [0, VECTOR], inner: [3 * layout.row, layout.row] };
        for (row, output) in rows.enumerate() {
            let sources = Squares { outer: [0, VECTOR], ..layout.squares([row, 0], 0) };
            apply::<transform::WeightGrad>((tiling.side, grid), (sums, sources), (first, targets));
            let weights = &mut second[..9 * cols.len()];
            transpose((first, layout.row), (weights, 9), [9, cols.len()]);
            finite &= is_finite(weights);
            // SAFETY: each task has its own weights of its own part.
            unsafe { gradient.write(place[0], 9 * (output * inputs + cols.start), weights) };
        }
        finite
    }
}

impl Method for WeightGrad {
    fn needs(&self) -> Needs {
        let needs = self.geometry.needs().at_most(self.grid().iter().product());
        let partials = partials_len([self.parts, self.geometry.weights()]);
        needs.per_seat::<f32>(&self.lens()).shared::<f32>(&[partials])
    }

    fn is_for_finite_values(&self) -> bool {
        true
    }

    fn run(&self, operands: &Operands<'_>, mut shared: Arena<'_>, crew: &mut Crew<'_>) -> bool {
        let (shape, grid) = ([self.parts, self.geometry.weights()], self.grid());
        let [partials] = shared.take([partials_len(shape)]);
        let (gradient, finite) = (Gradient::new(operands, shape, partials), AtomicBool::new(true));
        crew.run(grid.iter().product(), &|task, arena| {
            if !self.compute((operands, &gradient), &coordinates(&grid, task), arena) {
                finite.store(false, Relaxed);
            }
        });
        gradient.finish(crew);
        finite.into_inner()
    }
}
