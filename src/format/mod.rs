//! File formats, read and written as named tensors.

mod blob;
mod cursor;
pub mod gguf;
mod hint;
mod layout;
mod model;
pub mod output;
pub mod safetensors;
mod torch;

pub(crate) use blob::hex_digest;
pub use blob::{Blob, DiskBlob, Files, MemoryBlob};
pub use hint::{Choice, Formula, Hint, Source};
pub use layout::{Container, Layout, Placed, TensorInfo};
pub use model::{Description, Model, Tensor, weight_paths};
