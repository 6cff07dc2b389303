//! The heart of ebbtide: the [`Device`] trait, the memory pool above it, tensors and autodiff.
//!
//! Programs depend on the `ebbtide` crate, which re-exports all of this. A backend needs only this one.

#![warn(missing_debug_implementations)]

mod autodiff;
mod call;
mod context;
mod defer;
pub mod device;
mod dtype;
mod error;
mod expr;
pub mod fft;
#[doc(hidden)]
pub mod internal;
mod journal;
pub mod kernel;
mod layout;
mod list;
mod lower;
pub mod memory;
mod op;
mod ops;
mod quantized;
mod random;
mod shape;
mod tensor;

pub use autodiff::{
    Grads, PreparedUpdate, Update, Var, VarId, checkpoint, grad, grad_into, grad_with, gradients,
    hessian, jacobian, jvp, overriding, vjp,
};
pub use call::{Carry, carry};
pub use context::Context;
pub use device::{AnyDevice, Device};
pub use dtype::{DType, Element, Scalar};
pub use error::{Error, Result};
pub use expr::Expr;
pub use half::{bf16, f16};
pub use kernel::Activation;
pub use layout::{Layout, MAX_RANK};
pub use memory::Spill;
pub use op::{CallSite, Op};
pub use ops::{
    AttentionOptions, Conv3dOptions, ConvOptions, CrossEntropyOptions, FloatInfo, Fused, GridMode,
    GridOptions, GridPadding, Interpolation, Pad, Pair, Pool3dOptions, PoolOptions, Reduce, Resize,
    ScatterReduce, Slice, Slices, Subscript, Subscripts, Triple, Unique, between, step,
};
pub use quantized::{Quantization, Quantized, QuantizedFormat, RowPlanes};
pub use random::RandomState;
pub use shape::{Axes, Axis, KeepDim, keepdim};
pub use tensor::{DlPack, HostSlice, HostTensor, Nested, Tensor, Value};
