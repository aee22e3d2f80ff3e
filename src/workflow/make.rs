//! The one path that every artifact-making operation takes.

use std::sync::Arc;

use serde::Serialize;
use serde_json::{Value, json};

use super::Recording;
use super::verification::{self, Repeat, Verified};
use crate::format::output::Build;
use crate::format::{Files, Model};
use crate::quantize::calibrate;
use crate::record::*;
use crate::repo::{Change, Reference, Repo, RepoPath, Stored};
use crate::stitch::{self, fuse, graft};
use crate::workshop::Workshop;
use crate::{Error, Result, convert, merge, quantize, verify};

/// An operation with all its parameters. A record holds enough to get it back.
#[derive(Clone)]
pub enum Make {
    Merge(merge::Recipe),
    Fuse(fuse::Recipe),
    Graft,
    Convert(convert::Options),
    Calibrate(calibrate::Recipe),
    Quantize(quantize::Recipe),
}

impl Make {
    /// The operation, the version of its algorithm, and its parameters.
    fn identity(&self) -> (Operation, u32, Value) {
        match self {
            Self::Merge(recipe) => (Operation::Merge, merge::VERSION, to_json(recipe)),
            Self::Fuse(recipe) => (Operation::Fuse, stitch::VERSION, to_json(recipe)),
            Self::Graft => (Operation::Graft, stitch::VERSION, json!({})),
            Self::Convert(options) => (Operation::Convert, convert::VERSION, to_json(options)),
            Self::Calibrate(recipe) => (Operation::Calibrate, calibrate::VERSION, to_json(recipe)),
            // Quantizing a checkpoint converts it on the way.
            Self::Quantize(options) => {
                (Operation::Quantize, quantize::VERSION << 16 | convert::VERSION, to_json(options))
            }
        }
    }

    pub fn recipe(&self, inputs: &[Input]) -> RecipeId {
        let (operation, version, parameters) = self.identity();
        recipe_id(operation, version, &parameters, inputs)
    }

    /// `None` if the record's artifact was not built by scruple.
    pub fn of(record: &Record) -> Result<Option<Self>> {
        let parameters = record.parameters.clone();
        let make = match record.operation {
            Operation::Merge => serde_json::from_value(parameters).map(Self::Merge),
            Operation::Fuse => serde_json::from_value(parameters).map(Self::Fuse),
            Operation::Graft => Ok(Self::Graft),
            Operation::Convert => serde_json::from_value(parameters).map(Self::Convert),
            Operation::Calibrate => serde_json::from_value(parameters).map(Self::Calibrate),
            Operation::Quantize => serde_json::from_value(parameters).map(Self::Quantize),
            _ => return Ok(None),
        };
        make.map(Some).map_err(|error| {
            Error::input(format!("record {} has parameters that cannot be used", record.id().short())).cause(error)
        })
    }

    /// Whether its bytes rest on a forward pass, and so on the processor.
    pub fn runs_the_model(&self) -> bool {
        matches!(self, Self::Calibrate(_))
            || matches!(self, Self::Quantize(recipe) if recipe.weighting.rounding.is_some())
    }

    pub fn plan(&self, inputs: &[Files], workshop: &Workshop) -> Result<Box<dyn Build>> {
        let models = || inputs.iter().cloned().map(Model::open).collect::<Result<Vec<_>>>();
        let only = || models()?.pop().ok_or_else(|| Error::input("the operation has no input"));
        Ok(match self {
            Self::Merge(recipe) => Box::new(merge::Merge::plan(recipe, inputs)?),
            Self::Fuse(recipe) => Box::new(fuse::Fusion::plan(recipe, &models()?)?),
            Self::Graft => Box::new(graft::plan(&models()?)?),
            Self::Convert(options) => Box::new(convert::plan(&only()?, options)?),
            Self::Calibrate(recipe) => Box::new(calibrate::plan(recipe, inputs, workshop)?),
            Self::Quantize(recipe) => Box::new(quantize::plan(recipe, inputs, workshop)?),
        })
    }
}

/// The operation behind a record, planned on its stored inputs. `None` if scruple did not build it.
pub fn replan(repo: &mut Repo, record: &Record) -> Result<Option<Box<dyn Build>>> {
    let Some(make) = Make::of(record)? else { return Ok(None) };
    make.plan(&input_files(repo, record, Role::Source)?, &repo.workshop()).map(Some)
}

