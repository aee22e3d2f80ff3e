//! Linear attention by the gated delta rule (Yang, Kautz and Hatamizadeh, 2024), as in Qwen3.5.

use std::ops::Range;

use candle_core::Tensor;

use super::layers::{Loader, Normalizer};
use super::ops;
use super::sublayer::{Back, Mix};
use crate::Result;
use crate::arch::{Activation::Silu, LinearAttention};
use crate::tensor::simd::vectorized;
use crate::tensor::{math, reduce};

pub struct DeltaNet {
    shape: LinearAttention,
    time_step_bias: Vec<f32>,
    /// Negative, one for each value head.
    decay_rate: Vec<f32>,
    /// Channels by taps.
    convolution: Vec<f32>,
    norm: Normalizer,
    /// GGUF files cycle value heads through the key heads; checkpoints group them.
    cycled_heads: bool,
}

/// What the recurrence takes, or the gradients at that: a row of each for every token.
struct Inputs {
    channels: Vec<f32>,
    strengths: Vec<f32>,
    steps: Vec<f32>,
}

fn inverse_length(head: &[f32]) -> f32 {
    1.0 / (reduce::energy(head) as f32 + 1e-6).sqrt()
}

impl DeltaNet {
    pub fn load(loader: &Loader, shape: LinearAttention) -> Result<Self> {
        Ok(Self {
            shape,
            time_step_bias: loader.vector("ssm_dt.bias")?,
            decay_rate: loader.vector("ssm_a")?,
            convolution: loader.vector("ssm_conv1d.weight")?,
            norm: loader.norm("ssm_norm")?,
            cycled_heads: loader.network.model.is_gguf(),
        })
    }

    /// A short causal filter on each channel, or its transpose.
    fn convolve(&self, values: &[f32], sequences: &[Range<usize>], is_transposed: bool) -> Vec<f32> {
        let (kernel, width, mut filtered) = (self.shape.kernel, self.shape.channels(), vec![0.0; values.len()]);
        for (row, first) in sequences.iter().flat_map(|sequence| sequence.clone().map(|row| (row, sequence.start))) {
            for lag in 0..kernel.min(row - first + 1) {
                let (from, to) = if is_transposed { (row, row - lag) } else { (row - lag, row) };
                let taps = self.convolution[kernel - 1 - lag..].iter().step_by(kernel);
                for ((sum, input), tap) in filtered[to * width..].iter_mut().zip(&values[from * width..]).zip(taps) {
                    *sum += input * tap;
                }
            }
        }
        filtered
    }

    /// Where each query and key lies among the channels of this many values.
    fn unit_heads(&self, values: usize) -> impl Iterator<Item = Range<usize>> {
        let LinearAttention { key_heads, key_dim, .. } = self.shape;
        let of_row = move |row| (0..2 * key_heads).map(move |head| row + head * key_dim..row + (head + 1) * key_dim);
        (0..values).step_by(self.shape.channels()).flat_map(of_row)
    }

    /// Where a value head's query, key and value lie among the channels.
    fn places(&self, row: usize, head: usize) -> [Range<usize>; 3] {
        let LinearAttention { key_heads, value_heads, key_dim, value_dim, .. } = self.shape;
        let key_head = if self.cycled_heads { head % key_heads } else { head / (value_heads / key_heads) };
        let (start, keys) = (row * self.shape.channels(), key_heads * key_dim);
        let query = start + key_head * key_dim;
        [(query, key_dim), (query + keys, key_dim), (start + 2 * keys + head * value_dim, value_dim)]
            .map(|(start, len)| start..start + len)
    }

