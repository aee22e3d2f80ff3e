//! The commands and their options.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};

use super::values;
use crate::tensor::Dtype;

const REFERENCES: &str = "\
A REF names an artifact: a path, REV:PATH as in git, an id or its prefix, or hf://ORG/NAME[@REV].

Exit codes: 0 done, 1 a check said no, 2 bad input or refused, 3 quarantine, 4 the environment failed.

New here? `scruple tour` runs the whole job on two small real models.";

/// Version control for model builds: store, merge, quantize, verify and duel models in git.
#[derive(Parser)]
#[command(name = "scruple", version, after_help = REFERENCES, max_term_width = 110)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub global: Global,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Options for every command")]
pub struct Global {
    /// Run as if started in DIR
    #[arg(short = 'C', global = true, value_name = "DIR", default_value = ".", hide_default_value = true)]
    pub folder: PathBuf,
    /// Print the result as one JSON value
    #[arg(long, global = true)]
    pub json: bool,
    /// Show no progress and no warnings
    #[arg(long, short, global = true)]
    pub quiet: bool,
    /// Use this many threads [default: all processors]
    #[arg(long, global = true, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,
}

#[derive(Args)]
pub struct Record {
    /// Stage the records without committing them
    #[arg(long)]
    pub no_commit: bool,
}

#[derive(Args)]
pub struct Keep {
    #[command(flatten)]
    pub record: Record,
    /// Keep the result in the store only
    #[arg(long)]
    pub no_checkout: bool,
}

#[derive(Args)]
pub struct Checks {
    /// How far a layer's norm may lie outside its sources', as 20% or 0.2
    #[arg(long, value_name = "MARGIN", default_value = "20%", value_parser = values::fraction)]
    pub norm_margin: f64,
}

