//! Puts a merge's tensors together with what describes them, in the donor's format.

use std::collections::BTreeMap;

use super::input::Input;
use super::plan::Plan;
use super::recipe::{ModelRef, Recipe};
use super::vocabulary::Vocabulary;
use super::{companions, describe};
use crate::Result;
use crate::format::output::OutputTensor;
use crate::format::{Description, Files, MemoryBlob, Model, gguf, safetensors};

const NAME: &str = "the merge";

pub struct Packaging {
    description: Description,
    /// The files that go beside a checkpoint's weights.
    companions: Files,
    shard_bytes: u64,
}

impl Packaging {
    pub fn new(
        recipe: &Recipe,
        inputs: &BTreeMap<ModelRef, Input>,
        plan: &Plan,
        vocabulary: Option<&Vocabulary>,
        untied: bool,
    ) -> Result<Self> {
        let models = recipe.models();
        let donor = &inputs[&models[0]];
        let template = recipe
            .chat_template
            .as_ref()
            .map(|setting| companions::chat_template(setting, models.iter().map(|model| &inputs[model])));
        let template = template.transpose()?.flatten();
        let mut files = Files { name: NAME.into(), ..Files::default() };
        let description = if let Description::Gguf(metadata) = &donor.model.description {
            let mut metadata = describe::metadata(metadata, inputs, plan);
            template.iter().for_each(|template| metadata.set("tokenizer.chat_template", template.as_str()));
            Description::Gguf(metadata)
        } else {
            let mut config = describe::config(donor, inputs, plan, untied);
            companions::copy(&mut files, donor, vocabulary.map_or(donor, |vocabulary| &inputs[&vocabulary.source]));
            if let Some(vocabulary) = vocabulary.filter(|vocabulary| !vocabulary.tokens.is_empty()) {
                companions::extend_tokenizer(&mut files, vocabulary, inputs)?;
                companions::translate_ids(&mut files, &mut config, donor, vocabulary)?;
            }
            template.iter().try_for_each(|template| companions::set_chat_template(&mut files, template))?;
            if !config.is_null() {
                files.entries.insert("config.json".into(), MemoryBlob::json("config.json", &config));
            }
            Description::Config(config)
        };
        Ok(Self { description, companions: files, shard_bytes: recipe.options.shard_bytes })
    }

    /// The output as a model, without computing any of it.
    pub fn preview(&self, tensors: Vec<OutputTensor>) -> Result<Model> {
        Model::new(
            self.companions.clone(),
            self.description.clone(),
            tensors.into_iter().map(OutputTensor::into_tensor).collect(),
        )
    }

    pub fn wrap(&self, tensors: Vec<OutputTensor>) -> Files {
        if let Description::Gguf(metadata) = &self.description {
            return Files::single(gguf::file(NAME, metadata, tensors));
        }
        let mut files = self.companions.clone();
        safetensors::add_shards(&mut files, tensors, self.shard_bytes);
        files
    }
}
