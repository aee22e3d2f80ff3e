//! `gate`: works out what a change did to each path, and gathers the evidence that counts. Also `waive`.

mod run;
mod succession;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Serialize;
use serde_json::json;

use super::Recording;
use crate::record::*;
use crate::repo::{Change, Repo, RepoPath, Sidecars, Snapshot, record_file};
use crate::verdict::gate::{Block, Case, Rival, Ruling};
use crate::verdict::policy::{self, Rules};
use crate::{Error, Fault, Result, eval};
use succession::{Changed, Predecessor};

#[derive(Debug, Serialize)]
pub struct Gate {
    pub base: String,
    pub head: String,
    pub blocked: bool,
    /// What blocks the change as a whole.
    pub blocks: Vec<Block>,
    /// What could not be checked.
    pub notes: Vec<String>,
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

fn ids(sidecars: &Sidecars) -> Vec<(&RepoPath, RecordId)> {
    sidecars.iter().map(|(path, record)| (path, record.id())).collect()
}

fn policy_in(repo: &Repo, snapshot: &Snapshot, revision: &str) -> Result<Rules> {
    let file = repo.file_in(snapshot, policy::FILE)?;
    file.map_or(Ok(Rules::default()), |bytes| Rules::parse(&bytes, &format!("{revision}:{}", policy::FILE)))
}

impl Hearing {
    fn open(repo: &Repo, base_name: &str, head_name: &str) -> Result<Self> {
        let (base, head) = (repo.snapshot(base_name)?, repo.snapshot(head_name)?);
        // The head's policy does not apply yet, but a broken one would block every later change.
        policy_in(repo, &head, head_name)?;
        // A change that mends the base's, and changes no artifact, needs no rules.
        let is_mending = ids(&base.sidecars) == ids(&head.sidecars);
        let policy = policy_in(repo, &base, base_name)
            .or_else(|error| if is_mending { Ok(Rules::default()) } else { Err(error) })?;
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

    /// Reads the anchors that the changed paths need, and sets aside reviews and waivers that are not signed.
    fn prepare(&mut self, repo: &Repo) -> Result<Vec<Block>> {
        let (mut blocks, mut unsigned) = (Vec::new(), Vec::new());
        let touched: Vec<_> = self.head.sidecars.iter().filter(|(path, _)| self.is_touched(path)).collect();
        let mut anchors: BTreeSet<_> =
            self.removed().filter_map(|(path, _)| self.policy.for_path(path.as_str()).anchor).collect();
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
        let rule = |Changed { path, record, before, anchored, older }: &Changed| {
            let (rules, first) = (self.policy.for_path(path.as_str()), before.first());
            let rival = |Predecessor { revision, path, record }: &Predecessor, is_binding| Rival {
                name: format!("{revision}:{path}"),
                record: record.clone(),
                records: &self.base.records,
                is_binding,
            };
            let rivals = before
                .iter()
                .chain(anchored)
                .map(|one| rival(one, true))
                .chain(older.iter().map(|one| rival(one, false)))
                .collect();
            let is_only_moved = first.is_some_and(|first| first.record.about() == record.about()) && before.len() == 1;
            let case = Case {
                path: path.to_string(),
                head: record.artifact().expect("a sidecar"),
                rivals,
                rules,
                records: &self.records,
                name: &|id| names.of(id),
            };
            let is_under_same_rules =
                first.is_some_and(|first| self.policy.for_path(first.path.as_str()) == case.rules);
            let ruling = if is_only_moved && is_under_same_rules {
                Ruling { path: path.to_string(), head: Some(record.about()), ..Ruling::default() }
            } else {
                case.rule()
            };
            Ruling {
                base: first.map(|first| first.record.about()),
                moved_from: first.filter(|first| first.path != **path).map(|first| first.path.to_string()),
                ..ruling
            }
        };
        let is_succeeded =
            |path: &RepoPath| changed.iter().flat_map(|one| &one.before).any(|before| before.path == *path);
        let removed = self.removed().filter(|(path, _)| !is_succeeded(path));
        let removed = removed.map(|(path, record)| Ruling {
            path: path.to_string(),
            base: Some(record.about()),
            ..Ruling::default()
        });
        Ok(changed.iter().map(rule).chain(removed).collect())
    }
}

pub fn gate(repo: &mut Repo, base: &str, head: &str, run: Option<&GateRun>) -> Result<Gate> {
    let [base_commit, head_commit] = [base, head].map(|revision| repo.require_commit(revision));
    let mut gate = Gate {
        base: base_commit?,
        head: head_commit?,
        blocked: true,
        blocks: Vec::new(),
        notes: Vec::new(),
        changes: Vec::new(),
    };
    let mut hearing = match Hearing::open(repo, base, head) {
        Err(error) if error.fault == Fault::Input => {
            let file =
                error.message.split_whitespace().find_map(|word| word.rsplit_once(':')).map_or(".", |(_, file)| file);
            gate.blocks.push(Block::firm(error.to_string(), format!("git log -p -- {}", crate::text::quoted(file))));
            return Ok(gate);
        }
        hearing => hearing?,
    };
    if head == "HEAD" && repo.sidecars().is_ok_and(|sidecars| ids(&sidecars) != ids(&hearing.head.sidecars)) {
        repo.progress.warn("the gate reads commits, and some sidecars are not committed");
    }
    if repo.is_shallow()? {
        gate.notes.push("This clone is shallow, so removed records and a path's older versions may be out of sight; `git fetch --unshallow` shows them.".into());
    }
    let is_idle = |folder: &&String| {
        !hearing.head.sidecars.keys().any(|path| std::path::Path::new(path.as_str()).starts_with(folder))
    };
    gate.notes.extend(
        hearing
            .policy
            .paths
            .keys()
            .filter(is_idle)
            .map(|folder| format!("The policy has rules for {folder}, where there is no artifact.")),
    );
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

/// Lets these very bytes past the gate despite the losses that are on record now. Another build needs a waiver of its own.
pub fn waive(repo: &mut Repo, typed: &str, reason: &str, recording: Recording) -> Result<Waived> {
    recording.check(repo)?;
    let subject = repo.stored(typed)?;
    if reason.trim().is_empty() {
        return Err(Error::input("a waiver needs a reason").hint("say why with -m"));
    }
    let scores =
        repo.records()?.about(subject.record.about()).filter(|record| matches!(record.result, Product::Score(_)));
    let inputs = [subject.as_input(Role::Subject)]
        .into_iter()
        .chain(scores.map(|score| score.as_input(Role::Evidence)))
        .collect();
    let waiver = Product::Waiver(Waiver { reason: reason.into() });
    let record = repo.remember(Record::new(Statement::new(Operation::Waive, inputs, json!({}), waiver)))?;
    recording.apply(
        repo,
        Change { records: vec![record.clone()], sidecars: Vec::new() },
        format!("Waive the gate for {}\n\n{reason}", subject.name),
    )?;
    Ok(Waived { id: record.id(), build: record.about(), name: subject.name })
}
