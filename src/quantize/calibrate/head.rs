//! Both ends of the model: where the gradient starts, and the embedding, where it arrives.
//!
//! At each position a token is drawn from the model's own distribution. The second moments of the
//! gradient of that draw's log-likelihood are the Fisher information, which is the curvature of KLD.

use rayon::prelude::*;

use super::scales::Glimpse;
use super::sweep::Findings;
use super::tally::{add_squares, token_weights};
use crate::Result;
use crate::quantize::calibration::Field;
use crate::quantize::cost;
use crate::random::Stream;
use crate::runtime::{Decoder, Request, Slab, softmax};
use crate::tensor::product::View;
use crate::tensor::reduce;
use crate::tensor::symmetric::Lower;

const EMBEDDING: &str = "token_embd.weight";

pub struct Head {
    /// For each token of the vocabulary, its expected squared gradient, summed over positions.
    energies: Vec<f32>,
    squares: Vec<f32>,
    moments: Lower,
    token_weights: Vec<f32>,
    glimpse: Glimpse,
}

/// Turns logits into the gradient of a draw's loss at the head's product. `draw` lies in `[0, 1)`.
/// Adds each token's expected squared gradient to `energies`, and returns their sum.
fn draw_gradient(row: &mut [f32], draw: f32, (scale, cap): (f32, Option<f32>), energies: &mut [f32]) -> f32 {
    let slopes: Option<Vec<_>> = cap.map(|cap| row.iter().map(|logit| 1.0 - (logit / cap).powi(2)).collect());
    softmax(row);
    let mut below = 0.0;
    let block = row.chunks(256).position(|block| {
        let sum = reduce::magnitude_sum(block);
        below += sum;
        below > f64::from(draw) && {
            below -= sum;
            true
        }
    });
    let start = 256 * block.unwrap_or(0);
    let drawn = (start..row.len()).find(|&token| {
        below += f64::from(row[token]);
        below > f64::from(draw)
    });
    energies.iter_mut().zip(&*row).for_each(|(energy, p)| *energy += p * (1.0 - p) * scale * scale);
    let spread = 1.0 - reduce::energy(row) as f32;
    row[drawn.unwrap_or(start)] -= 1.0;
    row.iter_mut().for_each(|gradient| *gradient *= scale);
    row.iter_mut().zip(slopes.iter().flatten()).for_each(|(gradient, slope)| *gradient *= slope);
    spread.max(0.0)
}

impl Head {
    /// From the slabs after the last layer, the gradients there.
    pub fn measure(
        decoder: &Decoder,
        slabs: Vec<Slab>,
        mut requests: &[Request],
        advance: &dyn Fn(),
    ) -> Result<(Vec<Slab>, Self)> {
        let (hyper, draws) = (&decoder.network.hyper, Stream::new(0, "calibration draws"));
        let (vocab, width) = (hyper.vocab, hyper.width);
        let mut head = Self {
            energies: vec![0.0; vocab],
            squares: vec![0.0; width],
            moments: Lower::zeros(width),
            token_weights: Vec::new(),
            glimpse: Glimpse::default(),
        };
        let (mut gradients, mut slabs) = (Vec::new(), slabs.into_iter().peekable());
        while slabs.peek().is_some() {
            // Reading the head is a good part of the work, so slabs share it.
            let batch: Vec<_> = slabs.by_ref().take(2).collect();
            let own =
                requests.split_off(..batch.iter().map(Slab::sequences).sum()).expect("a request for each sequence");
            let states = decoder.states(&batch, own)?;
            let (mut logits, mut uniform) = (decoder.logits(&states, 0..states.rows())?, vec![0.0; states.rows()]);
            draws.fill_uniform(head.token_weights.len(), &mut uniform);
            let of_rows = |(logits, uniform): (&mut [f32], &[f32])| {
                let mut energies = vec![0.0; vocab];
                let of_row =
                    |(row, &draw)| draw_gradient(row, draw, (hyper.logit_scale, hyper.logit_cap), &mut energies);
                (logits.chunks_mut(vocab).zip(uniform).map(of_row).collect::<Vec<_>>(), energies)
            };
            let (spreads, energies): (Vec<_>, Vec<_>) =
                logits.par_chunks_mut(64 * vocab).zip(uniform.par_chunks(64)).map(of_rows).unzip();
            energies.iter().for_each(|part| head.energies.iter_mut().zip(part).for_each(|(sum, part)| *sum += part));

            let (inputs, weights, at_states) =
                (states.values(), token_weights(&spreads.concat()), decoder.head_back(&logits)?);
            cost::add_weighted(&mut head.moments, &inputs, &weights);
            head.token_weights.extend(weights);
            add_squares(&inputs, &mut head.squares);
            head.glimpse.add(&inputs, &at_states, width);
            let mut rest = &at_states[..];
            for slab in &batch {
                let own = rest.split_off(..slab.rows() * width).expect("a gradient for each token");
                gradients.push(decoder.states_back(slab, own.into())?);
                advance();
            }
        }
        Ok((gradients, head))
    }

