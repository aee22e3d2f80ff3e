//! The safetensors format: a length, a JSON header, then the data.

use std::fmt;
use std::sync::Arc;

use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::json;

use super::layout::{Parsed, Refusal, truncated};
use super::output::{OutputFile, OutputTensor};
use super::{Blob, Container, Files, Layout, MemoryBlob, Placed, TensorInfo};
use crate::tensor::Dtype;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub const SINGLE_FILE: &str = "model.safetensors";
pub const INDEX_FILE: &str = "model.safetensors.index.json";

#[derive(Deserialize)]
struct Entry {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: [u64; 2],
}

/// Collects entries as a list, where a map would hide a repeated name.
struct Entries;

impl<'de> Visitor<'de> for Entries {
    type Value = Vec<(String, Entry)>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a map of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut entries = Vec::new();
        while let Some(name) = map.next_key::<String>()? {
            if name == "__metadata__" {
                map.next_value::<IgnoredAny>()?;
            } else {
                entries.push((name, map.next_value()?));
            }
        }
        Ok(entries)
    }
}

pub(super) fn parse(blob: &dyn Blob) -> Parsed<Layout> {
    let mut length = [0; 8];
    blob.read_at(0, &mut length)?;
    let length = u64::from_le_bytes(length);
    if length > MAX_HEADER_BYTES {
        return Err(Refusal::Malformed(format!("its header claims {length} bytes; the limit is {MAX_HEADER_BYTES}")));
    }
    let data_start = 8 + length;
    if data_start > blob.size() {
        return Err(truncated(data_start, blob.size()));
    }
    let header = blob.read_vec(8, length as usize)?;
    let entries = serde_json::Deserializer::from_slice(&header)
        .deserialize_map(Entries)
        .map_err(|error| Refusal::Malformed(format!("its header is not valid: {error}")))?;
    if let Some(end) = entries.iter().map(|(_, entry)| entry.data_offsets[1].saturating_add(data_start)).max()
        && end > blob.size()
    {
        return Err(truncated(end, blob.size()));
    }

    let place = |(name, Entry { dtype, shape, data_offsets: [start, end] })| {
        let dtype = Dtype::from_safetensors(&dtype)
            .ok_or_else(|| Refusal::Unsupported(format!("tensor {name} has the unknown dtype {dtype}")))?;
        match end.checked_sub(start) {
            Some(bytes) if dtype.checked_bytes(&shape) == Some(bytes) => {
                Ok(Placed { info: TensorInfo { name, dtype, shape }, offset: data_start + start })
            }
            _ => Err(Refusal::Malformed(format!("the offsets of tensor {name} do not fit its shape and dtype"))),
        }
    };
    Ok(Layout { container: Container::Safetensors, tensors: entries.into_iter().map(place).collect::<Parsed<_>>()? })
}

/// One file. Wider types go first, so that every tensor is aligned.
pub fn file(name: &str, mut tensors: Vec<OutputTensor>) -> Arc<dyn Blob> {
    tensors.sort_by_key(|tensor| std::cmp::Reverse(tensor.info.dtype.block_bytes()));
    let mut header = json!({ "__metadata__": { "format": "pt" } });
    let mut end = 0;
    for OutputTensor { info, .. } in &tensors {
        let offsets = [end, end + info.bytes()];
        header[&info.name] = json!({ "dtype": info.dtype, "shape": info.shape, "data_offsets": offsets });
        end = offsets[1];
    }
    header.sort_all_objects();
    let mut json = header.to_string().into_bytes();
    json.resize(json.len().next_multiple_of(8), b' ');
    OutputFile::shared(name, [&(json.len() as u64).to_le_bytes(), &json[..]].concat(), tensors, 1)
}

/// Adds a checkpoint's weights to `files`, in shards of at most `shard_bytes` where tensors allow.
pub fn add_shards(files: &mut Files, tensors: Vec<OutputTensor>, shard_bytes: u64) {
    let total_size: u64 = tensors.iter().map(|tensor| tensor.info.bytes()).sum();
    let mut shards: Vec<Vec<OutputTensor>> = Vec::new();
    let mut filled = 0;
    for tensor in tensors {
        let bytes = tensor.info.bytes();
        match shards.last_mut() {
            Some(shard) if filled + bytes <= shard_bytes => {
                filled += bytes;
                shard.push(tensor);
            }
            _ => {
                filled = bytes;
                shards.push(vec![tensor]);
            }
        }
    }
    let count = shards.len();
    let mut index = json!({ "metadata": { "total_size": total_size }, "weight_map": {} });
    for (number, shard) in (1..).zip(shards) {
        let path = if count == 1 { SINGLE_FILE.into() } else { format!("model-{number:05}-of-{count:05}.safetensors") };
        for tensor in &shard {
            index["weight_map"][&tensor.info.name] = path.as_str().into();
        }
        files.entries.insert(path.clone(), file(&Files::name_of(&files.name, &path), shard));
    }
    if count > 1 {
        files.entries.insert(INDEX_FILE.into(), MemoryBlob::json(INDEX_FILE, &index));
    }
}
