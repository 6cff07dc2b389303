//! A device chosen at run time.

use std::any::{Any, TypeId};
use std::fmt;
use std::sync::Arc;

use super::planning::Planning;
use super::{
    Address, Buffer, Capacity, Device, DeviceError, DeviceInfo, Launch, Operand, Span, SpanMut,
    Support,
};
use crate::kernel::Kernel;

/// Any [`Device`] behind one type. Clones are the same device.
#[derive(Clone)]
pub struct AnyDevice(Arc<dyn Erased>);

/// A buffer of an [`AnyDevice`].
#[derive(Debug)]
pub struct AnyBuffer {
    inner: Box<dyn Any + Send + Sync>,
    /// The type of `inner`, which would take a call to ask it for.
    kind: TypeId,
    size: usize,
    exposed: fn(&Self) -> Option<Address<'_>>,
}

impl Buffer for AnyBuffer {
    #[inline]
    fn size(&self) -> usize {
        self.size
    }

    fn exposed(&self) -> Option<Address<'_>> {
        (self.exposed)(self)
    }
}

impl AnyDevice {
    /// Wraps a device, unless it is an `AnyDevice` already.
    pub fn new<D: Device>(device: D) -> Self {
        match (&device as &dyn Any).downcast_ref::<Self>() {
            Some(any) => any.clone(),
            None => Self(Arc::new(Boxed(device))),
        }
    }

    /// The wrapped device, if it is a `D`.
    pub fn downcast_ref<D: Device>(&self) -> Option<&D> {
        (self as &dyn Any).downcast_ref().or_else(|| self.0.inner().downcast_ref())
    }
}

impl fmt::Debug for AnyDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AnyDevice").field(&self.info().id).finish()
    }
}

impl Device for AnyDevice {
    type Buffer = AnyBuffer;

    #[inline]
    fn info(&self) -> &DeviceInfo {
        self.0.info()
    }

    fn capacity(&self) -> Option<Capacity> {
        self.0.capacity()
    }

    fn alloc(&self, bytes: usize) -> Result<AnyBuffer, DeviceError> {
        self.0.alloc(bytes)
    }

    fn free(&self, buffer: AnyBuffer) {
        self.0.free(buffer);
    }

    fn upload(&self, to: SpanMut<'_, AnyBuffer>, from: &[u8]) -> Result<(), DeviceError> {
        self.0.upload(to, from)
    }

    fn download(&self, from: Span<'_, AnyBuffer>, to: &mut [u8]) -> Result<(), DeviceError> {
        self.0.download(from, to)
    }

    fn copy(
        &self,
        to: SpanMut<'_, AnyBuffer>,
        from: Span<'_, AnyBuffer>,
    ) -> Result<(), DeviceError> {
        self.0.copy(to, from)
    }

    fn peer_copy(&self, source: &AnyDevice) -> Option<super::PeerCopy> {
        self.0.peer_copy(source)
    }

    fn alloc_host(&self, bytes: usize) -> Option<Box<dyn AsMut<[u8]> + Send>> {
        self.0.alloc_host(bytes)
    }

    #[inline]
    fn prepare(
        &self,
        kernel: &Kernel,
        inputs: &[Operand],
        outputs: &[Operand],
    ) -> Result<Support, DeviceError> {
        self.0.prepare(kernel, inputs, outputs)
    }

    #[inline]
    fn prepare_launch(&self, planning: &Planning<'_>) -> Result<Support, DeviceError> {
        self.0.prepare_launch(planning)
    }

    fn foresee(
        &self,
        kernel: &Kernel,
        inputs: &[Operand],
        outputs: &[Operand],
    ) -> Result<Support, DeviceError> {
        self.0.foresee(kernel, inputs, outputs)
    }

    #[inline]
    fn launch(&self, launch: Launch<'_, AnyBuffer>) -> Result<(), DeviceError> {
        self.0.launch(launch)
    }

    fn replay(&self, key: u64, issue: &mut dyn FnMut()) -> Result<(), DeviceError> {
        self.0.replay(key, issue)
    }

