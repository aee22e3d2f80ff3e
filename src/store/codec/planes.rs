//! Splits little-endian numbers into byte planes, lowest first.
//!
//! Each number is first rotated left by one bit. That moves the sign down to the random end and
//! puts a bf16 or f32 exponent alone in the top plane.

use std::borrow::Cow;

use crate::tensor::simd::vectorized;

macro_rules! planes_of {
    ($split:ident, $join:ident, $number:ty, $width:literal) => {
        fn $split(block: &[u8], planes: &mut [u8]) {
            let numbers = block.as_chunks::<$width>().0;
            for (plane, bytes) in planes.chunks_mut(numbers.len()).enumerate() {
                vectorized! {
                    for (byte, number) in bytes.iter_mut().zip(numbers) {
                        *byte = (<$number>::from_le_bytes(*number).rotate_left(1) >> (8 * plane)) as u8;
                    }
                }
            }
        }

        fn $join(planes: &[Cow<[u8]>], block: &mut [u8]) {
            vectorized! {
                let numbers = block.as_chunks_mut::<$width>().0;
                let len = numbers.len();
                let planes: [&[u8]; $width] = std::array::from_fn(|plane| &planes[plane][..len]);
                for i in 0..len {
                    let mut rotated: $number = 0;
                    for (plane, bytes) in planes.iter().enumerate() {
                        rotated |= <$number>::from(bytes[i]) << (8 * plane);
                    }
                    numbers[i] = rotated.rotate_right(1).to_le_bytes();
                }
            }
        }
    };
}

planes_of!(split_2, join_2, u16, 2);
planes_of!(split_4, join_4, u32, 4);
planes_of!(split_8, join_8, u64, 8);

/// The planes, one after another. `width` is 2, 4 or 8.
pub fn split(block: &[u8], width: usize) -> Vec<u8> {
    let mut planes = vec![0; block.len()];
    match width {
        2 => split_2(block, &mut planes),
        4 => split_4(block, &mut planes),
        _ => split_8(block, &mut planes),
    }
    planes
}

pub fn join(planes: &[Cow<[u8]>], block: &mut [u8]) {
    match planes.len() {
        2 => join_2(planes, block),
        4 => join_4(planes, block),
        _ => join_8(planes, block),
    }
}
