//! Elementwise arithmetic on `f32` slices. The merge methods and [`super::ops`] are built on these.

use super::simd::vectorized;

/// Sets each value to `change(value, other)`. A closure that borrows a number is not vectorized.
#[inline(always)]
pub fn update(values: &mut [f32], others: &[f32], change: impl Fn(f32, f32) -> f32) {
    vectorized! {
        for (value, &other) in values.iter_mut().zip(others) {
            *value = change(*value, other);
        }
    }
}

/// Adds `others`. Where a value is zero the result is its counterpart, down to the sign of a zero.
pub fn add(values: &mut [f32], others: &[f32]) {
    update(values, others, |value, other| if value == 0.0 { other } else { value + other });
}

pub fn subtract(values: &mut [f32], others: &[f32]) {
    update(values, others, |value, other| value - other);
}

pub fn scale(values: &mut [f32], factor: f32) {
    vectorized!(values.iter_mut().for_each(|value| *value *= factor));
}

pub fn add_scaled(values: &mut [f32], factor: f32, others: &[f32]) {
    update(values, others, move |value, other| value + factor * other);
}

/// `Σ weights[i] * inputs[i]`, summed in order. When the weights sum to one, a position where all
/// inputs agree keeps that value exactly.
pub fn weighted_sum(output: &mut [f32], weights: &[f64], inputs: &[impl AsRef<[f32]>]) {
    let Some((first, rest)) = inputs.split_first() else { return output.fill(0.0) };
    let (first, weight) = (first.as_ref(), weights[0] as f32);
    update(output, first, move |_, value| weight * value);
    for (&weight, input) in weights[1..].iter().zip(rest) {
        add_scaled(output, weight as f32, input.as_ref());
    }
    if (weights.iter().sum::<f64>() - 1.0).abs() > 1e-6 {
        return;
    }
    const RUN: usize = 256;
    for (index, output) in output.chunks_mut(RUN).enumerate() {
        let first = &first[index * RUN..];
        let mut differs = [0.0; RUN];
        for input in rest {
            vectorized! {
                for ((differs, a), b) in differs.iter_mut().zip(first).zip(&input.as_ref()[index * RUN..]) {
                    *differs = if a == b { *differs } else { 1.0 };
                }
            }
        }
        vectorized! {
            for ((value, &agreed), differs) in output.iter_mut().zip(first).zip(differs) {
                *value = if differs == 0.0 { agreed } else { *value };
            }
        }
    }
}

/// The weights of `a` and `b` at `t` along the arc between them (Shoemake, 1985). Where the
/// cosine's magnitude is above `straight_above`, the arc is taken to be a line.
pub fn slerp_weights(cosine: f64, t: f64, straight_above: f64) -> [f64; 2] {
    let cosine = cosine.clamp(-1.0, 1.0);
    if cosine.abs() > straight_above {
        return [1.0 - t, t];
    }
    // `libm` gives the same bits everywhere; the system's library does not.
    let angle = libm::acos(cosine);
    [1.0 - t, t].map(|share| libm::sin(share * angle) / libm::sin(angle))
}

/// Zeroes each value whose draw, uniform in `[0, 1)`, is not below `chance`.
pub fn keep_by_chance(values: &mut [f32], draws: &[f32], chance: f32) {
    update(values, draws, move |value, draw| if draw < chance { value } else { 0.0 });
}

/// Zeroes each value whose sign is not that of its counterpart in `signs`, where zero counts as
/// positive.
pub fn keep_sign(values: &mut [f32], signs: &[f32]) {
    // Written so that a NaN on either side survives, for validation to find.
    update(
        values,
        signs,
        |value, sign| if (value > 0.0 && sign < 0.0) | (value < 0.0 && sign >= 0.0) { 0.0 } else { value },
    );
}
