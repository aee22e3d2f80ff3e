//! Weights, loaded for as long as one half of one layer runs.

use candle_core::Tensor;

use super::ops;
use crate::arch::{Form, Network, Norm};
use crate::tensor::product::{Packed, Precision, View};
use crate::tensor::reduce;
use crate::tensor::simd::vectorized;
use crate::{Error, Result};

/// Loads the tensors whose GGUF names start with `prefix`, from either format.
pub struct Loader<'a> {
    pub network: &'a Network,
    pub prefix: String,
    pub precision: Precision,
    /// Whether gradients will flow back through the matrices.
    pub goes_back: bool,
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
        let values = tensor.values()?;
        let stored = View::new(&values, tensor.info.row_len());
        let weight = if form == Form::Transposed { stored } else { stored.t() };
        Ok(Linear {
            forward: Packed::new(weight, self.precision),
            backward: self.goes_back.then(|| Packed::new(weight.t(), self.precision)),
            bias: self.optional_vector(&format!("{stem}.bias"))?,
        })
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
    forward: Packed,
    backward: Option<Packed>,
    bias: Option<Vec<f32>>,
}

impl Linear {
    pub fn apply(&self, input: &Tensor) -> Result<Tensor> {
        let mut output = ops::read(input, |input| self.forward.times(View::new(input, self.forward.rows)));
        self.bias.iter().for_each(|bias| add_to_rows(&mut output, bias));
        ops::matrix(output, self.forward.columns)
    }

    /// The gradient at the input, from that at the output.
    pub fn back(&self, gradient: &Tensor) -> Result<Tensor> {
        let weight = self.backward.as_ref().expect("it was loaded to go back");
        ops::matrix(ops::read(gradient, |gradient| weight.times(View::new(gradient, weight.rows))), weight.columns)
    }
}

pub struct Normalizer {
    weight: Vec<f32>,
    bias: Option<Vec<f32>>,
    centres: bool,
    eps: f32,
}

impl Normalizer {
    #[inline(always)]
    fn centre(&self, row: &mut [f32]) {
        if self.centres {
            let mean = (reduce::sum_pairs(row, row, |value, _| value) / row.len() as f64) as f32;
            row.iter_mut().for_each(|value| *value -= mean);
        }
    }

    /// Centres the row if need be, and returns what gives it unit mean square.
    #[inline(always)]
    fn inverse_spread(&self, row: &mut [f32]) -> f32 {
        self.centre(row);
        // Squares that overflow f32 must give NaN, as in other runtimes, and not zeros.
        let mean_square = (reduce::sum_pairs(row, row, |value, _| value * value) / row.len() as f64) as f32;
        if mean_square.is_finite() { 1.0 / (mean_square + self.eps).sqrt() } else { f32::NAN }
    }

    /// Normalizes each run of values that is as long as the weight.
    pub fn in_place(&self, values: &mut [f32]) {
        vectorized! {
            for row in values.chunks_mut(self.weight.len()) {
                let inverse = self.inverse_spread(row);
                row.iter_mut().zip(&self.weight).for_each(|(value, weight)| *value *= inverse * weight);
            }
        }
        self.bias.iter().for_each(|bias| add_to_rows(values, bias));
    }

    pub fn apply(&self, input: &Tensor) -> Result<Tensor> {
        let mut values = ops::values(input);
        self.in_place(&mut values);
        ops::matrix(values, input.dim(1)?)
    }

    /// The gradient at the input, from that at the output.
    pub fn back(&self, input: &Tensor, gradient: &Tensor) -> Result<Tensor> {
        let (mut rows, mut gradients, size) = (ops::values(input), ops::values(gradient), self.weight.len());
        vectorized! {
            for (row, gradient) in rows.chunks_mut(size).zip(gradients.chunks_mut(size)) {
                let inverse = self.inverse_spread(row);
                gradient.iter_mut().zip(&self.weight).for_each(|(gradient, weight)| *gradient *= weight * inverse);
                let along = reduce::sum_pairs(row, gradient, |a, b| a * b) as f32 * inverse * inverse / size as f32;
                gradient.iter_mut().zip(&*row).for_each(|(gradient, value)| *gradient -= along * value);
                self.centre(gradient);
            }
        }
        ops::matrix(gradients, input.dim(1)?)
    }
}
