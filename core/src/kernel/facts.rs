//! What the rest of ebbtide must know of each kernel. No match here has a wildcard, nor do those in
//! `roles.rs` and `lower`, so the compiler lists all that a new kernel must answer.

#![deny(clippy::wildcard_enum_match_arm)]

use super::Kernel::{self, *};
use super::Reduction;
use super::roles::{Named, Role};
use crate::device::Operand;

/// What a kernel does with its outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writes {
    /// It writes every element, and an output overlaps nothing.
    All,
    /// It writes every element, and an output may be the very same view as an input.
    AllInPlace,
    /// It writes every element, and `dx` may be the very same view as `dy` if the device allows that.
    AllOverDy,
    /// It changes some elements of what is there.
    Part,
}

impl Kernel {
    /// A short name for messages, such as `"softmax_grad"`.
    pub fn name(&self) -> &'static str {
        match self {
            Map(_) => "map",
            Reduce { .. } => "reduce",
            Scan(_) => "scan",
            Gather { .. } => "gather",
            Scatter { .. } => "scatter",
            Sort { .. } => "sort",
            Matmul => "matmul",
            Fft(_) => "fft",
            Linalg(_) => "linalg",
            MapReduce(_) => "map_reduce",
            ProductMap(_) => "product_map",
            Maps(_) => "maps",
            Linear(_) => "linear",
            Project(_) => "project",
            Dequantize { .. } => "dequantize",
            QuantizedLinear(..) => "quantized_linear",
            QuantizedProject(..) => "quantized_project",
            Accumulate { .. } => "accumulate",
            Softmax { .. } => "softmax",
            SoftmaxGrad { .. } => "softmax_grad",
            Norm(_) => "norm",
            NormGrad(_) => "norm_grad",
            GroupNorm { .. } => "group_norm",
            BatchNorm { .. } => "batch_norm",
            BatchNormGrad { .. } => "batch_norm_grad",
            CrossEntropy { .. } => "cross_entropy",
            Attention(_) => "attention",
            AttentionGrad(_) => "attention_grad",
            DropoutAttention(..) => "dropout_attention",
            DropoutAttentionGrad(..) => "dropout_attention_grad",
            LimitedAttention(..) => "limited_attention",
            LimitedAttentionGrad(..) => "limited_attention_grad",
            Lstm { .. } => "lstm",
            LstmGrad { .. } => "lstm_grad",
            Conv(..) => "conv",
            ConvInputGrad(_) => "conv_input_grad",
            ConvWeightGrad(_) => "conv_weight_grad",
            Pool(_) => "pool",
            PoolGrad(_) => "pool_grad",
            Custom(_) => "custom",
        }
    }

    /// Whether every device must run it.
    pub fn is_required(&self) -> bool {
        match self {
            Map(_)
            | Reduce { .. }
            | Scan(_)
            | Gather { .. }
            | Scatter { .. }
            | Sort { .. }
            | Matmul => true,
            MapReduce(_)
            | ProductMap(_)
            | Maps(_)
            | Linear(_)
            | Project(_)
            | Dequantize { .. }
            | QuantizedLinear(..)
            | QuantizedProject(..)
            | Accumulate { .. }
            | Fft(_)
            | Linalg(_)
            | Softmax { .. }
            | SoftmaxGrad { .. }
            | Norm(_)
            | NormGrad(_)
            | GroupNorm { .. }
            | BatchNorm { .. }
            | BatchNormGrad { .. }
            | CrossEntropy { .. }
            | Attention(_)
            | AttentionGrad(_)
            | DropoutAttention(..)
            | DropoutAttentionGrad(..)
            | LimitedAttention(..)
            | LimitedAttentionGrad(..)
            | Conv(..)
            | ConvInputGrad(_)
            | ConvWeightGrad(_)
            | Pool(_)
            | PoolGrad(_)
            | Lstm { .. }
            | LstmGrad { .. }
            | Custom(_) => false,
        }
    }

    #[doc(hidden)]
    #[inline]
    pub fn writes(&self) -> Writes {
        match self {
            Map(_) | Maps(_) => Writes::AllInPlace,
            BatchNormGrad { .. } => Writes::AllOverDy,
            Scatter { .. } | Accumulate { .. } => Writes::Part,
            Reduce { .. }
            | Scan(_)
            | Gather { .. }
            | Sort { .. }
            | Matmul
            | MapReduce(_)
            | ProductMap(_)
            | Linear(_)
            | Project(_)
            | Dequantize { .. }
            | QuantizedLinear(..)
            | QuantizedProject(..)
            | Fft(_)
            | Linalg(_)
            | Softmax { .. }
            | SoftmaxGrad { .. }
            | Norm(_)
            | NormGrad(_)
            | GroupNorm { .. }
            | BatchNorm { .. }
            | CrossEntropy { .. }
            | Attention(_)
            | AttentionGrad(_)
            | DropoutAttention(..)
            | DropoutAttentionGrad(..)
            | LimitedAttention(..)
            | LimitedAttentionGrad(..)
            | Conv(..)
            | ConvInputGrad(_)
            | ConvWeightGrad(_)
            | Pool(_)
            | PoolGrad(_)
            | Lstm { .. }
            | LstmGrad { .. }
            | Custom(_) => Writes::All,
        }
    }

    /// Whether the operands at these positions, an input and an output, may be the very same view.
    pub(crate) fn may_overwrite(&self, positions: [usize; 2]) -> bool {
        match self.writes() {
            Writes::AllInPlace => true,
            Writes::AllOverDy => {
                [Role::Dy, Role::Dx].map(|role| self.signature().position(role))
                    == positions.map(Some)
            }
            Writes::All | Writes::Part => false,
        }
    }

    /// Whether an empty input makes every sum empty, and so every result 0.
    pub(crate) fn gives_zeros_when_empty(&self) -> bool {
        match self {
            // A bias or an activation comes after the sum.
            Linear(_) | ProductMap(_) | Project(_) | QuantizedLinear(..) | QuantizedProject(..)
            | Conv(..) => false,
            Map(_)
            | Maps(_)
            | Reduce { .. }
            | Scan(_)
            | Gather { .. }
            | Scatter { .. }
            | Sort { .. }
            | Matmul
            | MapReduce(_)
            | Dequantize { .. }
            | Accumulate { .. }
            | Fft(_)
            | Linalg(_)
            | Softmax { .. }
            | SoftmaxGrad { .. }
            | Norm(_)
            | NormGrad(_)
            | GroupNorm { .. }
            | BatchNorm { .. }
            | BatchNormGrad { .. }
            | CrossEntropy { .. }
            | Attention(_)
            | AttentionGrad(_)
            | DropoutAttention(..)
            | DropoutAttentionGrad(..)
            | LimitedAttention(..)
            | LimitedAttentionGrad(..)
            | ConvInputGrad(_)
            | ConvWeightGrad(_)
            | Pool(_)
            | PoolGrad(_)
            | Lstm { .. }
            | LstmGrad { .. }
            | Custom(_) => true,
        }
    }

    /// About how many terms its longest sum has, which sets the tolerance of a check.
    #[doc(hidden)]
    pub fn terms(&self, operands: &Named<'_, Operand>) -> usize {
        use Role::{A, Dy, K, Weight, X, Y};
        let shape = |role| operands.at(role).layout.shape();
        let count = |role| operands.at(role).layout.numel();
        let last = |role| shape(role).last().copied().unwrap_or(1);
        let per = |role, axis: usize| count(role) / shape(role)[axis];
        match self {
            Map(_) | Maps(_) | Gather { .. } | Scatter { .. } | Sort { .. } | Custom(_) => 1,
            Dequantize { .. } => 1,
            QuantizedLinear(..) | QuantizedProject(..) => last(X),
            Reduce { .. } => count(X) / count(Y),
            MapReduce(both) => both.x.layout.numel() / operands.outputs[0].layout.numel(),
            Scan(_) | Fft(_) => shape(X)[1],
            Linalg(_) => last(A),
            Accumulate { axis, .. } => shape(X)[*axis],
            Matmul | Linear(_) | ProductMap(_) => last(A),
            Project(_) | Softmax { .. } | Norm(_) | CrossEntropy { .. } => last(X),
            SoftmaxGrad { .. } => last(Y),
            NormGrad(_) => last(X).max(per(X, 1)),
            GroupNorm { .. } => shape(X)[2] * last(X),
            BatchNorm { .. } | BatchNormGrad { .. } => per(X, 1),
            Attention(_)
            | AttentionGrad(_)
            | DropoutAttention(..)
            | DropoutAttentionGrad(..)
            | LimitedAttention(..)
            | LimitedAttentionGrad(..) => shape(K)[2] * last(K),
            // Each position's sums take in those before.
            Lstm { .. } | LstmGrad { .. } => {
                operands.inputs[0].layout.shape()[0] * shape(Weight)[0]
            }
            Conv(..) => per(Weight, 0),
            ConvInputGrad(_) => per(Weight, 1),
            ConvWeightGrad(_) => per(Dy, 1),
            Pool(pool) | PoolGrad(pool) => pool.window.size[0] * pool.window.size[1],
        }
    }

    /// About how many multiply-adds it takes, if they and not its memory traffic set its time.
    pub(crate) fn products(&self, operands: &Named<'_, Operand>) -> usize {
        let count = |role| operands.at(role).layout.numel();
        let outputs = operands.outputs.iter().map(|output| output.layout.numel());
        match self {
            Linalg(_) => count(Role::A).saturating_mul(self.terms(operands)),
            Matmul | Linear(_) | ProductMap(_) | Project(_) | QuantizedLinear(..)
            | QuantizedProject(..) | Conv(..) | ConvInputGrad(_) | ConvWeightGrad(_) => {
                outputs.sum::<usize>().saturating_mul(self.terms(operands))
            }
            Attention(_)
            | AttentionGrad(_)
            | DropoutAttention(..)
            | DropoutAttentionGrad(..)
            | LimitedAttention(..)
            | LimitedAttentionGrad(..) => {
                count(Role::Q).saturating_mul(2 * operands.at(Role::K).layout.shape()[2])
            }
            Lstm { .. } | LstmGrad { .. } => {
                let positions: usize = operands.inputs[0].layout.shape()[..2].iter().product();
                positions.saturating_mul(count(Role::Weight))
            }
            Map(_)
            | Maps(_)
            | Reduce { .. }
            | Scan(_)
            | Gather { .. }
            | Scatter { .. }
            | Sort { .. }
            | MapReduce(_)
            | Dequantize { .. }
            | Accumulate { .. }
            | Fft(_)
            | Softmax { .. }
            | SoftmaxGrad { .. }
            | Norm(_)
            | NormGrad(_)
            | GroupNorm { .. }
            | BatchNorm { .. }
            | BatchNormGrad { .. }
            | CrossEntropy { .. }
            | Pool(_)
            | PoolGrad(_)
            | Custom(_) => 0,
        }
    }

    /// About how large the terms behind an output are, from the sizes of the first two inputs. A check
    /// judges by this an output in which they all cancel.
    #[doc(hidden)]
    pub fn term_size(&self, sizes: &Named<'_, f64>) -> f64 {
        match self {
            Dequantize { .. } | QuantizedLinear(..) | QuantizedProject(..) => 0.0,
            Gather { .. } | Scatter { .. } | Softmax { .. } | Project(_) | Linalg(_) => 0.0,
            Fft(fft) => sizes.inputs.iter().sum::<f64>() * fft.scale * (fft.len as f64).sqrt(),
            Reduce { op: Reduction::Sum, .. } | Scan(_) | Accumulate { .. } | Pool(_) => {
                sizes[Role::X]
            }
            Matmul | Linear(_) | ProductMap(_) | Conv(..) | ConvInputGrad(_)
            | ConvWeightGrad(_) => sizes.inputs.iter().product(),
            // Its terms are usually the inputs' product or their sum.
            MapReduce(both) if both.op == Reduction::Sum => {
                sizes.inputs.iter().copied().fold(sizes.inputs.iter().product(), f64::max)
            }
            SoftmaxGrad { .. } | NormGrad(_) | BatchNormGrad { .. } => sizes[Role::Dy],
            // A large input may be a divisor or a mask, and must not excuse a small wrong result.
            Map(_)
            | Maps(_)
            | Reduce { .. }
            | MapReduce(_)
            | Sort { .. }
            | Norm(_)
            | GroupNorm { .. }
            | BatchNorm { .. }
            | CrossEntropy { .. }
            | Attention(_)
            | AttentionGrad(_)
            | DropoutAttention(..)
            | DropoutAttentionGrad(..)
            | LimitedAttention(..)
            | LimitedAttentionGrad(..)
            | PoolGrad(_)
            | Lstm { .. }
            | LstmGrad { .. }
            | Custom(_) => sizes.inputs.iter().copied().fold(0.0, f64::max).min(1.0),
        }
    }
}
