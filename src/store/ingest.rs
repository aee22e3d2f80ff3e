//! The one way into the store: read, hash, compress and check each block, in a single pass.

use std::collections::HashMap;

use sha2::Digest;

use super::Store;
use super::batch::Batch;
use super::codec::{self, Content};
use super::cut::{self, BlockList, BlockRef, Piece};
use crate::format::{Blob, Container, Files, Layout, weight_paths};
use crate::parallel::{lock, pipeline};
use crate::progress::{Progress, Task, Unit};
use crate::record::{Artifact, BlockId, FileEntry, Kind, Sha256, artifact_id};
use crate::{Error, Result};

/// Files that the caller knows to be unchanged, by path. They are not read if the store has them.
pub type Known = HashMap<String, FileEntry>;

/// Hashes the blocks of `files` in parallel. `each_block` may do more with a block on its worker;
/// `in_order` sees each file's bytes in order.
fn scan(
    files: &[(&dyn Blob, &Layout)],
    task: &Task,
    each_block: impl Fn(BlockRef, &[u8], Content) -> Result<()> + Sync,
    mut in_order: impl FnMut(usize, &[u8]) + Send,
) -> Result<Vec<BlockList>> {
    let mut pieces: Vec<(usize, Piece)> = Vec::new();
    for (file, (blob, layout)) in files.iter().enumerate() {
        pieces.extend(cut::pieces(layout, blob.size()).into_iter().map(|piece| (file, piece)));
    }
    let mut lists = vec![BlockList::default(); files.len()];
    let produce = |index: usize| {
        let (file, piece) = &pieces[index];
        let bytes = piece.read(files[*file].0)?;
        let visit = |bytes: &[u8]| {
            let block = BlockRef::of(bytes);
            each_block(block, bytes, piece.content).map(|()| block)
        };
        let blocks = piece.blocks(&bytes).into_iter().map(visit).collect::<Result<Vec<_>>>()?;
        Ok((bytes, blocks))
    };
    pipeline(pieces.len(), produce, |index, (bytes, blocks)| {
        let file = pieces[index].0;
        in_order(file, &bytes);
        blocks.into_iter().for_each(|block| lists[file].push(block));
        task.advance(bytes.len() as u64);
        Ok(())
    })?;
    Ok(lists)
}

/// The ids that these files would get, without storing them. A file with a broken header has none.
pub fn file_ids(blobs: &[&dyn Blob], label: &str, progress: &dyn Progress) -> Result<Vec<Option<BlockId>>> {
    let layout = |blob: &&dyn Blob| match Layout::read(*blob) {
        Err(error) if error.fault == crate::Fault::Input => Ok(None),
        other => other.map(Some),
    };
    let layouts = blobs.iter().map(layout).collect::<Result<Vec<_>>>()?;
    let sound: Vec<_> =
        blobs.iter().zip(&layouts).filter_map(|(blob, layout)| Some((*blob, layout.as_ref()?))).collect();
    let task = Task::begin(progress, label, sound.iter().map(|(blob, _)| blob.size()).sum(), Unit::Bytes);
    let mut lists = scan(&sound, &task, |_, _, _| Ok(()), |_, _| {})?.into_iter();
    Ok(layouts.iter().map(|layout| layout.as_ref().and_then(|_| lists.next()).map(|list| list.id())).collect())
}

impl Store {
    /// Stores `files` as a pending artifact. Every header is checked before anything is written.
    pub fn put(&self, files: &Files, known: &Known, label: &str, progress: &dyn Progress) -> Result<Artifact> {
        let layouts = files.entries.values().map(|blob| Layout::read(&**blob)).collect::<Result<Vec<_>>>()?;
        let mut reused = Vec::new();
        let mut unread = Vec::new();
        for ((path, blob), layout) in files.entries.iter().zip(&layouts) {
            if let (Container::Unsupported(why), Some(_)) = (&layout.container, Layout::format_named_by(blob.name())) {
                progress.warn(&format!("{} is stored as plain bytes, not tensor by tensor: {why}", blob.name()));
            }
            reused.push(match known.get(path) {
                Some(entry) => self.whole_list(entry.id)?.map(|list| (list, entry.sha256)),
                None => None,
            });
            if matches!(reused.last(), Some(None)) {
                unread.push((&**blob, layout));
            }
        }

        let bytes = unread.iter().map(|(blob, _)| blob.size()).sum();
        let batch = Batch::new(&self.root.join("tmp"), bytes)?;
        let task = Task::begin(progress, label, bytes, Unit::Bytes);
        let mut digests = vec![sha2::Sha256::new(); unread.len()];
        let keep = |block, bytes: &[u8], content| self.keep(&batch, block, bytes, content);
        let lists = scan(&unread, &task, keep, |file, bytes| digests[file].update(bytes))?;
        for list in &lists {
            let bytes = list.to_bytes();
            keep(BlockRef::of(&bytes), &bytes, Content::Other)?;
        }
        let pending = batch.finish()?;
        let mut index = self.index()?;
        pending.packs.iter().for_each(|pack| index.add(&pack.path, &pack.entries));
        drop(index);

        let mut read = lists.into_iter().zip(digests).map(|(list, digest)| (list, Sha256(digest.finalize().into())));
        let stored: Vec<_> = reused.into_iter().filter_map(|reused| reused.or_else(|| read.next())).collect();
        let artifact = describe(files, &layouts, &stored);
        lock(&self.pending).push((artifact.id, pending));
        Ok(artifact)
    }

    fn keep(&self, batch: &Batch, block: BlockRef, bytes: &[u8], content: Content) -> Result<()> {
        if !batch.claim(block.id) {
            return Ok(());
        }
        let mut decoded = vec![0; bytes.len()];
        // The user may delete the original next, so a stored copy is trusted only after it is read.
        for location in self.locations(block.id)? {
            if location.decode(&mut decoded).is_ok() && decoded == bytes {
                return Ok(());
            }
        }
        let encoded = codec::encode(bytes, content);
        if codec::decode(&encoded, &mut decoded).is_none() || decoded != bytes {
            return Err(Error::environment(format!("block {} does not decode to what was encoded", block.id.short()))
                .hint("nothing was stored; test this machine's memory, and report the fault if it repeats"));
        }
        batch.write(block, &encoded)
    }
}

fn describe(files: &Files, layouts: &[Layout], stored: &[(BlockList, Sha256)]) -> Artifact {
    let entry = |(path, (list, sha256)): (&String, &(BlockList, Sha256))| FileEntry {
        path: path.clone(),
        size: list.size(),
        id: list.id(),
        sha256: *sha256,
    };
    // The key covers what a loader would read, and not an optimizer's state beside it. Where the
    // weights are all in subfolders, each of those is a part of the model.
    let loaded = weight_paths(files).unwrap_or_default();
    let files: Vec<_> = files.entries.keys().zip(stored).map(entry).collect();
    let parts =
        files.iter().zip(layouts).zip(stored).filter(|((file, _), _)| loaded.is_empty() || loaded.contains(&file.path));
    let weights = cut::weights_id(parts.map(|((file, layout), (list, _))| {
        (file.path.rsplit_once('/').map_or("", |(folder, _)| folder), layout, list)
    }));
    let kind = match weights {
        None => Kind::Data,
        Some(_)
            if layouts
                .iter()
                .all(|layout| layout.tensors.is_empty() || matches!(layout.container, Container::Gguf(_))) =>
        {
            Kind::Gguf
        }
        Some(_) => Kind::Model,
    };
    Artifact { id: artifact_id(files.iter().map(|file| (file.path.as_str(), file.id))), weights, kind, files }
}
