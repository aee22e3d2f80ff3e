//! Parses a GGUF header.

use super::metadata::kind;
use super::{ALIGNMENT, DEFAULT_ALIGNMENT, Metadata, Value};
use crate::format::cursor::Cursor;
use crate::format::layout::{Parsed, Refusal};
use crate::format::{Blob, Container, Layout, Placed, TensorInfo};
use crate::tensor::Dtype;

/// The largest vocabularies in use take about a million values.
const MAX_VALUES: u64 = 1 << 23;
const MAX_RANK: u32 = 4;

struct Reader<'a> {
    cursor: Cursor<'a>,
    values_left: u64,
}

impl Reader<'_> {
    fn u32(&mut self) -> Parsed<u32> {
        Ok(self.cursor.number(4)? as u32)
    }

    /// A count of things to come, charged to the budget for the whole header.
    fn count(&mut self) -> Parsed<u64> {
        let count = self.cursor.number(8)?;
        self.values_left = (self.values_left.checked_sub(count))
            .ok_or_else(|| Refusal::Malformed(format!("its header holds over {MAX_VALUES} values")))?;
        Ok(count)
    }

    fn bytes(&mut self) -> Parsed<Vec<u8>> {
        let len = self.cursor.number(8)?;
        Ok(self.cursor.take(len)?.to_vec())
    }

    fn name(&mut self) -> Parsed<String> {
        String::from_utf8(self.bytes()?).map_err(|_| Refusal::Malformed("a key or tensor name is not UTF-8".into()))
    }

    fn value(&mut self, kind: u32) -> Parsed<Value> {
        match (kind, kind::width(kind)) {
            (_, Some(width)) => Ok(Value::Scalar(kind, self.cursor.number(width)?)),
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
        let mut shape = (0..rank).map(|_| Ok(self.cursor.number(8)? as usize)).collect::<Parsed<Vec<_>>>()?;
        shape.reverse();
        let id = self.u32()?;
        let dtype = Dtype::from_ggml(id)
            .ok_or_else(|| Refusal::Unsupported(format!("tensor {name} has the unknown ggml type {id}")))?;
        let info = TensorInfo { name, dtype, shape };
        if !info.row_len().is_multiple_of(dtype.block_elements()) {
            return Err(Refusal::Malformed(format!("the rows of tensor {} end inside a {dtype} block", info.name)));
        }
        Ok(Placed { info, offset: self.cursor.number(8)? })
    }
}

pub fn parse(blob: &dyn Blob) -> Parsed<Layout> {
    let mut reader = Reader { cursor: Cursor::new(blob, super::MAGIC.len() as u64), values_left: MAX_VALUES };
    match reader.u32()? {
        2 | 3 => {}
        swapped if swapped.swap_bytes() <= 3 => return Err(Refusal::Unsupported("it is big-endian".into())),
        version => return Err(Refusal::Unsupported(format!("it has GGUF version {version}"))),
    }
    let (tensor_count, key_count) = (reader.count()?, reader.count()?);
    let mut metadata = Metadata::default();
    for _ in 0..key_count {
        let (key, kind) = (reader.name()?, reader.u32()?);
        metadata.0.push((key, reader.value(kind)?));
    }
    let mut tensors = (0..tensor_count).map(|_| reader.tensor()).collect::<Parsed<Vec<_>>>()?;

    let alignment = metadata.get(ALIGNMENT).map_or(Some(DEFAULT_ALIGNMENT), Value::as_integer);
    let alignment = alignment
        .filter(|alignment| alignment.is_power_of_two() && *alignment <= u32::MAX.into())
        .ok_or_else(|| Refusal::Malformed(format!("{ALIGNMENT} is not a power of two")))?;
    let data_start = (reader.cursor.position()).next_multiple_of(alignment);
    for tensor in &mut tensors {
        tensor.offset = tensor.offset.saturating_add(data_start);
    }
    Ok(Layout { container: Container::Gguf(metadata), tensors })
}
