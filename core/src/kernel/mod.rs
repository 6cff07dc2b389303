//! Kernels as data: what a device is asked to run.
//!
//! Seven primitives are required. The rest are optional: a device may answer
//! [`Support::Lower`](crate::device::Support::Lower), for all operands or just for some, and `core`
//! then builds the kernel from the seven.
//!
//! Unless a kernel says otherwise, its operands are contiguous (from any offset) and of one float
//! dtype, it accumulates in that dtype's [compute type](crate::DType::compute), and it writes every
//! element of its outputs. The same launch gives the same bits each time, so it uses no float
//! atomics, and its order of summation depends on neither thread count nor free memory nor address.

mod activation;
pub(crate) mod facts;
mod fft;
mod linalg;
mod params;
pub(crate) mod program;
pub(crate) mod roles;

pub use fft::{Fft, FftKind};
pub use linalg::Linalg;
pub use params::{
    Activation, Attention, Conv, Custom, DropoutMask, Epilogue, Language, Map, MapReduce, Merge,
    Norm, Pool, PoolKind, ProductMap, Projection, ProjectionKind, QuantizedProduct, Reduction,
    ScanOp, Window,
};
pub use program::{Binary, Constant, Node, NodeId, Program, Unary, threefry};

/// What to run. Each variant lists its inputs, then after `->` its outputs; `?` marks an operand
/// that is there only if the kernel's flags say so.
///
/// A variant keeps its fields and its meaning. What a backend must not ignore comes as a new variant,
/// which one that does not know it lowers.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "a map is the hot case, and must not allocate")]
pub enum Kernel {
    /// Required. `inputs... -> outputs...`, all strided, of any dtypes and of one shape, whose axes
    /// have been merged where possible. The rank is at least 1.
    Map(Map),

    /// Required. `x [kept..., reduced...] -> y [kept...]`, over the last `axes` axes.
    ///
    /// `x` is strided, of any dtype, and has at least one axis of each kind, merged where possible.
    /// `y` is `I32` for `ArgMin` and `ArgMax`; otherwise it has `x`'s dtype or `x`'s compute type.
    /// Float sums are pairwise or blocked, so that 2^25 ones add up exactly in `F32`.
    Reduce {
        /// How elements combine.
        op: Reduction,
        /// How many axes are reduced.
        axes: usize,
    },

    /// Required. `x [outer, len, inner] -> y` of that shape and dtype: the inclusive scan along
    /// `len`. Any dtype but `Bool` and `U8`.
    Scan(ScanOp),

    /// Required. `source, index -> y`, with `y[.., i, ..] = source[.., index[.., i, ..], ..]`.
    ///
    /// `source` (any dtype) and `index` (`I32`) are strided. `index` has `y`'s shape, and `source`
    /// differs from it only along `axis`. Indices are in range, but a backend must not rely on that
    /// for memory safety: it clamps them.
    Gather {
        /// The indexed axis.
        axis: usize,
    },

    /// Required. `source, index -> y`, with `y[.., index[.., i, ..], ..] = source[.., i, ..]`. The
    /// rest of `y` keeps its values.
    ///
    /// `source` (any dtype) and `index` (`I32`) are strided and of one shape, from which `y` differs
    /// only along `axis`. Indices out of range, negative ones too, are skipped. The others differ
    /// from each other along `axis`.
    Scatter {
        /// The indexed axis.
        axis: usize,
    },

    /// Required. `x [rows, len] -> order [rows, len]`: the `I32` positions that sort each row, of any
    /// dtype. Equal values keep their order in either direction; NaN is largest, and -0 equals 0.
    Sort {
        /// Whether the largest comes first.
        descending: bool,
    },

    /// Required. `a [b0, b1, m, k], b [b0, b1, k, n] -> c [b0, b1, m, n]`.
    ///
    /// The strides of `a` and `b` are never negative, and along `b0` and `b1` they may be 0. Each
    /// matrix `[r, c]` has the strides `[ld, 1]` with `ld >= c` or `[1, ld]` with `ld >= r`, also
    /// where `r` or `c` is 1.
    Matmul,

    /// One [`Map`](Self::Map) over 2 to [`Map::MAX_SETS`] sets of operands: the inputs of each set in
    /// turn `->` the outputs of each set in turn. It gives the bits of a launch for each set.
    ///
    /// A set's operands have one shape, `[len]`, with `len` below 2^32. Their stride is 1, or for an
    /// input that is one number 0, and is the same for that input in every set. No set reads what
    /// another writes.
    Maps(Map),

