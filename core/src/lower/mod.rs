//! Optional kernels built from the required ones, for devices that decline them.
//!
//! These are the definitions that native kernels are tested against. They are right for every operand,
//! not fast: halves are widened up front and rounded once at the end.

mod accumulate;
mod attention;
mod conv;
mod fft;
mod lstm;
mod norm;
mod pool;
mod project;
pub(crate) mod quantized;
mod rows;
mod unfold;

pub(crate) use self::accumulate::accumulate;
pub(crate) use self::attention::{attention_weights, grouped_matmul};
pub(crate) use self::pool::winners;
pub(crate) use self::project::project;
pub(crate) use self::rows::softmax_grad;
use crate::device::Operand;
use crate::kernel::roles::{Named, Role};
use crate::kernel::{Epilogue, Kernel, MapReduce, ProductMap};
use crate::tensor::launch::{Tensors, compute, compute_all, output};
use crate::{Result, Tensor, op};

/// A kernel's inputs.
type Inputs<'a> = Named<'a, Tensor>;

#[deny(clippy::wildcard_enum_match_arm)]
pub(crate) fn lower(kernel: &Kernel, inputs: &[&Tensor], outputs: &[Operand]) -> Result<Tensors> {
    use Role::{A, B, Dy, Target, Weight, X, Y};
    // Matmul and maps widen halves by themselves, and a weight may be too large to copy.
    let as_stored = matches!(
        kernel,
        Kernel::Linear(_)
            | Kernel::QuantizedLinear(..)
            | Kernel::Maps(_)
            | Kernel::MapReduce(_)
            | Kernel::ProductMap(_)
            | Kernel::Custom(_)
    );
    let widened = |input: &&Tensor| match as_stored {
        true => Ok(input.detach()),
        false => input.detach().cast(input.dtype().compute()),
    };
    let all = inputs.iter().map(widened).collect::<Result<Vec<_>>>()?;
    let (of, shape) = (&kernel.named(&all, &[]), outputs[0].layout.shape());
    let results = match kernel {
        Kernel::MapReduce(both) => vec![map_reduce(both, inputs, outputs[0])?],
        Kernel::ProductMap(both) => vec![product_map(both, inputs, outputs[0])?],
        Kernel::Maps(map) => {
            let single = Kernel::Map(map.clone());
            let each = |(read, written)| compute_all(&single, read, written);
            let sets = map.sets(inputs, outputs).map(each).collect::<Result<Vec<_>>>()?;
            sets.into_iter().flatten().collect()
        }
        Kernel::Linear(extra) => vec![epilogue(extra, of[A].matmul(&of[B])?, of)?],
        Kernel::Project(projection) => project(projection, &Vec::from_iter(&all))?.into_vec(),
        Kernel::Dequantize { scheme, .. } => vec![quantized::dequantize(*scheme, of, outputs[0])?],
        Kernel::QuantizedLinear(extra, product) => {
            vec![quantized::linear(extra, *product, of, outputs[0])?]
        }
        Kernel::QuantizedProject(projection, products) => {
            quantized::project((projection, products), of, outputs)?.into_vec()
        }
        Kernel::Fft(settings) => fft::transform(settings, of)?,
        Kernel::Linalg(_) => return Err(op::invalid("a factorization has no lowered form")),
        Kernel::Softmax { log } => vec![rows::softmax(&of[X], *log)?],
        Kernel::SoftmaxGrad { log } => vec![rows::softmax_grad(&of[Y], &of[Dy], *log)?],
        Kernel::CrossEntropy { smoothing } => rows::cross_entropy(&of[X], &of[Target], *smoothing)?,
        Kernel::Norm(norm) => vec![norm::layer(norm, of)?],
        Kernel::NormGrad(norm) => norm::layer_grad(norm, of)?,
        Kernel::GroupNorm { eps } => vec![norm::group(*eps, of)?],
        Kernel::BatchNorm { eps } => norm::batch(*eps, of)?,
        Kernel::BatchNormGrad { eps } => norm::batch_grad(*eps, of)?,
        Kernel::Attention(attention) => attention::forward(attention, None, of)?,
        Kernel::AttentionGrad(attention) => attention::backward(attention, None, of)?,
        Kernel::DropoutAttention(attention, dropout) => {
            attention::forward(attention, Some(dropout), of)?
        }
        Kernel::DropoutAttentionGrad(attention, dropout) => {
            attention::backward(attention, Some(dropout), of)?
        }
        Kernel::LimitedAttention(attention, dropout) => {
            attention::forward(attention, dropout.as_ref(), of)?
        }
        Kernel::LimitedAttentionGrad(attention, dropout) => {
            attention::backward(attention, dropout.as_ref(), of)?
        }
        Kernel::Lstm { reverse, record, .. } => lstm::forward(*reverse, *record, of)?,
        Kernel::LstmGrad { reverse, .. } => lstm::backward(*reverse, of)?,
        Kernel::Conv(conv, extra) => {
            vec![epilogue(extra, conv::forward(conv, &of[X], &of[Weight], shape)?, of)?]
        }
        Kernel::ConvInputGrad(conv) => vec![conv::input_grad(conv, &of[Dy], &of[Weight], shape)?],
        Kernel::ConvWeightGrad(conv) => vec![conv::weight_grad(conv, &of[X], &of[Dy], shape)?],
        Kernel::Pool(pool) => vec![pool::forward(pool, &of[X], shape)?],
        Kernel::PoolGrad(pool) => vec![pool::backward(pool, &of[Dy], of.get(X), shape)?],
        Kernel::Custom(custom) => {
            let (device, language) = (&all[0].context().info().id, custom.language);
            return Err(op::invalid(format!(
                "{device} does not run kernels written in {language:?}"
            )));
        }
        Kernel::Map(_)
        | Kernel::Reduce { .. }
        | Kernel::Scan(_)
        | Kernel::Gather { .. }
        | Kernel::Scatter { .. }
        | Kernel::Sort { .. }
        | Kernel::Matmul
        | Kernel::Accumulate { .. } => {
            unreachable!("{} is required, or changes its output in place", kernel.name())
        }
    };
    drop(all);
    let stored = |(result, output): (Tensor, &Operand)| {
        result.cast(output.dtype)?.contiguous()?.reshape_to(output.layout.shape())
    };
    results.into_iter().zip(outputs).map(stored).collect()
}

