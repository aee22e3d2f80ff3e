//! The state of the whole work tree, with what git says of its sidecars.

use std::collections::BTreeMap;

use serde::Serialize;

use super::git::fields;
use super::path::{RECORDS_FOLDER, SIDECAR_SUFFIX};
use super::snapshot::Sidecars;
use super::{CopyState, Repo, RepoPath};
use crate::record::{Artifact, ArtifactId, Kind, Record};
use crate::{Error, Result, text};

const WEIGHT_EXTENSIONS: [&str; 3] = ["safetensors", "gguf", "bin"];

#[derive(Debug, Serialize)]
pub struct Tracked {
    pub path: RepoPath,
    pub id: ArtifactId,
    pub kind: Kind,
    pub size: u64,
    pub state: CopyState,
    /// The files of a modified folder that differ.
    pub changed_files: Vec<String>,
    /// Whether this clone's store has ever held it.
    pub stored: bool,
    /// Whether the sidecar is the same in HEAD.
    pub committed: bool,
    /// Whether git has two versions of the sidecar to choose from.
    pub conflicted: bool,
}

#[derive(Debug, Serialize)]
pub struct Status {
    pub artifacts: Vec<Tracked>,
    /// Paths whose sidecar is in HEAD but no longer in the work tree.
    pub removed: Vec<RepoPath>,
    /// Weight files that neither git nor scruple tracks, and copies that have lost their sidecar.
    pub untracked: Vec<String>,
}

impl Repo {
    /// Git's two-letter state for each sidecar, record or weight file that is not simply committed.
    pub(super) fn git_states(&self) -> Result<BTreeMap<String, String>> {
        let patterns: Vec<_> = WEIGHT_EXTENSIONS
            .iter()
            .map(|extension| format!("*.{extension}"))
            .chain([format!("*{SIDECAR_SUFFIX}"), RECORDS_FOLDER.into()])
            .collect();
        let mut args = vec!["status", "--porcelain", "-z", "--no-renames", "--untracked-files=all", "--"];
        args.extend(patterns.iter().map(String::as_str));
        let output = self.git.run(&args)?;
        Ok(fields(&output).filter_map(|line| Some((line.get(3..)?.into(), line.get(..2)?.into()))).collect())
    }

    /// Refuses a path whose sidecar git could not merge: taking either side would be a guess.
    pub(super) fn require_merged(&self, path: &RepoPath) -> Result<()> {
        let sidecar = path.sidecar();
        if self.git.run(&["ls-files", "--unmerged", "--", &format!(":(literal){sidecar}")])?.is_empty() {
            return Ok(());
        }
        Err(Error::input(format!("both sides of the git merge changed {path}"))
            .hint(format!("choose one with `git checkout --ours {sidecar}` or `--theirs`, then `git add` it")))
    }

    pub fn status(&self) -> Result<Status> {
        let (sidecars, states) = std::thread::scope(|scope| {
            let states = scope.spawn(|| self.git_states());
            (self.sidecars(), states.join().expect("asking git does not panic"))
        });
        let (sidecars, states, dropped) = (sidecars?, states?, self.dropped());
        let artifacts = self.with_cache(|cache| {
            let tracked = |(path, artifact): (&RepoPath, &Artifact)| {
                let found = self.examine(self.scan(path)?, cache)?;
                let state = match self.state_of(path, artifact, &found)? {
                    CopyState::Missing if dropped.contains(path) => CopyState::Dropped,
                    state => state,
                };
                let git_state = states.get(&path.sidecar());
                Ok(Tracked {
                    path: path.clone(),
                    id: artifact.id,
                    kind: artifact.kind,
                    size: artifact.size(),
                    state,
                    changed_files: if state == CopyState::Modified { found.differences(artifact) } else { Vec::new() },
                    stored: self.store.has_held(artifact.id),
                    committed: git_state.is_none(),
                    conflicted: git_state.is_some_and(|state| state.contains('U') || state == "AA"),
                })
            };
            sidecars
                .iter()
                .filter_map(|(path, record)| Some((path, record.artifact()?)))
                .map(tracked)
                .collect::<Result<_>>()
        })?;
        self.exclude_if_unlocked(sidecars.keys());
        let is_weights = |path: &str| WEIGHT_EXTENSIONS.iter().any(|extension| text::has_extension(path, extension));
        let mut untracked: Vec<_> = states
            .iter()
            .filter(|(path, state)| *state == "??" && is_weights(path))
            .map(|(path, _)| path.clone())
            .collect();
        for path in
            self.excluded().into_iter().filter(|path| !sidecars.contains_key(path) && self.on_disk(path).exists())
        {
            untracked.extend((!self.versions(&path)?.is_empty()).then(|| path.to_string()));
        }
        Ok(Status { artifacts, removed: self.removed(&states, &sidecars)?, untracked })
    }

    /// The paths whose sidecar is in HEAD but gone from the work tree.
    pub(super) fn removed(&self, states: &BTreeMap<String, String>, sidecars: &Sidecars) -> Result<Vec<RepoPath>> {
        let deleted =
            states.iter().filter(|(_, state)| state.contains('D')).filter_map(|(path, _)| RepoPath::of_sidecar(path));
        let mut removed = Vec::new();
        for path in deleted.filter(|path| !sidecars.contains_key(path)) {
            let committed = self.git.ask(&["cat-file", "blob", &format!("HEAD:{}", path.sidecar())])?;
            removed.extend(committed.filter(|text| Record::is_claimed_by(text.as_bytes())).map(|_| path));
        }
        Ok(removed)
    }
}
