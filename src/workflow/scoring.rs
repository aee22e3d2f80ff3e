//! `eval`: runs a battery on a build, unless the score is on record.

use std::sync::Arc;

use serde::Serialize;
use serde_json::json;

use super::Recording;
use super::batteries::{find_battery, keep_bytes, open_battery};
use crate::eval::{self, Battery, Completions, Evaluation, Generation, Setup, Subject};
use crate::format::Model;
use crate::record::*;
use crate::repo::{Change, CopyState, Repo, Stored};
use crate::verdict::evidence::{self, Figures};
use crate::{Error, Result};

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
    /// Whether it is a random draw, and not a certificate. The figures pool every draw.
    pub draw: bool,
    pub runs: usize,
    #[serde(flatten)]
    pub figures: Figures,
    /// The artifact that holds the model's answers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub completions: Option<ArtifactId>,
    /// For tasks, whether each sample of this run passed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outcomes: Option<Vec<bool>>,
}

impl Evaluated {
    pub(super) fn of(repo: &mut Repo, record: &Record, name: &str, battery: &str, reused: bool) -> Result<Self> {
        let Product::Score(score) = &record.result else { unreachable!("only scores are evaluated") };
        let (protocol, reference) = (score.protocol.id(), record.input(Role::Reference).map(|input| input.id));
        let reference = reference.map(|id| repo.names().map(|names| names.of(id))).transpose()?;
        let scored = &evidence::scores(repo.records()?, record.about())[&protocol];
        Ok(Self {
            id: record.id(),
            protocol,
            conditions: score.protocol.clone(),
            name: name.into(),
            build: record.about(),
            battery: battery.into(),
            reference,
            identity: scored.identity,
            reused,
            draw: score.protocol.is_draw(),
            runs: scored.runs.len(),
            figures: if score.protocol.is_draw() {
                scored.figures()
            } else {
                evidence::Scored::alone(scored.record(), score).figures()
            },
            completions: record
                .input(Role::Evidence)
                .filter(|_| score.protocol.prompts.is_some())
                .map(|input| input.id),
            outcomes: if let Measure::Tasks(tasks) = &score.measure { Some(tasks.outcomes.0.clone()) } else { None },
        })
    }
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
    if !repo.store.obtain(artifact, &name, false)? {
        repo.progress.warn(&format!("no KLD, because the store does not hold the source, {name}"));
        return Ok(None);
    }
    Ok(Some(Stored { name, record: source, path: None }))
}

pub(super) fn subject_of(repo: &Repo, stored: &Stored, needs_weights: bool) -> Result<Subject> {
    let artifact = stored.artifact();
    let files = if needs_weights {
        repo.open_stored(stored)
    } else {
        Err(Error::input(format!("the weights of {} are not at hand", stored.name)))
    };
    let mut subject = Subject::new(artifact.id, &stored.name, files);
    if artifact.kind == Kind::Gguf {
        subject.hashes = artifact.files.iter().map(|file| file.sha256).collect();
        let is_clean = |path: &&_| {
            artifact.is_single_file() && repo.copy_state(path, artifact).is_ok_and(|state| state == CopyState::Clean)
        };
        subject.copy = stored.path.as_ref().filter(is_clean).map(|path| repo.on_disk(path));
    }
    Ok(subject)
}

/// A build and a battery, with all that a run of them needs.
pub(super) struct Trial {
    pub build: Stored,
    pub stored_battery: Stored,
    pub battery: Battery,
    subject: Subject,
    reference: Option<(Stored, Subject)>,
    options: eval::Options,
}

/// Any model, stored. `change` gets what must be written for that.
pub(super) fn adopt_model(repo: &mut Repo, typed: &str, change: &mut Change) -> Result<Stored> {
    let reference = repo.resolve(typed)?;
    match &reference {
        crate::repo::Reference::Stored(stored) if stored.artifact().kind.has_weights() => {}
        _ => drop(Model::open(repo.files(&reference)?)?),
    }
    repo.adopt(&reference, change)
}

impl Trial {
    pub fn new(
        repo: &mut Repo,
        build: Stored,
        stored_battery: Stored,
        options: &EvalOptions,
        change: &mut Change,
    ) -> Result<Self> {
        let battery = open_battery(repo, &stored_battery)?;
        let reference = match &options.reference {
            Reference::Named(_) if !battery.kind.is_text() => {
                return Err(Error::input(format!(
                    "--against measures KLD on a text, and {} holds tasks",
                    battery.name
                ))
                .hint("score each build on it, then compare them with `scruple duel`"));
            }
            Reference::Named(typed) => Some(adopt_model(repo, typed, change)?),
            Reference::Source if battery.kind.is_text() => {
                unquantized_source(repo, &build, &Model::open(repo.open_stored(&build)?)?)?
            }
            _ => None,
        };
        Ok(Self {
            subject: subject_of(repo, &build, options.run.access.server.is_none())?,
            reference: reference
                .map(|stored| subject_of(repo, &stored, true).map(|subject| (stored, subject)))
                .transpose()?,
            options: options.run.clone(),
            build,
            stored_battery,
            battery,
        })
    }

