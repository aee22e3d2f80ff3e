//! Lets weights go: `forget` and `gc`. Records always stay.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use super::git::fields;
use super::path::{RECORDS_FOLDER, SIDECAR_SUFFIX};
use super::{Repo, Stored};
use crate::record::{ArtifactId, Record};
use crate::store::{Roots, Store};
use crate::{Error, Result};

#[derive(Debug, Serialize)]
pub struct Named {
    pub name: String,
    pub id: ArtifactId,
}

#[derive(Debug, Serialize)]
pub struct Forgotten {
    pub forgotten: Vec<Named>,
}

#[derive(Debug, Serialize)]
pub struct Collected {
    pub dry_run: bool,
    pub freed: u64,
    pub kept_as_bases: u64,
    pub released: Vec<Named>,
    /// Unreachable artifacts whose grace period is not over.
    pub waiting: Vec<ArtifactId>,
}

impl Repo {
    /// Every work tree of this repository that is on disk.
    fn work_trees(&self) -> Result<Vec<Self>> {
        let listed = self.git.run(&["worktree", "list", "--porcelain"])?;
        let listed = String::from_utf8_lossy(&listed);
        let mut trees = Vec::new();
        for entry in listed.split("\n\n").filter(|entry| !entry.lines().any(|line| line == "bare")) {
            let Some(folder) = entry.lines().next().and_then(|line| line.strip_prefix("worktree ")) else { continue };
            // git names its own folder for a submodule, or where that is kept apart from the work tree.
            if Path::new(folder).join(".git").exists() && Path::new(folder) != self.root {
                trees.push(Self::find_at(Path::new(folder), self.progress.clone())?);
            } else if !Path::new(folder).exists() {
                return Err(Error::input(format!(
                    "the work tree {folder} is not there, so what it needs is not known"
                ))
                .hint("mount it; if it has moved, run `git worktree repair` in it; if it is gone, run `git worktree prune`"));
            }
        }
        trees.push(Self::find_at(&self.root, self.progress.clone())?);
        Ok(trees)
    }

    /// The records among git's blobs. One that is broken was mended later, or names nothing.
    pub(super) fn records_in(&self, mut blobs: Vec<&str>) -> Result<Vec<Arc<Record>>> {
        blobs.sort_unstable();
        blobs.dedup();
        let mut records = Vec::new();
        for (id, bytes) in blobs.iter().zip(self.git.blobs(&blobs)?) {
            let is_newer = Record::is_newer(&bytes);
            match Record::parse(bytes, &format!("the git object {id}")) {
                Err(error) if is_newer => return Err(error),
                record => records.extend(record.ok().map(Arc::new)),
            }
        }
        Ok(records)
    }

    fn staged(&self, pathspec: &str) -> Result<Vec<Arc<Record>>> {
        let listed = self.git.run(&["ls-files", "-z", "--stage", "--", pathspec])?;
        self.records_in(fields(&listed).filter_map(|line| line.split(' ').nth(1)).collect())
    }

    /// The artifacts that are in use: at a path on disk or in an index, or at a HEAD, branch, tag or stash.
    fn current(&self, trees: &[Self]) -> Result<Vec<Arc<Record>>> {
        let tips = self.git.run(&["rev-list", "--no-walk", "--branches", "--tags", "--glob=refs/stas[h]"])?;
        let (mut tips, mut records): (Vec<_>, _) =
            (String::from_utf8_lossy(&tips).lines().map(String::from).collect(), Vec::new());
        for tree in trees {
            records.extend(tree.sidecars()?.into_values().chain(tree.staged(&format!("*{SIDECAR_SUFFIX}"))?));
            tips.extend(tree.git.commit_id("HEAD")?);
        }
        let mut blobs = HashSet::new();
        for tip in tips {
            let listed = self.git.run(&["ls-tree", "-r", "-z", "--full-tree", &tip])?;
            let sidecars = fields(&listed).filter(|line| line.ends_with(SIDECAR_SUFFIX));
            blobs.extend(sidecars.filter_map(|line| line.split([' ', '\t']).nth(2)).map(String::from));
        }
        records.extend(self.records_in(blobs.iter().map(String::as_str).collect())?);
        Ok(records)
    }

    /// Every record that git or a work tree can still supply, besides the current sidecars.
    fn reachable(&self, trees: &[Self]) -> Result<Vec<Arc<Record>>> {
        let walk = "log --all --reflog --full-history -m --root --raw -z --no-abbrev --no-renames --no-follow --no-show-signature --format= --";
        let sidecars = format!("*{SIDECAR_SUFFIX}");
        let changes = self.git.run(&walk.split(' ').chain([&sidecars, RECORDS_FOLDER]).collect::<Vec<_>>())?;
        let changes = fields(&changes).filter_map(|field| field.trim_start().strip_prefix(':'));
        let mut records = self.records_in(changes.filter_map(|change| change.split(' ').nth(3)).collect())?;
        for tree in trees {
            records.extend(tree.staged(RECORDS_FOLDER)?);
            records.extend(tree.record_files()?.into_iter().map(|(_, record)| record).collect::<Result<Vec<_>>>()?);
        }
        Ok(records)
    }

