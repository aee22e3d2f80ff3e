//! Takes chosen blocks of a GGUF model from donors, or averages them.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::map::{self, Map, Take};
use super::metadata_of;
use crate::format::output::{Build, Declared, OutputTensor};
use crate::format::{Files, Model, Tensor, gguf};
use crate::tensor::{Dtype, kernels, layer_of, shape_text};
use crate::{Error, Result, text};

/// The model that gives the metadata, the tensor order and whatever no rule selects.
pub const BASE: &str = "a";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Recipe {
    /// The letter of each input. The first is [`BASE`].
    pub donors: Vec<String>,
    pub map: Map,
    /// Blocks that are the mean of `soup_from`, or of all donors if that is empty.
    pub soup: BTreeSet<usize>,
    pub soup_from: BTreeSet<String>,
    /// Blocks that come from `b`, unless a rule above covers them.
    pub swap: BTreeSet<usize>,
    /// Odd blocks come from `b`, unless a rule above covers them.
    pub interleave: bool,
}

pub struct Fusion {
    metadata: gguf::Metadata,
    /// Each output tensor as the mean of one or more sources.
    tensors: Vec<(Vec<Tensor>, Dtype)>,
    /// The blocks that do not simply come from the base.
    resolved: Map,
    soup: BTreeSet<usize>,
    soup_from: Vec<String>,
}

fn block_of(tensor: &Tensor) -> Option<usize> {
    layer_of(&tensor.info.name).filter(|(prefix, ..)| *prefix == "blk.").map(|(_, block, _)| block)
}

impl Recipe {
    fn resolve(&self, blocks: &BTreeSet<usize>, base: &str) -> Result<Map> {
        if let Some(block) = self.map.keys().chain(&self.soup).chain(&self.swap).find(|block| !blocks.contains(block)) {
            return Err(Error::input(format!("{base} has no block {block}"))
                .hint(format!("its {} blocks count from 0", blocks.len())));
        }
        if let Some(block) = self.soup.iter().find(|block| self.map.contains_key(block)) {
            return Err(Error::input(format!("block {block} is in both --soup and --map")).hint("leave it in one"));
        }
        let from_second = |block: &usize| self.swap.contains(block) || self.interleave && block % 2 == 1;
        let mut resolved = self.map.clone();
        for block in blocks.iter().filter(|block| !self.soup.contains(block) && from_second(block)) {
            resolved.entry(*block).or_insert([Take { donor: "b".into(), tissue: None }].into());
        }
        if resolved.is_empty() && self.soup.is_empty() {
            return Err(Error::input("no block comes from a donor").hint("give --map, --swap, --soup or --interleave"));
        }
        Ok(resolved)
    }
}

/// The shape guard: a tensor that two donors have must have one shape.
fn require_same_shapes(base: &Model, donor: &Model) -> Result<()> {
    for (ours, theirs) in
        base.tensors().iter().filter_map(|ours| Some((&ours.info, &donor.tensor(&ours.info.name)?.info)))
    {
        if ours.shape != theirs.shape {
            let (a, b) = (shape_text(&ours.shape), shape_text(&theirs.shape));
            return Err(Error::input(format!("{} is {a} in {} but {b} in {}", ours.name, base.name(), donor.name()))
                .hint("fuse models of one architecture and size"));
        }
    }
    Ok(())
}

