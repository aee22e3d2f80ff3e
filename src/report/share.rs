//! Results of the commands for remotes, hooks and sweeps.

use serde::Serialize;

use super::page::{number, size};
use super::{Conclusion, Page, Report};
use crate::repo::{Hook, HookState, Remotes, Transferred};
use crate::sweep::{Candidate, Swept};
use crate::text::count;

impl Report for Remotes {
    fn write(&self, page: &mut Page) {
        page.table(0, ["", ""], self.remotes.iter().map(|(name, url)| [name.clone(), url.clone()]));
        if self.remotes.is_empty() {
            page.line("No remotes: `scruple remote add NAME URL` adds one.");
        }
    }
}

impl Report for Transferred {
    fn write(&self, page: &mut Page) {
        let (verb, way, holder) = if self.is_push { ("Sent", "to", "it") } else { ("Fetched", "from", "the store") };
        page.line(format!(
            "{verb} {} {way} {}; {holder} now has the {}",
            size(self.moved.bytes),
            self.remote,
            count(self.artifacts, "artifact")
        ));
    }
}

#[derive(Serialize)]
pub struct Hooks {
    pub hooks: Vec<Hook>,
}

impl Report for Hooks {
    fn write(&self, page: &mut Page) {
        for Hook { path, state, line } in &self.hooks {
            page.line(match state {
                HookState::Installed => format!("Installed {}", path.display()),
                HookState::Chained => format!("Installed {}; the hook that was there runs too", path.display()),
                HookState::NotInstalled => format!("NOT installed: add this line to {}:  {line}", path.display()),
            });
        }
    }

    fn conclusion(&self) -> Conclusion {
        if self.hooks.iter().any(|hook| hook.state == HookState::NotInstalled) {
            Conclusion::Refused
        } else {
            Conclusion::Done
        }
    }
}

impl Report for Swept {
    fn write(&self, page: &mut Page) {
        page.line(format!("Ran {}, and found {} on record.", count(self.ran, "operation"), self.skipped));
        let rows = self.candidates.iter().map(|it| {
            let remark = it
                .same_as
                .as_ref()
                .map_or(if it.finalist { "finalist" } else { "" }.into(), |path| format!("the same as {path}"));
            [it.path.clone(), it.status.into(), it.kld.map_or("-".into(), number), remark]
        });
        page.table(2, ["candidate", "status", ">KLD", ""], rows);
        self.ledger.write(page);
    }

    fn conclusion(&self) -> Conclusion {
        if self.candidates.iter().any(Candidate::is_sound) { Conclusion::Done } else { Conclusion::No }
    }
}
