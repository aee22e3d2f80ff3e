//! `battery add`, and opening what it stored.

use std::path::Path;

use serde::Serialize;
use serde_json::Value;

use super::make::Delivery;
use crate::eval::{self, Battery, BatteryParameters};
use crate::format::{Files, MemoryBlob};
use crate::record::*;
use crate::repo::{Added, Change, Repo, Stored};
use crate::store::Intake;
use crate::{Error, Result, text};

#[derive(Debug, Serialize)]
pub struct BatteryAdded {
    #[serde(flatten)]
    pub added: Added,
    pub battery: &'static str,
    /// Absent for a text, whose chunks depend on the tokenizer.
    pub tasks: Option<usize>,
}

/// Stores a small file, and gives it a record and no path.
pub(super) fn keep_bytes(
    repo: &mut Repo,
    name: &str,
    bytes: impl Into<Vec<u8>>,
    operation: Operation,
    inputs: Vec<Input>,
    parameters: Value,
) -> Result<Stored> {
    let files = Files::single(MemoryBlob::shared("the file", bytes));
    let artifact = repo.store.put(&files, &Intake::default(), &format!("Storing {name}"), &*repo.progress)?;
    let artifact =
        Artifact { kind: if operation == Operation::Battery { Kind::Battery } else { Kind::Data }, ..artifact };
    let record =
        repo.remember(Record::new(Statement::new(operation, inputs, parameters, Product::Artifact(artifact))))?;
    Ok(Stored { name: name.into(), record, path: None })
}

/// Tracks `file` in its canonical form, or else the kind's built-in sample.
pub fn add_battery(
    repo: &mut Repo,
    kind: &str,
    file: Option<&Path>,
    rule: Option<eval::Rule>,
    delivery: &Delivery,
) -> Result<BatteryAdded> {
    delivery.recording.check(repo)?;
    let (kind, path) = (eval::Kind::named(kind)?, &delivery.path);
    if rule.is_some() && kind.name != "match" {
        return Err(Error::input(format!("--match means nothing to a {} battery", kind.name)).hint("leave it out"));
    }
    let (text, name) = match (file, kind.sample) {
        (Some(file), _) => (text::read(&repo.locate(file))?, file.to_string_lossy()),
        (None, Some(sample)) => (sample(), "the sample".into()),
        (None, None) => {
            return Err(Error::input(format!("no {} battery comes with scruple", kind.name)).hint("name its file"));
        }
    };
    let content = (kind.prepare)(&eval::File { text: &text, name: &name, rule })?;
    let ids = kind.task_ids(&content);
    let (tasks, parameters) =
        ((!kind.is_text()).then_some(ids.len()), to_json(&BatteryParameters::new(kind.name, ids)));
    let stored = Stored {
        path: Some(path.clone()),
        ..keep_bytes(repo, path.as_str(), content, Operation::Battery, Vec::new(), parameters)?
    };
    repo.require_free(path, Some(stored.artifact()))?;
    let changed = repo.sidecar(path)?.is_none_or(|current| current.id() != stored.record.id());
    let change = Change { records: Vec::new(), sidecars: vec![(path.clone(), Some(stored.record.clone()))] };
    delivery.recording.apply(repo, change, format!("Add the {} battery {path}", kind.name))?;
    repo.deliver(&stored, delivery.checkout)?;
    Ok(BatteryAdded { added: Added::new(path, stored.artifact(), changed), battery: kind.name, tasks })
}

pub(super) fn parameters_of(record: &Record) -> Option<BatteryParameters> {
    serde_json::from_value(record.parameters.clone()).ok().filter(|_| record.operation == Operation::Battery)
}

pub fn find_battery(repo: &mut Repo, typed: &str) -> Result<Stored> {
    match repo.resolve(typed)? {
        crate::repo::Reference::Stored(stored) if parameters_of(&stored.record).is_some() => Ok(stored),
        _ => Err(Error::input(format!("{typed} is not a battery"))
            .hint("make one with `scruple battery add KIND FILE -o PATH`")),
    }
}

fn kind_of(stored: &Stored) -> Result<&'static eval::Kind> {
    eval::Kind::named(&parameters_of(&stored.record).map(|parameters| parameters.kind).unwrap_or_default())
        .map_err(|error| error.within(format!("scruple cannot run {}", stored.name)))
}

pub fn battery_kind(repo: &mut Repo, typed: &str) -> Result<&'static eval::Kind> {
    kind_of(&find_battery(repo, typed)?)
}

pub(super) fn open_battery(repo: &Repo, stored: &Stored) -> Result<Battery> {
    let kind = kind_of(stored)?;
    let content = repo.open_stored(stored)?.text("")?.unwrap_or_default();
    Ok(Battery { kind, id: stored.artifact().id, name: stored.name.clone(), content })
}
