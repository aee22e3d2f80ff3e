//! Reads stored files by range, checking each block's hash on the way.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::cut::{BlockList, BlockRef};
use super::index::{Location, MAX_VISITS};
use super::{Store, codec};
use crate::format::{Blob, Files};
use crate::parallel::{lock, pipeline};
use crate::progress::{Progress, Task, Unit};
use crate::record::{Artifact, BlockId, FileEntry};
use crate::tensor::BLOCK_ELEMENTS;
use crate::{Error, Fault, IoContext, Result};

const REPAIR_HINT: &str =
    "run `scruple fsck` to list what is affected; `scruple pull --repair`, or `add` on an intact copy, repairs it";

/// A base is a block of floats.
const MAX_BASE_BYTES: usize = 4 * BLOCK_ELEMENTS;

/// Decoded bytes that match their id.
pub struct Block {
    pub id: BlockId,
    /// Of the encoding that they came from.
    pub level: u8,
    pub bytes: Vec<u8>,
}

impl Block {
    pub fn bytes_of(blocks: &[Arc<Self>]) -> Vec<&[u8]> {
        blocks.iter().map(|block| &block.bytes[..]).collect()
    }
}

fn missing(id: BlockId) -> Error {
    Error::damage(format!("block {} is missing from the store", id.short())).hint(REPAIR_HINT)
}

/// The first success, or else the last failure.
fn first_sound<T>(id: BlockId, attempts: impl Iterator<Item = Result<T>>) -> Result<T> {
    let mut failure = None;
    for attempt in attempts {
        match attempt {
            Err(error) => failure = Some(error),
            sound => return sound,
        }
    }
    Err(failure.unwrap_or_else(|| missing(id)))
}

impl Location {
    fn damaged(&self, why: &str) -> Error {
        Error::damage(format!("{} is damaged", lock(&self.pack.path).display()))
            .cause(format!("block {} {why}", self.entry.id.short()))
            .hint(REPAIR_HINT)
    }

    pub(super) fn encoded(&self) -> Result<Vec<u8>> {
        let path = lock(&self.pack.path).clone();
        let mut encoded = vec![0; self.entry.stored as usize];
        File::open(&path).and_then(|file| file.read_exact_at(&mut encoded, self.entry.offset)).map_err(|error| {
            Error::environment(format!("cannot read {}", path.display())).cause(error).hint(REPAIR_HINT)
        })?;
        Ok(encoded)
    }

    /// Decodes without hashing, for a caller that has the right bytes to compare with.
    pub(super) fn decode(&self, encoded: &[u8], bases: &[Arc<Block>], block: &mut [u8]) -> Result<()> {
        codec::decode(encoded, &Block::bytes_of(bases), block).ok_or_else(|| self.damaged("does not decode"))
    }

    fn decode_checked(&self, encoded: &[u8], bases: &[Arc<Block>], block: &mut [u8]) -> Result<()> {
        self.decode(encoded, bases, block)?;
        if BlockRef::of(block).id == self.entry.id { Ok(()) } else { Err(self.damaged("does not match its hash")) }
    }

    /// The block, unless these bytes are not its encoding.
    pub(super) fn check(&self, encoded: &[u8], bases: &[Arc<Block>]) -> Result<Vec<u8>> {
        let mut block = vec![0; self.entry.size as usize];
        self.decode_checked(encoded, bases, &mut block).map(|()| block)
    }

    pub(super) fn read(&self, bases: &[Arc<Block>]) -> Result<Block> {
        Ok(Block { id: self.entry.id, level: self.entry.level, bytes: self.check(&self.encoded()?, bases)? })
    }
}

impl Store {
    pub(super) fn bases(&self, location: &Location) -> Result<Vec<Arc<Block>>> {
        self.bases_within(location, &mut { MAX_VISITS })
    }

    fn bases_within(&self, location: &Location, visits: &mut u32) -> Result<Vec<Arc<Block>>> {
        *visits = visits.checked_sub(1).ok_or_else(|| location.damaged("rests on too many others"))?;
        let base = |&id| {
            let base = self.block_below(id, location.entry.level, visits)?;
            if base.bytes.len() > MAX_BASE_BYTES {
                Err(location.damaged("rests on no block of floats"))
            } else {
                Ok(base)
            }
        };
        location.entry.bases.iter().map(base).collect()
    }

    fn block_below(&self, id: BlockId, level: u8, visits: &mut u32) -> Result<Arc<Block>> {
        if let Some(block) = self.recent.get(id).filter(|block| block.level < level) {
            return Ok(block);
        }
        let usable = self.locations(id)?.into_iter().filter(|location| location.entry.level < level);
        let block =
            Arc::new(first_sound(id, usable.map(|location| location.read(&self.bases_within(&location, visits)?)))?);
        self.recent.keep(&block);
        Ok(block)
    }

    /// Tries each encoding of the block until one is sound, and remembers the result for a while.
    pub(super) fn block(&self, id: BlockId) -> Result<Arc<Block>> {
        self.block_below(id, u8::MAX, &mut { MAX_VISITS })
    }

    fn read_once(&self, id: BlockId, block: &mut [u8]) -> Result<()> {
        let read = |location: &Location| location.decode_checked(&location.encoded()?, &self.bases(location)?, block);
        first_sound(id, self.locations(id)?.iter().map(read))
    }

