//! Cuts files into canonical blocks and derives the identity keys from their hashes.
//!
//! Invariant: the cuts depend on a file's bytes alone. Every constant here is part of the format,
//! because changing one changes ids.

use std::ops::Range;

use super::codec::{Content, Float};
use crate::Result;
use crate::format::{Blob, Layout};
use crate::parallel::spans;
use crate::record::{BlockId, WeightsId};
use crate::tensor::{BLOCK_ELEMENTS, Dtype};

/// Bytes outside tensors are cut by content within windows of this size, which work in parallel.
const WINDOW_BYTES: usize = 4 << 20;
const CHUNK_BYTES: [usize; 3] = [16 << 10, 64 << 10, 256 << 10];

const LIST_MAGIC: &[u8] = b"scruple file 1\n";
const LIST_ENTRY_BYTES: usize = 36;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BlockRef {
    pub id: BlockId,
    pub size: u32,
}

impl BlockRef {
    pub fn of(bytes: &[u8]) -> Self {
        Self { id: blake3::hash(bytes).into(), size: bytes.len() as u32 }
    }
}

/// A unit of parallel work: one block of a tensor, or one window of other bytes.
pub struct Piece {
    pub range: Range<u64>,
    pub content: Content,
}

impl Piece {
    pub fn read(&self, blob: &dyn Blob) -> Result<Vec<u8>> {
        blob.read_vec(self.range.start, (self.range.end - self.range.start) as usize)
    }

    /// The blocks in this piece's bytes.
    pub fn blocks<'a>(&self, bytes: &'a [u8]) -> Vec<&'a [u8]> {
        let [min, average, max] = CHUNK_BYTES;
        match self.content {
            Content::Numbers { .. } | Content::Floats(_) => vec![bytes],
            Content::Other => fastcdc::v2020::FastCDC::new(bytes, min, average, max)
                .map(|chunk| &bytes[chunk.offset..][..chunk.length])
                .collect(),
        }
    }
}

pub fn pieces(layout: &Layout, file_size: u64) -> Vec<Piece> {
    let mut pieces = Vec::new();
    let mut add = |extent: Range<u64>, size: usize, content| {
        let piece = |span: Range<usize>| Piece {
            range: extent.start + span.start as u64..extent.start + span.end as u64,
            content,
        };
        pieces.extend(spans((extent.end - extent.start) as usize, size).map(piece));
    };
    let mut position = 0;
    for tensor in &layout.tensors {
        let dtype = tensor.info.dtype;
        let width = match dtype {
            Dtype::C64 => 4,
            _ if dtype.block_elements() == 1 => dtype.block_bytes(),
            _ => 1,
        };
        add(position..tensor.offset, WINDOW_BYTES, Content::Other);
        add(
            tensor.extent(),
            dtype.bytes_for(BLOCK_ELEMENTS),
            Float::of(dtype).map_or(Content::Numbers { width }, Content::Floats),
        );
        position = tensor.extent().end;
    }
    add(position..file_size, WINDOW_BYTES, Content::Other);
    pieces
}

/// A file as its blocks in order. The list is itself stored as a block, whose id is the file's.
#[derive(Clone, Debug, Default)]
pub struct BlockList {
    pub blocks: Vec<BlockRef>,
    /// Where each block starts.
    offsets: Vec<u64>,
    size: u64,
}

impl BlockList {
    pub fn push(&mut self, block: BlockRef) {
        self.blocks.push(block);
        self.offsets.push(self.size);
        self.size += u64::from(block.size);
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// The blocks that overlap `range`, each with its offset.
    pub fn overlapping(&self, range: Range<u64>) -> impl Iterator<Item = (u64, BlockRef)> {
        let first = self.offsets.partition_point(|&offset| offset <= range.start).saturating_sub(1);
        let placed = self.offsets[first..].iter().copied().zip(self.blocks[first..].iter().copied());
        placed.take_while(move |(offset, _)| *offset < range.end && !range.is_empty())
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let entries = self.blocks.iter().flat_map(|block| block.id.0.into_iter().chain(block.size.to_le_bytes()));
        LIST_MAGIC.iter().copied().chain(entries).collect()
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (entries, []) = bytes.strip_prefix(LIST_MAGIC)?.as_chunks::<LIST_ENTRY_BYTES>() else { return None };
        let mut list = Self::default();
        for entry in entries {
            let size = u32::from_le_bytes(*entry.last_chunk()?);
            (1..=WINDOW_BYTES as u32).contains(&size).then_some(())?;
            list.push(BlockRef { id: BlockId(*entry.first_chunk()?), size });
        }
        Some(list)
    }

    pub fn id(&self) -> BlockId {
        BlockRef::of(&self.to_bytes()).id
    }
}

/// The `weights` key of some files, each with the folder that it is in. `None` if they hold no tensors.
pub fn weights_id<'a>(files: impl IntoIterator<Item = (&'a str, &'a Layout, &'a BlockList)>) -> Option<WeightsId> {
    let mut tensors = Vec::new();
    for (folder, layout, list) in files {
        for tensor in &layout.tensors {
            let info = &tensor.info;
            let mut hasher = blake3::Hasher::new();
            hasher.update(crate::record::hash_json(&(folder, &info.name, info.dtype, &info.shape)).as_bytes());
            list.overlapping(tensor.extent()).for_each(|(_, block)| _ = hasher.update(&block.id.0));
            tensors.push(*hasher.finalize().as_bytes());
        }
    }
    tensors.sort_unstable();
    let id = blake3::Hasher::new().update(b"scruple weights 1\n").update(tensors.as_flattened()).finalize();
    (!tensors.is_empty()).then(|| id.into())
}
