//! `verify` and `review`, and what follows from a FAIL.

use std::io::Write;
use std::process::Stdio;
use std::sync::Arc;

use serde::Serialize;
use serde_json::json;

use super::make::{input_files, replan};
use super::{Recording, golden, other_runtime};
use crate::format::Model;
use crate::format::output::Declared;
use crate::record::*;
use crate::repo::{Change, Repo, Stored};
use crate::verdict::evidence;
use crate::verify::{self, Provenance, Settings};
use crate::{Error, Fault, Result};

const NOTIFY_SETTING: &str = "scruple.notifyCommand";

#[derive(Debug, Serialize)]
pub struct Verified {
    /// The verification's record.
    pub id: RecordId,
    pub name: String,
    pub build: ArtifactId,
    /// Of this run.
    pub outcome: Outcome,
    pub checks: Vec<Check>,
    /// Of the build, given every verification and review.
    pub standing: Outcome,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub golden: Option<golden::GoldenCheck>,
}

#[derive(PartialEq, Eq)]
pub enum Repeat {
    Always,
    /// Unless a run on the same bytes and sources, with the same settings, skipped nothing.
    IfNeeded,
}

pub fn run(
    repo: &mut Repo,
    subject: &Stored,
    provenance: Provenance,
    settings: Settings,
    repeat: Repeat,
) -> Result<(Arc<Record>, Verified)> {
    let (inputs, parameters) = (vec![subject.as_input(Role::Subject)], to_json(&settings));
    let recipe = recipe_id(Operation::Verify, verify::VERSION, &json!([parameters, subject.record.id()]), &inputs);
    let complete = |record: &Arc<Record>| match &record.result {
        Product::Verification(found) if found.checks.iter().all(|check| check.outcome != CheckOutcome::Skipped) => {
            Some(found.clone())
        }
        _ => None,
    };
    let earlier = repo.records()?.with_recipe(recipe).find_map(complete).filter(|_| repeat == Repeat::IfNeeded);
    let verification = match earlier {
        Some(verification) => verification,
        None => {
            let model = Model::open(repo.store.files(subject.artifact(), &subject.name)?)?;
            verify::verify(&model, &provenance, settings, &*repo, &*repo.progress)?
        }
    };
    let (outcome, checks) = (verification.outcome(), verification.checks.clone());
    let result = Product::Verification(verification);
    let record = repo.remember(Record::new(Statement {
        operation: Operation::Verify,
        inputs,
        parameters,
        recipe: Some(recipe),
        result,
    }))?;
    let (name, build) = (subject.name.clone(), record.about());
    let standing = evidence::standing(repo.records()?, build).unwrap_or(outcome);
    Ok((record.clone(), Verified { id: record.id(), name, build, outcome, checks, standing, golden: None }))
}

/// What a stored model was made from, worked out again from its record.
fn provenance(repo: &mut Repo, subject: &Stored) -> Result<Provenance> {
    let model = &Model::open(repo.open_stored(subject)?)?;
    let mut declared = || -> Result<Vec<Declared>> {
        if let Some(build) = replan(repo, &subject.record)? {
            return Ok(build.declared());
        }
        let parents = input_files(repo, &subject.record, Role::Parent)?
            .into_iter()
            .map(Model::open_if_any)
            .collect::<Result<Vec<_>>>()?;
        let parents: Vec<_> = parents.iter().flatten().map(|parent| crate::arch::comparable(parent, model)).collect();
        let of_tensor = |tensor: &crate::format::Tensor| {
            let sources = parents
                .iter()
                .filter_map(|parent| parent.get(&tensor.info.name))
                .filter(|source| source.info.shape == tensor.info.shape);
            Some(Declared { sources: sources.cloned().collect(), ..Declared::cast_of(tensor, None) })
                .filter(|declared| !declared.sources.is_empty())
        };
        Ok(model.tensors().iter().filter_map(of_tensor).collect())
    };
    match declared() {
        Ok(declared) if declared.is_empty() => Ok(Provenance::Root),
        Ok(declared) => Ok(Provenance::Declared(declared)),
        Err(error) if error.fault == Fault::Input => {
            Ok(Provenance::Unavailable(format!("{}; add a copy of it, then verify again", error.message)))
        }
        Err(error) => Err(error),
    }
}

/// Verifies a stored model afresh, and records that.
pub(super) fn verify_stored(
    repo: &mut Repo,
    subject: &Stored,
    settings: Settings,
    recording: Recording,
) -> Result<RecordId> {
    let provenance = provenance(repo, subject)?;
    let (record, verified) = run(repo, subject, provenance, settings, Repeat::Always)?;
    let change = Change { records: vec![record], sidecars: Vec::new() };
    recording.apply(repo, change, format!("Verify {}: {}", subject.name, verified.outcome.name())).map(|_| verified.id)
}

