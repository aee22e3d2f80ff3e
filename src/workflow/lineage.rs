//! `show`, `trace` and `log`: records with the names that they have now.

use std::sync::Arc;

use serde::Serialize;
use serde_json::Value;

use crate::Result;
use crate::record::*;
use crate::repo::{Edit, LogEntry, Names, Repo, RepoPath};
use crate::verdict::evidence::{self, Figures, Scored};

#[derive(Debug, Serialize)]
pub struct NamedInput {
    pub role: Role,
    /// Matches the `id` of that input's own summary.
    pub id: String,
    pub record: RecordId,
    pub name: String,
}

/// One record, as it is shown.
#[derive(Debug, Serialize)]
pub struct Summary {
    /// The artifact's id or, for a finding, the record's.
    pub id: String,
    pub record: RecordId,
    /// The artifact, or the one that a finding is about.
    pub name: String,
    pub kind: &'static str,
    pub operation: Operation,
    pub inputs: Vec<NamedInput>,
    pub parameters: Value,
    pub recipe: Option<RecipeId>,
    pub weights: Option<WeightsId>,
    pub size: Option<u64>,
    pub files: Vec<FileEntry>,
    /// The verification that stands, for a model.
    pub status: Option<&'static str>,
    /// What a finding found.
    pub finding: Option<Product>,
    /// A score's headline numbers.
    pub figures: Option<Figures>,
}

pub(super) fn summarize(record: &Arc<Record>, records: &RecordSet, names: &Names) -> Summary {
    let (artifact, name) = (record.artifact(), names.of_record(record));
    let input = |input: &Input| {
        let made = records.get(input.record);
        let is_finding = made.is_some_and(|made| made.artifact().is_none());
        let id = if is_finding { input.record.to_string() } else { input.id.to_string() };
        NamedInput {
            role: input.role,
            id,
            record: input.record,
            name: made.map_or_else(|| names.of(input.id), |made| names.of_record(made)),
        }
    };
    let own_name = name.rsplit(['/', ':']).next().unwrap_or_default();
    let file = |file: &FileEntry| FileEntry {
        path: if file.path.is_empty() { own_name.into() } else { file.path.clone() },
        ..file.clone()
    };
    Summary {
        id: artifact.map_or(record.id().to_string(), |artifact| artifact.id.to_string()),
        record: record.id(),
        kind: artifact.map_or("finding", |artifact| artifact.kind.name()),
        operation: record.operation,
        inputs: record.inputs.iter().map(input).collect(),
        parameters: record.parameters.clone(),
        recipe: record.recipe,
        weights: artifact.and_then(|artifact| artifact.weights),
        size: artifact.map(Artifact::size),
        files: artifact.iter().flat_map(|artifact| &artifact.files).map(file).collect(),
        status: artifact
            .filter(|artifact| artifact.kind.has_weights())
            .map(|artifact| evidence::standing_name(evidence::standing(records, artifact.id))),
        finding: artifact.is_none().then(|| record.result.clone()),
        figures: if let Product::Score(score) = &record.result {
            Some(Scored::alone(record, score).figures())
        } else {
            None
        },
        name,
    }
}

fn findings<'a>(record: &Record, records: &'a RecordSet) -> Vec<&'a Arc<Record>> {
    let about = record.artifact().into_iter().flat_map(|artifact| records.about(artifact.id));
    let mut findings: Vec<_> = about.filter(|finding| finding.artifact().is_none()).collect();
    findings.sort_by_key(|finding| finding.operation as u8);
    findings
}

#[derive(Debug, Serialize)]
pub struct Shown {
    #[serde(flatten)]
    pub summary: Summary,
    /// Verifications, reviews, scores and duels of an artifact.
    pub findings: Vec<Summary>,
}

pub fn show(repo: &mut Repo, typed: &str) -> Result<Shown> {
    let record = repo.record(typed)?.record;
    let (records, names) = (repo.records()?.clone(), repo.names()?);
    let findings =
        findings(&record, &records).into_iter().map(|finding| summarize(finding, &records, &names)).collect();
    Ok(Shown { summary: summarize(&record, &records, &names), findings })
}

