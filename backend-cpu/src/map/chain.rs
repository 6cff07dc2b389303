//! A chain of float nodes, each of which only the next one uses, computed a few vectors at a time.
//!
//! The running values stay in registers. Operands are read where they lie, so a broadcast or a half
//! needs no copy, and memory is read and written in one loop, which keeps it busiest. Each link rounds
//! as its node alone would.

mod single;

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use ebbtide_core::DType;
use ebbtide_core::kernel::{Binary, Node};

use super::ops::{Function, Run};
use super::part::Part;
use crate::number::Real;
use crate::simd::{Isa, Upcoming, Vector, prefetch_bytes, vectorized};

/// The most links, with the one that starts the chain.
pub(super) const LINKS: usize = 12;
/// The most elements that go through the links together.
pub(super) const TOGETHER: usize = 128;

/// Bytes of the compute type that cover the latency of memory.
const AHEAD: usize = 2048;

/// What a link does to the running values.
#[derive(Clone, Copy)]
pub(super) enum Op {
    /// Combines them with the link's operand, which comes first if the flag is set.
    With(Binary, bool),
    Call(Function),
    /// Sets them to the operand.
    Start,
}

/// Whether a float node can be a link.
pub(super) fn can_link(node: Node, with_calls: bool) -> bool {
    use Binary::{Add, Div, Max, Min, Mul, Sub};
    match node {
        Node::Binary(op, ..) => matches!(op, Add | Sub | Mul | Div | Min | Max),
        Node::Unary(..) => with_calls,
        _ => false,
    }
}

/// A link in one tile.
pub(super) struct Link {
    pub(super) op: Op,
    /// Along a row it has a step of 0 or 1, or if it is of the compute type, 2.
    pub(super) operand: Part,
    /// Whether that comes from memory and not from a cache. The processor then foresees too little.
    pub(super) is_far: bool,
}

/// A link at one row.
#[derive(Clone, Copy)]
struct Placed<T> {
    op: Op,
    start: *const u8,
    /// The bytes to the next row.
    down: isize,
    dtype: DType,
    /// The elements to the next column.
    step: u8,
    is_far: bool,
    compute: PhantomData<T>,
}

/// Computes a chain into `to`, whose rows have no gaps.
///
/// # Safety
/// The operands are readable, and `to` is apart from them and this thread's to write. If it is
/// `streamed`, its rows are whole cache lines and a fence will follow.
#[inline(never)]
pub(super) unsafe fn compute<T: Real>(
    links: &[Link],
    (to, streamed): (&Part, bool),
    upcoming: &mut [Upcoming],
) {
    let parts = || links.iter().map(|link| &link.operand).chain([to]);
    let [mut layers, mut rows, mut cols] = to.shape;
    if parts().all(|part| part.runs_on(1)) {
        (rows, cols) = (1, rows * cols);
        if parts().all(|part| part.runs_on(0)) {
            (layers, cols) = (1, layers * cols);
        }
    }
    // That loop does not stop to ask for what is upcoming.
    let may_be_single = !streamed && (upcoming.is_empty() || layers * rows == 1);
    // SAFETY: the caller's promise.
    if may_be_single && unsafe { single::compute::<T>(links, to, [layers, rows, cols]) }.is_some() {
        return;
    }
    let mut placed = [const { MaybeUninit::<Placed<T>>::uninit() }; LINKS];
    let placed = &mut placed[..links.len()];
    vectorized!(|simd| for layer in 0..layers {
        for (placed, &Link { op, operand: ref part, is_far }) in placed.iter_mut().zip(links) {
            let (start, dtype) = (part.row([layer, 0]).cast_const(), part.dtype);
            let (down, step) = (part.steps[1] * dtype.size() as isize, part.steps[2] as u8);
            placed.write(Placed { op, start, down, dtype, step, is_far, compute: PhantomData });
        }
        // SAFETY: the caller's promise, and each link was just placed.
        unsafe {
            let links = placed.assume_init_mut();
            for row in 0..rows {
                let start = to.row([layer, row]);
                Row { links, start, dtype: to.dtype, streamed }.run(simd, cols, upcoming);
                links
                    .iter_mut()
                    .for_each(|link| link.start = link.start.wrapping_offset(link.down));
            }
        }
    })
}

