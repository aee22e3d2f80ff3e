//! `mv` and `rm`.

use serde::Serialize;

use super::copy::file_at;
use super::{Change, Commit, Repo, RepoPath};
use crate::store::durable;
use crate::{Error, IoContext, Result};

#[derive(Debug, Serialize)]
pub struct Moved {
    pub from: RepoPath,
    pub to: RepoPath,
}

impl Repo {
    /// Renames an artifact and its copy, and stages that. Its record and scores stay as they are.
    pub fn rename(&mut self, from: &str, to: &str) -> Result<Moved> {
        let from = self.path(from)?;
        let record = self.tracked(&from)?.record;
        let into_folder = to.ends_with('/') || self.locate(to).is_dir() && self.find(to)?.is_none();
        let to = self.path(&if into_folder { format!("{to}/{}", from.split().1) } else { to.into() })?;
        let (source, target) = (self.writable(from.as_str())?, self.writable(to.as_str())?);
        if target.symlink_metadata().is_ok() || self.sidecar(&to)?.is_some() {
            return Err(Error::input(format!("{to} exists already")).hint("choose another name, or remove that first"));
        }
        self.require_trackable(&to)?;
        self.require_merged(&from)?;
        // A note of unsynced files would not find them under their new names.
        self.settle_older_than(std::time::Duration::ZERO);
        let before = self.with_cache(|cache| Ok(Self::recall(self.scan(&from)?, cache)))?;
        self.lock().and_then(|_lock| self.exclude([&to]))?;
        if source.symlink_metadata().is_ok() {
            durable::create_folder(target.parent().unwrap_or(&self.root))?;
            std::fs::rename(&source, &target).cannot("move", &source)?;
        }
        self.apply(
            Change { records: Vec::new(), sidecars: vec![(to.clone(), Some(record)), (from.clone(), None)] },
            &Commit::No,
        )?;
        self.set_dropped(&to, self.dropped().contains(&from))?;
        self.set_dropped(&from, false)?;
        self.stop_excluding(&from)?;

        let after = self.scan(&to)?;
        self.with_cache(|cache| {
            let may_remember = cache.outwait(after.stamps.values());
            for (file, stamp) in after.stamps.iter().filter(|(file, stamp)| {
                may_remember && before.copy.stamps.get(*file).is_some_and(|earlier| stamp.is_renamed(earlier))
            }) {
                before.ids[file].into_iter().for_each(|id| cache.remember(file_at(&after.root, file), *stamp, id));
            }
            Ok(Moved { from, to })
        })
    }

    /// Stops tracking paths, and stages that. Their copies, records and stored bytes stay. Git goes on
    /// ignoring a copy that holds weights, so that `git add .` does not take it.
    pub fn untrack(&mut self, typed: &[String]) -> Result<Vec<RepoPath>> {
        let mut paths = typed.iter().map(|typed| self.path(typed)).collect::<Result<Vec<_>>>()?;
        paths.sort();
        paths.dedup();
        let tracked = paths.iter().map(|path| self.tracked(path)).collect::<Result<Vec<_>>>()?;
        self.apply(
            Change { records: Vec::new(), sidecars: paths.iter().map(|path| (path.clone(), None)).collect() },
            &Commit::No,
        )?;
        for (path, stored) in paths.iter().zip(tracked) {
            self.set_dropped(path, false)?;
            if !stored.artifact().kind.has_weights() || !self.on_disk(path).exists() {
                self.stop_excluding(path)?;
            }
        }
        Ok(paths)
    }
}
