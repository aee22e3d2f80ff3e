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

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Options {
    /// The type of the matrices. `None` keeps each one's own, which loses nothing.
    #[serde(rename = "type")]
    pub dtype: Option<Dtype>,
}

pub fn plan(model: &Model, options: Options) -> Result<gguf::Cast> {
    let refuse = |why: String| Error::input(format!("cannot convert {}", model.name())).cause(why);
    if model.is_gguf() {
        return Err(refuse("it is a GGUF file already".into()).hint("use `scruple quantize` to change its types"));
    }
    let network = Network::open(model)?;
    if network.architecture.gguf != "llama" {
        return Err(refuse(format!(
            "its architecture is {}, and only Llama converts",
            network.architecture.model_types[0]
        ))
        .hint("convert it with llama.cpp's convert_hf_to_gguf.py, then `scruple import` the file with --parent"));
    }
    network.require_sound()?;
    let unknown: Vec<_> = network.extras().filter(|name| !name.ends_with("rotary_emb.inv_freq")).collect();
    if !unknown.is_empty() {
        return Err(refuse(format!("its configuration does not account for {}", text::some_of(&unknown)))
            .hint("check that config.json belongs to these weights"));
    }

    let mut tensors = Vec::new();
    for tensor in network.in_gguf_form()? {
        let own = tensor.info.dtype;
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
    vocabulary::describe(model, network.hyper.vocab, &mut metadata)?;
    Ok(gguf::Cast { name: model.name().into(), metadata, tensors, warnings: Vec::new() })
}
