//! What a set of records says about one artifact.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;

use super::stats;
use crate::record::*;

/// Forward passes round differently on different processors. Text scores that are closer than
/// this, in nats a token, are the same score.
const AGREEMENT: f64 = 1e-3;

/// The verifications of an artifact that are not passes and that nothing has settled.
pub fn open_verifications(records: &RecordSet, artifact: ArtifactId) -> Vec<(&Arc<Record>, Outcome)> {
    let verifications = || {
        records.about(artifact).filter_map(|record| match &record.result {
            Product::Verification(verification) => Some((record, verification)),
            _ => None,
        })
    };
    let ran = |name: &str| {
        let did_run = |check: &Check| {
            check.name == name && !matches!(check.outcome, CheckOutcome::Skipped | CheckOutcome::NotApplicable)
        };
        verifications().any(|(_, verification)| verification.checks.iter().any(did_run))
    };
    let reviewed = |verification: RecordId, accepted: bool| {
        records.about(artifact).any(|record| {
            matches!(&record.result, Product::Review(review) if review.accepted == accepted)
                && record.inputs.iter().any(|input| input.record == verification)
        })
    };
    let standing = |(record, verification): (&'_ Arc<Record>, &Verification)| {
        let unsettled =
            verification.checks.iter().filter(|check| check.outcome != CheckOutcome::Skipped || !ran(&check.name));
        match unsettled.map(|check| check.outcome.counts_as()).max().unwrap_or(Outcome::Pass) {
            _ if reviewed(record.id(), false) => Outcome::Fail,
            _ if reviewed(record.id(), true) => Outcome::Pass,
            outcome => outcome,
        }
    };
    verifications().map(|found| (found.0, standing(found))).filter(|(_, outcome)| *outcome != Outcome::Pass).collect()
}

/// Whether a review may settle what stands: a quarantine, or a FAIL that a passing run of the same
/// bytes contradicts, as when the forward command itself was broken. A rejection is final.
pub fn is_reviewable(records: &RecordSet, artifact: ArtifactId) -> bool {
    let any = |test: fn(&Product) -> bool| records.about(artifact).any(|record| test(&record.result));
    match standing(records, artifact) {
        Some(Outcome::Quarantine) => true,
        Some(Outcome::Fail) => {
            any(
                |found| matches!(found, Product::Verification(run) if run.outcome() != Outcome::Fail && run.checks.last().is_some_and(|forward| forward.outcome == CheckOutcome::Pass)),
            ) && !any(|found| matches!(found, Product::Review(review) if !review.accepted))
        }
        _ => false,
    }
}

/// The worst verification that still stands, or `None` if the artifact was never verified.
pub fn standing(records: &RecordSet, artifact: ArtifactId) -> Option<Outcome> {
    let verified = records.about(artifact).any(|record| matches!(record.result, Product::Verification(_)));
    verified.then(|| {
        open_verifications(records, artifact).iter().map(|&(_, outcome)| outcome).max().unwrap_or(Outcome::Pass)
    })
}

pub fn standing_name(standing: Option<Outcome>) -> &'static str {
    standing.map_or("unverified", Outcome::name)
}

/// An artifact's result under one protocol.
#[derive(Clone)]
pub struct Scored<'a> {
    /// Every draw, or else the one certificate that is best attested.
    pub runs: Vec<(&'a Arc<Record>, &'a Score)>,
    /// That of the weakest draw, or `Conflict` if certificates disagree.
    pub identity: Identity,
}

pub type Scores<'a> = BTreeMap<ProtocolId, Scored<'a>>;

/// A score's headline numbers.
#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub enum Figures {
    Text {
        ppl: f64,
        kld: Option<f64>,
        chunks: usize,
    },
    Tasks {
        n: usize,
        passed: Count,
        /// Wilson's at 95%, in percent.
        interval: [f64; 2],
        strict: Option<Count>,
        empty: Count,
        truncated: Count,
        /// All the samples of all the runs.
        samples: u32,
        /// The perplexity of the expected answers.
        answer_ppl: Option<f64>,
    },
}

