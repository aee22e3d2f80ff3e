//! Each command as a call into the library.

use std::path::Path;
use std::time::Duration;

use clap::CommandFactory;

use super::args::{self, Command, Global, Golden};
use super::{Output, tour};
use crate::record::Review;
use crate::repo::{Commit, Overwrite, Repo};
use crate::report::{self, Checkouts, Dropped, Kept, ShownDiff, Text, Untracked, Written};
use crate::stitch::{fuse, map};
use crate::workflow::{self, Delivery, FuseOptions, Recording};
use crate::{Error, IoContext, Result, convert, diff, merge, verify};

impl args::Record {
    pub(super) fn recording(&self) -> Recording {
        if self.no_commit { Recording::Stage } else { Recording::Commit }
    }
}

impl args::Checks {
    fn settings(&self) -> verify::Settings {
        verify::Settings { norm_margin: self.norm_margin }
    }
}

impl args::Keep {
    pub(super) fn delivery(&self, repo: &Repo, output: &str) -> Result<Delivery> {
        Ok(Delivery {
            path: repo.path(output)?,
            recording: self.record.recording(),
            checkout: !self.no_checkout,
            verify: None,
        })
    }
}

impl args::Build {
    pub(super) fn delivery(&self, repo: &Repo, output: &str) -> Result<Delivery> {
        Ok(Delivery { verify: (!self.no_verify).then(|| self.checks.settings()), ..self.keep.delivery(repo, output)? })
    }
}

pub fn run(command: Command, global: &Global) -> Result<Output> {
    match command {
        Command::Init { dir, store } => {
            let folder = dir.as_ref().map_or(global.folder.clone(), |dir| global.folder.join(dir));
            let store = store.map(|store| std::path::absolute(global.folder.join(&store)).unwrap_or(store));
            Output::of(&Repo::init(&folder, dir.is_some(), store.as_deref(), global.progress())?)
        }
        Command::Tour { dir } => tour::run(dir, global),
        Command::Clone { url, dir, no_checkout } => {
            let mut repo = Repo::clone_from(&url, &global.folder, dir, global.progress())?;
            repo.progress.note(&format!("cloned into {}", repo.root.display()));
            if no_checkout { Output::of(&repo.status()?) } else { checkout(&mut repo, &[], None, false) }
        }
        Command::Job { remote, key } => super::sweep::job(&remote, &key, global),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut args::Cli::command(), "scruple", &mut script);
            Output::of(&Text { text: String::from_utf8_lossy(&script).into() })
        }
        Command::Man { dir } => {
            let folder = global.folder.join(&dir);
            std::fs::create_dir_all(&folder)
                .and_then(|()| clap_mangen::generate_to(args::Cli::command().propagate_version(true), &folder))
                .cannot("write in", &dir)?;
            Output::of(&Written { files: vec![dir] })
        }
        command => in_repository(command, &mut Repo::open(&global.folder, global.progress())?),
    }
}

