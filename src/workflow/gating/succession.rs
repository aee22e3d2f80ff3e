//! Which earlier builds each changed path is the successor of.

use std::sync::Arc;

use super::Hearing;
use crate::Result;
use crate::record::Record;
use crate::repo::{Repo, RepoPath, Snapshot};

#[derive(Clone)]
pub struct Predecessor {
    pub revision: String,
    pub path: RepoPath,
    pub record: Arc<Record>,
}

/// A path that the change gave other bytes, or other duties.
pub struct Changed<'a> {
    pub path: &'a RepoPath,
    pub record: &'a Arc<Record>,
    pub before: Vec<Predecessor>,
    pub anchored: Option<Predecessor>,
    /// The versions before those, newest first.
    pub older: Vec<Predecessor>,
}

fn is_build(record: &Record) -> bool {
    record.artifact().is_some_and(|artifact| artifact.kind.has_weights())
}

fn nearness(a: &RepoPath, b: &RepoPath) -> usize {
    usize::MAX - strsim::levenshtein(a.as_str(), b.as_str())
}

impl Predecessor {
    fn new(revision: &str, (path, record): (&RepoPath, &Arc<Record>)) -> Self {
        Self { revision: revision.into(), path: path.clone(), record: record.clone() }
    }
}

impl Hearing {
    fn anchor_for(&self, path: &RepoPath) -> Option<(&String, &Snapshot)> {
        self.anchors.get_key_value(&self.policy.for_path(path.as_str()).anchor?)
    }

    /// An anchor knows a build by its path then, which earlier changes may have moved it from.
    fn anchored(&self, repo: &Repo, one: &Changed) -> Option<Predecessor> {
        let (anchor, snapshot) = self.anchor_for(one.path)?;
        let mut paths = [one.path].into_iter().chain(one.before.iter().map(|before| &before.path));
        let moved = || {
            let (earliest, gone) = (
                one.older.last().or(one.before.first())?,
                snapshot.sidecars.keys().filter(|path| !self.base.sidecars.contains_key(path)),
            );
            let lines = repo.lines_of(&gone.collect::<Vec<_>>(), &self.base.commit).ok()?;
            let held = |path: &RepoPath| {
                lines
                    .get(path)
                    .and_then(|line| line.last())
                    .is_some_and(|(_, last)| last.about() == earliest.record.about())
            };
            snapshot.sidecars.iter().find(|(path, _)| held(path))
        };
        let found = paths.find_map(|path| snapshot.sidecars.get_key_value(path)).or_else(moved)?;
        one.before
            .iter()
            .all(|before| before.record.about() != found.1.about())
            .then(|| Predecessor::new(anchor, found))
    }

    /// A removed path's heir is a new one with its bytes, or else the new build with the nearest name.
    /// If an anchor has the path, that may be any build that is newer than the anchor.
    pub(super) fn changed(&self, repo: &Repo, base_name: &str) -> Result<Vec<Changed<'_>>> {
        let at_base = |path| self.base.sidecars.get_key_value(path).map(|found| Predecessor::new(base_name, found));
        let successor = |(path, record), before| Changed {
            path,
            record,
            before: Vec::from_iter(before),
            anchored: None,
            older: Vec::new(),
        };
        let touched = self.head.sidecars.iter().filter(|(path, _)| self.is_touched(path));
        let mut changed: Vec<_> = touched.map(|found| successor(found, at_base(found.0))).collect();
        for (path, record) in self.removed() {
            let likeness = |one: &Changed| {
                let is_same = one.record.about() == record.about();
                let is_free = one.before.iter().all(|before| before.record.about() != one.record.about());
                let may_inherit = !self.base.sidecars.contains_key(one.path)
                    && (is_same || is_build(record) && is_build(one.record) && is_free);
                may_inherit.then(|| (is_same, one.before.is_empty(), nearness(one.path, path)))
            };
            if let Some(heir) = changed.iter_mut().filter(|one| likeness(one).is_some()).max_by_key(|one| likeness(one))
            {
                heir.before.extend(at_base(path));
            } else if let Some((_, anchor)) =
                self.anchor_for(path).filter(|(_, anchor)| is_build(record) && anchor.sidecars.contains_key(path))
            {
                let newer = self
                    .head
                    .sidecars
                    .iter()
                    .filter(|(other, record)| is_build(record) && !anchor.sidecars.contains_key(other));
                changed.extend(
                    newer.max_by_key(|(other, _)| nearness(other, path)).map(|heir| successor(heir, at_base(path))),
                );
            }
        }
        let line_path = |one: &Changed| one.before.first().map_or(one.path, |before| &before.path).clone();
        let paths: Vec<_> = changed.iter().filter(|one| is_build(one.record)).map(line_path).collect();
        let lines = repo.lines_of(&Vec::from_iter(&paths), &self.base.commit)?;
        for one in &mut changed {
            let path = line_path(one);
            let mut line = lines
                .get(&path)
                .into_iter()
                .flatten()
                .rev()
                .map(|(commit, record)| Predecessor::new(&commit[..8], (&path, record)));
            // A path that is new to the base succeeds whatever it once held.
            one.before.extend(line.next().filter(|_| one.before.is_empty()));
            one.older = line.collect();
            one.anchored = self.anchored(repo, one);
        }
        Ok(changed)
    }
}
