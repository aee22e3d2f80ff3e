//! What verifications, reviews, scores and duels record.

use serde::{Deserialize, Serialize};

use super::{ArtifactId, ProtocolId, TokensId, hash_json};

/// The result of a whole verification, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Outcome {
    Pass,
    Quarantine,
    Fail,
}

impl Outcome {
    pub fn name(self) -> &'static str {
        match self {
            Self::Pass => "PASS",
            Self::Quarantine => "QUARANTINE",
            Self::Fail => "FAIL",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum CheckOutcome {
    Pass,
    Quarantine,
    Fail,
    /// The check applies but could not run. That is never a pass.
    Skipped,
    /// There is nothing to check, as with the norm envelope of a model that has no sources.
    #[serde(rename = "N/A")]
    NotApplicable,
}

impl CheckOutcome {
    /// What this result means for the verification as a whole.
    pub fn counts_as(self) -> Outcome {
        match self {
            Self::Pass | Self::NotApplicable => Outcome::Pass,
            Self::Quarantine | Self::Skipped => Outcome::Quarantine,
            Self::Fail => Outcome::Fail,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Skipped => "SKIPPED",
            Self::NotApplicable => "N/A",
            ran => ran.counts_as().name(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Check {
    pub name: String,
    pub outcome: CheckOutcome,
    pub detail: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verification {
    pub checks: Vec<Check>,
}

impl Verification {
    pub fn outcome(&self) -> Outcome {
        self.checks.iter().map(|check| check.outcome.counts_as()).max().unwrap_or(Outcome::Quarantine)
    }
}

/// A person's decision on the quarantines that the record names as evidence.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Review {
    pub accepted: bool,
    pub reason: String,
}

/// A tensor that is outside a golden reference's tolerance.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mismatch {
    pub tensor: String,
    pub detail: String,
}

/// How a build compares with a golden reference.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Comparison {
    pub tensors: usize,
    pub mismatched: usize,
    /// The worst of the mismatches, worst first.
    pub worst: Vec<Mismatch>,
}

/// Everything that must be equal for two scores to be compared.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Protocol {
    pub battery: ArtifactId,
    /// The battery kind and the version of its prompt format and scoring rule.
    pub scorer: String,
    /// The forward pass and the version of its arithmetic.
    pub runtime: String,
    pub sampling: String,
    /// The most tokens that the model sees at once.
    pub context: usize,
    /// How many chunks or tasks were scored, from the start of the battery.
    pub items: usize,
    /// Perplexities of differently tokenized text do not compare.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens: Option<TokensId>,
    /// The model that KLD is measured against.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reference: Option<ArtifactId>,
}

impl Protocol {
    pub fn id(&self) -> ProtocolId {
        hash_json(self).into()
    }

    /// The part that perplexity depends on.
    #[must_use]
    pub fn without_reference(&self) -> Self {
        Self { reference: None, ..self.clone() }
    }
}

/// How sure it is that a score came from the bytes that it is filed under.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Identity {
    /// scruple ran these very bytes.
    Verified,
    /// Runs that should agree do not.
    Conflict,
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

/// One pass or fail for each task, in battery order. Only these can crown a build.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tasks {
    #[serde(with = "digits")]
    pub outcomes: Vec<bool>,
    /// Tasks that the model answered with nothing.
    pub empty: usize,
    /// Mean negative log-likelihood of the expected answers.
    pub answer_nll: f64,
}

impl Tasks {
    pub fn passed(&self) -> usize {
        self.outcomes.iter().filter(|&&passed| passed).count()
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
        let items = self.protocol.items;
        let complete = match &self.measure {
            Measure::Tasks(tasks) => tasks.outcomes.len() == items,
            Measure::Text(text) => {
                text.nll.len() == items && text.kld.as_ref().map(Vec::len) == self.protocol.reference.map(|_| items)
            }
        };
        if complete && items > 0 { Ok(()) } else { Err("its results do not match its protocol".into()) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    ABetter,
    BBetter,
    Equivalent,
    Inconclusive,
}

/// A paired comparison of one yes-or-no result per task.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub n: usize,
    pub a: usize,
    pub b: usize,
    pub only_a: usize,
    pub only_b: usize,
    /// Exact two-sided McNemar test.
    pub p: f64,
    /// After Holm's correction for the other columns tested with this one.
    pub p_adjusted: f64,
    /// The smallest gap, in tasks, that this comparison would find four times in five.
    pub mde: f64,
    /// 95% interval for A's rate minus B's, in percentage points.
    pub interval: [f64; 2],
}

/// PPL or KLD of both sides. It is reported beside a verdict and never decides one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SignalColumn {
    pub name: String,
    pub battery: ArtifactId,
    pub a: f64,
    pub b: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Duel {
    pub verdict: Verdict,
    pub protocol: ProtocolId,
    /// The pass column comes first.
    pub columns: Vec<Column>,
    pub signals: Vec<SignalColumn>,
}

/// Outcomes as a string of `0` and `1`, so thousands of tasks take one line.
mod digits {
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(outcomes: &[bool], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&outcomes.iter().map(|&passed| if passed { '1' } else { '0' }).collect::<String>())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<bool>, D::Error> {
        let outcome = |digit| match digit {
            '0' => Ok(false),
            '1' => Ok(true),
            _ => Err(serde::de::Error::custom("outcomes must be 0 or 1")),
        };
        String::deserialize(deserializer)?.chars().map(outcome).collect()
    }
}
