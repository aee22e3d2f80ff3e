//! Decides whether a changed artifact may land, by recomputing verdicts from records.

use std::sync::Arc;

use serde::Serialize;

use super::duel;
use super::evidence::{self, Scored, Scores};
use super::policy::Rules;
use crate::record::*;
use crate::text::quoted;

/// A build that the changed one must not fall behind.
pub struct Rival<'a> {
    /// A reference to it.
    pub name: String,
    pub record: Arc<Record>,
    /// As they stood before the change, which therefore cannot make the rival look worse.
    pub records: &'a RecordSet,
}

/// One path, after the change.
pub struct Case<'a> {
    pub path: String,
    pub head: &'a Artifact,
    pub rivals: Vec<Rival<'a>>,
    pub rules: Rules,
    /// Those of both commits and of the commits between, so that removing a record cannot help.
    pub records: &'a RecordSet,
    pub name: &'a dyn Fn(ArtifactId) -> String,
}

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

#[derive(Debug, Serialize)]
pub struct Block {
    pub reason: String,
    /// What would clear it.
    pub command: String,
    #[serde(skip)]
    pub is_waivable: bool,
    /// A rival's record, and its score that the changed build lacks.
    #[serde(skip)]
    pub missing: Option<[Arc<Record>; 2]>,
}

impl Block {
    pub fn firm(reason: impl Into<String>, command: impl Into<String>) -> Self {
        Self { reason: reason.into(), command: command.into(), is_waivable: false, missing: None }
    }
}

#[derive(Debug, Default, Serialize)]
pub struct Ruling {
    pub path: String,
    pub base: Option<ArtifactId>,
    pub head: Option<ArtifactId>,
    /// The path that it had at the base, if that was another.
    pub moved_from: Option<String>,
    pub contests: Vec<Contest>,
    /// Empty if it may land.
    pub blocks: Vec<Block>,
    /// The blocks that a waiver lifts, and the reasons that waivers give.
    pub waived: Vec<Block>,
    pub waivers: Vec<String>,
}

/// Whether a score under `new` may stand in for one under `old`, if both sides have it: only the
/// programs may differ, never the tasks or how they are asked.
fn succeeds(new: &Protocol, old: &Protocol) -> bool {
    *old == Protocol { runtime: old.runtime.clone(), scorer: old.scorer.clone(), ..new.clone() }
}

