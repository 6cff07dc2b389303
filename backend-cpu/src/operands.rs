//! A launch's memory as kernels see it: inputs to read, and outputs that tasks write in parts.
//!
//! Positions count elements and are checked against the operand's block, up to its last element.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::slice;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use ebbtide_core::device::Operand;
use ebbtide_core::internal::{Named, Role};
use ebbtide_core::{DType, Layout};

use crate::convert;
use crate::number::Number;
use crate::strided::copy_block;

/// The most strided elements that are read at once.
pub(crate) const BLOCK: usize = 4096;

/// An operand with the address of its block, and the bytes from there to its own end.
#[derive(Clone, Copy)]
pub(crate) struct Bound<'a> {
    pub(crate) operand: &'a Operand,
    pub(crate) block: *mut u8,
    pub(crate) size: usize,
    pub(crate) dtype: DType,
    pub(crate) offset: usize,
}

// SAFETY: it is only an address; what may be done through it is for `Operands` to say.
unsafe impl Sync for Bound<'_> {}

/// The operands of one launch, which has the guarantees of [`ebbtide_core::device::Launch`].
#[derive(Clone, Copy)]
pub(crate) struct Operands<'a>(pub(crate) Named<'a, Bound<'a>>);

impl<'a> Operands<'a> {
    pub(crate) fn inputs(&self) -> &'a [Bound<'a>] {
        self.0.inputs
    }

    pub(crate) fn outputs(&self) -> &'a [Bound<'a>] {
        self.0.outputs
    }

    /// An input from its first element on.
    #[inline]
    pub(crate) fn input(&self, role: Role) -> Source<'a> {
        self.whole_input(role).skip(self.0[role].offset)
    }

    /// An input that the kernel's flags may leave out.
    #[inline]
    pub(crate) fn optional(&self, role: Role) -> Option<Source<'a>> {
        self.0.get(role).map(|_| self.input(role))
    }

    /// An input from the start of its block, for one with negative strides.
    #[inline]
    pub(crate) fn whole_input(&self, role: Role) -> Source<'a> {
        self.source(self.position(role))
    }

    /// The block of the input at a position. Not for a map, whose inputs may be written.
    #[inline]
    pub(crate) fn source(&self, position: usize) -> Source<'a> {
        let Bound { block, size, dtype, .. } = self.inputs()[position];
        // SAFETY: the block is initialised, and nothing writes to it during the launch.
        Source { bytes: unsafe { slice::from_raw_parts(block, size) }, dtype }
    }

    /// An output from its first element on.
    #[inline]
    pub(crate) fn output(&self, role: Role) -> Sink<'a> {
        self.sink(self.position(role))
    }

    /// The output at a position, which counts the inputs too.
    #[inline]
    pub(crate) fn sink(&self, position: usize) -> Sink<'a> {
        let Bound { block, size, dtype, offset, .. } =
            self.outputs()[position - self.inputs().len()];
        let bytes = Shared { start: block, len: size, memory: PhantomData };
        Sink { bytes, dtype }.skip(offset)
    }

    #[inline]
    pub(crate) fn layout(&self, role: Role) -> &'a Layout {
        &self.0.at(role).operand.layout
    }

    #[inline]
    fn position(&self, role: Role) -> usize {
        self.0.signature.position(role).expect("the kernel has an operand with this role")
    }
}

/// Elements of any dtype, to read.
#[derive(Clone, Copy)]
pub(crate) struct Source<'a> {
    pub(crate) bytes: &'a [u8],
    pub(crate) dtype: DType,
}

impl<'a> Source<'a> {
    #[inline]
    pub(crate) fn skip(self, count: usize) -> Self {
        Self { bytes: &self.bytes[count * self.dtype.size()..], ..self }
    }

