//! How a battery is run.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Battery, Method};
use crate::record::to_json;
use crate::{Error, Result};

const MOST_SAMPLES: u32 = 1000;
const MOST_PARALLEL: usize = 256;

/// A score's record keeps these, so that it can be run again for another build.
#[derive(Clone, Debug, Default, Serialize, Deserialize, clap::Args)]
#[serde(default)]
pub struct Options {
    /// Score only the first N tasks, or chunks of a text
    #[arg(long, visible_alias = "chunks", value_name = "N")]
    pub limit: Option<std::num::NonZeroUsize>,
    /// The most tokens that the model sees at once [default: 512 for a text, 1024 for lambada, 8192 for a server]
    #[arg(long, value_name = "TOKENS")]
    pub context: Option<usize>,
    #[arg(skip)]
    #[serde(rename = "runtime")]
    pub uses_llama: bool,
    /// The most tokens in an answer [default: 2048, or half the context]
    #[arg(long, value_name = "N", help_heading = "Options for a server")]
    pub max_tokens: Option<std::num::NonZeroUsize>,
    /// Continue the prompt with no chat template, as base models need
    #[arg(long, help_heading = "Options for a server")]
    pub raw: bool,
    /// Requests in flight at once. More is faster, but can change even greedy answers [default: 1]
    #[arg(long, value_name = "N", help_heading = "Options for a server")]
    pub parallel: Option<usize>,
    /// Draw this many answers to each task, instead of the one greedy answer
    #[arg(long, value_name = "N", help_heading = "Options for a server")]
    pub samples: Option<u32>,
    /// Draw at this temperature [default with --samples: 1]
    #[arg(long, value_name = "T", help_heading = "Options for a server")]
    pub temperature: Option<f64>,
    /// [default when drawing: 0.95]
    #[arg(long, value_name = "P", help_heading = "Options for a server", hide_short_help = true)]
    pub top_p: Option<f64>,
    /// [default when drawing: 20]
    #[arg(long, value_name = "K", help_heading = "Options for a server", hide_short_help = true)]
    pub top_k: Option<u32>,
    /// [default when drawing: 0]
    #[arg(long, value_name = "P", help_heading = "Options for a server", hide_short_help = true)]
    pub min_p: Option<f64>,
    /// [default: 0]
    #[arg(long, value_name = "F", help_heading = "Options for a server", hide_short_help = true)]
    pub presence_penalty: Option<f64>,
    /// [default: 1]
    #[arg(long, value_name = "F", help_heading = "Options for a server", hide_short_help = true)]
    pub repetition_penalty: Option<f64>,
    #[arg(skip)]
    #[serde(skip)]
    pub access: Access,
}

/// How this machine reaches the model. Only its effect on the runtime's name is recorded.
#[derive(Clone, Debug, Default)]
pub struct Access {
    /// A server that is running already.
    pub server: Option<String>,
    pub api_key: Option<String>,
    /// Which of that server's models to ask.
    pub server_model: Option<String>,
    /// What to call a runtime that does not name itself.
    pub label: Option<String>,
    pub gpu_layers: Option<u32>,
    /// For one answer, or one run of llama-perplexity.
    pub timeout: Option<Duration>,
}

impl Options {
    pub fn limit(&self) -> usize {
        self.limit.map_or(usize::MAX, Into::into)
    }

    pub fn is_draw(&self) -> bool {
        self.temperature.map_or(self.samples.is_some(), |temperature| temperature > 0.0)
    }

    /// The request's sampling fields. A server's own defaults never apply.
    pub(super) fn sampling(&self) -> Value {
        let mut fields = json!({
            "temperature": 0.0,
            "presence_penalty": self.presence_penalty.unwrap_or(0.0),
            "repetition_penalty": self.repetition_penalty.unwrap_or(1.0),
        });
        if self.is_draw() {
            (fields["temperature"], fields["top_p"]) =
                (json!(self.temperature.unwrap_or(1.0)), json!(self.top_p.unwrap_or(0.95)));
            (fields["top_k"], fields["min_p"]) = (json!(self.top_k.unwrap_or(20)), json!(self.min_p.unwrap_or(0.0)));
        }
        fields
    }

    /// Only those that are set.
    pub fn to_parameters(&self) -> Value {
        let mut fields = to_json(self);
        fields
            .as_object_mut()
            .into_iter()
            .for_each(|fields| fields.retain(|_, value| !value.is_null() && *value != false));
        fields
    }

    /// As they would be typed.
    pub fn arguments(&self) -> String {
        let argument = |(name, value): (&String, &Value)| match (name.replace('_', "-"), value) {
            (name, _) if name == "runtime" => " --runtime llama.cpp".into(),
            (name, Value::Bool(_)) => format!(" --{name}"),
            (name, value) => format!(" --{name}={value}"),
        };
        self.to_parameters().as_object().into_iter().flatten().map(argument).collect()
    }

    pub(super) fn require_fit(&self, battery: &Battery) -> Result<()> {
        let for_server = Self { limit: None, context: None, uses_llama: false, ..self.clone() }.arguments();
        let is_within = |value: Option<f64>, most: f64| value.is_none_or(|value| (0.0..=most).contains(&value));
        let fault = match battery.kind.method {
            Method::Served(_)
                if !self.is_draw()
                    && (self.samples.is_some_and(|samples| samples > 1)
                        || self.top_p.or(self.min_p).is_some()
                        || self.top_k.is_some()) =>
            {
                "--samples, --top-p, --top-k and --min-p need a temperature above 0".into()
            }
            Method::Served(_)
                if !(1..=MOST_SAMPLES).contains(&self.samples.unwrap_or(1))
                    || !(1..=MOST_PARALLEL).contains(&self.parallel.unwrap_or(1)) =>
            {
                format!("--samples goes from 1 to {MOST_SAMPLES}, and --parallel from 1 to {MOST_PARALLEL}")
            }
            Method::Served(_)
                if !is_within(self.temperature, 100.0)
                    || !is_within(self.repetition_penalty, 100.0)
                    || !is_within(self.presence_penalty.map(f64::abs), 2.0)
                    || !is_within(self.top_p, 1.0)
                    || !is_within(self.min_p, 1.0) =>
            {
                "a sampling setting is out of its range".into()
            }
            Method::Served(_) => return Ok(()),
            _ if self.access.server.is_some() => "it is scored from logits, which --server does not give".into(),
            _ if !for_server.is_empty() => format!("nothing is generated for it, so{for_server} would mean nothing"),
            Method::Lambada if self.uses_llama => "only scruple's own runtime scores it".into(),
            _ => return Ok(()),
        };
        Err(Error::input(format!("cannot run {} with these options", battery.name))
            .cause(fault)
            .hint("see `scruple eval --help`"))
    }
}
