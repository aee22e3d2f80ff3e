//! Where each block's encodings are, and what they rest on.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use super::pack::Entry;
use crate::Error;
use crate::parallel::lock;
use crate::record::BlockId;

/// The most encodings that one read or one question may visit. A sound chain needs its level.
pub const MAX_VISITS: u32 = 256;

pub struct Pack {
    /// Changes when a pending pack is published.
    pub path: Mutex<PathBuf>,
    pub entries: Vec<Arc<Entry>>,
}

impl Pack {
    pub fn locations(self: &Arc<Self>) -> impl Iterator<Item = Location> {
        self.entries.iter().map(|entry| Location { pack: self.clone(), entry: entry.clone() })
    }
}

/// One encoding of a block.
#[derive(Clone)]
pub struct Location {
    pub pack: Arc<Pack>,
    pub entry: Arc<Entry>,
}

#[derive(Default)]
pub struct Index {
    /// Oldest first.
    packs: Vec<Arc<Pack>>,
    /// Lowest level first.
    blocks: HashMap<BlockId, Vec<Location>>,
    bases: HashSet<BlockId>,
    /// The published packs that have been looked at.
    pub seen: HashSet<PathBuf>,
    /// Packs whose own index cannot be used.
    pub unreadable: Vec<(PathBuf, Error)>,
}

impl Index {
    pub fn add(&mut self, pack: Arc<Pack>) {
        for entry in &pack.entries {
            let locations = self.blocks.entry(entry.id).or_insert_with(|| Vec::with_capacity(1));
            let place = locations.partition_point(|other| other.entry.level <= entry.level);
            locations.insert(place, Location { pack: pack.clone(), entry: entry.clone() });
            self.bases.extend(&entry.bases);
        }
        self.packs.push(pack);
    }

    pub fn remove(&mut self, gone: &[Arc<Pack>]) {
        let kept: Vec<_> =
            self.packs.drain(..).filter(|pack| !gone.iter().any(|gone| Arc::ptr_eq(gone, pack))).collect();
        (self.blocks, self.bases) = Default::default();
        kept.into_iter().for_each(|pack| self.add(pack));
    }

    pub fn packs(&self) -> &[Arc<Pack>] {
        &self.packs
    }

    pub fn locations(&self, id: BlockId) -> &[Location] {
        self.blocks.get(&id).map_or(&[], Vec::as_slice)
    }

    pub fn lowest(&self, id: BlockId) -> Option<&Location> {
        self.locations(id).first()
    }

    /// Whether the block is listed, or is a base of one that is.
    pub fn knows_of(&self, id: BlockId) -> bool {
        self.blocks.contains_key(&id) || self.bases.contains(&id)
    }

    /// Whether an encoding of the block is listed together with everything that it rests on.
    pub fn is_whole(&self, id: BlockId) -> bool {
        self.is_whole_below(id, u8::MAX, &mut { MAX_VISITS })
    }

    fn is_whole_below(&self, id: BlockId, level: u8, visits: &mut u32) -> bool {
        self.locations(id).iter().take_while(|location| location.entry.level < level).any(
            |Location { entry, .. }| {
                *visits = visits.saturating_sub(1);
                *visits > 0 && entry.bases.iter().all(|&base| self.is_whole_below(base, entry.level, visits))
            },
        )
    }

    /// Without some encodings.
    #[must_use]
    pub fn filtered(&self, keeps: impl Fn(&Arc<Entry>) -> bool) -> Self {
        let mut index = Self::default();
        for pack in &self.packs {
            let entries = pack.entries.iter().filter(|entry| keeps(entry)).cloned().collect();
            index.add(Arc::new(Pack { path: Mutex::new(lock(&pack.path).clone()), entries }));
        }
        index
    }

    /// The giver's encodings that the taker needs in order to have these blocks whole: bases first,
    /// and otherwise in the order of their packs. Also whether those are enough.
    pub fn lacking(taker: &Self, giver: &Self, blocks: impl Iterator<Item = BlockId>) -> (Vec<Location>, bool) {
        let (mut chosen, mut is_enough) = (HashMap::new(), true);
        let mut wanted: Vec<_> = blocks.map(|id| (id, u8::MAX)).collect();
        while let Some((id, below)) = wanted.pop() {
            if chosen.contains_key(&id) || taker.is_whole_below(id, below, &mut { MAX_VISITS }) {
                continue;
            }
            // The lowest that can be completed serves every level that any can.
            let is_usable = |Location { entry, .. }: &&Location| {
                entry.bases.iter().all(|&base| {
                    [giver, taker].iter().any(|side| side.is_whole_below(base, entry.level, &mut { MAX_VISITS }))
                })
            };
            match giver.locations(id).iter().find(is_usable) {
                Some(location) => {
                    wanted.extend(location.entry.bases.iter().map(|&base| (base, location.entry.level)));
                    chosen.insert(id, location.clone());
                }
                None => is_enough = false,
            }
        }
        let mut locations: Vec<_> = chosen.into_values().collect();
        locations.sort_by_cached_key(|Location { pack, entry }| (entry.level, lock(&pack.path).clone(), entry.offset));
        (locations, is_enough)
    }

    /// These blocks and all that they rest on, each with the bytes of its lowest encoding.
    pub fn costs(&self, blocks: impl IntoIterator<Item = BlockId>) -> Vec<(BlockId, u64)> {
        let closure = self.closure(blocks, |all| &all[..all.len().min(1)]);
        closure.into_iter().map(|(id, lowest)| (id, lowest.first().map_or(0, |one| one.entry.footprint()))).collect()
    }

    /// These blocks and all that they rest on, with the encodings that `choose` takes of each.
    pub fn closure<'a>(
        &'a self,
        blocks: impl IntoIterator<Item = BlockId>,
        choose: impl Fn(&'a [Location]) -> &'a [Location],
    ) -> HashMap<BlockId, &'a [Location]> {
        let (mut found, mut wanted) = (HashMap::new(), Vec::from_iter(blocks));
        while let Some(id) = wanted.pop() {
            found.entry(id).or_insert_with(|| {
                let chosen = choose(self.locations(id));
                wanted.extend(chosen.iter().flat_map(|location| &location.entry.bases));
                chosen
            });
        }
        found
    }
}
