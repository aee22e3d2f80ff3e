//! Writes the new packs of one `put`, from many threads at once.

use std::collections::HashSet;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;

use super::cut::BlockRef;
use super::durable::Scratch;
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
    entries: Vec<Entry>,
    size: u64,
}

impl OpenPack {
    fn seal(self) -> Result<SealedPack> {
        let (ending, name) = pack::ending(&self.entries);
        self.file.file.write_all_at(&ending, self.size).cannot("write", &self.file.path)?;
        Ok(SealedPack { path: Arc::new(Mutex::new(self.file.path.clone())), name, entries: self.entries })
    }
}

pub struct SealedPack {
    pub path: Arc<Mutex<PathBuf>>,
    pub name: String,
    pub entries: Vec<Entry>,
}

/// Complete, synced packs that still have their temporary names.
pub struct Pending {
    pub packs: Vec<SealedPack>,
    _scratch: Scratch,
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

    pub fn write(&self, block: BlockRef, encoded: &[u8]) -> Result<()> {
        let free = self.open.iter().find_map(|slot| slot.try_lock().ok());
        let mut slot = free.unwrap_or_else(|| lock(&self.open[usize::from(block.id.0[0]) % self.open.len()]));
        let mut pack = slot.take().map_or_else(|| self.start(), Ok)?;
        let offset = pack.size;
        pack.file.file.write_all_at(encoded, offset).cannot("write", &pack.file.path)?;
        pack.entries.push(Entry { id: block.id, offset, stored: encoded.len() as u32, size: block.size });
        pack.size += encoded.len() as u64;
        if offset / SYNC_BYTES != pack.size / SYNC_BYTES {
            // If the thread has stopped, `finish` reports why.
            let _ = self.to_sync.send(pack.file.clone());
        }
        if pack.size < PACK_BYTES {
            *slot = Some(pack);
        } else {
            lock(&self.sealed).push(pack.seal()?);
        }
        Ok(())
    }

    fn start(&self) -> Result<OpenPack> {
        let path = self.scratch.path().join(self.started.fetch_add(1, Ordering::Relaxed).to_string());
        let file = File::create_new(&path).cannot("create", &path)?;
        Ok(OpenPack { file: Arc::new(OpenFile { path, file }), entries: Vec::new(), size: 0 })
    }

    /// Call once every `write` has returned.
    pub fn finish(self) -> Result<Pending> {
        let mut packs = std::mem::take(&mut *lock(&self.sealed));
        for pack in self.open.iter().filter_map(|slot| lock(slot).take()) {
            packs.push(pack.seal()?);
        }
        drop(self.to_sync);
        self.syncer.join().expect("syncing does not panic")?;
        for path in packs.iter().map(|pack| lock(&pack.path)) {
            File::open(&*path).and_then(|file| file.sync_all()).cannot("write", &path)?;
        }
        Ok(Pending { packs, _scratch: self.scratch })
    }
}