pub fn in_repository(command: Command, repo: &mut Repo) -> Result<Output> {
    match command {
        Command::Init { .. }
        | Command::Tour { .. }
        | Command::Clone { .. }
        | Command::Job { .. }
        | Command::Completions { .. }
        | Command::Man { .. } => unreachable!("these need no repository"),
        Command::Add { paths, parent, drop: true } => {
            let (artifacts, dropped) = repo.add_and_drop(&paths, &parent)?;
            Output::of(&Kept { artifacts, commit: None, dropped, wanted_commit: false })
        }
        Command::Add { paths, parent, drop: false } => {
            let (artifacts, commit) = repo.add(&paths, &parent, &Commit::No)?;
            Output::of(&Kept { artifacts, commit, dropped: Vec::new(), wanted_commit: false })
        }
        Command::Commit { message, paths } => {
            let (artifacts, commit) = repo.add(&paths, &[], &Commit::All(message))?;
            Output::of(&Kept { artifacts, commit, dropped: Vec::new(), wanted_commit: true })
        }
        Command::Import { source, output, parent, no_history, keep } => {
            let path = repo.path(&output)?;
            let commit = keep.record.recording().with_message(format!("Import {path}"));
            let (added, commit) =
                match if no_history { None } else { repo.import_history(&source, &path, &parent, &commit)? } {
                    Some(last) => repo.deliver(&repo.tracked(&path)?, !keep.no_checkout).map(|()| last)?,
                    None => repo.import(&source, &path, &parent, &commit, !keep.no_checkout)?,
                };
            Output::of(&Kept {
                artifacts: vec![added],
                commit,
                dropped: Vec::new(),
                wanted_commit: !keep.record.no_commit,
            })
        }
        Command::Checkout { references, output, force } => checkout(repo, &references, output.as_deref(), force),
        Command::Status => Output::of(&repo.status()?),
        Command::Log { path, graph, limit } => {
            let path = path.map(|path| repo.path(&path)).transpose()?;
            if graph {
                Output::of(&workflow::graph(repo, path)?)
            } else {
                Output::of(&workflow::log(repo, path, limit)?)
            }
        }
        Command::Show { reference, card: true } => {
            Output::of(&Text { text: report::card(&workflow::card(repo, &reference)?) })
        }
        Command::Show { reference, .. } => Output::of(&workflow::show(repo, &reference)?),
        Command::Diff { a, b, tensors } => {
            let [a, b] = repo.sides(&a, b.as_deref())?;
            Output::of(&ShownDiff { diff: diff::diff(&a, &b, &*repo.progress)?, all_tensors: tensors })
        }
        Command::Drop { paths } => {
            let paths = repo.expand(&paths)?.iter().map(|path| repo.path(path)).collect::<Result<Vec<_>>>()?;
            Output::of(&Dropped { dropped: repo.drop_copies(&paths)? })
        }
        Command::Mv { from, to } => Output::of(&repo.rename(&from, &to)?),
        Command::Rm { paths } => Output::of(&Untracked { removed: repo.untrack(&repo.expand(&paths)?)? }),
        Command::Du => Output::of(&repo.space()?),
        Command::Fsck { remote: None } => Output::of(&repo.fsck()?),
        Command::Fsck { remote: Some(name) } => Output::of(&repo.fsck_remote(&repo.remote(name.as_deref())?)?),
        Command::Forget { references, keep_last } => Output::of(&repo.forget(&references, keep_last)?),
        Command::Gc { dry_run, grace_days } => Output::of(&repo.gc(Duration::from_hours(24) * grace_days, dry_run)?),
        Command::Rebuild { reference } => Output::of(&workflow::rebuild(repo, &reference)?),

        Command::Merge { recipe, output, seed, shard_size, unsafe_truncate_embeddings, dry_run, build, .. } => {
            let options =
                merge::Options { seed, shard_bytes: shard_size, truncate_embeddings: unsafe_truncate_embeddings };
            match output.filter(|_| !dry_run) {
                Some(output) => Output::of(&workflow::merge(repo, &recipe, &options, &build.delivery(repo, &output)?)?),
                None => Output::of(&workflow::plan_merge(repo, &recipe, &options)?),
            }
        }
        Command::Fuse(args) => fuse(repo, args),
        Command::Graft { reference, head, nextn, output, build } => {
            let sources: Vec<_> = [&reference, &head].into_iter().chain(&nextn).map(String::as_str).collect();
            Output::of(&workflow::graft(repo, &sources, &build.delivery(repo, &output)?)?)
        }
        Command::Convert { reference, output, dtype, pre_tokenizer, build } => Output::of(&workflow::convert(
            repo,
            &reference,
            convert::Options { dtype, pre_tokenizer },
            &build.delivery(repo, &output)?,
        )?),
        Command::Calibrate(args) => args.run(repo),
        Command::Quantize(args) => args.run(repo),
        Command::Damage(args) => args.run(repo),
        Command::Audit(args) => args.run(repo),

        Command::Verify { reference, golden, checks, record } => {
            Output::of(&workflow::verify(repo, &reference, golden.as_deref(), checks.settings(), record.recording())?)
        }
        Command::Review { reference, accept, message, record, .. } => Output::of(&workflow::review(
            repo,
            &reference,
            Review { accepted: accept, reason: message },
            record.recording(),
        )?),
        Command::Golden(Golden::Add { reference, output, tolerance, keep }) => {
            Output::of(&workflow::add_golden(repo, &reference, tolerance, &keep.delivery(repo, &output)?)?)
        }
        Command::Golden(Golden::Check { golden, reference, record }) => {
            Output::of(&workflow::check_goldens(repo, golden.as_deref(), reference.as_deref(), record.recording())?)
        }
        Command::Golden(Golden::Regenerate { golden, reference, keep }) => {
            Output::of(&workflow::regenerate_golden(repo, reference.as_deref(), &keep.delivery(repo, &golden)?)?)
        }
        Command::Judge(command) => command.run(repo),
        Command::Share(command) => command.run(repo),
        Command::Sweep(args) => args.run(repo),
    }
}

fn checkout(repo: &mut Repo, references: &[String], destination: Option<&Path>, force: bool) -> Result<Output> {
    let overwrite = if force { Overwrite::Always } else { Overwrite::OnlySaved };
    let versions = repo.expand(references)?.iter().map(|typed| repo.stored(typed)).collect::<Result<Vec<_>>>()?;
    let (artifacts, absent) = match (&versions[..], destination) {
        ([], _) => repo.checkout_all(overwrite)?,
        (versions, None) => (repo.checkout(versions, overwrite)?, Vec::new()),
        ([version], Some(destination)) => (vec![repo.export(version, destination, overwrite)?], Vec::new()),
        _ => return Err(Error::input("-o takes one artifact").hint("export them one at a time")),
    };
    Output::of(&Checkouts { artifacts, absent })
}

fn fuse(repo: &mut Repo, args: args::Fuse) -> Result<Output> {
    let (donors, sources) = [(fuse::BASE.to_owned(), args.reference)].into_iter().chain(args.donor).unzip();
    let recipe = fuse::Recipe {
        donors,
        map: map::parse_map(args.map.as_deref().unwrap_or_default())?,
        soup: map::parse_blocks(args.soup.as_deref().unwrap_or_default())?,
        soup_from: args.soup_from.iter().map(|letter| letter.trim().to_lowercase()).collect(),
        swap: map::parse_blocks(args.swap.as_deref().unwrap_or_default())?,
        interleave: args.interleave,
    };
    let options = FuseOptions { sources, recipe, expect: args.expect.as_deref().map(map::parse_map).transpose()? };
    match (args.propose, args.output.filter(|_| !args.dry_run)) {
        (Some(count), _) => Output::of(&workflow::propose(repo, &options, count.get())?),
        (None, Some(output)) => Output::of(&workflow::fuse(repo, &options, &args.build.delivery(repo, &output)?)?),
        (None, None) => Output::of(&workflow::plan_fuse(repo, &options)?),
    }
}
