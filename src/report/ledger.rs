//! Standings as text, CSV and Markdown, and the check of a document against them.

use serde::Serialize;

use super::markup::{csv_cell, markdown, markdown_table};
use super::page::{number, percent, size, word};
use super::{Conclusion, Page, Report};
use crate::record::{to_json, variant_name};
use crate::text::count;
use crate::verdict::evidence::Figures;
use crate::verdict::ledger::{Ledger, Row, Table};
use crate::workflow::Checked;

const HEADINGS: [&str; 12] =
    [">tier", "build", "id", ">size", "", ">passed", ">95% interval", ">strict", ">PPL", ">KLD", "status", "identity"];
const LEGEND: &str =
    "No build in a tier is significantly worse than its first, and * marks those that nothing smaller matches.";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
    Csv,
    Markdown,
}

#[derive(Serialize)]
pub struct ShownLedger {
    #[serde(flatten)]
    pub ledger: Ledger,
    #[serde(skip)]
    pub format: Format,
}

pub fn title(Table { conditions, battery, reference, protocol, .. }: &Table) -> String {
    let is_text = conditions.tokens.is_some();
    let reference = reference.as_ref().map_or(String::new(), |name| format!(", KLD against {name}"));
    let manner = if is_text {
        String::new()
    } else {
        format!(", {}", conditions.sampling.split(',').next().unwrap_or_default())
    };
    let (items, runtime) = (count(conditions.items, if is_text { "chunk" } else { "task" }), &conditions.runtime);
    format!("{battery}: {items}{reference}{manner}, {}, {runtime}, protocol {}", conditions.scorer, protocol.short())
}

fn signals(row: &Row) -> [Option<f64>; 2] {
    match (&row.figures, &row.signals) {
        (Figures::Text { ppl, kld, .. }, _) => [Some(*ppl), *kld],
        (_, signals) => [signals.as_ref().map(|it| it.ppl), signals.as_ref().and_then(|it| it.kld)],
    }
}

fn cells(row: &Row) -> [String; 12] {
    let [passed, interval, strict] = match row.figures {
        Figures::Text { .. } => Default::default(),
        Figures::Tasks { n, passed, interval: [low, high], strict, .. } => [
            format!("{passed} ({})", percent(passed.0, n as f64)),
            format!("{low:.1}% to {high:.1}%"),
            strict.map(|strict| strict.to_string()).unwrap_or_default(),
        ],
    };
    let ([ppl, kld], runs) = (signals(row), if row.runs > 1 { format!(", {} runs", row.runs) } else { String::new() });
    [
        row.tier.map_or("-".into(), |tier| tier.to_string()),
        row.name.clone(),
        row.id.short(),
        row.size.map(size).unwrap_or_default(),
        if row.frontier { "*" } else { "" }.into(),
        passed,
        interval,
        strict,
        ppl.map(|ppl| format!("{ppl:.4}")).unwrap_or_default(),
        kld.map(number).unwrap_or_default(),
        row.status.into(),
        format!("{}{runs}", variant_name(&row.identity)),
    ]
}

/// The table's rows, and its headings with those of empty columns left out.
fn laid_out(table: &Table) -> ([&'static str; 12], Vec<[String; 12]>) {
    let rows: Vec<_> = table.standings.iter().map(cells).collect();
    (std::array::from_fn(|at| if rows.iter().any(|row| !row[at].is_empty()) { HEADINGS[at] } else { "" }), rows)
}

fn barred(table: &Table) -> impl Iterator<Item = String> {
    table.barred.iter().map(|row| format!("Not ranked: {} ({}, {})", row.name, row.status, word(&row.identity)))
}

fn as_markdown(ledger: &Ledger) -> String {
    let section = |table: &Table| {
        let (headings, rows) = laid_out(table);
        let shown: Vec<_> = (0..headings.len()).filter(|&at| rows.iter().any(|row| !row[at].is_empty())).collect();
        let rows = rows.iter().map(|row| shown.iter().map(|&at| row[at].clone()).collect());
        let grid = if shown.is_empty() {
            String::new()
        } else {
            markdown_table(&shown.iter().map(|&at| headings[at]).collect::<Vec<_>>(), rows)
        };
        format!(
            "### {}\n\n{grid}\n{}",
            markdown(&title(table)),
            barred(table).map(|line| markdown(&line) + "\n\n").collect::<String>()
        )
    };
    ledger.protocols.iter().map(section).collect::<String>() + &markdown(LEGEND) + "\n"
}

fn as_csv(ledger: &Ledger) -> String {
    const FIELDS: &str =
        "name,id,size,family,status,identity,runs,tier,frontier,n,passed,strict,empty,truncated,ppl,kld";
    let mut csv = format!("protocol,battery,{FIELDS},low,high\n");
    for (table, row) in ledger
        .protocols
        .iter()
        .flat_map(|table| table.standings.iter().chain(&table.barred).map(move |row| (table, to_json(row))))
    {
        let values = FIELDS.split(',').map(|field| &row[field]).chain([&row["interval"][0], &row["interval"][1]]);
        let values = values.map(|value| {
            if value.is_null() { String::new() } else { value.as_str().map_or(value.to_string(), csv_cell) }
        });
        csv += &format!("{},{},{}\n", table.protocol, csv_cell(&table.battery), values.collect::<Vec<_>>().join(","));
    }
    csv
}

impl Report for Ledger {
    fn write(&self, page: &mut Page) {
        for table in &self.protocols {
            let (headings, rows) = laid_out(table);
            page.gap();
            page.line(title(table));
            page.table(2, headings, rows);
            barred(table).for_each(|line| page.line(format!("  {line}")));
        }
        page.gap();
        if self.protocols.is_empty() {
            return page.line("No scores here: `scruple eval REF --battery REF` records one.");
        }
        page.line(LEGEND);
        page.line("An order is not a verdict: `scruple duel A B` says whether a gap is real.");
    }
}

impl Report for ShownLedger {
    fn write(&self, page: &mut Page) {
        match self.format {
            Format::Text => self.ledger.write(page),
            Format::Json => page.text = format!("{:#}\n", to_json(self)),
            Format::Csv => page.text = as_csv(&self.ledger),
            Format::Markdown => page.text = as_markdown(&self.ledger),
        }
    }
}

impl Report for Checked {
    fn write(&self, page: &mut Page) {
        let unsupported: Vec<_> = self.claims.iter().filter(|claim| !claim.supported).collect();
        for claim in &unsupported {
            let builds = if claim.builds.is_empty() { "any build".into() } else { claim.builds.join(" or ") };
            page.line(format!("{}:{}: no record gives {} for {builds}", self.file.display(), claim.line, claim.text));
        }
        page.line(format!("{} found, {} unsupported", count(self.claims.len(), "score"), unsupported.len()));
    }

    fn conclusion(&self) -> Conclusion {
        if self.claims.iter().all(|claim| claim.supported) { Conclusion::Done } else { Conclusion::No }
    }
}
