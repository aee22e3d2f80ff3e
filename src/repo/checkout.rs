//! Makes copies match their sidecars, restores earlier versions, exports, and drops copies.
//!
//! Invariant: a copy is replaced or removed only if every file in it can be had again.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use serde::Serialize;

use super::copy::Copy;
use super::examine::Examined;
use super::place::remove_copy;
use super::{Change, Commit, Repo, RepoPath, Stored};
use crate::format::Files;
use crate::record::{Artifact, ArtifactId, BlockId};
use crate::{Error, Result, text};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overwrite {
    OnlySaved,
    Always,
}

#[derive(Debug, Serialize)]
pub struct CheckedOut {
    pub path: String,
    pub id: ArtifactId,
    pub changed: bool,
    /// Bytes written, or for `drop` freed.
    pub bytes: u64,
}

fn unsaved(files: &[String], hint: &str) -> Result<()> {
    if files.is_empty() {
        return Ok(());
    }
    Err(Error::input(format!("this would overwrite what the store has no sound copy of: {}", text::some_of(files)))
        .hint(hint))
}

/// How sure scruple must be that the store has a file.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Proof {
    /// Enough to start work that will replace the copy later.
    Listed,
    /// Needed to replace it: if the stored one is damaged, the copy is the only good one.
    ReadBack,
}

impl Repo {
    /// The files of a copy whose bytes could not be had again if it were replaced.
    fn unsaved_files(
        &mut self,
        path: Option<&RepoPath>,
        found: &Examined,
        incoming: Option<&Artifact>,
        proof: Proof,
    ) -> Result<Vec<String>> {
        let ids_in = |artifact: &Artifact| artifact.files.iter().map(|file| file.id).collect::<Vec<_>>();
        let incoming: HashSet<_> = incoming.into_iter().flat_map(ids_in).collect();
        let leaving: Vec<_> = found.ids.iter().filter(|(_, id)| id.is_none_or(|id| !incoming.contains(&id))).collect();
        if leaving.is_empty() {
            return Ok(Vec::new());
        }
        // Bytes in the store are within reach only if some record names them.
        let mut named: HashSet<BlockId> =
            self.records()?.iter().filter_map(|record| record.artifact()).flat_map(ids_in).collect();
        if let Some(path) = path.filter(|_| leaving.iter().any(|(_, id)| id.is_some_and(|id| !named.contains(&id)))) {
            named.extend(self.versions(path)?.iter().filter_map(|record| record.artifact()).flat_map(ids_in));
        }
        let mut unsaved = Vec::new();
        for (file, id) in leaving {
            let name = Files::name_of(&found.copy.name, file);
            let is_saved = match id.filter(|id| named.contains(id)) {
                Some(id) if proof == Proof::ReadBack => self.store.confirm(id, &name, &*self.progress)?,
                Some(id) => self.store.has_file(id)?,
                None => false,
            };
            unsaved.extend((!is_saved).then_some(name));
        }
        Ok(unsaved)
    }

    /// Refuses a path that a new artifact could not be put at without losing something.
    pub fn require_free(&mut self, path: &RepoPath, incoming: Option<&Artifact>) -> Result<()> {
        self.require_trackable(path)?;
        let found = self.with_cache(|cache| self.examine(self.scan(path)?, cache))?;
        let files = self.unsaved_files(Some(path), &found, incoming, Proof::Listed)?;
        unsaved(&files, &format!("choose another output path, move that away, or save it with `scruple add {path}`"))
    }

    fn obtain_for(&self, path: &RepoPath, artifact: &Artifact) -> Result<bool> {
        self.store.obtain(artifact, path.as_str(), self.shares_disk_with_store(path))
    }

    /// Puts each artifact at its path. Nothing is touched unless all of them can be.
    fn bring(&mut self, targets: &[(&RepoPath, &Artifact)], overwrite: Overwrite) -> Result<Vec<Examined>> {
        let examine = |cache: &mut _| {
            targets
                .iter()
                .map(|(path, _)| self.writable(path.as_str()).and_then(|_| self.examine(self.scan(path)?, cache)))
                .collect()
        };
        let copies: Vec<Examined> = self.with_cache(examine)?;
        let mut at_risk = Vec::new();
        for ((path, artifact), found) in
            targets.iter().zip(&copies).filter(|((_, artifact), found)| found.id() != Some(artifact.id))
        {
            self.obtain_for(path, artifact)?;
            self.store.files(artifact, path.as_str())?;
            if overwrite == Overwrite::OnlySaved {
                at_risk.extend(self.unsaved_files(Some(path), found, Some(artifact), Proof::ReadBack)?);
            }
        }
        unsaved(&at_risk, "save it with `scruple add PATH`, or discard it with --force").map(|()| copies)
    }

