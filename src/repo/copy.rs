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

    /// Like [`Stamp::is_renamed`], but a crash may have cut it short.
    pub fn is_same_write(&self, earlier: &Self) -> bool {
        Self { size: earlier.size, ..*self }.is_renamed(earlier)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Copy {
    /// What messages call it.
    pub name: String,
    pub root: PathBuf,
    /// By relative path. Links are followed.
    pub stamps: BTreeMap<String, Stamp>,
    /// Entries that cannot be stored, each with the reason. They make a copy modified.
    pub unusable: BTreeMap<String, &'static str>,
    /// The only files that count, if not all do.
    only: Option<Vec<String>>,
}

/// Where a relative path lies. The empty one is the root itself.
pub fn file_at(root: &Path, relative: &str) -> PathBuf {
    if relative.is_empty() { root.into() } else { root.join(relative) }
}

/// Bookkeeping by git, by Hub clients and by scruple is not part of a model.
pub fn is_bookkeeping(entry: &walkdir::DirEntry) -> bool {
    let name = entry.file_name().to_string_lossy();
    entry.depth() > 0
        && (name == ".git" || name.starts_with(TEMPORARY_PREFIX) || entry.path().ends_with(".cache/huggingface"))
}

impl Copy {
    /// Lists the files. There are none if nothing is at `root`.
    pub fn scan(root: &Path, name: &str, only: Option<Vec<String>>) -> Result<Self> {
        let (mut stamps, mut unusable) = (BTreeMap::new(), BTreeMap::new());
        let is_wanted = |path: &Path| {
            only.as_ref().is_none_or(|only| only.iter().any(|wanted| file_at(root, wanted).starts_with(path)))
        };
        let entries = walkdir::WalkDir::new(root)
            .follow_links(true)
            .into_iter()
            .filter_entry(|entry| !is_bookkeeping(entry) && is_wanted(entry.path()));
        for entry in entries.take_while(|_| root.exists()) {
            let path =
                entry.as_ref().map_or_else(|error| error.path().unwrap_or(root), |entry| entry.path()).to_owned();
            let relative = path.strip_prefix(root).unwrap_or(&path).to_string_lossy().into_owned();
            match entry.and_then(|entry| entry.metadata()) {
                _ if !is_wanted(&path) => {}
                Err(_) if path.is_symlink() => {
                    _ = unusable.insert(relative, "it is a link that leads nowhere, or in a circle")
                }
                Err(error) => return Err(std::io::Error::from(error)).cannot("read", &path),
                Ok(found) if found.is_dir() => {}
                Ok(found) if !found.is_file() => _ = unusable.insert(relative, "it is not a regular file"),
                Ok(found) if file_at(root, &relative) == path && (relative.is_empty() || is_safe_path(&relative)) => {
                    _ = stamps.insert(relative, Stamp::from(&found))
                }
                Ok(_) => _ = unusable.insert(relative, "its name is not UTF-8, or holds a backslash or a line break"),
            }
            if stamps.len() > MAX_FILES {
                return Err(Error::input(format!("{name} holds over {MAX_FILES} files"))
                    .hint("add its subfolders one by one, or archive them"));
            }
        }
        Ok(Self { name: name.into(), root: root.into(), stamps, unusable, only })
    }

    pub fn is_absent(&self) -> bool {
        self.stamps.is_empty()
    }

    pub fn require_storable(self) -> Result<Self> {
        if let Some((path, why)) = self.unusable.first_key_value() {
            return Err(Error::input(format!("cannot store {}", Files::name_of(&self.name, path)))
                .cause(why)
                .hint("mend it, or move it out of the folder"));
        }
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
        Files { name: self.name.clone(), entries: self.stamps.iter().map(blob).collect(), weights: None }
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
