//! How one block is compressed. `docs/format.md` specifies the bytes.
//!
//! Trained weights have nearly random mantissas and very predictable exponents, so a tensor block
//! is split into byte planes and each plane takes the cheapest coding that pays for its time.

mod bits;
mod derived;
mod float;
mod planes;
mod residual;
mod tiers;
mod zstd;

use std::borrow::Cow;

pub use derived::{Base, Predictor};
pub use float::Float;

/// What a block holds, as far as compression cares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    /// Numbers of this many bytes each. Quantized blocks count as single bytes.
    Numbers {
        width: usize,
    },
    /// Numbers that may be coded against other blocks.
    Floats(Float),
    Other,
}

/// What a plane's coding is chosen for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Effort {
    Fastest,
    Smallest,
}

const RAW: u8 = 0;
const ZSTD: u8 = 1;
const TIERS: u8 = 2;
const PLANES: u8 = 3;
const DERIVED: u8 = 4;

/// Appends what `write` does, after its length.
fn section(encoded: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    let start = encoded.len();
    encoded.extend([0; 4]);
    write(encoded);
    let len = (encoded.len() - start - 4) as u32;
    encoded[start..start + 4].copy_from_slice(&len.to_le_bytes());
}

fn take_section<'a>(encoded: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = u32::from_le_bytes(*encoded.split_off(..4)?.first_chunk()?);
    encoded.split_off(..len as usize)
}

/// What an element is expected to cost in a block that stands alone.
pub fn bits_alone(float: Float, block: &[u8]) -> f32 {
    let sample = float.sample(block, 2048);
    let planes = planes::split(&sample, float.width());
    planes.chunks(sample.len() / float.width()).map(|plane| Sample::of(plane).entropy()).sum()
}

pub fn encode(block: &[u8], content: Content) -> Vec<u8> {
    let mut encoded = Vec::with_capacity(block.len() + 64);
    match content {
        _ if block.is_empty() => encoded.push(RAW),
        Content::Floats(float) => return encode(block, Content::Numbers { width: float.width() }),
        Content::Other => {
            encoded.push(ZSTD);
            zstd::compress(block, zstd::Matches::Search, &mut encoded);
        }
        Content::Numbers { width: width @ (2 | 4 | 8) } => {
            encoded.extend([PLANES, width as u8]);
            for plane in planes::split(block, width).chunks(block.len() / width) {
                section(&mut encoded, |encoded| encode_plane(plane, Effort::Fastest, encoded));
            }
        }
        Content::Numbers { .. } => encode_plane(block, Effort::Fastest, &mut encoded),
    }
    if encoded.len() > block.len() {
        encoded.clear();
        encoded.push(RAW);
        encoded.extend(block);
    }
    encoded
}

fn encode_plane(plane: &[u8], effort: Effort, encoded: &mut Vec<u8>) {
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
    if effort == Effort::Fastest && plan.bits_per_byte < entropy + TIER_ALLOWANCE {
        encoded.push(TIERS);
        tiers::encode(plane, &plan, encoded);
    } else {
        encoded.push(ZSTD);
        // Huffman codes take a bit a byte at least; runs take less.
        zstd::compress(plane, if entropy < 0.5 { zstd::Matches::Search } else { zstd::Matches::Rare }, encoded);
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
pub fn decode(encoded: &[u8], bases: &[&[u8]], block: &mut [u8]) -> Option<()> {
    if let [DERIVED, rest @ ..] = encoded {
        return (!bases.is_empty()).then(|| derived::decode(rest, bases, block))?;
    }
    let &[PLANES, width @ (2 | 4 | 8), ref rest @ ..] = encoded else {
        return decode_plane(encoded, block);
    };
    let (width, mut rest) = (usize::from(width), rest);
    block.len().is_multiple_of(width).then_some(())?;
    let plane_len = block.len() / width;
    let mut planes = Vec::with_capacity(width);
    for _ in 0..width {
        let plane = take_section(&mut rest)?;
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
    use crate::format::{Choice, Formula};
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
            prop_assert_eq!(decode(&encoded, &[], &mut decoded), Some(()));
            prop_assert!(decoded == block);
        }

        #[test]
        fn any_block_can_be_derived_from_any_bases_and_no_change_to_that_can_panic(
            seed: u64, elements in 1..2500_usize, codes: [u8; 3], terms in 0..5_usize, shape in 0..4_u8, noise in 0..20_u32, at: prop::sample::Index,
        ) {
            let [float, stored, rounded] = codes.map(|code| Float::from_code(code % 3).unwrap());
            let stream = Stream::new(seed, "derived");
            // Every bit pattern, NaN and subnormals included, with more or fewer low bits changed.
            let numbers = |float: Float, copy: u64| -> Vec<u8> {
                let number = |i| (stream.at(i) ^ stream.at(copy << 32 | i) & ((1 << noise) - 1)) >> (seed % 3 * (i % 7)) << (seed % 5 / 4 * 3);
                (0..elements as u64).flat_map(|i| number(i).to_le_bytes().into_iter().take(float.width())).collect()
            };
            let block = numbers(float, 9);
            let factors = vec![1.0 / terms as f32; terms];
            let choice = (terms > 0 && shape >= 2).then(|| Choice { shares: (shape == 3).then(|| factors.clone()), scale: 0.5 });
            let formula = Formula { has_origin: terms == 0 || shape > 0, factors, choice };
            let sources: Vec<_> = (0..terms + usize::from(formula.has_origin)).map(|copy| numbers(stored, 1 + copy as u64)).collect();
            let bases = sources.iter().map(|bytes| Base { bytes, stored, rounded }).collect();
            let mut encoded = Predictor::new(float, &formula, bases, block.len()).unwrap().plan(&block).encode();

            let (sources, mut decoded): (Vec<_>, _) = (sources.iter().map(Vec::as_slice).collect(), vec![0; block.len()]);
            prop_assert_eq!(decode(&encoded, &sources, &mut decoded), Some(()));
            prop_assert!(decoded == block);
            for at in (0..encoded.len().min(48)).chain([at.index(encoded.len())]) {
                encoded[at] ^= seed as u8;
                let _ = decode(&encoded, &sources, &mut decoded);
                encoded[at] ^= seed as u8;
            }
        }

        #[test]
        fn a_shortened_encoding_is_refused_and_a_changed_one_cannot_panic(seed: u64, at: prop::sample::Index, flip in 1..=255_u8) {
            let mut block = skewed(seed, 2000, 9);
            let mut encoded = encode(&block, Content::Numbers { width: 1 + (seed % 2) as usize });
            let at = at.index(encoded.len());
            prop_assert_eq!(decode(&encoded[..at], &[], &mut block), None);
            encoded[at] ^= flip;
            let _ = decode(&encoded, &[], &mut block);
        }
    }
}
