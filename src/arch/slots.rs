//! The tensors that a configuration calls for: their names in both formats, and their shapes.

use super::{Architecture, Hyper, LinearAttention, Mixer, Norm};
use crate::format::Model;

/// How a checkpoint's tensor differs from the same tensor in a GGUF file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Same,
    Transposed,
    /// The checkpoint holds the value less one.
    LessOne,
    /// GGUF interleaves the two halves of each head's rows.
    RotaryRows,
    /// The checkpoint holds `ln(-value)`.
    LogOfNegative,
    /// The checkpoint has a middle dimension of one.
    Convolution,
}

#[derive(Clone, Debug)]
pub struct Slot {
    pub gguf: String,
    /// Empty when only GGUF files have the tensor.
    pub checkpoint: String,
    /// As in a GGUF file, slowest dimension first.
    pub shape: Vec<usize>,
    pub form: Form,
    pub required: bool,
    /// Published checkpoints keep this tensor in F32 whatever their dtype.
    pub may_stay_f32: bool,
}

impl Slot {
    pub fn checkpoint_shape(&self) -> Vec<usize> {
        match (self.form, &self.shape[..]) {
            (Form::Transposed, &[rows, columns]) => vec![columns, rows],
            (Form::Convolution, &[channels, kernel]) => vec![channels, 1, kernel],
            _ => self.shape.clone(),
        }
    }
}

/// Where checkpoints put the decoder, depending on what wraps it.
const BODY_PREFIXES: [&str; 5] = ["model.", "model.language_model.", "language_model.model.", "transformer.", ""];
const HEAD_NAMES: [&str; 2] = ["lm_head.weight", "language_model.lm_head.weight"];

struct Lister<'a> {
    architecture: &'a Architecture,
    hyper: &'a Hyper,
    in_gguf: bool,
    /// What the names of the next slots start with, in GGUF and in a checkpoint.
    prefixes: (String, String),
    required: bool,
    slots: Vec<Slot>,
}

