//! Finds the k-th largest of a tensor's scores exactly, in streaming passes and without a sort.
//!
//! One pass counts scores by their high bits. The next looks only at the bin that holds the
//! answer. If equal scores straddle the cut, a third finds the position where they stop counting.

use crate::Result;
use crate::merge::stream::{Grain, Operands, Strip};
use crate::tensor::simd::vectorized;

const LOW_BITS: u32 = 19;
const BINS: usize = 1 << (32 - LOW_BITS);

/// Writes one lane's scores for a strip into its spare vector.
pub type Scorer<'a> = &'a (dyn Fn(&mut Strip, usize) + Sync);

/// Maps floats to integers of the same order.
#[inline(always)]
fn key(score: f32) -> u32 {
    // Adding zero turns -0 into 0.
    let bits = (score + 0.0).to_bits();
    bits ^ ((bits.cast_signed() >> 31).cast_unsigned() | 1 << 31)
}

/// Bit `i` tells whether `scores[i]` passes the test.
#[inline(always)]
fn matches(scores: &[f32], test: impl Fn(u32) -> bool) -> u32 {
    let mut mask = 0;
    for (i, &score) in scores.iter().enumerate() {
        mask |= u32::from(test(key(score))) << i;
    }
    mask
}

/// Calls `found` with the index of each score whose key passes a test that few do.
#[inline(always)]
fn find(scores: &[f32], test: impl Fn(u32) -> bool + Copy, mut found: impl FnMut(usize)) {
    let (groups, rest) = scores.as_chunks::<32>();
    vectorized! {
        for group in 0..=groups.len() {
            let mut mask = match groups.get(group) { Some(scores) => matches(scores, test), None => matches(rest, test) };
            while mask != 0 {
                found(32 * group + mask.trailing_zeros() as usize);
                mask &= mask - 1;
            }
        }
    }
}

/// Asks for the `rank`-th largest score of a lane, counting from 1. Ranks of one lane go together.
#[derive(Clone, Copy)]
pub struct Wanted {
    pub lane: usize,
    pub rank: usize,
}

pub struct Threshold {
    key: u32,
    /// How many scores equal it, and how many of those are within the rank.
    ties: usize,
    ties_within: usize,
}

impl Threshold {
    pub fn score(&self) -> f32 {
        f32::from_bits(if self.key >> 31 == 1 { self.key ^ 1 << 31 } else { !self.key })
    }
}

/// Runs `visit` on each wanted rank's scores, scoring each lane once.
fn for_wanted(strip: &mut Strip, score: Scorer, wanted: &[Wanted], mut visit: impl FnMut(usize, &[f32])) {
    for (index, Wanted { lane, .. }) in wanted.iter().enumerate() {
        if index == 0 || wanted[index - 1].lane != *lane {
            score(strip, *lane);
        }
        visit(index, &strip.spare);
    }
}

/// Walks `(key, count)` pairs from the largest key to the one that holds `rank`.
fn locate(descending: impl Iterator<Item = (u32, usize)>, mut rank: usize) -> Threshold {
    for (key, ties) in descending {
        if rank <= ties {
            return Threshold { key, ties, ties_within: rank };
        }
        rank -= ties;
    }
    unreachable!("a rank is at most the number of scores")
}

/// Sorts `(key, count)` pairs and adds up those with one key. There are at most `2^LOW_BITS` keys.
fn tally(mut counts: Vec<(u32, usize)>) -> Vec<(u32, usize)> {
    counts.sort_unstable_by_key(|&(key, _)| key);
    counts.dedup_by(|later, kept| {
        kept.1 += if later.0 == kept.0 { later.1 } else { 0 };
        later.0 == kept.0
    });
    counts
}

fn zip_with<T>(a: Vec<T>, b: Vec<T>, combine: impl Fn(T, T) -> T) -> Vec<T> {
    a.into_iter().zip(b).map(|(a, b)| combine(a, b)).collect()
}

