//! Draws lineage in lanes, as `git log --graph` draws commits. A hollow mark has no parent.

use super::lineage::headline;
use super::{Page, Report};
use crate::record::RecordId;
use crate::workflow::Lineage;

/// The record that each lane is waiting for.
type Lanes = Vec<Option<RecordId>>;

fn cells(lanes: &Lanes, cell: impl Fn(usize) -> Option<&'static str>) -> String {
    (0..lanes.len()).map(|lane| cell(lane).unwrap_or(if lanes[lane].is_some() { "│ " } else { "  " })).collect()
}

/// A row that joins lane `from` to `others`, all to its right, with a middle and an end piece.
fn connect(page: &mut Page, lanes: &Lanes, from: usize, others: &[usize], [middle, end]: [&'static str; 2]) {
    let Some(&last) = others.iter().max() else { return };
    page.line(cells(lanes, |lane| match lane {
        _ if lane == from => Some("├─"),
        _ if lane == last => Some(end),
        _ if others.contains(&lane) => Some(middle),
        _ if (from..last).contains(&lane) => Some(if lanes[lane].is_some() { "│─" } else { "──" }),
        _ => None,
    }));
}

fn free_lane(lanes: &mut Lanes, from: usize) -> usize {
    (from..lanes.len()).find(|&lane| lanes[lane].is_none()).unwrap_or_else(|| {
        lanes.push(None);
        lanes.len() - 1
    })
}

impl Report for Lineage {
    fn write(&self, page: &mut Page) {
        let mut lanes = Lanes::new();
        for node in &self.artifacts {
            let waiting: Vec<_> = (0..lanes.len()).filter(|&lane| lanes[lane] == Some(node.record)).collect();
            let own = waiting.first().copied().unwrap_or_else(|| free_lane(&mut lanes, 0));
            let joining = waiting.get(1..).unwrap_or_default();
            connect(page, &lanes, own, joining, ["┴─", "╯ "]);
            waiting.iter().for_each(|&lane| lanes[lane] = None);
            while lanes.len() > own + 1 && lanes.last() == Some(&None) {
                lanes.pop();
            }
            page.line(
                cells(&lanes, |lane| (lane == own).then_some(if node.inputs.is_empty() { "○ " } else { "● " }))
                    + &headline(node),
            );

            let mut parents = node.inputs.iter().map(|input| input.record);
            lanes[own] = parents.next();
            let mut branches = Vec::new();
            for parent in parents {
                let lane = free_lane(&mut lanes, own + 1);
                lanes[lane] = Some(parent);
                branches.push(lane);
            }
            connect(page, &lanes, own, &branches, ["┬─", "╮ "]);
        }
        if self.artifacts.is_empty() {
            page.line("No models are tracked yet");
        }
    }
}
