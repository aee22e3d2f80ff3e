//! Measures a changed build against the builds before it, protocol by protocol.

use std::collections::BTreeSet;

use serde::Serialize;

use super::{Block, Case, Rival, Ruling};
use crate::record::*;
use crate::text::quoted;
use crate::verdict::evidence::{self, Scored, Scores};
use crate::verdict::{duel, stats};

/// The paired outcomes under one protocol. A is the changed build and B is its rival.
#[derive(Debug, Serialize)]
pub struct Contest {
    pub against: String,
    pub protocol: ProtocolId,
    pub battery: String,
    pub verdict: Verdict,
    #[serde(flatten)]
    pub column: Column,
}

/// The changed build's score, and its rival's.
type Pair<'s, 'a> = (&'s Scored<'a>, &'s Scored<'a>);

/// Whether a score under `new` may stand in for one under `old`, if both sides have it: only the
/// programs may differ, never the tasks or how they are asked.
fn succeeds(new: &Protocol, old: &Protocol) -> bool {
    *old == Protocol { runtime: old.runtime.clone(), scorer: old.scorer.clone(), ..new.clone() }
}

/// Whether another of the scores is the same run with a higher `--limit`.
fn is_trial_run(scored: &Scored, all: &Scores) -> bool {
    let (short, is_raw) = (scored.protocol(), |scored: &Scored| scored.record().parameters["options"]["raw"] == true);
    all.values().any(|other| {
        let long @ &Protocol { items, prompts, tokens, .. } = other.protocol();
        short.items < items
            && *long == Protocol { items, prompts, tokens, ..short.clone() }
            && is_raw(scored) == is_raw(other)
    })
}

