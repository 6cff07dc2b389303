//! Layer, RMS, group and batch norm.

use smallvec::SmallVec;

use crate::autodiff::{Recorder, Trace};
use crate::call::known;
use crate::expr::Takes;
use crate::kernel::{Kernel, Norm};
use crate::tensor::launch::{compute, compute_all, compute_native, output};
use crate::{Device, Op, Result, Tensor, keepdim, op, shape};

impl<D: Device> Tensor<D> {
    /// Gives mean 0 and variance 1 to the last axes, then scales and shifts. Those are the axes that the
    /// weight or bias has or, with neither, the last one.
    #[track_caller]
    pub fn layer_norm(&self, weight: Option<&Self>, bias: Option<&Self>, eps: f64) -> Result<Self> {
        let _op = Op::enter("layer_norm");
        self.erased()
            .normalise(true, [weight, bias].map(|t| t.map(Self::erased)), eps)
            .map(Tensor::retype)
    }

    /// Divides by the root mean square over the weight's axes or, with none, the last one, then scales.
    #[track_caller]
    pub fn rms_norm(&self, weight: Option<&Self>, eps: f64) -> Result<Self> {
        let _op = Op::enter("rms_norm");
        self.erased().normalise(false, [weight.map(Self::erased), None], eps).map(Tensor::retype)
    }

    /// Normalises each group of channels of `[batch, channels, ..]`, then scales and shifts each channel.
    #[track_caller]
    pub fn group_norm(
        &self,
        groups: usize,
        weight: Option<&Self>,
        bias: Option<&Self>,
        eps: f64,
    ) -> Result<Self> {
        let _op = Op::enter("group_norm");
        self.erased()
            .group_norm_erased(groups, weight.map(Self::erased), bias.map(Self::erased), eps)
            .map(Tensor::retype)
    }

    /// Normalises each channel of `[batch, channels, ..]` by given statistics, then scales and shifts it.
    /// With a half input, the per-channel tensors may be `F32`.
    #[track_caller]
    pub fn batch_norm(
        &self,
        mean: &Self,
        variance: &Self,
        weight: Option<&Self>,
        bias: Option<&Self>,
        eps: f64,
    ) -> Result<Self> {
        let _op = Op::enter("batch_norm");
        self.erased()
            .batch_norm_erased(
                mean.erased(),
                variance.erased(),
                weight.map(Self::erased),
                bias.map(Self::erased),
                eps,
            )
            .map(Tensor::retype)
    }

    /// As [`batch_norm`](Self::batch_norm), by the batch's own statistics. It also returns those, as
    /// constants in the compute type: the mean and the biased variance.
    #[track_caller]
    pub fn batch_norm_train(
        &self,
        weight: Option<&Self>,
        bias: Option<&Self>,
        eps: f64,
    ) -> Result<(Self, Self, Self)> {
        let _op = Op::enter("batch_norm");
        self.erased()
            .batch_norm_train_erased(weight.map(Self::erased), bias.map(Self::erased), eps)
            .map(|(y, mean, variance)| (y.retype(), mean.retype(), variance.retype()))
    }
}

impl Tensor {
    fn group_norm_erased(
        &self,
        groups: usize,
        weight: Option<&Self>,
        bias: Option<&Self>,
        eps: f64,
    ) -> Result<Self> {
        let _known = known(self.shape(), &[self]);
        let [batch, channels, inner] = self.channels()?;
        if groups == 0 || channels % groups != 0 {
            return Err(op::invalid(format!("{channels} channels do not make {groups} groups")));
        }
        op::check_setting("eps", eps)?;
        let standardise = |x: Self| {
            let rows = x.reshape_to(&[batch, groups, channels / groups * inner])?;
            rows.layer_norm(None, None, eps)?.reshape_to(self.shape())
        };
        if weight.is_none() && bias.is_none() {
            return standardise(self.clone());
        }
        let (weight, bias) = (self.channel_values(weight, 1)?, self.channel_values(bias, 0)?);
        let mut x = self.clone();
        // The kernel has no gradient.
        if x.numel() > 0 && ![self, &weight, &bias].iter().any(|input| input.is_recorded()) {
            x = x.contiguous()?.reshape_to(&[batch, groups, channels / groups, inner])?;
            let (inputs, outputs) = ([&x, &weight, &bias], [output(x.shape(), x.dtype())?]);
            if let Some(mut y) = compute_native(&Kernel::GroupNorm { eps }, &inputs, &outputs)? {
                Trace::pass_stray(&inputs, &mut y);
                return y[0].reshape_to(self.shape());
            }
        }
        let y = standardise(x)?;
        let inputs = [&y, &self.per_channel(&weight)?, &self.per_channel(&bias)?];
        Self::map(inputs, |[y, weight, bias]| (y.widen() * weight + bias).cast(self.dtype()))
    }

