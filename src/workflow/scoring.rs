//! `battery add` and `eval`.

use std::path::Path;
use std::sync::Arc;

use serde::Serialize;
use serde_json::json;

use super::Recording;
use super::make::Delivery;
use crate::eval::{self, Battery, BatteryParameters};
use crate::format::{Files, MemoryBlob, Model};
use crate::record::*;
use crate::repo::{self, Added, Change, Repo, Stored};
use crate::store::Intake;
use crate::verdict::evidence;
use crate::verdict::ledger::Figures;
use crate::{Error, Result, text};

#[derive(Debug, Serialize)]
pub struct BatteryAdded {
    #[serde(flatten)]
    pub added: Added,
    pub battery: &'static str,
    /// Absent for a text, whose chunks depend on the tokenizer.
    pub tasks: Option<usize>,
}

/// Tracks `file` in its canonical form, or else the kind's built-in sample.
pub fn add_battery(repo: &mut Repo, kind: &str, file: Option<&Path>, delivery: &Delivery) -> Result<BatteryAdded> {
    delivery.recording.check(repo)?;
    let (kind, path) = (eval::Kind::named(kind)?, &delivery.path);
    let content = match file {
        Some(file) => (kind.prepare)(&text::read(&repo.locate(file))?, &file.to_string_lossy())?,
        None => (kind.prepare)(&(kind.sample)(), "the sample")?,
    };
    let tasks = (!kind.is_text()).then(|| content.lines().count());
    let files = Files::single(MemoryBlob::shared("the battery", content));
    let artifact = Artifact {
        kind: Kind::Battery,
        ..repo.store.put(&files, &Intake::default(), &format!("Storing {path}"), &*repo.progress)?
    };
    repo.require_free(path, Some(&artifact))?;

    let parameters = to_json(&BatteryParameters { kind: kind.name.into() });
    let result = Product::Artifact(artifact.clone());
    let record = repo.remember(Record::new(Statement {
        operation: Operation::Battery,
        inputs: Vec::new(),
        parameters,
        recipe: None,
        result,
    }))?;
    let changed = repo.sidecar(path)?.is_none_or(|current| current.id() != record.id());
    let change = Change { records: Vec::new(), sidecars: vec![(path.clone(), Some(record.clone()))] };
    delivery.recording.apply(repo, change, format!("Add the {} battery {path}", kind.name))?;
    repo.deliver(&Stored { name: path.to_string(), record, path: Some(path.clone()) }, delivery.checkout)?;
    Ok(BatteryAdded { added: Added::new(path, &artifact, changed), battery: kind.name, tasks })
}

fn open_battery(repo: &mut Repo, typed: &str) -> Result<(Stored, Battery)> {
    let not_one = || {
        Error::input(format!("{typed} is not a battery")).hint("make one with `scruple battery add KIND FILE -o PATH`")
    };
    let repo::Reference::Stored(stored) = repo.resolve(typed)? else { return Err(not_one()) };
    let parameters = serde_json::from_value::<BatteryParameters>(stored.record.parameters.clone()).ok();
    let kind = eval::Kind::named(
        &parameters.filter(|_| stored.record.operation == Operation::Battery).ok_or_else(not_one)?.kind,
    )?;
    let content = repo.store.files(stored.artifact(), &stored.name)?.text("")?.ok_or_else(not_one)?;
    let battery = Battery { kind, id: stored.artifact().id, name: stored.name.clone(), content };
    Ok((stored, battery))
}

/// What KLD is measured against.
#[derive(Clone, Debug, Default)]
pub enum Reference {
    /// The build's unquantized source, if it has one.
    #[default]
    Source,
    Named(String),
    None,
}

#[derive(Clone, Debug, Default)]
pub struct EvalOptions {
    pub run: eval::Options,
    pub reference: Reference,
    /// Runs again even if a score under this protocol is on record.
    pub rerun: bool,
}

#[derive(Debug, Serialize)]
pub struct Evaluated {
    /// The score's record.
    pub id: RecordId,
    pub protocol: ProtocolId,
    pub conditions: Protocol,
    pub name: String,
    pub build: ArtifactId,
    pub battery: String,
    pub reference: Option<String>,
    pub identity: Identity,
    /// Whether the score was on record already.
    pub reused: bool,
    #[serde(flatten)]
    pub figures: Figures,
    /// For tasks, whether each one passed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outcomes: Option<Vec<bool>>,
}