/// Each rank must be from 1 to the number of elements.
pub fn thresholds(operands: &mut Operands, grain: Grain, score: Scorer, wanted: &[Wanted]) -> Result<Vec<Threshold>> {
    if wanted.is_empty() {
        return Ok(Vec::new());
    }
    let mut lanes = wanted.to_vec();
    lanes.dedup_by_key(|wanted| wanted.lane);
    let count = |bins: &mut Vec<usize>, strip: &mut Strip| {
        for_wanted(strip, score, &lanes, |index, scores| {
            let (bins, mut keys) = (&mut bins[index * BINS..][..BINS], [0_u16; 1024]);
            for scores in scores.chunks(keys.len()) {
                vectorized!(
                    keys.iter_mut().zip(scores).for_each(|(bin, &score)| *bin = (key(score) >> LOW_BITS) as u16)
                );
                keys[..scores.len()].iter().for_each(|&bin| bins[usize::from(bin) % BINS] += 1);
            }
        });
    };
    let bins = operands.scan(grain, || vec![0; lanes.len() * BINS], count, |a, b| zip_with(a, b, |a, b| a + b))?;
    let coarse = |wanted: &Wanted| {
        let bins = &bins[lanes.iter().take_while(|other| other.lane != wanted.lane).count() * BINS..][..BINS];
        locate(bins.iter().enumerate().rev().map(|(bin, &count)| (bin as u32, count)), wanted.rank)
    };
    let coarse: Vec<_> = wanted.iter().map(coarse).collect();

    let gather = |counts: &mut Vec<Vec<(u32, usize)>>, strip: &mut Strip| {
        for_wanted(strip, score, wanted, |index, scores| {
            let (bin, counts) = (coarse[index].key, &mut counts[index]);
            find(scores, |key| key >> LOW_BITS == bin, |at| counts.push((key(scores[at]), 1)));
        });
    };
    let join = |a, b| zip_with(a, b, |a, b| tally([a, b].concat()));
    let counts = operands.scan(grain, || vec![Vec::new(); wanted.len()], gather, join)?;
    Ok(counts
        .into_iter()
        .zip(coarse)
        .map(|(counts, bin)| locate(tally(counts).into_iter().rev(), bin.ties_within))
        .collect())
}

/// The boundary of the largest scores. Among equal scores the lower position wins, which keeps
/// the count exact and the output reproducible; differences of 16-bit weights are often equal.
#[derive(Clone, Copy)]
pub struct Cut {
    key: u32,
    /// Scores equal to the cut are inside it up to, but not at, this position.
    ties_end: usize,
}

impl Cut {
    const NOTHING: Self = Self { key: u32::MAX, ties_end: 0 };
    const EVERYTHING: Self = Self { key: 0, ties_end: usize::MAX };

    /// Zeroes the values whose scores are `inside` the cut, or else those that are outside.
    pub fn clear(&self, inside: bool, start: usize, values: &mut [f32], scores: &[f32]) {
        let split = self.ties_end.saturating_sub(start).min(values.len());
        let (early, late) = values.split_at_mut(split);
        // A NaN survives any cut, for validation to find.
        let cut = self.key;
        let kept = move |value: f32, is_inside: bool| if is_inside != inside || value.is_nan() { value } else { 0.0 };
        crate::tensor::kernels::update(early, scores, move |value, score| kept(value, key(score) >= cut));
        crate::tensor::kernels::update(late, &scores[split..], move |value, score| kept(value, key(score) > cut));
    }
}

/// The cuts that hold exactly `rank` scores each. Any rank is allowed.
pub fn cuts(operands: &mut Operands, score: Scorer, all: &[Wanted]) -> Result<Vec<Cut>> {
    let elements = operands.elements();
    let is_inner = |wanted: &Wanted| (1..elements).contains(&wanted.rank);
    let wanted: Vec<_> = all.iter().copied().filter(is_inner).collect();
    let found = thresholds(operands, Grain::Any, score, &wanted)?;

    // For each cut, the strips that hold ties, and how many each holds.
    let mut tied = vec![Vec::new(); wanted.len()];
    if found.iter().any(|threshold| threshold.ties_within < threshold.ties) {
        let count = |tied: &mut Vec<Vec<_>>, strip: &mut Strip| {
            let span = strip.start..strip.start + strip.spare.len();
            for_wanted(strip, score, &wanted, |index, scores| {
                let cut = found[index].key;
                let ties: u32 = vectorized!(scores.iter().map(|&score| u32::from(key(score) == cut)).sum());
                tied[index].extend((ties > 0).then(|| (span.clone(), ties as usize)));
            });
        };
        let empty = || vec![Vec::new(); wanted.len()];
        tied = operands.scan(Grain::Any, empty, count, |a, b| zip_with(a, b, |a, b| [a, b].concat()))?;
    }
    let mut inner = Vec::new();
    for ((threshold, strips), wanted) in found.iter().zip(tied).zip(&wanted) {
        let mut ties_end = usize::MAX;
        if threshold.ties_within < threshold.ties {
            let last = locate(
                strips.iter().enumerate().map(|(index, (_, ties))| (index as u32, *ties)),
                threshold.ties_within,
            );
            operands.visit(strips[last.key as usize].0.clone(), Grain::Any, |strip| {
                score(strip, wanted.lane);
                let mut positions = Vec::new();
                find(&strip.spare, |key| key == threshold.key, |at| positions.push(strip.start + at));
                ties_end = positions[last.ties_within - 1] + 1;
            })?;
        }
        inner.push(Cut { key: threshold.key, ties_end });
    }
    let mut inner = inner.into_iter();
    let cut = |wanted: &Wanted| match wanted.rank {
        _ if is_inner(wanted) => inner.next().expect("one cut for each inner rank"),
        0 => Cut::NOTHING,
        _ => Cut::EVERYTHING,
    };
    Ok(all.iter().map(cut).collect())
}
