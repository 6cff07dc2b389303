//! Convolution and its two gradients.
//!
//! | Method | Used for |
//! |---|---|
//! | [`winograd`] | 3x3 windows of stride 1, where there are enough channels and pixels to gain by it |
//! | [`planar`] | one channel in each group, over wide `f32` planes at a stride of 1 |
//! | [`depthwise`] | one channel in each of many groups otherwise, but for the weight's and strided gradients |
//! | [`direct`] | the rest, with each tap read in place from a shifted copy of a few rows |
//!
//! Each widens halves as it copies a task's share of them.

mod depthwise;
mod direct;
mod output;
mod pairing;
mod planar;
mod tile;
mod transpose;
mod winograd;

use ebbtide_core::DType;
use ebbtide_core::device::Operand;
use ebbtide_core::internal::Role;
use ebbtide_core::kernel::{Conv, Epilogue};

use crate::number::Real;
use crate::operands::{Operands, Source};
use crate::simd::{Isa, Pairs, Vector, vectorized};
use crate::sliding::{Planes, Sliding, whole};
use crate::work::{Arena, Crew, Needs, Routine, dims};

/// Which of a convolution's three tensors is the result.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Pass {
    Forward(Epilogue),
    InputGrad,
    WeightGrad,
}

#[derive(Clone, Copy)]
struct Geometry {
    dtype: DType,
    sliding: Sliding,
    images: usize,
    groups: usize,
    /// Input channels in a group.
    inputs: usize,
    /// Output channels in a group.
    outputs: usize,
}

impl Geometry {
    fn weights(&self) -> usize {
        self.groups * self.outputs * self.inputs * self.sliding.taps()
    }

    fn needs(&self) -> Needs {
        let loads = self.images * self.groups * self.sliding.output_len();
        let loads = loads.saturating_mul(self.inputs * self.sliding.taps());
        Needs::for_steps(loads.saturating_mul(self.outputs + 8) / 32)
    }

    /// The threads that the work is enough for.
    fn busy(&self, threads: usize) -> usize {
        self.needs().at_most(threads).seats
    }

    /// The instructions for `bf16`, if each copied value is multiplied often enough to pay for them.
    fn pairs(&self, uses: usize) -> Option<Pairs> {
        Pairs::get().filter(|_| self.dtype == DType::BF16 && uses >= 16)
    }

    /// The length of a buffer that only halves pass through.
    fn if_half(&self, len: usize) -> usize {
        if self.dtype.compute() == self.dtype { 0 } else { len }
    }

    /// The shapes of the input and the output.
    fn planes(&self) -> [Planes; 2] {
        let Self { sliding, groups, inputs, outputs, .. } = *self;
        [(inputs, sliding.input), (outputs, sliding.output)]
            .map(|(channels, size)| Planes { channels: groups * channels, size })
    }

    /// The operand that the window slides over, and the shape of the result.
    fn source<'a>(&self, pass: Pass, operands: &Operands<'a>) -> ((Source<'a>, Planes), Planes) {
        let [x, y] = self.planes();
        match pass {
            Pass::Forward(_) | Pass::WeightGrad => ((whole(operands, Role::X), x), y),
            Pass::InputGrad => ((whole(operands, Role::Dy), y), x),
        }
    }
}

/// One way to compute a pass.
trait Method: Send + Sync {
    fn needs(&self) -> Needs;

    /// Whether it can make NaN of an infinity that plain sums would keep, or would not meet.
    fn is_for_finite_values(&self) -> bool;

    /// Returns whether the result counts, which for such a method needs all of it to be finite.
    fn run(&self, operands: &Operands<'_>, shared: Arena<'_>, crew: &mut Crew<'_>) -> bool;
}

pub(crate) struct Convolution {
    /// Each runs if the result of the one before does not count. The last one's always does.
    methods: Vec<Box<dyn Method>>,
}

impl Convolution {
    pub(crate) fn new(conv: Conv, pass: Pass, [x, y]: [&Operand; 2], threads: usize) -> Self {
        let ([images, inputs, height, width], [_, outputs, rows, cols]) = (dims(x), dims(y));
        let mut sliding = Sliding::new(conv.window, [height, width], [rows, cols]);
        if sliding.is_identity() {
            sliding = Sliding::identity([1, height * width]);
        }
        let (dtype, groups) = (x.dtype, conv.groups);
        let (inputs, outputs) = (inputs / groups, outputs / groups);
        let geometry = Geometry { dtype, sliding, images, groups, inputs, outputs };
        let threads = geometry.busy(threads);
        let mut methods = winograd::methods(geometry, pass, threads);
        if methods.is_empty() {
            let plain = || direct::new(geometry, pass, threads, true);
            methods.push(depthwise::new(geometry, pass).unwrap_or_else(plain));
        }
        if methods[0].is_for_finite_values() {
            methods.push(direct::new(geometry, pass, threads, false));
        }
        Self { methods }
    }
}

impl Routine for Convolution {
    fn needs(&self) -> Needs {
        self.methods.iter().fold(Needs::default(), |needs, method| needs.or(method.needs()))
    }

    fn run(&self, operands: &Operands<'_>, mut shared: Arena<'_>, crew: &mut Crew<'_>) {
        for method in &self.methods {
            if method.run(operands, shared.lend(), crew) {
                break;
            }
        }
    }
}

/// A block of a matrix in its compute type, with the stride of its rows: in place, or else widened
/// into `buffer` with rows `pitch` apart.
#[inline]
fn view<'a, T: Real>(
    (source, stride): (Source<'a>, usize),
    shape: [usize; 2],
    (buffer, pitch): (&'a mut [T], usize),
) -> (&'a [T], usize) {
    if let Some(elements) = source.native() {
        return (elements, stride);
    }
    let to = &mut *buffer;
    vectorized!(|simd| widen(simd, (source, stride), shape, (to, pitch)));
    (buffer, pitch)
}

#[inline(always)]
fn widen<S: Isa, T: Real>(
    simd: S,
    (source, stride): (Source<'_>, usize),
    [rows, cols]: [usize; 2],
    (to, pitch): (&mut [T], usize),
) {
    let (lanes, size) = (T::Vector::<S>::LANES, source.dtype.size());
    for row in 0..rows {
        let to = &mut to[row * pitch..][..cols];
        if cols < lanes {
            source.read(row * stride, to);
            continue;
        }
        let from = &source.bytes[row * stride * size..][..cols * size];
        for at in (0..cols).step_by(lanes).map(|at| at.min(cols - lanes)) {
            // SAFETY: `from` has `cols` elements, and the vector ends by then.
            unsafe { T::Vector::<S>::load_as(simd, source.dtype, from.as_ptr().add(at * size)) }
                .write(to, at);
        }
    }
}
