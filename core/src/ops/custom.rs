//! Users' own kernels.

use crate::autodiff::Trace;
use crate::kernel::{Custom, Kernel};
use crate::tensor::erase;
use crate::tensor::launch::{compute_all, output};
use crate::{DType, Device, Op, Result, Tensor, op};

impl<D: Device> Tensor<D> {
    /// Runs a user's own CUDA C or WGSL on contiguous `inputs`, into new tensors of the pool's with the
    /// shapes and dtypes of `outputs`. A device that does not speak the language gives an error.
    ///
    /// It has no gradient, so a recorded input is an error: detach it, and give the result one with
    /// [`custom_grad`](Self::custom_grad).
    ///
    /// # Safety
    /// The kernel must take the arguments that its [`Language`](crate::kernel::Language) lists, touch
    /// nothing outside these tensors, leave the inputs unchanged, and finish. Outputs start with arbitrary
    /// contents.
    #[track_caller]
    pub unsafe fn launch_custom(
        kernel: &Custom,
        inputs: &[&Self],
        outputs: &[(&[usize], DType)],
    ) -> Result<Vec<Self>> {
        let _op = Op::enter("launch_custom");
        let outputs = outputs.iter().map(|&(shape, dtype)| output(shape, dtype));
        let outputs = outputs.collect::<Result<Vec<_>>>()?;
        let sizes =
            inputs.iter().map(|t| t.numel()).chain(outputs.iter().map(|t| t.layout.numel()));
        if inputs.is_empty() || outputs.is_empty() || sizes.min() == Some(0) {
            return Err(op::invalid("needs an input and an output, and no empty tensor"));
        }
        if inputs.iter().any(|input| input.is_recorded()) {
            return Err(op::invalid("it has no gradient: detach the inputs and use custom_grad"));
        }
        let from_start = |input: &&Self| match input.is_contiguous() && input.layout().offset() == 0
        {
            true => Ok(input.as_any()),
            false => input.erased().copy(),
        };
        let dense = inputs.iter().map(from_start).collect::<Result<Vec<_>>>()?;
        let dense: Vec<&Tensor> = dense.iter().collect();
        let mut results = compute_all(&Kernel::Custom(kernel.clone()), &dense, &outputs)?;
        Trace::pass_stray(erase(inputs), &mut results);
        Ok(results.into_iter().map(Tensor::retype).collect())
    }
}
