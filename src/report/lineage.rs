//! One record, the records behind it, and the commits that brought them.

use std::collections::{HashMap, HashSet};

use super::duel::{figures, verdict};
use super::markup::mermaid_label;
use super::page::{size, word};
use super::verify::checks;
use super::{Page, Report};
use crate::record::{Operation, Product, RecordId, Role};
use crate::workflow::{Log, Shown, Summary, Trace};

/// Deeper than this, a tree is not indented further.
const MAX_INDENT: usize = 32;

fn input_names(summary: &Summary, role: Role) -> Vec<&str> {
    summary.inputs.iter().filter(|input| input.role == role).map(|input| input.name.as_str()).collect()
}

/// The operation, with the parameter that matters most.
fn how(summary: &Summary) -> String {
    let main = ["source", "method", "type", "kind"].into_iter().find_map(|key| summary.parameters[key].as_str());
    [Some(&*word(&summary.operation)), main].into_iter().flatten().collect::<Vec<_>>().join(" ")
}

/// A record on one line.
pub fn headline(summary: &Summary) -> String {
    let (id, name) = (&summary.id[..12], &summary.name);
    let Some(finding) = &summary.finding else {
        let status = summary
            .status
            .filter(|status| *status != "unverified")
            .map_or(String::new(), |status| format!(", {status}"));
        let name = if name == id { String::new() } else { format!("  {name}") };
        return format!("{id}{name}  ({}, {}{status})", how(summary), size(summary.size.unwrap_or(0)));
    };
    let found = match finding {
        Product::Verification(verification) => format!("{name}: {}", verification.outcome().name()),
        Product::Review(review) => {
            format!("{name}: {}, {:?}", if review.accepted { "accepted" } else { "rejected" }, review.reason)
        }
        Product::Waiver(waiver) => format!("{name}: {:?}", waiver.reason),
        Product::Comparison(comparison) => {
            format!("{name}: {} of {} tensors differ", comparison.mismatched, comparison.tensors)
        }
        Product::Duel(duel) => {
            let sides = input_names(summary, Role::Subject);
            verdict(duel.verdict, name, sides.get(1).unwrap_or(&"another build"))
        }
        Product::Score(_) | Product::Artifact(_) => {
            format!(
                "{name} on {}: {}",
                input_names(summary, Role::Battery).concat(),
                summary.figures.as_ref().map(figures).unwrap_or_default()
            )
        }
    };
    format!("{id}  {}  {found}", how(summary))
}

fn write_findings(page: &mut Page, findings: &[Summary]) {
    if !findings.is_empty() {
        page.gap();
        page.line("Findings");
        findings.iter().for_each(|finding| page.line(format!("  {}", headline(finding))));
    }
}

impl Report for Shown {
    fn write(&self, page: &mut Page) {
        let summary = &self.summary;
        page.line(headline(summary));
        let has_parameters = summary.parameters.as_object().is_some_and(|parameters| !parameters.is_empty());
        let protocol = if let Some(Product::Score(score)) = &summary.finding { Some(&score.protocol) } else { None };
        let fields = [
            ("id", Some(summary.id.clone())),
            ("weights", summary.weights.map(|id| id.to_string())),
            ("record", summary.finding.is_none().then(|| summary.record.to_string())),
            ("recipe", summary.recipe.map(|id| id.to_string())),
            ("kind", Some(summary.kind.into())),
            ("status", summary.status.map(String::from)),
            ("parameters", has_parameters.then(|| summary.parameters.to_string())),
            (
                "protocol",
                protocol.map(|protocol| format!("{} {}", protocol.id().short(), crate::record::to_json(protocol))),
            ),
        ];
        let inputs =
            summary.inputs.iter().map(|input| [word(&input.role), format!("{}  {}", &input.id[..12], input.name)]);
        page.table(
            2,
            ["", ""],
            fields.into_iter().filter_map(|(name, value)| Some([name.into(), value?])).chain(inputs),
        );
        if let Some(Product::Verification(verification)) = &summary.finding {
            page.gap();
            checks(page, &verification.checks);
        }
        if !summary.files.is_empty() {
            page.gap();
            page.table(
                2,
                ["file", ">size", "sha256"],
                summary.files.iter().map(|file| [file.path.clone(), size(file.size), file.sha256.to_string()]),
            );
        }
        write_findings(page, &self.findings);
    }
}

