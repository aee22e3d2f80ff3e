//! Results of the commands that keep files.

use serde::Serialize;

use super::page::{size, word};
use super::{Conclusion, Page, Report};
use crate::repo::{Added, CheckedOut, CopyState, Fsck, Initialized, Moved, RepoPath, Space, Status};
use crate::text::{count, some_of};

impl Report for Initialized {
    fn write(&self, page: &mut Page) {
        page.line(format!(
            "{} {}",
            if self.created { "Started a repository in" } else { "scruple is set up in" },
            self.root.display()
        ));
    }
}

impl Report for Added {
    fn write(&self, page: &mut Page) {
        let verb = if self.changed { "Stored" } else { "Unchanged:" };
        page.line(format!("{verb} {}  {}  {}, {}", self.path, self.id.short(), self.kind.name(), size(self.size)));
    }
}

/// The result of `add`, `commit` and `import`.
#[derive(Serialize)]
pub struct Kept {
    pub artifacts: Vec<Added>,
    pub commit: Option<String>,
    #[serde(skip)]
    pub wanted_commit: bool,
}

impl Report for Kept {
    fn write(&self, page: &mut Page) {
        self.artifacts.iter().for_each(|added| added.write(page));
        match &self.commit {
            Some(commit) => page.line(format!("Committed {}", &commit[..8])),
            None if self.wanted_commit => page.line("Nothing to commit"),
            None if self.artifacts.iter().any(|added| added.changed) => {
                page.line("Staged; `scruple commit -m MESSAGE` commits it")
            }
            None => {}
        }
    }
}

#[derive(Serialize)]
pub struct Checkouts {
    pub artifacts: Vec<CheckedOut>,
    /// Tracked paths whose bytes the store does not hold.
    pub absent: Vec<RepoPath>,
}

impl Report for Checkouts {
    fn write(&self, page: &mut Page) {
        let written: Vec<_> = self.artifacts.iter().filter(|placed| placed.changed).collect();
        written.iter().for_each(|placed| {
            page.line(format!("Checked out {}  {}  {} written", placed.path, placed.id.short(), size(placed.bytes)))
        });
        if written.is_empty() && self.absent.is_empty() {
            page.line("Already up to date");
        }
        self.absent.iter().for_each(|path| {
            page.line(format!("Not in the store: {path}; add or import a copy, or run the command that built it"))
        });
    }

    fn conclusion(&self) -> Conclusion {
        if self.absent.is_empty() { Conclusion::Done } else { Conclusion::Refused }
    }
}

#[derive(Serialize)]
pub struct Dropped {
    pub dropped: Vec<CheckedOut>,
}

impl Report for Dropped {
    fn write(&self, page: &mut Page) {
        for CheckedOut { path, bytes, .. } in &self.dropped {
            page.line(format!("Dropped {path}, freeing {}; `scruple checkout {path}` brings it back", size(*bytes)));
        }
    }
}

impl Report for Moved {
    fn write(&self, page: &mut Page) {
        page.line(format!("Moved {} to {}, staged", self.from, self.to));
    }
}

#[derive(Serialize)]
pub struct Untracked {
    pub removed: Vec<RepoPath>,
}

impl Report for Untracked {
    fn write(&self, page: &mut Page) {
        self.removed
            .iter()
            .for_each(|path| page.line(format!("Stopped tracking {path}, staged; any copy is left where it is")));
    }
}

impl Report for Status {
    fn write(&self, page: &mut Page) {
        let rows = self.artifacts.iter().map(|tracked| {
            let note = match tracked.state {
                _ if tracked.conflicted => "git merge conflict on its sidecar".into(),
                CopyState::Modified => some_of(&tracked.changed_files),
                _ if !tracked.stored => "not in this clone's store".into(),
                _ if !tracked.committed => "not committed".into(),
                _ => String::new(),
            };
            [word(&tracked.state), tracked.path.to_string(), tracked.id.short(), size(tracked.size), note]
        });
        let bare = |state: &str, path: String| [state.into(), path, String::new(), String::new(), String::new()];
        let removed = self.removed.iter().map(|path| bare("removed", path.to_string()));
        let untracked = self.untracked.iter().map(|path| bare("untracked", path.clone()));
        page.table(0, ["", "", "", ">", ""], rows.chain(removed).chain(untracked));

        let any = |states: &[CopyState]| self.artifacts.iter().any(|tracked| states.contains(&tracked.state));
        let advice = [
            (
                self.artifacts.is_empty(),
                "Nothing is tracked yet: `scruple add PATH` or `scruple import SOURCE -o PATH` starts.",
            ),
            (any(&[CopyState::Modified]), "`scruple commit -m MESSAGE` saves the modified ones."),
            (
                any(&[CopyState::Stale, CopyState::Missing]),
                "`scruple checkout` brings the stale and missing ones up to date.",
            ),
        ];
        for (_, line) in advice.into_iter().filter(|(applies, _)| *applies) {
            page.gap();
            page.line(line);
        }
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
                size(row.usage.own),
            ]
        });
        let total = ["total".into(), size(self.size), size(self.stored), ratio(self.stored, self.size), String::new()];
        page.table(0, ["artifact", ">size", ">stored", ">ratio", ">not shared"], rows.chain([total]));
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
            page.line(format!("This clone has records but no weights for {}", some_of(&self.absent)));
        }
        self.problems.iter().for_each(|problem| page.line(format!("Damage: {problem}")));
        self.affected.iter().for_each(|name| page.line(format!("Affected: {name}")));
        if self.problems.is_empty() {
            page.line("No damage found");
        } else if !self.affected.is_empty() {
            page.line("Adding or importing an intact copy of each repairs the store.");
        }
    }

    fn conclusion(&self) -> Conclusion {
        if self.problems.is_empty() { Conclusion::Done } else { Conclusion::No }
    }
}
