//! Results of the commands that look after the store.

use super::page::{size, word};
use super::{Conclusion, Page, Report};
use crate::repo::{Collected, Forgotten, Fsck, Space};
use crate::text::{count, some_of};
use crate::workflow::Rebuilt;

impl Report for Forgotten {
    fn write(&self, page: &mut Page) {
        self.forgotten
            .iter()
            .for_each(|version| page.line(format!("Released {}  {}", version.name, version.id.short())));
        page.line(match self.forgotten.len() {
            0 => "Nothing to release",
            _ => "`scruple gc` frees what nothing else needs. Records and scores stay.",
        });
    }
}

impl Report for Collected {
    fn write(&self, page: &mut Page) {
        let [remove, free] = if self.dry_run { ["Would remove", "Would free"] } else { ["Removed", "Freed"] };
        self.released.iter().for_each(|version| page.line(format!("{remove} {}", version.name)));
        page.line(format!("{free} {}", size(self.freed)));
        if self.kept_as_bases > 0 {
            page.line(format!(
                "{} of released versions stays, because others are stored as differences from it",
                size(self.kept_as_bases)
            ));
        }
        for id in self.waiting.iter().map(|id| id.short()) {
            page.line(format!(
                "No record names {id}, so it goes after --grace-days; `scruple checkout {id} -o DEST` gets it back"
            ));
        }
    }
}

impl Report for Rebuilt {
    fn write(&self, page: &mut Page) {
        for replay in &self.replays {
            let (name, id, operation) = (&replay.name, replay.id.short(), word(&replay.operation));
            page.line(match replay.reason {
                _ if replay.found == replay.id => format!("Rebuilt {name}  {id}  {operation}, the same bytes"),
                reason => format!(
                    "{name} is {id}, but its {operation} gave {}: {}",
                    replay.found.short(),
                    reason.unwrap_or("the record is wrong")
                ),
            });
        }
    }

    fn conclusion(&self) -> Conclusion {
        if self.matches { Conclusion::Done } else { Conclusion::No }
    }
}

impl Report for Space {
    fn write(&self, page: &mut Page) {
        let ratio = |stored: u64, whole: u64| format!("{:.3}", stored as f64 / whole.max(1) as f64);
        let rows = self.artifacts.iter().map(|row| {
            [
                row.name.clone(),
                size(row.size),
                size(row.usage.stored),
                ratio(row.usage.stored, row.size),
                size(row.usage.frees),
            ]
        });
        let total = ["total".into(), size(self.size), size(self.stored), ratio(self.stored, self.size), String::new()];
        page.table(0, ["artifact", ">size", ">own cost", ">ratio", ">removing frees"], rows.chain([total]));
    }
}

impl Report for Fsck {
    fn write(&self, page: &mut Page) {
        page.line(format!(
            "Read {} and {} ({})",
            count(self.records, "record"),
            count(self.blocks, "block"),
            size(self.bytes)
        ));
        if !self.absent.is_empty() {
            page.line(format!(
                "{} has no weights for {}",
                self.remote.as_deref().unwrap_or("This clone"),
                some_of(&self.absent)
            ));
        }
        if !self.forgotten.is_empty() {
            page.line(format!("Released with `scruple forget`: {}", some_of(&self.forgotten)));
        }
        self.problems.iter().for_each(|problem| page.line(format!("Damage: {problem}")));
        self.affected.iter().for_each(|name| page.line(format!("Affected: {name}")));
        if self.problems.is_empty() {
            page.line("No damage found");
        } else if self.remote.is_some() {
            page.line("`scruple push --repair` in a good clone repairs it.");
        } else if !self.affected.is_empty() {
            page.line("`scruple pull --repair`, or `add` or `import` of an intact copy repairs each, and all that rest on it.");
        }
    }

    fn conclusion(&self) -> Conclusion {
        if self.problems.is_empty() { Conclusion::Done } else { Conclusion::No }
    }
}
