//! Methods that decide element by element which differences from the base to take.

use super::select::{self, Wanted};
use super::task_vector::{elect, voters_weight};
use crate::Result;
use crate::format::Choice;
use crate::merge::job::Job;
use crate::merge::stream::{Grain, Kernel, Operands, Strip, narrowed};
use crate::tensor::simd::vectorized;
use crate::tensor::{kernels, math, reduce};

/// Moves each weight towards the other model by at most `t`.
pub fn nearswap(job: &Job, _: &mut Operands) -> Result<Kernel> {
    let t = job.shared.number("t") as f32;
    Kernel::new(Grain::Any, move |strip, output| {
        kernels::update(output, &strip.vectors[0], move |_, delta| delta * (t / delta.abs().max(1e-6)).clamp(0.0, 1.0));
    })
}

/// Sets the spare vector to the population variance across inputs.
fn variances(strip: &mut Strip, _: usize) {
    let weights = vec![1.0 / strip.vectors.len() as f64; strip.vectors.len()];
    let mut mean = vec![0.0; strip.spare.len()];
    kernels::weighted_sum(&mut mean, &weights, &strip.vectors);
    strip.spare.fill(0.0);
    for vector in &strip.vectors {
        vectorized! {
            for ((variance, value), mean) in strip.spare.iter_mut().zip(vector).zip(&mean) {
                *variance += (value - mean) * (value - mean) * weights[0] as f32;
            }
        }
    }
}

/// Select, calculate, erase (Wan et al., 2024).
pub fn sce(job: &Job, operands: &mut Operands) -> Result<Kernel> {
    let (fraction, inputs) = (job.shared.number("select_topk"), job.inputs.len());
    let mut cut = None;
    if fraction < 1.0 {
        let varying = operands.sums(Grain::Any, 1, |sums, strip| {
            variances(strip, 0);
            sums[0] += vectorized!(strip.spare.iter().map(|&variance| u32::from(variance != 0.0)).sum::<u32>()) as f64;
        })?;
        let rank = (varying[0] as f32 * fraction as f32) as usize;
        cut = select::cuts(operands, &variances, &[Wanted { lane: 0, rank }])?.pop();
    }
    let select = move |strip: &mut Strip| {
        let Some(cut) = cut else { return };
        variances(strip, 0);
        strip.vectors.iter_mut().for_each(|vector| cut.clear(false, strip.start, vector, &strip.spare));
    };
    let energies = operands.sums(Grain::Any, inputs, |sums, strip| {
        select(strip);
        sums.iter_mut().zip(&strip.vectors).for_each(|(sum, vector)| *sum += reduce::energy(vector));
    })?;
    let total: f64 = energies.iter().sum();
    let is_faint = total / (operands.elements() as f64) < 1e-6;
    let shares: Vec<_> =
        energies.iter().map(|energy| if is_faint { 1.0 / inputs as f64 } else { energy / total }).collect();
    let (terms, choice) = (shares.clone(), Choice { shares: Some(narrowed(&shares)), scale: 1.0 });
    let kernel = Kernel::new(Grain::Any, move |strip, output| {
        select(strip);
        elect(strip);
        kernels::weighted_sum(output, &shares, &strip.vectors);
        voters_weight(strip, &shares);
        kernels::update(output, &strip.spare, |sum, share| sum / share.max(1e-6));
    })?;
    Ok(kernel.summing(&terms, Some(choice)))
}

