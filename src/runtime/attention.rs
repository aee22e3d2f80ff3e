//! Causal attention with grouped heads, rotary positions and an optional sliding window.

use std::ops::Range;

use candle_core::{Device, Tensor};

use super::layers::{Loader, Normalizer};
use super::ops;
use super::sublayer::{Back, Mix};
use crate::Result;
use crate::arch::{Hyper, Rope};
use crate::parallel::spans;
use crate::tensor::simd::vectorized;
use crate::tensor::{math, reduce};

/// Queries are taken this many at a time, so that most masked scores are never computed.
const QUERY_BLOCK: usize = 64;

/// The cosine and sine of each pair's angle at each position.
struct Rotation {
    pairs: usize,
    turns: Vec<(f32, f32)>,
    interleaved: bool,
}

impl Rotation {
    fn new(loader: &Loader, rope: &Rope, positions: usize) -> Result<Self> {
        let mut frequencies = rope.frequencies();
        let divisors = Loader { prefix: String::new(), ..*loader }.optional_vector("rope_freqs.weight")?;
        for (frequency, divisor) in frequencies.iter_mut().zip(divisors.unwrap_or_default()) {
            *frequency /= f64::from(divisor);
        }
        let turn = |angle: f64| ((angle.cos() * rope.magnitude()) as f32, (angle.sin() * rope.magnitude()) as f32);
        let turns = (0..positions).flat_map(|at| frequencies.iter().map(move |frequency| turn(at as f64 * frequency)));
        let interleaved = loader.network.architecture.interleaves_rope && loader.network.model.is_gguf();
        Ok(Self { pairs: frequencies.len(), turns: turns.collect(), interleaved })
    }

    /// `sense` is 1, or -1 to take a gradient back.
    fn rotate(&self, head: &mut [f32], position: usize, sense: f32) {
        let turns = &self.turns[position * self.pairs..][..self.pairs];
        let rotate = |x: &mut f32, y: &mut f32, &(cos, sin): &(f32, f32)| {
            (*x, *y) = (*x * cos - *y * sin * sense, *y * cos + *x * sin * sense);
        };
        if self.interleaved {
            head.as_chunks_mut().0.iter_mut().zip(turns).for_each(|([x, y], turn)| rotate(x, y, turn));
        } else {
            let (first, second) = head.split_at_mut(self.pairs);
            first.iter_mut().zip(second).zip(turns).for_each(|((x, y), turn)| rotate(x, y, turn));
        }
    }
}

pub struct Attention<'a> {
    hyper: &'a Hyper,
    /// For queries and for keys.
    norms: [Option<Normalizer>; 2],
    gated: bool,
    rotation: Option<Rotation>,
    window: usize,
}

/// Some rows of queries, and the rows of keys that they may see.
struct Block {
    queries: Range<usize>,
    keys: Range<usize>,
}

impl<'a> Attention<'a> {
    pub fn load(loader: &Loader<'a>, rope: &Rope, window: usize, positions: usize) -> Result<Self> {
        let architecture = loader.network.architecture;
        Ok(Self {
            hyper: &loader.network.hyper,
            norms: [loader.optional("attn_q_norm", Loader::norm)?, loader.optional("attn_k_norm", Loader::norm)?],
            gated: architecture.gated_attention,
            rotation: (!architecture.classic).then(|| Rotation::new(loader, rope, positions)).transpose()?,
            window,
        })
    }

    fn rotate(&self, heads: &Tensor, sequences: &[Range<usize>], sense: f32) -> Result<()> {
        let (width, Some(rotation)) = (heads.dim(1)?, &self.rotation) else { return Ok(()) };
        ops::edit(heads, |values| {
            for (row, position) in values.chunks_mut(width).zip(sequences.iter().flat_map(|sequence| 0..sequence.len()))
            {
                row.chunks_mut(self.hyper.head_dim).for_each(|head| rotation.rotate(head, position, sense));
            }
        })
    }

