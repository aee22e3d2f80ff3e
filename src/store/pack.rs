//! A pack: encoded blocks, then their index, then a trailer. `docs/format.md` specifies the bytes.
//!
//! A pack carries its own index, so one rename publishes it whole.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use super::sketch::Sketch;
use crate::record::BlockId;
use crate::{Error, IoContext, Result};

pub const EXTENSION: &str = "pack";
const MAGIC: &[u8; 8] = b"SCRUPACK";
const VERSION: u32 = 1;
/// The part of an entry that every one has.
const ENTRY_BYTES: usize = 51;
const TRAILER_BYTES: usize = 48;

/// The largest block is the block list of a file; this allows a file of about 2 TB.
pub const MAX_BLOCK_BYTES: u32 = 1 << 28;

/// The most blocks that are decoded to read one.
pub const MAX_LEVEL: u8 = 24;

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub id: BlockId,
    pub offset: u64,
    pub stored: u32,
    pub size: u32,
    /// Each base must have an encoding of a lower level.
    pub level: u8,
    pub bases: Box<[BlockId]>,
    pub sketch: Option<Box<Sketch>>,
}

impl Entry {
    /// The bytes that it takes in a pack, with its place in the index.
    pub fn footprint(&self) -> u64 {
        let listed = ENTRY_BYTES + size_of_val(&*self.bases) + self.sketch.as_ref().map_or(0, |_| Sketch::BYTES);
        u64::from(self.stored) + listed as u64
    }

    fn write(&self, bytes: &mut Vec<u8>) {
        bytes.extend(self.id.0);
        bytes.extend(self.offset.to_le_bytes());
        bytes.extend(self.stored.to_le_bytes());
        bytes.extend(self.size.to_le_bytes());
        bytes.extend([self.level, self.bases.len() as u8, self.sketch.is_some().into()]);
        bytes.extend(self.bases.iter().flat_map(|base| base.0));
        self.sketch.iter().for_each(|sketch| sketch.write(bytes));
    }

    /// Takes one entry from the front of an index.
    fn parse(index: &mut &[u8], data_end: u64) -> Option<Self> {
        let bytes = index.split_off(..ENTRY_BYTES)?;
        let [level, bases, has_sketch] = field(bytes, 48);
        let entry = Self {
            id: BlockId(field(bytes, 0)),
            offset: u64::from_le_bytes(field(bytes, 32)),
            stored: u32::from_le_bytes(field(bytes, 40)),
            size: u32::from_le_bytes(field(bytes, 44)),
            level,
            bases: index.split_off(..32 * usize::from(bases))?.as_chunks().0.iter().copied().map(BlockId).collect(),
            sketch: if has_sketch == 0 { None } else { Some(Sketch::parse(index.split_off(..Sketch::BYTES)?)?.into()) },
        };
        let is_inside = entry.offset.checked_add(entry.stored.into())? <= data_end;
        let is_modest = entry.size.max(entry.stored.saturating_sub(1)) <= MAX_BLOCK_BYTES && level <= MAX_LEVEL;
        (is_inside && is_modest && bases < level).then_some(entry)
    }
}

/// It covers the version, which tells a newer format from a flipped bit.
fn checksum(index: &[u8], version: u32) -> blake3::Hash {
    blake3::Hasher::new().update(index).update(&version.to_le_bytes()).finalize()
}

/// The index and trailer that end a pack, and the pack's name.
pub fn ending(entries: &[Arc<Entry>]) -> (Vec<u8>, String) {
    let mut bytes = Vec::new();
    entries.iter().for_each(|entry| entry.write(&mut bytes));
    let index_bytes = bytes.len() as u32;
    let checksum = checksum(&bytes, VERSION);
    bytes.extend(checksum.as_bytes());
    bytes.extend(index_bytes.to_le_bytes());
    bytes.extend(VERSION.to_le_bytes());
    bytes.extend(MAGIC);
    (bytes, format!("{}.{EXTENSION}", checksum.to_hex()))
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    std::array::from_fn(|i| bytes[offset + i])
}

pub fn read_index(path: &Path) -> Result<Vec<Arc<Entry>>> {
    let file = File::open(path).cannot("read", path)?;
    parse_index(&path.to_string_lossy(), file.metadata().cannot("read", path)?.len(), |range| {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        file.read_exact_at(&mut bytes, range.start).cannot("read", path).map(|()| bytes)
    })
}

/// `read` gives ranges of a pack of this size, wherever it is.
pub fn parse_index(
    name: &str,
    size: u64,
    mut read: impl FnMut(Range<u64>) -> Result<Vec<u8>>,
) -> Result<Vec<Arc<Entry>>> {
    let damaged = |why: &str| Error::damage(format!("{name} is damaged")).cause(why);
    let index_end = size.checked_sub(TRAILER_BYTES as u64).ok_or_else(|| damaged("it is too short"))?;
    let trailer = read(index_end..size)?;
    if !trailer.ends_with(MAGIC) {
        return Err(damaged("its trailer is missing"));
    }
    let index_bytes = u64::from(u32::from_le_bytes(field(&trailer, 32)));
    let data_end = index_end.checked_sub(index_bytes).ok_or_else(|| damaged("its index does not fit in it"))?;
    let index = read(data_end..index_end)?;
    let version = u32::from_le_bytes(field(&trailer, 36));
    if checksum(&index, version) != field::<32>(&trailer, 0) {
        return Err(damaged("its index does not match its checksum"));
    }
    if version != VERSION {
        let message = format!("{name} has pack format {version}, but this scruple reads {VERSION}");
        return Err(Error::input(message).hint("upgrade scruple"));
    }
    let (mut entries, mut rest) = (Vec::new(), &index[..]);
    while !rest.is_empty() {
        entries.push(Entry::parse(&mut rest, data_end).ok_or_else(|| damaged("its index is not valid"))?.into());
    }
    Ok(entries)
}
