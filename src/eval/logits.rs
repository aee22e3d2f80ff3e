//! From rows of logits to likelihoods and divergences.

use rayon::prelude::*;

use crate::parallel::spans;
use crate::progress::Task;
use crate::runtime::{Decoder, Request};
use crate::tensor::simd::vectorized;
use crate::tensor::{math, reduce};
use crate::{Error, Result};

/// llama-perplexity leaves out the tokens to which the reference gives less log-probability than
/// this. Doing the same keeps the figures comparable.
const KLD_FLOOR: f32 = -16.0;

/// What a model made of one position.
pub struct Prediction {
    /// The negative log-likelihood of the token that really follows.
    pub nll: f64,
    /// Whether that token is the likeliest.
    pub is_greedy: bool,
    pub kld: f64,
}

/// A sequence whose tokens from `scored_from` on are predicted.
#[derive(Clone)]
pub struct Sequence {
    pub tokens: Vec<u32>,
    pub scored_from: usize,
}

impl Sequence {
    fn request(&self) -> Request {
        let seen = self.tokens.len() - 1;
        Request { tokens: self.tokens[..seen].into(), keep: self.scored_from - 1..seen }
    }
}

/// The largest logit, and the logarithm of the sum of exponentials.
fn normalizer(logits: &[f32]) -> (f32, f64) {
    vectorized! {
        let largest = reduce::maximum(logits);
        let sum = reduce::sum_pairs(logits, logits, #[inline(always)] |logit, _| math::exp(logit as f32 - largest).into());
        (largest, f64::from(largest) + sum.ln())
    }
}

fn predict(logits: &[f32], reference: Option<&[f32]>, target: usize) -> Prediction {
    let (largest, total) = normalizer(logits);
    let divergence = |reference: &[f32]| {
        let reference_total = normalizer(reference).1;
        vectorized!(reduce::sum_pairs(
            reference,
            logits,
            #[inline(always)]
            |p, q| {
                let (log_p, log_q) = (p - reference_total, q - total);
                let term = f64::from(math::exp(log_p as f32)) * (log_p - log_q);
                if log_p <= f64::from(KLD_FLOOR) { 0.0 } else { term }
            }
        ))
    };
    Prediction {
        nll: total - f64::from(logits[target]),
        is_greedy: logits[target] == largest && !logits[..target].contains(&largest),
        kld: reference.map_or(0.0, divergence),
    }
}

/// The steps that [`predictions`] advances its task by.
pub fn steps(decoders: &[&Decoder], sequences: &[Sequence]) -> u64 {
    let requests: Vec<_> = sequences.iter().map(Sequence::request).collect();
    decoders.iter().map(|decoder| decoder.steps(&requests)).sum()
}

/// Runs every sequence and hands `collect` its predictions, in order. A second decoder is the
/// reference for KLD.
pub fn predictions(
    decoders: &[&Decoder],
    sequences: &[Sequence],
    task: &Task,
    mut collect: impl FnMut(&[Prediction]),
) -> Result<()> {
    let (subject, mut rest) = (decoders[0], sequences);
    let vocab = subject.network.hyper.vocab;
    while !rest.is_empty() {
        let mut tokens = 0;
        let fitting = rest.iter().take_while(|sequence| {
            tokens += sequence.tokens.len();
            tokens <= subject.batch_tokens()
        });
        let batch;
        (batch, rest) = rest.split_at(fitting.count().max(1));

        let requests: Vec<_> = batch.iter().map(Sequence::request).collect();
        let targets: Vec<usize> = batch
            .iter()
            .flat_map(|sequence| &sequence.tokens[sequence.scored_from..])
            .map(|&token| token as usize)
            .collect();
        targets.iter().try_for_each(|&target| subject.require_token(target))?;
        let states = decoders.iter().map(|decoder| decoder.run(&requests, task)).collect::<Result<Vec<_>>>()?;
        let mut all = Vec::new();
        for rows in spans(targets.len(), subject.logit_rows()) {
            let logits = decoders.iter().zip(&states).map(|(decoder, states)| decoder.logits(states, rows.clone()));
            let logits = logits.collect::<Result<Vec<_>>>()?;
            let row = |of: usize, at: usize| logits.get(of).map(|logits| &logits[at * vocab..][..vocab]);
            all.par_extend(
                logits[0]
                    .par_chunks(vocab)
                    .enumerate()
                    .map(|(at, own)| predict(own, row(1, at), targets[rows.start + at])),
            );
        }
        if all.iter().any(|prediction| !(prediction.nll + prediction.kld).is_finite()) {
            return Err(Error::input(format!("cannot score {}", subject.network.model.name()))
                .cause("the logits hold NaN or an infinity")
                .hint("run `scruple verify` on it, and on its reference, to find the tensor"));
        }
        let mut all = &all[..];
        for request in &requests {
            collect(all.split_off(..request.keep.len()).expect("one prediction for each kept position"));
        }
    }
    Ok(())
}