impl Case<'_> {
    fn command(&self, verb: &str, more: &str) -> String {
        format!("scruple {verb} {}{more}", quoted(&self.path))
    }

    fn waivable(&self, reason: String) -> Block {
        Block { is_waivable: true, ..Block::firm(reason, self.command("waive", " -m WHY")) }
    }

    fn counts(&self, scored: &Scored) -> bool {
        self.rules.identities.as_ref().is_none_or(|statuses| statuses.contains(&scored.identity))
    }

    fn verification(&self) -> Option<Block> {
        let loosest = self.rules.norm_margin.unwrap_or(crate::verify::Settings::default().norm_margin);
        let is_strict = |record: &Arc<Record>| {
            matches!(&record.result, Product::Verification(run) if crate::verify::CHECKS.iter().all(|name| run.checks.iter().any(|check| check.name == *name)))
                && record.parameters["norm_margin"].as_f64().is_some_and(|margin| margin <= loosest)
        };
        let verify = self.command(
            "verify",
            &self.rules.norm_margin.map_or(String::new(), |margin| format!(" --norm-margin {margin}")),
        );
        match evidence::standing(self.records, self.head.id) {
            None => Some(Block::firm("it has not been verified", verify)),
            Some(Outcome::Fail) => Some(Block::firm("it failed verification or review", self.restore())),
            Some(Outcome::Quarantine) => Some(Block::firm(
                "it is in quarantine, and no review that counts has settled that",
                self.command("review", " --accept -m WHY"),
            )),
            _ if !self.records.about(self.head.id).any(is_strict) => {
                Some(Block::firm("it was verified only with a looser margin than the policy's", verify))
            }
            _ => None,
        }
    }

    /// Gives up the change.
    fn restore(&self) -> String {
        self.rivals
            .first()
            .map_or_else(|| self.command("rm", ""), |rival| format!("scruple checkout {}", quoted(&rival.name)))
    }

    fn findings(&self) -> impl Iterator<Item = Block> {
        self.records.about(self.head.id).filter_map(|record| {
            let made = self.records.get(record.input(Role::Subject).filter(|_| record.artifact().is_none())?.record);
            if made.and_then(|made| made.artifact()).is_none_or(|artifact| artifact.id != self.head.id) {
                let reason =
                    format!("the {} record {} belongs to other bytes", record.operation.name(), record.id().short());
                return Some(Block::firm(reason, self.restore()));
            }
            let (Product::Comparison(comparison), golden) = (&record.result, record.input(Role::Reference)?.id) else {
                return None;
            };
            (comparison.mismatched > 0 && !matches_another_golden(self.records, self.head.id, golden)).then(|| {
                let (golden, path) = (quoted(&(self.name)(golden)), quoted(&self.path));
                let command =
                    format!("scruple golden regenerate {golden} {path} && scruple golden check {golden} {path}");
                Block::firm(format!("it does not match the golden reference {golden}"), command)
            })
        })
    }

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

    fn against(&self, rival: &Rival, ours: &Scores, ruling: &mut Ruling) {
        let (mut contests, later) = (Vec::new(), evidence::scores(self.records, rival.record.about()));
        for (protocol, theirs) in &evidence::scores(rival.records, rival.record.about()) {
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
            let reason = match pair {
                None => {
                    format!("it has no score under protocol {} ({battery}), which {} has", protocol.short(), rival.name)
                }
                Some((own, theirs)) if [own.identity, theirs.identity].contains(&Identity::Conflict) => {
                    ruling.blocks.push(self.waivable(format!("runs on {battery} that should agree do not")));
                    continue;
                }
                Some((own, _)) if !is_as_sure(own) => {
                    format!(
                        "its score on {battery} is only {}, which is weaker than that of {} or than the policy takes",
                        variant_name(&own.identity),
                        rival.name
                    )
                }
                Some((own, theirs)) => {
                    if let Some((a, b)) = own.rates(Aspect::Pass).zip(theirs.rates(Aspect::Pass)) {
                        let [least, _] = duel::cautious_interval(&a, &b, duel::rerun_penalty(own.runs.len() + 1));
                        let (against, verdict, column) =
                            (rival.name.clone(), Verdict::Inconclusive, duel::column("pass", &a, &b));
                        contests.push((
                            Contest { against, protocol: own.protocol().id(), battery, verdict, column },
                            least,
                        ));
                    }
                    continue;
                }
            };
            ruling.blocks.push(self.lacks(rival, theirs, reason));
        }
        // Reruns are not penalised here: that would make a loss harder to show, which helps whoever reruns.
        duel::adjust(&mut contests.iter_mut().map(|(contest, _)| &mut contest.column).collect::<Vec<_>>(), 1.0);
        for (mut contest, least) in contests {
            contest.verdict = duel::verdict(&contest.column, self.rules.margin);
            let (rival, battery) = (&rival.name, &contest.battery);
            if contest.verdict == Verdict::BBetter {
                ruling.blocks.push(self.waivable(format!("it is significantly worse than {rival} on {battery}")));
            } else if let Some(margin) = self.rules.margin.filter(|margin| least <= -margin) {
                ruling.blocks.push(self.waivable(format!(
                    "{battery} cannot rule out a loss of {:.1} points against {rival}, and the margin is {margin}",
                    -least
                )));
            }
            ruling.contests.push(contest);
        }
    }

    /// KLD alone never blocks: it only asks for tasks.
    fn divergence(&self, ours: &Scores) -> Option<Block> {
        let (level, counted) = (self.rules.kld_needs_tasks?, || {
            ours.values().filter(|scored| self.counts(scored) && scored.identity != Identity::Conflict)
        });
        let (reason, battery) = match counted().filter_map(|scored| scored.signals()?.mean_kld()).reduce(f64::max) {
            _ if counted().any(|scored| scored.signals().is_none()) => return None,
            Some(kld) if kld > level => {
                (format!("its KLD of {kld:.4} is above {level}, so it needs a task score"), "TASKS")
            }
            None if self.head.kind == Kind::Gguf => {
                ("it has neither a KLD nor a task score, and the policy needs one".into(), "TEXT")
            }
            _ => return None,
        };
        Some(Block { command: self.command("eval", &format!(" --battery {battery}")), ..self.waivable(reason) })
    }

    pub fn rule(&self) -> Ruling {
        let mut ruling = Ruling { path: self.path.clone(), head: Some(self.head.id), ..Ruling::default() };
        let is_build = self.head.kind.has_weights()
            || self.rivals.iter().any(|rival| rival.record.artifact().is_some_and(|it| it.kind.has_weights()));
        let ours = evidence::scores(self.records, self.head.id);
        if is_build {
            ruling.blocks.extend(self.verification().into_iter().chain(self.divergence(&ours)));
            let limit = self.rules.max_size.filter(|limit| self.head.size() > limit.0);
            ruling.blocks.extend(limit.map(|limit| {
                self.waivable(format!("it takes {} bytes, and the limit is {}", self.head.size(), limit.0))
            }));
        }
        ruling.blocks.extend(self.findings());
        self.rivals
            .iter()
            .filter(|rival| rival.record.about() != self.head.id)
            .for_each(|rival| self.against(rival, &ours, &mut ruling));
        let reason = |record: &Arc<Record>| {
            if let Product::Waiver(waiver) = &record.result { Some(waiver.reason.clone()) } else { None }
        };
        ruling.waivers = self.records.about(self.head.id).filter_map(reason).collect();
        (ruling.waived, ruling.blocks) =
            ruling.blocks.into_iter().partition(|block| block.is_waivable && !ruling.waivers.is_empty());
        ruling
    }
}

/// Whether the build matches a reference that was regenerated from the one that it missed.
fn matches_another_golden(records: &RecordSet, build: ArtifactId, missed: ArtifactId) -> bool {
    let replaces_missed =
        |golden: &Arc<Record>| records.ancestry([golden]).iter().any(|earlier| earlier.about() == missed);
    let matched = records
        .about(build)
        .filter(|record| matches!(&record.result, Product::Comparison(comparison) if comparison.mismatched == 0));
    matched.filter_map(|record| records.get(record.input(Role::Reference)?.record)).any(replaces_missed)
}