    /// `gradients` are those at the embedded `tokens`.
    pub fn finish(self, decoder: &Decoder, gradients: &[Slab], tokens: &[f32], findings: &mut Findings) -> Result<()> {
        let (hyper, output, count) = (&decoder.network.hyper, &decoder.head().info.name, tokens.len() as f32);
        let (mut looked_up, mut by_token, mut tokens) =
            (Lower::zeros(hyper.width), vec![0.0; hyper.vocab], tokens.iter());
        let factor = hyper.embedding_scale.powi(2) / count;
        for gradient in gradients.iter().map(Slab::values) {
            looked_up.add_outer_products(View::new(&gradient, hyper.width), factor);
            for (row, &token) in gradient.chunks(hyper.width).zip(tokens.by_ref()) {
                by_token[token as usize] += factor * reduce::energy(row) as f32;
            }
        }
        // Each use of a matrix is a cost on its columns, and each row's share of that cost's trace.
        let (mut predicting, total) = (self.moments, self.energies.iter().sum::<f32>() / count);
        predicting.values.iter_mut().for_each(|value| *value *= total / count);
        let trace: f32 = predicting.diagonal().iter().sum();
        let shares: Vec<_> = self.energies.iter().map(|energy| energy / count / total.max(1e-30) * trace).collect();
        let rounding = self.glimpse.input_rounding(&vec![1.0; hyper.width]);
        let mut uses = vec![(output.as_str(), predicting, shares, rounding)];
        if output == EMBEDDING {
            let (_, moments, shares, _) = &mut uses[0];
            moments
                .values
                .iter_mut()
                .zip(looked_up.values)
                .chain(shares.iter_mut().zip(by_token))
                .for_each(|(sum, more)| *sum += more);
        } else {
            findings.imatrix.insert(output, self.squares.iter().map(|sum| sum / count).collect());
            uses.push((EMBEDDING, looked_up, by_token, [0.0; 2]));
        }

        for (name, moments, shares, rounding) in uses {
            let (columns, ones) = (moments.diagonal(), vec![1.0; hyper.width]);
            findings.require_finite(name, &columns)?;
            let trace = columns.iter().sum::<f32>().max(1e-30);
            let rows: Vec<_> = shares.iter().map(|share| share / trace).collect();
            let pivots = cost::column_feedback(&moments, &ones, self.token_weights.len()).pivots();
            let fields = [
                (Field::Columns, &columns[..]),
                (Field::ColumnPivots, &pivots),
                (Field::Scales, &ones),
                (Field::Rows, &rows),
                (Field::RowPivots, &rows),
                (Field::InputRounding, &rounding),
                (Field::Moments, &moments.triangle().collect::<Vec<_>>()),
            ];
            fields.into_iter().try_for_each(|(field, values)| findings.keep(name, field, values))?;
        }
        Ok(())
    }
}
