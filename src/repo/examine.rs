//! How one work-tree copy stands against its sidecar.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use serde::Serialize;

use super::copy::{Copy, file_at};
use super::stat_cache::StatCache;
use super::{Repo, RepoPath};
use crate::record::{Artifact, ArtifactId, BlockId, artifact_id};
use crate::store::{durable, file_ids};
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CopyState {
    Clean,
    /// It holds changes that are in no version of this path.
    Modified,
    /// It is another version of this path, as after `git switch`. That is not an edit.
    Stale,
    Missing,
    /// Missing on purpose, until it is checked out by name.
    Dropped,
}

/// A copy with the id of each of its files. A file with a broken header has none.
pub struct Examined {
    pub copy: Copy,
    pub ids: BTreeMap<String, Option<BlockId>>,
}

impl Examined {
    pub fn id(&self) -> Option<ArtifactId> {
        let files = self.ids.iter().map(|(path, id)| Some((path.as_str(), (*id)?))).collect::<Option<Vec<_>>>()?;
        (!files.is_empty() && self.copy.unusable.is_empty()).then(|| artifact_id(files))
    }

    pub fn holds(&self, path: &str, id: BlockId) -> bool {
        self.ids.get(path) == Some(&Some(id))
    }

    /// The files that differ from the artifact's.
    pub fn differences(&self, artifact: &Artifact) -> Vec<String> {
        let same: HashSet<_> =
            artifact.files.iter().filter(|file| self.holds(&file.path, file.id)).map(|file| &file.path).collect();
        let all: BTreeSet<_> = self
            .ids
            .keys()
            .chain(self.copy.unusable.keys())
            .chain(artifact.files.iter().map(|file| &file.path))
            .collect();
        all.into_iter().filter(|path| !same.contains(path) && !path.is_empty()).cloned().collect()
    }
}

impl Repo {
    pub(super) fn scan(&self, path: &RepoPath) -> Result<Copy> {
        Copy::scan(&self.on_disk(path), path.as_str(), None)
    }

    /// The ids that are known without reading anything.
    pub(super) fn recall(copy: Copy, cache: &StatCache) -> Examined {
        let ids = copy
            .stamps
            .iter()
            .map(|(path, stamp)| (path.clone(), cache.get(&file_at(&copy.root, path), stamp)))
            .collect();
        Examined { copy, ids }
    }

    /// Reads only the files that the cache does not know.
    pub(super) fn examine(&self, copy: Copy, cache: &mut StatCache) -> Result<Examined> {
        let Examined { copy, mut ids } = Self::recall(copy, cache);
        let unknown: Vec<_> = ids.iter().filter(|(_, id)| id.is_none()).map(|(path, _)| path.clone()).collect();
        if !unknown.is_empty() {
            let may_remember = cache.outwait(unknown.iter().map(|path| &copy.stamps[path]));
            let files = copy.files();
            let blobs: Vec<_> = unknown.iter().map(|path| &*files.entries[path]).collect();
            let found = file_ids(&blobs, &format!("Reading {}", copy.name), &*self.progress)?;
            // Files that change under the reader are edits, whatever they hash to.
            if copy.require_unchanged().is_ok() {
                for (path, id) in unknown.into_iter().zip(found).filter_map(|(path, id)| Some((path, id?))) {
                    if may_remember {
                        cache.remember(file_at(&copy.root, &path), copy.stamps[&path], id);
                    }
                    ids.insert(path, Some(id));
                }
            }
        }
        Ok(Examined { copy, ids })
    }

    pub(super) fn with_cache<T>(&self, work: impl FnOnce(&mut StatCache) -> Result<T>) -> Result<T> {
        let mut cache = StatCache::load(&self.private);
        let result = work(&mut cache);
        cache.save();
        result
    }

    /// The state of a copy that has these bytes. It does not tell missing from dropped.
    pub(super) fn state_of(&self, path: &RepoPath, artifact: &Artifact, found: &Examined) -> Result<CopyState> {
        Ok(match found.id() {
            _ if found.copy.is_absent() => CopyState::Missing,
            Some(id) if id == artifact.id => CopyState::Clean,
            Some(id) if self.is_version(path, id)? => CopyState::Stale,
            _ => CopyState::Modified,
        })
    }

    pub fn copy_state(&self, path: &RepoPath, artifact: &Artifact) -> Result<CopyState> {
        self.state_of(path, artifact, &self.with_cache(|cache| self.examine(self.scan(path)?, cache))?)
    }

    pub(super) fn is_version(&self, path: &RepoPath, id: ArtifactId) -> Result<bool> {
        Ok(self.versions(path)?.iter().any(|record| record.about() == id))
    }

    /// Refuses a copy with edits, since a command that names its path would not see them.
    pub(super) fn require_saved(&self, path: &RepoPath, artifact: &Artifact) -> Result<()> {
        if self.copy_state(path, artifact)? != CopyState::Modified {
            return Ok(());
        }
        Err(Error::input(format!("{path} has unsaved changes"))
            .hint(format!("save them with `scruple add {path}`, or name the committed version as HEAD:{path}")))
    }

    pub(super) fn dropped(&self) -> BTreeSet<RepoPath> {
        std::fs::read_to_string(self.private.join("dropped"))
            .unwrap_or_default()
            .lines()
            .filter_map(RepoPath::new)
            .collect()
    }

    pub(super) fn set_dropped(&self, path: &RepoPath, is_dropped: bool) -> Result<()> {
        if self.dropped().contains(path) == is_dropped {
            return Ok(());
        }
        let _lock = self.lock()?;
        let mut dropped = self.dropped();
        if is_dropped {
            dropped.insert(path.clone())
        } else {
            dropped.remove(path)
        };
        durable::write(
            &self.private.join("dropped"),
            dropped.iter().map(|path| format!("{path}\n")).collect::<String>().as_bytes(),
        )
    }
}