#[derive(Args)]
pub struct Build {
    #[command(flatten)]
    pub keep: Keep,
    /// Skip verification of the result
    #[arg(long)]
    pub no_verify: bool,
    #[command(flatten)]
    pub checks: Checks,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Runtime {
    Scruple,
    #[value(name = "llama.cpp")]
    Llama,
}

#[derive(Args)]
pub struct RuntimeChoice {
    /// What runs the model. llama.cpp covers more architectures, and can use a GPU
    #[arg(long, value_name = "NAME")]
    pub runtime: Option<Runtime>,
    /// How many layers llama.cpp puts on the GPU [default: as many as fit]
    #[arg(long, value_name = "N")]
    pub ngl: Option<u32>,
}

impl RuntimeChoice {
    pub fn is_llama(&self) -> crate::Result<bool> {
        match (self.runtime, self.ngl) {
            (Some(Runtime::Scruple), Some(_)) => {
                Err(crate::Error::input("scruple's own runtime uses no GPU")
                    .hint("give --runtime llama.cpp with --ngl"))
            }
            (runtime, layers) => Ok(runtime == Some(Runtime::Llama) || layers.is_some()),
        }
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Set up a repository, with `git init` where needed
    #[command(after_help = "Examples:\n  scruple init my-models\n  scruple init --store /mnt/big/my-models")]
    Init {
        /// Start a repository of its own here [default: the current repository, or the current folder]
        dir: Option<PathBuf>,
        /// Keep the weights in this new or empty folder, moving any that are stored
        #[arg(long, value_name = "DIR")]
        store: Option<PathBuf>,
    },
    /// Store files or folders, and stage their sidecars
    #[command(after_help = "Example:\n  scruple add models/tuned --parent models/base")]
    Add {
        #[arg(required = true, value_name = "PATH")]
        paths: Vec<String>,
        /// What they were made from (repeatable)
        #[arg(long, value_name = "REF")]
        parent: Vec<String>,
        /// Free each copy once it is safely stored, before the next is read
        #[arg(long)]
        drop: bool,
    },
    /// Add the given paths and every changed artifact, then commit
    #[command(after_help = "Example:\n  scruple commit -m \"Train another epoch\" models/tuned")]
    Commit {
        /// The commit message
        #[arg(short, long, value_parser = values::message)]
        message: String,
        #[arg(value_name = "PATH")]
        paths: Vec<String>,
    },
    /// Store and commit an outside path or a Hugging Face model
    #[command(after_help = "Example:\n  scruple import hf://HuggingFaceTB/SmolLM2-135M -o models/base")]
    Import {
        /// A file or folder, perhaps in the Hub cache or tracked by git-lfs or DVC; or hf://ORG/NAME[@REV][/FILE]
        source: String,
        /// Where to track it
        #[arg(short, long, value_name = "PATH")]
        output: String,
        /// What it was made from (repeatable)
        #[arg(long, value_name = "REF")]
        parent: Vec<String>,
        /// Import only the files as they are, even if git-lfs or DVC has their earlier versions
        #[arg(long)]
        no_history: bool,
        #[command(flatten)]
        keep: Keep,
    },
    /// Make copies match their sidecars, restore a version, or export one
    #[command(
        after_help = "Examples:\n  scruple checkout\n  scruple checkout HEAD~3:models/tuned\n  scruple checkout main:builds/chat.gguf -o ../chat.gguf"
    )]
    Checkout {
        /// What to check out [default: everything that was not dropped]
        #[arg(value_name = "REF")]
        references: Vec<String>,
        /// Write an untracked copy here instead
        #[arg(short, long, value_name = "DEST", requires = "references")]
        output: Option<PathBuf>,
        /// Overwrite unsaved changes
        #[arg(long)]
        force: bool,
    },
    /// Show how each copy stands against its sidecar
    #[command(after_help = "Example:\n  scruple status")]
    Status,
    /// Show the history of artifacts and findings
    #[command(after_help = "Examples:\n  scruple log builds/chat.gguf\n  scruple log --graph")]
    Log {
        /// Only this artifact's history
        path: Option<String>,
        /// Draw what was made from what, in place of commits
        #[arg(long)]
        graph: bool,
        /// Show at most this many commits
        #[arg(short = 'n', long, value_name = "N", conflicts_with = "graph")]
        limit: Option<usize>,
    },
    /// Show one record: its ids, inputs, files and findings
    #[command(after_help = "Example:\n  scruple show builds/chat.gguf")]
    Show {
        #[arg(value_name = "REF")]
        reference: String,
        /// Print a Hugging Face model card instead
        #[arg(long)]
        card: bool,
    },
    /// Compare two artifacts: tensors, layers, configuration and tokenizer
    #[command(
        after_help = "Examples:\n  scruple diff models/base models/tuned\n  scruple diff models/tuned    # its unsaved edits"
    )]
    Diff {
        #[arg(value_name = "A")]
        a: String,
        /// A path with unsaved edits means its copy [default: A's copy]
        #[arg(value_name = "B")]
        b: Option<String>,
        /// List every changed tensor, not just the most changed
        #[arg(long)]
        tensors: bool,
    },
    /// Free a copy that is safely stored, until it is checked out by name
    #[command(after_help = "Example:\n  scruple drop models/base")]
    Drop {
        #[arg(required = true, value_name = "PATH")]
        paths: Vec<String>,
    },
    /// Rename an artifact, keeping its lineage and scores
    #[command(after_help = "Example:\n  scruple mv models/tuned models/chat")]
    Mv { from: String, to: String },
    /// Stop tracking artifacts, leaving their copies and history
    #[command(after_help = "Example:\n  scruple rm builds/old.gguf")]
    Rm {
        #[arg(required = true, value_name = "PATH")]
        paths: Vec<String>,
    },
    /// Show the space that each artifact takes in the store
    #[command(after_help = "Example:\n  scruple du")]
    Du,
    /// Check every record and every stored block
    #[command(after_help = "Example:\n  scruple fsck")]
    Fsck {
        /// Check this remote instead, by downloading all of it [default: origin, or the only one]
        #[arg(long, value_name = "NAME")]
        remote: Option<Option<String>>,
    },
    /// Let `gc` free the weights of old versions. Their records and scores stay
    #[command(
        after_help = "Examples:\n  scruple forget HEAD~5:models/tuned\n  scruple forget models/tuned --keep-last 3"
    )]
    Forget {
        #[arg(required = true, value_name = "REF")]
        references: Vec<String>,
        /// Release all but the last N versions of these paths, sparing those at a branch or tag
        #[arg(long, value_name = "N")]
        keep_last: Option<usize>,
    },
    /// Free what was forgotten, and what no record has named for two weeks
    #[command(after_help = "Example:\n  scruple gc --dry-run")]
    Gc {
        /// Say what would be freed
        #[arg(long)]
        dry_run: bool,
        /// How long to keep what no record names, from when `gc` first finds it so
        #[arg(long, value_name = "DAYS", default_value_t = 14)]
        grace_days: u32,
    },
    /// Replay a record, through its ancestors if need be, and confirm its id
    #[command(after_help = "Example:\n  scruple rebuild builds/chat.gguf")]
    Rebuild {
        #[arg(value_name = "REF")]
        reference: String,
    },

    /// Run a mergekit recipe, then verify the result
    #[command(after_help = "Example:\n  scruple merge slerp.yml -o models/blend")]
    Merge {
        /// A mergekit recipe whose model names are REFs
        recipe: PathBuf,
        /// Where to track the result
        #[arg(short, long, value_name = "PATH", required_unless_present = "dry_run")]
        output: Option<String>,
        /// Seeds the random methods
        #[arg(long, alias = "random-seed", default_value_t = 0, value_name = "N")]
        seed: u64,
        /// The most that one shard holds, in MiB or with a unit
        #[arg(long, value_name = "SIZE", default_value = "5GB", value_parser = values::size)]
        shard_size: u64,
        /// Cut embeddings of different sizes down to the smallest
        #[arg(long)]
        unsafe_truncate_embeddings: bool,
        /// Print the parameters of each tensor, and build nothing
        #[arg(long)]
        dry_run: bool,
        /// mergekit needs this for adapters; scruple folds them in as it reads
        #[arg(long, hide = true)]
        lora_merge_cache: Option<PathBuf>,
        #[command(flatten)]
        build: Build,
    },
    /// Take blocks of a GGUF model from donors, or average them
    #[command(
        after_help = "Examples:\n  scruple fuse base.gguf --donor b=coder.gguf --map 15-17:b:ffn+attn,29:b -o fused.gguf\n  scruple fuse base.gguf --donor b=coder.gguf --propose 4"
    )]
    Fuse(Fuse),
    /// Append a multi-token prediction head to a Qwen3.5 GGUF model
    #[command(after_help = "Example:\n  scruple graft tuned.gguf --head models/original -o tuned-mtp.gguf")]
    Graft {
        #[arg(value_name = "REF")]
        reference: String,
        /// A checkpoint with `mtp.*` tensors, or a GGUF file with a head
        #[arg(long, value_name = "REF")]
        head: String,
        /// Take the four `nextn` tensors from here instead
        #[arg(long, value_name = "REF")]
        nextn: Option<String>,
        /// Where to track the result
        #[arg(short, long, value_name = "PATH.gguf")]
        output: String,
        #[command(flatten)]
        build: Build,
    },
    /// Convert a Hugging Face checkpoint to GGUF
    #[command(after_help = "Example:\n  scruple convert models/blend -o builds/blend-bf16.gguf")]
    Convert {
        #[arg(value_name = "REF")]
        reference: String,
        /// Where to track the result
        #[arg(short, long, value_name = "PATH.gguf")]
        output: String,
        /// bf16, f16 or f32 [default: the checkpoint's own, which loses nothing]
        #[arg(long = "type", value_name = "TYPE", value_parser = |name: &str| Dtype::among(name, crate::convert::TYPES.into_iter()))]
        dtype: Option<Dtype>,
        /// llama.cpp's name for the tokenizer's splitting rules [default: found from the rules]
        #[arg(long, value_name = "NAME")]
        pre_tokenizer: Option<String>,
        #[command(flatten)]
        build: Build,
    },
    /// Measure a model for the quantizer: its activations, and how much each tensor matters
    #[command(after_help = "Example:\n  scruple calibrate models/blend -o calibrations/blend")]
    Calibrate(super::quantize::Calibrate),
    /// Build a quantized GGUF from a checkpoint or a GGUF
    #[command(
        after_help = "Examples:\n  scruple quantize models/blend --type Q4_K_M -o builds/blend.gguf\n  scruple quantize models/blend --size 6800 -o builds/blend.gguf"
    )]
    Quantize(Box<super::quantize::Quantize>),
    /// Measure what lowering each group of tensors costs, and train a predictor on that
    #[command(
        after_help = "Example:\n  scruple damage models/blend --battery batteries/wiki.txt --chunks 8 --gnom gnom.json"
    )]
    Damage(Box<super::quantize::Damage>),
    /// Show the types of a build's tensors
    #[command(after_help = "Example:\n  scruple audit builds/blend.gguf --big 10")]
    Audit(super::quantize::Audit),

    /// Run the six validation checks on a model or GGUF
    #[command(after_help = "Example:\n  scruple verify models/blend")]
    Verify {
        #[arg(value_name = "REF")]
        reference: String,
        /// Also compare it with this reference
        #[arg(long, value_name = "REF")]
        golden: Option<String>,
        #[command(flatten)]
        checks: Checks,
        #[command(flatten)]
        record: Record,
    },
    /// Settle a quarantine
    #[command(after_help = "Example:\n  scruple review models/blend --accept -m \"The larger norms are intended\"")]
    Review {
        #[arg(value_name = "REF")]
        reference: String,
        /// Let it stand as a PASS
        #[arg(long, conflicts_with = "reject", required_unless_present = "reject")]
        accept: bool,
        /// Make it a FAIL
        #[arg(long)]
        reject: bool,
        /// The reason, which is recorded
        #[arg(short, long, value_name = "WHY", value_parser = values::message)]
        message: String,
        #[command(flatten)]
        record: Record,
    },
    /// Pin reference models, and check builds against them
    #[command(subcommand, after_help = "Example:\n  scruple golden add models/blend -o golden/blend")]
    Golden(Golden),
    #[command(flatten)]
    Judge(super::judge::Judge),
    #[command(flatten)]
    Share(super::share::Share),
    /// Clone a git repository, and fetch and check out its artifacts
    #[command(after_help = "Example:\n  scruple clone git@example.com:team/models.git")]
    Clone {
        #[arg(value_name = "GIT_URL")]
        url: String,
        dir: Option<PathBuf>,
        /// Fetch no weights. Commands then fetch what they need
        #[arg(long)]
        no_checkout: bool,
    },
    /// Build and score a grid of merges and quantizations, here or on a Ray cluster
    #[command(after_help = "Example:\n  scruple sweep alpha.yml --ray http://127.0.0.1:8265")]
    Sweep(super::sweep::Sweep),
    /// Do one job of a sweep, on a cluster's worker
    #[command(hide = true)]
    Job { remote: String, key: String },
    /// Print a shell's completions
    #[command(after_help = "Example:\n  scruple completions bash")]
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a folder
    #[command(after_help = "Example:\n  scruple man ~/.local/share/man/man1")]
    Man { dir: PathBuf },
    /// Run the whole job on two small real models, printing each command
    #[command(after_help = "It downloads 540 MB from Hugging Face once.\n\nExample:\n  scruple tour")]
    Tour {
        /// A new or empty folder [default: scruple-tour]
        dir: Option<PathBuf>,
    },
}

