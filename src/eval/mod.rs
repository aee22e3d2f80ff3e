//! Scores a model on a battery, with scruple's own forward pass.

mod lambada;
mod logits;
mod text;

use serde::{Deserialize, Serialize};

use crate::format::Model;
use crate::progress::Progress;
use crate::record::{ArtifactId, Measure, Protocol};
use crate::runtime::{Decoder, Tokenizer};
use crate::{Error, Result};

/// One kind of battery.
pub struct Kind {
    pub name: &'static str,
    /// What one scored item is called, and the option that limits their number.
    pub item: &'static str,
    /// Checks a user's file and puts it in one canonical form, so that how it was saved does not
    /// change its id. The second argument names the file.
    pub prepare: fn(&str, &str) -> Result<String>,
    /// A small battery that comes with scruple, as a user's file.
    pub sample: fn() -> String,
    plan: fn(Setup) -> Result<Box<dyn Evaluation>>,
}

pub static KINDS: [Kind; 2] = [
    Kind { name: "text", item: "chunk", prepare: text::prepare, sample: text::sample, plan: text::plan },
    Kind { name: "lambada", item: "task", prepare: lambada::prepare, sample: lambada::sample, plan: lambada::plan },
];

/// The parameters of a battery's record.
#[derive(Serialize, Deserialize)]
pub struct BatteryParameters {
    pub kind: String,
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
        self.item == "chunk"
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// Scores only this many chunks or tasks, from the start.
    pub limit: Option<usize>,
    /// The most tokens that the model sees at once.
    pub context: Option<usize>,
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
    fn open(model: &Model) -> Result<Self> {
        Ok(Self { decoder: Decoder::open(model)?, tokenizer: Tokenizer::open(model)? })
    }

    fn name(&self) -> &str {
        self.decoder.network.model.name()
    }
}

struct Setup<'a> {
    subject: Runner,
    reference: Option<(Runner, ArtifactId)>,
    battery: &'a Battery,
    options: Options,
}

impl Setup<'_> {
    /// The requested context, or `default` as far as the model allows.
    fn context(&self, default: usize) -> Result<usize> {
        let most = self.subject.decoder.network.hyper.context;
        match self.options.context.unwrap_or(default.min(most)) {
            context if (4..=most).contains(&context) => Ok(context),
            context => Err(Error::input(format!("{} cannot take a context of {context}", self.subject.name()))
                .hint(format!("give --context from 4 to {most}"))),
        }
    }

    fn protocol(&self, scorer: &str, sampling: &str, context: usize, items: usize) -> Protocol {
        let (scorer, runtime, sampling) = (scorer.into(), crate::runtime::VERSION.into(), sampling.into());
        Protocol { battery: self.battery.id, scorer, runtime, sampling, context, items, tokens: None, reference: None }
    }
}

/// A run that is ready to start, and whose protocol is known.
pub trait Evaluation {
    fn protocol(&self) -> &Protocol;
    fn run(&self, progress: &dyn Progress) -> Result<Measure>;
}

/// Tokenizes the battery and reads no weights. `reference` is what KLD is measured against.
pub fn plan(
    model: &Model,
    reference: Option<(&Model, ArtifactId)>,
    battery: &Battery,
    options: Options,
) -> Result<Box<dyn Evaluation>> {
    let reference = reference.map(|(model, id)| Runner::open(model).map(|runner| (runner, id))).transpose()?;
    (battery.kind.plan)(Setup { subject: Runner::open(model)?, reference, battery, options })
}
