//! A model's configuration as one flat map with transformers' key names, wherever it came from.

use serde_json::{Map, Value, json};

use super::{Architecture, Hyper, Mixer, Scaling};
use crate::format::{Model, gguf};

/// Other spellings of a key, and the one used here.
const ALIASES: [(&str, &str); 11] = [
    ("n_embd", "hidden_size"),
    ("n_layer", "num_hidden_layers"),
    ("n_head", "num_attention_heads"),
    ("n_inner", "intermediate_size"),
    ("n_positions", "max_position_embeddings"),
    ("layer_norm_epsilon", "rms_norm_eps"),
    ("activation_function", "hidden_act"),
    ("hidden_activation", "hidden_act"),
    ("_sliding_window_pattern", "sliding_window_pattern"),
    ("type", "rope_type"),
    ("local_rope_theta", "rope_local_base_freq"),
];

/// GGUF keys, less the architecture's prefix, and the settings that they hold.
const GGUF_KEYS: [(&str, &str); 29] = [
    ("block_count", "num_hidden_layers"),
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("attention.layer_norm_epsilon", "rms_norm_eps"),
    ("attention.scale", "attention_multiplier"),
    ("attention.sliding_window", "sliding_window"),
    ("attn_logit_softcapping", "attn_logit_softcapping"),
    ("final_logit_softcapping", "final_logit_softcapping"),
    ("embedding_scale", "embedding_multiplier"),
    ("residual_scale", "residual_multiplier"),
    ("logit_scale", "logits_scaling"),
    ("expert_count", "num_local_experts"),
    ("rope.dimension_count", "rope_dim"),
    ("rope.freq_base", "rope_theta"),
    ("rope.freq_base_swa", "rope_local_base_freq"),
    ("rope.scaling.type", "rope_type"),
    ("rope.scaling.factor", "factor"),
    ("rope.scaling.original_context_length", "original_max_position_embeddings"),
    ("full_attention_interval", "full_attention_interval"),
    ("nextn_predict_layers", "mtp_num_hidden_layers"),
    ("ssm.conv_kernel", "linear_conv_kernel_dim"),
    ("ssm.state_size", "linear_key_head_dim"),
    ("ssm.group_count", "linear_num_key_heads"),
    ("ssm.time_step_rank", "linear_num_value_heads"),
];

/// The most that any dimension may be, which keeps products of two or three from overflowing.
const MAX_DIMENSION: u64 = 1 << 20;

pub struct Settings(Map<String, Value>);

impl Settings {
    fn defaults(architecture: &Architecture) -> Self {
        Self(serde_json::from_str(architecture.defaults).expect("the table holds JSON objects"))
    }

    fn absorb(&mut self, object: &Value) {
        let fields = || object.as_object().into_iter().flatten();
        self.0.extend(fields().map(|(key, value)| (key.clone(), value.clone())));
        for (alias, key) in ALIASES {
            if !object[alias].is_null() {
                self.0.insert(key.into(), object[alias].clone());
            }
        }
    }

    pub fn from_config(architecture: &Architecture, config: &Value) -> Self {
        let mut settings = Self::defaults(architecture);
        settings.absorb(config);
        settings.absorb(&config["text_config"]);
        for key in ["rope_scaling", "rope_parameters"] {
            let rope = settings.get(key).clone();
            settings.absorb(&rope);
            settings.absorb(&rope["full_attention"]);
            settings.absorb(&json!({ "local_rope_theta": rope["sliding_attention"]["rope_theta"] }));
        }
        // A wrapper's own flag decides, whatever its text configuration says.
        if config["tie_word_embeddings"].is_boolean() {
            settings.absorb(&json!({ "tie_word_embeddings": config["tie_word_embeddings"] }));
        }
        settings
    }

    pub fn from_gguf(architecture: &Architecture, metadata: &gguf::Metadata, model: &Model) -> Self {
        let mut settings = Self::defaults(architecture);
        let get = |key: &str| metadata.get(&format!("{}.{key}", architecture.gguf)).map(gguf::Value::to_json);
        let count = |key: &str| get(key).and_then(|value| value.as_u64());
        // llama.cpp's defaults differ from transformers' for these.
        settings.absorb(&json!({
            "head_dim": null, "num_key_value_heads": null, "attention_multiplier": null, "tie_word_embeddings": true,
            "vocab_size": model.tensor("token_embd.weight").and_then(|tensor| tensor.info.shape.first()),
        }));
        settings.0.extend(GGUF_KEYS.iter().filter_map(|&(gguf_key, key)| Some((key.into(), get(gguf_key)?))));

        let layers = count("block_count").map(|all| all.saturating_sub(count("nextn_predict_layers").unwrap_or(0)));
        let ratio = |a: &str, b: &str| count(a)?.checked_div(count(b)?);
        // The file does not state Gemma's attention scale; llama.cpp knows the 27B models by their depth.
        let is_27b = matches!((architecture.gguf, layers), ("gemma2", Some(46)) | ("gemma3", Some(62)));
        let layer_type = |recurrent: &Value| if recurrent == true { "linear_attention" } else { "full_attention" };
        let recurrent = get("attention.recurrent_layers").and_then(|flags| flags.as_array().cloned());
        settings.absorb(&json!({
            "num_hidden_layers": layers,
            "query_pre_attn_scalar": ratio("embedding_length", "attention.head_count").filter(|_| is_27b),
            "linear_value_head_dim": ratio("ssm.inner_size", "ssm.time_step_rank"),
            "layer_types": recurrent.map(|flags| flags.iter().take(layers.unwrap_or(0) as usize).map(layer_type).collect::<Vec<_>>()),
        }));
        settings
    }

