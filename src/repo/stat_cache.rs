//! Remembers the id of each work-tree file, so that an unchanged one is never read again.
//!
//! Invariant: an entry is made only once the file system's clock has moved past the file's last
//! change. Any later write then gives the file a new stamp, even one that keeps its size.
//! The cache can be deleted at any time, and every failure to use it is only a miss.

use std::collections::HashMap;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::copy::Stamp;
use crate::record::BlockId;
use crate::store::durable;

/// FAT's clock ticks every two seconds.
const LONGEST_TICK: Duration = Duration::from_millis(2500);

#[derive(Clone, Serialize, Deserialize)]
struct Entry {
    stamp: Stamp,
    id: BlockId,
}

pub struct StatCache {
    file: PathBuf,
    entries: HashMap<PathBuf, Entry>,
    is_changed: bool,
}

impl StatCache {
    pub fn load(folder: &Path) -> Self {
        let file = folder.join("stat-cache.json");
        let entries = fs::read(&file).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default();
        Self { file, entries, is_changed: false }
    }

    pub fn get(&self, path: &Path, stamp: &Stamp) -> Option<BlockId> {
        self.entries.get(path).filter(|entry| entry.stamp == *stamp).map(|entry| entry.id)
    }

    /// Waits until a write to any of these files would change its stamp. Call it before reading
    /// them, and remember them only if it returns true.
    pub fn outwait<'a>(&self, stamps: impl IntoIterator<Item = &'a Stamp>) -> bool {
        let Some(latest) = stamps.into_iter().map(|stamp| stamp.changed).max() else { return true };
        let now = || {
            fs::create_dir_all(self.file.parent()?).ok()?;
            Some(Stamp::from(&tempfile::tempfile_in(self.file.parent()?).ok()?.metadata().ok()?).changed)
        };
        // A file on another disk may have a coarser clock than the one that is asked.
        let latest = if latest.1 == 0 { (latest.0 + 2, 0) } else { latest };
        let start = Instant::now();
        loop {
            match now() {
                Some(now) if now > latest => return true,
                Some(now) if latest.0 - now.0 < 3 && start.elapsed() < LONGEST_TICK => {
                    std::thread::sleep(Duration::from_millis(1))
                }
                _ => return false,
            }
        }
    }

    pub fn remember(&mut self, path: PathBuf, stamp: Stamp, id: BlockId) {
        self.entries.insert(path, Entry { stamp, id });
        self.is_changed = true;
    }

    /// Racing writers may lose each other's entries, which costs only a later read.
    pub fn save(mut self) {
        if self.is_changed {
            self.entries.retain(|path, _| path.exists());
            let write = || {
                let mut file = durable::temporary_beside(&self.file).ok()?;
                file.write_all(&serde_json::to_vec(&self.entries).ok()?).ok()?;
                file.persist(&self.file).ok()
            };
            write();
        }
    }
}