    fn blocks<'s>(&'s self, sequences: &'s [Range<usize>]) -> impl Iterator<Item = Block> + 's {
        sequences.iter().flat_map(move |sequence| {
            spans(sequence.len(), QUERY_BLOCK).map(move |block| Block {
                queries: sequence.start + block.start..sequence.start + block.end,
                keys: sequence.start + (block.start + 1).saturating_sub(self.window)..sequence.start + block.end,
            })
        })
    }

    /// Where each key head's share of these rows lies, head by head, in a matrix of this width.
    fn shares(&self, rows: &Range<usize>, width: usize) -> impl Iterator<Item = Range<usize>> {
        let share = width / self.hyper.kv_heads;
        let of_head = move |head| rows.clone().map(move |row| row * width + head * share);
        (0..self.hyper.kv_heads).flat_map(of_head).map(move |start| start..start + share)
    }

    /// One matrix for each key head, in which the query heads that share it are rows.
    fn stack(&self, all: &Tensor, rows: &Range<usize>) -> Result<Tensor> {
        let (&Hyper { kv_heads, head_dim, .. }, width) = (self.hyper, all.dim(1)?);
        let mut stacked: Vec<f32> = Vec::with_capacity(rows.len() * width);
        ops::read(all, |all| self.shares(rows, width).for_each(|share| stacked.extend(&all[share])));
        Ok(Tensor::from_vec(stacked, (kv_heads, rows.len() * width / kv_heads / head_dim, head_dim), &Device::Cpu)?)
    }

    fn add_unstacked(&self, stacked: &Tensor, rows: &Range<usize>, all: &Tensor) -> Result<()> {
        let width = all.dim(1)?;
        ops::read(stacked, |stacked| {
            ops::edit(all, |all| {
                for (share, part) in self.shares(rows, width).zip(stacked.chunks(width / self.hyper.kv_heads)) {
                    all[share].iter_mut().zip(part).for_each(|(sum, value)| *sum += value);
                }
            })
        })
    }

    /// Keys or values by head, without a copy.
    fn by_head(&self, all: &Tensor, rows: &Range<usize>) -> Result<Tensor> {
        let shape = (rows.len(), self.hyper.kv_heads, self.hyper.head_dim);
        Ok(all.narrow(0, rows.start, rows.len())?.reshape(shape)?.transpose(0, 1)?)
    }

    /// Turns products of queries and keys into weights, in place.
    fn weigh(&self, scores: &Tensor, Block { queries, keys }: &Block) -> Result<()> {
        let Hyper { heads, kv_heads, attention_scale, attention_cap, .. } = *self.hyper;
        ops::edit(scores, |scores| {
            for (index, row) in scores.chunks_mut(keys.len()).enumerate() {
                let end = queries.start + index / (heads / kv_heads) % queries.len() + 1 - keys.start;
                let start = end.saturating_sub(self.window);
                ops::scale_and_cap(&mut row[start..end], attention_scale, attention_cap);
                ops::softmax(&mut row[start..end]);
                row[..start].fill(0.0);
                row[end..].fill(0.0);
            }
        })
    }

    fn attend(&self, [query, key, value]: &[Tensor; 3], sequences: &[Range<usize>]) -> Result<Tensor> {
        let mixed = query.zeros_like()?;
        for block in self.blocks(sequences) {
            let scores = self.stack(query, &block.queries)?.matmul(&self.by_head(key, &block.keys)?.t()?)?;
            self.weigh(&scores, &block)?;
            self.add_unstacked(&scores.matmul(&self.by_head(value, &block.keys)?)?, &block.queries, &mixed)?;
        }
        Ok(mixed)
    }

