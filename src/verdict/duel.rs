//! Decides between two builds from their per-task outcomes.
//!
//! Invariant: a verdict is computed from tasks alone. PPL and KLD are shown beside it.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::evidence::{self, Scored, Scores};
use super::stats;
use crate::record::*;
use crate::{Error, Result};

pub fn differences(a: &[f64], b: &[f64]) -> Vec<f64> {
    a.iter().zip(b).map(|(a, b)| a - b).collect()
}

/// From each side's hits and samples on each task. It is not yet corrected for other tests.
pub fn column(name: &str, of_a: &[[u32; 2]], of_b: &[[u32; 2]]) -> Column {
    let (a, b) = (&evidence::rates(of_a), &evidence::rates(of_b));
    let differences = differences(a, b);
    let p = stats::paired_test(of_a, of_b, &differences);
    Column {
        name: name.into(),
        n: a.len(),
        a: Count::of(a),
        b: Count::of(b),
        only_a: differences.iter().filter(|&&difference| difference > 0.0).count(),
        only_b: differences.iter().filter(|&&difference| difference < 0.0).count(),
        p,
        p_adjusted: p,
        mde: stats::minimum_detectable_effect(&differences),
        interval: stats::paired_interval(&differences, stats::ALPHA).map(|rate| 100.0 * rate),
    }
}

/// Corrects columns that are tested together, and multiplies by a penalty for other looks at the data.
pub fn adjust(columns: &mut [&mut Column], penalty: f64) {
    let adjusted = stats::holm(&columns.iter().map(|column| column.p).collect::<Vec<_>>());
    columns.iter_mut().zip(adjusted).for_each(|(column, p)| column.p_adjusted = (p * penalty).min(1.0));
}

/// Each run after the first two was another chance to stop on a lucky result. Look `k` gets `1/k²`
/// of the usual allowance for error, so that no number of them adds up to much.
pub fn rerun_penalty(runs: usize) -> f64 {
    (runs.saturating_sub(1).max(1) as f64).powi(2)
}

/// The interval for A less B in points, widened by a penalty.
pub fn cautious_interval(a: &[f64], b: &[f64], penalty: f64) -> [f64; 2] {
    stats::paired_interval(&differences(a, b), stats::ALPHA / penalty).map(|rate| 100.0 * rate)
}

/// `margin` is in percentage points. Without one, nothing can be called equivalent.
pub fn verdict(pass: &Column, margin: Option<f64>) -> Verdict {
    if pass.p_adjusted < stats::ALPHA {
        if pass.a > pass.b { Verdict::ABetter } else { Verdict::BBetter }
    } else if margin.is_some_and(|margin| pass.interval.iter().all(|end| end.abs() < margin)) {
        Verdict::Equivalent
    } else {
        Verdict::Inconclusive
    }
}

/// Of the tasks at these places, those that A did better on and those that B did.
pub fn flipped(a: &[f64], b: &[f64], places: impl Iterator<Item = usize> + Clone) -> [Vec<usize>; 2] {
    [(a, b), (b, a)].map(|(one, other)| {
        let mut won: Vec<_> =
            places.clone().zip(one.iter().zip(other)).filter(|(_, (x, y))| x > y).map(|(place, _)| place).collect();
        won.sort_unstable();
        won
    })
}

#[derive(Clone, Default)]
pub struct Options {
    pub margin: Option<f64>,
    /// Narrows the choice when the builds share several task protocols.
    pub battery: Option<ArtifactId>,
    /// The start of a protocol id.
    pub protocol: Option<String>,
    /// Whether the sequential test has looked at these outcomes.
    pub has_peeked: bool,
}

pub struct Side<'a> {
    pub name: &'a str,
    pub id: ArtifactId,
}

pub struct Decided {
    pub duel: Duel,
    pub protocol: Protocol,
    /// The score records that it rests on.
    pub evidence: Vec<Input>,
    pub identities: [Identity; 2],
    pub runs: [usize; 2],
    /// About how many tasks would settle it.
    pub tasks_needed: Option<usize>,
}

