//! The one way into the store: read, hash, compress and check each block, in a single pass.

use std::collections::HashMap;
use std::sync::atomic::Ordering;

use sha2::Digest;

use super::Store;
use super::batch::Batch;
use super::codec::Content;
use super::cut::{self, BlockList, BlockRef, Piece};
use super::home::{free_space, require_space};
use super::sketch::Relatives;
use super::spool::Spool;
use crate::Result;
use crate::format::{Blob, Container, Files, Layout, weight_paths};
use crate::parallel::{lock, pipeline};
use crate::progress::{Progress, Task, Unit};
use crate::record::{Artifact, BlockId, FileEntry, Kind, Sha256, artifact_id};

/// How many pieces are encoded on trial when the disk might be too small.
const TRIAL_PIECES: usize = 32;

#[derive(Default)]
pub struct Intake {
    /// Files that the caller knows to be unchanged, by path. They are not read if the store has them.
    pub known: HashMap<String, FileEntry>,
    /// Whether the files will be checked out on the store's disk.
    pub wants_copy: bool,
}

fn pieces_of(files: &[(&dyn Blob, &Layout)]) -> Vec<(usize, Piece)> {
    let of_file = |(file, (blob, layout)): (usize, &(&dyn Blob, &Layout))| {
        cut::pieces(layout, blob.size()).into_iter().map(move |piece| (file, piece))
    };
    files.iter().enumerate().flat_map(of_file).collect()
}

/// Hashes the blocks of `files` in parallel. `each_piece` may do more with them on their worker;
/// `in_order` sees each file's bytes in order.
fn scan(
    files: &[(&dyn Blob, &Layout)],
    task: &Task,
    each_piece: impl Fn(usize, &Piece, &[(BlockRef, &[u8])]) -> Result<()> + Sync,
    mut in_order: impl FnMut(usize, &[u8]) + Send,
) -> Result<Vec<BlockList>> {
    let pieces = pieces_of(files);
    let mut lists = vec![BlockList::default(); files.len()];
    let produce = |index: usize| {
        let (file, piece) = &pieces[index];
        let bytes = piece.read(files[*file].0)?;
        let blocks: Vec<_> = piece.blocks(&bytes).into_iter().map(|bytes| (BlockRef::of(bytes), bytes)).collect();
        each_piece(*file, piece, &blocks)?;
        let blocks: Vec<_> = blocks.into_iter().map(|(block, _)| block).collect();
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
    pub fn put(&self, files: &Files, intake: &Intake, label: &str, progress: &dyn Progress) -> Result<Artifact> {
        let layouts = files.entries.values().map(|blob| Layout::read(&**blob)).collect::<Result<Vec<_>>>()?;
        let mut reused = Vec::new();
        let mut unread = Vec::new();
        for ((path, blob), layout) in files.entries.iter().zip(&layouts) {
            if let (Container::Unsupported(why), Some(_)) = (&layout.container, Layout::format_named_by(blob.name())) {
                progress.warn(&format!("{} is stored as plain bytes, not tensor by tensor: {why}", blob.name()));
            }
            reused.push(match intake.known.get(path) {
                Some(entry) => self.whole_list(entry.id)?.map(|list| (list, entry.sha256)),
                None => None,
            });
            if matches!(reused.last(), Some(None)) {
                unread.push((&**blob, layout));
            }
        }

        let bytes = unread.iter().map(|(blob, _)| blob.size()).sum();
        let temporary = self.temporary_folder()?;
        let relatives = Relatives::new(self.index()?.packs().iter().flat_map(|pack| &pack.entries));
        self.require_room(&unread, intake, &relatives)?;

        let (batch, task) = (Batch::new(&temporary, bytes)?, Task::begin(progress, label, bytes, Unit::Bytes));
        let mut spool = intake.wants_copy.then(|| Spool::within(&temporary)).transpose()?;
        let keep = |block: BlockRef, bytes: &[u8], content, hint| {
            let encoded =
                if batch.claim(block.id) { self.encode(block, bytes, content, hint, &relatives)? } else { None };
            encoded.map_or(Ok(()), |encoded| batch.write(encoded.entry, &encoded.bytes))
        };
        let keep_piece = |file: usize, piece: &Piece, blocks: &[(BlockRef, &[u8])]| {
            let mut offset = piece.range.start;
            for &(block, bytes) in blocks {
                spool.iter().try_for_each(|spool| spool.write_at(file, offset, bytes))?;
                keep(block, bytes, piece.content, unread[file].0.hint(piece.range.clone()))?;
                offset += bytes.len() as u64;
            }
            Ok(())
        };
        let mut digests = vec![sha2::Sha256::new(); unread.len()];
        self.is_storing.store(true, Ordering::Relaxed);
        let lists = scan(&unread, &task, keep_piece, |file, bytes| digests[file].update(bytes));
        self.is_storing.store(false, Ordering::Relaxed);
        let lists = lists?;
        for (file, list) in lists.iter().enumerate() {
            let bytes = list.to_bytes();
            let block = BlockRef::of(&bytes);
            keep(block, &bytes, Content::Other, None)?;
            spool.iter_mut().for_each(|spool| _ = spool.files.insert(block.id, file));
        }
        let pending = batch.finish()?;
        self.index().map(|mut index| pending.packs().into_iter().for_each(|pack| index.add(pack)))?;
        if spool.is_some() {
            *lock(&self.spool) = spool;
        }

        let mut read = lists.into_iter().zip(digests).map(|(list, digest)| (list, Sha256(digest.finalize().into())));
        let stored: Vec<_> = reused.into_iter().filter_map(|reused| reused.or_else(|| read.next())).collect();
        let artifact = describe(files, &layouts, &stored);
        lock(&self.pending).push((artifact.clone(), pending));
        Ok(artifact)
    }

    /// Refuses now what would fill the disk later. A result may take anything from nothing to its
    /// full size, so where that matters a sample of it is encoded to find out.
    fn require_room(&self, files: &[(&dyn Blob, &Layout)], intake: &Intake, relatives: &Relatives) -> Result<()> {
        let bytes: u64 = files.iter().map(|(blob, _)| blob.size()).sum();
        let copy = if intake.wants_copy { bytes } else { 0 };
        if bytes.saturating_add(copy) <= free_space(&self.root) {
            return Ok(());
        }
        let (pieces, mut tried, mut cost) = (pieces_of(files), 1, 0);
        for (file, piece) in pieces.iter().step_by(pieces.len().div_ceil(TRIAL_PIECES).max(1)) {
            let blob = files[*file].0;
            for bytes in piece.blocks(&piece.read(blob)?) {
                let encoded =
                    self.encode(BlockRef::of(bytes), bytes, piece.content, blob.hint(piece.range.clone()), relatives)?;
                (tried, cost) = (tried + bytes.len(), cost + encoded.map_or(0, |encoded| encoded.entry.footprint()));
            }
        }
        let hint =
            "free some space with `scruple drop`, `forget` and `gc`, or move the store with `scruple init --store DIR`";
        require_space(&self.root, copy + (bytes as f64 * cost as f64 / tried as f64) as u64, hint)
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
            if layouts.iter().any(|layout| matches!(&layout.container, Container::Gguf(keys) if keys.is_imatrix())) =>
        {
            Kind::Data
        }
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
