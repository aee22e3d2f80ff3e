//! Turns what the user typed into a record, or into files that are not stored yet.

use std::sync::Arc;

use super::copy::Copy;
use super::{CopyState, LogEntry, Repo, RepoPath};
use crate::format::Files;
use crate::hub::{self, Address, Download};
use crate::record::{Artifact, Input, Record, Role};
use crate::{Error, Result, text};

const SHORTEST_PREFIX: usize = 4;

/// An artifact that has a record.
#[derive(Clone)]
pub struct Stored {
    /// What messages call it.
    pub name: String,
    pub record: Arc<Record>,
    /// The path that it was named by or is at, if any.
    pub path: Option<RepoPath>,
}

impl Stored {
    /// # Panics
    /// If the record is a finding. [`Repo::stored`] never gives one.
    pub fn artifact(&self) -> &Artifact {
        self.record.artifact().expect("a stored reference names an artifact")
    }

    pub fn as_input(&self, role: Role) -> Input {
        self.record.as_input(role)
    }
}

/// Files on this disk that have no record yet.
#[derive(Clone)]
pub struct Outside {
    pub(super) copy: Copy,
    /// The Hub address that they came from, pinned to a commit.
    pub(super) origin: Option<String>,
    /// Their own path, if they are in the work tree and can be tracked there.
    pub path: Option<RepoPath>,
}

#[derive(Clone)]
pub enum Reference {
    Stored(Stored),
    Outside(Outside),
}

impl Reference {
    pub fn name(&self) -> &str {
        match self {
            Self::Stored(stored) => &stored.name,
            Self::Outside(outside) => &outside.copy.name,
        }
    }
}

impl Repo {
    pub fn tracked(&self, path: &RepoPath) -> Result<Stored> {
        match self.sidecar(path)? {
            Some(record) => Ok(Stored { name: path.to_string(), record, path: Some(path.clone()) }),
            None => Err(self.unknown(&self.on_disk(path).to_string_lossy(), path.as_str())?),
        }
    }

    /// The references that an argument stands for: a folder of artifacts stands for all of them.
    pub fn expand(&self, typed: &[String]) -> Result<Vec<String>> {
        let tracked: Vec<_> = self.sidecars()?.keys().map(|path| self.on_disk(path)).collect();
        let expand = |typed: &String| {
            let folder = self.locate(typed);
            let inside = tracked.iter().filter(|path| path.starts_with(&folder) && **path != folder);
            Some(inside.map(|path| path.to_string_lossy().into_owned()).collect::<Vec<_>>())
                .filter(|found| !found.is_empty())
                .unwrap_or(vec![typed.clone()])
        };
        Ok(typed.iter().flat_map(expand).collect())
    }

    /// Why a reference has no record. `name` is what the message calls it.
    fn unknown(&self, typed: &str, name: &str) -> Result<Error> {
        let (paths, located) = (self.sidecar_paths()?, self.locate(typed));
        if let Some(outer) =
            paths.iter().find(|path| located.starts_with(self.on_disk(path)) && located != self.on_disk(path))
        {
            return Ok(Error::input(format!("{name} is a part of the artifact {outer}"))
                .hint(format!("an artifact is versioned whole; name {outer}")));
        }
        if let Some(inner) =
            paths.iter().find(|path| self.on_disk(path).starts_with(&located) && located != self.on_disk(path))
        {
            return Ok(Error::input(format!("{name} is a folder of artifacts"))
                .hint(format!("name one of them, such as {inner}")));
        }
        if typed.starts_with(hub::SCHEME) || located.exists() {
            return Ok(Error::input(format!("{name} is not tracked"))
                .hint("track it first, with `scruple add PATH` or `scruple import SOURCE -o PATH`"));
        }
        let typed = name;
        let same_name =
            paths.iter().find(|path| typed.rsplit('/').next() == Some(path.split().1)).map(RepoPath::as_str);
        let hint = match text::near_miss(typed, paths.iter().map(RepoPath::as_str)).or(same_name) {
            Some(meant) => format!("did you mean {meant}? `scruple status` lists paths from the repository's root"),
            None => "give a path, REV:PATH, an id or hf://ORG/NAME; `scruple status` lists what is tracked".into(),
        };
        Ok(Error::input(format!("unknown reference {typed}"))
            .cause("it is no tracked path, file, version or id")
            .hint(hint))
    }

