//! What to call an artifact. Records hold no paths, so names come from sidecars and history.

use std::cell::OnceCell;
use std::collections::HashMap;

use super::Repo;
use super::snapshot::Sidecars;
use crate::Result;
use crate::record::{ArtifactId, Record, RecordId};

/// Every name is a valid reference: a path, `REV:PATH` for an earlier version, or an id.
pub struct Names<'a> {
    repo: &'a Repo,
    by_record: HashMap<RecordId, String>,
    by_artifact: HashMap<ArtifactId, String>,
    /// Read from git only if something has no path now.
    earlier: OnceCell<HashMap<ArtifactId, String>>,
}

impl Repo {
    pub fn names(&self) -> Result<Names<'_>> {
        Ok(self.names_in(&self.sidecars()?))
    }

    pub fn names_in(&self, sidecars: &Sidecars) -> Names<'_> {
        let named = || sidecars.iter().rev().map(|(path, record)| (record, path.to_string()));
        Names {
            repo: self,
            by_record: named().map(|(record, name)| (record.id(), name)).collect(),
            by_artifact: named().map(|(record, name)| (record.about(), name)).collect(),
            earlier: OnceCell::new(),
        }
    }
}

impl Names<'_> {
    pub fn of(&self, artifact: ArtifactId) -> String {
        // A name is a convenience: without history, the id serves.
        let earlier = || {
            let mut names = HashMap::new();
            for entry in self.repo.all_edits().unwrap_or_default() {
                for edit in entry.edits {
                    names.extend(
                        edit.after.map(|record| (record.about(), format!("{}:{}", &entry.commit[..8], edit.path))),
                    );
                }
            }
            names
        };
        let name = self.by_artifact.get(&artifact).or_else(|| self.earlier.get_or_init(earlier).get(&artifact));
        name.cloned().unwrap_or_else(|| artifact.short())
    }

    /// Like [`Names::of`], but tells apart two paths that hold the same bytes.
    pub fn of_record(&self, record: &Record) -> String {
        self.by_record.get(&record.id()).cloned().unwrap_or_else(|| self.of(record.about()))
    }
}
