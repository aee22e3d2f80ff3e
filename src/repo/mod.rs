//! A git work tree with sidecars, records and a store.
//!
//! Invariant: whatever a sidecar or record names is already durable in the store. A change
//! publishes packs, then writes records, then sidecars, and only then asks git to commit.

mod change;
mod checkout;
mod copy;
mod examine;
mod git;
mod history;
mod hooks;
mod ignore;
mod inspect;
mod keep;
mod lock;
mod migrate;
mod names;
mod path;
mod place;
mod reference;
mod release;
mod remotes;
mod rename;
mod signature;
mod snapshot;
mod stat_cache;
mod status;
mod unsynced;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

pub use change::{Change, Commit};
pub use checkout::{CheckedOut, Overwrite};
pub use examine::CopyState;
pub use history::{Edit, LogEntry};
pub use hooks::{Hook, HookState};
pub use inspect::{Fsck, Space};
pub use keep::Added;
pub use names::Names;
pub use path::{RepoPath, record_file};
pub use reference::{Outside, Reference, Stored};
pub use release::{Collected, Forgotten};
pub use remotes::{Remotes, Transferred};
pub use rename::Moved;
pub use snapshot::{Sidecars, Snapshot};
pub use status::Status;

use crate::progress::Progress;
use crate::record::{Record, RecordSet};
use crate::store::{Store, durable};
use crate::workshop::Workshop;
use crate::{Error, IoContext, Result};
use git::Git;

pub struct Repo {
    /// Where the user is, and so what their paths are relative to.
    folder: PathBuf,
    pub root: PathBuf,
    git: Git,
    /// State that belongs to this work tree alone.
    private: PathBuf,
    /// Git's common directory, which all work trees share.
    common: PathBuf,
    pub store: Arc<Store>,
    pub progress: Arc<dyn Progress>,
    /// The work tree's records, and those of any revision that a reference has named.
    records: Option<RecordSet>,
    parsed: Mutex<ParsedBlobs>,
}

/// By git blob, and whether it was read as a record or as a sidecar.
type ParsedBlobs = HashMap<(String, bool), Option<Arc<Record>>>;

#[derive(Debug, serde::Serialize)]
pub struct Initialized {
    pub root: PathBuf,
    pub created: bool,
    /// Where the store is, if not in git's folder.
    pub store: Option<PathBuf>,
    pub commit: Option<String>,
}

/// Opens a file or folder on disk for reading, with no repository.
pub fn read_files(path: &Path) -> Result<crate::format::Files> {
    Ok(copy::Copy::scan(path, &path.to_string_lossy(), None)?.require_storable()?.files())
}

impl Repo {
    /// Opens the repository that `folder` is in.
    pub fn open(folder: &Path, progress: Arc<dyn Progress>) -> Result<Self> {
        Self::find_at(folder, progress).inspect(Self::settle_copies).inspect(Self::tell_store_of_remotes)
    }

    fn find_at(folder: &Path, progress: Arc<dyn Progress>) -> Result<Self> {
        let folder = folder.canonicalize().cannot("open", folder)?;
        let found = Git::at(&folder).output(&[
            "rev-parse",
            "--path-format=absolute",
            "--show-toplevel",
            "--git-dir",
            "--git-common-dir",
        ])?;
        let paths = String::from_utf8_lossy(&found.stdout).lines().map(PathBuf::from).collect::<Vec<_>>();
        let (true, Ok([root, git_dir, common])) = (found.status.success(), <[_; 3]>::try_from(paths)) else {
            return Err(Error::input(format!("{} is not in a git work tree", folder.display()))
                .cause(String::from_utf8_lossy(&found.stderr).trim().trim_start_matches("fatal: "))
                .hint("run `scruple init` to start one here"));
        };
        let store = Store::open(&common.join("scruple"), progress.clone());
        Ok(Self {
            folder,
            git: Git::at(&root),
            root,
            private: git_dir.join("scruple"),
            common,
            store,
            progress,
            records: None,
            parsed: Mutex::default(),
        })
    }

    /// Sets up the repository that `folder` is in. If there is none, or `own` is set, it starts one there.
    pub fn init(folder: &Path, own: bool, store: Option<&Path>, progress: Arc<dyn Progress>) -> Result<Initialized> {
        durable::create_folder(&std::path::absolute(folder).cannot("open", folder)?)?;
        // A folder that the repository around it ignores, as one of dotfiles does, is no part of that.
        let is_ignored = || Git::at(folder).ask(&["check-ignore", "."]).is_ok_and(|rule| rule.is_some());
        let created = Self::open(folder, progress.clone())
            .ok()
            .is_none_or(|repo| repo.root != repo.folder && (own || is_ignored()));
        if created {
            let git = Git::at(folder);
            let branch = git.ask(&["config", "init.defaultBranch"])?.unwrap_or("main".into());
            git.run(&["init", "--quiet", &format!("--initial-branch={branch}")])?;
        }
        let mut repo = Self::open(folder, progress)?;
        store.iter().try_for_each(|folder| repo.move_store(folder))?;
        let commit = match repo.require_identity() {
            Ok(()) => Commit::Own("Set up scruple".into()),
            Err(error) => {
                repo.progress.warn(&format!("nothing can be committed yet: {}", error.hint.unwrap_or(error.message)));
                Commit::No
            }
        };
        let commit = repo.apply(Change::default(), &commit)?;
        let store = Some(repo.store.root().to_owned()).filter(|store| !store.starts_with(&repo.common));
        Ok(Initialized { root: repo.root, created, store, commit })
    }

    /// Checked before any work, so that a long build does not end in this error.
    pub fn require_identity(&self) -> Result<()> {
        for role in ["GIT_AUTHOR_IDENT", "GIT_COMMITTER_IDENT"] {
            if self.git.ask(&["var", role])?.is_none() {
                return Err(Error::environment("git does not know who you are, so it cannot commit")
                    .hint("run `git config --global user.name NAME` and `git config --global user.email ADDRESS`"));
            }
        }
        Ok(())
    }

    /// A value from git's configuration, which unlike a tracked file never comes with a clone.
    pub fn setting(&self, key: &str) -> Result<Option<String>> {
        Ok(self.git.ask(&["config", "--get", key])?.filter(|value| !value.is_empty()))
    }

    /// Runs git in the work tree.
    pub fn git(&self, args: &[&str]) -> Result<()> {
        self.git.run(args).map(drop)
    }

    pub fn workshop(&self) -> Workshop {
        Workshop {
            progress: self.progress.clone(),
            folder: self.store.root().join("tmp"),
            journals: self.common.join("scruple/runs"),
        }
    }

    /// A temporary folder on the store's disk.
    pub fn scratch(&self) -> Result<durable::Scratch> {
        self.workshop().scratch()
    }
}
