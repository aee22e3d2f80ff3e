//! Standings under each protocol. The ledger reports; only a duel can crown.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::{evidence, stats};
use crate::record::*;

#[derive(Debug, Serialize)]
pub struct Row {
    pub name: String,
    pub id: ArtifactId,
    pub size: u64,
    pub family: String,
    /// The verification that stands.
    pub status: &'static str,
    pub identity: Identity,
    /// The score's record.
    pub record: RecordId,
    #[serde(flatten)]
    pub figures: Figures,
}

/// A score's headline numbers.
#[derive(Debug, Serialize)]
#[serde(untagged)]
pub enum Figures {
    Text {
        ppl: f64,
        kld: Option<f64>,
        chunks: usize,
    },
    /// `interval` is Wilson's at 95%, in percent. `answer_ppl` is the perplexity of the expected answers.
    Tasks {
        n: usize,
        passed: usize,
        empty: usize,
        interval: [f64; 2],
        answer_ppl: f64,
    },
}

impl Figures {
    pub fn of(measure: &Measure) -> Self {
        match measure {
            Measure::Text(signals) => {
                Self::Text { ppl: signals.ppl(), kld: signals.mean_kld(), chunks: signals.nll.len() }
            }
            Measure::Tasks(tasks) => {
                let (n, passed) = (tasks.outcomes.len(), tasks.passed());
                let interval = stats::wilson(passed, n).map(|rate| 100.0 * rate);
                Self::Tasks { n, passed, empty: tasks.empty, interval, answer_ppl: tasks.answer_nll.exp() }
            }
        }
    }

    /// Lower is better.
    fn rank(&self) -> f64 {
        match *self {
            Self::Text { ppl, kld, .. } => kld.unwrap_or(ppl),
            Self::Tasks { passed, .. } => -(passed as f64),
        }
    }
}

#[derive(Debug, Serialize)]
pub struct Table {
    pub protocol: ProtocolId,
    pub battery: String,
    /// What KLD is measured against.
    pub reference: Option<String>,
    pub conditions: Protocol,
    /// Best first.
    pub standings: Vec<Row>,
    /// Builds that have a score but a FAIL or an unsettled QUARANTINE.
    pub barred: Vec<Row>,
}

#[derive(Debug, Serialize)]
pub struct Ledger {
    pub protocols: Vec<Table>,
}

pub fn ledger(records: &RecordSet, name: &dyn Fn(ArtifactId) -> String) -> Ledger {
    let scored: BTreeSet<_> = records
        .iter()
        .filter(|record| matches!(record.result, Product::Score(_)))
        .map(|record| record.about())
        .collect();
    let mut tables = BTreeMap::new();
    for id in scored {
        let standing = evidence::standing(records, id);
        for (protocol, scored) in evidence::scores(records, id) {
            let conditions = &scored.score.protocol;
            let table = tables.entry(protocol).or_insert_with(|| Table {
                protocol,
                battery: name(conditions.battery),
                reference: conditions.reference.map(name),
                conditions: conditions.clone(),
                standings: Vec::new(),
                barred: Vec::new(),
            });
            let build = scored.record.input(Role::Subject).and_then(|subject| records.get(subject.record));
            let row = Row {
                name: name(id),
                id,
                size: build.and_then(|build| build.artifact()).map_or(0, Artifact::size),
                family: name(build.map_or(id, |build| records.family(build).about())),
                status: evidence::standing_name(standing),
                identity: scored.identity,
                record: scored.record.id(),
                figures: Figures::of(&scored.score.measure),
            };
            if standing > Some(Outcome::Pass) { table.barred.push(row) } else { table.standings.push(row) }
        }
    }
    let mut protocols: Vec<Table> = tables.into_values().collect();
    for table in &mut protocols {
        table.standings.sort_by(|a, b| a.figures.rank().total_cmp(&b.figures.rank()).then(a.size.cmp(&b.size)));
    }
    protocols.sort_by_key(|table| (table.conditions.tokens.is_some(), table.battery.clone()));
    Ledger { protocols }
}
