//! `remote`, `push`, `pull`, `clone`, and the check of a remote.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Serialize;

use super::git::Git;
use super::{Commit, Fsck, Repo, Sidecars};
use crate::progress::Progress;
use crate::record::{Artifact, Record};
use crate::store::durable;
use crate::store::remote::{Moved, Remote, S3_SCHEME};
use crate::{Error, IoContext, Result, text};

/// It is committed, so that a clone finds the weights. It holds addresses, and never keys or endpoints.
const FILE: &str = ".scruple/remotes.json";
const USUAL_NAME: &str = "origin";

#[derive(Debug, Serialize)]
pub struct Remotes {
    /// Their addresses, by name.
    pub remotes: BTreeMap<String, String>,
}

#[derive(Debug, Serialize)]
pub struct Transferred {
    pub remote: String,
    #[serde(skip)]
    pub is_push: bool,
    /// How many artifacts are now complete at the receiving end.
    pub artifacts: usize,
    #[serde(flatten)]
    pub moved: Moved,
}

fn distinct<'a>(records: impl Iterator<Item = &'a Arc<Record>>) -> Vec<&'a Artifact> {
    let mut seen = HashSet::new();
    records.filter_map(|record| record.artifact()).filter(|artifact| seen.insert(artifact.id)).collect()
}

impl Repo {
    pub fn remotes(&self) -> Result<Remotes> {
        let Some(bytes) = self.read_own_file(FILE)? else { return Ok(Remotes { remotes: BTreeMap::new() }) };
        let remotes = serde_json::from_str(&text::decode(&bytes, FILE)?).map_err(|error| {
            Error::input(format!("{FILE} is not a map from names to addresses"))
                .cause(error)
                .hint("restore it with `git restore`")
        })?;
        Ok(Remotes { remotes })
    }

    /// Lets the store fetch what it lacks. A broken list is reported by the commands that name a remote.
    pub(super) fn tell_store_of_remotes(&self) {
        let mut remotes = Vec::from_iter(self.remotes().map(|found| found.remotes).unwrap_or_default());
        remotes.sort_by_key(|(name, _)| name != USUAL_NAME);
        self.store.set_remotes(remotes.into_iter().map(|(_, url)| url).collect());
    }

    /// Adds a remote, or with no address removes it. What is in it is never touched.
    pub fn set_remote(&mut self, name: &str, url: Option<&str>, commit: &Commit) -> Result<Remotes> {
        let Remotes { mut remotes } = self.remotes()?;
        let refuse = |why: &str| {
            Error::input(format!("the address of {name} cannot be used"))
                .cause(why)
                .hint("give a folder, or s3://BUCKET/PREFIX")
        };
        if !matches!(commit, Commit::No) {
            self.require_identity()?;
        }
        match url {
            None => {
                _ = remotes.remove(name).ok_or_else(|| {
                    Error::input(format!("there is no remote {name}")).hint("`scruple remote` lists them")
                })?
            }
            Some(_) if remotes.contains_key(name) => {
                return Err(Error::input(format!("there is a remote {name} already"))
                    .hint(format!("run `scruple remote remove {name}` first")));
            }
            Some(url) if url.starts_with(S3_SCHEME) && (url.contains(['@', '?']) || url == S3_SCHEME) => {
                return Err(refuse(
                    "it is committed, so keys belong in the AWS variables, and an endpoint in AWS_ENDPOINT_URL",
                ));
            }
            Some(url) if url.starts_with(S3_SCHEME) => {
                _ = remotes.insert(name.into(), url.trim_end_matches('/').into())
            }
            Some(url) => {
                let folder = self.locate(url.strip_prefix("file://").unwrap_or(url));
                if url.contains("://") && !url.starts_with("file://") || folder.starts_with(&self.root) {
                    return Err(refuse("it is neither an S3 bucket nor a folder outside the work tree"));
                }
                durable::create_folder(&folder)?;
                remotes.insert(name.into(), folder.to_string_lossy().into());
            }
        }
        let lock = self.lock()?;
        durable::write(&self.writable(FILE)?, format!("{:#}\n", serde_json::json!(remotes)).as_bytes())?;
        self.stage_and_commit(vec![FILE.into()], Vec::new(), commit, &lock)?;
        self.tell_store_of_remotes();
        Ok(Remotes { remotes })
    }

    /// The one of this name, or else `origin`, or else the only one.
    pub fn remote(&self, name: Option<&str>) -> Result<Remote> {
        let Remotes { remotes } = self.remotes()?;
        let only = remotes.values().next().filter(|_| name.is_none() && remotes.len() == 1);
        let url = remotes.get(name.unwrap_or(USUAL_NAME)).or(only).ok_or_else(|| {
            let hint = if remotes.is_empty() {
                "add one with `scruple remote add NAME URL`".into()
            } else {
                text::suggest(name.unwrap_or(""), remotes.keys().map(String::as_str))
            };
            Error::input(format!("there is no remote {}", name.unwrap_or("to use"))).hint(hint)
        })?;
        Remote::open(url)
    }

    fn names_of(&self, sidecars: &Sidecars, artifacts: &[&Artifact]) -> Vec<String> {
        let names = self.names_in(sidecars);
        artifacts.iter().map(|artifact| names.of(artifact.id)).collect()
    }