    fn token<'a>(&self, inputs: &'a Inputs, row: usize, head: usize) -> Token<'a> {
        let [query, key, value] = self.places(row, head).map(|place| &inputs.channels[place]);
        let at = row * self.shape.value_heads + head;
        let step = inputs.steps[at] + self.time_step_bias[head];
        let softplus = step.max(0.0) + (-step.abs()).exp().ln_1p();
        let decay = (self.decay_rate[head] * softplus).exp();
        let decay_slope = decay * self.decay_rate[head] * math::sigmoid(step);
        Token { query, key, value, decay, decay_slope, strength: math::sigmoid(inputs.strengths[at]) }
    }

    fn recur(&self, inputs: &Inputs, sequences: &[Range<usize>]) -> Vec<f32> {
        let LinearAttention { value_heads, key_dim, value_dim, .. } = self.shape;
        let mut mixed = vec![0.0; inputs.steps.len() * value_dim];
        for (sequence, head) in sequences.iter().flat_map(|sequence| (0..value_heads).map(move |head| (sequence, head)))
        {
            let mut state = vec![0.0; key_dim * value_dim];
            for row in sequence.clone() {
                let output = &mut mixed[(row * value_heads + head) * value_dim..][..value_dim];
                self.token(inputs, row, head).update(&mut state, output);
            }
        }
        mixed
    }

    fn recur_back(&self, inputs: &Inputs, sequences: &[Range<usize>], gradient: &[f32]) -> Inputs {
        let LinearAttention { value_heads, key_dim, value_dim, .. } = self.shape;
        let zeros = |like: &[f32]| vec![0.0; like.len()];
        let mut at =
            Inputs { channels: zeros(&inputs.channels), strengths: zeros(&inputs.steps), steps: zeros(&inputs.steps) };
        for (sequence, head) in sequences.iter().flat_map(|sequence| (0..value_heads).map(move |head| (sequence, head)))
        {
            let (mut states, mut misses) = (vec![vec![0.0; key_dim * value_dim]], Vec::new());
            for row in sequence.clone() {
                let mut state = states[states.len() - 1].clone();
                misses.push(self.token(inputs, row, head).update(&mut state, &mut vec![0.0; value_dim]));
                states.push(state);
            }
            let mut at_state = zeros(&states[0]);
            for ((row, states), miss) in sequence.clone().zip(states.windows(2)).zip(&misses).rev() {
                let (token, place) = (self.token(inputs, row, head), row * value_heads + head);
                let channels = at.channels.get_disjoint_mut(self.places(row, head)).expect("they do not overlap");
                let at_output = &gradient[place * value_dim..][..value_dim];
                [at.steps[place], at.strengths[place]] = token.back(states, miss, at_output, &mut at_state, channels);
            }
        }
        at
    }
}

impl Mix for DeltaNet {
    fn mix<'a>(&'a self, projected: Vec<Tensor>, sequences: &'a [Range<usize>]) -> Result<(Tensor, Back<'a>)> {
        let (LinearAttention { value_heads, value_dim, .. }, gate) = (self.shape, projected[1].clone());
        let filtered = ops::read(&projected[0], |values| self.convolve(values, sequences, false));
        let activated = |filtered: &[f32]| filtered.iter().map(|&x| ops::activate(Silu, x)).collect::<Vec<_>>();
        let mut channels = activated(&filtered);
        for head in self.unit_heads(channels.len()) {
            let inverse = inverse_length(&channels[head.clone()]);
            channels[head].iter_mut().for_each(|value| *value *= inverse);
        }
        let inputs = Inputs { channels, strengths: ops::values(&projected[2]), steps: ops::values(&projected[3]) };
        let mixed = ops::matrix(self.recur(&inputs, sequences), value_heads * value_dim)?;
        let normed = self.norm.apply(&mixed)?;
        let output = ops::gated(Silu, &normed, &gate)?;

        let back = move |gradient: &Tensor| {
            let [at_gate, at_normed] = ops::gated_back(Silu, &normed, &gate, gradient)?;
            let at_mixed = self.norm.back(&mixed, &at_normed)?;
            let mut at = ops::read(&at_mixed, |at_mixed| self.recur_back(&inputs, sequences, at_mixed));
            let unscaled = activated(&filtered);
            for head in self.unit_heads(unscaled.len()) {
                let (unit, inverse) = (&inputs.channels[head.clone()], inverse_length(&unscaled[head.clone()]));
                let along = reduce::dot(unit, &at.channels[head.clone()]) as f32;
                at.channels[head].iter_mut().zip(unit).for_each(|(at, unit)| *at = (*at - along * unit) * inverse);
            }
            at.channels.iter_mut().zip(&filtered).for_each(|(at, &x)| *at *= ops::slope(Silu, x));
            let at_projection = ops::matrix(self.convolve(&at.channels, sequences, true), self.shape.channels())?;
            Ok(vec![
                at_projection,
                at_gate,
                ops::matrix(at.strengths, value_heads)?,
                ops::matrix(at.steps, value_heads)?,
            ])
        };
        Ok((output, Box::new(back)))
    }
}

