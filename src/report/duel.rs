//! Scores, duels and bisections.

use super::page::{number, percent, size};
use super::{Page, Report};
use crate::record::{Column, Identity, SignalColumn, Verdict, variant_name};
use crate::text::{count, some_of};
use crate::verdict::evidence::Figures;
use crate::workflow::{Bisected, Dueled, Evaluated, MovedIn};

pub fn figures(figures: &Figures) -> String {
    match *figures {
        Figures::Text { ppl, kld, .. } => {
            format!("PPL {ppl:.4}{}", kld.map_or(String::new(), |kld| format!(", KLD {}", number(kld))))
        }
        Figures::Tasks { n, passed, .. } => format!("{passed} of {n} passed ({})", percent(passed.0, n as f64)),
    }
}

impl Report for Evaluated {
    fn write(&self, page: &mut Page) {
        page.line(format!("{} on {}: {}", self.name, self.battery, figures(&self.figures)));
        let details = match self.figures {
            Figures::Text { chunks, .. } => vec![
                Some(format!("{} of {} tokens", count(chunks, "chunk"), self.conditions.context)),
                self.reference.as_ref().map(|name| format!("KLD against {name}")),
            ],
            Figures::Tasks { interval: [low, high], answer_ppl, strict, empty, truncated, samples, .. } => vec![
                Some(format!("95% interval {low:.1}% to {high:.1}%")),
                answer_ppl.map(|ppl| format!("answer PPL {}", number(ppl))),
                strict.map(|strict| format!("{strict} passed strictly")),
                (answer_ppl.is_none()).then(|| format!("{empty} empty, {truncated} truncated")),
                self.draw.then(|| {
                    format!("a draw: {} pooled from {}", count(samples as usize, "sample"), count(self.runs, "run"))
                }),
            ],
        };
        page.line(format!("  {}", details.into_iter().flatten().collect::<Vec<_>>().join(", ")));
        let reused = if self.reused { " (on record already)" } else { "" };
        page.line(format!(
            "  {}, protocol {}, record {}{reused}",
            variant_name(&self.identity),
            self.protocol.short(),
            self.id.short()
        ));
        self.completions
            .iter()
            .for_each(|id| page.line(format!("  `scruple checkout {} -o FILE` writes the completions.", id.short())));
        if self.identity == Identity::Conflict {
            page.line("  Another run under this protocol disagrees, so duels and the gate refuse this score.");
        }
    }
}

impl Report for MovedIn {
    fn write(&self, page: &mut Page) {
        let row = |result: &Evaluated| {
            [
                result.name.clone(),
                variant_name(&result.identity),
                result.conditions.scorer.clone(),
                figures(&result.figures),
            ]
        };
        page.table(0, ["build", "identity", "harness", "score"], self.results.iter().map(row));
        self.skipped
            .iter()
            .for_each(|skipped| page.line(format!("Skipped {}: {}", skipped.file.display(), skipped.reason)));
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

pub fn difference(column @ Column { interval: [low, high], .. }: &Column) -> String {
    let (points, label) = (column.points(), if column.p == column.p_adjusted { "p" } else { "adjusted p" });
    format!("{points:+.1} points (95% interval {low:+.1} to {high:+.1}), {label} = {}", number(column.p_adjusted))
}

pub fn blind_spot(column: &Column) -> String {
    if column.mde > column.n as f64 {
        return "A gap of any size could go unnoticed with so few tasks.".into();
    }
    format!(
        "A gap under {:.0} tasks ({:.1} points) could go unnoticed at this size.",
        column.mde.ceil(),
        100.0 * column.mde / column.n as f64
    )
}

impl Report for Dueled {
    fn write(&self, page: &mut Page) {
        let (a, b, pass) = (&self.a, &self.b, &self.duel.columns[0]);
        let of_tasks = |column: &Column| {
            let [a, b] = [column.a, column.b]
                .map(|count| format!("{count} of {} ({})", column.n, percent(count.0, column.n as f64)));
            [column.name.clone(), a, b, difference(column)]
        };
        let of_text = |signal: &SignalColumn| {
            let interval = signal
                .interval
                .map_or(String::new(), |[low, high]| format!(" (95% interval {} to {})", number(low), number(high)));
            [
                signal.name.to_uppercase(),
                number(signal.a),
                number(signal.b),
                format!("{}{interval}", number(signal.a - signal.b)),
            ]
        };
        let about = [
            ["size".into(), size(a.size), size(b.size), String::new()],
            ["status".into(), a.status.into(), b.status.into(), String::new()],
            ["identity".into(), variant_name(&a.identity), variant_name(&b.identity), String::new()],
        ];
        let rows = about
            .into_iter()
            .chain(self.duel.signals.iter().map(of_text))
            .chain(self.duel.columns.iter().map(of_tasks));
        page.table(0, ["", &format!(">A: {}", a.name), &format!(">B: {}", b.name), "A less B"], rows);
        page.gap();
        for (label, side) in [("A", a), ("B", b)].into_iter().filter(|(_, side)| !side.won.is_empty()) {
            page.line(format!("{label} did better on {}: {}", count(side.won.len(), "task"), some_of(&side.won)));
        }
        let test = match a.runs + b.runs {
            _ if self.duel.stopped_early => format!("the sequential test, which stopped after {} tasks", pass.n),
            2 => "the exact McNemar test".into(),
            runs => format!("the exact test on all {runs} runs, made stricter for the reruns"),
        };
        page.line(format!("Verdict on {}, by {test}: {}.", self.battery, verdict(self.duel.verdict, &a.name, &b.name)));
        match (self.duel.verdict, self.tasks_needed) {
            (Verdict::Equivalent, _) => {
                page.line(format!("The whole interval is within {} points.", self.margin.unwrap_or(0.0)))
            }
            (Verdict::Inconclusive, needed) => {
                page.line(format!("That does not make them equal. {}", blind_spot(pass)));
                page.line(needed.map_or("They are level, so only a --margin could settle it.".into(), |tasks| {
                    format!("About {tasks} tasks would settle it.")
                }));
            }
            _ => {}
        }
        self.warnings.iter().for_each(|warning| page.line(warning));
        for side in [a, b].into_iter().filter(|side| !side.unverified.is_empty()) {
            page.line(format!("{} is unverified: it has no {}.", side.name, side.unverified.join(" or ")));
        }
        page.line(format!("`scruple trace {}` shows what it rests on.", self.id.short()));
    }
}

impl Report for Bisected {
    fn write(&self, page: &mut Page) {
        let rows = self.versions.iter().map(|version| match &version.column {
            Some(column) => [
                version.name.clone(),
                format!("{} of {}", column.a, column.n),
                difference(column),
                if version.is_worse() { "worse" } else { "" }.into(),
            ],
            None => [version.name.clone(), "no score".into(), String::new(), String::new()],
        });
        page.table(0, ["version", ">passed", &format!("less {}", self.good), ""], rows);
        page.gap();
        page.line(self.first_worse.as_ref().map_or("No version with a score is significantly worse.".into(), |name| {
            format!("The first that is significantly worse is {name}.")
        }));
        if !self.unscored.is_empty() {
            page.line(format!(
                "{} could hide the first loss; --run BATTERY scores what is needed.",
                some_of(&self.unscored)
            ));
        }
    }
}
