//! Writes that survive a power cut, and scratch space that never outlives its process for long.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::{IoContext, Result};

/// Starts the name of every temporary file and folder.
pub const TEMPORARY_PREFIX: &str = ".scruple-tmp-";

pub fn sync_folder(folder: &Path) -> Result<()> {
    File::open(folder).and_then(|handle| handle.sync_all()).cannot("sync", folder)
}

/// Creates a folder and its missing parents, and makes their names durable.
pub fn create_folder(folder: &Path) -> Result<()> {
    let Some(parent) = folder.parent().filter(|_| !folder.is_dir()) else { return Ok(()) };
    create_folder(parent)?;
    match fs::create_dir(folder) {
        Err(_) if folder.is_dir() => Ok(()),
        created => created.cannot("create", folder),
    }?;
    sync_folder(parent)
}

/// What is in a folder, which may not exist yet.
pub fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    match fs::read_dir(folder) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries.and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect()).cannot("list", folder),
    }
}

/// A temporary file beside `path`, with the permissions of an ordinary new file.
pub fn temporary_beside(path: &Path) -> std::io::Result<tempfile::NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(TEMPORARY_PREFIX).permissions(fs::Permissions::from_mode(0o666));
    builder.tempfile_in(path.parent().unwrap_or(Path::new(".")))
}

/// Replaces a small file: after a crash it holds the old bytes or the new, never a mixture.
pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    write_with(path, |file| file.write_all(bytes))
}

pub fn write_with(path: &Path, fill: impl FnOnce(&mut File) -> std::io::Result<()>) -> Result<()> {
    let folder = path.parent().unwrap_or(Path::new("."));
    create_folder(folder)?;
    let replace = || {
        let mut file = temporary_beside(path)?;
        fill(file.as_file_mut())?;
        file.as_file().sync_all()?;
        fs::rename(file.path(), path).map(|()| file.disable_cleanup(true))
    };
    replace().cannot("write", path)?;
    sync_folder(folder)
}

/// A temporary folder. Its lock tells a live owner from a killed one, whose folder is swept away.
pub struct Scratch {
    path: PathBuf,
    _lock: File,
}

impl Scratch {
    pub fn within(parent: &Path) -> Result<Self> {
        create_folder(parent)?;
        Self::sweep(parent);
        loop {
            let path =
                tempfile::Builder::new().prefix(TEMPORARY_PREFIX).tempdir_in(parent).cannot("write in", parent)?.keep();
            // Another process may sweep the folder before it is locked.
            match File::open(&path).and_then(|lock| lock.lock().map(|()| lock)) {
                Ok(lock) if path.exists() => return Ok(Self { path, _lock: lock }),
                Err(error) if path.exists() => return Err(error).cannot("lock", &path),
                _ => {}
            }
        }
    }

    /// Leftovers only waste space, so failing to remove one is no error.
    pub fn sweep(parent: &Path) {
        for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
            if entry.file_name().to_string_lossy().starts_with(TEMPORARY_PREFIX)
                && entry.file_type().is_ok_and(|kind| kind.is_dir())
                && let Ok(lock) = File::open(entry.path())
                && lock.try_lock().is_ok()
            {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.path);
    }
}