struct Token<'a> {
    query: &'a [f32],
    key: &'a [f32],
    value: &'a [f32],
    decay: f32,
    /// How the decay changes with the time step.
    decay_slope: f32,
    strength: f32,
}

impl Token<'_> {
    fn query_scale(&self) -> f32 {
        1.0 / (self.query.len() as f32).sqrt()
    }

    /// Fades the memory, corrects what it holds under this key, and reads it with the query.
    /// Returns how far the memory missed the value.
    fn update(&self, state: &mut [f32], output: &mut [f32]) -> Vec<f32> {
        let (mut miss, query_scale) = (self.value.to_vec(), self.query_scale());
        vectorized! {
            for (row, key) in state.chunks_mut(output.len()).zip(self.key) {
                for (held, miss) in row.iter_mut().zip(&mut miss) {
                    *held *= self.decay;
                    *miss -= *held * key;
                }
            }
            for ((row, key), query) in state.chunks_mut(output.len()).zip(self.key).zip(self.query) {
                for ((held, miss), output) in row.iter_mut().zip(&miss).zip(output.iter_mut()) {
                    *held += key * self.strength * miss;
                    *output += *held * query * query_scale;
                }
            }
        }
        miss
    }

    /// `states` are the memory before and after. Returns the gradients at the time step and the strength.
    fn back(
        &self,
        states: &[Vec<f32>],
        miss: &[f32],
        at_output: &[f32],
        at_state: &mut [f32],
        [at_query, at_key, at_value]: [&mut [f32]; 3],
    ) -> [f32; 2] {
        let (size, query_scale) = (miss.len(), self.query_scale());
        let (mut at_write, mut at_decay) = (vec![0.0; size], 0.0);
        for (index, (at_row, after)) in at_state.chunks_mut(size).zip(states[1].chunks(size)).enumerate() {
            at_query[index] += query_scale * reduce::dot(after, at_output) as f32;
            for ((at_held, at_output), at_write) in at_row.iter_mut().zip(at_output).zip(&mut at_write) {
                *at_held += self.query[index] * query_scale * at_output;
                *at_write += self.key[index] * *at_held;
            }
        }
        at_value.iter_mut().zip(&at_write).for_each(|(at_value, at_write)| *at_value = self.strength * at_write);
        for (index, (at_row, before)) in at_state.chunks_mut(size).zip(states[0].chunks(size)).enumerate() {
            at_key[index] +=
                self.strength * reduce::dot(at_row, miss) as f32 - self.decay * reduce::dot(before, at_value) as f32;
            at_row.iter_mut().zip(&*at_value).for_each(|(at_held, at_miss)| *at_held -= self.key[index] * at_miss);
            at_decay += reduce::dot(at_row, before) as f32;
            at_row.iter_mut().for_each(|at_held| *at_held *= self.decay);
        }
        [at_decay * self.decay_slope, reduce::dot(&at_write, miss) as f32 * self.strength * (1.0 - self.strength)]
    }
}
