//! One input of a merge: its tensors under the donor's names, sorted into layers and the rest.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde_json::Value;

use super::recipe::{ModelRef, Recipe};
use super::{describe, lora};
use crate::arch::Network;
use crate::format::{Description, Files, Model, Tensor};
use crate::tensor::{Dtype, layer_of};
use crate::{Error, Result, text};

/// Values that a model computes for itself, which some checkpoints save all the same.
const BUFFERS: [&str; 3] = [".rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias"];

#[derive(Clone)]
pub struct Held {
    /// It may be computed, in `f32`, from an adapter or another vocabulary.
    pub tensor: Tensor,
    /// The type that the model stores it in.
    pub dtype: Dtype,
}

pub struct Input {
    /// What messages call it.
    pub label: String,
    pub model: Model,
    pub network: Option<Network>,
    pub tensors: BTreeMap<String, Held>,
    /// The name of the token embedding, if it can be told.
    pub embedding: Option<String>,
    pub head: String,
    /// A checkpoint's name for each GGUF tensor, since recipes filter by those.
    checkpoint_names: HashMap<String, String>,
}

/// A name with its layer number taken out.
fn pattern(name: &str) -> String {
    layer_of(name).map_or(name.into(), |(prefix, _, suffix)| format!("{prefix}{suffix}"))
}

/// The prefix of the layers that hold the most weights among `tensors`.
pub fn main_stack<'a>(tensors: impl IntoIterator<Item = (&'a str, usize)>) -> Option<&'a str> {
    let mut sizes = BTreeMap::new();
    for (name, elements) in tensors {
        if let Some((prefix, ..)) = layer_of(name) {
            *sizes.entry(prefix).or_insert(0) += elements;
        }
    }
    sizes.into_iter().max_by_key(|&(_, size)| size).map(|(prefix, _)| prefix)
}

impl Input {
    /// A model that lends only its tokenizer, and so needs no weights.
    pub fn tokenizer_only(files: &Files) -> Result<Self> {
        let config = Description::Config(files.json("config.json")?.unwrap_or_default());
        let (label, model) = (files.name.clone(), Model::new(files.clone(), config, Vec::new())?);
        let (tensors, head, checkpoint_names) = Default::default();
        Ok(Self { label, model, network: None, tensors, embedding: None, head, checkpoint_names })
    }

    pub fn new(model: Model, warnings: &mut Vec<String>) -> Result<Self> {
        let label = model.name().to_owned();
        let packed = model
            .tensors()
            .iter()
            .map(|tensor| tensor.info.dtype)
            .find(|dtype| !dtype.is_float() && !dtype.is_integer());
        let scheme = match &model.description {
            Description::Config(config) => config.get("quantization_config").filter(|scheme| !scheme.is_null()),
            Description::Gguf(_) => None,
        };
        let scheme = scheme.map(|scheme| scheme["quant_method"].as_str().unwrap_or("quantization_config"));
        if let Some(format) = scheme.or(packed.map(Dtype::name)) {
            return Err(Error::input(format!("{label} is quantized ({format}), and packed values cannot be merged"))
                .hint("merge the floating-point original, then quantize the result"));
        }
        let network = Network::open(&model).ok();
        let is_buffer = |name: &str| network.is_some() && BUFFERS.iter().any(|suffix| name.ends_with(suffix));
        let (buffers, weights): (Vec<_>, Vec<_>) =
            model.tensors().iter().partition(|tensor| is_buffer(&tensor.info.name));
        if weights.is_empty() {
            return Err(Error::input(format!("{label} holds no tensors")).hint("check that the model was saved whole"));
        }
        if !buffers.is_empty() {
            let names: Vec<_> = buffers.iter().map(|tensor| &tensor.info.name).collect();
            warnings.push(format!(
                "{label}: left out buffers that the model computes for itself: {}",
                text::some_of(&names)
            ));
        }
        let held =
            |tensor: &Tensor| (tensor.info.name.clone(), Held { tensor: tensor.clone(), dtype: tensor.info.dtype });
        let tensors: BTreeMap<_, _> = weights.into_iter().map(held).collect();

        let mut input = Self {
            label,
            model,
            network,
            tensors,
            embedding: None,
            head: String::new(),
            checkpoint_names: HashMap::new(),
        };
        input.find_ends()?;
        Ok(input)
    }

    fn find_ends(&mut self) -> Result<()> {
        let Some(network) = &self.network else {
            let rows = self.vocabulary_rows();
            let is_table = |name: &str, held: &Held| {
                matches!(held.tensor.info.shape[..], [found, _] if Some(found) == rows) && layer_of(name).is_none()
            };
            let tables = self.tensors.iter().filter(|(name, held)| is_table(name, held)).map(|(name, _)| name);
            self.embedding = tables.min_by_key(|name| !comes_first(name)).cloned();
            self.head = if self.model.is_gguf() { "output.weight" } else { "lm_head.weight" }.into();
            return Ok(());
        };
        let name = |gguf: &str| {
            network.slots.iter().find(|slot| slot.gguf == gguf).map(|slot| network.name_of(slot).to_owned())
        };
        (self.embedding, self.head) = (name("token_embd.weight"), name("output.weight").unwrap_or_default());
        self.checkpoint_names =
            network.slots.iter().map(|slot| (pattern(&slot.gguf), slot.checkpoint.clone())).collect();
        let required = network.slots.iter().filter(|slot| slot.required).map(|slot| network.name_of(slot));
        let missing: Vec<_> = required.filter(|name| !self.tensors.contains_key(*name)).collect();
        if missing.is_empty() {
            return Ok(());
        }
        Err(Error::input(format!("{} lacks {}", self.label, text::some_of(&missing)))
            .cause("its configuration calls for them")
            .hint("check that the model was saved or downloaded whole"))
    }

