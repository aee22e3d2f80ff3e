//! `quantize`, its dry run, and `audit`.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;

use super::building::{make_one, resolve_all};
use super::make::{Delivery, Made, Make};
use crate::format::Model;
use crate::quantize::audit::Audit;
use crate::quantize::{self, Choice, Goal, Label, Request};
use crate::repo::{Reference, Repo};
use crate::{Error, Result, text};

#[derive(Serialize)]
pub struct Quantized {
    #[serde(flatten)]
    pub made: Made,
    pub plan: Choice,
}

/// `sources` are the model and then any imatrices.
fn decide(repo: &mut Repo, sources: &[&str], request: &Request) -> Result<(Vec<Reference>, Choice)> {
    let references = resolve_all(repo, sources)?;
    let choice =
        quantize::choose(request, &references.iter().map(|source| repo.files(source)).collect::<Result<Vec<_>>>()?)?;
    choice.warnings.iter().for_each(|warning| repo.progress.warn(warning));
    Ok((references, choice))
}

pub fn plan_quantize(repo: &mut Repo, sources: &[&str], request: &Request) -> Result<Choice> {
    decide(repo, sources, request).map(|(_, choice)| choice)
}

pub fn quantize(repo: &mut Repo, sources: &[&str], request: &Request, delivery: &Delivery) -> Result<Quantized> {
    delivery.check(repo)?;
    let (references, plan) = decide(repo, sources, request)?;
    let message = match &request.goal {
        Goal::Mix(mix) => format!("Quantize to {} as {}", delivery.path, mix.name),
        Goal::Size(bytes, _) => format!("Quantize to {} within {bytes} bytes", delivery.path),
    };
    Ok(Quantized { made: make_one(repo, Make::Quantize(plan.recipe.clone()), references, delivery, message)?, plan })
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
