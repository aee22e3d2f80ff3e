//! Methods that depend only on the lengths of their inputs and the angles between them.
//!
//! Each is a weighted sum whose weights are a function of the inputs' dot products, so one pass
//! takes those in `f64` and the method itself works on a handful of numbers.

use super::fixed_weights;
use crate::Result;
use crate::merge::job::Job;
use crate::merge::stream::{Grain, Kernel, Operands};
use crate::tensor::{kernels, reduce};

/// Dot products of every pair of vectors: the lower triangle, row by row.
struct Gram<'a> {
    products: &'a [f64],
    count: usize,
}

fn pairs(count: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..count).flat_map(|i| (0..=i).map(move |j| (i, j)))
}

impl Gram<'_> {
    fn dot(&self, i: usize, j: usize) -> f64 {
        self.products[i.max(j) * (i.max(j) + 1) / 2 + i.min(j)]
    }

    fn norms(&self) -> Vec<f64> {
        (0..self.count).map(|i| self.dot(i, i).sqrt()).collect()
    }

    /// The dot product of input `i` with a weighted sum of the inputs.
    fn project(&self, i: usize, weights: &[f64]) -> f64 {
        weights.iter().enumerate().map(|(j, weight)| weight * self.dot(i, j)).sum()
    }

    /// The length of a weighted sum of the inputs.
    fn length(&self, weights: &[f64]) -> f64 {
        weights.iter().enumerate().map(|(i, weight)| weight * self.project(i, weights)).sum::<f64>().max(0.0).sqrt()
    }
}

fn mix(a: &[f64], a_share: f64, b: &[f64], b_share: f64) -> Vec<f64> {
    a.iter().zip(b).map(|(a, b)| a * a_share + b * b_share).collect()
}

fn scaled(weights: &[f64], factor: f64) -> Vec<f64> {
    weights.iter().map(|weight| weight * factor).collect()
}

/// What counts as one vector.
enum Extent {
    Tensor,
    Row,
    /// A vector along the first axis.
    Column,
}

fn prepare(
    job: &Job,
    operands: &mut Operands,
    extent: Extent,
    weigh: impl Fn(&Gram) -> Vec<f64> + Send + Sync + 'static,
) -> Result<Kernel> {
    let count = job.inputs.len();
    let products_of = move |vectors: &[Vec<f32>]| -> Vec<f64> {
        pairs(count).map(|(i, j)| reduce::dot(&vectors[i], &vectors[j])).collect()
    };
    let size = pairs(count).count();
    match extent {
        Extent::Row => Kernel::new(Grain::Rows, move |strip, output| {
            kernels::weighted_sum(
                output,
                &weigh(&Gram { products: &products_of(&strip.vectors), count }),
                &strip.vectors,
            );
        }),
        Extent::Column if operands.shape().len() > 1 => {
            let columns = operands.elements() / operands.shape()[0];
            let products = operands.sums(Grain::Any, columns * size, |sums, strip| {
                for (pair, (i, j)) in pairs(count).enumerate() {
                    let terms = strip.vectors[i].iter().zip(&strip.vectors[j]);
                    for (column, (&a, &b)) in (0..columns).cycle().skip(strip.start % columns).zip(terms) {
                        sums[column * size + pair] += f64::from(a) * f64::from(b);
                    }
                }
            })?;
            let weights: Vec<_> = products.chunks(size).map(|products| weigh(&Gram { products, count })).collect();
            Kernel::new(Grain::Any, move |strip, output| {
                for (at, (value, weights)) in
                    output.iter_mut().zip(weights.iter().cycle().skip(strip.start % columns)).enumerate()
                {
                    *value = weights
                        .iter()
                        .zip(&strip.vectors)
                        .map(|(weight, vector)| weight * f64::from(vector[at]))
                        .sum::<f64>() as f32;
                }
            })
        }
        Extent::Tensor | Extent::Column => {
            let add = |sums: &mut [f64], vectors: &[Vec<f32>]| {
                sums.iter_mut().zip(products_of(vectors)).for_each(|(sum, product)| *sum += product)
            };
            let products = operands.sums(Grain::Any, size, |sums, strip| add(sums, &strip.vectors))?;
            fixed_weights(weigh(&Gram { products: &products, count }))
        }
    }
}

pub fn slerp(job: &Job, operands: &mut Operands) -> Result<Kernel> {
    let (t, threshold) = (job.shared.number("t"), job.shared.number("dot_threshold"));
    prepare(job, operands, Extent::Tensor, move |gram| {
        let lengths: f64 = gram.norms().iter().map(|&norm| if norm > 1e-8 { norm } else { 1.0 }).product();
        kernels::slerp_weights(gram.dot(0, 1) / lengths, t, threshold.min(1.0 - f64::EPSILON)).into()
    })
}