    fn sync(&self) -> Result<(), DeviceError> {
        self.0.sync()
    }
}

trait Erased: Device<Buffer = AnyBuffer> {
    fn inner(&self) -> &dyn Any;
}

/// A device whose buffers are boxed.
struct Boxed<D>(D);

impl<D: Device> Erased for Boxed<D> {
    fn inner(&self) -> &dyn Any {
        &self.0
    }
}

fn unbox<B: Buffer>(buffer: &AnyBuffer) -> Option<&B> {
    let inner = std::ptr::from_ref(&*buffer.inner).cast();
    // SAFETY: `kind` is the type of what the box holds.
    (buffer.kind == TypeId::of::<B>()).then(|| unsafe { &*inner })
}

impl<'a> Span<'a, AnyBuffer> {
    /// The same bytes, as the device that made the buffer knows them.
    #[doc(hidden)]
    pub fn unboxed<B: Buffer>(&self) -> Result<Span<'a, B>, DeviceError> {
        self.map_unshared(unbox)
    }
}

impl<D: Device> Device for Boxed<D> {
    type Buffer = AnyBuffer;

    fn info(&self) -> &DeviceInfo {
        self.0.info()
    }

    fn capacity(&self) -> Option<Capacity> {
        self.0.capacity()
    }

    fn alloc(&self, bytes: usize) -> Result<AnyBuffer, DeviceError> {
        let buffer = self.0.alloc(bytes)?;
        let size = buffer.size();
        if size < bytes {
            self.0.free(buffer);
            return Err(DeviceError::Failed(format!(
                "it gave a buffer of {size} bytes for {bytes}"
            )));
        }
        Ok(AnyBuffer {
            size,
            inner: Box::new(buffer),
            kind: TypeId::of::<D::Buffer>(),
            exposed: |own| unbox::<D::Buffer>(own)?.exposed(),
        })
    }

    fn free(&self, buffer: AnyBuffer) {
        if let Ok(buffer) = buffer.inner.downcast() {
            self.0.free(*buffer);
        }
    }

    fn upload(&self, to: SpanMut<'_, AnyBuffer>, from: &[u8]) -> Result<(), DeviceError> {
        self.0.upload(SpanMut(to.0.map_unshared(unbox)?), from)
    }

    fn download(&self, from: Span<'_, AnyBuffer>, to: &mut [u8]) -> Result<(), DeviceError> {
        self.0.download(from.map_unshared(unbox)?, to)
    }

    fn copy(
        &self,
        to: SpanMut<'_, AnyBuffer>,
        from: Span<'_, AnyBuffer>,
    ) -> Result<(), DeviceError> {
        self.0.copy(SpanMut(to.0.map_unshared(unbox)?), from.map_unshared(unbox)?)
    }

    fn peer_copy(&self, source: &AnyDevice) -> Option<super::PeerCopy> {
        self.0.peer_copy(source)
    }

    fn alloc_host(&self, bytes: usize) -> Option<Box<dyn AsMut<[u8]> + Send>> {
        self.0.alloc_host(bytes)
    }

    fn prepare(
        &self,
        kernel: &Kernel,
        inputs: &[Operand],
        outputs: &[Operand],
    ) -> Result<Support, DeviceError> {
        self.0.prepare(kernel, inputs, outputs)
    }

    #[inline]
    fn prepare_launch(&self, planning: &Planning<'_>) -> Result<Support, DeviceError> {
        self.0.prepare_launch(planning)
    }

    fn foresee(
        &self,
        kernel: &Kernel,
        inputs: &[Operand],
        outputs: &[Operand],
    ) -> Result<Support, DeviceError> {
        self.0.foresee(kernel, inputs, outputs)
    }

    fn launch(&self, launch: Launch<'_, AnyBuffer>) -> Result<(), DeviceError> {
        launch.unwrap_for(unbox, |launch| self.0.launch(launch))
    }

    fn replay(&self, key: u64, issue: &mut dyn FnMut()) -> Result<(), DeviceError> {
        self.0.replay(key, issue)
    }

    fn sync(&self) -> Result<(), DeviceError> {
        self.0.sync()
    }
}
