//! Turns a request into a recipe, and audits the file that it would give before any is written.

use std::collections::BTreeMap;

use regex::Regex;
use serde::Serialize;
use serde_json::json;

use super::audit::Audit;
use super::mix::{Mix, fitting};
use super::{Combine, Imatrix, Queue, Recipe, Source, class, codebook};
use crate::format::output::OutputTensor;
use crate::format::{Files, Layout, Tensor, TensorInfo, gguf};
use crate::record::to_json;
use crate::tensor::Dtype::{self, *};
use crate::{Error, Result, text};

/// A budget that is filled less than this is remarked on.
const WELL_FILLED: f64 = 0.995;

pub enum Goal {
    Mix(&'static Mix),
    /// At most this many bytes.
    Size(u64, Box<Queue>),
}

pub struct Request {
    pub goal: Goal,
    /// The first pattern that is found in a matrix's name sets its type.
    pub overrides: Vec<(Regex, Dtype)>,
    pub imatrix_method: Combine,
    pub imatrix_tolerance: f64,
    /// Whether a type that cannot be written as it was wanted is an error.
    pub is_strict: bool,
}

#[derive(Serialize)]
pub struct Choice {
    #[serde(skip)]
    pub recipe: Recipe,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub budget: Option<u64>,
    #[serde(flatten)]
    pub audit: Audit,
    pub warnings: Vec<String>,
}

pub(super) fn is_writable(dtype: Dtype) -> bool {
    dtype != F64 && dtype.is_encodable() || codebook::TYPES.contains(&dtype)
}

impl Request {
    /// Parses `PATTERN=TYPE`.
    pub fn parse_override(typed: &str) -> std::result::Result<(Regex, Dtype), String> {
        let (pattern, name) = typed.rsplit_once('=').ok_or("write PATTERN=TYPE, as in ffn_down=Q6_K")?;
        let offered = || Dtype::ALL.iter().copied().filter(|&dtype| is_writable(dtype));
        let dtype = offered().find(|dtype| dtype.name().eq_ignore_ascii_case(name.trim()));
        let dtype = dtype.ok_or_else(|| text::suggest(&name.to_uppercase(), offered().map(Dtype::name)))?;
        Ok((Regex::new(pattern.trim()).map_err(|error| error.to_string())?, dtype))
    }