#[derive(Args)]
pub struct Fuse {
    /// The base, which is donor `a`
    #[arg(value_name = "REF")]
    pub reference: String,
    /// Another donor (repeatable)
    #[arg(long, required = true, value_name = "LETTER=REF", value_parser = values::donor)]
    pub donor: Vec<(String, String)>,
    /// BLOCK[-BLOCK]:DONOR[:TISSUE[+TISSUE]],... where a tissue is ffn, attn, ssm, norm or ln
    #[arg(long)]
    pub map: Option<String>,
    /// Blocks to average, such as 0-8,11
    #[arg(long, value_name = "BLOCKS")]
    pub soup: Option<String>,
    /// The donors to average [default: all]
    #[arg(long, value_name = "LETTERS", value_delimiter = ',', requires = "soup")]
    pub soup_from: Vec<String>,
    /// Blocks to take from `b`
    #[arg(long, value_name = "BLOCKS")]
    pub swap: Option<String>,
    /// Take the odd blocks from `b`
    #[arg(long, conflicts_with = "swap")]
    pub interleave: bool,
    /// Refuse, before writing anything, unless the donors resolve to exactly this map
    #[arg(long, value_name = "MAP")]
    pub expect: Option<String>,
    /// Print a map of the N blocks that the donors changed most, and build nothing
    #[arg(long, value_name = "N", conflicts_with_all = ["map", "soup", "swap", "interleave", "expect", "dry_run"])]
    pub propose: Option<NonZeroUsize>,
    /// Print where each block comes from, and build nothing
    #[arg(long, alias = "dry")]
    pub dry_run: bool,
    /// Where to track the result
    #[arg(short, long, value_name = "PATH.gguf", required_unless_present_any = ["dry_run", "propose"])]
    pub output: Option<String>,
    #[command(flatten)]
    pub build: Build,
}

