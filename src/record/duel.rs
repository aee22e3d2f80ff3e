//! What a duel records.

use serde::{Deserialize, Serialize};

use super::{ArtifactId, ProtocolId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    ABetter,
    BBetter,
    Equivalent,
    Inconclusive,
}

/// A number of tasks. A task with several samples counts by the share of them, so it need not be whole.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Deserialize)]
pub struct Count(pub f64);

impl Count {
    /// Rounded, so that thirds add up to whole tasks.
    pub fn of(rates: &[f64]) -> Self {
        Self((1e6 * rates.iter().sum::<f64>()).round() / 1e6)
    }
}

impl Serialize for Count {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.0.fract() == 0.0 { serializer.serialize_u64(self.0 as u64) } else { serializer.serialize_f64(self.0) }
    }
}

impl std::fmt::Display for Count {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}", (10.0 * self.0).round() / 10.0)
    }
}

/// A paired comparison of one aspect of the tasks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Column {
    /// `pass`, `strict` or `empty`.
    pub name: String,
    pub n: usize,
    pub a: Count,
    pub b: Count,
    /// The tasks where A's rate is the higher.
    pub only_a: usize,
    pub only_b: usize,
    /// The exact two-sided McNemar test, or its form for clusters of samples.
    pub p: f64,
    /// After Holm's correction for the other columns, and any for earlier looks at the data.
    pub p_adjusted: f64,
    /// The smallest gap, in tasks, that this comparison would find four times in five.
    pub mde: f64,
    /// 95% interval for A's rate minus B's, in percentage points.
    pub interval: [f64; 2],
}

impl Column {
    /// A's rate minus B's, in percentage points.
    pub fn points(&self) -> f64 {
        100.0 * (self.a.0 - self.b.0) / self.n as f64
    }
}

/// PPL or KLD of both sides. It is reported beside a verdict and never decides one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SignalColumn {
    pub name: String,
    pub battery: ArtifactId,
    pub a: f64,
    pub b: f64,
    /// 95% interval for A less B, from the paired chunks. One chunk gives none.
    pub interval: Option<[f64; 2]>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Duel {
    pub verdict: Verdict,
    pub protocol: ProtocolId,
    /// The pass column comes first.
    pub columns: Vec<Column>,
    pub signals: Vec<SignalColumn>,
    /// The places in the battery of the tasks that A did better on, and of those that B did.
    pub flipped: [Vec<usize>; 2],
    /// Whether the sequential test looked at these outcomes.
    pub sequential: bool,
    /// Whether that ended it, on a part of the battery.
    pub stopped_early: bool,
}
