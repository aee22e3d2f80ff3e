//! Builds a GGUF file from whole tensors of others: `fuse` for layers, `graft` for an MTP head.

pub mod fuse;
pub mod graft;
pub mod map;

use crate::format::{Description, Model, gguf};
use crate::{Error, Result};

/// Changes whenever the same inputs would give other bytes.
pub const VERSION: u32 = 1;

fn metadata_of(model: &Model) -> Result<&gguf::Metadata> {
    match &model.description {
        Description::Gguf(metadata) => Ok(metadata),
        Description::Config(_) => Err(Error::input(format!("{} is a checkpoint, not a GGUF file", model.name()))
            .hint("run `scruple convert` on it first, or stack checkpoints with a passthrough merge")),
    }
}