    fn fixed(&self, tensors: &[Tensor]) -> Result<Vec<Option<Dtype>>> {
        let rule_for = |Tensor { info, .. }: &Tensor| {
            self.overrides.iter().position(|(pattern, _)| gguf::takes_main_type(info) && pattern.is_match(&info.name))
        };
        let rules: Vec<_> = tensors.iter().map(rule_for).collect();
        if let Some(idle) = (0..self.overrides.len()).find(|&rule| !rules.contains(&Some(rule))) {
            return Err(Error::input(format!(
                "--tensor-type {}={} applies to no tensor",
                self.overrides[idle].0, self.overrides[idle].1
            ))
            .cause("patterns are searched for in the GGUF names of weight matrices, and the first that is found wins")
            .hint("`--dry-run --verbose` without it lists the names"));
        }
        Ok(rules.into_iter().map(|rule| Some(self.overrides[rule?].1)).collect())
    }
}

/// The file as its own header describes it, with no tensor encoded.
fn rehearse(source: &Source, types: &[Dtype]) -> Result<Audit> {
    let empty = |(tensor, &dtype): (&Tensor, &Dtype)| {
        OutputTensor::new(TensorInfo { dtype, ..tensor.info.clone() }, |_, _| Ok(()))
    };
    let file = gguf::file(
        source.model.name(),
        &source.metadata,
        source.model.tensors().iter().zip(types).map(empty).collect(),
    );
    Ok(Audit::of(file.size(), Layout::read(&*file)?.tensors.iter().map(|placed| &placed.info)))
}

fn needs_importance(name: &str, dtype: Dtype, goal: &Goal) -> bool {
    let is_delicate = codebook::TYPES.contains(&dtype) && dtype != IQ3_S
        || dtype == Q2_K && matches!(goal, Goal::Mix(Mix { name: "Q2_K_S", .. }));
    is_delicate && (!matches!(class::kind(name), "token_embd" | "output") || matches!(dtype, IQ2_XXS | IQ2_XS | IQ1_S))
}

/// `inputs` are the model and then any imatrices. Only the similarity utilities read weights.
pub fn choose(request: &Request, inputs: &[Files]) -> Result<Choice> {
    let source = Source::open(&inputs[0])?;
    let (tensors, mut warnings) = (source.model.tensors(), source.warnings.clone());
    let imatrix = Imatrix::combine(&inputs[1..], &source.model, request.imatrix_method, request.imatrix_tolerance)?;
    let refuse = |why: String| Error::input(format!("cannot quantize {}", source.model.name())).cause(why);
    if !tensors.iter().any(|tensor| gguf::takes_main_type(&tensor.info)) {
        return Err(refuse("it has no weight matrices".into()).hint("name a model"));
    }
    let fixed = request.fixed(tensors)?;

    let (wanted, budget, mut asked) = match &request.goal {
        Goal::Mix(mix) => {
            let types = mix
                .types(&source, !imatrix.is_empty())
                .into_iter()
                .zip(&fixed)
                .map(|(dtype, fixed)| fixed.unwrap_or(dtype));
            (types.collect(), None, json!({ "type": mix.name }))
        }
        Goal::Size(budget, queue) => {
            let header = gguf::header_bytes(&source.metadata, tensors.iter().map(|tensor| &tensor.info));
            let allocation = queue.allocate(&source, &imatrix, &fixed, budget.saturating_sub(header))?;
            let size = header + allocation.bytes;
            if size > *budget {
                let lower = if queue.allow_q3_or_lower || queue.squeeze {
                    ""
                } else {
                    ", or lower the floors with --allow-q3-or-lower and an imatrix"
                };
                return Err(refuse(format!(
                    "{budget} bytes is under its floors; the smallest size that works is {size}B"
                ))
                .hint(format!("ask for --size {} or more{lower}", size.div_ceil(1 << 20))));
            }
            let share = size as f64 / *budget as f64;
            warnings.extend((share < WELL_FILLED).then(|| {
                let why = match &allocation.ceilings[..] {
                    [] => "no step that gains anything fits in the rest".into(),
                    ceilings => format!(
                        "these ceilings block it: {}; --max-tier and --free-pins lift them",
                        ceilings.join(", ")
                    ),
                };
                format!("THE BUDGET IS ONLY {:.1}% FILLED: {why}", 100.0 * share)
            }));
            warnings.extend(
                imatrix.is_empty().then(|| "without --imatrix, every tensor counts as equally important".into()),
            );
            warnings.extend(allocation.warnings);
            (allocation.types, Some(*budget), json!({ "size": budget, "allocator": "queue", "queue": to_json(queue) }))
        }
    };
    if !request.overrides.is_empty() {
        asked["tensor_types"] = request.overrides.iter().map(|(pattern, dtype)| format!("{pattern}={dtype}")).collect();
    }

    let (mut changed, mut fallbacks, mut uncovered, mut starved) =
        (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new(), Vec::new(), Vec::new());
    let types: Vec<_> =
        tensors.iter().zip(&wanted).map(|(tensor, &wanted)| fitting(wanted, tensor.info.row_len())).collect();
    for ((Tensor { info, .. }, &wanted), &dtype) in tensors.iter().zip(&wanted).zip(&types) {
        if dtype != info.dtype {
            changed.entry(dtype).or_default().push(info.name.clone());
        }
        if dtype != wanted {
            fallbacks.entry((wanted, dtype)).or_default().push(&info.name);
        }
        if imatrix.of(&info.name).is_none() && dtype.is_quantized() {
            starved.extend(
                needs_importance(&info.name, dtype, &request.goal).then(|| format!("{} as {dtype}", info.name)),
            );
            uncovered.extend((!imatrix.is_empty() && info.name.starts_with("blk.")).then_some(&info.name));
        }
    }
    if !starved.is_empty() {
        return Err(refuse(format!("an imatrix entry is needed for {}", text::some_of(&starved)))
            .hint("give an --imatrix that covers them, or a larger type with --tensor-type"));
    }
    for ((wanted, dtype), names) in fallbacks {
        let fallback = format!("{wanted} does not fit the rows of {}, so they are {dtype}", text::some_of(&names));
        if request.is_strict {
            return Err(refuse(fallback).hint("choose types that fit, or leave out --strict-preflight"));
        }
        warnings.push(fallback);
    }
    warnings.extend(
        (!uncovered.is_empty()).then(|| {
            format!("the imatrix does not cover {}, so those are encoded without it", text::some_of(&uncovered))
        }),
    );

    let audit = rehearse(&source, &types)?;
    let written: BTreeMap<_, _> = audit.tensors.iter().map(|row| (&row.name, row.dtype)).collect();
    let is_as_planned = tensors.iter().zip(&types).all(|(tensor, dtype)| written.get(&tensor.info.name) == Some(dtype));
    if !is_as_planned || budget.is_some_and(|budget| audit.size > budget) {
        return Err(Error::environment("the file's header would not match its plan")
            .hint("nothing was written; please report this"));
    }
    let most_used =
        audit.types.iter().filter(|row| row.dtype != F32).max_by_key(|row| row.elements).map_or(F32, |row| row.dtype);
    let recipe = Recipe {
        request: asked,
        file_type: if let Goal::Mix(mix) = request.goal { mix.label } else { Mix::label_for(most_used) },
        llama_quantize: changed
            .keys()
            .find(|dtype| codebook::TYPES.contains(dtype))
            .map(|&dtype| codebook::program_hash(dtype))
            .transpose()?,
        types: changed,
        imatrix_method: request.imatrix_method,
    };
    Ok(Choice { recipe, budget, audit, warnings })
}
