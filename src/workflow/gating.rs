//! `gate`: works out what a change did to each path, and gathers the evidence that counts. Also `waive`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Serialize;
use serde_json::json;

use super::scoring::{EvalOptions, Reference, Trial};
use super::{Recording, verification};
use crate::record::*;
use crate::repo::{Change, Repo, RepoPath, Snapshot, Stored, record_file};
use crate::verdict::gate::{Block, Case, Rival, Ruling};
use crate::verdict::policy::{self, Rules};
use crate::{Error, Fault, Result, eval, verify};

#[derive(Debug, Serialize)]
pub struct Gate {
    pub base: String,
    pub head: String,
    pub blocked: bool,
    /// What blocks the change as a whole.
    pub blocks: Vec<Block>,
    /// One for each path that the head changed.
    pub changes: Vec<Ruling>,
}

/// Has the gate run, on this machine, whatever the change only claims to have run.
pub struct GateRun {
    pub access: eval::Access,
    pub recording: Recording,
}

struct Hearing {
    base: Snapshot,
    head: Snapshot,
    /// Where the head's branch began, if the clone is deep enough to know.
    fork: Option<Snapshot>,
    policy: Rules,
    anchors: BTreeMap<String, Snapshot>,
    records: RecordSet,
}

/// A path that the change gave other bytes, and the builds that those must not fall behind.
struct Changed<'a> {
    path: &'a RepoPath,
    record: &'a Arc<Record>,
    /// Each as a revision, a path and its record.
    before: Vec<(String, RepoPath, Arc<Record>)>,
}

fn policy_in(repo: &Repo, snapshot: &Snapshot, revision: &str) -> Result<Rules> {
    let file = repo.file_in(snapshot, policy::FILE)?;
    file.map_or(Ok(Rules::default()), |bytes| Rules::parse(&bytes, &format!("{revision}:{}", policy::FILE)))
}

impl Hearing {
    fn open(repo: &Repo, base_name: &str, head_name: &str) -> Result<Self> {
        let (base, head) = (repo.snapshot(base_name)?, repo.snapshot(head_name)?);
        // The head's policy does not apply yet, but a broken one would block every later change.
        let (policy, _) = (policy_in(repo, &base, base_name)?, policy_in(repo, &head, head_name)?);
        let fork = repo.merge_base(&base, &head)?.map(|commit| repo.snapshot(&commit)).transpose()?;
        let mut records = base.records.clone();
        records.extend(
            head.records.iter().cloned().chain(repo.removed_records(&format!("{}..{}", base.commit, head.commit))?),
        );
        Ok(Self { base, head, fork, policy, anchors: BTreeMap::new(), records })
    }

    /// What only the base has changed since the branch began is not this change's doing.
    fn is_touched(&self, path: &RepoPath) -> bool {
        let at = |snapshot: &Snapshot| snapshot.sidecars.get(path).map(|record| record.about());
        at(&self.head) != at(&self.base) && self.fork.as_ref().is_none_or(|fork| at(fork) != at(&self.head))
    }

    fn removed(&self) -> impl Iterator<Item = (&RepoPath, &Arc<Record>)> {
        self.base.sidecars.iter().filter(|(path, _)| !self.head.sidecars.contains_key(path) && self.is_touched(path))
    }