    /// Releases these versions or, with `keep_last`, all but the latest ones of these paths.
    pub fn forget(&mut self, typed: &[String], keep_last: Option<usize>) -> Result<Forgotten> {
        let mut kept: HashSet<_> = self.current(&self.work_trees()?)?.iter().map(|record| record.about()).collect();
        let (mut chosen, mut named) = (Vec::new(), HashSet::new());
        for typed in &self.expand(typed)? {
            let Some(keep_last) = keep_last else {
                let Stored { record, .. } = self.stored(typed)?;
                if kept.contains(&record.about()) {
                    return Err(Error::input(format!("{typed} is in use"))
                        .cause("it is the current version of a path, here or at a branch or tag")
                        .hint("--keep-last 1 releases the versions before it; to release this one, `scruple rm` it and commit"));
                }
                chosen.push(record.about());
                continue;
            };
            let path = self.path(typed)?;
            let edits: Vec<_> = self.log(Some(path.clone()), None)?.into_iter().flat_map(|entry| entry.edits).collect();
            named.extend(edits.iter().map(|edit| edit.path.clone()));
            let earlier = edits.into_iter().filter_map(|edit| edit.after);
            let (mut versions, mut seen): (Vec<_>, _) = (
                self.sidecar(&path)?.into_iter().chain(earlier).map(|record| record.about()).collect(),
                HashSet::new(),
            );
            versions.retain(|&id| seen.insert(id));
            if versions.is_empty() {
                self.tracked(&path)?;
            }
            chosen.extend(versions.iter().skip(keep_last));
            kept.extend(versions.iter().take(keep_last));
        }
        if keep_last.is_some() {
            // The same bytes may be a version of a path that was not named.
            let others =
                self.all_edits()?.into_iter().flat_map(|entry| entry.edits).filter(|edit| !named.contains(&edit.path));
            kept.extend(others.filter_map(|edit| edit.after).map(|record| record.about()));
        }
        chosen.retain(|&id| self.store.has_held(id) && kept.insert(id));
        chosen.iter().try_for_each(|&id| self.store.forget(id))?;
        Ok(Forgotten { forgotten: self.named(chosen)? })
    }

    fn named(&self, ids: Vec<ArtifactId>) -> Result<Vec<Named>> {
        let names = self.names()?;
        Ok(ids.into_iter().map(|id| Named { name: names.of(id), id }).collect())
    }

    /// Frees what was forgotten, and what has been unreachable for `grace`.
    pub fn gc(&mut self, grace: Duration, dry_run: bool) -> Result<Collected> {
        let collection = self.apart(|repo, store| {
            store.shut_out_others()?;
            let trees = repo.work_trees()?;
            let (current, others) = (repo.current(&trees)?, repo.reachable(&trees)?);
            let artifacts = current.iter().chain(&others).filter_map(|record| record.artifact());
            let reachable: BTreeMap<_, _> = artifacts.map(|artifact| (artifact.id, artifact)).collect();
            let roots = Roots { reachable, current: current.iter().map(|record| record.about()).collect(), grace };
            store.collect(&roots, dry_run)
        })?;
        Ok(Collected {
            dry_run,
            freed: collection.freed,
            kept_as_bases: collection.kept_as_bases,
            released: self.named(collection.released)?,
            waiting: collection.waiting,
        })
    }

    /// Moves the store to a folder of its own, which may be on another disk.
    pub fn move_store(&mut self, folder: &Path) -> Result<()> {
        let folder = self.locate(folder);
        if self.work_trees()?.iter().any(|tree| folder.starts_with(&tree.root)) {
            return Err(Error::input(format!("{} is in a work tree", folder.display()))
                .cause("`git clean` would delete it")
                .hint("choose a folder outside the repository"));
        }
        self.apart(|_, store| store.move_to(&folder))
    }

    /// Runs `work` on a store that was opened for it alone, since packs move under it.
    fn apart<T>(&mut self, work: impl FnOnce(&Self, &Store) -> Result<T>) -> Result<T> {
        let home = self.common.join("scruple");
        self.store = Store::open(&home, self.progress.clone());
        let result = work(self, &Store::open(&home, self.progress.clone()));
        self.store = Store::open(&home, self.progress.clone());
        result
    }
}