    fn attend_back(&self, inputs: &[Tensor; 3], sequences: &[Range<usize>], gradient: &Tensor) -> Result<[Tensor; 3]> {
        let ([query, key, value], &Hyper { attention_scale: scale, attention_cap: cap, .. }) = (inputs, self.hyper);
        let [at_query, at_key, at_value] = [query.zeros_like()?, key.zeros_like()?, value.zeros_like()?];
        for block in self.blocks(sequences) {
            let (queries, keys) = (self.stack(query, &block.queries)?, self.by_head(key, &block.keys)?);
            let (at_mixed, weights) = (self.stack(gradient, &block.queries)?, queries.matmul(&keys.t()?)?);
            let capped = cap.map(|cap| ops::map(&weights, &weights, |x, _| math::tanh(x * scale / cap))).transpose()?;
            self.weigh(&weights, &block)?;
            let at_scores = at_mixed.matmul(&self.by_head(value, &block.keys)?.t()?)?;
            ops::read(&weights, |weights| {
                ops::edit(&at_scores, |at_scores| {
                    let rows = at_scores.chunks_mut(block.keys.len()).zip(weights.chunks(block.keys.len()));
                    vectorized!(for (row, weights) in rows {
                        let mean = reduce::sum_pairs(row, weights, |a, b| a * b) as f32;
                        row.iter_mut().zip(weights).for_each(|(at, weight)| *at = scale * weight * (*at - mean));
                    });
                })
            })?;
            capped
                .iter()
                .try_for_each(|capped| ops::combine(&at_scores, capped, |at, tanh| at * (1.0 - tanh * tanh)))?;
            self.add_unstacked(&at_scores.matmul(&keys)?, &block.queries, &at_query)?;
            self.add_unstacked(&at_scores.t()?.matmul(&queries)?, &block.keys, &at_key)?;
            self.add_unstacked(&weights.t()?.matmul(&at_mixed)?, &block.keys, &at_value)?;
        }
        Ok([at_query, at_key, at_value])
    }
}

impl Mix for Attention<'_> {
    fn mix<'a>(&'a self, projected: Vec<Tensor>, sequences: &'a [Range<usize>]) -> Result<(Tensor, Back<'a>)> {
        let (&Hyper { heads, head_dim, .. }, is_fused) = (self.hyper, projected.len() == 1);
        let (rows, width) = (projected[0].dim(0)?, heads * head_dim);
        let part = |index: usize| match is_fused {
            true => projected[0].narrow(1, index * width, width)?.force_contiguous(),
            false => Ok(projected[index].clone()),
        };
        let (mut raw, mut gate) = ([part(0)?, part(1)?, part(2)?], None);
        if self.gated {
            let both = raw[0].reshape((rows, heads, 2, head_dim))?;
            let half = |index| both.narrow(2, index, 1)?.force_contiguous()?.reshape((rows, width));
            (raw[0], gate) = (half(0)?, Some(half(1)?));
        }
        let mut placed = raw.clone();
        for (heads, norm) in placed.iter_mut().zip(&self.norms) {
            *heads = norm.as_ref().map_or(Ok(heads.clone()), |norm| norm.apply(heads))?;
            self.rotate(heads, sequences, 1.0)?;
        }
        let mixed = self.attend(&placed, sequences)?;
        gate.iter().try_for_each(|gate| ops::combine(&mixed, gate, |value, gate| value * math::sigmoid(gate)))?;

        let output = mixed.clone();
        let back = move |gradient: &Tensor| {
            let through = |gate| ops::map(gradient, gate, |gradient, gate| gradient * math::sigmoid(gate));
            let mut at = self.attend_back(&placed, sequences, &gate.as_ref().map_or(Ok(gradient.clone()), through)?)?;
            for ((at, raw), norm) in at.iter_mut().zip(&raw).zip(&self.norms) {
                self.rotate(at, sequences, -1.0)?;
                *at = norm.as_ref().map_or(Ok(at.clone()), |norm| norm.back(raw, at))?;
            }
            if let Some(gate) = &gate {
                let at_gate = ops::map(gradient, &mixed, |gradient, gated| gradient * gated)?;
                ops::combine(&at_gate, gate, |gradient, gate| gradient * math::sigmoid(-gate))?;
                let halves = [at[0].reshape((rows, heads, head_dim))?, at_gate.reshape((rows, heads, head_dim))?];
                at[0] = Tensor::cat(&halves, 2)?.contiguous()?.reshape((rows, 2 * width))?;
            }
            Ok(if is_fused { vec![Tensor::cat(&at, 1)?.contiguous()?] } else { at.into() })
        };
        Ok((output, Box::new(back)))
    }
}
