//! Results of the commands that keep files.

use serde::Serialize;

use super::page::{size, word};
use super::{Conclusion, Page, Report};
use crate::repo::{Added, CheckedOut, CopyState, Initialized, Moved, RepoPath, Status};
use crate::text::some_of;

impl Report for Initialized {
    fn write(&self, page: &mut Page) {
        page.line(format!(
            "{} {}",
            if self.created { "Started a repository in" } else { "scruple is set up in" },
            self.root.display()
        ));
        self.store.iter().for_each(|store| page.line(format!("Its store is in {}", store.display())));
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
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub dropped: Vec<CheckedOut>,
    #[serde(skip)]
    pub wanted_commit: bool,
}

impl Report for Kept {
    fn write(&self, page: &mut Page) {
        self.artifacts.iter().for_each(|added| added.write(page));
        self.dropped.iter().for_each(|copy| write_dropped(copy, page));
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

fn write_dropped(CheckedOut { path, bytes, .. }: &CheckedOut, page: &mut Page) {
    page.line(format!("Dropped {path}, freeing {}", size(*bytes)));
    page.line(format!("  The store holds the only copy here; `scruple checkout {path}` brings it back"));
}

impl Report for Dropped {
    fn write(&self, page: &mut Page) {
        self.dropped.iter().for_each(|copy| write_dropped(copy, page));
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
                CopyState::Dropped | CopyState::Missing if tracked.committed => "the store holds the only copy".into(),
                CopyState::Dropped | CopyState::Missing => "the store holds the only copy; not committed".into(),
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
