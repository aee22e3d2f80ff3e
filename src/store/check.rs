//! Looks at the store as a whole: what is damaged, and what takes the space.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};

use rayon::prelude::*;

use super::Store;
use super::index::{Location, Pack};
use super::receipts::Mark;
use crate::progress::{Progress, Task, Unit};
use crate::record::{Artifact, BlockId};
use crate::{Error, Fault, Result};

/// What reading every block found.
pub struct Damage {
    pub blocks_read: usize,
    pub bytes_read: u64,
    /// One for each pack that holds a block with no sound encoding, or has a newer format.
    pub faults: Vec<Error>,
    /// Packs whose index is damaged. They matter only until what they held is added again.
    pub broken_packs: Vec<Error>,
    pub(super) sound: HashSet<BlockId>,
}

/// The space that one artifact takes.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct Usage {
    /// Its own cost: the blocks that it needs and no earlier artifact did.
    pub stored: u64,
    /// What removing it would free: its blocks and their bases, less those that others need.
    pub frees: u64,
}

impl Store {
    /// Decodes and hashes every block of every pack.
    pub fn check(&self, progress: &dyn Progress) -> Result<Damage> {
        let (packs, unreadable) = self.index().map(|index| (index.packs().to_vec(), index.unreadable.clone()))?;
        let (broken_packs, mut faults): (Vec<_>, Vec<_>) =
            unreadable.into_iter().map(|(_, error)| error).partition(|error| error.fault == Fault::Damage);
        let all: Vec<_> = packs.iter().flat_map(Pack::locations).collect();
        let bytes_read = all.iter().map(|location| u64::from(location.entry.stored)).sum();
        let task = Task::begin(progress, "Checking the store", bytes_read, Unit::Bytes);
        let check = |location: &Location| {
            task.advance(location.entry.stored.into());
            // A bad base is no fault of this pack.
            self.bases(location).ok().map(|bases| location.read(&bases).map(drop))
        };
        let outcomes: Vec<Option<Result<()>>> = all.par_iter().map(check).collect();
        let results =
            || all.iter().zip(&outcomes).filter_map(|(location, outcome)| Some((location.entry.id, outcome.as_ref()?)));
        let sound: HashSet<_> = results().filter(|(_, result)| result.is_ok()).map(|(id, _)| id).collect();
        faults.extend(results().filter(|(id, _)| !sound.contains(id)).filter_map(|(_, result)| result.clone().err()));
        faults.dedup_by(|a, b| a.message == b.message);
        Ok(Damage { blocks_read: all.len(), bytes_read, faults, broken_packs, sound })
    }

    /// The blocks of an artifact, as far as its block lists can be read.
    pub(super) fn blocks_of(&self, artifact: &Artifact) -> Result<HashSet<BlockId>> {
        let mut blocks = HashSet::new();
        for file in artifact.files.iter().map(|file| file.id) {
            blocks.insert(file);
            match self.list(file) {
                Err(error) if error.fault == Fault::Damage => {}
                list => blocks.extend(list?.iter().flat_map(|list| &list.blocks).map(|block| block.id)),
            }
        }
        Ok(blocks)
    }

    /// Whether the check found a sound encoding of every block that the artifact needs.
    pub fn is_intact(&self, artifact: &Artifact, damage: &Damage) -> Result<bool> {
        Ok(self.blocks_of(artifact)?.is_subset(&damage.sound))
    }

    /// The space of each of these distinct artifacts, and the size of all packs.
    pub fn usage(&self, artifacts: &[&Artifact]) -> Result<(Vec<Usage>, u64)> {
        let mut oldest_first: Vec<_> = (0..artifacts.len()).collect();
        oldest_first.sort_by_cached_key(|&at| self.time_of(Mark::Held, artifacts[at].id));
        let (mut usages, mut sole_users) = (vec![Usage::default(); artifacts.len()], HashMap::new());
        for at in oldest_first {
            let blocks = self.blocks_of(artifacts[at])?;
            for (block, cost) in self.index()?.costs(blocks) {
                match sole_users.entry(block) {
                    Entry::Vacant(unclaimed) => {
                        unclaimed.insert(Some(at));
                        usages[at] = Usage { stored: usages[at].stored + cost, frees: usages[at].frees + cost };
                    }
                    Entry::Occupied(mut shared) => {
                        shared.get_mut().take().into_iter().for_each(|first| usages[first].frees -= cost)
                    }
                }
            }
        }
        let total = self.pack_paths()?.iter().filter_map(|path| path.metadata().ok()).map(|pack| pack.len()).sum();
        Ok((usages, total))
    }
}
