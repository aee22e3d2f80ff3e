//! Frees the blocks that nothing needs.
//!
//! Invariant: a pack is removed only after every needed block in it is durable in another, and
//! only while no other process has the store open.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::batch::Batch;
use super::index::{Location, Pack};
use super::receipts::Mark;
use super::{Store, durable};
use crate::parallel::lock;
use crate::progress::{Task, Unit};
use crate::record::{Artifact, ArtifactId, BlockId};
use crate::{Error, Fault, IoContext, Result};

pub struct Roots<'a> {
    /// Every artifact that a record names, anywhere.
    pub reachable: BTreeMap<ArtifactId, &'a Artifact>,
    /// Those at a path in a work tree, or at a branch or tag. They stay even if they were forgotten.
    pub current: HashSet<ArtifactId>,
    /// How long an artifact stays after it is first found unreachable.
    pub grace: Duration,
}

#[derive(Debug, Default, serde::Serialize)]
pub struct Collection {
    pub freed: u64,
    /// Blocks of released artifacts that stay, because others rest on them.
    pub kept_as_bases: u64,
    /// The artifacts that go.
    pub released: Vec<ArtifactId>,
    /// Unreachable artifacts whose grace period is not over.
    pub waiting: Vec<ArtifactId>,
}

impl Store {
    /// The caller must have shut out other processes before it looked for roots.
    pub fn collect(&self, roots: &Roots, dry_run: bool) -> Result<Collection> {
        let (mut collection, held) = (Collection::default(), self.held()?);
        let mut artifacts: BTreeMap<_, _> =
            held.iter().filter_map(|record| Some((record.about(), record.artifact()?))).collect();
        artifacts.extend(&roots.reachable);
        let (mut needed, mut let_go) = (HashSet::new(), HashSet::new());
        for (&id, artifact) in &artifacts {
            let is_reachable = roots.reachable.contains_key(&id);
            let waited = self.time_of(Mark::Unreachable, id).and_then(|since| since.elapsed().ok());
            let is_over = !is_reachable && waited.unwrap_or_default() >= roots.grace;
            if is_over || self.is_forgotten(id) && !roots.current.contains(&id) {
                collection.released.extend(self.has_held(id).then_some(id));
                let_go.extend(self.blocks_of(artifact)?);
                continue;
            }
            collection.waiting.extend((!is_reachable).then_some(id));
            for file in &artifact.files {
                // Without its list, any block might be one of the file's.
                if is_reachable && self.has_held(id) && !self.has_file(file.id)? {
                    return Err(Error::damage(format!("artifact {} is damaged, so nothing was freed", id.short()))
                        .hint("run `scruple fsck`, then add an intact copy of what it names, or `scruple forget` it"));
                }
            }
            needed.extend(self.blocks_of(artifact)?);
        }
        [&mut collection.released, &mut collection.waiting].into_iter().for_each(|ids| ids.sort());

        let costs = self.index()?.costs(needed.iter().copied());
        let only_bases = costs.iter().filter(|(id, _)| let_go.contains(id) && !needed.contains(id));
        collection.kept_as_bases = only_bases.map(|(_, cost)| cost).sum();
        let (moving, doomed) = self.sort_out(needed)?;
        let size = |path: &PathBuf| path.metadata().map_or(0, |pack| pack.len());
        let moved: u64 = moving.iter().flatten().map(|location| location.entry.footprint()).sum();
        collection.freed = doomed.iter().map(size).sum::<u64>().saturating_sub(moved);
        if dry_run {
            return Ok(collection);
        }

        for &id in roots.reachable.keys() {
            self.unmark(Mark::Unreachable, id)?;
        }
        roots.current.iter().try_for_each(|&id| self.unmark(Mark::Forgotten, id))?;
        collection.waiting.iter().try_for_each(|&id| self.mark(Mark::Unreachable, id))?;
        for &id in &collection.released {
            [Mark::Held, Mark::Unreachable].into_iter().try_for_each(|mark| self.unmark(mark, id))?;
        }
        // One pack at a time, so that a full disk can be collected.
        let task = Task::begin(&*self.progress, "Repacking", moved, Unit::Bytes);
        let mut steps: Vec<_> = doomed.iter().zip(&moving).collect();
        steps.sort_by_key(|(_, kept)| kept.iter().map(|location| location.entry.footprint()).sum::<u64>());
        let mut written = HashSet::new();
        for (path, kept) in steps {
            written.extend(self.repack(kept, &task)?);
            // A collection that was interrupted may have left a pack of the same name.
            if !written.contains(path) {
                fs::remove_file(path).cannot("remove", path)?;
            }
        }
        durable::Scratch::sweep(&self.root.join("tmp"));
        Ok(collection)
    }

    /// The packs that hold anything unneeded, and before them what each holds that is needed.
    fn sort_out(&self, needed: HashSet<BlockId>) -> Result<(Vec<Vec<Location>>, Vec<PathBuf>)> {
        let (packs, unreadable) = self.index().map(|index| (index.packs().to_vec(), index.unreadable.clone()))?;
        if let Some((_, newer)) = unreadable.iter().find(|(_, error)| error.fault != Fault::Damage) {
            return Err(newer.clone());
        }
        let key = |location: &Location| Arc::as_ptr(&location.entry);
        let mut sound = HashSet::new();
        for entry in packs.iter().flat_map(|pack| &pack.entries) {
            let rivals =
                Some(self.locations(entry.id)?).filter(|all| all.len() > 1 && Arc::ptr_eq(&all[0].entry, entry));
            let is_sound = |location: &&Location| self.bases(location).and_then(|bases| location.read(&bases)).is_ok();
            sound.extend(rivals.iter().flatten().find(is_sound).map(key));
        }
        // The lowest sound encoding serves everything that rested on any. If none is sound, all stay.
        let index = self.index()?;
        let kept = index
            .closure(needed, |all| all.iter().find(|one| sound.contains(&key(one))).map_or(all, std::slice::from_ref));
        let kept: HashSet<_> = kept.into_values().flatten().map(key).collect();

        let survivors = |pack: &Arc<Pack>| {
            let survivors: Vec<_> = pack.locations().filter(|location| kept.contains(&key(location))).collect();
            (survivors.len() < pack.entries.len()).then(|| (survivors, lock(&pack.path).clone()))
        };
        Ok(packs.iter().filter_map(survivors).chain(unreadable.into_iter().map(|(path, _)| (Vec::new(), path))).unzip())
    }

    fn repack(&self, locations: &[Location], task: &Task) -> Result<Vec<PathBuf>> {
        if locations.is_empty() {
            return Ok(Vec::new());
        }
        let batch = Batch::new(&self.temporary_folder()?, 0)?;
        for location in locations {
            batch.write((*location.entry).clone(), &location.encoded()?)?;
            task.advance(location.entry.footprint());
        }
        batch.finish()?.publish(&self.packs_folder())
    }
}