impl<'a> Scored<'a> {
    pub fn alone(record: &'a Arc<Record>, score: &'a Score) -> Self {
        Self { runs: vec![(record, score)], identity: score.identity }
    }

    pub fn record(&self) -> &'a Arc<Record> {
        self.runs[0].0
    }

    pub fn protocol(&self) -> &'a Protocol {
        &self.runs[0].1.protocol
    }

    pub fn signals(&self) -> Option<&'a Signals> {
        if let Measure::Text(signals) = &self.runs[0].1.measure { Some(signals) } else { None }
    }

    /// For each task, how many samples of all the runs have the aspect, and how many there are.
    pub fn counts(&self, aspect: Aspect) -> Option<Vec<[u32; 2]>> {
        let of_run = |(_, score): &(_, &Score)| {
            if let Measure::Tasks(tasks) = &score.measure { tasks.counts(aspect) } else { None }
        };
        let add = |sums: Vec<[u32; 2]>, more: Vec<[u32; 2]>| {
            sums.iter().zip(more).map(|(a, b)| [a[0] + b[0], a[1] + b[1]]).collect()
        };
        self.runs.iter().map(of_run).reduce(|sums, more| Some(add(sums?, more?)))?
    }

    /// For each task, the share of its samples that have the aspect.
    pub fn rates(&self, aspect: Aspect) -> Option<Vec<f64>> {
        self.counts(aspect).as_deref().map(rates)
    }

    pub fn figures(&self) -> Figures {
        let total = |aspect| self.rates(aspect).map(|rates| Count::of(&rates));
        match &self.runs[0].1.measure {
            Measure::Text(signals) => {
                Figures::Text { ppl: signals.ppl(), kld: signals.mean_kld(), chunks: signals.nll.len() }
            }
            Measure::Tasks(tasks) => {
                let (n, [passed, empty, truncated]) = (
                    self.protocol().items,
                    [Aspect::Pass, Aspect::Empty, Aspect::Truncated].map(|aspect| total(aspect).unwrap_or(Count(0.0))),
                );
                Figures::Tasks {
                    interval: stats::wilson(passed.0, n).map(|rate| 100.0 * rate),
                    strict: total(Aspect::Strict),
                    samples: self.counts(Aspect::Pass).iter().flatten().map(|[_, samples]| samples).sum(),
                    answer_ppl: tasks.answer_nll.map(f64::exp),
                    n,
                    passed,
                    empty,
                    truncated,
                }
            }
        }
    }
}

pub fn rates(counts: &[[u32; 2]]) -> Vec<f64> {
    counts.iter().map(|&[hits, samples]| f64::from(hits) / f64::from(samples)).collect()
}

fn agree(a: &Measure, b: &Measure) -> bool {
    let near = |a: f64, b: f64| (a - b).abs() < AGREEMENT;
    match (a, b) {
        (Measure::Tasks(a), Measure::Tasks(b)) => a.outcomes == b.outcomes,
        (Measure::Text(a), Measure::Text(b)) => {
            near(mean(&a.nll), mean(&b.nll)) && near(a.mean_kld().unwrap_or(0.0), b.mean_kld().unwrap_or(0.0))
        }
        _ => false,
    }
}

pub fn scores(records: &RecordSet, artifact: ArtifactId) -> Scores<'_> {
    let mut scores = Scores::new();
    for record in records.about(artifact) {
        let Product::Score(score) = &record.result else { continue };
        let Some(known) = scores.get_mut(&score.protocol.id()) else {
            scores.insert(score.protocol.id(), Scored::alone(record, score));
            continue;
        };
        if score.protocol.is_draw() {
            known.runs.push((record, score));
            known.identity = known.identity.min(score.identity);
        } else if known.identity == Identity::Conflict
            || score.identity == Identity::Conflict
            || !agree(&known.runs[0].1.measure, &score.measure)
        {
            known.identity = Identity::Conflict;
        } else if score.identity > known.identity {
            *known = Scored::alone(record, score);
        }
    }
    scores
}
