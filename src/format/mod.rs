//! File formats, read and written as named tensors.

mod blob;
mod cursor;
pub mod gguf;
mod layout;
mod model;
pub mod output;
pub mod safetensors;
mod torch;

pub use blob::{Blob, DiskBlob, Files, MemoryBlob};
pub use layout::{Container, Layout, Placed, TensorInfo};
pub use model::{Description, Model, Tensor, weight_paths};