    fn place_all(&self, targets: &[(&RepoPath, &Artifact)], copies: &[Examined]) -> Result<Vec<CheckedOut>> {
        // A fresh clone has no local ignore rules yet.
        self.lock().and_then(|_lock| self.exclude(targets.iter().map(|(path, _)| *path)))?;
        self.with_cache(|cache| {
            let place = |((path, artifact), found): (&(&RepoPath, &Artifact), &Examined)| {
                let (changed, bytes) = (found.id() != Some(artifact.id), self.place(artifact, found, cache)?);
                self.set_dropped(path, false).map(|()| CheckedOut {
                    path: path.to_string(),
                    id: artifact.id,
                    changed,
                    bytes,
                })
            };
            targets.iter().zip(copies).map(place).collect()
        })
    }

    /// Makes every copy match its sidecar, except those that were dropped. Also returns the paths
    /// that could not be, because the store does not hold them.
    pub fn checkout_all(&mut self, overwrite: Overwrite) -> Result<(Vec<CheckedOut>, Vec<RepoPath>)> {
        let (sidecars, dropped) = (self.sidecars()?, self.dropped());
        let (mut targets, mut absent) = (Vec::new(), Vec::new());
        self.with_cache(|cache| {
            for (path, artifact) in sidecars.iter().filter_map(|(path, record)| Some((path, record.artifact()?))) {
                let found = self.examine(self.scan(path)?, cache)?;
                if found.copy.is_absent() && dropped.contains(path) {
                    continue;
                }
                if found.id() == Some(artifact.id)
                    || self.store.has_held(artifact.id)
                    || self.obtain_for(path, artifact)?
                {
                    targets.push((path, artifact))
                } else {
                    absent.push(path.clone())
                }
            }
            Ok(())
        })?;
        let copies = self.bring(&targets, overwrite)?;
        Ok((self.place_all(&targets, &copies)?, absent))
    }

    /// Puts these versions at their paths. One that is not the path's current version becomes it, staged.
    pub fn checkout(&mut self, versions: &[Stored], overwrite: Overwrite) -> Result<Vec<CheckedOut>> {
        let (mut targets, mut change) = (Vec::new(), Change::default());
        for version in versions {
            let path = version.path.as_ref().ok_or_else(|| {
                Error::input(format!("{} is at no path in the work tree", version.name))
                    .hint("export it with -o DEST, or name it as REV:PATH")
            })?;
            if self.sidecar(path)?.map(|record| record.id()) != Some(version.record.id())
                || self.require_merged(path).is_err()
                // An interrupted checkout may have written the sidecar without staging it.
                || version.name != path.as_str() && self.git_states()?.contains_key(&path.sidecar())
            {
                self.require_trackable(path)?;
                change.sidecars.push((path.clone(), Some(version.record.clone())));
                // Its scores and verifications come with it from another branch.
                change.records.extend(self.records()?.about(version.artifact().id).cloned());
            }
            targets.push((path, version.artifact()));
        }
        let copies = self.bring(&targets, overwrite)?;
        let placed = self.place_all(&targets, &copies)?;
        if !change.sidecars.is_empty() {
            for artifact in
                versions.iter().map(Stored::artifact).filter(|artifact| self.store.is_forgotten(artifact.id))
            {
                if self.store.has(artifact)? {
                    self.store.hold(artifact)?;
                }
            }
            self.apply(change, &Commit::No)?;
        }
        Ok(placed)
    }

