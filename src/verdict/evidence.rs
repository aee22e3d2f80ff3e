//! What a set of records says about one artifact.

use std::collections::BTreeMap;
use std::sync::Arc;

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
#[derive(Clone, Copy)]
pub struct Scored<'a> {
    pub record: &'a Arc<Record>,
    pub score: &'a Score,
    /// `Conflict` if another run under the protocol disagrees.
    pub identity: Identity,
}

impl<'a> Scored<'a> {
    pub fn tasks(&self) -> Option<&'a Tasks> {
        match &self.score.measure {
            Measure::Tasks(tasks) => Some(tasks),
            Measure::Text(_) => None,
        }
    }

    pub fn signals(&self) -> Option<&'a Signals> {
        match &self.score.measure {
            Measure::Text(signals) => Some(signals),
            Measure::Tasks(_) => None,
        }
    }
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

pub fn scores(records: &RecordSet, artifact: ArtifactId) -> BTreeMap<ProtocolId, Scored<'_>> {
    let mut scores = BTreeMap::new();
    for record in records.about(artifact) {
        if let Product::Score(score) = &record.result {
            let first = scores.entry(score.protocol.id()).or_insert(Scored { record, score, identity: score.identity });
            if !agree(&first.score.measure, &score.measure) {
                first.identity = Identity::Conflict;
            }
        }
    }
    scores
}