impl Lister<'_> {
    fn add(&mut self, gguf: &str, checkpoint: &str, shape: &[usize], form: Form) -> &mut Slot {
        let (gguf, checkpoint) = (format!("{}{gguf}", self.prefixes.0), format!("{}{checkpoint}", self.prefixes.1));
        self.slots.push_mut(Slot {
            gguf,
            checkpoint,
            shape: shape.into(),
            form,
            required: self.required,
            may_stay_f32: false,
        })
    }

    fn weight(&mut self, gguf: &str, checkpoint: &str, shape: &[usize], form: Form) -> &mut Slot {
        self.add(&format!("{gguf}.weight"), &format!("{checkpoint}.weight"), shape, form)
    }

    fn bias(&mut self, gguf: &str, checkpoint: &str, size: usize, form: Form) -> &mut Slot {
        self.add(&format!("{gguf}.bias"), &format!("{checkpoint}.bias"), &[size], form)
    }

    fn linear(&mut self, gguf: &str, checkpoint: &str, shape: [usize; 2], bias: bool, form: Form) {
        self.weight(gguf, checkpoint, &shape, if self.architecture.classic { Form::Transposed } else { form });
        // A GGUF file has no key for biases: llama.cpp uses the ones that are there.
        if bias || self.in_gguf {
            self.bias(gguf, checkpoint, shape[0], form).required &= bias;
        }
    }

    fn norm(&mut self, gguf: &str, checkpoint: &str, size: usize) {
        let norm = self.architecture.norm;
        self.weight(gguf, checkpoint, &[size], if norm == Norm::RmsFromOne { Form::LessOne } else { Form::Same });
        if norm == Norm::Layer {
            self.bias(gguf, checkpoint, size, Form::Same);
        }
    }

    fn classic_layer(&mut self) {
        let Hyper { width, ffn, .. } = *self.hyper;
        self.norm("attn_norm", "ln_1", width);
        self.linear("attn_qkv", "attn.c_attn", [3 * width, width], true, Form::Same);
        self.linear("attn_output", "attn.c_proj", [width, width], true, Form::Same);
        self.norm("ffn_norm", "ln_2", width);
        self.linear("ffn_up", "mlp.c_fc", [ffn, width], true, Form::Same);
        self.linear("ffn_down", "mlp.c_proj", [width, ffn], true, Form::Same);
    }

    fn layer(&mut self, mixer: Mixer) {
        let Hyper { width, ffn, mlp_bias, .. } = *self.hyper;
        self.norm("attn_norm", "input_layernorm", width);
        match mixer {
            Mixer::Linear(shape) => self.linear_attention(shape),
            Mixer::Full | Mixer::Sliding(_) => self.attention(),
        }
        if self.architecture.output_norms {
            self.norm("post_attention_norm", "post_attention_layernorm", width);
            self.norm("ffn_norm", "pre_feedforward_layernorm", width);
            self.norm("post_ffw_norm", "post_feedforward_layernorm", width);
        } else {
            self.norm(self.architecture.ffn_norm, "post_attention_layernorm", width);
        }
        self.linear("ffn_gate", "mlp.gate_proj", [ffn, width], mlp_bias, Form::Same);
        self.linear("ffn_up", "mlp.up_proj", [ffn, width], mlp_bias, Form::Same);
        self.linear("ffn_down", "mlp.down_proj", [width, ffn], mlp_bias, Form::Same);
    }

    fn attention(&mut self) {
        let Hyper { width, heads, kv_heads, head_dim, qkv_bias, attention_output_bias, .. } = *self.hyper;
        let rotary = if self.architecture.interleaves_rope { Form::RotaryRows } else { Form::Same };
        let query_rows = heads * head_dim * if self.architecture.gated_attention { 2 } else { 1 };
        self.linear("attn_q", "self_attn.q_proj", [query_rows, width], qkv_bias, rotary);
        self.linear("attn_k", "self_attn.k_proj", [kv_heads * head_dim, width], qkv_bias, rotary);
        self.linear("attn_v", "self_attn.v_proj", [kv_heads * head_dim, width], qkv_bias, Form::Same);
        self.linear("attn_output", "self_attn.o_proj", [width, heads * head_dim], attention_output_bias, Form::Same);
        if self.architecture.head_norms {
            self.norm("attn_q_norm", "self_attn.q_norm", head_dim);
            self.norm("attn_k_norm", "self_attn.k_norm", head_dim);
        }
    }

    fn linear_attention(&mut self, shape: LinearAttention) {
        let (width, heads, values) = (self.hyper.width, shape.value_heads, shape.value_heads * shape.value_dim);
        self.weight("attn_qkv", "linear_attn.in_proj_qkv", &[shape.channels(), width], Form::Same);
        self.weight("attn_gate", "linear_attn.in_proj_z", &[values, width], Form::Same);
        self.weight("ssm_beta", "linear_attn.in_proj_b", &[heads, width], Form::Same);
        self.weight("ssm_alpha", "linear_attn.in_proj_a", &[heads, width], Form::Same);
        self.weight("ssm_conv1d", "linear_attn.conv1d", &[shape.channels(), shape.kernel], Form::Convolution);
        self.add("ssm_dt.bias", "linear_attn.dt_bias", &[heads], Form::Same).may_stay_f32 = true;
        self.add("ssm_a", "linear_attn.A_log", &[heads], Form::LogOfNegative).may_stay_f32 = true;
        self.weight("ssm_norm", "linear_attn.norm", &[shape.value_dim], Form::Same).may_stay_f32 = true;
        self.weight("ssm_out", "linear_attn.out_proj", &[width, values], Form::Same);
    }

    /// GGUF numbers these layers after the main ones.
    fn prediction_head(&mut self, model: &Model) {
        let (first, width) = (self.hyper.layers(), self.hyper.width);
        // Many fine-tunes drop the head and keep its configuration.
        self.required = self.in_gguf || model.tensors().iter().any(|tensor| tensor.info.name.starts_with("mtp."));
        self.prefixes = (format!("blk.{first}.nextn."), "mtp.".into());
        self.weight("eh_proj", "fc", &[width, 2 * width], Form::Same);
        self.norm("enorm", "pre_fc_norm_embedding", width);
        self.norm("hnorm", "pre_fc_norm_hidden", width);
        self.norm("shared_head_norm", "norm", width);
        for layer in 0..self.hyper.mtp_layers {
            self.prefixes = (format!("blk.{}.", first + layer), format!("mtp.layers.{layer}."));
            self.layer(Mixer::Full);
        }
    }
}

pub fn list(architecture: &Architecture, hyper: &Hyper, model: &Model) -> Vec<Slot> {
    let (embedding, stack, final_norm) =
        if architecture.classic { ("wte", "h", "ln_f") } else { ("embed_tokens", "layers", "norm") };
    let has = |name: &str| model.tensor(name).is_some();
    let body = BODY_PREFIXES.into_iter().find(|prefix| has(&format!("{prefix}{embedding}.weight")));
    let body = body.unwrap_or(if architecture.classic { "transformer." } else { "model." });
    let outside_layers = (String::new(), body.to_owned());
    let (width, in_gguf) = (hyper.width, model.is_gguf());
    let mut lister =
        Lister { architecture, hyper, in_gguf, prefixes: outside_layers.clone(), required: true, slots: Vec::new() };

    lister.weight("token_embd", embedding, &[hyper.vocab, width], Form::Same);
    if architecture.classic {
        lister.weight("position_embd", "wpe", &[hyper.context, width], Form::Same);
    }
    for (layer, &mixer) in hyper.mixers.iter().enumerate() {
        lister.prefixes = (format!("blk.{layer}."), format!("{body}{stack}.{layer}."));
        if architecture.classic { lister.classic_layer() } else { lister.layer(mixer) }
    }
    lister.prefixes = outside_layers;
    lister.norm("output_norm", final_norm, width);
    lister.prefixes = Default::default();
    let head = HEAD_NAMES.into_iter().find(|name| has(name)).unwrap_or(HEAD_NAMES[0]);
    lister.add("output.weight", head, &[hyper.vocab, width], Form::Same).required = !hyper.tied;
    if in_gguf {
        lister.add("rope_freqs.weight", "", &[hyper.rope.dimensions / 2], Form::Same).required = false;
    }
    if hyper.mtp_layers > 0 {
        lister.prediction_head(model);
    }
    lister.slots
}
