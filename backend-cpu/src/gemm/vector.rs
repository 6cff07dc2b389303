//! A vector times a matrix, at the speed of memory: the matrix is read once, where it lies and in
//! its own dtype, several lines at a time.

use ebbtide_core::DType;
use ebbtide_core::internal::Listed;

use super::Matrix;
use crate::number::Real;
use crate::simd::{Isa, VECTOR, Vector, vectorized};
use crate::strided::span;

/// Lines that are read side by side. They are taken from different quarters of the matrix, which
/// gives the prefetcher that many plain streams. Prefetch instructions only get in its way.
const LINES: usize = 4;

/// Evaluates `body` once for each dtype that computes in `T`, with `dtype` a constant in it.
macro_rules! with_stored {
    ($stored:expr, |$simd:ident, $dtype:ident| $body:expr) => {
        match $stored.listed() {
            Listed::F16 if const { size_of::<T>() == 4 } => with_stored!(@ DType::F16, $simd, $dtype, $body),
            Listed::BF16 if const { size_of::<T>() == 4 } => with_stored!(@ DType::BF16, $simd, $dtype, $body),
            Listed::F32 | Listed::F64 | Listed::F16 | Listed::BF16 | Listed::I32 | Listed::I64 | Listed::U32
            | Listed::U8 | Listed::Bool => with_stored!(@ T::DTYPE, $simd, $dtype, $body),
        }
    };
    (@ $value:expr, $simd:ident, $dtype:ident, $body:expr) => {
        vectorized!(|$simd| {
            let $dtype = $value;
            $body
        })
    };
}

// After the macro, which it uses.
mod rows;
pub(super) use rows::add_row_dots;

/// The lines of a matrix, checked to be readable.
#[derive(Clone, Copy)]
struct Checked<'a> {
    matrix: Matrix<'a>,
    len: usize,
}

impl<'a> Checked<'a> {
    fn new<T: Real>(matrix: Matrix<'a>, count: usize, len: usize) -> Self {
        let Matrix { data, stride } = matrix;
        assert_eq!(data.dtype.compute(), T::DTYPE);
        assert!(span([count, len], [stride, 1]) * data.dtype.size() <= data.bytes.len());
        Self { matrix, len }
    }

    /// A vector from a line.
    ///
    /// # Safety
    /// The vector lies inside the checked lines, and `dtype` is theirs.
    #[inline(always)]
    unsafe fn load<S: Isa, T: Real>(
        self,
        (simd, dtype): (S, DType),
        line: usize,
        at: usize,
    ) -> T::Vector<S> {
        let stride = self.matrix.stride * dtype.size();
        let from = self.matrix.data.bytes.as_ptr().wrapping_add(line * stride + at * dtype.size());
        // SAFETY: the caller's promise.
        unsafe { Vector::load_as(simd, dtype, from) }
    }

    /// The end of a line from `at` on, which is less than a vector, and then zeros.
    ///
    /// # Safety
    /// The line is one of those checked, and `dtype` is theirs.
    #[inline(always)]
    unsafe fn load_end<S: Isa, T: Real>(
        self,
        (simd, dtype): (S, DType),
        line: usize,
        at: usize,
        ones: T::Vector<S>,
    ) -> T::Vector<S> {
        let (lanes, zero) = (T::Vector::<S>::LANES, T::Vector::<S>::splat(simd, T::ZERO));
        let start = line * self.matrix.stride + at;
        if (start + lanes) * dtype.size() > self.matrix.data.bytes.len() {
            let mut buffer = [T::ZERO; VECTOR];
            self.matrix.data.read(start, &mut buffer[..self.len - at]);
            return Vector::read(simd, &buffer, 0);
        }
        // SAFETY: the whole vector lies inside the matrix's slice, as just checked.
        zero.if_less(ones, unsafe { self.load::<S, T>((simd, dtype), line, at) }, zero)
    }

    /// Where the whole vectors of a line end, and a one for each element that follows them.
    #[inline(always)]
    fn end<S: Isa, T: Real>(self, simd: S) -> (usize, T::Vector<S>) {
        let rest = self.len % T::Vector::<S>::LANES;
        (self.len - rest, Vector::read_first(simd, &[T::ONE; VECTOR][..rest]))
    }
}