/// A duel's builds are drawn under its scores, which name them anyway.
fn drawn_inputs(node: &Summary) -> impl Iterator<Item = RecordId> {
    let has_scores = node.operation == Operation::Duel && node.inputs.iter().all(|input| input.role != Role::Battery);
    node.inputs.iter().filter(move |input| !has_scores || input.role != Role::Subject).map(|input| input.record)
}

/// Each record's branches in the tree: its inputs, or in reverse the records that it is an input of.
fn branches(trace: &Trace) -> HashMap<RecordId, Vec<RecordId>> {
    let (mut branches, root) = (HashMap::<_, Vec<_>>::new(), &trace.records[0]);
    for node in &trace.records {
        if trace.reverse {
            // Another record of the root's very bytes counts as the root.
            let inputs = node.inputs.iter().map(|input| if input.id == root.id { root.record } else { input.record });
            inputs
                .collect::<HashSet<_>>()
                .into_iter()
                .for_each(|input| branches.entry(input).or_default().push(node.record));
        } else {
            branches.insert(node.record, drawn_inputs(node).collect());
        }
    }
    branches
}

pub fn mermaid(trace: &Trace) -> String {
    let (mut chart, shown) =
        (String::from("flowchart LR\n"), trace.records.iter().map(|node| node.record).collect::<HashSet<_>>());
    for node in &trace.records {
        let (label, id) = (mermaid_label(&headline(node)), node.record.short());
        chart += &if node.finding.is_some() {
            format!("  n{id}([\"{label}\"])\n")
        } else {
            format!("  n{id}[\"{label}\"]\n")
        };
        chart.extend(
            drawn_inputs(node)
                .filter(|input| shown.contains(input))
                .map(|input| format!("  n{} --> n{id}\n", input.short())),
        );
    }
    chart
}

impl Report for Trace {
    fn write(&self, page: &mut Page) {
        let branches = branches(self);
        let by_record: HashMap<_, _> = self.records.iter().map(|summary| (summary.record, summary)).collect();
        let mut drawn = HashSet::new();
        // The record, what its own line starts with, and what the lines below it start with.
        let mut stack = Vec::from_iter(self.records.first().map(|root| (root.record, String::new(), String::new())));
        while let Some((id, lead, indent)) = stack.pop() {
            let Some(node) = by_record.get(&id) else {
                page.line(format!("{lead}{}  (this record is missing; run `scruple fsck`)", id.short()));
                continue;
            };
            if !drawn.insert(id) {
                page.line(format!("{lead}{}  {}  (see above)", &node.id[..12], node.name));
                continue;
            }
            page.line(format!("{lead}{}", headline(node)));
            // The files that a verdict finally rests on, by the hash that the Hub shows.
            let largest = node.files.iter().map(|file| file.size).max().unwrap_or(0);
            for file in node
                .files
                .iter()
                .filter(|file| node.operation == Operation::Import && !self.reverse && file.size * 10 >= largest)
            {
                page.line(format!(
                    "{indent}{} {}  sha256 {}",
                    if node.inputs.is_empty() { " " } else { "│" },
                    file.path,
                    file.sha256
                ));
            }
            let inputs = branches.get(&id).map_or(&[][..], Vec::as_slice);
            for (index, input) in inputs.iter().enumerate().rev() {
                let (branch, below) = if index + 1 == inputs.len() { ("└─ ", "   ") } else { ("├─ ", "│  ") };
                let below = if indent.chars().count() < 3 * MAX_INDENT { below } else { "" };
                stack.push((*input, format!("{indent}{branch}"), format!("{indent}{below}")));
            }
        }
        write_findings(page, &self.findings);
    }
}

impl Report for Log {
    fn write(&self, page: &mut Page) {
        for commit in &self.commits {
            page.gap();
            page.line(format!(
                "{}  {}  {}  {}",
                &commit.commit[..8],
                commit.date.get(..10).unwrap_or_default(),
                commit.author,
                commit.subject
            ));
            for edit in &commit.changes {
                let artifact = &edit.artifact;
                page.line(format!(
                    "    {}  {} {}  ({}, {}{})",
                    &artifact.id[..12],
                    edit.change,
                    edit.path,
                    how(artifact),
                    size(artifact.size.unwrap_or(0)),
                    if edit.current { ", current" } else { "" }
                ));
            }
            commit.findings.iter().for_each(|finding| page.line(format!("    {}", headline(finding))));
        }
        if self.commits.is_empty() {
            page.line("No artifact has been committed yet");
        }
    }
}
