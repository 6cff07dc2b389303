//! `f32` functions with no branches and no tables, so that loops over them vectorise.
//!
//! Each is within a few units in the last place. The polynomials are minimax fits or Taylor series.

pub(crate) mod double;
mod floats;

use std::f32::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

pub(crate) use self::floats::{Floats, One, Several};
use super::Isa;

/// Adding this to a small float rounds it to an integer, which lands in the low bits.
const ROUNDER: f32 = 12_582_912.0;
/// Of an exponent.
const BIAS: f32 = 127.0;
/// `ln 2` in two parts, the first short enough that its multiples are exact.
const LN_2_PARTS: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
/// Of `(exp(r) - 1 - r) / r^2`.
const EXP_SERIES: [f32; 5] = [0.001_394_647_9, 0.008_366_602, 0.041_666_28, 0.166_665_43, 0.5];
/// Below this, `exp` is near the subnormals.
const LEAST_NORMAL: f32 = -87.0;
/// Beyond this, [`sin_near`] loses accuracy.
pub(crate) const NEAR: f32 = 1e5;

#[inline(always)]
fn fma<S: Isa>(_: S, a: f32, b: f32, c: f32) -> f32 {
    if S::IS_SCALAR { a * b + c } else { a.mul_add(b, c) }
}

/// The polynomial with these coefficients, highest power first.
#[inline(always)]
fn horner<F: Floats, const N: usize>(x: F, coefficients: [f32; N]) -> F {
    let mut sum = x.all(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, x.all(coefficient));
    }
    sum
}

/// NaN stays NaN.
#[inline(always)]
fn at_most<F: Floats>(x: F, most: f32) -> F {
    x.all(most).if_less(x, x.all(most), x)
}

#[inline(always)]
fn clamp<F: Floats>(x: F, [least, most]: [f32; 2]) -> F {
    at_most(x.if_less(x.all(least), x.all(least), x), most)
}

/// A float with `n + bias` in its low bits, and `r`, where `exp(x) = 2^n exp(r)`.
#[inline(always)]
fn reduce<F: Floats>(x: F, bias: f32) -> [F; 2] {
    let rounded = x.mul_add(x.all(LOG2_E), x.all(ROUNDER + bias));
    let n = rounded - x.all(ROUNDER + bias);
    [rounded, n.mul_add(x.all(-LN_2_PARTS[1]), n.mul_add(x.all(-LN_2_PARTS[0]), x))]
}

/// As [`reduce`], with `exp(r) - 1` in place of `r`.
#[inline(always)]
fn split_exp<F: Floats>(x: F, bias: f32) -> [F; 2] {
    let [rounded, r] = reduce(x, bias);
    [rounded, (r * r).mul_add(horner(r, EXP_SERIES), r)]
}

#[inline(always)]
pub(crate) fn exp<F: Floats>(x: F) -> F {
    let [rounded, q] = split_exp(clamp(x, [-104.0, 89.0]), 2.0 * BIAS);
    // Two factors reach both the subnormals and infinity.
    let [first, second] = rounded.halves();
    (x.all(1.0) + q) * first.power_of_two() * second.power_of_two()
}

/// A quicker [`exp`] for `x <= 88`, which gives 0 instead of a subnormal.
#[inline(always)]
pub(crate) fn exp_normal<F: Floats>(x: F) -> F {
    // The power of two for -88 has no bit set.
    let [rounded, r] = reduce(x.if_less(x.all(LEAST_NORMAL), x.all(-88.0), x), BIAS);
    let (scale, [a, b, c, d, e]) = (rounded.power_of_two(), EXP_SERIES);
    horner(r, [a, b, c, d, e, 1.0, 1.0]) * scale
}

#[inline(always)]
pub(crate) fn expm1<F: Floats>(x: F) -> F {
    let [rounded, q] = split_exp(clamp(x, [-20.0, 89.0]), BIAS - 1.0);
    let half_scale = rounded.power_of_two();
    let value = x.all(2.0) * q.mul_add(half_scale, half_scale - x.all(0.5));
    x.abs().if_less(x.all(1e-8), x, value)
}

#[inline(always)]
pub(crate) fn tanh<F: Floats>(x: F) -> F {
    let [rounded, q] = split_exp(at_most(x.abs() + x.abs(), 20.0), BIAS);
    let scale = rounded.power_of_two();
    let expm1 = q.mul_add(scale, scale - x.all(1.0));
    (expm1 / (expm1 + x.all(2.0))).copysign(x)
}

