//! What git's history says about sidecars and records: when, by whom, and at which path.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use rayon::prelude::*;

use super::git::{ABSENT, Git, fields};
use super::path::{RECORDS_FOLDER, SIDECAR_SUFFIX};
use super::snapshot::parse_sidecar;
use super::{Repo, RepoPath};
use crate::Result;
use crate::record::{Record, RecordId};

/// A path's versions, each with the commit that brought it.
type Line = Vec<(String, Arc<Record>)>;

/// A path whose artifact a commit changed.
pub struct Edit {
    pub path: RepoPath,
    pub before: Option<Arc<Record>>,
    pub after: Option<Arc<Record>>,
}

pub struct LogEntry {
    pub commit: String,
    pub author: String,
    pub date: String,
    pub subject: String,
    pub edits: Vec<Edit>,
    pub findings: Vec<Arc<Record>>,
}

/// git's list of commits, newest first, each with the files that it changed.
fn raw_log(git: &Git, selection: &[&str], pathspecs: &[&str]) -> Result<Vec<u8>> {
    if git.commit_id("HEAD")?.is_none() && !selection.contains(&"--all") {
        return Ok(Vec::new());
    }
    let options = "log -z --raw --root --no-abbrev --no-renames --no-follow --no-show-signature --no-color";
    let options: Vec<_> = options.split(' ').chain(["--format=%x01%H%x00%an%x00%aI%x00%s"]).collect();
    git.run(&[&options[..], selection, &["--"], pathspecs].concat())
}

impl Repo {
    fn walk(&self, selection: &[&str], pathspecs: &[&str]) -> Result<Vec<LogEntry>> {
        self.entries_of(&raw_log(&self.git, selection, pathspecs)?)
    }

    /// A record's file is named by its id, so one that is in memory need not be read from git.
    fn loaded_record(&self, file: &str) -> Option<&Arc<Record>> {
        let name = file.strip_prefix(RECORDS_FOLDER)?.rsplit('/').next()?;
        self.records.as_ref()?.get(RecordId::parse(name.strip_suffix(".json")?)?)
    }

    /// History may hold files that were broken and mended, so those are passed over.
    fn entries_of(&self, raw_log: &[u8]) -> Result<Vec<LogEntry>> {
        let (mut entries, mut files) = (Vec::new(), Vec::new());
        let mut fields = fields(raw_log).map(|field| field.trim_start_matches('\n'));
        while let Some(field) = fields.next() {
            if let Some(commit) = field.strip_prefix('\u{1}') {
                let [author, date, subject] = [(); 3].map(|()| fields.next().unwrap_or_default().to_owned());
                entries.push(LogEntry {
                    commit: commit.into(),
                    author,
                    date,
                    subject,
                    edits: Vec::new(),
                    findings: Vec::new(),
                });
            } else if let [_, _, before, after, _] = field.split(' ').collect::<Vec<_>>()[..] {
                let name = fields.next().unwrap_or_default();
                let after = if self.loaded_record(name).is_some() { ABSENT } else { after };
                files.push((entries.len() - 1, name, [before, after]));
            }
        }
        let mut blobs = self.git.blobs(&files.iter().flat_map(|(_, _, ids)| *ids).collect::<Vec<_>>())?;
        let parse = |(&(entry, name, _), sides): (&(usize, &str, _), &mut [Vec<u8>])| {
            let [before, after] = [0, 1].map(|side| std::mem::take(&mut sides[side]));
            let Some(path) = RepoPath::of_sidecar(name) else {
                let read =
                    || self.loaded_record(name).cloned().or_else(|| Record::parse(after, name).ok().map(Arc::new));
                let added = before.is_empty().then(read).flatten();
                return (entry, None, added.filter(|record| record.artifact().is_none()));
            };
            let [before, after] = [before, after].map(|bytes| parse_sidecar(bytes, name).ok().flatten());
            (entry, (before.is_some() || after.is_some()).then_some(Edit { path, before, after }), None)
        };
        for (entry, edit, finding) in files.par_iter().zip(blobs.par_chunks_mut(2)).map(parse).collect::<Vec<_>>() {
            entries[entry].edits.extend(edit);
            entries[entry].findings.extend(finding);
        }
        Ok(entries)
    }

