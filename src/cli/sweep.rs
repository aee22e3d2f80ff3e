//! `sweep`, and the `job` command that a cluster's workers run.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{Args, Parser};
use serde_json::Value;

use super::args::{Cli, Command, Global};
use super::{Output, commands};
use crate::repo::Repo;
use crate::report::Text;
use crate::sweep::plan::Plan;
use crate::sweep::{self, ray};
use crate::{Error, Result};

#[derive(Args)]
pub struct Sweep {
    plan: PathBuf,
    /// Print the commands, and run none
    #[arg(long)]
    dry_run: bool,
    /// Run the jobs on the Ray cluster whose dashboard is here. They exchange data through the remote
    #[arg(long, value_name = "URL")]
    ray: Option<String>,
    /// [default: origin, or the only one]
    #[arg(long, value_name = "NAME", requires = "ray")]
    remote: Option<String>,
    /// Where scruple is on the workers
    #[arg(long, value_name = "PATH", default_value = "scruple")]
    worker_program: String,
    /// The most jobs to have submitted at once
    #[arg(long, value_name = "N", default_value = "16")]
    jobs: NonZeroUsize,
}

fn parse(arguments: &[String]) -> Result<Command> {
    let words = ["scruple"].into_iter().chain(arguments.iter().map(String::as_str));
    Cli::try_parse_from(words).map(|cli| cli.command).map_err(|error| {
        let text = error.to_string();
        Error::input(format!("`scruple {}` is not a valid command", arguments.join(" ")))
            .cause(text.split("\n\nUsage").next().unwrap_or_default().trim_start_matches("error: "))
            .hint("each key of a plan's section is an option of its command")
    })
}

fn execute(repo: &mut Repo, arguments: &[String]) -> Result<Value> {
    commands::in_repository(parse(arguments)?, repo).map(|output| output.json)
}

impl Sweep {
    pub fn run(self, repo: &mut Repo) -> Result<Output> {
        let plan = Plan::read(repo, &self.plan)?;
        let jobs = plan.all_jobs();
        jobs.iter().try_for_each(|job| parse(&job.arguments).map(drop))?;
        plan.check(repo)?;
        if self.dry_run {
            return Output::of(&Text { text: jobs.iter().map(|job| job.line() + "\n").collect() });
        }
        repo.require_identity()?;
        let connect = |url: &String| {
            ray::Cluster::new(
                url,
                repo.remote(self.remote.as_deref())?,
                plan.resources,
                self.worker_program.clone(),
                self.jobs.get(),
            )
        };
        let cluster = self.ray.as_ref().map(connect).transpose()?;
        Output::of(&sweep::sweep(repo, &plan, cluster.as_ref(), &execute)?)
    }
}

pub fn job(url: &str, key: &str, global: &Global) -> Result<Output> {
    let result = sweep::job::work(url, key, &execute, global.progress())?;
    Output::of(&Text { text: format!("{result}\n") })
}
