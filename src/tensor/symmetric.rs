//! Symmetric matrices: sums of outer products, and their Cholesky factors.

use rayon::prelude::*;

use super::product::{Packed, Precision, View};
use super::reduce;
use crate::parallel::spans;

/// Diagonal blocks of this size are factored entry by entry, and the rest by products.
const BLOCK: usize = 128;

/// Row-major. Only the diagonal and what lies below it mean anything.
#[derive(Clone)]
pub struct Lower {
    pub size: usize,
    pub values: Vec<f32>,
}

impl Lower {
    pub fn zeros(size: usize) -> Self {
        Self { size, values: vec![0.0; size * size] }
    }

    pub fn from_fn(size: usize, entry: impl Fn(usize, usize) -> f32 + Sync) -> Self {
        let mut matrix = Self::zeros(size);
        matrix.values.par_chunks_mut(size).enumerate().for_each(|(row, values)| {
            values[..=row].iter_mut().enumerate().for_each(|(column, value)| *value = entry(row, column));
        });
        matrix
    }

    /// From the rows of the triangle, end to end.
    pub fn from_triangle(size: usize, triangle: &[f32]) -> Self {
        Self::from_fn(size, |row, column| triangle[row * (row + 1) / 2 + column])
    }

    pub fn triangle(&self) -> impl Iterator<Item = f32> {
        self.values.chunks(self.size).enumerate().flat_map(|(row, values)| &values[..=row]).copied()
    }

    /// An entry of the symmetric matrix that this is half of.
    #[inline]
    pub fn at(&self, row: usize, column: usize) -> f32 {
        self.values[row.max(column) * self.size + row.min(column)]
    }

    pub fn diagonal(&self) -> Vec<f32> {
        self.values.iter().step_by(self.size + 1).copied().collect()
    }

    pub fn view(&self) -> View<'_> {
        View::new(&self.values, self.size)
    }

    /// Adds `factor` times the outer product of each sample, which is a row, with itself.
    pub fn add_outer_products(&mut self, samples: View, factor: f32) {
        Packed::new(samples, Precision::Fast).add_lower(samples.t(), factor, &mut self.values, self.size);
    }

    /// `L` such that `L Lᵀ` is this matrix. `None` unless it is positive definite.
    pub fn cholesky(mut self) -> Option<Self> {
        let size = self.size;
        for block in spans(size, BLOCK) {
            for row in block.clone() {
                for column in block.start..=row {
                    let [ours, theirs] = [row, column].map(|at| &self.values[at * size..][block.start..column]);
                    let rest = f64::from(self.values[row * size + column]) - reduce::dot(ours, theirs);
                    let entry = if row == column { rest.sqrt() } else { rest / f64::from(self.at(column, column)) };
                    (entry.is_finite() && (row != column || entry > 0.0)).then_some(())?;
                    self.values[row * size + column] = entry as f32;
                }
            }
            if block.end == size {
                break;
            }
            let inverse = self.inverse_of_block(block.clone());
            let below = self.view().rows(block.end..size).columns(block.clone());
            let panel = Packed::new(inverse.view().t(), Precision::Exact).times(below);
            let rest = &mut self.values[block.end * size..];
            for (row, solved) in rest.chunks_mut(size).zip(panel.chunks(block.len())) {
                row[block.clone()].copy_from_slice(solved);
            }
            let panel = View::new(&panel, block.len());
            Packed::new(panel.t(), Precision::Exact).add_lower(panel, -1.0, &mut rest[block.end..], size);
        }
        Some(self)
    }

    /// The inverse of a diagonal block of a triangular matrix, with zeros above its diagonal.
    pub fn inverse_of_block(&self, block: std::ops::Range<usize>) -> Self {
        let (size, mut inverse) = (block.len(), Self::zeros(block.len()));
        for row in 0..size {
            let (earlier, own) = inverse.values.split_at_mut(row * size);
            let entries = &self.values[(block.start + row) * self.size + block.start..];
            own[row] = 1.0;
            for (earlier, entry) in earlier.chunks(size).zip(entries) {
                own[..row].iter_mut().zip(earlier).for_each(|(own, earlier)| *own -= entry * earlier);
            }
            own[..=row].iter_mut().for_each(|own| *own /= entries[row]);
        }
        inverse
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_factor_of_min_i_j_is_all_ones() {
        let factor = Lower::from_fn(300, |_, column| column as f32 + 1.0).cholesky().unwrap();
        assert!(factor.triangle().all(|entry| (entry - 1.0).abs() < 1e-4));
        assert!(Lower::from_fn(300, |_, _| 1.0).cholesky().is_none());
    }
}
