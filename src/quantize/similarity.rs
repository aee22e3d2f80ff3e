//! How much plain rounding changes a tensor, as one less its structural similarity (Wang et al., 2004).

use super::utility::bits;
use crate::Result;
use crate::format::Tensor;
use crate::tensor::Dtype;

/// Values are taken from the middle of the tensor, so that a dry run stays quick.
const SAMPLE: usize = 1 << 15;
const WINDOW: usize = 256;
const BAND: usize = 64;
/// The types that are probed, with the bits and block size of the grid that stands for each.
const PROBES: [(Dtype, u32, usize); 4] =
    [(Dtype::Q4_K, 4, 256), (Dtype::Q5_K, 5, 256), (Dtype::Q6_K, 6, 256), (Dtype::Q8_0, 8, 32)];

#[derive(Clone, Copy, Default)]
pub struct Dissimilarity([f64; PROBES.len()]);

fn extremes(values: &[f32]) -> (f32, f32) {
    values.iter().fold((f32::MAX, f32::MIN), |(least, most), &value| (least.min(value), most.max(value)))
}

fn rounded(values: &[f32], bits: u32, block: usize) -> Vec<f32> {
    let mut rounded = values.to_vec();
    for block in rounded.chunks_mut(block) {
        let (least, most) = extremes(block);
        let step = ((most - least) / ((1 << bits) - 1) as f32).max(f32::MIN_POSITIVE);
        block.iter_mut().for_each(|value| *value = least + step * ((*value - least) / step + 0.5) as u32 as f32);
    }
    rounded
}

fn similarity(a: &[f32], b: &[f32], range: f64) -> f64 {
    let mut sums = [0.0; 5];
    for (a, b) in a.iter().zip(b).map(|(&a, &b)| (f64::from(a), f64::from(b))) {
        sums.iter_mut().zip([a, b, a * a, b * b, a * b]).for_each(|(sum, term)| *sum += term);
    }
    let [a, b, aa, bb, ab] = sums.map(|sum| sum / a.len() as f64);
    let [c1, c2] = [0.01, 0.03].map(|share| (share * range * share * range).max(1e-100));
    (2.0 * a * b + c1) / (a * a + b * b + c1) * (2.0 * (ab - a * b) + c2) / (aa - a * a + bb - b * b + c2)
}

impl Dissimilarity {
    /// With `energy`, bands of columns count by the mean square of their inputs.
    pub fn measure(tensor: &Tensor, energy: Option<&[f32]>) -> Result<Self> {
        let (elements, row) = (tensor.info.elements(), tensor.info.row_len());
        let start = elements / 2 / SAMPLE * SAMPLE;
        let values = tensor.read_values(start..elements.min(start + SAMPLE))?;
        let ((least, most), window) = (extremes(&values), if energy.is_some() { BAND } else { WINDOW });
        let weight = |index: usize| {
            energy.map_or(1.0, |energy| (0..BAND).map(|at| f64::from(energy[(start + index * BAND + at) % row])).sum())
        };
        Ok(Self(PROBES.map(|(_, bits, block)| {
            let (rounded, mut sum, mut total) = (rounded(&values, bits, block), 0.0, 1e-300);
            for (index, (a, b)) in values.chunks(window).zip(rounded.chunks(window)).enumerate() {
                (sum, total) =
                    (sum + weight(index) * (1.0 - similarity(a, b, f64::from(most - least))), total + weight(index));
            }
            sum / total
        })))
    }

    /// Linear in bits between the probes, and below them.
    pub fn at(&self, dtype: Dtype) -> f64 {
        if !dtype.is_quantized() {
            return 0.0;
        }
        let upper = PROBES.iter().position(|probe| bits(probe.0) >= bits(dtype)).unwrap_or(PROBES.len() - 1).max(1);
        let (low, high) = (bits(PROBES[upper - 1].0), bits(PROBES[upper].0));
        (self.0[upper - 1] + (self.0[upper] - self.0[upper - 1]) * (bits(dtype) - low) / (high - low)).clamp(0.0, 1.0)
    }
}