pub fn duel(records: &RecordSet, [a, b]: [Side; 2], options: &Options) -> Result<Decided> {
    let all = [a.id, b.id].map(|id| evidence::scores(records, id));
    let wanted = |(id, scored): &(&ProtocolId, &Scored)| {
        scored.signals().is_none()
            && options.battery.is_none_or(|battery| battery == scored.protocol().battery)
            && options.protocol.as_ref().is_none_or(|prefix| id.starts_with(prefix))
    };
    let [of_a, of_b]: [Scores; 2] =
        all.each_ref().map(|scores| scores.iter().filter(wanted).map(|(id, scored)| (*id, scored.clone())).collect());
    let shared = || of_a.iter().filter(|(id, _)| of_b.contains_key(id));
    let is_a_column_of_another =
        |own: &Scored| shared().any(|(_, other)| own.protocol().is_strict_form_of(other.protocol()));
    let shared: Vec<_> = shared().filter(|(_, scored)| !is_a_column_of_another(scored)).map(|(id, _)| id).collect();
    let &[&protocol] = &shared[..] else { return Err(no_single_protocol([(&a, &of_a), (&b, &of_b)], &shared)) };
    let main = [&of_a[&protocol], &of_b[&protocol]];
    if let Some((side, _)) = [&a, &b].into_iter().zip(main).find(|(_, scored)| scored.identity == Identity::Conflict) {
        return Err(Error::input(format!("the records of {} disagree under protocol {}", side.name, protocol.short()))
            .hint("`scruple show` lists the runs; find out why they differ before trusting either"));
    }
    let is_strict = |(id, scored): &(&ProtocolId, &Scored)| {
        scored.protocol().is_strict_form_of(main[0].protocol()) && all[1].contains_key(id)
    };
    let strict = all[0].iter().find(is_strict).map(|(id, scored)| [scored, &all[1][id]]);
    // A strict column that leaves out some run, or that is in doubt, is not shown.
    let strict = strict.filter(|sides| {
        sides
            .iter()
            .zip(main)
            .all(|(own, main)| own.runs.len() == main.runs.len() && own.identity != Identity::Conflict)
    });

    let counts = |[a, b]: [&Scored; 2], aspect| a.counts(aspect).zip(b.counts(aspect));
    let aspects = [
        ("pass", counts(main, Aspect::Pass)),
        ("strict", counts(main, Aspect::Strict).or_else(|| counts(strict?, Aspect::Pass))),
        ("empty", counts(main, Aspect::Empty)),
    ];
    let mut columns: Vec<_> =
        aspects.into_iter().filter_map(|(name, counts)| counts.map(|(a, b)| column(name, &a, &b))).collect();
    let [pass_a, pass_b] = main.map(|scored| scored.rates(Aspect::Pass).expect("only task scores were kept"));
    // Asking again must not undo the price of an earlier look.
    let was_a_look = |record: &Arc<Record>| {
        matches!(&record.result, Product::Duel(duel) if duel.protocol == protocol && duel.sequential)
            && [a.id, b.id].iter().all(|id| record.inputs.iter().any(|input| input.id == *id))
    };
    let sequential = options.has_peeked || records.about(a.id).chain(records.about(b.id)).any(was_a_look);
    let runs = main.map(|scored| scored.runs.len());
    let (reruns, peeking) =
        (rerun_penalty(runs[0] + runs[1]), if sequential { super::sequential::FINAL_PENALTY } else { 1.0 });
    adjust(&mut Vec::from_iter(&mut columns), reruns * peeking);
    let verdict = verdict(
        &Column { interval: cautious_interval(&pass_a, &pass_b, reruns), ..columns[0].clone() },
        options.margin,
    );

    let (signals, used) = signal_columns(&all, [a.id, b.id]);
    let mut seen = std::collections::HashSet::new();
    let used = main.into_iter().chain(strict.into_iter().flatten()).chain(used).flat_map(|scored| &scored.runs);
    let needed = stats::tasks_to_settle(&differences(&pass_a, &pass_b), options.margin.map(|points| points / 100.0));
    Ok(Decided {
        duel: Duel {
            verdict,
            protocol,
            columns,
            signals,
            flipped: flipped(&pass_a, &pass_b, 0..),
            sequential,
            stopped_early: false,
        },
        protocol: main[0].protocol().clone(),
        evidence: used
            .filter(|(record, _)| seen.insert(record.id()))
            .map(|(record, _)| record.as_input(Role::Evidence))
            .collect(),
        identities: main.map(|scored| scored.identity),
        runs,
        tasks_needed: needed.filter(|_| verdict == Verdict::Inconclusive),
    })
}

