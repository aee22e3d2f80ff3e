//! `bisect`: the first version of a path that is significantly worse than an earlier one.

use serde::Serialize;

use super::Recording;
use super::batteries::find_battery;
use super::scoring::{EvalOptions, Trial};
use crate::record::*;
use crate::repo::{Change, Repo, Stored};
use crate::verdict::duel::{self, Side};
use crate::verdict::stats::ALPHA;
use crate::{Error, Result};

#[derive(Debug, Serialize)]
pub struct Version {
    pub name: String,
    pub commit: String,
    pub id: ArtifactId,
    /// Against the good version, which is B. Absent if it has no comparable score.
    pub column: Option<Column>,
}

impl Version {
    pub fn is_worse(&self) -> bool {
        self.column.as_ref().is_some_and(|column| column.p_adjusted < ALPHA && column.a < column.b)
    }
}

#[derive(Debug, Serialize)]
pub struct Bisected {
    pub good: String,
    /// Those after the good one, oldest first.
    pub versions: Vec<Version>,
    pub first_worse: Option<String>,
    /// Versions just before that one which have no score, and so might be the real first.
    pub unscored: Vec<String>,
}

/// With `run`, versions are scored on `battery` as a binary search needs them.
pub fn bisect(
    repo: &mut Repo,
    path: &str,
    good: Option<&str>,
    battery: Option<&str>,
    run: Option<&EvalOptions>,
    recording: Recording,
) -> Result<Bisected> {
    let path = repo.path(path)?;
    let start = good.map(|revision| repo.stored(&format!("{revision}:{path}"))).transpose()?;
    let line = repo.line_of(&path, &good.map_or("HEAD".into(), |revision| format!("{revision}..HEAD")))?;
    let stored = |(commit, record): (String, _)| {
        (Stored { name: format!("{}:{path}", &commit[..8]), record, path: Some(path.clone()) }, commit)
    };
    let mut line: Vec<_> =
        start.map(|start| (start, String::new())).into_iter().chain(line.into_iter().map(stored)).collect();
    line.dedup_by_key(|(stored, _)| stored.artifact().id);
    let Some(((good, _), later)) = line.split_first().filter(|(_, later)| !later.is_empty()) else {
        return Err(Error::input(format!("{path} has fewer than two versions to compare"))
            .hint("`scruple log PATH` lists them"));
    };
    let battery = battery.map(|typed| find_battery(repo, typed)).transpose()?;
    let mut choice =
        duel::Options { battery: battery.as_ref().map(|battery| battery.artifact().id), ..duel::Options::default() };
    let score = |repo: &mut Repo, build: &Stored| {
        let Some((battery, options)) = battery.as_ref().zip(run) else { return Ok(None) };
        Trial::new(repo, build.clone(), battery.clone(), options, &mut Change::default())?
            .run(repo, false, Change::default(), recording)
            .map(Some)
    };
    choice.protocol = score(repo, good)?.map(|evaluated| evaluated.protocol.to_string());
    // Every version could be tested, so each test is held to a share of the allowance for error.
    let compare = |repo: &mut Repo, (build, commit): &(Stored, String)| {
        let decided = duel::duel(
            repo.records()?,
            [build, good].map(|side| Side { name: &side.name, id: side.artifact().id }),
            &choice,
        );
        let shared = |pass: Column| Column { p_adjusted: (pass.p * later.len() as f64).min(1.0), ..pass };
        let column = decided.map(|mut decided| shared(decided.duel.columns.swap_remove(0)));
        Ok::<_, Error>((
            Version {
                name: build.name.clone(),
                commit: commit.clone(),
                id: build.artifact().id,
                column: column.clone().ok(),
            },
            column.err(),
        ))
    };
    let (mut versions, mut errors): (Vec<_>, Vec<_>) =
        later.iter().map(|version| compare(repo, version)).collect::<Result<_>>()?;
    let gap = |versions: &[Version]| {
        let end = versions.iter().position(Version::is_worse).unwrap_or(versions.len());
        versions[..end].iter().rposition(|version| version.column.is_some()).map_or(0, |last| last + 1)..end
    };
    while let Some(gap) = Some(gap(&versions)).filter(|gap| run.is_some() && !gap.is_empty()) {
        let next = if gap.end == versions.len() { gap.end - 1 } else { gap.start + gap.len() / 2 };
        score(repo, &later[next].0)?;
        (versions[next], errors[next]) = compare(repo, &later[next])?;
        errors[next].take().map_or(Ok(()), Err)?;
    }
    if versions.iter().all(|version| version.column.is_none()) {
        return Err(errors
            .pop()
            .flatten()
            .expect("it has no column")
            .within(format!("no version of {path} can be compared with {}", good.name)));
    }
    let unscored = versions[gap(&versions)].iter().map(|version| version.name.clone()).collect();
    Ok(Bisected {
        good: good.name.clone(),
        first_worse: versions.iter().find(|version| version.is_worse()).map(|version| version.name.clone()),
        unscored,
        versions,
    })
}