    /// The elements as stored, seen as a type of their size.
    #[inline]
    pub(crate) fn elements<E: Pod>(self) -> &'a [E] {
        cast_slice(self.bytes)
    }

    /// The elements, if they are stored as `T`.
    #[inline]
    pub(crate) fn native<T: Number>(self) -> Option<&'a [T]> {
        (self.dtype == T::DTYPE).then(|| self.elements())
    }

    /// Fills `to` with the elements from `start` on, in their compute type.
    #[inline]
    pub(crate) fn read<T: Number>(self, start: usize, to: &mut [T]) {
        let from = &self.skip(start).bytes[..to.len() * self.dtype.size()];
        convert::widen(self.dtype, from, cast_slice_mut(to));
    }

    /// `len` elements from `start` on, in place if they are stored as `T` and else in `buffer`.
    #[inline]
    pub(crate) fn view<T: Number>(self, start: usize, len: usize, buffer: &'a mut [T]) -> &'a [T] {
        match self.native() {
            Some(elements) => &elements[start..start + len],
            None => {
                self.read(start, &mut buffer[..len]);
                &buffer[..len]
            }
        }
    }

    /// As [`view`](Self::view), of elements that lie `step` apart.
    #[inline]
    pub(crate) fn view_every<T: Number>(
        self,
        (start, step): (usize, isize),
        len: usize,
        buffer: &'a mut [T],
    ) -> &'a [T] {
        if step == 1 {
            return self.view(start, len, buffer);
        }
        self.read_every((start, step), &mut buffer[..len]);
        &buffer[..len]
    }

    /// As [`read`](Self::read), of elements that lie `step` apart.
    pub(crate) fn read_every<T: Number>(self, (start, step): (usize, isize), to: &mut [T]) {
        for (index, part) in to.chunks_mut(BLOCK).enumerate() {
            let start = start.wrapping_add_signed((BLOCK * index) as isize * step);
            self.read_block((start, [0, step]), [1, part.len()], part);
        }
    }

    /// The first rows of a block with these strides, each with its elements side by side: all in
    /// place if they lie so, and else as many as fit `buffer`. Also their distance and number.
    #[inline]
    pub(crate) fn view_rows<T: Number>(
        self,
        (start, strides): (usize, [isize; 2]),
        [rows, cols]: [usize; 2],
        buffer: &'a mut [T],
    ) -> (&'a [T], [usize; 2]) {
        if let (Some(elements), Ok(step), 1) =
            (self.native::<T>(), usize::try_from(strides[0]), strides[1])
        {
            return (&elements[start..], [step, rows]);
        }
        let rows = rows.min(buffer.len().min(BLOCK) / cols);
        self.read_block((start, strides), [rows, cols], &mut buffer[..rows * cols]);
        (&buffer[..rows * cols], [cols, rows])
    }

    /// Fills `to` with a block of that many elements, and at most [`BLOCK`].
    pub(crate) fn read_block<T: Number>(
        self,
        place: (usize, [isize; 2]),
        shape: [usize; 2],
        to: &mut [T],
    ) {
        let ((start, [row_step, step]), [rows, cols]) = (place, shape);
        assert!(to.len() == rows * cols && (1..=BLOCK).contains(&to.len()));
        let one_run = rows == 1 || row_step == cols as isize * step;
        if one_run && step == 1 {
            return self.read(start, to);
        }
        let shape = if one_run { [1, to.len()] } else { shape };
        let mut narrow = MaybeUninit::<[u16; BLOCK]>::uninit();
        let narrow = narrow.as_mut_ptr();
        // SAFETY: either place has room for the block, and `gather` fills what is then read.
        let bytes = unsafe {
            match (self.native(), self.dtype.size()) {
                (Some(elements), _) => return gather(elements, place, shape, to.as_mut_ptr()),
                (None, 2) => gather::<u16>(self.elements(), place, shape, narrow.cast()),
                (None, _) => gather::<u8>(self.bytes, place, shape, narrow.cast()),
            }
            slice::from_raw_parts(narrow.cast(), to.len() * self.dtype.size().min(2))
        };
        Source { bytes, dtype: self.dtype }.read(0, to);
    }
}

/// Fills `to` with a block, given by its first element and its strides.
pub(crate) fn pack<E: Copy>(
    from: &[E],
    place: (usize, [isize; 2]),
    shape: [usize; 2],
    to: &mut [E],
) {
    assert_eq!(to.len(), shape[0] * shape[1]);
    // SAFETY: it has that room.
    unsafe { gather(from, place, shape, to.as_mut_ptr()) }
}

/// As [`pack`].
///
/// # Safety
/// `to` has room for it, apart from `from`.
unsafe fn gather<E: Copy>(
    from: &[E],
    (start, strides): (usize, [isize; 2]),
    shape: [usize; 2],
    to: *mut E,
) {
    let [down, across] = [0, 1].map(|axis| (shape[axis] as isize - 1) * strides[axis]);
    let corners = [0, down, across, down + across];
    assert!(corners.iter().all(|&reach| start.wrapping_add_signed(reach) < from.len()));
    let from = (from.as_ptr().wrapping_add(start), strides);
    // SAFETY: the corners are inside `from`, and so is all between them.
    unsafe { copy_block(from, (to, [shape[1] as isize, 1]), shape) }
}

/// A slice whose parts are written by different tasks.
#[derive(Clone, Copy)]
pub(crate) struct Shared<'a, E> {
    start: *mut E,
    len: usize,
    memory: PhantomData<&'a [E]>,
}

