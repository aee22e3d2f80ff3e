//! Reads stored files by range, checking each block's hash on the way.

use std::collections::VecDeque;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use super::cut::{BlockList, BlockRef};
use super::{Location, Store, codec};
use crate::format::{Blob, Files};
use crate::parallel::{lock, pipeline};
use crate::progress::{Progress, Task, Unit};
use crate::record::{Artifact, BlockId, FileEntry};
use crate::{Error, Fault, IoContext, Result};

const REPAIR_HINT: &str = "run `scruple fsck` to list what is affected; adding an intact copy again repairs it";

impl Location {
    fn damaged(&self, why: &str) -> Error {
        Error::damage(format!("{} is damaged", lock(&self.pack).display()))
            .cause(format!("block {} {why}", self.entry.id.short()))
            .hint(REPAIR_HINT)
    }

    /// Decodes without hashing, for a caller that has the right bytes to compare with.
    pub(super) fn decode(&self, block: &mut [u8]) -> Result<()> {
        let path = lock(&self.pack).clone();
        let mut encoded = vec![0; self.entry.stored as usize];
        File::open(&path).and_then(|file| file.read_exact_at(&mut encoded, self.entry.offset)).map_err(|error| {
            Error::environment(format!("cannot read {}", path.display())).cause(error).hint(REPAIR_HINT)
        })?;
        codec::decode(&encoded, block).ok_or_else(|| self.damaged("does not decode"))
    }

    pub(super) fn read(&self, block: &mut [u8]) -> Result<()> {
        self.decode(block)?;
        if BlockRef::of(block).id == self.entry.id { Ok(()) } else { Err(self.damaged("does not match its hash")) }
    }
}

impl Store {
    /// Tries each encoding of the block until one is sound.
    fn read_block(&self, id: BlockId, block: &mut [u8]) -> Result<()> {
        let mut failure = None;
        for location in self.locations(id)? {
            match location.read(block) {
                Ok(()) => return Ok(()),
                Err(error) => failure = Some(error),
            }
        }
        Err(failure.unwrap_or_else(|| {
            Error::damage(format!("block {} is missing from the store", id.short())).hint(REPAIR_HINT)
        }))
    }

    /// The block list of a file, or `None` if the store does not have the file.
    pub(super) fn list(&self, file: BlockId) -> Result<Option<BlockList>> {
        let Some(location) = self.locations(file)?.pop() else { return Ok(None) };
        let mut bytes = vec![0; location.entry.size as usize];
        self.read_block(file, &mut bytes)?;
        BlockList::parse(&bytes).map(Some).ok_or_else(|| location.damaged("is not a block list"))
    }

    /// The block list of a file, if the list is sound and the store has every block in it.
    pub(super) fn whole_list(&self, file: BlockId) -> Result<Option<BlockList>> {
        let list = match self.list(file) {
            Err(error) if error.fault == Fault::Damage => None,
            other => other?,
        };
        let index = self.index()?;
        Ok(list.filter(|list| list.blocks.iter().all(|block| index.blocks.contains_key(&block.id))))
    }

    /// Whether every block of the file is listed in a pack. No weights are read.
    pub fn has_file(&self, file: BlockId) -> Result<bool> {
        Ok(self.whole_list(file)?.is_some())
    }

    pub fn has(&self, artifact: &Artifact) -> Result<bool> {
        artifact.files.iter().try_fold(true, |all, file| Ok(all && self.has_file(file.id)?))
    }

    /// Opens a stored artifact. `name` is what messages call it.
    pub fn files(self: &Arc<Self>, artifact: &Artifact, name: &str) -> Result<Files> {
        let open = |file: &FileEntry| -> Result<(String, Arc<dyn Blob>)> {
            let name = Files::name_of(name, &file.path);
            let list = self.list(file.id).map_err(|error| error.within(format!("cannot read {name}")))?;
            let Some(list) = list else { return Err(self.absent(artifact, &name)?) };
            let blob = StoredFile { store: self.clone(), name, list };
            Ok((file.path.clone(), Arc::new(blob)))
        };
        Ok(Files { name: name.into(), entries: artifact.files.iter().map(open).collect::<Result<_>>()? })
    }