/// PPL and KLD wherever both sides have them on the same tokens. A build's KLD from itself is zero.
pub fn signal_columns<'a, 's>(
    [of_a, of_b]: &'s [Scores<'a>; 2],
    ids: [ArtifactId; 2],
) -> (Vec<SignalColumn>, Vec<&'s Scored<'a>>) {
    let texts = |scores: &'s Scores<'a>| {
        scores
            .values()
            .filter(|scored| scored.identity != Identity::Conflict)
            .filter_map(|scored| Some((scored, scored.signals()?)))
    };
    let (mut columns, mut used) = (BTreeMap::new(), Vec::new());
    for ((a, signals_a), (b, signals_b)) in texts(of_a).flat_map(|a| texts(of_b).map(move |b| (a, b))) {
        let (protocol, other, zeros) = (a.protocol(), b.protocol(), vec![0.0; signals_a.nll.len()]);
        if protocol.without_reference() != other.without_reference() {
            continue;
        }
        let kld = match (protocol.reference, other.reference) {
            (ours, theirs) if ours == theirs => signals_a.kld.as_ref().zip(signals_b.kld.as_ref()),
            (_, theirs) if theirs == Some(ids[0]) => Some(&zeros).zip(signals_b.kld.as_ref()),
            (ours, _) if ours == Some(ids[1]) => signals_a.kld.as_ref().zip(Some(&zeros)),
            _ => None,
        };
        let interval = |a: &[f64], b: &[f64]| stats::student(&differences(a, b), stats::ALPHA);
        // The chunks pair in the logarithm, so the interval is one for a ratio, put in PPL's own units.
        let ppl = interval(&signals_a.nll, &signals_b.nll)
            .map(|ends| ends.map(|end| stats::steady(signals_b.ppl() * end.exp_m1())));
        let measured = [
            Some(("ppl", signals_a.ppl(), signals_b.ppl(), ppl)),
            kld.map(|(a, b)| ("kld", mean(a), mean(b), interval(a, b))),
        ];
        for (order, (name, value_a, value_b, interval)) in measured.into_iter().flatten().enumerate() {
            columns.entry((protocol.without_reference().id(), order)).or_insert_with(|| {
                used.extend([a, b]);
                SignalColumn {
                    name: name.into(),
                    battery: protocol.battery,
                    a: stats::steady(value_a),
                    b: stats::steady(value_b),
                    interval,
                }
            });
        }
    }
    (columns.into_values().collect(), used)
}

/// The fields in which two protocols differ, one phrase each.
pub fn protocol_differences(ours: &Protocol, theirs: &Protocol) -> Vec<String> {
    let (ours, theirs) = (to_json(ours), to_json(theirs));
    let brief = |value: &serde_json::Value| {
        value.as_str().and_then(ArtifactId::parse).map_or(value.to_string(), |id| id.short())
    };
    let keys: std::collections::BTreeSet<_> =
        [&ours, &theirs].into_iter().filter_map(|fields| fields.as_object()).flat_map(|fields| fields.keys()).collect();
    keys.into_iter()
        .filter(|key| ours[key] != theirs[key])
        .map(|key| format!("{key} is {} and {}", brief(&ours[key]), brief(&theirs[key])))
        .collect()
}

pub fn mixed_protocols(a: &str, b: &str, differences: &[String]) -> Error {
    Error::input(format!("{a} and {b} were scored under different protocols"))
        .cause(differences.join("; "))
        .hint("score both on the same tasks with the same options; for imported results, give both the same --harness")
}

fn no_single_protocol(sides: [(&Side, &Scores); 2], shared: &[&ProtocolId]) -> Error {
    let [(a, of_a), (b, of_b)] = sides;
    if let Some((side, _)) = sides.iter().find(|(_, scores)| scores.is_empty()) {
        return Error::input(format!("{} has no task score to duel with", side.name))
            .cause("only tasks can decide a duel; PPL and KLD cannot")
            .hint("add --run BATTERY with a task battery, or score it with `scruple eval`");
    }
    if !shared.is_empty() {
        let describe = |id: &&ProtocolId| {
            let Protocol { scorer, items, sampling, .. } = of_a[*id].protocol();
            format!("{} ({scorer}, {items} tasks, {})", id.short(), sampling.split(',').next().unwrap_or_default())
        };
        return Error::input(format!("{} and {} share {} task protocols", a.name, b.name, shared.len()))
            .cause(shared.iter().map(describe).collect::<Vec<_>>().join(", "))
            .hint("choose one with --battery or --protocol");
    }
    let pairs = of_a
        .values()
        .flat_map(|ours| of_b.values().map(|theirs| protocol_differences(ours.protocol(), theirs.protocol())));
    mixed_protocols(a.name, b.name, &pairs.min_by_key(Vec::len).unwrap_or_default())
}
