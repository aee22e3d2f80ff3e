//! A counter-based generator: draw `n` of a stream needs none of the draws before it.

use sha2::{Digest, Sha256};

use crate::tensor::simd::vectorized;

/// SplitMix64 (Steele, Lea and Flood, 2014), addressed by position.
#[derive(Clone, Copy, Debug)]
pub struct Stream {
    key: u64,
    position: u64,
}

/// A number that no other run has had.
pub fn nonce() -> u64 {
    use std::hash::BuildHasher;
    std::hash::RandomState::new().hash_one(std::time::SystemTime::now())
}

impl Stream {
    /// Streams with different seeds or labels are independent.
    pub fn new(seed: u64, label: &str) -> Self {
        let hash = Sha256::new_with_prefix(seed.to_le_bytes()).chain_update(label).finalize();
        let key = u64::from_le_bytes(hash.as_chunks().0[0]);
        Self { key, position: 0 }
    }

    #[inline(always)]
    pub fn at(&self, position: u64) -> u64 {
        let mut z = self.key.wrapping_add(position.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    }

    /// Fills `values` with the numbers in `[0, 1)` that belong to the positions from `start` on.
    pub fn fill_uniform(&self, start: usize, values: &mut [f32]) {
        let unit = |bits: u32| (bits >> 8).cast_signed() as f32 / (1 << 24) as f32;
        // Each draw serves two positions.
        let one = |position: usize| unit((self.at(position as u64 / 2) >> (position % 2 * 32)) as u32);
        let end = start + values.len();
        let (head, rest) = values.split_at_mut((start % 2).min(values.len()));
        let (pairs, tail) = rest.as_chunks_mut::<2>();
        head.iter_mut().for_each(|value| *value = one(start));
        tail.iter_mut().for_each(|value| *value = one(end - 1));
        vectorized! {
            for (index, pair) in pairs.iter_mut().enumerate() {
                let draw = self.at((start.div_ceil(2) + index) as u64);
                *pair = [unit(draw as u32), unit((draw >> 32) as u32)];
            }
        }
    }

    /// The next draw, as a number in `0..bound`.
    pub fn below(&mut self, bound: usize) -> usize {
        self.position += 1;
        ((u128::from(self.at(self.position - 1)) * bound as u128) >> 64) as usize
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last + 1));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_the_published_splitmix64_sequence() {
        let stream = Stream { key: 1_234_567, position: 0 };
        assert_eq!([stream.at(0), stream.at(1)], [6_457_827_717_110_365_317, 3_203_168_211_198_807_973]);
    }
}
