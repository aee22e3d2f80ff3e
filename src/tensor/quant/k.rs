//! The K types: 256 values to a block, in runs that have quantized scales of their own.

use super::{decode, nibble, runs, scale};
use crate::tensor::simd::vectorized;

/// The bytes that hold the 16 codes from `start`, at `BITS` each, and the shift that finds them.
/// Every `width` bytes carry `8 / BITS` runs of `width` codes.
#[inline(always)]
fn codes<const BITS: usize>(bytes: &[u8], start: usize, width: usize) -> [u8; 16] {
    let layers = 8 / BITS;
    let bytes = &bytes[width * (start / (layers * width)) + start % width..][..16];
    let shift = BITS * (start / width % layers);
    std::array::from_fn(|i| bytes[i] >> shift & ((1 << BITS) - 1))
}

/// The six-bit scale and minimum of run `j` in Q4_K and Q5_K.
#[inline(always)]
fn scale_and_minimum(packed: &[u8], j: usize) -> (f32, f32) {
    let (scale, minimum) = if j < 4 {
        (packed[j] & 63, packed[j + 4] & 63)
    } else {
        (packed[j + 4] & 15 | packed[j - 4] >> 6 << 4, packed[j + 4] >> 4 | packed[j] >> 6 << 4)
    };
    (scale.into(), minimum.into())
}

pub fn decode_q2_k(bytes: &[u8], values: &mut [f32]) {
    vectorized!(decode::<84, 256>(
        bytes,
        values,
        #[inline(always)]
        |block, values| {
            let (d, dmin) = (scale(&block[80..]), scale(&block[82..]));
            runs(
                values,
                #[inline(always)]
                |start, values| {
                    let packed = block[start / 16];
                    let (step, offset) = (d * f32::from(packed & 15), dmin * f32::from(packed >> 4));
                    *values = codes::<2>(&block[16..], start, 32).map(|code| step * f32::from(code) - offset);
                },
            );
        }
    ));
}

pub fn decode_q3_k(bytes: &[u8], values: &mut [f32]) {
    vectorized!(decode::<110, 256>(
        bytes,
        values,
        #[inline(always)]
        |block, values| {
            let (packed, d) = (&block[96..108], scale(&block[108..]));
            runs::<16>(
                values,
                #[inline(always)]
                |start, values| {
                    let j = start / 16;
                    let six_bits = nibble(packed, j, 8) | (packed[8 + j % 4] >> (2 * (j / 4)) & 3) << 4;
                    let step = d * (f32::from(six_bits) - 32.0);
                    let (low, high) = (codes::<2>(&block[32..], start, 32), codes::<1>(block, start, 32));
                    *values = std::array::from_fn(|i| step * (f32::from(low[i] | high[i] << 2) - 4.0));
                },
            );
        }
    ));
}

pub fn decode_q4_k(bytes: &[u8], values: &mut [f32]) {
    vectorized!(decode::<144, 256>(
        bytes,
        values,
        #[inline(always)]
        |block, values| {
            let (d, dmin) = (scale(block), scale(&block[2..]));
            runs(
                values,
                #[inline(always)]
                |start, values| {
                    let (step, minimum) = scale_and_minimum(&block[4..], start / 32);
                    *values =
                        codes::<4>(&block[16..], start, 32).map(|code| d * step * f32::from(code) - dmin * minimum);
                },
            );
        }
    ));
}

pub fn decode_q5_k(bytes: &[u8], values: &mut [f32]) {
    vectorized!(decode::<176, 256>(
        bytes,
        values,
        #[inline(always)]
        |block, values| {
            let (d, dmin) = (scale(block), scale(&block[2..]));
            runs::<16>(
                values,
                #[inline(always)]
                |start, values| {
                    let (step, minimum) = scale_and_minimum(&block[4..], start / 32);
                    let (low, high) = (codes::<4>(&block[48..], start, 32), codes::<1>(&block[16..], start, 32));
                    *values = std::array::from_fn(|i| d * step * f32::from(low[i] | high[i] << 4) - dmin * minimum);
                },
            );
        }
    ));
}

pub fn decode_q6_k(bytes: &[u8], values: &mut [f32]) {
    vectorized!(decode::<210, 256>(
        bytes,
        values,
        #[inline(always)]
        |block, values| {
            let d = scale(&block[208..]);
            runs::<16>(
                values,
                #[inline(always)]
                |start, values| {
                    let step = d * f32::from(block[192 + start / 16] as i8);
                    let (low, high) = (codes::<4>(block, start, 64), codes::<2>(&block[128..], start, 32));
                    *values = std::array::from_fn(|i| step * (f32::from(low[i] | high[i] << 4) - 32.0));
                },
            );
        }
    ));
}
