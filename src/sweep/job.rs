//! A job on another machine. Its request and its result pass through the remote, like its weights.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Execute;
use super::plan::Job;
use crate::progress::Progress;
use crate::record::{Record, RecordId, hash_json, to_json};
use crate::repo::{Change, Commit, Repo, RepoPath};
use crate::store::remote::Remote;
use crate::workflow::Recording;
use crate::{Error, IoContext, Result};

/// A request can ask for nothing else.
const COMMANDS: [&str; 4] = ["merge", "calibrate", "quantize", "eval"];

/// Some of a repository: records as their files' text, and the record at each path.
#[derive(Serialize, Deserialize)]
struct Parcel<T> {
    records: Vec<String>,
    sidecars: BTreeMap<String, RecordId>,
    content: T,
}

impl<T: serde::de::DeserializeOwned + Serialize> Parcel<T> {
    fn of<'a>(
        records: impl Iterator<Item = &'a Arc<Record>>,
        sidecars: BTreeMap<String, RecordId>,
        content: T,
    ) -> Self {
        Self {
            records: records.map(|record| String::from_utf8_lossy(record.bytes()).into()).collect(),
            sidecars,
            content,
        }
    }

    fn fetch(remote: &Remote, name: &str) -> Result<Option<Self>> {
        let parse = |bytes: Vec<u8>| {
            serde_json::from_slice(&bytes)
                .map_err(|error| Error::damage(format!("{name} in {} is damaged", remote.url)).cause(error))
        };
        remote.get(name)?.map(parse).transpose()
    }

    fn unpack(self, repo: &mut Repo, commit: &Commit) -> Result<T> {
        let parse = |text: String| Record::parse(text.into(), "a job's record").map(Arc::new);
        let records = self.records.into_iter().map(parse).collect::<Result<Vec<_>>>()?;
        repo.learn(records.iter().cloned())?;
        let mut sidecars = Vec::new();
        for (typed, id) in &self.sidecars {
            let (path, record) =
                (repo.path(typed)?, repo.records()?.get(*id).filter(|record| record.artifact().is_some()).cloned());
            repo.require_free(&path, None)?;
            sidecars.push((
                path,
                Some(record.ok_or_else(|| Error::damage(format!("a job names no artifact for {typed}")))?),
            ));
        }
        let paths: Vec<RepoPath> = sidecars.iter().map(|(path, _)| path.clone()).collect();
        repo.apply(Change { records, sidecars }, commit)?;
        paths.iter().try_for_each(|path| repo.leave_in_store(path)).map(|()| self.content)
    }
}

fn result_name(key: &str) -> String {
    format!("jobs/{key}.result")
}

/// Puts the job and all that it reads in the remote. The key depends only on what the job is to do.
pub fn send(repo: &mut Repo, remote: &Remote, job: &Job) -> Result<String> {
    let job = job.with_files(repo)?;
    let inputs = job
        .inputs
        .iter()
        .map(|typed| Ok((typed.clone(), repo.stored(typed)?.record)))
        .collect::<Result<BTreeMap<_, _>>>()?;
    if let Some(typed) = inputs.keys().find(|typed| RepoPath::new(typed.trim_end_matches('/')).is_none()) {
        return Err(Error::input(format!("a job on a cluster cannot read {typed}"))
            .hint("run the sweep from the repository's root, with paths from there"));
    }
    let sidecars: BTreeMap<_, _> = inputs.iter().map(|(typed, record)| (typed.clone(), record.id())).collect();
    let key = hash_json(&(env!("CARGO_PKG_VERSION"), &job, &sidecars)).to_hex()[..32].to_owned();
    if remote.get(&result_name(&key))?.is_some() {
        return Ok(key);
    }
    // What was made from the inputs goes along, so that the worker too finds what is on record.
    let (store, records) = (repo.store.clone(), repo.records()?);
    let ids: HashSet<_> = inputs.values().map(|record| record.about()).collect();
    let made = records.iter().filter(|record| record.inputs.first().is_some_and(|input| ids.contains(&input.id)));
    let known = records.ancestry(inputs.values().chain(made));
    let mut held = Vec::new();
    for artifact in known.iter().filter_map(|record| record.artifact()) {
        held.extend(store.has(artifact)?.then_some(artifact));
    }
    store.push(remote, &held, None)?;
    remote
        .put(&format!("jobs/{key}.request"), to_json(&Parcel::of(known.into_iter(), sidecars, job)).to_string().into())
        .map(|()| key)
}

/// If the job has ended, commits its records and gives its result.
pub fn receive(repo: &mut Repo, remote: &Remote, job: &Job, key: &str) -> Result<Option<Value>> {
    let Some(mut parcel) = Parcel::<Value>::fetch(remote, &result_name(key))? else { return Ok(None) };
    parcel.sidecars.retain(|path, _| job.output.as_ref() == Some(path));
    parcel.unpack(repo, &Recording::Commit.with_message(format!("Run on a cluster: {}", job.line()))).map(Some)
}

/// Does a job in a repository of its own, which is gone afterwards.
pub fn work(url: &str, key: &str, execute: Execute, progress: Arc<dyn Progress>) -> Result<Value> {
    let (remote, folder) = (Remote::open(url)?, tempfile::tempdir().cannot("write in", &std::env::temp_dir())?);
    let parcel = Parcel::<Job>::fetch(&remote, &format!("jobs/{key}.request"))?;
    let parcel = parcel
        .filter(|parcel| parcel.content.arguments.first().is_some_and(|command| COMMANDS.contains(&command.as_str())));
    let parcel = parcel.ok_or_else(|| {
        Error::input(format!("{url} has no job {key}")).hint("check that the cluster reaches the same remote")
    })?;
    Repo::init(folder.path(), true, None, Arc::new(crate::progress::Silent))?;
    let mut repo = Repo::open(folder.path(), progress)?;
    repo.store.set_remotes(vec![url.into()]);
    let mut job = parcel.unpack(&mut repo, &Commit::No)?;
    job.arguments.push("--no-commit".into());
    let (before, result) = (repo.records()?.clone(), job.run(&mut repo, execute)?);
    // The disk holds just what the command chose to record.
    let after = Repo::open(folder.path(), repo.progress.clone())?.records()?.clone();
    let output = job.output.as_ref().map(|typed| repo.find(typed)).transpose()?.flatten();
    let new: Vec<_> = after.iter().filter(|record| before.get(record.id()).is_none()).collect();
    let mut held = Vec::new();
    for artifact in
        new.iter().copied().chain(output.as_ref().map(|it| &it.record)).filter_map(|record| record.artifact())
    {
        held.extend(repo.store.has(artifact)?.then_some(artifact));
    }
    repo.store.push(&remote, &held, None)?;
    let sidecars = job.output.zip(output.map(|stored| stored.record.id())).into_iter().collect();
    let parcel = Parcel::of(after.iter(), sidecars, result);
    remote.put(&result_name(key), to_json(&parcel).to_string().into()).map(|()| parcel.content)
}
