//! A device with its memory pool and random stream.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::defer::{self, Schedules};
use crate::device::DeviceInfo;
use crate::memory::{Memory, Pool};
use crate::random::Stream;
use crate::{AnyDevice, DType, Device, Error, Op, Result, journal, op};

/// Where tensors live: a device, the pool above it and a random stream. Clones are the same context.
///
/// Without a parameter, the device is chosen at run time.
#[repr(transparent)]
pub struct Context<D = AnyDevice> {
    pool: Arc<Pool>,
    _device: PhantomData<fn() -> D>,
}

/// What a context has besides memory. It lies in the pool, so a block is a handle to both.
#[derive(Default)]
pub(crate) struct Shared {
    random: Mutex<Stream>,
    /// Counts the reads of variables and the draws that no checkpointed block noted.
    unnoted_reads: AtomicU64,
    schedules: Schedules,
}

impl<D: Device> Context<D> {
    /// A context with its own pool, the default memory limit and seed 0.
    pub fn new(device: D) -> Self {
        Self { pool: Pool::new(AnyDevice::new(device)), _device: PhantomData }
    }

    /// The device.
    pub fn device(&self) -> &D {
        self.pool().device().downcast_ref().expect("a context is typed only as its own device")
    }

    /// What the device is and can do.
    pub fn info(&self) -> &DeviceInfo {
        self.pool().device().info()
    }

    /// The memory's limits, statistics and reports.
    pub fn memory(&self) -> Memory<'_> {
        Memory(self.pool())
    }

    /// Waits for all queued work. Reading a tensor does so by itself; this is for timing. In a
    /// [deferred](Self::deferred) step it first runs what is pending.
    #[track_caller]
    pub fn sync(&self) -> Result<()> {
        let _op = Op::enter("sync");
        self.pool().run_pending()?;
        self.pool().ask(|| self.pool().device().sync())
    }

    /// The same context, without the device's type.
    pub fn as_any(&self) -> Context {
        self.retyped().clone()
    }

    /// Runs a step so that, if it fails or panics, it has changed nothing and a retry gives the same bits.
    ///
    /// What this thread did to random streams, to [`Var`](crate::Var)s and through
    /// [`on_rollback`](Self::on_rollback) is undone. Transactions nest, and the outermost `Ok` makes
    /// the changes final. So does committing an [`Update`](crate::Update), which cannot be undone:
    /// an optimizer's step comes last. A tensor that the closure changes through `&mut` is the
    /// closure's own business, like any other Rust value. Work on other threads is a part of the
    /// transaction only through [`carry`](crate::carry).
    pub fn transaction<T, E>(&self, step: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        let _lent = crate::call::with(|call| call.lent.borrow().upgrade());
        let transaction = journal::Transaction::begin();
        step().inspect(|_| transaction.commit())
    }

    /// Runs a step as a [transaction](Self::transaction) whose work is scheduled as a whole.
    ///
    /// Operations inside only note what they would launch. When the closure ends, reads a value or
    /// prepares an optimizer's step, the work so far is fused, what nobody can see is dropped, and the
    /// rest runs. Where memory is short it computes some tensors twice instead of keeping them. The
    /// results have the bits of the eager ones on the CPU and CUDA. Inside another deferred step of this
    /// context, it joins that.
    ///
    /// ```
    /// # use ebbtide_core::{Context, Result, Tensor};
    /// /// One kernel, and no memory but the result's.
    /// fn chain(a: &Tensor, b: &Tensor, cx: &Context) -> Result<Tensor> {
    ///     cx.deferred(|| a.mul(b)?.add(a)?.tanh()?.mul(0.5))
    /// }
    /// ```
    ///
    /// # Errors
    /// Work that does not fit is [`Error::OutOfMemory`] before any of it is launched, with the line that
    /// asked and the [least limit](crate::memory::OutOfMemory::least_limit) that would do. Its writes to
    /// older tensors are then not made. A new tensor that the closure stored outside itself is still
    /// computed if that is possible, and otherwise using it is an error.
    #[track_caller]
    pub fn deferred<T>(&self, step: impl FnOnce() -> Result<T>) -> Result<T> {
        defer::run(self.retyped(), step)
    }

    /// Calls `undo` if this thread's running transaction fails, later changes first. Outside a
    /// transaction it does nothing.
    pub fn on_rollback(&self, undo: impl FnOnce() + 'static) {
        journal::on_local_rollback(undo);
    }

    pub(crate) fn retyped<E: Device>(&self) -> &Context<E> {
        Context::of(&self.pool)
    }

    /// The caller knows that the pool's device is a `D`, or `D` is `AnyDevice`.
    pub(crate) fn of(pool: &Arc<Pool>) -> &Self {
        // SAFETY: a context is a transparent wrapper of that `Arc`.
        unsafe { &*std::ptr::from_ref(pool).cast() }
    }

    pub(crate) fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    pub(crate) fn schedules(&self) -> &Schedules {
        &self.pool.shared.schedules
    }

    pub(crate) fn count_unnoted_read(&self) {
        self.pool.shared.unnoted_reads.fetch_add(1, Relaxed);
    }

    pub(crate) fn unnoted_reads(&self) -> u64 {
        self.pool.shared.unnoted_reads.load(Relaxed)
    }

    pub(crate) fn stream(&self) -> &Mutex<Stream> {
        &self.pool.shared.random
    }

    #[inline]
    pub(crate) fn check_dtype(&self, dtype: DType) -> Result<()> {
        // Every device has the others.
        if matches!(dtype, DType::F64 | DType::I64) { self.ask_for(dtype) } else { Ok(()) }
    }

    #[inline(never)]
    fn ask_for(&self, dtype: DType) -> Result<()> {
        if self.info().dtypes.contains(&dtype) {
            return Ok(());
        }
        Err(Error::UnsupportedDType { op: op::name(), dtype, device: self.info().id.clone() })
    }

    #[inline]
    pub(crate) fn check_same(&self, other: &Self) -> Result<()> {
        if self == other { Ok(()) } else { Err(self.mismatch(other)) }
    }

    #[cold]
    fn mismatch(&self, other: &Self) -> Error {
        let (left, right) = (self.info().id.clone(), other.info().id.clone());
        Error::ContextMismatch { op: op::name(), left, right }
    }
}

impl<D> Clone for Context<D> {
    fn clone(&self) -> Self {
        Self { pool: self.pool.clone(), _device: PhantomData }
    }
}

impl<D> PartialEq for Context<D> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.pool, &other.pool)
    }
}

impl<D> Eq for Context<D> {}

impl<D: Device> fmt::Debug for Context<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Context").field(&self.info().id).finish()
    }
}