    /// Writes an untracked copy. Other files at the destination are left alone, except the weights
    /// of an earlier export, which a loader might prefer to the new ones.
    pub fn export(&mut self, version: &Stored, destination: &Path, overwrite: Overwrite) -> Result<CheckedOut> {
        let (artifact, name) = (version.artifact(), destination.display().to_string());
        self.store.files(artifact, &version.name)?;
        let located = self.locate(destination);
        let located = located.canonicalize().unwrap_or(located);
        if located.exists() && located.is_dir() == artifact.is_single_file() {
            let wanted = if artifact.is_single_file() { "file" } else { "folder" };
            return Err(Error::input(format!("{} is a {wanted}, and {name} is not", version.name))
                .hint(format!("give -o the name of the new {wanted}")));
        }
        let own: Vec<_> = artifact.files.iter().map(|file| file.path.clone()).collect();
        let present =
            located.read_dir().into_iter().flatten().flatten().filter_map(|entry| entry.file_name().into_string().ok());
        let is_rival = |file: &String| {
            let is_weights = ["safetensors", "bin"]
                .iter()
                .any(|format| text::has_extension(file.trim_end_matches(".index.json"), format));
            artifact.kind.has_weights()
                && is_weights
                && (file.starts_with("model") || file.starts_with("pytorch_model"))
                && !own.contains(file)
        };
        let rivals: Vec<_> = present.filter(is_rival).collect();
        let found = self.with_cache(|cache| self.examine(Copy::scan(&located, &name, Some(rivals.clone()))?, cache))?;
        unsaved(
            &self.unsaved_files(None, &found, Some(artifact), Proof::ReadBack)?,
            "it would be loaded in place of the export; move it away",
        )?;
        let copy = Copy::scan(&located, &name, Some([own, rivals].concat()))?;
        let found = self.with_cache(|cache| self.examine(copy, cache))?;
        if overwrite == Overwrite::OnlySaved {
            unsaved(
                &self.unsaved_files(None, &found, Some(artifact), Proof::ReadBack)?,
                "choose another destination, or overwrite it with --force",
            )?;
        }
        let bytes = self.with_cache(|cache| self.place(artifact, &found, cache))?;
        Ok(CheckedOut { path: name, id: artifact.id, changed: found.id() != Some(artifact.id), bytes })
    }

    /// For a result that stays in the store: `checkout` will not fetch it unless it is named.
    pub fn leave_in_store(&self, path: &RepoPath) -> Result<()> {
        self.set_dropped(path, !self.on_disk(path).exists())
    }

    /// Removes copies, after reading back from the store every byte that any of them holds.
    pub fn drop_copies(&self, paths: &[RepoPath]) -> Result<Vec<CheckedOut>> {
        let safe = paths.iter().map(|path| self.require_stored(path)).collect::<Result<Vec<_>>>()?;
        let remove = |(path, (id, copy)): (&RepoPath, (ArtifactId, Copy))| {
            copy.require_unchanged()?;
            self.set_dropped(path, true)?;
            remove_copy(&copy)?;
            let bytes = copy.stamps.values().map(|stamp| stamp.size).sum();
            Ok(CheckedOut { path: path.to_string(), id, changed: !copy.is_absent(), bytes })
        };
        paths.iter().zip(safe).collect::<BTreeMap<_, _>>().into_iter().map(remove).collect()
    }

    fn require_stored(&self, path: &RepoPath) -> Result<(ArtifactId, Copy)> {
        let Stored { record, .. } = self.tracked(path)?;
        self.writable(path.as_str())?;
        let found = self.with_cache(|cache| self.examine(self.scan(path)?, cache))?;
        if !found.copy.is_absent() {
            let earlier = if found.id() == Some(record.about()) { vec![record.clone()] } else { self.versions(path)? };
            let same =
                earlier.iter().filter_map(|record| record.artifact()).find(|artifact| Some(artifact.id) == found.id());
            let artifact = same.ok_or_else(|| {
                Error::input(format!("{path} has unsaved changes"))
                    .hint(format!("save them first with `scruple add {path}`"))
            })?;
            for file in &artifact.files {
                let name = Files::name_of(path.as_str(), &file.path);
                if !self.store.confirm(file.id, &name, &*self.progress)? {
                    let fault = if self.store.has_held(artifact.id) { Error::damage } else { Error::input };
                    return Err(fault(format!("{name} is the only good copy, so it stays"))
                        .hint(format!("store it with `scruple add {path}`")));
                }
            }
        }
        Ok((record.about(), found.copy))
    }
}
