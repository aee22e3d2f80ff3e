//! Results as text. The same values are serialized for `--json`, so the two cannot disagree.

mod diff;
mod graph;
mod judge;
mod keep;
mod lineage;
mod make;
mod page;
mod quantize;
mod space;

pub use diff::ShownDiff;
pub use keep::{Checkouts, Dropped, Kept, Untracked};
pub use page::{Page, printable};
pub use quantize::{Floors, ShownAudit, ShownPlan};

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

pub trait Report: serde::Serialize {
    fn write(&self, page: &mut Page);

    fn conclusion(&self) -> Conclusion {
        Conclusion::Done
    }
}
