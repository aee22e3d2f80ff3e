//! Version control for model builds.
//!
//! scruple stores models in a git repository, derives new ones, checks them, and answers from
//! history alone where a file came from and whether it is really better. [`repo::Repo`] keeps
//! files, [`workflow`] runs operations on them, and [`tensor::ops`] is the arithmetic beneath.
//! `docs/architecture.md` gives the whole picture.
//!
//! The main path, as `examples/main_path.rs` runs it:
//!
#![doc = concat!("```no_run\n", include_str!("../examples/main_path.rs"), "```")]

pub mod arch;
pub mod cli;
pub mod convert;
pub mod diff;
mod error;
pub mod eval;
pub mod format;
pub mod hub;
pub mod merge;
mod parallel;
mod program;
pub mod progress;
pub mod quantize;
pub mod random;
pub mod record;
pub mod repo;
mod report;
pub mod runtime;
pub mod stitch;
pub mod store;
pub mod sweep;
mod table;
pub mod tensor;
mod text;
pub mod verdict;
pub mod verify;
pub mod workflow;
pub mod workshop;

use error::IoContext;
pub use error::{Error, Fault, Result};
