//! Decides between two builds from their per-task outcomes.
//!
//! Invariant: a verdict is computed from [`Tasks`] alone. PPL and KLD are shown beside it.

use std::collections::BTreeMap;

use super::evidence::{self, Scored};
use super::stats;
use crate::record::*;
use crate::{Error, Result};

/// The pass column for two runs under one protocol, not yet corrected for other tests.
pub fn pass_column(a: &Tasks, b: &Tasks) -> Column {
    let only =
        |first: &Tasks, second: &Tasks| first.outcomes.iter().zip(&second.outcomes).filter(|&(&x, &y)| x && !y).count();
    let (n, only_a, only_b) = (a.outcomes.len(), only(a, b), only(b, a));
    let p = stats::mcnemar(only_a, only_b);
    Column {
        name: "pass".into(),
        n,
        a: a.passed(),
        b: b.passed(),
        only_a,
        only_b,
        p,
        p_adjusted: p,
        mde: stats::minimum_detectable_effect(only_a + only_b),
        interval: stats::tango(only_a, only_b, n).map(|rate| 100.0 * rate),
    }
}

/// Corrects columns that are tested together.
pub fn adjust(columns: &mut [&mut Column]) {
    let adjusted = stats::holm(&columns.iter().map(|column| column.p).collect::<Vec<_>>());
    columns.iter_mut().zip(adjusted).for_each(|(column, p)| column.p_adjusted = p);
}

/// `margin` is in percentage points. Without one, nothing can be called equivalent.
pub fn verdict(pass: &Column, margin: Option<f64>) -> Verdict {
    if pass.p_adjusted < stats::ALPHA {
        if pass.only_a > pass.only_b { Verdict::ABetter } else { Verdict::BBetter }
    } else if margin.is_some_and(|margin| pass.interval.iter().all(|end| end.abs() < margin)) {
        Verdict::Equivalent
    } else {
        Verdict::Inconclusive
    }
}

#[derive(Default)]
pub struct Options {
    pub margin: Option<f64>,
    /// Narrows the choice when the builds share several task protocols.
    pub battery: Option<ArtifactId>,
    /// The start of a protocol id.
    pub protocol: Option<String>,
}

pub struct Side<'a> {
    pub name: &'a str,
    pub id: ArtifactId,
}

type Scores<'a> = BTreeMap<ProtocolId, Scored<'a>>;

/// The duel, and the score records that it rests on.
pub fn duel(records: &RecordSet, [a, b]: [Side; 2], options: &Options) -> Result<(Duel, Vec<Input>)> {
    let all = [a.id, b.id].map(|id| evidence::scores(records, id));
    let wanted = |(id, scored): &(&ProtocolId, &Scored)| {
        scored.tasks().is_some()
            && options.battery.is_none_or(|battery| battery == scored.score.protocol.battery)
            && options.protocol.as_ref().is_none_or(|prefix| id.starts_with(prefix))
    };
    let [of_a, of_b]: [Scores; 2] =
        all.each_ref().map(|scores| scores.iter().filter(wanted).map(|(id, scored)| (*id, *scored)).collect());
    let shared: Vec<_> = of_a.keys().filter(|id| of_b.contains_key(id)).collect();
    let &[&protocol] = &shared[..] else { return Err(no_single_protocol([(&a, &of_a), (&b, &of_b)], &shared)) };
    let runs = [of_a[&protocol], of_b[&protocol]];
    if let Some((side, _)) = [&a, &b].into_iter().zip(runs).find(|(_, run)| run.identity == Identity::Conflict) {
        return Err(Error::input(format!("greedy runs of {} disagree under protocol {}", side.name, protocol.short()))
            .hint("`scruple trace` lists the runs; find out why they differ before trusting either"));
    }
    let [Some(tasks_a), Some(tasks_b)] = runs.map(|run| run.tasks()) else {
        unreachable!("only task scores were kept")
    };
    let pass = pass_column(tasks_a, tasks_b);
    let (signals, mut used) = signal_columns(&all, [a.id, b.id]);
    used.splice(0..0, runs);
    let duel = Duel { verdict: verdict(&pass, options.margin), protocol, columns: vec![pass], signals };
    let mut evidence: Vec<_> = used.iter().map(|scored| scored.record.as_input(Role::Evidence)).collect();
    let mut seen = std::collections::HashSet::new();
    evidence.retain(|input| seen.insert(input.record));
    Ok((duel, evidence))
}

