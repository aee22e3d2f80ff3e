//! Conversions between `f32` and the plain element types. Bytes need no alignment.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::simd::vectorized;

#[inline(always)]
fn decode<const N: usize>(bytes: &[u8], values: &mut [f32], one: impl Fn([u8; N]) -> f32) {
    for (value, element) in values.iter_mut().zip(bytes.as_chunks().0) {
        *value = one(*element);
    }
}

#[inline(always)]
fn encode<const N: usize>(values: &[f32], bytes: &mut [u8], one: impl Fn(f32) -> [u8; N]) {
    for (element, value) in bytes.as_chunks_mut().0.iter_mut().zip(values) {
        *element = one(*value);
    }
}

macro_rules! casts {
    ($($name:ident: $type:ty),*) => {$(
        #[allow(clippy::unnecessary_cast)]
        pub fn $name(bytes: &[u8], values: &mut [f32]) {
            decode(bytes, values, |element| <$type>::from_le_bytes(element) as f32);
        }
    )*};
}

casts!(decode_f64: f64, decode_f32: f32, decode_u8: u8, decode_u16: u16, decode_u32: u32, decode_u64: u64);
casts!(decode_i8: i8, decode_i16: i16, decode_i32: i32, decode_i64: i64);

pub fn encode_f64(values: &[f32], bytes: &mut [u8]) {
    encode(values, bytes, |value| f64::from(value).to_le_bytes());
}

pub fn encode_f32(values: &[f32], bytes: &mut [u8]) {
    encode(values, bytes, f32::to_le_bytes);
}

pub fn decode_bf16(bytes: &[u8], values: &mut [f32]) {
    vectorized!(decode(bytes, values, |element| f32::from_bits(u32::from(u16::from_le_bytes(element)) << 16)));
}

/// Rounds to nearest, ties to even. A NaN stays a NaN.
pub fn encode_bf16(values: &[f32], bytes: &mut [u8]) {
    vectorized!(encode(values, bytes, |value| {
        let bits = value.to_bits();
        let rounded = if value.is_nan() { bits | 0x40_0000 } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) };
        ((rounded >> 16) as u16).to_le_bytes()
    }));
}

/// `half` converts aligned slices in hardware, so bytes pass through a buffer of this size.
const STAGE: usize = 512;

pub fn decode_f16(bytes: &[u8], values: &mut [f32]) {
    let mut stage = [f16::ZERO; STAGE];
    for (bytes, values) in bytes.chunks(2 * STAGE).zip(values.chunks_mut(STAGE)) {
        let stage = &mut stage[..values.len()];
        for (half, element) in stage.iter_mut().zip(bytes.as_chunks().0) {
            *half = f16::from_le_bytes(*element);
        }
        stage.convert_to_f32_slice(values);
    }
}

pub fn encode_f16(values: &[f32], bytes: &mut [u8]) {
    let mut stage = [f16::ZERO; STAGE];
    for (bytes, values) in bytes.chunks_mut(2 * STAGE).zip(values.chunks(STAGE)) {
        let stage = &mut stage[..values.len()];
        stage.convert_from_f32_slice(values);
        for (element, half) in bytes.as_chunks_mut().0.iter_mut().zip(stage) {
            *element = half.to_le_bytes();
        }
    }
}

fn power_of_two(exponent: i32) -> f32 {
    f64::from_bits(((1023 + exponent) as u64) << 52) as f32
}

/// A finite 8-bit float with `mantissa_bits` and an exponent `bias`.
fn minifloat(byte: u8, mantissa_bits: u8, bias: i32) -> f32 {
    let exponent = i32::from((byte & 0x7f) >> mantissa_bits);
    let implicit = if exponent == 0 { 0 } else { 1 << mantissa_bits };
    let significand = f32::from(implicit | byte & ((1 << mantissa_bits) - 1));
    let magnitude = significand * power_of_two(exponent.max(1) - bias - i32::from(mantissa_bits));
    if byte & 0x80 == 0 { magnitude } else { -magnitude }
}

pub fn decode_e4m3(bytes: &[u8], values: &mut [f32]) {
    decode(bytes, values, |[byte]| if byte & 0x7f == 0x7f { f32::NAN } else { minifloat(byte, 3, 7) });
}

pub fn decode_e5m2(bytes: &[u8], values: &mut [f32]) {
    decode(bytes, values, |[byte]| f16::from_le_bytes([0, byte]).to_f32());
}

pub fn decode_e4m3_fnuz(bytes: &[u8], values: &mut [f32]) {
    decode(bytes, values, |[byte]| if byte == 0x80 { f32::NAN } else { minifloat(byte, 3, 8) });
}

pub fn decode_e5m2_fnuz(bytes: &[u8], values: &mut [f32]) {
    decode(bytes, values, |[byte]| if byte == 0x80 { f32::NAN } else { minifloat(byte, 2, 16) });
}

pub fn decode_e8m0(bytes: &[u8], values: &mut [f32]) {
    decode(bytes, values, |[byte]| if byte == 0xff { f32::NAN } else { power_of_two(i32::from(byte) - 127) });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Stream;

    #[test]
    fn bf16_rounds_as_the_half_crate_does() {
        let stream = Stream::new(1, "bf16");
        let ties = (0..=u16::MAX).map(|high| u32::from(high) << 16 | 0x8000);
        let values: Vec<f32> = (0..100_000).map(|i| stream.at(i) as u32).chain(ties).map(f32::from_bits).collect();
        let mut bytes = vec![0; 2 * values.len()];
        encode_bf16(&values, &mut bytes);
        let expected: Vec<u8> = values.iter().flat_map(|&value| half::bf16::from_f32(value).to_le_bytes()).collect();
        assert!(bytes == expected);
    }

    #[test]
    fn eight_bit_floats_have_their_published_limits() {
        let limits = |decode: fn(&[u8], &mut [f32]), largest: u8| {
            let mut values = [0.0; 3];
            decode(&[1, largest, largest | 0x80], &mut values);
            values
        };
        assert_eq!(limits(decode_e4m3, 0x7e), [1.0 / 512.0, 448.0, -448.0]);
        assert_eq!(limits(decode_e5m2, 0x7b), [1.0 / 65536.0, 57344.0, -57344.0]);
        assert_eq!(limits(decode_e4m3_fnuz, 0x7f), [1.0 / 1024.0, 240.0, -240.0]);
        assert_eq!(limits(decode_e5m2_fnuz, 0x7f), [1.0 / 131_072.0, 57344.0, -57344.0]);
    }
}
