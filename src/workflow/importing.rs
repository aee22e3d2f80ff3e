//! `eval --from`: records what another harness found, for a named build or for a folder of old results.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Serialize;
use serde_json::json;

use super::Recording;
use super::batteries::{find_battery, keep_bytes, open_battery};
use super::scoring::{EvalOptions, Evaluated, Trial, adopt_model};
use crate::eval::foreign::{self, Found, Results, provenance};
use crate::eval::{Answer, BatteryParameters, Completions, Generation};
use crate::record::*;
use crate::repo::{Change, Repo, Stored};
use crate::{Error, Fault, IoContext, Result, text};

/// The files that a folder of results may hold.
const EXTENSIONS: [&str; 8] = ["json", "jsonl", "eval", "csv", "tsv", "log", "txt", "out"];

#[derive(Default)]
pub struct ImportOptions {
    /// Declares the protocol where the file does not state it.
    pub harness: Option<String>,
    /// Chooses among several scores of one task.
    pub metric: Option<String>,
    /// The battery whose tasks these are.
    pub battery: Option<String>,
}

/// What is not known of a run is equal to nothing else, unless the user declares it.
fn runtime(stated: Option<String>, label: Option<&String>, file: &[u8]) -> String {
    let declared = label.map(|label| format!("declared as {}", label.trim()));
    stated.or(declared).unwrap_or_else(|| format!("not stated in file {}", &blake3::hash(file).to_hex()[..12]))
}

/// `build` is `None` if none could be found.
fn record_results(
    repo: &mut Repo,
    file: &Path,
    mut results: Results,
    build: Option<(&Stored, Identity)>,
    options: &ImportOptions,
) -> Result<(Arc<Record>, Stored)> {
    let battery = match &options.battery {
        Some(typed) => {
            let stored = find_battery(repo, typed)?;
            let battery = open_battery(repo, &stored)?;
            let mut ids = battery.kind.task_ids(&battery.content);
            ids.truncate(results.tasks.len());
            if !(battery.kind.is_text() && matches!(results.measure, Measure::Text(_)) || results.follow(&ids)) {
                return Err(Error::input(format!("{} does not hold the tasks of {typed}", file.display()))
                    .hint("leave out --battery, and the file's own tasks are used"));
            }
            stored
        }
        None => {
            let list: String = results.tasks.iter().map(|task| format!("{}\n", json!(task))).collect();
            let parameters =
                BatteryParameters::new("imported", results.tasks.iter().map(|(id, _)| id.clone()).collect());
            keep_bytes(
                repo,
                "its own tasks",
                format!("\"tasks\"\n{list}"),
                Operation::Battery,
                Vec::new(),
                to_json(&parameters),
            )?
        }
    };
    let bytes = std::fs::read(file).cannot("read", file)?;
    let runtime = runtime(results.conditions, options.harness.as_ref(), &bytes);
    let evidence = keep_bytes(repo, "the results", bytes, Operation::Import, Vec::new(), json!({}))?;
    let mut protocol =
        Protocol::new(battery.artifact().id, [&results.scorer, &runtime, &results.sampling], 0, results.tasks.len());
    if let Measure::Text(signals) = &results.measure {
        // A log shows neither its tokens nor its reference, so the label stands for both.
        let stand_in = hash_json(&runtime);
        (protocol.items, protocol.tokens, protocol.reference) =
            (signals.nll.len(), Some(stand_in.into()), signals.kld.as_ref().map(|_| stand_in.into()));
    }
    let (subject, identity) = build.unwrap_or((&evidence, Identity::PermanentUnverifiable));
    let is_elsewhere = |record: &Arc<Record>| {
        record.about() != subject.artifact().id
            && record.input(Role::Evidence).is_some_and(|input| input.id == evidence.artifact().id)
    };
    if build.is_some() && repo.records()?.iter().any(is_elsewhere) {
        repo.progress.warn(&format!(
            "{} is on record for another build too; if that is a slip, undo this commit before it is shared",
            file.display()
        ));
    }
    let score = Score { protocol, identity, measure: results.measure };
    // The same outcomes saved another way are the same run, and must not count twice.
    if let Some(known) = repo
        .records()?
        .about(subject.artifact().id)
        .find(|record| matches!(&record.result, Product::Score(known) if *known == score))
    {
        return Ok((known.clone(), battery));
    }
    let inputs =
        vec![subject.as_input(Role::Subject), battery.as_input(Role::Battery), evidence.as_input(Role::Evidence)];
    let parameters = json!({ "harness": options.harness, "tag": build.is_none().then(|| provenance::tag(file)) });
    Ok((
        repo.remember(Record::new(Statement::new(Operation::Eval, inputs, parameters, Product::Score(score))))?,
        battery,
    ))
}

