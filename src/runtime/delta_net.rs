//! Linear attention by the gated delta rule (Yang, Kautz and Hatamizadeh, 2024), as in Qwen3.5.

use std::ops::Range;

use candle_core::Tensor;

use super::layers::{Linear, Loader, Normalizer};
use super::ops;
use crate::Result;
use crate::arch::{Activation, LinearAttention};
use crate::tensor::simd::vectorized;
use crate::tensor::{math, reduce};

pub struct DeltaNet {
    shape: LinearAttention,
    projection: Linear,
    gate: Linear,
    write_strength: Linear,
    time_step: Linear,
    time_step_bias: Vec<f32>,
    /// Negative, one for each value head.
    decay_rate: Vec<f32>,
    /// Channels by taps.
    convolution: Vec<f32>,
    norm: Normalizer,
    output: Linear,
    /// GGUF files cycle value heads through the key heads; checkpoints group them.
    cycled_heads: bool,
}

impl DeltaNet {
    pub fn load(loader: &Loader, shape: LinearAttention) -> Result<Self> {
        Ok(Self {
            shape,
            projection: loader.linear("attn_qkv")?,
            gate: loader.linear("attn_gate")?,
            write_strength: loader.linear("ssm_beta")?,
            time_step: loader.linear("ssm_alpha")?,
            time_step_bias: loader.vector("ssm_dt.bias")?,
            decay_rate: loader.vector("ssm_a")?,
            convolution: loader.vector("ssm_conv1d.weight")?,
            norm: loader.norm("ssm_norm")?,
            output: loader.linear("ssm_out")?,
            cycled_heads: loader.network.model.is_gguf(),
        })
    }

    pub fn apply(&self, input: &Tensor, sequences: &[Range<usize>]) -> Result<Tensor> {
        let LinearAttention { key_heads, value_heads, key_dim, value_dim, .. } = self.shape;
        let values_of = |linear: &Linear| linear.apply(input).map(|output| ops::read(&output, <[f32]>::to_vec));
        let channels = self.convolve(&values_of(&self.projection)?, sequences);
        let (strengths, steps) = (values_of(&self.write_strength)?, values_of(&self.time_step)?);

        let mut mixed = vec![0.0; input.dim(0)? * value_heads * value_dim];
        for sequence in sequences {
            for head in 0..value_heads {
                let key_head = if self.cycled_heads { head % key_heads } else { head / (value_heads / key_heads) };
                let mut state = vec![0.0; key_dim * value_dim];
                for row in sequence.clone() {
                    let (queries, rest) = channels[row * self.shape.channels()..].split_at(key_heads * key_dim);
                    let (keys, values) = rest.split_at(key_heads * key_dim);
                    let at = row * value_heads + head;
                    let step = steps[at] + self.time_step_bias[head];
                    let softplus = step.max(0.0) + (-step.abs()).exp().ln_1p();
                    let token = Token {
                        query: &queries[key_head * key_dim..][..key_dim],
                        key: &keys[key_head * key_dim..][..key_dim],
                        value: &values[head * value_dim..][..value_dim],
                        decay: (self.decay_rate[head] * softplus).exp(),
                        strength: math::sigmoid(strengths[at]),
                    };
                    token.update(&mut state, &mut mixed[at * value_dim..][..value_dim]);
                }
            }
        }
        self.norm.in_place(&mut mixed);
        let mixed = ops::matrix(mixed, value_heads * value_dim)?;
        ops::combine(&mixed, &self.gate.apply(input)?, |value, gate| value * ops::activate(Activation::Silu, gate))?;
        self.output.apply(&mixed)
    }

    /// A short causal filter on each channel, then unit length for each query and key.
    fn convolve(&self, projected: &[f32], sequences: &[Range<usize>]) -> Vec<f32> {
        let LinearAttention { key_heads, key_dim, kernel, .. } = self.shape;
        let width = self.shape.channels();
        let mut filtered = vec![0.0; projected.len()];
        for sequence in sequences {
            for row in sequence.clone() {
                let output = &mut filtered[row * width..][..width];
                for lag in 0..kernel.min(row - sequence.start + 1) {
                    let taps = self.convolution[kernel - 1 - lag..].iter().step_by(kernel);
                    for ((sum, input), tap) in output.iter_mut().zip(&projected[(row - lag) * width..]).zip(taps) {
                        *sum += input * tap;
                    }
                }
                output.iter_mut().for_each(|value| *value = ops::activate(Activation::Silu, *value));
                for head in output.chunks_mut(key_dim).take(2 * key_heads) {
                    let inverse = 1.0 / (reduce::energy(head) as f32 + 1e-6).sqrt();
                    head.iter_mut().for_each(|value| *value *= inverse);
                }
            }
        }
        filtered
    }
}

struct Token<'a> {
    query: &'a [f32],
    key: &'a [f32],
    value: &'a [f32],
    decay: f32,
    strength: f32,
}

impl Token<'_> {
    /// Fades the memory, corrects what it holds under this key, and reads it with the query.
    fn update(&self, state: &mut [f32], output: &mut [f32]) {
        let mut correction = self.value.to_vec();
        let query_scale = 1.0 / (self.query.len() as f32).sqrt();
        vectorized! {
            for (row, key) in state.chunks_mut(output.len()).zip(self.key) {
                for (held, correction) in row.iter_mut().zip(&mut correction) {
                    *held *= self.decay;
                    *correction -= *held * key;
                }
            }
            for ((row, key), query) in state.chunks_mut(output.len()).zip(self.key).zip(self.query) {
                for ((held, correction), output) in row.iter_mut().zip(&correction).zip(output.iter_mut()) {
                    *held += key * self.strength * correction;
                    *output += *held * query * query_scale;
                }
            }
        }
    }
}