impl Fusion {
    /// `models` are in the order of the recipe's donors.
    pub fn plan(recipe: &Recipe, models: &[Model]) -> Result<Self> {
        let donors: BTreeMap<&str, &Model> = recipe.donors.iter().map(String::as_str).zip(models).collect();
        let donor = |letter: &str| {
            donors.get(letter).copied().ok_or_else(|| {
                Error::input(format!("there is no donor {letter:?}")).hint(format!("add --donor {letter}=REF"))
            })
        };
        let base = donor(BASE)?;
        if donors.len() < recipe.donors.len() {
            return Err(Error::input("two donors have one letter")
                .hint(format!("`{BASE}` is the base; give the others b, c and so on")));
        }
        models.iter().try_for_each(|model| metadata_of(model).and_then(|_| require_same_shapes(base, model)))?;
        if let Some(model) =
            models.iter().find(|model| metadata_of(model).is_ok_and(|keys| keys.get(gguf::RESCALED).is_some()))
        {
            return Err(Error::input(format!("cannot fuse {}", model.name()))
                .cause("its channels are rescaled, so its tensors do not fit another model's")
                .hint("fuse the sources and quantize the result, or quantize with --no-rescale"));
        }
        let resolved = recipe.resolve(&base.tensors().iter().filter_map(block_of).collect(), base.name())?;
        let soup_from: Vec<String> = if recipe.soup_from.is_empty() {
            recipe.donors.clone()
        } else {
            recipe.soup_from.iter().cloned().collect()
        };
        soup_from.iter().try_for_each(|letter| donor(letter).map(drop))?;

        let (mut tensors, mut used) = (Vec::new(), BTreeSet::new());
        for tensor in base.tensors() {
            let (name, block) = (&tensor.info.name, block_of(tensor));
            let takes: Vec<_> = block
                .and_then(|block| resolved.get(&block))
                .into_iter()
                .flatten()
                .filter(|take| take.selects(name))
                .collect();
            used.extend(takes.iter().map(|&take| (block, take)));
            if let Some(other) = takes.iter().find(|take| take.donor != takes[0].donor) {
                return Err(Error::input(format!(
                    "the map takes {name} from both {} and {}",
                    takes[0].donor, other.donor
                ))
                .hint("give each tensor one donor"));
            }
            let letters = match takes.first() {
                _ if block.is_some_and(|block| recipe.soup.contains(&block)) => {
                    soup_from.iter().map(String::as_str).collect()
                }
                Some(take) => vec![take.donor.as_str()],
                None => vec![BASE],
            };
            let from = |letter: &&str| {
                let model = donor(letter)?;
                model.tensor(name).cloned().ok_or_else(|| {
                    Error::input(format!("{} has no {name}", model.name()))
                        .hint("leave that block or tissue with the base")
                })
            };
            let sources = letters.iter().map(from).collect::<Result<Vec<_>>>()?;
            let dtype = tensor.info.dtype;
            if let Some((letter, other)) = letters.iter().zip(&sources).find(|(_, source)| source.info.dtype != dtype) {
                return Err(Error::input(format!(
                    "{name} is {dtype} in {} but {} in {}",
                    base.name(),
                    other.info.dtype,
                    donor(letter)?.name()
                ))
                .hint("fuse files of one type, then quantize the result"));
            }
            if sources.len() > 1 && !dtype.is_float() {
                return Err(Error::input(format!("{name} is {dtype}, and packed values cannot be averaged"))
                    .hint("make the soup from unquantized files"));
            }
            tensors.push((sources, dtype));
        }
        // A rule that selects nothing would silently leave the base in place.
        let idle = resolved
            .iter()
            .flat_map(|(block, takes)| takes.iter().map(move |take| (Some(*block), take)))
            .find(|rule| !used.contains(rule));
        if let Some((Some(block), Take { tissue, .. })) = idle {
            return Err(Error::input(format!(
                "block {block} has no {} tensors",
                tissue.as_deref().unwrap_or_default()
            ))
            .hint("remove that tissue from the map"));
        }
        Ok(Self { metadata: metadata_of(base)?.clone(), tensors, resolved, soup: recipe.soup.clone(), soup_from })
    }

    /// What each block that does not simply come from the base resolves to.
    pub fn resolution(&self) -> BTreeMap<usize, String> {
        let soup = self.soup.iter().map(|&block| (block, format!("mean of {}", self.soup_from.join(", "))));
        self.resolved.iter().map(|(&block, takes)| (block, map::describe(takes))).chain(soup).collect()
    }

    /// Refuses unless the donors resolve exactly as `expected` says.
    pub fn expect(&self, expected: &Map) -> Result<()> {
        let resolution = self.resolution();
        let difference = |block: &usize| {
            let wanted = expected.get(block).map_or(BASE.into(), map::describe);
            let exists = self.tensors.iter().any(|(sources, _)| block_of(&sources[0]) == Some(*block));
            let found =
                resolution.get(block).cloned().unwrap_or_else(|| if exists { BASE } else { "no such block" }.into());
            (wanted != found).then(|| format!("block {block}: expected {wanted}, resolved to {found}"))
        };
        let differences: Vec<_> = expected
            .keys()
            .chain(self.resolved.keys())
            .collect::<BTreeSet<_>>()
            .into_iter()
            .filter_map(difference)
            .collect();
        if differences.is_empty() {
            return Ok(());
        }
        Err(Error::input(format!("the donor map differs from --expect in {}", text::count(differences.len(), "block")))
            .cause(differences.join("\n"))
            .hint("nothing was written; correct --map or --expect"))
    }
}

fn mean(sources: &[Tensor]) -> Tensor {
    let [first, _, ..] = sources else { return sources[0].clone() };
    let (owned, weights) = (sources.to_vec(), vec![1.0 / sources.len() as f64; sources.len()]);
    let compute = move |range: std::ops::Range<usize>| {
        let inputs = owned.iter().map(|source| source.read_values(range.clone())).collect::<Result<Vec<_>>>()?;
        let mut values = vec![0.0; range.len()];
        kernels::weighted_sum(&mut values, &weights, &inputs);
        Ok(values)
    };
    OutputTensor::computed(first.info.name.clone(), first.info.shape.clone(), compute).into_tensor()
}

impl Build for Fusion {
    fn declared(&self) -> Vec<Declared> {
        self.tensors
            .iter()
            .map(|(sources, dtype)| Declared {
                sources: sources.clone(),
                ..Declared::cast_of(&sources[0], Some(*dtype))
            })
            .collect()
    }

    fn output(&self) -> Result<Files> {
        let tensors: Vec<_> = self.tensors.iter().map(|(sources, dtype)| (mean(sources), *dtype)).collect();
        gguf::cast_file("the fusion", &self.metadata, &tensors)
    }
}
