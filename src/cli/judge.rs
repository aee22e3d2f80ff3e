//! The commands that score builds and draw conclusions from the scores.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};

use super::args::{Keep, Record, Runtime, RuntimeChoice};
use super::{Output, values};
use crate::repo::Repo;
use crate::report::{self, Format, Text};
use crate::store::durable;
use crate::verdict::ledger::Filter;
use crate::workflow::{self, DuelOptions, EvalOptions, GateRun, ImportOptions, KldReference, LedgerOptions, Scope};
use crate::{Error, Result, eval};

const STATUSES: [&str; 9] = [
    "pass",
    "quarantine",
    "fail",
    "unverified",
    "verified",
    "reconstructed",
    "declared",
    "permanent-unverifiable",
    "conflict",
];

#[derive(Subcommand)]
pub enum Judge {
    /// Track task sets and texts to score builds on
    #[command(
        subcommand,
        after_help = "Example:\n  scruple battery add humaneval HumanEval.jsonl.gz -o batteries/humaneval"
    )]
    Battery(Battery),
    /// Score a build: PPL and KLD on a text, or outcomes on tasks
    #[command(after_help = "Examples:
  scruple eval builds/blend.gguf --battery batteries/wiki.txt --chunks 16
  scruple eval builds/blend.gguf --battery batteries/humaneval --ngl 99
  scruple eval builds/blend.gguf --from samples.jsonl_results.jsonl --harness greedy-chat
  scruple eval --from old-results/")]
    Eval(Box<Eval>),
    /// Say whether one build is really better than another
    #[command(
        after_help = "Examples:\n  scruple duel main:builds/chat.gguf builds/chat.gguf --margin 2\n  scruple duel old.gguf new.gguf --run batteries/humaneval"
    )]
    Duel(Box<Duel>),
    /// Show the standings under each protocol
    #[command(after_help = "Examples:\n  scruple ledger --all --max-size 6GiB\n  scruple ledger --check README.md")]
    Ledger(Ledger),
    /// Show everything behind an artifact or a verdict, or everything that rests on it
    #[command(
        after_help = "Examples:\n  scruple trace builds/chat.gguf\n  scruple trace models/base --reverse --mermaid"
    )]
    Trace {
        /// An artifact, or the id of a duel, score or verification
        #[arg(value_name = "REF")]
        reference: String,
        /// Show what depends on it instead
        #[arg(long)]
        reverse: bool,
        /// Write a Mermaid flowchart
        #[arg(long)]
        mermaid: bool,
    },
    /// Find the first version of a path that is significantly worse
    #[command(after_help = "Example:\n  scruple bisect builds/chat.gguf --good v1.0 --run batteries/humaneval")]
    Bisect(Box<Bisect>),
    /// Block changed artifacts that are unverified, unscored or significantly worse
    #[command(after_help = "Example:\n  scruple gate --base main --summary gate.md --junit gate.xml")]
    Gate(Gate),
    /// Let one build past the gate despite a loss
    #[command(after_help = "Example:\n  scruple waive builds/chat.gguf -m \"It must fit in 4 GiB\"")]
    Waive {
        #[arg(value_name = "REF")]
        reference: String,
        /// The reason, which is recorded and shown by the gate
        #[arg(short, long, value_name = "WHY", value_parser = values::message)]
        message: String,
        #[command(flatten)]
        record: Record,
    },
    /// Write one page with the lineage, standings, duels and types
    #[command(after_help = "Example:\n  scruple report -o report.html")]
    Report {
        #[arg(short, long, value_name = "FILE.html")]
        output: PathBuf,
        /// The two models for the heat map [default: a merge or fine-tune here, and its parent]
        #[arg(long, num_args = 2, value_names = ["A", "B"])]
        diff: Vec<String>,
        /// Leave out the model's answers to flipped tasks
        #[arg(long)]
        no_completions: bool,
    },
}

#[derive(Subcommand)]
pub enum Battery {
    /// Track a task set or a text
    #[command(
        after_help = "Examples:\n  scruple battery add text wiki.txt -o batteries/wiki.txt\n  scruple battery add match gsm8k.jsonl.gz -o batteries/gsm8k"
    )]
    Add {
        /// text, lambada, humaneval, humaneval-plus, gpqa, choice or match
        kind: String,
        /// JSON lines or CSV, perhaps gzipped [default for text and lambada: a small built-in sample]
        file: Option<PathBuf>,
        /// Where to track it
        #[arg(short, long, value_name = "PATH")]
        output: String,
        /// How a `match` battery compares answers [default: numeric if most are numbers, else exact]
        #[arg(long = "match", value_name = "RULE")]
        rule: Option<eval::Rule>,
        #[command(flatten)]
        keep: Keep,
    },
}

/// How a battery is run.
#[derive(Args)]
pub struct Running {
    #[command(flatten)]
    runtime: RuntimeChoice,
    /// Give up on one answer, or one run of a text, after this long [default for an answer: 900]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    timeout: Option<Duration>,
    #[command(flatten)]
    options: eval::Options,
}