/// # Safety
/// `from` holds an element of `dtype`.
#[inline(always)]
unsafe fn one<T: Real>(dtype: DType, from: *const u8) -> T {
    // SAFETY: the caller's promise, and this vector has one lane.
    unsafe { T::Vector::load_as(pulp::Scalar::new(), dtype, from) }.sum()
}

/// One row of a chain. Its methods need the promise of [`compute`], and columns inside the row.
struct Row<'a, T> {
    links: &'a [Placed<T>],
    start: *mut u8,
    dtype: DType,
    streamed: bool,
}

impl<T: Real> Row<'_, T> {
    #[inline(always)]
    unsafe fn run<S: Isa>(&self, simd: S, cols: usize, upcoming: &mut [Upcoming]) {
        let lanes = T::Vector::<S>::LANES;
        // In a long row it pays to go on from where no store crosses a cache line.
        let ahead = self.start.addr().wrapping_neg() / size_of::<T>() % lanes;
        let mut at = if cols >= 32 * lanes && self.dtype == T::DTYPE { ahead } else { 0 };
        // SAFETY: the caller's promise, and each vector ends by `cols`.
        unsafe {
            if cols < lanes {
                return self.run_short(cols);
            }
            if at > 0 {
                self.store(self.values::<S, 1>(simd, 0), 0);
            }
            // The last vectors overlap those before them rather than being short.
            while at + 6 * lanes < cols && 8 * lanes <= cols {
                at = at.min(cols - 8 * lanes);
                upcoming.iter_mut().for_each(Upcoming::step);
                self.store(self.values::<S, 8>(simd, at), at);
                at += 8 * lanes;
            }
            while at + lanes < cols && 3 * lanes <= cols {
                at = at.min(cols - 3 * lanes);
                self.store(self.values::<S, 3>(simd, at), at);
                at += 3 * lanes;
            }
            while at < cols {
                at = at.min(cols - lanes);
                self.store(self.values::<S, 1>(simd, at), at);
                at += lanes;
            }
        }
    }

    #[inline(never)]
    unsafe fn run_short(&self, cols: usize) {
        for at in 0..cols {
            // SAFETY: the caller's promise.
            unsafe { self.store(self.values::<_, 1>(pulp::Scalar::new(), at), at) };
        }
    }

    /// The results in `N` vectors from a column on.
    #[inline(always)]
    unsafe fn values<S: Isa, const N: usize>(&self, simd: S, at: usize) -> [T::Vector<S>; N] {
        // SAFETY: the caller's promise.
        let mut values = unsafe { self.links[0].read::<S, N>(simd, at) };
        for link in &self.links[1..] {
            let (op, reversed) = match link.op {
                Op::With(op, reversed) => (op, reversed),
                Op::Call(function) => {
                    values = call::<S, T, N>(simd, function, values);
                    continue;
                }
                Op::Start => continue,
            };
            // SAFETY: the caller's promise.
            let others = unsafe { link.read::<S, N>(simd, at) };
            macro_rules! each {
                (|$own:ident, $other:ident| $body:expr) => {
                    for index in 0..N {
                        let ($own, $other) = (values[index], others[index]);
                        values[index] = $body;
                    }
                };
            }
            match (op, reversed) {
                (Binary::Add, _) => each!(|a, b| a + b),
                (Binary::Mul, _) => each!(|a, b| a * b),
                (Binary::Sub, false) => each!(|a, b| a - b),
                (Binary::Sub, true) => each!(|b, a| a - b),
                (Binary::Div, false) => each!(|a, b| a / b),
                (Binary::Div, true) => each!(|b, a| a / b),
                (Binary::Min, false) => each!(|a, b| a.smaller(b)),
                (Binary::Min, true) => each!(|b, a| a.smaller(b)),
                (_, false) => each!(|a, b| a.larger(b)),
                (_, true) => each!(|b, a| a.larger(b)),
            }
        }
        values
    }

    #[inline(always)]
    unsafe fn store<S: Isa, const N: usize>(&self, values: [T::Vector<S>; N], at: usize) {
        macro_rules! store {
            ($dtype:expr, $streamed:expr) => {
                for index in 0..N {
                    let at = (at + index * T::Vector::<S>::LANES) * $dtype.size();
                    // SAFETY: the caller's promise.
                    unsafe { values[index].store_as($dtype, self.start.add(at), $streamed) };
                }
            };
        }
        match (self.dtype, self.streamed) {
            (DType::BF16, streamed) if size_of::<T>() == 4 => store!(DType::BF16, streamed),
            (DType::F16, streamed) if size_of::<T>() == 4 => store!(DType::F16, streamed),
            (_, true) => store!(T::DTYPE, true),
            (_, false) => store!(T::DTYPE, false),
        }
    }
}