fn judge_answers(
    repo: &mut Repo,
    build: Stored,
    file: &Path,
    answers: Vec<Answer>,
    options: &ImportOptions,
    change: &mut Change,
) -> Result<(Arc<Record>, Stored)> {
    let Some(battery) = &options.battery else {
        return Err(Error::input(format!("{} holds completions, and no outcomes", file.display()))
            .hint("add --battery to judge them, or give the harness's results file"));
    };
    let (battery, mut run) = (find_battery(repo, battery)?, EvalOptions::default());
    // No weights are needed, just as for a server that is running already.
    run.run.access.server = Some(String::new());
    let trial = Trial::new(repo, build, battery, &run, change)?;
    let runtime = runtime(None, options.harness.as_ref(), &std::fs::read(file).cannot("read", file)?);
    let protocol = Protocol {
        prompts: Some(hash_json(&runtime).into()),
        ..Protocol::new(trial.battery.id, ["", &runtime, foreign::UNSTATED], 0, 0)
    };
    let mut evaluation = trial.setup(repo).rescore(Completions {
        generation: Generation { protocol, identity: Identity::Declared, nonce: None },
        answers,
    })?;
    Ok((trial.finish(repo, &mut *evaluation, None)?, trial.stored_battery.clone()))
}

pub fn import_results(
    repo: &mut Repo,
    typed: &str,
    file: &Path,
    options: &ImportOptions,
    recording: Recording,
) -> Result<Evaluated> {
    recording.check(repo)?;
    let (file, mut change) = (&repo.locate(file), Change::default());
    let (found, build) = (foreign::read(file, options.metric.as_deref())?, adopt_model(repo, typed, &mut change)?);
    let (record, battery) = match found {
        Found::Answers(answers) => judge_answers(repo, build.clone(), file, answers, options, &mut change)?,
        Found::Results(results) => {
            let identity = match results.served_hash {
                None => Identity::Declared,
                Some(hash) if build.artifact().files.iter().any(|file| file.sha256 == hash) => Identity::Reconstructed,
                Some(hash) => {
                    return Err(Error::input(format!("{} was not made from {typed}", file.display()))
                        .cause(format!("its sidecar names the model with SHA-256 {hash}"))
                        .hint("leave out the build, and scruple finds it by that hash"));
                }
            };
            record_results(repo, file, *results, Some((&build, identity)), options)?
        }
    };
    change.records.push(record.clone());
    let reused = recording.apply(repo, change, format!("Record results for {}", build.name))?.is_none()
        && recording == Recording::Commit;
    let evaluated = Evaluated::of(repo, &record, &build.name, &battery.name, reused)?;
    if evaluated.conditions.runtime.starts_with("not stated") {
        repo.progress.warn(
            "the file does not say how the model was run, so it compares with no other; --harness LABEL declares that",
        );
    }
    Ok(evaluated)
}

#[derive(Debug, Serialize)]
pub struct Skipped {
    pub file: PathBuf,
    pub reason: String,
}

#[derive(Debug, Serialize)]
pub struct MovedIn {
    pub results: Vec<Evaluated>,
    pub skipped: Vec<Skipped>,
}

/// Every build that the repository has had, by SHA-256 and by file name.
struct Builds {
    by_hash: HashMap<Sha256, Stored>,
    by_name: HashMap<String, Vec<Stored>>,
}

