//! How each work-tree copy stands against its sidecar.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use serde::Serialize;

use super::copy::{Copy, file_at};
use super::git::fields;
use super::path::SIDECAR_SUFFIX;
use super::stat_cache::StatCache;
use super::{Repo, RepoPath};
use crate::format::Files;
use crate::record::{Artifact, ArtifactId, BlockId, Kind, artifact_id};
use crate::store::{durable, file_ids};
use crate::{Error, Result, text};

const WEIGHT_EXTENSIONS: [&str; 3] = ["safetensors", "gguf", "bin"];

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
        (!files.is_empty()).then(|| artifact_id(files))
    }

    pub fn holds(&self, path: &str, id: BlockId) -> bool {
        self.ids.get(path) == Some(&Some(id))
    }

    /// The files that differ from the artifact's.
    fn differences(&self, artifact: &Artifact) -> Vec<String> {
        let same: HashSet<_> =
            artifact.files.iter().filter(|file| self.holds(&file.path, file.id)).map(|file| &file.path).collect();
        let all: BTreeSet<_> = self.ids.keys().chain(artifact.files.iter().map(|file| &file.path)).collect();
        all.into_iter().filter(|path| !same.contains(path) && !path.is_empty()).cloned().collect()
    }
}

#[derive(Debug, Serialize)]
pub struct Tracked {
    pub path: RepoPath,
    pub id: ArtifactId,
    pub kind: Kind,
    pub size: u64,
    pub state: CopyState,
    /// The files of a modified folder that differ.
    pub changed_files: Vec<String>,
    /// Whether the sidecar is the same in HEAD.
    pub committed: bool,
    /// Whether git has two versions of the sidecar to choose from.
    pub conflicted: bool,
}

#[derive(Debug, Serialize)]
pub struct Status {
    pub artifacts: Vec<Tracked>,
    /// Paths whose sidecar is in HEAD but no longer in the work tree.
    pub removed: Vec<RepoPath>,
    /// Weight files that neither git nor scruple tracks.
    pub untracked: Vec<String>,
}

impl Repo {
    pub(super) fn scan(&self, path: &RepoPath) -> Result<Copy> {
        Copy::scan(&self.on_disk(path), path.as_str(), None)
    }

    /// The ids that are known without reading anything.
    pub(super) fn recall(copy: Copy, cache: &mut StatCache) -> Examined {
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

    pub(super) fn copy_state(&self, path: &RepoPath, artifact: &Artifact) -> Result<CopyState> {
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

    /// The files of a copy whose bytes could not be had again if it were replaced.
    pub(super) fn unsaved_files(
        &mut self,
        path: Option<&RepoPath>,
        found: &Examined,
        incoming: Option<&Artifact>,
    ) -> Result<Vec<String>> {
        let mut at_risk: BTreeMap<&String, Option<BlockId>> = found.ids.iter().map(|(path, id)| (path, *id)).collect();
        let incoming: HashSet<_> = incoming.iter().flat_map(|artifact| &artifact.files).map(|file| file.id).collect();
        at_risk.retain(|_, id| id.is_none_or(|id| !incoming.contains(&id)));
        // Bytes in the store are within reach only if some record names them.
        for look_in_history in [false, true] {
            let records = match path {
                _ if at_risk.is_empty() => break,
                Some(path) if look_in_history => self.versions(path)?,
                _ => self.records()?.iter().cloned().collect(),
            };
            let named: HashSet<_> = records
                .iter()
                .filter_map(|record| record.artifact())
                .flat_map(|artifact| &artifact.files)
                .map(|file| file.id)
                .collect();
            for (file, id) in at_risk.clone() {
                if let Some(id) = id.filter(|id| named.contains(id))
                    && self.store.has_file(id)?
                {
                    at_risk.remove(file);
                }
            }
        }
        Ok(at_risk.into_keys().map(|file| Files::name_of(&found.copy.name, file)).collect())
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

    /// Git's two-letter state for each sidecar or weight file that is not simply committed.
    fn git_states(&self) -> Result<BTreeMap<String, String>> {
        let patterns: Vec<_> = WEIGHT_EXTENSIONS
            .iter()
            .map(|extension| format!("*.{extension}"))
            .chain([format!("*{SIDECAR_SUFFIX}")])
            .collect();
        let mut args = vec!["status", "--porcelain", "-z", "--no-renames", "--untracked-files=all", "--"];
        args.extend(patterns.iter().map(String::as_str));
        let output = self.git.run(&args)?;
        Ok(fields(&output).filter_map(|line| Some((line.get(3..)?.into(), line.get(..2)?.into()))).collect())
    }

    /// Refuses a path whose sidecar git could not merge: taking either side would be a guess.
    pub(super) fn require_merged(&self, path: &RepoPath) -> Result<()> {
        let sidecar = path.sidecar();
        if self.git.run(&["ls-files", "--unmerged", "--", &format!(":(literal){sidecar}")])?.is_empty() {
            return Ok(());
        }
        Err(Error::input(format!("both sides of the git merge changed {path}"))
            .hint(format!("choose one with `git checkout --ours {sidecar}` or `--theirs`, then `git add` it")))
    }

    pub fn status(&self) -> Result<Status> {
        let (sidecars, states) = std::thread::scope(|scope| {
            let states = scope.spawn(|| self.git_states());
            (self.sidecars(), states.join().expect("asking git does not panic"))
        });
        let (sidecars, states, dropped) = (sidecars?, states?, self.dropped());
        let artifacts = self.with_cache(|cache| {
            let tracked = |(path, artifact): (&RepoPath, &Artifact)| {
                let found = self.examine(self.scan(path)?, cache)?;
                let state = match self.state_of(path, artifact, &found)? {
                    CopyState::Missing if dropped.contains(path) => CopyState::Dropped,
                    state => state,
                };
                let git_state = states.get(&path.sidecar());
                Ok(Tracked {
                    path: path.clone(),
                    id: artifact.id,
                    kind: artifact.kind,
                    size: artifact.size(),
                    state,
                    changed_files: if state == CopyState::Modified { found.differences(artifact) } else { Vec::new() },
                    committed: git_state.is_none(),
                    conflicted: git_state.is_some_and(|state| state.contains('U') || state == "AA"),
                })
            };
            sidecars
                .iter()
                .filter_map(|(path, record)| Some((path, record.artifact()?)))
                .map(tracked)
                .collect::<Result<_>>()
        })?;
        let with_state =
            |wanted: fn(&str) -> bool| states.iter().filter(move |(_, state)| wanted(state)).map(|(path, _)| path);
        let is_weights =
            |path: &&String| WEIGHT_EXTENSIONS.iter().any(|extension| text::has_extension(path, extension));
        Ok(Status {
            artifacts,
            removed: with_state(|state| state.contains('D'))
                .filter_map(|path| RepoPath::of_sidecar(path))
                .filter(|path| !sidecars.contains_key(path))
                .collect(),
            untracked: with_state(|state| state == "??").filter(is_weights).cloned().collect(),
        })
    }
}
