//! The tensor type: a view of shared storage.
//!
//! The device's type exists only in the signature. Underneath, every tensor is on an [`AnyDevice`], so
//! the machinery in this folder is compiled once.

mod bounds;
mod builtin;
mod compare;
mod display;
mod dlpack;
mod elementwise;
mod function;
mod host;
pub(crate) mod launch;
mod lend;
mod map;
#[cfg(feature = "ndarray-017")]
mod ndarray;
mod nested;
mod peer;
pub(crate) mod recurrence;
mod transfer;

use std::borrow::Borrow;
use std::fmt;
use std::marker::PhantomData;
use std::mem::MaybeUninit;

use triomphe::{Arc, UniqueArc};

pub(crate) use self::bounds::Bounds;
pub use self::dlpack::DlPack;
pub(crate) use self::elementwise::prepare_map;
pub use self::host::HostTensor;
pub use self::lend::HostSlice;
pub(crate) use self::map::Operand as ValueRef;
pub use self::map::Value;
pub use self::nested::Nested;
use crate::autodiff::Trace;
use crate::device::Operand;
use crate::memory::Block;
use crate::{
    AnyDevice, Axis, Context, DType, Device, Layout, Op, QuantizedFormat, Result, defer, op, shape,
};

/// An array of up to eight axes on a device.
///
/// A tensor is a value. Clones and views share storage and copy nothing; writing needs `&mut` and
/// copies only if the storage is shared. Every operation that can fail returns a [`Result`], and a
/// failed one has changed nothing.
///
/// The front page of the `ebbtide` crate has an example of each family of operations.
#[repr(transparent)]
pub struct Tensor<D = AnyDevice> {
    raw: Raw,
    _device: PhantomData<fn() -> D>,
}

/// A few words, since every operation moves its result several times.
#[derive(Clone)]
struct Raw {
    storage: Arc<Storage>,
    /// Without one, the layout is the storage's.
    view: Option<Box<Layout>>,
    trace: Option<Trace>,
}

struct Storage {
    block: Block,
    dtype: DType,
    /// That of the tensor which it was made for.
    layout: Layout,
    /// Bounds on integer elements, where they are known without asking the device.
    /// Boxed, to keep every other tensor cheap to make.
    bounds: Option<Box<Bounds>>,
    /// If the elements are the words of a quantised matrix.
    quantized: Option<Box<QuantizedFormat>>,
}

impl<D> Clone for Tensor<D> {
    fn clone(&self) -> Self {
        Self { raw: self.raw.clone(), _device: PhantomData }
    }
}