/// Never removes anything: the model is the user's, whatever the outcome.
pub fn verify(
    repo: &mut Repo,
    typed: &str,
    golden: Option<&str>,
    settings: Settings,
    recording: Recording,
) -> Result<Verified> {
    recording.check(repo)?;
    let references =
        [Some(typed), golden].into_iter().flatten().map(|typed| repo.resolve(typed)).collect::<Result<Vec<_>>>()?;
    references.iter().try_for_each(|reference| Model::open(repo.files(reference)?).map(drop))?;
    let mut change = Change::default();
    let stored = references.iter().map(|reference| repo.adopt(reference, &mut change)).collect::<Result<Vec<_>>>()?;
    let subject = &stored[0];
    let provenance = provenance(repo, subject)?;
    let (record, mut verified) = run(repo, subject, provenance, settings, Repeat::Always)?;
    change.records.push(record);
    if let Some(golden) = stored.get(1) {
        let found = golden::compare(repo, golden, subject, &mut change)?;
        let outcome = if found.comparison.mismatched == 0 { CheckOutcome::Pass } else { CheckOutcome::Fail };
        let detail = format!(
            "{} of {} tensors differ from {}",
            found.comparison.mismatched, found.comparison.tensors, golden.name
        );
        verified.checks.push(Check { name: "golden".into(), outcome, detail });
        (verified.outcome, verified.golden) = (verified.outcome.max(outcome.counts_as()), Some(found));
    }
    recording.apply(repo, change, format!("Verify {}: {}", subject.name, verified.outcome.name()))?;
    if verified.outcome == Outcome::Fail {
        notify(repo, &verified)?;
    }
    Ok(verified)
}

/// Runs the user's notify command, if any, with the verification as JSON on its standard input.
/// The FAIL is on record by now, so a command that fails is only worth a warning.
pub fn notify(repo: &Repo, verified: &Verified) -> Result<()> {
    let Some(command) = repo.setting(NOTIFY_SETTING)? else { return Ok(()) };
    let run = || {
        // Its output is a message, and must not mix with JSON results.
        let mut child = other_runtime::shell(repo, &command).stdin(Stdio::piped()).stdout(std::io::stderr()).spawn()?;
        // It need not read its input.
        let _ = child.stdin.take().map(|mut input| writeln!(input, "{}", to_json(verified)));
        child.wait()
    };
    match run() {
        Ok(status) if status.success() => {}
        Ok(status) => repo.progress.warn(&format!("{NOTIFY_SETTING} ended with {status}")),
        Err(error) => repo.progress.warn(&format!("cannot run {NOTIFY_SETTING}: {error}")),
    }
    Ok(())
}

#[derive(Debug, Serialize)]
pub struct Reviewed {
    pub id: RecordId,
    pub name: String,
    pub build: ArtifactId,
    pub accepted: bool,
    pub standing: Outcome,
}

/// Settles the build's open quarantines. A later one needs a review of its own.
pub fn review(repo: &mut Repo, typed: &str, decision: Review, recording: Recording) -> Result<Reviewed> {
    recording.check(repo)?;
    let subject = repo.stored(typed)?;
    let (build, name, records) = (subject.artifact().id, subject.name.clone(), repo.records()?);
    let standing = evidence::standing(records, build);
    if !evidence::is_reviewable(records, build) {
        return Err(Error::input(format!("{name} is not in quarantine"))
            .cause(format!("its status is {}", evidence::standing_name(standing)))
            .hint("a review settles a quarantine, or a FAIL that a later verification contradicts"));
    }
    if decision.reason.trim().is_empty() {
        return Err(Error::input("a review needs a reason").hint("say why with -m"));
    }
    let quarantines =
        evidence::open_verifications(records, build).into_iter().map(|(record, _)| record.as_input(Role::Evidence));
    let inputs = [subject.as_input(Role::Subject)].into_iter().chain(quarantines).collect();
    let accepted = decision.accepted;
    let message = format!("{} {name} after review\n\n{}", if accepted { "Accept" } else { "Reject" }, decision.reason);
    let statement = Statement {
        operation: Operation::Review,
        inputs,
        parameters: json!({}),
        recipe: None,
        result: Product::Review(decision),
    };
    let record = repo.remember(Record::new(statement))?;
    let standing = evidence::standing(repo.records()?, build).unwrap_or(Outcome::Quarantine);
    recording.apply(repo, Change { records: vec![record.clone()], sidecars: Vec::new() }, message)?;
    Ok(Reviewed { id: record.id(), name, build, accepted, standing })
}
