//! Dense factorizations.
//!
//! They are not a library's, because those allocate as they go and round differently with another
//! number of threads. Here each states its scratch, and cuts its sums by shape alone. The matrices
//! of a batch go to different threads; a few large ones are each shared by all.

mod band;
mod divide;
mod lines;
mod matrix;
mod product;
mod reflectors;
mod secular;
mod spectral;
mod tiny;
mod triangular;

use std::ops::Range;

use ebbtide_core::DType;
use ebbtide_core::device::Operand;
use ebbtide_core::internal::{Named, Role};
use ebbtide_core::kernel::Linalg;

use self::matrix::{Matrix, Threads, line_room, take_lines};
use self::reflectors::{Apply, Qr, Reflectors};
use self::tiny::{Stack, TINY};
use self::triangular::{Lu, NARROW, Triangle, check_diagonal, cholesky};
use crate::number::{Real, with_real};
use crate::operands::Operands;
use crate::simd::lanes;
use crate::strided::span;
use crate::work::{Arena, Crew, Needs, Routine, dims, piece};

pub(crate) struct Factorization {
    what: Linalg,
    dtype: DType,
    batch: usize,
    /// The rows and columns of `a`, and the columns of `b`.
    shape: [usize; 3],
    /// The scratch for one matrix.
    room: usize,
    /// Whether the threads share each matrix.
    together: bool,
}

impl Factorization {
    pub(crate) fn new(what: Linalg, of: &Named<'_, Operand>, threads: usize) -> Option<Self> {
        let ([batch, m, n], dtype) = (dims(&of[Role::A]), of[Role::A].dtype);
        let shape = [m, n, of.get(Role::B).map_or(0, |b| b.layout.shape()[2])];
        let vectors = of.get(Role::Y1).map(|lines| lines.layout.shape()[1]);
        let room = with_real!(dtype, T => Self::room::<T>(what, shape, vectors))?;
        let room = usize::try_from(room).unwrap_or(usize::MAX);
        // Scratch for each thread is worth its size only if they all have work.
        let together = batch == 1 || (m.min(n) >= 128 && batch < 2 * threads) || room > 64 << 20;
        Some(Self { what, dtype, batch, shape, room, together })
    }

    fn room<T: Real>(what: Linalg, shape: [usize; 3], vectors: Option<usize>) -> Option<u64> {
        let (room, [m, n, _]) = (Matrix::<T>::room, shape);
        Some(match what {
            Linalg::Solve | Linalg::Inverse | Linalg::Pivots => {
                room(n, n) + room(n.min(NARROW), n) + line_room::<usize>(n)
            }
            Linalg::SolveTriangular { .. } | Linalg::Cholesky => 0,
            Linalg::Qr { .. } => {
                let lines = vectors.unwrap_or(0).max(n);
                room(n, m) + Qr::<T>::room(m, n) + Reflectors::<T>::room(m.min(n), m, lines)
            }
            Linalg::Eigh { vectors } => spectral::eigh_room::<T>(n, vectors),
            Linalg::Svd { .. } => spectral::svd_room::<T>(m, n, vectors),
            Linalg::LeastSquares { .. } => spectral::least_squares_room::<T>(shape),
            _ => return None,
        })
    }

    /// The columns of a [`Stack`], if the matrices are computed in one.
    fn tiny_width(&self) -> Option<usize> {
        let [_, n, k] = self.shape;
        let right = match self.what {
            Linalg::Solve | Linalg::Pivots | Linalg::Cholesky => k,
            Linalg::Inverse => n,
            _ => return None,
        };
        (n.max(right) <= TINY).then_some(n + right)
    }

    fn all_tiny<T: Real>(&self, operands: &Operands<'_>, width: usize, crew: &mut Crew<'_>) {
        let (lanes, steps) = (lanes::<T>(), 4 * self.shape[1] * width);
        crew.split(self.batch.div_ceil(lanes), lanes * steps, &|groups, mut arena| {
            for indices in groups.map(|group| piece(group, lanes, self.batch)) {
                // SAFETY: each group has its own matrices.
                unsafe { self.some_tiny::<T>((operands, indices), width, arena.lend()) };
            }
        });
    }

