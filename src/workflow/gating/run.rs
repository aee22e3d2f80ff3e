//! `gate --run`: trusts only what this machine has run.

use std::sync::Arc;

use super::{GateRun, Hearing};
use crate::record::*;
use crate::repo::{Change, Repo, RepoPath, Stored};
use crate::workflow::scoring::{EvalOptions, Reference, Trial};
use crate::workflow::verification;
use crate::{Result, eval, verify};

impl Hearing {
    /// Verifies each changed build again, and scores what is then missing.
    pub(super) fn run(&mut self, repo: &mut Repo, base_name: &str, run: &GateRun) -> Result<()> {
        run.recording.check(repo)?;
        repo.learn(self.records.iter().cloned())?;
        let is_only_claimed = |record: &&Arc<Record>| {
            matches!(&record.result, Product::Score(score) if score.identity == Identity::Verified)
                && self.base.records.get(record.id()).is_none()
                && !repo.store.has_witnessed(record.id())
        };
        let claimed: Vec<_> = self.records.iter().filter(is_only_claimed).map(|record| record.id()).collect();
        claimed.into_iter().for_each(|id| self.records.remove(id));
        for ruling in self.rulings(repo, base_name)? {
            let Some((path, record)) =
                RepoPath::new(&ruling.path).and_then(|path| self.head.sidecars.get_key_value(&path))
            else {
                continue;
            };
            let build = Stored { name: ruling.path, record: record.clone(), path: Some(path.clone()) };
            let mut made = Vec::new();
            if build.artifact().kind.has_weights() && ruling.base != ruling.head {
                let settings = self
                    .policy
                    .for_path(path.as_str())
                    .norm_margin
                    .map_or_else(verify::Settings::default, |norm_margin| verify::Settings { norm_margin });
                made.push(verification::verify_stored(repo, &build, settings, run.recording)?);
            }
            let mut missing: Vec<_> = ruling.blocks.into_iter().filter_map(|block| block.missing).collect();
            // A battery that judges another's completions goes after it.
            missing.sort_by_key(|[_, score]| matches!(&score.result, Product::Score(score) if score.protocol.scorer.starts_with(STRICT_SCORER)));
            for [rival, score] in missing {
                let (Ok(options), Some(battery), Product::Score(Score { protocol, identity: Identity::Verified, .. })) = (
                    serde_json::from_value(score.parameters["options"].clone()),
                    score.input(Role::Battery).and_then(|input| self.records.get(input.record)),
                    &score.result,
                ) else {
                    continue;
                };
                let battery = Stored { name: repo.names()?.of_record(battery), record: battery.clone(), path: None };
                let reference = if protocol.reference.is_some() { Reference::Source } else { Reference::None };
                let options = EvalOptions {
                    run: eval::Options { access: run.access.clone(), ..options },
                    reference,
                    rerun: true,
                };
                let mut score = |build: Stored| {
                    Trial::new(repo, build, battery.clone(), &options, &mut Change::default())?.run(
                        repo,
                        true,
                        Change::default(),
                        run.recording,
                    )
                };
                let evaluated = score(build.clone())?;
                made.push(evaluated.id);
                if evaluated.conditions != *protocol && protocol.tokens.is_none() {
                    made.push(score(Stored { name: rival.about().short(), record: rival, path: None })?.id);
                }
            }
            let known = repo.records()?;
            self.records.extend(known.ancestry(made.iter().filter_map(|&id| known.get(id))).into_iter().cloned());
        }
        Ok(())
    }
}
