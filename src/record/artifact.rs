//! What a record says about a stored file or folder.

use serde::{Deserialize, Serialize};

use super::{ArtifactId, BlockId, Sha256, WeightsId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// A checkpoint: safetensors weights, usually with a configuration and a tokenizer.
    Model,
    Gguf,
    Battery,
    /// Anything that holds no tensors.
    Data,
}

impl Kind {
    pub fn has_weights(self) -> bool {
        matches!(self, Self::Model | Self::Gguf)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Model => "model",
            Self::Gguf => "gguf",
            Self::Battery => "battery",
            Self::Data => "data",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileEntry {
    /// Relative to the artifact, with `/` separators. Empty when the artifact is this one file.
    pub path: String,
    pub size: u64,
    pub id: BlockId,
    pub sha256: Sha256,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Artifact {
    pub id: ArtifactId,
    pub weights: Option<WeightsId>,
    pub kind: Kind,
    /// Sorted by path.
    pub files: Vec<FileEntry>,
}

impl Artifact {
    pub fn size(&self) -> u64 {
        self.files.iter().fold(0, |total, file| total.saturating_add(file.size))
    }

    pub fn is_single_file(&self) -> bool {
        matches!(&self.files[..], [only] if only.path.is_empty())
    }

    /// Checks what checkout relies on, since a record may come from a stranger.
    pub(super) fn validate(&self) -> Result<(), String> {
        if self.files.is_empty() || !self.files.is_sorted_by(|a, b| a.path < b.path) {
            return Err("its file list is empty, unsorted or repeats a path".into());
        }
        if !self.is_single_file()
            && let Some(file) = self.files.iter().find(|file| !is_safe_path(&file.path))
        {
            return Err(format!("the file path {:?} is not allowed", file.path));
        }
        if self.id != artifact_id(self.files.iter().map(|file| (file.path.as_str(), file.id))) {
            return Err("its artifact id does not match its file list".into());
        }
        Ok(())
    }
}

/// Whether a relative path stays inside its folder and out of git's own files.
pub fn is_safe_path(path: &str) -> bool {
    !path.contains(['\0', '\\', '\n', '\r'])
        && path.split('/').all(|part| !matches!(part, "" | "." | "..") && !part.eq_ignore_ascii_case(".git"))
}

/// The id of the artifact with these files, which must be sorted by path.
pub fn artifact_id<'a>(files: impl IntoIterator<Item = (&'a str, BlockId)>) -> ArtifactId {
    let mut hasher = blake3::Hasher::new();
    hasher.update(b"scruple folder 1\n");
    for (path, id) in files {
        if path.is_empty() {
            return ArtifactId(id.0);
        }
        hasher.update(path.as_bytes()).update(&[0]).update(&id.0);
    }
    hasher.finalize().into()
}