    /// The block list of a file, or `None` if the store does not have the file.
    pub(super) fn list(&self, file: BlockId) -> Result<Option<BlockList>> {
        let Some(location) = self.locations(file)?.pop() else { return Ok(None) };
        BlockList::parse(&self.block(file)?.bytes).map(Some).ok_or_else(|| location.damaged("is not a block list"))
    }

    /// The block list of a file, if the list is sound and the store has every block in it.
    pub(super) fn whole_list(&self, file: BlockId) -> Result<Option<BlockList>> {
        let list = match self.list(file) {
            Err(error) if error.fault == Fault::Damage => None,
            other => other?,
        };
        let index = self.index()?;
        Ok(list.filter(|list| list.blocks.iter().all(|block| index.is_whole(block.id))))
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
        // Another process may have stored it since the packs were listed.
        if self.has_held(artifact.id) && !self.has(artifact)? {
            self.refresh(&mut *self.index()?)?;
        }
        if !lock(&self.remotes).is_empty() {
            self.obtain(artifact, name, false)?;
        }
        let open = |file: &FileEntry| -> Result<(String, Arc<dyn Blob>)> {
            let name = Files::name_of(name, &file.path);
            let list = self.list(file.id).map_err(|error| error.within(format!("cannot read {name}")))?;
            let Some(list) = list else { return Err(self.absent(artifact, &name)?) };
            let blob = StoredFile { store: self.clone(), name, list, copy: self.spooled(file.id) };
            Ok((file.path.clone(), Arc::new(blob)))
        };
        Ok(Files {
            name: name.into(),
            entries: artifact.files.iter().map(open).collect::<Result<_>>()?,
            weights: artifact.weights,
        })
    }

    /// Opens one stored file.
    pub fn file(self: &Arc<Self>, id: BlockId, name: &str) -> Result<Arc<dyn Blob>> {
        let list = self.list(id)?.ok_or_else(|| missing(id))?;
        Ok(Arc::new(StoredFile { store: self.clone(), name: name.into(), list, copy: None }))
    }

    fn absent(&self, artifact: &Artifact, name: &str) -> Result<Error> {
        let message = format!("the store does not hold {name}");
        if self.is_forgotten(artifact.id) {
            return Ok(Error::input(message)
                .cause("it was released with `scruple forget`")
                .hint("add a copy of it, or if scruple built it, run `scruple rebuild`"));
        }
        if !self.has_held(artifact.id) {
            return Ok(Error::input(message)
                .cause("git carries records, not weights")
                .hint("have it pushed to a remote, add or import a copy of it, or run the command that built it"));
        }
        let lost = self
            .index()?
            .unreadable
            .first()
            .map_or(Error::damage("a pack has been removed"), |(_, error)| error.clone());
        Ok(Error { hint: lost.hint.clone().or(Some(REPAIR_HINT.into())), ..lost.within(message) })
    }

    /// Whether every block of the file can be read back. Unlike [`Store::has_file`], this reads them.
    pub fn confirm(self: &Arc<Self>, file: BlockId, name: &str, progress: &dyn Progress) -> Result<bool> {
        let Some(list) = self.whole_list(file)? else { return Ok(false) };
        let task = Task::begin(progress, &format!("Checking the stored {name}"), list.size(), Unit::Bytes);
        match stream(&StoredFile { store: self.clone(), name: name.into(), list, copy: None }, &task, |_| Ok(())) {
            Err(error) if error.fault == Fault::Damage => Ok(false),
            read => read.map(|()| true),
        }
    }
}

struct StoredFile {
    store: Arc<Store>,
    name: String,
    list: BlockList,
    /// A plain copy, until checkout takes it.
    copy: Option<PathBuf>,
}

impl Blob for StoredFile {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.list.size()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        if self
            .copy
            .as_ref()
            .is_some_and(|copy| File::open(copy).and_then(|file| file.read_exact_at(buffer, offset)).is_ok())
        {
            return Ok(());
        }
        let end = offset + buffer.len() as u64;
        self.list
            .overlapping(offset..end)
            .try_for_each(|(start, block)| {
                let (from, to) = (offset.max(start), end.min(start + u64::from(block.size)));
                let target = &mut buffer[(from - offset) as usize..(to - offset) as usize];
                if target.len() == block.size as usize && !self.store.is_storing.load(Ordering::Relaxed) {
                    return self.store.read_once(block.id, target);
                }
                let whole = self.store.block(block.id)?;
                let part = whole.bytes.get((from - start) as usize..(to - start) as usize);
                target.copy_from_slice(
                    part.filter(|_| whole.bytes.len() == block.size as usize).ok_or_else(|| missing(block.id))?,
                );
                Ok(())
            })
            .map_err(|error| error.within(format!("cannot read {}", self.name)))
    }

    fn stored_id(&self) -> Option<BlockId> {
        Some(self.list.id())
    }

    fn stored_block(&self, range: Range<u64>) -> Option<BlockId> {
        let (offset, block) = self.list.overlapping(range.clone()).next()?;
        (range == (offset..offset + u64::from(block.size))).then_some(block.id)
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
