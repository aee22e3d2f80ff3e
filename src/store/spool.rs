//! Plain copies that are written while files are stored or pulled, if they are wanted on disk too.
//!
//! They spare verification and checkout from decoding what was in memory a moment ago. Their bytes
//! are the very ones that were hashed.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use rayon::prelude::*;

use super::Store;
use super::durable::Scratch;
use crate::parallel::lock;
use crate::record::BlockId;
use crate::{IoContext, Result};

pub struct Spool {
    scratch: Scratch,
    /// Which of the copies holds each file.
    pub files: HashMap<BlockId, usize>,
}

impl Spool {
    pub fn within(folder: &Path) -> Result<Self> {
        Ok(Self { scratch: Scratch::within(folder)?, files: HashMap::new() })
    }

    fn path(&self, copy: usize) -> PathBuf {
        self.scratch.path().join(copy.to_string())
    }

    pub fn write_at(&self, copy: usize, offset: u64, bytes: &[u8]) -> Result<()> {
        let path = self.path(copy);
        let file = File::options().write(true).create(true).truncate(false).open(&path);
        file.and_then(|file| file.write_all_at(bytes, offset)).cannot("write", &path)
    }
}

/// Copies whose blocks come in any order.
pub(super) struct Filling {
    spool: Spool,
    /// For each block that is still to come: the copies that hold it, and where.
    gaps: Mutex<HashMap<BlockId, Vec<(usize, u64)>>>,
}

impl Filling {
    pub fn offer(&self, id: BlockId, bytes: &[u8]) -> Result<()> {
        let places = lock(&self.gaps).remove(&id);
        places.into_iter().flatten().try_for_each(|(copy, offset)| self.spool.write_at(copy, offset, bytes))
    }
}

impl Store {
    /// For those of these files whose lists the store has, but not all of their blocks.
    pub(super) fn begin_copies(&self, files: &[BlockId]) -> Result<Filling> {
        let earlier = lock(&self.spool).take();
        let mut spool = earlier.map_or_else(|| Spool::within(&self.temporary_folder()?), Ok)?;
        let (unused, mut gaps) = (spool.files.values().max().map_or(0, |last| last + 1), HashMap::<_, Vec<_>>::new());
        for (copy, &file) in (unused..).zip(files) {
            if let Some(list) = self.list(file)?
                && !self.has_file(file)?
            {
                spool.files.insert(file, copy);
                list.overlapping(0..list.size())
                    .for_each(|(offset, block)| gaps.entry(block.id).or_default().push((copy, offset)));
            }
        }
        Ok(Filling { spool, gaps: gaps.into() })
    }

    /// Fills in the blocks that the store had before.
    pub(super) fn finish_copies(&self, filling: Filling) -> Result<()> {
        let rest: Vec<_> = lock(&filling.gaps).keys().copied().collect();
        rest.into_par_iter().try_for_each(|id| filling.offer(id, &self.block(id)?.bytes))?;
        *lock(&self.spool) = Some(filling.spool);
        Ok(())
    }

    pub(super) fn spooled(&self, file: BlockId) -> Option<PathBuf> {
        lock(&self.spool).as_ref().and_then(|spool| Some(spool.path(*spool.files.get(&file)?)))
    }

    /// Moves a file's plain copy to `path`, if there is one and it is on the same disk.
    pub fn take_copy(&self, file: BlockId, path: &Path) -> bool {
        self.spooled(file).is_some_and(|copy| fs::rename(copy, path).is_ok())
    }
}
