//! Causal attention with grouped heads, rotary positions and an optional sliding window.

use std::ops::Range;

use candle_core::{Device, Tensor};

use super::layers::{Linear, Loader, Normalizer};
use super::ops;
use crate::Result;
use crate::arch::{Hyper, Rope};
use crate::parallel::spans;
use crate::tensor::math;

/// Queries are taken this many at a time, so that most masked scores are never computed.
const QUERY_BLOCK: usize = 64;

enum Projections {
    Separate([Linear; 3]),
    Fused(Linear),
}

/// The cosine and sine of each pair's angle at each position.
pub struct Rotation {
    pairs: usize,
    turns: Vec<(f32, f32)>,
    interleaved: bool,
}

impl Rotation {
    pub fn new(loader: &Loader, rope: &Rope, positions: usize) -> Result<Self> {
        let mut frequencies = rope.frequencies();
        for (frequency, divisor) in
            frequencies.iter_mut().zip(loader.optional_vector("rope_freqs.weight")?.unwrap_or_default())
        {
            *frequency /= f64::from(divisor);
        }
        let turn = |angle: f64| ((angle.cos() * rope.magnitude()) as f32, (angle.sin() * rope.magnitude()) as f32);
        let turns = (0..positions).flat_map(|at| frequencies.iter().map(move |frequency| turn(at as f64 * frequency)));
        let interleaved = loader.network.architecture.interleaves_rope && loader.network.model.is_gguf();
        Ok(Self { pairs: frequencies.len(), turns: turns.collect(), interleaved })
    }

    fn rotate(&self, head: &mut [f32], position: usize) {
        let turns = &self.turns[position * self.pairs..][..self.pairs];
        let rotate =
            |x: &mut f32, y: &mut f32, &(cos, sin): &(f32, f32)| (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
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
    projections: Projections,
    query_norm: Option<Normalizer>,
    key_norm: Option<Normalizer>,
    output: Linear,
    gated: bool,
    rotation: Option<&'a Rotation>,
    window: usize,
}

impl<'a> Attention<'a> {
    pub fn load(loader: &Loader<'a>, rotation: Option<&'a Rotation>, window: usize) -> Result<Self> {
        let projections = match loader.optional("attn_qkv", Loader::linear)? {
            Some(fused) => Projections::Fused(fused),
            None => {
                Projections::Separate([loader.linear("attn_q")?, loader.linear("attn_k")?, loader.linear("attn_v")?])
            }
        };
        Ok(Self {
            hyper: &loader.network.hyper,
            projections,
            query_norm: loader.optional("attn_q_norm", Loader::norm)?,
            key_norm: loader.optional("attn_k_norm", Loader::norm)?,
            output: loader.linear("attn_output")?,
            gated: loader.network.architecture.gated_attention,
            rotation,
            window,
        })
    }

    /// `sequences` are the row ranges of `input` that attend within themselves.
    pub fn apply(&self, input: &Tensor, sequences: &[Range<usize>]) -> Result<Tensor> {
        let Hyper { heads, head_dim, .. } = *self.hyper;
        let (rows, width) = (input.dim(0)?, heads * head_dim);
        let [mut query, key, value] = match &self.projections {
            Projections::Separate([query, key, value]) => [query.apply(input)?, key.apply(input)?, value.apply(input)?],
            Projections::Fused(all) => {
                let all = all.apply(input)?;
                let part = |index: usize| all.narrow(1, index * width, width)?.force_contiguous();
                [part(0)?, part(1)?, part(2)?]
            }
        };
        let mut gate = None;
        if self.gated {
            let both = query.reshape((rows, heads, 2, head_dim))?;
            let half = |index| both.narrow(2, index, 1)?.force_contiguous()?.reshape((rows, width));
            (query, gate) = (half(0)?, Some(half(1)?));
        }
        self.position(&query, self.query_norm.as_ref(), sequences)?;
        self.position(&key, self.key_norm.as_ref(), sequences)?;

        let mut mixed = vec![0.0; rows * width];
        for sequence in sequences {
            for block in spans(sequence.len(), QUERY_BLOCK) {
                let queries = sequence.start + block.start..sequence.start + block.end;
                let keys = sequence.start + (block.start + 1).saturating_sub(self.window)..queries.end;
                self.attend([&query, &key, &value], queries, keys, &mut mixed)?;
            }
        }
        let mixed = ops::matrix(mixed, width)?;
        if let Some(gate) = gate {
            ops::combine(
                &mixed,
                &gate,
                #[inline(always)]
                |value, gate| value * math::sigmoid(gate),
            )?;
        }
        self.output.apply(&mixed)
    }

    /// Normalizes and rotates each head.
    fn position(&self, heads: &Tensor, norm: Option<&Normalizer>, sequences: &[Range<usize>]) -> Result<()> {
        let width = heads.dim(1)?;
        ops::edit(heads, |values| {
            norm.iter().for_each(|norm| norm.in_place(values));
            let Some(rotation) = self.rotation else { return };
            for (row, position) in values.chunks_mut(width).zip(sequences.iter().flat_map(|sequence| 0..sequence.len()))
            {
                row.chunks_mut(self.hyper.head_dim).for_each(|head| rotation.rotate(head, position));
            }
        })
    }

    fn attend(
        &self,
        [query, key, value]: [&Tensor; 3],
        queries: Range<usize>,
        keys: Range<usize>,
        mixed: &mut [f32],
    ) -> Result<()> {
        let Hyper { heads, kv_heads, head_dim, attention_scale, attention_cap, .. } = *self.hyper;
        // The heads that share a key head are stacked as rows of one product.
        let (group, width) = (heads / kv_heads, heads * head_dim);
        let group_width = group * head_dim;
        let offsets =
            || (0..kv_heads).flat_map(|kv_head| queries.clone().map(move |row| row * width + kv_head * group_width));
        let mut stacked: Vec<f32> = Vec::with_capacity(queries.len() * width);
        ops::read(query, |query| offsets().for_each(|offset| stacked.extend(&query[offset..offset + group_width])));
        let stacked = Tensor::from_vec(stacked, (kv_heads, queries.len() * group, head_dim), &Device::Cpu)?;
        let by_head = |all: &Tensor| {
            all.narrow(0, keys.start, keys.len())?.reshape((keys.len(), kv_heads, head_dim))?.transpose(0, 1)
        };

        let scores = stacked.matmul(&by_head(key)?.t()?)?;
        ops::edit(&scores, |scores| {
            for (index, row) in scores.chunks_mut(keys.len()).enumerate() {
                let end = queries.start + index / group % queries.len() + 1 - keys.start;
                let start = end.saturating_sub(self.window);
                ops::scale_and_cap(&mut row[start..end], attention_scale, attention_cap);
                ops::softmax(&mut row[start..end]);
                row[..start].fill(0.0);
                row[end..].fill(0.0);
            }
        })?;
        ops::read(&scores.matmul(&by_head(value)?)?, |outputs| {
            for (offset, output) in offsets().zip(outputs.chunks(group_width)) {
                mixed[offset..offset + group_width].copy_from_slice(output);
            }
        });
        Ok(())
    }
}