    /// A new path is the successor of a removed one with its bytes, or else of those removed builds
    /// that nothing else succeeds and whose names are nearest. Failing that, it succeeds whatever it once held.
    fn changed(&self, repo: &Repo, base_name: &str) -> Result<Vec<Changed<'_>>> {
        let is_build = |record: &Record| record.artifact().is_some_and(|artifact| artifact.kind.has_weights());
        let touched = self.head.sidecars.iter().filter(|(path, _)| self.is_touched(path));
        let mut changed: Vec<_> = touched.map(|(path, record)| Changed { path, record, before: Vec::new() }).collect();
        for one in &mut changed {
            one.before.extend(
                self.base.sidecars.get(one.path).map(|record| (base_name.into(), one.path.clone(), record.clone())),
            );
        }
        for (path, record) in self.removed() {
            let likeness = |one: &Changed| {
                let is_same = one.record.about() == record.about();
                let is_free = one.before.iter().all(|(.., before)| before.about() != one.record.about());
                (!self.base.sidecars.contains_key(one.path)
                    && (is_same || is_build(record) && is_build(one.record) && is_free))
                    .then(|| {
                        (
                            is_same,
                            one.before.is_empty(),
                            usize::MAX - strsim::levenshtein(one.path.as_str(), path.as_str()),
                        )
                    })
            };
            if let Some(heir) = changed.iter_mut().filter(|one| likeness(one).is_some()).max_by_key(|one| likeness(one))
            {
                heir.before.push((base_name.into(), path.clone(), record.clone()));
            }
        }
        for one in changed.iter_mut().filter(|one| !self.base.sidecars.contains_key(one.path) && is_build(one.record)) {
            let last = repo.line_of(one.path, &self.base.commit)?.pop();
            one.before.extend(last.map(|(commit, record)| (commit[..8].into(), one.path.clone(), record)));
        }
        Ok(changed)
    }

    /// Reads the anchors that the changed paths need, and sets aside reviews and waivers that are not signed.
    fn prepare(&mut self, repo: &Repo) -> Result<Vec<Block>> {
        let (mut blocks, mut unsigned) = (Vec::new(), Vec::new());
        let touched: Vec<_> = self.head.sidecars.iter().filter(|(path, _)| self.is_touched(path)).collect();
        let mut anchors = BTreeSet::new();
        for (path, record) in touched {
            let rules = self.policy.for_path(path.as_str());
            anchors.extend(rules.anchor);
            let lets_through = |finding: &&Arc<Record>| {
                matches!(&finding.result, Product::Waiver(_) | Product::Review(Review { accepted: true, .. }))
            };
            for finding in self.records.about(record.about()).filter(lets_through) {
                if let Some(keys) = &rules.signers
                    && !repo.is_signed(finding.id(), &self.head, keys)?
                {
                    repo.progress.warn(&format!(
                        "the {} of {path} does not count: no commit here that adds it is signed by a listed key",
                        finding.operation.name()
                    ));
                    unsigned.push(finding.id());
                }
            }
        }
        unsigned.into_iter().for_each(|id| self.records.remove(id));
        for anchor in anchors {
            match repo.commit_id(&anchor)? {
                Some(_) => _ = self.anchors.insert(anchor.clone(), repo.snapshot(&anchor)?),
                None => blocks.push(Block::firm(
                    format!("the policy's anchor, {anchor}, is not in this clone"),
                    "git fetch --tags origin",
                )),
            }
        }
        if let Some(fork) = &self.fork {
            let gone = fork.records.iter().filter(|record| {
                self.head.records.get(record.id()).is_none() && self.base.records.get(record.id()).is_some()
            });
            blocks.extend(gone.take(20).map(|record| {
                let file = record_file(record.id());
                Block::firm(
                    format!("the change removes {file}, and records are only ever added"),
                    format!("git checkout {} -- {file}", &fork.commit[..12]),
                )
            }));
        }
        Ok(blocks)
    }

    fn rulings(&self, repo: &Repo, base_name: &str) -> Result<Vec<Ruling>> {
        let (names, changed) = (repo.names_in(&self.head.sidecars), self.changed(repo, base_name)?);
        let rule = |Changed { path, record, before }: &Changed| {
            let (rules, first) = (self.policy.for_path(path.as_str()), before.first());
            let rival = |(revision, path, record): &(String, RepoPath, Arc<Record>)| Rival {
                name: format!("{revision}:{path}"),
                record: record.clone(),
                records: &self.base.records,
            };
            let mut rivals: Vec<_> = before.iter().map(rival).collect();
            // An anchor knows a build by its path then, which earlier changes may have moved it from.
            if let Some((anchor, snapshot)) =
                rules.anchor.as_ref().and_then(|anchor| self.anchors.get_key_value(anchor))
            {
                let own = [*path]
                    .into_iter()
                    .chain(before.iter().map(|(_, path, _)| path))
                    .find_map(|path| snapshot.sidecars.get_key_value(path));
                let moved = || {
                    let earliest = repo.line_of(&first?.1, &self.base.commit).ok()?.into_iter().next()?.1;
                    let held = |path: &RepoPath| {
                        repo.line_of(path, &self.base.commit)
                            .is_ok_and(|line| line.last().is_some_and(|(_, last)| last.about() == earliest.about()))
                    };
                    snapshot.sidecars.iter().find(|(path, _)| !self.base.sidecars.contains_key(path) && held(path))
                };
                let anchored = own
                    .or_else(moved)
                    .filter(|(_, record)| rivals.iter().all(|rival| rival.record.about() != record.about()));
                rivals.extend(anchored.map(|(path, record)| rival(&(anchor.clone(), path.clone(), record.clone()))));
            }
            let is_only_moved = first.is_some_and(|(.., before)| before.about() == record.about()) && before.len() == 1;
            let case = Case {
                path: path.to_string(),
                head: record.artifact().expect("a sidecar"),
                rivals,
                rules,
                records: &self.records,
                name: &|id| names.of(id),
            };
            let is_under_same_rules =
                first.is_some_and(|(_, from, _)| self.policy.for_path(from.as_str()) == case.rules);
            let ruling = if is_only_moved && is_under_same_rules {
                Ruling { path: path.to_string(), head: Some(record.about()), ..Ruling::default() }
            } else {
                case.rule()
            };
            Ruling {
                base: first.map(|(.., before)| before.about()),
                moved_from: first.filter(|(_, from, _)| from != *path).map(|(_, from, _)| from.to_string()),
                ..ruling
            }
        };
        let is_succeeded =
            |path: &RepoPath| changed.iter().flat_map(|one| &one.before).any(|(_, from, _)| from == path);
        let removed = self.removed().filter(|(path, _)| !is_succeeded(path));
        let removed = removed.map(|(path, record)| Ruling {
            path: path.to_string(),
            base: Some(record.about()),
            ..Ruling::default()
        });
        Ok(changed.iter().map(rule).chain(removed).collect())
    }

    /// Verifies each changed build again, and scores what is then missing.
    fn run(&mut self, repo: &mut Repo, base_name: &str, run: &GateRun) -> Result<()> {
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

pub fn gate(repo: &mut Repo, base: &str, head: &str, run: Option<&GateRun>) -> Result<Gate> {
    let [base_commit, head_commit] = [base, head].map(|revision| repo.require_commit(revision));
    let mut gate =
        Gate { base: base_commit?, head: head_commit?, blocked: true, blocks: Vec::new(), changes: Vec::new() };
    let mut hearing = match Hearing::open(repo, base, head) {
        Err(error) if error.fault == Fault::Input => {
            let file =
                error.message.split_whitespace().find_map(|word| word.rsplit_once(':')).map_or(".", |(_, file)| file);
            gate.blocks.push(Block::firm(error.to_string(), format!("git log -p -- {}", crate::text::quoted(file))));
            return Ok(gate);
        }
        hearing => hearing?,
    };
    let ids = |sidecars: &crate::repo::Sidecars| sidecars.values().map(|record| record.id()).collect::<Vec<_>>();
    if head == "HEAD" && repo.sidecars().is_ok_and(|sidecars| ids(&sidecars) != ids(&hearing.head.sidecars)) {
        repo.progress.warn("the gate reads commits, and some sidecars are not committed");
    }
    gate.blocks = hearing.prepare(repo)?;
    run.into_iter().try_for_each(|run| hearing.run(repo, base, run))?;
    gate.changes = hearing.rulings(repo, base)?;
    gate.blocked = !gate.blocks.is_empty() || gate.changes.iter().any(|ruling| !ruling.blocks.is_empty());
    Ok(gate)
}

#[derive(Debug, Serialize)]
pub struct Waived {
    pub id: RecordId,
    pub name: String,
    pub build: ArtifactId,
}

/// Lets these very bytes past the gate despite a loss. Another build needs a waiver of its own.
pub fn waive(repo: &mut Repo, typed: &str, reason: &str, recording: Recording) -> Result<Waived> {
    recording.check(repo)?;
    let subject = repo.stored(typed)?;
    if reason.trim().is_empty() {
        return Err(Error::input("a waiver needs a reason").hint("say why with -m"));
    }
    let waiver = Product::Waiver(Waiver { reason: reason.into() });
    let record = repo.remember(Record::new(Statement::new(
        Operation::Waive,
        vec![subject.as_input(Role::Subject)],
        json!({}),
        waiver,
    )))?;
    recording.apply(
        repo,
        Change { records: vec![record.clone()], sidecars: Vec::new() },
        format!("Waive the gate for {}\n\n{reason}", subject.name),
    )?;
    Ok(Waived { id: record.id(), build: record.about(), name: subject.name })
}
