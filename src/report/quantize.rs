//! The types in a build, as planned or as found.

use serde::Serialize;

use super::page::{number, percent, size, word};
use super::{Conclusion, Page, Report};
use crate::quantize::audit::{Audit, Audited};
use crate::quantize::{Choice, Limits};
use crate::workflow::{Damaged, Evaluated, Quantized};

#[derive(Serialize)]
pub struct ShownPlan<T> {
    #[serde(flatten)]
    pub shown: T,
    #[serde(skip)]
    pub lists_tensors: bool,
}

#[derive(Serialize)]
pub struct ShownAudit {
    #[serde(flatten)]
    pub audit: Audit,
    #[serde(skip)]
    pub largest: usize,
    #[serde(skip)]
    pub lists_layers: bool,
}

#[derive(Serialize)]
pub struct Floors {
    pub classes: Vec<Limits>,
}

fn write_types(audit: &Audit, page: &mut Page) {
    let rows = audit.types.iter().map(|row| [row.dtype.to_string(), row.tensors.to_string(), size(row.bytes)]);
    page.table(2, ["type", ">tensors", ">size"], rows);
    let bits = 8.0 * audit.size as f64 / audit.types.iter().map(|row| row.elements).sum::<usize>().max(1) as f64;
    page.line(format!("  {} in all ({} bytes), {bits:.2} bits a weight", size(audit.size), audit.size));
}

fn write_tensors<'a>(tensors: impl Iterator<Item = &'a Audited>, page: &mut Page) {
    let rows = tensors.map(|row| [row.name.clone(), word(&row.class), row.dtype.to_string(), size(row.bytes)]);
    page.table(2, ["tensor", "class", "type", ">size"], rows);
    page.gap();
}

fn write_choice(choice: &Choice, lists_tensors: bool, page: &mut Page) {
    if lists_tensors {
        write_tensors(choice.audit.tensors.iter(), page);
    }
    write_types(&choice.audit, page);
    if let Some(budget) = choice.budget {
        page.line(format!(
            "  {} of the budget, with {} to spare",
            percent(choice.audit.size as f64, budget as f64),
            size(budget - choice.audit.size)
        ));
    }
    choice.predicted_kld.iter().for_each(|&kld| page.line(format!("  predicted KLD {}", number(kld))));
}

impl Report for ShownPlan<Choice> {
    fn write(&self, page: &mut Page) {
        write_choice(&self.shown, self.lists_tensors, page);
        let curve = &self.shown.curve;
        if let Some(least) = curve.iter().map(|point| point.kld).filter(|&kld| kld > 0.0).reduce(f64::min) {
            // Each mark is a factor of the root of two.
            let bar = |kld: f64| "▪".repeat(1 + (2.0 * (kld / least).log2()).clamp(0.0, 60.0) as usize);
            page.gap();
            page.table(
                2,
                [">size", ">predicted KLD", ""],
                curve.iter().map(|point| [size(point.size), number(point.kld), bar(point.kld)]),
            );
        }
    }
}

impl Report for ShownPlan<Quantized> {
    fn write(&self, page: &mut Page) {
        write_choice(&self.shown.plan, self.lists_tensors, page);
        self.shown.made.write(page);
    }

    fn conclusion(&self) -> Conclusion {
        self.shown.made.conclusion()
    }
}

/// A build, and its scores on the batteries of `--verify`.
#[derive(Serialize)]
pub struct Scored<T> {
    #[serde(flatten)]
    pub built: T,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub scores: Vec<Evaluated>,
}

impl<T: Report> Report for Scored<T> {
    fn write(&self, page: &mut Page) {
        self.built.write(page);
        self.scores.iter().for_each(|score| score.write(page));
    }

    fn conclusion(&self) -> Conclusion {
        self.built.conclusion()
    }
}

impl Report for Damaged {
    fn write(&self, page: &mut Page) {
        let figure = |value: Option<f64>| value.map_or("-".into(), number);
        let rows = self.labels.iter().map(|line| {
            let note = if line.damage.is_none() {
                "censored"
            } else if self.reliefs.contains(&line.unit) {
                "relief"
            } else {
                ""
            };
            [line.unit.clone(), figure(line.damage), figure(line.damage_kld), figure(line.predicted_kld), note.into()]
        });
        page.line(format!("Baseline: PPL {}, KLD {}", figure(self.baseline.ppl), figure(self.baseline.kld)));
        page.table(2, ["unit", ">PPL added", ">KLD added", ">predicted", ""], rows);
        page.line(format!(
            "Gini {:.3} by PPL and {:.3} by KLD. The labels are in {}.",
            self.gini,
            self.gini_kld,
            self.file.display()
        ));
        for (what, correlation) in [
            ("the calibration's predictions", self.calibration_correlation),
            ("Gnom's, on held-out units", self.gnom_correlation),
        ] {
            correlation
                .iter()
                .for_each(|rho| page.line(format!("Rank correlation of the measured KLD with {what}: {rho:.2}")));
        }
        if !self.failed.is_empty() {
            page.line(format!("Failed: {}. The next run tries once more.", crate::text::some_of(&self.failed)));
        }
    }

    fn conclusion(&self) -> Conclusion {
        if self.failed.is_empty() { Conclusion::Done } else { Conclusion::No }
    }
}

impl Report for ShownAudit {
    fn write(&self, page: &mut Page) {
        if self.lists_layers {
            for layer in self.audit.tensors.chunk_by(|a, b| a.layer == b.layer) {
                let pairs: Vec<_> = layer.iter().map(|tensor| format!("{}={}", tensor.kind, tensor.dtype)).collect();
                page.line(format!("{:>6}  {}", layer[0].layer, pairs.join(" ")));
            }
            page.gap();
        }
        if self.largest > 0 {
            let mut tensors: Vec<_> = self.audit.tensors.iter().collect();
            tensors.sort_by_key(|tensor| std::cmp::Reverse(tensor.bytes));
            write_tensors(tensors.into_iter().take(self.largest), page);
        }
        write_types(&self.audit, page);
    }
}

impl Report for Floors {
    fn write(&self, page: &mut Page) {
        let rows = self
            .classes
            .iter()
            .map(|row| [word(&row.class), row.floor.to_string(), row.qat_floor.to_string(), row.ceiling.to_string()]);
        page.table(0, ["class", "floor", "floor if QAT", "ceiling"], rows);
        page.gap();
        page.line(
            "Pinned: vectors and ssm_conv1d at F32, routers at F16, MTP heads at Q8_0, embeddings and output at Q5_K.",
        );
    }
}