impl Case<'_> {
    fn lacks(&self, rival: &Rival, theirs: &Scored, reason: String) -> Block {
        let (protocol, parameters) = (theirs.protocol(), &theirs.record().parameters);
        let how = match serde_json::from_value::<crate::eval::Options>(parameters["options"].clone()) {
            Ok(options) => {
                let server = if theirs.identity == Identity::Verified { "" } else { " --server URL" };
                format!(" --battery {}{}{server}", quoted(&(self.name)(protocol.battery)), options.arguments())
            }
            Err(_) => format!(
                " --from FILE{}",
                parameters["harness"].as_str().map_or(String::new(), |label| format!(" --harness {}", quoted(label)))
            ),
        };
        Block {
            command: self.command("eval", &how),
            missing: Some([rival.record.clone(), theirs.record().clone()]),
            ..self.waivable(reason)
        }
    }

    /// Each score that the rival had at the base must be answered by one that is as well attested.
    fn answers<'s, 'a>(
        &self,
        rival: &Rival,
        [ours, before, later]: [&'s Scores<'a>; 3],
        ruling: &mut Ruling,
    ) -> Vec<Pair<'s, 'a>> {
        let mut pairs = Vec::new();
        for (protocol, theirs) in before.iter().filter(|(_, theirs)| !is_trial_run(theirs, before)) {
            let (conditions, battery) = (theirs.protocol(), (self.name)(theirs.protocol().battery));
            let is_as_sure = |scored: &Scored| scored.identity >= theirs.identity && self.counts(scored);
            let pair = match (ours.get(protocol), theirs.signals()) {
                (Some(own), _) => Some((own, theirs)),
                // Text decides nothing, so any score on the same text will do, whatever its tokens or reference.
                (_, Some(_)) => ours
                    .values()
                    .filter(|own| own.protocol().battery == conditions.battery)
                    .max_by_key(|own| own.identity)
                    .map(|own| (own, theirs)),
                _ => ours
                    .iter()
                    .filter(|(_, own)| succeeds(own.protocol(), conditions))
                    .find_map(|(id, own)| Some((own, later.get(id).filter(|again| is_as_sure(again))?))),
            };
            let Some((own, theirs)) = pair else {
                let reason = format!(
                    "it has no score under protocol {} ({battery}), which {} has",
                    protocol.short(),
                    rival.name
                );
                ruling.blocks.push(self.lacks(rival, theirs, reason));
                continue;
            };
            if let Some((name, _)) = [(&self.path, own), (&rival.name, theirs)]
                .into_iter()
                .find(|(_, scored)| scored.identity == Identity::Conflict)
            {
                ruling.blocks.push(self.waivable(format!("runs of {name} on {battery} that should agree do not")));
            } else if !is_as_sure(own) {
                let (identity, name) = (variant_name(&own.identity), &rival.name);
                let reason = format!(
                    "its score on {battery} is only {identity}, which is weaker than that of {name} or than the policy takes"
                );
                ruling.blocks.push(self.lacks(rival, theirs, reason));
            }
            pairs.push((own, theirs));
        }
        pairs
    }

    /// Tests the pairs as one family. With a margin, each must also rule out a loss of that size.
    fn test(&self, rival: &Rival, pairs: &[Pair], margin: Option<f64>, ruling: &mut Ruling) {
        let mut contests = Vec::new();
        for (own, theirs) in pairs {
            for (aspect, name, suffix) in [(Aspect::Pass, "pass", ""), (Aspect::Strict, "strict", " (strict)")] {
                let Some((a, b)) = own.counts(aspect).zip(theirs.counts(aspect)) else { continue };
                let (protocol, battery) = (own.protocol().id(), (self.name)(own.protocol().battery) + suffix);
                let (against, verdict, column) =
                    (rival.name.clone(), Verdict::Inconclusive, duel::column(name, &a, &b));
                contests.push((
                    Contest { against, protocol, battery, verdict, column },
                    own,
                    [&a, &b].map(|counts| evidence::rates(counts)),
                ));
            }
        }
        // Reruns are not penalised here: that would make a loss harder to show, which helps whoever
        // reruns. Nor does a test that could never be significant dilute the others.
        let columns = contests.iter_mut().map(|(contest, ..)| &mut contest.column);
        duel::adjust(
            &mut columns
                .filter(|column| column.only_a + column.only_b >= stats::FEWEST_SIGNIFICANT)
                .collect::<Vec<_>>(),
            1.0,
        );
        for (mut contest, own, [a, b]) in contests {
            contest.verdict = duel::verdict(&contest.column, margin);
            let (rival, battery) = (&rival.name, &contest.battery);
            let loss = -duel::cautious_interval(&a, &b, duel::rerun_penalty(own.runs.len() + 1))[0];
            let reason = match margin {
                _ if contest.verdict == Verdict::BBetter => {
                    Some(format!("it is significantly worse than {rival} on {battery}"))
                }
                Some(margin) if loss >= margin => {
                    let needed = stats::tasks_to_settle(&duel::differences(&a, &b), Some(margin / 100.0));
                    let needed = needed.map_or(String::new(), |tasks| format!("; about {tasks} tasks would settle it"));
                    Some(format!(
                        "{battery} cannot rule out a loss of {loss:.1} points against {rival}, and the margin is {margin}{needed}"
                    ))
                }
                _ => None,
            };
            let runs = own.runs.iter().map(|(record, _)| record.id()).collect();
            ruling.blocks.extend(reason.map(|reason| Block { runs, ..self.waivable(reason) }));
            ruling.contests.push(contest);
        }
    }

    pub(super) fn contest(&self, ours: &Scores, ruling: &mut Ruling) {
        let mut covered = BTreeSet::new();
        for rival in self.rivals.iter().filter(|rival| rival.record.about() != self.head.id) {
            let [before, later] =
                [rival.records, self.records].map(|records| evidence::scores(records, rival.record.about()));
            let due = if rival.is_binding { self.answers(rival, [ours, &before, &later], ruling) } else { Vec::new() };
            self.test(rival, &due, self.rules.margin, ruling);
            // Whatever else both have can only add a block. An older version stands in where no newer one has the protocol.
            let is_new = |id: &ProtocolId| {
                due.iter().all(|(own, _)| own.protocol().id() != *id) && (rival.is_binding || !covered.contains(id))
            };
            let shared: Scores = later
                .iter()
                .filter(|(id, _)| ours.contains_key(id))
                .map(|(id, theirs)| (*id, theirs.clone()))
                .collect();
            let others = shared.iter().filter(|(id, theirs)| is_new(id) && !is_trial_run(theirs, &shared));
            self.test(rival, &others.map(|(id, theirs)| (&ours[id], theirs)).collect::<Vec<_>>(), None, ruling);
            covered.extend(shared.into_keys());
        }
    }
}
