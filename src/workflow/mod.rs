//! Runs operations against a repository: resolve, look up the recipe, run, store, record, commit.
//!
//! Invariant: nothing in the repository changes until a command has its whole result, so bad
//! input at any step leaves it as it was.

mod batteries;
mod bisecting;
mod building;
mod damaging;
mod dueling;
mod gating;
mod golden;
mod importing;
mod lineage;
mod make;
mod other_runtime;
mod overview;
mod quantizing;
mod rebuild;
mod scoring;
mod standings;
mod verification;

pub use batteries::{BatteryAdded, add_battery, battery_kind};
pub use bisecting::{Bisected, bisect};
pub use building::{
    FuseOptions, Fused, MergePlan, Proposal, convert, fuse, graft, merge, plan_fuse, plan_merge, propose,
};
pub use damaging::{DamageOptions, Damaged, damage};
pub use dueling::{DuelOptions, Dueled, duel};
pub use gating::{Gate, GateRun, Waived, gate, waive};
pub use golden::{GoldenCheck, GoldenChecks, add_golden, check_goldens, regenerate_golden};
pub use importing::{ImportOptions, MovedIn, import_folder, import_results};
pub use lineage::{Lineage, Log, Shown, Summary, Trace, graph, log, show, trace};
pub use make::{Delivery, Made};
pub use overview::{Card, Overview, card, overview};
pub use quantizing::{Quantized, audit, calibrate, plan_quantize, quantize, read_labels, read_predictions};
pub use rebuild::{Rebuilt, rebuild};
pub use scoring::{EvalOptions, Evaluated, Reference as KldReference, eval};
pub use standings::{Checked, LedgerOptions, Scope, check_claims, ledger};
pub use verification::{Reviewed, Verified, review, verify};

use crate::Result;
use crate::repo::{Change, Commit, Repo};

/// Whether a command commits its records or only stages them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recording {
    Commit,
    Stage,
}

impl Recording {
    /// Refuses now what would otherwise fail after the work is done.
    fn check(self, repo: &Repo) -> Result<()> {
        if self == Self::Commit { repo.require_identity() } else { Ok(()) }
    }

    pub fn with_message(self, message: String) -> Commit {
        if self == Self::Commit { Commit::Own(message) } else { Commit::No }
    }

    fn apply(self, repo: &mut Repo, change: Change, message: String) -> Result<Option<String>> {
        repo.apply(change, &self.with_message(message))
    }
}
