//! How one block is compressed. `docs/format.md` specifies the bytes.
//!
//! Trained weights have nearly random mantissas and very predictable exponents, so a tensor block
//! is split into byte planes and each plane takes the cheapest coding that pays for its time.

mod planes;
mod tiers;
mod zstd;

use std::borrow::Cow;

/// What a block holds, as far as compression cares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    /// Numbers of this many bytes each. Quantized blocks count as single bytes.
    Numbers {
        width: usize,
    },
    Other,
}

const RAW: u8 = 0;
const ZSTD: u8 = 1;
const TIERS: u8 = 2;
const PLANES: u8 = 3;

pub fn encode(block: &[u8], content: Content) -> Vec<u8> {
    let mut encoded = Vec::with_capacity(block.len() + 64);
    match content {
        Content::Other => {
            encoded.push(ZSTD);
            zstd::compress(block, zstd::Matches::Search, &mut encoded);
        }
        Content::Numbers { width: width @ (2 | 4 | 8) } => {
            encoded.extend([PLANES, width as u8]);
            for plane in planes::split(block, width).chunks(block.len() / width) {
                let start = encoded.len();
                encoded.extend([0; 4]);
                encode_plane(plane, &mut encoded);
                let len = (encoded.len() - start - 4) as u32;
                encoded[start..start + 4].copy_from_slice(&len.to_le_bytes());
            }
        }
        Content::Numbers { .. } => encode_plane(block, &mut encoded),
    }
    if encoded.len() > block.len() {
        encoded.clear();
        encoded.push(RAW);
        encoded.extend(block);
    }
    encoded
}

fn encode_plane(plane: &[u8], encoded: &mut Vec<u8>) {
    /// Above this many bits a byte, a smaller plane is not worth slower reads.
    const WORTHWHILE: f32 = 7.3;
    /// Tiers are several times faster than Huffman codes, for at most this many more bits a byte.
    const TIER_ALLOWANCE: f32 = 0.4;

    let sample = Sample::of(plane);
    let entropy = sample.entropy();
    if entropy > WORTHWHILE {
        encoded.push(RAW);
        return encoded.extend(plane);
    }
    let plan = tiers::Plan::new(&sample.counts);
    if plan.bits_per_byte < entropy + TIER_ALLOWANCE {
        encoded.push(TIERS);
        tiers::encode(plane, &plan, encoded);
    } else {
        encoded.push(ZSTD);
        zstd::compress(plane, zstd::Matches::Rare, encoded);
    }
}

/// How often each byte occurs in an evenly spread sample.
struct Sample {
    counts: [u32; 256],
}

impl Sample {
    fn of(plane: &[u8]) -> Self {
        let mut counts = [0; 256];
        // An odd step visits every column of a matrix with an even width.
        plane.iter().step_by((plane.len() / 2048) | 1).for_each(|&byte| counts[usize::from(byte)] += 1);
        Self { counts }
    }

    fn entropy(&self) -> f32 {
        let total = self.counts.iter().sum::<u32>() as f32;
        let shares = self.counts.iter().filter(|&&count| count > 0).map(|&count| count as f32 / total);
        shares.map(|share| -share * share.log2()).sum()
    }
}

/// Fills `block`, or returns `None` if `encoded` is not an encoding of that many bytes.
#[must_use]
pub fn decode(encoded: &[u8], block: &mut [u8]) -> Option<()> {
    let &[PLANES, width @ (2 | 4 | 8), ref rest @ ..] = encoded else {
        return decode_plane(encoded, block);
    };
    let (width, mut rest) = (usize::from(width), rest);
    block.len().is_multiple_of(width).then_some(())?;
    let plane_len = block.len() / width;
    let mut planes = Vec::with_capacity(width);
    for _ in 0..width {
        let (len, after) = rest.split_first_chunk()?;
        let plane;
        (plane, rest) = after.split_at_checked(u32::from_le_bytes(*len) as usize)?;
        planes.push(match plane {
            [RAW, bytes @ ..] if bytes.len() == plane_len => Cow::Borrowed(bytes),
            _ => {
                let mut bytes = vec![0; plane_len];
                decode_plane(plane, &mut bytes)?;
                Cow::Owned(bytes)
            }
        });
    }
    planes::join(&planes, block);
    rest.is_empty().then_some(())
}

fn decode_plane(encoded: &[u8], plane: &mut [u8]) -> Option<()> {
    match encoded {
        [RAW, bytes @ ..] => (bytes.len() == plane.len()).then(|| plane.copy_from_slice(bytes)),
        [ZSTD, frame @ ..] => zstd::decompress(frame, plane),
        [TIERS, tiers @ ..] => tiers::decode(tiers, plane),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::random::Stream;

    /// Bytes whose spread runs from constant to uniform with `bits`.
    fn skewed(seed: u64, len: usize, bits: u32) -> Vec<u8> {
        let stream = Stream::new(seed, "skewed");
        let byte = |draw: u64| match bits {
            0..=8 => (draw as u16 & ((1 << bits) - 1)) as u8,
            _ => 120_u8.wrapping_sub(draw.trailing_zeros() as u8 + (draw >> 62) as u8),
        };
        (0..len as u64).map(|i| byte(stream.at(i))).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn decoding_undoes_encoding(seed: u64, elements in 1..3000_usize, bits in 0..14_u32, log_width in 0..5_u32) {
            let width = 1 << (log_width % 4);
            let block = skewed(seed, elements * width, bits);
            let encoded = encode(&block, if log_width == 4 { Content::Other } else { Content::Numbers { width } });
            prop_assert!(encoded.len() <= block.len() + 1);
            let mut decoded = vec![0; block.len()];
            prop_assert_eq!(decode(&encoded, &mut decoded), Some(()));
            prop_assert!(decoded == block);
        }

        #[test]
        fn a_shortened_encoding_is_refused_and_a_changed_one_cannot_panic(seed: u64, at: prop::sample::Index, flip in 1..=255_u8) {
            let mut block = skewed(seed, 2000, 9);
            let mut encoded = encode(&block, Content::Numbers { width: 1 + (seed % 2) as usize });
            let at = at.index(encoded.len());
            prop_assert_eq!(decode(&encoded[..at], &mut block), None);
            encoded[at] ^= flip;
            let _ = decode(&encoded, &mut block);
        }
    }
}