    pub fn setup(&self, repo: &Repo) -> Setup<'_> {
        let reference = self.reference.as_ref().map(|(_, subject)| subject);
        Setup {
            subject: &self.subject,
            reference,
            battery: &self.battery,
            options: &self.options,
            workshop: repo.workshop(),
        }
    }

    /// Runs everything, and makes the score's record. `answers` is the record of completions that were given.
    pub fn finish(
        &self,
        repo: &mut Repo,
        evaluation: &mut dyn Evaluation,
        answers: Option<&Record>,
    ) -> Result<Arc<Record>> {
        let measure = evaluation.run(None)?;
        let mut inputs = vec![self.build.as_input(Role::Subject), self.stored_battery.as_input(Role::Battery)];
        let evidence = match (answers, evaluation.completions()) {
            (Some(answers), _) => Some(answers.as_input(Role::Evidence)),
            (_, Some(made)) => {
                let stored = keep_bytes(
                    repo,
                    "the completions",
                    made.to_file(),
                    Operation::Complete,
                    inputs.clone(),
                    to_json(&made.generation),
                )?;
                Some(stored.as_input(Role::Evidence))
            }
            _ => None,
        };
        inputs.extend(
            evidence.into_iter().chain(self.reference.iter().map(|(stored, _)| stored.as_input(Role::Reference))),
        );
        let protocol = evaluation.protocol().clone();
        // The limit is stated as it turned out, so that the same run is one record however it was asked for.
        let options = eval::Options { limit: protocol.items.try_into().ok(), ..self.options.clone() };
        let score = Product::Score(Score { protocol, identity: evaluation.identity(), measure });
        let record = repo.remember(Record::new(Statement::new(
            Operation::Eval,
            inputs,
            json!({ "options": options.to_parameters() }),
            score,
        )))?;
        repo.store.witness(record.id()).map(|()| record)
    }

    /// The build's completions that this battery can judge, each with its record, the widest last.
    fn given_completions(&self, repo: &mut Repo, rerun: bool) -> Result<Vec<(Arc<Record>, Completions)>> {
        let is_of_build = |record: &&Arc<Record>| {
            record.operation == Operation::Complete
                && record.input(Role::Subject).is_some_and(|subject| subject.id == self.subject.id)
                && !(rerun && record.input(Role::Battery).is_some_and(|battery| battery.id == self.battery.id))
        };
        let (records, mut found): (Vec<_>, _) =
            (repo.records()?.iter().filter(is_of_build).cloned().collect(), Vec::new());
        let ids = self.battery.kind.task_ids(&self.battery.content);
        for record in records {
            let Ok(generation) = serde_json::from_value::<Generation>(record.parameters.clone()) else { continue };
            let items = generation.protocol.items;
            if generation.protocol.scorer.starts_with("humaneval")
                && self.options.limit.is_none_or(|limit| items == ids.len().min(limit.get()))
            {
                let file = repo
                    .open_stored(&Stored { name: "its completions".into(), record: record.clone(), path: None })?
                    .text("")?;
                let answers: Vec<eval::Answer> =
                    file.unwrap_or_default().lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
                if answers.iter().all(|answer| ids.contains(&answer.task_id)) {
                    found.push((record, Completions { generation, answers }));
                }
            }
        }
        found.sort_by_key(|(_, Completions { generation, .. })| {
            (generation.protocol.is_draw() == self.options.is_draw(), generation.protocol.items)
        });
        Ok(found)
    }

    /// Scores the build, and records that.
    pub fn run(&self, repo: &mut Repo, rerun: bool, mut change: Change, recording: Recording) -> Result<Evaluated> {
        let given = if self.battery.kind.rescores() { self.given_completions(repo, rerun)? } else { Vec::new() };
        let mut planned = Vec::new();
        for (record, completions) in given {
            planned.push((self.setup(repo).rescore(completions)?, Some(record)));
        }
        if planned.is_empty() {
            planned.push((self.setup(repo).plan()?, None));
        }
        let mut last = None;
        for (evaluation, answers) in &mut planned {
            let scored = evidence::scores(repo.records()?, self.subject.id).remove(&evaluation.protocol().id());
            let runs = scored
                .filter(|scored| {
                    !rerun && (scored.identity >= evaluation.identity() || scored.identity == Identity::Conflict)
                })
                .map(|scored| scored.runs);
            let rests_on_them = |record: &&Arc<Record>| {
                answers.as_ref().is_none_or(|answers| record.inputs.iter().any(|input| input.record == answers.id()))
            };
            let earlier = runs.into_iter().flatten().map(|(record, _)| record).find(rests_on_them).cloned();
            let reused = earlier.is_some();
            let record = earlier.map_or_else(|| self.finish(repo, &mut **evaluation, answers.as_deref()), Ok)?;
            change.records.push(record.clone());
            last = Some((record, reused));
        }
        recording.apply(repo, change, format!("Score {} on {}", self.build.name, self.battery.name))?;
        planned.iter_mut().for_each(|(evaluation, _)| evaluation.forget_progress());
        let (record, reused) = last.expect("something was planned");
        Evaluated::of(repo, &record, &self.build.name, &self.battery.name, reused)
    }
}

pub fn eval(
    repo: &mut Repo,
    typed: &str,
    battery: &str,
    options: &EvalOptions,
    recording: Recording,
) -> Result<Evaluated> {
    recording.check(repo)?;
    let (battery, mut change) = (find_battery(repo, battery)?, Change::default());
    let build = adopt_model(repo, typed, &mut change)?;
    Trial::new(repo, build, battery, options, &mut change)?.run(repo, options.rerun, change, recording)
}