pub fn nuslerp(job: &Job, operands: &mut Operands) -> Result<Kernel> {
    let weights = job.each("weight");
    let sum = weights[0] + weights[1];
    let t = if sum.abs() < 1e-6 { 0.5 } else { weights[1] / sum };
    let extent = match (job.shared.flag("nuslerp_flatten"), job.shared.flag("nuslerp_row_wise")) {
        (true, _) => Extent::Tensor,
        (false, false) => Extent::Row,
        (false, true) => Extent::Column,
    };
    prepare(job, operands, extent, move |gram| {
        let lengths: f64 = gram.norms().iter().map(|norm| norm.max(1e-7)).product();
        kernels::slerp_weights(gram.dot(0, 1) / lengths, t, 1.0 - 1e-12).into()
    })
}

pub fn multislerp(job: &Job, operands: &mut Operands) -> Result<Kernel> {
    let (weights, eps) = (super::weights(job, "normalize_weights"), job.shared.number("eps"));
    if job.inputs.len() == 1 {
        return fixed_weights(vec![1.0]);
    }
    prepare(job, operands, Extent::Tensor, move |gram| {
        let norms = gram.norms();
        let sum: Vec<_> = weights.iter().zip(&norms).map(|(weight, norm)| weight / (norm + eps)).collect();
        let length = gram.length(&sum);
        if length < eps.max(f64::MIN_POSITIVE) {
            return weights.clone();
        }
        // The weighted tangents at the mean direction cancel exactly, so the result lies along it.
        scaled(&sum, weights.iter().zip(&norms).map(|(weight, norm)| weight * norm).sum::<f64>() / length)
    })
}

/// The Riemannian centre of the inputs' directions (Karcher, 1977), at their mean length.
pub fn karcher(job: &Job, operands: &mut Operands) -> Result<Kernel> {
    let (rounds, tolerance) = (job.shared.number("max_iter").min(1e4) as usize, job.shared.number("tol"));
    prepare(job, operands, Extent::Tensor, move |gram| {
        let norms = gram.norms();
        let usable: Vec<_> = (0..gram.count).filter(|&i| norms[i] > tolerance.max(0.0) || norms[i].is_nan()).collect();
        let zero = vec![0.0; gram.count];
        let Some(&first) = usable.first() else { return zero };
        let unit = |i: usize| (0..gram.count).map(|j| if j == i { 1.0 / norms[i] } else { 0.0 }).collect::<Vec<_>>();
        let share = 1.0 / usable.len() as f64;
        let normalized = |weights: &[f64]| scaled(weights, 1.0 / gram.length(weights));

        let mean = usable.iter().fold(zero.clone(), |sum, &i| mix(&sum, 1.0, &unit(i), share));
        let mut centre = if gram.length(&mean) < tolerance { unit(first) } else { normalized(&mean) };
        for _ in 0..rounds {
            let mut step = zero.clone();
            for &i in &usable {
                let cosine = (gram.project(i, &centre) / norms[i]).clamp(-1.0, 1.0);
                let angle = libm::acos(cosine);
                if angle >= tolerance && angle > 0.0 {
                    step = mix(&step, 1.0, &mix(&unit(i), 1.0, &centre, -cosine), share * angle / libm::sin(angle));
                }
            }
            let distance = gram.length(&step);
            if distance < tolerance || distance == 0.0 {
                break;
            }
            centre = normalized(&mix(&centre, libm::cos(distance), &step, libm::sin(distance) / distance));
        }
        scaled(&centre, norms.iter().sum::<f64>() / gram.count as f64)
    })
}

/// Jang, Yun and Han, 2024: move from the base towards the mean as far as the inputs agree.
pub fn model_stock(job: &Job, operands: &mut Operands) -> Result<Kernel> {
    let extent = if job.shared.flag("filter_wise") { Extent::Row } else { Extent::Tensor };
    prepare(job, operands, extent, |gram| {
        let (norms, count) = (gram.norms(), gram.count as f64);
        let cosine = |(i, j): (usize, usize)| (gram.dot(i, j) / (norms[i] * norms[j]).max(1e-6)).clamp(-1.0, 1.0);
        let mean = pairs(gram.count).filter(|(i, j)| i != j).map(cosine).sum::<f64>() / (count * (count - 1.0) / 2.0);
        let divisor = 1.0 + (count - 1.0) * mean;
        vec![if divisor.abs() < 1e-6 { 0.0 } else { mean / divisor }; gram.count]
    })
}
