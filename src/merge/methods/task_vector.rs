//! Task arithmetic (Ilharco et al., 2022) and its family: thin each difference from the base,
//! weigh it, optionally let the inputs elect a sign, and add the result to the base.

use super::sparsify::{self, Mask, Sparsifier};
use crate::Result;
use crate::format::Choice;
use crate::merge::job::Job;
use crate::merge::stream::{Grain, Kernel, Operands, Strip, narrowed};
use crate::tensor::{kernels, reduce};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Signs {
    Free,
    /// Only differences with the sign of their weighted sum count.
    Elected,
}

pub fn prepare(job: &Job, operands: &mut Operands, sparsifier: Sparsifier, signs: Signs) -> Result<Kernel> {
    let (masks, grain) = (sparsify::masks(job, operands, sparsifier)?, sparsifier.grain());
    let (weights, lambda, normalize) = (job.each("weight"), job.shared.number("lambda"), job.shared.flag("normalize"));
    let rescaling = rescaling(job, operands, &masks, grain)?;
    let mut factors: Vec<f64> = weights.iter().zip(rescaling).map(|(weight, rescale)| weight * rescale).collect();
    let is_thinned = masks.iter().any(|mask| !matches!(mask, Mask::All));
    let thin = move |strip: &mut Strip| masks.iter().enumerate().for_each(|(input, mask)| mask.apply(strip, input));

    if signs == Signs::Free {
        let divisor = Some(weights.iter().sum::<f64>()).filter(|sum| normalize && sum.abs() >= 1e-8).unwrap_or(1.0);
        factors.iter_mut().for_each(|factor| *factor *= lambda / divisor);
        let terms = factors.clone();
        let kernel = Kernel::new(grain, move |strip, output| {
            thin(strip);
            kernels::weighted_sum(output, &factors, &strip.vectors);
        })?;
        return Ok(kernel.summing(&terms, is_thinned.then_some(Choice { shares: None, scale: 1.0 })));
    }
    let (terms, choice) =
        (factors.clone(), Choice { shares: normalize.then(|| narrowed(&weights)), scale: lambda as f32 });
    let kernel = Kernel::new(grain, move |strip, output| {
        thin(strip);
        strip.vectors.iter_mut().zip(&factors).for_each(|(vector, &factor)| kernels::scale(vector, factor as f32));
        elect(strip);
        output.fill(0.0);
        strip.vectors.iter().for_each(|vector| kernels::add(output, vector));
        if normalize {
            voters_weight(strip, &weights);
            kernels::update(output, &strip.spare, |sum, weight| sum / if weight == 0.0 { 1.0 } else { weight });
        }
        kernels::scale(output, lambda as f32);
    })?;
    Ok(kernel.summing(&terms, Some(choice)))
}

/// Zeroes each value whose sign is not that of the sum at its position.
pub fn elect(strip: &mut Strip) {
    strip.spare.fill(0.0);
    strip.vectors.iter().for_each(|vector| kernels::add(&mut strip.spare, vector));
    strip.vectors.iter_mut().for_each(|vector| kernels::keep_sign(vector, &strip.spare));
}

/// Sets the spare vector to the total weight of the inputs that are not zero at each position.
pub fn voters_weight(strip: &mut Strip, weights: &[f64]) {
    strip.spare.fill(0.0);
    for (vector, &weight) in strip.vectors.iter().zip(weights) {
        let weight = weight as f32;
        kernels::update(
            &mut strip.spare,
            vector,
            move |total, value| if value == 0.0 { total } else { total + weight },
        );
    }
}

/// What each input's survivors are multiplied by, to make up for the rest.
fn rescaling(job: &Job, operands: &mut Operands, masks: &[Mask], grain: Grain) -> Result<Vec<f64>> {
    if masks.iter().all(|mask| matches!(mask, Mask::All)) || !job.shared.flag("rescale") {
        return Ok(vec![1.0; masks.len()]);
    }
    if job.shared.flag("rescale_by_density") {
        return Ok(job
            .each("density")
            .iter()
            .map(|&density| if density > 0.0 { 1.0 / density.min(1.0) } else { 1.0 })
            .collect());
    }
    let norms = operands.sums(grain, 2 * masks.len(), |sums, strip| {
        for (input, mask) in masks.iter().enumerate() {
            sums[2 * input] += reduce::magnitude_sum(&strip.vectors[input]);
            mask.apply(strip, input);
            sums[2 * input + 1] += reduce::magnitude_sum(&strip.vectors[input]);
        }
    })?;
    Ok(norms
        .as_chunks()
        .0
        .iter()
        .map(|&[before, after]| if before.min(after) < 1e-7 { 1.0 } else { before / after })
        .collect())
}
