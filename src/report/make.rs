//! Results of the commands that build artifacts, and their dry runs.

use std::collections::BTreeMap;

use super::page::{number, size, word};
use super::{Conclusion, Page, Report};
use crate::merge::Step;
use crate::tensor::shape_text;
use crate::workflow::{BatteryAdded, Fused, Made, MergePlan, Proposal};

impl Report for Made {
    fn write(&self, page: &mut Page) {
        let verb = match (self.discarded, self.reused) {
            (true, _) => "Discarded the build for",
            (_, true) => "Already built:",
            _ => "Built",
        };
        page.line(format!("{verb} {}  {}  {}, {}", self.path, self.id.short(), word(&self.operation), size(self.size)));
        self.verification.iter().for_each(|verified| verified.write(page));
    }

    fn conclusion(&self) -> Conclusion {
        self.verification.as_ref().map_or(Conclusion::Done, Report::conclusion)
    }
}

impl Report for BatteryAdded {
    fn write(&self, page: &mut Page) {
        let tasks = self.tasks.map_or(size(self.added.size), |tasks| crate::text::count(tasks, "task"));
        page.line(format!("Stored {}  {}  {} battery, {tasks}", self.added.path, self.added.id.short(), self.battery));
    }
}

fn parameters(values: &BTreeMap<&str, f64>) -> String {
    values.iter().map(|(name, value)| format!("{name}={}", (value * 1e6).round() / 1e6)).collect::<Vec<_>>().join(" ")
}

fn step_row(step: &Step) -> [String; 4] {
    let input = |input: &crate::merge::StepInput| {
        let renumbered = crate::tensor::layer_of(&input.tensor).filter(|_| input.tensor != step.tensor);
        let layer = renumbered.map_or(String::new(), |(_, layer, _)| format!("[{layer}]"));
        format!("{}{layer} {}", input.model, parameters(&input.parameters)).trim_end().to_owned()
    };
    let inputs = step.inputs.iter().map(input).collect::<Vec<_>>().join(", ");
    [step.tensor.clone(), format!("{} {}", step.dtype, shape_text(&step.shape)), parameters(&step.parameters), inputs]
}

impl Report for MergePlan {
    fn write(&self, page: &mut Page) {
        for merge in &self.merges {
            page.gap();
            page.line(format!("{}: {}", merge.name, merge.method));
            page.table(2, ["tensor", "type", "", "inputs"], merge.tensors.iter().map(step_row));
        }
    }
}

impl Report for Fused {
    fn write(&self, page: &mut Page) {
        page.table(0, [">block", "from"], self.blocks.iter().map(|(block, from)| [block.to_string(), from.clone()]));
        page.line("Everything else comes from a.");
        self.made.iter().for_each(|made| made.write(page));
    }

    fn conclusion(&self) -> Conclusion {
        self.made.as_ref().map_or(Conclusion::Done, Report::conclusion)
    }
}

impl Report for Proposal {
    fn write(&self, page: &mut Page) {
        let distances = |donors: &BTreeMap<String, f64>| {
            donors.iter().map(|(donor, distance)| format!("{donor} {}", number(*distance))).collect::<Vec<_>>()
        };
        let rows = self.distances.iter().map(|(block, donors)| [block.to_string(), distances(donors).join("  ")]);
        page.table(0, [">block", "relative L2 from a"], rows);
        page.gap();
        page.line(if self.map.is_empty() {
            "No donor differs from the base in any block".into()
        } else {
            format!("Proposed: --map {}", self.map)
        });
    }
}