#[derive(Debug, Serialize)]
pub struct Trace {
    /// The record that was asked about comes first, and each comes before its inputs.
    pub records: Vec<Summary>,
    /// Findings about the first, if it is an artifact.
    pub findings: Vec<Summary>,
    /// Whether the records are instead those that rest on the first.
    pub reverse: bool,
}

pub fn trace(repo: &mut Repo, typed: &str, reverse: bool) -> Result<Trace> {
    let record = repo.record(typed)?.record;
    let (records, names) = (repo.records()?.clone(), repo.names()?);
    let summaries =
        |list: Vec<&Arc<Record>>| list.into_iter().map(|record| summarize(record, &records, &names)).collect();
    if reverse {
        let dependents = records.dependents(&record).into_iter().filter(|other| other.id() != record.id());
        return Ok(Trace {
            records: summaries([&record].into_iter().chain(dependents).collect()),
            findings: Vec::new(),
            reverse,
        });
    }
    Ok(Trace {
        records: summaries(records.ancestry([&record])),
        findings: summaries(findings(&record, &records)),
        reverse,
    })
}

/// A path that has no history must at least be tracked.
fn history(repo: &mut Repo, path: Option<RepoPath>, limit: Option<usize>) -> Result<Vec<LogEntry>> {
    let entries = repo.log(path.clone(), limit)?;
    path.filter(|_| entries.is_empty()).iter().try_for_each(|path| repo.tracked(path).map(drop))?;
    Ok(entries)
}

#[derive(Debug, Serialize)]
pub struct Lineage {
    /// Each comes before what it was made from.
    pub artifacts: Vec<Summary>,
}

/// How the artifacts on this branch, or the versions of one path, descend from each other.
pub fn graph(repo: &mut Repo, path: Option<RepoPath>) -> Result<Lineage> {
    let mut sidecars = repo.sidecars()?;
    sidecars.retain(|own, _| path.as_ref().is_none_or(|path| path == own));
    let committed =
        history(repo, path, None)?.into_iter().rev().flat_map(|entry| entry.edits).filter_map(|edit| edit.after);
    let tips: Vec<_> = committed
        .chain(sidecars.into_values())
        .filter(|record| record.artifact().is_some_and(|artifact| artifact.kind != Kind::Battery))
        .rev()
        .collect();
    let (records, names) = (repo.records()?.clone(), repo.names()?);
    Ok(Lineage {
        artifacts: records.ancestry(&tips).into_iter().map(|record| summarize(record, &records, &names)).collect(),
    })
}

#[derive(Debug, Serialize)]
pub struct LoggedEdit {
    pub path: RepoPath,
    /// `added`, `changed` or `removed`.
    pub change: &'static str,
    /// Whether the path has this version now.
    pub current: bool,
    pub artifact: Summary,
}

#[derive(Debug, Serialize)]
pub struct LoggedCommit {
    pub commit: String,
    pub author: String,
    pub date: String,
    pub subject: String,
    pub changes: Vec<LoggedEdit>,
    pub findings: Vec<Summary>,
}

#[derive(Debug, Serialize)]
pub struct Log {
    pub commits: Vec<LoggedCommit>,
}

pub fn log(repo: &mut Repo, path: Option<RepoPath>, limit: Option<usize>) -> Result<Log> {
    let (entries, sidecars) = (history(repo, path, limit)?, repo.sidecars()?);
    let (records, names) = (repo.records()?.clone(), repo.names_in(&sidecars));
    let edit = |edit: Edit| {
        let change = match (&edit.before, &edit.after) {
            (None, _) => "added",
            (_, None) => "removed",
            _ => "changed",
        };
        let current =
            sidecars.get(&edit.path).zip(edit.after.as_ref()).is_some_and(|(now, then)| now.id() == then.id());
        Some(LoggedEdit {
            current,
            path: edit.path,
            change,
            artifact: summarize(&edit.after.or(edit.before)?, &records, &names),
        })
    };
    let commit = |entry: LogEntry| LoggedCommit {
        commit: entry.commit,
        author: entry.author,
        date: entry.date,
        subject: entry.subject,
        changes: entry.edits.into_iter().filter_map(edit).collect(),
        findings: entry.findings.iter().map(|finding| summarize(finding, &records, &names)).collect(),
    };
    Ok(Log { commits: entries.into_iter().map(commit).collect() })
}
