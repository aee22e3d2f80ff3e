//! `duel`, `ledger` and `gate`. They read records and never weights.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::json;

use super::Recording;
use crate::Result;
use crate::record::*;
use crate::repo::{Change, Reference, Repo, Snapshot};
use crate::verdict::duel::{self, Side};
use crate::verdict::{evidence, gate, ledger};

#[derive(Debug, Serialize)]
pub struct Duelist {
    pub name: String,
    pub id: ArtifactId,
    pub size: u64,
    /// The verification that stands.
    pub status: &'static str,
}

#[derive(Debug, Serialize)]
pub struct Dueled {
    /// The duel's record.
    pub id: RecordId,
    pub a: Duelist,
    pub b: Duelist,
    pub battery: String,
    pub margin: Option<f64>,
    #[serde(flatten)]
    pub duel: Duel,
}

pub fn duel(
    repo: &mut Repo,
    typed: [&str; 2],
    battery: Option<&str>,
    mut options: duel::Options,
    recording: Recording,
) -> Result<Dueled> {
    recording.check(repo)?;
    // A verdict is about the recorded bytes, so a copy with edits is refused here as anywhere.
    let mut side = |typed: &str| {
        repo.stored(typed).and_then(|_| repo.resolve(typed)).map(|reference| match reference {
            Reference::Stored(stored) => stored,
            Reference::Outside(_) => unreachable!("it has a record"),
        })
    };
    let sides = [side(typed[0])?, side(typed[1])?];
    options.battery = battery.map(|typed| repo.stored(typed).map(|battery| battery.artifact().id)).transpose()?;
    let records = repo.records()?;
    let (duel, evidence) =
        duel::duel(records, sides.each_ref().map(|side| Side { name: &side.name, id: side.artifact().id }), &options)?;
    let [a, b] = sides.each_ref().map(|side| {
        let (id, size) = (side.artifact().id, side.artifact().size());
        Duelist { name: side.name.clone(), id, size, status: evidence::standing_name(evidence::standing(records, id)) }
    });
    let battery = evidence::scores(records, a.id)[&duel.protocol].score.protocol.battery;
    // A build from another branch brings its verifications, or a quarantine would be left behind.
    let mut findings: Vec<_> = [a.id, b.id]
        .iter()
        .flat_map(|&id| records.about(id))
        .filter(|record| matches!(record.operation, Operation::Verify | Operation::Review))
        .cloned()
        .collect();

    let inputs = sides.iter().map(|side| side.as_input(Role::Subject)).chain(evidence).collect();
    let (parameters, result) = (json!({ "margin": options.margin }), Product::Duel(duel.clone()));
    let record =
        repo.remember(Record::new(Statement { operation: Operation::Duel, inputs, parameters, recipe: None, result }))?;
    findings.push(record.clone());
    recording.apply(
        repo,
        Change { records: findings, sidecars: Vec::new() },
        format!("Duel {} against {}", a.name, b.name),
    )?;
    Ok(Dueled { id: record.id(), a, b, battery: repo.names()?.of(battery), margin: options.margin, duel })
}

/// The standings in the work tree, or at a revision.
pub fn ledger(repo: &mut Repo, revision: Option<&str>) -> Result<ledger::Ledger> {
    let (records, sidecars) = match revision {
        Some(revision) => repo.snapshot(revision).map(|snapshot| (snapshot.records, snapshot.sidecars))?,
        None => (repo.records()?.clone(), repo.sidecars()?),
    };
    let names = repo.names_in(&sidecars);
    Ok(ledger::ledger(&records, &|id| names.of(id)))
}

#[derive(Debug, Serialize)]
pub struct Gate {
    pub base: String,
    pub head: String,
    pub blocked: bool,
    /// One for each path that the head changed.
    pub changes: Vec<gate::Ruling>,
}

pub fn gate(repo: &Repo, base: &str, head: &str) -> Result<Gate> {
    let is_work_tree = head == "HEAD";
    let (base, head) = (repo.snapshot(base)?, repo.snapshot(head)?);
    let ids = |sidecars: &std::collections::BTreeMap<_, std::sync::Arc<Record>>| {
        sidecars.values().map(|record| record.id()).collect::<Vec<_>>()
    };
    if is_work_tree && ids(&repo.sidecars()?) != ids(&head.sidecars) {
        repo.progress.warn("the gate reads commits, and some sidecars are not committed");
    }
    // What only the base has changed since the branch began is not this change's doing.
    let fork = repo
        .merge_base(&base, &head)?
        .filter(|commit| *commit != base.commit)
        .map(|commit| repo.snapshot(&commit))
        .transpose()?;
    let records: RecordSet = base.records.iter().chain(head.records.iter()).cloned().collect();
    let names = repo.names_in(&head.sidecars);

    let mut changes = Vec::new();
    for path in base.sidecars.keys().chain(head.sidecars.keys()).collect::<BTreeSet<_>>() {
        let at = |snapshot: &Snapshot| snapshot.sidecars.get(path).map(|record| record.about());
        let is_moved = at(&base).is_none() && base.sidecars.values().any(|record| Some(record.about()) == at(&head));
        if at(&head) == at(&base) || fork.as_ref().is_some_and(|fork| at(fork) == at(&head)) || is_moved {
            continue;
        }
        let [before, after] =
            [&base, &head].map(|snapshot| snapshot.sidecars.get(path).and_then(|record| record.artifact()));
        changes.push(gate::rule(
            &records,
            &gate::Change { path: path.to_string(), base: before, head: after },
            &|id| names.of(id),
        ));
    }
    Ok(Gate {
        blocked: changes.iter().any(|ruling| !ruling.reasons.is_empty()),
        base: base.commit,
        head: head.commit,
        changes,
    })
}
