//! Installs git hooks beside those that are there already, and checks what is staged.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use serde::Serialize;

use super::git::fields;
use super::path::{RECORDS_FOLDER, SIDECAR_SUFFIX};
use super::snapshot::parse_sidecar;
use super::{Repo, RepoPath};
use crate::record::Record;
use crate::store::durable;
use crate::{Error, IoContext, Result};

const MARK: &str = "# Installed by scruple";
/// Each hook's name, its script, and the arguments that it passes on.
const HOOKS: [(&str, &str, &str); 3] = [
    ("pre-commit", include_str!("../../hooks/pre-commit"), ""),
    ("pre-push", include_str!("../../hooks/pre-push"), " -- \"$1\""),
    ("post-checkout", include_str!("../../hooks/post-checkout"), " -- \"$3\""),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum HookState {
    Installed,
    /// The hook that was there runs too.
    Chained,
    /// Moving the hook that is there could break it, so the user must add a line.
    NotInstalled,
}

#[derive(Debug, Serialize)]
pub struct Hook {
    pub path: PathBuf,
    pub state: HookState,
    /// What runs scruple's part from another script.
    pub line: String,
}

impl Repo {
    pub fn install_hooks(&self) -> Result<Vec<Hook>> {
        let folder = self.git.run(&["rev-parse", "--path-format=absolute", "--git-path", "hooks"])?;
        let folder = PathBuf::from(String::from_utf8_lossy(&folder).trim_end_matches('\n'));
        // A folder elsewhere belongs to a hook manager, or to all the user's repositories.
        let is_own_folder = folder.starts_with(&self.common);
        let install = |(name, script, arguments): (&str, &str, &str)| {
            let (path, earlier) = (folder.join(name), folder.join(format!("{name}.before-scruple")));
            let (line, there) =
                (format!("scruple hooks run {name}{arguments} || exit"), path.symlink_metadata().is_ok());
            let text = String::from_utf8_lossy(&fs::read(&path).unwrap_or_default()).into_owned();
            let is_foreign = there && !text.contains(MARK);
            let knows_its_name = ["$0", "${0", "BASH_SOURCE", "argv[0]"].iter().any(|word| text.contains(word));
            if is_foreign && text.contains("scruple hooks run") {
                return Ok(Hook { path, state: HookState::Installed, line });
            }
            if !is_own_folder || is_foreign && (knows_its_name || earlier.exists()) {
                return Ok(Hook { path, state: HookState::NotInstalled, line });
            }
            if is_foreign {
                fs::rename(&path, &earlier).cannot("move", &path)?;
            }
            durable::write(&path, script.as_bytes())?;
            fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).cannot("change", &path)?;
            Ok(Hook { path, state: if earlier.exists() { HookState::Chained } else { HookState::Installed }, line })
        };
        HOOKS.into_iter().map(install).collect()
    }

    /// Refuses if the next commit would hold a broken record or sidecar, or would change or remove a record.
    pub fn require_sound_index(&self) -> Result<()> {
        let sidecars = format!("*{SIDECAR_SUFFIX}");
        let staged = self.git.run(&[
            "diff",
            "--cached",
            "--raw",
            "-z",
            "--no-abbrev",
            "--no-renames",
            "--",
            RECORDS_FOLDER,
            &sidecars,
        ])?;
        let fields: Vec<_> = fields(&staged).collect();
        let changes: Vec<_> =
            fields.as_chunks().0.iter().map(|[change, path]| (change.split(' ').collect::<Vec<_>>(), *path)).collect();
        let blobs = |side: usize| self.git.blobs(&changes.iter().map(|(change, _)| change[side]).collect::<Vec<_>>());
        for (((_, path), before), after) in changes.iter().zip(blobs(2)?).zip(blobs(3)?) {
            if RepoPath::of_sidecar(path).is_some() {
                parse_sidecar(after, path)?;
            } else if Record::parse(before, path).is_ok() {
                return Err(Error::input(format!("{path} would be changed or removed"))
                    .cause("records are only ever added")
                    .hint(format!("run `git restore --staged --worktree {path}`")));
            } else if !after.is_empty() {
                Record::parse(after, path)?;
            }
        }
        Ok(())
    }

    /// What a push of a new branch is measured against: the remote's main line, if it is known here.
    pub fn main_line_of(&self, remote: &str) -> Result<Option<String>> {
        let tips =
            ["HEAD", "main", "master"].map(|branch| self.git.commit_id(&format!("refs/remotes/{remote}/{branch}")));
        tips.into_iter().find_map(Result::transpose).transpose()
    }

    pub fn commit_id(&self, revision: &str) -> Result<Option<String>> {
        self.git.commit_id(revision)
    }
}
