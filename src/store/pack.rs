//! A pack: encoded blocks, then their index, then a trailer. `docs/format.md` specifies the bytes.
//!
//! A pack carries its own index, so one rename publishes it whole.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::record::BlockId;
use crate::{Error, IoContext, Result};

pub const EXTENSION: &str = "pack";
const MAGIC: &[u8; 8] = b"SCRUPACK";
const VERSION: u32 = 1;
const ENTRY_BYTES: usize = 48;
const TRAILER_BYTES: usize = 48;

/// The largest block is the block list of a file; this allows a file of about 2 TB.
pub const MAX_BLOCK_BYTES: u32 = 1 << 28;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Entry {
    pub id: BlockId,
    pub offset: u64,
    pub stored: u32,
    pub size: u32,
}

/// The index and trailer that end a pack, and the pack's name.
pub fn ending(entries: &[Entry]) -> (Vec<u8>, String) {
    let mut bytes = Vec::with_capacity(entries.len() * ENTRY_BYTES + TRAILER_BYTES);
    for entry in entries {
        bytes.extend(entry.id.0);
        bytes.extend(entry.offset.to_le_bytes());
        bytes.extend(entry.stored.to_le_bytes());
        bytes.extend(entry.size.to_le_bytes());
    }
    let checksum = blake3::hash(&bytes);
    bytes.extend(checksum.as_bytes());
    bytes.extend((entries.len() as u32).to_le_bytes());
    bytes.extend(VERSION.to_le_bytes());
    bytes.extend(MAGIC);
    (bytes, format!("{}.{EXTENSION}", checksum.to_hex()))
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    std::array::from_fn(|i| bytes[offset + i])
}

pub fn read_index(path: &Path) -> Result<Vec<Entry>> {
    let damaged = |why: &str| Error::damage(format!("{} is damaged", path.display())).cause(why);
    let file = File::open(path).cannot("read", path)?;
    let size = file.metadata().cannot("read", path)?.len();
    let index_end = size.checked_sub(TRAILER_BYTES as u64).ok_or_else(|| damaged("it is too short"))?;
    let mut trailer = [0; TRAILER_BYTES];
    file.read_exact_at(&mut trailer, index_end).cannot("read", path)?;
    if !trailer.ends_with(MAGIC) {
        return Err(damaged("its trailer is missing"));
    }
    let version = u32::from_le_bytes(field(&trailer, 36));
    if version != VERSION {
        return Err(Error::input(format!(
            "{} has pack format {version}, but this scruple reads {VERSION}",
            path.display()
        ))
        .hint("upgrade scruple"));
    }
    let index_bytes = u64::from(u32::from_le_bytes(field(&trailer, 32))) * ENTRY_BYTES as u64;
    let data_end = index_end.checked_sub(index_bytes).ok_or_else(|| damaged("its index does not fit in it"))?;
    let mut index = vec![0; index_bytes as usize];
    file.read_exact_at(&mut index, data_end).cannot("read", path)?;
    if blake3::hash(&index) != field::<32>(&trailer, 0) {
        return Err(damaged("its index does not match its checksum"));
    }
    let parse = |bytes: &[u8; ENTRY_BYTES]| {
        let entry = Entry {
            id: BlockId(field(bytes, 0)),
            offset: u64::from_le_bytes(field(bytes, 32)),
            stored: u32::from_le_bytes(field(bytes, 40)),
            size: u32::from_le_bytes(field(bytes, 44)),
        };
        let inside = entry.offset.checked_add(entry.stored.into()).is_some_and(|end| end <= data_end);
        if inside && entry.size <= MAX_BLOCK_BYTES { Ok(entry) } else { Err(damaged("its index points outside it")) }
    };
    index.as_chunks().0.iter().map(parse).collect()
}
