//! 3x3 convolution by Winograd's method: 16 multiplications for 2x2 outputs instead of 36, or 36 for
//! 4x4 outputs instead of 144.
//!
//! The small tile rounds less than the plain sum does, and the large one about twice as much. Both
//! subtract inputs from each other, which turns an infinity into NaN, so only finite results count.
//! In the large tile an input also cancels out of outputs whose windows miss it, and its rounding
//! stays. So that tile's result counts only where neighbouring pixels are of like size.

mod convolve;
mod tiling;
mod transform;
mod weight_grad;

use ebbtide_core::DType;

use super::{Geometry, Method, Pass};
use crate::simd::VECTOR;
use crate::sliding::Sliding;
use transform::Side;

/// In the order to try them. None where it does not apply, or would be no faster than the plain sums.
pub(super) fn methods(geometry: Geometry, pass: Pass, threads: usize) -> Vec<Box<dyn Method>> {
    let Geometry { dtype, sliding, groups, inputs, outputs, .. } = geometry;
    let Sliding { size, stride, padding, dilation, .. } = sliding;
    let plain = size == [3; 2] && stride == [1; 2] && dilation == [1; 2] && groups == 1;
    let fits = inputs.min(outputs) >= VECTOR && padding[0].max(padding[1]) <= 2;
    if !plain || !fits || dtype.compute() != DType::F32 {
        return Vec::new();
    }
    let convolve = |side: Side| -> Box<dyn Method> {
        Box::new(convolve::Convolve::new(geometry, pass, side, threads))
    };
    match (side(&geometry), pass) {
        (None, _) => Vec::new(),
        (Some(side), Pass::WeightGrad) => {
            vec![Box::new(weight_grad::WeightGrad::new(geometry, side))]
        }
        (Some(Side::Two), _) => vec![convolve(Side::Two)],
        (Some(Side::Four), _) => vec![convolve(Side::Four), convolve(Side::Two)],
    }
}

/// The fastest tile, by rough counts of cycles for a vector of weights.
fn side(geometry: &Geometry) -> Option<Side> {
    let Geometry { sliding, images, inputs, outputs, .. } = *geometry;
    let cycles = |side: Side| {
        let tiles = images
            * sliding.output.map(|len| len.div_ceil(side as usize)).iter().product::<usize>();
        let (points, pixels) = (side.points().pow(2) as f64, (side as usize).pow(2) as f64);
        let transforms = 12.0 * pixels * (1.0 / inputs as f64 + 1.0 / outputs as f64);
        tiles as f64 * (points / 2.0 + transforms) + 30.0 + 4.0 * points
    };
    let side = if cycles(Side::Four) < cycles(Side::Two) { Side::Four } else { Side::Two };
    let plain = if geometry.pairs(9 * outputs).is_some() { 2.8 } else { 5.0 };
    (cycles(side) < plain * (images * sliding.output_len()).next_multiple_of(VECTOR) as f64)
        .then_some(side)
}
