//! A few rows of a matrix, which are really encoded to learn what a type would cost all of it.

use crate::Result;
use crate::format::Tensor;
use crate::parallel::spans;
use crate::tensor::rounding::{Effort, Feedback};
use crate::tensor::simd::vectorized;
use crate::tensor::{BLOCK_ELEMENTS, Dtype, reduce};

pub const SAMPLED_ROWS: usize = 32;

/// A squared error costs its column's number times its row's.
pub struct Costs {
    pub columns: Vec<f32>,
    /// Empty if all rows count alike.
    pub rows: Vec<f32>,
}

fn weighted_energy(row: &[f32], costs: &[f32]) -> f64 {
    vectorized!(reduce::sum_pairs(row, costs, |value, cost| value * value * cost))
}

/// Rows drawn in proportion to what they would cost if they were lost altogether.
pub struct Sample {
    pub values: Vec<f32>,
    /// The cost of losing every row.
    pub total: f64,
}

impl Sample {
    pub fn draw(tensor: &Tensor, costs: &Costs) -> Result<Self> {
        let (columns, mut total, mut running) = (tensor.info.row_len(), 0.0, Vec::new());
        for span in spans(tensor.info.elements(), (16 * BLOCK_ELEMENTS).next_multiple_of(columns)) {
            for row in tensor.read_values(span)?.chunks(columns) {
                let own =
                    weighted_energy(row, &costs.columns) * f64::from(*costs.rows.get(running.len()).unwrap_or(&1.0));
                // Verification reports what is not finite; the allocator needs only to get past it.
                total += if own.is_finite() { own } else { 0.0 };
                running.push(total);
            }
        }
        let mut values = Vec::new();
        for at in 0..SAMPLED_ROWS {
            let row = running.partition_point(|&sum| sum < total * (at as f64 + 0.5) / SAMPLED_ROWS as f64);
            let start = row.min(running.len() - 1) * columns;
            values.extend(tensor.read_values(start..start + columns)?);
        }
        Ok(Self { values, total })
    }

    /// The same rows, with their columns multiplied.
    pub fn scaled(&self, scales: &[f32]) -> Self {
        Self {
            values: self.values.iter().zip(scales.iter().cycle()).map(|(value, scale)| value * scale).collect(),
            total: self.total,
        }
    }

    /// The KLD from rounding the whole matrix, where errors cost these amounts after feedback.
    pub fn fed_cost(&self, dtype: Dtype, pivots: &[f32]) -> f64 {
        let encode = |values: &[f32], bytes: &mut [u8]| {
            Feedback::independent(pivots).encode(dtype, Effort::Normal, values, bytes)
        };
        self.total / 2.0 * self.relative_error(dtype, pivots, encode)
    }

    /// The error as a share of the rows' energy.
    pub fn relative_error(&self, dtype: Dtype, costs: &[f32], encode: impl Fn(&[f32], &mut [u8])) -> f64 {
        // Codebook types are the user's own choice, and are not priced.
        let Some(decode) = dtype.decoder() else { return 0.0 };
        let (mut bytes, mut errors) = (vec![0; dtype.bytes_for(self.values.len())], vec![0.0; self.values.len()]);
        encode(&self.values, &mut bytes);
        decode(&bytes, &mut errors);
        errors.iter_mut().zip(&self.values).for_each(|(error, value)| *error -= value);
        let rows = errors.chunks(costs.len()).zip(self.values.chunks(costs.len()));
        let shares = rows.map(|(error, row)| weighted_energy(error, costs) / weighted_energy(row, costs));
        shares.filter(|share| share.is_finite()).sum::<f64>() / SAMPLED_ROWS as f64
    }
}
