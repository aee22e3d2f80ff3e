//! The forward pass, one layer at a time over a whole batch.
//!
//! Invariant: only half a layer's weights are in memory at once, so memory follows the model's
//! width and the batch, never its depth.

use std::collections::HashMap;
use std::ops::Range;

use candle_core::Tensor;
use rayon::prelude::*;

use super::layers::Loader;
use super::ops;
use super::sublayer::{Half, Site, Slab, Sublayer};
use crate::arch::{Mixer, Network};
use crate::format::Model;
use crate::parallel::spans;
use crate::progress::Task;
use crate::tensor::BLOCK_ELEMENTS;
use crate::tensor::product::{Packed, Precision, View};
use crate::{Error, Result, text};

/// Sequences are packed into matrices of about this many rows, which threads work on side by side.
const SLAB_TOKENS: usize = 512;
/// The most activations in a batch, and the most logits at once: 128 MB of each.
const BUDGET_VALUES: usize = 32 << 20;

/// A sequence to run, and the positions whose logits are wanted.
pub struct Request {
    pub tokens: Vec<u32>,
    pub keep: Range<usize>,
}

/// Final hidden states of the kept positions, in order.
pub struct States(Tensor);

impl States {
    pub fn rows(&self) -> usize {
        self.0.dims()[0]
    }

    pub fn values(&self) -> Vec<f32> {
        ops::values(&self.0)
    }
}

pub struct Decoder {
    pub network: Network,
    pub precision: Precision,
}

impl Decoder {
    /// Reads no weights.
    pub fn open(model: &Model) -> Result<Self> {
        let network = Network::open(model)?;
        network.require_sound()?;
        // llama.cpp would use or refuse them; ignoring them could give wrong scores.
        let extras: Vec<_> = network.extras().filter(|name| model.is_gguf() && !name.contains(".nextn.")).collect();
        if !extras.is_empty() {
            return Err(Error::input(format!("cannot run {}", model.name()))
                .cause(format!("the forward pass does not know its tensors {}", text::some_of(&extras))));
        }
        network
            .slots
            .iter()
            .filter_map(|slot| network.find(&slot.gguf))
            .try_for_each(|(_, tensor)| tensor.decoder().map(drop))?;
        Ok(Self { network, precision: Precision::Exact })
    }

    /// How many tokens to pass to [`Decoder::run`] at once.
    pub fn batch_tokens(&self) -> usize {
        (BUDGET_VALUES / self.network.hyper.width).min(16 << 10)
    }

    /// How many rows to ask of [`Decoder::logits`] at once.
    pub fn logit_rows(&self) -> usize {
        (BUDGET_VALUES / self.network.hyper.vocab).max(1)
    }

    /// How far running these requests advances a task.
    pub fn steps(&self, requests: &[Request]) -> u64 {
        (requests.iter().map(|request| request.tokens.len()).sum::<usize>() * 2 * self.network.hyper.layers()) as u64
    }

    pub fn require_token(&self, token: usize) -> Result<()> {
        let (name, vocab) = (self.network.model.name(), self.network.hyper.vocab);
        if token < vocab {
            return Ok(());
        }
        Err(Error::input(format!("the tokenizer of {name} gives token {token}, but the model has {vocab}"))
            .hint("check that the tokenizer belongs to these weights"))
    }

