//! What changed between two artifacts: files, settings, tokens and tensors.

mod settings;
mod tensors;

use std::collections::BTreeSet;

use serde::Serialize;

pub use settings::{SettingChange, TokenChanges};
pub use tensors::{Figures, LayerChange, TensorChange};

use crate::Result;
use crate::format::{Blob, Files, Model};
use crate::progress::Progress;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Same,
    Changed,
    Added,
    Removed,
    /// A tensor whose shapes differ, so that its values cannot be paired.
    Reshaped,
}

#[derive(Debug, Serialize)]
pub struct FileChange {
    pub path: String,
    pub status: Status,
    pub size_a: Option<u64>,
    pub size_b: Option<u64>,
}

#[derive(Debug, Default, Serialize)]
pub struct Diff {
    pub a: String,
    pub b: String,
    /// Only those that differ.
    pub files: Vec<FileChange>,
    pub config: Vec<SettingChange>,
    pub tokenizer: Vec<SettingChange>,
    pub tokens: TokenChanges,
    pub tensors: Vec<TensorChange>,
    pub layers: Vec<LayerChange>,
    /// Over every tensor that both have in one shape.
    pub total: Option<Figures>,
}

fn same_bytes(a: &dyn Blob, b: &dyn Blob) -> Result<bool> {
    if let (Some(a), Some(b)) = (a.stored_id(), b.stored_id()) {
        return Ok(a == b);
    }
    if a.size() != b.size() {
        return Ok(false);
    }
    for span in crate::parallel::spans(a.size() as usize, 4 << 20) {
        if a.read_vec(span.start as u64, span.len())? != b.read_vec(span.start as u64, span.len())? {
            return Ok(false);
        }
    }
    Ok(true)
}

pub fn diff(a: &Files, b: &Files, progress: &dyn Progress) -> Result<Diff> {
    let mut diff = Diff { a: a.name.clone(), b: b.name.clone(), ..Diff::default() };
    for path in a.entries.keys().chain(b.entries.keys()).collect::<BTreeSet<_>>() {
        let (ours, theirs) = (a.get(path), b.get(path));
        let status = match (ours, theirs) {
            (Some(ours), Some(theirs)) if same_bytes(&**ours, &**theirs)? => continue,
            (Some(_), Some(_)) => Status::Changed,
            (Some(_), None) => Status::Removed,
            (None, _) => Status::Added,
        };
        let [size_a, size_b] = [ours, theirs].map(|blob| blob.map(|blob| blob.size()));
        diff.files.push(FileChange { path: path.clone(), status, size_a, size_b });
    }
    if let (Some(a), Some(b)) = (Model::open_if_any(a.clone())?, Model::open_if_any(b.clone())?) {
        settings::compare(&a, &b, &mut diff)?;
        tensors::compare(&a, &b, &mut diff, progress)?;
    }
    Ok(diff)
}
