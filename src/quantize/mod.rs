//! Chooses a type for each tensor of a GGUF model, and encodes it.
//!
//! Invariant: choosing and encoding are apart. A [`Recipe`] names every tensor's type, so a replay
//! needs no allocator, and a tensor's bytes depend only on its source, its type and its weighting.

pub mod audit;
pub mod calibrate;
mod calibration;
mod choose;
mod class;
mod codebook;
mod cost;
pub mod damage;
mod encode;
pub mod gnom;
mod imatrix;
mod inputs;
mod measured;
mod mix;
mod preflight;
mod queue;
mod sample;
mod similarity;
mod utility;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

pub use calibration::IMATRIX_FILE;
pub use choose::{Choice, Goal, Request, can_calibrate, choose, writable_type};
pub use class::{Class, Limits, floors};
pub use codebook::energies as codebook_energies;
pub use encode::plan;
pub use imatrix::{Combine, Imatrix};
use inputs::Inputs;
pub use inputs::Source;
pub use mix::Mix;
pub use queue::{Label, Queue};
pub use utility::{Gain, Utility};

use crate::tensor::Dtype;
use crate::tensor::rounding::Effort;

/// Changes whenever the same inputs would give other bytes.
pub const VERSION: u32 = 1;

/// How a calibration is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rounding {
    pub effort: Effort,
    pub rescales: bool,
}

/// The inputs after the model, and what is done with them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Weighting {
    pub imatrix_method: Combine,
    /// Present if the second input is a calibration. Otherwise all after the first are imatrices.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rounding: Option<Rounding>,
}

/// What several builds of one command want encoded, so that the first one's pass serves them all.
#[derive(Default)]
pub struct Batch {
    wanted: BTreeSet<(String, Dtype)>,
    encoded: Mutex<measured::Encoded>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Recipe {
    /// What was asked for, which is kept for the reader.
    pub request: serde_json::Value,
    /// The value of `general.file_type`.
    pub file_type: u32,
    /// The tensors whose type is not their source's.
    pub types: BTreeMap<Dtype, Vec<String>>,
    #[serde(flatten)]
    pub weighting: Weighting,
    /// The hash of the llama-quantize that encodes any codebook types, since their bytes depend on it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub llama_quantize: Option<String>,
    #[serde(skip)]
    pub batch: Arc<Batch>,
}

impl Recipe {
    /// Whether a tensor of one type comes out the same from both, given the same inputs.
    pub fn encodes_like(&self, other: &Self) -> bool {
        let programs = self.llama_quantize.as_ref().zip(other.llama_quantize.as_ref());
        self.weighting == other.weighting && programs.is_none_or(|(one, other)| one == other)
    }

    fn named_types(&self) -> impl Iterator<Item = (&String, Dtype)> {
        self.types.iter().flat_map(|(&dtype, names)| names.iter().map(move |name| (name, dtype)))
    }
}
