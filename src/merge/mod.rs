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

use crate::format::output::{Build, Declared, OutputTensor};
use crate::format::{Description, Files, MemoryBlob, Model, gguf, safetensors};
use crate::tensor::Dtype;
use crate::{Error, Result, text};
use input::Input;
use job::{Job, Values};
use methods::Method;
use recipe::ModelRef;

/// Changes whenever the same inputs would give other bytes.
pub const VERSION: u32 = 1;

pub fn method_names() -> impl Iterator<Item = &'static str> {
    Method::names()
}

enum Packaging {
    /// The files that go beside the weights.
    Checkpoint {
        companions: Files,
        shard_bytes: u64,
    },
    Gguf(gguf::Metadata),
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

fn open_inputs(recipe: &Recipe, files: &[Files], warnings: &mut Vec<String>) -> Result<BTreeMap<ModelRef, Input>> {
    let files_at =
        |index: usize| files.get(index).ok_or_else(|| Error::input("the recipe names an input that it was not given"));
    let models = recipe.models();
    let mut inputs: BTreeMap<ModelRef, Input> = BTreeMap::new();
    for &reference in &models {
        let mut input = Input::new(Model::open(files_at(reference.model)?.clone())?, warnings)?;
        if let Some(adapter) = reference.lora {
            lora::apply(&mut input, files_at(adapter)?)?;
        }
        if let Some(donor) = inputs.get(&models[0]) {
            if donor.model.is_gguf() != input.model.is_gguf() {
                return Err(Error::input(format!(
                    "{} and {} are a checkpoint and a GGUF file",
                    donor.label, input.label
                ))
                .cause("the two formats name and order their weights differently")
                .hint("run `scruple convert` on the checkpoint, and merge the GGUF files"));
            }
            input.adopt_names(donor);
            warnings.extend(describe::disagreements(donor, &input));
        }
        inputs.insert(reference, input);
    }
    Ok(inputs)
}

impl Merge {
    /// `files` are the inputs, at the positions that the recipe refers to.
    pub fn plan(recipe: &Recipe, files: &[Files]) -> Result<Self> {
        let method = Method::named(&recipe.method)?;
        let donor = recipe.donor().ok_or_else(|| Error::input("the recipe names no model"))?;
        let mut warnings = Vec::new();
        let mut inputs = open_inputs(recipe, files, &mut warnings)?;
        let has_head = |input: &Input| input.tensors.contains_key(&input.head);
        let untied =
            inputs.values().any(has_head) && inputs.values().any(|input| input.model.tensor(&input.head).is_none());
        if untied {
            inputs.values_mut().for_each(Input::untie);
        }
        let (vocabulary, rows) = match &recipe.tokenizer {
            Some(_) if inputs[&donor].model.is_gguf() => {
                return Err(
                    Error::input("tokenizer rules do not apply to GGUF files").hint("merge the checkpoints instead")
                );
            }
            Some(rules) => {
                let before = inputs[&donor].vocabulary_rows().unwrap_or(0);
                let vocabulary = vocabulary::align(recipe, rules, &mut inputs)?;
                warnings.extend(shrinkage(before, vocabulary.rows));
                let rows = Some(vocabulary.rows);
                (Some(vocabulary), rows)
            }
            None => (None, vocabulary::require_same(recipe, &mut inputs)?),
        };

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

        let models = recipe.models();
        let template = recipe
            .chat_template
            .as_ref()
            .map(|setting| companions::chat_template(setting, models.iter().map(|model| &inputs[model])));
        let template = template.transpose()?.flatten();
        let packaging = if let Description::Gguf(metadata) = &inputs[&donor].model.description {
            let mut metadata = describe::metadata(metadata, &inputs, &plan);
            template.iter().for_each(|template| metadata.set("tokenizer.chat_template", template.as_str()));
            Packaging::Gguf(metadata)
        } else {
            let mut companions = Files { name: "the merge".into(), ..Files::default() };
            let mut config = describe::config(&inputs[&donor], &inputs, &plan, rows, untied);
            let speaker = vocabulary.as_ref().map_or(donor, |vocabulary| vocabulary.source);
            companions::copy(&mut companions, &inputs[&donor], &inputs[&speaker]);
            if let Some(vocabulary) = &vocabulary {
                companions::extend_tokenizer(&mut companions, vocabulary, &inputs)?;
                if speaker != donor {
                    companions::translate_ids(&mut companions, &mut config, &inputs[&donor], vocabulary)?;
                }
            }
            template.iter().try_for_each(|template| companions::set_chat_template(&mut companions, template))?;
            if !config.is_null() {
                companions.entries.insert("config.json".into(), MemoryBlob::json("config.json", &config));
            }
            Packaging::Checkpoint { companions, shard_bytes: recipe.options.shard_bytes }
        };
        warnings.dedup();
        Ok(Self { jobs: plan.jobs.into_iter().map(Arc::new).collect(), packaging, warnings })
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

/// Tokenizer rules drop an embedding's padding, which surprises people.
fn shrinkage(before: usize, after: usize) -> Option<String> {
    let restoring = (0..20).map(|power| 1_usize << power).find(|&multiple| after.next_multiple_of(multiple) == before);
    let advice =
        restoring.map_or(String::new(), |multiple| format!("; `pad_to_multiple_of: {multiple}` keeps the size"));
    (after < before).then(|| format!("the embedding shrinks from {before} rows to {after}{advice}"))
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
        let tensors = self.jobs.iter().map(output_of).collect::<Result<_>>()?;
        Ok(match &self.packaging {
            Packaging::Gguf(metadata) => Files::single(gguf::file("the merge", metadata, tensors)),
            Packaging::Checkpoint { companions, shard_bytes } => {
                let mut files = companions.clone();
                safetensors::add_shards(&mut files, tensors, *shard_bytes);
                files
            }
        })
    }
}
