//! The gradients of pooling: each window passes its own to its winner, or shares it among its taps.

use std::ops::Range;

use ebbtide_core::internal::Role;
use ebbtide_core::kernel::PoolKind;

use super::combine::Combine;
use super::{Launched, Pooling, Reach, SMALL, count};
use crate::number::Real;
use crate::operands::Source;
use crate::sliding::{Band, Sliding};

impl Pooling {
    /// Takes all the bands of some planes.
    pub(super) fn backward<T: Real>(
        &self,
        all: &Launched<'_>,
        bands: Range<usize>,
        buffers: &mut [&mut [T]; 4],
    ) {
        let ([shifted, results, large, small], planes) =
            (buffers, self.bands.get(bands.start).images);
        let (inputs, outputs) = (self.sliding.input_len(), self.sliding.output_len());
        let dy = all.operands.input(Role::Dy).view(
            planes.start * outputs,
            planes.len() * outputs,
            small,
        );
        let make = |dx: &mut [T]| {
            dx.fill(T::ZERO);
            for index in bands {
                let (band, mut winners) = (self.bands.get(index), None);
                if let Some(layout) = &self.layout {
                    let taps = self.slide(
                        (all, layout),
                        (index, &band),
                        (Combine::ArgMax, &[]),
                        [shifted, results],
                    );
                    winners = Some((taps, layout));
                }
                for (at, (dx, dy)) in dx.chunks_mut(inputs).zip(dy.chunks(outputs)).enumerate() {
                    if self.kind == PoolKind::Max {
                        let x = all.operands.input(Role::X).skip((planes.start + at) * inputs);
                        let winners =
                            winners.map(|(taps, layout)| (&taps[at * layout.area..], layout.pitch));
                        self.pass_to_winners(all, (&band, winners), (x, dy), dx);
                    } else {
                        Self::windows(all, &band, |window, reach| {
                            let share = dy[window] / count(reach);
                            self.positions(reach, |at| dx[at] += share);
                        });
                    }
                }
            }
        };
        // SAFETY: each plane belongs to one task.
        unsafe {
            all.operands.output(Role::Dx).fill(
                planes.start * inputs,
                planes.len() * inputs,
                large,
                make,
            )
        };
    }

    /// `winners` is each window's [`Combine::ArgMax`], if the vector path made them.
    fn pass_to_winners<T: Real>(
        &self,
        all: &Launched<'_>,
        (band, winners): (&Band, Option<(&[T], usize)>),
        (x, dy): (Source<'_>, &[T]),
        dx: &mut [T],
    ) {
        let Sliding { input: [_, width], output, stride, padding, .. } = self.sliding;
        for row in band.rows.clone() {
            let winners = winners.map(|(all, pitch)| &all[(row - band.rows.start) * pitch..]);
            let origin = (row * stride[0] * width).wrapping_sub(padding[0] * width + padding[1]);
            let dy = &dy[row * output[1]..][band.cols.clone()];
            for (index, (col, &dy)) in band.cols.clone().zip(dy).enumerate() {
                let winner = match winners.map(|winners| winners[index]) {
                    Some(tap) if !tap.is_nan() => {
                        // Adding 2^52 leaves a small whole number in the lowest bits.
                        let tap = (tap.widen() + (1u64 << 52) as f64).to_bits() as usize % SMALL;
                        Some(origin.wrapping_add(col * stride[1] + all.distances[1][tap]))
                    }
                    _ => self.winner::<T>(x, [all.reaches[0][row], all.reaches[1][col]]),
                };
                if let Some(winner) = winner {
                    dx[winner] += dy;
                }
            }
        }
    }

    /// The position of a window's first NaN or else its first largest element, if it has any.
    #[inline(never)]
    fn winner<T: Real>(&self, x: Source<'_>, reach: [Reach; 2]) -> Option<usize> {
        let (mut best, mut one) = (None::<(usize, T)>, [T::ZERO]);
        self.positions(reach, |at| {
            let value = x.view(at, 1, &mut one)[0];
            if best.is_none_or(|(_, most)| value > most || value.is_nan() && !most.is_nan()) {
                best = Some((at, value));
            }
        });
        best.map(|(at, _)| at)
    }

    /// Calls `f` with each position of a window, in row-major order.
    #[inline(always)]
    fn positions(&self, [down, across]: [Reach; 2], mut f: impl FnMut(usize)) {
        let Sliding { input, dilation, .. } = self.sliding;
        for row in 0..down[1] {
            let start = (down[0] + row * dilation[0]) * input[1] + across[0];
            (0..across[1]).for_each(|col| f(start + col * dilation[1]));
        }
    }
}
