//! A build to score, and a GGUF file of it for llama.cpp to open.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};

use crate::format::output::Build;
use crate::format::{Files, Model, weight_paths};
use crate::record::{ArtifactId, Sha256};
use crate::store::durable::Scratch;
use crate::workshop::Workshop;
use crate::{Result, convert};

pub struct Subject {
    pub id: ArtifactId,
    pub name: String,
    /// A server that is running already needs none of them.
    files: Result<Files>,
    /// Of its GGUF files.
    pub hashes: Vec<Sha256>,
    /// A copy that is known to be unchanged, which spares writing one.
    pub copy: Option<PathBuf>,
    exported: OnceCell<(Scratch, PathBuf)>,
    /// Where llama-perplexity saved its logits, as the reference of one text.
    pub(super) logits: OnceCell<Scratch>,
}

impl Subject {
    pub fn new(id: ArtifactId, name: &str, files: Result<Files>) -> Self {
        Self {
            id,
            name: name.into(),
            files,
            hashes: Vec::new(),
            copy: None,
            exported: OnceCell::new(),
            logits: OnceCell::new(),
        }
    }

    pub(super) fn model(&self) -> Result<Model> {
        Model::open(self.files.clone()?)
    }

    /// A checkpoint is converted as it is read, which loses nothing.
    pub(super) fn as_gguf(&self) -> Result<Model> {
        match self.model()? {
            model if model.is_gguf() => Ok(model),
            model => Model::open(convert::plan(&model, &convert::Options::default())?.output()?),
        }
    }

    pub(super) fn gguf_path(&self, workshop: &Workshop) -> Result<&Path> {
        if let Some(path) = self.copy.as_ref().or(self.exported.get().map(|(_, path)| path)) {
            return Ok(path);
        }
        let (files, scratch) = (self.as_gguf()?.files, workshop.scratch()?);
        let parts = weight_paths(&files)?;
        let place = |part: &String| scratch.path().join(if part.is_empty() { "model.gguf" } else { part });
        parts.iter().try_for_each(|part| workshop.export(&*files.entries[part], &place(part)))?;
        let first = place(&parts[0]);
        Ok(&self.exported.get_or_init(|| (scratch, first)).1)
    }
}
