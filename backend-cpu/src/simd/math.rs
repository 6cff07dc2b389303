//! `f32` functions with no branches and no tables, so that loops over them vectorise.
//!
//! Each is within a few units in the last place. The polynomials are minimax fits or Taylor series.

pub(crate) mod double;

use std::f32::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

use super::{F32s, Isa, Vector};

/// Adding this to a small float rounds it to an integer, which lands in the low bits.
const ROUNDER: f32 = 12_582_912.0;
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
fn horner<S: Isa, const N: usize>(simd: S, x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[0];
    for &coefficient in &coefficients[1..] {
        sum = fma(simd, sum, x, coefficient);
    }
    sum
}

/// `n` and `q` with `exp(x) = 2^n (1 + q)`.
#[inline(always)]
fn split_exp<S: Isa>(simd: S, x: f32) -> (i32, f32) {
    let rounded = fma(simd, x, LOG2_E, ROUNDER);
    let n = rounded - ROUNDER;
    let r = fma(simd, n, -LN_2_PARTS[1], fma(simd, n, -LN_2_PARTS[0], x));
    // In two halves, since the length of the chain of operations sets the speed.
    let [high @ .., a, b] = EXP_SERIES;
    let series = fma(simd, r * r, horner(simd, r, high), fma(simd, r, a, b));
    (rounded.to_bits().wrapping_sub(ROUNDER.to_bits()).cast_signed(), fma(simd, r * r, series, r))
}

/// For `n` in `-126..=127`.
#[inline(always)]
fn power_of_two(n: i32) -> f32 {
    f32::from_bits(n.wrapping_add(127).cast_unsigned() << 23)
}

#[inline(always)]
pub(crate) fn exp<S: Isa>(simd: S, x: f32) -> f32 {
    let (n, q) = split_exp(simd, x.clamp(-104.0, 89.0));
    // Two factors reach both the subnormals and infinity.
    (1.0 + q) * power_of_two(n >> 1) * power_of_two(n.wrapping_sub(n >> 1))
}

/// A quicker [`exp`] for `x <= 88`, which gives 0 instead of a subnormal.
#[inline(always)]
pub(crate) fn exp_normal<S: Isa>(simd: S, x: f32) -> f32 {
    let (n, q) = split_exp(simd, x);
    let scale = power_of_two(n);
    if x < LEAST_NORMAL { 0.0 } else { fma(simd, q, scale, scale) }
}

/// [`exp_normal`] of several vectors, which take each step together. A processor looks too few
/// instructions ahead to overlap whole chains of steps, and the compiler would keep those apart.
#[inline(always)]
pub(crate) fn exps_normal<S: Isa, const N: usize>(simd: S, x: [F32s<S>; N]) -> [F32s<S>; N] {
    macro_rules! each {
        ($i:ident => $value:expr) => {{
            let mut all = x;
            for $i in 0..N {
                all[$i] = $value;
            }
            all
        }};
    }
    macro_rules! all {
        ($value:expr) => {
            F32s::splat(simd, $value)
        };
    }
    // With the exponent's bias, so that a shift makes the power of two.
    let (rounder, least) = (all!(ROUNDER + 127.0), all!(LEAST_NORMAL));
    // The power of two for -88 has no bit set.
    let x = each!(i => x[i].if_less(least, all!(-88.0), x[i]));
    let rounded = each!(i => x[i].mul_add(all!(LOG2_E), rounder));
    let n = each!(i => rounded[i] - rounder);
    let r = each!(i => n[i].mul_add(all!(-LN_2_PARTS[0]), x[i]));
    let r = each!(i => n[i].mul_add(all!(-LN_2_PARTS[1]), r[i]));
    let scale = each!(i => {
        let bits = simd.wrapping_dyn_shl_u32s(bytemuck::cast(rounded[i].1), simd.splat_u32s(23));
        F32s(simd, bytemuck::cast(bits))
    });
    let [a, b, c, d, e] = EXP_SERIES;
    let mut sum = [all!(a); N];
    for coefficient in [b, c, d, e, 1.0, 1.0] {
        sum = each!(i => sum[i].mul_add(r[i], all!(coefficient)));
    }
    each!(i => sum[i] * scale[i])
}

