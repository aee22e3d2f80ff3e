//! Where a store lives, and who is using it.
//!
//! Invariant: a process holds the `users` lock, shared, from before it reads the first pack index
//! until it exits. Whatever deletes or moves packs holds it alone.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::{Store, durable};
use crate::parallel::lock;
use crate::progress::{Task, Unit};
use crate::{Error, IoContext, Result};

/// In a repository's own folder, this file names the folder that its store has moved to.
const LOCATION: &str = "location";
/// In a store that has moved, the folders that point to it.
const OWNERS: &str = "owners";
const LONGEST_WAIT: Duration = Duration::from_secs(600);
const QUIET_WAIT: Duration = Duration::from_secs(2);

fn read_paths(file: &Path) -> Vec<PathBuf> {
    fs::read_to_string(file).unwrap_or_default().lines().map(PathBuf::from).collect()
}

pub(super) fn root_of(home: &Path) -> PathBuf {
    read_paths(&home.join(LOCATION)).pop().unwrap_or(home.into())
}

/// The bytes that can still be written where `path` is or would be.
pub fn free_space(path: &Path) -> u64 {
    let disk = path.ancestors().find_map(|folder| rustix::fs::statvfs(folder).ok());
    // Some network file systems report no size at all.
    disk.filter(|disk| disk.f_blocks > 0).map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))
}

pub fn require_space(path: &Path, bytes: u64, hint: &str) -> Result<()> {
    let free = free_space(path);
    if bytes <= free {
        return Ok(());
    }
    Err(Error::environment(format!("there is no room in {}", path.display()))
        .cause(format!("about {} MiB are needed, and {} MiB are free", bytes.div_ceil(1 << 20), free >> 20))
        .hint(hint))
}

impl Store {
    pub fn root(&self) -> &Path {
        &self.root
    }

    fn open_lock(&self) -> Result<Option<File>> {
        if self.root != self.home && !self.root.join(OWNERS).exists() {
            return Err(Error::environment(format!("the store is not at {}", self.root.display())).hint(format!(
                "mount its disk; if it has moved, put its path in {}",
                self.home.join(LOCATION).display()
            )));
        }
        let path = self.root.join("users");
        // A read-only store can be read, and nobody deletes from it.
        Ok(File::options().read(true).append(true).create(true).open(&path).or_else(|_| File::open(&path)).ok())
    }

    fn require_unmoved(&self) -> Result<()> {
        if root_of(&self.home) == self.root {
            return Ok(());
        }
        Err(Error::environment("the store was moved meanwhile").hint("run the command again"))
    }

