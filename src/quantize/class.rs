//! What a tensor does, which sets the range of types that the queue may give it.

use serde::Serialize;

use crate::tensor::Dtype::{self, *};
use crate::tensor::layer_of;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Class {
    Gate,
    AttnProj,
    FfnGateUp,
    FfnDown,
    Norms,
    SsmParams,
    Mtp,
    Embd,
    Unknown,
}

const KINDS: [(Class, &str); 7] = [
    (Class::Gate, "attn_gate ssm_alpha ssm_beta"),
    (
        Class::AttnProj,
        "attn_q attn_k attn_v attn_qkv attn_output attn_q_a attn_q_b attn_kv_a_mqa attn_k_b attn_v_b q_proj k_proj v_proj o_proj",
    ),
    (
        Class::FfnGateUp,
        "ffn_gate ffn_up ffn_gate_exps ffn_up_exps ffn_gate_shexp ffn_up_shexp gate_proj up_proj shortconv",
    ),
    (Class::FfnDown, "ffn_down ffn_down_exps ffn_down_shexp down_proj ssm_out"),
    (Class::Norms, "ssm_conv1d router ffn_gate_inp"),
    (Class::Mtp, "nextn"),
    (Class::Embd, "token_embd output embed_tokens lm_head vision_embedder audio_embedder"),
];

/// The kinds that may go below four bits. Shared experts see every token, so they are not among them.
const CAN_Q3: &str = "ffn_gate ffn_up ffn_down ffn_gate_exps ffn_up_exps ffn_down_exps attn_output ssm_out";

/// A tensor's name less its layer and suffix: `ffn_down` for `blk.3.ffn_down.weight`.
pub fn kind(name: &str) -> &str {
    match layer_of(name) {
        Some((prefix, _, rest)) if prefix.eq_ignore_ascii_case("blk.") => rest.split('.').nth(1).unwrap_or(rest),
        _ if name.contains("token_embd") => "token_embd",
        _ if name.starts_with("output") && !name.contains("norm") => "output",
        _ => name.strip_suffix(".weight").or(name.strip_suffix(".bias")).unwrap_or(name),
    }
}

/// What label files call a group of tensors: `ffn_gate@3+ffn_up@3`.
pub fn group_tag<'a>(names: impl Iterator<Item = &'a str>) -> String {
    let tag = |name| layer_of(name).map_or("global".into(), |(_, layer, _)| format!("{}@{layer}", kind(name)));
    names.map(tag).collect::<Vec<_>>().join("+")
}

pub fn in_prediction_head(name: &str, source: &super::Source) -> bool {
    let extra = source.count("nextn_predict_layers");
    kind(name) == "nextn"
        || extra > 0 && layer_of(name).is_some_and(|(_, layer, _)| layer + extra >= source.count("block_count"))
}

pub fn can_go_below_four_bits(name: &str) -> bool {
    CAN_Q3.split(' ').any(|known| known == kind(name))
}

impl Class {
    pub fn of(name: &str) -> Self {
        match kind(name) {
            kind if let Some(&(class, _)) =
                KINDS.iter().find(|(_, kinds)| kinds.split(' ').any(|known| known == kind)) =>
            {
                class
            }
            kind if kind.contains("norm") || kind.contains("scale") => Self::Norms,
            kind if kind.starts_with("ssm_") => Self::SsmParams,
            _ => Self::Unknown,
        }
    }

    pub fn name(self) -> String {
        crate::record::variant_name(&self)
    }

    pub fn is_delicate(self) -> bool {
        matches!(self, Self::Norms | Self::SsmParams)
    }

    /// For a model that was trained with quantization in the loop, `is_qat` is set.
    pub fn floor(self, is_qat: bool) -> Dtype {
        if is_qat && self != Self::AttnProj { IQ4_XS } else { Q4_K }
    }

    pub fn ceiling(self) -> Dtype {
        if self.is_delicate() { F16 } else { Q8_0 }
    }
}

#[derive(Debug, Serialize)]
pub struct Limits {
    pub class: Class,
    pub floor: Dtype,
    pub qat_floor: Dtype,
    pub ceiling: Dtype,
}

/// Each class's range in a bottom-up queue.
pub fn floors() -> Vec<Limits> {
    let limits = |class: Class| {
        let floor = |is_qat| if class.is_delicate() { F16 } else { class.floor(is_qat) };
        Limits { class, floor: floor(false), qat_floor: floor(true), ceiling: class.ceiling() }
    };
    KINDS.iter().map(|&(class, _)| class).chain([Class::SsmParams, Class::Unknown]).map(limits).collect()
}