    fn loader(&self, prefix: String) -> Loader<'_> {
        Loader { network: &self.network, prefix, precision: self.precision, goes_back: false }
    }

    fn halves_of(layers: impl Iterator<Item = (usize, Mixer)>) -> Vec<Half> {
        layers.flat_map(|(layer, mixer)| [Some(mixer), None].map(|mixer| Half { layer, mixer })).collect()
    }

    /// In the order that they run.
    pub fn halves(&self) -> Vec<Half> {
        Self::halves_of(self.network.hyper.mixers.iter().copied().enumerate())
    }

    pub fn sites(&self, half: Half) -> [Site; 2] {
        half.sites(&self.loader(format!("blk.{}.", half.layer)))
    }

    pub fn load(&self, half: Half, slabs: &[Slab], goes_back: bool) -> Result<Sublayer<'_>> {
        let longest = slabs.iter().flat_map(|slab| &slab.sequences).map(Range::len).max().unwrap_or(0);
        Sublayer::load(&Loader { goes_back, ..self.loader(format!("blk.{}.", half.layer)) }, half, longest)
    }

    pub fn run(&self, requests: &[Request], task: &Task) -> Result<States> {
        let slabs = self.embed(requests)?;
        self.run_halves(&slabs, self.halves(), task)?;
        self.states(&slabs, requests)
    }

    /// Ends a pass whose slabs have been through every half.
    pub fn states(&self, slabs: &[Slab], requests: &[Request]) -> Result<States> {
        self.finish(slabs, requests, "output_norm")
    }

    /// Runs the multi-token prediction head, if there is one. `states` are those of every position,
    /// and `following` holds the token after each.
    pub fn predict_further(&self, states: &States, following: &[Request], task: &Task) -> Result<Option<States>> {
        let (first, width) = (self.network.hyper.layers(), self.network.hyper.width);
        let head = self.loader(format!("blk.{first}.nextn."));
        let Some(join) = head.optional("eh_proj", Loader::linear)? else { return Ok(None) };
        let (embedding_norm, state_norm) = (head.norm("enorm")?, head.norm("hnorm")?);
        let (mut slabs, mut row) = (self.embed(following)?, 0);
        for slab in &mut slabs {
            let rows = slab.hidden.elem_count() / width;
            let both = [embedding_norm.apply(&slab.hidden)?, state_norm.apply(&states.0.narrow(0, row, rows)?)?];
            slab.hidden = join.apply(&Tensor::cat(&both, 1)?.contiguous()?)?;
            row += rows;
        }
        let layers = (first..first + self.network.hyper.mtp_layers).map(|layer| (layer, Mixer::Full));
        self.run_halves(&slabs, Self::halves_of(layers), task)?;
        self.finish(&slabs, following, &format!("{}shared_head_norm", head.prefix)).map(Some)
    }

    /// Packs the requests into slabs. How they are packed does not depend on the number of threads.
    pub fn embed(&self, requests: &[Request]) -> Result<Vec<Slab>> {
        let (hyper, name) = (&self.network.hyper, self.network.model.name());
        let width = hyper.width;
        let mut tokens: Vec<_> =
            requests.iter().flat_map(|request| &request.tokens).map(|&token| token as usize).collect();
        // In order, neighbouring rows come from one stored block.
        tokens.sort_unstable();
        tokens.dedup();
        tokens.last().into_iter().try_for_each(|&token| self.require_token(token))?;
        if requests.iter().any(|request| request.tokens.len() > hyper.context) {
            return Err(Error::input(format!("{name} takes at most {} tokens at once", hyper.context)));
        }
        let (_, table) = self.network.find("token_embd.weight").expect("a sound network has an embedding");
        let row = |&token: &usize| Ok((token, table.read_values(token * width..(token + 1) * width)?));
        let rows: HashMap<_, _> = tokens.par_iter().with_min_len(64).map(row).collect::<Result<_>>()?;
        let positions = self.loader(String::new()).optional_vector("position_embd.weight")?;

        let total: usize = requests.iter().map(|request| request.tokens.len()).sum();
        let slab_tokens = SLAB_TOKENS.min(total.div_ceil(2).max(128));
        let mut slabs = Vec::new();
        let (mut values, mut sequences) = (Vec::new(), Vec::new());
        for (index, request) in requests.iter().enumerate() {
            let start = values.len();
            values.extend(
                request
                    .tokens
                    .iter()
                    .flat_map(|&token| &rows[&(token as usize)])
                    .map(|value| value * hyper.embedding_scale),
            );
            values[start..].iter_mut().zip(positions.iter().flatten()).for_each(|(value, position)| *value += position);
            sequences.push(start / width..values.len() / width);
            if requests.get(index + 1).is_none_or(|next| values.len() / width + next.tokens.len() > slab_tokens) {
                slabs.push(Slab {
                    hidden: ops::matrix(std::mem::take(&mut values), width)?,
                    sequences: std::mem::take(&mut sequences),
                });
            }
        }
        Ok(slabs)
    }

    fn run_halves(&self, slabs: &[Slab], halves: Vec<Half>, task: &Task) -> Result<()> {
        for half in halves {
            let sublayer = self.load(half, slabs, false)?;
            slabs.par_iter().with_max_len(1).try_for_each(|slab| sublayer.advance(slab).map(drop))?;
            task.advance(slabs.iter().map(|slab| slab.rows() as u64).sum());
        }
        Ok(())
    }

    fn finish(&self, slabs: &[Slab], requests: &[Request], norm: &str) -> Result<States> {
        let width = self.network.hyper.width;
        let sequences = slabs.iter().flat_map(|slab| slab.sequences.iter().map(move |sequence| (slab, sequence.start)));
        let mut kept = Vec::new();
        for ((slab, start), Request { keep, .. }) in sequences.zip(requests) {
            ops::read(&slab.hidden, |hidden| {
                kept.extend(&hidden[(start + keep.start) * width..(start + keep.end) * width])
            });
        }
        self.loader(String::new()).norm(norm)?.in_place(&mut kept);
        ops::matrix(kept, width).map(States)
    }

    /// The output matrix, which may be the embedding.
    pub fn head(&self) -> &crate::format::Tensor {
        let head = self.network.find("output.weight").or_else(|| self.network.find("token_embd.weight"));
        head.expect("a sound network has an embedding").1
    }

    /// The head is read a tile at a time.
    fn tiles(&self) -> impl Iterator<Item = Range<usize>> {
        spans(self.network.hyper.vocab, (2 * BLOCK_ELEMENTS / self.network.hyper.width).next_multiple_of(64).max(64))
    }

    fn tile(&self, tokens: &Range<usize>) -> Result<Vec<f32>> {
        self.head().read_values(tokens.start * self.network.hyper.width..tokens.end * self.network.hyper.width)
    }

    /// One row of logits for each of `rows`, end to end.
    pub fn logits(&self, states: &States, rows: Range<usize>) -> Result<Vec<f32>> {
        let hyper = &self.network.hyper;
        let mut logits = vec![0.0; rows.len() * hyper.vocab];
        let mut tiles: Vec<_> = self.tiles().map(|tokens| (tokens, Vec::new())).collect();
        for row in logits.chunks_mut(hyper.vocab) {
            row.chunks_mut(tiles[0].0.len()).zip(&mut tiles).for_each(|(part, (_, parts))| parts.push(part));
        }
        ops::read(&states.0, |states| {
            let states = View::new(states, hyper.width).rows(rows);
            tiles.into_par_iter().try_for_each(|(tokens, parts)| -> Result<()> {
                let tile = Packed::new(View::new(&self.tile(&tokens)?, hyper.width).t(), self.precision);
                for (part, row) in parts.into_iter().zip(tile.times(states).chunks(tokens.len())) {
                    part.copy_from_slice(row);
                    ops::scale_and_cap(part, hyper.logit_scale, hyper.logit_cap);
                }
                Ok(())
            })
        })?;
        Ok(logits)
    }

    /// From gradients at the head's product, before any scale or cap, those at the final states.
    pub fn head_back(&self, gradients: &[f32]) -> Result<Vec<f32>> {
        let hyper = &self.network.hyper;
        let gradients = View::new(gradients, hyper.vocab);
        let (mut sum, tiles) = (vec![0.0; gradients.rows * hyper.width], self.tiles().collect::<Vec<_>>());
        for tiles in tiles.chunks(8) {
            let tokens = tiles[0].start..tiles[tiles.len() - 1].end;
            let tile = Packed::new(View::new(&self.tile(&tokens)?, hyper.width), self.precision);
            tile.add(gradients.columns(tokens), 1.0, &mut sum, hyper.width);
        }
        Ok(sum)
    }

    /// From the gradient at the final state of each of a slab's tokens, that at the slab.
    pub fn states_back(&self, slab: &Slab, gradient: Vec<f32>) -> Result<Slab> {
        let (norm, gradient) = (self.loader(String::new()).norm("output_norm")?, slab.with_values(gradient)?);
        Ok(Slab { hidden: norm.back(&slab.hidden, &gradient.hidden)?, ..gradient })
    }
}
