//! Sets up each artifact-making command for the common path, or shows what it would do.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;

use super::make::{Delivery, Made, Make, Stage, StageInput, make, rehearse};
use crate::format::Model;
use crate::hub::{self, Address};
use crate::merge::{self, Merge, Step};
use crate::repo::{Reference, Repo};
use crate::stitch::fuse::{self, Fusion};
use crate::stitch::map::Map;
use crate::tensor::layer_of;
use crate::{Error, Fault, Result, convert, diff, text};

const MAX_RECIPE_BYTES: usize = 4 << 20;

/// A recipe's model name: a reference, or one of the other forms that mergekit takes.
fn resolve_model(repo: &mut Repo, name: &str, recipe_folder: &Path) -> Result<Reference> {
    let exists = |repo: &mut Repo, name: &str| Ok::<_, Error>(repo.locate(name).exists() || repo.find(name)?.is_some());
    if name.starts_with(hub::SCHEME) || exists(repo, name)? {
        return repo.resolve(name);
    }
    let beside_recipe = recipe_folder.join(name).to_string_lossy().into_owned();
    if exists(repo, &beside_recipe)? {
        return repo.resolve(&beside_recipe);
    }
    if let Some((path, revision)) = name.rsplit_once('@')
        && exists(repo, path)?
    {
        return repo.resolve(&format!("{revision}:./{path}"));
    }
    // A slip in a local path must not be sent to the Hub as a name.
    let address = format!("{}{name}", hub::SCHEME);
    let is_hub_name = name.split_once('/').is_some_and(|(owner, rest)| {
        !rest.contains('/')
            && !repo.locate(owner).exists()
            && !repo.locate(recipe_folder.join(owner)).exists()
            && Address::parse(&address).is_ok()
    });
    repo.resolve(if is_hub_name { &address } else { name })
}

fn merge_stages(repo: &mut Repo, recipe: &Path, options: &merge::Options, output: &str) -> Result<Vec<Stage>> {
    let (file, yaml) = (recipe.display().to_string(), text::read(&repo.locate(recipe))?);
    if yaml.len() > MAX_RECIPE_BYTES {
        return Err(Error::input(format!("{file} is over the limit of {} MiB for a recipe", MAX_RECIPE_BYTES >> 20))
            .hint("check that this is the file you meant"));
    }
    let documents = merge::parse(&yaml, &file, options)?;
    let mut stages = Vec::new();
    for (index, document) in documents.iter().enumerate() {
        document.warnings.iter().for_each(|warning| repo.progress.warn(&format!("{file}: {warning}")));
        let input =
            |name: &String| match documents[..index].iter().position(|earlier| earlier.name.as_ref() == Some(name)) {
                Some(earlier) => Ok(StageInput::Earlier(earlier)),
                None => resolve_model(repo, name, recipe.parent().unwrap_or(Path::new("")))
                    .map(StageInput::Given)
                    .map_err(|error| match error.fault {
                        Fault::Input => error.within(format!("{file} names the model {name}, which cannot be used")),
                        _ => error,
                    }),
            };
        let inputs = document.inputs.iter().map(input).collect::<Result<_>>()?;
        let name = document.name.clone().filter(|_| index + 1 < documents.len()).unwrap_or(output.into());
        stages.push(Stage { make: Make::Merge(document.recipe.clone()), inputs, name });
    }
    Ok(stages)
}

pub fn merge(repo: &mut Repo, recipe: &Path, options: &merge::Options, delivery: &Delivery) -> Result<Made> {
    delivery.check(repo)?;
    let stages = merge_stages(repo, recipe, options, delivery.path.as_str())?;
    let name = recipe.file_name().unwrap_or_default().to_string_lossy();
    make(repo, &stages, delivery, format!("Merge {} from {name}", delivery.path))
}

#[derive(Debug, Serialize)]
pub struct PlannedMerge {
    pub name: String,
    pub method: String,
    pub tensors: Vec<Step>,
}

#[derive(Debug, Serialize)]
pub struct MergePlan {
    pub merges: Vec<PlannedMerge>,
}

/// Resolves a recipe, and writes nothing.
pub fn plan_merge(repo: &mut Repo, recipe: &Path, options: &merge::Options) -> Result<MergePlan> {
    let stages = merge_stages(repo, recipe, options, "the merge")?;
    let mut merges = Vec::new();
    for (stage, (inputs, _)) in stages.iter().zip(rehearse(repo, &stages)?) {
        if let Make::Merge(recipe) = &stage.make {
            merges.push(PlannedMerge {
                name: stage.name.clone(),
                method: recipe.method.clone(),
                tensors: Merge::plan(recipe, &inputs)?.steps(),
            });
        }
    }
    Ok(MergePlan { merges })
}

pub(super) fn resolve_all(repo: &mut Repo, typed: &[&str]) -> Result<Vec<Reference>> {
    typed.iter().map(|typed| repo.resolve(typed)).collect()
}

