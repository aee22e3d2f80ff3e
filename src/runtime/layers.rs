//! Weights, loaded as `f32` for as long as one block of one layer runs.

use candle_core::Tensor;

use super::ops;
use crate::arch::{Activation, Form, Network, Norm};
use crate::tensor::reduce;
use crate::tensor::simd::vectorized;
use crate::{Error, Result};

/// Loads the tensors whose GGUF names start with `prefix`, from either format.
pub struct Loader<'a> {
    pub network: &'a Network,
    pub prefix: String,
}

impl Loader<'_> {
    fn form(&self, name: &str) -> Option<(Form, &crate::format::Tensor)> {
        let (slot, tensor) = self.network.find(&format!("{}{name}", self.prefix))?;
        Some((if self.network.model.is_gguf() { Form::Same } else { slot.form }, tensor))
    }

    fn missing(&self, name: &str) -> Error {
        Error::input(format!("{} has no tensor for {}{name}", self.network.model.name(), self.prefix))
    }

    pub fn has(&self, stem: &str) -> bool {
        self.form(&format!("{stem}.weight")).is_some()
    }

    pub fn optional_vector(&self, name: &str) -> Result<Option<Vec<f32>>> {
        let Some((form, tensor)) = self.form(name) else { return Ok(None) };
        let mut values = tensor.values()?;
        match form {
            Form::LessOne => values.iter_mut().for_each(|value| *value += 1.0),
            Form::LogOfNegative => values.iter_mut().for_each(|value| *value = -value.exp()),
            _ => {}
        }
        Ok(Some(values))
    }

    pub fn vector(&self, name: &str) -> Result<Vec<f32>> {
        self.optional_vector(name)?.ok_or_else(|| self.missing(name))
    }

    pub fn linear(&self, stem: &str) -> Result<Linear> {
        let name = format!("{stem}.weight");
        let (form, tensor) = self.form(&name).ok_or_else(|| self.missing(&name))?;
        let stored = ops::matrix(tensor.values()?, tensor.info.row_len())?;
        let weight = if form == Form::Transposed { stored } else { stored.t()? };
        Ok(Linear { weight, bias: self.optional_vector(&format!("{stem}.bias"))? })
    }

    pub fn norm(&self, stem: &str) -> Result<Normalizer> {
        Ok(Normalizer {
            weight: self.vector(&format!("{stem}.weight"))?,
            bias: self.optional_vector(&format!("{stem}.bias"))?,
            centres: self.network.architecture.norm == Norm::Layer,
            eps: self.network.hyper.eps,
        })
    }

    /// Loads a part that only some architectures have.
    pub fn optional<T>(&self, stem: &str, load: impl Fn(&Self, &str) -> Result<T>) -> Result<Option<T>> {
        self.has(stem).then(|| load(self, stem)).transpose()
    }
}

fn add_to_rows(values: &mut [f32], bias: &[f32]) {
    for row in values.chunks_mut(bias.len()) {
        row.iter_mut().zip(bias).for_each(|(value, bias)| *value += bias);
    }
}

pub struct Linear {
    /// Inputs by outputs.
    weight: Tensor,
    bias: Option<Vec<f32>>,
}

impl Linear {
    pub fn apply(&self, input: &Tensor) -> Result<Tensor> {
        let output = input.matmul(&self.weight)?;
        if let Some(bias) = &self.bias {
            ops::edit(&output, |values| add_to_rows(values, bias))?;
        }
        Ok(output)
    }
}

pub struct Normalizer {
    weight: Vec<f32>,
    bias: Option<Vec<f32>>,
    centres: bool,
    eps: f32,
}

impl Normalizer {
    /// Normalizes each run of values that is as long as the weight.
    pub fn in_place(&self, values: &mut [f32]) {
        let size = self.weight.len() as f64;
        vectorized! {
            for row in values.chunks_mut(self.weight.len()) {
                if self.centres {
                    let mean = (reduce::sum_pairs(row, row, |value, _| value) / size) as f32;
                    row.iter_mut().for_each(|value| *value -= mean);
                }
                // Squares that overflow f32 must give NaN, as in other runtimes, and not zeros.
                let mean_square = (reduce::sum_pairs(row, row, |value, _| value * value) / size) as f32;
                let inverse = if mean_square.is_finite() { 1.0 / (mean_square + self.eps).sqrt() } else { f32::NAN };
                row.iter_mut().zip(&self.weight).for_each(|(value, weight)| *value *= inverse * weight);
            }
        }
        self.bias.iter().for_each(|bias| add_to_rows(values, bias));
    }

    pub fn apply(&self, input: &Tensor) -> Result<Tensor> {
        let mut values = ops::read(input, <[f32]>::to_vec);
        self.in_place(&mut values);
        ops::matrix(values, self.weight.len())
    }
}

pub struct FeedForward {
    gate: Option<Linear>,
    up: Linear,
    down: Linear,
    activation: Activation,
}

impl FeedForward {
    pub fn load(loader: &Loader) -> Result<Self> {
        Ok(Self {
            gate: loader.optional("ffn_gate", Loader::linear)?,
            up: loader.linear("ffn_up")?,
            down: loader.linear("ffn_down")?,
            activation: loader.network.hyper.activation,
        })
    }

    pub fn apply(&self, input: &Tensor) -> Result<Tensor> {
        let (inner, activation) = (self.up.apply(input)?, self.activation);
        match &self.gate {
            Some(gate) => ops::combine(
                &inner,
                &gate.apply(input)?,
                #[inline(always)]
                |up, gate| up * ops::activate(activation, gate),
            )?,
            None => ops::edit(&inner, |values| {
                vectorized!(for value in values {
                    *value = ops::activate(activation, *value)
                })
            })?,
        }
        self.down.apply(&inner)
    }
}
