//! Turns a request into recipes.

use std::sync::Arc;

use regex::Regex;
use serde::Serialize;
use serde_json::{Value, json};

use super::audit::Audit;
use super::measured::{self, Point, Prices};
use super::preflight::Preflight;
use super::{Batch, Inputs, Mix, Queue, Recipe, Source, Weighting, codebook};
use crate::format::{Files, Tensor, gguf};
use crate::record::to_json;
use crate::runtime::Tokenizer;
use crate::tensor::Dtype::{self, *};
use crate::workshop::Workshop;
use crate::{Error, Result};

/// A budget that is filled less than this is remarked on.
const WELL_FILLED: f64 = 0.995;

pub enum Goal {
    Mix(&'static Mix),
    /// One build of at most each of these many bytes: by the queue, or else by the measured allocator.
    Sizes(Vec<u64>, Option<Box<Queue>>),
}

pub struct Request {
    pub goal: Goal,
    /// The first pattern that is found in a matrix's name sets its type.
    pub overrides: Vec<(Regex, Dtype)>,
    pub weighting: Weighting,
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
    /// On text like the calibration's, in llama.cpp on a CPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub predicted_kld: Option<f64>,
    /// The same at other sizes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub curve: Vec<Point>,
    pub warnings: Vec<String>,
}

/// What an allocator made of a budget.
pub struct Allocation {
    /// The type that is wanted for each of the source's tensors.
    pub types: Vec<Dtype>,
    /// The bytes of tensor data. Over the budget only if the floors are.
    pub bytes: u64,
    /// What stopped it, if every group reached its ceiling.
    pub ceilings: Vec<String>,
    pub warnings: Vec<String>,
}

pub(super) fn is_writable(dtype: Dtype) -> bool {
    dtype != F64 && dtype.is_encodable() || codebook::TYPES.contains(&dtype)
}

pub fn writable_type(name: &str) -> std::result::Result<Dtype, String> {
    Dtype::among(name, Dtype::ALL.iter().copied().filter(|&dtype| is_writable(dtype)))
}

fn refuse(source: &Source, why: String) -> Error {
    Error::input(format!("cannot quantize {}", source.model.name())).cause(why)
}

fn header_bytes(source: &Source) -> u64 {
    gguf::header_bytes(&source.metadata, source.model.tensors().iter().map(|tensor| &tensor.info))
}

fn require_room(source: &Source, size: u64, budget: u64, queue: Option<&Queue>) -> Result<()> {
    let lower = match queue {
        _ if size <= budget => return Ok(()),
        Some(queue) if !queue.allow_q3_or_lower && !queue.squeeze => {
            ", or lower the floors with --allow-q3-or-lower and an imatrix"
        }
        _ => "",
    };
    Err(refuse(source, format!("{budget} bytes is under its floors; the smallest size that works is {size}B"))
        .hint(format!("ask for --size {} or more{lower}", size.div_ceil(1 << 20))))
}

fn shortfall(allocation: &Allocation, size: u64, budget: u64) -> Option<String> {
    let why = match &allocation.ceilings[..] {
        [] => "no step that gains anything fits in the rest".into(),
        ceilings => format!("these ceilings block it: {}; --max-tier and --free-pins lift them", ceilings.join(", ")),
    };
    let share = size as f64 / budget as f64;
    (share < WELL_FILLED).then(|| format!("THE BUDGET IS ONLY {:.1}% FILLED: {why}", 100.0 * share))
}

impl Request {
    /// With no calibration, and with what the command line would assume for the rest.
    pub fn new(goal: Goal) -> Self {
        let weighting = Weighting { imatrix_method: super::Combine::Max, rounding: None };
        Self { goal, overrides: Vec::new(), weighting, imatrix_tolerance: 0.01, is_strict: false }
    }

    /// Parses `PATTERN=TYPE`.
    pub fn parse_override(typed: &str) -> std::result::Result<(Regex, Dtype), String> {
        let (pattern, name) = typed.rsplit_once('=').ok_or("write PATTERN=TYPE, as in ffn_down=Q6_K")?;
        Ok((Regex::new(pattern.trim()).map_err(|error| error.to_string())?, writable_type(name)?))
    }

