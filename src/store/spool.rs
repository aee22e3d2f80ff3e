//! A plain copy that is written while a file is stored, for a result that is wanted on disk too.
//!
//! It spares verification and checkout from decoding what was encoded a moment ago. Its bytes are
//! the very ones that were hashed.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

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

impl Store {
    pub(super) fn spooled(&self, file: BlockId) -> Option<PathBuf> {
        lock(&self.spool).as_ref().and_then(|spool| Some(spool.path(*spool.files.get(&file)?)))
    }

    /// Moves a file's plain copy to `path`, if there is one and it is on the same disk.
    pub fn take_copy(&self, file: BlockId, path: &Path) -> bool {
        self.spooled(file).is_some_and(|copy| fs::rename(copy, path).is_ok())
    }
}