    /// The commits on this branch that changed an artifact or added a finding. With a path, only
    /// those that concern it, under its earlier names too.
    pub fn log(&mut self, path: Option<RepoPath>, limit: Option<usize>) -> Result<Vec<LogEntry>> {
        let count = limit.filter(|_| path.is_none()).map(|limit| format!("--max-count={limit}"));
        let git = Git::at(&self.root);
        let (raw, loaded) = std::thread::scope(|scope| {
            let walking = scope.spawn(|| {
                raw_log(&git, &Vec::from_iter(count.as_deref()), &[&format!("*{SIDECAR_SUFFIX}"), RECORDS_FOLDER])
            });
            let loaded = self.records().map(drop);
            (walking.join().expect("it does not panic"), loaded)
        });
        let mut entries = self.entries_of(&loaded.and(raw)?)?;
        if let Some(mut path) = path {
            let mut versions = HashSet::new();
            for entry in &mut entries {
                let created = entry
                    .edits
                    .iter()
                    .find(|edit| edit.path == path && edit.before.is_none())
                    .and_then(|edit| edit.after.as_ref());
                let is_origin = |edit: &&Edit| {
                    edit.after.is_none()
                        && edit.before.as_ref().map(|record| record.id()) == created.map(|record| record.id())
                };
                let earlier = entry.edits.iter().find(is_origin).map_or(path.clone(), |edit| edit.path.clone());
                entry.edits.retain(|edit| edit.path == path || edit.path == earlier);
                versions.extend(entry.edits.iter().flat_map(|edit| &edit.after).map(|record| record.about()));
                path = earlier;
            }
            let concerns = |finding: &Arc<Record>| {
                finding
                    .inputs
                    .iter()
                    .any(|input| input.role == crate::record::Role::Subject && versions.contains(&input.id))
            };
            entries.iter_mut().for_each(|entry| entry.findings.retain(concerns));
        }
        entries.retain(|entry| !entry.edits.is_empty() || !entry.findings.is_empty());
        entries.truncate(limit.unwrap_or(usize::MAX));
        Ok(entries)
    }

    /// The records that were removed or overwritten in these commits. Removing a run does not undo it.
    pub fn removed_records(&self, range: &str) -> Result<Vec<Arc<Record>>> {
        let options = "log --full-history -m --raw -z --no-abbrev --no-renames --no-follow --no-show-signature --format= --diff-filter=DMT --end-of-options";
        let changes = self.git.run(&options.split(' ').chain([range, "--", RECORDS_FOLDER]).collect::<Vec<_>>())?;
        let changes = fields(&changes).filter_map(|field| field.trim_start().strip_prefix(':'));
        self.records_in(changes.filter_map(|change| change.split(' ').nth(2)).collect())
    }

    /// Each commit on the first-parent line of `range` that gave this path a new version, oldest first.
    pub fn line_of(&self, path: &RepoPath, range: &str) -> Result<Line> {
        Ok(self.lines_of(&[path], range)?.remove(path).unwrap_or_default())
    }

    /// The same for several paths, in one walk.
    pub fn lines_of(&self, paths: &[&RepoPath], range: &str) -> Result<HashMap<RepoPath, Line>> {
        let (pathspecs, mut lines): (Vec<_>, HashMap<_, Line>) =
            (paths.iter().map(|path| format!(":(literal){}", path.sidecar())).collect(), HashMap::new());
        for some in pathspecs.chunks(1000) {
            let entries = self.walk(
                &["--first-parent", "-m", "--end-of-options", range],
                &Vec::from_iter(some.iter().map(String::as_str)),
            )?;
            for LogEntry { commit, edits, .. } in entries.into_iter().rev() {
                edits.into_iter().for_each(|edit| {
                    lines.entry(edit.path).or_default().extend(edit.after.map(|record| (commit.clone(), record)))
                });
            }
        }
        Ok(lines)
    }

    pub fn is_shallow(&self) -> Result<bool> {
        Ok(self.git.ask(&["rev-parse", "--is-shallow-repository"])?.is_some_and(|answer| answer == "true"))
    }

    /// Changes to sidecars on any branch, newest first.
    pub(super) fn all_edits(&self) -> Result<Vec<LogEntry>> {
        self.walk(&["--all"], &[&format!("*{SIDECAR_SUFFIX}")])
    }

    /// Every record that this path has had in any ref, reflog or stash.
    pub(super) fn versions(&self, path: &RepoPath) -> Result<Vec<Arc<Record>>> {
        let entries =
            self.walk(&["--all", "--reflog", "--full-history", "-m"], &[&format!(":(literal){}", path.sidecar())])?;
        Ok(entries
            .into_iter()
            .flat_map(|entry| entry.edits)
            .flat_map(|edit| [edit.before, edit.after])
            .flatten()
            .collect())
    }
}