#[inline(always)]
pub(crate) fn log<S: Isa>(simd: S, x: f32) -> f32 {
    let (normal, shift) = if x < f32::MIN_POSITIVE { (x * 8_388_608.0, 23.0) } else { (x, 0.0) };
    // `normal` is `2^exponent (1 + f)`, with `1 + f` within a factor of `sqrt 2` of 1.
    let exponent = normal.to_bits().wrapping_sub(FRAC_1_SQRT_2.to_bits()).cast_signed() >> 23;
    let f = f32::from_bits(normal.to_bits().wrapping_sub(exponent.cast_unsigned() << 23)) - 1.0;
    // `ln(1 + f) = 2 atanh(s)`, and `2 s = f - s f`.
    let s = f / (2.0 + f);
    let tail = s * s * horner(One(simd, s * s), [2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0]).1;
    let value = fma(simd, exponent as f32 - shift, LN_2, fma(simd, s, tail - f, f));
    let value = if x < f32::INFINITY { value } else { x };
    let value = if x == 0.0 { f32::NEG_INFINITY } else { value };
    if x < 0.0 { f32::NAN } else { value }
}

#[inline(always)]
pub(crate) fn log1p<S: Isa>(simd: S, x: f32) -> f32 {
    let sum = 1.0 + x;
    // The quotient undoes the rounding of the sum.
    let value = log(simd, sum) * (x / (sum - 1.0));
    if sum == 1.0 || x == f32::INFINITY { x } else { value }
}

#[inline(always)]
pub(crate) fn erf<F: Floats>(x: F) -> F {
    const ODD_PART: [f32; 7] = [
        7.889_119e-5,
        -8.020_841e-4,
        0.005_189_535,
        -0.026_854_444,
        0.112_836,
        -0.376_126_26,
        0.128_379_17,
    ];
    // The eighth root of `1 - erf` is nearly a polynomial, which saves an `exp`.
    const ROOT: [f32; 8] = [
        1.569_346_6e-5,
        6.939_697e-5,
        -0.001_416_808_2,
        0.002_687_132_5,
        0.018_689_122,
        -0.040_452_853,
        -0.261_779_3,
        0.793_580_2,
    ];
    let (size, one) = (at_most(x.abs(), 4.0), x.all(1.0));
    let root = horner(size - one, ROOT);
    let half = (root * root) * (root * root);
    let large = (x.all(0.0) - half).mul_add(half, one);
    let small = size.mul_add(horner(size * size, ODD_PART), size);
    size.if_less(one, small, large).copysign(x)
}

/// `sin(x + turn * pi)` for `|x| <= NEAR`, with `turn` 0 or a half.
#[inline(always)]
pub(crate) fn sin_near<S: Isa>(simd: S, x: f32, turn: f64) -> f32 {
    use std::f64::consts::{FRAC_1_PI, PI};
    const WIDE_ROUNDER: f64 = 6_755_399_441_055_744.0;
    const PI_HIGH: f64 = PI as f32 as f64;
    const PI_LOW: f64 = -8.742_278_000_372_485e-8;
    const SERIES: [f32; 6] = [
        1.0 / 6_227_020_800.0,
        -1.0 / 39_916_800.0,
        1.0 / 362_880.0,
        -1.0 / 5040.0,
        1.0 / 120.0,
        -1.0 / 6.0,
    ];
    let rounded = f64::from(x) * FRAC_1_PI + turn + WIDE_ROUNDER;
    let turns = rounded - WIDE_ROUNDER - turn;
    let r = (f64::from(x) - turns * PI_HIGH - turns * PI_LOW) as f32;
    let value = r * fma(simd, r * r, horner(One(simd, r * r), SERIES).1, 1.0);
    let value = if turn == 0.0 && x == 0.0 { x } else { value };
    f32::from_bits(value.to_bits() ^ ((rounded.to_bits() as u32) << 31))
}

