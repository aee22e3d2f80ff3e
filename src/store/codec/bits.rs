//! Packs the bits that a mask selects into a stream, lowest first, and puts them back.
//!
//! A mask has at most 56 bits set in any eight bytes.

/// Ends every stream, so that both directions can work on whole words.
const SLACK: usize = 8;

/// The bytes of a stream of this many bits.
pub fn stream_len(bits: usize) -> usize {
    bits / 8 + SLACK
}

fn word(bytes: &[u8]) -> u64 {
    let mut padded = [0; 8];
    padded[..bytes.len()].copy_from_slice(bytes);
    u64::from_le_bytes(padded)
}

/// The runs of ones in a mask, each with its shift from where it would lie if they were packed.
#[inline(always)]
fn runs(mut mask: u64) -> impl Iterator<Item = (u64, u32)> {
    let mut packed = 0;
    std::iter::from_fn(move || {
        (mask != 0).then(|| {
            let run = mask & !mask.wrapping_add(mask & mask.wrapping_neg());
            let shift = mask.trailing_zeros() - packed;
            (mask, packed) = (mask ^ run, packed + run.count_ones());
            (run, shift)
        })
    })
}

#[inline(always)]
fn gather_with(values: &[u8], masks: &[u8], extract: impl Fn(u64, u64) -> u64) -> Vec<u8> {
    let mut stream = vec![0; values.len() + 2 * SLACK];
    let (mut at, mut pending, mut filled) = (0, 0, 0);
    let mut push = |value: u64, mask: u64| {
        pending |= extract(value, mask) << filled;
        filled += mask.count_ones() as usize;
        stream[at..at + 8].copy_from_slice(&u64::to_le_bytes(pending));
        (at, pending, filled) = (at + filled / 8, pending >> (filled & 56), filled % 8);
    };
    let ((values, last_value), (masks, last_mask)) = (values.as_chunks(), masks.as_chunks());
    for (value, mask) in values.iter().zip(masks) {
        push(u64::from_le_bytes(*value), u64::from_le_bytes(*mask));
    }
    push(word(last_value), word(last_mask));
    stream.truncate(at + SLACK);
    stream
}

#[inline(always)]
fn scatter_with(stream: &[u8], masks: &[u8], values: &mut [u8], deposit: impl Fn(u64, u64) -> u64) -> Option<()> {
    let mut position = 0;
    let mut pull = |mask: u64| {
        let bits = u64::from_le_bytes(*stream.get(position / 8..)?.first_chunk()?) >> (position % 8);
        position += mask.count_ones() as usize;
        Some(deposit(bits, mask))
    };
    let ((values, last_value), (masks, last_mask)) = (values.as_chunks_mut(), masks.as_chunks());
    for (value, mask) in values.iter_mut().zip(masks) {
        *value = (u64::from_le_bytes(*value) | pull(u64::from_le_bytes(*mask))?).to_le_bytes();
    }
    let last = pull(word(last_mask))?.to_le_bytes();
    last_value.iter_mut().zip(last).for_each(|(value, bits)| *value |= bits);
    (stream_len(position) == stream.len()).then_some(())
}

#[cfg(target_arch = "x86_64")]
mod bmi2 {
    use std::arch::x86_64::{_pdep_u64, _pext_u64};

    pub fn is_usable() -> bool {
        crate::tensor::simd::level().as_avx2().is_some()
            && is_x86_feature_detected!("bmi2")
            && is_x86_feature_detected!("popcnt")
    }

    #[target_feature(enable = "bmi2,popcnt")]
    pub fn gather(values: &[u8], masks: &[u8]) -> Vec<u8> {
        super::gather_with(values, masks, |value, mask| _pext_u64(value, mask))
    }

    #[target_feature(enable = "bmi2,popcnt")]
    pub fn scatter(stream: &[u8], masks: &[u8], values: &mut [u8]) -> Option<()> {
        super::scatter_with(stream, masks, values, |bits, mask| _pdep_u64(bits, mask))
    }
}

pub fn gather(values: &[u8], masks: &[u8]) -> Vec<u8> {
    #[cfg(target_arch = "x86_64")]
    if bmi2::is_usable() {
        // SAFETY: the processor has just been found to have these instructions.
        return unsafe { bmi2::gather(values, masks) };
    }
    gather_with(values, masks, |value, mask| runs(mask).map(|(run, shift)| (value & run) >> shift).sum())
}

/// Sets the selected bits, which must be clear. `None` if the stream has another length.
#[must_use]
pub fn scatter(stream: &[u8], masks: &[u8], values: &mut [u8]) -> Option<()> {
    #[cfg(target_arch = "x86_64")]
    if bmi2::is_usable() {
        // SAFETY: the processor has just been found to have these instructions.
        return unsafe { bmi2::scatter(stream, masks, values) };
    }
    scatter_with(stream, masks, values, |bits, mask| runs(mask).map(|(run, shift)| bits << shift & run).sum())
}
