//! Gathers what the report page and a model card show.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use serde::Serialize;

use super::dueling::task_ids;
use super::lineage::{Summary, summarize};
use super::standings::{LedgerOptions, ledger};
use crate::Result;
use crate::diff::{self, Diff};
use crate::eval::Answer;
use crate::record::*;
use crate::repo::{Repo, Stored};
use crate::verdict::ledger::Ledger;

/// A page shows this many of a duel's flipped tasks on each side, and this much of each answer.
const MOST_FLIPS: usize = 30;
const MOST_CHARACTERS: usize = 1500;

#[derive(Serialize)]
pub struct Flip {
    pub task: String,
    /// 0 for A, and 1 for B.
    pub winner: usize,
    /// Each side's first completion, where this store holds it.
    pub completions: [Option<String>; 2],
}

pub struct Overview {
    /// Each comes before its inputs.
    pub records: Vec<Summary>,
    pub ledger: Ledger,
    /// By the duel's record.
    pub flips: BTreeMap<RecordId, Vec<Flip>>,
    pub diff: Option<Diff>,
}

/// A build's answers that a duel rests on, by task.
fn completions(repo: &Repo, records: &RecordSet, duel: &Record, build: ArtifactId) -> Result<HashMap<String, String>> {
    let evidence = |record: &Record| {
        record
            .inputs
            .iter()
            .filter(|input| input.role == Role::Evidence)
            .filter_map(|input| records.get(input.record))
            .collect::<Vec<_>>()
    };
    let scores = evidence(duel).into_iter().filter(|score| score.about() == build);
    let made = scores
        .flat_map(|score| evidence(score))
        .find(|record| record.operation == Operation::Complete)
        .and_then(|record| record.artifact());
    let Some(artifact) = made.filter(|artifact| repo.store.has(artifact).unwrap_or(false)) else {
        return Ok(HashMap::new());
    };
    let file = repo.store.files(artifact, "the completions")?.text("")?.unwrap_or_default();
    let answers = file.lines().rev().filter_map(|line| serde_json::from_str::<Answer>(line).ok());
    Ok(answers.map(|answer| (answer.task_id, answer.completion.chars().take(MOST_CHARACTERS).collect())).collect())
}

/// A merge or fine-tune that is at a path, and its parent, if the store holds both.
fn usual_pair(repo: &Repo, records: &RecordSet) -> Result<Option<[Stored; 2]>> {
    let is_held = |record: &Record| {
        record
            .artifact()
            .is_some_and(|artifact| artifact.kind == Kind::Model && repo.store.has(artifact).unwrap_or(false))
    };
    let sidecars = repo.sidecars()?;
    let names = repo.names_in(&sidecars);
    let mut children: Vec<_> = sidecars.values().collect();
    children.sort_by_key(|record| record.operation != Operation::Merge);
    let pair = children.into_iter().find_map(|child| {
        Some([records.first_parent(child)?, child]).filter(|pair| pair.iter().all(|record| is_held(record)))
    });
    Ok(pair.map(|pair| {
        pair.map(|record: &Arc<Record>| Stored { name: names.of_record(record), record: record.clone(), path: None })
    }))
}

pub fn overview(repo: &mut Repo, pair: Option<(&String, &String)>, with_completions: bool) -> Result<Overview> {
    let (ledger, records) = (ledger(repo, LedgerOptions::default())?, repo.records()?.clone());
    let sides = match pair {
        Some((a, b)) => Some(repo.sides(a, Some(b))?),
        None => usual_pair(repo, &records)?
            .map(|[a, b]| Ok::<_, crate::Error>([repo.open_stored(&a)?, repo.open_stored(&b)?]))
            .transpose()?,
    };
    let mut flips = BTreeMap::new();
    for record in records.iter() {
        let Product::Duel(duel) = &record.result else { continue };
        let battery = records.ancestry([record]).into_iter().find_map(|earlier| match &earlier.result {
            Product::Score(score) => (score.protocol.id() == duel.protocol).then_some(score.protocol.battery),
            _ => None,
        });
        let Some(battery) = battery.or(record.input(Role::Battery).map(|input| input.id)) else { continue };
        let builds = record.inputs.iter().filter(|input| input.role == Role::Subject && with_completions);
        let answers = builds.map(|build| completions(repo, &records, record, build.id)).collect::<Result<Vec<_>>>()?;
        let of_side = |winner: usize| {
            let (answers, places) = (&answers, &duel.flipped[winner]);
            task_ids(&records, battery, &places[..places.len().min(MOST_FLIPS)]).into_iter().map(move |task| Flip {
                completions: [0, 1].map(|side| answers.get(side)?.get(&task).cloned()),
                task,
                winner,
            })
        };
        flips.insert(record.id(), of_side(0).chain(of_side(1)).collect());
    }
    let names = repo.names()?;
    Ok(Overview {
        records: records
            .ancestry(records.iter())
            .into_iter()
            .map(|record| summarize(record, &records, &names))
            .collect(),
        diff: sides.map(|[a, b]| diff::diff(&a, &b, &*repo.progress)).transpose()?,
        ledger,
        flips,
    })
}

pub struct Card {
    /// The model, and then all that it was made from.
    pub lineage: Vec<Summary>,
    /// Only its own rows.
    pub ledger: Ledger,
}

pub fn card(repo: &mut Repo, typed: &str) -> Result<Card> {
    let id = repo.stored(typed)?.artifact().id;
    let (lineage, mut ledger) = (super::trace(repo, typed, false)?.records, ledger(repo, LedgerOptions::default())?);
    for table in &mut ledger.protocols {
        table.standings.append(&mut table.barred);
        table.standings.retain(|row| row.id == id);
    }
    ledger.protocols.retain(|table| !table.standings.is_empty());
    Ok(Card { lineage, ledger })
}
