//! A mergekit recipe, with its model names replaced by positions in a list of inputs.
//!
//! This is what a record stores, so the same merge has the same key wherever its inputs live.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::tensor::Dtype;

/// mergekit's default: five billion bytes.
pub const DEFAULT_SHARD_BYTES: u64 = 5_000_000_000;

/// An input, and the adapter that is folded into it first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ModelRef {
    pub model: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lora: Option<usize>,
}

/// A value for the tensors whose names hold `filter`. Several values are a gradient over layers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rule {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub filter: Option<String>,
    /// Booleans are 0 and 1.
    pub values: Vec<f64>,
}

impl Rule {
    /// The value at `position`, which runs from 0 to 1 through a slice.
    pub fn at(&self, position: f64, is_flag: bool) -> f64 {
        let scaled = position * (self.values.len() - 1) as f64;
        let (index, fraction) = (scaled as usize, if is_flag { 0.0 } else { scaled.fract() });
        (1.0 - fraction) * self.values[index] + fraction * self.values[(index + 1).min(self.values.len() - 1)]
    }
}

/// By parameter name. The first rule that matches a tensor wins.
pub type Parameters = BTreeMap<String, Vec<Rule>>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Source {
    #[serde(flatten)]
    pub model: ModelRef,
    /// Half-open. `None` is every layer.
    pub layers: Option<[usize; 2]>,
    pub parameters: Parameters,
}

/// Sources that are blended into one run of layers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slice {
    pub sources: Vec<Source>,
    pub base: Option<ModelRef>,
    pub parameters: Parameters,
}

/// Slices that are stacked into one part of a model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Module {
    /// `None` is the whole model.
    pub name: Option<String>,
    pub slices: Vec<Slice>,
    pub parameters: Parameters,
}

/// Where the embedding of one token comes from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RowSource {
    Zero,
    /// That model's row for the same token, or for another that is named or numbered.
    Model {
        model: ModelRef,
        token: Option<String>,
        token_id: Option<usize>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TokenRule {
    pub token: String,
    pub source: Option<RowSource>,
    /// Replaces the row even in models that have the token.
    pub force: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum VocabularySource {
    Base,
    Union,
    Model(ModelRef),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TokenizerRules {
    pub source: VocabularySource,
    pub tokens: Vec<TokenRule>,
    pub pad_to_multiple_of: Option<usize>,
}

/// What the command line adds to a recipe.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Options {
    pub seed: u64,
    pub shard_bytes: u64,
    /// Cuts embeddings of different sizes down to the smallest.
    pub truncate_embeddings: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { seed: 0, shard_bytes: DEFAULT_SHARD_BYTES, truncate_embeddings: false }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recipe {
    pub method: String,
    pub base: Option<ModelRef>,
    pub modules: Vec<Module>,
    pub parameters: Parameters,
    /// The output's type: `out_dtype`, or else `dtype`.
    pub dtype: Option<Dtype>,
    pub tokenizer: Option<TokenizerRules>,
    pub chat_template: Option<String>,
    #[serde(flatten)]
    pub options: Options,
}

impl Recipe {
    pub fn sources(&self) -> impl Iterator<Item = &Source> {
        self.modules.iter().flat_map(|module| &module.slices).flat_map(|slice| &slice.sources)
    }

    /// The model whose configuration and tokenizer the output takes.
    pub fn donor(&self) -> Option<ModelRef> {
        self.base.or_else(|| self.sources().next().map(|source| source.model))
    }

    /// The donor, and the models whose embedding or head reaches the output.
    pub fn end_models(&self) -> Vec<ModelRef> {
        let ends = self.modules.iter().flat_map(|module| [module.slices.first(), module.slices.last()]).flatten();
        let sources: Vec<_> =
            ends.flat_map(|slice| &slice.sources).map(|source| source.model).chain(self.donor()).collect();
        self.models().into_iter().filter(|model| sources.contains(model)).collect()
    }

    /// Every model that the recipe names: the donor, then the rest in recipe order.
    pub fn models(&self) -> Vec<ModelRef> {
        let mut named: Vec<_> = self.donor().into_iter().chain(self.sources().map(|source| source.model)).collect();
        if let Some(rules) = &self.tokenizer {
            if let VocabularySource::Model(model) = rules.source {
                named.push(model);
            }
            named.extend(rules.tokens.iter().filter_map(|rule| match rule.source {
                Some(RowSource::Model { model, .. }) => Some(model),
                _ => None,
            }));
        }
        let mut seen = std::collections::BTreeSet::new();
        named.retain(|&model| seen.insert(model));
        named
    }
}
