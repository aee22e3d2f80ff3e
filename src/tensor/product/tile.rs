//! The innermost loops of a product, one for each kind of instruction.

use fearless_simd::{Simd, dispatch, f32x16, prelude::*};

use super::Precision;
use crate::tensor::simd::level;

/// One call of a kernel gives this many rows of this many columns.
pub const TILE_ROWS: usize = 6;
pub const PANEL: usize = 64;

type Tile = [[f32; PANEL]; TILE_ROWS];

/// What a 32-bit word of a packed matrix holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Word {
    Single,
    Bf16Pair,
    /// Each stretch of a row is scaled to one length, and rounded to whole numbers.
    IntegerPair,
}

impl Word {
    pub fn of(precision: Precision) -> Self {
        match precision {
            #[cfg(target_arch = "x86_64")]
            Precision::Fast if level().as_avx512().is_some() => {
                if is_x86_feature_detected!("avx512bf16") {
                    Self::Bf16Pair
                } else {
                    Self::Single
                }
            }
            #[cfg(target_arch = "x86_64")]
            Precision::Fast if level().as_avx2().is_some() => Self::IntegerPair,
            _ => Self::Single,
        }
    }

    pub fn values(self) -> usize {
        if self == Self::Single { 1 } else { 2 }
    }
}

pub fn multiply(word: Word, left: [&[f32]; TILE_ROWS], lines: &[[f32; PANEL]], tile: &mut Tile) {
    #[cfg(target_arch = "x86_64")]
    match (word, level().as_avx512()) {
        // SAFETY: `Word::of` gives this kind only where it has found the instructions.
        (Word::Bf16Pair, _) => return unsafe { multiply_bf16(left, lines, tile) },
        // SAFETY: as above.
        (Word::IntegerPair, _) => return unsafe { multiply_integers(left, lines, tile) },
        (Word::Single, Some(simd)) => {
            return simd.vectorize(
                #[inline(always)]
                || multiply_singles::<_, 4>(simd, left, lines, tile),
            );
        }
        (Word::Single, None) => {}
    }
    debug_assert_eq!(word, Word::Single);
    dispatch!(level(), simd => multiply_singles::<_, 1>(simd, left, lines, tile));
}

/// Spares the kernels a bounds check at each step. `array::map` would not, since it is not inlined there.
#[inline(always)]
fn cut_to(len: usize, mut rows: [&[f32]; TILE_ROWS]) -> [&[f32]; TILE_ROWS] {
    for row in &mut rows {
        *row = &row[..len];
    }
    rows
}

/// `VECTORS` is how many vectors of sums for each row fit in the registers.
#[inline(always)]
fn multiply_singles<S: Simd, const VECTORS: usize>(
    simd: S,
    left: [&[f32]; TILE_ROWS],
    lines: &[[f32; PANEL]],
    tile: &mut Tile,
) {
    let left = cut_to(lines.len(), left);
    for first in (0..PANEL / 16).step_by(VECTORS) {
        let zero = f32x16::splat(simd, 0.0);
        let mut sums = [[zero; VECTORS]; TILE_ROWS];
        for (at, line) in lines.iter().enumerate() {
            let mut right = [zero; VECTORS];
            for (vector, right) in right.iter_mut().enumerate() {
                *right = f32x16::from_slice(simd, &line.as_chunks::<16>().0[first + vector]);
            }
            for row in 0..TILE_ROWS {
                let value = f32x16::splat(simd, left[row][at]);
                for vector in 0..VECTORS {
                    sums[row][vector] = value.mul_add(right[vector], sums[row][vector]);
                }
            }
        }
        for row in 0..TILE_ROWS {
            for (vector, sum) in sums[row].into_iter().enumerate() {
                tile[row].as_chunks_mut().0[first + vector] = sum.into();
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bf16")]
fn multiply_bf16(left: [&[f32]; TILE_ROWS], lines: &[[f32; PANEL]], tile: &mut Tile) {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    let left = cut_to(lines.len(), left);
    let mut sums = [[_mm512_setzero_ps(); 4]; TILE_ROWS];
    // SAFETY: each transmute is between vectors or arrays of numbers, for which any bits are valid.
    unsafe {
        for (at, &line) in lines.iter().enumerate() {
            let right = transmute::<[f32; PANEL], [__m512bh; 4]>(line);
            for row in 0..TILE_ROWS {
                let pairs = transmute::<__m512, __m512bh>(_mm512_set1_ps(left[row][at]));
                for vector in 0..4 {
                    sums[row][vector] = _mm512_dpbf16_ps(sums[row][vector], pairs, right[vector]);
                }
            }
        }
        *tile = transmute::<[[__m512; 4]; TILE_ROWS], Tile>(sums);
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn multiply_integers(left: [&[f32]; TILE_ROWS], lines: &[[f32; PANEL]], tile: &mut Tile) {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    let left = cut_to(lines.len(), left);
    for first in 0..PANEL / 16 {
        let mut sums = [[_mm256_setzero_si256(); 2]; TILE_ROWS];
        for (at, line) in lines.iter().enumerate() {
            // SAFETY: any bits are valid for vectors and arrays of numbers.
            let right = unsafe { transmute::<[f32; 16], [__m256i; 2]>(line.as_chunks().0[first]) };
            for row in 0..TILE_ROWS {
                let pairs = _mm256_set1_epi32(left[row][at].to_bits() as i32);
                for vector in 0..2 {
                    sums[row][vector] = _mm256_add_epi32(sums[row][vector], _mm256_madd_epi16(pairs, right[vector]));
                }
            }
        }
        for row in 0..TILE_ROWS {
            let sums = [_mm256_cvtepi32_ps(sums[row][0]), _mm256_cvtepi32_ps(sums[row][1])];
            // SAFETY: as above.
            tile[row].as_chunks_mut().0[first] = unsafe { transmute::<[__m256; 2], [f32; 16]>(sums) };
        }
    }
}
