//! What this store knows about whole artifacts: which it has held, and which may go.
//!
//! Each fact is a small file named by the artifact's id.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use super::{Store, durable};
use crate::record::{Artifact, ArtifactId, RecipeId, Record, RecordId};
use crate::{IoContext, Result};

#[derive(Clone, Copy)]
pub(super) enum Mark {
    /// An import record for it. It outlives a lost pack, which tells damage from a clone without weights.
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
        let (file, receipt) = (self.mark_file(Mark::Held, artifact.id), Record::of_import(artifact.clone(), None, &[]));
        if fs::read(&file).is_ok_and(|bytes| bytes == receipt.bytes()) {
            Ok(())
        } else {
            durable::write(&file, receipt.bytes())
        }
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

    /// Remembers what a recipe gave when no record is written, as in a dry run. This is only a cache.
    pub fn note(&self, recipe: RecipeId, artifact: ArtifactId) -> Result<()> {
        durable::write(&self.root.join("built").join(recipe.to_string()), artifact.to_string().as_bytes())
    }

    pub fn noted(&self, recipe: RecipeId) -> Option<Artifact> {
        let id = ArtifactId::parse(&fs::read_to_string(self.root.join("built").join(recipe.to_string())).ok()?)?;
        Record::parse(fs::read(self.mark_file(Mark::Held, id)).ok()?, "").ok()?.artifact().cloned()
    }

    /// Notes that this machine made the record, which a record itself cannot show.
    pub fn witness(&self, record: RecordId) -> Result<()> {
        durable::write(&self.root.join("witnessed").join(record.to_string()), &[])
    }

    pub fn has_witnessed(&self, record: RecordId) -> bool {
        self.root.join("witnessed").join(record.to_string()).exists()
    }

    /// A record for every artifact that is held, whether or not git knows of it. A damaged receipt
    /// is passed over: git's own record serves for anything reachable.
    pub fn held(&self) -> Result<Vec<Arc<Record>>> {
        let read =
            |path: &PathBuf| Record::parse(fs::read(path).ok()?, "").ok().filter(|record| record.artifact().is_some());
        Ok(durable::list(&self.marks(Mark::Held))?
            .iter()
            .filter(|path| path.file_name().is_some_and(|name| name.len() == 64))
            .filter_map(read)
            .map(Arc::new)
            .collect())
    }
}