pub fn input_files(repo: &mut Repo, record: &Record, role: Role) -> Result<Vec<Files>> {
    let (store, records) = (repo.store.clone(), repo.records()?);
    let open = |input: &Input| {
        let name = format!("its source {}", input.id.short());
        let artifact = records.get(input.record).and_then(|record| record.artifact());
        store.files(
            artifact
                .ok_or_else(|| Error::input(format!("the record of {name} is missing")).hint("run `scruple fsck`"))?,
            &name,
        )
    };
    record.inputs.iter().filter(|input| input.role == role).map(open).collect()
}

pub enum StageInput {
    Given(Reference),
    /// The output of an earlier stage.
    Earlier(usize),
}

/// One operation of a chain. Only the last one's output gets a path.
pub struct Stage {
    pub make: Make,
    pub inputs: Vec<StageInput>,
    /// What messages call its output.
    pub name: String,
}

/// Where a result goes, and what happens to it on the way.
pub struct Delivery {
    pub path: RepoPath,
    pub recording: Recording,
    pub checkout: bool,
    /// `None` skips verification.
    pub verify: Option<verify::Settings>,
}

impl Delivery {
    /// Checked before any input is downloaded or read.
    pub(super) fn check(&self, repo: &mut Repo) -> Result<()> {
        self.recording.check(repo)?;
        repo.require_free(&self.path, None)
    }
}

#[derive(Debug, Serialize)]
pub struct Made {
    pub path: RepoPath,
    pub id: ArtifactId,
    pub weights: Option<WeightsId>,
    pub record: RecordId,
    pub operation: Operation,
    pub size: u64,
    /// Whether the store had the result already.
    pub reused: bool,
    /// Whether it failed verification, and so was neither stored nor put at the path.
    pub discarded: bool,
    pub verification: Option<Verified>,
    pub commit: Option<String>,
}

/// A stage's inputs, and what it would build from them.
pub type Rehearsed = (Vec<Files>, Box<dyn Build>);

/// Plans every stage, the later ones on outputs that have not been computed, and returns the
/// inputs of each. This finds whatever can be refused before anything is stored.
pub fn rehearse(repo: &Repo, stages: &[Stage]) -> Result<Vec<Rehearsed>> {
    let mut planned: Vec<Rehearsed> = Vec::new();
    for stage in stages {
        let open = |input: &StageInput| match input {
            StageInput::Given(reference) => repo.files(reference),
            StageInput::Earlier(index) => {
                Ok(Files { name: stages[*index].name.clone(), ..planned[*index].1.output()? })
            }
        };
        let inputs = stage.inputs.iter().map(open).collect::<Result<Vec<_>>>()?;
        let build = stage.make.plan(&inputs, &repo.workshop())?;
        build.warnings().iter().for_each(|warning| repo.progress.warn(warning));
        planned.push((inputs, build));
    }
    Ok(planned)
}

/// The artifact that this recipe gave before, if its bytes can still be had.
fn built_before(repo: &mut Repo, recipe: RecipeId) -> Result<Option<Artifact>> {
    let earlier: Vec<_> = repo.records()?.with_recipe(recipe).filter_map(|record| record.artifact().cloned()).collect();
    for artifact in earlier.into_iter().chain(repo.store.noted(recipe)) {
        // A remote that cannot be reached only means building it again.
        if repo.store.has(&artifact)? || repo.store.obtain(&artifact, "an earlier build", false).unwrap_or(false) {
            return Ok(Some(artifact));
        }
    }
    Ok(None)
}

/// Stored quantizations of these very inputs, whose tensors need not be encoded again.
fn earlier_builds(repo: &mut Repo, make: &Make, inputs: &[Input]) -> Result<Vec<Model>> {
    let Make::Quantize(wanted) = make else { return Ok(Vec::new()) };
    let (store, mut models) = (repo.store.clone(), Vec::new());
    for record in repo.records()?.iter().filter(|record| record.operation == Operation::Quantize) {
        if let Ok(Some(earlier @ Make::Quantize(recipe))) = &Make::of(record)
            && record.recipe == Some(earlier.recipe(inputs))
            && recipe.encodes_like(wanted)
            && let Some(artifact) = record.artifact()
            && store.has(artifact)?
        {
            models.extend(Model::open(store.files(artifact, &format!("the earlier build {}", artifact.id.short()))?));
        }
    }
    Ok(models)
}

