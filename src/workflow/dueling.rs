//! `duel`. It reads records alone, unless it is told to run what is missing.

use serde::Serialize;
use serde_json::json;

use super::Recording;
use super::batteries::{find_battery, parameters_of};
use super::scoring::{EvalOptions, Trial};
use crate::record::*;
use crate::repo::{Change, Reference, Repo, Stored};
use crate::verdict::duel::{self, Decided, Side};
use crate::verdict::{evidence, sequential};
use crate::{Result, eval};

/// Beyond these pass rates, few tasks are left on which two builds could differ.
const FLOORED: f64 = 0.1;
const SATURATED: f64 = 0.9;

#[derive(Default)]
pub struct DuelOptions {
    /// In percentage points.
    pub margin: Option<f64>,
    pub battery: Option<String>,
    pub protocol: Option<String>,
    /// Scores what is missing on `battery`, with these options.
    pub run: Option<eval::Options>,
}

#[derive(Debug, Serialize)]
pub struct Duelist {
    pub name: String,
    pub id: ArtifactId,
    pub size: u64,
    /// The verification that stands.
    pub status: &'static str,
    pub identity: Identity,
    pub runs: usize,
    /// Of PPL and KLD, those that it has no score for. Until there are none, its claim is unverified.
    pub unverified: Vec<&'static str>,
    /// The tasks that it did better on.
    pub won: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Dueled {
    /// The duel's record.
    pub id: RecordId,
    pub a: Duelist,
    pub b: Duelist,
    pub battery: String,
    pub margin: Option<f64>,
    #[serde(flatten)]
    pub duel: Duel,
    /// About how many tasks would settle it, if it is inconclusive.
    pub tasks_needed: Option<usize>,
    pub warnings: Vec<String>,
}

/// Runs the sides that have no score, a few tasks at a time. Returns the duel if that settles it
/// before the end, and otherwise whether anything was looked at on the way.
fn run_missing(repo: &mut Repo, trials: &[Trial; 2], recording: Recording) -> Result<(Option<Decided>, duel::Options)> {
    if trials[0].battery.kind.is_text() || trials[0].battery.kind.rescores() {
        trials.iter().try_for_each(|trial| trial.run(repo, false, Change::default(), recording).map(drop))?;
        return Ok((None, duel::Options::default()));
    }
    let mut evaluations = [trials[0].setup(repo).plan()?, trials[1].setup(repo).plan()?];
    let protocol = evaluations[0].protocol().clone();
    if protocol != *evaluations[1].protocol() {
        return Err(duel::mixed_protocols(
            &trials[0].build.name,
            &trials[1].build.name,
            &duel::protocol_differences(&protocol, evaluations[1].protocol()),
        ));
    }
    let records = repo.records()?.clone();
    let all = trials.each_ref().map(|trial| evidence::scores(&records, trial.build.artifact().id));
    let known = all.each_ref().map(|scores| scores.get(&protocol.id()));
    let has_peeked =
        known.iter().any(Option::is_none) && trials[0].build.artifact().id != trials[1].build.artifact().id;
    let may_stop = has_peeked
        && known.iter().flatten().all(|scored| scored.runs.len() == 1 && scored.identity != Identity::Conflict);
    let ((order, round), mut counts) = (sequential::order(protocol.battery, protocol.items), [Vec::new(), Vec::new()]);
    for places in order.chunks(round).take(if may_stop { (order.len() - 1) / round } else { 0 }) {
        for ((counts, evaluation), known) in counts.iter_mut().zip(&mut evaluations).zip(known) {
            match known.and_then(|scored| scored.counts(Aspect::Pass)) {
                Some(known) => counts.extend(places.iter().map(|&place| known[place])),
                None => {
                    let Measure::Tasks(tasks) = evaluation.run(Some(places))? else { unreachable!("it is no text") };
                    counts.extend(tasks.counts(Aspect::Pass).unwrap_or_default());
                }
            }
        }
        let [a, b] = &counts.each_ref().map(|counts| evidence::rates(counts));
        let Some(p) = sequential::settled(&duel::differences(a, b)) else { continue };
        let pass = Column { p, p_adjusted: p, ..duel::column("pass", &counts[0], &counts[1]) };
        let (signals, used) = duel::signal_columns(&all, trials.each_ref().map(|trial| trial.build.artifact().id));
        let scores = known.into_iter().flatten().chain(used).map(|scored| scored.record().as_input(Role::Evidence));
        let flipped = duel::flipped(a, b, order.iter().copied());
        let decided = Decided {
            duel: Duel {
                verdict: duel::verdict(&pass, None),
                protocol: protocol.id(),
                columns: vec![pass],
                signals,
                flipped,
                sequential: true,
                stopped_early: true,
            },
            evidence: scores.chain([trials[0].stored_battery.as_input(Role::Battery)]).collect(),
            identities: [0, 1].map(|side| known[side].map_or(evaluations[side].identity(), |scored| scored.identity)),
            runs: [1, 1],
            tasks_needed: None,
            protocol,
        };
        return Ok((Some(decided), duel::Options::default()));
    }
    for (trial, evaluation) in trials.iter().zip(&mut evaluations) {
        if !evidence::scores(repo.records()?, trial.build.artifact().id).contains_key(&protocol.id()) {
            let change = Change { records: vec![trial.finish(repo, &mut **evaluation, None)?], sidecars: Vec::new() };
            recording.apply(repo, change, format!("Score {} on {}", trial.build.name, trial.battery.name))?;
            evaluation.forget_progress();
        }
    }
    Ok((
        None,
        duel::Options { protocol: Some(protocol.id().to_string()), has_peeked: may_stop, ..duel::Options::default() },
    ))
}

fn warnings(duel: &Duel) -> Vec<String> {
    let (pass, mut warnings) = (&duel.columns[0], Vec::new());
    match [pass.a.0, pass.b.0].map(|passed| passed / pass.n as f64) {
        [a, b] if a.min(b) >= SATURATED => warnings
            .push("The battery is saturated: both pass nearly everything, so it can show only a collapse.".into()),
        [a, b] if a.max(b) <= FLOORED => {
            warnings.push("The battery is floored: both fail nearly everything, so it can show little.".into())
        }
        _ => {}
    }
    let favours_a = |column: &Column| (column.a > column.b) != (column.name == "empty");
    let is_decided = pass.p_adjusted < crate::verdict::stats::ALPHA;
    for other in duel.columns[1..].iter().filter(|other| other.p_adjusted < crate::verdict::stats::ALPHA) {
        if !is_decided || favours_a(other) != favours_a(pass) {
            let side = if favours_a(other) { "A" } else { "B" };
            warnings.push(format!(
                "The {} column disagrees with the verdict: it is significantly in favour of {side}.",
                other.name
            ));
        }
    }
    warnings
}

/// The ids of the tasks at these places of a battery.
pub(super) fn task_ids(records: &RecordSet, battery: ArtifactId, places: &[usize]) -> Vec<String> {
    let parameters = records.about(battery).find_map(|record| parameters_of(record));
    let parameters = parameters.unwrap_or_else(|| eval::BatteryParameters::new("", Vec::new()));
    places.iter().map(|&place| parameters.task_id(place)).collect()
}

pub fn duel(repo: &mut Repo, typed: [&str; 2], options: &DuelOptions, recording: Recording) -> Result<Dueled> {
    recording.check(repo)?;
    // A verdict is about the recorded bytes, so a copy with edits is refused here as anywhere.
    let mut side = |typed: &str| {
        repo.stored(typed).and_then(|_| repo.resolve(typed)).map(|reference| match reference {
            Reference::Stored(stored) => stored,
            Reference::Outside(_) => unreachable!("it has a record"),
        })
    };
    let sides: [Stored; 2] = [side(typed[0])?, side(typed[1])?];
    let has_draws =
        |record: &std::sync::Arc<Record>| matches!(&record.result, Product::Score(score) if score.protocol.is_draw());
    if sides.iter().any(|side| repo.records().is_ok_and(|records| records.about(side.artifact().id).any(has_draws)))
        && repo.commit_id("HEAD")?.is_some()
    {
        repo.learn(repo.removed_records("HEAD")?)?;
    }
    let (mut early, mut choice) = (None, duel::Options::default());
    if let Some((battery, run)) = options.battery.as_ref().zip(options.run.clone()) {
        let (battery, run) = (find_battery(repo, battery)?, EvalOptions { run, ..EvalOptions::default() });
        let [a, b] = sides.clone().map(|side| Trial::new(repo, side, battery.clone(), &run, &mut Change::default()));
        (early, choice) = run_missing(repo, &[a?, b?], recording)?;
    }
    let battery = options.battery.as_ref().map(|typed| repo.stored(typed)).transpose()?;
    let battery =
        battery.filter(|battery| parameters_of(&battery.record).is_none_or(|parameters| parameters.kind != "text"));
    let choice = duel::Options {
        margin: options.margin,
        battery: battery.map(|it| it.artifact().id),
        protocol: options.protocol.clone().or(choice.protocol),
        ..choice
    };
    let records = repo.records()?;
    let fight =
        || duel::duel(records, sides.each_ref().map(|side| Side { name: &side.name, id: side.artifact().id }), &choice);
    let Decided { duel, protocol, evidence, identities, runs, tasks_needed } = early.map_or_else(fight, Ok)?;

    let [a, b] = [0, 1].map(|at| {
        let (side, id) = (&sides[at], sides[at].artifact().id);
        let scores = evidence::scores(records, id);
        let texts: Vec<_> = scores.values().filter_map(|scored| scored.signals()).collect();
        let has_kld =
            texts.iter().any(|signals| signals.kld.is_some()) || duel.signals.iter().any(|signal| signal.name == "kld");
        Duelist {
            name: side.name.clone(),
            size: side.artifact().size(),
            status: evidence::standing_name(evidence::standing(records, id)),
            identity: identities[at],
            runs: runs[at],
            unverified: [("PPL", !texts.is_empty()), ("KLD", has_kld)]
                .into_iter()
                .filter(|(_, has)| !has)
                .map(|(name, _)| name)
                .collect(),
            won: task_ids(records, protocol.battery, &duel.flipped[at]),
            id,
        }
    });
    // A build from another branch brings its verifications, or a quarantine would be left behind.
    let about_either = [a.id, b.id].into_iter().flat_map(|id| records.about(id));
    let mut findings: Vec<_> = about_either
        .filter(|record| matches!(record.operation, Operation::Verify | Operation::Review))
        .cloned()
        .collect();
    let inputs = sides.iter().map(|side| side.as_input(Role::Subject)).chain(evidence).collect();
    let record = repo.remember(Record::new(Statement::new(
        Operation::Duel,
        inputs,
        json!({ "margin": options.margin }),
        Product::Duel(duel.clone()),
    )))?;
    findings.push(record.clone());
    recording.apply(
        repo,
        Change { records: findings, sidecars: Vec::new() },
        format!("Duel {} against {}", a.name, b.name),
    )?;
    let battery = repo.names()?.of(protocol.battery);
    Ok(Dueled { id: record.id(), a, b, battery, margin: options.margin, tasks_needed, warnings: warnings(&duel), duel })
}
