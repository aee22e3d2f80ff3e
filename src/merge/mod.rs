//! Runs mergekit recipes.
//!
//! Invariant: everything that can be refused is refused by [`Merge::plan`], from headers alone.
//! Arithmetic is in `f32`, with sums over a tensor in `f64`, and rounds once on output.

mod companions;
mod describe;
mod input;
mod job;
mod lora;
mod methods;
mod packaging;
mod parse;
mod plan;
pub mod recipe;
mod stream;
mod vocabulary;
mod yaml;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;

pub use parse::{Document, parse};
pub use recipe::{Options, Recipe};

use crate::arch::Network;
use crate::format::Files;
use crate::format::output::{Build, Declared, OutputTensor};
use crate::tensor::Dtype;
use crate::{Error, Result, text};
use input::Input;
use job::{Job, Values};
use methods::Method;
use packaging::Packaging;

/// Changes whenever the same inputs would give other bytes.
pub const VERSION: u32 = 1;

pub fn method_names() -> impl Iterator<Item = &'static str> {
    Method::names()
}

pub struct Merge {
    jobs: Vec<Arc<Job>>,
    packaging: Packaging,
    warnings: Vec<String>,
}

/// How one output tensor is made, as a dry run shows it.
#[derive(Debug, Serialize)]
pub struct Step {
    pub tensor: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub parameters: BTreeMap<&'static str, f64>,
    pub inputs: Vec<StepInput>,
}

#[derive(Debug, Serialize)]
pub struct StepInput {
    pub model: String,
    pub tensor: String,
    pub parameters: BTreeMap<&'static str, f64>,
}

impl Merge {
    /// `files` are the inputs, at the positions that the recipe refers to.
    pub fn plan(recipe: &Recipe, files: &[Files]) -> Result<Self> {
        let method = Method::named(&recipe.method)?;
        let donor = recipe.donor().ok_or_else(|| Error::input("the recipe names no model"))?;
        let mut warnings = Vec::new();
        let mut inputs = input::open_all(recipe, files, &mut warnings)?;
        let ends: Vec<_> = recipe.end_models().iter().map(|model| &inputs[model]).collect();
        let untied = ends.iter().any(|input| input.tensors.contains_key(&input.head))
            && ends.iter().any(|input| input.model.tensor(&input.head).is_none());
        if untied {
            inputs.values_mut().for_each(Input::untie);
        }
        let rows_before = inputs[&donor].vocabulary_rows().unwrap_or(0);
        let vocabulary = match &recipe.tokenizer {
            _ if inputs[&donor].model.is_gguf()
                && (recipe.tokenizer.is_some() || recipe.options.truncate_embeddings) =>
            {
                return Err(Error::input("the vocabulary of a GGUF file cannot be changed")
                    .hint("merge the checkpoints instead"));
            }
            Some(rules) => Some(vocabulary::align(recipe, rules, &mut inputs)?),
            None => vocabulary::require_same(recipe, &mut inputs, &mut warnings)?,
        };
        warnings.extend(vocabulary.iter().filter_map(|vocabulary| vocabulary::shrinkage(rows_before, vocabulary.rows)));

        let plan = plan::Planner { recipe, method, inputs: &inputs, donor: &inputs[&donor] }.plan()?;
        if plan.partial.len() == plan.jobs.len() {
            return Err(Error::input("the models have no tensor in common").hint("merge models of one architecture"));
        }
        if !plan.partial.is_empty() {
            warnings.push(format!("only some inputs have {}; those alone are used", text::some_of(&plan.partial)));
        }
        if method.name == "slerp"
            && plan.jobs.iter().any(|job| job.shared.0.get("t").is_some_and(|t| !(0.0..=1.0).contains(t)))
        {
            warnings.push("t is outside 0 to 1, so the merge extrapolates".into());
        }

        let packaging = Packaging::new(recipe, &inputs, &plan, vocabulary.as_ref(), untied)?;
        warnings.dedup();
        let merge = Self { jobs: plan.jobs.into_iter().map(Arc::new).collect(), packaging, warnings };
        // Each slice may be sound and the stack still not fit one configuration.
        if !plan.stackings.is_empty()
            && let Ok(network) = Network::open(&merge.packaging.preview(merge.tensors()?)?)
        {
            network
                .require_sound()
                .map_err(|error| error.hint("stack layers from models of one architecture and size"))?;
        }
        Ok(merge)
    }

    fn tensors(&self) -> Result<Vec<OutputTensor>> {
        self.jobs.iter().map(output_of).collect()
    }

    pub fn steps(&self) -> Vec<Step> {
        let parameters = |values: &Values| values.0.clone();
        let step = |job: &Arc<Job>| Step {
            tensor: job.info.name.clone(),
            dtype: job.info.dtype,
            shape: job.info.shape.clone(),
            parameters: parameters(&job.shared),
            inputs: job
                .operands()
                .map(|operand| StepInput {
                    model: operand.model.clone(),
                    tensor: operand.tensor.info.name.clone(),
                    parameters: parameters(&operand.values),
                })
                .collect(),
        };
        self.jobs.iter().map(step).collect()
    }
}

fn output_of(job: &Arc<Job>) -> Result<OutputTensor> {
    let mut operands = job.operands();
    let (Some(first), true) = (operands.next(), job.copies) else { return Ok(stream::output(job.clone())) };
    let mut copy = OutputTensor::cast(first.tensor.renamed(&job.info.name), job.info.dtype)?;
    let others: Vec<_> = operands.map(|other| (other.model.clone(), other.tensor.clone())).collect();
    if job.info.dtype.is_float() || others.is_empty() {
        return Ok(copy);
    }
    let (produce, first) = (copy.produce, first.model.clone());
    copy.produce = Box::new(move |range, bytes| {
        produce(range.clone(), bytes)?;
        for (model, other) in &others {
            if other.read_bytes(range.clone())? != bytes {
                return Err(Error::input(format!("{} differs between {first} and {model}", other.info.name))
                    .cause("it is not floating-point, so it cannot be blended")
                    .hint("merge models that agree on it"));
            }
        }
        Ok(())
    });
    Ok(copy)
}

impl Build for Merge {
    fn declared(&self) -> Vec<Declared> {
        let declare = |job: &Arc<Job>| Declared {
            name: job.info.name.clone(),
            dtype: Some(job.info.dtype),
            sources: job.operands().map(|operand| operand.tensor.clone()).collect(),
            scale: job.inputs.first().and_then(|input| input.values.0.get("scale")).copied().unwrap_or(1.0),
        };
        self.jobs.iter().map(declare).collect()
    }

    fn warnings(&self) -> Vec<String> {
        self.warnings.clone()
    }

    fn output(&self) -> Result<Files> {
        Ok(self.packaging.wrap(self.tensors()?))
    }
}