/// Stores the last stage's output, unless the store has it. Also gives its build, and whether it was had.
/// `copy_at` is where it will be checked out.
pub fn produce(
    repo: &mut Repo,
    stages: &[Stage],
    copy_at: Option<&RepoPath>,
    change: &mut Change,
) -> Result<(Stored, Box<dyn Build>, bool)> {
    let planned = rehearse(repo, stages)?;
    let mut outputs: Vec<(Stored, Box<dyn Build>, bool)> = Vec::new();
    for (stage, (_, rehearsed)) in stages.iter().zip(planned) {
        let adopt = |input: &StageInput| match input {
            StageInput::Given(reference) => repo.adopt(reference, change),
            StageInput::Earlier(index) => Ok(outputs[*index].0.clone()),
        };
        let sources = stage.inputs.iter().map(adopt).collect::<Result<Vec<_>>>()?;
        // The output must come from the very bytes that its record names.
        let mut build = if stage.inputs.iter().all(|input| matches!(input, StageInput::Given(Reference::Stored(_)))) {
            rehearsed
        } else {
            stage.make.plan(
                &sources
                    .iter()
                    .map(|source| repo.store.files(source.artifact(), &source.name))
                    .collect::<Result<Vec<_>>>()?,
                &repo.workshop(),
            )?
        };
        let (operation, _, parameters) = stage.make.identity();
        let inputs: Vec<_> = sources.iter().map(|source| source.as_input(Role::Source)).collect();
        let recipe = stage.make.recipe(&inputs);
        let earlier = built_before(repo, recipe)?;
        let reused = earlier.is_some();
        let artifact = match earlier {
            Some(artifact) => artifact,
            None => {
                earlier_builds(repo, &stage.make, &inputs)?.iter().for_each(|earlier| build.reuse(earlier));
                let (files, is_last) = (build.output()?, outputs.len() + 1 == stages.len());
                let intake = copy_at.filter(|_| is_last).map(|path| repo.intake_for(path, files.size())).transpose()?;
                repo.store.put(
                    &files,
                    &intake.unwrap_or_default(),
                    &format!("Building {}", stage.name),
                    &*repo.progress,
                )?
            }
        };
        let statement =
            Statement { operation, inputs, parameters, recipe: Some(recipe), result: Product::Artifact(artifact) };
        outputs.push((
            Stored { name: stage.name.clone(), record: repo.remember(Record::new(statement))?, path: None },
            build,
            reused,
        ));
    }
    Ok(outputs.pop().expect("a chain has a stage"))
}

pub fn make(repo: &mut Repo, stages: &[Stage], delivery: &Delivery, message: String) -> Result<Made> {
    let mut change = Change::default();
    let (mut result, build, reused) = produce(repo, stages, delivery.checkout.then_some(&delivery.path), &mut change)?;
    result.path = Some(delivery.path.clone());

    let provenance = || verify::Provenance::Declared(build.declared());
    let checked = delivery
        .verify
        .map(|settings| verification::run(repo, &result, provenance(), settings, Repeat::IfNeeded))
        .transpose()?;
    let discarded = checked.as_ref().is_some_and(|(_, verified)| verified.outcome == Outcome::Fail);
    let (finding, verification): (Option<Arc<Record>>, _) = checked.unzip();
    change.records.extend(finding);
    if !discarded {
        if reused {
            repo.store.hold(result.artifact())?;
        }
        change.sidecars.retain(|(path, _)| *path != delivery.path);
        change.sidecars.push((delivery.path.clone(), Some(result.record.clone())));
    } else if !reused {
        repo.store.discard_latest()?;
    }
    let message = if discarded { format!("{message} (failed verification; discarded)") } else { message };
    let commit = delivery.recording.apply(repo, change, message)?;
    match &verification {
        Some(verified) if discarded => verification::notify(repo, verified)?,
        _ => repo.deliver(&result, delivery.checkout)?,
    }
    let (artifact, record) = (result.artifact(), &result.record);
    Ok(Made {
        path: delivery.path.clone(),
        id: artifact.id,
        weights: artifact.weights,
        record: record.id(),
        operation: record.operation,
        size: artifact.size(),
        reused,
        discarded,
        verification,
        commit,
    })
}