// SAFETY: the elements are plain data, and whoever takes a part promises that it is theirs alone.
unsafe impl<E: Pod> Sync for Shared<'_, E> {}

impl<'a, E: Pod> Shared<'a, E> {
    pub(crate) fn new(elements: &'a mut [E]) -> Self {
        Self { start: elements.as_mut_ptr(), len: elements.len(), memory: PhantomData }
    }

    /// The address of `len` elements from `start` on.
    #[inline]
    pub(crate) fn address(self, start: usize, len: usize) -> *mut E {
        assert!(start <= self.len && len <= self.len - start);
        self.start.wrapping_add(start)
    }

    /// # Safety
    /// Nothing else uses these elements while the result lives.
    #[inline]
    pub(crate) unsafe fn part(self, start: usize, len: usize) -> &'a mut [E] {
        // SAFETY: the range is inside the slice, and the caller's alone.
        unsafe { slice::from_raw_parts_mut(self.address(start, len), len) }
    }
}

/// Elements of any dtype, whose parts are written by different tasks.
#[derive(Clone, Copy)]
pub(crate) struct Sink<'a> {
    bytes: Shared<'a, u8>,
    pub(crate) dtype: DType,
}

impl<'a> Sink<'a> {
    #[inline]
    pub(crate) fn skip(self, count: usize) -> Self {
        let skipped = count * self.dtype.size();
        let (start, len) = (self.bytes.address(skipped, 0), self.bytes.len - skipped);
        Self { bytes: Shared { start, len, memory: PhantomData }, ..self }
    }

    /// The elements as stored, seen as a type of their size.
    #[inline]
    pub(crate) fn elements<E: Pod>(self) -> Shared<'a, E> {
        assert_eq!(size_of::<E>(), self.dtype.size());
        let (start, len) = (self.bytes.start.cast(), self.bytes.len / size_of::<E>());
        Shared { start, len, memory: PhantomData }
    }

    /// The elements, if they are stored as `T`.
    #[inline]
    pub(crate) fn native<T: Number>(self) -> Option<Shared<'a, T>> {
        (self.dtype == T::DTYPE).then(|| self.elements())
    }

    /// Stores values of the compute type from `start` on.
    ///
    /// # Safety
    /// Nothing else uses these elements meanwhile.
    #[inline]
    pub(crate) unsafe fn write<T: Number>(self, start: usize, values: &[T]) {
        let size = self.dtype.size();
        // SAFETY: the caller's promise.
        let to = unsafe { self.bytes.part(start * size, values.len() * size) };
        convert::narrow(self.dtype, cast_slice(values), to);
    }

    /// As [`write`](Self::write), to elements that lie `step` apart.
    ///
    /// # Safety
    /// Nothing else uses these elements meanwhile.
    pub(crate) unsafe fn write_every<T: Number>(self, [start, step]: [usize; 2], values: &[T]) {
        // SAFETY: the caller's promise.
        unsafe {
            if step == 1 {
                return self.write(start, values);
            }
            for (at, &value) in (start..).step_by(step).zip(values) {
                match self.native::<T>() {
                    Some(elements) => elements.address(at, 1).write(value),
                    None => self.write(at, &[value]),
                }
            }
        }
    }

    /// As [`write`](Self::write), past the caches.
    ///
    /// # Safety
    /// Nothing else uses these elements until this thread has called [`crate::simd::fence`].
    pub(crate) unsafe fn stream<T: Number>(self, start: usize, values: &[T]) {
        let size = self.dtype.size();
        let to = self.bytes.address(start * size, values.len() * size);
        // SAFETY: the caller's promise, and there is room for the values.
        unsafe { convert::stream(self.dtype, cast_slice(values), to) }
    }

    /// Has `make` fill `len` elements from `start` on: in place, or else by way of `buffer`.
    ///
    /// # Safety
    /// Nothing else uses these elements meanwhile.
    #[inline]
    pub(crate) unsafe fn fill<T: Number>(
        self,
        start: usize,
        len: usize,
        buffer: &mut [T],
        make: impl FnOnce(&mut [T]),
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            let native = self.native().map(|elements| elements.part(start, len));
            make(native.unwrap_or_else(|| &mut buffer[..len]));
            if self.dtype != T::DTYPE {
                self.write(start, &buffer[..len]);
            }
        }
    }

    /// Fills `to` with the first elements, in their compute type.
    ///
    /// # Safety
    /// Nothing else uses these elements meanwhile.
    pub(crate) unsafe fn read<T: Number>(self, to: &mut [T]) {
        // SAFETY: the caller's promise.
        let from = unsafe { self.bytes.part(0, to.len() * self.dtype.size()) };
        convert::widen(self.dtype, from, cast_slice_mut(to));
    }
}