/// The divergence between the softmax of a row of the other model and that of the base.
fn row_divergence(strip: &mut Strip) -> f32 {
    const FLOOR: f64 = 1e-8;
    let (base, other) = (&strip.base, &mut strip.spare);
    other.copy_from_slice(base);
    kernels::add(other, &strip.vectors[0]);
    let softmax = |row: &[f32]| -> Vec<f64> {
        let mut shares = vec![0.0; row.len()];
        vectorized! {
            let largest = f64::from(reduce::maximum(row));
            shares.iter_mut().zip(row).for_each(#[inline(always)] |(share, &value)| *share = math::exp_f64(f64::from(value) - largest));
            let inverse = 1.0 / reduce::sum(&shares);
            shares.iter_mut().for_each(|share| *share = *share * inverse + FLOOR);
        }
        shares
    };
    let (mut p, q) = (softmax(other), softmax(base));
    vectorized! {
        p.iter_mut().zip(q).for_each(#[inline(always)] |(p, q)| *p *= math::ln_f64(*p / q));
        reduce::sum(&p) as f32
    }
}

/// Takes the differences whose importance is an outlier by Tukey's rule. mergekit estimates the
/// quartiles of a large tensor from a random sample; here they are exact.
pub fn arcee_fusion(_: &Job, operands: &mut Operands) -> Result<Kernel> {
    let (elements, row_len) = (operands.elements(), operands.row_len());
    let collect = |rows: &mut Vec<f32>, strip: &mut Strip| rows.push(row_divergence(strip));
    let divergences = operands.scan(Grain::Rows, Vec::new, collect, |a, b| [a, b].concat())?;
    let score = move |strip: &mut Strip, _| {
        let divergence = divergences[strip.start / row_len];
        kernels::update(&mut strip.spare, &strip.vectors[0], move |_, delta| delta.abs() * divergence);
    };
    let quartiles =
        [0.25, 0.5, 0.75].map(|q| Wanted { lane: 0, rank: elements - (q * (elements - 1) as f64) as usize });
    let found = select::thresholds(operands, Grain::Rows, &score, &quartiles)?;
    let fence = found[1].score() + 1.5 * (found[2].score() - found[0].score());
    let kernel = Kernel::new(Grain::Rows, move |strip, output| {
        score(strip, 0);
        output.copy_from_slice(&strip.vectors[0]);
        kernels::update(output, &strip.spare, move |delta, score| if score < fence { 0.0 } else { delta });
    })?;
    Ok(kernel.summing(&[1.0], Some(Choice { shares: None, scale: 1.0 })))
}

/// Zeroes the differences within `epsilon`, and counts in the spare vector those that are left.
fn count_changes(strip: &mut Strip, epsilon: f32) {
    for vector in &mut strip.vectors {
        kernels::update(vector, &strip.base, move |delta, _| if delta.abs() <= epsilon { 0.0 } else { delta });
    }
    voters_weight(strip, &vec![1.0; strip.vectors.len()]);
}

/// The mean of the changes at each position. A change by one input alone is multiplied by its boost.
fn mean_of_changes(epsilon: f32, boosts: Vec<f32>) -> Result<Kernel> {
    Kernel::new(Grain::Any, move |strip, output| {
        count_changes(strip, epsilon);
        output.fill(0.0);
        for (vector, &boost) in strip.vectors.iter_mut().zip(&boosts) {
            kernels::update(
                vector,
                &strip.spare,
                move |delta, changes| if changes > 1.0 { delta / changes } else { delta * boost },
            );
            kernels::add(output, vector);
        }
    })
}

pub fn ram(job: &Job, _: &mut Operands) -> Result<Kernel> {
    let ones = vec![1.0; job.inputs.len()];
    let kernel = mean_of_changes(job.shared.number("epsilon") as f32, narrowed(&ones))?;
    Ok(kernel.summing(&ones, Some(Choice { shares: Some(narrowed(&ones)), scale: 1.0 })))
}

pub fn ram_plus(job: &Job, operands: &mut Operands) -> Result<Kernel> {
    let [r, alpha, epsilon] = ["r", "alpha", "epsilon"].map(|name| job.shared.number(name));
    let counts = operands.sums(Grain::Any, 2 * job.inputs.len(), |sums, strip| {
        count_changes(strip, epsilon as f32);
        for ([shared, sole], vector) in sums.as_chunks_mut().0.iter_mut().zip(&strip.vectors) {
            let count = |is_shared: bool| -> u32 {
                vectorized!(
                    vector
                        .iter()
                        .zip(&strip.spare)
                        .map(|(&delta, &changes)| u32::from((delta != 0.0) & ((changes > 1.0) == is_shared)))
                        .sum()
                )
            };
            (*shared, *sole) = (*shared + f64::from(count(true)), *sole + f64::from(count(false)));
        }
    })?;
    let boost = |&[shared, sole]: &[f64; 2]| (1.0 + r * (shared / sole.max(epsilon)).max(0.0).min(alpha)) as f32;
    mean_of_changes(epsilon as f32, counts.as_chunks().0.iter().map(boost).collect())
}
