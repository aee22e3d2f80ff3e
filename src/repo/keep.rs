//! Brings files under version control: `add`, `commit` and `import`.

use std::sync::Arc;

use serde::Serialize;

use super::copy::{Copy, file_at};
use super::examine::Examined;
use super::git::fields;
use super::{Change, CheckedOut, Commit, CopyState, Outside, Overwrite, Reference, Repo, RepoPath, Stored};
use crate::format::Model;
use crate::record::*;
use crate::store::Intake;
use crate::{Error, Result, text};

#[derive(Debug, Serialize)]
pub struct Added {
    pub path: RepoPath,
    pub id: ArtifactId,
    pub weights: Option<WeightsId>,
    pub kind: Kind,
    pub size: u64,
    /// False if the path had this record already.
    pub changed: bool,
}

impl Added {
    pub fn new(path: &RepoPath, artifact: &Artifact, changed: bool) -> Self {
        Self {
            path: path.clone(),
            id: artifact.id,
            weights: artifact.weights,
            kind: artifact.kind,
            size: artifact.size(),
            changed,
        }
    }
}

impl Repo {
    /// Stores a copy, unpublished. With `previous`, files that are known to be unchanged are not read.
    fn store_copy(&self, copy: &Copy, previous: Option<&Artifact>) -> Result<Artifact> {
        self.store_with(copy, previous, Intake::default())
    }

    fn store_with(&self, copy: &Copy, previous: Option<&Artifact>, mut intake: Intake) -> Result<Artifact> {
        self.with_cache(|cache| {
            let recalled = Self::recall(copy.clone(), cache);
            let unchanged =
                previous.iter().flat_map(|previous| &previous.files).filter(|file| recalled.holds(&file.path, file.id));
            intake.known = unchanged.map(|file| (file.path.clone(), file.clone())).collect();
            let may_remember = cache.outwait(copy.stamps.values()) && copy.root.starts_with(&self.root);
            let artifact =
                self.store.put(&copy.files(), &intake, &format!("Storing {}", copy.name), &*self.progress)?;
            copy.require_unchanged()?;
            for file in artifact.files.iter().filter(|file| may_remember && !intake.known.contains_key(&file.path)) {
                cache.remember(file_at(&copy.root, &file.path), copy.stamps[&file.path], file.id);
            }
            if artifact.kind.has_weights()
                && let Err(error) = Model::open_if_any(copy.files())
            {
                self.progress.warn(&format!("{} is stored, but cannot be used as a model: {error}", copy.name));
            }
            Ok(artifact)
        })
    }

    /// Gives a reference a record, storing it if it has none. `change` gets what must be written for that.
    pub fn adopt(&mut self, reference: &Reference, change: &mut Change) -> Result<Stored> {
        let Outside { copy, origin, path } = match reference {
            Reference::Stored(stored) => return Ok(stored.clone()),
            Reference::Outside(outside) => outside,
        };
        let artifact = self.store_copy(copy, None)?;
        // Bytes that already have a history keep it.
        let known = self.records()?.about(artifact.id).find(|record| record.artifact().is_some()).cloned();
        let record = known.map_or_else(|| self.remember(Record::of_import(artifact, origin.as_ref(), &[])), Ok)?;
        match path {
            Some(path) => change.sidecars.push((path.clone(), Some(record.clone()))),
            None => change.records.push(record.clone()),
        }
        Ok(Stored { name: copy.name.clone(), record, path: path.clone() })
    }

    fn parents(&mut self, typed: &[String], change: &mut Change) -> Result<Vec<Input>> {
        let references = typed.iter().map(|parent| self.resolve_parent(parent)).collect::<Result<Vec<_>>>()?;
        references.iter().map(|parent| Ok(self.adopt(parent, change)?.as_input(Role::Parent))).collect()
    }

    /// A parent may be the version that the edited copy replaces, so its edits are no obstacle.
    fn resolve_parent(&mut self, typed: &str) -> Result<Reference> {
        if self.find(typed)?.is_some() { self.stored(typed).map(Reference::Stored) } else { self.resolve(typed) }
    }

    /// The record for bytes at a path: the one that it has or has had for them, or else a new one.
    fn record_for(
        &mut self,
        path: &RepoPath,
        artifact: Artifact,
        origin: Option<&String>,
        parents: &[Input],
    ) -> Result<Arc<Record>> {
        let Some(current) = self.sidecar(path)?.filter(|_| parents.is_empty()) else {
            return Ok(Arc::new(Record::of_import(artifact, origin, parents)));
        };
        let earlier = if current.about() == artifact.id { vec![current.clone()] } else { self.versions(path)? };
        let is_same = |record: &Arc<Record>| {
            record.about() == artifact.id
                && (origin.is_none() || record.parameters["source"].as_str() == origin.map(String::as_str))
        };
        if let Some(record) = earlier.into_iter().find(is_same) {
            return Ok(record);
        }
        // The same weights beside other files plainly descend from the version before.
        let is_edit = origin.is_none()
            && artifact.weights.is_some()
            && current.artifact().is_some_and(|before| before.weights == artifact.weights);
        self.records_mut()?.insert(current.clone());
        Ok(Arc::new(Record::of_import(
            artifact,
            origin,
            &Vec::from_iter(is_edit.then(|| current.as_input(Role::Parent))),
        )))
    }

