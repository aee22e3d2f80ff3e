//! Scores a model on a battery: with scruple's own forward pass, llama.cpp's programs, or a server.

mod exam;
pub mod foreign;
mod journal;
mod lambada;
mod logits;
mod options;
mod sandbox;
mod served;
mod serving;
mod subject;
mod text;

use serde::{Deserialize, Serialize};

pub use exam::matching::Rule;
pub use journal::Answer;
pub use options::{Access, Options};
pub use served::{Completions, Generation};
pub use subject::Subject;
pub use text::sample as sample_text;

use crate::record::{ArtifactId, Identity, Measure, Protocol};
use crate::runtime::{Decoder, Tokenizer};
use crate::workshop::Workshop;
use crate::{Error, Result};
use exam::{Exam, choice, code, matching};

enum Method {
    Text,
    Lambada,
    /// Reads the battery as questions for a server.
    Served(fn(&Battery) -> Result<Box<dyn Exam>>),
}

/// A user's file.
pub struct File<'a> {
    pub text: &'a str,
    pub name: &'a str,
    /// For a `match` battery.
    pub rule: Option<Rule>,
}

/// One kind of battery.
pub struct Kind {
    pub name: &'static str,
    /// Checks a user's file and puts it in one canonical form, so that how it was saved does not change its id.
    pub prepare: fn(&File) -> Result<String>,
    /// A small battery that comes with scruple, as a user's file.
    pub sample: Option<fn() -> String>,
    method: Method,
}

const fn served(
    name: &'static str,
    prepare: fn(&File) -> Result<String>,
    open: fn(&Battery) -> Result<Box<dyn Exam>>,
) -> Kind {
    Kind { name, prepare, sample: None, method: Method::Served(open) }
}

pub static KINDS: [Kind; 7] = [
    Kind { name: "text", prepare: text::prepare, sample: Some(text::sample), method: Method::Text },
    Kind { name: "lambada", prepare: lambada::prepare, sample: Some(lambada::sample), method: Method::Lambada },
    served("humaneval", code::prepare, code::open),
    served(crate::record::STRICT_SCORER, code::prepare_plus, code::open),
    served("gpqa", choice::prepare_gpqa, choice::open),
    served("choice", choice::prepare, choice::open),
    served("match", matching::prepare, matching::open),
];

/// The parameters of a battery's record.
#[derive(Serialize, Deserialize)]
pub struct BatteryParameters {
    pub kind: String,
    /// The tasks' ids, unless they just count from 1. Their text is in the store alone.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tasks: Vec<String>,
}

impl BatteryParameters {
    pub fn new(kind: &str, ids: Vec<String>) -> Self {
        let is_counting = ids.iter().zip(1..).all(|(id, number)| *id == number.to_string());
        Self { kind: kind.into(), tasks: if is_counting { Vec::new() } else { ids } }
    }

    pub fn task_id(&self, place: usize) -> String {
        self.tasks.get(place).cloned().unwrap_or_else(|| (place + 1).to_string())
    }
}

impl Kind {
    pub fn named(name: &str) -> Result<&'static Self> {
        KINDS.iter().find(|kind| kind.name.eq_ignore_ascii_case(name)).ok_or_else(|| {
            Error::input(format!("unknown battery kind {name}"))
                .hint(crate::text::suggest(name, KINDS.iter().map(|kind| kind.name)))
        })
    }

    /// Whether it gives PPL and KLD rather than outcomes.
    pub fn is_text(&self) -> bool {
        matches!(self.method, Method::Text)
    }

    /// Whether it judges the completions that a build has given already, where there are any.
    pub fn rescores(&self) -> bool {
        self.name == crate::record::STRICT_SCORER
    }

    /// The ids of the tasks in a battery's canonical form.
    pub fn task_ids(&self, content: &str) -> Vec<String> {
        #[derive(Deserialize)]
        struct Named {
            id: String,
        }
        let id = |(line, number): (&str, usize)| {
            serde_json::from_str(line).map_or(number.to_string(), |task: Named| task.id)
        };
        content.lines().zip(1..).filter(|_| !self.is_text()).map(id).collect()
    }
}

pub struct Battery {
    pub kind: &'static Kind,
    pub id: ArtifactId,
    pub name: String,
    pub content: String,
}

struct Runner {
    decoder: Decoder,
    tokenizer: Tokenizer,
}

impl Runner {
    fn open(subject: &Subject) -> Result<Self> {
        let model = subject.model()?;
        Ok(Self { decoder: Decoder::open(&model)?, tokenizer: Tokenizer::open(&model)? })
    }

    fn name(&self) -> &str {
        self.decoder.network.model.name()
    }

    /// The requested context, or `default` as far as the model allows.
    fn context(&self, options: &Options, default: usize) -> Result<usize> {
        let most = self.decoder.network.hyper.context;
        match options.context.unwrap_or(default.min(most)) {
            context if (4..=most).contains(&context) => Ok(context),
            context => Err(Error::input(format!("{} cannot take a context of {context}", self.name()))
                .hint(format!("give --context from 4 to {most}"))),
        }
    }
}

/// A run that is ready to start.
pub trait Evaluation {
    /// llama-perplexity counts the chunks itself, so `items` is final only after the run.
    fn protocol(&self) -> &Protocol;

    fn identity(&self) -> Identity {
        Identity::Verified
    }

    /// Scores the tasks at these places in the battery, or else everything. No task is run twice.
    fn run(&mut self, tasks: Option<&[usize]>) -> Result<Measure>;

    /// What the model answered, once everything has run.
    fn completions(&self) -> Option<Completions> {
        None
    }

    /// Called once the score is on record, so that the next run is a new one.
    fn forget_progress(&mut self) {}
}

pub struct Setup<'a> {
    pub subject: &'a Subject,
    /// What KLD is measured against.
    pub reference: Option<&'a Subject>,
    pub battery: &'a Battery,
    pub options: &'a Options,
    pub workshop: Workshop,
}

impl<'a> Setup<'a> {
    /// Reads no weights, and starts no server.
    pub fn plan(self) -> Result<Box<dyn Evaluation + 'a>> {
        self.options.require_fit(self.battery)?;
        match self.battery.kind.method {
            Method::Text if self.options.uses_llama => text::plan_in_llama(self),
            Method::Text => text::plan(self),
            Method::Lambada => lambada::plan(self),
            Method::Served(open) => served::plan(open(self.battery)?, self),
        }
    }

    /// Judges answers that the model has given already.
    pub fn rescore(self, completions: Completions) -> Result<Box<dyn Evaluation + 'a>> {
        match self.battery.kind.method {
            Method::Served(open) => served::rescore(open(self.battery)?, self, completions),
            _ => Err(Error::input(format!("{} does not judge completions", self.battery.name))
                .hint("name the battery that they answer")),
        }
    }
}
