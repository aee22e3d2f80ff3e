//! Looks at the store as a whole: what is damaged, and what takes the space.

use std::collections::{HashMap, HashSet};

use rayon::prelude::*;

use super::{Location, Store};
use crate::parallel::lock;
use crate::progress::{Progress, Task, Unit};
use crate::record::{Artifact, BlockId};
use crate::{Error, Fault, Result};

/// What reading every block found.
pub struct Damage {
    pub blocks_read: usize,
    pub bytes_read: u64,
    /// One for each pack that is unreadable or holds a block with no sound encoding.
    pub faults: Vec<Error>,
    sound: HashSet<BlockId>,
}

/// The space that one artifact takes.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct Usage {
    /// All the blocks that it needs, compressed.
    pub stored: u64,
    /// Those of them that no other artifact needs.
    pub own: u64,
}

impl Store {
    /// Decodes and hashes every block of every pack.
    pub fn check(&self, progress: &dyn Progress) -> Result<Damage> {
        let (mut all, mut faults): (Vec<Location>, _) = {
            let index = self.index()?;
            (index.blocks.values().flatten().cloned().collect(), index.unreadable.clone())
        };
        all.sort_by_cached_key(|location| (lock(&location.pack).clone(), location.entry.offset));
        let bytes_read = all.iter().map(|location| u64::from(location.entry.stored)).sum();
        let task = Task::begin(progress, "Checking the store", bytes_read, Unit::Bytes);
        let check = |location: &Location| {
            task.advance(location.entry.stored.into());
            location.read(&mut vec![0; location.entry.size as usize]).err()
        };
        let errors: Vec<Option<Error>> = all.par_iter().map(check).collect();
        let results = || all.iter().map(|location| location.entry.id).zip(&errors);
        let sound: HashSet<_> = results().filter(|(_, error)| error.is_none()).map(|(id, _)| id).collect();
        faults.extend(results().filter(|(id, _)| !sound.contains(id)).filter_map(|(_, error)| error.clone()));
        faults.dedup_by(|a, b| a.message == b.message);
        Ok(Damage { blocks_read: all.len(), bytes_read, faults, sound })
    }

    /// The blocks that an artifact needs, as far as its block lists can be read.
    fn blocks_of(&self, artifact: &Artifact) -> Result<HashSet<BlockId>> {
        let mut blocks = HashSet::new();
        for file in &artifact.files {
            blocks.insert(file.id);
            match self.list(file.id) {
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
        let mut users: HashMap<BlockId, u32> = HashMap::new();
        for artifact in artifacts {
            self.blocks_of(artifact)?.into_iter().for_each(|block| *users.entry(block).or_default() += 1);
        }
        let measure = |artifact: &&Artifact| {
            let mut usage = Usage::default();
            for block in self.blocks_of(artifact)? {
                let stored = self.locations(block)?.first().map_or(0, |location| u64::from(location.entry.stored));
                usage.stored += stored;
                usage.own += if users[&block] == 1 { stored } else { 0 };
            }
            Ok(usage)
        };
        let total = self.pack_paths()?.iter().filter_map(|path| path.metadata().ok()).map(|pack| pack.len()).sum();
        Ok((artifacts.iter().map(measure).collect::<Result<_>>()?, total))
    }
}
