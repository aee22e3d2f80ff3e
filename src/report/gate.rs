//! The gate's rulings as text, as a Markdown summary and as JUnit XML.

use super::duel::{blind_spot, difference};
use super::markup::{fenced, markdown, xml};
use super::{Conclusion, Page, Report};
use crate::verdict::gate::{Block, Ruling};
use crate::workflow::{Gate, Waived};

fn heading(ruling: &Ruling) -> String {
    let change = match (ruling.base, ruling.head) {
        (Some(base), Some(head)) if base == head => "unchanged".into(),
        (Some(base), Some(head)) => format!("{} -> {}", base.short(), head.short()),
        (None, head) => format!("new, {}", head.map(|id| id.short()).unwrap_or_default()),
        (_, None) => "removed".into(),
    };
    format!(
        "{}  ({change}{})",
        ruling.path,
        ruling.moved_from.as_ref().map_or(String::new(), |from| format!(", in place of {from}"))
    )
}

/// Everything about a ruling but its blocks.
fn remarks(ruling: &Ruling) -> Vec<String> {
    let mut lines = Vec::new();
    for contest @ crate::verdict::gate::Contest { column, .. } in &ruling.contests {
        lines.push(format!(
            "{}, against {}: {} -> {} of {} passed, {}",
            contest.battery,
            contest.against,
            column.b,
            column.a,
            column.n,
            difference(column)
        ));
        lines.push(blind_spot(column));
    }
    if ruling.contests.is_empty() && ruling.base.zip(ruling.head).is_some_and(|(base, head)| base != head) {
        lines.push("No tasks compare the two, so a loss of any size could go unnoticed.".into());
    }
    lines.extend(ruling.waived.iter().map(|block| format!("Waived: {}", block.reason)));
    lines.extend(ruling.waivers.iter().map(|reason| format!("Waiver: {reason}")));
    lines
}

fn outcome(gate: &Gate) -> String {
    match (gate.blocked, gate.changes.len()) {
        (true, _) => "The gate is closed.".into(),
        (false, 0) => format!("The gate is open: no artifact changed since {}.", &gate.base[..8]),
        (false, _) => "The gate is open.".into(),
    }
}

/// Each part's title, remarks and blocks.
fn parts(gate: &Gate) -> impl Iterator<Item = (String, Vec<String>, &[Block])> {
    let whole = (!gate.blocks.is_empty()).then(|| ("the change as a whole".into(), Vec::new(), &gate.blocks[..]));
    whole.into_iter().chain(gate.changes.iter().map(|ruling| (heading(ruling), remarks(ruling), &ruling.blocks[..])))
}

impl Report for Gate {
    fn write(&self, page: &mut Page) {
        for (title, remarks, blocks) in parts(self) {
            page.line(format!("{}  {title}", if blocks.is_empty() { "ok     " } else { "BLOCKED" }));
            remarks.iter().for_each(|line| page.line(format!("  {line}")));
            for block in blocks {
                page.line(format!("  Blocked: {}", block.reason));
                page.line(format!("    $ {}", block.command));
            }
        }
        self.notes.iter().for_each(|note| page.line(note));
        page.line(outcome(self));
    }

    fn conclusion(&self) -> Conclusion {
        if self.blocked { Conclusion::No } else { Conclusion::Done }
    }
}

pub fn gate_markdown(gate: &Gate) -> String {
    let part = |(title, remarks, blocks): (String, Vec<String>, &[Block])| {
        let remarks: String = remarks.iter().map(|line| format!("- {}\n", markdown(line))).collect();
        let commands: String = blocks
            .iter()
            .map(|block| format!("\n**Blocked:** {}\n\n{}", markdown(&block.reason), fenced("sh", &block.command)))
            .collect();
        format!(
            "\n### {}: {}\n\n{remarks}{commands}",
            if blocks.is_empty() { "ok" } else { "Blocked" },
            markdown(&title)
        )
    };
    let notes: String = gate.notes.iter().map(|note| format!("\n{}\n", markdown(note))).collect();
    format!("## {}\n{notes}{}", outcome(gate), parts(gate).map(part).collect::<String>())
}

pub fn gate_junit(gate: &Gate) -> String {
    let case = |(title, remarks, blocks): (String, Vec<String>, &[Block])| {
        let commands: Vec<_> =
            blocks.iter().map(|block| format!("{}\n$ {}", xml(&block.reason), xml(&block.command))).collect();
        let failure = blocks.first().map_or(String::new(), |first| {
            format!("<failure message=\"{}\">{}</failure>", xml(&first.reason), commands.join("\n"))
        });
        let (name, output) = (
            xml(title.split("  (").next().unwrap_or_default()),
            remarks.iter().map(|line| xml(line) + "\n").collect::<String>(),
        );
        format!(
            "  <testcase classname=\"scruple.gate\" name=\"{name}\">{failure}<system-out>{output}</system-out></testcase>\n"
        )
    };
    let (tests, failures) = (parts(gate).count(), parts(gate).filter(|(.., blocks)| !blocks.is_empty()).count());
    let cases: String = parts(gate).map(case).collect();
    format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuite name=\"scruple gate\" tests=\"{tests}\" failures=\"{failures}\">\n{cases}</testsuite>\n"
    )
}

impl Report for Waived {
    fn write(&self, page: &mut Page) {
        page.line(format!(
            "Waived the gate's limits for {}  {}, and for no other bytes",
            self.name,
            self.build.short()
        ));
    }
}
