//! Sums over the tokens that pass one input and the matrices that it feeds.

use std::ops::Range;

use rayon::prelude::*;

use super::scales::{self, Glimpse};
use super::sweep::Findings;
use crate::Result;
use crate::format::{Model, Tensor};
use crate::quantize::calibration::Field;
use crate::quantize::cost::{self, RowFeedback};
use crate::quantize::sample::{Costs, Sample};
use crate::runtime::{Origin, Site, Traffic};
use crate::tensor::product::View;
use crate::tensor::reduce;
use crate::tensor::simd::vectorized;
use crate::tensor::symmetric::Lower;

/// Adds each column's squares to `sums`, and returns each row's.
pub fn add_squares(values: &[f32], sums: &mut [f32]) -> Vec<f32> {
    let rows = values.chunks(sums.len());
    let of_row = |row: &[f32]| {
        vectorized!(sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += value * value));
        reduce::energy(row) as f32
    };
    rows.map(of_row).collect()
}

/// How much each token counts, from its squared gradient. One draw's gradient is noisy, so the
/// differences between tokens are softened, and none counts for nothing.
pub fn token_weights(energies: &[f32]) -> Vec<f32> {
    let (power, floor) = (0.75, 0.2);
    let softened: Vec<_> = energies.iter().map(|energy| energy.powf(power)).collect();
    let mean = (softened.iter().sum::<f32>() / energies.len() as f32).max(f32::MIN_POSITIVE);
    softened.iter().map(|own| (1.0 - floor) * own / mean + floor).collect()
}

struct Matrix {
    tensor: Tensor,
    energies: Vec<f32>,
    bands: Vec<Lower>,
    glimpse: Glimpse,
}

pub struct Tally {
    matrices: Vec<Matrix>,
    origin: Option<Origin>,
    squares: Vec<f32>,
    moments: Lower,
    token_weights: Vec<f32>,
}

impl Tally {
    pub fn new(model: &Model, site: Site) -> Self {
        let tensors: Vec<_> = site.matrices.iter().map(|name| model.tensor(name).expect("a sound network")).collect();
        let columns = tensors[0].info.row_len();
        let matrix = |tensor @ Tensor { info, .. }: &Tensor| Matrix {
            energies: vec![0.0; info.elements() / columns],
            bands: cost::bands(info).map(|band| Lower::zeros(band.len())).collect(),
            glimpse: Glimpse::default(),
            tensor: tensor.clone(),
        };
        Self {
            matrices: tensors.into_iter().map(matrix).collect(),
            origin: site.origin,
            squares: vec![0.0; columns],
            moments: Lower::zeros(columns),
            token_weights: Vec::new(),
        }
    }

    pub fn add(&mut self, Traffic { input, gradients }: &Traffic) {
        let of_matrix = |(matrix, [at_output, at_input]): (&mut Matrix, &[Vec<f32>; 2])| {
            matrix.glimpse.add(input, at_input, matrix.tensor.info.row_len());
            let energies = add_squares(at_output, &mut matrix.energies);
            // A few tokens have most of the gradient, and would alone decide the correlations.
            let (mut tempered, rows, power) = (at_output.clone(), matrix.energies.len(), -0.25);
            for (row, energy) in tempered.chunks_mut(rows).zip(&energies) {
                let factor = energy.max(1e-30).powf(power);
                row.iter_mut().for_each(|value| *value *= factor);
            }
            for (moments, band) in matrix.bands.iter_mut().zip(cost::bands(&matrix.tensor.info)) {
                moments.add_outer_products(View::new(&tempered, rows).columns(band), 1.0);
            }
            energies
        };
        let energies: Vec<_> = self.matrices.par_iter_mut().zip(gradients).map(of_matrix).collect();
        let total = |token| energies.iter().map(|energies: &Vec<f32>| energies[token]).sum();
        let weights = token_weights(&(0..energies[0].len()).map(total).collect::<Vec<_>>());
        cost::add_weighted(&mut self.moments, input, &weights);
        self.token_weights.extend(weights);
        add_squares(input, &mut self.squares);
    }

    pub fn finish(self, findings: &mut Findings) -> Result<()> {
        let (first, tokens) = (&self.matrices[0].tensor.info.name, self.token_weights.len());
        let per_token = |sums: &[f32]| sums.iter().map(|sum| sum / tokens as f32).collect::<Vec<_>>();
        let columns = per_token(&self.moments.diagonal());
        findings.require_finite(first, &columns)?;
        findings.keep(first, Field::TokenWeights, &self.token_weights)?;
        let pivots = per_token(&cost::column_feedback(&self.moments, &vec![1.0; columns.len()], tokens).pivots());
        let mut consumers = Vec::new();
        for Matrix { tensor: tensor @ Tensor { info, .. }, energies, bands, glimpse } in &self.matrices {
            let energies = per_token(energies);
            findings.keep(&info.name, Field::Rows, &energies)?;
            let of_band = |(moments, band): (&Lower, Range<usize>)| {
                let inverses: Vec<_> = moments.diagonal().iter().map(|own| own.max(1e-30).sqrt().recip()).collect();
                let correlation = |a, b| (moments.at(a, b) * inverses[a] * inverses[b]).clamp(-1.0, 1.0);
                let triangle: Vec<_> = Lower::from_fn(band.len(), correlation).triangle().collect();
                let ones = vec![1.0; band.len()];
                (RowFeedback::new(&triangle, &energies[band], &ones, tokens).pivots, triangle)
            };
            let bands: Vec<_> = bands.iter().zip(cost::bands(info)).collect();
            let (row_pivots, triangles): (Vec<_>, Vec<_>) = bands.into_par_iter().map(of_band).unzip();
            findings.keep(&info.name, Field::RowPivots, &row_pivots.concat())?;
            findings.keep(&info.name, Field::RowCorrelations, &triangles.concat())?;
            consumers
                .push((Sample::draw(tensor, &Costs { columns: pivots.clone(), rows: row_pivots.concat() })?, glimpse));
        }
        let scales = scales::choose(self.origin.as_ref(), &columns, &pivots, &consumers);
        for Matrix { tensor: Tensor { info, .. }, glimpse, .. } in &self.matrices {
            let rounding = glimpse.input_rounding(&scales);
            let fields = [
                (Field::Columns, &columns[..]),
                (Field::ColumnPivots, &pivots),
                (Field::Scales, &scales),
                (Field::InputRounding, &rounding),
            ];
            fields.into_iter().try_for_each(|(field, values)| findings.keep(&info.name, field, values))?;
            findings.imatrix.insert(&info.name, per_token(&self.squares));
        }
        Ok(())
    }
}