#[derive(Subcommand)]
pub enum Golden {
    /// Pin a model as a reference. It takes no extra space in the store
    #[command(after_help = "Example:\n  scruple golden add models/blend -o golden/blend")]
    Add {
        #[arg(value_name = "REF")]
        reference: String,
        /// Where to track the reference
        #[arg(short, long, value_name = "PATH")]
        output: String,
        /// Allowed error over the largest reference value [default: 1e-5 for fp32, 1e-3 for narrower types]
        #[arg(long, value_name = "FRACTION", value_parser = values::fraction)]
        tolerance: Option<f64>,
        #[command(flatten)]
        keep: Keep,
    },
    /// Compare a build with a reference, or replay the reference's operation and compare that
    #[command(after_help = "Examples:\n  scruple golden check\n  scruple golden check golden/blend models/blend")]
    Check {
        /// The reference [default: all of them]
        golden: Option<String>,
        /// The build [default: a replay]
        #[arg(value_name = "REF")]
        reference: Option<String>,
        #[command(flatten)]
        record: Record,
    },
    /// Replace a reference, in a commit that can be reviewed
    #[command(after_help = "Example:\n  scruple golden regenerate golden/blend models/blend")]
    Regenerate {
        /// The reference's path
        golden: String,
        /// The new content [default: a replay]
        #[arg(value_name = "REF")]
        reference: Option<String>,
        #[command(flatten)]
        keep: Keep,
    },
}
