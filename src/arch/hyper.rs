//! The numbers that a forward pass needs, checked once.

use super::settings::Settings;
use super::{Architecture, Rope, Scaling};

const MAX_LAYERS: usize = 4096;

/// How a layer mixes positions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mixer {
    Full,
    /// Attention to this many of the latest positions.
    Sliding(usize),
    Linear(LinearAttention),
}

impl Mixer {
    /// Its name in a configuration's `layer_types`.
    pub fn layer_type(self) -> &'static str {
        match self {
            Self::Full => "full_attention",
            Self::Sliding(_) => "sliding_attention",
            Self::Linear(_) => "linear_attention",
        }
    }
}

/// The shape of a gated delta network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinearAttention {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    pub kernel: usize,
}

impl LinearAttention {
    /// Queries, keys and values, side by side.
    pub fn channels(&self) -> usize {
        2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Silu,
    /// The tanh approximation.
    Gelu,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Hyper {
    /// One for each layer.
    pub mixers: Vec<Mixer>,
    /// Extra layers that predict tokens further ahead.
    pub mtp_layers: usize,
    pub width: usize,
    pub ffn: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub vocab: usize,
    pub context: usize,
    pub eps: f32,
    pub activation: Activation,
    pub tied: bool,
    pub qkv_bias: bool,
    pub attention_output_bias: bool,
    pub mlp_bias: bool,
    pub rope: Rope,
    /// The rotation in sliding layers.
    pub local_rope: Rope,
    pub attention_scale: f32,
    pub attention_cap: Option<f32>,
    pub embedding_scale: f32,
    pub residual_scale: f32,
    pub logit_scale: f32,
    pub logit_cap: Option<f32>,
}

impl Hyper {
    pub fn layers(&self) -> usize {
        self.mixers.len()
    }

    /// The shape of its linear layers, if it has any.
    pub fn linear_attention(&self) -> Option<LinearAttention> {
        self.mixers.iter().find_map(|mixer| if let Mixer::Linear(shape) = mixer { Some(*shape) } else { None })
    }

    pub(super) fn new(architecture: &Architecture, settings: &Settings) -> Result<Self, String> {
        let unsupported = ["scale_attn_by_inverse_layer_idx", "add_cross_attention", "use_bidirectional_attention"];
        if let Some(key) = unsupported.into_iter().find(|key| settings.flag(key)) {
            return Err(format!("it sets {key}, which the forward pass does not cover"));
        }
        if settings.number("num_local_experts").is_some_and(|experts| experts > 0.0) {
            return Err("it is a mixture of experts, which the forward pass does not cover".into());
        }
        let width = settings.size("hidden_size", None)?;
        let heads = settings.size("num_attention_heads", None)?;
        let kv_heads = settings.size("num_key_value_heads", Some(heads))?;
        if !heads.is_multiple_of(kv_heads) {
            return Err(format!("its {heads} attention heads do not divide among {kv_heads} key heads"));
        }
        let head_dim = settings.size("head_dim", Some(width / heads))?;
        let context = settings.number("max_position_embeddings").map_or(2048, |context| context as usize);
        let rope = Rope::new(settings, head_dim, context)?;
        let local_base = settings.number("rope_local_base_freq");
        let factor = |key| settings.number(key).map(|value| value as f32);
        let attention_scale = match settings.get("scale_attn_weights").as_bool() {
            Some(false) => 1.0,
            _ => factor("attention_multiplier")
                .unwrap_or(1.0 / factor("query_pre_attn_scalar").unwrap_or(head_dim as f32).sqrt()),
        };
        let root_width = architecture.scales_embedding.then(|| (width as f32).sqrt());
        Ok(Self {
            mixers: mixers(architecture, settings)?,
            mtp_layers: settings
                .size("mtp_num_hidden_layers", None)
                .ok()
                .filter(|_| architecture.takes_mtp_head)
                .map_or(0, |layers| layers.min(MAX_LAYERS)),
            width,
            ffn: settings.size("intermediate_size", architecture.classic.then_some(4 * width))?,
            heads,
            kv_heads,
            head_dim,
            vocab: settings.size("vocab_size", None)?,
            context,
            eps: factor("rms_norm_eps").unwrap_or(1e-6),
            activation: match settings.text("hidden_act").unwrap_or("silu") {
                "silu" | "swish" => Activation::Silu,
                "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Activation::Gelu,
                // Gemma's first configurations say this and mean the approximation.
                "gelu" if architecture.scales_embedding => Activation::Gelu,
                other => return Err(format!("its activation, {other}, is not one that the forward pass covers")),
            },
            tied: settings.flag("tie_word_embeddings"),
            qkv_bias: settings.flag("qkv_bias") || settings.flag("attention_bias"),
            attention_output_bias: settings.flag("attention_bias"),
            mlp_bias: settings.flag("mlp_bias"),
            local_rope: local_base.map_or(rope, |base| Rope { base, scaling: Scaling::None, ..rope }),
            rope,
            attention_scale,
            attention_cap: factor("attn_logit_softcapping").filter(|&cap| cap > 0.0),
            embedding_scale: root_width.or(factor("embedding_multiplier")).unwrap_or(1.0),
            residual_scale: factor("residual_multiplier").unwrap_or(1.0),
            logit_scale: 1.0 / factor("logits_scaling").unwrap_or(1.0),
            logit_cap: factor("final_logit_softcapping").filter(|&cap| cap > 0.0),
        })
    }
}

fn mixers(architecture: &Architecture, settings: &Settings) -> Result<Vec<Mixer>, String> {
    let layers = settings.size("num_hidden_layers", None)?;
    if layers > MAX_LAYERS {
        return Err(format!("it has {layers} layers; the limit is {MAX_LAYERS}"));
    }
    let slides = architecture.defaults.contains("sliding_window") && settings.get("use_sliding_window") != false;
    let sliding = settings.size("sliding_window", None).ok().filter(|_| slides).map_or(Mixer::Full, Mixer::Sliding);
    let linear = || {
        let shape = LinearAttention {
            key_heads: settings.size("linear_num_key_heads", None)?,
            value_heads: settings.size("linear_num_value_heads", None)?,
            key_dim: settings.size("linear_key_head_dim", None)?,
            value_dim: settings.size("linear_value_head_dim", None)?,
            kernel: settings.size("linear_conv_kernel_dim", None)?,
        };
        let even = shape.value_heads.is_multiple_of(shape.key_heads);
        even.then_some(Mixer::Linear(shape))
            .ok_or("its linear value heads do not divide among the key heads".to_owned())
    };
    if let Some(types) = settings.get("layer_types").as_array() {
        if types.len() != layers {
            return Err(format!("layer_types lists {} layers, but num_hidden_layers is {layers}", types.len()));
        }
        let mixer = |name: &serde_json::Value| match name.as_str() {
            Some("full_attention") => Ok(Mixer::Full),
            Some("sliding_attention") => Ok(sliding),
            Some("linear_attention") => linear(),
            _ => Err(format!("the layer type {name} is not one that the forward pass covers")),
        };
        return types.iter().map(mixer).collect();
    }
    let every = |key| settings.size(key, None).ok();
    let first_sliding = settings.number("max_window_layers").unwrap_or(0.0) as usize;
    let mixer = |layer: usize| match (every("full_attention_interval"), every("sliding_window_pattern")) {
        (Some(period), _) | (_, Some(period)) if (layer + 1).is_multiple_of(period) => Ok(Mixer::Full),
        (Some(_), _) => linear(),
        _ => Ok(if layer >= first_sliding { sliding } else { Mixer::Full }),
    };
    (0..layers).map(mixer).collect()
}
