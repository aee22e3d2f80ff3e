//! The options of `calibrate`, `quantize`, `damage` and `audit`.

use std::path::PathBuf;

use clap::{ArgGroup, Args};
use regex::Regex;

use super::args::{Build, Keep, RuntimeChoice};
use super::{Output, values};
use crate::quantize::{self, Combine, Goal, Mix, Queue, Request, Rounding, Weighting, calibrate};
use crate::repo::Repo;
use crate::report::{Floors, Scored, Several, ShownAudit, ShownPlan};
use crate::runtime::llama;
use crate::tensor::Dtype;
use crate::tensor::rounding::Effort;
use crate::workflow::{self, DamageOptions, EvalOptions};
use crate::{Error, Result, eval};

/// Any of these implies `--allocator queue`.
const QUEUE_FLAGS: [&str; 21] = [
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

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Allocator {
    /// Prices every type of every tensor by its predicted KLD
    Measured,
    /// MERNIK's priority queue
    Queue,
}

#[derive(Args)]
#[command(group(ArgGroup::new("goal").required(true).args(["mix", "size", "show_floors"]).multiple(true)))]
#[command(group(ArgGroup::new("queue_flags").args(QUEUE_FLAGS).multiple(true)))]
pub struct Quantize {
    #[arg(value_name = "REF", required_unless_present = "show_floors")]
    reference: Option<String>,
    /// Where to track the result (one for each --size)
    #[arg(short, long, value_name = "PATH.gguf", required_unless_present_any = ["dry_run", "show_config", "show_floors"])]
    output: Vec<String>,
    /// One of llama.cpp's mixes, such as Q4_K_M, Q6_K or IQ4_XS
    #[arg(long = "type", value_name = "TYPE", value_parser = Mix::named, conflicts_with_all = ["size", "allocator", "queue_flags"])]
    mix: Option<&'static Mix>,
    /// The most that the whole file may take, in MiB or with a unit (repeatable)
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    size: Vec<u64>,
    /// What spends the budget [default: measured]
    #[arg(long, value_name = "NAME")]
    allocator: Option<Allocator>,
    /// From `scruple calibrate` [default with --size: one that is made now, unless there is an --imatrix]
    #[arg(long, value_name = "REF", conflicts_with = "imatrix")]
    calibration: Option<String>,
    /// `high` calibrates on twice the text and searches longer
    #[arg(long, value_name = "LEVEL", conflicts_with = "imatrix")]
    effort: Option<Effort>,
    /// Keep each channel at its source's scale, so that LoRA adapters still apply to the build
    #[arg(long)]
    no_rescale: bool,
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
    /// Score the build on this battery once it is made (repeatable)
    #[arg(long, value_name = "BATTERY", conflicts_with = "dry_run")]
    verify: Vec<String>,
    /// How many layers llama.cpp puts on the GPU for --verify
    #[arg(long, value_name = "N", requires = "verify", hide_short_help = true)]
    ngl: Option<u32>,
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
    steers_queue: SteersQueue,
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
        if self.steers_queue.0 && self.allocator == Some(Allocator::Measured) {
            return Err(Error::input("the queue's options mean nothing to --allocator measured")
                .hint("leave out one or the other"));
        }
        let queue = (self.steers_queue.0 || self.allocator == Some(Allocator::Queue)).then(|| self.queue.into());
        let is_measured = self.mix.is_none() && queue.is_none() && self.imatrix.is_empty();
        let rounding = Rounding { effort: self.effort.unwrap_or_default(), rescales: !self.no_rescale };
        let rounding = (is_measured || self.calibration.is_some() || self.effort.is_some()).then_some(rounding);
        let request = Request {
            goal: self.mix.map_or(Goal::Sizes(self.size, queue), Goal::Mix),
            overrides: self.tensor_type,
            weighting: Weighting { imatrix_method: self.imatrix_method, rounding },
            imatrix_tolerance: self.imatrix_tol,
            is_strict: self.strict_preflight,
        };
        let sources: Vec<_> =
            [&reference].into_iter().chain(&self.calibration).chain(&self.imatrix).map(String::as_str).collect();
        let lists_tensors = self.verbose || self.show_config;
        if self.dry_run || self.show_config {
            let plans = workflow::plan_quantize(repo, &sources, request)?;
            return Output::of(&Several(plans.into_iter().map(|shown| ShownPlan { shown, lists_tensors }).collect()));
        }
        let deliveries =
            self.output.iter().map(|output| self.build.delivery(repo, output)).collect::<Result<Vec<_>>>()?;
        self.verify.iter().try_for_each(|battery| workflow::battery_kind(repo, battery).map(drop))?;
        let (mut builds, mut options) = (Vec::new(), EvalOptions::default());
        options.run.access.gpu_layers = self.ngl;
        for built in workflow::quantize(repo, &sources, request, &deliveries)? {
            let (path, recording) = (repo.on_disk(&built.made.path), deliveries[0].recording);
            let score = |battery: &String| workflow::eval(repo, &path.to_string_lossy(), battery, &options, recording);
            let scores = self.verify.iter().filter(|_| !built.made.discarded).map(score).collect::<Result<_>>();
            builds.push((
                scores.map_err(|error| error.within(format!("{} is built, but not scored", built.made.path)))?,
                built,
            ));
        }
        let builds = builds.into_iter();
        match self.no_preflight {
            true => Output::of(&Several(builds.map(|(scores, built)| Scored { built: built.made, scores }).collect())),
            false => Output::of(&Several(
                builds.map(|(scores, shown)| Scored { built: ShownPlan { shown, lists_tensors }, scores }).collect(),
            )),
        }
    }
}

