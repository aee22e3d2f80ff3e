//! Golden references: pin a model, and later show that a build or a replay still matches it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Recording;
use super::make::{Delivery, replan};
use crate::format::Model;
use crate::record::*;
use crate::repo::{Added, Change, Repo, Stored};
use crate::store::Intake;
use crate::{Error, Result, verify};

#[derive(Default, Serialize, Deserialize)]
struct Parameters {
    /// Replaces the relative tolerance that the dtypes would give.
    tolerance: Option<f64>,
}

#[derive(Debug, Serialize)]
pub struct GoldenCheck {
    pub id: RecordId,
    pub golden: String,
    pub name: String,
    pub build: ArtifactId,
    #[serde(flatten)]
    pub comparison: Comparison,
    /// The artifact that holds the differences, for a mismatch.
    pub differences: Option<ArtifactId>,
}

#[derive(Debug, Serialize)]
pub struct GoldenChecks {
    pub checks: Vec<GoldenCheck>,
}

fn tolerance_of(golden: &Record) -> Option<f64> {
    serde_json::from_value::<Parameters>(golden.parameters.clone()).ok()?.tolerance
}

fn open(repo: &Repo, stored: &Stored) -> Result<Model> {
    Model::open(repo.store.files(stored.artifact(), &stored.name)?)
}

fn adopt_model(repo: &mut Repo, typed: &str, change: &mut Change) -> Result<Stored> {
    let reference = repo.resolve(typed)?;
    Model::open(repo.files(&reference)?)?;
    repo.adopt(&reference, change)
}

/// Records `source`'s bytes as the golden reference at the path.
fn pin(
    repo: &mut Repo,
    source: &Stored,
    replaces: Option<&Stored>,
    tolerance: Option<f64>,
    delivery: &Delivery,
    mut change: Change,
) -> Result<Added> {
    let inputs = [source.as_input(Role::Source)]
        .into_iter()
        .chain(replaces.map(|golden| golden.as_input(Role::Parent)))
        .collect();
    let (parameters, result) = (to_json(&Parameters { tolerance }), Product::Artifact(source.artifact().clone()));
    let record = repo.remember(Record::new(Statement {
        operation: Operation::Golden,
        inputs,
        parameters,
        recipe: None,
        result,
    }))?;
    let path = &delivery.path;
    change.sidecars.retain(|(other, _)| other != path);
    change.sidecars.push((path.clone(), Some(record.clone())));
    let verb = if replaces.is_some() { "Regenerate" } else { "Add" };
    delivery.recording.apply(repo, change, format!("{verb} the golden reference {path}"))?;
    repo.deliver(&Stored { name: path.to_string(), record, path: Some(path.clone()) }, delivery.checkout)?;
    Ok(Added::new(path, source.artifact(), true))
}

pub fn add_golden(repo: &mut Repo, source: &str, tolerance: Option<f64>, delivery: &Delivery) -> Result<Added> {
    delivery.check(repo)?;
    if repo.sidecar(&delivery.path)?.is_some() {
        return Err(Error::input(format!("{} is tracked already", delivery.path))
            .hint("use another path, or `scruple golden regenerate` to replace a reference"));
    }
    let mut change = Change::default();
    let source = adopt_model(repo, source, &mut change)?;
    pin(repo, &source, None, tolerance, delivery, change)
}

fn require_golden(repo: &mut Repo, typed: &str) -> Result<Stored> {
    let golden = repo.stored(typed)?;
    if golden.record.operation == Operation::Golden {
        return Ok(golden);
    }
    Err(Error::input(format!("{} is not a golden reference", golden.name))
        .hint("make one with `scruple golden add REF -o PATH`"))
}

/// Runs the operation behind a golden reference again, whatever the store remembers.
fn replay(repo: &mut Repo, golden: &Stored) -> Result<Stored> {
    let records = repo.records()?;
    let source: Option<Arc<Record>> =
        golden.record.input(Role::Source).and_then(|source| records.get(source.record)).cloned();
    let build = source.as_ref().map(|source| replan(repo, source)).transpose()?.flatten();
    let (Some(source), Some(build)) = (source, build) else {
        return Err(Error::input(format!("{} was not built by scruple, so there is nothing to replay", golden.name))
            .hint(format!("name the build to use, after {}", golden.name)));
    };
    let name = format!("a replay of {}", golden.name);
    let artifact =
        repo.store.put(&build.output()?, &Intake::default(), &format!("Building {name}"), &*repo.progress)?;
    // Other bytes than before must not answer for the old recipe.
    let recipe = source.recipe.filter(|_| artifact.id == source.about());
    let statement = Statement { recipe, result: Product::Artifact(artifact), ..Statement::clone(&source) };
    Ok(Stored { name, record: repo.remember(Record::new(statement))?, path: None })
}

