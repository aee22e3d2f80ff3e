//! Parses a GGUF header. No length from the file sizes an allocation before it is bounded.

use super::metadata::kind;
use super::{ALIGNMENT, DEFAULT_ALIGNMENT, Metadata, Value};
use crate::format::layout::{Parsed, Refusal, truncated};
use crate::format::{Blob, Container, Layout, Placed, TensorInfo};
use crate::tensor::Dtype;

/// The largest vocabularies in use take about 15 MB and a million values.
const MAX_HEADER_BYTES: u64 = 256 << 20;
const MAX_VALUES: u64 = 1 << 23;
const MAX_RANK: u32 = 4;

struct Cursor<'a> {
    blob: &'a dyn Blob,
    /// The start of the file, as far as it has been needed.
    head: Vec<u8>,
    position: usize,
    values_left: u64,
}

impl Cursor<'_> {
    fn take(&mut self, len: u64) -> Parsed<&[u8]> {
        let end = len.saturating_add(self.position as u64);
        if end > self.blob.size() {
            return Err(truncated(end, self.blob.size()));
        }
        if end > MAX_HEADER_BYTES {
            return Err(Refusal::Malformed(format!("its header is over the limit of {} MiB", MAX_HEADER_BYTES >> 20)));
        }
        let loaded = self.head.len();
        if end > loaded as u64 {
            self.head.resize(end.next_multiple_of(1 << 18).min(self.blob.size()) as usize, 0);
            self.blob.read_at(loaded as u64, &mut self.head[loaded..])?;
        }
        let start = std::mem::replace(&mut self.position, end as usize);
        Ok(&self.head[start..self.position])
    }

    fn number(&mut self, width: usize) -> Parsed<u64> {
        let mut bits = [0; 8];
        bits[..width].copy_from_slice(self.take(width as u64)?);
        Ok(u64::from_le_bytes(bits))
    }

    fn u32(&mut self) -> Parsed<u32> {
        Ok(self.number(4)? as u32)
    }

    /// A count of things to come, charged to the budget for the whole header.
    fn count(&mut self) -> Parsed<u64> {
        let count = self.number(8)?;
        self.values_left = (self.values_left.checked_sub(count))
            .ok_or_else(|| Refusal::Malformed(format!("its header holds over {MAX_VALUES} values")))?;
        Ok(count)
    }

    fn bytes(&mut self) -> Parsed<Vec<u8>> {
        let len = self.number(8)?;
        Ok(self.take(len)?.to_vec())
    }

    fn name(&mut self) -> Parsed<String> {
        String::from_utf8(self.bytes()?).map_err(|_| Refusal::Malformed("a key or tensor name is not UTF-8".into()))
    }

    fn value(&mut self, kind: u32) -> Parsed<Value> {
        match (kind, kind::width(kind)) {
            (_, Some(width)) => Ok(Value::Scalar(kind, self.number(width)?)),
            (kind::TEXT, _) => Ok(Value::Text(self.bytes()?)),
            (kind::ARRAY, _) => {
                let element = self.u32()?;
                if element == kind::ARRAY {
                    return Err(Refusal::Unsupported("it has nested arrays".into()));
                }
                let items = (0..self.count()?).map(|_| self.value(element)).collect::<Parsed<_>>()?;
                Ok(Value::Array(element, items))
            }
            _ => Err(Refusal::Malformed(format!("a key has the unknown value type {kind}"))),
        }
    }

    fn tensor(&mut self) -> Parsed<Placed> {
        let name = self.name()?;
        let rank = self.u32()?;
        if rank > MAX_RANK {
            return Err(Refusal::Malformed(format!("tensor {name} has {rank} dimensions")));
        }
        let mut shape = (0..rank).map(|_| Ok(self.number(8)? as usize)).collect::<Parsed<Vec<_>>>()?;
        shape.reverse();
        let id = self.u32()?;
        let dtype = Dtype::from_ggml(id)
            .ok_or_else(|| Refusal::Unsupported(format!("tensor {name} has the unknown ggml type {id}")))?;
        let info = TensorInfo { name, dtype, shape };
        if !info.row_len().is_multiple_of(dtype.block_elements()) {
            return Err(Refusal::Malformed(format!("the rows of tensor {} end inside a {dtype} block", info.name)));
        }
        Ok(Placed { info, offset: self.number(8)? })
    }
}

pub fn parse(blob: &dyn Blob) -> Parsed<Layout> {
    let mut cursor = Cursor { blob, head: Vec::new(), position: 0, values_left: MAX_VALUES };
    cursor.take(4)?;
    match cursor.u32()? {
        2 | 3 => {}
        swapped if swapped.swap_bytes() <= 3 => return Err(Refusal::Unsupported("it is big-endian".into())),
        version => return Err(Refusal::Unsupported(format!("it has GGUF version {version}"))),
    }
    let (tensor_count, key_count) = (cursor.count()?, cursor.count()?);
    let mut metadata = Metadata::default();
    for _ in 0..key_count {
        let (key, kind) = (cursor.name()?, cursor.u32()?);
        metadata.0.push((key, cursor.value(kind)?));
    }
    let mut tensors = (0..tensor_count).map(|_| cursor.tensor()).collect::<Parsed<Vec<_>>>()?;

    let alignment = metadata.get(ALIGNMENT).map_or(Some(DEFAULT_ALIGNMENT), Value::as_integer);
    let alignment = alignment
        .filter(|alignment| alignment.is_power_of_two() && *alignment <= u32::MAX.into())
        .ok_or_else(|| Refusal::Malformed(format!("{ALIGNMENT} is not a power of two")))?;
    let data_start = (cursor.position as u64).next_multiple_of(alignment);
    for tensor in &mut tensors {
        tensor.offset = tensor.offset.saturating_add(data_start);
    }
    Ok(Layout { container: Container::Gguf(metadata), tensors })
}
