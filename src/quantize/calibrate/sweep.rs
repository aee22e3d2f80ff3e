//! One pass forward through the model and one back, half a layer at a time.
//!
//! The states before each half wait on disk, so memory never follows the model's depth.

use std::sync::Arc;

use rayon::prelude::*;

use super::head;
use super::tally::Tally;
use crate::format::Tensor;
use crate::parallel::waves;
use crate::progress::Task;
use crate::quantize::Imatrix;
use crate::quantize::calibration::{Field, TOKENS};
use crate::runtime::{Decoder, Request};
use crate::tensor::Dtype;
use crate::workshop::{Shelf, Workshop};
use crate::{Error, Result};

/// Going back takes about this many times as long as going forward.
const BACK_COST: usize = 4;

/// What has been measured so far.
pub struct Findings {
    model: String,
    shelf: Arc<Shelf>,
    statistics: Vec<Tensor>,
    pub imatrix: Imatrix,
}

impl Findings {
    pub fn require_finite(&self, matrix: &str, values: &[f32]) -> Result<()> {
        if values.iter().all(|value| value.is_finite()) {
            return Ok(());
        }
        Err(Error::input(format!("cannot calibrate {}", self.model))
            .cause(format!("what passes through {matrix} holds NaN or an infinity"))
            .hint("run `scruple verify` on it to find the tensor"))
    }

    pub fn keep(&mut self, matrix: &str, field: Field, values: &[f32]) -> Result<()> {
        self.require_finite(matrix, values)?;
        let dtype = if matches!(field, Field::RowCorrelations) { Dtype::F16 } else { Dtype::F32 };
        self.statistics.push(self.shelf.put(field.name_for(matrix), dtype, values)?);
        Ok(())
    }
}

pub fn requests(chunks: &[Vec<u32>]) -> Vec<Request> {
    chunks.iter().map(|chunk| Request { tokens: chunk.clone(), keep: 0..chunk.len() }).collect()
}

/// The imatrix, and the tensors of the statistics file.
pub fn measure(decoder: &Decoder, chunks: &[Vec<u32>], workshop: &Workshop) -> Result<(Imatrix, Vec<Tensor>)> {
    let (requests, halves, model) = (requests(chunks), decoder.halves(), &decoder.network.model);
    let tokens: Vec<f32> = chunks.iter().flatten().map(|&token| token as f32).collect();
    let states_bytes = (2 * tokens.len() * decoder.network.hyper.width * halves.len()) as u64;
    let (waiting, shelf) = (workshop.shelf(states_bytes + model.bytes() / 2)?, workshop.shelf(0)?);
    let statistics = vec![shelf.put(TOKENS.into(), Dtype::F32, &tokens)?];
    let mut findings = Findings { model: model.name().into(), shelf, statistics, imatrix: Imatrix::default() };

    let slabs = decoder.embed(&requests)?;
    let head_cost = 3 * halves.len() * decoder.head().info.bytes() as usize / model.bytes() as usize;
    let steps = slabs.len() * (halves.len() * (1 + BACK_COST) + head_cost);
    let task: Task = workshop.task(&format!("Calibrating {} on {} tokens", model.name(), tokens.len()), steps);
    let mut before = Vec::new();
    for &half in &halves {
        let sublayer = decoder.load(half, &slabs, false)?;
        let step = |slab: &crate::runtime::Slab| {
            let states = waiting.put(String::new(), Dtype::BF16, &slab.values())?;
            sublayer.advance(slab).map(|_| task.advance(1)).map(|()| states)
        };
        before.push(slabs.par_iter().with_max_len(1).map(step).collect::<Result<Vec<_>>>()?);
    }

    let (gradients, head) = head::Head::measure(decoder, slabs, &requests, &|| task.advance(head_cost as u64))?;
    for (&half, states) in halves.iter().zip(before).rev() {
        let sublayer = decoder.load(half, &gradients, true)?;
        let mut tallies = decoder.sites(half).map(|site| Tally::new(model, site));
        waves(
            gradients.len(),
            |at| sublayer.backward(&gradients[at].with_values(states[at].values()?)?, &gradients[at]),
            |_, traffic| {
                tallies.par_iter_mut().zip(traffic).for_each(|(tally, traffic)| tally.add(&traffic));
                task.advance(BACK_COST as u64);
            },
        )?;
        drop(sublayer);
        tallies.into_iter().try_for_each(|tally| tally.finish(&mut findings))?;
    }
    head.finish(decoder, &gradients, &tokens, &mut findings)?;
    Ok((findings.imatrix, findings.statistics))
}
