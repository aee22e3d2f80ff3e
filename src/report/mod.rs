//! Results as text. The same values are serialized for `--json`, so the two cannot disagree.

mod card;
mod diff;
mod duel;
mod gate;
mod graph;
mod html;
mod keep;
mod ledger;
mod lineage;
mod make;
mod markup;
mod page;
mod quantize;
mod share;
mod space;
mod verify;

pub use card::card;
pub use diff::ShownDiff;
pub use gate::{gate_junit, gate_markdown};
pub use html::html;
pub use keep::{Checkouts, Dropped, Kept, Untracked};
pub use ledger::{Format, ShownLedger};
pub use lineage::mermaid;
pub use page::{Page, printable};
pub use quantize::{Floors, Scored, ShownAudit, ShownPlan};
pub use share::Hooks;

/// What a command that ran to its end concluded. Each is an exit code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Conclusion {
    Done = 0,
    /// A check said no.
    No = 1,
    /// Part of what was asked for was refused.
    Refused = 2,
    Quarantine = 3,
}

/// A document in a format of its own.
#[derive(serde::Serialize)]
pub struct Text {
    pub text: String,
}

impl Report for Text {
    fn write(&self, page: &mut Page) {
        page.text += &self.text;
    }
}

#[derive(serde::Serialize)]
pub struct Written {
    pub files: Vec<std::path::PathBuf>,
}

impl Report for Written {
    fn write(&self, page: &mut Page) {
        page.line(format!(
            "Wrote {}",
            crate::text::some_of(&self.files.iter().map(|file| file.to_string_lossy()).collect::<Vec<_>>())
        ));
    }
}

/// One result as itself, or more as a list.
pub struct Several<T>(pub Vec<T>);

impl<T: serde::Serialize> serde::Serialize for Several<T> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if let [only] = &self.0[..] { only.serialize(serializer) } else { self.0.serialize(serializer) }
    }
}

impl<T: Report> Report for Several<T> {
    fn write(&self, page: &mut Page) {
        for report in &self.0 {
            page.gap();
            report.write(page);
        }
    }

    fn conclusion(&self) -> Conclusion {
        let worst = self.0.iter().map(Report::conclusion).filter(|&conclusion| conclusion != Conclusion::Done);
        worst.min_by_key(|&conclusion| conclusion as u8).unwrap_or(Conclusion::Done)
    }
}

pub trait Report: serde::Serialize {
    fn write(&self, page: &mut Page);

    fn conclusion(&self) -> Conclusion {
        Conclusion::Done
    }
}