/// Whether the user typed any of [`QUEUE_FLAGS`], even with its default value.
struct SteersQueue(bool);

impl clap::FromArgMatches for SteersQueue {
    fn from_arg_matches(matches: &clap::ArgMatches) -> std::result::Result<Self, clap::Error> {
        Ok(Self(
            QUEUE_FLAGS.iter().any(|flag| matches.value_source(flag) == Some(clap::parser::ValueSource::CommandLine)),
        ))
    }

    fn update_from_arg_matches(&mut self, matches: &clap::ArgMatches) -> std::result::Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|found| *self = found)
    }
}

impl Args for SteersQueue {
    fn augment_args(command: clap::Command) -> clap::Command {
        command
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        command
    }
}

#[derive(Args)]
pub struct Calibrate {
    #[arg(value_name = "REF")]
    reference: String,
    /// Where to track the calibration, which is a folder
    #[arg(short, long, value_name = "PATH")]
    output: String,
    /// The text to run [default: built-in prose, code, mathematics and chat]
    #[arg(long, value_name = "FILE")]
    text: Option<String>,
    /// How many chunks of 512 tokens to run
    #[arg(long, value_name = "N", default_value_t = calibrate::Recipe::for_effort(Effort::Normal).chunks)]
    chunks: usize,
    #[command(flatten)]
    runtime: RuntimeChoice,
    #[command(flatten)]
    keep: Keep,
}

impl Calibrate {
    pub fn run(self, repo: &mut Repo) -> Result<Output> {
        let runtime = || llama::IMATRIX.runtime(self.runtime.ngl, &*repo.progress);
        let llama_imatrix = self.runtime.is_llama()?.then(runtime).transpose()?;
        let recipe = calibrate::Recipe { chunks: self.chunks, llama_imatrix, gpu_layers: self.runtime.ngl };
        let sources: Vec<_> = [&self.reference].into_iter().chain(&self.text).map(String::as_str).collect();
        Output::of(&workflow::calibrate(repo, &sources, recipe, &self.keep.delivery(repo, &self.output)?)?)
    }
}

#[derive(Args)]
pub struct Damage {
    #[arg(value_name = "REF")]
    reference: String,
    /// The labels, as JSON lines. A run goes on from what the file holds
    #[arg(short, long, value_name = "FILE", default_value = "damage.jsonl")]
    output: PathBuf,
    /// The text to measure on [default: a small built-in one]
    #[arg(long, value_name = "REF")]
    battery: Option<String>,
    /// The type of every layer's matrices in the baseline
    #[arg(long, value_name = "TYPE", default_value = "Q5_K", value_parser = quantize::writable_type)]
    base: Dtype,
    /// The type that each group drops to in turn
    #[arg(long, value_name = "TYPE", default_value = "Q4_K", value_parser = quantize::writable_type)]
    drop: Dtype,
    /// Only these groups, such as ffn_down@3,attn_v@0
    #[arg(long, value_name = "TAGS", value_delimiter = ',')]
    units: Vec<String>,
    /// Its predictions are checked against the labels [default: one that is made now, unless there is an --imatrix]
    #[arg(long, value_name = "REF", conflicts_with = "imatrix")]
    calibration: Option<String>,
    #[arg(long, value_name = "REF")]
    imatrix: Vec<String>,
    /// Train Gnom on the labels, and write its predictions here for `quantize --netpred`
    #[arg(long, value_name = "FILE")]
    gnom: Option<PathBuf>,
    /// Score only the first N chunks
    #[arg(long, value_name = "N")]
    chunks: Option<std::num::NonZeroUsize>,
    /// The tokens in a chunk [default: 512]
    #[arg(long, value_name = "TOKENS")]
    context: Option<usize>,
    /// Give up on a group after this long
    #[arg(long, value_name = "SECONDS", default_value = "1200", value_parser = values::seconds)]
    timeout: std::time::Duration,
    #[command(flatten)]
    runtime: RuntimeChoice,
}

impl Damage {
    pub fn run(self, repo: &mut Repo) -> Result<Output> {
        let access =
            eval::Access { gpu_layers: self.runtime.ngl, timeout: Some(self.timeout), ..eval::Access::default() };
        let options = DamageOptions {
            run: eval::Options {
                limit: self.chunks,
                context: self.context,
                uses_llama: self.runtime.is_llama()?,
                access,
                ..eval::Options::default()
            },
            is_calibrated: self.calibration.is_some(),
            sources: [self.reference].into_iter().chain(self.calibration).chain(self.imatrix).collect(),
            battery: self.battery,
            types: [self.base, self.drop],
            units: self.units,
            labels: self.output,
            predictions: self.gnom,
        };
        Output::of(&workflow::damage(repo, &options)?)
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