/// Adds to each `y[j]` the dot product of `x` and line `j`.
#[inline(never)]
pub(crate) fn add_dots<T: Real>(x: &[T], matrix: Matrix<'_>, y: &mut [T]) {
    let lines = Checked::new::<T>(matrix, y.len(), x.len());
    with_stored!(matrix.data.dtype, |simd, dtype| {
        let (gap, (whole, ones)) = (y.len() / LINES, lines.end::<_, T>(simd));
        let x = (&x[..whole], [Vector::read_first(simd, &x[whole..]), ones]);
        for line in 0..gap {
            dots::<_, T, LINES>((simd, dtype), x, lines, [line, gap], y);
        }
        for line in gap * LINES..y.len() {
            dots::<_, T, 1>((simd, dtype), x, lines, [line, gap], y);
        }
    })
}

/// [`add_dots`] for `N` lines that are `gap` apart, with `x` as its whole vectors and its end.
#[inline(always)]
fn dots<S: Isa, T: Real, const N: usize>(
    (simd, dtype): (S, DType),
    (x, [end, ones]): (&[T], [T::Vector<S>; 2]),
    lines: Checked<'_>,
    [first, gap]: [usize; 2],
    y: &mut [T],
) {
    let lanes = T::Vector::<S>::LANES;
    let mut sums = [[T::Vector::<S>::splat(simd, T::ZERO); 2]; N];
    let pairs = x.chunks_exact(2 * lanes);
    let odd = pairs.remainder();
    for (index, x) in pairs.enumerate() {
        for half in 0..2 {
            let (x, at) = (Vector::read(simd, x, half * lanes), (2 * index + half) * lanes);
            for (line, sums) in sums.iter_mut().enumerate() {
                // SAFETY: the lines were checked for every element of `x` and `y`.
                let values = unsafe { lines.load::<S, T>((simd, dtype), first + line * gap, at) };
                sums[half] = values.mul_add(x, sums[half]);
            }
        }
    }
    for (line, [even, others]) in sums.into_iter().enumerate() {
        let (line, mut sum) = (first + line * gap, even + others);
        // SAFETY: as above.
        unsafe {
            if !odd.is_empty() {
                let values = lines.load::<S, T>((simd, dtype), line, x.len() - lanes);
                sum = values.mul_add(Vector::read(simd, odd, 0), sum);
            }
            if x.len() < lines.len {
                sum = lines.load_end::<S, T>((simd, dtype), line, x.len(), ones).mul_add(end, sum);
            }
        }
        y[line] += sum.sum();
    }
}

/// Adds to `y` each line `i` times `x[i]`.
#[inline(never)]
pub(crate) fn add_lines<T: Real>(x: &[T], matrix: Matrix<'_>, y: &mut [T]) {
    let lines = Checked::new::<T>(matrix, x.len(), y.len());
    with_stored!(matrix.data.dtype, |simd, dtype| {
        let (gap, (whole, ones)) = (x.len() / LINES, lines.end::<_, T>(simd));
        let (y, rest) = y.split_at_mut(whole);
        let mut end = Vector::read_first(simd, rest);
        for line in 0..gap {
            end = scaled::<_, T, LINES>((simd, dtype), x, lines, [line, gap], (y, [end, ones]));
        }
        for line in gap * LINES..x.len() {
            end = scaled::<_, T, 1>((simd, dtype), x, lines, [line, gap], (y, [end, ones]));
        }
        end.write_first(rest);
    })
}

/// [`add_lines`] for `N` lines that are `gap` apart, with `y` as its whole vectors and its end,
/// which is returned.
#[inline(always)]
fn scaled<S: Isa, T: Real, const N: usize>(
    (simd, dtype): (S, DType),
    x: &[T],
    lines: Checked<'_>,
    [first, gap]: [usize; 2],
    (y, [mut end, ones]): (&mut [T], [T::Vector<S>; 2]),
) -> T::Vector<S> {
    let lanes = T::Vector::<S>::LANES;
    let x: [T; N] = std::array::from_fn(|line| x[first + line * gap]);
    for (index, y) in y.chunks_exact_mut(lanes).enumerate() {
        let mut sum = Vector::read(simd, y, 0);
        for (line, &x) in x.iter().enumerate() {
            // SAFETY: the lines were checked for every element of `x` and `y`.
            let values =
                unsafe { lines.load::<S, T>((simd, dtype), first + line * gap, index * lanes) };
            sum = values.mul_add(Vector::splat(simd, x), sum);
        }
        sum.write(y, 0);
    }
    if y.len() < lines.len {
        for (line, &x) in x.iter().enumerate() {
            // SAFETY: as above.
            let values =
                unsafe { lines.load_end::<S, T>((simd, dtype), first + line * gap, y.len(), ones) };
            end = values.mul_add(Vector::splat(simd, x), end);
        }
    }
    end
}
