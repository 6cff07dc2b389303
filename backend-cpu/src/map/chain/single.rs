//! A chain of one operation. Walking its links would take more instructions than the work does, so it
//! has a loop of its own.

use ebbtide_core::kernel::Binary;

use super::{Link, Op};
use crate::map::ops::Run;
use crate::map::part::Part;
use crate::number::Real;
use crate::simd::{Isa, Vector, lanes, opaque, vectorized};

/// Vectors in a pass of the loop.
const WAYS: usize = 4;

/// Computes such a chain, whose parts are taken as `shape`. `None` if it does not suit.
///
/// # Safety
/// As for [`super::compute`], and all the parts have that shape once their axes are merged.
#[inline(always)]
pub(super) unsafe fn compute<T: Real>(links: &[Link], to: &Part, shape: [usize; 3]) -> Option<()> {
    let [a, b] = links else { return None };
    let ([a, other], op) = ([&a.operand, &b.operand], b.op);
    let suits = |part: &Part| part.dtype == T::DTYPE && part.steps[2] < 2;
    match op {
        Op::Call(function) if a.is_plain() && to.is_plain() => {
            let run = Run { to: to.start, from: [a.start.cast_const(); 4], len: to.len() };
            // SAFETY: the caller's promise.
            unsafe { function.apply(&run) };
        }
        Op::With(op, reversed)
            if [a, other, to].into_iter().all(suits) && shape[2] >= lanes::<T>() =>
        {
            let parts = if reversed { [other, a, to] } else { [a, other, to] };
            // SAFETY: the caller's promise.
            vectorized!(|simd| unsafe {
                match op {
                    Binary::Add => rows::<_, T>(
                        simd,
                        parts,
                        shape,
                        #[inline(always)]
                        |a, b| a + b,
                    ),
                    Binary::Sub => rows::<_, T>(
                        simd,
                        parts,
                        shape,
                        #[inline(always)]
                        |a, b| a - b,
                    ),
                    Binary::Mul => rows::<_, T>(
                        simd,
                        parts,
                        shape,
                        #[inline(always)]
                        |a, b| a * b,
                    ),
                    Binary::Div => rows::<_, T>(
                        simd,
                        parts,
                        shape,
                        #[inline(always)]
                        |a, b| a / b,
                    ),
                    Binary::Min => rows::<_, T>(
                        simd,
                        parts,
                        shape,
                        #[inline(always)]
                        |a, b| a.smaller(b),
                    ),
                    _ => rows::<_, T>(
                        simd,
                        parts,
                        shape,
                        #[inline(always)]
                        |a, b| a.larger(b),
                    ),
                }
            });
        }
        _ => return None,
    }
    Some(())
}

/// Sets the last part to `function` of the others.
///
/// # Safety
/// As for [`compute`]. The parts are of type `T`, with steps of 0 or 1 and rows of a vector at least.
#[inline(always)]
unsafe fn rows<S: Isa, T: Real>(
    simd: S,
    parts: [&Part; 3],
    [layers, rows, cols]: [usize; 3],
    function: impl Fn(T::Vector<S>, T::Vector<S>) -> T::Vector<S>,
) {
    let lanes = T::Vector::<S>::LANES;
    let [a_step, b_step, _] = parts.map(|part| part.steps[2].cast_unsigned());
    let downs = parts.map(|part| part.steps[1]);
    // An operand that is one value along the row is read from copies of that.
    let mut copies = [[T::Vector::<S>::splat(simd, T::ZERO); WAYS]; 2];
    for layer in 0..layers {
        let mut starts = parts.map(|part| part.row([layer, 0]).cast::<T>());
        for _ in 0..rows {
            // SAFETY: the caller's promise, and each vector ends by `cols` or lies in the copies.
            unsafe {
                let [mut a, mut b, to] = starts;
                let [a_copies, b_copies] = &mut copies;
                for (from, step, copies) in [(&mut a, a_step, a_copies), (&mut b, b_step, b_copies)]
                {
                    if step == 0 {
                        *copies = [Vector::splat(simd, **from); WAYS];
                        *from = copies.as_mut_ptr().cast();
                    }
                }
                macro_rules! vector {
                    ($a:expr, $b:expr, $to:expr) => {
                        function(Vector::load(simd, $a), Vector::load(simd, $b)).store($to)
                    };
                }
                // It goes on from where no store crosses a cache line, and the last vector overlaps.
                let mut at = to.addr().wrapping_neg() / size_of::<T>() % lanes;
                if at > 0 {
                    vector!(a, b, to);
                }
                let (mut left, mut right) = (a.add(at * a_step), b.add(at * b_step));
                while at + WAYS * lanes <= cols {
                    for way in 0..WAYS {
                        vector!(
                            left.add(way * lanes),
                            right.add(way * lanes),
                            to.add(at + way * lanes)
                        );
                    }
                    left = left.add(WAYS * lanes * a_step);
                    right = right.add(WAYS * lanes * b_step);
                    at = opaque(at + WAYS * lanes);
                }
                while at < cols {
                    at = at.min(cols - lanes);
                    vector!(a.add(at * a_step), b.add(at * b_step), to.add(at));
                    at += lanes;
                }
            }
            for (start, down) in starts.iter_mut().zip(downs) {
                *start = start.wrapping_offset(down);
            }
        }
    }
}