pub(super) fn make_one(
    repo: &mut Repo,
    operation: Make,
    references: Vec<Reference>,
    delivery: &Delivery,
    message: String,
) -> Result<Made> {
    let stage = Stage {
        make: operation,
        inputs: references.into_iter().map(StageInput::Given).collect(),
        name: delivery.path.to_string(),
    };
    make(repo, &[stage], delivery, message)
}

pub fn convert(repo: &mut Repo, source: &str, options: convert::Options, delivery: &Delivery) -> Result<Made> {
    delivery.check(repo)?;
    let references = resolve_all(repo, &[source])?;
    make_one(repo, Make::Convert(options), references, delivery, format!("Convert to {}", delivery.path))
}

/// `sources` are the trunk, the head's donor, and optionally a donor for the `nextn` tensors.
pub fn graft(repo: &mut Repo, sources: &[&str], delivery: &Delivery) -> Result<Made> {
    delivery.check(repo)?;
    let references = resolve_all(repo, sources)?;
    make_one(repo, Make::Graft, references, delivery, format!("Graft an MTP head onto {}", delivery.path))
}

pub struct FuseOptions {
    /// In the order of the recipe's donors.
    pub sources: Vec<String>,
    pub recipe: fuse::Recipe,
    pub expect: Option<Map>,
}

#[derive(Debug, Serialize)]
pub struct Fused {
    /// Where each block comes from, if not simply from the base.
    pub blocks: BTreeMap<usize, String>,
    /// Absent in a dry run.
    #[serde(flatten)]
    pub made: Option<Made>,
}

fn resolve_fusion(repo: &mut Repo, options: &FuseOptions) -> Result<(Vec<Reference>, Fused)> {
    let references = resolve_all(repo, &options.sources.iter().map(String::as_str).collect::<Vec<_>>())?;
    let models = references.iter().map(|reference| Model::open(repo.files(reference)?)).collect::<Result<Vec<_>>>()?;
    let fusion = Fusion::plan(&options.recipe, &models)?;
    options.expect.iter().try_for_each(|expected| fusion.expect(expected))?;
    Ok((references, Fused { blocks: fusion.resolution(), made: None }))
}

pub fn plan_fuse(repo: &mut Repo, options: &FuseOptions) -> Result<Fused> {
    resolve_fusion(repo, options).map(|(_, fused)| fused)
}

pub fn fuse(repo: &mut Repo, options: &FuseOptions, delivery: &Delivery) -> Result<Fused> {
    delivery.check(repo)?;
    let (references, fused) = resolve_fusion(repo, options)?;
    let made =
        make_one(repo, Make::Fuse(options.recipe.clone()), references, delivery, format!("Fuse {}", delivery.path))?;
    Ok(Fused { made: Some(made), ..fused })
}

#[derive(Debug, Serialize)]
pub struct Proposal {
    /// For each block, each donor's L2 distance from the base, relative to the base's norm.
    pub distances: BTreeMap<usize, BTreeMap<String, f64>>,
    pub map: String,
}

/// Proposes the `count` blocks that some donor has moved furthest, each from that donor.
pub fn propose(repo: &mut Repo, options: &FuseOptions, count: usize) -> Result<Proposal> {
    let references = resolve_all(repo, &options.sources.iter().map(String::as_str).collect::<Vec<_>>())?;
    let files = references.iter().map(|reference| repo.files(reference)).collect::<Result<Vec<_>>>()?;
    // A soup of nothing but the base exercises the shape guard and no more.
    let guard = fuse::Recipe {
        donors: options.recipe.donors.clone(),
        soup: [0].into(),
        soup_from: [fuse::BASE.into()].into(),
        ..Default::default()
    };
    Make::Fuse(guard).plan(&files, &repo.workshop())?;
    let mut distances: BTreeMap<usize, BTreeMap<String, f64>> = BTreeMap::new();
    for (letter, donor) in options.recipe.donors.iter().zip(&files).skip(1) {
        for layer in diff::diff(&files[0], donor, &*repo.progress)?.layers {
            if let (Some((_, block, _)), Some(figures)) = (layer_of(&format!("{}.", layer.name)), layer.figures) {
                distances.entry(block).or_default().insert(letter.clone(), figures.relative_l2);
            }
        }
    }
    let furthest =
        distances.iter().filter_map(|(block, donors)| Some((block, donors.iter().max_by(|a, b| a.1.total_cmp(b.1))?)));
    let mut chosen: Vec<_> = furthest.filter(|(_, (_, distance))| **distance > 0.0).collect();
    chosen.sort_by(|a, b| b.1.1.total_cmp(a.1.1));
    chosen.truncate(count);
    chosen.sort_by_key(|(block, _)| **block);
    let map = chosen.iter().map(|(block, (donor, _))| format!("{block}:{donor}")).collect::<Vec<_>>().join(",");
    Ok(Proposal { distances, map })
}