impl<T: Real> Placed<T> {
    /// # Safety
    /// The operand's row has `N` vectors from that column on.
    #[inline(always)]
    unsafe fn read<S: Isa, const N: usize>(&self, simd: S, at: usize) -> [T::Vector<S>; N] {
        if self.step == 0 {
            // SAFETY: the caller's promise.
            return [Vector::splat(simd, unsafe { one(self.dtype, self.start) }); N];
        }
        let mut values = [Vector::splat(simd, T::ZERO); N];
        let fetch = |size: usize| {
            if self.is_far {
                let next = self.start.wrapping_add((at + AHEAD / size_of::<T>()) * size);
                prefetch_bytes(next, N * T::Vector::<S>::LANES * size);
            }
        };
        macro_rules! load {
            ($dtype:expr) => {{
                fetch($dtype.size());
                for index in 0..N {
                    let at = (at + index * T::Vector::<S>::LANES) * $dtype.size();
                    // SAFETY: the caller's promise.
                    values[index] = unsafe { Vector::load_as(simd, $dtype, self.start.add(at)) };
                }
            }};
        }
        match self.dtype {
            _ if self.step == 2 => {
                fetch(2 * size_of::<T>());
                for (index, values) in values.iter_mut().enumerate() {
                    let at = 2 * (at + index * T::Vector::<S>::LANES);
                    // SAFETY: the caller's promise.
                    *values = unsafe { Vector::load_evens(simd, self.start.cast::<T>().add(at)) };
                }
            }
            DType::BF16 if size_of::<T>() == 4 => load!(DType::BF16),
            DType::F16 if size_of::<T>() == 4 => load!(DType::F16),
            _ => load!(T::DTYPE),
        }
        values
    }
}

/// A function of one float, by way of the stack.
#[inline(always)]
fn call<S: Isa, T: Real, const N: usize>(
    simd: S,
    function: Function,
    mut values: [T::Vector<S>; N],
) -> [T::Vector<S>; N] {
    let (lanes, mut room) = (T::Vector::<S>::LANES, super::Storage::<{ 8 * TOGETHER }>::new());
    assert!(N * lanes * size_of::<T>() <= 4 * TOGETHER);
    let [from, to] = [0, 4 * TOGETHER].map(|at| room.start().wrapping_add(at).cast::<T>());
    // SAFETY: each half of the room holds the vectors, and is written before it is read.
    unsafe {
        for (index, value) in values.iter().enumerate() {
            value.store(from.add(index * lanes));
        }
        function.apply(&Run { to: to.cast(), from: [from.cast_const().cast(); 4], len: N * lanes });
        for (index, value) in values.iter_mut().enumerate() {
            *value = Vector::load(simd, to.add(index * lanes));
        }
    }
    values
}