    fn batch_norm_erased(
        &self,
        mean: &Self,
        variance: &Self,
        weight: Option<&Self>,
        bias: Option<&Self>,
        eps: f64,
    ) -> Result<Self> {
        op::check_setting("eps", eps)?;
        let fit = |values, default| self.per_channel(&self.channel_values(values, default)?);
        let inputs = [&fit(weight, 1)?, &fit(Some(variance), 0)?];
        let scale = Self::map(inputs, |[weight, variance]| weight * (variance + eps).rsqrt())?;
        Self::map([self, &fit(Some(mean), 0)?, &scale, &fit(bias, 0)?], |[x, mean, scale, bias]| {
            ((x.widen() - mean) * scale + bias).cast(self.dtype())
        })
    }

    fn batch_norm_train_erased(
        &self,
        weight: Option<&Self>,
        bias: Option<&Self>,
        eps: f64,
    ) -> Result<(Self, Self, Self)> {
        op::check_setting("eps", eps)?;
        let (weight, bias) = (self.channel_values(weight, 1)?, self.channel_values(bias, 0)?);
        let lanes @ [batch, channels, inner] = self.channels()?;
        let _known = known(self.shape(), &[self, &weight]);
        if batch * inner < 2 {
            let shape = self.shape();
            return Err(op::invalid(format!(
                "training needs two values a channel, unlike {shape:?}"
            )));
        }
        let x = self.contiguous()?.reshape_to(&lanes)?;
        let each = output(&[channels], weight.dtype())?;
        let outputs = [output(&lanes, x.dtype())?, each, each];
        let inputs = [&x, &weight, &bias];
        let [mut y, mean, variance] = compute(&Kernel::BatchNorm { eps }, &inputs, outputs)?;
        if let Some(recorder) = Recorder::of(&inputs)? {
            let [x, weight, bias, mean, variance] =
                [&x, &weight, &bias, &mean, &variance].map(Self::save);
            y = recorder.differentiable().one_with_sums(y, move |dy, sums| {
                if sums.is_recorded() {
                    return sums.through(dy, || {
                        let affine = [Some(x.per_channel(&weight)?), Some(x.per_channel(&bias)?)];
                        x.composed_norm(&[0, 2], true, affine.each_ref().map(Option::as_ref), eps)
                    });
                }
                let inputs = [&*x, &dy.contiguous()?, &weight, &mean, &variance];
                Ok(compute(&Kernel::BatchNormGrad { eps }, &inputs, outputs)?
                    .map(Some)
                    .into_iter()
                    .collect())
            });
        }
        Ok((y.reshape_to(self.shape())?, mean, variance))
    }

    /// The batch, the channels, and the elements of one channel of one example.
    fn channels(&self) -> Result<[usize; 3]> {
        Takes::Floats.check(self.dtype())?;
        match self.shape() {
            [] | [_] => {
                Err(op::invalid(format!("needs [batch, channels, ..], not {:?}", self.shape())))
            }
            shape => Ok(shape::around(shape, 1)),
        }
    }

