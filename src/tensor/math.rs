//! Exponentials and logarithms from plain arithmetic, so that loops over them vectorize and give
//! the same bits everywhere.

/// Adding this to a small number leaves the nearest whole one in the lowest bits, and subtracting it again gives that.
pub(super) const ROUNDER: f32 = 12_582_912.0;

/// Evaluates a polynomial whose highest coefficient comes first.
macro_rules! horner {
    ($x:expr; $first:expr $(, $rest:expr)*) => {{
        let sum = $first;
        $(let sum = sum * $x + $rest;)*
        sum
    }};
}

/// `e^x` to about one part in 10^7. It is flat beyond ±87, and NaN stays NaN.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    let x = x.clamp(-87.0, 87.0);
    let shifted = x * std::f32::consts::LOG2_E + ROUNDER;
    let whole = shifted - ROUNDER;
    // ln 2 in two parts, the first with few enough bits to multiply exactly.
    let rest = x - whole * 0.693_359_4 + whole * 2.121_944_4e-4;
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    power * horner!(rest; 1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0)
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    let square = x * x;
    // Near zero the closed form would lose its digits to cancellation.
    let series = x * horner!(square; -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0);
    if square < 0.04 { series } else { 1.0 - 2.0 * sigmoid(-2.0 * x) }
}

/// `e^x` to about one part in 10^13, for `x` within ±700.
#[inline(always)]
pub fn exp_f64(x: f64) -> f64 {
    const ROUND: f64 = 6_755_399_441_055_744.0;
    let x = x.clamp(-700.0, 700.0);
    let shifted = x * std::f64::consts::LOG2_E + ROUND;
    let rest = x - (shifted - ROUND) * std::f64::consts::LN_2;
    let power = f64::from_bits(shifted.to_bits().wrapping_add(1023) << 52);
    power
        * horner!(rest; 1.0 / 39_916_800.0, 1.0 / 3_628_800.0, 1.0 / 362_880.0, 1.0 / 40_320.0, 1.0 / 5040.0,
            1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0)
}

/// `ln x` to about one part in 10^12, for positive normal `x`.
#[inline(always)]
pub fn ln_f64(x: f64) -> f64 {
    let exponent = x.to_bits().wrapping_sub(std::f64::consts::FRAC_1_SQRT_2.to_bits()).cast_signed() >> 52;
    let near_one = f64::from_bits(x.to_bits().wrapping_sub((exponent << 52).cast_unsigned()));
    let s = (near_one - 1.0) / (near_one + 1.0);
    let atanh = s * horner!(s * s; 1.0 / 15.0, 1.0 / 13.0, 1.0 / 11.0, 1.0 / 9.0, 1.0 / 7.0, 0.2, 1.0 / 3.0, 1.0);
    f64::from(exponent as i32) * std::f64::consts::LN_2 + 2.0 * atanh
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn approximations_track_the_standard_library() {
        let close = |found: f64, expected: f64, tolerance: f64| (found - expected).abs() <= tolerance * expected.abs();
        for step in -8000..8000 {
            let x = step as f32 / 100.0 + 0.003;
            let wide = f64::from(x);
            assert!(close(exp(x).into(), wide.exp(), 3e-7), "exp {x}");
            assert!(close(tanh(x).into(), wide.tanh(), 2e-6), "tanh {x}");
            assert!(close(exp_f64(wide), wide.exp(), 1e-13), "exp_f64 {x}");
            assert!(close(ln_f64(wide.exp()), wide, 1e-12), "ln_f64 {x}");
        }
        assert!(exp(f32::NAN).is_nan());
    }
}
