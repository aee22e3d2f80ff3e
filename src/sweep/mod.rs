//! Sweeps: a plan becomes ordinary commands, which run on this machine or on a Ray cluster.

pub mod job;
pub mod plan;
pub mod ray;

use std::collections::HashMap;

use serde::Serialize;
use serde_json::Value;

use crate::Result;
use crate::record::{ArtifactId, Outcome};
use crate::repo::Repo;
use crate::verdict::evidence;
use crate::verdict::ledger::Ledger;
use crate::workflow::{self, LedgerOptions};
use plan::{Job, Plan};

/// Runs one of scruple's commands in a repository, and gives its JSON result.
pub type Execute<'a> = &'a dyn Fn(&mut Repo, &[String]) -> Result<Value>;

#[derive(Debug, Serialize)]
pub struct Candidate {
    pub path: String,
    pub id: Option<ArtifactId>,
    /// The verification that stands.
    pub status: &'static str,
    /// Absent if it is not sound, or if the plan ranks nothing.
    pub kld: Option<f64>,
    /// An earlier candidate with the same bytes.
    pub same_as: Option<String>,
    pub finalist: bool,
}

impl Candidate {
    fn of(repo: &mut Repo, path: &str, result: &Value) -> Result<Self> {
        let id = repo.find(path)?.filter(|_| result["discarded"] != true).map(|found| found.record.about());
        let records = repo.records()?;
        let status = evidence::standing_name(id.map_or(Some(Outcome::Fail), |id| evidence::standing(records, id)));
        Ok(Self { path: path.into(), id, status, kld: None, same_as: None, finalist: false })
    }

    pub fn is_sound(&self) -> bool {
        ![Outcome::Fail.name(), Outcome::Quarantine.name()].contains(&self.status)
    }
}

fn paths(candidates: &[Candidate]) -> Vec<String> {
    candidates.iter().map(|candidate| candidate.path.clone()).collect()
}

#[derive(Debug, Serialize)]
pub struct Swept {
    /// How many operations ran, and how many were on record already.
    pub ran: usize,
    pub skipped: usize,
    /// Lowest KLD first.
    pub candidates: Vec<Candidate>,
    pub ledger: Ledger,
}

/// Jobs within a stage do not depend on each other.
pub fn sweep(repo: &mut Repo, plan: &Plan, cluster: Option<&ray::Cluster>, execute: Execute) -> Result<Swept> {
    let (mut ran, mut skipped) = (0, 0);
    let mut stage = |repo: &mut Repo, jobs: &[Job]| -> Result<Vec<Value>> {
        let results = match cluster {
            Some(cluster) => cluster.run(repo, jobs)?,
            None => jobs.iter().map(|job| job.run(repo, execute)).collect::<Result<_>>()?,
        };
        let reused = results.iter().filter(|result| result["reused"] == true).count();
        (ran, skipped) = (ran + results.len() - reused, skipped + reused);
        Ok(results)
    };
    let (mut candidates, mut rejected) = (Vec::new(), Vec::new());
    for source in &plan.sources {
        candidates.push(Candidate::of(repo, source, &Value::Null)?);
    }
    for step in [Plan::merges, Plan::calibrations, Plan::quantizations] {
        let jobs = step(plan, &paths(&candidates));
        let results = stage(repo, &jobs)?;
        if jobs.first().is_some_and(|job| job.arguments[0] != "calibrate") {
            let made = jobs.iter().flat_map(|job| &job.output).zip(&results);
            candidates = made.map(|(path, result)| Candidate::of(repo, path, result)).collect::<Result<_>>()?;
            rejected.extend(candidates.extract_if(.., |candidate| !candidate.is_sound()));
        }
    }
    let ranks = stage(repo, &plan.ranking(&paths(&candidates)))?;
    candidates.iter_mut().zip(ranks).for_each(|(candidate, score)| candidate.kld = score["kld"].as_f64());
    candidates.sort_by(|a, b| a.kld.unwrap_or(f64::MAX).total_cmp(&b.kld.unwrap_or(f64::MAX)));
    let (mut firsts, mut finalists) = (HashMap::new(), Vec::new());
    for candidate in &mut candidates {
        let first = firsts.entry(candidate.id).or_insert_with(|| candidate.path.clone());
        candidate.same_as = (*first != candidate.path).then(|| first.clone());
        candidate.finalist =
            candidate.kld.is_some() && candidate.same_as.is_none() && finalists.len() < plan.finalists();
        finalists.extend(candidate.finalist.then(|| candidate.path.clone()));
    }
    candidates.append(&mut rejected);
    plan.finals(&finalists).iter().try_for_each(|jobs| stage(repo, jobs).map(drop))?;
    Ok(Swept { ran, skipped, candidates, ledger: workflow::ledger(repo, LedgerOptions::default())? })
}