    pub fn config(&self) -> &Value {
        match &self.model.description {
            Description::Config(config) => config,
            Description::Gguf(_) => &Value::Null,
        }
    }

    /// The part of the configuration that describes the language model.
    pub fn text_config(&self) -> &Value {
        Some(&self.config()["text_config"]).filter(|text| text.is_object()).unwrap_or(self.config())
    }

    pub fn vocabulary_rows(&self) -> Option<usize> {
        let embedding = self.embedding.as_ref().and_then(|name| Some(&self.tensors.get(name)?.tensor));
        let stated = match &self.model.description {
            Description::Config(_) => self.text_config()["vocab_size"].as_u64().map(|rows| rows as usize),
            Description::Gguf(metadata) => Some(metadata.items(crate::runtime::vocabulary::TOKENS).len()),
        };
        embedding.and_then(|tensor| tensor.info.shape.first().copied()).or(stated)
    }

    /// The tensors that have one row for each token.
    pub fn vocabulary_tensors(&self) -> Vec<String> {
        let rows = self.vocabulary_rows();
        let belongs = |name: &String, held: &Held| match &self.network {
            Some(_) => Some(name) == self.embedding.as_ref() || *name == self.head,
            None => layer_of(name).is_none() && rows.is_some() && held.tensor.info.shape.first().copied() == rows,
        };
        self.tensors.iter().filter(|(name, held)| belongs(name, held)).map(|(name, _)| name.clone()).collect()
    }

    /// Whether a recipe's filter picks this tensor, under either format's name for it.
    pub fn matches(&self, name: &str, filter: &str) -> bool {
        let renumbered = |known: &String| match (layer_of(known), layer_of(name)) {
            (Some((prefix, _, suffix)), Some((_, layer, _))) => format!("{prefix}{layer}{suffix}"),
            _ => known.clone(),
        };
        let other = self.model.is_gguf().then(|| self.checkpoint_names.get(&pattern(name)).map(renumbered)).flatten();
        name.contains(filter) || other.is_some_and(|other| other.contains(filter))
    }

    fn stack(&self) -> Option<&str> {
        main_stack(self.tensors.iter().map(|(name, held)| (name.as_str(), held.tensor.info.elements())))
    }

    /// Takes the donor's names where the two differ by a wrapper, as `h.0` and `transformer.h.0` do.
    pub fn adopt_names(&mut self, donor: &Self) {
        let (Some(own), Some(theirs)) = (self.stack(), donor.stack()) else { return };
        let common = own
            .rsplit('.')
            .zip(theirs.rsplit('.'))
            .take_while(|(a, b)| a == b)
            .map(|(part, _)| part.len() + 1)
            .sum::<usize>()
            - 1;
        let (own, theirs) = (own[..own.len() - common].to_owned(), &theirs[..theirs.len() - common]);
        let known: HashSet<_> = donor.tensors.keys().map(|name| pattern(name)).collect();
        let rename = |name: String| {
            let theirs = name.strip_prefix(&own).map(|rest| format!("{theirs}{rest}"));
            theirs.filter(|theirs| known.contains(&pattern(theirs))).unwrap_or(name)
        };
        self.tensors = std::mem::take(&mut self.tensors).into_iter().map(|(name, held)| (rename(name), held)).collect();
        self.embedding = self.embedding.take().map(rename);
    }

    /// Gives a model with tied embeddings a head of its own, to merge with another's.
    pub fn untie(&mut self) {
        if let Some(embedding) = self.embedding.as_ref().and_then(|name| self.tensors.get(name)).cloned() {
            self.tensors.entry(self.head.clone()).or_insert(embedding);
        }
    }
}

/// Whether a tensor outside the layers is used before them.
pub fn comes_first(name: &str) -> bool {
    ["embed", "embd", "wte.", "wpe.", "shared."].iter().any(|part| name.contains(part)) && !name.contains("embed_out")
}

/// Every model that the recipe names, with its adapter folded in.
pub fn open_all(recipe: &Recipe, files: &[Files], warnings: &mut Vec<String>) -> Result<BTreeMap<ModelRef, Input>> {
    let files_at =
        |index: usize| files.get(index).ok_or_else(|| Error::input("the recipe names an input that it was not given"));
    let models = recipe.models();
    let mut inputs: BTreeMap<ModelRef, Input> = BTreeMap::new();
    for &reference in &models {
        let (files, is_merged) = (
            files_at(reference.model)?,
            reference == models[0] || recipe.sources().any(|source| source.model == reference),
        );
        let mut input = match Model::open(files.clone()) {
            Err(_) if !is_merged => Input::tokenizer_only(files)?,
            model => Input::new(model?, warnings)?,
        };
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
            warnings.extend(describe::disagreements(donor, &input).filter(|_| is_merged));
        }
        inputs.insert(reference, input);
    }
    Ok(inputs)
}
