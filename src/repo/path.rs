//! Paths in the work tree, and the files that belong to a tracked one.

use std::path::{Component, Path, PathBuf};

use serde::Serialize;

use super::Repo;
use crate::record::{RecordId, is_safe_path};
use crate::{Error, Result};

pub const SIDECAR_SUFFIX: &str = ".meta.json";
pub const RECORDS_FOLDER: &str = ".scruple/records";

/// A path that an artifact may have: relative to the root, inside it, with `/` separators.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct RepoPath(String);

impl RepoPath {
    pub fn new(path: &str) -> Option<Self> {
        let name = path.rsplit('/').next().unwrap_or(path);
        let is_reserved =
            path.split('/').next() == Some(".scruple") || name.ends_with(SIDECAR_SUFFIX) || name.starts_with(".git");
        (is_safe_path(path) && !is_reserved).then(|| Self(path.into()))
    }

    pub fn of_sidecar(sidecar: &str) -> Option<Self> {
        Self::new(sidecar.strip_suffix(SIDECAR_SUFFIX)?)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn sidecar(&self) -> String {
        format!("{self}{SIDECAR_SUFFIX}")
    }

    /// The folder, with its final slash, and the name.
    pub fn split(&self) -> (&str, &str) {
        self.0.split_at(self.0.rfind('/').map_or(0, |slash| slash + 1))
    }

    pub fn contains(&self, other: &Self) -> bool {
        other.0.strip_prefix(&self.0).is_some_and(|rest| rest.starts_with('/'))
    }
}

impl std::fmt::Display for RepoPath {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&self.0)
    }
}

/// Records are spread over folders by their first byte, to keep git's trees small.
pub fn record_file(id: RecordId) -> String {
    format!("{RECORDS_FOLDER}/{:02x}/{id}.json", id.0[0])
}

/// Resolves links in the folders of a path that need not exist. The last part is left as it is.
pub fn absolute(folder: &Path, path: &Path) -> PathBuf {
    let mut resolved = PathBuf::new();
    for part in folder.join(path).components() {
        resolved = resolved.canonicalize().unwrap_or(resolved);
        if part == Component::ParentDir { _ = resolved.pop() } else { resolved.push(part) }
    }
    resolved
}

impl Repo {
    pub fn on_disk(&self, path: &RepoPath) -> PathBuf {
        self.root.join(path.as_str())
    }

    /// A path as the user typed it, on disk.
    pub fn locate(&self, typed: impl AsRef<Path>) -> PathBuf {
        absolute(&self.folder, typed.as_ref())
    }

    /// The artifact path that the user means, if it is in the work tree. A sidecar stands for its artifact.
    pub fn path_within(&self, typed: &str) -> Option<RepoPath> {
        let located = self.locate(typed);
        let relative = located.strip_prefix(&self.root).ok()?.to_str()?;
        RepoPath::of_sidecar(relative)
            .filter(|path| matches!(self.sidecar(path), Ok(Some(_)) | Err(_)))
            .or_else(|| RepoPath::new(relative))
    }

    pub fn path(&self, typed: &str) -> Result<RepoPath> {
        self.path_within(typed).ok_or_else(|| {
            if self.locate(typed).starts_with(&self.root) {
                Error::input(format!("{typed} cannot be an artifact"))
                    .hint("name a file or folder below the root that is not git's or scruple's own")
            } else {
                Error::input(format!("{typed} is outside the repository at {}", self.root.display()))
                    .hint("give a path inside it; `scruple import SOURCE -o PATH` brings in an outside one")
            }
        })
    }

    /// Refuses to write through a linked folder, which a cloned repository could point anywhere.
    pub(super) fn writable(&self, relative: &str) -> Result<PathBuf> {
        let path = self.root.join(relative);
        if absolute(&self.root, Path::new(relative)) == path {
            return Ok(path);
        }
        Err(Error::input(format!("{relative} lies beyond a symbolic link")).hint("replace the link with a folder"))
    }
}
