//! An artifact's files as they lie on a disk.

use std::collections::BTreeMap;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::format::{Blob, DiskBlob, Files};
use crate::record::is_safe_path;
use crate::store::durable::TEMPORARY_PREFIX;
use crate::{Error, IoContext, Result};

const MAX_FILES: usize = 100_000;

/// What the file system says of a file. Any write changes it, except one in the same clock tick.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    pub size: u64,
    inode: u64,
    modified: (i64, i64),
    /// Unlike the modification time, no program can set this back.
    pub changed: (i64, i64),
}

impl From<&Metadata> for Stamp {
    fn from(file: &Metadata) -> Self {
        Self {
            size: file.len(),
            inode: file.ino(),
            modified: (file.mtime(), file.mtime_nsec()),
            changed: (file.ctime(), file.ctime_nsec()),
        }
    }
}

impl Stamp {
    /// Whether this is the same content as `earlier`, though it may have been renamed since.
    pub fn is_renamed(&self, earlier: &Self) -> bool {
        Self { changed: earlier.changed, ..*self } == *earlier
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Copy {
    /// What messages call it.
    pub name: String,
    pub root: PathBuf,
    /// By relative path. Links are followed.
    pub stamps: BTreeMap<String, Stamp>,
    /// The only files that count, if not all do.
    only: Option<Vec<String>>,
}

/// Where a relative path lies. The empty one is the root itself.
pub fn file_at(root: &Path, relative: &str) -> PathBuf {
    if relative.is_empty() { root.into() } else { root.join(relative) }
}

/// Bookkeeping by git, by Hub clients and by scruple is not part of a model.
fn is_bookkeeping(entry: &walkdir::DirEntry) -> bool {
    let name = entry.file_name().to_string_lossy();
    entry.depth() > 0
        && (name == ".git" || name.starts_with(TEMPORARY_PREFIX) || entry.path().ends_with(".cache/huggingface"))
}

impl Copy {
    /// Lists the files. There are none if nothing is at `root`.
    pub fn scan(root: &Path, name: &str, only: Option<Vec<String>>) -> Result<Self> {
        let mut stamps = BTreeMap::new();
        let entries =
            walkdir::WalkDir::new(root).follow_links(true).into_iter().filter_entry(|entry| !is_bookkeeping(entry));
        for entry in entries.take_while(|_| root.exists()) {
            let unreadable = |error: walkdir::Error| {
                let path = error.path().unwrap_or(root).to_owned();
                match error.into_io_error() {
                    Some(error) if !path.is_symlink() => Error::io("read", &path, &error),
                    _ => Error::input(format!("the link {} leads nowhere, or in a circle", path.display()))
                        .hint("mend or remove the link"),
                }
            };
            let entry = entry.map_err(unreadable)?;
            if entry.file_type().is_dir() {
                continue;
            }
            let relative = entry
                .path()
                .strip_prefix(root)
                .ok()
                .and_then(Path::to_str)
                .filter(|path| path.is_empty() || is_safe_path(path));
            let (Some(relative), true) = (relative, entry.file_type().is_file()) else {
                return Err(Error::input(format!("cannot store {}", entry.path().display()))
                    .cause("only regular files with UTF-8 names and no backslash or line break can be stored")
                    .hint("rename it, or move it out of the folder"));
            };
            if only.as_ref().is_none_or(|only| only.iter().any(|wanted| wanted == relative)) {
                stamps.insert(relative.to_owned(), Stamp::from(&entry.metadata().map_err(unreadable)?));
            }
            if stamps.len() > MAX_FILES {
                return Err(Error::input(format!("{name} holds over {MAX_FILES} files"))
                    .hint("add its subfolders one by one, or archive them"));
            }
        }
        Ok(Self { name: name.into(), root: root.into(), stamps, only })
    }

    pub fn is_absent(&self) -> bool {
        self.stamps.is_empty()
    }

    pub fn require_present(self) -> Result<Self> {
        if !self.is_absent() {
            return Ok(self);
        }
        self.root.metadata().cannot("read", Path::new(&self.name))?;
        Err(Error::input(format!("{} holds no files", self.name)).hint("check the path"))
    }

    pub fn files(&self) -> Files {
        let blob = |(path, stamp): (&String, &Stamp)| -> (String, Arc<dyn Blob>) {
            (
                path.clone(),
                Arc::new(DiskBlob {
                    name: Files::name_of(&self.name, path),
                    path: file_at(&self.root, path),
                    size: stamp.size,
                }),
            )
        };
        Files { name: self.name.clone(), entries: self.stamps.iter().map(blob).collect() }
    }

    /// Refuses if any file was written, added or removed since the scan.
    pub fn require_unchanged(&self) -> Result<()> {
        let now = Self::scan(&self.root, &self.name, self.only.clone())?.stamps;
        match now.keys().chain(self.stamps.keys()).find(|path| now.get(*path) != self.stamps.get(*path)) {
            Some(path) => Err(DiskBlob::changed(&Files::name_of(&self.name, path))),
            None => Ok(()),
        }
    }
}
