//! Writes the new packs of one `put`, from many threads at once.

use std::collections::HashSet;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;

use super::durable::{self, Scratch};
use super::index::Pack;
use super::pack::{self, Entry};
use crate::parallel::lock;
use crate::record::BlockId;
use crate::{IoContext, Result};

/// Small enough to copy or replace one cheaply, large enough that a big model makes few.
const PACK_BYTES: u64 = 256 << 20;
/// The disk is asked to catch up this often, so that it works while the processor does.
const SYNC_BYTES: u64 = 16 << 20;

/// A file takes one write at a time, so a large batch fills up to this many packs side by side.
const MAX_OPEN: usize = 4;

struct OpenFile {
    path: PathBuf,
    file: File,
}

struct OpenPack {
    file: Arc<OpenFile>,
    entries: Vec<Arc<Entry>>,
    size: u64,
    /// Counts the index too, which is most of a pack of merged blocks.
    footprint: u64,
}

impl OpenPack {
    fn seal(self) -> Result<SealedPack> {
        let (ending, name) = pack::ending(&self.entries);
        self.file.file.write_all_at(&ending, self.size).cannot("write", &self.file.path)?;
        Ok(SealedPack {
            pack: Arc::new(Pack { path: Mutex::new(self.file.path.clone()), entries: self.entries }),
            name,
        })
    }
}

struct SealedPack {
    pack: Arc<Pack>,
    name: String,
}

/// Complete, synced packs that still have their temporary names.
pub struct Pending {
    packs: Vec<SealedPack>,
    _scratch: Scratch,
}

impl Pending {
    pub fn packs(&self) -> Vec<Arc<Pack>> {
        self.packs.iter().map(|sealed| sealed.pack.clone()).collect()
    }

    /// Gives the packs their final names, durably, and returns those.
    pub fn publish(self, folder: &Path) -> Result<Vec<PathBuf>> {
        durable::create_folder(folder)?;
        let mut paths = Vec::new();
        for SealedPack { pack, name } in &self.packs {
            let (mut path, published) = (lock(&pack.path), folder.join(name));
            std::fs::rename(&*path, &published).cannot("write", &published)?;
            path.clone_from(&published);
            paths.push(published);
        }
        durable::sync_folder(folder).map(|()| paths)
    }
}

pub struct Batch {
    claimed: Mutex<HashSet<BlockId>>,
    open: Vec<Mutex<Option<OpenPack>>>,
    started: AtomicUsize,
    sealed: Mutex<Vec<SealedPack>>,
    to_sync: mpsc::Sender<Arc<OpenFile>>,
    syncer: JoinHandle<Result<()>>,
    scratch: Scratch,
}

impl Batch {
    /// `bytes` is how much may be written, before compression.
    pub fn new(temporary_folder: &Path, bytes: u64) -> Result<Self> {
        let scratch = Scratch::within(temporary_folder)?;
        let (to_sync, requests) = mpsc::channel::<Arc<OpenFile>>();
        // The kernel reports a failed write to one sync only, so this thread's errors count.
        let sync = move || requests.iter().try_for_each(|pack| pack.file.sync_data().cannot("write", &pack.path));
        let open = (0..=bytes / (4 * SYNC_BYTES)).take(MAX_OPEN).map(|_| Mutex::default()).collect();
        let (claimed, started, sealed) = Default::default();
        Ok(Self { claimed, open, started, sealed, to_sync, syncer: std::thread::spawn(sync), scratch })
    }

    /// Whether the caller is the first to bring this block, and so must write it.
    pub fn claim(&self, id: BlockId) -> bool {
        lock(&self.claimed).insert(id)
    }

    /// The entry's offset is set here.
    pub fn write(&self, entry: Entry, encoded: &[u8]) -> Result<()> {
        let free = self.open.iter().find_map(|slot| slot.try_lock().ok());
        let mut slot = free.unwrap_or_else(|| lock(&self.open[usize::from(entry.id.0[0]) % self.open.len()]));
        let mut pack = slot.take().map_or_else(|| self.start(), Ok)?;
        let offset = pack.size;
        pack.file.file.write_all_at(encoded, offset).cannot("write", &pack.file.path)?;
        pack.footprint += entry.footprint();
        pack.entries.push(Arc::new(Entry { offset, ..entry }));
        pack.size += encoded.len() as u64;
        if offset / SYNC_BYTES != pack.size / SYNC_BYTES {
            // If the thread has stopped, `finish` reports why.
            let _ = self.to_sync.send(pack.file.clone());
        }
        if pack.footprint < PACK_BYTES {
            *slot = Some(pack);
        } else {
            lock(&self.sealed).push(pack.seal()?);
        }
        Ok(())
    }

    fn start(&self) -> Result<OpenPack> {
        let path = self.scratch.path().join(self.started.fetch_add(1, Ordering::Relaxed).to_string());
        let file = File::create_new(&path).cannot("create", &path)?;
        Ok(OpenPack { file: Arc::new(OpenFile { path, file }), entries: Vec::new(), size: 0, footprint: 0 })
    }

    /// Call once every `write` has returned.
    pub fn finish(self) -> Result<Pending> {
        let mut packs = std::mem::take(&mut *lock(&self.sealed));
        for pack in self.open.iter().filter_map(|slot| lock(slot).take()) {
            packs.push(pack.seal()?);
        }
        drop(self.to_sync);
        self.syncer.join().expect("syncing does not panic")?;
        for path in packs.iter().map(|sealed| lock(&sealed.pack.path)) {
            File::open(&*path).and_then(|file| file.sync_all()).cannot("write", &path)?;
        }
        Ok(Pending { packs, _scratch: self.scratch })
    }
}
