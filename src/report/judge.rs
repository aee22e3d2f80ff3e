//! Results of the commands that judge builds.

use super::page::{number, percent, size, word};
use super::{Conclusion, Page, Report};
use crate::record::{Check, Column, Identity, Outcome, Verdict};
use crate::text::count;
use crate::verdict::ledger::{Figures, Ledger, Row};
use crate::workflow::{Dueled, Evaluated, Gate, GoldenCheck, GoldenChecks, Reviewed, Verified};

pub fn checks(page: &mut Page, checks: &[Check]) {
    page.table(
        2,
        ["", "", ""],
        checks.iter().map(|check| [check.outcome.name().into(), check.name.clone(), check.detail.clone()]),
    );
}

impl Report for Verified {
    fn write(&self, page: &mut Page) {
        page.line(format!("Verification of {}: {}", self.name, self.outcome.name()));
        checks(page, &self.checks);
        self.golden.iter().for_each(|golden| golden.write(page));
        match (self.outcome, self.standing) {
            (Outcome::Quarantine, Outcome::Pass) => page.line("An earlier review or run has settled this."),
            (Outcome::Quarantine, Outcome::Quarantine) => {
                page.line(format!(
                    "It is kept out of the ledger and the gate until `scruple review {} --accept -m WHY` or --reject.",
                    self.name
                ));
            }
            (outcome, standing) if standing > outcome => {
                page.line(format!("An earlier {} still stands; see `scruple show {}`.", standing.name(), self.name))
            }
            _ => {}
        }
    }

    fn conclusion(&self) -> Conclusion {
        match self.standing {
            _ if self.outcome == Outcome::Fail => Conclusion::No,
            Outcome::Fail => Conclusion::No,
            Outcome::Quarantine => Conclusion::Quarantine,
            Outcome::Pass => Conclusion::Done,
        }
    }
}

impl Report for Reviewed {
    fn write(&self, page: &mut Page) {
        page.line(format!(
            "{} {}; its status is now {}",
            if self.accepted { "Accepted" } else { "Rejected" },
            self.name,
            self.standing.name()
        ));
    }
}

impl Report for GoldenCheck {
    fn write(&self, page: &mut Page) {
        let comparison = &self.comparison;
        if comparison.mismatched == 0 {
            return page.line(format!(
                "{} matches {} in all {}",
                self.name,
                self.golden,
                count(comparison.tensors, "tensor")
            ));
        }
        page.line(format!(
            "{} differs from {} in {} of {} tensors, worst first:",
            self.name, self.golden, comparison.mismatched, comparison.tensors
        ));
        page.table(2, ["", ""], comparison.worst.iter().map(|miss| [miss.tensor.clone(), miss.detail.clone()]));
        self.differences.iter().for_each(|id| {
            page.line(format!("`scruple checkout {} -o differences.safetensors` writes the differences.", id.short()))
        });
    }
}

impl Report for GoldenChecks {
    fn write(&self, page: &mut Page) {
        self.checks.iter().for_each(|check| check.write(page));
    }

    fn conclusion(&self) -> Conclusion {
        if self.checks.iter().all(|check| check.comparison.mismatched == 0) { Conclusion::Done } else { Conclusion::No }
    }
}

pub fn figures(figures: &Figures) -> String {
    match *figures {
        Figures::Text { ppl, kld, .. } => {
            format!("PPL {ppl:.4}{}", kld.map_or(String::new(), |kld| format!(", KLD {}", number(kld))))
        }
        Figures::Tasks { n, passed, .. } => format!("{passed} of {n} passed ({})", percent(passed, n)),
    }
}

impl Report for Evaluated {
    fn write(&self, page: &mut Page) {
        page.line(format!("{} on {}: {}", self.name, self.battery, figures(&self.figures)));
        let detail = match self.figures {
            Figures::Text { chunks, .. } => format!("{} of {} tokens", count(chunks, "chunk"), self.conditions.context),
            Figures::Tasks { interval: [low, high], answer_ppl, .. } => {
                format!("95% interval {low:.1}% to {high:.1}%, answer PPL {}", number(answer_ppl))
            }
        };
        let reference = self.reference.as_ref().map_or(String::new(), |name| format!(", KLD against {name}"));
        let reused = if self.reused { " (on record already; --rerun runs it again)" } else { "" };
        page.line(format!("  {detail}{reference}"));
        page.line(format!("  protocol {}, record {}{reused}", self.protocol.short(), self.id.short()));
        if self.identity == Identity::Conflict {
            page.line("  Another run under this protocol disagrees, so duels and the gate refuse this score.");
        }
    }
}

pub fn verdict(verdict: Verdict, a: &str, b: &str) -> String {
    match verdict {
        Verdict::ABetter => format!("{a} is better than {b}"),
        Verdict::BBetter => format!("{b} is better than {a}"),
        Verdict::Equivalent => format!("{a} and {b} are equivalent"),
        Verdict::Inconclusive => format!("inconclusive between {a} and {b}"),
    }
}

