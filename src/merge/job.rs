//! One output tensor: its inputs, and the parameters as they resolve for it.

use std::collections::BTreeMap;

use serde::Serialize;

use super::methods::Method;
use crate::format::{Tensor, TensorInfo};

/// Resolved parameters. One that is optional and unset is absent.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Values(pub BTreeMap<&'static str, f64>);

impl Values {
    /// # Panics
    /// If the method does not declare the parameter.
    pub fn number(&self, name: &str) -> f64 {
        self.0[name]
    }

    pub fn flag(&self, name: &str) -> bool {
        self.number(name) != 0.0
    }
}

pub struct Operand {
    /// What messages call the model.
    pub model: String,
    pub tensor: Tensor,
    pub values: Values,
}

pub struct Job {
    pub info: TensorInfo,
    pub method: &'static Method,
    /// The origin that the other inputs are measured from.
    pub base: Option<Operand>,
    pub inputs: Vec<Operand>,
    pub shared: Values,
    pub seed: u64,
    /// The first operand is the output, whatever the method.
    pub copies: bool,
}

impl Job {
    pub fn operands(&self) -> impl Iterator<Item = &Operand> {
        self.base.iter().chain(&self.inputs)
    }

    /// A per-input parameter, for each input.
    pub fn each(&self, name: &str) -> Vec<f64> {
        self.inputs.iter().map(|input| input.values.number(name)).collect()
    }
}
