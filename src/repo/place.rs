//! Writes an artifact's files to a disk, and takes copies away.
//!
//! Invariant: a file appears under its own name only when it is whole and its hashes have been
//! checked, and nothing is ever written or removed through a symbolic link.

use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime};

use super::Repo;
use super::copy::{Copy, Stamp, file_at};
use super::stat_cache::StatCache;
use super::status::Examined;
use crate::progress::{Task, Unit};
use crate::record::Artifact;
use crate::store::durable::{self, Scratch};
use crate::store::write_file;
use crate::{IoContext, Result};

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

pub fn remove_copy(copy: &Copy) -> Result<()> {
    copy.stamps.keys().try_for_each(|relative| remove(&copy.root, relative))
}

impl Repo {
    /// Replaces the files that `old` lists with the artifact's. Returns the bytes written.
    pub(super) fn place(&self, artifact: &Artifact, old: &Examined, cache: &mut StatCache) -> Result<u64> {
        let Copy { root, name, .. } = &old.copy;
        if old.id() == Some(artifact.id) {
            return Ok(0);
        }
        let is_kept = |file: &&crate::record::FileEntry| {
            old.holds(&file.path, file.id)
                && first_link(root, &file.path).is_none_or(|link| link == file_at(root, &file.path))
        };
        let (kept, wanted): (Vec<_>, Vec<_>) = artifact.files.iter().partition(is_kept);
        let files = self.store.files(artifact, name)?;
        let total = wanted.iter().map(|file| file.size).sum();
        let task = Task::begin(&*self.progress, &format!("Checking out {name}"), total, Unit::Bytes);
        let scratch = Scratch::within(root.parent().unwrap_or(root))?;
        let mut written = Vec::new();
        for (index, file) in wanted.iter().enumerate() {
            let temporary = scratch.path().join(index.to_string());
            let handle = write_file(&*files.entries[&file.path], &temporary, &task)?;
            // Backdated, so that even an edit in the very tick of the rename changes the stamp.
            let stamp =
                handle.set_modified(SystemTime::now() - Duration::from_secs(2)).and_then(|()| handle.metadata());
            written.push((Stamp::from(&stamp.cannot("write", &temporary)?), temporary));
        }

        // Writing may have taken minutes, in which the user may have saved something.
        old.copy.require_unchanged()?;
        let kept: std::collections::HashSet<_> = kept.iter().map(|file| &file.path).collect();
        old.ids.keys().filter(|relative| !kept.contains(relative)).try_for_each(|relative| remove(root, relative))?;
        let mut placed = Vec::new();
        for (file, (stamp, temporary)) in wanted.iter().zip(written) {
            let path = file_at(root, &file.path);
            first_link(root, &file.path).iter().try_for_each(|link| fs::remove_file(link).cannot("remove", link))?;
            // An empty folder may be in the way.
            let _ = fs::remove_dir(&path);
            durable::create_folder(path.parent().unwrap_or(root))?;
            let now =
                Stamp::from(&fs::rename(&temporary, &path).and_then(|()| path.metadata()).cannot("write", &path)?);
            placed.extend(now.is_renamed(&stamp).then_some((path, now, file.id)));
        }
        if root.starts_with(&self.root) && cache.outwait(placed.iter().map(|(_, stamp, _)| stamp)) {
            placed.into_iter().for_each(|(path, stamp, id)| cache.remember_unsynced(path, stamp, id));
        }
        Ok(total)
    }
}
