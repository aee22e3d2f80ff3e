//! Decides whether changed artifacts may land, by recomputing verdicts from records.

use serde::Serialize;

use super::duel;
use super::evidence::{self, Scored};
use crate::record::*;

/// One path, before and after.
pub struct Change<'a> {
    pub path: String,
    pub base: Option<&'a Artifact>,
    pub head: Option<&'a Artifact>,
}

/// The paired outcomes under one protocol. A is the changed build and B is the base.
#[derive(Debug, Serialize)]
pub struct Contest {
    pub protocol: ProtocolId,
    pub battery: String,
    pub verdict: Verdict,
    #[serde(flatten)]
    pub column: Column,
}

#[derive(Debug, Serialize)]
pub struct Ruling {
    pub path: String,
    pub base: Option<ArtifactId>,
    pub head: Option<ArtifactId>,
    pub contests: Vec<Contest>,
    /// Why it is blocked; empty if it may land.
    pub reasons: Vec<String>,
}

/// `records` must hold those of both commits, so that removing a record cannot help a change.
pub fn rule(records: &RecordSet, change: &Change, name: &dyn Fn(ArtifactId) -> String) -> Ruling {
    let (base, head) = (change.base.map(|artifact| artifact.id), change.head.map(|artifact| artifact.id));
    let mut ruling = Ruling { path: change.path.clone(), base, head, contests: Vec::new(), reasons: Vec::new() };
    let Some(artifact) = change.head else { return ruling };
    let path = &change.path;
    if artifact.kind.has_weights() || change.base.is_some_and(|base| base.kind.has_weights()) {
        ruling.reasons.extend(match evidence::standing(records, artifact.id) {
            Some(Outcome::Pass) => None,
            None => Some(format!("it has not been verified; run `scruple verify {path}`")),
            Some(Outcome::Quarantine) => Some(format!("it is in quarantine; settle that with `scruple review {path}`")),
            Some(Outcome::Fail) => Some("it failed verification or review".into()),
        });
    }
    for record in records.about(artifact.id) {
        if let (Product::Comparison(comparison), Some(golden)) = (&record.result, record.input(Role::Reference))
            && comparison.mismatched > 0
            && !matches_another_golden(records, artifact.id, golden.id)
        {
            ruling.reasons.push(format!("it does not match the golden reference {}", name(golden.id)));
        }
    }

    let ours = evidence::scores(records, artifact.id);
    for (protocol, theirs) in base.map(|base| evidence::scores(records, base)).unwrap_or_default() {
        let battery = name(theirs.score.protocol.battery);
        // A new source means a new KLD reference, which must not make the text count as unscored.
        let is_comparable =
            |ours: &&Scored| ours.score.protocol.without_reference() == theirs.score.protocol.without_reference();
        let Some(ours) = ours.get(&protocol).or_else(|| ours.values().find(is_comparable)) else {
            let items = theirs.score.protocol.items;
            let option = if theirs.tasks().is_some() { "limit" } else { "chunks" };
            ruling.reasons.push(format!(
                "it has no score under protocol {}, which the base has; run `scruple eval {path} --battery {battery} --{option} {items}`",
                protocol.short()
            ));
            continue;
        };
        if [ours.identity, theirs.identity].contains(&Identity::Conflict) {
            ruling.reasons.push(format!("runs on {battery} that should agree do not"));
        } else if let Some((a, b)) = ours.tasks().zip(theirs.tasks()) {
            ruling.contests.push(Contest {
                protocol,
                battery,
                verdict: Verdict::Inconclusive,
                column: duel::pass_column(a, b),
            });
        }
    }
    duel::adjust(&mut ruling.contests.iter_mut().map(|contest| &mut contest.column).collect::<Vec<_>>());
    for contest in &mut ruling.contests {
        contest.verdict = duel::verdict(&contest.column, None);
        if contest.verdict == Verdict::BBetter {
            ruling.reasons.push(format!("it is significantly worse than the base on {}", contest.battery));
        }
    }
    ruling
}

/// Whether the build matches a reference that was regenerated from the one that it missed.
fn matches_another_golden(records: &RecordSet, build: ArtifactId, missed: ArtifactId) -> bool {
    let replaces_missed =
        |golden: &&std::sync::Arc<Record>| records.ancestry([*golden]).iter().any(|earlier| earlier.about() == missed);
    records
        .about(build)
        .filter(|record| matches!(&record.result, Product::Comparison(comparison) if comparison.mismatched == 0))
        .any(|record| {
            record
                .input(Role::Reference)
                .and_then(|golden| records.get(golden.record))
                .filter(replaces_missed)
                .is_some()
        })
}
