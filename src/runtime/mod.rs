//! Runs models: a tokenizer, and one decoder for every architecture in the table.

mod attention;
pub mod client;
mod decoder;
mod delta_net;
mod layers;
pub mod llama;
pub mod older_files;
mod ops;
mod sublayer;
mod tokenizer;
pub mod vocabulary;

pub use decoder::{Decoder, Request, States};
pub use ops::softmax;
pub use sublayer::{Half, Origin, Site, Slab, Sublayer, Traffic};
pub use tokenizer::Tokenizer;

/// Names the forward pass in a score's protocol. Raise it when results change beyond rounding.
pub const VERSION: &str = "scruple-f32/1";

impl From<candle_core::Error> for crate::Error {
    fn from(error: candle_core::Error) -> Self {
        Self::input("the forward pass failed").cause(error)
    }
}