    fn absent(&self, artifact: &Artifact, name: &str) -> Result<Error> {
        let message = format!("the store does not hold {name}");
        if !self.has_held(artifact.id) {
            return Ok(Error::input(message)
                .cause("git carries records, not weights")
                .hint("add or import a copy of it, or run the command that built it"));
        }
        let lost = self.index()?.unreadable.first().cloned().unwrap_or(Error::damage("a pack has been removed"));
        Ok(Error { hint: lost.hint.clone().or(Some(REPAIR_HINT.into())), ..lost.within(message) })
    }

    /// Whether every block of the file can be read back. Unlike [`Store::has_file`], this reads them.
    pub fn confirm(self: &Arc<Self>, file: BlockId, name: &str, progress: &dyn Progress) -> Result<bool> {
        let Some(list) = self.whole_list(file)? else { return Ok(false) };
        let task = Task::begin(progress, &format!("Checking the stored {name}"), list.size(), Unit::Bytes);
        match stream(&StoredFile { store: self.clone(), name: name.into(), list }, &task, |_| Ok(())) {
            Err(error) if error.fault == Fault::Damage => Ok(false),
            read => read.map(|()| true),
        }
    }
}

struct StoredFile {
    store: Arc<Store>,
    name: String,
    list: BlockList,
}

/// Blocks that were lately read in part. The rest of each is usually wanted next.
#[derive(Default)]
pub(super) struct Recent(Mutex<VecDeque<(BlockRef, Arc<Vec<u8>>)>>);

impl Recent {
    fn get(&self, block: BlockRef) -> Option<Arc<Vec<u8>>> {
        lock(&self.0).iter().find(|(known, _)| *known == block).map(|(_, bytes)| bytes.clone())
    }

    fn keep(&self, block: BlockRef, bytes: Vec<u8>) -> Arc<Vec<u8>> {
        let (mut recent, bytes) = (lock(&self.0), Arc::new(bytes));
        recent.truncate(12 * rayon::current_num_threads());
        recent.push_front((block, bytes.clone()));
        bytes
    }
}

impl Blob for StoredFile {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.list.size()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let end = offset + buffer.len() as u64;
        self.list
            .overlapping(offset..end)
            .try_for_each(|(start, block)| {
                let (from, to) = (offset.max(start), end.min(start + u64::from(block.size)));
                let target = &mut buffer[(from - offset) as usize..(to - offset) as usize];
                let whole = match self.store.recent.get(block) {
                    Some(bytes) => bytes,
                    None if target.len() == block.size as usize => return self.store.read_block(block.id, target),
                    None => {
                        let mut bytes = vec![0; block.size as usize];
                        self.store.read_block(block.id, &mut bytes)?;
                        self.store.recent.keep(block, bytes)
                    }
                };
                target.copy_from_slice(&whole[(from - start) as usize..(to - start) as usize]);
                Ok(())
            })
            .map_err(|error| error.within(format!("cannot read {}", self.name)))
    }

    fn stored_id(&self) -> Option<BlockId> {
        Some(self.list.id())
    }

    fn natural_cuts(&self) -> Vec<u64> {
        self.list.overlapping(0..self.size()).map(|(offset, _)| offset).collect()
    }
}

/// Reads a blob in parallel and hands its bytes over in order.
fn stream(blob: &dyn Blob, task: &Task, mut sink: impl FnMut(&[u8]) -> Result<()> + Send) -> Result<()> {
    let mut cuts = blob.natural_cuts();
    cuts.push(blob.size());
    let read = |index: usize| blob.read_vec(cuts[index], (cuts[index + 1] - cuts[index]) as usize);
    pipeline(cuts.len() - 1, read, |_, bytes| {
        task.advance(bytes.len() as u64);
        sink(&bytes)
    })
}

/// Writes a blob to a new file, which is not synced.
pub fn write_file(blob: &dyn Blob, path: &Path, task: &Task) -> Result<File> {
    let mut file = File::create_new(path).cannot("create", path)?;
    stream(blob, task, |bytes| file.write_all(bytes).cannot("write", path))?;
    Ok(file)
}