fn map_reduce(both: &MapReduce, inputs: &[&Tensor], y: Operand) -> Result<Tensor> {
    let MapReduce { ref map, x, op, axes } = *both;
    let [terms] =
        compute(&Kernel::Map(map.clone()), inputs, [output(inputs[0].shape(), x.dtype)?])?;
    let [y] = compute(&Kernel::Reduce { op, axes }, &[&terms.view(x.layout)], [y])?;
    Ok(y)
}

fn product_map(both: &ProductMap, inputs: &[&Tensor], y: Operand) -> Result<Tensor> {
    let (factors, others) = both.split(inputs);
    let kernel = if y.layout.rank() == 2 { Kernel::Linear(both.epilogue) } else { Kernel::Matmul };
    let [product] = compute(&kernel, factors, [y])?;
    let product = product.view(both.x.layout);
    let inputs: Vec<_> = [&product].into_iter().chain(others.iter().copied()).collect();
    let [y] = compute(&Kernel::Map(both.map.clone()), &inputs, [both.x])?;
    Ok(y)
}

/// Finishes a product, whose features are on axis 1, in place.
fn epilogue(epilogue: &Epilogue, mut product: Tensor, of: &Inputs<'_>) -> Result<Tensor> {
    if *epilogue != Epilogue::default() {
        let bias = of.get(Role::Bias).map(|bias| product.per_channel(bias)).transpose()?;
        let terms: Vec<&Tensor> = bias.iter().chain(of.get(Role::Residual)).collect();
        product.map_slice_in_place(&terms, |product, terms| {
            epilogue.activation.apply(terms.iter().fold(product, |sum, &term| sum + term))
        })?;
    }
    Ok(product)
}
