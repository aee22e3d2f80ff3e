//! Standings under each protocol. The ledger reports; only a duel can crown.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use rayon::prelude::*;
use serde::Serialize;

use super::evidence::{self, Figures, Scored, Scores};
use super::{duel, stats};
use crate::record::*;

#[derive(Debug, Serialize)]
pub struct Row {
    pub name: String,
    pub id: ArtifactId,
    /// Unknown for a result whose build was never found.
    pub size: Option<u64>,
    pub family: String,
    /// The verification that stands.
    pub status: &'static str,
    pub identity: Identity,
    /// The score's record, or the first of its runs.
    pub record: RecordId,
    pub runs: usize,
    /// Counted from 1. No build in a tier is significantly worse than the tier's first.
    pub tier: Option<usize>,
    /// Whether no other build here is both as small and as good.
    pub frontier: bool,
    #[serde(flatten)]
    pub figures: Figures,
    /// For tasks: the build's other two columns, on the text that most of the table's builds have.
    #[serde(flatten)]
    pub signals: Option<RowSignals>,
}

#[derive(Debug, Serialize)]
pub struct RowSignals {
    pub ppl: f64,
    pub kld: Option<f64>,
}

impl Row {
    /// Lower is better.
    fn rank(&self) -> f64 {
        match self.figures {
            Figures::Text { ppl, kld, .. } => kld.unwrap_or(ppl),
            Figures::Tasks { passed, .. } => -passed.0,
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
    /// Builds that have a score but a FAIL, an unsettled QUARANTINE, or records that conflict.
    pub barred: Vec<Row>,
}

#[derive(Debug, Serialize)]
pub struct Ledger {
    pub protocols: Vec<Table>,
}

#[derive(Default)]
pub struct Filter {
    /// The root of the lineage.
    pub family: Option<ArtifactId>,
    pub min_size: Option<u64>,
    pub max_size: Option<u64>,
    /// Verification or identity statuses, of which a row must have one.
    pub statuses: Vec<String>,
}

/// Each tier runs from its first build down to the first that is significantly worse, by Holm's
/// first step. This is a reading aid, and certifies nothing.
fn assign_tiers(rows: &mut [(Row, &Scored)]) {
    let losses = |scored: &Scored| match scored.signals() {
        Some(signals) => signals.kld.as_ref().unwrap_or(&signals.nll).clone(),
        None => scored.rates(Aspect::Pass).unwrap_or_default(),
    };
    let (alpha, mut tier, mut leader) =
        (stats::ALPHA / rows.len().saturating_sub(1).max(1) as f64, 0, None::<Vec<f64>>);
    for (row, scored) in rows {
        let own = losses(scored);
        let is_apart = |leader: &Vec<f64>| match (duel::differences(&own, leader), scored.signals()) {
            (differences, Some(_)) => stats::student(&differences, alpha).is_some_and(|[low, _]| low > 0.0),
            (differences, None) => stats::sign_flip(&differences) < alpha,
        };
        if leader.as_ref().is_none_or(is_apart) {
            (tier, leader) = (tier + 1, Some(own));
        }
        row.tier = Some(tier);
    }
}

fn rank(mut rows: Vec<(Row, &Scored)>) -> Vec<Row> {
    rows.sort_by(|(a, _), (b, _)| a.rank().total_cmp(&b.rank()).then(a.size.cmp(&b.size)));
    assign_tiers(&mut rows);
    let mut smallest = u64::MAX;
    for (row, _) in &mut rows {
        row.frontier = row.size.is_some_and(|size| size < smallest);
        smallest = smallest.min(row.size.unwrap_or(u64::MAX));
    }
    rows.into_iter().map(|(row, _)| row).collect()
}

/// The text protocol that most of these builds have, preferring one with KLD.
fn commonest_text<'a>(builds: impl Iterator<Item = &'a Scores<'a>>) -> Option<ProtocolId> {
    let mut counts = BTreeMap::<_, usize>::new();
    for (id, scored) in builds.flatten().filter(|(_, scored)| scored.signals().is_some()) {
        *counts.entry((scored.protocol().reference.is_some(), *id)).or_default() += 1;
    }
    counts.into_iter().max_by_key(|&((has_kld, _), count)| (has_kld, count)).map(|((_, id), _)| id)
}

pub fn ledger(records: &RecordSet, filter: &Filter, name: &dyn Fn(ArtifactId) -> String) -> Ledger {
    let scored: BTreeSet<_> = records
        .iter()
        .filter(|record| matches!(record.result, Product::Score(_)))
        .map(|record| record.about())
        .collect();
    let builds: BTreeMap<_, _> = scored.into_par_iter().map(|id| (id, evidence::scores(records, id))).collect();
    let (mut tables, mut families) = (BTreeMap::<_, Vec<_>>::new(), HashMap::new());
    for (&id, scores) in &builds {
        let standing = evidence::standing(records, id);
        for (protocol, scored) in scores {
            let build = scored.record().input(Role::Subject).and_then(|subject| records.get(subject.record));
            let family = build.map_or(id, |build| records.family(build, &mut families));
            // A result with no build is filed under its own file, and keeps the name that it came with.
            let tag = scored.record().parameters["tag"]
                .as_str()
                .filter(|_| scored.identity == Identity::PermanentUnverifiable);
            let size = build.and_then(|build| build.artifact()).filter(|_| tag.is_none()).map(Artifact::size);
            let (status, identity) = (evidence::standing_name(standing), scored.identity);
            let has_status = |wanted: &String| {
                wanted.eq_ignore_ascii_case(status) || wanted.eq_ignore_ascii_case(&variant_name(&identity))
            };
            if filter.family.is_none_or(|wanted| wanted == family)
                && filter.min_size.is_none_or(|least| size >= Some(least))
                && filter.max_size.is_none_or(|most| size.is_some_and(|size| size <= most))
                && (filter.statuses.is_empty() || filter.statuses.iter().any(has_status))
            {
                let [name, family] = [id, family].map(|id| tag.map_or_else(|| name(id), String::from));
                let (record, runs, figures) = (scored.record().id(), scored.runs.len(), scored.figures());
                let row = Row {
                    name,
                    id,
                    size,
                    family,
                    status,
                    identity,
                    record,
                    runs,
                    tier: None,
                    frontier: false,
                    figures,
                    signals: None,
                };
                tables.entry(*protocol).or_default().push((
                    row,
                    scored,
                    standing > Some(Outcome::Pass) || identity == Identity::Conflict,
                ));
            }
        }
    }
    let table = |(protocol, mut rows): (ProtocolId, Vec<(Row, &Scored, bool)>)| {
        let conditions = rows[0].1.protocol().clone();
        if let Some(text) =
            commonest_text(rows.iter().map(|(row, ..)| &builds[&row.id])).filter(|_| conditions.tokens.is_none())
        {
            for (row, ..) in &mut rows {
                let signals = builds[&row.id].get(&text).and_then(Scored::signals);
                row.signals = signals.map(|signals| RowSignals { ppl: signals.ppl(), kld: signals.mean_kld() });
            }
        }
        let (barred, ranked): (Vec<_>, Vec<_>) = rows.into_iter().partition(|(.., is_barred)| *is_barred);
        let standings = rank(ranked.into_iter().map(|(row, scored, _)| (row, scored)).collect());
        Table {
            protocol,
            battery: String::new(),
            reference: None,
            conditions,
            standings,
            barred: barred.into_iter().map(|(row, ..)| row).collect(),
        }
    };
    let mut protocols: Vec<Table> = tables.into_par_iter().map(table).collect();
    for table in &mut protocols {
        (table.battery, table.reference) = (name(table.conditions.battery), table.conditions.reference.map(name));
    }
    protocols.sort_by_key(|table| (table.conditions.tokens.is_some(), table.battery.clone()));
    Ledger { protocols }
}
