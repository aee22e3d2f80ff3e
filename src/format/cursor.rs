//! Reads a header field by field. No length from the file sizes an allocation before it is bounded.

use super::Blob;
use super::layout::{Parsed, Refusal, truncated};

/// The largest headers in use take about 15 MB.
const MAX_HEADER_BYTES: u64 = 256 << 20;
const MAX_LINE_BYTES: usize = 256;

pub struct Cursor<'a> {
    blob: &'a dyn Blob,
    start: u64,
    /// The bytes from `start`, as far as they have been needed.
    loaded: Vec<u8>,
    used: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(blob: &'a dyn Blob, start: u64) -> Self {
        Self { blob, start, loaded: Vec::new(), used: 0 }
    }

    pub fn position(&self) -> u64 {
        self.start + self.used as u64
    }

    pub fn take(&mut self, len: u64) -> Parsed<&[u8]> {
        let (end, size) = (len.saturating_add(self.used as u64), self.blob.size());
        if self.start.saturating_add(end) > size {
            return Err(truncated(self.start.saturating_add(end), size));
        }
        if end > MAX_HEADER_BYTES {
            return Err(Refusal::Malformed(format!("its header is over the limit of {} MiB", MAX_HEADER_BYTES >> 20)));
        }
        let have = self.loaded.len();
        if end > have as u64 {
            self.loaded.resize(end.next_multiple_of(1 << 18).min(size - self.start) as usize, 0);
            self.blob.read_at(self.start + have as u64, &mut self.loaded[have..])?;
        }
        let from = std::mem::replace(&mut self.used, end as usize);
        Ok(&self.loaded[from..self.used])
    }

    /// A little-endian number of up to eight bytes.
    pub fn number(&mut self, width: usize) -> Parsed<u64> {
        let mut bits = [0; 8];
        bits[..width].copy_from_slice(self.take(width as u64)?);
        Ok(u64::from_le_bytes(bits))
    }

    /// A short line, without its end.
    pub fn line(&mut self) -> Parsed<String> {
        let mut line = Vec::new();
        while line.len() < MAX_LINE_BYTES {
            match self.take(1)?[0] {
                b'\n' => return Ok(String::from_utf8_lossy(&line).into()),
                byte => line.push(byte),
            }
        }
        Err(Refusal::Malformed("a name in its header does not end".into()))
    }
}
