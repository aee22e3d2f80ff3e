//! Verifications, reviews and golden checks.

use super::{Conclusion, Page, Report};
use crate::record::{Check, Outcome};
use crate::text::count;
use crate::workflow::{GoldenCheck, GoldenChecks, Reviewed, Verified};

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
