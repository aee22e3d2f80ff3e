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
mod collect;
mod cut;
pub mod durable;
mod encode;
mod home;
mod index;
mod ingest;
mod pack;
mod read;
mod receipts;
mod recent;
pub mod remote;
mod sketch;
mod spool;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

pub use check::{Damage, Usage};
pub use collect::{Collection, Roots};
pub use home::{free_space, require_space};
pub use ingest::{Intake, file_ids};
pub use read::write_file;

use crate::parallel::lock;
use crate::progress::Progress;
use crate::record::{Artifact, BlockId};
use crate::{Error, Fault, Result};
use batch::Pending;
use index::{Index, Location, Pack};

pub struct Store {
    /// The repository's own folder, which may say that the store is elsewhere.
    home: PathBuf,
    root: PathBuf,
    /// Told of waits, and of work that no caller has a name for.
    progress: Arc<dyn Progress>,
    users: Mutex<Option<File>>,
    /// Read from the packs on first use, so commands that need no weights never pay for it.
    index: OnceLock<Result<Mutex<Index>>>,
    pending: Mutex<Vec<(Artifact, Pending)>>,
    last_visit: Mutex<Option<(Arc<remote::Remote>, Index)>>,
    spool: Mutex<Option<spool::Spool>>,
    recent: recent::Recent,
    /// The addresses that missing artifacts are fetched from.
    remotes: Mutex<Vec<String>>,
    /// While something is being stored, what is read may be wanted again as a base.
    is_storing: AtomicBool,
}

impl Store {
    /// Creates nothing until something is stored.
    pub fn open(home: &Path, progress: Arc<dyn Progress>) -> Arc<Self> {
        let (users, index, pending, last_visit, spool, recent, remotes, is_storing) = Default::default();
        let store = Self {
            home: home.into(),
            root: home::root_of(home),
            progress,
            users,
            index,
            pending,
            last_visit,
            spool,
            recent,
            remotes,
            is_storing,
        };
        store.announce();
        Arc::new(store)
    }

    fn packs_folder(&self) -> PathBuf {
        self.root.join("packs")
    }

    /// Oldest first.
    fn pack_paths(&self) -> Result<Vec<PathBuf>> {
        let mut paths = durable::list(&self.packs_folder())?;
        paths.retain(|path| path.extension().is_some_and(|extension| extension == pack::EXTENSION));
        paths.sort_by_cached_key(|path| (path.metadata().and_then(|pack| pack.modified()).ok(), path.clone()));
        Ok(paths)
    }

    /// Takes in the packs that have appeared since it last looked.
    fn refresh(&self, index: &mut Index) -> Result<()> {
        self.share()?;
        for path in self.pack_paths()? {
            match index.seen.insert(path.clone()).then(|| pack::read_index(&path)) {
                None => {}
                Some(Ok(entries)) => index.add(Arc::new(Pack { path: Mutex::new(path), entries })),
                // One bad pack must not put the others out of reach.
                Some(Err(error)) if error.fault != Fault::Environment => index.unreadable.push((path, error)),
                Some(Err(error)) => return Err(error),
            }
        }
        Ok(())
    }

    fn index(&self) -> Result<MutexGuard<'_, Index>> {
        let load = || {
            let mut index = Index::default();
            self.refresh(&mut index).map(|()| Mutex::new(index))
        };
        self.index.get_or_init(load).as_ref().map(lock).map_err(Error::clone)
    }

    /// A new store has nothing to lock until this folder has been made.
    fn temporary_folder(&self) -> Result<PathBuf> {
        let folder = self.root.join("tmp");
        self.share().and_then(|()| durable::create_folder(&folder)).and_then(|()| self.share()).map(|()| folder)
    }

    fn locations(&self, id: BlockId) -> Result<Vec<Location>> {
        Ok(self.index()?.locations(id).to_vec())
    }

    /// Makes everything stored so far durable and visible to other processes, bases first.
    pub fn publish(&self) -> Result<()> {
        for (artifact, pending) in std::mem::take(&mut *lock(&self.pending)) {
            let published = pending.publish(&self.packs_folder())?;
            self.index()?.seen.extend(published);
            self.hold(&artifact)?;
        }
        Ok(())
    }

    /// Forgets the blocks that the latest [`Store::put`] added, unless they are published.
    pub fn discard_latest(&self) -> Result<()> {
        if let Some((_, pending)) = lock(&self.pending).pop() {
            self.index()?.remove(&pending.packs());
        }
        Ok(())
    }
}
