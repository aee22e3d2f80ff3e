//! `ledger`, and its check of a document.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::repo::Repo;
use crate::verdict::claims::{self, Claim};
use crate::verdict::ledger::{self, Filter, Ledger};
use crate::{Result, text};

#[derive(Default)]
pub enum Scope {
    #[default]
    WorkTree,
    Revision(String),
    /// The work tree and every branch.
    All,
}

#[derive(Default)]
pub struct LedgerOptions {
    pub scope: Scope,
    /// Any member of the family to keep.
    pub family: Option<String>,
    pub filter: Filter,
}

pub fn ledger(repo: &mut Repo, LedgerOptions { scope, family, mut filter }: LedgerOptions) -> Result<Ledger> {
    if let Some(member) = family.map(|typed| repo.stored(&typed)).transpose()? {
        filter.family = Some(repo.records()?.family(&member.record, &mut HashMap::new()));
    }
    let (mut records, sidecars) = match &scope {
        Scope::Revision(revision) => repo.snapshot(revision).map(|snapshot| (snapshot.records, snapshot.sidecars))?,
        _ => (repo.records()?.clone(), repo.sidecars()?),
    };
    let mut elsewhere = HashMap::new();
    for branch in repo.branches()?.iter().rev().filter(|_| matches!(scope, Scope::All)) {
        let snapshot = repo.snapshot(branch)?;
        elsewhere.extend(snapshot.sidecars.iter().map(|(path, record)| (record.about(), format!("{branch}:{path}"))));
        records.extend(snapshot.records.iter().cloned());
    }
    sidecars.values().for_each(|record| _ = elsewhere.remove(&record.about()));
    let names = repo.names_in(&sidecars);
    Ok(ledger::ledger(&records, &filter, &|id| elsewhere.get(&id).cloned().unwrap_or_else(|| names.of(id))))
}

#[derive(Debug, Serialize)]
pub struct Checked {
    pub file: PathBuf,
    pub claims: Vec<Claim>,
}

pub fn check_claims(repo: &mut Repo, file: &Path, options: LedgerOptions) -> Result<Checked> {
    let document = text::read(&repo.locate(file))?;
    Ok(Checked { file: file.into(), claims: claims::check(&document, &ledger(repo, options)?) })
}
