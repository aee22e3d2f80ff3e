//! llama.cpp's GGUF format: typed metadata, a tensor table, then aligned data.

mod metadata;
mod read;
mod write;

pub use metadata::{Metadata, Value};
pub(super) use read::parse;
pub use write::{Cast, cast_file, file};

use super::TensorInfo;
use crate::tensor::Dtype;

pub(super) const MAGIC: &[u8] = b"GGUF";
const DEFAULT_ALIGNMENT: u64 = 32;

pub const ARCHITECTURE: &str = "general.architecture";
pub const ALIGNMENT: &str = "general.alignment";
pub const FILE_TYPE: &str = "general.file_type";
pub const QUANTIZATION_VERSION: &str = "general.quantization_version";

/// `general.file_type` labels a file by its main tensor type, in a numbering of its own.
const FILE_TYPES: [(Dtype, u32); 5] =
    [(Dtype::F32, 0), (Dtype::F16, 1), (Dtype::Q4_0, 2), (Dtype::Q8_0, 7), (Dtype::BF16, 32)];

impl Metadata {
    pub fn main_type(&self) -> Option<Dtype> {
        let label = self.get(FILE_TYPE)?.as_integer()?;
        FILE_TYPES.iter().find(|(_, known)| u64::from(*known) == label).map(|&(dtype, _)| dtype)
    }

    pub fn set_main_type(&mut self, main: Dtype) {
        self.set(QUANTIZATION_VERSION, 2_u32);
        if let Some(&(_, label)) = FILE_TYPES.iter().find(|(dtype, _)| *dtype == main) {
            self.set(FILE_TYPE, label);
        }
    }
}

/// Matrices that llama.cpp needs in floating point, by a part of their name.
const KEPT: [&str; 10] = [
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