/// Compares a build with a reference. `change` gets the finding and any differences.
pub fn compare(repo: &mut Repo, golden: &Stored, build: &Stored, change: &mut Change) -> Result<GoldenCheck> {
    let tolerance = tolerance_of(&golden.record);
    let (comparison, files) =
        verify::golden::compare(&open(repo, build)?, &open(repo, golden)?, tolerance, &*repo.progress)?;
    let mut inputs = vec![build.as_input(Role::Subject), golden.as_input(Role::Reference)];
    let mut differences = None;
    if let Some(files) = files {
        let artifact = Artifact {
            kind: Kind::Data,
            ..repo.store.put(&files, &Intake::default(), "Storing the differences", &*repo.progress)?
        };
        differences = Some(artifact.id);
        let sources = [build, golden].map(|source| source.as_input(Role::Source)).into();
        let statement = Statement {
            operation: Operation::Difference,
            inputs: sources,
            parameters: json!({}),
            recipe: None,
            result: Product::Artifact(artifact),
        };
        inputs.push(repo.remember(Record::new(statement))?.as_input(Role::Evidence));
    }
    let (parameters, result) = (to_json(&Parameters { tolerance }), Product::Comparison(comparison.clone()));
    let record = repo.remember(Record::new(Statement {
        operation: Operation::GoldenCheck,
        inputs,
        parameters,
        recipe: None,
        result,
    }))?;
    change.records.push(record.clone());
    Ok(GoldenCheck {
        id: record.id(),
        golden: golden.name.clone(),
        name: build.name.clone(),
        build: record.about(),
        comparison,
        differences,
    })
}

/// Compares `build` with the reference, or else a replay. With no reference named, replays them all.
pub fn check_goldens(
    repo: &mut Repo,
    golden: Option<&str>,
    build: Option<&str>,
    recording: Recording,
) -> Result<GoldenChecks> {
    recording.check(repo)?;
    let goldens = match golden {
        Some(typed) => vec![require_golden(repo, typed)?],
        None => {
            let tracked = repo.sidecars()?.into_iter().filter(|(_, record)| record.operation == Operation::Golden);
            tracked.map(|(path, _)| repo.tracked(&path)).collect::<Result<_>>()?
        }
    };
    if goldens.is_empty() {
        return Err(Error::input("there is no golden reference to check")
            .hint("make one with `scruple golden add REF -o PATH`"));
    }
    let (mut change, mut checks) = (Change::default(), Vec::new());
    for golden in &goldens {
        let build = match build {
            Some(typed) => adopt_model(repo, typed, &mut change)?,
            None => replay(repo, golden)?,
        };
        checks.push(compare(repo, golden, &build, &mut change)?);
    }
    let missed = checks.iter().filter(|check| check.comparison.mismatched > 0).count();
    recording.apply(repo, change, format!("Check golden references: {missed} of {} differ", checks.len()))?;
    Ok(GoldenChecks { checks })
}

/// Replaces a reference with `source`, or else with a replay. The new one names the old as its parent.
pub fn regenerate_golden(repo: &mut Repo, source: Option<&str>, delivery: &Delivery) -> Result<Added> {
    delivery.check(repo)?;
    let golden = require_golden(repo, &repo.on_disk(&delivery.path).to_string_lossy())?;
    let mut change = Change::default();
    let source = match source {
        Some(typed) => adopt_model(repo, typed, &mut change)?,
        None => replay(repo, &golden)?,
    };
    if source.artifact().id == golden.artifact().id {
        return Ok(Added::new(&delivery.path, golden.artifact(), false));
    }
    pin(repo, &source, Some(&golden), tolerance_of(&golden.record), delivery, change)
}