impl Running {
    pub fn options(&self) -> Result<eval::Options> {
        let access = eval::Access { gpu_layers: self.runtime.ngl, timeout: self.timeout, ..eval::Access::default() };
        Ok(eval::Options { uses_llama: self.runtime.is_llama()?, access, ..self.options.clone() })
    }
}

#[derive(Args)]
pub struct Eval {
    /// The build. With --from it may be left out, and is then found from the results
    #[arg(value_name = "REF", required_unless_present = "from")]
    reference: Option<String>,
    /// The text or tasks to score it on
    #[arg(long, value_name = "REF", required_unless_present = "from")]
    battery: Option<String>,
    /// Measure KLD against this model [default: the build's unquantized source]
    #[arg(long, value_name = "REF")]
    against: Option<String>,
    /// Measure PPL alone, in half the time
    #[arg(long, conflicts_with = "against")]
    no_kld: bool,
    /// Run again even if the score is on record. Every draw counts
    #[arg(long)]
    rerun: bool,
    /// Record another harness's results, or a folder of them, or judge a file of completions
    #[arg(long, value_name = "FILE", conflicts_with_all = ["against", "server", "rerun", "limit", "samples", "temperature"])]
    from: Option<PathBuf>,
    /// Declares how the model was run, where the file or the server does not say
    #[arg(long, value_name = "LABEL", value_parser = values::message)]
    harness: Option<String>,
    /// Which score to take from a file that has several
    #[arg(long, value_name = "NAME", requires = "from")]
    metric: Option<String>,
    #[command(flatten)]
    record: Record,
    /// Ask this OpenAI-compatible server, with the key in SCRUPLE_API_KEY [default: start llama-server]
    #[arg(long, value_name = "URL", help_heading = "Options for a server")]
    server: Option<String>,
    /// Which of its models to ask
    #[arg(long, value_name = "NAME", requires = "server", help_heading = "Options for a server")]
    server_model: Option<String>,
    #[command(flatten)]
    running: Running,
}

impl Eval {
    fn run(self, repo: &mut Repo) -> Result<Output> {
        let recording = self.record.recording();
        let Some(file) = &self.from else {
            let mut run = self.running.options()?;
            let api_key = std::env::var("SCRUPLE_API_KEY").ok().filter(|key| !key.is_empty());
            run.access = eval::Access {
                server: self.server,
                server_model: self.server_model,
                label: self.harness,
                api_key,
                ..run.access
            };
            let unnamed = if self.no_kld { KldReference::None } else { KldReference::Source };
            let options =
                EvalOptions { run, reference: self.against.map_or(unnamed, KldReference::Named), rerun: self.rerun };
            return Output::of(&workflow::eval(
                repo,
                &self.reference.unwrap_or_default(),
                &self.battery.unwrap_or_default(),
                &options,
                recording,
            )?);
        };
        let options = ImportOptions { harness: self.harness, metric: self.metric, battery: self.battery };
        match &self.reference {
            Some(build) => Output::of(&workflow::import_results(repo, build, file, &options, recording)?),
            None => Output::of(&workflow::import_folder(repo, file, &options, recording)?),
        }
    }
}

/// The battery that a comparison is on, and whether to run it.
#[derive(Args)]
pub struct Ground {
    /// The task battery, if the builds share several
    #[arg(long, value_name = "REF")]
    battery: Option<String>,
    /// Score what is missing on this battery, and no more than is needed
    #[arg(long, value_name = "BATTERY", conflicts_with = "battery")]
    run: Option<String>,
    #[command(flatten)]
    running: Running,
}

impl Ground {
    fn split(self) -> Result<(Option<String>, Option<eval::Options>)> {
        let options = self.running.options()?;
        if self.run.is_none() && !options.arguments().is_empty() {
            return Err(Error::input(format!("nothing is run, so{} would mean nothing", options.arguments()))
                .hint("add --run BATTERY, or choose scores with --protocol"));
        }
        let options = self.run.is_some().then_some(options);
        Ok((self.run.or(self.battery), options))
    }
}

#[derive(Args)]
pub struct Duel {
    #[arg(value_name = "A")]
    a: String,
    #[arg(value_name = "B")]
    b: String,
    /// Call them equivalent if the whole interval is within this many percentage points
    #[arg(long, value_name = "POINTS", value_parser = values::points)]
    margin: Option<f64>,
    /// The protocol, if they share several on one battery
    #[arg(long, value_name = "ID")]
    protocol: Option<String>,
    #[command(flatten)]
    record: Record,
    #[command(flatten)]
    ground: Ground,
}

#[derive(Args)]
pub struct Bisect {
    path: String,
    /// A revision where it was good [default: its first version]
    #[arg(long, value_name = "REV")]
    good: Option<String>,
    #[command(flatten)]
    record: Record,
    #[command(flatten)]
    ground: Ground,
}

