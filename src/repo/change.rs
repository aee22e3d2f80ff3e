//! The one place where records, sidecars and git's index change.

use std::collections::BTreeSet;
use std::fs;
use std::sync::Arc;

use super::git::fields;
use super::ignore::{ATTRIBUTES_FILE, ignore_file};
use super::lock::Lock;
use super::path::record_file;
use super::{Repo, RepoPath};
use crate::record::Record;
use crate::store::durable;
use crate::{Error, IoContext, Result};

#[derive(Default)]
pub struct Change {
    /// Findings, and artifacts that have no path. Their lineage goes with them.
    pub records: Vec<Arc<Record>>,
    /// The new record at each path, or `None` to stop tracking it.
    pub sidecars: Vec<(RepoPath, Option<Arc<Record>>)>,
}

#[derive(Clone, Debug)]
pub enum Commit {
    /// Only stage.
    No,
    /// Commit this change, and leave whatever else is staged alone.
    Own(String),
    /// Commit everything that is staged, as `git commit` does.
    All(String),
}

impl Repo {
    /// Refuses a path that cannot take a sidecar.
    pub fn require_trackable(&self, path: &RepoPath) -> Result<()> {
        let sidecar = self.writable(&path.sidecar())?;
        if sidecar.symlink_metadata().is_ok() && self.sidecar(path)?.is_none() {
            return Err(Error::input(format!("{} exists, and is not one of scruple's records", path.sidecar()))
                .hint("rename that file, or use another path"));
        }
        for other in self.sidecar_paths()?.iter().filter(|other| other.contains(path) || path.contains(other)) {
            if self.sidecar(other)?.is_some() {
                return Err(Error::input(format!("{path} overlaps the artifact {other}"))
                    .hint("one artifact cannot lie inside another; use another path"));
            }
        }
        let mut folders = sidecar.ancestors().skip(1).take_while(|folder| *folder != self.root);
        if let Some(inner) = folders.find(|folder| folder.join(".git").exists()) {
            return Err(Error::input(format!("{path} lies in another git repository, {}", inner.display()))
                .hint("run scruple there, or add that whole folder"));
        }
        match sidecar.ancestors().skip(1).find(|folder| folder.exists()).filter(|folder| !folder.is_dir()) {
            Some(file) => {
                Err(Error::input(format!("{path} would lie inside the file {}", file.display()))
                    .hint("use another path"))
            }
            None => Ok(()),
        }
    }

    /// Makes the change durable and stages it. Returns the commit, if one was asked for and needed.
    pub fn apply(&mut self, change: Change, commit: &Commit) -> Result<Option<String>> {
        let tips: Vec<_> = change.records.iter().chain(change.sidecars.iter().flat_map(|(_, record)| record)).collect();
        let lineage: Vec<Arc<Record>> = match tips.iter().all(|record| record.inputs.is_empty()) {
            true => tips.into_iter().cloned().collect(),
            false => self.records()?.ancestry(tips).into_iter().cloned().collect(),
        };
        self.records.iter_mut().for_each(|known| known.extend(lineage.iter().cloned()));
        self.store.publish()?;
        let lock = self.lock()?;
        self.exclude(change.sidecars.iter().map(|(path, _)| path))?;
        self.set_attributes()?;

        let mut files = BTreeSet::new();
        for record in lineage.iter().rev() {
            files.insert(self.write_if_changed(record_file(record.id()), record)?);
        }
        let mut shared = BTreeSet::from([ATTRIBUTES_FILE.to_owned()]);
        let mut removed = Vec::new();
        for (path, record) in &change.sidecars {
            self.set_ignored(path, record.is_some())?;
            shared.insert(ignore_file(path));
            if let Some(record) = record {
                files.insert(self.write_if_changed(path.sidecar(), record)?);
            } else {
                let sidecar = self.writable(&path.sidecar())?;
                if sidecar.exists() {
                    fs::remove_file(&sidecar).cannot("remove", &sidecar)?;
                }
                removed.push(path);
            }
        }
        for file in shared.into_iter().filter(|file| self.root.join(file).exists()) {
            if self.has_foreign_edits(&file, &removed)? {
                self.progress.warn(&format!("{file} has changes of your own, so it is left for you to commit"));
            } else {
                files.insert(file);
            }
        }
        let removed = removed.into_iter().map(RepoPath::sidecar).collect();
        self.stage_and_commit(files.into_iter().collect(), removed, commit, &lock).map_err(|error| {
            error.hint("the result and its records are kept; put right what git reports, then run the command again or `scruple commit`")
        })
    }

    fn write_if_changed(&self, file: String, record: &Record) -> Result<String> {
        if self.read_own_file(&file)?.as_deref() != Some(record.bytes()) {
            durable::write(&self.writable(&file)?, record.bytes())?;
        }
        Ok(file)
    }

    pub(super) fn stage_and_commit(
        &self,
        mut files: Vec<String>,
        removed: Vec<String>,
        commit: &Commit,
        lock: &Lock,
    ) -> Result<Option<String>> {
        // Forced, because users often ignore the whole folder that their models are in.
        if !files.is_empty() {
            self.git.write(&["add", "--force"], &files, lock)?;
        }
        if !removed.is_empty() {
            self.git.write(&["rm", "--cached", "--force", "--quiet", "--ignore-unmatch"], &removed, lock)?;
        }
        let (Commit::Own(message) | Commit::All(message)) = commit else { return Ok(None) };
        let staged = self.git.run(&["diff", "--cached", "--name-only", "--no-renames", "-z"])?;
        let staged: BTreeSet<_> = fields(&staged).filter(|file| !file.is_empty()).collect();
        files.extend(removed);
        files.retain(|file| staged.contains(file.as_str()));
        let message = format!("--message={message}");
        match commit {
            Commit::Own(_) if !files.is_empty() => {
                self.git.write(&["commit", "--quiet", "--only", &message], &files, lock)?
            }
            Commit::All(_) if !staged.is_empty() || self.git.commit_id("MERGE_HEAD")?.is_some() => {
                self.git.write(&["commit", "--quiet", &message], &[], lock)?;
            }
            _ => return Ok(None),
        }
        self.git.commit_id("HEAD")
    }
}