/// PPL and KLD wherever both sides have them on the same tokens. A build's KLD from itself is zero.
fn signal_columns<'a>([of_a, of_b]: &[Scores<'a>; 2], ids: [ArtifactId; 2]) -> (Vec<SignalColumn>, Vec<Scored<'a>>) {
    let texts = |scores: &Scores<'a>| -> Vec<_> {
        scores
            .values()
            .filter(|scored| scored.identity != Identity::Conflict)
            .filter_map(|scored| Some((*scored, scored.signals()?)))
            .collect()
    };
    let (mut columns, mut used) = (BTreeMap::new(), Vec::new());
    for ((a, signals_a), (b, signals_b)) in
        texts(of_a).into_iter().flat_map(|a| texts(of_b).into_iter().map(move |b| (a, b)))
    {
        let (protocol, other) = (&a.score.protocol, &b.score.protocol);
        if protocol.without_reference() != other.without_reference() {
            continue;
        }
        let kld = match (protocol.reference, other.reference) {
            (ours, theirs) if ours == theirs => signals_a.mean_kld().zip(signals_b.mean_kld()),
            (_, theirs) if theirs == Some(ids[0]) => signals_b.mean_kld().map(|kld| (0.0, kld)),
            (ours, _) if ours == Some(ids[1]) => signals_a.mean_kld().map(|kld| (kld, 0.0)),
            _ => None,
        };
        let measured = [("ppl", Some((signals_a.ppl(), signals_b.ppl()))), ("kld", kld)];
        for (order, (name, values)) in
            measured.into_iter().enumerate().filter_map(|(order, (name, values))| Some((order, (name, values?))))
        {
            columns.entry((protocol.without_reference().id(), order)).or_insert_with(|| {
                used.extend([a, b]);
                SignalColumn { name: name.into(), battery: protocol.battery, a: values.0, b: values.1 }
            });
        }
    }
    (columns.into_values().collect(), used)
}

fn no_single_protocol(sides: [(&Side, &Scores); 2], shared: &[&ProtocolId]) -> Error {
    let [(a, of_a), (b, of_b)] = sides;
    if let Some((side, _)) = sides.iter().find(|(_, scores)| scores.is_empty()) {
        return Error::input(format!("{} has no task score to duel with", side.name))
            .cause("only tasks can decide a duel; PPL and KLD cannot")
            .hint(format!("run `scruple eval {} --battery BATTERY` with a task battery", side.name));
    }
    if !shared.is_empty() {
        let describe = |id: &&ProtocolId| format!("{} ({} tasks)", id.short(), of_a[*id].score.protocol.items);
        return Error::input(format!("{} and {} share {} task protocols", a.name, b.name, shared.len()))
            .cause(shared.iter().map(describe).collect::<Vec<_>>().join(", "))
            .hint("choose one with --battery or --protocol");
    }
    let differences = |ours: &Scored, theirs: &Scored| -> Vec<String> {
        let (ours, theirs) = (to_json(&ours.score.protocol), to_json(&theirs.score.protocol));
        let brief = |value: &serde_json::Value| {
            value.as_str().and_then(ArtifactId::parse).map_or(value.to_string(), |id| id.short())
        };
        let fields = ours.as_object().into_iter().flatten().filter(|(key, value)| theirs[key] != **value);
        fields.map(|(key, value)| format!("{key} is {} and {}", brief(value), brief(&theirs[key]))).collect()
    };
    let nearest =
        of_a.values().flat_map(|ours| of_b.values().map(|theirs| differences(ours, theirs))).min_by_key(Vec::len);
    Error::input(format!("{} and {} were scored under different protocols", a.name, b.name))
        .cause(nearest.unwrap_or_default().join("; "))
        .hint("score both on the same battery with the same options")
}