    fn fixed(&self, source: &Source) -> Result<Vec<Option<Dtype>>> {
        let tensors = source.model.tensors();
        if !tensors.iter().any(|tensor| gguf::takes_main_type(&tensor.info)) {
            return Err(refuse(source, "it has no weight matrices".into()).hint("name a model"));
        }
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

    fn choice(&self, inputs: &Inputs, wanted: &[Dtype], mut asked: Value, budget: Option<u64>) -> Result<Choice> {
        if !self.overrides.is_empty() {
            asked["tensor_types"] =
                self.overrides.iter().map(|(pattern, dtype)| format!("{pattern}={dtype}")).collect();
        }
        let mix = if let Goal::Mix(mix) = self.goal { Some(mix) } else { None };
        let Preflight { changed, audit, warnings } = Preflight::of(inputs, wanted, mix, self.is_strict, budget)?;
        let most_used = audit.types.iter().filter(|row| row.dtype != F32).max_by_key(|row| row.elements);
        let foreign = changed.keys().find(|dtype| codebook::TYPES.contains(dtype));
        let recipe = Recipe {
            request: asked,
            file_type: mix.map_or(Mix::label_for(most_used.map_or(F32, |row| row.dtype)), |mix| mix.label),
            llama_quantize: foreign.map(|&dtype| codebook::program_hash(dtype)).transpose()?,
            types: changed,
            weighting: self.weighting,
            batch: Arc::default(),
        };
        let warnings = [&inputs.source.warnings[..], &warnings].concat();
        Ok(Choice { recipe, budget, audit, predicted_kld: None, curve: Vec::new(), warnings })
    }

    fn within(
        &self,
        inputs: &Inputs,
        budgets: &[u64],
        queue: Option<&Queue>,
        workshop: &Workshop,
    ) -> Result<Vec<Choice>> {
        let (fixed, header) = (self.fixed(&inputs.source)?, header_bytes(&inputs.source));
        let prices = queue.is_none().then(|| Prices::new(inputs, &fixed, workshop)).transpose()?;
        let is_measured = prices.is_some() && inputs.calibration.is_some();
        let curve = prices.as_ref().filter(|_| is_measured).map_or(Vec::new(), |prices| prices.curve(header));
        let caveat = match (queue, inputs.imatrix.is_empty()) {
            _ if is_measured => None,
            (Some(_), is_blind) => is_blind.then_some("without --imatrix, every tensor counts as equally important"),
            (None, true) => Some(
                "tensors are priced from their weights alone; `scruple calibrate --runtime llama.cpp` would add an imatrix",
            ),
            (None, false) => Some(
                "tensors are priced from their weights and the imatrix, with no measured sensitivity and no error feedback",
            ),
        };
        let of_budget = |&budget: &u64| {
            let (room, mut asked) = (budget.saturating_sub(header), json!({ "size": budget, "allocator": "measured" }));
            let (allocation, kld) = match (queue, &prices) {
                (Some(queue), _) => {
                    (asked["allocator"], asked["queue"]) = ("queue".into(), to_json(queue));
                    (queue.allocate(&inputs.source, &inputs.imatrix, &fixed, room)?, 0.0)
                }
                (None, prices) => prices.as_ref().expect("there is no queue").allocate(room),
            };
            let size = header + allocation.bytes;
            require_room(&inputs.source, size, budget, queue)?;
            let mut choice = self.choice(inputs, &allocation.types, asked, Some(budget))?;
            choice.warnings.extend(
                shortfall(&allocation, size, budget)
                    .into_iter()
                    .chain(caveat.map(String::from))
                    .chain(allocation.warnings),
            );
            Ok(Choice { predicted_kld: is_measured.then_some(kld), curve: curve.clone(), ..choice })
        };
        budgets.iter().map(of_budget).collect()
    }
}

/// Whether scruple can run this model. It first refuses what would otherwise be refused only after calibrating.
pub fn can_calibrate(request: &Request, model: &Files) -> Result<bool> {
    let mut source = Source::open(model)?;
    let fixed = request.fixed(&source)?;
    let is_runnable = source.decoder().is_ok() && Tokenizer::open(&source.model).is_ok();
    if is_runnable && request.weighting.rounding.is_some_and(|rounding| rounding.rescales) {
        source.metadata.set(gguf::RESCALED, true);
    }
    if let Goal::Sizes(budgets, None) = &request.goal {
        let least = header_bytes(&source) + measured::least_bytes(&source, &fixed);
        budgets.iter().try_for_each(|&budget| require_room(&source, least, budget, None))?;
    }
    Ok(is_runnable)
}

/// One choice for each build. `files` are the model, and then a calibration or any imatrices.
pub fn choose(request: &Request, files: &[Files], workshop: &Workshop) -> Result<Vec<Choice>> {
    let inputs = Inputs::open(files, request.weighting, request.imatrix_tolerance)?;
    let mut choices = match &request.goal {
        Goal::Mix(mix) => {
            let types =
                mix.types(&inputs.source, !inputs.imatrix.is_empty()).into_iter().zip(request.fixed(&inputs.source)?);
            let wanted: Vec<_> = types.map(|(dtype, fixed)| fixed.unwrap_or(dtype)).collect();
            vec![request.choice(&inputs, &wanted, json!({ "type": mix.name }), None)?]
        }
        Goal::Sizes(budgets, queue) => request.within(&inputs, budgets, queue.as_deref(), workshop)?,
    };
    let wanted =
        choices.iter().flat_map(|choice| choice.recipe.named_types()).map(|(name, dtype)| (name.clone(), dtype));
    let batch = Arc::new(Batch { wanted: wanted.collect(), ..Batch::default() });
    choices.iter_mut().for_each(|choice| choice.recipe.batch = batch.clone());
    Ok(choices)
}