fn difference(column: &Column) -> String {
    let points = 100.0 * (column.a as f64 - column.b as f64) / column.n as f64;
    format!(
        "{points:+.1} points (95% interval {:+.1} to {:+.1}), p = {}",
        column.interval[0],
        column.interval[1],
        number(column.p_adjusted)
    )
}

fn blind_spot(column: &Column) -> String {
    format!(
        "A gap under {:.0} tasks ({:.1} points) could go unnoticed at this size.",
        column.mde.ceil(),
        100.0 * column.mde / column.n as f64
    )
}

impl Report for Dueled {
    fn write(&self, page: &mut Page) {
        let (a, b, pass) = (&self.a, &self.b, &self.duel.columns[0]);
        let passed = |passed| format!("{passed} of {} ({})", pass.n, percent(passed, pass.n));
        let rows = [
            ["size".into(), size(a.size), size(b.size)],
            ["status".into(), a.status.into(), b.status.into()],
            ["passed".into(), passed(pass.a), passed(pass.b)],
            ["passed alone".into(), pass.only_a.to_string(), pass.only_b.to_string()],
        ];
        let signals =
            self.duel.signals.iter().map(|signal| [signal.name.to_uppercase(), number(signal.a), number(signal.b)]);
        page.table(0, ["", &format!(">A: {}", a.name), &format!(">B: {}", b.name)], rows.into_iter().chain(signals));
        page.gap();
        page.line(format!("A less B on {}: {} by the exact McNemar test.", self.battery, difference(pass)));
        page.line(format!("Verdict: {}.", verdict(self.duel.verdict, &a.name, &b.name)));
        match self.duel.verdict {
            Verdict::Inconclusive => page.line(format!("That does not make them equal. {}", blind_spot(pass))),
            Verdict::Equivalent => {
                page.line(format!("The whole interval is within {} points.", self.margin.unwrap_or(0.0)))
            }
            Verdict::ABetter | Verdict::BBetter => {}
        }
        page.line(format!("`scruple trace {}` shows what it rests on.", self.id.short()));
    }
}

fn ledger_row(row: &Row) -> [String; 7] {
    let [first, second] = match row.figures {
        Figures::Text { ppl, kld, .. } => [format!("{ppl:.4}"), kld.map(number).unwrap_or_default()],
        Figures::Tasks { n, passed, interval: [low, high], .. } => {
            [format!("{passed} ({})", percent(passed, n)), format!("{low:.1}% to {high:.1}%")]
        }
    };
    [row.name.clone(), row.id.short(), size(row.size), first, second, row.status.into(), word(&row.identity)]
}

impl Report for Ledger {
    fn write(&self, page: &mut Page) {
        for table in &self.protocols {
            let is_text = table.conditions.tokens.is_some();
            let items = count(table.conditions.items, if is_text { "chunk" } else { "task" });
            let reference = table.reference.as_ref().map_or(String::new(), |name| format!(", KLD against {name}"));
            let [first, second] = if is_text {
                [">PPL", if reference.is_empty() { "" } else { ">KLD" }]
            } else {
                [">passed", ">95% interval"]
            };
            page.gap();
            page.line(format!("{}: {items}{reference}, protocol {}", table.battery, table.protocol.short()));
            if !table.standings.is_empty() {
                page.table(
                    2,
                    ["build", "id", ">size", first, second, "status", "identity"],
                    table.standings.iter().map(ledger_row),
                );
            }
            table.barred.iter().for_each(|row| page.line(format!("  Not ranked: {} ({})", row.name, row.status)));
        }
        page.gap();
        page.line(match self.protocols.is_empty() {
            true => "No scores yet: `scruple eval REF --battery REF` records one.",
            false => "An order is not a verdict: `scruple duel A B` says whether a gap is real.",
        });
    }
}

impl Report for Gate {
    fn write(&self, page: &mut Page) {
        for ruling in &self.changes {
            let change = match (ruling.base, ruling.head) {
                (Some(base), Some(head)) => format!("{} -> {}", base.short(), head.short()),
                (None, head) => format!("new, {}", head.map(|id| id.short()).unwrap_or_default()),
                (_, None) => "removed".into(),
            };
            page.line(format!(
                "{}  {}  ({change})",
                if ruling.reasons.is_empty() { "ok     " } else { "BLOCKED" },
                ruling.path
            ));
            for contest in &ruling.contests {
                let column = &contest.column;
                page.line(format!(
                    "  {}: {} -> {} of {} passed, {}",
                    contest.battery,
                    column.b,
                    column.a,
                    column.n,
                    difference(column)
                ));
                page.line(format!("  {}", blind_spot(column)));
            }
            ruling.reasons.iter().for_each(|reason| page.line(format!("  Blocked: {reason}")));
        }
        page.line(match (self.blocked, self.changes.len()) {
            (true, _) => "The gate is closed.".into(),
            (false, 0) => format!("The gate is open: no artifact changed since {}.", &self.base[..8]),
            (false, _) => "The gate is open.".into(),
        });
    }

    fn conclusion(&self) -> Conclusion {
        if self.blocked { Conclusion::No } else { Conclusion::Done }
    }
}