    /// Sends every artifact that these revisions' records name, unless it is forgotten. It fails, after
    /// sending the rest, if one that is at a path is neither here nor there.
    pub fn push(&mut self, remote: &Remote, revisions: &[String], repairs: bool) -> Result<Transferred> {
        let snapshots = revisions.iter().map(|revision| self.snapshot(revision)).collect::<Result<Vec<_>>>()?;
        let (sidecars, at_paths) =
            (self.sidecars()?, || snapshots.iter().flat_map(|snapshot| snapshot.sidecars.values()));
        let (mut here, mut elsewhere) = (Vec::new(), Vec::new());
        for artifact in distinct(at_paths().chain(snapshots.iter().flat_map(|snapshot| snapshot.records.iter()))) {
            if !self.store.is_forgotten(artifact.id) && self.store.has(artifact)? {
                here.push(artifact)
            } else {
                elsewhere.push(artifact)
            }
        }
        let checked = repairs.then(|| self.store.check_remote(remote, &elsewhere)).transpose()?;
        let moved = self.store.push(remote, &here, checked.as_ref().map(|(damage, _)| damage))?;
        let (complete, current): (_, HashSet<_>) =
            (remote.complete_artifacts()?, at_paths().map(|record| record.about()).collect());
        for (path, _) in
            sidecars.iter().filter(|(_, record)| revisions == ["HEAD"] && !current.contains(&record.about()))
        {
            self.progress.warn(&format!("{path} is not committed, so it is not sent"));
        }
        let is_damaged = |artifact: &Artifact| {
            checked.iter().flat_map(|(_, affected)| affected).any(|other| other.id == artifact.id)
        };
        elsewhere.retain(|artifact| {
            current.contains(&artifact.id) && (!complete.contains(&artifact.id) || is_damaged(artifact))
        });
        if !elsewhere.is_empty() {
            return Err(Error::damage(format!(
                "{} cannot be pushed",
                text::some_of(&self.names_of(&sidecars, &elsewhere))
            ))
            .cause(format!("neither this clone nor {} has all of the weights; everything else was sent", remote.url))
            .hint("run `scruple push` in the clone that made them"));
        }
        Ok(Transferred { remote: remote.url.clone(), is_push: true, artifacts: here.len(), moved })
    }

    /// Fetches these artifacts, or else every one that is at a path. No copy is touched.
    pub fn pull(&mut self, remote: &Remote, typed: &[String], repairs: bool) -> Result<Transferred> {
        let sidecars = self.sidecars()?;
        let named =
            self.expand(typed)?.iter().map(|typed| Ok(self.stored(typed)?.record)).collect::<Result<Vec<_>>>()?;
        let wanted = if typed.is_empty() { distinct(sidecars.values()) } else { distinct(named.iter()) };
        let mended = if repairs { self.store.refetch_damaged(remote)? } else { Moved::default() };
        let (moved, failed) = self.store.pull(remote, &wanted)?;
        let moved = Moved { blocks: moved.blocks + mended.blocks, bytes: moved.bytes + mended.bytes };
        if !failed.is_empty() {
            let complete = remote.complete_artifacts()?;
            let (why, hint) = match failed.iter().any(|artifact| complete.contains(&artifact.id)) {
                true => (
                    "blocks there are damaged or gone, and none of those was admitted",
                    "run `scruple push --repair` in a clone that has them",
                ),
                false => ("the weights were never pushed", "run `scruple push` in the clone that made them"),
            };
            return Err(Error::damage(format!(
                "{} cannot supply {}",
                remote.url,
                text::some_of(&self.names_of(&sidecars, &failed))
            ))
            .cause(why)
            .hint(hint));
        }
        Ok(Transferred { remote: remote.url.clone(), is_push: false, artifacts: wanted.len(), moved })
    }

    pub fn fsck_remote(&mut self, remote: &Remote) -> Result<Fsck> {
        let (records, sidecars, complete) = (self.records()?.clone(), self.sidecars()?, remote.complete_artifacts()?);
        let (damage, unreadable) =
            self.store.check_remote(remote, &distinct(sidecars.values().chain(records.iter())))?;
        let is_due = |id| complete.contains(&id) || sidecars.values().any(|record| record.about() == id);
        let (affected, absent): (Vec<_>, Vec<_>) = unreadable.into_iter().partition(|artifact| is_due(artifact.id));
        let faults = damage
            .faults
            .iter()
            .chain(damage.broken_packs.iter().filter(|_| !affected.is_empty()))
            .map(ToString::to_string);
        let advice = (!affected.is_empty()).then(|| "the remote lacks sound blocks, or was never sent them".into());
        Ok(Fsck {
            remote: Some(remote.url.clone()),
            records: records.iter().count(),
            blocks: damage.blocks_read,
            bytes: damage.bytes_read,
            problems: faults.chain(advice).collect(),
            affected: self.names_of(&sidecars, &affected),
            absent: self.names_of(&sidecars, &absent),
            forgotten: Vec::new(),
        })
    }

    /// Clones with git into `folder`, or else a folder in `within` that is named after the address.
    pub fn clone_from(url: &str, within: &Path, folder: Option<PathBuf>, progress: Arc<dyn Progress>) -> Result<Self> {
        let own_name = url
            .trim_end_matches('/')
            .trim_end_matches(".git")
            .trim_end_matches('/')
            .rsplit(['/', ':'])
            .next()
            .unwrap_or_default();
        let folder = std::path::absolute(within.join(folder.unwrap_or(own_name.into()))).cannot("open", within)?;
        if folder.read_dir().map_or(folder.exists(), |mut entries| entries.next().is_some()) {
            return Err(Error::input(format!("{} is not empty", folder.display())).hint("name a new folder"));
        }
        Git::at(within)
            .run(&["clone", "--quiet", "--", url, &folder.to_string_lossy()])
            .map_err(|error| error.hint("check the address, and your access to it"))?;
        Self::open(&folder, progress)
    }
}
