//! Lets a backend keep the plan that it makes when it prepares a launch, for the launch itself.

use std::any::Any;
use std::cell::Cell;

use super::Operand;
use crate::kernel::Kernel;

/// A backend's plan, and a number for the device that made it.
pub(crate) type Kept = (u64, Box<dyn Any + Send + Sync>);

/// A launch that is being prepared. Only `core` builds one, so what it keeps can reach no launch of
/// another kernel or other operands.
#[allow(missing_debug_implementations)]
pub struct Planning<'a> {
    pub(crate) kernel: &'a Kernel,
    pub(crate) operands: [&'a [Operand]; 2],
    pub(crate) kept: Cell<Option<Kept>>,
}

impl<'a> Planning<'a> {
    #[inline]
    pub(crate) fn new(kernel: &'a Kernel, operands: [&'a [Operand]; 2]) -> Self {
        Self { kernel, operands, kept: None.into() }
    }

    /// The arguments of [`Device::prepare`](super::Device::prepare).
    #[inline]
    pub fn parts(&self) -> (&'a Kernel, &'a [Operand], &'a [Operand]) {
        (self.kernel, self.operands[0], self.operands[1])
    }

    /// Keeps `plan` for [`Launch::kept`](super::Launch::kept) to give to the same `device`.
    pub fn keep(&self, device: u64, plan: impl Any + Send + Sync) {
        self.kept.set(Some((device, Box::new(plan))));
    }
}
