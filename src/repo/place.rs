//! Writes an artifact's files to a disk, and takes copies away.
//!
//! Invariant: a file appears under its own name only when it is whole and its hashes have been
//! checked, and nothing is ever written or removed through a symbolic link.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use super::copy::{Copy, Stamp, file_at, is_bookkeeping};
use super::examine::Examined;
use super::stat_cache::StatCache;
use super::unsynced::Written;
use super::{Repo, RepoPath};
use crate::progress::{Task, Unit};
use crate::record::{Artifact, FileEntry};
use crate::store::durable::{self, Scratch};
use crate::store::{Intake, require_space, write_file};
use crate::{Error, IoContext, Result};

const ROOM_HINT: &str =
    "free some space there with `scruple drop`, or keep a new result in the store with --no-checkout";

/// The first link on the way from `root` to a file, the root and the file included.
fn first_link(root: &Path, relative: &str) -> Option<std::path::PathBuf> {
    let file = file_at(root, relative);
    file.ancestors()
        .take_while(|step| step.starts_with(root))
        .filter(|step| step.is_symlink())
        .last()
        .map(Path::to_owned)
}

/// Removes a file, or the link that leads to it, and then the folders that this leaves empty.
fn remove(root: &Path, relative: &str) -> Result<()> {
    let path = first_link(root, relative).unwrap_or_else(|| file_at(root, relative));
    if path.symlink_metadata().is_ok() {
        fs::remove_file(&path).cannot("remove", &path)?;
    }
    let _ = path.ancestors().skip(1).take_while(|folder| folder.starts_with(root)).try_for_each(fs::remove_dir);
    Ok(())
}

/// Refuses to put a file where a folder is that holds more than an artifact's files.
fn require_clearable(path: &Path) -> Result<()> {
    match walkdir::WalkDir::new(path).follow_root_links(false).into_iter().flatten().find(is_bookkeeping) {
        Some(entry) => Err(Error::input(format!("{} is in the way", entry.path().display())).hint("move or remove it")),
        None => Ok(()),
    }
}

pub fn remove_copy(copy: &Copy) -> Result<()> {
    copy.stamps.keys().try_for_each(|relative| remove(&copy.root, relative))
}

impl Repo {
    /// For a result that will be checked out at `path`. Refuses now if there is no room for it there.
    pub fn intake_for(&self, path: &RepoPath, bytes: u64) -> Result<Intake> {
        require_space(&self.on_disk(path), bytes, ROOM_HINT)?;
        Ok(Intake { wants_copy: self.shares_disk_with_store(path), ..Intake::default() })
    }

    pub(super) fn shares_disk_with_store(&self, path: &RepoPath) -> bool {
        let disk = |path: &Path| path.ancestors().find_map(|folder| folder.metadata().ok()).map(|folder| folder.dev());
        disk(&self.on_disk(path)) == disk(self.store.root())
    }

    /// Replaces the files that `old` lists with the artifact's. Returns the bytes written.
    pub(super) fn place(&self, artifact: &Artifact, old: &Examined, cache: &mut StatCache) -> Result<u64> {
        let Copy { root, name, .. } = &old.copy;
        if old.id() == Some(artifact.id) {
            return Ok(0);
        }
        // A link is not kept, because what it leads to may be among the files that change.
        let is_kept = |file: &&FileEntry| old.holds(&file.path, file.id) && first_link(root, &file.path).is_none();
        let (kept, wanted): (Vec<_>, Vec<_>) = artifact.files.iter().partition(is_kept);
        wanted.iter().try_for_each(|file| require_clearable(&file_at(root, &file.path)))?;
        let files = self.store.files(artifact, name)?;
        let total = wanted.iter().map(|file| file.size).sum();
        let task = Task::begin(&*self.progress, &format!("Checking out {name}"), total, Unit::Bytes);
        let scratch = Scratch::within(root.parent().unwrap_or(root))?;
        let temporary: Vec<_> = (0..wanted.len()).map(|index| scratch.path().join(index.to_string())).collect();
        let taken: Vec<_> =
            wanted.iter().zip(&temporary).map(|(file, path)| self.store.take_copy(file.id, path)).collect();
        let unwritten = wanted.iter().zip(&taken).filter(|(_, is_taken)| !**is_taken).map(|(file, _)| file.size).sum();
        require_space(root, unwritten, ROOM_HINT)?;
        let mut written = Vec::new();
        for ((file, temporary), is_taken) in wanted.iter().zip(&temporary).zip(taken) {
            let handle = match is_taken {
                true => fs::File::open(temporary).cannot("write", temporary)?,
                false => write_file(&*files.entries[&file.path], temporary, &task)?,
            };
            // Backdated, so that even an edit in the very tick of the rename changes the stamp.
            let stamp =
                handle.set_modified(SystemTime::now() - Duration::from_secs(2)).and_then(|()| handle.metadata());
            let stamp = Stamp::from(&stamp.cannot("write", temporary)?);
            written.push(Written { path: file_at(root, &file.path), stamp, id: file.id });
        }
        self.note_unsynced(&written, &temporary)?;

        // Writing may have taken minutes, in which the user may have saved something.
        old.copy.require_unchanged()?;
        let kept: std::collections::HashSet<_> = kept.iter().map(|file| &file.path).collect();
        old.ids.keys().filter(|relative| !kept.contains(relative)).try_for_each(|relative| remove(root, relative))?;
        let mut placed = Vec::new();
        for ((file, Written { path, stamp, .. }), temporary) in wanted.iter().zip(written).zip(temporary) {
            first_link(root, &file.path).iter().try_for_each(|link| fs::remove_file(link).cannot("remove", link))?;
            // Empty folders may be in the way.
            walkdir::WalkDir::new(&path)
                .contents_first(true)
                .into_iter()
                .flatten()
                .for_each(|entry| _ = fs::remove_dir(entry.path()));
            durable::create_folder(path.parent().unwrap_or(root))?;
            let now =
                Stamp::from(&fs::rename(&temporary, &path).and_then(|()| path.metadata()).cannot("write", &path)?);
            placed.extend(now.is_renamed(&stamp).then_some((path, now, file.id)));
        }
        if root.starts_with(&self.root) && cache.outwait(placed.iter().map(|(_, stamp, _)| stamp)) {
            placed.into_iter().for_each(|(path, stamp, id)| cache.remember(path, stamp, id));
        }
        Ok(total)
    }
}