    /// `inputs... -> y`: a [`Map`](Self::Map) of at least one input, and a [`Reduce`](Self::Reduce) of
    /// its one output, which is never stored.
    ///
    /// That output is rounded to its dtype. A device with [`exact_maps`](crate::device::DeviceInfo::exact_maps)
    /// gives the very bits of the two kernels, or else lowers this one.
    MapReduce(Box<MapReduce>),

    /// `a [m, k], b [k, n], bias? [n], residual? [m, n] -> c [m, n]`, with `a` and `b` strided like
    /// the matrices of [`Matmul`](Self::Matmul).
    Linear(Epilogue),

    /// `a, b, bias?, residual?, others... -> y`: a [`Linear`](Self::Linear), or with four axes a
    /// [`Matmul`](Self::Matmul), and a [`Map`](Self::Map) of its result and of the others, which have
    /// the map's shape. `y` is the map's output, with the shape and dtype of the product.
    ///
    /// The product is rounded to its dtype, and bits are as for [`MapReduce`](Self::MapReduce).
    ProductMap(Box<ProductMap>),

    /// `x [b, len, k], norm weight [k], norm bias? [k]`, then `weight [n, k], bias? [n]` for each
    /// layer, then `cos?, sin? [len, 1, d / 2] -> y [b, len, n]...`: a norm of each row, and the
    /// linear layers that read it. The [kind](ProjectionKind) says how many there are of each.
    ///
    /// A weight is contiguous, or its transpose is. `cos` and `sin` are in the compute type, and
    /// strided, never negatively, with stride 1 along the last axis.
    Project(Projection),

    /// `weight, indices? [n] -> y [n, k]`: the first `n` rows of a quantised matrix, or those that
    /// the `I32` indices name. They are in range, and a backend clamps them.
    ///
    /// `weight` is `U32 [tiles, words, 16]`, laid out as `docs/quantization.md` says, and `k` is a
    /// multiple of the scheme's span. Each value is computed in `F32`.
    Dequantize {
        /// How `weight` holds the values.
        scheme: crate::Quantization,
        /// Whether there are indices.
        indexed: bool,
    },

    /// `x [m, k], weight, bias? [n], residual? [m, n] -> y [m, n]`: a [`Linear`](Self::Linear) by the
    /// transpose of `n` rows that are stored as for [`Dequantize`](Self::Dequantize).
    QuantizedLinear(Epilogue, QuantizedProduct),

    /// As [`Project`](Self::Project), with each layer a [`QuantizedLinear`](Self::QuantizedLinear).
    /// All of them round their inputs or none does.
    QuantizedProject(Projection, [QuantizedProduct; 3]),

    /// As [`Scatter`](Self::Scatter), but indices may repeat. `Sum` takes any dtype but `Bool`.
    Accumulate {
        /// The indexed axis.
        axis: usize,
        /// What becomes of values with one index.
        merge: Merge,
    },

    /// `x [rows, len] -> y`. A row that is all negative infinity, or holds a NaN, gives NaN.
    Softmax {
        /// Whether it is the logarithm of softmax.
        log: bool,
    },

    /// `y, dy -> dx`, all `[rows, len]`. `dx` is `y * (dy - sum(y * dy))` or, with `log`,
    /// `dy - exp(y) * sum(dy)`.
    SoftmaxGrad {
        /// Whether it is the logarithm of softmax.
        log: bool,
    },

    /// `x [rows, len], weight? [len], bias? [len] -> y`: layer or RMS norm of each row.
    Norm(Norm),

    /// `x, dy, weight? -> dx, dweight?, dbias?`, recomputing each row's statistics.
    NormGrad(Norm),

    /// `x [n, g, c, s], weight [g * c], bias [g * c] -> y`: a layer norm over the last two axes, with a
    /// weight and a bias in the compute type for each channel.
    GroupNorm {
        /// Added to the variance.
        eps: f64,
    },

    /// `x [n, c, s], weight [c], bias [c] -> y, mean [c], variance [c]`: batch norm in training. The
    /// variance is the biased one. All four `[c]` operands are in the compute type.
    BatchNorm {
        /// Added to the variance.
        eps: f64,
    },

    /// `x, dy, weight, mean, variance -> dx, dweight, dbias`, typed as in
    /// [`BatchNorm`](Self::BatchNorm).
    BatchNormGrad {
        /// Added to the variance.
        eps: f64,
    },

