//! `calibrate`, `quantize` with its dry run, and `audit`.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;

use super::Recording;
use super::building::{make_one, resolve_all};
use super::make::{Delivery, Made, Make, Stage, StageInput, produce};
use crate::format::Model;
use crate::quantize::audit::Audit;
use crate::quantize::{self, Choice, Goal, Label, Request, calibrate};
use crate::repo::{Change, Reference, Repo};
use crate::{Error, Result, text};

#[derive(Serialize)]
pub struct Quantized {
    #[serde(flatten)]
    pub made: Made,
    pub plan: Choice,
}

/// `sources` are the model and perhaps a text.
pub fn calibrate(repo: &mut Repo, sources: &[&str], recipe: calibrate::Recipe, delivery: &Delivery) -> Result<Made> {
    delivery.check(repo)?;
    let references = resolve_all(repo, sources)?;
    let message = format!("Calibrate {} as {}", references[0].name(), delivery.path);
    make_one(repo, Make::Calibrate(recipe), references, delivery, message)
}

/// The model and its calibration on the built-in text, which is kept even if the build then fails.
/// `recording` is `None` in a dry run.
pub(super) fn calibrated(
    repo: &mut Repo,
    model: &Reference,
    recipe: calibrate::Recipe,
    recording: Option<Recording>,
) -> Result<Vec<Reference>> {
    let mut change = Change::default();
    let model = Reference::Stored(repo.adopt(model, &mut change)?);
    let name = format!("the calibration of {}", model.name());
    let stage = Stage { make: Make::Calibrate(recipe), inputs: vec![StageInput::Given(model.clone())], name };
    let (calibration, ..) = produce(repo, &[stage], None, &mut change)?;
    change.records.push(calibration.record.clone());
    match recording {
        Some(recording) => recording.apply(repo, change, format!("Calibrate {}", model.name())).map(drop)?,
        None => repo.store.publish()?,
    }
    calibration.record.recipe.iter().try_for_each(|&recipe| repo.store.note(recipe, calibration.artifact().id))?;
    Ok(vec![model, Reference::Stored(calibration)])
}

/// `sources` are the model, and then a calibration or any imatrices. If the request wants a
/// calibration and none is given, one is made.
fn decide(
    repo: &mut Repo,
    sources: &[&str],
    mut request: Request,
    recording: Option<Recording>,
) -> Result<(Vec<Reference>, Vec<Choice>)> {
    let mut references = resolve_all(repo, sources)?;
    if let ([model], Some(rounding)) = (&references[..], request.weighting.rounding) {
        if quantize::can_calibrate(&request, &repo.files(model)?)? {
            references = calibrated(repo, model, calibrate::Recipe::for_effort(rounding.effort), recording)?;
        } else {
            repo.progress.warn(&format!("scruple has no forward pass for {}, so it cannot calibrate it", model.name()));
            request.weighting.rounding = None;
        }
    }
    let files = references.iter().map(|source| repo.files(source)).collect::<Result<Vec<_>>>()?;
    let choices = quantize::choose(&request, &files, &repo.workshop())?;
    let mut said = std::collections::HashSet::new();
    choices
        .iter()
        .flat_map(|choice| &choice.warnings)
        .filter(|warning| said.insert(*warning))
        .for_each(|warning| repo.progress.warn(warning));
    Ok((references, choices))
}

pub fn plan_quantize(repo: &mut Repo, sources: &[&str], request: Request) -> Result<Vec<Choice>> {
    decide(repo, sources, request, None).map(|(_, choices)| choices)
}

/// There is one delivery for each build that the request asks for.
pub fn quantize(
    repo: &mut Repo,
    sources: &[&str],
    request: Request,
    deliveries: &[Delivery],
) -> Result<Vec<Quantized>> {
    let goals: Vec<_> = match &request.goal {
        Goal::Mix(mix) => vec![format!("as {}", mix.name)],
        Goal::Sizes(sizes, _) => sizes.iter().map(|bytes| format!("within {bytes} bytes")).collect(),
    };
    let paths: std::collections::BTreeSet<_> = deliveries.iter().map(|delivery| &delivery.path).collect();
    if goals.is_empty() || [paths.len(), deliveries.len()] != [goals.len(); 2] {
        return Err(Error::input(format!("{} need as many different outputs", text::count(goals.len(), "build")))
            .hint("give one -o for each --size, in the same order"));
    }
    deliveries.iter().try_for_each(|delivery| delivery.check(repo))?;
    let (references, plans) = decide(repo, sources, request, Some(deliveries[0].recording))?;
    let build = |((plan, delivery), goal): ((Choice, &Delivery), String)| {
        let (make, message) = (Make::Quantize(plan.recipe.clone()), format!("Quantize to {} {goal}", delivery.path));
        Ok(Quantized { made: make_one(repo, make, references.clone(), delivery, message)?, plan })
    };
    plans.into_iter().zip(deliveries).zip(goals).map(build).collect()
}

pub fn audit(repo: &mut Repo, typed: &str) -> Result<Audit> {
    let reference = repo.resolve(typed)?;
    let model = Model::open(repo.files(&reference)?)?;
    Ok(Audit::of(model.files.size(), model.tensors().iter().map(|tensor| &tensor.info)))
}

fn unreadable(file: &Path, why: impl std::fmt::Display, form: &str) -> Error {
    Error::input(format!("cannot read the labels in {}", file.display())).cause(why).hint(format!("write {form}"))
}

/// Lines of `{"unit", "tensors", "damage"}`.
pub fn read_labels(repo: &Repo, file: &Path) -> Result<Vec<Label>> {
    const FORM: &str = r#"a line for each group, such as {"unit": "ffn_down@3", "damage": -0.7}"#;
    let lines = text::read(&repo.locate(file))?;
    let labels: Vec<Label> = serde_json::Deserializer::from_str(&lines)
        .into_iter()
        .collect::<std::result::Result<_, _>>()
        .map_err(|error| unreadable(file, error, FORM))?;
    if labels.is_empty() { Err(unreadable(file, "it is empty", FORM)) } else { Ok(labels) }
}

/// A map from each group's tag to its predicted damage.
pub fn read_predictions(repo: &Repo, file: &Path) -> Result<BTreeMap<String, f64>> {
    serde_json::from_str(&text::read(&repo.locate(file))?)
        .map_err(|error| unreadable(file, error, r#"one object, such as {"ffn_down@3": 0.2}"#))
}