#[inline(always)]
pub(crate) fn expm1<S: Isa>(simd: S, x: f32) -> f32 {
    let (n, q) = split_exp(simd, x.clamp(-20.0, 89.0));
    let half_scale = power_of_two(n.wrapping_sub(1));
    let value = 2.0 * fma(simd, q, half_scale, half_scale - 0.5);
    if x.abs() < 1e-8 { x } else { value }
}

#[inline(always)]
pub(crate) fn tanh<S: Isa>(simd: S, x: f32) -> f32 {
    let doubled = 2.0 * x.abs();
    let (n, q) = split_exp(simd, if doubled > 20.0 { 20.0 } else { doubled });
    let scale = power_of_two(n);
    let expm1 = fma(simd, q, scale, scale - 1.0);
    (expm1 / (expm1 + 2.0)).copysign(x)
}

#[inline(always)]
pub(crate) fn log<S: Isa>(simd: S, x: f32) -> f32 {
    let (normal, shift) = if x < f32::MIN_POSITIVE { (x * 8_388_608.0, 23.0) } else { (x, 0.0) };
    // `normal` is `2^exponent (1 + f)`, with `1 + f` within a factor of `sqrt 2` of 1.
    let exponent = normal.to_bits().wrapping_sub(FRAC_1_SQRT_2.to_bits()).cast_signed() >> 23;
    let f = f32::from_bits(normal.to_bits().wrapping_sub(exponent.cast_unsigned() << 23)) - 1.0;
    // `ln(1 + f) = 2 atanh(s)`, and `2 s = f - s f`.
    let s = f / (2.0 + f);
    let tail = s * s * horner(simd, s * s, [2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0]);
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
pub(crate) fn erf<S: Isa>(simd: S, x: f32) -> f32 {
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
    let size = if x.abs() > 4.0 { 4.0 } else { x.abs() };
    let small = fma(simd, size, horner(simd, size * size, ODD_PART), size);
    let root = horner(simd, size - 1.0, ROOT);
    let half = (root * root) * (root * root);
    let large = fma(simd, -half, half, 1.0);
    (if size < 1.0 { small } else { large }).copysign(x)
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
    let value = r * fma(simd, r * r, horner(simd, r * r, SERIES), 1.0);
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
    let finite = (f32::from_bits(size) * power_of_two(112)).to_bits();
    let size = if bits & 0x7c00 == 0x7c00 { size | 0x7f80_0000 } else { finite };
    f32::from_bits(size | (u32::from(bits & 0x8000) << 16))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::vectorized;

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
        check("exp", |x| exp(simd, x), f64::exp, f32::INFINITY);
        check("expm1", |x| expm1(simd, x), f64::exp_m1, f32::INFINITY);
        check("tanh", |x| tanh(simd, x), f64::tanh, f32::INFINITY);
        check("log", |x| log(simd, x), f64::ln, f32::INFINITY);
        check("log1p", |x| log1p(simd, x), f64::ln_1p, f32::INFINITY);
        check("erf", |x| erf(simd, x), libm::erf, f32::INFINITY);
        check("sin", |x| sin_near(simd, x, 0.0), f64::sin, NEAR);
        check("cos", |x| sin_near(simd, x, 0.5), f64::cos, NEAR);
    }

    #[test]
    fn functions_are_within_three_units_in_the_last_place() {
        check_all(pulp::Scalar::new());
        vectorized!(|simd| check_all(simd));
    }

    #[test]
    fn exp_of_vectors_is_as_close_and_gives_no_subnormal() {
        fn check_vectors<S: Isa>(simd: S) {
            let ours = |x: f32| {
                let mut lane = [0.0];
                // It is only for what does not overflow.
                let x = F32s::splat(simd, if x > 88.0 { 88.0 } else { x });
                exps_normal(simd, [x; 2])[1].write_first(&mut lane);
                lane[0]
            };
            let exact = |x: f64| if x < -87.0 { 0.0 } else { x.clamp(-87.0, 88.0).exp() };
            check("exps", ours, exact, f32::INFINITY);
        }
        check_vectors(pulp::Scalar::new());
        vectorized!(|simd| check_vectors(simd));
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
