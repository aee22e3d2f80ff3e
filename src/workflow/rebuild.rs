//! Replays records, to confirm an id or to get back weights that were released.

use std::sync::Arc;

use serde::Serialize;

use super::make::{Make, replan};
use crate::record::{Artifact, ArtifactId, Operation, Record, Role};
use crate::repo::{Change, Reference, Repo};
use crate::store::Intake;
use crate::{Error, Result, hub};

#[derive(Debug, Serialize)]
pub struct Replay {
    pub name: String,
    pub operation: Operation,
    /// What the record says.
    pub id: ArtifactId,
    /// What the replay gave.
    pub found: ArtifactId,
    /// Why they differ, where that is known.
    pub reason: Option<&'static str>,
}

#[derive(Debug, Serialize)]
pub struct Rebuilt {
    pub matches: bool,
    /// Ancestors first. A mismatch is the last.
    pub replays: Vec<Replay>,
}

fn artifact_of(record: &Record) -> Result<&Artifact> {
    record.artifact().ok_or_else(|| Error::input(format!("record {} is a source but no artifact", record.id().short())))
}

/// The record, after those of its ancestors whose bytes the store lacks.
fn lacking(repo: &mut Repo, tip: &Arc<Record>) -> Result<Vec<Arc<Record>>> {
    let (store, records) = (repo.store.clone(), repo.records()?);
    let (mut wanted, mut steps) = (std::collections::HashSet::from([tip.id()]), Vec::new());
    for record in records.ancestry([tip]) {
        if wanted.contains(&record.id()) && (record.id() == tip.id() || !store.has(artifact_of(record)?)?) {
            wanted.extend(record.inputs.iter().filter(|input| input.role == Role::Source).map(|input| input.record));
            // A golden reference is its source's very bytes.
            steps.extend((record.operation != Operation::Golden).then(|| record.clone()));
        }
    }
    steps.reverse();
    Ok(steps)
}

/// Only a Hub address is followed: a record may come from a stranger, and must not name local files.
fn hub_address(record: &Record) -> Option<&str> {
    record.parameters["source"].as_str().filter(|source| source.starts_with(hub::SCHEME))
}

pub fn rebuild(repo: &mut Repo, typed: &str) -> Result<Rebuilt> {
    let tip = repo.stored(typed)?;
    let steps = lacking(repo, &tip.record)?;
    let names = repo.names().map(|names| steps.iter().map(|record| names.of_record(record)).collect::<Vec<_>>())?;
    for (record, name) in steps.iter().zip(&names) {
        if Make::of(record)?.is_none() && hub_address(record).is_none() {
            let hint = if record.id() == tip.record.id() {
                "`scruple fsck` checks its stored bytes"
            } else {
                "add a copy of it first"
            };
            return Err(Error::input(format!("{name} cannot be rebuilt")).cause("it was added from a file").hint(hint));
        }
    }
    if steps.is_empty() {
        return Err(Error::input(format!("{typed} is a golden reference")).hint("`scruple golden check` replays it"));
    }

    let mut replays = Vec::new();
    for (record, name) in steps.iter().zip(names) {
        let (found, reason) = match (replan(repo, record)?, hub_address(record)) {
            (Some(build), _) => {
                let artifact = repo.store.put(
                    &build.output()?,
                    &Intake::default(),
                    &format!("Rebuilding {name}"),
                    &*repo.progress,
                )?;
                let reason = match Make::of(record)? {
                    Some(make) if Some(make.recipe(&record.inputs)) == record.recipe => make
                        .runs_the_model()
                        .then_some("it rests on a forward pass, whose rounding differs between processors"),
                    _ => Some("it was built by another version of the operation"),
                };
                (artifact.id, reason)
            }
            (None, address) => {
                let outside = Reference::Outside(repo.outside(address.unwrap_or_default())?);
                (
                    repo.adopt(&outside, &mut Change::default())?.artifact().id,
                    Some("the Hub gives other files than were imported"),
                )
            }
        };
        let (id, matches) = (record.about(), found == record.about());
        replays.push(Replay { name, operation: record.operation, id, found, reason: reason.filter(|_| !matches) });
        if !matches {
            return repo.store.discard_latest().map(|()| Rebuilt { matches, replays });
        }
        repo.store.publish()?;
    }
    Ok(Rebuilt { matches: true, replays })
}
