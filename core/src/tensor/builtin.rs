//! Built-in elementwise functions. Tracing one takes longer than running it on a small tensor, so each
//! thread keeps the kernels of a few recent calls, and those of their gradients.

use std::cell::RefCell;
use std::hash::BuildHasher;
use std::rc::Rc;

use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use super::ValueRef;
use super::function::Function;
use crate::expr::Graph;
use crate::{AnyDevice, Expr, Result, Scalar, Tensor};

const SLOTS: usize = 128;
/// The most operands that a built-in function has.
const ARITY: usize = 3;

/// All that a kernel depends on.
#[derive(Clone, Copy)]
struct Call {
    function: usize,
    /// A 1, then two bits for each operand, which say what its word is.
    kinds: u64,
    /// A tensor's dtype or a scalar's bits.
    words: [u64; ARITY],
}

impl Call {
    #[inline]
    fn slot(&self) -> usize {
        let [a, b, c] = self.words;
        FxBuildHasher.hash_one((self.function, self.kinds, a, b, c)) as usize % SLOTS
    }

    /// A word at a time: a vector's load would wait for the stores that have just made one of them.
    #[inline]
    fn is(&self, other: &Self) -> bool {
        let mut words = self.words.iter().zip(&other.words);
        self.function == other.function && self.kinds == other.kinds && words.all(|(a, b)| a == b)
    }
}

type Entry = Rc<(Call, Function)>;
type Values<'a, 'b> = &'a [ValueRef<'b, AnyDevice>];

thread_local! {
    static RECENT: RefCell<[Option<Entry>; SLOTS]> =
        const { RefCell::new([const { None }; SLOTS]) };
}

/// Applies `function`, which captures nothing and lies at `address`. Inlined, it knows which operands
/// are tensors.
#[inline(always)]
pub(super) fn apply<const N: usize>(
    values: &[ValueRef<'_, AnyDevice>; N],
    address: usize,
    function: &dyn Fn(&[Expr]) -> Expr,
) -> Result<Tensor> {
    let first = values.iter().find_map(as_tensor).expect("one operand is a tensor");
    let mut call = Call { function: address, kinds: 1, words: [0; ARITY] };
    let (mut tensors, mut count) = ([first; N], 0);
    for (at, value) in values.iter().enumerate() {
        let kind;
        (kind, call.words[at]) = match *value {
            ValueRef::Scalar(Scalar::Float(value)) => (1, value.to_bits()),
            ValueRef::Scalar(Scalar::Int(value)) => (2, value.cast_unsigned()),
            ValueRef::Scalar(Scalar::Bool(value)) => (3, value.into()),
            ValueRef::Tensor(tensor) => {
                (tensors[count], count) = (tensor, count + 1);
                (0, tensor.dtype() as u64)
            }
        };
        call.kinds = call.kinds << 2 | kind;
    }
    run(&call, &tensors[..count], &|| trace(values, function))
}

fn run(call: &Call, tensors: &[&Tensor], trace: &dyn Fn() -> Result<Graph>) -> Result<Tensor> {
    // The cache is gone while the thread's own variables are dropped, which may still compute.
    let slot = call.slot();
    let entry = match RECENT.try_with(|recent| recent.borrow()[slot].clone()) {
        Ok(Some(entry)) if entry.0.is(call) => entry,
        _ => remember(call, slot, trace)?,
    };
    entry.1.result(tensors)
}

#[cold]
fn remember(call: &Call, slot: usize, trace: &dyn Fn() -> Result<Graph>) -> Result<Entry> {
    let entry = Rc::new((*call, Function::new(trace()?)?));
    let _ = RECENT.try_with(|recent| recent.borrow_mut()[slot] = Some(entry.clone()));
    Ok(entry)
}

#[inline]
fn as_tensor<'a>(value: &ValueRef<'a, AnyDevice>) -> Option<&'a Tensor> {
    match *value {
        ValueRef::Tensor(tensor) => Some(tensor),
        ValueRef::Scalar(_) => None,
    }
}

fn trace(values: Values<'_, '_>, function: &dyn Fn(&[Expr]) -> Expr) -> Result<Graph> {
    Graph::trace(values.iter().filter_map(as_tensor).map(Tensor::dtype), |inputs| {
        let mut taken = 0;
        let operands = values.iter().map(|value| match *value {
            ValueRef::Scalar(scalar) => scalar.into(),
            ValueRef::Tensor(_) => {
                taken += 1;
                inputs[taken - 1]
            }
        });
        [function(&operands.collect::<SmallVec<[Expr; ARITY]>>())]
    })
}
