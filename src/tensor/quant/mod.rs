//! ggml's block types. Decoders give the same bits as ggml's.

mod fitted;
pub mod iq4;
pub mod k;
pub mod legacy;
pub mod rounding;
mod schemes;
mod search;

use half::f16;

use super::Dtype;

/// Runs `block` on each stored block and the values that it holds.
#[inline(always)]
fn decode<const BYTES: usize, const VALUES: usize>(
    bytes: &[u8],
    values: &mut [f32],
    block: impl Fn(&[u8; BYTES], &mut [f32; VALUES]),
) {
    for (bytes, values) in bytes.as_chunks().0.iter().zip(values.as_chunks_mut().0) {
        block(bytes, values);
    }
}

/// The f16 at the start of `bytes`. The portable conversion inlines; the hardware one would not.
#[inline(always)]
fn scale(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f32_const()
}

/// Code `i` of a packing where each run of `width` bytes holds `width` low halves, then `width` high.
#[inline(always)]
fn nibble(bytes: &[u8], i: usize, width: usize) -> u8 {
    bytes[width * (i / (2 * width)) + i % width] >> (4 * (i / width % 2)) & 15
}

/// Fills `values` in runs of `N` that share a scale. `run` gets the index of a run's first value.
#[inline(always)]
fn runs<const N: usize>(values: &mut [f32], run: impl Fn(usize, &mut [f32; N])) {
    for (index, values) in values.as_chunks_mut().0.iter_mut().enumerate() {
        run(index * N, values);
    }
}

/// A block's codes always stand for finite numbers, so only its scales need a look.
pub fn finite_test(dtype: Dtype) -> Option<fn(&[u8]) -> bool> {
    use Dtype::*;
    Some(match dtype {
        IQ3_S | IQ3_XXS | IQ2_S | IQ2_XS | IQ2_XXS | IQ1_S | Q8_1 | Q1_0 | Q2_0 => |block| scale(block).is_finite(),
        TQ1_0 | TQ2_0 => |block| scale(&block[block.len() - 2..]).is_finite(),
        // The scale is spread over the top four bits of the last four words.
        IQ1_M => |block| scale(&[0, block[55] & 0xf0 | block[53] >> 4]).is_finite(),
        MXFP4 => |block| block[0] != 0xff,
        Q8_K => |block| are_finite_f32(&block[..4]),
        C64 => are_finite_f32,
        F4 | F6_E2M3 | F6_E3M2 | NVFP4 => |_| true,
        _ => return None,
    })
}

fn are_finite_f32(bytes: &[u8]) -> bool {
    bytes.as_chunks().0.iter().all(|&value| f32::from_le_bytes(value).is_finite())
}
