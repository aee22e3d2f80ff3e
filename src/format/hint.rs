//! What an operation can tell the store about how a block was made.
//!
//! A hint only ever saves space: the store works it out for itself, and keeps whatever differs.

use crate::record::BlockId;
use crate::tensor::Dtype;

/// `origin + Σ factors[i] * (inputs[i] - origin)`, element by element. The origin is the first source.
#[derive(Clone, Debug, PartialEq)]
pub struct Formula {
    pub has_origin: bool,
    pub factors: Vec<f32>,
    pub choice: Option<Choice>,
}

/// Each element sums only some of the terms.
#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    /// If given, the sum is divided by the shares of the terms in it.
    pub shares: Option<Vec<f32>>,
    /// The sum is then multiplied by this.
    pub scale: f32,
}

impl Formula {
    /// The one source, as it is.
    pub const COPY: Self = Self { has_origin: true, factors: Vec::new(), choice: None };
}

/// A stored block that holds the same elements of an input.
#[derive(Clone, Copy, Debug)]
pub struct Source {
    pub block: BlockId,
    pub stored: Dtype,
    /// What the operation read it as.
    pub rounded: Dtype,
}

#[derive(Clone, Debug)]
pub struct Hint {
    pub formula: Formula,
    pub sources: Vec<Source>,
}