    pub fn write_gguf(&self, architecture: &Architecture, hyper: &Hyper, metadata: &mut gguf::Metadata) {
        let mut set = |key: &str, value: gguf::Value| metadata.set(&format!("{}.{key}", architecture.gguf), value);
        let count = |count: usize| gguf::Value::from(count as u32);
        set("block_count", count(hyper.layers() + hyper.mtp_layers));
        set("context_length", count(hyper.context));
        set("embedding_length", count(hyper.width));
        set("feed_forward_length", count(hyper.ffn));
        set("attention.head_count", count(hyper.heads));
        set("attention.head_count_kv", count(hyper.kv_heads));
        set("attention.key_length", count(hyper.head_dim));
        set("attention.value_length", count(hyper.head_dim));
        set(
            if architecture.classic { "attention.layer_norm_epsilon" } else { "attention.layer_norm_rms_epsilon" },
            hyper.eps.into(),
        );
        set("vocab_size", count(hyper.vocab));
        set("rope.dimension_count", count(hyper.rope.dimensions));
        set("rope.freq_base", (hyper.rope.base as f32).into());
        if let Scaling::Linear { factor } | Scaling::Yarn { factor, .. } = hyper.rope.scaling {
            set("rope.scaling.type", self.text("rope_type").unwrap_or_default().into());
            set("rope.scaling.factor", (factor as f32).into());
        }
        if let Scaling::Yarn { original_context, .. } = hyper.rope.scaling {
            set("rope.scaling.original_context_length", count(original_context as usize));
        }
        if architecture.gguf == "granite" {
            set("attention.scale", hyper.attention_scale.into());
            set("embedding_scale", hyper.embedding_scale.into());
            set("residual_scale", hyper.residual_scale.into());
            set("logit_scale", (self.number("logits_scaling").unwrap_or(1.0) as f32).into());
        }
        if architecture.output_norms {
            set("attention.sliding_window", count(self.size("sliding_window", None).unwrap_or(hyper.context)));
            set("rope.freq_base_swa", (hyper.local_rope.base as f32).into());
            set("attn_logit_softcapping", hyper.attention_cap.unwrap_or(0.0).into());
            set("final_logit_softcapping", hyper.logit_cap.unwrap_or(0.0).into());
        }
        if let Some(shape) = hyper.linear_attention() {
            set("ssm.conv_kernel", count(shape.kernel));
            set("ssm.state_size", count(shape.key_dim));
            set("ssm.group_count", count(shape.key_heads));
            set("ssm.time_step_rank", count(shape.value_heads));
            set("ssm.inner_size", count(shape.value_heads * shape.value_dim));
            let is_linear = |layer| matches!(hyper.mixers.get(layer), Some(Mixer::Linear(_)));
            set("full_attention_interval", count(1 + (0..).take_while(|&layer| is_linear(layer)).count()));
            set(
                "attention.recurrent_layers",
                gguf::Value::flags((0..hyper.layers() + hyper.mtp_layers).map(is_linear)),
            );
            let section =
                |axis: usize| self.get("mrope_section")[axis].as_i64().unwrap_or([11, 11, 10, 0][axis]) as i32;
            set("rope.dimension_sections", gguf::Value::integers((0..4).map(section)));
        }
        if hyper.mtp_layers > 0 {
            set("nextn_predict_layers", count(hyper.mtp_layers));
        }
    }

    pub fn get(&self, key: &str) -> &Value {
        self.0.get(key).unwrap_or(&Value::Null)
    }

    pub fn number(&self, key: &str) -> Option<f64> {
        self.get(key).as_f64()
    }

    pub fn flag(&self, key: &str) -> bool {
        self.get(key) == true
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.get(key).as_str()
    }

    /// A dimension, which falls back to `default` when it is absent or null.
    pub fn size(&self, key: &str, default: Option<usize>) -> Result<usize, String> {
        match self.get(key) {
            Value::Null => default.filter(|&size| size > 0).ok_or_else(|| format!("its configuration has no {key}")),
            value => (value.as_u64().filter(|size| (1..=MAX_DIMENSION).contains(size)).map(|size| size as usize))
                .ok_or_else(|| format!("{key} is {value}, not a whole number from 1 to {MAX_DIMENSION}")),
        }
    }
}