    fn track(&self, path: &RepoPath, record: Arc<Record>, change: &mut Change) -> Result<Added> {
        let changed = self.sidecar(path)?.is_none_or(|current| current.id() != record.id());
        let added = Added::new(path, record.artifact().expect("only artifacts are tracked"), changed);
        change.sidecars.push((path.clone(), Some(record)));
        Ok(added)
    }

    fn warn_if_git_tracks(&self, path: &RepoPath) -> Result<()> {
        let listed = self.git.run(&["ls-files", "-z", "--", &format!(":(literal){path}")])?;
        let files: Vec<_> = fields(&listed).filter(|file| !file.is_empty()).collect();
        if !files.is_empty() {
            self.progress.warn(&format!(
                "git also tracks {}; run `git rm -r --cached {path}` to leave it to scruple",
                text::some_of(&files)
            ));
        }
        Ok(())
    }

    fn storable(&self, typed: &[String]) -> Result<Vec<(RepoPath, Copy)>> {
        let mut named: Vec<(RepoPath, Copy)> = Vec::new();
        for typed in typed {
            let path = self.path(typed)?;
            self.require_trackable(&path)?;
            if let Some((other, _)) = named.iter().find(|(other, _)| other.contains(&path) || path.contains(other)) {
                return Err(Error::input(format!("{path} overlaps {other}"))
                    .hint("one artifact cannot lie inside another; name only one"));
            }
            if named.iter().all(|(other, _)| *other != path) {
                named.push((path.clone(), self.scan(&path)?.require_storable()?));
            }
        }
        Ok(named)
    }

    /// Stores the paths that `typed` names. With [`Commit::All`], every changed artifact too.
    pub fn add(
        &mut self,
        typed: &[String],
        parents: &[String],
        commit: &Commit,
    ) -> Result<(Vec<Added>, Option<String>)> {
        let is_commit = matches!(commit, Commit::All(_));
        if is_commit {
            self.require_identity()?;
        }
        let named = self.storable(typed)?;
        let mut change = Change::default();
        let parents = self.parents(parents, &mut change)?;
        let mut added = Vec::new();
        for (path, copy) in &named {
            // `add` reads every byte, so that adding an intact copy again repairs the store.
            let previous = self.sidecar(path)?.filter(|_| is_commit);
            let artifact = self.store_copy(copy, previous.as_ref().and_then(|record| record.artifact()))?;
            let record = self.record_for(path, artifact, None, &parents)?;
            added.push(self.track(path, record, &mut change)?);
            self.warn_if_git_tracks(path)?;
        }
        if is_commit {
            added.extend(self.add_changed(&mut change)?);
        }
        Ok((added, self.apply(change, commit)?))
    }

    /// Stores each path and frees its copy before the next, so that the disk never holds both of all.
    pub fn add_and_drop(&mut self, typed: &[String], parents: &[String]) -> Result<(Vec<Added>, Vec<CheckedOut>)> {
        let (mut added, mut dropped) = (Vec::new(), Vec::new());
        let named = self.storable(typed)?;
        for ((path, copy), (other, _)) in named.iter().flat_map(|one| named.iter().map(move |other| (one, other))) {
            let leads_there = |file: &String| {
                file_at(&copy.root, file).canonicalize().is_ok_and(|file| file.starts_with(self.on_disk(other)))
            };
            if path != other && copy.stamps.keys().any(leads_there) {
                return Err(
                    Error::input(format!("{path} has a link into {other}")).hint(format!("add and drop {path} first"))
                );
            }
        }
        for (path, _) in named {
            added.extend(self.add(&[self.on_disk(&path).to_string_lossy().into()], parents, &Commit::No)?.0);
            dropped.extend(self.drop_copies(&[path])?);
        }
        Ok((added, dropped))
    }

    /// Takes in edited copies, and whatever of scruple's own files git has not staged.
    fn add_changed(&mut self, change: &mut Change) -> Result<Vec<Added>> {
        let (mut sidecars, states) = (self.sidecars()?, self.git_states()?);
        self.exclude_if_unlocked(sidecars.keys());
        let mut removed = self.removed(&states, &sidecars)?;
        for (path, _) in &change.sidecars {
            sidecars.remove(path);
            removed.retain(|other| other != path);
        }
        change.sidecars.extend(removed.into_iter().map(|path| (path, None)));
        let unstaged: Vec<_> = states
            .iter()
            .filter(|(_, state)| *state == "??")
            .filter_map(|(file, _)| RecordId::parse(file.rsplit('/').next()?.strip_suffix(".json")?))
            .collect();
        for id in unstaged {
            change.records.extend(self.records()?.get(id).cloned());
        }

        let copies = self.with_cache(|cache| {
            sidecars.keys().map(|path| Ok(Self::recall(self.scan(path)?, cache))).collect::<Result<Vec<_>>>()
        })?;
        let mut added = Vec::new();
        for ((path, current), recalled) in sidecars.iter().zip(copies) {
            let is_pending = states.contains_key(&path.sidecar());
            if is_pending {
                self.require_merged(path)?;
            }
            match self.store_if_edited(path, current, recalled)? {
                Some(record) => added.push(self.track(path, record, change)?),
                None => change.sidecars.extend(is_pending.then(|| (path.clone(), Some(current.clone())))),
            }
        }
        Ok(added)
    }

