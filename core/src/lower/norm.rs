//! Layer, RMS, group and batch norm, which differ in the axes that they average over.

use super::Inputs;
use crate::kernel::Norm;
use crate::kernel::roles::Role::{Bias, Dy, Mean, Variance, Weight, X};
use crate::{Expr, Result, Tensor, keepdim};

const ROW: &[usize] = &[1];
const CHANNEL: &[usize] = &[0, 2];

/// The mean, taken as 0 unless `centered`, and the root mean square about it, whose square may overflow.
fn moments(x: &Tensor, axes: &[usize], centered: bool) -> Result<[Tensor; 2]> {
    let over = x.floats_over(axes)?;
    let deviation = |gaps: &Tensor| gaps.wide_norm(&over)?.div((over.count as f64).sqrt());
    if !centered {
        return Ok([Tensor::scalar(0, x.dtype(), x.context())?, deviation(x)?]);
    }
    // Summing distances from one element keeps the digits that a large mean would take.
    let first = x.view(axes.iter().fold(*x.layout(), |layout, &axis| layout.narrow(axis, 0, 1)));
    let pivot = Tensor::map([&first], |[first]| first.isfinite().where_(first, 0.0))?;
    let mean = x.sub(&pivot)?.mean(keepdim(axes))?.add(pivot)?;
    let deviation = deviation(&x.sub(&mean)?)?;
    Ok([mean, deviation])
}

/// What a norm divides by.
fn spread(deviation: Expr, eps: f64) -> Expr {
    let variance = deviation.square();
    variance.isinf().where_(deviation, (variance + eps).sqrt())
}

fn standardise(x: &Tensor, [mean, deviation]: &[Tensor; 2], eps: f64) -> Result<Tensor> {
    Tensor::map([x, mean, deviation], |[x, mean, deviation]| (x - mean) / spread(deviation, eps))
}

/// The input's gradient, from `scaled`, that of the standardised values `z`.
fn input_grad(
    [z, scaled, deviation]: [&Tensor; 3],
    axes: &[usize],
    centered: bool,
    eps: f64,
) -> Result<Tensor> {
    let (shift, slope) = (scaled.mean(keepdim(axes))?, scaled.mul(z)?.mean(keepdim(axes))?);
    Tensor::map([z, scaled, deviation, &shift, &slope], |[z, scaled, deviation, shift, slope]| {
        (if centered { scaled - shift } else { scaled } - z * slope) / spread(deviation, eps)
    })
}

pub(super) fn layer(norm: &Norm, of: &Inputs<'_>) -> Result<Tensor> {
    let mut y = standardise(&of[X], &moments(&of[X], ROW, norm.centered)?, norm.eps)?;
    let affine = Vec::from_iter([Weight, Bias].into_iter().filter_map(|role| of.get(role)));
    if !affine.is_empty() {
        y.map_slice_in_place(&affine, |z, affine| {
            let scaled = if norm.weight { z * affine[0] } else { z };
            if norm.bias { scaled + affine[affine.len() - 1] } else { scaled }
        })?;
    }
    Ok(y)
}

pub(super) fn layer_grad(norm: &Norm, of: &Inputs<'_>) -> Result<Vec<Tensor>> {
    let (x, dy) = (&of[X], &of[Dy]);
    let moments = moments(x, ROW, norm.centered)?;
    let z = standardise(x, &moments, norm.eps)?;
    let scaled = of.get(Weight).map_or(Ok(dy.clone()), |weight| dy.mul(weight))?;
    let dx = input_grad([&z, &scaled, &moments[1]], ROW, norm.centered, norm.eps);
    let (dweight, dbias) = (norm.weight.then(|| dy.mul(&z)?.sum(0)), norm.bias.then(|| dy.sum(0)));
    [dx].into_iter().chain(dweight).chain(dbias).collect()
}

pub(super) fn group(eps: f64, of: &Inputs<'_>) -> Result<Tensor> {
    let (x, [_, groups, channels, _]) = (&of[X], of[X].dims()?);
    let mut y = standardise(x, &moments(x, &[2, 3], true)?, eps)?;
    let [weight, bias] = [Weight, Bias].map(|role| of[role].reshape_to(&[groups, channels, 1]));
    y.map_in_place([&weight?, &bias?], |z, [weight, bias]| z * weight + bias)?;
    Ok(y)
}

pub(super) fn batch(eps: f64, of: &Inputs<'_>) -> Result<Vec<Tensor>> {
    let x = &of[X];
    let moments = moments(x, CHANNEL, true)?;
    let mut y = standardise(x, &moments, eps)?;
    let affine = [&x.per_channel(&of[Weight])?, &x.per_channel(&of[Bias])?];
    y.map_in_place(affine, |z, [weight, bias]| z * weight + bias)?;
    let [mean, deviation] = moments;
    Ok(vec![y, mean, deviation.square()?])
}

pub(super) fn batch_grad(eps: f64, of: &Inputs<'_>) -> Result<Vec<Tensor>> {
    let (x, dy) = (&of[X], &of[Dy]);
    let (mean, variance) = (x.per_channel(&of[Mean])?, x.per_channel(&of[Variance])?);
    let [_, mut deviation] = moments(x, CHANNEL, true)?;
    deviation.map_in_place([&variance], |own, [given]| given.isinf().where_(own, given.sqrt()))?;
    let moments = [mean, deviation];
    let z = standardise(x, &moments, eps)?;
    let dx =
        input_grad([&z, &dy.mul(x.per_channel(&of[Weight])?)?, &moments[1]], CHANNEL, true, eps)?;
    Ok(vec![dx, dy.mul(&z)?.sum(CHANNEL)?, dy.sum(CHANNEL)?])
}
