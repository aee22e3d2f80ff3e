//! A prefix code that is laid out for SIMD instead of for a bit reader.
//!
//! A tier gives two bits to every byte that reaches it: one of its three symbols, or "see the
//! next tier". The bits of 64 bytes are two masks, so coding them takes a few comparisons and one
//! compress or expand instruction. Exponents of trained weights cost about 0.2 bits over their entropy.

use fearless_simd::{Simd, dispatch, mask8x64, prelude::*, u8x64};

use crate::tensor::simd::level;

const GROUP: usize = 64;
/// The bytes of a group's two masks.
const MASKS: usize = 16;
const MAX_TIERS: usize = 8;

type Symbols = [u8; 3];

pub struct Plan {
    tiers: Vec<Symbols>,
    pub bits_per_byte: f32,
}

impl Plan {
    pub fn new(counts: &[u32; 256]) -> Self {
        let mut ranked: [u8; 256] = std::array::from_fn(|symbol| symbol as u8);
        ranked.sort_by_key(|&symbol| std::cmp::Reverse(counts[usize::from(symbol)]));
        let total: u32 = counts.iter().sum();
        let (mut tiers, mut left, mut bits) = (Vec::new(), total, 0);
        for symbols in ranked.as_chunks::<3>().0.iter().take(MAX_TIERS) {
            let taken: u32 = symbols.iter().map(|&symbol| counts[usize::from(symbol)]).sum();
            if 8 * taken <= 2 * left || left <= total / 256 {
                break;
            }
            tiers.push(*symbols);
            bits += 2 * left;
            left -= taken;
        }
        Self { tiers, bits_per_byte: (bits + 8 * left) as f32 / total as f32 }
    }
}

pub fn encode(plane: &[u8], plan: &Plan, encoded: &mut Vec<u8>) {
    encoded.push(plan.tiers.len() as u8);
    encoded.extend(plan.tiers.as_flattened());
    let mut passed_on: Option<Vec<u8>> = None;
    for &symbols in &plan.tiers {
        let bytes = passed_on.as_deref().unwrap_or(plane);
        let start = encoded.len();
        encoded.resize(start + bytes.len().div_ceil(GROUP) * MASKS, 0);
        passed_on = Some(dispatch!(level(), simd => peel(simd, bytes, symbols, &mut encoded[start..])));
    }
    encoded.extend(passed_on.as_deref().unwrap_or(plane));
}

/// Writes one tier's masks and returns the bytes that are none of its symbols.
#[inline(always)]
fn peel<S: Simd>(simd: S, bytes: &[u8], symbols: Symbols, masks: &mut [u8]) -> Vec<u8> {
    let (groups, tail) = bytes.as_chunks::<GROUP>();
    let mut padded = [symbols[0]; GROUP];
    padded[..tail.len()].copy_from_slice(tail);
    let mut rest = vec![0; bytes.len() + 2 * GROUP];
    let mut len = 0;
    for (index, masks) in masks.as_chunks_mut::<MASKS>().0.iter_mut().enumerate() {
        let group = u8x64::from_slice(simd, groups.get(index).unwrap_or(&padded));
        let is_first = group.simd_eq(symbols[0]).to_bitmask();
        let low = !(is_first | group.simd_eq(symbols[2]).to_bitmask());
        let high = !(is_first | group.simd_eq(symbols[1]).to_bitmask());
        *masks = (u128::from(high) << 64 | u128::from(low)).to_le_bytes();
        group.compress(mask8x64::from_bitmask(simd, low & high)).store_slice(&mut rest[len..len + GROUP]);
        len += (low & high).count_ones() as usize;
    }
    rest.truncate(len);
    rest
}

pub fn decode(encoded: &[u8], plane: &mut [u8]) -> Option<()> {
    let (&count, rest) = encoded.split_first().filter(|(count, _)| usize::from(**count) <= MAX_TIERS)?;
    let (symbols, rest) = rest.split_at_checked(3 * usize::from(count))?;
    decode_tiers(symbols.as_chunks().0, rest, plane)
}

fn decode_tiers(tiers: &[Symbols], encoded: &[u8], bytes: &mut [u8]) -> Option<()> {
    let Some((&symbols, deeper)) = tiers.split_first() else {
        return (encoded.len() == bytes.len()).then(|| bytes.copy_from_slice(encoded));
    };
    let (masks, encoded) = encoded.split_at_checked(bytes.len().div_ceil(GROUP) * MASKS)?;
    let masks = masks.as_chunks::<MASKS>().0;
    let passed_on = dispatch!(level(), _ => masks.iter().map(|masks| {
        let (low, high) = unpack(masks);
        (low & high).count_ones() as usize
    }).sum::<usize>());
    let mut rest = vec![0; passed_on + GROUP];
    decode_tiers(deeper, encoded, &mut rest[..passed_on])?;
    dispatch!(level(), simd => weave(simd, masks, symbols, &rest, bytes));
    Some(())
}

#[inline(always)]
fn unpack(masks: &[u8; MASKS]) -> (u64, u64) {
    let both = u128::from_le_bytes(*masks);
    (both as u64, (both >> 64) as u64)
}

/// The inverse of [`peel`]. `rest` has a group of slack at its end.
#[inline(always)]
fn weave<S: Simd>(simd: S, masks: &[[u8; MASKS]], symbols: Symbols, rest: &[u8], bytes: &mut [u8]) {
    let (groups, tail) = bytes.as_chunks_mut::<GROUP>();
    let mut padded = [0; GROUP];
    let (first, second, third) =
        (u8x64::splat(simd, symbols[0]), u8x64::splat(simd, symbols[1]), u8x64::splat(simd, symbols[2]));
    let mut used = 0;
    for (index, masks) in masks.iter().enumerate() {
        let (low, high) = unpack(masks);
        let own =
            mask8x64::from_bitmask(simd, high).select(third, mask8x64::from_bitmask(simd, low).select(second, first));
        u8x64::from_slice(simd, &rest[used..used + GROUP])
            .expand_merge(mask8x64::from_bitmask(simd, low & high), own)
            .store_slice(groups.get_mut(index).unwrap_or(&mut padded));
        used += (low & high).count_ones() as usize;
    }
    tail.copy_from_slice(&padded[..tail.len()]);
}