#[derive(Args)]
pub struct Ledger {
    /// The standings at this revision [default: the work tree]
    #[arg(value_name = "REV")]
    revision: Option<String>,
    /// Include every branch
    #[arg(long, conflicts_with = "revision")]
    all: bool,
    /// Only builds of the same descent as this one
    #[arg(long, value_name = "REF")]
    family: Option<String>,
    /// In MiB, or with a unit
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    min_size: Option<u64>,
    /// In MiB, or with a unit
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    max_size: Option<u64>,
    /// Only these verification or identity statuses
    #[arg(long, value_name = "STATUS", value_delimiter = ',', ignore_case = true, value_parser = STATUSES)]
    status: Vec<String>,
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    format: Format,
    /// Find the scores in this document that no record supports
    #[arg(long, value_name = "FILE", conflicts_with = "format")]
    check: Option<PathBuf>,
}

impl Ledger {
    fn run(self, repo: &mut Repo) -> Result<Output> {
        let scope = self.revision.map_or(if self.all { Scope::All } else { Scope::WorkTree }, Scope::Revision);
        let filter = Filter { family: None, min_size: self.min_size, max_size: self.max_size, statuses: self.status };
        let options = LedgerOptions { scope, family: self.family, filter };
        match self.check {
            Some(file) => Output::of(&workflow::check_claims(repo, &file, options)?),
            None => Output::of(&report::ShownLedger { ledger: workflow::ledger(repo, options)?, format: self.format }),
        }
    }
}

#[derive(Args)]
pub struct Gate {
    /// What the change is measured against, and where the policy is read
    #[arg(long, value_name = "REV")]
    base: String,
    /// The change
    #[arg(long, value_name = "REV", default_value = "HEAD")]
    head: String,
    /// Verify and score here whatever this machine has not seen run. This needs the weights
    #[arg(long)]
    run: bool,
    /// How many layers llama.cpp puts on the GPU [default: as many as fit]
    #[arg(long, value_name = "N", requires = "run")]
    ngl: Option<u32>,
    /// Write a Markdown summary here
    #[arg(long, value_name = "FILE")]
    summary: Option<PathBuf>,
    /// Write JUnit XML here
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    #[command(flatten)]
    record: Record,
}

impl Gate {
    fn run(self, repo: &mut Repo) -> Result<Output> {
        let run = GateRun {
            access: eval::Access { gpu_layers: self.ngl, ..eval::Access::default() },
            recording: self.record.recording(),
        };
        let gate = workflow::gate(repo, &self.base, &self.head, self.run.then_some(&run))?;
        // CI systems hand over a file that they already have open, so it is written in place.
        for (file, text) in [(self.summary, report::gate_markdown(&gate)), (self.junit, report::gate_junit(&gate))] {
            file.iter().try_for_each(|file| {
                crate::IoContext::cannot(std::fs::write(repo.locate(file), &text), "write", file)
            })?;
        }
        Output::of(&gate)
    }
}

impl Judge {
    pub fn run(self, repo: &mut Repo) -> Result<Output> {
        match self {
            Self::Battery(Battery::Add { kind, file, output, rule, keep }) => {
                Output::of(&workflow::add_battery(repo, &kind, file.as_deref(), rule, &keep.delivery(repo, &output)?)?)
            }
            Self::Eval(args) if args.running.runtime.runtime == Some(Runtime::Scruple) && args.server.is_some() => {
                Err(Error::input("--server and --runtime scruple name two runtimes").hint("leave out one"))
            }
            Self::Eval(args) => args.run(repo),
            Self::Duel(args) => {
                let (battery, run) = args.ground.split()?;
                let options = DuelOptions { margin: args.margin, protocol: args.protocol, battery, run };
                Output::of(&workflow::duel(repo, [&args.a, &args.b], &options, args.record.recording())?)
            }
            Self::Ledger(args) => args.run(repo),
            Self::Trace { reference, reverse, mermaid } => match workflow::trace(repo, &reference, reverse)? {
                trace if mermaid => Output::of(&Text { text: report::mermaid(&trace) }),
                trace => Output::of(&trace),
            },
            Self::Bisect(args) => {
                let (battery, run) = args.ground.split()?;
                let run = run.map(|run| EvalOptions { run, ..EvalOptions::default() });
                Output::of(&workflow::bisect(
                    repo,
                    &args.path,
                    args.good.as_deref(),
                    battery.as_deref(),
                    run.as_ref(),
                    args.record.recording(),
                )?)
            }
            Self::Gate(args) => args.run(repo),
            Self::Waive { reference, message, record } => {
                Output::of(&workflow::waive(repo, &reference, &message, record.recording())?)
            }
            Self::Report { output, diff, no_completions } => {
                if !["html", "htm"]
                    .iter()
                    .any(|extension| crate::text::has_extension(&output.to_string_lossy(), extension))
                {
                    return Err(
                        Error::input(format!("{} is not the name of a page", output.display())).hint("end it in .html")
                    );
                }
                let page = report::html(&workflow::overview(repo, diff.first().zip(diff.get(1)), !no_completions)?);
                durable::write(&repo.locate(&output), page.as_bytes())?;
                Output::of(&report::Written { files: vec![output] })
            }
        }
    }
}
