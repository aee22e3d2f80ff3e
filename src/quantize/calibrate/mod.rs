//! Runs a model on some text, and keeps what the quantizer needs to know of it.

mod corpus;
mod head;
mod scales;
mod sweep;
mod tally;

use serde::{Deserialize, Serialize};

pub(super) use sweep::requests;

use super::Source;
use super::calibration::{self, Summary};
use crate::format::output::{Build, Declared, OutputTensor};
use crate::format::{Files, MemoryBlob, gguf, safetensors};
use crate::record::to_json;
use crate::runtime::{Decoder, Tokenizer, llama};
use crate::tensor::product::{self, Precision};
use crate::tensor::rounding::Effort;
use crate::workshop::Workshop;
use crate::{Error, Result, text};

/// Changes whenever the same inputs would give other statistics, or the built-in text changes.
pub const VERSION: u32 = 2;
/// The time that one weight takes for one token, in multiply-adds at the rate of a large product.
const PRODUCTS_PER_WEIGHT: f64 = 5.0;
const CONTEXT: usize = 512;
/// A text that falls short of the chunks asked for is still used, if it has this many.
const FEWEST_CHUNKS: usize = 4;
/// Every token's hidden state is in memory at once.
pub const MAX_CHUNKS: usize = 1024;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recipe {
    /// The most chunks to use.
    pub chunks: usize,
    /// The version of llama-imatrix, if that is to run the model.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub llama_imatrix: Option<String>,
    #[serde(skip)]
    pub gpu_layers: Option<u32>,
}

impl Recipe {
    pub fn for_effort(effort: Effort) -> Self {
        Self { chunks: if effort == Effort::High { 128 } else { 64 }, llama_imatrix: None, gpu_layers: None }
    }
}

pub struct Calibrating {
    recipe: Recipe,
    source: Source,
    text: String,
    /// Whether control tokens in the text stand for themselves.
    has_chats: bool,
    /// `None` if llama.cpp runs the model.
    own: Option<(Decoder, Vec<Vec<u32>>)>,
    warnings: Vec<String>,
    workshop: Workshop,
}

/// `inputs` are the model and perhaps a text.
pub fn plan(recipe: &Recipe, inputs: &[Files], workshop: &Workshop) -> Result<Calibrating> {
    let source = Source::open(inputs.first().ok_or_else(|| Error::input("the operation has no input"))?)?;
    let (model, given) = (&source.model, inputs.get(1));
    if !(1..=MAX_CHUNKS).contains(&recipe.chunks) {
        return Err(Error::input(format!("cannot calibrate on {} chunks", recipe.chunks))
            .hint(format!("give --chunks from 1 to {MAX_CHUNKS}")));
    }
    let decoder = recipe
        .llama_imatrix
        .is_none()
        .then(|| source.decoder())
        .transpose()
        .map_err(|error| error.hint("`--runtime llama.cpp` calibrates any model that llama.cpp runs"))?;
    let (mut text, warning) = match given {
        Some(files) => (
            files
                .text("")?
                .ok_or_else(|| Error::input(format!("{} is a folder", files.name)).hint("name one text file"))?,
            None,
        ),
        None => corpus::text(model)?,
    };
    let (mut warnings, mut own) = (Vec::from_iter(warning), None);
    if let Some(decoder) = decoder {
        let (tokenizer, context) = (Tokenizer::open(model)?, CONTEXT.min(decoder.network.hyper.context));
        let tokenizer = if given.is_none() { tokenizer.parsing_control_tokens() } else { tokenizer };
        let chunks = tokenizer.chunks(&text, context, recipe.chunks)?;
        let (name, found) =
            (given.map_or("the built-in text", |files| &files.name), text::count(chunks.len(), "chunk"));
        if chunks.len() < FEWEST_CHUNKS.min(recipe.chunks) {
            return Err(Error::input(format!("{name} is too short to calibrate on"))
                .cause(format!(
                    "it fills {found} of {context} tokens, and {FEWEST_CHUNKS} are the fewest that are of use"
                ))
                .hint("give a longer text, or leave out --text to use the built-in one"));
        }
        let is_short = given.is_some() && chunks.len() < recipe.chunks;
        warnings.extend(is_short.then(|| format!("{name} fills only {found}; more text gives a better build")));
        // A little more than was used is kept, so that llama-imatrix cuts the same chunks from it.
        let used = tokenizer.decode(&chunks.concat())?.len();
        text.truncate(text.floor_char_boundary(used + 256));
        own = Some((decoder, chunks));
    }
    Ok(Calibrating {
        recipe: recipe.clone(),
        source,
        text,
        has_chats: given.is_none(),
        own,
        warnings,
        workshop: workshop.clone(),
    })
}

impl Build for Calibrating {
    fn declared(&self) -> Vec<Declared> {
        Vec::new()
    }

    fn warnings(&self) -> Vec<String> {
        self.warnings.clone()
    }

    fn output(&self) -> Result<Files> {
        let mut files = Files { name: "the calibration".into(), ..Files::default() };
        let mut summary = Summary { model: calibration::fingerprint(&self.source.model)?, chunks: 0, context: CONTEXT };
        let mut add = |name: &str, blob| files.entries.insert(name.into(), blob);
        add(calibration::TEXT_FILE, MemoryBlob::shared(calibration::TEXT_FILE, self.text.as_bytes()));
        let imatrix = match &self.own {
            Some((decoder, chunks)) => {
                let weights: usize = self.source.model.tensors().iter().map(|tensor| tensor.info.elements()).sum();
                let seconds = PRODUCTS_PER_WEIGHT * (weights * chunks.len() * chunks[0].len()) as f64
                    / product::rate(Precision::Fast);
                let time = indicatif::HumanDuration(std::time::Duration::from_secs_f64(seconds.clamp(1.0, 1e9)));
                self.workshop
                    .progress
                    .note(&format!("calibrating {} will take about {time}", self.source.model.name()));
                let (imatrix, statistics) = sweep::measure(decoder, chunks, &self.workshop)?;
                let whole = |tensor: crate::format::Tensor| OutputTensor::cast(tensor.clone(), tensor.info.dtype);
                let statistics = statistics.into_iter().map(whole).collect::<Result<_>>()?;
                add(calibration::STATISTICS_FILE, safetensors::file(calibration::STATISTICS_FILE, statistics));
                (summary.chunks, summary.context) = (chunks.len(), chunks[0].len());
                imatrix.to_gguf(calibration::IMATRIX_FILE, summary.chunks, summary.context)
            }
            None => {
                let (scratch, Source { model, metadata, .. }) = (self.workshop.scratch()?, &self.source);
                let tensors: Vec<_> =
                    model.tensors().iter().map(|tensor| (tensor.clone(), tensor.info.dtype)).collect();
                let path = scratch.path().join("model.gguf");
                self.workshop.export(&*gguf::cast_file(model.name(), metadata, &tensors)?.entries[""], &path)?;
                let job = llama::Job {
                    model: &path,
                    text: &self.text,
                    context: CONTEXT,
                    chunks: self.recipe.chunks,
                    gpu_layers: self.recipe.gpu_layers,
                    timeout: None,
                };
                let bytes;
                (bytes, summary.chunks) = llama::imatrix(&job, self.has_chats, &self.workshop)?;
                MemoryBlob::shared(calibration::IMATRIX_FILE, bytes)
            }
        };
        add(calibration::IMATRIX_FILE, imatrix);
        add(calibration::SUMMARY_FILE, MemoryBlob::json(calibration::SUMMARY_FILE, &to_json(&summary)));
        Ok(files)
    }
}
