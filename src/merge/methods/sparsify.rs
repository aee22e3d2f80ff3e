//! The ways that task-vector methods thin out each input's differences from the base.

use super::select::{self, Cut, Wanted};
use crate::Result;
use crate::merge::job::Job;
use crate::merge::stream::{Grain, Operands, Strip};
use crate::random::Stream;
use crate::tensor::kernels;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sparsifier {
    None,
    /// The largest magnitudes (TIES: Yadav et al., 2023).
    Magnitude,
    /// Large magnitudes, less the very largest (Breadcrumbs: Davari and Belilovsky, 2024).
    Band,
    /// Each with the same chance (DARE: Yu et al., 2023).
    Random,
    /// Each with a chance that rises with its rank in its row (DELLA: Deep et al., 2024).
    Ranked,
}

impl Sparsifier {
    pub fn grain(self) -> Grain {
        if self == Self::Ranked { Grain::Rows } else { Grain::Any }
    }
}

/// Which of one input's differences survive.
pub enum Mask {
    All,
    /// Inside `outer` and, for a band, outside `inner`.
    Largest {
        outer: Cut,
        inner: Option<Cut>,
    },
    Random {
        stream: Stream,
        chance: f32,
    },
    /// The chance runs from `chance - spread` to `chance + spread`.
    Ranked {
        stream: Stream,
        chance: f32,
        spread: f32,
    },
}

fn magnitudes(strip: &mut Strip, input: usize) {
    kernels::update(&mut strip.spare, &strip.vectors[input], |_, value| value.abs());
}

impl Mask {
    pub fn apply(&self, strip: &mut Strip, input: usize) {
        match self {
            Self::All => {}
            Self::Largest { outer, inner } => {
                magnitudes(strip, input);
                outer.clear(false, strip.start, &mut strip.vectors[input], &strip.spare);
                inner.iter().for_each(|inner| inner.clear(true, strip.start, &mut strip.vectors[input], &strip.spare));
            }
            Self::Random { stream, chance } => {
                stream.fill_uniform(strip.start, &mut strip.spare);
                kernels::keep_by_chance(&mut strip.vectors[input], &strip.spare, *chance);
            }
            Self::Ranked { stream, chance, spread } => {
                let row = &mut strip.vectors[input];
                stream.fill_uniform(strip.start, &mut strip.spare);
                // Lowering a draw is the same as raising its chance.
                let (step, middle) = (2.0 * spread / (row.len() - 1).max(1) as f32, (row.len() - 1) as f32 / 2.0);
                for (rank, position) in by_magnitude(row).into_iter().enumerate() {
                    strip.spare[position as u32 as usize] -= step * (rank as f32 - middle);
                }
                kernels::keep_by_chance(row, &strip.spare, *chance);
            }
        }
    }
}

/// Positions in the low half, in rising order of magnitude. A radix sort, because it runs on
/// every row of every input.
fn by_magnitude(row: &[f32]) -> Vec<u64> {
    let entry = |(position, value): (usize, &f32)| u64::from(value.abs().to_bits()) << 33 | position as u64;
    let mut entries: Vec<u64> = row.iter().enumerate().map(entry).collect();
    let varying = entries.iter().fold(0, |bits, entry| bits | entry ^ entries[0]);
    let mut sorted = vec![0; entries.len()];
    for shift in [32, 40, 48, 56].into_iter().filter(|shift| (varying >> shift) as u8 != 0) {
        let digit = |entry: u64| usize::from((entry >> shift) as u8);
        let mut next = [0_u32; 256];
        entries.iter().for_each(|&entry| next[digit(entry)] += 1);
        next.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        for &entry in &entries {
            sorted[next[digit(entry)] as usize] = entry;
            next[digit(entry)] += 1;
        }
        std::mem::swap(&mut entries, &mut sorted);
    }
    entries
}

pub fn check_ramp(job: &Job) -> std::result::Result<(), String> {
    for (density, epsilon) in job.each("density").into_iter().zip(job.each("epsilon")) {
        if density > 0.0 && density < 1.0 && (density + epsilon >= 1.0 || density - epsilon <= 0.0) {
            return Err(format!("`density` {density} plus and minus `epsilon` {epsilon} must lie between 0 and 1"));
        }
    }
    Ok(())
}

/// One mask for each input.
pub fn masks(job: &Job, operands: &mut Operands, sparsifier: Sparsifier) -> Result<Vec<Mask>> {
    if sparsifier == Sparsifier::None {
        return Ok(job.inputs.iter().map(|_| Mask::All).collect());
    }
    let (densities, elements) = (job.each("density"), operands.elements());
    let share = |fraction: f64| (fraction * elements as f64) as usize;
    let mut wanted = Vec::new();
    for (lane, &density) in densities.iter().enumerate().filter(|(_, density)| **density < 1.0) {
        match sparsifier {
            Sparsifier::Magnitude => wanted.push(Wanted { lane, rank: share(density).max(usize::from(density > 0.0)) }),
            Sparsifier::Band => {
                let outliers = share(job.inputs[lane].values.number("gamma")).min(elements - share(density));
                wanted.extend([outliers + share(density), outliers].map(|rank| Wanted { lane, rank }));
            }
            _ => {}
        }
    }
    let mut cuts = select::cuts(operands, &magnitudes, &wanted)?.into_iter();
    let mut cut = || cuts.next().expect("a cut for each rank");
    let mask = |(input, &density): (usize, &f64)| {
        let (stream, chance) = (Stream::new(job.seed, &format!("{input}:{}", job.info.name)), density as f32);
        match sparsifier {
            _ if density >= 1.0 => Mask::All,
            Sparsifier::Magnitude => Mask::Largest { outer: cut(), inner: None },
            Sparsifier::Band => Mask::Largest { outer: cut(), inner: Some(cut()) },
            Sparsifier::Ranked if density > 0.0 => {
                Mask::Ranked { stream, chance, spread: job.inputs[input].values.number("epsilon") as f32 }
            }
            _ => Mask::Random { stream, chance },
        }
    };
    Ok(densities.iter().enumerate().map(mask).collect())
}