impl<D: Device> Tensor<D> {
    /// The length of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        self.layout().shape()
    }

    /// The shape as an array, to take apart: `let [batch, len] = ids.dims()?`.
    #[track_caller]
    pub fn dims<const N: usize>(&self) -> Result<[usize; N]> {
        let _op = Op::enter("dims");
        let shape = self.shape();
        let wrong = |_| op::invalid(format!("needs a tensor of rank {N}, not of shape {shape:?}"));
        shape.try_into().map_err(wrong)
    }

    /// The length of one axis.
    #[track_caller]
    pub fn size(&self, axis: impl Axis) -> Result<usize> {
        let _op = Op::enter("size");
        Ok(self.shape()[shape::axis(axis, self.rank())?])
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.layout().rank()
    }

    /// The number of elements.
    #[inline]
    pub fn numel(&self) -> usize {
        self.layout().numel()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.raw.storage.dtype
    }

    /// Where it lives.
    pub fn context(&self) -> &Context<D> {
        Context::of(self.block().pool())
    }

    /// Whether its elements lie in row-major order with no gaps.
    pub fn is_contiguous(&self) -> bool {
        self.layout().is_contiguous()
    }

    /// The same tensor, without the device's type.
    pub fn as_any(&self) -> Tensor {
        self.erased().clone()
    }

    /// The same elements as a constant, through which no gradient flows.
    #[must_use]
    pub fn detach(&self) -> Self {
        let Raw { storage, view, .. } = &self.raw;
        Self::of(storage.clone(), view.clone())
    }

    /// Whether a running [`grad`](crate::grad) follows it.
    pub fn is_recorded(&self) -> bool {
        self.trace().is_some_and(Trace::is_live)
    }

    /// Whether an operation on it has a [`Recorder`](crate::autodiff::Recorder). That depends on
    /// what other threads run, so only [`is_recorded`](Self::is_recorded) may choose kernels.
    #[inline]
    pub(crate) fn is_traced(&self) -> bool {
        self.trace().is_some_and(|trace| trace.is_live() || trace.stray().is_some())
    }

    /// New storage with arbitrary contents, which the caller overwrites.
    pub(crate) fn empty(shape: &[usize], dtype: DType, cx: &Context<D>) -> Result<Self> {
        shape::check(shape)?;
        Tensor::row_major(shape, dtype, cx.retyped()).map(Tensor::retype)
    }

    /// Other elements of the same storage, not recorded.
    pub(crate) fn view(&self, layout: Layout) -> Self {
        Self::of(self.raw.storage.clone(), Some(Box::new(layout)))
    }

    fn of(storage: Arc<Storage>, view: Option<Box<Layout>>) -> Self {
        Self { raw: Raw { storage, view, trace: None }, _device: PhantomData }
    }

    pub(crate) fn layout(&self) -> &Layout {
        self.raw.view.as_deref().unwrap_or(&self.raw.storage.layout)
    }

    pub(crate) fn operand(&self) -> Operand {
        Operand { dtype: self.dtype(), layout: *self.layout() }
    }

    pub(crate) fn block(&self) -> &Block {
        &self.raw.storage.block
    }

    pub(crate) fn trace(&self) -> Option<&Trace> {
        self.raw.trace.as_ref()
    }

    /// Only floats have gradients, so others stay as they are.
    pub(crate) fn set_trace(&mut self, trace: Trace) {
        if self.dtype().is_float() {
            self.raw.trace = Some(trace);
        }
    }

    pub(crate) fn bounds(&self) -> Option<Bounds> {
        self.raw.storage.bounds.as_deref().copied()
    }

    /// The lowest and the highest that an element can be, if known.
    pub(crate) fn range(&self) -> Option<(i64, i64)> {
        self.bounds().map(|bounds| (bounds.low, bounds.high))
    }

    /// Notes bounds on the elements of storage that nothing else shares yet.
    pub(crate) fn with_bounds(mut self, bounds: Option<Bounds>) -> Self {
        if let Some(storage) = Arc::get_mut(&mut self.raw.storage) {
            storage.bounds = bounds.map(Box::new);
        }
        self
    }

    /// As [`with_bounds`](Self::with_bounds), from the lowest and the highest alone.
    pub(crate) fn with_range(self, range: Option<(i64, i64)>) -> Self {
        self.with_bounds(range.map(|(low, high)| Bounds::between(low, high)))
    }

    /// The format of the quantised matrix that it stands for. No other view of the words does.
    #[inline]
    pub(crate) fn quantized_format(&self) -> Option<QuantizedFormat> {
        let format = *self.raw.storage.quantized.as_deref()?;
        (self.layout().offset() == 0 && self.layout().is_dense(&format.stored_shape()))
            .then_some(format)
    }

    /// Notes what the words are, of storage that nothing else shares yet.
    pub(crate) fn with_quantized_format(mut self, format: Option<QuantizedFormat>) -> Self {
        if let Some(storage) = Arc::get_mut(&mut self.raw.storage) {
            storage.quantized = format.map(Box::new);
        }
        self
    }

    /// Whether it can be written in place. If so, what was known of its elements is forgotten.
    pub(crate) fn claim(&mut self) -> bool {
        let repeats = self.layout().repeats();
        match Arc::get_mut(&mut self.raw.storage) {
            Some(storage) if !repeats => {
                (storage.bounds, storage.quantized) = (None, None);
                true
            }
            _ => false,
        }
    }

    pub(crate) fn erased(&self) -> &Tensor {
        self.retyped()
    }

    pub(crate) fn erased_mut(&mut self) -> &mut Tensor {
        // SAFETY: both types are transparent wrappers of `Raw`.
        unsafe { &mut *std::ptr::from_mut(self).cast() }
    }

    pub(crate) fn retyped<E>(&self) -> &Tensor<E> {
        // SAFETY: both types are transparent wrappers of `Raw`.
        unsafe { &*std::ptr::from_ref(self).cast() }
    }

    /// The caller knows that the device is an `E`, or `E` is `AnyDevice`.
    pub(crate) fn retype<E>(self) -> Tensor<E> {
        Tensor { raw: self.raw, _device: PhantomData }
    }

    pub(crate) fn check_dtype(&self, other: &Self) -> Result<()> {
        match self.dtype() == other.dtype() {
            true => self.context().check_same(other.context()),
            false => Err(op::dtype_mismatch(self.dtype(), other.dtype())),
        }
    }
}