    /// `logits [rows, classes], target [rows] -> loss [rows], lse [rows]`.
    ///
    /// `lse` is the row's log-sum-exp, and `loss` is `lse - (1 - smoothing) * logits[target] -
    /// smoothing * mean(logits)`, without the last term if `smoothing` is 0. `target` is `I32`, and
    /// where it is out of range the loss is 0. Both outputs are in the compute type. The gradient is
    /// one [`Map`](Self::Map).
    CrossEntropy {
        /// The share of the target that is spread over all classes.
        smoothing: f64,
    },

    /// `q [b, h, lq, d], k [b, hk, lk, d], v [b, hk, lk, dv], mask? [b, h, lq, lk] ->
    /// out [b, h, lq, dv], lse [b, h, lq]`.
    ///
    /// Query head `i` uses key head `i / (h / hk)`. All but `lse` are strided, never negatively, and
    /// all but `mask` have stride 1 along the last axis. The mask is `Bool`, where true means visible,
    /// or of `q`'s dtype and added to the scaled scores. `lse`, in the compute type, is the log-sum-exp
    /// of a row's scores. A row that sees no key, or only scores of negative infinity, gives zeros and
    /// an `lse` of negative infinity.
    Attention(Attention),

    /// `q, k, v, out, lse, dout, mask? -> dq, dk, dv`, laid out as in [`Attention`](Self::Attention),
    /// with `dout` and the outputs strided like `out`. A row whose `lse` is negative infinity
    /// contributes nothing. For a large finite `lse`, see
    /// [`renormalizes_attention`](crate::device::DeviceInfo::renormalizes_attention).
    AttentionGrad(Attention),

    /// As [`Attention`](Self::Attention), with dropout on the weights `[b, h, lq, lk]` that softmax
    /// gives. It does not change `lse`.
    DropoutAttention(Attention, DropoutMask),

    /// As [`AttentionGrad`](Self::AttentionGrad), for [`DropoutAttention`](Self::DropoutAttention).
    DropoutAttentionGrad(Attention, DropoutMask),

    /// As [`Attention`](Self::Attention) or [`DropoutAttention`](Self::DropoutAttention), with a sliding
    /// window ([`Attention::behind`]), a soft cap ([`Attention::cap`]) or both.
    LimitedAttention(Attention, Option<DropoutMask>),

    /// As [`AttentionGrad`](Self::AttentionGrad), for [`LimitedAttention`](Self::LimitedAttention).
    LimitedAttentionGrad(Attention, Option<DropoutMask>),

    /// `x [len, b, 4 * h], weight [4 * h, h], hidden [b, h], cell [b, h], mask? [len, b, 1] ->
    /// y [len, b, h], last [b, h], record? [len, b, 5 * h]`: one direction of one LSTM layer.
    ///
    /// At each position, `x + hidden @ weight.t()` holds the sums of the input, forget, candidate and
    /// output gates. `y` is each hidden state, and `last` the last cell state. Where the `Bool` mask is
    /// false, both states stay. `record` has each position's four gates and the cell state before it.
    Lstm {
        /// Whether it starts from the last position.
        reverse: bool,
        /// Whether there is a mask.
        mask: bool,
        /// Whether there is a record.
        record: bool,
    },

    /// `dy, dlast, weight, record, mask? -> dx, dhidden, dcell`, shaped as in [`Lstm`](Self::Lstm).
    LstmGrad {
        /// Whether the forward pass started from the last position.
        reverse: bool,
        /// Whether there is a mask.
        mask: bool,
    },

    /// `x [n, ci, h, w], weight [co, ci / groups, kh, kw], bias? [co], residual? -> y [n, co, oh, ow]`:
    /// cross-correlation with zero padding.
    Conv(Conv, Epilogue),

    /// `dy, weight -> dx`, shaped as in [`Conv`](Self::Conv). Positions that no window covers get 0.
    ConvInputGrad(Conv),

    /// `x, dy -> dweight`, shaped as in [`Conv`](Self::Conv).
    ConvWeightGrad(Conv),

    /// `x [planes, h, w] -> y [planes, oh, ow]`. The last window may hang over the padding's end.
    Pool(Pool),

    /// `dy, x? -> dx`, shaped as in [`Pool`](Self::Pool), with `x` for `Max` only. There a window's
    /// gradient goes to its first NaN or else its first largest element, in row-major order.
    PoolGrad(Pool),

    /// A Fourier transform, whose [kind](FftKind) lists the operands.
    Fft(Fft),

    /// A matrix factorization, which lists its operands. It has no lowered form: `ebbtide::linalg` runs it
    /// on the host for a device that declines it.
    Linalg(Linalg),

    /// A user's own source, on operands of any dtype. It has no lowered form.
    Custom(Custom),
}