/// Follows conversions and quantizations back, so that all builds of one checkpoint share a reference.
fn unquantized_source(repo: &mut Repo, build: &Stored, model: &Model) -> Result<Option<Stored>> {
    let is_quantized = model.tensors().iter().any(|tensor| tensor.info.dtype.is_quantized());
    let records = repo.records()?;
    let mut source: &Arc<Record> = &build.record;
    while let Some(parent) = records.first_parent(source)
        && (matches!(source.operation, Operation::Convert | Operation::Quantize)
            || source.operation == Operation::Import
                && is_quantized
                && source.artifact().map(|artifact| artifact.weights) == Some(build.artifact().weights))
    {
        source = parent;
    }
    let source = source.clone();
    let Some(artifact) = source.artifact().filter(|artifact| artifact.id != build.artifact().id) else {
        return Ok(None);
    };
    let name = repo.names()?.of_record(&source);
    if !repo.store.has(artifact)? {
        repo.progress.warn(&format!("no KLD, because the store does not hold the source, {name}"));
        return Ok(None);
    }
    Ok(Some(Stored { name, record: source, path: None }))
}

pub fn eval(
    repo: &mut Repo,
    typed: &str,
    battery: &str,
    options: &EvalOptions,
    recording: Recording,
) -> Result<Evaluated> {
    recording.check(repo)?;
    let (stored_battery, battery) = open_battery(repo, battery)?;
    if matches!(options.reference, Reference::Named(_)) && !battery.kind.is_text() {
        return Err(Error::input(format!("--against measures KLD on a text, and {} holds tasks", battery.name))
            .hint("score each build on it, then compare them with `scruple duel`"));
    }
    let mut change = Change::default();
    let mut adopt = |repo: &mut Repo, typed: &str| -> Result<(Stored, Model)> {
        let reference = repo.resolve(typed)?;
        crate::runtime::Decoder::open(&Model::open(repo.files(&reference)?)?)?;
        let stored = repo.adopt(&reference, &mut change)?;
        let model = Model::open(repo.store.files(stored.artifact(), &stored.name)?)?;
        Ok((stored, model))
    };
    let (build, model) = adopt(repo, typed)?;
    let reference = match &options.reference {
        Reference::Named(typed) => Some(adopt(repo, typed)?),
        Reference::Source if battery.kind.is_text() => match unquantized_source(repo, &build, &model)? {
            Some(source) => Some((source.clone(), Model::open(repo.store.files(source.artifact(), &source.name)?)?)),
            None => None,
        },
        _ => None,
    };
    let evaluation = eval::plan(
        &model,
        reference.as_ref().map(|(stored, model)| (model, stored.artifact().id)),
        &battery,
        options.run,
    )?;
    let (conditions, id) = (evaluation.protocol().clone(), build.artifact().id);
    let protocol = conditions.id();

    let earlier = evidence::scores(repo.records()?, id).remove(&protocol).filter(|_| !options.rerun);
    let earlier = earlier.map(|scored| (scored.record.clone(), scored.score.measure.clone()));
    let reused = earlier.is_some();
    let (record, measure) = match earlier {
        Some(earlier) => earlier,
        None => {
            let measure = evaluation.run(&*repo.progress)?;
            let mut inputs = vec![build.as_input(Role::Subject), stored_battery.as_input(Role::Battery)];
            inputs.extend(reference.iter().map(|(stored, _)| stored.as_input(Role::Reference)));
            let result = Product::Score(Score {
                protocol: conditions.clone(),
                identity: Identity::Verified,
                measure: measure.clone(),
            });
            (
                repo.remember(Record::new(Statement {
                    operation: Operation::Eval,
                    inputs,
                    parameters: json!({}),
                    recipe: None,
                    result,
                }))?,
                measure,
            )
        }
    };
    change.records.push(record.clone());
    let identity = evidence::scores(repo.records()?, id)[&protocol].identity;
    recording.apply(repo, change, format!("Score {} on {}", build.name, battery.name))?;
    Ok(Evaluated {
        id: record.id(),
        protocol,
        conditions,
        name: build.name,
        build: id,
        battery: battery.name.clone(),
        reference: reference.map(|(stored, _)| stored.name),
        identity,
        reused,
        figures: Figures::of(&measure),
        outcomes: if let Measure::Tasks(tasks) = measure { Some(tasks.outcomes) } else { None },
    })
}
