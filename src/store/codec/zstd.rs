//! zstd, with one set of contexts for each thread.

use std::cell::RefCell;
use std::io::Cursor;

use zstd::bulk::{Compressor, Decompressor};
use zstd::zstd_safe::{CParameter, compress_bound};

/// Whether the bytes are likely to repeat.
#[derive(Clone, Copy)]
pub enum Matches {
    Search,
    /// Skipping the search leaves little but zstd's Huffman coder, at several times the speed.
    Rare,
}

fn compressor(level: i32, parameters: &[CParameter]) -> Compressor<'static> {
    let mut compressor = Compressor::new(level).expect("a valid level");
    for &parameter in parameters {
        compressor.set_parameter(parameter).expect("a valid parameter");
    }
    compressor
}

thread_local! {
    static COMPRESSORS: RefCell<[Compressor<'static>; 2]> =
        RefCell::new([compressor(1, &[]), compressor(1, &[CParameter::MinMatch(7), CParameter::HashLog(6)])]);
    static DECOMPRESSOR: RefCell<Decompressor<'static>> = RefCell::default();
}

/// Appends one frame to `encoded`.
pub fn compress(bytes: &[u8], matches: Matches, encoded: &mut Vec<u8>) {
    encoded.reserve(compress_bound(bytes.len()));
    let start = encoded.len() as u64;
    let mut end = Cursor::new(encoded);
    end.set_position(start);
    COMPRESSORS
        .with_borrow_mut(|compressors| compressors[matches as usize].compress_to_buffer(bytes, &mut end))
        .expect("room for the worst case was reserved");
}

pub fn decompress(frame: &[u8], bytes: &mut [u8]) -> Option<()> {
    let written = DECOMPRESSOR.with_borrow_mut(|decompressor| decompressor.decompress_to_buffer(frame, bytes)).ok()?;
    (written == bytes.len()).then_some(())
}
