//! What verifications, reviews, waivers and golden checks record.

use serde::{Deserialize, Serialize};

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

/// A person's acceptance of a loss in one build, which the gate would otherwise block.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Waiver {
    pub reason: String,
}
