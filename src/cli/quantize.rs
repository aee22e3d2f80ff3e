//! The options of `quantize` and `audit`.

use std::path::PathBuf;

use clap::{ArgGroup, Args};
use regex::Regex;

use super::args::Build;
use super::{Output, values};
use crate::quantize::{self, Combine, Goal, Mix, Queue, Request};
use crate::repo::Repo;
use crate::report::{Floors, ShownAudit, ShownPlan};
use crate::tensor::Dtype;
use crate::{Error, Result, workflow};

/// What only a budget gives meaning to.
const QUEUE_FLAGS: [&str; 22] = [
    "allocator",
    "relief",
    "netpred",
    "top_down",
    "squeeze",
    "allow_q3_or_lower",
    "free_pins",
    "max_tier",
    "pin_norms",
    "invert",
    "invert_keep",
    "relief_thr",
    "utility",
    "mix_base",
    "mix_top_frac",
    "pow_alpha",
    "huber_delta",
    "hinge_w",
    "frag_w",
    "netdmg_w",
    "cv_w",
    "linf_w",
];

#[derive(Args)]
#[command(group(ArgGroup::new("goal").required(true).args(["mix", "size", "show_floors"]).multiple(true)))]
pub struct Quantize {
    #[arg(value_name = "REF", required_unless_present = "show_floors")]
    reference: Option<String>,
    /// Where to track the result
    #[arg(short, long, value_name = "PATH.gguf", required_unless_present_any = ["dry_run", "show_config", "show_floors"])]
    output: Option<String>,
    /// One of llama.cpp's mixes, such as Q4_K_M, Q6_K or IQ4_XS
    #[arg(long = "type", value_name = "TYPE", value_parser = Mix::named, conflicts_with = "size", conflicts_with_all = QUEUE_FLAGS)]
    mix: Option<&'static Mix>,
    /// The most that the whole file may take, in MiB or with a unit
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    size: Option<u64>,
    /// What spends the budget
    #[arg(long, value_name = "NAME", value_parser = ["queue"])]
    allocator: Option<String>,
    /// An importance matrix from llama-imatrix (repeatable)
    #[arg(long, value_name = "REF")]
    imatrix: Vec<String>,
    /// How several imatrices combine, column by column
    #[arg(long, value_name = "HOW", default_value = "max")]
    imatrix_method: Combine,
    /// How far their importance for a tensor may differ, as a share of the first's
    #[arg(long, value_name = "SHARE", default_value = "1%", value_parser = values::share)]
    imatrix_tol: f64,
    /// The type for matrices whose GGUF name has this regular expression in it (repeatable)
    #[arg(long, value_name = "PATTERN=TYPE", value_parser = Request::parse_override)]
    tensor_type: Vec<(Regex, Dtype)>,
    /// Print the exact size and the types, and build nothing
    #[arg(long)]
    dry_run: bool,
    /// List every tensor's type
    #[arg(long)]
    verbose: bool,
    /// The same as --dry-run --verbose
    #[arg(long, hide_short_help = true)]
    show_config: bool,
    /// Print each class's floor and ceiling in the queue
    #[arg(long, hide_short_help = true)]
    show_floors: bool,
    /// Refuse if a tensor's rows force another type than was wanted
    #[arg(long, hide_short_help = true)]
    strict_preflight: bool,
    /// Leave the table of types out of the output
    #[arg(long, conflicts_with_all = ["strict_preflight", "verbose"], hide_short_help = true)]
    no_preflight: bool,
    #[command(flatten)]
    build: Build,
    #[command(flatten)]
    queue: Queue,
    /// Damage labels, as JSON lines. See --relief-thr
    #[arg(long, value_name = "FILE", conflicts_with = "top_down", hide_short_help = true)]
    relief: Option<PathBuf>,
    /// Predicted damage by group, as a JSON object, for `netdmg` and `gnom`
    #[arg(long, value_name = "FILE", hide_short_help = true)]
    netpred: Option<PathBuf>,
}

impl Quantize {
    pub fn run(mut self, repo: &mut Repo) -> Result<Output> {
        let Some(reference) = self.reference.filter(|_| !self.show_floors) else {
            return Output::of(&Floors { classes: quantize::floors() });
        };
        self.queue.labels = self.relief.map(|file| workflow::read_labels(repo, &file)).transpose()?.unwrap_or_default();
        self.queue.predictions =
            self.netpred.map(|file| workflow::read_predictions(repo, &file)).transpose()?.unwrap_or_default();
        let request = Request {
            goal: self.mix.map_or_else(|| Goal::Size(self.size.unwrap_or_default(), self.queue.into()), Goal::Mix),
            overrides: self.tensor_type,
            imatrix_method: self.imatrix_method,
            imatrix_tolerance: self.imatrix_tol,
            is_strict: self.strict_preflight,
        };
        let sources: Vec<_> = [&reference].into_iter().chain(&self.imatrix).map(String::as_str).collect();
        let lists_tensors = self.verbose || self.show_config;
        match self.output.filter(|_| !self.dry_run && !self.show_config) {
            None => Output::of(&ShownPlan { shown: workflow::plan_quantize(repo, &sources, &request)?, lists_tensors }),
            Some(output) => match workflow::quantize(repo, &sources, &request, &self.build.delivery(repo, &output)?)? {
                built if self.no_preflight => Output::of(&built.made),
                built => Output::of(&ShownPlan { shown: built, lists_tensors }),
            },
        }
    }
}

#[derive(Args)]
pub struct Audit {
    #[arg(value_name = "REF")]
    reference: String,
    /// Also list the N largest tensors
    #[arg(long, value_name = "N")]
    big: Option<usize>,
    /// Also list the types in one layer: a number, `embd`, `output` or `global`
    #[arg(long, value_name = "LAYER")]
    layer: Option<String>,
    /// Also list the types in every layer
    #[arg(long, conflicts_with = "layer")]
    per_layer: bool,
}

impl Audit {
    pub fn run(self, repo: &mut Repo) -> Result<Output> {
        let mut audit = workflow::audit(repo, &self.reference)?;
        if let Some(layer) = &self.layer {
            audit.tensors.retain(|tensor| tensor.layer.eq_ignore_ascii_case(layer.trim()));
            if audit.tensors.is_empty() {
                return Err(
                    Error::input(format!("{} has no layer {layer}", self.reference)).hint("--per-layer lists them")
                );
            }
        }
        Output::of(&ShownAudit {
            audit,
            largest: self.big.unwrap_or(0),
            lists_layers: self.per_layer || self.layer.is_some(),
        })
    }
}
