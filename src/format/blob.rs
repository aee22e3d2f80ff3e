//! Bytes that can be read by range, wherever they live: a file, the store, or a computation.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use serde_json::Value;
use sha2::Digest;

use super::Hint;
use crate::record::{BlockId, WeightsId};
use crate::text::PYTHON_MARK;
use crate::{Error, IoContext, Result, text};

pub trait Blob: Send + Sync {
    /// What messages call these bytes.
    fn name(&self) -> &str;

    fn size(&self) -> u64;

    /// Fills `buffer`, which must lie within the blob.
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()>;

    /// The file's id, if it is known without reading it.
    fn stored_id(&self) -> Option<BlockId> {
        None
    }

    /// The stored block that is exactly these bytes.
    fn stored_block(&self, _range: Range<u64>) -> Option<BlockId> {
        None
    }

    /// How these bytes, which have been read, were computed.
    fn hint(&self, _range: Range<u64>) -> Option<Hint> {
        None
    }

    /// The offsets, from zero, that divide the blob into pieces which are cheap to read on their own.
    fn natural_cuts(&self) -> Vec<u64> {
        (0..self.size()).step_by(1 << 20).collect()
    }

    fn read_vec(&self, offset: u64, len: usize) -> Result<Vec<u8>> {
        let mut buffer = vec![0; len];
        self.read_at(offset, &mut buffer)?;
        Ok(buffer)
    }

    fn read_text(&self) -> Result<String> {
        if self.size() > text::MAX_TEXT_BYTES {
            return Err(text::too_large(self.name()));
        }
        text::decode(&self.read_vec(0, self.size() as usize)?, self.name())
    }
}

/// A user's file. It is opened for each read, so that any number of them can be in use.
pub struct DiskBlob {
    pub name: String,
    pub path: PathBuf,
    pub size: u64,
}

impl Blob for DiskBlob {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        match File::open(&self.path).and_then(|file| file.read_exact_at(buffer, offset)) {
            Err(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => Err(Self::changed(&self.name)),
            other => other.cannot("read", &self.path),
        }
    }
}

impl DiskBlob {
    pub fn changed(name: &str) -> Error {
        Error::input(format!("{name} changed while it was being read"))
            .hint("wait until the program that writes it has finished, then run the command again")
    }
}

/// The hash of a whole file, in hexadecimal.
pub(crate) fn hex_digest(file: &mut File, mut hasher: impl Digest) -> std::io::Result<String> {
    file.rewind()?;
    let mut buffer = vec![0; 1 << 20];
    while let read @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..read]);
    }
    Ok(hex::encode(hasher.finalize()))
}

pub struct MemoryBlob {
    name: String,
    bytes: Vec<u8>,
}

impl MemoryBlob {
    pub fn shared(name: &str, bytes: impl Into<Vec<u8>>) -> Arc<dyn Blob> {
        Arc::new(Self { name: name.into(), bytes: bytes.into() })
    }

    pub fn json(name: &str, json: &Value) -> Arc<dyn Blob> {
        let text = format!("{:#}\n", crate::record::to_json(json));
        let restore = |text: String, word: &&str| text.replace(&format!("\"{PYTHON_MARK}{word}\""), word);
        Self::shared(name, ["Infinity", "-Infinity", "NaN"].iter().fold(text, restore))
    }
}

impl Blob for MemoryBlob {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.bytes.len() as u64
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        buffer.copy_from_slice(&self.bytes[offset as usize..][..buffer.len()]);
        Ok(())
    }
}

/// The files of an artifact, by relative path. A single file has the empty path.
#[derive(Clone, Default)]
pub struct Files {
    /// What messages call the artifact.
    pub name: String,
    pub entries: BTreeMap<String, Arc<dyn Blob>>,
    /// Known once the artifact is stored.
    pub weights: Option<WeightsId>,
}

impl Files {
    pub fn single(blob: Arc<dyn Blob>) -> Self {
        Self { name: blob.name().into(), entries: [(String::new(), blob)].into(), weights: None }
    }

    /// What messages call the file at `path` in the artifact called `name`.
    pub fn name_of(name: &str, path: &str) -> String {
        if path.is_empty() { name.into() } else { format!("{name}/{path}") }
    }

    pub fn get(&self, path: &str) -> Option<&Arc<dyn Blob>> {
        self.entries.get(path)
    }

    pub fn size(&self) -> u64 {
        self.entries.values().map(|blob| blob.size()).sum()
    }

    pub fn text(&self, path: &str) -> Result<Option<String>> {
        self.get(path).map(|blob| blob.read_text()).transpose()
    }

    /// The JSON object in a file, if the file is there.
    pub fn json(&self, path: &str) -> Result<Option<Value>> {
        let Some(text) = self.text(path)? else { return Ok(None) };
        let invalid = || {
            Error::input(format!("{} is not a JSON object", Self::name_of(&self.name, path)))
                .hint("correct the file, or fetch it again")
        };
        let json: Value = text::python_json(&text).map_err(|error| invalid().cause(error))?;
        if json.is_object() { Ok(Some(json)) } else { Err(invalid()) }
    }
}
