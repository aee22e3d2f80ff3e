//! File formats, read and written as named tensors.

mod blob;
pub mod gguf;
mod layout;
mod model;
pub mod output;
pub mod safetensors;

pub use blob::{Blob, DiskBlob, Files, MemoryBlob};
pub use layout::{Container, Layout, Placed, TensorInfo};
pub use model::{Description, Model, Tensor, layer_of};
