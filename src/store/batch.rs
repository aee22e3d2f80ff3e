//! Writes the new packs of one `put`, from many threads at once.

use std::collections::HashSet;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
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

struct OpenFile {
    path: PathBuf,
    file: File,
}

struct OpenPack {
    file: Arc<OpenFile>,
    entries: Vec<Entry>,
    size: u64,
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

#[derive(Default)]
struct State {
    claimed: HashSet<BlockId>,
    open: Option<OpenPack>,
    sealed: Vec<(PathBuf, String, Vec<Entry>)>,
}

pub struct Batch {
    state: Mutex<State>,
    to_sync: mpsc::Sender<Arc<OpenFile>>,
    syncer: JoinHandle<Result<()>>,
    scratch: Scratch,
}

impl Batch {
    pub fn new(temporary_folder: &Path) -> Result<Self> {
        let scratch = Scratch::within(temporary_folder)?;
        let (to_sync, requests) = mpsc::channel::<Arc<OpenFile>>();
        // The kernel reports a failed write to one sync only, so this thread's errors count.
        let sync = move || requests.iter().try_for_each(|pack| pack.file.sync_data().cannot("write", &pack.path));
        Ok(Self { state: Mutex::default(), to_sync, syncer: std::thread::spawn(sync), scratch })
    }

    /// Whether the caller is the first to bring this block, and so must write it.
    pub fn claim(&self, id: BlockId) -> bool {
        lock(&self.state).claimed.insert(id)
    }

    pub fn write(&self, block: BlockRef, encoded: &[u8]) -> Result<()> {
        let (file, offset) = self.reserve(block, encoded.len())?;
        file.file.write_all_at(encoded, offset).cannot("write", &file.path)?;
        if offset / SYNC_BYTES != (offset + encoded.len() as u64) / SYNC_BYTES {
            // If the thread has stopped, `finish` reports why.
            let _ = self.to_sync.send(file);
        }
        Ok(())
    }

    fn reserve(&self, block: BlockRef, stored: usize) -> Result<(Arc<OpenFile>, u64)> {
        let mut state = lock(&self.state);
        let mut pack = match state.open.take() {
            Some(pack) => pack,
            None => {
                let path = self.scratch.path().join(state.sealed.len().to_string());
                let file = File::create_new(&path).cannot("create", &path)?;
                OpenPack { file: Arc::new(OpenFile { path, file }), entries: Vec::new(), size: 0 }
            }
        };
        let place = (pack.file.clone(), pack.size);
        pack.entries.push(Entry { id: block.id, offset: pack.size, stored: stored as u32, size: block.size });
        pack.size += stored as u64;
        if pack.size < PACK_BYTES {
            state.open = Some(pack);
        } else {
            state.seal(pack)?;
        }
        Ok(place)
    }

    /// Call once every `write` has returned.
    pub fn finish(self) -> Result<Pending> {
        let mut state = std::mem::take(&mut *lock(&self.state));
        if let Some(pack) = state.open.take() {
            state.seal(pack)?;
        }
        drop(self.to_sync);
        self.syncer.join().expect("syncing does not panic")?;
        let mut packs = Vec::new();
        for (path, name, entries) in state.sealed {
            File::open(&path).and_then(|file| file.sync_all()).cannot("write", &path)?;
            packs.push(SealedPack { path: Arc::new(Mutex::new(path)), name, entries });
        }
        Ok(Pending { packs, _scratch: self.scratch })
    }
}

impl State {
    fn seal(&mut self, OpenPack { file, entries, size }: OpenPack) -> Result<()> {
        let (ending, name) = pack::ending(&entries);
        file.file.write_all_at(&ending, size).cannot("write", &file.path)?;
        self.sealed.push((file.path.clone(), name, entries));
        Ok(())
    }
}
