//! A norm with the linear layers that read it: how each half of a transformer's block starts.
//!
//! Decoding on a GPU is bound by launches, so a device may run all of it as one kernel. Where it
//! declines, or a gradient is wanted, the ordinary operations run in turn.

use smallvec::SmallVec;

use crate::autodiff::Trace;
use crate::kernel::{Activation, Projection, ProjectionKind};
use crate::tensor::launch::{Operands, compute_native, output};
use crate::{Device, Op, Result, Tensor, lower, quantized};

/// A weight, and maybe a bias.
pub type Affine<D> = (Tensor<D>, Option<Tensor<D>>);

fn outputs<D: Device>((weight, _): &Affine<D>) -> usize {
    let rows = weight.shape().first().copied().unwrap_or(0);
    weight.quantized_format().map_or(rows, |format| format.shape[0])
}

/// The norm of `x`, which is `[batch, len, width]`, before it is computed. The layers that read it
/// have weights of `[outputs, width]`, and either all or none of them has a bias.
#[derive(Debug)]
pub struct Normed<'a, D: Device> {
    /// What to normalise.
    pub x: &'a Tensor<D>,
    /// With a bias it is layer norm, and without one RMS norm.
    pub affine: Affine<D>,
    /// Added to the variance.
    pub eps: f64,
}

impl<D: Device> Normed<'_, D> {
    /// `activation(layer(norm))`.
    #[track_caller]
    pub fn linear(self, layer: Affine<D>, activation: Activation) -> Result<Tensor<D>> {
        self.project(ProjectionKind::Single(activation), &[layer], &[]).map(|[y]| y)
    }

    /// `activation(gate(norm)) * up(norm)`.
    #[track_caller]
    pub fn gated(self, gate_and_up: [Affine<D>; 2], activation: Activation) -> Result<Tensor<D>> {
        self.project(ProjectionKind::Gated(activation), &gate_and_up, &[]).map(|[y]| y)
    }

    /// Queries, keys and values, with [rotary embedding](Tensor::rotary) on each head of the first
    /// two. The cosines and sines are `[len, 1, head width / 2]`.
    #[track_caller]
    pub fn rotary(self, layers: [Affine<D>; 3], angles: [&Tensor<D>; 2]) -> Result<[Tensor<D>; 3]> {
        self.project(ProjectionKind::Rotary, &layers, &angles)
    }

    #[track_caller]
    fn project<const N: usize>(
        self,
        kind: ProjectionKind,
        layers: &[Affine<D>],
        angles: &[&Tensor<D>],
    ) -> Result<[Tensor<D>; N]> {
        let _op = Op::enter("linear");
        let (centered, bias) = (self.affine.1.is_some(), layers[0].1.is_some());
        if layers.iter().any(|layer| layer.1.is_some() != bias) {
            return Err(crate::op::invalid("only some of the layers have a bias"));
        }
        crate::op::check_setting("eps", self.eps)?;
        let projection = Projection { kind, centered, eps: self.eps, bias };
        let affines = [&self.affine].into_iter().chain(layers);
        let parameters = affines.flat_map(|(weight, bias)| [weight].into_iter().chain(bias));
        let inputs = [self.x].into_iter().chain(parameters).chain(angles.iter().copied());
        let inputs: SmallVec<[&Tensor; 10]> = inputs.map(Tensor::erased).collect();

        let mut results = None;
        let kernel = quantized::projection(projection, layers.iter().map(|(w, _)| w.erased()));
        if let Some(kernel) = kernel
            && self.suits_kernel(kind, layers, angles)
            && !inputs.iter().any(|x| x.is_recorded())
        {
            let ([batch, len, _], dtype) = (self.x.dims()?, self.x.dtype());
            let outputs =
                layers[..N].iter().map(|layer| output(&[batch, len, outputs(layer)], dtype));
            let outputs = outputs.collect::<Result<Operands>>()?;
            results = compute_native(&kernel, &inputs, &outputs)?;
            results.iter_mut().for_each(|results| Trace::pass_stray(&inputs, results));
        }
        let results = results.map_or_else(|| lower::project(&projection, &inputs), Ok)?;
        let mut results = results.into_iter().map(Tensor::retype);
        Ok(std::array::from_fn(|_| results.next().expect("one result for each output")))
    }

    /// Whether the operands are those that the kernel describes. The ordinary operations take any
    /// others, or say what is wrong with them.
    fn suits_kernel(
        &self,
        kind: ProjectionKind,
        layers: &[Affine<D>],
        angles: &[&Tensor<D>],
    ) -> bool {
        let (&[_, len, width], dtype) = (self.x.shape(), self.x.dtype()) else { return false };
        let dense =
            |x: &Tensor<D>, shape: &[usize]| x.dtype() == dtype && x.layout().is_dense(shape);
        let bias_fits = |(_, bias): &Affine<D>, len| bias.iter().all(|bias| dense(bias, &[len]));
        let layer_fits = |layer: &Affine<D>| {
            let (weight, n) = (&layer.0, outputs(layer));
            if let Some(format) = weight.quantized_format() {
                return [format.shape[1], format.stored_width()] == [width; 2]
                    && bias_fits(layer, n);
            }
            let strides = weight.layout().strides();
            (n > 0 && weight.dtype() == dtype && weight.shape() == [n, width])
                && (strides == [width as isize, 1] || strides == [1, n as isize])
                && bias_fits(layer, n)
        };
        let kind_fits = match kind {
            ProjectionKind::Single(_) => true,
            ProjectionKind::Gated(_) => outputs(&layers[0]) == outputs(&layers[1]),
            ProjectionKind::Rotary => angles.iter().all(|table| {
                let half = angles[0].shape().last().copied().unwrap_or(0);
                (table.dtype() == dtype.compute() && table.shape() == [len, 1, half])
                    && matches!(table.layout().strides(), [(0..), _, 1])
                    && layers.iter().all(|layer| outputs(layer).is_multiple_of(2 * half))
            }),
        };
        (dtype.is_float() && self.x.numel() > 0 && self.x.is_contiguous())
            && (dense(&self.affine.0, &[width]) && bias_fits(&self.affine, width))
            && (layers.iter().all(layer_fits) && kind_fits)
    }
}
