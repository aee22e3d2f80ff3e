//! Decides whether a changed artifact may land, by recomputing verdicts from records.

mod contest;

use std::sync::Arc;

use serde::Serialize;

pub use contest::Contest;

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
    /// Whether the changed build must answer each of its scores.
    pub is_binding: bool,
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

#[derive(Debug, Serialize)]
pub struct Block {
    pub reason: String,
    /// What would clear it.
    pub command: String,
    #[serde(skip)]
    pub is_waivable: bool,
    /// The runs that show a loss. A waiver that is older than any of them does not lift it.
    #[serde(skip)]
    runs: Vec<RecordId>,
    /// A rival's record, and its score that the changed build lacks.
    #[serde(skip)]
    pub missing: Option<[Arc<Record>; 2]>,
}

impl Block {
    pub fn firm(reason: impl Into<String>, command: impl Into<String>) -> Self {
        Self { reason: reason.into(), command: command.into(), is_waivable: false, runs: Vec::new(), missing: None }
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
        self.contest(&ours, &mut ruling);
        let reason = |record: &Arc<Record>| {
            if let Product::Waiver(waiver) = &record.result { Some(waiver.reason.clone()) } else { None }
        };
        ruling.waivers = self.records.about(self.head.id).filter_map(reason).collect();
        let lifts = |block: &Block, waiver: &Arc<Record>| {
            reason(waiver).is_some()
                && block.runs.iter().all(|&run| waiver.inputs.iter().any(|input| input.record == run))
        };
        let is_waived =
            |block: &Block| block.is_waivable && self.records.about(self.head.id).any(|waiver| lifts(block, waiver));
        (ruling.waived, ruling.blocks) = ruling.blocks.into_iter().partition(is_waived);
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
