//! Mends copies that a power cut tore.
//!
//! Checkout leaves it to the system to write its files out, which is most of its speed. So it first
//! notes, durably, which files it is about to put in place. A later command syncs them and drops
//! the note or, if the machine has restarted since, reads them and restores any that are torn.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Repo;
use super::copy::Stamp;
use crate::format::DiskBlob;
use crate::progress::{Task, Unit};
use crate::record::{BlockId, hash_json};
use crate::store::durable::{self, Scratch};
use crate::store::{file_ids, write_file};
use crate::{IoContext, Result};

const FOLDER: &str = "unsynced";
/// By this age the kernel has written a file out by itself, so syncing it costs nothing.
const SETTLED: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
pub struct Written {
    pub path: PathBuf,
    pub stamp: Stamp,
    pub id: BlockId,
}

#[derive(Serialize, Deserialize)]
struct Note<Files> {
    boot: String,
    files: Files,
}

fn boot() -> Option<String> {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()
}

fn sync(path: &Path) -> Result<()> {
    File::open(path).and_then(|file| file.sync_all()).cannot("write", path)
}

impl Written {
    /// Whether it is still the file that checkout wrote. Any edit gives it another time.
    fn is_untouched(&self) -> bool {
        self.path.symlink_metadata().is_ok_and(|now| Stamp::from(&now).is_same_write(&self.stamp))
    }
}

impl Repo {
    /// Call before the `temporary` files get their names. Where a note would not be found, they are synced.
    pub(super) fn note_unsynced(&self, files: &[Written], temporary: &[PathBuf]) -> Result<()> {
        let is_ours = |file: &Written| file.path.starts_with(&self.root) && file.path.to_str().is_some();
        match boot().filter(|_| !files.is_empty() && files.iter().all(is_ours)) {
            Some(boot) => {
                let note = Note { boot, files };
                let path = self.private.join(FOLDER).join(hash_json(&note).to_hex().as_str());
                durable::write(&path, &serde_json::to_vec(&note).expect("the paths are text"))
            }
            None => temporary.iter().try_for_each(|path| sync(path)),
        }
    }

    pub(super) fn settle_copies(&self) {
        self.settle_older_than(SETTLED);
    }

    /// A failure leaves the note for the next command, and must not stop this one.
    pub(super) fn settle_older_than(&self, least: Duration) {
        for path in durable::list(&self.private.join(FOLDER)).unwrap_or_default() {
            let note = fs::read(&path).ok().and_then(|bytes| serde_json::from_slice::<Note<Vec<Written>>>(&bytes).ok());
            let age = path.metadata().and_then(|note| note.modified()).ok().and_then(|time| time.elapsed().ok());
            let mut files = note
                .iter()
                .flat_map(|note| &note.files)
                .filter(|file| file.path.starts_with(&self.root) && file.is_untouched());
            let settled = match &note {
                Some(note) if Some(&note.boot) != boot().as_ref() => files.try_for_each(|file| self.mend(file)),
                _ if age.is_some_and(|age| age >= least) => files.try_for_each(|file| sync(&file.path)),
                _ => continue,
            };
            match settled {
                Ok(()) => _ = fs::remove_file(&path),
                Err(error) => self.progress.warn(&format!("a copy may not be whole on disk: {error}")),
            }
        }
    }

    fn mend(&self, file: &Written) -> Result<()> {
        let (path, name) = (&file.path, file.path.to_string_lossy());
        let blob =
            DiskBlob { name: name.to_string(), path: path.clone(), size: path.metadata().cannot("read", path)?.len() };
        if file_ids(&[&blob], &format!("Reading {name}"), &*self.progress)? == [Some(file.id)] {
            return Ok(());
        }
        self.progress.warn(&format!("{name} was not fully written when the machine stopped; restoring it"));
        let scratch = Scratch::within(path.parent().unwrap_or(&self.root))?;
        let (temporary, stored) = (scratch.path().join("0"), self.store.file(file.id, &name)?);
        let task = Task::begin(&*self.progress, &format!("Checking out {name}"), stored.size(), Unit::Bytes);
        write_file(&*stored, &temporary, &task)?.sync_all().cannot("write", path)?;
        if file.is_untouched() {
            fs::rename(&temporary, path).cannot("write", path)?;
        }
        durable::sync_folder(path.parent().unwrap_or(&self.root))
    }
}