impl Builds {
    fn of(repo: &mut Repo) -> Result<Self> {
        let (records, names) = (repo.records()?.clone(), repo.names()?);
        let mut builds = Self { by_hash: HashMap::new(), by_name: HashMap::new() };
        for record in
            records.iter().filter(|record| record.artifact().is_some_and(|artifact| artifact.kind.has_weights()))
        {
            let stored = Stored { name: names.of(record.about()), record: record.clone(), path: None };
            builds.by_hash.extend(stored.artifact().files.iter().map(|file| (file.sha256, stored.clone())));
            builds
                .by_name
                .entry(stored.name.rsplit(['/', ':']).next().unwrap_or_default().into())
                .or_default()
                .push(stored);
        }
        Ok(builds)
    }

    /// A name that has had several versions identifies none of them.
    fn named(&self, path: &str) -> Option<&Stored> {
        let versions = self.by_name.get(path.rsplit(['/', '\\']).next()?)?;
        versions.first().filter(|first| versions.iter().all(|other| other.artifact().id == first.artifact().id))
    }

    fn find(&self, results: &Results, file: &Path, runs: &[provenance::LoggedRun]) -> Option<(&Stored, Identity)> {
        if let Some(hash) = results.served_hash {
            return Some((self.by_hash.get(&hash)?, Identity::Reconstructed));
        }
        match provenance::reconstruct(results, file, runs) {
            Some((path, is_of_family)) => {
                Some((self.named(path)?, if is_of_family { Identity::Reconstructed } else { Identity::Conflict }))
            }
            None => Some((self.named(results.served_path.as_ref()?)?, Identity::Declared)),
        }
    }
}

/// Records every result in a folder, or in one file, under the build that it can be shown to belong to.
pub fn import_folder(repo: &mut Repo, folder: &Path, options: &ImportOptions, recording: Recording) -> Result<MovedIn> {
    recording.check(repo)?;
    let (folder, mut files) = (repo.locate(folder), Vec::new());
    for entry in walkdir::WalkDir::new(&folder)
        .sort_by_file_name()
        .into_iter()
        .filter_entry(|entry| entry.depth() == 0 || !entry.file_name().to_string_lossy().starts_with('.'))
    {
        let path = entry.map_err(std::io::Error::from).cannot("read", &folder)?.into_path();
        let name = path.to_string_lossy();
        if path.is_file()
            && !name.ends_with(".meta.json")
            && EXTENSIONS.iter().any(|extension| text::has_extension(&name, extension))
        {
            files.push(path);
        }
    }
    let (mut found, mut skipped, mut runs) = (Vec::new(), Vec::new(), Vec::new());
    for file in files {
        match foreign::read(&file, options.metric.as_deref()) {
            Ok(Found::Results(results)) => found.push((file, results)),
            Ok(Found::Answers(_)) => {
                skipped.push(Skipped { file, reason: "it holds completions, and no outcomes".into() })
            }
            Err(error) if error.fault != Fault::Input => return Err(error),
            Err(error) => match provenance::logged_runs(&text::read(&file).unwrap_or_default()) {
                logged if logged.is_empty() => {
                    skipped.push(Skipped { reason: error.cause.unwrap_or(error.message), file })
                }
                logged => runs.extend(logged),
            },
        }
    }
    if found.is_empty() {
        let reasons: Vec<_> =
            skipped.iter().map(|skipped| format!("{}: {}", skipped.file.display(), skipped.reason)).collect();
        return Err(Error::input(format!("there are no results in {}", folder.display()))
            .cause(text::some_of(&reasons))
            .hint("docs/scores.md lists the formats"));
    }
    let (builds, mut made) = (Builds::of(repo)?, Vec::new());
    for (file, results) in found {
        let build = builds.find(&results, &file, &runs);
        let name = build.map_or_else(|| provenance::tag(&file), |(build, _)| build.name.clone());
        made.push((record_results(repo, &file, *results, build, options)?, name));
    }
    let change = Change { records: made.iter().map(|((record, _), _)| record.clone()).collect(), sidecars: Vec::new() };
    recording.apply(repo, change, format!("Record {}", text::count(made.len(), "earlier result")))?;
    let results = made
        .iter()
        .map(|((record, battery), name)| Evaluated::of(repo, record, name, &battery.name, false))
        .collect::<Result<_>>()?;
    Ok(MovedIn { results, skipped })
}
