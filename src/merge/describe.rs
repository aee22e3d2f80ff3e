//! The donor's `config.json` or GGUF metadata, edited to describe the merged model.

use std::collections::BTreeMap;

use serde_json::Value;

use super::input::Input;
use super::plan::{Plan, Stacking};
use super::recipe::ModelRef;
use crate::arch::{Mixer, Network};
use crate::format::gguf;
use crate::tensor::Dtype;
use crate::text;

const DEPTH_KEYS: [&str; 6] = ["num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth", "encoder_layers"];

/// The settings that change what the same weights compute, however the model spells them.
fn forward_settings(input: &Input) -> Vec<(&'static str, String)> {
    let Some(Network { architecture, hyper, .. }) = &input.network else {
        let keys = ["model_type", "num_attention_heads", "rope_theta", "rope_scaling", "rope_parameters", "hidden_act"];
        return keys.into_iter().filter_map(|key| Some((key, input.text_config().get(key)?.to_string()))).collect();
    };
    let window = hyper.mixers.iter().find(|mixer| matches!(mixer, Mixer::Sliding(_)));
    let scales = [hyper.attention_scale, hyper.embedding_scale, hyper.residual_scale, hyper.logit_scale];
    vec![
        ("model_type", architecture.model_types[0].into()),
        ("the attention heads", format!("{} over {}", hyper.heads, hyper.kv_heads)),
        ("rope_theta", hyper.rope.base.to_string()),
        ("rope scaling", format!("{:?}", hyper.rope.scaling)),
        ("the norm's epsilon", hyper.eps.to_string()),
        ("the activation", format!("{:?}", hyper.activation)),
        ("biases", format!("{:?}", [hyper.qkv_bias, hyper.attention_output_bias, hyper.mlp_bias])),
        ("the sliding window", format!("{window:?}")),
        ("scale factors", format!("{scales:?}")),
    ]
}

pub fn disagreements(donor: &Input, other: &Input) -> Option<String> {
    let theirs: BTreeMap<_, _> = forward_settings(other).into_iter().collect();
    let differing = |(name, ours): (&str, String)| {
        theirs.get(name).filter(|theirs| **theirs != ours).map(|theirs| format!("{name} ({ours} and {theirs})"))
    };
    let found: Vec<_> = forward_settings(donor).into_iter().filter_map(differing).collect();
    (!found.is_empty()).then(|| {
        format!("{} and {} disagree on {}; the first is kept", donor.label, other.label, text::some_of(&found))
    })
}

/// The type of the largest floating-point tensor.
fn main_type(plan: &Plan) -> Option<Dtype> {
    plan.jobs
        .iter()
        .map(|job| &job.info)
        .filter(|info| info.dtype.is_float())
        .max_by_key(|info| info.elements())
        .map(|info| info.dtype)
}

/// How each stacked layer mixes positions, unless they are all plain attention.
fn mixers(stacking: &Stacking, inputs: &BTreeMap<ModelRef, Input>) -> Option<Vec<Mixer>> {
    let mixer = |(model, layer): &(ModelRef, usize)| {
        let all = &inputs[model].network.as_ref()?.hyper.mixers;
        all.get(*layer).copied().filter(|_| all.iter().any(|mixer| *mixer != all[0]))
    };
    stacking.layers.iter().map(mixer).collect()
}

fn section<'a>(config: &'a mut Value, key: &str) -> &'a mut Value {
    if config[key].is_object() { &mut config[key] } else { config }
}

pub fn config(donor: &Input, inputs: &BTreeMap<ModelRef, Input>, plan: &Plan, untied: bool) -> Value {
    let mut config = donor.config().clone();
    if config.is_null() {
        return config;
    }
    if let Some(name) = main_type(plan).and_then(Dtype::torch_name) {
        set_dtype(&mut config, name, true);
    }
    let embedding = plan.jobs.iter().find(|job| Some(&job.info.name) == donor.embedding.as_ref());
    if let Some(&rows) = embedding.and_then(|job| job.info.shape.first()) {
        section(&mut config, "text_config")["vocab_size"] = rows.into();
    }
    if untied {
        config["tie_word_embeddings"] = false.into();
        section(&mut config, "text_config")["tie_word_embeddings"] = false.into();
    }
    for stacking in &plan.stackings {
        let key = if stacking.module.as_deref() == Some("vision_tower") { "vision_config" } else { "text_config" };
        let part = section(&mut config, key);
        let of_decoder =
            (stacking.module.as_deref() == Some("decoder")).then_some(["num_decoder_layers", "decoder_layers"]);
        let depth_key =
            of_decoder.into_iter().flatten().chain(DEPTH_KEYS).find(|key| part[key].is_u64()).unwrap_or(DEPTH_KEYS[0]);
        let depth = part[depth_key].as_u64();
        let per_layer = |(name, list): &(&String, &mut Value)| {
            name.contains("layer") && list.as_array().is_some_and(|list| Some(list.len() as u64) == depth)
        };
        for (name, list) in part.as_object_mut().into_iter().flatten().filter(per_layer) {
            let entry = |(model, layer): &(ModelRef, usize)| {
                let own = inputs[model].config();
                own.get(key).unwrap_or(own)[name].get(layer).unwrap_or(&list[layer]).clone()
            };
            *list = stacking.layers.iter().map(entry).collect();
        }
        part[depth_key] = stacking.layers.len().into();
        if let Some(mixers) = mixers(stacking, inputs).filter(|_| key == "text_config") {
            part["layer_types"] = mixers.iter().map(|mixer| mixer.layer_type()).collect();
        }
    }
    config
}

/// Sets whichever spellings the configuration and its parts use.
fn set_dtype(config: &mut Value, name: &str, is_top: bool) {
    let Some(fields) = config.as_object_mut() else { return };
    if is_top && !fields.contains_key("torch_dtype") {
        fields.insert("dtype".into(), name.into());
    }
    for (key, value) in fields {
        match key.as_str() {
            "dtype" | "torch_dtype" => *value = name.into(),
            part if part.ends_with("_config") => set_dtype(value, name, false),
            _ => {}
        }
    }
}

pub fn metadata(donor: &gguf::Metadata, inputs: &BTreeMap<ModelRef, Input>, plan: &Plan) -> gguf::Metadata {
    let mut metadata = donor.clone();
    let prefix = donor.text(gguf::ARCHITECTURE).unwrap_or_default();
    main_type(plan).into_iter().for_each(|dtype| metadata.set_main_type(dtype));
    for stacking in &plan.stackings {
        let depth = donor.get(&format!("{prefix}.block_count")).and_then(gguf::Value::as_integer);
        for (key, value) in
            metadata.0.iter_mut().filter(|(key, _)| key.starts_with(&*prefix) && !key.ends_with("sections"))
        {
            if let gguf::Value::Array(_, items) = value
                && Some(items.len() as u64) == depth
            {
                *items =
                    stacking.layers.iter().filter_map(|(_, layer)| donor.items(key).get(*layer).cloned()).collect();
            }
        }
        metadata.set(&format!("{prefix}.block_count"), stacking.layers.len() as u32);
        if let Some(mixers) =
            mixers(stacking, inputs).filter(|mixers| mixers.iter().any(|mixer| matches!(mixer, Mixer::Linear(_))))
        {
            let flags = mixers.iter().map(|mixer| matches!(mixer, Mixer::Linear(_)));
            metadata.set(&format!("{prefix}.attention.recurrent_layers"), gguf::Value::flags(flags));
        }
    }
    metadata
}