    /// The record that a tracked path, `REV:PATH` or id names. It may be a finding.
    pub fn find(&mut self, typed: &str) -> Result<Option<Stored>> {
        if let Some(path) = self.path_within(typed)
            && let Some(record) = self.sidecar(&path)?
        {
            self.require_merged(&path)?;
            self.records_mut()?.insert(record.clone());
            return Ok(Some(Stored { name: path.to_string(), record, path: Some(path) }));
        }
        if typed.starts_with(hub::SCHEME) || self.locate(typed).exists() {
            return Ok(None);
        }
        match typed.split_once(':') {
            Some((revision, path)) => self.find_version(revision, path).map(Some),
            None if typed.len() >= SHORTEST_PREFIX && typed.bytes().all(|byte| byte.is_ascii_hexdigit()) => {
                if let Some(found) = self.find_id(typed)? {
                    return Ok(Some(found));
                }
                // It may have been committed on another branch.
                let brings_it = |entry: &LogEntry| {
                    entry.edits.iter().flat_map(|edit| &edit.after).any(|record| record.about().starts_with(typed))
                };
                if let Some(entry) = self.all_edits()?.into_iter().find(brings_it) {
                    let snapshot = self.snapshot(&entry.commit)?;
                    self.records_mut()?.extend(snapshot.records.iter().cloned());
                }
                if self.find_id(typed)?.is_none() {
                    // The store may still hold what git has lost.
                    let held = self.store.held()?;
                    self.records_mut()?.extend(held.into_iter().filter(|record| record.about().starts_with(typed)));
                }
                self.find_id(typed)
            }
            None => Ok(None),
        }
    }

    fn find_version(&mut self, revision: &str, typed: &str) -> Result<Stored> {
        let snapshot = self.snapshot(revision)?;
        // As in git, the path starts at the root unless it begins with a dot.
        let is_relative = typed.starts_with("./") || typed.starts_with("../");
        let path = if is_relative { self.path_within(typed) } else { RepoPath::new(typed.trim_end_matches('/')) };
        let Some((path, record)) = path.and_then(|path| snapshot.sidecars.get_key_value(&path)) else {
            let paths = snapshot.sidecars.keys().map(RepoPath::as_str);
            let hint = text::near_miss(typed, paths)
                .map_or("the path after the colon starts at the repository's root".into(), |meant| {
                    format!("did you mean {revision}:{meant}?")
                });
            return Err(Error::input(format!("{typed} is not tracked in {revision}")).hint(hint));
        };
        self.records_mut()?.extend(snapshot.records.iter().cloned());
        Ok(Stored { name: format!("{revision}:{path}"), record: record.clone(), path: Some(path.clone()) })
    }

    fn find_id(&mut self, prefix: &str) -> Result<Option<Stored>> {
        let sidecars = self.sidecars()?;
        let by_artifact = |record: &Record| record.artifact().is_some_and(|artifact| artifact.id.starts_with(prefix));
        let mut found: Vec<_> = self
            .records()?
            .iter()
            .filter(|record| record.id().starts_with(prefix) || by_artifact(record))
            .cloned()
            .collect();
        let meaning =
            |record: &Record| if by_artifact(record) { record.about().to_string() } else { record.id().to_string() };
        if let Some(other) = found.iter().find(|record| meaning(record) != meaning(&found[0])) {
            return Err(Error::input(format!("the id {prefix} is ambiguous"))
                .cause(format!("it starts both {} and {}", meaning(&found[0]), meaning(other)))
                .hint("type more of it"));
        }
        // Several operations may have given the same bytes. One that is at a path is the likeliest meant.
        let path_of = |record: &Record| {
            sidecars.iter().find(|(_, at_path)| at_path.id() == record.id()).map(|(path, _)| path.clone())
        };
        found.sort_by_key(|record| path_of(record).is_none());
        Ok(found.into_iter().next().map(|record| {
            let path = path_of(&record);
            Stored { name: path.as_ref().map_or(prefix.into(), RepoPath::to_string), path, record }
        }))
    }