impl Tensor {
    /// Storage for an operand whose layout is a permutation of a contiguous one.
    pub(crate) fn allocate(Operand { dtype, layout }: Operand, cx: &Context) -> Result<Self> {
        let mut storage = Storage::new(layout.shape(), dtype, cx)?;
        storage.layout = layout;
        Ok(Self::of(storage.shareable(), None))
    }

    /// As [`empty`](Self::empty), for a shape that is known to be valid.
    #[inline(always)]
    fn row_major(shape: &[usize], dtype: DType, cx: &Context) -> Result<Self> {
        Ok(Self::row_major_in(Storage::new(shape, dtype, cx)?, shape))
    }

    #[inline(always)]
    fn row_major_in(mut storage: UniqueArc<Storage>, shape: &[usize]) -> Self {
        storage.layout.set_contiguous(shape);
        Self::of(storage.shareable(), None)
    }

    /// The block of storage that nothing else shares yet.
    #[inline]
    fn block_mut(&mut self) -> &mut Block {
        &mut Arc::get_mut(&mut self.raw.storage).expect("the storage is new").block
    }
}

impl Storage {
    /// Its layout has no axes yet.
    fn new(shape: &[usize], dtype: DType, cx: &Context) -> Result<UniqueArc<Self>> {
        cx.check_dtype(dtype)?;
        let block = match defer::is_open(cx.pool()) {
            true => cx.pool().promise(shape, dtype)?,
            false => cx.pool().alloc(shape, dtype)?,
        };
        Ok(Self::holding(|| block, dtype))
    }

    /// Likewise.
    #[inline(always)]
    fn holding(block: impl FnOnce() -> Block, dtype: DType) -> UniqueArc<Self> {
        let mut room = UniqueArc::<Self>::new_uninit();
        let storage = MaybeUninit::as_mut_ptr(&mut room);
        // SAFETY: each field is written, in place because a copy of the whole would stall.
        unsafe {
            (&raw mut (*storage).block).write(block());
            (&raw mut (*storage).dtype).write(dtype);
            (&raw mut (*storage).layout).write(Layout::point(0));
            (&raw mut (*storage).bounds).write(None);
            (&raw mut (*storage).quantized).write(None);
            let storage = UniqueArc::assume_init(room);
            // It fails to compile if there is a field that is not written above.
            let Self { block: _, dtype: _, layout: _, bounds: _, quantized: _ } = *storage;
            storage
        }
    }
}

/// The same references, without the device's type.
pub(crate) fn erase<'a, 'b, D>(tensors: &'a [&'b Tensor<D>]) -> &'a [&'b Tensor] {
    // SAFETY: both types are transparent wrappers of `Raw`, so references to them are alike too.
    unsafe { std::slice::from_raw_parts(tensors.as_ptr().cast(), tensors.len()) }
}

/// As [`erase`], for tensors or references to them.
pub(crate) fn borrowed<D: Device>(tensors: &[impl Borrow<Tensor<D>>]) -> Vec<&Tensor> {
    tensors.iter().map(|tensor| tensor.borrow().erased()).collect()
}

/// The shape, dtype and device. `Display` reads the elements.
impl<D: Device> fmt::Debug for Tensor<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({:?}, {}, {})", self.shape(), self.dtype(), self.context().info().id)
    }
}