    /// Computes as many matrices as there are lanes, or fewer.
    ///
    /// # Safety
    /// Nothing else uses their outputs meanwhile.
    unsafe fn some_tiny<T: Real>(
        &self,
        (operands, indices): (&Operands<'_>, Range<usize>),
        width: usize,
        mut arena: Arena<'_>,
    ) {
        let (n, count) = (self.shape[1], indices.len());
        let [data] = arena.take([Stack::<T>::len(n, width)]);
        let mut stack = Stack::<T>::new(data, n, width);
        let inputs = [(Role::A, 0..n), (Role::B, n..width)];
        for (role, cols) in inputs.into_iter().take(if self.what == Linalg::Solve { 2 } else { 1 })
        {
            let [step, down, across] =
                [0, 1, 2].map(|axis| operands.layout(role).strides()[axis].unsigned_abs());
            let (all, shape) = (operands.input(role).elements::<T>(), [count, cols.len()]);
            for row in 0..n {
                let own = &all[indices.start * step + row * down..][..span(shape, [step, across])];
                // SAFETY: the elements are there, and inputs are only read.
                let rows =
                    unsafe { Matrix::from_raw(own.as_ptr().cast_mut(), shape, [step, across]) };
                stack.row(row).block(..count, cols.clone()).copy_from(rows);
            }
        }
        if self.what == Linalg::Inverse {
            (0..n)
                .for_each(|row| stack.row(row).t().row(n + row).iter().for_each(|x| x.set(T::ONE)));
        }
        let (is_cholesky, is_pivots) = (self.what == Linalg::Cholesky, self.what == Linalg::Pivots);
        if is_cholesky {
            stack.cholesky()
        } else {
            stack.solve()
        }

        let cols = if width == n { 0..n } else { n..width };
        let len = cols.len() * if is_pivots { 1 } else { n };
        let y = operands.output(Role::Y).elements::<T>().address(indices.start * len, count * len);
        let statuses = operands.output(Role::Status).elements::<i32>();
        // SAFETY: the caller's promise.
        let (y, statuses) = unsafe {
            (Matrix::from_raw(y, [count, len], [len, 1]), statuses.part(indices.start, count))
        };
        statuses.fill(0);
        if is_pivots {
            return y.copy_from(stack.diagonal().block(..count, ..));
        }
        for row in (0..n).rev() {
            let to = y.block(.., row * cols.len()..(row + 1) * cols.len());
            to.copy_from(stack.row(row).block(..count, cols.clone()));
            for (status, pivot) in statuses.iter_mut().zip(stack.diagonal().t().row(row)) {
                let is_good =
                    if is_cholesky { pivot.get() > T::ZERO } else { pivot.get() != T::ZERO };
                *status = if is_good { *status } else { -1 - row as i32 };
            }
        }
    }

    /// The simple steps of one matrix.
    fn steps(&self) -> usize {
        let [m, n, k] = self.shape;
        (m * n).saturating_mul(m.min(n) + k + 256) / 16
    }

    /// Computes one matrix of the batch, and gives its status.
    ///
    /// # Safety
    /// Nothing else uses its outputs meanwhile.
    unsafe fn one<T: Real>(
        &self,
        (operands, index): (&Operands<'_>, usize),
        mut arena: Arena<'_>,
        threads: &mut Threads<'_, '_>,
    ) -> Result<usize, usize> {
        let input = |role| {
            let (layout, all) = (operands.layout(role), operands.input(role).elements::<T>());
            let [step, strides @ ..] = [0, 1, 2].map(|axis| layout.strides()[axis].unsigned_abs());
            let shape = [layout.shape()[1], layout.shape()[2]];
            let own = &all[index * step..][..span(shape, strides)];
            // SAFETY: the elements are there, and inputs are only read.
            unsafe { Matrix::from_raw(own.as_ptr().cast_mut(), shape, strides) }
        };
        let output = |role| {
            let shape = operands.layout(role).shape();
            let [rows, cols] =
                [if shape.len() == 3 { shape[1] } else { 1 }, shape[shape.len() - 1]];
            let start =
                operands.output(role).elements::<T>().address(index * rows * cols, rows * cols);
            // SAFETY: the caller's promise.
            unsafe { Matrix::from_raw(start, [rows, cols], [cols, 1]) }
        };
        let (a, y, [m, n, _]) = (input(Role::A), output(Role::Y), self.shape);
        match self.what {
            Linalg::Solve | Linalg::Inverse | Linalg::Pivots => {
                let [copy, panel] =
                    [n, n.min(NARROW)].map(|rows| Matrix::take(&mut arena, rows, n));
                let lu = Lu { a: copy, swaps: take_lines::<_, 1>(&mut arena, n)[0], panel };
                copy.copy_from(a);
                lu.factor(0..n, threads);
                match self.what {
                    Linalg::Solve => y.copy_from(input(Role::B)),
                    Linalg::Inverse => y.set_identity(),
                    _ => {
                        lu.pivots(y.row(0));
                        return Ok(0);
                    }
                }
                lu.solve(y, threads)?;
            }
            Linalg::SolveTriangular { upper, unit } => {
                if !unit {
                    check_diagonal(a)?;
                }
                y.copy_from(input(Role::B));
                Triangle { upper, unit }.solve(a, y, threads);
            }
            Linalg::Cholesky => {
                y.copy_from(a);
                cholesky(y, threads)?;
                y.clear_lower();
            }
            Linalg::Qr { vectors } => {
                let columns = Matrix::take(&mut arena, n, m);
                columns.copy_from(a.t());
                let qr = Qr::new(columns, &mut arena, threads);
                qr.write_r(y);
                if vectors {
                    output(Role::Y1).set_identity();
                    qr.q().apply(Apply::QToIdentity, output(Role::Y1), arena, threads);
                }
            }
            Linalg::Eigh { vectors } => {
                spectral::eigh(a, y.row(0), vectors.then(|| output(Role::Y1)), arena, threads)?;
            }
            Linalg::Svd { vectors } => {
                let vectors = vectors.then(|| [Role::Y1, Role::Y2].map(output));
                spectral::svd(a, y.row(0), vectors, arena, threads)?;
            }
            Linalg::LeastSquares { rcond } => {
                return spectral::least_squares([a, input(Role::B), y], rcond, arena, threads);
            }
            _ => unreachable!("it was declined"),
        }
        Ok(0)
    }
}

impl Routine for Factorization {
    fn needs(&self) -> Needs {
        if let Some(width) = self.tiny_width() {
            let n = self.shape[1];
            let needs = Needs::for_steps(self.batch.saturating_mul(4 * n * width));
            return with_real!(self.dtype, T => needs.per_seat::<T>(&[Stack::<T>::len(n, width)]));
        }
        // Singular vectors have a column more than the matrix.
        let side = self.shape.into_iter().max().unwrap_or(0) + 1;
        let packing = with_real!(self.dtype, T => product::room::<T>(side)) as usize;
        let seats = Needs::for_steps(self.steps().saturating_mul(self.batch)).seats;
        match self.together {
            true => Needs { seats, per_seat: packing, shared: self.room },
            false => {
                Needs { seats: seats.min(self.batch), per_seat: packing + self.room, shared: 0 }
            }
        }
    }

    fn run(&self, operands: &Operands<'_>, mut shared: Arena<'_>, crew: &mut Crew<'_>) {
        if let Some(width) = self.tiny_width() {
            return with_real!(self.dtype, T => self.all_tiny::<T>(operands, width, crew));
        }
        let statuses = operands.output(Role::Status).elements::<i32>();
        // SAFETY: each matrix is computed once, and has its own outputs.
        let one = |index: usize, arena: Arena<'_>, threads: &mut Threads<'_, '_>| unsafe {
            let status =
                with_real!(self.dtype, T => self.one::<T>((operands, index), arena, threads));
            statuses.address(index, 1).write(status.map_or_else(|i| -1 - i as i32, |r| r as i32));
        };
        if self.together {
            let threads = &mut Threads::Many(crew);
            return (0..self.batch).for_each(|index| one(index, shared.lend(), threads));
        }
        crew.split(self.batch, self.steps(), &|indices, mut arena| {
            let mut own = arena.split_off(self.room);
            let threads = &mut Threads::One(arena);
            indices.for_each(|index| one(index, own.lend(), threads));
        });
    }
}
