//! Content-addressed packs of compressed blocks.
//!
//! Invariant: a pack under its final name is complete and durable, and every block in it was
//! decoded and compared with its source before it was written. Every read checks the block's hash.
//!
//! New packs wait in a scratch folder, readable by this process alone, until [`Store::publish`]
//! renames them. Dropping the store first leaves no trace.

mod batch;
mod check;
mod codec;
mod cut;
pub mod durable;
mod ingest;
mod pack;
mod read;

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

pub use check::{Damage, Usage};
pub use ingest::{Known, file_ids};
pub use read::write_file;

use crate::parallel::lock;
use crate::record::{ArtifactId, BlockId};
use crate::{Error, Fault, IoContext, Result};
use batch::Pending;
use pack::Entry;

/// One encoding of a block.
#[derive(Clone)]
struct Location {
    /// Changes when a pending pack is published.
    pack: Arc<Mutex<PathBuf>>,
    entry: Entry,
}

#[derive(Default)]
struct Index {
    blocks: HashMap<BlockId, Vec<Location>>,
    /// Packs whose own index is damaged.
    unreadable: Vec<Error>,
}

impl Index {
    fn add(&mut self, pack: &Arc<Mutex<PathBuf>>, entries: &[Entry]) {
        for &entry in entries {
            let locations = self.blocks.entry(entry.id).or_insert_with(|| Vec::with_capacity(1));
            locations.push(Location { pack: pack.clone(), entry });
        }
    }
}

pub struct Store {
    root: PathBuf,
    /// Read from the packs on first use, so commands that need no weights never pay for it.
    index: OnceLock<Result<Mutex<Index>>>,
    pending: Mutex<Vec<(ArtifactId, Pending)>>,
    recent: read::Recent,
}

impl Store {
    /// Creates nothing until something is stored.
    pub fn open(root: &Path) -> Arc<Self> {
        Arc::new(Self {
            root: root.into(),
            index: OnceLock::new(),
            pending: Mutex::default(),
            recent: Default::default(),
        })
    }

    fn packs_folder(&self) -> PathBuf {
        self.root.join("packs")
    }

    fn pack_paths(&self) -> Result<Vec<PathBuf>> {
        let folder = self.packs_folder();
        if !folder.exists() {
            return Ok(Vec::new());
        }
        let listed = fs::read_dir(&folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let mut paths: Vec<PathBuf> = listed.cannot("list", &folder)?;
        paths.retain(|path| path.extension().is_some_and(|extension| extension == pack::EXTENSION));
        paths.sort();
        Ok(paths)
    }

    fn index(&self) -> Result<std::sync::MutexGuard<'_, Index>> {
        let load = || {
            let mut index = Index::default();
            for path in self.pack_paths()? {
                match pack::read_index(&path) {
                    Ok(entries) => index.add(&Arc::new(Mutex::new(path)), &entries),
                    // One bad pack must not put the others out of reach.
                    Err(error) if error.fault != Fault::Environment => index.unreadable.push(error),
                    Err(error) => return Err(error),
                }
            }
            Ok(Mutex::new(index))
        };
        self.index.get_or_init(load).as_ref().map(lock).map_err(Error::clone)
    }

    fn locations(&self, id: BlockId) -> Result<Vec<Location>> {
        Ok(self.index()?.blocks.get(&id).cloned().unwrap_or_default())
    }

    /// Makes everything stored so far durable and visible to other processes.
    pub fn publish(&self) -> Result<()> {
        let folder = self.packs_folder();
        for (artifact, pending) in std::mem::take(&mut *lock(&self.pending)) {
            durable::create_folder(&folder)?;
            for pack in &pending.packs {
                let (mut path, published) = (lock(&pack.path), folder.join(&pack.name));
                fs::rename(&*path, &published).cannot("write", &published)?;
                *path = published;
            }
            durable::sync_folder(&folder)?;
            let receipt = self.receipt(artifact);
            durable::create_folder(receipt.parent().unwrap_or(&folder))?;
            fs::write(&receipt, []).cannot("write", &receipt)?;
        }
        Ok(())
    }

    /// An empty file that outlives a lost pack. Losing it only makes `fsck` call the artifact absent.
    fn receipt(&self, artifact: ArtifactId) -> PathBuf {
        self.root.join("held").join(artifact.to_string())
    }

    /// Whether the artifact was ever stored here. If it cannot be read now, that is damage, and not
    /// just a clone that has records without weights.
    pub fn has_held(&self, artifact: ArtifactId) -> bool {
        self.receipt(artifact).exists()
    }

    /// Forgets the blocks that the latest [`Store::put`] added, unless they are published.
    pub fn discard_latest(&self) -> Result<()> {
        if let Some((_, pending)) = lock(&self.pending).pop() {
            self.index()?.blocks.retain(|_, locations| {
                locations.retain(|location| !pending.packs.iter().any(|pack| Arc::ptr_eq(&pack.path, &location.pack)));
                !locations.is_empty()
            });
        }
        Ok(())
    }
}
