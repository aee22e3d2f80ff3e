//! Submits jobs through Ray's Jobs API. Ray decides where and when they run.

use std::collections::VecDeque;
use std::time::Duration;

use serde_json::{Value, json};

use super::job;
use super::plan::{Job, Resources};
use crate::repo::Repo;
use crate::runtime::client::Client;
use crate::store::remote::Remote;
use crate::text::quoted;
use crate::{Error, Result};

/// A job is tried this often, since a worker can die for no fault of the job's.
const ATTEMPTS: usize = 3;
const POLL: Duration = Duration::from_millis(500);

pub struct Cluster {
    client: Client,
    remote: Remote,
    resources: Resources,
    /// What starts scruple on a worker.
    program: String,
    /// Ray fails a job that waits too long to start, so only this many are submitted at once.
    at_once: usize,
}

struct Submitted {
    place: usize,
    key: String,
    /// Part of Ray's name for it. Those of an earlier sweep are passed over, or taken up if they still run.
    attempt: usize,
    failures: usize,
}

impl Submitted {
    fn path(&self) -> String {
        format!("/api/jobs/scruple-{}-{}", self.key, self.attempt)
    }
}

/// From where Ray's own tools take it.
fn token() -> Option<String> {
    let named = std::env::var_os("RAY_AUTH_TOKEN_PATH").map(Into::into);
    let file = || std::fs::read_to_string(named.or_else(|| Some(std::env::home_dir()?.join(".ray/auth_token")))?).ok();
    std::env::var("RAY_AUTH_TOKEN").ok().or_else(file).map(|token| token.trim().into())
}

impl Cluster {
    pub fn new(url: &str, remote: Remote, resources: Resources, program: String, at_once: usize) -> Result<Self> {
        let client = Client::new(url, token(), Duration::from_secs(120))?;
        client.json("/api/version", None).map_err(|error| {
            error.hint(
                "give the address of Ray's dashboard, such as http://127.0.0.1:8265, and its token in RAY_AUTH_TOKEN",
            )
        })?;
        Ok(Self { client, remote, resources, program, at_once })
    }

    /// `None` if Ray does not know the job.
    fn is_running(&self, job: &Submitted) -> Result<Option<bool>> {
        let (status, body) = self.client.send(&job.path(), None)?;
        let state: Value = serde_json::from_str(&body).unwrap_or_default();
        match status {
            200 => Ok(Some(matches!(state["status"].as_str(), Some("PENDING" | "RUNNING")))),
            404 => Ok(None),
            _ => Err(Error::environment(format!("Ray answered with status {status}"))
                .cause(body)
                .hint("run the sweep again to resume")),
        }
    }

    fn submit(&self, job: &mut Submitted) -> Result<()> {
        while let Some(is_running) = self.is_running(job)? {
            if is_running {
                return Ok(());
            }
            job.attempt += 1;
        }
        let threads = self.resources.cpus.map_or(String::new(), |cpus| format!(" --threads {cpus}"));
        let request = json!({
            "submission_id": job.path().rsplit('/').next(),
            "entrypoint": format!("{} job{threads} -- {} {}", quoted(&self.program), quoted(&self.remote.url), job.key),
            "entrypoint_num_cpus": self.resources.cpus.unwrap_or(1),
            "entrypoint_num_gpus": self.resources.gpus,
        });
        self.client.json("/api/jobs/", Some(&request)).map(drop)
    }

    fn failure(&self, job: &Submitted, line: &str) -> Error {
        let said = |path: String, field: &str| {
            self.client.json(&path, None).ok()?[field].as_str().filter(|text| !text.is_empty()).map(String::from)
        };
        let log =
            said(format!("{}/logs", job.path()), "logs").or_else(|| said(job.path(), "message")).unwrap_or_default();
        let lines: Vec<_> = log.lines().collect();
        Error::environment(format!("`{line}` failed {ATTEMPTS} times on the cluster"))
            .cause(lines[lines.len().saturating_sub(8)..].join("\n"))
            .hint("workers need scruple and git, and must reach the remote; finished jobs are kept")
    }

    /// The jobs' results, in order.
    pub fn run(&self, repo: &mut Repo, jobs: &[Job]) -> Result<Vec<Value>> {
        let (mut results, mut waiting, mut running) = (vec![Value::Null; jobs.len()], 0..jobs.len(), VecDeque::new());
        while !waiting.is_empty() || !running.is_empty() {
            if let Some(place) = (running.len() < self.at_once).then(|| waiting.next()).flatten() {
                let key = job::send(repo, &self.remote, &jobs[place])?;
                if let Some(result) = job::receive(repo, &self.remote, &jobs[place], &key)? {
                    results[place] = result;
                    results[place]["reused"] = true.into();
                    continue;
                }
                repo.progress.note(&format!("submitting {}", jobs[place].line()));
                self.submit(running.push_back_mut(Submitted { place, key, attempt: 0, failures: 0 }))?;
                continue;
            }
            std::thread::sleep(POLL / running.len() as u32);
            let mut next = running.pop_front().expect("something is running");
            if self.is_running(&next)? != Some(true) {
                if let Some(result) = job::receive(repo, &self.remote, &jobs[next.place], &next.key)? {
                    results[next.place] = result;
                    continue;
                }
                next.failures += 1;
                if next.failures == ATTEMPTS {
                    return Err(self.failure(&next, &jobs[next.place].line()));
                }
                repo.progress
                    .warn(&format!("`{}` ended with no result, and is submitted again", jobs[next.place].line()));
                self.submit(&mut next)?;
            }
            running.push_back(next);
        }
        Ok(results)
    }
}
