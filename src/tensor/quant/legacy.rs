//! The types with 32 values to a block: Q4_0, Q4_1, Q5_0, Q5_1 and Q8_0.

use half::f16;

use super::fitted::Fitted;
use super::schemes::pack_small;
use super::{decode, scale};
use crate::tensor::math::ROUNDER;
use crate::tensor::simd::vectorized;

/// Decodes 32 four-bit codes, each with a fifth bit from `high`.
#[inline(always)]
pub(super) fn unpack(low: &[u8], high: u32, values: &mut [f32; 32], value: impl Fn(u32) -> f32) {
    let low = &low[..16];
    for i in 0..16 {
        values[i] = value(u32::from(low[i] & 15) | (high >> i & 1) << 4);
    }
    for i in 0..16 {
        values[i + 16] = value(u32::from(low[i] >> 4) | (high >> (i + 16) & 1) << 4);
    }
}

#[inline(always)]
fn high_bits(bytes: &[u8]) -> u32 {
    u32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]])
}

pub fn decode_q4_0(bytes: &[u8], values: &mut [f32]) {
    vectorized!(decode::<18, 32>(
        bytes,
        values,
        #[inline(always)]
        |block, values| {
            let d = scale(block);
            unpack(&block[2..], 0, values, |code| d * (code as i32 - 8) as f32);
        }
    ));
}

pub fn decode_q4_1(bytes: &[u8], values: &mut [f32]) {
    vectorized!(decode::<20, 32>(
        bytes,
        values,
        #[inline(always)]
        |block, values| {
            let (d, m) = (scale(block), scale(&block[2..]));
            unpack(&block[4..], 0, values, |code| d * code as f32 + m);
        }
    ));
}

pub fn decode_q5_0(bytes: &[u8], values: &mut [f32]) {
    vectorized!(decode::<22, 32>(
        bytes,
        values,
        #[inline(always)]
        |block, values| {
            let d = scale(block);
            unpack(&block[6..], high_bits(&block[2..]), values, |code| d * (code as i32 - 16) as f32);
        }
    ));
}

pub fn decode_q5_1(bytes: &[u8], values: &mut [f32]) {
    vectorized!(decode::<24, 32>(
        bytes,
        values,
        #[inline(always)]
        |block, values| {
            let (d, m) = (scale(block), scale(&block[2..]));
            unpack(&block[8..], high_bits(&block[4..]), values, |code| d * code as f32 + m);
        }
    ));
}

pub fn decode_q8_0(bytes: &[u8], values: &mut [f32]) {
    vectorized!(decode::<34, 32>(
        bytes,
        values,
        #[inline(always)]
        |block, values| {
            let d = scale(block);
            for i in 0..32 {
                values[i] = d * f32::from(block[2 + i] as i8);
            }
        }
    ));
}

/// The largest magnitude. A NaN wins, so that it reaches the scale and verification sees it.
#[inline(always)]
fn peak(values: &[f32; 32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |top, value| top.max(value.abs().to_bits())))
}

/// Writes the block's scale and returns its inverse. Codes come from the unrounded scale.
#[inline(always)]
fn put_scale(block: &mut [u8], d: f32) -> f32 {
    block[..2].copy_from_slice(&f16::from_f32_const(d).to_le_bytes());
    if d == 0.0 { 0.0 } else { 1.0 / d }
}

/// The low byte of a small whole number. Unlike a saturating cast, this vectorizes.
#[inline(always)]
fn low_byte(whole: f32) -> u8 {
    (whole + ROUNDER).to_bits() as u8
}

pub fn encode_q8_0(values: &[f32], bytes: &mut [u8]) {
    vectorized! {
        for (values, block) in values.as_chunks::<32>().0.iter().zip(bytes.as_chunks_mut::<34>().0) {
            let inverse = put_scale(block, peak(values) / 127.0);
            for i in 0..32 {
                block[2 + i] = low_byte((values[i] * inverse).round());
            }
        }
    }
}

/// The first value of the largest magnitude.
#[inline(always)]
fn signed_peak(values: &[f32; 32]) -> f32 {
    let (peak, mut at_peak) = (peak(values).to_bits(), 0_u32);
    for (i, value) in values.iter().enumerate() {
        at_peak |= u32::from(value.abs().to_bits() == peak) << i;
    }
    if peak == 0 { 0.0 } else { values[at_peak.trailing_zeros() as usize % 32] }
}

/// The least and the greatest, compared as integers so that it vectorizes. A NaN is one of them.
#[inline(always)]
fn extremes(values: &[f32; 32]) -> [f32; 2] {
    let flip = |bits: i32| bits ^ (bits >> 31 & i32::MAX);
    let (mut least, mut most) = (i32::MAX, i32::MIN);
    for value in values {
        let key = flip(value.to_bits().cast_signed());
        (least, most) = (least.min(key), most.max(key));
    }
    [f32::from_bits(flip(least).cast_unsigned()), f32::from_bits(flip(most).cast_unsigned())]
}

/// Q4_0, Q4_1, Q5_0 and Q5_1 without a search.
pub fn encode_rounded<const HAS_OFFSET: bool, const HAS_FIFTH: bool>(values: &[f32], bytes: &mut [u8]) {
    let top: u8 = if HAS_FIFTH { 31 } else { 15 };
    let size = 18 + 2 * usize::from(HAS_OFFSET) + 4 * usize::from(HAS_FIFTH);
    vectorized! {
        for (values, block) in values.as_chunks::<32>().0.iter().zip(bytes.chunks_exact_mut(size)) {
            let (d, least, bias) = if HAS_OFFSET {
                let [least, most] = extremes(values);
                ((most - least) / f32::from(top), least, 0.5)
            } else {
                // The peak maps to the negative end, which has the extra code.
                let half = f32::from(top / 2 + 1);
                (signed_peak(values) / -half, 0.0, half + 0.5)
            };
            let (inverse, mut codes) = (if d == 0.0 { 0.0 } else { 1.0 / d }, [0; 32]);
            for (code, value) in codes.iter_mut().zip(values) {
                *code = low_byte(((value - least) * inverse + bias).trunc()).min(top);
            }
            let (scale, minimum) = (f16::from_f32_const(d), -f16::from_f32_const(least));
            block.fill(0);
            pack_small::<HAS_OFFSET, HAS_FIFTH>(&Fitted { scale, minimum, scales: &[], minimums: &[], codes: &codes }, block);
        }
    }
}