    /// The record for a copy's edits. A clean copy that the store lacks, as in a clone, is stored too.
    fn store_if_edited(
        &mut self,
        path: &RepoPath,
        current: &Record,
        recalled: Examined,
    ) -> Result<Option<Arc<Record>>> {
        let Some(previous) = current.artifact() else { return Ok(None) };
        // Without the cache's answer, storing is as quick a way as any to learn the id.
        if recalled.copy.is_absent() || recalled.id().is_some() {
            let state = self.state_of(path, previous, &recalled)?;
            if state != CopyState::Modified && (state != CopyState::Clean || self.store.has_held(previous.id)) {
                return Ok(None);
            }
        }
        let artifact = self.store_copy(&recalled.copy.require_storable()?, Some(previous))?;
        let versions = self.versions(path)?;
        if artifact.id == previous.id || versions.iter().any(|version| version.about() == artifact.id) {
            return Ok(None);
        }
        // An edit to a stale folder must not bring the rest of that other version with it.
        let is_stale = |file: &&FileEntry| {
            !previous.files.contains(file)
                && versions.iter().filter_map(|version| version.artifact()).any(|version| version.files.contains(file))
        };
        if let Some(file) = artifact.files.iter().find(is_stale) {
            return Err(Error::input(format!("{path} has edits, but {path}/{} is from another version of it", file.path))
                .hint(format!("if that is meant, name it: `scruple commit -m MESSAGE {path}`; if not, move your edits away and run `scruple checkout`")));
        }
        self.record_for(path, artifact, None, &[]).map(Some)
    }

    /// Stores an outside path or Hub model at `path`, and checks it out there if `checkout` is set.
    pub fn import(
        &mut self,
        source: &str,
        path: &RepoPath,
        parents: &[String],
        commit: &Commit,
        checkout: bool,
    ) -> Result<(Added, Option<String>)> {
        self.import_checked(source, path, parents, commit, checkout, |_| Ok(()))
    }

    /// `check` may refuse what was read, before it is recorded.
    pub(super) fn import_checked(
        &mut self,
        source: &str,
        path: &RepoPath,
        parents: &[String],
        commit: &Commit,
        checkout: bool,
        check: impl FnOnce(&Artifact) -> Result<()>,
    ) -> Result<(Added, Option<String>)> {
        if !matches!(commit, Commit::No) {
            self.require_identity()?;
        }
        self.require_trackable(path)?;
        let destination = self.on_disk(path);
        let located = self.locate(source);
        if located != destination && (located.starts_with(&destination) || destination.starts_with(&located)) {
            return Err(Error::input(format!("{source} and {path} lie inside each other"))
                .hint("choose an output path beside the source"));
        }
        if located != destination {
            self.require_free(path, None)?;
        }
        let mut change = Change::default();
        let parents = self.parents(parents, &mut change)?;
        let outside = self.outside(source)?;
        let is_copied = checkout && located != destination;
        let intake = is_copied.then(|| self.intake_for(path, outside.copy.files().size())).transpose()?;
        let artifact = self.store_with(&outside.copy, None, intake.unwrap_or_default())?;
        check(&artifact)?;
        if outside.origin.is_some() && artifact.weights.is_none() && !artifact.is_single_file() {
            self.progress.warn(&format!("{source} holds no weights that scruple can read; is its download complete?"));
        }
        let record = self.record_for(path, artifact, outside.origin.as_ref(), &parents)?;
        let added = self.track(path, record.clone(), &mut change)?;
        let commit = self.apply(change, commit)?;
        self.deliver(&Stored { name: path.to_string(), record, path: Some(path.clone()) }, checkout)?;
        Ok((added, commit))
    }

    /// Checks out a result that was just recorded, or leaves it in the store.
    pub fn deliver(&mut self, result: &Stored, checkout: bool) -> Result<()> {
        match &result.path {
            Some(_) if checkout => self
                .checkout(std::slice::from_ref(result), Overwrite::OnlySaved)
                .map(drop)
                .map_err(|error| error.within(format!("{} is stored and recorded, but not checked out", result.name))),
            Some(path) => self.leave_in_store(path),
            None => Ok(()),
        }
    }
}
