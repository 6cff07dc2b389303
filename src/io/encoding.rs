//! Elements as files store them, and streaming them into and out of tensors.
//!
//! Conversion happens on the host, a piece at a time. So a file's type need not be one that the
//! device has, and the tensor never exists in both types.

use std::io::{self, Read, Write};
use std::path::Path;

use bytemuck::{NoUninit, Pod};

use crate::internal::{Listed, round_to_odd};
use crate::{Context, DType, Device, Error, Result, Tensor, bf16, f16};

/// Elements converted at a time: few enough to stay in the cache.
const PIECE: usize = 16 << 10;

/// The type of a file's elements: a dtype, or an integer type that tensors lack.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Stored {
    Tensor(DType),
    I8,
    I16,
    U16,
    U64,
}

impl Stored {
    /// Bytes in one element.
    pub fn size(self) -> usize {
        match self {
            Self::Tensor(dtype) => dtype.size(),
            Self::I8 => 1,
            Self::I16 | Self::U16 => 2,
            Self::U64 => 8,
        }
    }

    /// The dtype of the same elements, or why there is none.
    pub fn dtype(self) -> Result<DType, String> {
        let name = match self {
            Self::Tensor(dtype) => return Ok(dtype),
            Self::I8 => "i8",
            Self::I16 => "i16",
            Self::U16 => "u16",
            Self::U64 => "u64",
        };
        Err(format!("it holds {name}, which tensors lack; convert it with `load_as`"))
    }
}

/// Elements that are about to be read from a file.
pub(super) struct Source<'a> {
    pub path: &'a Path,
    pub reader: &'a mut dyn Read,
    pub stored: Stored,
    pub big_endian: bool,
}

impl Source<'_> {
    /// Reads as many elements as `shape` holds.
    pub fn tensor<D: Device>(
        mut self,
        shape: &[usize],
        dtype: DType,
        cx: &Context<D>,
    ) -> Result<Tensor<D>> {
        Tensor::from_chunks(shape, dtype, cx, |chunk| {
            self.fill(chunk, dtype).map_err(|cause| read_error(self.path, cause))
        })
    }

    fn fill(&mut self, chunk: &mut [u8], dtype: DType) -> io::Result<()> {
        if self.stored == Stored::Tensor(dtype) {
            return self.read(chunk);
        }
        let mut raw = Vec::new();
        for piece in chunk.chunks_mut(PIECE * dtype.size()) {
            raw.resize(piece.len() / dtype.size() * self.stored.size(), 0);
            self.read(&mut raw)?;
            convert(&raw, self.stored, piece, dtype)?;
        }
        Ok(())
    }

    fn read(&mut self, bytes: &mut [u8]) -> io::Result<()> {
        self.reader.read_exact(bytes)?;
        if self.big_endian != cfg!(target_endian = "big") {
            swap(bytes, self.stored.size());
        }
        Ok(())
    }
}

/// Tells damaged content from a failure to read it.
pub(super) fn read_error(path: &Path, cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::UnexpectedEof => Error::format(path, "it is truncated"),
        io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported => {
            Error::format(path, cause.to_string())
        }
        _ => Error::io(path, cause),
    }
}

/// Writes the elements row-major and little-endian.
pub(super) fn write(tensor: &Tensor, out: &mut dyn Write, path: &Path) -> Result<()> {
    tensor.for_each_chunk(|chunk| {
        let written = if cfg!(target_endian = "big") {
            let mut swapped = chunk.to_vec();
            swap(&mut swapped, tensor.dtype().size());
            out.write_all(&swapped)
        } else {
            out.write_all(chunk)
        };
        written.map_err(|cause| Error::io(path, cause))
    })
}

fn swap(bytes: &mut [u8], size: usize) {
    bytes.chunks_exact_mut(size).for_each(<[u8]>::reverse);
}

/// Any element, exactly.
#[derive(Clone, Copy)]
enum Number {
    Float(f64),
    Int(i128),
}

/// Converts as [`Tensor::cast`] does.
fn convert(from: &[u8], stored: Stored, to: &mut [u8], dtype: DType) -> io::Result<()> {
    use Number::{Float, Int};
    let job = Conversion { from, to, dtype };
    match stored {
        Stored::Tensor(dtype) => match dtype.listed() {
            Listed::F32 => job.reading(|x: f32| Float(x.into())),
            Listed::F64 => job.reading(Float),
            Listed::F16 => job.reading(|x: f16| Float(x.to_f32().into())),
            Listed::BF16 => job.reading(|x: bf16| Float(x.to_f32().into())),
            Listed::I32 => job.reading(|x: i32| Int(x.into())),
            Listed::I64 => job.reading(|x: i64| Int(x.into())),
            Listed::U32 => job.reading(|x: u32| Int(x.into())),
            Listed::U8 => job.reading(|x: u8| Int(x.into())),
            Listed::Bool => job.reading(|x: u8| Int((x != 0).into())),
        },
        Stored::I8 => job.reading(|x: i8| Int(x.into())),
        Stored::I16 => job.reading(|x: i16| Int(x.into())),
        Stored::U16 => job.reading(|x: u16| Int(x.into())),
        Stored::U64 => job.reading(|x: u64| Int(x.into())),
    }
}

struct Conversion<'a> {
    from: &'a [u8],
    to: &'a mut [u8],
    dtype: DType,
}

impl Conversion<'_> {
    fn reading<S: Pod>(self, read: impl Fn(S) -> Number) -> io::Result<()> {
        macro_rules! cast {
            ($element:expr, $type:ty) => {
                match read($element) {
                    Number::Float(value) => value as $type,
                    Number::Int(value) => value as $type,
                }
            };
        }
        let for_half = |element| match read(element) {
            Number::Float(value) => round_to_odd(value),
            Number::Int(value) => value as f32,
        };
        match self.dtype.listed() {
            Listed::F32 => self.each(|x| cast!(x, f32)),
            Listed::F64 => self.each(|x| cast!(x, f64)),
            Listed::F16 => self.each(|x| f16::from_f32(for_half(x))),
            Listed::BF16 => self.each(|x| bf16::from_f32(for_half(x))),
            Listed::I32 => self.each(|x| cast!(x, i32)),
            Listed::I64 => self.each(|x| cast!(x, i64)),
            Listed::U32 => self.each(|x| cast!(x, u32)),
            Listed::U8 => self.each(|x| cast!(x, u8)),
            Listed::Bool => self.each(|x| cast!(x, f64) != 0.0),
        }
        Ok(())
    }

    fn each<S: Pod, T: NoUninit>(self, cast: impl Fn(S) -> T) {
        let elements = self.from.chunks_exact(size_of::<S>()).map(bytemuck::pod_read_unaligned);
        for (slot, element) in self.to.chunks_exact_mut(size_of::<T>()).zip(elements) {
            slot.copy_from_slice(bytemuck::bytes_of(&cast(element)));
        }
    }
}
