//! Reads sidecars and records, from the work tree or from a commit.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;

use rayon::prelude::*;

use super::git::fields;
use super::path::{RECORDS_FOLDER, SIDECAR_SUFFIX};
use super::{Repo, RepoPath};
use crate::parallel::lock;
use crate::record::{Record, RecordSet};
use crate::{Error, IoContext, Result};

/// A record is a few kilobytes; this is room for a folder of 200,000 files.
const MAX_RECORD_BYTES: u64 = 64 << 20;

/// The record of the artifact at each tracked path.
pub type Sidecars = BTreeMap<RepoPath, Arc<Record>>;

/// One commit's view.
pub struct Snapshot {
    pub commit: String,
    pub sidecars: Sidecars,
    pub records: RecordSet,
}

/// `None` for another program's `.meta.json`.
pub fn parse_sidecar(bytes: Vec<u8>, name: &str) -> Result<Option<Arc<Record>>> {
    if !Record::is_claimed_by(&bytes) {
        return Ok(None);
    }
    let record = Record::parse(bytes, name)?;
    if record.artifact().is_none() {
        return Err(Error::input(format!("{name} holds a finding, not an artifact's record"))
            .hint("restore it with `git restore`"));
    }
    Ok(Some(Arc::new(record)))
}

impl Repo {
    /// A regular file's bytes. Anything else, a link included, is not one of scruple's files.
    pub(super) fn read_own_file(&self, relative: &str) -> Result<Option<Vec<u8>>> {
        let path = self.root.join(relative);
        match path.symlink_metadata() {
            Ok(file) if file.is_file() && file.len() <= MAX_RECORD_BYTES => {
                fs::read(&path).cannot("read", &path).map(Some)
            }
            Err(error) if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                Err(error).cannot("read", &path)
            }
            _ => Ok(None),
        }
    }

    pub fn sidecar(&self, path: &RepoPath) -> Result<Option<Arc<Record>>> {
        let name = path.sidecar();
        Ok(self.read_own_file(&name)?.map(|bytes| parse_sidecar(bytes, &name)).transpose()?.flatten())
    }

    pub(super) fn sidecar_paths(&self) -> Result<Vec<RepoPath>> {
        let listed = self.git.run(&[
            "ls-files",
            "-z",
            "--cached",
            "--others",
            "--exclude-standard",
            "--",
            &format!("*{SIDECAR_SUFFIX}"),
        ])?;
        let mut paths: Vec<_> = fields(&listed).filter_map(RepoPath::of_sidecar).collect();
        paths.sort();
        paths.dedup();
        Ok(paths)
    }

    pub fn sidecars(&self) -> Result<Sidecars> {
        let read = |path: RepoPath| self.sidecar(&path).map(|record| record.map(|record| (path, record))).transpose();
        self.sidecar_paths()?.into_iter().filter_map(read).collect()
    }

    /// Each file in the records folder, parsed.
    pub(super) fn record_files(&self) -> Result<Vec<(String, Result<Arc<Record>>)>> {
        let folder = self.root.join(RECORDS_FOLDER);
        let mut paths: Vec<PathBuf> = Vec::new();
        for entry in walkdir::WalkDir::new(&folder).max_depth(2).into_iter().filter(|_| folder.is_dir()) {
            let path = entry.map_err(std::io::Error::from).cannot("list", &folder)?.into_path();
            paths.extend(Some(path).filter(|path| path.extension().is_some_and(|extension| extension == "json")));
        }
        let read = |path: &PathBuf| {
            let name = path.strip_prefix(&self.root).unwrap_or(path).to_string_lossy().into_owned();
            let record = self.read_own_file(&name).and_then(|bytes| Record::parse(bytes.unwrap_or_default(), &name));
            (name, record.map(Arc::new))
        };
        Ok(paths.par_iter().map(read).collect())
    }

    pub(super) fn records_mut(&mut self) -> Result<&mut RecordSet> {
        if self.records.is_none() {
            let files = self.record_files()?.into_iter().map(|(_, record)| record);
            self.records = Some(files.collect::<Result<_>>()?);
        }
        Ok(self.records.get_or_insert_default())
    }

    pub fn records(&mut self) -> Result<&RecordSet> {
        self.records_mut().map(|records| &*records)
    }

    /// Makes a record known to this process. It reaches the disk with the next change that needs it.
    pub fn remember(&mut self, record: Record) -> Result<Arc<Record>> {
        let record = Arc::new(record);
        self.records_mut()?.insert(record.clone());
        Ok(record)
    }

    pub fn require_commit(&self, revision: &str) -> Result<String> {
        self.git.commit_id(revision)?.ok_or_else(|| {
            Error::input(format!("{revision} is not a commit in this repository"))
                .hint("check the name; in a shallow clone, `git fetch` it first")
        })
    }

    pub fn snapshot(&self, revision: &str) -> Result<Snapshot> {
        let commit = self.require_commit(revision)?;
        let listing = self.git.run(&["ls-tree", "-r", "-z", "--full-tree", &commit])?;
        let is_record = |path: &str| path.starts_with(RECORDS_FOLDER) && path.ends_with(".json");
        let entry = |line: &'_ str| {
            let (about, path) = line.split_once('\t')?;
            let id = about.strip_prefix("100")?.rsplit(' ').next()?;
            (is_record(path) || RepoPath::of_sidecar(path).is_some()).then(|| (id.to_owned(), path.to_owned()))
        };
        let entries: Vec<_> = fields(&listing).filter_map(entry).collect();
        // Commits mostly share their records, so each is read and checked once.
        let mut known = lock(&self.parsed);
        let key = |(id, path): &(String, String)| (id.clone(), is_record(path));
        let new: Vec<_> = entries.iter().filter(|entry| !known.contains_key(&key(entry))).collect();
        let blobs = self.git.blobs(&new.iter().map(|(id, _)| id.as_str()).collect::<Vec<_>>())?;
        let parse = |(entry @ (_, path), bytes): (&(String, String), Vec<u8>)| {
            let name = format!("{revision}:{path}");
            Ok((
                key(entry),
                if is_record(path) {
                    Some(Arc::new(Record::parse(bytes, &name)?))
                } else {
                    parse_sidecar(bytes, &name)?
                },
            ))
        };
        known.extend(new.into_par_iter().zip(blobs).map(parse).collect::<Result<Vec<_>>>()?);
        let parsed = entries.iter().map(|entry| Some((RepoPath::of_sidecar(&entry.1), known[&key(entry)].clone()?)));
        let mut snapshot = Snapshot { commit, sidecars: Sidecars::new(), records: RecordSet::default() };
        for (path, record) in parsed.flatten() {
            snapshot.records.insert(record.clone());
            snapshot.sidecars.extend(path.map(|path| (path, record)));
        }
        Ok(snapshot)
    }

    /// Makes records from another commit known to this process.
    pub fn learn(&mut self, records: impl IntoIterator<Item = Arc<Record>>) -> Result<()> {
        self.records_mut().map(|known| known.extend(records))
    }

    /// A file's bytes in a commit, if it has one there.
    pub fn file_in(&self, snapshot: &Snapshot, path: &str) -> Result<Option<Vec<u8>>> {
        let found = self.git.output(&["cat-file", "blob", &format!("{}:{path}", snapshot.commit)])?;
        Ok(found.status.success().then_some(found.stdout))
    }

    /// Local branches first.
    pub fn branches(&self) -> Result<Vec<String>> {
        let listed = self.git.run(&[
            "for-each-ref",
            "--format=%(if)%(symref)%(then)%(else)%(refname:short)%(end)",
            "refs/heads",
            "refs/remotes",
        ])?;
        Ok(String::from_utf8_lossy(&listed).split_whitespace().map(String::from).collect())
    }

    /// The latest commit that both descend from, if the clone holds one.
    pub fn merge_base(&self, a: &Snapshot, b: &Snapshot) -> Result<Option<String>> {
        self.git.ask(&["merge-base", &a.commit, &b.commit])
    }
}
