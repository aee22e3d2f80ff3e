//! Turns a Hugging Face checkpoint into a GGUF file.

mod vocabulary;

use serde::{Deserialize, Serialize};

use crate::arch::Network;
use crate::format::{Model, gguf};
use crate::tensor::Dtype;
use crate::{Error, Result, text};

/// Changes whenever the same inputs would give other bytes.
pub const VERSION: u32 = 1;

pub const TYPES: [Dtype; 3] = [Dtype::BF16, Dtype::F16, Dtype::F32];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Options {
    /// The type of the matrices. `None` keeps each one's own, which loses nothing.
    #[serde(rename = "type")]
    pub dtype: Option<Dtype>,
    /// llama.cpp's name for the tokenizer's splitting rules, where they are not ones that scruple knows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pre_tokenizer: Option<String>,
}

/// Tensors that a loader computes for itself.
const BUFFERS: [&str; 3] = ["rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias"];
/// llama.cpp keeps these parts in a file of their own.
const VISION: [&str; 3] = ["visual.", "vision_tower.", "multi_modal_projector."];

/// Compares the model with what its GGUF keys would say. Returns a warning if only long texts differ.
fn require_expressible(network: &Network, converted: &Model) -> std::result::Result<Option<String>, String> {
    let (own, read) = (&network.hyper, Network::open(converted).map_err(|error| error.to_string())?.hyper);
    let same = [
        ("activation", own.activation == read.activation),
        ("attention scale", (own.attention_scale / read.attention_scale - 1.0).abs() < 1e-6),
        // llama.cpp takes Qwen2's heads to span the width, whatever the keys say.
        ("head size", network.architecture.gguf != "qwen2" || own.heads * own.head_dim == own.width),
        ("soft cap", (own.attention_cap, own.logit_cap) == (read.attention_cap, read.logit_cap)),
    ];
    match same.iter().find(|(_, is_same)| !is_same) {
        Some((what, _)) => Err(format!("a GGUF file of its architecture cannot state its {what}")),
        None => Ok((own.mixers != read.mixers).then(|| {
            "GGUF cannot state this model's sliding windows, so it will differ on texts longer than they are".into()
        })),
    }
}

pub fn plan(model: &Model, options: &Options) -> Result<gguf::Cast> {
    let refuse = |why: String| Error::input(format!("cannot convert {}", model.name())).cause(why);
    if model.is_gguf() {
        return Err(refuse("it is a GGUF file already".into()).hint("use `scruple quantize` to change its types"));
    }
    let network = Network::open(model)?;
    network.require_sound()?;
    let extras = network.extras().filter(|name| !BUFFERS.iter().any(|buffer| name.ends_with(buffer)));
    let (vision, unknown): (Vec<_>, Vec<_>) = extras.partition(|name| VISION.iter().any(|part| name.contains(part)));
    if !unknown.is_empty() {
        return Err(refuse(format!("its configuration does not account for {}", text::some_of(&unknown)))
            .hint("check that config.json belongs to these weights"));
    }

    let mut tensors = Vec::new();
    for tensor in network.in_gguf_form()? {
        let own = tensor.info.dtype;
        // llama.cpp's Gemma has no place for an output matrix of its own.
        if tensor.info.name == "output.weight" && network.architecture.scales_embedding && network.hyper.tied {
            continue;
        }
        if !own.is_float() {
            return Err(refuse(format!("{} is {own}", tensor.info.name)).hint("use the floating-point original"));
        }
        let dtype =
            if gguf::takes_main_type(&tensor.info) { options.dtype.unwrap_or(own.max(Dtype::F32)) } else { Dtype::F32 };
        tensors.push((tensor, dtype));
    }

    let mut metadata = gguf::Metadata::default();
    network.describe_in(&mut metadata);
    metadata.set("general.type", "model");
    let largest = tensors.iter().max_by_key(|(tensor, _)| tensor.info.elements());
    metadata.set_main_type(largest.map_or(Dtype::F32, |&(_, dtype)| dtype));
    vocabulary::describe(model, network.hyper.vocab, options.pre_tokenizer.as_deref(), &mut metadata)?;
    metadata.set_source(model.files.weights);
    let mut cast = gguf::Cast { name: model.name().into(), metadata, tensors, warnings: Vec::new() };
    let windows = require_expressible(&network, &cast.clone().into_model()?)
        .map_err(|why| refuse(why).hint("check config.json"))?;
    cast.warnings
        .extend(windows.into_iter().chain((!vision.is_empty()).then(|| "the vision tower is left out".into())));
    Ok(cast)
}