    fn wait_for(&self, others: &str, attempt: impl Fn() -> std::result::Result<(), TryLockError>) -> Result<()> {
        let (start, notice) = (Instant::now(), std::sync::Once::new());
        while let Err(refusal) = attempt() {
            if let TryLockError::Error(error) = refusal {
                return Err(error).cannot("lock", &self.root);
            }
            if start.elapsed() > LONGEST_WAIT {
                return Err(Error::environment(format!("the store is still in use by {others}"))
                    .hint("run the command again later; there is no lock to remove"));
            }
            if start.elapsed() > QUIET_WAIT {
                notice.call_once(|| self.progress.warn(&format!("waiting for {others} to finish with the store")));
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        self.require_unmoved()
    }

    /// Keeps `gc` away for as long as this store is open.
    pub(super) fn share(&self) -> Result<()> {
        let mut held = lock(&self.users);
        if held.is_none()
            && let Some(file) = self.open_lock()?
        {
            self.wait_for("`scruple gc` or a move", || file.try_lock_shared())?;
            *held = Some(file);
        }
        Ok(())
    }

    /// Waits until no other process uses the store, and keeps them out while it is open.
    pub fn shut_out_others(&self) -> Result<()> {
        durable::create_folder(&self.home)?;
        let file = self.open_lock()?.ok_or_else(|| {
            Error::environment(format!("cannot write in {}", self.root.display())).hint("check its permissions")
        })?;
        self.wait_for("other scruple commands", || file.try_lock())?;
        *lock(&self.users) = Some(file);
        // An owner that is not there may have been renamed, or be on a disk that is not mounted.
        let (owners, is_other) = (self.root.join(OWNERS), |home: &PathBuf| {
            *home != self.home && (!home.exists() || root_of(home) == self.root)
        });
        match read_paths(&owners).into_iter().find(is_other) {
            Some(other) => Err(Error::input(format!("{} also serves {}", self.root.display(), other.display()))
                .cause("that repository may need what this one does not")
                .hint(format!(
                    "if it is gone for good, or is this one's old path, remove its line from {}",
                    owners.display()
                ))),
            None => Ok(()),
        }
    }

    fn claim(&self, root: &Path) -> Result<()> {
        let mut owners = read_paths(&root.join(OWNERS));
        if owners.contains(&self.home) {
            return Ok(());
        }
        owners.push(self.home.clone());
        durable::write(
            &root.join(OWNERS),
            owners.iter().map(|home| format!("{}\n", home.display())).collect::<String>().as_bytes(),
        )
    }

    /// A copied repository points to the same store as its original. Saying so stops either's `gc`.
    pub(super) fn announce(&self) {
        if self.root != self.home && self.root.join(OWNERS).exists() {
            let _ = self.claim(&self.root);
        }
    }

    /// Moves the store to a new or empty folder or, if it holds nothing, takes up the store that is
    /// there. This `Store` must not be used afterwards.
    pub fn move_to(&self, folder: &Path) -> Result<()> {
        durable::create_folder(folder)?;
        let folder = &folder.canonicalize().cannot("open", folder)?;
        let owners = read_paths(&folder.join(OWNERS));
        let is_taken_up = !owners.is_empty() && self.pack_paths()?.is_empty();
        if *folder != self.root {
            let is_free = durable::list(folder)?.is_empty() || owners == [self.home.clone()] || is_taken_up;
            if !is_free || folder.starts_with(&self.root) {
                return Err(Error::input(format!("{} is in use", folder.display()))
                    .hint("give each repository's store a new or empty folder"));
            }
            if !is_taken_up {
                self.shut_out_others()?;
            }
            self.copy_to(folder)?;
            durable::write(&self.home.join(LOCATION), format!("{}\n", folder.display()).as_bytes())?;
        }
        // The home too, where an interrupted move leaves its originals.
        for old in [&self.root, &self.home].into_iter().filter(|old| *old != folder && !is_taken_up) {
            let moved = contents(old)?.into_iter().filter(|file| folder.join(file).exists());
            // Without its owners, a copy of the repository that still points there is told that it is gone.
            for file in moved.chain([OWNERS.into()]).map(|file| old.join(file)).filter(|file| file.exists()) {
                fs::remove_file(&file).cannot("remove", &file)?;
            }
        }
        Ok(())
    }

    fn copy_to(&self, folder: &Path) -> Result<()> {
        let files = contents(&self.root)?;
        let bytes = files.iter().filter_map(|file| self.root.join(file).metadata().ok()).map(|file| file.len()).sum();
        require_space(folder, bytes, "choose a larger disk, or run `scruple gc` first")?;
        self.claim(folder)?;
        let task = Task::begin(&*self.progress, "Moving the store", bytes, Unit::Bytes);
        files.iter().try_for_each(|file| {
            durable::write_with(&folder.join(file), |target| {
                let mut source = File::open(self.root.join(file))?;
                task.advance(std::io::copy(&mut source, target)?);
                // Times say which artifact came first.
                target.set_modified(source.metadata()?.modified()?)
            })
        })
    }
}

/// The files that make up a store, relative to it.
fn contents(root: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for part in ["packs", "held", "forgotten"].map(Path::new) {
        files.extend(durable::list(&root.join(part))?.iter().filter_map(|file| Some(part.join(file.file_name()?))));
    }
    Ok(files)
}