    /// Like [`Repo::find`], but a reference that has no record is an error.
    pub fn record(&mut self, typed: &str) -> Result<Stored> {
        match self.find(typed)? {
            Some(found) => Ok(found),
            None => Err(self.unknown(typed, typed)?),
        }
    }

    /// An artifact that has a record.
    pub fn stored(&mut self, typed: &str) -> Result<Stored> {
        let found = self.record(typed)?;
        match found.record.artifact() {
            Some(_) => Ok(found),
            None => Err(Error::input(format!(
                "{typed} is the result of {}, not an artifact",
                found.record.operation.name()
            ))
            .hint(format!("`scruple trace {typed}` shows the artifacts behind it"))),
        }
    }

    /// Any artifact, as an operation's input. This downloads a Hub model, but stores nothing.
    pub fn resolve(&mut self, typed: &str) -> Result<Reference> {
        if typed.starts_with(hub::SCHEME) || self.find(typed)?.is_none() && self.locate(typed).exists() {
            return self.outside(typed).map(Reference::Outside);
        }
        let stored = self.stored(typed)?;
        if let Some(path) = stored.path.as_ref().filter(|path| self.path_within(typed).as_ref() == Some(path)) {
            self.require_saved(path, stored.artifact())?;
        }
        Ok(Reference::Stored(stored))
    }

    /// The files at a path or Hub address, as they are now.
    pub fn outside(&self, typed: &str) -> Result<Outside> {
        let located = self.locate(typed);
        let download = match typed.starts_with(hub::SCHEME) {
            true => Some(Address::parse(typed)?.download(&*self.progress)?),
            false => hub::in_cache(&located)?,
        };
        let (copy, origin, path) = match download {
            Some(Download { path, files, origin }) => (Copy::scan(&path, typed, files)?, Some(origin), None),
            None => {
                let path = self.path_within(typed).filter(|path| self.require_trackable(path).is_ok());
                (
                    Copy::scan(&located, path.as_ref().map_or(typed.trim_end_matches('/'), RepoPath::as_str), None)?,
                    None,
                    path,
                )
            }
        };
        Ok(Outside { copy: copy.require_storable()?, origin, path })
    }

    /// The two sides of a diff, which stores nothing. A path with unsaved edits means its copy, and
    /// one path alone means its recorded version against its copy.
    pub fn sides(&mut self, a: &str, b: Option<&str>) -> Result<[Files; 2]> {
        let mut open = |typed: &str| match self.find(typed)? {
            Some(Stored { path: Some(path), record, .. })
                if self.path_within(typed).as_ref() == Some(&path) && self.prefers_copy(&path, &record)? =>
            {
                Ok(Copy::scan(&self.on_disk(&path), &format!("{path} (as it is on disk)"), None)?.files())
            }
            _ => self.resolve(typed).and_then(|reference| self.files(&reference)),
        };
        if let Some(b) = b {
            return Ok([open(a)?, open(b)?]);
        }
        let recorded = self.stored(a)?;
        let path = recorded
            .path
            .as_ref()
            .ok_or_else(|| Error::input(format!("{a} has no copy to compare with")).hint("name a second artifact"))?;
        let copy = Copy::scan(&self.on_disk(path), &format!("{path} (as it is on disk)"), None)?.require_storable()?;
        Ok([self.store.files(recorded.artifact(), &recorded.name)?, copy.files()])
    }

    /// Whether the copy has edits, or is the only place that has the recorded bytes.
    fn prefers_copy(&self, path: &RepoPath, record: &Record) -> Result<bool> {
        let Some(artifact) = record.artifact() else { return Ok(false) };
        Ok(match self.copy_state(path, artifact)? {
            CopyState::Modified => true,
            state => state == CopyState::Clean && !self.store.has(artifact)?,
        })
    }

    pub fn open_stored(&self, stored: &Stored) -> Result<Files> {
        self.store.files(stored.artifact(), &stored.name)
    }

    /// Opens an artifact for reading.
    pub fn files(&self, reference: &Reference) -> Result<Files> {
        match reference {
            Reference::Stored(stored) => self.open_stored(stored),
            Reference::Outside(outside) => Ok(outside.copy.files()),
        }
    }
}
