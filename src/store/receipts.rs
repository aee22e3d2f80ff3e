//! What this store knows about whole artifacts: which it has held, and which may go.
//!
//! Each fact is a small file named by the artifact's id.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;
use std::time::SystemTime;

use super::{Store, durable};
use crate::record::{Artifact, ArtifactId, BlockId};
use crate::{IoContext, Result};

#[derive(Clone, Copy)]
pub(super) enum Mark {
    /// Lists its files. It outlives a lost pack, which tells damage from a clone without weights.
    Held,
    /// The user has released it.
    Forgotten,
    /// Made when `gc` first found nothing that refers to it.
    Unreachable,
}

impl Store {
    fn marks(&self, mark: Mark) -> PathBuf {
        self.root.join(["held", "forgotten", "unreachable"][mark as usize])
    }

    fn mark_file(&self, mark: Mark, artifact: ArtifactId) -> PathBuf {
        self.marks(mark).join(artifact.to_string())
    }

    pub(super) fn mark(&self, mark: Mark, artifact: ArtifactId) -> Result<()> {
        let file = self.mark_file(mark, artifact);
        if file.exists() { Ok(()) } else { durable::write(&file, &[]) }
    }

    pub(super) fn unmark(&self, mark: Mark, artifact: ArtifactId) -> Result<()> {
        let file = self.mark_file(mark, artifact);
        match fs::remove_file(&file) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
            removed => removed.cannot("remove", &file).and_then(|()| durable::sync_folder(&self.marks(mark))),
        }
    }

    pub(super) fn time_of(&self, mark: Mark, artifact: ArtifactId) -> Option<SystemTime> {
        self.mark_file(mark, artifact).metadata().ok()?.modified().ok()
    }

    /// Notes that the artifact is stored and wanted.
    pub fn hold(&self, artifact: &Artifact) -> Result<()> {
        self.unmark(Mark::Forgotten, artifact.id)?;
        self.unmark(Mark::Unreachable, artifact.id)?;
        if self.has_held(artifact.id) {
            return Ok(());
        }
        let files: String = artifact.files.iter().map(|file| format!("{}\n", file.id)).collect();
        durable::write(&self.mark_file(Mark::Held, artifact.id), files.as_bytes())
    }

    /// Whether the artifact should be here. If it cannot be read now, that is damage.
    pub fn has_held(&self, artifact: ArtifactId) -> bool {
        self.mark_file(Mark::Held, artifact).exists()
    }

    /// Lets the next `gc` free the artifact, although records name it.
    pub fn forget(&self, artifact: ArtifactId) -> Result<()> {
        self.mark(Mark::Forgotten, artifact)
    }

    pub fn is_forgotten(&self, artifact: ArtifactId) -> bool {
        self.mark_file(Mark::Forgotten, artifact).exists()
    }

    /// The files of every artifact that is held.
    pub(super) fn held(&self) -> Result<HashMap<ArtifactId, Vec<BlockId>>> {
        let mut held = HashMap::new();
        for path in durable::list(&self.marks(Mark::Held))? {
            if let Some(artifact) = path.file_name().and_then(|name| ArtifactId::parse(name.to_str()?)) {
                let files = fs::read_to_string(&path).cannot("read", &path)?;
                held.insert(artifact, files.lines().filter_map(BlockId::parse).collect());
            }
        }
        Ok(held)
    }
}
