//! Sweeps: a plan becomes ordinary commands, which run on this machine or on a Ray cluster.

pub mod job;
pub mod plan;
pub mod ray;

use serde::Serialize;
use serde_json::Value;

use crate::Result;
use crate::record::Outcome;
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
    /// Absent if it failed verification or is in quarantine, or if the plan ranks nothing.
    pub kld: Option<f64>,
    pub finalist: bool,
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
    let is_sound = |repo: &mut Repo, path: &str, result: &Value| -> Result<bool> {
        let id = repo.find(path)?.filter(|_| result["discarded"] != true).map(|found| found.record.about());
        Ok(id.is_some_and(|id| {
            repo.records().is_ok_and(|records| evidence::standing(records, id) <= Some(Outcome::Pass))
        }))
    };
    let (mut sources, mut all) = (plan.sources.clone(), Vec::new());
    for step in [Plan::merges, Plan::calibrations, Plan::quantizations] {
        let jobs = step(plan, &sources);
        let results = stage(repo, &jobs)?;
        if jobs.first().is_some_and(|job| job.arguments[0] != "calibrate") {
            (sources, all) = (Vec::new(), jobs.iter().filter_map(|job| job.output.clone()).collect());
            for (path, result) in all.iter().zip(&results) {
                sources.extend(is_sound(repo, path, result)?.then(|| path.clone()));
            }
        }
    }
    all = if all.is_empty() { sources.clone() } else { all };
    let ranks = stage(repo, &plan.ranking(&sources))?;
    let kld = |path: &String| ranks.get(sources.iter().position(|source| source == path)?)?["kld"].as_f64();
    let mut candidates: Vec<_> =
        all.iter().map(|path| Candidate { path: path.clone(), kld: kld(path), finalist: false }).collect();
    candidates.sort_by(|a, b| a.kld.unwrap_or(f64::MAX).total_cmp(&b.kld.unwrap_or(f64::MAX)));
    let finalists = candidates.iter_mut().filter(|candidate| candidate.kld.is_some()).take(plan.finalists());
    let finalists: Vec<_> = finalists
        .map(|candidate| {
            candidate.finalist = true;
            candidate.path.clone()
        })
        .collect();
    plan.finals(&finalists).iter().try_for_each(|jobs| stage(repo, jobs).map(drop))?;
    Ok(Swept { ran, skipped, candidates, ledger: workflow::ledger(repo, LedgerOptions::default())? })
}
