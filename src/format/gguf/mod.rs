//! llama.cpp's GGUF format: typed metadata, a tensor table, then aligned data.

mod metadata;
mod read;
mod write;

pub use metadata::{Metadata, Value};
pub(super) use read::parse;
pub use write::{Cast, cast_file, file, header_bytes, padded_bytes};

use super::TensorInfo;
use crate::record::WeightsId;
use crate::tensor::Dtype;

pub const MAGIC: &[u8] = b"GGUF";
const DEFAULT_ALIGNMENT: u64 = 32;

pub const ARCHITECTURE: &str = "general.architecture";
pub const ALIGNMENT: &str = "general.alignment";
/// Marks a build whose channels do not have their source's scales.
pub const RESCALED: &str = "scruple.rescaled";
pub const FILE_TYPE: &str = "general.file_type";
pub const QUANTIZATION_VERSION: &str = "general.quantization_version";

/// `general.file_type` labels a file by its main tensor type, in a numbering of its own.
const FILE_TYPES: [(Dtype, u32); 3] = [(Dtype::F32, 0), (Dtype::F16, 1), (Dtype::BF16, 32)];

impl Metadata {
    pub fn is_imatrix(&self) -> bool {
        self.text("general.type").is_some_and(|kind| kind == "imatrix")
    }

    /// Names the model that this file was made from. A rehearsal, which has no key yet, takes the same space.
    pub fn set_source(&mut self, weights: Option<WeightsId>) {
        self.set("scruple.source.weights", weights.unwrap_or(WeightsId([0; 32])).to_string().as_str());
    }

    pub fn set_file_type(&mut self, label: u32) {
        self.set(QUANTIZATION_VERSION, 2_u32);
        self.set(FILE_TYPE, label);
    }

    pub fn main_type(&self) -> Option<Dtype> {
        let label = self.get(FILE_TYPE)?.as_integer()?;
        FILE_TYPES.iter().find(|(_, known)| u64::from(*known) == label).map(|&(dtype, _)| dtype)
    }

    pub fn set_main_type(&mut self, main: Dtype) {
        FILE_TYPES.iter().filter(|(dtype, _)| *dtype == main).for_each(|&(_, label)| self.set_file_type(label));
    }
}

/// Matrices that llama.cpp needs in floating point, by a part of their name.
const KEPT: &[&str] = &[
    "engram_gate.weight",
    "conv2d_spatial.weight",
    "conv_dw",
    "indexer.k_proj.weight",
    "indexer.q_proj.weight",
    ".position_embd",
    ".rel_pos",
    ".patch_embd",
    ".patch_merger",
    "time_mix_first.",
    "time_mix_w0.",
    "time_mix_w1.",
    "time_mix_w2.",
    "time_mix_v0.",
    "time_mix_v1.",
    "time_mix_v2.",
    "time_mix_a0.",
    "time_mix_a1.",
    "time_mix_a2.",
    "time_mix_g1.",
    "time_mix_g2.",
    "time_mix_decay_w",
    "time_mix_lerp_fused.",
    "_norm.weight",
    "ffn_gate_inp.weight",
    "ssm_conv1d",
    "shortconv.conv.weight",
    "altup",
    "laurel",
    "per_layer_model_proj",
    "attn_rel_b.weight",
    "position_embd.weight",
    "token_types.weight",
];

/// Whether a tensor is one of the weight matrices that a file's type applies to.
pub fn takes_main_type(info: &TensorInfo) -> bool {
    let is_matrix = info.shape.iter().rev().skip(1).any(|&dimension| dimension > 1);
    is_matrix
        && info.dtype.is_float()
        && info.name.ends_with("weight")
        && !KEPT.iter().any(|part| info.name.contains(part))
}
