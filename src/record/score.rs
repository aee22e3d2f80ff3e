//! What a run of a battery records.

use serde::{Deserialize, Serialize};

use super::{ArtifactId, ProtocolId, TokensId, hash_json};

/// Everything that must be equal for two scores to be compared.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Protocol {
    pub battery: ArtifactId,
    /// The battery kind and the version of its prompt format and scoring rule.
    pub scorer: String,
    /// What ran the model, and its version.
    pub runtime: String,
    /// It starts with `greedy` or is `none` if a second run must give the same result.
    pub sampling: String,
    /// The most tokens that the model sees at once, or 0 if that is not known.
    pub context: usize,
    /// How many chunks or tasks were scored, from the start of the battery.
    pub items: usize,
    /// Perplexities of differently tokenized text do not compare.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens: Option<TokensId>,
    /// The model that KLD is measured against.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reference: Option<ArtifactId>,
    /// What a server was asked. Another battery may judge the same answers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompts: Option<TokensId>,
    /// How many requests were in flight at once, which can change even greedy answers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parallel: Option<usize>,
}

/// The start of the scorer that judges another battery's completions more strictly.
pub const STRICT_SCORER: &str = "humaneval-plus";

impl Protocol {
    pub fn new(battery: ArtifactId, [scorer, runtime, sampling]: [&str; 3], context: usize, items: usize) -> Self {
        let (scorer, runtime, sampling) = (scorer.into(), runtime.into(), sampling.into());
        Self {
            battery,
            scorer,
            runtime,
            sampling,
            context,
            items,
            tokens: None,
            reference: None,
            prompts: None,
            parallel: None,
        }
    }

    pub fn id(&self) -> ProtocolId {
        hash_json(self).into()
    }

    /// The part that perplexity depends on.
    #[must_use]
    pub fn without_reference(&self) -> Self {
        Self { reference: None, ..self.clone() }
    }

    /// Whether runs are random draws, which pool. Other runs are certificates, which must agree.
    pub fn is_draw(&self) -> bool {
        !self.sampling.starts_with("greedy") && self.sampling != "none"
    }

    /// Whether this judges the very completions of `other`, more strictly.
    pub fn is_strict_form_of(&self, other: &Self) -> bool {
        self.scorer.starts_with(STRICT_SCORER)
            && !other.scorer.starts_with(STRICT_SCORER)
            && self.prompts.is_some()
            && *other == Self { battery: other.battery, scorer: other.scorer.clone(), ..self.clone() }
    }
}

/// How sure it is that a score came from the bytes that it is filed under, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Identity {
    /// Runs that should agree do not, or the evidence for the link contradicts itself.
    Conflict,
    /// No build could be found for it.
    PermanentUnverifiable,
    /// The user or a server said so.
    Declared,
    /// Another tool's files link it to these bytes.
    Reconstructed,
    /// scruple ran these very bytes.
    Verified,
}

/// Per-chunk means over a text, in nats. They rank builds, but no verdict can be built from them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Signals {
    pub nll: Vec<f64>,
    pub kld: Option<Vec<f64>>,
}

impl Signals {
    pub fn ppl(&self) -> f64 {
        mean(&self.nll).exp()
    }

    pub fn mean_kld(&self) -> Option<f64> {
        self.kld.as_deref().map(mean)
    }
}

pub fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// A yes or no for each sample. In a file it is a string of `0` and `1`, so thousands take one line.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Flags(pub Vec<bool>);

impl FromIterator<bool> for Flags {
    fn from_iter<I: IntoIterator<Item = bool>>(flags: I) -> Self {
        Self(flags.into_iter().collect())
    }
}

impl From<Flags> for String {
    fn from(flags: Flags) -> Self {
        flags.0.iter().map(|&flag| if flag { '1' } else { '0' }).collect()
    }
}

impl TryFrom<String> for Flags {
    type Error = &'static str;

    fn try_from(digits: String) -> Result<Self, Self::Error> {
        digits
            .bytes()
            .map(|digit| matches!(digit, b'0' | b'1').then_some(digit == b'1').ok_or("outcomes must be 0 or 1"))
            .collect()
    }
}

/// One thing that is known of every sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Aspect {
    Pass,
    Strict,
    Empty,
    Truncated,
}

/// What became of each sample of each task, in battery order. Only these can crown a build.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tasks {
    /// How many samples each task has, unless all have one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub samples: Vec<u32>,
    pub outcomes: Flags,
    /// Whether it passed a harder set of tests too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub strict: Option<Flags>,
    /// Whether the model answered with nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub empty: Option<Flags>,
    /// Whether it ran into the limit on tokens.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub truncated: Option<Flags>,
    /// Mean negative log-likelihood of the expected answers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub answer_nll: Option<f64>,
}

impl Tasks {
    /// Sets each task's number of samples.
    #[must_use]
    pub fn with_samples(self, samples: Vec<u32>) -> Self {
        Self { samples: if samples.iter().all(|&count| count == 1) { Vec::new() } else { samples }, ..self }
    }

    pub fn flags(&self, aspect: Aspect) -> Option<&[bool]> {
        let flags = [Some(&self.outcomes), self.strict.as_ref(), self.empty.as_ref(), self.truncated.as_ref()];
        flags[aspect as usize].map(|flags| &flags.0[..])
    }

    /// For each task, how many of its samples have the aspect, and how many it has.
    pub fn counts(&self, aspect: Aspect) -> Option<Vec<[u32; 2]>> {
        let mut flags = self.flags(aspect)?;
        let sizes = self.samples.iter().copied().chain(std::iter::repeat(1));
        let count =
            |size: u32| Some([flags.split_off(..size as usize)?.iter().filter(|&&flag| flag).count() as u32, size]);
        Some(sizes.map_while(count).collect())
    }

    fn is_complete(&self, items: usize) -> bool {
        let total =
            if self.samples.is_empty() { items } else { self.samples.iter().map(|&count| count as usize).sum() };
        (self.samples.is_empty() || self.samples.len() == items && !self.samples.contains(&0))
            && [Aspect::Pass, Aspect::Strict, Aspect::Empty, Aspect::Truncated]
                .into_iter()
                .all(|aspect| self.flags(aspect).is_none_or(|flags| flags.len() == total))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    Text(Signals),
    Tasks(Tasks),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Score {
    pub protocol: Protocol,
    pub identity: Identity,
    pub measure: Measure,
}

impl Score {
    pub(super) fn validate(&self) -> Result<(), String> {
        let Protocol { items, tokens, reference, .. } = self.protocol;
        let complete = match &self.measure {
            Measure::Tasks(tasks) => tokens.is_none() && tasks.is_complete(items),
            Measure::Text(text) => {
                tokens.is_some()
                    && text.nll.len() == items
                    && text.kld.as_ref().map(Vec::len) == reference.map(|_| items)
            }
        };
        if complete && items > 0 { Ok(()) } else { Err("its results do not match its protocol".into()) }
    }
}