#[inline(always)]
pub(crate) fn bf16_to_f32(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

#[inline(always)]
pub(crate) fn f32_to_bf16(x: f32) -> u16 {
    let bits = x.to_bits();
    let rounded = bits.wrapping_add(0x7fff + ((bits >> 16) & 1));
    ((if x.is_nan() { bits | 0x0040_0000 } else { rounded }) >> 16) as u16
}

#[inline(always)]
pub(crate) fn f16_to_f32(bits: u16) -> f32 {
    let size = u32::from(bits & 0x7fff) << 13;
    let finite = (f32::from_bits(size) * f32::from_bits((127 + 112) << 23)).to_bits();
    let size = if bits & 0x7c00 == 0x7c00 { size | 0x7f80_0000 } else { finite };
    f32::from_bits(size | (u32::from(bits & 0x8000) << 16))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::{F32s, Vector, vectorized};

    /// Compares with the `f64` function on a million floats of every size, and on the special ones.
    fn check(name: &str, ours: impl Fn(f32) -> f32, exact: fn(f64) -> f64, limit: f32) {
        let special = [0.0, -0.0, 1.0, -1.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
        let spread = (0..=u32::MAX).step_by(4093).map(f32::from_bits);
        for x in spread.chain(special).filter(|x| x.is_nan() || x.abs() <= limit) {
            let (got, want) = (ours(x), exact(x.into()) as f32);
            let close = got.to_bits().abs_diff(want.to_bits()) <= 3;
            assert!(
                close || got.is_nan() && want.is_nan(),
                "{name}({x:e}) = {got:e}, not {want:e}"
            );
        }
    }

    fn check_all(simd: impl Isa) {
        check("exp", |x| exp(One(simd, x)).1, f64::exp, f32::INFINITY);
        check("expm1", |x| expm1(One(simd, x)).1, f64::exp_m1, f32::INFINITY);
        check("tanh", |x| tanh(One(simd, x)).1, f64::tanh, f32::INFINITY);
        check("log", |x| log(simd, x), f64::ln, f32::INFINITY);
        check("log1p", |x| log1p(simd, x), f64::ln_1p, f32::INFINITY);
        check("erf", |x| erf(One(simd, x)).1, libm::erf, f32::INFINITY);
        check("sin", |x| sin_near(simd, x, 0.0), f64::sin, NEAR);
        check("cos", |x| sin_near(simd, x, 0.5), f64::cos, NEAR);
    }

    #[test]
    fn functions_are_within_three_units_in_the_last_place() {
        check_all(pulp::Scalar::new());
        vectorized!(|simd| check_all(simd));
    }

    #[test]
    fn the_quick_exp_is_as_close_and_gives_no_subnormal() {
        fn check_with(simd: impl Isa) {
            // It is only for what does not overflow.
            let ours = |x: f32| exp_normal(at_most(One(simd, x), 88.0)).1;
            let exact = |x: f64| if x < -87.0 { 0.0 } else { x.clamp(-87.0, 88.0).exp() };
            check("exp_normal", ours, exact, f32::INFINITY);
        }
        check_with(pulp::Scalar::new());
        vectorized!(|simd| check_with(simd));
    }

    #[test]
    fn vectors_give_the_bits_of_single_floats() {
        fn check_with<S: Isa>(simd: S) {
            let special = [0.0, -0.0, f32::INFINITY, f32::NEG_INFINITY];
            for x in (0..=u32::MAX).step_by(65_521).map(f32::from_bits).chain(special) {
                macro_rules! compare {
                    ($($function:ident)*) => {$(
                        let (mut got, want) = ([0.0], $function(One(simd, x)).1);
                        $function(Several([F32s::splat(simd, x); 2])).0[1].write_first(&mut got);
                        let same = got[0].to_bits() == want.to_bits();
                        assert!(same || got[0].is_nan() && want.is_nan(), "{x:e}: {got:?}, not {want}");
                    )*};
                }
                compare!(exp exp_normal expm1 tanh erf);
            }
        }
        check_with(pulp::Scalar::new());
        vectorized!(|simd| check_with(simd));
    }

    #[test]
    fn every_half_converts_exactly() {
        for bits in 0..=u16::MAX {
            let (got, want) = (f16_to_f32(bits), half::f16::from_bits(bits).to_f32());
            assert!(got.to_bits() == want.to_bits() || got.is_nan() && want.is_nan());
            for low in [0, 0x7fff, 0x8000, 0x8001] {
                let x = f32::from_bits(u32::from(bits) << 16 | low);
                assert_eq!(f32_to_bf16(x), half::bf16::from_f32(x).to_bits());
            }
        }
    }
}
