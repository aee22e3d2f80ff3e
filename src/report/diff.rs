//! Differences between two artifacts.

use serde::Serialize;
use serde_json::Value;

use super::page::{number, size, word};
use super::{Page, Report};
use crate::diff::{Diff, Figures, SettingChange, Status, TensorChange};
use crate::tensor::shape_text;
use crate::text::{count, some_of};

/// Without `--tensors`, this many of the most changed are listed.
const LISTED: usize = 10;

#[derive(Serialize)]
pub struct ShownDiff {
    #[serde(flatten)]
    pub diff: Diff,
    #[serde(skip)]
    pub all_tensors: bool,
}

fn row(name: String, note: String, figures: Option<Figures>) -> [String; 6] {
    let cell = |show: fn(Figures) -> String| figures.map_or("-".into(), show);
    [
        name,
        note,
        cell(|figures| if figures.cosine.is_finite() { format!("{:.6}", figures.cosine) } else { "-".into() }),
        cell(|figures| number(figures.relative_l2)),
        cell(|figures| number(figures.largest_change)),
        cell(|figures| format!("{:.1}%", (1000.0 * figures.equal_share).floor() / 10.0)),
    ]
}

fn tensor_row(tensor: &TensorChange) -> [String; 6] {
    let note = match (&tensor.shape_a, &tensor.shape_b, tensor.dtype_a.zip(tensor.dtype_b)) {
        (Some(a), Some(b), _) if a != b => format!("{} to {}", shape_text(a), shape_text(b)),
        (_, _, Some((a, b))) if a != b => format!("{a} to {b}"),
        _ => word(&tensor.status),
    };
    row(tensor.name.clone(), note, tensor.figures)
}

fn settings(page: &mut Page, title: &str, changes: &[SettingChange]) {
    let brief = |value: &Value| match value.to_string() {
        _ if value.is_null() => "(unset)".into(),
        text if text.chars().count() > 60 => text.chars().take(57).chain("...".chars()).collect(),
        text => text,
    };
    if !changes.is_empty() {
        page.gap();
        page.line(title);
        changes
            .iter()
            .for_each(|change| page.line(format!("  {}: {} -> {}", change.key, brief(&change.a), brief(&change.b))));
    }
}

impl Report for ShownDiff {
    fn write(&self, page: &mut Page) {
        let diff = &self.diff;
        if diff.files.is_empty() {
            return page.line(format!("{} and {} are the same bytes", diff.a, diff.b));
        }
        page.line(format!("From {} to {}", diff.a, diff.b));
        let files = diff.files.iter().map(|file| {
            let sizes: Vec<_> = [file.size_a, file.size_b].into_iter().flatten().map(size).collect();
            [
                word(&file.status),
                if file.path.is_empty() { "(the file)".into() } else { file.path.clone() },
                sizes.join(" -> "),
            ]
        });
        page.table(2, ["", "", ""], files);
        settings(page, "Configuration", &diff.config);
        settings(page, "Tokenizer", &diff.tokenizer);
        for (verb, tokens) in
            [("added", &diff.tokens.added), ("removed", &diff.tokens.removed), ("renumbered", &diff.tokens.moved)]
        {
            if !tokens.is_empty() {
                page.gap();
                page.line(format!("{} {verb}: {}", count(tokens.len(), "token"), some_of(tokens)));
            }
        }
        if diff.tensors.is_empty() {
            return;
        }
        page.gap();
        let mut changed: Vec<_> = diff.tensors.iter().filter(|tensor| tensor.status != Status::Same).collect();
        if changed.is_empty() {
            return page.line(format!("No tensor changed, of {}", diff.tensors.len()));
        }
        let headings = |first, second| [first, second, ">cosine", ">relative L2", ">largest", ">equal"];
        let layers = diff.layers.iter().filter(|layer| layer.changed > 0);
        let layers = layers
            .map(|layer| row(layer.name.clone(), format!("{} of {}", layer.changed, layer.tensors), layer.figures));
        let total = row("whole model".into(), format!("{} of {}", changed.len(), diff.tensors.len()), diff.total);
        page.table(0, headings("layer", ">changed"), layers.chain([total]));

        page.gap();
        if !self.all_tensors && changed.len() > LISTED {
            let distance =
                |tensor: &TensorChange| tensor.figures.map_or(f64::INFINITY, |figures| figures.relative_l2.abs());
            changed.sort_by(|a, b| distance(b).total_cmp(&distance(a)));
            page.line(format!("The {LISTED} most changed tensors (--tensors lists all {})", changed.len()));
            changed.truncate(LISTED);
        }
        page.table(0, headings("tensor", ""), changed.into_iter().map(tensor_row));
    }
}
