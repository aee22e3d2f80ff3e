//! Chooses how to rescale an input's channels, after AWQ and SmoothQuant.
//!
//! A larger scale gives a column finer steps and its input a smaller range, at the cost of the
//! other columns in its block. Several sets of scales are priced, and the cheapest is kept.

use rayon::prelude::*;

use crate::quantize::sample::{SAMPLED_ROWS, Sample};
use crate::runtime::Origin;
use crate::tensor::simd::vectorized;
use crate::tensor::{Dtype, reduce};

/// Powers of a column's pivot over its weights' energy, and of its whole energy over its pivot.
const POWERS: [(f64, f64); 7] =
    [(0.0, 0.0), (0.125, 0.0), (0.25, 0.0), (0.125, 0.125), (0.25, 0.125), (0.0, 0.125), (0.25, 0.25)];
/// A channel that was quiet here may be loud elsewhere, and block scales must stay within f16.
const RANGE: [f32; 2] = [0.5, 16.0];
/// Weights are priced at four and a half bits, but many get more and so cost less.
const WEIGHT_SHARE: f64 = 0.6;
/// One token in this many is kept. It is odd, so that it does not keep meeting the first of a chunk.
const STRIDE: usize = 29;

/// Some tokens' inputs to a matrix, and the gradients there.
#[derive(Default)]
pub struct Glimpse {
    inputs: Vec<f32>,
    gradients: Vec<f32>,
    seen: usize,
}

impl Glimpse {
    pub fn add(&mut self, inputs: &[f32], gradients: &[f32], width: usize) {
        for (input, gradient) in inputs.chunks(width).zip(gradients.chunks(width)) {
            self.seen += 1;
            if self.seen % STRIDE == 2 {
                self.inputs.extend(input);
                self.gradients.extend(gradient);
            }
        }
    }

    /// The KLD from llama.cpp's rounding of the inputs to eight bits, in blocks of 32 and of 256.
    pub fn input_rounding(&self, scales: &[f32]) -> [f32; 2] {
        let (mut costs, inverses) = ([0.0; 2], scales.iter().map(|scale| scale.recip()).collect::<Vec<_>>());
        vectorized!(
            for (input, gradient) in self.inputs.chunks(scales.len()).zip(self.gradients.chunks(scales.len())) {
                let [mut wide_peak, mut wide_energy] = [0.0_f32; 2];
                for (index, scales) in scales.as_chunks::<32>().0.iter().enumerate() {
                    let [input, gradient, inverses] =
                        [input, gradient, &inverses[..]].map(|all| &all[32 * index..][..32]);
                    let peak = f32::from_bits(
                        (0..32).fold(0, |peak, at| peak.max((input[at] * inverses[at]).abs().to_bits())),
                    );
                    let energy =
                        reduce::sum_pairs(gradient, scales, |gradient, scale| (gradient * scale).powi(2)) as f32;
                    costs[0] += f64::from(peak * peak * energy);
                    (wide_peak, wide_energy) = (wide_peak.max(peak), wide_energy + energy);
                    if index % 8 == 7 {
                        costs[1] += f64::from(wide_peak * wide_peak * wide_energy);
                        [wide_peak, wide_energy] = [0.0; 2];
                    }
                }
            }
        );
        let tokens = (self.inputs.len() / scales.len()).max(1) as f64;
        costs.map(|cost| (cost / tokens / (2.0 * 12.0 * 127.0 * 127.0)) as f32)
    }
}

/// `consumers` are the matrices that the input feeds. Channels that come from one row share a scale.
pub fn choose(origin: Option<&Origin>, energies: &[f32], pivots: &[f32], consumers: &[(Sample, &Glimpse)]) -> Vec<f32> {
    let width = energies.len();
    let Some(Origin { rows, .. }) = origin.filter(|_| width.is_multiple_of(32)) else { return vec![1.0; width] };
    let mut sums = vec![[1e-30_f64; 3]; rows.iter().max().map_or(0, |last| last + 1)];
    let weight_rows = consumers.iter().flat_map(|(sample, _)| sample.values.chunks(width));
    let weight_rows: Vec<_> = weight_rows.map(|row| (row, reduce::energy(row).max(1e-30))).collect();
    for (column, &row) in rows.iter().enumerate() {
        let weight: f64 = weight_rows.iter().map(|(row, energy)| f64::from(row[column]).powi(2) / energy).sum();
        // The sample is small, so each column's weights are taken to be somewhat like the others'.
        let own = [
            f64::from(energies[column].max(pivots[column])),
            pivots[column].into(),
            weight + (SAMPLED_ROWS / 2) as f64 / width as f64,
        ];
        sums[row] = [0, 1, 2].map(|at| sums[row][at] + own[at]);
    }
    let priced = |&(first, second): &(f64, f64)| {
        let raw = |&row: &usize| {
            let [energy, pivot, weight] = sums[row];
            (pivot / weight).powf(first) * (energy / pivot).powf(second)
        };
        let raw: Vec<_> = rows.iter().map(raw).collect();
        let median = *raw.clone().select_nth_unstable_by(width / 2, f64::total_cmp).1;
        let scales: Vec<_> = raw.iter().map(|own| ((own / median) as f32).clamp(RANGE[0], RANGE[1])).collect();
        let pivots: Vec<_> = pivots.iter().zip(&scales).map(|(pivot, scale)| pivot / (scale * scale)).collect();
        let (dtype, block) = if width.is_multiple_of(256) { (Dtype::Q4_K, 1) } else { (Dtype::Q4_1, 0) };
        let cost = |(sample, glimpse): &(Sample, &Glimpse)| {
            WEIGHT_SHARE * sample.scaled(&scales).fed_cost(dtype, &pivots)
                + f64::from(glimpse.input_rounding(&scales)[block])
        };
        (consumers.iter().map(cost).sum::<f64>(), scales)
    };
    let all: Vec<_> = POWERS.par_iter().map(priced).collect();
    all.into_iter().min_by(|a, b| a.0.total_cmp(&b.0)).expect("there are powers").1
}