    /// A contiguous value for each channel in the compute type: those given, or `default`.
    fn channel_values(&self, values: Option<&Self>, default: i32) -> Result<Self> {
        let ([_, channels, _], wide) = (self.channels()?, self.dtype().compute());
        let Some(values) = values else {
            return Self::full([channels], default, wide, self.context());
        };
        if values.dtype() != wide {
            self.check_dtype(values)?;
        }
        self.per_channel(values)?;
        values.cast(wide)?.contiguous()
    }

    /// A vector of one value for each channel, shaped to broadcast over this tensor.
    pub(crate) fn per_channel(&self, values: &Self) -> Result<Self> {
        if values.shape() != &self.shape()[1..2] {
            let reason = "do not match: the second needs one value for each channel of the first";
            return Err(op::shape_mismatch(self.shape(), values.shape(), reason));
        }
        values.reshape_to(&shape::with(&[1; crate::MAX_RANK][..self.rank()], 1, values.numel()))
    }

    fn normalise(&self, centered: bool, affine: [Option<&Self>; 2], eps: f64) -> Result<Self> {
        Takes::Floats.check(self.dtype())?;
        op::check_setting("eps", eps)?;
        let norm = Norm { centered, eps, weight: affine[0].is_some(), bias: affine[1].is_some() };
        let axes = affine.iter().flatten().next().map_or(1, |values| values.rank());
        let _known = known(self.shape(), &[self, affine[0].or(affine[1]).unwrap_or(self)]);
        let (leading, trailing) = self.shape().split_at(self.rank().saturating_sub(axes));
        let (rows, len) = (leading.iter().product(), trailing.iter().product());
        let mut inputs: SmallVec<[Self; 3]> = SmallVec::new();
        inputs.push(self.contiguous()?.reshape_to(&[rows, len])?);
        for values in affine.into_iter().flatten() {
            self.check_dtype(values)?;
            if values.shape() != trailing {
                let reason = "do not match: the weight and bias need the input's last axes";
                return Err(op::shape_mismatch(self.shape(), values.shape(), reason));
            }
            inputs.push(values.contiguous()?.reshape_to(&[len])?);
        }

        let inputs: SmallVec<[&Self; 3]> = inputs.iter().collect();
        let [mut y] = compute(&Kernel::Norm(norm), &inputs, [output(&[rows, len], self.dtype())?])?;
        if let Some(recorder) = Recorder::of(&inputs)? {
            let gradients = inputs.iter().map(|input| output(input.shape(), input.dtype()));
            let gradients = gradients.collect::<Result<Vec<_>>>()?;
            let (x, weight) = (inputs[0].save(), norm.weight.then(|| inputs[1].save()));
            let bias = norm.bias.then(|| inputs[inputs.len() - 1].save());
            y = recorder.differentiable().one_with_sums(y, move |dy, sums| {
                if sums.is_recorded() {
                    let affine = [weight.as_deref(), bias.as_deref()];
                    return sums.through(dy, || x.composed_norm(&[1], centered, affine, eps));
                }
                let dy = dy.contiguous()?;
                let inputs: Vec<&Self> = [&*x, &dy].into_iter().chain(weight.as_deref()).collect();
                let gradients = compute_all(&Kernel::NormGrad(norm), &inputs, &gradients)?;
                Ok(gradients.into_iter().map(Some).collect())
            });
        }
        y.reshape_to(self.shape())
    }

    /// A norm over `axes` from ordinary operations, for the derivatives that its kernels lack.
    fn composed_norm(
        &self,
        axes: &[usize],
        centered: bool,
        [weight, bias]: [Option<&Self>; 2],
        eps: f64,
    ) -> Result<Self> {
        let wide = self.dtype().compute();
        let mut y = self.cast(wide)?;
        if centered {
            y = y.sub(y.mean(keepdim(axes))?)?;
        }
        y = y.mul(y.square()?.mean(keepdim(axes))?.add(eps)?.rsqrt()?)?;
        if let Some(weight) = weight {
            y = y.mul(weight.cast(wide)?)?;
        }
        if let Some(bias) = bias {
            y = y.add(bias.cast(wide)?)?;
        }
        y.cast(self.dtype())
    }
}
